import shutil
from pathlib import Path

import pytest

import train_voxcpm as script


@pytest.fixture(scope="session")
def _demo(tmp_path_factory):
    script.make_demo(folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.fixture
def base(_demo, _clean_start):
    """The demo's tiny checkpoint, with its clips in the same folder."""
    shutil.copytree(_demo, "base")
    return Path("base")
