"""Starting from a GPT-2, and being one: its tokenizer, its config and its scores, against transformers'."""

import json
import shutil
from pathlib import Path

import kit
import pytest
import tokenizers
import torch
import transformers

import common
import train_riemann as script

TEXT = "".join(f"if x{n} is None: return None\n" for n in range(40))
TUNE = "--init-from gpt2 --data-dir documents.jsonl --seq-len 8 --batch-size 2 --grad-accum 1 --out run --steps"


def make_gpt2(rows=0, **config):
    """A folder like the published one: its tokenizer_config.json names no end token."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([TEXT], 280, show_progress=False)
    bpe.add_special_tokens(["<|endoftext|>"])
    assert bpe.token_to_id("None") is not None or bpe.add_tokens(["None"])
    sizes = dict(vocab_size=bpe.get_vocab_size() + rows, n_embd=32, n_layer=2, n_head=2, n_positions=40)
    stock = kit.shake(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | config)), 0.2).eval()
    stock.save_pretrained("gpt2")
    bpe.save("gpt2/tokenizer.json")
    common.write(Path("gpt2/tokenizer_config.json"), {"model_max_length": 40})
    Path("documents.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines()))
    return stock, bpe


def logits(folder, ids_BT):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(ids_BT).logits


def test_documents_end_with_the_end_token_and_the_saved_tokenizer_keeps_the_word_none():
    _, bpe = make_gpt2()
    kit.run("riemann", TUNE, 1)
    saved = transformers.AutoTokenizer.from_pretrained("run")
    end = bpe.token_to_id("<|endoftext|>")
    assert saved.eos_token_id == common.load(Path("run/config.json"))["eos_token_id"] == end
    assert saved.unk_token is not None  # CTranslate2 cannot load a model without one
    ids = saved.encode("if x is None: return")
    assert ids == bpe.encode("if x is None: return").ids
    assert saved.decode([*ids, end], skip_special_tokens=True) == "if x is None: return"
    tokens, _ = script.load_corpus(script.parse_args([]), [Path("documents.jsonl")], script.Tokenizer(Path("gpt2")))
    assert tokens[-1] == end and (tokens == end).sum() == 40


@pytest.mark.parametrize(
    "config",
    [{}, {"activation_function": "relu"}, {"activation_function": "gelu"}, {"rows": 23}, {"n_head": 4}],
    ids=str,
)
def test_any_gpt2_gives_its_own_logits_and_trains_on(config):
    stock, bpe = make_gpt2(**config)
    ids_BT = torch.randint(250, (2, 40))
    kit.run("riemann", TUNE, 0)
    ours = script.load("run").model
    torch.testing.assert_close(ours.lm_head(ours.hidden(ours.embed(ids_BT))), stock(ids_BT).logits, atol=2e-5, rtol=0)
    torch.testing.assert_close(logits("run", ids_BT), stock(ids_BT).logits, atol=2e-5, rtol=0)
    kit.run("riemann", TUNE, "2 --resume --lr 1e-3")
    assert len(kit.logged("run", "loss")) == 2 and script.load("run").generate("if", top_k=0).startswith("if")


@pytest.mark.parametrize(
    "config",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"activation_function": "silu"},
        {"layer_norm_epsilon": 1e-2},
        {"n_inner": 48},
    ],
    ids=str,
)
def test_an_option_that_would_change_the_logits_is_refused_by_name(config, capsys):
    make_gpt2(**config)
    assert next(iter(config)) in kit.refused(capsys, "riemann", TUNE, 1)


def test_another_architecture_is_refused_before_its_weights_are_fetched(monkeypatch, capsys):
    make_gpt2()
    common.write(Path("hub/config.json"), {"model_type": "llama"})
    fetched = []
    monkeypatch.setattr(script, "fetch", lambda name, patterns, advice: fetched.append(patterns) or Path("hub"))
    assert "llama" in kit.refused(capsys, "riemann", TUNE, "1 --init-from some/llama")
    assert fetched == [["config.json"]]


def test_a_tokenizer_may_add_tokens_but_not_be_another(capsys):
    _, bpe = make_gpt2()
    shutil.copytree("gpt2", "longer")
    bpe.add_tokens(["<new>"])
    bpe.save("longer/tokenizer.json")
    kit.run("riemann", TUNE, "1 --tokenizer longer")
    assert common.load(Path("run/config.json"))["vocab_size"] == bpe.get_vocab_size()
    kit.tiny("riemann", "other", "--stop-at 1 --tokenizer bpe:260")
    assert "another tokenizer" in kit.refused(capsys, "riemann", TUNE, "1 --tokenizer other --overwrite")


@pytest.mark.parametrize("lines", [1, 40])
def test_the_score_is_transformers_own_loss(lines, capsys):
    stock, bpe = make_gpt2()
    Path("held-out.txt").write_text(text := "".join(TEXT.splitlines(keepends=True)[:lines]))
    ids = torch.tensor(bpe.encode(text).ids)
    nats = 0
    for start in range(0, len(ids) - 1, 40):
        window = ids[start : start + 41]
        nats += torch.nn.functional.cross_entropy(
            stock(window[None, :-1]).logits[0], window[1:], reduction="sum"
        ).item()
    kit.run("riemann", "--init-from gpt2 --score held-out.txt")
    loss = nats / (len(ids) - 1)
    expected = dict(
        loss=loss, perplexity=2.718282**loss, bits_per_byte=nats / 0.693147 / len(text), tokens=len(ids) - 1
    )
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)
