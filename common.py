"""What every training script needs, whatever its model.

The file has three main parts, and each can be read alone:

    Devices      where to compute, in what precision, and with which other processes
    Checkpoints  files that are complete or absent, and the record of which files are ours
    Logging      the log files, TensorBoard and the progress bar

Before them come errors, flags and the text reader. After them, `Run` joins the three for a training loop.
docs/forking.md shows such a loop.
"""

import argparse
import ctypes
import datetime
import gzip
import importlib
import inspect
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from os import getenv
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn, Self, TypeVar

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

import chardet
import filelock
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

FORMAT = 1  # of a checkpoint; a release that raises it must still open every lower one
RANK = int(getenv("RANK", 0))
WORLD = int(getenv("WORLD_SIZE", 1))
SIGNALS = [number for number in signal.Signals if number.name in "SIGTERM SIGINT SIGUSR1".split()]
NOTES: dict[str, None] = {}  # every note so far, in order
_SOURCES: dict = {}  # each script, as it was when imported
_EXTRAS = Path(__file__).with_name("extras")
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", "._")  # what systems leave in a folder
Config = argparse.Namespace
Json = dict[str, Any]  # a JSON object, or a checkpoint's dictionary
Item = TypeVar("Item")

# ---- Errors and notes ----


class UserError(Exception):
    """A mistake that the user can fix. The message reads 'FILE:LINE: what is wrong; what to do'."""


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot send commands to a terminal."""
    return re.sub(r"[\0-\x08\x0e-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def show(line: str) -> None:
    emit: Any = tqdm.write if os.isatty(2) else print  # tqdm writes above any progress bar
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the checkpoint
        emit(printable(line), file=sys.stderr)


def note(message: str) -> None:
    """Print a message once, on stderr. A run also copies it to train.log."""
    if RANK == 0 and message not in NOTES:
        show(message)
    NOTES[message] = None


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """Show progress through the items, if they take more than two seconds."""
    as_lines: Json = dict(mininterval=20, bar_format="{desc}: {n_fmt}/{total_fmt} after {elapsed}\n")  # for a log file
    return tqdm(items, label, delay=2, disable=RANK > 0, **({} if os.isatty(2) else as_lines))


def brief(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def fail(message: object) -> NoReturn:
    show(f"error: {message}".replace("\n", " "))
    if WORLD > 1:
        os._exit(2)  # a clean exit would wait for ranks that are waiting for this one
    sys.exit(2)


@contextmanager
def user_errors(memory_flags: str) -> Iterator[None]:
    """Decorates a script's main. Output is UTF-8, and an error that is not a bug is one line, without a traceback."""
    NOTES.clear()
    with suppress(AttributeError):  # a notebook's stdout cannot be reconfigured
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    exit_codes = []

    def stop(number: int, _: object) -> None:
        exit_codes.append(128 + number)
        sys.exit(128 + number)

    handlers = {number: signal.signal(number, stop) for number in SIGNALS}
    try:
        yield
        sys.stdout.flush()
        leave_ranks()
    except BrokenPipeError:  # as after `| head`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except UserError as error:
        if exit_codes:  # a library has turned the signal's exit into an error, and no file is at fault
            sys.exit(exit_codes[0])
        fail(error)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}; check the path and its disk" if error.filename else error)
    except ModuleNotFoundError as error:
        fail(f"this needs a package that is not installed; pip install {error.name}")
    except (MemoryError, RuntimeError) as error:
        if re.search("MemoryError|(out of|allocate|not enough) memory", repr(error)):
            fail(f"out of memory; lower {memory_flags}")
        if "loading state_dict" in str(error):
            fail(f"{error!s:.300}; those weights are of another model, so use another --out")
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


# ---- Flags ----

# These describe one process. They are never taken from a saved run.
PER_PROCESS = set("out resume continue_run overwrite checkpoint stop_at max_minutes device cache_dir".split())


def boolean(text: str) -> bool:
    return "0 false f no n 1 true t yes y".split().index(text.lower()) >= 5


