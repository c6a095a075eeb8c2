import json
import os
import shutil
from pathlib import Path
from unittest import mock

import kit
import numpy as np
import pytest
import sentencepiece
import tokenizers

import common
import train_armt as script

PAIRS = [script.spell(n) for n in range(1, 61)]
TRAIN = "--steps 2 --ffn 8 --bridge-hidden 8 --pool 16 --eval-n 1 --max-tgt 24"


@pytest.fixture
def flags(parts):
    Path("a.ja").write_text("".join(f"{ja}\n" for ja, _ in PAIRS))
    Path("a.en").write_text("".join(f"{en}\n" for _, en in PAIRS))
    return f"--encoder {parts[0].encoder}"


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def dev_rows(folder="data/armt"):
    return list(map(json.loads, Path(folder, "eval_dev.jsonl").read_text().splitlines()))


def write_pairs(path, pairs):
    Path(path).write_text("".join(f"{source}\t{target}\n" for source, target in pairs))


def texts(name):
    target = script.TargetSide(Path("data/armt/target.model"))
    ids, offsets = np.fromfile(f"data/armt/{name}.tgt.bin", np.uint16), np.load(f"data/armt/{name}.tgt.idx.npy")
    return [target.decode(row.tolist()) for row in np.split(ids, offsets[1:-1])]


def test_every_pair_is_trained_on_or_held_out(flags):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    dev = [row["reference"] for row in dev_rows()]
    assert len(dev) == 3 and sorted(dev + texts("a")) == sorted(en for _, en in PAIRS)
    assert np.fromfile("data/armt/a.src.bin", np.uint32)[:3].tolist() == [2, 4, 3]


def test_a_tsv_as_windows_saves_it_gives_the_same_folder(flags):
    Path("a é.TSV").write_bytes("\r\n\r\n".join(map("\t".join, PAIRS)).encode("utf-16"))
    kit.run("armt", flags, "--prepare a=a.ja,a.en --data clean")
    kit.run("armt", flags, "--prepare 'a=a é.TSV' --data messy --language ja")
    assert files("clean") == files("messy")


def test_a_later_source_loses_no_character_and_changes_nothing_else(flags, capsys):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    before = files("data/armt")
    Path("b.ja").write_bytes(f"一\r二\n三\u2028四\n\n五\n{'六' * 600}\n".encode())
    Path("b.en").write_text("Über 猫\nkept\nhalf empty\n\nlong\n\n\n")
    kit.run("armt", flags, "--prepare b=b.ja,b.en")
    assert "b: 2 pairs; dropped 2 empty and 1 over-long" in capsys.readouterr().err
    assert texts("b") == ["Über 猫", "kept"] and before.items() <= files("data/armt").items()


def test_mistakes_are_named_and_change_nothing(flags, parts, capsys):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    before = files("data/armt")
    Path("short.en").write_text("one\ntwo\n")
    Path("bad.tsv").write_text("一\tone\n二 two\n")
    assert "60 lines, but short.en has 2" in kit.refused(capsys, "armt", flags, "--prepare a=a.ja,short.en")
    assert "bad.tsv:2" in kit.refused(capsys, "armt", flags, "--prepare a=a.en,a.ja --dev bad.tsv")
    write_pairs("long.tsv", [("九" * 600, "nine")])
    assert "long.tsv: no usable pair" in kit.refused(capsys, "armt", flags, "--prepare a=a.ja,a.en --dev long.tsv")
    assert "NAME=" in kit.refused(capsys, "armt", flags, "--prepare ../a=a.ja,a.en")
    assert "--mix b:1" in kit.refused(capsys, "armt", flags, "--steps 1 --mix b:1")
    assert "--encoder" in kit.refused(capsys, "armt", "--steps 1")
    for path in Path(parts[0].encoder).glob("*.*"):
        common.write(Path("other", path.name), path)
    tokenizer = tokenizers.Tokenizer.from_file("other/tokenizer.json")
    tokenizer.add_tokens(["千"])
    tokenizer.save("other/tokenizer.json")
    assert "prepared for the tokenizer" in kit.refused(capsys, "armt", "--encoder other --steps 1")
    assert files("data/armt") == before


