"""Train Riemann, a GPT that grows up a ladder of sizes, on text and on captioned video.

    python train_riemann.py --demo
    python train_riemann.py --data-dir books/ --init-from gpt2 --preset gpu
    python train_riemann.py --data-dir books/ --stage stage1 --grow-from runs/riemann/stage0_124m --preset gpu
    python train_riemann.py --generate "It was a"

A run folder opens in transformers as a stock GPT-2. The manual is docs/riemann.md.
"""

# Shapes: B batch, T time, C width, H heads, D head width, V vocabulary, N tokens of a batch, I in, O out,
# F frames, S a frame's side

import contextlib
import copy
import itertools
import json
import math
import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

# ---- Settings ----


class Stage(NamedTuple):
    width: int
    layers: int
    positions: int
    batch_size: int  # this and the rest are suggestions, which flags override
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
PRESETS: dict[str, dict[str, Any]] = {
    "gpu": dict(no_cpu_accel=True, shuffle=True, lr=1e-4, warmup=50, val_frac=0.01),
    "demo": dict(stage="tiny0", tokenizer="bpe:512", lr=5e-3, warmup=10, dropout=0.0, shuffle=True, epochs=100,
                 max_steps=400, val_frac=0.02, multimodal=True, multimodal_every=5, log_every=20, max_new=100,
                 no_cpu_accel=True),
}  # fmt: skip
OPENPEER = "OpenPeerAI/OpenPeerLLM"
HEAD_WIDTH, GPT2_VOCAB = 64, 50257
FRAMES, FRAME_SIDE, MAX_CAPTION, MAX_CLIP_MINUTES = 8, 64, 256, 30


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS)
    add = flags.add
    add("--checkpoint-root", None, "short for --out ROOT/STAGE (default: runs/riemann)", Path)
    add("--save-every", 500, "optimizer steps between saves", low=1)
    flags.group("data")
    add("--data-dir --data", Path("data"), "a file, or a folder with pretrain_corpus.txt or else any .txt and .jsonl")
    add("--tokenizer", "gpt2", "a hub id or folder, or bpe:N to learn N tokens from the data; growing inherits it")
    add("--num-workers", 2, "threads that tokenize")
    add("--shuffle", False, "take the sequences in a new random order each epoch")
    add("--val-frac", 0.0, "the trailing fraction that is held out", high=1)
    add("--val-batches", 50, "micro-batches in a validation; 0 is all")
    add("--eval-every", 100, "optimizer steps between validations", low=1)
    flags.group("model")
    add("--stage", "stage0_124m", "the rung of the ladder")
    add("--list-stages", False, "show the ladder and what fits this machine, and exit")
    add("--init-from", None, "start from these weights, in GPT-2's or OpenPeerLLM's layout: a hub id or folder")
    add("--grow-from", None, "start from the run of a smaller stage, grown to give the same logits")
    add("--no-pretrained-init", False, "start stage 0 from random weights, not OpenPeerLLM's")
    add("--dropout", 0.1, "on attention weights and residual branches", high=1)
    flags.group("training")
    add("--max-steps --steps", None, "end after this many optimizer steps (default: when the epochs end)", int)
    add("--epochs", 1, "passes over the corpus", low=1)
    add("--batch-size", None, "sequences in a micro-batch (default: the stage's)", int, low=1)
    add("--grad-accum", None, "micro-batches in an optimizer step, on each rank (default: the stage's)", int, low=1)
    add("--seq-len", None, "tokens in a sequence (default: the stage's)", int, low=2)
    add("--grad-checkpointing", None, "recompute activations to save memory (default: the stage's)", bool)
    add("--lr", 0.0, "an absolute rate, with cosine decay; 0 is Adafactor's relative step")
    add("--warmup", 0, "optimizer steps over which --lr rises")
    add("--fsdp", False, "under torchrun: shard weights, gradients and optimizer state over the ranks")
    flags.group("the CPU thread")
    add("--no-cpu-accel", False, "keep every micro-batch on the main device")
    add("--force-cpu-accel", False, "run the thread even when the main device is the CPU")
    add("--cpu-micro-step-every", 4, "every Nth micro-batch goes to the thread", low=1)
    add("--cpu-threads", None, "threads for CPU arithmetic (default: all cores, or 1 under torchrun)", int, low=1)
    flags.group("video")
    add("--multimodal", False, "also take optimizer steps on captioned clips")
    add("--multimodal-every", 50, "a video step follows every Nth step", low=1)
    add("--multimodal-data", None, 'JSONL of {"video": path, "prompt": caption}', Path)
    flags.group("using the model")
    add("--generate", None, "continue this text with the model in --out, and exit", nargs="?", const="")
    add("--video", None, "with --generate: caption this clip", Path)
    add("--max-new", 200, "tokens to write")
    add("--temperature", 0.8, "0 always takes the likeliest token")
    add("--top-k", 50, "sample among this many likeliest tokens; 0 is all")
    cfg = flags.parse(argv)

    cfg.stage = f"stage{cfg.stage}" if cfg.stage.isdigit() else cfg.stage
    cfg.stage = "stage0_124m" if cfg.stage == "stage0" else cfg.stage
    if cfg.stage not in LADDER:
        raise UserError(f"--stage {cfg.stage}: no such stage; choose one of {', '.join(LADDER)}")
    for name, value in LADDER[cfg.stage]._asdict().items():
        if getattr(cfg, name, None) is None:
            setattr(cfg, name, value)
    if "out" not in cfg.given and (cfg.checkpoint_root or not cfg.demo):
        cfg.out = (cfg.checkpoint_root or cfg.out) / cfg.stage
    if cfg.seq_len > cfg.positions:
        raise UserError(f"--seq-len {cfg.seq_len}: {cfg.stage} has {cfg.positions} positions; give no more than that")
    if cfg.init_from and cfg.grow_from:
        raise UserError("--init-from and --grow-from both name the first weights; give one")
    cfg.multimodal |= bool(cfg.multimodal_data) and "multimodal" not in cfg.given
    if cfg.multimodal and not (cfg.multimodal_data or cfg.demo):
        raise UserError("--multimodal has no clips; give --multimodal-data FILE.jsonl")
    if cfg.fsdp and (cfg.multimodal or cfg.force_cpu_accel or cfg.precision == "fp16"):
        raise UserError("--fsdp excludes --multimodal, --force-cpu-accel and --precision fp16; leave one out")
    cfg.fsdp = cfg.fsdp and WORLD > 1  # a single process has nobody to share with
    if cfg.video and cfg.generate is None:
        cfg.generate = ""
    return cfg


