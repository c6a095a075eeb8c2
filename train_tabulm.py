"""Train TabuLM, a morphology-aware language model of tables, and teach it to answer questions about them.

    python train_tabulm.py --demo
    python train_tabulm.py --check-tables tables/
    python train_tabulm.py --csv-dir tables/ --preset laptop
    python train_tabulm.py --csv-dir tables/ --preset laptop --finetune-qa
    python train_tabulm.py --table tables/census.csv --ask "Vuga Abaturage ya Gasabo."

Tier 1 encodes each word's morphemes, and tier 2 the flattened table. The manual is docs/tabulm.md.

The core is pre-training: settings, data, masking, model and losses, optimizer, evaluation, checkpoint, training loop.
The extras follow the banner: questions, tuning for them, using the model, vocabularies, reading tables,
CPU accelerators, the demo's tables, main.
"""

# Shapes: B sequences, T positions, N positions of a whole batch, U distinct words, C width, H heads, D head width,
# V vocabulary, X the fields of a position (POS, STEM, ...), Q cells, L losses, O offsets

import contextlib
import csv
import functools
import glob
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

# ---- Settings ----

SMALL: Json = dict(
    morpho_dim=32,
    morpho_tr_nhead=2,
    morpho_tr_nlayers=1,
    morpho_tr_dim_feedforward=64,
    morpho_tr_dropout=0.0,
    stem_dim=32,
    seq_tr_nhead=4,
    seq_tr_dropout=0.0,
    use_afsets=True,
    max_seq_len=128,
    max_cell_tokens=6,
    batch_size=16,
    accumulation_steps=1,
    tab_init=6.0,
    qa_layers=0,
    qa_match=True,
    qa_rank=True,
    qa_batch_size=8,
    qa_rows=10,
    qa_lr=1e-3,
    qa_warmup=30,
    qa_epochs=1,
)
LAPTOP = dict(
    seq_tr_nlayers=3,
    seq_tr_dim_feedforward=256,
    bpe_size=4000,
    num_iters=1500,
    warmup_iter=50,
    peak_lr=1e-2,
    qa_questions=8000,
    log_every=50,
)
DEMO = dict(
    seq_tr_nlayers=2,
    seq_tr_dim_feedforward=128,
    num_iters=60,
    warmup_iter=5,
    peak_lr=2e-2,
    batch_size=8,
    qa_questions=3200,
    qa_rows=5,
    log_every=20,
)
PRESETS = {"laptop": SMALL | LAPTOP, "demo": SMALL | DEMO}
# Each ablation's flag, and its tag in the checkpoint's name.
ABLATIONS = {"no_mcr": "_noMCR", "no_ctp": "_noCTP", "no_tabular_emb": "_noTabEmb", "no_bias": "_noBias"}
# The flags that change what the model computes. List a new one here: it is then checked on a resume, saved with the
# model, and inherited by a run that starts from this one.
SHAPE = (
    *"max_seq_len max_cell_tokens pos stem use_afsets afset_dict_size use_affix_bow use_morpho_encoder".split(),
    *"morpho_dim morpho_tr_nhead morpho_tr_nlayers morpho_tr_dim_feedforward".split(),
    *"stem_dim seq_tr_nhead seq_tr_nlayers seq_tr_dim_feedforward".split(),
    *"use_tupe_rel use_pos_aware_rel layernorm_epsilon morphology".split(),
    *ABLATIONS,
)
# A masked word's stem, its set of affixes, and its affixes; masked cell recovery; and column type prediction.
LOSSES = ("stem", "afset", "affix", "mcr", "ctp")
MAX_MIB = 256  # of a table's file
MAX_CELLS = 5_000_000
WINDOW_ROWS = 64
WINDOW_COLUMNS = 24
MAX_AFFIXES = 8  # of a word
QA_WINDOWS = 16  # that a training question sees of a long table


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(__file__, __doc__, PRESETS)
    add = flags.add
    add("--gpus -g", 1, "relaunch under torchrun on this many GPUs, if there are; 0 is the CPU")
    common.PER_PROCESS.add("gpus")
    add("--resume-checkpoint", None, "continue from this checkpoint file", Path)
    add("--exploratory-model-load --init-from", None, "start from this run's weights, sizes and vocabularies", Path)
    add("--save-every", 50, "loops (passes over at most --number-of-load-batches) between checkpoints", low=1)
    flags.group("tables")
    add("--csv-dir --data", None, "a folder of .csv and .tsv (default: $TABULM_CSV_DIR, else HOME/data/tables)", Path)
    add("--glob", None, "read these files of the folder, such as '**/*.csv'; repeatable", action="append")
    add("--home-path", Path("./"), "the HOME of that default")
    add("--check-tables", None, "show how this file, or each in this folder, is read, and exit", Path)
    add("--delimiter", None, "the character between cells, or 'tab' (default: detected)")
    add("--skip-rows", None, "lines above the header (default: detected)", int)
    add("--val-frac", 0.1, "the fraction of the tables that is held out", high=1)
    add("--val-batches", 20, "batches in a validation; 0 is all")
    add("--eval-every", 500, "optimizer steps between validations", low=1)
    add("--max-seq-len", 512, "positions in a window", low=32)
    add("--max-cell-tokens", 63, "a longer cell is cut, as is one over an eighth of a window", low=1)
    flags.model_flags.clear()  # other tables may need other values, so using a model does not take these from its run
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
    add("--morpho-tr-nhead", 4, "tier 1's heads", low=1)
    add("--morpho-tr-nlayers", 4, "tier 1's layers", low=1)
    add("--morpho-tr-dim-feedforward", 512, "the width of tier 1's MLP", low=1)
    add("--stem-dim", 256, "the width that the stem adds to tier 1's output", low=2)
    add("--seq-tr-nhead", 8, "tier 2's heads", low=1)
    add("--seq-tr-nlayers", 12, "tier 2's layers", low=1)
    add("--seq-tr-dim-feedforward", 3072, "the width of tier 2's MLP", low=1)
    add("--use-tupe-rel", False, "an attention bias for the distance")
    add("--use-pos-aware-rel", True, "an attention bias for near pairs of parts of speech")
    add("--layernorm-epsilon", 1e-6, "in the prediction heads")
    add("--tab-init", 0.0, "a third of the heads start with this bias for their row, a third for their column")
    add("--no-mcr", False, "ablation: mask and recover no cells")
    add("--no-ctp", False, "ablation: mask and predict no column types")
    add("--no-tabular-emb", False, "ablation: no row, column and type embeddings")
    add("--no-bias", False, "ablation: no attention bias for rows, columns and the header")
    model_flags = set(flags.model_flags)  # tuning takes these from pre-training, and has its own values for the rest
    flags.group("pre-training")
    add("--num-iters --steps", 200000, "optimizer steps; 0 saves an untrained model")
    add("--batch-size", 20, "sequences in a batch", low=1)
    add("--accumulation-steps --grad-accum", 128, "batches in an optimizer step, on each rank", low=1)
    add("--number-of-load-batches", 384, "at most this many batches in a loop", low=1)
    add("--peak-lr --lr", 4e-4, "LAMB's peak learning rate")
    add("--warmup-iter --warmup", 2000, "steps over which the learning rate rises")
    add("--wd --weight-decay", 0.01, "weight decay")
    add("--morpho-tr-dropout", 0.1, "tier 1's dropout, in tuning too", high=1)
    add("--seq-tr-dropout", 0.1, "tier 2's dropout, in tuning too", high=1)
    flags.group("tuning for questions")
    optional_file: Json = dict(kind=os.path.expanduser, nargs="?", const="", metavar="FILE")
    add("--finetune-qa", None, "tune the model in --out on these questions, or on template ones", **optional_file)
    add("--qa-questions", 2000, "template questions in each epoch", low=1)
    add("--qa-rows", 0, "a template question is trained on at most this many random rows of its table; 0 is all")
    add("--qa-epochs", 20, "passes over the questions", low=1)
    add("--qa-batch-size", 1, "questions in an optimizer step, on each rank", low=1)
    add("--qa-lr", 2e-5, "AdamW's learning rate")
    add("--qa-warmup", 0, "steps over which it rises, to fall linearly after; 0 keeps it constant")
    add("--qa-layers", 4, "top layers that are tuned; 0 is the whole model")
    add("--qa-match", False, "tell each cell whether the question names it, and the question's other words")
    add("--qa-rank", False, "tell each number its rank in its column")
    flags.group("using the model")
    add("--ask", None, "print the cell of --table that answers this", metavar="QUESTION")
    add("--table", None, "the table to --ask about", Path)
    add("--score-qa", None, "score the tuned model on these questions, or on template ones", **optional_file)
    add("--score", None, "print the pre-trained model's losses on this table or folder, as JSON", Path)
    add("--export", None, "write the models, without their optimizers, to this new folder", Path)
    flags.model_flags = model_flags

    words = list(sys.argv[1:] if argv is None else argv)
    cfg = flags.parse(words)
    if cfg.finetune_qa is not None:  # a tuning is a run of its own, in the qa folder of the pre-training's
        out = cfg.out if "finetune_qa" in cfg.typed else cfg.out.parent
        if not cfg.continue_run or common.saves(out / "qa"):
            cfg = flags.parse([*words, "--continue" if cfg.continue_run else "--out", str(out / "qa")])
        cfg.out = out
    derive_settings(cfg)
    return cfg


def derive_settings(cfg: Config) -> None:
    from_home = "home_path" in cfg.given and not os.environ.get("TABULM_CSV_DIR")
    cfg.made_up = cfg.demo and "csv_dir" not in cfg.given and not from_home
    if not cfg.csv_dir:
        default_dir = cfg.home_path / "data" / "tables"
        cfg.csv_dir = Path(os.environ.get("TABULM_CSV_DIR") or default_dir).expanduser()
    if cfg.gpus == 0:
        cfg.device = "cpu"
    if cfg.resume_checkpoint:
        cfg.resume = True
    if cfg.delimiter in ("tab", "\\t"):
        cfg.delimiter = "\t"
    if cfg.delimiter is not None and (len(cfg.delimiter) != 1 or cfg.delimiter in '"\\\n\r'):
        raise UserError(f"--delimiter {cfg.delimiter}: give one character, or 'tab'")
    if (cfg.ask is None) != (cfg.table is None):
        raise UserError("--ask and --table go together; give both")
    for name, width in (("morpho", cfg.morpho_dim), ("seq", model_width(cfg))):
        heads = getattr(cfg, f"{name}_tr_nhead")
        if width % heads:
            raise UserError(f"--{name}-tr-nhead {heads} does not divide that tier's width, {width}; give one that does")


def resolve_settings(cfg: Config, saved: Json, continued: Path | None) -> None:
    """Take the sizes of the model that the run began from. After this, the settings never change."""
    saved_settings = saved.get("settings", {})
    sizes = {name: value for name, value in saved_settings.items() if name in SHAPE}
    if not continued:  # a new run may ablate other parts than its starting model did
        sizes = {name: value for name, value in sizes.items() if name not in ABLATIONS}
    if cfg.exploratory_model_load or saved.get("warm_start"):
        common.inherit(cfg, sizes, continued or cfg.exploratory_model_load)
    for name, value in sizes.items():
        if getattr(cfg, name) != value:
            raise UserError(f"{continued}: cannot resume: {name} was {value}, is {getattr(cfg, name)}; undo that")


def model_width(cfg: Config) -> int:
    """Tier 2's width: tier 1's output for each of a word's slots, and the stem's own embedding."""
    slots = cfg.pos + cfg.stem + cfg.use_afsets + cfg.use_affix_bow if cfg.use_morpho_encoder else 0
    return slots * cfg.morpho_dim + cfg.stem_dim


# ---- Data: a table as a sequence of positions ----
# A table is flattened as: <CLS> [TAB] [CEL] header words [CEL] ... [ROW] [CEL] cell words [CEL] ...
# Each position is a row of integers. Its first fields describe its word:
POS = 0  # the part of speech
STEM = 1
AFSET = 2  # the word's set of affixes, as one id
AFFIXES = slice(3, 3 + MAX_AFFIXES)  # each affix's id, then zeros
WORD = slice(0, AFFIXES.stop)  # all of those
WORD_IDS = slice(0, AFFIXES.start)  # POS, STEM and AFSET
# The next ones describe its cell:
ROW = WORD.stop  # 1 for the header; 0 outside the cells
COLUMN = ROW + 1  # from 1
TYPE = ROW + 2  # an index into TYPES
NULL = ROW + 3  # 1 if the cell is empty, N/A or the like
MATCH = ROW + 4  # only for questions: see `mark_names`
RANKING = ROW + 5  # only for questions: see `mark_ranks`
FIELDS = ROW + 6
# `mask` appends the targets:
TRUE_STEM = FIELDS + STEM
TRUE_AFSET = FIELDS + AFSET
TRUE_AFFIXES = slice(FIELDS + AFFIXES.start, FIELDS + AFFIXES.stop)
IS_WORD = TRUE_AFFIXES.stop  # 1 if the stem, afset and affix losses score this position
IS_CELL = IS_WORD + 1  # 1 if the mcr loss does
LABEL = IS_WORD + 2  # for the ctp loss: the column's type, where 1 is NUMERIC; 0 if there is none

SPECIALS = ["<PAD>", "<UNK>", "<CLS>", "<SEP>", "<MSK>", "[TAB]", "[ROW]", "[CEL]", "[EMPTY]"]  # as POS and as stem
PAD, UNK, CLS, SEP, MSK, TAB, NEW_ROW, CEL, EMPTY = range(len(SPECIALS))
NO_AFFIXES = 1  # the affix set of plain words, of markers, and of rare sets
TYPES = ("NONE", "HEADER", "NUMERIC", "TEXT", "CATEGORICAL", "DATE")
HEADER, NUMERIC, TEXT, CATEGORICAL, DATE = range(1, 6)
NULLS = {"", "-", "–", "na", "n/a", "null", "none"}


