"""Workbooks are read as their users see them, and their limits are checked first."""

import datetime
import re
import zipfile
from pathlib import Path

import kit
import openpyxl
import pytest
import python_calamine

import common
import train_tabulm as script
from extras.formats import workbooks

FARMS = [["Farm", "Tonnes"], ["Ash", 4], ["Elm", 9]]


def book_of(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    return book


def read(book, sheet=""):
    book.save("b.xlsx")
    table = script.read_table(Path(f"b.xlsx{sheet}"), script.parse_args([]))
    return [[cell.text for cell in row] for row in table.rows]


def test_a_merged_amount_counts_once_and_labels_are_copied_down():
    rows = [["Trip", "Year", "Driver", "Toll", "Stop"], [71, 2021, "Ann", 2000, "Ash"], [None] * 4 + ["Elm"]]
    book = book_of([*rows, [72, 2022, "Bo", 35, "Oak"]], "A2:A3", "B2:B3", "C2:C3", "D2:D3")
    assert read(book)[1:3] == [["71", "2021", "Ann", "2000", "Ash"], ["71", "2021", "Ann", "", "Elm"]]


def test_a_header_that_is_merged_downwards_comes_once():
    assert read(book_of([FARMS[0], [], *FARMS[1:]], "A1:A2", "B1:B2")) == read(book_of(FARMS))
    assert read(book_of([FARMS[0], [None, "dry"], *FARMS[1:]], "A1:A2"))[:2] == [["Farm", "Tonnes dry"], ["Ash", "4"]]


def test_durations_keep_their_fractions_and_signs():
    times = [[name, datetime.timedelta(seconds=s)] for name, s in dict(a=125.4, b=125.07, c=-1800, d=120).items()]
    assert [row[1] for row in read(book_of([["Who", "Time"], *times]))[1:]] == [
        "0:02:05.4",
        "0:02:05.07",
        "-0:30:00",
        "0:02:00",
    ]


def test_an_error_is_shown_and_is_neither_a_gap_nor_a_value(capsys):
    rows = [*FARMS, ["Oak", "#REF!"], ["Fir", "#REF!"], ["Yew", None]]
    assert [row[1] for row in read(book_of(rows))[3:]] == ["#REF!", "#REF!", ""]
    kit.run("tabulm", "--fill b.xlsx")
    *_, oak, _, yew = capsys.readouterr().out.splitlines()
    assert oak == "Oak,#REF!," and yew.split(",")[1] in ("4", "9")


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name(state):
    book = book_of(FARMS)
    lists = book.create_sheet("Choices")
    lists.append(["Crop"])
    lists.append(["rye"])
    lists.sheet_state = state
    assert read(book)[0] == FARMS[0] and read(book, "#Choices") == [["Crop"], ["rye"]]
    assert [table.name for table in script.read_tables([Path("b.xlsx")], script.parse_args([]))] == ["b.xlsx#Sheet"]


def test_a_far_cell_is_refused_before_its_sheet_is_expanded_and_only_if_that_is_used(monkeypatch):
    book = book_of(FARMS)
    notes = book.create_sheet("Notes")
    notes["A1"] = notes["AZ400000"] = "x"
    notes["XFD9"].number_format = "0.0"  # a cell with only a style is no stray
    assert read(book, "#Sheet")[0] == FARMS[0]
    monkeypatch.setattr(python_calamine.CalamineWorkbook, "get_sheet_by_name", None)
    with pytest.raises(common.UserError, match="b.xlsx#Notes: more than 5,000,000 cells up to AZ400000"):
        read(book, "#Notes")


@pytest.mark.parametrize("part", ["xl/sharedStrings.xml", "xl/worksheets/sheet1.xml"])
def test_the_size_limit_holds_for_the_unzipped_parts(part, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_MIB", 1)
    book_of(FARMS).save("small.xlsx")
    with zipfile.ZipFile("small.xlsx") as small, zipfile.ZipFile("big.xlsx", "w", zipfile.ZIP_DEFLATED) as big:
        parts = {name: small.read(name) for name in small.namelist()}
        for name, data in (parts | {part: parts.get(part, b"") + b" " * (2 << 20)}).items():
            big.writestr(name, data)
    with pytest.raises(common.UserError, match="when unzipped"):
        script.read_table(Path("big.xlsx"), script.parse_args([]))


def ods_cell(text, attributes=""):
    return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'


def write_ods(path, *rows, gap=1):
    """The last row comes after a gap. Office programs pad rows and sheets as this does."""
    padding = '<table:table-cell table:number-columns-repeated="1000"/>'
    blank = '<table:table-row table:number-rows-repeated="{}"><table:table-cell/></table:table-row>'
    *first, last = (f"<table:table-row>{cells}{padding}</table:table-row>" for cells in rows)
    sheet = f'<table:table table:name="S">{"".join(first)}{blank.format(gap)}{last}{blank.format(10**6)}</table:table>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    return Path(path)


ODS_HEADER = ods_cell("Farm") + ods_cell("Crop")


def test_a_far_cell_of_an_ods_file_is_refused_and_its_padding_is_not(monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_CELLS", 500)
    rows = ODS_HEADER, ods_cell("Ash") + ods_cell("rye"), "<table:table-cell/>" + ods_cell("oats")
    write_ods("near.ods", *rows)
    write_ods("far.ods", *rows, gap=300)
    assert script.read_table(Path("near.ods"), script.parse_args([])).facts["header"] == ["Farm", "Crop"]
    with pytest.raises(common.UserError, match="up to row 303"):
        script.read_table(Path("far.ods"), script.parse_args([]))


def test_a_merged_label_of_an_ods_file_is_copied_down():
    merged = ods_cell("Ash", 'table:number-rows-spanned="2"') + ods_cell("rye")
    covered = "<table:covered-table-cell/>" + ods_cell("oats")
    path = write_ods("b.ods", ODS_HEADER, merged, covered, ods_cell("Elm") + ods_cell("hops"))
    assert [row[0].text for row in script.read_table(path, script.parse_args([])).rows] == ["Farm", "Ash", "Ash", "Elm"]


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("><f>B2*2</f><v/>", None),
        ("><f>B2*2</f><v>0</v>", None),
        ("><f>B2*2</f><v>8</v>", "8"),
        (' t="str"><f>T(B2)</f><v/>', ""),
    ],
)
def test_a_formula_is_read_only_if_its_value_was_stored(stored, text):
    book_of([*FARMS, ["Oak", "=B2*2"]]).save("made.xlsx")
    with zipfile.ZipFile("made.xlsx") as made, zipfile.ZipFile("b.xlsx", "w") as edited:
        for name in made.namelist():
            edited.writestr(name, re.sub('(?<=<c r="B4").*?(?=</c>)', stored, made.read(name).decode()))
    if text is None:
        with pytest.raises(common.UserError, match="B4 is a formula with no stored value; open the file"):
            script.read_table(Path("b.xlsx"), script.parse_args([]))
    else:
        assert script.read_table(Path("b.xlsx"), script.parse_args([])).rows[3][1].text == text


def test_a_formula_with_no_value_in_an_ods_file_is_refused():
    path = write_ods("b.ods", ODS_HEADER, ods_cell("Ash") + '<table:table-cell table:formula="of:=1+1"/>')
    with pytest.raises(common.UserError, match="row 3, column 2 of sheet 1 is a formula"):
        script.read_table(path, script.parse_args([]))


def test_a_sheet_with_one_line_of_notes_is_no_table():
    book = book_of(FARMS)
    book.create_sheet("Read me")["B2"] = "Exported on Monday"
    assert read(book) == read(book_of(FARMS))


def test_two_tables_on_one_sheet_are_refused():
    with pytest.raises(common.UserError, match="b.xlsx#Sheet:5: a second table"):
        read(book_of([*FARMS, [], ["Barn", "Roof", "Doors"], ["Old", "tin", 2], ["New", "tile", 3]]))


def test_a_workbook_without_the_extras_stops_the_run_even_if_unreadable_tables_are_skipped(small, monkeypatch, capsys):
    book_of(FARMS).save("tables/b.xlsx")
    monkeypatch.setattr(common, "EXTRAS", Path("extras"))
    assert "copy the kit's extras" in kit.refused(capsys, "tabulm", small, "--num-iters 0 --skip-unreadable")


def test_a_table_may_start_in_any_column():
    def indented(rows):
        return book_of([[], *([None, None, *row] for row in rows)])

    assert read(indented([*FARMS, [], ["Source: a census"], ["Note: dry"]])) == read(book_of(FARMS))
    with pytest.raises(common.UserError, match="a second table"):
        read(indented([*FARMS, [], ["Town", "People"], ["Oak", 70], ["Yew", 90]]))


def test_a_named_sheet_is_read_again_once_its_workbook_changes():
    sizes = []
    for rows in (FARMS, [*FARMS, ["Oak", 7]]):
        book = book_of(rows)
        book.active.title = "farms.xls"  # as some programs name a sheet
        book.save("b.xlsx")
        cfg = script.parse_args(kit.words("--csv-dir b.xlsx#farms.xls --val-frac 0 --cache-dir cache"))
        sizes.append(len(script.encode_tables(cfg, None).positions_NX))
    assert sizes[0] < sizes[1]


def test_an_edit_to_read_table_reaches_training_from_files_and_from_sheets(monkeypatch):
    book_of(FARMS).save("b.xlsx")
    Path("t.csv").write_text("Farm,Tonnes\nAsh,4\n")
    monkeypatch.setattr(script, "read_table", lambda path, _: path.name)
    assert list(script.read_tables([Path("t.csv"), Path("b.xlsx")], script.parse_args([]))) == ["t.csv", "b.xlsx#Sheet"]
