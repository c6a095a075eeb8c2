"""Train ChatGCLM, an attention-free character model of local and global convolutions.

    python train_chargclm.py --demo
    python train_chargclm.py --data book.txt --preset laptop
    python train_chargclm.py --generate "It was a"
    torchrun --nproc-per-node 4 train_chargclm.py --data corpus/

The same command again continues the run. The manual is docs/chargclm.md.
"""

# Shapes: B batch, T time, C channels, K filter taps, F frequency bins, V vocabulary, G n-gram lengths,
# N matrices, I and O their sides

import math
import string
import sys
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

# ---- Settings ----

TUNED = dict(gate=True, ngrams=4, local_taps=4, global_taps=16, mlp_ratio=2, context=128, optimizer="muon",
             schedule="linear", min_lr=0.0, warmup=20, weight_decay=0.1, micro_batch_size=16, grad_accum=1)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "laptop": TUNED | dict(width=128, blocks=4, lr=8e-3, epochs=2, steps_per_epoch=500, log_every=50),
    "demo": TUNED | dict(width=96, blocks=2, lr=1e-2, epochs=2, steps_per_epoch=200, log_every=50),
}
SHAPE = ("width", "blocks", "context", "local_taps", "global_taps", "mlp_ratio", "gate", "ngrams", "ngram_rows")
CHECKPOINT = "Turing_*.pt"
PAD, SEP, EOS, OFFSET = 0, 1, 2, 3  # the characters follow from OFFSET


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS)
    add = flags.add
    flags.group("data")
    add("--data", Path("data"), "a text file, or a folder of .txt files")
    add("--data-pct", 1.0, "use only this leading fraction of the text", high=1.000001)
    add("--charset", "ascii", "auto takes the vocabulary from the data", choices=["ascii", "auto"])
    add("--val-frac", 0.05, "the trailing fraction that is held out", high=1)
    add("--val-batches", 50, "micro-batches in a validation; 0 is all")
    flags.group("model")
    add("--width", 512, "channels", low=1)
    add("--blocks", 8, "blocks; the first and every second one has a global convolution", low=1)
    add("--context", 4096, "learned positions", low=2)
    add("--local-taps", 3, "length of the local filters", low=1)
    add("--global-taps", 512, "length of the global filters", low=1)
    add("--mlp-ratio", 4, "the MLP's width over the model's", low=1)
    add("--gate", False, "multiply each local convolution by a projection of its input")
    add("--ngrams", 0, "also embed the latest 2, 3, ... N characters together, by a hash", high=9)
    add("--ngram-rows", 8191, "rows in the table of those embeddings", low=1)
    add("--dropout", 0.0, "dropout on each residual branch", high=1)
    add("--ngram-dropout", 0.0, "dropout of whole n-grams, which a long run would learn by heart", high=1)
    add("--init-from", None, "start from the weights, sizes and vocabulary of this run", Path)
    flags.group("training (on CPU and MPS the defaults shrink: see the manual)")
    add("--epochs", 100, "epochs; each ends with a validation and a save", low=1)
    add("--steps-per-epoch", 500, "at most this many micro-batches in an epoch, over all ranks", low=1)
    add("--micro-batch-size --batch-size", 8, "windows in a micro-batch", low=1)
    add("--grad-accum", 4, "micro-batches in an optimizer step, on each rank", low=1)
    add("--seq-len", None, "characters in a window (default: --context)", int, low=2)
    add("--shift-windows", False, "cut the windows at other places each epoch, so that none is learned by heart")
    add("--lr", 5e-4, "peak learning rate")
    add("--min-lr", 1e-5, "the rate that the schedule falls to")
    add("--schedule", "cosine", "cosine moves once an epoch, linear every step", choices=["cosine", "linear"])
    add("--warmup", 0, "optimizer steps over which the rate rises")
    add("--weight-decay", 0.01, "decoupled weight decay")
    add("--optimizer", "adamw", "muon serves the blocks' matrices, and AdamW the rest", choices=["adamw", "muon"])
    flags.group("using the model")
    add("--generate", None, "continue this text with the model in --out, and exit", metavar="PROMPT")
    add("--max-new", 500, "characters to write")
    add("--temperature", 0.8, "0 always takes the likeliest character")
    add("--top-k", 0, "sample among this many likeliest characters; 0 is all")
    flags.defaults["resume"] = True
    return flags.parse(argv)