class Cell(NamedTuple):
    text: str  # as written
    plain: str  # what the model reads: lower case, with numbers and dates in one spelling
    type: int
    value: float | None = None


@dataclass
class Table:
    name: str
    rows: list[list[Cell]]  # the header first
    facts: Json  # how it was read; --check-tables prints this


EncodedCells = list[list[np.ndarray]]  # each cell's positions, by row and column
Place = tuple[int, int]  # a cell's row (the header is 0) and column


def marker(special: int) -> list[int]:
    """The position of one of the SPECIALS."""
    return [special, special, NO_AFFIXES] + [0] * (FIELDS - 3)


def cell_limit(cfg: Config) -> int:
    return min(cfg.max_cell_tokens, cfg.max_seq_len // 8 - 1)


def encode_cells(rows: list[list[Cell]], vocab: "Vocabulary", cfg: Config) -> tuple[EncodedCells, int]:
    """Each cell's positions, [CEL] first; and how many cells were cut."""
    limit = cell_limit(cfg)
    cuts = 0
    encoded: EncodedCells = []
    for row in rows:
        encoded.append([])
        for cell in row:
            positions, cut = vocab.encode(cell.plain, limit)
            content = positions or [marker(EMPTY)]
            cell_TX = np.array([marker(CEL), *content], np.int32)
            cell_TX[:, TYPE] = cell.type
            cell_TX[:, NULL] = cell.plain in NULLS
            encoded[-1].append(cell_TX)
            cuts += cut
    return encoded, cuts


def group_columns(needs: np.ndarray, room: int) -> list[list[int]]:
    """Split a wide table by columns. The first column comes again in every group, since it names the rows."""
    groups = [[0]]
    for column in range(1, len(needs)):
        needed = needs[groups[-1]].sum() + needs[column]
        if len(groups[-1]) == WINDOW_COLUMNS or needed > room:
            groups.append([0])
        groups[-1].append(column)
    return groups


def windows(cells: EncodedCells, start: list[list[int]], limit: int) -> Iterator[tuple[np.ndarray, list[Place]]]:
    """Sequences that cover the table, each with its cells' places. Each has `start`, the header, and whole rows."""
    lengths = np.array([[len(cell) for cell in row] for row in cells])
    room = limit - len(start)
    needs = lengths[0] + lengths[1:].max(0)  # a column's header and its longest cell must fit, beside two markers
    for columns in group_columns(needs, room - 2):
        row_ends = np.cumsum(lengths[:, columns].sum(1) + 1)
        first = 1
        while first < len(cells):
            last_position = row_ends[first - 1] + room - row_ends[0]
            fitting = int(np.searchsorted(row_ends, last_position, "right"))
            rows = [0, *range(first, min(fitting, first + WINDOW_ROWS))]
            first = rows[-1] + 1
            parts: list = [start]
            for row in rows:
                parts.append([marker(NEW_ROW if row else TAB)])
                parts += [cells[row][column] for column in columns]
            sequence_TX = np.concatenate(parts, dtype=np.int32)
            cell_number_T = np.cumsum(sequence_TX[:, STEM] == CEL) - 1
            in_cell_T = sequence_TX[:, TYPE] > 0
            sequence_TX[:, ROW] = (cell_number_T // len(columns) + 1) * in_cell_T
            sequence_TX[:, COLUMN] = (cell_number_T % len(columns) + 1) * in_cell_T
            yield sequence_TX, list(itertools.product(rows, columns))


def held_out(names: Iterable[str], fraction: float) -> set[str]:
    """The first tables by a hash of the name, so that pre-training and tuning hold out the same ones."""
    ordered = sorted(set(names), key=lambda name: (zlib.crc32(Path(name).stem.encode(errors="replace")), name))
    wanted = math.ceil(fraction * len(ordered))
    return set(ordered[: min(wanted, len(ordered) - 1)])


def encode_tables(cfg: Config, vocabulary: Json | None) -> tuple[Path, Json]:
    """The cached folder of every table's windows, and facts about them. The training tables may give the vocabulary."""
    files = table_files(cfg.csv_dir, cfg.glob)

    def build(folder: Path) -> Json:
        readable = {table.name: Path(table.facts["file"]) for table in read_tables(files, cfg)}
        val_names = held_out(readable, cfg.val_frac)
        train_files = [path for name, path in readable.items() if name not in val_names]
        vocab = Vocabulary(vocabulary) if vocabulary else Vocabulary.learn(count_words(train_files, cfg), cfg)
        spans: Json = {"train": [], "val": []}
        cuts = 0
        end = 0
        with (folder / "windows.bin").open("wb") as file:
            for table in read_tables(list(readable.values()), cfg):
                cells, cut = encode_cells(table.rows, vocab, cfg)
                cuts += cut
                for sequence_TX, _ in windows(cells, [marker(CLS)], cfg.max_seq_len):
                    file.write(sequence_TX.data)
                    spans["val" if table.name in val_names else "train"].append((end, end + len(sequence_TX)))
                    end += len(sequence_TX)
        if cuts:
            limit = f"{cell_limit(cfg)} tokens, of which each digit takes one"
            note(f"{cuts:,} long cell(s) are cut to {limit}; --max-cell-tokens and --max-seq-len set that")
        np.savez(folder / "spans.npz", **spans)
        common.write(folder / "vocabulary.json", vocab.data)
        crc = common.checksum(folder / "windows.bin")
        return {"trained_on": sorted(readable.keys() - val_names), "held_out": len(val_names), "checksum": crc}

    lexicon = lexicon_files(cfg.lexicon) if cfg.lexicon and not vocabulary else []
    settings = "glob delimiter skip_rows val_frac max_seq_len max_cell_tokens morphology bpe_size afset_dict_size"
    chosen = [getattr(cfg, name) for name in settings.split()]
    slot = cfg.csv_dir.resolve(), chosen, lexicon, vocabulary
    return common.cached(cfg, files + lexicon, vocabulary, build, slot)


class Corpus:
    """Every window of every table, memory-mapped. `train` and `val` have each window's start and end."""

    def __init__(self, cfg: Config, vocabulary: Json | None) -> None:
        folder, self.facts = encode_tables(cfg, vocabulary)
        self.vocab = Vocabulary(common.load(folder / "vocabulary.json"))
        self.positions_NX = np.memmap(folder / "windows.bin", np.int32, "r").reshape(-1, FIELDS)
        with np.load(folder / "spans.npz") as spans:
            self.train = spans["train"]
            self.val = spans["val"]

    def masked(self, spans: np.ndarray, seed: Sequence[int], cfg: Config) -> list[np.ndarray]:
        """These windows, masked. A window's masks follow from the seed and its start, so a resume draws them again."""
        return [
            mask(self.positions_NX[start:end], np.random.default_rng([*seed, start]), self.vocab.sizes, cfg)
            for start, end in spans
        ]


def load_data(cfg: Config, run: Run, saved: Json) -> Corpus:
    """The corpus. A run that starts from a checkpoint keeps that checkpoint's vocabulary."""
    inherited = cfg.exploratory_model_load or saved.get("warm_start") or saved.get("own_vocabulary")
    corpus = Corpus(cfg, saved["vocabulary"] if inherited else None)
    affected = bool(run.resumed) and run.state.get("reader", 1) < READER and read_differently(cfg)
    if saved and saved["vocabulary"] != corpus.vocab.data:
        if not affected:
            raise UserError(
                f"{run.out}: cannot resume: the data or its vocabulary changed; undo that, or use another --out"
            )
        corpus = Corpus(cfg, saved["vocabulary"])
        saved["own_vocabulary"] = True
    data = f"checksum {corpus.facts['checksum']:x}, with {len(corpus.val):,} windows held out"
    run.check_data(READER, affected, data=data)
    return corpus


# ---- Data: masking and batching ----


def mask(true_TX: np.ndarray, rng: np.random.Generator, sizes: dict[str, int], cfg: Config) -> np.ndarray:
    """One window's input fields, followed by its targets: the true word, IS_WORD, IS_CELL and LABEL."""
    T = len(true_TX)
    row_T = true_TX[:, ROW]
    column_T = true_TX[:, COLUMN]
    opens_cell_T = true_TX[:, STEM] == CEL
    is_content_T = (row_T > 0) & ~opens_cell_T
    cell_T = np.cumsum(opens_cell_T) - 1
    cells = int(opens_cell_T.sum())

    # Everything is drawn whatever the flags say, so that an ablation does not change the other masks.
    column_drawn = rng.random(WINDOW_COLUMNS + 1) < 0.5
    cell_priority = rng.random(cells)
    pick_T, how_T, keep_affixes_T = rng.random((3, T))
    lowest_ids = [len(SPECIALS), len(SPECIALS), NO_AFFIXES]
    vocab_sizes = [sizes["pos"], sizes["stem"], sizes["afset"]]
    random_ids_T3 = rng.integers(lowest_ids, vocab_sizes, (T, 3))

    # ctp: half of the columns hide their header and their types, and are asked for their commonest type.
    votes = np.zeros((WINDOW_COLUMNS + 1, 4), int)
    voters_T = opens_cell_T & (row_T > 1) & (true_TX[:, NULL] == 0)
    np.add.at(votes, (column_T[voters_T], true_TX[voters_T, TYPE] - NUMERIC), 1)
    in_hidden_column_T = (column_drawn & votes.any(1) & (not cfg.no_ctp))[column_T]
    in_hidden_header_T = in_hidden_column_T & (row_T == 1)
    label_T = np.where(in_hidden_header_T & opens_cell_T, votes.argmax(1)[column_T] + 1, 0)

    # mcr: 15% of the cells are hidden whole.
    cell_priority[cell_T[in_hidden_header_T]] = 2  # so these come last
    hidden_count = 0 if cfg.no_mcr else max(1, int(0.15 * cells))
    hidden_cells = np.argsort(cell_priority)[:hidden_count]
    in_hidden_cell_T = np.isin(cell_T, hidden_cells) & (row_T > 0)
    hidden_T = (in_hidden_cell_T | in_hidden_header_T) & is_content_T

    # As in BERT, 15% of the other words are scored: 80% of those are masked, 10% swapped, and 10% left.
    scored_T = is_content_T & ~hidden_T & (true_TX[:, STEM] != EMPTY) & (pick_T < 0.15)
    masked_T = scored_T & (how_T < 0.8)
    swapped_T = scored_T & (how_T >= 0.8) & (how_T < 0.9)

    x_TX = np.array(true_TX)
    x_TX[hidden_T | masked_T, WORD_IDS] = MSK, MSK, NO_AFFIXES
    x_TX[swapped_T, WORD_IDS] = random_ids_T3[swapped_T]
    x_TX[hidden_T | swapped_T | (masked_T & (keep_affixes_T >= 0.3)), AFFIXES] = 0
    x_TX[in_hidden_cell_T | (in_hidden_column_T & (row_T > 1)), TYPE] = 0
    x_TX[:, NULL] = 0
    return np.column_stack([x_TX, true_TX[:, WORD], scored_T, in_hidden_cell_T & is_content_T, label_T])


Groups = list[tuple[int, int]]  # each group's count of sequences, and their length


class Batch:
    """Sequences laid end to end. Attention runs on groups of one length; tier 1 runs once for each distinct word."""

    def __init__(self, sequences: list[np.ndarray], device: Device) -> None:
        longest = max(map(len, sequences))
        lengths = [longest] * len(sequences)  # a GPU gains from having one group
        if device.type == "cpu":  # and a CPU from having little padding
            lengths = [min(longest, math.ceil(len(sequence) / 8) * 8) for sequence in sequences]
        by_length = sorted(Counter(lengths).items())
        self.groups: Groups = [(count, T) for T, count in by_length]
        self.starts = np.zeros(len(sequences), int)  # of each sequence; the shortest come first
        shortest_first = np.argsort(lengths, kind="stable")
        self.starts[shortest_first] = np.cumsum([0, *sorted(lengths)])[:-1]
        self.host_NX = np.zeros((sum(lengths), sequences[0].shape[1]), np.int64)  # `x` is this, on the device
        for start, sequence_TX in zip(self.starts, sequences, strict=True):
            self.host_NX[start : start + len(sequence_TX)] = sequence_TX
        self.put = device.put
        self.x_NX = device.put(self.host_NX)

        # The distinct words, those with the fewest affixes first. Comparing rows as bytes is the fast way to find them.
        affix_count_N = (self.host_NX[:, AFFIXES] > 0).sum(1)
        keys_NX = np.column_stack([affix_count_N, self.host_NX[:, WORD]])
        keys_N = keys_NX.view(f"V{keys_NX[0].nbytes}")[:, 0]
        _, first_U, word_N = np.unique(keys_N, return_index=True, return_inverse=True)
        self.words_UX = device.put(self.host_NX[first_U])
        self.word_N = device.put(word_N)  # which of them each position has
        counts = np.bincount(affix_count_N[first_U])
        self.word_groups = [(int(count), affixes) for affixes, count in enumerate(counts) if count]

    def where(self, chosen_N: np.ndarray, states_NC: Tensor) -> tuple[Tensor, Tensor]:
        """The states and fields of the chosen positions. They are found on the host, so that a GPU never waits."""
        index = self.put(np.flatnonzero(chosen_N))
        return states_NC.index_select(0, index), self.x_NX[index]


def micro_batches(cfg: Config, corpus: Corpus, loop: int, done: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """For ever: the loop's number, how many of its windows are used so far, and the batch's windows."""
    while True:
        order = np.random.default_rng([cfg.seed, loop]).permutation(len(corpus.train))
        order = order[: cfg.number_of_load_batches * cfg.batch_size]
        for first in range(done, len(order), cfg.batch_size):
            yield loop, first + cfg.batch_size, corpus.train[order[first : first + cfg.batch_size]]
        loop += 1
        done = 0


class Step(NamedTuple):
    """One optimizer step's data."""

    batches: list[Batch]  # this rank's
    loop: int  # the data position once the step is taken
    done: int


def step_batches(cfg: Config, corpus: Corpus, device: Device, loop: int, done: int) -> Iterator[Step]:
    """The data of each remaining step, which may run on across loops. The ranks take the batches in turn."""
    stream = micro_batches(cfg, corpus, loop, done)
    while True:
        drawn = list(itertools.islice(stream, cfg.accumulation_steps * WORLD))
        own = drawn[RANK::WORLD]
        masked = [corpus.masked(spans, [cfg.seed, number], cfg) for number, _, spans in own]
        loop, done, _ = drawn[-1]
        yield Step([Batch(sequences, device) for sequences in masked], loop, done)


# ---- Model and losses ----

NEAR = 5  # the bias for pairs of parts of speech reaches this many positions each way


class Layer(nn.Module):
    """A post-norm transformer layer, for both tiers, on sequences laid end to end. `rate` is its dropout."""

    def __init__(self, C: int, heads: int, hidden: int, rate: float) -> None:
        super().__init__()
        self.heads = heads
        self.rate = rate
        self.qkv = nn.Linear(C, 3 * C)
        self.out = nn.Linear(C, C)
        self.norm1 = nn.LayerNorm(C)
        self.up = nn.Linear(C, hidden)
        self.down = nn.Linear(hidden, C)
        self.norm2 = nn.LayerNorm(C)
        # Without CUDA, `accelerate` swaps in faster equivalents of these two.
        self.dropout_fn: Callable[..., Tensor] = F.dropout
        self.attention_fn: Callable[..., Tensor] = F.scaled_dot_product_attention

    def attend(self, qkv_NC: Tensor, B: int, T: int, bias_BHTT: Tensor | None, rate: float) -> Tensor:
        qkv_BT3HD = qkv_NC.view(B, T, 3, self.heads, -1)
        q_BHTD, k_BHTD, v_BHTD = qkv_BT3HD.permute(2, 0, 3, 1, 4)
        mixed_BHTD = self.attention_fn(q_BHTD, k_BHTD, v_BHTD, bias_BHTT, rate)
        return mixed_BHTD.transpose(1, 2).reshape(B * T, -1)

    def forward(
        self, x_NC: Tensor, groups: Groups, biases: Sequence[Tensor | None], wanted: Tensor | None = None
    ) -> Tensor:
        """The new states: of every position, or of those that are `wanted`."""
        p = self.rate if self.training else 0.0
        parts = self.qkv(x_NC).split([B * T for B, T in groups])
        each_group = zip(parts, groups, biases, strict=True)
        mixed = [self.attend(part, B, T, bias, p) for part, (B, T), bias in each_group]
        mixed_NC = torch.cat(mixed)
        if wanted is not None:
            x_NC = x_NC.index_select(0, wanted)
            mixed_NC = mixed_NC.index_select(0, wanted)
        x_NC = self.norm1(x_NC + self.dropout_fn(self.out(mixed_NC), p))
        hidden = self.dropout_fn(F.gelu(self.up(x_NC)), p)
        return self.norm2(x_NC + self.dropout_fn(self.down(hidden), p))


def tier(cfg: Config, name: str, C: int) -> nn.ModuleList:
    """The layers of tier 1 (`name` is morpho) or tier 2 (seq)."""
    flags = vars(cfg)
    return nn.ModuleList(
        Layer(C, flags[f"{name}_tr_nhead"], flags[f"{name}_tr_dim_feedforward"], flags[f"{name}_tr_dropout"])
        for _ in range(flags[f"{name}_tr_nlayers"])
    )


class TiedHead(nn.Module):
    """BERT's prediction head: its output matrix is an embedding table."""

    def __init__(self, C: int, table: nn.Embedding, eps: float) -> None:
        super().__init__()
        V, width = table.weight.shape
        self.body = nn.Sequential(
            nn.Linear(C, width),
            nn.GELU(),
            nn.LayerNorm(width, eps),
        )
        self.bias = nn.Parameter(torch.zeros(V))

    def forward(self, states_NC: Tensor, table: nn.Embedding) -> Tensor:
        return F.linear(self.body(states_NC), table.weight, self.bias).float()


def distance_buckets(T: int) -> Tensor:
    """TUPE's bucket of each (query, key): exact when near, logarithmic when far, and two of their own for <CLS>."""
    offset_TT = torch.arange(T) - torch.arange(T)[:, None]
    edges = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])
    bucket_TT = torch.bucketize(offset_TT.abs(), edges, right=True) + 16 * (offset_TT > 0)
    bucket_TT[:, 0] = 32
    bucket_TT[0] = 16
    return bucket_TT


def embedding(rows: int, C: int) -> nn.Embedding:
    return nn.Embedding(rows, C, padding_idx=PAD)


class TabuLM(nn.Module):
    """Both tiers and all the heads. Every part is made whatever the ablations say, so the others start the same."""

    def __init__(self, cfg: Config, sizes: dict[str, int]) -> None:
        super().__init__()
        self.cfg = cfg
        C = model_width(cfg)
        H = cfg.seq_tr_nhead

        # A word's slots, for tier 1; and its stem, row, column and type, for tier 2.
        self.slot_fields = [POS] * cfg.pos + [STEM] * cfg.stem
        slot_sizes = [sizes["pos"]] * cfg.pos + [sizes["stem"]] * cfg.stem
        self.slots = nn.ModuleList(embedding(size, cfg.morpho_dim) for size in slot_sizes)
        self.afsets = embedding(sizes["afset"], cfg.morpho_dim)
        self.affixes = embedding(sizes["affix"], cfg.morpho_dim)
        self.stems = embedding(sizes["stem"], cfg.stem_dim)
        self.rows = embedding(130, C)
        self.columns = embedding(66, C)
        self.types = embedding(7, C)
        self.tier1 = tier(cfg, "morpho", cfg.morpho_dim)
        self.tier2 = tier(cfg, "seq", C)

        # Tier 2's attention biases: for absolute positions, distances, pairs of parts of speech, and the table.
        self.positions = nn.Embedding(cfg.max_seq_len + 1, C)
        self.position_norm = nn.LayerNorm(C)
        self.position_u = nn.Linear(C, C)
        self.position_v = nn.Linear(C, C)
        self.rel_bias = nn.Embedding(33, H)
        self.buckets_TT = nn.Buffer(distance_buckets(cfg.max_seq_len), persistent=False)
        self.tags = sizes["pos"]
        self.pos_bias = nn.Embedding(self.tags**2 * (2 * NEAR + 1), H)
        head_kinds_H = torch.arange(H) % 3
        favoured_3H = head_kinds_H == torch.tensor([[0], [1], [-1]])  # same row, same column, header
        self.tab_bias = nn.Parameter(cfg.tab_init * favoured_3H.flatten())

        self.stem_head = TiedHead(C, self.stems, cfg.layernorm_epsilon)
        self.afset_head = TiedHead(C, self.afsets, cfg.layernorm_epsilon)
        self.affix_head = TiedHead(C, self.affixes, cfg.layernorm_epsilon)
        half = C // 2
        self.type_head = nn.Sequential(
            nn.Linear(C, half),
            nn.GELU(),
            nn.LayerNorm(half, 1e-6),
            nn.Linear(half, 4),
        )
        self.qa_head = nn.Linear(C, 1)  # these two are trained only in tuning for questions
        self.qa_features = nn.Linear(7, C, bias=False)

        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                module.weight.data[PAD] = 0
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        # A part that is added here, after the loop, leaves the others' initial values as they were.

    def encode_words(self, batch: Batch) -> Tensor:
        """Tier 1's output for each distinct word. Words are grouped by their affix count, so nothing is padded."""
        words_UX = batch.words_UX
        each_slot = zip(self.slots, self.slot_fields, strict=True)
        slots = [table(words_UX[:, field, None]) for table, field in each_slot]
        if self.cfg.use_afsets:
            slots.append(self.afsets(words_UX[:, AFSET, None]))
        K = len(slots)
        _, most_affixes = batch.word_groups[-1]
        affixes_UAC = self.affixes(words_UX[:, AFFIXES][:, :most_affixes])
        morphemes_UTC = torch.cat([*slots, affixes_UAC], dim=1)
        morphemes_UTC = F.pad(morphemes_UTC, (0, 0, 0, 1))  # so that a word with no slot and no affix has a position
        groups = [(count, max(1, K + affixes)) for count, affixes in batch.word_groups]
        parts = morphemes_UTC.split([count for count, _ in groups])
        trimmed = [part[:, :T].flatten(0, 1) for part, (_, T) in zip(parts, groups, strict=True)]
        x_NC = torch.cat(trimmed)
        for layer in self.tier1:
            x_NC = layer(x_NC, groups, [None] * len(groups))

        outputs = []
        parts = x_NC.split([count * T for count, T in groups])
        for part, (count, affixes) in zip(parts, batch.word_groups, strict=True):
            states_UTC = part.view(count, -1, part.shape[1])
            bag = [states_UTC[:, K : K + affixes].sum(1)] if self.cfg.use_affix_bow else []
            slots_UC = states_UTC[:, :K].flatten(1)
            outputs.append(torch.cat([slots_UC, *bag], dim=1))
        return torch.cat(outputs)

    def position_bias(self, T: int) -> Tensor:
        """The attention biases that depend on no input, after TUPE (Ke et al., 2021)."""
        H = self.cfg.seq_tr_nhead
        positions_TC = self.position_norm(self.positions.weight[: T + 1])
        u_HTD = self.position_u(positions_TC).view(T + 1, H, -1).transpose(0, 1)
        v_HTD = self.position_v(positions_TC).view(T + 1, H, -1).transpose(0, 1)
        divisor = math.sqrt(2 * u_HTD.shape[2])
        all_HTT = (u_HTD @ v_HTD.mT).float() / divisor
        bias_HTT = all_HTT[:, 1:, 1:].clone()
        bias_HTT[:, :, 0] = all_HTT[:, 1, 1:2]  # towards <CLS>, one value for every position
        bias_HTT[:, 0] = all_HTT[:, 0, :1]  # and from it
        if self.cfg.use_tupe_rel:
            relative_TTH = self.rel_bias(self.buckets_TT[:T, :T])
            return bias_HTT + relative_TTH.permute(2, 0, 1)
        return bias_HTT

    def attention_bias(self, x_BTX: Tensor, position_HTT: Tensor) -> Tensor:
        """All of tier 2's attention biases, and the mask of the padding. Every layer uses the same."""
        B, T, _ = x_BTX.shape
        H = len(position_HTT)
        pos_BT = x_BTX[..., POS]
        padding_BT = torch.where(pos_BT == PAD, -math.inf, 0)
        bias_BHTT = position_HTT[:, :T, :T] + padding_BT[:, None, None]

        if not self.cfg.no_bias:  # each head has one learned number for each of three relations
            row_BT = x_BTX[..., ROW]
            column_BT = x_BTX[..., COLUMN]
            in_row_B1T = (row_BT > 0)[:, None]
            same_row_BTT = (row_BT[:, :, None] == row_BT[:, None]) & in_row_B1T
            in_column_B1T = (column_BT > 0)[:, None]
            same_column_BTT = (column_BT[:, :, None] == column_BT[:, None]) & in_column_B1T
            header_BTT = (row_BT == 1)[:, :, None] | (row_BT == 1)[:, None]
            relations_B3TT = torch.stack([same_row_BTT, same_column_BTT, header_BTT], dim=1).float()
            strengths_BH3 = self.tab_bias.view(3, H).T.expand(B, H, 3)
            bias_BHTT += (strengths_BH3 @ relations_B3TT.flatten(2)).view(B, H, T, T)

        if self.cfg.use_pos_aware_rel:  # computed only for the band of keys near each query
            O = 2 * NEAR + 1
            query_T1 = torch.arange(T, device=x_BTX.device)[:, None]
            offset_O = torch.arange(O, device=x_BTX.device)
            key_TO = query_T1 + offset_O - NEAR
            applies_TO = (query_T1 > 0) & (key_TO > 0) & (key_TO < T) & (offset_O != NEAR)
            key_TO = key_TO.clamp(0, T - 1)
            pair_BTO = pos_BT[:, :, None] * self.tags + pos_BT[:, key_TO]
            band_BHTO = self.pos_bias(pair_BTO * O + offset_O).permute(0, 3, 1, 2) * applies_TO
            bias_BHTT.scatter_add_(3, key_TO.expand(B, H, T, O), band_BHTO)
        return bias_BHTT

    def forward(self, batch: Batch, extra_NC: Tensor | float = 0, wanted: Tensor | None = None) -> Tensor:
        """The final states. Positions that are not `wanted` skip most of the last layer, and their states are 0."""
        x_NX = batch.x_NX
        x_NC = self.stems(x_NX[:, STEM])
        if model_width(self.cfg) > self.cfg.stem_dim:
            words_NC = self.encode_words(batch).index_select(0, batch.word_N)
            x_NC = torch.cat([words_NC, x_NC], dim=1)
        if not self.cfg.no_tabular_emb:
            row_NC = self.rows(x_NX[:, ROW])
            column_NC = self.columns(x_NX[:, COLUMN])
            type_NC = self.types(x_NX[:, TYPE])
            x_NC = x_NC + row_NC + column_NC + type_NC
        x_NC = x_NC + extra_NC

        groups = batch.groups
        position_HTT = self.position_bias(max(T for _, T in groups))
        group_sizes = [B * T for B, T in groups]
        parts = zip(x_NX.split(group_sizes), groups, strict=True)
        biases = [self.attention_bias(part.view(B, T, -1), position_HTT) for part, (B, T) in parts]
        for layer in self.tier2[:-1]:
            x_NC = layer(x_NC, groups, biases)
        final_NC = self.tier2[-1](x_NC, groups, biases, wanted)
        return final_NC if wanted is None else final_NC.new_zeros(x_NC.shape).index_copy(0, wanted, final_NC)

    def losses(self, batch: Batch) -> Tensor:
        """The LOSSES, in order. Each is a mean over its targets in the batch, and 0 if it is off or has none."""
        is_word_N = batch.host_NX[:, IS_WORD] > 0
        is_cell_N = batch.host_NX[:, IS_CELL] > 0
        has_label_N = batch.host_NX[:, LABEL] > 0
        has_affix_N = is_word_N & (batch.host_NX[:, TRUE_AFFIXES.start] > 0)
        # Only these positions get a final state. A new loss that needs others must add them here.
        states_NC = self(batch, wanted=batch.put(np.flatnonzero(is_word_N | is_cell_N | has_label_N)))
        losses = dict.fromkeys(LOSSES, states_NC[0, 0].float() * 0)  # a zero that backward() can start from

        if is_word_N.any():
            chosen_NC, x_NX = batch.where(is_word_N, states_NC)
            stem_logits_NV = self.stem_head(chosen_NC, self.stems)
            losses["stem"] = F.cross_entropy(stem_logits_NV, x_NX[:, TRUE_STEM])
            if self.cfg.use_afsets:
                afset_logits_NV = self.afset_head(chosen_NC, self.afsets)
                losses["afset"] = F.cross_entropy(afset_logits_NV, x_NX[:, TRUE_AFSET])
        if is_cell_N.any():
            chosen_NC, x_NX = batch.where(is_cell_N, states_NC)
            cell_logits_NV = self.stem_head(chosen_NC, self.stems)
            losses["mcr"] = F.cross_entropy(cell_logits_NV, x_NX[:, TRUE_STEM])
        if self.cfg.predict_affixes and has_affix_N.any():  # the target is spread evenly over the word's affixes
            chosen_NC, x_NX = batch.where(has_affix_N, states_NC)
            log_probs_NV = self.affix_head(chosen_NC, self.affixes).log_softmax(1)
            target_NV = torch.zeros_like(log_probs_NV).scatter_(1, x_NX[:, TRUE_AFFIXES], 1)
            target_NV[:, PAD].zero_()
            losses["affix"] = F.kl_div(log_probs_NV, F.normalize(target_NV, p=1), reduction="batchmean")
        if has_label_N.any():
            chosen_NC, x_NX = batch.where(has_label_N, states_NC)
            type_logits_N4 = self.type_head(chosen_NC).float()
            losses["ctp"] = F.cross_entropy(type_logits_N4, x_NX[:, LABEL] - 1)
        return torch.stack([losses[name] for name in LOSSES])

    def score_cells(self, batch: Batch) -> Tensor:
        """For questions: at each position that opens a cell, the mean score of the cell's positions."""
        x_NX = batch.x_NX
        hidden_NC = self(batch, question_inputs(self, x_NX))
        scores_N = self.qa_head(hidden_NC)[:, 0].float()
        in_cell_N = x_NX[:, ROW] > 0
        position_N = torch.arange(len(x_NX), device=x_NX.device)
        opens_cell_N = x_NX[:, STEM] == CEL
        opener_N, _ = (position_N * opens_cell_N).cummax(0)
        sums_N = torch.zeros_like(scores_N).index_add(0, opener_N, scores_N * in_cell_N)
        sizes_N = torch.zeros_like(scores_N).index_add(0, opener_N, in_cell_N.float())
        return sums_N / sizes_N.clamp(min=1)


def build_model(cfg: Config, vocab: "Vocabulary", device: Device) -> TabuLM:
    """Pre-training, tuning and answering all build the model here."""
    model = TabuLM(cfg, vocab.sizes).to(device.torch)
    if device.type != "cuda":
        accelerate(model)  # the same arithmetic, sooner; a fork may delete this
    return model


# ---- Optimizer ----


class Lamb(Optimizer):
    """LAMB (You et al., 2019) without bias correction. Vectors get no trust ratio, or zeros would stay zero."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if vectors := [p for p in params if p.ndim < 2]:
                torch._foreach_add_(vectors, self.adam_directions(vectors), alpha=-group["lr"])
            if matrices := [p for p in params if p.ndim > 1]:
                updates = self.adam_directions(matrices)
                torch._foreach_add_(updates, matrices, alpha=group["weight_decay"])
                weight_norms = torch.stack(torch._foreach_norm(matrices))
                update_norms = torch.stack(torch._foreach_norm(updates))
                trust_ratios = torch.where(
                    weight_norms * update_norms > 0, weight_norms.clamp(max=10) / update_norms, 1
                )
                torch._foreach_mul_(updates, trust_ratios.unbind())
                torch._foreach_add_(matrices, updates, alpha=-group["lr"])

    def adam_directions(self, params: list) -> list[Tensor]:
        """Update the moments, and return mean / (sqrt(square) + 1e-6). The results overwrite the gradients."""
        for p in params:
            if not self.state[p]:
                self.state[p] = {"mean": torch.zeros_like(p), "square": torch.zeros_like(p)}
        grads = [p.grad for p in params]
        means = [self.state[p]["mean"] for p in params]
        squares = [self.state[p]["square"] for p in params]
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.98)
        torch._foreach_addcmul_(squares, grads, grads, 0.02)
        torch._foreach_copy_(grads, squares)
        torch._foreach_sqrt_(grads)
        torch._foreach_add_(grads, 1e-6)
        torch._foreach_reciprocal_(grads)
        torch._foreach_mul_(grads, means)
        return grads


def make_optimizer(cfg: Config, model: TabuLM) -> Optimizer:
    return Lamb(model.parameters(), cfg.peak_lr, cfg.wd)


def learning_rate(peak: float, n: int, warmup: int, steps: int) -> float:
    """The learning rate of update n, counted from 1. As in the original, it reaches 0 only at steps + warmup."""
    if n <= warmup:
        return peak * n / warmup
    return peak * max(0, steps - (n - warmup)) / steps


# ---- Evaluation ----


@torch.no_grad()
def evaluate(cfg: Config, model: TabuLM, corpus: Corpus, batches: Iterable[np.ndarray], device: Device) -> Json:
    """The mean losses over the batches (of spans) of all ranks. The masks are the same every time."""
    sums_L = torch.zeros(len(LOSSES), device=device.torch)
    count = 0
    for spans in batches:
        with device.autocast():
            sums_L += model.losses(Batch(corpus.masked(spans, [0], cfg), device))
        count += 1
    *totals, batch_count = common.total([*sums_L.tolist(), count])
    means = {f"val_{name}": total / batch_count for name, total in zip(LOSSES, totals, strict=True)}
    return {"val_loss": sum(means.values()), **means}


def in_batches(spans: np.ndarray, size: int) -> list[np.ndarray]:
    shuffled = np.random.default_rng(0).permutation(spans)  # so that the first batches come from many tables
    return np.split(shuffled, range(size, len(spans), size))


def validate(cfg: Config, model: TabuLM, corpus: Corpus, device: Device, run: Run) -> None:
    """Log the losses on the held-out tables."""
    batches = in_batches(corpus.val, cfg.batch_size)[: cfg.val_batches or None]
    model.eval()
    with run.evaluation():
        run.log(**evaluate(cfg, model, corpus, run.shard(batches), device))
    model.train()


# ---- Checkpoint ----

PRETRAINED = "tabulm_model*.pt"


@dataclass
class TrainState:
    """What a resumed run needs beside weights, optimizer and RNG state. A new field is saved and restored too."""

    iter: int = 0  # batches so far
    loop: int = 0
    done: int = 0  # windows, in this loop
    trained_on: list[str] = field(default_factory=list)  # the tables' names
    warm_start: bool = False  # whether the sizes and the vocabulary are another run's
    own_vocabulary: bool = False  # whether the vocabulary is the run's, though today's reader would learn another


def checkpoint_name(cfg: Config) -> str:
    tags = f"_pos@{cfg.pos}_stem@{cfg.stem}_afsets@{cfg.use_afsets}@{cfg.afset_dict_size}"
    tags += "".join(tag for name, tag in ABLATIONS.items() if getattr(cfg, name))
    return PRETRAINED.replace("*", tags)


def save_checkpoint(
    cfg: Config, run: Run, corpus: Corpus, model: TabuLM, optimizer: Optimizer, state: TrainState
) -> None:
    """One file, with the original's keys and ours."""
    batches_per_loop = min(cfg.number_of_load_batches, math.ceil(len(corpus.train) / cfg.batch_size))
    schedule = dict(
        num_iters=run.step,
        start_lr=cfg.peak_lr,
        warmup_iter=cfg.warmup_iter,
        end_iter=cfg.num_iters,
    )
    checkpoint = dict(
        model_state_dict=model.state_dict(),
        optimizer_state_dict=optimizer.state_dict(),
        lr_scheduler_state_dict=schedule,
        num_loops=math.ceil(cfg.num_iters * cfg.accumulation_steps * WORLD / batches_per_loop),
        vocabulary=corpus.vocab.data,
        settings={name: getattr(cfg, name) for name in SHAPE},
        **vars(state),
    )
    run.save({checkpoint_name(cfg): checkpoint})


def read_checkpoint(source: Path | None, pattern: str = PRETRAINED) -> Json:
    return (
        common.load(common.find_model(source, pattern), "model_state_dict", "vocabulary", "settings") if source else {}
    )


def load_checkpoint(
    cfg: Config, run: Run, corpus: Corpus, model: TabuLM, optimizer: Optimizer, saved: Json
) -> TrainState:
    """Load the weights that the run starts from, if any. A continued run also gets its optimizer and state back."""
    run.check(optimizer=type(optimizer).__name__)
    state = TrainState(warm_start=bool(saved))
    if saved:
        model.load_state_dict(saved.pop("model_state_dict"))
    if run.resumed or cfg.resume_checkpoint:
        if "optimizer_state_dict" not in saved:
            raise UserError(f"{cfg.resume_checkpoint}: has no optimizer state; start from it with --init-from")
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
        run.step = saved["lr_scheduler_state_dict"]["num_iters"]
    if cfg.resume_checkpoint and not run.resumed:
        folder = common.find_model(cfg.resume_checkpoint, PRETRAINED).parent
        if (folder / "random.pt").exists():
            run.restore_random(folder)
    state.trained_on = sorted({*corpus.facts["trained_on"], *saved.get("trained_on", [])})
    return state


# ---- Training loop ----


def describe(cfg: Config, model: TabuLM, corpus: Corpus) -> None:
    note(f"{sum(p.numel() for p in model.parameters()):,} parameters; vocabularies {corpus.vocab.sizes}")
    note(f"{len(corpus.train):,} windows to train on, {len(corpus.val):,} held out ({corpus.facts['held_out']} tables)")
    windows = f"{cfg.batch_size} windows of at most {cfg.max_seq_len} positions"
    note(f"effective batch: {cfg.accumulation_steps * WORLD} x {windows}")


def train(cfg: Config, device: Device, run: Run) -> None:
    continued = run.resumed or cfg.resume_checkpoint
    saved = read_checkpoint(continued or cfg.exploratory_model_load)
    resolve_settings(cfg, saved, continued)
    corpus = load_data(cfg, run, saved)
    model = build_model(cfg, corpus.vocab, device)
    optimizer = make_optimizer(cfg, model)
    device.compile([model.stem_head], dynamic=True)
    state = load_checkpoint(cfg, run, corpus, model, optimizer, saved)
    del saved
    loader = device.prefetch(step_batches(cfg, corpus, device, state.loop, state.done))
    describe(cfg, model, corpus)

    accum = cfg.accumulation_steps * WORLD  # gradients and logged losses are summed over the ranks
    scheduled = False
    run.start(cfg.num_iters)
    while True:
        if len(corpus.val) and run.evaluation_due(cfg.eval_every):
            validate(cfg, model, corpus, device, run)
        # A checkpoint is also due every --save-minutes, and when the run stops or ends.
        if run.save_due(scheduled):
            save_checkpoint(cfg, run, corpus, model, optimizer, state)
        if run.finished:
            return

        step = next(loader)
        losses_L = torch.zeros(len(LOSSES), device=device.torch)  # summed on the device: .item() would stall a GPU
        for batch in step.batches:
            with device.autocast():
                micro_losses_L = model.losses(batch) / accum
            device.scaler.scale(micro_losses_L.sum()).backward()
            losses_L += micro_losses_L.detach()

        lr = learning_rate(cfg.peak_lr, run.step + 1, cfg.warmup_iter, cfg.num_iters)
        for group in optimizer.param_groups:
            group["lr"] = lr
        device.reduce_and_unscale(optimizer)
        named_losses = dict(zip(LOSSES, losses_L, strict=True))
        if run.record_if_finite(device.gradient_norm(optimizer), loss=losses_L.sum(), **named_losses):
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()

        run.step += 1
        scheduled = step.loop // cfg.save_every > state.loop // cfg.save_every
        state.iter += accum
        state.loop = step.loop
        state.done = step.done
        sequences = sum(len(batch.starts) for batch in step.batches)
        run.end_step({"sequences_s": sequences}, lr=lr, loop=state.loop)


# ======================================================================================================================
# Extras. How the model is pre-trained is all above this line.
# ======================================================================================================================

# ---- Questions: from templates and from files ----


class Question(NamedTuple):
    table: Table
    text: str
    kind: str  # lookup, comparison, aggregation, or a file's own word
    gold: Place | None  # None if no cell is the answer


# X and Y name rows, and C a column. MORE and MOST are words for a direction: 1 is upwards, -1 downwards.
TEMPLATES = {
    "kinyarwanda": {
        "lookup": "{X} ifite {C} ingahe?|Vuga {C} ya {X}.|Ni iki gishushanyo {C} cy'{X}?|{C} ya {X} ni iyihe?",
        "comparison": "Ni {X} cyangwa {Y} ifite {C} {MORE}?|Hagati ya {X} na {Y}, ni iyihe ifite {C} {MORE}?",
        "aggregation": "Ni iki gifite {C} {MOST} cyane?|Ni akarere kahe kagira {C} {MOST} cyane?|"
        "Ni iki gifite {C} {MOST} muri bose?",
        "MORE1": "nyinshi|nini",
        "MORE-1": "nke|ntoya",
        "MOST1": "nyinshi|nini",
        "MOST-1": "nke|ntoya",
    },
    "none": {
        "lookup": "What is the {C} of {X}?|Give the {C} for {X}.|What {C} does {X} have?|{X}: {C}?",
        "comparison": "Which has the {MORE} {C}, {X} or {Y}?|Between {X} and {Y}, whose {C} is {MORE}?|"
        "Does {X} or {Y} have {MORE} {C}?",
        "aggregation": "Which has the {MOST} {C}?|Who has the {MOST} {C} of all?|Where is the {C} {MOST}?",
        "MORE1": "higher|larger|more",
        "MORE-1": "lower|smaller|less",
        "MOST1": "highest|largest|most",
        "MOST-1": "lowest|smallest|least",
    },
}


def make_question(
    table: Table,
    kind: str,
    sign: int,
    rng: random.Random,
    templates: dict[str, str],
    rows: int,
) -> Question | None:
    """A template question with one answer, about at most `rows` random rows; or None, if this draw has none."""
    header, *body = table.rows
    if rows:
        row_count = rng.randint(2, max(2, rows))
        body = rng.sample(body, min(row_count, len(body)))
    table = Table(table.name, [header, *body], table.facts)
    names = Counter(row[0].plain for row in body)
    titles = Counter(cell.plain for cell in header)
    named_rows = [r for r, row in enumerate(body) if names[row[0].plain] == 1 and row[0].plain not in NULLS]
    columns = [c for c in range(1, len(header)) if header[c].text and titles[header[c].plain] == 1]
    if kind != "lookup":
        columns = [c for c in columns if table.facts["types"][c] == "NUMERIC"]
    if not (columns and named_rows):
        return None
    column = rng.choice(columns)
    x = rng.choice(named_rows)
    y = rng.choice(named_rows)

    if kind == "lookup":
        if body[x][column].plain in NULLS:
            return None
        gold = x + 1, column
    else:
        candidates = {x, y} if kind == "comparison" else range(len(body))
        values = {r: value * sign for r in candidates if (value := body[r][column].value) is not None}
        best = max(values.values(), default=None)
        winners = [r for r in values if values[r] == best]
        if len(values) < 2 or len(winners) > 1 or winners[0] not in named_rows:
            return None
        gold = winners[0] + 1, 0
    choices = kind, f"MORE{sign}", f"MOST{sign}"
    form, more, most = (rng.choice(templates[key].split("|")) for key in choices)
    first_name = body[x][0].text
    second_name = body[y][0].text
    text = form.format(X=first_name, Y=second_name, C=header[column].text, MORE=more, MOST=most)
    return Question(table, text, kind, gold)


def template_question(
    tables: Sequence[Table], seed: object, language: str, rows: int = 0, larger: float = 0.5
) -> Question:
    """Each kind is as likely as the others, if the tables allow it. `larger` is the fraction that asks upwards."""
    rng = random.Random(str(seed))
    sign = 1 if rng.random() < larger else -1
    for kind in (rng.choice(["lookup", "comparison", "aggregation"]), "lookup"):
        for _ in range(200):
            if question := make_question(rng.choice(tables), kind, sign, rng, TEMPLATES[language], rows):
                return question
    raise UserError(f"no question can be made of {len(tables)} table(s); their first column must name their rows")


def read_questions(path: Path, tables: Iterable[Table], encoding: str | None) -> list[Question]:
    """TabQA-kin's format: a JSON list of objects."""
    items = common.parse_record(str(path), "".join(common.read_text(path, encoding)))
    by_name = {table.name: table for table in tables}
    questions = []
    for number, item in enumerate(items if isinstance(items, list) else [], 1):
        place = f"{path}: item {number}"
        common.parse_record(place, json.dumps(item), table_file=str, question=str)
        table = by_name.get(item["table_file"]) or by_name.get(Path(item["table_file"]).name)
        if item.get("answer") is None or not table:
            raise UserError(f"{place}: needs an answer, and {item['table_file']} among the tables; check --csv-dir")
        kind = str(item.get("answer_type") or "lookup")
        gold = None if kind == "count" else find_gold(table, item)
        questions.append(Question(table, item["question"], kind, gold))
    if not questions:
        raise UserError(f"{path}: holds no questions; give a JSON list of objects with table_file, question and answer")
    return questions


def find_gold(table: Table, item: Json) -> Place | None:
    """The cell that holds the answer. If several do, the stated row decides, and then a row that the question names."""
    [answer] = read_column([str(item["answer"])], False)
    wanted_column = 0 if item.get("answer_type") in ("comparison", "aggregation") else item.get("answer_col")
    places = []
    for r, row in enumerate(table.rows[1:], 1):
        for c, cell in enumerate(row):
            same_text = answer.text == cell.text or answer.plain == cell.plain
            same_value = answer.value is not None and answer.value == cell.value
            if wanted_column in (c, None) and (same_text or same_value):
                places.append((r, c))
    plain_question = normalise(item["question"])
    named = [(r, c) for r, c in places if table.rows[r][0].plain in plain_question]
    return min(named + places, key=lambda place: place[0] != item.get("answer_row"), default=None)


# ---- Questions: answering ----

SHARES_A_WORD = 1  # values of MATCH: a cell that shares a word with the question,
IS_NAMED = 2  # a cell whose whole text is in it,
ASKS = 3  # and a word of the question that names no cell, such as "which" or "largest"
LEAST = 1  # values of RANKING; the other numbers of a column lie between
GREATEST = 1001


def mark_names(cells: EncodedCells, question: Question) -> set[str]:
    """Set the cells' MATCH. Returns the question's words that name no cell."""

    def phrase(text: str) -> str:
        words = re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[%#$+]", normalise(text[:2000]))
        return f" {' '.join(words)} "

    phrases = [phrase(cell.text) for row in question.table.rows for cell in row]
    rest = phrase(question.text)
    words = set(rest.split())
    match = {}
    for text in sorted(set(phrases), key=lambda text: (-len(text), text)):  # 'Kigali City' goes before 'Kigali'
        if text.strip() and text in rest:
            match[text] = IS_NAMED
            rest = rest.replace(text, " | ")
        else:
            match[text] = 0 if words.isdisjoint(text.split()) else SHARES_A_WORD
    for text, cell_TX in zip(phrases, itertools.chain(*cells), strict=True):
        cell_TX[:, MATCH] = match[text]
    return set(rest.split())


def mark_ranks(cells: EncodedCells, table: Table) -> None:
    """Set each number's RANKING in its whole column, so that it holds across windows."""
    for c in range(len(cells[0])):
        values = [row[c].value for row in table.rows]
        ranks = {value: rank for rank, value in enumerate(sorted(set(values) - {None}))}  # type: ignore[type-var]
        for value, row in zip(values, cells, strict=True):
            if value is not None and len(ranks) > 1:
                fraction = ranks[value] / (len(ranks) - 1)
                between = 2 + int(998 * fraction)
                row[c][:, RANKING] = {0.0: LEAST, 1.0: GREATEST}.get(fraction, between)


def question_inputs(model: TabuLM, x_NX: Tensor) -> Tensor:
    """What tuning adds to each position's embedding: its MATCH and RANKING, and the stems of the words that ask."""
    ranking_N = x_NX[:, RANKING]
    features = [x_NX[:, MATCH] == match for match in (SHARES_A_WORD, IS_NAMED, ASKS)]
    centred_N = (ranking_N > 0) * (ranking_N - 501) / 250
    features += [ranking_N > 0, ranking_N == LEAST, ranking_N == GREATEST, centred_N]
    features_N7 = 2 * torch.stack(features, dim=1)
    # Attention is slow to find the words that ask among the cells, so every position is handed their sum.
    sequence_N = (x_NX[:, STEM] == CLS).cumsum(0) - 1
    asking_NC = model.stems(x_NX[:, STEM]) * (x_NX[:, MATCH, None] == ASKS)
    asked_NC = torch.zeros_like(asking_NC).index_add(0, sequence_N, asking_NC).index_select(0, sequence_N)
    missing = model.qa_head.in_features - asked_NC.shape[1]
    return model.qa_features(features_N7) + F.pad(asked_NC, (0, missing))


def question_windows(cfg: Config, question: Question, vocab: "Vocabulary") -> list[tuple[np.ndarray, list[Place]]]:
    """The windows of the question's table, each with the question before it."""
    cells, _ = encode_cells(question.table.rows, vocab, cfg)
    asking = mark_names(cells, question) if cfg.qa_match else set()
    if cfg.qa_rank:
        mark_ranks(cells, question.table)
    positions = []
    for word in split_words(normalise(question.text)):
        role = ASKS if word in asking else 0
        positions += [[*x_X[:MATCH], role, 0] for x_X in vocab.word(word[:100])]
    if len(positions) > cfg.max_seq_len // 3:  # keep both ends: the middle is mostly names
        positions = positions[: cfg.max_seq_len // 6] + positions[-(cfg.max_seq_len // 6) :]
        note(f"questions of over {cfg.max_seq_len // 3} positions lose their middle; --max-seq-len sets that")
    opening = [marker(CLS), *positions, marker(SEP)]
    return list(windows(cells, opening, cfg.max_seq_len))


def score_questions(
    model: TabuLM, questions: list[Question], vocab: "Vocabulary", device: Device
) -> list[tuple[Tensor, np.ndarray]]:
    """For each question: the scores of the cells of all its table's windows, and each one's row and column."""
    sequences = []
    places = []
    for question in questions:
        found = question_windows(model.cfg, question, vocab)
        if model.training and len(found) > QA_WINDOWS:  # all their activations would be kept
            found = sorted(found, key=lambda window: question.gold not in window[1])[:QA_WINDOWS]
            note(f"a training question sees only {QA_WINDOWS} windows of a longer table, its answer's among them")
        sequences += [sequence_TX for sequence_TX, _ in found]
        places.append(np.array([place for _, window_places in found for place in window_places]))
    scores = []
    for first in range(0, len(sequences), 64):
        some = sequences[first : first + 64]
        batch = Batch(some, device)
        each_window = zip(batch.starts, some, strict=True)
        openers = [start + np.flatnonzero(x_TX[:, STEM] == CEL) for start, x_TX in each_window]
        with device.autocast():
            openers_Q = device.put(np.concatenate(openers))
            scores.append(model.score_cells(batch).index_select(0, openers_Q))
    per_window = torch.cat(scores).split(list(map(len, places)))
    return list(zip(per_window, places, strict=True))


@torch.no_grad()
def answer(model: TabuLM, question: Question, vocab: "Vocabulary", device: Device) -> Place:
    [(scores_Q, places_Q2)] = score_questions(model, [question], vocab, device)
    row, column = places_Q2[int(scores_Q.argmax())].tolist()
    return row, column


def exact_match(model: TabuLM, questions: Iterable[Question], vocab: "Vocabulary", device: Device) -> dict[str, float]:
    """Percent right, in all and by kind, over all ranks. The baseline guesses the first row, and is told the column."""
    model.eval()
    marks = []
    for question in questions:
        right = answer(model, question, vocab, device) == question.gold
        in_first_row = bool(question.gold and question.gold[0] == 1)
        marks.append((question.kind, right, in_first_row))
    model.train()
    by_suffix = defaultdict(list)
    for kind, *mark in itertools.chain(*common.gather(marks)):
        by_suffix[""].append(mark)
        by_suffix[f"_{kind}"].append(mark)
    scores = {}
    for suffix, kind_marks in sorted(by_suffix.items()):
        em, first_row = (100 * np.mean(kind_marks, axis=0)).tolist()
        scores[f"qa_em{suffix}"] = round(em, 1)
        scores[f"qa_first_row{suffix}"] = round(first_row, 1)
        scores[f"qa_n{suffix}"] = float(len(kind_marks))
    return scores


# ---- Questions: tuning ----

TUNED = "tabulm_qa.pt"
TUNING = ("qa_match", "qa_rank", "qa_layers")  # the flags that a tuned model keeps


class Shelf(Sequence[Table]):
    """A list of tables that holds only the latest few thousand in memory."""

    def __init__(self, files: Iterable[Path], cfg: Config) -> None:
        self.files = list(files)
        self.read = functools.lru_cache(2048)(functools.partial(read_table, cfg=cfg))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> Table:  # type: ignore[override]
        return self.read(self.files[i])


class QuestionData:
    """The questions of --finetune-qa, or else template questions. They are split by table, as in pre-training."""

    def __init__(self, cfg: Config, run: Run) -> None:
        self.cfg = cfg
        files = {}
        crc = 0
        for table in read_tables(table_files(cfg.csv_dir, cfg.glob), cfg):
            files[table.name] = Path(table.facts["file"])
            crc = zlib.crc32(repr(table.rows).encode(), crc)
        asked = (
            read_questions(Path(cfg.finetune_qa), Shelf(files.values(), cfg), cfg.encoding) if cfg.finetune_qa else []
        )
        self.val_names = held_out([question.table.name for question in asked] or files, cfg.val_frac)
        self.train_names = files.keys() - self.val_names
        content = [[question[1:] for question in asked], sorted(self.val_names)]
        crc = zlib.crc32(repr(content).encode(), crc)
        run.check_data(READER, bool(run.resumed) and read_differently(cfg), data=f"checksum {crc:x}")

        train_files = [path for name, path in files.items() if name in self.train_names]
        self.tables = Shelf(train_files, cfg)
        self.usable = [question for question in asked if question.table.name in self.train_names and question.gold]
        self.per_epoch = len(self.usable) or cfg.qa_questions
        self.val = [question for question in asked if question.table.name in self.val_names]
        if asked and not self.usable:
            raise UserError(f"{cfg.finetune_qa}: no training question's answer is a cell of its table; check the file")
        if asked:
            note(f"{sum(not q.gold for q in asked)} question(s) have no answering cell, and can only count as wrong")
            return
        unseen = Shelf([path for name, path in files.items() if name in self.val_names], cfg)
        with contextlib.suppress(UserError):  # tables that allow no question give no validation
            self.val = [
                template_question(unseen, ("val", i), cfg.morphology) for i in range(min(300, 20 * len(unseen)))
            ]
        language = "English" if cfg.morphology == "none" else "Kinyarwanda (--morphology none pre-trains for English)"
        note(f"the template questions are in {language}, such as: {self.question(0).text}")

    def question(self, number: int) -> Question:
        """The training question of that number, counted over all epochs."""
        cfg = self.cfg
        if not self.usable:  # if 'largest' and 'smallest' are equally likely they cancel, and are learned slowly
            return template_question(self.tables, (cfg.seed, number), cfg.morphology, cfg.qa_rows, larger=0.7)
        epoch, position = divmod(number, self.per_epoch)
        shuffler = np.random.default_rng([cfg.seed, epoch])
        return self.usable[shuffler.permutation(self.per_epoch)[position]]


def question_loss(
    model: TabuLM, questions: list[Question], vocab: "Vocabulary", device: Device, divisor: int
) -> Tensor:
    """The cross-entropy of each answer's cell, summed and divided. A first-column cell may be in several windows."""
    loss = torch.zeros((), device=device.torch)
    scored = score_questions(model, questions, vocab, device)
    for question, (scores_Q, places_Q2) in zip(questions, scored, strict=True):
        gold = device.put(np.flatnonzero((places_Q2 == question.gold).all(1)))
        gold_scores = scores_Q.index_select(0, gold)
        loss = loss + (scores_Q.logsumexp(0) - gold_scores.logsumexp(0)) / divisor
    return loss


def make_qa_optimizer(cfg: Config, model: TabuLM) -> Optimizer:
    """AdamW on the top --qa-layers and the parts for questions. The rest is frozen."""
    model.requires_grad_(not cfg.qa_layers)
    model.tier2[-cfg.qa_layers :].requires_grad_(True)
    model.qa_head.requires_grad_(True)
    if cfg.qa_match or cfg.qa_rank:
        model.qa_features.requires_grad_(True)
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trainable, weight_decay=0.01, fused=True)


def find_pretrained(cfg: Config) -> Path:
    """The model to tune: --checkpoint, or the run in --out, or what that run would have started from."""
    own = cfg.out if common.saves(cfg.out) else cfg.resume_checkpoint or cfg.exploratory_model_load
    pretrained = cfg.checkpoint or own or cfg.out
    if not common.saves(cfg.out / "qa"):
        common.find_model(pretrained, PRETRAINED)  # say that it is missing before a folder is made
    return pretrained


def finetune(cfg: Config, device: Device, run: Run, pretrained: Path) -> None:
    """Tune for questions, in a run folder of its own inside the pre-trained one's."""
    tuning = {name: getattr(cfg, name) for name in TUNING}
    run.check(**tuning)
    if pretrained.is_file() or common.saves(pretrained) or any(pretrained.glob(PRETRAINED)):  # or it has been deleted
        run.check(pretrained_model=f"checksum {common.checksum(common.find_model(pretrained, PRETRAINED)):x}")
    model, vocab, saved = open_model(cfg, run.resumed or pretrained, "tabulm_*.pt", device, tuning)
    data = QuestionData(cfg, run)
    optimizer = make_qa_optimizer(cfg, model)
    seen = 0  # questions, over all epochs
    if run.resumed:
        seen = saved["seen"]
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
    if leaked := len(data.val_names & set(saved["trained_on"])):
        note(f"warning: {leaked} held-out table(s) were seen in pre-training, though without their questions")
    trained_on = sorted({*saved["trained_on"], *data.train_names})
    fixed = dict(vocabulary=vocab.data, settings=saved["settings"] | tuning, trained_on=trained_on)
    del saved

    accum = cfg.qa_batch_size * WORLD
    note(f"{data.per_epoch:,} questions an epoch, {accum} a step; {len(data.val):,} more on held-out tables")
    steps_left = math.ceil((cfg.qa_epochs * data.per_epoch - seen) / accum)
    run.start(run.step + max(0, steps_left))
    while True:
        if data.val and run.step and run.evaluation_due(cfg.eval_every):
            with run.evaluation():
                run.log(**exact_match(model, run.shard(data.val), vocab, device))
        if run.save_due():
            states = dict(model_state_dict=model.state_dict(), optimizer_state_dict=optimizer.state_dict(), seen=seen)
            run.save({TUNED: fixed | states})
        if run.finished:
            return

        own_numbers = range(seen, seen + accum)[RANK::WORLD]
        questions = [data.question(number) for number in own_numbers]
        loss = question_loss(model, questions, vocab, device, divisor=accum)
        device.scaler.scale(loss).backward()

        lr = learning_rate(cfg.qa_lr, run.step + 1, cfg.qa_warmup, run.steps) if cfg.qa_warmup else cfg.qa_lr
        for group in optimizer.param_groups:
            group["lr"] = lr
        device.reduce_and_unscale(optimizer)
        grad_norm = device.gradient_norm(optimizer)
        if run.record_if_finite(grad_norm, loss=loss.detach(), qa_loss=loss.detach()):
            nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()

        run.step += 1
        seen += accum
        run.end_step({"questions_s": len(questions)}, lr=lr)


def run_tuning(cfg: Config) -> Run:
    pretrained = find_pretrained(cfg)
    link = cfg.out / TUNED
    common.refuse_foreign(link)
    qa_cfg = common.replace(cfg, out=cfg.out / "qa", checkpoint=None, finetune_qa=cfg.finetune_qa or "")
    device = Device(qa_cfg)  # seeds again, so that it makes no difference which process pre-trained
    with Run(qa_cfg, device, shown=[TUNED], starts_from=[pretrained]) as run:
        if RANK == 0 and not link.is_symlink():
            common.discard(link)  # a copy, where links fail, would go out of date
        finetune(qa_cfg, device, run, pretrained)
        if RANK == 0 and not common.foreign_files(link):
            common.link(link, f"qa/{TUNED}")
    return run


# ---- Using the model ----


def open_model(
    cfg: Config, path: Path, pattern: str, device: Device, tuning: Json | None = None
) -> tuple[TabuLM, "Vocabulary", Json]:
    """A saved model, its vocabulary, and the rest of its checkpoint. Its settings become those of `cfg`."""
    file = common.find_model(path, pattern)
    saved = read_checkpoint(file)
    for name, value in saved["settings"].items():
        if name in cfg.typed.intersection(SHAPE) and getattr(cfg, name) != value:
            note(f"warning: this model has {name} {value}, from pre-training; the flag is unused")
    common.use_settings(cfg, file, saved["settings"] | (tuning or {}))
    vocab = Vocabulary(saved["vocabulary"])
    model = build_model(cfg, vocab, device)
    model.load_state_dict(saved.pop("model_state_dict"))
    return model, vocab, saved


def find_tuned(path: Path) -> Path | None:
    """The tuned model's file, in a run, a checkpoint or an export. Says so if the pre-training has changed since."""
    if path.is_file():
        return path
    if not common.saves(path / "qa"):
        return common.find_model(path, TUNED) if (path / TUNED).exists() else None
    tuned_from = common.read_state(path / "qa").get("identity", {}).get("pretrained_model")
    for save in common.saves(path)[:1]:
        if tuned_from not in [None, *(f"checksum {crc:x}" for crc in common.checksums(save).values())]:
            problem = f"the tuned model is from earlier or other weights than the pre-trained ones in {save}"
            note(f"warning: {problem}; --finetune-qa --overwrite tunes those")
    return common.find_model(path / "qa", TUNED)


class TrainedModel:
    """A tuned model from a run, a checkpoint or an export, with the settings that trained it."""

    def __init__(self, cfg: Config, path: Path) -> None:
        file = find_tuned(path)
        if not file:
            raise UserError(f"{path}: holds no model tuned for questions; make one with --finetune-qa")
        self.cfg = common.replace(cfg)
        self.device = Device(cfg, configure_process=False)
        with torch.random.fork_rng([]):
            self.model, self.vocab, saved = open_model(self.cfg, file, TUNED, self.device)
        if "qa_match" not in saved["settings"]:
            raise UserError(f"{path}: this model is not tuned for questions; tune it with --finetune-qa")
        self.trained_on = set(saved["trained_on"])

    def locate(self, question: str, table: Table) -> Place:
        asked = Question(table, question, "", None)
        return answer(self.model.eval(), asked, self.vocab, self.device)

    def ask(self, question: str, table: str | Path) -> str:
        """The text of the cell that answers the question."""
        content = read_table(Path(table).expanduser(), self.cfg)
        row, column = self.locate(question, content)
        return content.rows[row][column].text

    def score(self, tables: list[Table], path: str) -> Json:
        """Exact match on the questions in that file, or else on 1,000 template questions."""
        cfg = self.cfg
        if path:
            questions = read_questions(Path(path), tables, cfg.encoding)
        else:
            questions = [template_question(tables, (cfg.seed, "score", i), cfg.morphology) for i in range(1000)]
        if seen := len({question.table.name for question in questions} & self.trained_on):
            note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
        own = common.progress(questions[RANK::WORLD], "answering")
        return exact_match(self.model, own, self.vocab, self.device)


def load(path: str | Path, device: str = "auto") -> TrainedModel:
    """Open a tuned run, a checkpoint or an export: `load("runs/tabulm").ask("Who won most?", "cup.csv")`."""
    return TrainedModel(parse_args(["--device", device]), Path(path).expanduser())


def use_model(cfg: Config, device: Device) -> None:
    """--ask, or --score-qa."""
    trained = TrainedModel(cfg, cfg.checkpoint or cfg.out)
    if not cfg.table:
        tables = list(read_tables(table_files(cfg.csv_dir, cfg.glob), cfg))
        return print(json.dumps(trained.score(tables, cfg.score_qa)))
    table = read_table(cfg.table, cfg)
    row, column = trained.locate(cfg.ask, table)
    cells = table.rows[row][column], table.rows[row][0], table.rows[0][column]
    text, name, title = (common.printable(" ".join(cell.text.split())) for cell in cells)
    print(f"{text}\trow {row} ({name}), column {column + 1} ({title})")


def score(cfg: Config, device: Device) -> Json:
    """The pre-training losses on every window of the tables at --score."""
    cfg = common.replace(cfg, csv_dir=cfg.score, val_frac=0.0)
    model, vocab, saved = open_model(cfg, cfg.checkpoint or cfg.out, PRETRAINED, device)
    corpus = Corpus(cfg, vocab.data)
    if seen := len(set(corpus.facts["trained_on"]) & set(saved["trained_on"])):
        note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
    batches = common.progress(in_batches(corpus.train, cfg.batch_size)[RANK::WORLD], "scoring")
    return evaluate(cfg, model.eval(), corpus, batches, device) | {"windows": len(corpus.train)}


def export(cfg: Config) -> None:
    """The pre-trained model, and the tuned one if there is one."""
    path = cfg.checkpoint or cfg.out
    models = [find_tuned(path)]
    if not path.is_file() and (not models[0] or common.saves(path) or any(path.glob(PRETRAINED))):
        models.append(common.find_model(path, PRETRAINED))
    cfg = common.replace(cfg)
    files = {}
    for file in filter(None, models):
        saved = read_checkpoint(file)
        common.use_settings(cfg, file, saved["settings"])
        name = TUNED if "qa_match" in saved["settings"] else checkpoint_name(cfg)
        files[name] = {key: saved[key] for key in ("model_state_dict", "vocabulary", "settings", "trained_on")}
    common.export(cfg, cfg.export, files)


# ---- Words and vocabularies ----

Analysis = tuple[str, str, list[str]]  # word class, stem, and affixes as CLASS:slot:text
# Each noun prefix as it is written, and its augment and class marker.
NOUNS = dict(
    pair.split(":")
    for pair in """umu:u+mu umw:u+mu aba:a+ba imi:i+mi imy:i+mi ama:a+ma iki:i+ki igi:i+ki icy:i+ki ibi:i+bi iby:i+bi
    uru:u+ru urw:u+ru aka:a+ka aga:a+ka utu:u+tu udu:u+tu ubu:u+bu ubw:u+bu uku:u+ku ugu:u+ku aha:a+ha im:i+n
    in:i+n""".split()
)
# Each verb prefix as it is written, and its subject marker.
SUBJECTS = {prefix: prefix for prefix in "ku ba bi ki zi ru ka tu bu ha ri mu a u i".split()}
SUBJECTS |= dict(gu="ku", kw="ku", gi="ki", du="tu")
PAST_SUBJECTS = dict(
    ya="a",
    wa="u",
    bya="bi",
    cya="ki",
    rya="ri",
    rwa="ru",
    bwa="bu",
    twa="tu",
    za="zi",
)


def segment(word: str) -> Analysis | None:
    """Kinyarwanda's commonest noun and verb patterns, longest prefix first."""
    if len(word) < 5:
        return None
    for n in (3, 2):
        if word[:n] in NOUNS:
            prefixes = NOUNS[word[:n]].split("+")
            return "N", word[n:], [f"N:{slot}:{text}" for slot, text in enumerate(prefixes)]
    for n in (3, 2, 1):
        if verb := segment_verb(word[:n], word[n:]):
            return verb
    return ("N", word[1:], ["N:0:i"]) if word[0] == "i" else None


def segment_verb(prefix: str, rest: str) -> Analysis | None:
    """The slots are KinyaBERT's: 2 the subject, 4 the tense, 17 the passive, and 18 the ending."""
    subject = SUBJECTS.get(prefix) or PAST_SUBJECTS.get(prefix)
    if not subject:
        return None
    affixes = [f"V:2:{subject}"]
    if prefix in PAST_SUBJECTS:
        affixes.append("V:4:a")
    if subject != "ku" and rest[:2] in ("ra", "za") and len(rest) >= 6:
        affixes.append(f"V:4:{rest[:2]}")
        rest = rest[2:]
    found = re.fullmatch(r"(.{2,}?)(ye|a|e)", rest)
    if not found:
        return None
    stem, ending = found.groups()
    if stem.endswith("w") and len(stem) > 3:
        affixes.append("V:17:w")
        stem = stem[:-1]
    return "V", stem, [*affixes, f"V:18:{ending}"]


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
        morphemes = morpho.split()
        records = parsed.split("; ")  # one for each token; it tells how many of the morphemes are that token's
        analyses = []
        for record in records:
            stems = record.count("*") + 1
            count = stems + record.count(",")
            own = morphemes[:count]
            del morphemes[:count]
            affixes = [item for item in own if re.fullmatch(r"[^:]+:\d+:.+", item)]
            pieces = [item.partition(":") for item in own if item not in affixes]
            if len(pieces) == stems and len(own) == count:
                joined = "".join(text for _, _, text in pieces)
                stem = joined.replace("▁", "").lower()
                analyses.append((pieces[0][0], stem, affixes))
        if morphemes or not len(analyses) == len(records) == len(plain.split()):
            skipped += 1
        else:
            yield from zip(plain.lower().split(), analyses, strict=True)
    note(f"{prefix}: {skipped} of {len(files[0])} lines are skipped, as their files disagree")


def read_lexicon(prefix: Path, encoding: str | None) -> dict[str, Analysis]:
    """Each word's commonest analysis."""
    votes: dict[str, Counter] = defaultdict(Counter)
    for word, (tag, stem, affixes) in read_analyses(prefix, encoding):
        votes[word.rstrip("'’")][tag, stem, tuple(affixes)] += 1
    return {word: counts.most_common(1)[0][0] for word, counts in votes.items() if word.isalpha()}


def split_words(plain: str) -> list[str]:
    """Runs of letters; and each digit and punctuation mark alone. Underscores and apostrophes only separate."""
    return re.findall(r"[^\W\d_]+|[^\s_'’]", plain)


def count_words(files: list[Path], cfg: Config) -> Counter[str]:
    words: Counter[str] = Counter()
    for table in read_tables(files, cfg):
        for cell in itertools.chain(*table.rows):
            words.update(word[:100] for word in split_words(cell.plain[:2000]))
    return words


def for_bpe(word: str) -> str:
    return "▁" + word if word.isalpha() else word


class Vocabulary:
    """Turns words into positions. `data` is plain JSON, and goes into the checkpoint."""

    def __init__(self, data: Json) -> None:
        self.data = data
        self.bpe = tokenizers.Tokenizer.from_str(data["bpe"])
        kinds = "pos", "stem", "afset", "affix"
        self.ids = {kind: {name: i for i, name in enumerate(data[kind])} for kind in kinds}
        self.sizes = {kind: len(ids) for kind, ids in self.ids.items()}
        self.word = functools.lru_cache(1 << 18)(self.encode_word)

    @staticmethod
    def analyse(word: str, data: Json) -> Analysis:
        """By the lexicon, else by the rules. The classes DI, PT and T are digits, punctuation, and other text."""
        if not word.isalpha():
            return "DI" if word.isdigit() else "PT", "", []
        if word in data["lexicon"]:
            return data["lexicon"][word]
        return (data["morphology"] != "none" and segment(word)) or ("T", "", [])

    @classmethod
    def learn(cls, words: Counter[str], cfg: Config) -> "Vocabulary":
        """The stems that occur twice or more get ids of their own. BPE pieces spell the other words."""
        lexicon = read_lexicon(cfg.lexicon, cfg.encoding) if cfg.lexicon else {}
        data: Json = {"morphology": cfg.morphology, "lexicon": lexicon}
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for word, n in words.items():
            tag, stem, affixes = cls.analyse(word, data)
            counts["pos"][tag] += n
            if stem:
                counts["stem"][f"{tag}:{stem}"] += n
            if affixes:
                counts["afset"]["-".join(affixes)] += n
                counts["affix"].update(dict.fromkeys(affixes, n))

        def commonest(kind: str, least: int, most: int) -> list[str]:
            frequent = (name for name, n in counts[kind].items() if n >= least)
            return sorted(frequent, key=lambda name: (-counts[kind][name], name))[:most]

        stems = dict.fromkeys(commonest("stem", 2, 30000))
        rest = Counter({word: n for word, n in words.items() if "{}:{}".format(*cls.analyse(word, data)) not in stems})
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<UNK>"))
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=cfg.bpe_size,
            min_frequency=2,
            special_tokens=["<UNK>"],
            initial_alphabet=list("▁abcdefghijklmnopqrstuvwxyz0123456789.,-?%"),
            show_progress=False,
        )
        bpe.train_from_iterator(map(for_bpe, rest.elements()), trainer)
        subwords = sorted(set(bpe.get_vocab()) - {"<UNK>"})
        data["stem"] = [*SPECIALS, *stems, *subwords]
        data["pos"] = SPECIALS + sorted({*counts["pos"], "N", "V", "T", "DI", "PT"})
        data["afset"] = ["<PAD>", "N/A", *commonest("afset", 1, cfg.afset_dict_size - 1)]
        data["affix"] = ["<PAD>", "<UNK>", *commonest("affix", 1, 5000)]
        data["bpe"] = bpe.to_str()
        return cls(data)

    def encode_word(self, word: str) -> list[list[int]]:
        """One position if the stem is known; else one for each BPE piece of the word."""
        tag, stem, affixes = self.analyse(word, self.data)
        stems = [f"{tag}:{stem}"]
        if stems[0] not in self.ids["stem"]:
            stems = self.bpe.encode(for_bpe(word)).tokens
            affixes = []
        pos = self.ids["pos"].get(tag, UNK)
        afset = self.ids["afset"].get("-".join(affixes), NO_AFFIXES)
        affix_ids = [self.ids["affix"].get(affix, UNK) for affix in affixes[:MAX_AFFIXES]]
        zeros = [0] * (FIELDS - AFFIXES.start - len(affix_ids))
        return [[pos, self.ids["stem"].get(name, UNK), afset, *affix_ids, *zeros] for name in stems]

    def encode(self, plain: str, limit: int) -> tuple[list[list[int]], bool]:
        """At most `limit` positions, and whether that cut the text."""
        words = split_words(plain[: 40 * limit])
        positions = [position for word in words for position in self.word(word[:100])]
        return positions[:limit], len(positions) > limit or len(plain) > 40 * limit


# ---- Reading tables: cells ----

READER = 2  # raised whenever a correction changes how some tables are read
# Its groups are the sign, the digits with their separators, the exponent, and the unit.
NUMBER = re.compile(r"([-+−]?)[$€£]?(?=[., ]*\d)([\d,. ']+)(e[-+]?\d\d?)? ?(%|frw|rwf|km|kg|ha|m|m2|l|mw|usd|acres|€)?")
DECIMAL_COMMA = re.compile(r".*\..*,\d+|[^,]*,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3}){2,}")
YEAR = r"(?:1[89]|2[0-2])\d\d"
DATE_FORMS = tuple(
    """%Y-%m-%d %d-%m-%Y %m-%d-%Y %d-%m-%y %m-%d-%y %d-%b-%Y %d-%B-%Y %b-%d-%Y %B-%d-%Y %d-%b-%y %Y-%m %b-%Y %B-%Y
    %b-%y""".split()
)


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def decimal_votes(texts: Iterable[str]) -> int:
    """Above 0 if these numbers show a decimal comma, and below 0 if a point. One like 1,234 shows neither."""
    votes = 0
    for text in texts:
        if len(text) < 40 and (found := NUMBER.fullmatch(text)):
            digits = found[2].strip()
            votes += bool(DECIMAL_COMMA.fullmatch(digits))
            votes -= bool(DECIMAL_COMMA.fullmatch(digits.translate(str.maketrans(",.", ".,"))))
    return votes


def read_date(plain: str, month_first: bool) -> str | None:
    """The ISO spelling, if the text is a date."""
    in_digits = rf"{YEAR}[-/.]\d\d?[-/.]\d\d?|{YEAR}-\d\d|\d\d?/\d\d?/\d{{2,4}}|\d\d?[-.]\d\d?[-.](\d\d|{YEAR})"
    in_words = rf"(\d\d?[-. ]+)?[a-z]{{3,9}}[-., ]+(\d\d?,? )?(\d\d|{YEAR})"
    plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b|[ t]00:00(:00)?$", "", plain)
    found = re.fullmatch(rf"({in_digits}|{in_words})([ t](?P<time>\d\d?:\d\d[\d:.+z-]*( ?[ap]m)?))?", plain)
    if not found:
        return None
    for form in ("%m-%d-%Y", "%m-%d-%y", *DATE_FORMS) if month_first else DATE_FORMS:
        with contextlib.suppress(ValueError):
            date = datetime.strptime(re.sub(r"[-/., ]+", "-", found[1]), form)
            day = date.strftime("%Y-%m-%d" if "%d" in form else "%Y-%m")
            return f"{day} {found['time'] or ''}".strip()
    return plain if re.fullmatch(rf"\d+/\d+/\d+|{YEAR}-\d\d(-\d\d)?", plain) else None


def read_cell(text: str, plain: str, decimal_comma: bool, month_first: bool) -> Cell:
    if plain in NULLS or len(plain) > 40:
        return Cell(text, plain, TEXT)
    if re.fullmatch(YEAR, plain):
        return Cell(text, plain, DATE, float(plain))
    if date := read_date(plain, month_first):
        return Cell(text, date, DATE)
    if found := NUMBER.fullmatch(plain):
        sign, digits, exponent, unit = found.groups("")
        digits = re.sub(r"[ '.]" if decimal_comma else r"[ ',]", "", digits).replace(",", ".")
        number = ("-" if sign in ("-", "−") else "") + digits + exponent
        value = float(number) if number.count(".") < 2 else None
        return Cell(text, f"{number} {unit}".strip(), NUMERIC, value)
    return Cell(text, plain, TEXT if " " in plain else CATEGORICAL)


def read_column(texts: Sequence[str], decimal_comma: bool) -> list[Cell]:
    """Type each cell. The rest of the column decides what 1,234 and 01/02/2024 mean, and whether 2000 is a year."""
    plains = [normalise(text) for text in texts]
    decimal_comma = (decimal_votes(plains) or decimal_comma) > 0
    month_first = any(re.match(r"(0?\d|1[012])[-/.](1[3-9]|[23]\d)[-/.]", plain) for plain in plains)
    cells = [read_cell(text, plain, decimal_comma, month_first) for text, plain in zip(texts, plains, strict=True)]
    numeric = sum(cell.type == NUMERIC for cell in cells)
    filled = sum(plain not in NULLS for plain in plains)
    if 2 * numeric > filled:
        cells = [cell if cell.value is None else cell._replace(type=NUMERIC) for cell in cells]
    return cells


# ---- Reading tables: files ----

Rows = list[tuple[int, list[str]]]  # each row's last line in the file, and its cells


def split_rows(text: str, delimiter: str, limit: int | None = None) -> Rows:
    """Quotes are read as doubled or as backslashed, whichever gives the more even table; failing both, loosely."""

    def read(style: Json) -> Rows:
        stream = io.StringIO(text, newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, **style)
        first_rows = itertools.islice(reader, limit)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in first_rows]

    csv.field_size_limit(MAX_MIB << 20)
    styles: list[Json] = [{"strict": True}]
    if '\\"' in text:
        styles.append({"strict": True, "escapechar": "\\", "doublequote": False})
    readings = []
    unclosed = False
    for style in styles:
        try:
            readings.append(read(style))
        except csv.Error as error:
            unclosed = "end of data" in str(error)  # read loosely, that quote would swallow the rest
    if readings or unclosed:
        return max(readings, key=evenness, default=[])
    rows = read({})
    stray_quote_joins_rows = any("\n" in cell for _, cells in rows for cell in cells)
    return [] if stray_quote_joins_rows else rows


