"""Non-finite steps, and signals that arrive at a chosen moment."""

import os
import signal
from pathlib import Path

import kit
import pytest
import torch

import common


def poison(monkeypatch, steps):
    """Put a NaN into a gradient at these steps."""
    measure, start = common.Device.gradient_norm, common.Run.start

    def remember(run, *args, **options):
        run.device.run = run
        start(run, *args, **options)

    def poisoned(device, *optimizers):
        if device.run.step + 1 in steps:
            [p.grad for p in optimizers[0].param_groups[0]["params"] if p.grad is not None][-1].fill_(torch.nan)
        return measure(device, *optimizers)

    monkeypatch.setattr(common.Run, "start", remember)
    monkeypatch.setattr(common.Device, "gradient_norm", poisoned)


@kit.drill
def test_a_non_finite_step_is_skipped_and_counted(name, monkeypatch, capsys):
    before = kit.weights(name, kit.tiny(name, "out", "--stop-at 4"))
    poison(monkeypatch, {5})
    kit.assert_identical(kit.weights(name, kit.tiny(name, "out", "--stop-at 5")), before)
    assert "step 5 has a non-finite" in capsys.readouterr().err
    losses = kit.logged(kit.tiny(name, "out"), "loss")
    assert [loss is None for loss in losses] == [step == 5 for step in range(1, 9)]


@kit.drill
def test_ten_in_a_row_end_the_run_and_the_good_save_stays(name, monkeypatch, capsys):
    longer = kit.STEPS[name](32)
    before = kit.weights(name, kit.tiny(name, "out", longer, "--stop-at 4"))
    poison(monkeypatch, range(5, 99))
    assert "ten non-finite" in kit.refused(capsys, name, kit.TINY[name], longer, "--out out")
    kit.assert_identical(kit.weights(name, "out"), before)
    assert kit.log("out", "loss")[-1]["step"] == 13


@kit.drill
@pytest.mark.parametrize(("number", "inside"), [(signal.SIGTERM, "shard"), (signal.SIGUSR1, "record_if_finite")])
def test_a_signal_in_a_step_or_an_evaluation_loses_nothing(name, number, inside, whole, monkeypatch):
    original = getattr(common.Run, inside)

    def interrupted(run, *args, **kwargs):
        if run.step == 4:
            os.kill(os.getpid(), number)
        return original(run, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(common.Run, inside, interrupted)
        kit.tiny(name, "out")
    assert stop.value.code == 128 + number
    assert os.readlink("out/latest") == ("step_0000004" if inside == "shard" else "step_0000005")
    assert inside != "shard" or not os.path.lexists("out/best")  # a partial score is no score
    kit.assert_identical(kit.weights(name, kit.tiny(name, "out")), kit.weights(name, whole))
    assert kit.timeless("out") == kit.timeless(whole)


@kit.drill
@pytest.mark.parametrize("number", common.SIGNALS)
def test_a_signal_while_the_data_is_prepared_leaves_nothing_half_made(name, number, tiny_runs, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(common, "sync", lambda _: os.kill(os.getpid(), number))  # written, but not yet in its place
        kit.tiny(name, "out", "--cache-dir out-cache")
    assert stop.value.code == 128 + number
    assert [path.suffix for path in Path("out-cache").iterdir()] in ([], [".lock"])
    if number == signal.SIGTERM:
        kit.tiny(name, "out", "--stop-at 1 --cache-dir out-cache")
        kit.assert_identical(kit.weights(name, "out"), kit.weights(name, tiny_runs(name, "--stop-at 1")))


def test_a_second_interrupt_exits_at_once(monkeypatch):
    def twice(run, *_, **__):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "_exit", lambda status: pytest.fail(f"left with {status}"))
    monkeypatch.setattr(common.Run, "record_if_finite", twice)
    with pytest.raises(pytest.fail.Exception, match="left with 130"):
        kit.tiny("chargclm", "out")
    assert not common.saves(Path("out"))


@kit.drill
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_float32_weights_and_resumes_exactly(name, precision, whole):
    flags = f"--precision {precision} --stop-at"
    first = kit.weights(name, kit.tiny(name, "out", flags, 1))
    ours = kit.weights(name, kit.tiny(name, "out", flags, 7))
    kit.assert_identical(ours, kit.weights(name, kit.tiny(name, "whole", flags, 7)))
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in ours.values())
    exact = kit.logged(whole, "loss")[0]
    losses = kit.logged("out", "loss")
    assert losses[0] in (None, pytest.approx(exact, rel=0.05))  # fp16 may overflow until its scale has fallen
    assert None not in losses[-2:] and any(not ours[key].equal(first[key]) for key in ours)
