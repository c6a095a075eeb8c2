"""The `voxcpm` package as a black box. Run by the Python of its own environment; see docs/benchmarks.md.

PRECISION say MODEL ADAPTER_OR_- TEXT SEED MAX_LEN OUT.npy      speak, and print the seconds that it took
PRECISION train MODEL MANIFEST BATCH_SIZE [lora]                one epoch; print the seconds in and out of the VAE
"""

import json
import sys
import time
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.modules["torchaudio"] = types.ModuleType("torchaudio")  # needed only for a prompt clip
sys.modules["torchaudio"].__spec__ = torch.__spec__


def autocast() -> torch.autocast:
    return torch.autocast("cpu", enabled=sys.argv[1] == "bf16")


def load(folder: str, lora: dict[str, Any] | None = None, training: bool = False) -> Any:
    from voxcpm.model import voxcpm, voxcpm2

    v2 = json.loads(Path(folder, "config.json").read_text()).get("architecture") == "voxcpm2"
    kind, settings = (voxcpm2.VoxCPM2Model, voxcpm2.LoRAConfig) if v2 else (voxcpm.VoxCPMModel, voxcpm.LoRAConfig)
    return kind.from_local(
        folder, optimize=False, training=training, device="cpu", lora_config=lora and settings(**lora)
    )


def say(folder: str, adapter: str, text: str, seed: str, max_len: str, out: str) -> float:
    lora = json.loads(Path(adapter, "lora_config.json").read_text())["lora_config"] if adapter != "-" else None
    model = load(folder, lora)
    if lora:
        model.load_lora_weights(adapter)
    torch.manual_seed(int(seed))
    began = time.perf_counter()
    with autocast():
        np.save(out, model.generate(target_text=text, max_len=int(max_len), retry_badcase=False).float().ravel())
    return time.perf_counter() - began


def train(folder: str, manifest: str, batch_size: str, tuning: str = "full") -> dict[str, float]:
    import soundfile

    from voxcpm.training.data import BatchProcessor, HFVoxCPMDataset

    lora = dict(enable_lm=True, enable_dit=True, r=8, alpha=16) if tuning == "lora" else None
    model = load(folder, lora, training=True).train()
    process = BatchProcessor(config=model.config, audio_vae=model.audio_vae, dataset_cnt=1, device=torch.device("cpu"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    clips = [  # read in advance, as its loader's workers would
        dict(text_ids=model.text_tokenizer(row["text"]), audio_array=soundfile.read(row["audio"], dtype="float32")[0])
        for row in map(json.loads, Path(manifest).read_text().splitlines())
    ]
    order, size, encoding, stepping = np.random.default_rng([42, 1]).permutation(len(clips)), int(batch_size), [], []
    for numbers in [order[:size], *order.reshape(-1, size)]:  # the first is a warm-up
        began = time.perf_counter()
        batch = process(HFVoxCPMDataset.collate_fn([clips[i] | {"dataset_id": 0} for i in numbers]))
        encoding.append(-began + (began := time.perf_counter()))
        names = "text_tokens", "text_mask", "audio_feats", "audio_mask", "loss_mask", "position_ids", "labels"
        with autocast():
            outputs = model(*(batch[name] for name in names))
        (outputs["loss/diff"] + outputs["loss/stop"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()
        stepping.append(time.perf_counter() - began)
    return {"vae": sum(encoding[1:]), "rest": sum(stepping[1:])}


if __name__ == "__main__":
    print(json.dumps(say(*sys.argv[3:]) if sys.argv[2] == "say" else train(*sys.argv[3:])))
