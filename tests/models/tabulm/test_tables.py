import csv
import io
import json
from collections import Counter
from pathlib import Path

import kit
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tabulm.wikitables import unpack

import common
import train_tabulm as script

CLEAN = 'Name,Size,Day,Note\nHuyé,1234.5,2024-01-31,"said ""hi"", left"\nNyanza,-2.25,2023-02-01,"two\nlines"\n'
CFG = script.parse_args([])


def read(data, *flags):
    Path("t é.CSV").write_bytes(data if isinstance(data, bytes) else data.encode())
    return script.read_table(Path("t é.CSV"), script.parse_args(flags) if flags else CFG)


def meaning(table):
    return [[cell[1:] for cell in row] for row in table.rows]


def rewritten(delimiter=",", cell=lambda text: text, tail=(), **style):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **style).writerows(
        [*map(cell, row), *tail] for row in csv.reader(io.StringIO(CLEAN))
    )
    return out.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(rewritten(mark) for mark in ";\t|"),
        *(rewritten().encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        rewritten(quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
        rewritten(tail=["", ""]),
        rewritten(lineterminator="\n\n"),
        "Sizes, by place\nSource: nobody\n\n" + CLEAN + ",,,\n\nEnd of report",
        "Sizes,,,\n,,,\n" + CLEAN,
        "Source:,nobody,,\n,Sizes,,\n" + CLEAN,
        "Sizes, 2024\n" + rewritten(";") + "\nSource: nobody, 2024",
        "sep=;\n" + rewritten(";"),
        f"```csv\n{CLEAN}```\n",
        rewritten(";", lambda text: {"1234.5": "1.234,5", "-2.25": "-2,25"}.get(text, text)),
        rewritten(cell=lambda text: {"1234.5": "1,234.5"}.get(text, text)),
        *(
            CLEAN.replace("2024-01-31", a).replace("2023-02-01", b)
            for a, b in [
                ("31/01/2024", "1/2/2023"),
                ("1/31/24", "2/1/23"),
                ("31.01.2024", "1 Feb 2023"),
                ("2024/01/31", '"February 1, 2023"'),
            ]
        ),
    ],
)
def test_tables_as_people_save_them_give_the_clean_one(data):
    assert meaning(read(data)) == meaning(read(CLEAN))


@pytest.mark.parametrize(
    ("text", "header", "values"),
    [
        ("Sizes, 2022\nName;Value\nA;1,5\nB;2,5\n\nSource: nobody, 2022\n", ["Name", "Value"], [1.5, 2.5]),
        ("Name;Value\nA;745.213\nB;987\n", ["Name", "Value"], [745213, 987]),
        ("Name,Size,\n\nA,1,x\n\nB,2,y\n", ["Name", "Size", ""], [1, 2]),
        ("Name,Size,Tags\nA,1,x|y\nB,2,x|z\n", ["Name", "Size", "Tags"], [1, 2]),
    ],
)
def test_close_calls(text, header, values):
    table = read(text)
    assert (table.facts["header"], [row[1].value for row in table.rows[1:]]) == (header, values)


def test_a_stray_quote_never_joins_rows():
    with pytest.raises(common.UserError, match="quote"):
        read('a,b\nA,"12 inch\nB,5\nC,"x y"\n')


def test_types():
    cells = dict.fromkeys(["", "–", "N/A", "two words", "x" * 41], "TEXT") | dict.fromkeys(
        ["...", "2021A"], "CATEGORICAL"
    )
    cells |= dict.fromkeys(["-3", "1 200 Frw", "5m²", "12.5%", "007", "2300"], "NUMERIC") | dict.fromkeys(
        ["2020", "2020-05", "1/2/99"], "DATE"
    )
    assert {text: script.TYPES[script.read_column([text], False)[0].type] for text in cells} == cells
    assert {cell.type for cell in script.read_column(["17", "2020", "5000", ""], False)[:3]} == {script.NUMERIC}


def test_a_month_and_a_day_are_not_a_month_of_some_year():
    cells = script.read_column(["May 5", "May 12", "Oct. 14", "Oct-14", "May 2012"], False)
    assert [cell.plain for cell in cells] == ["may 5", "may 12", "oct. 14", "2014-10", "2012-05"]


def test_a_huge_cell_is_read_and_bad_files_are_refused_unless_skipped(small, capsys):
    Path("tables/huge.csv").write_text(f"a,b\n{'word ' * 40_000},NA\n007,\nshort\n")
    Path("tables/bare.csv").write_text("a,b\n")
    Path("tables/wide.csv").write_text("a,b\n1,2\n1,2\n1,2,3\n")
    Path("tables/open.csv").write_text('a,b\n1,"2\n3,4\n')
    error = kit.refused(capsys, "tabulm", small, "--num-iters 0")
    assert all(part in error for part in ("bare.csv", "wide.csv", "open.csv", "--skip-unreadable"))
    assert not Path("runs/tabulm").exists()
    kit.run("tabulm", small, "--num-iters 0 --skip-unreadable")
    err = capsys.readouterr().err
    assert all(part in err for part in ("huge.csv:4: 1 ragged", "wide.csv:4", "3 unreadable", "1 long cell"))
    with pytest.raises(SystemExit, match="2"):
        kit.run("tabulm", "--check-tables tables")
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert last.items() >= dict(file="tables/huge.csv", delimiter=",", types=["NUMERIC", "TEXT"], rows=3).items()


