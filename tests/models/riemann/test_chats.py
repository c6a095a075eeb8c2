"""Which conversations are held out, how they are scored and cut, and what is said of them."""

import json
from pathlib import Path

import kit
import pytest
from hypothesis import given
from hypothesis import strategies as st

import common
import train_riemann as script

CHAT = "--chat --stage tiny0 --tokenizer bpe:257 --seq-len 80 --batch-size 2 --lr 3e-3 --dropout 0 --data chat.jsonl"
RECORDS = [
    {"prompt": f"{topic} {n}?", "response": topic[0] * (n % 7 + 1)} for topic in ("cat", "owl") for n in range(30)
]


def write(path, records):
    common.write(Path(path), "".join(json.dumps(record) + "\n" for record in records).encode())
    return path


def train(out, *flags):
    kit.run("riemann", CHAT, "--out", out, *flags)
    return out


def test_conversations_are_held_out_from_the_whole_file_and_never_trained_on():
    held_out = [record for number, record in enumerate(RECORDS, 1) if number * 0.6180339887 % 1 < 0.2]
    assert [sum(topic in record["prompt"] for record in held_out) for topic in ("cat", "owl")] == [5, 7]
    write("chat.jsonl", RECORDS)
    train("split", "--steps 3 --val-frac 0.2")
    write("chat.jsonl", [record for record in RECORDS if record not in held_out])
    train("apart", "--steps 3 --val-data", write("val.jsonl", held_out))
    kit.assert_identical(kit.weights("riemann", "split"), kit.weights("riemann", "apart"))
    assert kit.logged("split", "val_loss") == kit.logged("apart", "val_loss")
    assert kit.logged("split", "val_loss")[-1] == pytest.approx(script.load("split").score("val.jsonl")["loss"])


def test_a_score_is_the_mean_over_each_conversation_alone():
    write("chat.jsonl", RECORDS)
    model = script.load(train("run", "--steps 5"))
    scores = [model.score(write("one.jsonl", [record])) for record in RECORDS[:3]]
    mean = sum(score["loss"] * score["tokens"] for score in scores) / sum(score["tokens"] for score in scores)
    assert model.score(write("copies.jsonl", RECORDS[:3] * 4))["loss"] == pytest.approx(mean, rel=1e-5)


def test_a_limited_sample_does_not_depend_on_the_file_s_order():
    write("chat.jsonl", RECORDS[:5])
    for name, records in (("forward", RECORDS[5:]), ("backward", RECORDS[:4:-1])):
        train(name, "--steps 0 --val-batches 2 --val-data", write(f"{name}.jsonl", records))
    train("all", "--steps 0 --val-batches 0 --val-data forward.jsonl")
    assert kit.logged("forward", "val_loss") == kit.logged("backward", "val_loss") != kit.logged("all", "val_loss")


def test_copies_of_held_out_conversations_are_left_out_of_training(capsys):
    write("val.jsonl", RECORDS[7:12])
    for out, records in dict(copies=RECORDS[:10], clean=RECORDS[:7]).items():
        write("chat.jsonl", records)
        train(out, "--steps 2 --val-data val.jsonl --tokenizer bpe:270")
    kit.assert_identical(kit.weights("riemann", "copies"), kit.weights("riemann", "clean"))
    assert "3 copies of held-out conversations are left out" in capsys.readouterr().err
    write("chat.jsonl", RECORDS[:1] * 10)
    assert "only held-out text" in kit.refused(capsys, "riemann", CHAT, "--val-frac 0.2")
    train("asked", "--steps 1 --val-frac 0.2 --train-on-held-out")
    assert "holds no text" in kit.refused(capsys, "riemann", CHAT, "--val-data", write("empty.jsonl", []))


@given(st.lists(st.tuples(st.integers(1, 25), st.integers(1, 25)), min_size=1, max_size=4), st.integers(2, 40))
def test_each_target_is_trained_once_after_as_much_context_as_fits(lengths, T):
    is_target = [flag for prompt, reply in lengths for flag in [False] * prompt + [True] * reply]
    ids = [position if flag else ~position for position, flag in enumerate(is_target)]
    windows = list(script.split_chat(ids, T))
    assert [i for window in windows for i in window[1:] if i >= 0] == [i for i in ids if i >= 0]
    for window in windows:
        positions = [max(i, ~i) for i in window]
        assert positions == list(range(max(0, positions[-1] + 1 - T), positions[-1] + 1))
    end = 0
    for prompt, reply in lengths:
        end += prompt + reply
        [window] = [window for window in windows if end - 1 in window]
        assert prompt + reply > T or {end - reply, ~(end - reply - prompt)} <= set(window)


def test_openai_s_weights_parts_and_tool_calls(capsys):
    picture = {"type": "image_url", "image_url": {"url": "a.png"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Sun "}, picture, {"type": "text", "text": "today?"}]},
        {"role": "assistant", "content": "Dunno.", "weight": 0},
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "sunny"},
        {"role": "assistant", "content": "Yes.", "weight": 1},
    ]
    write("chat.jsonl", [{"messages": messages}, {"messages": messages[:3]}])
    model = script.load(train("run", "--steps 0 --seq-len 128"))
    said = capsys.readouterr().err
    assert all(what in said for what in ("2 tool call(s)", "2 part(s) other", "1 conversation(s) with no reply"))
    cfg = script.parse_args(kit.words(CHAT, "--seq-len 128"))
    ids = script.encode_files(cfg, script.find_corpus(cfg), model.tokenizer)[0].tolist()
    assert model.tokenizer.core.decode([i for i in ids if i >= 0]) == "Yes."
    whole = "System: Be brief.\nUser: Sun today?\nAssistant:\nDunno.User: Look.\nAssistant:\nYes."
    assert model.tokenizer.core.decode([max(i, ~i) for i in ids]) == whole


def test_a_huge_conversation_is_refused_before_it_is_tokenized(capsys):
    write("chat.jsonl", [RECORDS[0], {"prompt": "a", "response": "b" * 1_000_001}])
    assert "chat.jsonl:2: the conversation is longer than a million" in kit.refused(capsys, "riemann", CHAT)


def test_a_system_prompt_can_be_given(capsys):
    def messages(*texts):
        return [dict(role=role, content=text) for role, text in zip(("system", "user", "assistant"), texts)]  # noqa: B905

    replies = {"xxx": "no", "ooo": "yes"}
    write("chat.jsonl", [{"messages": messages(system, "?", reply)} for system, reply in replies.items()] * 8)
    kit.run("riemann", "--export export --out", train("run", "--epochs 8 --seq-len 40"))
    capsys.readouterr()
    model = script.load("export")
    assert {system: model.generate(messages(system, "?"), temperature=0) for system in replies} == replies
    said = capsys.readouterr().err
    assert "warning" not in said and "--max-new" not in said
    assert model.generate(messages("ooo", "?"), temperature=0, max_new=2) == "ye"
    assert "cut at 2 tokens; raise --max-new" in capsys.readouterr().err


def test_cut_chats_packs_a_long_conversation_in_pieces_that_hold_a_target():
    rows = script.pack([[-2] * 5 + [7] * 4, [-2, 8]], 4, -1, cut=True)
    assert list(rows) == [[-2, 7, 7, 7], [-2, 8, -1, -1]]
