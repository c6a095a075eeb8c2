"""A validation loss or a score depends on the weights and the held-out tables alone."""

import json
from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script

ABLATIONS = ["--no-mcr", "--no-ctp", "--predict-affixes 0"]


def score(capsys, *flags):
    return json.loads(kit.printed(capsys, "tabulm", "--out run --score", *flags))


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


def test_a_copy_of_a_held_out_table_is_not_trained_on_even_in_another_order(small, capsys):
    names = [f"{n}.csv" for n in range(5)]
    [name] = script.held_out([*names, "again.csv"], 0.1)
    header, *rows = Path("tables", "0.csv" if name == "again.csv" else name).read_text().splitlines()
    kit.write("tables/again.csv", "\n".join(",".join(line.split(",")[::-1]) for line in [header, *rows[::-1]]))
    kit.run("tabulm", small, "--num-iters 0 --val-frac 0.1 --out run")
    assert "1 copies of held-out tables" in capsys.readouterr().err
    assert len(common.load(common.find_model(Path("run"), script.PRETRAINED))["trained_on"]) == 4


def test_other_held_out_tables_give_the_same_weights(small):
    flags = small, "--val-frac 0.4 --num-iters 2 --accumulation-steps 1 --column-encoder --out"
    kit.run("tabulm", *flags, "first")
    for name in script.held_out([f"{n}.csv" for n in range(5)], 0.4):
        kit.write(f"tables/{name}", "River,Length\n" + "Long winding Severn,354\n" * 7)
    kit.run("tabulm", *flags, "second")
    kit.assert_identical(kit.weights("tabulm", "first"), kit.weights("tabulm", "second"))


def test_a_run_that_gets_worse_keeps_its_best_checkpoint_and_uses_it(small, capsys):
    flags = small, "--val-frac 0.2 --num-iters 8 --accumulation-steps 1 --warmup 0 --eval-every 1 --out run"
    kit.run("tabulm", *flags, "--lr 0.01 --stop-at 3")
    kit.run("tabulm", "--continue run --lr 500")
    losses = kit.logged("run", "val_loss")
    assert min(losses) == losses[3] and Path("run/best").resolve().name == "step_0000003"
    assert score(capsys, "tables") == score(capsys, "tables --checkpoint run/step_0000003")


def test_the_plan_counts_passes_and_validations(small, capsys):
    kit.run("tabulm", small, "--val-frac 0.2 --num-iters 3 --accumulation-steps 1 --eval-every 2 --out run")
    err = capsys.readouterr().err
    assert "3 steps, 3 passes over the data, 3 validations" in err and "inside its warm-up" in err
    assert len(validations("run")) == 3
