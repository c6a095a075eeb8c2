"""Speech that can be heard: a blank VoxCPM learns one speaker's digits, and then another's voice through LoRA.

    ./run benchmarks/one.py voxcpm/digits DIGITS_FOLDER OUT

This is also a worked fork. The script's loop is unchanged; only its VAE is swapped, for log-mel frames on the way in
and Griffin-Lim on the way out. Whisper judges the words. A classifier fitted on real recordings judges the voice.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import timing  # noqa: F401  (puts the scripts on the path)
import tokenizers
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

import common
import train_voxcpm as script
from extras import asr

RATE = 8000
HOP = 128
WINDOW = 512
BANDS = 48
PATCH = 4
DIGITS = "zero one two three four five six seven eight nine".split()


class MelCodec(torch.nn.Module):
    """Stands in for the script's AudioVAE. It has no weights."""

    def __init__(self) -> None:
        super().__init__()
        self.window = torch.hann_window(WINDOW)
        self.bank_MF = torch.tensor(mel_filter_bank(WINDOW // 2 + 1, BANDS, 0, RATE / 2, RATE).T).float()

    def stft(self, wav_L: Tensor) -> Tensor:
        return torch.stft(wav_L, WINDOW, HOP, window=self.window, pad_mode="constant", return_complex=True)

    def encode(self, wav_L: np.ndarray, left: bool = False) -> Tensor:
        extra = -len(wav_L) % (PATCH * HOP)
        loud_L = np.pad(wav_L / max(1e-4, np.abs(wav_L).max()), (extra, 0) if left else (0, extra))
        mel_MT = self.bank_MF @ self.stft(torch.tensor(loud_L)).abs()[:, :-1]
        return (0.5 * (mel_MT + 0.01).log()).T.unflatten(0, (-1, PATCH))

    def decode(self, patches_APD: Tensor) -> np.ndarray:
        mel_MT = (2 * patches_APD.flatten(0, 1).T).clamp(max=8).exp() - 0.01
        size_FT = (torch.linalg.pinv(self.bank_MF) @ mel_MT).clamp(min=0)
        spectrum_FT = previous_FT = size_FT.to(torch.complex64)
        for _ in range(40):  # Griffin-Lim, with momentum
            wav_L = torch.istft(spectrum_FT, WINDOW, HOP, window=self.window)
            rebuilt_FT = self.stft(wav_L)
            spectrum_FT = torch.polar(size_FT, (rebuilt_FT - 0.5 * previous_FT).angle())
            previous_FT = rebuilt_FT
        return (0.5 * wav_L / wav_L.abs().max().clamp(min=1e-4)).numpy()


def install_codec() -> None:
    """The whole fork: the script gets its VAE from this one function."""
    script.load_vae = lambda config: MelCodec()  # type: ignore[assignment, return-value]


def write_blank_model(folder: Path) -> None:
    """The demo's model, wider, with a tokenizer that reads letters and the codec's sizes."""
    script.make_demo(folder)
    config = common.load(folder / "config.json")
    config["lm_config"].update(hidden_size=96, intermediate_size=192, num_attention_heads=6)
    config["dit_config"].update(hidden_dim=128, ffn_dim=256, num_heads=8, num_layers=2)
    config.update(feat_dim=BANDS, patch_size=PATCH, scalar_quantization_latent_dim=32)
    config["audio_vae_config"] = dict(sample_rate=RATE, encoder_rates=[HOP], decoder_rates=[HOP])
    common.write(folder / "config.json", config)
    letters = {letter: i for i, letter in enumerate(["<unk>", *"abcdefghijklmnopqrstuvwxyz "])}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="<unk>")).save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    common.write(folder / "model.safetensors", script.VoxCPM(script.read_config(folder)).state_dict())


def by_speaker(manifest: Path) -> dict[str, list[common.Json]]:
    speakers: dict[str, list[common.Json]] = {}
    for _, record in common.read_jsonl(manifest, None):
        record["audio"] = str(manifest.parent.resolve() / record["audio"])
        speakers.setdefault(record["speaker"], []).append(record)
    return speakers


def train(base: Path, records: list[common.Json], out: Path, flags: str, *more: str) -> None:
    manifest = out.with_suffix(".jsonl")
    manifest.write_text("".join(json.dumps(record) + "\n" for record in records))
    paths = f"--pretrained_path={base}", f"--train_manifest={manifest}", f"--out={out}", f"--cache-dir={out}-cache"
    flags += " --batch_size 16 --max_grad_norm 1 --precision fp32 --log-every 200"
    script.main([*paths, *flags.split(), *more])


