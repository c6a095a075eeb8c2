"""The query head: what links a question to a table, what each query gives, and what the head learns."""

import json
import random
import re
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common
import train_tabulm as script
from extras.questions.head import Setup
from extras.questions.query.examples import draw_example, known_words
from extras.questions.query.head import QueryHead, best_answer
from extras.questions.query.links import SAME_STEM, Lexicon, Links, schema_of, title_words
from extras.questions.query.made_up_tables import made_up_table
from extras.questions.query.network import (
    MISSING,
    TITLE,
    UNUSED,
    QueryNetwork,
    column_label,
    find_conditions,
    split_label,
)
from extras.questions.query.queries import OPERATIONS, Query, run_query
from extras.questions.query.wordings import KINDS, RELATED, RULES
from extras.questions.tables import GUESS

LOANS = """LoanID,Borrower,Branch,Amount,Signed,Insured
701,Ada Okafor,North,1200,2021-03-04,Yes
704,Ben Sousa,South,300,2020-03-19,No
709,Cy Tanaka,North,4500,2021-11-02,No
712,Di Sousa,South,4400,2019-07-30,Yes
715,Ed Novak,South,,2022-01-15,No
Total,,,10400,,
"""
ID, BORROWER, BRANCH, AMOUNT, SIGNED, INSURED = range(6)
LEXICON = Lexicon(known_words(), RELATED)
ENGLISH = "--preset laptop --csv-dir tables --out run --seq-tr-nlayers 1"
TWO_RANKS = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def answer(table, operation, shown, measured, *conditions):
    """Each condition is a column, a relation and some words."""
    found = [(Links(table, words, LEXICON).mentions[0, c], relation) for c, relation, words in conditions]
    return run_query(table, Query(operation, shown, measured, found))


@pytest.mark.parametrize(
    ("query", "text"),
    [
        (("lookup", AMOUNT, AMOUNT, (BORROWER, "=", "tanaka")), "4500"),
        (("lookup", BORROWER, BORROWER, (ID, "=", "704")), "Ben Sousa"),
        (("count", 0, 0), "5"),
        (("count", 0, 0, (AMOUNT, ">", "1.2k")), "2"),
        (("count", 0, 0, (AMOUNT, "<=", "1,200")), "2"),
        (("count", 0, 0, (BRANCH, "!=", "north")), "3"),
        (("count", 0, 0, (INSURED, "=", "insured")), "2"),
        (("count", 0, 0, (SIGNED, "=", "March")), "2"),
        (("count", 0, 0, (SIGNED, ">", "March 2021")), "2"),
        (("count", 0, 0, (SIGNED, "<", "4th of March, 2021")), "2"),
        (("distinct", BRANCH, BRANCH), "2"),
        (("sum", AMOUNT, AMOUNT), "10400"),
        (("sum", AMOUNT, AMOUNT, (BRANCH, "=", "South"), (SIGNED, ">=", "2020")), "300"),
        (("sum", AMOUNT, AMOUNT, (BORROWER, "=", "Ada"), (BORROWER, "=", "Cy")), "5700"),
        (("mean", AMOUNT, AMOUNT, (BRANCH, "=", "South")), "2350"),
        (("highest", AMOUNT, AMOUNT), "4500"),
        (("lowest", BORROWER, SIGNED), "Di Sousa"),
        (("highest", SIGNED, SIGNED, (BRANCH, "=", "North")), "2021-11-02"),
        (("difference", AMOUNT, AMOUNT, (BORROWER, "=", "Ben"), (BORROWER, "=", "Ada Okafor")), "900"),
    ],
)
def test_each_query_gives_its_answer_without_totals_and_empty_cells(table, query, text):
    given = answer(table(LOANS), *query)
    assert (given.text, given.confidence) == (text, 1)


@pytest.mark.parametrize(
    ("cells", "query", "text"),
    [
        ("1e-7 2e-7 6e-7", ("mean", 1, 1), "0.0000003"),
        ("0.00001 0.00002 0.00004", ("mean", 1, 1), "0.0000233333"),
        ("0.1 0.2 -0.3", ("sum", 1, 1), "0"),
        ("1000000.1 -1000000 -0.1", ("sum", 1, 1), "0"),
        ("1.1bn 1100000000 5", ("difference", 1, 1, (0, "!=", "Cam")), "0"),
        ("2e-10 4e-10 9e-10", ("count", 0, 0, (1, "<", "0.0000000005")), "2"),
    ],
)
def test_small_numbers_are_kept_and_rounding_errors_are_not(table, cells, query, text):
    rows = map(",".join, zip(["Ash", "Box", "Cam"], cells.split(), strict=True))
    assert answer(table("\n".join(["Sample,Dose", *rows])), *query).text == text


