import tarfile
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session", params=sorted(TESTS.glob("compat/releases/*.tar.xz")), ids=lambda path: path.name[:7])
def release(request, tmp_path_factory):
    """A folder with what store_release.py archived, and the VoxCPM base that its adapter needs."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    with tarfile.open(TESTS / "drills/formats/1.tar.xz") as archive:
        archive.extractall(folder, [member for member in archive if member.name.startswith("./base")], filter="data")
    return folder
