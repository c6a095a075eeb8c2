"""Reading questions, and scoring answers by their value."""

import gzip
import json
from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script
from extras.questions import files
from extras.questions.scoring import cells_holding, is_right
from extras.questions.tables import Question

GERMAN = "Ort;Leute;Fläche\nAu;7.250;1,125\nBach;3.400;7,25\n"
AMERICAN = "Shop,Opened\nA,05/06/2021\nB,11/30/2020\nC,06/05/2021\n"
RECORD = dict(table_file="a/t.csv", question='Who said "hi", ş?', answer="Bob")


@pytest.fixture
def read(reader):
    common.write(Path("tables/a/t.csv"), b"Rank,Player,Goals\n1,Ann,7\n2,Bob,7\n")

    def questions(text):
        Path("questions").write_text(text, encoding="utf-8")
        return files.read_questions(script.parse_args(["--csv-dir", "tables"]), reader, Path("questions"))

    return questions


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([RECORD], indent=1),
        f"\n{json.dumps(RECORD)}\n\n",
        'id\tutterance\tcontext\ttargetValue\nnt-0\tWho said "hi", &#351;?\ta/t.csv\tBob\n',
        'Table;Question;Answer\r\na/t.csv;"Who said ""hi"", ş?";Bob',
        json.dumps(RECORD | dict(answer=["Bob"], answer_col="1")),
    ],
)
def test_each_format_gives_the_same_question(read, text):
    [question] = read(text)
    assert (question.table.name, *question[1:]) == ("a/t.csv", RECORD["question"], "", (2, 1), ("Bob",))


def test_wiki_lists_and_escapes(read):
    [question] = read("utterance\tcontext\ttargetValue\nq\ta/t.csv\tx\\py|z\\n\\\\n\n")
    assert question.answers == ("x|y", "z\n\\n") and not is_right(question, "x|y")


def test_stated_places_are_hints_and_never_rule_an_answer_out(read):
    items = [dict(answer_type="aggregation", answer_col=2), dict(answer=7, answer_col="2", answer_row="2")]
    assert [q.gold for q in read(json.dumps([RECORD | item for item in items]))] == [(2, 1), (2, 2)]
    assert read(json.dumps([RECORD | dict(answer="Player")]))[0].gold is None


@pytest.mark.parametrize(
    ("change", "said"),
    [(dict(answer=None), 'no "answer"'), (dict(table_file="../t.csv"), "--csv-dir"), (dict(question=3), "question")],
)
def test_a_bad_record_is_named(read, change, said):
    with pytest.raises(common.UserError, match=f"questions:2: .*{said}"):
        read(f"{json.dumps(RECORD)}\n{json.dumps(RECORD | change)}\n")


@pytest.mark.parametrize(
    ("answer", "given", "right"),
    [
        ("12,467", "12467", True),
        ("7", "7.0", True),
        ("Räikkönen", '"RAIKKONEN"[3]', True),
        ("Agnes Hijman", "Agnes Hijman (NED)", True),
        ("13 October 1928", "October 13, 1928", True),
        ("2011-12", "2011–12", True),
        ("7", "-7", False),
        ("Bangkok", "Bangkok, Thailand", False),
        ("13 October 1928", "1928", False),
    ],
)
def test_answers_are_compared_by_value(table, answer, given, right):
    assert is_right(Question(table("a,b\nx,y\n"), "?", "", None, (answer,)), given) == right


def test_every_question_is_scored_and_written_and_no_file_is_replaced(read, capsys):
    kit.tiny("tabulm", "run")
    Path("q.jsonl").write_text("".join(json.dumps(RECORD | dict(answer=a)) + "\n" for a in ("Bob", "yes", ["a", "b"])))
    capsys.readouterr()
    flags = "--out run --csv-dir tables --score-qa q.jsonl --output p.jsonl"
    kit.run("tabulm", flags)
    scores = json.loads(capsys.readouterr().out)
    marks = [json.loads(line)["right"] for line in Path("p.jsonl").read_text().splitlines()]
    assert scores == dict(qa_em=round(100 * sum(marks) / 3, 1), qa_first_row=0, qa_n=3) and len(marks) == 3
    assert "exists already" in kit.refused(capsys, "tabulm", flags)
    kit.run("tabulm", flags, "--overwrite")


def test_a_table_of_the_same_name_in_another_folder_is_not_used_instead(read):
    Path("tables/t.csv").write_text("Rank,Player\n1,Bob\n2,Cy\n")
    with pytest.raises(common.UserError, match="b/t.csv is not among the tables"):
        read(json.dumps(RECORD | dict(table_file="b/t.csv")))


@pytest.mark.parametrize(
    ("text", "answer", "given", "right"),
    [
        (GERMAN, "7.250", "7.250", True),
        (GERMAN, "7.250", "7,25", False),
        (GERMAN, "7250", "7.250", True),
        (GERMAN, "10.650", "10650", True),  # a sum
        (GERMAN, "10.650", "10.65", False),
        (GERMAN, "8,375", "8.375", True),  # what the model computes has a decimal point
        (AMERICAN, "05/06/2021", "05/06/2021", True),
        (AMERICAN, "05/06/2021", "06/05/2021", False),
        (AMERICAN, "5/6/2021", "05/06/2021", True),
        (AMERICAN, "May 6, 2021", "05/06/2021", True),
    ],
)
def test_an_answer_is_read_by_its_table_s_conventions(table, text, answer, given, right):
    assert is_right(Question(table(text), "?", "", None, (answer,)), given) == right


def test_training_reads_an_answer_by_its_table_s_conventions_and_a_json_number_as_it_is(read):
    Path("tables/de.csv").write_text(GERMAN)
    questions = read(json.dumps([dict(table_file="de.csv", question="?", answer=a) for a in ("7.250", 7.25, 1.125)]))
    assert [cells_holding(q.table, q.answers[0]) for q in questions] == [[(1, 1)], [(2, 2)], [(1, 2)]]


def test_a_line_or_a_file_that_unpacks_beyond_the_limit_is_refused(reader, monkeypatch):
    monkeypatch.setattr(files, "MAX_MIB", 1)
    for text, said in [(b"x" * (17 << 20), "q.gz:1: the line is longer"), (b"x" * 999 + b"\n", "larger than 1 MiB")]:
        Path("q.gz").write_bytes(gzip.compress(text * (1 if len(text) > 1000 else 2000), 1))
        with pytest.raises(common.UserError, match=said):
            files.read_questions(script.parse_args(["--encoding", "utf-8"]), reader, Path("q.gz"))
