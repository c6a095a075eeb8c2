"""Train ARMT, a translator: a pretrained encoder feeds a shallow autoregressive decoder.

    python train_armt.py --demo
    python train_armt.py --preset laptop --prepare mine=train.ja,train.en --dev dev.ja,dev.en
    python train_armt.py --preset laptop
    python train_armt.py --translate test.ja --beam 4 --reference test.en

Stage A trains around the frozen encoder; stage B trains that too. The manual is docs/armt.md.
"""

# Shapes: B batch, S source time, M memory (null tokens and source), T target time, C width, H heads, D head width,
# E encoder states, L decoder layers, V vocabulary, N target tokens, K beam

import array
import copy
import itertools
import json
import math
import os
import random
import re
import shutil
import sys
import tempfile
import textwrap
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import sentencepiece
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

# ---- Settings ----

QUICK = dict(quick_start=True, dropout=0.0, final_lr_frac=0.0)
PRESETS: dict[str, dict[str, Any]] = {
    "laptop": QUICK | dict(encoder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", enc_layers=6,
                           vocab_size=4000, join_cjk=True, max_src=128, max_tgt=128, ffn=768, bridge_hidden=512,
                           max_tokens=1000, steps=1500, stage_a=1500, lr=1e-3, warmup=100, eval_every=2000,
                           cache_encoder=True, train_enc_emb=False, enc_warmup=50),
    "demo": QUICK | dict(vocab_size=400, max_tgt=32, ffn=256, bridge_hidden=128, max_tokens=600, pool=2048, steps=700,
                         stage_a=100, lr=3e-3, warmup=30, enc_lr_mult=1.0, enc_warmup=30, eval_every=350),
}  # fmt: skip
SHAPE = ("enc_layers", "dec_layers", "ffn", "bridge", "bridge_hidden", "fusion", "null_tokens", "max_tgt")
UNK, BOS, EOS, PAD = 0, 1, 2, 3
MAX_LINE, HELD_OUT = 1 << 20, 500


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS)
    add = flags.add
    add("--max-steps-this-run", 0, "save and exit after this many steps of this process; 0 is never")
    add("--bf16", None, "1 is --precision auto, and 0 is --precision fp32", bool)
    flags.group("preparing data")
    add("--prepare", None, "write this source into --data, and exit", action="append", metavar="NAME=SRC,TGT|NAME=TSV")
    add("--dev", None, "the dev set (default: some pairs are held out)", metavar="SRC,TGT|TSV")
    add("--tgt-tokenizer", None, "a SentencePiece model for the target side (default: train one)", Path)
    add("--vocab-size", 16000, "at most this many pieces in the trained tokenizer", low=300, high=65536)
    add("--max-src", 512, "longer sources, in tokens, are dropped; or cut, when translating", low=4)
    add("--join-cjk", False, "remove spaces between Chinese or Japanese characters of the source")
    flags.group("data")
    add("--data", Path("data/armt"), "the prepared folder")
    add("--mix", None, "NAME:WEIGHT,... (default: every source, weighted by size)")
    add("--max-tokens", 16384, "budget of a micro-batch: rows times padded source and target length", low=1)
    add("--pool", 65536, "pairs that are drawn, sorted and cut into batches at a time", low=1)
    add("--eval-every", 2000, "optimizer steps between evaluations", low=1)
    add("--eval-n", 500, "dev pairs in an evaluation; 0 is all")
    flags.group("model")
    add("--encoder", "sbintuitions/modernbert-ja-310m", "any Hugging Face encoder: a hub id or folder")
    add("--enc-layers", 0, "keep only the encoder's first layers; 0 is all")
    add("--dec-layers", 2, "decoder layers", low=1)
    add("--ffn", 4096, "width of the decoder's SwiGLU", low=1)
    add("--bridge", "swiglu", "what follows the encoder's last state", choices=["swiglu", "mlp", "linear"])
    add("--bridge-hidden", 2048, "width inside the bridge", low=1)
    add("--fusion", True, "each decoder layer also mixes the encoder's other states")
    add("--null-tokens", 2, "learned vectors before every memory")
    add("--max-tgt", 512, "target positions; longer targets are dropped", low=2)
    add("--dropout", 0.1, "in the decoder", high=1)
    add("--init-emb", True, "start the target embeddings from --emb-table, if that is given")
    add("--emb-table", None, "a file whose tensor shared.weight has a row for each SentencePiece id", Path)
    add("--quick-start", False, "initial values that learn much sooner in a short run")
    add("--init-from", None, "start from the weights, sizes and tokenizers of this run", Path)
    flags.group("training")
    add("--steps", None, "optimizer steps; required unless a preset gives it", int, low=1)
    add("--stage-a", 2000, "steps with the encoder frozen")
    add("--accum --grad-accum", 1, "micro-batches in an optimizer step, on each rank", low=1)
    add("--lr", 3e-4, "peak learning rate")
    add("--warmup", 1000, "steps over which the rate rises")
    add("--final-lr-frac", 0.1, "the cosine ends at this fraction of the peak")
    add("--enc-lr-mult", 0.1, "the encoder's rate over the decoder's")
    add("--enc-warmup", 1000, "steps of stage B over which the encoder's rate rises")
    add("--train-enc-emb", True, "stage B also trains the encoder's token table, often most of its weights")
    add("--cache-encoder", False, "run the frozen encoder once, into --cache-dir; pays from the second epoch on")
    add("--smoothing", 0.1, "label smoothing", high=1)
    add("--wd --weight-decay", 0.01, "weight decay")
    add("--clip", 1.0, "limit on the gradient's norm", low=1e-9)
    flags.group("using the model")
    add("--translate", None, "translate each line of this file (- is stdin) with the model in --out, and exit", Path)
    add("--beam", 1, "beam width; 1 is greedy", low=1, high=257)
    add("--reference", None, "with --translate: score against this file", Path)
    flags.defaults |= {"seed": 20261005, "log_every": 50}
    cfg = flags.parse(argv)
    if cfg.bf16 is False and "precision" not in cfg.given:
        cfg.precision = "fp32"
    if cfg.demo and cfg.prepare and "data" not in cfg.given:
        raise UserError("--demo keeps its data in the cache; give --prepare a --data folder of its own")
    if not (cfg.steps or cfg.prepare or cfg.translate):
        raise UserError("the length of the run is not set; give --steps N or --preset laptop")
    return cfg


# ---- Data: tokenizers ----

CJK = "[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"


class SourceSide:
    """The encoder's config and tokenizer: from a save, which needs no network, or else from --encoder."""

    def __init__(self, cfg: Config, save: Path | None) -> None:
        if not (save or cfg.demo):
            note(f"opening the encoder {cfg.encoder}")
        import transformers

        self.save = save
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            if save:
                self.config = transformers.AutoConfig.for_model(**common.load(save / "encoder_config.json"))
                self.tokenizer = tokenizers.Tokenizer.from_file(str(save / "tokenizer.json"))
            else:
                self.config = transformers.AutoConfig.from_pretrained(cfg.encoder, trust_remote_code=False)
                loaded: Any = transformers.AutoTokenizer.from_pretrained(cfg.encoder, trust_remote_code=False)
                self.tokenizer = loaded.backend_tokenizer
                self.config.source_ids = {"pad": loaded.pad_token_id or 0, "unk": loaded.unk_token_id}
        except Exception as error:  # no network, no such model, a model that needs its own code, ...
            problem = f"cannot be downloaded, or opened with a fast tokenizer ({textwrap.shorten(str(error), 100)})"
            raise UserError(f"{save or cfg.encoder}: {problem}; name another --encoder, or --preset laptop") from None
        if self.config.is_encoder_decoder or max(1, cfg.enc_layers) > getattr(self.config, "num_hidden_layers", 0):
            raise UserError(f"{cfg.encoder}: not an encoder of {cfg.enc_layers or 1} layers or more; name another")
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.pad, self.unk = self.config.source_ids["pad"], self.config.source_ids["unk"]
        positions = getattr(self.config, "max_position_embeddings", 512)
        self.limit = min(cfg.max_src, positions - 2 * ("roberta" in self.config.model_type))  # its first two are taken
        self.checksum = zlib.crc32(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode())

    def encode(self, texts: Sequence[str], join_cjk: bool) -> list[list[int]]:
        texts = [re.sub(f"(?<={CJK}) +(?={CJK})", "", text) if join_cjk else text for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]


