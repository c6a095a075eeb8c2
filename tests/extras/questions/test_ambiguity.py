"""No answer turns on mixed units, or on an order of day and month that the table leaves open."""

from pathlib import Path

import pytest

import train_tabulm as script
from extras.questions.ambiguity import answer_all, other_readings
from extras.questions.query.examples import known_words
from extras.questions.query.links import Lexicon, Links
from extras.questions.query.queries import Query, run_query
from extras.questions.tables import Answer, Question, with_reader

LEXICON = Lexicon(known_words(), [])
PARCELS = "Parcel,Mass,Items\nAsh,2 kg,4\nBox,750 g,9\nCam,40 g,1\n"
VISITS = "Guest,Day\nAsh,03/08/2023\nBox,05/01/2023\nCam,02/02/2024\n"


class PerfectParser:
    """A head that is told the query. Each condition is a column, a relation and some words."""

    def __init__(self, operation, shown, measured, *conditions):
        self.query = operation, shown, measured
        self.conditions = conditions

    def answer_all(self, questions):
        for table, *_ in questions:
            found = [(Links(table, words, LEXICON).mentions[0, c], how) for c, how, words in self.conditions]
            yield run_query(table, Query(*self.query, found)) or Answer("", "no answer", 0)


def ask(table, *query):
    [(_, given)] = answer_all(PerfectParser(*query), [Question(table, "?")])
    return given


@pytest.mark.parametrize(
    "cells",
    [
        "2 kg|750 g|40 g",
        "$12|¥900|¥80",
        "12 EUR|900 JPY|80 JPY",
        "2 GB|900 MB|1 KB",
        "-5 °C|70 °F|60 °F",
    ],
)
@pytest.mark.parametrize("query", [("highest", 0, 1), ("lowest", 0, 1), ("sum", 1, 1), ("count", 0, 0, (1, ">", "4"))])
def test_mixed_units_are_not_ranked_added_or_compared(table, cells, query):
    given = ask(table("Name,Size\n" + "".join(map("{},{}\n".format, "ABC", cells.split("|")))), *query)
    assert (given.text, given.confidence) == ("", 0) and "column 2 (Size) mixes units" in given.source


def test_fractions_are_not_ranked_by_their_numerators(table):
    assert "mixes units" in ask(table("Bolt,Size\nA,1/2\nB,3/8\nC,5/16\n"), "highest", 0, 1).source


@pytest.mark.parametrize(
    ("query", "text"),
    [
        (("lookup", 1, 1, (0, "=", "Ash")), "2 kg"),
        (("highest", 0, 2), "Box"),
        (("highest", 0, 1, (0, "!=", "Ash")), "Box"),
        (("sum", 1, 1, (0, "!=", "Ash")), "790"),
    ],
)
def test_what_does_not_turn_on_the_units_is_answered(table, query, text):
    assert ask(table(PARCELS), *query).text == text


@pytest.mark.parametrize(
    "cells",
    [
        "$5|7|9",
        "$5|7 USD|US$9",
        "1 year|3 years|5 years",
        "1st|2nd|3rd",
        "0|5 km|7 km",
        "3 May|9 June|1 Sept",
        "1957|1980s|1961",
        "1998/99|1999/00|2000/01",
        "2.5M|900|40",
        "$2 million|$3bn|$40",
        "5[a]|7 (est)|c. 9",
    ],
)
def test_one_unit_in_several_spellings_is_not_mixed(table, cells):
    assert not other_readings(table("Name,Size\n" + "".join(map("{},{}\n".format, "ABC", cells.split("|")))))


@pytest.mark.parametrize(
    "query", [("lowest", 0, 1), ("count", 0, 0, (1, "=", "August")), ("lookup", 0, 0, (1, "=", "May"))]
)
def test_no_answer_turns_on_the_order_of_day_and_month(table, query):
    given = ask(table(VISITS), *query)
    assert given.text == "" and "--date-order" in given.source


@pytest.mark.parametrize(
    ("query", "text"),
    [
        (("highest", 0, 1), "Cam"),
        (("count", 0, 0, (1, "=", "2023")), "2"),
        (("lookup", 0, 0, (1, "=", "5/1/2023")), "Box"),
    ],
)
def test_what_holds_in_either_order_is_answered(table, query, text):
    assert ask(table(VISITS), *query).text == text


def test_the_flag_or_one_date_settles_the_order(table):
    assert ask(table(VISITS + "Dee,25/12/2025\n"), "lowest", 0, 1).text == "Box"
    table(VISITS)
    for order, first in [("dmy", "Box"), ("mdy", "Ash")]:
        reader = script.Tables(script.parse_args(["--date-order", order]))
        assert ask(with_reader(reader.read(Path("t.csv")), reader), "lowest", 0, 1).text == first


@pytest.mark.parametrize(("date", "text"), [("02/09/2024", ""), ("02/02/2024", "3"), ("25/02/2024", "3")])
def test_no_answer_turns_on_the_order_of_day_and_month_in_the_question(table, date, text):
    orders = table("Order,Date\nA,2024-01-15\nB,2024-03-01\nC,2024-06-10\nD,2024-10-05\n")
    head = PerfectParser("count", 0, 0, (1, ">", date))
    [(_, given)] = answer_all(head, [Question(orders, f"How many orders after {date}?")])
    assert given.text == text
