"""One DiT pass of speaking, with oneDNN's packed matrices, with plain ones, and with those compiled.

    OMP_NUM_THREADS=1 ./run benchmarks/one.py voxcpm/cpu_kernels

In float32, with the width and patch size of release 1.5, and half of its layers.
"""

import copy
from functools import partial
from typing import Any

import passes
import torch

import train_voxcpm as script
from voxcpm import speed

if __name__ == "__main__":
    config = speed.model_config(width=1024, layers=1, local_layers=4, residual_layers=1)
    plain: Any = script.Stack(config["dit_config"], config["lm_config"]).eval().requires_grad_(False)
    packed = copy.deepcopy(plain)
    script.accelerate(packed, script.Device(script.parse_args(["--device", "cpu", "--precision", "fp32"])))
    compiled = torch.compile(plain, dynamic=False, options=passes.UNCACHED)
    slots_KSW = torch.randn(2, 9, 1024)  # with and without guidance: the condition, and two patches of four frames
    stacks = {"as it is": packed, "PyTorch's linear": plain, "compiled": compiled}
    with torch.no_grad():
        passes.compare("speaking", {label: partial(stack, slots_KSW) for label, stack in stacks.items()})
