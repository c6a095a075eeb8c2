import json
import re
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common
import train_tabulm as script
from extras.tabulm_paper_head import mark_names, mark_ranks
from extras.tabulm_question_files import read_questions
from extras.tabulm_questions import Question

SLOW = pytest.mark.slow


def test_features_mark_the_longest_names_and_the_extremes(table):
    question = Question(table("City,Size\nKigali,5\nKigali City,1\nHuye,3\n"), "Size of Kigali City?", "", None)
    cells = [[np.zeros((1, script.FIELDS), int) for _ in row] for row in question.table.rows]
    assert mark_names(cells, question) == {"of", "|"}
    mark_ranks(cells, question.table)
    assert np.array(cells)[:, :, 0, script.MATCH].tolist() == [[1, 2], [1, 0], [2, 0], [0, 0]]
    assert np.array(cells)[1:, 1, 0, script.RANKING].tolist() == [1001, 1, 501]


def test_a_file_s_questions_are_split_by_table_and_all_counted(small):
    items = [
        dict(table_file=f"{n}.csv", question="Ni iki?", answer=answer, answer_type=kind, answer_row=row, answer_col=1)
        for n in range(5)
        for answer, kind, row in (("0.50", "lookup", 2), ("Nyanza0", "comparison", -1), ("2", "count", -1))
    ]
    Path("qa.json").write_text(json.dumps(items))
    tables = list(script.read_tables(script.table_files(Path("tables")), script.parse_args([])))
    assert [q.gold for q in read_questions(script, Path("qa.json"), tables, None)[:3]] == [(2, 1), (2, 0), None]
    kit.run("tabulm", small, "--num-iters 0 --out run")
    kit.run("tabulm", small, "--finetune-qa qa.json --out run --val-frac 0.4 --qa-epochs 2 --qa-layers 1")
    scores = kit.log("run/qa")[-1]
    assert (scores["step"], scores["qa_n"], scores["qa_n_count"]) == (12, 6, 2) and kit.logged("run/qa", "qa_loss")
    before, after = kit.weights("tabulm", "run"), common.load(Path("run/tabulm_qa.pt"))["model_state_dict"]
    moved = {re.match(r"tier2\.\d|\w+", name)[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"tier2.1", "qa_head"}


@pytest.mark.parametrize("head", [pytest.param("paper", marks=SLOW), "cells", pytest.param("query", marks=SLOW)])
def test_tuning_resumes_exactly(head):
    flags = f"--finetune-qa --overwrite --qa-questions 16 --qa-head {head}"
    whole = common.load(kit.tiny("tabulm", kit.tiny("tabulm", "run"), flags) / "tabulm_qa.pt")["model_state_dict"]
    kit.tiny("tabulm", "run", flags, "--stop-at 1")
    kit.tiny("tabulm", "run", "--finetune-qa --qa-questions 16")
    kit.assert_identical(common.load(Path("run/tabulm_qa.pt"))["model_state_dict"], whole)


@SLOW
def test_a_checkpoint_file_resumes_elsewhere_and_a_missing_one_is_an_error(capsys):
    [file] = kit.tiny("tabulm", "first", "--stop-at 3").glob("tabulm_model*.pt")
    continued = kit.weights("tabulm", kit.tiny("tabulm", "second", "--resume-checkpoint", file))
    kit.assert_identical(continued, kit.weights("tabulm", kit.tiny("tabulm", "first")))
    assert "gone.pt" in kit.refused(capsys, "tabulm", "--demo --resume-checkpoint gone.pt")


def test_an_answer_is_found_past_the_first_window(table, capsys, monkeypatch):
    kit.tiny("tabulm", "run", "--qa-head paper")
    table("Akarere,Intara,Abagore\n" + "".join(f"Nyanza,Kigali,{n + 200}\n" for n in range(60)) + "Huye,Kigali,888\n")
    monkeypatch.setattr(script.TabuLM, "score_cells", lambda _, batch: batch.x_NX[:, script.RANKING].float() * 99)
    capsys.readouterr()
    kit.run("tabulm", "--out run --table t.csv --ask 'Ni iki?'")
    assert capsys.readouterr().out == "888\trow 61 (Huye), column 3 (Abagore)\tconfidence 1.00\n"


@SLOW
def test_the_demo_learns_to_look_up_cells_of_unseen_tables():
    kit.run("tabulm", "--demo --out run")
    losses, scores = kit.logged("run", "val_loss"), kit.log("run/qa")[-1]
    assert losses[-1] < 0.9 * losses[0] and scores["qa_em_lookup"] >= 80 > scores["qa_first_row_lookup"]


@pytest.mark.parametrize("head", ["cells", pytest.param("query", marks=SLOW)])
def test_validation_does_not_depend_on_the_batch_size_and_the_plan_is_announced(head, capsys):
    kit.tiny("tabulm", "run")
    scores = []
    for size in (2, 4):
        capsys.readouterr()
        kit.tiny("tabulm", "run", f"--finetune-qa --overwrite --qa-head {head} --qa-lr 0 --qa-batch-size {size}")
        validations = kit.log("run/qa", "qa_em")
        scores.append({name: value for name, value in validations[-1].items() if name != "step"})
        said = capsys.readouterr().err
        assert f"1 passes over the data, {len(validations)} validations" in said
        assert re.search(r"held out of tuning: \d+\.csv", said)
    assert scores[0] == scores[1]
