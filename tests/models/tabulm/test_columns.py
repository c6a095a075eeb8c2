"""Column embeddings, and the loss that trains them."""

import random
import string
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tabulm import columns

import train_tabulm as script


def test_the_two_views_share_a_table_s_columns_and_none_of_its_rows(corpus_for):
    rows = "".join(f"{n},{n + 100},{n + 200}\n" for n in range(100, 130))
    kit.write("tables/long.csv", f"a,b,c\n{rows}")
    cfg, corpus = corpus_for()
    assert len(corpus.part_starts) == 7 < len(corpus.train)
    stems = corpus.vocab.data["stem"]
    seen = []
    for cells, order in script.two_views(cfg, corpus, 5, np.random.default_rng(0)):
        for row in cells[1:]:
            a, b, c = (int("".join(stems[s] for s in row[c][1:, script.STEM])) for c in np.argsort(order))
            assert (b, c) == (a + 100, a + 200)
            seen.append(a)
    assert len(seen) == len(set(seen)) > 20


def test_the_loss_equals_the_plain_one(corpus_for, monkeypatch):
    cfg, corpus = corpus_for("--column-tables 3 --max-seq-len 512")
    model = kit.shake(script.TabuLM(cfg, corpus.vocab.sizes), 0.3)
    drawn = []
    two_views = script.two_views
    monkeypatch.setattr(script, "two_views", lambda *args: drawn.append(two_views(*args)) or drawn[-1])
    loss = script.column_loss(cfg, model, corpus, kit.device(), step=4)

    def column_vectors(cells, order):
        [(x_TX, _)] = script.windows(cells, [script.marker(script.CLS)], 512)
        states_TC = model(script.Batch([x_TX], kit.device()))
        for column in np.argsort(order) + 1:
            places = [(x_TX[:, script.ROW] == r + 1) & (x_TX[:, script.COLUMN] == column) for r in range(len(cells))]
            yield torch.stack([states_TC[place].mean(0) for place in places]).mean(0)

    first, second = (torch.stack([v for views in drawn for v in column_vectors(*views[side])]) for side in (0, 1))
    logits = F.cosine_similarity(first[:, None], second, dim=2) / 0.07
    assert logits.shape == (12, 12)
    torch.testing.assert_close(loss, -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()).mean() / 2)


@pytest.mark.slow
def test_training_with_it_finds_columns_better(small):
    rng = random.Random(0)
    for n in range(60):
        alphabets = [rng.sample(string.ascii_lowercase, 3) for _ in range(4)]
        rows = [",".join(rng.choice(letters) for letters in alphabets) for _ in range(12)]
        kit.write(f"{'train' if n < 50 else 'test'}/{n}.csv", "\n".join(["one,two,three,four", *rows]))
    tables = list(script.read_tables(script.table_files(Path("test")), script.parse_args([])))
    flags = small, "--csv-dir train --num-iters 40 --batch-size 2 --accumulation-steps 1 --warmup 2 --lr 0.03"
    kit.run("tabulm", *flags, "--out with --column-every 1")
    kit.run("tabulm", *flags, "--out without")
    with_it, without = (columns.measure(tables, run, keep_titles=False)[0] for run in ("with", "without"))
    assert with_it > without + 20 and kit.logged("with", "column_loss") and not kit.logged("without", "column_loss")
    assert columns.measure(tables, "tfidf", keep_titles=False)[0] > 80


def test_embeddings_cover_every_cell_and_ignore_the_order_of_the_columns(small, capsys):
    kit.run("tabulm", small, "--num-iters 0 --out run")
    trained = script.load("run")
    kit.write("t.csv", "a,b,c\n" + "".join(f"x{n},{n},\n" for n in range(90)))
    kit.write("shuffled.csv", "c,a,b\n" + "".join(f",x{n},{n}\n" for n in range(90)))
    cells, vectors, titles = trained.embed("t.csv")
    assert (cells.shape[:2], vectors.shape, titles) == ((90, 3), cells.shape[1:], ["a", "b", "c"])
    assert len(np.unique(cells[:, 0], axis=0)) == 90 and np.isfinite(cells).all()
    shuffled = trained.embed("shuffled.csv")
    np.testing.assert_array_equal(shuffled.cells, cells[:, [2, 0, 1]])
    np.testing.assert_allclose(shuffled.columns, vectors[[2, 0, 1]], atol=1e-6)
    assert "--finetune-qa" in kit.refused(capsys, "tabulm", "--out run --table t.csv --ask what")


def test_without_the_extras_the_demo_ends_by_matching_columns(monkeypatch, capsys):
    monkeypatch.setattr(script.common, "EXTRAS", Path("extras"))
    lines = kit.printed(capsys, "tabulm", "--demo --num-iters 2").splitlines()
    assert len(lines) == 6 and lines[1].startswith("Akarere\tAkarere\tcosine")
