import re
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common
import train_voxcpm as script

DATA = "--pretrained_path base --train_manifest base --warmup_steps 0 --learning_rate 1e-2"
CONFIG = """
pretrained_path: base
train_manifest: base
val_manifest: null
sample_rate: 16000
learning_rate: 1e-4
batch_size: 16
log_interval: 7
save_path: checkpoints/lora
tensorboard: ""
lambdas:
  loss/diff: 1.0
  loss/stop: 0.5
lora:
  enable_lm: true
  r: 4
  alpha: 12
distribute: false
"""


def spoken(*flags):
    kit.run("voxcpm", "--say 'do mi' --seed 1 --wav a.wav --overwrite --max_len 3 --inference_timesteps 3", *flags)
    return script.read_audio(Path("a.wav"), 16000)


def test_a_config_file_is_read_and_flags_override_it(capsys):
    Path("c.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-16"))
    cfg = script.parse_args(kit.words("--config_path c.yaml --batch_size 2 --lora '{r: 2}'"))
    assert (cfg.batch_size, cfg.learning_rate, cfg.log_every, cfg.out) == (2, 1e-4, 7, Path("checkpoints/lora"))
    assert (script.training_lora(cfg), cfg.lambdas["loss/stop"]) == ({"enable_lm": True, "r": 2, "alpha": 12}, 0.5)
    for text, named in [
        ("learning_rat: 1", "did you mean learning_rate"),
        ("a: 1\nb: [", "c.yaml:3"),
        ("- 1", "mapping"),
    ]:
        Path("c.yaml").write_text(text)
        assert named in kit.refused(capsys, "voxcpm", "--config_path c.yaml")


