"""A Python environment with only pytest and the core packages, made of links to this one's."""

import os
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CORE = ["torch", "numpy", "transformers", "sentencepiece", "tqdm"]


def link(names, folder, done):
    """Link these packages, and all that they need, into the folder."""
    folder.mkdir(exist_ok=True)
    for package in map(metadata.distribution, names):
        if package.name in done:
            continue
        done.add(package.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or [])
        link([need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})], folder, done)


def create(folder):
    """Its Python, and the variables to run it with. chardet is found only through PYTHONPATH."""
    venv.create(folder, symlinks=True)
    link([*CORE, "pytest"], Path(sysconfig.get_path("purelib", "venv", {"base": folder})), set())
    link(["chardet"], folder / "carried", set())
    return folder / "bin/python", os.environ | {"PYTHONPATH": str(folder / "carried")}
