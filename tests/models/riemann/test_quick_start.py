import numpy as np
import pytest
import torch

import common
import train_riemann as script


def riemann(vocab, width, layers, positions, heads=None):
    sizes = dict(vocab=vocab, width=width, layers=layers, positions=positions, heads=heads or width // 64)
    return script.Riemann(common.replace(script.parse_args([]), dropout=0.0, **sizes))


@pytest.mark.parametrize(("vocab", "width"), [(20, 64), (3000, 128)])
def test_the_first_weights_already_know_the_bigrams(vocab, width):
    rows = (vocab - 1 - (np.arange(400)[:, None] + np.arange(16)) % 12).astype(np.int32)  # each token has one successor
    rows[:, :3] = ~rows[:, :3]  # as chat data marks a prompt
    model = riemann(vocab, width, 2, 16)
    script.quick_start(model, rows)
    assert model(torch.tensor(rows[:12]).long())[0] < 0.5 * np.log(12)  # the unigram alone gives log(12)


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_the_first_weights_predict_as_well_as_the_counts_that_made_the_text(norm):
    rng = np.random.default_rng(0)
    next_probs = rng.dirichlet(np.full(100, 0.1), size=100)
    tokens = [0]
    for _ in range(128 * 800 - 1):
        tokens.append(rng.choice(100, p=next_probs[tokens[-1]]))
    rows = np.reshape(tokens, (-1, 128))
    seen, unseen = rows[:-50], rows[-50:]
    model = riemann(100, 128, 1, 128)
    model.final_layernorm = norm(128)
    script.quick_start(model, seen)
    entropy = -np.log(next_probs[unseen[:, :-1], unseen[:, 1:]]).mean()
    assert entropy < model(torch.tensor(unseen))[0] < entropy + 0.15


@pytest.mark.parametrize("heads", [2, 8])
def test_a_head_attends_to_the_previous_token(heads):
    rows = np.random.default_rng(0).integers(300, size=(50, 32))
    model = riemann(300, 128, 1, 32, heads)
    script.quick_start(model, rows)
    layer = model.layers[0]
    x = layer.input_layernorm(model.embed(torch.tensor(rows[:1])) + model.position_embeddings.weight)
    q, k = (layer.split_heads(layer.attention[name](x))[0] for name in ("query", "key"))
    attended = (q @ k.mT).tril().argmax(2)
    assert attended[0, 2:].tolist() == list(range(1, 31))
    assert attended[1, 2:].tolist() == list(range(30))


def test_a_model_that_it_does_not_fit_is_told_to_turn_it_off():
    renamed = riemann(20, 64, 1, 8)
    del renamed.layers[0].mlp["dense_h_to_4h"]
    tied = riemann(20, 64, 1, 8)
    tied.lm_head.weight = tied.word_embeddings.weight
    for model in (renamed, tied, riemann(20, 32, 1, 8, heads=1)):
        with pytest.raises(common.UserError, match="--quick-start 0"):
            script.quick_start(model, np.zeros((4, 8), int))