def estimate(stage: Any, vocab: int = GPT2_VOCAB, shards: int = 1) -> tuple[int, float]:
    """Parameters, and the GiB that float32 training needs: weights, gradients, activations and logits."""
    C, T = stage.width, stage.seq_len
    parameters = stage.layers * (12 * C * C + 13 * C) + (2 * vocab + stage.positions + 2) * C
    layer = 20 * C + 3 * T * C // HEAD_WIDTH  # floats kept for each token
    kept = stage.layers * C + layer if stage.grad_checkpointing else stage.layers * layer
    return parameters, 4 * (2 * parameters / shards + stage.batch_size * T * (kept + 2 * vocab)) / 2**30 + 0.5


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


# ---- Data ----


def corpus_files(cfg: Config) -> list[Path]:
    if cfg.demo and "data_dir" not in cfg.given:
        from pydoc_data import topics

        english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
        folder, _ = common.cached(cfg, [Path(topics.__file__)], "demo", lambda f: common.write(f / "help.txt", english))
        return [folder / "help.txt"]
    files = [cfg.data_dir] if cfg.data_dir.is_file() else sorted(cfg.data_dir.glob("[!.]*"))
    files = [path for path in files if path.suffix.lower() in (".txt", ".jsonl") or path == cfg.data_dir]
    if not files:
        problem = "holds no .txt or .jsonl files" if cfg.data_dir.is_dir() else "no such file or folder"
        raise UserError(f"{cfg.data_dir}: {problem}; point --data-dir at your text")
    return [path for path in files if path.name.lower() == "pretrain_corpus.txt"] or files


def passages(files: list[Path], encoding: str | None) -> Iterator[tuple[str, bool]]:
    """The corpus in short texts, each with whether it ends a document: a text file, or a JSONL record."""
    seam = re.compile(r".{8192,16384}?(?<=\S)(?=\s\S)|.{16384}", re.DOTALL)  # before a word, where no token is cut
    for path in files:
        documents: Iterable[Iterable[str]] = [common.read_text(path, encoding)]
        if path.suffix.lower() == ".jsonl":
            documents = ([record["text"]] for _, record in common.read_jsonl(path, encoding, text=str))
        for document in documents:
            rest = ""
            for text in document:
                rest, start = rest + text, 0
                while len(rest) - start > 16384 + 2 and (found := seam.match(rest, start)):  # it looks 2 ahead
                    yield found[0], False
                    start = found.end()
                rest = rest[start:]
            if rest:
                yield rest, True


def fetch(name: str | Path, patterns: list[str], advice: str) -> Path:
    """A local folder as it is, or else these files of a Hugging Face repository."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import snapshot_download

    for offline in (False, True):
        with contextlib.suppress(Exception):  # no network, no such repository, no access: one remedy serves all
            return Path(snapshot_download(str(name), allow_patterns=patterns, local_files_only=offline))
    raise UserError(f"{name}: not a folder, and cannot be downloaded; {advice}")


class Tokenizer:
    """A `tokenizers` tokenizer, and the token that ends its documents."""

    def __init__(self, folder: Path) -> None:
        config = common.load(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
        try:
            self.source = (folder / "tokenizer.json").read_bytes()
            self.core = tokenizers.Tokenizer.from_buffer(self.source)
        except Exception:
            raise UserError(f"{folder}: has no readable tokenizer.json; name another --tokenizer") from None
        self.core.no_truncation()
        self.core.no_padding()
        named = config.get("eos_token")
        ends = [named["content"] if isinstance(named, dict) else str(named), "<|endoftext|>", "</s>", "[SEP]"]
        known = [token for token in ends if self.core.token_to_id(token) is not None]
        if not known:
            raise UserError(f"{folder}: no token ends a document; set eos_token in its tokenizer_config.json")
        self.eos: Any = self.core.token_to_id(known[0])
        self.size, self.checksum = self.core.get_vocab_size(), zlib.crc32(self.source)
        self.config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": known[0], "pad_token": known[0]}
        self.config |= {"bos_token": known[0], "model_input_names": ["input_ids", "attention_mask"]}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.core.encode_batch_fast(texts, add_special_tokens=False)]


def load_tokenizer(cfg: Config, files: list[Path]) -> Tokenizer:
    if not (size := re.fullmatch(r"bpe:(\d+)", cfg.tokenizer)):
        return Tokenizer(fetch(cfg.tokenizer, ["tokenizer*.json"], "give --tokenizer a folder, or bpe:8192"))

    def learn(folder: Path) -> None:
        bpe = tokenizers.ByteLevelBPETokenizer()
        texts = [text for text, _ in itertools.islice(passages(files, cfg.encoding), 20_000)]
        bpe.train_from_iterator(texts, int(size[1]), special_tokens=["<|endoftext|>"], show_progress=False)
        bpe.save(str(folder / "tokenizer.json"))

    return Tokenizer(common.cached(cfg, files, cfg.tokenizer, learn)[0])


def load_corpus(cfg: Config, files: list[Path], tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
    """All the documents' tokens, each followed by the end token, memory-mapped; and their checksum."""
    dtype = np.min_scalar_type(tokenizer.size)

    def build(folder: Path) -> int:
        common.show(f"tokenizing {len(files)} file(s)")
        stream, crc = passages(files, cfg.encoding), 0
        with (folder / "tokens.bin").open("wb") as file:
            while group := list(itertools.islice(stream, 256)):
                for ids, (_, ends) in zip(tokenizer.encode([text for text, _ in group]), group, strict=True):
                    data = np.array(ids + [tokenizer.eos] * ends, dtype).data
                    file.write(data)
                    crc = zlib.crc32(data, crc)
            if not file.tell():
                raise UserError(f"{cfg.data_dir}: holds no text; point --data-dir at your text")
        return crc

    folder, crc = common.cached(cfg, files, tokenizer.checksum, build)
    return np.memmap(folder / "tokens.bin", dtype, "r"), crc


