"""Numbers, totals, headers and workbooks as offices write them."""

import datetime
import json
from pathlib import Path

import kit
import openpyxl
import pytest

import common
import train_tabulm as script

VALUES = {
    "($940.50)": -940.5, "$-94.50": -94.5, "-$3": -3, "–7": -7, "− 7": -7, "94.50-": -94.5, "(1990)": -1990,
    "17500*": 17500, "17500[3]": 17500, "17500²": 17500, "12.5 (p)": 12.5, "12.5 e": 12.5, "12%†": 12, "<5": 5,
    "RWF 1200": 1200, "1200 CHF": 1200, "US$ 5": 5, "₹1,00,000": 1e5, "£1.5m": 1.5e6, "2 billion": 2e9, "5m": 5,
    "CHF 1’200.–": 1200, "Room 12": None, "3-1": None, "A1": None, "2 (3)": None, "1,2,3": None, "5'11": None,
    "4" + "*" * 34 + "x": None,  # a masked number, over which a careless pattern takes hours
}  # fmt: skip


@pytest.mark.parametrize(("text", "value"), VALUES.items())
def test_a_number_with_marks_has_its_value(text, value):
    assert script.read_column([text, "3.5", "40"], False)[0].value == value


def test_the_column_decides_on_parentheses_commas_and_years(table):
    assert [cell.value for cell in script.read_column(["(3)", "(12)"], False)] == [3, 12]
    assert [cell.value for cell in script.read_column(["(1.234,50 €)", "1.200"], False)] == [-1234.5, 1200]
    schools = table("Pupils,Year,Opened\n1850,1750,1850\n2100,1850,1990\n1990,1990,2001\n950,2001,2020*\n")
    assert schools.facts["types"] == ["NUMERIC", "DATE", "DATE"]


@pytest.mark.parametrize(
    ("rows", "totals"),
    [
        ("A,410 B,220 C,530 Total,1160", [4]),
        ("A,410 B,220 C,530 Σύνολο,1160", [4]),
        ("All-areas,1160 A,410 B,220 C,530", [1]),
        ("A,410 B,220 C,530 ,1160 D,7", [4]),
        ("Small,12.35 Medium,24.70 Large,37.05 Huge,50.00", None),
        ("Rwanda,1160 A,410 B,220 C,530", None),
        ("A,1 B,2 Subtotal,3 C,4 D,5 Subtotal,9 Total,12", [3, 6, 7]),
        ("A,12.5 B,13 Zwischensumme,25.5 C,4 D,7 Zwischensumme,11 Gesamtsumme,36.5", [3, 6, 7]),
        ("Total,400 A,120 B,130 C,.. D,50", [1]),
        ("A,4 B,2 Total,6 Average,3", [3, 4]),
        ("A,4 B,2 C,9 Mean,5 Median,4 Maximum,9", [4, 5]),
        ("A,4 B,2 Mean,3 Number-of-pupils,97", [3]),
        ("Excellent,10 Good,20 Average,15 Poor,5", None),
        ("Good,20 Poor,5 Average,15", None),
        ("Tall,10 Average,15 Short,5", None),
        ("A,100 B,200 Razem,300 Source:GUS,", [3]),
        ("A,1 B,2 C,3", None),
        ("2021,100 2022,200 2023,300", None),
        ("Alien,104 Heat,187 Total_Recall,261 Sum,9 Up,5", None),
        ("Total,5 Shell,7 BP,1 Eni,2 Agip,3", None),
    ],
)
def test_totals_are_known_by_their_label_or_their_sums(table, rows, totals):
    assert table("\n".join(["Name,People", *rows.split()])).facts.get("totals") == totals


@pytest.mark.parametrize("first", ['"Long Night', '"Long Night” returns', '"Long" Night'])
@pytest.mark.parametrize("last", ["Salt", 'The Last 12"'])
def test_a_quote_in_a_tab_separated_file_is_text(table, first, last):
    films = table(f"title\tyear\n{first}\t1994\nBoats\t2001\n{last}\t2010\n")
    assert [row[0].text for row in films.rows[1:]] == [first, "Boats", last]


