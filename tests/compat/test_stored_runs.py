"""A release's runs and exports, of every kind, give what they gave under that release, and the runs resume.

The records come from another CPU, so floats are compared within a tolerance.
"""

import re
import shutil
import sys
from pathlib import Path

import kit
import observe
import pytest
from archives import ARCHIVES, stored_kinds

KINDS = {(release, out): kind for release in ARCHIVES for out, kind in stored_kinds(release).items()}
WITH_BEST = [key for key, kind in KINDS.items() if kind["script"] != "tabulm"]
WITH_START = [key for key, kind in KINDS.items() if kind["start"]]
CONFIDENCE = r"(?<=confidence )[\d.]+|\d+(?=%)"


@pytest.fixture
def kind(request, unpacked):
    """One row of a release's table. The working directory holds a copy of the release's files."""
    release, out = request.param
    others = [name for _, name in KINDS if name != out]
    others += [f"{name}-export" for name in others]
    ignore = shutil.ignore_patterns(*others)
    shutil.copytree(unpacked(release), ".", symlinks=True, dirs_exist_ok=True, ignore=ignore)
    return KINDS[release, out] | {"source": unpacked(release) / "source"}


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


def assert_as_recorded(kind, capsys):
    for folder, outputs in kind["outputs"].items():
        for use, then in outputs.items():
            assert_same_output(observe.output(kind["script"], folder, use), then)
    now, then = observe.resumed(kind), kind["resumed"]
    assert "resuming from" in capsys.readouterr().err
    assert set(then["log_keys"]) <= set(now["log_keys"])
    assert now["losses"] == pytest.approx(then["losses"], rel=5e-3)
    assert now["distance"] == pytest.approx(then["distance"], rel=2e-2)


@each(KINDS)
def test_the_run_and_its_exports_give_the_same_and_the_run_goes_on_as_it_did(kind, capsys):
    assert_as_recorded(kind, capsys)


@pytest.mark.slow
@each(KINDS)
def test_so_they_do_under_the_release_s_script_beside_today_s_common(kind, capsys, monkeypatch):
    name = f"train_{kind['script']}"
    monkeypatch.setitem(sys.modules, name, kit.import_file(kind["source"] / f"{name}.py"))
    assert_as_recorded(kind, capsys)


@pytest.mark.slow
@each(WITH_BEST)
def test_the_best_checkpoint_outlives_a_resume_that_only_gets_worse(kind):
    run = Path(kind["run"])
    best = (run / "best").resolve()
    files = {path.name: path.read_bytes() for path in best.glob(kind["weights"])}
    ruin = "--lr 100 --save-minutes 1e-9"  # with a checkpoint at every step, so that the older ones are pruned
    if kind["script"] == "chargclm":
        ruin += " --min-lr 100"
    observe.printed(kind["script"], f"{kind['train']} --out {run} --resume {ruin}")
    assert len(observe.losses(run)) == len(kind["resumed"]["losses"])
    assert files
    lost = [name for name in files if not (best / name).exists() or (best / name).read_bytes() != files[name]]
    assert not lost


@pytest.mark.slow
@each(KINDS)
def test_the_command_that_began_the_run_finishes_it_and_its_export_gives_the_same(kind):
    script, out = kind["script"], kind["out"]
    observe.printed(script, f"--out {out} --export again")
    for use, then in kind["outputs"][out].items():
        assert_same_output(observe.output(script, "again", use), then)
    for stop_at in (kind["stop_at"] + 2, 0):
        observe.printed(script, f"{kind['train']} --out {out} --resume --stop-at {stop_at}")
    assert observe.losses(kind["run"]) == pytest.approx(kind["resumed"]["losses"], rel=5e-3)


@pytest.mark.slow
@each(WITH_START)
def test_a_new_run_starts_from_the_export(kind):
    assert observe.first_loss(kind) == pytest.approx(kind["first_loss"], rel=5e-3)