def evenness(rows: Rows) -> tuple[float, int]:
    """The fraction of the rows that has the commonest length (0 if that is 1), and that length."""
    lengths = Counter(len(cells) for _, cells in rows if any(cells))
    width = max(lengths, key=lambda n: (lengths[n] * min(n, 2), n), default=1)
    return (lengths[width] / lengths.total() if width > 1 else 0), width


def fit(rows: Rows, delimiter: str) -> tuple[float, float, bool]:
    """How well a delimiter splits: without the notes that it leaves whole, then with them. A comma loses a tie."""
    rows = [row for row in rows if any(row[1])]
    split = [i for i, (_, cells) in enumerate(rows) if len(cells) > 1]
    mostly_split = 2 * len(split) > len(rows)
    body = rows[split[0] : split[-1] + 1] if mostly_split else rows
    overall = evenness(rows)[0]
    return evenness(body)[0], overall, delimiter != "," and overall > 0


def used(cells: list[str]) -> int:
    """The length of a row without its empty last cells."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def is_title(line: int, cells: list[str], width: int, rows: Rows, blank_lines: set[int]) -> bool:
    """Whether a row above a table of that width is a title or a note, and not its header."""
    filled = sum(map(bool, cells))
    if filled == 1:  # 'Census 2022,,' is a title; but ',Total' heads two columns
        return width > 2 or (width == 2 and bool(cells[0]))
    set_apart = not blank_lines.isdisjoint(range(line + 1, line + 5))
    next_rows = [row for number, row in rows[:9] if line < number <= line + 4]
    word_counts = [sum(cell[:1].isalpha() for cell in row) for row in next_rows]
    likelier_header_follows = width in word_counts
    short = len(cells) < (width if set_apart else width - 1)  # a header may lack only the row names' cell
    sparse = 2 * filled <= width and used(cells) < width  # as in 'Source:,NISR,,,'
    return short or (sparse and (set_apart or likelier_header_follows))


def find_grid(path: Path, lines: Rows, guess_header: bool) -> list[list[str]]:
    """The header and data, as a rectangle: without blank rows, empty last columns, or notes above and below."""
    rows = [(line, cells) for line, cells in lines if any(cells)]
    blank_lines = {line for line, cells in lines if not any(cells)}
    _, length = evenness(rows)
    width = max(used(cells) for _, cells in rows if len(cells) == length)

    start = 0
    while guess_header and start < len(rows) and is_title(*rows[start], width, rows, blank_lines):
        start += 1
    end = max(i + 1 for i, (_, cells) in enumerate(rows) if used(cells) >= min(2, width))
    # Lone cells at the end are notes only if a blank line sets them apart, and the rows are not all spaced so.
    after_blank = [line - 1 in blank_lines for line, _ in rows]
    if not (start + 1 < end < len(rows) and after_blank[end] and not after_blank[start + 1]):
        end = len(rows)
    if end - start < 2:
        raise UserError(f"{path}: has a header but no data rows; add some, or give --skip-rows or --delimiter")
    if end - start < len(rows):
        note(f"{path}: {start} line(s) above the header and {len(rows) - end} below the table are taken as notes")

    rows = rows[start:end]
    header_line, header = rows[0]
    if start and all(NUMBER.fullmatch(cell) for cell in header if cell):
        raise UserError(f"{path}:{header_line}: this looks like data, not a header; give --skip-rows or --delimiter")
    for line, cells in rows:
        if used(cells) > len(header):
            problem = f"{used(cells)} cells, but the header on line {header_line} has {len(header)}"
            raise UserError(f"{path}:{line}: {problem}; fix it, or give --delimiter or --skip-rows")
    width = max(used(cells) for _, cells in rows)
    if short := [line for line, cells in rows if len(cells) < width]:
        note(f"warning: {path}:{short[0]}: {len(short)} ragged row(s) are filled out with empty cells")
    return [(cells + [""] * width)[:width] for _, cells in rows]


def read_rows(path: Path, encoding: str, cfg: Config) -> tuple[Rows, str]:
    """The file's rows after --skip-rows, and its delimiter."""
    pieces = list(itertools.islice(common.read_text(path, encoding), MAX_MIB + 2))  # of a million characters each
    if len(pieces) > MAX_MIB + 1:
        raise UserError(f"{path}: larger than {MAX_MIB} MiB; split it")
    *skipped, text = "".join(pieces).split("\n", cfg.skip_rows or 0)
    hint = re.match(r'"?sep=([,;\t|])"?(?=\n)', text)  # Excel's own note on the delimiter
    text = "\n" * len(skipped) + text[hint.end() if hint else 0 :]  # blank, so that lines keep their numbers
    present = [mark for mark in ",\t;|" if mark == "," or mark in text]
    candidates = cfg.delimiter or (hint[1] if hint else present)
    sample_rows = len(skipped) + 200
    delimiter = max(candidates, key=lambda mark: fit(split_rows(text, mark, sample_rows), mark))
    if text.count(delimiter) + text.count("\n") > MAX_CELLS:
        raise UserError(f"{path}: more than {MAX_CELLS:,} cells; split it")
    lines = split_rows(text, delimiter)
    if not any(any(cells) for _, cells in lines):
        raise UserError(f"{path}: is empty, or has a quote that never closes; fix or remove it")
    return lines, delimiter