class Flags(argparse.ArgumentParser):
    """An ArgumentParser that has the common flags.

    A flag overrides a saved run, which overrides --preset, which overrides --demo, which overrides the defaults.
    """

    def __init__(self, script: str, doc: str | None, presets: Json, source: bytes = b"") -> None:
        epilog = "\n\n".join(f"{name} sets: {presets[name]}" for name in presets)
        super().__init__(None, "%(prog)s [flags]", doc, epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.allow_abbrev = False
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is a value, not a flag
        self.script = Path(script)
        _SOURCES[self.script] = source
        self.presets = presets
        self.defaults: Json = {}
        self.converters: Json = {}  # restore the types that JSON does not have
        self.model_flags: set[str] = set()
        self.group("run")
        add = self.add
        add("--demo", False, "train a small model on built-in data, with no network")
        add("--preset", None, "a tuned set of defaults", choices=sorted(presets.keys() - {"demo"}))
        add("--out", None, "the run folder (default: runs/x for train_x.py)", Path)
        add("--resume", False, "continue the run in --out, or start it if there is none")
        add("--continue", None, "continue this run with its saved settings", Path, dest="continue_run")
        add("--overwrite", False, "delete the run in --out and start afresh")
        add("--checkpoint", None, "the checkpoint to use (default: the best, else the newest)", Path)
        add("--stop-at", 0, "save and exit after this optimizer step; 0 is never")
        add("--max-minutes", 0.0, "save and exit after this many minutes; 0 is never")
        add("--save-minutes", 20.0, "minutes between timed checkpoints; 0 is never")
        add("--log-every", 10, "optimizer steps between log records", low=1)
        add("--seed", 42, "the random seed", high=2**32)
        add("--device", "auto", "auto prefers CUDA, then MPS", choices="auto cpu cuda mps".split())
        add("--precision", "auto", "auto is bf16 where it is native", choices="auto fp32 bf16 fp16".split())
        add("--compile", "auto", "torch.compile; auto is on for CUDA", choices="auto on off".split())
        add("--encoding", None, "the input files' encoding, such as shift_jis or cp1251 (default: detected)")
        add("--cache-dir", Path(getenv("XDG_CACHE_HOME") or "~/.cache", "trainkit"), "where encoded data is cached")

    def group(self, title: str) -> None:
        self.section = self.add_argument_group(title)

    def add(self, names: str, default: Any, help: str, kind: Any = None, low: float = 0, high: float = math.inf,
            **options: Any) -> None:  # fmt: skip
        """Declare a flag. Its type is the default's unless `kind` is given. A number must lie in [low, high)."""
        example = default
        if isinstance(default, tuple):  # as in --betas 0.9 0.95
            example = min(default)
            options["nargs"] = "+"
        kind = kind or (str if example is None else type(example))
        is_number = kind in (int, float)
        if is_number and example and example < low:
            low = -math.inf
        if kind is bool:  # --gate means --gate 1, and --gate 0 undoes a preset
            options.update(nargs="?", const=True, metavar="0|1")
            kind = boolean

        def parse(text: str) -> object:
            value = kind(text)
            if is_number and not low <= value < high:
                raise argparse.ArgumentTypeError(f"{text} is out of range; give at least {low} and below {high}")
            return value

        parse.__name__ = kind.__name__  # argparse calls the type by this name in its errors
        spellings = names.replace("_", "-").split()  # the first names the setting, and the rest are aliases
        name = self.section.add_argument(*spellings, type=parse, default=argparse.SUPPRESS, help=help, **options).dest
        self.defaults[name] = default
        if isinstance(default, tuple):
            self.converters[name] = tuple
        elif kind in (Path, type(Path())) and "action" not in options:
            self.converters[name] = lambda path: Path(os.path.expanduser(path))
        if self.section.title not in ("run", "using the model"):
            self.model_flags.add(name)

    def format_help(self) -> str:
        for action in self._actions:
            if self.defaults.get(action.dest) is not None and "(default" not in str(action.help):
                action.help = f"{action.help} (default: {self.defaults[action.dest]})"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def parse(self, argv: Sequence[str] | None = None) -> Config:
        """The settings, and four facts about them.

        `typed` names those on the command line, and `given` adds those from a preset or a continued run.
        `model_flags` names those that using a model takes from its run. `script` is the caller's file.
        """
        words = sys.argv[1:] if argv is None else argv
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        typed = vars(self.parse_args(words))
        run = typed.get("continue_run")
        if typed.get("overwrite") and (run or typed.get("resume")):
            self.error("--overwrite contradicts --resume and --continue")

        demo = self.presets["demo"] | {"resume": True} if typed.get("demo") else {}
        default_out = "runs/" + self.script.stem.removeprefix("train_") + ("-demo" if demo else "")
        out = Path(os.path.expanduser(run or typed.get("out") or self.defaults["out"] or default_out))
        state = {} if typed.get("overwrite") else read_state(out)
        recorded = state.get("flags", {})
        preset = self.presets.get(typed.get("preset", ""), {})
        if preset and recorded.get("preset") == typed["preset"]:  # a run keeps the preset's values that it began with
            preset = recorded.get("preset_values") or {name: recorded[name] for name in preset if name in recorded}
        settings = self.defaults | {"out": out, "preset_values": preset} | demo | preset
        given = {*demo, *preset, *typed}

        if run:
            if not recorded:
                raise UserError(f"{run}: holds no checkpoint to continue; give a run folder")
            saved = {name: recorded[name] for name in settings if name in recorded and name not in PER_PROCESS}
            changed = [name for name in saved if str(saved[name]) != str(settings[name])]
            given.update(state.get("given", changed), ["out"])
            settings |= saved | {"resume": True}
        settings |= typed
        for name, convert in self.converters.items():
            settings[name] = settings[name] and convert(settings[name])
        return Config(**settings, typed=set(typed), given=given, model_flags=self.model_flags, script=self.script)


def replace(cfg: Config, **changes: object) -> Config:
    """A copy of the settings, with some changed."""
    return type(cfg)(**vars(cfg) | changes)


def _settings(cfg: Config) -> Json:
    return {name: value for name, value in vars(cfg).items() if name != "script" and not isinstance(value, set)}


def inherit(cfg: Config, sizes: Json, source: object) -> None:
    """To train on from a saved model: take its sizes. A flag that contradicts them is refused."""
    for name, value in sizes.items():
        if name in cfg.typed and getattr(cfg, name) != value:
            raise UserError(f"{source}: its {name} is {value}, not {getattr(cfg, name)}; drop that flag")
        setattr(cfg, name, value)


def model_path(cfg: Config) -> Path:
    """The model to use: --checkpoint, else the run in --out."""
    path = cfg.checkpoint or cfg.out
    if "init_from" in cfg.typed:
        note(f"warning: --init-from only starts a run, so this uses {path}; --checkpoint picks another model")
    return path


def use_settings(cfg: Config, file: Path, sizes: Json) -> None:
    """To use the model in `file`: take the settings that trained it, and its sizes. Says which weights these are."""
    note(f"using the weights in {file}")
    state = read_state(file.parent)
    cfg.model_flags = cfg.model_flags.union(state.get("identity", ()))
    for name, value in state.get("flags", {}).items():
        if name in cfg.model_flags - cfg.typed and not isinstance(vars(cfg).get(name), Path):
            setattr(cfg, name, value)
    vars(cfg).update(sizes)


def _import_own(name: str) -> Any:
    """Import a module that lies beside this file, such as extras.x, in a checkout or in the installed package."""
    if not _EXTRAS.is_dir():
        raise UserError(f"{_EXTRAS}: is missing, and this needs it; copy the kit's extras folder there")
    return importlib.import_module(f"{__package__}.{name}".lstrip("."))


def _released_names(namespace: Json, module: str, names: str) -> tuple[Any, Any]:
    """A module's `__getattr__` and `__dir__` (PEP 562). They keep `names` importable, which have moved to `module`."""
    moved = names.split() if _EXTRAS.is_dir() else []

    def find(name: str) -> object:
        if name == "__all__":
            return [name for name in [*namespace, *moved] if name[0] != "_"]
        if name not in moved:
            raise AttributeError(f"{namespace['__name__']} has no {name}")
        return getattr(_import_own(module), name)

    return find, lambda: [*namespace, *moved]


# ---- Text ----

# With Big5 or MacRoman in this list, chardet misreads Western files that have only an accent or two.
ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253
cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 iso-8859-2 koi8-r euc-jp gb18030"""


def opener(path: Path) -> Callable:
    return gzip.open if path.suffix.lower() == ".gz" else open


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: cannot be read as text ({error}); fix the file, or name its --encoding") from None


def detect_encoding(path: Path) -> str:
    """What chardet says of the first 32 MiB. Where that is not Unicode, a warning shows a line as it is read."""
    if path.is_fifo() or path.is_char_device():
        raise UserError(f"{path}: a pipe can be read only once; save it to a file first")
    with read_errors(path), opener(path)(path, "rb") as file:
        data = file.read(1 << 25)
    encoding = chardet.detect(data, max_bytes=1 << 25, include_encodings=ENCODINGS.split())["encoding"]
    if not encoding and b"\0" in data:
        raise UserError(f"{path}: this is not a text file; save it as UTF-8 text")
    encoding = (encoding or "ascii").lower().replace("ascii", "utf-8")
    if "utf" not in encoding:
        lines = re.findall(r"[^\r\n]{1,120}", data.decode(encoding, "replace"))
        line = max(lines, key=lambda line: len(line) - len(line.encode("ascii", "ignore")))  # the least like ASCII
        note(f"warning: {path}: not UTF-8, so read as {encoding}: {line!r}; if that is wrong, name the --encoding")
    return encoding


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file in pieces of a million characters, with no BOM, LF for CRLF, and a final newline."""
    encoding = encoding or detect_encoding(path)
    with read_errors(path), opener(path)(path, "rt", encoding=encoding, newline="") as file:
        text = file.read(1 << 20).removeprefix("\ufeff")
        newline = "\r" if "\n" not in text and text.count("\r") > 1 else "\r\n"  # a lone CR ends lines on old Macs only
        while text:
            if text.endswith("\r"):
                text += file.read(1)
            piece = text.replace(newline, "\n")
            yield piece
            text = file.read(1 << 20)
            if not text and piece[-1] != "\n":
                yield "\n"


def read_lines(path: Path, encoding: str | None = None, limit: int = 1 << 24) -> Iterator[str]:
    """Every line, blank ones too, so that callers can count. Only a newline ends a line."""
    rest = ""
    count = 0
    for text in read_text(path, encoding):
        *lines, rest = (rest + text).split("\n")
        if len(lines[0] if lines else rest) > limit:
            raise UserError(f"{path}:{count + 1}: the line is longer than {limit:,} characters; split it")
        count += len(lines)
        yield from lines


def read_jsonl(path: Path, encoding: str | None, **fields: type) -> Iterator[tuple[str, Json]]:
    """Each record's place (FILE:LINE) and its object, which must have these fields. Blank lines are skipped."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield f"{path}:{number}", parse_record(f"{path}:{number}", line, **fields)


def parse_record(place: str, line: str, **fields: type) -> Any:
    try:
        record = json.loads(line.lstrip("\ufeff"))
        for name, kind in fields.items():
            if not isinstance(record, dict) or not isinstance(record.get(name), kind):
                raise UserError(f'{place}: no "{name}" of type {kind.__name__}; add it')
            str(record[name]).encode()  # JSON can spell half a surrogate pair, which is not text
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: not valid JSON ({error}); write one object a line") from None
    return record


# ---- Devices ----


class Device:
    """Where, and in what precision, this process computes.

    It also seeds and tunes the process and joins the other ranks, unless `configure_process` is False.
    """

    def __init__(self, cfg: Config, configure_process: bool = True) -> None:
        available = [name for name in "cuda mps cpu".split() if torch.get_device_module(name).is_available()]
        self.type = available[0] if cfg.device == "auto" else cfg.device
        if self.type not in available:
            raise UserError(f"--device {self.type}: this PyTorch finds no such device; use --device auto")
        if cfg.device == "auto" and self.type == "cpu" and shutil.which("nvidia-smi"):
            note(
                "warning: this machine has an NVIDIA driver, but this PyTorch cannot use its GPU, so the CPU does the "
                "work; install a build that matches the card and driver: https://pytorch.org/get-started/locally/"
            )
        cuda = self.type == "cuda"
        local_rank = int(getenv("LOCAL_RANK", 0))
        if (self.type == "mps" and WORLD > 1) or (cuda and local_rank >= torch.cuda.device_count()):
            raise UserError("more processes than GPUs; lower --nproc-per-node, or use --device cpu")
        self.torch = torch.device(f"cuda:{local_rank}" if cuda else self.type)

        fastest = "fp32"
        if cuda:
            fastest = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        elif self.type == "cpu" and torch.cpu._is_avx512_bf16_supported():  # emulated, it is 50 times slower
            fastest = "bf16"
        self.precision = fastest if cfg.precision == "auto" else cfg.precision
        self.scaler = torch.amp.GradScaler(self.type, enabled=self.precision == "fp16")
        self.prefetching = cuda  # a CPU has no idle core for it, and MPS takes only one thread
        self.compiling = cfg.compile == "on" or (cfg.compile == "auto" and cuda)
        self.reduced = False  # whether the latest backward pass has been through `reduce_and_unscale`
        if not configure_process:
            return

        if cuda:
            torch.cuda.set_device(self.torch)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.precision != "fp32"
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and batches vary
        if self.type == "cpu" and sys.platform == "linux":
            tune_allocator()
        if WORLD > 1 and not dist.is_initialized():  # CPU tensors go by gloo, so a vote never waits for the GPU
            join_ranks("cpu:gloo,cuda:nccl" if cuda and dist.is_nccl_available() else "gloo")
        torch.manual_seed(cfg.seed)

    def autocast(self, cache: bool = True) -> torch.autocast:
        """The context for a forward pass. With `cache`, each weight's half-precision copy is kept until it ends."""
        self.reduced = False
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.type, dtype, enabled=self.precision != "fp32", cache_enabled=cache)

    def put(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy a batch to the device without waiting for it."""
        tensor = torch.as_tensor(array)
        if self.type != "cuda":
            return tensor.to(self.torch)
        with torch.cuda.device(self.torch):  # a new thread would pin through GPU 0
            return tensor.pin_memory().to(self.torch, non_blocking=True)

    def prefetch(self, items: Iterator[Item]) -> Iterator[Item]:
        """Make each item in a thread while the one before is in use. So `items` must not use a global RNG."""
        if not self.prefetching:
            yield from items
            return
        with ThreadPoolExecutor(1) as thread:
            ahead: Any = thread.submit(next, items, None)
            while (item := ahead.result()) is not None:
                ahead = thread.submit(next, items, None)
                yield item

    def compile(self, modules: Iterable[torch.nn.Module], dynamic: bool | None = None) -> None:
        """Compile in place, which leaves the weights' names alone."""
        if not self.compiling:
            return
        try:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=self.torch))
        except Exception as error:  # each platform fails in its own way
            return note(f"cannot compile here ({type(error).__name__}); running without")
        if self.type == "cpu":
            torch.use_deterministic_algorithms(True)  # or compiled sums vary from run to run
        for module in modules:
            module.compile(dynamic=dynamic)

    def reduce_and_unscale(self, *optimizers: Optimizer) -> None:
        """Sum the gradients over the ranks, and undo fp16's loss scale. Call it once before each update."""
        params = parameters_of(optimizers)
        if WORLD > 1 and not hasattr(params[0], "full_tensor"):  # FSDP has exchanged its gradients already
            for p, ranks in zip(params, total([p.grad is not None for p in params]), strict=True):
                if ranks:  # a tensor with no gradient on any rank keeps none, so the optimizer skips it
                    p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                    dist.all_reduce(p.grad)
            self.scaler.scale(torch.zeros((), device=self.torch))  # initialises the scaler of a rank with no batch
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        self.reduced = True

    def gradient_norm(self, *optimizers: Optimizer) -> Tensor:
        """The norm of the whole update's gradient."""
        if not self.reduced:  # forks of earlier releases leave that call out
            self.reduce_and_unscale(*optimizers)
        grads = [p.grad for p in parameters_of(optimizers) if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])
        return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).to(self.torch)

    def rng_state(self) -> Json:
        """Every global random generator, and the loss scaler."""
        numpy = json.loads(to_json(np.random.get_state()))  # a checkpoint cannot hold an array
        state = dict(python=random.getstate(), numpy=numpy, cpu=torch.get_rng_state(), scaler=self.scaler.state_dict())
        if self.type != "cpu":
            state[self.type] = torch.get_device_module(self.type).get_rng_state()
        return state

    def set_rng_state(self, state: Json) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.type != "cpu" and self.type in state:
            torch.get_device_module(self.type).set_rng_state(state[self.type])


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def tune_allocator() -> None:
    """Mapping memory anew is most of a simple operation's time. So reuse what is freed, and map large pages."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch reads this at its first allocation
    with suppress(AttributeError):  # only glibc has mallopt
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD
        mallopt(1, 0)  # M_MXFAST


def join_ranks(backend: str) -> None:
    store = next(dist.rendezvous("env://"))[0]
    # torchrun's store outlives a restart, with the dead ranks' addresses. Only a lone machine counts restarts.
    alone = getenv("LOCAL_WORLD_SIZE") == str(WORLD)
    attempt = getenv("TORCHELASTIC_RESTART_COUNT") if alone else store.add(f"starts/{RANK}", 1)
    store = dist.PrefixStore(f"attempt/{attempt}", store)
    dist.init_process_group(backend, timeout=datetime.timedelta(days=1), world_size=WORLD, rank=RANK, store=store)


def leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def total(numbers: Sequence[float]) -> list[float]:
    """Each number summed over the ranks."""
    return [sum(parts) for parts in zip(*gather(numbers), strict=True)]


def gather(value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


# ---- Checkpoints: files that are complete or absent ----


def to_json(value: object) -> str:
    return json.dumps(value, indent=1, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def write(path: Path, content: Any) -> None:
    """Copy a Path, write bytes as they are, and store anything else as the file's suffix says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".json":
            path.write_text(f"{to_json(content)}\n")
        elif path.suffix == ".safetensors":
            uses = Counter(map(Tensor.data_ptr, content.values()))  # the format has no tied weights, so they are copied
            tensors = {name: x.to("cpu", copy=uses[x.data_ptr()] > 1).contiguous() for name, x in content.items()}
            safetensors.torch.save_file(tensors, path, {"format": "pt"})
            with suppress(OSError):  # it is made readable by its owner alone; but some disks have no modes
                path.chmod(path.parent.stat().st_mode & 0o666)
        else:
            torch.save(content, path)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise UserError(f"{path.name}: holds {unsafe}, so it could not be loaded; save plain Python values")
    except (RuntimeError, safetensors.SafetensorError) as error:  # how PyTorch and safetensors report a full disk
        raise OSError(error) from None
    sync(path)


