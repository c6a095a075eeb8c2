"""Programs written against a release keep working: its flags, log keys, names and signatures, and its forks."""

import ast
import dataclasses
import dis
import importlib
import inspect
import itertools
import json
import sys
from pathlib import Path

import kit
import pytest
from records import tiny

import common

FILES = ["common", *(f"train_{name}" for name in kit.TINY)]
# Instance attributes of 8e96114 that f89af17 was released without.
DROPPED = {"Run.noted", "Layer.generator", "Sampler.odds", "Stack.speeds"}


def released_names(module):
    """What the file defines or serves from extras/, and does not import. A leading underscore promises nothing."""
    imported = set()
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset == 0:
            imported |= {(alias.asname or alias.name).split(".")[0] for alias in node.names}
    return [name for name in dir(module) if name not in imported and not name.startswith("_")]


def signature_breaks(old, new):
    before = list(inspect.signature(old).parameters.values())
    after = list(inspect.signature(new).parameters.values())
    by_name = {now.name: now for now in after}
    for position, was in enumerate(before):
        now = by_name.get(was.name)
        positional = was.kind in (was.POSITIONAL_ONLY, was.POSITIONAL_OR_KEYWORD, was.VAR_POSITIONAL)
        if now is None or now.kind != was.kind or (positional and after.index(now) != position):
            yield f"its parameter {was.name} is gone or has moved"
        elif was.default is not was.empty and repr(was.default) != repr(now.default):
            yield f"the default of {was.name} was {was.default!r}, is {now.default!r}"
    for added in after:
        optional = added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        if not optional and added.name not in [was.name for was in before]:
            yield f"its new parameter {added.name} has no default"


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ())


def own_classes(kind):
    """The class, and its bases from the kit."""
    return [base for base in kind.__mro__ if base.__module__ in (kind.__module__, "common")]


def class_breaks(old, new):
    if not inspect.isclass(new):
        yield "it is no longer a class"
        return
    if fields(new)[: len(fields(old))] != fields(old):
        yield f"its fields were {fields(old)}, are {fields(new)}"
    for base in old.__mro__[1:]:
        if base not in own_classes(old) and not issubclass(new, base):
            yield f"it is no longer a {base.__name__}"
    members = {name for base in own_classes(old) for name in vars(base)} - set(fields(old))
    for name in sorted(members):
        was = inspect.getattr_static(old, name)
        is_method = inspect.isfunction(was) or isinstance(was, staticmethod | classmethod)
        if name.startswith("_") and not (name.endswith("__") and is_method):
            continue
        if not hasattr(new, name):
            if is_method or name not in assigned_attributes(new):
                yield f"{name} is gone"
        elif is_method:
            yield from (f"{name}: {fault}" for fault in signature_breaks(getattr(old, name), getattr(new, name)))
        elif inspect.isfunction(getattr(new, name)) and not callable(was):
            yield f"{name} has become a method"
    for name in sorted(assigned_attributes(old) - assigned_attributes(new) - set(fields(new))):
        if not name.startswith("_") and not hasattr(new, name) and f"{old.__name__}.{name}" not in DROPPED:
            yield f"its attribute {name} is gone"


def assigned_attributes(kind):
    """Each x for which the class or a base has `self.x = ...`."""
    names = set()
    for base in kind.__mro__:
        if not base.__module__.startswith("torch"):
            for method in filter(inspect.isfunction, vars(base).values()):
                steps = list(dis.get_instructions(inspect.unwrap(method)))
                for before, step in itertools.pairwise(steps):
                    if step.opname == "STORE_ATTR" and "self" in before.argrepr:
                        names.add(step.argval)
    return names


def breaks(old, new):
    if inspect.isclass(old):
        return class_breaks(old, new) if old.__module__.startswith(("imported_", "extras")) else []
    if inspect.isfunction(inspect.unwrap(old)):
        return signature_breaks(old, new)
    return []


@pytest.mark.parametrize("file", FILES)
def test_names_members_and_signatures(release, file):
    old = kit.import_file(release / "source" / f"{file}.py")
    new = importlib.import_module(file)
    starred = {}
    exec(f"from {file} import *", starred)
    faults = []
    for name in released_names(old):
        if not hasattr(new, name):
            faults.append(f"{name}: it is gone")
        elif name not in dir(new) or name not in starred:
            faults.append(f"{name}: it is missing from dir() or from import *")
        else:
            faults += [f"{name}: {fault}" for fault in breaks(getattr(old, name), getattr(new, name))]
    assert not faults, "\n".join(faults)


def parse(script, argv, monkeypatch):
    """The settings, and what each spelling of a flag does."""
    parsers = []
    real = common.Flags.parse
    with monkeypatch.context() as patch:
        patch.setattr(common.Flags, "parse", lambda flags, *args: parsers.append(flags) or real(flags, *args))
        settings = vars(script.parse_args(argv))
    return settings, {flag: action for action in parsers[-1]._actions for flag in action.option_strings}


@kit.every_script
def test_flags_and_their_defaults(release, name, monkeypatch):
    argv = ["--steps", "1"] if name == "armt" else []
    before, old = parse(kit.import_file(release / "source" / f"train_{name}.py"), argv, monkeypatch)
    after, new = parse(kit.module(name), argv, monkeypatch)
    assert {key for key in before if before[key] != after[key]} <= {"script", "model_flags"}
    assert old.keys() <= new.keys()
    for flag, was in old.items():
        now = new[flag]
        assert (now.dest, now.nargs, now.const, type(now)) == (was.dest, was.nargs, was.const, type(was)), flag
        assert not now.choices or (was.choices is not None and set(was.choices) <= set(now.choices)), flag


@kit.every_script
def test_the_common_flags(release, name):
    old = kit.import_file(release / "source/common.py").Flags("train_x.py", None, {})
    new = common.Flags("train_x.py", None, {})
    assert old.defaults.items() <= new.defaults.items()
    assert old.defaults.keys() <= vars(kit.module(name).parse_args(["--demo"])).keys()


@pytest.mark.slow
@kit.every_script
def test_log_keys(release, name):
    logs = tiny(release, name, "out").rglob("train_log.jsonl")
    keys = {key for log in logs for record in kit.log(log.parent) for key in record}
    assert set(json.loads((release / "log_keys.json").read_text())[name]) <= keys


@pytest.mark.parametrize("name", [n if n == "chargclm" else pytest.param(n, marks=pytest.mark.slow) for n in kit.TINY])
def test_a_fork_trains_resumes_and_is_used_beside_today_s_common(release, name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, f"train_{name}", kit.import_file(release / "source" / f"train_{name}.py"))
    tiny(release, name, "out", "--stop-at 4")
    tiny(release, name, "out")
    tiny(release, name, "whole")
    kit.assert_identical(kit.weights(name, "out"), kit.weights(name, "whole"))
    assert kit.timeless("out") == kit.timeless("whole")
    assert [record["step"] for record in kit.log("out", "loss")] == list(range(1, 9))
    assert capsys.readouterr().out.strip()  # each demo ends by using its model
    assert Path("out/latest/run.json").exists()
