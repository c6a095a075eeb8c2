import gc

import kit
import pytest
import torch

import common

pytestmark = pytest.mark.cuda


@kit.every_script
def test_float32_on_cuda_starts_where_the_cpu_does(name):
    key = {"armt": "dev_nll"}.get(name, "val_loss")
    flags = "--compile off --stop-at 4 --learning-rate 0" if name == "voxcpm" else "--compile off --stop-at 4"
    on_cpu, on_cuda = (kit.logged(kit.tiny(name, where, flags, "--device", where), key)[0] for where in ("cpu", "cuda"))
    assert on_cuda == pytest.approx(on_cpu, rel=0.05)  # the dropout masks differ


@kit.every_script
def test_the_default_path_trains_and_resumes(name):
    for stop in (4, 8):
        kit.tiny(name, "out", "--device cuda --precision auto --stop-at", stop)
    assert len(losses := kit.logged("out", "loss")) == 8 and losses[-1] is not None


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
        kit.tiny(name, out, "--device cuda --compile off --stop-at", stop)
    weights = sum(tensor.nbytes for tensor in kit.weights(name, "out").values())
    assert held[7][1] - held[7][0] < weights / 2