def load(path: Path, *keys: str) -> Any:
    """Read what `write` stored, which must hold `keys`. Tensors stay on the CPU, and no pickled code is run."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, "cpu", weights_only=True)
    except (FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # damaged bytes can raise nearly anything
        raise UserError(f"{path}: damaged, or more than plain data ({type(error).__name__}); replace it") from None
    for key in keys:
        if not isinstance(content, dict) or key not in content:
            raise UserError(f"{path}: has no '{key}'; is it the right file for this script?")
    return content


def load_optional(path: Path) -> Json:
    """A JSON object, or an empty one if the file is missing or damaged."""
    with suppress(OSError, UserError, TypeError, ValueError):
        return dict(load(path))
    return {}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    while os.path.lexists(path):
        path = Path(f"{path}.1")
    return path


def link(path: Path, target: str) -> None:
    """Point `path` at its relative `target`. Where links fail, it is a copy."""
    temp = path.with_name(".link.tmp")
    source = path.parent / target
    remove(temp)
    try:
        temp.symlink_to(target.replace("/", os.sep), source.is_dir())  # Windows cannot follow a link with a / in it
    except OSError:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, temp)
    try:
        temp.replace(path)
    except OSError:  # a rename cannot replace a folder, nor on Windows a link to one
        remove(path)
        temp.replace(path)


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    remove(folder)  # left by a process that was killed
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        remove(folder)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `folder`'s place only once it is complete and on the disk."""
    with scratch_folder(folder.with_name(f".{folder.name}.trainkit.tmp")) as temp_dir:
        yield temp_dir
        for path in [*temp_dir.rglob("*"), temp_dir]:
            sync(path)
        old = folder.exists() and folder.rename(unused_name(Path(f"{folder}.old")))
        temp_dir.rename(folder)
        sync(folder.parent)
        if old:
            old.rename(temp_dir)  # so that it is deleted with the scratch folder


