"""A user's smoke test: a tiny model in its own process, in the default precision and in bf16. A hang fails it."""

import subprocess
import sys

import kit
import pytest

NARROW = {"chargclm": "--global-taps 16"}  # with 16 channels, the shape on which oneDNN's bf16 convolution hangs


@pytest.mark.parametrize("precision", [pytest.param("auto", marks=pytest.mark.slow), "bf16"])
@kit.drill
def test_a_tiny_model_trains_and_is_used(name, precision):
    kit.write_inputs()
    for flags in (f"{kit.TINY[name]} {NARROW.get(name, '')}", kit.USES[name][0]):
        command = [sys.executable, kit.source(name), *kit.words(flags, "--out run --precision", precision)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 and done.stdout.strip(), done.stderr[-3000:]
    assert kit.logged("run", "loss")[-1] > 0
