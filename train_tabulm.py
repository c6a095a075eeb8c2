"""Train TabuLM, a morphology-aware language model of tables, and teach it to answer questions about them.

    python train_tabulm.py --demo
    python train_tabulm.py --check-tables tables/
    python train_tabulm.py --csv-dir tables/ --preset laptop
    python train_tabulm.py --csv-dir tables/ --preset laptop --finetune-qa
    python train_tabulm.py --table tables/census.csv --ask "Vuga Abaturage ya Gasabo."

Tier 1 encodes each word's morphemes, and tier 2 the flattened table. The manual is docs/tabulm.md.
"""

# Shapes: B sequences, T positions, N positions of a whole batch, U distinct words, C width, H heads, D head width,
# V vocabulary, X the fields of a position (POS, STEM, ...), Q cells, L losses

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import os
import random
import re
import sys
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

# ---- Settings ----

SMALL = dict(morpho_dim=32, morpho_tr_nhead=2, morpho_tr_nlayers=1, morpho_tr_dim_feedforward=64, morpho_tr_dropout=0.0,
             seq_tr_nhead=4, seq_tr_dropout=0.0, use_afsets=True, max_seq_len=128, max_cell_tokens=6, batch_size=16,
             accumulation_steps=1, tab_init=6.0, qa_layers=0, qa_match=True, qa_rank=True, qa_batch_size=8, qa_rows=10,
             qa_warmup=30, qa_epochs=1)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "laptop": SMALL | dict(stem_dim=32, seq_tr_nlayers=3, seq_tr_dim_feedforward=256, bpe_size=4000, num_iters=1500,
                           warmup_iter=50, peak_lr=1e-2, qa_lr=1e-3, qa_questions=8000, log_every=50),
    "demo": SMALL | dict(stem_dim=32, seq_tr_nlayers=2, seq_tr_dim_feedforward=128, num_iters=60, warmup_iter=5,
                         peak_lr=2e-2, qa_lr=1e-3, qa_questions=3200, qa_rows=5, batch_size=8, log_every=20),
}  # fmt: skip
ABLATIONS = {"no_mcr": "_noMCR", "no_ctp": "_noCTP", "no_tabular_emb": "_noTabEmb", "no_bias": "_noBias"}
SHAPE = ("max_seq_len", "max_cell_tokens", "pos", "stem", "use_afsets", "afset_dict_size", "use_affix_bow",
         "use_morpho_encoder", "morpho_dim", "morpho_tr_nhead", "morpho_tr_nlayers", "morpho_tr_dim_feedforward",
         "stem_dim", "seq_tr_nhead", "seq_tr_nlayers", "seq_tr_dim_feedforward", "use_tupe_rel", "use_pos_aware_rel",
         "layernorm_epsilon", "morphology", *ABLATIONS)  # fmt: skip
LOSSES = ("stem", "afset", "affix", "mcr", "ctp")
MAX_MIB, MAX_CELLS, WINDOW_ROWS, WINDOW_COLUMNS, MAX_AFFIXES, QA_WINDOWS = 256, 5_000_000, 64, 24, 8, 16


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS)
    add = flags.add
    add("--gpus -g", 1, "relaunch under torchrun on this many GPUs, if there are; 0 is the CPU")
    add("--resume-checkpoint", None, "continue from this checkpoint file", Path)
    add("--exploratory-model-load --init-from", None, "start from this run's weights, sizes and vocabularies", Path)
    add("--save-every", 50, "loops between saves", low=1)
    flags.group("tables")
    add("--csv-dir --data", None, "a folder of .csv and .tsv (default: $TABULM_CSV_DIR, else HOME/data/tables)", Path)
    add("--home-path", Path("./"), "the HOME of that default")
    add("--check-tables", None, "show how this file, or each in this folder, is read, and exit", Path)
    add("--delimiter", None, "the character between cells, or 'tab' (default: found out)")
    add("--skip-rows", None, "lines above the header (default: found out)", int)
    add("--val-frac", 0.1, "the fraction of the tables that is held out", high=1)
    add("--val-batches", 20, "batches in a validation; 0 is all")
    add("--eval-every", 500, "optimizer steps between validations", low=1)
    add("--max-seq-len", 512, "positions in a window", low=32)
    add("--max-cell-tokens", 63, "a longer cell is cut, as is one over an eighth of a window", low=1)
    flags.group("words")
    add("--morphology", "kinyarwanda", "none is for other languages", choices=["kinyarwanda", "none"])
    add("--lexicon", None, "analysed text: the PREFIX of PREFIX_plain.txt, _morpho.txt and _parsed.txt", Path)
    add("--bpe-size", 16000, "pieces for words with no analysis or a rare stem", low=1)
    add("--pos -p", 1, "part-of-speech slots of a word", high=4)
    add("--stem -s", 1, "stem slots of a word", high=2)
    add("--use-afsets", False, "add a slot, and a loss, for the word's set of affixes")
    add("--afset-dict-size", 10000, "affix sets that are told apart", low=1)
    add("--use-affix-bow", False, "add the sum of the affixes' states to a word")
    add("--predict-affixes", True, "the affix loss")
    flags.group("model")
    add("--use-morpho-encoder", True, "tier 1")
    add("--morpho-dim", 128, "tier 1's width", low=1)
    add("--stem-dim", 256, "the width that the stem adds to tier 1's output", low=2)
    for tier, name, (heads, layers, hidden) in (("morpho", "tier 1", (4, 4, 512)), ("seq", "tier 2", (8, 12, 3072))):
        add(f"--{tier}-tr-nhead", heads, f"{name}'s heads", low=1)
        add(f"--{tier}-tr-nlayers", layers, f"{name}'s layers", low=1)
        add(f"--{tier}-tr-dim-feedforward", hidden, f"the width of {name}'s MLP", low=1)
        add(f"--{tier}-tr-dropout", 0.1, f"{name}'s dropout", high=1)
    add("--use-tupe-rel", False, "an attention bias for the distance")
    add("--use-pos-aware-rel", True, "an attention bias for near pairs of parts of speech")
    add("--layernorm-epsilon", 1e-6, "in the prediction heads")
    add("--tab-init", 0.0, "a third of the heads start with this bias for their row, a third for their column")
    add("--no-mcr", False, "ablation: mask and recover no cells")
    add("--no-ctp", False, "ablation: mask and predict no column types")
    add("--no-tabular-emb", False, "ablation: no row, column and type embeddings")
    add("--no-bias", False, "ablation: no attention bias for rows, columns and the header")
    flags.group("pre-training")
    add("--num-iters --steps", 200000, "optimizer steps; 0 saves an untrained model")
    add("--batch-size", 20, "sequences in a batch", low=1)
    add("--accumulation-steps --grad-accum", 128, "batches in an optimizer step, on each rank", low=1)
    add("--number-of-load-batches", 384, "at most this many batches in a loop", low=1)
    add("--peak-lr --lr", 4e-4, "LAMB's peak rate")
    add("--warmup-iter --warmup", 2000, "steps over which the rate rises")
    add("--wd --weight-decay", 0.01, "weight decay")
    flags.group("questions")
    add("--finetune-qa", None, "tune the model in --out on these questions, or on made ones", nargs="?", const="")
    add("--score-qa", None, "score the tuned model on these questions, or on made ones, and exit", nargs="?", const="")
    add("--qa-questions", 2000, "questions made for each epoch", low=1)
    add("--qa-rows", 0, "a made training question sees at most this many random rows of its table; 0 is all")
    add("--qa-epochs", 20, "passes over the questions", low=1)
    add("--qa-batch-size", 1, "questions in an optimizer step, on each rank", low=1)
    add("--qa-lr", 2e-5, "AdamW's rate")
    add("--qa-warmup", 0, "steps over which the rate rises, to fall linearly after; 0 keeps it constant")
    add("--qa-layers", 4, "top layers that are tuned; 0 is the whole model")
    add("--qa-match", False, "tell each cell whether the question names it, and the question's other words")
    add("--qa-rank", False, "tell each number its rank in its column")
    add("--ask", None, "print the cell of --table that answers this, and exit", metavar="QUESTION")
    add("--table", None, "the table to --ask about", Path)
    cfg = flags.parse(argv)

    from_home = "home_path" in cfg.given and not os.environ.get("TABULM_CSV_DIR")
    cfg.made_up = cfg.demo and not cfg.csv_dir and not from_home
    cfg.csv_dir = cfg.csv_dir or Path(os.environ.get("TABULM_CSV_DIR") or cfg.home_path / "data" / "tables")
    cfg.device = "cpu" if cfg.gpus == 0 else cfg.device
    cfg.delimiter = "\t" if cfg.delimiter in ("tab", "\\t") else cfg.delimiter
    if cfg.delimiter is not None and (len(cfg.delimiter) != 1 or cfg.delimiter in '"\\\n\r'):
        raise UserError(f"--delimiter {cfg.delimiter}: give one character, or 'tab'")
    if (cfg.ask is None) != (cfg.table is None):
        raise UserError("--ask and --table go together; give both")
    for tier, width in (("morpho", cfg.morpho_dim), ("seq", model_width(cfg))):
        if width % (heads := getattr(cfg, f"{tier}_tr_nhead")):
            raise UserError(f"--{tier}-tr-nhead {heads} does not divide that tier's width, {width}; give one that does")
    return cfg


def model_width(cfg: Config) -> int:
    parts = cfg.pos + cfg.stem + cfg.use_afsets + cfg.use_affix_bow if cfg.use_morpho_encoder else 0
    return parts * cfg.morpho_dim + cfg.stem_dim


# ---- Data: reading tables ----

TYPES = ("NONE", "HEADER", "NUMERIC", "TEXT", "CATEGORICAL", "DATE")
HEADER, NUMERIC, TEXT, CATEGORICAL, DATE = range(1, 6)
NULLS = {"", "-", "–", "na", "n/a", "null", "none"}
NUMBER = re.compile(r"([-+−]?)[$€£]?(?=[., ]*\d)([\d,. ']+)(e[-+]?\d\d?)? ?(%|frw|rwf|km|kg|ha|m|m2|l|mw|usd|acres|€)?")
YEAR = r"(?:1[89]|2[0-2])\d\d"
DATE_FORMS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y",
              "%B-%d-%Y", "%d-%b-%y", "%Y-%m", "%b-%Y", "%B-%Y", "%b-%y")  # fmt: skip


class Cell(NamedTuple):
    text: str  # as written
    plain: str  # what the model reads: lower case, with numbers and dates in one spelling
    type: int
    value: float | None = None


@dataclass
class Table:
    name: str
    rows: list[list[Cell]]  # the header first
    facts: dict[str, Any]


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def decimal_votes(texts: Iterable[str]) -> int:
    """Above 0 if these numbers show a decimal comma, below 0 if a point. One like 1,234 shows neither."""
    comma = re.compile(r".*\..*,\d+|[^,]*,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3}){2,}")
    numbers = [found[2].strip() for text in texts if len(text) < 40 and (found := NUMBER.fullmatch(text))]
    swapped = (number.translate({44: 46, 46: 44}) for number in numbers)
    return sum(bool(comma.fullmatch(n)) for n in numbers) - sum(bool(comma.fullmatch(n)) for n in swapped)


