"""What validation measures, and which checkpoint is the best."""

import re
from pathlib import Path

import kit
import pytest

import common


def test_the_best_outlives_a_smaller_batch_and_stays_on_disk_when_the_dev_set_changes(capsys):
    kit.tiny("armt", "out", "--stop-at 4")
    kit.tiny("armt", "out", "--max-tokens 30 --lr 0 --eval-every 1 --stop-at 7")
    assert common.read_state(Path("out"))["best"] == "step_0000004"
    assert len(set(kit.logged("out", "val_loss"))) == 1
    assert "repeated or skipped" in capsys.readouterr().err
    kit.tiny("armt", "out", "--max-tokens 30 --eval-n 3 --eval-every 1 --steps 11")
    assert "the old one stays in step_0000004" in capsys.readouterr().err
    assert common.read_state(Path("out"))["best"] != "step_0000004" and Path("out/step_0000004/best.pt").exists()


def test_tuning_validates_first_and_never_keeps_step_0_as_its_best(capsys):
    kit.tiny("armt", "first")
    kit.tiny("armt", "out", "--init-from first/latest --lr 3 --steps 4")
    assert [record["step"] for record in kit.log("out", "val_loss")] == [0, 4]
    assert kit.logged("out", "val_loss")[0] == kit.logged("first", "val_loss")[-1]
    err = capsys.readouterr().err
    assert "4 steps" in err and "2 validations" in err
    assert common.read_state(Path("out"))["best"] == "step_0000004"


def test_the_announced_passes_are_those_that_the_run_makes(capsys):
    kit.tiny("armt", "out", "--mix kanji --max-tokens 1000 --pool 956 --steps 6")
    [passes] = re.findall(r"([\d.]+) passes", capsys.readouterr().err)
    assert float(passes) == pytest.approx(sum(kit.logged("out", "rows_per_step")) / 956, rel=0.15)


def test_a_dev_set_that_training_would_ignore_is_refused(capsys):
    assert "only by --prepare" in kit.refused(capsys, "armt", kit.TINY["armt"], "--dev pairs.tsv")
