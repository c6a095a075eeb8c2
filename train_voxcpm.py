"""Fine-tune VoxCPM, a text-to-speech model, in full or with LoRA. Releases 0.5B, 1.5 and 2 all load.

    python train_voxcpm.py --demo
    python train_voxcpm.py --pretrained_path openbmb/VoxCPM1.5 --train_manifest clips/ --preset lora --val-frac 0.05
    python train_voxcpm.py --config_path voxcpm_finetune_lora.yaml
    python train_voxcpm.py --say "Good morning." --wav morning.wav
    python train_voxcpm.py --merge my-voice/

A frozen VAE turns audio into patches of latent frames. Two language models read text, then patches; from their state
a small diffusion transformer (DiT) draws the next patch. The same command again continues the run.
The manual is docs/voxcpm.md.
"""

# Shapes: B samples, T time, N positions of a whole batch, A patches that are read, K patches that are scored,
# P frames of a patch, D latent width, C any width, H LM width, E encoder width, W DiT width, S slots, L audio samples

import contextlib
import difflib
import functools
import itertools
import json
import math
import os
import re
import sys
import wave
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

# ---- Settings ----

ATTENTION = ["q_proj", "v_proj", "k_proj", "o_proj"]
LORA: dict[str, Any] = dict(enable_lm=False, enable_dit=False, enable_proj=False, r=8, alpha=16, dropout=0.0,
                            target_modules_lm=ATTENTION, target_modules_dit=ATTENTION,
                            target_proj_modules=["enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj"])  # fmt: skip
AUDIO_START, AUDIO_END, REFERENCE_START, REFERENCE_END = 101, 102, 103, 104
AUDIO_SUFFIXES, MAX_SECONDS, VAL_BATCHES = ".wav .flac .mp3 .m4a .ogg .opus .aac .aiff".split(), 300, 10
COPIED = ["config.json", "audiovae.*", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


def presets(v2: bool) -> dict[str, dict[str, Any]]:
    """Upstream's example settings, which differ for release 2."""
    shared: dict[str, Any] = dict(warmup_steps=100, max_batch_tokens=8192, batch_size=16, num_iters=2000)
    shared |= dict(batch_size=2, grad_accum_steps=8, num_iters=1000, max_grad_norm=1.0) if v2 else {}
    lora = dict(enable_lm=True, enable_dit=True, r=32 if v2 else 8, alpha=32 if v2 else 16)
    demo = dict(num_iters=200, batch_size=4, learning_rate=3e-3, warmup_steps=10, val_frac=0.15, valid_interval=100)
    full = shared | {"learning_rate": 1e-5}
    return {"lora": shared | {"learning_rate": 1e-4, "lora": [lora]}, "full": full, "demo": demo | {"max_len": 12}}


def mapping(text: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(text) or {})
    except yaml.YAMLError:
        raise ValueError(text) from None


def nearest(word: object, known: Any) -> str:
    return f"did you mean {difflib.get_close_matches(str(word), list(known), n=1, cutoff=0)[0]}?"


def yaml_flags(path: Path, encoding: str | None, known: Any) -> list[str]:
    """A config file's keys as flags, so that they are checked like flags."""
    text = "".join(common.read_text(path, encoding))
    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.AliasToken) and text.count("&") > 4:  # nested, a few lines spell gigabytes
                raise UserError(f"{path}:{token.start_mark.line + 1}: more than 4 anchors; write the values out")
        if not isinstance(content := yaml.safe_load(text), dict):
            raise ValueError("not a mapping of settings")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise UserError(f"{path}:{line}: {getattr(error, 'problem', error)}; write key: value lines") from None
    for key in content:
        if str(key).replace("-", "_") not in known:
            raise UserError(f"{path}: unknown key {key}; {nearest(key, known)}")
    given = {key: value for key, value in content.items() if value not in (None, "")}
    return [f"--{k}={v if isinstance(v, str) else json.dumps(v, default=str)}" for k, v in given.items()]


def merge_lora(cfg: Config, of_preset: list[dict[str, Any]]) -> dict[str, Any]:
    """The preset's settings yield to those of --lora_path, and those to each --lora in turn. {} drops all before it."""
    of_adapter = [adapter_settings(cfg.lora_path)["lora_config"]] if cfg.lora_path else []
    of_flags = [] if cfg.lora is of_preset else cfg.lora or []
    lora: dict[str, Any] = {}
    for layer in of_preset + of_adapter + of_flags:
        lora = lora | layer if layer else {}
    return lora


def parse_args(argv: Sequence[str] | None = None, v2: bool = False) -> Config:
    flags = common.Flags(__file__, __doc__, presets(v2))
    add = flags.add
    add("--config-path", None, "a YAML file with these flags as its keys; flags override it", Path)
    add("--save-path", None, "another name for --out", Path, dest="out")
    add("--log-interval", flags.defaults["log_every"], "another name for --log-every", low=1, dest="log_every")
    add("--tensorboard", None, "the folder for curves and spoken samples (default: logs, in the run folder)", Path)
    add("--save-interval --save-every", 10000, "optimizer steps between saves that are kept", low=1)
    add("--keep", 0, "keep only this many of those, and the best; 0 is all")
    flags.group("data")
    add("--train-manifest --data", None, 'JSONL of {"audio": path, "text": words}, or clips with .txt twins', Path)
    add("--val-manifest", "", "the same, for validation")
    add("--val-frac", 0.0, "without that, hold out this fraction of the clips", high=1)
    add("--valid-interval --eval-every", 1000, "optimizer steps between validations", low=1)
    add("--sample-rate", None, "must be the checkpoint's (default: the checkpoint's)", int, low=1)
    add("--out-sample-rate", 0, "has no effect: the checkpoint's own rate is used")
    add("--num-workers", 2, "threads that decode audio")
    add("--max-batch-tokens", 0, "run a longer batch in parts, and drop a longer clip; 0 is no limit")
    flags.group("model")
    add("--pretrained-path", None, "a VoxCPM checkpoint: a folder or hub id")
    add("--lora", None, "settings, as in '{enable_lm: true, r: 16}'; {} is a full tune", mapping, action="append")
    add("--lora-path", None, "an adapter's folder, to speak with, merge, or train on from", Path)
    add("--hf-model-id", "", "the base model's hub id")
    add("--distribute", False, "record that id in the adapter as its base, not the path")
    flags.group("training")
    add("--num-iters --steps", 100000, "optimizer steps")
    add("--batch-size", 1, "clips in a micro-batch", low=1)
    add("--grad-accum-steps --grad-accum", 1, "micro-batches in an optimizer step, on each rank", low=1)
    add("--learning-rate --lr", 1e-4, "peak learning rate")
    add("--warmup-steps --warmup", 1000, "steps over which the rate rises")
    add("--max-steps", None, "the step at which the cosine reaches 0 (default: --num-iters)", int, low=-1)
    add("--weight-decay", 0.01, "decoupled weight decay")
    add("--max-grad-norm", 0.0, "limit on the gradient's norm; 0 is none")
    add("--lambdas", {}, "the losses' weights, as in '{loss/stop: 0.5}' (default: 1 each)", mapping)
    add("--grad-checkpointing", False, "recompute activations to save memory")
    flags.group("using the model")
    add("--say", None, "speak this with the run in --out, or with --pretrained-path, and exit", metavar="TEXT")
    add("--wav", Path("speech.wav"), "the file to write")
    add("--prompt-audio", None, "a clip to continue from, in its voice", Path)
    add("--prompt-text", "", "the words of that clip")
    add("--ref-audio", None, "a clip of the voice to use (release 2)", Path)
    add("--cfg-value", 2.0, "strength of the guidance")
    add("--inference-timesteps", 10, "sampler steps for each patch", low=1)
    add("--max-len", 4096, "at most this many patches", low=1)
    add("--min-len", 2, "the stop head is ignored up to this patch")
    add("--retries", 2, "further tries, each with the next seed, if the speech runs on")
    add("--merge", None, "write a full checkpoint with the adapter folded in to this folder, and exit", Path)
    flags.defaults["resume"] = True
    words = list(sys.argv[1:] if argv is None else argv)
    cfg = flags.parse(words)
    if cfg.config_path:
        known = [*flags.defaults, "save_path", "log_interval"]
        cfg = flags.parse(yaml_flags(cfg.config_path, cfg.encoding, known) + words)
    cfg.lora = merge_lora(cfg, flags.presets.get(cfg.preset, {}).get("lora", []))
    cfg.max_steps = cfg.max_steps if (cfg.max_steps or 0) > 0 else cfg.num_iters
    for key, weight in cfg.lambdas.items():
        if key not in ("loss/diff", "loss/stop") or not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", str(weight)):
            raise UserError(f"lambdas: {key}: {weight} is not understood; give numbers for loss/diff and loss/stop")
    if cfg.lora and cfg.distribute and not cfg.hf_model_id:
        raise UserError("--distribute records the base model's hub id; give it with --hf_model_id")
    if bool(cfg.prompt_audio) != bool(cfg.prompt_text):
        raise UserError("--prompt_audio and --prompt_text go together; give both")
    return cfg


