"""Train ChatGCLM, an attention-free character model of local and global convolutions.

    python train_chargclm.py --demo
    python train_chargclm.py --data book.txt --preset laptop
    python train_chargclm.py --generate "It was a"
    python train_chargclm.py --score other_book.txt
    torchrun --nproc-per-node 4 train_chargclm.py --data corpus/

The same command again continues the run. The manual is docs/chargclm.md.

The core comes first: settings, data, model and loss, optimizer, evaluation, checkpoint, training loop.
Then the options: n-gram embeddings, Muon, chat. Then the rest: using the model, reading files, the demo's text, main.
"""

# Shapes: B batch, T time, C channels, K filter taps or candidates, F frequency bins, V vocabulary, G n-gram lengths,
# N matrices, I and O their sides

import glob
import json
import math
import re
import string
import threading
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
)
REGULARISED: Json = dict(weight_decay=0.3, ngram_dropout=0.3, shift_windows=True)  # for several passes over one book
PRESETS = {
    "laptop": TUNED | REGULARISED | dict(width=128, blocks=4, lr=1.4e-2, epochs=3, steps_per_epoch=350, log_every=50),
    "demo": TUNED | dict(width=96, blocks=2, lr=1e-2, epochs=2, steps_per_epoch=200, log_every=50),
}
# The flags that change what the model computes. List a new one here: it is then checked on a resume, saved with the
# model, and inherited by a run that starts from this one.
SHAPE = ("width", "blocks", "context", "local_taps", "global_taps", "mlp_ratio", "gate", "ngrams", "ngram_rows")
# Any other flag, or an edit to any other code, encodes the data again. The readers cannot see these flags.
_NOT_FOR_ENCODING = """seed precision data_pct val_data val_batches width blocks context local_taps global_taps
mlp_ratio gate ngrams ngram_rows dropout ngram_dropout init_from epochs steps_per_epoch micro_batch_size
grad_accum shift_windows lr min_lr schedule warmup weight_decay optimizer"""
_TRAINING_CODE = "Filter Block ChatGCLM NGrams Muon _extra_losses make_optimizers learning_rate evaluate train"
CHECKPOINT = "Turing_*.pt"
PAD = 0
SEP = 1  # ends a chat prompt
EOS = 2  # ends a chat reply, and the corpus
OFFSET = 3  # the id of the first character


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS, __source__)
    add = flags.add
    flags.group("data")
    add("--data", Path("data"), "a text, JSON Lines or Parquet file, or a folder of them")
    add("--glob", None, "read these files of the folder, such as '**/*.md'; repeatable", action="append")
    add("--text-key", "text", "the field of a JSON Lines or Parquet record that holds its text")
    add("--chat", False, 'learn to reply, from records of {"prompt", "response"} or {"messages"}')
    add("--data-pct", 1.0, "use only this leading fraction of the text", high=1.000001)
    add("--charset", "ascii", "auto takes the vocabulary from the data", choices=["ascii", "auto"])
    add("--val-data", None, "validate on this file or folder, and train on all of --data", Path)
    add("--val-frac", 0.05, "without --val-data, the fraction that is held out", high=1)
    add("--val-batches", 50, "micro-batches in a validation, at the run's first batch size; 0 is all")
    flags.group("model")
    add("--width", 512, "the model's width, in channels", low=1)
    add("--blocks", 8, "blocks; the first and every second one has a global convolution", low=1)
    add("--context", 4096, "the longest context, in characters", low=2)
    add("--local-taps", 3, "length of the local filters", low=1)
    add("--global-taps", 512, "length of the global filters", low=1)
    add("--mlp-ratio", 4, "the MLP's width divided by the model's", low=1)
    add("--gate", False, "multiply each local convolution by a projection of its input")
    add("--ngrams", 0, "also embed the latest 2, 3, ... N characters together, by a hash", high=9)
    add("--ngram-rows", 8191, "rows in the table of those embeddings", low=1)
    add("--dropout", 0.0, "dropout on each residual branch", high=1)
    add("--ngram-dropout", 0.0, "dropout of whole n-grams, which a long run would memorise", high=1)
    add("--init-from", None, "start from the weights, sizes and vocabulary of this run", Path)
    flags.group("training (some defaults are smaller on CPU and MPS: see the manual)")
    add("--epochs", 100, "epochs; each ends with a validation and a checkpoint", low=1)
    add("--steps-per-epoch", 500, "at most this many micro-batches (not optimizer steps) in an epoch", low=1)
    add("--micro-batch-size --batch-size", 8, "windows in a micro-batch", low=1)
    add("--grad-accum", 4, "micro-batches in an optimizer step, on each rank", low=1)
    add("--seq-len", None, "characters in a window (default: --context)", int, low=2)
    add("--shift-windows", False, "move the window boundaries each epoch, to reduce memorisation")
    add("--lr", 5e-4, "peak learning rate")
    add("--min-lr", 1e-5, "the learning rate at the end of the schedule")
    add("--schedule", "cosine", "cosine changes once an epoch, linear every step", choices=["cosine", "linear"])
    add("--warmup", 0, "optimizer steps over which the learning rate rises")
    add("--weight-decay", 0.01, "decoupled weight decay")
    add("--optimizer", "adamw", "muon is for the blocks' matrices, with AdamW for the rest", choices=["adamw", "muon"])
    flags.group("using the model")
    add("--generate", None, "continue this text, or reply to it, with the model in --out", metavar="PROMPT")
    add("--num-samples", 1, "texts to generate", low=1)
    add("--max-new", 500, "characters to generate")
    add("--temperature", 0.8, "the sampling temperature; 0 is greedy")
    add("--top-k", 0, "sample among this many likeliest characters; 0 is all")
    add("--top-p", 1.0, "sample among the likeliest characters that add up to this probability", high=1.000001)
    add("--score", None, "print the model's loss on this file or folder, as JSON", Path)
    add("--export", None, "write the model, without its optimizer, to this new folder", Path)
    flags.defaults["resume"] = True
    return flags.parse(argv)


