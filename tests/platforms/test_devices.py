"""Choices that depend on the machine."""

import functools
from types import SimpleNamespace
from unittest import mock

import kit
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import common


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("device", "warned"), [("auto", True), ("cpu", False)])
def test_an_nvidia_card_that_pytorch_cannot_use_gets_a_warning(device, warned, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    kit.tiny("chargclm", "out", "--stop-at 1 --device", device)
    assert ("pytorch.org/get-started" in capsys.readouterr().err) == warned


def test_compiling_on_cuda_leaves_the_user_s_deterministic_algorithms_on(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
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


def test_mps_s_graphs_are_freed_as_a_run_goes_on(monkeypatch):
    freed = []
    end_step = common.Run.end_step

    def end_step_on_mps(run, *args, **values):
        with mock.patch.object(run.device, "type", "mps"), mock.patch("torch.mps.empty_cache") as empty_cache:
            end_step(run, *args, **values)
        freed.append(empty_cache.called)

    monkeypatch.setattr(common.Run, "end_step", end_step_on_mps)
    kit.tiny("chargclm", "out", "--steps-per-epoch 50 --stop-at 50 --grad-accum 1")
    assert freed == [False] * 49 + [True]


class NoEmptyIndexAdd(TorchDispatchMode):
    """MPS fails on this. It is also the backward pass of index_select."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not (op.name().startswith("aten::index_add") and args[2].numel() == 0), "an empty index"
        return op(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("head", ["paper", "cells", "query"])
def test_tabulm_adds_at_no_empty_index(head):
    kit.write_inputs()
    with NoEmptyIndexAdd():
        kit.tiny("tabulm", "out", "--qa-batch-size 1 --qa-head", head)
        for use in [*kit.USES["tabulm"], "--ask Why? --table tables/0.csv"]:  # that question names no title or cell
            kit.run("tabulm", "--out out", use)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 0.3

    def forward(self, x):
        return x * self.scale


@pytest.mark.slow
def test_a_dynamic_graph_holds_no_float_as_a_cpu_tensor(monkeypatch):
    """On CUDA, that would need a C++ compiler beside Triton, which the probe does not try."""
    dtypes = set()

    def backend(graph, inputs):
        dtypes.update(x.dtype for x in inputs if isinstance(x, torch.Tensor))
        return graph

    compile = functools.partial(torch.compile, backend=aot_autograd(fw_compiler=backend))
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(torch._dynamo.config, "specialize_float", False)  # as in a new process
    layer = Scaled()
    device = kit.device()
    device.compiling = True
    device.compile([layer], dynamic=True)
    layer(torch.ones(3))
    assert dtypes == {torch.float32}