def test_sentences_with_unknown_letters_are_no_repeats_and_the_letters_are_shown(flags, capsys):
    write_pairs("a.tsv", [(f"一{chr(0x1200 + n)}", f"word {n}") for n in range(45)] + PAIRS * 9)
    write_pairs("dev.tsv", [("一ሀ", "word 0")])
    kit.run("armt", flags, "--prepare a=a.tsv --dev dev.tsv")
    assert "a: the encoder lacks 44 of the characters: 'ሁ' 1," in capsys.readouterr().err
    assert texts("a")[:44] == [f"word {n}" for n in range(1, 45)]
    kit.run("armt", flags, TRAIN)
    assert common.load(Path("runs/armt/config.json"))["sources"] == {"a": 44 + 540}
    write_pairs("b.tsv", [(f"一{chr(0x1200 + n)}", f"word {n}") for n in range(45)])
    kit.run("armt", flags, "--prepare b=b.tsv --overwrite --data held")
    assert len(dev_rows("held")) + script.Corpus(Path("held"), "b").n == 45


def test_no_held_out_source_is_trained_on_in_any_source(flags):
    write_pairs("a.tsv", [(n // 3, f"number {n}") for n in range(300)])
    kit.run("armt", flags, "--prepare a=a.tsv")
    kit.run("armt", flags, "--prepare later=a.tsv")
    held_out = {tuple(row["src"]) for row in dev_rows()}
    for name in ("a", "later"):
        corpus = script.Corpus(Path("data/armt"), name)
        sources = {tuple(corpus.pair(i)[0].tolist()) for i in range(corpus.n)}
        assert len(held_out) == 15 and len(sources) == 85 and not held_out & sources


def test_the_pairs_of_a_given_dev_set_are_left_out_and_counted(flags, capsys):
    write_pairs("dev.tsv", [("二", "a pair"), ("十 二", "a dozen"), ("九百", "nine hundred")])
    kit.run("armt", flags, "--prepare a=a.ja,a.en --dev dev.tsv")
    assert "a: left out 2 pair(s)" in capsys.readouterr().err
    assert texts("a") == [en for _, en in PAIRS if en not in ("two", "twelve")]
    assert "--train-on-held-out" in kit.refused(capsys, "armt", flags, "--data all --prepare a=dev.tsv --dev dev.tsv")


def test_a_folder_that_holds_its_dev_pairs_does_not_train_on_them(flags, capsys):
    write_pairs("dev.tsv", [PAIRS[1], ("七", "another wording")])
    kit.run("armt", flags, "--prepare a=a.ja,a.en --dev dev.tsv --train-on-held-out")
    assert len(texts("a")) == 60
    for out, more, pairs in (("default", "", 58), ("reference", "--train-on-held-out", 60)):
        kit.run("armt", flags, TRAIN, "--stop-at 1 --out", out, more)
        assert common.load(Path(out, "config.json"))["sources"] == {"a": pairs}
    write_pairs("dev.tsv", PAIRS[:9])
    kit.run("armt", flags, "--prepare a=a.ja,a.en --dev dev.tsv --train-on-held-out --overwrite")
    assert "cannot resume: pairs was" in kit.refused(capsys, "armt", "--continue default")


def test_the_held_out_pairs_do_not_shape_the_tokenizer(flags):
    kit.run("armt", flags, "--prepare a=a.ja,a.en --data first")
    held_out = {row["source"] for row in dev_rows("first")}
    write_pairs("b.tsv", [(ja, "quixotic " * 9 if ja in held_out else en) for ja, en in PAIRS])
    kit.run("armt", flags, "--prepare a=b.tsv --data second --language ja")
    first, second = files("first"), files("second")
    assert [name for name in first if first[name] != second[name]] == ["eval_dev.jsonl"]


def test_preparing_again_changes_nothing_or_is_refused_or_starts_afresh(flags, capsys):
    write_pairs("b.tsv", [(n, f"Nummer {n}") for n in range(50)])
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    before = files("data/armt")
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    assert "--overwrite" in kit.refused(capsys, "armt", flags, "--prepare a=b.tsv")
    assert files("data/armt") == before
    kit.run("armt", flags, "--prepare a=b.tsv --overwrite")
    kit.run("armt", flags, "--prepare a=b.tsv --data new")
    assert files("data/armt") == files("new") != before

    for source in ("more=a.ja,a.en", "a=b.tsv", "more=a.ja,a.en"):  # as a job queue repeats two commands
        kit.run("armt", flags, "--prepare", source)
    assert "every source" in kit.refused(capsys, "armt", flags, "--prepare a=a.ja,a.en --overwrite")


def test_a_kill_at_any_rename_leaves_the_old_folder_or_the_new(flags, monkeypatch):
    write_pairs("b.tsv", [(n, f"Nummer {n}") for n in range(50)])
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    old = files("data/armt")

    def photographed(rename):
        def first_copy(*paths):
            shutil.copytree("data/armt", f"killed/{len(list(Path().glob('killed/*')))}")
            rename(*paths)

        return first_copy

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, photographed(getattr(os, name)))
        kit.run("armt", flags, "--prepare a=b.tsv --prepare more=a.ja,a.en --overwrite")
    found = []
    for folder in Path("killed").iterdir():
        script.check_prerequisites(common.Config(data=folder))  # the first thing that training does
        found.append([old, files("data/armt")].index(files(folder)))
    assert sorted(found) == [0] + [1] * 11


def test_a_reversed_source_is_refused_until_the_columns_are_named(flags, capsys):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    write_pairs("b.tsv", [(en, n) for n, (_, en) in enumerate(PAIRS, 100)])
    assert "--columns 2,1" in kit.refused(capsys, "armt", flags, "--prepare b=b.tsv")
    kit.run("armt", flags, "--prepare b=b.tsv --columns 2,1")
    assert texts("b") == [en for _, en in PAIRS]


@pytest.mark.parametrize(("spec", "language"), [("a.ja,a.en", "ja"), ("a.csv", "de"), ("a.tsv", None)])
def test_the_source_language_comes_from_a_suffix_or_a_column(flags, spec, language):
    Path("a.csv").write_text("German text,English text\n1,one\n")
    write_pairs("a.tsv", PAIRS)
    kit.run("armt", flags, f"--prepare a={spec}")
    assert common.load(Path("data/armt/vocab.json"))["language"] == language


def test_an_export_names_no_local_file(parts):
    shutil.copytree(parts[0].encoder, "secret_encoder")
    write_pairs("secret_pairs.tsv", PAIRS)
    Path("secret_text").write_text("".join(f"{en}\n" for _, en in PAIRS))
    options = dict(vocab_size=30, hard_vocab_limit=False, pad_id=3, minloglevel=2)
    sentencepiece.SentencePieceTrainer.train(input=os.path.abspath("secret_text"), model_prefix="secret", **options)
    flags = "--encoder", Path("secret_encoder").resolve(), "--data secret_data --tgt-tokenizer secret.model"
    kit.run("armt", *flags, "--prepare secret_pairs=secret_pairs.tsv")
    kit.run("armt", *flags, TRAIN, "--mix secret_pairs --out secret_run")
    kit.run("armt", "--out secret_run --export shared")
    for name, content in files("shared").items():
        assert b"secret_" not in content and os.getcwd().encode() not in content, name
    exported, trained = script.load("shared"), script.load("secret_run")
    assert exported.target.encode(["twenty one"]) == trained.target.encode(["twenty one"])
    assert exported.translate(["十二"]) == trained.translate(["十二"])


def test_long_pairs_are_reported_at_the_start_and_one_over_the_budget_is_a_batch(flags, capsys):
    Path("long.tsv").write_text(f"一\tone\n{'二' * 200}\ttwo\n三\t{'three ' * 40}\n")
    kit.run("armt", flags, "--prepare a=long.tsv --dev long.tsv --train-on-held-out")
    kit.run("armt", flags, "--steps 2 --max-tokens 64 --max-tgt 20 --pool 2 --ffn 8 --train-on-held-out")
    err = capsys.readouterr().err
    assert "a: dropped 1 pair" in err and "dev: dropped 1 pair" in err and "1 pair(s) are over --max-tokens" in err
    assert kit.logged("runs/armt", "rows_per_step") == [1, 1]


def test_the_first_pairs_of_a_large_dev_set_come_from_all_of_it(flags):
    Path("dev.tsv").write_text("".join(f"{n}\t{'early' if n < 500 else 'late'}\n" for n in range(1000)))
    kit.run("armt", flags, "--prepare a=a.ja,a.en --dev dev.tsv")
    assert 200 < sum(row["reference"] == "late" for row in dev_rows()[:500]) < 300


def test_a_full_disk_is_named_and_changes_nothing(flags, capsys, monkeypatch):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    before = files("data/armt")
    monkeypatch.setattr(np, "save", mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert "data/armt: No space" in kit.refused(capsys, "armt", flags, "--prepare a=a.en,a.ja --overwrite")
    assert files("data/armt") == before
