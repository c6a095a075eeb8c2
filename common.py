"""What every training script needs, whatever its model.

The file has three main parts, and each can be read alone:

    Devices      where to compute, in what precision, and with which other processes
    Checkpoints  files that are complete or absent, and the record of which files are ours
    Logging      the log files, TensorBoard and the progress bar

Before them come errors, flags and reading files. After them, `Run` joins the three for a training loop.
"""

import argparse
import ctypes
import datetime
import glob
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
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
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

FORMAT = 2  # of a checkpoint; `upgrade` reads every lower one
RANK = int(getenv("RANK", 0))
WORLD = int(getenv("WORLD_SIZE", 1))
RESTARTED = getenv("TORCHELASTIC_RESTART_COUNT", "0") != "0"  # torchrun repeats the command after a failure
SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1")]
NOTES: dict[str, None] = {}  # every note so far, in order
EXTRAS = Path(__file__).with_name("extras")
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", "._")  # what systems leave in a folder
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
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the checkpoint
        if os.isatty(2):
            tqdm.write(printable(line), sys.stderr)  # above the progress bar
        else:
            print(printable(line), file=sys.stderr)


def note(message: str) -> None:
    """Print a message once, on stderr. A run also copies it to train.log."""
    if RANK == 0 and message not in NOTES:
        show(message)
    NOTES[message] = None


def print_result(result: object) -> None:
    """Print one JSON object on stdout, however many ranks have computed it."""
    if RANK == 0:
        print(json.dumps(result))


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """Show progress through the items, if they take more than two seconds."""
    style: Json = {}
    if not os.isatty(2):  # plain lines, for a log file
        style = dict(mininterval=20, bar_format="{desc}: {n_fmt}/{total_fmt} after {elapsed}\n")
    return tqdm(items, label, delay=2, disable=RANK > 0, **style)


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
        fail(f"this needs a package that is not installed; pip install {error.name}" if error.name else error)
    except (MemoryError, RuntimeError) as error:
        if re.search("MemoryError|(out of|allocate|not enough) memory", repr(error)):
            fail(f"out of memory; lower {memory_flags}")
        if "loading state_dict" in str(error):
            fail(f"{error!s:.300}; those weights are of another model, so use another --out")
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def download_errors(name: object) -> Iterator[None]:
    """Say why a model could not be fetched from the Hugging Face hub."""
    reasons = {
        "GatedRepo": "is gated; accept its terms on its hub page, and run `hf auth login`",
        "Too Many Requests": "the hub is limiting downloads; wait, or run `hf auth login`",
        "RepositoryNotFound|HFValidation": "no such folder or hub model; check the name, or log in if it is private",
        "LocalEntryNotFound|Offline|Connect": "the hub cannot be reached; go online, or give a local folder",
    }
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # transformers wraps the hub's error, which wraps the connection's
        causes = repr([error, cause, cause.__cause__])
        for pattern, reason in reasons.items():
            if re.search(pattern, causes):
                raise UserError(f"{name}: {reason}") from None
        raise


def extra(name: str) -> Any:
    """Import a module of the extras folder beside this file, such as "formats.tmx"."""
    if not list(EXTRAS.glob(name.replace(".", "/") + "*")):
        raise ModuleNotFoundError(f"{EXTRAS}: this needs its {name}; copy the kit's extras folder there")
    return importlib.import_module(f"{__package__}.extras.{name}".lstrip("."))


# ---- Flags ----


def boolean(text: str) -> bool:
    if text.lower() in {"1", "true", "t", "yes", "y"}:
        return True
    if text.lower() in {"0", "false", "f", "no", "n"}:
        return False
    raise ValueError(text)


def location(text: str) -> str:
    """The type of a flag that may name a local file but stays text, such as a hub id or a pattern."""
    return os.path.expanduser(text)


@dataclass
class Script:
    """What this file needs to know of the script that calls it. The settings carry it, as `cfg.script`."""

    path: Path
    source: bytes  # as it was when imported
    stock_name: str  # a copy under any other file name is a fork
    upgrade: Callable[[Json, Path], None]  # its own part of `upgrade`
    groups: dict[str, str] = field(default_factory=dict)  # each flag's group
    model_flags: set[str] = field(default_factory=set)  # exported with a model, and restored when it is used
    per_process: set[str] = field(default_factory=set)  # never taken from a saved run
    fixed: set[str] = field(default_factory=set)  # cannot change once a run has begun


