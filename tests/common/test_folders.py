"""Which files of a data folder are read, and what that leaves in the cache."""

import gzip
from pathlib import Path

import kit
import pytest

import common

TEXT = "".join(f"Line {n} of a made-up book.\n" for n in range(40)).encode()
TABLE = b"Akarere,Inka\nHuye,5\nNyanza,7\n"
readers = pytest.mark.parametrize(
    ("name", "suffix", "content"),
    [("chargclm", "txt", TEXT), ("riemann", "txt", TEXT), ("tabulm", "csv", TABLE)],
    ids=["chargclm", "riemann", "tabulm"],
)


def data_of(name, out, *flags):
    kit.tiny(name, out, "--stop-at 1 --cache-dir cache --overwrite --val-frac 0", *flags)
    return common.read_state(Path(out))["identity"]["data"]


def names(*files, held_out=(), patterns=None):
    for file in files:
        common.write(Path("data", file), file.encode())
    found = common.list_files(Path("data"), [".txt"], patterns)
    kept = common.without_held_out(common.Config(train_on_held_out=False), Path("data"), found, held_out)
    return [file.relative_to("data").as_posix() for file in kept]


@pytest.mark.parametrize(
    "split",
    ["test.txt", "Dev/a.txt", "a/val/b.txt", "wiki.valid.txt", "validation-00001-of-00002.txt.gz", "news_test.txt"],
)
def test_a_held_out_split_is_left_out_and_counted(split, capsys):
    common.NOTES.clear()
    assert names("news_train.txt", split) == ["news_train.txt"]
    assert "1 held-out file(s) are left out" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["turing_test.txt", "test_scores.txt", "contest.txt", "valley/devon.txt"])
def test_an_ordinary_name_is_no_split(name):
    assert name in names("about.txt", name)


def test_a_copy_of_the_validation_file_is_left_out():
    Path("mine.txt").write_text("b.txt")
    assert names("a.txt", "b.txt", held_out=[Path("mine.txt")]) == ["a.txt"]
    with pytest.raises(common.UserError, match="nothing is left"):
        names(held_out=[Path("data/a.txt"), Path("data/b.txt")])


def test_runs_exports_and_hidden_files_are_no_data():
    outputs = "runs/x/train_log.jsonl", "runs/x/step_1/merges.txt", "model/run.json", "model/merges.txt", ".git/a.txt"
    assert names("a.txt", *outputs) == ["a.txt"]


def test_other_files_are_counted_and_patterns_pick_them(capsys):
    common.NOTES.clear()
    assert names("a.txt", "b/c.md", "d.md") == ["a.txt"]
    assert "2 other file(s) are not read" in capsys.readouterr().err
    assert names(patterns=["**/*.md"]) == ["b/c.md", "d.md"]


@readers
def test_a_folder_is_read_whole(name, suffix, content):
    for number, path in enumerate(("a", "b/one", "c/d/one")):
        common.write(Path(f"deep/{path}.{suffix}"), content.replace(b"5", b"%d" % number))
        common.write(Path(f"flat/{number}.{suffix}"), content.replace(b"5", b"%d" % number))
    common.write(Path(f"deep/test.{suffix}"), content.upper())
    assert data_of(name, "out", "--data deep") == data_of(name, "out", "--data flat")


@readers
def test_gzip_gives_the_plain_file_s_data(name, suffix, content):
    common.write(Path(f"plain/a.{suffix}"), content)
    common.write(Path(f"packed/a.{suffix}.gz"), gzip.compress(content))
    assert data_of(name, "out", "--data packed") == data_of(name, "out", "--data plain")


@readers
def test_a_rebuilt_cache_replaces_its_predecessor(name, suffix, content):
    common.write(Path(f"data/a.{suffix}"), content)
    before = data_of(name, "out", "--data data")
    folders = set(Path("cache").iterdir())
    common.write(Path(f"data/b.{suffix}"), content.upper())
    assert data_of(name, "out", "--data data") != before
    assert set(Path("cache").iterdir()) == folders
