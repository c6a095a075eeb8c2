"""Edits that a fork would make. Each takes effect, is saved, and is resumed."""

import re
from pathlib import Path

import kit
import numpy as np
import pytest
import torch

import common

FLAG = '    flags.group("model")\n'
TIE = "        self.grad_checkpointing = False\n"


def resumes_exactly(name, *flags):
    kit.tiny(name, "out", *flags, "--stop-at 3")
    weights = kit.weights(name, kit.tiny(name, "out", *flags))
    kit.assert_identical(weights, kit.weights(name, kit.tiny(name, "whole", *flags)))
    return weights


def test_the_manual_s_fork_trains_resumes_and_generates(monkeypatch, capsys):
    edits = []
    for diff in re.findall(r"```diff\n(.*?)```", (kit.ROOT / "docs/forking.md").read_text(), re.DOTALL):
        edits += ["".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"]
    kit.fork("chargclm", monkeypatch, *edits)
    assert "blocks.0.mlp_gate.weight" in resumes_exactly("chargclm", "--swiglu")
    assert "swiglu" in kit.refused(capsys, "chargclm", kit.TINY["chargclm"], "--out out")
    assert kit.module("chargclm").load("out").generate("It was", max_new=3).startswith("It was")


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(logits_NV.float(), targets_N, label_smoothing=0.5)",
        "F.cross_entropy(logits_NV.float(), targets_N, ignore_index=221)",  # a space, in this tokenizer
        "F.cross_entropy(logits_NV.float(), targets_N) + 1e-3 * logits_NV.logsumexp(1).square().mean()",
    ],
)
def test_an_edit_to_riemann_s_loss_changes_its_training(loss, monkeypatch, capsys):
    flags = "--multimodal 0 --no-cpu-accel --stop-at 2"
    stock = kit.logged(kit.tiny("riemann", "stock", flags), "grad_norm")
    assert "has been edited" not in capsys.readouterr().err
    kit.fork("riemann", monkeypatch, "return F.cross_entropy(logits_NV.float(), targets_N)", f"return {loss}")
    assert kit.logged(kit.tiny("riemann", "out", flags), "grad_norm") != pytest.approx(stock, rel=1e-5)
    assert "sliced loss is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "call"), [("riemann", "accelerate(model, sharded=cfg.fsdp)"), ("tabulm", "accelerate(model)")]
)
def test_deleting_the_accelerators_changes_only_the_rounding(name, call, monkeypatch):
    fast = kit.logged(kit.tiny(name, "fast", kit.NO_DROPOUT[name]), "loss")
    kit.fork(name, monkeypatch, f"    {call}", "    pass")
    assert kit.logged(kit.tiny(name, "plain", kit.NO_DROPOUT[name]), "loss") == pytest.approx(fast, rel=1e-3)


def test_a_tied_head_is_saved_and_stays_tied(monkeypatch):
    kit.fork("riemann", monkeypatch, TIE, f"{TIE}        self.lm_head.weight = self.word_embeddings.weight\n")
    weights = resumes_exactly("riemann")
    assert weights["lm_head.weight"].equal(weights["transformer.wte.weight"])


def test_voxcpm_s_tied_weights_stay_tied(monkeypatch):
    line = "        self.stop_proj = Linear(H, H)\n"
    kit.fork("voxcpm", monkeypatch, line, f"{line}        self.res_to_dit_proj.weight = self.lm_to_dit_proj.weight\n")
    weights = resumes_exactly("voxcpm", "--lora {}")
    assert weights["res_to_dit_proj.weight"].equal(weights["lm_to_dit_proj.weight"])


def test_a_numpy_number_is_refused_when_first_saved_or_is_saved_as_a_number(monkeypatch, capsys):
    common.write(Path("a.json"), {"a": np.int64(3), "b": np.float32(0.5)})
    assert common.load(Path("a.json")) == {"a": 3, "b": 0.5}
    kit.fork("chargclm", monkeypatch, "state.seen = step.seen", "state.seen = np.float64(step.seen)")
    assert "numpy" in kit.refused(capsys, "chargclm", kit.TINY["chargclm"], "--out out --stop-at 1")


