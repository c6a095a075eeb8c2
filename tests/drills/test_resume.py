"""Stopping, resuming, and the run folder: the same for every script."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import filelock
import kit
import pytest
import torch
import victim
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common


@pytest.fixture(scope="module", params=kit.DRILLED)
def runs(request, tmp_path_factory, tiny_runs):
    """A script's name, its unbroken run, and a run stopped after steps 3 and 5."""
    name, folder = request.param, tmp_path_factory.mktemp("runs")
    kit.tiny(name, folder / "stopped", "--stop-at 3")
    return name, tiny_runs(name), kit.tiny(name, folder / "stopped", "--stop-at 5")


@pytest.fixture
def stopped(runs):
    return Path(shutil.copytree(runs[2], "a run é", symlinks=True))


def finishes_as_if_unbroken(runs, out):
    name, whole, _ = runs
    kit.assert_identical(kit.weights(name, kit.tiny(name, out)), kit.weights(name, whole))
    assert kit.logged(out, "loss") == kit.logged(whole, "loss")
    assert [record["step"] for record in kit.log(out, "loss")] == list(range(1, 9))


def test_a_stopped_and_moved_run_ends_with_the_same_weights(runs, stopped):
    finishes_as_if_unbroken(runs, stopped)


def test_so_does_a_copy_that_followed_the_links(runs):
    finishes_as_if_unbroken(runs, shutil.copytree(runs[2], "copy"))


@pytest.mark.parametrize("damage", ["halved", "emptied", "one byte"])
def test_a_damaged_save_yields_to_the_one_before(runs, stopped, damage, capsys):
    [path] = stopped.glob(kit.WEIGHTS[runs[0]][0])
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"halved": data[: len(data) // 2], "emptied": b"", "one byte": data}[damage])
    (stopped / ".step_0000006.tmp").mkdir()
    finishes_as_if_unbroken(runs, stopped)
    assert "step_0000005 is damaged" in capsys.readouterr().err
    assert not list(stopped.glob(".*.tmp"))


def test_with_no_whole_save_nothing_is_written_over(runs, stopped, capsys):
    for save in common.saves(stopped):
        (save / "random.pt").write_bytes(b"")
    assert "every checkpoint is damaged" in kit.refused(capsys, runs[0], kit.TINY[runs[0]], "--out", stopped)


def test_a_full_disk_leaves_the_earlier_save_whole(runs, stopped, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *_: Path("/dev/full").write_bytes(b"x"))
        assert "disk full" in kit.refused(capsys, runs[0], kit.TINY[runs[0]], "--out", stopped)
    assert os.readlink(stopped / "latest") == "step_0000005"
    finishes_as_if_unbroken(runs, stopped)


def test_copies_serve_where_links_fail(runs, monkeypatch):
    monkeypatch.setattr(Path, "symlink_to", lambda *_: os.symlink("", ""))
    finishes_as_if_unbroken(runs, kit.tiny(runs[0], "out", "--stop-at 3"))
    assert not any(path.is_symlink() for path in Path("out").iterdir())


def test_a_second_process_is_refused(runs, stopped, capsys):
    with filelock.FileLock(stopped / ".lock"):
        assert "another process" in kit.refused(capsys, runs[0], kit.TINY[runs[0]], "--out", stopped)


def test_only_overwrite_starts_afresh(runs, stopped, capsys):
    assert "earlier run" in kit.refused(capsys, runs[0], kit.TINY[runs[0]], "--resume 0 --out", stopped)
    kit.tiny(runs[0], stopped, "--overwrite --stop-at 1")
    assert [save.name for save in common.saves(stopped)] == ["step_0000001"]
    assert len(kit.logged(stopped, "loss")) == 1


def test_another_shape_is_refused_by_name(runs, stopped, capsys):
    flags, named = {
        "chargclm": ("--width 32", "width was 16, is 32"),
        "riemann": ("--stage tiny1", "stage was tiny0, is tiny1"),
        "armt": ("--ffn 48", "ffn was 32, is 48"),
        "voxcpm": ("--lora '{r: 4}'", "r was 8, is 4"),
        "tabulm": ("--stem-dim 16", "stem_dim was 8, is 16"),
    }[runs[0]]
    assert named in kit.refused(capsys, runs[0], kit.TINY[runs[0]], flags, "--out", stopped)


def test_a_changed_rate_is_logged_and_takes_effect(runs, stopped):
    flag = {"voxcpm": "--learning-rate", "tabulm": "--peak-lr"}.get(runs[0], "--lr")
    kit.tiny(runs[0], stopped, "--lr 1e-7 --stop-at 6")
    assert f"changed: {flag} was" in (stopped / "train.log").read_text()
    assert kit.logged(stopped, "lr")[-1] <= 1e-7 < kit.logged(stopped, "lr")[-2]


def test_a_newer_format_is_refused(runs, stopped, capsys):
    path = stopped / "latest" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": common.FORMAT + 1}))
    assert f"format {common.FORMAT + 1}" in kit.refused(capsys, runs[0], kit.TINY[runs[0]], "--out", stopped)


def test_the_folder_has_logs_curves_and_source(runs):
    name, whole, _ = runs
    assert all("lr" in record and any(key.endswith("_s") for key in record) for record in kit.log(whole, "loss"))
    assert not any("mfu" in key.lower() for record in kit.log(whole) for key in record)  # no peak is known
    assert any("loss" not in record for record in kit.log(whole))
    curves = EventAccumulator(str(whole / "logs")).Reload()
    assert [event.value for event in curves.Scalars("training/loss")] == pytest.approx(kit.logged(whole, "loss"))
    assert {tag.split("/")[0] for tag in curves.Tags()["scalars"]} == {"training", "evaluation", "speed"}
    assert len({path.stat().st_mode for path in whole.glob("latest/*")}) == 1
    [source] = whole.glob(f"source/*/train_{name}.py")
    assert source.read_bytes() == kit.source(name).read_bytes()


def test_the_time_and_the_tokens_so_far_survive_a_resume(runs, stopped):
    name, whole, _ = runs
    seconds = [record["seconds"] for record in kit.log(kit.tiny(name, stopped), "loss")]
    assert seconds[0] > 0 and seconds == sorted(set(seconds))
    if name in ("chargclm", "riemann"):
        tokens = [record["tokens"] for record in kit.log(stopped, "loss")]
        assert tokens == sorted(set(tokens)) == kit.logged(whole, "tokens")


def test_each_ending_is_said(runs, stopped):
    for _ in range(2):
        kit.tiny(runs[0], stopped)
    endings = re.findall(r"(?m)^(.*ed) at step (\d)", (stopped / "train.log").read_text())
    assert endings == [("stopped", "3"), ("stopped", "5"), ("finished", "8"), ("finished", "8")]


@kit.drill
def test_a_run_resumes_after_its_cache_is_deleted(name, whole):
    kit.tiny(name, "out", "--cache-dir cache --stop-at 3")
    shutil.rmtree("cache")
    kit.run(name, "--continue out --cache-dir elsewhere")
    kit.assert_identical(kit.weights(name, "out"), kit.weights(name, whole))


@kit.drill
def test_the_clock_saves_and_stops(name):
    out = kit.tiny(name, "out", "--max-minutes 1e-6")
    assert [save.name for save in common.saves(out)] in (["step_0000000"], ["step_0000001"])
    kit.tiny(name, out, "--save-minutes 1e-9 --stop-at 4")
    assert [save.name for save in common.saves(out)][:2] == ["step_0000004", "step_0000003"]


def test_a_pickled_object_is_refused_without_running_it(capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"model": Trap()}, "bad.pt")
    assert "more than plain data" in kit.refused(capsys, "chargclm", "--generate x --checkpoint bad.pt")
    assert not Path("sprung").exists()


