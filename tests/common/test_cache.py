from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import common


@pytest.fixture
def upper(tmp_path):
    cfg = common.Config(cache_dir=tmp_path / "cache", encoding=None, script=Path(__file__))
    source = tmp_path / "source"
    source.write_text("abc")

    def build(folder):
        get.builds += 1
        (folder / "upper").write_text(source.read_text().upper())
        common.note("3 dropped")
        if get.failing:
            raise common.UserError("bad line")

    def get():
        return common.cached(cfg, [source], "key", build)[0] / "upper"

    get.builds, get.failing = 0, False
    common.NOTES.clear()
    return get


def test_it_is_built_once_though_many_ask_at_once(upper):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: upper().read_text(), range(4)))
    assert (texts, upper.builds) == (["ABC"] * 4, 1)


def test_a_changed_source_rebuilds_it(upper):
    upper()
    Path("source").write_text("wxyz")
    assert upper().read_text() == "WXYZ"


def test_a_file_cut_short_rebuilds_it(upper):
    upper().write_text("A")
    assert upper().read_text() == "ABC"


def test_a_failed_build_leaves_nothing_to_be_trusted(upper):
    upper.failing = True
    with pytest.raises(common.UserError):
        upper()
    upper.failing = False
    assert (upper().read_text(), upper.builds) == ("ABC", 2)


def test_what_the_build_said_is_said_again(upper, capsys):
    upper()
    common.NOTES.clear()
    upper()
    assert capsys.readouterr().err.count("3 dropped") == 2
