"""The one command for a GPU machine, rehearsed with only pytest and the core packages."""

import re
import subprocess

import bare
import kit
import pytest


@pytest.mark.slow
def test_the_gpu_command_starts_and_names_what_it_skips(tmp_path):
    python, env = bare.create(tmp_path / "env")
    command = [python, kit.ROOT / "tests/platforms/gpu.py", "--rehearse"]
    done = subprocess.run(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "needs a CUDA device" in done.stdout
    assert re.findall(r"(?m)^(\w+).*, at a peak", done.stdout) == ["chargclm", "riemann", "tabulm"]
    assert re.findall(r"(\w+): skipped, as (\w+)", done.stdout) == [("armt", "sacrebleu"), ("voxcpm", "av")]