def test_a_folder_is_read_at_every_depth_but_for_hidden_files_and_test_splits(corpus_for):
    for n, name in enumerate(["2023/q1/a.TSV", ".hidden.csv", "test/b.csv", "validation.csv", "about.txt"]):
        kit.write(f"tables/{name}", f"Farm\tTonnes\nAsh\t{n}\n")
    _, corpus = corpus_for()
    assert corpus.facts["trained_on"] == ["0.csv", "1.csv", "2.csv", "2023/q1/a.TSV", "3.csv", "4.csv"]


def test_one_damaged_byte_is_refused_by_its_line():
    with pytest.raises(common.UserError, match="CSV:3"):
        read("Ville,Région\nOrléans,Centre\n".encode() + b"N\xeemes,Gard\n" + "Béziers,Hérault\n".encode())


def test_a_code_a_padded_number_and_an_empty_cell_stay_distinct():
    table = read("Name,Code\na,NA\nb,007\nc,\nd,7\n")
    assert [row[1].text for row in table.rows[1:]] == ["NA", "007", "", "7"]
    cells, _ = script.encode_cells(table.rows, script.Vocabulary.learn(Counter(na=2), CFG), CFG)
    assert len({tuple(row[1][:, script.STEM]) for row in cells[1:]}) == 4


def test_a_doubt_is_named_and_a_flag_settles_it():
    with pytest.raises(common.UserError, match="--delimiter"):
        read("size\n1,5\n2,5\n3,5\n")
    assert [row[0].value for row in read("size\n1,5\n2,5\n3,5\n", "--delimiter", ";").rows] == [None, 1.5, 2.5, 3.5]
    assert read("x,y\na,b\n1,2\n", "--skip-rows", "1").facts["header"] == ["a", "b"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(st.binary() | st.text('ab12.,;\t|"\\\n\r -/').map(str.encode))
def test_random_bytes_give_a_rectangle_or_a_clear_error(data):
    try:
        table = read(data)
    except common.UserError as error:
        assert "t é.CSV" in str(error)
    else:
        assert len(table.rows) > 1 and len(set(map(len, table.rows))) == 1


@pytest.mark.slow
@kit.needs_shared("data/tables/wikitablequestions", "data/tables/tabulm")
def test_every_public_table_has_the_right_shape():
    unpack(kit.SHARED / "data/tables/wikitablequestions", Path("wiki"))
    files = [*Path("wiki").rglob("*.csv"), *(kit.SHARED / "data/tables/tabulm").glob("*.csv")]
    assert len(files) == 2128
    differences = Counter()
    for path in files:
        header, *rows = csv.reader(io.StringIO(path.read_text(), newline=""), escapechar="\\", doublequote=False)
        facts = script.read_table(path, CFG).facts
        difference = facts["rows"] - len(rows)
        assert difference or facts["header"] == [name.strip() for name in header]
        differences[difference] += 1
    assert differences.keys() == {-1, 0, 1} and differences[-1] < 15 and differences[1] < 6  # two header rows; none


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        ("950K 1.2M -80K 3B 12 NA", [950e3, 1.2e6, -80e3, 3e9, 12, None]),
        ("950k 1.2m 3b", [950e3, 1.2e6, 3e9]),
        ("640000 1.7M 12000", [640e3, 1.7e6, 12e3]),
        ("900 4M ***", [900, 4e6, None]),
        ("450000 1.1m", [450e3, 1.1e6]),
        ("1 2 3B", [1, 2, None]),
        ("1500 800m", [1500, 800]),
        ("5k 800m", [5000, 800]),
        ("100M 200M", [100, 200]),
        ("3B 4C 9M", [None, None, 9]),
    ],
)
def test_m_and_b_are_millions_and_billions_only_in_a_column_of_abbreviated_amounts(texts, values):
    assert [cell.value for cell in script.read_column(texts.split(), False)] == values


@pytest.mark.parametrize(
    "text",
    [
        "|key|Sales mean|Sales max|\n|---|:---|---:|\n|a|1.5|2|\n|b|3.5|7|\n",
        "Group,Sales,Sales\n,mean,max\nkey,,\na,1.5,2\nb,3.5,7\n",
        ",Sales,Sales\n,mean,max\nkey,,\na,1.5,2\nb,3.5,7\n",
    ],
)
def test_markdown_s_rule_and_pandas_third_header_row_are_not_data(text):
    assert meaning(read(text)) == meaning(read("key,Sales mean,Sales max\na,1.5,2\nb,3.5,7\n"))
