"""Runs of 8e96114, which is older than store_release.py, are used and resume.

format_1.tar.xz has one run of each script, and prepared data. The release's own archive has runs whose data a corrected
reader now encodes otherwise. Each run was stopped after two of its four steps.
"""

import tarfile
from pathlib import Path

import kit
import pytest

import common

CHARGCLM = "--width 8 --blocks 1 --context 16 --global-taps 4 --micro-batch-size 2 --grad-accum 1 --epochs 1 "
CHARGCLM += "--steps-per-epoch 4"
RIEMANN = "--stage tiny0 --tokenizer bpe:262 --seq-len 8 --max-steps 4 --lr 1e-3"
TABULM = "--num-iters 4 --accumulation-steps 1 --morpho-dim 4 --morpho-tr-nlayers 1 --stem-dim 8 --seq-tr-nhead 1 "
TABULM += "--morpho-tr-dim-feedforward 4 --seq-tr-nlayers 1 --seq-tr-dim-feedforward 4 --max-seq-len 48"
VOXCPM = "--pretrained_path base --num_iters 4 --warmup_steps 0 --lora '{enable_lm: true, r: 1}' --distribute "
VOXCPM += "--hf_model_id base"
PLAIN = {
    "chargclm": f"{CHARGCLM} --data book.txt",
    "riemann": f"{RIEMANN} --data-dir book.txt --tokenizer bpe:260",
    "armt": "--data pairs --encoder encoder --steps 4 --dec-layers 1 --ffn 8 --bridge-hidden 8 --max-tgt 32 --pool 16 "
    "--max-tokens 80",
    "voxcpm": f"{VOXCPM} --train_manifest base",
    "tabulm": f"{TABULM} --csv-dir tables",
}
RUNS = {  # the run folder: its script and flags
    "folded": ("chargclm", f"{CHARGCLM} --data maths.txt"),
    "code-page": ("chargclm", f"{CHARGCLM} --data polish.txt --charset auto"),
    "end-token": ("riemann", f"{RIEMANN} --data-dir none.jsonl --multimodal-data clips.jsonl --multimodal-every 1"),
    "numbers": ("tabulm", f"{TABULM} --csv-dir tables"),
    "segments": ("voxcpm", f"{VOXCPM} --train_manifest segments.jsonl"),
}
USE = {
    "chargclm": "--generate a --max-new 8",
    "riemann": "--generate a --max-new 4",
    "voxcpm": "--say do --max_len 2",
    "tabulm": "--finetune-qa --qa-epochs 1 --qa-questions 2 --csv-dir tables",
}


def unpack(name, prefix=""):
    with tarfile.open(Path(__file__).parent / name) as archive:
        archive.extractall(members=[member for member in archive if member.name.startswith(prefix)], filter="data")


@pytest.fixture
def corrected(_clean_start):
    unpack("releases/8e96114.tar.xz")
    unpack("format_1.tar.xz", "./base")  # the base of VoxCPM's adapter


@kit.drill
def test_a_run_is_used_and_goes_on_as_it_did(name, capsys):
    unpack("format_1.tar.xz")
    uses = USE | {"armt": "--translate book.txt", "tabulm": kit.USES["tabulm"][0]}
    kit.run(name, "--out", name, uses[name])
    assert capsys.readouterr().out.strip()
    kit.run(name, PLAIN[name], "--resume --out", name)
    assert "resuming from" in capsys.readouterr().err
    assert kit.logged(name, "loss") == pytest.approx(common.load(Path("losses.json"))[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("out", RUNS)
def test_so_it_is_though_its_data_is_now_read_otherwise(corrected, out, capsys):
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
def test_it_warns_once_and_from_then_on_other_data_is_refused(corrected, out, capsys):
    name, flags = RUNS[out]
    kit.run(name, flags, "--resume --stop-at 3 --out", out)
    assert "reads the data differently" in capsys.readouterr().err
    for path in ("maths.txt", "polish.txt", "none.jsonl", "segments.jsonl"):
        Path(path).write_bytes(b"\n".join(Path(path).read_bytes().splitlines()[1:]))
    assert "data was" in kit.refused(capsys, name, flags, "--resume --out", out)


def test_the_next_checkpoint_has_the_right_end_token(corrected):
    assert common.load(Path("end-token/tokenizer_config.json"))["eos_token"] == "None"
    kit.run("riemann", "--continue end-token")
    assert common.load(Path("end-token/tokenizer_config.json"))["eos_token"] == "<|endoftext|>"
    assert common.load(Path("end-token/config.json"))["eos_token_id"] == 0


def test_a_stored_run_can_be_overwritten(corrected):
    kit.run("chargclm", RUNS["folded"][1], "--out folded --overwrite --stop-at 1")
    assert [save.name for save in common.saves(Path("folded"))] == ["step_0000001"]
