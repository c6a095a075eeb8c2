import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import common

SOURCE = b"helper\n# ---- Model and loss ----\nlayer\n# ======\n# Options\n# ======\nreader\n"


@pytest.fixture
def upper(tmp_path):
    cfg = common.Config(cache_dir=tmp_path / "cache", script=common.Script(Path(__file__), SOURCE, "", print))
    source = tmp_path / "source"
    source.write_text("abc")

    def build(folder):
        get.builds += 1
        (folder / "upper").write_text(source.read_text().upper())
        common.note("3 dropped")
        if get.failing:
            raise common.UserError("bad line")

    def get():
        return common.cached(cfg, "slot", build, sources=[source], settings=get.settings)[0] / "upper"

    get.builds, get.failing, get.settings, get.script = 0, False, 1, cfg.script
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


@pytest.mark.parametrize(("edited", "builds"), [(b"helper", 2), (b"layer", 1), (b"Options", 2), (b"reader", 2)])
def test_an_edit_rebuilds_it_unless_it_is_to_the_model(upper, edited, builds):
    upper()
    upper.script.source = SOURCE.replace(edited, b"edited")
    upper()
    assert upper.builds == builds


def test_a_changed_setting_rebuilds_it(upper):
    upper()
    upper.settings = 2
    upper()
    assert upper.builds == 2


def test_an_edit_to_a_module_of_your_own_rebuilds_it(upper, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_cleaner.py").write_text("CASE = 1")
    importlib.import_module("my_cleaner")
    upper()
    del sys.modules["my_cleaner"]  # as in a new process, whose reader has not imported it yet
    upper()
    Path("my_cleaner.py").write_text("CASE = 22")
    upper()
    assert upper.builds == 2
