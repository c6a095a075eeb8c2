"""Train Riemann, a GPT that grows up a ladder of sizes, on text and on captioned video.

    python train_riemann.py --demo
    python train_riemann.py --data-dir books/ --preset laptop
    python train_riemann.py --data-dir books/ --init-from gpt2 --preset gpu
    python train_riemann.py --data-dir books/ --stage stage1 --grow-from runs/riemann/stage0_124m --preset gpu
    python train_riemann.py --generate "It was a"

With --resume, the same command continues the run. Its folder opens in transformers as a stock GPT-2.
The manual is docs/riemann.md.

The file has three parts. Read `Riemann` and `train` first.

    The core   settings, data, model and loss, optimizer, evaluation, checkpoint, the CPU thread, training loop
    Options    trained weights, growth, AdamW and Muon, the quick start, held-out files, chat, sharding, CPU kernels
    The rest   using the model, GPT-2's file layout, tokenizers, reading files, video, memory, the demo's data, main
"""

# Shapes: B batch, T time, C width, H heads, D head width, V vocabulary, N tokens of a batch or tensors of one shape,
# I and O a matrix's inputs and outputs, K candidates, F frames, S a frame's side

import contextlib
import copy
import functools
import glob
import itertools
import json
import math
import os
import re
import threading
import time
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
        tokenizer="bpe:2048",
        optimizer="muon",
        quick_start=True,
        lr=8e-3,
        embedding_lr_mult=2.0,
        head_lr_mult=0.3,
        schedule="sqrt",
        warmup=10,
        batch_size=16,
        dropout=0.0,
        shuffle=True,
        epochs=100,
        max_steps=1500,
        val_frac=0.02,
        eval_every=250,
        log_every=50,
        no_cpu_accel=True,
    ),
    "gpu": dict(no_cpu_accel=True, shuffle=True, lr=1e-4, warmup=50, val_frac=0.01),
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
# List here any new flag that changes what the model computes. It is then checked on a resume, saved with the
# model, and inherited by a run that starts from this one.
SHAPE: tuple[str, ...] = ()
OPENPEER = "OpenPeerAI/OpenPeerLLM"  # where stage 0 starts by default, as in the original
SCHEDULES = ("cosine", "linear", "sqrt")
HEAD_WIDTH = 64
GPT2_VOCAB = 50257
FRAMES = 8  # of each video clip
FRAME_SIDE = 64
MAX_CAPTION = 256  # tokens
MAX_CLIP_MINUTES = 30
ARCHITECTURE = Config(activation="gelu", head_width=HEAD_WIDTH)  # a model from --init-from may have other values


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS, __source__)
    add = flags.add
    add("--checkpoint-root", None, "short for --out ROOT/STAGE (default: runs/riemann)", Path)
    add("--save-every", 500, "optimizer steps between checkpoints", low=1)
    add("--cpu-threads", None, "threads for CPU arithmetic (default: all cores, or 1 under torchrun)", int, low=1)
    flags.group("data")
    add("--data-dir --data", Path("data"), "a text, JSON Lines or Parquet file, or a folder of them")
    add("--glob", None, "read these files of the folder, such as '**/*.md'; repeatable", action="append")
    add("--text-key", "text", "the field of a JSON Lines or Parquet record that holds its text")
    add("--chat", False, 'learn to reply, from records of {"prompt", "response"} or {"messages"}')
    add("--tokenizer", "gpt2", "a hub id or folder; bpe:N learns N tokens from the data", os.path.expanduser)
    add("--num-workers", 2, "threads that tokenize")
    add("--shuffle", False, "take the sequences in a new random order each epoch")
    add("--val-data", None, "validate on this file or folder, and train on all of --data-dir", Path)
    add("--val-frac", 0.0, "without --val-data, the fraction held out: the text's end, or chats from all over", high=1)
    add("--val-batches", 50, "micro-batches in a validation, at the run's first --batch-size; 0 is all")
    add("--eval-every", 100, "optimizer steps between validations", low=1)
    flags.group("model")
    add("--stage", "stage0_124m", "the model size, from --list-stages; with --init-from, that model's by default")
    add("--list-stages", False, "show the model sizes and which fit this machine, and exit")
    add("--init-from", None, "start from this GPT-2 or OpenPeerLLM: a hub id, folder or run", os.path.expanduser)
    add("--grow-from", None, "start from this smaller model, grown to give the same logits", os.path.expanduser)
    add("--no-pretrained-init", False, "start stage 0 from random weights, not OpenPeerLLM's")
    add("--quick-start", False, "start a new model from the text's bigram counts, and with attention to nearby tokens")
    add("--dropout", 0.1, "dropout on attention weights and residual branches", high=1)
    flags.group("training")
    add("--max-steps --steps", None, "end after this many optimizer steps (default: when the epochs end)", int)
    add("--epochs", 1, "passes over the corpus", low=1)
    add("--batch-size", None, "sequences in a micro-batch (default: the stage's)", int, low=1)
    add("--grad-accum", None, "micro-batches in an optimizer step, on each rank (default: the stage's)", int, low=1)
    add("--seq-len", None, "tokens in a sequence (default: the stage's)", int, low=2)
    add("--grad-checkpointing", None, "recompute activations to save memory (default: the stage's)", bool)
    add("--optimizer", "adafactor", "muon uses AdamW for the embeddings", choices=["adafactor", "adamw", "muon"])
    add("--lr", 0.0, "peak learning rate; 0 is Adafactor's relative step, and 3e-4 for the other optimizers")
    add("--embedding-lr-mult", 1.0, "with adamw or muon: the embeddings' learning rate divided by --lr")
    add("--head-lr-mult", 1.0, "with adamw or muon: the output layer's learning rate divided by --lr")
    add("--weight-decay", 0.1, "with adamw or muon: decoupled weight decay of the matrices")
    add("--schedule", "cosine", "how --lr falls to 0; sqrt drops early, then linearly", choices=SCHEDULES)
    add("--warmup", 0, "optimizer steps over which --lr rises")
    add("--fsdp", False, "under torchrun, with adafactor: shard weights, gradients and optimizer state")
    flags.group("the CPU thread")
    add("--no-cpu-accel", False, "keep every micro-batch on the main device")
    add("--force-cpu-accel", False, "run the thread even when the main device is the CPU")
    add("--cpu-micro-step-every", 4, "every Nth micro-batch goes to the thread", low=1)
    flags.group("video")
    add("--multimodal", False, "also take optimizer steps on captioned clips")
    add("--multimodal-every", 50, "a video step follows every Nth step", low=1)
    add("--multimodal-data", None, 'JSON Lines of {"video": path, "prompt": caption}', Path)
    flags.group("using the model")
    add("--generate", None, "continue this text, or reply to it, with the model in --out", nargs="?", const="")
    add("--video", None, "with --generate: caption this clip", Path)
    add("--num-samples", 1, "texts to generate", low=1)
    add("--max-new", 200, "tokens to generate")
    add("--temperature", 0.8, "the sampling temperature; 0 is greedy")
    add("--top-k", 50, "sample among this many likeliest tokens; 0 is all")
    add("--top-p", 1.0, "sample among the likeliest tokens that add up to this probability", high=1.000001)
    add("--score", None, "print the model's loss on this file or folder, as JSON", Path)
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)

    # The stage gives further defaults, so the flags are parsed once to find it, and again with those.
    first = flags.parse(argv)
    stage = stage_name(first.stage)
    flags.defaults |= LADDER[stage]._asdict() | vars(ARCHITECTURE)
    if "out" not in first.given and (first.checkpoint_root or not first.demo):
        flags.defaults["out"] = (first.checkpoint_root or first.out) / stage
    cfg = flags.parse(argv)
    cfg.stage = stage
    settle_conflicts(cfg)
    return cfg


def resolve_settings(cfg: Config, source: Path | None, tokenizer: "Tokenizer") -> None:
    """Fill in what depends on the first weights. After this, the settings never change."""
    cfg.vocab = tokenizer.size
    if source:
        saved = read_architecture(source)
        sizes = {name: saved.pop(name) for name in ("width", "layers", "positions")}
        if cfg.init_from and "stage" not in cfg.typed:
            saved |= sizes
        saved |= _read_shape(cfg, source)
        saved["vocab"] = max(saved["vocab"], tokenizer.size)  # a table may have more rows than there are tokens
        common.inherit(cfg, saved, source)
    if "seq_len" not in cfg.typed:
        cfg.seq_len = min(cfg.seq_len, cfg.positions)
    if cfg.seq_len > cfg.positions:
        raise UserError(f"--seq-len {cfg.seq_len}: the model has {cfg.positions} positions; give no more than that")


# ---- Data ----


@dataclass
class Data:
    """The corpus as token ids, memory-mapped. In chat data, a token that is not a target is stored as ~id."""

    tokenizer: "Tokenizer"
    rows_BT: np.ndarray  # the training sequences
    val_tokens: np.ndarray
    frames: np.ndarray  # of each video clip
    captions: list[list[int]]


def tokenize_documents(
    cfg: Config, files: list[Path], tokenizer: "Tokenizer", tally: Counter[str]
) -> Iterator[list[int]]:
    """The tokens of all the documents, piece by piece. The end token follows each document."""
    texts = passages(files, cfg.encoding, cfg.text_key)
    while group := list(itertools.islice(texts, 16)):  # a tokenizer needs over 100 times the memory of its input
        for ids, (text, ends) in zip(tokenizer.encode([text for text, _ in group]), group, strict=True):
            tally["bytes"] += len(text.encode())
            yield [*ids, tokenizer.eos] if ends else ids


