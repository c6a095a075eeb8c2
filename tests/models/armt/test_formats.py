"""Pairs in the files that they are published in, and what is held out of them."""

import csv
import gzip
import json
from pathlib import Path
from xml.sax.saxutils import escape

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
        ("a.csv", "7,Hund.,Dog.\n8,Katze.,Cat."),
        ("a.tsv", "Hund.\tdoc-7\tDog.\nKatze.\tdoc-8\tCat."),
        ("tatoeba.tsv", "swe\teng\tHej då.\tGoodbye.\nswe\teng\tTack.\tThanks."),
        ("scripts.tsv", "cmn_Hans\teng\t你好。\tHello.\nyue_Hant\teng\t多謝。\tThanks."),
        ("domain.tsv", "Travel\tHej.\tHello.\nTravel\tTack.\tThanks.\nTravel\tJa.\tYes."),
        ("a.jsonl", '{"source": "swe", "target": "eng", "a": "Hej.", "b": "Hello."}'),
        ("pandas.csv", ",de,en\n0,Hund.,Dog.\n1,Katze.,Cat."),
    ],
)
def test_unclear_columns_are_refused(name, text):
    Path(name).write_text(text)
    with pytest.raises(common.UserError, match="--columns"):
        read(name)


def test_a_first_row_with_language_codes_is_no_header():
    Path("a.tsv").write_text("swe\teng\tHej då.\tGoodbye.\nswe\teng\tTack.\tThanks.\n")
    assert read("a.tsv", "3,4") == [("Hej då.", "Goodbye."), ("Tack.", "Thanks.")]
    with pytest.raises(common.UserError, match="--columns two of: 1, 2, 3, 4"):
        read("a.tsv", "swe,eng")
    Path("a.tsv").write_text("deu\teng\tHallo\tHello\ndeu\teng\tDanke\tThanks\n")
    assert len(read("a.tsv", "3,4")) == 2


@pytest.mark.parametrize("header", ["Wolof,French", "wo,fr", "Haitian Creole,English", "日本語,english", "wo-SN,en-US"])
def test_one_known_name_makes_a_header(header):
    Path("a.csv").write_text(f"{header}\nJërëjëf.,Merci.\n")
    assert read("a.csv") == [("Jërëjëf.", "Merci.")]


@pytest.mark.parametrize(
    "header",
    [
        "Source text,Target text",
        "SourceText,TargetText",
        "Source Sentence,Translated Sentence",
        "Text (Swedish),Text in English",
        "sentence1,sentence2",
        "Quelltext,Zieltext",
        "原文,訳文",
    ],
)
def test_a_header_of_several_words_is_no_pair(header):
    Path("a.csv").write_text(f"{header}\nTack.,Thanks.\n")
    assert read("a.csv") == [("Tack.", "Thanks.")]


def test_a_header_of_several_words_gives_the_direction():
    Path("a.csv").write_text("Target text,Notes,Source text\nThanks.,polite,Tack.\n")
    assert read("a.csv") == [("Tack.", "Thanks.")]


@pytest.mark.parametrize(
    "first",
    [
        ("Salut", "Hi"),
        ("Un texte", "A text"),
        ("Send a text.", "Skicka ett sms."),
        ("Parlez-vous anglais ?", "English"),
        ("Wolof", "Bambara"),
    ],
)
def test_any_other_first_line_is_a_pair_and_is_shown(first, capsys):
    write_table("a.csv", [first, ("b", "c")])
    common.NOTES.clear()
    assert read("a.csv") == [first, ("b", "c")]
    assert f"{first[0]!r} -> {first[1]!r}" in capsys.readouterr().err


def test_a_field_that_is_not_used_is_named(capsys):
    Path("a.jsonl").write_text(json.dumps({"source": "a", "target": "b", "context": "c"}))
    assert read("a.jsonl") == [("a", "b")]
    assert "context" in capsys.readouterr().err


def write_tmx(path, segment, srclang="fr", french="fr"):
    unit = f'<tuv xml:lang="it"><seg>Ciao</seg></tuv><tuv xml:lang="{french}"><seg>{segment}</seg></tuv>'
    data = f'<tmx><header srclang="{srclang}"/><body><tu>{unit}</tu></body></tmx>'.encode()
    Path(path).write_bytes(gzip.compress(data, 1) if path.endswith(".gz") else data)


@pytest.mark.parametrize(
    ("segment", "text"),
    [
        ('Bon<ph type="lb"/>jour', "Bon jour"),
        ("Oui.<ph>&lt;br/&gt;</ph><ph>&lt;br/&gt;</ph>Non", "Oui. Non"),
        ("Note<ph>{1}</ph>.", "Note."),
        ("猫<ph>{1}</ph>です", "猫です"),
        ('<bpt i="1">b</bpt>B<ept i="1">/b</ept>on', "Bon"),
    ],
)
def test_a_tmx_code_between_two_words_is_a_space(segment, text):
    write_tmx("a.tmx", segment)
    assert read("a.tmx") == [(text, "Ciao")]