class TargetSide:
    """The SentencePiece model, and the map between its ids and the output layer's rows."""

    def __init__(self, model_file: Path, vocab: dict[str, Any] | None = None) -> None:
        try:
            self.source = model_file.read_bytes()
            self.pieces = sp = sentencepiece.SentencePieceProcessor(model_proto=self.source)
        except (OSError, RuntimeError):
            raise UserError(f"{model_file}: not a SentencePiece model; give one with --tgt-tokenizer") from None
        if (sp.unk_id(), sp.bos_id(), sp.eos_id(), sp.pad_id()) != (UNK, BOS, EOS, PAD) or len(sp) > 65536:
            raise UserError(f"{model_file}: needs UNK, BOS, EOS, PAD as ids 0 to 3, and under 65,537 ids; retrain it")
        ids = list(range(len(sp)))
        full: Any = {"dat_vocab": len(sp), "dat_ids": ids, "byte_piece_ids": list(filter(sp.is_byte, ids))}
        self.vocab: dict[str, Any] = vocab or full
        self.ids = np.array(self.vocab["dat_ids"])  # a row's piece; negative for a filler row
        self.rows = np.full(self.vocab["dat_vocab"], UNK)
        self.rows[self.ids[self.ids >= 0]] = np.flatnonzero(self.ids >= 0)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.pieces.encode(texts, add_bos=True, add_eos=True)

    def decode(self, rows: list[int]) -> str:
        """One line of valid text: bytes that spell no character are left out."""
        text = self.pieces.decode([int(piece) for piece in self.ids[rows] if piece > PAD])
        return " ".join(text.replace("\ufffd", "").split())

    def names(self) -> list[str]:
        return [self.pieces.id_to_piece(max(0, int(piece))) for piece in self.ids]


# ---- Data: preparing ----


def read_pairs(cfg: Config, spec: str) -> Iterator[tuple[str, str]]:
    """The pairs in 'SRC,TGT' or in one tab-separated file. Empty ones come too, so that they are counted."""
    paths = [Path(spec)] if os.path.exists(spec) else [Path(part).expanduser() for part in spec.split(",", 1)]
    files = [common.read_lines(path, cfg.encoding, MAX_LINE) for path in paths]
    if len(paths) == 1:
        for number, line in enumerate(files[0], 1):
            cells = [*line.rstrip().split("\t"), ""]
            if len(cells) > 3 or (line.strip() and "\t" not in line):
                raise UserError(f"{spec}:{number}: {len(cells) - 1} column(s); write a source, one tab, and a target")
            source, target = (re.sub(r'^"(.*"".*)"$', lambda m: m[1].replace('""', '"'), c.strip()) for c in cells[:2])
            yield source, target  # a spreadsheet's quoting is undone
        return
    lengths, surplus = [0, 0], False
    for pair in itertools.zip_longest(*files):
        lengths = [n + (line is not None) for n, line in zip(lengths, pair, strict=True)]
        if None in pair:  # blank lines at the end of the longer file do no harm
            surplus |= bool((pair[0] or pair[1] or "").strip())
        else:
            yield pair[0].strip(), pair[1].strip()
    if surplus:
        raise UserError(f"{paths[0]}: {lengths[0]:,} lines, but {paths[1]} has {lengths[1]:,}; align them line by line")


def encode_pairs(cfg: Config, name: str, spec: str, source: SourceSide, target: TargetSide) -> Iterator[Any]:
    """Corpus ids, target ids and target text of each usable pair."""
    tally: Counter[str] = Counter()
    pairs = read_pairs(cfg, spec)
    while group := list(itertools.islice(pairs, 4096)):
        whole = [pair for pair in group if all(pair)]
        tally["empty"] += len(group) - len(whole)
        sources, texts = source.encode([s for s, _ in whole], target.vocab["join_cjk"]), [t for _, t in whole]
        for src, tgt, text in zip(sources, target.encode(texts), texts, strict=True):
            fits = len(src) <= source.limit and len(tgt) - 1 <= cfg.max_tgt
            tally["kept" if fits else "long"] += 1
            tally["unknown"] += src.count(source.unk)
            tally["tokens"] += len(src) - 2
            if fits:
                yield src, tgt, text
    note(f"{name}: {tally['kept']:,} pairs; dropped {tally['empty']:,} empty and {tally['long']:,} over-long")
    if not tally["kept"]:
        raise UserError(f"{spec}: no usable pair; check the files, --max-src and --max-tgt")
    if (unknown := tally["unknown"] / max(1, tally["tokens"])) > 0.2:
        note(f"warning: {name}: {unknown:.0%} of the source is unknown to the encoder; choose another --encoder")


def train_tokenizer(cfg: Config, specs: list[str], pairs: int, path: Path) -> None:
    texts = (text for spec in specs for _, text in read_pairs(cfg, spec) if text)
    options: Any = dict(unk_id=UNK, bos_id=BOS, eos_id=EOS, pad_id=PAD, byte_fallback=True, hard_vocab_limit=False)
    with path.open("wb") as file:
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=itertools.islice(texts, 0, None, 1 + pairs // 500_000),
                model_writer=file,
                vocab_size=cfg.vocab_size,
                normalization_rule_name="identity",  # a translation keeps the punctuation of its references
                minloglevel=2,
                **options,
            )
        except RuntimeError as error:
            raise UserError(f"cannot train the target tokenizer ({error}); raise --vocab-size, or add text") from None


def choose_target(cfg: Config, specs: list[str], pairs: int, source: SourceSide, aside: Path) -> TargetSide:
    """The data folder's tokenizer. For a new folder it is given, inherited or trained, and written `aside`."""
    if (cfg.data / "vocab.json").exists():  # it stays, or the earlier sources would be lost
        note(f"{cfg.data} keeps its target tokenizer and its --join-cjk; another language pair needs another --data")
        return open_target(cfg, source)
    given = cfg.tgt_tokenizer or (source.save and source.save / "target.model")
    if not given:
        train_tokenizer(cfg, specs, pairs, aside / "target.model")
    target = TargetSide(given or aside / "target.model")
    target.vocab |= {"encoder": cfg.encoder, "encoder_tokenizer": source.checksum, "join_cjk": cfg.join_cjk}
    common.write(aside / "target.model", target.source)
    common.write(aside / "vocab.json", target.vocab)
    return target


