"""Train ARMT, a translator: a pretrained encoder feeds a shallow autoregressive decoder.

    python train_armt.py --demo
    python train_armt.py --preset laptop --prepare mine=train.ja,train.en --dev dev.ja,dev.en
    python train_armt.py --preset laptop
    python train_armt.py --translate test.ja --beam 4 --reference test.en
    python train_armt.py --export my-translator --int8

In stage A the encoder is frozen; in stage B it is trained too. The manual is docs/armt.md.

The file has three parts. To change the training, read the first, from `ARMT` and `train` outwards.

    The core     settings, data, model and loss, optimizer, evaluation, checkpoint, training loop
    The options  the encoder and tokenizers, initial values, the encoder cache, sparse updates, preparing data
    The rest     reports, beam search, using the model, documents, 8-bit weights, pair files, stored runs, the demo
"""

# Shapes: B batch, S source time, M memory (null tokens and source), T target time, C width, H heads, D head width,
# E encoder states, L decoder layers, V vocabulary, N target tokens, K beam, I and O a matrix's inputs and outputs

import array
import codecs
import contextlib
import copy
import csv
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
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
    pool=0,  # a pool of several epochs would sort the copies of a pair into one batch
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
    data="demo",  # `make_demo` builds these two in the cache
    encoder="demo",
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
# The flags that change what the model computes. A resume must keep them, and --init-from inherits them.
SHAPE = ("enc_layers", "dec_layers", "ffn", "bridge", "bridge_hidden", "fusion", "null_tokens", "max_tgt")
UNK, BOS, EOS, PAD = range(4)
BEST_OR_LAST = "*st.pt"  # best.pt sorts first


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(common.Script(Path(__file__), __source__, "train_armt.py", upgrade), __doc__, PRESETS)
    add = flags.add
    add("--max-steps-this-run", 0, "save and exit after this many steps of this process; 0 is never", low=0)
    flags.script.per_process.add("max_steps_this_run")
    add("--bf16", None, "1 is --precision auto, and 0 is --precision fp32", bool)
    flags.group("data", with_model=False)  # what --prepare reads
    add("--data", Path("data/armt"), "the prepared folder")
    add("--dev", None, "for --prepare: the dev set (default: some pairs)", common.location, metavar="SRC,TGT|FILE")
    add("--columns", None, "in a file of pairs: the two columns, by name, language code or number", metavar="SRC,TGT")
    add("--language", None, "the source's, such as de, to find sentence ends (default: from its suffix or column)")
    add("--join-cjk", False, "remove spaces between Chinese or Japanese characters of the source")
    add("--tgt-tokenizer", None, "a SentencePiece model for the target side (default: train one)", Path)
    add("--vocab-size", 16000, "at most this many pieces in the trained tokenizer", low=300, high=65536)
    flags.group("batches and evaluation", with_model=False)
    add("--mix", None, "NAME:WEIGHT,... (default: every source, weighted by size)")
    add("--max-tokens", 16384, "tokens in a micro-batch: source and target, with padding", low=1)
    add("--pool", 65536, "pairs that are drawn, sorted and cut into batches at a time; 0 fits the data", low=0)
    add("--eval-every", 2000, "optimizer steps between evaluations", low=1)
    add("--eval-n", 500, "dev pairs in an evaluation; 0 is all", low=0)
    flags.group("model")
    add("--encoder", "sbintuitions/modernbert-ja-310m", "any Hugging Face encoder: an id or folder", common.location)
    add("--enc-layers", 0, "keep only the encoder's first layers; 0 is all", low=0)
    add("--dec-layers", 2, "decoder layers", low=1)
    add("--ffn", 4096, "width of the decoder's SwiGLU", low=1)
    add("--bridge", "swiglu", "what follows the encoder's last state", choices=["swiglu", "mlp", "linear"])
    add("--bridge-hidden", 2048, "width inside the bridge", low=1)
    add("--fusion", True, "each decoder layer also mixes the encoder's other states")
    add("--null-tokens", 2, "learned vectors that the decoder can attend to besides the source", low=0)
    add("--max-src", 512, "longer sources, in tokens, are dropped; when translating, they are split", low=4)
    add("--max-tgt", 512, "longer targets, in tokens, are dropped", low=2)
    add("--dropout", 0.1, "dropout in the decoder", low=0, high=1)
    add("--init-emb", True, "start the target embeddings from --emb-table, if that is given")
    add("--emb-table", None, "a file whose tensor shared.weight has a row for each SentencePiece id", Path)
    add("--quick-start", False, "an initialisation that learns much faster in a short run")
    add("--init-from", None, "start from the weights, sizes and tokenizers of this run", Path, fixed=True)
    flags.group("training")
    add("--steps", None, "optimizer steps; required unless a preset gives it", int, low=1)
    add("--stage-a", 2000, "steps with the encoder frozen", low=0)
    add("--accum --grad-accum", 1, "micro-batches in an optimizer step, on each rank", low=1)
    add("--lr", 3e-4, "peak learning rate", low=0)
    add("--warmup", 1000, "steps over which the learning rate rises", low=0)
    add("--final-lr-frac", 0.1, "the cosine ends at this fraction of the peak", low=0)
    add("--enc-lr-mult", 0.1, "the encoder's learning rate divided by the decoder's", low=0)
    add("--enc-warmup", 1000, "steps of stage B over which the encoder's learning rate rises", low=0)
    add("--train-enc-emb", True, "stage B also trains the encoder's token table, often most of its weights")
    add("--cache-encoder", False, "run the frozen encoder once, into --cache-dir; faster from the second epoch on")
    add("--smoothing", 0.1, "label smoothing", low=0, high=1)
    add("--wd --weight-decay", 0.01, "weight decay", low=0)
    add("--clip", 1.0, "the gradient clipping norm", low=1e-9)
    flags.group("actions")
    add("--prepare", None, "encode these pairs into --data; repeatable", action="append", metavar="NAME=SRC,TGT|FILE")
    add("--translate", None, "translate each line of this file (- is stdin) with the model in --out", Path)
    add("--score", None, "print chrF and BLEU on these pairs, as JSON", metavar="SRC,TGT|FILE")
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)
    flags.group("using the model")
    add("--beam", 1, "beam width; 1 is greedy", low=1, at_most=256)
    add("--keep-layout", True, "copy markup, and lines with nothing to translate; 0 translates those too")
    add("--reference", None, "with --translate: score against this file", Path)
    add("--bleu-tokenizer", "auto", "auto picks by the writing system", choices="auto 13a intl zh char none".split())
    add("--int8", False, "8-bit weights, for translating on a CPU and for --export")
    flags.defaults |= {"seed": 20261005, "log_every": 50}

    cfg = flags.parse(argv)
    if "bf16" in cfg.typed and "precision" not in cfg.typed:
        cfg.precision = "auto" if cfg.bf16 else "fp32"
    check_flags(cfg)
    return cfg


# ---- Data ----

CORPUS_FILES = ("src.bin", "tgt.bin", "src.idx.npy", "tgt.idx.npy")  # each follows a source's name and a dot
Ids = Sequence[int] | np.ndarray


