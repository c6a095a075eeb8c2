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


def cells_of(x_TX):
    return np.split(x_TX, np.flatnonzero(x_TX[:, script.STEM] == script.CEL)[1:])


def test_the_two_views_share_a_table_s_columns_and_none_of_its_rows(corpus_for):
    rows = "".join(f"{n},{n + 100},{n + 200}\n" for n in range(100, 130))
    kit.write("tables/long.csv", f"a,b,c\n{rows}")
    _, corpus = corpus_for()
    assert len(corpus.part_starts) == 7 < len(corpus.train)
    stems = corpus.vocab.data["stem"]
    seen = []
    for x_TX in script.two_views(corpus, 5, np.random.default_rng(0)):
        cells = cells_of(x_TX[x_TX[:, script.ROW] > 1])
        numbers = np.array([int("".join(stems[s] for s in cell[1:, script.STEM])) for cell in cells]).reshape(-1, 3)
        assert (numbers - numbers[:, :1] == [0, 100, 200]).all() and len(numbers) > 5
        seen += numbers[:, 0].tolist()
    assert len(seen) == len(set(seen))


def test_the_loss_equals_the_plain_one(corpus_for, monkeypatch):
    kit.write("tables/one_row.csv", "a,b,c,d\nx,1,y,2\n")
    cfg, corpus = corpus_for("--column-encoder")
    model = script.TabuLM(cfg, corpus.vocab.sizes)
    encoder = model.column_encoder
    drawn = []
    two_views = script.two_views
    monkeypatch.setattr(script, "two_views", lambda *args: drawn.append(two_views(*args)) or drawn[-1])
    loss = script.column_loss(cfg, model, corpus, kit.device(), step=4)

    def token_states(cell_TX):
        x_TX = torch.tensor(cell_TX).long()
        x_TC = encoder.stems(x_TX[:, script.STEM]) + encoder.types(x_TX[:, script.TYPE])
        return encoder.token_mlp(x_TC + encoder.offsets.weight[: len(x_TX)] + encoder.lengths.weight[len(x_TX)])

    def column_vectors(x_TX):
        columns = [cells_of(x_TX[x_TX[:, script.COLUMN] == c]) for c in np.unique(x_TX[:, script.COLUMN])]
        means = [encoder.norm(torch.cat(list(map(token_states, cells))).mean(0)) for cells in columns]
        return [encoder.column_mlp(torch.cat([mean, sum(means) / len(means)])) for mean in means]

    first, second = (torch.stack([v for views in drawn for v in column_vectors(views[side])]) for side in (0, 1))
    logits = F.cosine_similarity(first[:, None], second, dim=2) / 0.1
    assert len(drawn) == len(corpus.part_starts) - 1
    torch.testing.assert_close(loss, -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()).mean() / 2)


def test_the_column_encoder_changes_no_other_weight(small):
    flags = small, "--num-iters 3 --morpho-tr-dropout 0 --seq-tr-dropout 0 --accumulation-steps 1"
    kit.run("tabulm", *flags, "--out with --column-encoder")
    kit.run("tabulm", *flags, "--out without")
    with_it, without = (kit.weights("tabulm", run) for run in ("with", "without"))
    assert len(with_it) > len(without) and all(torch.equal(without[name], with_it[name]) for name in without)


def test_a_new_run_can_add_the_column_encoder_and_the_next_one_keeps_it(small):
    flags = small, "--num-iters 1 --accumulation-steps 1"
    kit.run("tabulm", *flags, "--out first")
    kit.run("tabulm", *flags, "--out second --init-from first --column-encoder")
    kit.run("tabulm", *flags, "--out third --init-from second")
    assert kit.logged("second", "column_loss") and kit.logged("third", "column_loss")


@pytest.mark.slow
def test_training_with_it_finds_columns_better(small):
    rng = random.Random(0)
    for n in range(60):
        alphabets = [rng.sample(string.ascii_lowercase, 3) for _ in range(4)]
        rows = [",".join(rng.choice(letters) for letters in alphabets) for _ in range(12)]
        kit.write(f"{'train' if n < 50 else 'test'}/{n}.csv", "\n".join(["one,two,three,four", *rows]))
    tables = list(script.read_tables(script.table_files(Path("test")), script.parse_args([])))
    flags = small, "--csv-dir train --num-iters 40 --batch-size 2 --accumulation-steps 1 --warmup 2 --lr 0.03"
    kit.run("tabulm", *flags, "--out with --column-encoder")
    kit.run("tabulm", *flags, "--out without")
    with_it, without = (columns.measure(tables, run, keep_titles=False)[0] for run in ("with", "without"))
    assert with_it > without + 20 and kit.logged("with", "column_loss") and not kit.logged("without", "column_loss")
    assert columns.measure(tables, "tfidf", keep_titles=False)[0] > 80


@pytest.mark.parametrize("encoder", [0, 1])
def test_embeddings_cover_every_cell_and_ignore_the_order_of_the_columns(encoder, small, capsys):
    kit.run("tabulm", small, "--num-iters 0 --out run --column-encoder", encoder)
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
