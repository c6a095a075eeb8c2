"""One layer's forward and backward pass with each CPU kernel, without it, and with torch.compile in their place.

    OMP_NUM_THREADS=1 ./run benchmarks/one.py riemann/cpu_kernels

Times are of the CPU, in float32 and with dropout 0.1: the least of several interleaved rounds.
"""

import functools
import os
import time
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import common
import train_riemann as script

SHAPES = {"tiny1": (8, 128, 128), "distilgpt2": (1, 512, 768)}  # batch, time, width
ROUNDS = 7


def cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system  # the C++ compiler is a child


def one_pass(layer: script.Layer, x_BTC: Tensor, **patches: Any) -> float:
    patches.setdefault("USE_ONEDNN", script.USE_ONEDNN)
    with mock.patch.multiple(script, **patches):
        began = cpu_seconds()
        layer(x_BTC).sum().backward()
        return cpu_seconds() - began


def plain_dropout(x: Tensor, p: float, generator: None) -> Tensor:
    return F.dropout(x, p)


def compare(name: str, B: int, T: int, C: int) -> None:
    x_BTC = torch.randn(B, T, C, requires_grad=True)
    stock, no_blocks, no_bits, compiled = (script.Layer(C, 0.1) for _ in range(4))
    no_blocks.attention_fn = F.scaled_dot_product_attention
    no_bits.dropout_fn = F.dropout
    compiled.compile(dynamic=False, options={"compile_threads": 1, "fx_graph_cache": False})
    print(f"{name}: compiling takes {one_pass(compiled, x_BTC):.0f} s")
    passes = {
        "as it is": functools.partial(one_pass, stock),
        "PyTorch's attention": functools.partial(one_pass, no_blocks),
        "PyTorch's dropout": functools.partial(one_pass, no_bits, fast_dropout=plain_dropout),
        f"oneDNN {'off' if script.USE_ONEDNN else 'on'}": functools.partial(
            one_pass, stock, USE_ONEDNN=not script.USE_ONEDNN
        ),
        "compiled": functools.partial(one_pass, compiled),
    }
    rounds = [{label: run(x_BTC) for label, run in passes.items()} for _ in range(ROUNDS)]
    least = {label: min(seconds[label] for seconds in rounds) for label in passes}
    for label, seconds in least.items():
        print(f"  {label}: {1000 * seconds:.1f} ms, {seconds / least['as it is']:.2f} times", flush=True)


if __name__ == "__main__":
    common.tune_allocator()
    for name, shape in SHAPES.items():
        compare(name, *shape)
