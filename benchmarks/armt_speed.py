"""The laptop preset beside JoeyNMT on Tanaka, Japanese to English. Our time holds preparing, caching and saving."""

import argparse
from pathlib import Path

import armt_joeynmt
import sacrebleu
from timing import logged, script


def compare(args: argparse.Namespace, folder: Path) -> None:
    data, out = args.data / "enja" / "tanaka", folder / "run"
    flags = "--preset", "laptop", "--data", folder / "data", "--out", out, *args.common
    files = "--prepare", f"tanaka={data}/train.ja,{data}/train.en", "--dev", f"{data}/dev.ja,{data}/dev.en"
    prepared, trained = script("armt", *flags, *files), script("armt", *flags)
    seconds, dev = prepared.seconds + trained.seconds, logged(out, "dev_chrf")[-1]
    print(f"armt preset: {seconds:.0f} seconds, peak {trained.peak_gib:.1f} GiB, dev chrF {dev:.1f}")
    for beam in (1, 4):
        lines = script("armt", *flags, "--translate", data / "test.ja", "--beam", beam).stdout.splitlines()
        wanted = [(data / "test.en").read_text().splitlines()]
        chrf, bleu = sacrebleu.corpus_chrf(lines, wanted), sacrebleu.corpus_bleu(lines, wanted, force=True)
        print(f"armt preset, beam {beam}: test chrF {chrf.score:.1f}, BLEU {bleu.score:.1f}", flush=True)
    if args.joeynmt_python:
        print(armt_joeynmt.run(args.joeynmt_python, data, "shallow", 600))
