"""Full and LoRA tuning beside upstream's, on 8 LJ Speech clips in batches of 4, and speaking. On a GPU: LoRA of 1.5.

The CPU's model has 0.5B's VAE, half its width and half its depth. All weights are random.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import made_up
import numpy as np
from timing import ROOT, Speed, logged, our_flops, our_speed, python, report, script

CLIPS, BATCH, TEXT, PATCHES = 8, 4, "The invention of movable metal letters.", 25
UPSTREAM = ROOT / "benchmarks" / "voxcpm" / "upstream.py"


def model_config(width: int, layers: int, local_layers: int, residual_layers: int) -> dict[str, Any]:
    """What releases 0.5B and 1.5 share. 0.5B is (1024, 24, 4, 6), and 1.5 is (1024, 24, 8, 8)."""
    rope = dict(
        type="longrope", long_factor=[1.0] * 32, short_factor=[1.0] * 32, original_max_position_embeddings=32768
    )
    lm = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=width // 64,
              num_key_value_heads=2, vocab_size=73448, rms_norm_eps=1e-5, rope_theta=10000, rope_scaling=rope,
              max_position_embeddings=32768, use_mup=False, scale_emb=12, scale_depth=1.4, dim_model_base=256,
              bos_token_id=1, eos_token_id=2)  # fmt: skip
    local = dict(hidden_dim=width, ffn_dim=4 * width, num_heads=width // 64, num_layers=local_layers)
    parts = dict(lm_config=lm, encoder_config=local, dit_config=local | {"cfm_config": {}})
    return {**parts, "residual_lm_num_layers": residual_layers, "dtype": "float32"}


def random_checkpoint(folder: Path, config: dict[str, Any], texts: list[str]) -> None:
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


def say(*flags: str) -> None:
    """As on upstream's side, the weights are loaded before the clock starts."""
    import train_voxcpm as ours

    cfg = ours.parse_args([*flags, f"--max_len={PATCHES}"])
    ours.Device(cfg)
    trained, began = ours.TrainedModel(cfg), time.perf_counter()
    wav, _ = trained.say(TEXT, seed=0)
    print(len(wav) / 16000 / (time.perf_counter() - began))


def set_up(speech: str, name: str) -> None:
    import train_voxcpm as ours

    folder, rows = Path(name), [json.loads(line) for line in Path(speech, "train.jsonl").read_text().splitlines()]
    random_checkpoint(folder / "model", model_config(512, 12, 2, 3), [row["text"] for row in rows])
    for i, row in enumerate(rows[:CLIPS]):
        ours.write_audio(folder / f"{i}.wav", ours.read_audio(Path(speech, row["audio"]), 16000), 16000)
        row["audio"] = str(folder / f"{i}.wav")
    (folder / "clips.jsonl").write_text("\n".join(map(json.dumps, rows[:CLIPS])))


def tune(folder: Path, out: Path, tuning: str, precision: str, voxcpm_python: str) -> dict[str, tuple[Speed, Speed]]:
    """One round of tuning on what `set_up` wrote: by title, our speed and upstream's."""
    model, clips, per_epoch = folder / "model", folder / "clips.jsonl", CLIPS // BATCH
    audio = sum(json.loads(line)["duration"] for line in clips.read_text().splitlines())
    theirs = python(UPSTREAM, precision, "train", model, clips, BATCH, tuning, executable=voxcpm_python)
    flags = our_flags(folder, out, tuning, precision)
    ours = script("voxcpm", *flags, "--num_iters", 2 * per_epoch, "--log-every", per_epoch)
    cached = max(path.stat().st_mtime for path in out.glob("cache/*/.cache.json"))  # written last
    encoding = cached - (out / ".lock").stat().st_mtime
    first, later = logged(out, "audio_seconds_s")
    their_rate = audio / sum(theirs.json.values())
    rates = {
        "from the second epoch": (later, their_rate),
        "first epoch": (audio / (audio / first + encoding), their_rate),
        "without the VAE": (later, audio / theirs.json["rest"]),
    }
    return {
        f"{tuning}, {title}": (Speed(our, ours.peak_gib), Speed(their, theirs.peak_gib))
        for title, (our, their) in rates.items()
    }


