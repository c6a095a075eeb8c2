"""What every training script needs and no model cares about.

Errors and notes; flags; a tolerant text reader; devices and ranks; files that are whole or absent (caches, saves);
and `Run`, which ties a folder, its log and the stop signals together. docs/forking.md shows them in a loop.
"""

import argparse
import atexit
import codecs
import contextlib
import ctypes
import datetime
import difflib
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import filelock
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

FORMAT = 1  # of a save; a release that raises it must still open every lower one
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
NOTES: dict[str, None] = {}  # all that has been said, in order
Config = argparse.Namespace
Item = TypeVar("Item")

# ---- Errors and notes ----


class UserError(Exception):
    """A mistake that the user can mend. The message reads 'FILE:LINE: what is wrong; what to do'."""


def show(line: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the save
        tqdm.write(line, file=sys.stderr)


def note(message: str) -> None:
    """Say something on stderr, once, and in the run's train.log."""
    if RANK == 0 and message not in NOTES:
        show(message)
    NOTES[message] = None


def brief(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def fail(message: object) -> NoReturn:
    show("error: " + " ".join(str(message).splitlines()))
    if WORLD > 1:
        os._exit(2)  # a tidy exit would wait for ranks that are waiting for this one
    sys.exit(2)


@contextlib.contextmanager
def user_errors(memory_flags: str) -> Iterator[None]:
    """Decorates a script's main: whatever is not a bug ends in one line, without a traceback."""
    NOTES.clear()
    handlers = [signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in SIGNALS]
    try:
        yield
        if dist.is_initialized():
            dist.destroy_process_group()
    except UserError as error:
        fail(error)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}; check the path and its disk" if error.filename else error)
    except ModuleNotFoundError as error:
        fail(f"this needs a package that is not installed; pip install {error.name}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            fail(f"out of memory; lower {memory_flags}")
        if "loading state_dict" in str(error):
            fail(f"{' '.join(str(error).split())[:300]}; those weights are of another model, so use another --out")
        raise
    finally:
        for number, handler in zip(SIGNALS, handlers, strict=True):
            signal.signal(number, handler)
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a late Ctrl-C leaves no traceback


# ---- Flags ----


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise ValueError(text)
    return text.lower() in ("1", "true", "t", "yes", "y")


class Flags(argparse.ArgumentParser):
    """An ArgumentParser with the common flags. Defaults yield to --demo, that to --preset, and all to a flag."""

    def __init__(self, script: str, doc: str | None, presets: dict[str, dict[str, Any]]) -> None:
        super().__init__(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        self.usage, self.script, self.presets = "%(prog)s [flags]", Path(script), presets
        self.defaults: dict[str, Any] = {}
        self.group("run")
        self.add("--demo", False, "train a small model on built-in data, with no network")
        self.add("--preset", None, "a tuned set of defaults", choices=sorted(presets.keys() - {"demo"}))
        self.add("--out", None, "the run folder (default: runs/ and the script's name)", Path)
        self.add("--resume", False, "continue the run in --out, or start it if there is none")
        self.add("--overwrite", False, "delete the run in --out and start afresh")
        self.add("--checkpoint", None, "the save to use a model from (default: the best, else the newest)", Path)
        self.add("--stop-at", 0, "save and exit after this optimizer step; 0 is never")
        self.add("--max-minutes", 0.0, "save and exit after this many minutes; 0 is never")
        self.add("--save-minutes", 20.0, "also save every so many minutes; 0 is never")
        self.add("--log-every", 10, "optimizer steps between log records", low=1)
        self.add("--seed", 42, "seed of every random choice", high=2**32)
        self.add("--device", "auto", "auto prefers CUDA, then MPS", choices=["auto", "cpu", "cuda", "mps"])
        self.add("--precision", "auto", "auto is bf16 where it is native", choices=["auto", "fp32", "bf16", "fp16"])
        self.add("--compile", "auto", "torch.compile; auto is on for CUDA", choices=["auto", "on", "off"])
        self.add("--encoding", None, "of the input files, where it cannot be told: shift_jis, cp1251, ...")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trainkit")
        self.add("--cache-dir", cache, "where encoded data is kept; safe to delete")

    def group(self, title: str) -> None:
        self.section = self.add_argument_group(title)

    def add(self, names: str, default: Any, help: str, kind: Any = None, low: float = 0, high: float = math.inf,
            **options: Any) -> None:  # fmt: skip
        """Declare a flag. Its type is the default's unless `kind` says; a number must lie in [low, high)."""
        kind = kind or (str if default is None else type(default))

        def parse(text: str) -> Any:
            value = boolean(text) if kind is bool else kind(text)
            if kind in (int, float) and not low <= value < high:
                limit = f" and below {high}" if high < math.inf else ""
                raise argparse.ArgumentTypeError(f"{text} is out of range; give at least {low}{limit}")
            return value

        parse.__name__ = kind.__name__  # argparse calls the type by this name in its errors
        if kind is bool:  # --gate is --gate 1, and --gate 0 undoes a preset
            options |= {"nargs": "?", "const": True, "metavar": "0|1"}
        spellings = names.replace("_", "-").split()  # the first names the setting, and the rest are aliases
        action = self.section.add_argument(*spellings, type=parse, default=argparse.SUPPRESS, help=help, **options)
        self.defaults[action.dest] = default

    def format_help(self) -> str:
        for action in self._actions:
            if self.defaults.get(action.dest) is not None and "(default" not in str(action.help):
                action.help = f"{action.help} (default: {self.defaults[action.dest]})"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def parse(self, argv: Sequence[str] | None = None) -> Config:
        """The settings. `given` names those that a flag or a preset set, and `script` is the caller's file."""
        words = sys.argv[1:] if argv is None else argv
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        known, unknown = self.parse_known_args(words)
        if unknown:
            nearest = difflib.get_close_matches(unknown[0], self._option_string_actions, n=1)
            self.error(f"unknown argument {unknown[0]}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
        given = vars(known)
        if given.get("resume") and given.get("overwrite"):
            self.error("--resume and --overwrite contradict each other")
        demo = self.presets["demo"] | {"resume": True} if given.get("demo") else {}
        given = demo | self.presets.get(given.get("preset", ""), {}) | given
        cfg = Config(**(self.defaults | given), given=set(given), script=self.script)
        cfg.out = cfg.out or Path("runs", self.script.stem.removeprefix("train_") + "-demo" * cfg.demo)
        return cfg


# ---- Text ----


def detect_encoding(path: Path) -> str:
    """UTF-16 or UTF-32 by its mark or its zeros, UTF-8 if all of it is, else Windows-1252 if it reads as such."""
    if path.is_fifo() or path.is_char_device():
        raise UserError(f"{path}: a pipe can be read only once; save it to a file first")
    with path.open("rb") as file:
        data = file.read(1 << 20)
        if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if data.count(0) > max(1, len(data) / 100):
            even, odd = data[::2].count(0), data[1::2].count(0)
            if min(even, odd) > max(even, odd) / 4:
                raise UserError(f"{path}: this is not a text file; save it as UTF-8 text")
            return "utf-16-be" if even > odd else "utf-16-le"
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        try:
            while data:
                decoder.decode(data)
                line, data = line + data.count(b"\n"), file.read(1 << 20)
            decoder.decode(b"", final=True)
            return "utf-8"
        except UnicodeDecodeError as error:
            line, data = line + error.object[: error.start].count(b"\n"), error.object
    # Western text has a lone accent here and there. Other code pages, and damaged UTF-8, have runs of high bytes.
    suspect = re.findall(rb"[\x80-\xff]{3,}|[\xc2\xc3][\x80-\xbf]|[\x81-\x83\x8d\x8f\x90\x9d].", data)
    if not data or sum(map(len, suspect)) > len(re.findall(rb"[\x80-\xff]", data)) / 4:
        raise UserError(f"{path}:{line}: neither UTF-8 nor Windows-1252; mend it, or name its --encoding (shift_jis?)")
    note(f"{path}: not UTF-8, so read as Windows-1252; --encoding names another")
    return "cp1252"


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file in pieces of a million characters, with no BOM, LF for CRLF, and a final newline."""
    encoding = encoding or detect_encoding(path)
    try:
        with path.open(encoding=encoding, newline="") as file:
            text, last = file.read(1 << 20).removeprefix("\ufeff"), "\n"
            newline = "\r" if "\n" not in text and text.count("\r") > 1 else "\r\n"  # a lone CR: old Mac files only
            while text:
                text = (text + file.read(text.endswith("\r"))).replace(newline, "\n")
                yield text
                text, last = file.read(1 << 20), text[-1]
            if last != "\n":
                yield "\n"
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path}: cannot be read as {encoding} ({error}); name the right --encoding") from None


def read_lines(path: Path, encoding: str | None = None, limit: int = 1 << 24) -> Iterator[str]:
    """Every line, blank ones too, so that callers can count. Only a newline ends a line."""
    rest, count = "", 0
    for text in read_text(path, encoding):
        *lines, rest = (rest + text).split("\n")
        if len(lines[0] if lines else rest) > limit:
            raise UserError(f"{path}:{count + 1}: the line is longer than {limit:,} characters; split it")
        count += len(lines)
        yield from lines


def read_jsonl(path: Path, encoding: str | None, **fields: type) -> Iterator[tuple[str, Any]]:
    """Each record's place (FILE:LINE) and its object, which must have these fields. Blank lines are passed over."""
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
    """Where, and in what precision, this process computes; and its part in a torchrun job."""

    def __init__(self, cfg: Config) -> None:
        present: Any = {"cuda": torch.cuda.is_available, "mps": torch.backends.mps.is_available, "cpu": lambda: True}
        self.type = next(name for name in present if present[name]()) if cfg.device == "auto" else cfg.device
        if not present[self.type]():
            raise UserError(f"--device {self.type}: this PyTorch finds no such device; use --device auto")
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if (self.type == "mps" and WORLD > 1) or (self.type == "cuda" and local_rank >= torch.cuda.device_count()):
            raise UserError("more processes than GPUs; lower --nproc-per-node, or use --device cpu")
        self.torch, fastest = torch.device(self.type), "fp32"
        if self.type == "cuda":
            self.torch = torch.device("cuda", local_rank)
            torch.cuda.set_device(self.torch)
            torch.set_float32_matmul_precision("highest" if cfg.precision == "fp32" else "high")
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and batches vary
            fastest = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        elif self.type == "cpu" and torch.cpu._is_avx512_bf16_supported():  # emulated, it is 50 times slower
            fastest = "bf16"
        self.precision = fastest if cfg.precision == "auto" else cfg.precision
        self.scaler = torch.amp.GradScaler(self.type, enabled=self.precision == "fp16")
        self.prefetching = self.type == "cuda"  # a CPU has no idle core for it, and MPS takes only one thread
        self.compiling = cfg.compile == "on" or (cfg.compile == "auto" and self.type == "cuda")
        if self.type == "cpu" and sys.platform == "linux":
            tune_allocator()
        if WORLD > 1 and not dist.is_initialized():  # CPU tensors go by gloo, so a vote never waits for the GPU
            join_ranks("cpu:gloo,cuda:nccl" if self.type == "cuda" else "gloo")
        torch.manual_seed(cfg.seed)

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.type, dtype, enabled=self.precision != "fp32")

    def put(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy a batch to the device without waiting for it."""
        if self.type != "cuda":
            return torch.as_tensor(array).to(self.torch)
        with torch.cuda.device(self.torch):  # a new thread would pin through GPU 0
            return torch.as_tensor(array).pin_memory().to(self.torch, non_blocking=True)

    def prefetch(self, items: Iterator[Item]) -> Iterator[Item]:
        """Make each item in a thread while the one before is in use. So `items` must use no global generator."""
        if not self.prefetching:
            yield from items
            return
        with ThreadPoolExecutor(max_workers=1) as thread:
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
            note(f"cannot compile here ({type(error).__name__}); running without")
            return
        torch.use_deterministic_algorithms(self.type == "cpu")  # or compiled sums vary from run to run
        for module in modules:
            module.compile(dynamic=dynamic)

    def gradient_norm(self, *optimizers: torch.optim.Optimizer) -> Tensor:
        """Finish the gradients: sum them over the ranks, undo the loss scale, and measure them."""
        params = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        sharded = hasattr(params[0], "full_tensor")  # then the backward pass has exchanged them already
        if WORLD > 1 and not sharded:  # a tensor that no rank has a gradient for keeps none, and the optimizer skips it
            used = [p for p, n in zip(params, total([p.grad is not None for p in params]), strict=True) if n]
            for p in used:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            for work in [dist.all_reduce(p.grad, async_op=True) for p in used]:
                work.wait()
            self.scaler.scale(torch.zeros((), device=self.torch))  # wakes the scaler of a rank that had no batch
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        grads = [p.grad for p in params if p.grad is not None]
        norm: Any = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])
        return (norm.full_tensor() if sharded else norm).to(self.torch)


def tune_allocator() -> None:
    """Mapping memory anew is most of a simple operation's time. So reuse what is freed, and map large pages."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch reads this at its first allocation
    for option, value in ((-1, 1 << 30), (-3, 1 << 25), (1, 0)):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MXFAST
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(option, value)


def join_ranks(backend: str) -> None:
    store, _, _ = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, with the dead ranks' addresses. Only a lone machine counts restarts.
    alone = os.environ.get("LOCAL_WORLD_SIZE") == str(WORLD)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if alone else store.add(f"starts/{RANK}", 1)
    store = dist.PrefixStore(f"attempt/{attempt}", store)
    dist.init_process_group(backend, timeout=datetime.timedelta(days=1), world_size=WORLD, rank=RANK, store=store)


def total(numbers: Sequence[float]) -> list[float]:
    """Each number summed over the ranks."""
    if WORLD == 1:
        return list(numbers)
    sums = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(sums)
    return sums.tolist()


def gather(value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


# ---- Files that are whole or absent ----


def write(path: Path, content: Any) -> None:
    """Copy a Path, write bytes as they are, and store anything else as the file's suffix says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content, indent=1, default=str) + "\n")
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file({k: v.contiguous() for k, v in content.items()}, path, {"format": "pt"})
        with contextlib.suppress(OSError):  # it is made for its owner alone; but some disks have no modes
            path.chmod(path.parent.stat().st_mode & 0o666)
    else:
        torch.save(content, path)


def load(path: Path, *keys: str) -> Any:
    """Read what `write` stored, which must hold `keys`. Tensors stay on the CPU, and no pickled code is run."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # damaged bytes can raise nearly anything
        raise UserError(f"{path}: damaged, or more than plain data ({type(error).__name__}); replace it") from None
    if missing := [key for key in keys if not isinstance(content, dict) or key not in content]:
        raise UserError(f"{path}: has no '{missing[0]}'; is it the right file for this script?")
    return content


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link(path: Path, target: str) -> None:
    """Point `path` at its relative `target` in one rename. Where links fail, it is a copy."""
    aside, source = path.with_name(".link.tmp"), path.parent / target
    remove(aside)
    try:
        aside.symlink_to(target, source.is_dir())
    except OSError:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, aside)
    if path.is_dir() and not path.is_symlink():
        remove(path)
    aside.replace(path)


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    remove(folder)  # left by a process that was killed
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        remove(folder)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `folder`'s place only once it is whole and on the disk."""
    old = folder.with_name(f"{folder.name}.old")
    with scratch_folder(folder.with_name(f".{folder.name}.tmp")) as aside:
        yield aside
        for path in [*aside.rglob("*"), aside]:
            sync(path)
        if replacing := folder.exists():
            remove(old)
            folder.rename(old)  # still found as a save, should the process die on this line
        aside.rename(folder)
        sync(folder.parent)
        if replacing:
            remove(old)


def checksum(*paths: Path) -> int:
    crc = 0
    for path in paths:
        with path.open("rb") as file:
            while data := file.read(1 << 22):
                crc = zlib.crc32(data, crc)
    return crc


def cached(cfg: Config, sources: Sequence[Path], key: object, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """A folder that `build` has filled from the sources, and the JSON that it returned. Locked, atomic, built once."""
    name = sha256(repr((FORMAT, cfg.encoding, key, [path.resolve() for path in sources])).encode()).hexdigest()[:20]
    folder = cfg.cache_dir.expanduser() / f"{cfg.script.stem}-{name}"
    stamp = [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(os.stat, sources)]
    stamp.append([checksum(cfg.script)])  # an edit to the script may have changed what `build` does
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):  # other ranks wait here, not in a collective that could time out
        with contextlib.suppress(OSError, ValueError, KeyError):
            built = json.loads((folder / "cache.json").read_bytes())
            if built["stamp"] == stamp and all((folder / f).stat().st_size == n for f, n in built["sizes"].items()):
                for message in built["notes"]:
                    note(message)
                return folder, built["result"]
        said = len(NOTES)
        with atomic_folder(folder) as aside:
            result = build(aside)
            sizes = {path.name: path.stat().st_size for path in aside.iterdir()}
            write(aside / "cache.json", {"stamp": stamp, "sizes": sizes, "notes": [*NOTES][said:], "result": result})
    return folder, result


# ---- Checkpoints ----


def saves(out: Path) -> list[Path]:
    """The run's saves, newest first."""
    found = [path for path in out.glob("step_*") if re.fullmatch(r"step_\d+(\.old)?", path.name)]
    return sorted(found, key=lambda path: (-int(path.stem[5:]), path.name))


def first_whole(candidates: Sequence[Path]) -> Path:
    if not any((save / name).exists() for save in candidates for name in ("run.json", "random.pt", "checksums.json")):
        raise UserError(f"{candidates[0]}: was saved by another program; name that folder itself, and use a new --out")
    for save in candidates:
        try:
            if (version := json.loads((save / "run.json").read_bytes())["format"]) > FORMAT:
                raise UserError(f"{save}: saved in format {version}, and this code reads up to {FORMAT}; update it")
            if all(checksum(save / f) == crc for f, crc in json.loads((save / "checksums.json").read_bytes()).items()):
                return save
        except (OSError, ValueError, KeyError, TypeError):
            pass
        note(f"warning: {save} is damaged; falling back to the save before it")
    raise UserError(f"{candidates[0].parent}: every save is damaged; restore one, or start afresh with --overwrite")


def find_model(path: Path, pattern: str) -> Path:
    """The model file in a run folder's best or newest whole save, in one save, or named outright."""
    if path.is_file():
        return path.resolve()
    if candidates := saves(path):
        path = first_whole(candidates)
        best = path.with_name(load(path / "run.json")["best"] or path.name)
        path = path if best == path else first_whole([best, path])
    if found := sorted(path.glob(pattern)):
        return found[0]
    raise UserError(f"{path}: holds no {pattern}; train first, or give the folder of a run")


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load the moments, but keep today's settings: load_state_dict alone would undo a changed flag."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})


# ---- The run ----


class Run:
    """A run folder: its lock, its saves, its log, and the signals that stop it. Only rank 0 writes.

    Open it, `check` the model and data, load from `resumed` if that is set, then `start` it just before the loop.
    `shown` are the patterns of the files that appear at the top of the folder, as links into the newest save; a file
    named best.* leads into the best one. `starts_from` are models that pruning or --overwrite must not reach.
    """

    def __init__(self, cfg: Config, device: Device, shown: Sequence[str], starts_from: Iterable[Any] = ()) -> None:
        self.cfg, self.device, self.shown, self.out = cfg, device, shown, cfg.out
        self.stack = contextlib.ExitStack()
        self.caught = self.signal = 0  # the signal that this rank has had, and the one that all have agreed on
        self.stopping = self.overdue = False
        self.opened = self.saved_at = self.clock = time.perf_counter()
        if cfg.checkpoint:
            raise UserError("--checkpoint picks a model to use, not to train; leave it out")
        for path in (Path(source).resolve() for source in starts_from if source):
            if any(path.is_relative_to(save.resolve()) for save in saves(self.out)) or path == self.out.resolve():
                raise UserError(f"{path}: a run cannot start from its own folder; give another --out")
        if any(gather(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")):  # torchrun repeats the first flags
            cfg.resume, cfg.overwrite = True, False
        self.resumed = self._claim_folder()
        self.state: dict[str, Any] = {"step": 0, "best": None, "kept": [], "bad": 0, "window": {}, "log_bytes": 0}
        self.state |= load(self.resumed / "run.json") if self.resumed else {}
        self.step: int = self.state["step"]
        self.window: Any = Counter(self.state["window"])  # sums since the last training record
        self.unsaved, self.noted = not self.resumed, 0

    def _claim_folder(self) -> Path | None:
        """Lock it, refuse to write over what it holds, and find the save to resume from."""
        if RANK == 0:
            self.out.mkdir(parents=True, exist_ok=True)
            try:
                self.stack.enter_context(filelock.FileLock(self.out / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"{self.out}: another process trains here; stop it, or use another --out") from None
        total([0])  # the other ranks look only once the folder is locked
        if self.cfg.overwrite:
            return None
        earlier = saves(self.out)
        strangers = [path for path in self._matches(self.out, "latest", "best") if not (path.is_symlink() or earlier)]
        if strangers or (not self.cfg.resume and (earlier or (self.out / "train_log.jsonl").exists())):
            self.stack.close()
            advice = f"move {strangers[0].name} away" if strangers else "pass --resume to continue it"
            raise UserError(f"{self.out}: holds an earlier run; {advice}, or --overwrite to start afresh")
        return first_whole(earlier) if earlier else None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self.stopping and (self.signal or self.step < self.steps):
            note(f"stopped at step {self.step} and saved in {self.out}; --resume goes on from there")
        elif error is None:
            already = "already " if self.resumed and self.saved_at == self.opened else ""
            note(f"{already}finished at step {self.step}; the model is in {self.out}")
        self.stack.close()
        if error is None and self.signal:
            if dist.is_initialized():
                dist.destroy_process_group()
            sys.exit(128 + self.signal)

    @property
    def flags(self) -> dict[str, Any]:
        flags = {name: value for name, value in vars(self.cfg).items() if name not in ("given", "script")}
        return json.loads(json.dumps(flags, default=str))

    def _matches(self, folder: Path, *more: str) -> list[Path]:
        return sorted({path for pattern in (*self.shown, *more) for path in folder.glob(pattern)})

    def check(self, **identity: Any) -> None:
        """Record what must stay the same for the life of the run, and refuse to resume if it has not."""
        identity = json.loads(json.dumps(identity, default=str))
        was = identity | self.state.get("identity", {})
        if changes := [f"{k} was {was[k]!s:.200}, is {v!s:.200}" for k, v in identity.items() if was[k] != v]:
            preset = self.state["flags"]["preset"]
            remedy = f"it began with --preset {preset}, so add that" if preset and not self.cfg.preset else "undo that"
            raise UserError(f"{self.out}: cannot resume: {'; '.join(changes)}; {remedy}, or use another --out")
        self.state["identity"] = was

    def start(self, steps: int, curves: Path | None = None) -> None:
        """Restore the random state and the log, and take over the signals. `steps` is the run's full length."""
        self.steps, cfg = steps, self.cfg
        mine = self.step, steps, self.state.get("identity")
        if any(other != mine for other in gather(mine)):  # and no rank is still loading when the folder changes
            raise UserError(f"{self.out}: the ranks see different saves, data or flags; give them one shared folder")
        self.stopping = 0 < cfg.stop_at <= self.step
        if RANK:
            torch.manual_seed(cfg.seed + RANK + (self.step << 32))  # equal weights, but each rank its own dropout
        if self.resumed:
            note(f"resuming from {self.resumed}, step {self.step}")
            for name, value in self.flags.items():
                if (was := self.state["flags"].get(name, value)) != value and name not in ("resume", "overwrite"):
                    note(f"changed: --{name.replace('_', '-')} was {was}, is {value}")
            self.restore_random(self.resumed)
        for number in SIGNALS:
            self.stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
        self.bar = self.stack.enter_context(tqdm(total=steps, initial=self.step, disable=RANK > 0 or None, unit="step"))
        if RANK == 0:
            self._tidy_folder()
            self._open_logs(curves or self.out / "logs")
        note(f"device {self.device.torch}, precision {self.device.precision}, {WORLD} process(es), folder {self.out}")
        self.clock = time.perf_counter()

    def _random_state(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state()
        state: dict[str, Any] = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
        state |= {"cpu": torch.get_rng_state(), "scaler": self.device.scaler.state_dict()}
        if self.device.type != "cpu":
            state[self.device.type] = torch.get_device_module(self.device.type).get_rng_state()
        return state

    def restore_random(self, save: Path) -> None:
        ranks = load(save / "random.pt")
        if len(ranks) != WORLD:
            note(f"saved by {len(ranks)} process(es) and resumed by {WORLD}: the run goes on, but not bit for bit")
        if ranks[0]["scaler"]:
            self.device.scaler.load_state_dict(ranks[0]["scaler"])
        for state in ranks[RANK : RANK + 1]:
            random.setstate(state["python"])
            np.random.set_state(state["numpy"])
            torch.set_rng_state(state["cpu"])
            if self.device.type != "cpu" and self.device.type in state:
                torch.get_device_module(self.device.type).set_rng_state(state[self.device.type])

    def _tidy_folder(self) -> None:
        for path in [*self.out.glob(".step_*.tmp"), self.out / ".discard.tmp", self.out / ".link.tmp"]:
            remove(path)
        for save in saves(self.out):  # newer than the one resumed, so damaged
            if self.resumed and int(save.stem[5:]) > self.step:
                save.rename(self.out / f"damaged_{save.name}_{time.time_ns()}")
        if self.resumed:
            self._link(self.resumed)
        elif self.cfg.overwrite:
            records = self._matches(self.out, "latest", "best", "train.log", "logs/events.*", "source/step_*")
            for path in saves(self.out) + records:
                remove(path.rename(self.out / ".discard.tmp") if path.is_dir() else path)
        for source in (self.cfg.script, Path(__file__)):
            copies = sorted(self.out.glob(f"source/step_*/{source.name}"))
            if not copies or copies[-1].read_bytes() != source.read_bytes():
                write(self.out / "source" / f"step_{self.step:07d}" / source.name, source)
                if copies and self.resumed:
                    note(f"changed: {source.name} has been edited since this run began; --overwrite starts afresh")

    def _open_logs(self, curves: Path) -> None:
        self.file = self.stack.enter_context((self.out / "train_log.jsonl").open("ab", buffering=0))
        self.file.truncate(min(self.file.tell(), self.state["log_bytes"]))  # what came after the save will come again
        self.stack.callback(self._write_notes)
        try:
            from torch.utils.tensorboard import SummaryWriter

            self.board: Any = self.stack.enter_context(SummaryWriter(curves, purge_step=self.step + 1, flush_secs=10))
        except ImportError:
            self.board = None
            note("no curves for TensorBoard; pip install tensorboard to get them")

    def _write_notes(self, *more: str) -> None:
        with contextlib.suppress(OSError), (self.out / "train.log").open("a", encoding="utf-8", errors="replace") as f:
            f.writelines(f"{message}\n" for message in (*[*NOTES][self.noted :], *more))
        self.noted = len(NOTES)

    def _on_signal(self, number: int, _: object) -> None:
        if number == self.caught == signal.SIGINT:
            os._exit(128 + number)
        if not self.caught and RANK == 0:
            with contextlib.suppress(OSError):  # not by `show`, which the signal may have interrupted
                os.write(2, b"\nsaving after this step; a second Ctrl-C quits without that\n")
        self.caught = number  # only a flag, so that a save never sees half an update

    def _poll(self) -> None:
        """Agree with the other ranks on the signal, on stopping, and on whether a timed save is due."""
        now, cfg = time.perf_counter(), self.cfg
        late = 0 < 60 * cfg.max_minutes <= now - self.opened
        overdue = 0 < 60 * cfg.save_minutes <= now - self.saved_at
        late, self.overdue, *votes = map(bool, total([late, overdue, *(self.caught == number for number in SIGNALS)]))
        self.signal = max((number for number, vote in zip(SIGNALS, votes, strict=True) if vote), default=0)
        self.stopping = bool(self.signal) or late or 0 < cfg.stop_at <= self.step

    def share(self, batches: Sequence[Item]) -> Iterator[Item]:
        """This rank's part of an evaluation. A signal ends it early: look at `signal` before trusting the result."""
        for first in range(0, len(batches), WORLD):
            self._poll()
            if self.signal:
                return
            yield from batches[first + RANK : first + RANK + 1]
        self.state["evaluated"], self.unsaved = self.step, True

    def evaluation_due(self, every: int) -> bool:
        """True every so many steps and at the last, until `share` has run through: a resume makes up for a signal."""
        return (self.step % every == 0 or self.step == self.steps) and self.state.get("evaluated") != self.step

    def accept(self, grad_norm: Tensor, **losses: Tensor) -> bool:
        """Count a step, and say whether its update is safe. Each loss is this rank's share of the step's."""
        norm, *shares = torch.stack([grad_norm, *losses.values()]).tolist()  # the step's one wait for the device
        values = dict(zip(losses, total(shares), strict=True)) | {"grad_norm": norm}
        self.step, self.unsaved = self.step + 1, True
        if all(map(math.isfinite, values.values())):
            self.window.update({f"~{name}": value for name, value in values.items()}, good=1)  # ~ marks a mean
            self.state["bad"] = 0
            return True
        note(f"warning: step {self.step} has a non-finite loss or gradient; its update is skipped")
        self.state["bad"] += 1
        if self.state["bad"] >= 10:
            raise UserError(f"{self.out}: ten non-finite steps in a row; lower the rate, or try --precision fp32")
        return False

    def count(self, amounts: Mapping[str, float]) -> None:
        """Add every rank's amounts to `window`, which a value of `end_step` may then read."""
        self.window.update(dict(zip(amounts, total([float(amount) for amount in amounts.values()]), strict=True)))

    def end_step(self, speeds: Mapping[str, float], **values: Any) -> None:
        """Look for signals; and every --log-every steps, log the mean losses, the speeds and the values.

        `speeds` are this rank's amounts, logged for each second. A value that is a function is called only then.
        """
        self.count(speeds)
        self.window.update(seconds=time.perf_counter() - self.clock, steps=1)
        self.clock = time.perf_counter()
        window, speed = self.window, next(iter(speeds))
        if window["good"]:
            loss, rate = window["~loss"] / window["good"], window[speed] / window["seconds"]
            self.bar.set_postfix_str(f"loss {brief(loss)}, {speed} {brief(rate)}", refresh=False)
        self.bar.update()
        if self.step % self.cfg.log_every == 0 or self.step == self.steps:
            record: dict[str, Any] = {"loss": None}  # if no step was finite
            record |= {key[1:]: window[key] / window["good"] for key in window if key.startswith("~")}
            record |= {key: window[key] / window["seconds"] for key in speeds}
            record |= {key: value() if callable(value) else value for key, value in values.items()}
            window.clear()
            self.log(**record)
        self._poll()

    def log(self, **values: Any) -> None:
        """One record at this step, to train_log.jsonl, TensorBoard and the terminal."""
        if evaluation := self.state.get("evaluated") == self.step:  # which is not training time
            self.clock = time.perf_counter()
        if RANK:
            return
        values = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
        self.file.write(json.dumps({"step": self.step} | values, ensure_ascii=False).encode() + b"\n")
        numbers = {k: v for k, v in values.items() if isinstance(v, int | float)}
        for key, value in numbers.items() if self.board else ():
            section = "evaluation" if evaluation else "speed" if key.endswith("_s") else "training"
            self.board.add_scalar(f"{section}/{key}", value, self.step)
        if "sample" in values:
            self.show_sample(values["sample"])
        line = " | ".join([f"step {self.step}/{self.steps}", *(f"{k} {brief(v)}" for k, v in numbers.items())])
        self._write_notes(line)
        if evaluation or (self.bar.disable and ("loss" in values or self.step % self.cfg.log_every == 0)):
            show(line)

    def show_sample(self, text: str) -> None:
        """To TensorBoard, indented so that it is not read as Markdown."""
        if RANK == 0 and self.board:
            self.board.add_text("sample", "    " + text.replace("\n", "\n    "), self.step)

    def save_due(self, scheduled: bool = False) -> bool:
        """Whether to save now. While steps are non-finite, only the end of the run is worth a save."""
        routine = self.step > 0 and not self.state["bad"] and (scheduled or self.overdue)
        return self.unsaved and (routine or self.finished)

    @property
    def finished(self) -> bool:
        return self.stopping or self.step >= self.steps

    def save(self, files: dict[str, Any], best: bool = False, keep: bool = False, most_kept: int = 0) -> None:
        """Store the files (see `write`) as this step's save. The newest two saves stay, and so does the best.

        With `keep` this one stays too, until `most_kept` later ones are so marked; or for ever, if that is 0.
        """
        name, state, began = f"step_{self.step:07d}", self.state, time.perf_counter()
        if best:
            state["best"] = name
        if keep:
            state["kept"] = sorted({*state["kept"], name})[-most_kept:]
        ranks = gather(self._random_state())
        if RANK == 0:
            try:
                os.fsync(self.file.fileno())
                state |= {"format": FORMAT, "step": self.step, "flags": self.flags, "window": self.window}
                state["log_bytes"] = self.file.seek(0, os.SEEK_END)
                files = files | {"random.pt": ranks, "run.json": state}
                with atomic_folder(self.out / name) as aside, ThreadPoolExecutor(max_workers=1) as thread:
                    sums = {}
                    for file, content in files.items():
                        write(aside / file, content)
                        sums[file] = thread.submit(checksum, aside / file)  # while the disk takes the file
                        sync(aside / file)
                    write(aside / "checksums.json", {file: crc.result() for file, crc in sums.items()})
            except (OSError, RuntimeError, safetensors.SafetensorError) as error:
                raise UserError(f"{self.out}: cannot save ({error}); is the disk full? Older saves are whole") from None
            self._link(self.out / name)
            for save in saves(self.out)[2:]:
                if not state["bad"] and save.name not in (state["best"], *state["kept"]):
                    remove(save.rename(self.out / ".discard.tmp"))
            size = sum((self.out / name / file).stat().st_size for file in files)
            self._write_notes(f"saved {name}: {size / 1e6:,.0f} MB in {time.perf_counter() - began:.2f} s")
        total([0])  # no rank goes on to read a save that is not there yet
        self.saved_at = self.clock = time.perf_counter()
        self.overdue = self.unsaved = False

    def _link(self, newest: Path) -> None:
        """The top-level names lead through `latest`, so that one rename moves them all."""
        targets = {"latest": newest.name} | {path.name: f"latest/{path.name}" for path in self._matches(newest)}
        if (best := self.out / str(self.state["best"])).exists():
            targets |= {"best": best.name} | {path.name: f"best/{path.name}" for path in best.glob("best.*")}
        for path in self._matches(self.out):
            if path.name not in targets and path.is_symlink():  # anything else is the user's
                path.unlink()
        for name in sorted(targets, key=lambda name: "/" in targets[name]):  # the folders first
            link(self.out / name, targets[name])
