"""Train Riemann, a GPT that grows up a ladder of sizes, on text and on captioned video.

    python train_riemann.py --demo
    python train_riemann.py --data-dir books/ --preset laptop
    python train_riemann.py --data-dir books/ --init-from gpt2 --preset gpu
    python train_riemann.py --data-dir books/ --stage stage1 --grow-from runs/riemann/stage0_124m --preset gpu
    python train_riemann.py --generate "It was a"

--resume continues the run. Its folder opens in transformers as a stock GPT-2. The manual is docs/riemann.md.

The file has three parts. Read `Riemann` and `train` first.

    The core   settings, data, model and loss, optimizer, evaluation, checkpoint, the CPU thread, training loop
    Options    trained weights, growth, AdamW and Muon, the quick start, held-out text, chat, sharding, CPU kernels
    The rest   using the model, GPT-2's file layout, tokenizers, reading files, video, memory, stored runs, main
"""

# Shapes: B batch, T time, C width, H heads, D head width, V vocabulary, N tokens of a batch or tensors of one shape,
# I and O a matrix's inputs and outputs, K candidates, F frames, S a frame's side

import copy
import functools
import glob
import itertools
import json
import math
import os
import re
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

# ---- Settings ----


class Stage(NamedTuple):
    """One rung of the ladder."""

    width: int
    layers: int
    positions: int
    batch_size: int  # this and the rest are defaults, which flags override
    grad_accum: int
    seq_len: int
    grad_checkpointing: bool


LADDER = {
    "tiny0": Stage(64, 2, 256, 8, 1, 128, False),
    "tiny1": Stage(128, 4, 256, 8, 1, 128, False),
    "stage0_124m": Stage(768, 12, 1024, 4, 8, 1024, False),
    "stage1": Stage(1024, 24, 1024, 4, 16, 1024, False),
    "stage2": Stage(1536, 24, 1024, 4, 16, 1024, True),
    "stage3": Stage(2048, 28, 2048, 2, 32, 2048, True),
    "stage4": Stage(2560, 32, 2048, 2, 32, 2048, True),
    "stage5": Stage(4096, 32, 2048, 1, 64, 2048, True),
    "stage6": Stage(5120, 40, 2048, 1, 64, 2048, True),
    "stage7": Stage(7168, 48, 2048, 1, 128, 2048, True),
    "stage8": Stage(8192, 80, 2048, 1, 128, 2048, True),
    "stage9": Stage(12288, 96, 2048, 1, 128, 2048, True),
}
PRESETS: dict[str, Json] = {
    "laptop": dict(
        stage="tiny1",
        layers=2,
        tokenizer="bpe:2048",
        optimizer="muon",
        quick_start=True,
        lr=1e-2,
        head_lr_mult=0.15,
        schedule="sqrt",
        warmup=20,
        batch_size=16,
        dropout=0.0,
        shuffle=True,
        epochs=100,
        max_steps=2000,
        val_frac=0.02,
        eval_every=250,
        log_every=50,
        no_cpu_accel=True,
    ),
    "gpu": dict(
        no_cpu_accel=True,
        shuffle=True,
        lr=1e-4,
        warmup=50,
        val_frac=0.01,
    ),
    "demo": dict(
        stage="tiny0",
        tokenizer="bpe:512",
        lr=5e-3,
        warmup=10,
        dropout=0.0,
        shuffle=True,
        epochs=100,
        max_steps=400,
        val_frac=0.02,
        multimodal=True,
        multimodal_every=5,
        log_every=20,
        max_new=100,
        no_cpu_accel=True,
    ),
}
# List here any new flag that changes what the model computes. A resume must keep it, and --init-from inherits it.
SHAPE: tuple[str, ...] = ()
OPENPEER = "OpenPeerAI/OpenPeerLLM"  # where stage 0 starts by default, as in the original
SCHEDULES = ("cosine", "linear", "sqrt", "constant")
HEAD_WIDTH = 64
GPT2_VOCAB = 50257
FRAMES = 8  # of each video clip
FRAME_SIDE = 64
MAX_CAPTION = 256  # tokens
MAX_CLIP_MINUTES = 30


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(common.Script(Path(__file__), __source__, "train_riemann.py", upgrade), __doc__, PRESETS)
    add = flags.add
    add("--checkpoint-root", None, "short for --out ROOT/STAGE (default: runs/riemann)", Path)
    add("--save-every", 500, "optimizer steps between checkpoints", low=1)
    add("--cpu-threads", None, "threads for CPU arithmetic (default: all cores, or 1 under torchrun)", int, low=1)
    add("--num-workers", 2, "threads that tokenize", low=0)
    flags.group("data")  # the readers see these flags, and a change to one encodes the data again
    add("--data-dir --data", None, "a text, JSON Lines or Parquet file, or a folder of them (default: data)", Path)
    add("--glob", None, "read only these files, such as '**/*.md'; repeatable", common.location, action="append")
    add("--text-key", "text", "the field of a record that holds its text; '' reads any file as plain text")
    add("--chat", False, 'learn to reply, from records of {"prompt", "response"} or {"messages"}')
    add("--chat-weights", True, 'a reply with "weight": 0 is only context')
    add("--cut-chats", False, "cut a long conversation every --seq-len tokens, even if a reply loses its prompt")
    add("--val-frac", 0.0, "without --val-data, the fraction that is held out", low=0, high=1, fixed=True)
    add("--val-blocks", 20, "hold out this many blocks, spread over the text; 1 is its tail", low=1, fixed=True)
    flags.group("tokenizer and validation")
    add("--tokenizer", "gpt2", "a hub id or folder; bpe:N learns N tokens from the data", common.location, fixed=True)
    add("--val-data", None, "validate on this file or folder, and train on the rest of --data-dir", Path)
    add("--val-batches", 50, "micro-batches in a validation, at the run's first --batch-size; 0 is all", low=0)
    add("--eval-every", 100, "optimizer steps between validations", low=1)
    flags.group("model")
    add("--stage", "stage0_124m", "the model size, from --list-stages; with --init-from, that model's", stage_name)
    add("--width", None, "the model's width, in channels (default: the stage's)", int, low=1)
    add("--layers", None, "transformer layers (default: the stage's)", int, low=1)
    add("--heads", None, f"attention heads (default: one for every {HEAD_WIDTH} channels)", int, low=1)
    add("--init-from", None, "start from this GPT-2 or OpenPeerLLM: a hub id or folder", common.location, fixed=True)
    add("--grow-from", None, "start from this smaller model, grown with the same logits", common.location, fixed=True)
    add("--no-pretrained-init", False, "start stage 0 from random weights, not OpenPeerLLM's", fixed=True)
    add("--quick-start", False, "start a new model from bigram counts, and attending to nearby tokens", fixed=True)
    add("--dropout", 0.1, "dropout on attention weights and residual branches", low=0, high=1)
    flags.group("training")
    add("--max-steps --steps", None, "end after this many optimizer steps (default: when the epochs end)", int, low=0)
    add("--epochs", 1, "passes over the corpus", low=1)
    add("--shuffle", False, "take the sequences in a new random order each epoch")
    add("--carry-over", True, "begin each epoch with the tokens that the one before left over")
    add("--batch-size", None, "sequences in a micro-batch (default: the stage's)", int, low=1)
    add("--grad-accum", None, "micro-batches in an optimizer step, on each rank (default: the stage's)", int, low=1)
    add("--seq-len", None, "tokens in a sequence, also for --score (default: the stage's)", int, low=2)
    add("--grad-checkpointing", None, "recompute activations to save memory (default: the stage's)", bool)
    add("--optimizer", "adafactor", "muon uses AdamW for the embeddings", choices=["adafactor", "adamw", "muon"])
    add("--lr", None, "peak learning rate (default: 3e-4; for Adafactor 0, its relative step)", float, low=0)
    add("--embedding-lr-mult", 1.0, "with adamw or muon: the embeddings' learning rate divided by --lr", low=0)
    add("--head-lr-mult", 1.0, "with adamw or muon: the output layer's learning rate divided by --lr", low=0)
    add("--weight-decay", 0.1, "with adamw or muon: decoupled weight decay of the matrices", low=0)
    add("--schedule", "cosine", "how --lr falls to 0; sqrt drops early, then linearly", choices=SCHEDULES)
    add("--warmup", 0, "optimizer steps over which --lr rises", low=0)
    add("--clip", 0.0, "clip the gradient to this norm; 0 is never", low=0)
    add("--fsdp", False, "under torchrun, with adafactor: shard weights, gradients and optimizer state")
    flags.group("the CPU thread")
    add("--no-cpu-accel", False, "keep every micro-batch on the main device")
    add("--force-cpu-accel", False, "run the thread even when the main device is the CPU")
    add("--cpu-micro-step-every", 4, "every Nth micro-batch goes to the thread", low=1)
    flags.group("video")
    add("--multimodal", None, "also take steps on captioned clips (default: with --multimodal-data)", bool)
    add("--multimodal-every", 50, "a video step follows every Nth step", low=1)
    add("--multimodal-data", None, 'JSON Lines of {"video": path, "prompt": caption}', Path)
    flags.group("actions")
    add("--generate", None, "continue this text, or reply to it, with the model in --out", nargs="?", const="")
    add("--score", None, "print the model's loss on this file or folder, as JSON", Path)
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)
    add("--list-stages", False, "show the model sizes and which fit this machine")
    flags.group("using the model")
    add("--video", None, "with --generate: caption this clip", Path)
    add("--num-samples", 1, "texts to generate", low=1)
    add("--max-new", 200, "tokens to generate", low=0)
    add("--temperature", 0.8, "the sampling temperature; 0 is greedy", low=0)
    add("--top-k", 50, "sample among this many likeliest tokens; 0 is all", low=0)
    add("--top-p", 1.0, "sample among the likeliest tokens that add up to this probability", low=0, at_most=1)
    cfg = flags.parse(argv, find_run)
    fill_defaults(cfg)
    settle_conflicts(cfg)
    return cfg


def resolve_settings(cfg: Config, run: Run, source: Path | None, tokenizer: "Tokenizer") -> None:
    """Fill in what depends on the first weights. After this, the settings never change."""
    cfg.vocab = tokenizer.size
    if source:
        inherit_sizes(cfg, run, source)
    if cfg.width % cfg.heads:
        raise UserError(f"a width of {cfg.width} cannot be split into {cfg.heads} heads; give --heads that divides it")
    if "seq_len" not in cfg.typed:
        cfg.seq_len = min(cfg.seq_len, cfg.positions)
    if cfg.seq_len > cfg.positions:
        raise UserError(f"--seq-len {cfg.seq_len}: the model has {cfg.positions} positions; give no more than that")


# ---- Data ----


@dataclass
class Data:
    """The corpus as token ids, memory-mapped. In chat data, a token that is not a target is stored as ~id."""

    tokenizer: "Tokenizer"
    train_tokens: np.ndarray
    val_tokens: np.ndarray
    sequences: int  # in an epoch
    frames: np.ndarray  # of each video clip
    captions: list[list[int]]


def load_data(cfg: Config, run: Run, corpus: "Corpus", tokenizer: "Tokenizer") -> Data:
    frames, captions, clips_crc = load_clips(cfg) if cfg.multimodal else (np.zeros(0), [], 0)
    tokens, facts = encode_files(cfg, corpus, tokenizer)
    train_tokens, val_tokens = split_tokens(cfg, corpus, tokens, tokenizer)
    sequences = len(train_tokens) // cfg.seq_len
    accum = cfg.grad_accum * WORLD
    batch_count = math.ceil(sequences / cfg.batch_size) * cfg.epochs
    if not sequences or (batch_count < accum and cfg.max_steps != 0):
        problem = f"{len(train_tokens):,} tokens do not fill a step of {accum} x {cfg.batch_size} x {cfg.seq_len}"
        raise UserError(f"{corpus.path}: {problem}; add text, or lower --grad-accum, --batch-size or --seq-len")

    run.check(
        tokenizer=f"{tokenizer.core.get_vocab_size():,} tokens with checksum {tokenizer.checksum:x}",
        data=f"{len(tokens):,} tokens with checksum {facts['checksum']:x}",
        multimodal_data=f"{len(captions)} clips with checksum {clips_crc:x}",
    )
    note(f"{len(train_tokens):,} tokens to train on, {np.count_nonzero(val_tokens >= 0):,} held out")
    caption_ids = tokenizer.encode(captions)
    if cut := sum(len(ids) > MAX_CAPTION for ids in caption_ids):
        note(f"{cut} caption(s) are cut to {MAX_CAPTION} tokens")
    caption_ids = [ids[:MAX_CAPTION] for ids in caption_ids]
    return Data(tokenizer, train_tokens, val_tokens, sequences, frames, caption_ids)