@pytest.mark.parametrize(
    ("lora", "named"),
    [
        ("{r: 4}", "nothing is enabled"),
        ("{enable_lm: true, rank: 4}", "unknown key rank"),
        ("{enable_lm: true, r: 4.5}", "r is 4.5"),
        ("{enable_lm: true, target_modules_lm: [qproj]}", "qproj"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(base, lora, named, capsys):
    assert named in kit.refused(capsys, "voxcpm", DATA, f"--lora '{lora}'")


def test_unused_options_and_misnamed_tensors_are_refused(base, capsys):
    weights = common.load(base / "model.safetensors")
    weights["stop_haed.weight"] = weights.pop("stop_head.weight")
    common.write(base / "other.safetensors", weights)
    (base / "other.safetensors").replace(base / "model.safetensors")
    assert "stop_head.weight is missing" in kit.refused(capsys, "voxcpm", DATA)
    common.write(base / "config.json", common.load(base / "config.json") | {"dit_mean_mode": True})
    assert "dit_mean_mode" in kit.refused(capsys, "voxcpm", DATA)
    config = common.load(base / "config.json")
    del config["lm_config"]["vocab_size"]
    common.write(base / "config.json", config)
    assert "config.json: lm_config has no vocab_size" in kit.refused(capsys, "voxcpm", DATA)


def test_a_pickled_checkpoint_speaks_as_its_safetensors_do(base):
    expected = spoken("--pretrained_path base")
    torch.save({"state_dict": common.load(base / "model.safetensors")}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert np.array_equal(spoken("--pretrained_path base"), expected)


def test_an_adapter_speaks_alike_from_its_run_its_folder_and_merged(base):
    kit.run("voxcpm", DATA, "--num_iters 3 --lora '{enable_lm: true, enable_dit: true, r: 4, alpha: 12}' --out run")
    kit.run("voxcpm", "--out run --merge merged")
    expected = spoken("--out run")
    assert np.array_equal(spoken("--pretrained_path base --lora_path run/latest"), expected)
    assert np.array_equal(spoken("--pretrained_path merged"), expected)
    assert not np.array_equal(spoken("--pretrained_path base"), expected)
    assert len(common.load(Path("run/latest/lora_config.json"))["lora_config"]) == 9


def test_an_adapter_trains_on_and_resumes_from_its_recorded_base(base):
    kit.run("voxcpm", DATA, "--num_iters 1 --lora '{enable_lm: true, r: 2}' --out first")
    for stop in (1, 2):
        kit.run("voxcpm", "--lora_path first --data base --num_iters 2 --out second --stop-at", stop)
    assert kit.weights("voxcpm", "second").keys() == kit.weights("voxcpm", "first").keys()
    assert len(kit.logged("second", "loss")) == 2 and spoken("--out second").any()


def test_an_adapter_whose_settings_are_unknown_is_refused_until_they_are_given(base, capsys):
    lora = "--lora '{enable_lm: true, alpha: 64}'"
    kit.run("voxcpm", DATA, "--num_iters 2 --out run", lora)
    common.write(Path("bare/lora_weights.safetensors"), Path("run/latest/lora_weights.safetensors"))
    flags = "--pretrained_path base --lora_path bare"
    for use in ("--say do", "--data base --out next"):
        assert "lora_config.json" in kit.refused(capsys, "voxcpm", flags, use)
    assert np.array_equal(spoken(flags, lora), spoken("--out run"))


@pytest.mark.parametrize("tuning", ["", "--lora '{enable_lm: true}'"])
def test_an_export_holds_no_local_path(base, tuning):
    secret = base.rename("ann-private").resolve()
    paths = [f"--{flag}={secret}" for flag in ("pretrained_path", "train_manifest")]
    kit.run("voxcpm", *paths, "--val_manifest", secret / "do-do.wav", "--num_iters 1 --out run", tuning)
    kit.run("voxcpm", "--out run --export export")
    for file in Path("export").iterdir():
        assert not re.search(rb"ann-private|do-do|" + re.escape(bytes(Path.cwd())), file.read_bytes()), file


@pytest.mark.slow
def test_a_full_tune_resumes_exactly_and_is_a_checkpoint_itself(base):
    flags = DATA, "--num_iters 4 --batch_size 8 --grad_checkpointing --max_grad_norm 0.1"
    for more in ("--out whole", "--out run --stop-at 2", "--out run"):
        kit.run("voxcpm", *flags, more)
    kit.assert_identical(kit.weights("voxcpm", "run"), kit.weights("voxcpm", "whole"))
    assert Path("run/latest/config.json").read_bytes() == (base / "config.json").read_bytes()
    assert np.array_equal(spoken("--pretrained_path run/step_0000004"), spoken("--out run"))


def test_a_batch_in_parts_takes_the_whole_batch_s_step(base, monkeypatch):
    monkeypatch.setattr(
        script.VoxCPM, "draw", lambda _, x_KPD: (1 + 0 * x_KPD[:, 0, 0], x_KPD[:, 0, 0].sigmoid(), x_KPD.cos())
    )
    script.write_audio(base / "do-do.wav", np.sin(np.arange(30000)), 16000)
    for out, budget in (("whole", 0), ("parts", 40)):
        kit.run("voxcpm", DATA, "--num_iters 2 --batch_size 25 --max_batch_tokens", budget, "--out", out)
    for key in ("loss", "grad_norm"):
        assert kit.logged("parts", key) == pytest.approx(kit.logged("whole", key), rel=1e-3)


@pytest.mark.slow
def test_validation_has_fixed_noise_and_a_value_at_step_0(base):
    kit.run("voxcpm", DATA, "--num_iters 2 --valid_interval 1 --val-frac 0.1 --learning_rate 0 --out run")
    assert [record["step"] for record in kit.log("run", "val_loss")] == [0, 1, 2]
    assert len(set(kit.logged("run", "val_loss"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "steps"), [(0, [8, 7, 6, 4, 2, 1]), (2, [8, 7, 6, 1])])
def test_scheduled_saves_stay_unless_pruned_and_the_best_always(base, keep, steps, monkeypatch):
    monkeypatch.setattr(
        script, "validate", lambda *args: args[-1].step and args[-1].keep_if_best(args[-1].step)
    )  # so the first step is the best
    flags = "--num_iters 8 --save_interval 2 --save-minutes 1e-9 --valid_interval 1 --val-frac 0.1 --out run --keep"
    kit.run("voxcpm", DATA, flags, keep)
    assert [int(save.name[5:]) for save in common.saves(Path("run"))] == steps
    assert common.find_model(Path("run"), "config.json").parent.name == "step_0000001"


def test_speech_that_never_stops_is_tried_again_then_cut_and_says_so(base, capsys):
    cfg = script.parse_args(kit.words("--pretrained_path base --seed 0 --retries 1 --inference_timesteps 2"))
    model = script.open_model(cfg)
    model.stop_head.weight.zero_()
    assert len(script.speak(cfg, model, script.load_vae(model.config), kit.device(), "do")) == 16 * 1280
    err = capsys.readouterr().err
    assert err.count("ran on") == 2 and "cap of 16" in err


def test_packed_weights_speak_as_plain_ones_do(base):
    trained = script.TrainedModel(script.parse_args(kit.words("--pretrained_path base --max_len 4 --precision fp32")))
    plain = script.open_model(trained.cfg)
    assert (trained.model.stop_head.packed is not None) == torch.backends.mkl.is_available()
    assert trained.model.stop_head.weight.equal(plain.stop_head.weight)
    packed_L, _ = trained.say("do mi", seed=1)
    trained.model = plain
    torch.testing.assert_close(packed_L, trained.say("do mi", seed=1)[0], atol=1e-4, rtol=0)
