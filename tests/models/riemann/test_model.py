import copy
import itertools
from pathlib import Path

import kit
import pytest
import torch
import transformers
from transformers.optimization import Adafactor

import common
import train_riemann as script

ONEDNN = sorted({False, torch.backends.mkl.is_available()})


def settings(vocab, width, layers, positions, dropout=0.0):
    sizes = dict(vocab=vocab, width=width, layers=layers, positions=positions, heads=width // 64)
    return common.replace(script.parse_args([]), dropout=dropout, **sizes)


def riemann(*sizes):
    return script.Riemann(settings(*sizes))


def stock_twin(model, *sizes):
    twin = transformers.GPT2LMHeadModel(transformers.GPT2Config(**script.gpt2_config(settings(*sizes), 0)))
    twin.load_state_dict(script.to_gpt2(model.state_dict(), len(model.layers)))
    return twin


def load_model(folder):
    cfg = script.parse_args([])
    folder = script.find_weights(folder)
    return script.load_model(common.replace(cfg, **script.read_architecture(cfg, folder)), folder).eval()


def logits(model, ids_BT):
    return model.lm_head(model.hidden(model.embed(ids_BT)))


@pytest.mark.parametrize("onednn", ONEDNN)
@pytest.mark.parametrize("recompute", [False, True])
def test_loss_and_accumulated_gradients_equal_transformers_gpt2(recompute, onednn, monkeypatch):
    monkeypatch.setattr(script, "USE_ONEDNN", onednn)
    model = kit.shake(riemann(210, 128, 2, 20), 0.05)
    twin, model.grad_checkpointing = stock_twin(model, 210, 128, 2, 20), recompute
    for ids_BT in torch.randint(210, (3, 2, 17)):
        ours, theirs = model(ids_BT)[0], twin(ids_BT, labels=ids_BT).loss
        torch.testing.assert_close(ours, theirs)
        (ours / 3).backward()
        (theirs / 3).backward()
    ours = script.to_gpt2({name: p.grad for name, p in model.named_parameters()}, 2)
    torch.testing.assert_close(ours, {name: p.grad for name, p in twin.named_parameters()})


@pytest.mark.parametrize("onednn", ONEDNN)
def test_first_and_second_derivatives_come_through_autograd(onednn, monkeypatch):
    monkeypatch.setattr(script, "USE_ONEDNN", onednn)
    head = script.Head(8, 50, bias=False)
    x_NC, targets_N = torch.randn(9, 8, requires_grad=True), torch.randint(50, (9,))
    results = []
    for loss in (head(x_NC, targets_N), torch.nn.functional.cross_entropy(x_NC @ head.weight.T, targets_N)):
        [first] = torch.autograd.grad(loss, head.weight, create_graph=True)
        results.append((first, *torch.autograd.grad(first.square().sum(), (x_NC, head.weight))))
    torch.testing.assert_close(*results)
    assert head.weight.grad is None


def test_blocked_attention_equals_the_fused_one_and_dropout_keeps_the_mean():
    layer, qkv = (
        script.Layer(settings(9, 64, 1, 9, 1e-9)),
        [torch.randn(2, 3, 150, 64, requires_grad=True) for _ in range(3)],
    )
    results = layer.train().attend(*qkv), layer.eval().attend(*qkv)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), qkv)) for y in results), atol=1e-4, rtol=0)
    dropped = script.Layer(settings(9, 64, 1, 9, 0.1)).drop(torch.ones(200_001))
    assert ((dropped == 0).float().mean(), dropped.mean()) == pytest.approx((0.1, 1), abs=0.004)


def test_a_video_prefix_is_one_unscored_embedding():
    model = kit.shake(riemann(50, 64, 1, 20))
    ids_BT, prefix_BC = torch.randint(50, (1, 9)), torch.randn(1, 64)
    labels_BT = torch.nn.functional.pad(ids_BT, (1, 0), value=-100)
    expected = stock_twin(model, 50, 64, 1, 20)(inputs_embeds=model.embed(ids_BT, prefix_BC), labels=labels_BT).loss
    torch.testing.assert_close(model(ids_BT, prefix_BC)[0], expected)


@pytest.mark.parametrize("lr", [None, 1e-2])
def test_twenty_steps_equal_transformers_adafactor(lr):
    first = [torch.randn(9, 5), torch.zeros(7), torch.randn(4, 3, 3, 3), 0.02 * torch.randn(2100, 512)]
    first += [torch.randn(9, 5), 5 * torch.randn(9, 5), torch.ones(7), torch.randn(4, 3, 3, 3)]  # these are batched
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in first] for _ in range(2))
    relative = dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), lr is None)
    optimizers = script.Adafactor(ours), Adafactor(theirs, lr=lr, **relative)
    optimizers[0].param_groups[0]["lr"] = lr
    for step in range(20):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a) * 10.0 ** (step % 3)
            a.grad[0] = 0  # as for a token that is not in the batch
            b.grad = a.grad.clone()
        if step % 4 == 1:
            ours[2].grad = theirs[2].grad = None  # as for the frame encoder in a text step
        for optimizer in optimizers:
            optimizer.step()
    for a, b, start in zip(ours, theirs, first, strict=True):
        assert (a - b).norm() < 2e-3 * (b - start).norm()


