"""The default TabuLM beside the plain one, on WikiTableQuestions: the same batches of 8, masks and first weights."""

import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

from tabulm_wikitables import unpack
from timing import logged, python, report, script

STEPS = 4  # the first is not counted
FLAGS = f"--batch-size 8 --accumulation-steps 1 --num-iters {STEPS} --warmup-iter 1 --val-frac 0 --log-every 1"


def peer(flags: list[str]) -> None:
    from tabulm_plain import plain_lamb, plain_losses

    import train_tabulm as ours

    cfg = ours.parse_args(flags)
    device, corpus = ours.Device(cfg), ours.Corpus(cfg, None)
    model, times, building, losses = ours.TabuLM(cfg, corpus.vocab.sizes), [], [], []
    state: dict = {}
    for n, (loop, _, spans) in enumerate(itertools.islice(ours.deal(cfg, corpus, 0, 0), STEPS), 1):
        began = time.perf_counter()
        ours.Batch(sequences := corpus.masked(spans, [cfg.seed, loop], cfg), device)
        building.append(-began + (began := time.perf_counter()))
        loss = plain_losses(model, sequences).sum()
        loss.backward()
        plain_lamb(model, state, ours.learning_rate(cfg.peak_lr, n, 1, STEPS), cfg.wd)
        model.zero_grad()
        times.append(time.perf_counter() - began)
        losses.append(loss.item())
    print(
        json.dumps(
            {"rate": 8 / statistics.mean(times[1:]), "building": statistics.mean(building[1:]), "losses": losses}
        )
    )


def compare(args: argparse.Namespace, folder: Path) -> None:
    unpack(args.data / "tables" / "wikitablequestions", folder)
    flags = *FLAGS.split(), "--csv-dir", folder / "test", "--out", folder / "run", "--overwrite", *args.common
    rounds = []
    for _ in range(args.rounds):
        ours, theirs = script("tabulm", *flags), python(__file__, *flags)
        rate = statistics.harmonic_mean(logged(folder / "run", "sequences_s")[1:])
        rounds.append((rate, theirs.json["rate"], ours.peak_gib, theirs.peak_gib))
    report("tabulm, sequences/s", rounds)
    for name, losses in (("ours", logged(folder / "run", "loss")), ("plain", theirs.json["losses"])):
        print(f"tabulm losses, {name}:", *(f"{loss:.3f}" for loss in losses))
    print(f"tabulm: building batches takes {theirs.json['building'] * rate / 8:.1%} of a step")


if __name__ == "__main__":
    peer(sys.argv[1:])
