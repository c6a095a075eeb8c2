"""What runs on the pretend GPU. test_pretend_cuda.py hands this file to pytest in a subprocess."""

import os

import kit
import pretend_gpu
import pytest
import test_cuda
import torch
from test_cuda import (  # noqa: F401  (pytest collects them from here)
    CUDA,
    test_each_option_with_device_code_of_its_own,
    test_float32_takes_the_cpu_s_steps_across_a_resume,
    test_it_trains_stops_resumes_and_is_used,
    test_riemann_captions_a_video,
    train,
    train_tiny,
)

import common


@pytest.fixture(scope="session", autouse=True)
def _installed():
    pretend_gpu.install(os.environ["PRETEND_CUDA_LIBRARY"])


@pytest.fixture(autouse=True)
def _on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.write_inputs()
    pretend_gpu.ATTENTION_CALLS.clear()
    with kit.no_network() as attempts, pretend_gpu.Gpu():
        yield
    assert not attempts
    # Grouped keys need flash attention, which the cards that train in fp16 or fp32 may not have.
    assert all(dtype == torch.bfloat16 for dtype, grouped, _ in pretend_gpu.ATTENTION_CALLS if grouped)


def assert_one_wait_a_step(name, monkeypatch):
    """The second step is an ordinary one: it follows no validation, and is not logged."""
    steps = []
    end_step = common.Run.end_step

    def recorded(run, *args, **values):
        end_step(run, *args, **values)
        steps.append(list(pretend_gpu.WAITS))
        pretend_gpu.WAITS.clear()

    monkeypatch.setattr(common.Run, "end_step", recorded)
    flags = {"riemann": "--no-cpu-accel", "armt": "--stage-a 0"}.get(name, "")
    train_tiny(name, "out", CUDA, "--precision bf16 --log-every 99 --stop-at 2", flags)
    # transformers looks whether ARMT's mask hides anything, to choose the attention kernel.
    ours = [place for place in steps[1] if not (name == "armt" and place.endswith("through transformers"))]
    assert len(ours) == 1 and ours[0].endswith("in record_if_finite"), ours
    assert len(steps[1]) <= 5, steps[1]


@kit.every_script
def test_a_step_waits_for_the_device_once(name, monkeypatch):
    assert_one_wait_a_step(name, monkeypatch)


BACKWARD = "            device.scaler.scale(sum(terms.values(), loss) / divisor).backward()\n"


@pytest.mark.parametrize(
    "wait", ["x_BT.sum().item()", "x_BT.cpu().numpy()", "x_BT[x_BT > 3]", "x_BT.nonzero()", "bool(x_BT.sum())"]
)
def test_a_wait_planted_in_chargclm_is_found(wait, monkeypatch):
    kit.fork("chargclm", monkeypatch, BACKWARD, f"{BACKWARD}            {wait}\n")
    with pytest.raises(AssertionError, match="train_chargclm.py"):
        assert_one_wait_a_step("chargclm", monkeypatch)


def test_a_cpu_tensor_planted_in_chargclm_is_found(monkeypatch):
    kit.fork("chargclm", monkeypatch, BACKWARD, f"{BACKWARD}            x_BT.sum() + torch.zeros(3)\n")
    with pytest.raises(RuntimeError, match="same device.*train_chargclm.py"):
        train("chargclm", "out")


def test_a_fallback_from_compiling_chargclm_is_found(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", None)
    with pytest.raises(AssertionError, match="cannot compile"):
        test_cuda.test_the_default_path_is_compiled_and_takes_the_uncompiled_steps("chargclm", capsys)


def test_riemann_keeps_no_half_precision_copy_of_its_weights(monkeypatch):
    script = kit.module("riemann")
    hidden = script.Riemann.hidden
    cached = set()

    def spy(model, *args, **options):
        if torch.is_autocast_enabled("cuda"):
            cached.add(torch.is_autocast_cache_enabled())
        return hidden(model, *args, **options)

    monkeypatch.setattr(script.Riemann, "hidden", spy)
    train("riemann", "out", "--precision bf16 --grad-checkpointing --no-cpu-accel")
    assert cached == {False}


@pytest.mark.parametrize("name", ["riemann", "armt", "voxcpm", "tabulm"])
def test_a_loaded_model_keeps_off_cudnn_s_attention_which_plans_anew_for_each_length(name):
    test_cuda.need(test_cuda.IS_USED_WITH, name)
    train(name, "out", "--precision bf16")
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    pretend_gpu.ATTENTION_CALLS.clear()
    kit.use_from_python(name, "out", device="cuda")
    assert pretend_gpu.ATTENTION_CALLS
    assert not any(cudnn and dtype != torch.float32 for dtype, _, cudnn in pretend_gpu.ATTENTION_CALLS)
