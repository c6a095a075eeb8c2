"""Released names still work, and do not merely import.

The programs under test are the releases' own functions, pasted into a file that starts with `from train_x import *`.
At depth 0 only `main` is pasted, and it calls today's code. At depth 1 so are the functions that `main` names, and so
on. So each function on a run's path is called once as the release called it. Classes and constants are always today's.
"""

import ast
import inspect
import itertools
import sys
import types

import kit
import pytest
import torch
from records import KINDS, assert_as_recorded, copy_inputs, each, tiny

pytestmark = pytest.mark.slow


def programs(source):
    """A module for each depth, to stand in for the script."""
    statements = ast.parse(source.read_bytes()).body
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    del functions["parse_args"]  # today's code may read a flag that the release did not have
    today = kit.module(source.stem.removeprefix("train_"))
    pasted = {"main"}
    for depth in itertools.count():
        program = types.ModuleType(f"depth_{depth}")
        program.__file__ = today.__file__
        vars(program).update({name: getattr(today, name) for name in dir(today) if not name.startswith("_")})
        body = imports + [node for name, node in functions.items() if name in pasted]
        exec(compile(ast.Module(body, []), source, "exec"), vars(program))
        yield program
        named = {node.id for name in pasted for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
        if named & functions.keys() <= pasted:
            return
        pasted |= named & functions.keys()


def as_each_program(source, monkeypatch, tmp_path):
    """Each turn of the loop is in a new folder, with the next program in the script's place."""
    for program in list(programs(source)):
        print(program.__name__)
        monkeypatch.setitem(sys.modules, source.stem, program)
        folder = tmp_path / program.__name__
        folder.mkdir()
        monkeypatch.chdir(folder)
        yield


@kit.every_script
def test_the_release_s_functions_run_its_demo_on_today_s(release, name, monkeypatch, tmp_path, request):
    if name == "tabulm" and release.name.startswith("8e96114"):
        reason = "f89af17 changed the syntax of TEMPLATES, which the first release's make_question cannot read"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=KeyError, strict=True))
    expected = kit.logged(tiny(release, name, "today"), "loss")
    for _ in as_each_program(release / f"source/train_{name}.py", monkeypatch, tmp_path):
        losses = kit.logged(tiny(release, name, "out"), "loss")
        assert losses == pytest.approx(expected, rel=0.05)  # pasted code keeps the faults that were corrected since


@each(KINDS)
def test_the_release_s_functions_use_and_resume_its_runs_on_today_s(kind, monkeypatch, tmp_path):
    for _ in as_each_program(kind["folder"] / f"source/train_{kind['script']}.py", monkeypatch, tmp_path):
        copy_inputs(kind)
        assert_as_recorded(kind)


def override(released, today, calls):
    """A method that takes what the released one took and hands it on, as a subclass's would."""
    signature = inspect.signature(released)

    def method(self, *args, **kwargs):
        signature.bind(self, *args, **kwargs)
        calls.append(released.__qualname__)
        return today(self, *args, **kwargs)

    return method


@kit.every_script
def test_a_module_s_method_can_be_overridden_with_its_released_signature(release, name, monkeypatch):
    old = kit.import_file(release / f"source/train_{name}.py")
    calls = []
    for kind in vars(old).values():
        if inspect.isclass(kind) and issubclass(kind, torch.nn.Module) and kind.__module__ == old.__name__:
            successor = getattr(kit.module(name), kind.__name__)
            for member, released in vars(kind).items():
                today = inspect.getattr_static(successor, member, None)
                if not member.startswith("_") and inspect.isfunction(released) and inspect.isfunction(today):
                    monkeypatch.setattr(successor, member, override(released, today, calls))
    tiny(release, name, "out")
    assert calls