def resolve_settings(cfg: Config, device: Device, saved: Json) -> None:
    """Fill in what depends on the starting checkpoint and the device. After this, the settings never change."""
    if cfg.init_from:
        common.inherit(cfg, saved["shape"], cfg.init_from)
        note(f"the sizes and vocabulary are those of {cfg.init_from}")
    if cfg.chat and cfg.shift_windows:
        if "shift_windows" in cfg.typed:
            raise UserError("--shift-windows would cut prompts off their replies; leave it out with --chat")
        cfg.shift_windows = False  # it came from the preset
    fit_to_device(cfg, device.type)


def fit_to_device(cfg: Config, device_type: str) -> None:
    """Without CUDA, shrink the default batch, window and epoch. Accumulation keeps the effective batch the same."""
    if cfg.seq_len and cfg.seq_len > cfg.context:
        raise UserError(f"--seq-len {cfg.seq_len} is past the model's {cfg.context} positions; raise --context")
    shrink = device_type != "cuda" and not cfg.continue_run
    if not cfg.seq_len:
        cfg.seq_len = min(cfg.context, 512) if shrink and "context" not in cfg.given else cfg.context
    if not shrink:
        return
    windows_per_step = cfg.micro_batch_size * cfg.grad_accum
    if "micro_batch_size" not in cfg.given:
        cfg.micro_batch_size = 4 if device_type == "cpu" else 1
    if "grad_accum" not in cfg.given:
        cfg.grad_accum = math.ceil(windows_per_step / cfg.micro_batch_size)
    if "steps_per_epoch" not in cfg.given:
        cfg.steps_per_epoch = 48 if device_type == "cpu" else 18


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
        unknown = np.unique(points[ids == PAD], return_counts=True)
        ids = table.take(code_points(fold_text(text, chars, dict(zip(*unknown, strict=True)), tally)))
    return ids[ids != PAD]


