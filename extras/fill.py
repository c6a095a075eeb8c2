"""Filling in empty cells: --fill.

The candidates are the column's own values, and the next number of a series. Each gets a few kinds of evidence from the
table, and a softmax over their weighted sum gives the confidence. No trained model is used.
"""

import csv
import io
import itertools
import math
import re
from collections import Counter, defaultdict

import numpy as np

import common
from common import note

from .questions.protocols import ReadTable, Tables
from .questions.tables import GUESS, add_up, data_rows, spell_number

# Fitted on held-out Wikipedia tables, by benchmarks/tabulm/fill.py --fit.
FILL_WEIGHTS = dict(
    frequency=0.93,
    agreement=0.63,
    dependency=4.37,
    nearness=0.89,
    series=8.34,
    unseen=2.73,
)
FILL_CANDIDATES = 12  # the softmax is over the best ones

# These bound the work for one cell, so that the time grows in proportion to the table.
MAX_VALUES = 24  # the commonest values of a column, or of a group of its rows, are candidates
NEAR_ROWS = 64  # and so are the values this many rows above and below
NEAR_COLUMNS = 24  # the first column, and this many on each side, are searched for rows that are alike


class Column:
    """Fills the gaps of one column, from counts that are made once. A value is a cell's plain text."""

    def __init__(self, table: ReadTable, c: int, reader: Tables) -> None:
        self.rows = table.rows
        self.c = c
        self.reader = reader
        self.decimal_comma = table.facts["decimal_comma"]
        self.cells = {r: table.rows[r][c] for r in data_rows(table) if not table.rows[r][c].is_null}
        values = [cell.plain for cell in self.cells.values()]
        self.texts = {cell.plain: cell.text for cell in reversed(self.cells.values())}  # the first spelling of each
        self.counts = Counter(values)
        self.commonest = [value for value, _ in self.counts.most_common(MAX_VALUES)]
        self.singletons = sum(count == 1 for count in self.counts.values())

        # For each other column: how far it decides this one, and this one's values by that one's.
        self.others: list[tuple[int, float, dict[str, tuple[int, list]]]] = []
        value_ids_R = as_ids(values)
        near = range(max(0, c - NEAR_COLUMNS), min(len(table.rows[0]), c + NEAR_COLUMNS + 1))
        for other in sorted({0, *near}):
            if other != c and values:
                causes = [table.rows[r][other].plain for r in self.cells]
                self.others.append((other, dependence(as_ids(causes), value_ids_R), group_by_cause(causes, values)))

        numbers = [(r, cell.value) for r, cell in self.cells.items() if cell.value is not None]
        steps = Counter(step_between(*pair) for pair in itertools.pairwise(numbers))
        pairs = steps.total()
        self.series_step = next((step for step, count in steps.items() if 2 * count > pairs), 0)

    def series_value(self, r: int) -> str | None:
        """The number that continues the column, if most of it and the cells around row r rise or fall by one step."""
        step = self.series_step
        near = sorted(range(max(1, r - 3), min(len(self.rows), r + 4)), key=lambda row: abs(row - r))
        known = [(row, value) for row in near if (value := self.rows[row][self.c].value) is not None][:3]
        if not step or len(known) < 3 or any(step_between(*pair) != step for pair in itertools.pairwise(known)):
            return None
        first_row, first = known[0]
        value = add_up([first, step * (r - first_row)])
        neighbours = [self.rows[row][self.c].text for row, _ in known]
        spellings = [spell_like(value, text) for text in neighbours]
        spellings += [spell_number(value), spell_number(value).replace(".", ",")]
        for text in spellings:  # the first that reads back, and does not change how its neighbours are read
            cell, *others = self.reader.read_column([text, *neighbours], self.decimal_comma, "", False)
            unchanged = [other.value for other in others] == [number for _, number in known]
            if unchanged and cell.value is not None and math.isclose(cell.value, value, abs_tol=1e-9):
                return text
        return None

    def evidence(self, r: int) -> tuple[list[str], np.ndarray]:
        """The candidates' texts, and for each the evidence that the table gives, in the order of FILL_WEIGHTS."""
        filled = len(self.cells)
        if not filled:
            return [], np.zeros((0, len(FILL_WEIGHTS)))

        # Rows that share a value with this one tend to share this column's too, the more so the rarer that value is.
        # If another column has always decided this one, as a town does its province, that is evidence of its own.
        agreement: dict[str, float] = defaultdict(float)
        dependency: dict[str, float] = defaultdict(float)
        for other, strength, groups in self.others:
            cause = self.rows[r][other]
            if cause.text and cause.plain in groups:
                alike, commonest = groups[cause.plain]
                for value, count in commonest:
                    agreement[value] = max(agreement[value], count / (alike + 1) * filled / self.counts[value])
                    dependency[value] = max(dependency[value], strength * count / alike)
        nearness: dict[str, float] = defaultdict(float)
        for row in range(r - NEAR_ROWS, r + NEAR_ROWS + 1):
            if row != r and row in self.cells:
                nearness[self.cells[row].plain] += 1 / (row - r) ** 2

        candidates = {
            self.texts[value]: dict(
                frequency=math.log(self.counts[value] / filled),
                agreement=math.log1p(agreement[value]),
                dependency=dependency[value],
                nearness=math.log1p(3 * nearness[value]),
            )
            for value in sorted({*self.commonest, *agreement, *nearness})
        }
        if following := self.series_value(r):
            candidates.setdefault(following, dict(frequency=-math.log(filled)))["series"] = 1
        # The last candidate stands for a value that the column does not have yet. After Good and Turing, that is as
        # likely as a value is to occur just once.
        candidates[""] = dict(frequency=math.log((self.singletons + 0.1) / filled), unseen=1)
        evidence = [[given.get(name, 0) for name in FILL_WEIGHTS] for given in candidates.values()]
        return list(candidates), np.array(evidence, float)

    def fill(self, r: int) -> tuple[str, float]:
        """The likeliest text for row r, and its probability. A column with no values gives nothing."""
        texts, evidence = self.evidence(r)
        if not texts:
            return "", 0.0
        scores = evidence @ list(FILL_WEIGHTS.values())
        kept = np.argsort(-scores[:-1], kind="stable")[:FILL_CANDIDATES]
        weights = np.exp(scores[[*kept, -1]])
        return texts[kept[0]], float(weights[0] / weights.sum())


