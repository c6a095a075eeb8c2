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


def corpus(path, chars=string.printable, part="all", flags=""):
    cfg = script.parse_args(kit.words(flags))
    ids, _ = script.encode_files(cfg, Path(path), script.list_files(cfg, Path(path)), chars, part)
    assert ids[-1] == script.EOS
    return spelled(ids, chars)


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


@pytest.mark.parametrize("line", ["Mèo thích ăn cá.", "Кошка спит.", "".join(map(chr, range(0x4E00, 0x4F40)))])
def test_the_default_vocabulary_is_ascii_and_the_data_s_characters(line):
    Path("a.txt").write_text(f"{line}\n" * 40)
    chars = script.load(kit.tiny("chargclm", "out", "--data a.txt --stop-at 1")).chars
    assert chars.startswith(string.printable) and len(chars) == len({*string.printable, *line})
    assert corpus("a.txt", chars) == f"{line}\n" * 40 + "\n"


def test_the_original_s_vocabulary_refuses_another_script(capsys):
    Path("a.txt").write_text("Кошка спит.\n" * 40)
    assert "without --charset ascii" in kit.refused(capsys, "chargclm", "--data a.txt --charset ascii")


def test_held_out_blocks_come_from_all_over_a_sorted_list():
    Path("names.txt").write_text("".join(f"{letter * 9}\n" * 300 for letter in string.ascii_lowercase[:20]))
    train, val = (Counter(corpus("names.txt", part=part)) for part in ("train", "val"))
    assert train + val == Counter(corpus("names.txt"))
    assert all(130 <= val[letter] <= 140 for letter in string.ascii_lowercase[:20])


def test_a_short_validation_samples_every_part_of_the_held_out_text(monkeypatch):
    Path("a.txt").write_text("".join(letter * 4000 for letter in "abcd"))
    evaluate, seen = script.evaluate, set()

    def spy(model, batches, device):
        seen.update(*(spelled(y_BT.flatten()) for _, y_BT in batches))
        return evaluate(model, [], device)

    monkeypatch.setattr(script, "evaluate", spy)
    kit.tiny("chargclm", "out", "--data a.txt --stop-at 4")
    assert seen == set("abcd")


def test_a_character_outside_the_vocabulary_counts_against_the_model():
    model = script.load(kit.tiny("chargclm", "out", "--charset ascii"))
    Path("plain.txt").write_text("the name of the class is bound to the object\n" * 9)
    Path("snow.txt").write_text("the name of the class is bound to the ☃object\n" * 9)
    assert model.score("snow.txt")["bits_per_byte"] > model.score("plain.txt")["bits_per_byte"]


def test_json_lines_in_a_json_file_are_records_unless_told_otherwise():
    Path("a.json").write_text('{"text": "one"}\n')
    assert (corpus("a.json"), corpus("a.json", flags="--text-key ''")) == ("one\n\n", '{"text": "one"}\n\n')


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


def test_respelled_characters_are_counted(capsys):
    Path("a.txt").write_text("żółć " * 9)
    corpus("a.txt")
    assert "36 folded to ASCII, 0 dropped" in capsys.readouterr().err


def test_a_tuning_adds_its_new_characters_and_keeps_the_old_ones_weights():
    Path("han.txt").write_text("猫が好きです。" * 50)
    first = script.load(kit.tiny("chargclm", "first", "--stop-at 1"))
    second = script.load(kit.tiny("chargclm", "second", "--data han.txt --init-from first --lr 0 --stop-at 1"))
    assert second.chars == first.chars + "".join(sorted("猫が好きです。"))
    for name, old in first.model.state_dict().items():
        kit.assert_identical(second.model.state_dict()[name][: len(old)], old)
