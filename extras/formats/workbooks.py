"""Excel and OpenDocument workbooks: a path in, plain rows out.

python-calamine reads the values. The XML is scanned first, for what calamine does not tell: a far cell that would fill
the memory, a formula with no stored value, an error such as #REF!, and the merged cells of an .ods file.
"""

import functools
import io
import posixpath
import re
import threading
import zipfile
import zlib
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import python_calamine

from common import UserError, note

Grid = list[list[str | float]]
Place = tuple[int, int]  # a cell's row and column, from 0
Merged = list[tuple[Place, Place]]  # each range's first and last cell

MAX_MIB = 256  # when unzipped
MAX_CELLS = 5_000_000
NO_VALUE = "is a formula with no stored value; open the file in a spreadsheet program and save it"
LOCK = threading.Lock()  # calamine loads one sheet of a workbook at a time


def unzip(path: Path, part: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        others = [info for info in archive.filelist if "worksheets/" not in info.filename and info.filename != part]
        if sum(info.file_size for info in [archive.getinfo(part), *others]) > MAX_MIB << 20:
            raise UserError(f"{path}: larger than {MAX_MIB} MiB when unzipped; split it")
        return archive.read(part)


def scan_ods(path: Path) -> list[Merged]:
    """Each sheet's merged cells. Calamine expands every sheet as it opens the file, so all are checked here."""
    sheets: list[Merged] = []
    xml = unzip(path, "content.xml")
    for tag in re.finditer(rb"<table:(table|table-row|(?:covered-)?table-cell)(?!-)([^<>]*)>", xml):
        kind, attributes = tag.groups()
        repeats = int(found[1]) if (found := re.search(rb'-repeated="(\d+)', attributes)) else 1
        if kind == b"table":
            sheets.append([])
            row = width = 0
        elif kind == b"table-row":
            row += repeats
            column = 0
        else:
            column += repeats
            if b"value-type" in attributes:
                width = max(width, column)
                if row * width > MAX_CELLS:
                    raise UserError(f"{path}: more than {MAX_CELLS:,} cells up to row {row:,}; clear it, or split it")
            elif b"table:formula=" in attributes and attributes.endswith(b"/"):
                raise UserError(f"{path}: row {row}, column {column} of sheet {len(sheets)} {NO_VALUE}")
            if span := re.search(rb'number-rows-spanned="(\d+)', attributes):
                sheets[-1].append(((row - 1, column - 1), (row - 2 + int(span[1]), column - 1)))
    return sheets


def scan_xlsx(path: Path, name: str) -> dict[Place, str]:
    """One sheet's errors, which calamine reads as empty cells."""
    book = unzip(path, "xl/workbook.xml")
    [sheet] = [sheet for sheet in ElementTree.fromstring(book).iterfind("*/{*}sheet") if sheet.get("name") == name]
    [link_id] = [value for key, value in sheet.items() if key.endswith("}id")]
    links = ElementTree.fromstring(unzip(path, "xl/_rels/workbook.xml.rels"))
    [target] = [link.attrib["Target"] for link in links if link.get("Id") == link_id]
    xml = unzip(path, posixpath.join("xl", target).lstrip("/"))

    errors = {}
    formulas = {}  # their stored values, by address
    height = width = 0
    cell = rb'(?s)<(?:\w+:)?c ([^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>]*)(?<!/)>(?!</)(.*?)</(?:\w+:)?c>'
    for attributes, letters, digits, content in map(re.Match.groups, re.finditer(cell, xml)):
        address = (letters + digits).decode()
        column = functools.reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
        height = max(height, int(digits))
        width = max(width, column)
        if height * width > MAX_CELLS:
            raise UserError(f"{path}#{name}: more than {MAX_CELLS:,} cells up to {address}; clear it, or split it")
        stored = found[1].decode() if (found := re.search(rb"v>([^<]+)<", content)) else ""
        if b't="e"' in attributes:
            errors[int(digits) - 1, column - 1] = stored
        has_text = b't="str"' in attributes and re.search(rb"<(\w+:)?v\b", content)  # which may be empty
        if re.search(rb"<(\w+:)?f\b", content) and not has_text:
            formulas[address] = stored
    are_placeholders = b'fullCalcOnLoad="1"' in book and set(formulas.values()) == {"0"}  # as XlsxWriter stores
    for address, stored in formulas.items():
        if are_placeholders or not stored:
            raise UserError(f"{path}#{name}: {address} {NO_VALUE}")
    return errors


def plain_value(value: object) -> str | float:
    """Numbers and dates are taken as stored, and not as displayed."""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds(), 3), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".rstrip("0").rstrip(".")
        return "-" + clock if value.days < 0 else clock
    return value if isinstance(value, float) else str(value).strip()


