import re
from pathlib import Path

import kit
import pytest
import torch

import common


@kit.every_script
def test_help_shows_groups_and_defaults(name, capsys):
    with pytest.raises(SystemExit) as stop:
        kit.run(name, "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert stop.value.code == 0
    assert re.search(r"run: --out .* --save-minutes \S+ minutes between .*?\(default: 20.0\)", text)


@kit.every_script
def test_a_flag_beats_the_demo_under_either_spelling(name):
    parse = kit.module(name).parse_args
    assert parse(["--demo", "--log_every", "7"]).log_every == parse(["--demo", "--log-every=7"]).log_every == 7
    assert parse(["--demo"]).out == Path("runs", f"{name}-demo")


@kit.every_script
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--stop-att 3", "--stop-att 3; see --help"),
        ("--log-every 0", "at least 1"),
        ("--save-minutes nan", "--save-minutes"),
        ("--seed x", "--seed"),
        ("--resume --overwrite", "contradict"),
    ],
)
def test_a_bad_flag_is_one_line(name, flags, named, capsys):
    assert named in kit.refused(capsys, name, "--demo", flags)


@kit.every_script
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_a_missing_device_is_one_line(name, capsys):
    assert "--device cuda" in kit.refused(capsys, name, "--demo --device cuda")


@kit.every_script
def test_missing_data_is_one_line(name, capsys):
    assert "data" in kit.refused(capsys, name, {"armt": "--steps 1", "voxcpm": "--train_manifest data"}.get(name, ""))


@kit.every_script
def test_running_out_of_memory_names_flags(name, capsys, monkeypatch):
    monkeypatch.setattr(kit.module(name), "train", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert re.search("out of memory; lower --", kit.refused(capsys, name, kit.TINY[name]))


def test_a_new_number_has_no_bound_unless_one_is_declared():
    flags = common.Flags(common.Script(Path("train_x.py"), b"", "train_x.py", print), "", {})
    flags.add("--bias", 0.5, "")
    flags.add("--p", 0.5, "", low=0, at_most=1)
    cfg = flags.parse(["--bias", "-1e-3", "--p", "1"])
    assert (cfg.bias, cfg.p) == (-1e-3, 1)
    with pytest.raises(common.UserError, match="at most 1"):
        flags.parse(["--p", "1.0000001"])
