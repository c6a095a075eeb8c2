"""One system's chrF and BLEU on a folder of {train,dev,test}.{ja,en}, after about ten minutes of training.

    ./run benchmarks/one.py armt/quality FOLDER OUT armt [FLAGS]
    ./run benchmarks/one.py armt/quality FOLDER OUT encoder-decoder "frozen encoder"|"trained encoder"
    ./run benchmarks/one.py armt/quality FOLDER OUT copy

Decoding is greedy. No time includes preparing the data. `copy` is the trivial baseline: it answers with the translation
of the training source that shares the most character pairs.
"""

import itertools
import sys
from collections import Counter, defaultdict
from pathlib import Path

import sacrebleu
from timing import ROOT, python, script

SECONDS = 600
SPLITS = ("dev", "test")


def lines(path: Path) -> list[str]:
    return path.read_text().splitlines()


def nearest_translations(folder: Path) -> dict[str, list[str]]:
    def bigrams(text: str) -> set[tuple[str, str]]:
        return set(itertools.pairwise(text.replace(" ", "")))

    known = list(map(bigrams, lines(folder / "train.ja")))
    targets = lines(folder / "train.en")
    holders = defaultdict(list)
    for i, grams in enumerate(known):
        for gram in grams:
            holders[gram].append(i)

    def nearest(text: str) -> str:
        grams = bigrams(text)
        shared = Counter(itertools.chain(*(holders[gram] for gram in sorted(grams))))
        return targets[max(shared, key=lambda i: shared[i] / (len(grams) + len(known[i])), default=0)]

    return {split: list(map(nearest, lines(folder / f"{split}.ja"))) for split in SPLITS}


def translations(folder: Path, out: Path, system: str, *words: str) -> dict[str, list[str]]:
    if system == "copy":
        return nearest_translations(folder)
    flags = "--preset", "laptop", "--data", out / "data"
    if not (out / "data").exists():
        dev = f"{folder}/dev.ja,{folder}/dev.en"
        script("armt", *flags, "--prepare", f"pairs={folder}/train.ja,{folder}/train.en", "--dev", dev)
    if system == "encoder-decoder":
        results = python(
            ROOT / "benchmarks" / "armt" / "encoder_decoder.py", out / "data", folder, *words, SECONDS
        ).json
        print(f"{results['steps']} steps in {SECONDS} s")
        return results
    trained = script("armt", *flags, "--out", out / "run", "--cache-dir", out / "cache", *words)
    print(f"{trained.seconds:.0f} s, peak {trained.peak_gib:.1f} GiB")
    outputs = {split: script("armt", "--out", out / "run", "--translate", folder / f"{split}.ja") for split in SPLITS}
    return {split: result.stdout.splitlines() for split, result in outputs.items()}


def main(folder: Path, out: Path, *system: str) -> None:
    found = translations(folder, out, *system)
    for split in SPLITS:
        references = [lines(folder / f"{split}.en")]
        chrf = sacrebleu.corpus_chrf(found[split], references).score
        bleu = sacrebleu.corpus_bleu(found[split], references, force=True).score
        print(f"{' '.join(system)}: {split} chrF {chrf:.1f}, BLEU {bleu:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
