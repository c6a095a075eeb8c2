import re
from pathlib import Path
from unittest import mock

import kit
import numpy as np
import pytest
import tokenizers

import common
import train_armt as script

PAIRS = [script.spell(n) for n in range(1, 61)]


@pytest.fixture
def flags(parts):
    Path("a.ja").write_text("".join(f"{ja}\n" for ja, _ in PAIRS))
    Path("a.en").write_text("".join(f"{en}\n" for _, en in PAIRS))
    return f"--encoder {parts[0].encoder}"


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def texts(name):
    target = script.TargetSide(Path("data/armt/target.model"))
    ids, offsets = np.fromfile(f"data/armt/{name}.tgt.bin", np.uint16), np.load(f"data/armt/{name}.tgt.idx.npy")
    return [target.decode(row.tolist()) for row in np.split(ids, offsets[1:-1])]


def test_every_pair_is_trained_on_or_held_out(flags):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    dev = [row["reference"] for row in script.read_dev(Path("data/armt"))]
    assert len(dev) == 3 and sorted(dev + texts("a")) == sorted(en for _, en in PAIRS)
    assert np.fromfile("data/armt/a.src.bin", np.uint32)[:3].tolist() == [2, 4, 3]


def test_a_tsv_as_windows_saves_it_gives_the_same_folder(flags):
    Path("a é.TSV").write_bytes("\r\n\r\n".join(map("\t".join, PAIRS)).encode("utf-16"))
    kit.run("armt", flags, "--prepare a=a.ja,a.en --data clean")
    kit.run("armt", flags, "--prepare 'a=a é.TSV' --data messy")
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


def test_a_language_that_the_encoder_does_not_know_gets_a_warning(flags, capsys):
    kit.run("armt", flags, "--prepare a=a.en,a.ja")
    assert "unknown to the encoder" in capsys.readouterr().err


def test_long_pairs_are_reported_at_the_start_and_one_over_the_budget_is_a_batch(flags, capsys):
    Path("long.tsv").write_text(f"一\tone\n{'二' * 200}\ttwo\n三\t{'three ' * 40}\n")
    kit.run("armt", flags, "--prepare a=long.tsv --dev long.tsv")
    kit.run("armt", flags, "--steps 2 --max-tokens 64 --max-tgt 20 --pool 2 --ffn 8")
    err = capsys.readouterr().err
    assert "a: dropped 1 pair" in err and "dev: dropped 1 pair" in err and "1 pair(s) are over --max-tokens" in err
    assert kit.logged("runs/armt", "rows_per_step") == [1, 1]


@pytest.mark.parametrize("dev", ["", "--dev a.ja,a.en"])
def test_a_source_that_is_never_validated_draws_a_warning(flags, capsys, dev):
    def warns(*words):
        kit.run("armt", flags, *words)
        return re.findall(r"warning: (\w+) has no pair in the dev set", capsys.readouterr().err)

    Path("b.tsv").write_text("".join(f"{n}\tnumber {n}\n" for n in range(50)))
    train = "--steps 1 --ffn 8 --pool 4 --eval-n 1 --max-tgt 24 --overwrite"
    assert warns(dev, "--prepare a=a.ja,a.en") == []
    assert warns("--prepare b=b.tsv") == warns(train) == ["b"]
    assert warns(train, "--mix a:1,b:0") == []
    assert warns(dev, "--data both --prepare a=a.ja,a.en --prepare b=b.tsv") == []


def test_the_first_pairs_of_a_large_dev_set_come_from_all_of_it(flags):
    Path("dev.tsv").write_text("".join(f"{n}\t{'early' if n < 500 else 'late'}\n" for n in range(1000)))
    kit.run("armt", flags, "--prepare a=a.ja,a.en --dev dev.tsv")
    assert 200 < sum(row["reference"] == "late" for row in script.read_dev(Path("data/armt"))[:500]) < 300


def test_a_full_disk_is_named_and_changes_nothing(flags, capsys, monkeypatch):
    kit.run("armt", flags, "--prepare a=a.ja,a.en")
    before = files("data/armt")
    monkeypatch.setattr(np, "save", mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert "data/armt: No space" in kit.refused(capsys, "armt", flags, "--prepare a=a.en,a.ja")
    assert files("data/armt") == before