def read_date(plain: str, month_first: bool) -> str | None:
    """The ISO spelling, if the text is a date."""
    shapes = rf"{YEAR}[-/.]\d\d?[-/.]\d\d?|{YEAR}-\d\d|\d\d?/\d\d?/\d{{2,4}}|\d\d?[-.]\d\d?[-.](\d\d|{YEAR})"
    words = rf"(\d\d?[-. ]+)?[a-z]{{3,9}}[-., ]+(\d\d?,? )?(\d\d|{YEAR})"
    plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b|[ t]00:00(:00)?$", "", plain)
    if not (found := re.fullmatch(rf"({shapes}|{words})([ t](?P<time>\d\d?:\d\d[\d:.+z-]*( ?[ap]m)?))?", plain)):
        return None
    for form in (*["%m-%d-%Y", "%m-%d-%y"] * month_first, *DATE_FORMS):
        with contextlib.suppress(ValueError):
            date = datetime.strptime(re.sub(r"[-/., ]+", "-", found[1]), form)
            return f"{date:{'%Y-%m-%d' if '%d' in form else '%Y-%m'}} {found['time'] or ''}".strip()
    return plain if re.fullmatch(rf"\d+/\d+/\d+|{YEAR}-\d\d(-\d\d)?", plain) else None


def read_column(texts: Sequence[str], decimal_comma: bool) -> list[Cell]:
    """Type each cell. The column as a whole settles 1,234, 01/02/2024, and whether 2000 is a year."""
    plains = [normalise(text) for text in texts]
    decimal_comma = (decimal_votes(plains) or decimal_comma) > 0
    month_first = any(re.match(r"(0?\d|1[012])[-/.](1[3-9]|[23]\d)[-/.]", plain) for plain in plains)

    def read(text: str, plain: str) -> Cell:
        if plain in NULLS or len(plain) > 40:
            return Cell(text, plain, TEXT)
        if re.fullmatch(YEAR, plain):
            return Cell(text, plain, DATE, float(plain))
        if date := read_date(plain, month_first):
            return Cell(text, date, DATE)
        if found := NUMBER.fullmatch(plain):
            digits = re.sub(r"[ '.]" if decimal_comma else r"[ ',]", "", found[2]).replace(",", ".")
            number = "-" * (found[1] in ("-", "−")) + digits + (found[3] or "")
            value = float(number) if number.count(".") < 2 else None
            return Cell(text, f"{number} {found[4] or ''}".strip(), NUMERIC, value)
        return Cell(text, plain, TEXT if " " in plain else CATEGORICAL)

    cells = list(map(read, texts, plains))
    if 2 * sum(cell.type == NUMERIC for cell in cells) > sum(plain not in NULLS for plain in plains):
        cells = [cell._replace(type=NUMERIC) if cell.value is not None else cell for cell in cells]
    return cells


Rows = list[tuple[int, list[str]]]  # each row's last line in the file, and its cells


def split_rows(text: str, delimiter: str, limit: int | None = None) -> Rows:
    """Quotes are read as doubled or as backslashed, whichever gives the evener table; failing both, loosely."""

    def read(**style: Any) -> Rows:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, **style)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in itertools.islice(reader, limit)]

    csv.field_size_limit(MAX_MIB << 20)
    readings, unclosed = [], False
    for style in [{}, {"escapechar": "\\", "doublequote": False}][: 1 + ('\\"' in text)]:
        try:
            readings.append(read(strict=True, **style))
        except csv.Error as error:
            unclosed = "end of data" in str(error)  # read loosely, that quote would swallow the rest
    if readings or unclosed:
        return max(readings, key=evenness, default=[])
    rows = read()
    return [] if any("\n" in cell for _, cells in rows for cell in cells) else rows  # a stray quote has joined rows


def evenness(rows: Rows) -> tuple[float, int]:
    """How much like a table the rows are: the share that has the commonest length (0 if that is 1), and that length."""
    lengths = Counter(len(cells) for _, cells in rows if any(cells))
    width = max(lengths, key=lambda n: (lengths[n] * min(n, 2), n), default=1)
    return (lengths[width] / lengths.total() if width > 1 else 0, width)


def fit(rows: Rows, delimiter: str) -> tuple[float, float, bool]:
    """How well a delimiter splits: without the notes that it leaves whole, then with them. Commas may be decimal."""
    rows = [row for row in rows if any(row[1])]
    split = [i for i, (_, cells) in enumerate(rows) if len(cells) > 1]
    body = rows[split[0] : split[-1] + 1] if 2 * len(split) > len(rows) else rows
    return evenness(body)[0], evenness(rows)[0], delimiter != "," and evenness(rows)[0] > 0


def used(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def find_grid(path: Path, lines: Rows, guess_header: bool) -> list[list[str]]:
    """The header and data, as a rectangle: without blank rows, empty last columns, or notes above and below."""
    rows, gaps = [row for row in lines if any(row[1])], {line for line, cells in lines if not any(cells)}
    length = evenness(rows)[1]
    width = max(used(cells) for _, cells in rows if len(cells) == length)

    def is_title(line: int, cells: list[str]) -> bool:
        filled = sum(map(bool, cells))
        if filled == 1:  # 'Census 2022,,'; but ',Total' heads two columns
            return width > 2 or (width == 2 and bool(cells[0]))
        apart = not gaps.isdisjoint(range(line + 1, line + 5))  # a blank line follows soon
        wordy = any(line < n <= line + 4 and sum(c[:1].isalpha() for c in row) == width for n, row in rows[:9])
        short = len(cells) < (width if apart else width - 1)  # a header may lack only the row names' cell
        sparse = 2 * filled <= width and used(cells) < width  # 'Source:,NISR,,,'
        return short or (sparse and (apart or wordy))  # wordy: a likelier header follows

    above = next((i for i, row in enumerate(rows) if not (guess_header and is_title(*row))), len(rows))
    end = max(i + 1 for i, (_, cells) in enumerate(rows) if used(cells) >= min(2, width))
    if not (above + 1 < end < len(rows) and rows[end][0] - 1 in gaps and rows[above + 1][0] - 1 not in gaps):
        end = len(rows)  # lone cells at the end are notes only if a blank line sets them apart
    if end - above < 2:
        raise UserError(f"{path}: has a header but no data rows; add some, or give --skip-rows or --delimiter")
    if end - above < len(rows):
        note(f"{path}: {above} line(s) above the header and {len(rows) - end} below the table are taken as notes")
    (first, header), *_ = rows = rows[above:end]
    if above and all(NUMBER.fullmatch(cell) for cell in header if cell):
        raise UserError(f"{path}:{first}: this looks like data, not a header; give --skip-rows or --delimiter")
    for line, cells in rows:
        if used(cells) > len(header):
            problem = f"{used(cells)} cells, but the header on line {first} has {len(header)}"
            raise UserError(f"{path}:{line}: {problem}; mend it, or give --delimiter or --skip-rows")
    width = max(used(cells) for _, cells in rows)
    if short := [line for line, cells in rows if len(cells) < width]:
        note(f"warning: {path}:{short[0]}: {len(short)} ragged row(s) are filled out with empty cells")
    return [(cells + [""] * width)[:width] for _, cells in rows]


def read_table(path: Path, cfg: Config) -> Table:
    if path.stat().st_size > MAX_MIB << 20:
        raise UserError(f"{path}: larger than {MAX_MIB} MiB; split it")
    encoding = cfg.encoding or common.detect_encoding(path)
    *skipped, text = "".join(common.read_text(path, encoding)).split("\n", cfg.skip_rows or 0)
    hint = re.match(r'"?sep=([,;\t|])"?(?=\n)', text)  # Excel's own note on the delimiter
    text = "\n" * len(skipped) + text[hint.end() if hint else 0 :]  # blank, so that lines keep their numbers
    marks = cfg.delimiter or (hint[1] if hint else [mark for mark in ",\t;|" if mark == "," or mark in text])
    samples = {mark: split_rows(text, mark, len(skipped) + 200) for mark in marks}
    delimiter = max(marks, key=lambda mark: fit(samples[mark], mark))
    if text.count(delimiter) + text.count("\n") > MAX_CELLS:
        raise UserError(f"{path}: more than {MAX_CELLS:,} cells; split it")
    lines = split_rows(text, delimiter)
    if not any(any(cells) for _, cells in lines):
        raise UserError(f"{path}: is empty, or has a quote that never closes; mend or remove it")

    columns = [column for column in zip(*find_grid(path, lines, cfg.skip_rows is None), strict=True) if any(column)]
    some = [text.lower() for column in columns for text in column[1:200]]
    comma = (decimal_votes(some) or delimiter == ";") > 0
    if delimiter == ";" and not decimal_votes(some) and any(re.fullmatch(r"\d+[.,]\d{3}", text) for text in some):
        note(f"warning: {path}: as is usual with semicolons, 1.234 is read as a thousand and more, and 1,234 as less")
    header = [Cell(column[0], normalise(column[0]) or f"col_{c}", HEADER) for c, column in enumerate(columns)]
    data = [read_column(column[1:], comma) for column in columns]
    types = [TYPES[np.bincount([c.type for c in column if c.plain not in NULLS] or [TEXT]).argmax()] for column in data]
    facts = {"file": str(path), "encoding": encoding, "delimiter": delimiter, "header": [cell.text for cell in header]}
    rows = [header, *map(list, zip(*data, strict=True))]
    return Table(path.name, rows, {**facts, "types": types, "rows": len(rows) - 1})


def table_files(path: Path) -> list[Path]:
    files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in (".csv", ".tsv")]
    if sheets := sum(file.suffix.lower() in (".xls", ".xlsx", ".ods") for file in path.glob("[!.]*")):
        note(f"warning: {path}: {sheets} spreadsheet(s) are not read; export them as CSV")
    if not files and not path.is_file():
        raise UserError(f"{path}: no such table, nor a folder with .csv or .tsv files; point --csv-dir at your tables")
    return files or [path]


def read_tables(files: Sequence[Path], cfg: Config) -> Iterator[Table]:
    """The tables that can be read. The others are named and counted."""
    bad = 0
    for path in files:
        try:
            yield read_table(path, cfg)
        except (UserError, OSError) as error:
            note(f"{'error' if cfg.check_tables else 'warning: skipped'}: {error}")
            bad += 1
    if bad and cfg.check_tables:
        sys.exit(2)
    if bad == len(files) > 0:
        raise UserError(f"{files[0].parent}: no table could be read; mend them as said above")
    if bad:
        note(f"{bad} of {len(files)} tables could not be read")