def load_data(cfg: Config, run: Run, files: list[Path], tokenizer: "Tokenizer") -> Data:
    frames, captions, clips_crc = load_clips(cfg) if cfg.multimodal else (np.zeros(0), [], 0)
    if cfg.chat:
        tokens, val_tokens, facts = _load_chats(cfg, run, files, tokenizer)
    else:
        tokens, facts = encode_files(cfg, data_path(cfg), files, tokenizer)
        if cfg.val_data:
            val_tokens, _ = encode_files(cfg, cfg.val_data, list_files(cfg, cfg.val_data), tokenizer)
    train_tokens = tokens
    if not cfg.val_data and (not cfg.chat or run.state["tail_split"]):
        split = int(len(tokens) * (1 - cfg.val_frac))
        train_tokens, val_tokens = np.split(tokens, [split - split % cfg.seq_len if cfg.chat else split])
    left_over = len(train_tokens) % cfg.seq_len
    rows_BT = train_tokens[: len(train_tokens) - left_over].reshape(-1, cfg.seq_len)
    accum = cfg.grad_accum * WORLD
    batch_count = math.ceil(len(rows_BT) / cfg.batch_size) * cfg.epochs
    if not len(rows_BT) or (batch_count < accum and cfg.max_steps != 0):
        problem = f"{len(train_tokens):,} tokens do not fill a step of {accum} x {cfg.batch_size} x {cfg.seq_len}"
        raise UserError(f"{cfg.data_dir}: {problem}; add text, or lower --grad-accum, --batch-size or --seq-len")

    run.check(tokenizer=f"{tokenizer.core.get_vocab_size():,} tokens with checksum {tokenizer.checksum:x}")
    identity = f"{len(tokens):,} tokens with checksum {facts['checksum']:x}"
    run.check_data(READER, True, data=identity, multimodal_data=f"{len(captions)} clips with checksum {clips_crc:x}")
    run.state["system_prompts"] = facts.get("system_prompts", 0) > 0  # `generate` then warns of a prompt without one
    note(f"{rows_BT.size:,} tokens to train on, {np.count_nonzero(val_tokens >= 0):,} held out, {left_over} left over")
    caption_ids = tokenizer.encode(captions)
    if cut := sum(len(ids) > MAX_CAPTION for ids in caption_ids):
        note(f"{cut} caption(s) are cut to {MAX_CAPTION} tokens")
    return Data(tokenizer, rows_BT, val_tokens, frames, [ids[:MAX_CAPTION] for ids in caption_ids])


