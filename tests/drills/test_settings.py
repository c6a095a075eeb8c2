"""A run has the settings that the user means: --continue, presets, and a starting model's."""

import ast
from pathlib import Path

import kit
import pytest

import common


def test_a_tuning_continues_from_either_folder():
    kit.tiny("tabulm", "out", "--stop-at 1")
    kit.tiny("tabulm", "out", "--finetune-qa --qa-questions 16 --stop-at 1")
    kit.run("tabulm", "--continue out/qa --stop-at 2")
    kit.run("tabulm", "--continue out --finetune-qa")
    assert [record["step"] for record in kit.log("out/qa", "loss")] == [1, 2, 3, 4]
    assert kit.log("out")[-1]["step"] == 1


def test_there_must_be_a_run_to_continue(capsys):
    assert "nowhere: holds no checkpoint" in kit.refused(capsys, "chargclm", "--continue nowhere")


def test_a_run_keeps_the_preset_that_it_began_with(monkeypatch):
    kit.write_inputs()
    flags = "--data book.txt --preset laptop --width 8 --context 8 --batch-size 1 --val-frac 0 --out"
    kit.run("chargclm", flags, "whole")
    kit.run("chargclm", flags, "out --stop-at 3")
    presets = kit.module("chargclm").PRESETS
    monkeypatch.setitem(presets, "laptop", presets["laptop"] | {"lr": 0.5, "blocks": 1, "dropout": 0.5})
    kit.run("chargclm", flags, "out")
    kit.assert_identical(kit.weights("chargclm", "out"), kit.weights("chargclm", "whole"))


@pytest.mark.parametrize("name", ["chargclm", "riemann", "voxcpm", "tabulm"])
def test_a_resume_cannot_hold_out_what_was_trained_on(name, capsys):
    kit.tiny(name, "out", "--stop-at 1 --val-frac 0.1")
    assert "cannot resume" in kit.refused(capsys, name, "--continue out --val-frac 0.3")


def test_a_flag_beats_the_demo_s_opposite_flag():
    kit.run("riemann", "--demo --force-cpu-accel --seq-len 8 --stop-at 4 --out out")
    assert sum(kit.logged("out", "cpu_micro_steps")) == 1


@pytest.mark.parametrize(("name", "size"), [("chargclm", "width"), ("armt", "ffn"), ("tabulm", "stem_dim")])
def test_a_saved_model_s_sizes_beat_a_preset_s_but_not_a_flag(name, size, capsys):
    kit.tiny(name, "first", "--stop-at 4")
    for stop in (1, 2):
        kit.run(name, "--demo --init-from first --out second --stop-at", stop)
    assert kit.weights(name, "second").keys() == kit.weights(name, "first").keys()
    assert f"its {size} is" in kit.refused(capsys, name, f"--demo --init-from first --out third --{size} 24")


def test_translating_keeps_the_run_s_source_limit():
    kit.tiny("armt", "out", "--stop-at 1 --max-src 9")
    assert kit.module("armt").load("out").source.limit == 9


def test_the_training_command_with_say_added_speaks_with_the_tuned_model(capsys):
    kit.module("voxcpm").make_demo(Path("base"))
    command = "--pretrained_path base --train_manifest base --num_iters 1"
    kit.run("voxcpm", command)
    kit.run("voxcpm", command, "--say do", kit.SPEAK)
    assert "using the weights in runs/voxcpm/step_0000001/model.safetensors" in capsys.readouterr().err
    kit.run("voxcpm", "--pretrained_path base --say do", kit.SPEAK)
    assert "using the weights in base/model.safetensors" in capsys.readouterr().err


@kit.drill
def test_settings_do_not_change_once_a_run_has_started(name, monkeypatch):
    started = []
    start = common.Run.start

    def remember(run, *args, **options):
        started.append((run.cfg, dict(vars(run.cfg))))
        start(run, *args, **options)

    monkeypatch.setattr(common.Run, "start", remember)
    kit.tiny(name, "out")
    assert started and all(vars(cfg) == settings for cfg, settings in started)


@kit.every_script
def test_the_training_loop_fits_a_screen_and_defines_no_function(name):
    source = (kit.ROOT / f"train_{name}.py").read_text()
    core = {node.name: node for node in ast.parse(source.split("# ====")[0]).body if hasattr(node, "name")}
    shared = "load_data step_batches evaluate validate TrainState save_checkpoint load_checkpoint"
    assert set(shared.split()) <= core.keys()
    assert core["train"].end_lineno - core["train"].lineno < 60
    assert not any(isinstance(node, ast.FunctionDef) for part in core["train"].body for node in ast.walk(part))
