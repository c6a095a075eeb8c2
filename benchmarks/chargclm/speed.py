"""--preset laptop beside nanoGPT's CPU recipe and an n-gram counter, with the last tenth held out.

The preset was tuned on Tiny Shakespeare and War and Peace, and never on Pride and Prejudice.
Times are of whole processes.
"""

import argparse
import re
import string
import sys
from collections import Counter, defaultdict
from pathlib import Path

import made_up
from timing import ROOT, Result, logged, our_flops, our_speed, python, report, script, spread

HERE = ROOT / "benchmarks" / "chargclm"
NANOGPT_LR = 1e-3  # the recipe's own


def write_plain(source: Path, path: Path) -> None:
    """The text as ChatGCLM reads it, in ASCII, so that all three predict the same characters."""
    import train_chargclm as ours

    text = "".join(ours.common.read_text(source))
    if path.stem.endswith("_alone"):  # Project Gutenberg's licence is a quarter of the file's last tenth
        _, text, _ = re.split(r"(?m)^\*\*\* START OF .*|^End of the Project Gutenberg .*", text)
    path.write_text("".join(string.printable[i - ours.OFFSET] for i in ours.encode(text, string.printable, Counter())))


def compare(args: argparse.Namespace, folder: Path) -> None:
    for book in args.books:
        text = folder / f"{book}.txt"
        source = args.data / "text" / text.name.replace("_alone", "")
        python(__file__, source, text)  # a child's peak memory starts at its parent's
        held_out = "--val-frac 0.1 --val-blocks 1 --val-batches 0".split()  # nanoGPT's split
        flags: list[object] = ["--preset", "laptop", "--data", text, *held_out, *args.common]
        runs: dict[str, list[tuple[float, Result]]] = defaultdict(list)
        for seed in range(args.rounds):
            peer = python(HERE / "nanogpt.py", text, seed, args.precision, NANOGPT_LR)
            runs["nanoGPT"].append((peer.json["val_loss"], peer))
            out = folder / f"{book}-{seed}"  # with its own cache, so that encoding counts too
            ours = script("chargclm", *flags, "--seed", seed, "--out", out, "--cache-dir", out / "cache")
            runs["preset"].append((logged(out, "val_loss")[-1], ours))
        counters = [python(HERE / "ngram.py", text, longest) for longest in (5, 6, 7, 8)]
        runs["the best n-gram counter"] = [min((result.json["val_loss"], result) for result in counters)]
        for name, rounds in runs.items():
            losses = spread([loss for loss, _ in rounds])
            seconds = spread([result.seconds for _, result in rounds])
            peak = max(result.peak_gib for _, result in rounds)
            print(f"chargclm, {book}, {name}: loss {losses}, {seconds} s, peak {peak:.2f} GiB", flush=True)


def measure(args: argparse.Namespace, title: str, flags: list[object], warm_up: int, steps: int) -> None:
    ours = [our_speed("chargclm", flags, warm_up, steps) for _ in range(args.rounds)]
    report(args, f"chargclm {title}, characters/s", ours, flops=our_flops("chargclm", flags, 0, 1))


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    (folder / "text.txt").write_text("\n".join(made_up.sentences(100 if args.rehearse else 50_000, 1000)))
    flags: list[object] = ["--data", folder / "text.txt", "--out", folder / "run", *args.common]
    if args.rehearse:
        return measure(args, "demo", [*flags, "--demo"], warm_up=1, steps=2)
    measure(args, "at Turing's size", flags, warm_up=3, steps=23)


if __name__ == "__main__":
    write_plain(Path(sys.argv[1]), Path(sys.argv[2]))
