"""A full fine-tune beside upstream's, on 12 LJ Speech clips in batches of 4; and speaking.

The model has 0.5B's VAE, half its width and half its depth, with random weights.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from timing import ROOT, logged, python, report, script

CLIPS, BATCH, TEXT, PATCHES = 12, 4, "The invention of movable metal letters.", 25


def random_checkpoint(folder: Path, config: dict, texts: list[str]) -> None:
    """A checkpoint in the published layout, with a tokenizer that gives about a token a word."""
    import tokenizers

    import common
    import train_voxcpm as ours

    common.write(folder / "config.json", config)
    weights = ours.VoxCPM(ours.read_config(folder)).state_dict()
    weights["stop_head.weight"].zero_()  # so that it speaks up to the cap
    common.write(folder / "model.safetensors", {name: tensor.bfloat16() for name, tensor in weights.items()})
    common.write(folder / "audiovae.pth", {"state_dict": ours.AudioVAE(ours.read_config(folder)).state_dict()})
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    tokenizer.train_from_iterator(texts, 3000, 1, ["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    common.write(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"})


def say(folder: str) -> None:
    import train_voxcpm as ours

    cfg = ours.parse_args(["--pretrained_path", folder, f"--max_len={PATCHES}", "--device=cpu", "--precision=fp32"])
    device, model, began = ours.Device(cfg), ours.open_model(cfg), time.perf_counter()
    ours.speak(cfg, model, device, TEXT)
    print(time.perf_counter() - began)


def set_up(data: Path, folder: Path) -> None:
    import train_voxcpm as ours

    config = json.loads((data.parent / "reference/voxcpm/published/VoxCPM-0.5B/config.json").read_text())
    config["lm_config"] |= dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=8)
    for part in ("encoder_config", "dit_config"):
        config[part] |= dict(hidden_dim=512, ffn_dim=2048, num_heads=8, num_layers=2)
    speech = data / "speech" / "ljspeech"
    rows = [json.loads(line) for line in (speech / "train.jsonl").read_text().splitlines()]
    random_checkpoint(
        folder / "model", config | {"residual_lm_num_layers": 3, "dtype": "float32"}, [r["text"] for r in rows]
    )
    for i, row in enumerate(rows[:CLIPS]):
        ours.write_wav(folder / f"{i}.wav", ours.read_audio(speech / row["audio"], 16000), 16000)
        row["audio"] = str(folder / f"{i}.wav")
    (folder / "clips.jsonl").write_text("\n".join(map(json.dumps, rows[:CLIPS])))


def compare(args: argparse.Namespace, folder: Path) -> None:
    if not args.voxcpm_python:
        return print("voxcpm: skipped, as --voxcpm-python is not given")
    python(__file__, "set-up", args.data, folder)
    model, clips, upstream = folder / "model", folder / "clips.jsonl", ROOT / "benchmarks" / "voxcpm_upstream.py"
    audio = sum(json.loads(line)["duration"] for line in clips.read_text().splitlines())
    rounds: dict[str, list] = {"from the second epoch": [], "first epoch": [], "without the VAE": [], "speaking": []}
    for number in range(args.rounds):
        theirs = python(upstream, "train", model, clips, BATCH, executable=args.voxcpm_python)
        out = folder / str(number)
        flags = (
            "--pretrained_path",
            model,
            "--train_manifest",
            clips,
            "--batch_size",
            BATCH,
            "--log-every",
            CLIPS // BATCH,
        )
        places = "--out", out, *args.common, "--cache-dir", out / "cache"
        ours = script("voxcpm", *flags, *places, "--num_iters", 2 * CLIPS // BATCH)
        [cache] = (out / "cache").glob("*/cache.json")  # it is written when the clips are encoded
        encoding = cache.stat().st_mtime - (out / ".lock").stat().st_mtime
        (first, later), peaks = logged(out, "audio_seconds_s"), (ours.peak_gib, theirs.peak_gib)
        rounds["from the second epoch"].append((later, audio / sum(theirs.json.values()), *peaks))
        rounds["first epoch"].append((audio / (audio / first + encoding), audio / sum(theirs.json.values()), *peaks))
        rounds["without the VAE"].append((later, audio / theirs.json["rest"], *peaks))
        theirs = python(
            upstream, "say", model, "-", TEXT, 0, PATCHES, folder / "wav.npy", executable=args.voxcpm_python
        )
        ours, spoken = python(__file__, "say", model), len(np.load(folder / "wav.npy")) / 16000
        rounds["speaking"].append((PATCHES / 12.5 / ours.json, spoken / theirs.json, ours.peak_gib, theirs.peak_gib))
    for name, rows in rounds.items():
        report(f"voxcpm {name}, seconds of audio a second", rows)


if __name__ == "__main__":
    say(sys.argv[2]) if sys.argv[1] == "say" else set_up(Path(sys.argv[2]), Path(sys.argv[3]))
