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
    kit.tiny(name, out, "--stop-at 1 --cache-dir cache --overwrite", *flags)
    return common.read_state(Path(out))["identity"]["data"]


@readers
def test_files_that_are_passed_over_are_counted_and_glob_reads_them(name, suffix, content, capsys):
    for path in ("top", "a/one", "b/one", ".git/hidden"):
        common.write(Path(f"data/{path}.{suffix}"), content)
    top = data_of(name, "out", "--data data")
    assert "2 file(s) are not read" in (warning := capsys.readouterr().err) and "--glob" in warning
    assert data_of(name, "out", f"--data data --glob '*.{suffix}' --glob '*/*.{suffix}'") != top
    assert "not read" not in capsys.readouterr().err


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