def test_a_quoted_line_break_is_kept_and_a_doubtful_one_is_refused(table):
    assert table('a\tb\tc\n1\t"x\ny"\t2\n3\tz\t4\n').rows[1][1].text == "x\ny"
    assert table('who,address\nAnn,"4 Elm Road\nLeeds, UK"\nBo,Hull\n').facts["rows"] == 2
    doubtful = 'title,year\n"Long Night,1994\nThe Last 12",2010\nSalt,2016\n'
    with pytest.raises(common.UserError, match="t.csv:3: a quoted cell"):
        table(doubtful)
    assert table(doubtful, "--delimiter ,").facts["rows"] == 2


@pytest.mark.parametrize(
    ("top", "header"),
    [
        ("Place,Pupils,,Staff,\n,Girls,Boys,Women,Men", "Place|Pupils Girls|Pupils Boys|Staff Women|Staff Men"),
        (
            ",Pupils,Pupils,Staff,Staff\nPlace,2012,2022,2012,2022",
            "Place|Pupils 2012|Pupils 2022|Staff 2012|Staff 2022",
        ),
        (
            "Farm,N,,S,\n,Grain,,Grain,\n,Rye,Oats,Rye,Oats",
            "Farm|N Grain Rye|N Grain Oats|S Grain Rye|S Grain Oats",
        ),
        ("a,b,c,d,e\n,kg,-,%,t", "a|b kg|c|d %|e t"),
        ("Exported,by us, on Monday, March 3, at noon, sharp\na,b,c,d,e", "a|b|c|d|e"),
    ],
)
def test_the_header_is_found(table, top, header):
    found = table(top + "\nAlder,410,395,21,14\nBirch,220,260,9,17\nCedar,5,5,5,5\nDale,1,1,1,1\n")
    assert (found.facts["header"], found.facts["rows"]) == (header.split("|"), 4)


@pytest.mark.parametrize(
    "text",
    [
        "Alder,410\nBirch,220\n",
        "Alder,NA,3.5\nBirch,220,4.5\nCedar,8,1.5\n",
        "Alder,2000,3.5\nBirch,220,4.5\n",
        "2024-03-01,open\n2024-03-02,shut\n",
        "a,red\nb,red\nc,blue\n",
    ],
)
def test_a_first_row_of_data_is_kept_and_the_columns_are_numbered(table, text):
    found = table(text)
    assert found.facts["header"][:2] == ["column 1", "column 2"]
    assert [",".join(cell.text for cell in row) for row in found.rows[1:]] == text.split()
    assert table(text, "--header 1").facts["rows"] == len(text.split()) - 1


@pytest.mark.parametrize("header", ["Place,2019,2020,2022", "Lap,1,2,3", ",5,20,100", "Place,Q1,Q2,7", "Place,x,y,z"])
def test_titles_that_are_numbers_are_still_a_header(table, header):
    text = f"{header}\nAlder,410,3,8\nBirch,9,77,2\n"
    assert table(text).facts["header"] == header.split(",")
    assert table(text, "--header 0").facts["rows"] == 3


@pytest.mark.parametrize(
    ("title", "texts", "values"),
    [
        ("net", "($12) ($7.50) (€3)", [-12, -7.5, -3]),
        ("change (usd)", "(12) (7)", [-12, -7]),
        ("operating profit", "(12) (7)", [-12, -7]),
        ("standard error", "(0.2) (0.7)", [0.2, 0.7]),
    ],
)
def test_money_in_parentheses_is_negative_even_if_all_of_it_is(title, texts, values):
    assert [cell.value for cell in script.read_column(texts.split(), False, title)] == values


