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
    cfg = script.parse_args(["--data", "documents.jsonl"])
    tokens, _ = script.encode_files(cfg, script.find_corpus(cfg), script.Tokenizer(Path("gpt2")))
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
    monkeypatch.setattr(script, "fetch", lambda name, patterns: fetched.append(patterns) or Path("hub"))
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


@pytest.mark.parametrize(("lines", "T", "flags"), [(1, 40, ""), (40, 40, ""), (40, 6, "--seq-len 7")])
def test_the_score_is_transformers_own_loss(lines, T, flags, capsys):
    stock, bpe = make_gpt2()
    Path("held-out.txt").write_text(text := "".join(TEXT.splitlines(keepends=True)[:lines]))
    ids = torch.tensor(bpe.encode(text).ids)
    nats = 0
    for start in range(0, len(ids) - 1, T):
        window = ids[start : start + T + 1]
        nats += torch.nn.functional.cross_entropy(
            stock(window[None, :-1]).logits[0], window[1:], reduction="sum"
        ).item()
    kit.run("riemann", "--init-from gpt2 --score held-out.txt", flags)
    loss = nats / (len(ids) - 1)
    expected = dict(
        loss=loss, perplexity=2.718282**loss, bits_per_byte=nats / 0.693147 / len(text), tokens=len(ids) - 1
    )
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)
    assert "has 40 positions" in kit.refused(capsys, "riemann", "--init-from gpt2 --score held-out.txt --seq-len 50")


def test_a_model_with_no_tokenizer_is_not_given_a_smaller_one_unasked(monkeypatch, capsys):
    make_gpt2(rows=23)
    Path("tokenizer").mkdir()
    shutil.move("gpt2/tokenizer.json", "tokenizer")
    monkeypatch.setattr(script, "fetch", lambda name, patterns: Path("tokenizer"))
    assert "name it with --tokenizer" in kit.refused(capsys, "riemann", TUNE, 0)
    kit.run("riemann", TUNE, "0 --tokenizer tokenizer")


def test_an_untuned_gpt2_is_scored_on_chats_and_replies(capsys):
    stock, bpe = make_gpt2()
    Path("chat.jsonl").write_text(json.dumps({"prompt": "if x", "response": "return None"}))
    prompt = bpe.encode("User: if x\nAssistant:\n").ids
    reply = bpe.encode("return None<|endoftext|>").ids
    expected = stock(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
    kit.run("riemann", "--init-from gpt2 --chat --score chat.jsonl")
    score = json.loads(capsys.readouterr().out)
    assert (score["loss"], score["tokens"]) == pytest.approx((expected, len(reply)), rel=1e-4)
    kit.run("riemann", "--init-from gpt2 --chat --generate 'if x' --max-new 3 --temperature 0")
    greedy = stock.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, len(prompt) :]
    assert capsys.readouterr().out == common.printable(bpe.decode(greedy.tolist())) + "\n"


def test_a_tokenizer_whose_ids_have_a_gap_trains():
    vocab = {"<|endoftext|>": 0, "if": 1, "None": 300}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<|endoftext|>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    source = json.loads(words.to_str())
    source["model"]["vocab"] = vocab
    common.write(Path("gappy/tokenizer.json"), source)
    Path("a.txt").write_text(TEXT)
    kit.run("riemann", "--data a.txt --stage tiny0 --tokenizer gappy --seq-len 8 --steps 1 --out run")
    assert common.load(Path("run/config.json"))["vocab_size"] == 301


@pytest.mark.parametrize("added", [False, True])
def test_the_older_tokenizer_layout_is_read_as_transformers_reads_it(added):
    _, bpe = make_gpt2()
    Path("old").mkdir()
    bpe.save_model("old")
    if added:
        size = bpe.get_vocab_size(with_added_tokens=False)
        common.write(Path("old/added_tokens.json"), {"<pad>": size, "<stop>": size + 1})
        common.write(Path("old/special_tokens_map.json"), {"eos_token": "<stop>"})
    ours, theirs = script.Tokenizer(Path("old")), transformers.GPT2Tokenizer.from_pretrained("old")
    text = "if x<pad> is None<stop><|endoftext|>"
    assert ours.encode([text]) == [theirs.encode(text)] and ours.eos == theirs.eos_token_id
    assert ours.core.id_to_token(ours.eos) == ("<stop>" if added else "<|endoftext|>")


def test_a_chat_export_that_transformers_saved_again_is_a_chat_model():
    Path("chat.jsonl").write_text(json.dumps({"prompt": "a", "response": "b"}))
    kit.run("riemann", "--chat --data chat.jsonl --stage tiny0 --tokenizer bpe:257 --seq-len 32 --steps 0 --out run")
    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained("run").save_pretrained("again")
    assert script.load("again").generate("a", max_new=5, seed=0) == script.load("run").generate("a", max_new=5, seed=0)
    assert script.load("again").cfg.chat
