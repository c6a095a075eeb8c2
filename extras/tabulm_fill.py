"""Filling in empty cells: --fill.

The candidates are the column's own values, and the next number of a series. Each gets a few kinds of evidence, of
which one is TabuLM's probability for it in the masked cell. A softmax over their weighted sum gives the confidence.
"""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch

import common
from common import note

from .tabulm_questions import answer_cell, data_rows

if TYPE_CHECKING:
    from train_tabulm import EncodedCells, Place, Table, TrainedModel

    from .tabulm_script import Script

# Fitted on held-out Wikipedia tables, by benchmarks/tabulm/fill.py --fit.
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

# These bound the work for one cell, so that the time grows in proportion to the table.
_MAX_VALUES = 24  # the commonest values of a column, or of a group of its rows, are candidates
_NEAR_ROWS = 64  # and so are the values this many rows above and below
_NEAR_COLUMNS = 24  # the first column, and this many on each side, are searched for rows that are alike
_MODEL_COLUMNS = 2  # TabuLM reads the first column, and this many on each side


def _columns_around(table: Table, c: int, reach: int) -> list[int]:
    return sorted({0, *range(max(0, c - reach), min(len(table.rows[0]), c + reach + 1))})


class _Column:
    """What is counted once for all the gaps of a column. A value is a cell's plain text."""

    def __init__(self, table: Table, c: int) -> None:
        self.cells = {r: table.rows[r][c] for r in data_rows(table) if table.rows[r][c].plain not in table.script.NULLS}
        values = [cell.plain for cell in self.cells.values()]
        self.texts = {cell.plain: cell.text for cell in reversed(self.cells.values())}  # the first spelling of each
        self.counts = Counter(values)
        self.commonest = [value for value, _ in self.counts.most_common(_MAX_VALUES)]
        self.singletons = sum(count == 1 for count in self.counts.values())

        # For each other column: how far it decides this one, and this one's values by that one's.
        self.others: list[tuple[int, float, dict[str, tuple[int, list]]]] = []
        value_ids_R = _ids(values)
        for other in _columns_around(table, c, _NEAR_COLUMNS):
            if other != c and values:
                causes = [table.rows[r][other].plain for r in self.cells]
                self.others.append((other, dependence(_ids(causes), value_ids_R), _group(causes, values)))

        numbers = [(r, cell.value) for r, cell in self.cells.items() if cell.value is not None]
        steps = Counter(_step(*pair) for pair in itertools.pairwise(numbers))
        pairs = steps.total()
        self.series_step = next((step for step, count in steps.items() if 2 * count > pairs), 0)


def _column(table: Table, c: int) -> _Column:
    if (key := f"column {c}") not in table.cache:
        table.cache[key] = _Column(table, c)
    return table.cache[key]


def _ids(texts: list[str]) -> np.ndarray:
    ids: dict[str, int] = {}
    return np.array([ids.setdefault(text, len(ids)) for text in texts])


def _group(causes: list[str], values: list[str]) -> dict[str, tuple[int, list]]:
    """For each cause: how many rows have it, and their commonest values, with counts."""
    groups: dict[str, list] = defaultdict(list)
    for (cause, value), count in Counter(zip(causes, values, strict=True)).most_common():
        groups[cause].append((value, count))
    return {cause: (size, groups[cause][:_MAX_VALUES]) for cause, size in Counter(causes).items()}


def _step(first: tuple[int, float], second: tuple[int, float]) -> float:
    """The change from one row to the next, between two (row, number) pairs. Rounded, so that 0.3 - 0.2 is 0.1."""
    return round((second[1] - first[1]) / (second[0] - first[0]), 6)


def series_value(table: Table, place: Place) -> str | None:
    """The number that continues the column, if most of it and the cells around this one rise or fall by one step."""
    script = table.script
    r, c = place
    step = _column(table, c).series_step
    near = sorted(range(max(1, r - 3), min(len(table.rows), r + 4)), key=lambda row: abs(row - r))
    known = [(row, value) for row in near if (value := table.rows[row][c].value) is not None][:3]
    if not step or len(known) < 3 or any(_step(*pair) != step for pair in itertools.pairwise(known)):
        return None
    first_row, first = known[0]
    value = first + step * (r - first_row)
    neighbours = [table.rows[row][c].text for row, _ in known]
    spellings = [spell_like(value, text) for text in neighbours]
    spellings += [script.spell_number(value), script.spell_number(value).replace(".", ",")]
    for text in spellings:  # the first that reads back
        cell = script.read_column([text, *neighbours], table.cache.get("decimal_comma", False))[0]
        if cell.value is not None and math.isclose(cell.value, value, abs_tol=1e-9):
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
    column = _column(table, c)
    filled = len(column.cells)
    if not filled:
        return [], np.zeros((0, len(FILL_WEIGHTS)))

    # Rows that share a value with this one tend to share this column's too, the more so the rarer that value is.
    # If another column has always decided this one, as a town does its province, that is evidence of its own.
    agreement: dict[str, float] = defaultdict(float)
    dependency: dict[str, float] = defaultdict(float)
    for other, strength, groups in column.others:
        cause = table.rows[r][other]
        if cause.text and cause.plain in groups:
            alike, commonest = groups[cause.plain]
            for value, count in commonest:
                agreement[value] = max(agreement[value], count / (alike + 1) * filled / column.counts[value])
                dependency[value] = max(dependency[value], strength * count / alike)
    nearness: dict[str, float] = defaultdict(float)
    for row in range(r - _NEAR_ROWS, r + _NEAR_ROWS + 1):
        if row != r and row in column.cells:
            nearness[column.cells[row].plain] += 1 / (row - r) ** 2

    candidates = {
        column.texts[value]: dict(
            frequency=math.log(column.counts[value] / filled),
            agreement=math.log1p(agreement[value]),
            dependency=dependency[value],
            nearness=math.log1p(3 * nearness[value]),
        )
        for value in sorted({*column.commonest, *agreement, *nearness})
    }
    if following := series_value(table, place):
        candidates.setdefault(following, dict(frequency=-math.log(filled)))["series"] = 1
    # The last candidate stands for a value that the column does not have yet. After Good and Turing, that is as likely
    # as a value is to occur just once.
    candidates[""] = dict(frequency=math.log((column.singletons + 0.1) / filled), unseen=1)
    evidence = [[given.get(name, 0) for name in FILL_WEIGHTS] for given in candidates.values()]
    return list(candidates), np.array(evidence, float)


