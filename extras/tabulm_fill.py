"""Filling in empty cells: --fill.

The candidates are the column's own values, and the next number of a series. Each gets a few kinds of evidence, of
which one is TabuLM's probability for it in the masked cell. A softmax over their weighted sum gives the confidence.
"""

from __future__ import annotations

import csv
import io
import math
import re
from typing import TYPE_CHECKING

import numpy as np
import torch

import common
from common import note

from .tabulm_features import grid_of
from .tabulm_questions import answer_cell, data_rows

if TYPE_CHECKING:
    from train_tabulm import EncodedCells, Place, Table, TrainedModel

    from .tabulm_script import Script

# docs/tabulm.md says how these were fitted.
FILL_WEIGHTS = dict(
    frequency=0.93,
    agreement=0.63,
    dependency=4.37,
    nearness=0.89,
    series=8.34,
    unseen=2.73,
    model=0.01,
)
FILL_CANDIDATES = 12  # how many candidates TabuLM scores


def series_value(table: Table, place: Place) -> str | None:
    """The number that continues the column, if those around the cell rise or fall by equal steps."""
    script = table.script
    r, c = place
    near = sorted(range(max(1, r - 3), min(len(table.rows), r + 4)), key=lambda row: abs(row - r))
    known = [(row, value) for row in near if (value := table.rows[row][c].value) is not None][:3]
    if len(known) < 3:
        return None
    (first_row, first), *others = known
    steps = [(value - first) / (row - first_row) for row, value in others]
    if not steps[0] or not math.isclose(*steps):
        return None
    value = first + steps[0] * (r - first_row)
    neighbours = [table.rows[row][c].text for row, _ in known]
    spellings = [spell_like(value, text) for text in neighbours]
    for text in [
        *spellings,
        script.spell_number(value),
        script.spell_number(value).replace(".", ","),
    ]:  # the first that reads back
        cell = script.read_column([text, *neighbours], table.cache.get("decimal_comma", False))[0]
        if cell.value is not None and math.isclose(cell.value, value):
            return text
    return None


def spell_like(value: float, example: str) -> str:
    """With the example's unit, leading zeros and decimals: 30%, 003, 1,125."""
    found = re.fullmatch(r"([^\d-]*)(\d+)(?:([.,])(\d+))?(\D*)", example)
    if not found:
        return ""
    before, whole, mark, decimals, after = found.groups("")
    digits = f"{value:.{len(decimals)}f}".replace(".", mark)
    return before + digits.zfill(len(whole + mark + decimals) if whole[0] == "0" else 0) + after


