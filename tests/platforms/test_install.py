"""./run with a pip that only keeps count; and the package, installed by pip from its wheel and from git."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

import kit
import openpyxl
import pytest
from packaging.requirements import Requirement

import common

FAKE_PYTHON = """#!/bin/sh
case "$1 $2 $3" in
    "-m venv --clear") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    "-m pip --version") ;;
    "-m pip install") echo install >> "$CALLS"; exit "${{PIP_STATUS:-0}}" ;;
    -c*) exec {python} -c "import sys; sys.version_info = (3, {minor}, 0); $2" ;;
    *) echo "3.{minor} ran $*" ;;
esac
"""


def fake_python(path, minor):
    common.write(Path(path), FAKE_PYTHON.format(python=sys.executable, minor=minor).encode())
    Path(path).chmod(0o755)


@pytest.fixture
def run():
    """Calls a copy of ./run, in a folder with a space, from another folder. Returns the result and the installs."""
    for name in ("run", "requirements.txt", "train_armt.py"):
        common.write(Path("my kit", name), kit.ROOT / name)
    fake_python("bin/python3", 12)
    for tool in ("cmp", "cp", "dirname", "mkdir"):
        Path("bin", tool).symlink_to(shutil.which(tool))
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
        assert (done.stdout, installs) == (f"3.12 ran {Path('my kit/train_armt.py').resolve()} -h\n", 2)
    Path("my kit/requirements.txt").write_text("numpy\n")
    assert run()[1] == 3


@pytest.mark.parametrize("minor", [10, 15])
def test_run_says_what_to_do_about_a_python_without_wheels(minor, run):
    fake_python("bin/python3", minor)
    done, installs = run()
    assert (done.returncode, installs) == (2, 0) and "3.11 to 3.14" in done.stderr
    assert not Path("my kit/.venv").exists()


def test_run_passes_over_too_new_a_python_and_replaces_the_environment_that_it_made(run):
    fake_python("bin/python3", 15)
    fake_python("my kit/.venv/bin/python", 15)
    fake_python("bin/python3.14", 14)
    assert run()[0].stdout.startswith("3.14 ran")


def test_each_dependency_is_tested_at_a_version_in_its_range():
    project = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (kit.ROOT / "requirements.txt").read_text().splitlines() if "==" in line)
    for needed in map(
        Requirement, itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    ):
        assert pins[needed.name] in needed.specifier, needed


@pytest.mark.parametrize(
    ("platform", "version", "allowed"),
    [("linux", "2.11.0", True), ("linux", "2.14.0", False), ("darwin", "2.12.1", False), ("darwin", "2.13.0", True)],
)
def test_torch_is_held_to_the_versions_whose_operators_are_known(platform, version, allowed):
    project = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())["project"]
    ranges = [needed for needed in map(Requirement, project["dependencies"]) if needed.name == "torch"]
    ranges = [needed for needed in ranges if not needed.marker or needed.marker.evaluate({"sys_platform": platform})]
    assert all(version in needed.specifier for needed in ranges) == allowed


def call(*words):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    done = subprocess.run(kit.words(*words), env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """An environment with the kit, and with other packages called `common` and `extras`.

    It borrows this one's dependencies, so nothing is downloaded. The source is deleted once it is installed.
    """
    folder = tmp_path_factory.mktemp("install")
    source, env = folder / "source", folder / "env"
    ignored = [line.strip("/") for line in (kit.ROOT / ".gitignore").read_text().split()]
    shutil.copytree(kit.ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    venv.create(env, symlinks=True)
    common.write(site_packages(env) / "dependencies.pth", sysconfig.get_path("purelib").encode())
    for name in ("common.py", "extras/__init__.py"):
        common.write(site_packages(env) / name, b"OWNER = 'another package'")

    python, offline = env / "bin/python", "--no-deps --no-index --no-build-isolation --no-cache-dir"
    if request.param == "wheel":
        call(python, "-m pip wheel", offline, "--wheel-dir", folder, source)
        [package] = folder.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            call("git -C", source, command)
        package = f"git+{source.as_uri()}"
    call(python, "-m pip install", offline, package)
    shutil.rmtree(source)
    return env


@pytest.mark.slow
def test_it_installs_every_source_file_into_one_package(installed):
    site = site_packages(installed)
    files = {path.relative_to(site).as_posix() for path in site.rglob("*.py")}
    ours = [
        path.relative_to(kit.ROOT).as_posix() for path in [*kit.ROOT.glob("*.py"), *kit.ROOT.glob("extras/**/*.py")]
    ]
    assert files == {"common.py", "extras/__init__.py", "trainkit/__init__.py", *(f"trainkit/{name}" for name in ours)}
    assert "another package" in (site / "extras/__init__.py").read_text()


@pytest.mark.slow
@kit.every_script
def test_each_command_runs_its_demo(installed, name):
    command = installed / f"bin/train-{name}"
    assert call(command, kit.TINY[name], "--device cpu --log-every 1").strip()  # each ends by using its model
    assert len(kit.logged(f"runs/{name}-demo", "loss")) == 8
    if name == "tabulm":
        workbook = openpyxl.Workbook()
        for row in (["Akarere", "Inka"], ["Huye", 3], ["Nyanza", 7]):
            workbook.active.append(row)
        workbook.save("cows.xlsx")
        Path("cows.csv").write_text("Akarere,Inka\nHuye,3\nNyanza,7\n")
        ask = command, "--out runs/tabulm-demo --ask 'Vuga Inka ya Huye.' --table"
        answer = call(*ask, "cows.xlsx")
        assert re.fullmatch(r".+\t.+\tconfidence [01]\.\d\d\n", answer) and answer == call(*ask, "cows.csv")
        assert list(Path("runs/tabulm-demo/qa/source").glob("*/extras/questions/cells/head.py"))


PROGRAM = """
import pkgutil, sys
import extras
import trainkit.extras
from trainkit import train_tabulm

for module in pkgutil.walk_packages(trainkit.extras.__path__, "trainkit.extras."):
    __import__(module.name)
print(train_tabulm.load("tabulm-cells-export", "cpu").ask("Vuga Inka ya Huye.", "tables/0.csv"))
assert extras.OWNER == "another package" and sys.modules["extras"] is extras
assert not [name for name in sys.modules if name.startswith(("train_", "extras."))]
"""


@pytest.mark.slow
def test_every_extra_imports_and_a_stored_tabulm_answers_beside_another_package_called_extras(installed):
    with tarfile.open(kit.ROOT / "tests/stored_runs/releases/f89af17.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    os.chdir("stored")
    assert call(installed / "bin/python", "-c", shlex.quote(PROGRAM)) == "10\n"
