"""How much sooner --preset laptop reaches the final held-out loss of nanoGPT's CPU recipe, with its rate tuned.

    ./run benchmarks/one.py riemann/nanogpt NOVEL [NANOGPT'S RATES]

Both have 4 layers of width 128, and the same tokens, with the last tenth held out. Times are of whole processes in
float32, each with one validation; neither holds tokenizing.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from timing import ROOT, logged, python, script

RATES = (1e-3, 3e-3, 6e-3)
EVERY = 20


def main(novel: Path, folder: Path, rates: Sequence[object]) -> None:
    flags = "--data-dir", novel, "--preset", "laptop", "--precision", "fp32", "--cache-dir", folder / "cache"
    flags_and_split = *flags, "--val-frac", 0.1, "--val-batches", 0
    script("riemann", *flags_and_split, "--out", folder / "search", "--eval-every", EVERY, "--stop-at", 1)
    [tokens] = folder.glob("cache/*/tokens.bin")

    counters = [python(ROOT / "benchmarks" / "chargclm" / "ngram.py", tokens, longest) for longest in (3, 4, 5)]
    loss, counter = min((result.json["val_loss"], result) for result in counters)
    print(f"the best n-gram counter: {loss:.3f}, {counter.seconds:.1f} s, {counter.peak_gib:.3f} GiB", flush=True)

    peers = []
    for rate in rates:
        peer = python(ROOT / "benchmarks" / "chargclm" / "nanogpt.py", tokens, 0, "fp32", rate)
        peers.append((peer.json["val_loss"], peer))
        print(f"nanoGPT at {rate}: {peers[-1][0]:.3f}, {peer.seconds:.1f} s, {peer.peak_gib:.3f} GiB", flush=True)
    target, peer = min(peers)

    steps = 0
    while logged(folder / "search", "val_loss")[-1] > target:
        steps += 5 * EVERY
        script("riemann", "--continue", folder / "search", "--cache-dir", folder / "cache", "--stop-at", steps + 1)
        if logged(folder / "search", "step")[-1] < steps:
            sys.exit("the preset ends before it reaches that loss")
    losses = logged(folder / "search", "val_loss")
    first = next(number for number, loss in enumerate(losses) if loss <= target)
    timed = "--out", folder / "timed", "--eval-every", 10**6, "--stop-at", max(1, first * EVERY)
    ours = script("riemann", *flags_and_split, *timed)
    print(f"the preset's losses, every {EVERY} steps: {' '.join(f'{loss:.3f}' for loss in losses)}")
    print(f"the preset at step {first * EVERY}: {losses[first]:.3f}, {ours.seconds:.1f} s, {ours.peak_gib:.3f} GiB")
    print(f"{peer.seconds / ours.seconds:.2f} times sooner")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name), sys.argv[2:] or RATES)
