"""Data that changes under a run, is damaged, or tries to be more than data."""

import json
from pathlib import Path

import kit
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import common

reuse_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("name", ["armt", "voxcpm", "tabulm"])  # the other two have this among their own tests
def test_changed_data_is_refused(name, capsys):
    kit.tiny(name, "out", "--cache-dir cache --stop-at 1")
    pattern = {"armt": "kanji.src.bin", "voxcpm": "do-do.txt", "tabulm": "7.csv"}[name]
    [path] = Path("cache").glob(f"*/{pattern}")
    before = path.read_bytes()
    path.write_bytes({"armt": b"\5" + before[1:], "voxcpm": b"mi mi"}.get(name, before.replace(b"Akarere", b"Akagari")))
    assert "data" in kit.refused(capsys, name, kit.TINY[name], "--cache-dir cache --out out")


@pytest.mark.parametrize("name", ["chargclm", "armt"])
def test_the_least_data_still_has_a_target_and_a_finite_loss(name):
    Path("least").write_text({"chargclm": "ab", "armt": "一\ta\n二\t \n"}[name])
    flags = "--data least --seq-len 2 --val-frac 0" if name == "chargclm" else "--data data"
    if name == "armt":
        kit.tiny(name, "out", flags, "--prepare least=least")
    assert all(tensor.isfinite().all() for tensor in kit.weights(name, kit.tiny(name, "out", flags)).values())
    assert None not in kit.logged("out", "loss")


def test_text_from_a_file_is_neither_a_format_nor_a_path(capsys):
    for n in range(3):
        common.write(Path(f"tables/{n}.csv"), b"{0.x},%s{C}\n../../a,1\n{X!r},2\n")
    item = dict(table_file="0.csv", question="{X} %d", answer="2", answer_type="../x")
    Path("qa.json").write_text(json.dumps([item]))
    kit.tiny("tabulm", "a/b/out", "--csv-dir tables --num-iters 1 --val-frac 0")
    kit.run("tabulm", "--out a/b/out --csv-dir tables --score-qa qa.json")
    assert json.loads(capsys.readouterr().out)["qa_n"] == 1
    assert sorted(path.name for path in [*Path().iterdir(), *Path("a").iterdir()]) == ["a", "b", "qa.json", "tables"]


@reuse_folder
@given(st.binary() | st.text('ab\t"\n\r ').map(str.encode))
def test_random_bytes_give_pairs_or_a_clear_error(data):
    Path("f.tsv").write_bytes(data)
    try:
        pairs = list(kit.module("armt").read_pairs(common.Config(encoding=None, columns=None), "f.tsv"))
    except common.UserError as error:
        assert str(error).startswith("f.tsv")
    else:
        assert not any("\t" in side or "\n" in side for pair in pairs for side in pair)


@settings(reuse_folder, max_examples=300)
@given(st.binary() | st.lists(st.sampled_from(["lora", "seed", "lambdas", ": ", "\n", *"{}[]&*!-1x ", "2020-13-01"])))
def test_random_yaml_gives_settings_or_a_clear_error(data):
    Path("c.yaml").write_bytes(data if isinstance(data, bytes) else "".join(data).encode())
    try:
        cfg = kit.module("voxcpm").parse_args(["--config_path", "c.yaml"])
    except common.UserError as error:
        assert ";" in str(error)
    else:
        assert isinstance(cfg.seed, int) and isinstance(cfg.lora, dict)


@reuse_folder
@given(st.integers(0, 1500), st.binary(max_size=30), st.integers(0, 3000))
def test_a_damaged_video_gives_frames_or_a_clear_error(at, junk, length):
    kit.write_clip("a.mkv", 4)
    data = Path("a.mkv").read_bytes()
    Path("a.mkv").write_bytes((data[:at] + junk + data[at + len(junk) :])[:length])
    try:
        frames = kit.module("riemann").read_frames(Path("a.mkv"), "here")
    except common.UserError as error:
        assert "a.mkv" in str(error)
    else:
        assert (frames.shape, frames.dtype) == ((8, 64, 64, 3), np.uint8)
