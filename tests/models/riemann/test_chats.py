"""Which conversations are held out, how they are scored and cut, and what is said of them."""

import json
import sys
import tarfile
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


def test_held_out_conversations_that_are_trained_on_are_counted(capsys):
    write("chat.jsonl", RECORDS[:10])
    train("own-file", "--steps 0 --val-data", write("val.jsonl", RECORDS[7:12]))
    assert "3 of 5 held-out conversations also occur in training" in capsys.readouterr().err
    train("distinct", "--steps 0 --val-frac 0.2")
    assert "also occur" not in capsys.readouterr().err
    write("chat.jsonl", RECORDS[:1] * 10)
    train("fraction", "--steps 0 --val-frac 0.2")
    assert "2 of 2 held-out" in capsys.readouterr().err
    assert "holds no conversations" in kit.refused(capsys, "riemann", CHAT, "--val-data", write("empty.jsonl", []))


@given(st.lists(st.tuples(st.integers(1, 25), st.integers(1, 25)), min_size=1, max_size=4), st.integers(2, 40))
def test_each_target_is_trained_once_after_as_much_context_as_fits(lengths, T):
    is_target = [flag for prompt, reply in lengths for flag in [False] * prompt + [True] * reply]
    ids = [position if flag else ~position for position, flag in enumerate(is_target)]
    windows = list(script._windows(ids, T))
    assert [i for window in windows for i in window[1:] if i >= 0] == [i for i in ids if i >= 0]
    for window in windows:
        positions = [max(i, ~i) for i in window]
        assert positions == list(range(max(0, positions[-1] + 1 - T), positions[-1] + 1))
    end = 0
    for prompt, reply in lengths:
        end += prompt + reply
        [window] = [window for window in windows if end - 1 in window]
        assert prompt + reply > T or {end - reply, ~(end - reply - prompt)} <= set(window)


def test_fields_that_are_not_used_are_named_in_one_warning(capsys):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0}]
    write("chat.jsonl", [{"system": "Be brief.", "messages": messages}, {**RECORDS[0], "context": "A text."}])
    for out in ("first", "from-the-cache"):
        train(out, "--steps 0")
        [warning] = [line for line in capsys.readouterr().err.splitlines() if "not used" in line]
        assert warning.endswith("context, system, weight")


def test_a_huge_conversation_is_refused_before_it_is_tokenized(capsys):
    write("chat.jsonl", [RECORDS[0], {"prompt": "a", "response": "b" * 1_000_001}])
    assert "chat.jsonl:2: the conversation is longer than a million" in kit.refused(capsys, "riemann", CHAT)


def test_a_system_prompt_can_be_given_and_is_missed_when_it_is_not(capsys):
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
    kit.run("riemann", "--out export --generate ? --max-new 2")
    assert "trained with system prompts, and this prompt has none" in capsys.readouterr().err


def test_a_run_of_an_earlier_release_keeps_its_files_rows_and_tail(monkeypatch, capsys):
    with tarfile.open(kit.ROOT / "tests/compat/releases/f89af17.tar.xz") as archive:
        archive.extract("./source/train_riemann.py", filter="data")
    write("data/train.jsonl", [{"prompt": "a" * 170, "response": "b" * 90}, *RECORDS[:20]])
    write("data/test.jsonl", RECORDS[20:30])
    flags = "--data data --val-frac 0.2 --steps 5 --shuffle --eval-every 2 --resume"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "train_riemann", kit.import_file(Path("source/train_riemann.py")))
        train("released", flags)
        train("resumed", flags, "--stop-at 2")
    capsys.readouterr()
    for stop in (3, 0):
        train("resumed", flags, "--stop-at", stop)
    said = capsys.readouterr().err
    assert "test.jsonl, are trained on in this run" in said and "validation has changed" not in said
    for key in ("loss", "val_loss"):
        assert kit.logged("resumed", key) == pytest.approx(kit.logged("released", key), rel=1e-4)
