"""When --preset laptop passes the held-out loss of nanoGPT's CPU recipe and of an n-gram counter, and where it ends.

    ./run benchmarks/one.py riemann/nanogpt NOVEL [NANOGPT'S RATES]

All three have the same tokens, with the last tenth held out. Times are of whole processes in float32, each with one
validation; none holds tokenizing.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from timing import ROOT, Result, logged, python, script

RATES = (1e-3, 3e-3, 6e-3)
EVERY = 25  # steps between the validations that look for a crossing
RECIPE = "--preset laptop --precision fp32 --val-frac 0.1 --val-blocks 1 --val-batches 0".split()


def show(name: str, loss: float, result: Result) -> None:
    print(f"{name}: {loss:.3f}, {result.seconds:.1f} s, {result.peak_gib:.2f} GiB", flush=True)


def best_loss(name: str, results: list[Result]) -> float:
    best = min(results, key=lambda result: result.json["val_loss"])
    show(name, best.json["val_loss"], best)
    return best.json["val_loss"]


def main(novel: Path, folder: Path, rates: Sequence[object]) -> None:
    def train(out: str, *words: object) -> Result:
        places = "--data-dir", novel, "--cache-dir", folder / "cache", "--out", folder / out
        return script("riemann", *places, *RECIPE, "--resume", *words)

    train("search", "--eval-every", EVERY, "--stop-at", 1)
    [tokens] = folder.glob("cache/*/tokens.bin")
    baselines = ROOT / "benchmarks" / "chargclm"
    counters = [python(baselines / "ngram.py", tokens, longest) for longest in (3, 4, 5)]
    targets = {"the counter": best_loss("the best n-gram counter", counters)}
    nanogpts = [python(baselines / "nanogpt.py", tokens, 0, "fp32", rate) for rate in rates]
    targets["nanoGPT"] = best_loss("nanoGPT at its best rate", nanogpts)

    for stop_at in range(200, 1001, 200):
        if logged(folder / "search", "val_loss")[-1] > min(targets.values()):
            train("search", "--stop-at", stop_at)
    losses = logged(folder / "search", "val_loss")
    print(f"the preset, every {EVERY} steps from 0:", *(f"{loss:.3f}" for loss in losses))
    for name, target in targets.items():
        passed = [number for number, loss in enumerate(losses) if loss <= target]
        if passed:
            step = passed[0] * EVERY
            timed = train(name, "--eval-every", 10**6, "--stop-at", max(1, step))
            show(f"the preset passes {name} at step {step}", losses[passed[0]], timed)

    whole = train("whole", "--eval-every", 10**6)
    show("the whole preset", logged(folder / "whole", "val_loss")[-1], whole)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name), sys.argv[2:] or RATES)
