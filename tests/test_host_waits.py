"""Reading a tensor's value makes a GPU wait. Counted on the CPU, a step that logs nothing reads once."""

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
    in_encoder = ["__bool__"] * 4 * (name == "armt")  # transformers asks of each mask whether it hides anything
    assert per_step[1][-1] == "tolist" and len(per_step[1]) <= 1 + len(in_encoder)
