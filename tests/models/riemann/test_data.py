import itertools
import json
from pathlib import Path

import av
import kit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import common
import train_riemann as script


def corpus():
    cfg = script.parse_args(["--tokenizer", "bpe:300"])
    tokenizer = script.load_tokenizer(cfg, found := script.find_corpus(cfg))
    return script.encode_files(cfg, found, tokenizer)[0].tolist(), tokenizer


def test_tokenizing_in_passages_equals_tokenizing_each_document_whole():
    book = "".join(f"Sentence  {n}, it's said.\n\n" if n % 3 else f"é{n} " for n in range(50_000)) + "\n"
    common.write(Path("data/a.TXT"), book.replace("\n", "\r\n").encode("utf-16"))
    common.write(Path("data/b.jsonl"), b'{"text": "One."}\n\n{"text": "Two."}')
    tokens, tokenizer = corpus()
    assert tokens == [i for ids in tokenizer.encode([book, "One.", "Two."]) for i in (*ids, tokenizer.eos)]


def test_the_named_corpus_hides_the_other_files():
    common.write(Path("data/pretrain_corpus.txt"), b"This.\n")
    common.write(Path("data/other.txt"), b"Not that.\n")
    tokens, tokenizer = corpus()
    assert tokenizer.core.decode(tokens) == "This.\n"


def test_a_bad_record_is_named_by_line(capsys):
    common.write(Path("data/b.jsonl"), b'{"text": "One."}\n\n{"body": "Two."}')
    assert 'b.jsonl:3: the field "text"' in kit.refused(capsys, "riemann", "--stage tiny0 --tokenizer bpe:300")


@given(st.integers(1, 20), st.integers(1, 6), st.booleans(), st.integers(0, 12))
def test_batches_cover_each_epoch_and_resume_anywhere(sequences, size, shuffle, stop):
    cfg = script.Config(seed=3, epochs=3, batch_size=size, shuffle=shuffle, carry_over=False)
    batches = [batch.tolist() for batch in script.micro_batches(cfg, sequences, 0)]
    epochs = np.reshape([*itertools.chain(*batches)], (3, sequences))
    assert ((np.sort(epochs) if shuffle else epochs) == np.arange(sequences)).all()
    assert [batch.tolist() for batch in script.micro_batches(cfg, sequences, sum(map(len, batches[:stop])))] == batches[
        stop:
    ]


@pytest.mark.parametrize("frames", [3, 200])
def test_frames_span_the_clip(frames):
    kit.write_clip("a clip.MP4", frames)
    levels = script.read_frames(Path("a clip.MP4"), "here").mean((1, 2, 3))
    assert len(levels) == 8 and levels[0] < 10 and levels[-1] > 200 and (np.diff(levels) >= 0).all()


def test_clips_train_and_are_captioned_and_a_damaged_one_is_named(capsys):
    Path("clips").mkdir()
    kit.write_clip("clips/a.mp4", 5)
    Path("clips/list.jsonl").write_text(json.dumps({"name": "a", "video": "a.mp4", "prompt": "It brightens."}))
    flags = "--multimodal-data clips/list.jsonl --multimodal-every 1 --max-steps 60"
    flags += " --dropout 0 --eval-every 99 --save-every 99"
    kit.tiny("riemann", "out", flags)
    capsys.readouterr()
    kit.run("riemann", "--out out --generate --video clips/a.mp4 --temperature 0")
    assert capsys.readouterr().out == "It brightens.\n"
    Path("clips/a.mp4").write_bytes(np.random.default_rng(0).bytes(5000))
    assert "list.jsonl:1: cannot read" in kit.refused(capsys, "riemann", kit.TINY["riemann"], flags)


def write_video(path, frames, times, rotation=0):
    with av.open(path, "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = time
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_a_clip_with_a_rotation_tag_is_read_upright(turns):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16, :16] = 255
    write_video("upright.mp4", [upright] * 2, [0, 1])
    write_video("phone.mp4", [np.rot90(upright, -turns)] * 2, [0, 1], rotation=90 * turns)
    ours, expected = (script.read_frames(Path(name), "here").astype(int) for name in ("phone.mp4", "upright.mp4"))
    assert np.abs(ours - expected).mean() < 3


def test_frames_are_even_in_time_when_the_frame_rate_varies():
    times = [*range(40), 40, 159]  # a burst of dark frames, and a bright one that stays for three quarters of the clip
    write_video("a.mp4", [np.full((32, 32, 3), 250 * (time >= 40), np.uint8) for time in times], times)
    assert (script.read_frames(Path("a.mp4"), "here").mean((1, 2, 3)) > 100).tolist() == [False] * 2 + [True] * 6


