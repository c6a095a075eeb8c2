"""Fine-tune VoxCPM, a text-to-speech model, in full or with LoRA. Releases 0.5B, 1.5 and 2 all load.

    python train_voxcpm.py --demo
    python train_voxcpm.py --pretrained_path openbmb/VoxCPM1.5 --train_manifest clips/ --preset lora
    python train_voxcpm.py --config_path voxcpm_finetune_lora.yaml
    python train_voxcpm.py --say "Good morning." --wav morning.wav
    python train_voxcpm.py --score held_out.jsonl --asr openai/whisper-small
    python train_voxcpm.py --export my-voice/

A frozen VAE turns audio into patches of latent frames. Two language models read text, then patches; from their state
a small diffusion transformer (DiT) generates the next patch. The same command again continues the run.
The manual is docs/voxcpm.md.

The file has three parts:
    The core     settings, data, model and loss, optimizer, evaluation, checkpoint, training loop
    The options  fitting a preset to the data, LoRA, batches in parts
    The rest     the frozen VAE, loading weights, speaking, scoring, audio files, data sets, stored runs, main
To see how it trains, read `train`, then `VoxCPM.forward` and `VoxCPM.read`.
"""

# Shapes: B samples, T time, N positions of a whole batch, A patches that are read, K patches that are scored,
# P frames of a patch, D latent width, C any width, H LM width or heads, E encoder width, W DiT width, S slots,
# Q quantiser width, L audio samples, M audio channels

import contextlib
import csv
import difflib
import functools
import itertools
import json
import math
import operator
import os
import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

if TYPE_CHECKING:  # it is imported where it is used
    import av

# ---- Settings ----

ATTENTION = ["q_proj", "v_proj", "k_proj", "o_proj"]
LORA: Json = dict(  # upstream's defaults
    enable_lm=False,
    enable_dit=False,
    enable_proj=False,
    r=8,
    alpha=16,
    dropout=0.0,
    target_modules_lm=ATTENTION,
    target_modules_dit=ATTENTION,
    target_proj_modules=["enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj"],
)
# The flags that change what the model computes. A resume must keep them, and a run inherits them from its base.
SHAPE: tuple[str, ...] = ()
AUDIO_START = 101  # token ids
REFERENCE_START = 103
REFERENCE_END = 104
MAX_SECONDS = 300  # of one clip
VAL_CLIPS = 160  # a validation takes at most this many
# What a full checkpoint takes over from its base, byte for byte.
COPIED = ["config.json", "audiovae.*", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


# Upstream's fine-tuning guide. `fit_to_data` sets what is None here.
RECIPE: Json = dict(
    batch_size=None,
    num_iters=None,
    warmup_steps=None,
    valid_interval=None,
    val_frac=0.1,
    trim_silence=True,
    max_batch_tokens=8192,
    max_grad_norm=1.0,
)
LORA_RECIPE = dict(
    epochs=3.0,
    learning_rate=1e-4,
    lora=dict(enable_lm=True, enable_dit=True, r=32, alpha=32),
)
FULL_RECIPE = dict(epochs=2.0, learning_rate=1e-5)
DEMO = dict(
    num_iters=200,
    batch_size=4,
    learning_rate=3e-3,
    warmup_steps=10,
    val_frac=0.15,
    valid_interval=100,
    max_len=12,
)
PRESETS: dict[str, Json] = {"lora": RECIPE | LORA_RECIPE, "full": RECIPE | FULL_RECIPE, "demo": DEMO}


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(common.Script(Path(__file__), __source__, "train_voxcpm.py", upgrade), __doc__, PRESETS)
    add = flags.add
    add("--config-path", None, "a YAML file with these flags as its keys; flags override it", Path)
    add("--save-path", None, "another name for --out", Path, dest="out")
    add("--log-interval", flags.defaults["log_every"], "another name for --log-every", low=1, dest="log_every")
    add("--tensorboard", None, "the folder for curves and spoken samples (default: logs, in the run folder)", Path)
    add("--save-interval --save-every", 10000, "optimizer steps between checkpoints that are kept", low=1)
    add("--keep", 0, "keep only this many --save-interval checkpoints, and the best; 0 is all", low=0)
    add("--num-workers", 2, "threads that check the audio", low=0)
    add("--asr", None, "a Whisper model: it transcribes audio that has no text, and judges --score", common.location)
    flags.group("data")  # the code that encodes clips sees these flags, and a change to one encodes them again
    add("--train-manifest --data", None, "a folder, manifest or recording; the manual lists the layouts", Path)
    add("--glob", None, "train only on these recordings, such as 'ann/*'; repeatable", common.location, action="append")
    add("--val-manifest", "", "like --train-manifest, for validation", common.location)
    add("--trim-silence", False, "cut silence off both ends of each clip", fixed=True)
    flags.group("model")
    add("--pretrained-path", None, "a VoxCPM checkpoint: a folder or hub id", common.location)
    add("--lora", None, "settings, as in '{enable_lm: true, r: 16}'; {} is a full tune", mapping, action="append")
    add("--lora-path", None, "an adapter's folder, to speak with, merge, or train on from", Path, fixed=True)
    add("--hf-model-id", "", "the base model's hub id", common.location)
    add("--distribute", False, "record --hf-model-id as the adapter's base, not the local path")
    add("--language --asr-language", None, "such as de: for sentence ends, and for --asr, which else detects it")
    add("--sample-rate", None, "must be the checkpoint's (default: the checkpoint's)", int, low=1)
    add("--out-sample-rate", 0, "has no effect: the checkpoint's own rate is used", low=0)
    flags.group("training")
    add("--num-iters --steps", 100000, "optimizer steps", low=0)
    add("--epochs", None, "passes over the clips, in place of --num-iters", float, low=0)
    add("--batch-size", 1, "clips in a micro-batch", low=1)
    add("--grad-accum-steps --grad-accum", 1, "micro-batches in an optimizer step, on each rank", low=1)
    add("--max-batch-tokens", 0, "run a longer batch in parts, and drop a longer clip; 0 is no limit", low=0)
    add("--learning-rate --lr", 1e-4, "peak learning rate", low=0)
    add("--warmup-steps --warmup", 1000, "steps over which the learning rate rises", low=0)
    add("--max-steps", None, "the step at which the cosine reaches 0 (default: --num-iters)", int, low=-1)
    add("--weight-decay", 0.01, "decoupled weight decay", low=0)
    add("--max-grad-norm", 0.0, "the gradient clipping norm; 0 is no clipping", low=0)
    add("--lambdas", {}, "the losses' weights in training, as in '{loss/stop: 0.5}' (default: 1 each)", mapping)
    add("--grad-checkpointing", False, "recompute activations to save memory")
    add("--val-frac", 0.0, "without --val-manifest, hold out this fraction of the clips", low=0, high=1, fixed=True)
    add("--valid-interval --eval-every", 1000, "optimizer steps between validations", low=1)
    flags.group("actions")
    add("--say", None, "speak this with the run in --out, or with --pretrained-path", metavar="TEXT")
    add("--say-file", None, "speak the text in this file", Path)
    add("--say-lines", None, "speak each line of this file into a file of its own, numbered after --wav", Path)
    add("--score", None, "print the base and the tuned model's losses on these clips, as JSON", Path)
    add("--export", None, "write a full checkpoint, with any adapter folded in, to this new folder", Path)
    add("--merge", None, "like --export, but the model must have an adapter", Path)
    flags.group("using the model")
    add("--wav", None, "the file to write; its suffix picks the format (default: speech.wav, speech-2.wav, ...)", Path)
    add("--prompt-audio", None, "a clip to continue from, in its voice", Path)
    add("--prompt-text", "", "the transcript of --prompt-audio")
    add("--ref-audio", None, "a clip of the voice to use (release 2)", Path)
    add("--cfg-value", 2.0, "strength of the classifier-free guidance", low=0)
    add("--inference-timesteps", 10, "diffusion steps for each patch of audio", low=1)
    add("--max-len", 4096, "at most this many patches for each part of the text", low=1)
    add("--min-len", 2, "the stop head is ignored up to this patch", low=0)
    add("--retries", 2, "retries, each with the next seed, if the model does not stop speaking", low=0)
    add("--allow-other-base", False, "apply an adapter to other weights than it was trained on")
    flags.defaults["resume"] = True
    flags.script.per_process.update(["config_path", "asr", "wav"])

    words = list(sys.argv[1:] if argv is None else argv)
    cfg = flags.parse(words)
    steps_are_typed = "num_iters" in cfg.typed  # and not only in the config file
    if cfg.config_path:
        known = [*flags.defaults, "save_path", "log_interval"]
        cfg = flags.parse(yaml_flags(cfg.config_path, cfg.encoding, known) + words)
    if "epochs" in cfg.typed and not steps_are_typed:
        cfg.num_iters = None  # `fit_to_data` sets it
    return cfg


# ---- Data ----


class Sample(NamedTuple):
    """A clip, ready for the model. Its spans are rows of the corpus's patches. Most have an empty reference."""

    clip: "Clip"
    ids: list[int]
    span: range
    reference: range

    @property
    def positions(self) -> int:
        reference = len(self.reference) + 2 if self.reference else 0
        return reference + len(self.ids) + len(self.span) + 2


def load_corpus(cfg: Config, config: Config, device: Device) -> tuple[list[Sample], list[Sample], np.memmap, int]:
    """Training and validation samples, all their patches (encoded once, memory-mapped), and a checksum."""
    faults: list[str] = []
    clips = read_manifest(cfg.train_manifest, cfg, faults)
    val_clips = read_held_out(Path(cfg.val_manifest), cfg, faults) if cfg.val_manifest else []
    slot = cfg.train_manifest.resolve(), cfg.val_manifest
    samples, patches_APD, crc = encode_clips(cfg, config, device, clips + val_clips, faults, slot)

    is_held_out = np.arange(len(samples)) >= len(clips)
    if not cfg.val_manifest:
        is_held_out[choose_held_out(cfg, clips)] = True
    train_samples = [sample for sample in itertools.compress(samples, ~is_held_out) if sample]
    val_samples = [sample for sample in itertools.compress(samples, is_held_out) if sample]
    if not cfg.train_on_held_out:
        train_samples = without_shared_sound(train_samples, val_samples, patches_APD)
    if len(train_samples) < (cfg.batch_size or 1):
        problem = f"{len(train_samples)} usable clip(s) do not fill a batch, and {len(val_samples)} are held out"
        raise UserError(f"{cfg.train_manifest}: {problem}; add clips, lower --batch_size, or hold out fewer")
    return train_samples, val_samples, patches_APD, crc


@dataclass
class Data:
    samples: list[Sample]
    val_samples: list[Sample]
    patches_APD: np.memmap
    inputs_A: np.ndarray  # what the LM reads: those patches; or under LoRA, the frozen local encoder's outputs
    patch_seconds: float

    def batch(self, samples: list[Sample], device: Device) -> "Batch":
        return collate(samples, self.patches_APD, self.inputs_A, device)


def load_data(cfg: Config, run: Run, config: Config, device: Device) -> Data:
    samples, val_samples, patches_APD, crc = load_corpus(cfg, config, device)
    run.check(data=f"checksum {crc:x}")
    run.validates_on(sum(map(clip_seed, val_samples)))
    fit_to_data(cfg, len(samples))
    return Data(samples, val_samples, patches_APD, patches_APD, patch_seconds(config))


def patch_seconds(config: Config) -> float:
    return config.patch_size * math.prod(config.vae.encoder_rates) / config.vae.sample_rate


def prefix(ids: list[int], reference: int, patches: int) -> list[int]:
    """The token ids of a sequence: any reference patches, the text, then the clip's patches. -1 stands for a patch."""
    voice = [REFERENCE_START, *[-1] * reference, REFERENCE_END] if reference else []
    return [*voice, *ids, AUDIO_START, *[-1] * patches]


class Batch(NamedTuple):
    """Samples laid end to end, without padding. No loss depends on a clip's last patch, so it is not an input."""

    ids_N: Tensor
    audio_A: Tensor  # the positions that hold a patch
    inputs_A: Tensor  # those input patches [A, P, D]; or the frozen local encoder's outputs for them [A, E]
    spread_BT: Tensor  # an index that lays the positions out as padded rows, for attention
    gather_N: Tensor  # and an index that undoes that
    before_K: Tensor  # the position before each scored patch, which predicts it
    target_KPD: Tensor
    previous_KPD: Tensor  # the patch before each scored one; zeros for a clip's first
    last_K: Tensor  # 1 for a clip's last patch: the stop head's target


def collate(samples: list[Sample], patches_APD: np.ndarray, inputs_A: np.ndarray, device: Device) -> Batch:
    rows = [prefix(sample.ids, len(sample.reference), len(sample.span) - 1) for sample in samples]
    ids_N = np.concatenate(rows)
    lengths_B = np.array([len(row) for row in rows])
    ends_B = lengths_B.cumsum()
    real_BT = np.arange(lengths_B.max()) < lengths_B[:, None]
    starts_B = ends_B - [len(sample.span) for sample in samples]
    ranges = list(map(np.arange, starts_B, ends_B))
    before_K = np.concatenate(ranges)
    last_K = np.isin(before_K, ends_B - 1)
    target_KPD = patches_APD[[i for sample in samples for i in sample.span]]
    input_rows = [i for sample in samples for i in (*sample.reference, *sample.span[:-1])]
    previous_KPD = np.roll(target_KPD * ~last_K[:, None, None], 1, axis=0)  # a clip's first patch follows zeros
    return Batch(
        ids_N=device.put(ids_N.clip(0)),
        audio_A=device.put(np.flatnonzero(ids_N < 0)),
        inputs_A=device.put(inputs_A[input_rows]),
        spread_BT=device.put((real_BT.cumsum() - 1).reshape(real_BT.shape)),
        gather_N=device.put(np.flatnonzero(real_BT)),
        before_K=device.put(before_K),
        target_KPD=device.put(target_KPD),
        previous_KPD=device.put(previous_KPD),
        last_K=device.put(last_K.astype(np.int64)),
    )


def micro_batches(cfg: Config, samples: list[Sample], epoch: int, done: int) -> Iterator[tuple[int, int, list[Sample]]]:
    """For ever: the epoch, how many of its clips are used so far, and the micro-batch. A short last one is dropped."""
    while True:
        order = np.random.default_rng([cfg.seed, epoch]).permutation(len(samples))
        for end in range(done + cfg.batch_size, len(samples) + 1, cfg.batch_size):
            yield epoch, end, [samples[i] for i in order[end - cfg.batch_size : end]]
        epoch += 1
        done = 0


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[tuple[Batch, float]]  # this rank's, each with its fraction of a micro-batch
    epoch: int  # the data position once the step is taken
    done: int


def step_batches(cfg: Config, data: Data, device: Device, epoch: int, done: int) -> Iterator[Step]:
    """The data of each remaining step. The ranks take the micro-batches in turn."""
    stream = micro_batches(cfg, data.samples, epoch, done)
    while True:
        drawn = list(itertools.islice(stream, cfg.grad_accum_steps * WORLD))
        batches = []
        for _, _, samples in drawn[RANK::WORLD]:
            parts = in_parts(samples, cfg.max_batch_tokens)
            batches += [(data.batch(part, device), weight) for part, weight in parts]
        epoch, done, _ = drawn[-1]
        yield Step(batches, epoch, done)


# ---- Model and loss ----
# The names of the weights are upstream's, so that checkpoints open in both.

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # while generating: each LM layer's keys and values


class Linear(nn.Linear):
    """A linear layer that can take a LoRA adapter."""

    scale = 0.0  # of the adapter; 0 while there is none
    dropout = 0.0
    packed: Tensor | None = None  # set by `accelerate`, for speaking on a CPU

    def adapt(self, r: int, alpha: int, dropout: float) -> None:
        self.scale = alpha / r
        self.dropout = dropout
        noise = torch.empty(r, self.in_features).uniform_(-1, 1)
        self.lora_A = nn.Parameter(noise / math.sqrt(self.in_features))
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, r))

    def pack(self) -> None:
        """Replace the weight with a copy in oneDNN's own layout, which cannot be trained or saved."""
        self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 10)
        del self.weight

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self.packed is not None:  # code that reads a packed weight gets a plain copy
            return self.packed.to_dense()
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        update = None
        if self.scale:
            low_rank = F.linear(x, self.lora_A) * self.scale
            update = F.linear(low_rank, self.lora_B)
        if self.packed is not None:  # the same result, faster
            y = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        else:
            y = F.linear(x, self.weight, self.bias)
        return y if update is None else y + F.dropout(update, self.dropout, self.training)


