"""Tuning, with whichever head; and the paper's head."""

import json
import re
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common
import train_tabulm as script
from extras.questions import tuning
from extras.questions.files import read_questions
from extras.questions.paper.head import PaperHead, match_cells, rank_cells
from extras.questions.tables import Question

SLOW = pytest.mark.slow


def test_features_mark_the_longest_names_and_the_extremes(table):
    question = Question(table("City,Size\nKigali,5\nKigali City,1\nHuye,3\n"), "Size of Kigali City?", "", None)
    match_Q, asking = match_cells(question)
    assert match_Q.tolist() == [1, 2, 1, 0, 2, 0, 0, 0] and asking == {"of", "|"}
    assert rank_cells(question.table).tolist() == [0, 0, 0, 1001, 0, 1, 0, 501]


def test_a_file_s_questions_are_split_by_table_and_all_counted(small, reader):
    items = [
        dict(table_file=f"{n}.csv", question="Ni iki?", answer=answer, answer_type=kind, answer_row=row, answer_col=1)
        for n in range(5)
        for answer, kind, row in (("0.50", "lookup", 2), ("Nyanza0", "comparison", -1), ("2", "count", -1))
    ]
    Path("qa.json").write_text(json.dumps(items))
    questions = read_questions(script.parse_args(["--csv-dir", "tables"]), reader, Path("qa.json"))
    assert [q.gold for q in questions[:3]] == [(2, 1), (2, 0), None]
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

    def by_rank(_, windows):
        return torch.tensor([99.0 * w.rank_T[w.owner_T == q][0] for w in windows for q in np.unique(w.owner_T)[1:]])

    monkeypatch.setattr(PaperHead, "score_cells", by_rank)
    capsys.readouterr()
    kit.run("tabulm", "--out run --table t.csv --ask 'Ni iki?'")
    assert capsys.readouterr().out == "888\trow 61 (Huye), column 3 (Abagore)\tconfidence 1.00\n"


@SLOW
def test_the_demo_learns_to_look_up_cells_of_unseen_tables():
    kit.run("tabulm", "--demo --out run")
    losses, scores = kit.logged("run", "val_loss"), kit.log("run/qa")[-1]
    assert losses[-1] < 0.9 * losses[0] and scores["qa_em_lookup"] >= 80 > scores["qa_first_row_lookup"]


@SLOW
@pytest.mark.parametrize("head", ["cells", "query"])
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


def write_farms(count=6):
    for n in range(count):
        rows = "".join(f"{name},{7 * n + r}\n" for r, name in enumerate(["Quillfeather", "Zanthorpe", "Oxlade"]))
        common.write(Path(f"tables/secretledger{n}.csv"), f"Farm,Goats\n{rows}".encode())


def test_the_best_checkpoint_is_kept_and_used(monkeypatch, capsys):
    kit.tiny("tabulm", "run")
    scores = iter([10.0, 60.0, 60.0, 30.0, 20.0, 10.0])
    monkeypatch.setattr(tuning, "score_answers", lambda _: dict(qa_em=next(scores)))
    kit.tiny("tabulm", "run", "--finetune-qa --overwrite --qa-questions 24 --eval-every 1 --save-minutes 1e-9")
    Path("t.csv").write_text("Akarere,Inka\nHuye,3\nNyanza,7\n")
    capsys.readouterr()
    kit.run("tabulm", "--out run --table t.csv --ask Inka")
    assert "step_0000003" in capsys.readouterr().err
    assert [common.step_of(save) for save in common.saves(Path("run/qa"))] == [6, 5, 3]


@pytest.mark.parametrize("flags", ["--qa-head query --qa-width 1", "--qa-head cells --qa-width 1000000000000"])
def test_overwriting_with_a_head_that_cannot_work_deletes_nothing(capsys, flags):
    kit.tiny("tabulm", "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}
    kit.refused(capsys, "tabulm", kit.TINY["tabulm"], "--out run --finetune-qa --overwrite", flags)
    assert {path: path.read_bytes() for path in before} == before


def test_a_copy_of_a_held_out_table_is_not_tuned_on():
    write_farms(4)
    for n in range(4):
        Path(f"tables/copy{n}.csv").write_text(Path(f"tables/secretledger{n}.csv").read_text().replace(",", ";"))
    records = [dict(table_file=path.name, question="Goats?", answer=1) for path in sorted(Path("tables").iterdir())]
    Path("q.json").write_text(json.dumps(records))
    for file in ("", "q.json"):
        cfg = common.replace(script.parse_args(kit.words("--csv-dir tables --val-frac 0.1")), finetune_qa=file)
        split = tuning.Split(cfg, script.Tables(cfg))
        train, val = (
            {table.rows[1][1].text for table in split.part(names).tables}
            for names in (split.train_names, split.val_names)
        )
        assert train and val and train.isdisjoint(val)


def test_the_question_recipe_s_export_spells_no_cell_and_no_file_name():
    write_farms()
    flags = "--preset laptop --csv-dir tables --out run --seq-tr-nlayers 1"
    kit.run("tabulm", flags, "--num-iters 0")
    kit.run("tabulm", flags, "--finetune-qa --qa-epochs 1 --qa-questions 4")
    assert b"zanthorpe" in Path("run/tabulm_qa.pt").read_bytes()
    kit.run("tabulm", "--out run --export model")
    content = b"".join(path.read_bytes().lower() for path in Path("model").iterdir())
    assert not [word for word in (b"quillfeather", b"zanthorpe", b"oxlade", b"secretledger") if word in content]
    question = "Which farm has the most goats?", "tables/secretledger0.csv"
    assert script.load("model", "cpu").answer(*question) == script.load("run", "cpu").answer(*question)


@pytest.mark.parametrize("head", ["paper", "cells"])
def test_english_tables_get_english_templates_by_default(small, capsys, head):
    for path in Path("tables").iterdir():
        path.unlink()
    write_farms()
    kit.run("tabulm", small, "--num-iters 0 --out run")
    kit.run("tabulm", small, f"--out run --finetune-qa --qa-head {head} --qa-epochs 1 --qa-questions 2")
    assert "pre-trained for English" in capsys.readouterr().err
