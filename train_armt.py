"""Train ARMT, a translator: a pretrained encoder feeds a shallow autoregressive decoder.

    python train_armt.py --demo
    python train_armt.py --preset laptop --prepare mine=train.ja,train.en --dev dev.ja,dev.en
    python train_armt.py --preset laptop
    python train_armt.py --translate test.ja --beam 4 --reference test.en
    python train_armt.py --export my-translator --int8

In stage A the encoder is frozen; in stage B it is trained too. The manual is docs/armt.md.

The file has three parts. To change the training, read the first, from `ARMT` and `train` outwards.

    The core     settings, data, model and loss, optimizer, evaluation, checkpoint, training loop
    The options  tokenizers, starting from a run, the quick start, the encoder cache, sparse updates, preparing data
    The rest     reports, beam search, using the model, repacked weights, reading pair files, the demo's task, main
"""

# Shapes: B batch, S source time, M memory (null tokens and source), T target time, C width, H heads, D head width,
# E encoder states, L decoder layers, V vocabulary, N target tokens, K beam, I and O a matrix's inputs and outputs

import array
import codecs
import contextlib
import copy
import csv
import dataclasses
import functools
import itertools
import json
import math
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple
from xml.etree import ElementTree

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

import filelock
import numpy as np
import sentencepiece
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

if TYPE_CHECKING:  # transformers takes seconds to import, so it is imported where it is used
    from transformers import PreTrainedModel

# ---- Settings ----

QUICK: Json = dict(quick_start=True, dropout=0.0, final_lr_frac=0.0)
LAPTOP = dict(
    encoder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    enc_layers=6,
    vocab_size=4000,
    join_cjk=True,
    max_src=128,
    max_tgt=128,
    ffn=768,
    bridge_hidden=512,
    max_tokens=1000,
    steps=1500,
    stage_a=1500,
    lr=1e-3,
    warmup=100,
    eval_every=500,
    cache_encoder=True,
    train_enc_emb=False,
    enc_warmup=50,
)
DEMO = dict(
    vocab_size=400,
    max_tgt=32,
    ffn=256,
    bridge_hidden=128,
    max_tokens=600,
    pool=2048,
    steps=700,
    stage_a=100,
    lr=3e-3,
    warmup=30,
    enc_lr_mult=1.0,
    enc_warmup=30,
    eval_every=350,
)
PRESETS = {"laptop": QUICK | LAPTOP, "demo": QUICK | DEMO}
# The flags that change what the model computes. List a new one here: it is then checked on a resume, saved with the
# model, and inherited by a run that starts from this one.
SHAPE = ("enc_layers", "dec_layers", "ffn", "bridge", "bridge_hidden", "fusion", "null_tokens", "max_tgt")
_ALSO_SAVED = ("encoder", "dropout", "max_src")  # with the model, though a later command may change them
UNK, BOS, EOS, PAD = range(4)
MAX_LINE = 1 << 20  # characters
_TOO_LONG = f"a line or sentence is longer than {MAX_LINE:,} characters; split it"
HELD_OUT = 500  # pairs, at most, when there is no --dev


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS, __source__)
    add = flags.add
    add("--max-steps-this-run", 0, "save and exit after this many steps of this process; 0 is never")
    common.PER_PROCESS.add("max_steps_this_run")  # --continue must not take it over
    add("--bf16", None, "1 is --precision auto, and 0 is --precision fp32", bool)
    add("--columns", None, "in a file of pairs: the two columns, by name, language code or number", metavar="SRC,TGT")
    flags.group("preparing data")
    add("--prepare", None, "encode these pairs into --data; then exit", action="append", metavar="NAME=SRC,TGT|FILE")
    add("--dev", None, "the dev set (default: some pairs are held out)", metavar="SRC,TGT|FILE")
    add("--tgt-tokenizer", None, "a SentencePiece model for the target side (default: train one)", Path)
    add("--vocab-size", 16000, "at most this many pieces in the trained tokenizer", low=300, high=65536)
    add("--max-src", 512, "longer sources, in tokens, are dropped; when translating, they are split", low=4)
    add("--join-cjk", False, "remove spaces between Chinese or Japanese characters of the source")
    flags.group("data")
    add("--data", Path("data/armt"), "the prepared folder")
    add("--mix", None, "NAME:WEIGHT,... (default: every source, weighted by size)")
    add("--max-tokens", 16384, "tokens in a micro-batch: source and target, with padding", low=1)
    add("--pool", 65536, "pairs that are drawn, sorted and cut into batches at a time", low=1)
    add("--eval-every", 2000, "optimizer steps between evaluations", low=1)
    add("--eval-n", 500, "dev pairs in an evaluation; 0 is all")
    flags.group("model")
    add("--encoder", "sbintuitions/modernbert-ja-310m", "any Hugging Face encoder: an id or folder", os.path.expanduser)
    add("--enc-layers", 0, "keep only the encoder's first layers; 0 is all")
    add("--dec-layers", 2, "decoder layers", low=1)
    add("--ffn", 4096, "width of the decoder's SwiGLU", low=1)
    add("--bridge", "swiglu", "what follows the encoder's last state", choices=["swiglu", "mlp", "linear"])
    add("--bridge-hidden", 2048, "width inside the bridge", low=1)
    add("--fusion", True, "each decoder layer also mixes the encoder's other states")
    add("--null-tokens", 2, "learned vectors that the decoder can attend to besides the source")
    add("--max-tgt", 512, "longer targets, in tokens, are dropped", low=2)
    add("--dropout", 0.1, "dropout in the decoder", high=1)
    add("--init-emb", True, "start the target embeddings from --emb-table, if that is given")
    add("--emb-table", None, "a file whose tensor shared.weight has a row for each SentencePiece id", Path)
    add("--quick-start", False, "an initialisation that learns much faster in a short run")
    add("--init-from", None, "start from the weights, sizes and tokenizers of this run", Path)
    flags.group("training")
    add("--steps", None, "optimizer steps; required unless a preset gives it", int, low=1)
    add("--stage-a", 2000, "steps with the encoder frozen")
    add("--accum --grad-accum", 1, "micro-batches in an optimizer step, on each rank", low=1)
    add("--lr", 3e-4, "peak learning rate")
    add("--warmup", 1000, "steps over which the learning rate rises")
    add("--final-lr-frac", 0.1, "the cosine ends at this fraction of the peak")
    add("--enc-lr-mult", 0.1, "the encoder's learning rate divided by the decoder's")
    add("--enc-warmup", 1000, "steps of stage B over which the encoder's learning rate rises")
    add("--train-enc-emb", True, "stage B also trains the encoder's token table, often most of its weights")
    add("--cache-encoder", False, "run the frozen encoder once, into --cache-dir; faster from the second epoch on")
    add("--smoothing", 0.1, "label smoothing", high=1)
    add("--wd --weight-decay", 0.01, "weight decay")
    add("--clip", 1.0, "the gradient clipping norm", low=1e-9)
    flags.group("using the model")
    add("--translate", None, "translate each line of this file (- is stdin) with the model in --out", Path)
    add("--beam", 1, "beam width; 1 is greedy", low=1, high=257)
    add("--reference", None, "with --translate: score against this file", Path)
    add("--score", None, "print chrF and BLEU on these pairs, as JSON", metavar="SRC,TGT|FILE")
    add("--bleu-tokenizer", "auto", "auto picks by the writing system", choices="auto 13a intl zh char none".split())
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)
    add("--int8", False, "8-bit weights, for translating on a CPU and for --export")
    flags.defaults |= {"seed": 20261005, "log_every": 50}

    cfg = flags.parse(argv)
    if cfg.bf16 is False and "precision" not in cfg.given:
        cfg.precision = "fp32"
    if cfg.demo and cfg.prepare and "data" not in cfg.given:
        raise UserError("--demo keeps its data in the cache; give --prepare a --data folder of its own")
    if not (cfg.steps or cfg.prepare or cfg.translate or cfg.score or cfg.export):
        raise UserError("the length of the run is not set; give --steps N or --preset laptop")
    return cfg


def model_sizes(saved: Json) -> Json:
    """The settings that a checkpoint fixes. One that this script does not know is a fork's, and is refused."""
    if unknown := saved["cfg"].keys() - {*SHAPE, *_ALSO_SAVED, "vocab"}:
        raise UserError(f"this script lacks the model's setting {min(unknown)}; use the script that trained it")
    return {name: saved["cfg"][name] for name in SHAPE if name in saved["cfg"]}


def resolve_settings(cfg: Config, saved: Json) -> None:
    """A run that began from another takes that one's sizes and encoder. After this, the settings never change."""
    common.inherit(cfg, model_sizes(saved), cfg.init_from or cfg.out)
    cfg.encoder = saved["cfg"]["encoder"]


# ---- Data ----

CORPUS_FILES = ("src.bin", "tgt.bin", "src.idx.npy", "tgt.idx.npy")  # each follows a source's name and a dot
Ids = Sequence[int] | np.ndarray


class Corpus:
    """One prepared source of pairs, memory-mapped, without the pairs that this model has too few positions for.

    Pair i is src[src_at[i]:][:src_len[i]] and tgt[tgt_at[i]:][:tgt_len[i]].
    """

    def __init__(self, data: Path, name: str, max_src: int, max_tgt: int) -> None:
        self.name = name
        self.states = np.zeros(0)  # the frozen encoder's output for each token of `src`, once it is cached
        self.files = [data / f"{name}.{suffix}" for suffix in CORPUS_FILES]
        try:
            self.src = np.asarray(np.memmap(self.files[0], np.uint32, "r"))  # a plain array slices faster
            self.tgt = np.asarray(np.memmap(self.files[1], np.uint16, "r"))
            src_at = np.load(self.files[2])
            tgt_at = np.load(self.files[3])
            cut_short = src_at[-1] != len(self.src) or tgt_at[-1] != len(self.tgt)
            if cut_short or len(src_at) != len(tgt_at):
                raise ValueError("its files disagree")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{data}: source {name} is missing or damaged ({error}); --prepare it") from None
        fits = (np.diff(src_at) <= max_src) & (np.diff(tgt_at) - 1 <= max_tgt)
        self.src_at = src_at[:-1][fits]
        self.tgt_at = tgt_at[:-1][fits]
        self.src_len = np.diff(src_at)[fits]
        self.tgt_len = np.diff(tgt_at)[fits]
        self.n = len(self.src_at)
        if not self.n:
            raise UserError(f"{data}: every pair of {name} is too long; raise --max-src or --max-tgt")
        if not fits.all():
            note(f"{name}: dropped {len(fits) - self.n:,} pair(s) over --max-src {max_src} or --max-tgt {max_tgt}")


def source_names(data: Path) -> list[str]:
    return sorted(path.name.removesuffix(".src.idx.npy") for path in data.glob("*.src.idx.npy"))


def open_corpora(cfg: Config, max_src: int) -> tuple[list[Corpus], list[float]]:
    """The sources in --mix, and their weights."""
    known = source_names(cfg.data)
    mix = {}
    for item in cfg.mix.split(",") if cfg.mix else known:
        name, _, weight = item.strip().partition(":")
        mix[name] = weight or "1"
    valid = all(name in known and re.fullmatch(r"\d*\.?\d+(e-?\d)?", mix[name]) for name in mix)
    if not mix or not valid:
        raise UserError(f"--mix {cfg.mix}: give NAME:WEIGHT,... from the sources in {cfg.data}: {', '.join(known)}")
    corpora = [Corpus(cfg.data, name, max_src, cfg.max_tgt) for name in mix]
    weights = [float(mix[corpus.name]) if cfg.mix else corpus.n for corpus in corpora]
    if not sum(weights):
        raise UserError(f"--mix {cfg.mix}: every weight is 0; raise one")
    for corpus in corpora:
        if alone := int((corpus.src_len + corpus.tgt_len > cfg.max_tokens).sum()):
            note(f"{corpus.name}: {alone:,} pair(s) are over --max-tokens {cfg.max_tokens}, and each is its own batch")
    return corpora, weights


def read_dev(data: Path) -> list[Json]:
    return [row for _, row in common.read_jsonl(data / "eval_dev.jsonl", "utf-8", src=list, reference=str)]


def load_dev(cfg: Config, source: "SourceSide", target: "TargetSide") -> list[Json]:
    """The dev pairs that fit the model, each with `src` (ids), `reference` (text) and `tgt` (ids)."""
    dev = read_dev(cfg.data)[: cfg.eval_n or None]
    for row in dev:
        row["tgt"] = target.encode([row["reference"]])[0]
        row.pop("given_with", None)  # it is no part of the measure
    fitting = [row for row in dev if len(row["src"]) <= source.limit and len(row["tgt"]) - 1 <= cfg.max_tgt]
    if len(fitting) < len(dev):
        limits = f"--max-src {source.limit} or --max-tgt {cfg.max_tgt}"
        note(f"dev: dropped {len(dev) - len(fitting):,} pair(s) over {limits}")
    return fitting