def read_config(folder: Path) -> Config:
    """A checkpoint's config.json, with upstream's defaults. Options that no release uses are refused."""
    raw = common.load(folder / "config.json", "lm_config", "encoder_config", "dit_config")
    architecture = str(raw.get("architecture", "voxcpm")).lower()
    v2 = architecture == "voxcpm2"
    defaults = dict(patch_size=4 if v2 else 2, feat_dim=64, max_length=8192 if v2 else 4096)
    defaults |= dict(residual_lm_num_layers=8 if v2 else 6)
    defaults |= dict(scalar_quantization_latent_dim=512 if v2 else 256, scalar_quantization_scale=9)
    vae: dict[str, Any] = dict(sample_rate=16000, encoder_dim=128, encoder_rates=[2, 5, 8, 8], latent_dim=64)
    vae |= dict(decoder_dim=2048 if v2 else 1536, decoder_rates=[8, 6, 5, 2, 2, 2] if v2 else [8, 8, 5, 2])
    vae |= dict(out_sample_rate=48000, sr_bin_boundaries=[20000, 30000, 40000]) | (raw.get("audio_vae_config") or {})
    vae |= {} if v2 else dict(out_sample_rate=vae["sample_rate"], sr_bin_boundaries=None)
    cfm = raw["dit_config"].get("cfm_config", {})
    conditioning = vae.get("cond_type", "scale_bias")
    unused = {
        f"architecture {architecture}": architecture not in ("voxcpm", "voxcpm2"),
        "lm_config.no_rope": raw["lm_config"].get("no_rope"),
        "dit_mean_mode": (raw["dit_config"] if v2 else raw).get("dit_mean_mode"),
        "a t_scheduler other than log-norm": cfm.get("t_scheduler", "log-norm") != "log-norm",
        "noise_cond_prob_range": any(cfm.get("noise_cond_prob_range", ())),
        "depthwise: false": not vae.get("depthwise", True),
        "use_noise_block": vae.get("use_noise_block"),
        "a cond_type other than scale_bias": conditioning not in ("scale_bias", "scale_bias_init"),
        "cond_out_layer": vae.get("cond_out_layer"),
    }
    if refused := [name for name, used in unused.items() if used]:
        raise UserError(f"{folder / 'config.json'}: {', '.join(refused)}: not supported; use a release's config")
    extras = dict(v2=v2, vae=Config(**vae), cfg_rate=cfm.get("training_cfg_rate", 0.1), folder=folder)
    return Config(**defaults | raw | extras)


# ---- Data: text and audio ----


class Tokenizer:
    """No BOS or EOS, and a Chinese word of the vocabulary is spelled by its characters."""

    def __init__(self, folder: Path) -> None:
        try:
            self.core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception:
            raise UserError(f"{folder}: has no readable tokenizer.json; copy it from the release") from None

    def __call__(self, text: str) -> list[int]:
        tokens: list[str] = []
        for token in self.core.encode(text, add_special_tokens=False).tokens:
            bare = token.replace("▁", "")
            is_word = re.fullmatch("[\u4e00-\u9fff]{2,}", bare) and self.core.token_to_id(bare) is not None
            tokens += bare if is_word else [token]
        return [self.core.token_to_id(token) or 0 for token in tokens]


def read_audio(path: Path, rate: int) -> np.ndarray:
    """The mean of the channels, at this rate."""
    import av

    resampler, parts, seconds = av.AudioResampler("flt", rate=rate), [], 0.0
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as clip:
            for frame in itertools.chain(clip.decode(audio=0), [None]):
                if frame and not 1000 <= frame.sample_rate <= 768_000:
                    raise ValueError(f"its sample rate is {frame.sample_rate}")
                seconds += frame.samples / frame.sample_rate if frame else 0
                if seconds > MAX_SECONDS:
                    raise UserError(f"{path} lasts over {MAX_SECONDS} s; split it")
                parts += [part.to_ndarray().reshape(part.samples, -1).mean(1) for part in resampler.resample(frame)]
    except (av.FFmpegError, OSError, IndexError, ValueError) as error:
        raise UserError(f"{path} cannot be read as audio ({error}); replace it") from None
    if round(seconds * rate) == 0 or not all(np.isfinite(part).all() for part in parts):
        raise UserError(f"{path} is empty, or holds samples that are not numbers; replace it")
    length = round(seconds * rate)  # the same whatever the file's rate, though resamplers round
    return np.concatenate([*parts, np.zeros(rate, np.float32)])[:length]


def write_wav(path: Path, wav_L: np.ndarray, rate: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.clip(np.round(wav_L * 32768), -32768, 32767).astype("<i2").tobytes())


class Clip(NamedTuple):
    place: str  # FILE:LINE
    text: str
    audio: Path
    reference: Path | None


