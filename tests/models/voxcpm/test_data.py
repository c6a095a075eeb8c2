import json
from pathlib import Path

import av
import kit
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import common
import train_voxcpm as script


def tone(seconds, rate=16000):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def manifest(*lines):
    common.write(Path("set/list.jsonl"), "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines).encode())
    return "--pretrained_path base --train_manifest set/list.jsonl --num_iters 1"


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels"),
    [
        ("a.wav", "pcm_s16le", 8000, 1),
        ("a.WAV", "pcm_s24le", 44100, 2),
        ("a.wav", "pcm_f32le", 48000, 1),
        ("a.flac", "flac", 22050, 2),
        ("a.mp3", "libmp3lame", 44100, 1),
        ("a.m4a", "aac", 48000, 2),
        ("a.ogg", "libopus", 48000, 1),
    ],
)
def test_any_format_rate_and_channel_count_gives_the_same_tone(name, codec, rate, channels):
    layout = ["mono", "stereo"][channels - 1]
    frame = av.AudioFrame.from_ndarray(
        tone(2, rate) * np.float32([[1]] if channels == 1 else [[1.5], [0.5]]), "fltp", layout
    )
    frame.sample_rate, frame.pts = rate, 0
    with av.open(name, "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.mux([*stream.encode(frame), *stream.encode()])
    wav_L = script.read_audio(Path(name), 16000)
    assert 0 <= len(wav_L) - 32000 <= 400 * (codec == "aac")  # AAC pads to whole frames
    assert np.abs(wav_L[:32000] - tone(2))[1000:-1000].mean() < 0.02


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 60), st.binary(max_size=8), st.integers(0, 400))
def test_a_damaged_clip_gives_sound_or_a_clear_error(at, junk, length):
    script.write_audio(Path("a.wav"), tone(0.01), 16000)
    data = Path("a.wav").read_bytes()
    Path("a.wav").write_bytes((data[:at] + junk + data[at + len(junk) :])[:length])
    try:
        assert np.isfinite(script.read_audio(Path("a.wav"), 16000)).all()
    except common.UserError as error:
        assert "a.wav" in str(error)


def test_every_fault_is_listed_by_line_before_the_weights_load(base, capsys):
    for path in ("set/beside.wav", "here.wav"):
        script.write_audio(Path(path), tone(1), 16000)
    script.write_audio(Path("set/empty.wav"), tone(0), 16000)
    (base / "model.safetensors").write_bytes(b"never read")
    lines = [{"audio": name, "text": "do"} for name in ("beside.wav", "gone.wav", "empty.wav", "here.wav")]
    flags = manifest("{broken", {"audio": "beside.wav"}, *lines, lines[0] | {"ref_audio": "here.wav"})
    with pytest.raises(SystemExit, match="2"):
        kit.run("voxcpm", flags)
    err = capsys.readouterr().err
    assert [n for n in range(1, 8) if f"list.jsonl:{n}:" in err] == [1, 2, 4, 5, 7]


@pytest.mark.slow
def test_long_and_trailing_clips_are_named_before_the_first_step(base, capsys):
    clips = {"short": tone(1), "long": tone(30), "trailing": np.concatenate([tone(1), 0 * tone(3)])}
    for name, wav_L in clips.items():
        script.write_audio(Path(f"set/{name}.wav"), wav_L, 16000)
    flags = manifest(*({"audio": f"{name}.wav", "text": "do"} for name in clips))
    kit.run("voxcpm", flags, "--max_batch_tokens 100")
    before = capsys.readouterr().err.split("step 1/")[0]
    assert "long.wav is dropped" in before and "trailing.wav ends in 3.0 s" in before and "2 clips" in before
    kit.run(
        "voxcpm",
        flags,
        "--train-on-held-out --val_manifest set/list.jsonl --max_batch_tokens 100 --batch_size 2 --out validated",
    )
    before = capsys.readouterr().err.split("step 0/")[0]
    assert "2 held out" in before
    assert "2 usable clip(s)" in kit.refused(capsys, "voxcpm", flags, "--max_batch_tokens 100 --batch_size 3 --out b")
    assert "is 48000, but this model takes 16000" in kit.refused(capsys, "voxcpm", flags, "--sample_rate 48000")


@given(st.integers(1, 20), st.integers(1, 5), st.integers(0, 30))
def test_an_epoch_yields_whole_batches_of_distinct_clips_and_resumes_anywhere(extra, size, stop):
    cfg, clips = script.Config(seed=1, batch_size=size), list(range(size + extra))
    stream = script.micro_batches(cfg, clips, 0, 0)
    drawn = [next(stream) for _ in range(40)]
    first = [clip for epoch, _, batch in drawn if epoch == 0 for clip in batch]
    assert len(set(first)) == len(first) == len(clips) // size * size
    assert next(script.micro_batches(cfg, clips, *drawn[stop][:2])) == drawn[stop + 1]
