"""What a script prints and learns from a stored run.

store_release.py records these with a release's code, and the tests compare today's with the record.
So this file uses only the scripts' flags and files, and imports nothing of the kit.
"""

import contextlib
import importlib
import io
import json
import re
import shlex
import wave
from pathlib import Path

import numpy as np
import safetensors.torch
import torch


def printed(script, flags):
    """The stdout of train_<script>.py, run in this process."""
    words = shlex.split(f"--device cpu --precision fp32 --log-every 1 --cache-dir cache {flags}")
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        importlib.import_module(f"train_{script}").main(words)
    return stdout.getvalue()


def output(script, folder, flags):
    """What using the model gives: text, a JSON object, or a hundred samples of speech and their count."""
    text = printed(script, f"--out {folder} {flags}" + " --seed 42" * ("--say" in flags))
    if "--say" in flags:
        with wave.open(text.strip()) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        Path(text.strip()).unlink()
        return {"length": len(samples), "samples": samples[:: len(samples) // 100].tolist()}
    return json.loads(text) if "--score" in flags else text


def flags(script):
    """Every spelling of a flag that --help lists, and each setting's default."""
    module = importlib.import_module(f"train_{script}")
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.suppress(SystemExit):
        module.main(["--help"])
    heads = re.findall(r"(?m)^  (-.*?)(?:  |$)", stdout.getvalue())
    settings = vars(module.parse_args(["--steps", "1"] if script == "armt" else []))
    plain = {name: value for name, value in settings.items() if not isinstance(value, set) and name != "script"}
    return {
        "spellings": re.findall(r"--[\w-]+", " ".join(heads)),
        "defaults": json.loads(json.dumps(plain, default=str)),
    }


def log(folder):
    return [json.loads(line) for line in Path(folder, "train_log.jsonl").read_text().splitlines()]


def losses(folder):
    return [record["loss"] for record in log(folder) if "loss" in record]


def weights(checkpoint, pattern):
    """Every tensor in the files that match, without the optimizer's."""
    tensors = {}
    for path in sorted(Path(checkpoint).glob(pattern)):
        if path.suffix == ".safetensors":
            tensors |= safetensors.torch.load_file(path)
        else:
            saved = torch.load(path, weights_only=True)
            tensors |= saved.get("model") or saved["model_state_dict"]
    assert tensors, f"{checkpoint} has no {pattern}"
    return {name: tensor.clone() for name, tensor in tensors.items()}


def resumed(kind):
    """Continue a run to its end. Gives its losses and log keys, and how far its weights moved."""
    run = Path(kind["run"])
    before = weights(run / "latest", kind["weights"])
    earlier_records = len(log(run))
    printed(kind["script"], f"--continue {run}")
    after = weights(run / "latest", kind["weights"])
    assert after.keys() == before.keys()
    distance = torch.cat([(after[name].float() - before[name].float()).flatten() for name in before]).norm().item()
    log_keys = sorted({key for record in log(run)[earlier_records:] for key in record})
    return {"losses": losses(run), "distance": distance, "log_keys": log_keys}


def first_loss(kind):
    """The first loss of a new run that starts from the export."""
    printed(kind["script"], f"{kind['train']} {kind['start']} {kind['out']}-export --out new --stop-at 1")
    return losses("new")[0]
