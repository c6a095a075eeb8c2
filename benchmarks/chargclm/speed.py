"""ChatGCLM beside nanoGPT's CPU recipe on Tiny Shakespeare, last tenth held out. Times are of whole processes."""

import argparse
from pathlib import Path

import made_up
import plots
from timing import ROOT, Result, logged, our_flops, our_speed, python, report, saving_seconds, script, spread

RECIPES = {  # the flags after --preset laptop
    "sprint": "--width 32 --blocks 1 --global-taps 4 --mlp-ratio 1 --optimizer adamw --lr 5e-2 --warmup 3 "
    "--weight-decay 0 --epochs 1 --steps-per-epoch 80 --log-every 10",
    "preset": "",
}


def compare(args: argparse.Namespace, folder: Path) -> None:
    text = args.data / "text" / "tinyshakespeare.txt"
    flags = "--preset", "laptop", "--data", text, "--val-frac", 0.1, "--val-batches", 0, *args.common

    def train(recipe: str, seed: int, out: Path) -> tuple[float, Result]:  # its own cache, so that encoding counts too
        result = script("chargclm", *flags, *recipe.split(), "--seed", seed, "--out", out, "--cache-dir", out / "cache")
        return logged(out, "val_loss")[-1], result

    runs: dict[str, list[tuple[float, Result]]] = {name: [] for name in ("nanoGPT", *RECIPES)}
    for seed in range(args.rounds):
        peer = python(ROOT / "benchmarks" / "chargclm" / "nanogpt.py", text, seed, args.precision)
        runs["nanoGPT"].append((peer.json["val_loss"], peer))
        for name, recipe in RECIPES.items():
            runs[name].append(train(recipe, seed, folder / f"{name}-{seed}"))
    for name, rounds in runs.items():
        sooner = [theirs.seconds / ours.seconds for (_, ours), (_, theirs) in zip(rounds, runs["nanoGPT"], strict=True)]
        losses, seconds = spread([loss for loss, _ in rounds]), spread([result.seconds for _, result in rounds])
        peak = max(result.peak_gib for _, result in rounds)
        print(f"chargclm {name}: loss {losses}, {seconds} s, {spread(sooner)} times sooner, peak {peak:.2f} GiB")
    print(
        f"chargclm preset: {saving_seconds(folder / 'preset-0') / runs['preset'][0][1].seconds:.1%} of that is saving"
    )
    measure(args, "preset", [*flags, "--out", folder / "steps"], warm_up=5, steps=50)
    if args.plots:
        curves = {name: runs[name][0][1].curve() for name in ("nanoGPT", *RECIPES)}
        plots.draw(args.plots / f"chargclm-{args.precision}.svg", curves, "nats a character", highest=2.8)


def measure(args: argparse.Namespace, title: str, flags: list[object], warm_up: int, steps: int) -> None:
    ours = [our_speed("chargclm", flags, warm_up, steps) for _ in range(args.rounds)]
    report(args, f"chargclm {title}, characters/s", ours, flops=our_flops("chargclm", flags, 0, 1))


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    (folder / "text.txt").write_text("\n".join(made_up.sentences(100 if args.rehearse else 50_000, 1000)))
    flags: list[object] = ["--data", folder / "text.txt", "--out", folder / "run", *args.common]
    if args.rehearse:
        return measure(args, "demo", [*flags, "--demo"], warm_up=1, steps=2)
    measure(args, "at Turing's size", flags, warm_up=3, steps=23)
