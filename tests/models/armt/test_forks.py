"""Edits that a fork of ARMT would make."""

from pathlib import Path

import kit
import pytest
import torch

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
