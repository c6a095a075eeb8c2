"""What the benchmarks share: timed child processes, their logs, and the lines of the report."""

import argparse
import json
import os
import re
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
    stderr: list[tuple[float, str]]  # each line, with the second in which it came

    @property
    def json(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])

    def curve(self) -> list[tuple[float, float]]:
        """The training loss against time."""
        return [(at, float(found[1])) for at, line in self.stderr if (found := re.search(r"\| loss ([\d.]+)", line))]


def python(*words: object, executable: str = sys.executable) -> Result:
    """Run Python in a process of its own; its time runs from before the imports to the exit."""
    search_path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.getenv("PYTHONPATH")]))
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out:
        child: Any = subprocess.Popen(
            [executable, *map(str, words)],
            env=os.environ | {"PYTHONPATH": search_path} if executable == sys.executable else None,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )
        lines = [(time.perf_counter() - began, line) for line in child.stderr]
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            sys.exit(f"{words} failed:\n{''.join(line for _, line in lines[-30:])}")
        out.seek(0)
        return Result(seconds, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20), out.read(), lines)


def script(name: str, *words: object) -> Result:
    return python(ROOT / f"train_{name}.py", *words)


def logged(out: Path, key: str) -> list[Any]:
    records = map(json.loads, (out / "train_log.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


class Speed(NamedTuple):
    rate: float
    peak_gib: float  # of the GPU, where there is one


def speed(result: Result, warm_up: int) -> Speed:
    """Of a child that has printed its steps as steps.py does."""
    steps = result.json
    rate = sum(steps["amounts"][warm_up:]) / sum(steps["seconds"][warm_up:])
    return Speed(rate, steps["gpu_gib"] or result.peak_gib)


def our_speed(name: str, flags: Sequence[object], warm_up: int, steps: int) -> Speed:
    return speed(python(ROOT / "benchmarks" / "steps.py", "time", steps, name, *flags), warm_up)


def our_flops(name: str, flags: Sequence[object], warm_up: int, steps: int) -> float:
    """The matrix products that the script does for a token, or whatever else its speed is given in."""
    counted = python(ROOT / "benchmarks" / "steps.py", "count", steps, name, *flags, "--compile", "off").json
    return sum(counted["flops"][warm_up:]) / sum(counted["amounts"][warm_up:])


def report(
    args: argparse.Namespace, title: str, ours: Sequence[Speed], theirs: Sequence[Speed] = (), flops: float = 0
) -> None:
    """One line from the rounds of both sides. `flops` are those of one unit of our rate."""
    rate, peak = map(statistics.median, zip(*ours, strict=True))
    line = f"{title}: {rate:.2f}, at a peak of {peak:.2f} GiB"
    if theirs:
        their_rate, their_peak = map(statistics.median, zip(*theirs, strict=True))
        ratios = [a.rate / b.rate for a, b in zip(ours, theirs, strict=True)]
        line += f"; the peer {their_rate:.2f} at {their_peak:.2f} GiB; ratio {spread(ratios)}"
    if flops:
        line += f"; {rate * flops / args.flops_s:.0%} of the matrix-product rate"
    if flops and args.peak_flops_s:
        line += f", {rate * flops / args.peak_flops_s:.0%} of this GPU's peak"
    print(line, flush=True)
