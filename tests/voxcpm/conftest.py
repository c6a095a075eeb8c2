from pathlib import Path

import pytest

import train_voxcpm as script


@pytest.fixture
def base():
    """The demo's tiny checkpoint, with its clips in the same folder."""
    script.make_demo(Path("base"))
    return Path("base")
