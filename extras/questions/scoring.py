"""Whether an answer is right."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

import common

from .protocols import Cell
from .tables import GUESS, Answer, Place, Question, Table, read_as, read_cell
from .words import fold

UNANSWERABLE = "unanswerable"  # the right reply to a question of this kind is a warning
TEMPLATE_SCORES = "qa_em is measured on template questions; expect less on people's, as docs/tabulm_questions.md shows"


@functools.lru_cache(1 << 16)
def bare_text(text: str) -> str:
    """As WikiTableQuestions compares texts: without footnote marks, a last parenthesis, outer quotes or a full stop."""
    text = fold(text[:2000])
    before = None
    while text != before:
        before = text
        text = re.sub(r"(?<=.)(\[[^]]*\]|[•♦†‡*#+]| \([^)]*\))$", "", text).strip()
        text = re.sub(r'^"([^"]*)"$', r"\1", text)
    return text.removesuffix(".")


def same_value(a: Cell, b: Cell) -> bool:
    """Numbers are compared as numbers, dates as dates, and the rest as text."""
    if a.value is not None and b.value is not None:
        return math.isclose(a.value, b.value, rel_tol=1e-12, abs_tol=1e-6)
    return a.plain == b.plain or bare_text(a.text) == bare_text(b.text)


def cells_holding(table: Table, answer: str) -> list[Place]:
    """A header is never the answer."""
    wanted = read_as(table, answer)
    return [(r, c) for r, row in enumerate(table.rows) for c, cell in enumerate(row) if r and same_value(cell, wanted)]


def is_right(question: Question, text: str) -> bool:
    """A model gives one value, so a question whose answer is a list of several counts as wrong."""
    table = question.table
    is_copied = any(cell.text == text for row in table.rows[1:] for cell in row)
    given = read_as(table, text) if is_copied else read_cell(table.reader, text)  # a computed one has a decimal point
    return bool(question.answers) and all(same_value(given, read_as(table, answer)) for answer in question.answers)


def is_right_reply(question: Question, given: Answer) -> bool:
    if question.kind == UNANSWERABLE and not question.answers:
        return given.confidence < GUESS
    return is_right(question, given.text)


def score_answers(answered: Iterable[tuple[Question, Answer]]) -> dict[str, float]:
    """Percent right, in all and by kind, over all ranks. `qa_first_row` guesses that row, and is told the column."""
    marks = []
    for question, given in answered:
        in_first_row = any(is_right(question, cell.text) for cell in question.table.rows[1])
        marks.append((question.kind, is_right_reply(question, given), in_first_row))
    by_suffix = defaultdict(list)
    for kind, *mark in itertools.chain(*common.gather(marks)):
        for suffix in {"", f"_{kind}" if kind else ""}:
            by_suffix[suffix].append(mark)
    scores = {}
    for suffix, kind_marks in sorted(by_suffix.items()):
        em, first_row = (100 * np.mean(kind_marks, axis=0)).tolist()
        scores[f"qa_em{suffix}"] = round(em, 1)
        scores[f"qa_first_row{suffix}"] = round(first_row, 1)
        scores[f"qa_n{suffix}"] = float(len(kind_marks))
    return scores