@kit.drill
def test_a_folder_that_cannot_be_written_is_one_line(name, capsys, monkeypatch):
    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    kit.tiny(name, "out", "--stop-at 1")
    monkeypatch.setattr(filelock.FileLock, "acquire", lambda lock, *_, **__: read_only(lock.lock_file))
    assert "Read-only" in kit.refused(capsys, name, kit.TINY[name], "--out out")


def test_a_user_s_copy_of_a_checkpoint_is_left_alone():
    [path] = kit.tiny("chargclm", "out", "--stop-at 1").glob("Turing_*.pt")
    shutil.copyfile(path, "out/Turing_mine.pt")
    assert (kit.tiny("chargclm", "out") / "Turing_mine.pt").exists()


@pytest.mark.parametrize(
    ("name", "flag"),
    [("chargclm", "--init-from"), ("riemann", "--grow-from"), ("armt", "--init-from"), ("voxcpm", "--lora_path")],
)
def test_overwrite_never_deletes_the_model_that_it_starts_from(name, flag, capsys):
    kit.tiny(name, "out", "--stop-at 1")
    assert "own folder" in kit.refused(capsys, name, kit.TINY[name], flag, "out/latest --out out --overwrite")


def test_a_restart_by_torchrun_does_not_repeat_overwrite():
    kit.tiny("chargclm", "out", "--overwrite --stop-at 3")
    victim.run(kit.source("chargclm"), kit.TINY["chargclm"], "--out out --overwrite", TORCHELASTIC_RESTART_COUNT="1")
    assert "resuming from" in victim.said()