def as_ids(texts: list[str]) -> np.ndarray:
    ids: dict[str, int] = {}
    return np.array([ids.setdefault(text, len(ids)) for text in texts])


def group_by_cause(causes: list[str], values: list[str]) -> dict[str, tuple[int, list]]:
    """For each cause: how many rows have it, and their commonest values, with counts."""
    groups: dict[str, list] = defaultdict(list)
    for (cause, value), count in Counter(zip(causes, values, strict=True)).most_common():
        groups[cause].append((value, count))
    return {cause: (size, groups[cause][:MAX_VALUES]) for cause, size in Counter(causes).items()}


def step_between(first: tuple[int, float], second: tuple[int, float]) -> float:
    """The change from one row to the next, between two (row, number) pairs. Rounded, so that 0.3 - 0.2 is 0.1."""
    return round((second[1] - first[1]) / (second[0] - first[0]), 6)


def spell_like(value: float, example: str) -> str:
    """With the example's unit, leading zeros and decimals: 30%, 003, 0,75."""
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


def filled_csv(table: ReadTable, reader: Tables) -> str:
    """The table with its empty cells filled. Each column that had any gets another at the end, for the confidence."""
    grid = [[cell.text for cell in row] for row in table.rows]
    has_values = [any(not cell.is_null for cell in column) for column in zip(*table.rows[1:], strict=True)]
    if not all(has_values):
        note(f"{has_values.count(False)} column(s) have no values to go by, and stay empty")
    empty = [(r, c) for r in data_rows(table) for c, text in enumerate(grid[r]) if not text and has_values[c]]
    data_cells = (cell for r in data_rows(table) for cell in table.rows[r])
    if marked := [cell.text for cell in data_cells if cell.text and cell.is_null]:
        note(f"{len(marked):,} cell(s) such as {marked[0]} are left as they are; empty them to have them filled")
    columns = sorted({c for _, c in empty})
    confidences = [[""] * len(columns) for _ in grid]
    confidences[0] = [f"{grid[0][c]} confidence".strip() for c in columns]
    delimiter = table.facts["delimiter"] or ","
    fillers = {c: Column(table, c, reader) for c in columns}
    guesses = 0
    for r, c in common.progress(empty, "filling"):
        grid[r][c], confidence = fillers[c].fill(r)
        confidences[r][columns.index(c)] = f"{confidence:.0%}"
        guesses += confidence < GUESS
    guessed = f"{guesses:,} of the values are guesses, with a confidence below {GUESS:.0%}"
    note(f"{len(empty):,} empty cell(s); {guessed}")
    return "".join(csv_line(row + more, delimiter) for row, more in zip(grid, confidences, strict=True))


def csv_line(row: list[str], delimiter: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(map(as_text, row))  # with CRLF, or a lone CR would not be quoted
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    is_number = re.fullmatch(r"[-+]([$€£]?[\d., ]+(e[-+]?\d+)?[%€]?)?", text)
    is_formula = text.startswith(("=", "+", "-", "@")) and not is_number
    return f"'{text}" if is_formula else text