def rotate(x_BHTC: Tensor, rope_2TC: Tensor) -> Tensor:
    """Rotary position embedding. `rope` holds the cosines and the signed sines."""
    swapped_BHTC = x_BHTC.roll(x_BHTC.shape[3] // 2, 3)
    return (x_BHTC * rope_2TC[0] + swapped_BHTC * rope_2TC[1]).to(x_BHTC.dtype)


class Layer(nn.Module):
    """A Llama-style layer: grouped-query attention and a gated MLP, each after an RMSNorm."""

    def __init__(self, C: int, hidden: int, heads: int, head_width: int, lm: Json, scale: float) -> None:
        super().__init__()
        self.head_width = head_width
        self.scale = scale  # of both residual branches
        q_width = heads * head_width
        kv_width = lm["num_key_value_heads"] * head_width
        linear = functools.partial(Linear, bias=False)
        self.self_attn = nn.ModuleDict(
            dict(
                q_proj=linear(C, q_width),
                k_proj=linear(C, kv_width),
                v_proj=linear(C, kv_width),
                o_proj=linear(q_width, C),
            )
        )
        self.mlp = nn.ModuleDict(
            dict(
                gate_proj=linear(C, hidden),
                up_proj=linear(C, hidden),
                down_proj=linear(hidden, C),
            )
        )
        self.input_layernorm = nn.RMSNorm(C, lm["rms_norm_eps"])
        self.post_attention_layernorm = nn.RMSNorm(C, lm["rms_norm_eps"])

    def split_heads(self, x_BTC: Tensor, batch: Batch | None) -> Tensor:
        if batch:  # from one long row to a padded row for each sample
            spread_NC = x_BTC[0].index_select(0, batch.spread_BT.flatten())
            x_BTC = spread_NC.unflatten(0, batch.spread_BT.shape)
        heads = x_BTC.shape[2] // self.head_width
        return x_BTC.unflatten(2, (heads, self.head_width)).transpose(1, 2)

    def attend(
        self, x: Tensor, rope_2TC: Tensor | None, wanted: slice, batch: Batch | None, cache: Cache | None
    ) -> Tensor:
        q_BHTC = self.split_heads(self.self_attn["q_proj"](x[:, wanted]), batch)
        k_BHTC = self.split_heads(self.self_attn["k_proj"](x), batch)
        v_BHTC = self.split_heads(self.self_attn["v_proj"](x), batch)
        if rope_2TC is not None:
            q_BHTC = rotate(q_BHTC, rope_2TC[:, wanted])
            k_BHTC = rotate(k_BHTC, rope_2TC)
        causal = batch is not None or (cache is not None and self not in cache)
        if cache is not None:
            if self in cache:
                k_BHTC = torch.cat([cache[self][0], k_BHTC], dim=2)
                v_BHTC = torch.cat([cache[self][1], v_BHTC], dim=2)
            cache[self] = k_BHTC, v_BHTC
        # Of CUDA's fused kernels only flash attention takes grouped keys, and cards without bf16 do not have it.
        grouped = not q_BHTC.is_cuda or q_BHTC.dtype == torch.bfloat16
        if not grouped:
            repeats = q_BHTC.shape[1] // k_BHTC.shape[1]
            k_BHTC = k_BHTC.repeat_interleave(repeats, dim=1)
            v_BHTC = v_BHTC.repeat_interleave(repeats, dim=1)
        mixed_BHTC = F.scaled_dot_product_attention(q_BHTC, k_BHTC, v_BHTC, is_causal=causal, enable_gqa=grouped)
        mixed_BTC = mixed_BHTC.transpose(1, 2).flatten(2)
        if batch:  # back to one long row
            mixed_BTC = mixed_BTC.flatten(0, 1).index_select(0, batch.gather_N)[None]
        return self.self_attn["o_proj"](mixed_BTC)

    def forward(
        self, x_BTC: Tensor, rope_2TC: Tensor | None, wanted: slice, batch: Batch | None, cache: Cache | None
    ) -> Tensor:
        mixed_BTC = self.attend(self.input_layernorm(x_BTC), rope_2TC, wanted, batch, cache)
        x_BTC = x_BTC[:, wanted].add(mixed_BTC, alpha=self.scale)
        normed_BTC = self.post_attention_layernorm(x_BTC)
        hidden_BTC = F.silu(self.mlp["gate_proj"](normed_BTC)) * self.mlp["up_proj"](normed_BTC)
        return x_BTC.add(self.mlp["down_proj"](hidden_BTC), alpha=self.scale)


class Stack(nn.Module):
    """A transformer. The model has four: two causal LMs, the local encoder and the DiT.

    With a `batch` (training) or a `cache` (speaking) it is causal, and its input is one long row. With neither it is
    bidirectional. `own` has this transformer's sizes, and `lm` the settings that all four have in common.
    """

    def __init__(self, own: Json, lm: Json, rotary: bool = True) -> None:
        super().__init__()
        own = dict(hidden_dim=1024, ffn_dim=4096, num_heads=16, num_layers=4) | own
        self.width = own["hidden_dim"]
        self.recompute = False  # gradient checkpointing
        heads = own["num_heads"]
        head_width = own.get("kv_channels") or self.width // heads
        scale = lm["scale_depth"] / math.sqrt(own["num_layers"]) if lm.get("use_mup", True) else 1
        self.layers = nn.ModuleList(
            Layer(self.width, own["ffn_dim"], heads, head_width, lm, scale) for _ in range(own["num_layers"])
        )
        self.norm = nn.RMSNorm(self.width, lm["rms_norm_eps"])

        rope = lm["rope_scaling"]  # LongRoPE
        longest = lm["max_position_embeddings"]
        original = rope["original_max_position_embeddings"]
        factors = torch.tensor(rope["long_factor" if longest > original else "short_factor"])
        exponents = torch.arange(0, head_width, 2) / head_width
        inv_freq = lm["rope_theta"] ** -exponents / factors
        self.inv_freq = nn.Buffer(inv_freq, persistent=False) if rotary else None
        self.gain = math.sqrt(1 + math.log(longest / original) / math.log(original))

    def rope(self, start: int, T: int) -> Tensor | None:
        if self.inv_freq is None:
            return None
        position_T = torch.arange(start, start + T, device=self.inv_freq.device)
        angle_TC = position_T[:, None] * self.inv_freq
        cos_TC = self.gain * angle_TC.cos()
        sin_TC = self.gain * angle_TC.sin()
        both_cos = torch.cat([cos_TC, cos_TC], 1)
        both_sin = torch.cat([-sin_TC, sin_TC], 1)
        return torch.stack([both_cos, both_sin])

    def forward(
        self, x_BTC: Tensor, wanted: slice = slice(None), batch: Batch | None = None, cache: Cache | None = None
    ) -> Tensor:
        """The states of the `wanted` positions. The last layer skips the others."""
        first = self.layers[0]
        start = cache[first][0].shape[2] if cache and first in cache else 0
        rope_2TC = self.rope(start, batch.spread_BT.shape[1] if batch else x_BTC.shape[1])
        x_BTC = x_BTC.float()
        for layer in self.layers:
            positions = wanted if layer is self.layers[-1] else slice(None)
            if self.recompute and self.training:
                x_BTC = checkpoint(layer, x_BTC, rope_2TC, positions, batch, cache, use_reentrant=False)
            else:
                x_BTC = layer(x_BTC, rope_2TC, positions, batch, cache)
        return self.norm(x_BTC)


class LocalEncoder(nn.Module):
    """Turns each patch into one vector: the state of a learned token that is put before its frames."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Stack(config.encoder_config, config.lm_config)
        self.in_proj = Linear(config.feat_dim, self.encoder.width)
        self.special_token = nn.Parameter(torch.empty(1, 1, 1, self.encoder.width))
        nn.init.normal_(self.special_token)

    def forward(self, patches_APD: Tensor) -> Tensor:
        token_A1E = self.special_token[0].expand(len(patches_APD), 1, -1)
        slots_ASE = torch.cat([token_A1E, self.in_proj(patches_APD)], dim=1)
        if len(slots_ASE):
            slots_ASE = self.encoder(slots_ASE, wanted=slice(0, 1))
        return slots_ASE[:, 0]


class DiT(nn.Module):
    """The diffusion transformer. It denoises a patch, given the LMs' condition `mu`, the time and the one before."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.decoder = Stack(config.dit_config, config.lm_config)
        self.v2 = config.v2
        W = self.decoder.width
        self.in_proj = Linear(config.feat_dim, W)
        self.cond_proj = Linear(config.feat_dim, W)
        self.out_proj = Linear(W, config.feat_dim)
        self.time_mlp = nn.ModuleDict({"linear_1": Linear(W, W), "linear_2": Linear(W, W)})
        self.delta_time_mlp = nn.ModuleDict({"linear_1": Linear(W, W), "linear_2": Linear(W, W)})

    def embed_time(self, t_K: Tensor) -> Tensor:
        """Sinusoids through an MLP. The second MLP is for upstream's mean-flow mode, and always gets a time of 0."""
        half = self.decoder.width // 2
        log_ratio = -(math.log(10000) / (half - 1))
        frequencies = torch.exp(torch.arange(half, device=t_K.device) * log_ratio)
        embeddings = []
        for mlp, times in ((self.time_mlp, t_K), (self.delta_time_mlp, t_K.new_zeros(1))):
            angles = 1000 * times[:, None] * frequencies
            sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)
            embeddings.append(mlp["linear_2"](F.silu(mlp["linear_1"](sinusoids))))
        return embeddings[0] + embeddings[1]

    def forward(self, noisy_KPD: Tensor, mu_KSW: Tensor, time_KW: Tensor, previous_KPD: Tensor) -> Tensor:
        """The velocity from data towards noise."""
        P = noisy_KPD.shape[1]
        condition = [mu_KSW, time_KW[:, None]] if self.v2 else [mu_KSW + time_KW[:, None]]
        slots_KSW = torch.cat([*condition, self.cond_proj(previous_KPD), self.in_proj(noisy_KPD)], dim=1)
        return self.out_proj(self.decoder(slots_KSW, wanted=slice(-P, None))).float()


class VoxCPM(nn.Module):
    """Local encoder -> base LM -> quantiser -> residual LM -> DiT; and a head that says when the speech ends.

    `config` is the checkpoint's config.json (see `read_config`). The run's flags are in `config.flags`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.not_in_base: set[str] = set()  # names of the tensors whose values the base model's file does not give
        lm = config.lm_config
        H = lm["hidden_size"]
        Q = config.scalar_quantization_latent_dim
        sizes = dict(
            hidden_dim=H,
            ffn_dim=lm["intermediate_size"],
            num_heads=lm["num_attention_heads"],
            kv_channels=lm.get("kv_channels"),
        )
        self.base_lm = Stack(sizes | {"num_layers": lm["num_hidden_layers"]}, lm)
        self.base_lm.embed_tokens = nn.Embedding(lm["vocab_size"], H)
        rotary = not (config.v2 and getattr(config, "residual_lm_no_rope", False))
        self.residual_lm = Stack(sizes | {"num_layers": config.residual_lm_num_layers}, lm, rotary)
        self.feat_encoder = LocalEncoder(config)
        self.feat_decoder = nn.ModuleDict({"estimator": DiT(config)})
        self.fsq_layer = nn.ModuleDict({"in_proj": Linear(H, Q), "out_proj": Linear(Q, H)})
        self.enc_to_lm_proj = Linear(self.feat_encoder.encoder.width, H)
        self.lm_to_dit_proj = Linear(H, self.dit.decoder.width)
        self.res_to_dit_proj = Linear(H, self.dit.decoder.width)
        self.fusion_concat_proj = Linear(2 * H, H) if config.v2 else None
        self.stop_proj = Linear(H, H)
        self.stop_head = Linear(H, 2, bias=False)

    @property
    def dit(self) -> DiT:
        return self.feat_decoder["estimator"]  # type: ignore[return-value]

    def quantise(self, h_AH: Tensor) -> Tensor:
        """Finite scalar quantisation. The gradient passes straight through the rounding."""
        levels = self.config.scalar_quantization_scale
        smooth_AQ = self.fsq_layer["in_proj"](h_AH).tanh()
        rounded_AQ = (smooth_AQ * levels).round() / levels
        return self.fsq_layer["out_proj"](smooth_AQ + (rounded_AQ - smooth_AQ).detach()).float()

    def read(
        self, ids_N: Tensor, audio_A: Tensor, inputs_A: Tensor, at_K: Tensor, **context: Batch | Cache
    ) -> tuple[Tensor, Tensor]:
        """Run both LMs. For the patch after each position in `at`: the DiT's condition `mu`, and the stop logits."""
        lm = self.config.lm_config
        encoded_AE = self.feat_encoder(inputs_A) if inputs_A.ndim == 3 else inputs_A  # they may come from the cache
        patch_AH = self.enc_to_lm_proj(encoded_AE).float()
        embedding_scale = lm["scale_emb"] if lm.get("use_mup", True) else 1
        text_NH = self.base_lm.get_submodule("embed_tokens")(ids_N).float() * embedding_scale
        base_NH = self.base_lm(text_NH.index_copy(0, audio_A, patch_AH)[None], **context)[0]
        base_NH = base_NH.index_copy(0, audio_A, self.quantise(base_NH.index_select(0, audio_A)))

        # The residual LM sees the patches again, to restore the detail that the quantiser removed.
        patch_NH = torch.zeros_like(base_NH).index_copy(0, audio_A, patch_AH)
        if self.fusion_concat_proj:
            joined_NH = self.fusion_concat_proj(torch.cat([base_NH, patch_NH], dim=1))
        else:
            joined_NH = base_NH + patch_NH
        base_KH = base_NH.index_select(0, at_K)
        residual_KH = self.residual_lm(joined_NH[None], **context)[0].index_select(0, at_K)

        mu_KSW = torch.stack([self.lm_to_dit_proj(base_KH), self.res_to_dit_proj(residual_KH)], dim=1)
        stop_K2 = self.stop_head(F.silu(self.stop_proj(base_KH))).float()
        return mu_KSW if self.config.v2 else mu_KSW.sum(1, keepdim=True), stop_K2

    def draw(self, target_KPD: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The random inputs of the loss. For each scored patch: whether it keeps its condition, its time, its noise."""
        K = len(target_KPD)
        where = generator.device if generator else target_KPD.device
        keep_K = torch.rand(K, device=where, generator=generator) >= self.config.cfg_rate
        t_K = (torch.randn(K, device=where, generator=generator) - 0.4).sigmoid()
        noise_KPD = torch.randn(target_KPD.shape, device=where, generator=generator)
        return keep_K.to(target_KPD), t_K.to(target_KPD), noise_KPD.to(target_KPD)

    def forward(self, batch: Batch, keep_K: Tensor, t_K: Tensor, noise_KPD: Tensor) -> tuple[Tensor, Json]:
        """The LOSSES of the batch, given what `draw` returned; and the outputs, for `_extra_losses`."""
        mu_KSW, stop_K2 = self.read(batch.ids_N, batch.audio_A, batch.inputs_A, batch.before_K, batch=batch)
        noisy_KPD = batch.target_KPD.lerp(noise_KPD, t_K[:, None, None])
        kept_KSW = mu_KSW * keep_K[:, None, None]  # dropped at times, for classifier-free guidance
        velocity_KPD = self.dit(noisy_KPD, kept_KSW, self.dit.embed_time(t_K), batch.previous_KPD)
        outputs = dict(
            mu_KSW=mu_KSW,
            stop_K2=stop_K2,
            velocity_KPD=velocity_KPD,
            t_K=t_K,
            noise_KPD=noise_KPD,
        )
        return _losses(batch, noise_KPD, velocity_KPD, stop_K2), outputs


LOSSES = ("loss/diff", "loss/stop")  # their names in the log and in --lambdas, in the order of `_losses`


def _losses(batch: Batch, noise_KPD: Tensor, velocity_KPD: Tensor, stop_K2: Tensor) -> Tensor:
    """Flow matching, and the stop head's cross-entropy. Each is a mean over the scored patches."""
    diffusion_loss = F.mse_loss(velocity_KPD, noise_KPD - batch.target_KPD)
    stop_loss = F.cross_entropy(stop_K2, batch.last_K)
    return torch.stack([diffusion_loss, stop_loss])


def _extra_losses(cfg: Config, model: VoxCPM, outputs: Json, batch: Batch, step: int) -> dict[str, Tensor]:
    """Terms that only training adds to the loss. Each is logged under its key. For example:

    return {"z_loss": 1e-4 * min(1, step / 100) * outputs["stop_K2"].logsumexp(1).square().mean()}
    """
    return {}


# ---- Optimizer ----


def make_optimizer(cfg: Config, model: VoxCPM) -> Optimizer:
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trainable, cfg.learning_rate, weight_decay=cfg.weight_decay, fused=True)