def encode_files(
    cfg: Config, path: Path, chars: str | None, tolerant: bool = False, part: str = "all"
) -> tuple[np.ndarray, Json]:
    """The ids of a file or folder, encoded once and cached, and facts about them.

    Without `chars`, the data gives the vocabulary. Unless `tolerant`, text with many unknown characters is refused.
    """
    files = list_files(cfg, path)
    cfg = common._without(cfg, _NOT_FOR_ENCODING if cfg.chat else f"{_NOT_FOR_ENCODING} seq_len val_frac")

    def build(folder: Path) -> Json:
        vocabulary = chars or find_characters(cfg, files)
        tally: Counter = Counter()
        pieces: Iterator = (encode(text, vocabulary, tally) for text in read_documents(cfg, files))
        if cfg.chat:
            pieces = encode_chats(cfg, files, vocabulary, tally, part)
        dtype = np.dtype(np.int32 if cfg.chat else np.min_scalar_type(len(vocabulary) + OFFSET))
        crc = 0
        with (folder / "ids.bin").open("wb") as file:
            for ids in common.progress(pieces, "encoding"):
                file.write(ids)
                crc = zlib.crc32(ids, crc)
            file.write(np.array(PAD if cfg.chat else EOS, dtype).data)  # the last window's last target
        return dict(chars=vocabulary, dtype=dtype.name, checksum=crc, tally=tally)

    def open_ids(folder: Path, facts: Json) -> tuple:
        return np.memmap(folder / "ids.bin", facts["dtype"], "r"), facts

    slot = path.resolve(), cfg.glob, cfg.text_key, chars == string.printable, part  # names the cache's folder
    ids, facts = common.cached(cfg, files, chars, build, slot, _TRAINING_CODE, open_ids)
    facts["tally"] = Counter(facts["tally"])
    report_unknown(path, facts["tally"], refuse=not tolerant)
    return ids, facts


def load_data(cfg: Config, run: Run, saved: Json) -> Data:
    """Encode and split the corpus. A run that starts from a checkpoint keeps that checkpoint's vocabulary."""
    chars = string.printable if cfg.charset == "ascii" else None
    if cfg.init_from or (run.resumed and cfg.charset == run.state["flags"]["charset"]):
        chars = saved["chars"]
    resumed = bool(run.resumed)
    tail_split = run.state.setdefault("tail_split", resumed)  # earlier releases held out the tail of chats too
    _warn_of_held_out_files(cfg)
    ids, facts = encode_files(cfg, data_path(cfg), chars, resumed, "all" if tail_split or cfg.val_data else "train")
    if 0 < cfg.data_pct < 1:
        ids = ids[: max(cfg.context + 1, int(len(ids) * cfg.data_pct))]
    chars = facts["chars"]
    run.check(vocabulary=chars, chat=cfg.chat)
    run.check_data(READER if cfg.chat else 2, True, data=f"{len(ids):,} characters with checksum {facts['checksum']:x}")

    train_ids = ids
    split = int(len(ids) * (1 - cfg.val_frac))
    if cfg.val_data:
        val_ids, _ = encode_files(cfg, cfg.val_data, chars, part="score")
    elif not cfg.chat:
        train_ids, val_ids = np.split(ids, [split])
    elif tail_split:  # between two windows; the last one needs one id more as its target
        split -= split % cfg.seq_len
        train_ids, val_ids = ids[: split + 1], ids[split:]
    else:
        val_ids, _ = encode_files(cfg, cfg.data, chars, True, "val")
    windows = (len(train_ids) - 1) // cfg.seq_len
    if windows < 1:
        raise UserError(f"{cfg.data}: {len(train_ids):,} characters do not fill a window; add text or lower --seq-len")
    return Data(train_ids, val_ids, chars, windows, len(epoch_batches(cfg, windows, 0)))


def cut_windows(ids: np.ndarray, numbers: np.ndarray, T: int, device: Device, shift: int = 0) -> tuple[Tensor, Tensor]:
    """Inputs and targets. Window n is the T ids from n * T + shift on, or else the last T that fit."""
    starts = np.minimum(numbers * T + shift, len(ids) - 1 - T)
    window_BT = device.put(ids[starts[:, None] + np.arange(T + 1)].astype(np.int64))
    return window_BT[:, :-1].abs(), window_BT[:, 1:].clamp(min=PAD)  # a negated id becomes PAD, which has no loss


