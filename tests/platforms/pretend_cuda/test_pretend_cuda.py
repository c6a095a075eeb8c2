"""The scripts' CUDA path, on a pretend GPU. The checks are in cases.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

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


@kit.every_script
def test_on_a_pretend_gpu(name, library, tmp_path):
    env = os.environ | {"PRETEND_CUDA_LIBRARY": str(library), "PYTHONPATH": str(HERE)}
    del env["HF_HUB_OFFLINE"]  # or a download would not even be tried
    options = ["-n0", "--noconftest", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "cases"]
    command = [sys.executable, "-m", "pytest", HERE / "cases.py", "-k", name, *options]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
