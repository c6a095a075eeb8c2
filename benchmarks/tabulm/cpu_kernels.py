"""One tier-2 layer's forward and backward pass with the CPU kernels, with PyTorch's own, and with those compiled.

    OMP_NUM_THREADS=1 ./run benchmarks/one.py tabulm/cpu_kernels

In float32, with an attention bias that is trained. Every pass has the same shapes, which favours compiling.
"""

from functools import partial

import passes
import torch
import torch.nn.functional as F

import train_tabulm as script

MODELS = {"the laptop preset": (["--preset", "laptop"], 16), "the default model": ([], 1)}  # flags, and windows


def compare(name: str, flags: list[str], B: int) -> None:
    cfg = script.parse_args(["--csv-dir", ".", *flags])
    C = script.model_width(cfg)
    T = cfg.max_seq_len
    x_NC = torch.randn(B * T, C, requires_grad=True)
    bias_BHTT = torch.randn(B, cfg.seq_tr_nhead, T, T, requires_grad=True)

    def one_pass(layer: script.Layer) -> None:
        layer(x_NC, [(B, T)], [bias_BHTT]).sum().backward()

    sizes = C, cfg.seq_tr_nhead, cfg.seq_tr_dim_feedforward, cfg.seq_tr_dropout
    stock, plain, compiled = (script.Layer(*sizes) for _ in range(3))
    plain.attention_fn = compiled.attention_fn = F.scaled_dot_product_attention
    plain.dropout_fn = compiled.dropout_fn = F.dropout
    compiled.compile(dynamic=False, options=passes.UNCACHED)
    layers = {"as it is": stock, "PyTorch's attention and dropout": plain, "compiled": compiled}
    passes.compare(name, {label: partial(one_pass, layer) for label, layer in layers.items()})


if __name__ == "__main__":
    for name, (flags, windows) in MODELS.items():
        compare(name, flags, windows)
