"""Choices that depend on the machine."""

from types import SimpleNamespace

import kit
import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("device", "warned"), [("auto", True), ("cpu", False)])
def test_an_nvidia_card_that_pytorch_cannot_use_gets_a_warning(device, warned, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    kit.tiny("chargclm", "out", "--stop-at 1 --device", device)
    assert ("pytorch.org/get-started" in capsys.readouterr().err) == warned


def test_compiling_on_cuda_leaves_the_user_s_deterministic_algorithms_on(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    device = kit.device()
    vars(device).update(type="cuda", compiling=True)
    torch.use_deterministic_algorithms(True)
    device.compile([])
    assert torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("macos", "expected"), [((14, 6), "cpu"), ((15, 0), "cpu"), ((15, 1), "mps")])
def test_the_vae_stays_on_the_cpu_before_macos_15_1(macos, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: macos >= version)
    device = SimpleNamespace(type="mps", torch=torch.device("mps"))
    assert kit.module("voxcpm").vae_device(device).type == expected
