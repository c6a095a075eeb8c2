import math
import os
import shutil
from types import SimpleNamespace

import kit
import pytest
import torch
import torch.nn.functional as F

import train_armt as script

spec = kit.import_file(kit.ROOT / "benchmarks/armt/plain.py")

SRCS, TGTS = [[2, 5, 3], [2, 9, 8, 7, 6, 5, 3], [2, 11, 12, 3]], [[1, 270, 271, 272, 2], [1, 265, 2], [1, 2]]


def build(cfg, source, vocab):
    return script.ARMT(cfg, script.pretrained_encoder(cfg.encoder, source.config), vocab)


def make(parts, **changes):
    cfg, source, target = parts
    vars(cfg).update(dec_layers=2, **changes)
    model = kit.shake(build(cfg, source, len(target.ids))).eval()
    return model, lambda srcs, tgts: script.collate(srcs, tgts, source, target, kit.device())


@pytest.mark.parametrize("changes", [{}, {"bridge": "mlp", "fusion": False}, {"bridge": "linear", "null_tokens": 0}])
def test_loss_and_gradients_equal_the_plain_spec(parts, changes):
    model, collate = make(parts, **changes)
    batch, params = collate(SRCS, TGTS), list(model.parameters())
    loss, outputs = model.loss(batch, *model.memories(batch, False), 0.1)
    ours, theirs = (loss, outputs["nll"]), spec.plain_loss(model, batch, 0.1, False)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x[0], params) for x in (ours, theirs)), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.2)])
def test_padding_never_changes_a_row(parts, precision, tolerance):
    model, collate = make(parts)

    def first_row(batch):
        with kit.device(precision).autocast():
            return model.decode(batch.tgt_BT, *model.memories(batch))[0][0, :3]

    padded = first_row(collate([SRCS[0], [2, *[7] * 254, 3]], [TGTS[1], TGTS[0]]))  # past the encoder's window of 128
    torch.testing.assert_close(padded, first_row(collate(SRCS[:1], TGTS[1:2])), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("K", "use_cache"), [(1, True), (3, True), (3, False)])
@torch.no_grad()
def test_batched_search_equals_a_plain_one(parts, K, use_cache):
    model, collate = make(parts)
    model.norm.weight[::2] *= -1
    model.emb.weight[script.EOS] *= 2.5  # so that some beams end early, and some never
    for layer in model.layers:
        layer.o2.weight *= 30  # and so that the source decides which
    srcs = [[2, *torch.randint(4, 25, (n % 5 + 1,)).tolist(), 3] for n in range(8)]

    def plain(src):  # with K = 1 this is greedy
        beams = [(0.0, [1])]
        for _ in range(model.pos.num_embeddings):
            longer = [beam for beam in beams if beam[1][-1] == 2]
            for score, ids in (beam for beam in beams if beam[1][-1] != 2):
                logits_V = spec.plain_logits(model, collate([src], [[*ids, 2]]), True)[0, -1]
                logits_V[[0, 1, 3]] = -math.inf
                longer += [(score + x, [*ids, i]) for i, x in enumerate(F.log_softmax(logits_V, 0).tolist())]
            beams = sorted(longer, reverse=True)[:K]
        return max(beams, key=lambda beam: beam[0] / (len(beam[1]) - 1))[1]

    found = script.search(model, *model.memories(collate(srcs, [[1]] * 8)), parts[2], K, use_cache)
    assert [[i for i in ids if i != script.PAD] for ids in found] == list(map(plain, srcs))
    assert len(set(map(len, found))) > 1


@pytest.mark.parametrize(("cores", "K"), [(1, 1), (2, 1), (6, 3)])
@torch.no_grad()
def test_batches_in_threads_give_what_one_batch_does(parts, cores, K):
    model, collate = make(parts)
    model.norm.weight[::2] *= -1
    for layer in model.layers:
        layer.o2.weight *= 30
    srcs, before = [[2, *torch.randint(4, 25, (n % 5 + 1,)).tolist(), 3] for n in range(300)], torch.get_num_threads()
    whole = script.search(model, *model.memories(collate(srcs, [[1]] * len(srcs))), parts[2], K)
    torch.set_num_threads(cores)
    trained = SimpleNamespace(model=model, source=parts[1], target=parts[2], device=kit.device(), use_cache=True)
    found = script.search_all(trained, srcs, K)
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert found == whole and after == cores and len(set(map(tuple, found))) > 10


def test_bytes_spell_any_character_and_never_broken_text(parts):
    target = parts[2]
    [ids] = target.encode(["né 猫"])
    assert (target.decode(ids), target.decode(ids[:-2])) == ("né 猫", "né")
    assert target.decode([target.pieces.piece_to_id("<0x0A>")] * 2) == ""


@torch.no_grad()
def test_a_quick_start_favours_the_words_of_the_source(parts):
    cfg, source, target = parts
    digits = {digit: target.pieces.piece_to_id(f"<0x3{digit}>") for digit in "0123456789"}
    names = [{row: digit for digit, row in digits.items()}.get(row, "?") for row in range(len(target.ids))]
    model = build(cfg, source, len(names)).eval()
    script.initialise(cfg, model, source, SimpleNamespace(names=lambda: names))
    batch = script.collate(
        source.encode([9 * digit for digit in digits], False), [[1]] * 10, source, target, kit.device()
    )
    logits = model.decode(batch.tgt_BT, *model.memories(batch))[0][:, 0] @ model.emb.weight[list(digits.values())].T
    assert (logits - logits.mean(0)).argmax(1).tolist() == list(range(10))


def test_first_values_are_the_spec_s(parts):
    cfg, source, target = parts
    vars(cfg).update(dec_layers=2, max_tgt=200, null_tokens=50)
    model = build(cfg, source, len(target.ids))
    expected = {"emb.weight": 1 / 8, "pos.weight": 0.02, "null": 0.02, "layers.0.qkv.weight": 0.02, "fusion.gamma": 0}
    expected |= {f"layers.1.{name}.weight": 0.01 for name in ("o1", "o2", "ffn.down")} | {"fusion.logits": 0}
    assert {name: model.get_parameter(name).std().item() for name in expected} == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "camembert", "mpnet", "data2vec-text"])
def test_the_longest_source_is_the_longest_that_the_encoder_takes(kind):
    import transformers

    sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=20, **sizes)
    encoder, limit = script.new_encoder(config), script.usable_positions(config)
    assert encoder(torch.full((1, limit), 5))[0].shape[1] == limit
    with pytest.raises((IndexError, RuntimeError)):
        encoder(torch.full((1, limit + 1), 5))


def test_an_encoder_whose_weights_are_cut_short_is_named(parts, capsys):
    shutil.copytree(parts[0].encoder, "cut")
    os.truncate("cut/model.safetensors", 5000)
    assert "cut: its weights cannot be loaded" in kit.refused(capsys, "armt", kit.TINY["armt"], "--encoder cut")
