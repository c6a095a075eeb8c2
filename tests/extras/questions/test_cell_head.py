"""The cell head, against slow and obvious versions of its parts."""

import itertools
import json
import math
import random
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common
from extras.questions import answering
from extras.questions.cells.batch import CellBatch
from extras.questions.cells.derivations import (
    ADDEND,
    CHOSEN,
    COUNT,
    DIFFERENCE,
    MINUEND,
    POINT,
    SUBTRAHEND,
    SUM,
    SUMMED_COLUMN,
    best_answer,
    make_example,
    spell_difference,
)
from extras.questions.cells.features import grid_of
from extras.questions.cells.pooling import count_log_prob
from extras.questions.cells.words import match_words, question_numbers
from extras.questions.tables import Question, read_cell
from extras.questions.words import cell_numbers

CUP = "Team,Wins,Day\nOtters,9,May 3\nHerons,7,April 9\nBadgers,7,\nFoxes,2,June 1\nTotal,25,\n"


@pytest.fixture
def head(answerer):
    tuned = answerer(kit.tiny("tabulm", "run")).head
    kit.shake(tuned.network)
    return tuned


def inputs(head, *examples):
    return CellBatch(examples, head.lookups, kit.device()).inputs


def example(table, text, answer):
    return make_example(Question(table, text, "", None, (answer,)))


def test_runs_hold_the_smaller_equal_and_larger_cells_and_no_total(table):
    grid = grid_of(table(CUP))

    def runs(q):
        return [sorted(grid.sorted_Q[a:b] % 5) for a, b in itertools.pairwise(grid.edges_Q4[q])]

    assert runs(5 + 1) == [[3], [1, 2], [0]]
    assert runs(10 + 0) == [[1], [0], [3]]  # by date, without the empty cells
    assert runs(0 + 1) == [[2, 3], [1], [0]]  # by the alphabet
    assert runs(5 + 4) == [[], [], []]


def test_every_derivation_gives_the_answer(table):
    cup = table(CUP)
    numbers = grid_of(cup).number_KR.ravel()
    for answer, operations in {"2": {0, 1, 2}, "25": {0, 3}, "11": {3}, "Team": {4}, "5": {1, 2}}.items():
        derivations = example(cup, "Otters and Foxes", answer).derivations
        assert {operation for operation, _ in derivations} == operations, answer
        for operation, choices in derivations:
            values = [numbers[q] for q, kind in choices if kind != SUMMED_COLUMN]
            if operation == DIFFERENCE:
                assert abs(values[0] - values[1]) == float(answer)
            elif choices:
                assert sum(values) == float(answer)


def test_a_question_s_loss_does_not_depend_on_its_batch(head, table):
    cup, other = table(CUP), table("a,b\nx,1\n", "other.csv")
    examples = [example(cup, "How many have 7 Wins?", "2"), example(other, "b of x", "1"), example(cup, "all", "25")]
    alone = sum(head.network.loss(inputs(head, one)) for one in examples)
    torch.testing.assert_close(head.network.loss(inputs(head, *examples)), alone, rtol=1e-4, atol=0)


def test_the_choices_are_distributions(head, table):
    _, cells_Q5, _ = head.network(inputs(head, example(table("a,b\n1,2\n3,x\n"), "?", "1")))
    assert cells_Q5[:, :3].exp().sum(0).tolist() == pytest.approx([1, 1, 1], abs=1e-4)
    subsets = [(0, []), (0, [0]), (0, [1]), (0, [0, 1]), (2, []), (2, [2])]
    sums = [cells_Q5[top, SUMMED_COLUMN] + cells_Q5[cells, ADDEND].sum() for top, cells in subsets]
    assert torch.stack(sums).exp().sum().item() == pytest.approx(1, abs=1e-4)


def test_the_count_s_probability_is_near_the_exact_one():
    coins = torch.tensor([0.9, 0.8, 0.3, 0.5, 0.02, 0.6])
    exact = [1.0]
    for p in coins.tolist():
        exact = np.convolve(exact, [1 - p, p])
    ours = [count_log_prob(coins, torch.zeros(6, dtype=int), torch.tensor([k])).exp().item() for k in range(7)]
    assert ours == pytest.approx(exact, abs=0.06)


