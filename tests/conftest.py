import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side; and bit-exactness holds at one thread count
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

with contextlib.suppress(ImportError):  # the CUDA tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _clean_start(request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="times that the drill kills each script")
    parser.addoption("--fork", metavar="MODEL=FILE", help="drill this copy of a script, as in chargclm=train_mine.py")
    parser.addoption("--fork-flags", default="", help="the fork's own flags, for every run of it")


def pytest_configure(config):
    """With --fork, the fork is copied to where it is imported in the script's place."""
    if config.getoption("--fork"):
        import kit

        name, _, file = config.getoption("--fork").partition("=")
        folder = Path(tempfile.mkdtemp())
        config.add_cleanup(lambda: shutil.rmtree(folder))
        shutil.copy(file, folder / f"train_{name}.py")
        shutil.copy(kit.ROOT / "common.py", folder)
        shutil.copytree(kit.ROOT / "extras", folder / "extras")
        sys.modules[f"train_{name}"] = kit.import_file(folder / f"train_{name}.py")
        kit.TINY[name] += " " + config.getoption("--fork-flags")


def pytest_collection_modifyitems(config, items):
    """With --fork, only that model's drills run, less those that edit the stock script."""
    if config.getoption("--fork"):
        name = config.getoption("--fork").partition("=")[0]
        items[:] = [
            item for item in items if name in item.name and item.path.stem not in ("test_forks", "test_architectures")
        ]
