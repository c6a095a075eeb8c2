"""Stage B's gradient and update of the encoder's token table: sparse, dense, and dense with a compiled AdamW.

    OMP_NUM_THREADS=1 ./run benchmarks/one.py armt/cpu_kernels

The table has the size of the laptop preset's encoder's, and the text uses 10,000 of its rows.
"""

from collections.abc import Callable

import passes
import torch
from torch import nn

import train_armt as script

ROWS, WIDTH, USED_ROWS, TOKENS = 250_000, 384, 10_000, 500


def make_step(sparse: bool = False, compiled: bool = False) -> Callable[[], None]:
    table = nn.Embedding(ROWS, WIDTH, sparse=sparse)
    optimizer = (script.AdamW if sparse else torch.optim.AdamW)(table.parameters(), fused=not compiled)
    update = torch.compile(optimizer.step, options=passes.UNCACHED) if compiled else optimizer.step

    def step(tokens: int = TOKENS) -> None:
        table(torch.randint(USED_ROWS, (tokens,))).sum().backward()
        update()
        optimizer.zero_grad()

    if sparse:
        step(10 * USED_ROWS)  # as late in a run, when every used row has had a gradient
    return step


if __name__ == "__main__":
    steps = {"as it is": make_step(sparse=True), "dense": make_step(), "compiled": make_step(compiled=True)}
    passes.compare("the token table", steps)