def epoch_batches(cfg: Config, windows: int, epoch: int, seen: int = 0) -> list[np.ndarray]:
    """The window numbers of each micro-batch, after the first `seen`. They follow from the seed and the epoch."""
    order = np.random.default_rng([cfg.seed, epoch]).permutation(windows)
    return in_batches(order[seen : cfg.steps_per_epoch * cfg.micro_batch_size], cfg.micro_batch_size)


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
        shift = int(epoch * 0.618 % 1 * cfg.seq_len) if cfg.shift_windows else 0  # the golden ratio spreads them evenly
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
        image_BC1T = F.pad(x_BTC, (0, 0, K - 1, 0))[:, None].permute(0, 3, 1, 2)
        with torch.autocast("cpu", enabled=False):  # oneDNN's bf16 kernel hangs on some narrow shapes
            y_BC1T = F.conv2d(image_BC1T.to(taps_CK.dtype), taps_CK.flip(1)[:, None, None], groups=C)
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
        self.dw = Filter(torch.randn(C, cfg.local_taps) / math.sqrt(3 * cfg.local_taps), bias=True)  # depthwise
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

    outputs: Json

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

    def loss(self, x_BT: Tensor, y_BT: Tensor) -> Tensor:
        """The mean over the targets that are not PAD. Validation and --score call this too."""
        logits_BTV = self(x_BT).float()
        if hasattr(self, "outputs"):  # the training loop asks for these, for `_extra_losses`
            self.outputs.update(logits_BTV=logits_BTV)
        return F.cross_entropy(logits_BTV.flatten(0, 1), y_BT.flatten(), ignore_index=PAD)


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
        matrices = [module.weight for module in model.blocks.modules() if isinstance(module, nn.Linear)]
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
                nats += model.loss(x_BT, y_BT).item() * targets
            count += targets
    nats, count = common.total([nats, count])
    return nats / max(1, count), int(count)