def test_the_tokenizer_learns_from_a_bounded_amount_of_unspaced_text():
    rng = np.random.default_rng(0)
    texts = ["".join(map(chr, rng.integers(0x4E00, 0x5E00, 16000))) for _ in range(100)]  # 4.8 MB
    assert 1e6 < len("".join(script.leading_texts(texts)).encode()) < 2.1e6


def write_parquet(path, **columns):
    """With a column of nanosecond times, which cannot be read into Python."""
    pyarrow = pytest.importorskip("pyarrow")
    times = pyarrow.array([1] * len(next(iter(columns.values()))), pyarrow.timestamp("ns"))
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns | {"made_at": times}), path)
    return [Path(path)]


def test_only_the_parquet_columns_in_use_are_read(capsys):
    cfg = script.parse_args([])
    assert list(script.passages(cfg, write_parquet("a.parquet", text=["A.", "B."]))) == [("A.", True), ("B.", True)]
    files = write_parquet("b.parquet", prompt=["Hi"], response=["Ho"])
    assert list(script.read_chats(cfg, files)) == [[("user", "Hi"), ("assistant", "Ho")]]
    assert '1 "made_at" field(s) are not used' in capsys.readouterr().err


def test_a_folder_is_read_whole_less_its_hidden_files_and_test_split():
    for name in ("about.txt", "books/a.txt", "books/.b.txt", "books/test.txt", "notes.md"):
        kit.write(f"data/{name}", name)
    kit.write("data/web/part.jsonl", '{"text": "A record."}')
    tokens, tokenizer = corpus()
    assert tokenizer.core.decode(tokens) == "about.txt\nbooks/a.txt\nA record."


SMALL = "--stage tiny0 --seq-len 8 --lr 1e-2 --steps 2"


def test_held_out_blocks_are_spread_over_a_sorted_list_and_one_block_is_its_tail(monkeypatch):
    kit.write("data/names.txt", "".join(f"{letter * 9}\n" * 100 for letter in "abcdefghij"))
    validated = []
    monkeypatch.setattr(
        script, "evaluate", lambda _, batches, __: validated.append(np.concatenate([*batches])) or (1, 1)
    )
    for out, flags in dict(spread="--val-batches 3", tail="--val-blocks 1 --val-batches 0").items():
        kit.run("riemann", SMALL, "--tokenizer bpe:257 --val-frac 0.2 --steps 0", flags, "--out", out)
        letters = set(script.load(out).tokenizer.core.decode(validated.pop().flatten().tolist())) - {"\n"}
        assert letters == set("abcdefghij" if out == "spread" else "ij")


@given(st.lists(st.integers(1, 900), min_size=1, max_size=6), st.floats(0.01, 0.9), st.integers(2, 9))
def test_the_two_parts_hold_each_character_and_each_end_once(lengths, fraction, blocks):
    characters = map(chr, itertools.count(0x4E00))
    texts = ["".join(itertools.islice(characters, length)) for length in lengths]
    files = [kit.write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))]
    cfg = script.Config(text_key="text", encoding="utf-8", val_frac=fraction, val_blocks=blocks)
    train, val = (list(script.read_part(cfg, script.Corpus(Path(), files, part))) for part in ("train", "val"))
    assert "".join(text + "|" * ends for text, ends in sorted(train + val)) == "|".join([*texts, ""])
    assert abs(sum(len(text) for text, _ in val) - fraction * sum(lengths)) <= blocks


def test_held_out_text_changes_neither_the_learned_tokenizer_nor_a_weight():
    for out, word in dict(first="xyxy", second="zzzz").items():  # the two blocks are the middle fifth of each half
        kit.write("data/a.txt", ("The cat sat down. Yes.  \n" * 16 + word * 50 + "The cat sat down. Yes.  \n" * 16) * 2)
        kit.run("riemann", SMALL, "--tokenizer bpe:270 --val-frac 0.21 --val-blocks 2 --shuffle --out", out)
    kit.assert_identical(kit.weights("riemann", "first"), kit.weights("riemann", "second"))
    assert Path("first/tokenizer.json").read_bytes() == Path("second/tokenizer.json").read_bytes()
    assert kit.logged("first", "val_loss") != kit.logged("second", "val_loss")


def test_a_resume_cannot_hold_out_trained_text(capsys):
    kit.tiny("riemann", "out", "--stop-at 1")
    assert "--val-frac was 0.02, is 0.5" in kit.refused(capsys, "riemann", "--continue out --val-frac 0.5")
