import string
from collections import Counter
from pathlib import Path

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_chargclm as script


def spelled(ids, chars=string.printable):
    return "".join(chars[i - 3] for i in ids if i >= 3)


def corpus(path, chars=string.printable):
    ids, facts = script.encode_files(script.parse_args([]), Path(path), chars)
    assert ids[-1] == script.EOS
    return spelled(ids, facts["chars"])


def test_typography_folds_and_the_rest_is_counted():
    tally = Counter()
    assert spelled(script.encode("“Œuvre”—l’été… ☃", string.printable, tally)) == '"OEuvre"-l\'ete... '
    assert (tally["folded"], tally["dropped"]) == (8, 1)


@given(st.text(st.characters(exclude_categories=["No", "Lm", "Sm", "Cs"])))  # raised and lowered ones fold in runs
def test_encoding_equals_taking_one_character_at_a_time(text):
    plain = [c if c in string.printable else script.fold(c) for c in text]
    expected = "".join(part for part in plain if set(part) <= set(string.printable))
    assert spelled(script.encode(text, string.printable, Counter())) == expected


@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 30), st.integers(0, 5))
def test_an_epoch_deals_no_window_twice(windows, size, cap, epoch):
    cfg = script.Config(seed=1, micro_batch_size=size, steps_per_epoch=cap)
    batches = script.epoch_batches(cfg, windows, epoch)
    assert len({int(n) for batch in batches for n in batch}) == sum(map(len, batches)) == min(windows, size * cap)
    assert all(len(batch) == size for batch in batches[:-1]) and len(batches[-1])


def test_a_folder_is_read_in_order_however_its_files_were_saved():
    Path("my books").mkdir()
    Path("my books/b é.TXT").write_bytes("two\r\nlines".encode("utf-16"))
    Path("my books/a.txt").write_bytes("café\n".encode("cp1252"))
    Path("my books/notes.md").write_text("not this")
    assert corpus("my books") == "cafe\n\ntwo\nlines\n\n"


def test_another_script_is_refused_until_the_data_gives_the_vocabulary(capsys):
    text = "".join(map(chr, range(0x4E00, 0x4F40))) + "\n"  # more than a byte can number
    Path("han.txt").write_text(text)
    assert "--charset auto" in kit.refused(capsys, "chargclm", "--data han.txt")
    assert corpus("han.txt", None) == text + "\n"


def test_one_long_line_is_whole():
    Path("line.txt").write_text("naïve " * 500_000)
    assert corpus("line.txt") == "naive " * 500_000 + "\n\n"


@pytest.mark.parametrize("text", ["", "too short"])
def test_too_little_text_is_refused(text, capsys):
    Path("small.txt").write_text(text)
    assert "small.txt" in kit.refused(capsys, "chargclm", "--data small.txt")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x ≠ y", "x != y"),
        ("£5 or €6", "GBP5 or EUR6"),
        ("x =\u0338 y", "x =/ y"),
        ("x ≮ y", "x  y"),
        ("2¾ cups", "2 3/4 cups"),
        ("5² and 10⁻²³", "5^2 and 10^-23"),
        ("H₂O, C₁₂", "H_2O, C_12"),
        ("2×3 ≤ 7", "2x3 <= 7"),
        ("ﬁancé", "fiance"),
    ],
)
def test_folding_keeps_the_meaning(text, expected):
    assert spelled(script.encode(text, string.printable, Counter())) == expected


def test_lost_accents_are_counted_with_the_flag_that_keeps_them(capsys):
    Path("a.txt").write_text("żółć " * 9)
    corpus("a.txt")
    assert "36 folded to ASCII, 0 dropped; training with --charset auto" in capsys.readouterr().err


def test_new_characters_in_a_tuning_get_advice_that_works(capsys):
    Path("han.txt").write_text("猫が好きです。" * 50)
    kit.tiny("chargclm", "first", "--stop-at 1")
    flags = kit.TINY["chargclm"], "--data han.txt --charset auto --out second"
    assert "--charset auto and no --init-from" in kit.refused(capsys, "chargclm", *flags, "--init-from first")
    kit.run("chargclm", *flags)
    assert "猫" in script.load("second").chars
