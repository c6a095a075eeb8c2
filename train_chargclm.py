"""Train ChatGCLM, an attention-free character model of local and global convolutions.

    python train_chargclm.py --demo
    python train_chargclm.py --data book.txt --preset laptop
    python train_chargclm.py --generate "It was a"
    python train_chargclm.py --score other_book.txt
    torchrun --nproc-per-node 4 train_chargclm.py --data corpus/

The same command again continues the run. The manual is docs/chargclm.md.

The core comes first: settings, data, model and loss, optimizer, evaluation, checkpoint, training loop.
Then the options: --init-from, n-grams, Muon, chat. Then the rest: using the model, reading files, stored runs, main.
"""

# Shapes: B batch, T time, C channels, K filter taps or candidates, F frequency bins, V vocabulary, G n-gram lengths,
# N matrices, I and O their sides

import math
import re
import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

# ---- Settings ----

TUNED: Json = dict(
    gate=True,
    ngrams=4,
    local_taps=4,
    global_taps=16,
    mlp_ratio=2,
    context=128,
    optimizer="muon",
    schedule="linear",
    min_lr=0.0,
    warmup=20,
    weight_decay=0.1,
    micro_batch_size=16,
    grad_accum=1,
    log_every=50,
)
LAPTOP = dict(
    width=128,
    blocks=4,
    lr=1.4e-2,
    epochs=3,
    steps_per_epoch=350,
    weight_decay=0.3,  # these three are for several passes over one book
    ngram_dropout=0.3,
    shift_windows=True,
)
DEMO = dict(
    width=96,
    blocks=2,
    lr=1e-2,
    epochs=2,
    steps_per_epoch=200,
)
PRESETS = {"laptop": TUNED | LAPTOP, "demo": TUNED | DEMO}
# The flags that change what the model computes. A resume must keep them, and --init-from inherits them.
SHAPE = ("width", "blocks", "context", "local_taps", "global_taps", "mlp_ratio", "gate", "ngrams", "ngram_rows")
CHARSETS = ("both", "ascii", "auto")
CHECKPOINT = "Turing_*.pt"
PAD = 0
SEP = 1  # ends a chat prompt
EOS = 2  # ends a chat reply, and the corpus
OFFSET = 3  # the id of the first character


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(common.Script(Path(__file__), __source__, "train_chargclm.py", upgrade), __doc__, PRESETS)
    add = flags.add
    flags.group("data")  # the readers see these flags, and a change to one encodes the data again
    add("--data", None, "a text, JSON Lines or Parquet file, or a folder of them (default: data)", Path)
    add("--glob", None, "read only these files, such as '**/*.md'; repeatable", common.location, action="append")
    add("--text-key", "text", "the field of a record that holds its text; '' reads any file as plain text")
    add("--chat", False, 'learn to reply, from records of {"prompt", "response"} or {"messages"}')
    add("--chat-weights", True, 'a reply with "weight": 0 is only context')
    add("--val-frac", 0.05, "without --val-data, the fraction that is held out", low=0, high=1, fixed=True)
    add("--val-blocks", 20, "hold out this many blocks, spread over the text; 1 is its tail", low=1, fixed=True)
    flags.group("vocabulary and validation")
    add("--charset", "both", "ASCII, the data's characters (auto), or both", fixed=True, choices=CHARSETS)
    add("--data-pct", 1.0, "use only this leading fraction of the text", low=0, at_most=1)
    add("--val-data", None, "validate on this file or folder, and train on the rest of --data", Path)
    add("--val-batches", 50, "micro-batches in a validation, at the run's first batch size; 0 is all", low=0)
    flags.group("model")
    add("--width", 512, "the model's width, in channels", low=1)
    add("--blocks", 8, "blocks; the first and every second one has a global convolution", low=1)
    add("--context", 4096, "the longest context, in characters", low=2)
    add("--local-taps", 3, "length of the local filters", low=1)
    add("--global-taps", 512, "length of the global filters", low=1)
    add("--mlp-ratio", 4, "the MLP's width divided by the model's", low=1)
    add("--gate", False, "multiply each local convolution by a projection of its input")
    add("--ngrams", 0, "also embed the latest 2, 3, ... N characters together, by a hash", low=0, high=9)
    add("--ngram-rows", 8191, "rows in the table of those embeddings", low=1)
    add("--dropout", 0.0, "dropout on each residual branch", low=0, high=1)
    add("--ngram-dropout", 0.0, "dropout of whole n-grams, which a long run would memorise", low=0, high=1)
    add("--init-from", None, "start from the weights, sizes and vocabulary of this run", Path, fixed=True)
    flags.group("training")
    add("--epochs", 100, "epochs; each ends with a validation and a checkpoint", low=1)
    add("--steps-per-epoch", None, "micro-batches in an epoch, at most (default: 500; CPU 48, MPS 18)", int, low=1)
    add("--micro-batch-size --batch-size", None, "windows in a micro-batch (default: 8; CPU 4, MPS 1)", int, low=1)
    add("--grad-accum", None, "micro-batches in a step, on each rank (default: 4; CPU 8, MPS 32)", int, low=1)
    add("--seq-len", None, "characters in a window (default: --context; without CUDA, 512)", int, low=2)
    add("--shift-windows", False, "move the window boundaries each epoch, to reduce memorisation")
    add("--lr", 5e-4, "peak learning rate", low=0)
    add("--min-lr", 1e-5, "the learning rate at the end of the schedule", low=0)
    add("--schedule", "cosine", "cosine changes once an epoch, linear every step", choices=["cosine", "linear"])
    add("--warmup", 0, "optimizer steps over which the learning rate rises", low=0)
    add("--weight-decay", 0.01, "decoupled weight decay", low=0)
    add("--optimizer", "adamw", "muon is for the blocks' matrices, with AdamW for the rest", choices=["adamw", "muon"])
    flags.group("actions")
    add("--generate", None, "continue this text, or reply to it, with the model in --out", metavar="PROMPT")
    add("--score", None, "print the model's loss on this file or folder, as JSON", Path)
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)
    flags.group("using the model")
    add("--num-samples", 1, "texts to generate", low=1)
    add("--max-new", 500, "characters to generate", low=0)
    add("--temperature", 0.8, "the sampling temperature; 0 is greedy", low=0)
    add("--top-k", 0, "sample among this many likeliest characters; 0 is all", low=0)
    add("--top-p", 1.0, "sample among the likeliest characters that add up to this probability", low=0, at_most=1)
    flags.defaults["resume"] = True
    return flags.parse(argv)


