"""A table as the heads see it, a question about it, and an answer."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from common import Json, UserError

from .protocols import Cell, ReadTable, Tables

Place = tuple[int, int]  # a cell's row (the header is 0) and column
Result = TypeVar("Result")
ASK_CELLS = 500_000  # of a table that is asked about; the cell head needs about 4 KB for each
GUESS = 0.5  # an answer with less confidence comes with a warning


@dataclass(eq=False)
class Table:
    """What the script has read, with its reader, which also reads the numbers and dates of questions and answers."""

    name: str
    rows: list[list[Cell]]
    facts: Json
    reader: Tables
    whole: "Table | None" = None  # if these are only some rows of a table


class Question(NamedTuple):
    table: Table
    text: str
    kind: str = ""  # such as "lookup", or a file's own word
    gold: Place | None = None  # for the paper's head; None if no cell is the answer
    answers: tuple[str, ...] = ()  # several for a list


class Answer(NamedTuple):
    text: str  # empty if there is none
    source: str  # where in the table it came from, or why there is none
    confidence: float


class Computed(str):
    """A number whose point is a decimal point, whatever its table's style."""


def with_reader(table: ReadTable, reader: Tables) -> Table:
    return Table(table.name, table.rows, table.facts, reader)


def per_table(compute: Callable[[Table], Result]) -> Callable[[Table], Result]:
    """Like functools.cache, but a result is freed with its table."""
    results: WeakKeyDictionary[Table, Result] = WeakKeyDictionary()

    def cached(table: Table) -> Result:
        if table not in results:
            results[table] = compute(table)
        return results[table]

    return cached


def data_rows(table: ReadTable) -> list[int]:
    """The numbers of the rows, without the header and the totals."""
    totals = set(table.facts.get("totals", ()))
    return [r for r in range(1, len(table.rows)) if r not in totals]


@per_table
def naming_columns(table: Table) -> list[int]:
    """The columns whose cells mostly differ, so that they can name the rows. The first of words comes first."""
    distinct = []
    for c, column in enumerate(zip(*table.rows[1:], strict=True)):
        if len({cell.plain for cell in column if not cell.is_null}) > 0.6 * len(column):
            distinct.append(c)
    return sorted(distinct or [0], key=lambda c: table.facts["types"][c] in ("NUMERIC", "DATE"))


def list_some(items: Sequence[object] | np.ndarray) -> str:
    more = f" and {len(items) - 10:,} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more


def check_size(table: Table) -> None:
    if (cells := len(table.rows) * len(table.rows[0])) > ASK_CELLS:
        raise UserError(f"{table.name}: has {cells:,} cells, and a question takes at most {ASK_CELLS:,}; split it")


def list_rows(rows: Sequence[int] | np.ndarray) -> str:
    if len(rows) < 2:
        return f"row {rows[0]}" if len(rows) else "no rows"
    return f"rows {list_some(rows)}"


def describe_cell(table: Table, place: Place) -> str:
    r, c = place
    namer = next((n for n in naming_columns(table) if table.facts["types"][n] not in ("NUMERIC", "DATE")), 0)
    return f"row {r} ({table.rows[r][namer].text}), column {c + 1} ({table.rows[0][c].text})"


def add_up(values: Iterable[float]) -> float:
    """A sum in decimals, in which 0.1 + 0.2 - 0.3 is 0."""
    return float(sum(Decimal(f"{value:.15g}") for value in values))


def spell_number(value: float) -> Computed:
    """Rounded to six decimals; or below 1, to six significant digits."""
    return Computed(np.format_float_positional(value + 0.0, precision=6, fractional=abs(value) >= 1, trim="-"))


@functools.lru_cache(1 << 16)
def read_cell(reader: Tables, text: str, decimal_comma: bool = False, month_first: bool = False) -> Cell:
    return reader.read_column([text], decimal_comma, "", month_first)[0]


@per_table
def cells_by_text(table: Table) -> dict[str, Cell]:
    return {cell.text: cell for row in reversed(table.rows[1:]) for cell in row}


def read_as(table: Table, text: str) -> Cell:
    """Text from outside the table, read by its conventions. They decide what 12.500 and 03/04/2020 mean."""
    table = table.whole or table
    if isinstance(text, Computed):
        return read_cell(table.reader, text)
    conventions = table.facts.get("decimal_comma", False), bool(table.facts.get("month_first"))
    return cells_by_text(table).get(text) or read_cell(table.reader, text, *conventions)
