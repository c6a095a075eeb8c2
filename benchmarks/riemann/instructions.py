"""The manual's chat recipe: distilgpt2's loss on unseen instructions, before and after tuning on the others.

    ./run benchmarks/one.py riemann/instructions alpaca_en_demo.json

The file is a JSON list of {"instruction", "input", "output"}. Every tenth distinct prompt is kept for the score.
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import logged, script

START = "--chat --init-from distilbert/distilgpt2".split()
LAPTOP = "--preset gpu --seq-len 512 --batch-size 1 --grad-accum 1 --max-steps 40 --warmup 4 --eval-every 20".split()


def write_splits(source: Path, folder: Path) -> None:
    records = json.loads(source.read_bytes())
    replies = {f"{record['instruction']}\n{record['input']}".strip(): record["output"] for record in records}
    lines = [json.dumps({"prompt": prompt, "response": reply}) + "\n" for prompt, reply in replies.items()]
    (folder / "unseen.jsonl").write_text("".join(lines[::10]))
    del lines[::10]
    (folder / "chat.jsonl").write_text("".join(lines))
    print(f"{len(lines)} instructions to train on, and {len(replies) - len(lines)} unseen")


def main(source: Path, folder: Path) -> None:
    write_splits(source, folder)
    out = folder / "run"
    print("before:", script("riemann", *START, "--score", folder / "unseen.jsonl").json, flush=True)
    tuning = script("riemann", *START, "--data-dir", folder / "chat.jsonl", *LAPTOP, "--out", out)
    print(f"tuning: {tuning.seconds:.0f} s, {tuning.peak_gib:.1f} GiB, val_loss {logged(out, 'val_loss')}")
    print("after:", script("riemann", "--out", out, "--score", folder / "unseen.jsonl").json)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(name))
