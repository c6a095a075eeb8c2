"""Recordings that would train a wrong model, and speech on its way out."""

from pathlib import Path

import av
import kit
import numpy as np
import pytest

import train_voxcpm as script

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)).astype(np.float32)


def write(path, channels, codec="pcm_f32le", rate=16000):
    layout = ["mono", "stereo"][len(channels) - 1]
    frame = av.AudioFrame.from_ndarray(np.stack(channels), "fltp", layout)
    frame.sample_rate = rate
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.mux([*stream.encode(frame), *stream.encode()])
    return Path(path)


@pytest.mark.parametrize(
    ("channels", "named"), [([TONE, -0.9 * TONE], "cancel"), ([TONE * 2**15], "32,768"), ([TONE * 2**31], "divided")]
)
def test_cancelling_channels_and_floats_on_an_integer_scale_are_repaired(channels, named, capsys):
    assert np.allclose(script.read_audio(write("a.wav", channels), 16000), TONE, atol=1e-5)
    assert named in capsys.readouterr().err


def test_mp3_files_joined_end_to_end_are_read_whole():
    parts = write("a.mp3", [TONE], "libmp3lame"), write("b.mp3", [TONE, TONE], "libmp3lame", 32000)
    Path("joined.mp3").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert len(script.read_audio(Path("joined.mp3"), 16000)) / 16000 == pytest.approx(1.5, abs=0.2)


def test_doubtful_clips_are_named_and_silence_is_trimmed(base, capsys):
    room = np.random.default_rng(0).normal(0, 0.01, 48000)
    clips = {
        "fine": (TONE, "do re mi"),
        "noisy": (np.concatenate([TONE, room]), "do re mi"),
        "late": (np.concatenate([0 * room, TONE]), "do re mi"),
        "cut": (TONE[:4000], "do re mi fa sol do re mi fa sol"),
        "rushed": (TONE, "do re mi fa sol " * 3),
        "terse": (np.tile(TONE, 6), "do"),
    }
    for name, (wav_L, text) in clips.items():
        script.write_audio(Path(f"set/{name}.wav"), wav_L, 16000)
        Path(f"set/{name}.txt").write_text(text)
    kit.run("voxcpm", "--pretrained_path base --data set --num_iters 1")
    err = capsys.readouterr().err
    assert all(
        warning in err
        for warning in ("noisy.wav ends in 3.0", "late.wav starts with 3.0", "cut.wav lasts 0.2", "terse.wav lasts 6.0")
    )
    assert "fine.wav" not in err and "rushed.wav lasts 1.0 s, which does not fit" in err
    cfg = script.parse_args(["--data", "set", "--trim-silence"])
    samples, *_ = script.load_corpus(cfg, script.read_config(base), kit.device())
    assert [len(sample.span) for sample in samples] == [13, 14, 15, 13, 75]  # all but cut, which cannot hold its text


def test_a_tuning_that_makes_the_model_worse_says_so(base, capsys):
    kit.run("voxcpm", "--pretrained_path base --data base --val-frac 0.1 --num_iters 2 --warmup_steps 0 --lr 1")
    assert "the model got worse" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", sorted(script.CODECS))
def test_the_suffix_picks_the_format(suffix):
    script.write_audio(path := Path(f"a{suffix}"), TONE, 16000)
    with av.open(path) as file:
        assert file.streams.audio[0].codec_context.codec.id == av.Codec(script.CODECS[suffix], "w").id
    assert len(script.read_audio(path, 16000)) == pytest.approx(16000, abs=2100)


def test_a_long_text_is_spoken_in_parts_that_continue_the_first(base, monkeypatch):
    sample, calls = script.sample, []
    monkeypatch.setattr(script, "sample", lambda *args: calls.append(args[1:3]) or sample(*args))
    Path("story.txt").write_text("do re mi. " * 30 + "\n\n" + "fa " * 50)
    kit.run("voxcpm", "--pretrained_path base --say-file story.txt --wav story.mp3", kit.SPEAK)
    first, *later = (ids for ids, _ in calls)
    assert all(ids[: len(first) - 1] == first[:-1] and ids[-2:] == [-1, -1] for ids in later)
    assert len(first) - 1 + sum(len(ids) - len(first) - 2 for ids in later) == 4 * 30 + 50  # every token, once
    assert all(prompt.equal(calls[1][1]) for _, prompt in calls[1:])


def test_many_lines_go_into_many_files(base, capsys):
    Path("lines.txt").write_text("do\n\nre mi\n")
    for _ in range(2):
        kit.run("voxcpm", "--pretrained_path base --say-lines lines.txt --wav out/a.flac", kit.SPEAK)
        assert capsys.readouterr().out.split() == ["out/a-0001.flac", "out/a-0003.flac"]


def test_a_prompt_that_is_too_long_is_refused(base, capsys):
    script.write_audio(Path("long.wav"), np.tile(TONE, 60), 16000)
    flags = "--pretrained_path base --say do --prompt_audio long.wav --prompt_text re"
    assert "for the speech; shorten them" in kit.refused(capsys, "voxcpm", flags)


def test_from_python_a_prompt_needs_its_transcript(base):
    with pytest.raises(script.UserError, match="give both"):
        script.load(base).say("do", prompt_audio=base / "do-re.wav")


def test_resampling_keeps_a_tone_and_removes_what_is_too_high():
    time_L = np.arange(44100) / 44100
    wav_L = 0.5 * np.sin(2 * np.pi * 440 * time_L) + 0.3 * np.sin(2 * np.pi * 12000 * time_L)
    assert np.allclose(script.resample(wav_L, 44100, 16000), TONE, atol=1e-4)
