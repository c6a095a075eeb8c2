"""What an export tells of the tables that made it."""

from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script

TUNE = "--finetune-qa --qa-head query --qa-epochs 1 --qa-questions 2 --qa-batch-size 6 --qa-width 8"


@pytest.fixture
def private(small):
    for n in range(2):
        kit.write(f"private/layoffs{n}.csv", f"Name,Salary\nZebulon,{n + 40}\nQuintessa,52\nMarmaduke,61\n")
    return f"{small} --csv-dir private --out run"


def exported(*flags):
    kit.run("tabulm", *flags, "--export export")
    return b"".join(kit.contents("export").values()).lower()


def test_a_pre_trained_model_keeps_its_vocabulary_but_no_file_name(private):
    kit.run("tabulm", private, "--num-iters 1 --accumulation-steps 1")
    content = exported("--out run")
    assert b"zebulon" in content and b"layoffs" not in content


@pytest.mark.slow
def test_a_query_head_on_an_untrained_model_keeps_neither_and_still_answers(private):
    kit.run("tabulm", private, "--num-iters 0")
    kit.run("tabulm", "--csv-dir private --val-frac 0 --out run", TUNE)
    content = exported("--out run")
    assert b"zebulon" not in content and b"layoffs" not in content
    question = "Who has the highest salary?", Path("private/layoffs0.csv")
    assert script.load("export").answer(*question) == script.load("run").answer(*question)
    with pytest.raises(common.UserError, match="only a model tuned for questions"):
        script.load("export").embed("private/layoffs0.csv")
