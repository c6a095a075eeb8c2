"""Upstream's package opens what we save, and says what we say."""

import os
import subprocess
from pathlib import Path

import kit
import numpy as np
import pytest

import train_voxcpm as script

PYTHON = os.environ.get("VOXCPM_PYTHON")


@pytest.mark.slow
@kit.needs_shared("reference/voxcpm", "data/speech/ljspeech/mp3.jsonl")
@pytest.mark.skipif(not PYTHON, reason="set VOXCPM_PYTHON to the Python of an environment with the voxcpm package")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_full_tune_an_adapter_and_a_merge(version):
    base = kit.SHARED / "reference" / "voxcpm" / version / "model"
    flags = "--pretrained_path", base, "--train_manifest", kit.SHARED / "data/speech/ljspeech/mp3.jsonl"
    flags += ("--num_iters 3 --warmup_steps 0 --learning_rate 3e-3",)
    kit.run("voxcpm", *flags, "--out full")
    kit.run("voxcpm", *flags, "--out lora --lora '{enable_lm: true, enable_dit: true, enable_proj: true, r: 4}'")
    kit.run("voxcpm", "--out lora --merge merged")
    for run, model, adapter in (("full", "full/latest", "-"), ("lora", base, "lora/latest"), ("lora", "merged", "-")):
        kit.run("voxcpm", "--say 'Hello world.' --seed 5 --max_len 5 --retries 0 --overwrite --wav ours.wav --out", run)
        upstream = kit.ROOT / "benchmarks" / "voxcpm" / "upstream.py"
        subprocess.run(
            [PYTHON, upstream, "fp32", "say", model, adapter, "Hello world.", "5", "5", "theirs.npy"], check=True
        )
        ours, theirs = script.read_audio(Path("ours.wav"), {"v1": 16000, "v2": 48000}[version]), np.load("theirs.npy")
        assert np.abs(ours - theirs).max() < 2e-3 * np.abs(theirs).max() + 1 / 32768
