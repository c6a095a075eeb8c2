"""The stored releases, and comparisons with what they recorded. That was on another CPU, so floats have a tolerance."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import kit
import observe
import pytest

import common

ARCHIVES = {path.name[:7]: path for path in sorted(Path(__file__).with_name("releases").glob("*.tar.xz"))}
CONFIDENCE = r"(?<=confidence )[\d.]+|\d+(?=%)"


def stored_kinds(release):
    """The release's table of kinds, with what it gave from each. The first release's archive has none."""
    with tarfile.open(ARCHIVES[release]) as archive:
        return json.load(archive.extractfile("./kinds.json")) if "./kinds.json" in archive.getnames() else {}


KINDS = {(release, out): kind for release in ARCHIVES for out, kind in stored_kinds(release).items()}


def copy_inputs(kind):
    """Copy the release's inputs, and this kind's run and exports, into the working directory."""
    others = {folder for other in KINDS.values() for folder in other["outputs"]} - kind["outputs"].keys()
    shutil.copytree(kind["folder"], ".", symlinks=True, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*others))


def tiny(release, name, out, *more):
    """Run the release's own tiny demo. The first release's archive does not hold its flags."""
    flags = common.load_optional(release / "tiny.json") or kit.TINY
    kit.run(name, flags[name], "--out", out, *more)
    return Path(out)


def each(keys):
    return pytest.mark.parametrize("kind", keys, ids="-".join, indirect=True)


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


def assert_as_recorded(kind):
    """The run and its exports give what they gave, and the run goes on as it did."""
    for folder, outputs in kind["outputs"].items():
        for use, then in outputs.items():
            assert_same_output(observe.output(kind["script"], folder, use), then)
    now, then = observe.resumed(kind), kind["resumed"]
    assert "resuming from" in Path(kind["run"], "train.log").read_text()
    assert set(then["log_keys"]) <= set(now["log_keys"])
    assert now["losses"] == pytest.approx(then["losses"], rel=5e-3)
    assert now["distance"] == pytest.approx(then["distance"], rel=2e-2)
