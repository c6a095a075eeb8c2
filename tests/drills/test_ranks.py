"""Several gloo ranks on the CPU."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import filelock
import kit
import pytest
import torch
from kit import free_port, torchrun
from victim import finish, start_ranks

pytestmark = pytest.mark.slow

ACCUMULATION = {"chargclm": "--grad-accum", "riemann": "--grad-accum", "armt": "--accum"}
ACCUMULATION |= {"voxcpm": "--grad-accum-steps", "tabulm": "--accumulation-steps"}


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("name", "world"), [("chargclm", 3), ("riemann", 2), ("armt", 2), ("voxcpm", 2), ("tabulm", 2)]
)
def test_ranks_take_the_steps_of_one_with_more_accumulation(name, world):
    flags = kit.NO_DROPOUT[name], ACCUMULATION[name]
    finish(start_ranks(world, kit.source(name), kit.TINY[name], *flags, "1 --out many"))
    kit.tiny(name, "one", *flags, world)
    many, one = kit.timeless("many"), kit.timeless("one")
    assert kit.logged("many", "tokens") == kit.logged("one", "tokens")
    assert [record["step"] for record in many] == [record["step"] for record in one]
    if name == "voxcpm":  # each rank draws its own noise, so only the untrained model's validation can agree
        assert many[0] == pytest.approx(one[0]) and kit.logged("many", "epoch") == kit.logged("one", "epoch")
        return
    for key in ("loss", "grad_norm", "val_loss", "dev_nll"):
        assert kit.logged("many", key) == pytest.approx(kit.logged("one", key), rel=2e-3)
    ours, theirs = (
        torch.cat([w.flatten() for w in kit.weights(name, out).values() if w.ndim > 1]) for out in ("many", "one")
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(("name", "number"), [*zip(kit.TINY, [signal.SIGTERM, signal.SIGUSR1] * 3, strict=False)])
def test_a_signal_to_the_group_then_to_one_rank_stops_all_and_they_resume_exactly(name, number, capsys):
    longer = {"chargclm": "--epochs 99", "armt": "--eval-every 50 --steps 400"}.get(name, "--steps 400")
    launcher = torchrun(2, "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", "--shutdown-timeout=100")
    command = kit.command(name, kit.TINY[name], longer, "--out run", launcher=launcher)
    job, log = subprocess.Popen(command, start_new_session=True), Path("run/train_log.jsonl")
    wait_for(lambda: log.exists() and b'"loss"' in log.read_bytes())
    os.killpg(job.pid, number)
    job.wait(100)
    assert os.readlink("run/latest") == f"step_{kit.log('run')[-1]['step']:07d}"

    ranks, before = (
        start_ranks(2, kit.source(name), kit.TINY[name], longer, "--out run"),
        log.read_bytes().count(b'"loss"'),
    )
    wait_for(lambda: log.read_bytes().count(b'"loss"') > before)
    os.kill(ranks[1].pid, number)
    finish(ranks, 128 + number)
    step = kit.log("run")[-1]["step"]
    finish(start_ranks(2, kit.source(name), kit.TINY[name], longer, "--out whole --stop-at", step))
    kit.assert_identical(kit.weights(name, "run"), kit.weights(name, "whole"))
    kit.tiny(name, "run", longer, "--stop-at", step + 1)
    assert "saved by 2 process(es) and resumed by 1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["voxcpm", "tabulm"])
def test_five_items_and_one_held_out_keep_no_rank_waiting(name):
    kit.module("voxcpm").make_demo(Path("set"))
    for path in sorted(Path("set").glob("*-*"))[12:]:
        path.unlink()
    for n in range(6):
        Path(f"set/{n}.csv").write_text(f"Akarere,Inka\nHuye,{n}\nNyanza,7\n")
    flags = "--data set --batch-size 1 --stop-at 3 --out"
    finish(start_ranks(2, kit.source(name), kit.TINY[name], flags, "two"))
    assert kit.log("two")[0] == pytest.approx(kit.log(kit.tiny(name, "one", flags, "one"))[0])


def test_ranks_wait_out_a_long_first_build_of_the_cache():
    kit.tiny("chargclm", "one", "--cache-dir cache --stop-at 1")
    with contextlib.ExitStack() as building:  # to the ranks, it is as if one of them were slow to build it
        for path in Path("cache").glob("*.lock"):
            building.enter_context(filelock.FileLock(path))
            shutil.rmtree(path.with_suffix(""))
        ranks = start_ranks(2, kit.source("chargclm"), kit.TINY["chargclm"], "--cache-dir cache --out two")
        wait_for(Path("two/.lock").exists)
        time.sleep(2)
        assert [rank.exitcode for rank in ranks] == [None, None] and not Path("two/latest").exists()
    finish(ranks)


def test_two_nodes_carry_on_after_a_rank_dies():
    port = free_port()
    options = (
        "--nnodes=2",
        "--max-restarts=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    )
    flags = kit.TINY["chargclm"], "--epochs 30 --out"
    nodes = [subprocess.Popen(kit.command("chargclm", *flags, "run", launcher=torchrun(1, *options))) for _ in range(2)]
    try:
        wait_for(Path("run/latest").exists)
        workers = [
            pid for path in Path(f"/proc/{nodes[1].pid}/task").glob("*/children") for pid in path.read_text().split()
        ]
        os.kill(int(workers[0]), signal.SIGKILL)
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert "resuming from" in Path("run/train.log").read_text()
    finish(start_ranks(2, kit.source("chargclm"), kit.TINY["chargclm"], "--epochs 30 --out whole"))
    kit.assert_identical(kit.weights("chargclm", "run"), kit.weights("chargclm", "whole"))


EXCHANGE = """
import torch, common
from common import RANK

cfg = common.Flags(common.Script(common.Path("x.py"), b"", "x.py", print), None, {}).parse(["--device", "cpu"])
device = common.Device(cfg)
both, one, neither, frozen = weights = [torch.nn.Parameter(torch.zeros(size)) for size in (1 << 21, 3, 4, 5)]
both.grad = torch.full_like(both, RANK + 1)
one.grad = torch.ones(3) if RANK else None
device.reduce_and_unscale(torch.optim.SGD(weights), unused=[frozen])
assert both.grad.eq(3).all() and one.grad.eq(1).all() and neither.grad is frozen.grad is None

with common.Run(cfg, device, []) as run:
    assert run.record_if_finite(torch.tensor(1.0), loss=torch.tensor(2.0))
    assert not run.record_if_finite(torch.tensor(1.0), loss=torch.tensor(torch.inf if RANK else 2.0))
common.leave_ranks()
"""


def test_a_gradient_or_a_bad_loss_on_one_rank_reaches_all():
    shutil.copy(kit.ROOT / "common.py", ".")
    Path("exchange.py").write_text(EXCHANGE)
    finish(start_ranks(2, "exchange.py"))


@pytest.mark.parametrize("name", ["chargclm", "riemann", "tabulm"])
def test_ranks_print_one_score_and_write_one_export(name):
    kit.tiny(name, "run", "--stop-at 1")
    kit.write_inputs()
    finish(start_ranks(2, kit.source(name), kit.SCORE[name], "--out run"))
    assert json.loads(Path("stdout.txt").read_text())
    finish(start_ranks(2, kit.source(name), "--export export --out run"))
    assert Path("export/run.json").exists()
