"""Transcribing, and the word error rate. No Whisper model is downloaded."""

import json
from pathlib import Path
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import torch

import common
import train_voxcpm as script
from extras import asr


@pytest.fixture
def base(_clean_start):
    script.make_demo(Path("base"))


@pytest.fixture
def deaf(monkeypatch):
    """In Whisper's place, a recogniser that always hears "do re". Returns the lengths of the sounds that it got."""
    lengths = []

    class FakeRecogniser(asr.Recogniser):
        def __init__(self, name, *_):
            self.name, self.options = name, {}

        def transcribe(self, wav_L):
            lengths.append(len(wav_L))
            return "do re"

        def words(self, text, english):
            return text.split()

    monkeypatch.setattr(asr, "Recogniser", FakeRecogniser)
    return lengths


def texts_by_file(folder):
    faults = []
    clips = script.read_manifest(Path(folder), script.parse_args([]), faults)
    return {clip.audio.name: clip.text for clip in clips}, faults


def test_asr_cuts_at_pauses_writes_a_manifest_once_and_trains_on_the_corrected_one(base, deaf):
    speech_L = np.concatenate([0.5 * np.sin(np.arange(16000 * 9) / 7), np.zeros(16000)] * 4)
    script.write_audio(Path("talk.wav"), speech_L, 16000)
    kit.run("voxcpm", "--data talk.wav --asr whisper")
    records = [json.loads(line) for line in Path("talk.jsonl").read_text().splitlines()]
    times = [time for record in records for time in (record["start"], record["end"])]
    assert times == pytest.approx([0, 9, 10, 19, 20, 29, 30, 39], abs=0.3)
    Path("talk.jsonl").write_text(corrected := json.dumps(records[0] | {"text": "mi"}))
    kit.run("voxcpm", "--data talk.wav --asr whisper --pretrained_path base --num_iters 1")
    assert Path("talk.jsonl").read_text() == corrected and kit.logged("runs/voxcpm", "loss")


def test_the_score_has_the_base_the_tuned_model_and_the_recordings(base, deaf, capsys):
    Path("val.jsonl").write_text(json.dumps({"audio": "base/do-mi.wav", "text": "do mi"}))
    kit.run("voxcpm", "--pretrained_path base --data base --val_manifest val.jsonl --num_iters 2 --warmup_steps 0")
    capsys.readouterr()
    kit.run("voxcpm", "--score val.jsonl --asr whisper", kit.SPEAK)
    scores = json.loads(capsys.readouterr().out)
    assert [scores[name]["val_loss"] for name in ("base", "tuned")] == pytest.approx(
        kit.logged("runs/voxcpm", "val_loss")
    )
    assert [scores[name]["wer"] for name in ("base", "tuned", "recordings")] == [0.5] * 3
    assert asr.edit_distance("kitten", "sitting") == 3


def test_a_bad_file_costs_no_earlier_transcription(deaf, capsys):
    for number, name in enumerate("abc", 1):
        script.write_audio(Path(f"set/{name}.wav"), 0.5 * np.sin(np.arange(16000 * number)), 16000)
    Path("set/c.wav").rename("good.wav")
    Path("set/c.wav").write_text("no audio")
    assert "c.wav" in kit.refused(capsys, "voxcpm", "--data set --asr whisper")
    [journal] = Path("set").glob(".*")
    journal.write_bytes(journal.read_bytes()[:-3])  # as a kill in the middle of b's text leaves it
    assert not Path("set/transcribed.jsonl").exists()

    Path("good.wav").replace("set/c.wav")
    kit.run("voxcpm", "--data set --asr whisper")
    assert deaf == [16000, 32000, 32000, 48000]
    assert texts_by_file("set") == (dict.fromkeys(["a.wav", "b.wav", "c.wav"], "do re"), [])
    assert not journal.exists()