def fit_to_device(cfg: Config, device_type: str) -> None:
    """Without CUDA, shrink the batch, window and epoch that nobody asked for; the effective batch stays."""
    if cfg.seq_len and cfg.seq_len > cfg.context:
        raise UserError(f"--seq-len {cfg.seq_len} is past the model's {cfg.context} positions; raise --context")
    seq_len = cfg.context
    if device_type != "cuda":
        size, epoch = {"cpu": (4, 48), "mps": (1, 18)}[device_type]
        size = cfg.micro_batch_size if "micro_batch_size" in cfg.given else size
        accum = math.ceil(cfg.micro_batch_size * cfg.grad_accum / size)
        for name, value in dict(micro_batch_size=size, grad_accum=accum, steps_per_epoch=epoch).items():
            if name not in cfg.given:
                setattr(cfg, name, value)
        seq_len = seq_len if "context" in cfg.given else min(seq_len, 512)
    cfg.seq_len = cfg.seq_len or seq_len


# ---- Data ----

LOOKALIKES = dict(zip("‘’‚‹›′´“”„«»″‐‑‒–—―−øØłŁđĐı", "'''''''\"\"\"\"\"\"-------oOlLdDi", strict=True))
LOOKALIKES |= {"æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ß": "ss", "⁄": "/"}


def fold(char: str) -> str:
    """The nearest plain spelling: no accents, straight quotes, hyphens for dashes."""
    parts = unicodedata.normalize("NFKD", LOOKALIKES.get(char, char))
    return "".join(LOOKALIKES.get(part, part) for part in parts if not unicodedata.combining(part))


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def encode(text: str, chars: str, tally: Counter[str]) -> np.ndarray:
    """Ids of the text. A character outside `chars` is folded if that helps and dropped if not, and is tallied."""
    table = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(chars) + OFFSET))  # PAD marks the unknown
    table[code_points(chars)] = np.arange(len(chars)) + OFFSET
    points = code_points(text)
    ids = table.take(points)
    for point, count in zip(*np.unique(points[ids == PAD], return_counts=True), strict=True):
        plain = fold(chr(point))
        known = table[code_points(plain)].all()
        tally["folded" if known else "dropped"] += int(count)
        text = text.replace(chr(point), plain) if known else text
    ids = ids if ids.all() else table.take(code_points(text))
    tally["read"] += len(points)
    return ids[ids != PAD]


def text_files(cfg: Config) -> list[Path]:
    if cfg.demo and "data" not in cfg.given:
        from pydoc_data import topics

        english = "\n".join(dict.fromkeys(topics.topics.values())).encode()
        folder, _ = common.cached(cfg, [Path(topics.__file__)], "demo", lambda f: common.write(f / "help.txt", english))
        return [folder / "help.txt"]
    if cfg.data.is_file():
        return [cfg.data]
    files = sorted(path for path in cfg.data.glob("[!.]*.[tT][xX][tT]") if path.is_file())
    if not files:
        problem = "holds no .txt files" if cfg.data.is_dir() else "no such file or folder"
        raise UserError(f"{cfg.data}: {problem}; point --data at a text file, or a folder of .txt files")
    return files


