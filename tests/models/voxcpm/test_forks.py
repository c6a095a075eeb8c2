"""Edits that a fork would make."""

from pathlib import Path

import kit
import pytest

import common

RUN = "--pretrained_path base --data base --val-frac 0.1 --num_iters 2 --warmup_steps 0 --lr 1e-2 --cache-dir cache"
LORA = "--lora '{enable_lm: true, enable_dit: true}'"
INIT = "        self.stop_proj = Linear(H, H)\n"
FLAGS = '    flags.group("model")\n'
NO_TERMS = '    """\n    return {}\n'
Z_LOSS = '    """\n    return {"z": step * outputs["stop_K2"].logsumexp(1).square().mean()}\n'


@pytest.fixture(autouse=True)
def _few_clips(base):
    for path in sorted(base.glob("*-*"))[6:]:
        path.unlink()


def built():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*.bin")}


def test_a_ramped_term_trains_is_logged_apart_and_keeps_the_caches(monkeypatch):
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
    kit.run("voxcpm", RUN, LORA, "--out stock")
    caches = built()
    kit.fork("voxcpm", monkeypatch, *edits)
    kit.run("voxcpm", RUN, LORA, flags, "--out fork")
    assert len(caches) == 2 and len(built().items() - caches.items()) == rebuilt


@pytest.mark.parametrize("tuning", ["", LORA])
def test_a_frozen_part_stays_frozen_and_a_new_table_is_built(tuning, monkeypatch):
    edit = f"{INIT}        self.residual_lm.requires_grad_(False)\n        self.table = torch.ones(2, device='cpu')\n"
    kit.fork("voxcpm", monkeypatch, INIT, edit, "base_KH))).float()", "base_KH))).float() * self.table")
    kit.run("voxcpm", RUN, tuning, "--out run")
    before = common.load(Path("base/model.safetensors"))
    model = kit.module("voxcpm").open_model(kit.module("voxcpm").parse_args(["--out", "run"]))
    changed = {name.split(".")[0] for name, tensor in model.state_dict().items() if not tensor.equal(before[name])}
    assert "base_lm" in changed and "residual_lm" not in changed
    assert model.table.tolist() == [1, 1]


def test_a_model_with_an_unknown_shape_setting_is_refused(monkeypatch, capsys):
    declared = f'{FLAGS}    add("--gain", 1.0, "")\n    add("--harmless", 1.0, "")\n'
    with monkeypatch.context() as patch:
        kit.fork("voxcpm", patch, FLAGS, declared, "SHAPE: tuple[str, ...] = ()", 'SHAPE = ("gain",)')
        kit.run("voxcpm", RUN, "--gain 2 --out run --stop-at 1")
        kit.run("voxcpm", "--out run --export export")
        assert "upstream's package does not know {'gain': 2.0}" in capsys.readouterr().err
    for flags in ("--out run --say do", "--out export --say do", "--continue run", f"{RUN} --pretrained_path export"):
        assert "has the setting gain" in kit.refused(capsys, "voxcpm", flags)
