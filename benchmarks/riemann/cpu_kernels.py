"""A micro-batch's forward and backward pass in float32, with the script's CPU kernels and without them, by CPU time.

OMP_NUM_THREADS=1 ./run benchmarks/one.py riemann/cpu_kernels
"""

import time
from unittest import mock

import torch

import common
import train_riemann as script

ROUNDS = 3


def cpu_seconds(model: script.Riemann, ids_BT: torch.Tensor) -> float:
    began = time.process_time()
    loss, _ = model(ids_BT)
    loss.backward()
    return time.process_time() - began


def compare(stage: str, B: int, T: int) -> None:
    cfg = script.parse_args(["--stage", stage])
    model = script.Riemann(cfg)
    ids_BT = torch.randint(cfg.vocab, (B, T))
    fast, plain = [], []
    for _ in range(ROUNDS):
        fast.append(cpu_seconds(model, ids_BT))
        with mock.patch.object(script, "cpu_fast_path", lambda _: False):
            plain.append(cpu_seconds(model, ids_BT))
    print(f"{stage}, {B} x {T}: {min(fast):.2f} s; plain PyTorch takes {min(plain) / min(fast):.2f} times as long")


if __name__ == "__main__":
    common.tune_allocator()
    compare("tiny1", 8, 128)
    compare("stage0", 2, 256)