def micro_batches(cfg: Config, sequences: int, seen: int) -> Iterator[np.ndarray]:
    """The sequence numbers of each micro-batch, after `seen` sequences of all epochs. An epoch's last may be short."""
    for epoch in range(seen // sequences, cfg.epochs):
        order = np.arange(sequences)
        if cfg.shuffle:
            order = np.random.default_rng([cfg.seed, epoch]).permutation(sequences)
        for first in range(max(0, seen - epoch * sequences), sequences, cfg.batch_size):
            yield order[first : first + cfg.batch_size]


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[Tensor]  # this rank's, still on the CPU, since the CPU thread may take one
    seen: int  # sequences of all epochs, once the step is taken


def step_batches(cfg: Config, data: Data, seen: int) -> Iterator[Step]:
    """The data of each remaining step. The ranks take the micro-batches in turn."""
    stream = micro_batches(cfg, len(data.rows_BT), seen)
    while drawn := list(itertools.islice(stream, cfg.grad_accum * WORLD)):
        seen += sum(map(len, drawn))
        yield Step([torch.from_numpy(data.rows_BT[numbers].astype(np.int64)) for numbers in drawn[RANK::WORLD]], seen)


# ---- Model and loss ----

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # while generating: each layer's keys and values
TANH_GELU = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS: Json = {"gelu": F.gelu, "gelu_new": TANH_GELU, "gelu_pytorch_tanh": TANH_GELU, "relu": F.relu}
NO_LOSS = -100  # the target that cross_entropy ignores


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return fast_linear(self, x)  # nn.Linear's result, faster on some CPUs


class Layer(nn.Module):
    """GPT-2's layer: causal self-attention and an MLP, each after a LayerNorm."""

    def __init__(self, C: int, dropout: float, cfg: Config = ARCHITECTURE) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(C)
        self.post_attention_layernorm = nn.LayerNorm(C)
        # Query, key and value stay apart, because Adafactor keeps its statistics for each tensor.
        self.attention = nn.ModuleDict({name: _Linear(C, C) for name in ("query", "key", "value", "out")})
        self.mlp = nn.ModuleDict({"dense_h_to_4h": _Linear(C, 4 * C), "dense_4h_to_h": _Linear(4 * C, C)})
        self.activation = ACTIVATIONS[cfg.activation]
        self.head_width = cfg.head_width
        self.dropout = dropout
        self.dropout_fn: Callable = fast_dropout  # F.dropout, faster on a CPU
        self.attention_fn: Callable = blocked_attention  # F.scaled_dot_product_attention, likewise

    def drop(self, x: Tensor) -> Tensor:
        return self.dropout_fn(x, self.dropout, self.training)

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

    def __init__(
        self, vocab: int, width: int, layers: int, positions: int, dropout: float = 0.0, cfg: Config = ARCHITECTURE
    ) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(vocab, width)
        self.position_embeddings = nn.Embedding(positions, width)
        self.layers = nn.ModuleList(Layer(width, dropout, cfg) for _ in range(layers))
        self.final_layernorm = nn.LayerNorm(width)
        self.lm_head = Head(width, vocab, bias=False)
        self.grad_checkpointing = False
        for name, p in self.named_parameters():
            if p.ndim == 2:
                nn.init.normal_(p, std=0.02)
            elif name.endswith(".bias"):
                nn.init.zeros_(p)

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

    def forward(self, ids_BT: Tensor, prefix_BC: Tensor | None = None) -> Tensor:
        """The mean loss of every token that has something before it.

        Validation and --score call this too, so a term for training alone belongs in `_extra_losses`.
        """
        is_prompt_BT = ids_BT < 0  # only in chat data
        inputs_BT = torch.where(is_prompt_BT, ~ids_BT, ids_BT)[:, :-1]
        targets_BT = ids_BT.masked_fill(is_prompt_BT, NO_LOSS)
        if prefix_BC is None:
            targets_BT = targets_BT[:, 1:]
        hidden_NC = self.hidden(self.embed(inputs_BT, prefix_BC)).flatten(0, 1)
        targets_N = targets_BT.flatten()
        if ids_BT.is_cpu and is_prompt_BT.any():  # prompts need no logits; a GPU would stall to leave them out
            hidden_NC = hidden_NC[targets_N != NO_LOSS]
            targets_N = targets_N[targets_N != NO_LOSS]
        return self.lm_head(hidden_NC, targets_N)


def _extra_losses(cfg: Config, model: Riemann, hidden_BTC: Tensor, ids_BT: Tensor, step: int) -> dict[str, Tensor]:
    """Terms that only training adds to a text micro-batch's loss, on any thread. Each is logged by its name. Example:

    return {"z_loss": 1e-4 * min(1, step / 100) * model.lm_head(hidden_BTC).float().logsumexp(-1).square().mean()}
    """
    return {}


class VideoPrefix(nn.Module):
    """Turns a clip into one embedding. Its two parts may live on different devices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame_encoder = nn.Sequential()
        for I, O in itertools.pairwise((3, 16, 32, 64, 64)):
            self.frame_encoder.extend([nn.Conv2d(I, O, 3, stride=2, padding=1), nn.GroupNorm(4, O), nn.GELU()])
        features = 64 * (FRAME_SIDE // 16) ** 2
        self.frame_encoder.extend([nn.Flatten(), nn.LayerNorm(features)])
        self.to_lm = nn.Linear(features, width)

    def forward(self, frames_FSS3: np.ndarray) -> Tensor:
        frames_F3SS = torch.tensor(frames_FSS3).permute(0, 3, 1, 2).to(next(self.frame_encoder.parameters()))
        features = self.frame_encoder(frames_F3SS / 127.5 - 1).mean(0, keepdim=True)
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
        return Adafactor(params, sharded=cfg.fsdp)
    return _make_adamw_or_muon(cfg, model, params)


def learning_rate(cfg: Config, step: int, steps: int) -> float | None:
    """The learning rate of the update that follows `step` finished ones. None is Adafactor's relative step."""
    if not cfg.lr and cfg.optimizer == "adafactor":
        return None
    if step < cfg.warmup:
        return cfg.lr * (step + 1) / cfg.warmup
    linear = cfg.lr * (steps - step) / max(1, steps - cfg.warmup)
    if cfg.schedule == "linear":
        return linear
    if cfg.schedule == "sqrt":  # the early drop makes the model good long before the run ends
        return linear * min(1, math.sqrt(50 / (step + 1)))
    return cfg.lr * (1 + math.cos(math.pi * (step - cfg.warmup) / max(1, steps - cfg.warmup))) / 2


def relative_rate(step: int) -> float:
    return min(1e-6 * step, step**-0.5)


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018) as transformers has it, but batched, and inside the gradients' own memory.

    With an lr of None the step is relative: it warms up by 1e-6 an update, and scales with each tensor's size.
    If `sharded`, each rank holds some rows of every tensor, and the statistics of those rows.
    """

    def __init__(self, params: Iterable[Tensor], sharded: bool = False) -> None:
        super().__init__(params, {"lr": None})
        self.sharded = sharded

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
        weights = [p.to_local() if self.sharded else p for p in params]
        grad = stack([p.grad.to_local() if self.sharded else p.grad for p in params])
        if len(shape) < 2:
            grad *= running_mean(states, "square", grad.square()).rsqrt()
        else:  # a matrix's second moment is estimated from the means of its rows and of its columns
            O, I = shape[-2:]
            column_NI = running_mean(states, "column", self.sum_over_ranks(grad.square().sum(-2)) / O)
            row_NO = running_mean(states, "row", grad.norm(dim=-1).square() / I)
            mean_N1 = self.sum_over_ranks(row_NO.sum(-1, keepdim=True)) / O
            grad *= (row_NO / mean_N1).rsqrt()[..., None]
            grad *= column_NI.rsqrt()[..., None, :]
        lr_N: Tensor | float | None = lr
        if lr_N is None:
            lr_N = relative_rate(states[0]["step"]) * self.rms(stack(weights), shape).clamp(min=1e-3)
        size_N = -lr_N / self.rms(grad, shape).clamp(min=1)
        for weight, direction, size in zip(weights, grad, size_N, strict=True):
            weight.addcmul_(direction, size)

    def sum_over_ranks(self, partial: Tensor) -> Tensor:
        if self.sharded:
            torch.distributed.all_reduce(partial)
        return partial

    def rms(self, stacked: Tensor, shape: torch.Size) -> Tensor:
        """Of each stacked tensor. It goes row by row, since one float32 sum of millions of squares loses digits."""
        squares_N = stacked.norm(dim=-1, keepdim=True).square().flatten(1).sum(1)
        return (self.sum_over_ranks(squares_N) / shape.numel()).sqrt()

    def state_dict(self) -> Json:
        """As one process would hold it, so that any number of ranks can resume. Every rank must call this."""
        saved = super().state_dict()
        if self.sharded:
            for i, state in saved["state"].items():
                name = "row" if "row" in state else "square"
                saved["state"][i] = state | {name: torch.cat(common.gather(state[name].cpu().clone()))}
        return saved

    def load_state_dict(self, state_dict: Json) -> None:
        if self.sharded:
            for state in state_dict["state"].values():
                name = "row" if "row" in state else "square"
                rows = math.ceil(len(state[name]) / WORLD)
                state[name] = state[name][RANK * rows : (RANK + 1) * rows]
        super().load_state_dict(state_dict)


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
            ids_BT = ids_BT[:, : 1 + np.flatnonzero((ids_BT >= 0).any(0)).max(initial=1)]
        with device.autocast(cache=False):
            loss = model(device.put(ids_BT.astype(np.int64)))
        if targets := int((ids_BT[:, 1:] >= 0).sum()):
            nats += loss.item() * targets
            count += targets
    nats, count = common.total([nats, count])
    return nats / max(1, count), int(count)


def _val_size(cfg: Config, run: Run) -> int:
    """The sequences in a validation. A later --batch-size does not change it, so that losses can be compared."""
    return cfg.val_batches * run.state.setdefault("first_batch_size", run.state.get("flags", run.flags)["batch_size"])


def validate(
    cfg: Config, model: Riemann, tokens: np.ndarray, tokenizer: "Tokenizer", device: Device, run: Run
) -> float:
    """Log the held-out loss and a sample. Returns that loss, or infinity if a stop signal came first."""
    val_loss = math.inf
    T = min(cfg.seq_len, len(tokens))  # a split shorter than a sequence is one short sequence
    rows_BT = tokens[: len(tokens) // T * T].reshape(-1, T)[: _val_size(cfg, run) or None]
    batches = [rows_BT[first : first + cfg.batch_size] for first in range(0, len(rows_BT), cfg.batch_size)]
    batches += [np.full((1, T), ~0)] * (-len(batches) % WORLD)  # sharded ranks must all run as many; these have no loss
    model.eval()
    with run.evaluation():
        val_loss, _ = evaluate(model, run.shard(batches), device)
        text = "" if cfg.fsdp else preview(cfg, model, rows_BT[0], tokenizer, device)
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
    min_val_frac: float = 1.0  # what a larger --val-frac holds out may have been trained on
    best_val_loss: float | None = None
    val_setup: str = ""  # what best_val_loss was measured on

    def note_validation(self, step: int, val_loss: float) -> bool:
        """Whether this is the best validation since step 0."""
        improved = step > 0 and val_loss < (math.inf if self.best_val_loss is None else self.best_val_loss)
        if improved:
            self.best_val_loss = val_loss
        return improved


def save_checkpoint(
    cfg: Config,
    run: Run,
    data: Data,
    model: Riemann,
    adapter: nn.Module,
    optimizer: Optimizer,
    state: TrainState,
    best: bool,
) -> None:
    optimizer.zero_grad()  # makes room for the copy in GPT-2's layout
    files = model_files(cfg, model, adapter, data.tokenizer)
    files["training_state.json"] = {"stage": cfg.stage, "global_step": run.step, **vars(state)}
    files["optimizer.pt"] = optimizer.state_dict()
    run.save(files, best=best)


def load_checkpoint(
    cfg: Config, run: Run, data: Data, source: Path | None, adapter: nn.Module, optimizer: Optimizer
) -> TrainState:
    """Give a resumed run its optimizer, adapter and state back. `first_model` has loaded the weights from `source`."""
    run.check(**{name: getattr(cfg, name) for name in SHAPE}, optimizer=type(optimizer).__name__)
    saved = common.load_optional(source / "training_state.json") if source else {}
    state = TrainState(trained_len=saved.get("trained_len", cfg.positions if source else 0))
    if run.resumed:
        saved.setdefault("min_val_frac", run.state["flags"]["val_frac"])  # older runs did not record it
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
        common.restore_optimizer(optimizer, common.load(run.resumed / "optimizer.pt"))
        if cfg.multimodal:
            adapter.load_state_dict(common.load(run.resumed / "adapter.safetensors"))

    val_frac = 0 if cfg.val_data else cfg.val_frac
    if val_frac > state.min_val_frac:
        note("warning: --val-frac now holds out text that this run may have trained on, so val_loss may be too low")
    state.min_val_frac = min(state.min_val_frac, val_frac)
    state.trained_len = max(state.trained_len, cfg.seq_len - 1)
    val_setup = f"{zlib.crc32(data.val_tokens.data)} {cfg.seq_len} {_val_size(cfg, run)}"
    if state.val_setup != val_setup:  # the earlier losses cannot be compared with those to come
        state.val_setup = val_setup
        state.best_val_loss = None
        run._retire_best()
    return state


# ---- The CPU thread ----


class CpuThread:
    """A mirror of the model that takes micro-batches on the CPU, one at a time, while the main device carries on."""

    def __init__(self, model: Riemann) -> None:
        self.model = model
        self.mirror = copy.deepcopy(model).cpu()
        self.generator = torch.Generator()  # for dropout that the main thread can neither disturb nor rewind
        self.executor = ThreadPoolExecutor(max_workers=1)
        self.jobs: list[Future[Tensor]] = []
        self.began = time.monotonic()
        self.waited = 0.0
        self.rounds = 0

    def submit(self, ids_BT: Tensor, accum: int, seed: int, loss_fn: Callable | None = None) -> None:
        """Start a micro-batch, as soon as the one before has ended."""
        self.wait()
        self.generator.manual_seed(seed)
        self.jobs.append(self.executor.submit(self.work, ids_BT, accum, loss_fn))

    def work(self, ids_BT: Tensor, accum: int, loss_fn: Callable | None = None) -> Tensor:
        _THIS_THREAD.generator = self.generator
        micro_loss = (loss_fn or self.mirror)(ids_BT) / accum
        micro_loss.backward()
        return micro_loss.detach()

    def wait(self) -> float:
        """The thread's part of this step's loss so far. An error in the thread is raised here."""
        began = time.monotonic()
        loss = sum(job.result().item() for job in self.jobs)
        self.waited += time.monotonic() - began
        return loss

    def collect(self, device: Device) -> float:
        """Add the mirror's gradients to the model's, and return its part of the loss."""
        loss = self.wait()
        self.jobs = []
        for p, mirrored in zip(self.model.parameters(), self.mirror.parameters(), strict=True):
            if mirrored.grad is not None:
                p.backward(device.scaler.scale(mirrored.grad.to(p.device)))
        self.mirror.zero_grad()
        self.rounds += 1
        if self.rounds == 2:  # by now any compiling is done
            self.began = time.monotonic()
            self.waited = 0.0
        if self.rounds >= 8 and self.waited > (time.monotonic() - self.began) / 2:
            note("the main device mostly waits for the CPU thread; --no-cpu-accel would be faster")
        return loss

    def sync(self) -> None:
        """Copy the updated weights to the mirror."""
        self.mirror.load_state_dict(self.model.state_dict())


def start_thread(cfg: Config, model: Riemann, device: Device) -> CpuThread | None:
    if cfg.no_cpu_accel or cfg.fsdp or (device.type == "cpu" and not cfg.force_cpu_accel):
        return None
    _, need = estimate(common.replace(cfg, grad_checkpointing=False), sizes(model)[0])
    if need > memory_gib("cpu"):
        note("warning: the CPU thread's copy of the model may not fit in memory; --no-cpu-accel turns it off")
    return CpuThread(model)


# ---- Training loop ----


def build_model(cfg: Config, source: Path | None, data: Data, device: Device) -> tuple[Riemann, CpuThread | None]:
    """The model on its device, ready to train; and the CPU thread, if there is to be one."""
    _, need = estimate(cfg, cfg.vocab, WORLD if cfg.fsdp else 1)
    if need > memory_gib(device.type):
        note(f"warning: this model needs about {need:.0f} GiB, and may run out of memory; see --list-stages")
    model = first_model(cfg, source, cfg.vocab)
    if cfg.quick_start and source is None and not (cfg.fsdp and RANK):
        quick_start(model, data.rows_BT)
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
    sequences = len(data.rows_BT)
    epoch, used = divmod(state.tokens_seen // cfg.seq_len, sequences)
    later_epochs = (cfg.epochs - epoch - 1) * math.ceil(sequences / cfg.batch_size)
    batches_left = max(0, math.ceil((sequences - used) / cfg.batch_size) + later_epochs)
    last_step = step + batches_left // accum
    note(f"effective batch: {accum} x {cfg.batch_size} sequences of {cfg.seq_len} tokens")
    if cfg.max_steps is not None and cfg.max_steps <= last_step:
        return cfg.max_steps
    if cfg.max_steps is not None:
        note(f"warning: the data ends at step {last_step}, before --max-steps {cfg.max_steps}; raise --epochs")
    if batches_left % accum:
        note(f"the last {batches_left % accum} micro-batch(es) do not fill a step, and are not used")
    return last_step


def _forward_and_backward(cfg: Config, run: Run, model: Riemann, thread: CpuThread | None, batches: list) -> Json:
    """Accumulate one step's gradients. Returns this rank's part of the loss and of any extra terms, by name."""
    device = run.device
    accum = cfg.grad_accum * WORLD  # gradients and logged losses are summed over the ranks
    sums: Any = Counter()  # of tensors: .item() here would stall a GPU
    thread_sums: Any = Counter()

    def training_loss(model: Riemann, sums: Counter, ids_BT: Tensor) -> Tensor:
        hidden: list = [None]  # the hook only notes the final states, for `_extra_losses`
        with model.final_layernorm.register_forward_hook(lambda *call: hidden.append(call[-1])):
            loss = model(ids_BT)
        terms = _extra_losses(cfg, model, hidden[-1], ids_BT, run.step)
        sums.update({name: term.detach() / accum for name, term in dict(loss=loss, **terms).items()})
        return sum(terms.values(), loss)

    for micro_step, ids_BT in enumerate(batches, run.step * cfg.grad_accum + 1):
        if thread and micro_step % cfg.cpu_micro_step_every == 0:
            seed = hash((cfg.seed, RANK, micro_step)) % 2**32
            thread.submit(ids_BT, accum, seed, functools.partial(training_loss, thread.mirror, thread_sums))
            continue
        with device.autocast(cache=False):  # the cache would hold a half-precision copy of every weight
            micro_loss = training_loss(model, sums, device.put(ids_BT)) / accum
        device.scaler.scale(micro_loss * WORLD if cfg.fsdp else micro_loss).backward()  # FSDP averages over the ranks
    run.count({"cpu_micro_steps": len(thread.jobs) if thread else 0})
    if thread:
        thread.collect(device)
        sums.update({name: term.to(device.torch) for name, term in thread_sums.items()})
    return sums


def video_step(
    cfg: Config, run: Run, data: Data, model: Riemann, adapter: nn.Module, optimizer: Optimizer, clip: int
) -> None:
    """One more update, on one captioned clip. Every rank takes the same clip."""
    device = run.device
    model.zero_grad()
    ids_BT = device.put(torch.tensor([data.captions[clip]]))
    with device.autocast(cache=False), torch.compiler.set_stance("force_eager"):  # each caption has its own length
        loss = model(ids_BT, adapter(data.frames[clip]))
        # As in the original loop, it weighs as much as one micro-batch.
        device.scaler.scale(loss / (cfg.grad_accum * WORLD) / WORLD).backward()
    device.reduce_and_unscale(optimizer)
    if device.gradient_norm(optimizer).isfinite():
        optimizer.step()
        run.log(multimodal_loss=loss.item())
    else:
        note("warning: a non-finite video step is skipped")
    device.scaler.update()
    adapter.zero_grad()


def log_step(run: Run, step: Step, lr: float) -> None:
    tokens = sum(ids_BT.numel() for ids_BT in step.batches)
    run.end_step({"tokens_s": tokens}, lr=lr, cpu_micro_steps=lambda: round(run.window["cpu_micro_steps"]))


def train(cfg: Config, device: Device, run: Run) -> None:
    run.check(stage=cfg.stage, chat=cfg.chat)
    files = _leave_out_held_out_files(cfg, run, corpus_files(cfg))
    source, tokenizer = find_start(cfg, files, run)
    resolve_settings(cfg, source, tokenizer)
    data = load_data(cfg, run, files, tokenizer)
    model, thread = build_model(cfg, source, data, device)
    adapter = make_adapter(cfg, device)
    optimizer = make_optimizer(cfg, model, adapter)
    state = load_checkpoint(cfg, run, data, source, adapter, optimizer)
    loader = device.prefetch(step_batches(cfg, data, state.tokens_seen // cfg.seq_len))

    run.start(plan_steps(cfg, data, state, run.step))
    _announce_plan(cfg, run, data)
    while True:
        improved = False
        if len(data.val_tokens) >= 2 and run.evaluation_due(cfg.eval_every):
            val_loss = validate(cfg, model, data.val_tokens, tokenizer, device, run)
            improved = state.note_validation(run.step, val_loss)
        # A checkpoint is also due every --save-minutes, and when the run stops or ends.
        if improved or run.save_due(scheduled=run.step % cfg.save_every == 0):
            save_checkpoint(cfg, run, data, model, adapter, optimizer, state, best=improved)
        if run.finished:
            return

        step = next(loader)
        model.zero_grad()
        losses = _forward_and_backward(cfg, run, model, thread, step.batches)

        lr = learning_rate(cfg, run.step, run.steps)
        for group in optimizer.param_groups:
            group["lr"] = None if lr is None else lr * group.get("lr_mult", 1)
        device.reduce_and_unscale(optimizer)
        if run.record_if_finite(device.gradient_norm(optimizer), **losses):
            optimizer.step()
        device.scaler.update()
        if lr is None:  # for the log
            lr = relative_rate(max((own.get("step", 1) for own in optimizer.state.values()), default=1))

        run.step += 1
        state.tokens_seen = step.seen * cfg.seq_len
        if cfg.multimodal and run.step % cfg.multimodal_every == 0:
            video_step(cfg, run, data, model, adapter, optimizer, clip=state.clip_cursor % len(data.captions))
            state.clip_cursor += 1
        if thread:
            thread.sync()
        log_step(run, step, lr)


# ======================================================================================================================
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================


def stage_name(text: str) -> str:
    name = f"stage{text}" if text.isdigit() else text
    name = "stage0_124m" if name == "stage0" else name
    if name not in LADDER:
        raise UserError(f"--stage {text}: no such stage; choose one of {', '.join(LADDER)}")
    return name


def settle_conflicts(cfg: Config) -> None:
    """Let one flag imply another, and refuse those that exclude each other."""
    if cfg.force_cpu_accel and "force_cpu_accel" in cfg.typed and "no_cpu_accel" not in cfg.typed:
        cfg.no_cpu_accel = False
    if cfg.multimodal_data and "multimodal" not in cfg.given:
        cfg.multimodal = True
    if cfg.optimizer != "adafactor" and "lr" not in cfg.given:
        cfg.lr = 3e-4
    if cfg.video and cfg.generate is None:
        cfg.generate = ""
    if cfg.init_from and cfg.grow_from:
        raise UserError("--init-from and --grow-from both set the initial weights; give only one")
    if cfg.multimodal and not (cfg.multimodal_data or cfg.demo):
        raise UserError("--multimodal has no clips; give --multimodal-data FILE.jsonl")
    if cfg.fsdp and (cfg.multimodal or cfg.force_cpu_accel or cfg.precision == "fp16"):
        raise UserError("--fsdp excludes --multimodal, --force-cpu-accel and --precision fp16; leave one out")
    if cfg.fsdp and cfg.optimizer != "adafactor":
        raise UserError(f"--fsdp cannot shard --optimizer {cfg.optimizer}; use adafactor")
    cfg.fsdp = cfg.fsdp and WORLD > 1  # a single process has nothing to shard


# ---- Starting from trained weights, and growth ----

_BUILDING = threading.Lock()  # two threads must not save and restore the global RNG state at once


def find_start(cfg: Config, files: list[Path], run: Run) -> tuple[Path | None, "Tokenizer"]:
    """The folder that the first weights come from, if any; and the tokenizer, which by default is that folder's."""
    origin = cfg.grow_from or cfg.init_from
    if not origin and cfg.stage == "stage0_124m" and not cfg.no_pretrained_init:
        origin = OPENPEER
    source = run.resumed
    if origin and not source:
        if cfg.grow_from and not Path(origin).exists() and (origin.count("/") > 1 or origin.startswith("runs/")):
            raise UserError(f"{origin}: there is no run to grow from; train that stage first")
        source = find_weights(origin)
        note(f"starting from the weights in {source}")
    if not source:
        return None, load_tokenizer(cfg, files)

    own = Tokenizer(find_tokenizer(source)) if has_tokenizer(find_tokenizer(source)) else None
    unchanged = run.resumed and cfg.tokenizer == run.state["flags"]["tokenizer"]
    learned = origin and cfg.tokenizer.startswith("bpe:")  # learning it again would scramble the ids
    if own and (unchanged or learned or "tokenizer" not in cfg.typed):
        return source, own
    tokenizer = load_tokenizer(cfg, files)
    rows = read_architecture(source)["vocab"]
    if own:  # a tokenizer that only adds tokens will do
        matches = own.core.get_vocab().items() <= tokenizer.core.get_vocab().items()
    else:
        note(f"warning: {source} has no tokenizer of its own, so it is taken to be {cfg.tokenizer}")
        matches = tokenizer.size == rows or (tokenizer.size < rows and not learned)
    if not matches:
        raise UserError(f"{source}: was trained with another tokenizer than {cfg.tokenizer}; fix or drop --tokenizer")
    return source, tokenizer


