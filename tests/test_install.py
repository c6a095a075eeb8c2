"""./run with a pip that only keeps count; and the package's commands, laid out as the wheel has them."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import kit
import pytest

import common

FAKE_PYTHON = """#!/bin/sh
case "$1 $2 $3" in
    "-m venv --clear") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    "-m pip --version") ;;
    "-m pip install") echo install >> "$CALLS"; exit "${PIP_STATUS:-0}" ;;
    -c*) exit "${TOO_OLD:-0}" ;;
    *) echo "ran $*" ;;
esac
"""


@pytest.fixture
def run():
    """Calls a copy of ./run, in a folder with a space, from another folder. Returns the result and the installs."""
    for name in ("run", "requirements.txt", "train_armt.py"):
        common.write(Path("my kit", name), kit.ROOT / name)
    common.write(Path("bin/python3"), FAKE_PYTHON.encode())
    for tool in ("cmp", "cp", "dirname", "mkdir"):
        Path("bin", tool).symlink_to(shutil.which(tool))
    Path("bin/python3").chmod(0o755)
    Path("calls").touch()

    def call(**env):
        env |= {"PATH": str(Path("bin").resolve()), "CALLS": "calls"}
        done = subprocess.run(["/bin/sh", "my kit/run", "train_armt.py", "-h"], env=env, capture_output=True, text=True)
        return done, Path("calls").read_text().count("install")

    return call


def test_run_installs_once_and_again_after_a_failure_or_a_change(run):
    done, installs = run(PIP_STATUS="130")
    assert (done.returncode, done.stdout, installs) == (130, "", 1)
    for _ in range(2):
        done, installs = run()
        assert (done.stdout, installs) == (f"ran {Path('my kit/train_armt.py').resolve()} -h\n", 2)
    Path("my kit/requirements.txt").write_text("numpy\n")
    assert run()[1] == 3


def test_run_says_what_to_do_about_an_old_python(run):
    done, installs = run(TOO_OLD="1")
    assert (done.returncode, installs) == (2, 0) and "3.11 or newer" in done.stderr


def test_the_commands_run_beside_another_package_s_common():
    project = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())
    wheel, commands = project["tool"]["hatch"]["build"]["targets"]["wheel"], project["project"]["scripts"]
    for source, name in ({name: name for name in wheel["only-include"]} | wheel["force-include"]).items():
        common.write(Path("site/trainkit", name), kit.ROOT / source)
    common.write(Path("site/common.py"), b"raise RuntimeError('not ours')")
    calls = [(commands[f"train-{name}"], kit.words(flags, "--stop-at 1")) for name, flags in kit.TINY.items()]
    code = f"import pkgutil\nfor command, flags in {calls}: pkgutil.resolve_name(command)(flags)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert all(common.saves(Path("runs", f"{name}-demo")) for name in kit.TINY)