class Flags(argparse.ArgumentParser):
    """An ArgumentParser that has the common flags.

    A flag overrides --preset, which overrides --demo, which overrides the defaults.
    A run that is resumed takes its saved settings instead, and only a flag overrides those.
    """

    def __init__(self, script: Script, doc: str | None, presets: Json) -> None:
        epilog = "\n\n".join(f"{name} sets: {presets[name]}" for name in presets)
        super().__init__(None, "%(prog)s [flags]", doc, epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.allow_abbrev = False
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is a value, not a flag
        self.script = script
        self.presets = presets
        self.defaults: Json = {}
        self.paths: set[str] = set()
        self.group("run", with_model=False)
        add = self.add
        add("--out", None, "the run folder (default: runs/x for train_x.py)", Path)
        add("--resume", False, "continue the run in --out with its saved settings, or start it if there is none")
        add("--continue", None, "continue this run, which must exist", Path, dest="continue_run")
        add("--overwrite", False, "delete the run in --out and start afresh; when using a model, replace an output")
        add("--checkpoint", None, "the checkpoint to use (default: the best, else the newest)", Path)
        add("--stop-at", 0, "save and exit after this optimizer step; 0 is never", low=0)
        add("--max-minutes", 0.0, "save and exit after this many minutes; 0 is never", low=0)
        add("--device", "auto", "auto prefers CUDA, then MPS", choices=["auto", "cpu", "cuda", "mps"])
        add("--cache-dir", Path(getenv("XDG_CACHE_HOME") or "~/.cache", "trainkit"), "where encoded data is cached")
        script.per_process.update(self.defaults)
        add("--demo", False, "train a small model on built-in data, with no network", fixed=True)
        add("--preset", None, "a tuned set of defaults", fixed=True, choices=sorted(presets.keys() - {"demo"}))
        add("--save-minutes", 20.0, "minutes between timed checkpoints; 0 is never", low=0)
        add("--log-every", 10, "optimizer steps between log records", low=1)
        add("--precision", "auto", "auto is bf16 where it is native", choices=["auto", "fp32", "bf16", "fp16"])
        add("--compile", "auto", "torch.compile; auto is on for CUDA", choices=["auto", "on", "off"])
        add("--seed", 42, "the random seed; without this flag, sampling is random", low=0, high=2**32)
        add("--encoding", None, "the input files' encoding, such as shift_jis or cp1251 (default: detected)")
        add("--train-on-held-out", False, "also train on data that is held out, or is named like a test split")

    def group(self, title: str, with_model: bool = True) -> None:
        """Start a section of --help. A command takes at most one flag of "actions", and then does not train."""
        section = self.add_argument_group(title)
        self.section = section.add_mutually_exclusive_group() if title == "actions" else section
        self.title = title
        self.with_model = with_model and title not in ("actions", "using the model")

    def add(self, names: str, default: Any, help: str, kind: Any = None, low: float = -math.inf,
            high: float = math.inf, at_most: float = math.inf, fixed: bool = False,
            **options: Any) -> None:  # fmt: skip
        """Declare a flag. Its type is the default's unless `kind` is given. A number must lie in [low, high)."""
        example = default
        if isinstance(default, tuple):  # as in --betas 0.9 0.95
            example = default[0]
            options["nargs"] = "+"
        kind = kind or (str if example is None else type(example))
        if kind is bool:  # --gate means --gate 1, and --gate 0 undoes a preset
            options.update(nargs="?", const=True, metavar="0|1")
            kind = boolean

        def parse(text: str) -> object:
            value = kind(text)
            if kind in (int, float) and not (low <= value < high and value <= at_most):
                upper = f"at most {at_most}" if at_most < high else f"below {high}"
                raise argparse.ArgumentTypeError(f"{text} is out of range; give at least {low} and {upper}")
            return value

        parse.__name__ = kind.__name__  # argparse calls the type by this name in its errors
        spellings = names.replace("_", "-").split()  # the first names the setting, and the rest are aliases
        action = self.section.add_argument(*spellings, type=parse, default=argparse.SUPPRESS, help=help, **options)
        name = action.dest
        self.defaults[name] = default
        self.script.groups[name] = self.title
        if kind in (Path, type(Path())):
            self.paths.add(name)
        elif self.with_model and kind is not location:  # so that no export holds a local path
            self.script.model_flags.add(name)
        if fixed:
            self.script.fixed.add(name)

    def format_help(self) -> str:
        for action in self._actions:
            if self.defaults.get(action.dest) is not None and "(default" not in str(action.help):
                action.help = f"{action.help} (default: {self.defaults[action.dest]})"
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def parse(self, argv: Sequence[str] | None = None, find_run: Callable = lambda out, typed: out) -> Config:
        """The settings. Beside them, `typed` names those on the command line, and `script` describes the caller.

        `find_run` may choose a folder inside --out as the run's.
        """
        words = sys.argv[1:] if argv is None else argv
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        typed = vars(self.parse_args(words))
        run = typed.get("continue_run")
        if typed.get("overwrite") and (run or typed.get("resume")):
            self.error("--overwrite contradicts --resume and --continue")

        demo = self.presets["demo"] if typed.get("demo") else {}
        default_out = "runs/" + self.script.path.stem.removeprefix("train_") + ("-demo" if demo else "")
        out = find_run(Path(os.path.expanduser(run or typed.get("out") or default_out)), typed)
        resume = bool(run or typed.get("resume", demo or self.defaults["resume"]))
        training = "actions" not in map(self.script.groups.get, typed)
        resuming = training and (RESTARTED or (resume and not typed.get("overwrite")))
        saved = open_state(self.script, out).get("flags", {}) if resuming else {}
        if run and resuming and not saved:
            raise UserError(f"{run}: holds no checkpoint to continue; give a run folder")

        if saved:
            carried = self.defaults.keys() - self.script.per_process
            chosen = {name: saved[name] for name in saved if name in carried}
        else:
            chosen = demo | self.presets.get(typed.get("preset", ""), {})
        settings: Json = self.defaults | chosen | typed | {"out": out, "resume": resume}
        for name, value in settings.items():  # JSON has neither paths nor tuples
            if name in self.paths and isinstance(value, str | Path):
                settings[name] = Path(os.path.expanduser(value))
            elif isinstance(self.defaults.get(name), tuple):
                settings[name] = tuple(value)
        return Config(**settings, typed=set(typed), script=self.script)


def replace(cfg: Config, **changes: object) -> Config:
    """A copy of the settings, with some changed."""
    return Config(**vars(cfg) | changes)


def inherit(cfg: Config, sizes: Json, source: object) -> None:
    """Take a saved model's sizes. A flag that contradicts them is refused."""
    for name, value in sizes.items():
        if name in cfg.typed and getattr(cfg, name) != value:
            raise UserError(f"{source}: its {name} is {value}, not {getattr(cfg, name)}; drop that flag")
        setattr(cfg, name, value)


def model_path(cfg: Config) -> Any:
    """The model to use: --checkpoint; else --init-from, unless the command names a run; else the run."""
    if "init_from" in cfg.typed and not cfg.typed & {"out", "continue_run"}:
        return cfg.checkpoint or cfg.init_from
    return cfg.checkpoint or cfg.out


def use_settings(cfg: Config, file: Path, sizes: Json) -> None:
    """To use the model in `file`: take the settings that trained it, and its sizes. Says which weights these are."""
    saved = open_state(cfg.script, file.parent).get("flags", {})
    note(f"using the weights in {file}")
    for name in saved.keys() & cfg.script.model_flags - cfg.typed:
        setattr(cfg, name, saved[name])
    inherit(cfg, sizes, file)


def sampling_seed(cfg: Config) -> int:
    """--seed if it was typed, else a new seed each time."""
    return cfg.seed if "seed" in cfg.typed else random.SystemRandom().getrandbits(31)


# ---- Finding files ----

SPLIT = "(test|val|valid|validation|dev)"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_files(path: Path, suffixes: Sequence[str], patterns: Sequence[str] | None = None) -> list[Path]:
    """The file itself; or the folder's files, at any depth, that match `patterns`, or else have one of the suffixes."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder; give the path of your data")
    if not path.is_dir():
        return [path]

    def find(*patterns: str) -> set[Path]:  # glob leaves hidden files out
        return {path / name for pattern in patterns for name in glob.glob(pattern, root_dir=path, recursive=True)}

    outputs = {file.parent for file in find("**/run.json", "**/train_log.jsonl", "**/.cache.json")} - {path}
    everything = {file for file in find("**") if file.is_file() and outputs.isdisjoint(file.parents)}
    files = everything & find(*patterns) if patterns else {file for file in everything if suffix_of(file) in suffixes}
    files -= {file for file in files if file.suffix.lower() == ".gz" and file.with_suffix("") in files}
    if not files:
        raise UserError(f"{path}: holds no {', '.join(patterns or suffixes)} files; check the folder, or try --glob")
    if others := everything - files:
        note(f"{path}: {len(others):,} other file(s) are not read, such as {min(others)}")
    return sorted(files)


def without_held_out(cfg: Config, folder: Path, files: list[Path], held_out: Sequence[Path] = ()) -> list[Path]:
    """The folder's files to train on: not those in `held_out`, nor copies of them, nor splits named like test.txt."""
    if cfg.train_on_held_out:
        return files
    names = {}  # without a shard's number
    for file in files:
        relative = file.relative_to(folder).as_posix()
        names[file] = re.sub(r"\d|-of-", "", relative.lower())
    all_names = set(names.values())

    def is_split(name: str) -> bool:
        as_train = re.sub(f"(?<![a-z]){SPLIT}(?![a-z])", "train", name)
        beside_train = as_train != name and as_train in all_names  # as in news_test.txt, but not turing_test.txt
        return beside_train or bool(re.search(f"(^|[/.]){SPLIT}[-_ ]*[/.]", name))

    kept = [file for file in files if not is_split(names[file])] or files  # a folder of nothing else is meant
    sizes = {file.stat().st_size for file in held_out}
    contents = set(map(checksum, held_out))
    kept = [file for file in kept if file.stat().st_size not in sizes or checksum(file) not in contents]
    if not kept:
        raise UserError(f"{folder}: all of it is held out, so nothing is left to train on; validate on other data")
    if left_out := set(files) - set(kept):
        note(f"{len(left_out):,} held-out file(s) are left out of training, such as {min(left_out)}")
    return kept


# ---- Reading text ----

# With Big5 or MacRoman in this list, chardet misreads Western files that have only an accent or two.
ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253
cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 iso-8859-2 koi8-r euc-jp iso-2022-jp gb18030"""
UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a bad byte


def opener(path: Path) -> Callable:
    return gzip.open if path.suffix.lower() == ".gz" else open


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: cannot be read as text ({error}); fix the file, or name its --encoding") from None


def detect_encoding(path: Path) -> str:
    """What chardet says of the first 32 MiB. Where that is not Unicode, a note shows a line as it is read."""
    if path.is_fifo() or path.is_char_device():
        raise UserError(f"{path}: a pipe can be read only once; save it to a file first")
    with read_errors(path), opener(path)(path, "rb") as file:
        data = file.read(1 << 25)
    encoding = chardet.detect(data, max_bytes=1 << 25, include_encodings=ENCODINGS.split())["encoding"]
    if not encoding and b"\0" in data:
        raise UserError(f"{path}: this is not a text file; save it as UTF-8 text")
    encoding = (encoding or "ascii").lower().replace("ascii", "utf-8")
    if "utf" in encoding:
        return encoding
    valid = data.decode("utf-8", "ignore")
    bad_bytes = len(data) - len(valid.encode())
    if count_non_ascii(valid) >= bad_bytes > 0:  # damaged UTF-8, which `read_text` refuses
        return "utf-8"
    line = max(re.findall(r"[^\r\n]{1,120}", data.decode(encoding, "replace")), key=count_non_ascii)
    note(f"{path}: not UTF-8, so read as {encoding}: {line!r}; if that is wrong, name the --encoding")
    return encoding


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file in pieces of a million characters, with no BOM, LF for CRLF, and a final newline."""
    encoding = encoding or detect_encoding(path)
    with read_errors(path), opener(path)(path, "rt", encoding=encoding, errors="surrogateescape", newline="") as file:
        text = file.read(1 << 20).removeprefix("\ufeff")
        newline = "\r" if "\n" not in text and text.count("\r") > 1 else "\r\n"  # a lone CR ends lines on old Macs only
        line = 1
        while text:
            if text.endswith("\r"):
                text += file.read(1)
            piece = text.replace(newline, "\n")
            if not piece.isascii() and (bad := UNDECODED.search(piece)):
                line += piece.count("\n", 0, bad.start())
                raise UserError(f"{path}:{line}: a byte is not valid {encoding}; fix that line, or name the --encoding")
            yield piece
            line += piece.count("\n")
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
            place = f"{path}:{number}"
            yield place, parse_record(place, line, **fields)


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


def read_records(path: Path, encoding: str | None, columns: list[str] | None = None) -> Iterator[tuple[str, Json]]:
    """Each record of a JSON Lines or Parquet file, with its place. Parquet's other `columns` are read as None."""
    if suffix_of(path) != ".parquet":
        yield from read_jsonl(path, encoding)
        return
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        unread = dict.fromkeys(file.schema_arrow.names)
        rows = (row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}:{number}", unread | row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error}); replace it") from None


