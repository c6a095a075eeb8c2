"""A validation loss or a score depends on the weights and the held-out tables alone."""

import json
import shutil
from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script

ABLATIONS = ["--no-mcr", "--no-ctp", "--predict-affixes 0"]


def score(capsys, *flags):
    kit.run("tabulm", "--out run --score", *flags)
    return json.loads(capsys.readouterr().out)


def validations(out):
    return [{key: record[key] for key in record if key != "step"} for record in kit.log(out, "val_loss")]


def test_a_score_ignores_the_batch_size_and_the_tables_order_and_repetition(small, capsys):
    kit.run("tabulm", small, "--out run --num-iters 3 --accumulation-steps 1 --warmup 0 --lr 0.1 --use-afsets")
    expected = score(capsys, "tables --batch-size 16")
    assert score(capsys, "tables --batch-size 1") == pytest.approx(expected, rel=1e-5)
    for n in range(10):
        common.write(Path(f"twice/{9 - n}.csv"), Path(f"tables/{n % 5}.csv"))
    assert score(capsys, "twice") == pytest.approx(expected | {"windows": 2 * expected["windows"]}, rel=1e-5)
    assert min(expected.values()) > 0


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_an_ablation_is_validated_like_the_full_model(small, ablation):
    for out, flags in {"full": "", "ablated": ablation}.items():
        kit.run("tabulm", small, "--num-iters 0 --val-frac 0.5 --out", out, flags)
    assert validations("ablated") == validations("full") and validations("full")[0]["val_mcr"] > 0


def test_the_held_out_sample_and_its_masks_stay_when_the_batch_size_changes(small):
    flags = small, "--val-frac 0.8 --val-batches 1 --lr 0 --num-iters 2 --accumulation-steps 1 --eval-every 1 --out run"
    kit.run("tabulm", *flags, "--batch-size 2 --stop-at 1")
    kit.run("tabulm", *flags, "--batch-size 1 --resume")
    first, second, third = validations("run")
    assert first == second == pytest.approx(third, rel=1e-5)


def test_a_held_out_table_with_a_copy_in_training_is_a_warning(small, capsys):
    [name] = script.held_out([f"{n}.csv" for n in range(5)] + ["again.csv"], 0.1)
    shutil.copy(Path("tables", "0.csv" if name == "again.csv" else name), "tables/again.csv")
    kit.run("tabulm", small, "--num-iters 0 --val-frac 0.1")
    assert f"such as {name}, have a copy" in capsys.readouterr().err


def test_the_plan_counts_passes_and_validations(small, capsys):
    kit.run("tabulm", small, "--val-frac 0.2 --num-iters 3 --accumulation-steps 1 --eval-every 2 --out run")
    err = capsys.readouterr().err
    assert "3 steps, 3 passes over the data, 3 validations" in err and "inside its warm-up" in err
    assert len(validations("run")) == 3