def test_new_recordings_are_transcribed_and_corrections_and_deletions_stay(deaf):
    for name in "ab":
        script.write_audio(Path(f"set/{name}.wav"), 0.5 * np.sin(np.arange(16000)), 16000)
    kit.run("voxcpm", "--data set --asr whisper")
    manifest = Path("set/transcribed.jsonl")
    manifest.write_text(manifest.read_text().splitlines()[0].replace("do re", "café"), "utf-16")
    script.write_audio(Path("set/c.flac"), 0.5 * np.sin(np.arange(8000)), 16000)
    _, [fault] = texts_by_file("set")
    assert "c.flac" in fault and "--asr" in fault
    for _ in range(2):
        kit.run("voxcpm", "--data set --asr whisper")
        assert texts_by_file("set") == ({"a.wav": "café", "c.flac": "do re"}, [])


def test_a_manifest_with_no_record_of_what_was_transcribed_may_leave_recordings_out(capsys):
    for name in "ab":
        script.write_audio(Path(f"set/{name}.wav"), np.ones(160), 16000)
    Path("set/transcribed.jsonl").write_text(json.dumps({"audio": "a.wav", "text": "do"}))
    common.NOTES.clear()
    assert texts_by_file("set") == ({"a.wav": "do"}, [])
    assert "1 recording(s) give no clip, such as set/b.wav" in capsys.readouterr().err


def test_resampling_keeps_a_tone_and_removes_what_is_too_high():
    time_L = np.arange(44100) / 44100
    wav_L = 0.5 * np.sin(2 * np.pi * 440 * time_L) + 0.3 * np.sin(2 * np.pi * 12000 * time_L)
    tone_L = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    assert np.allclose(asr.resample(wav_L, 44100), tone_L, atol=1e-4)


def recogniser(tokens_per_second):
    """The real Recogniser round a model that writes a word of this many tokens for each second."""

    def generate(features, max_new_tokens, language=None):
        if language == "en-US":
            raise ValueError("Unsupported language: en-us. Language should be one of: " + "'english', " * 99)
        assert max_new_tokens <= 444
        return torch.ones(1, min(max_new_tokens, round(tokens_per_second * len(features) / 16000)))

    class Processor:
        tokenizer = None

        def __call__(self, wav_L, **_):
            assert len(wav_L) <= 30 * 16000
            return SimpleNamespace(input_features=torch.tensor(wav_L))

        def decode(self, ids, **_):
            return " x" * len(ids)

    made = object.__new__(asr.Recogniser)
    vars(made).update(processor=Processor(), model=SimpleNamespace(generate=generate), device="cpu", options={})
    return made


@pytest.mark.parametrize(("seconds", "tokens_per_second"), [(3, 50), (15, 50), (70, 3)])
def test_a_text_of_many_tokens_is_transcribed_whole(seconds, tokens_per_second):
    text = recogniser(tokens_per_second).transcribe(np.random.default_rng(0).normal(size=16000 * seconds))
    assert len(text.split()) == pytest.approx(seconds * tokens_per_second, abs=2)


def test_an_unknown_language_is_one_short_line():
    made = recogniser(3)
    made.options = {"language": "en-US"}
    with pytest.raises(script.UserError, match="^.{20,100}--language"):
        made.transcribe(np.ones(16000))


def test_words_keep_their_vowel_signs():
    words = recogniser(3).words
    assert words("আমি ভালো আছি। తెలుగు, Cafe\u0301 你好", False) == ["আমি", "ভালো", "আছি", "తెలుగు", "café", "你", "好"]


def test_transcribing_alone_takes_no_language_from_an_earlier_run(base, monkeypatch):
    kit.run("voxcpm", "--data base --pretrained_path base --num_iters 1 --language de")
    languages = []
    monkeypatch.setattr(script, "transcribe", lambda cfg, *_: languages.append(cfg.language))
    kit.run("voxcpm", "--data base --asr whisper")
    kit.run("voxcpm", "--data base --asr whisper --language fr")
    assert languages == [None, "fr"]