def load_corpus(cfg: Config, chars: str | None) -> tuple[np.ndarray, dict[str, Any]]:
    """The ids of all the files, memory-mapped, and facts about them. Without `chars`, the data gives them."""
    files = text_files(cfg)

    def pieces() -> Iterator[str]:
        for path in files:
            yield from (text.replace("\r", "\n") for text in common.read_text(path, cfg.encoding))
            yield "\n"

    def build(folder: Path) -> dict[str, Any]:
        seen = (np.flatnonzero(np.bincount(code_points(text))) for text in pieces())
        vocabulary = chars or "".join(map(chr, sorted({point for points in seen for point in points.tolist()})))
        tally: Counter[str] = Counter()
        with (folder / "ids.bin").open("wb") as file:
            crc = 0
            for text in pieces():
                ids = encode(text, vocabulary, tally)
                file.write(ids.data)
                crc = zlib.crc32(ids.data, crc)
            file.write(np.array([EOS], ids.dtype).data)
        if tally["dropped"] > 0.05 * tally["read"]:
            share = tally["dropped"] / tally["read"]
            raise UserError(f"{cfg.data}: {share:.0%} of the text is outside the vocabulary; train with --charset auto")
        if tally["folded"] or tally["dropped"]:
            note(f"characters outside the vocabulary: {tally['folded']:,} folded, {tally['dropped']:,} dropped")
        return {"chars": vocabulary, "dtype": ids.dtype.name, "checksum": crc}

    folder, facts = common.cached(cfg, files, chars, build)
    ids: np.ndarray = np.memmap(folder / "ids.bin", facts["dtype"], "r")
    if 0 < cfg.data_pct < 1:
        ids = ids[: max(cfg.context + 1, int(len(ids) * cfg.data_pct))]
    return ids, facts


def cut_windows(ids: np.ndarray, numbers: np.ndarray, T: int, device: Device, shift: int = 0) -> tuple[Tensor, Tensor]:
    """Window n is the T ids from n * T + shift on, or else the last that fit. Its targets are one further."""
    starts = np.minimum(numbers * T + shift, len(ids) - 1 - T)
    window_BT = device.put(ids[starts[:, None] + np.arange(T + 1)].astype(np.int64))
    return window_BT[:, :-1], window_BT[:, 1:]


def epoch_batches(cfg: Config, windows: int, epoch: int) -> list[np.ndarray]:
    """The window numbers of each micro-batch. They follow from the seed and the epoch, so a resume replays nothing."""
    order = np.random.default_rng([cfg.seed, epoch]).permutation(windows)[: cfg.steps_per_epoch * cfg.micro_batch_size]
    return np.split(order, range(cfg.micro_batch_size, len(order), cfg.micro_batch_size))


# ---- Model ----

Past = dict[nn.Module, Tensor]  # while generating: the latest inputs of each convolution


def causal_conv(x_BTC: Tensor, taps_CK: Tensor) -> Tensor:
    """Filter each channel, so that y[t] is the sum over k of taps[k] * x[t - k]."""
    T, C = x_BTC.shape[1:]
    taps_CK = taps_CK[:, :T]
    K = taps_CK.shape[1]
    if K <= 16:  # as an image one row high with its channels last, the fastest kernel runs and nothing is transposed
        image_BC1T = F.pad(x_BTC, (0, 0, K - 1, 0))[:, None].permute(0, 3, 1, 2)
        return F.conv2d(image_BC1T, taps_CK.flip(1)[:, None, None], groups=C).permute(0, 2, 3, 1)[:, 0]
    grain = 1 << max(0, (T + K).bit_length() - 4)  # sizes with small factors are fast
    n = math.ceil((T + K - 1) / grain) * grain  # under T + K - 1 points, the future wraps round into the past
    x_BCF = torch.fft.rfft(x_BTC.mT.float(), n=n)  # half-precision FFT support varies by device and size
    y_BCT = torch.fft.irfft(x_BCF * torch.fft.rfft(taps_CK.float(), n=n), n=n)[..., :T]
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
            y_BTC = (x_BTC.flip(1) * self.kernel.T[: x_BTC.shape[1]]).sum(1, keepdim=True)
        else:
            y_BTC = causal_conv(x_BTC, self.kernel)
        if past is not None:
            past[self] = x_BTC[:, -K:]
        return y_BTC if self.bias is None else y_BTC + self.bias