@pytest.mark.parametrize(
    ("operation", "text", "source"),
    [
        (POINT, "7", "row 2 (Herons), column 2 (Wins)"),
        (COUNT, "2", "the count of rows 2, 3"),
        (DIFFERENCE, "5", "between row 2 (Herons), column 2 (Wins) and row 4 (Foxes), column 2 (Wins)"),
        (SUM, "11", "the sum of column 2 (Wins) in rows 1, 4"),
    ],
)
def test_each_operation_gives_its_answer_and_source(table, operation, text, source):
    cells_Q5 = torch.full((15, 5), -20.0)
    cells_Q5[[6, 7, 5], CHOSEN] = torch.tensor([0.31, 0.29, 0.4]).log()  # the two sevens add up
    cells_Q5[6, MINUEND] = cells_Q5[8, SUBTRAHEND] = 0
    cells_Q5[[5, 8], ADDEND] = 5
    cells_Q5[5, SUMMED_COLUMN] = -10
    operations_O = torch.eye(5)[operation].log()
    given = best_answer(Question(table(CUP), "?", "", None), operations_O, cells_Q5, torch.tensor([0, 1, 1, 0, 0.0]))
    assert given.text == text and given.source.endswith(source) and 0.59 < given.confidence <= 1


@pytest.mark.slow
def test_it_learns_to_count_from_answers_alone_and_tabulm_stays_frozen():
    rng = random.Random(0)
    with Path("q.jsonl").open("w") as file:
        for n in range(120):
            colours = rng.choices(["red", "blue", "green"], k=rng.randint(3, 9))
            common.write(
                Path(f"tables/{n}.csv"), "\n".join(["Id,Colour", *map("{},{}".format, "ABCDEFGHI", colours)]).encode()
            )
            for colour in sorted(set(colours)):
                record = dict(table_file=f"{n}.csv", question=f"How many are {colour}?", answer=colours.count(colour))
                print(json.dumps(record), file=file)
    flags = "--preset laptop --csv-dir tables --out run --seq-tr-nlayers 1"
    kit.run("tabulm", flags, "--num-iters 0")
    short = "--qa-depth 1 --qa-batch-size 8 --qa-epochs 4 --qa-warmup 5 --qa-extra-questions 0"
    kit.run("tabulm", flags, "--finetune-qa q.jsonl", short)
    assert kit.logged("run/qa", "qa_em")[-1] >= 90
    tuned = common.load(Path("run/tabulm_qa.pt"))["model_state_dict"]
    assert all(torch.equal(tuned[name], tensor) for name, tensor in kit.weights("tabulm", "run").items())


def test_a_guess_is_called_one_and_escapes_stay_text(table, capsys, monkeypatch):
    kit.tiny("tabulm", "run")
    table("a,b\n" + "".join(f"\x1b[2J{n}x,\x9b{n}y\n" for n in range(30)))
    capsys.readouterr()
    for limit in (0, 1.1):
        monkeypatch.setattr(answering, "GUESS", limit)
        kit.run("tabulm", "--out run --table t.csv --ask what")
        out, err = capsys.readouterr()
        assert (
            ("is a guess" in err) == bool(limit) and out.count("\t") == 2 and out[:-1].replace("\t", "").isprintable()
        )


def test_odd_tables_and_questions_get_an_answer(head, table):
    texts = ["a\n1\n", "a,b\n,x\n", "a,b\nTotal,1e99\nTotal,-\n", "名前,数\n猫,3\n犬,4\n"]
    for text, question in itertools.product(texts, ["?", "猫の数は", "1 " * 999, "-0.5:1,2,3"]):
        [given] = head.answer_all([Question(table(text), question)])
        assert 0 <= given.confidence <= 1 and math.isfinite(given.confidence), (text, question)


@pytest.mark.parametrize(
    "rising",
    [
        "-20 °C|-5 °C|.75 °C|12 °C",
        "1,5 t|950 t|1 200 t|12 000 t",
        "1 shop|2 decks|3 markets|25 shops",
        "12:10 AM|9:30 AM|12:30 PM|1:15 p.m.",
        "April 9|3 May|Sept. 1|December 2",
    ],
)
def test_numbers_inside_text_sort_rightly(reader, table, rising):
    keys = [cell_numbers(table("A,B\nx,1\n"), read_cell(reader, text))[1] for text in rising.split("|")]
    assert all(a < b for a, b in itertools.pairwise(keys))


def test_a_question_s_numbers_follow_the_table_s_style(table):
    numbers = question_numbers(match_words("1.000 2k 1,5 three"), table("Land;Zahl\nA;900\nB;1.200\n"))
    assert numbers[[0, 1, 3, 4]].tolist() == [1000, 2000, 1.5, 3]


@pytest.mark.parametrize(
    ("a", "b", "question", "text"),
    [
        ("2024-01-05", "2024-03-20", "?", "75 days"),
        ("2020-01-05", "2024-03-20", "years?", "4"),
        ("3:10", "2:05", "", "1:05"),
    ],
)
def test_differences_of_dates_and_times(reader, table, a, b, question, text):
    assert spell_difference(table("A,B\nx,1\n"), read_cell(reader, a), read_cell(reader, b), question) == text
