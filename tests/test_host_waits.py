"""What keeps a GPU busy, tested on the CPU: one read of a tensor's value in a step, and batches made ahead."""

import threading

import kit
import torch

import common


@kit.every_script
def test_a_step_reads_from_the_device_once(name, monkeypatch):
    reads, per_step, end_step = [], [], common.Run.end_step

    def counted(method):
        return lambda tensor, *args: reads.append(method.__name__) or method(tensor, *args)

    def note_step(run, *args, **values):
        end_step(run, *args, **values)
        per_step.append(reads.copy())
        reads.clear()

    for method in ("item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, method, counted(getattr(torch.Tensor, method)))
    monkeypatch.setattr(common.Run, "end_step", note_step)
    kit.tiny(name, "out", "--log-every 99 --stop-at 2", "--no-cpu-accel" * (name == "riemann"))
    assert per_step[1] == ["tolist"]


@kit.every_script
def test_prefetching_changes_no_weight_and_no_resume(name, monkeypatch):
    plain, prefetch, threads = kit.tiny(name, "plain"), common.Device.prefetch, set()

    def as_on_a_gpu(device, items):
        device.prefetching = True
        return prefetch(device, (threads.add(threading.current_thread()) or item for item in items))

    monkeypatch.setattr(common.Device, "prefetch", as_on_a_gpu)
    kit.tiny(name, "out", "--stop-at 4")
    kit.assert_identical(kit.weights(name, kit.tiny(name, "out")), kit.weights(name, plain))
    assert kit.timeless("out") == kit.timeless("plain")
    assert threads and threading.main_thread() not in threads