def read_table(path: Path, cfg: Config) -> Table:
    if path.stat().st_size > MAX_MIB << 20:
        raise UserError(f"{path}: larger than {MAX_MIB} MiB; split it")
    encoding = cfg.encoding or common.detect_encoding(path)
    lines, delimiter = read_rows(path, encoding, cfg)
    grid = find_grid(path, lines, guess_header=cfg.skip_rows is None)
    columns = [column for column in zip(*grid, strict=True) if any(column)]

    some_cells = [text.lower() for column in columns for text in column[1:200]]
    votes = decimal_votes(some_cells)
    decimal_comma = votes > 0 if votes else delimiter == ";"
    if decimal_comma and not votes and any(re.fullmatch(r"\d+[.,]\d{3}", text) for text in some_cells):
        note(f"warning: {path}: as is usual with semicolons, 1.234 is read as a thousand and more, and 1,234 as less")
    header = [Cell(column[0], normalise(column[0]) or f"col_{c}", HEADER) for c, column in enumerate(columns)]
    body = [read_column(column[1:], decimal_comma) for column in columns]

    titles = [cell.text for cell in header]
    facts = dict(file=str(path), encoding=encoding, delimiter=delimiter, header=titles)
    facts.update(types=[column_type(column) for column in body], rows=len(grid) - 1)  # type: ignore[call-overload]
    name = path.relative_to(cfg.csv_dir).as_posix() if cfg.csv_dir in path.parents else path.name
    body_rows = map(list, zip(*body, strict=True))
    return Table(re.sub(r"(?i)\.gz$", "", name), [header, *body_rows], facts)


