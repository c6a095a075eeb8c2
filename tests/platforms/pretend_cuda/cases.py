"""What runs on the pretend GPU. test_pretend_cuda.py hands this file to pytest in a subprocess."""

import os
import sys
import tarfile
from pathlib import Path

import kit
import pretend_gpu
import pytest
import torch

import common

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
    ("tabulm", "--qa-head paper"),
    ("tabulm", "--use-tupe-rel --use-affix-bow --qa-layers 1 --csv-dir tables --val-frac 0.3 --eval-every 2"),
]


@pytest.fixture(scope="session", autouse=True)
def _installed():
    pretend_gpu.install(os.environ["PRETEND_CUDA_LIBRARY"])


@pytest.fixture(autouse=True)
def _on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.write_inputs()
    with kit.no_network() as attempts, pretend_gpu.Gpu():
        yield
    assert not attempts


def train(name, out, *flags):
    return kit.tiny(name, out, SHORT[name], CUDA, *flags)


@kit.every_script
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_it_trains_stops_resumes_and_is_used(name, precision, capsys):
    pretend_gpu.ATTENTION_CALLS.clear()
    flags = f"--precision {precision}"
    train(name, "out", flags, "--stop-at 1")
    train(name, "out", flags)
    assert "device cuda:0" in capsys.readouterr().err
    assert any(kit.logged("out", "loss")) and len(kit.log("out")) > 3  # fp16 may overflow as it starts
    assert all(tensor.dtype == torch.float32 for tensor in kit.weights(name, "out").values())
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision != "fp32")
    # Grouped keys need flash attention, which the cards that train in fp16 or fp32 may not have.
    assert all(dtype == torch.bfloat16 for dtype, grouped in pretend_gpu.ATTENTION_CALLS if grouped)
    for use in kit.USES[name]:
        kit.run(name, "--out out", CUDA, flags, use)
        assert capsys.readouterr().out.strip(), use
    assert kit.use_from_python(name, "export", device="cuda") is not None


@kit.every_script
def test_float32_takes_the_cpu_s_steps_and_resumes_exactly(name):
    flags = kit.NO_DROPOUT[name]
    train(name, "gpu", flags, "--stop-at 2")
    assert kit.logged(train(name, "gpu", flags), "loss") == kit.logged(train(name, "whole", flags), "loss")
    on_cpu = kit.logged(train(name, "cpu", flags, "--device cpu"), "loss")
    assert kit.logged("gpu", "loss") == pytest.approx(on_cpu, rel=2e-3)


@pytest.mark.parametrize(("name", "flags"), OPTIONS)
def test_each_option_with_device_code_of_its_own(name, flags, capsys):
    if name == "armt":
        train(name, "out", "--data few --prepare kanji=pairs.tsv --max-tgt 32 --dev pairs.tsv")
        flags += " --max-tgt 32"
    train(name, "out", flags, "--precision auto --stop-at 2")
    assert None not in kit.logged(train(name, "out", flags, "--precision auto"), "loss")
    assert name != "armt" or "GiB of encoder states" in capsys.readouterr().err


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
    kit.tiny(name, "out", CUDA, "--precision bf16 --log-every 99 --stop-at 2", flags)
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


def test_the_first_release_of_armt_is_found_to_reach_for_kernels(monkeypatch):
    with tarfile.open(kit.ROOT / "tests/compat/releases/8e96114.tar.xz") as archive:
        archive.extract("./source/train_armt.py", filter="data")
    monkeypatch.setitem(sys.modules, "train_armt", kit.import_file(Path("source/train_armt.py")))
    with kit.no_network() as attempts, pytest.raises((Exception, SystemExit)):
        train("armt", "out")
    assert attempts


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
