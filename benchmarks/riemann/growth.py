"""What growing is worth: tiny1 grown from tiny0, beside tiny1 from scratch.

./run benchmarks/one.py riemann/growth FOLDER_OF_NOVELS
"""

import sys
import tempfile
from pathlib import Path

from timing import logged, script

STEPS, SMALL_STEPS = 3000, 5000
FLOPS = {  # for each token: the layers' and head's matrices, and attention, forward and backward
    name: 6 * (12 * layers * width**2 + 2048 * width + layers * 128 * width)
    for name, (width, layers) in {"tiny0": (64, 2), "tiny1": (128, 4)}.items()
}


def main(novels: Path, folder: Path) -> None:
    def train(name: str, stage: str, steps: int, lr: float, *words: object) -> float:
        data = "--data-dir", novels, "--tokenizer", "bpe:2048", "--shuffle", "--epochs", 9, "--val-frac", 0.03
        recipe = "--max-steps", steps, "--lr", lr, "--warmup", 50, "--dropout", 0, "--eval-every", 10**6
        script("riemann", "--out", folder / name, "--stage", stage, *data, *recipe, "--val-batches", 0, *words)
        loss = logged(folder / name, "val_loss")[-1]
        print(f"{name:14} {stage} {steps:5} steps at {lr}: held-out loss {loss:.3f}", flush=True)
        return loss

    train("small", "tiny0", SMALL_STEPS, 4e-3)
    train("grown", "tiny1", STEPS // 2, 1.5e-3, "--grow-from", folder / "small")
    train("scratch", "tiny1", STEPS, 2e-3)  # the best of 1e-3, 2e-3 and 4e-3 over 1,000 steps
    share = (SMALL_STEPS * FLOPS["tiny0"] + STEPS // 2 * FLOPS["tiny1"]) / (STEPS * FLOPS["tiny1"])
    print(f"with the small stage, growing takes {share:.2f} of the compute from scratch")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
