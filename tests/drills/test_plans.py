"""What a run says that it will do, and which checkpoint it keeps as the best."""

import re
from pathlib import Path

import kit
import pytest

import common

WARMUP = {"voxcpm": "--warmup-steps", "tabulm": "--qa-warmup 1 --warmup-iter"}
OVERFIT = {  # on `write_texts`, the held-out loss rises at each of three validations or more
    "chargclm": "--data train.txt --val-data val.txt --lr 0.03 --warmup 0 --schedule cosine --epochs 4 --batch-size 4",
    "riemann": "--data train.txt --val-data val.txt --lr 0.01 --warmup 0 --steps 16 --batch-size 4 --epochs 9",
}


def write_texts():
    Path("train.txt").write_text("ab " * 900)
    Path("val.txt").write_text("".join(f"Line {n} of a made-up book.\n" for n in range(40)))


@kit.every_script
def test_the_plan_has_the_steps_and_validations_that_follow(name, capsys):
    kit.tiny(name, "out", WARMUP.get(name, "--warmup"), "2")
    said = capsys.readouterr().err
    steps, passes, validations = re.search(r"plan: (\d+) steps, (\S+) passes over the data, (\d+) val", said).groups()
    records = kit.log("out")
    assert int(steps) == sum("loss" in record for record in records) and float(passes) > 0
    assert int(validations) == sum("val_loss" in record for record in records)
    assert "warm-up" not in said


@kit.drill
def test_a_run_that_would_end_inside_its_warm_up_warns_first(name, capsys):
    kit.tiny(name, "out", WARMUP.get(name, "--warmup"), "50 --stop-at 1")
    said = capsys.readouterr().err
    assert said.index("warning: the run ends inside its warm-up") < said.index("| loss")


@pytest.mark.parametrize("name", OVERFIT)
def test_the_best_checkpoint_outlives_a_change_of_batch_size(name):
    write_texts()
    kit.tiny(name, "out", OVERFIT[name], "--stop-at 8")
    best = common.read_state(Path("out"))["best"]
    kit.run(name, "--continue out --batch-size 2 --save-minutes 1e-9")
    assert Path("out/best").resolve().name == best
    assert best == f"step_{min(kit.log('out', 'val_loss'), key=lambda record: record['val_loss'])['step']:07d}"


@pytest.mark.parametrize("name", OVERFIT)
def test_where_the_held_out_data_changes_the_old_best_stays_with_a_note(name, capsys):
    write_texts()
    kit.tiny(name, "out", OVERFIT[name], "--stop-at 8")
    best = common.read_state(Path("out"))["best"]
    Path("val.txt").write_text("ab ba " * 99)
    kit.run(name, "--continue out --save-minutes 1e-9")
    assert f"the old one stays in {best}" in capsys.readouterr().err
    assert Path("out", best).exists() and Path("out/best").resolve().name != best
