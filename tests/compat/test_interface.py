"""Programs written against a release keep working: its flags, log keys, names and signatures, and its forks."""

import importlib
import inspect
import json
import sys
from pathlib import Path

import kit
import pytest

import common


def assert_accepts_the_same_calls(old, new, label):
    before = list(inspect.signature(old).parameters.values())
    after = list(inspect.signature(new).parameters.values())
    for was, now in zip(before, after[: len(before)], strict=True):
        assert (was.name, was.kind) == (now.name, now.kind), label
        assert was.default is was.empty or was.default == now.default, label
    for added in after[len(before) :]:
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD), label


@pytest.mark.parametrize("file", ["common", *(f"train_{name}" for name in kit.TINY)])
def test_names_and_signatures(release, file):
    old = kit.import_file(release / "source" / f"{file}.py")
    new = importlib.import_module(file)
    for name, value in vars(old).items():
        if name.isupper() and not inspect.ismodule(value):
            assert hasattr(new, name), name
        if getattr(value, "__module__", None) != old.__name__:
            continue
        if inspect.isfunction(value):
            assert_accepts_the_same_calls(value, getattr(new, name), name)
            continue
        successor = getattr(new, name)
        fields = getattr(value, "_fields", ())
        assert getattr(successor, "_fields", ())[: len(fields)] == fields, name
        for member, method in vars(value).items():
            if member == "__init__" or not member.startswith("_"):
                assert hasattr(successor, member), f"{name}.{member}"
                if inspect.isfunction(method):
                    assert_accepts_the_same_calls(method, getattr(successor, member), f"{name}.{member}")


@kit.every_script
def test_flags_and_their_defaults(release, name, monkeypatch):
    parsers = []
    parse = common.Flags.parse
    monkeypatch.setattr(common.Flags, "parse", lambda flags, *args: parsers.append(flags) or parse(flags, *args))
    argv = ["--steps", "1"] if name == "armt" else []
    before = vars(kit.import_file(release / "source" / f"train_{name}.py").parse_args(argv))
    after = vars(kit.module(name).parse_args(argv))
    assert {key for key in before if before[key] != after[key]} <= {"script", "model_flags"}
    old, new = (
        {flag: a.dest for a in parser._actions for flag in a.option_strings} for parser in (parsers[0], parsers[-1])
    )
    assert old.items() <= new.items()


@kit.every_script
def test_the_common_flags(release, name):
    old = kit.import_file(release / "source/common.py").Flags("train_x.py", None, {})
    new = common.Flags("train_x.py", None, {})
    assert old.defaults.items() <= new.defaults.items()
    assert old.defaults.keys() <= vars(kit.module(name).parse_args(["--demo"])).keys()


@kit.every_script
def test_log_keys(release, name):
    logs = kit.tiny(name, "out").rglob("train_log.jsonl")
    keys = {key for log in logs for record in kit.log(log.parent) for key in record}
    assert set(json.loads((release / "log_keys.json").read_text())[name]) <= keys


@kit.every_script
def test_a_fork_trains_resumes_and_is_used_beside_today_s_common(release, name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, f"train_{name}", kit.import_file(release / "source" / f"train_{name}.py"))
    kit.tiny(name, "out", "--stop-at 4")
    kit.assert_identical(kit.weights(name, kit.tiny(name, "out")), kit.weights(name, kit.tiny(name, "whole")))
    assert kit.timeless("out") == kit.timeless("whole")
    assert [record["step"] for record in kit.log("out", "loss")] == list(range(1, 9))
    assert capsys.readouterr().out.strip()  # each demo ends by using its model
    assert Path("out/latest/run.json").exists()
