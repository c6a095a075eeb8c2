"""The run folder under an emulation of Windows' documented rules for renames and links."""

import errno
import os
import subprocess
from pathlib import Path

import kit
import pytest
import torch
from ranks import free_port

import common


@pytest.fixture(params=["may link", "may not link"])
def windows(request, monkeypatch):
    replace = os.replace
    symlink = os.symlink

    def windows_rename(source, target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", str(target))
        replace(source, target)

    def windows_replace(source, target):
        if os.path.isdir(target):  # also a link to a folder
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        replace(source, target)

    def windows_symlink(target, path, target_is_directory=False):
        if request.param == "may not link":
            raise OSError(1314, "A required privilege is not held by the client")
        followable = (
            "/" not in target
            and target_is_directory
            == Path(path).with_name(target.split("\\")[0]).joinpath(*target.split("\\")[1:]).is_dir()
        )
        symlink(target.replace("\\", "/") if followable else "cannot be followed", path)

    monkeypatch.setattr(os, "rename", windows_rename)
    monkeypatch.setattr(os, "replace", windows_replace)
    monkeypatch.setattr(os, "symlink", windows_symlink)
    monkeypatch.setattr(os, "sep", "\\")


@kit.drill
def test_a_run_saves_again_resumes_is_used_and_is_overwritten(name, windows, capsys):
    kit.write_inputs()
    for flags in ("--stop-at 3", "--save-minutes 1e-9"):
        kit.tiny(name, "out", flags)
    kit.assert_identical(kit.weights(name, "out"), kit.weights(name, "out/step_0000008"))
    assert common.read_state(Path("out/latest"))["step"] == 8
    assert name != "tabulm" or Path("out/tabulm_qa.pt").exists()
    kit.run(name, "--out out", kit.USES[name][0])
    kit.tiny(name, "out", "--overwrite --stop-at 1")
    assert [save.name for save in common.saves(Path("out"))] == ["step_0000001"]
    assert "is not this run's" not in capsys.readouterr().err


def test_its_allocator_s_error_is_one_line(monkeypatch, capsys):
    def train(*_):
        raise RuntimeError("[enforce fail] DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")

    monkeypatch.setattr(kit.module("chargclm"), "train", train)
    assert "out of memory; lower" in kit.refused(capsys, "chargclm", "--demo")


@pytest.mark.parametrize(("nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_there_is_no_nccl(nccl, backend, monkeypatch):
    asked = []
    monkeypatch.setattr(common, "WORLD", 2)
    monkeypatch.setattr(common, "join_ranks", asked.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: nccl)
    for name, value in dict(is_available=True, device_count=2, is_bf16_supported=True, set_device=None).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(torch, "manual_seed", lambda _: None)
    common.Device(common.Config(device="cuda", precision="fp32", compile="off", seed=0))
    assert asked == [backend]


@pytest.mark.slow
def test_ranks_start_by_hand_without_libuv():
    """torchrun's own store needs libuv, which PyTorch for Windows lacks. So there, each rank is started by hand."""
    env = os.environ | dict(USE_LIBUV="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2")
    flags = "--dropout 0 --stop-at 3"
    command = kit.command("chargclm", kit.TINY["chargclm"], flags, "--out two")
    ranks = [subprocess.Popen(command, env=env | dict(RANK=rank, LOCAL_RANK=rank)) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    kit.tiny("chargclm", "one", flags, "--grad-accum 4")
    assert kit.logged("two", "loss") == pytest.approx(kit.logged("one", "loss"), rel=1e-4)