class Corpus:
    """One prepared source of pairs, memory-mapped. Pair i starts at src[src_at[i]] and at tgt[tgt_at[i]]."""

    def __init__(self, data: Path, name: str) -> None:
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
        self.src_at = src_at[:-1]
        self.tgt_at = tgt_at[:-1]
        self.src_len = np.diff(src_at)
        self.tgt_len = np.diff(tgt_at)
        self.n = len(self.src_at)

    def pair(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        src = self.src[self.src_at[i] :][: self.src_len[i]]
        tgt = self.tgt[self.tgt_at[i] :][: self.tgt_len[i]]
        return src, tgt

    def drop(self, unwanted: np.ndarray, reason: str) -> None:
        """Leave out the pairs for which `unwanted` is True."""
        if unwanted.all():
            raise UserError(f"{self.files[0]}: every pair is {reason}; change that flag, or leave it out of --mix")
        if unwanted.any():
            note(f"{self.name}: dropped {unwanted.sum():,} pair(s) {reason}")
        self.src_at = self.src_at[~unwanted]
        self.tgt_at = self.tgt_at[~unwanted]
        self.src_len = self.src_len[~unwanted]
        self.tgt_len = self.tgt_len[~unwanted]
        self.n = len(self.src_at)


def open_corpora(cfg: Config, source: "SourceSide", dev: list[Json]) -> tuple[list[Corpus], list[float]]:
    """The sources in --mix, and their weights. The dev pairs and the pairs that are too long are left out."""
    known = source_names(cfg.data)
    mix = {}
    for item in cfg.mix.split(",") if cfg.mix else known:
        name, _, weight = item.strip().partition(":")
        mix[name] = weight or "1"
    valid = all(name in known and re.fullmatch(r"\d*\.?\d+(e-?\d)?", mix[name]) for name in mix)
    if not mix or not valid:
        raise UserError(f"--mix {cfg.mix}: give NAME:WEIGHT,... from the sources in {cfg.data}: {', '.join(known)}")
    corpora = [Corpus(cfg.data, name) for name in mix]
    for corpus in corpora:
        if not cfg.train_on_held_out:
            corpus.drop(overlap(corpus, dev, source.unk), "in the dev set (--train-on-held-out 0)")
        too_long = (corpus.src_len > source.limit) | (corpus.tgt_len - 1 > cfg.max_tgt)
        corpus.drop(too_long, f"over --max-src {source.limit} or --max-tgt {cfg.max_tgt}")
        if alone := (corpus.src_len + corpus.tgt_len > cfg.max_tokens).sum():
            note(f"{corpus.name}: {alone:,} pair(s) are over --max-tokens {cfg.max_tokens}, and each is its own batch")
    weights = [float(mix[corpus.name]) if cfg.mix else corpus.n for corpus in corpora]
    if not sum(weights):
        raise UserError(f"--mix {cfg.mix}: every weight is 0; raise one")
    return corpora, weights


def read_dev(data: Path, target: "TargetSide") -> list[Json]:
    """The dev pairs, each with `src` (ids), `reference` (text) and `tgt` (ids)."""
    rows = [row for _, row in common.read_jsonl(data / "eval_dev.jsonl", "utf-8", src=list, reference=str)]
    return [row | {"tgt": target.encode([row["reference"]])[0]} for row in rows]


def choose_dev(cfg: Config, dev: list[Json], source: "SourceSide") -> list[Json]:
    """The first --eval-n dev pairs, less those that are too long for the model."""
    dev = dev[: cfg.eval_n or None]
    fitting = [row for row in dev if len(row["src"]) <= source.limit]
    fitting = [row for row in fitting if len(row["tgt"]) - 1 <= cfg.max_tgt]
    if dropped := len(dev) - len(fitting):
        note(f"dev: dropped {dropped:,} pair(s) over --max-src {source.limit} or --max-tgt {cfg.max_tgt}")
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
        self.pool = pool or min(65536, sum(corpus.n for corpus in corpora))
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
        self.start = dict(
            rng=self.rng.bit_generator.state,
            epoch=list(self.epoch),
            pos=list(self.pos),
        )
        picks = self.rng.choice(len(self.corpora), self.pool, p=self.probs)
        rows = np.zeros((self.pool, 4), np.int64)
        for k, corpus in enumerate(self.corpora):
            picked = picks == k
            pairs = self.walk(k, int(picked.sum()))
            rows[picked, 0] = k
            rows[picked, 1] = pairs
            rows[picked, 2] = corpus.src_len[pairs]
            rows[picked, 3] = corpus.tgt_len[pairs]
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
    source: "SourceSide"
    target: "TargetSide"
    corpora: list[Corpus]
    sampler: Sampler
    dev: list[Json]


def load_data(cfg: Config, run: Run, source: "SourceSide", target: "TargetSide") -> Data:
    dev = read_dev(cfg.data, target)
    corpora, weights = open_corpora(cfg, source, dev)
    run.check(data=", ".join(f"{c.name} with checksum {common.checksum(*c.files):x}" for c in corpora))
    run.check(pairs={corpus.name: corpus.n for corpus in corpora})  # so that no trained pair joins the dev set
    sampler = Sampler(corpora, weights, cfg.seed, cfg.max_tokens, cfg.pool)
    return Data(source, target, corpora, sampler, choose_dev(cfg, dev, source))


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
    pairs = [corpora[k].pair(i) for k, i, _, _ in rows]
    srcs, tgts = zip(*pairs, strict=True)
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
        epochs = dict(zip(names, data.sampler.epoch, strict=True))
        yield Step(batches, pairs, data.sampler.state_dict(), epochs)


# ---- Model and loss ----

KeysValues = tuple[Tensor, Tensor]  # one layer's cache for decoding


def norm(C: int) -> nn.Module:
    return nn.RMSNorm(C, eps=1e-6)


class Gain(nn.Module):
    """The learned half of an RMSNorm, for the encoder's states. `ARMT.encode` has normalised them already."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(C))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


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
        self.norms = nn.ModuleList(Gain(C) for _ in range(states))
        self.wo = linear(C, C)
        self.logits = nn.Parameter(torch.zeros(layers, states))
        self.gamma = nn.Parameter(torch.zeros(layers, C))

    def forward(self, unit_EBSC: Tensor) -> Tensor:
        scaled_EBSC = torch.stack([layer(unit_BSC) for layer, unit_BSC in zip(self.norms, unit_EBSC, strict=True)])
        probs_LE = self.logits.softmax(1)
        mixed_LBSC = torch.tensordot(probs_LE, scaled_EBSC, dims=1)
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
        self, x_BTC: Tensor, kv_2BHMD: Tensor, mask_BM: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        """Returns the new x, and the keys and values so far. Given those as `past`, x is the one next position."""
        q_BHTD, k_BHTD, v_BHTD = self.split(self.qkv(self.n1(x_BTC)), 3)
        if past:
            k_BHTD = torch.cat([past[0], k_BHTD], dim=2)
            v_BHTD = torch.cat([past[1], v_BHTD], dim=2)
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, is_causal=not past)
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
        return x_BTC, (k_BHTD, v_BHTD)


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
        self.bridge = nn.Sequential(Gain(C), middle, norm(C))
        self.fusion = Fusion(C, encoder.config.num_hidden_layers, cfg.dec_layers) if cfg.fusion else None
        self.null = nn.Parameter(0.02 * torch.randn(cfg.null_tokens, C))  # memory that is there for every source
        self.emb = nn.Embedding(vocab, C)
        self.pos = nn.Embedding(cfg.max_tgt, C)
        self.drop = nn.Dropout(cfg.dropout)
        self.layers: Any = nn.ModuleList(DecoderLayer(C, cfg) for _ in range(cfg.dec_layers))
        self.norm = norm(C)
        self.project: Callable = F.linear  # for translating on a CPU, `accelerate_decoding` gives a faster one
        nn.init.normal_(self.emb.weight, std=C**-0.5)
        nn.init.normal_(self.pos.weight, std=0.02)

    def encode(self, src_BS: Tensor, mask_BS: Tensor, frozen: bool) -> Tensor:
        """The encoder's states, the final one last. They are normalised for a float16 cache, as some reach 39,000."""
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
        bridged_BSC = self.bridge[:-1](last_1BSC.squeeze(0))
        base_BSC = self.bridge[-1](bridged_BSC.float())  # under autocast, a norm still needs float32
        memories = base_BSC + self.fusion(earlier_EBSC) if self.fusion else [base_BSC] * len(self.layers)
        null_BMC = self.null.expand(len(base_BSC), -1, -1)
        keys_values = []
        for layer, memory_BSC in zip(self.layers, memories, strict=True):
            memory_BMC = torch.cat([null_BMC, memory_BSC], dim=1)
            keys_values.append(layer.split(layer.kv2(memory_BMC), 2))
        return keys_values, F.pad(batch.mask_BS, (len(self.null), 0), value=True)

    def decode(
        self, ids_BT: Tensor, memories: list[Tensor], mask_BM: Tensor, past: list[KeysValues] | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        """The decoder's final states, and each layer's cache, which the next position takes as `past`."""
        start = past[0][0].shape[2] if past else 0
        positions_TC = self.pos.weight[start : start + ids_BT.shape[1]]
        x_BTC = self.drop(self.emb(ids_BT) * math.sqrt(self.emb.embedding_dim) + positions_TC)
        caches = []
        for i, layer in enumerate(self.layers):
            x_BTC, cache = layer(x_BTC, memories[i], mask_BM, past[i] if past else None)
            caches.append(cache)
        return self.norm(x_BTC), caches

    def logits(self, hidden_NC: Tensor) -> Tensor:
        """The output layer, which is tied to the target embeddings."""
        return self.project(hidden_NC, self.emb.weight).float()

    def loss(self, batch: Batch, memories: list[Tensor], mask_BM: Tensor, smoothing: float) -> tuple[Tensor, Json]:
        """The label-smoothed loss, as a mean over the target tokens; and the logits, with the plain NLL."""
        hidden_BTC, _ = self.decode(batch.tgt_BT[:, :-1], memories, mask_BM)
        hidden_NC = hidden_BTC.flatten(0, 1).index_select(0, batch.scored_N)
        logits_NV = self.logits(hidden_NC)
        targets_N = batch.tgt_BT[:, 1:].flatten()[batch.scored_N]
        log_probs_NV = logits_NV.log_softmax(1)
        nll = F.nll_loss(log_probs_NV, targets_N)
        mean_log_prob = log_probs_NV.sum() / log_probs_NV.numel()
        loss = nll - smoothing * (nll + mean_log_prob)  # a mix of the NLL and the loss against a uniform target
        return loss, dict(logits_NV=logits_NV, nll=nll)


def _extra_losses(cfg: Config, model: ARMT, logits_NV: Tensor, batch: Batch, step: int) -> dict[str, Tensor]:
    """Terms that only training adds to the loss. Each is logged under its key. For a z-loss that ramps up:

    return {"z_loss": 1e-4 * min(1, step / 1000) * logits_NV.logsumexp(1).square().mean()}
    """
    return {}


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
def evaluate(model: ARMT, batches: Iterable[list[int]], data: Data, device: Device) -> tuple[float, list[str]]:
    """The NLL and the greedy translations of the dev pairs, over the batches (pair numbers) of all ranks."""
    use_cache = cache_is_exact(model, data.source, data.target, device)
    nats = 0.0
    tokens = 0
    texts: dict[int, str] = {}
    for numbers in batches:
        srcs = [data.dev[i]["src"] for i in numbers]
        tgts = [data.dev[i]["tgt"] for i in numbers]
        batch = collate(srcs, tgts, data.source, data.target, device)
        with device.autocast():
            memories, mask_BM = model.memories(batch)
            _, outputs = model.loss(batch, memories, mask_BM, smoothing=0)
            found = search(model, memories, mask_BM, data.target, 1, use_cache)
        texts.update(zip(numbers, map(data.target.decode, found), strict=True))
        nats += outputs["nll"].item() * len(batch.scored_N)
        tokens += len(batch.scored_N)
    for part in common.gather(texts):
        texts.update(part)
    nats, count = common.total([nats, tokens])
    return nats / count, [texts[number] for number in sorted(texts)]


def validate(model: ARMT, data: Data, device: Device, run: Run) -> None:
    """Log the dev set's NLL and chrF. The best checkpoint is the one with the highest chrF."""
    import sacrebleu

    model.eval()
    with run.evaluation(), torch.compiler.set_stance("force_eager"):
        batches = run.shard(by_length([row["src"] for row in data.dev], 1024))
        nll, texts = evaluate(model, batches, data, device)
        references = [row["reference"] for row in data.dev]
        chrf = sacrebleu.CHRF().corpus_score(texts, [references]).score
        run.log(val_loss=nll, dev_nll=nll, dev_chrf=chrf, examples=texts[:3])
        run.show_sample(format_examples(data, texts[:3]))
        if run.step > 0:  # the weights of step 0 are another run's
            run.keep_if_best(-chrf)
    model.train()


# ---- Checkpoint ----

TOKENIZER_FILES = ("encoder_config.json", "tokenizer.json", "target.model", "vocab.json")


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizer and RNG state. A new field is saved and restored too."""

    sampler: Json


def save_checkpoint(cfg: Config, run: Run, data: Data, model: ARMT, optimizer: Optimizer, state: TrainState) -> None:
    shape = {name: getattr(cfg, name) for name in SHAPE}
    best_chrf = -1.0 if run.state["best_loss"] is None else -run.state["best_loss"]
    checkpoint = dict(
        model=model.state_dict(),
        cfg=shape,
        step=run.step,
        best=best_chrf,
        **vars(state),
    )
    files = tokenizer_files(data.source, data.target)
    files["last.pt"] = checkpoint | {"opt": optimizer.state_dict()}
    files["config.json"] = dict(cfg=shape, args=run.flags, **count_sizes(model, data))
    if run.improved:
        files["best.pt"] = checkpoint
    validation_pending = data.dev and run.evaluation_due(1)
    if run.step >= cfg.steps and not validation_pending:
        files["done.json"] = {"step": run.step, "best_dev_chrf": best_chrf}
    run.save(files)


def first_model(cfg: Config, run: Run) -> tuple[ARMT, Json, "SourceSide", "TargetSide"]:
    """The model to train (resumed, from --init-from, or new), the rest of its checkpoint, and its tokenizers."""
    check_prerequisites(cfg)
    saved: Json = {}
    folder = None
    if run.resumed:
        saved = common.load(run.resumed / "last.pt")
        run.check(**model_sizes(saved))
        folder = None if "encoder" in run.changed_flags() else run.resumed
    elif cfg.init_from:
        file, saved = read_checkpoint(cfg, cfg.init_from)
        common.inherit(cfg, model_sizes(saved), cfg.init_from)
        note(f"the encoder and the sizes are those of {cfg.init_from}")
        folder = file.parent
    run.check(**{name: getattr(cfg, name) for name in SHAPE})
    source = SourceSide(cfg, folder)
    target = open_target(cfg, source)
    config = source.config
    target_checksum = zlib.crc32(target.ids.data, zlib.crc32(target.source))
    run.check(
        encoder=f"{config.model_type} of {config.num_hidden_layers} x {config.hidden_size}",
        vocabulary=f"checksums {source.checksum:x} and {target_checksum:x}",
    )

    encoder = new_encoder(config) if saved else pretrained_encoder(cfg.encoder, config)
    model = ARMT(cfg, encoder, len(target.ids))
    if run.resumed:
        model.load_state_dict(saved.pop("model"))
    elif folder:
        start_from(model, saved.pop("model"), saved_target(folder), target)
    else:
        initialise(cfg, model, source, target)
    if not cfg.train_enc_emb:
        model.encoder.get_input_embeddings().requires_grad_(False)
    return model, saved, source, target


def load_checkpoint(run: Run, data: Data, optimizer: Optimizer, saved: Json) -> TrainState:
    """Give a resumed run its optimizer, sampler and state back. `first_model` has loaded the weights."""
    run.check(optimizer=type(optimizer).__name__)
    run.validates_on(common.digest([(row["src"], row["reference"]) for row in data.dev]))
    state = TrainState(data.sampler.state_dict())
    if run.resumed:
        common.restore_optimizer(optimizer, saved.pop("opt"))
        state = TrainState(**{name: saved.get(name, value) for name, value in vars(state).items()})
        data.sampler.load_state_dict(state.sampler)
        if run.changed_flags().keys() & {"max_tokens", "pool"}:
            note("the current pool is cut into other batches, so some of its pairs are repeated or skipped")
    return state


# ---- Training loop ----


def train(cfg: Config, device: Device, run: Run) -> None:
    model, saved, source, target = first_model(cfg, run)
    data = load_data(cfg, run, source, target)
    optimizer = make_optimizer(cfg, model.to(device.torch).train())
    state = load_checkpoint(run, data, optimizer, saved)
    if device.type == "cpu":
        use_sparse_updates(model.encoder, optimizer)  # the same updates, sooner; a fork may delete this
    if cfg.cache_encoder and run.step < cfg.stage_a:
        cache_encoder(cfg, model, data, device)
    device.compile((module for module in model.modules() if isinstance(module, SwiGLU | Fusion)), dynamic=True)
    loader = device.prefetch(step_batches(cfg, data, device, run.step))

    accum = cfg.accum * WORLD  # gradients and logged losses are summed over the ranks
    last_step_of_process = run.step + (cfg.max_steps_this_run or math.inf)
    run.start(cfg.steps)
    announce(cfg, run, model, data)
    while True:
        every = 1 if run.step == cfg.stop_at else cfg.eval_every  # as in the original, --stop-at validates too
        if data.dev and (run.step > 0 or cfg.init_from) and run.evaluation_due(every):
            validate(model, data, device, run)
        run.stopping |= run.step >= last_step_of_process
        if run.save_due():  # at a new best, every --save-minutes, and when the run stops or ends
            save_checkpoint(cfg, run, data, model, optimizer, state)
        if run.finished:
            return

        step = next(loader)
        frozen = run.step < cfg.stage_a
        losses: dict[str, Tensor] = {}  # summed on the device: .item() here would stall a GPU
        for batch in step.batches:
            with device.autocast():
                memories, mask_BM = model.memories(batch, frozen)
                loss, outputs = model.loss(batch, memories, mask_BM, cfg.smoothing)
                terms = _extra_losses(cfg, model, outputs["logits_NV"], batch, run.step)
            device.scaler.scale(sum(terms.values(), loss) / accum).backward()
            for name, value in dict(loss=loss, nll=outputs["nll"], **terms).items():
                losses[name] = losses.get(name, 0) + value.detach() / accum
        if frozen:
            model.encoder.zero_grad()  # an extra term may have reached its weights

        lrs = learning_rates(cfg, run.step)
        for group in optimizer.param_groups:
            group["lr"] = lrs[group["kind"]]
        device.reduce_and_unscale(optimizer, unused=model.encoder.parameters() if frozen else ())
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

# ---- The encoder of --encoder, and the two tokenizers ----

CJK = "[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"


class SourceSide:
    """The encoder's config and tokenizer: from a checkpoint, which needs no network, or else from --encoder."""

    def __init__(self, cfg: Config, save: Path | None) -> None:
        self.save = save
        self.config, self.tokenizer = read_saved_encoder(save) if save else read_encoder(cfg.encoder)
        depth = getattr(self.config, "num_hidden_layers", 0)
        if self.config.is_encoder_decoder or max(1, cfg.enc_layers) > depth:
            raise UserError(f"{cfg.encoder}: not an encoder of {cfg.enc_layers or 1} layers or more; name another")
        self.config.num_hidden_layers = cfg.enc_layers or depth
        if getattr(self.config, "layer_types", None):
            self.config.layer_types = self.config.layer_types[: self.config.num_hidden_layers]
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.pad = self.config.source_ids["pad"]
        self.unk = self.config.source_ids["unk"]  # None if the tokenizer has no such token
        self.limit = min(cfg.max_src, usable_positions(self.config))

    @property
    def checksum(self) -> int:
        """Of the vocabulary, so that data prepared for another tokenizer is refused."""
        entries = sorted(self.tokenizer.get_vocab().items())
        return zlib.crc32(json.dumps(entries).encode())

    def encode(self, texts: Sequence[str], join_cjk: bool) -> list[list[int]]:
        if join_cjk:
            texts = [re.sub(f"(?<={CJK}) +(?={CJK})", "", text) for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(texts))]

    def unknown(self, text: str) -> str:
        """The characters that become the unknown token. In WordPiece, one unknown letter takes its word with it."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        spans = [span for token, span in zip(encoding.ids, encoding.offsets, strict=True) if token == self.unk]
        return "".join(text[start:end] for start, end in spans)

    def note_unknown(self, label: str, characters: Counter[str]) -> None:
        if lacking := [f"{char!r} {count:,}" for char, count in characters.most_common() if self.unknown(char)]:
            note(f"{label}: the encoder lacks {len(lacking):,} of the characters: {', '.join(lacking[:10])} times")


def read_encoder(name: str) -> tuple[Any, tokenizers.Tokenizer]:
    note(f"opening the encoder {name}")
    import transformers

    transformers.logging.set_verbosity_error()  # a pretrained encoder's unused layers would be listed at length
    transformers.logging.disable_progress_bar()
    with encoder_errors(name, "cannot be opened with a fast tokenizer"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        config.source_ids = {"pad": tokenizer.pad_token_id or 0, "unk": tokenizer.unk_token_id}  # padding is masked
        return config, tokenizer.backend_tokenizer


def read_saved_encoder(save: Path) -> tuple[Any, tokenizers.Tokenizer]:
    import transformers

    with encoder_errors(save, "encoder_config.json or tokenizer.json is damaged"):
        config = transformers.AutoConfig.for_model(**common.load(save / "encoder_config.json"))
        return config, tokenizers.Tokenizer.from_file(str(save / "tokenizer.json"))


@contextlib.contextmanager
def encoder_errors(name: object, problem: str) -> Iterator[None]:
    try:
        with common.download_errors(name):
            yield
    except UserError as error:
        raise UserError(f"{error}, or name another --encoder") from None
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{name}: {problem} ({error!r:.200}); restore it, or name another --encoder") from None


def new_encoder(config: Any) -> "PreTrainedModel":
    import transformers

    return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)


def usable_positions(config: Any) -> int:
    """RoBERTa, CamemBERT, MPNet and others number their positions from after the padding id."""
    with torch.device("meta"):
        modules = dict(new_encoder(copy.deepcopy(config)).named_modules())
    padding = getattr(modules.get("embeddings.position_embeddings"), "padding_idx", None)
    reserved = 0 if padding is None else padding + 1
    return getattr(config, "max_position_embeddings", 512) - reserved


def empty_encoder(config: Any) -> "PreTrainedModel":
    """An encoder for saved weights. Drawing random ones would take seconds."""
    with torch.device("meta"):
        encoder = new_encoder(config)
    for module in encoder.to_empty(device="cpu").modules():
        if list(module.buffers(recurse=False)):  # such as position ids, which no checkpoint holds
            encoder._init_weights(module)
    return encoder


def pretrained_encoder(name: str, config: Any) -> "PreTrainedModel":
    import transformers

    options: Json = dict(
        config=config,
        dtype=torch.float32,  # 16-bit weights ruin ModernBERT
        trust_remote_code=False,
        use_kernels=False,  # or, on CUDA, transformers downloads kernels and runs them
    )
    with encoder_errors(name, "its weights cannot be loaded"):
        encoder, report = transformers.AutoModel.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise UserError(f"{name}: lacks {len(missing)} tensor(s), such as {missing[0]}; name another --encoder")
    return encoder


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
        if self.pieces.is_byte(piece):  # such as <0x0A>
            return bytes.fromhex(name[3:5])
        return name.replace("▁", " ").encode()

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


def tokenizer_files(source: SourceSide, target: TargetSide) -> Json:
    contents = [
        source.config.to_dict(),
        source.tokenizer.to_str().encode(),
        target.source,
        target.vocab,
    ]
    return dict(zip(TOKENIZER_FILES, contents, strict=True))


def open_target(cfg: Config, source: SourceSide) -> TargetSide:
    """The prepared folder's target tokenizer."""
    vocab = {"join_cjk": False} | common.load(cfg.data / "vocab.json", "dat_vocab", "dat_ids")
    if "encoder_tokenizer" in vocab and vocab["encoder_tokenizer"] != source.checksum:
        problem = f"was prepared for the tokenizer of {vocab['encoder']}, not of {source.save or cfg.encoder}"
        raise UserError(f"{cfg.data}: {problem}; give that --encoder, or prepare another --data folder")
    own = cfg.data / "target.model"
    if not own.exists():  # the original's folders have none
        return TargetSide(cfg.tgt_tokenizer or own, vocab)
    if "tgt_tokenizer" in cfg.typed and cfg.tgt_tokenizer.read_bytes() != own.read_bytes():
        raise UserError(f"{cfg.data}: was prepared with another --tgt-tokenizer; leave it out, or use another --data")
    return TargetSide(own, vocab)


# ---- Starting from a run ----


def read_checkpoint(cfg: Config, path: Path) -> tuple[Path, Json]:
    """A model's file (best.pt where its checkpoint has one, else last.pt) and its contents, with float weights."""
    file = common.find_model(path, BEST_OR_LAST, *TOKENIZER_FILES)
    common.open_state(cfg.script, file.parent)  # refuses another fork's model
    saved = common.load(file, "model", "cfg")
    for name, scale_O1 in saved.get("int8_scales", {}).items():
        saved["model"][name] = saved["model"][name] * scale_O1
    return file, saved


def model_sizes(saved: Json) -> Json:
    """The settings that a checkpoint fixes. One that this script does not know is a fork's, and is refused."""
    if unknown := saved["cfg"].keys() - {*SHAPE, "encoder", "vocab", "dropout", "max_src"}:
        raise UserError(f"this script lacks the model's setting {min(unknown)}; use the script that trained it")
    return {name: saved["cfg"][name] for name in SHAPE if name in saved["cfg"]}


def saved_target(save: Path) -> TargetSide:
    return TargetSide(save / "target.model", common.load(save / "vocab.json", "dat_vocab", "dat_ids"))


def start_from(model: ARMT, weights: Json, earlier_target: TargetSide, target: TargetSide) -> None:
    """Take the weights of --init-from. New pieces, and tensors that a fork has added, keep their initial values."""
    known = dict(zip(earlier_target.names(), weights["emb.weight"], strict=True))
    fresh = zip(target.names(), model.emb.weight.data, strict=True)
    weights["emb.weight"] = torch.stack([known.get(name, row) for name, row in fresh])
    if new := model.state_dict().keys() - weights.keys():
        note(f"{len(new):,} tensor(s), such as {min(new)}, are not in --init-from, and keep their initial values")
    model.load_state_dict(model.state_dict() | weights)


# ---- The quick start, and given target embeddings ----


@torch.no_grad()
def initialise(cfg: Config, model: ARMT, source: SourceSide, target: TargetSide) -> None:
    """Apply --quick-start and --emb-table to a new model."""
    emb_VC = model.emb.weight
    if cfg.quick_start:
        try:
            quick_start(model, source, target)
        except AttributeError as error:
            raise UserError(f"--quick-start does not fit this model ({error}); add --quick-start 0") from None
    if cfg.init_emb and cfg.emb_table:
        table = common.load(cfg.emb_table)
        if isinstance(table, dict):
            table = table.get("model", table).get("shared.weight")
        has_width = isinstance(table, Tensor) and table.shape[1:] == emb_VC.shape[1:]
        if not has_width or len(table) <= target.ids.max():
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
    gain_C = getattr(model.norm, "weight", None)
    if gain_C is not None:
        emb_VC *= 0.4  # AdamW's steps have one size, so a smaller table learns sooner; the gain makes up for it
        gain_C.copy_(sign_C / 0.4)
    nn.init.normal_(model.pos.weight, std=0.25)
    if model.fusion:  # the encoder's states pass unchanged through the fusion and the cross-attention to the head
        model.fusion.gamma.fill_(1)
        model.fusion.wo.weight.diagonal().add_(1)
        for layer in model.layers:
            layer.kv2.weight[C:].diagonal().add_(0.5)
            layer.o2.weight.diagonal().add_(0.5 * sign_C)


# ---- The frozen encoder's cache ----


def cache_encoder(cfg: Config, model: ARMT, data: Data, device: Device) -> None:
    stage_a_tokens = min(cfg.stage_a, cfg.steps) * cfg.accum * WORLD * cfg.max_tokens
    corpus_tokens = sum(len(corpus.src) + len(corpus.tgt) for corpus in data.corpora)
    if stage_a_tokens < 1.2 * corpus_tokens:
        return note("the encoder is not cached, since stage A lasts less than 1.2 epochs")
    for corpus in data.corpora:
        corpus.states = cache_states(cfg, model, corpus, device)


def cache_states(cfg: Config, model: ARMT, corpus: Corpus, device: Device) -> np.ndarray:
    """The frozen encoder's states for every source token of the corpus, in float16, memory-mapped."""

    def encode(src_BS: np.ndarray) -> np.ndarray:
        ids_BS = device.put(src_BS.astype(np.int64))
        with device.autocast():
            unit_EBSC = model.encode(ids_BS, torch.ones_like(ids_BS), frozen=True)
        return unit_EBSC.half().permute(1, 2, 0, 3).contiguous().cpu().numpy()

    longest, _ = corpus.pair(int(corpus.src_len.argmax()))
    probe_BSEC = encode(longest[None])  # an edit or a flag that changes `ARMT.encode` changes this, and so the cache
    _, _, E, C = probe_BSEC.shape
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
                for start, row_SEC in zip(at_BS[:, 0], encode(corpus.src[at_BS]), strict=True):
                    file.seek(2 * start * E * C)
                    file.write(row_SEC.data)

    def open_states(folder: Path, _: object) -> np.ndarray:
        return np.memmap(folder / "states.bin", np.float16, "r").reshape(-1, E, C)

    arrays = (p.detach().cpu().numpy() for p in model.encoder.parameters())
    weights = [zlib.crc32(each.data) for each in arrays]
    pairs = corpus.files[0].resolve(), zlib.crc32(corpus.src_at.data)
    slot = "states", pairs, weights, E, device.precision
    settings = zlib.crc32(probe_BSEC.data)
    return common.cached(cfg, slot, build, sources=corpus.files, settings=settings, read=open_states)


# ---- Sparse updates of the encoder's token table, in one CPU process ----


def use_sparse_updates(encoder: "PreTrainedModel", optimizer: Optimizer) -> None:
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
        if len(rows) > len(table) / 4:  # picking the rows out would cost more than it saves
            moments = [state["exp_avg"]], [state["exp_avg_sq"]]
            adamw([table], [grad.to_dense()], *moments, [], [state["step"]], **options)
            return
        weight = table[rows]
        exp_avg = state["exp_avg"][rows]
        exp_avg_sq = state["exp_avg_sq"][rows]
        live_grad = grad.index_select(0, rows).to_dense()
        adamw([weight], [live_grad], [exp_avg], [exp_avg_sq], [], [state["step"]], **options)
        table *= 1 - group["lr"] * group["weight_decay"]
        table[rows] = weight
        state["exp_avg"][rows] = exp_avg
        state["exp_avg_sq"][rows] = exp_avg_sq


# ---- Preparing data ----

Pair = tuple[str, str]
EncodedPair = tuple[list[int], list[int], Pair]  # source ids, target ids, and the texts
HELD_OUT = 500  # pairs, at most, when there is no --dev
PENDING = ".prepared"  # in the data folder: the finished files of a --prepare, until they have all been moved in


def source_names(data: Path) -> list[str]:
    return sorted(path.name.removesuffix(".src.idx.npy") for path in data.glob("*.src.idx.npy"))


def prepare(cfg: Config) -> None:
    """Encode the sources into the data folder. One rename commits them all, so a kill leaves the old or the new."""
    specs = {}
    for item in cfg.prepare:
        name, _, spec = item.partition("=")
        specs[name] = spec
    well_named = all(re.fullmatch(r"[\w.-]+", name) and specs[name] for name in specs)
    if len(specs) < len(cfg.prepare) or not well_named:
        raise UserError("--prepare: give NAME=SRC,TGT or NAME=FILE, each with its own name of letters and digits")
    for spec in filter(None, [*specs.values(), cfg.dev]):
        if not any(usable_pairs(cfg, spec)):
            raise UserError(f"{spec}: holds no complete pair; check the files")
    save = common.find_model(cfg.init_from, BEST_OR_LAST, *TOKENIZER_FILES).parent if cfg.init_from else None
    source = SourceSide(cfg, save)

    with filelock.FileLock(cfg.data / ".lock"):
        move_in(cfg.data)
        adding = bool(set(source_names(cfg.data)) - specs.keys())  # or else it is all made as in a new folder
        try:
            with common.atomic_folder(cfg.data / PENDING) as temp_dir:
                write_data(cfg, specs, source, adding, temp_dir)
                refuse_to_replace(cfg, temp_dir, adding)
        except OSError as error:
            error.filename = error.filename or cfg.data  # a full disk names no file
            raise
        move_in(cfg.data)


def move_in(data: Path) -> None:
    """Complete a committed --prepare. If it was killed here, the next command that opens the folder does this."""
    if (data / PENDING).is_dir():
        for path in sorted((data / PENDING).iterdir()):
            path.replace(data / path.name)
        common.sync(data)
        (data / PENDING).rmdir()


def refuse_to_replace(cfg: Config, temp_dir: Path, adding: bool) -> None:
    """The same command may be run again. Other data needs --overwrite, and never gets an earlier source's tokenizer."""
    for new in sorted(temp_dir.iterdir()):
        old = cfg.data / new.name
        if not old.exists() or common.checksum(old) == common.checksum(new):
            continue
        if adding and new.name != "eval_dev.jsonl":
            raise UserError(f"{old}: holds other pairs; use another NAME, or --prepare every source with --overwrite")
        if not cfg.overwrite:
            raise UserError(f"{old}: holds other data; use another --data, or replace it with --overwrite")


def write_data(cfg: Config, specs: dict[str, str], source: SourceSide, adding: bool, folder: Path) -> None:
    """Write the sources' files. Unless they are added to others, they also give the tokenizer and the dev set."""
    dev: list[Pair] = []
    if cfg.dev:
        dev = list(usable_pairs(cfg, cfg.dev))
    elif not adding:
        dev = hold_out(cfg, specs.values())
    dev_sources = [text for text, _ in dev]
    if adding:
        note(f"{cfg.data} keeps its target tokenizer and, unless --dev is given, its dev set")
        target = open_target(cfg, source)
        dev_sources = dev_sources or [row.get("source", "") for row in read_dev(cfg.data, target)]
    held_out = set() if cfg.dev and cfg.train_on_held_out else set(map(sentence_key, dev_sources))
    for spec in specs.values():
        if not any(usable_pairs(cfg, spec, held_out)):
            raise UserError(f"{spec}: all its sources are in the dev set; give another --dev, or --train-on-held-out")
    if not adding:
        target = new_target(cfg, specs.values(), held_out, source, folder)
    for spec in filter(None, [*specs.values(), cfg.dev]):
        refuse_reversed(cfg, spec, target)

    for name, spec in specs.items():
        write_corpus(folder, name, encode_pairs(cfg, name, read_pairs(cfg, spec), held_out, source, target))
    if cfg.dev or not adding:
        encoded = encode_pairs(cfg, "dev", read_pairs(cfg, cfg.dev) if cfg.dev else dev, (), source, target)
        rows = []
        for src, _, (text, reference) in encoded:
            rows.append(dict(src=src, source=text, reference=reference))
        if cfg.dev and not rows:
            raise UserError(f"{cfg.dev}: no usable pair; check the files, --max-src and --max-tgt")
        if not cfg.dev or len(rows) > HELD_OUT:
            random.Random(0).shuffle(rows)  # so that the first --eval-n are a fair sample
        lines = [json.dumps(row) + "\n" for row in rows]
        common.write(folder / "eval_dev.jsonl", "".join(lines).encode())


def sentence_key(text: str) -> str:
    """Sentences that differ only in case or spaces count as one."""
    return "".join(text.casefold().split())


def usable_pairs(cfg: Config, spec: str, held_out: Collection[str] = ()) -> Iterator[Pair]:
    return (pair for pair in read_pairs(cfg, spec) if all(pair) and sentence_key(pair[0]) not in held_out)


def hold_out(cfg: Config, specs: Collection[str]) -> list[Pair]:
    """Evenly spaced pairs with distinct sources: about HELD_OUT, and at most one in 20."""
    count = sum(1 for spec in specs for _ in common.progress(usable_pairs(cfg, spec), "counting pairs"))
    chosen: dict[str, Pair] = {}
    for spec in specs:
        for pair in itertools.islice(usable_pairs(cfg, spec), 1, None, max(20, count // HELD_OUT)):
            chosen.setdefault(sentence_key(pair[0]), pair)
    return list(chosen.values())


def new_target(cfg: Config, specs: Collection[str], held_out: set[str], source: SourceSide, folder: Path) -> TargetSide:
    """Write a new folder's tokenizer, which is given, inherited or trained, and its vocab.json."""
    given = cfg.tgt_tokenizer or (source.save and source.save / "target.model")
    if not given:
        train_tokenizer(cfg, specs, held_out, folder / "target.model")
    target = TargetSide(given or folder / "target.model")
    join_cjk = cfg.join_cjk
    if source.save and "join_cjk" not in cfg.typed:  # the model is used to its own setting
        join_cjk = common.load(source.save / "vocab.json")["join_cjk"]
    target.vocab.update(
        encoder=str(source.save or cfg.encoder),
        encoder_tokenizer=source.checksum,
        join_cjk=join_cjk,
        language=cfg.language or source_language(cfg, next(iter(specs))),
        trained_here=not given,  # from memory, so it records no path
    )
    common.write(folder / "target.model", target.source)
    common.write(folder / "vocab.json", target.vocab)
    return target


def train_tokenizer(cfg: Config, specs: Collection[str], held_out: set[str], path: Path) -> None:
    """Learn the target pieces from an even sample of at most 500,000 texts and about 30 million characters."""

    def texts() -> Iterator[str]:
        longest = min(4000, 16 * cfg.max_tgt)  # a longer text cannot be trained on
        return (text[:longest] for spec in specs for _, text in usable_pairs(cfg, spec, held_out))

    lengths = np.fromiter(map(len, common.progress(texts(), "counting targets")), np.int64)
    stride = 1 + max(len(lengths) // 500_000, int(lengths.sum()) // 30_000_000)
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


def refuse_reversed(cfg: Config, spec: str, target: TargetSide) -> None:
    """The target's tokenizer needs few pieces for its own language. That must not be truer of the sources."""
    sample = next(chunks_of(usable_pairs(cfg, spec), 200))
    pieces_per_byte = []
    for texts in zip(*sample, strict=True):
        pieces = [piece for ids in target.encode(list(texts)) for piece in ids[1:-1]]
        pieces_per_byte.append(1 if UNK in pieces else len(pieces) / len("".join(texts).encode()))
    of_sources, of_targets = pieces_per_byte
    is_one_file = len(files_in(spec)) == 1  # two files are always read in the order given
    confirmed = cfg.columns if is_one_file else cfg.columns == "1,2"
    if of_sources < min(0.5, 0.8 * of_targets) and not confirmed:
        swap = "give --columns 2,1" if is_one_file else "swap the two files"
        remedy = f"{swap}, or if it is right, give --columns 1,2"
        raise UserError(f"{spec}: its sources look like the target language, so it may be reversed; {remedy}")


def encode_pairs(
    cfg: Config, name: str, pairs: Iterable[Pair], held_out: Collection[str], source: SourceSide, target: TargetSide
) -> Iterator[EncodedPair]:
    """The pairs that can be used. The others are counted, and so are the characters that the encoder lacks."""
    counts: Counter[str] = Counter()
    unknown: Counter[str] = Counter()
    for chunk in common.progress(chunks_of(pairs), f"encoding {name}"):
        srcs = source.encode([text for text, _ in chunk], target.vocab["join_cjk"])
        tgts = target.encode([text for _, text in chunk])
        for src, tgt, pair in zip(srcs, tgts, chunk, strict=True):
            if not all(pair):
                counts["empty"] += 1
            elif sentence_key(pair[0]) in held_out:
                counts["held out"] += 1
            elif len(src) > source.limit or len(tgt) - 1 > cfg.max_tgt:
                counts["long"] += 1
            else:
                counts["kept"] += 1
                if source.unk in src:
                    unknown.update(source.unknown(pair[0]))
                yield src, tgt, pair
    limits = f"--max-src {source.limit} or --max-tgt {cfg.max_tgt} tokens"
    dropped = f"{counts['empty']:,} empty and {counts['long']:,} over-long (over {limits})"
    note(f"{name}: {counts['kept']:,} pairs; dropped {dropped}")
    if counts["held out"]:
        note(f"{name}: left out {counts['held out']:,} pair(s) whose source is in the dev set")
    source.note_unknown(name, unknown)


def write_corpus(folder: Path, name: str, pairs: Iterable[EncodedPair]) -> None:
    src_lens = array.array("q", [0])
    tgt_lens = array.array("q", [0])
    with (folder / f"{name}.src.bin").open("wb") as src_file, (folder / f"{name}.tgt.bin").open("wb") as tgt_file:
        for src, tgt, _ in pairs:
            src_file.write(array.array("I", src))
            tgt_file.write(array.array("H", tgt))
            src_lens.append(len(src))
            tgt_lens.append(len(tgt))
    if len(src_lens) == 1:
        raise UserError(f"{name}: no usable pair; check the files, --max-src and --max-tgt")
    np.save(folder / f"{name}.src.idx.npy", np.cumsum(src_lens))
    np.save(folder / f"{name}.tgt.idx.npy", np.cumsum(tgt_lens))


def overlap(corpus: Corpus, rows: list[Json], unk: int | None) -> np.ndarray:
    """For each pair of a whole corpus, whether it has the source of one of the rows.

    Different sentences can have the same ids if some are the unknown token. Then the targets must be equal too.
    """

    def key(src: Ids, tgt: Ids) -> tuple:
        return (*src, None, *tgt) if unk in src else tuple(src)

    keys = {key(row["src"], row["tgt"]) for row in rows}
    sums = np.add.reduceat(corpus.src, corpus.src_at, dtype=np.uint32)  # few pairs pass this quick first test
    found = np.isin(sums, [sum(row["src"]) for row in rows])
    for i in np.flatnonzero(found).tolist():
        found[i] = key(*corpus.pair(i)) in keys
    return found


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- Checks and reports ----


def check_flags(cfg: Config) -> None:
    if cfg.demo and cfg.prepare and "data" not in cfg.typed:
        raise UserError("--demo keeps its data in the cache; give --prepare a --data folder of its own")
    if "dev" in cfg.typed and not cfg.prepare:
        raise UserError("--dev is read only by --prepare, which stores it in --data; give it to that command")
    if not (cfg.steps or cfg.prepare or cfg.translate or cfg.score or cfg.export):
        raise UserError("the length of the run is not set; give --steps N or --preset laptop")


def check_prerequisites(cfg: Config) -> None:
    if (cfg.data / PENDING).exists():
        with filelock.FileLock(cfg.data / ".lock"):
            move_in(cfg.data)
    if not (cfg.data / "vocab.json").exists():
        raise UserError(f"{cfg.data}: no prepared data; make it with --prepare NAME=SRC,TGT")
    import sacrebleu  # noqa: F401  (if it is missing, say so now and not at the first evaluation)


def count_sizes(model: ARMT, data: Data) -> Json:
    return dict(
        params_total=sum(p.numel() for p in model.parameters()),
        params_encoder=sum(p.numel() for p in model.encoder.parameters()),
        sources={corpus.name: corpus.n for corpus in data.corpora},
    )


def announce(cfg: Config, run: Run, model: ARMT, data: Data) -> None:
    """Say what the run will do, and withdraw any done.json. The passes are estimated from the batches of one pool."""
    line = "{params_total:,} parameters, {params_encoder:,} in the encoder; pairs: {sources}, and {dev:,} in dev"
    note(line.format(dev=len(data.dev), **count_sizes(model, data)))
    note(f"effective batch: {cfg.accum * WORLD} x at most {cfg.max_tokens:,} padded tokens")
    sizes = {corpus.name: corpus.n for corpus in itertools.compress(data.corpora, data.sampler.probs)}
    pools = cfg.steps * cfg.accum * WORLD / len(data.sampler.batches)
    validations = math.ceil(cfg.steps / cfg.eval_every) + bool(cfg.init_from) if data.dev else 0
    run.announce(pools * data.sampler.pool / sum(sizes.values()), validations, cfg.warmup)
    if run.device.type == "cuda" and cfg.stage_a < cfg.steps:
        note_memory(cfg, model)
    if run.step < cfg.steps and RANK == 0:
        common.discard(cfg.out / "done.json")  # --steps was raised


def note_memory(cfg: Config, model: ARMT) -> None:
    """Stage B keeps the encoder's gradients, moments and activations, so it needs far more than stage A."""
    weights = sum(p.numel() * (18 if p.requires_grad else 4) for p in model.parameters())  # with a 16-bit copy
    V, C = model.emb.weight.shape
    layers = model.encoder.config.num_hidden_layers + cfg.dec_layers
    activations = cfg.max_tokens // 2 * (60 * layers * C + 12 * V)  # about half of the tokens are on each side
    note(f"stage B will need roughly {(weights + activations) / 2**30:.0f} GiB; a lower --max-tokens needs less")


def format_examples(data: Data, texts: list[str]) -> str:
    return "\n".join(
        f"source:    {data.source.tokenizer.decode(row['src'])}\noutput:    {text}\nreference: {row['reference']}\n"
        for row, text in zip(data.dev, texts, strict=False)
    )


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
def cache_is_exact(model: ARMT, source: SourceSide, target: TargetSide, device: Device) -> bool:
    """Whether decoding a position at a time gives what training computes. With a convolution over time, it does not."""
    batch = collate([[0, 1, 2, 3]], [[BOS]], source, target, device)
    memories, mask_BM = model.memories(batch)
    positions_T = torch.arange(model.pos.num_embeddings, device=device.torch)  # all, so that a window shows too
    ids_BT = positions_T[None] % len(target.ids)
    whole_BTC, _ = model.decode(ids_BT, memories, mask_BM)
    _, past = model.decode(ids_BT[:, :-1], memories, mask_BM)
    last_B1C, _ = model.decode(ids_BT[:, -1:], memories, mask_BM, past)
    tolerance = 1e-4 if device.type == "cpu" else 1e-2  # a GPU may multiply in TF32
    error = (last_B1C[0, 0] - whole_BTC[0, -1]).norm()
    return bool(error <= tolerance * last_B1C.norm())


@torch.no_grad()
def search(
    model: ARMT, memories: list[Tensor], mask_BM: Tensor, target: TargetSide, K: int, use_cache: bool = True
) -> list[list[int]]:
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
    past = None
    results: dict[int, list[int]] = {}
    while len(number_B):
        ids_NT = ids_BKT.flatten(0, 1)
        if use_cache:
            hidden_NTC, past = model.decode(ids_NT[:, -1:], memories, mask_BM, past)
        else:
            hidden_NTC, _ = model.decode(ids_NT, memories, mask_BM)
        logits_NV = model.logits(hidden_NTC[:, -1]).index_fill_(1, banned, -math.inf)
        logits_BKV = logits_NV.unflatten(0, score_BK.shape)
        score_BK, parent_BK, next_BK = extend_beams(logits_BKV, score_BK, ended_BK, K)
        ids_BKT = torch.cat([ids_NT[parent_BK], next_BK[:, :, None]], dim=2)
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
        if past and (some_done or K > 1):
            parent_N = parent_BK.flatten()
            past = [(k_NHTD.index_select(0, parent_N), v_NHTD.index_select(0, parent_N)) for k_NHTD, v_NHTD in past]
    return [results[number] for number in sorted(results)]


def extend_beams(logits_BKV: Tensor, score_BK: Tensor, ended_BK: Tensor, K: int) -> tuple[Tensor, Tensor, Tensor]:
    """The K best continuations of each sentence: their scores, their parents among all the beams, and their ids."""
    B, beams, V = logits_BKV.shape
    first_beam_B1 = beams * torch.arange(B, device=logits_BKV.device)[:, None]
    if K == 1:  # greedy decoding needs no probabilities
        scores = logits_BKV.numpy() if logits_BKV.device.type == "cpu" else logits_BKV  # NumPy's argmax is far faster
        return score_BK, first_beam_B1, torch.as_tensor(scores.argmax(2))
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


def encode_sorted(trained: "TrainedModel", srcs: Sequence[Ids], M: int) -> tuple[list[Tensor], Tensor]:
    """ARMT.memories of sources that come longest first, padded to M."""
    groups = [srcs]
    if trained.device.type == "cpu":  # each length apart, so that nothing is padded; and few, to stay in its caches
        groups = []
        for S, alike in itertools.groupby(srcs, len):
            groups += chunks_of(alike, most=max(1, 768 // S))
    memories = []
    masks = []
    for group in groups:
        batch = collate(group, [[BOS]] * len(group), trained.source, trained.target, trained.device)
        keys_values, mask_BM = trained.model.memories(batch)
        missing = M - mask_BM.shape[1]
        memories.append([F.pad(kv_2BHMD, (0, 0, 0, missing)) for kv_2BHMD in keys_values])
        masks.append(F.pad(mask_BM, (0, missing)))
    by_layer = zip(*memories, strict=True)
    return [torch.cat(parts, dim=1) for parts in by_layer], torch.cat(masks)


def search_all(trained: "TrainedModel", srcs: Sequence[Ids], K: int) -> list[list[int]]:
    """The best ids for each source. A CPU takes several batches at once, as one cannot keep its cores busy.

    A source's padding depends on its own length alone. Other padding would change the last bit of a sum, and rounding
    to 8 bits would magnify that until a word changed.
    """
    model = trained.model
    device = trained.device
    padded = [16 * math.ceil((len(model.null) + len(src)) / 16) for src in srcs]
    results: dict[int, list[int]] = {}

    def batches(budget: int, rows: float = math.inf) -> Iterator[list[int]]:
        for M in sorted(set(padded), reverse=True):
            numbers = [i for i in range(len(srcs)) if padded[i] == M]
            for batch in by_length([srcs[i] for i in numbers], budget, rows):
                yield [numbers[i] for i in batch]

    def work(numbers: list[int]) -> None:
        with torch.inference_mode() if device.type == "cpu" else torch.no_grad(), device.autocast():
            memories, mask_BM = encode_sorted(trained, [srcs[i] for i in numbers], padded[numbers[0]])
            found = search(model, memories, mask_BM, trained.target, K, trained.use_cache)
        results.update(zip(numbers, found, strict=True))

    cores = torch.get_num_threads()
    workers = max(n for n in (1, 2, 3, 4) if cores % n == 0)
    if device.type != "cpu" or len(srcs) < workers:
        for numbers in batches(4096 // min(K, 2)):
            work(numbers)
    else:
        rows = min(512 // max(K, 2), math.ceil(len(srcs) / workers))  # large batches, as each step has a fixed cost
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,)) as pool:
            list(pool.map(work, batches(8192 // workers, rows)))  # a signal cancels those that have not begun
        torch.set_num_threads(cores)
    return [results[i] for i in range(len(srcs))]


# ---- Using the model ----

CHUNK = 2048  # lines, at most, that are read, sorted by length and translated together


class TrainedModel:
    """A model from a run, a checkpoint or an export, with the settings that trained it."""

    def __init__(self, cfg: Config, path: Path) -> None:
        file, saved = read_checkpoint(cfg, path)
        int8 = cfg.int8 if "int8" in cfg.typed else "int8_scales" in saved
        self.cfg = cfg = common.replace(cfg, int8=int8)
        common.use_settings(cfg, file, model_sizes(saved))
        self.device = Device(common.replace(cfg, precision="fp32") if int8 else cfg, configure_process=False)
        self.target = saved_target(file.parent)
        with common.private_rng():
            self.source = SourceSide(cfg, file.parent)
            self.model = ARMT(cfg, empty_encoder(self.source.config), len(self.target.ids))
        self.model.load_state_dict(saved["model"], assign=True)
        self.model.to(self.device.torch).eval().requires_grad_(False)
        self.use_cache = cache_is_exact(self.model, self.source, self.target, self.device)
        if self.device.type == "cpu":
            accelerate_decoding(self.model, int8, self.device)  # the same results, sooner; a fork may delete this
        self.language = cfg.language or self.target.vocab.get("language")
        self.run_config = common.load_optional(file.parent / "config.json")  # an export has none
        self.counts: Counter[str] = Counter()  # what had to be done to the lines so far
        self.unknown: Counter[str] = Counter()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.source.encode(texts, self.target.vocab["join_cjk"])

    def translate(self, lines: Iterable[str], beam: int | None = None, blocks: "Blocks | None" = None) -> list[str]:
        """One translation for each line of a document. Pass one `blocks` to the calls that share a document."""
        if isinstance(lines, str):
            raise TypeError("give a list of lines, not one string")
        blocks = blocks or Blocks()
        lines = [line.rstrip("\r\n") for line in lines]
        in_block = [self.cfg.keep_layout and blocks.holds(line) for line in lines]
        self.counts["line(s) are in blocks of code or metadata, and are copied"] += sum(in_block)
        prose = [line for line, copied in zip(lines, in_block, strict=True) if not copied]
        translations = dict(zip(prose, self.translate_lines(prose, beam), strict=True))
        return [line if copied else translations[line] for line, copied in zip(lines, in_block, strict=True)]

    def translate_lines(self, lines: list[str], beam: int | None = None) -> list[str]:
        """Each line by itself. Its sentences are translated apart, or the model might stop after one."""
        layouts = [split_markup(line) if self.cfg.keep_layout else ["", line.strip(), ""] for line in lines]
        prose = [text for parts in layouts for text in parts[1::2]]
        sentences = {text: self.split(text.strip()) for text in set(prose)}
        every_sentence = [sentence for text in prose for sentence in sentences[text]]
        done = self.translate_sentences(every_sentence, beam)
        results = []
        for line, parts in zip(lines, layouts, strict=True):
            translated = False
            for i in range(1, len(parts), 2):
                text = parts[i]
                if any(sentence in done for sentence in sentences[text]):
                    translation = join_sentences([done.get(sentence, sentence) for sentence in sentences[text]])
                    parts[i] = text.replace(text.strip(), translation, 1)  # the spaces around it stay
                    translated = True
            results.append("".join(parts) if translated else line)
        return results

    def translate_sentences(self, sentences: list[str], beam: int | None) -> dict[str, str]:
        """The translations, by sentence. One that is left out is to be copied."""
        chosen = [sentence for sentence in sentences if self.can_read(sentence) or not self.cfg.keep_layout]
        distinct = sorted(set(chosen))
        found = search_all(self, self.encode(distinct), beam or self.cfg.beam)
        unfinished = sum(EOS not in ids for ids in found)
        self.counts["translation(s) did not end, and are cut at their length limit"] += unfinished
        translations = dict(zip(distinct, map(self.target.decode, found), strict=True))
        if self.cfg.keep_layout:  # a blank line would end a paragraph or a subtitle
            translations = {sentence: text for sentence, text in translations.items() if text.strip()}
            self.counts["sentence(s) got an empty translation, and are copied"] += len(distinct) - len(translations)
        return translations

    def can_read(self, sentence: str) -> bool:
        """Whether it has letters, and the encoder knows half of them. Otherwise the model would invent a sentence."""
        letters = len(re.findall(LETTER, sentence))
        unknown = self.source.unknown(sentence)
        self.unknown.update(unknown)
        unreadable = len(re.findall(LETTER, unknown)) > letters / 2
        self.counts["sentence(s) are mostly in letters that the encoder lacks"] += unreadable
        return letters > 0 and not unreadable

    def split(self, text: str) -> list[str]:
        """A line's sentences. One that is over the model's limit is halved, at a comma or space if it can."""
        pending = split_sentences(text, self.language)[::-1]
        parts = []
        while pending:
            part = pending.pop()
            if len(part) < 2 or len(self.encode([part])[0]) <= self.source.limit:
                parts.append(part)
                continue
            self.counts[f"cut(s) fall inside a sentence, as it is over {self.source.limit} tokens"] += 1
            quarter = len(part) // 4
            middle = part[quarter : len(part) - quarter - 1]
            gap = re.search("[,;:、，；]", middle) or re.search(r"\s", middle)
            cut = quarter + gap.end() if gap else len(part) // 2
            pending += [part[cut:].strip(), part[:cut].strip()]
        return list(filter(None, parts))

    def report(self) -> None:
        for what, count in self.counts.items():
            if count:
                note(f"{count:,} {what}")
        self.source.note_unknown("the input", self.unknown)

    def warn_if_trained_on(self, pairs: list[Pair]) -> None:
        if not self.run_config:
            return
        rows = []
        for chunk in chunks_of(pairs):
            srcs = self.encode([text for text, _ in chunk])
            tgts = self.target.encode([text for _, text in chunk])
            rows += [dict(src=src, tgt=tgt) for src, tgt in zip(srcs, tgts, strict=True)]
        data = Path(self.run_config["args"]["data"])
        for name in sorted(self.run_config["sources"].keys() & source_names(data)):
            if seen := overlap(Corpus(data, name), rows, self.source.unk).sum():
                note(f"warning: {seen:,} training pair(s) of {name} have a source that is scored here")

    def score(self, spec: str) -> Json:
        pairs = list(read_pairs(self.cfg, spec))
        complete = list(filter(all, pairs))
        if not complete:
            raise UserError(f"{spec}: holds no complete pair; check the files")
        refuse_reversed(self.cfg, spec, self.target)
        self.warn_if_trained_on(complete)
        results = []
        for chunk in common.progress(list(chunks_of(text for text, _ in complete)), "translating"):
            results += self.translate_lines(chunk)
        self.report()
        references = [reference for _, reference in complete]
        metrics = make_metrics(self.cfg, references)
        chrf, bleu = (metric.corpus_score(results, [references]).score for metric in metrics)
        return dict(
            chrf=chrf,
            bleu=bleu,
            pairs=len(complete),
            empty_pairs=len(pairs) - len(complete),
        )

    def export(self, folder: Path) -> None:
        weights = self.model.cpu().state_dict()
        checkpoint = dict(model=weights, cfg={name: getattr(self.cfg, name) for name in SHAPE})
        if self.cfg.int8:
            scales = {}
            for name, module in self.model.named_modules():
                key = f"{name}.weight"
                if isinstance(module, nn.Linear | nn.Embedding) and key in weights:
                    weights[key], scales[key] = quantise(weights[key])
            checkpoint["int8_scales"] = scales
        files = tokenizer_files(self.source, self.target) | {"best.pt": checkpoint}
        files["encoder_config.json"] = files["encoder_config.json"] | {"_name_or_path": ""}
        files["vocab.json"] = {name: value for name, value in self.target.vocab.items() if name != "encoder"}
        if not self.target.vocab.get("trained_here"):
            files["target.model"] = without_paths(self.target.source)
        common.export(self.cfg, folder, files)


def without_paths(sentencepiece_model: bytes) -> bytes:
    """A SentencePiece model that was trained from files records their paths."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model)  # type: ignore[attr-defined]
    for name in ("input", "model_prefix", "seed_sentencepieces_file"):
        model.trainer_spec.ClearField(name)
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        if spec.normalization_rule_tsv:
            spec.ClearField("normalization_rule_tsv")
    return model.SerializeToString()


def load(path: str | Path, device: str = "auto", int8: bool | None = None) -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/armt").translate(["猫が好きです。"])`."""
    flags = ["--translate", "-", "--device", device] + ([] if int8 is None else [f"--int8={int8}"])
    return TrainedModel(parse_args(flags), Path(path).expanduser())


def chunks_of(items: Iterable[common.Item], most: int = CHUNK) -> Iterator[list[common.Item]]:
    """Lists of `most` items, cut short at 200,000 characters: a tokenizer needs 100 bytes for each."""
    chunk = []
    size = 0
    for item in items:
        chunk.append(item)
        size += len(repr(item))
        if len(chunk) == most or size > 200_000:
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
                    raise UserError(f"{path}: {TOO_LONG}")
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


def translate_file(cfg: Config) -> None:
    """Print a line for each line of --translate, a chunk at a time; then any scores, on stderr."""
    path = cfg.translate
    holds_pairs = common.suffix_of(path) in (".csv", ".tsv", ".jsonl", ".tmx")
    if "columns" in cfg.typed or (cfg.keep_layout and holds_pairs):
        raise UserError(f"{path}: --translate takes text; give pairs to --score, or force it with --keep-layout 0")
    is_pipe = str(path) == "-" or (path.exists() and not path.is_file())
    chunks: Iterable[list[str]] = read_pipe(path, cfg.encoding)
    if not is_pipe:
        chunks = chunks_of(common.read_lines(path, cfg.encoding or common.detect_encoding(path), MAX_LINE))
    metrics = []
    if cfg.reference:
        references = list(common.read_lines(cfg.reference, cfg.encoding, MAX_LINE))
        metrics = make_metrics(cfg, references)
        chunks = list(chunks)
        count = sum(map(len, chunks))
        if count != len(references) or not count:
            raise UserError(f"{cfg.reference}: {len(references):,} lines, but the input has {count:,}; align them")

    trained = TrainedModel(cfg, common.model_path(cfg))
    trained.language = trained.language or language_code(common.suffix_of(path)[1:])
    if cfg.reference:
        trained.warn_if_trained_on(list(zip(itertools.chain(*chunks), references, strict=True)))
    blocks = Blocks(is_markdown=common.suffix_of(path) in (".md", ".markdown", ".mdx"))
    results = []
    for lines in chunks if is_pipe else common.progress(chunks, f"translating, up to {CHUNK} lines at a time"):
        translations = trained.translate(lines, blocks=blocks)
        text = "".join(f"{line}\n" for line in translations)
        print(common.printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if metrics:
            results += translations
    trained.report()
    for metric in metrics:
        score = metric.corpus_score(results, [references])
        note(score.format(signature=str(metric.get_signature())))


# ---- Documents: what is prose, and where its sentences end ----

LETTER = r"[^\W\d_]"
UNSPACED = "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"  # Thai, Khmer, CJK, ...
DOTTED_ORDINALS = "cs da de et eu fi hr hu is lv nb nn no pl sk sl sr tr".split()  # these write "3." for "3rd"
INDENTED_CODE = re.compile(r"( {4}|\t)(?!\s*([-+*]|\d+\.)\s|.*(`|://|[.!?。]$)).*([=${}]|\w[(_]\w|\(\)| --?\w)")
LINE_START = re.compile(
    r"""\s* [\d:.,]+ \s*-->.*  # all of a subtitle's times,
    | \s* \[ [^\]^]+ \]: \s* \S+ (\s+["'(].*)? \s*$  # or of a link's definition;
    | \s* (  # else the indentation, and the marks of headings, lists, quotes, tasks, footnotes and speakers
        ( (\#{1,6} | [-+*•–] | \d{1,3}[.)] | \[[ xX]\]) (?=\s) | > | \[\^\w+\]: | \[!\w+\] | -(?=\D) ) \s*
    )* ( [^`]*[A-Za-z0-9]` (?=[\s.,;:)]|$) )?  # and the end of code that began on the line before""",
    re.VERBOSE,
)
MARKUP = re.compile(
    r"""(?P<literal> ``\S.{0,500}?`` | `[^`]+` | (?<!\S)`[^`]+$  # code, which may go on in the next line
        | (https?://|www\.) [^\s<>"*|\u3000-\u309f\uff01-\uff20]* [\w/=] (?<![\u3041-\u309f])  # a URL, up to hiragana
        | \[ [A-Za-z0-9]+ [-_.][\w.-]+ \] (?![(\[])  # a link by name, such as [my-tool]
        | [A-Za-z0-9.+_-]{1,64} @ [A-Za-z0-9.-]+[a-z] )  # an email address
    | (?P<closing> \]\( ([^()]|\([^()]*\))* \) | \]\[ [^\[\]]* \] | \[\^\w+\] )  # a link's address, or a footnote
    | (?P<opening> !?\[ (?! [^\[\]]* \] (?![(\[]) ) )  # the start of a link, but not of [sic]
    | (?P<emphasis> (?<!\*)\*++(?=\S) | (?<=\S)\*+ | ~~ | (?<!\w)[_`]+ | [_`]++(?!\w) )
    | <[A-Za-z/!][^<>]*> | <[\d:.]+> | \{[^{}\s]*\}  # a tag or a placeholder
    | \\?\| | \s\#+\s*$ | \\$  # a table's bar, a heading's end, a line break""",
    re.VERBOSE,
)


@dataclass
class Blocks:
    """Follows a document through the blocks that span lines and hold no prose, such as fenced code."""

    is_markdown: bool = False  # in other text, a line of --- or ~~~ is only a rule
    is_webvtt: bool = False
    at_start: bool = True
    end: str = ""  # inside a block: the pattern of its last line

    def holds(self, line: str) -> bool:
        """Whether the document's next line is in such a block."""
        if self.end:
            if re.search(self.end, line):
                self.end = ""
            return True
        fence = re.fullmatch(r"[\s>]*(`{3,}+|~{3,}+)[^`]*", line)
        if fence and (self.is_markdown or "`" in fence[1]):
            self.end = rf"^[\s>]*{fence[1]}+\s*$"
        elif self.is_markdown and self.at_start and line.rstrip() == "---":  # front matter
            self.end = r"^---\s*$"
        elif self.is_markdown and re.match(r"\s*(<!--|<pre|<script|<style)(?!.*(-->|</))", line):
            self.end = "-->|</(pre|script|style)>"
        elif (self.at_start and line.startswith("WEBVTT")) or (self.is_webvtt and not line):
            self.is_webvtt = True
            self.end = "-->"  # a cue's text follows its times; all else is names, notes and styles
        self.at_start = False
        return bool(self.end or (self.is_markdown and INDENTED_CODE.match(line)))


def split_markup(line: str) -> list[str]:
    """The line in parts, which are markup and prose by turns. The first and the last are markup."""
    start = LINE_START.match(line)
    assert start
    parts = [start[0]]
    at = start.end()
    space_before = emphasised = False
    for match in MARKUP.finditer(line, at):
        kind = match.lastgroup
        if kind == "emphasis":
            emphasised = not emphasised
            kind = "opening" if emphasised else "closing"
        space_after = kind in ("literal", "opening")
        prose = spaced(line[at : match.start()], space_before, space_after)
        parts += [prose, match[0]]
        space_before = kind in ("literal", "closing")
        at = match.end()
    return [*parts, spaced(line[at:], space_before, False), ""]


def spaced(prose: str, before: bool, after: bool) -> str:
    """Japanese puts no space beside a link or code, but its translation may need one."""
    if before and re.match(UNSPACED, prose):
        prose = f" {prose}"
    if after and re.match(UNSPACED, prose[-1:]):
        prose = f"{prose} "
    return prose


def split_sentences(text: str, language: str | None) -> list[str]:
    """Abbreviations are those of the language, or else of English. Every script's full stop counts."""
    import sentencex

    language = language_code(language or "") or language or "en"
    ordinal = r".*\b\d{1,3}\.\s*" if language in DOTTED_ORDINALS else r"\d+\.\s*"  # the latter as in "2. Stir."
    sentences = [""]
    for piece in sentencex.segment(language, text):
        before = sentences[-1][-200:]
        in_brackets = before.count("（") > before.count("）")  # sentencex loses count of nested ones
        if in_brackets or re.fullmatch(rf"\W*|{ordinal}", before) or re.fullmatch(r"\W*", piece):
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return [sentence.strip() for sentence in sentences]


def join_sentences(sentences: list[str]) -> str:
    """With a space between them, except after a Chinese or Japanese character."""
    return re.sub(f"(?<={CJK})\n", "", "\n".join(filter(None, sentences))).replace("\n", " ")


# ---- Repacked and 8-bit weights, for translating on a CPU ----


def accelerate_decoding(model: ARMT, int8: bool, device: Device) -> None:
    """For translating only: give every matrix a copy in the layout that the CPU's matmul library prefers."""
    if int8 and "fbgemm" not in torch.backends.quantized.supported_engines:
        return note("this CPU has no 8-bit matmul in PyTorch, so the model runs in float32")
    if not (int8 or onednn_computes(device.precision)):
        return
    dtype = torch.bfloat16 if device.precision == "bf16" else torch.float32
    repack: Callable = Int8Linear if int8 else functools.partial(PackedLinear, dtype=dtype)
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and isinstance(module.weight, nn.Parameter):
            model.set_submodule(name, repack(module))
    head = nn.Linear(1, 1, bias=False, device="meta")
    head.weight = model.emb.get_parameter("weight")
    packed_head = repack(head)
    model.project = lambda x, weight: packed_head(x) if weight is head.weight else F.linear(x, weight)


def onednn_computes(precision: str) -> bool:
    if precision == "fp16" or torch.backends.cpu.get_cpu_capability() != "AVX512":  # with AVX2, it is the slower
        return False
    return precision == "fp32" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedLinear(nn.Linear):
    """A frozen nn.Linear, computed by oneDNN."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        vars(self).update(vars(layer))  # its weight, bias and hooks
        self.dtype = dtype
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype), 128)
        self.bias_O = None if layer.bias is None else layer.bias.data.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.packed, self.bias_O, "none", [], "")


def row_maxima(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)


def quantise(weight_OI: Tensor) -> tuple[Tensor, Tensor]:
    """For an export: 8-bit weights, and the scale of each row."""
    scale_O1 = row_maxima(weight_OI) / 127
    return (weight_OI / scale_O1).round_().to(torch.int8), scale_O1


class Int8Linear(nn.Linear):
    """A frozen nn.Linear, computed by FBGEMM in 8 bits. Each input row has its own scale, so none affects another."""

    def __init__(self, layer: nn.Linear) -> None:
        vars(self).update(vars(layer))  # its weight, bias and hooks
        levels = 127 if torch.cpu._is_vnni_supported() else 63  # without VNNI, sums of 8-bit products can overflow
        scale_O = row_maxima(layer.weight)[:, 0] / levels
        zero_point_O = torch.zeros_like(scale_O).long()
        with warnings.catch_warnings(action="ignore"):  # PyTorch says that it will move these operators elsewhere
            weight = torch.quantize_per_channel(layer.weight, scale_O, zero_point_O, 0, torch.qint8)
            self.packed = torch.ops.quantized.linear_prepack(weight, None)
        self.matmul = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default.op

    def forward(self, x: Tensor) -> Tensor:
        maxima = row_maxima(x)
        y = self.matmul(x / maxima, 1 / 127, 128, self.packed)  # the scale and zero point that fit [-1, 1]
        bias_O = self.bias
        return y.mul_(maxima) if bias_O is None else torch.addcmul(bias_O, y, maxima, out=y)


# ---- Reading files of pairs ----

MAX_LINE = 1 << 20  # characters
TOO_LONG = f"a line or sentence is longer than {MAX_LINE:,} characters; split it"
Row = tuple[str, dict[str, object]]  # a place (FILE:LINE), and the cells by column name
LANGUAGES = """ar ara arabic, cs ces czech, da dan danish, de deu german, el ell greek, en eng english, es spa spanish,
fi fin finnish, fr fra french, he heb hebrew, hi hin hindi, hu hun hungarian, id ind indonesian, it ita italian,
ja jpn japanese, ko kor korean, nl nld dutch, no nor norwegian, pl pol polish, pt por portuguese, ro ron romanian,
ru rus russian, sv swe swedish, sw swa swahili, th tha thai, tr tur turkish, uk ukr ukrainian, vi vie vietnamese,
zh zho chinese"""
LANGUAGE_CODES = {name: names.split()[0] for names in LANGUAGES.split(",") for name in names.split()}
ROLES = [  # the names of a source's and a target's column
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("quell", "ziel"),
    ("原文", "訳文"),
]
COLUMN_NAMES = {*LANGUAGE_CODES, *itertools.chain(*ROLES), "text", "translation", "translated", "original"}


def read_pairs(cfg: Config, spec: str) -> Iterator[Pair]:
    """The pairs in 'SRC,TGT' or in one file. Empty ones come too, to be counted."""
    columns, rows = open_rows(cfg, spec)
    for place, row in rows:
        yield cell_text(place, row.get(columns[0])), cell_text(place, row.get(columns[1]))


def open_rows(cfg: Config, spec: str) -> tuple[list[str], Iterator[Row]]:
    """The source's and the target's column, and the rows. A file's suffix gives its format."""
    wanted = [name.strip() for name in cfg.columns.split(",")] if cfg.columns else []
    if len(wanted) not in (0, 2):
        raise UserError(f"--columns {cfg.columns}: give two columns, as in --columns ja,en or --columns 2,4")
    path, *more = files_in(spec)
    if more:
        return ["1", "2"], read_aligned(path, more[0], cfg.encoding)
    if common.suffix_of(path) in (".jsonl", ".ndjson", ".json", ".parquet"):
        rows = read_records(path, cfg.encoding, wanted)
    elif common.suffix_of(path) == ".tmx":
        tmx = common.extra("formats.tmx")
        units = tmx.read_units(path, cfg.encoding, [name.lower() for name in wanted], MAX_LINE)
        rows = ((f"{path}: unit {number}", texts) for number, texts in enumerate(units, 1))
    else:
        cells = read_csv(path, cfg.encoding) if common.suffix_of(path) == ".csv" else read_tsv(path, cfg.encoding)
        rows = name_cells(path, cells, wanted)

    first_rows = next(chunks_of(rows, 100), [])
    if not first_rows:
        return ["1", "2"], rows
    columns = choose_columns(path, [row for _, row in first_rows], wanted)
    if not wanted:
        fullest = max((row for _, row in first_rows), key=len)
        example = " -> ".join(f"{fullest.get(column)!r:.60}" for column in columns)
        note(f"{path}: of the columns {[*fullest]!s:.200} it reads {columns}, as in {example}; --columns changes that")
    return columns, itertools.chain(first_rows, rows)


def files_in(spec: str) -> list[Path]:
    is_one_file = os.path.exists(os.path.expanduser(spec))  # its name may have a comma
    names = [spec] if is_one_file else spec.split(",", 1)
    return [Path(os.path.expanduser(name)) for name in names]


def source_language(cfg: Config, spec: str) -> str | None:
    """From the suffix of the sources' file, as in train.de, or from the name of their column."""
    files = files_in(spec)
    columns, _ = open_rows(cfg, spec)
    return language_code(common.suffix_of(files[0])[1:] if len(files) == 2 else columns[0])


def language_code(name: str) -> str | None:
    """de for German, deu, de-AT or de. Other codes of two letters stand as they are."""
    word = key_word(name)
    return LANGUAGE_CODES.get(word, word if re.fullmatch("[a-z]{2}", word) else None)


def read_aligned(source: Path, target: Path, encoding: str | None) -> Iterator[Row]:
    lines = functools.partial(common.read_lines, encoding=encoding, limit=MAX_LINE)
    for number, pair in enumerate(itertools.zip_longest(lines(source), lines(target)), 1):
        if None not in pair:
            yield f"{source}:{number}", {"1": pair[0], "2": pair[1]}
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
        raise UserError(f"{place}: {TOO_LONG}")
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def choose_columns(path: Path, first_rows: list[dict[str, object]], wanted: list[str]) -> list[str]:
    """The source's and the target's column: those of --columns, those that say so, or else the first two."""
    fullest_first = sorted(first_rows, key=len, reverse=True)
    names = list(dict.fromkeys(name for row in fullest_first for name in row))
    roles = next((roles for roles in ROLES if set(roles) <= set(map(key_word, names))), None)
    first_two_will_do = len(names) == 2 or (len(names) > 2 and names[0] == "1")
    if not (wanted or roles or first_two_will_do):
        raise UserError(f"{path}: has the columns [{', '.join(names)}]; name two with --columns SRC,TGT")
    columns = []
    for word in wanted or roles or names[:2]:
        found = [name for name in names if name.lower() == word.lower()]
        found = found or [name for name in names if key_word(name) == word.lower()]
        if not found and word.isdigit() and 0 < int(word) <= len(names):
            found = [names[int(word) - 1]]
        if len(found) != 1 or found[0] in columns:
            raise UserError(f"{path}: cannot take the column {word}; give --columns two of: {', '.join(names)}")
        columns += found
    for name in columns:
        cells = [str(row[name]).strip() for row in first_rows if row.get(name)]
        if not wanted and len(names) > 2 and cells and looks_like_labels(cells):
            raise UserError(f"{path}: column {name} looks like ids or labels, not text; give --columns SRC,TGT")
    return columns


def looks_like_labels(cells: list[str]) -> bool:
    """Ids, language codes, or one value throughout."""
    is_constant = len(cells) > 2 and len(set(cells)) == 1
    return is_constant or all(re.fullmatch(r"(?=.*\d)[!-~]{1,40}|[a-z]{2,3}([-_]\w+)*", cell) for cell in cells)


def key_word(name: str) -> str:
    """What a column's name says of it: en for en-US, source for `Source text`, english for `Text (English)`."""
    rest = re.sub(r"(text|sentence|segment|phrase|string)s?( in | ?\d)?", "", name.lower())
    return re.split("[-_(]", rest.strip(" -_()"))[0].strip() or "text"


def looks_like_header(cells: list[str]) -> bool:
    """It has two known names, or one beside others of its kind, as in `rw,en` and `Kinyarwanda,English`."""
    known = COLUMN_NAMES.intersection(key_word(cell) for cell in cells if cell.strip())
    if len(known) != 1:
        return len(known) > 1
    kind = r"([a-z]{2,3}|[A-Z]{2,3})([-_]\w+)?" if len(known.pop()) <= 3 else r"[\w ()-]{0,30}"
    return len(set(cells)) > 1 and all(re.fullmatch(kind, cell.strip()) for cell in cells)


def name_cells(path: Path, lines: Iterator[tuple[int, list[str]]], wanted: list[str]) -> Iterator[Row]:
    """Name a table's cells by its header, or by their numbers if it has none."""
    header: list[str] = []
    first_lines = next(chunks_of(lines, 5), [])
    rows = [set(cells) for _, cells in first_lines if len(cells) > 2]
    has_codes = len(rows) > 1 and set.intersection(*rows) & LANGUAGE_CODES.keys()  # in every row, as Tatoeba's have
    for number, cells in itertools.chain(first_lines, lines):
        filled = sum(bool(cell.strip()) for cell in cells)
        if filled and len(cells) < 2:
            raise UserError(f"{path}:{number}: 1 column; write a source, a tab or comma, and a target")
        if filled < (1 if header else 2):  # a blank line; or, at the top, a title or half a pair
            yield f"{path}:{number}", {}
            continue
        if not header:
            while not cells[-1].strip():  # a separator at the end of each line
                cells.pop()
            if not has_codes and (looks_like_header(cells) or not all(map(str.isdigit, wanted))):
                header = [cell.strip() or str(i) for i, cell in enumerate(cells, 1)]
                note(f"{path}:{number}: is taken as the header: {', '.join(header):.200}")
                continue
            header = [str(i) for i in range(1, len(cells) + 1)]
        if "".join(cells[len(header) :]).strip():
            problem = f"{len(cells)} columns, but the first line has {len(header)}"
            raise UserError(f"{path}:{number}: {problem}; remove the stray separator, or quote the cell")
        yield f"{path}:{number}", dict(zip(header, cells, strict=False))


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
            for i, cell in enumerate(cells):
                if '"' in cell:
                    cells[i] = cell.strip()[1:-1].replace('""', '"')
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


def read_records(path: Path, encoding: str | None, wanted: list[str]) -> Iterator[Row]:
    """JSON Lines or Parquet. Hugging Face's {"translation": {language: text}} is unwrapped."""
    columns = None
    if common.suffix_of(path) == ".parquet":  # its other columns may be large, so they are not read
        columns = ["translation"]
        _, first = next(common.read_records(path, None, columns), ("", None))
        if first and not isinstance(first.get("translation"), dict):
            columns = choose_columns(path, [first], wanted)
    for place, record in common.read_records(path, encoding, columns):
        if not isinstance(record, dict):
            raise UserError(f'{place}: not an object; write one like {{"ja": "...", "en": "..."}} on each line')
        translation = record.get("translation")
        yield place, translation if isinstance(translation, dict) else record


# ---- Stored runs ----


def upgrade(state: Json, save: Path) -> None:
    """A run of format 1 trained on any dev pairs that its sources held. Its best checkpoint is the one by chrF."""
    state["flags"]["train_on_held_out"] = True
    if best := state.get("best"):
        records = common.read_log(save.parent)
        scores = {record["step"]: -record["dev_chrf"] for record in records if "dev_chrf" in record}
        state["best_loss"] = scores.get(common.step_of(Path(best)))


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

    config = transformers.AutoConfig.for_model(
        "modernbert",
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        vocab_size=len(names),
        pad_token_id=0,
        bos_token_id=2,
        cls_token_id=2,
        eos_token_id=3,
        sep_token_id=3,
    )
    with torch.random.fork_rng([]):  # whether this is cached must not change the run
        torch.manual_seed(0)
        common.write(folder / "model.safetensors", transformers.AutoModel.from_config(config).state_dict())
    common.write(folder / "config.json", config.to_dict())  # save_pretrained would write only on rank 0


def make_demo(cfg: Config) -> None:
    """Resolve --data and --encoder to the demo's: two sources of numbers. Every 23rd number is never trained on."""
    reader = common.reader_settings(cfg, max_src=cfg.max_src, max_tgt=cfg.max_tgt)
    vars(reader).update(data=None, dev=None, columns="1,2", encoding="utf-8", train_on_held_out=False)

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
        places = dict(prepare=sources, dev=str(folder / "dev"), data=folder, encoder=str(folder))
        prepare(common.replace(reader, **places, init_from=None, enc_layers=0, overwrite=False))

    note("the demo's task is made up: numbers, from Japanese or digits into English")
    folder, _ = common.cached(cfg, ("demo", reader), build, settings=reader)
    for name, value in dict(data=folder, encoder=str(folder)).items():
        if name not in cfg.typed and re.search(r"^demo$|-[0-9a-f]{20}$", str(getattr(cfg, name))):  # or an older cache
            setattr(cfg, name, value)


def show_demo(cfg: Config) -> None:
    unseen = dict(map(spell, range(17, 1000, 138)))
    for japanese, result in zip(unseen, TrainedModel(cfg, cfg.out).translate(unseen), strict=True):
        correction = "" if result == unseen[japanese] else f"  (should be: {unseen[japanese]})"
        print(f"{japanese} -> {common.printable(result)}{correction}")


@common.user_errors("--max-tokens (and raise --accum), --beam or --enc-layers")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.translate:
        return translate_file(cfg)
    if cfg.score:
        scores = TrainedModel(cfg, common.model_path(cfg)).score(cfg.score)
        return common.print_result(scores)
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
        show_demo(cfg)


if __name__ == "__main__":
    main()