@pytest.mark.parametrize(
    ("small", "big"), [((64, 2, 16), (128, 4, 16)), ((192, 2, 16), (256, 3, 32)), ((128, 3, 16), (320, 3, 16))]
)
def test_a_grown_model_gives_the_same_logits_and_all_of_it_learns(small, big):
    small, big = kit.shake(riemann(50, *small)), riemann(50, *big)
    script.grow(small, big)
    ids_BT = torch.randint(50, (4, 16))
    torch.testing.assert_close(logits(big, ids_BT), logits(small, ids_BT), atol=1e-4, rtol=0)
    before, optimizer = copy.deepcopy(big), torch.optim.SGD(big.parameters(), 0.1)
    for _ in range(3):
        big(ids_BT)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    for p, was in zip(big.layers.parameters(), before.layers.parameters(), strict=True):
        assert p.ndim == 1 or ((p != was).any(0).all() and (p != was).any(1).all())
    stream_NC = big.word_embeddings.weight[ids_BT[:, 0]]
    assert len(stream_NC.T.unique(dim=0)) == stream_NC.shape[1]  # no two channels are still twins


@pytest.mark.slow
def test_every_pair_of_rungs_grows_in_shape():
    with torch.device("meta"):  # two layers stand for all; the depths are checked below
        models = [riemann(50257, stage.width, 2, stage.positions) for stage in script.LADDER.values()]
    for small, big in itertools.combinations(models, 2):
        script.grow(small, big)
    for low, high in itertools.combinations(script.LADDER.values(), 2):
        assert len({i * high.layers // low.layers for i in range(low.layers)}) == low.layers


def test_the_public_rungs_have_their_published_sizes():
    with torch.device("meta"):
        for name, count in (("stage0_124m", 163_037_184), ("stage6", 13_110_702_080)):
            stage = script.LADDER[name]
            assert sum(p.numel() for p in riemann(50257, *stage[:3]).parameters()) == count
            assert script.count_parameters(settings(50257, *stage[:3])) == count


@pytest.mark.parametrize("layout", ["safetensors", "bin", "sharded bin", "only the head"])
def test_a_tied_gpt2_loads(layout):
    config = transformers.GPT2Config(vocab_size=50, n_embd=128, n_layer=2, n_head=2, n_positions=20)
    stock = kit.shake(transformers.GPT2LMHeadModel(config), 0.02).eval()
    config.save_pretrained("gpt2")
    weights = stock.state_dict()
    if layout == "safetensors":
        stock.save_pretrained("gpt2")
    elif layout == "sharded bin":
        for shard in (0, 1):
            torch.save(dict([*weights.items()][shard::2]), f"gpt2/pytorch_model-0000{shard + 1}-of-00002.bin")
    else:
        if layout == "only the head":
            del weights["transformer.wte.weight"]
        torch.save(weights, "gpt2/pytorch_model.bin")
    ids_BT = torch.randint(50, (2, 20))
    torch.testing.assert_close(logits(load_model("gpt2"), ids_BT), stock(ids_BT).logits, atol=1e-4, rtol=0)


def test_openpeer_s_names_load_from_shards():
    shapes = {"word_embeddings": (50, 64), "position_embeddings": (20, 64), "lm_head": (50, 64)}
    biased = {f"layers.0.attention.{name}": (64, 64) for name in ("query", "key", "value", "out")}
    biased |= {"layers.0.mlp.dense_h_to_4h": (256, 64), "layers.0.mlp.dense_4h_to_h": (64, 256)}
    biased |= dict.fromkeys(("final_layernorm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (64,))
    weights = {f"{name}.weight": torch.randn(shape) for name, shape in (shapes | biased).items()}
    biases = {f"{name}.bias": torch.randn(shape[0]) for name, shape in biased.items()}
    common.write(Path("peer/model-00001-of-00002.safetensors"), weights)
    with pytest.raises(common.UserError, match="no tensor"):
        load_model("peer")
    common.write(Path("peer/model-00002-of-00002.safetensors"), biases)
    kit.assert_identical(dict(load_model("peer").state_dict()), weights | biases)
    del weights["lm_head.weight"]  # tied
    common.write(Path("peer/model-00001-of-00002.safetensors"), weights)
    assert load_model("peer").lm_head.weight.equal(weights["word_embeddings.weight"])


def test_cached_sampling_equals_recomputing_past_the_trained_length():
    model, window, expected = kit.shake(riemann(50, 64, 2, 16)).eval(), [1, 2, 3], []
    for _ in range(30):
        expected.append(int(logits(model, torch.tensor([window]))[0, -1].argmax()))
        window = [*window, expected[-1]][-6 if len(window) == 12 else 0 :]
    cfg = common.replace(settings(50, 64, 2, 16), max_new=30, temperature=0)
    assert script.cache_is_exact(model, model.embed(torch.tensor([window])))
    assert (
        list(script.sample(model, model.embed(torch.tensor([[1, 2, 3]])), 12, script.Config(size=50, stops=()), cfg))
        == expected
    )


@pytest.mark.parametrize(("I", "O", "bias"), [(24, 40, True), (40, 24, False)])
@pytest.mark.parametrize("onednn", ONEDNN)
def test_the_fast_linear_layer_equals_the_plain_one(I, O, bias, onednn, monkeypatch):
    monkeypatch.setattr(script, "USE_ONEDNN", onednn)
    linear = torch.nn.Linear(I, O, bias)
    x = torch.randn(3, 7, I, requires_grad=True)
    outputs = linear(x[:, 1:]), script.fast_linear(linear, x[:, 1:])
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), (x, *linear.parameters()))) for y in outputs))


def test_the_memory_estimate_for_cuda_has_no_attention_weights_and_half_precision():
    cfg = script.parse_args([])
    in_fp32 = common.replace(cfg, precision="fp32")
    attention_gib = 4 * 12 * 3 * 4 * 12 * 1024**2 / 2**30  # bytes, layers, copies, batch, heads, T x T
    assert script.estimate_gib(cfg, "cpu") - script.estimate_gib(in_fp32, "cuda") == pytest.approx(attention_gib)
    assert script.estimate_gib(cfg, "cuda") < script.estimate_gib(in_fp32, "cuda") - 1