def resolve_settings(cfg: Config, device: Device, saved: Json) -> None:
    """Fill in what depends on the starting checkpoint and the device. After this, the settings never change."""
    if cfg.init_from:
        common.inherit(cfg, saved["shape"], cfg.init_from)
        note(f"the sizes are those of {cfg.init_from}")
    if cfg.chat and cfg.shift_windows:
        if "shift_windows" in cfg.typed:
            raise UserError("--shift-windows would cut prompts off their replies; leave it out with --chat")
        cfg.shift_windows = False  # it came from the preset
    fit_to_device(cfg, device.type)


def fit_to_device(cfg: Config, device_type: str) -> None:
    """Without CUDA, shrink the default batch, window and epoch. Accumulation keeps the effective batch the same."""
    if cfg.seq_len and cfg.seq_len > cfg.context:
        raise UserError(f"--seq-len {cfg.seq_len} is past the model's {cfg.context} positions; raise --context")
    if not cfg.seq_len:
        cfg.seq_len = cfg.context if device_type == "cuda" or "context" in cfg.typed else min(cfg.context, 512)
    windows_per_step = (cfg.micro_batch_size or 8) * 4
    cfg.micro_batch_size = cfg.micro_batch_size or dict(cuda=8, cpu=4, mps=1)[device_type]
    cfg.grad_accum = cfg.grad_accum or windows_per_step // cfg.micro_batch_size
    cfg.steps_per_epoch = cfg.steps_per_epoch or dict(cuda=500, cpu=48, mps=18)[device_type]


# ---- Data ----


@dataclass
class Data:
    """The corpus as character ids, memory-mapped. In chat data, an id that is not a target is stored negated."""

    train_ids: np.ndarray
    val_ids: np.ndarray
    chars: str  # the vocabulary: chars[i] has the id i + OFFSET
    windows: int  # of training text
    batches_per_epoch: int


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def encode(text: str, chars: str, tally: Counter[str]) -> np.ndarray:
    """The ids of the text. A character outside `chars` is respelled if possible, else dropped. `tally` counts both."""
    points = code_points(text)
    table = np.zeros(0x110000, np.min_scalar_type(len(chars) + OFFSET))  # PAD marks the unknown
    table[code_points(chars)] = np.arange(len(chars)) + OFFSET
    ids = table.take(points)
    tally.update(read=len(points), bytes=len(text.encode(errors="replace")))
    if not ids.all():
        unknown, counts = np.unique(points[ids == PAD], return_counts=True)
        folded = fold_text(text, chars, dict(zip(unknown, counts, strict=True)), tally)
        ids = table.take(code_points(folded))
    return ids[ids != PAD]


def read_part(cfg: Config, files: list[Path], part: str) -> Iterator[str]:
    """The text in pieces: the held-out blocks ("val"), the rest ("train"), or else all of it."""
    if part not in ("train", "val"):
        yield from read_documents(cfg, files)
        return
    length = sum(map(len, read_documents(cfg, files)))
    blocks = min(cfg.val_blocks, math.ceil(length * cfg.val_frac / 128))  # a short block is mostly its seam
    edges = [0]
    for block in range(blocks):  # each lies in the middle of an equal stretch of the text
        middle = block + 0.5
        edges.append(int(length * (middle - cfg.val_frac / 2) / blocks))
        edges.append(int(length * (middle + cfg.val_frac / 2) / blocks))
    spans = list(pairwise([*edges, length]))
    spans = spans[1::2] if part == "val" else spans[::2]
    done = 0
    for text in read_documents(cfg, files):
        pieces = [text[max(0, start - done) : max(0, end - done)] for start, end in spans]
        yield "".join(pieces)
        done += len(text)


def find_characters(cfg: Config, files: list[Path], part: str, val_files: list[Path]) -> str:
    """Every character of that part of the data, and the newline."""
    reader = common.reader_settings(cfg, part=part)

    def build(_: Path) -> str:
        chats = (text for turns in chats_of(reader, files, part, val_files) for _, text in turns)
        chars = {"\n"}
        for text in common.progress(chats if reader.chat else read_part(reader, files, part), "finding characters"):
            chars.update(text)
        return "".join(sorted(chars))

    return common.cached(cfg, ("characters", cfg.data), build, sources=files + val_files, settings=reader)[1]


def encode_files(
    cfg: Config, path: Path, files: list[Path], chars: str, part: str, val_files: Sequence[Path] = ()
) -> tuple[np.ndarray, Json]:
    """The ids of that part of the files, encoded once and cached, and facts about them. "score" is all of them."""
    reader = common.reader_settings(cfg, chars=chars, part=part, seq_len=cfg.seq_len if cfg.chat else None)

    def build(folder: Path) -> Json:
        tally: Counter = Counter()
        pieces: Iterator = (encode(text, chars, tally) for text in read_part(reader, files, part))
        if reader.chat:
            pieces = encode_chats(reader, chats_of(reader, files, part, val_files), chars, tally)
        dtype = np.dtype(np.int32 if reader.chat else np.min_scalar_type(len(chars) + OFFSET))
        crc = 0
        with (folder / "ids.bin").open("wb") as file:
            for ids in common.progress(pieces, "encoding"):
                file.write(ids)
                crc = zlib.crc32(ids, crc)
            file.write(np.array(PAD if reader.chat else EOS, dtype).data)  # the last window's last target
        return dict(dtype=dtype.name, checksum=crc, tally=tally)

    def open_ids(folder: Path, facts: Json) -> tuple:
        return np.memmap(folder / "ids.bin", facts["dtype"], "r"), facts | {"tally": Counter(facts["tally"])}

    slot = path.resolve(), cfg.glob, part
    sources = [*files, *val_files]
    ids, facts = common.cached(cfg, slot, build, sources=sources, settings=reader, read=open_ids)
    report_unknown(path, facts["tally"], refuse=part == "score" or (cfg.charset == "ascii" and part != "val"))
    return ids, facts


def load_data(cfg: Config, run: Run, saved: Json) -> Data:
    """Encode and split the corpus. New characters join the vocabulary that the run starts from."""
    path = cfg.data or (demo_text(cfg) if cfg.demo else Path("data"))
    val_files = list_files(cfg, cfg.val_data) if cfg.val_data else []
    files = common.without_held_out(cfg, path, list_files(cfg, path), val_files)
    part = "all" if val_files or cfg.val_blocks == 1 else "train"
    chars = saved.get("chars", "" if cfg.charset == "auto" else string.printable)
    if cfg.charset != "ascii" and not run.resumed:
        chars += "".join(char for char in find_characters(cfg, files, part, val_files) if char not in chars)

    ids, facts = encode_files(cfg, path, files, chars, part, val_files)
    if 0 < cfg.data_pct < 1:
        ids = ids[: max(cfg.context + 1, int(len(ids) * cfg.data_pct))]
    run.check(chat=cfg.chat, data=f"{len(ids):,} characters with checksum {facts['checksum']:x}")

    train_ids = ids
    split = int(len(ids) * (1 - cfg.val_frac))
    if val_files:
        val_ids, _ = encode_files(cfg, cfg.val_data, val_files, chars, "score")
    elif part == "train":
        val_ids, _ = encode_files(cfg, path, files, chars, "val")
    elif cfg.chat:  # the tail, cut between two windows; the last one needs one id more as its target
        split -= split % cfg.seq_len
        train_ids, val_ids = ids[: split + 1], ids[split:]
    else:
        train_ids, val_ids = np.split(ids, [split])
    windows = (len(train_ids) - 1) // cfg.seq_len
    if windows < 1:
        raise UserError(f"{path}: {len(train_ids):,} characters do not fill a window; add text or lower --seq-len")
    return Data(train_ids, val_ids, chars, windows, len(epoch_batches(cfg, windows, 0)))


