"""Sentences, the files that speech goes into, and a loaded model."""

import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import common
import train_voxcpm as script

SAY = f"--pretrained_path base {kit.SPEAK}"


def test_abbreviations_end_no_sentence():
    sentences = [
        "We left at 6 a.m. with Prof. Okoro today.",
        "Bring fruit, e.g. figs or plums, as well.",
        "She lives at No. 7 by the old town mill.",
        "Pens, ink, etc. are in the second drawer.",
        "आज मौसम बहुत अच्छा है और हम बाहर जाएँगे।",
        "今天天气很好，所以我们决定一起去公园散步。",
    ]
    assert script.split_text(" ".join(sentences), list, 58) == sentences


@given(st.text('aB .!?,\n"(你。1'), st.integers(1, 30))
def test_splitting_loses_nothing(text, most):
    parts = script.split_text(text, list, most)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(len(part) <= most for part in parts)


@pytest.mark.parametrize(
    ("audio", "beside", "content"),
    [
        ("a.wav", "a.txt", "do"),
        ("talk.wav", "talk.en.vtt", "WEBVTT"),
        ("lj/wavs/a.wav", "lj/metadata.csv", "a|do|do"),
        ("set/é.flac", "list.jsonl", json.dumps({"audio": "set/é.flac", "text": "do"})),
    ],
)
def test_a_data_set_s_audio_is_never_replaced(base, audio, beside, content, capsys):
    common.write(Path(audio), b"a recording")
    Path(beside).write_text(content)
    assert Path(beside).name in kit.refused(capsys, "voxcpm", SAY, "--say-file", beside, "--wav", audio)
    assert Path(audio).read_bytes() == b"a recording"


def test_earlier_speech_is_replaced_until_a_recording_takes_its_place(base, capsys):
    Path("book.txt").write_text("do")
    for _ in range(2):
        kit.run("voxcpm", SAY, "--say-file book.txt --wav book.wav")
    shutil.copy(base / "do-do.wav", "book.wav")
    assert "is a recording" in kit.refused(capsys, "voxcpm", SAY, "--say-file book.txt --wav book.wav")


def test_a_full_disk_leaves_the_earlier_file(base, monkeypatch, capsys):
    def fail_halfway(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    common.write(Path("out/a.wav"), b"earlier")
    monkeypatch.setattr(script, "write_audio", fail_halfway)
    assert "out/a.wav: cannot be written" in kit.refused(capsys, "voxcpm", SAY, "--say do --wav out/a.wav")
    assert [path.read_bytes() for path in Path("out").iterdir()] == [b"earlier"]


def test_long_speech_takes_little_more_memory_than_its_samples(base, monkeypatch):
    trained = script.load(base)
    monkeypatch.setattr(script, "sample_with_retries", lambda *_, **__: torch.zeros(1, 2, 8))
    monkeypatch.setattr(script.AudioVAE, "decode", lambda *_: np.zeros(100_000, np.float32))
    tracemalloc.start()
    wav_L, rate = trained.say("do re mi " * 300)
    script.write_audio(Path("a.wav"), wav_L, rate)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert wav_L.nbytes > 10e6 and peak < 1.3 * wav_L.nbytes


def test_loading_changes_no_rng_and_the_model_needs_its_folders_no_more(base):
    kit.run("voxcpm", "--pretrained_path base --data base --num_iters 1 --lora '{enable_lm: true}' --out run")
    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(script.load, ["run", "run"])
    assert torch.get_rng_state().equal(before)
    expected, _ = first.say("do", max_len=2)
    shutil.rmtree("run")
    shutil.rmtree(base)
    assert np.array_equal(second.say("do", max_len=2)[0], expected)


@pytest.mark.slow
def test_a_tiny_model_trains_and_speaks_in_bf16(base):
    flags = "--pretrained_path base --data base --num_iters 2 --precision bf16 --lora '{enable_dit: true}'"
    kit.shell("voxcpm", flags)
    kit.shell("voxcpm", flags, "--say do", kit.SPEAK)
    assert np.isfinite(kit.logged("runs/voxcpm", "loss")).all() and script.read_audio(Path("speech.wav"), 16000).any()
