"""Edits that a fork of ARMT would make."""

from pathlib import Path

import kit
import pytest
import torch

import common

FLAG = '    flags.group("model")\n'
BUILT = "        self.norm = norm(C)\n"
Z_LOSS = 'return {"z_loss": 0.1 * step * logits_NV.logsumexp(1).square().mean()}'


def test_a_z_loss_that_ramps_up_is_one_edit(monkeypatch):
    stock = kit.tiny("armt", "stock", "--stop-at 3")
    kit.fork("armt", monkeypatch, "    return {}\n", f"    {Z_LOSS}\n")
    fork = kit.tiny("armt", "fork", "--stop-at 3")
    terms = kit.logged(fork, "z_loss")
    assert terms[0] == 0 < terms[1]
    assert kit.logged(fork, "loss")[:2] == kit.logged(stock, "loss")[:2]
    assert kit.logged(fork, "loss")[2] != kit.logged(stock, "loss")[2]


def test_frozen_and_unused_parts_stay_as_they_are(monkeypatch):
    edit = """        self.unused = nn.Parameter(torch.ones(3, 3))
        self.bridge.requires_grad_(False)
        encoder.get_input_embeddings().requires_grad_(False)
"""
    kit.fork("armt", monkeypatch, BUILT, BUILT + edit)
    before = kit.weights("armt", kit.tiny("armt", "out", "--stage-a 1 --stop-at 1"))
    after = kit.weights("armt", kit.tiny("armt", "out", "--stage-a 1 --stop-at 3"))
    same = {name for name in before if torch.equal(before[name], after[name])}
    frozen = ("unused", "bridge.", "encoder.embeddings.tok_embeddings")
    assert same == {name for name in before if name.startswith(frozen)}


def test_a_buffer_that_is_not_saved_is_there_when_the_model_is_used(monkeypatch):
    buffer = '        self.register_buffer("angles", torch.arange(3.0), persistent=False)\n'
    kit.fork("armt", monkeypatch, BUILT, BUILT + buffer)
    assert kit.module("armt").load(kit.tiny("armt", "out", "--stop-at 1")).model.angles.tolist() == [0, 1, 2]


def test_the_stock_script_refuses_a_model_with_a_shape_that_it_does_not_know(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        flag = f'{FLAG}    add("--window", 4, "a new flag")\n'
        kit.fork("armt", patch, FLAG, flag, 'SHAPE = ("enc_layers",', 'SHAPE = ("window", "enc_layers",')
        kit.tiny("armt", "out", "--stop-at 1")
        kit.run("armt", "--out out --export export")
    tiny = kit.TINY["armt"]
    for flags in (f"{tiny} --out out", f"{tiny} --init-from export --out next", "--out export --export again"):
        assert "setting window" in kit.refused(capsys, "armt", flags)


MLP = "        x_BTC = x_BTC + self.drop(self.ffn(self.n3(x_BTC)))\n"
IN_LAYER = "        self.n3 = norm(C)\n"
STOCK_NORM = "return nn.RMSNorm(C, eps=1e-6)"


def layer(made, used):
    return IN_LAYER, f"{IN_LAYER}        self.new = {made}\n", MLP, f"{MLP}        x_BTC = x_BTC + {used}\n"


FORKS = {
    "LayerNorm": (STOCK_NORM, "return nn.LayerNorm(C)"),
    "a norm with no gain": (STOCK_NORM, "return nn.RMSNorm(C, elementwise_affine=False)"),
    "reads a weight": layer("nn.Linear(C, C)", "F.linear(self.new(x_BTC), self.new.weight.T) / self.new.in_features"),
    "weight norm": layer("nn.utils.parametrizations.weight_norm(nn.Linear(C, C))", "self.new(x_BTC)"),
    "convolution": layer("nn.Conv1d(C, C, 3)", "self.new(F.pad(x_BTC.mT, (2, 0))).mT"),
    "untied head": (
        BUILT,
        f"{BUILT}        self.head = linear(C, vocab)\n",
        "(hidden_NC, self.emb.weight)",
        "(hidden_NC, self.head.weight)",
    ),
    "window": (
        "is_causal=not past",
        "None if past else q_BHTD.new_ones(2 * [x_BTC.shape[1]]).tril().triu(-5).bool()",
    ),
    "multi-query": (
        "linear(C, 3 * C)",
        "linear(C, C + 2 * 16)",
        "self.split(self.qkv(self.n1(x_BTC)), 3)",
        "self.qkv(self.n1(x_BTC)).unflatten(2, (6, 16)).transpose(1, 2).split([4, 1, 1], dim=1)",
        "is_causal=not past",
        "is_causal=not past, enable_gqa=True",
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("LayerNorm", "reads a weight") else pytest.mark.slow) for name in FORKS],
)
def test_another_design_is_trained_resumed_scored_and_exported(name, monkeypatch):
    kit.fork("armt", monkeypatch, *FORKS[name])
    fork = kit.module("armt")
    whole = kit.weights("armt", kit.tiny("armt", "whole", "--steps 4 --stage-a 2 --eval-n 1"))
    kit.tiny("armt", "out", "--steps 4 --stage-a 2 --eval-n 1 --stop-at 1")
    kit.assert_identical(kit.weights("armt", kit.tiny("armt", "out", "--steps 4 --stage-a 2 --eval-n 1")), whole)
    Path("pairs.tsv").write_text("十七\tseventeen\n")
    kit.run("armt", "--out out --score pairs.tsv --beam 2 --int8")
    kit.run("armt", "--out out --export small --int8")
    kit.run("armt", "--out out --export full")

    def logits(trained):
        batch = fork.collate(trained.encode(["十二"]), [[1, 270, 271]], trained.source, trained.target, kit.device())
        with trained.device.autocast():
            return trained.model.logits(trained.model.decode(batch.tgt_BT, *trained.model.memories(batch))[0])

    fast = [fork.load(folder, "cpu") for folder in ("small", "full")]
    monkeypatch.setattr(fork, "accelerate_decoding", lambda *_: None)
    plain = logits(fork.load("out", "cpu"))
    for trained in fast:
        assert (logits(trained) - plain).norm() < 0.1 * plain.norm()
        assert trained.use_cache == (name not in ("convolution", "window"))  # the KV cache knows of neither


