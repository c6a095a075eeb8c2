import functools
import tarfile

import pytest

pytest.register_assert_rewrite("records")

from records import ARCHIVES, KINDS  # noqa: E402


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Gives the folder with what store_release.py archived of a release. Tests must not write there."""

    @functools.cache
    def unpack(release):
        folder = tmp_path_factory.mktemp(release)
        with tarfile.open(ARCHIVES[release]) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack


@pytest.fixture(scope="session", params=ARCHIVES)
def release(request, unpacked):
    return unpacked(request.param)


@pytest.fixture
def kind(request, unpacked):
    """One row of a release's table of kinds, and the release's folder. See `records.each`."""
    release, _ = request.param
    return KINDS[request.param] | {"folder": unpacked(release)}
