"""Edits that a fork would make."""

import json
import sys
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common

RUN = "--pretrained_path base --data base --val-frac 0.1 --num_iters 2 --warmup_steps 0 --lr 1e-2 --cache-dir cache"
LORA = "--lora '{enable_lm: true, enable_dit: true}'"
INIT = "        self.stop_proj = Linear(H, H)\n"
SLOW = pytest.mark.slow
NO_TERMS = '    """\n    return {}\n'
Z_LOSS = '    """\n    return {"z": step * outputs["stop_K2"].logsumexp(1).square().mean()}\n'


@pytest.fixture(autouse=True)
def _few_clips(base):
    for path in sorted(base.glob("*-*"))[6:]:
        path.unlink()


def fork(monkeypatch, *edits):
    """Like kit.fork, under a name of its own."""
    kit.fork("voxcpm", monkeypatch, *edits)
    common.write(path := Path("mine/train_mine.py"), kit.source("voxcpm"))
    monkeypatch.setitem(sys.modules, "train_voxcpm", kit.import_file(path))


def built():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*.bin")}


def test_a_ramped_term_trains_is_logged_apart_and_keeps_the_caches(monkeypatch):
    kit.fork("voxcpm", monkeypatch)
    kit.run("voxcpm", RUN, LORA, "--out stock")
    caches = built()
    kit.fork("voxcpm", monkeypatch, NO_TERMS, Z_LOSS)
    kit.run("voxcpm", RUN, LORA, "--out fork")
    assert kit.logged("fork", "loss") == kit.logged("stock", "loss")  # the term is 0 in the first update
    assert kit.logged("fork", "z")[0] == 0 < kit.logged("fork", "z")[1]
    assert kit.logged("fork", "grad_norm")[1] != kit.logged("stock", "grad_norm")[1]
    assert kit.logged("fork", "val_loss")[0] == kit.logged("stock", "val_loss")[0]
    assert built() == caches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "flags", "rebuilt"),
    [
        (("F.mse_loss(", "F.l1_loss(", "fused=True", "eps=1e-6"), "--lr 1e-3 --batch_size 2 --seed 1", 0),
        (("F.silu(self.mlp", "F.gelu(self.mlp"), "", 1),
        (("wav_LM.mean(1)\n", "wav_LM.mean(1) / 2\n"), "", 2),
    ],
)
def test_an_edit_rebuilds_only_the_caches_that_it_can_change(edits, flags, rebuilt, monkeypatch):
    kit.fork("voxcpm", monkeypatch)
    kit.run("voxcpm", RUN, LORA, "--out stock")
    caches = built()
    kit.fork("voxcpm", monkeypatch, *edits)
    kit.run("voxcpm", RUN, LORA, flags, "--out fork")
    assert len(caches) == 2 and len(built().items() - caches.items()) == rebuilt


@pytest.mark.parametrize("tuning", ["", LORA])
def test_a_frozen_part_stays_frozen_and_a_new_table_is_built(tuning, monkeypatch):
    edit = f"{INIT}        self.residual_lm.requires_grad_(False)\n        self.table = torch.ones(2)\n"
    kit.fork("voxcpm", monkeypatch, INIT, edit, "base_KH))).float()", "base_KH))).float() * self.table")
    kit.run("voxcpm", RUN, tuning, "--out run")
    before = common.load(Path("base/model.safetensors"))
    model = kit.module("voxcpm").open_model(kit.module("voxcpm").parse_args(["--out", "run"]))
    kit.module("voxcpm").merge_adapter(model)
    changed = {name.split(".")[0] for name, tensor in model.state_dict().items() if not tensor.equal(before[name])}
    assert "base_lm" in changed and "residual_lm" not in changed
    assert model.table.tolist() == [1, 1]


NEW_LAYER = (  # with weights, running statistics, a constant and a frozen random matrix; and one in the local encoder
    INIT,
    f"""{INIT}        self.extra = nn.Sequential(nn.Linear(H, H), nn.BatchNorm1d(H))
        self.ramp = nn.Buffer(torch.tensor(torch.linspace(0, 1, H).tolist()), persistent=False)
        self.mix = nn.Parameter(torch.randn(H) / 10, requires_grad=False)
""",
    "        mu_KSW = torch.stack(",
    "        base_KH = base_KH + self.extra(base_KH) * self.ramp + self.mix\n        mu_KSW = torch.stack(",
    "        self.in_proj = Linear(config.feat_dim, self.encoder.width)\n",
    "        self.in_proj = Linear(config.feat_dim, self.encoder.width)\n"
    "        self.gain = nn.Parameter(torch.ones(self.encoder.width))\n",
    "return slots_ASE[:, 0]",
    "return slots_ASE[:, 0] * self.gain",
)
CHANGES = {
    "new layer": NEW_LAYER,
    "other norm": ("nn.RMSNorm(", "nn.LayerNorm("),
    "multi-query attention": ('lm["num_key_value_heads"] * head_width', "head_width"),
}