@pytest.mark.parametrize(
    "query",
    [
        ("sum", ID, ID),
        ("mean", SIGNED, SIGNED),
        ("sum", AMOUNT, AMOUNT, (SIGNED, "=", "2030")),
        ("lookup", AMOUNT, AMOUNT, (ID, "=", "702")),
        ("lookup", AMOUNT, AMOUNT, (BORROWER, "=", "Novak")),  # the cell is empty
        ("lookup", AMOUNT, AMOUNT),
        ("difference", AMOUNT, AMOUNT, (BRANCH, "=", "South")),
    ],
)
def test_ids_and_dates_are_never_added_and_absent_rows_give_nothing(table, query):
    assert answer(table(LOANS), *query) is None


@pytest.mark.parametrize(
    "query",
    [
        ("lookup", SIGNED, SIGNED, (BORROWER, "=", "Sousa")),
        ("lookup", AMOUNT, AMOUNT, (BRANCH, "=", "North")),
        ("highest", BRANCH, AMOUNT, (AMOUNT, ">", "0"), (BORROWER, "!=", "Ada")),  # by one row North, by totals South
        ("count", 0, 0, (SIGNED, "=", "2030")),
    ],
)
def test_an_answer_that_the_table_leaves_open_is_a_guess(table, query):
    assert answer(table(LOANS), *query).confidence < GUESS


@pytest.mark.parametrize(
    ("title", "cells", "kind"),
    [
        ("customerid", "88 12 40 7", "code"),
        ("Zip Code", "94110 10001 60614 30301", "code"),
        ("Slip", "5001 5004 5005 5011", "code"),
        ("Branch", "007 012 003 020", "code"),
        ("Founded", "1921 1988 1850 2003", "date"),
        ("lotnum", "88 12 40 7", "code"),
        ("Route", "88 12 40 7", "code"),
        ("Aluminum", "88 12 40 7", "amount"),
        ("Amount paid", "88 12 40 7", "amount"),
        ("Number of rooms", "88 12 40 7", "amount"),
        ("Sales last year", "88 12 40 7", "amount"),
    ],
)
def test_a_column_s_kind(table, title, cells, kind):
    assert schema_of(table("\n".join([title, *cells.split()]))).columns[0].kind == kind


@pytest.mark.parametrize("title", ["UnitCost2021", "unit_cost_2021", "UNIT COST2021", "Unit cost (2021)"])
def test_titles_are_split_into_words(title):
    assert title_words(title) == ("unit", "cost", "2021")


def test_a_question_s_numbers_and_dates_follow_the_table(table):
    german = table("Ort;Leute;Tag\nAu;7.250;03.04.2020\nBach;3.400;25.04.2020\nDorf;900,5;04.03.2020\n")
    assert answer(german, "count", 0, 0, (1, ">", "3.000")).text == "2"
    assert answer(german, "lookup", 0, 0, (2, "=", "03/04/2020")).text == "Au"


def test_days_without_a_year_are_ranked_by_the_calendar(table):
    assert answer(table("Race,Day\nAsh,28 April\nBox,3 June\nCam,19 May\n"), "highest", 0, 1).text == "Box"


def test_a_year_in_two_digits_is_not_far_in_the_future(table):
    dams = table("Dam,Built,Licence\nAsh,4/19/71,2066-01-01\nBox,6/23/58,2031-01-01\nCam,2/14/04,1999-01-01\n")
    assert (answer(dams, "lowest", 0, 1).text, answer(dams, "highest", 0, 1).text) == ("Box", "Cam")
    assert answer(dams, "highest", 0, 2).text == "Ash"


@pytest.mark.parametrize(
    ("title", "words"),
    [
        ("avgtemp", "hottest"),
        ("NETINCOME", "wage"),
        ("totpop", "inhabitants"),
        ("rainfall", "wettest"),
        ("ROI", "return on investment"),
        ("Share of the pupils in the last year of school who passed in algebra", "algebra"),
    ],
)
def test_a_title_is_linked_though_it_is_run_together_or_in_initials(table, title, words):
    links = Links(table(f"Place,{title}\nAu,3\nBach,9\n"), words, LEXICON)
    assert links.is_like_title_TK[:, 1].all()


