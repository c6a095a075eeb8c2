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


@pytest.mark.parametrize(
    ("text", "flags", "morphology"),
    [
        ("Industry,Income\nInsurance,4\nImports,5\nBanana,2\n", "", "none"),
        ("Paese,Valore\nRoma,4\nGenova,5\nTorino,2\n", "", "none"),
        ("Akarere,Abaturage\nHuye,4\nNyanza,5\n", "", "kinyarwanda"),
        ("Akarere,Abaturage\nHuye,4\nNyanza,5\n", "--morphology none", "none"),
    ],
)
def test_the_tables_decide_the_morphology_and_the_log_says_so(small, text, flags, morphology):
    kit.write("own/t.csv", text)
    kit.run("tabulm", small, "--csv-dir own --num-iters 0 --out run", flags)
    encoder = script.load("run").encoder
    assert encoder.cfg.morphology == encoder.vocab.data["morphology"] == morphology
    assert (f"suggest --morphology {morphology}" in Path("run/train.log").read_text()) == (not flags)


def test_the_preset_keeps_a_date_whole(table):
    cfg = script.parse_args(["--preset", "laptop"])
    vocab = script.Vocabulary.learn(Counter(day=2), cfg)
    cells, cuts = script.encode_cells(table("Day\n28 March 2019\n").rows, vocab, cfg)
    assert "".join(vocab.data["stem"][stem] for stem in cells[1][0][1:, script.STEM]) == "2019-03-28" and not cuts