class Shelf:
    """A list of tables that holds only the latest few thousand in memory."""

    def __init__(self, files: Iterable[Path], cfg: Config) -> None:
        self.files, self.read = list(files), functools.lru_cache(2048)(lambda path: read_table(path, cfg))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> Table:
        return self.read(self.files[i])


def held_out(names: Iterable[str], fraction: float) -> set[str]:
    """The first by a hash of the name, so that pre-training and tuning hold out the same tables."""
    ordered = sorted(set(names), key=lambda name: zlib.crc32(Path(name).stem.encode(errors="replace")))
    return set(ordered[: min(math.ceil(fraction * len(ordered)), len(ordered) - 1)])


# ---- Data: words ----

Analysis = tuple[str, str, list[str]]  # word class, stem, affixes as CLASS:slot:text
NOUNS = dict(umu="u+mu", umw="u+mu", aba="a+ba", imi="i+mi", imy="i+mi", ama="a+ma", iki="i+ki", igi="i+ki", icy="i+ki",
             ibi="i+bi", iby="i+bi", uru="u+ru", urw="u+ru", aka="a+ka", aga="a+ka", utu="u+tu", udu="u+tu", ubu="u+bu",
             ubw="u+bu", uku="u+ku", ugu="u+ku", aha="a+ha", im="i+n") | {"in": "i+n"}  # fmt: skip
SUBJECTS = {prefix: prefix for prefix in "ku ba bi ki zi ru ka tu bu ha ri mu a u i".split()}
SUBJECTS |= dict(gu="ku", kw="ku", gi="ki", du="tu")
PAST_SUBJECTS = dict(ya="a", wa="u", bya="bi", cya="ki", rya="ri", rwa="ru", bwa="bu", twa="tu", za="zi")


def segment(word: str) -> Analysis | None:
    """Kinyarwanda's commonest noun and verb patterns, longest prefix first."""
    if len(word) < 5:
        return None
    for n in (3, 2):
        if word[:n] in NOUNS:
            return "N", word[n:], [f"N:{slot}:{text}" for slot, text in enumerate(NOUNS[word[:n]].split("+"))]
    for n in (3, 2, 1):
        prefix, rest = word[:n], word[n:]
        if not (subject := SUBJECTS.get(prefix) or PAST_SUBJECTS.get(prefix)):
            continue
        affixes = [f"V:2:{subject}"] + ["V:4:a"] * (prefix in PAST_SUBJECTS)
        if subject != "ku" and rest[:2] in ("ra", "za") and len(rest) >= 6:
            affixes, rest = [*affixes, f"V:4:{rest[:2]}"], rest[2:]
        if found := re.fullmatch(r"(.{2,}?)(ye|a|e)", rest):
            passive = found[1].endswith("w") and len(found[1]) > 3
            return "V", found[1][: -1 if passive else None], affixes + ["V:17:w"] * passive + [f"V:18:{found[2]}"]
    return ("N", word[1:], ["N:0:i"]) if word[0] == "i" else None


def lexicon_files(prefix: Path) -> list[Path]:
    """Given their prefix, one of them, or the folder that holds train_plain.txt and the rest."""
    stem = re.sub(r"_(plain|morpho|parsed)\.txt$", "", str(prefix / "train" if prefix.is_dir() else prefix))
    return [Path(f"{stem}_{part}.txt") for part in ("plain", "morpho", "parsed")]


def read_analyses(prefix: Path, encoding: str | None) -> Iterator[tuple[str, Analysis]]:
    """Each token of KinyaBERT's three parallel files, with its analysis. Lines on which they disagree are counted."""
    files = [[line.strip() for line in common.read_lines(f, encoding) if line.strip()] for f in lexicon_files(prefix)]
    if len(set(map(len, files))) > 1:
        raise UserError(f"{prefix}: the three files have {list(map(len, files))} lines; align them")
    skipped = 0
    for plain, morpho, parsed in zip(*files, strict=True):
        items, records, analyses = morpho.split(), parsed.split("; "), []
        for record in records:
            stems, count = record.count("*") + 1, record.count("*") + 1 + record.count(",")
            mine, items = items[:count], items[count:]
            affixes = [item for item in mine if re.fullmatch(r"[^:]+:\d+:.+", item)]
            pieces = [item.partition(":") for item in mine if item not in affixes]
            if len(pieces) == stems and len(mine) == count:
                stem = "".join(text for _, _, text in pieces).replace("▁", "").lower()
                analyses.append((pieces[0][0], stem, affixes))
        if items or not len(analyses) == len(records) == len(plain.split()):
            skipped += 1
        else:
            yield from zip(plain.lower().split(), analyses, strict=True)
    note(f"{prefix}: {skipped} of {len(files[0])} lines are skipped, as their files disagree")


def read_lexicon(prefix: Path, encoding: str | None) -> dict[str, Analysis]:
    """Each word's commonest analysis."""
    votes: dict[str, Counter[Any]] = defaultdict(Counter)
    for word, (tag, stem, affixes) in read_analyses(prefix, encoding):
        votes[word.rstrip("'’")][tag, stem, tuple(affixes)] += 1
    return {word: counts.most_common(1)[0][0] for word, counts in votes.items() if word.isalpha()}


SPECIALS = ["<PAD>", "<UNK>", "<CLS>", "<SEP>", "<MSK>", "[TAB]", "[ROW]", "[CEL]", "[EMPTY]"]  # as POS and as stem
PAD, UNK, CLS, SEP, MSK, TAB, NEW_ROW, CEL, EMPTY = range(len(SPECIALS))
POS, STEM, AFSET, AFFIXES = 0, 1, 2, slice(3, 3 + MAX_AFFIXES)  # a position's fields: first its word,
ROW, COLUMN, TYPE, NULL, MATCH, RANKING, FIELDS = range(AFFIXES.stop, AFFIXES.stop + 7)  # then its cell
IS_WORD, IS_CELL, LABEL = range(FIELDS + ROW, FIELDS + ROW + 3)  # `mask` adds the true word from FIELDS on, then these
NO_AFFIXES = 1  # the affix set of plain words, of markers, and of rare sets


def split_words(plain: str) -> list[str]:
    """Runs of letters; and each digit and punctuation mark alone. Underscores and apostrophes only separate."""
    return re.findall(r"[^\W\d_]+|[^\s_'’]", plain)


def marker(special: int) -> list[int]:
    return [special, special, NO_AFFIXES] + [0] * (FIELDS - 3)


class Vocabulary:
    """Words to positions. `data` is plain, and goes into the checkpoint."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.bpe = data, tokenizers.Tokenizer.from_str(data["bpe"])
        self.ids = {kind: {name: i for i, name in enumerate(data[kind])} for kind in ("pos", "stem", "afset", "affix")}
        self.sizes = {kind: len(ids) for kind, ids in self.ids.items()}
        self.word = functools.lru_cache(1 << 18)(self.encode_word)

    @staticmethod
    def analyse(word: str, data: dict[str, Any]) -> Analysis:
        if not word.isalpha():
            return "DI" if word.isdigit() else "PT", "", []
        return data["lexicon"].get(word) or (data["morphology"] != "none" and segment(word)) or ("T", "", [])

    @classmethod
    def learn(cls, words: Counter[str], cfg: Config) -> "Vocabulary":
        lexicon = read_lexicon(cfg.lexicon, cfg.encoding) if cfg.lexicon else {}
        data: dict[str, Any] = {"morphology": cfg.morphology, "lexicon": lexicon}
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for word, n in words.items():
            tag, stem, affixes = cls.analyse(word, data)
            counts["pos"][tag] += n
            counts["stem"][f"{tag}:{stem}"] += n * bool(stem)
            counts["afset"]["-".join(affixes)] += n * bool(affixes)
            counts["affix"].update(dict.fromkeys(affixes, n))

        def commonest(kind: str, least: int, most: int) -> list[str]:
            frequent = (name for name, n in counts[kind].items() if n >= least)
            return sorted(frequent, key=lambda name: (-counts[kind][name], name))[:most]

        stems = dict.fromkeys(commonest("stem", 2, 30000))
        rest = (word for word in words.elements() if "{}:{}".format(*cls.analyse(word, data)) not in stems)
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<UNK>"))
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=cfg.bpe_size, min_frequency=2, special_tokens=["<UNK>"],
            initial_alphabet=list("▁abcdefghijklmnopqrstuvwxyz0123456789.,-?%"), show_progress=False)  # fmt: skip
        bpe.train_from_iterator(("▁" * word.isalpha() + word for word in rest), trainer)
        data["stem"] = [*SPECIALS, *stems, *sorted(set(bpe.get_vocab()) - {"<UNK>"})]
        data["pos"] = SPECIALS + sorted({*counts["pos"], "N", "V", "T", "DI", "PT"})
        data["afset"] = ["<PAD>", "N/A", *commonest("afset", 1, cfg.afset_dict_size - 1)]
        return cls(data | {"affix": [*SPECIALS[:2], *commonest("affix", 1, 5000)], "bpe": bpe.to_str()})

    def encode_word(self, word: str) -> list[list[int]]:
        """One position if the stem is known; else one for each piece of the word."""
        tag, stem, affixes = self.analyse(word, self.data)
        stems = [f"{tag}:{stem}"]
        if stems[0] not in self.ids["stem"]:
            stems, affixes = self.bpe.encode("▁" * word.isalpha() + word).tokens, []
        rest = [self.ids["afset"].get("-".join(affixes), NO_AFFIXES)]
        rest += [self.ids["affix"].get(affix, UNK) for affix in affixes[:MAX_AFFIXES]] + [0] * FIELDS
        return [[self.ids["pos"].get(tag, UNK), self.ids["stem"].get(each, UNK), *rest][:FIELDS] for each in stems]

    def encode(self, plain: str, limit: int) -> tuple[list[list[int]], bool]:
        """At most `limit` positions, and whether that cut the text."""
        positions = [position for word in split_words(plain[: 40 * limit]) for position in self.word(word[:100])]
        return positions[:limit], len(positions) > limit or len(plain) > 40 * limit


# ---- Data: windows and masks ----


def cell_limit(cfg: Config) -> int:
    return min(cfg.max_cell_tokens, cfg.max_seq_len // 8 - 1)


def encode_cells(rows: list[list[Cell]], vocab: Vocabulary, cfg: Config) -> tuple[list[list[np.ndarray]], int]:
    """Each cell's positions, [CEL] first; and how many cells were cut."""
    limit, cuts, encoded = cell_limit(cfg), 0, []
    for cell in itertools.chain(*rows):
        positions, cut = vocab.encode(cell.plain, limit)
        cell_TX = np.array([marker(CEL), *(positions or [marker(EMPTY)])], np.int32)
        cell_TX[:, TYPE], cell_TX[:, NULL], cuts = cell.type, cell.plain in NULLS, cuts + cut
        encoded.append(cell_TX)
    return [encoded[i : i + len(rows[0])] for i in range(0, len(encoded), len(rows[0]))], cuts