@pytest.mark.parametrize(("srclang", "french"), [("fr", "fr-CA"), ("FR-ca", "fr"), ("fr_FR", "fr-CA")])
def test_a_tmx_starts_from_its_srclang_in_any_region(srclang, french):
    write_tmx("a.tmx", "Salut", srclang, french)
    assert read("a.tmx") == [("Salut", "Ciao")]


@pytest.mark.parametrize("alike", [1, 150])
def test_a_tmx_may_change_its_region_unless_one_is_asked_for(alike):
    codes = ["pt-BR"] * alike + ["pt-PT", "PT"]
    unit = '<tu><tuv xml:lang="sv"><seg>Hej</seg></tuv><tuv xml:lang="{}"><seg>Olá</seg></tuv></tu>'
    Path("a.tmx").write_text(f'<tmx><header srclang="pt-BR"/><body>{"".join(map(unit.format, codes))}</body></tmx>')
    assert read("a.tmx") == read("a.tmx", "pt,sv") == [("Olá", "Hej")] * len(codes)
    assert read("a.tmx", "pt-BR,sv")[alike - 1 :] == [("Olá", "Hej"), ("", "Hej"), ("", "Hej")]


def test_a_tmx_between_two_regions_of_one_language_keeps_them_apart():
    unit = '<tuv xml:lang="en-GB"><seg>colour</seg></tuv><tuv xml:lang="en-US"><seg>color</seg></tuv>'
    Path("a.tmx").write_text(f'<tmx><header srclang="en-US"/><body><tu>{unit}</tu></body></tmx>')
    assert read("a.tmx") == [("color", "colour")]


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_columns_that_are_not_used_are_not_read(nested):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pairs = {"translation": [{"ja": "猫", "en": "cat"}]} if nested else {"ja": ["猫"], "en": ["cat"]}
    unused = {"when": arrow.array([1], arrow.timestamp("ns")), "page": ["x" * 9 * script.MAX_LINE]}
    parquet.write_table(arrow.table(unused | pairs), "a.parquet")
    assert read("a.parquet", "ja,en") == [("猫", "cat")]
    assert nested or read("a.parquet", "4,3") == [("cat", "猫")]


@pytest.mark.parametrize("size", [script.MAX_LINE + 1, 10 * script.MAX_LINE])
@pytest.mark.parametrize("name", ["a.jsonl", "a.tsv", "a.csv", "a.tmx.gz", "a.parquet", "a.txt,a.txt"])
def test_the_limit_on_a_sentence_holds_in_every_format(name, size):
    text = "a" * size
    if name == "a.tmx.gz":
        write_tmx(name, text)
    elif name == "a.parquet":
        table = pytest.importorskip("pyarrow").table({"src": [text], "tgt": ["b"]})
        pytest.importorskip("pyarrow.parquet").write_table(table, name)
    else:
        Path(name.split(",")[0]).write_text(json.dumps({"src": text, "tgt": "b"}) if "json" in name else f"{text}\tb")
    with pytest.raises(common.UserError, match="longer than 1,048,576 characters"):
        list(script.read_pairs(common.Config(encoding="utf-8", columns=None), name))


def test_an_endless_tmx_segment_is_refused_after_a_few_million_characters(monkeypatch):
    pieces = iter(["<tmx><body><tu><tuv><seg>", *["a" * 2**20] * 50])
    monkeypatch.setattr(common, "read_text", lambda *_: pieces)
    with pytest.raises(common.UserError, match="unit 1"):
        read("a.tmx")
    assert len(list(pieces)) > 44


def test_deep_tags_are_refused_and_a_run_of_spaces_is_read():
    write_tmx("a.tmx", "<hi>" * 3000 + "a" + "</hi>" * 3000)
    with pytest.raises(common.UserError, match="nested"):
        read("a.tmx")
    spaces = " " * 500_000  # minutes of work for a pattern that backtracks
    assert script.cell_text("here", f"a{spaces}b \n\n c") == f"a{spaces}b c"


def test_the_model_can_write_every_character_of_its_references(parts):
    texts = ["a  b\tc", "Oui\u00a0!", "猫\u3000犬", "\ufffd ▁ x", "ｆｕｌｌ ½"]
    target = parts[2]
    assert [target.decode(ids) for ids in target.encode(texts)] == texts


def test_very_long_lines_are_encoded_a_few_at_a_time():
    assert max(map(len, script.chunks_of([("a" * 60_000, "b" * 60_000)] * 50))) == 2
    assert list(map(len, script.chunks_of(["a"] * 3000))) == [2048, 952]