class NGrams(nn.Module):
    """The sum of hashed embeddings of the latest 2, 3, ... characters: spelling is looked up, at almost no cost."""

    def __init__(self, longest: int, rows: int, C: int, dropout: float) -> None:
        super().__init__()
        self.longest, self.table = longest, nn.Parameter(torch.zeros(rows, C))
        self.drop = nn.Dropout1d(dropout)

    def forward(self, ids_BT: Tensor, past: Past | None) -> Tensor:
        before_BT = past[self] if past and self in past else ids_BT.new_full((len(ids_BT), self.longest - 1), PAD)
        all_BT = torch.cat([before_BT, ids_BT], dim=1)
        if past is not None:
            past[self] = all_BT[:, 1 - self.longest :]
        hashes = [ids_BT]
        for back in range(1, self.longest):
            hashes.append((hashes[-1] * 1_000_003 + all_BT[:, -back - ids_BT.shape[1] : -back] + back) % 2_147_483_647)
        rows_GBTC = F.embedding(torch.stack(hashes[1:]) % len(self.table), self.table)
        return self.drop(rows_GBTC.flatten(0, 1)).view_as(rows_GBTC).sum(0)


class Block(nn.Module):
    def __init__(self, cfg: Config, is_global: bool) -> None:
        super().__init__()
        C, hidden = cfg.width, cfg.mlp_ratio * cfg.width
        self.local_norm, self.mlp_norm, self.drop = nn.LayerNorm(C), nn.LayerNorm(C), nn.Dropout(cfg.dropout)
        self.dw = Filter(torch.randn(C, cfg.local_taps) / math.sqrt(3 * cfg.local_taps), bias=True)
        self.gate = nn.Linear(C, C) if cfg.gate else None
        self.pw = nn.Linear(C, C)
        self.global_norm = nn.LayerNorm(C) if is_global else None
        self.global_conv = Filter(0.01 * torch.randn(C, cfg.global_taps), bias=False) if is_global else None
        self.up, self.down = nn.Linear(C, hidden), nn.Linear(hidden, C)
        for p in (*self.pw.parameters(), *self.down.parameters()):  # a fresh block all but passes its input on
            p.data *= 0.05

    def forward(self, x_BTC: Tensor, past: Past | None) -> Tensor:
        normed_BTC = self.local_norm(x_BTC)
        local_BTC = self.dw(normed_BTC, past)
        if self.gate:
            local_BTC = local_BTC * self.gate(normed_BTC)
        x_BTC = x_BTC + self.drop(self.pw(local_BTC))
        if self.global_conv and self.global_norm:
            x_BTC = x_BTC + self.drop(self.global_conv(self.global_norm(x_BTC), past))
        return x_BTC + self.drop(self.down(F.gelu(self.up(self.mlp_norm(x_BTC)))))


class ChatGCLM(nn.Module):
    def __init__(self, cfg: Config, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, cfg.width), nn.Embedding(cfg.context, cfg.width)
        self.blocks = nn.ModuleList(Block(cfg, is_global=i % 2 == 0) for i in range(cfg.blocks))
        self.norm, self.head = nn.LayerNorm(cfg.width), nn.Linear(cfg.width, vocab_size)
        self.ngrams = NGrams(cfg.ngrams, cfg.ngram_rows, cfg.width, cfg.ngram_dropout) if cfg.ngrams > 1 else None
        nn.init.normal_(self.tokens.weight, std=0.3)
        nn.init.zeros_(self.positions.weight)  # the convolutions know the order, so a random table is only noise

    def forward(self, ids_BT: Tensor, past: Past | None = None, start: int = 0) -> Tensor:
        x_BTC = self.tokens(ids_BT) + self.positions.weight[start : start + ids_BT.shape[1]]
        if self.ngrams:
            x_BTC = x_BTC + self.ngrams(ids_BT, past)
        for block in self.blocks:
            x_BTC = block(x_BTC, past)
        return self.head(self.norm(x_BTC))

    def loss(self, x_BT: Tensor, y_BT: Tensor) -> Tensor:
        return F.cross_entropy(self(x_BT).flatten(0, 1).float(), y_BT.flatten(), ignore_index=PAD)


