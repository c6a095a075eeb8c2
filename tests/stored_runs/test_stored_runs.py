"""A release's runs and exports, of every kind, give what they gave under that release, and the runs resume."""

import sys
from pathlib import Path

import kit
import observe
import pytest
from records import KINDS, assert_as_recorded, assert_same_output, copy_inputs, each

WITH_BEST = [key for key, kind in KINDS.items() if kind["script"] != "tabulm"]
WITH_START = [key for key, kind in KINDS.items() if kind["start"]]


@pytest.fixture(autouse=True)
def _copy(_clean_start, kind):
    copy_inputs(kind)


@each(KINDS)
def test_the_run_and_its_exports_give_the_same_and_the_run_goes_on_as_it_did(kind):
    assert_as_recorded(kind)


@pytest.mark.slow
@each(KINDS)
def test_so_they_do_under_the_release_s_script_beside_today_s_common(kind, monkeypatch):
    name = f"train_{kind['script']}"
    monkeypatch.setitem(sys.modules, name, kit.import_file(kind["folder"] / f"source/{name}.py"))
    assert_as_recorded(kind)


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
    loss = observe.first_loss(kind)
    if "--chat" in kind["train"]:  # a new run holds out and packs its chats differently from f89af17
        untrained_loss = kind["resumed"]["losses"][0]
        assert loss < untrained_loss / 4
    else:
        assert loss == pytest.approx(kind["first_loss"], rel=5e-3)
