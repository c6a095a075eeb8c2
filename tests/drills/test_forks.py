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
    first_fork = (kit.ROOT / "docs/forking.md").read_text().split("\n## ")[1]
    for diff in re.findall(r"```diff\n(.*?)```", first_fork, re.DOTALL):
        edits += ["".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"]
    kit.fork("chargclm", monkeypatch, *edits)
    assert "blocks.0.mlp_gate.weight" in resumes_exactly("chargclm", "--swiglu")
    kit.refused(capsys, "chargclm", kit.TINY["chargclm"], "--out out --swiglu 0")
    assert kit.module("chargclm").load("out").generate("It was", max_new=3).startswith("It was")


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
    assert [kit.network(name, path).gain for path in ("out", "export")] == [3, 3]


def test_a_new_flag_may_be_negative_or_a_tuple_and_is_resumed(monkeypatch):
    declared = f'{FLAG}    add("--bias", 1.0, "")\n    add("--betas", (0.9, 0.95), "")\n'
    kit.fork("chargclm", monkeypatch, FLAG, declared)
    kit.tiny("chargclm", "out", "--bias -1e-3 --betas 0.8 0.99 --stop-at 1")
    cfg = kit.module("chargclm").parse_args(["--continue", "out"])
    assert (cfg.bias, cfg.betas) == (-1e-3, (0.8, 0.99))


def with_extra_loss(name, term):
    """The edit that makes `_extra_losses` return this term."""
    [function] = re.findall(r"(?ms)^def _extra_losses\(.*?^    return \{\}$", kit.source(name).read_text())
    return function, function.removesuffix("{}") + f'{{"extra": {term}}}'


@kit.every_script
def test_a_scheduled_training_only_term_trains_is_logged_and_stays_out_of_validation(name, whole, monkeypatch):
    squares = "sum(p.square().mean() for p in model.parameters() if p.requires_grad)"
    kit.fork(name, monkeypatch, *with_extra_loss(name, f"(step >= 5) * 10 * {squares}"))
    resumes_exactly(name)
    assert [term > 0 for term in kit.logged("out", "extra")] == [False] * 5 + [True] * 3
    assert kit.logged("out", "loss")[:6] == kit.logged(whole, "loss")[:6]
    assert kit.logged("out", "grad_norm")[5] != kit.logged(whole, "grad_norm")[5]
    assert kit.logged("out", "val_loss")[-1] == pytest.approx(kit.logged(whole, "val_loss")[-1], abs=0.5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_chargclm_s_weights_may_be_frozen_or_unused(optimizer, monkeypatch):
    line = "        nn.init.zeros_(self.positions.weight)"
    frozen = "        self.blocks[0].requires_grad_(False)\n"
    unused = "        self.blocks[1].spare = nn.Linear(3, 5)\n"
    kit.fork("chargclm", monkeypatch, line, frozen + unused + line)
    first = kit.weights("chargclm", kit.tiny("chargclm", "first", "--stop-at 1 --optimizer", optimizer))
    last = resumes_exactly("chargclm", "--optimizer", optimizer)
    assert {key for key in last if last[key].equal(first[key])} == {k for k in last if ".0." in k or "spare" in k}


READER = 'yield text.replace("\\r", "\\n")'


def first_loss(out, *flags):
    return kit.logged(kit.tiny("chargclm", out, "--stop-at 1", *flags), "loss")


def test_training_s_code_and_flags_keep_the_cache(monkeypatch):
    def built_after(*edits, flags=""):
        kit.fork("chargclm", monkeypatch, *edits)
        first_loss("out", "--overwrite --cache-dir cache", flags)
        return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*.bin")}

    first = built_after()
    assert built_after("run.step += 1", "run.step += 2 - 1", "F.gelu", "F.relu") == first
    assert built_after(flags="--lr 0.5 --seed 1 --batch-size 1") == first
    rebuilt = built_after(READER, "yield text.lower()")
    assert rebuilt.keys() == first.keys() and rebuilt != first


def test_a_fork_s_flag_that_a_reader_uses_rebuilds_the_cache(monkeypatch):
    declared = 'add("--upper", False, "a new flag")\n    add("--text-key"'
    kit.fork("chargclm", monkeypatch, 'add("--text-key"', declared, READER, "yield text.upper() if cfg.upper else text")
    assert first_loss("off") != first_loss("on", "--upper") == first_loss("fresh", "--upper --cache-dir fresh-cache")


def test_a_reader_cannot_use_a_flag_that_the_cache_ignores(monkeypatch):
    kit.fork("chargclm", monkeypatch, READER, "yield text[cfg.seed :]")
    with pytest.raises(AttributeError, match="seed"):
        first_loss("out")


def test_the_cache_s_key_and_the_run_s_copy_are_of_the_code_that_runs(monkeypatch):
    kit.fork("chargclm", monkeypatch)
    imported = kit.source("chargclm").read_text()
    kit.source("chargclm").write_text(imported.replace(READER, "yield text.upper()"))
    stock = first_loss("early")
    assert Path("early/source/step_0000000/train_chargclm.py").read_text() == imported
    kit.fork("chargclm", monkeypatch, READER, "yield text.upper()")
    assert first_loss("late") != stock


def test_an_edit_to_riemann_s_tokenizer_rebuilds_the_cache(monkeypatch):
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