def windows(cells: list[list[np.ndarray]], start: list[list[int]], limit: int) -> Iterator[tuple[np.ndarray, Any]]:
    """Sequences of `start`, the header and whole rows, that cover the table; and the (row, column) of their cells."""
    lengths = np.array([[len(cell) for cell in row] for row in cells])
    needs, room, groups = lengths[0] + lengths[1:].max(0), limit - len(start) - 2, [[0]]
    for c in range(1, len(needs)):  # the first column comes again in every group, as it names the rows
        if len(groups[-1]) == WINDOW_COLUMNS or needs[groups[-1]].sum() + needs[c] > room:
            groups.append([0])
        groups[-1].append(c)
    for columns in groups:
        ends, first = np.cumsum(lengths[:, columns].sum(1) + 1), 1
        while first < len(cells):
            fitting = int(np.searchsorted(ends, limit - len(start) - ends[0] + ends[first - 1], "right"))
            rows = [0, *range(first, min(fitting, first + WINDOW_ROWS))]
            first = rows[-1] + 1
            parts: list[Any] = [start]
            for r in rows:
                parts += [[marker(NEW_ROW if r else TAB)], *(cells[r][c] for c in columns)]
            sequence_TX = np.concatenate(parts, dtype=np.int32)
            number_T = np.cumsum(sequence_TX[:, STEM] == CEL) - 1
            inside_T = sequence_TX[:, TYPE] > 0
            sequence_TX[:, ROW], sequence_TX[:, COLUMN] = (np.array(divmod(number_T, len(columns))) + 1) * inside_T
            yield sequence_TX, list(itertools.product(rows, columns))


class Corpus:
    """Every window of every table, memory-mapped, with the vocabulary that the training tables give."""

    def __init__(self, cfg: Config, vocabulary: dict[str, Any] | None) -> None:
        files = table_files(cfg.csv_dir)
        lexicon = lexicon_files(cfg.lexicon) if cfg.lexicon else []

        def build(folder: Path) -> dict[str, Any]:
            names = {table.name for table in read_tables(files, cfg)}
            out, good = held_out(names, cfg.val_frac), [path for path in files if path.name in names]
            words: Counter[str] = Counter()
            for table in read_tables([path for path in good if path.name not in out and not vocabulary], cfg):
                words.update(w[:100] for cell in itertools.chain(*table.rows) for w in split_words(cell.plain[:2000]))
            vocab = Vocabulary(vocabulary) if vocabulary else Vocabulary.learn(words, cfg)
            spans: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
            cuts = at = 0
            with (folder / "windows.bin").open("wb") as file:
                for table in read_tables(good, cfg):
                    cells, cut = encode_cells(table.rows, vocab, cfg)
                    cuts += cut
                    for sequence_TX, _ in windows(cells, [marker(CLS)], cfg.max_seq_len):
                        file.write(sequence_TX.data)
                        spans[table.name in out].append((at, at := at + len(sequence_TX)))
            if cuts:
                limit = f"{cell_limit(cfg)} tokens, of which each digit takes one"
                note(f"{cuts:,} long cell(s) are cut to {limit}; --max-cell-tokens and --max-seq-len set that")
            np.savez(folder / "spans.npz", train=spans[False], val=spans[True])
            common.write(folder / "vocabulary.json", vocab.data)
            crc = common.checksum(folder / "windows.bin")
            return {"trained_on": sorted(names - out), "held_out": len(out), "checksum": crc}

        settings = ("delimiter", "skip_rows", "val_frac", "max_seq_len", "max_cell_tokens", "morphology", "bpe_size")
        key = [getattr(cfg, name) for name in (*settings, "afset_dict_size")], vocabulary
        folder, self.facts = common.cached(cfg, files + lexicon, key, build)
        self.vocab = Vocabulary(common.load(folder / "vocabulary.json"))
        self.positions_NX = np.memmap(folder / "windows.bin", np.int32, "r").reshape(-1, FIELDS)
        with np.load(folder / "spans.npz") as spans:
            self.train, self.val = spans["train"], spans["val"]

    def masked(self, spans: np.ndarray, seed: Sequence[int], cfg: Config) -> list[np.ndarray]:
        sizes = self.vocab.sizes
        return [mask(self.positions_NX[a:b], np.random.default_rng([*seed, a]), sizes, cfg) for a, b in spans]


def mask(true_TX: np.ndarray, rng: np.random.Generator, sizes: dict[str, int], cfg: Config) -> np.ndarray:
    """The input, then the true word, then IS_WORD and IS_CELL (which loss scores it) and LABEL (its column's type)."""
    x_TX, T = np.array(true_TX), len(true_TX)
    row_T, column_T, opens_T = true_TX[:, ROW], true_TX[:, COLUMN], true_TX[:, STEM] == CEL
    content_T, cell_T, cells = (row_T > 0) & ~opens_T, np.cumsum(opens_T) - 1, int(opens_T.sum())
    # Everything is drawn whatever the flags say, so that an ablation leaves the other masks' dice alone.
    drawn = rng.random(WINDOW_COLUMNS + 1) < 0.5
    priority = rng.random(cells)
    (pick_T, how_T, keep_T) = rng.random((3, T))
    lows = [len(SPECIALS), len(SPECIALS), NO_AFFIXES]
    random_T3 = rng.integers(lows, [sizes["pos"], sizes["stem"], sizes["afset"]], (T, 3))

    # Half of the columns hide their header and types, and are asked for their commonest type.
    votes, voters_T = np.zeros((WINDOW_COLUMNS + 1, 4), int), opens_T & (row_T > 1) & (true_TX[:, NULL] == 0)
    np.add.at(votes, (column_T[voters_T], true_TX[voters_T, TYPE] - NUMERIC), 1)
    in_column_T = (drawn & votes.any(1) & (not cfg.no_ctp))[column_T]
    heading_T = in_column_T & (row_T == 1)
    label_T = np.where(heading_T & opens_T, votes.argmax(1)[column_T] + 1, 0)  # 0 is none

    # 15% of the cells are hidden whole.
    priority[cell_T[heading_T]] = 2  # so these come last
    chosen = np.argsort(priority)[: 0 if cfg.no_mcr else max(1, int(0.15 * cells))]
    in_cell_T = np.isin(cell_T, chosen) & (row_T > 0)

    # 15% of the other words are scored: 80% of those are masked, and 10% swapped.
    word_T = content_T & (true_TX[:, STEM] != EMPTY) & ~in_cell_T & ~heading_T & (pick_T < 0.15)
    hidden_T, swapped_T = (in_cell_T | heading_T) & content_T, word_T & (how_T >= 0.8) & (how_T < 0.9)
    x_TX[hidden_T | (word_T & (how_T < 0.8)), :3] = MSK, MSK, NO_AFFIXES
    x_TX[swapped_T, :3] = random_T3[swapped_T]
    x_TX[hidden_T | swapped_T | (word_T & (how_T < 0.8) & (keep_T >= 0.3)), AFFIXES] = 0
    x_TX[in_cell_T | (in_column_T & (row_T > 1)), TYPE] = 0
    x_TX[:, NULL] = 0
    return np.column_stack([x_TX, true_TX[:, :ROW], word_T, in_cell_T & content_T, label_T])


class Batch:
    """Sequences end to end. Attention runs on groups of one length; tier 1 runs once for each distinct word."""

    def __init__(self, sequences: list[np.ndarray], device: Device) -> None:
        # A CPU gains from having no padding, and a GPU from having one group.
        longest = max(map(len, sequences))
        lengths = [min(longest, math.ceil(len(s) / 8) * 8) if device.type == "cpu" else longest for s in sequences]
        order = sorted(range(len(sequences)), key=lengths.__getitem__)
        self.groups = [(n, T) for T, n in sorted(Counter(lengths).items())]
        self.starts = np.zeros(len(sequences), int)
        self.starts[order] = np.cumsum([0, *sorted(lengths)])[:-1]
        self.host_NX = host_NX = np.zeros((sum(lengths), sequences[0].shape[1]), np.int64)
        for start, sequence_TX in zip(self.starts, sequences, strict=True):
            host_NX[start : start + len(sequence_TX)] = sequence_TX
        words_NX = np.column_stack([(host_NX[:, AFFIXES] > 0).sum(1), host_NX[:, :ROW]])  # fewest affixes sort first
        _, first_U, word_N = np.unique(words_NX.view(f"V{8 * (ROW + 1)}")[:, 0], return_index=True, return_inverse=True)
        self.word_groups = [(int(n), affixes) for affixes, n in enumerate(np.bincount(words_NX[first_U, 0])) if n]
        self.put, self.x_NX = device.put, device.put(host_NX)
        self.words_UX, self.word_N = device.put(host_NX[first_U]), device.put(word_N)

    def where(self, chosen_N: np.ndarray, states_NC: Tensor) -> tuple[Tensor, Tensor]:
        """The states and fields of the chosen positions. They are found on the host, so that a GPU never waits."""
        index = self.put(np.flatnonzero(chosen_N))
        return states_NC.index_select(0, index), self.x_NX[index]


# ---- Model ----

Groups = list[tuple[int, int]]  # how many sequences, and of what length
SLAB = 1 << 21  # on a CPU, an MLP's middle has at most this many elements at a time: a larger one is mapped afresh


def dropout(x: Tensor, rate: float) -> Tensor:
    if not (rate and x.is_cpu):
        return F.dropout(x, rate)
    # A CPU draws slowly, so each 64 random bits serve four elements; and the mask is kept as bytes.
    dice = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = dice.view(torch.int16)[: x.numel()].view(x.shape) >= round(65536 * rate) - 32768
    return (x * kept.view(torch.uint8)).div_(1 - rate)


