"""A question about a table, its answer, and whether an answer is right."""

from __future__ import annotations

import functools
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import common

if TYPE_CHECKING:
    from train_tabulm import Cell, Place, Table

    from .tabulm_script import Script


class Question(NamedTuple):
    table: Table
    text: str
    kind: str  # one of KINDS, a file's own word, or nothing
    gold: Place | None  # for the paper's head; None if no cell is the answer
    answers: tuple[str, ...] = ()  # several for a list


KINDS = ("lookup", "comparison", "aggregation", "count", "difference", "sum")
CELL_KINDS = KINDS[:3]  # these have a cell for their answer
UNANSWERABLE = "unanswerable"  # the right reply to a question of this kind is a warning


class Answer(NamedTuple):
    text: str
    source: str  # where in the table it came from
    confidence: float


def data_rows(table: Table) -> list[int]:
    """The numbers of the rows, without the header and the totals."""
    totals = set(table.facts.get("totals", ()))
    return [r for r in range(1, len(table.rows)) if r not in totals]


def naming_columns(table: Table) -> list[int]:
    """The columns whose cells mostly differ, so that they can name the rows. The first of words comes first."""
    if "naming" not in table.cache:
        distinct = []
        for c, column in enumerate(zip(*table.rows[1:], strict=True)):
            texts = {cell.plain for cell in column if cell.plain not in table.script.NULLS}
            if len(texts) > 0.6 * len(column):
                distinct.append(c)
        table.cache["naming"] = sorted(distinct or [0], key=lambda c: table.facts["types"][c] in ("NUMERIC", "DATE"))
    return table.cache["naming"]


class TableKey:
    """Stands for a table in a WeakKeyDictionary, where a model keeps what it has computed for that table."""


def key_of(table: Table) -> TableKey:
    return table.cache.setdefault("key", TableKey())


def list_rows(rows: Sequence[int] | np.ndarray) -> str:
    more = f" and {len(rows) - 10:,} more" if len(rows) > 10 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:10]))}{more}" if len(rows) else "no rows"


def describe_cell(table: Table, place: Place) -> str:
    r, c = place
    namer = next((n for n in naming_columns(table) if table.facts["types"][n] not in ("NUMERIC", "DATE")), 0)
    return f"row {r} ({table.rows[r][namer].text}), column {c + 1} ({table.rows[0][c].text})"


@functools.lru_cache(1 << 16)
def fold(text: str) -> str:
    """In lower case, without accents, and with one kind of quote and of dash."""
    text = re.sub(r"(?<=\d)[¹²³⁰⁴-⁹]+$", "*", text)  # a footnote mark, and no digit
    text = " ".join(unicodedata.normalize("NFKC", re.sub("^'(?=[-+=@])", "", text)).lower().split())
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return text.translate(str.maketrans("‘’´`“”‐‑‒–—−", "''''\"\"------"))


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


@functools.lru_cache(1 << 16)
def answer_cell(script: Script, text: str) -> Cell:
    return script.read_column([text], False)[0]


def read_as(table: Table, text: str) -> Cell:
    """Text from outside the table, read by its conventions. They decide what 12.500 and 03/04/2020 mean."""
    table = table.whole or table
    script = table.script
    if "written" not in table.cache:
        table.cache["written"] = {cell.text: cell for row in table.rows[:0:-1] for cell in row}
        table.cache["month_first"] = script.date_votes(table.cache["written"]) > 0
    if isinstance(text, script.StoredNumber):  # computed, or a JSON number
        return answer_cell(script, text)
    conventions = table.cache.get("decimal_comma", False), "", table.cache["month_first"]
    return table.cache["written"].get(text) or script.read_column([text], *conventions)[0]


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
    answers = question.answers or [table.rows[r][c].text for r, c in filter(None, [question.gold])]
    is_copied = any(cell.text == text for row in table.rows[1:] for cell in row)
    given = read_as(table, text) if is_copied else answer_cell(table.script, text)  # a computed one has a decimal point
    return bool(answers) and all(same_value(given, read_as(table, answer)) for answer in answers)


def is_right_reply(question: Question, given: Answer) -> bool:
    if question.kind == UNANSWERABLE and not question.answers:
        return given.confidence < question.table.script.GUESS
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