def dependence(cause_R: np.ndarray, effect_R: np.ndarray) -> float:
    """Near 1 if rows with equal causes have equal effects, and there are enough such rows to tell.

    It is 0 if they agree no more often than any two rows do, as when nearly all rows have the same cause.
    """

    def equal_pairs(values_R: np.ndarray) -> int:
        counts = np.unique(values_R, return_counts=True)[1]
        return (counts * (counts - 1) // 2).sum()

    R = len(cause_R)
    agreement = equal_pairs(cause_R * R + effect_R) / (equal_pairs(cause_R) + 0.5)
    chance = equal_pairs(effect_R) / (R * (R - 1) / 2 + 0.5)
    return max(0, (agreement - chance) / (1 - chance)) ** 2


def fill_evidence(table: Table, place: Place) -> tuple[list[str], np.ndarray]:
    """The candidates' texts, and for each the evidence that the table gives, in the order of FILL_WEIGHTS."""
    r, c = place
    grid = grid_of(table)
    K, R = grid.shape
    if (key := f"filled {c}") not in table.cache:
        table.cache[key] = np.array([row[c].plain not in table.script.NULLS for row in table.rows[1:]]) & grid.is_data_R
    voters = np.flatnonzero(table.cache[key])
    if not len(voters):
        return [], np.zeros((0, len(FILL_WEIGHTS)))
    _, firsts, vote_R = np.unique(grid.text_KR[c, voters], return_index=True, return_inverse=True)
    texts = [table.rows[voters[first] + 1][c].text for first in firsts]
    counts = np.bincount(vote_R)

    # Rows that share a value with this one tend to share this column's too, the more so the rarer that value is.
    # If another column has always decided this one, as a town does its province, that is evidence of its own.
    agreement = np.zeros(len(texts))
    dependency = np.zeros(len(texts))
    for other in range(K):
        is_alike_R = grid.text_KR[other, voters] == grid.text_KR[other, r - 1]
        if other != c and table.rows[r][other].text and is_alike_R.any():
            alike = np.bincount(vote_R, is_alike_R, len(texts))
            agreement = np.maximum(agreement, np.log1p(alike / (alike.sum() + 1) * len(voters) / counts))
            if (key := f"{other} decides {c}") not in table.cache:
                table.cache[key] = dependence(grid.text_KR[other, voters], vote_R)
            dependency = np.maximum(dependency, table.cache[key] * alike / alike.sum())
    nearness = np.log1p(3 * np.bincount(vote_R, 1 / (voters + 1 - r) ** 2))
    frequency = np.log(counts / len(voters))
    columns = dict(frequency=frequency, agreement=agreement, dependency=dependency, nearness=nearness)
    evidence = np.column_stack([columns.get(name, np.zeros(len(texts))) for name in FILL_WEIGHTS])

    def row_of(**given: float) -> list[float]:
        return [given.get(name, 0) for name in FILL_WEIGHTS]

    if following := series_value(table, place):
        if following not in texts:
            texts.append(following)
            evidence = np.vstack([evidence, row_of(frequency=-math.log(len(voters)))])
        evidence[texts.index(following)] += row_of(series=1)
    # The last candidate stands for a value that the column does not have yet. After Good and Turing, that is as likely
    # as a value is to occur just once.
    unseen = row_of(frequency=math.log(((counts == 1).sum() + 0.1) / len(voters)), unseen=1)
    return [*texts, ""], np.vstack([evidence, unseen])


def masked_window(script: Script, cells: EncodedCells, place: Place, length: int, limit: int) -> np.ndarray:
    """The window that holds the cell, which is masked as in pre-training and has `length` positions."""
    r, c = place
    cells = [list(row) for row in cells]
    cells[r][c] = np.array([script.marker(script.CEL), *[script.marker(script.MSK)] * length], np.int32)
    cells[r][c][:, script.TYPE] = script.TEXT  # so that `windows` takes it for a cell; hidden again below
    sequence_TX = next(
        x_TX
        for x_TX, _ in script.windows(cells, [script.marker(script.CLS)], limit)
        if script.MSK in x_TX[:, script.STEM]
    )
    first = np.argmax(sequence_TX[:, script.STEM] == script.MSK)
    sequence_TX[first - 1 : first + length, script.TYPE] = 0
    return sequence_TX


@torch.no_grad()
def model_evidence(trained: TrainedModel, table: Table, place: Place, texts: list[str]) -> np.ndarray:
    """How much likelier TabuLM finds each text in this cell, than in a table with nothing but the column's title."""
    script = table.script
    model, vocab, cfg = trained.model, trained.vocab, trained.cfg
    r, c = place
    rows = [0, *range(max(1, r - 1), min(len(table.rows), r + 4))]
    cells, _ = script.encode_cells([table.rows[row] for row in rows], vocab, cfg)
    contexts = (cells, (rows.index(r), c)), ([[cells[0][c]], [cells[1][c]]], (1, 0))
    encoded = [
        vocab.encode(answer_cell(script, text).plain, script.cell_limit(cfg))[0] or [script.marker(script.UNK)]
        for text in texts
    ]
    lengths = sorted(set(map(len, encoded)))
    sequences = [masked_window(script, *context, length, cfg.max_seq_len) for context in contexts for length in lengths]
    batch = script.Batch(sequences, trained.device)
    masks = [
        start + np.flatnonzero(x_TX[:, script.STEM] == script.MSK)
        for start, x_TX in zip(batch.starts, sequences, strict=True)
    ]
    states_NC = model(batch).index_select(0, batch.put(np.concatenate(masks)))
    in_table_NV, alone_NV = model.stem_head(states_NC, model.stems).log_softmax(1).cpu().chunk(2)
    gains = dict(zip(lengths, (in_table_NV - alone_NV).split(lengths), strict=True))
    return np.array([sum(gains[len(x_TX)][t, x_X[script.STEM]] for t, x_X in enumerate(x_TX)) for x_TX in encoded])


def fill_candidates(trained: TrainedModel, table: Table, place: Place) -> tuple[list[str], np.ndarray]:
    """The likeliest candidates with all their evidence, and last the stand-in for any other value."""
    texts, evidence = fill_evidence(table, place)
    if not texts:
        return texts, evidence
    kept = [*np.argsort(-evidence[:-1] @ list(FILL_WEIGHTS.values()), kind="stable")[:FILL_CANDIDATES], -1]
    texts = [texts[i] for i in kept]
    evidence = evidence[kept]
    gains = model_evidence(trained, table, place, texts[:-1])
    evidence[:-1, list(FILL_WEIGHTS).index("model")] = gains - gains.mean()
    return texts, evidence


def fill_cell(trained: TrainedModel, table: Table, place: Place) -> tuple[str, float]:
    """The likeliest text for an empty cell, and its probability. A column with no values gives nothing."""
    texts, evidence = fill_candidates(trained, table, place)
    if not texts:
        return "", 0.0
    probs = torch.tensor(evidence @ list(FILL_WEIGHTS.values())).softmax(0)[:-1]
    return texts[int(probs.argmax())], probs.max().item()


def filled_csv(trained: TrainedModel, table: Table) -> str:
    """The table with its empty cells filled. Each column that had any gets another at the end, for the confidence."""
    script = table.script
    grid = [[cell.text for cell in row] for row in table.rows]
    has_values = [
        any(cell.plain not in script.NULLS for cell in column) for column in zip(*table.rows[1:], strict=True)
    ]
    if not all(has_values):
        note(f"{has_values.count(False)} column(s) have no values to go by, and stay empty")
    empty = [(r, c) for r in data_rows(table) for c, text in enumerate(grid[r]) if not text and has_values[c]]
    if marked := [
        cell.text for r in data_rows(table) for cell in table.rows[r] if cell.text and cell.plain in script.NULLS
    ]:
        note(f"{len(marked):,} cell(s) such as {marked[0]} are left as they are; empty them to have them filled")
    columns = sorted({c for _, c in empty})
    confidences = [[f"{grid[0][c]} confidence".strip() for c in columns], *([""] * len(columns) for _ in grid[1:])]
    delimiter = table.facts["delimiter"] or ","
    guesses = 0
    for r, c in common.progress(empty, "filling"):
        grid[r][c], confidence = fill_cell(trained, table, (r, c))
        confidences[r][columns.index(c)] = f"{confidence:.0%}"
        guesses += confidence < script.GUESS
    guessed = f"{guesses:,} of the values are guesses, with a confidence below {script.GUESS:.0%}"
    note(f"{len(empty):,} empty cell(s); {guessed}")
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows(map(as_text, row + more) for row, more in zip(grid, confidences, strict=True))
    return text.getvalue()


def as_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    is_number = re.fullmatch(r"[-+]([$€£]?[\d., ]+(e[-+]?\d+)?[%€]?)?", text)
    is_formula = text.startswith(("=", "+", "-", "@")) and not is_number
    return f"'{text}" if is_formula else text
