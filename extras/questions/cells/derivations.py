"""The ways in which the cell head can reach an answer, and the answer that its choices give.

Shapes: Q cells (column by column), R rows, K columns, O operations, A and S chosen rows and sets of rows
"""

import contextlib
import itertools
import math
import re
from collections import Counter
from datetime import datetime
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..protocols import DATE, Cell
from ..scoring import cells_holding
from ..tables import Answer, Place, Question, Table, add_up, describe_cell, list_rows, read_as, spell_number
from ..templates import CELL_KINDS, KINDS
from ..words import cell_numbers
from .features import Matches, grid_of
from .pooling import count_log_prob

OPERATIONS = ("cell", "count", "difference", "sum", "other")  # `other` learns which questions have none of these
POINT, COUNT, DIFFERENCE, SUM, OTHER = range(len(OPERATIONS))
# What an operation chooses: the answer's cell; a difference's two cells; a sum's column, and each cell that it adds.
CHOSEN, MINUEND, SUBTRAHEND, SUMMED_COLUMN, ADDEND = range(5)


Derivation = tuple[int, list[tuple[int, int]]]  # an operation, and each of its choices as (cell, kind of choice)


def find_derivations(question: Question, matches: Matches) -> list[Derivation]:
    """Every way in which an operation gives the answer. Nobody says which is meant, so training sums over them."""
    if len(question.answers) != 1:
        return [(OTHER, [])]
    grid = grid_of(question.table)
    K, R = grid.shape
    places = cells_holding(question.table, question.answers[0])
    found: list[Derivation] = [(POINT, [(c * R + r - 1, CHOSEN)]) for r, c in places]
    number = answer_number(question)
    if number.is_integer() and 0 <= number <= R:
        found.append((COUNT, []))

    if number > 0:  # two cells of a column or row. One must be in the 8 best-matched rows, the first or the last
        named_rows = np.argsort(-matches.share_KR.max(0), kind="stable")[:8]
        named_rows = np.union1d(named_rows, np.flatnonzero(grid.is_data_R)[[0, -1]])
        anchors_KA1 = grid.number_KR[:, named_rows, None]
        in_column = np.argwhere(abs(abs(anchors_KA1 - grid.number_KR[:, None]) - number) < 1e-6)
        in_row = np.argwhere(abs(abs(anchors_KA1 - grid.number_KR[:, named_rows].T) - number) < 1e-6)
        pairs = [(c * R + named_rows[a], c * R + r) for c, a, r in in_column[:100]]
        pairs += [(c * R + named_rows[a], other * R + named_rows[a]) for c, a, other in in_row[:100]]
        both_ways = sorted({*pairs, *((b, a) for a, b in pairs)})
        found += [(DIFFERENCE, [(a, MINUEND), (b, SUBTRAHEND)]) for a, b in both_ways]

    if math.isfinite(number):  # a sum of all rows, of the first few, or of those that one column matches
        subsets = [np.arange(R) < np.array([[R], [2], [3], [4], [5], [10]]), matches.share_KR > 0]
        subsets += [matches.share_KR == 1, matches.is_best_KR, *matches.relations_3KR]
        subsets_SR = np.concatenate(subsets) & grid.is_data_R
        sums_SK = subsets_SR @ np.nan_to_num(grid.number_KR).T
        addends = set()
        for subset, c in np.argwhere(np.isclose(sums_SK, number, 1e-12, 1e-6)):
            addends.add((c, *np.flatnonzero(subsets_SR[subset] & np.isfinite(grid.number_KR[c]))))
        for c, *rows in sorted(addends):
            if len(rows) > 1:
                found.append((SUM, [(c * R, SUMMED_COLUMN), *((c * R + r, ADDEND) for r in rows)]))

    if question.kind in KINDS:  # then the operation is known
        operation = POINT if question.kind in CELL_KINDS else OPERATIONS.index(question.kind)
        found = [derivation for derivation in found if derivation[0] == operation] or found
    return found or [(OTHER, [])]


def answer_number(question: Question) -> float:
    """The answer's number, as of '12' or '12 years'; or NaN."""
    text = question.answers[0] if question.answers else ""
    for spelling in (text, re.sub(r"(?<=\d) [a-z]+$", "", text)):
        if (value := read_as(question.table, spelling).value) is not None:
            return value
    return math.nan


class Example(NamedTuple):
    question: Question
    matches: Matches
    derivations: list[Derivation]