def masked_window(script: Script, cells: EncodedCells, place: Place, length: int, limit: int) -> np.ndarray:
    """The window that holds the cell, which is masked as in pre-training and has `length` positions."""
    r, c = place
    cells = [list(row) for row in cells]
    cells[r][c] = np.array([script.marker(script.CEL), *[script.marker(script.MSK)] * length], np.int32)
    cells[r][c][:, script.TYPE] = script.TEXT  # so that `windows` takes it for a cell; hidden again below
    windows = script.windows(cells, [script.marker(script.CLS)], limit)
    sequence_TX = next(x_TX for x_TX, _ in windows if script.MSK in x_TX[:, script.STEM])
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
    columns = _columns_around(table, c, _MODEL_COLUMNS)
    cells, _ = script.encode_cells([[table.rows[row][column] for column in columns] for row in rows], vocab, cfg)
    own = columns.index(c)
    in_table = cells, (rows.index(r), own)
    alone = [[cells[0][own]], [cells[1][own]]], (1, 0)  # the title, and one cell to mask
    encoded = [
        vocab.encode(answer_cell(script, text).plain, script.cell_limit(cfg))[0] or [script.marker(script.UNK)]
        for text in texts
    ]
    lengths = sorted(set(map(len, encoded)))
    sequences = [
        masked_window(script, *context, length, cfg.max_seq_len) for context in (in_table, alone) for length in lengths
    ]
    batch = script.Batch(sequences, trained.device)
    masks = [
        start + np.flatnonzero(x_TX[:, script.STEM] == script.MSK)
        for start, x_TX in zip(batch.starts, sequences, strict=True)
    ]
    states_NC = model(batch).index_select(0, batch.put(np.concatenate(masks)))
    in_table_NV, alone_NV = model.stem_head(states_NC, model.stems).log_softmax(1).cpu().chunk(2)
    gains = dict(zip(lengths, (in_table_NV - alone_NV).split(lengths), strict=True))
    totals = []
    for x_TX in encoded:
        gain_TV = gains[len(x_TX)]
        totals.append(sum(gain_TV[t, x_X[script.STEM]] for t, x_X in enumerate(x_TX)))
    return np.array(totals)


def fill_candidates(trained: TrainedModel, table: Table, place: Place) -> tuple[list[str], np.ndarray]:
    """The likeliest candidates with all their evidence, and last the stand-in for any other value."""
    texts, evidence = fill_evidence(table, place)
    if not texts:
        return texts, evidence
    scores = evidence[:-1] @ list(FILL_WEIGHTS.values())
    kept = [*np.argsort(-scores, kind="stable")[:FILL_CANDIDATES], -1]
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
    data_cells = (cell for r in data_rows(table) for cell in table.rows[r])
    if marked := [cell.text for cell in data_cells if cell.text and cell.plain in script.NULLS]:
        note(f"{len(marked):,} cell(s) such as {marked[0]} are left as they are; empty them to have them filled")
    columns = sorted({c for _, c in empty})
    confidences = [[""] * len(columns) for _ in grid]
    confidences[0] = [f"{grid[0][c]} confidence".strip() for c in columns]
    delimiter = table.facts["delimiter"] or ","
    guesses = 0
    for r, c in common.progress(empty, "filling"):
        grid[r][c], confidence = fill_cell(trained, table, (r, c))
        confidences[r][columns.index(c)] = f"{confidence:.0%}"
        guesses += confidence < script.GUESS
    guessed = f"{guesses:,} of the values are guesses, with a confidence below {script.GUESS:.0%}"
    note(f"{len(empty):,} empty cell(s); {guessed}")
    return "".join(_csv_line(row + more, delimiter) for row, more in zip(grid, confidences, strict=True))


def _csv_line(row: list[str], delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(as_text, row))  # with CRLF, or a lone CR would not be quoted
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    is_number = re.fullmatch(r"[-+]([$€£]?[\d., ]+(e[-+]?\d+)?[%€]?)?", text)
    is_formula = text.startswith(("=", "+", "-", "@")) and not is_number
    return f"'{text}" if is_formula else text