class CountingSGD(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__([{"params": list(params), "count": 0}], lr, momentum=0.5)

    def step(self, closure=None):
        self.param_groups[0]["count"] += 1
        self.param_groups[0]["lr"] /= self.param_groups[0]["count"]
        super().step()


def test_an_optimizer_s_counter_in_param_groups_is_restored(monkeypatch):
    script = kit.module("chargclm")
    monkeypatch.setattr(script, "make_optimizers", lambda cfg, model: [CountingSGD(model.parameters(), cfg.lr)])
    resumes_exactly("chargclm")


@pytest.mark.parametrize(
    ("name", "line", "scaled"),
    [
        ("chargclm", "        self.norm = nn.LayerNorm(cfg.width)\n", "cfg.gain"),
        ("riemann", TIE, "cfg.gain"),
        ("armt", "        self.norm = norm(C)\n", "cfg.gain"),
        ("voxcpm", "        self.stop_proj = Linear(H, H)\n", "config.flags.gain"),
        ("tabulm", "        half = C // 2\n", "cfg.gain"),
    ],
)
def test_using_a_model_takes_a_new_flag_from_its_run(name, line, scaled, monkeypatch):
    declared = f'{FLAG}    add("--gain", 1.0, "a new flag")\n'
    kit.fork(name, monkeypatch, FLAG, declared, line, f"{line}        self.gain = {scaled}\n")
    kit.tiny(name, "out", "--gain 3")
    kit.run(name, "--out out --export export")
    assert [kit.module(name).load(path).model.gain for path in ("out", "export")] == [3, 3]


def test_flags_with_a_negative_or_a_tuple_default():
    flags = common.Flags("train_x.py", None, {})
    flags.add("--bias", -1.0, "")
    flags.add("--betas", (0.9, 0.95), "")
    assert (flags.parse([]).bias, flags.parse([]).betas) == (-1.0, (0.9, 0.95))
    cfg = flags.parse(["--bias", "-1e-3", "--betas", "0.8", "0.99"])
    assert (cfg.bias, cfg.betas) == (-1e-3, (0.8, 0.99))


READERS = {  # for each script: a line of a reader, and an edit that changes what is cached
    "chargclm": ('yield text.replace("\\r", "\\n")', "yield text.lower()"),
    "riemann": ("yield rest, True", "yield rest.lower(), True"),
    "voxcpm": ("wav_L = wav_LM.mean(1)", "wav_L = 0.9 * wav_LM.mean(1)"),
    "tabulm": ('"NFKC", text).lower()', '"NFKC", text).upper()'),
}


@pytest.mark.parametrize("name", READERS)
def test_only_an_edit_that_can_change_a_cache_rebuilds_it(name, monkeypatch):
    def built_after(*edits):
        kit.fork(name, monkeypatch, *edits)
        kit.tiny(name, "out", "--overwrite --stop-at 1 --cache-dir cache")
        return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*.bin")}

    first = built_after()
    line, edited = READERS[name]
    harmless = "\n\n\ndef ", "\n\n\n# A comment.\ndef ", "run.step += 1", "run.step += 2 - 1"
    assert built_after(*harmless) == first
    kit.tiny(name, "out", "--overwrite --stop-at 1 --cache-dir cache --lr 0.5 --seed 1 --batch-size 1")
    assert {path: path.stat().st_mtime_ns for path in first} == first
    rebuilt = built_after(line, edited)
    assert rebuilt.keys() == first.keys() and rebuilt != first


def test_a_fork_s_flag_that_a_reader_uses_rebuilds_the_cache(monkeypatch):
    declared = f'{FLAG}    add("--upper", False, "a new flag")\n'
    line = READERS["chargclm"][0]
    kit.fork("chargclm", monkeypatch, FLAG, declared, line, "yield text.upper() if cfg.upper else text")
    losses = [kit.logged(kit.tiny("chargclm", f"out{n}", "--stop-at 1 --upper", n), "loss") for n in (0, 1)]
    assert losses[0] != losses[1]


def test_an_edit_to_a_class_that_is_named_only_as_a_type_rebuilds_the_cache(monkeypatch):
    kit.fork("riemann", monkeypatch)
    before = kit.logged(kit.tiny("riemann", "before", "--stop-at 1"), "loss")
    kit.fork("riemann", monkeypatch, "[encoding.ids for", "[encoding.ids[::-1] for")
    assert kit.logged(kit.tiny("riemann", "after", "--stop-at 1"), "loss") != before


def test_resuming_with_other_weights_in_the_optimizer_is_refused(monkeypatch, capsys):
    line = "        nn.init.normal_(self.tokens.weight"
    with monkeypatch.context() as patch:
        kit.fork("chargclm", patch, line, f"        self.head.weight = self.tokens.weight\n{line}")
        kit.tiny("chargclm", "out", "--stop-at 1")
    assert "other weights" in kit.refused(capsys, "chargclm", kit.TINY["chargclm"], "--out out")


def test_a_validation_that_breaks_early_is_not_due_again(monkeypatch):
    line = "        if targets := int((ids_BT[:, 1:] >= 0).sum()):\n"
    kit.fork("riemann", monkeypatch, line, f"        if count:\n            break\n{line}")
    kit.tiny("riemann", "out", "--stop-at 4")
    assert [record["step"] for record in kit.log(kit.tiny("riemann", "out"), "val_loss")] == [0, 4, 8]
