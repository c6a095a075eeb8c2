"""Changing only the held-out data changes no weight.

Each case writes the same training data, and held-out data that is drawn from `rng`. It returns the flags to train with.
"""

import json
import random
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest

WORDS = "one two three four five six seven eight nine ten".split()


def sentence(rng, words=WORDS):
    return " ".join(rng.choices(words, k=3))


def new_words(rng):
    """With letters that the training data lacks, so that a vocabulary or a tokenizer would show them."""
    return ["".join(rng.choices("kqyzj", k=4)) for _ in range(3)]


def lines(rng, count, words=WORDS):
    return "".join(f"{sentence(rng, words)}\n" for _ in range(count))


def text_files(rng):
    kit.write("data/part/a.txt", lines(random.Random(0), 200))
    held_out = lines(rng, rng.randint(50, 90), new_words(rng)) + rng.choice("éñü")
    for path in ("data/held.txt", "data/part/copy.txt"):
        kit.write(path, held_out)
    for path in ("data/test.txt", "data/validation/a.txt", "data/.hidden.txt"):
        kit.write(path, lines(rng, 50, new_words(rng)))
    return "--data data --val-data data/held.txt"


def text_blocks(rng):
    """Of 20 stretches of 200 lines, the middle tenth is held out. Its first and last lines stay as they are."""
    same = random.Random(0)
    words = [word for word in WORDS if len(word) == 4]
    rows = [sentence(rng, new_words(rng)) if 94 <= n % 200 < 106 else sentence(same, words) for n in range(4000)]
    kit.write("data/a.txt", "\n".join(rows))
    return "--data data --val-frac 0.1"


def records(pairs):
    return "".join(json.dumps(dict(prompt=prompt, response=reply)) + "\n" for prompt, reply in pairs)


def chats(rng):
    same = random.Random(0)
    training = [(f"{n}", same.choice(WORDS)) for n in range(200)]
    held_out = [(f"{n}?", rng.choice(new_words(rng))) for n in range(rng.randint(20, 30))]
    kit.write("data/train.jsonl", records(training[:100] + held_out + training[100:]))
    kit.write("data/held.jsonl", records(held_out))
    return "--data data --val-data data/held.jsonl --chat"


def pairs(rng):
    spell = kit.module("armt").spell
    held_out = [(spell(n)[0], sentence(rng, new_words(rng))) for n in rng.sample(range(500, 900), rng.randint(9, 15))]
    training = [spell(n) for n in range(100, 300)]
    for path, rows in (("data/train.tsv", training[:100] + held_out + training[100:]), ("data/held.tsv", held_out)):
        kit.write(path, "".join("\t".join(row) + "\n" for row in rows))
    kit.tiny("armt", "unused", "--data data/prepared --prepare a=data/train.tsv --dev data/held.tsv --max-tgt 40")
    return "--data data/prepared --mix a"


def write_clips(rng, folder):
    for n in range(rng.randint(2, 4)):
        kit.write_wav(f"{folder}/{n}.wav", 0.5 * np.sin(np.arange(rng.randint(5000, 9000)) / rng.uniform(1, 9)))
        kit.write(f"{folder}/{n}.txt", sentence(rng, ["do", "re", "mi", "fa"]))


def clips(rng):
    kit.write_corpus("voxcpm", "data")
    write_clips(rng, "data/held")
    write_clips(rng, "data/test")
    return "--data data --val-manifest data/held"


def tables(rng):
    def new_table():
        return "Akarere,Inka\n" + "".join(f"{word},{rng.randint(0, 999)}\n" for word in new_words(rng))

    names = [f"{n}.csv" for n in range(10)]
    for n, name in enumerate(names):
        kit.write(f"data/{name}", f"Akarere,Inka\nHuye,{n + 10}\nNyanza,{3 * n}\nGasabo,{n * n + 50}\n")
    held_out = sorted(kit.module("tabulm").held_out(names, 0.2))
    for name in [*held_out, "test.csv", "validation/a.csv"]:
        kit.write(f"data/{name}", new_table())
    shutil.copy(f"data/{held_out[0]}", f"data/{min(set(names) - set(held_out))}")
    return "--data data --val-frac 0.2"


TEXT = "--multimodal 0 --quick-start"  # the tokenizer and the initial values are both learned from the text
CASES = {
    "chargclm-files": (text_files, ""),
    "chargclm-blocks": (text_blocks, ""),
    "chargclm-chats": (chats, "--shift-windows 0"),
    "riemann-files": (text_files, TEXT),
    "riemann-blocks": (text_blocks, TEXT),
    "riemann-chats": (chats, f"{TEXT} --seq-len 32"),
    "armt": (pairs, "--max-tgt 40"),
    "voxcpm": (clips, ""),
    "tabulm": (tables, ""),
}


@pytest.mark.parametrize("case", CASES)
def test_changing_only_the_held_out_data_changes_no_weight(case):
    name = case.split("-")[0]
    write, flags = CASES[case]
    runs = []
    for seed in range(3):
        shutil.rmtree("data", ignore_errors=True)
        runs.append(kit.tiny(name, Path(f"run{seed}"), write(random.Random(seed + 1)), flags, "--stop-at 5"))
    for run in runs[1:]:
        kit.assert_identical(kit.weights(name, run), kit.weights(name, runs[0]))
    assert len({kit.logged(run, "val_loss")[-1] for run in runs}) == 3  # so the data did change, and was used
