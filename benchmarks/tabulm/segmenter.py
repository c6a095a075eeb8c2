"""Stem accuracy and affix F1 of the segmenter against KinyaBERT's analyser, on the alphabetic test tokens.

./run benchmarks/one.py tabulm/segmenter FOLDER_WITH_train_plain.txt_AND_THE_REST
"""

import sys
from collections import Counter
from pathlib import Path

import timing  # noqa: F401  (makes the scripts importable)

import train_tabulm as script


def score(folder: Path, with_lexicon: bool) -> tuple[int, float, float]:
    data = {"morphology": "kinyarwanda", "lexicon": script.read_lexicon(folder / "train", None) if with_lexicon else {}}
    gold = [(word, analysis) for word, analysis in script.read_analyses(folder / "test", None) if word.isalpha()]
    stems = shared = total = 0
    for word, (_, stem, affixes) in gold:
        _, our_stem, our_affixes = script.Vocabulary.analyse(word, data)
        ours, theirs = (Counter(affix.split(":")[2] for affix in each) for each in (our_affixes, affixes))
        stems += (our_stem or word) == stem
        shared, total = shared + (ours & theirs).total(), total + ours.total() + theirs.total()
    return len(gold), round(100 * stems / len(gold), 1), round(200 * shared / total, 1)


if __name__ == "__main__":
    for name, with_lexicon in (("rules alone", False), ("lexicon, then rules", True)):
        print("{}: {} tokens, stems {}, affix F1 {}".format(name, *score(Path(sys.argv[1]), with_lexicon)))