def deal(cfg: Config, sequences: int, seen: int) -> Iterator[np.ndarray]:
    """The sequence numbers of each micro-batch, after `seen` sequences of all epochs. An epoch's last may be short."""
    for epoch in range(seen // sequences, cfg.epochs):
        order = np.random.default_rng([cfg.seed, epoch]).permutation(sequences) if cfg.shuffle else np.arange(sequences)
        for first in range(max(0, seen - epoch * sequences), sequences, cfg.batch_size):
            yield order[first : first + cfg.batch_size]


def read_frames(path: Path, place: object) -> np.ndarray:
    """FRAMES small RGB frames, evenly spaced over the clip."""
    import av

    kept: list[np.ndarray] = []
    stride = 1
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as clip:
            if (clip.duration or 0) > MAX_CLIP_MINUTES * 60 * av.time_base:
                raise UserError(f"{place}: {path.name} lasts over {MAX_CLIP_MINUTES} minutes; cut it")
            for number, frame in enumerate(clip.decode(video=0)):
                if number % stride == 0:
                    small = frame.reformat(FRAME_SIDE, FRAME_SIDE, "rgb24", interpolation="AREA")
                    kept.append(small.to_ndarray())
                if len(kept) == 8 * FRAMES:  # the length is not known in advance, so thin out as it grows
                    kept, stride = kept[::2], 2 * stride
        return np.stack([kept[i * len(kept) // FRAMES] for i in range(FRAMES)])
    except (av.FFmpegError, OSError, IndexError, ValueError) as error:
        raise UserError(f"{place}: cannot read a video from {path} ({error}); mend the path or the file") from None


def load_clips(cfg: Config) -> tuple[np.ndarray, list[str], int]:
    """Every clip's frames, their captions, and a checksum of both."""
    if not cfg.multimodal_data:
        note("the demo's clips are made up: a square of one colour that moves")
        clips = np.zeros((3, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), np.uint8)
        for colour, frame in itertools.product(range(3), range(FRAMES)):
            clips[colour, frame, 20:44, 5 * frame : 5 * frame + 24, colour] = 255
        return clips, [f"A {colour} square moves to the right." for colour in ("red", "green", "blue")], 0
    records = list(common.read_jsonl(cfg.multimodal_data, cfg.encoding, video=str, prompt=str))
    if not records:
        raise UserError(f"{cfg.multimodal_data}: lists no clips; add some")
    paths = [cfg.multimodal_data.parent / record["video"] for _, record in records]
    for (place, record), path in zip(records, paths, strict=True):
        if not os.path.isfile(path) or not record["prompt"].strip():
            raise UserError(f"{place}: needs a caption and an existing clip ({path}); paths start beside this file")
    captions = [record["prompt"] for _, record in records]

    def build(folder: Path) -> int:
        crc = zlib.crc32(json.dumps(captions).encode())
        with (folder / "frames.bin").open("wb") as file:
            for (place, _), path in zip(records, paths, strict=True):
                file.write(data := read_frames(path, place).tobytes())
                crc = zlib.crc32(data, crc)
        return crc

    folder, crc = common.cached(cfg, [cfg.multimodal_data, *paths], "frames", build)
    return np.memmap(folder / "frames.bin", mode="r").reshape(-1, FRAMES, FRAME_SIDE, FRAME_SIDE, 3), captions, crc


# ---- Model ----

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # while generating: each layer's keys and values
SLICE = 1000  # rows of the head at a time, so that their logits stay in a CPU's cache


def cpu_fast_path(x: Tensor) -> bool:
    """Whether to spare a CPU its large temporaries; elsewhere the compiler does. Return False for plain PyTorch."""
    plain = torch.is_autocast_enabled("cpu") or torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled()
    return x.is_cpu and not plain


class SlicedHeadLoss(torch.autograd.Function):
    """The head and its mean cross-entropy, by slices of the vocabulary. The logits become their own gradient."""

    @staticmethod
    def forward(ctx: Any, x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor) -> Tensor:
        slices = [x_NC @ part_VC.T for part_VC in weight_VC.split(SLICE)]
        total_N1 = torch.stack([logits_NV.logsumexp(1) for logits_NV in slices]).logsumexp(0)[:, None]
        ctx.save_for_backward(x_NC, targets_N, total_N1, *slices)
        ctx.weight_VC = weight_VC
        return (total_N1[:, 0] - (x_NC * weight_VC[targets_N]).sum(1)).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x_NC, targets_N, total_N1, *slices), weight_VC = ctx.saved_tensors, ctx.weight_VC
        scaled_NC, grad_NC = x_NC * (grad / len(x_NC)), -weight_VC[targets_N]
        weight_VC.grad.index_add_(0, targets_N, -scaled_NC)
        parts = zip(slices, weight_VC.split(SLICE), weight_VC.grad.split(SLICE), strict=True)
        for logits_NV, part_VC, grad_VC in parts:
            odds_NV = logits_NV.sub_(total_N1).exp_()
            grad_NC.addmm_(odds_NV, part_VC)
            grad_VC.addmm_(odds_NV.T, scaled_NC)
        return grad_NC * (grad / len(x_NC)), None, None


class Head(nn.Linear):
    """Gives the logits; or, with targets, their mean loss."""

    def forward(self, x_NC: Tensor, targets_N: Tensor | None = None) -> Tensor:
        if targets_N is None:
            return super().forward(x_NC)
        if cpu_fast_path(x_NC) and self.weight.grad is not None:
            return SlicedHeadLoss.apply(x_NC, self.weight, targets_N)
        return F.cross_entropy(super().forward(x_NC).float(), targets_N)


class Layer(nn.Module):
    def __init__(self, C: int, dropout: float) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(C), nn.LayerNorm(C)
        # Query, key and value stay apart, because Adafactor keeps its statistics for each tensor.
        self.attention = nn.ModuleDict({name: nn.Linear(C, C) for name in ("query", "key", "value", "out")})
        self.mlp = nn.ModuleDict({"dense_h_to_4h": nn.Linear(C, 4 * C), "dense_4h_to_h": nn.Linear(4 * C, C)})
        self.dropout = dropout
        self.generator: torch.Generator | None = None  # the CPU thread brings its own

    def drop(self, x: Tensor) -> Tensor:
        if not (self.training and self.dropout and cpu_fast_path(x)):
            return F.dropout(x, self.dropout, self.training)
        # A CPU draws slowly, so each 64 random bits serve four elements; and the mask is kept as bytes.
        dice = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None, generator=self.generator)
        kept = dice.view(torch.int16)[: x.numel()].view(x.shape) >= round(65536 * self.dropout) - 32768
        return (x * kept.view(torch.uint8)).div_(1 - self.dropout)

    def attend(self, q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor) -> Tensor:
        T, dropout = q_BHTD.shape[2], self.dropout * self.training
        if not (dropout and cpu_fast_path(q_BHTD)):
            return F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, dropout_p=dropout, is_causal=T > 1)
        # No fused CPU kernel has dropout. Taking the queries in blocks skips most of the masked future.
        q_BHTD, k_BHTD, v_BHTD = q_BHTD.contiguous() / math.sqrt(HEAD_WIDTH), k_BHTD.contiguous(), v_BHTD.contiguous()
        future_TT, blocks, end = torch.full((T, T), -math.inf).triu(1), [], 0
        for block_BHTD in q_BHTD.split(max(64, T // 8), dim=2):
            start, end = end, end + block_BHTD.shape[2]
            logits_BHTT = (block_BHTD @ k_BHTD[:, :, :end].mT).add_(future_TT[start:end, :end])
            blocks.append(self.drop(logits_BHTT.softmax(3)) @ v_BHTD[:, :, :end])
        return torch.cat(blocks, dim=2)

    def forward(self, x_BTC: Tensor, cache: Cache | None = None, start: int = 0) -> Tensor:
        normed_BTC = self.input_layernorm(x_BTC)
        projected = (self.attention[name](normed_BTC) for name in ("query", "key", "value"))
        q_BHTD, k_BHTD, v_BHTD = (each.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for each in projected)
        if cache is not None:
            if start:
                k_BHTD, v_BHTD = (torch.cat(pair, 2) for pair in zip(cache[self], (k_BHTD, v_BHTD), strict=True))
            cache[self] = k_BHTD, v_BHTD
        mixed_BTC = self.attend(q_BHTD, k_BHTD, v_BHTD).transpose(1, 2).flatten(2)
        x_BTC = x_BTC + self.drop(self.attention["out"](mixed_BTC))
        hidden = self.mlp["dense_h_to_4h"](self.post_attention_layernorm(x_BTC))
        return x_BTC + self.drop(self.mlp["dense_4h_to_h"](F.gelu(hidden)))


class Riemann(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int, positions: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.word_embeddings, self.position_embeddings = nn.Embedding(vocab, width), nn.Embedding(positions, width)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(layers))
        self.final_layernorm, self.lm_head = nn.LayerNorm(width), Head(width, vocab, bias=False)
        self.grad_checkpointing = False
        for name, p in self.named_parameters():
            if "layernorm" not in name:
                nn.init.normal_(p, std=0.02) if p.ndim == 2 else nn.init.zeros_(p)

    def make_gradients(self) -> None:
        """Clear the gradients, for a CPU: the two largest stay as zeros, which the backward pass adds into."""
        self.word_embeddings.sparse = True  # only the rows in use are added
        for p in self.parameters():
            if p.requires_grad and (p is self.word_embeddings.weight or p is self.lm_head.weight):
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad.zero_()
            else:
                p.grad = None

    def embed(self, ids_BT: Tensor, prefix_BC: Tensor | None = None) -> Tensor:
        x_BTC = self.word_embeddings(ids_BT)
        return x_BTC if prefix_BC is None else torch.cat([prefix_BC[:, None], x_BTC], dim=1)

    def hidden(self, x_BTC: Tensor, cache: Cache | None = None, start: int = 0) -> Tensor:
        x_BTC = x_BTC + self.position_embeddings.weight[start : start + x_BTC.shape[1]]
        for layer in self.layers:
            recompute = self.grad_checkpointing and self.training
            x_BTC = checkpoint(layer, x_BTC, use_reentrant=False) if recompute else layer(x_BTC, cache, start)
        return self.final_layernorm(x_BTC)

    def forward(self, ids_BT: Tensor, prefix_BC: Tensor | None = None) -> Tensor:
        """The mean loss of every token that has something before it."""
        hidden_BTC = self.hidden(self.embed(ids_BT[:, :-1], prefix_BC))
        targets_BT = ids_BT[:, 1:] if prefix_BC is None else ids_BT
        return self.lm_head(hidden_BTC.flatten(0, 1), targets_BT.flatten())


class VideoPrefix(nn.Module):
    """A clip as one embedding. The two parts may live on different devices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frame_encoder = nn.Sequential()
        for I, O in itertools.pairwise((3, 16, 32, 64, 64)):
            self.frame_encoder.extend([nn.Conv2d(I, O, 3, stride=2, padding=1), nn.GroupNorm(4, O), nn.GELU()])
        features = 64 * (FRAME_SIDE // 16) ** 2
        self.frame_encoder.extend([nn.Flatten(), nn.LayerNorm(features)])
        self.to_lm = nn.Linear(features, width)

    def forward(self, frames_FSS3: np.ndarray) -> Tensor:
        frames_F3SS = torch.tensor(frames_FSS3).permute(0, 3, 1, 2).to(next(self.parameters())) / 127.5 - 1
        return self.to_lm(self.frame_encoder(frames_F3SS).mean(0, keepdim=True).to(self.to_lm.weight.device))


# ---- Weights: GPT-2's layout, and growth ----

Weights = dict[str, Tensor]
GPT2_NAMES = {
    "word_embeddings": "transformer.wte", "position_embeddings": "transformer.wpe", "layers.": "transformer.h.",
    "final_layernorm": "transformer.ln_f", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2",
    "attention.query": "attn.c_attn", "attention.key": "attn.c_attn", "attention.value": "attn.c_attn",
    "attention.out": "attn.c_proj", "dense_h_to_4h": "c_fc", "dense_4h_to_h": "c_proj",
}  # fmt: skip


def gpt2_name(name: str) -> str:
    for ours, theirs in GPT2_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def to_gpt2(weights: dict[str, Any]) -> Weights:
    """GPT-2 fuses query, key and value, and transposes the layers' matrices. Every rank calls; rank 0 receives."""
    fused = defaultdict(list)
    for name, tensor in weights.items():
        fused[gpt2_name(name)].append(tensor)
    result = {}
    for name, tensors in fused.items():  # one at a time, so that shards become only one whole copy
        parts = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
        if RANK == 0:
            result[name] = (torch.cat([part.t() for part in parts], -1) if ".h." in name else parts[0]).cpu()
    return result


def gpt2_config(cfg: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    config = dict(architectures=["GPT2LMHeadModel"], model_type="gpt2", activation_function="gelu", dtype="float32")
    sizes = dict(n_embd=cfg.width, n_layer=cfg.layers, n_head=cfg.width // HEAD_WIDTH, n_positions=cfg.positions)
    tokens = dict(vocab_size=tokenizer.size, bos_token_id=tokenizer.eos, eos_token_id=tokenizer.eos)
    dropout = dict(attn_pdrop=cfg.dropout, resid_pdrop=cfg.dropout, embd_pdrop=0.0)
    return {**config, **sizes, **tokens, **dropout, "tie_word_embeddings": False}


def find_weights(source: str | Path) -> Path:
    """The folder with the weights of a run, a save, a model folder or a hub id."""
    advice = "use --init-from gpt2, or --no-pretrained-init to start from random weights"
    patterns = ["model*.safetensors", "config.json", "tokenizer*.json"]
    path = Path(source) if Path(source).is_file() else fetch(source, patterns, advice)
    found = common.find_model(path, "model*.safetensors")
    if not re.fullmatch(r"model(-.*)?\.safetensors", found.name):
        raise UserError(f"{found}: is read with the files beside it; name it model.safetensors, in a folder of its own")
    return found.parent


def load_model(folder: Path, dropout: float = 0.0) -> Riemann:
    """The model in a folder of either layout. Its tensors give its sizes."""
    files = [*folder.glob("model.safetensors")] or sorted(folder.glob("model-*.safetensors"))
    found = {name: tensor for path in files for name, tensor in common.load(path).items()}
    found = {re.sub(r"^(transformer|model)\.", "", name): tensor for name, tensor in found.items()}
    is_gpt2 = "wte.weight" in found
    if is_gpt2:
        found.setdefault("lm_head.weight", found["wte.weight"])  # GPT-2 ties its head; from here on it is free

    def take(name: str) -> Tensor:
        if not is_gpt2:
            return found[name]
        tensor = found[gpt2_name(name).removeprefix("transformer.")]
        tensor = tensor.t() if name.startswith("layers.") else tensor
        parts = [i for i, part in enumerate((".query.", ".key.", ".value.")) if part in name]
        return tensor.chunk(3)[parts[0]] if parts else tensor

    try:
        vocab, width = take("word_embeddings.weight").shape
        layers = len({name.split(".")[1] for name in found if name.startswith(("h.", "layers."))})
        with torch.device("meta"):
            model = Riemann(vocab, width, layers, len(take("position_embeddings.weight")), dropout)
        model.to_empty(device="cpu").load_state_dict({name: take(name) for name in model.state_dict()})
    except KeyError as error:
        raise UserError(f"{folder}: has no tensor {error}; give GPT-2's layout or OpenPeerLLM's") from None
    config = common.load(folder / "config.json") if (folder / "config.json").exists() else {}
    if config.get("n_head", config.get("num_attention_heads", width // HEAD_WIDTH)) * HEAD_WIDTH != width:
        raise UserError(f"{folder}: its heads are not {HEAD_WIDTH} wide; give a model of the ladder's shape")
    return model


def sizes(model: Riemann) -> tuple[int, int, int, int]:
    vocab, width = model.word_embeddings.weight.shape
    return vocab, width, len(model.layers), len(model.position_embeddings.weight)


@torch.no_grad()
def grow(small: Riemann, big: Riemann) -> None:
    """Make the freshly initialised `big` compute what `small` does (after LEMON, arXiv 2310.07999).

    Its residual stream holds whole copies of the small one's, centred, then zeros; and is scaled to the same variance,
    so LayerNorm sees no change. New heads, neurons and layers keep their random inputs, and start with zero outputs.
    """
    (_, c, few, _), (_, C, many, _) = sizes(small), sizes(big)
    copies = C // c
    filled, shrink = copies * c, math.sqrt(copies * c / C)

    def write(old: Tensor, new: Tensor) -> None:  # the last axis is the stream's
        new[: len(old), :filled] = (old - old.mean(1, keepdim=True)).repeat(1, copies) / shrink
        new[: len(old), filled:] = 0

    def read(old_norm: Any, new_norm: Any, *pairs: tuple[Any, Any]) -> None:
        new_norm.weight[:filled] = old_norm.weight.repeat(copies) * shrink
        new_norm.bias[:filled] = old_norm.bias.repeat(copies)
        for old, new in pairs:  # the copies' shares add up to the old weight but differ, so the copies learn apart
            shares = new.weight[: len(old.weight), :filled].unflatten(1, (copies, c))
            shares += old.weight[:, None] / copies - shares.mean(1, keepdim=True)
            if old.bias is not None:
                new.bias[: len(old.bias)] = old.bias

    write(small.word_embeddings.weight, big.word_embeddings.weight)
    write(small.position_embeddings.weight, big.position_embeddings.weight)
    read(small.final_layernorm, big.final_layernorm, (small.lm_head, big.lm_head))
    for name, p in big.layers.named_parameters():
        if name.endswith(("out.weight", "4h_to_h.weight")):
            p.zero_()
    for i, layer in enumerate(small.layers):
        parts = zip(layer.named_modules(), big.layers[i * many // few].modules(), strict=True)
        pair: dict[str, Any] = {name.split(".")[-1]: (old, new) for (name, old), new in parts}
        read(*pair["input_layernorm"], pair["query"], pair["key"], pair["value"])
        read(*pair["post_attention_layernorm"], pair["dense_h_to_4h"])
        for old, new in (pair["out"], pair["dense_4h_to_h"]):
            write(old.weight.T, new.weight.T)
            write(old.bias[None], new.bias[None])


def first_model(cfg: Config, source: Path | None, vocab: int) -> Riemann:
    wanted = (vocab, cfg.width, cfg.layers, cfg.positions)
    if cfg.fsdp and RANK:  # rank 0 will send it its shard
        with torch.device("meta"):
            return Riemann(*wanted, cfg.dropout)
    if source is None:
        return Riemann(*wanted, cfg.dropout)
    model = load_model(source, cfg.dropout)
    if sizes(model) == wanted:
        return model
    if not cfg.grow_from or sizes(model)[0] != vocab or any(a > b for a, b in zip(sizes(model), wanted, strict=True)):
        problem = f"its vocabulary, width, layers and positions are {sizes(model)}, and this run's are {wanted}"
        raise UserError(f"{source}: {problem}; match --stage and --tokenizer, or --grow-from a smaller stage")
    grow(model, big := Riemann(*wanted, cfg.dropout))
    return big


def shard(model: Riemann, device: Device) -> None:
    """Spread rank 0's weights over the ranks. A layer is whole only while it runs."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh(device.type, (WORLD,)), model.state_dict()
    for module in (*model.to_empty(device="meta").layers, model):
        fully_shard(module, mesh=mesh)
    parts = {}
    for name, p in model.named_parameters():
        tensor = torch.empty(p.shape, device=device.torch) if RANK else whole.pop(name).to(device.torch)
        parts[name] = distribute_tensor(tensor, mesh, p.placements)  # type: ignore[attr-defined]
    model.load_state_dict(parts, assign=True)


# ---- Using the model ----


@torch.no_grad()
def sample(model: Riemann, x_BTC: Tensor, trained_len: int, eos: int, cfg: Config) -> Iterator[int]:
    """Continue the embeddings. At the last trained position, the latest half window is read again from position 0."""
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    window_BTC = fresh_BTC = x_BTC[:, -trained_len:]
    cache: Cache = {}
    for _ in range(cfg.max_new):
        hidden_BTC = model.hidden(fresh_BTC, cache, start=window_BTC.shape[1] - fresh_BTC.shape[1])
        logits_V = model.lm_head(hidden_BTC[0, -1]).float().cpu().nan_to_num(0, 1e9, -1e9)
        logits_K, ids_K = logits_V.topk(min(cfg.top_k or len(logits_V), len(logits_V)) if cfg.temperature else 1)
        odds_K = ((logits_K - logits_K[0]) / max(cfg.temperature, 1e-6)).softmax(0)
        new = ids_K[torch.multinomial(odds_K, 1, generator=generator)]
        if new == eos:
            return
        yield int(new)
        fresh_BTC = model.embed(new[None].to(x_BTC.device))
        window_BTC = torch.cat([window_BTC, fresh_BTC], dim=1)
        if window_BTC.shape[1] > trained_len:
            window_BTC = fresh_BTC = window_BTC[:, -max(1, trained_len // 2) :]


def generate(cfg: Config, device: Device, prompt: str, frames: np.ndarray | None) -> None:
    if not (cfg.checkpoint or cfg.out.exists()):
        raise UserError(f"{cfg.out}: no such run; name the one that you trained, by its --stage or --out")
    folder = find_weights(common.find_model(cfg.checkpoint or cfg.out, "model.safetensors"))
    tokenizer, state = Tokenizer(folder), common.load(folder / "training_state.json", "trained_len")
    model, prefix_BC = load_model(folder).to(device.torch).eval(), None
    if frames is not None:
        if not (folder / "adapter.safetensors").exists():
            raise UserError(f"{folder}: this model has seen no video; train with --multimodal")
        adapter = VideoPrefix(sizes(model)[1]).to(device.torch)
        adapter.load_state_dict(common.load(folder / "adapter.safetensors"))
        prefix_BC = adapter(frames)
    [ids] = tokenizer.encode([prompt])
    if not ids and frames is None:
        ids = [tokenizer.eos]
    x_BTC = model.embed(torch.tensor([ids], dtype=torch.long, device=device.torch), prefix_BC)
    text = tokenizer.core.decode(ids + list(sample(model, x_BTC, state["trained_len"], tokenizer.eos, cfg)))
    if frames is not None:  # captions are learned with no end token, so stop with the sentence
        text = text[: len(prompt)] + re.split(r"(?<=[.!?])(?!\d)|\n", text[len(prompt) :])[0]
    print(text)


@torch.no_grad()
def validate(cfg: Config, model: Riemann, tokens: np.ndarray, tokenizer: Tokenizer, device: Device, run: Run) -> None:
    """Log the loss on the held-out tokens, and a sample."""
    model.eval()
    T = min(cfg.seq_len, len(tokens))  # a split shorter than a sequence is one short sequence
    rows_BT = tokens[: len(tokens) // T * T].reshape(-1, T)
    firsts = range(0, len(rows_BT), cfg.batch_size)[: cfg.val_batches or None]
    nats, rows = torch.zeros((), device=device.torch), 0
    fillers = [(0, False)] * (-len(firsts) % WORLD)  # sharded ranks must all run as many batches
    for first, counts in run.share([(first, True) for first in firsts] + fillers):
        ids_BT = device.put(rows_BT[first : first + cfg.batch_size].astype(np.int64))
        with device.autocast():
            loss = model(ids_BT)
        if counts:
            nats, rows = nats + loss * len(ids_BT), rows + len(ids_BT)
    sums, new = common.total([nats.item(), rows]), []
    if cfg.fsdp:
        model.reshard()  # type: ignore[operator]
    elif not run.signal:
        with torch.compiler.set_stance("force_eager"):
            x_BTC = model.embed(device.put(rows_BT[:1, :1].astype(np.int64)))
            new = list(sample(model, x_BTC, cfg.seq_len - 1, tokenizer.eos, Config(**vars(cfg) | {"max_new": 24})))
    if not run.signal:
        run.log(val_loss=sums[0] / sums[1], sample=tokenizer.core.decode(new))
    model.train()


# ---- Training ----


class Adafactor(torch.optim.Optimizer):
    """Adafactor (Shazeer and Stern, 2018) as transformers has it, but batched, and inside the gradients' own memory.

    With a rate of None the step is relative: it warms up by 1e-6 an update, and scales with each tensor's size.
    If `sharded`, each rank holds some rows of every tensor, and the statistics of those rows.
    """

    def __init__(self, params: Iterable[Tensor], sharded: bool = False) -> None:
        super().__init__(params, {"lr": None})
        self.sharded = sharded

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    self.state[p]["step"] = self.state[p].get("step", 0) + 1
                    alike[p.shape, p.device, self.state[p]["step"]].append(p)
            for params in alike.values():  # a batch saves a GPU its launches, but must fit a CPU's cache
                size = max(1, (1 << 20 if params[0].is_cpu else 1 << 27) // params[0].numel())
                for first in range(0, len(params), size):
                    self.update(params[first : first + size], group["lr"])

    def update(self, params: list[Any], lr: float | None) -> None:
        """One step for N tensors of one shape."""
        shape, states = params[0].shape, [self.state[p] for p in params]
        step = states[0]["step"]
        weights = [p.to_local() if self.sharded else p for p in params]
        grad = stack([p.grad.to_local() if self.sharded else p.grad for p in params])

        def over_ranks(partial: Tensor) -> Tensor:
            if self.sharded:
                torch.distributed.all_reduce(partial)
            return partial

        def average(name: str, square: Tensor) -> Tensor:
            mean = stack([state[name] for state in states]) if step > 1 else torch.zeros_like(square)
            for state, own in zip(states, mean.lerp_(square + 1e-30, step**-0.8), strict=True):
                state[name] = own
            return mean

        def rms(x: Tensor) -> Tensor:  # row by row: one float32 sum of millions of squares loses digits
            return (over_ranks(x.norm(dim=-1, keepdim=True).square().flatten(1).sum(1)) / shape.numel()).sqrt()

        if len(shape) < 2:
            grad *= average("square", grad.square()).rsqrt()
        else:
            O, I = shape[-2:]
            slabs = grad.split(max(1, (1 << 20) // I) if grad.is_cpu else O, dim=-2)  # their squares stay in the cache
            row_NO = average("row", grad.norm(dim=-1).square() / I)
            column_NI = average("column", over_ranks(torch.stack([s.square().sum(-2) for s in slabs]).sum(0)) / O)
            grad *= (row_NO / (over_ranks(row_NO.sum(-1, keepdim=True)) / O)).rsqrt()[..., None]
            grad *= column_NI.rsqrt()[..., None, :]
        rate = relative_rate(step) * rms(stack(weights)).clamp(min=1e-3) if lr is None else lr
        for weight, direction, size in zip(weights, grad, -rate / rms(grad).clamp(min=1), strict=True):
            weight.addcmul_(direction, size)

    def state_dict(self) -> dict[str, Any]:
        """As one process would hold it, so that any number of ranks can resume. Every rank must call this."""
        saved = super().state_dict()
        for i, state in saved["state"].items() if self.sharded else ():
            name = "row" if "row" in state else "square"
            saved["state"][i] = state | {name: torch.cat(common.gather(state[name].cpu().clone()))}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for state in state_dict["state"].values() if self.sharded else ():
            name = "row" if "row" in state else "square"
            rows = math.ceil(len(state[name]) / WORLD)
            state[name] = state[name][RANK * rows : (RANK + 1) * rows]
        super().load_state_dict(state_dict)


def stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]  # a lone tensor needs no copy


def relative_rate(step: int) -> float:
    return min(1e-6 * step, step**-0.5)


def learning_rate(cfg: Config, step: int, steps: int) -> float | None:
    """The rate of the update that follows `step` finished ones; None is the relative step."""
    if not cfg.lr or step < cfg.warmup:
        return cfg.lr * (step + 1) / cfg.warmup if cfg.lr else None
    return cfg.lr * (1 + math.cos(math.pi * (step - cfg.warmup) / max(1, steps - cfg.warmup))) / 2


class CpuThread:
    """A mirror of the model that takes micro-batches on the CPU, one at a time, while the main device carries on."""

    def __init__(self, model: Riemann) -> None:
        self.model, self.mirror = model, copy.deepcopy(model).cpu()
        self.executor, self.jobs = ThreadPoolExecutor(max_workers=1), list[Future[Tensor]]()
        self.began, self.waited, self.rounds = time.monotonic(), 0.0, 0

    def submit(self, ids_BT: Tensor, accum: int, seed: int) -> None:
        def work() -> Tensor:
            for layer in self.mirror.modules():  # dropout that the main thread can neither disturb nor rewind
                if isinstance(layer, Layer):
                    layer.generator = generator
            share = self.mirror(ids_BT) / accum
            share.backward()
            return share.detach()

        generator = torch.Generator().manual_seed(seed)
        self.wait()
        self.jobs.append(self.executor.submit(work))

    def wait(self) -> float:
        """The thread's share of this step's loss so far. An error in the thread is raised here."""
        began = time.monotonic()
        loss = sum(job.result().item() for job in self.jobs)
        self.waited += time.monotonic() - began
        return loss

    def collect(self, device: Device) -> float:
        """Add the mirror's gradients to the model's, and return its share of the loss."""
        loss, self.jobs = self.wait(), []
        for p, twin in zip(self.model.parameters(), self.mirror.parameters(), strict=True):
            if twin.grad is not None:
                grad, twin.grad = device.scaler.scale(twin.grad.to(p.device)), None
                p.grad = grad if p.grad is None else grad.add_(p.grad)
        self.rounds += 1
        if self.rounds == 2:  # by now the compiling is done
            self.began, self.waited = time.monotonic(), 0.0
        if self.rounds >= 8 and self.waited > (time.monotonic() - self.began) / 2:
            note("the main device mostly waits for the CPU thread; --no-cpu-accel would be faster")
        return loss

    def sync(self) -> None:
        self.mirror.load_state_dict(self.model.state_dict())


def start_thread(cfg: Config, model: Riemann, device: Device) -> CpuThread | None:
    if cfg.no_cpu_accel or cfg.fsdp or (device.type == "cpu" and not cfg.force_cpu_accel):
        return None
    _, need = estimate(Config(**vars(cfg) | {"grad_checkpointing": False}), sizes(model)[0])
    if need > memory_gib("cpu"):
        note("warning: the CPU's mirror may not fit this machine's memory; --no-cpu-accel does without it")
    return CpuThread(model)


def make_adapter(cfg: Config, device: Device) -> nn.Module:
    """The video prefix, with its frame encoder off the main device; without video, a module with no weights."""
    if not cfg.multimodal:
        return nn.Module()
    adapter = VideoPrefix(cfg.width).to(device.torch)
    if device.precision != "fp16":  # the loss scaler does not wait for its copy to another device
        spare_gpu = device.type == "cuda" and WORLD == 1 and torch.cuda.device_count() > 1
        adapter.frame_encoder.to("cuda:1" if spare_gpu else "cpu")
    return adapter


def find_start(cfg: Config, files: list[Path], run: Run) -> tuple[Path | None, Tokenizer]:
    """The folder that the first weights come from, if any, and the tokenizer: by default, that folder's."""
    if cfg.grow_from and not run.resumed and not Path(cfg.grow_from).expanduser().exists():
        raise UserError(f"{cfg.grow_from}: there is no run to grow from; train that stage first")
    origin = cfg.grow_from or cfg.init_from
    if not origin and cfg.stage == "stage0_124m" and not cfg.no_pretrained_init:
        origin = OPENPEER
    source = run.resumed or (find_weights(origin) if origin else None)
    unchanged = run.resumed and cfg.tokenizer == run.state["flags"]["tokenizer"]
    learned = origin and cfg.tokenizer.startswith("bpe:")  # learning it again would scramble the ids
    if source and (source / "tokenizer.json").exists() and (unchanged or learned or "tokenizer" not in cfg.given):
        return source, Tokenizer(source)
    return source, load_tokenizer(cfg, files)


def train(cfg: Config, device: Device, run: Run) -> None:
    files = corpus_files(cfg)
    frames, captions, clips_crc = load_clips(cfg) if cfg.multimodal else (np.zeros(0), [], 0)
    source, tokenizer = find_start(cfg, files, run)
    saved = common.load(source / "training_state.json") if source and (source / "training_state.json").exists() else {}
    tokens, crc = load_corpus(cfg, files, tokenizer)
    train_tokens, val_tokens = np.split(tokens, [int(len(tokens) * (1 - cfg.val_frac))])
    rows_BT = train_tokens[: len(train_tokens) // cfg.seq_len * cfg.seq_len].reshape(-1, cfg.seq_len)
    accum, per_epoch = cfg.grad_accum * WORLD, math.ceil(len(rows_BT) / cfg.batch_size)
    if not len(rows_BT) or (per_epoch * cfg.epochs < accum and cfg.max_steps != 0):
        problem = f"{len(train_tokens):,} tokens do not fill a step of {accum} x {cfg.batch_size} x {cfg.seq_len}"
        raise UserError(f"{cfg.data_dir}: {problem}; add text, or lower --grad-accum, --batch-size or --seq-len")
    caption_ids = tokenizer.encode(captions)
    if cut := sum(len(ids) > MAX_CAPTION for ids in caption_ids):
        note(f"{cut} caption(s) are cut to {MAX_CAPTION} tokens")
    run.check(
        stage=cfg.stage,
        tokenizer=f"{tokenizer.size:,} tokens with checksum {tokenizer.checksum:x}",
        data=f"{len(tokens):,} tokens with checksum {crc:x}",
        multimodal_data=f"{len(captions)} clips with checksum {clips_crc:x}",
    )

    parameters, need = estimate(cfg, tokenizer.size, WORLD if cfg.fsdp else 1)
    if need > memory_gib(device.type):
        note(f"warning: {cfg.stage} needs about {need:.0f} GiB, and may run out of memory; see --list-stages")
    model = first_model(cfg, source, tokenizer.size)
    if cfg.fsdp:
        shard(model, device)
    thread = start_thread(cfg, model, device)
    model.to(device.torch).grad_checkpointing = cfg.grad_checkpointing
    adapter = make_adapter(cfg, device)
    optimizer = Adafactor([*model.parameters(), *adapter.parameters()], cfg.fsdp)
    run.check(optimizer=type(optimizer).__name__)
    seen = clip = 0  # sequences and clips dealt so far
    trained_len = max(cfg.seq_len - 1, saved.get("trained_len", cfg.positions if source else 0))
    if run.resumed:
        seen, clip = saved["tokens_seen"] // cfg.seq_len, saved["clip_cursor"]
        common.restore_optimizer(optimizer, common.load(run.resumed / "optimizer.pt"))
        if cfg.multimodal:
            adapter.load_state_dict(common.load(run.resumed / "adapter.safetensors"))
    device.compile([*model.layers, model.lm_head])

    epoch, into = divmod(seen, len(rows_BT))
    left = max(0, (cfg.epochs - epoch - 1) * per_epoch + math.ceil((len(rows_BT) - into) / cfg.batch_size))
    note(f"{parameters:,} parameters; {len(train_tokens):,} tokens to train on, {len(val_tokens):,} held out")
    note(f"effective batch: {accum} x {cfg.batch_size} sequences of {cfg.seq_len} tokens")
    note(f"left over: {len(train_tokens) - rows_BT.size} tokens short of a sequence, {left % accum} micro-batch(es)")

    def save() -> None:
        model.zero_grad()  # makes room for the copy in GPT-2's layout
        state = {"stage": cfg.stage, "global_step": run.step, "tokens_seen": seen * cfg.seq_len, "clip_cursor": clip}
        files = {"model.safetensors": to_gpt2(model.state_dict()), "config.json": gpt2_config(cfg, tokenizer)}
        files |= {"training_state.json": state | {"trained_len": trained_len}, "optimizer.pt": optimizer.state_dict()}
        files |= {"adapter.safetensors": adapter.state_dict()} if cfg.multimodal else {}
        run.save({**files, "tokenizer.json": tokenizer.source, "tokenizer_config.json": tokenizer.config})

    def load_steps(seen: int) -> Iterator[tuple[int, list[Tensor]]]:
        """For each step: the data position after it, and this rank's micro-batches, still on the CPU."""
        stream = deal(cfg, len(rows_BT), seen)
        while dealt := list(itertools.islice(stream, accum)):
            seen += sum(map(len, dealt))
            yield seen, [torch.from_numpy(rows_BT[numbers].astype(np.int64)) for numbers in dealt[RANK::WORLD]]

    def zero_gradients() -> None:
        adapter.zero_grad()
        if device.type == "cpu" and not cfg.fsdp:
            model.make_gradients()
        else:
            model.zero_grad()

    def video_step(number: int) -> None:
        zero_gradients()
        ids_BT = device.put(torch.tensor([caption_ids[number][:MAX_CAPTION]]))
        with device.autocast(), torch.compiler.set_stance("force_eager"):  # each caption has its own length
            loss = model(ids_BT, adapter(frames[number]))
            device.scaler.scale(loss / accum / WORLD).backward()  # every rank takes the same clip
        if device.gradient_norm(optimizer).isfinite():
            optimizer.step()
            run.log(multimodal_loss=loss.item())
        else:
            note("warning: a non-finite video step is skipped")
        device.scaler.update()

    steps = device.prefetch(load_steps(seen))
    run.start(run.step + left // accum if cfg.max_steps is None else min(run.step + left // accum, cfg.max_steps))
    while True:
        if len(val_tokens) >= 2 and run.evaluation_due(cfg.eval_every):
            validate(cfg, model, val_tokens, tokenizer, device, run)
        if run.save_due(run.step % cfg.save_every == 0):
            save()
        if run.finished:
            return

        seen, batches = next(steps)
        loss, cpu_micro_steps = torch.zeros((), device=device.torch), 0
        zero_gradients()
        for micro_step, ids_BT in enumerate(batches, run.step * cfg.grad_accum + 1):
            if thread and micro_step % cfg.cpu_micro_step_every == 0:
                thread.submit(ids_BT, accum, seed=hash((cfg.seed, RANK, micro_step)) % 2**32)
                cpu_micro_steps += 1
                continue
            with device.autocast():
                share = model(device.put(ids_BT)) / accum
            device.scaler.scale(share * (WORLD if cfg.fsdp else 1)).backward()  # FSDP averages, where we sum
            loss += share.detach()
        if thread:
            loss += thread.collect(device)

        lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg, run.step, run.steps)
        if run.accept(device.gradient_norm(optimizer), loss=loss):
            optimizer.step()
        device.scaler.update()
        if lr is None:
            lr = relative_rate(optimizer.state.get(model.lm_head.weight, {"step": 1})["step"])
        if cfg.multimodal and run.step % cfg.multimodal_every == 0:
            video_step(clip % len(captions))
            clip += 1
        if thread:
            thread.sync()
        run.count({"cpu_micro_steps": cpu_micro_steps})
        speeds = {"tokens_s": sum(map(Tensor.numel, batches))}
        run.end_step(speeds, lr=lr, cpu_micro_steps=lambda: round(run.window["cpu_micro_steps"]))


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
    shown = ["*.safetensors", "config.json", "tokenizer*.json", "training_state.json"]
    with Run(cfg, device, shown, starts_from=[cfg.init_from, cfg.grow_from]) as run:
        train(cfg, device, run)
    if cfg.demo and RANK == 0 and not run.stopping:
        generate(cfg, device, "The", None)
        if cfg.multimodal:
            cfg.temperature = 0
            generate(cfg, device, "", load_clips(cfg)[0][0])


if __name__ == "__main__":
    main()