def digits_right(recogniser: asr.Recogniser, sounds: list[tuple[str, np.ndarray]], name: Path) -> float:
    """The percentage that Whisper gets right. It hears ten digits at a time, in a random order, with pauses."""
    order = np.random.default_rng(0).permutation(len(sounds))
    errors = 0
    for number, group in enumerate(order.reshape(-1, 10)):
        pause_L = np.zeros(RATE // 2, np.float32)
        wav_L = np.concatenate(
            [part for i in group for part in (0.5 * sounds[i][1] / abs(sounds[i][1]).max(), pause_L)]
        )
        script.write_audio(name / f"{number}.wav", wav_L, RATE)
        heard = recogniser.transcribe(asr.resample(wav_L, RATE)).lower()
        for digit, word in enumerate(DIGITS):
            heard = heard.replace(str(digit), f" {word} ")
        errors += asr.edit_distance([sounds[i][0] for i in group], recogniser.words(heard, english=False))
    return 100 * (1 - errors / len(sounds))


def voice_features(sounds: list[tuple[str, np.ndarray]]) -> Tensor:
    """Each sound's mean log-mel spectrum, and a constant."""
    codec = MelCodec()
    means_NM = torch.stack([codec.encode(wav_L).mean((0, 1)) for _, wav_L in sounds])
    return torch.nn.functional.pad(means_NM - means_NM.mean(1, keepdim=True), (0, 1), value=1)


def recordings(records: list[common.Json]) -> list[tuple[str, np.ndarray]]:
    return [(record["text"], script.read_audio(Path(record["audio"]), RATE)) for record in records]


def spoken(run: Path) -> list[tuple[str, np.ndarray]]:
    trained = script.TrainedModel(script.parse_args([f"--out={run}", "--precision=fp32"]))
    return [(word, trained.say(word, seed=10 * seed + n)[0]) for seed in range(10) for n, word in enumerate(DIGITS)]


def main(digits: Path, out: Path) -> None:
    began = time.perf_counter()
    install_codec()
    write_blank_model(out / "blank")
    (first, first_clips), (second, second_clips) = by_speaker(digits / "train.jsonl").items()
    train(out / "blank", first_clips, out / first, "--num_iters 1500 --warmup_steps 50 --lr 3e-3")
    # With adapters on attention alone, as upstream has them, so small a model gains the voice and loses the words.
    layers = [*script.ATTENTION, "gate_proj", "up_proj", "down_proj"]
    adapters = dict(enable_lm=True, enable_dit=True, enable_proj=True, r=32, alpha=32)
    lora = "--lora=" + json.dumps(adapters | dict(target_modules_lm=layers, target_modules_dit=layers))
    train(out / first, second_clips, out / second, "--num_iters 1800 --warmup_steps 30 --lr 2e-3", lora)

    # A ridge regression on the training recordings tells the two voices apart: -1 is the first, and 1 the second.
    features_NM = voice_features(recordings(first_clips + second_clips))
    voices_N = torch.tensor([-1.0] * len(first_clips) + [1.0] * len(second_clips))
    weights_M = torch.linalg.solve(features_NM.T @ features_NM + 10 * torch.eye(BANDS + 1), features_NM.T @ voices_N)

    recogniser = asr.Recogniser("openai/whisper-tiny", "en", torch.device("cpu"))
    held_out = by_speaker(digits / "val.jsonl")
    codec = MelCodec()
    judged = {f"recordings of {name}": recordings(held_out[name]) for name in (first, second)}
    for name, sounds in list(judged.items()):
        judged[f"{name}, through the codec"] = [(word, codec.decode(codec.encode(wav_L))) for word, wav_L in sounds]
    judged |= {f"trained on {first}": spoken(out / first), f"LoRA on {second}": spoken(out / second)}
    for name, sounds in judged.items():
        right = digits_right(recogniser, sounds, out / name.replace(" ", "-"))
        like_second = 100 * (voice_features(sounds) @ weights_M > 0).float().mean()
        print(f"{name}: {right:.0f}% of {len(sounds)} digits right; {like_second:.0f}% in the voice of {second}")
    print(f"{time.perf_counter() - began:.0f} s in all")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