def validate(cfg: Config, model: ChatGCLM, ids: np.ndarray, chars: str, device: Device, run: Run) -> float:
    """Log the held-out loss and a sample. Returns that loss, or infinity if a stop signal came first."""
    val_loss = math.inf
    T = min(cfg.seq_len, len(ids) - 1)  # a split shorter than a window is one short window
    numbers = np.arange((len(ids) - 1) // T)
    if cfg.chat and not run.state.get("tail_split"):  # shuffled by content, so the file's order is lost
        numbers = np.argsort([zlib.crc32(row) for row in ids[:-1].reshape(-1, T)])
    numbers = numbers[: cfg.val_batches * run.state.get("first_batch_size", cfg.micro_batch_size) or None]
    model.eval()
    with run.evaluation():
        batches = (cut_windows(ids, batch, T, device) for batch in run.shard(in_batches(numbers, cfg.micro_batch_size)))
        val_loss, _ = evaluate(model, batches, device)
        prompt = np.abs(ids[: np.argmax(ids[:T] > 0) or 1]).tolist()  # one character, or a whole chat prompt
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
    trained_until: int = 0  # the end of the text that has been trained on
    best_val_loss: float = math.inf
    val_setup: str = ""  # what best_val_loss was measured on


def checkpoint_name(parameters: int) -> str:
    for scale, unit in ((1e9, "B"), (1e6, "M")):
        if parameters >= scale:
            return CHECKPOINT.replace("*", f"{parameters / scale:.1f}{unit}")
    return CHECKPOINT.replace("*", f"{parameters / 1e3:.1f}K")


def model_files(cfg: Config, model: ChatGCLM, chars: str, more: Json) -> Json:
    """The files of a checkpoint or an export, by name."""
    shape = {name: getattr(cfg, name) for name in SHAPE}
    checkpoint = dict(model=model.state_dict(), shape=shape, chars=chars, chat=cfg.chat, **more)
    vocab = dict(vocab_size=len(chars) + OFFSET, PAD_ID=PAD, SEP_ID=SEP, EOS_ID=EOS, CHARS=chars)
    return {checkpoint_name(sum(p.numel() for p in model.parameters())): checkpoint, "vocab_map.pt": vocab}


def save_checkpoint(
    cfg: Config, run: Run, data: Data, model: ChatGCLM, optimizers: list[Optimizer], state: TrainState, best: bool
) -> None:
    more = vars(state) | {"optimizers": [optimizer.state_dict() for optimizer in optimizers]}
    run.save(model_files(cfg, model, data.chars, more), best=best)


def read_checkpoint(source: Path | None) -> Json:
    if not source:
        return {}
    saved = common.load(common.find_model(source, CHECKPOINT), "model", "chars")
    if unknown := saved["shape"].keys() - SHAPE:
        raise UserError(f"{source}: this script has no setting '{min(unknown)}'; use the fork that made the model")
    return saved


def load_checkpoint(
    cfg: Config, run: Run, data: Data, model: ChatGCLM, optimizers: list[Optimizer], saved: Json
) -> TrainState:
    """Load the weights that the run starts from, if any. A resumed run also gets its optimizers and its state back."""
    run.check(optimizer_classes=[type(optimizer).__name__ for optimizer in optimizers])
    state = TrainState(trained_len=saved.get("trained_len", 0))
    if saved:
        model.load_state_dict(saved.pop("model"))
    if run.resumed:
        for optimizer, optimizer_state in zip(optimizers, saved.pop("optimizers"), strict=True):
            common.restore_optimizer(optimizer, optimizer_state)
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})

    if state.trained_until > len(data.train_ids):
        note("warning: --val-frac now holds out text that this run has trained on, so val_loss will be too low")
    state.trained_until = max(state.trained_until, len(data.train_ids))
    state.trained_len = max(state.trained_len, cfg.seq_len)
    batch_size = run.state.setdefault("first_batch_size", run.state.get("flags", run.flags)["micro_batch_size"])
    val_setup = f"{zlib.crc32(data.val_ids.data)} {cfg.seq_len} {cfg.val_batches * batch_size}"
    if state.val_setup != val_setup:  # the earlier losses cannot be compared with those to come
        state.val_setup = val_setup
        state.best_val_loss = math.inf
        run._retire_best()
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
    saved = read_checkpoint(run.resumed or cfg.init_from)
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
    run._announce(cfg.epochs * epoch_windows / data.windows, cfg.epochs * validating, cfg.warmup)
    if validating and cfg.init_from and not run.resumed:  # the loss before tuning
        validate(cfg, model, data.val_ids, data.chars, device, run)
    while True:
        epoch_over = state.seen >= epoch_windows
        improved = False
        if epoch_over and validating:
            val_loss = validate(cfg, model, data.val_ids, data.chars, device, run)
            improved = val_loss < state.best_val_loss
            state.best_val_loss = min(state.best_val_loss, val_loss)
        if epoch_over and not run.signal:  # after a stop signal, the resumed run validates first
            state.epoch += 1
            state.seen = 0
        # A checkpoint is also due every --save-minutes, and when the run stops or ends.
        if improved or run.save_due(scheduled=epoch_over):
            save_checkpoint(cfg, run, data, model, optimizers, state, best=improved)
        if run.finished:
            return

        step = next(loader)
        losses: Json = {}  # summed on the device: .item() would stall a GPU
        for x_BT, y_BT, divisor in step.batches:
            model.outputs = {}  # `loss` fills it
            with device.autocast():
                loss = model.loss(x_BT, y_BT)
                terms = _extra_losses(cfg, model, vars(model).pop("outputs"), y_BT, run.step)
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


def read_chats(cfg: Config, files: list[Path]) -> Iterator[list[tuple[str, str]]]:
    """Each conversation as (role, text) turns, up to its last reply."""
    remedy = 'a chat is {"prompt": ..., "response": ...}, or {"messages": [{"role": ..., "content": ...}]}'
    used = "messages prompt response role content".split()
    for path in files:
        for place, record in read_records(path, cfg.encoding, used):
            messages = record.get("messages") if isinstance(record, dict) else None
            if not isinstance(messages, list):
                keys = dict(user="prompt", assistant="response")
                messages = [dict(role=role, content=text_field(place, record, keys[role], remedy)) for role in keys]
            turns = [(text_field(place, m, "role", remedy), text_field(place, m, "content", remedy)) for m in messages]
            for field in set(record).union(*messages).difference(used):
                note(f'warning: {path}: the field "{field}" is ignored')
            roles = [role for role, _ in turns]
            if "assistant" not in roles[1:] or set(roles) - {"system", "user", "assistant"}:
                raise UserError(f"{place}: the roles are {roles}; give system or user messages, then an assistant's")
            while turns[-1][0] != "assistant":
                turns.pop()
            yield turns


