"""A release's runs resume and can be used, also where a corrected reader now encodes their data otherwise."""

import shutil
from pathlib import Path

import kit
import pytest
from store_release import RUNS

import common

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


@pytest.mark.parametrize("out", ["folded", "code-page", "end-token", "segments"])
def test_it_warns_once_and_from_then_on_other_data_is_refused(out, capsys):
    name, flags = RUNS[out]
    kit.run(name, flags, "--resume --stop-at 3 --out", out)
    assert "reads the data differently" in capsys.readouterr().err
    for path in ("maths.txt", "polish.txt", "none.jsonl", "segments.jsonl"):
        Path(path).write_bytes(b"\n".join(Path(path).read_bytes().splitlines()[1:]))
    assert "data was" in kit.refused(capsys, name, flags, "--resume --out", out)


def test_the_next_checkpoint_has_the_right_end_token():
    assert common.load(Path("end-token/tokenizer_config.json"))["eos_token"] == "None"
    kit.run("riemann", "--continue end-token")
    assert common.load(Path("end-token/tokenizer_config.json"))["eos_token"] == "<|endoftext|>"
    assert common.load(Path("end-token/config.json"))["eos_token_id"] == 0


def test_a_stored_run_can_be_overwritten():
    kit.run("chargclm", RUNS["folded"][1], "--out folded --overwrite --stop-at 1")
    assert [save.name for save in common.saves(Path("folded"))] == ["step_0000001"]