def make_example(question: Question) -> Example:
    matches = Matches(question)
    return Example(question, matches, find_derivations(question, matches))


def spell_difference(table: Table, a: Cell, b: Cell, question: str) -> str:
    """Dates differ by days, unless years are asked for; and times by a time."""
    gap = abs(add_up([cell_numbers(table, a)[0], -cell_numbers(table, b)[0]]))
    with contextlib.suppress(ValueError):
        if a.type == b.type == DATE and "year" not in question.lower():
            first, second = (datetime.strptime(cell.plain[:10], "%Y-%m-%d") for cell in (a, b))
            return f"{abs(first - second).days} days"
    if gap >= 60 and ":" in a.text and ":" in b.text:
        minutes, seconds = divmod(gap, 60)
        padding = "0" if seconds < 10 else ""
        return f"{minutes:.0f}:{padding}{spell_number(seconds)}"
    return spell_number(gap)


def best_answer(question: Question, operations_O: Tensor, cells_Q5: Tensor, counted_R: Tensor) -> Answer:
    """Each operation's likeliest answer, and then the likeliest of those."""
    table = question.table
    grid = grid_of(table)
    K, R = grid.shape
    numbers_Q = grid.number_KR.ravel()
    probs_Q3 = cells_Q5[:, :SUMMED_COLUMN].double().exp().numpy()

    def place(q: int | np.integer) -> Place:
        return int(q % R + 1), int(q // R)

    by_text = np.bincount(grid.text_KR.ravel(), probs_Q3[:, CHOSEN])  # equal cells share their probability
    has_best_text_Q = grid.text_KR.ravel() == by_text.argmax()
    r, c = place(np.argmax(probs_Q3[:, CHOSEN] * has_best_text_Q))
    answers = {POINT: Answer(table.rows[r][c].text, describe_cell(table, (r, c)), by_text.max())}

    # Nearly sure rows are taken as sure, or in a long table their small doubts would add up.
    counted_R = counted_R.masked_fill(counted_R > 0.95, 1) * (counted_R > 0.05)
    count = round(counted_R.sum().item())
    rows = np.sort(np.argsort(-counted_R.numpy(), kind="stable")[:count])
    log_prob = count_log_prob(counted_R, torch.zeros(R, dtype=torch.int64), torch.tensor([len(rows)]))
    answers[COUNT] = Answer(str(len(rows)), f"the count of {list_rows(rows + 1)}", log_prob.exp().item())

    firsts, seconds = np.argsort(-probs_Q3[:, MINUEND : SUBTRAHEND + 1], axis=0, kind="stable")[:6].T
    gaps: Counter[str] = Counter()
    sources: dict[str, str] = {}
    for a, b in itertools.product(firsts, seconds):
        in_line = a % R == b % R or a // R == b // R
        if a != b and in_line and math.isfinite(numbers_Q[a] - numbers_Q[b]):
            minuend, subtrahend = (table.rows[r][c] for r, c in (place(a), place(b)))
            text = spell_difference(table, minuend, subtrahend, question.text)
            gaps[text] += probs_Q3[a, MINUEND] * probs_Q3[b, SUBTRAHEND]
            between = f"{describe_cell(table, place(a))} and {describe_cell(table, place(b))}"
            sources.setdefault(text, f"the difference between {between}")
    if gaps:
        [(text, prob)] = gaps.most_common(1)
        answers[DIFFERENCE] = Answer(text, sources[text], prob)

    addend_KR = cells_Q5[:, ADDEND].view(K, R).numpy() * np.isfinite(grid.number_KR) * grid.is_data_R
    log_probs_K = cells_Q5[::R, SUMMED_COLUMN].numpy() + addend_KR.clip(min=0).sum(1)
    c = int(log_probs_K.argmax())
    rows = np.flatnonzero(addend_KR[c] > 0)
    if len(rows):
        source = f"the sum of column {c + 1} ({table.rows[0][c].text}) in {list_rows(rows + 1)}"
        total = add_up(grid.number_KR[c, rows])
        answers[SUM] = Answer(spell_number(total), source, math.exp(min(0, log_probs_K[c])))

    probs_O = operations_O.exp().tolist()
    weighted = [given._replace(confidence=float(given.confidence * probs_O[o])) for o, given in answers.items()]
    return max(weighted, key=lambda given: given.confidence)
