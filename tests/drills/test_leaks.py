"""An export holds no part of a local path, and no input's file name.

Every folder and file that the user names has the word SECRET in its name, and the export's bytes are searched for it.
"""

import json
import shutil
from pathlib import Path

import kit
import pytest

SECRET = "zqxsecret"


def start_and_data(name, home):
    """The flags of a run that takes everything that it can from files in `home`."""
    data = home / f"{SECRET}-data"
    flags = [kit.write_corpus(name, data, SECRET)]
    held_out = home / f"{SECRET}-held"
    if name in ("chargclm", "riemann"):
        kit.write(held_out / f"{SECRET}.txt", "Line 7 of another book.\n" * 30)
        flags += ["--val-data", held_out, f"--glob '{SECRET}*.txt'"]
    if name == "riemann":
        kit.write_clip(str(home / f"{SECRET}.mp4"), 3)
        clips = kit.write(home / f"{SECRET}.jsonl", json.dumps({"video": f"{SECRET}.mp4", "prompt": "Line"}))
        flags += ["--multimodal-data", clips]
    if name == "armt":
        encoder = home / f"{SECRET}-encoder"
        encoder.mkdir()
        kit.module(name).write_demo_encoder(encoder)
        flags += ["--encoder", encoder]
        kit.run(name, kit.TINY[name], *flags, "--prepare", Path(f"{SECRET}={data}/{SECRET}.tsv"))
        flags += ["--mix", SECRET]
    if name == "voxcpm":
        kit.module(name).make_demo(home / f"{SECRET}-base")
        flags += ["--pretrained_path", home / f"{SECRET}-base"]
    return flags


def assert_no_leak(name, run, home, *flags):
    export = home / f"{SECRET}-export"
    shutil.rmtree(export, ignore_errors=True)
    kit.run(name, "--out", run, "--export", export, *flags)
    files = kit.contents(export)
    assert files
    for path, content in files.items():
        for part in (SECRET, Path.cwd().name, str(kit.ROOT)):
            assert part not in path.name and part.encode() not in content, path.name
    return export


@pytest.mark.parametrize("paths", ["absolute", "relative"])
@kit.drill
def test_an_export_holds_no_path_and_no_file_name(name, paths):
    home = Path(SECRET).resolve() if paths == "absolute" else Path(SECRET)
    flags = [*start_and_data(name, home), "--cache-dir", home / "cache"]
    first = kit.tiny(name, home / f"{SECRET}-first", *flags, "--stop-at 0" if name == "tabulm" else "--stop-at 4")
    assert_no_leak(name, first, home)
    if name == "armt":
        assert_no_leak(name, first, home, "--int8")

    if name == "riemann":
        tokenizer = kit.tiny(name, home / f"{SECRET}-third", *flags, "--stop-at 1 --tokenizer", first / "latest")
        assert_no_leak(name, tokenizer, home)
    second = kit.tiny(name, home / f"{SECRET}-second", *flags, "--stop-at 1", kit.INIT_FROM[name], first)
    assert_no_leak(name, second, home)
    assert_no_leak(name, second, home, *flags)  # the training command, with --export added


@pytest.mark.slow
@pytest.mark.parametrize("head", ["paper", "cells", "query"])
def test_nor_does_a_tuned_tabulm_s(head):
    home = Path(SECRET).resolve()
    for n in range(8):
        kit.write(home / f"tables/{SECRET}{n}.csv", f"Town,Cows\nAlder,{n + 10}\nBirch,{3 * n}\nCedar,{n * n + 50}\n")
    rows = [dict(table_file=f"{SECRET}{n}.csv", question="Which has most?", answer="Cedar") for n in range(8)]
    questions = [] if head == "query" else [kit.write(home / f"{SECRET}.json", json.dumps(rows))]
    flags = "--data", home / "tables", "--val-frac 0.2 --qa-width 8 --qa-head", head
    run = kit.tiny("tabulm", home / f"{SECRET}-run", *flags, "--stop-at 1")
    kit.tiny("tabulm", run, *flags, "--finetune-qa", *questions)
    assert_no_leak("tabulm", run, home)