def cut_windows(ids: np.ndarray, numbers: np.ndarray, T: int, device: Device, shift: int = 0) -> tuple[Tensor, Tensor]:
    """Inputs and targets. Window n is the T ids from n * T + shift on, or else the last T that fit."""
    starts = np.minimum(numbers * T + shift, len(ids) - 1 - T)
    places_BT = starts[:, None] + np.arange(T + 1)
    window_BT = device.put(ids[places_BT].astype(np.int64))
    x_BT = window_BT[:, :-1].abs()
    y_BT = window_BT[:, 1:].clamp(min=PAD)  # a negated id becomes PAD, which has no loss
    return x_BT, y_BT


def epoch_batches(cfg: Config, windows: int, epoch: int, seen: int = 0) -> list[np.ndarray]:
    """The window numbers of each micro-batch, after the first `seen`. They follow from the seed and the epoch."""
    order = np.random.default_rng([cfg.seed, epoch]).permutation(windows)
    return in_batches(order[seen : cfg.steps_per_epoch * cfg.micro_batch_size], cfg.micro_batch_size)


def spread(number: Any) -> Any:
    """Maps 0, 1, 2, ... to fractions that cover [0, 1) evenly at every length, by the golden ratio."""
    return number * 0.618 % 1


def in_batches(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[tuple[Tensor, Tensor, int]]  # this rank's: inputs, targets, and what to divide the loss by
    size: int  # micro-batches over all ranks
    seen: int  # windows of this epoch, once the step is taken


def step_batches(cfg: Config, data: Data, device: Device, first_epoch: int, seen: int) -> Iterator[Step]:
    """The data of each remaining step. The ranks take the micro-batches in turn."""
    accum = cfg.grad_accum * WORLD
    for epoch in range(first_epoch, cfg.epochs):
        order = epoch_batches(cfg, data.windows, epoch, seen)
        shift = int(spread(epoch) * cfg.seq_len) if cfg.shift_windows else 0
        for start in range(0, len(order), accum):
            numbers = range(len(order))[start : start + accum]
            batches = []
            for i in numbers[RANK::WORLD]:
                x_BT, y_BT = cut_windows(data.train_ids, order[i], cfg.seq_len, device, shift)
                # As in the original loop: in an epoch's short last step, the last micro-batch is divided by the
                # step's count of them and the others by `accum`, so their weights add up to less than 1.
                divisor = len(numbers) if i == len(order) - 1 else accum
                batches.append((x_BT, y_BT, divisor))
            seen += len(numbers) * cfg.micro_batch_size
            yield Step(batches, len(numbers), seen)
        seen = 0


# ---- Model and loss ----

Past = dict[nn.Module, Tensor]  # while generating: the latest inputs of each convolution. In training it is None.


def causal_conv(x_BTC: Tensor, taps_CK: Tensor) -> Tensor:
    """Filter each channel, so that y[t] is the sum over k of taps[k] * x[t - k]."""
    _, T, C = x_BTC.shape
    taps_CK = taps_CK[:, :T]
    K = taps_CK.shape[1]
    if K <= 16:  # as an image one row high with its channels last, the fastest kernel runs and nothing is transposed
        padded_BTC = F.pad(x_BTC, (0, 0, K - 1, 0))
        image_BC1T = padded_BTC[:, None].permute(0, 3, 1, 2)
        kernel_C11K = taps_CK.flip(1)[:, None, None]
        with torch.autocast("cpu", enabled=False):  # oneDNN's bf16 kernel hangs on some narrow shapes
            y_BC1T = F.conv2d(image_BC1T.to(taps_CK.dtype), kernel_C11K, groups=C)
        return y_BC1T.permute(0, 2, 3, 1)[:, 0]
    multiple = 1 << max(0, (T + K).bit_length() - 4)  # FFT sizes with small factors are fast
    n = math.ceil((T + K - 1) / multiple) * multiple  # under T + K - 1 points, the future wraps round into the past
    x_BCF = torch.fft.rfft(x_BTC.mT.float(), n=n)  # half-precision FFT support varies by device and size
    taps_CF = torch.fft.rfft(taps_CK.float(), n=n)
    y_BCT = torch.fft.irfft(x_BCF * taps_CF, n=n)[..., :T]
    return y_BCT.mT.to(x_BTC.dtype)


class Filter(nn.Module):
    """One causal filter for each channel. Tap 0 multiplies the current position."""

    def __init__(self, kernel_CK: Tensor, bias: bool) -> None:
        super().__init__()
        self.kernel = nn.Parameter(kernel_CK)
        self.bias = nn.Parameter(torch.zeros(len(kernel_CK))) if bias else None

    def forward(self, x_BTC: Tensor, past: Past | None) -> Tensor:
        K = self.kernel.shape[1]
        if past is not None and self in past:  # one new position: a dot product with the K latest
            x_BTC = torch.cat([past[self], x_BTC], dim=1)[:, -K:]
            taps_TC = self.kernel.T[: x_BTC.shape[1]]
            y_BTC = (x_BTC.flip(1) * taps_TC).sum(1, keepdim=True)
        else:
            y_BTC = causal_conv(x_BTC, self.kernel)
        if past is not None:
            past[self] = x_BTC[:, -K:]
        return y_BTC if self.bias is None else y_BTC + self.bias


class Block(nn.Module):
    """Three residual branches: a short convolution, a long one (in global blocks only), and an MLP."""

    def __init__(self, cfg: Config, is_global: bool) -> None:
        super().__init__()
        C = cfg.width
        self.local_norm = nn.LayerNorm(C)
        self.mlp_norm = nn.LayerNorm(C)
        self.drop = nn.Dropout(cfg.dropout)
        taps_CK = torch.randn(C, cfg.local_taps) / math.sqrt(3 * cfg.local_taps)
        self.dw = Filter(taps_CK, bias=True)  # depthwise
        self.gate = nn.Linear(C, C) if cfg.gate else None
        self.pw = nn.Linear(C, C)  # pointwise
        self.global_norm = nn.LayerNorm(C) if is_global else None
        self.global_conv = Filter(0.01 * torch.randn(C, cfg.global_taps), bias=False) if is_global else None
        self.up = nn.Linear(C, cfg.mlp_ratio * C)
        self.down = nn.Linear(cfg.mlp_ratio * C, C)
        for p in (*self.pw.parameters(), *self.down.parameters()):  # so a new block starts near the identity
            p.data *= 0.05

    def forward(self, x_BTC: Tensor, past: Past | None) -> Tensor:
        normed_BTC = self.local_norm(x_BTC)
        local_BTC = self.dw(normed_BTC, past)
        if self.gate:
            local_BTC = local_BTC * self.gate(normed_BTC)
        x_BTC = x_BTC + self.drop(self.pw(local_BTC))
        if self.global_conv and self.global_norm:
            x_BTC = x_BTC + self.drop(self.global_conv(self.global_norm(x_BTC), past))
        hidden = F.gelu(self.up(self.mlp_norm(x_BTC)))
        return x_BTC + self.drop(self.down(hidden))


class ChatGCLM(nn.Module):
    """Character and position embeddings, the blocks, and a head that predicts the next character."""

    def __init__(self, cfg: Config, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, cfg.width)
        self.positions = nn.Embedding(cfg.context, cfg.width)
        self.blocks = nn.ModuleList(Block(cfg, is_global=i % 2 == 0) for i in range(cfg.blocks))
        self.norm = nn.LayerNorm(cfg.width)
        self.head = nn.Linear(cfg.width, vocab_size)
        self.ngrams = NGrams(cfg.ngrams, cfg.ngram_rows, cfg.width, cfg.ngram_dropout) if cfg.ngrams > 1 else None
        nn.init.normal_(self.tokens.weight, std=0.3)
        nn.init.zeros_(self.positions.weight)  # the convolutions know the order, so a random table is only noise

    def forward(self, ids_BT: Tensor, past: Past | None = None, start: int = 0) -> Tensor:
        """The logits. While generating, `start` is the position of the first id."""
        T = ids_BT.shape[1]
        x_BTC = self.tokens(ids_BT) + self.positions.weight[start : start + T]
        if self.ngrams:
            x_BTC = x_BTC + self.ngrams(ids_BT, past)
        for block in self.blocks:
            x_BTC = block(x_BTC, past)
        return self.head(self.norm(x_BTC))

    def loss(self, x_BT: Tensor, y_BT: Tensor) -> tuple[Tensor, Json]:
        """The mean over the targets that are not PAD, and outputs for `_extra_losses`. Validation calls this too."""
        logits_BTV = self(x_BT).float()
        loss = F.cross_entropy(logits_BTV.flatten(0, 1), y_BT.flatten(), ignore_index=PAD)
        return loss, {"logits_BTV": logits_BTV}


def _extra_losses(cfg: Config, model: ChatGCLM, outputs: Json, y_BT: Tensor, step: int) -> Json:
    """Terms that only training adds to the loss. Each is logged by its name. For example:

    return {"z_loss": 1e-4 * min(1, step / 100) * outputs["logits_BTV"].logsumexp(-1).square().mean()}
    """
    return {}


# ---- Optimizer ----


def make_optimizers(cfg: Config, model: ChatGCLM) -> list[Optimizer]:
    """AdamW for every weight; or Muon for the blocks' matrices and AdamW for the rest."""
    matrices: list = []
    if cfg.optimizer == "muon":
        layers = [module for module in model.blocks.modules() if isinstance(module, nn.Linear)]
        matrices = list(dict.fromkeys(layer.weight for layer in layers))  # a tied weight counts once
    rest = [p for p in model.parameters() if p not in set(matrices)]
    adamw = torch.optim.AdamW(rest, cfg.lr, weight_decay=cfg.weight_decay, fused=True)
    return [adamw, Muon(matrices, cfg.lr, cfg.weight_decay)] if matrices else [adamw]


def learning_rate(cfg: Config, epoch: int, step: int, steps: int) -> float:
    """The learning rate of the update that follows `step` finished ones."""
    cosine = (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2
    decay = 1 - step / steps if cfg.schedule == "linear" else cosine
    warmup = min(1, (step + 1) / max(1, cfg.warmup))
    return (cfg.min_lr + (cfg.lr - cfg.min_lr) * decay) * warmup


# ---- Evaluation ----


@torch.no_grad()
def evaluate(model: ChatGCLM, batches: Iterable[tuple[Tensor, Tensor]], device: Device) -> tuple[float, int]:
    """The mean loss in nats a character, and the number of targets, over the batches of all ranks."""
    nats = count = 0.0
    for x_BT, y_BT in batches:
        if targets := int((y_BT != PAD).sum()):
            with device.autocast():
                loss, _ = model.loss(x_BT, y_BT)
            nats += loss.item() * targets
            count += targets
    nats, count = common.total([nats, count])
    return nats / max(1, count), int(count)


def validate(cfg: Config, model: ChatGCLM, ids: np.ndarray, chars: str, device: Device, run: Run) -> float:
    """Log the held-out loss and a sample. Returns that loss, or infinity if a stop signal came first."""
    val_loss = math.inf
    T = min(cfg.seq_len, len(ids) - 1)  # a split shorter than a window is one short window
    numbers = np.arange((len(ids) - 1) // T)
    if cfg.val_blocks > 1 and cfg.chat:  # shuffled by content, so the file's order is lost
        rows_BT = ids[:-1].reshape(-1, T)
        numbers = np.argsort([zlib.crc32(row) for row in rows_BT])
    elif cfg.val_blocks > 1:  # so that the first few are a fair sample
        numbers = np.argsort(spread(numbers))
    numbers = numbers[: cfg.val_batches * run.state["first_batch_size"] or None]
    model.eval()
    with run.evaluation():
        own = run.shard(in_batches(numbers, cfg.micro_batch_size))
        batches = (cut_windows(ids, batch, T, device) for batch in own)
        val_loss, _ = evaluate(model, batches, device)
        first_target = np.argmax(ids[:T] > 0) or 1
        prompt = np.abs(ids[:first_target]).tolist()  # one character, or a whole chat prompt
        with torch.compiler.set_stance("force_eager"):
            new = sample(model, prompt, cfg.seq_len, common.replace(cfg, max_new=80))
            run.log(val_loss=val_loss, sample="".join(chars[i - OFFSET] for i in new))
    model.train()
    return val_loss


# ---- Checkpoint ----


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizers and RNG state. A new field is saved and restored too."""

    epoch: int = 0
    seen: int = 0  # windows, in this epoch
    trained_len: int = 0  # the longest window ever trained on; later positions are untrained


def checkpoint_name(parameters: int) -> str:
    for scale, unit in ((1e9, "B"), (1e6, "M")):
        if parameters >= scale:
            return CHECKPOINT.replace("*", f"{parameters / scale:.1f}{unit}")
    return CHECKPOINT.replace("*", f"{parameters / 1e3:.1f}K")


def model_files(cfg: Config, model: ChatGCLM, chars: str, more: Json) -> Json:
    """The files of a checkpoint or an export, by name."""
    shape = {name: getattr(cfg, name) for name in SHAPE}
    checkpoint = dict(model=model.state_dict(), shape=shape, chars=chars, chat=cfg.chat, **more)
    vocab = dict(
        vocab_size=len(chars) + OFFSET,
        PAD_ID=PAD,
        SEP_ID=SEP,
        EOS_ID=EOS,
        CHARS=chars,
    )
    parameters = sum(p.numel() for p in model.parameters())
    return {checkpoint_name(parameters): checkpoint, "vocab_map.pt": vocab}


def save_checkpoint(
    cfg: Config, run: Run, data: Data, model: ChatGCLM, optimizers: list[Optimizer], state: TrainState
) -> None:
    more = vars(state) | {"optimizers": [optimizer.state_dict() for optimizer in optimizers]}
    run.save(model_files(cfg, model, data.chars, more))


def read_checkpoint(cfg: Config, source: Path | None) -> Json:
    if not source:
        return {}
    file = common.find_model(source, CHECKPOINT)
    common.open_state(cfg.script, file.parent)  # refuses another fork's model
    saved = common.load(file, "model", "chars")
    if unknown := saved["shape"].keys() - SHAPE:
        raise UserError(f"{source}: this script has no setting '{min(unknown)}'; use the fork that made the model")
    return saved


def load_checkpoint(
    cfg: Config, run: Run, data: Data, model: ChatGCLM, optimizers: list[Optimizer], saved: Json
) -> TrainState:
    """Load the weights that the run starts from, if any. A resumed run also gets its optimizers and its state back."""
    run.check(optimizer_classes=[type(optimizer).__name__ for optimizer in optimizers])
    state = TrainState(trained_len=saved.get("trained_len", 0))
    if run.resumed:
        model.load_state_dict(saved.pop("model"))
        for optimizer, optimizer_state in zip(optimizers, saved.pop("optimizers"), strict=True):
            common.restore_optimizer(optimizer, optimizer_state)
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
    elif saved:
        start_from(model, saved.pop("model"), len(data.chars) - len(saved["chars"]))
    state.trained_len = max(state.trained_len, cfg.seq_len)
    run.state.setdefault("first_batch_size", cfg.micro_batch_size)
    run.validates_on(zlib.crc32(data.val_ids.data), "val_batches", "seq_len")
    return state


# ---- Training loop ----


def plan_steps(cfg: Config, data: Data, model: ChatGCLM, state: TrainState) -> int:
    """Print the size of the job, and return the number of optimizer steps that are left."""
    accum = cfg.grad_accum * WORLD
    parameters = sum(p.numel() for p in model.parameters())
    note(f"{parameters:,} parameters; {len(data.train_ids):,} characters to train on, {len(data.val_ids):,} held out")
    note(f"effective batch: {accum} x {cfg.micro_batch_size} windows of {cfg.seq_len} characters")
    if state.epoch >= cfg.epochs:
        return 0
    batches_left = len(epoch_batches(cfg, data.windows, state.epoch, state.seen))
    later_epochs = cfg.epochs - state.epoch - 1
    return math.ceil(batches_left / accum) + later_epochs * math.ceil(data.batches_per_epoch / accum)


def train(cfg: Config, device: Device, run: Run) -> None:
    saved = read_checkpoint(cfg, run.resumed or cfg.init_from)
    resolve_settings(cfg, device, saved)
    run.check(**{name: getattr(cfg, name) for name in SHAPE}, optimizer=cfg.optimizer)
    data = load_data(cfg, run, saved)
    model = ChatGCLM(cfg, len(data.chars) + OFFSET).to(device.torch)
    optimizers = make_optimizers(cfg, model)
    state = load_checkpoint(cfg, run, data, model, optimizers, saved)
    device.compile(model.blocks)
    loader = device.prefetch(step_batches(cfg, data, device, state.epoch, state.seen))

    run.start(run.step + plan_steps(cfg, data, model, state))
    epoch_windows = min(data.windows, cfg.steps_per_epoch * cfg.micro_batch_size)
    validating = len(data.val_ids) >= 2
    run.announce(cfg.epochs * epoch_windows / data.windows, cfg.epochs * validating, cfg.warmup)
    if validating and cfg.init_from and not run.resumed:  # the loss before tuning
        validate(cfg, model, data.val_ids, data.chars, device, run)
    while True:
        epoch_over = state.seen >= epoch_windows
        if epoch_over and validating:
            run.keep_if_best(validate(cfg, model, data.val_ids, data.chars, device, run))
        if epoch_over and not run.signal:  # after a stop signal, the resumed run validates first
            state.epoch += 1
            state.seen = 0
        if run.save_due(scheduled=epoch_over):  # also at a new best, every --save-minutes, and at a stop or the end
            save_checkpoint(cfg, run, data, model, optimizers, state)
        if run.finished:
            return

        step = next(loader)
        losses: Json = {}  # summed on the device: .item() would stall a GPU
        for x_BT, y_BT, divisor in step.batches:
            with device.autocast():
                loss, outputs = model.loss(x_BT, y_BT)
                terms = _extra_losses(cfg, model, outputs, y_BT, run.step)
            device.scaler.scale(sum(terms.values(), loss) / divisor).backward()
            for name, term in dict(loss=loss, **terms).items():
                losses[name] = losses.get(name, 0) + term.detach() / step.size

        lr = learning_rate(cfg, state.epoch, run.step, run.steps)
        device.reduce_and_unscale(*optimizers)  # sums over the ranks, which is why the divisor counts all of theirs
        if run.record_if_finite(device.gradient_norm(*optimizers), **losses):
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr * group.get("lr_mult", 1)
                optimizer.step()
        device.scaler.update()
        model.zero_grad()

        run.step += 1
        state.seen = step.seen
        tokens = sum(x_BT.numel() for x_BT, _, _ in step.batches)
        run.end_step({"tokens_s": tokens}, lr=lr, epoch=state.epoch + 1)


# ======================================================================================================================
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================

# ---- Starting from a trained model ----


def start_from(model: ChatGCLM, weights: Json, new_chars: int) -> None:
    """Load the weights. The rows of new characters, and any layer that a fork has added, keep their initial values."""
    initial = model.state_dict()
    for name in initial.keys() & weights.keys():
        old, new = weights[name], initial[name]
        if new_chars and old.ndim and len(new) == len(old) + new_chars:
            weights[name] = torch.cat([old, new[len(old) :].cpu()])
    if added := initial.keys() - weights.keys():
        note(f"{len(added)} tensor(s) are new, such as {min(added)}, and keep their initial values")
    model.load_state_dict(initial | weights)


# ---- N-gram embeddings ----


class NGrams(nn.Module):
    """The sum of hashed embeddings of the latest 2, 3, ... characters. It looks spelling up, at almost no cost."""

    def __init__(self, longest: int, rows: int, C: int, dropout: float) -> None:
        super().__init__()
        self.longest = longest
        self.table = nn.Parameter(torch.zeros(rows, C))
        self.drop = nn.Dropout1d(dropout)

    def forward(self, ids_BT: Tensor, past: Past | None) -> Tensor:
        B, T = ids_BT.shape
        before_BT = past[self] if past and self in past else ids_BT.new_full((B, self.longest - 1), PAD)
        all_BT = torch.cat([before_BT, ids_BT], dim=1)
        if past is not None:
            past[self] = all_BT[:, 1 - self.longest :]
        hashes = []
        hash_BT = ids_BT
        for back in range(1, self.longest):
            earlier_BT = all_BT[:, -back - T : -back]
            hash_BT = (hash_BT * 1_000_003 + earlier_BT + back) % 2_147_483_647
            hashes.append(hash_BT)
        rows_GBTC = F.embedding(torch.stack(hashes) % len(self.table), self.table)
        return self.drop(rows_GBTC.flatten(0, 1)).view_as(rows_GBTC).sum(0)


# ---- Muon ----


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised (Jordan et al., 2024). PyTorch's own needs bfloat16, which most CPUs lack."""

    def __init__(self, params: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        shapes = sorted({p.shape for p in params})  # matrices of one shape are updated as one batch
        groups = [{"params": [p for p in params if p.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = group["params"]
            grad_NOI = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in params])
            mean_NOI = self.state[params[0]].setdefault("mean", torch.zeros_like(grad_NOI))
            mean_NOI.lerp_(grad_NOI, 1 - group["momentum"])
            updates_NOI = orthogonalise(grad_NOI.lerp(mean_NOI, group["momentum"]))
            scale = 0.2 * math.sqrt(max(params[0].shape))  # the size of AdamW's updates, so one lr suits both
            for p, update_OI in zip(params, updates_NOI, strict=True):
                if p.grad is not None:  # it may be frozen or unused
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.add_(update_OI, alpha=-group["lr"] * scale)


def orthogonalise(x_NOI: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, which drive every singular value to about 1."""
    tall = x_NOI.shape[1] > x_NOI.shape[2]
    x = F.normalize(x_NOI.mT if tall else x_NOI, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if tall else x


# ---- Chat ----


Chat = list[tuple[str, str]]  # (role, text) turns; the role "context" is a reply that is not trained on


def chats_of(cfg: Config, files: list[Path], part: str, val_files: Sequence[Path]) -> Iterator[Chat]:
    """The conversations of one part. Held-out ones come from all over the files, and no copy of one is trained on."""
    held_out = set()
    if not cfg.train_on_held_out:
        held_out = set(map(common.digest, read_chats(cfg, val_files)))
        if part == "train":
            held_out = set(map(common.digest, chats_of(cfg, files, "val", [])))
    copies = 0
    for number, turns in enumerate(read_chats(cfg, files), 1):
        position = number * 0.6180339887 % 1  # the golden ratio spreads them evenly
        side = "val" if position < cfg.val_frac else "train"
        if part in ("train", "val") and part != side:
            continue
        if common.digest(turns) in held_out:
            copies += 1
        else:
            yield turns
    if copies:
        note(f"{copies:,} copies of held-out conversations are left out of training; --val-frac 0 holds none out")


def encode_chats(cfg: Config, chats: Iterable[Chat], chars: str, tally: Counter[str]) -> Iterator[np.ndarray]:
    """Windows of conversations, each turn as: prompt, SEP, reply, EOS. All but replies and EOS are negated."""

    def encode_turn(role: str, text: str) -> list[int]:
        ids = encode(text + "\n" if role == "system" else text, chars, tally).tolist()
        if role == "assistant":
            tally["reply_bytes"] += len(text.encode())
            return [-SEP, *ids, EOS]
        return [-i for i in ([SEP, *ids, EOS] if role == "context" else ids)]

    encoded = ([i for turn in turns for i in encode_turn(*turn)] for turns in chats)
    for window in pack(encoded, cfg.seq_len, PAD, alone=cfg.part in ("val", "score")):
        yield np.array(window, np.int32)


def pack(chats: Iterable[list[int]], T: int, padding: int, alone: bool = False) -> Iterator[list[int]]:
    """Rows of T ids. Unless `alone`, conversations share a row where they fit whole. A longer one is split."""
    row: list[int] = []
    too_long = 0
    for chat in chats:
        too_long += len(chat) > T
        for ids in split_chat(chat, T) if len(chat) > T else [chat]:
            if row and (alone or len(row) + len(ids) > T):
                yield row + [padding] * (T - len(row))
                row = []
            row += ids
    if row:
        yield row + [padding] * (T - len(row))
    if too_long:
        note(f"{too_long:,} conversation(s) are longer than --seq-len, so each reply gets only the context that fits")


def split_chat(ids: list[int], T: int) -> Iterator[list[int]]:
    """Each reply, after as much of what precedes it as fits in T. A longer reply goes on half a window at a time."""
    for reply in re.finditer(b"\1+", bytes(i > 0 for i in ids)):  # one byte for each id: 1 if it is a target
        first, end = reply.span()
        while first < end:
            start = max(0, end - T if end - first < T else first - T // 2)
            context = [-abs(i) for i in ids[start:first]]
            yield context + ids[first : min(end, start + T)]
            first = start + T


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


def past_is_exact(model: ChatGCLM, ids_BT: Tensor) -> bool:
    """Whether reading the last id alone gives the same logits. It does not if a new layer mixes positions itself."""
    past: Past = {}
    model(ids_BT[:, :-1], past)
    last_BTV = model(ids_BT[:, -1:], past, start=ids_BT.shape[1] - 1)
    return torch.allclose(last_BTV, model(ids_BT)[:, -1:], atol=1e-2)


@torch.no_grad()
def sample(model: ChatGCLM, ids: list[int], trained_len: int, cfg: Config) -> Iterator[int]:
    """Continue the ids. At the last trained position, the latest half window is read again from position 0.

    So the model only ever sees windows like those it learned from, at a constant cost for each character.
    """
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    lowest_id = EOS if cfg.chat else OFFSET  # only a reply can end
    device = next(model.parameters()).device
    longest = min(len(ids) + cfg.max_new + 1, trained_len)
    use_past = past_is_exact(model, torch.arange(longest, device=device)[None] % 5)
    window = unread = ids[-trained_len:]
    past: Past = {}
    for _ in range(cfg.max_new):
        unread_BT = torch.tensor([unread], device=device)
        logits_BTV = model(unread_BT, past, start=len(window) - len(unread))
        logits_V = logits_BTV[0, -1, lowest_id:].float().cpu().nan_to_num(0, 1e9, -1e9)
        new = lowest_id + pick_next(logits_V, cfg, generator)
        if new == EOS:
            return
        yield new
        unread = [new]
        window = window + unread
        if len(window) > trained_len:
            window = unread = window[-(trained_len // 2) :]
            past = {}
        elif not use_past:
            unread = window
            past = {}


class TrainedModel:
    """A model from a run, a checkpoint or an export, with the settings that trained it. It computes in float32."""

    def __init__(self, cfg: Config, path: Path) -> None:
        file = common.find_model(path, CHECKPOINT)
        saved = read_checkpoint(cfg, file)
        self.cfg = common.replace(cfg, precision="fp32")
        common.use_settings(self.cfg, file, saved["shape"] | {"chat": saved.get("chat", False)})
        self.device = Device(self.cfg, configure_process=False)
        self.chars = saved["chars"]
        self.trained_len = saved["trained_len"]
        with common.private_rng():
            self.model = ChatGCLM(self.cfg, len(self.chars) + OFFSET)
        self.model.load_state_dict(saved["model"])
        self.model.to(self.device.torch).eval()

    def stream(self, prompt: str, **options: float) -> Iterator[str]:
        """The text of `generate`, piece by piece."""
        if unknown := options.keys() - {"max_new", "temperature", "top_k", "top_p", "seed"}:
            raise TypeError(f"unknown option {unknown.pop()}")
        if not isinstance(prompt, str):
            raise TypeError(f"the prompt must be one string, not a {type(prompt).__name__}")
        if min(options.values(), default=0) < 0:
            raise ValueError(f"no option can be negative: {options}")
        tally: Counter = Counter()
        ids = encode(prompt, self.chars, tally).tolist()
        if tally["dropped"]:
            note(f"{tally['dropped']} character(s) of the prompt are not in the model's vocabulary, and are left out")
        if self.cfg.chat:
            ids.append(SEP)
        else:
            ids = ids or [self.chars.index("\n") + OFFSET]
            yield prompt
        cfg = common.replace(self.cfg, **{"seed": common.sampling_seed(self.cfg)} | options)
        written = 0
        for new in sample(self.model, ids, self.trained_len, cfg):
            written += 1
            yield self.chars[new - OFFSET]
        if cfg.chat and written == cfg.max_new:
            note(f"the reply was cut at {written} characters; raise --max-new")

    def generate(self, prompt: str, **options: float) -> str:
        """The prompt and its continuation, or a chat model's reply. Options are named like the sampling flags."""
        return "".join(self.stream(prompt, **options))

    def score(self, path: str | Path) -> Json:
        """The loss on every character of a file but its first. Of a chat model's file, only the replies count."""
        cfg = common.replace(self.cfg, seq_len=self.trained_len)
        ids, facts = encode_files(cfg, Path(path), list_files(cfg, Path(path)), self.chars, "score")
        size = facts["tally"]["reply_bytes"]
        if not self.cfg.chat:
            ids = ids[:-2]  # the corpus ends with a newline and EOS that are not in the file
            size = facts["tally"]["bytes"] - 2  # without that newline and the first character
        loss, tokens = evaluate(self.model, common.progress(self.cover(ids), "scoring"), self.device)
        if not tokens:
            raise UserError(f"{path}: holds no text to score; give another file")
        bits = loss * tokens / math.log(2) + 8 * facts["tally"]["unknown_bytes"]  # as if those were stored raw
        return dict(
            loss=loss,
            perplexity=math.exp(loss),
            bits_per_byte=bits / max(1, size),
            tokens=tokens,
        )

    def cover(self, ids: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's batches of windows that hold every target once. The last is filled with PAD."""
        T = self.trained_len
        B = max(1, 4096 // T)
        for start in range(0, len(ids) - 1, B * T)[RANK::WORLD]:
            padded = np.pad(ids[start : start + B * T + 1], (0, B * T))
            yield cut_windows(padded, np.arange(B), T, self.device)

    def export(self, folder: Path) -> None:
        files = model_files(self.cfg, self.model, self.chars, {"trained_len": self.trained_len})
        common.export(self.cfg, folder, files)


def load(path: str | Path, device: str = "auto") -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/chargclm").generate("It was a")`."""
    return TrainedModel(parse_args(["--device", device]), Path(path).expanduser())


def generate(cfg: Config, prompt: str) -> None:
    """Print --num-samples texts as they are written."""
    trained = TrainedModel(cfg, common.model_path(cfg))
    for number in range(cfg.num_samples):
        if number:
            print("---")
        for text in trained.stream(prompt, seed=common.sampling_seed(cfg) + number):
            print(common.printable(text), end="", flush=True)
        print()


# ---- Reading files ----

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")


def list_files(cfg: Config, path: Path) -> list[Path]:
    return common.list_files(path, RECORD_SUFFIXES if cfg.chat else (".txt", *RECORD_SUFFIXES), cfg.glob)


def text_field(place: str, record: object, key: str, remedy: str) -> str:
    text = record.get(key) if isinstance(record, dict) else None
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise UserError(f'{place}: the field "{key}" is missing, or is not text; {remedy}')
    return text


def read_documents(cfg: Config, files: list[Path]) -> Iterator[str]:
    """The text of every file or record, in pieces. A blank line follows each."""
    for path in files:
        suffix = common.suffix_of(path)
        has_records = suffix in (".json", *RECORD_SUFFIXES) or (cfg.text_key != "text" and suffix != ".txt")
        if cfg.text_key and has_records:
            remedy = "name the field with --text-key, or train with --chat for prompts and replies"
            records = common.read_records(path, cfg.encoding, [cfg.text_key])
            texts = (text_field(place, record, cfg.text_key, remedy) for place, record in records)
            texts = (text.replace("\r\n", "\n").removesuffix("\n") + "\n\n" for text in texts)
            while several := "".join(islice(texts, 16)):  # short texts are faster to encode together
                yield several.replace("\r", "\n")
        else:
            for text in common.read_text(path, cfg.encoding):
                yield text.replace("\r", "\n")
            yield "\n"


def read_chats(cfg: Config, files: Sequence[Path]) -> Iterator[Chat]:
    """Each conversation, up to its last reply. OpenAI's weights and lists of parts are understood."""
    remedy = 'a chat is {"prompt": ..., "response": ...}, or {"messages": [{"role": ..., "content": ...}]}'
    for path in files:
        unused: Counter = Counter()
        for place, record in common.read_records(path, cfg.encoding, ["messages", "prompt", "response"]):
            messages = record.get("messages") if isinstance(record, dict) else None
            if not isinstance(messages, list):
                keys = dict(user="prompt", assistant="response")
                messages = [dict(role=role, content=text_field(place, record, keys[role], remedy)) for role in keys]
            roles = [text_field(place, message, "role", remedy) for message in messages]
            if "assistant" not in roles[1:] or set(roles) - {"system", "developer", "user", "assistant", "tool"}:
                raise UserError(f"{place}: the roles are {roles}; give system or user messages, then an assistant's")
            fields = set(record).union(*messages) - {"messages", "prompt", "response", "role", "content", "weight"}
            unused.update(f'"{field}" field(s)' for field in fields)
            turns = [turn for message in messages if (turn := read_turn(cfg, place, message, unused))]
            while turns and turns[-1][0] != "assistant":
                turns.pop()
            if turns:
                yield turns
            else:
                unused["conversation(s) with no reply to learn"] += 1
        for what, count in sorted(unused.items()):
            note(f"{path}: {count:,} {what} are not used")


def read_turn(cfg: Config, place: str, message: Json, unused: Counter[str]) -> tuple[str, str] | None:
    role = message["role"].replace("developer", "system")
    if role == "tool" or (message.get("tool_calls") and not message.get("content")):
        unused["tool call(s) or result(s)"] += 1
        return None
    if role == "assistant" and message.get("weight") == 0 and cfg.chat_weights:
        role = "context"
    if not isinstance(message.get("content"), list):
        return role, text_field(place, message, "content", "give it a string, or a list of parts")
    parts = [part for part in message["content"] if isinstance(part, dict) and part.get("type") == "text"]
    unused.update(["part(s) other than text"] * (len(message["content"]) - len(parts)))
    return role, "".join(text_field(place, part, "text", "give each text part its text") for part in parts)


LOOKALIKES = dict.fromkeys("‘’‚‹›′´", "'") | dict.fromkeys("“”„«»″", '"') | dict.fromkeys("‐‑‒–—―−", "-")
_RESPELLINGS = """ø:o Ø:O ł:l Ł:L đ:d Đ:D ı:i º:o ª:a æ:ae Æ:AE œ:oe Œ:OE ß:ss ™:TM £:GBP €:EUR
⁄:/ ×:x ÷:/ ≠:!= ≤:<= ≥:>= ±:+/- ≈:~ \N{COMBINING LONG SOLIDUS OVERLAY}:/"""
LOOKALIKES |= dict(pair.split(":") for pair in _RESPELLINGS.split())
MARKS = {"<super>": "^", "<sub>": "_", "<fraction>": " ", "<circle>": " "}  # so that 10² is not 102, nor 1½ 11/2


def fold(char: str) -> str:
    """The nearest ASCII spelling with the same meaning, or the character itself if there is none."""
    if char in LOOKALIKES:
        return LOOKALIKES[char]
    if "\u0300" <= char <= "\u036f":  # an accent that follows its letter
        return ""
    parts = unicodedata.normalize("NFKD", char)
    plain = "".join(LOOKALIKES.get(part, part) for part in parts if not unicodedata.combining(part))
    loses_a_stroke = any(map(unicodedata.combining, parts)) and not plain.isalpha()  # as ≮ would become <
    if not plain.isascii() or loses_a_stroke:
        return char
    return MARKS.get(unicodedata.decomposition(char).partition(" ")[0], "") + plain


def fold_text(text: str, chars: str, unknown: dict[int, int], tally: Counter[str]) -> str:
    """Respell the `unknown` code points, each given with its count, where `chars` has the characters for that."""
    spellings = {}
    for point, count in unknown.items():
        plain = fold(chr(point))
        if set(plain) <= set(chars):
            spellings[chr(point)] = plain
        tally["folded" if chr(point) in spellings else "dropped"] += int(count)
        tally["unknown_bytes"] += int(count) * len(chr(point).encode(errors="replace"))
    for mark in "^_":  # a run of raised or lowered characters takes one mark: 10⁻²³ is 10^-23
        marked = [char for char, plain in spellings.items() if plain.startswith(mark) and plain != mark]
        if marked:
            run = "(?<=[{0}])[{0}]".format("".join(marked))
            text = re.sub(run, lambda match: spellings[match[0]][1:], text)
    for char, plain in spellings.items():
        text = text.replace(char, plain)
    return text


def report_unknown(path: Path, tally: Counter[str], refuse: bool) -> None:
    counts = f"{tally['folded']:,} folded to ASCII, {tally['dropped']:,} dropped"
    message = f"{path}: not in the vocabulary: {counts}"
    if refuse and tally["dropped"] > 0.05 * tally["read"]:
        raise UserError(f"{message}; train on such text, without --charset ascii")
    if tally["folded"] or tally["dropped"]:
        note(message)


# ---- Stored runs ----


def upgrade(state: Json, save: Path) -> None:
    """Write what a run of format 1 did as settings: its files, its held-out tail and its reading of chats."""
    flags = state["flags"]
    if "step" not in state:  # an export
        return
    chat = flags.get("chat", False)
    tail = not chat or state.get("tail_split", True)
    flags.update(val_blocks=1 if tail else 20, train_on_held_out=True, chat_weights=False)
    data = Path(flags["data"])
    if flags["demo"] and "data" not in state.get("given", ["data"] if data != Path("data") else []):
        flags["data"] = None
    if not flags.get("glob"):  # a folder's own .txt files, else its own files of records
        texts = [] if chat else ["*.[tT][xX][tT]", "*.[tT][xX][tT].[gG][zZ]"]
        has_texts = any(any(data.glob(pattern)) for pattern in texts)
        flags["glob"] = texts if has_texts else [*texts, "*.jsonl*", "*.ndjson*", "*.parquet"]
    if common.suffix_of(data) == ".json" and flags.get("text_key", "text") == "text":
        flags["text_key"] = ""
    if state.get("reader", 1) < (3 if chat else 2):
        state["reread"] = ["data"]
    state.setdefault("first_batch_size", flags["micro_batch_size"])


# ---- Main ----


def demo_text(cfg: Config) -> Path:
    """A copy of Python's own help text."""
    from pydoc_data import topics

    english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
    folder, _ = common.cached(cfg, "demo", lambda folder: common.write(folder / "help.txt", english), settings=english)
    return folder / "help.txt"


@common.user_errors("--micro-batch-size, --seq-len or --width")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.generate is not None:
        generate(cfg, cfg.generate)
    elif cfg.score:
        common.print_result(TrainedModel(cfg, common.model_path(cfg)).score(cfg.score))
    elif cfg.export:
        TrainedModel(cfg, common.model_path(cfg)).export(cfg.export)
    else:
        with Run(cfg, device, shown=[CHECKPOINT, "vocab_map.pt"], starts_from=[cfg.init_from]) as run:
            train(cfg, device, run)
        if cfg.demo and RANK == 0 and not run.stopping:
            generate(common.replace(cfg, typed=cfg.typed | {"out"}), "The ")  # the run, and not its --init-from


if __name__ == "__main__":
    main()
