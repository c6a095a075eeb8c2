"""Records as data, held-out files, the best checkpoint, and sampling, in both text models."""

import json
import math
from pathlib import Path

import kit
import pytest
import torch

import common

both = pytest.mark.parametrize("name", ["chargclm", "riemann"])
DOCUMENTS = [f"Line {n} of a made-up book." for n in range(50)]


@both
def test_json_lines_and_parquet_give_the_same_data(name, capsys):
    pyarrow = pytest.importorskip("pyarrow")
    Path("a.jsonl").write_text("".join(json.dumps({"id": 1, "body": text}) + "\n" for text in DOCUMENTS))
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"body": DOCUMENTS}), "a.parquet")
    runs = [kit.tiny(name, file[2:], "--stop-at 1 --text-key body --data", file) for file in ("a.jsonl", "a.parquet")]
    kit.assert_identical(*(kit.weights(name, run) for run in runs))
    assert "a.parquet:1" in (error := kit.refused(capsys, name, kit.TINY[name], "--data a.parquet"))
    assert "--text-key" in error


@both
def test_the_best_checkpoint_by_a_file_of_its_own_is_kept_and_used(name, monkeypatch, capsys):
    Path("train.txt").write_text("\n".join(DOCUMENTS))
    Path("val.txt").write_text("Another text altogether.\n" * 3)
    losses = iter([9.0] * (name == "riemann") + [3.0, 1.0, 2.0, 2.5, 4.0])
    monkeypatch.setattr(kit.module(name), "evaluate", lambda *_: (next(losses), 1))
    longer = "--epochs 5" if name == "chargclm" else "--steps 20"
    for stop in (9, 0):
        kit.tiny(name, "run", "--data train.txt --val-data val.txt", longer, "--stop-at", stop)
    assert Path("run/best").resolve().name == "step_0000008"
    kit.run(name, "--out run --generate a --max-new 1")
    assert "using the weights in run/step_0000008/" in capsys.readouterr().err


@pytest.mark.parametrize("length", [5, 24, 25, 200])
def test_chargclm_s_score_covers_every_character_but_the_first(length, capsys):
    trained = kit.module("chargclm").load(kit.tiny("chargclm", "run"))
    Path("a.txt").write_text(text := " ".join(DOCUMENTS)[:length] + "\n")
    ids = torch.tensor([trained.chars.index(char) + 3 for char in text])
    nats = 0
    for start in range(0, length, 24):
        window = ids[start : start + 25]
        logits = trained.model(window[None, :-1])[0]
        nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    loss = nats / length
    expected = dict(loss=loss, perplexity=math.exp(loss), bits_per_byte=loss / math.log(2), tokens=length)
    assert trained.score("a.txt") == pytest.approx(expected, rel=1e-5)


@both
@pytest.mark.parametrize(
    ("top_p", "expected"), [(0, {2}), (0.45, {2}), (0.6, {2, 0}), (0.9, {2, 0, 3}), (1, {0, 1, 2, 3})]
)
def test_top_p_keeps_the_fewest_tokens_that_reach_it(name, top_p, expected):
    logits_V = torch.tensor([0.3, 0.05, 0.5, 0.15]).log()
    cfg = common.Config(top_k=0, top_p=top_p, temperature=1)
    assert {kit.module(name).pick_next(logits_V, cfg, torch.default_generator) for _ in range(300)} == expected


@both
def test_samples_differ_unless_a_seed_is_given(name, capsys):
    kit.tiny(name, "run", "--stop-at 1")
    kit.run(name, "--out run --generate a --max-new 9 --num-samples 3 --seed 5")
    samples = capsys.readouterr().out.removesuffix("\n").split("\n---\n")
    assert len(set(samples)) == 3
    model = kit.module(name).load("run")
    assert samples[0] == common.printable(model.generate("a", max_new=9, seed=5))
    assert len({model.generate("a", max_new=20, temperature=1) for _ in range(5)}) == 5


@both
def test_a_parquet_column_that_is_not_used_is_not_read(name):
    pyarrow = pytest.importorskip("pyarrow")
    times = pyarrow.array([1_700_000_000_123_456_789] * 50, pyarrow.timestamp("ns"))  # Python has no such time
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"at": times, "text": DOCUMENTS}), "a.parquet")
    assert kit.logged(kit.tiny(name, "run", "--stop-at 1 --data a.parquet"), "loss")


@both
@pytest.mark.parametrize(
    ("file", "flags"), [("test-00000.txt", ""), ("wiki.valid.txt", ""), ("b.txt", "--val-data data/b.txt")]
)
def test_a_held_out_file_in_the_data_folder_is_named(name, file, flags, capsys):
    for path in ("train-00000.txt", file):
        kit.write(Path("data", path), "\n".join([path, *DOCUMENTS]))
    kit.tiny(name, "run", "--stop-at 1 --data data", flags)
    [line] = [line for line in capsys.readouterr().err.splitlines() if file in line]
    assert "train-00000" not in line
