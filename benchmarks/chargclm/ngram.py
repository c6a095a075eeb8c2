"""A trivial baseline: count n-grams, and interpolate them by Kneser-Ney. Prints the last tenth's loss.

python benchmarks/chargclm/ngram.py TEXT|tokens.bin LONGEST
"""

import json
import sys
from pathlib import Path

import numpy as np

DISCOUNT = 0.8


def look_up(keys: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[at] == wanted, values[at], 0)


def main(path: Path, longest: int) -> None:
    dtype = np.uint16 if path.suffix == ".bin" else np.uint8  # tokens from the cache of train_riemann.py, or bytes
    alphabet, ids = np.unique(np.fromfile(path, dtype), return_inverse=True)
    V = len(alphabet)
    split = int(0.9 * len(ids))
    grams = [ids]  # grams[n][t] numbers the n + 1 characters that end at t
    for back in range(1, longest):
        grams.append(grams[-1] + np.roll(ids, back) * V**back)

    probs = np.full(len(ids) - split, 1 / V)
    for n, gram in enumerate(grams):
        seen = gram[longest:split]
        if n + 1 < longest:  # a shorter n-gram counts once for each distinct character before it
            seen = np.unique(grams[n + 1][longest:split]) % V ** (n + 1)
        keys, counts = np.unique(seen, return_counts=True)
        contexts, firsts, kinds = np.unique(keys // V, return_index=True, return_counts=True)
        wanted = gram[split:]
        total = look_up(contexts, np.add.reduceat(counts, firsts), wanted // V)
        mass = (look_up(keys, counts, wanted) - DISCOUNT).clip(min=0)
        mass += DISCOUNT * look_up(contexts, kinds, wanted // V) * probs
        probs = np.where(total > 0, mass / total.clip(min=1), probs)
    print(json.dumps({"val_loss": -np.log(probs).mean()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
