"""The stored releases, and comparisons with what they recorded. That was on another CPU, so floats have a tolerance."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import observe
import pytest

ARCHIVES = {path.name[:7]: path for path in sorted(Path(__file__).with_name("releases").glob("*.tar.xz"))}
NEWEST = "9a9a86b"
CONFIDENCE = r"(?<=confidence )[\d.]+|\d+(?=%)"


def stored_kinds(release):
    """The release's table of kinds, with what it gave from each. The first release's archive has none."""
    with tarfile.open(ARCHIVES[release]) as archive:
        return json.load(archive.extractfile("./kinds.json")) if "./kinds.json" in archive.getnames() else {}


KINDS = {(release, out): kind for release in ARCHIVES for out, kind in stored_kinds(release).items()}


def copy_inputs(folder, kind):
    others = {out for other in KINDS.values() for out in other["outputs"]} - kind["outputs"].keys()
    shutil.copytree(folder, ".", symlinks=True, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*others))


def each(keys, quick=()):
    """Run a test on these kinds. It is slow but for the newest release's `quick` ones."""
    marks = [() if release == NEWEST and out in quick else pytest.mark.slow for release, out in keys]
    cases = [pytest.param(key, id="-".join(key), marks=mark) for key, mark in zip(keys, marks, strict=True)]
    return pytest.mark.parametrize("kind", cases, indirect=True)


def assert_same_output(now, then):
    if isinstance(then, str):
        assert re.sub(CONFIDENCE, "", now) == re.sub(CONFIDENCE, "", then)
        for ours, theirs in zip(re.findall(CONFIDENCE, now), re.findall(CONFIDENCE, then), strict=True):
            assert float(ours) == pytest.approx(float(theirs), abs=0.011 if "." in theirs else 1)  # the last digit
    elif "samples" in then:
        assert now["length"] == then["length"]
        assert now["samples"] == pytest.approx(then["samples"], abs=3)  # of 16 bits
    else:
        assert {key: now[key] for key in then} == pytest.approx(then, rel=1e-3)


def assert_same_outputs(kind, folder, recorded_of):
    for use, then in kind["outputs"][recorded_of].items():
        if not use.startswith("--fill"):  # it uses no model now
            assert_same_output(observe.output(kind["script"], folder, use), then)


def assert_as_recorded(kind):
    """The run and its exports give what they gave, and the run goes on as it did."""
    for folder in kind["outputs"]:
        assert_same_outputs(kind, folder, folder)
    now, then = observe.resumed(kind), kind["resumed"]
    assert "resuming from" in Path(kind["run"], "train.log").read_text()
    assert set(then["log_keys"]) <= set(now["log_keys"])
    assert now["losses"] == pytest.approx(then["losses"], rel=5e-3)
    assert now["distance"] == pytest.approx(then["distance"], rel=2e-2)