# ---- Devices ----


class Device:
    """Where, and in what precision, this process computes.

    It also seeds and tunes the process and joins the other ranks, unless `configure_process` is False.
    """

    def __init__(self, cfg: Config, configure_process: bool = True) -> None:
        available = [name for name in ("cuda", "mps", "cpu") if torch.get_device_module(name).is_available()]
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
        if cuda:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and lengths vary
        if not configure_process:
            return

        if cuda:
            torch.cuda.set_device(self.torch)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.precision != "fp32"
        if self.type == "cpu" and sys.platform == "linux":
            tune_allocator()
        if WORLD > 1 and not dist.is_initialized():  # CPU tensors go by gloo, so a vote never waits for the GPU
            join_ranks("cpu:gloo,cuda:nccl" if cuda and dist.is_nccl_available() else "gloo")
        torch.manual_seed(cfg.seed)

    def autocast(self, cache: bool = True) -> torch.autocast:
        """The context for a forward pass. With `cache`, each weight's half-precision copy is kept until it ends."""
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
        torch._dynamo.config.specialize_float = True  # or a dynamic graph needs a C++ compiler, even on CUDA
        for module in modules:
            module.compile(dynamic=dynamic)

    def reduce_and_unscale(self, *optimizers: Optimizer, unused: Iterable[Tensor] = ()) -> None:
        """Sum the gradients over the ranks, and undo fp16's loss scale. Call it once before each update.

        Naming the weights that are `unused` on every rank saves sending zeros for them.
        """
        params = parameters_of(optimizers)
        if WORLD > 1 and not hasattr(params[0], "full_tensor"):  # FSDP has exchanged its gradients already
            unused = set(unused)
            sum_gradients([p for p in params if p.requires_grad and p not in unused], self.torch)
            self.scaler.scale(torch.zeros((), device=self.torch))  # initialises the scaler of a rank with no batch
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)

    def gradient_norm(self, *optimizers: Optimizer) -> Tensor:
        """The norm of the whole update's gradient, after `reduce_and_unscale`."""
        grads = [p.grad for p in parameters_of(optimizers) if p.grad is not None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = torch.nn.utils.get_total_norm(dense)
        return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).to(self.torch)

    def rng_state(self) -> Json:
        """Every global random generator, and the loss scaler."""
        state = dict(
            python=random.getstate(),
            numpy=plain(np.random.get_state()),  # a checkpoint cannot hold an array
            cpu=torch.get_rng_state(),
            scaler=self.scaler.state_dict(),
        )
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


