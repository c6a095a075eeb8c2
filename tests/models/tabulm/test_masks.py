import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_tabulm as script
from train_tabulm import AFFIXES, CEL, COLUMN, FIELDS, MSK, ROW, STEM, TYPE


def many(corpus_for, flags=""):
    cfg, corpus = corpus_for(flags)
    spans = corpus.train[-2:-1]
    return corpus.positions_NX[slice(*spans[0])], [corpus.masked(spans, [seed], cfg)[0] for seed in range(300)]


def cells_of(x_TX, chosen_T):
    return {(r, c) for r, c in x_TX[chosen_T][:, [ROW, COLUMN]].tolist()}


def test_a_masked_cell_shows_neither_its_words_nor_its_type(corpus_for):
    true_TX, masked = many(corpus_for)
    for x_TX in masked:
        cells = cells_of(x_TX, x_TX[:, -2] > 0)
        assert len(cells) == int(0.15 * (true_TX[:, STEM] == CEL).sum())
        for r, c in cells:
            opener_X, *words = x_TX[(x_TX[:, ROW] == r) & (x_TX[:, COLUMN] == c)]
            assert (opener_X[STEM], opener_X[TYPE], opener_X[-2]) == (CEL, 0, 0)
            assert all(w[:FIELDS].tolist() == [MSK, MSK, 1, *[0] * 8, r, c, 0, 0, 0, 0] and w[-2] for w in words)


def test_a_drawn_column_shows_neither_its_header_nor_its_types(corpus_for):
    labels = set()
    for x_TX in many(corpus_for)[1]:
        for opener_X in x_TX[x_TX[:, -1] > 0]:
            column_TX = x_TX[x_TX[:, COLUMN] == opener_X[COLUMN]]
            heading_TX = column_TX[column_TX[:, ROW] == 1][1:]
            assert (opener_X[STEM], opener_X[ROW]) == (CEL, 1) and not column_TX[column_TX[:, ROW] > 1, TYPE].any()
            assert (
                (heading_TX[:, STEM] == MSK).all() and not heading_TX[:, AFFIXES].any() and not heading_TX[:, -3:].any()
            )
            labels.add((opener_X[COLUMN], script.TYPES[opener_X[-1] + 1]))
    assert labels == {(1, "CATEGORICAL"), (2, "NUMERIC"), (3, "DATE"), (4, "TEXT")}


def test_words_are_masked_at_the_stated_rates_and_markers_never(corpus_for):
    true_TX, masked = many(corpus_for, "--no-mcr --no-ctp")
    x_NX, is_word_N = np.concatenate(masked), np.tile(true_TX[:, STEM] >= len(script.SPECIALS), len(masked))
    assert not x_NX[~is_word_N, -3].any() and x_NX[is_word_N, -3].mean() == pytest.approx(0.15, abs=0.01)
    picked_NX = x_NX[x_NX[:, -3] > 0]
    hidden_NX = picked_NX[picked_NX[:, STEM] == MSK]
    assert len(hidden_NX) / len(picked_NX) == pytest.approx(0.8, abs=0.03)
    assert (picked_NX[:, STEM] == picked_NX[:, FIELDS + STEM]).mean() == pytest.approx(0.1, abs=0.03)
    assert hidden_NX[hidden_NX[:, FIELDS + 3] > 0, AFFIXES].any(1).mean() == pytest.approx(0.3, abs=0.08)
    assert not x_NX[:, -2:].any() and (x_NX[:, TYPE] == np.tile(true_TX[:, TYPE], len(masked))).all()


@given(st.integers(2, 80), st.integers(1, 30), st.sampled_from([32, 100, 512]), st.integers(0, 99))
def test_windows_hold_every_cell_whole_under_its_header(rows, columns, limit, seed):
    sizes = np.random.default_rng(seed).integers(1, limit // 8, (rows, columns))
    cells = [
        [np.array([script.marker(CEL), *[script.marker(100 * r + c + 50)] * sizes[r, c]]) for c in range(columns)]
        for r in range(rows)
    ]
    for cell_TX in itertools.chain(*cells):
        cell_TX[:, TYPE] = 1
    seen = set()
    for x_TX, owner_T in script.windows(cells, [script.marker(script.CLS)] * (limit // 3 + 2), limit):
        places = [divmod(owner, columns) for owner in owner_T[x_TX[:, STEM] == CEL]]
        words_TX = x_TX[x_TX[:, STEM] >= 50]
        assert len(x_TX) <= limit and places[0] == (0, 0) and x_TX[:, ROW].max() <= 65 and x_TX[:, COLUMN].max() <= 24
        assert words_TX[:, STEM].tolist() == [100 * r + c + 50 for r, c in places for _ in range(sizes[r, c])]
        assert (
            len(cells_of(words_TX, slice(None))) == len(places) and (words_TX[words_TX[:, STEM] < 150, ROW] == 1).all()
        )
        seen |= set(places)
    assert len(seen) == rows * columns