@pytest.mark.parametrize(
    ("texts", "nulls", "kind"),
    [
        ("**** **** **** 4.5 NA", "**** NA", "NUMERIC"),
        (".. ? — n.a. NaN 7", ".. ? — n.a. NaN", "NUMERIC"),
        ("EMEA NA APAC N/A", "N/A", "CATEGORICAL"),
        ("Li Na K", "", "CATEGORICAL"),
        ("YES NO NA", "NA", "CATEGORICAL"),
        ("Leeds NA Hull", "NA", "CATEGORICAL"),
        ("* ** ***", "", "CATEGORICAL"),
        ("Mild None Severe", "", "CATEGORICAL"),
    ],
)
def test_the_column_decides_what_is_missing(texts, nulls, kind):
    cells = script.read_column(texts.split())
    assert ({cell.text for cell in cells if cell.is_null}, script.column_type(cells)) == (set(nulls.split()), kind)


@pytest.mark.parametrize(
    ("dates", "flags", "month_first", "first"),
    [
        ("03/04/2021 11/06/2021", "", None, "2021-04-03"),
        ("03/04/2021 11/06/2021", "--date-order mdy", True, "2021-03-04"),
        ("03/04/2021 11/06/2021", "--date-order dmy", False, "2021-04-03"),
        ("03/04/2021 21/06/2021", "--date-order mdy", False, "2021-04-03"),
        ("03.04.2021 11.06.2021", "", False, "2021-04-03"),
    ],
)
def test_dates_that_allow_either_order_are_marked_and_a_flag_settles_them(table, dates, flags, month_first, first):
    found = table("\n".join(["Paid", *dates.split()]), flags)
    assert (found.facts["month_first"], found.rows[1][0].plain) == (month_first, first)


def test_a_point_that_may_group_thousands_is_refused_and_a_flag_settles_it(table):
    text = "Town;People\nAsh;12.500\nElm;8.400\n"
    with pytest.raises(common.UserError, match="--decimal"):
        table(text)
    assert [table(text, f"--decimal {mark}").rows[1][1].value for mark in ("point", "comma")] == [12.5, 12500]


@pytest.mark.parametrize(
    "text",
    [
        "Shop,Staff\nAsh,4\nElm,9\n\nVan,Miles\nRed,300\nBlue,120\n",
        "Shop,Staff\nAsh,4\nElm,9\n\nVans\nVan,Miles,Seats,Fuel,Age\nRed,300,2,gas,1\nBlue,120,3,gas,2\nTan,5,2,gas,8\n",
        "Shop,Staff\nAsh,4\nElm,9\n,\nVan,Driver\nRed,Ann\nBlue,Bo\n",
        "Shop,Staff,,Van,Miles\nAsh,4,,Red,300\nElm,9,,Blue,120\nOak,2,,,\n",
    ],
)
def test_two_tables_in_one_file_are_refused(table, text):
    with pytest.raises(common.UserError, match="a second table"):
        table(text)


@pytest.mark.parametrize(
    "text",
    [
        "Shop,Staff\nAsh,4\nElm,9\n\nOak,2\nFir,5\n",
        "Shop,Staff\nAsh,4\nElm,9\n\nOak,n/a\nFir,5\n",
        "Shop,Boss\nAsh,Ann\nElm,Bo\n\nOak,Cy\nFir,Di\n",
        "Author:,Ann\nVersion:,2\n\nShop,Staff,Boss\nAsh,4,Ann\nElm,9,Bo\nOak,2,Cy\nFir,5,Di\n",
        "Shop,Staff,,Boss,Age\nAsh,4,,Ann,30\nElm,9,,Bo,41\nOak,2,,Cy,52\nFir,5,,Di,63\n",
    ],
)
def test_one_table_with_gaps_is_not_two(table, text):
    assert [row[0].text for row in table(text).rows] == ["Shop", "Ash", "Elm", "Oak", "Fir"]


