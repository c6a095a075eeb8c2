import functools
import shutil
from pathlib import Path

import kit
import pytest


@pytest.fixture(scope="session")
def tiny_runs(tmp_path_factory):
    """Gives a script's tiny run with these flags. Each is trained once for all tests, which must not write there."""
    return functools.cache(lambda name, flags="": kit.tiny(name, tmp_path_factory.mktemp(name) / "run", flags))


@pytest.fixture
def whole(name, tiny_runs):
    """The run that was never stopped."""
    return tiny_runs(name)


@pytest.fixture
def trained(whole, _clean_start):
    """A copy of that run in `run`, beside the inputs of kit.USES."""
    kit.write_inputs()
    return Path(shutil.copytree(whole, "run", symlinks=True))
