import functools
import tarfile

import pytest

pytest.register_assert_rewrite("records")

from records import ARCHIVES, KINDS, NEWEST, copy_inputs  # noqa: E402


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


@pytest.fixture(scope="session")
def newest(unpacked):
    return unpacked(NEWEST)


@pytest.fixture
def kind(request, unpacked, _clean_start):
    """One row of a release's table of kinds. Its inputs, run and exports are copied into the working directory."""
    release, _ = request.param
    copy_inputs(unpacked(release), KINDS[request.param])
    return KINDS[request.param]
