"""What is spoken in a cue, and when."""

import json
from pathlib import Path

import av
import numpy as np
import pytest

import common
import train_voxcpm as script

ROLLING = """WEBVTT

00:00:00.100 --> 00:00:01.990 align:start
\x20
open<00:00:00.500><c> the</c><00:00:00.900><c> gate</c>

00:00:01.990 --> 00:00:02.000
open the gate
\x20

00:00:02.000 --> 00:00:03.990
open the gate
and<00:00:02.500><c> wait</c>

00:00:03.990 --> 00:00:04.000
and wait
\x20

00:00:04.000 --> 00:00:06.000
and wait
outside
"""


@pytest.fixture(autouse=True)
def _recording(_clean_start):
    common.NOTES.clear()
    script.write_audio(Path("talk.wav"), np.zeros(160), 16000)


def read(text, name="talk.srt"):
    Path(name).write_text(text, "utf-8")
    return read_clips(name)


def read_clips(path):
    faults = []
    clips = script.read_manifest(Path(path), script.parse_args([]), faults)
    if faults:
        raise script.UserError(faults)
    return clips


def timed(*cues):
    return "".join(f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)


def srt(*texts):
    return "".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{text}\n\n" for n, text in enumerate(texts, 1))


def test_rolling_captions_give_each_line_once():
    clips = [(clip.start, clip.end, clip.text) for clip in read(ROLLING, "talk.en.vtt")]
    assert clips == [(0.1, 1.99, "open the gate"), (2, 3.99, "and wait"), (4, 6, "outside")]


def test_captions_that_roll_in_three_lines_do_too():
    assert [clip.text for clip in read(srt("a", "a\nb", "a\nb\nc", "b\nc\nd"))] == list("abcd")


@pytest.mark.parametrize("newline", ["\n", "\n\n", " \n"])
def test_repeated_words_numbers_and_markup_are_all_read(newline, capsys):
    texts = ["No.", "No.", "42", "-5 at night", "At 9:30 I left."]
    clips = read(srt(*texts, '{\\an8}<font color="red"><i>Tom &amp; I</i></font> [sighs]').replace("\n", newline))
    assert [clip.text for clip in clips] == [*texts, "Tom & I"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("cue", "spoken"),
    [
        ("(phone rings)", None),
        ("♪ happy birthday ♪", None),
        ("DR. LEE: (softly) Sit down.", "Sit down."),
        ("- Ready?\n- Yes.", "Ready? Yes."),
        ("&gt;&gt; Take a < 1 and b > 2.", "Take a < 1 and b > 2."),
        ("one<br/>two", "one two"),
        ("Anna: Hello.", None),
        ("Ann Lee: Hello.\nAnn Lee: Come in.", "Hello. Come in."),
        ("He said: go.", "He said: go."),
        ("It costs (coughs) less.", None),
        ("（笑声）你好", "你好"),
        ("【音乐】", None),
        ("小明：你好\n小明：再见", "你好 再见"),
        ("我们大家都说：你好", "我们大家都说：你好"),
        ("<ruby>猫<rt>ねこ</rt></ruby>です", "猫です"),
    ],
)
def test_what_is_not_spoken_goes_and_a_cue_that_is_left_out_is_counted(cue, spoken, capsys):
    assert [clip.text for clip in read(srt(cue, "fine"))] == [*filter(None, [spoken]), "fine"]
    assert ("talk.srt: 1 cue(s)" in capsys.readouterr().err) == (spoken is None)


def test_cues_that_overlap_become_one_clip():
    clips = read(timed((0, 3, "one"), (2, 4, "two"), (4, 9, "three"), (5, 6, "yes"), (10, 11, "a"), (10, 11, "b")))
    assert [(clip.start, clip.end, clip.text) for clip in clips] == [
        (0, 4, "one two"),
        (4, 9, "three yes"),
        (10, 11, "a b"),
    ]


def test_in_an_endless_chain_of_overlaps_each_clip_has_just_the_words_that_start_in_it():
    clips = read(timed(*((second, second + 5, f"w{second}") for second in range(0, 54, 3))))
    assert len(clips) > 1 and max(clip.end - clip.start for clip in clips) <= 20
    for clip in clips:
        assert clip.text.split() == [f"w{second}" for second in range(0, 54, 3) if clip.start <= second < clip.end]


def test_subtitles_with_several_tags_go_to_the_recording_of_the_longest_name():
    script.write_audio(Path("talk.2.wav"), np.zeros(160), 16000)
    Path("talk.en.sdh.srt").write_text(srt("first"))
    Path("talk.2.en.srt").write_text(srt("second"))
    assert {clip.audio.name: clip.text for clip in read_clips(".")} == {"talk.wav": "first", "talk.2.wav": "second"}
    assert [clip.text for clip in read_clips("talk.wav") + read_clips("talk.en.sdh.srt")] == ["first"] * 2


@pytest.mark.parametrize("suffix", [".wav", ".webm"])
def test_two_languages_are_refused_by_name_unless_one_is_given(suffix):
    Path("talk.txt").write_text("words")
    common.write(Path(f"film{suffix}"), Path("talk.wav"))
    for language in ("en", "de"):
        Path(f"film.{language}.vtt").write_text(srt(language))
    with pytest.raises(script.UserError, match="film.de.vtt and film.en.vtt"):
        read_clips(".")
    assert [clip.text for clip in read_clips("film.de.vtt")] == ["de"]


def write_video(starts):
    """Second N of its sound has the level N / 10, and begins at starts[N] on the container's clock."""
    Path("talk.wav").unlink()
    with av.open("talk.mkv", "w") as file:
        video = file.add_stream("mpeg4", rate=1, width=16, height=16)
        audio = file.add_stream("pcm_f32le", rate=16000, layout="mono")
        file.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
        for second, start in enumerate(starts):
            frame = av.AudioFrame.from_ndarray(np.full((1, 16000), second / 10, np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 16000 * start
            file.mux(audio.encode(frame))


def level(clip):
    [(_, wav_L)] = script.read_sounds(clip.audio, 16000, [clip.sound])
    return wav_L.mean()


def test_cues_are_on_the_container_s_clock_and_a_manifest_on_the_sound_s():
    write_video([2, 3, 4, 5])
    clips = read(srt("before the sound", "zero", "one", "two"))
    assert {clip.text: level(clip) for clip in clips} == pytest.approx({"zero": 0, "one": 0.1, "two": 0.2})
    [clip] = read(json.dumps(dict(audio="talk.mkv", text="three", start=3, end=4)), "list.jsonl")
    assert level(clip) == pytest.approx(0.3)


def test_a_gap_in_the_sound_becomes_silence_and_later_cues_fit():
    write_video([0, 1, 4, 5])
    clips = read(srt("one", "gap", "more gap", "two", "three"))
    assert [level(clip) for clip in clips] == pytest.approx([0.1, 0, 0, 0.2, 0.3])
