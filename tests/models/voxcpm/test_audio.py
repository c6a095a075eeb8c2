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


def test_a_bad_packet_costs_only_itself():
    """FFmpeg's AAC decoder has other errors for damage than InvalidDataError."""
    data = write("a.m4a", [np.tile(TONE, 4)], "aac").read_bytes()
    with av.open("a.m4a") as file:
        packet = [packet.pos for packet in file.demux()][30]
    for byte in (0, 255):
        Path("bad.m4a").write_bytes(data[:packet] + bytes([byte]) * 8 + data[packet + 8 :])
        assert len(script.read_audio(Path("bad.m4a"), 16000)) / 16000 == pytest.approx(4, abs=0.1)


def test_doubtful_clips_are_named_and_silence_is_trimmed(base, capsys):
    room = np.random.default_rng(0).normal(0, 0.01, 48000)
    clips = {
        "fine": (TONE, "do re mi"),
        "noisy": (np.concatenate([TONE, room]), "do re mi"),
        "late": (np.concatenate([0 * room, TONE]), "do re mi"),
        "cut": (TONE[:4000], "do re mi fa sol do re mi fa sol"),
        "rushed": (TONE, "do re mi fa sol " * 3),
        "terse": (np.tile(TONE, 6), "do"),
        "quiet": (TONE / 50, "do re mi"),
        "overdriven": ((3 * TONE).clip(-1, 1), "do re mi"),
        "mute": (0 * TONE, "do re mi"),
    }
    for name, (wav_L, text) in clips.items():
        script.write_audio(Path(f"set/{name}.wav"), wav_L, 16000)
        Path(f"set/{name}.txt").write_text(text)
    kit.run("voxcpm", "--pretrained_path base --data set --num_iters 1")
    err = capsys.readouterr().err
    named = "noisy.wav ends in 3.0", "late.wav starts with 3.0", "cut.wav is dropped", "terse.wav lasts 6.0"
    named += "quiet.wav is very quiet", "overdriven.wav is clipped", "mute.wav is dropped: it is silent"
    assert [warning for warning in named if warning not in err] == []
    assert "fine.wav" not in err and "rushed.wav lasts 1.0 s, which does not fit" in err
    cfg = script.parse_args(["--data", "set", "--preset", "lora", "--val-frac", "0", "--out", "new"])
    samples, *_ = script.load_corpus(cfg, script.read_config(base), kit.device())
    lengths = {sample.clip.audio.stem: len(sample.span) for sample in samples}
    assert lengths == dict(fine=13, late=14, noisy=15, terse=75, overdriven=13, quiet=13, rushed=13)


@pytest.mark.parametrize("suffix", sorted(script.CODECS))
def test_the_suffix_picks_the_format(suffix):
    script.write_audio(path := Path(f"a{suffix}"), TONE, 16000)
    with av.open(path) as file:
        assert file.streams.audio[0].codec_context.codec.id == av.Codec(script.CODECS[suffix], "w").id
    assert len(script.read_audio(path, 16000)) == pytest.approx(16000, abs=2100)


def test_a_prompt_that_is_too_long_is_refused(base, capsys):
    script.write_audio(Path("long.wav"), np.tile(TONE, 60), 16000)
    flags = "--pretrained_path base --say do --prompt_audio long.wav --prompt_text re"
    assert "for the speech; shorten them" in kit.refused(capsys, "voxcpm", flags)


def test_from_python_a_prompt_needs_its_transcript(base):
    with pytest.raises(script.UserError, match="give both"):
        script.load(base).say("do", prompt_audio=base / "do-re.wav")
