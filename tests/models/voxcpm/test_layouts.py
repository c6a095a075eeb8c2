"""The same clips in each layout that speech data comes in."""

import csv
import json
from pathlib import Path

import kit
import numpy as np
import pytest

import common
import train_voxcpm as script

TEXTS = ['She said "do", twice.', "re mi", "fa; sol"]
SECONDS = [1.0, 0.5, 1.25]


def read_clips(path, *flags):
    faults = []
    return script.read_manifest(Path(path), script.parse_args(flags), faults), faults


def sound(number):
    return 0.5 * np.sin(np.arange(int(16000 * SECONDS[number])) * (number + 1) / 9)


def write_clips(folder):
    for number in range(3):
        script.write_audio(Path(folder, f"c{number}.wav"), sound(number), 16000)


def write_layouts():
    write_clips("lj/wavs")
    Path("lj/metadata.csv").write_text("".join(f'c{n}|"raw| {text}\n' for n, text in enumerate(TEXTS)))
    write_clips("hf/data")
    with open("hf/metadata.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [("file_name", "transcription"), *((f"data/c{n}.wav", t) for n, t in enumerate(TEXTS))]
        )
    write_clips("hf-json/train")
    records = [{"file_name": f"c{n}.wav", "text": text} for n, text in enumerate(TEXTS)]
    Path("hf-json/train/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    write_clips("cv/clips")
    rows = "".join(f"x\tc{n}.wav\t{text}\t2\n" for n, text in enumerate(TEXTS))
    Path("cv/validated.tsv").write_text("client_id\tpath\tsentence\tup_votes\n" + rows)

    gap = np.zeros(8000)
    times = [(0.5, 1.5), (2.0, 2.5), (3.0, 4.25)]
    for folder in ("srt", "vtt", "times"):
        script.write_audio(
            Path(folder, "talk.wav"), np.concatenate([x for n in range(3) for x in (gap, sound(n))]), 16000
        )
    cues = list(zip(times, TEXTS, strict=True))
    srt = "".join(
        f"1\n00:00:{a:06.3f} --> 00:00:{b:06.3f}\n".replace(".", ",") + f"<i>{t}</i>\n\n" for (a, b), t in cues
    )
    Path("srt/talk.srt").write_bytes(srt.replace("\n", "\r\n").encode("utf-16"))
    vtt = "".join(
        f"00:{a:06.3f} --> 00:{b:06.3f} align:start\n<v Ann>{t.replace(' ', chr(10))}\n\n" for (a, b), t in cues
    )
    Path("vtt/talk.en.vtt").write_text(f"WEBVTT\n\nNOTE a remark\n\n00:00.000 --> 00:00.400\n[Music]\n\n{vtt}")
    records = [{"audio": "talk.wav", "text": text, "start": a, "end": b} for (a, b), text in cues]
    Path("times/list.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = ["lj/metadata.csv", "hf/metadata.csv", "cv/validated.tsv", "srt/talk.wav", "times/list.jsonl"]
    return ["lj", "hf", "hf-json", "cv", "srt", "vtt", *files]


def test_each_layout_gives_the_same_texts_and_patches(base):
    config = script.read_config(base)
    expected = None
    for path in write_layouts():
        clips, faults = read_clips(path)
        assert ([clip.text for clip in clips], faults) == (TEXTS, []), path
        _, _, patches_APD, _ = script.load_corpus(script.parse_args(["--data", path]), config, kit.device())
        expected = np.array(patches_APD) if expected is None else expected
        assert np.array_equal(patches_APD, expected), path


def test_a_long_recording_is_not_decoded_for_each_segment_and_may_outlast_the_limit_of_a_clip(base, monkeypatch):
    write_layouts()
    decode, calls = script.decode_audio, []
    monkeypatch.setattr(script, "MAX_SECONDS", 1.5)
    monkeypatch.setattr(script, "decode_audio", lambda *args: calls.append(args) or decode(*args))
    kit.run("voxcpm", "--pretrained_path base --data srt --num_iters 1")
    assert len(calls) == 2  # to check it, and to encode it


def test_overlapping_segments_are_cut_and_one_past_the_end_is_named():
    write_clips(".")
    spans = [script.Sound(Path("c0.wav"), *times) for times in ((0.25, 0.5), (0.0, 0.75), (0.5, 0.625))]
    whole_L = script.read_audio(Path("c0.wav"), 16000)
    for span, wav_L in script.read_sounds(Path("c0.wav"), 16000, spans):
        assert np.array_equal(wav_L, whole_L[int(16000 * span.start) : int(16000 * span.end)])
    with pytest.raises(script.UserError, match="in seconds"):
        list(script.read_sounds(Path("c0.wav"), 16000, [script.Sound(Path("c0.wav"), 250, 500)]))


def test_an_unknown_layout_gives_a_few_errors_and_a_count(base, capsys):
    for n in range(30):
        script.write_audio(Path(f"set/{n}.wav"), sound(1), 16000)
    with pytest.raises(SystemExit):
        kit.run("voxcpm", "--pretrained_path base --data set")
    err = capsys.readouterr().err
    assert err.count("has no .txt") == 6 and "30 problems in all" in err


def test_spaces_round_cells_and_on_blank_lines_are_not_content():
    write_clips("hf")
    Path("hf/metadata.csv").write_text("file_name, text\nc0.wav, do\n   \nc1.wav, re mi\n")
    clips, faults = read_clips("hf")
    assert ([clip.text for clip in clips], faults) == (["do", "re mi"], [])


def test_a_field_that_is_not_used_is_named(capsys):
    write_clips("set")
    Path("set/a.jsonl").write_text(json.dumps(dict(audio="c0.wav", text="do", duration=1, start_time=0.5)))
    read_clips("set/a.jsonl")
    assert "not used: start_time\n" in capsys.readouterr().err


def test_a_list_whose_cells_have_another_meaning_is_refused():
    write_clips("set")
    Path("set/b.list").write_text("c0.wav|ann|en|do\n")
    with pytest.raises(script.UserError, match="b.list:1: no known layout"):
        read_clips("set/b.list")


@pytest.mark.parametrize("listed", [False, True])
def test_held_out_splits_in_a_folder_are_left_out_and_counted(listed, capsys):
    common.NOTES.clear()
    splits = "train", "dev", "Test", "validation"
    for split in splits:
        script.write_audio(Path("set", split, "a.wav"), sound(0), 16000)
        if not listed:
            Path("set", split, "a.txt").write_text(split)
    if listed:
        Path("set/metadata.csv").write_text("file_name,text\n" + "".join(f"{name}/a.wav,{name}\n" for name in splits))
    assert [clip.text for clip in read_clips("set")[0]] == ["train"]
    assert "3 held-out file(s)" in capsys.readouterr().err
    assert len(read_clips("set", "--train-on-held-out")[0]) == 4
    if not listed:
        assert [clip.text for clip in read_clips("set/dev")[0]] == ["dev"]


def test_a_video_with_a_transcript_is_read_beside_audio():
    write_clips("set")
    Path("set/c2.wav").rename("set/c2.mkv")  # FFmpeg goes by the content
    for n, text in enumerate(TEXTS):
        Path(f"set/c{n}.txt").write_text(text)
    assert [clip.text for clip in read_clips("set")[0]] == TEXTS


@pytest.mark.parametrize("name", ["a.txt", "a.srt", "list.jsonl.gz"])
def test_an_enormous_text_file_is_refused(name):
    script.write_audio(Path("set/a.wav"), sound(0), 16000)
    with common.opener(path := Path("set", name))(path, "wt") as file:
        file.write("\n" * 11_000_000)
    try:
        _, [fault] = read_clips(path if "gz" in name else path.parent, "--encoding=utf-8")
    except script.UserError as error:
        fault = str(error)
    assert f"{name}: has more than" in fault
