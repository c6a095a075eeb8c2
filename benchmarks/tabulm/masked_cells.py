"""Nats a token on the masked cells of unseen tables: models, a counter of the column's tokens, and unigrams.

    ./run benchmarks/one.py tabulm/masked_cells TRAINING_TABLES TEST_TABLES RUN...

The masks are those of validation, so every method sees the same windows. The runs must share one vocabulary.
Unigrams are counted on the training tables. The counter's two smoothing weights are fitted on the tables that the runs
held out, whose figures are printed too: choose settings by those, and report the test tables'.
A "copy" is a token that every other visible cell of the column (two or more) has at the same offset.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch

import train_tabulm as script
from train_tabulm import CEL, COLUMN, IS_CELL, MSK, ROW, STEM, TRUE_STEM

SMOOTHING = 2.0 ** np.arange(-3, 9, 0.5)  # the weights that are tried
RARE = 1e-4  # a token with a lower unigram probability is rare


def masked_windows(corpus: script.Corpus, spans: np.ndarray) -> list[np.ndarray]:
    return script._masked_for_evaluation(script.parse_args([]), corpus, spans)


def unigram_probs(corpus: script.Corpus) -> np.ndarray:
    """Of the tokens in the training windows' cells, with one added to every count."""
    x_NX = np.concatenate([corpus.positions_NX[start:end] for start, end in corpus.train])
    stems_N = x_NX[(x_NX[:, ROW] > 0) & (x_NX[:, STEM] != CEL), STEM]
    counts_V = np.bincount(stems_N, minlength=corpus.vocab.sizes["stem"]) + 1
    return counts_V / counts_V.sum()


def column_counts(windows: list[np.ndarray], unigram_V: np.ndarray) -> np.ndarray:
    """For each masked token: its unigram probability; its count and all counts in the column; and at its offset."""
    rows = []
    for x_TX in windows:
        stem_T = x_TX[:, STEM]
        position_T = np.arange(len(x_TX))
        offset_T = position_T - np.maximum.accumulate(position_T * (stem_T == CEL))
        visible_T = (x_TX[:, ROW] > 1) & (stem_T != CEL) & (stem_T != MSK)
        for t in np.flatnonzero(x_TX[:, IS_CELL]):
            truth = x_TX[t, TRUE_STEM]
            in_column_T = visible_T & (x_TX[:, COLUMN] == x_TX[t, COLUMN]) & (x_TX[t, ROW] > 1)
            column, aligned = stem_T[in_column_T], stem_T[in_column_T & (offset_T == offset_T[t])]
            rows.append([unigram_V[truth], sum(column == truth), len(column), sum(aligned == truth), len(aligned)])
    return np.array(rows).T


def counter_nats(counts: np.ndarray, column_weight: float, offset_weight: float) -> float:
    """Counts at the token's offset, backed off to the column's, backed off to unigrams."""
    unigram, in_column, column_size, at_offset, offset_size = counts
    column_probs = (in_column + column_weight * unigram) / (column_size + column_weight)
    return -np.log((at_offset + offset_weight * column_probs) / (offset_size + offset_weight)).mean()


@torch.no_grad()
def model_scores(trained: script.Encoder, windows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each masked token: its loss, and whether it is the model's first choice."""
    model = trained.model
    nats, right = [], []
    for first in range(0, len(windows), 32):
        some = windows[first : first + 32]
        batch = script.Batch(some, trained.device)
        masked = [start + np.flatnonzero(x_TX[:, IS_CELL]) for start, x_TX in zip(batch.starts, some, strict=True)]
        index = batch.put(np.concatenate(masked))
        logits_NV = model.stem_head(model(batch, wanted=index)[index], model.stems)
        truth_N = batch.x_NX[index, TRUE_STEM]
        nats += torch.nn.functional.cross_entropy(logits_NV, truth_N, reduction="none").tolist()
        right += (logits_NV.argmax(1) == truth_N).tolist()
    return np.array(nats), np.array(right)


def main(training_tables: Path, test_tables: Path, *runs: Path) -> None:
    models = [encoder for run in runs if (encoder := script.load(run).encoder)]
    vocabulary = models[0].vocab.data
    if any(trained.vocab.data != vocabulary for trained in models):
        sys.exit("the runs have different vocabularies, so their losses cannot be compared")
    cfg = models[0].cfg
    training = script.encode_tables(script.common.replace(cfg, csv_dir=training_tables), vocabulary)
    test = script.encode_tables(script.common.replace(cfg, csv_dir=test_tables, val_frac=0.0), vocabulary)
    unigram_V = unigram_probs(training)
    held_out = masked_windows(training, training.val)
    held_out_counts = column_counts(held_out, unigram_V)
    weights = min(itertools.product(SMOOTHING, repeat=2), key=lambda pair: counter_nats(held_out_counts, *pair))

    for name, windows in {"held-out": held_out, "test": masked_windows(test, test.train)}.items():
        counts = column_counts(windows, unigram_V)
        unigram, _, _, at_offset, offset_size = counts
        is_copy = (at_offset == offset_size) & (offset_size > 1)
        is_rare_copy = is_copy & (unigram < RARE)
        print(f"{name} tables: {len(unigram):,} masked tokens, {is_copy.sum():,} copies, {is_rare_copy.sum():,} rare")
        print(f"  unigrams: {-np.log(unigram).mean():.3f} nats")
        print(f"  the counter: {counter_nats(counts, *weights):.3f} nats")
        for run, trained in zip(runs, models, strict=True):
            nats, right = model_scores(trained, windows)
            copies = f"{right[is_copy].mean():.0%} of the copies, {right[is_rare_copy].mean():.0%} of the rare ones"
            print(f"  {run}: {nats.mean():.3f} nats; {copies}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
