"""What --chat holds out, how it is scored, and what it does not understand."""

import json
from pathlib import Path

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

import train_chargclm as script

FLAGS = "--chat --width 8 --blocks 1 --context 32 --batch-size 4 --grad-accum 1 --epochs 1 --steps-per-epoch 2"


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def chats(topic, count):
    return [{"prompt": f"{topic} {n}", "response": f"{n}."} for n in range(count)]


def prompts(part, val_files=()):
    cfg = script.parse_args(kit.words("--chat --val-frac 0.1"))
    return [turns[0][1] for turns in script.chats_of(cfg, [Path("chats.jsonl")], part, val_files)]


def test_every_topic_of_a_sorted_file_is_trained_on_and_held_out():
    write("chats.jsonl", [chat for topic in ("ant", "bee", "cow") for chat in chats(topic, 50)])
    held_out = prompts("val")
    assert [sum(prompt.startswith(topic) for prompt in held_out) for topic in ("ant", "bee", "cow")] == [5, 5, 5]
    assert len(set(prompts("train")) - set(held_out)) == len(prompts("train")) == 135


def test_no_copy_of_a_held_out_conversation_is_trained_on(capsys):
    write("chats.jsonl", chats("ant", 30) * 2)
    assert set(prompts("train")) == {chat["prompt"] for chat in chats("ant", 30)} - set(prompts("val"))
    write("val.jsonl", chats("ant", 28))
    assert prompts("all", [Path("val.jsonl")]) == ["ant 28", "ant 29"] * 2
    assert "56 copies of held-out conversations" in capsys.readouterr().err


def test_copies_of_a_conversation_score_as_it_does_alone():
    write("chats.jsonl", chats("ant", 60))
    kit.run("chargclm", FLAGS, "--data chats.jsonl --lr 0.1 --out run")
    write("one.jsonl", chats("a", 1))
    write("four.jsonl", chats("a", 1) * 4)
    one, four = (script.load("run").score(file) for file in ("one.jsonl", "four.jsonl"))
    assert four == pytest.approx(one | {"tokens": 12}, rel=1e-5)


def test_a_limited_validation_sample_does_not_depend_on_the_file_s_order():
    write("chats.jsonl", chats("ant", 60))
    held_out = chats("bee", 20) + chats("cow", 20)
    for name, records in dict(forward=held_out, backward=held_out[::-1]).items():
        write(f"{name}.jsonl", records)
        kit.run("chargclm", FLAGS, f"--data chats.jsonl --val-data {name}.jsonl --val-batches 2 --out {name}")
    assert kit.logged("forward", "val_loss") == kit.logged("backward", "val_loss")


def test_openai_s_weights_parts_and_tools(capsys):
    parts = [{"type": "text", "text": "c"}, {"type": "image_url", "image_url": {}}, {"type": "text", "text": "d"}]
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "weight": 0},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "e"},
        {"role": "assistant", "content": "e", "weight": 1},
    ]
    write("chats.jsonl", [{"messages": messages, "id": 1}, {"messages": messages[:2]}])
    cfg = script.parse_args(kit.words("--chat --seq-len 9"))
    ids, _ = script.encode_files(cfg, Path("chats.jsonl"), [Path("chats.jsonl")], "abcde", "all")
    assert ids.tolist() == [-3, -script.SEP, -4, -script.EOS, -5, -6, -script.SEP, 7, script.EOS, script.PAD]
    notes = capsys.readouterr().err
    assert all(count in notes for count in ("2 tool call", "1 part", '1 "id" field', "1 conversation"))


@given(st.lists(st.tuples(st.integers(1, 25), st.integers(1, 25)), min_size=1, max_size=4), st.integers(2, 30))
def test_each_reply_of_a_long_conversation_is_a_target_once_after_all_the_context_that_fits(lengths, T):
    chat, ends = [], {}
    for prompt, reply in lengths:  # each id is its own position, from 1
        chat += [-(len(chat) + n + 1) for n in range(prompt)]
        chat += [len(chat) + n + 1 for n in range(reply)]
        ends[len(chat)] = reply
    rows = [[i for i in row if i] for row in script.pack([chat], T, 0, alone=True)]
    assert [i for row in rows for i in row[1:] if i > 0] == [i for i in chat if i > 0]
    for end, reply in ends.items():
        if reply < T:
            [row] = [row for row in rows if end in row]
            assert [abs(i) for i in row[: row.index(end) + 1]] == list(range(max(1, end - T + 1), end + 1))


def test_a_reply_that_is_cut_is_said(capsys):
    write("chats.jsonl", [{"prompt": "a", "response": "b" * 20}] * 30)
    kit.run("chargclm", FLAGS, "--data chats.jsonl --lr 0.1 --epochs 5 --val-frac 0 --out run")
    assert script.load("run").generate("a", max_new=3, temperature=0) == "bbb"
    assert "cut at 3 characters; raise --max-new" in capsys.readouterr().err
