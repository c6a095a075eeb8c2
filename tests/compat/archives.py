"""The stored releases, for the tests to be parametrised by."""

import json
import tarfile
from pathlib import Path

ARCHIVES = {path.name[:7]: path for path in sorted(Path(__file__).with_name("releases").glob("*.tar.xz"))}


def stored_kinds(release):
    """The release's table of kinds, with what it gave from each. The first release's archive has none."""
    with tarfile.open(ARCHIVES[release]) as archive:
        return json.load(archive.extractfile("./kinds.json")) if "./kinds.json" in archive.getnames() else {}
