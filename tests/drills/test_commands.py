"""A command does what it was asked to, or is refused."""

import itertools
import json
import shutil
from pathlib import Path

import kit
import pytest

MORE_ACTIONS = {
    "riemann": ["--list-stages"],
    "armt": ["--prepare a=pairs.tsv"],
    "voxcpm": ["--say-file book.txt", "--say-lines book.txt", "--merge merged"],
    "tabulm": ["--finetune-qa", "--check-tables tables"],
}


@kit.drill
def test_a_resume_that_leaves_flags_out_ends_as_the_unbroken_run(name):
    flags = "--lr 1e-3 --seed 5", kit.STEPS[name](12)
    kit.tiny(name, "out", *flags, "--stop-at 3")
    kit.tiny(name, "out", "--log-every 1 --stop-at 4", kit.STEPS[name](12))
    kit.run(name, "--out out --resume --stop-at 6")
    kit.run(name, "--continue out --stop-at 8")
    kit.run(name, "--demo --out out")
    kit.assert_identical(kit.weights(name, "out"), kit.weights(name, kit.tiny(name, "whole", *flags)))
    assert kit.logged("out", "loss") == kit.logged("whole", "loss")


@kit.drill
def test_a_finished_run_refuses_other_flags_but_takes_its_own_command_or_more_steps(name, trained, whole, capsys):
    before = kit.contents("run/latest"), kit.log("run")
    for flag, value in [("--lr", 0.123), ("--seed", 9), (kit.INIT_FROM[name], whole)]:
        assert str(value) in kit.refused(capsys, name, kit.TINY[name], "--out run", flag, value)
    kit.tiny(name, "run")
    kit.run(name, "--continue run --max-minutes 5 --cache-dir elsewhere")
    assert (kit.contents("run/latest"), kit.log("run")) == before
    kit.run(name, "--continue run --stop-at 12", kit.STEPS[name](12))
    assert kit.log("run", "loss")[-1]["step"] == 12 and kit.logged("run", "lr")[-2] > 0


@kit.drill
def test_a_model_that_is_named_is_scored_though_the_default_folder_holds_a_run(name, trained, tiny_runs, capsys):
    def score(*flags):
        return json.loads(kit.printed(capsys, name, kit.SCORE[name], *flags))

    default = "runs/riemann/tiny0" if name == "riemann" else f"runs/{name}"
    shutil.copytree(tiny_runs(name, "--stop-at 1"), default, symlinks=True)
    assert score() == score("--out", default) != score("--out run")
    assert score(kit.INIT_FROM[name], "run") == score("--out run")


@kit.every_script
def test_two_actions_at_once_are_refused(name, trained, capsys):
    actions = {flags.split()[0]: flags for flags in kit.USES[name] + MORE_ACTIONS.get(name, [])}
    actions.pop("--video", None)  # it goes with --generate
    before = kit.contents(".")
    for first, second in itertools.combinations(actions, 2):
        error = kit.refused(capsys, name, "--out run", actions[first], actions[second])
        assert first in error or second in error
    assert kit.contents(".") == before


@pytest.mark.parametrize("name", ["chargclm", "riemann"])
def test_samples_differ_unless_a_seed_is_given(name, trained, capsys):
    def texts(*flags):
        sample = "--out run --generate Line --temperature 1 --max-new 20"
        return {kit.printed(capsys, name, sample, *flags) for _ in range(3)}

    assert len(texts()) == 3 and len(texts("--seed 42")) == 1
    model = kit.module(name).load("run")
    assert len({model.generate("Line", temperature=1, max_new=20) for _ in range(3)}) == 3
    assert len({model.generate("Line", temperature=1, max_new=20, seed=42) for _ in range(3)}) == 1


@kit.drill
def test_overwrite_deletes_nothing_if_the_new_run_cannot_start(name, trained, capsys):
    before = kit.contents("run/latest"), kit.log("run")
    Path("empty").mkdir()
    kit.refused(capsys, name, kit.TINY[name], "--out run --overwrite --data empty")
    assert (kit.contents("run/latest"), kit.log("run")) == before
