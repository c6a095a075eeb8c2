"""--copy-prior, and models from before it."""

import math
import random
import string
from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script


@pytest.mark.slow
def test_the_preset_soon_starts_to_copy_and_without_the_prior_it_does_not():
    rng = random.Random(0)
    for n in range(120):
        row = ",".join(rng.choices(string.ascii_lowercase, k=3))
        common.write(Path(f"tables/{n}.csv"), "\n".join(["x,y,z", *[row] * 5]).encode())
    flags = (
        "--csv-dir tables --preset laptop --num-iters 25 --warmup 3 --batch-size 8 --val-frac 0.3 --seq-tr-nlayers 1"
    )
    kit.run("tabulm", flags, "--lr 0.01 --out with")
    kit.run("tabulm", flags, "--lr 0.01 --out without --copy-prior 0")
    guessing = math.log(26)  # the least that a model gets on a letter without copying it
    assert kit.logged("with", "val_mcr")[-1] < 0.9 * guessing < guessing < kit.logged("without", "val_mcr")[-1]


def with_settings(run, change):
    [path] = Path(run).glob("*.pt")
    saved = common.load(path)
    change(saved["settings"])
    common.write(Path("changed.pt"), saved)


def test_a_model_from_before_the_flag_has_no_prior_under_the_preset(small):
    kit.run("tabulm", small, "--num-iters 0 --out run")
    with_settings("run", lambda settings: settings.pop("copy_prior"))
    kit.run("tabulm", "--csv-dir tables --preset laptop --column-encoder 0 --steps 0 --init-from changed.pt --out next")
    kit.assert_identical(kit.weights("tabulm", "next"), kit.weights("tabulm", "run"))


def test_a_model_with_an_unknown_setting_is_refused(small, capsys):
    kit.run("tabulm", small, "--num-iters 0 --out run")
    with_settings("run", lambda settings: settings.update(rotary=True))
    assert "rotary" in kit.refused(capsys, "tabulm", small, "--init-from changed.pt --out next")
    with pytest.raises(common.UserError, match="rotary"):
        script.load("changed.pt")
