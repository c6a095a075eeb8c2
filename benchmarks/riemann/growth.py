"""What growth is worth: tiny1 grown from a trained tiny0, beside tiny1 from scratch.

    ./run benchmarks/one.py riemann/growth FOLDER_OF_NOVELS [PLOT.svg]

Every run has Muon, the quick start and a complete schedule. Each side takes the best of three learning rates on
its shortest run. Compute is counted in steps of tiny1, and a grown model is charged for its small stage.
"""

import sys
import tempfile
from pathlib import Path

import plots
from timing import logged, script

SMALL_STEPS = 2000
RATES = (2.5e-3, 5e-3, 1e-2)
RECIPE = "--preset laptop --stage tiny1 --schedule linear --batch-size 8 --warmup 20 --val-blocks 1".split()
RECIPE += "--embedding-lr-mult 2 --head-lr-mult 1".split()
STEPS = {"from scratch": (400, 900, 1600), "grown": (300, 700, 1160)}
FLOPS = {  # for each token: the layers' and head's matrices, and attention, forward and backward
    name: 6 * (12 * layers * width**2 + 2048 * width + layers * 128 * width)
    for name, (width, layers) in {"tiny0": (64, 2), "tiny1": (128, 4)}.items()
}


def main(novels: Path, folder: Path, plot: str | None) -> None:
    def train(name: str, steps: int, lr: float, *words: object) -> float:
        out = folder / f"{name}-{steps}-{lr}"
        if not out.exists():
            recipe = *RECIPE, "--max-steps", steps, "--lr", lr, "--eval-every", 10**6, "--val-batches", 0
            script("riemann", "--out", out, "--data-dir", novels, *recipe, *words)
            print(f"{name}, {steps} steps at {lr}: held-out loss {logged(out, 'val_loss')[-1]:.3f}", flush=True)
        return logged(out, "val_loss")[-1]

    small_cost = SMALL_STEPS * FLOPS["tiny0"] / FLOPS["tiny1"]
    small = [(n * small_cost / SMALL_STEPS, train("small", n, 1e-2, "--stage", "tiny0")) for n in (1000, SMALL_STEPS)]
    curves = {"tiny0": small}
    for name, lengths in STEPS.items():
        words = ("--grow-from", folder / f"small-{SMALL_STEPS}-0.01") if name == "grown" else ()
        _, lr = min((train(name, lengths[0], lr, *words), lr) for lr in RATES)
        paid = small_cost if words else 0
        curves[f"tiny1, {name}"] = [(paid + steps, train(name, steps, lr, *words)) for steps in lengths]
    for name, points in curves.items():
        print(f"{name}: " + ", ".join(f"{loss:.3f} at {cost:.0f}" for cost, loss in points))
    if plot:
        plots.draw_points(Path(plot), curves, "total compute, in steps of tiny1", "held-out loss, nats a token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name), sys.argv[2] if sys.argv[2:] else None)
