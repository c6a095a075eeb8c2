"""How often --fill restores a hidden cell, beside the column's commonest value and the cell above.

    ./run benchmarks/one.py tabulm/fill FOLDER_OF_TABLES [--fit]

It hides 2,000 cells, one at a time: a random table, then a random cell of it that is not empty. With --fit, it also
prints the FILL_WEIGHTS that make the true values likeliest; do that on other tables than those of the score.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

import train_tabulm as script
from extras import fill
from extras.questions.tables import GUESS, Place, Table, data_rows, read_cell, with_reader

CELLS = 2000


def hidden_cells(tables: list[Table]) -> Iterator[tuple[Table, Place, str]]:
    """A table without one of its cells, that cell's place, and its text."""
    rng = random.Random(0)
    for _ in range(CELLS):
        table = rng.choice(tables)
        filled = [(r, c) for r in data_rows(table) for c, cell in enumerate(table.rows[r]) if cell.text]
        r, c = rng.choice(filled)
        rows = [list(row) for row in table.rows]
        rows[r][c] = read_cell(table.reader, "")
        yield replace(table, rows=rows), (r, c), table.rows[r][c].text


def fit(cases: list[tuple[np.ndarray, int]]) -> list[float]:
    evidence = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows) for rows, _ in cases], True, float("nan"))
    targets = torch.tensor([target for _, target in cases])
    weights = torch.zeros(evidence.shape[2], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weights], 0.1)
    for _ in range(500):
        logits = (evidence.nan_to_num() @ weights).masked_fill(evidence[..., 0].isnan(), -1e9)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()
    return [round(weight, 2) for weight in weights.tolist()]


def main(folder: str, fitting: bool) -> None:
    reader = script.Tables(script.parse_args(["--csv-dir", folder]))
    tables = [with_reader(table, reader) for table in reader.read_all()]
    right: Counter[str] = Counter()
    confident = []
    cases = []
    for table, (r, c), truth in hidden_cells(tables):
        column = Counter(row[c].text for row in table.rows[1:] if row[c].text)
        right["the commonest value"] += [text for text, _ in column.most_common(1)] == [truth]
        right["the cell above"] += r > 1 and table.rows[r - 1][c].text == truth
        filler = fill.Column(table, c, reader)
        text, confidence = filler.fill(r)
        right["--fill"] += text == truth
        if confidence >= GUESS:
            confident.append(text == truth)
        texts, evidence = filler.evidence(r)
        if texts:
            cases.append((evidence, texts.index(truth) if truth in texts else len(texts) - 1))
    print(f"{len(tables)} tables: " + "; ".join(f"{name} {n / CELLS:.1%}" for name, n in right.items()))
    print(f"{len(confident) / CELLS:.1%} are not marked as guesses, and {np.mean(confident):.1%} of those are right")
    if fitting:
        print(dict(zip(fill.FILL_WEIGHTS, fit(cases), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1], "--fit" in sys.argv)
