"""Filling in cells, which needs no trained model."""

import csv
import errno
from pathlib import Path

import kit
import pytest

import train_tabulm as script
from extras import fill
from extras.questions.tables import GUESS

TOWNS = [("Huye", "South"), ("Gasabo", "Kigali"), ("Gasabo", "Kigali")] * 4


def column(text, c):
    Path("t.csv").write_text(text, encoding="utf-8")
    reader = script.Tables(script.parse_args([]))
    return fill.Column(reader.read(Path("t.csv")), c, reader)


def test_a_series_and_a_dependent_column_are_filled_and_the_rest_is_kept(capsys):
    rows = [["No", "Town", "Province", "Note"], *([str(n), *pair, "-5"] for n, pair in enumerate(TOWNS, 1))]
    rows[1][3] = "=cmd|' /C calc'!A0"
    with_gaps = [list(row) for row in rows]
    with_gaps[4][2] = with_gaps[9][0] = ""
    Path("t.csv").write_text(before := "".join(";".join(row) + "\n" for row in with_gaps))
    kit.run("tabulm", "--fill t.csv --output filled.csv")
    filled = list(csv.reader(Path("filled.csv").read_text("utf-8-sig").splitlines(), delimiter=";"))
    rows[1][3] = "'" + rows[1][3]
    assert [row[:4] for row in filled] == rows and filled[0][4:] == ["No confidence", "Province confidence"]
    assert [(r, c) for r in range(1, 13) for c in (4, 5) if filled[r][c]] == [(4, 5), (9, 4)]
    assert int(filled[4][5].rstrip("%")) > 50
    assert "exists already" in kit.refused(capsys, "tabulm", "--fill t.csv --output t.csv")
    assert Path("t.csv").read_text() == before


def test_a_column_of_unique_values_gives_a_guess():
    people = column("Name,Age\nAnn,3\n,4\nCid,9\nDot,1\n", 0)
    assert people.fill(2)[1] < GUESS


@pytest.mark.parametrize("series", ["0,875 1,000 1,125 1,250", "10% 20% 30% 40%", "001 002 003 004", "$8 $9 $10 $11"])
def test_a_series_goes_on_in_its_own_notation(series):
    first, second, third, fourth = series.split()
    assert column(f"N;V\na;{first}\nb;{second}\nc;\nd;{fourth}\n", 1).series_value(3) == third


def test_a_thousands_separator_is_not_taken_for_a_decimal_mark():
    assert column('N,V\na,"1,100"\nb,"1,200"\nc,\nd,"1,400"\n', 1).series_value(3) == "1300"


@pytest.mark.parametrize("text", ["-$5.00", "-1 200", "-5 kg", "-3.2*"])
def test_a_negative_number_is_read_back_from_the_output(text):
    assert script.read_column([fill.as_text(text)], False)[0].value == script.read_column([text], False)[0].value < 0


def test_cells_that_say_na_are_kept_with_a_note(capsys):
    Path("t.csv").write_text(table := "Day,Ozone\n1,41\n2,NA\n3,12\n")
    capsys.readouterr()
    kit.run("tabulm", "--fill t.csv")
    out, err = capsys.readouterr()
    assert table in out and "1 cell(s) such as NA are left" in err


def test_a_cell_with_a_carriage_return_stays_one_cell():
    Path("t.csv").write_bytes(b'Id,Remark\nu,"see\r@SUM(A1)"\nv,\nw,fine\n')
    kit.run("tabulm", "--fill t.csv --output filled.csv")
    with open("filled.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["Id", "u", "v", "w"] and rows[1][1] == "see\r@SUM(A1)"


@pytest.mark.parametrize(
    ("values", "following"),
    [
        ("81 14 66 9 93 40 50 60", None),
        ("81 14 66 9 93 2 4 6", None),
        ("10 20 30 40 99 60 70 80", "90"),
        ("0.1 0.2 0.3", "0.4"),
        ("-0.3 -0.2 -0.1", "0"),
    ],
)
def test_a_series_is_one_that_most_of_the_column_follows(values, following):
    text = "Gauge,Level\n" + "".join(f"g{n},{value}\n" for n, value in enumerate([*values.split(), ""]))
    assert column(text, 1).series_value(len(values.split()) + 1) == following


def test_a_cell_s_candidates_do_not_grow_with_the_table_and_a_far_row_still_decides():
    def candidates(rows):
        text = "".join(f"code{n},kind{n % 2},town{n}\n" for n in range(rows))
        towns = column(f"Code,Kind,Town\n{text}code90,kind0,town90\ncode200,kind0,\n", 2)
        return towns.evidence(rows + 2)[0]

    few, many = candidates(400), candidates(4000)
    assert len(few) == len(many) < 150 and "town200" in many


def test_a_cell_s_work_does_not_grow_with_the_table_s_width(monkeypatch):
    def work(columns):
        wide = "\n".join(",".join(f"{name}{c}" for c in range(columns)) for name in "habc") + "\n"
        calls.clear()
        column(wide, 30).fill(2)
        return len(calls)

    calls = []
    monkeypatch.setattr(fill, "dependence", lambda *_: calls.append(1) or 0)
    assert work(60) == work(600) > 0


def test_a_full_disk_leaves_no_output_and_the_retry_works(capsys, monkeypatch):
    def half(path, data):
        write_bytes(path, data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("t.csv").write_text("Day,Ozone\n1,41\n2,\n3,41\n")
    write_bytes = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", half)
        assert "filled.csv: cannot be" in kit.refused(capsys, "tabulm", "--fill t.csv --output filled.csv")
    assert not list(Path().glob("*filled*"))
    kit.run("tabulm", "--fill t.csv --output filled.csv")
    assert "2,41," in Path("filled.csv").read_text()
