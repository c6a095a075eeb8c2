"""A release's runs resume and can be used, also where a corrected reader now encodes their data otherwise."""

import shutil
from pathlib import Path

import kit
import pytest
from store_release import RUNS

USE = {
    "chargclm": "--generate a --max-new 8",
    "riemann": "--generate a --max-new 4",
    "voxcpm": "--say do --max_len 2",
    "tabulm": "--finetune-qa --qa-epochs 1 --qa-questions 2 --csv-dir tables",
}


@pytest.fixture(autouse=True)
def _copy(_clean_start, release):
    shutil.copytree(release, ".", symlinks=True, dirs_exist_ok=True)


@pytest.mark.parametrize("out", RUNS)
def test_it_is_used_and_resumes_twice(out, capsys):
    name, flags = RUNS[out]
    kit.run(name, "--out", out, USE[name])
    shapes = {key: tensor.shape for key, tensor in kit.weights(name, out).items()}
    for stop in (3, 4):
        kit.run(name, flags, "--resume --stop-at", stop, "--out", out)
    assert "resuming from" in capsys.readouterr().err
    assert [record["step"] for record in kit.log(out, "loss")] == [1, 2, 3, 4]
    assert {key: tensor.shape for key, tensor in kit.weights(name, out).items()} == shapes
    assert Path(out, "step_0000004").exists()
