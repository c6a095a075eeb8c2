from collections import Counter
from pathlib import Path

import kit
import pytest
from tabulm.segmenter import score

import train_tabulm as script


def test_the_rules():
    assert script.segment("abakinnyi") == ("N", "kinnyi", ["N:0:a", "N:1:ba"])
    assert script.segment("bafite") == ("V", "fit", ["V:2:ba", "V:18:e"])
    assert script.segment("byarakozwe") == ("V", "koz", ["V:2:bi", "V:4:a", "V:4:ra", "V:17:w", "V:18:e"])
    assert script.segment("isoko") == ("N", "soko", ["N:0:i"])
    assert script.segment("inka") is script.segment("london") is None


def test_words_split_at_underscores_apostrophes_punctuation_and_digits():
    assert script.split_words("amazi_meza_% y'i 20.5") == ["amazi", "meza", "%", "y", "i", "2", "0", ".", "5"]


@pytest.mark.parametrize(
    ("flags", "stem"), [("", "N:ntu"), ("--lexicon my", "N:person"), ("--morphology none", "▁abantu")]
)
def test_a_known_stem_is_one_position_and_a_rare_word_is_pieces(flags, stem):
    for part, line in {"plain": "Abantu .", "morpho": "N:0:a N:person PT:▁.", "parsed": "1/1/1:1,1:1; 1/1/2:2"}.items():
        Path(f"my_{part}.txt").write_text(line)
    vocab = script.Vocabulary.learn(Counter({"abantu": 5, "umugezi": 1}), script.parse_args(flags.split()))
    assert [vocab.data["stem"][x[script.STEM]] for x in vocab.word("abantu")] == [stem]
    assert "".join(vocab.data["stem"][x[script.STEM]] for x in vocab.word("umugezi")) == "▁umugezi"


@kit.needs_shared("data/kinyarwanda/aligned")
@pytest.mark.parametrize(("with_lexicon", "stems", "affixes"), [(False, 55, 66), (True, 84, 87)])
def test_the_segmenter_agrees_with_the_analyser(with_lexicon, stems, affixes):
    tokens, *scores = score(kit.SHARED / "data/kinyarwanda/aligned", with_lexicon)
    assert tokens == 11188 and scores[0] >= stems and scores[1] >= affixes