@contextmanager
def _output(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` once the block ends. Enter it before the work, as a check."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; give a file's name")
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
        yield path
        return
    target = path.resolve()
    try:
        with scratch_folder(target.with_name(f"._{target.name}.trainkit.tmp")) as temp_dir:
            yield temp_dir / target.name
            for new in list(temp_dir.iterdir()):
                sync(new)
                new.replace(target.with_name(new.name))
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error}); check the path and its disk") from None


def export(cfg: Config, folder: Path, files: Json) -> None:
    """Write the files and the model's settings into a new or empty folder, and print its path."""
    if any(not path.name.startswith(_LITTER) for path in folder.glob("*")):
        raise UserError(f"{folder}: is not empty; give a new folder")
    flags = {
        name: value for name, value in vars(cfg).items() if name in cfg.model_flags and not isinstance(value, Path)
    }
    files = files | {"run.json": dict(format=FORMAT, flags=flags, identity=list(flags))}
    in_place = folder.exists()  # it may be a mount point, or the working folder
    with _output(folder / "run.json" if in_place else folder) as temp:
        for name, content in files.items():
            write((temp.parent if in_place else temp) / name, content)
    print(folder)


def checksum(*paths: Path) -> int:
    crc = 0
    for path in paths:
        with path.open("rb") as file:
            while data := file.read(1 << 22):
                crc = zlib.crc32(data, crc)
    return crc


# ---- Checkpoints: the cache of encoded data ----


class _Restricted(Config):
    def __getattr__(self, name: str) -> NoReturn:
        # Not an AttributeError, which getattr(cfg, name, default) would swallow.
        raise RuntimeError(f"cfg.{name} is hidden from the cache by `_without`, or is no setting")


def _without(cfg: Config, names: str = "") -> Config:
    """The settings for `cached`, less the named flags, or less all. To read a hidden flag is an error."""
    hidden = f"{names} log_every save_minutes compile preset preset_values".split()
    shown = vars(cfg) if names else "script cache_dir encoding".split()
    return _Restricted(**{name: getattr(cfg, name) for name in shown if name not in hidden})


def cached(cfg: Config, sources: Sequence[Path], key: object, build: Callable[[Path], Any], slot: object = None,
           ignored_code: str = "", then: Callable = lambda *both: both) -> Any:  # fmt: skip
    """A folder that `build` has filled from the sources, and the JSON that it returned. Locked, atomic, built once.

    It is built again when a source, the key or any setting in `cfg` changes, and after any edit to the script or to
    this file, except in the functions and classes that `ignored_code` names. The new cache replaces the one
    with the same `slot`, so open its files in `then(folder, json)`, which runs before the lock is released.
    """
    paths = [path.resolve() for path in sources]
    files = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)]
    settings = [item for item in _settings(cfg).items() if item[0] not in PER_PROCESS]
    ignored = rf"(?m)^( *)(def|class) ({'|'.join(ignored_code.split())})[(:].*\n((\1[ )].*)?\n)*"  # with its body
    code = re.sub(ignored.encode(), b"", _SOURCES.get(cfg.script) or cfg.script.read_bytes())
    stamp = digest(key, paths, files, settings, code, __source__)

    place = digest(getattr(build, "__qualname__", ""), cfg.encoding, slot or (key, paths))
    folder = cfg.cache_dir / f"{cfg.script.stem}-{place}"
    with filelock.FileLock(f"{folder}.lock"):  # other ranks wait here, not in a collective that could time out
        built = load_optional(folder / ".cache.json")
        if built.get("stamp") != stamp or not built["sizes"].items() <= file_sizes(folder).items():
            said = len(NOTES)
            with atomic_folder(folder) as temp_dir:
                result = build(temp_dir)
                built = dict(stamp=stamp, sizes=file_sizes(temp_dir), notes=list(NOTES)[said:], result=result)
                write(temp_dir / ".cache.json", built)
        for message in built["notes"]:
            note(message)
        return then(folder, built["result"])


def digest(*values: object) -> str:
    return sha256(repr(values).encode()).hexdigest()[:20]


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir()}


# ---- Checkpoints: finding and checking them ----


def saves(out: Path) -> list[Path]:
    """The run's checkpoints, newest first."""
    found = [path for path in out.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    latest = (out / "latest").resolve().with_suffix("")
    if not latest.exists():  # a process was killed while it replaced that checkpoint
        found += out.glob(f"{latest.name}.old")
    return sorted(found, key=step_of, reverse=True)


def step_of(save: Path) -> int:
    return int(save.stem.removeprefix("step_"))


def read_state(path: Path) -> Json:
    """The run.json of a checkpoint, or of a run's newest one. It is empty if there is none."""
    for save in [*saves(path), path]:
        if state := load_optional(save / "run.json"):
            if state.get("format", 0) > FORMAT:
                raise UserError(f"{save}: saved in format {state['format']}, which is too new; update this code")
            return state
    return {}


def checksums(save: Path) -> dict[str, int]:
    return load_optional(save / "checksums.json")


def find_fault(save: Path, verified: Iterable[str], needed: Iterable[str] = ()) -> str | None:
    """What is wrong with a checkpoint, if anything. The `verified` files must match their checksums."""
    expected = checksums(save)
    for name in [*verified, *needed]:
        if not (save / name).is_file():
            return f"{save / name} is missing"
        if name in verified and name in expected and checksum(save / name) != expected[name]:
            return f"{save / name} has changed since it was saved"
    return None


def first_whole(candidates: Sequence[Path]) -> Path:
    """The first checkpoint that is complete enough to resume from."""
    for save in candidates:
        fault = find_fault(save, checksums(save)) if checksums(save) else f"{save} has no readable checksums.json"
        if not fault:
            return save
        note(f"warning: {save} is damaged: {fault}")
    raise UserError(
        f"{fault}; every checkpoint is damaged or was written by another program, so the run cannot resume; "
        "restore that file, or start from its weights in a new --out"
    )


def find_model(path: Path, pattern: str, *needed: str) -> Path:
    """The weights file of a run (its best checkpoint, else its newest), of one checkpoint, or named outright.

    Only that file is verified. The `needed` files must lie beside it.
    """
    if path.is_file():
        return path.resolve()
    best = read_state(path).get("best")
    fault: object = f"{path}: no such folder, or it holds no model of this script ({pattern})"
    for folder in sorted(saves(path), key=lambda save: save.name != best) or [path]:
        for file in sorted(filter(Path.is_file, folder.glob(pattern)))[:1]:
            fault = find_fault(folder, [] if folder == path else [file.name], needed)
            if not fault:
                return file
            note(f"warning: {folder} is damaged: {fault}")
    raise UserError(f"{fault}; restore that file, train first, or give the folder of another run")


def restore_optimizer(optimizer: Optimizer, saved: Json) -> None:
    """Load an optimizer's state. Its constructor's arguments keep today's values, since a flag may have changed."""
    arguments = {"lr"}.union(*(inspect.signature(kind).parameters for kind in type(optimizer).__mro__[:-1]))
    groups = optimizer.state_dict()["param_groups"]
    old_groups = saved.get("param_groups", groups)
    if [group["params"] for group in groups] != [group["params"] for group in old_groups]:
        raise UserError("the run's optimizer has other weights than this model; undo the change, or use another --out")
    for group, old in zip(groups, old_groups, strict=True):
        group.update({name: old[name] for name in old.keys() - arguments})
    optimizer.load_state_dict(saved | {"param_groups": groups})


# ---- Checkpoints: which files are ours ----
# Nothing is replaced or deleted unless a record shows that the kit wrote it. A checkpoint's record is its
# checksums.json. Any other folder lists the kit's files in a file called .written.


def written(folder: Path) -> list[str]:
    with suppress(OSError):
        return [".written", *(folder / ".written").read_text("utf-8").splitlines()]
    return ["checksums.json", *checksums(folder)] if "run.json" in checksums(folder) else []


def record(*paths: Path) -> None:
    """Put these files on their folders' records."""
    for path in paths:
        if path.name not in written(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with (path.parent / ".written").open("a", encoding="utf-8") as file:
                print(path.name, file=file)


def foreign_files(path: Path) -> list[Path]:
    """The files at or under `path` that the kit did not write. Links to checkpoints, and exact copies, are its own."""
    folder = path.parent
    if path.is_symlink():
        ours: object = re.match(r"(\w+.)?(step_\d+|latest|best)\b", os.path.relpath(path.resolve(), folder.resolve()))
    elif path.is_dir():
        return [file for child in path.iterdir() for file in foreign_files(child)]
    elif not path.exists() or path.name in written(folder) or path.name.startswith(_LITTER):
        return []
    else:
        originals = [checksums(save).get(path.name) for save in [*saves(folder), *folder.glob("*/step_*")]]
        ours = any(originals) and checksum(path) in originals
    return [] if ours else [path]


def refuse_foreign(*paths: Path) -> None:
    for path in paths:
        for file in foreign_files(path):
            raise UserError(f"{file}: is in the way, and this kit did not write it; move it, or use another folder")


def discard(*paths: Path) -> None:
    """Delete those of the paths that hold only the kit's own files."""
    for path in paths:
        if foreign := foreign_files(path):
            note(f"{path} is kept, as this kit did not write {foreign[0].name}")
            continue
        with suppress(FileNotFoundError, PermissionError):  # Windows cannot move a file that is open
            remove(path.replace(path.with_name(".discard.tmp")))  # half a checkpoint is never seen


def link_checkpoints(out: Path, newest: Path, best: str | None, shown: Sequence[str]) -> None:
    """Link the `shown` files at the top of the run folder. They lead through `latest`, so one rename moves them all."""
    targets = {"latest": newest.name} | {path.name: f"latest/{path.name}" for path in matches(newest, shown)}
    if best and (out / best).exists():
        targets["best"] = best
        targets |= {path.name: f"{best}/{path.name}" for path in matches(out / best, ["best.*"])}
    for name, target in targets.items():
        if foreign_files(out / name):
            note(f"warning: {out / name} is not this run's, so it is left as it is; the run's own is {target}")
        else:
            link(out / name, target)
    discard(*[path for path in matches(out, shown) if not path.exists()])  # links that lead nowhere now


def matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if any(map(path.match, patterns))]


# ---- Logging ----


class Logger:
    """Writes train_log.jsonl, train.log, TensorBoard's curves and the progress bar. Only rank 0 writes."""

    def __init__(self, out: Path, step: int, window: Json, loss_sums: Json) -> None:
        self.out = out
        self.step = step
        self.window: Any = Counter(window)  # amounts, such as tokens and seconds, since the last training record
        self.loss_sums: Any = Counter(loss_sums)  # and the losses of its finite steps
        self.evaluating = False
        self.notes_written = 0
        self.board: Any = None
        self.stack = ExitStack()

    def open_logs(self, steps: int, log_bytes: int, curves: Path) -> None:
        """Open the logs. Records past `log_bytes` are dropped, since their steps will be taken again."""
        self.steps = steps
        self.bar = self.stack.enter_context(tqdm(total=steps, initial=self.step, disable=RANK > 0 or None, unit="step"))
        if RANK:
            return
        self.file = self.stack.enter_context((self.out / "train_log.jsonl").open("ab", buffering=0))
        self.file.truncate(min(self.file.tell(), log_bytes))
        self.stack.callback(self.write_notes)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            return note("no curves for TensorBoard; pip install tensorboard to get them")
        before = set(curves.glob("events.*"))
        self.board = self.stack.enter_context(SummaryWriter(curves, purge_step=self.step + 1, flush_secs=10))
        record(*set(curves.glob("events.*")) - before)

    def write_notes(self, *more: str) -> None:
        with suppress(OSError), (self.out / "train.log").open("a", encoding="utf-8", errors="replace") as file:
            for message in [*list(NOTES)[self.notes_written :], *more]:
                print(printable(message), file=file)
        self.notes_written = len(NOTES)

    def count(self, amounts: Mapping[str, float]) -> None:
        """Add every rank's amounts to `window`."""
        for theirs in gather({name: float(amounts[name]) for name in amounts}):
            self.window.update(theirs)

    def log_training(self, speeds: Iterable[str], values: Json) -> None:
        """Log the window's mean losses and speeds, with the values, and start a new window."""
        means = {name: loss / self.window["good"] for name, loss in self.loss_sums.items()}
        means |= {name: self.window[name] / self.window["seconds"] for name in speeds}
        self.bar.set_postfix(means)
        values = {name: value() if callable(value) else value for name, value in values.items()}
        self.window.clear()
        self.loss_sums.clear()
        self.log(**{"loss": None} | means | values)  # the loss stays None if no step was finite

    def log(self, **values: Any) -> None:
        """Write one record for this step."""
        if RANK:
            return
        line = f"step {self.step}/{self.steps}"
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):
                values[name] = None
            elif isinstance(value, int | float):
                line += f" | {name} {brief(value)}"
                section = "evaluation" if self.evaluating else "speed" if name.endswith("_s") else "training"
                if self.board:
                    self.board.add_scalar(f"{section}/{name}", value, self.step)
        self.file.write(json.dumps({"step": self.step} | values, ensure_ascii=False).encode() + b"\n")
        self.write_notes(line)
        if "sample" in values:
            self.show_sample(values["sample"])
        if self.evaluating or (self.bar.disable and "loss" in values):
            show(line)

    def show_sample(self, text: str) -> None:
        """Send text to TensorBoard, indented so that it is not read as Markdown."""
        if self.board:
            self.board.add_text("sample", "    " + text.replace("\n", "\n    "), self.step)


# ---- The run ----


class Interrupted(Exception):
    """A stop signal arrived during an evaluation."""


class Run(Logger):
    """A run folder, locked for this process: its checkpoints, its logs, and the signals that stop it.

    Open it, `check` the model and data, load from `resumed` if that is set, then `start` it just before the loop.
    `shown` are the patterns of the files to link at the top of the folder. `starts_from` are the inputs that the run
    must never delete.
    """

    def __init__(self, cfg: Config, device: Device, shown: Sequence[str], starts_from: Iterable[Any] = ()) -> None:
        self.cfg = cfg
        self.device = device
        self.shown = shown
        self._sources = {cfg.script.name: _SOURCES.get(cfg.script) or cfg.script.read_bytes(), "common.py": __source__}
        self.caught = 0  # the signal that this rank has received
        self.signal = 0  # the signal that all ranks have agreed on
        self.stopping = self.overdue = False
        self.opened = self.saved_at = self.clock = perf_counter()
        out = cfg.out
        if cfg.checkpoint:
            raise UserError("--checkpoint picks a model to use, not to train; leave it out")
        own = [path.resolve() for path in saves(out) + matches(out, ["latest", "best", *shown])]
        for source in filter(None, starts_from):
            path = Path(source).resolve()
            if path == out.resolve() or any(map(path.is_relative_to, own)):
                raise UserError(f"{source}: a run cannot start from its own folder; give another --out")
        restarted = any(gather(getenv("TORCHELASTIC_RESTART_COUNT", "0") != "0"))  # torchrun repeats the flags
        self.overwrite = cfg.overwrite and not restarted
        self.made_folder = RANK == 0 and not out.exists()

        with ExitStack() as stack:
            if RANK == 0:
                try:
                    stack.enter_context(filelock.FileLock(out / ".lock", timeout=0))
                except filelock.Timeout:
                    raise UserError(f"{out}: another process trains here; stop it, or use another --out") from None
                self._refuse_clashes(cfg.resume or restarted)
            gather(None)  # the other ranks look only once the folder is locked
            self.resumed = first_whole(saves(out)) if saves(out) and not self.overwrite else None
            self.state: Json = dict(step=0, best=None, former_bests=[], kept=[], bad=0, window={}, log_bytes=0)
            if self.resumed:
                self.state |= read_state(self.resumed)
            window = self.state["window"]
            marked = {name[1:]: window[name] for name in window if name[0] == "~"}  # how 8e96114 stored the losses
            super().__init__(out, self.state["step"], window, self.state.get("loss_sums", marked))
            self.stack = stack.pop_all()
        self.unsaved = not self.resumed

    def _refuse_clashes(self, resume: bool) -> None:
        out = self.cfg.out
        earlier = saves(out)
        logs = [out / "train_log.jsonl", out / "train.log"]
        if not written(out) and (any(map(written, earlier)) or any(out.glob("source/step_*/common.py"))):
            record(*logs, *out.glob("source/step_*/*.py"))  # a run from before there were records
        # Once the run has checkpoints, their names are known, and a wildcard can match only the user's own copies.
        names = [name for name in self.shown if "*" not in name or not earlier]
        refuse_foreign(*matches(out, ["latest", "best", *names]), *logs, *(earlier if self.overwrite else []))
        if not (resume or self.overwrite) and (earlier or logs[0].exists()):
            raise UserError(
                f"{out}: holds an earlier run; pass --resume to continue it, or --overwrite to start afresh"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self.stack:
            if error:
                if self.made_folder and os.listdir(self.out) == [".lock"]:  # the run never started
                    shutil.rmtree(self.out, ignore_errors=True)
                return
            if self.stopping and (self.signal or self.step < self.steps):
                note(f"stopped at step {self.step} and saved; --continue {self.out} resumes it")
            else:
                note(f"finished at step {self.step}; the model is in {self.out}")
        if self.signal:
            leave_ranks()
            sys.exit(128 + self.signal)

    @property
    def flags(self) -> Json:
        return json.loads(to_json(_settings(self.cfg)))

    def check(self, **identity: object) -> None:
        """Record what must stay the same for the life of the run, and refuse to resume if it has changed."""
        identity = json.loads(to_json(identity))
        was = identity | self.state.get("identity", {})
        if changes := [f"{k} was {was[k]!s:.200}, is {v!s:.200}" for k, v in identity.items() if was[k] != v]:
            raise UserError(
                f"{self.out}: cannot resume: {'; '.join(changes)}; "
                f"undo that (--continue {self.out} takes the run's own flags), or use another --out"
            )
        self.state["identity"] = was

    def check_data(self, reader: int, affected: bool, **identity: object) -> None:
        """Like `check`, but a difference is only a warning if a corrected reader can explain it.

        A script raises its `reader` number with each correction, and says whether this data may be `affected` by one.
        """
        was = self.state.get("identity", {})
        if affected and self.state.get("reader", 1) < reader and not identity.items() <= (identity | was).items():
            note("warning: this release reads the data differently from the one that began the run; the run goes on")
            was.update(identity)
            self.unsaved = True
        self.state["reader"] = reader
        self.check(**identity)

    def start(self, steps: int, curves: Path | None = None) -> None:
        """Restore the RNG state, open the logs and take over the signals. `steps` is the run's full length."""
        mine = self.step, steps, self.state.get("identity")
        if gather(mine) != [mine] * WORLD:  # this also waits until no rank is still loading
            raise UserError(
                f"{self.out}: the ranks see different checkpoints, data or flags; give them one shared folder"
            )
        self.stopping = 0 < self.cfg.stop_at <= self.step
        if RANK:
            torch.manual_seed(self.cfg.seed + RANK + (self.step << 32))  # equal weights, but each rank its own dropout
        for number in SIGNALS:
            self.stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
        if RANK == 0:
            self._prepare_folder()
        self.open_logs(steps, self.state["log_bytes"], curves or self.out / "logs")
        if self.resumed:
            note(f"resuming from {self.resumed}, step {self.step}")
            self._note_changed_flags()
            self.restore_random(self.resumed)
        note(
            f"device {self.device.torch}, precision {self.device.precision}, {WORLD} process(es), folder {self.out}\n"
            "Ctrl-C saves after the current step; a second one quits without saving"
        )
        self.clock = perf_counter()

    def _announce(self, passes: float, validations: int, warmup: float) -> None:
        note(f"plan: {self.steps:,} steps, {brief(passes)} passes over the data, {validations:,} validations")
        if 0 < self.steps <= warmup:
            note(f"warning: the run ends inside its warm-up of {warmup} steps; shorten that, or train for longer")

    def _retire_best(self) -> None:
        """Call this when the validation has changed, so that its losses cannot be compared with earlier ones."""
        self.state.pop("first_val_loss", None)
        if best := self.state["best"]:
            note(f"warning: the validation has changed, so a new best is chosen; the old one stays in {best}")
            self.state["former_bests"].append(best)
            self.state["best"] = None

    def log(self, **values: Any) -> None:
        super().log(**values)
        if last := values.get("val_loss"):
            first = self.state.setdefault("first_val_loss", last)
            if last > first and self.step == self.steps:
                note(f"warning: the model got worse: val_loss went from {first:.4g} to {last:.4g}")

    def _note_changed_flags(self) -> None:
        for name, value in self.flags.items():
            was = self.state["flags"].get(name, value)
            if was != value and name not in "resume continue_run overwrite preset_values".split():
                message = f"changed: --{name.replace('_', '-')} was {was}, is {value}"
                if name not in (*self.cfg.typed, *PER_PROCESS):
                    message = f"warning: {message}, as this command leaves it out; --continue {self.out} would keep it"
                elif name in ("init_from", "grow_from"):
                    message = f"warning: {message}, which has no effect on a run that has begun; give a new --out"
                elif self.step >= self.steps and name not in PER_PROCESS:
                    message = f"warning: {message}, but the run had finished, so nothing is trained; give a new --out"
                note(message)

    def restore_random(self, save: Path) -> None:
        ranks = load(save / "random.pt")
        if len(ranks) != WORLD:
            note(f"saved by {len(ranks)} process(es) and resumed by {WORLD}: the run goes on, but not bit for bit")
        if ranks[0]["scaler"]:
            self.device.scaler.load_state_dict(ranks[0]["scaler"])
        if len(ranks) > RANK:
            self.device.set_rng_state(ranks[RANK])

    def _prepare_folder(self) -> None:
        out = self.out
        log = out / "train_log.jsonl"
        for path in matches(out, [".step_*.tmp", ".discard.tmp", ".link.tmp"]):  # left by a process that was killed
            remove(path)
        if self.resumed:
            link_checkpoints(out, self.resumed, self.state["best"], self.shown)
            for save in saves(out):
                if step_of(save) > self.step:
                    save.rename(unused_name(out / f"damaged_{save.name}"))
        elif self.overwrite:
            discard(*matches(out, [*self.shown, "train.log"]), out / "best", *saves(out), out / "latest")
            discard(*out.glob("logs/events.*"), *out.glob("source/step_*"))
        elif log.exists() and log.stat().st_size:
            kept = log.rename(unused_name(out / "train_log.old.jsonl"))
            note(f"warning: {out} has a log but no checkpoint, so the run starts at step 0; the old log is {kept}")
        record(log, out / "train.log")

        for name, code in self._sources.items():
            copies = sorted(out.glob(f"source/step_*/{name}"))
            if not copies or copies[-1].read_bytes() != code:
                copy = out / f"source/step_{self.step:07d}/{name}"
                refuse_foreign(copy)
                record(copy)
                write(copy, code)
                if self.resumed and (copies or name == self.cfg.script.name):
                    note(f"warning: {name} has been edited since this run began, or another script began it")

    def _on_signal(self, number: int, _: object) -> None:
        if number == self.caught == signal.SIGINT:
            os._exit(128 + number)
        self.caught = number  # only a flag, so that a checkpoint never holds half an update

    def _poll(self) -> None:
        """Agree with the other ranks on the signal, on stopping, and on whether a timed save is due."""
        now = perf_counter()
        late = 0 < 60 * self.cfg.max_minutes <= now - self.opened
        overdue = 0 < 60 * self.cfg.save_minutes <= now - self.saved_at
        late, self.overdue, self.signal = np.max(gather([late, overdue, self.caught]), 0).tolist()
        self.stopping = bool(self.signal or late or 0 < self.cfg.stop_at <= self.step)

    def evaluation_due(self, every: int) -> bool:
        """True every so many steps and at the last one, until that step's `evaluation` has ended."""
        return (self.step % every == 0 or self.step == self.steps) and self.state.get("evaluated") != self.step

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        """The block of an evaluation. A stop signal leaves it early, and the resumed run then repeats it."""
        self.state["evaluated"] = self.step
        self.evaluating = self.unsaved = True
        try:
            yield
        except Interrupted:
            self.state["evaluated"] = None
        self.clock = perf_counter()  # that was not training time

    def shard(self, batches: Sequence[Item]) -> Iterator[Item]:
        """This rank's batches of an `evaluation`. Raises Interrupted at a stop signal."""
        for first in range(0, len(batches), WORLD):
            self._poll()
            if self.signal:
                raise Interrupted
            yield from batches[first + RANK : first + RANK + 1]

    def record_if_finite(self, grad_norm: Tensor, **losses: Tensor) -> bool:
        """Whether this step's update is safe. If so, each loss is summed over the ranks and logged by its keyword."""
        self.evaluating = False
        norm, *parts = torch.stack([grad_norm, *losses.values()]).tolist()  # the step's one wait for the device
        values: Any = Counter()
        for theirs in gather(dict(zip(losses, parts, strict=True))):  # a rank with no batch may have no terms
            values.update(theirs)
        values["grad_norm"] = norm
        if all(map(math.isfinite, values.values())):
            self.loss_sums.update(values)
            self.window["good"] += 1
            self.state["bad"] = 0
            return True
        note(f"warning: step {self.step + 1} has a non-finite loss or gradient; its update is skipped")
        self.state["bad"] += 1
        if self.state["bad"] >= 10:
            raise UserError(f"{self.out}: ten non-finite steps in a row; lower the rate, or try --precision fp32")
        return False

    def end_step(self, speeds: Mapping[str, float], **values: Any) -> None:
        """After a step: update the bar, write a record every --log-every steps, and look for stop signals.

        `speeds` are this rank's amounts, logged per second. A value that is a function is called only when logged.
        """
        now = perf_counter()
        self.count(speeds)
        self.window.update(seconds=now - self.clock, steps=1)
        self.clock = now
        self.unsaved = True
        self.device.reduced = False
        self.bar.update()
        if self.step % self.cfg.log_every == 0 or self.step == self.steps:
            self.log_training(speeds, values)
        self._poll()

    @property
    def finished(self) -> bool:
        return self.stopping or self.step >= self.steps

    def save_due(self, scheduled: bool = False) -> bool:
        """Whether to save now: when `scheduled`, every --save-minutes, and when the run stops or ends."""
        # While steps are non-finite, the last good checkpoint is worth more than a new one.
        routine = self.step > 0 and not self.state["bad"] and (scheduled or self.overdue)
        return self.unsaved and (routine or self.finished)

    def save(self, files: Json, best: bool = False, keep: bool = False, most_kept: int = 0) -> None:
        """Store the files (see `write`) as this step's checkpoint. The newest two stay, and so does the best.

        With `keep` this one stays too, until `most_kept` later ones are kept; or for ever, if that is 0.
        """
        folder = self.out / f"step_{self.step:07d}"
        state = self.state
        if best:
            state["best"] = folder.name
        if keep:
            state["kept"] = sorted({*state["kept"], folder.name})[-most_kept:]
        rng_states = gather(self.device.rng_state())
        if RANK == 0:
            state.update(format=FORMAT, step=self.step, flags=self.flags, given=sorted(self.cfg.given))
            state.update(window=self.window, loss_sums=self.loss_sums, log_bytes=self.file.seek(0, os.SEEK_END))
            if foreign_files(folder):  # the same step is saved again, and the user has put something there
                folder.rename(unused_name(self.out / f"earlier_{folder.name}"))
            try:
                os.fsync(self.file.fileno())
                write_checkpoint(folder, files | {"random.pt": rng_states, "run.json": state})
            except OSError as error:
                raise UserError(f"{folder}: cannot save ({error}); is the disk full? Older saves are intact") from None
            link_checkpoints(self.out, folder, state["best"], self.shown)
            if not state["bad"]:
                staying = [state["best"], *state["former_bests"], *state["kept"]]
                discard(*[save for save in saves(self.out)[2:] if save.name not in staying])
        gather(None)  # no rank goes on to read a checkpoint that is not there yet
        self.saved_at = self.clock = perf_counter()
        self.overdue = self.unsaved = False

    # Released names, for forks that use them.

    def share(self, batches: Sequence[Item]) -> Iterator[Item]:
        with self.evaluation():
            yield from self.shard(batches)

    def accept(self, grad_norm: Tensor, **losses: Tensor) -> bool:
        finite = self.record_if_finite(grad_norm, **losses)
        self.step += 1
        return finite


def write_checkpoint(folder: Path, files: Json) -> None:
    with atomic_folder(folder) as temp_dir:
        for name, content in files.items():
            write(temp_dir / name, content)
        write(temp_dir / "checksums.json", {name: checksum(temp_dir / name) for name in files})


__getattr__, __dir__ = _released_names(globals(), "extras.released_common", "code_used_by global_names")
