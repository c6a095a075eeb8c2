"""Template questions: their answers, and the wordings that are held out."""

import random
import re

import pytest

from extras.questions.cells.features import question_direction
from extras.questions.scoring import is_right
from extras.questions.templates import KINDS, TEMPLATES, draw_wording, template_question

HEIGHTS = {"Ann": 3, "Bob": -1, "Cid": 3, "Dot": 2.5, "Eve": 40}
PEOPLE = "Name,Height\n" + "".join(f"{name},{height}\n" for name, height in HEIGHTS.items()) + "Total,47.5\n"


def says(question, key):
    return re.search(rf"\b({TEMPLATES['none'][key]})\b", question.text)


@pytest.mark.parametrize("held_out", [False, True])
def test_every_answer_is_right_and_never_tied_or_a_total(table, held_out):
    people = [table(PEOPLE)]
    questions = [template_question(people, n, "none", 0, 0.5, KINDS, held_out) for n in range(600)]
    assert {q.kind for q in questions} == set(KINDS)
    for q in questions:
        named = re.findall("|".join(HEIGHTS), q.text) or list(HEIGHTS)
        values = [HEIGHTS[name] for name in named]
        if q.kind == "count" and len(named) == 1:  # of the rows with that name
            wanted = [1]
        elif q.kind == "count":
            limit = float(re.search(r"-?\d+(\.\d)?", q.text)[0])
            above, below = (sum(sign * v > sign * limit for v in values) for sign in (1, -1))
            if says(q, "OVER1 or equal") or says(q, "OVER-1 or equal"):
                above = below = len(values) - (below if says(q, "OVER1 or equal") else above)
                assert is_right(q, str(above)), q[1:]
                continue
            wanted = [above if says(q, "OVER1") else below if says(q, "OVER-1") else values.count(limit)]
        elif q.kind in ("comparison", "aggregation"):
            best = max(values) if says(q, "MORE1") or says(q, "MOST1") else min(values)
            wanted = [name for name in named if HEIGHTS[name] == best]
        elif q.kind == "lookup" and len(named) > 1:  # the height names the row
            wanted = [name for name, height in HEIGHTS.items() if re.search(rf"(?<![\d.-]){height}\b", q.text)]
        else:
            wanted = [{"lookup": values[0], "sum": sum(values), "difference": max(values) - min(values)}[q.kind]]
        assert len(wanted) == 1 and is_right(q, str(wanted[0])), q[1:]


def test_a_later_column_can_name_the_rows(table):
    league = [table("Rank,Team,Wins\n1,Otters,9\n2,Herons,7\n3,Badgers,4\n")]
    questions = [template_question(league, n, "none") for n in range(200)]
    assert {q.answers for q in questions if q.kind == "lookup" and "Herons" in q.text and "Wins" in q.text} == {("7",)}
    assert {q.gold[1] for q in questions if q.kind == "aggregation" and "Rank" not in q.text} == {1}


@pytest.mark.parametrize("language", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_held_out_wordings_are_never_trained_on(language, kind):
    rng = random.Random(0)
    wordings = TEMPLATES[language][kind]
    trained, scored = ({draw_wording(wordings, rng, held) for _ in range(2000)} for held in (False, True))
    assert scored and len(trained) > 2 * len(scored) and trained.isdisjoint(scored)
    assert not any(re.search(r"[\[\]/*]", wording) for wording in trained | scored)


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        ("who has the fewest wins", (-1, False)),
        ("how many have at least 3", (1, True)),
        ("how many have no more than 3", (-1, True)),
        ("ni bingahe bifite inka hejuru ya 3", (1, False)),
        ("who won in 2020", (0, False)),
    ],
)
def test_the_longest_phrase_gives_a_questions_direction(text, direction):
    assert question_direction(text.split()) == direction


def test_text_is_counted_and_a_loosened_wording_keeps_its_answer(table):
    birds = [table("Bird,Colour\nJay,blue\nTit,blue\nRook,black\nRoller,Blue\n")]
    questions = [template_question(birds, n, "none", kinds=["count"], loose=True) for n in range(100)]
    counts = [q for q in questions if q.kind == "count"]
    assert {q.answers for q in counts if "blue" in q.text.lower()} == {("3",)}
    assert {q.answers for q in counts if "black" in q.text} == {("1",)}
