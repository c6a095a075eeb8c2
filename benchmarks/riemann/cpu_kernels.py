"""One layer's forward and backward pass with each CPU kernel, without it, and with torch.compile in their place.

    OMP_NUM_THREADS=1 ./run benchmarks/one.py riemann/cpu_kernels

In float32, with dropout 0.1.
"""

from functools import partial
from unittest import mock

import passes
import torch
import torch.nn.functional as F

import train_riemann as script

SHAPES = {"tiny1": (8, 128, 128), "distilgpt2": (1, 512, 768)}  # batch, time, width


def compare(name: str, B: int, T: int, C: int) -> None:
    x_BTC = torch.randn(B, T, C, requires_grad=True)

    def one_pass(layer: script.Layer, onednn: bool = script.USE_ONEDNN) -> None:
        with mock.patch.object(script, "USE_ONEDNN", onednn):
            layer(x_BTC).sum().backward()

    stock, no_blocks, plain, compiled = (script.Layer(C, 0.1) for _ in range(4))
    no_blocks.attention_fn = plain.attention_fn = F.scaled_dot_product_attention
    plain.dropout_fn = F.dropout
    compiled.compile(dynamic=False, options=passes.UNCACHED)
    variants = {
        "as it is": partial(one_pass, stock),
        "PyTorch's attention": partial(one_pass, no_blocks),
        "PyTorch's attention and dropout": partial(one_pass, plain),
        f"oneDNN {'off' if script.USE_ONEDNN else 'on'}": partial(one_pass, stock, onednn=not script.USE_ONEDNN),
        "compiled": partial(one_pass, compiled),
    }
    passes.compare(name, variants)


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        compare(name, *shape)
