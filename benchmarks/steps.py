"""A script's first training steps, timed or with their matrix products counted; and the same record for a peer.

    python benchmarks/steps.py time|count STEPS SCRIPT FLAGS...

Prints each step's seconds, amount (of tokens, say) and FLOPs. It ends before the script's last evaluation and save.
"""

import contextlib
import importlib
import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from timing import ROOT  # noqa: F401  (puts the scripts on the path)
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

import common

aten = torch.ops.aten
SAME_AS = {  # the operations that PyTorch's counter has no formula for
    aten.addmm_: aten.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


class Steps(TorchDispatchMode):
    """A record of steps. As a context, it also counts their FLOPs."""

    def __init__(self) -> None:
        super().__init__()
        self.record: dict[str, list[float]] = {"seconds": [], "amounts": [], "flops": []}
        self.clock, self.flops = time.perf_counter(), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, family = op(*args, **kwargs or {}), SAME_AS.get(op.overloadpacket, op.overloadpacket)
        if family is aten.convolution_backward:  # PyTorch's formula takes no account of groups
            self.flops += 2 * sum(args[-1][:2]) * args[0].numel() * args[2][0].numel()
        elif "_linear_pointwise" in str(family):  # oneDNN's matmul
            self.flops += 2 * result.numel() * args[0].shape[-1]
        elif family in flop_counter.flop_registry:
            shapes = [getattr(each, "shape", each) for each in args]
            if "attention" in str(family):  # grouped keys are read once for each query's head
                first = "backward" in str(family)
                shapes[first + 1 : first + 3] = [(*shapes[first][:2], *s[2:]) for s in shapes[first + 1 : first + 3]]
            self.flops += flop_counter.flop_registry[family](*shapes, out_val=result)
        return result

    def add(self, amount: float) -> None:
        now = time.perf_counter()
        for name, value in (("seconds", now - self.clock), ("amounts", amount), ("flops", self.flops)):
            self.record[name].append(value)
        self.clock, self.flops = now, 0

    def print(self) -> None:
        print(json.dumps(self.record | {"gpu_gib": torch.cuda.max_memory_allocated() / 2**30}))


def time_peer(amounts: Iterable[float]) -> None:
    """`amounts` takes a step for each that it yields, and waits for the device once in each."""
    steps = Steps()
    for amount in amounts:
        steps.add(amount)
    steps.print()


class Enough(Exception):
    """Ends a script's training early."""


def take(count: int, name: str, flags: Sequence[str], count_flops: bool = False) -> Steps:
    """Run the script until it has taken that many steps."""
    steps = Steps()
    end_step = common.Run.end_step

    def recorded(run: common.Run, speeds: Mapping[str, float], **values: Any) -> None:
        end_step(run, speeds, **values)
        steps.add(next(iter(speeds.values())))
        if run.step == count:
            raise Enough

    with mock.patch.object(common.Run, "end_step", recorded), contextlib.suppress(Enough):
        with steps if count_flops else contextlib.nullcontext():
            importlib.import_module(f"train_{name}").main([*flags, "--overwrite"])
        sys.exit(f"train_{name}.py ended before step {count}")
    common.leave_ranks()
    if any("cannot compile" in note for note in common.NOTES):
        sys.exit("compiling fell back, so these are not the default path's figures")
    return steps


if __name__ == "__main__":
    mode, count, name, *flags = sys.argv[1:]
    take(int(count), name, flags, count_flops=mode == "count").print()