def column_type(cells: list[Cell]) -> str:
    types = [cell.type for cell in cells if cell.plain not in NULLS]
    return TYPES[np.bincount(types or [TEXT]).argmax()]


def table_files(path: Path, patterns: list[str] | None = None) -> list[Path]:
    """The file itself; or the folder's files that match the patterns of --glob, else its .csv and .tsv files."""
    if path.is_file():
        return [path]

    def find(*patterns: str) -> list[Path]:
        found = {path / name for pattern in patterns for name in glob.glob(pattern, root_dir=path, recursive=True)}
        unpacked = {file for file in found if file.suffix.lower() != ".gz" or file.with_suffix("") not in found}
        return sorted(file for file in unpacked if file.is_file())

    files = find(*patterns) if patterns else [f for f in find("*") if re.search(r"(?i)\.[ct]sv(\.gz)?$", f.name)]
    skipped = sorted(set(find("**")) - set(files))
    if sheets := sum(file.suffix.lower() in (".xls", ".xlsx", ".ods") for file in skipped):
        note(f"warning: {path}: {sheets} spreadsheet(s) are not read; export them as CSV")
    if not files:
        problem = "no such table, nor a folder with .csv or .tsv files"
        raise UserError(f"{path}: {problem}; point --csv-dir at your tables, or pick them with --glob '**/*.csv'")
    if skipped:
        note(f"warning: {path}: {len(skipped):,} file(s) are not read, such as {skipped[0]}; --glob picks others")
    return files