class Sampler:
    """Draws a pool of pairs by the mix, sorts it by length, cuts it by the token budget, and yields the batches.

    A batch has one row for each pair: (corpus number, pair number, source length, target length). The state is the
    pool's start and the count of batches taken from it, so a resume rebuilds one pool and replays nothing.
    """

    def __init__(self, corpora: list[Corpus], weights: list[float], seed: int, max_tokens: int, pool: int) -> None:
        self.corpora = corpora
        self.probs = np.array(weights, np.float64) / sum(weights)
        self.seed = seed
        self.max_tokens = max_tokens
        self.pool = pool
        self.rng = np.random.default_rng(seed)
        self.epoch = [0] * len(corpora)
        self.pos = [0] * len(corpora)
        self.orders: dict[int, tuple[int, np.ndarray]] = {}  # for each corpus: an epoch, and its permutation
        self.refill()

    def walk(self, k: int, count: int) -> np.ndarray:
        """The numbers of the next `count` pairs of corpus k. Each of its epochs has a permutation of its own."""
        size = self.corpora[k].n
        parts = [np.zeros(0, np.int64)]
        while count:
            if self.pos[k] >= size:
                self.epoch[k] += 1
                self.pos[k] = 0
            epoch = self.epoch[k]
            if k not in self.orders or self.orders[k][0] != epoch:
                shuffler = np.random.default_rng([self.seed, k, epoch])
                self.orders[k] = epoch, shuffler.permutation(size)
            part = self.orders[k][1][self.pos[k] : self.pos[k] + count]
            parts.append(part)
            self.pos[k] += len(part)
            count -= len(part)
        return np.concatenate(parts)

    def refill(self) -> None:
        """Draw the next pool, and cut it into shuffled batches."""
        self.start = copy.deepcopy({"rng": self.rng.bit_generator.state, "epoch": self.epoch, "pos": self.pos})
        picks = self.rng.choice(len(self.corpora), self.pool, p=self.probs)
        rows = np.zeros((self.pool, 4), np.int64)
        for k, corpus in enumerate(self.corpora):
            pairs = self.walk(k, int((picks == k).sum()))
            rows[picks == k] = np.c_[np.full_like(pairs, k), pairs, corpus.src_len[pairs], corpus.tgt_len[pairs]]
        rows = rows[np.lexsort((rows[:, 3], rows[:, 2]))]  # by source length, then target length
        batches = []
        while len(rows):
            most = self.max_tokens // max(1, rows[0, 2] + rows[0, 3])  # no more rows than this can fit
            _, _, src_lens, tgt_lens = rows[:most].T
            padded_widths = src_lens + np.maximum.accumulate(tgt_lens)
            padded_sizes = np.arange(1, len(src_lens) + 1) * padded_widths
            size = max(1, int((padded_sizes <= self.max_tokens).sum()))
            batches.append(rows[:size])
            rows = rows[size:]
        self.batches = [batches[i] for i in self.rng.permutation(len(batches))]
        self.consumed = 0

    def __next__(self) -> np.ndarray:
        if self.consumed >= len(self.batches):
            self.refill()
        self.consumed += 1
        return self.batches[self.consumed - 1]

    def state_dict(self) -> Json:
        return {"pool_state": self.start, "consumed": self.consumed}

    def load_state_dict(self, state: Json) -> None:
        start = copy.deepcopy(state["pool_state"])
        self.rng.bit_generator.state = start["rng"]
        self.epoch = start["epoch"]
        self.pos = start["pos"]
        self.refill()
        self.consumed = state["consumed"]


@dataclass
class Data:
    source: Final["SourceSide"]
    target: Final["TargetSide"]
    corpora: list[Corpus]
    sampler: Sampler
    dev: list[Json]


def load_data(cfg: Config, run: Run, source: "SourceSide", target: "TargetSide") -> Data:
    corpora, weights = open_corpora(cfg, source.limit)
    run.check(data=", ".join(f"{c.name} with checksum {common.checksum(*c.files):x}" for c in corpora))
    sampler = Sampler(corpora, weights, cfg.seed, cfg.max_tokens, cfg.pool)
    return Data(source, target, corpora, sampler, load_dev(cfg, source, target))


class Batch(NamedTuple):
    src_BS: Tensor
    mask_BS: Tensor  # True where the source is not padding
    tgt_BT: Tensor  # from BOS to EOS, then PAD
    scored_N: Tensor  # which of the flattened targets are not padding; found on the host, so that a GPU never waits
    states_BSEC: Tensor | None = None  # the frozen encoder's, in float16, if they are cached


