"""After video steps: for how many clips is the caption likelier under its own clip than under every other?

./run benchmarks/one.py riemann/video NOVEL CAPTIONS.jsonl
"""

import sys
import tempfile
from pathlib import Path

import torch
from timing import script

import common
import train_riemann as riemann

with tempfile.TemporaryDirectory() as name, torch.no_grad():
    out, flags = Path(name, "run"), ["--data-dir", sys.argv[1], "--multimodal-data", sys.argv[2]]
    recipe = "--stage tiny0 --tokenizer bpe:1024 --lr 4e-3 --warmup 20 --max-steps 700 --batch-size 2 --dropout 0"
    script("riemann", *flags, *recipe.split(), "--multimodal-every", 1, "--out", out)
    model, adapter = riemann.load_model(out).eval(), riemann.VideoPrefix(64)
    adapter.load_state_dict(common.load(out / "adapter.safetensors"))
    frames, captions, _ = riemann.load_clips(riemann.parse_args(flags))
    encoded = riemann.Tokenizer(out).encode(captions)
    losses = torch.tensor([[model(torch.tensor([ids]), adapter(clip)) for clip in frames] for ids in encoded])
    print(f"{(losses.argmin(1) == torch.arange(len(losses))).sum()} of {len(losses)} clips")