def test_a_county_is_not_a_count():
    assert LEXICON.compare("counties", "county") & SAME_STEM
    assert not LEXICON.compare("count", "county") & SAME_STEM


@pytest.mark.parametrize(
    ("c", "words", "count"), [(0, "women", 2), (1, "New York", 1), (1, "Ohio", 2), (2, "veterans", 3)]
)
def test_a_value_is_found_by_the_word_that_its_code_stands_for(table, c, words, count):
    people = table("Sex,Home,Veteran\nF,OH,1\nM,NY,1\nF,NJ,0\nM,OH,1\nM,NM,0\n")
    assert answer(people, "count", 0, 0, (c, "=", words)).text == str(count)


def test_rows_are_named_by_names_sooner_than_by_codes_or_repeated_texts(table):
    rows = ["LHR,A-1,Hub,Heathrow", "ORY,A-2,Minor,Orly", "AMS,B-7,Hub,Schiphol", "FCO,C-3,Seasonal,Fiumicino"]
    assert schema_of(table("\n".join(["Iata,Licence,Role,Airport", *rows]))).namer == 3


def decode(table, text, operations, shown_K, measured_K, named=(), conditions=()):
    """The answer if the network gave these probabilities.

    `named` has pairs of a word's place and its column. `conditions` also have a relation.
    """
    links = Links(table, text, LEXICON)
    labels = {t: column_label(c, TITLE) for t, c in named} | {t: column_label(c, role) for t, c, role in conditions}
    labels_TL = np.eye(column_label(len(shown_K), TITLE))[[labels.get(t, UNUSED) for t in range(len(links.words))]]
    operations_O = np.array([operations.get(name, 0.0) for name in OPERATIONS])
    return best_answer(links, operations_O, np.array(shown_K), np.array(measured_K), labels_TL)


def test_a_question_beyond_the_model_gets_no_number(table):
    given = decode(table("Farm,Goats\nAu,30\nBach,9\n"), "Median goats?", dict(other=0.7, mean=0.3), [0, 1], [0, 1])
    assert given == ("", "no answer; this kind of question is beyond the model", 0)


@pytest.mark.parametrize(
    ("words", "conditions", "text", "shown"),
    [
        ("over 1.2k", [(1, AMOUNT, ">")], "8900", "Amount > 1200"),
        ("ada or cy", [(0, BORROWER, "="), (2, BORROWER, "=")], "5700", "Borrower = Ada Okafor or Cy Tanaka"),
        (
            "not north since mar 2020",
            [(1, BRANCH, "!="), (3, SIGNED, ">=")],
            "300",
            "Branch != North, and Signed >= March 2020",
        ),
        ("sousa", [(0, BORROWER, "=")], "4700", "Borrower = Ben Sousa or Di Sousa"),
        ("in 2030", [(1, SIGNED, "=")], "", "Signed = 2030; no row or value fits"),
    ],
)
def test_the_source_shows_each_condition_as_it_was_understood(table, words, conditions, text, shown):
    amount_K = np.eye(6)[AMOUNT]
    given = decode(table(LOANS), words, dict(sum=1), amount_K, amount_K, conditions=conditions)
    assert given.text == text and given.source.endswith(f"; where {shown}")


def test_a_query_that_ignores_a_named_column_loses_or_is_doubted(table):
    farms = table("Farm,Goats\nAu,30\nBach,9\n")
    question, goats = "How many goats?", [0, 1]
    assert decode(farms, question, dict(count=0.6, sum=0.4), goats, goats).text == "2"
    assert decode(farms, question, dict(count=0.6, sum=0.4), goats, goats, [(2, 1)]).text == "39"
    assert decode(farms, question, dict(count=1), goats, goats, [(2, 1)]).confidence < GUESS


def test_the_worst_of_a_bad_thing_is_its_highest(table):
    lines = table("Line,Delay,Rating\nRed,30,5\nBlue,9,2\n")
    assert decode(lines, "Worst line for delays?", dict(lowest=1), [1, 0, 0], [0, 1, 0]).text == "Red"
    assert decode(lines, "Worst rating, despite delays?", dict(lowest=1), [1, 0, 0], [0, 0, 1]).text == "Blue"


def test_a_count_is_as_sure_in_a_wide_table(table):
    wide = table("\n".join(",".join(f"{row}{c}" for c in range(80)) for row in "abc"))
    given = decode(wide, "How many rows?", dict(count=1), [1 / 80] * 80, [1 / 80] * 80)
    assert (given.text, given.confidence) == ("2", 1)