class Layer(nn.Module):
    """A post-norm layer, for both tiers, on sequences laid end to end."""

    def __init__(self, C: int, heads: int, hidden: int, rate: float) -> None:
        super().__init__()
        self.heads, self.rate = heads, rate
        self.qkv, self.out, self.norm1 = nn.Linear(C, 3 * C), nn.Linear(C, C), nn.LayerNorm(C)
        self.up, self.down, self.norm2 = nn.Linear(C, hidden), nn.Linear(hidden, C), nn.LayerNorm(C)

    def attend(self, qkv_NC: Tensor, B: int, T: int, bias_BHTT: Tensor | None, rate: float) -> Tensor:
        q_BHTD, k_BHTD, v_BHTD = qkv_NC.view(B, T, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if not qkv_NC.is_cuda:  # only CUDA has a fused kernel with dropout and a gradient for the bias
            logits_BHTT = (q_BHTD * q_BHTD.shape[3] ** -0.5) @ k_BHTD.mT
            odds_BHTT = (logits_BHTT if bias_BHTT is None else logits_BHTT.add_(bias_BHTT)).softmax(3)
            mixed_BHTD = dropout(odds_BHTT, rate) @ v_BHTD
        else:
            mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, bias_BHTT, rate)
        return mixed_BHTD.transpose(1, 2).reshape(B * T, -1)

    def forward(self, x_NC: Tensor, groups: Groups, biases: Sequence[Any], wanted: Tensor | None = None) -> Tensor:
        """The new states: of every position, or of those that are `wanted`."""
        rate, parts = self.rate * self.training, self.qkv(x_NC).split([B * T for B, T in groups])
        mixed = [self.attend(part, *group, bias, rate) for part, group, bias in zip(parts, groups, biases, strict=True)]
        mixed_NC = torch.cat(mixed)
        if wanted is not None:
            x_NC, mixed_NC = x_NC.index_select(0, wanted), mixed_NC.index_select(0, wanted)
        x_NC = self.norm1(x_NC + dropout(self.out(mixed_NC), rate))
        slabs = x_NC.tensor_split(1 + len(x_NC) * self.up.out_features // SLAB) if x_NC.is_cpu else [x_NC]
        fed_NC = torch.cat([self.down(dropout(F.gelu(self.up(slab_NC)), rate)) for slab_NC in slabs])
        return self.norm2(x_NC + dropout(fed_NC, rate))


def tier(cfg: Config, name: str, C: int) -> nn.ModuleList:
    flags = (f"{name}_tr_{flag}" for flag in ("nhead", "nlayers", "dim_feedforward", "dropout"))
    heads, layers, hidden, rate = map(vars(cfg).__getitem__, flags)
    return nn.ModuleList(Layer(C, heads, hidden, rate) for _ in range(layers))


class TiedHead(nn.Module):
    def __init__(self, C: int, table: nn.Embedding, eps: float) -> None:
        super().__init__()
        V, width = table.weight.shape
        self.body = nn.Sequential(nn.Linear(C, width), nn.GELU(), nn.LayerNorm(width, eps))
        self.bias = nn.Parameter(torch.zeros(V))

    def forward(self, states_NC: Tensor, table: nn.Embedding) -> Tensor:
        return F.linear(self.body(states_NC), table.weight, self.bias).float()


def distance_buckets(T: int) -> Tensor:
    """TUPE's bucket of each (query, key): exact when near, logarithmic when far, and two of their own for <CLS>."""
    offset_TT = torch.arange(T) - torch.arange(T)[:, None]
    edges = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])
    bucket_TT = torch.bucketize(offset_TT.abs(), edges, right=True) + 16 * (offset_TT > 0)
    bucket_TT[:, 0], bucket_TT[0] = 32, 16
    return bucket_TT


class TabuLM(nn.Module):
    """Every part is made whatever the ablations say, so that they change no other part's first values."""

    def __init__(self, cfg: Config, sizes: dict[str, int]) -> None:
        super().__init__()
        self.cfg, C, H, eps = cfg, model_width(cfg), cfg.seq_tr_nhead, cfg.layernorm_epsilon
        table = functools.partial(nn.Embedding, padding_idx=PAD)
        self.slot_fields = [POS] * cfg.pos + [STEM] * cfg.stem
        self.slots = nn.ModuleList(table(sizes[k], cfg.morpho_dim) for k in ["pos"] * cfg.pos + ["stem"] * cfg.stem)
        self.afsets, self.affixes = table(sizes["afset"], cfg.morpho_dim), table(sizes["affix"], cfg.morpho_dim)
        self.stems = table(sizes["stem"], cfg.stem_dim)
        self.rows, self.columns, self.types = table(130, C), table(66, C), table(7, C)
        self.tier1, self.tier2 = tier(cfg, "morpho", cfg.morpho_dim), tier(cfg, "seq", C)
        self.positions, self.position_norm = nn.Embedding(cfg.max_seq_len + 1, C), nn.LayerNorm(C)
        self.position_u, self.position_v, self.rel_bias = nn.Linear(C, C), nn.Linear(C, C), nn.Embedding(33, H)
        self.tags, self.pos_bias = sizes["pos"], nn.Embedding(sizes["pos"] ** 2 * 11, H)
        self.tab_bias = nn.Parameter(cfg.tab_init * (torch.arange(H) % 3 == torch.tensor([[0], [1], [-1]])).flatten())
        self.stem_head, self.afset_head = TiedHead(C, self.stems, eps), TiedHead(C, self.afsets, eps)
        self.affix_head = TiedHead(C, self.affixes, eps)
        half = C // 2
        self.type_head = nn.Sequential(nn.Linear(C, half), nn.GELU(), nn.LayerNorm(half, 1e-6), nn.Linear(half, 4))
        self.qa_head, self.qa_features = nn.Linear(C, 1), nn.Linear(7, C, bias=False)
        self.buckets_TT = nn.Buffer(distance_buckets(cfg.max_seq_len), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
                if getattr(module, "padding_idx", None) is not None:
                    module.weight.data[PAD] = 0
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)
        # A part that is added here, after the loop, leaves the others' first values as they were.

    def encode_words(self, batch: Batch) -> Tensor:
        """Tier 1's output for each distinct word. Words with as many affixes form a group, so nothing is padded."""
        words_UX = batch.words_UX
        slots = [table(words_UX[:, field, None]) for table, field in zip(self.slots, self.slot_fields, strict=True)]
        if self.cfg.use_afsets:
            slots.append(self.afsets(words_UX[:, AFSET, None]))
        K, counts = len(slots), [n for n, _ in batch.word_groups]
        morphemes_UTC = torch.cat([*slots, self.affixes(words_UX[:, AFFIXES][:, : batch.word_groups[-1][1]])], dim=1)
        groups = [(n, max(1, K + affixes)) for n, affixes in batch.word_groups]
        parts = zip(F.pad(morphemes_UTC, (0, 0, 0, 1)).split(counts), groups, strict=True)
        x_NC = torch.cat([part[:, :T].flatten(0, 1) for part, (_, T) in parts])
        for layer in self.tier1:
            x_NC = layer(x_NC, groups, [None] * len(groups))
        outputs = []
        for part, (n, affixes) in zip(x_NC.split([n * T for n, T in groups]), batch.word_groups, strict=True):
            states_UTC = part.view(n, -1, part.shape[1])
            bag = [states_UTC[:, K : K + affixes].sum(1)] if self.cfg.use_affix_bow else []
            outputs.append(torch.cat([states_UTC[:, :K].flatten(1), *bag], dim=1))
        return torch.cat(outputs)

    def position_bias(self, T: int) -> Tensor:
        """Abs and Rel, which depend on no input."""
        p_TC, H = self.position_norm(self.positions.weight[: T + 1]), self.cfg.seq_tr_nhead
        u_HTD, v_HTD = (part(p_TC).view(T + 1, H, -1).transpose(0, 1) for part in (self.position_u, self.position_v))
        all_HTT = (u_HTD @ v_HTD.mT).float() / math.sqrt(2 * u_HTD.shape[2])
        bias_HTT = all_HTT[:, 1:, 1:].clone()
        bias_HTT[:, :, 0], bias_HTT[:, 0] = all_HTT[:, 1, 1:2], all_HTT[:, 0, :1]
        return bias_HTT + self.rel_bias(self.buckets_TT[:T, :T]).permute(2, 0, 1) if self.cfg.use_tupe_rel else bias_HTT

    def attention_bias(self, x_BTX: Tensor, position_HTT: Tensor) -> Tensor:
        """Those two, with Pos and Tab, and the mask of the padding."""
        (B, T, _), H, cfg = x_BTX.shape, len(position_HTT), self.cfg
        pos_BT, row_BT, column_BT = x_BTX[..., POS], x_BTX[..., ROW], x_BTX[..., COLUMN]
        bias_BHTT = position_HTT[:, :T, :T] + torch.where(pos_BT == PAD, -math.inf, 0)[:, None, None]
        if not cfg.no_bias:
            same = [(ids[:, :, None] == ids[:, None]) & (ids > 0)[:, None] for ids in (row_BT, column_BT)]
            kinds_B3TT = torch.stack([*same, (row_BT == 1)[:, :, None] | (row_BT == 1)[:, None]], dim=1).float()
            bias_BHTT += (self.tab_bias.view(3, H).T.expand(B, H, 3) @ kinds_B3TT.flatten(2)).view(B, H, T, T)
        if cfg.use_pos_aware_rel:  # only a band of eleven keys around each query, O for offset
            query_T1, offset_O = torch.arange(T, device=x_BTX.device)[:, None], torch.arange(11, device=x_BTX.device)
            key_TO = query_T1 + offset_O - 5
            live_TO, key_TO = (query_T1 > 0) & (key_TO > 0) & (key_TO < T) & (offset_O != 5), key_TO.clamp(0, T - 1)
            pair_BTO = pos_BT[:, :, None] * self.tags + pos_BT[:, key_TO]
            band_BHTO = self.pos_bias(pair_BTO * 11 + offset_O).permute(0, 3, 1, 2) * live_TO
            bias_BHTT.scatter_add_(3, key_TO.expand(B, H, T, 11), band_BHTO)
        return bias_BHTT

    def forward(self, batch: Batch, extra_NC: Tensor | float = 0, wanted: Tensor | None = None) -> Tensor:
        """The final states. Positions that are not `wanted` skip most of the last layer, and are left 0."""
        x_NX = batch.x_NX
        x_NC = self.stems(x_NX[:, STEM])
        if model_width(self.cfg) > self.cfg.stem_dim:
            x_NC = torch.cat([self.encode_words(batch).index_select(0, batch.word_N), x_NC], dim=1)
        if not self.cfg.no_tabular_emb:
            x_NC = x_NC + self.rows(x_NX[:, ROW]) + self.columns(x_NX[:, COLUMN]) + self.types(x_NX[:, TYPE])
        x_NC, groups = x_NC + extra_NC, batch.groups
        position_HTT = self.position_bias(groups[-1][1])
        parts = zip(x_NX.split([B * T for B, T in groups]), groups, strict=True)
        biases = [self.attention_bias(part.view(B, T, -1), position_HTT) for part, (B, T) in parts]
        for layer in self.tier2[:-1]:
            x_NC = layer(x_NC, groups, biases)
        final_NC = self.tier2[-1](x_NC, groups, biases, wanted)
        return final_NC if wanted is None else final_NC.new_zeros(x_NC.shape).index_copy(0, wanted, final_NC)

    def losses(self, batch: Batch) -> Tensor:
        """The LOSSES, in order. Each is a mean over its targets in the batch, and 0 if it is off or has none."""
        word_N, cell_N, label_N = batch.host_NX[:, [IS_WORD, IS_CELL, LABEL]].T
        scored = batch.put(np.flatnonzero(word_N | cell_N | label_N))  # a new loss must add its positions, or read 0
        states_NC = self(batch, wanted=scored)
        losses = dict.fromkeys(LOSSES, states_NC[0, 0].float() * 0)
        for name, chosen_N in (("stem", word_N), ("mcr", cell_N)):
            if chosen_N.any():
                chosen_NC, x_NX = batch.where(chosen_N, states_NC)
                losses[name] = F.cross_entropy(self.stem_head(chosen_NC, self.stems), x_NX[:, FIELDS + STEM])
                if name == "stem" and self.cfg.use_afsets:
                    losses["afset"] = F.cross_entropy(self.afset_head(chosen_NC, self.afsets), x_NX[:, FIELDS + AFSET])
        if self.cfg.predict_affixes and (affixed_N := word_N * batch.host_NX[:, FIELDS + AFFIXES.start]).any():
            chosen_NC, x_NX = batch.where(affixed_N, states_NC)
            log_odds_NV = self.affix_head(chosen_NC, self.affixes).log_softmax(1)
            wanted_NV = torch.zeros_like(log_odds_NV).scatter_(1, x_NX[:, FIELDS:][:, AFFIXES], 1)
            wanted_NV[:, PAD] = 0
            losses["affix"] = F.kl_div(log_odds_NV, F.normalize(wanted_NV, p=1), reduction="batchmean")
        if label_N.any():
            chosen_NC, x_NX = batch.where(label_N, states_NC)
            losses["ctp"] = F.cross_entropy(self.type_head(chosen_NC).float(), x_NX[:, LABEL] - 1)
        return torch.stack(list(losses.values()))

    def score_cells(self, batch: Batch) -> Tensor:
        """For each position that opens a cell, the score of the mean of the cell's states."""
        x_NX, ranking_N = batch.x_NX, batch.x_NX[:, RANKING]
        flags = [x_NX[:, MATCH] == level for level in (1, 2, 3)] + [ranking_N > 0, ranking_N == 1, ranking_N == 1001]
        features_N7 = 2 * torch.stack([*flags, (ranking_N > 0) * (ranking_N - 501) / 250], dim=1)
        # Every position is handed the stems of the words that ask: attention is slow to find them among the cells.
        sequence_N = (x_NX[:, STEM] == CLS).cumsum(0) - 1
        asking_NC = self.stems(x_NX[:, STEM]) * (x_NX[:, MATCH, None] == 3)
        asked_NC = torch.zeros_like(asking_NC).index_add(0, sequence_N, asking_NC).index_select(0, sequence_N)
        extra_NC = self.qa_features(features_N7) + F.pad(asked_NC, (0, self.qa_head.in_features - asked_NC.shape[1]))
        scores_N, inside_N = self.qa_head(self(batch, extra_NC))[:, 0].float(), x_NX[:, ROW] > 0
        opener_N, _ = (torch.arange(len(x_NX), device=x_NX.device) * (x_NX[:, STEM] == CEL)).cummax(0)
        sums_N, sizes_N = (torch.zeros_like(scores_N).index_add(0, opener_N, x * inside_N) for x in (scores_N, 1.0))
        return sums_N / sizes_N.clamp(min=1)


