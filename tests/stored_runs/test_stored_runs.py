"""A release's runs and exports, of every kind, give what they gave under that release, and the runs resume."""

import re
import shutil
import sys
from pathlib import Path

import kit
import observe
import pytest
from records import KINDS, NEWEST, assert_as_recorded, assert_same_outputs, each

CORRECTED = ["tabulm-untidy", "voxcpm-subtitles"]  # today's readers encode their data otherwise
UNCHANGED = [(release, out) for release, out in KINDS if out not in [*CORRECTED, "gated"]]
WITH_BEST = [(release, out) for release, out in KINDS if re.fullmatch("(chargclm|riemann)(-chat)?|armt|.*-lora", out)]


def newest(*outs):
    return [(NEWEST, out) for out in outs]


@each(UNCHANGED, quick=["chargclm", "chargclm-folder", "riemann", "armt-laptop", "voxcpm-lora", "tabulm-cells"])
def test_the_run_and_its_exports_give_the_same_and_the_run_goes_on_as_it_did(kind):
    assert_as_recorded(kind)


@each(UNCHANGED, quick=["chargclm-laptop"])
def test_the_command_that_began_the_run_finishes_it_and_a_new_export_gives_the_same(kind):
    script, out = kind["script"], kind["out"]
    observe.printed(script, f"--out {out} --export again")
    assert_same_outputs(kind, "again", out)
    names = rb"book\.txt|chats\.jsonl|gpt2-tiny|pairs\.tsv|\d\.csv|questions\.json|/tmp/"
    assert not [path for path, content in kit.contents("again").items() if re.search(names, content)]
    if kind["before"]:  # a run that the release finished
        observe.printed(script, f"{kind['before']} --out {out} --resume")
    for stop_at in (kind["stop_at"] + 2, 0, 0):
        observe.printed(script, f"{kind['train']} --out {out} --resume --stop-at {stop_at}")
    assert observe.losses(kind["run"]) == pytest.approx(kind["resumed"]["losses"], rel=5e-3)


@each(WITH_BEST)
def test_the_best_checkpoint_outlives_a_resume_that_only_gets_worse(kind):
    run = Path(kind["run"])
    best = (run / "best").resolve()
    files = {path: path.read_bytes() for path in best.glob(kind["weights"])}
    ruin = "--lr 100 --save-minutes 1e-9"  # with a checkpoint at every step, so that the older ones are pruned
    if kind["script"] == "chargclm":
        ruin += " --min-lr 100"
    observe.printed(kind["script"], f"{kind['train']} --out {run} --resume {ruin}")
    assert len(observe.losses(run)) == len(kind["resumed"]["losses"])
    assert files and all(path.read_bytes() == content for path, content in files.items())


@each([key for key in UNCHANGED if KINDS[key]["start"] and "video" not in key[1]])  # a new run has a new adapter
def test_a_new_run_starts_from_the_export(kind):
    export = f"{kind['out']}-export"
    still = "--lr 1e-12 --stop-at 1 --train-on-held-out "
    still += {"chargclm": "--min-lr 0", "voxcpm": "--distribute 0"}.get(kind["script"], "")
    observe.printed(kind["script"], f"{kind['train']} {kind['start']} {export} --out new {still}")
    assert_same_outputs(kind, "new", export)


@each(newest(*CORRECTED))
def test_a_run_whose_data_is_now_read_otherwise_is_used_and_resumes_twice(kind):
    script, out = kind["script"], kind["out"]
    assert_same_outputs(kind, out, out)
    for stop_at in (kind["stop_at"] + 2, 0):
        observe.printed(script, f"--continue {out} --stop-at {stop_at}")
    assert len(observe.losses(out)) == len(kind["resumed"]["losses"])


OTHER_DATA = {  # for some kinds: a file, a word in it, and what replaces that
    "chargclm": ("book.txt", "mews", "purrs"),
    "chargclm-chat": ("chats.jsonl", "mews", "moos"),
    "chargclm-folder": ("library/test.txt", "hen", "cow"),
    "riemann": ("book.txt", "mews", "purrs"),
    "riemann-chat": ("chats.jsonl", "mews", "moos"),
}


@each(newest(*OTHER_DATA))
def test_a_run_on_other_data_is_refused(kind, capsys):
    name, old, new = OTHER_DATA[kind["out"]]
    Path(name).write_text(Path(name).read_text().replace(old, new))
    assert "data" in kit.refused(capsys, kind["script"], "--continue", kind["out"])


@each(newest("chargclm", "riemann", "armt-laptop", "voxcpm-lora", "tabulm"), quick=["chargclm"])
def test_overwrite_removes_a_stored_run_and_none_of_the_user_s_files(kind):
    out = Path(kind["out"])
    mine = [out / "notes.txt", out / "source/step_0000000/notes.txt"]
    for path in mine:
        path.write_text("mine")
    observe.printed(kind["script"], f"{kind['train']} --out {out} --overwrite --stop-at 1 --train-on-held-out")
    assert len(observe.losses(out)) == 1 and not list(out.glob("step_000004*"))
    assert [path.read_text() for path in mine] == ["mine", "mine"]


@each(newest("riemann-laptop"))
def test_riemann_finds_a_run_in_the_folder_that_the_release_chose(kind):
    Path("runs/riemann").mkdir(parents=True)
    run = shutil.move(kind["out"], "runs/riemann/tiny1")
    assert observe.printed("riemann", kind["uses"][0]) == kind["outputs"][kind["out"]][kind["uses"][0]]
    observe.printed("riemann", f"{kind['train']} --resume")
    assert observe.losses(run) == pytest.approx(kind["resumed"]["losses"], rel=5e-3)


@each([(release, out) for release, out in KINDS if out == "armt"])
def test_prepared_data_takes_another_source_and_keeps_its_own(kind):
    before = {path: path.read_bytes() for path in Path("prepared").glob("numbers.*")}
    Path("more.tsv").write_text("一二三\tone two three\n三二一\tthree two one\n")
    observe.printed("armt", "--data prepared --encoder encoder --prepare more=more.tsv")
    assert before and all(path.read_bytes() == content for path, content in before.items())
    observe.printed("armt", f"{kind['train']} --init-from armt --mix numbers,more --out new --stop-at 1")
    assert observe.losses("new")[0] < kind["resumed"]["losses"][0]


@each(newest("gated"), quick=["gated"])
def test_a_fork_s_model_is_refused_by_the_stock_script_and_opens_in_the_same_fork_of_today_s(kind, capsys, monkeypatch):
    for folder in kind["outputs"]:
        assert re.search("swiglu|train_gated", kit.refused(capsys, "chargclm", "--generate a --out", folder))
    monkeypatch.setitem(sys.modules, "train_gated", kit.import_file(kit.write_fork("chargclm", "gated", *kit.GATED)))
    assert_as_recorded(kind)
