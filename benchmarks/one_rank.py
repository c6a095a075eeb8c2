"""One of the two processes that ranks.py starts under torchrun. Rank 0 prints each mode's speed in each round.

    one_rank.py MODE,MODE,... ROUNDS STEPS SCRIPT FLAGS...

The modes are ours; ddp; separate; and barrier, in which separate processes only wait for each other once a step. They
take turns of STEPS steps in one run, so that all meet the same load. Each step must have one backward pass.
"""

import contextlib
import importlib
import json
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from steps import Enough
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import common

OWN_EXCHANGE = common.Device.reduce_and_unscale
OWN_BACKWARD = Tensor.backward
OWN_END_STEP = common.Run.end_step


class Trained(nn.Module):
    """The weights that have a gradient. A loss passes through unchanged, which readies DDP's hooks on them."""

    def __init__(self, params: Iterable[Any]) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for p in params:
            if p.grad is not None:
                layer = nn.Embedding(0, 0, sparse=True) if p.grad.is_sparse else nn.Module()  # how DDP tells them apart
                layer.weight = p
                self.layers.append(layer)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Turns:
    """Stands in for a script's backward pass, its exchange and the end of its step."""

    def __init__(self, modes: list[str], rounds: int, steps: int) -> None:
        self.turns = iter(modes * (1 + rounds))  # the first round is a warm-up, in which DDP rearranges its buckets
        self.steps = steps
        self.speeds: dict[str, list[float]] = {mode: [] for mode in modes}
        self.mode = ""  # the run's first step only shows which weights are trained
        self.amount = 0.0
        self.began = time.perf_counter()

    def backward(self, loss: Tensor) -> None:
        OWN_BACKWARD(self.ddp(loss * 2) if self.mode == "ddp" else loss)  # DDP averages, and the scripts sum

    def exchange(self, device: common.Device, *optimizers: Optimizer, **options: Any) -> None:
        if self.mode == "barrier":
            dist.barrier()
        if self.mode != "ddp":
            OWN_EXCHANGE(device, *optimizers, **options)
        if not self.mode:
            self.ddp = DistributedDataParallel(Trained(common.parameters_of(optimizers)), gradient_as_bucket_view=True)

    def end_step(self, run: common.Run, speeds: Mapping[str, float], **values: Any) -> None:
        OWN_END_STEP(run, speeds, **values)
        self.amount += next(iter(speeds.values()))
        if (run.step - 1) % self.steps:
            return
        speed = self.amount / (time.perf_counter() - self.began)
        common.WORLD = 2
        if self.mode:
            self.speeds[self.mode] += common.total([speed])
        self.mode = next(self.turns, "")
        if not self.mode:
            raise Enough
        common.WORLD = 1 if self.mode in ("separate", "barrier") else 2  # at 1, the kit exchanges nothing
        dist.barrier()
        self.amount = 0.0
        self.began = time.perf_counter()


def main(modes: str, rounds: str, steps: str, name: str, *flags: str) -> None:
    script = importlib.import_module(f"train_{name}")
    turns = Turns(modes.split(","), int(rounds), int(steps))
    Tensor.backward = lambda loss: turns.backward(loss)  # type: ignore[assignment, method-assign, misc]
    common.Device.reduce_and_unscale = lambda *args, **more: turns.exchange(*args, **more)  # type: ignore[method-assign]
    common.Run.end_step = lambda *args, **values: turns.end_step(*args, **values)  # type: ignore[method-assign]
    with contextlib.suppress(Enough):
        script.main([*flags, "--overwrite"])
        sys.exit(f"train_{name}.py ended before the last round")
    common.leave_ranks()
    if common.RANK == 0:
        print(json.dumps({mode: speeds[1:] for mode, speeds in turns.speeds.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