# ---- Using the model: questions ----


class Question(NamedTuple):
    table: Table
    text: str
    kind: str
    gold: tuple[int, int] | None  # row (the header is 0) and column; None if no cell is the answer


TEMPLATES = {  # X and Y name rows, C a column; MORE and MOST are one of the words for a sign
    "kinyarwanda": {
        "lookup": "{X} ifite {C} ingahe?|Vuga {C} ya {X}.|Ni iki gishushanyo {C} cy'{X}?|{C} ya {X} ni iyihe?",
        "comparison": "Ni {X} cyangwa {Y} ifite {C} {MORE}?|Hagati ya {X} na {Y}, ni iyihe ifite {C} {MORE}?",
        "aggregation": "Ni iki gifite {C} {MOST} cyane?|Ni akarere kahe kagira {C} {MOST} cyane?|"
        "Ni iki gifite {C} {MOST} muri bose?",
        "MORE1": "nyinshi|nini", "MORE-1": "nke|ntoya", "MOST1": "nyinshi|nini", "MOST-1": "nke|ntoya",
    },
    "none": {
        "lookup": "What is the {C} of {X}?|Give the {C} for {X}.|What {C} does {X} have?|{X}: {C}?",
        "comparison": "Which has the {MORE} {C}, {X} or {Y}?|Between {X} and {Y}, whose {C} is {MORE}?|"
        "Does {X} or {Y} have {MORE} {C}?",
        "aggregation": "Which has the {MOST} {C}?|Who has the {MOST} {C} of all?|Where is the {C} {MOST}?",
        "MORE1": "higher|larger|more", "MORE-1": "lower|smaller|less",
        "MOST1": "highest|largest|most", "MOST-1": "lowest|smallest|least",
    },
}  # fmt: skip


def make_question(table: Table, kind: str, sign: int, rng: random.Random, templates: Any, rows: int) -> Question | None:
    """A question with one computed answer, about at most `rows` random rows; or None, if the dice find none."""
    header, *body = table.rows
    body = rng.sample(body, min(rng.randint(2, max(2, rows)), len(body))) if rows else body
    table = Table(table.name, [header, *body], table.facts)
    names, titles = Counter(row[0].plain for row in body), Counter(cell.plain for cell in header)
    named = [r for r, row in enumerate(body) if names[row[0].plain] == 1 and row[0].plain not in NULLS]
    columns = [c for c in range(1, len(header)) if header[c].text and titles[header[c].plain] == 1]
    columns = [c for c in columns if kind == "lookup" or table.facts["types"][c] == "NUMERIC"]
    if not (columns and named):
        return None
    c = rng.choice(columns)
    values = {r: value * sign for r, row in enumerate(body) if (value := row[c].value) is not None}
    x, y = rng.choice(named), rng.choice(named)
    values = {r: values[r] for r in (x, y) if r in values} if kind == "comparison" else values
    best = max(values.values()) if len(values) > 1 else None
    top = [r for r in values if values[r] == best]
    if (body[x][c].plain in NULLS) if kind == "lookup" else (len(top) != 1 or top[0] not in named):
        return None
    form, more, most = (rng.choice(templates[key].split("|")) for key in (kind, f"MORE{sign}", f"MOST{sign}"))
    text = form.format(X=body[x][0].text, Y=body[y][0].text, C=header[c].text, MORE=more, MOST=most)
    return Question(table, text, kind, (x + 1, c) if kind == "lookup" else (top[0] + 1, 0))


def made_question(tables: Any, seed: object, language: str, rows: int = 0, larger: float = 0.5) -> Question:
    """Each kind is as likely as the others, if the tables allow it. `larger` is the share that asks upwards."""
    rng = random.Random(str(seed))
    sign = 1 if rng.random() < larger else -1
    for kind in (rng.choice(["lookup", "comparison", "aggregation"]), "lookup"):
        for _ in range(200):
            if question := make_question(rng.choice(tables), kind, sign, rng, TEMPLATES[language], rows):
                return question
    raise UserError(f"no question can be made of {len(tables)} table(s); their first column must name their rows")


def read_questions(path: Path, tables: Any, encoding: str | None) -> list[Question]:
    """TabQA-kin's format. The gold cell must hold the answer's text; the stated row settles which, if several do."""
    items = common.parse_record(str(path), "".join(common.read_text(path, encoding)))
    by_name, questions = {table.name: table for table in tables}, []
    for number, item in enumerate(items if isinstance(items, list) else [], 1):
        place = f"{path}: item {number}"
        common.parse_record(place, json.dumps(item), table_file=str, question=str)
        if "answer" not in item or not (table := by_name.get(Path(item["table_file"]).name)):
            raise UserError(f"{place}: needs an answer, and {item['table_file']} among the tables; check --csv-dir")
        kind, [answer] = str(item.get("answer_type", "lookup")), read_column([str(item["answer"])], False)
        column = 0 if kind in ("comparison", "aggregation") else item.get("answer_col")
        golds = []
        for r, c in itertools.product(range(1, len(table.rows)), range(len(table.rows[0]))):
            cell = table.rows[r][c]
            same = answer.text == cell.text or answer.plain == cell.plain
            equal = answer.value is not None and answer.value == cell.value
            if kind != "count" and column in (c, None) and (same or equal):
                golds.append((r, c))
        named = [at for at in golds if table.rows[at[0]][0].plain in normalise(item["question"])]
        gold = min(named + golds, key=lambda at: at[0] != item.get("answer_row"), default=None)
        questions.append(Question(table, item["question"], kind, gold))
    if not questions:
        raise UserError(f"{path}: holds no questions; give a JSON list of objects with table_file, question and answer")
    return questions