def test_a_fork_with_a_new_layer_starts_from_a_stock_model(monkeypatch, capsys):
    stock = common.load(kit.tiny("armt", "stock", "--stop-at 1") / "best.pt")["model"]
    kit.fork("armt", monkeypatch, *FORKS["reads a weight"])
    ours = kit.weights("armt", kit.tiny("armt", "out", "--init-from stock --lr 0 --stop-at 1"))
    assert "2 tensor(s), such as layers.0.new.bias" in capsys.readouterr().err
    kit.assert_identical({name: ours[name] for name in stock}, dict(stock))


def test_the_quick_start_says_to_turn_it_off_where_a_fork_lacks_a_weight(monkeypatch, capsys):
    kit.fork("armt", monkeypatch, "self.kv2 = linear(C, 2 * C)", "self.kv2 = nn.Sequential(linear(C, 2 * C))")
    assert "--quick-start 0" in kit.refused(capsys, "armt", kit.TINY["armt"])
    kit.tiny("armt", "out", "--quick-start 0 --stop-at 1")


@pytest.mark.slow
def test_the_encoder_cache_survives_an_edit_to_the_loss_and_no_edit_to_the_encoding(monkeypatch):
    def built_after(*edits, flags=""):
        kit.fork("armt", monkeypatch, *edits)
        cached = "--mix kanji --max-tokens 2000 --pool 50 --cache-encoder --cache-dir cache --overwrite --stop-at 1"
        kit.tiny("armt", "out", cached, flags)
        [path] = Path("cache").glob("*/states.bin")
        return path.stat().st_mtime_ns, path.read_bytes()

    first = built_after()
    harmless = (
        "    return {}\n",
        f"    {Z_LOSS}\n",
        "(0.9, 0.98)",
        "(0.9, 0.9)",
        "nll - smoothing",
        "nll - 2 * smoothing",
    )
    assert built_after(*harmless, flags="--lr 0.1 --ffn 16 --seed 3 --steps 9") == first

    gain = FLAG, f'{FLAG}    add("--gain", 1.0, "a new flag")\n', BUILT, f"{BUILT}        self.gain = cfg.gain\n"
    gain += "return F.rms_norm(", "return self.gain * F.rms_norm("
    assert built_after(*gain)[1] == first[1] != built_after(*gain, flags="--gain 2")[1]
