"""Sentences, the files that speech goes into, and a loaded model."""

import re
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
    assert script.split_text(" ".join(sentences), list, 58, None) == sentences


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("de", ["Wir fahren bald.", "Am 17. Juni kommt sie zum 2. Mal.", "Es gibt Obst bzw. Brot für alle."]),
        ("pl-PL", ["To był dobry rok.", "Urodził się 3. maja w Krakowie.", "Potem wyjechał daleko za morze."]),
    ],
)
def test_ordinals_end_no_sentence_where_the_language_is_known(language, sentences):
    assert script.split_text(" ".join(sentences), list, 35, language) == sentences


def test_a_blank_line_ends_a_part_and_a_wrapped_line_does_not():
    parts = script.split_text("Chapter 1\r\n \r\nRain\n\n* * *\n\n\nIt rained all\nday long.\n", list, 48, None)
    assert parts == ["Chapter 1", "Rain", "It rained all day long."]


@given(st.text('aB .!?,\n"(你。1'), st.integers(1, 30))
def test_splitting_loses_no_word(text, most):
    parts = script.split_text(text, list, most, None)
    assert re.findall(r"\w", "".join(parts)) == re.findall(r"\w", text)
    assert all(len(part) <= most * (2 if len(parts) == 1 else 1) for part in parts)


def record_sequences(monkeypatch):
    """The token ids and the input patches of each part that is spoken from here on."""
    sample, calls = script.sample, []
    monkeypatch.setattr(script, "sample", lambda *args: calls.append(args[1:3]) or sample(*args))
    return calls


def test_a_long_text_is_spoken_in_parts_that_continue_the_first(base, monkeypatch):
    calls = record_sequences(monkeypatch)
    Path("story.txt").write_text("do re mi. " * 30 + "\n\n" + "fa " * 50)
    kit.run("voxcpm", SAY, "--say-file story.txt --wav story.mp3")
    first, *later = (ids for ids, _ in calls)
    assert all(ids[: len(first) - 1] == first[:-1] and ids[-2:] == [-1, -1] for ids in later)
    assert len(first) - 1 + sum(len(ids) - len(first) - 2 for ids in later) == 4 * 30 + 50  # every token, once
    assert all(prompt.equal(calls[1][1]) for _, prompt in calls[1:])


def test_a_heading_is_too_short_to_be_the_whole_prompt(base, monkeypatch):
    calls = record_sequences(monkeypatch)
    kit.run("voxcpm", SAY, "--say 'sol\n\n" + "do re mi. " * 24 + "'")
    assert [len(prompt) for _, prompt in calls] == [0, 2, 4, 4]


@pytest.mark.parametrize("voice", ["", "--ref_audio base/do-do.wav", "--prompt_audio base/do-do.wav --prompt_text do"])
def test_in_release_2_every_part_has_the_style_once(base2, voice, monkeypatch):
    calls = record_sequences(monkeypatch)
    kit.run("voxcpm", SAY, voice, "--say '(sol) " + "do re mi. " * 24 + "'")
    [style] = script.Tokenizer(base2)("sol")
    assert [ids.count(style) for ids, _ in calls] == [1, 1, 1]


def test_a_sample_during_training_is_spoken_to_its_end(base, monkeypatch):
    pytest.importorskip("tensorboard")
    script.write_audio(Path("long.wav"), np.sin(np.arange(5 * 16000)) / 2, 16000)
    Path("long.txt").write_text("do re mi fa sol")
    limits, sample = [], script.sample
    monkeypatch.setattr(script, "sample", lambda *args: limits.append(args[3]) or sample(*args[:3], 1, *args[4:]))
    kit.run("voxcpm", "--pretrained_path base --data base --val_manifest long.wav --num_iters 0")
    assert limits[0] * 0.08 > 5


def test_in_bf16_the_matrices_are_held_in_bf16(base):
    kit.run("voxcpm", "--pretrained_path base --data base --num_iters 2 --lora '{enable_lm: true}' --out run")
    model = script.TrainedModel(script.parse_args(kit.words("--out run --precision bf16 --device cpu"))).model
    assert {layer.weight.dtype for layer in model.modules() if isinstance(layer, script.Linear)} == {torch.bfloat16}
    assert any(p.any() for name, p in model.named_parameters() if "lora_B" in name)  # merging would round it away


def test_out_names_the_run_even_beside_the_adapter_that_it_began_from(base):
    kit.run("voxcpm", "--pretrained_path base --data base --num_iters 1 --lora '{enable_lm: true}' --out first")
    kit.run("voxcpm", "--lora_path first --data base --num_iters 1 --out second")
    for flags, folder in {"--out second": "second", "": "first"}.items():
        cfg = script.parse_args(kit.words("--lora_path first --say do", flags))
        assert folder in script.find_weights(cfg).parts


def test_speech_replaces_no_file_unless_asked_and_the_default_name_is_numbered(base, capsys):
    for name in ("speech.wav", "memo.wav"):
        Path(name).write_bytes(b"a recording")
    assert "memo.wav" in kit.refused(capsys, "voxcpm", SAY, "--say do --wav memo.wav")
    kit.run("voxcpm", SAY, "--say do")
    assert script.read_audio(Path(capsys.readouterr().out.strip()), 16000).any()
    assert Path("speech.wav").read_bytes() == Path("memo.wav").read_bytes() == b"a recording"
    kit.run("voxcpm", SAY, "--say do --wav memo.wav --overwrite")
    assert script.read_audio(Path("memo.wav"), 16000).any()


def test_many_lines_go_into_many_files_and_all_are_checked_first(base, capsys):
    Path("lines.txt").write_text("do\n\nre mi\n")
    flags = SAY, "--say-lines lines.txt --wav out/a.flac"
    kit.run("voxcpm", *flags)
    assert capsys.readouterr().out.split() == ["out/a-0001.flac", "out/a-0003.flac"]
    Path("out/a-0001.flac").unlink()
    assert "a-0003.flac" in kit.refused(capsys, "voxcpm", *flags)
    assert not Path("out/a-0001.flac").exists()


def test_speech_varies_unless_a_seed_is_given(base):
    trained = script.load(base)
    first, second, third, fourth = (trained.say("do", max_len=2, **seed)[0] for seed in [{}, {}] + [{"seed": 3}] * 2)
    assert not np.array_equal(first, second) and np.array_equal(third, fourth)


def test_a_full_disk_leaves_the_earlier_file(base, monkeypatch, capsys):
    def fail_halfway(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    common.write(Path("out/a.wav"), b"earlier")
    monkeypatch.setattr(script, "write_audio", fail_halfway)
    assert "out/a.wav: cannot be written" in kit.refused(capsys, "voxcpm", SAY, "--say do --wav out/a.wav --overwrite")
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
    expected, _ = first.say("do", max_len=2, seed=0)
    shutil.rmtree("run")
    shutil.rmtree(base)
    assert np.array_equal(second.say("do", max_len=2, seed=0)[0], expected)


@pytest.mark.slow
def test_a_tiny_model_trains_and_speaks_in_bf16(base):
    flags = "--pretrained_path base --data base --num_iters 2 --precision bf16 --lora '{enable_dit: true}'"
    kit.shell("voxcpm", flags)
    kit.shell("voxcpm", flags, "--say do", kit.SPEAK)
    assert np.isfinite(kit.logged("runs/voxcpm", "loss")).all() and script.read_audio(Path("speech.wav"), 16000).any()
