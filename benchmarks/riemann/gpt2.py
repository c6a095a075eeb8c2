"""Starting from GPT-2: the loss on a novel's held-out end, beside transformers' own, and after a short fine-tune.

./run benchmarks/one.py riemann/gpt2 NOVEL
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from timing import logged, script

import common

with tempfile.TemporaryDirectory() as name:
    novel, out = Path(sys.argv[1]), Path(name, "run")
    sizes = "--seq-len 128 --batch-size 4 --grad-accum 1 --val-frac 0.05 --val-batches 4 --max-steps 12 --warmup 2"
    script("riemann", "--data-dir", novel, "--init-from", "gpt2", "--preset", "gpu", "--out", out, *sizes.split())
    tokenizer, stock = (
        transformers.AutoTokenizer.from_pretrained("gpt2"),
        transformers.GPT2LMHeadModel.from_pretrained("gpt2"),
    )
    ids = torch.tensor([*tokenizer.encode("".join(common.read_text(novel))), tokenizer.eos_token_id])
    held_out = ids[int(0.95 * len(ids)) :][: 16 * 128].view(16, 128)
    with torch.no_grad():
        theirs = stock(held_out, labels=held_out).loss.item()
    print("transformers {:.4f}, ours {:.4f}, after 12 steps {:.4f}".format(theirs, *logged(out, "val_loss")))
