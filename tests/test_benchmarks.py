"""The benchmarks run, and count rightly. How fast anything is, is never asserted."""

import re
import subprocess
import sys

import kit
import pytest
import torch
import torch.nn.functional as F
from steps import Steps


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@kit.every_script
def test_the_gpu_benchmark_runs_at_toy_sizes_with_no_data(name, device):
    flags = name, "--rehearse", "--device", device, "--precision", "fp32", "--data", "nowhere"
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
