import re
import statistics
from pathlib import Path

import kit
import pytest

from extras import compare_runs

FLAGS = "--multimodal 0 --no-cpu-accel --steps 4 --eval-every 2 --width 8 --max-new 1"


def table(capsys, *words):
    capsys.readouterr()
    compare_runs.main(kit.words(*words))
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()
    )
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_seeds_share_a_row_that_is_named_by_what_differs(capsys):
    runs = {"a1": "--seed 1", "a2": "--seed 2", "b": "--layers 1", "stopped": "--seed 3 --stop-at 2"}
    for out, flags in runs.items():
        kit.tiny("riemann", out, FLAGS, flags)
    rows = table(capsys, *runs)
    assert {name: row["runs"] for name, row in rows.items()} == {
        "--layers 2 step 4": "2",
        "--layers 1 step 4": "1",
        "--layers 2 step 2": "1",
    }
    last = [kit.logged(out, "val_loss")[-1] for out in ("a1", "a2")]
    assert rows["--layers 2 step 4"]["last val_loss"] == f"{statistics.mean(last):.4f} +- {statistics.stdev(last):.4f}"
    assert rows["--layers 1 step 4"]["best val_loss"] == f"{min(kit.logged('b', 'val_loss')[1:]):.4f}"
    assert [row["tokens"] for row in rows.values()] == ["256", "256", "128"]


def test_a_killed_run_counts_up_to_its_checkpoint_and_one_with_no_validation_has_no_loss(capsys):
    kit.tiny("riemann", "run", FLAGS, "--val-frac 0")
    with Path("run/train_log.jsonl").open("a") as log:
        log.write('{"step": 5, "val_loss": 1.0}\n{"step": 6, "lo')
    assert table(capsys, "run")["all"]["last val_loss"] == "-"


def test_the_plot_has_each_design_and_replaces_no_file(capsys):
    pytest.importorskip("matplotlib")
    for out, lr in dict(a=0.01, b=0.02).items():
        kit.tiny("riemann", out, FLAGS, "--lr", lr)
    table(capsys, "a b --plot plot.svg --against seconds")
    assert {"--lr 0.01", "--lr 0.02", "seconds"} <= set(re.findall(">([^<]+)</text>", Path("plot.svg").read_text()))
    Path("losses.png").write_text("mine")
    table(capsys, "a --plot losses")
    assert Path("losses.png").read_text() == "mine" and Path("losses").exists()
    for words, error in {"a --plot plot.svg": "plot.svg: exists", "a typo": "typo"}.items():
        with pytest.raises(SystemExit, match="2"):
            table(capsys, words)
        assert error in capsys.readouterr().err


def test_a_script_that_was_edited_between_two_runs_is_another_design(capsys):
    for out in "ab":
        kit.tiny("riemann", out, FLAGS, "--stop-at 1")
    assert table(capsys, "a b")["all"]["runs"] == "2"
    with Path("b/source/step_0000000/train_riemann.py").open("a") as source:
        source.write("HEAD_WIDTH = 32\n")
    assert [name[:5] for name in table(capsys, "a b")] == ["code ", "code "]
