"""The thread that makes a GPU's batches ahead, run on the CPU."""

import threading

import kit

import common


@kit.drill
def test_prefetching_changes_no_weight_and_no_resume(name, whole, monkeypatch):
    prefetch = common.Device.prefetch
    threads = set()

    def as_on_a_gpu(device, items):
        device.prefetching = True
        return prefetch(device, (threads.add(threading.current_thread()) or item for item in items))

    monkeypatch.setattr(common.Device, "prefetch", as_on_a_gpu)
    kit.tiny(name, "out", "--stop-at 4")
    kit.assert_identical(kit.weights(name, kit.tiny(name, "out")), kit.weights(name, whole))
    assert kit.timeless("out") == kit.timeless(whole)
    assert threads and threading.main_thread() not in threads
