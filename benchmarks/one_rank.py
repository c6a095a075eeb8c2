"""One of the processes that ranks.py starts under torchrun. It prints its speed.

    one_rank.py ours|ddp|separate WARM_UP STEPS OUT SCRIPT FLAGS...

Each step must have one backward pass.
"""

import os
import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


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


def exchange_by_ddp() -> None:
    """From the second step on, DDP sums the gradients during the backward pass, in place of the script."""
    import common

    own_exchange = common.Device.reduce_and_unscale
    backward = Tensor.backward

    def first_exchange(device: common.Device, *optimizers: Optimizer) -> None:
        own_exchange(device, *optimizers)
        ddp = DistributedDataParallel(Trained(common.parameters_of(optimizers)), gradient_as_bucket_view=True)
        Tensor.backward = lambda loss: backward(ddp(loss * common.WORLD))  # type: ignore[assignment, method-assign, misc]
        common.Device.reduce_and_unscale = lambda *_: None  # type: ignore[method-assign]

    common.Device.reduce_and_unscale = first_exchange  # type: ignore[assignment, method-assign]


def main(mode: str, warm_up: str, count: str, out: str, name: str, *flags: str) -> None:
    if mode == "separate":
        dist.init_process_group("gloo")
        dist.barrier()  # so that the two start together
        out += os.environ["RANK"]
        os.environ.update(RANK="0", WORLD_SIZE="1")

    import steps  # only now, as common.py reads those variables when it is imported

    if mode == "ddp":
        exchange_by_ddp()
    record = steps.take(int(count), name, [*flags, "--out", out]).record
    print(sum(record["amounts"][int(warm_up) :]) / sum(record["seconds"][int(warm_up) :]))


if __name__ == "__main__":
    main(*sys.argv[1:])