def test_each_sheet_is_a_table_like_its_csv(table, capsys):
    book = openpyxl.Workbook()
    for name in ("Sales", "Costs #2"):
        sheet = book.create_sheet(name)
        for row in (["Report"], [], ["Name", "Size", "Day"], ["Huyé", 0.1 + 0.2, datetime.date(2024, 1, 31)], ["B", 7]):
            sheet.append(row)
    Path("tables").mkdir()
    book.save("tables/b.XLSX")
    Path("tables/~$b.XLSX").write_text("lock")
    kit.run("tabulm", "--check-tables tables")
    files = [json.loads(line)["file"] for line in capsys.readouterr().out.splitlines()]
    assert files == ["tables/b.XLSX#Sales", "tables/b.XLSX#Costs #2"]
    cfg = script.parse_args([])
    assert script.read_table(Path(files[1]), cfg).rows == table("Name,Size,Day\nHuyé,0.3,2024-01-31\nB,7,\n").rows
    with pytest.raises(common.UserError, match="name one of tables/b.XLSX#Sales"):
        script.read_table(Path("tables/b.XLSX"), cfg)
    Path("bad.xlsx").write_text("a,b\n1,2\n")
    with pytest.raises(common.UserError, match="bad.xlsx: cannot be read as a workbook"):
        script.read_table(Path("bad.xlsx"), cfg)


def test_data_is_not_taken_for_a_header_and_years_are_one(table):
    assert table(",Score,Score\nAnn,absent,absent\nBob,12,14\nCy,11,15\n").facts["rows"] == 3
    assert table("Population\n,2020,2021\nA,19,20\nB,18,21\n").facts["header"] == ["", "2020", "2021"]


def test_another_column_can_show_that_months_come_first(table):
    assert table("Start,End\n01/02/2024,01/25/2024\n").rows[1][0].plain == "2024-01-02"


def test_a_workbook_s_numbers_durations_and_merged_labels():
    book = openpyxl.Workbook()
    for row in (
        ["Area", "Tags", "Kg", "Time"],
        ["North", "1,2", 1.125, datetime.timedelta(hours=26)],
        [None, "3,4", 30],
    ):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save("b.xlsx")
    _, first, second = script.read_table(Path("b.xlsx"), script.parse_args([])).rows
    assert (first[2].value, first[3].text, second[0].text) == (1.125, "26:00:00", "North")


@pytest.mark.parametrize("title", ["Harvest, 2023", "Harvest, in tonnes, by farm", "Co-op report\nHarvest, by farm\n"])
@pytest.mark.parametrize(
    "body", ["Farm,Tonnes\nAsh,4\nElm,9", "Farm,2023\nAsh,4\nElm,9", "Farm,Crop\nAsh,rye\nElm,oats"]
)
def test_a_title_with_commas_above_two_columns_is_not_the_header(table, title, body):
    assert table(f"{title}\n{body}\n").rows == table(body).rows


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("Harvest;North\nFarm;Tonnes\nAsh;4\nElm;9\n", "looks like a header"),
        ("Farm,Rye,Oats\nAsh,,\nElm,9,3\nOak,2,5\n", None),
        ("Farm, tonnes\nAsh,4\nElm,9\n", None),
        ("Farm, crop\nAsh, rye\nElm, oats\n", None),
    ],
)
def test_a_doubtful_layout_is_a_warning(text, doubt, capsys):
    Path("t.csv").write_text(text)
    kit.run("tabulm", "--check-tables t.csv")
    out, err = capsys.readouterr()
    assert json.loads(out)["rows"] == text.count("\n") - 1
    assert doubt in err if doubt else "warning" not in err


def test_a_line_that_may_be_a_title_or_the_header_is_refused_and_a_flag_settles_it(table):
    text = "Farm, Crop\nAsh,rye\nElm,oats\n"
    with pytest.raises(common.UserError, match="--skip-rows"):
        table(text)
    assert table(text, "--skip-rows 0").facts["header"] == ["Farm", "Crop"]