def write_corpus(aside: Path, name: str, pairs: Iterator[Any], stride: int) -> list[dict[str, Any]]:
    """Write one source's files. With a stride, one pair in so many is returned for the dev set instead."""
    held, offsets = [], {"src": array.array("q", [0]), "tgt": array.array("q", [0])}
    with (aside / f"{name}.src.bin").open("wb") as src_file, (aside / f"{name}.tgt.bin").open("wb") as tgt_file:
        for number, (src, tgt, text) in enumerate(pairs):
            if stride and number % stride == 1:
                held.append({"src": src, "reference": text, "held_out_of": name})
                continue
            offsets["src"].append(offsets["src"][-1] + src_file.write(array.array("I", src)) // 4)
            offsets["tgt"].append(offsets["tgt"][-1] + tgt_file.write(array.array("H", tgt)) // 2)
    for side, values in offsets.items():
        np.save(aside / f"{name}.{side}.idx.npy", np.frombuffer(values, np.int64))
    return held


def prepare(cfg: Config) -> None:
    """Add the sources to the data folder. Nothing there changes until all of them are encoded."""
    specs = dict(item.partition("=")[::2] for item in cfg.prepare)
    if len(specs) < len(cfg.prepare) or not all(re.fullmatch(r"[\w.-]+", name) and specs[name] for name in specs):
        raise UserError("--prepare: give NAME=SRC,TGT or NAME=pairs.tsv, each with its own name of letters and digits")
    pairs = 0
    for spec in specs.values():
        if not (whole := sum(map(all, read_pairs(cfg, spec)))):
            raise UserError(f"{spec}: holds no whole pair; check the files")
        pairs += whole
    source = SourceSide(cfg, common.find_model(cfg.init_from, "last.pt").parent if cfg.init_from else None)
    cfg.data.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cfg.data / ".lock"), common.scratch_folder(cfg.data / ".prepare.tmp") as aside:
        target = choose_target(cfg, list(specs.values()), pairs, source, aside)
        dev = read_dev(cfg.data) if (cfg.data / "eval_dev.jsonl").exists() else []
        if cfg.dev and dev:
            note(f"--dev replaces {len(dev)} dev pairs; --prepare a source again to get its own back")
        if cfg.dev:
            dev = [{"src": s, "reference": t} for s, _, t in encode_pairs(cfg, "dev", cfg.dev, source, target)]
        holding = {row.get("held_out_of") for row in dev} if dev else set(specs)  # a later source leaves dev alone
        dev = [row for row in dev if row.get("held_out_of") not in specs]
        for name, spec in specs.items():
            if (cfg.data / f"{name}.src.idx.npy").exists():
                note(f"warning: this replaces the source {name} in {cfg.data}; another NAME would add to it")
            stride = max(20, pairs // HELD_OUT) if name in holding else 0
            dev += write_corpus(aside, name, encode_pairs(cfg, name, spec, source, target), stride)
        if holding & set(specs):
            random.Random(0).shuffle(dev)  # so that the first --eval-n come from every source
            note(f"{len(dev):,} of those pairs are held out as the dev set")
        common.write(aside / "eval_dev.jsonl", "".join(json.dumps(row) + "\n" for row in dev).encode())

        for name in specs:  # a source exists once its last file does
            common.remove(cfg.data / f"{name}.src.idx.npy")
        for path in sorted(aside.iterdir(), key=lambda path: (path.name.endswith(".src.idx.npy"), path.name)):
            common.sync(path)
            path.replace(cfg.data / path.name)


# ---- Data: reading and sampling ----


def open_target(cfg: Config, source: SourceSide) -> TargetSide:
    vocab = {"join_cjk": False} | common.load(cfg.data / "vocab.json", "dat_vocab", "dat_ids")
    if vocab.get("encoder_tokenizer", source.checksum) != source.checksum:
        problem = f"was prepared for the tokenizer of {vocab['encoder']}, not of {cfg.encoder}"
        raise UserError(f"{cfg.data}: {problem}; give that --encoder, or prepare another --data folder")
    own = cfg.data / "target.model"
    if own.exists() and cfg.tgt_tokenizer and cfg.tgt_tokenizer.read_bytes() != own.read_bytes():
        raise UserError(f"{cfg.data}: was prepared with another --tgt-tokenizer; leave it out, or use another --data")
    return TargetSide(cfg.tgt_tokenizer or own, vocab)


def read_dev(data: Path) -> list[dict[str, Any]]:
    return [row for _, row in common.read_jsonl(data / "eval_dev.jsonl", None, src=list, reference=str)]


class Corpus:
    """One prepared source, memory-mapped, without the pairs that this model has too few positions for."""

    def __init__(self, data: Path, name: str, max_src: int, max_tgt: int) -> None:
        self.name, self.states = name, np.zeros(0)
        self.files = [data / f"{name}.{part}" for part in ("src.bin", "tgt.bin", "src.idx.npy", "tgt.idx.npy")]
        try:
            self.src = np.asarray(np.memmap(self.files[0], np.uint32, "r"))  # a plain array slices faster
            self.tgt = np.asarray(np.memmap(self.files[1], np.uint16, "r"))
            src_at, tgt_at = np.load(self.files[2]), np.load(self.files[3])
            if (src_at[-1], tgt_at[-1], len(src_at)) != (len(self.src), len(self.tgt), len(tgt_at)):
                raise ValueError("its files disagree")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{data}: source {name} is missing or damaged ({error}); --prepare it") from None
        fits = (np.diff(src_at) <= max_src) & (np.diff(tgt_at) - 1 <= max_tgt)
        self.src_at, self.src_len = src_at[:-1][fits], np.diff(src_at)[fits]
        self.tgt_at, self.tgt_len = tgt_at[:-1][fits], np.diff(tgt_at)[fits]
        self.n = len(self.src_at)
        if not self.n:
            raise UserError(f"{data}: every pair of {name} is too long; raise --max-src or --max-tgt")
        if not fits.all():
            note(f"{name}: dropped {len(fits) - self.n:,} pair(s) over --max-src {max_src} or --max-tgt {max_tgt}")


def open_corpora(cfg: Config, max_src: int) -> tuple[list[Corpus], list[float]]:
    known = sorted(path.name.removesuffix(".src.idx.npy") for path in cfg.data.glob("*.src.idx.npy"))
    mix = dict(item.strip().partition(":")[::2] for item in cfg.mix.split(",")) if cfg.mix else dict.fromkeys(known, "")
    if not mix or not all(name in known and re.fullmatch(r"(\d*\.?\d+(e-?\d)?)?", w) for name, w in mix.items()):
        raise UserError(f"--mix {cfg.mix}: give NAME:WEIGHT,... from the sources in {cfg.data}: {', '.join(known)}")
    corpora = [Corpus(cfg.data, name, max_src, cfg.max_tgt) for name in mix]
    weights = [float(mix[c.name] or 1) if cfg.mix else c.n for c in corpora]
    if not sum(weights):
        raise UserError(f"--mix {cfg.mix}: every weight is 0; raise one")
    for c in corpora:
        if alone := int((c.src_len + c.tgt_len > cfg.max_tokens).sum()):
            note(f"{c.name}: {alone:,} pair(s) are over --max-tokens {cfg.max_tokens}, and each is a batch by itself")
    return corpora, weights


class Sampler:
    """Draws a pool of pairs by the mix, sorts it by length, cuts it by the token budget, and deals the batches.

    A batch has a row (source, pair, source length, target length) for each pair. The state is the pool's start and
    the count of batches dealt from it, so a resume rebuilds one pool and replays nothing.
    """

    def __init__(self, corpora: list[Corpus], weights: list[float], seed: int, max_tokens: int, pool: int) -> None:
        self.corpora, self.odds = corpora, np.array(weights, np.float64) / sum(weights)
        self.seed, self.max_tokens, self.pool = seed, max_tokens, pool
        self.rng, self.orders = np.random.default_rng(seed), dict[int, tuple[int, np.ndarray]]()
        self.epoch, self.pos = [0] * len(corpora), [0] * len(corpora)
        self.refill()

    def walk(self, k: int, count: int) -> np.ndarray:
        """The next pairs of source k. Each of its epochs has a permutation of its own."""
        parts, n = [np.zeros(0, np.int64)], self.corpora[k].n
        while count:
            if self.pos[k] >= n:
                self.epoch[k], self.pos[k] = self.epoch[k] + 1, 0
            if k not in self.orders or self.orders[k][0] != self.epoch[k]:
                self.orders[k] = self.epoch[k], np.random.default_rng([self.seed, k, self.epoch[k]]).permutation(n)
            parts.append(self.orders[k][1][self.pos[k] : self.pos[k] + count])
            self.pos[k], count = self.pos[k] + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def refill(self) -> None:
        self.start = copy.deepcopy({"rng": self.rng.bit_generator.state, "epoch": self.epoch, "pos": self.pos})
        picks, rows = self.rng.choice(len(self.corpora), self.pool, p=self.odds), np.zeros((self.pool, 4), np.int64)
        for k, corpus in enumerate(self.corpora):
            pairs = self.walk(k, int((picks == k).sum()))
            rows[picks == k] = np.c_[np.full_like(pairs, k), pairs, corpus.src_len[pairs], corpus.tgt_len[pairs]]
        rows = rows[np.lexsort((rows[:, 3], rows[:, 2]))]
        batches = []
        while len(rows):
            ahead = rows[: self.max_tokens // max(1, rows[0, 2] + rows[0, 3])]  # no more than these can fit
            padded = np.arange(1, len(ahead) + 1) * (ahead[:, 2] + np.maximum.accumulate(ahead[:, 3]))
            size = max(1, int((padded <= self.max_tokens).sum()))
            batches.append(rows[:size])
            rows = rows[size:]
        self.batches, self.consumed = [batches[i] for i in self.rng.permutation(len(batches))], 0

    def __next__(self) -> np.ndarray:
        if self.consumed >= len(self.batches):
            self.refill()
        self.consumed += 1
        return self.batches[self.consumed - 1]

    def state_dict(self) -> dict[str, Any]:
        return {"pool_state": self.start, "consumed": self.consumed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        start = copy.deepcopy(state["pool_state"])
        self.rng.bit_generator.state, self.epoch, self.pos = start["rng"], start["epoch"], start["pos"]
        self.refill()
        self.consumed = state["consumed"]


class Batch(NamedTuple):
    src_BS: Tensor
    mask_BS: Tensor
    tgt_BT: Tensor
    scored_N: Tensor  # which of the flattened targets are not padding; found on the host, so that a GPU never waits
    states_BSEC: Tensor | None = None  # the frozen encoder's, in float16, if they are cached


def pad(rows: Sequence[Any], value: int) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows))), value, np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded


def collate(srcs: Sequence[Any], tgts: Sequence[Any], source: SourceSide, target: TargetSide, device: Device) -> Batch:
    src_BS, tgt_BT = pad(srcs, -1), pad([target.rows[tgt] for tgt in tgts], PAD)
    parts = np.where(src_BS < 0, source.pad, src_BS), src_BS >= 0, tgt_BT, np.flatnonzero(tgt_BT[:, 1:] != PAD)
    return Batch(*map(device.put, parts))


def fetch_batch(
    rows: np.ndarray, corpora: list[Corpus], source: SourceSide, target: TargetSide, device: Device, frozen: bool
) -> Batch:
    """The pairs that the sampler dealt; with their cached states, while the encoder is frozen."""
    srcs = [corpora[k].src[corpora[k].src_at[i] :][:S] for k, i, S, _ in rows]
    tgts = [corpora[k].tgt[corpora[k].tgt_at[i] :][:T] for k, i, _, T in rows]
    batch = collate(srcs, tgts, source, target, device)
    if not (frozen and corpora[0].states.size):
        return batch
    states_BSEC = np.zeros((*batch.src_BS.shape, *corpora[0].states.shape[1:]), np.float16)
    for row_SEC, (k, i, S, _) in zip(states_BSEC, rows, strict=True):
        row_SEC[:S] = corpora[k].states[corpora[k].src_at[i] :][:S]
    return batch._replace(states_BSEC=device.put(states_BSEC))


# ---- Model ----


def norm(C: int) -> nn.RMSNorm:
    return nn.RMSNorm(C, eps=1e-6)


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class SwiGLU(nn.Module):
    def __init__(self, C: int, hidden: int, out_std: float = 0.02) -> None:
        super().__init__()
        self.gate_up, self.down = linear(C, 2 * hidden), linear(hidden, C, out_std)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Fusion(nn.Module):
    """For each decoder layer, its own mix of the encoder's earlier states."""

    def __init__(self, C: int, states: int, layers: int) -> None:
        super().__init__()
        self.norms, self.wo = nn.ModuleList(norm(C) for _ in range(states)), linear(C, C)
        self.logits, self.gamma = nn.Parameter(torch.zeros(layers, states)), nn.Parameter(torch.zeros(layers, C))

    def forward(self, unit_EBSC: Tensor) -> Tensor:
        gains_EC = torch.stack([each.weight for each in self.norms])  # type: ignore[misc]
        mixed_LBSC = torch.tensordot(self.logits.softmax(1), unit_EBSC * gains_EC[:, None, None], dims=1)
        return self.wo(mixed_LBSC) * self.gamma[:, None, None]


class DecoderLayer(nn.Module):
    def __init__(self, C: int, cfg: Config) -> None:
        super().__init__()
        out_std = 0.02 / math.sqrt(2 * cfg.dec_layers)
        self.heads = next(H for H in range(max(1, C // 64), 0, -1) if C % H == 0)
        self.n1, self.qkv, self.o1 = norm(C), linear(C, 3 * C), linear(C, C, out_std)
        self.n2, self.q2, self.kv2, self.o2 = norm(C), linear(C, C), linear(C, 2 * C), linear(C, C, out_std)
        self.n3, self.ffn, self.drop = norm(C), SwiGLU(C, cfg.ffn, out_std), nn.Dropout(cfg.dropout)

    def split(self, x_BTC: Tensor, parts: int) -> Tensor:
        return x_BTC.unflatten(2, (parts, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(
        self, x_BTC: Tensor, kv_2BHMD: Tensor, mask_BM: Tensor, past_2BHTD: Tensor | None
    ) -> tuple[Tensor, Any]:
        """With `past`, x is one new position, and the second result is the keys and values of all so far."""
        q_BHTD, k_BHTD, v_BHTD = self.split(self.qkv(self.n1(x_BTC)), 3)
        if past_2BHTD is not None:
            k_BHTD, v_BHTD = past_2BHTD = torch.cat([past_2BHTD, torch.stack([k_BHTD, v_BHTD])], dim=3)
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, is_causal=past_2BHTD is None)
        x_BTC = x_BTC + self.drop(self.o1(mixed_BHTD.transpose(1, 2).flatten(2)))
        # A sentence's beams ask its one memory together, as if they were positions.
        q_BHTD = self.split(self.q2(self.n2(x_BTC)).reshape(len(mask_BM), -1, x_BTC.shape[2]), 1).squeeze(0)
        k_BHMD, v_BHMD = kv_2BHMD
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHMD, v_BHMD, mask_BM[:, None, None])
        x_BTC = x_BTC + self.drop(self.o2(mixed_BHTD.transpose(1, 2).reshape(x_BTC.shape)))
        return x_BTC + self.drop(self.ffn(self.n3(x_BTC))), past_2BHTD


class ARMT(nn.Module):
    def __init__(self, cfg: Config, encoder: Any, vocab: int) -> None:
        super().__init__()
        self.encoder, C, hidden = encoder, encoder.config.hidden_size, cfg.bridge_hidden
        middle: nn.Module = SwiGLU(C, hidden) if cfg.bridge == "swiglu" else linear(C, C)
        if cfg.bridge == "mlp":
            middle = nn.Sequential(linear(C, hidden), nn.GELU(), linear(hidden, C))
        self.bridge = nn.Sequential(norm(C), middle, norm(C))
        self.fusion = Fusion(C, encoder.config.num_hidden_layers, cfg.dec_layers) if cfg.fusion else None
        self.null = nn.Parameter(0.02 * torch.randn(cfg.null_tokens, C))
        self.emb, self.pos, self.drop = nn.Embedding(vocab, C), nn.Embedding(cfg.max_tgt, C), nn.Dropout(cfg.dropout)
        self.layers: Any = nn.ModuleList(DecoderLayer(C, cfg) for _ in range(cfg.dec_layers))
        self.norm = norm(C)
        nn.init.normal_(self.emb.weight, std=C**-0.5)
        nn.init.normal_(self.pos.weight, std=0.02)

    def encode(self, src_BS: Tensor, mask_BS: Tensor, frozen: bool) -> Tensor:
        """The encoder's states, the last one last, at unit size (raw, some reach 39,000) and without gains."""
        self.encoder.train(self.training and not frozen)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            out = self.encoder(input_ids=src_BS, attention_mask=mask_BS, output_hidden_states=self.fusion is not None)
            states_EBSC = torch.stack([*(out.hidden_states or ())[:-1], out.last_hidden_state]).float()
            return F.rms_norm(states_EBSC, states_EBSC.shape[-1:], eps=1e-6)

    def memories(self, batch: Batch, frozen: bool = True) -> tuple[list[Tensor], Tensor]:
        """Each decoder layer's keys and values for the source, and which of them are not padding."""
        if batch.states_BSEC is None:
            unit_EBSC = self.encode(batch.src_BS, batch.mask_BS, frozen)
        else:
            unit_EBSC = batch.states_BSEC.permute(2, 0, 1, 3).contiguous().float()
        earlier_EBSC, last_BSC = unit_EBSC.split([len(unit_EBSC) - 1, 1])
        first_norm, middle, last_norm = self.bridge
        base_BSC = last_norm(middle(last_BSC.squeeze(0) * first_norm.weight).float())  # it has unit size already
        memories = base_BSC + self.fusion(earlier_EBSC) if self.fusion else [base_BSC] * len(self.layers)
        null_BMC = self.null.expand(len(base_BSC), -1, -1)
        pairs = zip(self.layers, memories, strict=True)
        keys_values = [layer.split(layer.kv2(torch.cat([null_BMC, memory], dim=1)), 2) for layer, memory in pairs]
        return keys_values, F.pad(batch.mask_BS, (len(self.null), 0), value=True)

    def decode(self, ids_BT: Tensor, memories: list[Tensor], mask_BM: Tensor, past: list[Any] | None = None) -> Tensor:
        start = past[0].shape[3] if past else 0
        x_BTC = self.emb(ids_BT) * math.sqrt(self.emb.embedding_dim) + self.pos.weight[start : start + ids_BT.shape[1]]
        x_BTC, past = self.drop(x_BTC), past or [None] * len(self.layers)
        for i, layer in enumerate(self.layers):
            x_BTC, past[i] = layer(x_BTC, memories[i], mask_BM, past[i])
        return self.norm(x_BTC)

    def loss(self, batch: Batch, memories: list[Tensor], mask_BM: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        """The label-smoothed loss and the plain NLL, each a mean over the target tokens."""
        hidden_NC = self.decode(batch.tgt_BT[:, :-1], memories, mask_BM).flatten(0, 1).index_select(0, batch.scored_N)
        targets_N = batch.tgt_BT[:, 1:].flatten()[batch.scored_N]
        log_odds_NV = F.linear(hidden_NC, self.emb.weight).float().log_softmax(1)
        nll = F.nll_loss(log_odds_NV, targets_N)
        return nll - smoothing * (nll + log_odds_NV.sum() / log_odds_NV.numel()), nll


def build_model(cfg: Config, source: SourceSide, vocab: int, pretrained: bool) -> ARMT:
    import transformers.masking_utils

    # It would look whether each mask hides anything, and a GPU would wait for every look.
    vars(transformers.masking_utils)["_ignore_bidirectional_mask_sdpa"] = lambda *_, **__: False
    config = source.config
    config.num_hidden_layers = cfg.enc_layers or config.num_hidden_layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}  # 16-bit weights ruin ModernBERT
    if not pretrained:
        return ARMT(cfg, transformers.AutoModel.from_config(config, **options), vocab)
    try:
        encoder = transformers.AutoModel.from_pretrained(cfg.encoder, config=config, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"{cfg.encoder}: its weights cannot be loaded ({error}); name another --encoder") from None
    return ARMT(cfg, encoder, vocab)


def quick_start(model: ARMT, source: SourceSide, target: TargetSide) -> None:
    """First values with which the untrained model already says the source's words, as far as the encoder knows them."""
    emb_VC, table = model.emb.weight, model.encoder.get_input_embeddings().weight
    names = [name.replace("▁", " ") for name in target.names()]
    spellings = source.tokenizer.encode_batch(names, add_special_tokens=False)
    rows = [i for i, each in enumerate(spellings) if i > PAD and each.ids and source.unk not in each.ids]
    if rows and table.shape[1] == emb_VC.shape[1]:  # a piece starts as the mean of its spelling's rows
        means = torch.stack([table[spellings[i].ids].mean(0) for i in rows])
        emb_VC[rows] = F.normalize(means - means.mean(0), dim=1)
    sign_C = torch.ones(emb_VC.shape[1])
    sign_C[::2] = -1  # or, the head being tied, each token starts out predicting itself
    emb_VC *= 0.4  # AdamW's steps have one size, so a smaller table learns sooner; the gain makes up for it
    model.norm.weight.copy_(sign_C / 0.4)
    nn.init.normal_(model.pos.weight, std=0.25)
    if model.fusion:  # the encoder's states pass unchanged through the fusion and the cross-attention to the head
        model.fusion.gamma.fill_(1)
        model.fusion.wo.weight.diagonal().add_(1)
        for layer in model.layers:
            layer.kv2.weight[len(sign_C) :].diagonal().add_(0.5)
            layer.o2.weight.diagonal().add_(0.5 * sign_C)


@torch.no_grad()
def initialise(cfg: Config, model: ARMT, source: SourceSide, target: TargetSide) -> None:
    """The optional first values of a fresh model."""
    emb_VC = model.emb.weight
    if cfg.quick_start:
        quick_start(model, source, target)
    if cfg.init_emb and cfg.emb_table:
        table = common.load(cfg.emb_table)
        table = table.get("model", table).get("shared.weight") if isinstance(table, dict) else table
        if not isinstance(table, Tensor) or table.shape[1:] != emb_VC.shape[1:] or len(table) <= target.ids.max():
            raise UserError(f"{cfg.emb_table}: no shared.weight of {len(target.rows)} x {emb_VC.shape[1]}; add it")
        pieces_V = torch.from_numpy(target.ids)
        emb_VC[pieces_V >= 0] = table[pieces_V[pieces_V >= 0]].float()


def cache_states(cfg: Config, model: ARMT, corpus: Corpus, source: SourceSide, device: Device) -> np.ndarray:
    """The frozen encoder's states for every source token of the corpus, in float16, memory-mapped."""
    shape = (len(corpus.src), 1 + cfg.fusion * source.config.num_hidden_layers, source.config.hidden_size)

    def build(folder: Path) -> None:
        if 2 * math.prod(shape) > shutil.disk_usage(folder).free:
            raise UserError(f"{cfg.cache_dir}: no room for {math.prod(shape) / 2**29:.0f} GiB; add --cache-encoder 0")
        common.show(f"{corpus.name}: caching {math.prod(shape) / 2**29:.1f} GiB of encoder states")
        with (folder / "states.bin").open("wb") as file:
            file.truncate(2 * math.prod(shape))
            for S in np.unique(corpus.src_len):  # sources of one length need no padding
                starts = corpus.src_at[corpus.src_len == S]
                for starts_B in np.array_split(starts, math.ceil(len(starts) / max(1, 2048 // S))):
                    src_BS = device.put(corpus.src[starts_B[:, None] + np.arange(S)].astype(np.int64))
                    with device.autocast():
                        unit_EBSC = model.encode(src_BS, torch.ones_like(src_BS), frozen=True)
                    for at, row_SEC in zip(starts_B, unit_EBSC.half().permute(1, 2, 0, 3).cpu(), strict=True):
                        file.seek(2 * at * shape[1] * shape[2])
                        file.write(row_SEC.contiguous().numpy().data)

    weights = [zlib.crc32(p.detach().cpu().numpy().data) for p in model.encoder.parameters()]
    folder, _ = common.cached(cfg, corpus.files, (weights, shape, source.limit, cfg.max_tgt, device.precision), build)
    return np.asarray(np.memmap(folder / "states.bin", np.float16, "r", shape=shape))


# ---- Using the model ----


@torch.no_grad()
def search(model: ARMT, memories: list[Tensor], mask_BM: Tensor, target: TargetSide, K: int) -> list[list[int]]:
    """Beam search; the best mean log-probability wins. A sentence leaves the batch when its K beams have ended."""
    B, where = len(mask_BM), mask_BM.device
    limit_B = (3 * (mask_BM.sum(1) - len(model.null)) + 10).clamp(max=model.pos.num_embeddings)
    banned_V = torch.from_numpy(np.where((target.ids > PAD) | (target.ids == EOS), 0, -np.inf)).float().to(where)
    ids_BKT, score_BK = torch.full((B, 1, 1), BOS, device=where), torch.zeros(B, 1, device=where)
    ended_BK, number_B = torch.zeros(B, 1, dtype=torch.bool, device=where), torch.arange(B, device=where)
    memories, past = [kv.contiguous() for kv in memories], [kv[:, :, :, :0] for kv in memories]
    results: dict[int, list[int]] = {}
    while B:
        hidden_BKC = model.decode(ids_BKT[:, :, -1].reshape(-1, 1), memories, mask_BM, past).view(*score_BK.shape, -1)
        log_odds_BKV = F.linear(hidden_BKC, model.emb.weight).float().add_(banned_V).log_softmax(2)
        log_odds_BKK, next_BKK = log_odds_BKV.topk(min(K, len(banned_V)), dim=2)
        log_odds_BKK[ended_BK], next_BKK[ended_BK] = -math.inf, PAD  # an ended beam goes on once, free, with padding
        log_odds_BKK[:, :, 0].masked_fill_(ended_BK, 0)
        score_BK, choice_BK = (score_BK[:, :, None] + log_odds_BKK).flatten(1).topk(next_BKK.shape[2], dim=1)
        parent_BK = choice_BK // next_BKK.shape[2] + ended_BK.shape[1] * torch.arange(B, device=where)[:, None]
        next_BK = next_BKK.flatten(1).gather(1, choice_BK)
        ids_BKT = torch.cat([ids_BKT.flatten(0, 1)[parent_BK], next_BK[:, :, None]], dim=2)
        ended_BK = (next_BK == EOS) | (next_BK == PAD)
        done_B = ended_BK.all(1) | (ids_BKT.shape[2] > limit_B)
        if done_B.any():
            best_B = (score_BK / (ids_BKT[:, :, 1:] != PAD).sum(2)).argmax(1)
            results |= zip(number_B[done_B].tolist(), ids_BKT[done_B, best_B[done_B]].tolist(), strict=True)
            state = ids_BKT, score_BK, ended_BK, parent_BK, number_B, limit_B, mask_BM
            ids_BKT, score_BK, ended_BK, parent_BK, number_B, limit_B, mask_BM = (each[~done_B] for each in state)
            memories, B = [kv[:, ~done_B] for kv in memories], len(number_B)
        past = [kv.index_select(1, parent_BK.flatten()) for kv in past]
    return [results[number] for number in sorted(results)]


def by_length(srcs: Sequence[Any], budget: int, rows: float = math.inf) -> list[list[int]]:
    """The numbers of the sources, in batches of like length, with at most so many padded tokens and rows."""
    batches: list[list[int]] = []
    for i in sorted(range(len(srcs)), key=lambda i: -len(srcs[i])):
        if not batches or len(batches[-1]) + 1 > min(rows, budget / len(srcs[batches[-1][0]])):
            batches.append([])
        batches[-1].append(i)
    return batches


def search_all(
    model: ARMT, srcs: Sequence[Any], source: SourceSide, target: TargetSide, device: Device, K: int
) -> list[list[int]]:
    """The best ids for each source. A CPU takes several batches at once, as one is too little to share among cores."""

    @torch.no_grad()
    def work(numbers: list[int]) -> Iterable[tuple[int, list[int]]]:
        batch = collate([srcs[i] for i in numbers], [[BOS]] * len(numbers), source, target, device)
        with device.autocast():
            return zip(numbers, search(model, *model.memories(batch), target, K), strict=True)

    cores, workers, rows = torch.get_num_threads(), 1, len(srcs)
    if device.type == "cpu" and srcs:  # equal shares of the cores, the memory and the sources
        workers = max(n for n in (1, 2, 3, 4) if cores % n == 0 and n <= len(srcs))
        turns = math.ceil(len(srcs) / (128 * workers))  # each worker takes so many batches, of at most 128 rows
        rows = math.ceil(len(srcs) / (turns * workers))
    batches = by_length(srcs, 4096 // max(workers, min(K, 2)), rows)
    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,)) as pool:
        try:
            found = sorted(itertools.chain.from_iterable((pool.map if workers > 1 else map)(work, batches)))
        except SystemExit as signalled:  # there is nothing to save, and a tidy exit would wait for the threads
            os._exit(int(signalled.code or 0))
    torch.set_num_threads(cores)
    return [ids for _, ids in found]


def open_run(cfg: Config, path: Path) -> tuple[dict[str, Any], SourceSide, TargetSide]:
    """A saved model's checkpoint and tokenizers. Its sizes replace those in `cfg`."""
    file = common.find_model(path, "*st.pt")  # best.pt where the save has one, else last.pt
    saved = common.load(file, "model", "cfg")
    for name in SHAPE:
        if name in cfg.given and getattr(cfg, name) != saved["cfg"][name]:
            raise UserError(f"{path}: its {name} is {saved['cfg'][name]}, not {getattr(cfg, name)}; drop that flag")
        setattr(cfg, name, saved["cfg"][name])
    cfg.encoder = saved["cfg"]["encoder"]
    target = TargetSide(file.with_name("target.model"), common.load(file.with_name("vocab.json")))
    return saved, SourceSide(cfg, file.parent), target


def open_model(cfg: Config, device: Device) -> tuple[ARMT, SourceSide, TargetSide]:
    cfg.given = cfg.given - set(SHAPE)  # so that the flags that trained it may stay on the command line
    saved, source, target = open_run(cfg, cfg.checkpoint or cfg.out)
    model = build_model(cfg, source, len(target.ids), pretrained=False)
    model.load_state_dict(saved["model"])
    return model.to(device.torch).eval(), source, target


def translate(cfg: Config, device: Device, lines: list[str]) -> list[str]:
    model, source, target = open_model(cfg, device)
    texts = list(dict.fromkeys(line.strip() for line in lines if line.strip()))
    srcs = source.encode(texts, target.vocab["join_cjk"])
    if cut := sum(len(src) > source.limit for src in srcs):
        note(f"warning: {cut:,} line(s) are cut to {source.limit} tokens; give one sentence a line")
    srcs = [src[:-1][: source.limit - 1] + src[-1:] for src in srcs]
    found = search_all(model, srcs, source, target, device, cfg.beam)
    if unfinished := sum(EOS not in ids for ids in found):
        note(f"warning: {unfinished:,} translation(s) did not end, and are cut at their length limit")
    results = {"": ""} | dict(zip(texts, map(target.decode, found), strict=True))
    return [results[line.strip()] for line in lines]


def translate_file(cfg: Config, device: Device) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = cfg.translate if cfg.translate.is_file() else Path(folder, "input")
        if path != cfg.translate:  # a pipe can be read only once, and finding the encoding is a reading
            path.write_bytes(sys.stdin.buffer.read() if str(cfg.translate) == "-" else cfg.translate.read_bytes())
        lines = list(common.read_lines(path, cfg.encoding, MAX_LINE))
    references, metrics = [], []
    if cfg.reference:
        import sacrebleu

        references = list(common.read_lines(cfg.reference, cfg.encoding, MAX_LINE))
        metrics = [sacrebleu.CHRF(), sacrebleu.BLEU(force=True)]
        if len(references) != len(lines) or not lines:
            raise UserError(f"{cfg.reference}: {len(references):,} lines, but the input has {len(lines):,}; align them")
    results = translate(cfg, device, lines)
    sys.stdout.writelines(f"{line}\n" for line in results)
    for metric in metrics:
        note(metric.corpus_score(results, [references]).format(signature=str(metric.get_signature())))


@torch.no_grad()
def validate(model: ARMT, dev: list[Any], source: SourceSide, target: TargetSide, device: Device, run: Run) -> float:
    """Log the dev set's NLL and chrF, and return the chrF; or -1, if a signal ends it early."""
    import sacrebleu

    model.eval()
    nats, tokens, results = 0.0, 0, dict[int, str]()
    for numbers in run.share(by_length([row["src"] for row in dev], 1024)):
        batch = collate([dev[i]["src"] for i in numbers], [dev[i]["tgt"] for i in numbers], source, target, device)
        with device.autocast(), torch.compiler.set_stance("force_eager"):
            memories = model.memories(batch)
            nats += model.loss(batch, *memories, smoothing=0)[1].item() * len(batch.scored_N)
            results |= zip(numbers, map(target.decode, search(model, *memories, target, 1)), strict=True)
        tokens += len(batch.scored_N)
    model.train()
    if run.signal:
        return -1
    texts = [text for _, text in sorted(item for part in common.gather(results) for item in part.items())]
    chrf = sacrebleu.CHRF().corpus_score(texts, [[row["reference"] for row in dev]]).score
    sums = common.total([nats, tokens])
    run.log(dev_nll=sums[0] / sums[1], dev_chrf=chrf, examples=texts[:3])
    triples = [(source.tokenizer.decode(row["src"]), texts[i], row["reference"]) for i, row in enumerate(dev[:3])]
    run.show_sample("\n".join("source:    {}\noutput:    {}\nreference: {}\n".format(*triple) for triple in triples))
    return chrf


# ---- Training ----


class AdamW(torch.optim.AdamW):
    """The same updates, also from a sparse gradient: a row that has never had a gradient only decays.

    A multilingual encoder's token table is most of its weights, and one language uses few of the rows.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for table in (p for p in group["params"] if p.grad is not None and p.grad.is_sparse):
                grad, table.grad, state = table.grad.coalesce(), None, self.state[table]
                if not state:
                    state |= dict(step=torch.zeros(()), exp_avg=table * 0, exp_avg_sq=table * 0)
                live_V = state["exp_avg_sq"][:, :16].any(1).index_fill_(0, grad.indices()[0], True)
                if live_V.sum() > len(live_V) / 4:  # then picking the rows out costs more than it saves
                    table.grad = grad.to_dense()
                    continue
                rows, wholes = live_V.nonzero()[:, 0], (table, state["exp_avg"], state["exp_avg_sq"])
                part, mean, square = parts = [whole[rows] for whole in wholes]
                part.grad = grad.index_select(0, rows).to_dense()
                inner = torch.optim.AdamW([group | {"params": [part]}])
                inner.state[part] = {"step": state["step"], "exp_avg": mean, "exp_avg_sq": square}
                inner.step()
                table *= 1 - group["lr"] * group["weight_decay"]
                for whole, part in zip(wholes, parts, strict=True):
                    whole[rows] = part
        super().step()


class CpuDropout(nn.Dropout):
    """A CPU draws slowly, so each 64 random bits serve four elements."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        dice = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = dice.view(torch.int16)[: x.numel()].view(x.shape) >= round(65536 * self.p) - 32768
        return (x * kept.view(torch.uint8)).div_(1 - self.p)


def suit_cpu(encoder: Any, optimizer: torch.optim.Optimizer) -> None:
    """Spare stage B its largest costs beside matrix products: the token table's dense gradient, and slow dropout."""
    encoder.get_input_embeddings().sparse = isinstance(optimizer, AdamW) and WORLD == 1
    for name, module in [*encoder.named_modules()]:
        if type(module) is nn.Dropout and module.p < 1:
            encoder.set_submodule(name, CpuDropout(module.p).train(module.training))


def make_optimizer(cfg: Config, model: ARMT) -> AdamW:
    """Four groups: decoder and encoder, each with and without weight decay."""
    groups: dict[tuple[str, bool], list[Tensor]] = {key: [] for key in itertools.product(("dec", "enc"), (True, False))}
    for name, p in model.named_parameters():
        decays = p.ndim > 1 and name not in ("emb.weight", "pos.weight", "null", "fusion.gamma", "fusion.logits")
        groups["enc" if name.startswith("encoder.") else "dec", decays].append(p)
    settings = [{"params": ps, "kind": kind, "weight_decay": cfg.wd * decays} for (kind, decays), ps in groups.items()]
    return AdamW(settings, cfg.lr, betas=(0.9, 0.98), fused=True)


def learning_rates(cfg: Config, step: int) -> dict[str, float]:
    """The decoder's and encoder's rates for the update that follows `step` finished ones."""
    cosine = (1 + math.cos(math.pi * step / cfg.steps)) / 2
    lr = cfg.lr * min(1, (step + 1) / max(1, cfg.warmup)) * (cfg.final_lr_frac + (1 - cfg.final_lr_frac) * cosine)
    thawed = min(1, max(0, step + 1 - cfg.stage_a) / max(1, cfg.enc_warmup))
    return {"dec": lr, "enc": lr * cfg.enc_lr_mult * thawed}


def first_model(cfg: Config, run: Run) -> tuple[ARMT, dict[str, Any], SourceSide, TargetSide]:
    """The model to train, the checkpoint that it came from, if any, and its tokenizers."""
    saved, before = {}, None
    if run.resumed:
        saved = common.load(run.resumed / "last.pt")
        if cfg.init_from:
            vars(cfg).update({name: saved["cfg"][name] for name in (*SHAPE, "encoder") if name not in cfg.given})
        run.check(**{name: getattr(cfg, name) for name in SHAPE})
        source = SourceSide(cfg, run.resumed if cfg.encoder == saved["cfg"]["encoder"] or cfg.init_from else None)
    elif cfg.init_from:
        saved, source, before = open_run(cfg, cfg.init_from)
    else:
        source = SourceSide(cfg, None)
    target, config = open_target(cfg, source), source.config
    run.check(
        **{name: getattr(cfg, name) for name in SHAPE},
        encoder=f"{config.model_type} of {cfg.enc_layers or config.num_hidden_layers} x {config.hidden_size}",
        vocabulary=f"checksums {source.checksum:x} and {zlib.crc32(target.ids.data, zlib.crc32(target.source)):x}",
    )
    model = build_model(cfg, source, len(target.ids), pretrained=not saved)
    if before:  # the new data may have other pieces; those that the model knows keep their rows
        known = dict(zip(before.names(), saved["model"]["emb.weight"], strict=True))
        rows = [known.get(name, fresh) for name, fresh in zip(target.names(), model.emb.weight.data, strict=True)]
        saved["model"]["emb.weight"] = torch.stack(rows)
    if saved:
        model.load_state_dict(saved.pop("model"))
    else:
        initialise(cfg, model, source, target)
    model.encoder.get_input_embeddings().requires_grad_(cfg.train_enc_emb)
    return model, saved, source, target


def load_dev(cfg: Config, source: SourceSide, target: TargetSide) -> list[dict[str, Any]]:
    dev = [row | {"tgt": target.encode([row["reference"]])[0]} for row in read_dev(cfg.data)[: cfg.eval_n or None]]
    fitting = [row for row in dev if len(row["src"]) <= source.limit and len(row["tgt"]) - 1 <= cfg.max_tgt]
    if len(fitting) < len(dev):
        note(f"dev: dropped {len(dev) - len(fitting):,} pair(s) longer than --max-src or --max-tgt")
    return fitting


def train(cfg: Config, device: Device, run: Run) -> None:
    if not (cfg.data / "vocab.json").exists():
        raise UserError(f"{cfg.data}: no prepared data; make it with --prepare NAME=SRC,TGT")
    import sacrebleu  # noqa: F401  (if it is missing, say so now and not at the first evaluation)

    model, saved, source, target = first_model(cfg, run)
    corpora, weights = open_corpora(cfg, source.limit)
    run.check(data=", ".join(f"{c.name} with checksum {common.checksum(*c.files):x}" for c in corpora))
    dev = load_dev(cfg, source, target)
    dev_checksum = zlib.crc32(json.dumps(dev).encode())

    optimizer = make_optimizer(cfg, model.to(device.torch).train())
    if device.type == "cpu":
        suit_cpu(model.encoder, optimizer)
    sampler, best = Sampler(corpora, weights, cfg.seed, cfg.max_tokens, cfg.pool), -1.0
    if run.resumed:
        common.restore_optimizer(optimizer, saved["opt"])
        sampler.load_state_dict(saved["sampler"])
        best = saved["best"] if saved["dev"] == dev_checksum else -1.0
        if best != saved["best"]:
            note("the dev set has changed, so the next evaluation becomes the best")
    del saved
    accum, position = cfg.accum * WORLD, sampler.state_dict()
    if cfg.cache_encoder and run.step < cfg.stage_a:
        if min(cfg.stage_a, cfg.steps) * accum * cfg.max_tokens < 1.2 * sum(len(c.src) + len(c.tgt) for c in corpora):
            note("the encoder is not cached: stage A would hardly see a pair twice")
        else:
            for corpus in corpora:
                corpus.states = cache_states(cfg, model, corpus, source, device)
    device.compile((m for m in model.modules() if isinstance(m, SwiGLU | Fusion)), dynamic=True)

    parameters, in_encoder = (sum(p.numel() for p in part.parameters()) for part in (model, model.encoder))
    sizes = {c.name: c.n for c in corpora}
    note(f"{parameters:,} parameters, {in_encoder:,} in the encoder; pairs: {sizes}, and {len(dev):,} in dev")
    note(f"effective batch: {accum} x at most {cfg.max_tokens:,} padded tokens")

    def save(improved: bool) -> None:
        shape = {name: getattr(cfg, name) for name in (*SHAPE, "encoder", "dropout")} | {"vocab": len(target.ids)}
        checkpoint = {"model": model.state_dict(), "cfg": shape, "step": run.step, "best": best, "dev": dev_checksum}
        totals = {"params_total": parameters, "params_encoder": in_encoder, "sources": sizes}
        files = {
            "last.pt": checkpoint | {"opt": optimizer.state_dict(), "sampler": position},
            "config.json": {"cfg": shape, "args": run.flags, **totals},
            "encoder_config.json": source.config.to_dict(),
            "tokenizer.json": source.tokenizer.to_str().encode(),
            "target.model": target.source,
            "vocab.json": target.vocab,
        }
        if improved:
            files["best.pt"] = checkpoint
        if run.step >= cfg.steps and not (dev and run.evaluation_due(1)):
            files["done.json"] = {"step": run.step, "best_dev_chrf": best}
        run.save(files, best=improved)

    def load_steps(first: int) -> Iterator[tuple[dict[str, Any], dict[str, int], list[Batch], Counter[str]]]:
        """For each step: the sampler's state and epochs after it, this rank's batches, and their pairs by source."""
        for step in itertools.count(first):
            batches, mix = [], Counter({f"mix.{name}": 0 for name in sizes})
            for rows in [next(sampler) for _ in range(accum)][RANK::WORLD]:  # the ranks share one stream
                batches.append(fetch_batch(rows, corpora, source, target, device, frozen=step < cfg.stage_a))
                mix.update(f"mix.{corpora[k].name}" for k in rows[:, 0])
            yield sampler.state_dict(), dict(zip(sizes, sampler.epoch, strict=True)), batches, mix

    gauges: dict[str, Any] = {  # functions, so that only a step that is logged waits for their values
        "rows_per_step": lambda: run.window["rows_s"] / run.window["steps"],
        "mix": lambda: {name: round(run.window[f"mix.{name}"]) for name in sizes},
    }
    if fusion := model.fusion:
        gauges["gamma_abs"] = lambda: fusion.gamma.abs().mean().item()
        gauges["depth_entropy"] = lambda: torch.special.entr(fusion.logits.softmax(1)).sum(1).tolist()
    if device.type == "cuda":
        gauges["peak_gib"] = lambda: torch.cuda.max_memory_allocated() / 2**30
    steps, first_step = device.prefetch(load_steps(run.step)), run.step
    run.start(cfg.steps)
    if run.step < cfg.steps and RANK == 0:
        common.remove(cfg.out / "done.json")  # --steps was raised
    while True:
        chrf = -1.0
        if dev and run.step and run.evaluation_due(1 if run.step == cfg.stop_at else cfg.eval_every):
            chrf = validate(model, dev, source, target, device, run)
        improved, best = chrf > best, max(best, chrf)
        run.stopping |= 0 < cfg.max_steps_this_run <= run.step - first_step
        if improved or run.save_due():
            save(improved)
        if run.finished:
            return

        position, epochs, batches, mix = next(steps)
        frozen, losses_2 = run.step < cfg.stage_a, torch.zeros(2, device=device.torch)
        for batch in batches:
            with device.autocast():
                loss, nll = model.loss(batch, *model.memories(batch, frozen), cfg.smoothing)
            device.scaler.scale(loss / accum).backward()
            losses_2 += torch.stack([loss, nll]).detach() / accum

        rates = learning_rates(cfg, run.step)
        for group in optimizer.param_groups:
            group["lr"] = rates[group["kind"]]
        grad_norm = device.gradient_norm(optimizer)
        if run.accept(grad_norm, loss=losses_2[0], nll=losses_2[1]):
            nn.utils.clip_grads_with_norm_(model.parameters(), cfg.clip, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()
        values = {"stage": "A" if frozen else "B", "lr": rates["dec"], "enc_lr": rates["enc"], "epochs": epochs}
        run.count(mix)
        speeds = {"tgt_tok_s": sum(len(batch.scored_N) for batch in batches), "rows_s": mix.total()}
        run.end_step(speeds, grad_norm=grad_norm.item, **values, **gauges)


# ---- The demo's made-up task ----


def spell(n: int) -> tuple[str, str]:
    """A number from 1 to 999 in Japanese and in English."""
    ones = ["", *"one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()]
    ones += ["sixteen", "seventeen", "eighteen", "nineteen"]
    tens = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
    places = zip(map(int, f"{n:03d}"), ("百", "十", ""), strict=True)
    japanese = "".join("〇一二三四五六七八九"[d] * (d > 1 or not unit) + unit for d, unit in places if d)
    rest = [ones[n % 100]] if n % 100 < 20 else [tens[n % 100 // 10], ones[n % 10]]
    return japanese, " ".join(filter(None, [ones[n // 100] + " hundred" if n > 99 else "", *rest]))


def make_demo(cfg: Config) -> None:
    """A tiny random ModernBERT, and two sources of numbers. Every 23rd number is never trained on."""
    import transformers

    def build(folder: Path) -> None:
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"一二三四五六七八九十百0123456789"]
        vocab = {name: i for i, name in enumerate(names)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="[UNK]"))
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        tokenizer.save(str(folder / "tokenizer.json"))
        sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2)
        sizes["vocab_size"] = len(names)
        ids = dict(pad_token_id=0, bos_token_id=2, cls_token_id=2, eos_token_id=3, sep_token_id=3)
        config = transformers.AutoConfig.for_model("modernbert", initializer_range=0.2, **sizes, **ids)
        with torch.random.fork_rng([]):  # whether this is cached must not change the run
            torch.manual_seed(0)
            common.write(folder / "model.safetensors", transformers.AutoModel.from_config(config).state_dict())
        common.write(folder / "config.json", config.to_dict())  # save_pretrained would write only on rank 0
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "unk_token": "[UNK]"}
        common.write(folder / "tokenizer_config.json", named)
        numbers = [n for n in range(1, 1000) if n % 23 != 17]
        files = {"kanji": map(spell, numbers), "digits": [(str(n), spell(n)[1]) for n in numbers]}
        for name, pairs in (files | {"dev": map(spell, range(17, 1000, 23))}).items():
            common.write(folder / name, "".join(f"{a}\t{b}\n" for a, b in pairs).encode())
        where = dict(prepare=[f"{name}={folder / name}" for name in files], dev=str(folder / "dev"), data=folder)
        prepare(Config(**vars(cfg) | where | {"encoder": str(folder), "init_from": None}))

    note("the demo's task is made up: numbers, from Japanese or digits into English")
    folder, _ = common.cached(cfg, [], ("demo", cfg.vocab_size, cfg.max_tgt, cfg.max_src), build)
    vars(cfg).update({k: v for k, v in {"data": folder, "encoder": str(folder)}.items() if k not in cfg.given})


@common.user_errors("--max-tokens (and raise --accum), --beam or --enc-layers")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.translate:
        return translate_file(cfg, device)
    if cfg.demo:
        make_demo(cfg)
    if cfg.prepare:
        return prepare(cfg) if RANK == 0 else None
    shown = ["last.pt", "best.pt", "done.json", "*config.json", "tokenizer.json", "target.model", "vocab.json"]
    with Run(cfg, device, shown, starts_from=[cfg.init_from]) as run:
        train(cfg, device, run)
    if cfg.demo and RANK == 0 and not run.stopping:
        unseen = [spell(n) for n in range(17, 1000, 138)]
        for (japanese, english), result in zip(unseen, translate(cfg, device, [a for a, _ in unseen]), strict=True):
            print(f"{japanese} -> {result}" + ("" if result == english else f"  (should be: {english})"))


if __name__ == "__main__":
    main()
