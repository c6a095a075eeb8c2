"""A fork's edit takes effect in training, and only there."""

from pathlib import Path

import kit
import pytest
import torch

STEPS = "--num-iters 3 --accumulation-steps 2 --warmup 0 --lr 0.01 --val-frac 0.2"
NO_TERMS = '    """\n    return {}\n'


def test_the_docstring_s_z_loss_is_trained_and_logged_but_not_validated(small, monkeypatch):
    kit.run("tabulm", small, STEPS, "--out stock")
    example = kit.module("tabulm")._extra_losses.__doc__.splitlines()[2:4]
    kit.fork("tabulm", monkeypatch, NO_TERMS, "\n".join(['    """', *example, ""]).replace("1e-4", "10"))
    kit.run("tabulm", small, STEPS, "--out fork")
    first, second, third = kit.logged("fork", "z_loss")
    assert first == 0 and third == pytest.approx(2 * second, rel=0.2) and second > 0
    assert kit.logged("fork", "loss")[:2] == kit.logged("stock", "loss")[:2]
    assert kit.logged("fork", "loss")[2] != kit.logged("stock", "loss")[2]
    assert kit.log("fork", "val_loss")[0] == kit.log("stock", "val_loss")[0]


def test_a_frozen_part_stays_as_it_was(small, monkeypatch):
    kit.run("tabulm", small, "--val-frac 0.2 --num-iters 0 --out start")
    line = "    optimizer = make_optimizer(cfg, model)\n"
    kit.fork("tabulm", monkeypatch, line, f"    model.tier1.requires_grad_(False)\n{line}")
    kit.run("tabulm", small, STEPS, "--out fork")
    start, end = kit.weights("tabulm", "start"), kit.weights("tabulm", "fork")
    moved = {name.split(".")[0] for name in start if not torch.equal(start[name], end[name])}
    assert "tier1" not in moved and {"slots", "tier2"} < moved


def test_an_edit_to_a_reader_encodes_again_and_one_to_the_loss_or_a_rate_does_not(small, monkeypatch):
    def built_after(flags, *edits):
        kit.fork("tabulm", monkeypatch, *edits)
        kit.run("tabulm", small, "--num-iters 0 --overwrite --cache-dir cache", flags)
        [path] = Path("cache").glob("*/windows.bin")
        return path.stat().st_mtime_ns, path.read_bytes()

    first = built_after("")
    assert built_after("--lr 0.5 --no-mcr", "x_NX[:, LABEL] - 1)", "x_NX[:, LABEL] - 1, label_smoothing=0.1)") == first
    assert built_after("", '"NFKC", text).lower()', '"NFKC", text).upper()')[1] != first[1]


def test_a_new_flag_that_a_reader_takes_is_never_stale(small, monkeypatch):
    flag = '    flags.group("words")\n'
    line = "cell_limit(cfg, cell.type)"
    edits = flag, f'{flag}    add("--keep", 9, "")\n', line, "cfg.keep"
    kit.fork("tabulm", monkeypatch, *edits)
    fork = kit.module("tabulm")
    long, short = (
        len(fork.encode_tables(fork.parse_args(kit.words(small, "--keep", n)), None).positions_NX) for n in (9, 1)
    )
    assert short < long


MULTI_QUERY = (
    "nn.Linear(C, 3 * C)",
    "nn.Linear(C, C + 2 * C // heads)\n        self.gain = nn.Parameter(torch.ones(()))\n"
    "        self.calls = nn.Buffer(torch.zeros(1, dtype=torch.long))",
    "qkv_NC.view(B, T, 3, self.heads, -1)",
    "self.gain * qkv_NC.view(B, T, self.heads + 2, -1)"
    "[:, :, [range(self.heads), [-2] * self.heads, [-1] * self.heads]]",
    "nn.LayerNorm(C)",
    "nn.RMSNorm(C)",
)


def test_another_architecture_is_trained_resumed_scored_exported_and_embeds(small, monkeypatch, capsys):
    kit.fork("tabulm", monkeypatch, *MULTI_QUERY)
    assert "--copy-prior 0" in kit.refused(capsys, "tabulm", small, STEPS, "--copy-prior")
    kit.run("tabulm", small, STEPS, "--column-encoder --out whole")
    kit.run("tabulm", small, STEPS, "--column-encoder --out parts --stop-at 1")
    kit.run("tabulm", "--continue parts")
    kit.assert_identical(kit.weights("tabulm", "parts"), kit.weights("tabulm", "whole"))
    kit.run("tabulm", "--out parts --export export")
    scores = {kit.printed(capsys, "tabulm", "--score tables --out", out) for out in ("whole", "export")}
    assert len(scores) == 1 and kit.module("tabulm").load("export").embed("tables/0.csv").columns.shape == (4, 24)