def copy_labels_down(grid: Grid, merged: Merged) -> None:
    """A label or a year that is merged downwards applies to each of its rows. An amount or a title counts once."""
    filled = [[c for c, value in enumerate(row) if value != ""] for row in grid]
    header = next((r for r, columns in enumerate(filled) if len(columns) > 1), 0)
    first_column = min((columns[0] for columns in filled if columns), default=0)

    @functools.cache
    def has_amounts(column: int) -> bool:
        texts = [str(row[column]) for row in grid[header + 1 :]]
        numbers = [text for text in texts if re.fullmatch(r"([A-Z]{3} )?\W*\d[\d.,' ]*(\W*| ?[a-zA-Z]{1,3})", text)]
        return not all(re.fullmatch(r"(1[89]|20)\d\d(\.0)?", number) for number in numbers)

    for (top, left), (bottom, _) in merged:
        if header < top < len(grid) and left in filled[top] and (left == first_column or not has_amounts(left)):
            for r in range(top + 1, min(bottom + 1, len(grid))):
                grid[r][left] = grid[top][left] if filled[r] else ""


@functools.lru_cache(1)
def open_workbook(path: Path, modified: int) -> tuple[python_calamine.CalamineWorkbook, list[Merged]]:
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        unzip(path, "xl/workbook.xml")  # which checks the size of the parts that calamine loads at once
    ods_merged = scan_ods(path) if path.suffix.lower() == ".ods" else []
    return python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes())), ods_merged


def read_sheets(path: Path, only: str | None) -> dict[str, Grid]:
    """The rows of `only` that sheet, or else of each visible sheet. A sheet with only one row is no table."""
    sheets = {}
    try:
        book, ods_merged = open_workbook(path, path.stat().st_mtime_ns)
        for number, about in enumerate(book.sheets_metadata):
            if only is None and about.visible != python_calamine.SheetVisibleEnum.Visible:
                note(f"{path}#{about.name}: this sheet is hidden, so it is read only if it is named so")
            elif only in (None, about.name):
                errors = scan_xlsx(path, about.name) if path.suffix.lower() in (".xlsx", ".xlsm") else {}
                with LOCK:
                    sheet = book.get_sheet_by_name(about.name)
                if sheet.total_height * sheet.total_width > MAX_CELLS:
                    raise UserError(f"{path}#{about.name}: more than {MAX_CELLS:,} cells; split it")
                grid = [list(map(plain_value, row)) for row in sheet.to_python(skip_empty_area=False)]
                for (r, c), error in errors.items():
                    grid[r][c] = error
                copy_labels_down(grid, ods_merged[number] if ods_merged else sheet.merged_cell_ranges or [])
                if sum(set(row) != {""} for row in grid) > 1:
                    sheets[about.name] = grid
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, ValueError) as why:
        raise UserError(f"{path}: cannot be read as a workbook ({why}); save it again, or as CSV") from None
    if not sheets:
        raise UserError(f"{path}#{only or ''}: no such sheet with two rows in it; the workbook has {book.sheet_names}")
    return sheets
