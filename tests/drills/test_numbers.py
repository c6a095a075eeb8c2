"""The validation loss and --score depend on the weights and the held-out data alone."""

import json
import random
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
import victim

import common

WORDS = "one two three four five six seven eight nine ten".split()


def sentence(rng, most=3):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


# Each of these writes held-out data from records in the given order. It returns the flags that validate a trained
# model on all of that, the flags that score it, and the flags of the batch size.


def text(order, size):
    rng = random.Random(0)
    write_lines("held.txt", [sentence(rng) for _ in range(40)])  # running text has one order
    return "--init-from base --val-data held.txt --val-batches 0", "--score held.txt", f"--batch-size {size}"


def chats(order, size):
    rngs = map(random.Random, order)
    write_lines("held.jsonl", [json.dumps(dict(prompt=sentence(rng, 1), response=sentence(rng, 2))) for rng in rngs])
    return "--init-from base --val-data held.jsonl --val-batches 0", "--score held.jsonl", f"--batch-size {size}"


def pairs(order, size):
    spell = kit.module("armt").spell
    write_lines("pairs.tsv", ["\t".join(spell(n)) for n in range(100, 300)])
    write_lines("held.tsv", ["\t".join(spell(300 + 61 * n)) for n in order])
    shutil.rmtree("prepared", ignore_errors=True)
    kit.tiny("armt", "unused", "--init-from base --data prepared --prepare a=pairs.tsv --dev held.tsv")
    return "--init-from base --data prepared --mix a:1 --eval-n 0", "--score held.tsv", f"--max-tokens {40 * size}"


def clips(order, size):
    for n in order:
        kit.write_wav(f"held/{n}.wav", 0.5 * np.sin(np.arange(3000 + 900 * n) / (n + 1)))
    write_lines("held.jsonl", [json.dumps(dict(audio=f"held/{n}.wav", text="do mi " * (n % 3 + 1))) for n in order])
    return "--lora_path base --val-manifest held.jsonl", "--score held.jsonl", f"--batch-size {size}"


def tables(order, size):
    shutil.rmtree("held", ignore_errors=True)
    for place, n in enumerate(order):
        rows = "".join(f"{name},{n * row}\n" for row, name in enumerate(["Huye", "Nyanza", "Gasabo"][: n % 3 + 1]))
        common.write(Path(f"held/{place:02d}.csv"), f"Akarere,Inka\n{rows}".encode())
    return "--init-from base --val-batches 0", "--score held", f"--batch-size {size}"


CHAT = "--chat --data chat.jsonl --shift-windows 0"
CASES = {  # the script, its data, and its flags for a run whose weights stay as they are
    "chargclm-text": (text, "", "--lr 0 --epochs 1 --steps-per-epoch 1"),
    "chargclm-chat": (chats, CHAT, "--lr 0 --epochs 1 --steps-per-epoch 1"),
    "riemann-text": (text, "--multimodal 0", "--steps 0"),
    "riemann-chat": (chats, "--multimodal 0 --chat --data chat.jsonl --seq-len 64", "--steps 0"),
    "armt": (pairs, "", "--lr 0 --steps 1"),
    "voxcpm": (clips, "", "--stop-at 1"),
    "tabulm": (tables, "", "--stop-at 1"),
}


def numbers(value, name=""):
    """The numbers in a JSON value, by their paths."""
    if isinstance(value, dict):
        return {path: x for key in value for path, x in numbers(value[key], f"{name}/{key}").items()}
    return {name: value} if isinstance(value, float) else {}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_no_number_depends_on_the_batch_size_the_ranks_or_the_order(case, ranks, capsys):
    name = case.split("-")[0]
    write, data_flags, still = CASES[case]
    kit.write_inputs()
    kit.tiny(name, "base", data_flags, "--warmup 0")

    def run(ranks, *flags):
        if ranks > 1:
            Path("stdout.txt").write_text("")
            victim.finish(victim.start_ranks(ranks, kit.source(name), *flags))
            return Path("stdout.txt").read_text()
        return kit.printed(capsys, name, *flags)

    def measure(out, order, size, ranks):
        validating, scoring, batch = write(order, size)
        run(ranks, kit.TINY[name], data_flags, validating, batch, still, "--out", out)
        validation = next(record for record in kit.log(out) if record.keys() & {"val_loss", "dev_nll"})
        score, _ = json.JSONDecoder().raw_decode(run(ranks, "--out base", scoring, batch))
        found = numbers({"validation": validation, "score": score})
        assert {path.split("/")[1] for path in found} == {"validation", "score"}
        return found

    expected = measure("first", range(11), size=1, ranks=1)
    rng = random.Random(case)
    for trial in range(2 if ranks == 1 else 1):
        order = rng.sample(range(11), 11)
        assert measure(f"trial{trial}", order, rng.randint(2, 9), ranks) == pytest.approx(expected, rel=1e-3)
