"""--chat, in both text models."""

import json
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

both = pytest.mark.parametrize("name", ["chargclm", "riemann"])
REPLIES = {"cat": "It purrs.", "dog": "Woof!", "the old owl": "Hoot, hoot."}
FLAGS = {
    "chargclm": "--demo --width 32 --blocks 1 --context 48 --ngram-rows 127 --batch-size 4 --epochs 8 --val-frac 0",
    "riemann": "--demo --multimodal 0 --tokenizer bpe:290 --seq-len 32 --batch-size 4 --steps 150 --val-frac 0",
}


def write_chats(path="chat.jsonl", copies=40):
    prompts = np.random.default_rng(0).permutation([*REPLIES] * copies).tolist()
    records = [{"prompt": prompt, "response": REPLIES[prompt]} for prompt in prompts]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


@both
def test_it_learns_to_reply_and_to_stop(name, capsys):
    write_chats()
    kit.run(name, FLAGS[name], "--chat --data chat.jsonl --out run")
    kit.run(name, "--out run --export export")
    for prompt, reply in REPLIES.items():
        capsys.readouterr()
        kit.run(name, "--out export --temperature 0 --generate", Path(prompt))
        assert capsys.readouterr().out == reply + "\n"
        if name == "riemann":
            chat = [{"role": "user", "content": prompt}]
            [result] = transformers.pipeline("text-generation", "export")(chat, do_sample=False, max_new_tokens=20)
            assert result["generated_text"][-1] == {"role": "assistant", "content": reply}


def test_chargclm_s_preset_does_not_shift_the_windows_of_chats_and_the_flag_is_refused(capsys):
    write_chats()
    flags = "--preset laptop --chat --data chat.jsonl --width 8 --epochs 2 --val-frac 0"
    kit.run("chargclm", flags, "--out preset")
    kit.run("chargclm", flags, "--out unshifted --shift-windows 0")
    preset, unshifted = (kit.module("chargclm").load(out).model.head.weight for out in ("preset", "unshifted"))
    assert torch.equal(preset, unshifted)
    assert "would cut prompts off" in kit.refused(capsys, "chargclm", flags, "--out shifted --shift-windows")


def test_chargclm_s_prompt_characters_give_no_gradient_of_their_own():
    script = kit.module("chargclm")
    Path("chat.jsonl").write_text(json.dumps({"prompt": "abc", "response": "de"}))
    cfg = script.parse_args(kit.words("--chat --data chat.jsonl --width 8 --context 12 --seq-len 12"))
    ids, _ = script.encode_files(cfg, cfg.data, [cfg.data], "\nabcde", "all")
    x_BT, y_BT = script.cut_windows(ids, np.arange(1), 12, kit.device())
    assert x_BT[0, :7].tolist() == [4, 5, 6, script.SEP, 7, 8, script.EOS]
    model = script.ChatGCLM(cfg, 9)
    assert positions_with_gradient(model.head, lambda: model.loss(x_BT, y_BT)[0]) == [3, 4, 5]


def test_riemann_s_prompt_tokens_give_no_gradient_of_their_own():
    script = kit.module("riemann")
    messages = [("system", "Be brief."), ("user", "a"), ("assistant", "bc"), ("user", "d"), ("assistant", "e")]
    chat = [{"role": role, "content": text} for role, text in messages]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    kit.run("riemann", "--chat --data chat.jsonl --stage tiny0 --tokenizer bpe:257 --seq-len 70 --steps 0 --out run")
    trained = script.load("run")
    cfg = script.parse_args(kit.words("--chat --seq-len 70 --data chat.jsonl"))
    ids_T = torch.tensor(script.encode_files(cfg, script.find_corpus(cfg), trained.tokenizer)[0]).long()
    stock = transformers.AutoTokenizer.from_pretrained("run")
    expected = stock.apply_chat_template(chat)["input_ids"]
    assert torch.where(ids_T < 0, ~ids_T, ids_T)[: len(expected)].tolist() == expected

    model = trained.model
    predicting = positions_with_gradient(model.final_layernorm, lambda: model(ids_T[None])[0])
    assert stock.decode([expected[position + 1] for position in predicting]) == "bc<|endoftext|>e<|endoftext|>"


def positions_with_gradient(module, loss):
    outputs = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    [grad_BTC] = torch.autograd.grad(loss(), outputs)
    return grad_BTC[0].any(1).nonzero().flatten().tolist()


@both
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), max_size=9), st.integers(2, 30))
def test_packing_splits_no_conversation_that_fits_and_every_row_has_a_target(name, lengths, T):
    chats = [[-2] * prompt + [n + 1] * reply for n, (prompt, reply) in enumerate(lengths)]
    rows = list(kit.module(name).pack(chats, T, -1))
    assert all(len(row) == T and max(row[1:]) > 0 for row in rows)
    for n, chat in enumerate(chats):
        if len(chat) <= T:
            [row] = [row for row in rows if n + 1 in row]
            assert str(chat)[1:-1] in str(row)


@both
def test_a_record_that_is_not_a_conversation_is_named_and_chats_need_the_flag(name, capsys):
    write_chats()
    assert "--chat" in kit.refused(capsys, name, FLAGS[name], "--data chat.jsonl")
    for record in ({"prompt": "a", "response": None}, {"messages": [{"role": "user", "content": "a"}]}, ["a"]):
        Path("bad.jsonl").write_text(Path("chat.jsonl").read_text() + json.dumps(record))
        assert "bad.jsonl:121" in kit.refused(capsys, name, FLAGS[name], "--chat --data bad.jsonl")