_RNG_LOCK = threading.RLock()


@contextmanager
def private_rng() -> Iterator[None]:
    """For building a model outside training: the CPU's RNG state is put back afterwards."""
    with _RNG_LOCK, torch.random.fork_rng([]):
        yield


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


def sum_gradients(params: list[Tensor], device: torch.device) -> None:
    """A weight that has no gradient on any rank keeps none, so it is not updated."""
    has_gradient = torch.tensor([float(p.grad is not None) for p in params])
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
    all_reduce([*grads, has_gradient], device)
    for p, grad, on_any_rank in zip(params, grads, has_gradient.tolist(), strict=True):
        p.grad = grad if on_any_rank else None


def all_reduce(tensors: list[Tensor], device: torch.device, bucket_bytes: int = 1 << 24) -> None:
    """Sum each tensor over the ranks. Small ones are copied into buckets, as each exchange has a fixed cost."""
    large = [x for x in tensors if x.is_sparse or x.nbytes > bucket_bytes // 4]
    small = [x for x in tensors if not x.is_sparse and x.nbytes <= bucket_bytes // 4]
    exchanges = [dist.all_reduce(x, async_op=True) for x in large]
    while small:
        count = np.searchsorted(np.cumsum([x.nbytes for x in small]), bucket_bytes)
        bucket, small = small[:count], small[count:]
        flat = torch.cat([x.flatten().to(device) for x in bucket])
        dist.all_reduce(flat)
        sums = flat.split([x.numel() for x in bucket])
        for x, summed in zip(bucket, sums, strict=True):
            x.copy_(summed.view_as(x))
    for exchange in exchanges:
        exchange.wait()


def total(numbers: Sequence[float]) -> list[float]:
    """Each number summed over the ranks."""
    sums = torch.tensor(numbers, dtype=torch.float64)
    if WORLD > 1:
        dist.all_reduce(sums)
    return sums.tolist()


def gather(value: Item) -> list[Item]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


# ---- Checkpoints: files that are complete or absent ----


def to_json(value: object) -> str:
    def convert(x: Any) -> object:
        return x.tolist() if hasattr(x, "tolist") else str(x)

    return json.dumps(value, indent=1, default=convert)


def plain(value: object) -> Any:
    """The value as it would be read back from JSON."""
    return json.loads(to_json(value))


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
            storage = {name: x.untyped_storage().data_ptr() for name, x in content.items()}
            uses = Counter(storage.values())
            tensors = {}
            for name, x in content.items():
                is_tied = uses[storage[name]] > 1  # the format has no tied weights, so they are copied
                tensors[name] = x.to("cpu", copy=is_tied).contiguous()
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
    """The first of speech.wav, speech-2.wav, ... that does not exist."""
    stem, number = path.stem, 1
    while os.path.lexists(path):
        number += 1
        path = path.with_stem(f"{stem}-{number}")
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
        old = unused_name(Path(f"{folder}.old"))
        if folder.exists():
            folder.rename(old)
        temp_dir.rename(folder)
        sync(folder.parent)
        if old.exists():
            old.rename(temp_dir)  # so that it is deleted with the scratch folder


@contextmanager
def locked(file: Path, busy: str) -> Iterator[None]:
    """Hold a lock that the system releases if this process is killed. `busy` is the error if another holds it."""
    try:
        lock = filelock.FileLock(file, timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(busy) from None
    with lock:
        yield


@contextmanager
def output(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` once the block ends. Enter it before the work, as a check."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; give a file's name")
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
        yield path
        return
    target = path.resolve()
    if target.name in checksums(target.parent):
        raise UserError(f"{path}: is part of a checkpoint; give another name")
    lock = target.with_name(f"._{target.name}.trainkit.lock")
    temp_dir = lock.with_suffix(".tmp")
    try:
        with locked(lock, f"{path}: another process is writing it"), scratch_folder(temp_dir):
            if target.exists() and not overwrite:
                raise UserError(f"{path}: exists already; give another name, or pass --overwrite to replace it")
            yield temp_dir / target.name
            for new in sorted(temp_dir.iterdir(), key=lambda new: new.name == target.name):  # the named one is last
                sync(new)
                new.replace(target.with_name(new.name))
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error}); check the path and its disk") from None
    finally:
        with suppress(OSError), filelock.FileLock(lock, timeout=0):
            lock.unlink()


def export(cfg: Config, folder: Path, files: Json) -> None:
    """Write the files and the model's settings, and a fork's code too, into a new folder. Prints its path."""
    if RANK:
        return
    script = cfg.script
    flags = {name: value for name, value in vars(cfg).items() if name in script.model_flags}
    flags = {name: value for name, value in flags.items() if not os.path.isabs(str(value))}  # a fork's, typed as text
    files = files | {"run.json": dict(format=FORMAT, script=script.path.name, flags=flags)}
    if script.path.name != script.stock_name:
        files |= code_files(script)
    present = {path.name for path in folder.glob("*") if not path.name.startswith(LITTER)}
    if present and not (cfg.overwrite and present <= files.keys()):
        raise UserError(f"{folder}: is not empty; give a new folder, or --overwrite an export of the same model")
    in_place = folder.exists()  # it may be a mount point, or the working folder
    with output(folder / "run.json" if in_place else folder, cfg.overwrite) as temp:
        for name, content in files.items():
            write((temp.parent if in_place else temp) / name, content)
    print(folder)


def own_modules() -> dict[str, Path]:
    """The file of each imported module that is no installed library, no script and not this one."""
    found = {}
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        file = str(names.get("__file__"))
        is_library = file.startswith(os.path.dirname(os.__file__)) or re.search("(site|dist)-packages", file)
        is_own = not is_library or Path(file).is_relative_to(EXTRAS)
        if is_own and "__source__" not in names and name[:2] != "__" and os.path.isfile(file):
            found[name] = Path(file).resolve()
    return found


def code_files(script: Script) -> dict[str, bytes]:
    """The code that is running, by relative path: the script, this file, and the modules beside them."""
    files = {script.path.name: script.source, "common.py": __source__}
    for name, file in own_modules().items():
        stem = name.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if file == (script.path.parent / path).resolve():
                files[path] = file.read_bytes()
    if f"{__package__}.extras".lstrip(".") in sys.modules:  # all of it, as its parts are imported on demand
        for file in EXTRAS.rglob("*.py"):
            files[file.relative_to(EXTRAS.parent).as_posix()] = file.read_bytes()
    return files


def checksum(*paths: Path) -> int:
    crc = 0
    for path in paths:
        with path.open("rb") as file:
            while data := file.read(1 << 22):
                crc = zlib.crc32(data, crc)
    return crc


# ---- Checkpoints: the cache of encoded data ----


def reader_settings(cfg: Config, **more: object) -> Config:
    """What a cached reader may use: the flags of the "data" group, two common ones, and `more`."""
    names = [name for name, group in cfg.script.groups.items() if group == "data"]
    return Config(**{name: getattr(cfg, name) for name in [*names, "encoding", "train_on_held_out"]} | more)


def cached(cfg: Config, slot: object, build: Callable[[Path], Any], *, sources: Sequence[Path] = (),
           settings: object = None, read: Callable = lambda folder, result: (folder, result)) -> Any:  # fmt: skip
    """A folder that `build` has filled from the sources, and the JSON that it returned. Locked, atomic, built once.

    It is built again when a source, the `settings` or the code changes. Only the script's model, loss, optimizer
    and loop do not count, from "# ---- Model" to the next banner. The new cache replaces the one in the same `slot`,
    so open its files in `read`, which runs before the lock is released.
    """
    files = [(path.resolve(), file_stamp(path)) for path in sources]
    code = re.sub(rb"(?ms)^# ---- Model.*?^# ====", b"", cfg.script.source, count=1)
    stamp = digest(files, settings, cfg.script.path.resolve(), code, __source__)
    folder = cfg.cache_dir / f"{cfg.script.path.stem}-{digest(slot)}"
    with filelock.FileLock(f"{folder}.lock"):  # other ranks wait here, not in a collective that could time out
        built = load_optional(folder / ".cache.json")
        if built.get("stamp") != stamp or is_stale(folder, built):
            said = len(NOTES)
            with atomic_folder(folder) as temp_dir:
                result = plain(build(temp_dir))
                built = dict(stamp=stamp, sizes=file_sizes(temp_dir), notes=list(NOTES)[said:], result=result)
                built["modules"] = {str(file): file_stamp(file) for file in own_modules().values()}
                write(temp_dir / ".cache.json", built)
        for message in built["notes"]:
            note(message)
        return read(folder, built["result"])


def is_stale(folder: Path, built: Json) -> bool:
    """Whether a cache has lost part of a file, or a module that was imported for it has been edited."""
    damaged = not built["sizes"].items() <= file_sizes(folder).items()
    return damaged or any(file_stamp(Path(file)) != was for file, was in built["modules"].items())


def file_stamp(path: Path) -> list[int]:
    with suppress(FileNotFoundError):
        stat = path.stat()
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return []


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
    """The run.json of a checkpoint or an export, or of a run's newest checkpoint. It is empty if there is none."""
    return load_optional(state_folder(path) / "run.json")


def state_folder(path: Path) -> Path:
    return next((save for save in saves(path) if load_optional(save / "run.json")), path)


def open_state(script: Script, path: Path) -> Json:
    """Like `read_state`, in today's format. A model that another script made is refused, unless it is the stock one."""
    state = read_state(path)
    if state.get("format", 0) > FORMAT:
        raise UserError(f"{path}: saved in format {state['format']}, which is too new; update this code")
    if state.get("script", script.stock_name) not in (script.path.name, script.stock_name):
        raise UserError(f"{path}: this model was made by {state['script']}; use that script, which is stored with it")
    if state.get("format") == 1:
        upgrade(state, state_folder(path))
        script.upgrade(state, state_folder(path))
    return state


def upgrade(state: Json, save: Path) -> None:
    """Rewrite the state of format 1. The script's own `upgrade` then writes its old behaviour as settings."""
    window = state.get("window", {})
    state.setdefault("loss_sums", {name[1:]: window[name] for name in window if name[0] == "~"})
    if best := state.get("best"):
        losses = {record["step"]: record["val_loss"] for record in read_log(save.parent) if "val_loss" in record}
        state["best_loss"] = losses.get(step_of(Path(best)))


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
        if file := min(filter(Path.is_file, folder.glob(pattern)), default=None):
            fault = find_fault(folder, [] if folder == path else [file.name], needed)
            if not fault:
                return file
            note(f"warning: {folder} is damaged: {fault}")
    raise UserError(f"{fault}; restore that file, train first, or give the folder of another run")


def restore_optimizer(optimizer: Optimizer, saved: Json) -> None:
    """Load an optimizer's state. Its constructor's arguments keep today's values, since a flag may have changed."""
    arguments = {"lr"}
    for kind in type(optimizer).__mro__[:-1]:
        arguments.update(inspect.signature(kind).parameters)
    groups = optimizer.state_dict()["param_groups"]
    old_groups = saved.get("param_groups", groups)
    if [group["params"] for group in groups] != [group["params"] for group in old_groups]:
        raise UserError("the run's optimizer has other weights than this model; undo the change, or use another --out")
    for group, old in zip(groups, old_groups, strict=True):
        group.update({name: old[name] for name in old.keys() - arguments})
    optimizer.load_state_dict(saved | {"param_groups": groups})


# ---- Checkpoints: which files are ours ----
# Nothing is replaced or deleted unless a checkpoint's checksums.json shows that the kit wrote it.


def foreign_files(path: Path) -> list[Path]:
    """The files at or under `path` that the kit did not write. Links to checkpoints, and exact copies, are its own."""
    folder = path.parent
    if path.is_symlink():
        ours: object = re.match(r"(\w+.)?(step_\d+|latest|best)\b", os.path.relpath(path.resolve(), folder.resolve()))
    elif path.is_dir():
        return [file for child in path.iterdir() for file in foreign_files(child)]
    elif not path.exists() or path.name.startswith(LITTER):
        return []
    elif "run.json" in checksums(folder):
        ours = path.name in ("checksums.json", *checksums(folder))
    else:
        nearby = [*saves(folder), *folder.glob("*/step_*")]
        originals = [checksums(save).get(path.name) for save in nearby]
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
            note(f"{out / name} is not this run's, so it is left as it is; the run's own is {target}")
        else:
            link(out / name, target)
    discard(*[path for path in matches(out, shown) if not path.exists()])  # links that lead nowhere now


def matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if any(map(path.match, patterns))]


# ---- Logging ----


def read_log(out: Path) -> list[Json]:
    """The records of a run's train_log.jsonl, up to any damage."""
    records = []
    with suppress(OSError, ValueError), (out / "train_log.jsonl").open("rb") as file:
        for line in file:
            records.append(json.loads(line))
    return records


class Logger:
    """Writes train_log.jsonl, train.log, TensorBoard's curves and the progress bar. Only rank 0 writes."""

    def __init__(self, out: Path, state: Json) -> None:
        self.out = out
        self.step: int = state["step"]
        self.steps = 0
        self.window: Any = Counter(state["window"])  # amounts, such as tokens and seconds, since the last record
        self.loss_sums: Any = Counter(state["loss_sums"])  # and the losses of its finite steps
        self.totals: Any = Counter(state["totals"])  # the amounts of all the windows before it
        self.uncounted: list[tuple[str, Json]] = []  # a counter's name and this rank's amounts, until exchanged
        self.evaluating = False
        self.notes_written = 0
        self.file: Any = None
        self.board: Any = None
        self.bar: Any = None
        self.stack = ExitStack()

    def open_logs(self, log_bytes: int, curves: Path) -> None:
        """Records past `log_bytes` are dropped, since their steps will be taken again."""
        self.file = self.stack.enter_context((self.out / "train_log.jsonl").open("ab", buffering=0))
        self.file.truncate(min(self.file.tell(), log_bytes))
        self.stack.callback(self.write_notes)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            return note("no curves for TensorBoard; pip install tensorboard to get them")
        board = SummaryWriter(curves, purge_step=self.step + 1, flush_secs=10, filename_suffix=".trainkit")
        self.board = self.stack.enter_context(board)

    def write_notes(self, *more: str) -> None:
        with suppress(OSError), (self.out / "train.log").open("a", encoding="utf-8", errors="replace") as file:
            for message in [*list(NOTES)[self.notes_written :], *more]:
                print(printable(message), file=file)
        self.notes_written = len(NOTES)

    def count(self, amounts: Mapping[str, float]) -> None:
        """Add every rank's amounts to `window`, by the time that it is logged."""
        self.uncounted.append(("window", {name: float(amounts[name]) for name in amounts}))

    def exchange_counts(self) -> None:
        for of_each_rank in zip(*gather(self.uncounted), strict=True):
            for counter, amounts in of_each_rank:
                getattr(self, counter).update(amounts)
        self.uncounted = []

    def log_training(self, speeds: Iterable[str], values: Json) -> None:
        """Log the window's mean losses and speeds, with the values, and start a new window."""
        self.exchange_counts()
        means = {name: loss / self.window["good"] for name, loss in self.loss_sums.items()}
        means |= {name: self.window[name] / self.window["seconds"] for name in speeds}
        self.bar.set_postfix(means)
        values = {name: value() if callable(value) else value for name, value in values.items()}
        self.totals.update(self.window)
        values["seconds"] = self.totals["seconds"]
        if "tokens_s" in speeds:
            values.setdefault("tokens", int(self.totals["tokens_s"]))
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
        record = json.dumps({"step": self.step} | values, ensure_ascii=False)
        self.file.write(f"{record}\n".encode())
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


def new_state() -> Json:
    """What run.json holds of a run, before its first step."""
    return dict(
        step=0,
        flags={},
        identity={},  # see `Run.check`
        bad=0,  # non-finite steps in a row
        log_bytes=0,
        window={},  # these three are the `Logger`'s
        loss_sums={},
        totals={},
        best=None,  # the name of a checkpoint, as are those in the lists
        best_loss=None,
        former_bests=[],
        kept=[],
    )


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
        self.caught = 0  # the signal that this rank has received
        self.signal = 0  # the signal that all ranks have agreed on
        self.stopping = False
        self.overdue = False  # a timed checkpoint is due
        self.improved = False  # the next checkpoint will be the best
        self.opened = self.saved_at = self.clock = perf_counter()
        out = cfg.out
        if cfg.checkpoint:
            raise UserError("--checkpoint picks a model to use, not to train; leave it out")
        own = [path.resolve() for path in saves(out) + matches(out, ["latest", "best", *shown])]
        for source in filter(None, starts_from):
            path = Path(source).resolve()
            if path == out.resolve() or any(map(path.is_relative_to, own)):
                raise UserError(f"{source}: a run cannot start from its own folder; give another --out")
        restarted = any(gather(RESTARTED))
        self.overwrite = cfg.overwrite and not restarted
        self.made_folder = RANK == 0 and not out.exists()

        with ExitStack() as stack:
            if RANK == 0:
                stack.enter_context(locked(out / ".lock", f"{out}: another process trains here; use another --out"))
                self._refuse_clashes(cfg.resume or restarted)
            gather(None)  # the other ranks look only once the folder is locked
            self.resumed = first_whole(saves(out)) if saves(out) and not self.overwrite else None
            self.state = new_state()
            if self.resumed:
                self.state |= open_state(cfg.script, self.resumed)
            super().__init__(out, self.state)
            self._refuse_fixed_flags()
            self.stack = stack.pop_all()
        self.unsaved = not self.resumed

    def _refuse_clashes(self, resume: bool) -> None:
        out = self.cfg.out
        earlier = saves(out)
        # Once the run has checkpoints, their names are known, and a wildcard can match only the user's own copies.
        names = [name for name in self.shown if "*" not in name or not earlier]
        if not any(map(checksums, earlier)) and not any(out.glob("source/step_*/common.py")):  # no run has begun here
            names += ["train_log.jsonl", "train.log"]
        refuse_foreign(*matches(out, ["latest", "best", *names]), *(earlier if self.overwrite else []))
        if not (resume or self.overwrite) and (earlier or (out / "train_log.jsonl").exists()):
            raise UserError(f"{out}: holds an earlier run; pass --resume to continue it, or --overwrite to replace it")

    def _refuse_fixed_flags(self) -> None:
        for name in self.changed_flags().keys() & self.cfg.script.fixed:
            was = Path(str(self.state["flags"][name]))
            now = Path(str(self.flags[name]))
            moved = was.name == now.name and not was.exists()  # the same starting model, in another folder
            if not moved:
                raise UserError(f"{self.out}: cannot resume: {self.describe(name)}; leave it out, or use another --out")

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
        flags = dict(vars(self.cfg))
        del flags["typed"], flags["script"]
        return plain(flags)

    def changed_flags(self) -> Json:
        """The saved value of each setting that this command has changed."""
        now = self.flags
        names = self.cfg.typed - self.cfg.script.per_process
        return {name: was for name, was in self.state["flags"].items() if name in names and was != now[name]}

    def describe(self, name: str) -> str:
        return f"--{name.replace('_', '-')} was {self.state['flags'][name]}, is {getattr(self.cfg, name)}"

    def check(self, **identity: object) -> None:
        """Record what must stay the same for the life of the run, and refuse to resume if it has changed.

        A script's `upgrade` lists under "reread" what a corrected reader may now encode otherwise, from the same paths.
        """
        same_paths = not any(isinstance(getattr(self.cfg, name), Path) for name in self.changed_flags())
        changes = []
        for name, value in plain(identity).items():
            was = self.state["identity"].get(name, value)
            self.state["identity"][name] = value
            if was != value and same_paths and name in self.state.get("reread", ()):
                note("warning: this release reads the data differently from the one that began the run; it goes on")
            elif was != value:
                changes.append(f"{name} was {was!s:.200}, is {value!s:.200}")
        if changes:
            raise UserError(f"{self.out}: cannot resume: {'; '.join(changes)}; undo that, or use another --out")

    def start(self, steps: int, curves: Path | None = None) -> None:
        """Restore the RNG state, open the logs and take over the signals. `steps` is the run's full length."""
        mine = self.step, steps, self.state["identity"]
        if gather(mine) != [mine] * WORLD:  # this also waits until no rank is still loading
            raise UserError(f"{self.out}: the ranks see different checkpoints, data or flags; share one folder")
        for name in self.changed_flags():
            group = self.cfg.script.groups[name]
            is_training = group not in ("run", "using the model") or name in ("seed", "train_on_held_out")
            if self.step >= steps and is_training and not isinstance(getattr(self.cfg, name), Path):
                raise UserError(f"{self.out}: has finished, and {self.describe(name)}; use another --out")
            note(f"changed: {self.describe(name)}")
        self.state.pop("reread", None)
        self.steps = steps
        self.curves = curves or self.out / "logs"
        self.stopping = 0 < self.cfg.stop_at <= self.step
        if RANK:
            torch.manual_seed(self.cfg.seed + RANK + (self.step << 32))  # equal weights, but each rank its own dropout
        for number in SIGNALS:
            self.stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
        if not self.overwrite:  # an earlier run is deleted only once this one has taken a step, or logged
            self._take_folder()
        self.bar = tqdm(total=steps, initial=self.step, disable=RANK > 0 or None, unit="step")
        self.stack.enter_context(self.bar)
        if self.resumed:
            note(f"resuming from {self.resumed}, step {self.step}")
            self.restore_random(self.resumed)
        note(f"device {self.device.torch}, precision {self.device.precision}, {WORLD} process(es), folder {self.out}")
        note("Ctrl-C saves after the current step; a second one quits without saving")
        self.clock = perf_counter()

    def announce(self, passes: float, validations: int, warmup: float) -> None:
        note(f"plan: {self.steps:,} steps, {brief(passes)} passes over the data, {validations:,} validations")
        if 0 < self.steps <= warmup:
            note(f"warning: the run ends inside its warm-up of {warmup} steps; shorten that, or train for longer")

    def validates_on(self, data: object, *flags: str) -> None:
        """Say what the validation loss depends on. If any of it has changed, a new best checkpoint is chosen."""
        data = plain(data)
        changed = self.state.get("val_data", data) != data or self.changed_flags().keys() & flags
        self.state["val_data"] = data
        if self.state["best"] and (changed or self.state["best_loss"] is None):
            note(f"the validation has changed, so a new best is chosen; the old one stays in {self.state['best']}")
            self.state["former_bests"].append(self.state["best"])
            self.state.update(best=None, best_loss=None)

    def keep_if_best(self, loss: float) -> None:
        """If this validation loss is the lowest so far, a checkpoint is due, and it becomes `best`."""
        best_loss = self.state["best_loss"]
        if math.isfinite(loss) and (best_loss is None or loss < best_loss):
            self.state["best_loss"] = loss
            self.improved = True

    def log(self, **values: Any) -> None:
        self._take_folder()
        super().log(**values)

    def restore_random(self, save: Path) -> None:
        ranks = load(save / "random.pt")
        if len(ranks) != WORLD:
            note(f"saved by {len(ranks)} process(es) and resumed by {WORLD}: the run goes on, but not bit for bit")
        if ranks[0]["scaler"]:
            self.device.scaler.load_state_dict(ranks[0]["scaler"])
        if len(ranks) > RANK:
            self.device.set_rng_state(ranks[RANK])

    def _take_folder(self) -> None:
        """Once, on rank 0: clear away what this run replaces, copy the code, and open the logs."""
        if RANK or self.file:
            return
        out = self.out
        log = out / "train_log.jsonl"
        code = code_files(self.cfg.script)
        for path in matches(out, [".step_*.tmp", ".discard.tmp", ".link.tmp"]):  # left by a process that was killed
            remove(path)
        if self.resumed:
            link_checkpoints(out, self.resumed, self.state["best"], self.shown)
            for save in saves(out):
                if step_of(save) > self.step:
                    save.rename(unused_name(out / f"damaged_{save.name}"))
        elif self.overwrite:
            discard(*matches(out, self.shown), out / "best", *saves(out), out / "latest")
            copies = [folder / name for folder in out.glob("source/step_*") for name in code]
            for path in [log, out / "train.log", *out.glob("logs/events.*.trainkit"), *copies]:
                remove(path)
        elif log.exists() and log.stat().st_size:
            kept = log.rename(unused_name(out / "train_log.old.jsonl"))
            note(f"warning: {out} has a log but no checkpoint, so the run starts at step 0; the old log is {kept}")

        for name, content in code.items():
            copies = sorted(out.glob(f"source/step_*/{name}"))
            if not copies or copies[-1].read_bytes() != content:
                write(out / f"source/step_{self.step:07d}/{name}", content)
                if self.resumed and copies:
                    note("warning: the code has been edited since this run was saved")
        self.open_logs(self.state["log_bytes"], self.curves)

    def _on_signal(self, number: int, _: object) -> None:
        if number == self.caught == signal.SIGINT:
            os._exit(128 + number)
        self.caught = number  # only a flag, so that a checkpoint never holds half an update

    def _poll(self, bad: bool = False) -> bool:
        """Agree with the other ranks on the signal, on stopping and on a timed save. Returns whether any is `bad`."""
        now = perf_counter()
        late = 0 < 60 * self.cfg.max_minutes <= now - self.opened
        overdue = 0 < 60 * self.cfg.save_minutes <= now - self.saved_at
        votes = torch.tensor([late, overdue, self.caught, bad])
        if WORLD > 1:
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        late, self.overdue, self.signal, bad = votes.tolist()
        self.stopping |= bool(self.signal or late)
        return bad

    def evaluation_due(self, every: int) -> bool:
        """True every so many steps and at the last one, until that step's `evaluation` has ended."""
        scheduled = self.step % every == 0 or self.step == self.steps
        return scheduled and self.state.get("evaluated") != self.step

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
            if first + RANK < len(batches):
                yield batches[first + RANK]

    def record_if_finite(self, grad_norm: Tensor, **losses: Tensor) -> bool:
        """Whether this step's update is safe. If so, each loss is summed over the ranks and logged by its keyword.

        Every rank must call this once a step, as the ranks also agree here on stopping.
        """
        self.evaluating = False
        norm, *parts = torch.stack([grad_norm, *losses.values()]).tolist()  # a lone process waits for its GPU only here
        finite = all(map(math.isfinite, [norm, *parts]))
        any_rank_bad = self._poll(bad=not finite)
        if not any_rank_bad:
            self.uncounted.append(("loss_sums", dict(zip(losses, parts, strict=True))))
            self.loss_sums["grad_norm"] += norm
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
        self.count(speeds)
        self.window.update(seconds=perf_counter() - self.clock, steps=1)
        self._take_folder()
        self.clock = perf_counter()
        self.unsaved = True
        if self.device.type == "mps" and self.step % 50 == 0:  # it keeps a graph for each shape that it has seen
            torch.mps.empty_cache()
        self.bar.update()
        if self.step % self.cfg.log_every == 0 or self.step == self.steps:
            self.log_training(speeds, values)
        self.stopping |= self.step == self.cfg.stop_at
        if WORLD == 1:  # ranks have polled in `record_if_finite`, and would only wait for each other again
            self._poll()

    @property
    def finished(self) -> bool:
        return self.stopping or self.step >= self.steps

    def save_due(self, scheduled: bool = False) -> bool:
        """Whether to save now: at a new best, when `scheduled`, every --save-minutes, and at a stop or the end."""
        # While steps are non-finite, the last good checkpoint is worth more than a new one.
        routine = self.step > 0 and not self.state["bad"] and (scheduled or self.overdue)
        return self.improved or (self.unsaved and (routine or self.finished))

    def save(self, files: Json, keep: bool = False, most_kept: int = 0) -> None:
        """Store the files (see `write`) as this step's checkpoint. The newest two stay, and so does the best.

        With `keep` this one stays too, until `most_kept` later ones are kept; or for ever, if that is 0.
        """
        folder = self.out / f"step_{self.step:07d}"
        state = self.state
        if self.improved:
            state["best"] = folder.name
        if keep:
            state["kept"] = sorted({*state["kept"], folder.name})[-most_kept:]  # from -0 on is all of them
        self.exchange_counts()
        rng_states = gather(self.device.rng_state())
        if RANK == 0:
            self._take_folder()
            state.update(
                format=FORMAT,
                script=self.cfg.script.path.name,
                step=self.step,
                flags=self.flags,
                window=self.window,
                loss_sums=self.loss_sums,
                totals=self.totals,
                log_bytes=self.file.seek(0, os.SEEK_END),
            )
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
        self.overdue = self.unsaved = self.improved = False


def write_checkpoint(folder: Path, files: Json) -> None:
    with atomic_folder(folder) as temp_dir:
        for name, content in files.items():
            write(temp_dir / name, content)
        write(temp_dir / "checksums.json", {name: checksum(temp_dir / name) for name in files})
