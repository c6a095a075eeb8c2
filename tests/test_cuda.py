import kit
import pytest
import torch

pytestmark = pytest.mark.cuda


@kit.every_script
def test_float32_on_cuda_starts_where_the_cpu_does(name):
    key = {"armt": "dev_nll"}.get(name, "val_loss")
    flags = "--compile off --stop-at 4 --learning-rate 0" if name == "voxcpm" else "--compile off --stop-at 4"
    on_cpu, on_cuda = (kit.logged(kit.tiny(name, where, flags, "--device", where), key)[0] for where in ("cpu", "cuda"))
    assert on_cuda == pytest.approx(on_cpu, rel=0.05)  # dropout's dice differ


@kit.every_script
def test_the_default_path_trains_and_a_resume_takes_no_more_memory(name):
    peaks = []
    for stop in (4, 8):
        torch.cuda.reset_peak_memory_stats()
        kit.tiny(name, "out", "--device cuda --precision auto --stop-at", stop)
        peaks.append(torch.cuda.max_memory_allocated())
    assert kit.logged("out", "loss")[-1] is not None
    assert peaks[1] < 1.05 * peaks[0] + 2**22  # later batches, and ARMT's stage B, are a little larger
