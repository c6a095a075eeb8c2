"""The benchmarks run, and count rightly. How fast anything is, is never asserted."""

import re
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import ranks
import timing
import torch
import torch.nn.functional as F
from steps import Steps, take


@pytest.mark.slow
@kit.every_script
def test_the_gpu_benchmark_runs_at_toy_sizes_with_no_data(name):
    flags = name, "--rehearse", "--precision", "fp32", "--data", "nowhere"
    done = subprocess.run([sys.executable, kit.ROOT / "benchmarks/all.py", *flags], capture_output=True, text=True)
    assert re.search(rf"(?m)^{name} ?.*: [\d.]+, at a peak .* of the matrix-product rate$", done.stdout), done.stderr
    assert "GPU's peak" not in done.stdout  # which is not known for a CPU, nor for float32


def test_products_are_counted_forward_and_backward():
    x, weight, taps = (torch.randn(shape, requires_grad=True) for shape in ((2, 4, 8, 16), (5, 16), (4, 1, 1, 3)))
    for forward, products in (
        (lambda: F.linear(x, weight), 3 * 64 * 16 * 5),
        (lambda: F.conv2d(x, taps, groups=4), 3 * 64 * 14 * 3),
        (lambda: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True), 7 * 64 * 8 * 16),
    ):
        with Steps() as steps:
            forward().sum().backward()
        assert steps.flops == 2 * products


def test_a_child_finds_the_packages_that_pythonpath_gives(monkeypatch):
    Path("carried").mkdir()
    Path("carried/carried_package.py").write_text("NUMBER = 7")
    monkeypatch.setenv("PYTHONPATH", str(Path("carried").resolve()))
    assert timing.python("-c", "import made_up, carried_package; print(carried_package.NUMBER)").json == 7


def test_no_speed_is_given_when_compiling_has_fallen_back(monkeypatch):
    flags = kit.words(kit.TINY["chargclm"], "--device cpu --precision fp32 --out out")
    assert take(2, "chargclm", flags).record["amounts"] == [2 * 2 * 24] * 2
    monkeypatch.setattr(torch, "compile", None)
    with pytest.raises(SystemExit, match="compiling fell back"):
        take(2, "chargclm", [*flags, "--compile", "on"])


@pytest.mark.slow
@kit.every_script
def test_the_ddp_baseline_takes_the_script_s_own_steps(name, tmp_path):
    flags = {  # each rank must have one backward pass in each step
        "chargclm": "--steps-per-epoch 20",
        "riemann": "--multimodal 0 --no-cpu-accel --force-cpu-accel 0",
        "armt": "--stage-a 0",
    }
    case = ranks.Case(name, f"{kit.TINY[name]} {flags.get(name, '')} --log-every 1", steps=2)
    for mode in ("ours", "ddp"):
        assert ranks.measure(mode, 1, case, tmp_path)[mode][0] > 0
    for key in ("loss", "grad_norm"):
        assert len(kit.logged("ours", key)) == 5
        assert kit.logged("ddp", key) == pytest.approx(kit.logged("ours", key), rel=1e-4)