def read_tables(files: Sequence[Path], cfg: Config) -> Iterator[Table]:
    """The tables that can be read. The others are named and counted."""
    bad = 0
    for path in common.progress(files, "reading tables"):
        try:
            yield read_table(path, cfg)
        except (UserError, OSError) as error:
            note(f"{'error' if cfg.check_tables else 'warning: skipped'}: {error}")
            bad += 1
    if bad and cfg.check_tables:
        sys.exit(2)
    if bad and bad == len(files):
        raise UserError(f"{files[0].parent}: no table could be read; fix them as said above")
    if bad:
        note(f"{bad} of {len(files)} tables could not be read")


def read_differently(cfg: Config) -> bool:
    """Whether an earlier READER may have read these tables otherwise: it knew neither gzip nor most code pages."""
    for path in table_files(cfg.csv_dir, cfg.glob):
        with contextlib.suppress(UserError):
            if path.suffix.lower() == ".gz" or not common.detect_encoding(path).startswith("utf"):
                return True
    return False


# ---- CPU accelerators ----
# Each is a faster equivalent of a PyTorch function, so an edit to the model or the losses always takes effect.


def accelerate(model: TabuLM) -> None:
    for layer in model.modules():
        if isinstance(layer, Layer):
            layer.dropout_fn = fast_dropout
            layer.attention_fn = unfused_attention