def first_model(cfg: Config, source: Path | None, vocab: int) -> Riemann:
    """The model to train: new, loaded from `source`, or grown from that."""
    wanted = (vocab, cfg.width, cfg.layers, cfg.positions)
    if cfg.fsdp and RANK:  # rank 0 will send it its shard
        with torch.device("meta"):
            return Riemann(*wanted, cfg.dropout, cfg)
    if source is None:
        return Riemann(*wanted, cfg.dropout, cfg)
    model = load_model(source, cfg.dropout, cfg, vocab)
    if sizes(model) == wanted:
        return model
    fits = all(size <= limit for size, limit in zip(sizes(model), wanted, strict=True))
    if not (cfg.grow_from and fits and cfg.width % cfg.head_width == 0):
        problem = f"its vocabulary, width, layers and positions are {sizes(model)}, and this run's are {wanted}"
        raise UserError(f"{source}: {problem}; leave out --stage, or --grow-from a smaller stage")
    big = Riemann(*wanted, cfg.dropout, cfg)
    grow(model, big)
    return big


def sizes(model: Riemann) -> tuple[int, int, int, int]:
    """Vocabulary, width, layers and positions."""
    vocab, width = model.word_embeddings.weight.shape
    return vocab, width, len(model.layers), len(model.position_embeddings.weight)


def load_model(folder: Path, dropout: float = 0.0, cfg: Config = ARCHITECTURE, vocab: int = 0) -> Riemann:
    """The model in a folder of either layout. Up to `vocab`, new tokens start as the mean of the others."""
    cfg = common.replace(cfg, **read_architecture(folder))
    with _BUILDING, torch.random.fork_rng([]):  # the initial values are replaced, so they must not change the run
        model = Riemann(max(vocab, cfg.vocab), cfg.width, cfg.layers, cfg.positions, dropout, cfg)
    found = read_weights(folder)
    try:
        if "wte.weight" in found:
            found.setdefault("lm_head.weight", found["wte.weight"])  # GPT-2 ties its head; from here on it is free
            weights = {name: from_gpt2(found, name) for name in model.state_dict()}
        else:
            weights = {name: found[name] for name in model.state_dict()}
    except KeyError as error:
        raise UserError(f"{folder}: has no tensor {error}; give GPT-2's layout or OpenPeerLLM's") from None
    if vocab > cfg.vocab:
        note(f"the tokenizer has {vocab - cfg.vocab} more token(s) than {folder} has embeddings, so rows are added")
        for name in ("word_embeddings.weight", "lm_head.weight"):
            weights[name] = torch.cat([weights[name], weights[name].mean(0).expand(vocab - cfg.vocab, -1)])
    model.load_state_dict(weights)
    return model


@torch.no_grad()
def grow(small: Riemann, big: Riemann) -> None:
    """Make the newly initialised `big` compute what `small` does (after LEMON, arXiv 2310.07999).

    Its residual stream holds whole copies of the small one's, centred, then zeros. It is scaled to the same variance,
    so LayerNorm sees no change. New heads, neurons and layers keep their random inputs, and start with zero outputs.
    """
    if big.lm_head.weight is big.word_embeddings.weight:
        raise UserError("--grow-from cannot keep the logits of a model with a tied head; untie it")
    c = small.word_embeddings.embedding_dim
    C = big.word_embeddings.embedding_dim
    copies = C // c
    filled = copies * c
    shrink = math.sqrt(filled / C)

    def grow_writer(old: Tensor, new: Tensor) -> None:
        """A matrix that writes to the stream, which is its last axis."""
        new[: len(old), :filled] = (old - old.mean(1, keepdim=True)).repeat(1, copies) / shrink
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