def read_manifest(path: Path, encoding: str | None, v2: bool) -> tuple[list[Clip], list[str]]:
    """The clips of a JSONL file or a folder, and a message for each line that is at fault."""

    def locate(place: str, name: object) -> Path:
        for candidate in (path.parent / str(name), path.parent / str(name).replace("\\", "/"), Path(str(name))):
            if os.path.isfile(candidate):
                return candidate
        raise UserError(f"{place}: {name} is neither beside the manifest nor in the working folder; mend the path")

    def from_line(place: str, line: str) -> Clip | None:
        record = common.parse_record(place, line, audio=str, text=str)
        if record.get("ref_audio") and not v2:
            raise UserError(f"{place}: only release 2 can use ref_audio; remove it")
        reference = locate(place, record["ref_audio"]) if record.get("ref_audio") else None
        teaches = reference or not record.get("is_prompt")
        return Clip(place, record["text"], locate(place, record["audio"]), reference) if teaches else None

    def from_twin(place: str, _: str) -> Clip:
        twins = [twin for suffix in (".txt", ".TXT") if (twin := Path(place).with_suffix(suffix)).exists()]
        if not twins:
            raise UserError(f"{place}: has no .txt twin; write its words there")
        return Clip(place, " ".join("".join(common.read_text(twins[0], encoding)).split()), Path(place), None)

    if path.is_dir():
        files = sorted(path.rglob("[!.]*"))
        entries = [(str(file), "") for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
        if (lonely := sum(file.suffix.lower() == ".txt" for file in files) - len(entries)) > 0:
            note(f"warning: {path}: {lonely} .txt file(s) have no clip ({' '.join(AUDIO_SUFFIXES)})")
    else:
        entries = [(f"{path}:{n}", line) for n, line in enumerate(common.read_lines(path, encoding), 1) if line.strip()]
    clips, faults = [], [] if entries else [f"{path}: holds no clips; add some"]
    for place, line in entries:
        try:
            clips.append(clip := (from_twin if path.is_dir() else from_line)(place, line))
            if clip and not clip.text.strip():
                raise UserError(f"{place}: the text is empty; write the clip's words")
        except UserError as error:
            faults.append(str(error))
    if None in clips:
        note(f"{path}: {clips.count(None)} is_prompt line(s) are skipped, as they teach nothing")
    return list(filter(None, clips)), faults


class Sample(NamedTuple):
    """A clip, ready for the model. Its spans are rows of the corpus's patches; most have an empty reference."""

    place: str
    ids: list[int]
    span: range
    reference: range

    @property
    def positions(self) -> int:
        return len(self.ids) + len(self.span) + 2 + (len(self.reference) + 2 if self.reference else 0)


def load_corpus(cfg: Config, config: Config, device: Device) -> tuple[list[Sample], list[Sample], Any, int]:
    """Training and validation samples, all their patches (encoded once, memory-mapped), and a checksum."""
    clips, faults = read_manifest(cfg.train_manifest, cfg.encoding, config.v2)
    val_clips: list[Clip] = []
    if cfg.val_manifest:
        val_clips, more = read_manifest(Path(cfg.val_manifest), cfg.encoding, config.v2)
        faults += more
        if both := len({clip.audio.resolve() for clip in clips} & {clip.audio.resolve() for clip in val_clips}):
            note(f"warning: {both} validation clip(s) are also trained on, so val_loss will flatter")
    places = {path: clip.place for clip in clips + val_clips for path in (clip.audio, clip.reference) if path}
    rate = config.vae.sample_rate

    def inspect(path: Path) -> str | None:
        try:
            loudness_L = np.abs(read_audio(path, rate))
        except UserError as error:
            return f"{places[path]}: {error}"
        if (silence := np.argmax(loudness_L[::-1] >= 0.01 * loudness_L.max()) / rate) > 1 or not loudness_L.any():
            note(f"warning: {places[path]}: {path.name} ends in {silence:.1f} s of silence; trim it")
        return None

    def build(folder: Path) -> tuple[list[int], int]:
        with ThreadPoolExecutor(max(1, cfg.num_workers)) as pool:
            found = [*faults, *filter(None, pool.map(inspect, places))]
        for fault in found[:-1]:
            note(fault)
        if found:
            raise UserError(found[-1] + (f" ({len(found) - 1} more above)" if found[:-1] else ""))
        common.show(f"encoding {len(places):,} clips")
        vae, ends = load_vae(config).to(device.torch), [0]
        with (folder / "patches.bin").open("wb") as file:
            for path in places:
                file.write((patches_APD := vae.encode(read_audio(path, rate)).cpu().numpy()).tobytes())
                ends.append(ends[-1] + len(patches_APD))
        return ends, common.checksum(*places)

    key = vars(config.vae), config.v2, config.patch_size, faults
    folder, (ends, crc) = common.cached(cfg, [*sorted(config.folder.glob("audiovae.*")), *places], key, build)
    spans = dict(zip(places, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
    tokenizer = Tokenizer(config.folder)
    limit = min(config.max_length, cfg.max_batch_tokens or math.inf)

    def fitting(clips: list[Clip]) -> Iterator[Sample]:
        for place, text, audio, reference in clips:
            sample = Sample(place, tokenizer(text), spans[audio], spans[reference] if reference else range(0))
            if sample.positions > limit:
                note(f"warning: {place}: {audio.name} is dropped: its {sample.positions} positions are over {limit}")
                continue
            if sample.positions * cfg.batch_size > cfg.max_batch_tokens > 0:
                note(f"{place}: {audio.name} is long ({sample.positions} positions), so its batch may run in parts")
            yield sample

    crc = zlib.crc32(repr([(c.text, spans[c.audio], bool(c.reference)) for c in clips + val_clips]).encode(), crc)
    if cfg.val_frac and not cfg.val_manifest:
        out = set(np.random.default_rng(0).permutation(len(clips))[: math.ceil(cfg.val_frac * len(clips))].tolist())
        clips, val_clips = ([clip for i, clip in enumerate(clips) if (i in out) == held] for held in (False, True))
    train, val = list(fitting(clips)), list(fitting(val_clips))
    if len(train) < cfg.batch_size:
        problem = f"{len(train)} usable clip(s) do not fill a batch of {cfg.batch_size}"
        raise UserError(f"{cfg.train_manifest}: {problem}; add clips, lower --batch_size or raise --max_batch_tokens")
    patches_APD = np.memmap(folder / "patches.bin", np.float32, "r").reshape(-1, config.patch_size, config.feat_dim)
    return train, val, patches_APD, crc


def deal(cfg: Config, samples: list[Sample], epoch: int, done: int) -> Iterator[tuple[int, int, list[Sample]]]:
    """For ever: the epoch, how many of its clips are dealt so far, and the batch. A short last one is dropped."""
    while True:
        order = np.random.default_rng([cfg.seed, epoch]).permutation(len(samples))
        for end in range(done + cfg.batch_size, len(samples) + 1, cfg.batch_size):
            yield epoch, end, [samples[i] for i in order[end - cfg.batch_size : end]]
        epoch, done = epoch + 1, 0


def in_parts(samples: list[Sample], budget: int) -> Iterator[tuple[list[Sample], float]]:
    """The batch in parts within the budget, each with its share of the scored patches: the mean loss is the same."""
    parts: list[list[Sample]] = [[]]
    for sample in samples:
        if parts[-1] and sum(s.positions for s in (*parts[-1], sample)) > budget > 0:
            parts.append([])
        parts[-1].append(sample)
    for part in parts:
        yield part, sum(len(s.span) for s in part) / sum(len(s.span) for s in samples)


def prefix(ids: list[int], reference: int, patches: int) -> list[int]:
    """The token ids of a sequence that ends in these patches; -1 stands for a patch."""
    return [REFERENCE_START, *[-1] * reference, REFERENCE_END] * bool(reference) + [*ids, AUDIO_START, *[-1] * patches]


class Batch(NamedTuple):
    """Samples end to end. A clip's last patch and its end token are left out of the input: no loss depends on them."""

    ids_N: Tensor
    audio_A: Tensor  # the positions that hold a patch
    heard_A: Tensor  # those patches [A, P, D]; or the frozen local encoder's outputs [A, E]
    spread_BT: Tensor  # positions laid out as padded rows, for attention
    gather_N: Tensor  # and the way back
    before_K: Tensor  # the position before each scored patch
    target_KPD: Tensor
    previous_KPD: Tensor
    last_K: Tensor


def collate(samples: list[Sample], patches_APD: np.ndarray, heard_A: np.ndarray, device: Device) -> Batch:
    rows = [prefix(s.ids, len(s.reference), len(s.span) - 1) for s in samples]
    ids_N, lengths_B = np.concatenate(rows), np.array([len(row) for row in rows])
    real_BT, ends_B = np.arange(lengths_B.max()) < lengths_B[:, None], lengths_B.cumsum()
    before_K = np.concatenate([np.arange(end - len(s.span), end) for s, end in zip(samples, ends_B, strict=True)])
    target_KPD, last_K = patches_APD[[i for s in samples for i in s.span]], np.isin(before_K, ends_B - 1)
    return Batch(
        ids_N=device.put(ids_N.clip(0)),
        audio_A=device.put(np.flatnonzero(ids_N < 0)),
        heard_A=device.put(heard_A[[i for s in samples for i in (*s.reference, *s.span[:-1])]]),
        spread_BT=device.put((real_BT.cumsum() - 1).reshape(real_BT.shape)),
        gather_N=device.put(np.flatnonzero(real_BT)),
        before_K=device.put(before_K),
        target_KPD=device.put(target_KPD),
        previous_KPD=device.put(np.roll(target_KPD * ~last_K[:, None, None], 1, axis=0)),  # zeros before a first patch
        last_K=device.put(last_K.astype(np.int64)),
    )


# ---- Model: the audio VAE ----


class Conv(nn.Module):
    """A causal convolution with weight norm. It is never trained, so the norm is folded in once."""

    def __init__(self, C: int, out: int, size: int, left: int | None = None, up: bool = False, **options: int) -> None:
        super().__init__()
        self.left = (size - 1) * options.get("dilation", 1) if left is None else left
        self.up = up
        self.options = options
        self.weight_v = nn.Parameter(torch.randn((C, out, size) if up else (out, C // options.get("groups", 1), size)))
        self.weight_g = nn.Parameter(torch.full((C if up else out, 1, 1), 0.7))
        self.bias = nn.Parameter(torch.zeros(out))

    @functools.cached_property
    def kernel(self) -> Tensor:
        return self.weight_g * self.weight_v / self.weight_v.norm(dim=(1, 2), keepdim=True)

    def forward(self, x_BCT: Tensor) -> Tensor:
        if self.up:
            return F.conv_transpose1d(x_BCT, self.kernel, self.bias, **self.options)[..., : -self.options["stride"]]
        return F.conv1d(F.pad(x_BCT, (self.left, 0)) if self.left else x_BCT, self.kernel, self.bias, **self.options)


class Snake(nn.Module):
    def __init__(self, C: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, C, 1))

    def forward(self, x_BCT: Tensor) -> Tensor:
        return (self.alpha * x_BCT).sin_().square_().div_(self.alpha + 1e-9).add_(x_BCT)


class Block(nn.Module):
    def __init__(self, *parts: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.block, self.residual = nn.Sequential(*parts), residual

    def forward(self, x_BCT: Tensor) -> Tensor:
        return self.block(x_BCT).add_(x_BCT) if self.residual else self.block(x_BCT)


def units(C: int) -> list[nn.Module]:
    parts = ([Snake(C), Conv(C, C, 7, dilation=d, groups=C), Snake(C), Conv(C, C, 1)] for d in (1, 3, 9))
    return [Block(*each, residual=True) for each in parts]


class AudioVAE(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vae, self.P, vae = config.vae, config.patch_size, config.vae
        C, D = vae.encoder_dim, vae.latent_dim
        down: list[nn.Module] = [Conv(1, C, 7)]
        for s in vae.encoder_rates:  # the first architecture pads an odd stride by one more
            down.append(Block(*units(C), Snake(C), Conv(C, 2 * C, 2 * s, left=s if config.v2 else s + s % 2, stride=s)))
            C *= 2
        self.encoder: Any = Block(*down)
        self.encoder.fc_mu, self.encoder.fc_logvar = Conv(C, D, 3), Conv(C, D, 3)

        C = vae.decoder_dim
        self.decoder: Any = nn.Module()
        self.decoder.model = nn.ModuleList([Conv(D, D, 7, groups=D), Conv(D, C, 1)])
        self.decoder.sr_cond_model = nn.ModuleDict()
        for i, s in enumerate(vae.decoder_rates, 2):
            self.decoder.model.append(Block(Snake(C), Conv(C, C // 2, 2 * s, up=True, stride=s), *units(C // 2)))
            if bins := vae.sr_bin_boundaries:
                tables = {name: nn.Embedding(len(bins) + 1, C) for name in ("scale_embed", "bias_embed")}
                self.decoder.sr_cond_model[str(i)] = nn.ModuleDict(tables)
                self.decoder.sr_bin_boundaries = nn.Buffer(torch.tensor(bins, dtype=torch.int32))
            C //= 2
        self.decoder.model.extend([Snake(C), Conv(C, 1, 7)])

    @torch.no_grad()
    def encode(self, wav_L: np.ndarray, left: bool = False) -> Tensor:
        """Patches [A, P, D]. Silence fills the last one; or the first, for a prompt that is to be continued."""
        extra = -len(wav_L) % (self.P * math.prod(self.vae.encoder_rates))
        x_11L = F.pad(torch.tensor(wav_L), (extra, 0) if left else (0, extra)).to(self.encoder.fc_mu.bias)[None, None]
        return self.encoder.fc_mu(self.encoder(x_11L))[0].T.unflatten(0, (-1, self.P))

    @torch.no_grad()
    def decode(self, patches_APD: Tensor) -> np.ndarray:
        x_BCT = patches_APD.flatten(0, 1).T[None]
        rate_bin = sum(edge < self.vae.out_sample_rate for edge in self.vae.sr_bin_boundaries or ())
        for i, part in enumerate(self.decoder.model):
            if str(i) in self.decoder.sr_cond_model:
                scale, bias = self.decoder.sr_cond_model[str(i)].values()
                x_BCT = x_BCT * scale.weight[rate_bin, :, None] + bias.weight[rate_bin, :, None]
            x_BCT = part(x_BCT)
        return x_BCT.tanh().flatten().cpu().numpy()


# ---- Model: the four transformers ----

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # while generating: each LM layer's keys and values


class Linear(nn.Linear):
    """A linear layer that can take an adapter."""

    scale = dropout = 0.0
    packed: Tensor | None = None

    def adapt(self, r: int, alpha: int, dropout: float) -> None:
        self.scale, self.dropout = alpha / r, dropout
        self.lora_A = nn.Parameter(torch.empty(r, self.in_features).uniform_(-1, 1) / math.sqrt(self.in_features))
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, r))

    def pack(self) -> None:
        """For speaking on an x86 CPU: with a few rows at a time, oneDNN's own layout of the weight is twice as fast."""
        self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 10)
        del self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None:
            return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        if not self.scale:
            return super().forward(x)
        update = F.linear(F.linear(x, self.lora_A) * self.scale, self.lora_B)
        return super().forward(x) + F.dropout(update, self.dropout, self.training)


def rotate(x_BHTC: Tensor, turn_2TC: Tensor) -> Tensor:
    return (x_BHTC * turn_2TC[0] + x_BHTC.roll(x_BHTC.shape[3] // 2, 3) * turn_2TC[1]).to(x_BHTC.dtype)


class Layer(nn.Module):
    def __init__(self, C: int, hidden: int, heads: int, head_width: int, lm: dict[str, Any], scale: float) -> None:
        super().__init__()
        self.head_width = head_width
        self.scale = scale
        wide = heads * head_width
        narrow = lm["num_key_value_heads"] * head_width
        attention = dict(q_proj=(C, wide), k_proj=(C, narrow), v_proj=(C, narrow), o_proj=(wide, C))
        mlp = dict(gate_proj=(C, hidden), up_proj=(C, hidden), down_proj=(hidden, C))
        self.self_attn = nn.ModuleDict({name: Linear(a, b, bias=False) for name, (a, b) in attention.items()})
        self.mlp = nn.ModuleDict({name: Linear(a, b, bias=False) for name, (a, b) in mlp.items()})
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(C, lm["rms_norm_eps"]) for _ in range(2))

    def attend(
        self, x: Tensor, turn_2TC: Tensor | None, wanted: slice, batch: Batch | None, cache: Cache | None
    ) -> Tensor:
        def heads(name: str, x: Tensor) -> Tensor:
            x = self.self_attn[name](x)
            x = x[0].index_select(0, batch.spread_BT.flatten()).unflatten(0, batch.spread_BT.shape) if batch else x
            return x.unflatten(2, (x.shape[2] // self.head_width, self.head_width)).transpose(1, 2)

        q_BHTC, k_BHTC, v_BHTC = heads("q_proj", x[:, wanted]), heads("k_proj", x), heads("v_proj", x)
        if turn_2TC is not None:
            q_BHTC, k_BHTC = rotate(q_BHTC, turn_2TC[:, wanted]), rotate(k_BHTC, turn_2TC)
        causal = batch is not None or (cache is not None and self not in cache)
        if cache is not None:
            if self in cache:
                k_BHTC, v_BHTC = (torch.cat(pair, 2) for pair in zip(cache[self], (k_BHTC, v_BHTC), strict=True))
            cache[self] = k_BHTC, v_BHTC
        mixed_BHTC = F.scaled_dot_product_attention(q_BHTC, k_BHTC, v_BHTC, is_causal=causal, enable_gqa=True)
        mixed_BTC = mixed_BHTC.transpose(1, 2).flatten(2)
        if batch:  # back from padded rows to one long row
            mixed_BTC = mixed_BTC.flatten(0, 1).index_select(0, batch.gather_N)[None]
        return self.self_attn["o_proj"](mixed_BTC)

    def forward(
        self, x_BTC: Tensor, turn_2TC: Tensor | None, wanted: slice, batch: Batch | None, cache: Cache | None
    ) -> Tensor:
        mixed_BTC = self.attend(self.input_layernorm(x_BTC), turn_2TC, wanted, batch, cache)
        x_BTC = x_BTC[:, wanted].add(mixed_BTC, alpha=self.scale)
        y_BTC = self.post_attention_layernorm(x_BTC)
        hidden_BTC = F.silu(self.mlp["gate_proj"](y_BTC)) * self.mlp["up_proj"](y_BTC)
        return x_BTC.add(self.mlp["down_proj"](hidden_BTC), alpha=self.scale)


class Stack(nn.Module):
    """One design serves four times. With a `batch` or a `cache` it is a causal LM, and its input one long row."""

    def __init__(self, own: dict[str, Any], lm: dict[str, Any], rotary: bool = True) -> None:
        super().__init__()
        own = dict(hidden_dim=1024, ffn_dim=4096, num_heads=16, num_layers=4) | own
        self.width, heads, self.recompute = own["hidden_dim"], own["num_heads"], False
        head_width = own.get("kv_channels") or self.width // heads
        scale = lm["scale_depth"] / math.sqrt(own["num_layers"]) if lm.get("use_mup", True) else 1
        self.layers = nn.ModuleList(
            Layer(self.width, own["ffn_dim"], heads, head_width, lm, scale) for _ in range(own["num_layers"])
        )
        self.norm = nn.RMSNorm(self.width, lm["rms_norm_eps"])
        rope, longest = lm["rope_scaling"], lm["max_position_embeddings"]
        original = rope["original_max_position_embeddings"]
        factors = torch.tensor(rope["long_factor" if longest > original else "short_factor"], device="cpu")
        speeds = lm["rope_theta"] ** -(torch.arange(0, head_width, 2, device="cpu") / head_width) / factors
        self.speeds = nn.Buffer(speeds, persistent=False) if rotary else None
        self.gain = math.sqrt(1 + math.log(longest / original) / math.log(original))

    def forward(
        self, x_BTC: Tensor, wanted: slice = slice(None), batch: Batch | None = None, cache: Cache | None = None
    ) -> Tensor:
        """The last layer works only on the `wanted` positions."""
        start = cache[self.layers[0]][0].shape[2] if cache and self.layers[0] in cache else 0
        x_BTC, turn_2TC = x_BTC.float(), None
        if self.speeds is not None:
            T = (batch.spread_BT if batch else x_BTC).shape[1]
            angle_TC = torch.arange(start, start + T, device=x_BTC.device)[:, None] * self.speeds
            cos_TC, sin_TC = self.gain * angle_TC.cos(), self.gain * angle_TC.sin()
            turn_2TC = torch.stack([torch.cat([cos_TC, cos_TC], 1), torch.cat([-sin_TC, sin_TC], 1)])
        for layer in self.layers:
            inputs = x_BTC, turn_2TC, wanted if layer is self.layers[-1] else slice(None), batch, cache
            recompute = self.recompute and self.training
            x_BTC = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return self.norm(x_BTC)


class LocalEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Stack(config.encoder_config, config.lm_config)
        self.in_proj = Linear(config.feat_dim, self.encoder.width)
        self.special_token = nn.Parameter(torch.randn(1, 1, 1, self.encoder.width))

    def forward(self, patches_APD: Tensor) -> Tensor:
        slots_ASE = torch.cat([self.special_token[0].expand(len(patches_APD), 1, -1), self.in_proj(patches_APD)], dim=1)
        return self.encoder(slots_ASE, wanted=slice(0, 1))[:, 0] if len(slots_ASE) else slots_ASE[:, 0]


class DiT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.decoder, self.v2 = Stack(config.dit_config, config.lm_config), config.v2
        W, D = self.decoder.width, config.feat_dim
        self.in_proj, self.cond_proj, self.out_proj = Linear(D, W), Linear(D, W), Linear(W, D)
        self.time_mlp = nn.ModuleDict({"linear_1": Linear(W, W), "linear_2": Linear(W, W)})
        self.delta_time_mlp = nn.ModuleDict({"linear_1": Linear(W, W), "linear_2": Linear(W, W)})

    def embed_time(self, t_K: Tensor) -> Tensor:
        half = self.decoder.width // 2
        speeds = torch.exp(torch.arange(half, device=t_K.device) * -(math.log(10000) / (half - 1)))

        def through(mlp: nn.ModuleDict, t_K: Tensor) -> Tensor:
            angle_KW = 1000 * t_K[:, None] * speeds
            return mlp["linear_2"](F.silu(mlp["linear_1"](torch.cat([angle_KW.sin(), angle_KW.cos()], dim=1))))

        return through(self.time_mlp, t_K) + through(self.delta_time_mlp, t_K.new_zeros(1))

    def forward(self, noisy_KPD: Tensor, mu_KSW: Tensor, time_KW: Tensor, previous_KPD: Tensor) -> Tensor:
        """The velocity from data towards noise."""
        lead = [mu_KSW, time_KW[:, None]] if self.v2 else [mu_KSW + time_KW[:, None]]
        slots_KSW = torch.cat([*lead, self.cond_proj(previous_KPD), self.in_proj(noisy_KPD)], dim=1)
        return self.out_proj(self.decoder(slots_KSW, wanted=slice(-noisy_KPD.shape[1], None))).float()


class VoxCPM(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, lm, Q = config, config.lm_config, config.scalar_quantization_latent_dim
        H = lm["hidden_size"]
        own = dict(hidden_dim=H, ffn_dim=lm["intermediate_size"], num_heads=lm["num_attention_heads"])
        own["kv_channels"] = lm.get("kv_channels")
        self.base_lm: Any = Stack(own | {"num_layers": lm["num_hidden_layers"]}, lm)
        self.base_lm.embed_tokens = nn.Embedding(lm["vocab_size"], H)
        rotary = not (config.v2 and getattr(config, "residual_lm_no_rope", False))
        self.residual_lm = Stack(own | {"num_layers": config.residual_lm_num_layers}, lm, rotary)
        self.feat_encoder, self.feat_decoder = LocalEncoder(config), nn.ModuleDict({"estimator": DiT(config)})
        self.fsq_layer = nn.ModuleDict({"in_proj": Linear(H, Q), "out_proj": Linear(Q, H)})
        self.enc_to_lm_proj = Linear(self.feat_encoder.encoder.width, H)
        self.lm_to_dit_proj, self.res_to_dit_proj = (Linear(H, self.dit.decoder.width) for _ in range(2))
        self.fusion_concat_proj = Linear(2 * H, H) if config.v2 else None
        self.stop_proj, self.stop_head = Linear(H, H), Linear(H, 2, bias=False)

    @property
    def dit(self) -> Any:
        return self.feat_decoder["estimator"]

    def quantise(self, h_AH: Tensor) -> Tensor:
        u_AQ, levels = self.fsq_layer["in_proj"](h_AH).tanh(), self.config.scalar_quantization_scale
        return self.fsq_layer["out_proj"](u_AQ + ((u_AQ * levels).round() / levels - u_AQ).detach()).float()

    def read(
        self, ids_N: Tensor, audio_A: Tensor, heard_A: Tensor, at_K: Tensor, **context: Any
    ) -> tuple[Tensor, Tensor]:
        """Run both LMs. After each position of `at`: what the DiT is told of the next patch, and its stop logits."""
        lm = self.config.lm_config
        patch_AH = self.enc_to_lm_proj(self.feat_encoder(heard_A) if heard_A.ndim == 3 else heard_A).float()
        text_NH = self.base_lm.embed_tokens(ids_N).float() * (lm["scale_emb"] if lm.get("use_mup", True) else 1)
        h_NH = self.base_lm(text_NH.index_copy(0, audio_A, patch_AH)[None], **context)[0]
        s_NH = h_NH.index_copy(0, audio_A, self.quantise(h_NH.index_select(0, audio_A)))
        a_NH = torch.zeros_like(s_NH).index_copy(0, audio_A, patch_AH)
        joined_NH = self.fusion_concat_proj(torch.cat([s_NH, a_NH], dim=1)) if self.fusion_concat_proj else s_NH + a_NH
        s_KH, rho_KH = s_NH.index_select(0, at_K), self.residual_lm(joined_NH[None], **context)[0].index_select(0, at_K)
        mu_KSW = torch.stack([self.lm_to_dit_proj(s_KH), self.res_to_dit_proj(rho_KH)], dim=1)
        stop_K2 = self.stop_head(F.silu(self.stop_proj(s_KH))).float()
        return mu_KSW if self.config.v2 else mu_KSW.sum(1, keepdim=True), stop_K2

    def draw(self, target_KPD: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For each scored patch: whether it keeps its guidance, its time, and its noise."""
        options: Any = {"device": (generator or target_KPD).device, "generator": generator}
        keep_K = (torch.rand(len(target_KPD), **options) >= self.config.cfg_rate).to(target_KPD)
        t_K = (torch.randn(len(target_KPD), **options) - 0.4).sigmoid().to(target_KPD)
        return keep_K, t_K, torch.randn(target_KPD.shape, **options).to(target_KPD)

    def forward(self, batch: Batch, keep_K: Tensor, t_K: Tensor, noise_KPD: Tensor) -> Tensor:
        """loss/diff and loss/stop, each a mean over the scored patches."""
        mu_KSW, stop_K2 = self.read(batch.ids_N, batch.audio_A, batch.heard_A, batch.before_K, batch=batch)
        noisy_KPD = batch.target_KPD.lerp(noise_KPD, t_K[:, None, None])
        velocity_KPD = self.dit(noisy_KPD, mu_KSW * keep_K[:, None, None], self.dit.embed_time(t_K), batch.previous_KPD)
        diff = F.mse_loss(velocity_KPD, noise_KPD - batch.target_KPD)
        return torch.stack([diff, F.cross_entropy(stop_K2, batch.last_K)])


# ---- Weights and adapters ----


def first_file(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise UserError(f"{folder}: has no {' or '.join(names)}; give the folder of a whole checkpoint")


def read_tensors(path: Path, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """The file's tensors, which must have exactly the wanted names and shapes: a wrong name would stay random."""
    found = common.load(path)
    found = found.get("state_dict", found) if isinstance(found, dict) else {}
    for old, new in (("original0", "weight_g"), ("original1", "weight_v")):  # weight norm, as newer PyTorch names it
        found = {name.replace(f"parametrizations.weight.{old}", new): tensor for name, tensor in found.items()}
    shapes, expected = ({name: list(getattr(t, "shape", ())) for name, t in each.items()} for each in (found, wanted))
    if wrong := [name for name in expected | shapes if shapes.get(name) != expected.get(name)]:
        first = f"{wrong[0]} is {shapes.get(wrong[0], 'missing')} where {expected.get(wrong[0], 'none')} is expected"
        raise UserError(f"{path}: {len(wrong)} tensor(s) do not fit the config: {first}; give matching files")
    return found


def load_module(kind: Any, config: Config, path: Path, frozen_dtype: torch.dtype = torch.float32) -> Any:
    try:
        with torch.device("meta"):
            module = kind(config)
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{config.folder / 'config.json'}: is at fault ({error!r}); use a release's") from None
    found = read_tensors(path, module.state_dict())
    for name, like in module.state_dict().items():  # one at a time, so that there is never a second whole copy
        found[name] = found[name].to(frozen_dtype if like.ndim == 2 else like.dtype, copy=True)
    module.load_state_dict(found, assign=True)
    return module


def load_vae(config: Config) -> AudioVAE:
    return load_module(AudioVAE, config, first_file(config.folder, "audiovae.safetensors", "audiovae.pth"))


def weights_file(folder: Path) -> Path:
    return first_file(folder, "model.safetensors", "pytorch_model.bin")


def lora_settings(given: dict[str, Any], v2: bool) -> dict[str, Any]:
    """All nine settings, checked."""
    lora = LORA | {"target_proj_modules": LORA["target_proj_modules"] + ["fusion_concat_proj"] * v2} | given
    for key, value in lora.items():
        if key not in LORA:
            raise UserError(f"lora: unknown key {key}; {nearest(key, LORA)}")
        if type(value) not in (type(LORA[key]), int if key == "dropout" else None):
            raise UserError(f"lora: {key} is {value!r}; give a value like {json.dumps(LORA[key])}")
    if min(lora["r"], lora["alpha"]) < 1 or not 0 <= lora["dropout"] < 1:
        raise UserError("lora: r and alpha must be at least 1, and dropout in [0, 1); mend them")
    if not (lora["enable_lm"] or lora["enable_dit"] or lora["enable_proj"]):
        raise UserError("lora: nothing is enabled; set enable_lm, enable_dit or enable_proj to true")
    return lora


def adapter_settings(folder: Path) -> dict[str, Any]:
    """Without its config, upstream takes an adapter for the usual one."""
    if not folder.exists():
        raise UserError(f"{folder}: no such adapter; mend --lora_path")
    path = common.find_model(folder, "lora_weights.*").with_name("lora_config.json")
    usual = {"lora_config": {"enable_lm": True, "enable_dit": True}}
    return common.load(path, "lora_config") if path.exists() else usual


def add_lora(model: VoxCPM, lora: dict[str, Any], weights_from: Path | None) -> None:
    """Freeze the model and adapt the layers that `lora` names."""
    model.requires_grad_(False)
    scopes = {"lm": r"(base|residual)_lm\..*\.", "dit": r"feat_decoder\.(.*\.)?", "proj": ""}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    for part, scope in scopes.items():
        key = "target_proj_modules" if part == "proj" else f"target_modules_{part}"
        for target in lora[key] if lora[f"enable_{part}"] else ():
            if not (matches := [name for name in layers if re.fullmatch(scope + re.escape(str(target)), name)]):
                raise UserError(f"lora: {key} names {target}, and this model has no such layer there; remove it")
            for name in matches:
                layers[name].adapt(lora["r"], lora["alpha"], lora["dropout"])
    if not adapter(model):
        raise UserError("lora: no layer is named; fill the lists of target modules")
    if weights_from:
        folder = common.find_model(weights_from, "lora_weights.*").parent
        path = first_file(folder, "lora_weights.safetensors", "lora_weights.ckpt")
        model.load_state_dict(read_tensors(path, adapter(model)), strict=False)


def adapter(model: VoxCPM) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if ".lora_" in name}


def find_base(name: str | None) -> Path:
    """The folder of a checkpoint, given as a folder, a run or a hub id."""
    if not name:
        raise UserError("there is no base model; give --pretrained_path a VoxCPM checkpoint's folder or hub id")
    if Path(name).expanduser().is_dir():
        return common.find_model(Path(name).expanduser(), "config.json").parent
    from huggingface_hub import snapshot_download

    patterns = [*COPIED, "model.safetensors", "pytorch_model.bin"]
    for offline in (False, True):
        with contextlib.suppress(Exception):  # no network, no such repository, no access: one remedy serves all
            return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=offline))
    raise UserError(f"{name}: not a folder, and cannot be downloaded; give --pretrained_path a checkpoint's folder")


def base_files(folder: Path) -> dict[str, Any]:
    """What a full checkpoint takes over byte for byte."""
    return {path.name: path for pattern in COPIED for path in folder.glob(pattern)}


def open_model(cfg: Config) -> VoxCPM:
    """The model to speak with: a run's, or else --pretrained_path with any --lora_path. An adapter is folded in."""
    folder = cfg.lora_path or cfg.checkpoint
    if not folder and (not cfg.pretrained_path or cfg.merge or cfg.demo or "out" in cfg.given):
        folder = cfg.out
    if folder and folder.is_file() and folder.stem not in ("model", "pytorch_model", "lora_weights"):
        raise UserError(f"{folder}: weights are read by name, with the files beside them; give a save's folder")
    if folder:  # a run's best or newest save, or else the folder itself
        folder = common.find_model(folder, "*config.json" if common.saves(folder) else "*").parent
    lora = adapter_settings(folder) if folder and any(folder.glob("lora_weights.*")) else None
    if lora:
        beside = folder / str(lora.get("base_model"))
        base = find_base(cfg.pretrained_path or (str(beside) if beside.is_dir() else lora.get("base_model")))
    elif cfg.merge or cfg.lora_path:
        raise UserError(f"{folder}: holds no adapter; give the folder of a LoRA run")
    else:
        base = folder or find_base(cfg.pretrained_path)
    config = read_config(base)
    model = load_module(VoxCPM, config, weights_file(base)).requires_grad_(False)
    if lora:
        add_lora(model, lora_settings(lora["lora_config"], config.v2), folder)
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.scale:
            layer.weight.addmm_(layer.lora_B.data, layer.lora_A.data, alpha=layer.scale)
            del layer.scale, layer.lora_A, layer.lora_B
    return model.eval()


def merge(cfg: Config) -> None:
    if cfg.merge.exists() and any(cfg.merge.iterdir()):
        raise UserError(f"{cfg.merge}: is not empty; give --merge a new folder")
    model = open_model(cfg)
    with common.atomic_folder(cfg.merge.resolve()) as aside:
        for name, content in (base_files(model.config.folder) | {"model.safetensors": model.state_dict()}).items():
            common.write(aside / name, content)
    print(cfg.merge)


# ---- Using the model ----


def draw_patch(
    model: VoxCPM, mu_1SW: Tensor, previous_1PD: Tensor, noise_1PD: Tensor, schedule: Any, w: float
) -> Tensor:
    """Euler steps from noise to a patch, with guidance against the unconditioned velocity, rescaled to fit."""
    x_1PD, rows = noise_1PD, 1 if w == 1 else 2
    mu_KSW, previous_KPD = torch.cat([mu_1SW, torch.zeros_like(mu_1SW)])[:rows], previous_1PD.expand(rows, -1, -1)
    for time_W, size in schedule:
        velocity_KPD = model.dit(x_1PD.expand(rows, -1, -1), mu_KSW, time_W.expand(rows, -1), previous_KPD)
        guided_PD, free_PD = velocity_KPD[0], velocity_KPD[-1]
        free_PD = free_PD * (guided_PD * free_PD).sum() / (free_PD.square().sum() + 1e-8)
        x_1PD = x_1PD - size * (free_PD + w * (guided_PD - free_PD))
    return x_1PD


@torch.no_grad()
def sample(model: VoxCPM, ids: list[int], heard_APD: Tensor, limit: int, seed: int, cfg: Config) -> tuple[Tensor, bool]:
    """The patches that follow a `prefix`, and whether the model ended them itself."""
    n, where, (P, D) = cfg.inference_timesteps, heard_APD.device, heard_APD.shape[1:]
    u = torch.linspace(1, 0, n + 1, device=where)[max(1, int(0.04 * (n + 1))) :]  # the first steps are skipped
    t = 2 * u + torch.cos(math.pi / 2 * u) - 1
    schedule = list(zip(model.dit.embed_time(t[:-1]), -t.diff(), strict=True))
    generator = torch.Generator().manual_seed(seed)  # its own, so that a sample never changes the training
    ids_N, patch_1PD = torch.tensor(ids, device=where), heard_APD[-1:] if ids[-1] < 0 else heard_APD.new_zeros(1, P, D)
    cache: Cache = {}
    patches: list[Tensor] = []
    for i in range(limit):
        last_1 = torch.tensor([len(ids_N) - 1], device=where)
        mu_1SW, stop_12 = model.read(ids_N.clamp(min=0), (ids_N < 0).nonzero()[:, 0], heard_APD, last_1, cache=cache)
        noise_1PD = torch.randn(1, D, P, generator=generator).mT.to(where)
        patches.append(patch_1PD := draw_patch(model, mu_1SW, patch_1PD, noise_1PD, schedule, cfg.cfg_value))
        if i > cfg.min_len and stop_12[0, 1] > stop_12[0, 0]:
            return torch.cat(patches), True
        ids_N, heard_APD = ids_N.new_full((1,), -1), patch_1PD
    return torch.cat(patches), False


def open_speaker(cfg: Config, device: Device) -> tuple[VoxCPM, AudioVAE]:
    model = open_model(cfg).to(device.torch)
    if (device.type, device.precision) == ("cpu", "fp32") and torch.backends.mkl.is_available():
        for layer in model.modules():
            if isinstance(layer, Linear):
                layer.pack()
    return model, load_vae(model.config).to(device.torch)


def speak(cfg: Config, model: VoxCPM, vae: AudioVAE, device: Device, text: str) -> np.ndarray:
    config, text = model.config, re.sub(r"\s+", " ", text)
    if not text.strip():
        raise UserError("--say is empty; give a text")
    if cfg.ref_audio and not config.v2:
        raise UserError("only release 2 can use --ref_audio; try --prompt_audio")
    tokenizer = Tokenizer(config.folder)
    nothing_APD = torch.zeros(0, config.patch_size, config.feat_dim, device=device.torch)
    reference_APD, prompt_APD = (
        vae.encode(read_audio(path, config.vae.sample_rate), left) if path else nothing_APD
        for path, left in ((cfg.ref_audio, False), (cfg.prompt_audio, True))
    )
    ids = prefix(tokenizer(cfg.prompt_text + text), len(reference_APD), len(prompt_APD))
    usual = 6 * len(tokenizer(text))
    if (limit := min(cfg.max_len, usual + 10, config.max_length - len(ids))) < 1:
        raise UserError(f"text and prompt take {len(ids)} of the model's {config.max_length} positions; shorten them")
    for seed in range(cfg.seed, cfg.seed + cfg.retries + 1):
        with device.autocast():
            patches_APD, ended = sample(model, ids, torch.cat([reference_APD, prompt_APD]), limit, seed, cfg)
        if len(patches_APD) < usual:
            break
        note(f"with seed {seed} the speech ran on for {len(patches_APD)} patches")
    if not ended:
        note(f"warning: the model did not stop; the speech is cut at the cap of {limit} patches")
    context_APD = prompt_APD[-3 if config.v2 else -2 :]  # so that the decoder does not start cold
    context = len(context_APD) * config.patch_size * math.prod(config.vae.decoder_rates)
    return vae.decode(torch.cat([context_APD, patches_APD]))[context:]


def say(cfg: Config, device: Device, text: str) -> None:
    model, vae = open_speaker(cfg, device)
    write_wav(cfg.wav, speak(cfg, model, vae, device, text), model.config.vae.out_sample_rate)
    print(cfg.wav)


def loss_weights(cfg: Config, device: Device) -> Tensor:
    return torch.tensor([float(cfg.lambdas.get(key, 1)) for key in ("loss/diff", "loss/stop")], device=device.torch)


@torch.no_grad()
def validate(cfg: Config, model: VoxCPM, samples: list[Sample], to_batch: Any, device: Device, run: Run) -> float:
    """Log and return the loss on the same clips, with the same noise and full guidance; and log a spoken sample."""
    model.eval()
    firsts, sums_2 = range(0, len(samples), cfg.batch_size)[:VAL_BATCHES], torch.zeros(2, device=device.torch)
    for first in run.share(firsts):
        generator = torch.Generator().manual_seed(first)
        for part, share in in_parts(samples[first : first + cfg.batch_size], cfg.max_batch_tokens):
            batch = to_batch(part)
            keep_K, t_K, noise_KPD = model.draw(batch.target_KPD, generator)
            with device.autocast():
                sums_2 += share * model(batch, torch.ones_like(keep_K), t_K, noise_KPD)
    means_2 = torch.tensor(common.total(sums_2.tolist())) / len(firsts)
    loss = math.inf if run.signal else float(means_2 @ loss_weights(cfg, device).cpu())
    if not run.signal:
        run.log(**{"val_loss": loss, "val_loss/diff": float(means_2[0]), "val_loss/stop": float(means_2[1])})
    if RANK == 0 and run.board and not run.caught:
        ids, nothing_APD = prefix(samples[0].ids, 0, 0), to_batch(samples[:1]).target_KPD[:0]
        with device.autocast(), torch.compiler.set_stance("force_eager"):
            patches_APD, _ = sample(model, ids, nothing_APD, min(len(samples[0].span), 25), 0, cfg)
        wav_L = load_vae(model.config).to(device.torch).decode(patches_APD)
        run.show_sample(Tokenizer(model.config.folder).core.decode(samples[0].ids))
        run.board.add_audio("speech", np.nan_to_num(wav_L), run.step, model.config.vae.out_sample_rate)
    model.train()
    return loss


# ---- Training ----


def learning_rate(cfg: Config, step: int) -> float:
    """The rate of the update that follows `step` finished ones. Past --max-steps it stays at 0."""
    if step < cfg.warmup_steps:
        return cfg.learning_rate * step / cfg.warmup_steps
    progress = (step - cfg.warmup_steps) / max(1, cfg.max_steps - cfg.warmup_steps)
    return cfg.learning_rate * (1 + math.cos(math.pi * min(1, progress))) / 2


def cache_encoder(cfg: Config, model: VoxCPM, patches_APD: np.memmap, device: Device) -> np.ndarray:
    """Under LoRA the local encoder is frozen, so it too runs only once for each patch."""

    @torch.no_grad()
    def build(folder: Path) -> None:
        with (folder / "encoded.bin").open("wb") as file, device.autocast():
            for first in range(0, len(patches_APD), 256):
                encoded_AE = model.feat_encoder(device.put(np.array(patches_APD[first : first + 256])))
                file.write(encoded_AE.float().cpu().numpy().tobytes())

    sources = [Path(str(patches_APD.filename)), weights_file(model.config.folder), model.config.folder / "config.json"]
    folder, _ = common.cached(cfg, sources, device.precision, build)
    return np.memmap(folder / "encoded.bin", np.float32, "r").reshape(len(patches_APD), -1)


def train(cfg: Config, device: Device, run: Run, config: Config) -> None:
    base, lora = config.folder, cfg.lora and lora_settings(cfg.lora, config.v2)
    with torch.device("meta"):  # whatever is missing or misnamed is said before the clips are encoded
        weights_file(base), Tokenizer(base)
        if lora:
            add_lora(VoxCPM(config), lora, None)
    if cfg.sample_rate not in (None, config.vae.sample_rate):
        raise UserError(f"sample_rate is {cfg.sample_rate}, but this model takes {config.vae.sample_rate}; drop it")
    if cfg.max_steps < cfg.num_iters:
        note(f"warning: the rate is 0 from max_steps {cfg.max_steps} to num_iters {cfg.num_iters}; raise max_steps")
    run.check(tuning="LoRA" if lora else "full", **{f"lora {k}": v for k, v in lora.items() if k != "dropout"})
    samples, val_samples, patches_APD, crc = load_corpus(cfg, config, device)
    fixed = [base / "config.json", base / "tokenizer.json"] + ([weights_file(base)] if lora else [])
    run.check(val_frac=cfg.val_frac, data=f"checksum {crc:x}", base_model=f"checksum {common.checksum(*fixed):x}")

    frozen_dtype = torch.bfloat16 if lora and device.precision == "bf16" else torch.float32  # as autocast would round
    model = load_module(VoxCPM, config, weights_file(base if lora else run.resumed or base), frozen_dtype)
    if lora:
        add_lora(model, lora, run.resumed or cfg.lora_path)
    model.to(device.torch)
    heard_A = cache_encoder(cfg, model, patches_APD, device) if lora else patches_APD
    to_batch = functools.partial(collate, patches_APD=patches_APD, heard_A=heard_A, device=device)
    for stack in model.modules():
        if isinstance(stack, Stack):
            stack.recompute = cfg.grad_checkpointing
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, cfg.learning_rate, weight_decay=cfg.weight_decay, fused=True)
    epoch, done, best = 0, 0, None
    yardstick = zlib.crc32(repr([[s[1:] for s in val_samples], cfg.batch_size, cfg.lambdas]).encode())
    if run.resumed:
        common.restore_optimizer(optimizer, common.load(run.resumed / "optimizer.pth"))
        state = common.load(run.resumed / "training_state.json")
        epoch, done, best = state["epoch"], state["done"], state["best_val_loss"]
        if state["yardstick"] != yardstick and best is not None:
            note("what val_loss measures has changed, so the next validation becomes the best")
            best = None
    device.compile(model.dit.decoder.layers, dynamic=True)

    accum, lambdas_2 = cfg.grad_accum_steps * WORLD, loss_weights(cfg, device)
    patch_seconds = config.patch_size * math.prod(config.vae.encoder_rates) / config.vae.sample_rate
    minutes = sum(len(s.span) for s in samples) * patch_seconds / 60
    note(f"{sum(p.numel() for p in model.parameters()):,} parameters, {sum(map(Tensor.numel, trainable)):,} trainable")
    note(f"{len(samples):,} clips ({minutes:.1f} minutes) to train on, {len(val_samples):,} held out")
    note(f"effective batch: {accum} x {cfg.batch_size} clips")

    def save(improved: bool, scheduled: bool) -> None:
        if lora:
            origin = str(base.resolve()) if os.path.isdir(cfg.pretrained_path) else cfg.pretrained_path
            info = {"base_model": cfg.hf_model_id if cfg.distribute else origin, "lora_config": lora}
            files = {"lora_weights.safetensors": adapter(model), "lora_config.json": info}
        else:
            files = base_files(base) | {"model.safetensors": model.state_dict()}
        state = {"step": run.step, "epoch": epoch, "done": done, "best_val_loss": best, "yardstick": yardstick}
        files["training_state.json"] = state
        files["scheduler.pth"] = {"last_epoch": run.step, "base_lrs": [cfg.learning_rate]}
        run.save(files | {"optimizer.pth": optimizer.state_dict()}, improved, keep=scheduled, most_kept=cfg.keep)

    def load_steps(epoch: int, done: int) -> Iterator[tuple[int, int, list[tuple[Batch, float]]]]:
        """For each step: the data position after it, and this rank's batches, each with its share of a micro-batch."""
        stream = deal(cfg, samples, epoch, done)
        while dealt := list(itertools.islice(stream, accum)):
            parts = (part for _, _, clips in dealt[RANK::WORLD] for part in in_parts(clips, cfg.max_batch_tokens))
            yield *dealt[-1][:2], [(to_batch(clips), share) for clips, share in parts]

    steps = device.prefetch(load_steps(epoch, done))
    run.start(cfg.num_iters, curves=cfg.tensorboard)
    while True:
        improved, scheduled = False, run.step > 0 and run.step % cfg.save_interval == 0
        if val_samples and run.evaluation_due(cfg.valid_interval):
            val_loss = validate(cfg, model, val_samples, to_batch, device, run)
            improved = run.step > 0 and val_loss < (math.inf if best is None else best)
            best = val_loss if improved else best
        if improved or run.save_due(scheduled):
            save(improved, scheduled)
        if run.finished:
            return

        epoch, done, batches = next(steps)
        losses_2 = torch.zeros(2, device=device.torch)
        for batch, share in batches:
            with device.autocast():
                shares_2 = model(batch, *model.draw(batch.target_KPD)) * share / accum
            device.scaler.scale(shares_2 @ lambdas_2).backward()
            losses_2 += shares_2.detach()

        lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg, run.step)
        grad_norm = device.gradient_norm(optimizer)
        if run.accept(grad_norm, **{"loss": losses_2 @ lambdas_2, "loss/diff": losses_2[0], "loss/stop": losses_2[1]}):
            if cfg.max_grad_norm:
                nn.utils.clip_grads_with_norm_(trainable, cfg.max_grad_norm, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()
        seconds = patch_seconds * sum(len(batch.target_KPD) for batch, _ in batches)
        run.end_step({"audio_seconds_s": seconds}, lr=lr, epoch=epoch + done / len(samples))


# ---- The demo's made-up checkpoint and clips ----


def make_demo(folder: Path) -> None:
    """A tiny random model, and clips in which each word is a tone."""
    notes = {"do": 262, "re": 294, "mi": 330, "fa": 349, "sol": 392}
    rope = dict(long_factor=[1.0] * 8, short_factor=[1.0] * 8, original_max_position_embeddings=512, type="longrope")
    lm = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
              vocab_size=128, rms_norm_eps=1e-5, rope_theta=10000, rope_scaling=rope, max_position_embeddings=512,
              use_mup=False, scale_emb=1, scale_depth=1, dim_model_base=64, bos_token_id=1, eos_token_id=2)  # fmt: skip
    local = dict(hidden_dim=64, ffn_dim=128, num_heads=4, num_layers=1)
    parts = dict(lm_config=lm, encoder_config=local, dit_config=local | {"cfm_config": {}}, dtype="float32")
    sizes = dict(feat_dim=8, residual_lm_num_layers=1, scalar_quantization_latent_dim=16, max_length=512)
    vae = dict(encoder_dim=4, decoder_dim=32, latent_dim=8)
    common.write(folder / "config.json", {**parts, **sizes, "audio_vae_config": vae})
    vocab = {word: i for i, word in enumerate(["<unk>", *notes])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with torch.random.fork_rng([]):  # whether this is cached must not change the run
        torch.manual_seed(0)
        common.write(folder / "model.safetensors", VoxCPM(read_config(folder)).state_dict())
        common.write(folder / "audiovae.pth", {"state_dict": AudioVAE(read_config(folder)).state_dict()})
    for words in itertools.product(notes, repeat=2):
        wav_L = np.concatenate([0.5 * np.sin(2 * np.pi * notes[word] * np.arange(5120) / 16000) for word in words])
        write_wav(folder / f"{'-'.join(words)}.wav", wav_L, 16000)
        common.write(folder / f"{'-'.join(words)}.txt", " ".join(words).encode())


@common.user_errors("--max_batch_tokens or --batch_size, or add --grad_checkpointing or --preset lora")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.merge:
        return merge(cfg)
    if cfg.say is not None:
        return say(cfg, device, cfg.say)
    if cfg.demo:
        note("the demo's model is random and its clips are made-up tones, so its sound is not speech")
        folder, _ = common.cached(cfg, [], "demo", make_demo)
        cfg.pretrained_path, cfg.train_manifest = cfg.pretrained_path or str(folder), cfg.train_manifest or folder
    if not cfg.train_manifest or not cfg.train_manifest.exists():
        raise UserError(f"{cfg.train_manifest or 'clips'}: not found; give --train_manifest a JSONL file or a folder")
    config = read_config(find_base(cfg.pretrained_path))
    if config.v2 and cfg.preset and not cfg.demo:
        cfg = parse_args(argv, v2=True)
    shown = ["*.safetensors", "lora_config.json", *COPIED]
    with Run(cfg, device, shown, starts_from=[config.folder, cfg.lora_path]) as run:
        train(cfg, device, run, config)
    if cfg.demo and RANK == 0 and not run.stopping:
        cfg.wav = cfg.wav if "wav" in cfg.given else cfg.out / "demo.wav"
        say(cfg, device, "do mi")


if __name__ == "__main__":
    main()
