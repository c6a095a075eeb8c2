"""Pairs in the files that they are published in, and what is held out of them."""

import csv
import gzip
import json
from pathlib import Path
from xml.sax.saxutils import escape

import kit
import pytest

import common
import train_armt as script

PAIRS = [(f"{n}", f'He said "{n}", <twice> & left') for n in range(1, 30)] + [("十", "None")]


def read(path, columns=None):
    return [pair for pair in script.read_pairs(common.Config(encoding=None, columns=columns), path) if any(pair)]


def write_table(path, rows, encoding="utf-8", **style):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **style).writerows(rows)


def test_every_format_gives_the_same_pairs():
    Path("raw.tsv").write_text("".join(f"{ja}\t{en}\n" for ja, en in PAIRS))
    Path("credit.txt").write_text("".join(f"{ja}\t{en}\tCC-BY\n" for ja, en in PAIRS))
    write_table("excel.tsv", [("ja", "en"), *PAIRS], "utf-16", delimiter="\t")
    write_table("a.csv", [("source", "target"), *PAIRS], "utf-8-sig")
    write_table("semicolons.CSV", PAIRS, delimiter=";")
    write_table("wide.csv", [("id", "English text", "ja"), *((7, en, ja) for ja, en in PAIRS)])
    Path("a.jsonl.gz").write_bytes(
        gzip.compress("\n".join(json.dumps({"translation": {"en": en, "ja": ja}}) for ja, en in PAIRS).encode())
    )
    units = "".join(
        f'<tu><tuv xml:lang="EN-US"><seg><bpt i="1">x</bpt>{escape(en)}</seg></tuv>'
        f'<tuv xml:lang="ja-JP"><seg><hi>{ja}</hi></seg></tuv></tu>'
        for ja, en in PAIRS
    )
    tmx = f'<?xml version="1.0" encoding="UTF-16"?><tmx><header srclang="ja-JP"/><body>{units}</body></tmx>'
    Path("a.tmx").write_text(tmx, "utf-16")
    cases = [(name, None) for name in ("raw.tsv", "credit.txt", "excel.tsv", "a.csv", "semicolons.CSV", "a.tmx")]
    cases += [("wide.csv", "ja,English text"), ("wide.csv", "ja,2"), ("a.jsonl.gz", "ja,en"), ("a.tmx", "ja,en")]
    for path, columns in cases:
        assert read(path, columns) == PAIRS, path


@pytest.mark.parametrize(
    "rows",
    [
        [("target", "id", "source"), *((en, 7, ja) for ja, en in PAIRS)],
        [("Our glossary", ""), ("", ""), ("ja", "en"), *PAIRS],
        [("ja", "en", ""), *((ja, en, "") for ja, en in PAIRS)],
    ],
    ids=["target first", "title", "trailing separator"],
)
def test_a_spreadsheets_habits_change_no_pair(rows):
    write_table("a.csv", rows)
    assert read("a.csv") == PAIRS


def test_a_first_record_without_its_source_does_not_turn_the_direction_round():
    records = [{"en": "alone"}, *({"ja": ja, "en": en} for ja, en in PAIRS)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read("a.jsonl") == [("", "alone"), *PAIRS]


def test_parquet_and_its_missing_values():
    rows = [{"ja": ja, "en": en} for ja, en in [*PAIRS, ("一", None)]]
    table = pytest.importorskip("pyarrow").table({"translation": rows})
    pytest.importorskip("pyarrow.parquet").write_table(table, "a.parquet")
    assert read("a.parquet", "ja,en") == [*PAIRS, ("一", "")]


def test_quotes_are_removed_only_where_a_spreadsheet_put_them():
    Path("excel.tsv").write_text('Ja\t"Yes, please"\n')
    Path("speech.tsv").write_text('Ja\t"Yes, please"\nSo\tHe said "so".\n')
    assert read("excel.tsv") == [("Ja", "Yes, please")]
    assert read("speech.tsv") == [("Ja", '"Yes, please"'), ("So", 'He said "so".')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.tsv", "1\t猫\t2\tcat\n"),
        ("a.jsonl", '{"id": "a", "ja": "猫", "en": "cat"}'),
        ("a.csv", "id,ja,en\n1,猫,cat"),
    ],
)
def test_unclear_columns_are_refused(name, text):
    Path(name).write_text(text)
    with pytest.raises(common.UserError, match="--columns"):
        read(name)


def test_no_held_out_source_is_trained_on_and_a_dev_that_overlaps_is_counted(parts, capsys):
    Path("a.tsv").write_text("".join(f"{n // 3}\tnumber {n}\n" for n in range(300)))
    flags = "--encoder", Path(parts[0].encoder), "--data data --prepare"
    kit.run("armt", *flags, "a=a.tsv")
    kit.run("armt", *flags, "later=a.tsv")
    held_out = {tuple(row["src"]) for row in script.read_dev(Path("data"))}
    for name in ("a", "later"):
        corpus = script.Corpus(Path("data"), name, 99, 99)
        sources = {tuple(corpus.src[at : at + n].tolist()) for at, n in zip(corpus.src_at, corpus.src_len, strict=True)}
        assert len(held_out) == 15 and len(sources) == 85 and not held_out & sources
    assert "also trained on" not in capsys.readouterr().err
    Path("dev.tsv").write_text("2\ttwo\n777\tsevens\n")
    kit.run("armt", *flags, "a=a.tsv --dev dev.tsv")
    assert "1 of the 2 dev pairs" in capsys.readouterr().err


def test_the_model_can_write_every_character_of_its_references(parts):
    texts = ["a  b\tc", "Oui\u00a0!", "猫\u3000犬", "\ufffd ▁ x", "ｆｕｌｌ ½"]
    target = parts[2]
    assert [target.decode(ids) for ids in target.encode(texts)] == texts


def test_very_long_lines_are_encoded_a_few_at_a_time():
    assert max(map(len, script.in_chunks_of_text([("a" * 60_000, "b" * 60_000)] * 50))) == 2