def _make_adamw_or_muon(cfg: Config, model: Riemann, params: list[nn.Parameter]) -> Optimizer:
    embeddings = [model.word_embeddings.weight, model.position_embeddings.weight]
    matrices = [p for p in model.layers.parameters() if p.ndim == 2]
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
    """Orthogonalised Nesterov momentum (Jordan et al., 2024) for the groups marked `muon`, and AdamW for the others.

    PyTorch's own Muon needs bfloat16, which most CPUs lack.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # matrices of one shape are updated as one batch
            for p in group["params"]:
                if group.get("muon") and p.grad is not None:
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
    start_from_bigrams(model, rows_BT, scale)
    frequencies = 1.5 * 0.75 ** torch.arange(WAVES)
    positions_TC = model.position_embeddings.weight
    angles = torch.arange(len(positions_TC))[:, None] * frequencies
    positions_TC.zero_()
    positions_TC[:, : 2 * WAVES] = 1.4 * scale * torch.cat([angles.cos(), angles.sin()], dim=1)

    layer: Any
    for depth, layer in enumerate(model.layers):
        layer.attention["out"].weight.zero_()  # so that each layer starts as the identity
        layer.mlp["dense_4h_to_h"].weight.zero_()
        layer.mlp["dense_h_to_4h"].bias.fill_(-0.8)  # neurons that seldom fire specialise sooner
        queries_HDC = layer.attention["query"].weight.unflatten(0, (-1, layer.head_width))
        keys_HDC = layer.attention["key"].weight.unflatten(0, (-1, layer.head_width))
        for head in range(min(2, len(queries_HDC))):
            # Turning the query's waves back by `distance` makes them match the key of that earlier position.
            distance = 1 if head == 0 else 2 + depth % 2
            cos = (distance * frequencies).cos().diag()
            sin = (distance * frequencies).sin().diag()
            turn = torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
            sharpness = 1.5 if head == 0 or depth == 0 else 0.4
            queries_HDC[head, : 2 * WAVES, : 2 * WAVES] += sharpness * turn
            keys_HDC[head, : 2 * WAVES, : 2 * WAVES] += sharpness * torch.eye(2 * WAVES)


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
    counts_KK = torch.zeros(K + 1, K + 1).index_put_(pairs, torch.ones(()), accumulate=True)[:K, :K]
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
    # The head has no bias, so the final norm's bias carries the unigram's logits, through that last channel.
    model.final_layernorm.bias[-1] = 8
    head_VC[:, -1] = (unigram_V.log() - unigram_V.log().mean()) / 8


# ---- A learned tokenizer, and held-out files ----


def load_tokenizer(cfg: Config, files: list[Path]) -> "Tokenizer":
    """The one that --tokenizer names, or one that is learned from the files."""
    size = re.fullmatch(r"bpe:(\d+)", cfg.tokenizer)
    if not size:
        return Tokenizer(fetch(cfg.tokenizer, TOKENIZER_FILES, "give --tokenizer a folder, or bpe:8192"))

    slot = cfg.data_dir.resolve(), cfg.demo, cfg.glob, cfg.text_key, cfg.chat, cfg.tokenizer
    cfg = common._without(cfg, f"{_NOT_FOR_ENCODING} seq_len")

    def learn(folder: Path) -> None:
        texts = (text for text, _ in passages(files, cfg.encoding, cfg.text_key))
        if cfg.chat:
            texts = (chat_turn(role, text) for turns in read_chats(cfg, files) for role, text in turns)
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(leading_texts(texts), int(size[1]), special_tokens=[END_OF_TEXT], show_progress=False)
        bpe.save(str(folder / "tokenizer.json"))

    return common.cached(cfg, files, size[1], learn, slot, _TRAINING_CODE, lambda folder, _: Tokenizer(folder))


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


def _leave_out_held_out_files(cfg: Config, run: Run, files: list[Path]) -> list[Path]:
    """The files less those of --val-data, and less a data set's validation and test splits beside its train split."""
    held_out = {file for file in files if cfg.val_data and file.resolve().is_relative_to(cfg.val_data.resolve())}
    if any(re.search(r"(?i)(^|\.)train(?![a-z])", file.name) for file in files):
        held_out |= {file for file in files if re.search(r"(?i)(^|\.)(val(id(ation)?)?|dev|test)(?![a-z])", file.name)}
    # A run that an earlier release began keeps its files, its rows and its held-out tail.
    keeps_all = run.state.setdefault("tail_split", bool(run.resumed)) or held_out == set(files)
    if held_out:
        problem = f"{len(held_out):,} validation or test file(s), such as {min(held_out)},"
        note(f"warning: {problem} are trained on in this run" if keeps_all else f"{problem} are left out of training")
    return [file for file in files if keeps_all or file not in held_out]


# ---- Chat ----

REPLY = "Assistant:\n"
# The same format for transformers, in Jinja.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}Assistant:\n{{ message.content }}{{ eos_token }}"
    "{% else %}{{ message.role | capitalize }}: {{ message.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def chat_turn(role: str, text: str) -> str:
    return REPLY + text if role == "assistant" else f"{role.capitalize()}: {text}\n"


def _load_chats(cfg: Config, run: Run, files: list[Path], tokenizer: "Tokenizer") -> tuple:
    """The training rows, the held-out rows, and facts about them."""
    tail_split = run.state.setdefault("tail_split", bool(run.resumed))  # if so, `load_data` splits the rows
    val_files = list_files(cfg, cfg.val_data) if cfg.val_data else []
    options: Json = dict(val_frac=0 if tail_split or val_files else cfg.val_frac, val_files=val_files, cut=tail_split)
    tokens, facts = encode_files(cfg, data_path(cfg), files, tokenizer, **options)
    tokens, val_tokens = np.split(tokens, [len(tokens) - facts["val_rows"] * cfg.seq_len])
    return tokens, val_tokens, facts | {"checksum": zlib.crc32(tokens.data)}


def _tokenize_chat(turns: list[tuple[str, str]], tokenizer: "Tokenizer", tally: Counter[str]) -> list[int]:
    """Only the replies and their end tokens are targets; the rest is ~id."""
    ids = []
    prompt = ""
    for role, text in turns:
        if role != "assistant":
            prompt += chat_turn(role, text)
            continue
        prompt_ids, reply_ids = tokenizer.encode([prompt + REPLY, text])
        ids += [*(~i for i in prompt_ids), *reply_ids, tokenizer.eos]
        tally["bytes"] += len(text.encode())
        prompt = ""
    return ids


def tokenize_chats(
    cfg: Config, files: list[Path], tokenizer: "Tokenizer", tally: Counter[str],
    val_frac: float = 0, val_files: Sequence[Path] = (), cut: bool = False,
) -> Iterator[list[int]]:  # fmt: skip
    """Rows of packed conversations. Then the held-out ones, each alone in a padded row, so that none sees another."""
    T = cfg.seq_len
    held_out = list(read_chats(cfg, val_files))
    if val_files and not held_out:
        raise UserError(f"{val_files[0]}: holds no conversations; give a file or folder that does")
    trained = set()

    def training_chats() -> Iterator[list[int]]:
        for number, turns in enumerate(read_chats(cfg, files), 1):
            tally["system_prompts"] += 1 if turns[0][0] == "system" else -1  # positive if most have one
            if number * 0.6180339887 % 1 < val_frac:  # the golden ratio spreads these evenly over the file
                held_out.append(turns)
            else:
                trained.add(hash(tuple(turns)))
                yield _tokenize_chat(turns, tokenizer, tally)

    yield from pack(training_chats(), T, ~tokenizer.eos, cut)
    if repeats := sum(hash(tuple(turns)) in trained for turns in held_out):
        note(f"warning: {repeats:,} of {len(held_out):,} held-out conversations also occur in training; remove those")
    for turns in sorted(held_out, key=common.digest):  # so the first few are a fair sample, whatever the file's order
        for window in _windows(_tokenize_chat(turns, tokenizer, tally), T):
            tally["val_rows"] += 1
            yield window + [~tokenizer.eos] * (T - len(window))


def pack(chats: Iterable[list[int]], T: int, padding: int, cut: bool = False) -> Iterator[list[int]]:
    """Rows of T ids. Conversations share a row where they fit whole, and a longer one takes several."""
    row: list[int] = []
    too_long = 0
    for ids in chats:
        too_long += len(ids) > T
        windows = _windows(ids, T)
        if cut and len(ids) > T:  # for a run that an earlier release began
            windows = common._import_own("extras.released_riemann")._cut_as_released(ids, T, padding)
        for window in windows:
            if len(row) + len(window) > T:
                yield row + [padding] * (T - len(row))
                row = []
            row += window
    if row:
        yield row + [padding] * (T - len(row))
    if too_long:
        problem = f"{too_long:,} conversation(s) are longer than a sequence, so a reply sees only what fits before it"
        note(f"warning: {problem}; raise --seq-len")


