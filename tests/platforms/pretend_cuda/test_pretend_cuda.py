"""The scripts' CUDA path, on a pretend GPU. The checks are in cases.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import bare
import filelock
import kit
import pytest
import torch

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++") or sys.platform != "linux", reason="needs Linux and a C++ compiler"),
    pytest.mark.skipif(torch.__version__ != "2.13.0+cpu", reason="needs the CPU build of torch 2.13.0"),
]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Compiled once, for all of pytest's workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    command, path = kit.import_file(HERE / "pretend_gpu.py").build(folder)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            subprocess.run(command, check=True)
    return path


def run_cases(selection, library, tmp_path, python=sys.executable, env=os.environ):
    search_path = os.pathsep.join([str(HERE), env.get("PYTHONPATH", str(HERE))])
    env = env | {"PRETEND_CUDA_LIBRARY": str(library), "PYTHONPATH": search_path}
    del env["HF_HUB_OFFLINE"]  # or a download would not even be tried
    options = "-o addopts= --import-mode=importlib -ra --noconftest --tb=short -p no:cacheprovider".split()
    command = [python, "-m", "pytest", HERE / "cases.py", "-k", selection, *options, "--basetemp", tmp_path / "cases"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


@kit.every_script
def test_on_a_pretend_gpu(name, library, tmp_path):
    assert "skipped" not in run_cases(name, library, tmp_path)


def test_with_only_the_core_packages_what_needs_another_skips_by_name(library, tmp_path):
    report = run_cases("(is_used and bf16) or video", library, tmp_path, *bare.create(tmp_path / "env"))
    assert "3 passed, 3 skipped" in report and "'av'" in report and "'sacrebleu'" in report