def learning_rate(cfg: Config, step: int) -> float:
    """The learning rate of the update that follows `step` finished ones. Past --max-steps it stays at 0."""
    if step < cfg.warmup_steps:
        return cfg.learning_rate * step / cfg.warmup_steps
    last_step = cfg.max_steps if (cfg.max_steps or 0) > 0 else cfg.num_iters
    progress = (step - cfg.warmup_steps) / max(1, last_step - cfg.warmup_steps)
    return cfg.learning_rate * (1 + math.cos(math.pi * min(1, progress))) / 2


# ---- Evaluation ----


def clip_seed(sample: Sample) -> int:
    """A number that follows from the clip's text and length, and not from its place in a file or a batch."""
    return zlib.crc32(repr((sample.ids, len(sample.span))).encode())


@torch.no_grad()
def evaluate(cfg: Config, model: VoxCPM, data: Data, batches: Iterable[list[Sample]], device: Device) -> Json:
    """The losses of this rank's micro-batches, as means over the scored patches of all ranks.

    Each clip has its own fixed noise and keeps its condition, and --lambdas do not apply, so any two can be compared.
    """
    sums = torch.zeros(len(LOSSES), device=device.torch)
    count = 0
    for samples in batches:
        for part, _ in in_parts(samples, cfg.max_batch_tokens):
            batch = data.batch(part, device)
            targets = batch.target_KPD.split([len(sample.span) for sample in part])
            generators = [torch.Generator().manual_seed(clip_seed(sample)) for sample in part]
            draws = map(model.draw, targets, generators)
            keep_K, t_K, noise_KPD = map(torch.cat, zip(*draws, strict=True))
            with device.autocast():
                means, _ = model(batch, torch.ones_like(keep_K), t_K, noise_KPD)
            sums += len(t_K) * means
            count += len(t_K)
    *totals, patches = common.total([*sums.tolist(), count])
    losses = {f"val_{name}": total / patches for name, total in zip(LOSSES, totals, strict=True)}
    return {"val_loss": sum(losses.values()), **losses}