def encode_chats(
    cfg: Config, files: list[Path], chars: str, tally: Counter[str], part: str = "all"
) -> Iterator[np.ndarray]:
    """Windows of conversations, each turn as: prompt, SEP, reply, EOS. All but replies and EOS are negated.

    The `part` is "train" or "all", whose conversations share windows; or "val" or "score" (all), each one alone.
    """

    def encoded() -> Iterator:
        first_sides: Json = {}
        for number, turns in enumerate(read_chats(cfg, files), 1):
            side = "val" if number * 0.6180339887 % 1 < cfg.val_frac else "train"  # spread evenly over the file
            if part == "val" and first_sides.setdefault(common.digest(turns), side) != side:
                note("warning: some held-out conversations are repeated in the training data, so val_loss is too low")
            if part in (side, "all", "score"):
                yield [i for turn in turns for i in encode_turn(*turn)]

    def encode_turn(role: str, text: str) -> list[int]:
        ids = encode(text + "\n" if role == "system" else text, chars, tally).tolist()
        if role != "assistant":
            return [-i for i in ids]
        tally["reply_bytes"] += len(text.encode())
        return [-SEP, *ids, EOS]

    for window in pack(encoded(), cfg.seq_len, PAD, alone=part in ("val", "score")):
        yield np.array(window, np.int32)


def pack(chats: Iterable[list[int]], T: int, padding: int, alone: bool = False) -> Iterator[list[int]]:
    """Rows of T ids. Unless `alone`, conversations share a row where they fit whole. A longer one is split."""
    row: list[int] = []
    split = 0
    for chat in chats:
        split += len(chat) > T
        for ids in _split_chat(chat, T) if len(chat) > T else [chat]:
            if row and (alone or len(row) + len(ids) > T):
                yield row + [padding] * (T - len(row))
                row = []
            row += ids
    if row:
        yield row + [padding] * (T - len(row))
    if split:
        note(f"warning: {split:,} conversation(s) are longer than a window, and split; raise --seq-len and --context")