def fast_dropout(x: Tensor, rate: float) -> Tensor:
    """A CPU draws random numbers slowly, so each 64 random bits decide four elements. The mask is kept as bytes."""
    if not (rate and x.is_cpu):
        return F.dropout(x, rate)
    draws = x.numel() // 4 + 1
    bits = torch.empty(draws, dtype=torch.int64).random_(-(2**63), None)
    noise = bits.view(torch.int16)[: x.numel()].view(x.shape)
    kept = noise >= round(65536 * rate) - 32768
    return (x * kept.view(torch.uint8)).div_(1 - rate)


def unfused_attention(
    q_BHTD: Tensor,
    k_BHTD: Tensor,
    v_BHTD: Tensor,
    bias_BHTT: Tensor | None = None,
    p: float = 0,
    **options: object,
) -> Tensor:
    """Only CUDA has a fused kernel with dropout and a gradient for the bias. PyTorch's fallback makes more copies."""
    if options or (bias_BHTT is not None and not bias_BHTT.is_floating_point()):
        return F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, bias_BHTT, p, **options)  # type: ignore[arg-type]
    logits_BHTT = (q_BHTD * q_BHTD.shape[3] ** -0.5) @ k_BHTD.mT
    if bias_BHTT is not None:
        logits_BHTT.add_(bias_BHTT)
    return fast_dropout(logits_BHTT.softmax(3), p) @ v_BHTD