def in_batches(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def validate(cfg: Config, model: VoxCPM, data: Data, device: Device, run: Run) -> None:
    """Log the held-out losses and a spoken sample."""
    last_seed = sorted(map(clip_seed, data.val_samples))[:VAL_CLIPS][-1]  # a fair choice, whatever their order
    chosen = [sample for sample in data.val_samples if clip_seed(sample) <= last_seed]
    speech_due = run.step % 250 < cfg.valid_interval or run.step == run.steps  # speaking is slow
    model.eval()
    with run.evaluation():
        losses = evaluate(cfg, model, data, run.shard(in_batches(chosen, cfg.batch_size)), device)
        run.log(**losses)
        if run.step > 0:  # the untuned model is only the baseline
            run.keep_if_best(losses["val_loss"])
        if speech_due and run.board and not run.caught:
            log_speech(cfg, model, data.val_samples[0], device, run)
    model.train()


# ---- Checkpoint ----


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizer and RNG state. A new JSON field is saved and restored too."""

    epoch: int = 0
    done: int = 0  # clips, in this epoch


def model_files(model: VoxCPM) -> Json:
    return base_files(model.config.folder) | {"model.safetensors": model.state_dict()}


def save_checkpoint(cfg: Config, run: Run, model: VoxCPM, optimizer: Optimizer, state: TrainState, keep: bool) -> None:
    """Upstream's files: an adapter under LoRA, and else a complete model."""
    files = adapter_files(cfg, run, model) if cfg.lora else model_files(model)
    files["training_state.json"] = {"step": run.step, **vars(state)}
    files["scheduler.pth"] = {"last_epoch": run.step, "base_lrs": [cfg.learning_rate]}
    files["optimizer.pth"] = optimizer.state_dict()
    run.save(files, keep=keep, most_kept=cfg.keep)


def first_model(cfg: Config, run: Run, config: Config, device: Device) -> VoxCPM:
    """The model to train: resumed, or the base with a new adapter or that of --lora_path."""
    if cfg.lora:
        model = lora_model(cfg, run, config, device)
    else:
        model = build_model(cfg, config, run.resumed or config.folder, is_base=not run.resumed)
    for module in model.modules():
        if isinstance(module, Stack):
            module.recompute = cfg.grad_checkpointing
    protect_base(cfg, config.folder)
    return model.to(device.torch)


def load_checkpoint(run: Run, optimizer: Optimizer) -> TrainState:
    """Give a resumed run its optimizer and state back. `first_model` has loaded the weights."""
    run.check(optimizer=type(optimizer).__name__)
    if not run.resumed:
        return TrainState()
    common.restore_optimizer(optimizer, common.load(run.resumed / "optimizer.pth"))
    saved = common.load(run.resumed / "training_state.json")
    return TrainState(**{name: saved[name] for name in vars(TrainState()) if name in saved})


# ---- Training loop ----


def train(cfg: Config, device: Device, run: Run, config: Config) -> None:
    check_model(cfg, run, config)
    data = load_data(cfg, run, config, device)
    model = first_model(cfg, run, config, device)
    if cfg.lora:
        data.inputs_A = cache_encoder(cfg, model, data.patches_APD, device)
    optimizer = make_optimizer(cfg, model)
    state = load_checkpoint(run, optimizer)
    device.compile(model.dit.decoder.layers, dynamic=True)
    loader = device.prefetch(step_batches(cfg, data, device, state.epoch, state.done))

    accum = cfg.grad_accum_steps * WORLD  # gradients and logged losses are summed over the ranks
    weights = [float(cfg.lambdas.get(name, 1)) for name in LOSSES]
    lambdas = torch.tensor(weights, device=device.torch)
    run.start(cfg.num_iters, curves=cfg.tensorboard)
    describe(cfg, run, model, data)
    while True:
        if data.val_samples and run.evaluation_due(cfg.valid_interval):
            validate(cfg, model, data, device, run)
        scheduled = run.step > 0 and run.step % cfg.save_interval == 0
        if run.save_due(scheduled):  # also at a new best, every --save-minutes, and when the run stops or ends
            save_checkpoint(cfg, run, model, optimizer, state, keep=scheduled)
        if run.finished:
            return

        step = next(loader)
        losses = torch.zeros(len(LOSSES), device=device.torch)  # summed on the device: .item() would stall a GPU
        extra_sums: Any = Counter()
        for batch, weight in step.batches:
            with device.autocast():
                keep_K, t_K, noise_KPD = model.draw(batch.target_KPD)
                means, outputs = model(batch, keep_K, t_K, noise_KPD)
                extra_losses = _extra_losses(cfg, model, outputs, batch, run.step)
            micro_losses = means * weight / accum
            device.scaler.scale(micro_losses @ lambdas + sum(extra_losses.values()) * weight / accum).backward()
            losses += micro_losses.detach()
            extra_sums.update({name: term.detach() * weight / accum for name, term in extra_losses.items()})

        lr = learning_rate(cfg, run.step)
        for group in optimizer.param_groups:
            group["lr"] = lr
        device.reduce_and_unscale(optimizer)
        grad_norm = device.gradient_norm(optimizer)
        named_losses = dict(zip(LOSSES, losses, strict=True))
        if run.record_if_finite(grad_norm, loss=losses @ lambdas, **named_losses, **extra_sums):
            if cfg.max_grad_norm:
                nn.utils.clip_grads_with_norm_(model.parameters(), cfg.max_grad_norm, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()

        run.step += 1
        state.epoch = step.epoch
        state.done = step.done
        seconds = data.patch_seconds * sum(len(batch.target_KPD) for batch, _ in step.batches)
        epoch = state.epoch + state.done / len(data.samples)
        run.end_step({"audio_seconds_s": seconds}, lr=lr, epoch=epoch)


# ======================================================================================================================
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================

# ---- The recipe (--preset, --epochs) ----


def fit_to_data(cfg: Config, clips: int) -> None:
    """Set what a preset or --epochs has left open. The run records the values, so a resume keeps them."""
    micro_batches = cfg.grad_accum_steps * WORLD  # in a step
    if cfg.batch_size is None:  # upstream's 16 clips a step would leave a small data set only a few steps
        clips_per_step = min(16, clips // 32)
        cfg.batch_size = max(1, clips_per_step // micro_batches)
    steps_per_epoch = clips // cfg.batch_size / micro_batches
    if cfg.num_iters is None:
        cfg.num_iters = math.ceil(cfg.epochs * steps_per_epoch)
    if cfg.warmup_steps is None:
        cfg.warmup_steps = min(100, cfg.num_iters // 10)
    if cfg.valid_interval is None:
        cfg.valid_interval = min(100, math.ceil(steps_per_epoch))


# ---- LoRA (--lora, --preset lora) ----


def training_lora(cfg: Config) -> Json:
    """A resumed run's own settings, else those of --lora_path, else the preset's; and each --lora on top."""
    saved = {} if cfg.overwrite else common.read_state(cfg.out).get("flags", {})
    if saved:
        lora = saved["lora"]
    elif cfg.lora_path:
        lora = saved_lora(cfg, cfg.lora_path)
    else:
        lora = PRESETS.get(cfg.preset, {}).get("lora", {})
    lora = with_typed_lora(cfg, lora)
    if cfg.lora_path and not lora:
        raise UserError("--lora_path continues an adapter, and --lora {} asks for a full tune; --export it first")
    if lora and cfg.distribute and not cfg.hf_model_id:
        raise UserError("--distribute records the base model's hub id; give it with --hf_model_id")
    return lora


def with_typed_lora(cfg: Config, lora: Json) -> Json:
    for changes in cfg.lora if "lora" in cfg.typed else []:
        lora = lora | changes if changes else {}  # {} drops all before it
    return lora


def lora_settings(given: Json, v2: bool) -> Json:
    """All nine settings, checked."""
    lora = dict(LORA)
    if v2:
        lora["target_proj_modules"] = [*LORA["target_proj_modules"], "fusion_concat_proj"]
    for key, value in given.items():
        if key not in LORA:
            raise UserError(f"lora: unknown key {key}; {nearest(key, LORA)}")
        if type(value) is not type(LORA[key]) and (key, value) != ("dropout", 0):
            raise UserError(f"lora: {key} is {value!r}; give a value like {json.dumps(LORA[key])}")
        lora[key] = value
    if min(lora["r"], lora["alpha"]) < 1 or not 0 <= lora["dropout"] < 1:
        raise UserError("lora: r and alpha must be at least 1, and dropout in [0, 1); fix them")
    if not (lora["enable_lm"] or lora["enable_dit"] or lora["enable_proj"]):
        raise UserError("lora: nothing is enabled; set enable_lm, enable_dit or enable_proj to true")
    return lora


def add_lora(model: VoxCPM, lora: Json) -> None:
    """Freeze the base model's weights, and add an adapter to each layer that `lora` names."""
    frozen = {layer for layer in model.modules() if isinstance(layer, Linear) and not layer.weight.requires_grad}
    for name, parameter in model.named_parameters():
        if name not in model.not_in_base:
            parameter.requires_grad_(False)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    for switch, key, scope in (
        ("enable_lm", "target_modules_lm", r"(base|residual)_lm\..*\."),
        ("enable_dit", "target_modules_dit", r"feat_decoder\.(.*\.)?"),
        ("enable_proj", "target_proj_modules", ""),
    ):
        for target in lora[key] if lora[switch] else ():
            pattern = scope + re.escape(str(target))
            matches = [name for name in layers if re.fullmatch(pattern, name)]
            if not matches:
                raise UserError(f"lora: {key} names {target}, and this model has no such layer there; remove it")
            for name in matches:
                layers[name].adapt(lora["r"], lora["alpha"], lora["dropout"])
    if not any(layer.scale for layer in layers.values()):
        raise UserError("lora: no layer is named; fill the lists of target modules")
    for layer in frozen:  # the model's __init__ has frozen it, so its adapter does not train either
        layer.requires_grad_(False)


def adapter(model: VoxCPM) -> dict[str, Tensor]:
    """Every tensor that may differ from the base model's. Unless a fork adds others, those are the LoRA matrices."""
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_new = ".lora_" in name or name in model.not_in_base
        is_buffer = not isinstance(tensor, nn.Parameter)
        if is_new or is_buffer or tensor.requires_grad:
            tensors[name] = tensor.detach()
    return tensors


def load_adapter(model: VoxCPM, folder: Path) -> None:
    """An adapter that this script trained must have all of `adapter`. Another's may lack a fork's new tensors."""
    folder = common.find_model(folder, "lora_weights.*").parent
    path = first_file(folder, "lora_weights.safetensors", "lora_weights.ckpt")
    found = read_tensors(path)
    is_own = trained_by(folder) == model.config.flags.script.path.name
    needed = {name for name in adapter(model) if is_own or ".lora_" in name} | found.keys()
    wanted = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in needed}
    refuse_misfits(path, found, wanted)
    for name, tensor in wanted.items():
        tensor.data = found[name].to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
    model.not_in_base.update(found)


def lora_model(cfg: Config, run: Run, config: Config, device: Device) -> VoxCPM:
    frozen_dtype = torch.bfloat16 if device.precision == "bf16" else torch.float32  # as autocast would round them
    model = build_model(cfg, config, config.folder, is_base=True, matrix_dtype=frozen_dtype)
    add_lora(model, lora_settings(cfg.lora, config.v2))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if folder := run.resumed or cfg.lora_path:
        load_adapter(model, folder)
    return model


def adapter_files(cfg: Config, run: Run, model: VoxCPM) -> Json:
    is_hub_id = cfg.pretrained_path and not os.path.isdir(cfg.pretrained_path)
    origin = cfg.pretrained_path if is_hub_id else str(model.config.folder.resolve())
    info = {
        "base_model": cfg.hf_model_id if cfg.distribute else origin,
        "base_checksum": run.state["identity"]["base_weights"],
        "lora_config": lora_settings(cfg.lora, model.config.v2),
    }
    return {"lora_weights.safetensors": adapter(model), "lora_config.json": info}


def cache_encoder(cfg: Config, model: VoxCPM, patches_APD: np.memmap, device: Device) -> np.ndarray:
    """What the LM reads of each patch. While the local encoder is frozen, it too runs only once for each."""
    if any(name.startswith("feat_encoder.") for name in adapter(model)):
        return patches_APD
    model.feat_encoder.eval()

    @torch.no_grad()
    def encode(some_APD: np.ndarray) -> bytes:
        with device.autocast():
            encoded_AE = model.feat_encoder(device.put(np.array(some_APD)))
        return encoded_AE.float().cpu().numpy().tobytes()

    def build(folder: Path) -> None:
        with (folder / "floats.bin").open("wb") as file:
            for first in common.progress(range(0, len(patches_APD), 256), "running the local encoder"):
                file.write(encode(patches_APD[first : first + 256]))

    # Its outputs for a few patches stand for its code and flags, so the cache survives an edit to the loss.
    settings = zlib.crc32(patches_APD.data), encode(patches_APD[:: 1 + len(patches_APD) // 32])
    weights = weights_file(model.config.folder)
    slot = "encoder", patches_APD.filename, weights.resolve(), device.precision
    states, _ = common.cached(cfg, slot, build, sources=[weights], settings=settings, read=open_floats)
    return states.reshape(len(patches_APD), -1)


# ---- Batches in parts (--max-batch-tokens) ----


def in_parts(samples: list[Sample], budget: int) -> Iterator[tuple[list[Sample], float]]:
    """A micro-batch in parts within the budget, each with its fraction of the scored patches. The mean loss is kept."""
    parts: list[list[Sample]] = [[]]
    for sample in samples:
        positions = sum(other.positions for other in parts[-1]) + sample.positions
        if parts[-1] and 0 < budget < positions:
            parts.append([])
        parts[-1].append(sample)
    patches = sum(len(sample.span) for sample in samples)
    for part in parts:
        yield part, sum(len(sample.span) for sample in part) / patches


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- The tokenizer and the audio VAE, which are never trained ----


class Tokenizer:
    """Adds no BOS or EOS, and spells a Chinese word of the vocabulary by its characters, as upstream does."""

    def __init__(self, folder: Path) -> None:
        try:
            self.core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception:
            raise UserError(f"{folder}: has no readable tokenizer.json; copy it from the release") from None

    def __call__(self, text: str) -> list[int]:
        ids = []
        encoding = self.core.encode(text, add_special_tokens=False)
        for token, token_id in zip(encoding.tokens, encoding.ids, strict=True):
            bare = token.replace("▁", "")
            if re.fullmatch("[\u4e00-\u9fff]{2,}", bare) and self.core.token_to_id(bare) is not None:
                ids += [self.core.token_to_id(char) or 0 for char in bare]  # 0 is <unk>
            else:
                ids.append(token_id)
        return ids


class Conv(nn.Module):
    """A causal convolution with weight norm, or with `up` a transposed one. The norm is folded in once."""

    def __init__(self, C: int, out: int, size: int, left: int | None = None, up: bool = False, **options: int) -> None:
        super().__init__()
        self.left = (size - 1) * options.get("dilation", 1) if left is None else left  # padding
        self.up = up
        self.options = options
        shape = (C, out, size) if up else (out, C // options.get("groups", 1), size)
        self.weight_v = nn.Parameter(torch.empty(shape))
        nn.init.normal_(self.weight_v)
        self.weight_g = nn.Parameter(torch.full((shape[0], 1, 1), 0.7))
        self.bias = nn.Parameter(torch.zeros(out))

    @functools.cached_property
    def kernel(self) -> Tensor:
        norm = self.weight_v.norm(dim=(1, 2), keepdim=True)
        return self.weight_g * self.weight_v / norm

    def forward(self, x_BCT: Tensor) -> Tensor:
        if self.up:
            longer_BCT = F.conv_transpose1d(x_BCT, self.kernel, self.bias, **self.options)
            return longer_BCT[..., : -self.options["stride"]]
        if self.left:
            x_BCT = F.pad(x_BCT, (self.left, 0))
        return F.conv1d(x_BCT, self.kernel, self.bias, **self.options)


class Snake(nn.Module):
    """The activation x + sin(alpha x)^2 / alpha."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, C, 1))

    def forward(self, x_BCT: Tensor) -> Tensor:
        wave_BCT = (self.alpha * x_BCT).sin_().square_()
        return wave_BCT.div_(self.alpha + 1e-9).add_(x_BCT)


class Block(nn.Module):
    """Layers in sequence, with or without a residual connection."""

    def __init__(self, *parts: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.block = nn.Sequential(*parts)
        self.residual = residual

    def forward(self, x_BCT: Tensor) -> Tensor:
        y_BCT = self.block(x_BCT)
        return y_BCT.add_(x_BCT) if self.residual else y_BCT


def units(C: int) -> list[nn.Module]:
    """Three residual units, of growing dilation."""
    blocks: list[nn.Module] = []
    for dilation in (1, 3, 9):
        depthwise = Conv(C, C, 7, dilation=dilation, groups=C)
        pointwise = Conv(C, C, 1)
        blocks.append(Block(Snake(C), depthwise, Snake(C), pointwise, residual=True))
    return blocks


class VaeEncoder(Block):
    def __init__(self, vae: Config, v2: bool) -> None:
        C = vae.encoder_dim
        parts: list[nn.Module] = [Conv(1, C, 7)]
        for stride in vae.encoder_rates:
            left = stride if v2 else stride + stride % 2  # the first architecture pads an odd stride by one more
            residual_units = units(C)
            downsample = Conv(C, 2 * C, 2 * stride, left=left, stride=stride)
            parts.append(Block(*residual_units, Snake(C), downsample))
            C *= 2
        super().__init__(*parts)
        self.fc_mu = Conv(C, vae.latent_dim, 3)
        self.fc_logvar = Conv(C, vae.latent_dim, 3)  # in the checkpoint, but unused: the latent is the mean


class VaeDecoder(nn.Module):
    """Release 2 scales and shifts the input of each upsampling block, according to the output's sample rate."""

    def __init__(self, vae: Config) -> None:
        super().__init__()
        C = vae.decoder_dim
        D = vae.latent_dim
        edges = vae.sr_bin_boundaries or []
        self.rate_bin = sum(edge < vae.out_sample_rate for edge in edges)
        depthwise = Conv(D, D, 7, groups=D)
        self.model = nn.ModuleList([depthwise, Conv(D, C, 1)])
        self.sr_cond_model = nn.ModuleDict()
        for i, stride in enumerate(vae.decoder_rates, 2):
            upsample = Conv(C, C // 2, 2 * stride, up=True, stride=stride)
            self.model.append(Block(Snake(C), upsample, *units(C // 2)))
            if edges:
                tables = {name: nn.Embedding(len(edges) + 1, C) for name in ("scale_embed", "bias_embed")}
                self.sr_cond_model[str(i)] = nn.ModuleDict(tables)
                self.sr_bin_boundaries = nn.Buffer(torch.tensor(edges, dtype=torch.int32))
            C //= 2
        self.model.extend([Snake(C), Conv(C, 1, 7)])

    def forward(self, x_BCT: Tensor) -> Tensor:
        for i, part in enumerate(self.model):
            if str(i) in self.sr_cond_model:
                scale, bias = self.sr_cond_model[str(i)].parameters()
                x_BCT = x_BCT * scale[self.rate_bin, :, None] + bias[self.rate_bin, :, None]
            x_BCT = part(x_BCT)
        return x_BCT.tanh()


class AudioVAE(nn.Module):
    """Between mono audio and patches of latent frames."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.vae = config.vae
        self.P = config.patch_size
        self.encoder = VaeEncoder(config.vae, config.v2)
        self.decoder = VaeDecoder(config.vae)

    @torch.no_grad()
    def encode(self, wav_L: np.ndarray, left: bool = False) -> Tensor:
        """Patches [A, P, D]. Silence fills the last one; or the first, for a prompt that is to be continued."""
        extra = -len(wav_L) % (self.P * math.prod(self.vae.encoder_rates))
        padding = (extra, 0) if left else (0, extra)
        padded_L = F.pad(torch.tensor(wav_L), padding)
        x_11L = padded_L.to(self.encoder.fc_mu.bias)[None, None]
        latent_DT = self.encoder.fc_mu(self.encoder(x_11L))[0]
        return latent_DT.T.unflatten(0, (-1, self.P))

    @torch.no_grad()
    def decode(self, patches_APD: Tensor) -> np.ndarray:
        latent_1DT = patches_APD.flatten(0, 1).T[None].to(self.encoder.fc_mu.bias)
        return self.decoder(latent_1DT).flatten().cpu().numpy()


def load_vae(config: Config) -> AudioVAE:
    path = first_file(config.folder, "audiovae.safetensors", "audiovae.pth")
    found = read_tensors(path)
    with SkipInit():
        vae = AudioVAE(config)
    refuse_misfits(path, found, vae.state_dict())
    vae.load_state_dict(found)
    return vae


def vae_device(device: Device) -> torch.device:
    """Before macOS 15.1, MPS refuses a convolution over more than 65,536 samples, so the VAE runs on the CPU there."""
    too_old = device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 1)
    return torch.device("cpu") if too_old else device.torch


# ---- Finding and loading weights ----

WEIGHTS = "*model.[sb]*"  # model.safetensors or pytorch_model.bin
LM_KEYS = """hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size
rms_norm_eps rope_theta rope_scaling max_position_embeddings scale_emb scale_depth""".split()


def read_config(folder: Path) -> Config:
    """A checkpoint's config.json, with upstream's defaults. Options that no release uses are refused."""
    raw = common.load(folder / "config.json", "lm_config", "encoder_config", "dit_config")
    raw = {key: value for key, value in raw.items() if value is not None}
    if missing := [key for key in LM_KEYS if raw["lm_config"].get(key) is None]:
        raise UserError(f"{folder / 'config.json'}: lm_config has no {missing[0]}; use a release's config")
    architecture = str(raw.get("architecture", "voxcpm")).lower()
    v2 = architecture == "voxcpm2"
    model = dict(patch_size=2, max_length=4096, residual_lm_num_layers=6, scalar_quantization_latent_dim=256)
    vae: Json = dict(
        sample_rate=16000,
        encoder_dim=128,
        encoder_rates=[2, 5, 8, 8],
        latent_dim=64,
        decoder_dim=1536,
        decoder_rates=[8, 8, 5, 2],
    )
    if v2:
        model = dict(patch_size=4, max_length=8192, residual_lm_num_layers=8, scalar_quantization_latent_dim=512)
        vae.update(decoder_dim=2048, decoder_rates=[8, 6, 5, 2, 2, 2])
        vae.update(out_sample_rate=48000, sr_bin_boundaries=[20000, 30000, 40000])
    vae |= raw.get("audio_vae_config", {})
    if not v2:
        vae.update(out_sample_rate=vae["sample_rate"], sr_bin_boundaries=None)

    cfm = raw["dit_config"].get("cfm_config") or {}
    conditioning = vae.get("cond_type", "scale_bias")
    unsupported = {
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
    if refused := [name for name, used in unsupported.items() if used]:
        raise UserError(f"{folder / 'config.json'}: {', '.join(refused)}: not supported; use a release's config")
    unconditioned_rate = cfm.get("training_cfg_rate", 0.1)
    derived = dict(v2=v2, vae=Config(**vae), cfg_rate=unconditioned_rate, folder=folder)
    return Config(**dict(model, feat_dim=64, scalar_quantization_scale=9) | raw | derived)


def first_file(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise UserError(f"{folder}: has no {' or '.join(names)}; give the folder of a complete checkpoint")


def weights_file(folder: Path) -> Path:
    return first_file(folder, "model.safetensors", "pytorch_model.bin")


def read_tensors(path: Path) -> dict[str, Tensor]:
    found = common.load(path)
    found = found.get("state_dict", found) if isinstance(found, dict) else {}
    if path.stem == "audiovae":  # newer PyTorch has other names for weight norm
        for old, new in (("original0", "weight_g"), ("original1", "weight_v")):
            found = {name.replace(f"parametrizations.weight.{old}", new): tensor for name, tensor in found.items()}
    return found


def misfits(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, str]:
    """The tensors that only one side has, or whose shapes differ, each with a description."""
    shapes = {name: list(getattr(tensor, "shape", ())) for name, tensor in found.items()}
    expected = {name: list(tensor.shape) for name, tensor in wanted.items()}
    return {
        name: f"{name} is {shapes.get(name, 'missing')} where {expected.get(name, 'none')} is expected"
        for name in expected | shapes
        if shapes.get(name) != expected.get(name)
    }


def refuse_misfits(path: Path, found: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    if wrong := list(misfits(found, wanted).values()):
        remedy = "give matching files; or, to tune another design, edit a copy of the script under a new name"
        raise UserError(f"{path}: {len(wrong)} tensor(s) do not fit the model: {wrong[0]}; {remedy}")


class SkipInit(torch.overrides.TorchFunctionMode):
    """In this context, weights are not filled with random numbers. That saves time and memory before a load."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: Any = None) -> Any:
        is_fill = func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
        if is_fill and isinstance(kwargs["tensor"], nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def build_model(
    cfg: Config, config: Config, folder: Path, is_base: bool, matrix_dtype: torch.dtype = torch.float32
) -> VoxCPM:
    """The model with the weights in `folder`. Training and speaking both build it here.

    A fork's model may differ from its base. Tensors that the base lacks, or has in another shape, keep their initial
    values. In the stock script, or for weights that are not a base, every tensor must fit.
    """
    path = weights_file(folder)
    found = read_tensors(path)
    config = common.replace(config, flags=cfg)
    with SkipInit():
        model = VoxCPM(config)
    is_fork = cfg.script.path.name != cfg.script.stock_name
    if not (is_base and is_fork):
        refuse_misfits(path, found, model.state_dict())
    elif different := misfits(found, model.state_dict()):
        note_some([f"{path}: {description}" for description in different.values()], "differences from this model")
        model = VoxCPM(config)
        model.not_in_base = different.keys() & model.state_dict()
        note(f"{len(model.not_in_base):,} tensor(s) do not come from that file, and start at their initial values")

    matrices = {layer.weight for layer in model.modules() if type(layer) in (Linear, nn.Embedding)}
    for name, tensor in reversed(model.state_dict(keep_vars=True).items()):  # tied weights get the first one's values
        if name not in model.not_in_base:
            tensor.data = found.pop(name).to(matrix_dtype if tensor in matrices else tensor.dtype, copy=True)
    return model


def trained_by(folder: Path) -> str | None:
    return common.read_state(folder).get("script")


def adapter_info(folder: Path) -> Json:
    return common.load_optional(common.find_model(folder, "lora_weights.*").with_name("lora_config.json"))


def saved_lora(cfg: Config, folder: Path) -> Json:
    """An adapter's settings. Its tensors do not show alpha, so that is never guessed."""
    run_flags = common.read_state(folder).get("flags", {})
    lora = adapter_info(folder).get("lora_config") or run_flags.get("lora") or with_typed_lora(cfg, {})
    if not lora:
        raise UserError(f"{folder}: has no readable lora_config.json; restore it, or give its settings with --lora")
    return lora


def find_base(name: str | None) -> Path:
    """The folder of a complete model, given as a folder, a run or a hub id. A downloaded one needs no network."""
    if not name:
        raise UserError("there is no base model; give --pretrained_path a VoxCPM checkpoint's folder or hub id")
    if Path(name).expanduser().is_dir():
        return common.find_model(Path(name).expanduser(), WEIGHTS, "config.json", "tokenizer.json").parent
    from huggingface_hub import snapshot_download

    patterns = [*COPIED, "model.safetensors", "pytorch_model.bin"]
    with contextlib.suppress(OSError, ValueError):
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if all(any(folder.glob(part)) for part in (WEIGHTS, "audiovae.*", "config.json", "tokenizer.json")):
            return folder
    with common.download_errors(name):
        return Path(snapshot_download(name, allow_patterns=patterns))


def base_files(folder: Path) -> Json:
    return {path.name: path for pattern in COPIED for path in folder.glob(pattern)}


def base_checksum(base: Path, with_weights: bool) -> str:
    files = [base / "config.json", base / "tokenizer.json"]
    if with_weights:
        files.append(weights_file(base))
    return f"checksum {common.checksum(*files):x}"


def find_training_base(cfg: Config) -> Path:
    """If --pretrained_path is another run, which may have gone on since, an adapter stays with its own checkpoint."""
    saves = [] if cfg.overwrite else common.saves(cfg.out)
    if cfg.lora_path and not saves:
        return find_adapter_base(cfg, common.find_model(cfg.lora_path, "lora_weights.*").parent)
    recorded = common.load_optional(saves[0] / "lora_config.json").get("base_model") if saves else None
    name = cfg.pretrained_path or recorded or ""
    if recorded and Path(recorded) in map(Path.resolve, common.saves(Path(name))):
        return Path(recorded)
    return find_base(name)


def protect_base(cfg: Config, base: Path) -> None:
    """A run never deletes a checkpoint that holds a file of someone else's. So a note keeps this one from pruning."""
    if RANK == 0 and common.checksums(base):
        with contextlib.suppress(OSError):  # it may be read-only
            message = f"The run in {cfg.out.resolve()} is built on this checkpoint. Delete this file to release it.\n"
            (base / "needed_by_another_run.txt").write_text(message, "utf-8")


def find_adapter_base(cfg: Config, folder: Path) -> Path:
    """The weights that the adapter in `folder` was trained on. Other weights are refused."""
    info = adapter_info(folder)
    state = common.read_state(folder)
    name = cfg.pretrained_path or info.get("base_model") or state.get("flags", {}).get("pretrained_path")
    if name and not cfg.pretrained_path and (folder / name).is_dir():
        name = str(folder / name)
    expected = info.get("base_checksum") or state.get("identity", {}).get("base_model")
    base = find_base(name)
    if not expected or cfg.allow_other_base:
        return base
    for candidate in dict.fromkeys([base, *common.saves(Path(str(name)))]):
        weights = f"checksum {common.checksum(weights_file(candidate)):x}"
        if expected == weights or expected == base_checksum(candidate, with_weights=True):
            return candidate
    problem = f"is another base than the one that {folder} was trained on ({info.get('base_model')})"
    raise UserError(f"{name}: {problem}; give that one as --pretrained_path, or add --allow-other-base")


def find_weights(cfg: Config) -> Path:
    """The weights to use: --checkpoint's; else the run's, unless the command names only a base or an adapter."""
    means_the_run = cfg.demo or cfg.train_manifest or cfg.typed & {"out", "continue_run"}
    path = cfg.checkpoint
    if not path and cfg.lora_path and not (means_the_run and common.saves(cfg.out)):
        path = cfg.lora_path
    if not path and cfg.pretrained_path and not (means_the_run or cfg.merge):
        return weights_file(find_base(cfg.pretrained_path))
    path = path or cfg.out
    if path.is_file() and path.stem not in ("model", "pytorch_model", "lora_weights"):
        raise UserError(f"{path}: weights are read by name, with the files beside them; give a checkpoint's folder")
    if any(any(folder.glob("lora_weights.*")) for folder in common.saves(path) or [path]):
        return common.find_model(path, "lora_weights.*")
    return common.find_model(path, WEIGHTS, "config.json", "tokenizer.json")


def open_model(cfg: Config) -> VoxCPM:
    """The model to use, with the settings that trained it."""
    file = find_weights(cfg)
    is_adapter = file.stem == "lora_weights"
    if cfg.merge and not is_adapter:
        raise UserError(f"{file.parent}: holds no adapter; give the folder of a LoRA run, or use --export")
    flags = common.replace(cfg)
    common.use_settings(flags, file, {})
    base = find_adapter_base(cfg, file.parent) if is_adapter else file.parent
    config = read_config(base)
    config.tokenizer = Tokenizer(base)  # now, as the folder may be gone when the model speaks
    with common.private_rng():
        is_base = is_adapter or trained_by(base) != cfg.script.path.name
        model = build_model(flags, config, base, is_base)
        if is_adapter:
            note(f"that is an adapter, on the base model in {base}")
            add_lora(model, lora_settings(saved_lora(cfg, file.parent), config.v2))
            load_adapter(model, file.parent)
    return model.requires_grad_(False).eval()


def merge_adapter(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.scale:
            merged = layer.weight.addmm(layer.lora_B, layer.lora_A, alpha=layer.scale)
            layer.weight = nn.Parameter(merged, requires_grad=False)  # a new tensor, in case the old one is tied
            del layer.scale, layer.lora_A, layer.lora_B


def export(cfg: Config) -> None:
    model = open_model(cfg)
    merge_adapter(model)
    common.export(model.config.flags, cfg.merge or cfg.export, model_files(model))


# ---- Speaking ----

Schedule = list[tuple[Tensor, Tensor]]  # for each Euler step: the embedded time, and the step's size
DOTTED_ORDINALS = "cs da de et eu fi hr hu is lv nb nn no pl sk sl sr tr".split()  # languages that write "3." for 3rd


def draw_patch(
    model: VoxCPM, mu_1SW: Tensor, previous_1PD: Tensor, noise_1PD: Tensor, schedule: Schedule, w: float
) -> Tensor:
    """Euler steps from noise to a patch. Guidance of strength `w` is against the unconditioned velocity, rescaled."""
    K = 1 if w == 1 else 2
    mu_KSW = torch.cat([mu_1SW, torch.zeros_like(mu_1SW)])[:K]
    previous_KPD = previous_1PD.expand(K, -1, -1)
    x_1PD = noise_1PD
    for time_W, size in schedule:
        x_KPD = x_1PD.expand(K, -1, -1)
        velocity_KPD = model.dit(x_KPD, mu_KSW, time_W.expand(K, -1), previous_KPD)
        guided_PD = velocity_KPD[0]
        free_PD = velocity_KPD[-1]
        energy = free_PD.square().sum() + 1e-8
        free_PD = free_PD * (guided_PD * free_PD).sum() / energy
        x_1PD = x_1PD - size * (free_PD + w * (guided_PD - free_PD))
    return x_1PD


def cache_is_exact(model: VoxCPM, nothing_APD: Tensor) -> bool:
    """Whether reading the last position alone gives the same state. It does not if a new layer mixes positions."""
    ids_N = torch.arange(4, device=nothing_APD.device)
    audio_A = ids_N[:0]
    cache: Cache = {}
    model.read(ids_N[:3], audio_A, nothing_APD, ids_N[:1], cache=cache)
    cached_1SW, _ = model.read(ids_N[3:], audio_A, nothing_APD, ids_N[:1], cache=cache)
    plain_1SW, _ = model.read(ids_N, audio_A, nothing_APD, ids_N[3:], cache={})
    tolerance = 3e-2 if torch.is_autocast_enabled(ids_N.device.type) else 1e-4
    return bool((cached_1SW - plain_1SW).norm() <= tolerance * plain_1SW.norm())


@torch.no_grad()
def sample(
    model: VoxCPM, ids: list[int], inputs_APD: Tensor, limit: int, seed: int, cfg: Config
) -> tuple[Tensor, bool]:
    """At most `limit` patches that follow a `prefix` and its input patches; and whether the model ended them itself."""
    where = inputs_APD.device
    _, P, D = inputs_APD.shape
    points = cfg.inference_timesteps + 1
    skipped = max(1, int(0.04 * points))
    even = torch.linspace(1, 0, points, device=where)[skipped:]  # upstream skips the first steps
    times = 2 * even + torch.cos(math.pi / 2 * even) - 1
    embedded_times = model.dit.embed_time(times[:-1])
    schedule = list(zip(embedded_times, -times.diff(), strict=True))
    generator = torch.Generator().manual_seed(seed)  # its own, so that a sample never changes the training
    ids_N = torch.tensor(ids, device=where)
    patch_1PD = inputs_APD[-1:] if ids[-1] < 0 else inputs_APD.new_zeros(1, P, D)
    use_cache = cache_is_exact(model, inputs_APD[:0])
    cache: Cache = {}
    patches: list[Tensor] = []
    for i in range(limit):
        audio_A = (ids_N < 0).nonzero()[:, 0]
        last_1 = torch.tensor([len(ids_N) - 1], device=where)
        mu_1SW, stop_12 = model.read(ids_N.clamp(min=0), audio_A, inputs_APD, last_1, cache=cache)
        noise_1PD = torch.randn(1, D, P, generator=generator).mT.to(where)
        patch_1PD = draw_patch(model, mu_1SW, patch_1PD, noise_1PD, schedule, cfg.cfg_value)
        patches.append(patch_1PD)
        if i > cfg.min_len and stop_12[0, 1] > stop_12[0, 0]:
            return torch.cat(patches), True
        ids_N = F.pad(ids_N, (0, 1), value=-1)
        inputs_APD = torch.cat([inputs_APD, patch_1PD])
        if use_cache:  # only the new patch is unread
            ids_N = ids_N[-1:]
            inputs_APD = patch_1PD
        else:
            cache.clear()
    return torch.cat(patches), False


def log_speech(cfg: Config, model: VoxCPM, held_out: Sample, device: Device, run: Run) -> None:
    """Speak a validation text, for TensorBoard."""
    config = model.config
    nothing_APD = torch.zeros(0, config.patch_size, config.feat_dim, device=device.torch)
    limit = min(cfg.max_len, 2 * len(held_out.span))  # twice the recording's length, should the model not stop
    with device.autocast(), torch.compiler.set_stance("force_eager"):
        patches_APD, _ = sample(model, prefix(held_out.ids, 0, 0), nothing_APD, limit, 0, cfg)
    wav_L = load_vae(config).to(vae_device(device)).decode(patches_APD)
    run.show_sample(held_out.clip.text)
    run.board.add_audio("speech", np.nan_to_num(wav_L), run.step, config.vae.out_sample_rate)


def split_text(text: str, tokenizer: Tokenizer, most: int, language: str | None) -> list[str]:
    """The parts in which to speak a text. A blank line ends a part, and a wrapped line does not."""
    blocks = re.split(r"\n\s*\n", text)
    blocks = [lines for lines in blocks if re.search(r"\w", lines)] or [text]  # not a rule, such as * * *
    paragraphs = [re.sub(r"\s+", " ", lines) for lines in blocks]
    if len(paragraphs) == 1 and len(tokenizer(paragraphs[0])) <= 2 * most:
        return paragraphs
    return [part for paragraph in paragraphs for part in split_paragraph(paragraph, tokenizer, most, language)]


def split_paragraph(text: str, tokenizer: Tokenizer, most: int, language: str | None) -> list[str]:
    """Parts of at most `most` tokens, cut at sentence ends; or, inside a longer sentence, at a comma or a space."""
    import sentencex

    code = re.split("[-_]", language or "en")[0].lower()  # each language has its own abbreviations
    pieces: list[str] = []
    for sentence in sentencex.segment(code, text):
        if code in DOTTED_ORDINALS and pieces and re.search(r"\b\d{1,3}\. $", pieces[-1]):
            pieces[-1] += sentence
        else:
            pieces.append(sentence)
    for gap in (r"(?<=[,;:、，；])(?!\d)", "(?= )", ""):  # what is still too long is cut into clauses, words, letters
        cuts = [re.split(gap, piece) if len(tokenizer(piece)) > most else [piece] for piece in pieces]
        pieces = list(itertools.chain(*cuts))
    parts = [""]
    for piece in pieces:
        if len(tokenizer(parts[-1] + piece)) > most:
            parts.append("")
        parts[-1] += piece
    return [part.strip() for part in parts if part.strip()]


def speak(cfg: Config, model: VoxCPM, vae: AudioVAE, device: Device, text: str) -> np.ndarray:
    """The samples of the text. A long one is spoken in parts that continue one prompt, so the voice stays."""
    config = model.config
    tokenizer = config.tokenizer
    if not text.strip():
        raise UserError("there is nothing to say; give a text")
    if bool(cfg.prompt_audio) != bool(cfg.prompt_text):
        raise UserError("--prompt_audio and --prompt_text go together; give both")
    if cfg.ref_audio and not config.v2:
        raise UserError("only release 2 can use --ref_audio; try --prompt_audio")
    style = ""  # release 2 takes one in parentheses, as in "(whispering) Good night."
    if config.v2 and (match := re.match(r"\s*[(（][^()（）]*[)）]\s*(?=\S)", text)):
        style = re.sub(r"\s+", " ", match[0])
        text = text[match.end() :]
    part_tokens = min(48, config.max_length // 16)  # a part and its speech must fit twice: once as the prompt
    parts = split_text(text, tokenizer, part_tokens, cfg.language or config.flags.language)

    reference_APD = prompt_APD = torch.zeros(0, config.patch_size, config.feat_dim, device=device.torch)
    if cfg.ref_audio:
        reference_APD = vae.encode(read_audio(cfg.ref_audio, config.vae.sample_rate)).to(device.torch)
    if cfg.prompt_audio:
        prompt_APD = vae.encode(read_audio(cfg.prompt_audio, config.vae.sample_rate), left=True).to(device.torch)

    opening = ""  # with no voice given, the first parts become the prompt: enough of them to outlast a heading
    speech = bytearray()  # it grows in place, where joining the parts would hold every sample twice
    for part in common.progress(parts, "speaking") if len(parts) > 1 else parts:
        ids = prefix(tokenizer(cfg.prompt_text + style + opening + part), len(reference_APD), len(prompt_APD))
        inputs_APD = torch.cat([reference_APD, prompt_APD])
        too_long = 6 * len(tokenizer(style + part))  # in patches
        patches_APD = sample_with_retries(cfg, model, device, ids, inputs_APD, too_long)
        context_APD = prompt_APD[-3 if config.v2 else -2 :]  # so that the decoder does not start cold
        context = len(context_APD) * config.patch_size * math.prod(config.vae.decoder_rates)
        wav_L = vae.decode(torch.cat([context_APD, patches_APD]))
        speech += wav_L[context:].astype(np.float32).tobytes()
        if not (cfg.prompt_audio or cfg.ref_audio) and len(tokenizer(opening)) < part_tokens // 2:
            opening += f"{part} "
            prompt_APD = torch.cat([prompt_APD, patches_APD])
    return np.frombuffer(speech, np.float32)


def sample_with_retries(
    cfg: Config, model: VoxCPM, device: Device, ids: list[int], inputs_APD: Tensor, too_long: int
) -> Tensor:
    """Speech of `too_long` patches or more has run on past its text, and is tried again with the next seed."""
    room = model.config.max_length - len(ids)
    if room < 1:
        raise UserError(f"text and prompt take {len(ids)} positions, and leave none for the speech; shorten them")
    limit = min(cfg.max_len, too_long + 10, room)
    for seed in range(cfg.seed, cfg.seed + cfg.retries + 1):
        with device.autocast():
            patches_APD, ended = sample(model, ids, inputs_APD, limit, seed, cfg)
        if len(patches_APD) < too_long:
            break
        note(f"with seed {seed} the speech ran on for {len(patches_APD)} patches")
    if not ended:
        note(f"warning: the model did not stop; the speech is cut at the cap of {limit} patches")
    return patches_APD


def accelerate(model: nn.Module, device: Device) -> None:
    """Store the matrices as speaking needs them: in autocast's type, or on an x86 CPU in oneDNN's faster layout."""
    if device.precision == "fp32":  # in half precision, a merged weight would round a small update away
        merge_adapter(model)
    for layer in [layer for layer in model.modules() if type(layer) is Linear]:
        if device.precision != "fp32":
            layer.to(torch.bfloat16 if device.precision == "bf16" else torch.float16)
        elif device.type == "cpu" and torch.backends.mkl.is_available():
            layer.pack()


class TrainedModel:
    """A model from a run, a checkpoint or an export."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.device = Device(cfg, configure_process=False)
        self.model = open_model(cfg)
        accelerate(self.model, self.device)
        self.model.to(self.device.torch)
        self.vae = load_vae(self.model.config).to(vae_device(self.device))
        self.sample_rate = self.model.config.vae.out_sample_rate

    def say(self, text: str, **options: object) -> tuple[np.ndarray, int]:
        """Mono float32 samples, and their rate. Options are named like the flags, such as seed or prompt_audio."""
        if unknown := options.keys() - vars(self.cfg).keys():
            raise TypeError(f"unknown option {unknown.pop()}")
        for name in ("prompt_audio", "ref_audio"):
            if options.get(name):
                options[name] = Path(str(options[name]))
        cfg = common.replace(self.cfg, **{"seed": common.sampling_seed(self.cfg)} | options)
        return speak(cfg, self.model, self.vae, self.device, text), self.sample_rate


def load(path: str | Path, device: str = "auto") -> TrainedModel:
    """Open a run, a checkpoint or an export: `samples, rate = load("runs/voxcpm").say("Good morning.")`."""
    return TrainedModel(parse_args([f"--checkpoint={path}", f"--device={device}"]))


def output_paths(cfg: Config, tags: list[str]) -> list[Path]:
    """The name in --wav with each tag added. Without --wav, the first of speech.wav, speech-2.wav, ... that is free."""
    if cfg.wav and cfg.wav.suffix.lower() not in ("", *CODECS):
        raise UserError(f"{cfg.wav}: unknown audio format; end its name with one of {' '.join(CODECS)}")
    numbered = (Path(f"speech-{number}.wav") for number in itertools.count(2))
    for wav in [cfg.wav] if cfg.wav else itertools.chain([Path("speech.wav")], numbered):
        paths = [wav.parent / f"{wav.stem}{tag}{wav.suffix}" for tag in tags]
        taken = [path for path in paths if path.is_file()]
        if cfg.overwrite or not taken:
            return paths
    raise UserError(f"{taken[0]}: exists already; give --wav another name, or pass --overwrite to replace it")


def say(cfg: Config) -> None:
    """Speak --say or --say-file into one file; or line N of --say-lines into a file with -N added to its name."""
    if cfg.say_lines:
        lines = enumerate(common.read_lines(cfg.say_lines, cfg.encoding), 1)
        texts = {f"-{number:04d}": line for number, line in lines if line.strip()}
    else:
        texts = {"": read_whole(cfg.say_file, cfg.encoding).strip() if cfg.say_file else cfg.say}
    if not "".join(texts.values()).strip():
        raise UserError(f"{cfg.say_lines or cfg.say_file or '--say'}: there is nothing to say; give a text")
    paths = output_paths(cfg, list(texts))
    trained = TrainedModel(cfg)
    for path, text in zip(paths, texts.values(), strict=True):
        with common.output(path, cfg.overwrite) as temp:
            write_audio(temp, *trained.say(text))
        print(path, flush=True)


# ---- Scoring ----


def score(cfg: Config, device: Device) -> Json:
    """The base and the tuned model on the same clips: their losses and, with --asr, their word error rates."""
    file = find_weights(cfg)
    reader = common.replace(cfg)  # the clips are prepared as the run's were, but none is dropped to fit its batches
    common.use_settings(reader, file, {"max_batch_tokens": cfg.max_batch_tokens})
    if file.stem == "lora_weights":
        models = {"base": find_adapter_base(cfg, file.parent)}
    else:
        base = cfg.pretrained_path or common.read_state(file.parent).get("flags", {}).get("pretrained_path")
        models = {"base": find_base(base)} if base else {}
    if file.parent not in models.values():
        models["tuned"] = file.parent

    config = read_config(models.get("base", file.parent))
    recogniser = cfg.asr and common.extra("asr").Recogniser(cfg.asr, reader.language, device.torch)
    faults: list[str] = []
    clips = read_held_out(cfg.score, reader, faults)
    encoded, patches_APD, _ = encode_clips(reader, config, device, clips, faults, cfg.score.resolve())
    samples = [sample for sample in encoded if sample]
    if not samples:
        raise UserError(f"{cfg.score}: every clip is dropped, as the warnings say; give others")
    data = Data([], samples, patches_APD, patches_APD, patch_seconds(config))
    texts = [sample.clip.text for sample in samples]
    result: Json = {"clips": len(samples)}
    for name, folder in models.items():
        trained = TrainedModel(common.replace(cfg, checkpoint=folder))
        batches = common.progress(in_batches(samples, cfg.batch_size or 1)[RANK::WORLD], f"scoring the {name} model")
        result[name] = evaluate(cfg, trained.model, data, batches, device)
        if recogniser:
            spoken = map(functools.partial(trained.say, seed=cfg.seed), texts)
            result[name]["wer"] = recogniser.word_error_rate(texts, spoken)
        del trained
    if recogniser:
        rate = config.vae.sample_rate
        sounds = [sample.clip.sound for sample in samples]
        recorded = ((wav_L, rate) for sound in sounds for _, wav_L in read_sounds(sound.path, rate, [sound]))
        result["recordings"] = {"wer": recogniser.word_error_rate(texts, recorded)}
    return result


# ---- Reading and writing audio ----

AUDIO_SUFFIXES = ".wav .flac .mp3 .m4a .ogg .opus .aac .aiff".split()
MEDIA_SUFFIXES = AUDIO_SUFFIXES + ".aif .oga .wma .m4b .mp4 .mkv .mov .webm .amr .caf".split()
CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".m4a": "aac", ".aac": "aac"}
CODECS |= {".ogg": "libopus", ".opus": "libopus", ".aiff": "pcm_s16be"}


class Sound(NamedTuple):
    """A file, or with an end a segment of it."""

    path: Path
    start: float = 0.0  # seconds
    end: float | None = None


def decode_audio(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The file in short blocks [L, M], at this rate. As in a player, a change of format or a bad packet is no error."""
    import av

    seconds = 0.0
    emitted = 0
    channels = 0
    frame_kind = operator.attrgetter("sample_rate", "layout.name", "format.name")
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as container:
            for (frame_rate, *_), frames in itertools.groupby(decode_frames(path, container), frame_kind):
                resampler = av.AudioResampler("flt", rate=rate)
                for frame in itertools.chain(frames, [None]):  # None flushes the resampler
                    seconds += frame.samples / frame_rate if frame else 0
                    for part in resampler.resample(frame):
                        block_LM = part.to_ndarray().reshape(part.samples, -1)
                        channels = channels or block_LM.shape[1]
                        if block_LM.shape[1] != channels:
                            block_LM = block_LM.mean(1, keepdims=True).repeat(channels, 1)
                        if not frame:  # resamplers round, and the length must not depend on the file's rate
                            block_LM = block_LM[: max(0, round(seconds * rate) - emitted)]
                        emitted += len(block_LM)
                        yield block_LM
    except (av.FFmpegError, OSError, IndexError, ValueError) as error:
        raise UserError(f"{path} cannot be read as audio ({error}); replace it") from None
    missing = max(0, round(seconds * rate) - emitted)
    yield np.zeros((missing, channels or 1), np.float32)


def decode_frames(path: Path, container: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
    """The sound's frames, and silence where the container's clock shows a gap, so that later times still fit."""
    import av

    skipped = 0
    clock = None  # the time at which the frames so far end
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            skipped += 1
            continue
        for frame in frames:
            if not 1000 <= frame.sample_rate <= 768_000:
                raise ValueError(f"its sample rate is {frame.sample_rate}")
            time = frame.time or 0
            clock = time if clock is None else clock
            while time - clock > 0.05:  # less is only the jitter of timestamps
                samples = round(min(1, time - clock) * frame.sample_rate)
                zeros_1L = np.zeros((1, samples * frame.layout.nb_channels), np.float32)
                silence = av.AudioFrame.from_ndarray(zeros_1L, "flt", frame.layout.name)
                silence.sample_rate = frame.sample_rate
                clock += samples / frame.sample_rate
                yield silence
            clock += frame.samples / frame.sample_rate
            yield frame
    if skipped:
        note(f"{path}: {skipped} packet(s) cannot be decoded, and are skipped")


def to_mono(path: Path, wav_LM: np.ndarray) -> np.ndarray:
    """The mean of the channels, within -1 to 1."""
    if not len(wav_LM) or not np.isfinite(wav_LM).all():
        raise UserError(f"{path} is empty, or holds samples that are not numbers; replace it")
    wav_L = wav_LM.mean(1)
    power_M = np.square(wav_LM, dtype=np.float64).mean(0)
    if np.square(wav_L, dtype=np.float64).mean() < 0.15 * power_M.max():
        note(f"{path}: its channels cancel out when mixed, so only the loudest is used")
        wav_L = wav_LM[:, power_M.argmax()].copy()
    peak = float(np.abs(wav_L).max())
    if peak > 2:  # floats that were written on an integer's scale
        integer_scales = (2.0**bits for bits in (15, 23, 31) if 128 < peak <= 2**bits)
        scale = next(integer_scales, peak)
        note(f"{path}: its samples reach {peak:,.0f}, not 1, so they are divided by {scale:,.0f}")
        wav_L = wav_L / np.float32(scale)
    return wav_L


def read_sounds(path: Path, rate: int, sounds: list[Sound]) -> Iterator[tuple[Sound, np.ndarray]]:
    """The sounds of one file, in order of their start. The file is decoded once, and only one is held at a time."""
    blocks = decode_audio(path, rate)
    held: list[np.ndarray] = []
    held_from = held_to = 0  # in samples
    for sound in sorted(sounds, key=lambda sound: sound.start):
        first = round(sound.start * rate)
        last = math.inf if sound.end is None else round(min(sound.end, 1e9) * rate)
        while held_to < last and (block_LM := next(blocks, None)) is not None:
            held_to += len(block_LM)
            held.append(block_LM)
            if held_to <= first:
                held = []
                held_from = held_to
            if held_to - first > (MAX_SECONDS + 0.5) * rate:
                raise UserError(f"{path} lasts over {MAX_SECONDS} s; give it subtitles, or remove its text for --asr")
        ends_too_late = held_to / rate + 1 < (sound.end or 0) < math.inf
        starts_too_late = first > 0 and first >= held_to
        if starts_too_late or ends_too_late:
            problem = f"lasts {held_to / rate:.1f} s, but a segment runs from {sound.start} to {sound.end} s"
            raise UserError(f"{path} {problem}; fix its times (a manifest gives them in seconds)")
        joined = np.concatenate(held or [np.zeros((0, 1), np.float32)])
        held = [joined[first - held_from :]]
        held_from = first
        yield sound, to_mono(path, held[0][: min(held_to, last) - first])


def read_audio(path: Path, rate: int) -> np.ndarray:
    """A whole clip in mono, at this rate."""
    [(_, wav_L)] = read_sounds(path, rate, [Sound(path)])
    return wav_L


def find_speech(wav_L: np.ndarray, rate: int) -> tuple[float, float]:
    """The seconds at which the sound starts and ends. The threshold follows the room's noise, within limits."""
    size = rate // 50
    padded_L = np.pad(wav_L, (0, -len(wav_L) % size), "edge")
    levels = padded_L.reshape(-1, size).std(1)  # the RMS of every 20 ms
    noise_level = np.quantile(levels, 0.1)
    threshold = np.clip(3 * noise_level, 0.02 * levels.max(), 0.15 * levels.max())
    loud = np.flatnonzero(levels > max(threshold, 1e-5))
    if not len(loud):
        return 0, 0
    return loud[0] / 50, min((loud[-1] + 1) / 50, len(wav_L) / rate)


def write_audio(path: Path, wav_L: np.ndarray, rate: int) -> None:
    """In the format that the suffix names, or else as WAV."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    codec = CODECS[path.suffix.lower() or ".wav"]
    container = None if path.suffix else "wav"
    with av.open(str(path.absolute()), "w", container, {"fflags": "bitexact"}) as file:
        stream: Any = file.add_stream(codec, rate=48000 if codec == "libopus" else rate, layout="mono")
        for first in range(0, len(wav_L), rate):
            frame = av.AudioFrame.from_ndarray(wav_L[None, first : first + rate].astype(float), "dbl", "mono")
            frame.sample_rate = rate
            frame.pts = first
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


# ---- Encoding the clips ----


class Clip(NamedTuple):
    """One entry of a data set: a recording, or with an end a segment of one."""

    place: str  # FILE:LINE
    text: str
    audio: Path
    reference: Path | None = None  # another clip of the same voice, for release 2
    start: float = 0.0  # seconds
    end: float | None = None

    @property
    def sound(self) -> Sound:
        return Sound(self.audio, self.start, self.end)


class Measures(NamedTuple):
    """Of one sound."""

    seconds: float
    speech_start: float
    speech_end: float  # 0 if it is silent
    peak: float
    clipped: float  # the fraction of samples at full scale


def note_some(messages: list[str], what: str) -> None:
    """The first few messages, and a count of the rest."""
    for message in messages[:5]:
        note(message)
    if len(messages) > 5:
        note(f"... and {len(messages) - 5:,} more {what}")


def check_audio(by_file: dict[Path, dict[Sound, str]], faults: list[str], rate: int, workers: int) -> None:
    """Decode every sound before the slow work of encoding, and stop if there is any fault."""

    def find_fault(path: Path) -> str | None:
        unread = dict(by_file[path])
        try:
            for sound, _ in read_sounds(path, rate, list(unread)):
                del unread[sound]
        except UserError as error:
            return f"{unread[min(unread, key=lambda sound: sound.start)]}: {error}"
        return None

    with ThreadPoolExecutor(max(1, workers)) as pool:
        found = [*faults, *filter(None, common.progress(pool.map(find_fault, by_file), "checking the audio"))]
    if found:
        note_some(found[1:], "problems")
        raise UserError(found[0] + (f" ({len(found):,} problems in all)" if found[1:] else ""))


def trim_and_measure(wav_L: np.ndarray, rate: int, trim: bool) -> tuple[np.ndarray, Measures]:
    start, end = find_speech(wav_L, rate)
    if trim and end:
        first = max(0, round((start - 0.1) * rate))
        wav_L = wav_L[first : round((end + 0.2) * rate)]
        start = 0
        end = len(wav_L) / rate
    peak = float(np.abs(wav_L).max())
    clipped = float(np.mean(np.abs(wav_L) > 0.99))
    return wav_L, Measures(len(wav_L) / rate, start, end, peak, clipped)


def open_floats(folder: Path, facts: Json) -> tuple[np.memmap, Json]:
    return np.memmap(folder / "floats.bin", np.float32, "r"), facts


def encode_sounds(
    cfg: Config, config: Config, device: Device, places: dict[Sound, str], faults: list[str], slot: object
) -> tuple[np.memmap, Json]:
    """Every sound's patches, which are cached; and their rows, their measures, and a checksum of the files."""
    reader = common.reader_settings(cfg)  # `build` uses these settings, as they are part of the cache's key
    rate = config.vae.sample_rate
    by_file: dict[Path, dict[Sound, str]] = defaultdict(dict)
    for sound, place in places.items():
        by_file[sound.path][sound] = place

    def build(folder: Path) -> Json:
        check_audio(by_file, faults, rate, cfg.num_workers)
        common.show(f"encoding {len(places):,} clips")
        vae = load_vae(config).to(vae_device(device))
        sounds = (pair for path in by_file for pair in read_sounds(path, rate, list(by_file[path])))
        facts = {}
        row = 0
        with (folder / "floats.bin").open("wb") as file:
            for _, (sound, wav_L) in zip(common.progress(places, "encoding"), sounds, strict=True):
                wav_L, measures = trim_and_measure(wav_L, rate, reader.trim_silence)
                patches_APD = vae.encode(wav_L).cpu().numpy()
                file.write(patches_APD.tobytes())
                facts[sound] = dict(rows=(row, row + len(patches_APD)), measures=measures)
                row += len(patches_APD)
        return {"sounds": [facts[sound] for sound in places], "checksum": common.checksum(*by_file)}

    vae_files = sorted(config.folder.glob("audiovae.*"))
    cuts = [(sound.path.name, sound.start, sound.end) for sound in places]
    settings = reader, config.vae, config.v2, config.patch_size, cuts, faults
    slot = "audio", slot, [path.resolve() for path in vae_files], cfg.trim_silence
    return common.cached(cfg, slot, build, sources=[*vae_files, *by_file], settings=settings, read=open_floats)


def encode_clips(
    cfg: Config, config: Config, device: Device, clips: list[Clip], faults: list[str], slot: object
) -> tuple[list[Sample | None], np.memmap, int]:
    """Each clip's sample, or None if it is dropped; all their patches; and a checksum. Doubtful clips are named."""
    places = {}
    for clip in clips:
        places[clip.sound] = clip.place
        if clip.reference:
            places[Sound(clip.reference)] = clip.place
        if clip.reference and not config.v2:
            faults.append(f"{clip.place}: only release 2 can use ref_audio; remove it")
    floats, facts = encode_sounds(cfg, config, device, places, faults, slot)
    patches_APD: Any = floats.reshape(-1, config.patch_size, config.feat_dim)
    encoded = dict(zip(places, facts["sounds"], strict=True))
    spans = {sound: range(*encoded[sound]["rows"]) for sound in places}

    tokenizer = Tokenizer(config.folder)
    limit = min(config.max_length, cfg.max_batch_tokens or math.inf)
    samples: list[Sample | None] = []
    remarks = defaultdict(list)
    for clip in clips:
        reference = spans[Sound(clip.reference)] if clip.reference else range(0)
        ids = tokenizer(clip.text[:100_000])  # no clip can hold so long a text
        sample = Sample(clip, ids, spans[clip.sound], reference)
        doubts = find_doubts(clip.text, Measures(*encoded[clip.sound]["measures"]))
        if sample.positions > limit:
            doubts = {"are dropped": f"is dropped: its {sample.positions} positions are over {limit}"}
        samples.append(None if "are dropped" in doubts else sample)
        for kind, doubt in doubts.items():
            remarks[kind].append(f"warning: {clip.place}: {clip.audio.name} {doubt}")
    for kind, messages in remarks.items():
        note_some(messages, f"clips {kind}")

    ends = dict(zip(places, itertools.accumulate(map(len, spans.values())), strict=True))  # only for the checksum
    extents = {sound: range(ends[sound] - len(spans[sound]), ends[sound]) for sound in places}
    contents = [(clip.text, extents[clip.sound], bool(clip.reference)) for clip in clips]
    segments = [(clip.start, clip.end) for clip in clips if clip.end is not None]
    crc = zlib.crc32(repr(contents + segments).encode(), facts["checksum"])
    return samples, patches_APD, crc


def find_doubts(text: str, sound: Measures) -> dict[str, str]:
    """What may be wrong with a clip, by kind."""
    # People say 10 to 20 letters a second. A Chinese, Japanese or Korean character takes as long as three.
    letters = len(text) + 2 * len(re.findall("[\u3040-\u9fff\uac00-\ud7af]", text))
    if letters > 60 * sound.seconds:
        return {"are dropped": f"is dropped: {sound.seconds:.2f} s cannot hold {len(text)} characters"}
    if not sound.speech_end:
        return {"are dropped": "is dropped: it is silent"}
    doubts = {}
    if (silence := sound.seconds - sound.speech_end) > 0.5:  # this teaches the model not to stop
        doubts["end in silence"] = f"ends in {silence:.1f} s of silence; add --trim-silence"
    if sound.speech_start > 1:
        doubts["start with silence"] = f"starts with {sound.speech_start:.1f} s of silence; add --trim-silence"
    if sound.peak < 0.03:
        doubts["are very quiet"] = f"is very quiet, with a peak of {20 * math.log10(sound.peak):.0f} dB; make it louder"
    if sound.clipped > 0.002:
        doubts["are clipped"] = f"is clipped: {sound.clipped:.1%} of its samples are at full scale; record it again"
    too_fast = letters > 8 + 28 * sound.seconds
    too_slow = sound.speech_end - sound.speech_start > 1.5 + 0.4 * letters
    if too_fast or too_slow:
        problem = f"lasts {sound.seconds:.1f} s, which does not fit its text of {len(text)} characters"
        doubts["do not fit their texts"] = f"{problem}; check that neither is cut short"
    return doubts


def choose_held_out(cfg: Config, clips: list[Clip]) -> list[int]:
    """A random --val-frac of the clips. Those that serve as a ref_audio come last, as training needs them."""
    references = set() if cfg.train_on_held_out else {clip.reference for clip in clips}
    order = np.random.default_rng(0).permutation(len(clips)).tolist()
    order.sort(key=lambda i: clips[i].audio in references)
    return order[: math.ceil(cfg.val_frac * len(clips))]


def without_shared_sound(samples: list[Sample], val_samples: list[Sample], patches_APD: np.ndarray) -> list[Sample]:
    """The samples that share no sound with a held-out one: neither a stretch of a file, nor a copy under any name."""

    def content(span: range) -> tuple[int, int]:
        return len(span), zlib.crc32(patches_APD[span.start : span.stop].data)

    def recording(audio: Path) -> Path:  # talk.m4a and talk.wav are one
        return audio.resolve().with_suffix("")

    copies = {content(sample.span) for sample in val_samples}
    val_clips = defaultdict(list)
    for sample in val_samples:
        val_clips[recording(sample.clip.audio)].append(sample.clip)

    def overlaps(clip: Clip) -> bool:
        others = val_clips[recording(clip.audio)]
        end = clip.end or math.inf
        return any(other.start < end and clip.start < (other.end or math.inf) for other in others)

    kept = [sample for sample in samples if not (overlaps(sample.clip) or content(sample.span) in copies)]
    if len(kept) < len(samples):
        note(f"{len(samples) - len(kept):,} clip(s) are left out of training, as their sound is held out")
    leaks = 0
    for i, sample in enumerate(kept):
        reference = sample.clip.reference
        if reference and (val_clips[recording(reference)] or content(sample.reference) in copies):
            kept[i] = sample._replace(reference=range(0))
            leaks += 1
    if leaks:
        note(f"{leaks:,} clip(s) are trained on without their ref_audio, as its sound is held out")
    return kept


# ---- Data set layouts ----
# A reader adds each entry that is at fault to `faults` and goes on, so that one fault does not hide the next.

AUDIO_KEYS = ("audio", "file_name", "path", "audio_filepath", "audio_file")
TEXT_KEYS = ("text", "transcription", "sentence", "transcript", "normalized_text")
OTHER_KEYS = ("start", "end", "offset", "duration", "ref_audio", "ref_duration", "is_prompt", "dataset_id")
LISTS = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "train.tsv", "validated.tsv", "train.jsonl")
TEXT_SUFFIXES = [".srt", ".vtt", ".txt"]  # in order of preference


def read_manifest(path: Path, cfg: Config, faults: list[str]) -> list[Clip]:
    """The clips of a data set in any layout."""
    if path.is_dir():
        found = read_folder(path, cfg, faults)
    elif path.suffix.lower() in MEDIA_SUFFIXES:
        texts = find_texts(path.parent).get(path, [])
        found = read_recordings({path: texts}, asr_manifest(path), cfg, faults)
    elif path.suffix.lower() in (".srt", ".vtt"):
        recordings = [recording for recording, texts in find_texts(path.parent).items() if path in texts]
        if not recordings:
            raise UserError(f"{path}: has no recording of the same name beside it; put one there")
        found = read_text_beside(recordings[0], [path], cfg.encoding)
    else:
        found = read_list(path, cfg.encoding, faults)
    clips = []
    for clip in found:
        if not clip.text.strip():
            faults.append(f"{clip.place}: the text is empty; write the clip's words")
        elif clip.end is not None and not 0 <= clip.start < clip.end:
            faults.append(f"{clip.place}: the segment runs from {clip.start} to {clip.end} s; fix its start and end")
        else:
            clips.append(clip)
    if not (clips or faults):
        faults.append(f"{path}: holds no clips with a text; add some, or use --asr")
    return clips


def read_held_out(path: Path, cfg: Config, faults: list[str]) -> list[Clip]:
    """All of a data set that is for validation or scoring."""
    return read_manifest(path, common.replace(cfg, glob=None, train_on_held_out=True), faults)


def read_whole(path: Path, encoding: str | None, limit: int = 10_000_000) -> str:
    text = ""
    for piece in common.read_text(path, encoding):
        text += piece
        if len(text) > limit:
            raise UserError(f"{path}: has more than {limit:,} characters; is it the right file?")
    return text


def find_texts(folder: Path) -> dict[Path, list[Path]]:
    """Each recording directly in the folder, with the texts that are named after it, such as a.txt or a.en.sdh.srt."""
    files = sorted(folder.iterdir())
    recordings = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
    texts: dict[str, list[Path]] = {recording.stem: [] for recording in recordings}
    for file in files:
        stem = file.stem
        while file.suffix.lower() in (".srt", ".vtt") and stem not in texts and "." in stem:
            stem = stem.rpartition(".")[0]
        if file.suffix.lower() in TEXT_SUFFIXES and stem in texts:
            texts[stem].append(file)
    return {recording: texts[recording.stem] for recording in recordings}


def find_recordings(folder: Path, cfg: Config) -> dict[Path, list[Path]]:
    """The folder's recordings, each with its texts. A video is left out if its sound lies beside it."""
    files = common.list_files(folder, [*MEDIA_SUFFIXES, *TEXT_SUFFIXES, ".csv", ".tsv", ".jsonl"], cfg.glob)
    texts: dict[Path, list[Path]] = {}
    for parent in {file.parent for file in files}:
        texts |= find_texts(parent)
    audio_names = {file.with_suffix("") for file in files if file.suffix.lower() in AUDIO_SUFFIXES}
    files = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES or file.with_suffix("") not in audio_names]
    return {file: texts[file] for file in files if file in texts}


def find_list(folder: Path) -> Path | None:
    """The file that lists a folder's clips. Hugging Face's audiofolders may keep it in a train folder."""
    for parent in (folder, folder / "train", folder / "data" / "train"):
        names = {path.name.lower(): path for path in parent.glob("*")}
        for name in LISTS:
            if name in names:
                return names[name]
    return None


def read_folder(folder: Path, cfg: Config, faults: list[str]) -> list[Clip]:
    recordings = find_recordings(folder, cfg)
    wanted = set(common.without_held_out(cfg, folder, list(recordings)) if recordings else [])
    listing = find_list(folder)
    if not listing or (recordings and all(recordings.values())):
        clips = read_recordings({file: recordings[file] for file in sorted(wanted)}, asr_manifest(folder), cfg, faults)
    else:
        clips = read_list(listing, cfg.encoding, faults)
        note(f"{folder}: has {len(recordings):,} recording(s); reading the {len(clips):,} clips in {listing.name}")
    if cfg.glob:
        return [clip for clip in clips if clip.audio in wanted]
    return [clip for clip in clips if clip.audio in wanted or clip.audio not in recordings]  # a list may name others


def read_recordings(recordings: dict[Path, list[Path]], manifest: Path, cfg: Config, faults: list[str]) -> list[Clip]:
    """Each recording with the text beside it. Those that have none may be in the manifest that --asr wrote."""
    clips = []
    for recording, texts in recordings.items():
        try:
            clips += read_text_beside(recording, texts, cfg.encoding) if texts else []
        except UserError as error:
            faults.append(str(error))
    if manifest.exists() and not all(recordings.values()):
        clips += [clip for clip in read_list(manifest, None, faults) if not recordings.get(clip.audio)]
    may_be_edited_out = manifest.exists() and not asr_record(manifest).exists()
    for recording in untranscribed(recordings, manifest):
        if recording.suffix.lower() in AUDIO_SUFFIXES and not may_be_edited_out:
            faults.append(f"{recording}: has no .txt, .srt or .vtt beside it; write its words there, or use --asr")
    if unused := recordings.keys() - {clip.audio for clip in clips}:
        note(f"{len(unused):,} recording(s) give no clip, such as {min(unused)}")
    return clips


def read_text_beside(recording: Path, texts: list[Path], encoding: str | None) -> list[Clip]:
    """The recording as one clip, or with subtitles as many. A text of exactly its name comes before talk.en.srt."""
    exact = [text for text in texts if text.stem == recording.stem]
    if not exact and len(texts) > 1:
        names = " and ".join(text.name for text in texts)
        raise UserError(f"{recording}: has the subtitles {names}; move all but one away, or give one as the data")
    path = min(exact or texts, key=lambda text: TEXT_SUFFIXES.index(text.suffix.lower()))
    content = read_whole(path, encoding)
    if path.suffix.lower() == ".txt":
        return [Clip(str(recording), " ".join(content.split()), recording)]
    cues = common.extra("formats.subtitles").read_cues(path, content, recording)
    return [Clip(cue.place, cue.text, recording, start=cue.start, end=cue.end) for cue in cues]


def read_list(path: Path, encoding: str | None, faults: list[str]) -> list[Clip]:
    clips = []
    unused: set[str] = set()
    for place, entry in list_entries(path, encoding, faults):
        try:
            record = common.parse_record(place, entry) if isinstance(entry, str) else entry
            clips.append(from_record(path, place, record))
            unused |= record.keys() - {*AUDIO_KEYS, *TEXT_KEYS, *OTHER_KEYS}
        except UserError as error:
            faults.append(str(error))
    if unused:
        note(f"{path}: these fields are not used: {', '.join(sorted(unused)):.200}")
    if skipped := clips.count(None):
        note(f"{path}: {skipped:,} is_prompt line(s) are skipped, as they have no loss")
    return [clip for clip in clips if clip]


def list_entries(path: Path, encoding: str | None, faults: list[str]) -> Iterator[tuple[str, str | Json]]:
    """Each entry with its place: a line of JSON, a row of a table with a header, or LJ Speech's id|text."""
    lines = list(itertools.islice(common.read_lines(path, encoding), 5_000_001))
    if len(lines) > 5_000_000:
        raise UserError(f"{path}: has more than 5,000,000 lines; split it")
    numbered = [(f"{path}:{number}", line) for number, line in enumerate(lines, 1) if line.strip()]
    first_line = numbered[0][1] if numbered else "{"
    if first_line.lstrip().startswith("{") or re.search(r"(?i)\.json\w*(\.gz)?$", path.name):
        yield from numbered
        return
    for delimiter in "\t|,;":
        # Common Voice's TSV and LJ Speech's list have quotes in their texts, and no quoting.
        quoting = csv.QUOTE_NONE if delimiter in "\t|" and not first_line.startswith('"') else csv.QUOTE_MINIMAL
        rows = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, quoting=quoting)  # type: ignore[arg-type]
        try:
            header = [name.strip().lower() for name in next(row for row in rows if row)]
            if not set(header) & set(AUDIO_KEYS):
                continue
            for row in rows:
                if any(row[len(header) :]):
                    faults.append(f"{path}:{rows.line_num}: has more cells than the header; put the text in quotes")
                elif "".join(row).strip():
                    yield f"{path}:{rows.line_num}", dict(zip(header, map(str.strip, row), strict=False))
            return
        except csv.Error as error:
            raise UserError(f"{path}:{rows.line_num}: cannot be read as a table ({error}); fix that line") from None
    for place, line in numbered:
        name, *texts = [cell.strip() for cell in line.split("|")]
        if "|" not in first_line or any(texts[2:]):
            raise UserError(f"{place}: no known layout; start the file with a header such as file_name,text")
        texts = [text for text in texts if text]  # a second one has its numbers spelled out
        yield place, {"audio": name, "text": texts[-1] if texts else ""}


def from_record(listing: Path, place: str, record: Json) -> Clip | None:
    def field(keys: Sequence[str]) -> str:
        for key in keys:
            value = record.get(key) if isinstance(record, dict) else None
            if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
                return value
        raise UserError(f'{place}: no "{keys[0]}" of type str; add it')

    def seconds(key: str) -> float | None:
        try:
            return None if record.get(key) in (None, "") else float(record[key])
        except (TypeError, ValueError):
            raise UserError(f"{place}: {key} is {record[key]!r}; give a number of seconds") from None

    audio = field(AUDIO_KEYS)
    text = field(TEXT_KEYS)
    reference = locate(listing, place, field(["ref_audio"])) if record.get("ref_audio") else None
    if record.get("is_prompt") and not reference:
        return None
    start = seconds("start")
    end = seconds("end")
    if start is None and (start := seconds("offset")) is not None and end is None:  # NeMo's manifests
        end = start + (seconds("duration") or math.inf)
    if start and end is None:
        end = math.inf
    return Clip(place, text, locate(listing, place, audio), reference, start or 0.0, end)


def locate(listing: Path, place: str, name: str) -> Path:
    """Beside the list, in the working folder, or in the subfolder where LJ Speech or Common Voice keeps its clips."""
    for folder in (listing.parent, Path(), listing.parent / "wavs", listing.parent / "clips"):
        with_suffixes = (name + suffix for suffix in (*AUDIO_SUFFIXES, ".WAV"))
        for spelling in (name, name.replace("\\", "/"), *with_suffixes):
            if os.path.isfile(path := folder / os.path.expanduser(spelling)):
                return path
    raise UserError(f"{place}: {name} is neither beside the manifest nor in the working folder; fix the path")


# ---- Recordings with no text (--asr) ----


def asr_manifest(path: Path) -> Path:
    return path / "transcribed.jsonl" if path.is_dir() else path.with_suffix(".jsonl")


def asr_record(manifest: Path) -> Path:
    """The list of recordings that have been transcribed. It keeps a clip that the user deletes from coming back."""
    return manifest.with_name(f".{manifest.stem}.done.json")


def untranscribed(recordings: dict[Path, list[Path]], manifest: Path) -> list[Path]:
    names = list(common.load_optional(asr_record(manifest)).get("recordings", []))
    if manifest.exists() and not all(recordings.values()):
        names += [record["audio"] for _, record in common.read_jsonl(manifest, None, audio=str)]
    done = {manifest.parent / name for name in names} if manifest.exists() else set()
    return [recording for recording, texts in recordings.items() if not texts and recording not in done]


def transcribe(cfg: Config, device: Device, path: Path) -> None:
    """Add the recordings at `path` that have no text to its manifest, unless that was done before."""
    asr = common.extra("asr")
    manifest = asr_manifest(path)
    recordings = {}
    if path.is_dir() and not find_list(path):
        recordings = find_recordings(path, cfg)
    elif path.suffix.lower() in MEDIA_SUFFIXES:
        recordings = {path: find_texts(path.parent)[path]}
    new = untranscribed(recordings, manifest)
    if not new:
        return note(f"{path}: has no new recording without a text, so there is nothing for --asr to do")
    recogniser = asr.Recogniser(cfg.asr, cfg.language, device.torch)
    asr.extend_manifest(manifest, new, recogniser, asr.AudioTools(decode_audio, to_mono, find_speech))
    done = [file.relative_to(manifest.parent).as_posix() for file, texts in recordings.items() if not texts]
    common.write(asr_record(manifest), {"recordings": done})


# ---- Config files ----


def mapping(text: str) -> Json:
    try:
        return dict(yaml.safe_load(text) or {})
    except yaml.YAMLError:
        raise ValueError(text) from None


def nearest(word: object, known: Iterable[str]) -> str:
    return f"did you mean {difflib.get_close_matches(str(word), list(known), n=1, cutoff=0)[0]}?"


def yaml_flags(path: Path, encoding: str | None, known: Sequence[str]) -> list[str]:
    """A config file's keys as flags, so that they are checked like flags. A key with no value is left out."""
    text = read_whole(path, encoding, 100_000)
    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.AliasToken) and text.count("&") > 4:  # nested, a few lines spell gigabytes
                raise UserError(f"{path}:{token.start_mark.line + 1}: more than 4 anchors; write the values out")
        content = yaml.safe_load(text)
        if not isinstance(content, dict):
            raise ValueError("not a mapping of settings")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise UserError(f"{path}:{line}: {getattr(error, 'problem', error)}; write key: value lines") from None
    words = []
    for key, value in content.items():
        if str(key).replace("-", "_") not in known:
            raise UserError(f"{path}: unknown key {key}; {nearest(key, known)}")
        if value not in (None, ""):
            words.append(f"--{key}={value if isinstance(value, str) else json.dumps(value, default=str)}")
    return words


# ---- Before the first step ----


def resolve_settings(cfg: Config) -> Config:
    """Complete and check the settings for training. Returns the base model's config."""
    if cfg.demo:
        use_demo_files(cfg)
    if not cfg.train_manifest or not cfg.train_manifest.exists():
        raise UserError(f"{cfg.train_manifest or 'clips'}: not found; give --train_manifest a JSONL file or a folder")
    for key, weight in cfg.lambdas.items():
        if key not in LOSSES or not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", str(weight)):
            raise UserError(f"lambdas: {key}: {weight} is not understood; give numbers for {', '.join(LOSSES)}")
    cfg.lora = training_lora(cfg)
    config = read_config(find_training_base(cfg))
    for folder in filter(None, [config.folder, cfg.lora_path]):
        saved = common.open_state(cfg.script, folder).get("flags", {})
        common.inherit(cfg, {name: saved[name] for name in SHAPE if name in saved}, folder)
    if cfg.sample_rate not in (None, config.vae.sample_rate):
        raise UserError(f"sample_rate is {cfg.sample_rate}, but this model takes {config.vae.sample_rate}; drop it")
    return config


def check_model(cfg: Config, run: Run, config: Config) -> None:
    """Name whatever is missing or misnamed, before the slow work of encoding the clips."""
    base = config.folder
    Tokenizer(base)
    lora = lora_settings(cfg.lora, config.v2) if cfg.lora else {}
    if lora:
        with common.private_rng(), SkipInit():
            add_lora(VoxCPM(common.replace(config, flags=cfg)), lora)
    lora_identity = {f"lora {key}": lora[key] for key in lora if key != "dropout"}
    shape = {name: getattr(cfg, name) for name in SHAPE}
    run.check(tuning="LoRA" if lora else "full", **lora_identity, **shape)
    run.check(base_model=base_checksum(base, with_weights=bool(lora)))
    if lora or not run.resumed or "pretrained_path" in run.changed_flags():  # a full tune's base may have trained on
        run.check(base_weights=f"checksum {common.checksum(weights_file(base)):x}")


def describe(cfg: Config, run: Run, model: VoxCPM, data: Data) -> None:
    parameters = sum(p.numel() for p in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    minutes = sum(len(sample.span) for sample in data.samples) * data.patch_seconds / 60
    note(f"{parameters:,} parameters, {trainable:,} trainable")
    note(f"{len(data.samples):,} clips ({minutes:.1f} minutes) to train on, {len(data.val_samples):,} held out")
    note(f"effective batch: {cfg.grad_accum_steps * WORLD} x {cfg.batch_size} clips")
    passes = cfg.num_iters * cfg.grad_accum_steps * WORLD * cfg.batch_size / len(data.samples)
    validations = 1 + math.ceil(cfg.num_iters / cfg.valid_interval) if data.val_samples else 0
    run.announce(passes, validations, cfg.warmup_steps)
    if 0 < (cfg.max_steps or 0) < cfg.num_iters:
        note(f"warning: the lr is 0 from max_steps {cfg.max_steps} to num_iters {cfg.num_iters}; raise max_steps")


# ---- Stored runs ----


def upgrade(state: Json, save: Path) -> None:
    """Write what a run of format 1 did as settings."""
    flags = state["flags"]
    if "step" not in state:  # an export
        return
    flags.update(train_on_held_out=True, language=flags.get("asr_language"))
    if flags["max_steps"] == flags["num_iters"]:
        flags["max_steps"] = None
    state["val_data"] = common.load_optional(save / "training_state.json").get("val_setup_hash")
    # Subtitles and videos are now read otherwise. With a `reader` below 3, so may any clip be.
    data = Path(flags["train_manifest"])
    files = data.rglob("*") if data.is_dir() else data.parent.glob(f"{data.stem}.*")
    suffixes = {".srt", ".vtt", *MEDIA_SUFFIXES} - {*AUDIO_SUFFIXES}
    if state.get("reader", 1) < 3 or any(file.suffix.lower() in suffixes for file in files):
        state["reread"] = ["data"]


# ---- The demo's made-up checkpoint and clips ----

DEMO_CONFIG = """
lm_config: {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4,
  num_key_value_heads: 2, vocab_size: 128, rms_norm_eps: 1.0e-5, rope_theta: 10000,
  rope_scaling: {long_factor: &ones [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], short_factor: *ones,
    original_max_position_embeddings: 512, type: longrope},
  max_position_embeddings: 512, use_mup: false, scale_emb: 1, scale_depth: 1, dim_model_base: 64,
  bos_token_id: 1, eos_token_id: 2}
encoder_config: {hidden_dim: 64, ffn_dim: 128, num_heads: 4, num_layers: 1}
dit_config: {hidden_dim: 64, ffn_dim: 128, num_heads: 4, num_layers: 1, cfm_config: {}}
dtype: float32
feat_dim: 8
residual_lm_num_layers: 1
scalar_quantization_latent_dim: 16
max_length: 512
audio_vae_config: {encoder_dim: 4, decoder_dim: 32, latent_dim: 8}
"""


def make_demo(folder: Path) -> None:
    """A tiny random model, and clips in which each word is a tone."""
    pitches = {"do": 262, "re": 294, "mi": 330, "fa": 349, "sol": 392}
    common.write(folder / "config.json", mapping(DEMO_CONFIG))
    vocab = {word: i for i, word in enumerate(["<unk>", *pitches])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = read_config(folder)
    with common.private_rng():  # whether this is cached must not change the run
        torch.manual_seed(0)
        model = VoxCPM(common.replace(config, flags=parse_args(["--overwrite"])))  # with the default flags
        common.write(folder / "model.safetensors", model.state_dict())
        common.write(folder / "audiovae.pth", {"state_dict": AudioVAE(config).state_dict()})
    for words in itertools.product(pitches, repeat=2):
        tones = []
        for word in words:
            phase_L = 2 * np.pi * pitches[word] * np.arange(5120) / 16000
            tones.append(0.5 * np.sin(phase_L))
        write_audio(folder / f"{'-'.join(words)}.wav", np.concatenate(tones), 16000)
        common.write(folder / f"{'-'.join(words)}.txt", " ".join(words).encode())


def use_demo_files(cfg: Config) -> None:
    """They serve where no base or data is given. A resumed run's copy may have left the cache."""
    note("the demo's model is random and its clips are made-up tones, so its sound is not speech")
    folder, _ = common.cached(cfg, "demo", make_demo, settings=__source__)
    if "pretrained_path" not in cfg.typed and not os.path.exists(cfg.pretrained_path or ""):
        cfg.pretrained_path = str(folder)
    if "train_manifest" not in cfg.typed and not os.path.exists(cfg.train_manifest or ""):
        cfg.train_manifest = folder


# ---- Main ----


@common.user_errors("--max_batch_tokens or --batch_size, or add --grad_checkpointing or --preset lora")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.merge or cfg.export:
        return export(cfg)
    if cfg.say is not None or cfg.say_file or cfg.say_lines:
        return say(cfg)
    if cfg.score:
        return common.print_result(score(cfg, device))
    if cfg.asr and cfg.train_manifest and cfg.train_manifest.exists():
        also_trains = cfg.typed & {"pretrained_path", "lora_path", "continue_run", "demo"}
        if not also_trains:  # then the settings of the run in --out are not meant
            cfg = common.replace(cfg, **dict.fromkeys({"language", "glob", "encoding"} - cfg.typed))
        if RANK == 0:
            transcribe(cfg, device, cfg.train_manifest)
        common.gather(None)  # the other ranks wait for the manifest
        if not also_trains:
            return print(asr_manifest(cfg.train_manifest))
    config = resolve_settings(cfg)
    shown = ["model.safetensors", "lora_weights.safetensors", "lora_config.json", *COPIED]
    with Run(cfg, device, shown, starts_from=[config.folder, cfg.lora_path]) as run:
        train(cfg, device, run, config)
    if cfg.demo and RANK == 0 and not run.stopping:
        wav = cfg.wav or common.unused_name(cfg.out / "demo.wav")
        say(common.replace(cfg, say="do mi", wav=wav, typed=cfg.typed | {"seed"}))


if __name__ == "__main__":
    main()