def _split_chat(ids: list[int], T: int) -> Iterator[list[int]]:
    """Each reply, after as much of what precedes it as fits in T. A longer reply goes on half a window at a time."""
    for reply in re.finditer(b"\1+", bytes(i > 0 for i in ids)):
        first, end = reply.span()
        while first < end:
            start = max(0, end - T if end - first < T else first - T // 2)
            yield [-abs(i) for i in ids[start:first]] + ids[first : min(end, start + T)]
            first = start + T


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- Using the model ----

_BUILDING = threading.Lock()  # two threads must not save and restore the RNG state at once


def pick_next(logits_V: Tensor, cfg: Config, generator: torch.Generator) -> int:
    """Sample one id, with the temperature, top-k and top-p of the settings."""
    top_k = min(cfg.top_k or len(logits_V), len(logits_V)) if cfg.temperature else 1
    logits_K, ids_K = logits_V.topk(top_k)
    probs_K = ((logits_K - logits_K[0]) / max(cfg.temperature, 1e-6)).softmax(0)
    if (top_p := getattr(cfg, "top_p", 1)) < 1:
        probs_K[1:] *= probs_K.cumsum(0)[:-1] < top_p
    return int(ids_K[torch.multinomial(probs_K, 1, generator=generator)])


@torch.no_grad()
def sample(model: ChatGCLM, ids: list[int], trained_len: int, cfg: Config) -> Iterator[int]:
    """Continue the ids. At the last trained position, the latest half window is read again from position 0.

    So the model only ever sees windows like those it learned from, at a constant cost for each character.
    """
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    lowest_id = EOS if getattr(cfg, "chat", False) else OFFSET  # only a reply can end
    window = unread = ids[-trained_len:]
    past: Past = {}
    for _ in range(cfg.max_new):
        unread_BT = torch.tensor([unread], device=model.head.weight.device)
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


class TrainedModel:
    """A model from a run, a checkpoint or an export, with the settings that trained it. It computes in float32."""

    def __init__(self, cfg: Config, path: Path) -> None:
        file = common.find_model(path, CHECKPOINT)
        saved = read_checkpoint(file)
        self.cfg = common.replace(cfg, precision="fp32")
        common.use_settings(self.cfg, file, saved["shape"] | {"chat": saved.get("chat", False)})
        self.device = Device(self.cfg, configure_process=False)
        self.chars = saved["chars"]
        self.trained_len = saved["trained_len"]
        with _BUILDING, torch.random.fork_rng([]):
            self.model = ChatGCLM(self.cfg, len(self.chars) + OFFSET)
        self.model.load_state_dict(saved["model"])
        self.model.to(self.device.torch).eval()

    def stream(self, prompt: str, **options: float) -> Iterator[str]:
        """The text of `generate`, piece by piece."""
        if unknown := options.keys() - "max_new temperature top_k top_p seed".split():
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
        cfg = common.replace(self.cfg, **options)
        written = 0
        for new in sample(self.model, ids, self.trained_len, cfg):
            written += 1
            yield self.chars[new - OFFSET]
        if cfg.chat and written == cfg.max_new:
            note(f"warning: the reply was cut at {written} characters; raise --max-new")

    def generate(self, prompt: str, **options: float) -> str:
        """The prompt and its continuation, or a chat model's reply. Options are named like the sampling flags."""
        return "".join(self.stream(prompt, **options))

    def score(self, path: str | Path) -> Json:
        """The loss on every character of a file but its first. Of a chat model's file, only the replies count."""
        T = self.trained_len
        ids, facts = encode_files(common.replace(self.cfg, seq_len=T), Path(path), self.chars, part="score")
        size = facts["tally"]["reply_bytes"]
        if not self.cfg.chat:
            ids = ids[:-2]  # the corpus ends with a newline and EOS that are not in the file
            size = facts["tally"]["bytes"] - 2  # without that newline and the first character
        loss, tokens = evaluate(self.model, common.progress(self.cover(ids), "scoring"), self.device)
        if not tokens:
            raise UserError(f"{path}: holds no text to score; give another file")
        bits = loss * tokens / math.log(2)
        return dict(loss=loss, perplexity=math.exp(loss), bits_per_byte=bits / max(1, size), tokens=tokens)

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


def generate(cfg: Config, device: Device, prompt: str) -> None:
    """Print --num-samples texts as they are written."""
    trained = TrainedModel(cfg, common.model_path(cfg))
    for number in range(cfg.num_samples):
        if number:
            print("---")
        for text in trained.stream(prompt, seed=cfg.seed + number):
            print(common.printable(text), end="", flush=True)
        print()


# ---- Reading files ----

READER = 3  # raised whenever a correction changes how some files are encoded; 3 changed only chats
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_files(cfg: Config, path: Path) -> list[Path]:
    """The file itself; or the folder's files that match --glob, else its .txt files, else its files of records."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder; point --data at a text file, or a folder of .txt files")
    if not path.is_dir():
        return [path]

    def find(*patterns: str) -> list[Path]:
        found = {path / name for pattern in patterns for name in glob.glob(pattern, root_dir=path, recursive=True)}
        unpacked = {file for file in found if file.suffix.lower() != ".gz" or file.with_suffix("") not in found}
        return sorted(file for file in unpacked if file.is_file())

    if cfg.glob:
        files = find(*cfg.glob)
    else:
        texts = [file for file in find("*") if suffix_of(file) == ".txt" and not cfg.chat]
        files = texts or [file for file in find("*") if suffix_of(file) in RECORD_SUFFIXES]
    if not files:
        raise UserError(f"{path}: holds no .txt, .jsonl or .parquet files, or none that match; try --glob '**/*'")
    if skipped := set(find("**")) - set(files):
        note(f"warning: {path}: {len(skipped):,} file(s) are not read, such as {min(skipped)}; --glob picks others")
    return files


def _warn_of_held_out_files(cfg: Config) -> None:
    files = list_files(cfg, data_path(cfg))
    for file in files:
        is_split = len(files) > 1 and re.search(r"(\b|_)(val|valid|validation|dev|test)(\b|_)", file.name.lower())
        if is_split or (cfg.val_data and file.resolve().is_relative_to(cfg.val_data.resolve())):
            note(f"warning: {file} looks held out, but is trained on; move it, or pick the others with --glob")


def read_records(path: Path, encoding: str | None, fields: list | None = None) -> Iterator[tuple[str, Json]]:
    """Each record of a JSON Lines or Parquet file, with its place (FILE:LINE). Other Parquet `fields` are None."""
    if suffix_of(path) != ".parquet":
        yield from common.read_jsonl(path, encoding)
        return
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        rows = (row for batch in file.iter_batches(256, columns=fields) for row in batch.to_pylist())
        unread = dict.fromkeys(file.schema_arrow.names)
        for number, row in enumerate(rows, 1):
            yield f"{path}:{number}", unread | row
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error}); replace it") from None


def text_field(place: str, record: object, key: str, remedy: str) -> str:
    text = record.get(key) if isinstance(record, dict) else None
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise UserError(f'{place}: the field "{key}" is missing, or is not text; {remedy}')
    return text


def read_documents(cfg: Config, files: list[Path]) -> Iterator[str]:
    """The text of every file or record, in pieces. A blank line follows each."""
    for path in files:
        if suffix_of(path) in RECORD_SUFFIXES or cfg.text_key != "text":
            remedy = "name the field with --text-key, or train with --chat for prompts and replies"
            records = read_records(path, cfg.encoding, [cfg.text_key])
            texts = (text_field(place, record, cfg.text_key, remedy) for place, record in records)
            texts = (text.replace("\r\n", "\n").removesuffix("\n") + "\n\n" for text in texts)
            while several := "".join(islice(texts, 16)):  # short texts are faster to encode together
                yield several.replace("\r", "\n")
        else:
            if suffix_of(path) == ".json":
                note(f"warning: {path} is read as plain text; if it is JSON Lines, rename it to .jsonl")
            for text in common.read_text(path, cfg.encoding):
                yield text.replace("\r", "\n")
            yield "\n"


def find_characters(cfg: Config, files: list[Path]) -> str:
    """The vocabulary for --charset auto: every character in the data, and the newline."""
    chats = (text for turns in read_chats(cfg, files) for _, text in turns)
    chars = {"\n"}
    for text in chats if cfg.chat else read_documents(cfg, files):
        chars.update(text)
    return "".join(sorted(chars))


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
    message = f"{path}: not in the vocabulary: {counts}; training with --charset auto and no --init-from keeps them"
    if refuse and tally["dropped"] > 0.05 * tally["read"]:
        raise UserError(message)
    if tally["folded"] or tally["dropped"]:
        note(message)


# ---- The demo's text ----


def data_path(cfg: Config) -> Path:
    """--data; or for the demo, a copy of Python's own help text."""
    if not cfg.demo or "data" in cfg.given:
        return cfg.data
    from pydoc_data import topics

    english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
    cfg = common._without(cfg)
    folder, _ = common.cached(cfg, [], english, lambda f: common.write(f / "help.txt", english), None, _TRAINING_CODE)
    return folder / "help.txt"


@common.user_errors("--micro-batch-size, --seq-len or --width")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.generate is not None:
        generate(cfg, device, cfg.generate)
    elif cfg.score:
        print(json.dumps(TrainedModel(cfg, common.model_path(cfg)).score(cfg.score)))
    elif cfg.export:
        TrainedModel(cfg, common.model_path(cfg)).export(cfg.export)
    else:
        with Run(cfg, device, shown=[CHECKPOINT, "vocab_map.pt"], starts_from=[cfg.init_from]) as run:
            train(cfg, device, run)
        if cfg.demo and RANK == 0 and not run.stopping:
            generate(cfg, device, "The ")


_RELEASED = "encode_texts join_short load_corpus read_differently text_files"  # no longer used here
__getattr__, __dir__ = common._released_names(globals(), "extras.released_chargclm", _RELEASED)

if __name__ == "__main__":
    main()
