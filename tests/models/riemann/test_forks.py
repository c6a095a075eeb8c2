"""Edits that a fork would make. Each takes effect, and is never mistaken for the stock model."""

import json
from pathlib import Path

import kit
import pytest
import torch
import torch.nn.functional as F
from test_ranks import torchrun

import common
import train_riemann as script

PLAIN = "--multimodal 0 --no-cpu-accel --dropout 0 --val-frac 0 --stop-at 3"
FLAG = '    flags.group("model")\n'
IN_MODEL = "        self.grad_checkpointing = False\n"
LOSS = "        return F.cross_entropy(logits_NV.float(), targets_N)\n"
# An edit to attention, with a flag in SHAPE and a table that no checkpoint holds.
WAVY = (
    *(FLAG, f'{FLAG}    add("--wavy", 0.0, "scale the queries by position")\n'),
    *("SHAPE: tuple[str, ...] = ()", 'SHAPE = ("wavy",)'),
    "        self.dropout = dropout\n",
    "        self.dropout = dropout\n"
    '        self.register_buffer("waves", 1 + cfg.wavy * torch.arange(256).sin()[:, None], persistent=False)\n',
    "        if cache is not None:\n",
    "        q_BHTD = q_BHTD * self.waves[start : start + q_BHTD.shape[2]]\n        if cache is not None:\n",
)


def gradient_norms(out, *flags):
    return kit.logged(kit.tiny("riemann", out, PLAIN, *flags), "grad_norm")


def test_a_term_in_the_head_that_starts_at_zero_changes_the_training(monkeypatch):
    stock = gradient_norms("stock", "--grad-accum 1")
    ramp = '        self.calls = getattr(self, "calls", -1) + 1\n'
    z_loss = LOSS.rstrip() + " + self.calls * logits_NV.logsumexp(1).square().mean()\n"
    kit.fork("riemann", monkeypatch, LOSS, ramp + z_loss)
    forked = gradient_norms("forked", "--grad-accum 1")
    assert forked[0] == stock[0] and forked[1] != pytest.approx(stock[1], rel=1e-2)


def test_wrapping_cross_entropy_changes_the_training(monkeypatch):
    stock = gradient_norms("stock")
    plain = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *args: 2 * plain(*args))
    assert gradient_norms("wrapped")[0] == pytest.approx(2 * stock[0])


@pytest.mark.parametrize("thread", ["", "--no-cpu-accel 0 --cpu-micro-step-every 2"])
def test_gradient_hooks_see_every_gradient_and_no_method_is_replaced(thread, monkeypatch):
    build, models = script.build_model, []

    def hooked(*args):
        model, cpu_thread = build(*args)
        models.append(model)
        for p in model.parameters():
            p.register_hook(lambda grad: 2 * grad)
        return model, cpu_thread

    stock = gradient_norms("stock", thread)
    monkeypatch.setattr(script, "build_model", hooked)
    assert gradient_norms("hooked", thread)[0] == pytest.approx(2 * stock[0])
    assert not [name for module in models[0].modules() for name in ("forward", "zero_grad") if name in vars(module)]


def test_the_docstring_s_z_loss_is_trained_and_logged_alike_with_and_without_the_thread(monkeypatch):
    stock = gradient_norms("stock")
    example = script._extra_losses.__doc__.strip().splitlines()[-1].replace("1e-4", "1")
    kit.fork("riemann", monkeypatch, '    """\n    return {}\n', f'    """\n{example}\n')
    assert gradient_norms("alone")[1] != pytest.approx(stock[1], rel=1e-3)
    gradient_norms("threaded", "--no-cpu-accel 0 --cpu-micro-step-every 2")
    for key in ("loss", "z_loss", "grad_norm"):
        assert kit.logged("threaded", key) == pytest.approx(kit.logged("alone", key), rel=1e-4)
    assert kit.logged("alone", "loss")[:2] == kit.logged("stock", "loss")[:2]
    assert kit.logged("alone", "z_loss")[0] == 0 < kit.logged("alone", "z_loss")[1]


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw", "muon"])
def test_frozen_and_unused_weights_stay_as_they_are(optimizer, monkeypatch):
    frozen = "self.layers[0], self.lm_head, self.word_embeddings"
    edit = f"{IN_MODEL}        nn.ModuleList([{frozen}]).requires_grad_(False)\n"
    kit.fork("riemann", monkeypatch, IN_MODEL, edit + "        self.layers[1].unused = nn.Linear(4, 4)\n")
    before = kit.weights("riemann", kit.tiny("riemann", "before", "--steps 0"))
    for stop in (2, 4):
        after = kit.weights("riemann", kit.tiny("riemann", "after", "--optimizer", optimizer, "--stop-at", stop))
    for name in before:
        assert after[name].equal(before[name]) == any(part in name for part in (".h.0.", "lm_head", "wte", "unused"))