def our_flags(folder: Path, out: Path, tuning: str, precision: str) -> list[object]:
    data = "--pretrained_path", folder / "model", "--train_manifest", folder / "clips.jsonl", "--batch_size", BATCH
    places = "--out", out, "--cache-dir", out / "cache"
    as_upstream = ["--lora", "{enable_lm: true, enable_dit: true}" if tuning == "lora" else "{}"]
    return [*data, *places, *as_upstream, "--device", "cpu", "--precision", precision]


def compare(args: argparse.Namespace, folder: Path) -> None:
    if not args.voxcpm_python:
        return print("voxcpm: skipped, as --voxcpm-python is not given")
    python(__file__, "set_up", args.data / "speech" / "ljspeech", folder)
    rounds: dict[str, list] = defaultdict(list)
    for number in range(args.rounds):
        for tuning in ("lora", "full"):
            out = folder / f"{tuning}-{number}"
            for title, pair in tune(folder, out, tuning, args.precision, args.voxcpm_python).items():
                rounds[title].append(pair)
        words = args.precision, "say", folder / "model", "-", TEXT, 0, PATCHES, folder / "wav.npy"
        theirs = python(UPSTREAM, *words, executable=args.voxcpm_python)
        ours = python(__file__, "say", "--pretrained_path", folder / "model", *args.common)
        their_rate = len(np.load(folder / "wav.npy")) / 16000 / theirs.json
        rounds["speaking"].append((Speed(ours.json, ours.peak_gib), Speed(their_rate, theirs.peak_gib)))
    flags = our_flags(folder, out, "full", args.precision)
    flops = {"full, from the second epoch": our_flops("voxcpm", flags, 1, CLIPS // BATCH + 1)}
    for title, pairs in rounds.items():
        our_speeds, their_speeds = zip(*pairs, strict=True)
        report(args, f"voxcpm {title}, seconds of audio a second", our_speeds, their_speeds, flops.get(title, 0))


def set_up_noise(name: str, size: str, clips: str) -> None:
    """Release 1.5's shape, and clips of noise that last 2 to 10 seconds, as LJ Speech's do."""
    import train_voxcpm as ours

    vae = dict(sample_rate=44100, encoder_rates=[2, 3, 6, 7, 7], decoder_rates=[7, 7, 6, 3, 2])
    widths = dict(encoder_dim=64, decoder_dim=2048) if size == "real" else dict(encoder_dim=2, decoder_dim=32)
    config = model_config(1024, 24, 8, 8) if size == "real" else model_config(128, 1, 1, 1)
    folder, texts, rng = Path(name), made_up.sentences(int(clips), 1000), np.random.default_rng(0)
    random_checkpoint(folder, config | {"patch_size": 4, "audio_vae_config": vae | widths}, texts)
    for i, text in enumerate(texts):
        ours.write_audio(folder / f"{i}.wav", rng.uniform(-0.5, 0.5, int(44100 * rng.uniform(2, 10))), 44100)
        (folder / f"{i}.txt").write_text(text)


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    python(__file__, "set_up_noise", folder / "base", *(("toy", 16) if args.rehearse else ("real", 64)))
    flags = ["--preset", "lora", "--pretrained_path", folder / "base", "--train_manifest", folder / "base"]
    flags += ["--batch_size", 16, "--val-frac", 0, "--steps", 2000, "--out", folder / "run", *args.common]
    ours = [our_speed("voxcpm", flags, *((1, 2) if args.rehearse else (4, 24))) for _ in range(args.rounds)]
    report(args, "voxcpm 1.5, LoRA, 16 clips, seconds of audio a second", ours, flops=our_flops("voxcpm", flags, 1, 2))


if __name__ == "__main__":  # each in a child, whose peak memory is then its own
    globals()[sys.argv[1]](*sys.argv[2:])
