"""A query of one step, and running it on a table. R is the rows, without the header and totals; M, mentions."""

import math
import operator
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ..tables import Answer, Table, add_up, describe_cell, list_rows, spell_number
from .links import AMOUNT, DATE, NAMING_SHARE, TEXT, Mention, schema_of

COLUMNS_USED = dict(lookup=1, count=0, distinct=1, sum=1, mean=1, highest=2, lowest=2, difference=2, other=0)
OPERATIONS = list(COLUMNS_USED)
RELATIONS = {
    "=": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
}
AMBIGUOUS = 0.4  # the confidence of an answer when the table allows another; it draws a warning


class Query(NamedTuple):
    operation: str
    shown: int  # the column that the answer comes from
    measured: int  # the column that is ranked or subtracted
    conditions: list[tuple[Mention, str]]  # each with one of RELATIONS

    def columns(self) -> list[int]:
        """Those that the answer depends on."""
        used = [self.shown, self.measured][: COLUMNS_USED[self.operation]]
        return used + [mention.column for mention, _ in self.conditions]


def clauses(conditions: list[tuple[Mention, str]]) -> list[tuple[list[Mention], str]]:
    """What must all hold. Several values of one column are alternatives, as in "North and South"."""
    grouped = defaultdict(list)
    for number, (mention, relation) in enumerate(conditions):
        grouped[mention.column if relation == "=" else -1 - number, relation].append(mention)
    return [(mentions, relation) for (_, relation), mentions in grouped.items()]


def select_rows(conditions: list[tuple[Mention, str]], R: int) -> np.ndarray:
    meets_R = np.ones(R, bool)
    for mentions, relation in clauses(conditions):
        signs_MR = np.array([mention.signs_R for mention in mentions])
        meets_R &= (RELATIONS[relation](signs_MR, 0) & ~np.isnan(signs_MR)).any(0)
    return np.flatnonzero(meets_R)


def describe_conditions(table: Table, conditions: list[tuple[Mention, str]]) -> str:
    """Such as "where Branch = North or South, and Amount > 1200"."""
    parts = []
    for mentions, relation in clauses(conditions):
        title = table.rows[0][mentions[0].column].text
        parts.append(f"{title} {relation} {' or '.join(mention.value for mention in mentions)}")
    return f"where {', and '.join(parts)}"


class Selection:
    """A query's rows and columns. Each of OPERATIONS is a method, which gives None if the table holds no answer."""

    def __init__(self, table: Table, query: Query) -> None:
        self.table = table
        self.query = query
        schema = schema_of(table)
        self.numbers = np.array(schema.rows)  # of the rows, as the user counts them
        self.shown = schema.columns[query.shown]
        self.measured = schema.columns[query.measured]
        self.rows = select_rows(query.conditions, len(schema.rows))
        self.filled = self.rows[self.shown.value_R[self.rows] >= 0]
        self.addends = self.rows[np.isfinite(self.shown.keys_R[self.rows])]

    def computed(self, value: float, name: str, rows: np.ndarray, confidence: float = 1) -> Answer:
        column = f"column {self.query.shown + 1} ({self.shown.title})"
        source = f"the {name} of {column} in {list_rows(self.numbers[rows])}"
        return Answer(spell_number(value), source, confidence)

    def cell(self, rows: np.ndarray) -> Answer | None:
        """The shown cell of these rows, which should agree."""
        values = set(self.shown.value_R[rows])
        if not values or self.shown.value_R[rows[0]] < 0:
            return None
        source = describe_cell(self.table, (int(self.numbers[rows[0]]), self.query.shown))
        if len(values) > 1:
            source += f"; but {list_rows(self.numbers[rows])} all fit"
        return Answer(self.shown.cells[rows[0]].text, source, AMBIGUOUS if len(values) > 1 else 1)

    def lookup(self) -> Answer | None:
        stated = {mention.column for mention, relation in self.query.conditions if relation == "="}
        if (not self.query.conditions and len(self.rows) > 1) or (stated == {self.query.shown} and len(self.rows) > 1):
            return None
        if self.shown.kind == AMOUNT and len(set(self.shown.keys_R[self.addends])) > 1:  # "Sales in the North?"
            return self.computed(add_up(self.shown.keys_R[self.addends]), "sum", self.addends, AMBIGUOUS)
        return self.cell(self.filled)

    def count(self) -> Answer:
        is_absent = any(relation == "=" and 0 not in mention.signs_R for mention, relation in self.query.conditions)
        source = f"the count of {list_rows(self.numbers[self.rows])}"
        return Answer(spell_number(len(self.rows)), source, AMBIGUOUS if is_absent else 1)

    def distinct(self) -> Answer:
        values = len(set(self.shown.value_R[self.filled]))
        if values == len(self.rows):
            return self.count()
        return self.computed(values, "count of distinct values", self.filled)

    def sum(self) -> Answer | None:
        if self.shown.kind != AMOUNT or not len(self.addends):
            return None
        if len(self.addends) == 1:
            return self.cell(self.addends)
        return self.computed(add_up(self.shown.keys_R[self.addends]), "sum", self.addends)

    def mean(self) -> Answer | None:
        if self.shown.kind != AMOUNT or len(self.addends) < 2:
            return self.sum()
        return self.computed(add_up(self.shown.keys_R[self.addends]) / len(self.addends), "mean", self.addends)

    def highest(self, sign: int = 1) -> Answer | None:
        rows = self.rows[np.isfinite(self.measured.keys_R[self.rows])]
        if not len(rows):
            return None
        keys = sign * self.measured.keys_R[rows]
        best = rows[keys == keys.max()]
        given = self.cell(best)
        if not given or self.shown is self.measured:
            return given
        extreme = "highest" if sign > 0 else "lowest"
        given = given._replace(source=f"{given.source}; by the {extreme} {self.measured.title}")
        if self.measured.kind == AMOUNT and self.shown.kind != AMOUNT and self.shown.distinct_share < NAMING_SHARE:
            totals: Counter[int] = Counter()  # "Which region sold most?" may ask for one row, or for a total
            for value, key in zip(self.shown.value_R[rows], keys, strict=True):
                totals[value] += key
            if totals[self.shown.value_R[best[0]]] < max(totals.values()):
                return Answer(given.text, f"{given.source} of one row, and not of a total", AMBIGUOUS)
        return given

    def lowest(self) -> Answer | None:
        return self.highest(-1)

    def difference(self) -> Answer | None:
        """Between two rows of a column, or two columns of a row."""
        columns = dict.fromkeys([self.query.shown, self.query.measured])
        places = [(int(self.numbers[row]), c) for row in self.rows[:3] for c in columns]
        if len(places) != 2 or self.shown.kind == TEXT or self.shown.kind != self.measured.kind:
            return None
        gap = abs(add_up([self.shown.keys_R[self.rows[0]], -self.measured.keys_R[self.rows[-1]]]))
        if not math.isfinite(gap) or (self.shown.kind == DATE and gap % 10000):
            return None
        source = "the difference between " + " and ".join(describe_cell(self.table, place) for place in places)
        return Answer(spell_number(gap / 10000 if self.shown.kind == DATE else gap), source, 1)

    def other(self) -> None:
        """A list, a yes or no, a median, and whatever else is no query of one step."""


def run_query(table: Table, query: Query) -> Answer | None:
    return getattr(Selection(table, query), query.operation)()
