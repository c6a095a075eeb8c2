"""The default TabuLM beside the plain one: the same batches, masks and first weights."""

import argparse
import itertools
import random
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from timing import our_flops, our_speed, python, report, speed

from tabulm.wikitables import unpack


def peer(steps: int, flags: list[str]) -> Iterator[int]:
    import train_tabulm as script

    plain = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "models" / "tabulm" / "plain.py"))
    plain_losses, plain_lamb = plain["plain_losses"], plain["plain_lamb"]
    cfg = script.parse_args(flags)
    device, corpus = script.Device(cfg), script.encode_tables(cfg, None)
    model = script.TabuLM(cfg, corpus.vocab.sizes).to(device.torch)
    state: dict = {}
    for n, (loop, _, spans) in enumerate(itertools.islice(script.micro_batches(cfg, corpus, 0, 0), steps), 1):
        with device.torch, device.autocast():
            loss = plain_losses(model, corpus.masked(spans, [cfg.seed, loop], cfg)).sum()
        loss.backward()
        plain_lamb(model, state, script.learning_rate(cfg.peak_lr, n, cfg.warmup_iter, cfg.num_iters), cfg.wd)
        model.zero_grad()
        yield len(spans)


def measure(args: argparse.Namespace, tables: Path, sizes: str, warm_up: int, steps: int) -> None:
    flags = ["--csv-dir", tables, "--out", tables / "run", "--accumulation-steps", 1, "--val-frac", 0]
    flags += [*sizes.split(), *args.common]
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(our_speed("tabulm", flags, warm_up, steps))
        theirs.append(speed(python(__file__, steps, *flags), warm_up))
    report(args, "tabulm, sequences/s", ours, theirs, our_flops("tabulm", flags, warm_up, steps))


def compare(args: argparse.Namespace, folder: Path) -> None:
    unpack(args.data / "tables" / "wikitablequestions", folder)
    measure(args, folder / "test", "--batch-size 8", warm_up=2, steps=5)


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    rng, words = random.Random(0), "abaturage abagore amashuri ibitaro umusaruro barahinga bacuruza bubaka".split()
    for number in range(4 if args.rehearse else 400):
        rows = [rng.sample(words, 4)]
        rows += [[*rng.sample(words, 2), *map(str, rng.sample(range(9999), 2))] for _ in range(rng.randint(5, 60))]
        (folder / f"{number}.csv").write_text("\n".join(map(",".join, rows)))
    if args.rehearse:
        return measure(args, folder, "--preset laptop --batch-size 2", warm_up=1, steps=2)
    measure(args, folder, "--batch-size 20", warm_up=5, steps=25)


if __name__ == "__main__":
    from steps import time_peer

    time_peer(peer(int(sys.argv[1]), sys.argv[2:]))
