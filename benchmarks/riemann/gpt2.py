"""Starting from a GPT-2: --score on a novel's last chapters beside transformers' loss, and after a short fine-tune.

./run benchmarks/one.py riemann/gpt2 NOVEL [MODEL]
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from timing import script

import common

TUNING = "--preset gpu --optimizer adamw --seq-len 256 --batch-size 2 --grad-accum 1 --max-steps 30 --warmup 3"


def stock_loss(model_id: str, text: str) -> float:
    """Over the same windows as --score: each begins with the last token of the one before."""
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(model_id).encode(text))
    model = transformers.GPT2LMHeadModel.from_pretrained(model_id)
    nats = 0.0
    with torch.no_grad():
        for first in range(0, len(ids) - 1, model.config.n_positions):
            window = ids[first : first + model.config.n_positions + 1]
            logits = model(window[None, :-1]).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return nats / (len(ids) - 1)


def main(novel: Path, model_id: str, folder: Path) -> None:
    text = "".join(common.read_text(novel)).partition("*** END OF")[0]
    chapters = re.split(r"(?im)^(?=chapter )", text)
    unseen = "".join(chapters[-2:])
    (folder / "seen.txt").write_text("".join(chapters[:-2]))
    (folder / "unseen.txt").write_text(unseen)

    before = script("riemann", "--init-from", model_id, "--score", folder / "unseen.txt").json
    print(f"{before['tokens']:,} tokens: transformers {stock_loss(model_id, unseen):.4f}, ours {before['loss']:.4f}")
    places = "--data-dir", folder / "seen.txt", "--init-from", model_id, "--out", folder / "run"
    tuning = script("riemann", *places, *TUNING.split(), "--val-frac", 0)
    after = script("riemann", "--out", folder / "run", "--score", folder / "unseen.txt").json
    print(f"after {tuning.seconds:.0f} s of tuning on the other chapters: {after['loss']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "gpt2", Path(name))
