"""Times a kernel beside its alternatives, by CPU time: the least of several interleaved rounds."""

import os
import time
from collections.abc import Callable, Mapping

import common

ROUNDS = 7
UNCACHED: common.Json = {"compile_threads": 1, "fx_graph_cache": False}  # so that compiling is timed in full


def cpu_seconds(work: Callable[[], object]) -> float:
    def now() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system  # the C++ compiler is a child

    began = now()
    work()
    return now() - began


def compare(title: str, passes: Mapping[str, Callable[[], object]]) -> None:
    """Print each pass's time, its ratio to the first one's, and the time of its first call, with any compiling."""
    common.tune_allocator()
    first = {label: cpu_seconds(work) for label, work in passes.items()}
    rounds = [{label: cpu_seconds(work) for label, work in passes.items()} for _ in range(ROUNDS)]
    least = {label: min(seconds[label] for seconds in rounds) for label in passes}
    ours = next(iter(least.values()))
    print(title)
    for label, seconds in least.items():
        print(
            f"  {label}: {1000 * seconds:.1f} ms, {seconds / ours:.2f} times; at first {first[label]:.0f} s", flush=True
        )
