"""Transcribing, and the word error rate. No Whisper model is downloaded."""

import json
from pathlib import Path
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import torch

import train_voxcpm as script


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
    assert script.edit_distance("kitten", "sitting") == 3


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
    assert [clip.text for clip in script.read_manifest(Path("set"), None, False)[0]] == ["do re"] * 3
    assert not journal.exists()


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

    made = object.__new__(script.Recogniser)
    vars(made).update(processor=Processor(), model=SimpleNamespace(generate=generate), where="cpu", options={})
    return made


@pytest.mark.parametrize(("seconds", "tokens_per_second"), [(3, 50), (15, 50), (70, 3)])
def test_a_text_of_many_tokens_is_transcribed_whole(seconds, tokens_per_second):
    [text] = recogniser(tokens_per_second).transcribe([np.random.default_rng(0).normal(size=16000 * seconds)])
    assert len(text.split()) == pytest.approx(seconds * tokens_per_second, abs=2)


def test_an_unknown_language_is_one_short_line():
    made = recogniser(3)
    made.options = {"language": "en-US"}
    with pytest.raises(script.UserError, match="^.{20,100}--asr-language"):
        list(made.transcribe([np.ones(16000)]))


def test_words_keep_their_vowel_signs():
    words = recogniser(3).words
    assert words("আমি ভালো আছি। తెలుగు, Cafe\u0301 你好", False) == ["আমি", "ভালো", "আছি", "తెలుగు", "café", "你", "好"]