def _windows(ids: list[int], T: int) -> Iterator[list[int]]:
    """A conversation in pieces of at most T ids, which hold each target once, after as much context as fits."""
    if len(ids) <= T:
        yield ids
        return
    for turn in re.finditer(b"\0*(\1+)", bytes(i >= 0 for i in ids)):  # a prompt, and its reply
        start, stop = turn.span(1)
        while start < stop:  # a long reply leaves up to half of each piece to what precedes it
            end = min(stop, start + T - min(start - turn.start(), T // 2))
            yield [min(i, ~i) for i in ids[max(0, end - T) : start]] + ids[start:end]
            start = end


# ---- Sharding ----


def shard(model: Riemann, device: Device) -> None:
    """Spread rank 0's weights over the ranks. A layer is complete only while it runs."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    mesh = init_device_mesh(device.type, (WORLD,))
    weights = model.state_dict()
    for module in (*model.to_empty(device="meta").layers, model):
        fully_shard(module, mesh=mesh)
    shards = {}
    for name, p in model.named_parameters():
        tensor = torch.empty(p.shape, device=device.torch) if RANK else weights.pop(name).to(device.torch)
        shards[name] = distribute_tensor(tensor, mesh, p.placements)  # type: ignore[attr-defined]
    model.load_state_dict(shards, assign=True)


# ---- CPU kernels ----
# Faster equivalents of F.linear, F.dropout and F.scaled_dot_product_attention. The model calls them by name.

_THIS_THREAD = threading.local()  # holds the CPU thread's own generator
# PyTorch sends float32 matmuls to MKL, which is as fast as oneDNN except on AMD's CPUs (SSE4a) with AVX-512.
USE_ONEDNN = torch.backends.mkl.is_available() and all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))


def cpu_fast_path(x: Tensor) -> bool:
    """These kernels are for eager float32 training on a CPU. Elsewhere, PyTorch's own kernels are faster."""
    plain = torch.is_autocast_enabled("cpu") or torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled()
    return x.is_cpu and not plain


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


def fast_dropout(x: Tensor, p: float, training: bool = True, generator: torch.Generator | None = None) -> Tensor:
    """A CPU draws random numbers slowly, so each 64 random bits decide four elements. The mask is kept as bytes."""
    if not (training and 0 < p < 1 and cpu_fast_path(x)):
        return F.dropout(x, p, training)
    generator = generator or getattr(_THIS_THREAD, "generator", None)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= round(65536 * p) - 32768
    return (x * kept.view(torch.uint8)).div_(1 - p)


def blocked_attention(
    q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor, *more: Any, generator: torch.Generator | None = None, **options: Any
) -> Tensor:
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
        probs_BHTT = fast_dropout(logits_BHTT.softmax(3), options["dropout_p"], generator=generator)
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
    if (top_p := getattr(cfg, "top_p", 1)) < 1:
        probs_K[1:] *= probs_K.cumsum(0)[:-1] < top_p
    return int(ids_K[torch.multinomial(probs_K, 1, generator=generator)])


@torch.no_grad()
def sample(
    model: Riemann, x_BTC: Tensor, trained_len: int, eos: int, cfg: Config, tokens: int | None = None
) -> Iterator[int]:
    """Continue the embeddings, with ids below `tokens`.

    At the last trained position, the latest half window is read again from position 0.
    """
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    window_BTC = unread_BTC = x_BTC[:, -trained_len:]
    cache: Cache = {}
    for _ in range(cfg.max_new):
        hidden_BTC = model.hidden(unread_BTC, cache, start=window_BTC.shape[1] - unread_BTC.shape[1])
        logits_V = model.lm_head(hidden_BTC[0, -1])[:tokens].float().cpu().nan_to_num(0, 1e9, -1e9)
        new = pick_next(logits_V, cfg, generator)
        if new == eos:
            return
        yield new
        unread_BTC = model.embed(torch.tensor([[new]]).to(x_BTC.device))
        window_BTC = torch.cat([window_BTC, unread_BTC], dim=1)
        if window_BTC.shape[1] > trained_len:
            window_BTC = unread_BTC = window_BTC[:, -max(1, trained_len // 2) :]


def preview(cfg: Config, model: Riemann, row_T: np.ndarray, tokenizer: "Tokenizer", device: Device) -> str:
    """A few tokens for the log. They follow the sequence's first token, or in chat data its first prompt."""
    prompt = [max(i, ~i) for i in row_T[: np.argmax(row_T >= 0) or 1].tolist()]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        x_BTC = model.embed(device.put(np.array([prompt])))
        new = sample(model, x_BTC, cfg.seq_len - 1, tokenizer.eos, common.replace(cfg, max_new=24), tokenizer.size)
        return tokenizer.core.decode(list(new))


class TrainedModel:
    """A model from a run, a checkpoint, an export or any GPT-2, with the settings that trained it, in float32."""

    def __init__(self, cfg: Config, path: str | Path) -> None:
        self.folder = folder = find_weights(path)
        self.tokenizer = Tokenizer(find_tokenizer(folder))
        chat = self.tokenizer.is_chat or ("chat" in cfg.typed and cfg.chat)  # an untuned model can be tried on chats
        fixed = read_architecture(folder) | _read_shape(cfg, folder) | {"chat": chat}
        self.cfg = common.replace(cfg, precision="fp32", compile="off")
        common.use_settings(self.cfg, weight_files(folder)[0], fixed)
        self.device = Device(self.cfg, configure_process=False)
        self.model = load_model(folder, cfg=self.cfg).to(self.device.torch).eval()
        self._adapter = nn.Module()
        if (folder / "adapter.safetensors").exists():
            with _BUILDING, torch.random.fork_rng([]):
                self._adapter = VideoPrefix(self.cfg.width).to(self.device.torch)
            self._adapter.load_state_dict(common.load(folder / "adapter.safetensors"))
        state = common.load_optional(folder / "training_state.json")
        self._system_prompts = (state | common.read_state(folder)).get("system_prompts", False)
        self.trained_len: int = state.get("trained_len") or fixed["positions"]
        if self.tokenizer.wrong_eos is not None:
            note("warning: an earlier release taught this model to end with the word None; more training corrects that")

    def load_adapter(self) -> nn.Module:
        return self._adapter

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
        ids = self._chat_prompt(prompt) if replying else tokenizer.encode([str(prompt)])[0]
        prefix_BC = None
        if frames is not None:
            if not self._adapter.state_dict():
                raise UserError(f"{self.folder}: has no adapter.safetensors for video; train with --multimodal")
            prefix_BC = self._adapter(frames)
        elif not ids:
            ids = [tokenizer.eos]
        if len(ids) > self.trained_len:
            note(f"the model sees only the last {self.trained_len} of the prompt's {len(ids)} tokens")
        x_BTC = self.model.embed(self.device.put(np.array([ids], np.int64)), prefix_BC)
        cfg = common.replace(self.cfg, **options)
        sampled = sample(self.model, x_BTC, self.trained_len, tokenizer.eos, cfg, tokenizer.size)
        new = list(itertools.takewhile(lambda i: i != tokenizer.wrong_eos, sampled))
        if replying and len(new) == cfg.max_new:
            note(f"the reply is cut at {cfg.max_new} tokens; raise --max-new")
        text = tokenizer.core.decode(new if replying else ids + new)
        if frames is not None:  # captions are learned with no end token, so stop with the sentence
            text = text[: len(prompt)] + re.split(r"(?<=[.!?])(?!\d)|\n", text[len(prompt) :])[0]
        return text

    def _chat_prompt(self, prompt: str | list[Json]) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = _read_turns("the prompt", [*messages, {"role": "assistant", "content": ""}])
        if self._system_prompts and turns[0][0] != "system":
            remedy = 'from Python, give generate() a list of messages that begins with {"role": "system", ...}'
            note(f"warning: this model was trained with system prompts, and this prompt has none; {remedy}")
        *ids, _ = _tokenize_chat(turns, self.tokenizer, Counter())  # without the empty reply's end token
        return [max(i, ~i) for i in ids]

    def score(self, path: str | Path) -> Json:
        """The loss on every token of a file but its first; or on the replies of chats, each conversation alone."""
        cfg = common.replace(self.cfg, seq_len=self.trained_len + 1)
        tokens, facts = encode_files(cfg, Path(path), list_files(cfg, Path(path)), self.tokenizer, val_frac=1)
        if not cfg.chat:
            tokens = tokens[:-1]  # the final end token is not in the file
        loss, count = evaluate(self.model, common.progress(self.cover(tokens)[RANK::WORLD], "scoring"), self.device)
        if not count:
            raise UserError(f"{path}: holds no text to score; give another file")
        bits = loss * count / math.log(2)
        return dict(loss=loss, perplexity=math.exp(loss), bits_per_byte=bits / max(1, facts["bytes"]), tokens=count)

    def cover(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Batches of sequences that hold every target once. The last sequence may be short."""
        T = self.trained_len + 1
        stride = T if self.cfg.chat else T - 1  # a sequence's first token is no target, so running text overlaps by one
        rows_BT = np.lib.stride_tricks.sliding_window_view(tokens, T)[::stride] if len(tokens) >= T else tokens[:0]
        size = max(1, 1024 // T)
        batches = [rows_BT[first : first + size] for first in range(0, len(rows_BT), size)]
        rest = tokens[len(rows_BT) * stride :]
        return [*batches, rest[None]] if len(rest) > 1 else batches

    def export(self, folder: Path) -> None:
        files = model_files(self.cfg, self.model, self.load_adapter(), self.tokenizer)
        files["training_state.json"] = {"trained_len": self.trained_len, "system_prompts": self._system_prompts}
        # By default, transformers' pipeline would generate past the positions of a small model.
        files["generation_config.json"] = dict(max_new_tokens=self.trained_len // 2, eos_token_id=self.tokenizer.eos)
        if SHAPE:
            note(f"warning: transformers does not know {', '.join(SHAPE)}, and will run this export as a stock GPT-2")
        common.export(self.cfg, folder, files)


def load(path: str | Path, device: str = "auto") -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/riemann/tiny1").generate("It was a")`."""
    return TrainedModel(parse_args(["--device", device]), path)


def model_to_use(cfg: Config) -> str | Path:
    """--checkpoint; else the run in --out; else, if no run is named, --init-from's model or the only stage's run."""
    if cfg.checkpoint or cfg.out.exists():
        return common.model_path(cfg)
    runs = [cfg.out.with_name(stage) for stage in LADDER if cfg.out.with_name(stage).exists() and not cfg.demo]
    if not cfg.typed & {"out", "stage", "data_dir"} and (cfg.init_from or len(runs) == 1):
        return cfg.init_from or runs[0]
    choices = f" ({', '.join(map(str, runs))})" if runs else ""
    raise UserError(f"{cfg.out}: no such run; name the one that you trained{choices}, by its --stage or --out")


def generate(cfg: Config, device: Device, prompt: str, frames: np.ndarray | None) -> None:
    """Print --num-samples texts."""
    trained = TrainedModel(cfg, model_to_use(cfg))
    for number in range(cfg.num_samples):
        if number:
            print("---")
        print(common.printable(trained.generate(prompt, frames, seed=cfg.seed + number)), flush=True)


# ---- Weights in GPT-2's layout ----

Weights = dict[str, Tensor]
GPT2_NAMES = {
    "word_embeddings": "transformer.wte",
    "position_embeddings": "transformer.wpe",
    "layers.": "transformer.h.",
    "final_layernorm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "dense_h_to_4h": "c_fc",
    "dense_4h_to_h": "c_proj",
}
FUSED = (".attention.query.", ".attention.key.", ".attention.value.")
GPT2_OPTIONS = dict(  # the values that this model computes
    scale_attn_weights=True,
    scale_attn_by_inverse_layer_idx=False,
    add_cross_attention=False,
    layer_norm_epsilon=1e-5,
)


def gpt2_name(name: str) -> str:
    for ours, theirs in GPT2_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def to_gpt2(weights: Weights) -> Weights:
    """GPT-2 fuses query, key and value, and transposes the layers' matrices. Every rank calls; rank 0 receives."""
    fused = defaultdict(list)
    for name, tensor in weights.items():
        fused[gpt2_name(name)].append(tensor)
    result = {}
    for name, tensors in fused.items():  # one at a time, so that shards become only one complete copy
        parts = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
        if RANK == 0:
            parts = [part.t() for part in parts] if ".h." in name else parts
            result[name] = (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).cpu().contiguous()
    return result


def from_gpt2(found: Weights, name: str) -> Tensor:
    """Our tensor of that name."""
    tensor = found[gpt2_name(name).removeprefix("transformer.")]
    if name.startswith("layers."):
        tensor = tensor.t()
    for i, part in enumerate(FUSED):
        if part in name:
            return tensor.chunk(3)[i]
    return tensor


def gpt2_config(cfg: Config, tokenizer: "Tokenizer") -> Json:
    settings = vars(ARCHITECTURE) | {"vocab": tokenizer.size} | vars(cfg)
    return dict(
        architectures=["GPT2LMHeadModel"],
        model_type="gpt2",
        activation_function=settings["activation"],
        dtype="float32",
        n_embd=cfg.width,
        n_layer=cfg.layers,
        n_head=cfg.width // settings["head_width"],
        n_positions=cfg.positions,
        vocab_size=settings["vocab"],
        bos_token_id=tokenizer.eos,
        eos_token_id=tokenizer.eos,
        attn_pdrop=cfg.dropout,
        resid_pdrop=cfg.dropout,
        embd_pdrop=0.0,
        tie_word_embeddings=False,
    )


def model_files(cfg: Config, model: Riemann, adapter: nn.Module, tokenizer: "Tokenizer") -> Json:
    """The files of a checkpoint or an export, by name: a stock GPT-2, and any video adapter."""
    files: Json = {
        "model.safetensors": to_gpt2(model.state_dict()),
        "config.json": gpt2_config(cfg, tokenizer) | {"fork_settings": {name: getattr(cfg, name) for name in SHAPE}},
        "tokenizer.json": tokenizer.source,
        "tokenizer_config.json": tokenizer.config | ({"chat_template": CHAT_TEMPLATE} if cfg.chat else {}),
    }
    if adapter.state_dict():
        files["adapter.safetensors"] = adapter.state_dict()
    return files


def fetch(name: str | Path, patterns: list[str], advice: str) -> Path:
    """A local folder as it is, or else these files of a Hugging Face repository."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    for offline in (False, True):
        with contextlib.suppress(Exception):  # no network, no such repository, no access: one remedy serves all
            return Path(snapshot_download(str(name), allow_patterns=patterns, local_files_only=offline))
    raise UserError(f"{name}: not a folder, and cannot be downloaded; {advice}")


def find_weights(source: str | Path) -> Path:
    """The folder with the weights of a run, a checkpoint, a model folder or a hub id."""
    path = Path(source).expanduser()
    if not path.exists():
        advice = "use --init-from gpt2, or --no-pretrained-init to start from random weights"
        check_config(source, common.load_optional(fetch(source, ["config.json"], advice) / "config.json"))
        path = fetch(source, ["model*.safetensors", *TOKENIZER_FILES], advice)
        if not weight_files(path):
            path = fetch(source, ["pytorch_model.bin"], advice)
    file = common.find_model(
        path, "pytorch_model.bin" if (path / "pytorch_model.bin").exists() else "model*.safetensors"
    )
    if file not in weight_files(file.parent) and file.name != "pytorch_model.bin" and path.is_file():
        raise UserError(f"{file}: is read with the files beside it; name it model.safetensors, in a folder of its own")
    return file.parent


def weight_files(folder: Path) -> list[Path]:
    for pattern in ("model.safetensors", "model-*.safetensors", "pytorch_model.bin"):
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def read_weights(folder: Path) -> Weights:
    """The tensors are memory-mapped, so this is quick."""
    found = {name: tensor for path in weight_files(folder) for name, tensor in common.load(path).items()}
    return {re.sub(r"^(transformer|model)\.", "", name): tensor for name, tensor in found.items()}


def check_config(source: str | Path, config: Json) -> None:
    """Refuse a model that would compute something else here than it does in transformers."""
    kind = config.get("model_type") or "gpt2"
    if kind != "gpt2" and "openpeer" not in kind.lower():
        raise UserError(f"{source}: its model_type is {kind}; give a GPT-2, such as gpt2 or distilgpt2")
    allowed: Json = {key: [value] for key, value in GPT2_OPTIONS.items()}
    allowed |= {"activation_function": list(ACTIVATIONS), "n_inner": [None, 4 * config.get("n_embd", 768)]}
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise UserError(f"{source}: its config has {key} {config[key]}; give a model with {values[-1]}")


def read_architecture(folder: Path) -> Json:
    """The settings that a saved model fixes. Its tensors give the sizes, and its config the rest."""
    config = common.load_optional(folder / "config.json")
    check_config(folder / "config.json", config)
    found = read_weights(folder)
    is_gpt2 = "wte.weight" in found
    try:
        vocab, width = found["wte.weight" if is_gpt2 else "word_embeddings.weight"].shape
        positions = len(found["wpe.weight" if is_gpt2 else "position_embeddings.weight"])
    except KeyError as error:
        raise UserError(f"{folder}: has no tensor {error}; give GPT-2's layout or OpenPeerLLM's") from None
    layers = len({name.split(".")[1] for name in found if name.startswith(("h.", "layers."))})

    recorded = common.read_state(folder).get("flags", {})  # serves if config.json is lost
    activation = recorded.get("activation", "gelu_new" if is_gpt2 and not recorded else "gelu")
    heads = config.get("n_head") or config.get("num_attention_heads") or width // recorded.get("head_width", HEAD_WIDTH)
    if not heads or width % heads:
        raise UserError(f"{folder / 'config.json'}: has no n_head that divides the width, {width}; fix it")
    architecture = dict(activation=config.get("activation_function", activation), head_width=width // heads)
    return dict(vocab=vocab, width=width, layers=layers, positions=positions, **architecture)


def _read_shape(cfg: Config, folder: Path) -> Json:
    """A saved model's values of the flags in SHAPE. A model from a fork with other such flags is refused."""
    state = common.read_state(folder)
    recorded = state.get("flags", {})
    shape = common.load_optional(folder / "config.json").get("fork_settings")
    if shape is None:  # earlier releases list them only among the settings that a run or an export fixes
        shape = {name: recorded[name] for name in recorded if name in state["identity"] and name not in cfg}
    if unknown := shape.keys() - SHAPE:
        raise UserError(f"{folder}: has the setting {min(unknown)}, which this script lacks; use the fork that made it")
    return {name: recorded[name] for name in SHAPE if name in recorded} | shape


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
        self.size = 1 + max(self.core.get_vocab().values(), default=0)  # the ids may have gaps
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
        self.wrong_eos = None
        if named == "None":  # release 8e96114 wrote a missing value as this word, and trained on it
            self.wrong_eos = self.core.token_to_id(named)
            named = None
        ends = [token for token in (named, END_OF_TEXT, "</s>", "[SEP]") if token and self.has(token)]
        if not ends:
            raise UserError(f"{folder}: no token ends a document; set eos_token in its tokenizer_config.json")
        self.eos: int = self.core.token_to_id(ends[0])  # type: ignore[assignment]
        self.config: Json = dict.fromkeys(("eos_token", "pad_token", "bos_token"), ends[0])
        self.config["unk_token"] = getattr(self.core.model, "unk_token", None) or ends[0]  # converters need one
        self.config.update(tokenizer_class="PreTrainedTokenizerFast", model_input_names=["input_ids", "attention_mask"])

    def has(self, token: str) -> bool:
        return self.core.token_to_id(token) is not None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.core.encode_batch_fast(list(texts), add_special_tokens=False)]


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()


def find_tokenizer(folder: Path) -> Path:
    """The folder itself; or, if a checkpoint has lost its tokenizer, another checkpoint of its run."""
    siblings = common.saves(folder.parent) if common.read_state(folder) else []
    return next(filter(has_tokenizer, [folder, *siblings]), folder)


# ---- Reading files ----

READER = 2  # raised whenever a correction changes how some files are encoded
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
_CHAT_FORMAT = 'a chat is {"prompt": ..., "response": ...}, or {"messages": [{"role": ..., "content": ...}]}'
# A cache is rebuilt after a change to any other setting, or an edit to any other code.
_NOT_FOR_ENCODING = """demo seed precision checkpoint_root save_every cpu_threads data_dir tokenizer num_workers shuffle
val_data val_frac val_batches eval_every stage list_stages init_from grow_from no_pretrained_init quick_start dropout
max_steps epochs batch_size grad_accum grad_checkpointing optimizer lr embedding_lr_mult head_lr_mult weight_decay
schedule warmup fsdp no_cpu_accel force_cpu_accel cpu_micro_step_every multimodal multimodal_every multimodal_data
generate video num_samples max_new temperature top_k top_p score export vocab width layers positions activation
head_width"""
_TRAINING_CODE = """Layer Head Riemann VideoPrefix _extra_losses make_optimizer learning_rate Adafactor Muon
_make_adamw_or_muon quick_start grow evaluate validate _forward_and_backward video_step train"""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_files(cfg: Config, path: Path) -> list[Path]:
    """The file itself; or the folder's files that match --glob, else pretrain_corpus.txt, else its text and records."""
    if not path.is_dir():
        if not path.exists():
            raise UserError(f"{path}: no such file or folder; point --data-dir at your text")
        return [path]

    def find(*patterns: str) -> list[Path]:
        found = {path / name for pattern in patterns for name in glob.glob(pattern, root_dir=path, recursive=True)}
        unpacked = {file for file in found if file.suffix.lower() != ".gz" or file.with_suffix("") not in found}
        return sorted(file for file in unpacked if file.is_file())

    if cfg.glob:
        files = find(*cfg.glob)
    else:
        files = [file for file in find("*") if suffix_of(file) in ([".jsonl"] if cfg.chat else [".txt", ".jsonl"])]
        files = [file for file in files if file.name.lower().removesuffix(".gz") == "pretrain_corpus.txt"] or files
        files = files or [file for file in find("*") if suffix_of(file) in RECORD_SUFFIXES]
    if not files:
        wanted = " or ".join(cfg.glob) if cfg.glob else ".txt, .jsonl or .parquet"
        raise UserError(f"{path}: holds no {wanted} files; point --data-dir at your text, or pick files with --glob")
    if skipped := set(find("**")) - set(files):
        note(f"warning: {path}: {len(skipped):,} file(s) are not read, such as {min(skipped)}; --glob picks others")
    return files


def corpus_files(cfg: Config) -> list[Path]:
    return list_files(cfg, data_path(cfg))


def encode_files(cfg: Config, path: Path, files: list[Path], tokenizer: Tokenizer, **chat_options: Any) -> tuple:
    """The tokens of the files at `path`, encoded once and cached; and their checksum and size in bytes."""
    dtype = np.int32 if cfg.chat else np.min_scalar_type(tokenizer.size)
    if not cfg.chat:  # only chat data depends on these
        cfg = common.replace(cfg, seq_len=None)
        chat_options = {}
    slot = path.resolve(), cfg.glob, cfg.text_key, cfg.seq_len, cfg.tokenizer, cfg.init_from, chat_options
    cfg = common._without(cfg, _NOT_FOR_ENCODING)

    def build(folder: Path) -> Json:
        common.show(f"tokenizing {len(files)} file(s)")
        tally = Counter(bytes=0, val_rows=0)
        tokenize = tokenize_chats if cfg.chat else tokenize_documents
        with (folder / "tokens.bin").open("wb") as file:
            for ids in common.progress(tokenize(cfg, files, tokenizer, tally, **chat_options), "tokenizing"):
                data = np.array(ids, dtype).data
                file.write(data)
                tally["checksum"] = zlib.crc32(data, tally["checksum"])
            if not file.tell():
                raise UserError(f"{path}: holds no text; give a file or folder that does")
        return tally

    def open_tokens(folder: Path, facts: Json) -> tuple:
        return np.memmap(folder / "tokens.bin", dtype, "r"), facts

    sources = files + chat_options.get("val_files", [])
    return common.cached(cfg, sources, (tokenizer.checksum, tokenizer.eos), build, slot, _TRAINING_CODE, open_tokens)


def read_records(path: Path, encoding: str | None, fields: list[str] | None = None) -> Iterator[tuple[str, Json]]:
    """Each record of a JSON Lines or Parquet file, with its place (FILE:LINE). Columns not in `fields` are None."""
    if suffix_of(path) != ".parquet":
        yield from common.read_jsonl(path, encoding)
        return
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        unread = dict.fromkeys(file.schema_arrow.names)
        rows = (row for batch in file.iter_batches(256, columns=fields) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}:{number}", unread | row
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error}); replace it") from None


def text_field(place: str, record: object, key: str, remedy: str = _CHAT_FORMAT) -> str:
    text = record.get(key) if isinstance(record, dict) else None
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise UserError(f'{place}: the field "{key}" is missing, or is not text; {remedy}')
    return text


def passages(files: list[Path], encoding: str | None, text_key: str = "text") -> Iterator[tuple[str, bool]]:
    """The corpus in short texts, each with whether it ends a document: a text file, or a record."""
    seam = re.compile(r".{8192,16384}?(?<=\S)(?=\s\S)|.{16384}", re.DOTALL)  # before a word, where no token is cut
    remedy = "name the field with --text-key, or train with --chat for prompts and replies"
    for path in files:
        documents: Iterable[Iterable[str]] = [common.read_text(path, encoding)]
        if suffix_of(path) in RECORD_SUFFIXES or (suffix_of(path) != ".txt" and text_key != "text"):
            records = read_records(path, encoding, [text_key])
            documents = ([text_field(place, record, text_key, remedy)] for place, record in records)
        elif suffix_of(path) == ".json":
            note(f"warning: {path} is read as plain text; if it is JSON Lines, rename it to .jsonl")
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


def _read_turns(place: str, messages: list) -> list[tuple[str, str]]:
    turns = [(text_field(place, m, "role"), text_field(place, m, "content")) for m in messages]
    if len(str(turns)) > 1_000_000:  # a conversation is tokenized whole, in over 100 times its size
        raise UserError(f"{place}: the conversation is longer than a million characters; split it")
    roles = [role for role, _ in turns]
    if "assistant" not in roles[1:] or set(roles) - {"system", "user", "assistant"}:
        raise UserError(f"{place}: the roles are {roles}; give system or user messages, and then an assistant's reply")
    return turns


def read_chats(cfg: Config, files: Sequence[Path]) -> Iterator[list[tuple[str, str]]]:
    """Each conversation as (role, text) turns, up to its last reply."""
    unused: set[str] = set()
    for path in files:
        for place, record in read_records(path, cfg.encoding, ["messages", "prompt", "response"]):
            messages = record.pop("messages", None) if isinstance(record, dict) else None
            if not isinstance(messages, list):
                prompt, response = (text_field(place, record, key) for key in ("prompt", "response"))
                messages = [dict(role="user", content=prompt), dict(role="assistant", content=response)]
                del record["prompt"], record["response"]
            turns = _read_turns(place, messages)
            unused.update(record, *(message.keys() - {"role", "content"} for message in messages))
            while turns[-1][0] != "assistant":
                turns.pop()
            yield turns
    if unused:
        note(f"warning: these fields of the conversations are not used: {', '.join(sorted(unused)):.300}")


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

    cfg = common._without(cfg, f"{_NOT_FOR_ENCODING} seq_len chat glob text_key")

    def build(folder: Path) -> int:
        crc = zlib.crc32(json.dumps(captions).encode())
        with (folder / "frames.bin").open("wb") as file:
            for (place, _), path in zip(common.progress(records, "reading clips"), paths, strict=True):
                data = read_frames(path, place).tobytes()
                file.write(data)
                crc = zlib.crc32(data, crc)
        return crc

    folder, crc = common.cached(cfg, [manifest, *paths], "frames", build, manifest.resolve(), _TRAINING_CODE)
    return np.memmap(folder / "frames.bin", mode="r").reshape(-1, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), captions, crc


# ---- Memory and length of a run ----


def estimate(stage: Stage | Config, vocab: int = GPT2_VOCAB, shards: int = 1) -> tuple[int, float]:
    """Parameters, and the GiB that float32 training needs: weights, gradients, activations and logits."""
    C = stage.width
    T = stage.seq_len
    parameters = stage.layers * (12 * C * C + 13 * C) + (2 * vocab + stage.positions + 2) * C
    per_layer = 20 * C + 3 * T * C // HEAD_WIDTH  # floats kept for each token
    activations = stage.layers * C + per_layer if stage.grad_checkpointing else stage.layers * per_layer
    copies = {"adamw": 4, "muon": 3.5}.get(getattr(stage, "optimizer", ""), 2)  # Adafactor's state is tiny
    floats = copies * parameters / shards + stage.batch_size * T * (activations + 2 * vocab)
    return parameters, 4 * floats / 2**30 + 0.5


def memory_gib(device_type: str) -> float:
    if device_type == "cuda":
        return torch.cuda.get_device_properties().total_memory / 2**30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30 if os.name == "posix" else math.inf


def list_stages(device: Device) -> None:
    memory = memory_gib(device.type)
    print(f"{'stage':12} width layers {'parameters':>16} {'GiB':>7}  fits {memory:.0f} GiB ({device.type})")
    for name, stage in LADDER.items():
        parameters, need = estimate(stage)
        fits = "yes" if need <= memory else "no"
        print(f"{name:12} {stage.width:5} {stage.layers:6} {parameters:16,} {need:7.1f}  {fits}")


def _announce_plan(cfg: Config, run: Run, data: Data) -> None:
    passes = min(cfg.epochs, run.steps * cfg.batch_size * cfg.grad_accum * WORLD / len(data.rows_BT))
    validations = 1 + math.ceil(run.steps / cfg.eval_every) if len(data.val_tokens) >= 2 else 0
    run._announce(passes, validations, cfg.warmup if cfg.lr else 0)
    if not cfg.lr and 0 < run.steps <= 10_000:
        note("warning: the run ends inside the warm-up of Adafactor's relative step, which is 10,000 steps; set --lr")


# ---- The demo's data ----


def data_path(cfg: Config) -> Path:
    """--data-dir; or for the demo, a copy of Python's own help text."""
    return demo_text(cfg) if cfg.demo and "data_dir" not in cfg.given else cfg.data_dir


def demo_text(cfg: Config) -> Path:
    from pydoc_data import topics

    english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
    cfg = common._without(cfg)
    folder, _ = common.cached(cfg, [], english, lambda f: common.write(f / "help.txt", english), None, _TRAINING_CODE)
    return folder / "help.txt"


def demo_clips() -> tuple[np.ndarray, list[str], int]:
    note("the demo's clips are made up: a square of one colour that moves")
    clips = np.zeros((3, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), np.uint8)
    for colour, frame in itertools.product(range(3), range(FRAMES)):
        clips[colour, frame, 20:44, 5 * frame : 5 * frame + 24, colour] = 255
    return clips, [f"A {colour} square moves to the right." for colour in ("red", "green", "blue")], 0


def show_demo(cfg: Config, device: Device) -> None:
    generate(cfg, device, "The", None)
    if cfg.multimodal:
        generate(common.replace(cfg, temperature=0), device, "", load_clips(cfg)[0][0])


@common.user_errors("--batch-size, --seq-len or --stage, or add --grad-checkpointing")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    os.environ["RAYON_NUM_THREADS"] = str(max(1, cfg.num_workers))  # the tokenizer's threads
    torch.set_num_threads(cfg.cpu_threads or torch.get_num_threads())
    if cfg.list_stages:
        return list_stages(device)
    if cfg.generate is not None:
        return generate(cfg, device, cfg.generate, read_frames(cfg.video, "--video") if cfg.video else None)
    if cfg.score:
        return print(json.dumps(TrainedModel(cfg, model_to_use(cfg)).score(cfg.score)))
    if cfg.export:
        return TrainedModel(cfg, model_to_use(cfg)).export(cfg.export)
    shown = "model.safetensors adapter.safetensors config.json training_state.json tokenizer.json tokenizer_config.json"
    with Run(cfg, device, shown.split(), starts_from=[cfg.init_from, cfg.grow_from]) as run:
        train(cfg, device, run)
    if cfg.demo and RANK == 0 and not run.stopping:
        show_demo(cfg, device)


# Released names, for programs that use them.
_RELEASED = """SLICE CallRecorder SlicedHeadLoss accelerate accumulate deal has_stock_loss in_groups load_corpus
make_gradients read_differently sliced_head use_sparse_gradient"""
__getattr__, __dir__ = common._released_names(globals(), "extras.released_riemann", _RELEASED)
Riemann.make_gradients = lambda self: __getattr__("make_gradients")(self)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
