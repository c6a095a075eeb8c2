"""ChatGCLM beside nanoGPT's CPU recipe on Tiny Shakespeare, last tenth held out. Times are of whole processes."""

import argparse
from pathlib import Path

from timing import ROOT, logged, python, script, spread

RECIPES = {
    "sprint": "--width 32 --blocks 1 --global-taps 4 --mlp-ratio 1 --optimizer adamw --lr 5e-2 --warmup 3 "
    "--weight-decay 0 --epochs 1 --steps-per-epoch 80",
    "preset": "",
}


def compare(args: argparse.Namespace, folder: Path) -> None:
    text = args.data / "text" / "tinyshakespeare.txt"
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in ("nanoGPT", *RECIPES)}
    for seed in range(args.rounds):
        peer = python(ROOT / "benchmarks" / "chargclm_nanogpt.py", text, seed)
        results["nanoGPT"].append((peer.json["val_loss"], peer.seconds, 1))
        for name, recipe in RECIPES.items():
            out = folder / f"{name}-{seed}"  # with a cache of its own, so that encoding the text counts too
            split = "--data", text, "--val-frac", 0.1, "--val-batches", 0, "--cache-dir", out / "cache"
            ours = script(
                "chargclm", "--preset", "laptop", *args.common, *split, "--seed", seed, "--out", out, *recipe.split()
            )
            results[name].append((logged(out, "val_loss")[-1], ours.seconds, peer.seconds / ours.seconds))
    for name, rows in results.items():
        loss, seconds, ratio = map(spread, zip(*rows, strict=True))
        print(f"chargclm {name}: loss {loss}, seconds {seconds}, times sooner {ratio}")
