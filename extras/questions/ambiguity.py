"""Withholding an answer that turns on what its table leaves open: the order of day and month, or mixed units.

The question is asked again under each other reading of the table. The answer stands only if all agree.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .head import Head
from .protocols import DATE, Cell
from .tables import Answer, Question, Table, data_rows, per_table
from .words import MONTH, cell_numbers, normalise

# A symbol, or a code such as CHF. It is looked for in the text of what the reader has taken as a bare number.
CURRENCY = re.compile(r"(?:\b[a-z]{1,2})?[$¢£¥฿₠-₿円元]|(?<![a-z[(])[a-złč]{2,4}(?![a-z])")
SAME_CURRENCY = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "jpy": "¥", "円": "¥", "inr": "₹", "frw": "rwf"}
NO_UNITS = {"st", "nd", "rd", "th", "mn", "bn", "ca"}  # ordinals, scales, and circa
QUANTITY = re.compile(r"-?[\d.,]+(?:e[-+]?\d+)? ?((?:[^\W\d_]|[°%/]){1,12}[23]?|(?: \d+)?/\d+|)")  # and its unit
LIKE_A_DATE = re.compile(rf"\d+ ?{MONTH}|\d{{3}}0s|(\d{{4}}|0\d)/\d+")  # 3 May, 1980s, and the season 1998/99
SHORT_DATE = r"\b\d\d?[-/]\d\d?[-/]\d\d"  # as in 02/09/2024
SHIFT = 1e13  # between two units, in another reading: so large that the unit decides any comparison


def unit_of(cell: Cell) -> str | None:
    """Such as km, $ or a fraction's /4. It is empty for a bare number, and None for what is no quantity."""
    found = QUANTITY.fullmatch(cell.plain)
    if not found or cell.is_null or LIKE_A_DATE.fullmatch(cell.plain):
        return None
    units = [re.sub(r"(?<=\w\w)s$", "", found[1].strip())] if found[1] else CURRENCY.findall(normalise(cell.text))
    return next((SAME_CURRENCY.get(unit, unit) for unit in units if unit not in NO_UNITS), "")


def mixed_units(cells: list[Cell]) -> list[str]:
    """The units of a column of quantities, the commonest first, if it has several."""
    units = Counter(unit_of(cell) for cell in cells if not cell.is_null and cell.text != "0")  # 0 needs no unit
    others = units.pop(None, 0)
    if others > units.total():
        return []
    if all(re.fullmatch(r"-?[\d.]+", cell.plain) for cell in cells if unit_of(cell)):
        del units[""]  # a ledger gives the currency on its first line only
    return [str(unit) for unit, _ in units.most_common()] if len(units) > 1 else []


def with_columns(table: Table, columns: dict[int, Sequence[Cell]], **facts: object) -> Table:
    """A copy with other cells below these columns' titles."""
    rows = [list(row) for row in table.rows]
    for c, cells in columns.items():
        for row, cell in zip(rows[1:], cells, strict=True):
            row[c] = cell
    return replace(table, rows=rows, facts=table.facts | facts)


def shifted(table: Table, cell: Cell, units: list[str], shift: float) -> Cell:
    """The cell's value if each of the units lay `shift` above the one before."""
    unit = unit_of(cell)
    if unit not in units:
        return cell
    number, _, _ = cell_numbers(table, cell)
    return cell._replace(value=number + shift * units.index(unit))


@per_table
def other_readings(table: Table) -> list[tuple[Table, str]]:
    """Each with the reason to give if its answer differs."""
    readings = []
    month_first = {}
    rows = data_rows(table)
    for c, (title, *cells) in enumerate(zip(*table.rows, strict=True)):
        if units := mixed_units([table.rows[r][c] for r in rows]):
            listed = ", ".join(unit or "none" for unit in units[:5])
            reason = f"column {c + 1} ({title.text}) mixes units ({listed}); convert it to one"
            for shift in (SHIFT, -SHIFT):
                readings.append((with_columns(table, {c: [shifted(table, x, units, shift) for x in cells]}), reason))
        if table.facts["month_first"] is None and any(cell.type == DATE for cell in cells):
            again = table.reader.read_column([x.text for x in cells], table.facts["decimal_comma"], title.plain, True)
            if any(a.plain != b.plain for a, b in zip(cells, again, strict=True)):
                month_first[c] = again
    if month_first:
        titles = ", ".join(table.rows[0][c].text for c in month_first)
        reason = f"the dates ({titles}) may have the day or the month first; give --date-order"
        readings.append((with_columns(table, month_first, month_first=True), reason))
    return readings


def answer_all(head: Head, questions: Iterable[Question]) -> Iterator[tuple[Question, Answer]]:
    for question in questions:
        readings = other_readings(question.table)
        is_settled = question.table.facts["month_first"] is not None
        is_covered = any(table.facts["month_first"] for table, _ in readings)
        if re.search(SHORT_DATE, question.text) and not (is_settled or is_covered):
            reason = "the question's date may have the day or the month first; give --date-order, or name the month"
            readings = [*readings, (with_columns(question.table, {}, month_first=True), reason)]
        given, *others = head.answer_all([question, *(question._replace(table=table) for table, _ in readings)])
        for (_, reason), other in zip(readings, others, strict=True):
            if other.text != given.text:
                given = Answer("", f"no answer; {reason}", 0.0)
                break
        yield question, given