# ---- The demo's made-up tables ----


def make_demo_tables(folder: Path) -> None:
    rng = random.Random(0)
    places = "Gasabo Kicukiro Huye Musanze Rubavu Nyanza Karongi Rusizi Kayonza Bugesera Gicumbi Muhanga".split()
    measures = "Abaturage Abagore Abagabo Amashuri Ibitaro Imiryango Umusaruro Amasoko Inka Abakozi".split()
    activities = ["barahinga ibigori", "bacuruza amata", "bubaka amazu", "bigisha abana"]
    for number in range(60):
        rows = [["Akarere", *rng.sample(measures, 3), "Ibikorwa"]]
        for place in rng.sample(places, rng.randint(3, 8)):
            numbers = [str(rng.randrange(10, 999)) for _ in range(3)]
            rows.append([place, *numbers, rng.choice(activities)])
        csv_text = "".join(",".join(row) + "\n" for row in rows)
        common.write(folder / f"{number}.csv", csv_text.encode())


def with_demo_tables(cfg: Config) -> Config:
    note("the demo's tables, and their numbers, are made up")
    folder, _ = common.cached(cfg, [], "demo", make_demo_tables)
    return common.replace(cfg, csv_dir=folder)


def show_demo(cfg: Config, device: Device) -> None:
    """Ask about a table that was held out."""
    file_names = (path.name for path in table_files(cfg.csv_dir, cfg.glob))
    path = cfg.csv_dir / min(held_out(file_names, 0.01))
    header, *rows = read_table(path, cfg).rows
    question = f"Vuga {header[2].text} ya {rows[2][0].text}."
    print(path.read_text() + question)
    use_model(common.replace(cfg, table=path, ask=question, checkpoint=None), device)


def check_resume_checkpoint(cfg: Config) -> None:
    if not cfg.resume_checkpoint.exists() and not (cfg.continue_run and common.saves(cfg.out)):
        raise UserError(f"{cfg.resume_checkpoint}: no such checkpoint; fix --resume-checkpoint, or leave it out")
    if cfg.overwrite and cfg.out.resolve() in [
        cfg.resume_checkpoint.resolve(),
        *cfg.resume_checkpoint.resolve().parents,
    ]:
        raise UserError(f"{cfg.resume_checkpoint}: --overwrite would delete it; continue it in another --out")
    if common.saves(cfg.out) and not cfg.overwrite:
        note(f"{cfg.out} holds a run, and its newest checkpoint goes on; to go back to another, give a new --out")


def relaunch_on_gpus(cfg: Config, argv: Sequence[str] | None) -> None:
    """With --gpus N, replace this process by torchrun."""
    if cfg.gpus > 1 and "RANK" not in os.environ and (gpus := min(cfg.gpus, torch.cuda.device_count())) > 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        own_flags = sys.argv[1:] if argv is None else argv
        os.execv(sys.executable, [*launcher, __file__, *own_flags])


@common.user_errors("--batch-size (and raise --accumulation-steps), --max-seq-len or --qa-batch-size")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    if cfg.check_tables:
        for table in read_tables(table_files(cfg.check_tables, cfg.glob), cfg):
            print(json.dumps(table.facts, ensure_ascii=False))
        return
    relaunch_on_gpus(cfg, argv)
    device = Device(cfg)
    if cfg.made_up:
        cfg = with_demo_tables(cfg)
    if cfg.ask is not None or cfg.score_qa is not None:
        return use_model(cfg, device)
    if cfg.score:
        return print(json.dumps(score(cfg, device)))
    if cfg.export:
        return export(cfg)
    if cfg.resume_checkpoint:
        check_resume_checkpoint(cfg)
    if cfg.finetune_qa is None:
        with Run(cfg, device, shown=[PRETRAINED], starts_from=[cfg.exploratory_model_load]) as run:
            train(cfg, device, run)
        if not cfg.demo or run.stopping:
            return
        cfg = common.replace(cfg, stop_at=0)  # the demo goes on to tune
    run = run_tuning(cfg)
    if cfg.made_up and RANK == 0 and not run.stopping:
        show_demo(cfg, device)


# ---- Released names, for programs that use them ----

deal = micro_batches
dropout = fast_dropout
made_question = template_question
SLAB = 1 << 21  # has no effect


if __name__ == "__main__":
    main()