def mark_names(cells: list[list[np.ndarray]], question: Question) -> set[str]:
    """Set MATCH: 2 for a cell that the question names, 1 if they share a word. Returns the question's other words."""

    def phrase(text: str) -> str:
        return " {} ".format(" ".join(re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[%#$+]", normalise(text[:2000]))))

    phrases, rest = [phrase(cell.text) for row in question.table.rows for cell in row], phrase(question.text)
    words, level = set(rest.split()), {}
    for each in sorted(set(phrases), key=lambda each: (-len(each), each)):  # 'Kigali' yields to 'Kigali City'
        level[each] = 2 if each.strip() and each in rest else int(not words.isdisjoint(each.split()))
        rest = rest.replace(each, " | ") if level[each] == 2 else rest
    for each, cell_TX in zip(phrases, itertools.chain(*cells), strict=True):
        cell_TX[:, MATCH] = level[each]
    return set(rest.split())


def mark_ranks(cells: list[list[np.ndarray]], table: Table) -> None:
    """Set RANKING, from 1 for a column's least number to 1001 for its greatest. It holds across windows."""
    for column, encoded in zip(zip(*table.rows, strict=True), zip(*cells, strict=True), strict=True):
        place = {value: i for i, value in enumerate(sorted({cell.value for cell in column} - {None}))}
        for cell, cell_TX in zip(column, encoded, strict=True):
            if cell.value is not None and len(place) > 1:
                share = place[cell.value] / (len(place) - 1)
                cell_TX[:, RANKING] = 2 + int(998 * share) + (share == 1) - (share == 0)


def score_questions(model: TabuLM, questions: list[Question], vocab: Vocabulary, device: Device) -> list[Any]:
    """For each question, the scores of the cells of all its table's windows, and each one's row and column."""
    cfg, sequences, places = model.cfg, [], []
    for question in questions:
        cells, _ = encode_cells(question.table.rows, vocab, cfg)
        asking = mark_names(cells, question) if cfg.qa_match else set()  # such as 'which' and 'largest'
        if cfg.qa_rank:
            mark_ranks(cells, question.table)
        words = split_words(normalise(question.text))
        asked = [[*x_X[:MATCH], 3 * (word in asking), 0] for word in words for x_X in vocab.word(word[:100])]
        if len(asked) > cfg.max_seq_len // 3:  # keep both ends: the middle is mostly names
            asked = asked[: cfg.max_seq_len // 6] + asked[-(cfg.max_seq_len // 6) :]
            note(f"questions of over {cfg.max_seq_len // 3} positions lose their middle; --max-seq-len sets that")
        found = list(windows(cells, [marker(CLS), *asked, marker(SEP)], cfg.max_seq_len))
        if model.training and len(found) > QA_WINDOWS:  # all their activations would be kept
            found = sorted(found, key=lambda window: question.gold not in window[1])[:QA_WINDOWS]
            note(f"a training question sees only {QA_WINDOWS} windows of a longer table, its answer's among them")
        sequences += [sequence_TX for sequence_TX, _ in found]
        places.append(np.array([place for _, some in found for place in some]))
    scores = []
    for first in range(0, len(sequences), 64):
        batch = Batch(some := sequences[first : first + 64], device)
        openers = [at + np.flatnonzero(each[:, STEM] == CEL) for at, each in zip(batch.starts, some, strict=True)]
        with device.autocast():
            scores.append(model.score_cells(batch).index_select(0, device.put(np.concatenate(openers))))
    return list(zip(torch.cat(scores).split(list(map(len, places))), places, strict=True))


@torch.no_grad()
def answer(model: TabuLM, question: Question, vocab: Vocabulary, device: Device) -> tuple[int, int]:
    [(scores_Q, places_Q2)] = score_questions(model, [question], vocab, device)
    row, column = places_Q2[int(scores_Q.argmax())].tolist()
    return row, column


def exact_match(model: TabuLM, questions: Iterable[Question], vocab: Vocabulary, device: Device) -> dict[str, float]:
    """Percent right by kind, of every question; beside a guess of the first row, which is told the right column."""
    model.eval()
    marks = [(q.kind, answer(model, q, vocab, device) == q.gold, bool(q.gold and q.gold[0] == 1)) for q in questions]
    marks, scores = [mark for part in common.gather(marks) for mark in part], dict[str, float]()
    for kind in sorted({name for mark in marks for name in ("", mark[0])}):  # "" is all kinds together
        _, right, first = zip(*(mark for mark in marks if kind in (mark[0], "")), strict=True)
        values = {"qa_em": 100 * np.mean(right), "qa_first_row": 100 * np.mean(first), "qa_n": len(right)}
        scores |= {f"{name}_{kind}".rstrip("_"): round(float(value), 1) for name, value in values.items()}
    model.train()
    return scores


def open_model(cfg: Config, path: Path, pattern: str, device: Device) -> tuple[TabuLM, Vocabulary, dict[str, Any]]:
    """A saved model. Its own settings replace those in `cfg`."""
    saved = common.load(common.find_model(path, pattern), "model_state_dict", "vocabulary", "settings")
    for name in cfg.given.intersection(SHAPE):
        if getattr(cfg, name) != saved["settings"][name]:
            note(f"warning: this model has {name} {saved['settings'][name]}, from pre-training; the flag is unused")
    vars(cfg).update(saved["settings"])
    vocab = Vocabulary(saved["vocabulary"])
    model = TabuLM(cfg, vocab.sizes)
    model.load_state_dict(saved.pop("model_state_dict"))
    return model.to(device.torch), vocab, saved


def use_model(cfg: Config, device: Device) -> None:
    """--ask, or --score-qa."""
    path = cfg.checkpoint or cfg.out
    if not path.is_file() and not (path / "tabulm_qa.pt").exists() and not common.saves(path / "qa"):
        raise UserError(f"{path}: holds no model tuned for questions; make one with --finetune-qa")
    tables = [read_table(cfg.table, cfg)] if cfg.table else list(read_tables(table_files(cfg.csv_dir), cfg))
    model, vocab, saved = open_model(cfg, path / "qa" if (path / "qa").is_dir() else path, "tabulm_qa.pt", device)
    if "qa_match" not in saved["settings"]:
        raise UserError(f"{path}: this model is not tuned for questions; tune it with --finetune-qa")
    if cfg.table:
        row, column = answer(model.eval(), Question(tables[0], cfg.ask, "", None), vocab, device)
        cells = (tables[0].rows[r][c] for r, c in ((row, 0), (0, column), (row, column)))
        name, title, text = (" ".join(cell.text.split()) for cell in cells)
        return print(f"{text}\trow {row} ({name}), column {column + 1} ({title})")
    made = (made_question(tables, (cfg.seed, "score", i), cfg.morphology) for i in range(1000))
    questions = read_questions(Path(cfg.score_qa), tables, cfg.encoding) if cfg.score_qa else list(made)
    if seen := len({q.table.name for q in questions} & set(saved["trained_on"])):
        note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
    print(json.dumps(exact_match(model, questions[RANK::WORLD], vocab, device)))


@torch.no_grad()
def validate(cfg: Config, model: TabuLM, corpus: Corpus, device: Device, run: Run) -> None:
    """Log the losses on the held-out tables, with the same masks every time."""
    model.eval()
    spans = np.random.default_rng(0).permutation(corpus.val)
    firsts = range(0, len(spans), cfg.batch_size)[: cfg.val_batches or None]
    sums_L = torch.zeros(len(LOSSES), device=device.torch)
    for first in run.share(firsts):
        with device.autocast():
            sums_L += model.losses(Batch(corpus.masked(spans[first : first + cfg.batch_size], [0], cfg), device))
    if not run.signal:
        means = {f"val_{name}": x / len(firsts) for name, x in zip(LOSSES, common.total(sums_L.tolist()), strict=True)}
        run.log(val_loss=sum(means.values()), **means)
    model.train()


# ---- Training ----


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2019) without bias correction. Vectors get no trust ratio, or zeros would stay zero."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, matrices in itertools.product(self.param_groups, (False, True)):
            params = [p for p in group["params"] if p.grad is not None and (p.ndim > 1) == matrices]
            if not params:
                continue
            for p in params:
                self.state[p] = self.state[p] or {"mean": torch.zeros_like(p), "square": torch.zeros_like(p)}
            grads = [p.grad for p in params]
            means, squares = ([self.state[p][name] for p in params] for name in ("mean", "square"))
            torch._foreach_lerp_(means, grads, 0.1)
            torch._foreach_mul_(squares, 0.98)
            torch._foreach_addcmul_(squares, grads, grads, 0.02)
            updates = grads  # the gradients are spent, and their memory serves: mean / (sqrt(square) + 1e-6)
            torch._foreach_copy_(updates, squares)
            torch._foreach_sqrt_(updates)
            torch._foreach_add_(updates, 1e-6)
            torch._foreach_reciprocal_(updates)
            torch._foreach_mul_(updates, means)
            if matrices:
                torch._foreach_add_(updates, params, alpha=group["weight_decay"])
                size, length = torch.stack(torch._foreach_norm(params)), torch.stack(torch._foreach_norm(updates))
                torch._foreach_mul_(updates, torch.where(size * length > 0, size.clamp(max=10) / length, 1).unbind())
            torch._foreach_add_(params, updates, alpha=-group["lr"])


def learning_rate(peak: float, n: int, warmup: int, steps: int) -> float:
    """The rate of update n, counted from 1."""
    return peak * n / warmup if n <= warmup else peak * max(0, steps - (n - warmup)) / steps


def deal(cfg: Config, corpus: Corpus, loop: int, done: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """For ever: a loop's number, how many of its sequences are dealt with this batch, and the batch's windows."""
    while True:
        order = np.random.default_rng([cfg.seed, loop]).permutation(len(corpus.train))
        order = order[: cfg.number_of_load_batches * cfg.batch_size]
        for first in range(done, len(order), cfg.batch_size):
            yield loop, first + cfg.batch_size, corpus.train[order[first : first + cfg.batch_size]]
        loop, done = loop + 1, 0


def check_resume_checkpoint(cfg: Config) -> None:
    if not cfg.resume_checkpoint.exists():
        raise UserError(f"{cfg.resume_checkpoint}: no such checkpoint; mend --resume-checkpoint, or leave it out")
    if cfg.overwrite and cfg.out.resolve() in cfg.resume_checkpoint.resolve().parents:
        raise UserError(f"{cfg.resume_checkpoint}: --overwrite would delete it; continue it in another --out")
    if common.saves(cfg.out) and not cfg.overwrite:
        note(f"{cfg.out} holds a run, and its newest save goes on; to go back to a checkpoint, give a new --out")


def train(cfg: Config, device: Device, run: Run) -> None:
    continued = run.resumed or cfg.resume_checkpoint
    source = continued or cfg.exploratory_model_load
    file = common.find_model(source, "tabulm_model*.pt") if source else None
    saved = common.load(file, "model_state_dict", "vocabulary", "settings") if file else {}
    warm = bool(cfg.exploratory_model_load or saved.get("warm_start"))  # then sizes and vocabularies are inherited
    for name, value in saved.get("settings", {}).items():
        if name in SHAPE and (continued or name not in ABLATIONS):
            if (name in cfg.given or not warm) and getattr(cfg, name) != value:
                raise UserError(f"{source}: cannot go on: {name} was {value}, is {getattr(cfg, name)}; undo that")
            setattr(cfg, name, value)
    corpus = Corpus(cfg, saved["vocabulary"] if warm else None)
    if saved and saved["vocabulary"] != corpus.vocab.data:
        raise UserError(f"{source}: cannot resume: the data or its vocabulary changed; undo that, or use another --out")
    run.check(data=f"checksum {corpus.facts['checksum']:x}, with {len(corpus.val):,} windows held out")

    model = TabuLM(cfg, corpus.vocab.sizes).to(device.torch)
    optimizer = Lamb(model.parameters(), cfg.peak_lr, cfg.wd)
    loop = done = batches_seen = 0
    if saved:
        model.load_state_dict(saved["model_state_dict"])
    if continued:
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
        loop, done, batches_seen = saved["loop"], saved["done"], saved["iter"]
        run.step = saved["lr_scheduler_state_dict"]["num_iters"]
    trained_on = sorted({*corpus.facts["trained_on"], *saved.get("trained_on", [])})
    del saved
    device.compile([model.stem_head], dynamic=True)

    accum = cfg.accumulation_steps * WORLD
    per_loop = min(cfg.number_of_load_batches, math.ceil(len(corpus.train) / cfg.batch_size))
    tags = f"_pos@{cfg.pos}_stem@{cfg.stem}_afsets@{cfg.use_afsets}@{cfg.afset_dict_size}"
    tags += "".join(tag for name, tag in ABLATIONS.items() if getattr(cfg, name))
    note(f"{sum(p.numel() for p in model.parameters()):,} parameters; vocabularies {corpus.vocab.sizes}")
    note(f"{len(corpus.train):,} windows to train on, {len(corpus.val):,} held out ({corpus.facts['held_out']} tables)")
    note(f"effective batch: {accum} x {cfg.batch_size} windows of at most {cfg.max_seq_len} positions")

    def save() -> None:
        schedule = dict(num_iters=run.step, start_lr=cfg.peak_lr, warmup_iter=cfg.warmup_iter, end_iter=cfg.num_iters)
        position = dict(iter=batches_seen, loop=loop, done=done, num_loops=math.ceil(cfg.num_iters * accum / per_loop))
        states = dict(model_state_dict=model.state_dict(), optimizer_state_dict=optimizer.state_dict())
        facts = dict(vocabulary=corpus.vocab.data, trained_on=trained_on, settings={k: getattr(cfg, k) for k in SHAPE})
        extra = dict(lr_scheduler_state_dict=schedule, warm_start=warm)
        run.save({f"tabulm_model{tags}.pt": {**position, **states, **facts, **extra}})

    def load_steps(loop: int, done: int) -> Iterator[tuple[int, int, list[Batch]]]:
        """For each step: the data position after it, and this rank's batches. A step runs on across loops."""
        stream = deal(cfg, corpus, loop, done)
        while dealt := list(itertools.islice(stream, accum)):
            masked = (corpus.masked(spans, [cfg.seed, number], cfg) for number, _, spans in dealt[RANK::WORLD])
            yield *dealt[-1][:2], [Batch(sequences, device) for sequences in masked]

    steps, loop_before = device.prefetch(load_steps(loop, done)), loop
    run.start(cfg.num_iters)
    if file and continued and not run.resumed and file.with_name("random.pt").exists():
        run.restore_random(file.parent)
    while True:
        if len(corpus.val) and run.evaluation_due(cfg.eval_every):
            validate(cfg, model, corpus, device, run)
        if run.save_due(loop // cfg.save_every > loop_before // cfg.save_every):
            save()
        if run.finished:
            return

        loop_before, batches_seen = loop, batches_seen + accum
        loop, done, batches = next(steps)
        losses_L = torch.zeros(len(LOSSES), device=device.torch)
        for batch in batches:
            with device.autocast():
                shares_L = model.losses(batch) / accum
            device.scaler.scale(shares_L.sum()).backward()
            losses_L += shares_L.detach()

        lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg.peak_lr, run.step + 1, cfg.warmup_iter, cfg.num_iters)
        if run.accept(device.gradient_norm(optimizer), loss=losses_L.sum(), **dict(zip(LOSSES, losses_L, strict=True))):
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()
        run.end_step({"sequences_s": sum(len(batch.starts) for batch in batches)}, lr=lr, loop=loop)


def find_pretrained(cfg: Config) -> Path:
    """The model to tune: --checkpoint, or the run in --out, or what that run would have started from."""
    own = cfg.out if common.saves(cfg.out) else cfg.resume_checkpoint or cfg.exploratory_model_load
    pretrained = cfg.checkpoint or own or cfg.out
    if not common.saves(cfg.out / "qa"):
        common.find_model(pretrained, "tabulm_model*.pt")  # say that it is missing before a folder is made
    return pretrained


def finetune(cfg: Config, device: Device, run: Run, pretrained: Path) -> None:
    """Tune for questions, in a run folder of its own inside the pre-trained one's."""
    tuning = {name: getattr(cfg, name) for name in ("qa_match", "qa_rank", "qa_layers")}
    if pretrained.is_file() or any(pretrained.glob("tabulm_model*.pt")):  # a tuning can go on without it
        run.check(pretrained_model=f"checksum {common.checksum(common.find_model(pretrained, 'tabulm_model*.pt')):x}")
    model, vocab, saved = open_model(cfg, run.resumed or pretrained, "tabulm_*.pt", device)
    vars(cfg).update(tuning)
    files, crc = {}, 0
    for table in read_tables(table_files(cfg.csv_dir), cfg):
        files[table.name], crc = Path(table.facts["file"]), zlib.crc32(repr(table.rows).encode(), crc)
    asked = read_questions(Path(cfg.finetune_qa), Shelf(files.values(), cfg), cfg.encoding) if cfg.finetune_qa else []
    out = held_out([q.table.name for q in asked] or files, cfg.val_frac)
    run.check(**tuning, data=f"checksum {zlib.crc32(repr([[q[1:] for q in asked], sorted(out)]).encode(), crc):x}")
    unseen, tables = (Shelf((f for name, f in files.items() if (name in out) == held), cfg) for held in (True, False))
    val = [q for q in asked if q.table.name in out]
    if not asked:
        with contextlib.suppress(UserError):  # tables that allow no question give no validation
            val = [made_question(unseen, ("val", i), cfg.morphology) for i in range(min(300, 20 * len(unseen)))]
    usable = [q for q in asked if q.table.name not in out and q.gold]
    if asked and not usable:
        raise UserError(f"{cfg.finetune_qa}: no training question's answer is a cell of its table; check the file")
    per_epoch, accum = len(usable) or cfg.qa_questions, cfg.qa_batch_size * WORLD
    note(f"{per_epoch:,} questions an epoch, {accum} a step; {len(val):,} more on {len(out):,} held-out table(s)")
    if asked:
        note(f"{sum(not q.gold for q in asked)} question(s) have no answering cell, and can only count as wrong")
    if leaked := len(out & set(saved["trained_on"])):
        note(f"warning: {leaked} held-out table(s) were seen in pre-training, though without their questions")

    def question(number: int) -> Question:
        if not usable:  # at even odds, 'largest' and 'smallest' cancel, and the model is slow to find either
            return made_question(tables, (cfg.seed, number), cfg.morphology, cfg.qa_rows, larger=0.7)
        return usable[np.random.default_rng([cfg.seed, number // per_epoch]).permutation(per_epoch)[number % per_epoch]]

    if not usable:
        language = (
            "English" if cfg.morphology == "none" else "Kinyarwanda (for English, pre-train with --morphology none)"
        )
        note(f"the made questions are in {language}, such as: {question(0).text}")
    model.requires_grad_(not cfg.qa_layers)
    for part in (model.qa_head, *model.tier2[-cfg.qa_layers :]):
        part.requires_grad_(True)
    if cfg.qa_match or cfg.qa_rank:
        model.qa_features.requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.01, fused=True)
    seen = saved["seen"] if run.resumed else 0
    if run.resumed:
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
    fixed = {"vocabulary": vocab.data, "settings": saved["settings"] | tuning}
    fixed["trained_on"] = sorted({*saved["trained_on"], *(files.keys() - out)})
    del saved

    run.start(run.step + max(0, math.ceil((cfg.qa_epochs * per_epoch - seen) / accum)))
    while True:
        if val and run.step and run.evaluation_due(cfg.eval_every):
            scores = exact_match(model, run.share(val), vocab, device)
            if not run.signal:
                run.log(**scores)
        if run.save_due():
            state = dict(model_state_dict=model.state_dict(), optimizer_state_dict=optimizer.state_dict(), seen=seen)
            run.save({"tabulm_qa.pt": fixed | state})
            if RANK == 0:
                common.link(cfg.out.parent / "tabulm_qa.pt", "qa/tabulm_qa.pt")
        if run.finished:
            return

        questions, seen = [question(number) for number in range(seen, seen + accum)[RANK::WORLD]], seen + accum
        loss = torch.zeros((), device=device.torch)
        for q, (scores_Q, places_Q2) in zip(questions, score_questions(model, questions, vocab, device), strict=True):
            gold = device.put(np.flatnonzero((places_Q2 == q.gold).all(1)))  # a first-column cell is in many windows
            loss = loss + (scores_Q.logsumexp(0) - scores_Q.index_select(0, gold).logsumexp(0)) / accum
        device.scaler.scale(loss).backward()

        lr = learning_rate(cfg.qa_lr, run.step + 1, cfg.qa_warmup, run.steps) if cfg.qa_warmup else cfg.qa_lr
        optimizer.param_groups[0]["lr"], grad_norm = lr, device.gradient_norm(optimizer)
        if run.accept(grad_norm, loss=loss.detach(), qa_loss=loss.detach()):
            nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()
        run.end_step({"questions_s": len(questions)}, lr=lr)


# ---- The demo's made-up tables ----


def make_demo_tables(folder: Path) -> None:
    rng = random.Random(0)
    places = "Gasabo Kicukiro Huye Musanze Rubavu Nyanza Karongi Rusizi Kayonza Bugesera Gicumbi Muhanga".split()
    measures = "Abaturage Abagore Abagabo Amashuri Ibitaro Imiryango Umusaruro Amasoko Inka Abakozi".split()
    notes = ["barahinga ibigori", "bacuruza amata", "bubaka amazu", "bigisha abana"]
    for number in range(60):
        rows = [["Akarere", *rng.sample(measures, 3), "Ibikorwa"]]
        for place in rng.sample(places, rng.randint(3, 8)):
            rows.append([place, *(str(rng.randrange(10, 999)) for _ in range(3)), rng.choice(notes)])
        common.write(folder / f"{number}.csv", "".join(",".join(row) + "\n" for row in rows).encode())


def show_demo(cfg: Config, device: Device) -> None:
    """Ask about a table that was held out."""
    cfg.table = cfg.csv_dir / min(held_out((path.name for path in table_files(cfg.csv_dir)), 0.01))
    header, *rows = read_table(cfg.table, cfg).rows
    cfg.ask, cfg.checkpoint = f"Vuga {header[2].text} ya {rows[2][0].text}.", None
    print(cfg.table.read_text() + cfg.ask)
    use_model(cfg, device)


@common.user_errors("--batch-size (and raise --accumulation-steps), --max-seq-len or --qa-batch-size")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    if cfg.check_tables:
        for table in read_tables(table_files(cfg.check_tables), cfg):
            print(json.dumps(table.facts, ensure_ascii=False))
        return
    if cfg.gpus > 1 and "RANK" not in os.environ and (gpus := min(cfg.gpus, torch.cuda.device_count())) > 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        os.execv(sys.executable, [*launcher, __file__, *(sys.argv[1:] if argv is None else argv)])
    device = Device(cfg)
    if cfg.made_up:
        note("the demo's tables, and their numbers, are made up")
        cfg.csv_dir, _ = common.cached(cfg, [], "demo", make_demo_tables)
    if cfg.ask is not None or cfg.score_qa is not None:
        return use_model(cfg, device)
    if cfg.resume_checkpoint:
        check_resume_checkpoint(cfg)
        cfg.resume = True
    if cfg.finetune_qa is None:
        with Run(cfg, device, shown=["tabulm_model*.pt"], starts_from=[cfg.exploratory_model_load]) as run:
            train(cfg, device, run)
        if not cfg.demo or run.stopping:
            return
        cfg.stop_at = 0  # the demo goes on to tune
    tuning = Config(**vars(cfg) | {"out": cfg.out / "qa", "checkpoint": None})
    pretrained = find_pretrained(cfg)
    device = Device(tuning)  # seeds again, so that it makes no difference which process pre-trained
    with Run(tuning, device, shown=["tabulm_qa.pt"]) as run:
        finetune(tuning, device, run, pretrained)
    if cfg.made_up and RANK == 0 and not run.stopping:
        show_demo(cfg, device)


if __name__ == "__main__":
    main()