@pytest.mark.parametrize("rule", RULES)
def test_no_choice_is_left_in_a_wording(rule):
    assert not set("[]/") & set(re.sub(r"\[.*?\]", "", RULES[rule]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_held_out_wordings(kind):
    wordings = [wording.strip() for wording in RULES[kind].split("|")]
    held_out = {wording[1:] for wording in wordings if wording.startswith("*")}
    assert held_out and held_out.isdisjoint(wordings)


def examples(reader, count):
    tables = [made_up_table(reader, seed) for seed in range(12)]
    return [draw_example(lambda rng: rng.choice(tables), LEXICON, seed)[1] for seed in range(count)]


def test_some_training_questions_name_what_the_table_lacks(reader):
    assert 0.08 < sum(MISSING in example.labels for example in examples(reader, 300)) / 300 < 0.3


def test_a_training_question_s_query_uses_the_columns_that_its_words_name(reader):
    ignored = 0
    for links, operation, shown, measured, labels in examples(reader, 400):
        query = Query(OPERATIONS[operation], shown, measured, find_conditions(links, labels))
        named = {c for c, role in map(split_label, labels) if c >= 0 and role == TITLE}
        if MISSING not in labels and query.operation != "other":
            ignored += not named <= set(query.columns())
    assert ignored == 0


def test_a_head_of_another_version_is_refused(reader):
    with pytest.raises(common.UserError, match="tune again"):
        QueryHead(Setup(script.parse_args([]), reader, None, kit.device()), dict(words=["<PAD>", "<UNK>"], related=[]))


@pytest.mark.parametrize("width", ["16", "7"])
def test_a_question_s_loss_does_not_depend_on_its_batch(reader, width):
    network = QueryNetwork(Setup(script.parse_args(["--qa-width", width]), reader, None, kit.device()), LEXICON).eval()
    batch = examples(reader, 8)
    torch.testing.assert_close(network.loss(batch), sum(network.loss([one]) for one in batch), rtol=1e-4, atol=0)


def test_the_preset_picks_the_head_and_an_export_keeps_its_words(answerer, capsys, monkeypatch):
    common.write(Path("tables/loans.csv"), LOANS.encode())
    Path("q.jsonl").write_text(json.dumps(dict(table_file="loans.csv", question="Amount of Ben?", answer=300)))
    short = "--qa-epochs 1 --qa-questions 4 --qa-extra-questions 0 --overwrite"
    kit.run("tabulm", ENGLISH, "--num-iters 0 --morphology none")
    assert "templates only" in kit.refused(capsys, "tabulm", f"{ENGLISH} --finetune-qa q.jsonl --qa-head query")
    for flag, head in [("--finetune-qa q.jsonl", "cells"), ("--finetune-qa", "query")]:
        kit.run("tabulm", ENGLISH, short, flag)
        assert answerer("run").cfg.qa_head == head
    before = script.load("run", "cpu").answer("What does Ben owe?", "tables/loans.csv")
    kit.run("tabulm", "--out run --export model")
    monkeypatch.setattr("extras.questions.query.head.RELATED", [])
    exported = script.load("model", "cpu")
    assert exported.answer("What does Ben owe?", "tables/loans.csv") == before
    Path("dates.csv").write_text("Who,Day\nAsh,03/08/2023\n")
    reader = script.load("model", "cpu", date_order="mdy").answerer.reader
    assert reader.read(Path("dates.csv")).rows[1][1].plain == "2023-03-08"
    wordy = f"a,{'netincome ' * 99}{'tax' * 999}\nx,1\n"
    for text in [
        "a\n1\n",
        "a,b\n,x\n",
        "a,\nTotal,1e99\nTotal,-\n",
        "名前,数\n猫,3\n犬,4\n",
        "year\n2020\nn/a\n",
        wordy,
    ]:
        Path("odd.csv").write_text(text, "utf-8")
        for question in ["?", "猫の数は", "1 " * 999, "income tax", "-0.5:1,2,3 in 99/99/99 May 2020"]:
            assert 0 <= exported.answer(question, "odd.csv").confidence <= 1


@pytest.mark.slow
def test_tuning_resumes_exactly_and_runs_in_bf16_and_on_two_ranks():
    common.write(Path("tables/loans.csv"), LOANS.encode())
    kit.run("tabulm", ENGLISH, "--num-iters 0 --morphology none")
    tuning = f"{ENGLISH} --finetune-qa --qa-epochs 1 --qa-questions 16 --log-every 1"

    def weights():
        return common.load(Path("run/tabulm_qa.pt"))["model_state_dict"]

    kit.run("tabulm", tuning, "--qa-batch-size 8")
    unbroken = weights()
    kit.run("tabulm", tuning, "--qa-batch-size 8 --overwrite --stop-at 3")
    kit.run("tabulm", tuning, "--qa-batch-size 8 --resume")
    torch.testing.assert_close(weights(), unbroken, rtol=0, atol=0)
    losses = kit.logged("run/qa", "loss")

    kit.run("tabulm", tuning, "--qa-batch-size 8 --overwrite --precision bf16")
    assert kit.logged("run/qa", "loss") == pytest.approx(losses, rel=0.05)
    kit.shell("tabulm", tuning, "--qa-batch-size 4 --overwrite", launcher=TWO_RANKS)
    assert kit.logged("run/qa", "loss") == pytest.approx(losses, rel=0.05)  # the ranks drop other words


@pytest.mark.slow
def test_it_learns_to_answer_about_an_unseen_table_and_to_doubt():
    rng = random.Random(0)
    rows = [f"{name},{rng.randrange(90)}" for name in "Alder Birch Cedar Elm Fir".split()]
    common.write(Path("tables/trees.csv"), "\n".join(["Tree,Height", *rows]).encode())
    Path("loans.csv").write_text(LOANS)
    kit.run("tabulm", ENGLISH, "--num-iters 0 --morphology none")
    kit.run("tabulm", ENGLISH, "--finetune-qa --qa-epochs 6 --log-every 200")
    model = script.load("run", "cpu")
    wanted = {
        "What is the average amount?": "2600",
        "What is the highest amount?": "4500",
        "How many loans are there?": "5",
        "Total amount in the North branch?": "5700",
        "Who signed first?": "Di Sousa",
        "What is Cy Tanaka's branch?": "North",
        "Who has the largest amount?": "Cy Tanaka",
        "How many loans are insured?": "2",
        "How many loans have an amount over 1000?": "3",
    }
    given = {question: model.answer(question, "loans.csv") for question in wanted}
    missed = [given[question] for question in wanted if given[question].text != wanted[question]]
    unanswerable = ["What is Ada Smith's amount?", "What is the median amount?", "What is Ben's age?", "List all loans"]
    wrong = missed + [model.answer(question, "loans.csv") for question in unanswerable]
    # This is a third of the preset's steps, and which questions it misses varies with the CPU's rounding.
    assert len(missed) <= 3
    assert sum(answer.confidence >= GUESS for answer in wrong) <= 1


@pytest.mark.parametrize(
    ("title", "cells", "relation", "words", "count"),
    [
        ("Discount", "0%|5%|10%|20%", ">", "10%", 1),
        ("Discount", "10%|20%|30%", "<", "50 percent", 3),
        ("Discount", "0.2%|0.5%|0.9%", ">", "0.3%", 2),
        ("Discount", "0|5|10|20", ">", "10%", 1),
        ("Share (%)", "0.05|0.1|0.2", ">", "10%", 1),
        ("Height", "120 m|300 m|828 m", ">", "100 m", 3),
        ("People (millions)", "8|10|67", ">", "5 million", 3),
        ("People", "800|1000|6700", ">", "5 million", 0),
        ("Sales", "$1.5M|$2.5M|$9M", ">", "2m", 2),
        ("Profit", "-900|-100|300", "<", "-$500", 1),
        ("Rate", "0.25|0.75|3.5", ">", ".5", 2),
        ("Start", "9:00 am|2:30 pm|4:00 pm", ">", "3:00 pm", 1),
        ("Start", "9:00 am|2:30 pm|4:00 pm", "<", "3pm", 2),
        ("Menge", "1.200 t|950 t|80,5 t", ">", "1000", 1),
    ],
)
def test_a_number_in_a_question_is_read_in_its_column_s_units(table, title, cells, relation, words, count):
    delimiter = ";" if "," in cells else ","
    rows = [("Name", title), *zip(["Ash", "Box", "Cam", "Dee"], cells.split("|"), strict=False)]
    read = table("\n".join(map(delimiter.join, rows)))
    assert answer(read, "count", 0, 0, (1, relation, words)).text == str(count)
