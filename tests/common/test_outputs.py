"""The one rule for files that a command writes outside its run."""

from pathlib import Path

import pytest

import common


def write(path, overwrite=False):
    with common.output(Path(path), overwrite) as temp:
        temp.write_text("new")


def test_a_file_is_replaced_only_when_asked_and_nothing_is_left_beside_it():
    Path("a.wav").write_text("old")
    with pytest.raises(common.UserError, match="a.wav: exists already"):
        write("a.wav")
    assert Path("a.wav").read_text() == "old"
    write("a.wav", overwrite=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.wav": "new"}


def test_a_checkpoint_s_file_is_never_replaced():
    common.write_checkpoint(Path("step_1"), {"run.json": {}, "weights": b"old"})
    common.link(Path("weights"), "step_1/weights")
    with pytest.raises(common.UserError, match="part of a checkpoint"):
        write("weights", overwrite=True)


def test_a_default_name_is_numbered():
    for _ in range(3):
        write(common.unused_name(Path("speech.wav")))
    assert sorted(path.name for path in Path().iterdir()) == ["speech-2.wav", "speech-3.wav", "speech.wav"]