def test_a_fork_s_shape_is_kept_by_the_fork_and_refused_by_the_stock_script(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        kit.fork("riemann", patch, *WAVY)
        kit.tiny("riemann", "run", "--wavy 3 --stop-at 1")
        kit.run("riemann", "--continue run --stop-at 2")
        kit.run("riemann", "--out run --export export")
        assert "transformers does not know wavy" in capsys.readouterr().err
        assert kit.module("riemann").load("export").model.layers[0].waves.max() > 3.9
    for flags in ("--out run --generate a", "--out export --generate a", "--continue run", "--demo --init-from export"):
        assert "has the setting wavy" in kit.refused(capsys, "riemann", flags)
    for path in (Path("export/config.json"), Path("run/latest/config.json")):  # as earlier releases wrote them
        path.write_text(json.dumps({key: value for key, value in common.load(path).items() if key != "fork_settings"}))
        assert "has the setting wavy" in kit.refused(capsys, "riemann", "--generate a --out", path.parent)


def test_an_edit_to_a_reader_rebuilds_the_cache_and_one_to_the_training_does_not(monkeypatch, capsys):
    def tokenizes(flags, *edits):
        kit.fork("riemann", monkeypatch, *edits)
        kit.tiny("riemann", "out", "--overwrite --data a.txt --steps 0 --cache-dir cache", flags)
        return "tokenizing 1 file" in capsys.readouterr().err

    Path("a.txt").write_text("Some made-up text.\n" * 20)
    assert tokenizes("")
    assert not tokenizes("--lr 0.5 --seed 1 --batch-size 1 --seq-len 8 --stage tiny1 --optimizer muon")
    assert not tokenizes("", LOSS, LOSS.replace("return", "return 2 *"))
    assert tokenizes("", "yield rest, True", "yield rest.lower(), True")
    new_flag = FLAG, f'{FLAG}    add("--other", 0, "a reader might use this")\n'
    assert [tokenizes(f"--other {value}", *new_flag) for value in (0, 0, 1)] == [True, False, True]


def test_the_released_sliced_loss_equals_the_head():
    model = script.Riemann(2100, 64, 1, 8)
    script.accelerate(model)
    model.make_gradients()
    x_NC = torch.randn(5, 64, requires_grad=True)
    targets_N = torch.tensor([0, 999, script.NO_LOSS, 1000, 2099])
    losses = script.sliced_head(model.lm_head, x_NC, targets_N), model.lm_head(x_NC, targets_N)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (x_NC, model.lm_head.weight))) for loss in losses))
    assert script.has_stock_loss(model.lm_head)


@pytest.mark.slow
def test_an_extra_loss_is_the_same_with_sharding(monkeypatch):
    example = script._extra_losses.__doc__.strip().splitlines()[-1].replace("1e-4", "1")
    kit.fork("riemann", monkeypatch, '    """\n    return {}\n', f'    """\n{example}\n')
    common.write(Path("fork/common.py"), kit.ROOT / "common.py")
    flags = kit.TINY["riemann"], PLAIN, "--force-cpu-accel 0"
    kit.shell("riemann", *flags, "--fsdp --grad-accum 1 --out sharded", launcher=torchrun(2))
    kit.run("riemann", *flags, "--out plain")
    for key in ("loss", "z_loss", "grad_norm"):
        assert kit.logged("sharded", key) == pytest.approx(kit.logged("plain", key), rel=1e-4)