def micro_batches(cfg: Config, sequences: int, seen: int) -> Iterator[np.ndarray]:
    """The sequence numbers of each micro-batch, after `seen` sequences of all epochs. An epoch's last may be short."""
    for epoch in range(seen // sequences, cfg.epochs):
        order = np.arange(sequences)
        if cfg.shuffle:
            order = np.random.default_rng([cfg.seed, epoch]).permutation(sequences)
        if cfg.carry_over:  # the numbers run on past the end of the text, which `cut_sequences` joins to its start
            order += epoch * sequences
        for first in range(max(0, seen - epoch * sequences), sequences, cfg.batch_size):
            yield order[first : first + cfg.batch_size]


def cut_sequences(tokens: np.ndarray, numbers: np.ndarray, T: int) -> Tensor:
    """Sequence n is the T tokens from n * T on."""
    places_BT = (numbers[:, None] * T + np.arange(T)) % len(tokens)
    return torch.from_numpy(tokens[places_BT].astype(np.int64))


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[Tensor]  # this rank's, still on the CPU, since the CPU thread may take one
    seen: int  # sequences of all epochs, once the step is taken


def step_batches(cfg: Config, data: Data, seen: int) -> Iterator[Step]:
    """The data of each remaining step. The ranks take the micro-batches in turn."""
    stream = micro_batches(cfg, data.sequences, seen)
    while drawn := list(itertools.islice(stream, cfg.grad_accum * WORLD)):
        seen += sum(map(len, drawn))
        batches = [cut_sequences(data.train_tokens, numbers, cfg.seq_len) for numbers in drawn[RANK::WORLD]]
        yield Step(batches, seen)


# ---- Model and loss ----

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # while generating: each layer's keys and values
TANH_GELU = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS: Json = {"gelu": F.gelu, "gelu_new": TANH_GELU, "gelu_pytorch_tanh": TANH_GELU, "relu": F.relu}
NO_LOSS = -100  # the target that cross_entropy ignores


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return fast_linear(self, x)  # nn.Linear's result, faster on some CPUs


class Layer(nn.Module):
    """GPT-2's layer: causal self-attention and an MLP, each after a LayerNorm."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        C = cfg.width
        self.input_layernorm = nn.LayerNorm(C)
        self.post_attention_layernorm = nn.LayerNorm(C)
        # Query, key and value stay apart, because Adafactor keeps its statistics for each tensor.
        self.attention = nn.ModuleDict({name: Linear(C, C) for name in ("query", "key", "value", "out")})
        self.mlp = nn.ModuleDict()
        self.mlp["dense_h_to_4h"] = Linear(C, 4 * C)
        self.mlp["dense_4h_to_h"] = Linear(4 * C, C)
        self.activation = ACTIVATIONS[cfg.activation]
        self.head_width = C // cfg.heads
        self.dropout = cfg.dropout
        self.attention_fn: Callable = blocked_attention  # F.scaled_dot_product_attention, faster on a CPU

    def drop(self, x: Tensor) -> Tensor:
        return fast_dropout(x, self.dropout, self.training)  # F.dropout, faster on a CPU

    def attend(self, q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        causal = q_BHTD.shape[2] > 1  # while generating, the one new position sees all the cached ones
        return self.attention_fn(q_BHTD, k_BHTD, v_BHTD, dropout_p=dropout, is_causal=causal)

    def split_heads(self, x_BTC: Tensor) -> Tensor:
        return x_BTC.unflatten(2, (-1, self.head_width)).transpose(1, 2)

    def forward(self, x_BTC: Tensor, cache: Cache | None = None, start: int = 0) -> Tensor:
        normed_BTC = self.input_layernorm(x_BTC)
        q_BHTD = self.split_heads(self.attention["query"](normed_BTC))
        k_BHTD = self.split_heads(self.attention["key"](normed_BTC))
        v_BHTD = self.split_heads(self.attention["value"](normed_BTC))
        if cache is not None:
            if start:
                k_BHTD = torch.cat([cache[self][0], k_BHTD], dim=2)
                v_BHTD = torch.cat([cache[self][1], v_BHTD], dim=2)
            cache[self] = k_BHTD, v_BHTD
        mixed_BTC = self.attend(q_BHTD, k_BHTD, v_BHTD).transpose(1, 2).flatten(2)
        x_BTC = x_BTC + self.drop(self.attention["out"](mixed_BTC))

        hidden = self.activation(self.mlp["dense_h_to_4h"](self.post_attention_layernorm(x_BTC)))
        return x_BTC + self.drop(self.mlp["dense_4h_to_h"](hidden))


class Head(nn.Linear):
    """The output layer. It gives the logits; or, with targets, the loss, so that the two are compiled as one."""

    def forward(self, x_NC: Tensor, targets_N: Tensor | None = None) -> Tensor:
        logits_NV = fast_linear(self, x_NC)
        if targets_N is None:
            return logits_NV
        return F.cross_entropy(logits_NV.float(), targets_N)


class Riemann(nn.Module):
    """GPT-2 with an untied head. `cfg` holds the run's settings, when training and when generating."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(cfg.vocab, cfg.width)
        self.position_embeddings = nn.Embedding(cfg.positions, cfg.width)
        self.layers = nn.ModuleList(Layer(cfg) for _ in range(cfg.layers))
        self.final_layernorm = nn.LayerNorm(cfg.width)
        self.lm_head = Head(cfg.width, cfg.vocab, bias=False)
        self.grad_checkpointing = False
        for module in self.modules():  # to initialise a new Linear or Embedding otherwise, do so after this loop
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def embed(self, ids_BT: Tensor, prefix_BC: Tensor | None = None) -> Tensor:
        """The tokens' embeddings, after a video clip's if there is one."""
        x_BTC = self.word_embeddings(ids_BT)
        return x_BTC if prefix_BC is None else torch.cat([prefix_BC[:, None], x_BTC], dim=1)

    def hidden(self, x_BTC: Tensor, cache: Cache | None = None, start: int = 0) -> Tensor:
        """The final states. While generating, `start` is the position of the first embedding."""
        x_BTC = x_BTC + self.position_embeddings.weight[start : start + x_BTC.shape[1]]
        for layer in self.layers:
            if self.grad_checkpointing and self.training:
                x_BTC = checkpoint(layer, x_BTC, use_reentrant=False)
            else:
                x_BTC = layer(x_BTC, cache, start)
        return self.final_layernorm(x_BTC)

    def forward(self, ids_BT: Tensor, prefix_BC: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean loss of every token that has something before it, and the final states.

        Validation and --score call this too, so a term for training alone belongs in `_extra_losses`.
        """
        is_prompt_BT = ids_BT < 0  # only in chat data
        inputs_BT = torch.where(is_prompt_BT, ~ids_BT, ids_BT)[:, :-1]
        targets_BT = ids_BT.masked_fill(is_prompt_BT, NO_LOSS)
        if prefix_BC is None:
            targets_BT = targets_BT[:, 1:]
        hidden_BTC = self.hidden(self.embed(inputs_BT, prefix_BC))
        hidden_NC = hidden_BTC.flatten(0, 1)
        targets_N = targets_BT.flatten()
        if ids_BT.is_cpu and is_prompt_BT.any():  # prompts need no logits; a GPU would stall to leave them out
            hidden_NC = hidden_NC[targets_N != NO_LOSS]
            targets_N = targets_N[targets_N != NO_LOSS]
        return self.lm_head(hidden_NC, targets_N), hidden_BTC


def _extra_losses(cfg: Config, model: Riemann, hidden_BTC: Tensor, ids_BT: Tensor, step: int) -> dict[str, Tensor]:
    """Terms that only training adds to a text micro-batch's loss, on any thread. Each is logged by its name. Example:

    return {"z_loss": 1e-4 * min(1, step / 100) * model.lm_head(hidden_BTC).float().logsumexp(-1).square().mean()}
    """
    return {}


def training_loss(cfg: Config, model: Riemann, ids_BT: Tensor, step: int) -> tuple[Tensor, Json]:
    """A micro-batch's part of the step's whole loss, and of each term by name. The ranks' parts are summed."""
    accum = cfg.grad_accum * WORLD
    loss, hidden_BTC = model(ids_BT)
    terms = _extra_losses(cfg, model, hidden_BTC, ids_BT, step)
    named = dict(loss=loss, **terms)
    logged = {name: term.detach() / accum for name, term in named.items()}
    return sum(terms.values(), loss) / accum, logged


class VideoPrefix(nn.Module):
    """Turns a clip into one embedding. Its two parts may live on different devices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame_encoder = nn.Sequential()
        for I, O in itertools.pairwise((3, 16, 32, 64, 64)):
            halve = nn.Conv2d(I, O, 3, stride=2, padding=1)
            self.frame_encoder.extend([halve, nn.GroupNorm(4, O), nn.GELU()])
        features = 64 * (FRAME_SIDE // 16) ** 2
        self.frame_encoder.extend([nn.Flatten(), nn.LayerNorm(features)])
        self.to_lm = nn.Linear(features, width)

    def forward(self, frames_FSS3: np.ndarray) -> Tensor:
        weight = next(self.frame_encoder.parameters())
        frames_F3SS = torch.tensor(frames_FSS3).permute(0, 3, 1, 2)
        pixels_F3SS = frames_F3SS.to(weight) / 127.5 - 1
        features = self.frame_encoder(pixels_F3SS).mean(0, keepdim=True)
        return self.to_lm(features.to(self.to_lm.weight.device))


def make_adapter(cfg: Config, device: Device) -> nn.Module:
    """The video prefix, with its frame encoder off the main device. Without video, a module with no weights."""
    if not cfg.multimodal:
        return nn.Module()
    adapter = VideoPrefix(cfg.width).to(device.torch)
    if device.precision != "fp16":  # the loss scaler does not wait for its copy to another device
        spare_gpu = device.type == "cuda" and WORLD == 1 and torch.cuda.device_count() > 1
        adapter.frame_encoder.to("cuda:1" if spare_gpu else "cpu")
    return adapter


# ---- Optimizer ----


def make_optimizer(cfg: Config, model: Riemann, adapter: nn.Module) -> Optimizer:
    """A group may have an `lr_mult`, by which the training loop multiplies the learning rate."""
    params = [*model.parameters(), *adapter.parameters()]
    if cfg.optimizer == "adafactor":
        return ShardedAdafactor(params) if cfg.fsdp else Adafactor(params)
    return make_adamw_or_muon(cfg, model, params)


def learning_rate(cfg: Config, step: int, steps: int) -> float | None:
    """The learning rate of the update that follows `step` finished ones. None is Adafactor's relative step."""
    if not cfg.lr and cfg.optimizer == "adafactor":
        return None
    if step < cfg.warmup:
        return cfg.lr * (step + 1) / cfg.warmup
    if cfg.schedule == "constant":
        return cfg.lr
    decay_steps = max(1, steps - cfg.warmup)
    if cfg.schedule == "cosine":
        return cfg.lr * (1 + math.cos(math.pi * (step - cfg.warmup) / decay_steps)) / 2
    linear = cfg.lr * (steps - step) / decay_steps
    if cfg.schedule == "sqrt":  # the early drop makes the model good long before the run ends
        return linear * min(1, math.sqrt(50 / (step + 1)))
    return linear


def relative_rate(step: int) -> float:
    return min(1e-6 * step, step**-0.5)


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018) as transformers has it, but batched, and inside the gradients' own memory.

    With an lr of None the step is relative: it warms up by 1e-6 an update, and scales with each tensor's size.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        super().__init__(params, {"lr": None})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    alike[p.shape, p.device, state["step"]].append(p)
            for params in alike.values():
                budget = 1 << 20 if params[0].is_cpu else 1 << 27  # a batch saves launches, but must fit a CPU's cache
                size = max(1, budget // params[0].numel())
                for first in range(0, len(params), size):
                    self.update(params[first : first + size], group["lr"])

    def update(self, params: list, lr: float | None) -> None:
        """One step for N tensors of one shape."""
        shape = params[0].shape
        states = [self.state[p] for p in params]
        weights = [self.own_rows(p) for p in params]
        grad = stack([self.own_rows(p.grad) for p in params])
        if len(shape) < 2:
            grad *= running_mean(states, "square", grad.square()).rsqrt()
        else:  # a matrix's second moment is estimated from the means of its rows and of its columns
            O, I = shape[-2:]
            column_sums_NI = self.sum_over_ranks(grad.square().sum(-2))
            column_NI = running_mean(states, "column", column_sums_NI / O)
            row_NO = running_mean(states, "row", grad.norm(dim=-1).square() / I)
            mean_N1 = self.sum_over_ranks(row_NO.sum(-1, keepdim=True)) / O
            grad *= (row_NO / mean_N1).rsqrt()[..., None]
            grad *= column_NI.rsqrt()[..., None, :]
        lr_N: Tensor | float | None = lr
        if lr_N is None:
            scale_N = self.rms(stack(weights), shape).clamp(min=1e-3)
            lr_N = relative_rate(states[0]["step"]) * scale_N
        size_N = -lr_N / self.rms(grad, shape).clamp(min=1)
        for weight, direction, size in zip(weights, grad, size_N, strict=True):
            weight.addcmul_(direction, size)

    def own_rows(self, tensor: Tensor) -> Tensor:
        """All of them. `ShardedAdafactor` replaces this method and the next."""
        return torch.atleast_1d(tensor)

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        return partial

    def rms(self, stacked: Tensor, shape: torch.Size) -> Tensor:
        """Of each stacked tensor. It goes row by row, since one float32 sum of millions of squares loses digits."""
        squares_N = stacked.norm(dim=-1, keepdim=True).square().flatten(1).sum(1)
        return (self.sum_over_ranks(squares_N) / shape.numel()).sqrt()


def running_mean(states: list[Json], name: str, square: Tensor) -> Tensor:
    """Update one statistic of each of the stacked tensors, and return them stacked."""
    step = states[0]["step"]
    mean = stack([state[name] for state in states]) if step > 1 else torch.zeros_like(square)
    mean.lerp_(square + 1e-30, step**-0.8)
    for state, own in zip(states, mean, strict=True):
        state[name] = own
    return mean


def stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]  # a lone tensor needs no copy


# ---- Evaluation ----


@torch.no_grad()
def evaluate(model: Riemann, batches: Iterable[np.ndarray], device: Device) -> tuple[float, int]:
    """The mean loss in nats a token, and the number of targets, over the batches of all ranks."""
    nats = count = 0.0
    for ids_BT in batches:
        if not device.compiling:  # leave out the padding after the last target; but compiled code wants one shape
            has_target_T = (ids_BT >= 0).any(0)
            last = np.flatnonzero(has_target_T).max(initial=1)
            ids_BT = ids_BT[:, : last + 1]
        with device.autocast(cache=False):
            loss, _ = model(device.put(ids_BT.astype(np.int64)))
        if targets := int((ids_BT[:, 1:] >= 0).sum()):
            nats += loss.item() * targets
            count += targets
    nats, count = common.total([nats, count])
    return nats / max(1, count), int(count)


def validate(cfg: Config, model: Riemann, data: Data, device: Device, run: Run) -> float:
    """Log the held-out loss and a sample. Returns that loss, or infinity if a stop signal came first."""
    val_loss = math.inf
    T = min(cfg.seq_len, len(data.val_tokens))  # a split shorter than a sequence is one short sequence
    rows_BT = data.val_tokens[: len(data.val_tokens) // T * T].reshape(-1, T)
    limit = cfg.val_batches * run.state["first_batch_size"]  # so a later --batch-size does not change the loss
    if 0 < limit < len(rows_BT):
        in_order = cfg.chat or cfg.val_blocks == 1  # held-out chats are shuffled already
        numbers = np.arange(limit)
        rows_BT = rows_BT[numbers if in_order else numbers * len(rows_BT) // limit]
    batches = [rows_BT[first : first + cfg.batch_size] for first in range(0, len(rows_BT), cfg.batch_size)]
    batches += [np.full((1, T), ~0)] * (-len(batches) % WORLD)  # sharded ranks must all run as many; these have no loss
    model.eval()
    with run.evaluation():
        val_loss, _ = evaluate(model, run.shard(batches), device)
        text = "" if cfg.fsdp else preview(cfg, model, rows_BT[0], data.tokenizer, device)
        run.log(val_loss=val_loss, sample=text)
    if cfg.fsdp:
        model.reshard()  # type: ignore[operator]
    model.train()
    return val_loss


# ---- Checkpoint ----


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizer and RNG state. A new JSON field is saved and restored too."""

    tokens_seen: int = 0  # the data position, over all epochs
    clip_cursor: int = 0  # video steps so far
    trained_len: int = 0  # the most positions ever trained on; later ones are untrained


def save_checkpoint(
    cfg: Config, run: Run, data: Data, model: Riemann, adapter: nn.Module, optimizer: Optimizer, state: TrainState
) -> None:
    """A fork's tensors are saved as they are. Only --export finds out whether it is still a GPT-2."""
    optimizer.zero_grad()  # makes room for the copy in GPT-2's layout
    as_gpt2 = cfg.script.path.name == cfg.script.stock_name and has_gpt2_tensors(cfg, model)
    files = model_files(cfg, model, adapter, data.tokenizer, as_gpt2)
    files["training_state.json"] = {"stage": cfg.stage, "global_step": run.step, **vars(state)}
    files["optimizer.pt"] = optimizer.state_dict()
    run.save(files)


def load_checkpoint(
    cfg: Config, run: Run, data: Data, source: Path | None, adapter: nn.Module, optimizer: Optimizer
) -> TrainState:
    """Give a resumed run its optimizer, adapter and state back. `first_model` has loaded the weights from `source`."""
    run.check(**{name: getattr(cfg, name) for name in SHAPE})
    run.check(optimizer=type(optimizer).__name__.removeprefix("Sharded"))
    saved = common.load_optional(source / "training_state.json") if source else {}
    positions: int = read_architecture(cfg, source)["positions"] if source else 0  # before any growth
    state = TrainState(trained_len=saved.get("trained_len", positions))
    if run.resumed:
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
        common.restore_optimizer(optimizer, common.load(run.resumed / "optimizer.pt"))
        if cfg.multimodal:
            adapter.load_state_dict(common.load(run.resumed / "adapter.safetensors"))
    run.state.setdefault("first_batch_size", cfg.batch_size)
    run.validates_on(zlib.crc32(data.val_tokens.data), "val_batches", "seq_len")
    return state


# ---- The CPU thread ----


class CpuThread:
    """A mirror of the model that takes micro-batches on the CPU, one at a time, while the main device carries on."""

    def __init__(self, model: Riemann) -> None:
        self.model = model
        self.mirror = copy.deepcopy(model).cpu()
        self.executor = ThreadPoolExecutor(max_workers=1)
        self.jobs: list[Future[Json]] = []

    def submit(self, cfg: Config, ids_BT: Tensor, step: int, seed: int) -> None:
        """Start a micro-batch, as soon as the one before has ended."""
        if self.jobs:
            self.jobs[-1].result()
        self.jobs.append(self.executor.submit(self.work, cfg, ids_BT, step, seed))

    def work(self, cfg: Config, ids_BT: Tensor, step: int, seed: int) -> Json:
        THIS_THREAD.generator = torch.Generator().manual_seed(seed)  # so the main thread cannot disturb its dropout
        micro_loss, logged = training_loss(cfg, self.mirror, ids_BT, step)
        micro_loss.backward()
        return logged

    def collect(self, device: Device) -> Json:
        """Add the mirror's gradients to the model's, and return its part of the losses. Its errors are raised here."""
        losses: Any = Counter()
        for job in self.jobs:
            losses.update(job.result())
        self.jobs = []
        for p, mirrored in zip(self.model.parameters(), self.mirror.parameters(), strict=True):
            if mirrored.grad is not None:
                p.backward(device.scaler.scale(mirrored.grad.to(p.device)))
        self.mirror.zero_grad()
        return {name: loss.to(device.torch) for name, loss in losses.items()}

    def sync(self) -> None:
        """Copy the updated weights to the mirror."""
        self.mirror.load_state_dict(self.model.state_dict())


def start_thread(cfg: Config, model: Riemann, device: Device) -> CpuThread | None:
    if cfg.no_cpu_accel or cfg.fsdp or (device.type == "cpu" and not cfg.force_cpu_accel):
        return None
    note("the CPU takes some of the micro-batches; with a fast GPU, --no-cpu-accel is faster")
    check_memory(common.replace(cfg, grad_checkpointing=False), "cpu", "--no-cpu-accel turns the CPU thread off")
    return CpuThread(model)


# ---- Training loop ----


def build_model(cfg: Config, run: Run, source: Path | None, data: Data) -> tuple[Riemann, CpuThread | None]:
    """The model on its device, ready to train; and the CPU thread, if there is to be one."""
    device = run.device
    check_memory(cfg, device.type, "see --list-stages")
    model = first_model(cfg, run, source)
    if cfg.quick_start and source is None and not (cfg.fsdp and RANK):
        rows_BT = data.train_tokens[: data.sequences * cfg.seq_len].reshape(-1, cfg.seq_len)
        quick_start(model, rows_BT)
    note(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    if cfg.fsdp:
        shard(model, device)
    thread = start_thread(cfg, model, device)
    model.to(device.torch)
    model.grad_checkpointing = cfg.grad_checkpointing
    device.compile([*model.layers, model.lm_head])
    return model, thread


def plan_steps(cfg: Config, data: Data, state: TrainState, step: int) -> int:
    """Print the size of the job, and return the step at which it ends."""
    accum = cfg.grad_accum * WORLD
    sequences = data.sequences
    epoch, used = divmod(state.tokens_seen // cfg.seq_len, sequences)
    later_epochs = (cfg.epochs - epoch - 1) * math.ceil(sequences / cfg.batch_size)
    batches_left = max(0, math.ceil((sequences - used) / cfg.batch_size) + later_epochs)
    last_step = step + batches_left // accum
    note(f"effective batch: {accum} x {cfg.batch_size} sequences of {cfg.seq_len} tokens")
    if cfg.max_steps is not None and cfg.max_steps <= last_step:
        return cfg.max_steps
    if cfg.max_steps is not None:
        note(f"the --epochs end at step {last_step}, before --max-steps {cfg.max_steps}")
    if batches_left % accum:
        note(f"the last {batches_left % accum} micro-batch(es) do not fill a step, and are not used")
    return last_step


def forward_and_backward(cfg: Config, run: Run, model: Riemann, thread: CpuThread | None, batches: list) -> Json:
    """Accumulate one step's gradients. Returns this rank's part of the loss and of any extra terms, by name."""
    device = run.device
    losses: Any = Counter()  # summed on the device: .item() would stall a GPU
    for micro_step, ids_BT in enumerate(batches, run.step * cfg.grad_accum + 1):
        if thread and micro_step % cfg.cpu_micro_step_every == 0:
            seed = hash((cfg.seed, RANK, micro_step)) % 2**32
            thread.submit(cfg, ids_BT, run.step, seed)
            continue
        with device.autocast(cache=False):  # the cache would hold a half-precision copy of every weight
            micro_loss, logged = training_loss(cfg, model, device.put(ids_BT), run.step)
        device.scaler.scale(micro_loss * WORLD if cfg.fsdp else micro_loss).backward()  # FSDP averages over the ranks
        losses.update(logged)
    run.count({"cpu_micro_steps": len(thread.jobs) if thread else 0})
    if thread:
        losses.update(thread.collect(device))
    return losses


def reduce_and_clip(cfg: Config, device: Device, optimizer: Optimizer) -> Tensor:
    """Make the gradients ready for an update. Returns their norm before any clipping."""
    device.reduce_and_unscale(optimizer)
    norm = device.gradient_norm(optimizer)
    if cfg.clip:
        nn.utils.clip_grads_with_norm_(common.parameters_of([optimizer]), cfg.clip, norm)
    return norm


def video_step(
    cfg: Config, run: Run, data: Data, model: Riemann, adapter: nn.Module, optimizer: Optimizer, clip: int
) -> None:
    """One more update, on one captioned clip. Every rank takes the same clip."""
    device = run.device
    model.zero_grad()
    ids_BT = device.put(torch.tensor([data.captions[clip]]))
    with device.autocast(cache=False), torch.compiler.set_stance("force_eager"):  # each caption has its own length
        loss, _ = model(ids_BT, adapter(data.frames[clip]))
        # As in the original loop, it weighs as much as one micro-batch.
        device.scaler.scale(loss / (cfg.grad_accum * WORLD) / WORLD).backward()
    if reduce_and_clip(cfg, device, optimizer).isfinite():
        optimizer.step()
        run.log(multimodal_loss=loss.item())
    else:
        note("warning: a non-finite video step is skipped")
    device.scaler.update()
    adapter.zero_grad()


def train(cfg: Config, device: Device, run: Run) -> None:
    run.check(stage=cfg.stage, chat=cfg.chat)
    corpus = find_corpus(cfg)
    source, tokenizer = find_start(cfg, run, corpus)
    resolve_settings(cfg, run, source, tokenizer)
    data = load_data(cfg, run, corpus, tokenizer)
    model, thread = build_model(cfg, run, source, data)
    adapter = make_adapter(cfg, device)
    optimizer = make_optimizer(cfg, model, adapter)
    state = load_checkpoint(cfg, run, data, source, adapter, optimizer)
    loader = device.prefetch(step_batches(cfg, data, state.tokens_seen // cfg.seq_len))

    run.start(plan_steps(cfg, data, state, run.step))
    announce_plan(cfg, run, data)
    while True:
        if len(data.val_tokens) >= 2 and run.evaluation_due(cfg.eval_every):
            val_loss = validate(cfg, model, data, device, run)
            if run.step > 0:
                run.keep_if_best(val_loss)
        if run.save_due(scheduled=run.step % cfg.save_every == 0):  # also at a new best, and at a stop or the end
            save_checkpoint(cfg, run, data, model, adapter, optimizer, state)
        if run.finished:
            return

        step = next(loader)
        model.zero_grad()
        losses = forward_and_backward(cfg, run, model, thread, step.batches)

        lr = learning_rate(cfg, run.step, run.steps)
        for group in optimizer.param_groups:
            group["lr"] = None if lr is None else lr * group.get("lr_mult", 1)
        if run.record_if_finite(reduce_and_clip(cfg, device, optimizer), **losses):
            optimizer.step()
        device.scaler.update()
        if lr is None:  # for the log
            updates = [own.get("step", 1) for own in optimizer.state.values()]
            lr = relative_rate(max(updates, default=1))

        run.step += 1
        state.tokens_seen = step.seen * cfg.seq_len
        state.trained_len = max(state.trained_len, cfg.seq_len - 1)
        if cfg.multimodal and run.step % cfg.multimodal_every == 0:
            video_step(cfg, run, data, model, adapter, optimizer, clip=state.clip_cursor % len(data.captions))
            state.clip_cursor += 1
        if thread:
            thread.sync()
        tokens = sum(ids_BT.numel() for ids_BT in step.batches)
        run.end_step({"tokens_s": tokens}, lr=lr, cpu_micro_steps=lambda: round(run.window["cpu_micro_steps"]))


# ======================================================================================================================
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================

# ---- Flags that depend on each other ----


def stage_name(text: str) -> str:
    name = f"stage{text}" if text.isdigit() else text
    name = "stage0_124m" if name == "stage0" else name
    if name not in LADDER:
        raise UserError(f"--stage {text}: no such stage; choose one of {', '.join(LADDER)}")
    return name


def find_run(out: Path, typed: Json) -> Path:
    """The run folder. Each stage has its own, but a command that names no stage means the only run there is."""
    root = typed.get("checkpoint_root", out).expanduser()
    runs = [root / stage for stage in LADDER if common.saves(root / stage)]
    if "continue_run" in typed:
        if common.saves(out) or not runs:
            return out
    elif "out" in typed or (typed.get("demo") and "checkpoint_root" not in typed):
        return out
    preset = PRESETS.get(typed.get("preset") or ("demo" if typed.get("demo") else ""), {})
    own = root / typed.get("stage", preset.get("stage", "stage0_124m"))
    needs_a_run = typed.keys() & {"resume", "continue_run", "generate", "video", "score", "export"}
    names_a_model = typed.keys() & {"stage", "preset", "data_dir", "init_from", "grow_from", "no_pretrained_init"}
    if own in runs or names_a_model or "checkpoint" in typed or not (needs_a_run and runs):
        return own
    if len(runs) > 1:
        raise UserError(f"{root}: holds several runs ({', '.join(run.name for run in runs)}); name one with --stage")
    return runs[0]


def fill_defaults(cfg: Config) -> None:
    """Those that depend on another flag. A run that starts from trained weights then takes their sizes."""
    if "stage" in cfg.typed and "layers" not in cfg.typed:  # it overrides the preset's
        cfg.layers = None
    defaults = LADDER[cfg.stage]._asdict()
    defaults.update(activation="gelu", vocab=GPT2_VOCAB, multimodal=bool(cfg.multimodal_data))
    defaults["heads"] = max(1, (cfg.width or defaults["width"]) // HEAD_WIDTH)
    defaults["lr"] = 0.0 if cfg.optimizer == "adafactor" else 3e-4
    for name, value in defaults.items():
        if getattr(cfg, name, None) is None:
            setattr(cfg, name, value)


def settle_conflicts(cfg: Config) -> None:
    """Let one flag imply another, and refuse those that exclude each other."""
    if cfg.force_cpu_accel and "force_cpu_accel" in cfg.typed and "no_cpu_accel" not in cfg.typed:
        cfg.no_cpu_accel = False
    if cfg.video and (cfg.score or cfg.export):
        raise UserError("--video generates a caption; leave out --score and --export")
    if "schedule" in cfg.typed and not cfg.lr:
        raise UserError("--schedule does not apply to Adafactor's relative step; give an --lr")
    if cfg.init_from and cfg.grow_from:
        raise UserError("--init-from and --grow-from both set the initial weights; give only one")
    if cfg.multimodal and not (cfg.multimodal_data or cfg.demo):
        raise UserError("--multimodal has no clips; give --multimodal-data FILE.jsonl")
    if cfg.fsdp and (cfg.multimodal or cfg.force_cpu_accel):
        raise UserError("--fsdp excludes --multimodal and --force-cpu-accel; leave one out")
    if cfg.fsdp and cfg.optimizer != "adafactor":
        raise UserError(f"--fsdp cannot shard --optimizer {cfg.optimizer}; use adafactor")
    cfg.fsdp = cfg.fsdp and WORLD > 1  # a single process has nothing to shard


# ---- Starting from trained weights, and growth ----

SIZES = ("vocab", "width", "layers", "heads", "positions")


def find_start(cfg: Config, run: Run, corpus: "Corpus") -> tuple[Path | None, "Tokenizer"]:
    """The folder that the first weights come from, if any; and the tokenizer, which by default is that folder's."""
    if run.resumed:
        return run.resumed, Tokenizer(run.resumed)
    if cfg.grow_from or cfg.init_from:
        source = find_weights(cfg.grow_from or cfg.init_from)
    elif cfg.stage == "stage0_124m" and not cfg.no_pretrained_init and cfg.typed.isdisjoint(SIZES):
        try:
            source = find_weights(OPENPEER)
        except UserError as error:
            raise UserError(f"{error}; or use --init-from gpt2, or --no-pretrained-init for random weights") from None
    else:
        return None, load_tokenizer(cfg, corpus)
    note(f"starting from the weights in {source}")

    own = Tokenizer(find_tokenizer(source)) if has_tokenizer(find_tokenizer(source)) else None
    learned = cfg.tokenizer.startswith("bpe:")  # learning it again would scramble the ids
    if own and (learned or "tokenizer" not in cfg.typed):
        return source, own
    tokenizer = load_tokenizer(cfg, corpus)
    rows = read_architecture(cfg, source)["vocab"]
    if own:  # a tokenizer that only adds tokens will do
        matches = own.core.get_vocab().items() <= tokenizer.core.get_vocab().items()
    else:  # only the size can be checked, so a guess must fit exactly
        note(f"{source} has no tokenizer of its own, so it is given {cfg.tokenizer}")
        matches = tokenizer.size == rows or (tokenizer.size < rows and "tokenizer" in cfg.typed and not learned)
    if not matches:
        raise UserError(f"{source}: was trained with another tokenizer than {cfg.tokenizer}; name it with --tokenizer")
    return source, tokenizer


def inherit_sizes(cfg: Config, run: Run, source: Path) -> None:
    """Take the saved model's settings. With --grow-from or --stage, only the width of a head carries over."""
    saved = read_architecture(cfg, source)
    saved["vocab"] = max(saved["vocab"], cfg.vocab)  # a table may have more rows than there are tokens
    if not run.resumed and (cfg.grow_from or "stage" in cfg.typed):
        heads = max(1, cfg.width * saved["heads"] // saved["width"])
        saved.update(width=cfg.width, layers=cfg.layers, heads=heads, positions=cfg.positions)
    common.inherit(cfg, saved, source)


def first_model(cfg: Config, run: Run, source: Path | None) -> Riemann:
    """The model to train: new, loaded from `source`, or grown from that."""
    if cfg.fsdp and RANK:  # rank 0 will send it its shard
        with torch.device("meta"):
            return Riemann(cfg)
    if source is None:
        return Riemann(cfg)
    saved = common.replace(cfg, **read_architecture(cfg, source) | {"vocab": cfg.vocab})
    found = {name: getattr(saved, name) for name in SIZES}
    wanted = {name: getattr(cfg, name) for name in SIZES}
    smaller = all(found[name] <= wanted[name] for name in SIZES)
    same_heads = saved.width // saved.heads == cfg.width // cfg.heads
    if found != wanted and not (cfg.grow_from and smaller and same_heads):
        problem = f"its sizes are {found}, and this run's are {wanted}"
        raise UserError(f"{source}: {problem}; leave out --stage, or --grow-from a smaller stage")
    model = load_model(saved, source, to_tune=not run.resumed)
    if found == wanted:
        return model

    big = Riemann(cfg)
    if has_gpt2_tensors(cfg, big):
        grow(model, big)
    ids_BT = probe_ids(cfg, min(8, saved.positions))
    if not nearly_equal(probe(model, ids_BT), probe(big, ids_BT), tolerance=1e-4):
        raise UserError("--grow-from cannot keep the logits of this design; adapt `grow` to it, or train from scratch")
    return big


def load_model(cfg: Config, folder: Path, to_tune: bool = False) -> Riemann:
    """The model in a folder. One that is `to_tune` may have more tokens, or be of a fork's design."""
    with common.private_rng():  # the initial values are replaced, so they must not change the run
        model = Riemann(cfg)
    initial = model.state_dict()
    weights = read_weights(folder)
    if to_tune:
        add_tokens(weights, cfg.vocab)
    if to_tune and not has_gpt2_tensors(cfg, model):
        shared = initial.keys() & weights.keys()
        fitting = {name: weights[name] for name in shared if weights[name].shape == initial[name].shape}
        if others := (initial.keys() | weights.keys()) - fitting.keys():
            note(f"{len(others)} tensor(s) differ between the two designs and are not loaded, such as {min(others)}")
        weights = initial | fitting
    if missing := initial.keys() - weights.keys():
        raise UserError(f"{folder}: has no tensor {min(missing)}; give a whole model of this design")
    model.load_state_dict(weights)
    return model


def add_tokens(weights: "Weights", vocab: int) -> None:
    """New tokens start as the mean of the others."""
    for name in weights.keys() & {"word_embeddings.weight", "lm_head.weight"}:
        table_VC = weights[name]
        new_rows = vocab - len(table_VC)
        if new_rows > 0:
            note(f"the tokenizer has {new_rows} more token(s) than the model has embeddings, so rows are added")
            weights[name] = torch.cat([table_VC, table_VC.mean(0).expand(new_rows, -1)])


@torch.no_grad()
def probe(model: Riemann, ids_BT: Tensor) -> Tensor:
    """The logits after each id but the last, by the path that training takes."""
    was_training = model.training
    _, hidden_BTC = model.eval()(ids_BT)
    logits_BTV = model.lm_head(hidden_BTC)
    model.train(was_training)
    return logits_BTV


def probe_ids(cfg: Config, T: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(cfg.vocab, (1, T), generator=generator)


def nearly_equal(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """The tolerance is relative to the largest number, as float32's rounding is."""
    error = (ours - theirs).abs().max()
    return bool(error <= tolerance * ours.abs().max())


@torch.no_grad()
def grow(small: Riemann, big: Riemann) -> None:
    """Make the newly initialised `big` compute what `small` does (after LEMON, arXiv 2310.07999).

    Its residual stream holds whole copies of the small one's, centred, then zeros. It is scaled to the same variance,
    so LayerNorm sees no change. New heads, neurons and layers keep their random inputs, and start with zero outputs.
    """
    c = small.word_embeddings.embedding_dim
    C = big.word_embeddings.embedding_dim
    copies = C // c
    filled = copies * c
    shrink = math.sqrt(filled / C)

    def grow_writer(old: Tensor, new: Tensor) -> None:
        """A matrix that writes to the stream, which is its last axis."""
        centred = old - old.mean(1, keepdim=True)
        new[: len(old), :filled] = centred.repeat(1, copies) / shrink
        new[: len(old), filled:] = 0

    def grow_readers(old: nn.Module, new: nn.Module, norm: str, linears: list[str]) -> None:
        """A LayerNorm, and the linear layers that read the stream through it."""
        was = old.state_dict()
        now = new.state_dict()
        now[f"{norm}.weight"][:filled] = was[f"{norm}.weight"].repeat(copies) * shrink
        now[f"{norm}.bias"][:filled] = was[f"{norm}.bias"].repeat(copies)
        for name in linears:  # the copies' weights add up to the old one but differ, so the copies learn apart
            old_OI = was[f"{name}.weight"]
            parts = now[f"{name}.weight"][: len(old_OI), :filled].unflatten(1, (copies, c))
            parts += old_OI[:, None] / copies - parts.mean(1, keepdim=True)
            if f"{name}.bias" in was:
                now[f"{name}.bias"][: len(old_OI)] = was[f"{name}.bias"]

    grow_writer(small.word_embeddings.weight, big.word_embeddings.weight)
    grow_writer(small.position_embeddings.weight, big.position_embeddings.weight)
    grow_readers(small, big, "final_layernorm", ["lm_head"])
    writers = ["attention.out", "mlp.dense_4h_to_h"]
    for layer, name in itertools.product(big.layers, writers):
        layer.get_parameter(f"{name}.weight").zero_()
    for i, old in enumerate(small.layers):
        new = big.layers[i * len(big.layers) // len(small.layers)]
        grow_readers(old, new, "input_layernorm", ["attention.query", "attention.key", "attention.value"])
        grow_readers(old, new, "post_attention_layernorm", ["mlp.dense_h_to_4h"])
        for name in writers:
            grow_writer(old.get_parameter(f"{name}.weight").T, new.get_parameter(f"{name}.weight").T)
            grow_writer(old.get_parameter(f"{name}.bias")[None], new.get_parameter(f"{name}.bias")[None])


# ---- AdamW and Muon ----


def make_adamw_or_muon(cfg: Config, model: Riemann, params: list[nn.Parameter]) -> Optimizer:
    embeddings = [module.weight for module in model.children() if isinstance(module, nn.Embedding)]
    matrices = [p for p in model.layers.parameters() if p.ndim > 1]
    rest = [p for p in params if not any(p is other for other in embeddings + matrices)]
    groups = [
        {"params": matrices, "muon": cfg.optimizer == "muon"},
        {"params": embeddings, "lr_mult": cfg.embedding_lr_mult},
        {"params": [p for p in rest if p.ndim > 1], "lr_mult": cfg.head_lr_mult},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
    ]
    kind = Muon if cfg.optimizer == "muon" else torch.optim.AdamW
    return kind(groups, cfg.lr, betas=(0.9, 0.95), weight_decay=cfg.weight_decay, fused=True)


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum (Jordan et al., 2024) for matrices in groups marked `muon`; else AdamW.

    PyTorch's own Muon needs bfloat16, which most CPUs lack.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # matrices of one shape are updated as one batch
            for p in group["params"]:
                if group.get("muon") and p.ndim == 2 and p.grad is not None:
                    alike[p.shape].append(p)
            for params in alike.values():
                self.update(params, group["lr"], group["weight_decay"], momentum=group["betas"][0])
        super().step()

    def update(self, params: list, lr: float, weight_decay: float, momentum: float) -> None:
        directions = []
        for p in params:
            state = self.state[p]
            if not state:
                state.update(step=torch.zeros(()), mean=torch.zeros_like(p))  # AdamW loads no state without a step
            state["mean"].lerp_(p.grad, 1 - momentum)
            directions.append(p.grad.lerp_(state["mean"], momentum))
            p.grad = None  # so AdamW skips it
        scale = 0.2 * math.sqrt(max(params[0].shape))  # the size of AdamW's updates, so one lr suits both
        for p, update_OI in zip(params, orthogonalise(torch.stack(directions)), strict=True):
            p.mul_(1 - lr * weight_decay)
            p.add_(update_OI, alpha=-lr * scale)


def orthogonalise(x_NOI: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, which drive every singular value to about 1."""
    tall = x_NOI.shape[1] > x_NOI.shape[2]
    x = F.normalize(x_NOI.mT if tall else x_NOI, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if tall else x


# ---- The quick start ----
# A new model spends its first few hundred steps on two things that can be written down: which token follows which,
# and how to attend to the tokens just before. Only the first weights change; the model is still a stock GPT-2.

WAVES = 16  # the first 2 * WAVES channels hold a position's cosines and sines, and the others a token
COMMON_TOKENS = 2048  # only so many get bigram embeddings, which bounds the memory


@torch.no_grad()
def quick_start(model: Riemann, rows_BT: np.ndarray) -> None:
    scale = 0.3  # of the embeddings; large, so that the first updates of the layers do not drown them
    if model.word_embeddings.embedding_dim < 3 * WAVES:
        raise UserError(f"--quick-start needs a width of {3 * WAVES} or more; turn it off with --quick-start 0")
    if model.lm_head.weight is model.word_embeddings.weight:
        raise UserError("--quick-start needs a head that is not tied; turn it off with --quick-start 0")
    try:
        start_from_bigrams(model, rows_BT, scale)
        if hasattr(model, "position_embeddings"):
            start_attention(model, scale)
        layer: Any
        for layer in model.layers:
            layer.attention["out"].weight.zero_()  # so that each layer starts as the identity
            layer.mlp["dense_4h_to_h"].weight.zero_()
            layer.mlp["dense_h_to_4h"].bias.fill_(-0.8)  # neurons that seldom fire specialise sooner
            layer.mlp["dense_h_to_4h"].weight.mul_(3)  # so that the branches have features to build on at once
            layer.attention["value"].weight.mul_(3)
    except (AttributeError, KeyError) as error:
        raise UserError(f"--quick-start does not fit this design ({error}); turn it off with --quick-start 0") from None


def start_attention(model: Riemann, scale: float) -> None:
    """Write the positions as waves, through which two heads of each layer attend to the tokens just before."""
    frequencies = 1.5 * 0.75 ** torch.arange(WAVES)
    positions_TC = model.position_embeddings.weight
    angles = torch.arange(len(positions_TC))[:, None] * frequencies
    positions_TC.zero_()
    waves_TC = torch.cat([angles.cos(), angles.sin()], dim=1)
    positions_TC[:, : 2 * WAVES] = 1.4 * scale * waves_TC

    layer: Any
    for depth, layer in enumerate(model.layers):
        queries_HDC = layer.attention["query"].weight.unflatten(0, (-1, layer.head_width))
        keys_HDC = layer.attention["key"].weight.unflatten(0, (-1, layer.head_width))
        fitting = torch.arange(2 * WAVES) % WAVES < layer.head_width // 2  # a narrow head gets the fastest waves
        D = int(fitting.sum())
        for head in range(min(2, len(keys_HDC))):
            # Turning the query's waves back by `distance` makes them match the key of that earlier position.
            distance = 1 if head == 0 else 2 + depth % 2
            cos = (distance * frequencies).cos().diag()
            sin = (distance * frequencies).sin().diag()
            upper = torch.cat([cos, sin], dim=1)
            lower = torch.cat([-sin, cos], dim=1)
            turn = torch.cat([upper, lower])
            sharpness = 1.5 if head == 0 or depth == 0 else 0.4
            queries_HDC[head, :D, : 2 * WAVES] += sharpness * turn[fitting]
            keys_HDC[head, :D, : 2 * WAVES] += sharpness * torch.eye(2 * WAVES)[fitting]


def start_from_bigrams(model: Riemann, rows_BT: np.ndarray, scale: float) -> None:
    """Fit the embeddings and the head, so that their product approximates log p(next token | token)."""
    embeddings_VC = model.word_embeddings.weight
    V = len(embeddings_VC)
    some_BT = torch.tensor(rows_BT[:: 1 + rows_BT.size // 2_000_000].astype(np.int32))
    some_BT = torch.where(some_BT < 0, ~some_BT, some_BT)  # chat data marks its prompts so
    unigram_V = torch.bincount(some_BT.flatten(), minlength=V) + 0.5
    unigram_V /= unigram_V.sum()
    unigram_K, ids_K = unigram_V.topk(min(V, COMMON_TOKENS))
    K = len(ids_K)

    rank_V = torch.full((V,), K, dtype=torch.int32)  # K stands for every rare token
    rank_V[ids_K] = torch.arange(K, dtype=torch.int32)
    pairs = rank_V[some_BT[:, :-1]], rank_V[some_BT[:, 1:]]
    counts_KK = torch.zeros(K + 1, K + 1)
    counts_KK.index_put_(pairs, torch.ones(()), accumulate=True)
    counts_KK = counts_KK[:K, :K]
    unseen_K = (counts_KK.count_nonzero(1) + 1) / 2  # Witten-Bell smoothing: many followers suggest many more
    counts_KK.addr_(unseen_K, unigram_K)

    channels = slice(2 * WAVES, -1)  # the last channel is kept for the unigram
    embeddings_VC.zero_()[:, channels].normal_(std=scale)
    inputs_KC = nn.Parameter(0.01 * embeddings_VC[ids_K, channels])  # small, so that no noise outlasts the fit
    outputs_KC = nn.Parameter(torch.zeros_like(inputs_KC))
    norm = nn.LayerNorm(inputs_KC.shape[1], elementwise_affine=False)  # stands for the model's final one
    optimizer = torch.optim.AdamW([inputs_KC, outputs_KC], lr=0.02, betas=(0.8, 0.95), weight_decay=1.5)
    for _ in range(25):  # each step sees the whole text, through its counts
        optimizer.zero_grad()
        for rows in torch.arange(K).split(256):  # in parts, to save memory
            with torch.enable_grad():
                logits_KK = norm(inputs_KC[rows]) @ outputs_KC.T + unigram_K.log()
                F.cross_entropy(logits_KK, counts_KK[rows]).backward()
        optimizer.step()

    embeddings_VC[ids_K, channels] = scale * norm(inputs_KC)
    head_VC = model.lm_head.weight.zero_()
    head_VC[ids_K, channels] = outputs_KC
    # The head has no bias, so the last channel is made a constant, 8, which carries the unigram's logits.
    if getattr(model.final_layernorm, "bias", None) is not None:
        model.final_layernorm.bias[-1] = 8
    else:  # as in RMSNorm
        embeddings_VC[:, -1] = scale
        model.final_layernorm.weight[-1] = 8
    head_VC[:, -1] = (unigram_V.log() - unigram_V.log().mean()) / 8


# ---- Held-out text, and a learned tokenizer ----


class Corpus(NamedTuple):
    """Some files, and which part of them to read."""

    path: Path  # the file or folder that was named
    files: list[Path]
    part: str  # "val" is what --val-frac holds out, and "train" the rest; "all" is trained on, and "score" is not
    val_files: Sequence[Path] = ()  # those of --val-data


def find_corpus(cfg: Config) -> Corpus:
    """What to train on."""
    path = cfg.data_dir or (demo_text(cfg) if cfg.demo else Path("data"))
    val_files = list_files(cfg, cfg.val_data) if cfg.val_data else []
    files = common.without_held_out(cfg, path, list_files(cfg, path), val_files)
    in_blocks = cfg.val_frac and cfg.val_blocks > 1 and not val_files
    return Corpus(path, files, "train" if in_blocks else "all", val_files)


def split_tokens(cfg: Config, corpus: Corpus, tokens: np.ndarray, tokenizer: "Tokenizer") -> Sequence[np.ndarray]:
    """The training tokens and the held-out ones, given the corpus's `tokens`."""
    if cfg.val_data:
        val_corpus = Corpus(cfg.val_data, list(corpus.val_files), "score")
        val_tokens, _ = encode_files(cfg, val_corpus, tokenizer)
        return tokens, val_tokens
    if corpus.part == "train":
        val_tokens, _ = encode_files(cfg, corpus._replace(part="val"), tokenizer)
        return tokens, val_tokens
    split = int(len(tokens) * (1 - cfg.val_frac))  # the tail
    if cfg.chat:
        split -= split % cfg.seq_len
    return np.split(tokens, [split])


def read_part(cfg: Config, corpus: Corpus) -> Iterator[tuple[str, bool]]:
    """The `passages` of that part. Blocks are cut from the text itself, so that no tokenizer learns from them."""
    if corpus.part not in ("train", "val"):
        yield from passages(cfg, corpus.files)
        return
    length = sum(len(text) for text, _ in passages(cfg, corpus.files))
    blocks = min(cfg.val_blocks, math.ceil(length * cfg.val_frac / 128))  # a short block is mostly its seam
    edges = [0]
    for block in range(blocks):  # each lies in the middle of an equal stretch of the text
        middle = block + 0.5
        edges.append(int(length * (middle - cfg.val_frac / 2) / blocks))
        edges.append(int(length * (middle + cfg.val_frac / 2) / blocks))
    spans = list(itertools.pairwise([*edges, length]))
    spans = spans[1::2] if corpus.part == "val" else spans[::2]
    done = 0
    for text, ends in passages(cfg, corpus.files):
        for start, end in spans:
            if piece := text[max(0, start - done) : max(0, end - done)]:
                yield piece, ends and end >= done + len(text)
        done += len(text)


def load_tokenizer(cfg: Config, corpus: Corpus) -> "Tokenizer":
    """The one that --tokenizer names, or one that is learned from the corpus."""
    size = re.fullmatch(r"bpe:(\d+)", cfg.tokenizer)
    if not size:
        return Tokenizer(fetch(cfg.tokenizer, TOKENIZER_FILES))
    if cfg.train_on_held_out:
        corpus = corpus._replace(part="all")
    reader = common.reader_settings(cfg, part=corpus.part)

    def learn(folder: Path) -> None:
        texts = (text for text, _ in read_part(reader, corpus))
        if reader.chat:
            texts = (chat_turn(role, text) for turns in chats_of(reader, corpus) for role, text in turns)
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(leading_texts(texts), int(size[1]), special_tokens=[END_OF_TEXT], show_progress=False)
        bpe.save(str(folder / "tokenizer.json"))

    slot = cfg.tokenizer, corpus.path.resolve(), cfg.glob
    sources = [*corpus.files, *corpus.val_files]
    return common.cached(cfg, slot, learn, sources=sources, settings=reader, read=lambda folder, _: Tokenizer(folder))


def leading_texts(texts: Iterable[str]) -> list[str]:
    """Enough text to learn a tokenizer from. Its memory grows with the distinct words, so those are held to 2 MB."""
    chosen = []
    words: set[str] = set()
    size = 0
    for text in itertools.islice(texts, 20_000):
        chosen.append(text)
        new = set(text.split()) - words
        words |= new
        size += len("".join(new).encode())
        if size > 2_000_000:
            break
    return chosen


# ---- Chat ----

Chat = list[tuple[str, str]]  # (role, text) turns; the role "context" is a reply that is not trained on
REPLY = "Assistant:\n"
# The same format for transformers, in Jinja.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}Assistant:\n{{ message.content }}{{ eos_token }}"
    "{% else %}{{ message.role | capitalize }}: {{ message.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def chat_turn(role: str, text: str) -> str:
    return REPLY + text if role in ("assistant", "context") else f"{role.capitalize()}: {text}\n"


def chats_of(cfg: Config, corpus: Corpus) -> Iterator[Chat]:
    """The conversations of one part. Held-out ones come from all over the files, and no copy of one is trained on."""
    held_out = set()
    if not cfg.train_on_held_out:
        held_out = set(map(common.digest, read_chats(cfg, corpus.val_files)))
        if corpus.part == "train":
            held_out = set(map(common.digest, chats_of(cfg, corpus._replace(part="val"))))
    copies = 0
    for number, turns in enumerate(read_chats(cfg, corpus.files), 1):
        position = number * 0.6180339887 % 1  # the golden ratio spreads them evenly
        side = "val" if position < cfg.val_frac else "train"
        if corpus.part in ("train", "val") and corpus.part != side:
            continue
        if common.digest(turns) in held_out:
            copies += 1
        else:
            yield turns
    if copies:
        note(f"{copies:,} copies of held-out conversations are left out of training; --val-frac 0 holds none out")


def tokenize_chat(turns: Chat, tokenizer: "Tokenizer", tally: Counter[str]) -> list[int]:
    """Only the replies and their end tokens are targets; the rest is ~id."""
    ids = []
    prompt = ""
    for role, text in turns:
        if role not in ("assistant", "context"):
            prompt += chat_turn(role, text)
            continue
        prompt_ids, reply_ids = tokenizer.encode([prompt + REPLY, text])
        ids += [~i for i in prompt_ids]
        if role == "assistant":
            ids += [*reply_ids, tokenizer.eos]
            tally["bytes"] += len(text.encode())
        else:
            ids += [~i for i in (*reply_ids, tokenizer.eos)]
        prompt = ""
    return ids


def tokenize_chats(cfg: Config, corpus: Corpus, tokenizer: "Tokenizer", tally: Counter[str]) -> Iterator[list[int]]:
    """Rows of conversations: packed for training, and otherwise each alone, so that none sees another."""
    chats: Iterable[Chat] = chats_of(cfg, corpus)
    alone = corpus.part in ("val", "score")
    if alone:  # so that the first few are a fair sample, whatever the file's order
        chats = sorted(chats, key=common.digest)
    encoded = (tokenize_chat(turns, tokenizer, tally) for turns in chats)
    return pack(encoded, cfg.seq_len, ~tokenizer.eos, alone, cut=cfg.cut_chats and not alone)


def pack(chats: Iterable[list[int]], T: int, padding: int, alone: bool = False, cut: bool = False) -> Iterator[list]:
    """Rows of T ids. Unless `alone`, conversations share a row where they fit whole. A longer one takes several."""
    row: list[int] = []
    too_long = 0
    for ids in chats:
        windows: Iterable[list[int]] = [ids]
        if len(ids) > T:
            too_long += 1
            windows = cut_chat(ids, T, padding) if cut else split_chat(ids, T)
        for window in windows:
            if row and (alone or len(row) + len(window) > T):
                yield row + [padding] * (T - len(row))
                row = []
            row += window
    if row:
        yield row + [padding] * (T - len(row))
    if too_long:
        note(f"{too_long:,} conversation(s) are longer than --seq-len, so each reply gets only the context that fits")


def cut_chat(ids: list[int], T: int, padding: int) -> list[list[int]]:
    """A conversation cut every T ids, less the pieces that hold no target."""
    pieces = []
    for start in range(0, len(ids), T):
        piece = ids[start : start + T]
        if any(i >= 0 for i in piece[1:]):
            pieces.append(piece + [padding] * (T - len(piece)))
    return pieces


def split_chat(ids: list[int], T: int) -> Iterator[list[int]]:
    """A conversation in pieces of at most T ids, which hold each target once, after as much context as fits."""
    for turn in re.finditer(b"\0*(\1+)", bytes(i >= 0 for i in ids)):  # a prompt (0s), and its reply (1s)
        start, stop = turn.span(1)
        while start < stop:  # a long reply leaves up to half of each piece to what precedes it
            end = min(stop, start + T - min(start - turn.start(), T // 2))
            context = ids[max(0, end - T) : start]
            yield [min(i, ~i) for i in context] + ids[start:end]
            start = end


# ---- Sharding ----


def shard(model: Riemann, device: Device) -> None:
    """Spread rank 0's weights over the ranks. A layer is complete only while it runs."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    mesh = init_device_mesh(device.type, (WORLD,))
    weights = model.state_dict()
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for module in (*model.to_empty(device="meta").layers, model):
        fully_shard(module, mesh=mesh)
    shards = {}
    for name, p in model.named_parameters():
        tensor = torch.empty(p.shape) if RANK else weights.pop(name)
        tensor = tensor.to(device.torch)
        shards[name] = distribute_tensor(tensor, mesh, p.placements)  # type: ignore[attr-defined]
    model.load_state_dict(shards, assign=True, strict=False)
    for name, buffer in buffers.items():  # every rank holds these whole
        tensor = torch.empty_like(buffer, device=device.torch) if RANK else buffer.to(device.torch)
        torch.distributed.broadcast(tensor, 0)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


class ShardedAdafactor(Adafactor):
    """Each rank holds some rows of every tensor, and the statistics of those rows."""

    def own_rows(self, tensor: Any) -> Tensor:
        return tensor.to_local()

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        torch.distributed.all_reduce(partial)
        return partial

    def state_dict(self) -> Json:
        """As one process would hold it, so that any number of ranks can resume. Every rank must call this."""
        saved = super().state_dict()
        for i, state in saved["state"].items():
            name = "row" if "row" in state else "square"
            shards = common.gather(state[name].cpu().clone())
            saved["state"][i] = state | {name: torch.cat(shards)}
        return saved

    def load_state_dict(self, state_dict: Json) -> None:
        for state in state_dict["state"].values():
            name = "row" if "row" in state else "square"
            rows = math.ceil(len(state[name]) / WORLD)
            state[name] = state[name][RANK * rows : (RANK + 1) * rows]
        super().load_state_dict(state_dict)


# ---- CPU kernels ----
# Faster equivalents of F.linear, F.dropout and F.scaled_dot_product_attention. The model calls them by name.

THIS_THREAD = threading.local()  # holds the CPU thread's own generator
# PyTorch sends float32 matmuls to MKL, which is as fast as oneDNN except on AMD's CPUs (SSE4a) with AVX-512.
AMD_AVX512 = torch.cpu.get_capabilities().get("sse4a") and torch.backends.cpu.get_cpu_capability() == "AVX512"
USE_ONEDNN = bool(AMD_AVX512) and torch.backends.mkl.is_available()


def cpu_fast_path(x: Tensor) -> bool:
    """These kernels are for eager float32 training on a CPU. Elsewhere, PyTorch's own kernels are faster."""
    is_eager_float32 = not torch.is_autocast_enabled("cpu") and not torch.compiler.is_dynamo_compiling()
    return x.is_cpu and is_eager_float32 and torch.is_grad_enabled()


def matmul(x_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    """F.linear. oneDNN's has no gradient, so it serves only where none is recorded."""
    if USE_ONEDNN and x_NI.dtype == torch.float32 and x_NI.numel() and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x_NI, weight_OI, bias_O, "none", [], "")
    return F.linear(x_NI, weight_OI, bias_O)


def fast_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    function = FastLinear.apply if USE_ONEDNN and cpu_fast_path(x) else F.linear
    return function(x, linear.weight, linear.bias)


class FastLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight_OI)
        return matmul(x, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        x, weight_OI = ctx.saved_tensors
        x_NI = x.flatten(0, -2)
        grad_NO = grad.flatten(0, -2)
        O, I = weight_OI.shape
        # The first factor is copied if it is transposed, so that should be the narrower one.
        grad_OI = matmul(grad_NO.T, x_NI.T) if O <= I else matmul(x_NI.T, grad_NO.T).T
        return matmul(grad, weight_OI.T), grad_OI, grad_NO.sum(0) if ctx.needs_input_grad[2] else None


def fast_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """A CPU draws random numbers slowly, so each 64 random bits decide four elements. The mask is kept as bytes."""
    if not (training and 0 < p < 1 and cpu_fast_path(x)):
        return F.dropout(x, p, training)
    generator = getattr(THIS_THREAD, "generator", None)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64)
    bits.random_(-(2**63), None, generator=generator)
    uniform = bits.view(torch.int16)[: x.numel()].view(x.shape)
    kept = uniform >= round(65536 * p) - 32768
    return (x * kept.view(torch.uint8)).div_(1 - p)


def blocked_attention(q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor, *more: Any, **options: Any) -> Tensor:
    """No fused CPU kernel has dropout. Taking the queries in blocks skips most of the masked future."""
    usual = not more and options.keys() == {"dropout_p", "is_causal"} and options["is_causal"]
    if not (usual and options["dropout_p"] and cpu_fast_path(q_BHTD)):
        return F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, *more, **options)
    _, _, T, D = q_BHTD.shape
    q_BHTD = q_BHTD.contiguous() / math.sqrt(D)
    k_BHTD = k_BHTD.contiguous()
    v_BHTD = v_BHTD.contiguous()
    future_TT = torch.full((T, T), -math.inf).triu(1)
    blocks = []
    end = 0
    for block_BHTD in q_BHTD.split(max(64, T // 8), dim=2):
        start = end
        end += block_BHTD.shape[2]
        logits_BHTT = (block_BHTD @ k_BHTD[:, :, :end].mT).add_(future_TT[start:end, :end])
        probs_BHTT = fast_dropout(logits_BHTT.softmax(3), options["dropout_p"])
        blocks.append(probs_BHTT @ v_BHTD[:, :, :end])
    return torch.cat(blocks, dim=2)


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- Using the model ----


def pick_next(logits_V: Tensor, cfg: Config, generator: torch.Generator) -> int:
    """Sample one id, with the temperature, top-k and top-p of the settings."""
    top_k = min(cfg.top_k or len(logits_V), len(logits_V)) if cfg.temperature else 1
    logits_K, ids_K = logits_V.topk(top_k)
    probs_K = ((logits_K - logits_K[0]) / max(cfg.temperature, 1e-6)).softmax(0)
    if cfg.top_p < 1:
        probs_K[1:] *= probs_K.cumsum(0)[:-1] < cfg.top_p
    return int(ids_K[torch.multinomial(probs_K, 1, generator=generator)])


def cache_is_exact(model: Riemann, x_BTC: Tensor) -> bool:
    """Whether the last position can be read alone. It cannot if a new layer mixes positions, as a convolution does."""
    cache: Cache = {}
    model.hidden(x_BTC[:, :-1], cache)
    last_BTC = model.hidden(x_BTC[:, -1:], cache, start=x_BTC.shape[1] - 1)
    return nearly_equal(model.hidden(x_BTC)[:, -1:], last_BTC, tolerance=1e-4)


@torch.no_grad()
def sample(model: Riemann, x_BTC: Tensor, trained_len: int, tokenizer: "Tokenizer", cfg: Config) -> Iterator[int]:
    """Continue the embeddings. At the last trained position, the latest half window is read again from position 0."""
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    longest = min(trained_len, x_BTC.shape[1] + cfg.max_new)
    some_BT = probe_ids(cfg, longest).to(x_BTC.device)
    use_cache = longest > 1 and cache_is_exact(model, model.embed(some_BT))
    window_BTC = unread_BTC = x_BTC[:, -trained_len:]
    cache: Cache = {}
    for _ in range(cfg.max_new):
        hidden_BTC = model.hidden(unread_BTC, cache, start=window_BTC.shape[1] - unread_BTC.shape[1])
        logits_V = model.lm_head(hidden_BTC[0, -1])[: tokenizer.size]
        new = pick_next(logits_V.float().cpu().nan_to_num(0, 1e9, -1e9), cfg, generator)
        if new in tokenizer.stops:
            return
        yield new
        unread_BTC = model.embed(torch.tensor([[new]]).to(x_BTC.device))
        window_BTC = torch.cat([window_BTC, unread_BTC], dim=1)
        if window_BTC.shape[1] > trained_len:
            window_BTC = unread_BTC = window_BTC[:, -max(1, trained_len // 2) :]
        elif not use_cache:
            unread_BTC = window_BTC


def preview(cfg: Config, model: Riemann, row_T: np.ndarray, tokenizer: "Tokenizer", device: Device) -> str:
    """A few tokens for the log. They follow the sequence's first token, or in chat data its first prompt."""
    first_target = np.argmax(row_T >= 0) or 1
    prompt = [max(i, ~i) for i in row_T[:first_target].tolist()]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        x_BTC = model.embed(device.put(np.array([prompt])))
        new = sample(model, x_BTC, cfg.seq_len - 1, tokenizer, common.replace(cfg, max_new=24))
        return tokenizer.core.decode(list(new))


class TrainedModel:
    """A model from a run, a checkpoint, an export or any GPT-2, with the settings that trained it, in float32."""

    def __init__(self, cfg: Config, path: str | Path) -> None:
        self.folder = folder = find_weights(path)
        self.tokenizer = Tokenizer(find_tokenizer(folder))
        chat = self.tokenizer.is_chat or ("chat" in cfg.typed and cfg.chat)  # an untuned model can be tried on chats
        self.cfg = common.replace(cfg, precision="fp32", compile="off")
        common.use_settings(self.cfg, weight_files(folder)[0], read_architecture(cfg, folder) | {"chat": chat})
        self.device = Device(self.cfg, configure_process=False)
        self.model = load_model(self.cfg, folder).to(self.device.torch).eval()
        self.adapter = nn.Module()
        if (folder / "adapter.safetensors").exists():
            with common.private_rng():
                self.adapter = VideoPrefix(self.cfg.width).to(self.device.torch)
            self.adapter.load_state_dict(common.load(folder / "adapter.safetensors"))
        state = common.load_optional(folder / "training_state.json")
        self.trained_len: int = state.get("trained_len") or self.cfg.positions

    @torch.no_grad()
    def generate(self, prompt: str | list[Json], frames: np.ndarray | None = None, **options: float) -> str:
        """The prompt and its continuation; or a chat model's reply, to a string or to a list of messages.

        Options are named like the sampling flags.
        """
        replying = self.cfg.chat and frames is None
        if unknown := options.keys() - {"max_new", "temperature", "top_k", "top_p", "seed"}:
            raise TypeError(f"unknown option {unknown.pop()}")
        if not replying and not isinstance(prompt, str):
            raise TypeError(f"the prompt must be one string, not a {type(prompt).__name__}; only chats take messages")
        if min(options.values(), default=0) < 0:
            raise ValueError(f"no option can be negative: {options}")
        tokenizer = self.tokenizer
        if replying:
            ids = self.chat_prompt(prompt)
        else:  # a space belongs to the token of the word after it, so the model must write it
            [ids] = tokenizer.encode([str(prompt).rstrip(" ")])
        prefix_BC = None
        if frames is not None:
            if not self.adapter.state_dict():
                raise UserError(f"{self.folder}: has no adapter.safetensors for video; train with --multimodal")
            prefix_BC = self.adapter(frames)
        elif not ids:
            ids = [tokenizer.eos]
        if len(ids) > self.trained_len:
            note(f"the model sees only the last {self.trained_len} of the prompt's {len(ids)} tokens")
        x_BTC = self.model.embed(self.device.put(np.array([ids], np.int64)), prefix_BC)
        cfg = common.replace(self.cfg, **{"seed": common.sampling_seed(self.cfg)} | options)
        new = list(sample(self.model, x_BTC, self.trained_len, tokenizer, cfg))
        if replying and len(new) == cfg.max_new:
            note(f"the reply is cut at {cfg.max_new} tokens; raise --max-new")
        text = tokenizer.core.decode(new if replying else ids + new)
        if frames is not None:  # captions are learned with no end token, so stop with the sentence
            first_sentence, *_ = re.split(r"(?<=[.!?])(?!\d)|\n", text[len(prompt) :])
            text = text[: len(prompt)] + first_sentence
        return text

    def chat_prompt(self, prompt: str | list[Json]) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = read_turns(self.cfg, "the prompt", [*messages, {"role": "assistant", "content": ""}], Counter())
        *ids, _ = tokenize_chat(turns, self.tokenizer, Counter())  # without the empty reply's end token
        return [max(i, ~i) for i in ids]

    def score(self, path: str | Path, seq_len: int | None = None) -> Json:
        """The loss on every token of a file but its first; or on the replies of chats, each conversation alone."""
        cfg = common.replace(self.cfg, seq_len=seq_len or self.trained_len + 1)
        if cfg.seq_len > cfg.positions + 1 and hasattr(self.model, "position_embeddings"):
            raise UserError(f"--seq-len {seq_len}: the model has {cfg.positions} positions; give no more than that")
        corpus = Corpus(Path(path), list_files(cfg, Path(path)), "score")
        tokens, facts = encode_files(cfg, corpus, self.tokenizer)
        if not cfg.chat:
            tokens = tokens[:-1]  # the final end token is not in the file
        batches = self.cover(tokens, cfg.seq_len)[RANK::WORLD]
        loss, count = evaluate(self.model, common.progress(batches, "scoring"), self.device)
        if not count:
            raise UserError(f"{path}: holds no text to score; give another file")
        bits = loss * count / math.log(2)
        return dict(
            loss=loss,
            perplexity=math.exp(loss),
            bits_per_byte=bits / max(1, facts["bytes"]),
            tokens=count,
        )

    def cover(self, tokens: np.ndarray, T: int) -> list[np.ndarray]:
        """Batches of sequences that hold every target once. The last sequence may be short."""
        stride = T if self.cfg.chat else T - 1  # a sequence's first token is no target, so running text overlaps by one
        rows_BT = tokens[:0]
        if len(tokens) >= T:
            rows_BT = np.lib.stride_tricks.sliding_window_view(tokens, T)[::stride]
        size = max(1, 1024 // T)
        batches = [rows_BT[first : first + size] for first in range(0, len(rows_BT), size)]
        rest = tokens[len(rows_BT) * stride :]
        return [*batches, rest[None]] if len(rest) > 1 else batches

    def export(self, folder: Path) -> None:
        """As a GPT-2 if transformers gives the same logits from that, and otherwise with the model's own tensors."""
        if RANK:  # only rank 0 holds the converted weights
            return
        as_gpt2 = transformers_agrees(self.cfg, self.model.cpu(), self.tokenizer)
        files = model_files(self.cfg, self.model, self.adapter, self.tokenizer, as_gpt2)
        self.model.to(self.device.torch)
        files["training_state.json"] = {"trained_len": self.trained_len}
        # By default, transformers' pipeline would generate past the positions of a small model.
        files["generation_config.json"] = dict(max_new_tokens=self.trained_len // 2, eos_token_id=self.tokenizer.eos)
        if not as_gpt2:
            note(f"this design is not GPT-2's, so the export opens with {self.cfg.script.path.name}, not transformers")
        common.export(self.cfg, folder, files)


def load(path: str | Path, device: str = "auto") -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/riemann/tiny1").generate("It was a")`."""
    return TrainedModel(parse_args(["--device", device]), path)


def generate(cfg: Config, prompt: str, frames: np.ndarray | None) -> None:
    """Print --num-samples texts."""
    trained = TrainedModel(cfg, common.model_path(cfg))
    for number in range(cfg.num_samples):
        if number:
            print("---")
        text = trained.generate(prompt, frames, seed=common.sampling_seed(cfg) + number)
        print(common.printable(text), flush=True)


# ---- Weights in GPT-2's layout ----

Weights = dict[str, Tensor]
GPT2_LAYER = {  # each module of its layer, and those of ours that it is made of
    "ln_1": ["input_layernorm"],
    "ln_2": ["post_attention_layernorm"],
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.out"],
    "mlp.c_fc": ["mlp.dense_h_to_4h"],
    "mlp.c_proj": ["mlp.dense_4h_to_h"],
}
GPT2_OPTIONS = dict(  # the values that this model computes
    scale_attn_weights=True,
    scale_attn_by_inverse_layer_idx=False,
    add_cross_attention=False,
    layer_norm_epsilon=1e-5,
)
WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")


def gpt2_names(layers: int) -> dict[str, list[str]]:
    """Each tensor of GPT-2, and those of ours that it is made of."""
    names = {
        "transformer.wte.weight": ["word_embeddings.weight"],
        "transformer.wpe.weight": ["position_embeddings.weight"],
        "transformer.ln_f.weight": ["final_layernorm.weight"],
        "transformer.ln_f.bias": ["final_layernorm.bias"],
        "lm_head.weight": ["lm_head.weight"],
    }
    for i, theirs, kind in itertools.product(range(layers), GPT2_LAYER, ("weight", "bias")):
        names[f"transformer.h.{i}.{theirs}.{kind}"] = [f"layers.{i}.{ours}.{kind}" for ours in GPT2_LAYER[theirs]]
    return names


def stock_names(layers: int) -> set[str]:
    return set(itertools.chain(*gpt2_names(layers).values()))


def has_gpt2_tensors(cfg: Config, model: Riemann) -> bool:
    """Whether the model has the stock tensors, in their sizes, and no others."""
    weights = model.state_dict()
    if weights.keys() != stock_names(cfg.layers):
        return False
    sides = {side for p in model.layers.parameters() for side in p.shape}
    size = sum(tensor.numel() for tensor in weights.values())
    return sides == {cfg.width, 4 * cfg.width} and size == count_parameters(cfg)


def whole(tensor: Any) -> Tensor:
    """A tensor that may be sharded, on the CPU. Every rank must call this, and only rank 0 keeps the result."""
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.to("meta" if RANK else "cpu")


def to_gpt2(weights: Weights, layers: int) -> Weights:
    """GPT-2 fuses query, key and value, and transposes the layers' matrices."""
    result = {}
    for theirs, ours in gpt2_names(layers).items():
        parts = [whole(weights[name]) for name in ours]
        if ".h." in theirs:
            result[theirs] = torch.cat([part.t() for part in parts], -1)
        else:
            [result[theirs]] = parts
    return result


def from_gpt2(found: Weights, layers: int) -> Weights:
    weights: Weights = {}
    for theirs, ours in gpt2_names(layers).items():
        tensor = found.get(theirs.removeprefix("transformer."))
        if tensor is not None:
            parts = tensor.t().chunk(len(ours)) if ".h." in theirs else [tensor]
            weights.update(zip(ours, parts, strict=True))
    return weights


def gpt2_config(cfg: Config, eos: int) -> Json:
    return dict(
        architectures=["GPT2LMHeadModel"],
        model_type="gpt2",
        activation_function=cfg.activation,
        dtype="float32",
        n_embd=cfg.width,
        n_layer=cfg.layers,
        n_head=cfg.heads,
        n_positions=cfg.positions,
        vocab_size=cfg.vocab,
        bos_token_id=eos,
        eos_token_id=eos,
        attn_pdrop=cfg.dropout,
        resid_pdrop=cfg.dropout,
        embd_pdrop=0.0,
        tie_word_embeddings=False,
    )


@torch.no_grad()
def transformers_agrees(cfg: Config, model: Riemann, tokenizer: "Tokenizer") -> bool:
    """Whether transformers' GPT-2, given the model's weights, computes the same logits at every position."""
    if not has_gpt2_tensors(cfg, model):
        return False
    from transformers import GPT2Config, GPT2LMHeadModel

    with common.private_rng():
        stock = GPT2LMHeadModel(GPT2Config(**gpt2_config(cfg, tokenizer.eos))).eval()
    stock.load_state_dict(to_gpt2(model.state_dict(), cfg.layers), assign=True)
    ids_BT = probe_ids(cfg, cfg.positions + 1)
    return nearly_equal(probe(model, ids_BT), stock(ids_BT[:, :-1]).logits, tolerance=2e-5)


def model_files(cfg: Config, model: Riemann, adapter: nn.Module, tokenizer: "Tokenizer", as_gpt2: bool) -> Json:
    """The files of a checkpoint or an export, by name."""
    if as_gpt2:
        weights = to_gpt2(model.state_dict(), cfg.layers)
        config = gpt2_config(cfg, tokenizer.eos)
    else:  # transformers refuses a model_type that it does not know
        weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
        config = dict(model_type="riemann", architecture={name: getattr(cfg, name) for name in (*SIZES, "activation")})
    files: Json = {
        "model.safetensors": weights,
        "config.json": config | {"fork_settings": {name: getattr(cfg, name) for name in SHAPE}},
        "tokenizer.json": tokenizer.source,
        "tokenizer_config.json": tokenizer.config | ({"chat_template": CHAT_TEMPLATE} if cfg.chat else {}),
    }
    if adapter.state_dict():
        files["adapter.safetensors"] = adapter.state_dict()
    return files


def fetch(name: str, patterns: list[str]) -> Path:
    """A local folder as it is, or else these files of a Hugging Face repository."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    with common.download_errors(name):
        return Path(snapshot_download(name, allow_patterns=patterns))


def find_weights(source: str | Path) -> Path:
    """The folder with the weights of a run, a checkpoint, a model folder or a hub id."""
    path = Path(source).expanduser()
    if not path.exists() and isinstance(source, str) and path.parts[0] != "runs":
        check_config(source, common.load_optional(fetch(source, ["config.json"]) / "config.json"))
        path = fetch(source, ["model*.safetensors", *TOKENIZER_FILES])
        if not weight_files(path):
            path = fetch(source, ["pytorch_model*.bin"])
    files = weight_files(path)
    file = common.find_model(path, files[0].name if files else "model.safetensors")
    if not any(map(file.match, WEIGHT_FILES)):
        raise UserError(f"{file}: is read with the files beside it; name it model.safetensors, in a folder of its own")
    return file.parent


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])


def read_weights(folder: Path) -> Weights:
    """The tensors under our names, from any of the three layouts. Those in safetensors files are memory-mapped."""
    config = common.load_optional(folder / "config.json")
    found = {name: tensor for path in weight_files(folder) for name, tensor in common.load(path).items()}
    if config.get("model_type") == "riemann":
        return found
    found = {re.sub(r"^(transformer|model)\.", "", name): tensor for name, tensor in found.items()}
    layers = count_layers(found)
    if "wpe.weight" in found:
        weights = from_gpt2(found, layers)
    else:  # OpenPeerLLM's names are ours
        weights = {name: found[name] for name in found.keys() & stock_names(layers)}
    if config.get("tie_word_embeddings", True):  # a file may hold only one of the two; from here on they are free
        for name, tied in itertools.permutations(["word_embeddings.weight", "lm_head.weight"]):
            if tied in weights:
                weights.setdefault(name, weights[tied])
    return weights


def count_layers(weights: Weights) -> int:
    in_layers = [name for name in weights if name.startswith(("h.", "layers."))]
    return len({name.split(".")[1] for name in in_layers})


def check_config(source: str | Path, config: Json) -> None:
    """Refuse a model that would compute something else here than it does in transformers."""
    kind = config.get("model_type") or "gpt2"
    if kind not in ("gpt2", "riemann") and "openpeer" not in kind.lower():
        raise UserError(f"{source}: its model_type is {kind}; give a GPT-2, such as gpt2 or distilgpt2")
    allowed: Json = {key: [value] for key, value in GPT2_OPTIONS.items()}
    allowed |= {"activation_function": list(ACTIVATIONS), "n_inner": [None, 4 * config.get("n_embd", 768)]}
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise UserError(f"{source}: its config has {key} {config[key]}; give a model with {values[-1]}")


def read_architecture(cfg: Config, folder: Path) -> Json:
    """The settings that a saved model fixes. A model of another fork is refused."""
    state = common.open_state(cfg.script, folder)
    recorded = state.get("flags", {})
    config = common.load_optional(folder / "config.json")
    check_config(folder / "config.json", config)
    for name in config.get("fork_settings", state.get("identity")) or ():
        if name in recorded and name not in cfg:
            raise UserError(f"{folder}: has the setting {name}, which this script lacks; use the fork that made it")
    shape = {name: recorded[name] for name in SHAPE if name in recorded}
    if "architecture" in config:
        return config["architecture"] | shape

    weights = read_weights(folder)  # OpenPeerLLM has no config, so the tensors give the sizes
    try:
        vocab, width = weights["word_embeddings.weight"].shape
        positions = len(weights["position_embeddings.weight"])
    except KeyError as error:
        raise UserError(f"{folder}: has no tensor {error}; give GPT-2's layout or OpenPeerLLM's") from None
    heads = config.get("n_head") or config.get("num_attention_heads") or recorded.get("heads") or width // HEAD_WIDTH
    if not heads or width % heads:
        raise UserError(f"{folder / 'config.json'}: has no n_head that divides the width, {width}; fix it")
    is_gpt2 = any(name.endswith("wpe.weight") for path in weight_files(folder) for name in common.load(path))
    default = "gelu_new" if is_gpt2 and not recorded else "gelu"
    activation = config.get("activation_function") or recorded.get("activation", default)
    sizes = dict(
        vocab=vocab,
        width=width,
        layers=count_layers(weights),
        heads=heads,
        positions=positions,
        activation=activation,
    )
    return sizes | shape


# ---- Tokenizers ----

TOKENIZER_FILES = "tokenizer*.json *_tokens*.json vocab.json merges.txt config.json chat_template.jinja".split()
END_OF_TEXT = "<|endoftext|>"


class Tokenizer:
    """A `tokenizers` tokenizer, and the token that ends its documents."""

    def __init__(self, folder: Path) -> None:
        try:
            if (folder / "tokenizer.json").exists() or not has_tokenizer(folder):
                self.source = (folder / "tokenizer.json").read_bytes()
            else:  # the older layout; transformers takes seconds to import, so it reads only that
                from transformers import AutoTokenizer, GPT2Config

                stock: Any = AutoTokenizer.from_pretrained(folder, config=GPT2Config(), trust_remote_code=False)
                self.source = stock.backend_tokenizer.to_str().encode()
            self.core = tokenizers.Tokenizer.from_buffer(self.source)
        except Exception:
            raise UserError(f"{folder}: has no readable tokenizer.json; restore it, or name a --tokenizer") from None
        self.core.no_truncation()
        self.core.no_padding()
        vocab = self.core.get_vocab()
        self.size = 1 + max(vocab.values(), default=0)  # the ids may have gaps
        self.checksum = zlib.crc32(self.source)

        config = common.load_optional(folder / "tokenizer_config.json")
        jinja = folder / "chat_template.jinja"  # where transformers saves it
        template = jinja.read_text("utf-8") if jinja.exists() else config.get("chat_template")
        self.is_chat = template == CHAT_TEMPLATE
        if not config:
            self.is_chat = common.read_state(folder).get("flags", {}).get("chat", False)
        named = config.get("eos_token") or common.load_optional(folder / "special_tokens_map.json").get("eos_token")
        if isinstance(named, dict):
            named = named.get("content")
        ends = [token for token in (named, END_OF_TEXT, "</s>", "[SEP]") if token in vocab]
        self.stops = {vocab[token] for token in ends[:1]}  # the ids that end a sample
        ends = [token for token in ends if token != "None"]  # some stored runs name this word, and have learned it
        if not ends:
            raise UserError(f"{folder}: no token ends a document; set eos_token in its tokenizer_config.json")
        self.eos: int = vocab[ends[0]]
        self.stops.add(self.eos)
        self.config: Json = dict.fromkeys(("eos_token", "pad_token", "bos_token"), ends[0])
        self.config["unk_token"] = getattr(self.core.model, "unk_token", None) or ends[0]  # converters need one
        self.config.update(tokenizer_class="PreTrainedTokenizerFast", model_input_names=["input_ids", "attention_mask"])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.core.encode_batch_fast(list(texts), add_special_tokens=False)]


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()


def find_tokenizer(folder: Path) -> Path:
    """The folder itself; or, if a checkpoint has lost its tokenizer, another checkpoint of its run."""
    siblings = common.saves(folder.parent) if common.read_state(folder) else []
    return next(filter(has_tokenizer, [folder, *siblings]), folder)


# ---- Reading files ----

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
CHAT_FORMAT = 'a chat is {"prompt": ..., "response": ...}, or {"messages": [{"role": ..., "content": ...}]}'


def list_files(cfg: Config, path: Path) -> list[Path]:
    """As in the original, a folder's pretrain_corpus.txt is its whole corpus."""
    suffixes = RECORD_SUFFIXES if cfg.chat else (".txt", *RECORD_SUFFIXES)
    names = [file.name for file in path.glob("*")]
    named = [name for name in names if name.lower().removesuffix(".gz") == "pretrain_corpus.txt"]
    return common.list_files(path, suffixes, cfg.glob or (None if cfg.chat else named))


def tokenize_documents(
    texts: Iterator[tuple[str, bool]], tokenizer: Tokenizer, tally: Counter[str]
) -> Iterator[list[int]]:
    """The tokens of the `passages`, piece by piece. The end token follows each document."""
    while group := list(itertools.islice(texts, 16)):  # a tokenizer needs over 100 times the memory of its input
        encoded = tokenizer.encode([text for text, _ in group])
        for ids, (text, ends) in zip(encoded, group, strict=True):
            tally["bytes"] += len(text.encode())
            yield [*ids, tokenizer.eos] if ends else ids


def encode_files(cfg: Config, corpus: Corpus, tokenizer: Tokenizer) -> tuple[np.ndarray, Json]:
    """The tokens of the corpus, encoded once and cached; and their checksum, and the text's size in bytes."""
    seq_len = cfg.seq_len if cfg.chat else None  # only chats are packed in advance
    reader = common.reader_settings(cfg, seq_len=seq_len, tokenizer=(tokenizer.checksum, tokenizer.eos))
    dtype = np.int32 if cfg.chat else np.min_scalar_type(tokenizer.size)

    def build(folder: Path) -> Json:
        common.show(f"tokenizing {len(corpus.files)} file(s)")
        tally = Counter(bytes=0, checksum=0)
        pieces = tokenize_documents(read_part(reader, corpus), tokenizer, tally)
        if reader.chat:
            pieces = tokenize_chats(reader, corpus, tokenizer, tally)
        with (folder / "tokens.bin").open("wb") as file:
            for ids in common.progress(pieces, "tokenizing"):
                data = np.array(ids, dtype).data
                file.write(data)
                tally["checksum"] = zlib.crc32(data, tally["checksum"])
        return tally

    def open_tokens(folder: Path, facts: Json) -> tuple:
        if (folder / "tokens.bin").stat().st_size:
            return np.memmap(folder / "tokens.bin", dtype, "r"), facts
        if corpus.part != "val":
            raise UserError(f"{corpus.path}: holds no text, or only held-out text; give other data")
        return np.zeros(0, dtype), facts

    slot = corpus.path.resolve(), corpus.part, cfg.glob, seq_len, cfg.tokenizer, cfg.init_from
    sources = [*corpus.files, *corpus.val_files]
    return common.cached(cfg, slot, build, sources=sources, settings=reader, read=open_tokens)


def text_field(place: str, record: object, key: str, remedy: str = CHAT_FORMAT) -> str:
    text = record.get(key) if isinstance(record, dict) else None
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise UserError(f'{place}: the field "{key}" is missing, or is not text; {remedy}')
    return text


def passages(cfg: Config, files: list[Path]) -> Iterator[tuple[str, bool]]:
    """The corpus in short texts, each with whether it ends a document: a text file, or a record."""
    seam = re.compile(r".{8192,16384}?(?<=\S)(?=\s\S)|.{16384}", re.DOTALL)  # before a word, where no token is cut
    remedy = "name the field with --text-key, or train with --chat for prompts and replies"
    key = cfg.text_key
    for path in files:
        suffix = common.suffix_of(path)
        documents: Iterable[Iterable[str]] = [common.read_text(path, cfg.encoding)]
        has_records = suffix in (".json", *RECORD_SUFFIXES) or (key != "text" and suffix != ".txt")
        if key and has_records:
            records = common.read_records(path, cfg.encoding, [key])
            documents = ([text_field(place, record, key, remedy)] for place, record in records)
        for document in documents:
            rest = ""
            for text in document:
                rest += text
                start = 0
                while len(rest) - start > 16384 + 2 and (found := seam.match(rest, start)):  # it looks 2 ahead
                    yield found[0], False
                    start = found.end()
                rest = rest[start:]
            if rest:
                yield rest, True


def read_chats(cfg: Config, files: Sequence[Path]) -> Iterator[Chat]:
    """Each conversation, up to its last reply. What cannot be used is counted."""
    for path in files:
        unused: Counter = Counter()
        for place, record in common.read_records(path, cfg.encoding, ["messages", "prompt", "response"]):
            messages = record.get("messages") if isinstance(record, dict) else None
            if not isinstance(messages, list):
                keys = dict(user="prompt", assistant="response")
                messages = [dict(role=role, content=text_field(place, record, keys[role])) for role in keys]
            turns = read_turns(cfg, place, messages, unused)
            fields = set(record).union(*messages) - {"messages", "prompt", "response", "role", "content", "weight"}
            unused.update(f'"{field}" field(s)' for field in fields)
            while turns and turns[-1][0] != "assistant":
                turns.pop()
            if len(turns) > 1:
                yield turns
            else:
                unused["conversation(s) with no reply to learn"] += 1
        for what, count in sorted(unused.items()):
            note(f"{path}: {count:,} {what} are not used")


def read_turns(cfg: Config, place: str, messages: list, unused: Counter[str]) -> Chat:
    """OpenAI's weights and lists of parts are understood."""
    roles = [text_field(place, message, "role").replace("developer", "system") for message in messages]
    if "assistant" not in roles[1:] or set(roles) - {"system", "user", "assistant", "tool"}:
        raise UserError(f"{place}: the roles are {roles}; give system or user messages, and then an assistant's reply")
    turns = []
    for role, message in zip(roles, messages, strict=True):
        if role == "tool" or (message.get("tool_calls") and not message.get("content")):
            unused["tool call(s) or result(s)"] += 1
            continue
        if role == "assistant" and message.get("weight") == 0 and cfg.chat_weights:
            role = "context"
        if isinstance(message.get("content"), list):
            parts = [part for part in message["content"] if isinstance(part, dict) and part.get("type") == "text"]
            unused.update(["part(s) other than text"] * (len(message["content"]) - len(parts)))
            turns.append((role, "".join(text_field(place, part, "text") for part in parts)))
        else:
            turns.append((role, text_field(place, message, "content")))
    if len(str(turns)) > 1_000_000:  # a conversation is tokenized whole, in over 100 times its size
        raise UserError(f"{place}: the conversation is longer than a million characters; split it")
    return turns


# ---- Video ----


def read_frames(path: Path, place: object) -> np.ndarray:
    """FRAMES small RGB frames: what a player shows at evenly spaced times."""
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as clip:
            if (clip.duration or 0) > MAX_CLIP_MINUTES * 60 * av.time_base:
                raise UserError(f"{place}: {path.name} lasts over {MAX_CLIP_MINUTES} minutes; cut it")
            packets = (packet for packet in clip.demux(video=0) if packet.size and not packet.is_discard)
            wanted = frames_on_screen([(packet.pts, packet.duration) for packet in packets])
        kept = []
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as clip:
            for number, frame in enumerate(itertools.islice(clip.decode(video=0), wanted[-1] + 1)):
                if number in wanted:
                    small_SS3 = frame.reformat(FRAME_SIDE, FRAME_SIDE, "rgb24", interpolation="AREA").to_ndarray()
                    upright_SS3 = np.rot90(small_SS3, round(frame.rotation / 90))  # phones store a tag, and do not turn
                    kept += [upright_SS3] * wanted.count(number)
        return np.stack(kept + [kept[-1]] * (FRAMES - len(kept)))
    except (av.FFmpegError, OSError, IndexError, ValueError) as error:
        raise UserError(f"{place}: cannot read a video from {path} ({error}); fix the path or the file") from None


def frames_on_screen(timings: list) -> list[int]:
    """The numbers of the frames to keep, given each frame's start and duration. The frame rate may vary."""
    if any(start is None for start, _ in timings):  # a raw stream has no times
        timings = [(number, 1) for number in range(len(timings))]
    timings = sorted(timings, key=lambda timing: timing[0])
    starts = [start for start, _ in timings]
    length = starts[-1] - starts[0] + (timings[-1][1] or 0)
    times = [starts[0] + i * length // FRAMES for i in range(FRAMES)]
    return (np.searchsorted(starts, times, "right") - 1).tolist()


def load_clips(cfg: Config) -> tuple[np.ndarray, list[str], int]:
    """Every clip's frames, which are cached; their captions; and a checksum of both."""
    manifest = cfg.multimodal_data
    if not manifest:
        return demo_clips()
    records = list(common.read_jsonl(manifest, cfg.encoding, video=str, prompt=str))
    if not records:
        raise UserError(f"{manifest}: lists no clips; add some")
    paths = [manifest.parent / os.path.expanduser(record["video"]) for _, record in records]
    for (place, record), path in zip(records, paths, strict=True):
        if not os.path.isfile(path) or not record["prompt"].strip():
            raise UserError(f"{place}: needs a caption and an existing clip ({path}); paths start beside this file")
    captions = [record["prompt"] for _, record in records]

    def build(folder: Path) -> int:
        crc = zlib.crc32(json.dumps(captions).encode())
        with (folder / "frames.bin").open("wb") as file:
            for (place, _), path in zip(common.progress(records, "reading clips"), paths, strict=True):
                data = read_frames(path, place).tobytes()
                file.write(data)
                crc = zlib.crc32(data, crc)
        return crc

    slot = "clips", manifest.resolve()
    folder, crc = common.cached(cfg, slot, build, sources=[manifest, *paths], settings=captions)
    frames = np.memmap(folder / "frames.bin", mode="r")
    return frames.reshape(-1, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), captions, crc


# ---- Memory and length of a run ----


def count_parameters(cfg: Config) -> int:
    """Of the stock design."""
    C = cfg.width
    per_layer = 12 * C * C + 13 * C
    others = (2 * cfg.vocab + cfg.positions + 2) * C
    return cfg.layers * per_layer + others


def estimate_gib(cfg: Config, device_type: str) -> float:
    """The memory that training needs: weights, gradients, optimizer state, activations and logits."""
    C = cfg.width
    T = cfg.seq_len
    per_layer = 20 * C  # float32 numbers that are kept for each token
    if device_type == "cuda" and cfg.precision != "fp32":  # most of them are then in half precision
        per_layer = 11 * C
    if device_type != "cuda" and cfg.dropout:  # only CUDA's fused attention has dropout, so the weights are kept
        per_layer += 3 * T * cfg.heads
    activations = cfg.layers * C + per_layer if cfg.grad_checkpointing else cfg.layers * per_layer
    copies = {"adafactor": 2, "muon": 3.5}.get(cfg.optimizer, 4)  # of the weights, with gradients and optimizer state
    if cfg.fsdp:
        copies /= WORLD
    floats = copies * count_parameters(cfg) + cfg.batch_size * T * (activations + 2 * cfg.vocab)
    return 4 * floats / 2**30 + 0.5


def memory_gib(device_type: str) -> float:
    if device_type == "cuda":
        return torch.cuda.get_device_properties().total_memory / 2**30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30 if os.name == "posix" else math.inf


def check_memory(cfg: Config, device_type: str, remedy: str) -> None:
    need = estimate_gib(cfg, device_type)
    if need > memory_gib(device_type):
        note(f"warning: this needs about {need:.0f} GiB on the {device_type}, and may run out of memory; {remedy}")


def list_stages(cfg: Config, device: Device) -> None:
    memory = memory_gib(device.type)
    print(f"{'stage':12} width layers {'parameters':>16} {'GiB':>7}  fits {memory:.0f} GiB ({device.type})")
    for name, stage in LADDER.items():
        sizes = common.replace(cfg, **stage._asdict(), heads=stage.width // HEAD_WIDTH)
        need = estimate_gib(sizes, device.type)
        fits = "yes" if need <= memory else "no"
        print(f"{name:12} {stage.width:5} {stage.layers:6} {count_parameters(sizes):16,} {need:7.1f}  {fits}")


def announce_plan(cfg: Config, run: Run, data: Data) -> None:
    epochs, batches = divmod(run.steps * cfg.grad_accum * WORLD, math.ceil(data.sequences / cfg.batch_size))
    passes = (epochs * data.sequences + batches * cfg.batch_size) * cfg.seq_len / len(data.train_tokens)
    validations = 1 + math.ceil(run.steps / cfg.eval_every) if len(data.val_tokens) >= 2 else 0
    run.announce(passes, validations, cfg.warmup if cfg.lr else 0)
    if not cfg.lr and 0 < run.steps <= 10_000:
        note("warning: the run ends inside the warm-up of Adafactor's relative step, which is 10,000 steps; set --lr")


# ---- Stored runs ----


def upgrade(state: Json, save: Path) -> None:
    """Write what a run of format 1 did as settings: its files, its held-out tail, and its cutting of the text."""
    flags = state["flags"]
    if "head_width" in flags:
        flags["heads"] = flags["width"] // flags["head_width"]
    if "step" not in state:  # an export
        return
    oldest = state.get("tail_split", True)  # such a run also held out the tail of its chats, and read every split
    chat = flags.get("chat", False)
    flags.update(val_blocks=20 if chat and not oldest else 1, cut_chats=oldest)
    flags.update(chat_weights=False, carry_over=False, train_on_held_out=True)
    data = Path(flags["data_dir"])
    if flags["demo"] and "data_dir" not in state.get("given", ["data_dir"] if data != Path("data") else []):
        flags["data_dir"] = None
    if common.suffix_of(data) == ".json" and flags.get("text_key", "text") == "text":
        flags["text_key"] = ""
    if state.get("reader", 1) < 2:
        state["reread"] = ["data", "multimodal_data"]
    state.setdefault("first_batch_size", flags["batch_size"])

    names = names_in_format_1(data, flags)
    val_data = Path(flags["val_data"]).resolve() if flags.get("val_data") else None
    if not oldest:
        held_out = {name for name in names if val_data and (data / name).resolve().is_relative_to(val_data)}
        named = r"(?i)(^|[./])({})(?![a-z])[^/]*$"
        if any(re.search(named.format("train"), name) for name in names):
            held_out |= {name for name in names if re.search(named.format("val|valid|validation|dev|test"), name)}
        names = (names - held_out) or names
    if val_data and names:
        names |= names_in_format_1(val_data, flags)
    flags["glob"] = sorted(map(glob.escape, names)) or flags.get("glob")


def names_in_format_1(folder: Path, flags: Json) -> set[str]:
    """The files that were read from a folder: those of --glob, or else some of those at its top."""
    if flags.get("glob"):
        return {name for pattern in flags["glob"] for name in glob.glob(pattern, root_dir=folder, recursive=True)}
    names = glob.glob("*", root_dir=folder)
    texts = [] if flags.get("chat") else [r"pretrain_corpus\.txt", r".*\.(txt|jsonl)"]
    for pattern in (*texts, r".*\.jsonl", r".*\.(ndjson|parquet)"):
        if found := {name for name in names if re.fullmatch(rf"(?i){pattern}(\.gz)?", name)}:
            return found
    return set()


# ---- The demo, and main ----


def demo_text(cfg: Config) -> Path:
    """A copy of Python's own help text."""
    from pydoc_data import topics

    english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
    folder, _ = common.cached(cfg, "demo", lambda folder: common.write(folder / "help.txt", english), settings=english)
    return folder / "help.txt"


def demo_clips() -> tuple[np.ndarray, list[str], int]:
    note("the demo's clips are made up: a square of one colour that moves")
    clips = np.zeros((3, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), np.uint8)
    for colour, frame in itertools.product(range(3), range(FRAMES)):
        clips[colour, frame, 20:44, 5 * frame : 5 * frame + 24, colour] = 255
    return clips, [f"A {colour} square moves to the right." for colour in ("red", "green", "blue")], 0


def show_demo(cfg: Config) -> None:
    cfg = common.replace(cfg, typed=cfg.typed | {"out"})  # the run, and not the model that it started from
    generate(cfg, "The", None)
    if cfg.multimodal:
        generate(common.replace(cfg, temperature=0), "", load_clips(cfg)[0][0])


@common.user_errors("--batch-size, --seq-len or --stage, or add --grad-checkpointing")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.fsdp and device.precision == "fp16":  # which is also what auto picks on an older GPU
        raise UserError("--fsdp excludes fp16; give --precision fp32")
    os.environ["RAYON_NUM_THREADS"] = str(max(1, cfg.num_workers))  # the tokenizer's threads
    torch.set_num_threads(cfg.cpu_threads or torch.get_num_threads())
    if cfg.list_stages:
        list_stages(cfg, device)
    elif cfg.generate is not None or cfg.video:
        generate(cfg, cfg.generate or "", read_frames(cfg.video, "--video") if cfg.video else None)
    elif cfg.score:
        seq_len = cfg.seq_len if "seq_len" in cfg.typed else None
        common.print_result(TrainedModel(cfg, common.model_path(cfg)).score(cfg.score, seq_len))
    elif cfg.export:
        TrainedModel(cfg, common.model_path(cfg)).export(cfg.export)
    else:
        shown = ["model.safetensors", "adapter.safetensors", "config.json", "training_state.json"]
        shown += ["tokenizer.json", "tokenizer_config.json"]
        with Run(cfg, device, shown, starts_from=[cfg.init_from, cfg.grow_from]) as run:
            train(cfg, device, run)
        if cfg.demo and RANK == 0 and not run.stopping:
            show_demo(cfg)


if __name__ == "__main__":
    main()
