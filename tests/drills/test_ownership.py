"""A command replaces or deletes only the files that the kit wrote."""

import os
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
from kit import contents

import common

LORA = "--lora '{enable_lm: true}'"
VOICE = "--train_manifest base --warmup_steps 0 --learning_rate 1e-2"


def put(*paths):
    for path in paths:
        common.write(Path(path), b"the user's")
    return {Path(path): b"the user's" for path in paths}


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize(
    ("name", "clash"),
    [
        *((name, "train_log.jsonl") for name in kit.TINY),
        ("chargclm", "vocab_map.pt"),
        ("chargclm", "train.log"),
        ("riemann", "best/notes.txt"),
        ("riemann", "config.json"),
        ("armt", "train.log"),
        ("armt", "last.pt"),
        ("voxcpm", "tokenizer.json"),
        ("tabulm", "latest"),
    ],
)
def test_a_clash_is_refused_by_name(name, clash, flag, capsys):
    mine = put(f"out/{clash}", "out/other.safetensors")
    error = kit.refused(capsys, name, kit.TINY[name], "--out out", flag)
    assert clash in error and "--overwrite" not in error
    assert contents("out") == mine


@kit.drill
def test_the_user_s_files_outlive_training_pruning_and_overwriting(name, capsys):
    kit.tiny(name, "out", "--stop-at 1")
    shutil.copytree("out/step_0000001", "out/step_0000001.old")
    mine = contents("out/step_0000001.old")
    mine |= put("out/other.safetensors", "out/logs/events.out.mine", "out/source/step_0000000/notes.txt")
    kit.tiny(name, "out", "--overwrite --stop-at 2")
    assert [save.name for save in common.saves(Path("out"))] == ["step_0000002"]
    mine |= put("out/step_0000002/notes.txt")
    kit.tiny(name, "out", "--save-minutes 1e-9")
    assert "notes.txt" in kit.refused(capsys, name, kit.TINY[name], "--out out --overwrite")
    assert mine.items() <= contents("out").items()
    assert not Path("out/step_0000005").exists()  # its own are still pruned


def test_a_link_that_the_user_has_replaced_with_an_edited_file_stays(capsys):
    kit.tiny("riemann", "out", "--stop-at 1")
    Path("out/config.json").unlink()
    mine = put("out/config.json")
    assert "config.json" in kit.refused(capsys, "riemann", kit.TINY["riemann"], "--out out")
    assert mine.items() <= contents("out").items()


def test_the_starting_model_is_never_overwritten(capsys):
    kit.tiny("riemann", "run", "--stop-at 1")
    kit.run("riemann", "--out run --export m")
    kit.module("armt").write_demo_encoder(Path(shutil.copytree("m", "enc", ignore=lambda _, names: names)))
    before = contents("m") | contents("enc")
    kit.refused(capsys, "riemann", kit.TINY["riemann"], "--init-from m/model.safetensors --out m --overwrite")
    kit.refused(capsys, "armt", kit.TINY["armt"], "--encoder enc --out enc --overwrite")
    assert contents("m") | contents("enc") == before


def test_a_merge_keeps_a_backup_beside_it():
    kit.tiny("voxcpm", "run", "--stop-at 1")
    mine = put("voice.old/model.safetensors", ".voice.tmp/a")
    Path("voice").mkdir()
    kit.run("voxcpm", "--out run --merge voice")
    assert Path("voice/model.safetensors").exists() and mine.items() <= contents(".").items()


def test_tuning_and_preparing_replace_nothing(capsys):
    kit.write_inputs()
    kit.tiny("tabulm", "run", "--stop-at 1")
    mine = put("run/tabulm_qa.pt", "data/target.model")
    assert "tabulm_qa.pt" in kit.refused(capsys, "tabulm", kit.TINY["tabulm"], "--out run --finetune-qa")
    assert "target.model" in kit.refused(capsys, "armt", kit.TINY["armt"], "--data data --prepare a=pairs.tsv")
    assert mine.items() <= contents(".").items()


def test_an_adapter_keeps_finding_its_base_when_that_run_goes_on(capsys):
    kit.module("voxcpm").make_demo(Path("base"))

    def spoken(*flags):
        kit.run("voxcpm", "--say do --out lora --wav speech.wav --overwrite", kit.SPEAK, *flags)
        return kit.module("voxcpm").read_audio(Path("speech.wav"), 16000)

    kit.run("voxcpm", VOICE, "--pretrained_path base --out full --num_iters 1")
    kit.run("voxcpm", VOICE, LORA, "--pretrained_path full --out lora --num_iters 2 --stop-at 1")
    expected = spoken()
    for steps in (2, 3):
        kit.run("voxcpm", VOICE, "--pretrained_path base --out full --num_iters", steps)
    assert np.array_equal(spoken(), expected) and np.array_equal(spoken("--pretrained_path full"), expected)
    kit.run("voxcpm", VOICE, LORA, "--pretrained_path full --out lora --num_iters 2")

    for use in ("--say do", "--merge merged"):
        assert "another base" in kit.refused(capsys, "voxcpm", "--out lora --pretrained_path full/latest", use)
    spoken("--pretrained_path full/latest --allow-other-base")


@kit.drill
def test_a_run_whose_checkpoints_were_deleted_says_so_and_keeps_its_log(name, capsys):
    log = (kit.tiny(name, "out", "--stop-at 2") / "train_log.jsonl").read_bytes()
    for save in common.saves(Path("out")):
        shutil.rmtree(save)
    kit.tiny(name, "out", "--resume --stop-at 1")
    assert "no checkpoint, so the run starts at step 0" in capsys.readouterr().err
    assert Path("out/train_log.old.jsonl").read_bytes() == log


def test_a_tuned_model_from_earlier_weights_says_so_and_a_failed_tuning_leaves_nothing(capsys):
    kit.write_inputs()
    ask = "--out run", kit.USES["tabulm"][0]
    kit.tiny("tabulm", "run", "--stop-at 1")
    kit.refused(capsys, "tabulm", "--out run --finetune-qa --csv-dir mistyped")
    assert not Path("run/qa").exists()
    kit.tiny("tabulm", "run", "--finetune-qa")
    kit.run("tabulm", *ask)
    assert "earlier" not in capsys.readouterr().err
    kit.tiny("tabulm", "run", "--overwrite --stop-at 2")
    kit.run("tabulm", *ask)
    assert "the tuned model is from earlier" in capsys.readouterr().err


def test_a_checkpoint_that_was_being_replaced_at_a_kill_is_found():
    kit.tiny("chargclm", "out", "--stop-at 3")
    os.rename("out/step_0000003", "out/step_0000003.old")
    kit.tiny("chargclm", "out")
    assert "resuming from out/step_0000003.old" in Path("out/train.log").read_text()


@kit.drill
def test_every_path_expands_the_home_folder(name, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    kit.write_inputs()
    Path("c.yaml").write_text("save_path: ~/run\n")
    kit.run(name, kit.TINY[name], "--config_path c.yaml" if name == "voxcpm" else "--out=~/run", "--cache-dir=~/cache")
    kit.run(name, "--out=~/run --export=~/export")
    assert not Path("~").exists() and Path("home/run/latest").exists() and Path("home/export").exists()
