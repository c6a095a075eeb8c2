"""Whether the two text models learn to reply and to stop. Each short speech of a play replies to the one before.

./run benchmarks/chat.py tinyshakespeare.txt
"""

import importlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

from timing import logged, script

LENGTHS = {"riemann": "--max-steps 200", "chargclm": "--epochs 1 --steps-per-epoch 400"}
PROMPTS = 50
MAX_NEW = 400


def main(play: Path, folder: Path) -> None:
    speeches = [" ".join(speech.split()) for speech in play.read_text().split("\n\n")]
    pairs = [dict(prompt=a, response=b) for a, b in itertools.pairwise(speeches) if len(a) + len(b) < 200]
    train, held_out = pairs[: -len(pairs) // 10], pairs[-len(pairs) // 10 :]
    for name, records in (("train", train), ("val", held_out)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = "--chat", "--preset", "laptop", "--data", folder / "train.jsonl", "--val-data", folder / "val.jsonl"
    print(
        f"{len(train):,} pairs; a real reply has {sum(len(p['response']) for p in train) / len(train):.0f} characters"
    )

    for name, length in LENGTHS.items():
        result = script(name, *data, *length.split(), "--out", folder / name)
        model = importlib.import_module(f"train_{name}").load(folder / name)
        prompts = [pair["prompt"] for pair in held_out[:PROMPTS]]
        replies = [model.generate(prompt, max_new=MAX_NEW, seed=n) for n, prompt in enumerate(prompts)]
        stopped = sum(len(reply) < MAX_NEW for reply in replies)
        well_formed = sum(":" in reply[:30] and reply.endswith(tuple(".?!")) for reply in replies)
        print(f"{name}, {result.seconds:.0f} s: held-out loss {min(logged(folder / name, 'val_loss')):.3f}", end="; ")
        print(f"of {PROMPTS} replies, {stopped} stop, and {well_formed} have a speaker and end a sentence", end="; ")
        print(f"{sum(map(len, replies)) / PROMPTS:.0f} characters each; {prompts[0]!r} gets {replies[0]!r}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