def pad(rows: Sequence[Ids], value: int) -> np.ndarray:
    longest = max(map(len, rows))
    padded = np.full((len(rows), longest), value, np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded


def collate(
    srcs: Sequence[Ids], tgts: Sequence[Ids], source: "SourceSide", target: "TargetSide", device: Device
) -> Batch:
    src_BS = pad(srcs, -1)
    tgt_BT = pad([target.rows[tgt] for tgt in tgts], PAD)
    return Batch(
        src_BS=device.put(np.where(src_BS < 0, source.pad, src_BS)),
        mask_BS=device.put(src_BS >= 0),
        tgt_BT=device.put(tgt_BT),
        scored_N=device.put(np.flatnonzero(tgt_BT[:, 1:] != PAD)),
    )


def fetch_batch(
    rows: np.ndarray, corpora: list[Corpus], source: "SourceSide", target: "TargetSide", device: Device, frozen: bool
) -> Batch:
    """The pairs that the sampler chose. While the encoder is frozen, its cached states come with them."""
    srcs = [corpora[k].src[corpora[k].src_at[i] :][:S] for k, i, S, _ in rows]
    tgts = [corpora[k].tgt[corpora[k].tgt_at[i] :][:T] for k, i, _, T in rows]
    batch = collate(srcs, tgts, source, target, device)
    if not (frozen and corpora[0].states.size):
        return batch
    state_shape = corpora[0].states.shape[1:]
    states_BSEC = np.zeros((*batch.src_BS.shape, *state_shape), np.float16)
    for row_SEC, (k, i, S, _) in zip(states_BSEC, rows, strict=True):
        row_SEC[:S] = corpora[k].states[corpora[k].src_at[i] :][:S]
    return batch._replace(states_BSEC=device.put(states_BSEC))


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[Batch]  # this rank's
    pairs: Counter[str]  # how many of their pairs each corpus gave
    sampler: Json  # the sampler's state once the step is taken; on a GPU the sampler itself runs ahead
    epochs: dict[str, int]


def step_batches(cfg: Config, data: Data, device: Device, first_step: int) -> Iterator[Step]:
    """The data of each remaining step. The ranks take the micro-batches of one sampler in turn."""
    names = [corpus.name for corpus in data.corpora]
    for step in itertools.count(first_step):
        drawn = [next(data.sampler) for _ in range(cfg.accum * WORLD)]
        batches = []
        pairs = Counter(dict.fromkeys(names, 0))
        for rows in drawn[RANK::WORLD]:
            batches.append(fetch_batch(rows, data.corpora, data.source, data.target, device, step < cfg.stage_a))
            pairs.update(names[k] for k in rows[:, 0])
        yield Step(batches, pairs, data.sampler.state_dict(), epochs=dict(zip(names, data.sampler.epoch, strict=True)))


# ---- Model and loss ----


def norm(C: int) -> nn.RMSNorm:
    return nn.RMSNorm(C, eps=1e-6)


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class SwiGLU(nn.Module):
    """A gated MLP."""

    def __init__(self, C: int, hidden: int, out_std: float = 0.02) -> None:
        super().__init__()
        self.gate_up = linear(C, 2 * hidden)
        self.down = linear(hidden, C, out_std)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Fusion(nn.Module):
    """For each decoder layer, its own learned mix of the encoder's earlier states."""

    def __init__(self, C: int, states: int, layers: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(norm(C) for _ in range(states))
        self.wo = linear(C, C)
        self.logits = nn.Parameter(torch.zeros(layers, states))
        self.gamma = nn.Parameter(torch.zeros(layers, C))

    def forward(self, unit_EBSC: Tensor) -> Tensor:
        """The states arrive normalised, so that they can be cached. Only the norms' gains are applied here."""
        gains_EC = torch.stack(list(self.norms.parameters()))
        shares_LE = self.logits.softmax(1)
        scaled_EBSC = unit_EBSC * gains_EC[:, None, None]
        mixed_LBSC = torch.tensordot(shares_LE, scaled_EBSC, dims=1)
        return self.wo(mixed_LBSC) * self.gamma[:, None, None]


class DecoderLayer(nn.Module):
    """Pre-norm: self-attention (n1, qkv, o1), cross-attention (n2, q2, kv2, o2), and a gated MLP (n3, ffn)."""

    def __init__(self, C: int, cfg: Config) -> None:
        super().__init__()
        out_std = 0.02 / math.sqrt(2 * cfg.dec_layers)
        head_counts = range(max(1, C // 64), 0, -1)
        self.heads = next(H for H in head_counts if C % H == 0)  # about 64 wide
        self.n1 = norm(C)
        self.qkv = linear(C, 3 * C)
        self.o1 = linear(C, C, out_std)
        self.n2 = norm(C)
        self.q2 = linear(C, C)
        self.kv2 = linear(C, 2 * C)  # applied once for each source, in ARMT.memories
        self.o2 = linear(C, C, out_std)
        self.n3 = norm(C)
        self.ffn = SwiGLU(C, cfg.ffn, out_std)
        self.drop = nn.Dropout(cfg.dropout)

    def split(self, x_BTC: Tensor, parts: int) -> Tensor:
        """Into heads: the shape is (parts, B, H, T, D)."""
        x_BTPHD = x_BTC.unflatten(2, (parts, self.heads, -1))
        return x_BTPHD.permute(2, 0, 3, 1, 4)

    def forward(
        self, x_BTC: Tensor, kv_2BHMD: Tensor, mask_BM: Tensor, past_2BHTD: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """While decoding, x is one new position, and `past` holds the keys and values so far. It is returned longer."""
        qkv_3BHTD = self.split(self.qkv(self.n1(x_BTC)), 3)
        q_BHTD, k_BHTD, v_BHTD = qkv_3BHTD
        if past_2BHTD is not None:
            past_2BHTD = torch.cat([past_2BHTD, qkv_3BHTD[1:]], dim=3)
            k_BHTD, v_BHTD = past_2BHTD
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, is_causal=past_2BHTD is None)
        attended_BTC = mixed_BHTD.transpose(1, 2).flatten(2)
        x_BTC = x_BTC + self.drop(self.o1(attended_BTC))

        # In beam search, a sentence's beams attend to its one memory together, as if they were positions.
        normed_BTC = self.n2(x_BTC)
        q_BTC = self.q2(normed_BTC).reshape(len(mask_BM), -1, x_BTC.shape[2])
        q_BHTD = self.split(q_BTC, 1).squeeze(0)
        k_BHMD, v_BHMD = kv_2BHMD
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHMD, v_BHMD, mask_BM[:, None, None])
        looked_up_BTC = mixed_BHTD.transpose(1, 2).reshape(x_BTC.shape)
        x_BTC = x_BTC + self.drop(self.o2(looked_up_BTC))

        x_BTC = x_BTC + self.drop(self.ffn(self.n3(x_BTC)))
        return x_BTC, past_2BHTD


class ARMT(nn.Module):
    """The encoder; a bridge and a fusion, which turn its states into each decoder layer's memory; and the decoder."""

    def __init__(self, cfg: Config, encoder: "PreTrainedModel", vocab: int) -> None:
        super().__init__()
        self.encoder = encoder
        C = encoder.config.hidden_size
        middle: nn.Module = SwiGLU(C, cfg.bridge_hidden) if cfg.bridge == "swiglu" else linear(C, C)
        if cfg.bridge == "mlp":
            up = linear(C, cfg.bridge_hidden)
            down = linear(cfg.bridge_hidden, C)
            middle = nn.Sequential(up, nn.GELU(), down)
        self.bridge = nn.Sequential(norm(C), middle, norm(C))
        self.fusion = Fusion(C, encoder.config.num_hidden_layers, cfg.dec_layers) if cfg.fusion else None
        self.null = nn.Parameter(0.02 * torch.randn(cfg.null_tokens, C))  # memory that is there for every source
        self.emb = nn.Embedding(vocab, C)
        self.pos = nn.Embedding(cfg.max_tgt, C)
        self.drop = nn.Dropout(cfg.dropout)
        self.layers: Any = nn.ModuleList(DecoderLayer(C, cfg) for _ in range(cfg.dec_layers))
        self.norm = norm(C)
        self.linear_fn: Callable[..., Tensor] = F.linear
        self._outputs: Json = {}  # what `loss` leaves for `_extra_losses`; the loop takes it out
        self._packed_head: nn.Module | None = None  # while translating on a CPU: a repacked copy of emb.weight
        nn.init.normal_(self.emb.weight, std=C**-0.5)
        nn.init.normal_(self.pos.weight, std=0.02)

    def encode(self, src_BS: Tensor, mask_BS: Tensor, frozen: bool) -> Tensor:
        """The encoder's states, the final one last. They are normalised without gains: raw, some reach 39,000."""
        self.encoder.train(self.training and not frozen)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            out = self.encoder(input_ids=src_BS, attention_mask=mask_BS, output_hidden_states=self.fusion is not None)
            earlier = out.hidden_states[:-1] if self.fusion else ()
            states_EBSC = torch.stack([*earlier, out.last_hidden_state]).float()
            return F.rms_norm(states_EBSC, states_EBSC.shape[-1:], eps=1e-6)

    def memories(self, batch: Batch, frozen: bool = True) -> tuple[list[Tensor], Tensor]:
        """Each decoder layer's keys and values for the source, and which of them are not padding."""
        if batch.states_BSEC is None:
            unit_EBSC = self.encode(batch.src_BS, batch.mask_BS, frozen)
        else:
            unit_EBSC = batch.states_BSEC.permute(2, 0, 1, 3).contiguous().float()
        earlier_EBSC, last_1BSC = unit_EBSC.split([len(unit_EBSC) - 1, 1])
        first_norm, middle, last_norm = self.bridge
        normed_BSC = last_1BSC.squeeze(0) * first_norm.weight  # it is normalised already, so only the gain is left
        base_BSC = last_norm(middle(normed_BSC).float())
        memories = base_BSC + self.fusion(earlier_EBSC) if self.fusion else [base_BSC] * len(self.layers)
        null_BMC = self.null.expand(len(base_BSC), -1, -1)
        keys_values = []
        for layer, memory_BSC in zip(self.layers, memories, strict=True):
            memory_BMC = torch.cat([null_BMC, memory_BSC], dim=1)
            keys_values.append(layer.split(layer.kv2(memory_BMC), 2))
        return keys_values, F.pad(batch.mask_BS, (len(self.null), 0), value=True)

    def decode(self, ids_BT: Tensor, memories: list[Tensor], mask_BM: Tensor, past: list | None = None) -> Tensor:
        """The decoder's final states. While decoding, `past` has each layer's cache, and is updated in place."""
        start = past[0].shape[3] if past else 0
        positions_TC = self.pos.weight[start : start + ids_BT.shape[1]]
        x_BTC = self.drop(self.emb(ids_BT) * math.sqrt(self.emb.embedding_dim) + positions_TC)
        past = past or [None] * len(self.layers)
        for i, layer in enumerate(self.layers):
            x_BTC, past[i] = layer(x_BTC, memories[i], mask_BM, past[i])
        return self.norm(x_BTC)

    def logits(self, hidden_NC: Tensor) -> Tensor:
        """The output layer, which is tied to the target embeddings."""
        packed = self._packed_head
        logits_NV = packed(hidden_NC) if packed else self.linear_fn(hidden_NC, self.emb.weight)
        return logits_NV.float()

    def loss(self, batch: Batch, memories: list[Tensor], mask_BM: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The label-smoothed loss and the plain NLL, each a mean over the target tokens. Evaluation logs the NLL."""
        hidden_BTC = self.decode(batch.tgt_BT[:, :-1], memories, mask_BM)
        hidden_NC = hidden_BTC.flatten(0, 1).index_select(0, batch.scored_N)
        logits_NV = self.logits(hidden_NC)
        if self.training:
            self._outputs["logits_NV"] = logits_NV
        targets_N = batch.tgt_BT[:, 1:].flatten()[batch.scored_N]
        log_probs_NV = logits_NV.log_softmax(1)
        nll = F.nll_loss(log_probs_NV, targets_N)
        mean_log_prob = log_probs_NV.sum() / log_probs_NV.numel()
        return nll - smoothing * (nll + mean_log_prob), nll


def _extra_losses(cfg: Config, model: ARMT, logits_NV: Tensor, batch: Batch, step: int) -> dict[str, Tensor]:
    """Terms that only training adds to the loss. Each is logged under its key. For a z-loss that ramps up:

    return {"z_loss": 1e-4 * min(1, step / 1000) * logits_NV.logsumexp(1).square().mean()}
    """
    return {}


def build_model(cfg: Config, source: "SourceSide", vocab: int, pretrained: bool, empty: bool = False) -> ARMT:
    """A new decoder, on the pretrained encoder or on one of its shape: random, or `empty` for saved weights."""
    import transformers

    config = source.config
    config.num_hidden_layers = cfg.enc_layers or config.num_hidden_layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    options: Json = {"dtype": torch.float32, "trust_remote_code": False}  # 16-bit weights ruin ModernBERT
    if not pretrained:
        encoder = _empty_encoder(config, options) if empty else transformers.AutoModel.from_config(config, **options)
        return ARMT(cfg, encoder, vocab)
    options["use_kernels"] = False  # or, on CUDA, transformers downloads kernels and runs them
    try:
        encoder, report = transformers.AutoModel.from_pretrained(
            cfg.encoder, config=config, output_loading_info=True, **options
        )
    except (OSError, ValueError) as error:
        raise UserError(f"{cfg.encoder}: its weights cannot be loaded ({error}); name another --encoder") from None
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise UserError(f"{cfg.encoder}: lacks {len(missing)} tensor(s), such as {missing[0]}; name another --encoder")
    return ARMT(cfg, encoder, vocab)


# ---- Optimizer ----


def make_optimizer(cfg: Config, model: ARMT) -> Optimizer:
    """Four groups: the decoder and the encoder, each with and without weight decay. `kind` picks a group's lr."""
    never_decayed = ("emb.weight", "pos.weight", "null", "fusion.gamma", "fusion.logits")
    groups: dict[tuple[str, bool], Json] = {
        (kind, decays): {"params": [], "kind": kind, "weight_decay": cfg.wd if decays else 0.0}
        for kind in ("dec", "enc")
        for decays in (True, False)
    }
    for name, p in model.named_parameters():
        kind = "enc" if name.startswith("encoder.") else "dec"
        decays = p.ndim > 1 and name not in never_decayed
        groups[kind, decays]["params"].append(p)
    # This AdamW, defined with the options, is PyTorch's own, and also takes sparse gradients.
    return AdamW(list(groups.values()), cfg.lr, betas=(0.9, 0.98), fused=True)


def learning_rates(cfg: Config, step: int) -> dict[str, float]:
    """The decoder's and the encoder's learning rates for the update that follows `step` finished ones."""
    warmup = min(1, (step + 1) / max(1, cfg.warmup))
    cosine = (1 + math.cos(math.pi * step / cfg.steps)) / 2
    lr = cfg.lr * warmup * (cfg.final_lr_frac + (1 - cfg.final_lr_frac) * cosine)
    encoder_steps = max(0, step + 1 - cfg.stage_a)
    encoder_warmup = min(1, encoder_steps / max(1, cfg.enc_warmup))
    return {"dec": lr, "enc": lr * cfg.enc_lr_mult * encoder_warmup}


# ---- Evaluation ----


@torch.no_grad()
def evaluate(
    model: ARMT,
    batches: Iterable[list[int]],
    dev: list[Json],
    source: "SourceSide",
    target: "TargetSide",
    device: Device,
) -> tuple[float, list[str]]:
    """The NLL and the greedy translations of the dev pairs, over the batches (pair numbers) of all ranks."""
    nats = 0.0
    tokens = 0
    texts: dict[int, str] = {}
    for numbers in batches:
        srcs = [dev[i]["src"] for i in numbers]
        tgts = [dev[i]["tgt"] for i in numbers]
        batch = collate(srcs, tgts, source, target, device)
        with device.autocast(), torch.compiler.set_stance("force_eager"):
            memories, mask_BM = model.memories(batch)
            _, nll = model.loss(batch, memories, mask_BM, smoothing=0)
            found = search(model, memories, mask_BM, target, 1)
        texts.update(zip(numbers, map(target.decode, found), strict=True))
        nats += nll.item() * len(batch.scored_N)
        tokens += len(batch.scored_N)
    for part in common.gather(texts):
        texts.update(part)
    nats, count = common.total([nats, tokens])
    return nats / count, [texts[number] for number in sorted(texts)]


def validate(
    model: ARMT, dev: list[Json], source: "SourceSide", target: "TargetSide", device: Device, run: Run
) -> float:
    """Log the dev set's NLL and chrF. Returns the chrF, or -1 if a stop signal came first."""
    import sacrebleu

    chrf = -1.0
    model.eval()
    with run.evaluation():
        batches = run.shard(by_length([row["src"] for row in dev], 1024))
        nll, texts = evaluate(model, batches, dev, source, target, device)
        references = [row["reference"] for row in dev]
        chrf = sacrebleu.CHRF().corpus_score(texts, [references]).score
        run.log(val_loss=nll, dev_nll=nll, dev_chrf=chrf, examples=texts[:3])
        examples = [
            f"source:    {source.tokenizer.decode(row['src'])}\noutput:    {text}\nreference: {row['reference']}\n"
            for row, text in zip(dev[:3], texts, strict=False)
        ]
        run.show_sample("\n".join(examples))
    model.train()
    return chrf


# ---- Checkpoint ----

TOKENIZER_FILES = ("encoder_config.json", "tokenizer.json", "target.model", "vocab.json")


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizer and RNG state. A new field is saved and restored too."""

    sampler: Json = field(default_factory=dict)
    best: float = -1.0  # dev chrF
    dev: int = 0  # a checksum of the dev set that `best` was measured on
    longest_src: int = 0  # no longer used; earlier releases stored it


def tokenizer_files(source: "SourceSide", target: "TargetSide") -> Json:
    contents = source.config.to_dict(), source.tokenizer.to_str().encode(), target.source, target.vocab
    return dict(zip(TOKENIZER_FILES, contents, strict=True))


def save_checkpoint(
    cfg: Config, run: Run, data: Data, model: ARMT, optimizer: Optimizer, state: TrainState, best: bool
) -> None:
    shape = {name: getattr(cfg, name) for name in (*SHAPE, *_ALSO_SAVED)}
    shape["vocab"] = len(data.target.ids)
    checkpoint = dict(model=model.state_dict(), cfg=shape, step=run.step, **dataclasses.asdict(state))
    files = tokenizer_files(data.source, data.target)
    files["last.pt"] = checkpoint | {"opt": optimizer.state_dict()}
    files["config.json"] = dict(cfg=shape, args=run.flags, **count_sizes(model, data))
    if best:
        files["best.pt"] = checkpoint
    validation_pending = data.dev and run.evaluation_due(1)
    if run.step >= cfg.steps and not validation_pending:
        files["done.json"] = {"step": run.step, "best_dev_chrf": state.best}
    run.save(files, best=best)


def first_model(cfg: Config, run: Run) -> tuple[ARMT, Json, "SourceSide", "TargetSide"]:
    """The model to train (resumed, from --init-from, or new), the rest of its checkpoint, and its tokenizers."""
    check_prerequisites(cfg)
    saved: Json = {}
    earlier_target = None
    if run.resumed:
        saved = common.load(run.resumed / "last.pt")
        run.check(**model_sizes(saved))
        if cfg.init_from:
            resolve_settings(cfg, saved)
    elif cfg.init_from:
        file, saved = read_checkpoint(cfg.init_from)
        resolve_settings(cfg, saved)
        source, earlier_target = saved_tokenizers(cfg, file.parent)
    run.check(**{name: getattr(cfg, name) for name in SHAPE})
    if not earlier_target:
        same_encoder = saved and cfg.encoder == saved["cfg"]["encoder"]
        source = SourceSide(cfg, run.resumed if same_encoder else None)
    target = open_target(cfg, source)
    config = source.config
    run.check(
        encoder=f"{config.model_type} of {cfg.enc_layers or config.num_hidden_layers} x {config.hidden_size}",
        vocabulary=f"checksums {source.checksum:x} and {zlib.crc32(target.ids.data, zlib.crc32(target.source)):x}",
    )

    model = build_model(cfg, source, len(target.ids), pretrained=not saved)
    if earlier_target:  # the new data may have other pieces; those that the model knows keep their rows
        known = dict(zip(earlier_target.names(), saved["model"]["emb.weight"], strict=True))
        fresh = zip(target.names(), model.emb.weight.data, strict=True)
        saved["model"]["emb.weight"] = torch.stack([known.get(name, row) for name, row in fresh])
    if saved:
        model.load_state_dict(saved.pop("model"))
    else:
        initialise(cfg, model, source, target)
    if not cfg.train_enc_emb:
        model.encoder.get_input_embeddings().requires_grad_(False)
    return model, saved, source, target


def load_checkpoint(run: Run, data: Data, optimizer: Optimizer, saved: Json) -> TrainState:
    """Give a resumed run its optimizer, sampler and state back. `first_model` has loaded the weights."""
    run.check(optimizer=type(optimizer).__name__)
    state = TrainState(data.sampler.state_dict())
    if run.resumed:
        common.restore_optimizer(optimizer, saved.pop("opt"))
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
        data.sampler.load_state_dict(state.sampler)
        if run.state["flags"]["max_tokens"] != run.cfg.max_tokens:
            note("warning: the current pool is cut into other batches, so some of its pairs are repeated or skipped")
    dev_checksum = zlib.crc32(json.dumps(data.dev).encode())
    if state.dev != dev_checksum:
        run._retire_best()
        state.best = -1.0
    state.dev = dev_checksum
    return state


# ---- Training loop ----


def train(cfg: Config, device: Device, run: Run) -> None:
    model, saved, source, target = first_model(cfg, run)
    data = load_data(cfg, run, source, target)
    optimizer = make_optimizer(cfg, model.to(device.torch).train())
    state = load_checkpoint(run, data, optimizer, saved)
    if device.type == "cpu":
        accelerate(model.encoder, optimizer)  # the same updates, sooner; a fork may delete this
    if cfg.cache_encoder and run.step < cfg.stage_a:
        cache_encoder(cfg, model, data, device)
    device.compile((module for module in model.modules() if isinstance(module, SwiGLU | Fusion)), dynamic=True)
    loader = device.prefetch(step_batches(cfg, data, device, run.step))

    accum = cfg.accum * WORLD  # gradients and logged losses are summed over the ranks
    last_step_of_process = run.step + (cfg.max_steps_this_run or math.inf)
    run.start(cfg.steps)
    _announce(cfg, run, model, data)
    while True:
        improved = False
        every = 1 if run.step == cfg.stop_at else cfg.eval_every  # as in the original, --stop-at validates too
        if data.dev and (run.step > 0 or cfg.init_from) and run.evaluation_due(every):
            chrf = validate(model, data.dev, source, target, device, run)
            improved = run.step > 0 and chrf > state.best  # the weights of step 0 are another run's
            state.best = chrf if improved else state.best
        run.stopping |= run.step >= last_step_of_process
        if improved or run.save_due():  # due every --save-minutes, and when the run stops or ends
            save_checkpoint(cfg, run, data, model, optimizer, state, best=improved)
        if run.finished:
            return

        step = next(loader)
        frozen = run.step < cfg.stage_a
        losses: dict[str, Tensor] = {}  # summed on the device: .item() here would stall a GPU
        for batch in step.batches:
            with device.autocast():
                memories, mask_BM = model.memories(batch, frozen)
                loss, nll = model.loss(batch, memories, mask_BM, cfg.smoothing)
                terms = _extra_losses(cfg, model, model._outputs.pop("logits_NV", None), batch, run.step)
            device.scaler.scale(sum(terms.values(), loss) / accum).backward()
            for name, value in dict(loss=loss, nll=nll, **terms).items():
                losses[name] = losses.get(name, 0) + value.detach() / accum
        if frozen:
            model.encoder.zero_grad()  # an extra term may have reached its weights

        lrs = learning_rates(cfg, run.step)
        for group in optimizer.param_groups:
            group["lr"] = lrs[group["kind"]]
        device.reduce_and_unscale(optimizer)
        grad_norm = device.gradient_norm(optimizer)
        if run.record_if_finite(grad_norm, **losses):
            nn.utils.clip_grads_with_norm_(model.parameters(), cfg.clip, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()

        run.step += 1
        state.sampler = step.sampler
        stage = "A" if frozen else "B"
        log_step(run, model, step, grad_norm=grad_norm.item, stage=stage, lr=lrs["dec"], enc_lr=lrs["enc"])


# ======================================================================================================================
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================

# ---- The tokenizers of --encoder and --tgt-tokenizer ----

CJK = "[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"


class SourceSide:
    """The encoder's config and tokenizer: from a checkpoint, which needs no network, or else from --encoder."""

    def __init__(self, cfg: Config, save: Path | None) -> None:
        if not (save or cfg.demo):
            note(f"opening the encoder {cfg.encoder}")
        import transformers

        if not save:  # a pretrained encoder's unused layers would be listed at length
            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
        self.save = save
        try:
            if save:
                self.config = transformers.AutoConfig.for_model(**common.load(save / "encoder_config.json"))
                self.tokenizer = tokenizers.Tokenizer.from_file(str(save / "tokenizer.json"))
            else:
                self.config = transformers.AutoConfig.from_pretrained(cfg.encoder, trust_remote_code=False)
                loaded = transformers.AutoTokenizer.from_pretrained(cfg.encoder, trust_remote_code=False)
                self.tokenizer = loaded.backend_tokenizer  # type: ignore[union-attr]
                pad = loaded.pad_token_id or 0  # padding is masked, so any id will do
                self.config.source_ids = {"pad": pad, "unk": loaded.unk_token_id}
        except Exception as error:  # no network, no such model, a model that needs its own code, ...
            if save:
                problem = f"encoder_config.json or tokenizer.json is damaged ({error!s:.100})"
                raise UserError(f"{save}: {problem}; restore it") from None
            problem = f"cannot be downloaded, or opened with a fast tokenizer ({error!s:.100})"
            raise UserError(f"{cfg.encoder}: {problem}; name another --encoder, or --preset laptop") from None
        depth = getattr(self.config, "num_hidden_layers", 0)
        if self.config.is_encoder_decoder or max(1, cfg.enc_layers) > depth:
            raise UserError(f"{cfg.encoder}: not an encoder of {cfg.enc_layers or 1} layers or more; name another")
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.pad = self.config.source_ids["pad"]
        self.unk = self.config.source_ids["unk"]  # None if the tokenizer has no such token
        positions = getattr(self.config, "max_position_embeddings", 512)
        if "roberta" in self.config.model_type:  # it reserves its first two positions
            positions -= 2
        self.limit = min(cfg.max_src, positions)

    @property
    def checksum(self) -> int:
        """Of the vocabulary, so that data prepared for another tokenizer is refused."""
        entries = sorted(self.tokenizer.get_vocab().items())
        return zlib.crc32(json.dumps(entries).encode())

    def encode(self, texts: Sequence[str], join_cjk: bool) -> list[list[int]]:
        if join_cjk:
            texts = [re.sub(f"(?<={CJK}) +(?={CJK})", "", text) for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(texts))]


class TargetSide:
    """The SentencePiece model, and the map between its ids and the output layer's rows.

    Folders prepared by this script have a row for every piece, in order. The original's may have fewer, and fillers.
    """

    def __init__(self, model_file: Path, vocab: Json | None = None) -> None:
        try:
            self.source = model_file.read_bytes()
            self.pieces = sp = sentencepiece.SentencePieceProcessor(model_proto=self.source)
        except (OSError, RuntimeError):
            raise UserError(f"{model_file}: not a SentencePiece model; give one with --tgt-tokenizer") from None
        special_ids = sp.unk_id(), sp.bos_id(), sp.eos_id(), sp.pad_id()
        if special_ids != (UNK, BOS, EOS, PAD) or len(sp) > 65536:
            raise UserError(f"{model_file}: needs UNK, BOS, EOS, PAD as ids 0 to 3, and under 65,537 ids; retrain it")
        ids = list(range(len(sp)))
        byte_ids = list(filter(sp.is_byte, ids))
        self.vocab: Json = vocab or dict(dat_vocab=len(sp), dat_ids=ids, byte_piece_ids=byte_ids)
        self.ids = np.array(self.vocab["dat_ids"])  # each row's piece; negative for a filler row
        self.rows = np.full(self.vocab["dat_vocab"], UNK)  # each piece's row
        self.rows[self.ids[self.ids >= 0]] = np.flatnonzero(self.ids >= 0)
        self.spellings = [self.spell(piece) for piece in self.ids.tolist()]

    def spell(self, piece: int) -> bytes:
        if piece <= PAD or self.pieces.is_control(piece):
            return b""
        name = self.pieces.id_to_piece(piece)
        return bytes.fromhex(name[3:5]) if self.pieces.is_byte(piece) else name.replace("▁", " ").encode()

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.pieces.encode(texts, add_bos=True, add_eos=True)
        for i, text in enumerate(texts):
            if "▁" in text:  # SentencePiece would take this character for a space, so it is spelled in bytes
                spelled = [self.pieces.piece_to_id(f"<0x{byte:02X}>") for byte in text.encode()]
                encoded[i] = encoded[i] if UNK in spelled else [BOS, *spelled, EOS]
        return encoded

    def decode(self, rows: list[int]) -> str:
        """One line of valid text: bytes that spell no character are left out."""
        text = b"".join(self.spellings[row] for row in rows).decode(errors="ignore")
        return re.sub("[\r\n]", " ", text).strip(" ")

    def names(self) -> list[str]:
        return [self.pieces.id_to_piece(max(0, int(piece))) for piece in self.ids]


def open_target(cfg: Config, source: SourceSide) -> TargetSide:
    """The prepared folder's target tokenizer."""
    vocab = {"join_cjk": False} | common.load(cfg.data / "vocab.json", "dat_vocab", "dat_ids")
    if "encoder_tokenizer" in vocab and vocab["encoder_tokenizer"] != source.checksum:
        problem = f"was prepared for the tokenizer of {vocab['encoder']}, not of {cfg.encoder}"
        raise UserError(f"{cfg.data}: {problem}; give that --encoder, or prepare another --data folder")
    own = cfg.data / "target.model"
    if own.exists() and cfg.tgt_tokenizer and cfg.tgt_tokenizer.read_bytes() != own.read_bytes():
        raise UserError(f"{cfg.data}: was prepared with another --tgt-tokenizer; leave it out, or use another --data")
    return TargetSide(cfg.tgt_tokenizer or own, vocab)


# ---- Starting from a run ----


def read_checkpoint(path: Path) -> tuple[Path, Json]:
    """A model's file (best.pt where its checkpoint has one, else last.pt) and its contents, with float weights."""
    file = common.find_model(path, "*st.pt", *TOKENIZER_FILES)
    saved = common.load(file, "model", "cfg")
    for name, scale_O1 in saved.get("int8_scales", {}).items():
        saved["model"][name] = saved["model"][name] * scale_O1
    return file, saved


def saved_tokenizers(cfg: Config, save: Path) -> tuple[SourceSide, TargetSide]:
    vocab = common.load(save / "vocab.json", "dat_vocab", "dat_ids")
    return SourceSide(cfg, save), TargetSide(save / "target.model", vocab)


# ---- The quick start, and given target embeddings ----


@torch.no_grad()
def initialise(cfg: Config, model: ARMT, source: SourceSide, target: TargetSide) -> None:
    """Apply --quick-start and --emb-table to a new model."""
    emb_VC = model.emb.weight
    if cfg.quick_start:
        quick_start(model, source, target)
    if cfg.init_emb and cfg.emb_table:
        table = common.load(cfg.emb_table)
        if isinstance(table, dict):
            table = table.get("model", table).get("shared.weight")
        if not isinstance(table, Tensor) or table.shape[1:] != emb_VC.shape[1:] or len(table) <= target.ids.max():
            raise UserError(f"{cfg.emb_table}: no shared.weight of {len(target.rows)} x {emb_VC.shape[1]}; add it")
        pieces_V = torch.from_numpy(target.ids)
        emb_VC[pieces_V >= 0] = table[pieces_V[pieces_V >= 0]].float()


def quick_start(model: ARMT, source: SourceSide, target: TargetSide) -> None:
    """Initial values with which the untrained model outputs the target pieces nearest to the source's words."""
    emb_VC = model.emb.weight
    C = emb_VC.shape[1]
    table = model.encoder.get_input_embeddings().get_parameter("weight")
    names = [name.replace("▁", " ") for name in target.names()]
    spellings = [encoding.ids for encoding in source.tokenizer.encode_batch(names, add_special_tokens=False)]
    rows = [i for i, ids in enumerate(spellings) if i > PAD and ids and source.unk not in ids]
    if rows and table.shape[1] == C:  # a piece starts as the mean of the encoder's rows for its spelling
        means = torch.stack([table[spellings[i]].mean(0) for i in rows])
        emb_VC[rows] = F.normalize(means - means.mean(0), dim=1)
    sign_C = torch.ones(C)
    sign_C[::2] = -1  # the head is tied, so without this each token starts out predicting itself
    emb_VC *= 0.4  # AdamW's steps have one size, so a smaller table learns sooner; the gain makes up for it
    model.norm.weight.copy_(sign_C / 0.4)
    nn.init.normal_(model.pos.weight, std=0.25)
    if model.fusion:  # the encoder's states pass unchanged through the fusion and the cross-attention to the head
        model.fusion.gamma.fill_(1)
        model.fusion.wo.weight.diagonal().add_(1)
        for layer in model.layers:
            layer.kv2.weight[C:].diagonal().add_(0.5)
            layer.o2.weight.diagonal().add_(0.5 * sign_C)


# ---- The frozen encoder's cache ----

# A cache is rebuilt after a change to any flag or any code, a fork's too, except for these.
_NOT_FOR_ENCODING = """data mix max_tokens pool eval_every eval_n seed precision bf16 dec_layers ffn bridge
bridge_hidden fusion null_tokens dropout init_emb emb_table quick_start init_from steps stage_a accum lr warmup
final_lr_frac enc_lr_mult enc_warmup train_enc_emb cache_encoder smoothing wd clip beam bleu_tokenizer int8"""
_CODE_NOT_FOR_ENCODING = """parse_args Sampler SwiGLU Fusion DecoderLayer memories logits loss
_extra_losses make_optimizer AdamW learning_rates evaluate validate train log_step search extend_beams"""


def cache_encoder(cfg: Config, model: ARMT, data: Data, device: Device) -> None:
    stage_a_tokens = min(cfg.stage_a, cfg.steps) * cfg.accum * WORLD * cfg.max_tokens
    corpus_tokens = sum(len(corpus.src) + len(corpus.tgt) for corpus in data.corpora)
    if stage_a_tokens < 1.2 * corpus_tokens:
        return note("the encoder is not cached, since stage A lasts less than 1.2 epochs")
    for corpus in data.corpora:
        corpus.states = cache_states(cfg, model, corpus, data.source, device)


def cache_states(cfg: Config, model: ARMT, corpus: Corpus, source: SourceSide, device: Device) -> np.ndarray:
    """The frozen encoder's states for every source token of the corpus, in float16, memory-mapped."""
    E = 1 + source.config.num_hidden_layers if cfg.fusion else 1
    C = source.config.hidden_size
    size = 2 * len(corpus.src) * E * C

    def build(folder: Path) -> None:
        if size > shutil.disk_usage(folder).free:
            raise UserError(f"{folder.parent}: no room for {size / 2**30:.0f} GiB; add --cache-encoder 0")
        common.show(f"{corpus.name}: caching {size / 2**30:.1f} GiB of encoder states")
        batches = []
        for S in np.unique(corpus.src_len):  # sources of one length need no padding
            starts = corpus.src_at[corpus.src_len == S]
            count = math.ceil(len(starts) / max(1, 2048 // S))
            batches += [starts_B[:, None] + np.arange(S) for starts_B in np.array_split(starts, count)]
        with (folder / "states.bin").open("wb") as file:
            file.truncate(size)
            for at_BS in common.progress(batches, "caching"):
                src_BS = device.put(corpus.src[at_BS].astype(np.int64))
                with device.autocast():
                    unit_EBSC = model.encode(src_BS, torch.ones_like(src_BS), frozen=True)
                rows_BSEC = unit_EBSC.half().permute(1, 2, 0, 3).cpu()
                for start, row_SEC in zip(at_BS[:, 0], rows_BSEC, strict=True):
                    file.seek(2 * start * E * C)
                    file.write(row_SEC.contiguous().numpy().data)

    def open_states(folder: Path, _: object) -> np.ndarray:
        return np.memmap(folder / "states.bin", np.float16, "r").reshape(-1, E, C)

    weights = [zlib.crc32(p.detach().cpu().numpy().data) for p in model.encoder.parameters()]
    key = weights, E, source.limit, cfg.max_tgt, device.precision
    cfg = common._without(cfg, _NOT_FOR_ENCODING)
    return common.cached(cfg, corpus.files, key, build, ignored_code=_CODE_NOT_FOR_ENCODING, then=open_states)


# ---- Sparse updates of the encoder's token table, in one CPU process ----


def accelerate(encoder: "PreTrainedModel", optimizer: Optimizer) -> None:
    """Spare stage B its largest cost beside matmuls: a dense gradient and update for the whole token table."""
    encoder.get_input_embeddings().sparse = isinstance(optimizer, AdamW) and WORLD == 1  # type: ignore[assignment]


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, with the same updates from a sparse gradient: a row that never had a gradient only decays.

    A multilingual encoder's token table is most of its weights, and one language uses few of the rows.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        dense_groups = []
        for group in self.param_groups:
            tables = {p for p in group["params"] if p.grad is not None and p.grad.is_sparse}
            for table in tables:
                self.step_live_rows(table, group)
            dense_groups.append(group | {"params": [p for p in group["params"] if p not in tables]})
        dense = torch.optim.AdamW(dense_groups)
        dense.state = self.state
        dense.step()

    def step_live_rows(self, table: Tensor, group: Json) -> None:
        assert table.grad is not None
        grad = table.grad.coalesce()
        state = self.state[table]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=table * 0, exp_avg_sq=table * 0)
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        options["beta1"], options["beta2"] = group["betas"]

        seen_V = state["exp_avg_sq"][:, :16].any(1)
        rows = seen_V.index_fill_(0, grad.indices()[0], True).nonzero()[:, 0]
        few = len(rows) <= len(table) / 4  # or else picking the rows out costs more than it saves
        wholes = table, state["exp_avg"], state["exp_avg_sq"]
        parts = weight, exp_avg, exp_avg_sq = [whole[rows] if few else whole for whole in wholes]
        grad = grad.index_select(0, rows) if few else grad
        adamw([weight], [grad.to_dense()], [exp_avg], [exp_avg_sq], [], [state["step"]], **options)
        if few:
            table *= 1 - group["lr"] * group["weight_decay"]
            for whole, part in zip(wholes, parts, strict=True):
                whole[rows] = part


# ---- Preparing data ----

EncodedPair = tuple[list[int], list[int], str]  # source ids, target ids, target text


def encode_pairs(cfg: Config, name: str, spec: str, source: SourceSide, target: TargetSide) -> Iterator[EncodedPair]:
    """The usable pairs. The others are counted."""
    tally: Counter[str] = Counter()
    for chunk in common.progress(_chunks(read_pairs(cfg, spec)), f"encoding {name}"):
        complete = list(filter(all, chunk))
        tally["empty"] += len(chunk) - len(complete)
        srcs = source.encode([text for text, _ in complete], target.vocab["join_cjk"])
        texts = [text for _, text in complete]
        for src, tgt, text in zip(srcs, target.encode(texts), texts, strict=True):
            tally["unknown"] += src.count(source.unk)
            tally["tokens"] += len(src) - 2
            if len(src) <= source.limit and len(tgt) - 1 <= cfg.max_tgt:
                tally["kept"] += 1
                yield src, tgt, text
            else:
                tally["long"] += 1
    limits = f" (over --max-src {source.limit} or --max-tgt {cfg.max_tgt} tokens)"
    note(f"{name}: {tally['kept']:,} pairs; dropped {tally['empty']:,} empty and {tally['long']:,} over-long{limits}")
    if not tally["kept"]:
        raise UserError(f"{spec}: no usable pair; check the files, --max-src and --max-tgt")
    if (unknown := tally["unknown"] / max(1, tally["tokens"])) > 0.2:
        note(f"warning: {name}: {unknown:.0%} of the source is unknown to the encoder; choose another --encoder")


def train_tokenizer(cfg: Config, specs: list[str], pairs: int, path: Path) -> None:
    """Learn the target pieces from an even sample of at most 500,000 texts and about 30 million characters."""

    def texts() -> Iterator[str]:
        longest = min(4000, 16 * cfg.max_tgt)  # a longer text cannot be trained on
        return (text[:longest] for spec in specs for _, text in read_pairs(cfg, spec) if text)

    stride = 1 + max(pairs // 500_000, sum(map(len, texts())) // 30_000_000)
    with path.open("wb") as file:
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=itertools.islice(texts(), 0, None, stride),
                model_writer=file,
                vocab_size=cfg.vocab_size,
                hard_vocab_limit=False,
                byte_fallback=True,
                normalization_rule_name="identity",  # a translation keeps the punctuation of its references
                remove_extra_whitespaces=False,  # and their spaces
                pad_id=PAD,  # UNK, BOS and EOS are at their defaults
                minloglevel=2,
            )
        except RuntimeError as error:
            raise UserError(f"cannot train the target tokenizer ({error}); raise --vocab-size, or add text") from None


def choose_target(cfg: Config, specs: list[str], pairs: int, source: SourceSide, aside: Path) -> TargetSide:
    """The data folder's tokenizer. For a new folder it is given, inherited or trained, and written into `aside`."""
    if (cfg.data / "vocab.json").exists():  # it stays, or the earlier sources would be lost
        note(f"{cfg.data} keeps its target tokenizer and its --join-cjk; another language pair needs another --data")
        return open_target(cfg, source)
    given = cfg.tgt_tokenizer or (source.save and source.save / "target.model")
    if not given:
        train_tokenizer(cfg, specs, pairs, aside / "target.model")
    target = TargetSide(given or aside / "target.model")
    join_cjk = cfg.join_cjk
    if source.save and "join_cjk" not in cfg.typed:  # the model is used to its own setting
        join_cjk = common.load(source.save / "vocab.json")["join_cjk"]
    target.vocab |= {"encoder": cfg.encoder, "encoder_tokenizer": source.checksum, "join_cjk": join_cjk}
    common.write(aside / "target.model", target.source)
    common.write(aside / "vocab.json", target.vocab)
    return target


def _write_corpus(folder: Path, name: str, pairs: Iterable[EncodedPair], held_out: Collection) -> list[Json]:
    """Write one source's files. The pairs whose source ids are `held_out` are returned instead."""
    rows = []
    lengths = {"src": array.array("q", [0]), "tgt": array.array("q", [0])}
    with (folder / f"{name}.src.bin").open("wb") as src_file, (folder / f"{name}.tgt.bin").open("wb") as tgt_file:
        for src, tgt, text in pairs:
            if tuple(src) in held_out:
                rows.append({"src": src, "reference": text, "held_out_of": name})
                continue
            src_file.write(array.array("I", src))
            tgt_file.write(array.array("H", tgt))
            lengths["src"].append(len(src))
            lengths["tgt"].append(len(tgt))
    if len(lengths["src"]) == 1:
        raise UserError(f"{name}: all its sentences are also in the dev set; add pairs, or give a --dev of other pairs")
    for side, values in lengths.items():
        np.save(folder / f"{name}.{side}.idx.npy", np.cumsum(values))
    return rows


def write_sources(
    cfg: Config, specs: dict[str, str], pairs: int, source: SourceSide, target: TargetSide, temp_dir: Path
) -> list[Json]:
    """Encode the sources into `temp_dir`, and return the dev set. No held-out source is left among their pairs."""
    dev = read_dev(cfg.data) if (cfg.data / "eval_dev.jsonl").exists() else []
    if cfg.dev and dev:
        note(f"--dev replaces {len(dev)} dev pairs; to train on those, --prepare their source again")
    if cfg.dev:
        dev_pairs = encode_pairs(cfg, "dev", cfg.dev, source, target)
        names = sorted({*source_names(cfg.data), *specs})
        dev = [{"src": src, "reference": text, "given_with": names} for src, _, text in dev_pairs]
    # The first sources give the dev set, and so does one of them that is prepared again. A later one leaves it alone.
    givers = specs.keys() & {row.get("held_out_of") for row in dev} if dev else set(specs)
    dev = [row for row in dev if row.get("held_out_of") not in specs]
    held_out = {tuple(row["src"]) for row in dev if "held_out_of" in row}
    for name in givers:
        texts = (pair[0] for pair in read_pairs(cfg, specs[name]) if all(pair))
        for text in itertools.islice(texts, 1, None, max(20, pairs // HELD_OUT)):
            [ids] = source.encode([text[: 40 * source.limit]], target.vocab["join_cjk"])
            held_out.add(tuple(ids))

    in_dev = {tuple(row["src"]) for row in dev}
    for name, spec in specs.items():
        if name in source_names(cfg.data):
            note(f"warning: this replaces the source {name} in {cfg.data}; another NAME would add to it")
        repeats = 0
        for row in _write_corpus(temp_dir, name, encode_pairs(cfg, name, spec, source, target), held_out):
            if tuple(row["src"]) in in_dev:
                repeats += 1
            else:
                in_dev.add(tuple(row["src"]))
                dev.append(row)
        if repeats:
            note(f"{name}: dropped {repeats:,} pair(s) that repeat the source of a held-out pair")
    if givers or (cfg.dev and len(dev) > HELD_OUT):
        random.Random(0).shuffle(dev)  # so that the first --eval-n are a fair sample
    if givers:
        note(f"{len(dev):,} of those pairs are held out as the dev set")
    return dev


def warn_if_reversed(spec: str, pairs: Iterable[tuple[str, str]], target: TargetSide) -> None:
    """The target's tokenizer needs few pieces for its own language. If that is true of the sources, say so."""
    sample = next(_chunks(filter(all, pairs), 200), [])
    pieces_per_byte = []
    for texts in zip(*sample, strict=True):
        pieces = sum(len(ids) - 2 for ids in target.encode(list(texts)))  # without BOS and EOS
        pieces_per_byte.append(pieces / len("".join(texts).encode()))
    if sample and pieces_per_byte[0] < 0.8 * pieces_per_byte[1]:
        remedy = "swap the two files, or name the columns with --columns SRC,TGT"
        note(f"warning: {spec}: its sources look like the target language, so it may be reversed; if so, {remedy}")


def warn_of_overlap(data: Path, dev: list[Json], names: Iterable[str] | None = None) -> None:
    """Count the pairs whose source sentence is in the folder's training pairs, or in those of these names."""
    counts = Counter(array.array("I", row["src"]).tobytes() for row in dev)
    seen = 0
    for name in source_names(data):
        if names is None or name in names:
            corpus = Corpus(data, name, sys.maxsize, sys.maxsize)
            for start, length in zip(corpus.src_at, corpus.src_len, strict=True):
                seen += counts.pop(corpus.src[start : start + length].tobytes(), 0)
    if seen:
        kind = "dev" if names is None else "scored"
        note(f"warning: {seen:,} of the {len(dev):,} {kind} pairs have a source that is also trained on; use others")


def claim_data_files(cfg: Config, names: Iterable[str]) -> None:
    """Refuse to prepare over files that an earlier --prepare did not write."""
    fixed = ["vocab.json", "target.model", "eval_dev.jsonl"]
    if not common.written(cfg.data) and "encoder_tokenizer" in common.load_optional(cfg.data / "vocab.json"):
        earlier = [f"{name}.{suffix}" for name in source_names(cfg.data) for suffix in CORPUS_FILES]
        common.record(*(cfg.data / name for name in fixed + earlier))  # a folder from before there were records
    new = [f"{name}.{suffix}" for name in names for suffix in CORPUS_FILES]
    if not (cfg.data / "vocab.json").exists():
        new += fixed
    elif cfg.dev:
        new.append("eval_dev.jsonl")
    common.refuse_foreign(*(cfg.data / name for name in new if cfg.data / name != cfg.tgt_tokenizer))


def prepare(cfg: Config) -> None:
    """Add the sources to the data folder. Nothing there changes until all of them are encoded."""
    specs = dict(item.partition("=")[::2] for item in cfg.prepare)
    well_named = all(re.fullmatch(r"[\w.-]+", name) and specs[name] for name in specs)
    if len(specs) < len(cfg.prepare) or not well_named:
        raise UserError("--prepare: give NAME=SRC,TGT or NAME=FILE, each with its own name of letters and digits")
    claim_data_files(cfg, specs)
    pairs = 0
    for spec in specs.values():
        complete = sum(map(all, common.progress(read_pairs(cfg, spec), "counting pairs")))
        if not complete:
            raise UserError(f"{spec}: holds no complete pair; check the files")
        pairs += complete
    save = common.find_model(cfg.init_from, "*st.pt", *TOKENIZER_FILES).parent if cfg.init_from else None
    source = SourceSide(cfg, save)

    cfg.data.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cfg.data / ".lock"), common.scratch_folder(cfg.data / ".prepare.tmp") as temp_dir:
        try:
            target = choose_target(cfg, list(specs.values()), pairs, source, temp_dir)
            for spec in filter(None, [*specs.values(), cfg.dev]):
                warn_if_reversed(spec, read_pairs(cfg, spec), target)
            dev = write_sources(cfg, specs, pairs, source, target, temp_dir)
            dev_lines = "".join(json.dumps(row) + "\n" for row in dev)
            common.write(temp_dir / "eval_dev.jsonl", dev_lines.encode())
        except OSError as error:
            error.filename = error.filename or cfg.data  # a full disk names no file
            raise
        for name in specs:  # a source exists once its last file does
            common.discard(cfg.data / f"{name}.src.idx.npy")
        made = sorted(temp_dir.iterdir(), key=lambda path: (path.name.endswith(".src.idx.npy"), path.name))
        for path in made:
            if not common.foreign_files(cfg.data / path.name):  # the user's own tokenizer or dev set stays
                common.record(cfg.data / path.name)
                common.sync(path)
                path.replace(cfg.data / path.name)
        warn_of_overlap(cfg.data, dev)
    _warn_if_never_validated(specs, cfg.data)


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- Checks and reports ----


def check_prerequisites(cfg: Config) -> None:
    if not (cfg.data / "vocab.json").exists():
        raise UserError(f"{cfg.data}: no prepared data; make it with --prepare NAME=SRC,TGT")
    import sacrebleu  # noqa: F401  (if it is missing, say so now and not at the first evaluation)


def count_sizes(model: ARMT, data: Data) -> Json:
    return dict(
        params_total=sum(p.numel() for p in model.parameters()),
        params_encoder=sum(p.numel() for p in model.encoder.parameters()),
        sources={corpus.name: corpus.n for corpus in data.corpora},
    )


def _announce(cfg: Config, run: Run, model: ARMT, data: Data) -> None:
    """Say what the run will do, and withdraw any done.json. The passes are estimated from the batches of one pool."""
    line = "{params_total:,} parameters, {params_encoder:,} in the encoder; pairs: {sources}, and {dev:,} in dev"
    note(line.format(dev=len(data.dev), **count_sizes(model, data)))
    note(f"effective batch: {cfg.accum * WORLD} x at most {cfg.max_tokens:,} padded tokens")
    sizes = {corpus.name: corpus.n for corpus in itertools.compress(data.corpora, data.sampler.probs)}
    pools = cfg.steps * cfg.accum * WORLD / len(data.sampler.batches)
    validations = math.ceil(cfg.steps / cfg.eval_every) + bool(cfg.init_from) if data.dev else 0
    run._announce(pools * cfg.pool / sum(sizes.values()), validations, cfg.warmup)
    _warn_if_never_validated(sizes, cfg.data)
    if run.step < cfg.steps and RANK == 0:
        common.discard(cfg.out / "done.json")  # --steps was raised


def _warn_if_never_validated(names: Iterable[str], data: Path) -> None:
    covered = {name for row in read_dev(data) for name in row.get("given_with", [row.get("held_out_of")])}
    remedy = "--prepare all the sources in one command, into a new --data, or give a --dev for them all"
    for name in names:
        if not covered & {name, None}:  # None: an older folder's --dev, which does not name its sources
            note(f"warning: {name} has no pair in the dev set, so it is never validated; {remedy}")


def log_step(run: Run, model: ARMT, step: Step, **values: object) -> None:
    """End the step. The values that are functions are computed only for a step that is logged."""
    run.count({f"mix.{name}": count for name, count in step.pairs.items()})
    values["epochs"] = step.epochs
    values["rows_per_step"] = lambda: run.window["rows_s"] / run.window["steps"]
    values["mix"] = lambda: {name: round(run.window[f"mix.{name}"]) for name in step.pairs}
    if fusion := model.fusion:
        values["gamma_abs"] = lambda: fusion.gamma.abs().mean().item()
        values["depth_entropy"] = lambda: torch.special.entr(fusion.logits.softmax(1)).sum(1).tolist()
    if run.device.type == "cuda":
        values["peak_gib"] = lambda: torch.cuda.max_memory_allocated() / 2**30
    tokens = sum(len(batch.scored_N) for batch in step.batches)
    run.end_step({"tgt_tok_s": tokens, "rows_s": step.pairs.total()}, **values)


# ---- Beam search ----


@torch.no_grad()
def search(model: ARMT, memories: list[Tensor], mask_BM: Tensor, target: TargetSide, K: int) -> list[list[int]]:
    """Beam search; the best mean log-probability wins. A sentence leaves the batch when its K beams have ended."""
    B = len(mask_BM)
    where = mask_BM.device
    src_len_B = mask_BM.sum(1) - len(model.null)
    limit_B = (3 * src_len_B + 10).clamp(max=model.pos.num_embeddings)
    banned = torch.tensor([UNK, BOS, PAD, *np.flatnonzero(target.ids < 0)], device=where)  # the last are filler rows
    number_B = torch.arange(B, device=where)
    ids_BKT = torch.full((B, 1, 1), BOS, device=where)  # each sentence starts with one beam
    score_BK = torch.zeros(B, 1, device=where)
    ended_BK = torch.zeros(B, 1, dtype=torch.bool, device=where)
    memories = [kv.contiguous() for kv in memories]
    past = [kv[:, :, :, :0] for kv in memories]
    results: dict[int, list[int]] = {}
    while len(number_B):
        last_N1 = ids_BKT[:, :, -1].reshape(-1, 1)
        hidden_N1C = model.decode(last_N1, memories, mask_BM, past)
        logits_NV = model.logits(hidden_N1C[:, 0]).index_fill_(1, banned, -math.inf)
        logits_BKV = logits_NV.unflatten(0, score_BK.shape)
        score_BK, parent_BK, next_BK = extend_beams(logits_BKV, score_BK, ended_BK, K)
        kept_BKT = ids_BKT.flatten(0, 1)[parent_BK]
        ids_BKT = torch.cat([kept_BKT, next_BK[:, :, None]], dim=2)
        ended_BK = (next_BK == EOS) | (next_BK == PAD)

        done_B = ended_BK.all(1) | (ids_BKT.shape[2] > limit_B)
        some_done = bool(done_B.any())
        if some_done:
            lengths_BK = (ids_BKT[:, :, 1:] != PAD).sum(2)
            best_B = (score_BK / lengths_BK).argmax(1)
            done_ids = ids_BKT[done_B, best_B[done_B]].tolist()
            results.update(zip(number_B[done_B].tolist(), done_ids, strict=True))
            going = (~done_B).nonzero()[:, 0]
            state = ids_BKT, score_BK, ended_BK, parent_BK, number_B, limit_B, mask_BM
            ids_BKT, score_BK, ended_BK, parent_BK, number_B, limit_B, mask_BM = (each[going] for each in state)
            memories = [kv.index_select(1, going) for kv in memories]
        if some_done or K > 1:
            past = [kv.index_select(1, parent_BK.flatten()) for kv in past]
    return [results[number] for number in sorted(results)]


def extend_beams(logits_BKV: Tensor, score_BK: Tensor, ended_BK: Tensor, K: int) -> tuple[Tensor, Tensor, Tensor]:
    """The K best continuations of each sentence: their scores, their parents among all the beams, and their ids."""
    B, beams, V = logits_BKV.shape
    first_beam_B1 = beams * torch.arange(B, device=logits_BKV.device)[:, None]
    if K == 1:  # greedy decoding needs no probabilities
        return score_BK, first_beam_B1, logits_BKV.argmax(2)
    totals_BKV = logits_BKV.log_softmax(2)
    totals_BKV += score_BK.masked_fill(ended_BK, -math.inf)[:, :, None]
    totals_BKV[:, :, PAD] = score_BK.masked_fill(~ended_BK, -math.inf)  # an ended beam goes on with padding, at no cost
    score_BK, choice_BK = totals_BKV.flatten(1).topk(min(K, V))
    return score_BK, first_beam_B1 + choice_BK // V, choice_BK % V


def by_length(srcs: Sequence[Ids], budget: int, rows: float = math.inf) -> list[list[int]]:
    """The numbers of the sources, longest first, in batches of at most so many padded tokens and rows."""
    batches: list[list[int]] = []
    room = 0.0
    for i in sorted(range(len(srcs)), key=lambda i: -len(srcs[i])):
        if room < 1:
            batches.append([])
            room = min(rows, budget / len(srcs[i]))
        batches[-1].append(i)
        room -= 1
    return batches


def encode_sorted(
    model: ARMT, srcs: Sequence[Ids], source: SourceSide, target: TargetSide, device: Device
) -> tuple[list[Tensor], Tensor]:
    """ARMT.memories of sources that come longest first. A CPU encodes a few at a time, so that little is padding."""
    M = len(model.null) + len(srcs[0])
    memories, masks = [], []
    for group in by_length(srcs, 768 if device.type == "cpu" else sys.maxsize):
        batch = collate([srcs[i] for i in group], [[BOS]] * len(group), source, target, device)
        keys_values, mask_BM = model.memories(batch)
        missing = M - mask_BM.shape[1]
        memories.append([F.pad(kv_2BHMD, (0, 0, 0, missing)) for kv_2BHMD in keys_values])
        masks.append(F.pad(mask_BM, (0, missing)))
    return [torch.cat(parts, dim=1) for parts in zip(*memories, strict=True)], torch.cat(masks)


def search_all(
    model: ARMT, srcs: Sequence[Ids], source: SourceSide, target: TargetSide, device: Device, K: int
) -> list[list[int]]:
    """The best ids for each source. A CPU takes several batches at once, as one cannot keep its cores busy."""

    results: dict[int, list[int]] = {}

    def work(numbers: list[int]) -> None:
        with torch.inference_mode() if device.type == "cpu" else torch.no_grad(), device.autocast():
            memories, mask_BM = encode_sorted(model, [srcs[i] for i in numbers], source, target, device)
            results.update(zip(numbers, search(model, memories, mask_BM, target, K), strict=True))

    cores = torch.get_num_threads()
    workers = max(n for n in (1, 2, 3, 4) if cores % n == 0)
    if device.type != "cpu" or len(srcs) < workers:
        for numbers in by_length(srcs, 4096 // min(K, 2)):
            work(numbers)
    else:
        rows = min(512 // max(K, 2), math.ceil(len(srcs) / workers))  # large batches, as each step has a fixed cost
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,)) as pool:
            list(pool.map(work, by_length(srcs, 8192 // workers, rows)))  # a signal cancels those that have not begun
        torch.set_num_threads(cores)
    return [results[i] for i in range(len(srcs))]


# ---- Using the model ----

UNSPACED = "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"  # Thai, Khmer, CJK, ...
CHUNK = 2048  # lines, at most, that are read, sorted by length and translated together
_LOADING = threading.Lock()  # neither fork_rng nor importing transformers is safe in two threads at once


class TrainedModel:
    """A model from a run, a checkpoint or an export, with the settings that trained it."""

    def __init__(self, cfg: Config, path: Path) -> None:
        file, saved = read_checkpoint(path)
        int8 = cfg.int8 if "int8" in cfg.typed else "int8_scales" in saved
        fixed = model_sizes(saved) | {"encoder": saved["cfg"]["encoder"], "int8": int8}
        self.cfg = cfg = common.replace(cfg)
        common.use_settings(cfg, file, fixed)
        self.device = Device(common.replace(cfg, precision="fp32") if int8 else cfg, configure_process=False)
        with _LOADING, torch.random.fork_rng([]):
            self.source, self.target = saved_tokenizers(cfg, file.parent)
            self.model = build_model(cfg, self.source, len(self.target.ids), pretrained=False, empty=True)
        self.model.load_state_dict(saved["model"], assign=True)
        self.model.to(self.device.torch).eval().requires_grad_(False)
        self.longest_src = self.source.limit  # no longer used; for programs that read it
        self.saved_cfg = saved["cfg"]
        self._run_config = common.load_optional(file.parent / "config.json")  # an export has none
        self.accelerated = False
        self.counts: Counter[str] = Counter()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.source.encode(texts, self.target.vocab["join_cjk"])

    def split(self, text: str) -> list[str]:
        """A line's sentences. One that is over the model's limit is halved, at a comma or space if it can."""
        pending = _sentences(text)[::-1]
        parts = []
        while pending:
            part = pending.pop()
            if len(part) < 2 or len(self.encode([part])[0]) <= self.source.limit:
                parts.append(part)
                continue
            self.counts["halved"] += 1
            quarter = len(part) // 4
            middle = part[quarter : len(part) - quarter - 1]
            gap = re.search("[,;:、，；]", middle) or re.search(r"\s", middle)
            cut = quarter + gap.end() if gap else len(part) // 2
            pending += [part[cut:].strip(), part[:cut].strip()]
        return list(filter(None, parts))

    def translate(self, lines: Iterable[str], beam: int | None = None) -> list[str]:
        """One translation for each line. Its sentences are translated apart, or the model might stop after one."""
        if isinstance(lines, str):
            raise TypeError("give a list of lines, not one string")
        if self.device.type == "cpu" and not self.accelerated:
            accelerate_decoding(self.model, self.cfg.int8, self.device)  # a fork may delete this
            self.accelerated = True
        texts = [line.strip() for line in lines]
        parts = {text: self.split(text) for text in set(texts)}
        self.counts["split"] += sum(len(sentences) > 1 for sentences in parts.values())
        sentences = sorted(set(itertools.chain(*parts.values())))  # so that the lines' order changes no batch
        srcs = self.encode(sentences)
        found = search_all(self.model, srcs, self.source, self.target, self.device, beam or self.cfg.beam)
        self.counts["unfinished"] += sum(EOS not in ids for ids in found)
        translations = dict(zip(sentences, map(self.target.decode, found), strict=True))
        return [join_sentences([translations[part] for part in parts[text]]) for text in texts]

    def report(self) -> None:
        """Say what had to be done to the lines so far."""
        if count := self.counts["split"]:
            note(f"{count:,} line(s) are longer than one sentence or than --max-src, and are translated in parts")
        if count := self.counts["halved"]:
            note(f"warning: {count:,} cut(s) fall inside a sentence, as it is over {self.source.limit} tokens")
        if count := self.counts["unfinished"]:
            note(f"warning: {count:,} translation(s) did not end, and are cut at their length limit")

    def _warn_if_trained_on(self, chunks: Iterable[list[str]]) -> None:
        if config := self._run_config:
            rows = [{"src": src} for chunk in chunks for src in self.encode(chunk)]
            warn_of_overlap(Path(config["args"]["data"]), rows, config["sources"])

    def score(self, spec: str) -> Json:
        pairs = list(read_pairs(self.cfg, spec))
        complete = list(filter(all, pairs))
        if not complete:
            raise UserError(f"{spec}: holds no complete pair; check the files")
        warn_if_reversed(spec, complete, self.target)
        chunks = list(_chunks(text for text, _ in complete))
        self._warn_if_trained_on(chunks)
        results = []
        for chunk in common.progress(chunks, "translating"):
            results += self.translate(chunk)
        self.report()
        references = [reference for _, reference in complete]
        metrics = make_metrics(self.cfg, references)
        chrf, bleu = (metric.corpus_score(results, [references]).score for metric in metrics)
        return dict(chrf=chrf, bleu=bleu, pairs=len(complete), empty_pairs=len(pairs) - len(complete))

    def export(self, folder: Path) -> None:
        if self.accelerated:
            raise UserError("this model's weights were repacked for translating; load it again to export it")
        weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        checkpoint = dict(model=weights, cfg=self.saved_cfg)
        if self.cfg.int8:
            checkpoint["int8_scales"] = scales = {}
            for name, module in self.model.named_modules():
                if isinstance(module, nn.Linear | nn.Embedding):
                    weights[f"{name}.weight"], scales[f"{name}.weight"] = quantise(weights[f"{name}.weight"])
        files = tokenizer_files(self.source, self.target) | {"best.pt": checkpoint}
        common.export(self.cfg, folder, files)


def _empty_encoder(config: Any, options: Json) -> "PreTrainedModel":
    """An encoder with no values in its weights. Drawing random ones would take seconds."""
    import transformers

    with torch.device("meta"):
        encoder = transformers.AutoModel.from_config(config, **options)
    for module in encoder.to_empty(device="cpu").modules():
        if list(module.buffers(recurse=False)):  # such as position ids, which no checkpoint holds
            encoder._init_weights(module)
    return encoder


def load(path: str | Path, device: str = "auto", int8: bool | None = None) -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/armt").translate(["猫が好きです。"])`."""
    flags = ["--translate", "-", "--device", device] + ([] if int8 is None else [f"--int8={int8}"])
    return TrainedModel(parse_args(flags), Path(path).expanduser())


def _sentences(text: str) -> list[str]:
    """The source's language is not known, so abbreviations are those of English. Every script's full stop counts."""
    import sentencex

    sentences = [""]
    for piece in sentencex.segment("en", text):
        before = sentences[-1][-200:]
        in_brackets = before.count("（") > before.count("）")  # sentencex loses count of nested ones
        if in_brackets or re.fullmatch(r"\W*|\d+\.\s*", before) or re.fullmatch(r"\W*", piece):  # as in "2. Stir! !"
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return [sentence.strip() for sentence in sentences]


def join_sentences(sentences: list[str]) -> str:
    """With a space between them, except after a Chinese or Japanese character."""
    return re.sub(f"(?<={CJK})\n", "", "\n".join(filter(None, sentences))).replace("\n", " ")


def _chunks(items: Iterable[common.Item], most: int = 0) -> Iterator[list[common.Item]]:
    """Lists of CHUNK items, or of `most`, cut short at 200,000 characters: a tokenizer needs 100 bytes for each."""
    chunk = []
    size = 0
    for item in items:
        chunk.append(item)
        size += len(repr(item))
        if len(chunk) == (most or CHUNK) or size > 200_000:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def read_pipe(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """The lines that have arrived so far, each time that some do. The first bytes decide the encoding."""
    with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe:
        data = pipe.read1(1 << 17)  # type: ignore[union-attr]
        with tempfile.TemporaryDirectory() as folder:
            common.write(start := Path(folder, "input"), data)
            encoding = encoding or common.detect_encoding(start)
        rest = ""
        with common.read_errors(path):
            decoder = codecs.getincrementaldecoder(encoding)()
            while data:
                *lines, rest = (rest + decoder.decode(data)).split("\n")
                if len(rest) > MAX_LINE:
                    raise UserError(f"{path}: {_TOO_LONG}")
                yield lines
                data = pipe.read1(1 << 17)  # type: ignore[union-attr]
            if rest := rest + decoder.decode(b"", final=True):
                yield [rest]


def make_metrics(cfg: Config, references: list[str]) -> list:
    """chrF and BLEU. BLEU counts words, so a script that has no spaces is split into characters."""
    import sacrebleu

    tokenizer = cfg.bleu_tokenizer
    if tokenizer == "auto":
        text = "".join(references[:2000])
        tokenizer = "13a"
        if len(re.findall(UNSPACED, text)) > 0.2 * len(text):
            tokenizer = "char" if re.search("[\u0e00-\u17ff\u3041-\u30fa]", text) else "zh"
    return [sacrebleu.CHRF(), sacrebleu.BLEU(force=True, tokenize=tokenizer)]


def translate_file(cfg: Config, device: Device) -> None:
    """Print a line for each line of --translate, a chunk at a time; then any scores, on stderr."""
    if "columns" in cfg.typed:
        raise UserError("--translate reads one sentence a line, not --columns; --score takes a file of pairs")
    if cfg.translate.suffix.lower() in (".csv", ".tsv", ".jsonl", ".tmx"):
        note(f"warning: each whole line of {cfg.translate} is translated; --score takes a file of pairs")
    is_pipe = str(cfg.translate) == "-" or (cfg.translate.exists() and not cfg.translate.is_file())
    chunks: Iterable[list[str]] = read_pipe(cfg.translate, cfg.encoding)
    if not is_pipe:
        encoding = cfg.encoding or common.detect_encoding(cfg.translate)
        chunks = _chunks(common.read_lines(cfg.translate, encoding, MAX_LINE))
    metrics = []
    if cfg.reference:
        references = list(common.read_lines(cfg.reference, cfg.encoding, MAX_LINE))
        metrics = make_metrics(cfg, references)
        chunks = list(chunks)
        count = sum(map(len, chunks))
        if count != len(references) or not count:
            raise UserError(f"{cfg.reference}: {len(references):,} lines, but the input has {count:,}; align them")

    trained = TrainedModel(cfg, common.model_path(cfg))
    if cfg.reference:
        trained._warn_if_trained_on(chunks)
    results = []
    for lines in chunks if is_pipe else common.progress(chunks, f"translating, up to {CHUNK} lines at a time"):
        translations = trained.translate(lines)
        text = "".join(f"{line}\n" for line in translations)
        print(common.printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if metrics:
            results += translations
    trained.report()
    for metric in metrics:
        score = metric.corpus_score(results, [references])
        note(score.format(signature=str(metric.get_signature())))


# ---- Repacked and 8-bit weights, for translating on a CPU ----


def accelerate_decoding(model: ARMT, int8: bool, device: Device) -> None:
    """For translating only: repack every matrix once, in the layout that the CPU's matmul library prefers."""
    quantized = torch.backends.quantized
    if int8 and quantized.engine == "none":  # PyTorch selects one by itself on x86, but not on a Mac
        if "qnnpack" not in quantized.supported_engines:
            return note("warning: this PyTorch has no 8-bit engine for this CPU, so the model runs in float32")
        quantized.engine = "qnnpack"
    if not (int8 or onednn_computes(device.precision)):
        return
    dtype = torch.bfloat16 if device.precision == "bf16" else torch.float32
    repack: Callable = Int8Linear if int8 else functools.partial(PackedLinear, dtype=dtype)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, repack(module.weight, module.bias))
    model._packed_head = repack(model.emb.weight, None)


def onednn_computes(precision: str) -> bool:
    if precision == "fp16" or torch.backends.cpu.get_cpu_capability() != "AVX512":  # with AVX2, it is the slower
        return False
    return precision == "fp32" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedLinear(nn.Module):
    """A frozen nn.Linear, computed by oneDNN."""

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight_OI.to(dtype), 128)
        self.bias_O = None if bias_O is None else bias_O.data.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.packed, self.bias_O, "none", [], "")


def quantise(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit weights, and the scale of each row."""
    scale_O1 = weight_OI.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (weight_OI / scale_O1).round_().to(torch.int8), scale_O1


class Int8Linear(nn.Module):
    """A frozen nn.Linear with 8-bit weights. Its input is quantised at each call."""

    def __init__(self, weight_OI: Tensor, bias_O: Tensor | None) -> None:
        super().__init__()
        # Without VNNI, sums of 8-bit products can overflow. A bit less of the weights costs less than one of the input.
        levels = 127 if torch.cpu._is_vnni_supported() else 63
        scale_O = weight_OI.abs().amax(1).clamp(min=1e-12) / levels
        with warnings.catch_warnings(action="ignore"):  # PyTorch says that it will move these operators elsewhere
            zero_points_O = torch.zeros_like(scale_O).long()
            weight = torch.quantize_per_channel(weight_OI, scale_O, zero_points_O, 0, torch.qint8)
            self.packed = torch.ops.quantized.linear_prepack(weight, bias_O)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic(x, self.packed, False)  # False: the input keeps all 8 bits


# ---- Reading files of pairs ----

Row = tuple[int, dict[str, object]]  # a line number, and the cells by column name
COLUMN_NAMES = set(
    """source target src tgt trg text translation input output original english japanese chinese french german spanish
    arabic dutch hindi italian korean polish portuguese russian swahili turkish ukrainian vietnamese
    ar cs da de el en es fi fr he hi hu id it ja ko nl pl pt ro ru sv th tr uk vi zh eng jpn deu fra spa""".split()
)


def read_pairs(cfg: Config, spec: str) -> Iterator[tuple[str, str]]:
    """The pairs in 'SRC,TGT' or in one file, whose suffix gives its format. Empty ones come too, to be counted."""
    spec = os.path.expanduser(spec)
    if "," in spec and not os.path.exists(spec):
        source_file, target_file = (Path(os.path.expanduser(part)) for part in spec.split(",", 1))
        yield from read_aligned(source_file, target_file, cfg.encoding)
        return
    path = Path(spec)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    wanted = [name.strip() for name in cfg.columns.split(",")] if getattr(cfg, "columns", None) else []
    if len(wanted) not in (0, 2):
        raise UserError(f"--columns {cfg.columns}: give two columns, as in --columns ja,en or --columns 2,4")
    if suffix in (".jsonl", ".ndjson", ".json", ".parquet"):
        rows = read_records(path, cfg.encoding, wanted)
    elif suffix == ".tmx":
        rows = read_tmx(path, cfg.encoding)
    else:
        cells = read_csv(path, cfg.encoding) if suffix == ".csv" else read_tsv(path, cfg.encoding)
        rows = name_cells(path, cells, wanted)

    first_rows = next(_chunks(rows, 100), [])
    columns = choose_columns(path, first_rows, wanted) if first_rows else []
    if columns and not wanted:
        fullest = max((row for _, row in first_rows), key=len)
        example = " -> ".join(f"{fullest.get(column)!r:.60}" for column in columns)
        note(f"{path}: of the columns {[*fullest]!s:.200} it reads {columns}, as in {example}; --columns changes that")
    for number, row in itertools.chain(first_rows, rows):
        source, target = (cell_text(f"{path}:{number}", row.get(column)) for column in columns)
        yield source, target


def read_aligned(source: Path, target: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    lines = functools.partial(common.read_lines, encoding=encoding, limit=MAX_LINE)
    for pair in itertools.zip_longest(lines(source), lines(target)):
        if None not in pair:
            yield pair[0].strip(), pair[1].strip()
        elif (pair[0] or pair[1] or "").strip():  # blank lines at the end of the longer file do no harm
            first, second = (sum(1 for _ in lines(path)) for path in (source, target))
            raise UserError(f"{source}: {first:,} lines, but {target} has {second:,}; align them line by line")


def cell_text(place: str, value: object) -> str:
    """A cell as one line of text. A missing value is empty, never the word None."""
    if value is None:
        return ""
    text = str(value)
    if type(value) not in (str, int) or re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place}: {value!r:.40} is not text; fix it, or pick other --columns")
    if len(text) > MAX_LINE:
        raise UserError(f"{place}: {_TOO_LONG}")
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def choose_columns(path: Path, first_rows: list[Row], wanted: list[str]) -> list[str]:
    """The source's and the target's column: those of --columns, those that say so, or else the first two."""
    fullest_first = sorted((row for _, row in first_rows), key=len, reverse=True)
    names = list(dict.fromkeys(name for row in fullest_first for name in row))
    for roles in (["source", "target"], ["src", "tgt"], ["src", "trg"], ["input", "output"]):
        if not wanted and set(roles) <= {name.lower() for name in names}:
            wanted = roles
    if not wanted:
        if len(names) < 2 or (len(names) > 2 and names[0] != "1"):
            raise UserError(f"{path}: has the columns [{', '.join(names)}]; name two with --columns SRC,TGT")
        for name in names[:2]:
            cells = [str(row[name]).strip() for _, row in first_rows if row.get(name)]
            if len(names) > 2 and all(re.fullmatch(r"(?=.*\d)[!-~]{1,40}", cell) for cell in cells):
                raise UserError(f"{path}: column {name} looks like ids, not text; name two with --columns SRC,TGT")
        return names[:2]
    columns = []
    for word in wanted:
        found = _matching(names, word)
        if not found and word.isdigit() and 0 < int(word) <= len(names):
            found = [names[int(word) - 1]]
        if len(found) != 1 or found[0] in columns:
            raise UserError(f"{path}: cannot take the column {word}; give --columns two of: {', '.join(names)}")
        columns += found
    return columns


def _without_region(language: str) -> str:
    """en for en-US."""
    return re.split("[-_]", language.strip().lower())[0]


def _matching(names: Collection[str], word: str) -> list[str]:
    """The names that are this word, in any case; or else its regional forms."""
    exact = [name for name in names if name.lower() == word.lower()]
    return exact or [name for name in names if _without_region(name) == word.lower()]


def _looks_like_header(cells: list[str]) -> bool:
    """It has two known names, or one beside others of its kind, as in `rw,en` and `Kinyarwanda,English`."""
    known = COLUMN_NAMES.intersection(map(_without_region, cells))
    if len(known) != 1:
        return len(known) > 1
    kind = r"([a-z]{2,3}|[A-Z]{2,3})([-_]\w+)?" if len(known.pop()) <= 3 else r"[\w ()-]{0,30}"
    return len(set(cells)) > 1 and all(re.fullmatch(kind, cell.strip()) for cell in cells)


def name_cells(path: Path, lines: Iterator[tuple[int, list[str]]], wanted: list[str]) -> Iterator[Row]:
    """Name a table's cells by its header, or by their numbers if it has none."""
    header: list[str] = []
    for number, cells in lines:
        filled = sum(bool(cell.strip()) for cell in cells)
        if filled and len(cells) < 2:
            raise UserError(f"{path}:{number}: 1 column; write a source, a tab or comma, and a target")
        if filled < (1 if header else 2):  # a blank line; or, at the top, a title or half a pair
            yield number, {}
            continue
        if not header:
            while not cells[-1].strip():  # a separator at the end of each line
                cells.pop()
            if _looks_like_header(cells) or not all(map(str.isdigit, wanted)):
                header = [cell.strip() or str(i) for i, cell in enumerate(cells, 1)]
                note(f"{path}:{number}: is taken as the header: {', '.join(header):.200}")
                continue
            header = [str(i) for i in range(1, len(cells) + 1)]
        if "".join(cells[len(header) :]).strip():
            problem = f"{len(cells)} columns, but the first line has {len(header)}"
            raise UserError(f"{path}:{number}: {problem}; remove the stray separator, or quote the cell")
        yield number, dict(zip(header, cells, strict=False))


def read_tsv(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Quotes are text, unless every one in the file follows a spreadsheet's rules and some cell needs them."""
    encoding = encoding or common.detect_encoding(path)
    quoted = re.compile(r'"((?:[^"]|"")*)"')
    needed = False
    all_quoted = True
    for line in common.read_lines(path, encoding, MAX_LINE):
        cells = [cell.strip() for cell in line.split("\t") if '"' in cell]
        if not all(map(quoted.fullmatch, cells)):
            needed = all_quoted = False
            break
        needed = needed or any(re.search('[,;"]', cell[1:-1]) for cell in cells)
        all_quoted = all_quoted and (len(cells) > 1 or not line.strip())
    if needed:
        note(f"{path}: quotes around whole cells are taken as a spreadsheet's, and removed")
    for number, line in enumerate(common.read_lines(path, encoding, MAX_LINE), 1):
        cells = line.split("\t")
        if needed or all_quoted:
            cells = [cell.strip()[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
        yield number, cells


def read_csv(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """The separator is the first of tab, semicolon and comma that splits the first rows evenly."""
    encoding = encoding or common.detect_encoding(path)

    def reader(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        lines = (f"{line}\n" for line in common.read_lines(path, encoding, MAX_LINE))
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in rows:
                if not (rows.line_num == 1 and re.fullmatch("sep=.?", "".join(cells))):  # Excel's hint
                    yield rows.line_num, cells
        except csv.Error as error:
            raise UserError(f"{path}:{rows.line_num}: not valid CSV ({error}); fix its quotes") from None

    for delimiter in "\t;":
        with contextlib.suppress(UserError):
            widths = {len(cells) for _, cells in itertools.islice(reader(delimiter), 50) if cells}
            if len(widths) == 1 and widths != {1}:
                return reader(delimiter)
    return reader(",")


def read_records(path: Path, encoding: str | None, wanted: list[str] | None = None) -> Iterator[Row]:
    """JSON Lines or Parquet. Hugging Face's {"translation": {language: text}} is unwrapped."""
    is_parquet = path.suffix.lower() == ".parquet"
    for place, record in read_parquet(path, wanted) if is_parquet else common.read_jsonl(path, encoding):
        if not isinstance(record, dict):
            raise UserError(f'{place}: not an object; write one like {{"ja": "...", "en": "..."}} on each line')
        translation = record.get("translation")
        yield int(place.rpartition(":")[2]), translation if isinstance(translation, dict) else record


def read_parquet(path: Path, wanted: list[str] | None = None) -> Iterator[tuple[str, Json]]:
    """Unless `wanted` is None, only the columns with the pairs are read. The others' cells are None."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        blank = dict.fromkeys(file.schema_arrow.names)
        names = list(blank)
        if wanted is not None:
            nested = any(column.path.startswith("translation.") for column in file.schema)
            names = ["translation"] if nested else choose_columns(path, [(0, blank)], wanted)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for part in map(group.column, range(group.num_columns)):
                row_bytes = part.total_uncompressed_size / (group.num_rows + 1)
                if row_bytes > 4 * MAX_LINE and part.path_in_schema.split(".")[0] in names:
                    raise UserError(f"{path}: {_TOO_LONG}")
        rows = (row for batch in file.iter_batches(64, columns=names) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}:{number}", blank | row
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error}); replace it") from None


def read_tmx(path: Path, encoding: str | None) -> Iterator[Row]:
    """Each translation unit's texts by language, the header's source language first."""
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    source_language = ""
    body = ElementTree.Element("body")
    number = 0
    unit_size = 0
    try:
        for text in common.read_text(path, encoding):
            if unit_size > 3 * MAX_LINE:  # two sentences and their markup
                raise UserError(f"{path}: unit {number + 1}: {_TOO_LONG}")
            unit_size += len(text)
            parser.feed(text)
            for event, element in parser.read_events():
                tag = element.tag.rpartition("}")[2]
                if tag == "header":
                    source_language = element.get("srclang", "").lower()
                elif tag == "body":
                    body = element
                elif tag == "tu" and event == "end":
                    texts = {tmx_language(tuv): tmx_text(tuv.find("{*}seg")) for tuv in element.findall("{*}tuv")}
                    first = _matching(texts, source_language) or _matching(texts, _without_region(source_language))
                    number += 1
                    unit_size = 0
                    yield number, {name: texts[name] for name in [*first, *texts]}
                    body.clear()  # or the whole file would pile up in memory
        parser.close()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}:{error.position[0]}: not valid XML ({error}); fix it") from None
    except RecursionError:
        raise UserError(f"{path}: unit {number + 1} has hundreds of nested tags; remove them") from None


def tmx_language(variant: ElementTree.Element) -> str:
    return (variant.get("{http://www.w3.org/XML/1998/namespace}lang") or variant.get("lang") or "unknown").lower()


def tmx_text(element: ElementTree.Element | None) -> str:
    """A segment's text, without its document's formatting codes. A lone code between two words becomes a space."""
    if element is None or element.tag.rpartition("}")[2] in ("bpt", "ept", "it", "ph", "ut"):
        return ""
    text = element.text or ""
    for child in element:
        tail = child.tail or ""
        is_break = child.tag.endswith("ph") and re.match(rf"[\w.,:;!?)](?!{UNSPACED})\w", text[-1:] + tail[:1])
        text += (" " if is_break else tmx_text(child)) + tail
    return text


# ---- The demo's made-up task ----

ONES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen""".split()
TENS = "zero ten twenty thirty forty fifty sixty seventy eighty ninety".split()


def spell(n: int) -> tuple[str, str]:
    """A number from 1 to 999 in Japanese and in English."""
    hundreds, tens, ones = map(int, f"{n:03d}")
    japanese = ""
    for digit, unit in ((hundreds, "百"), (tens, "十"), (ones, "")):
        if digit:
            japanese += unit if digit == 1 and unit else "〇一二三四五六七八九"[digit] + unit
    english = [ONES[hundreds], "hundred"] if hundreds else []
    english += [ONES[n % 100]] if tens < 2 else [TENS[tens], ONES[ones]]
    return japanese, " ".join(word for word in english if word != "zero")


def write_demo_encoder(folder: Path) -> None:
    """A tiny random ModernBERT that reads numerals."""
    import transformers

    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"一二三四五六七八九十百0123456789"]
    vocab = {name: i for i, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="[UNK]"))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "unk_token": "[UNK]"}
    common.write(folder / "tokenizer_config.json", special)

    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
    ids = dict(vocab_size=len(names), pad_token_id=0, bos_token_id=2, cls_token_id=2, eos_token_id=3, sep_token_id=3)
    config = transformers.AutoConfig.for_model("modernbert", initializer_range=0.2, **sizes, **ids)
    with torch.random.fork_rng([]):  # whether this is cached must not change the run
        torch.manual_seed(0)
        common.write(folder / "model.safetensors", transformers.AutoModel.from_config(config).state_dict())
    common.write(folder / "config.json", config.to_dict())  # save_pretrained would write only on rank 0


def make_demo(cfg: Config) -> None:
    """Resolve --data and --encoder to the demo's: two sources of numbers. Every 23rd number is never trained on."""
    demo_cfg = common.replace(cfg, encoder=None, prepare=None, dev=None, columns="1,2")
    demo_cfg = common._without(demo_cfg, _NOT_FOR_ENCODING)

    def build(folder: Path) -> None:
        write_demo_encoder(folder)
        numbers = [n for n in range(1, 1000) if n % 23 != 17]
        files = {
            "kanji": [spell(n) for n in numbers],
            "digits": [(str(n), spell(n)[1]) for n in numbers],
            "dev": [spell(n) for n in range(17, 1000, 23)],
        }
        for name, pairs in files.items():
            common.write(folder / name, "".join(f"{source}\t{target}\n" for source, target in pairs).encode())
        sources = [f"{name}={folder / name}" for name in ("kanji", "digits")]
        places = dict(dev=str(folder / "dev"), data=folder, encoder=str(folder), init_from=None)
        prepare(common.replace(demo_cfg, prepare=sources, **places))

    note("the demo's task is made up: numbers, from Japanese or digits into English")
    demo_key = "demo", cfg.vocab_size, cfg.max_tgt, cfg.max_src
    folder, _ = common.cached(demo_cfg, [], demo_key, build, ignored_code=_CODE_NOT_FOR_ENCODING)
    if "data" not in cfg.given:
        cfg.data = folder
    if "encoder" not in cfg.given:
        cfg.encoder = str(folder)


def show_demo(cfg: Config, device: Device) -> None:
    unseen = dict(map(spell, range(17, 1000, 138)))
    for japanese, result in zip(unseen, TrainedModel(cfg, cfg.out).translate(unseen), strict=True):
        correction = "" if result == unseen[japanese] else f"  (should be: {unseen[japanese]})"
        print(f"{japanese} -> {common.printable(result)}{correction}")


@common.user_errors("--max-tokens (and raise --accum), --beam or --enc-layers")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.translate:
        return translate_file(cfg, device)
    if cfg.score:
        scores = TrainedModel(cfg, common.model_path(cfg)).score(cfg.score)
        return print(json.dumps(scores))
    if cfg.export:
        return TrainedModel(cfg, common.model_path(cfg)).export(cfg.export)
    if cfg.demo:
        make_demo(cfg)
    if cfg.prepare:
        return prepare(cfg) if RANK == 0 else None
    shown = ["last.pt", "best.pt", "done.json", "config.json", *TOKENIZER_FILES]
    with Run(cfg, device, shown, starts_from=[cfg.init_from, cfg.encoder, cfg.data]) as run:
        train(cfg, device, run)
    if cfg.demo and RANK == 0 and not run.stopping:
        show_demo(cfg, device)


_MOVED = (
    "SENTENCE_END CpuDropout describe in_chunks in_chunks_of_text open_model open_run suit_cpu translate write_corpus"
)
__getattr__, __dir__ = common._released_names(globals(), "extras.released_armt", _MOVED)

if __name__ == "__main__":
    main()