# ---- Using the model ----


@torch.no_grad()
def sample(model: ChatGCLM, ids: list[int], trained_len: int, cfg: Config) -> Iterator[int]:
    """Continue the ids. At the last trained position, the latest half window is read again from position 0.

    So the model only ever sees windows like those it learned from, at a constant cost for each character.
    """
    generator = torch.Generator().manual_seed(cfg.seed)  # its own, so that a sample never changes the training
    window = fresh = ids[-trained_len:]
    past: Past = {}
    for _ in range(cfg.max_new):
        fresh_BT = torch.tensor([fresh], device=model.head.weight.device)
        logits_BTV = model(fresh_BT, past, start=len(window) - len(fresh))
        logits_V = logits_BTV[0, -1, OFFSET:].float().cpu().nan_to_num(0, 1e9, -1e9)
        logits_K, ids_K = logits_V.topk(min(cfg.top_k or len(logits_V), len(logits_V)) if cfg.temperature else 1)
        odds_K = ((logits_K - logits_K[0]) / max(cfg.temperature, 1e-6)).softmax(0)
        fresh = [OFFSET + int(ids_K[torch.multinomial(odds_K, 1, generator=generator)])]
        yield fresh[0]
        window = window + fresh
        if len(window) > trained_len:
            window = fresh = window[-(trained_len // 2) :]
            past = {}


def generate(cfg: Config, device: Device, prompt: str) -> None:
    saved = common.load(common.find_model(cfg.checkpoint or cfg.out, CHECKPOINT), "model", "chars")
    chars = saved["chars"]
    model = ChatGCLM(Config(**saved["shape"], dropout=0.0, ngram_dropout=0.0), len(chars) + OFFSET)
    model.load_state_dict(saved["model"])
    tally: Counter[str] = Counter()
    ids = encode(prompt, chars, tally).tolist() or [chars.index("\n") + OFFSET]
    if tally["dropped"]:
        note(f"the model does not see {tally['dropped']} character(s) of the prompt: they are not in its vocabulary")
    print(prompt, end="")
    for new in sample(model.to(device.torch).eval(), ids, saved["trained_len"], cfg):
        print(chars[new - OFFSET], end="", flush=True)
    print()


@torch.no_grad()
def validate(cfg: Config, model: ChatGCLM, ids: np.ndarray, chars: str, device: Device, run: Run) -> None:
    """Log the loss on the held-out text, in nats a character, and a sample."""
    model.eval()
    T = min(cfg.seq_len, len(ids) - 1)  # a split shorter than a window is one short window
    numbers = np.arange((len(ids) - 1) // T)
    batches = np.split(numbers, range(cfg.micro_batch_size, len(numbers), cfg.micro_batch_size))
    nats, windows = torch.zeros((), device=device.torch), 0
    for batch in run.share(batches[: cfg.val_batches or None]):
        with device.autocast():
            nats += model.loss(*cut_windows(ids, batch, T, device)) * len(batch)
        windows += len(batch)
    if not run.signal:
        sums = common.total([nats.item(), windows])
        with torch.compiler.set_stance("force_eager"):
            new = sample(model, ids[:1].tolist(), cfg.seq_len, Config(**vars(cfg) | {"max_new": 80}))
            run.log(val_loss=sums[0] / sums[1], sample="".join(chars[i - OFFSET] for i in new))
    model.train()


# ---- Training ----


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised (Jordan et al., 2024). PyTorch's own needs bfloat16, which most CPUs lack."""

    def __init__(self, params: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        shapes = sorted({p.shape for p in params})  # matrices of one shape are one batch
        groups = [{"params": [p for p in params if p.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params, lr, momentum = group["params"], group["lr"], group["momentum"]
            grad_NOI = torch.stack([p.grad for p in params])
            mean_NOI = self.state[params[0]].setdefault("mean", torch.zeros_like(grad_NOI))
            x = grad_NOI.lerp(mean_NOI.lerp_(grad_NOI, 1 - momentum), momentum)
            tall = x.shape[1] > x.shape[2]
            x = F.normalize(x.mT if tall else x, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
            for _ in range(5):  # Newton-Schulz: drives every singular value to about 1
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            size = 0.2 * math.sqrt(x.shape[2])  # that of AdamW's updates, so one rate serves both
            for p, update_OI in zip(params, x.mT if tall else x, strict=True):
                p.mul_(1 - lr * group["weight_decay"]).add_(update_OI, alpha=-lr * size)


def make_optimizers(cfg: Config, model: ChatGCLM) -> list[torch.optim.Optimizer]:
    linears = [m for m in model.blocks.modules() if isinstance(m, nn.Linear) and cfg.optimizer == "muon"]
    matrices: list[Any] = [m.weight for m in linears]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    adamw = torch.optim.AdamW(rest, cfg.lr, weight_decay=cfg.weight_decay, fused=True)
    return [adamw, Muon(matrices, cfg.lr, cfg.weight_decay)] if matrices else [adamw]


def learning_rate(cfg: Config, epoch: int, step: int, steps: int) -> float:
    """The rate of the update that follows `step` finished ones."""
    left = 1 - step / steps if cfg.schedule == "linear" else (1 + math.cos(math.pi * epoch / cfg.epochs)) / 2
    return (cfg.min_lr + (cfg.lr - cfg.min_lr) * left) * min(1, (step + 1) / max(1, cfg.warmup))


def checkpoint_name(parameters: int) -> str:
    scale, unit = (1e9, "B") if parameters >= 1e9 else (1e6, "M") if parameters >= 1e6 else (1e3, "K")
    return CHECKPOINT.replace("*", f"{parameters / scale:.1f}{unit}")


def train(cfg: Config, device: Device, run: Run) -> None:
    source = run.resumed or cfg.init_from
    saved = common.load(common.find_model(source, CHECKPOINT), "model", "chars") if source else {}
    chars = string.printable if cfg.charset == "ascii" else None
    if cfg.init_from:
        chars = saved["chars"]
        note(f"the sizes and vocabulary are those of {cfg.init_from}, whatever --charset says")
        for name, value in saved["shape"].items():
            if name in cfg.given and getattr(cfg, name) != value:
                raise UserError(f"{cfg.init_from}: its {name} is {value}, not {getattr(cfg, name)}; drop that flag")
            setattr(cfg, name, value)
    fit_to_device(cfg, device.type)
    ids, facts = load_corpus(cfg, chars)
    chars, shape = facts["chars"], {name: getattr(cfg, name) for name in SHAPE}
    train_ids, val_ids = np.split(ids, [int(len(ids) * (1 - cfg.val_frac))])
    windows = (len(train_ids) - 1) // cfg.seq_len
    if windows < 1:
        problem = f"{len(train_ids):,} characters to train on do not fill a window of {cfg.seq_len}"
        raise UserError(f"{cfg.data}: {problem}; add text or lower --seq-len")
    data = f"{len(ids):,} characters with checksum {facts['checksum']:x}"
    run.check(**shape, optimizer=cfg.optimizer, vocabulary=chars, data=data)

    model = ChatGCLM(cfg, len(chars) + OFFSET).to(device.torch)
    optimizers = make_optimizers(cfg, model)
    if saved:
        model.load_state_dict(saved["model"])
    epoch, seen, trained_len = 0, 0, max(cfg.seq_len, saved.get("trained_len", 0))  # seen: windows, in this epoch
    if run.resumed:
        epoch, seen = saved["epoch"], saved["seen"]
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            common.restore_optimizer(optimizer, state)
    del saved
    device.compile(model.blocks)

    parameters, accum = sum(p.numel() for p in model.parameters()), cfg.grad_accum * WORLD
    note(f"{parameters:,} parameters; {len(train_ids):,} characters to train on, {len(val_ids):,} held out")
    note(f"effective batch: {accum} x {cfg.micro_batch_size} windows of {cfg.seq_len} characters")
    if len(val_ids) < 2:
        note("nothing is held out, so there is no validation loss")

    def save() -> None:
        checkpoint = {"model": model.state_dict(), "shape": shape, "chars": chars, "trained_len": trained_len}
        checkpoint |= {"optimizers": [o.state_dict() for o in optimizers], "epoch": epoch, "seen": seen}
        vocab = {"vocab_size": len(chars) + OFFSET, "PAD_ID": PAD, "SEP_ID": SEP, "EOS_ID": EOS, "CHARS": chars}
        run.save({checkpoint_name(parameters): checkpoint, "vocab_map.pt": vocab})

    def load_steps(first_epoch: int, first: int) -> Iterator[tuple[int, int, list[tuple[Tensor, Tensor, int]]]]:
        """For each step: the data position after it, its count of micro-batches, and this rank's, with divisors."""
        for epoch in range(first_epoch, cfg.epochs):
            order = epoch_batches(cfg, windows, epoch)
            shift = int(epoch * 0.618 % 1 * cfg.seq_len) * cfg.shift_windows  # the golden ratio spreads them evenly
            for start in range(first if epoch == first_epoch else 0, per_epoch, accum):
                dealt, batches = range(per_epoch)[start : start + accum], []
                for i in dealt[RANK::WORLD]:
                    divisor = len(dealt) if i == per_epoch - 1 else accum  # only the epoch's very last is scaled up
                    batches.append((*cut_windows(train_ids, order[i], cfg.seq_len, device, shift), divisor))
                yield dealt.stop * cfg.micro_batch_size, len(dealt), batches

    per_epoch = min(cfg.steps_per_epoch, math.ceil(windows / cfg.micro_batch_size))  # in micro-batches
    done = min(per_epoch, math.ceil(seen / cfg.micro_batch_size))
    left = math.ceil((per_epoch - done) / accum) + (cfg.epochs - epoch - 1) * math.ceil(per_epoch / accum)
    steps = device.prefetch(load_steps(epoch, done))
    run.start(run.step + left if epoch < cfg.epochs else run.step)
    while True:
        epoch_over = math.ceil(seen / cfg.micro_batch_size) >= per_epoch
        if epoch_over and len(val_ids) >= 2:
            validate(cfg, model, val_ids, chars, device, run)
        if epoch_over and not run.signal:  # or else the resumed run validates first
            epoch, seen = epoch + 1, 0
        if run.save_due(epoch_over):
            save()
        if run.finished:
            return

        seen, dealt, batches = next(steps)
        loss = torch.zeros((), device=device.torch)
        for x_BT, y_BT, divisor in batches:
            with device.autocast():
                micro_loss = model.loss(x_BT, y_BT)
            device.scaler.scale(micro_loss / divisor).backward()
            loss += micro_loss.detach() / dealt  # the log has the plain mean, in a short step too

        lr = learning_rate(cfg, epoch, run.step, run.steps)
        if run.accept(device.gradient_norm(*optimizers), loss=loss):
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        device.scaler.update()
        model.zero_grad()
        run.end_step({"tokens_s": sum(x_BT.numel() for x_BT, _, _ in batches)}, lr=lr, epoch=epoch + 1)


@common.user_errors("--micro-batch-size, --seq-len or --width")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    device = Device(cfg)
    if cfg.generate is not None:
        return generate(cfg, device, cfg.generate)
    with Run(cfg, device, shown=[CHECKPOINT, "vocab_map.pt"], starts_from=[cfg.init_from]) as run:
        train(cfg, device, run)
    if cfg.demo and RANK == 0 and not run.stopping:
        generate(cfg, device, "The ")


if __name__ == "__main__":
    main()
