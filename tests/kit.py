"""Running the scripts, and reading what they leave."""

import importlib
import json
import shlex
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import common

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the public data and references in ../shared")

# A few steps of each script, with every option that holds state of its own. Each run crosses an epoch's edge,
# an evaluation and a scheduled save within its eight steps.
TINY = {
    "chargclm": "--demo --width 16 --ngram-rows 31 --context 24 --global-taps 20 --micro-batch-size 2 --dropout 0.1 "
    "--grad-accum 2 --steps-per-epoch 7 --epochs 2 --val-batches 3 --max-new 4 --shift-windows",
    "riemann": "--demo --tokenizer bpe:300 --seq-len 16 --batch-size 2 --grad-accum 2 --dropout 0.1 --max-steps 8 "
    "--multimodal-every 3 --eval-every 4 --val-batches 3 --save-every 2 --warmup 2 --max-new 4 "
    "--no-cpu-accel 0 --force-cpu-accel --cpu-micro-step-every 3",
    "armt": "--demo --steps 8 --stage-a 4 --max-tokens 60 --pool 24 --accum 2 --dropout 0.1 --eval-every 4 --eval-n 6 "
    "--ffn 32 --bridge-hidden 16 --dec-layers 1 --warmup 2 --max-tgt 12",
    "voxcpm": "--demo --num-iters 8 --batch-size 3 --grad-accum-steps 2 --valid-interval 4 --save-interval 2 --keep 2 "
    "--warmup-steps 2 --max-len 2 --inference-timesteps 2 --lora '{enable_lm: true, enable_dit: true, dropout: 0.1}'",
    "tabulm": "--demo --num-iters 8 --batch-size 2 --accumulation-steps 2 --number-of-load-batches 3 --save-every 2 "
    "--seq-tr-dropout 0.1 --morpho-tr-dropout 0.1 --seq-tr-nlayers 1 --morpho-dim 8 --stem-dim 8 --eval-every 4 "
    "--qa-questions 8 --qa-batch-size 4 --val-frac 0.02",
}
WEIGHTS = {  # the file at the top of a run folder, and the key inside it
    "chargclm": ("Turing_*.pt", "model"),
    "riemann": ("model.safetensors", None),
    "armt": ("last.pt", "model"),
    "voxcpm": ("[lm]o*.safetensors", None),
    "tabulm": ("tabulm_model*.pt", "model_state_dict"),
}
every_script = pytest.mark.parametrize("name", TINY)


def words(*parts):
    """Strings are split as a shell would; paths and numbers stay whole."""
    return [word for part in parts for word in (shlex.split(part) if isinstance(part, str) else [str(part)])]


def module(name):
    return importlib.import_module(f"train_{name}")


def run(name, *parts):
    """Run a script in this process, on the CPU in float32 unless told otherwise."""
    module(name).main(words("--device cpu --precision fp32 --log-every 1", *parts))


def tiny(name, out, *parts):
    run(name, TINY[name], "--out", Path(out), *parts)
    return Path(out)


def command(name, *parts, launcher=()):
    flags = words("--device cpu --precision fp32 --log-every 1", *parts)
    return [sys.executable, *launcher, str(ROOT / f"train_{name}.py"), *flags]


def shell(name, *parts, launcher=(), status=0, **options):
    done = subprocess.run(
        command(name, *parts, launcher=launcher), capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == status, done.stderr[-3000:]
    return done


def refused(capsys, name, *parts):
    """The one error line of a run that must end with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(name, *parts)
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert (stop.value.code, len(errors)) == (2, 1)
    return errors[0]


def device(precision="fp32"):
    return common.Device(common.Config(device="cpu", precision=precision, compile="off", seed=0))


def weights(name, out):
    pattern, key = WEIGHTS[name]
    [path] = Path(out).glob(pattern)
    return common.load(path)[key] if key else common.load(path)


def log(out, key=None):
    records = [json.loads(line) for line in Path(out, "train_log.jsonl").read_text().splitlines()]
    return [record for record in records if key is None or key in record]


def logged(out, key):
    return [record[key] for record in log(out, key)]


def timeless(out):
    return [{k: v for k, v in record.items() if not k.endswith("_s")} for record in log(out)]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def shake(model, std=0.1):
    """Move every weight off its first value, so that no zero or one hides a mistake."""
    with torch.no_grad():
        for p in model.parameters():
            p += std * torch.randn_like(p)
    return model


def write_clip(path, frames):
    with av.open(path, "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=48, height=32)
        for level in np.linspace(0, 250, frames):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8), "rgb24")))
        clip.mux(stream.encode())
