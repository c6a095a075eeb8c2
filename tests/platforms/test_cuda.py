"""The scripts on a real GPU. Those tests that need no real one also run in pretend_cuda/.

They need only pytest and the core packages. What needs another package skips, and names it.
"""

import gc
import subprocess
import sys

import kit
import pytest
import torch
from ranks import free_port

import common

pytestmark = pytest.mark.cuda

TRAINS_WITH = {"armt": "sacrebleu", "voxcpm": "av"}
IS_USED_WITH = {"armt": "sentencex", "voxcpm": "sentencex"}
CUDA = "--device cuda --compile off"
SHORT = {  # three steps that cross a validation, and with it every option that TINY has
    "chargclm": "--steps-per-epoch 3 --val-batches 1",
    "riemann": "--max-steps 3 --eval-every 2 --val-batches 1 --multimodal-every 2",
    "armt": "--steps 3 --stage-a 1 --eval-every 2 --eval-n 2 --max-tgt 8",
    "voxcpm": "--num-iters 3 --valid-interval 2 --grad-accum-steps 1 --val-frac 0.04",
    "tabulm": "--num-iters 3 --accumulation-steps 1 --val-batches 1 --qa-questions 4 --qa-batch-size 2",
}
OPTIONS = [
    ("chargclm", "--optimizer adamw --gate 0 --ngrams 0"),
    ("chargclm", "--chat --data chat.jsonl --shift-windows 0"),
    ("riemann", "--grad-checkpointing --lr 0 --force-cpu-accel 0"),
    ("riemann", "--optimizer muon --chat --data chat.jsonl --seq-len 48 --val-frac 0.2"),
    ("riemann", "--optimizer adamw --no-cpu-accel"),
    ("armt", "--mix kanji --cache-encoder --stage-a 3 --max-tokens 4000 --pool 4 --data few"),
    ("voxcpm", "--lora {} --grad-checkpointing --max-grad-norm 1 --max-batch-tokens 30"),
    ("tabulm", "--qa-head paper --column-encoder"),
    ("tabulm", "--qa-head query"),
    ("tabulm", "--use-tupe-rel --use-affix-bow --qa-layers 1 --csv-dir tables --val-frac 0.3 --eval-every 2"),
]


@pytest.fixture(autouse=True)
def _inputs(_clean_start):
    kit.write_inputs()


def need(packages, name):
    if name in packages:
        pytest.importorskip(packages[name])


def train_tiny(name, out, *flags):
    need(TRAINS_WITH, name)
    return kit.tiny(name, out, *flags)


def train(name, out, *flags):
    return train_tiny(name, out, SHORT[name], CUDA, *flags)


@kit.every_script
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_it_trains_stops_resumes_and_is_used(name, precision, capsys):
    flags = f"--precision {precision}"
    train(name, "out", flags, "--stop-at 1")
    train(name, "out", flags)
    assert "device cuda:0" in capsys.readouterr().err
    assert any(kit.logged("out", "loss")) and len(kit.log("out")) > 3  # fp16 may overflow as it starts
    assert all(tensor.dtype == torch.float32 for tensor in kit.weights(name, "out").values())
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision != "fp32")

    need(IS_USED_WITH, name)
    for use in kit.USES[name]:
        if "--video" not in use:
            kit.run(name, "--out out", CUDA, flags, use)
            assert capsys.readouterr().out.strip(), use
    assert kit.use_from_python(name, "export", device="cuda") is not None


def test_riemann_captions_a_video(capsys):
    pytest.importorskip("av")
    train("riemann", "out", "--precision auto")
    capsys.readouterr()
    kit.run("riemann", "--out out", CUDA, "--precision auto --video clip.mp4 --max-new 4")
    assert capsys.readouterr().out


@kit.every_script
def test_float32_takes_the_cpu_s_steps_across_a_resume(name):
    flags = kit.NO_DROPOUT[name]
    train(name, "gpu", flags, "--stop-at 2")
    on_gpu = kit.logged(train(name, "gpu", flags), "loss")
    assert on_gpu == pytest.approx(kit.logged(train(name, "whole", flags), "loss"), rel=1e-4)  # CUDA's sums vary
    assert on_gpu == pytest.approx(kit.logged(train(name, "cpu", flags, "--device cpu"), "loss"), rel=2e-3)


@pytest.mark.parametrize(("name", "flags"), OPTIONS)
def test_each_option_with_device_code_of_its_own(name, flags, capsys):
    if name == "armt":
        flags += " --max-tgt 32 --train-on-held-out"
        train(name, "out", "--data few --prepare kanji=pairs.tsv --dev pairs.tsv --max-tgt 32 --train-on-held-out")
    train(name, "out", flags, "--precision auto --stop-at 2")
    assert None not in kit.logged(train(name, "out", flags, "--precision auto"), "loss")
    assert name != "armt" or "GiB of encoder states" in capsys.readouterr().err


@kit.every_script
def test_the_default_path_is_compiled_and_takes_the_uncompiled_steps(name, capsys):
    flags = kit.NO_DROPOUT[name], "--device cuda --precision auto"
    torch.compiler.reset()
    compiled = torch._dynamo.utils.counters["stats"]
    compiled.clear()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):  # past the limit, it would run uncompiled
        for stop in (4, 8):
            train_tiny(name, "out", *flags, "--stop-at", stop)
    assert "cannot compile" not in capsys.readouterr().err
    assert compiled["unique_graphs"] > 1  # one is the probe's
    train_tiny(name, "plain", *flags, "--compile off")
    assert kit.logged("out", "loss") == pytest.approx(kit.logged("plain", "loss"), rel=0.05)


@kit.every_script
def test_a_resume_takes_no_more_memory_than_going_on(name, monkeypatch):
    held, end_step = {}, common.Run.end_step

    def measured(run, *args, **values):
        gc.collect()
        held.setdefault(run.step, []).append(torch.cuda.memory_allocated())
        end_step(run, *args, **values)

    monkeypatch.setattr(common.Run, "end_step", measured)
    monkeypatch.setattr(common.Device, "prefetch", lambda _, items: items)  # or the reading would depend on timing
    for out, stop in (("whole", 7), ("out", 4), ("out", 7)):
        train_tiny(name, out, CUDA, "--stop-at", stop)
    weights = sum(tensor.nbytes for tensor in kit.weights(name, "out").values())
    assert held[7][1] - held[7][0] < weights / 2


def test_nccl_sums_dense_gradients_while_gloo_counts():
    """One GPU holds only one rank. That still takes the exchange through both backends."""
    program = """
import torch, common
torch.cuda.set_device(0)
common.join_ranks("cpu:gloo,cuda:nccl")
common.WORLD = 2  # or nothing would be exchanged
grads = [torch.full((size,), 3.0, device="cuda") for size in (5, 7, 1 << 22)]
grads.append(torch.full((9,), 3.0))  # as Riemann's frame encoder, which stays on the CPU
common.all_reduce(grads, torch.device("cuda"))
assert all(grad.eq(3).all() for grad in grads) and common.total([1.5]) == [1.5]
common.leave_ranks()
"""
    torchrun = "-m torch.distributed.run --nproc-per-node 1 --no-python --master-port", free_port()
    command = [sys.executable, *kit.words(*torchrun), sys.executable, "-c", program]
    subprocess.run(command, cwd=kit.ROOT, check=True, timeout=120)
