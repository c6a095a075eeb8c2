"""The extras use a fork's model and readers, and a copy without them says what it lacks."""

import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import kit
import pytest
import torch

import common
import train_tabulm as script
from extras.questions import tables
from extras.questions.tables import Question

CUP = "Team,Wins\nOtters,9\nHerons,7\n"


def tuned_weights(out):
    return common.load(Path(out) / "tabulm_qa.pt")["model_state_dict"]


@pytest.mark.parametrize("head", ["paper", "cells"])
def test_tuning_runs_the_fork_s_model_beside_the_original(monkeypatch, head):
    kit.tiny("tabulm", "run", f"--qa-head {head}")
    stock = tuned_weights("run")
    kit.fork("tabulm", monkeypatch, "x_NC = x_NC + extra_NC", "x_NC = 2 * x_NC + extra_NC")
    kit.tiny("tabulm", "run", f"--qa-head {head} --finetune-qa --overwrite")
    assert any(not torch.equal(stock[name], tensor) for name, tensor in tuned_weights("run").items())


def test_questions_are_about_tables_as_the_fork_reads_them(monkeypatch):
    kit.tiny("tabulm", "run", "--qa-head paper")
    Path("t.csv").write_text("Team\nOtters\n")
    kit.fork("tabulm", monkeypatch, "zip(*grid, strict=True)", "zip(*[[t.upper() for t in row] for row in grid])")
    assert kit.module("tabulm").load("run", "cpu").ask("Who?", "t.csv") == "OTTERS"
    assert script.load("run", "cpu").ask("Who?", "t.csv") == "Otters"


def test_a_stock_tuned_model_opens_in_a_fork_with_another_layer(monkeypatch):
    kit.tiny("tabulm", "run", "--qa-head paper")
    Path("t.csv").write_text(CUP)
    last_line = "        self.qa_features = nn.Linear(7, C, bias=False)\n"
    kit.fork("tabulm", monkeypatch, last_line, last_line + "        self.spare = nn.Linear(2, 2)\n")
    ours, theirs = (module.load("run", "cpu").answer("Wins?", "t.csv") for module in (script, kit.module("tabulm")))
    assert ours == theirs


def test_a_part_that_a_fork_freezes_stays_frozen_in_tuning(monkeypatch):
    last_line = "        self.qa_features = nn.Linear(7, C, bias=False)\n"
    kit.fork("tabulm", monkeypatch, last_line, last_line + "        self.tier2[0].up.requires_grad_(False)\n")
    kit.tiny("tabulm", "run", "--qa-head paper")
    before, after = kit.weights("tabulm", "run"), tuned_weights("run")
    assert torch.equal(before["tier2.0.up.weight"], after["tier2.0.up.weight"])
    assert not torch.equal(before["tier2.0.down.weight"], after["tier2.0.down.weight"])


@pytest.mark.slow
def test_two_models_asked_about_one_table_each_use_their_own_states_and_do_not_keep_it(table, answerer):
    first, second = (answerer(kit.tiny("tabulm", f"run{seed}", f"--seed {seed}")) for seed in (1, 2))

    def ask(model, content):
        [(_, given)] = model.answer_all([Question(content, "Wins of Herons?")])
        return given

    shared = table(CUP)
    ask(first, shared)
    assert ask(second, shared) == ask(second, table(CUP))
    alive = weakref.ref(shared)
    del shared
    assert not alive()


def test_a_table_that_is_too_large_to_ask_about_is_refused(table, monkeypatch, capsys):
    kit.tiny("tabulm", "run")
    table(CUP)
    monkeypatch.setattr(tables, "ASK_CELLS", 5)
    assert "t.csv: has 6 cells" in kit.refused(capsys, "tabulm", "--out run --table t.csv --ask Who")
    assert "a question takes at most 5" in kit.refused(capsys, "tabulm", kit.TINY["tabulm"], "--out run --overwrite")


@pytest.mark.slow
def test_a_renamed_copy_needs_no_original_and_says_when_it_lacks_the_extras():
    shutil.copy(kit.ROOT / "common.py", ".")
    shutil.copy(kit.ROOT / "train_tabulm.py", "train_mine.py")
    Path("t.csv").write_text(CUP)

    def run(*flags):
        command = [sys.executable, "train_mine.py", *kit.words("--device cpu --out run", *flags)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    demo, ask = run(kit.TINY["tabulm"]), run("--ask Who --table t.csv")
    assert demo.returncode == 0 and "does not go on to questions" in demo.stderr
    assert ask.returncode == 2 and ask.stderr.count("\n") == 1 and "copy the kit's extras folder" in ask.stderr
    shutil.copytree(kit.ROOT / "extras", "extras")
    assert run(kit.TINY["tabulm"]).returncode == 0
    assert "confidence" in run("--ask Who --table t.csv").stdout
