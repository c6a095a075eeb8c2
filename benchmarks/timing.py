"""What the benchmarks share: timed child processes, run logs, and the machine's matrix-product rate."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a benchmark can import the scripts


class Result(NamedTuple):
    seconds: float
    peak_gib: float
    stdout: str

    @property
    def json(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])


def python(*words: object, executable: str = sys.executable) -> Result:
    """Run Python in a process of its own; its time runs from before the imports to the exit."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = subprocess.Popen([executable, *map(str, words)], stdout=out, stderr=err)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{words} failed:\n{err.read()[-3000:]}")
        return Result(seconds, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20), out.read())


def script(name: str, *words: object) -> Result:
    return python(ROOT / f"train_{name}.py", *words)


def logged(out: Path, key: str) -> list[Any]:
    records = map(json.loads, (out / "train_log.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def matmul_gflops() -> float:
    import torch

    square, times = torch.randn(2048, 2048), []
    for _ in range(12):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times) / 1e9


def report(title: str, rounds: Sequence[tuple[float, float, float, float]]) -> None:
    """Each round is our rate, the peer's, our peak memory and the peer's."""
    ours, theirs, our_peak, their_peak = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratio = spread([a / b for a, b, _, _ in rounds])
    print(f"{title}: {ours:.4g} beside {theirs:.4g}, ratio {ratio}; peak GiB {our_peak:.2f} beside {their_peak:.2f}")


if __name__ == "__main__":  # in a process of its own: a child's peak memory starts at its parent's
    print(matmul_gflops())
