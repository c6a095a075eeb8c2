import kit
import pytest
import torch
import torch.nn.functional as F

import train_chargclm as script


def direct_conv(x_BTC, taps_CK):
    C, K = taps_CK.shape
    return F.conv1d(F.pad(x_BTC.mT, (K - 1, 0)), taps_CK.flip(1)[:, None], groups=C).mT


def make(flags=""):
    cfg = script.parse_args(kit.words("--width 12 --blocks 3 --context 40 --global-taps 20", flags))
    return cfg, kit.shake(script.ChatGCLM(cfg, 103)).eval()


@pytest.mark.parametrize("K", [1, 3, 16, 17, 64])
@pytest.mark.parametrize("T", [1, 2, 3, 4, 16, 17, 18, 63, 64, 65, 66, 192, 193, 194])
def test_convolution_and_its_gradients_equal_the_direct_one(T, K):
    x_BTC, taps_CK = torch.randn(2, T, 3, requires_grad=True), torch.randn(3, K, requires_grad=True)
    results = [conv(x_BTC, taps_CK) for conv in (script.causal_conv, direct_conv)]
    ours, theirs = ((y, *torch.autograd.grad(y.sin().sum(), (x_BTC, taps_CK))) for y in results)
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", ["", "--gate --ngrams 4 --global-taps 512"])
@pytest.mark.parametrize("t", [1, 20, 39])
def test_a_character_moves_no_earlier_logit(flags, t):
    _, model = make(flags)
    ids_BT = torch.randint(3, 102, (2, 40))
    moved_T = (model(ids_BT) - model(ids_BT + (torch.arange(40) == t))).abs().amax((0, 2))
    assert moved_T[:t].max() < 1e-5 < 1e-2 < moved_T[t]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_at_an_awkward_length_is_close_to_float32(dtype):
    _, model = make("--context 192 --global-taps 100")
    ids_BT = torch.randint(3, 103, (2, 193))

    def gradient(half):
        with torch.autocast("cpu", dtype, enabled=half):
            loss, _ = model.loss(ids_BT[:, :-1], ids_BT[:, 1:])
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])

    assert F.cosine_similarity(gradient(True), gradient(False), dim=0) > 0.999


@pytest.mark.parametrize("flags", ["", "--gate --ngrams 4"])
@pytest.mark.parametrize("prompt", [1, 5, 50])
def test_carried_state_writes_what_recomputing_does_in_trained_positions(flags, prompt):
    cfg, model = make(f"{flags} --temperature 0 --max-new 70")
    model.positions.weight.data[24:] = torch.nan  # never trained, so never to be read
    ids = torch.randint(3, 103, (prompt,)).tolist()
    window, expected = ids[-24:], []
    for _ in range(70):
        logits_V = model(torch.tensor([window]))[0, -1]
        assert logits_V.isfinite().all()
        expected.append(3 + int(logits_V[3:].argmax()))
        window = [*window, expected[-1]][-12 if len(window) == 24 else 0 :]
    assert list(script.sample(model, ids, 24, cfg)) == expected


def test_a_new_layer_that_mixes_positions_generates_what_recomputing_does():
    cfg, model = make("--temperature 0 --max-new 20")
    model.norm.register_forward_hook(lambda _, __, x_BTC: x_BTC + 3 * F.pad(x_BTC, (0, 0, 1, -1)))
    ids = [5, 6]
    for _ in range(20):
        ids.append(3 + int(model(torch.tensor([ids]))[0, -1, 3:].argmax()))
    assert list(script.sample(model, ids[:2], 40, cfg)) == ids[2:]


def test_muon_agrees_with_pytorch_s():
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 24), (24, 8), (24, 8))]
    theirs = [torch.nn.Parameter(p.detach().clone()) for p in ours]
    optimizers = script.Muon(ours, 0.1, 0.1), torch.optim.Muon(theirs, 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # theirs works in bfloat16; a step moves by 2e-2


def test_dropout_takes_whole_n_grams_and_only_in_training():
    ngrams, ids_BT = script.NGrams(longest=3, rows=7, C=5, dropout=0.5), torch.randint(9, (4, 50))
    torch.nn.init.ones_(ngrams.table)
    sums_BTC = ngrams(ids_BT, None)
    assert sums_BTC.unique().tolist() == [0, 2, 4] and (sums_BTC == sums_BTC[..., :1]).all()
    assert ngrams.eval()(ids_BT, None).unique().tolist() == [2]