def score(capsys, *flags):
    capsys.readouterr()
    kit.run("voxcpm", "--score base", *flags)
    return json.loads(capsys.readouterr().out)["tuned"]["val_loss"]


@pytest.mark.parametrize("tuning", ["", LORA], ids=["full", "lora"])
@pytest.mark.parametrize("change", [pytest.param(name, marks=() if name == "new layer" else SLOW) for name in CHANGES])
def test_another_architecture_tunes_a_stock_base_and_works_to_the_end(change, tuning, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        fork(patch, *CHANGES[change])
        script = kit.module("voxcpm")
        flags = RUN, tuning, "--val-frac 0 --val_manifest base --train-on-held-out --num_iters 3 --max_len 1"
        for more in ("--out whole", "--out run --stop-at 1", "--out run"):
            kit.run("voxcpm", *flags, more)
        assert "start at their initial values" in capsys.readouterr().err
        kit.assert_identical(kit.weights("voxcpm", "run"), kit.weights("voxcpm", "whole"))
        kit.run("voxcpm", "--out run --export export")
        for model in ("run", "export"):
            assert score(capsys, "--out", model) == pytest.approx(kit.logged("run", "val_loss")[-1], rel=1e-4)
        models = [
            script.TrainedModel(script.parse_args(["--out", out, "--precision=fp32"])) for out in ("run", "export")
        ]
        first, second = (model.say("do", max_len=2, seed=0)[0] for model in models)  # bf16 rounds the merged weights
        assert first.any() and np.array_equal(first, second)
        if change == "new layer":
            weights = common.load(Path("export/model.safetensors"))
            assert weights["feat_encoder.gain"].std() > 0 and weights["extra.1.running_mean"].any()
    for flags in ("--out run --say do", "--out export --say do", "--continue run", f"{RUN} --pretrained_path export"):
        assert "train_mine.py" in kit.refused(capsys, "voxcpm", flags)


def test_weights_that_train_outside_the_adapter_are_saved(monkeypatch):
    line = "    for layer in frozen:"
    kit.fork("voxcpm", monkeypatch, line, f"    model.stop_head.requires_grad_(True)\n{line}")
    for more in ("--out whole", "--out run --stop-at 1", "--out run"):
        kit.run("voxcpm", RUN, LORA, more)
    kit.assert_identical(kit.weights("voxcpm", "run"), kit.weights("voxcpm", "whole"))
    kit.run("voxcpm", "--out run --export export")
    trained = common.load(Path("export/model.safetensors"))["stop_head.weight"]
    assert trained.equal(kit.weights("voxcpm", "run")["stop_head.weight"])
    assert not trained.equal(common.load(Path("base/model.safetensors"))["stop_head.weight"])


def test_a_layer_that_is_added_after_training_is_not_left_random(monkeypatch, capsys):
    fork(monkeypatch, NO_TERMS, Z_LOSS)
    for out, tuning in (("full", ""), ("lora", LORA)):
        kit.run("voxcpm", RUN, tuning, "--out", out)
    fork(monkeypatch, *NEW_LAYER)
    for out in ("full", "lora"):
        assert "is missing" in kit.refused(capsys, "voxcpm", "--say do --out", out)


def test_speech_is_right_though_a_new_layer_mixes_positions(monkeypatch):
    """Each step's condition is the one that training computes for the whole sequence."""
    line = "        x_BTC = x_BTC.float()\n"
    fork(monkeypatch, line, f"{line}        x_BTC = x_BTC + F.pad(x_BTC, (0, 0, 1, -1))\n")
    script, conditions = kit.module("voxcpm"), []
    draw_patch = script.draw_patch
    monkeypatch.setattr(script, "draw_patch", lambda *args: conditions.append(args[1]) or draw_patch(*args))
    cfg = script.parse_args(kit.words("--pretrained_path base --min_len 9 --inference_timesteps 2"))
    model = script.open_model(cfg)
    patches_APD, _ = script.sample(model, script.prefix([1, 2], 0, 0), torch.zeros(0, 2, 8), 3, 0, cfg)
    whole = script.Sample(None, [1, 2], range(3), range(0))
    batch = script.collate([whole], patches_APD.numpy(), patches_APD.numpy(), kit.device())
    mu_KSW, _ = model.read(batch.ids_N, batch.audio_A, batch.inputs_A, batch.before_K, batch=batch)
    torch.testing.assert_close(torch.cat(conditions), mu_KSW, atol=1e-4, rtol=0)


def test_a_typo_in_the_model_is_a_traceback(monkeypatch):
    kit.fork("voxcpm", monkeypatch, "Linear(H, 2, bias=False)", "Linear(H, 2, bais=False)")
    with pytest.raises(TypeError, match="bais"):
        kit.run("voxcpm", RUN)
