"""Train TabuLM, a morphology-aware language model of tables, and teach it to answer questions about them.

    python train_tabulm.py --demo
    python train_tabulm.py --check-tables tables/
    python train_tabulm.py --csv-dir tables/ --preset laptop
    python train_tabulm.py --csv-dir tables/ --preset laptop --finetune-qa questions.jsonl
    python train_tabulm.py --table tables/census.csv --ask "Which district has the most people?"
    python train_tabulm.py --fill tables/gaps.csv

Tier 1 encodes each word's morphemes, and tier 2 the flattened table. The manual is docs/tabulm.md.

Reading path: `mask`, `TabuLM.forward`, `TabuLM.losses`, then `train`. The file has three parts:
the core, which is the reference's pre-training: settings, data, model, losses, optimizer, evaluation, checkpoint, loop;
the options: words and vocabularies, the encoder of columns, the prior for copying, distance buckets;
the rest: more flags, the cache, using the model, reading tables, the demo, main.
Questions, --fill and workbooks are in extras/.
"""

# Shapes: B sequences, T positions, N positions of a whole batch, U distinct words, C width, H heads, D head width,
# V vocabulary, X the fields of a position (POS, STEM, ...), Q cells, L losses, O offsets, R relations or rows,
# K columns, A affixes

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
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

__source__ = Path(__file__).read_bytes()  # now, so that a later edit cannot pass for the code that runs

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
    max_date_tokens=15,
    batch_size=16,
    accumulation_steps=1,
    tab_init=6.0,
    qa_head="cells",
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
    column_encoder=True,
    copy_prior=True,
    stem_dim=64,
    use_afsets=False,
    seq_tr_nlayers=3,
    seq_tr_dim_feedforward=256,
    bpe_size=4000,
    num_iters=1450,
    warmup_iter=50,
    peak_lr=2e-2,
    qa_head="auto",
    qa_questions=2500,
    qa_extra_questions=2000,
    qa_rows=30,
    qa_epochs=18,
    qa_batch_size=32,
    qa_lr=3e-3,
    qa_warmup=100,
    qa_weight_decay=0.1,
    log_every=50,
)
DEMO = dict(
    made_up=True,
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
# The flags that change what the model computes. They are checked on a resume, and inherited with --init-from.
SHAPE = (
    *"max_seq_len max_cell_tokens max_date_tokens".split(),
    *"pos stem use_afsets afset_dict_size use_affix_bow use_morpho_encoder".split(),
    *"morpho_dim morpho_tr_nhead morpho_tr_nlayers morpho_tr_dim_feedforward".split(),
    *"stem_dim seq_tr_nhead seq_tr_nlayers seq_tr_dim_feedforward".split(),
    *"use_tupe_rel use_pos_aware_rel copy_prior column_encoder layernorm_epsilon".split(),
    *ABLATIONS,
)
# A masked word's stem, its set of affixes, and its affixes; masked cell recovery; and column type prediction.
LOSSES = ("stem", "afset", "affix", "mcr", "ctp")
WINDOW_ROWS = 64
WINDOW_COLUMNS = 24
MAX_AFFIXES = 8  # of a word


def parse_args(argv: Sequence[str] | None = None) -> Config:
    flags = common.Flags(common.Script(Path(__file__), __source__, "train_tabulm.py", upgrade), __doc__, PRESETS)
    add = flags.add
    add("--gpus -g", 1, "relaunch under torchrun on this many GPUs, if available; 0 is the CPU", low=0)
    flags.script.per_process.add("gpus")
    add("--resume-checkpoint", None, "continue from this checkpoint file", Path)
    add("--init-from --exploratory-model-load", None, "start from this model, with its vocabularies", Path, fixed=True)
    add("--save-every", 50, "loops (passes over at most --number-of-load-batches) between checkpoints", low=1)
    flags.group("data", with_model=False)  # other tables may need other values
    add("--csv-dir --data", None, "a folder of tables (default: $TABULM_CSV_DIR, else HOME/data/tables)", Path)
    add("--home-path", Path("./"), "HOME in the default of --csv-dir")
    add("--val-frac", 0.1, "the fraction of the tables that is held out", low=0, high=1, fixed=True)
    _add_reading_flags(flags)
    # The cached encoding sees the flags of "data" and "words", and no others.
    flags.group("words")
    add("--max-seq-len", 512, "positions in a window", low=32)
    add("--max-cell-tokens", 63, "a longer cell is cut, as is one over an eighth of a window", low=1)
    add("--max-date-tokens", 0, "the limit for a date, if that is higher; a day takes 10, and its time 5", low=0)
    add("--morphology", None, "how words are split (default: the tables decide)", choices=["kinyarwanda", "none"])
    add("--lexicon", None, "analysed text: the PREFIX of PREFIX_plain.txt, _morpho.txt and _parsed.txt", Path)
    add("--bpe-size", 16000, "pieces for words with no analysis or a rare stem", low=1)
    add("--afset-dict-size", 10000, "affix sets that are told apart", low=1)
    flags.script.fixed.update(["morphology", "bpe_size"])
    flags.group("model")
    add("--pos -p", 1, "part-of-speech slots of a word", low=0, high=4)
    add("--stem -s", 1, "stem slots of a word", low=0, high=2)
    add("--use-afsets", False, "add a slot, and a loss, for the word's set of affixes")
    add("--use-affix-bow", False, "add the sum of the affixes' states to a word")
    add("--predict-affixes", True, "train with the affix loss")
    add("--use-morpho-encoder", True, "use tier 1, the encoder of each word's morphemes")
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
    add("--layernorm-epsilon", 1e-6, "LayerNorm's epsilon in the prediction heads", low=0)
    add("--tab-init", 0.0, "a third of the heads start with this bias for their row, a third for their column")
    add("--copy-prior", False, "start out able to copy a masked token from the other cells of its column")
    add("--column-encoder", False, "also train a small encoder of columns for `embed`, with a contrastive loss")
    add("--no-mcr", False, "ablation: mask and recover no cells")
    add("--no-ctp", False, "ablation: mask and predict no column types")
    add("--no-tabular-emb", False, "ablation: no row, column and type embeddings")
    add("--no-bias", False, "ablation: no attention bias for rows, columns and the header")
    add("--sort-columns", True, "`embed` reads the columns in an order that their cells decide")
    flags.group("pre-training", with_model=False)
    add("--num-iters --steps", 200000, "optimizer steps; 0 saves an untrained model", low=0)
    add("--batch-size", 20, "sequences in a batch", low=1)
    add("--accumulation-steps --grad-accum", 128, "batches in an optimizer step, on each rank", low=1)
    add("--number-of-load-batches", 384, "at most this many batches in a loop", low=1)
    add("--peak-lr --lr", 4e-4, "LAMB's peak learning rate", low=0)
    add("--warmup-iter --warmup", 2000, "steps over which the learning rate rises", low=0)
    add("--wd --weight-decay", 0.01, "weight decay", low=0)
    add("--morpho-tr-dropout", 0.1, "tier 1's dropout, in tuning too", low=0, high=1)
    add("--seq-tr-dropout", 0.1, "tier 2's dropout, in tuning too", low=0, high=1)
    add("--column-tables", 32, "tables in a step of --column-encoder, on each rank", low=1)
    add("--val-batches", 20, "batches in a validation; 0 is all", low=0)
    add("--eval-every", 500, "optimizer steps between validations", low=1)
    _add_tuning_and_use_flags(flags)
    return derive_settings(flags, list(sys.argv[1:] if argv is None else argv))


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
FIELDS = ROW + 6  # the last two are spare; the masks of validation are seeded with all of them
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


class Cell(NamedTuple):
    text: str  # as written
    plain: str  # what the model reads: lower case, with numbers and dates in one spelling
    type: int
    value: float | None = None
    is_null: bool = False  # empty, N/A or the like


@dataclass
class Table:
    name: str
    rows: list[list[Cell]]  # the header first
    facts: Json  # how it was read; --check-tables prints this


EncodedCells = list[list[np.ndarray]]  # each cell's positions, by row and column
Window = tuple[np.ndarray, np.ndarray]  # x_TX; and owner_T: each position's cell as row * columns + column, or -1


def marker(special: int) -> list[int]:
    """The position of one of the SPECIALS."""
    return [special, special, NO_AFFIXES] + [0] * (FIELDS - 3)


def cell_limit(cfg: Config, kind: int = DATE) -> int:
    """The most tokens that a cell of this type keeps. No type keeps more than a date."""
    wanted = max(cfg.max_cell_tokens, cfg.max_date_tokens) if kind == DATE else cfg.max_cell_tokens
    return min(wanted, cfg.max_seq_len // 8 - 1)


def encode_cells(rows: list[list[Cell]], vocab: "Vocabulary", cfg: Config) -> tuple[EncodedCells, int]:
    """Each cell's positions, [CEL] first; and how many cells were cut."""
    cuts = 0
    encoded: EncodedCells = []
    for row in rows:
        encoded.append([])
        for cell in row:
            positions, cut = vocab.encode(cell.plain, cell_limit(cfg, cell.type))
            content = positions or [marker(EMPTY)]
            cell_TX = np.array([marker(CEL), *content], np.int32)
            cell_TX[:, TYPE] = cell.type
            cell_TX[:, NULL] = cell.is_null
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


def windows(cells: EncodedCells, start: list[list[int]], limit: int) -> Iterator[Window]:
    """Sequences that cover the table. Each has `start`, the header, and whole rows."""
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
            owners = np.add.outer(np.array(rows) * len(needs), columns).ravel()
            yield sequence_TX, np.where(in_cell_T, owners[cell_number_T], -1)


class Corpus:
    """Every window of every table, memory-mapped. `train` and `val` have each window's start and end."""

    def __init__(self, folder: Path, facts: Json) -> None:
        self.facts = facts
        self.vocab = Vocabulary(common.load(folder / "vocabulary.json"))
        self.positions_NX = np.memmap(folder / "windows.bin", np.int32, "r").reshape(-1, FIELDS)
        with np.load(folder / "spans.npz") as spans:
            self.train = spans["train"]
            self.val = spans["val"]
            self.part_starts = spans["part_starts"]  # in `train`, of each table, or each part of a wide one

    def masked(self, spans: np.ndarray, seed: Sequence[int], cfg: Config) -> list[np.ndarray]:
        """These windows, masked. A window's masks follow from the seed and its start, so a resume draws them again."""
        masked = []
        for start, end in spans:
            rng = np.random.default_rng([*seed, start])
            masked.append(mask(self.positions_NX[start:end], rng, self.vocab.sizes, cfg))
        return masked


def load_data(cfg: Config, run: Run, saved: Json) -> Corpus:
    """The corpus. A run that starts from a checkpoint keeps that checkpoint's vocabulary."""
    corpus = encode_tables(cfg, saved["vocabulary"] if cfg.init_from else None)
    if saved and saved["vocabulary"] != corpus.vocab.data:
        corpus = encode_tables(cfg, saved["vocabulary"])
    run.check(data=f"checksum {corpus.facts['checksum']:x}, with {len(corpus.val):,} windows held out")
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
    cell_rank = rng.random(cells)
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
    cell_rank[cell_T[in_hidden_header_T]] = 2  # so these come last
    hidden_count = 0 if cfg.no_mcr else max(1, int(0.15 * cells))
    hidden_cells = np.argsort(cell_rank)[:hidden_count]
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
        self.host_NX = np.zeros((sum(lengths), sequences[0].shape[1]), np.int64)  # x_NX is its copy on the device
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


def _loops(cfg: Config, corpus: Corpus) -> float:
    """How many loops the whole run makes."""
    batches_per_loop = min(cfg.number_of_load_batches, math.ceil(len(corpus.train) / cfg.batch_size))
    return cfg.num_iters * cfg.accumulation_steps * WORLD / batches_per_loop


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
    """A post-norm transformer layer, for both tiers, on sequences laid end to end."""

    def __init__(self, C: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(C, 3 * C)
        self.out = nn.Linear(C, C)
        self.norm1 = nn.LayerNorm(C)
        self.up = nn.Linear(C, hidden)
        self.down = nn.Linear(hidden, C)
        self.norm2 = nn.LayerNorm(C)

    def attend(self, qkv_NC: Tensor, B: int, T: int, bias_BHTT: Tensor | None, p: float) -> Tensor:
        qkv_BT3HD = qkv_NC.view(B, T, 3, self.heads, -1)
        q_BHTD, k_BHTD, v_BHTD = qkv_BT3HD.permute(2, 0, 3, 1, 4)
        mixed_BHTD = F.scaled_dot_product_attention(q_BHTD, k_BHTD, v_BHTD, bias_BHTT, p)
        return mixed_BHTD.transpose(1, 2).reshape(B * T, -1)

    def forward(
        self, x_NC: Tensor, groups: Groups, biases: Sequence[Tensor | None], wanted: Tensor | None = None
    ) -> Tensor:
        """The new states: of every position, or of those that are `wanted`."""
        p = self.dropout if self.training else 0.0
        parts = self.qkv(x_NC).split([B * T for B, T in groups])
        each_group = zip(parts, groups, biases, strict=True)
        mixed = [self.attend(part, B, T, bias, p) for part, (B, T), bias in each_group]
        mixed_NC = torch.cat(mixed)
        if wanted is not None:
            x_NC = x_NC.index_select(0, wanted)
            mixed_NC = mixed_NC.index_select(0, wanted)
        x_NC = self.norm1(x_NC + F.dropout(self.out(mixed_NC), p))
        hidden = F.dropout(F.gelu(self.up(x_NC)), p)
        return self.norm2(x_NC + F.dropout(self.down(hidden), p))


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
        self.rows = embedding(130, C)  # these three have spare rows; stored models depend on their sizes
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
        if cfg.copy_prior:
            self.offsets = embedding(cell_limit(cfg) + 1, C)  # of a token in its cell
            self.lengths = embedding(cell_limit(cfg) + 2, C)  # of its cell
            self.copy_bias = nn.Parameter(torch.cat([3.0 * head_kinds_H, 1.0 * head_kinds_H]))  # none in the row heads
            _initialise_for_copying(self)
        self.column_encoder = ColumnEncoder(cfg, sizes["stem"]) if cfg.column_encoder else None

    def encode_words(self, batch: Batch) -> Tensor:
        """Tier 1's output for each distinct word. Words are grouped by their affix count, so nothing is padded."""
        words_UX = batch.words_UX
        each_slot = zip(self.slots, self.slot_fields, strict=True)
        slots = [table(words_UX[:, field, None]) for table, field in each_slot]
        if self.cfg.use_afsets:
            slots.append(self.afsets(words_UX[:, AFSET, None]))
        slot_count = len(slots)
        _, most_affixes = batch.word_groups[-1]
        affixes_UAC = self.affixes(words_UX[:, AFFIXES][:, :most_affixes])
        morphemes_UTC = torch.cat([*slots, affixes_UAC], dim=1)
        morphemes_UTC = F.pad(morphemes_UTC, (0, 0, 0, 1))  # so that a word with no slot and no affix has a position
        groups = [(count, max(1, slot_count + affixes)) for count, affixes in batch.word_groups]
        parts = morphemes_UTC.split([count for count, _ in groups])
        trimmed = []
        for part, (_, T) in zip(parts, groups, strict=True):
            trimmed.append(part[:, :T].flatten(0, 1))
        x_NC = torch.cat(trimmed)
        for layer in self.tier1:
            x_NC = layer(x_NC, groups, [None] * len(groups))

        outputs = []
        parts = x_NC.split([count * T for count, T in groups])
        for part, (count, affixes) in zip(parts, batch.word_groups, strict=True):
            states_UTC = part.view(count, -1, part.shape[1])
            bag = [states_UTC[:, slot_count : slot_count + affixes].sum(1)] if self.cfg.use_affix_bow else []
            slots_UC = states_UTC[:, :slot_count].flatten(1)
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

        if not self.cfg.no_bias:  # each head has one learned number for each relation
            row_BT = x_BTX[..., ROW]
            column_BT = x_BTX[..., COLUMN]
            in_row_B1T = (row_BT > 0)[:, None]
            same_row_BTT = (row_BT[:, :, None] == row_BT[:, None]) & in_row_B1T
            in_column_B1T = (column_BT > 0)[:, None]
            same_column_BTT = (column_BT[:, :, None] == column_BT[:, None]) & in_column_B1T
            header_BTT = (row_BT == 1)[:, :, None] | (row_BT == 1)[:, None]
            relations = [same_row_BTT, same_column_BTT, header_BTT]
            strengths: Tensor = self.tab_bias
            if self.cfg.copy_prior:
                relations += _copy_relations(x_BTX, same_column_BTT)
                strengths = torch.cat([strengths, self.copy_bias])
            relations_BRTT = torch.stack(relations, dim=1).float()
            strengths_BHR = strengths.view(-1, H).T.expand(B, H, -1)
            bias_BHTT += (strengths_BHR @ relations_BRTT.flatten(2)).view(B, H, T, T)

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
            if self.cfg.copy_prior:
                offset_N, length_N = _offsets_and_lengths(x_NX)
                x_NC = x_NC + self.offsets(offset_N) + self.lengths(length_N)
        x_NC = x_NC + extra_NC

        groups = batch.groups
        position_HTT = self.position_bias(max(T for _, T in groups))
        group_sizes = [B * T for B, T in groups]
        biases = []
        for part, (B, T) in zip(x_NX.split(group_sizes), groups, strict=True):
            biases.append(self.attention_bias(part.view(B, T, -1), position_HTT))
        for layer in self.tier2[:-1]:
            x_NC = layer(x_NC, groups, biases)
        final_NC = self.tier2[-1](x_NC, groups, biases, wanted)
        return final_NC if wanted is None else final_NC.new_zeros(x_NC.shape).index_copy(0, wanted, final_NC)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The LOSSES, in order, and the final states. A loss is a mean over its targets, and 0 if it has none."""
        states_NC = self(batch, wanted=_scored(batch))
        targets = _targets(batch)
        losses = dict.fromkeys(LOSSES, states_NC[0, 0].float() * 0)  # a zero that backward() can start from

        if targets["stem"].any():
            chosen_NC, x_NX = batch.where(targets["stem"], states_NC)
            stem_logits_NV = self.stem_head(chosen_NC, self.stems)
            losses["stem"] = F.cross_entropy(stem_logits_NV, x_NX[:, TRUE_STEM])
            if self.cfg.use_afsets:
                afset_logits_NV = self.afset_head(chosen_NC, self.afsets)
                losses["afset"] = F.cross_entropy(afset_logits_NV, x_NX[:, TRUE_AFSET])
        if targets["mcr"].any():
            chosen_NC, x_NX = batch.where(targets["mcr"], states_NC)
            cell_logits_NV = self.stem_head(chosen_NC, self.stems)
            losses["mcr"] = F.cross_entropy(cell_logits_NV, x_NX[:, TRUE_STEM])
        if targets["affix"].any() and (self.cfg.predict_affixes or not self.training):
            chosen_NC, x_NX = batch.where(targets["affix"], states_NC)
            log_probs_NV = self.affix_head(chosen_NC, self.affixes).log_softmax(1)
            target_NV = torch.zeros_like(log_probs_NV).scatter_(1, x_NX[:, TRUE_AFFIXES], 1)  # all count alike
            target_NV[:, PAD].zero_()
            losses["affix"] = F.kl_div(log_probs_NV, F.normalize(target_NV, p=1), reduction="batchmean")
        if targets["ctp"].any():
            chosen_NC, x_NX = batch.where(targets["ctp"], states_NC)
            type_logits_N4 = self.type_head(chosen_NC).float()
            losses["ctp"] = F.cross_entropy(type_logits_N4, x_NX[:, LABEL] - 1)
        return torch.stack([losses[name] for name in LOSSES]), states_NC


def _targets(batch: Batch) -> dict[str, np.ndarray]:
    """The positions that each of the LOSSES scores."""
    x_NX = batch.host_NX
    is_word_N = x_NX[:, IS_WORD] > 0
    has_affix_N = is_word_N & (x_NX[:, TRUE_AFFIXES.start] > 0)
    return dict(
        stem=is_word_N,
        afset=is_word_N,
        affix=has_affix_N,
        mcr=x_NX[:, IS_CELL] > 0,
        ctp=x_NX[:, LABEL] > 0,
    )


def _scored(batch: Batch) -> Tensor:
    """The positions that any loss scores. In pre-training, only these get a final state."""
    return batch.put(np.flatnonzero(sum(_targets(batch).values())))


def _extra_losses(cfg: Config, model: TabuLM, states_NC: Tensor, batch: Batch, step: int) -> dict[str, Tensor]:
    """Terms for training only. Each is added to the batch's loss, and logged under its key. For a z-loss:

    logits_NV = model.stem_head(states_NC[_scored(batch)], model.stems)
    return {"z_loss": 1e-4 * min(1, step / 100) * logits_NV.logsumexp(1).square().mean()}
    """
    return {}


def build_model(cfg: Config, vocab: "Vocabulary", device: Device) -> TabuLM:
    """Pre-training, tuning and answering all build the model here."""
    return TabuLM(cfg, vocab.sizes).to(device.torch)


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
                both_positive = weight_norms * update_norms > 0
                trust_ratios = torch.where(both_positive, weight_norms.clamp(max=10) / update_norms, 1)
                torch._foreach_mul_(updates, trust_ratios.unbind())
                torch._foreach_add_(matrices, updates, alpha=-group["lr"])

    def adam_directions(self, params: list) -> list[Tensor]:
        """Update the moments, and return mean / (sqrt(square) + 1e-6)."""
        for p in params:
            if not self.state[p]:
                self.state[p] = {"mean": torch.zeros_like(p), "square": torch.zeros_like(p)}
        grads = [p.grad for p in params]
        means = [self.state[p]["mean"] for p in params]
        squares = [self.state[p]["square"] for p in params]
        torch._foreach_lerp_(means, grads, 0.1)
        torch._foreach_mul_(squares, 0.98)
        torch._foreach_addcmul_(squares, grads, grads, 0.02)
        directions = list(torch._foreach_sqrt(squares))
        torch._foreach_add_(directions, 1e-6)
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, means)
        return directions


def make_optimizer(cfg: Config, model: TabuLM) -> Optimizer:
    return Lamb(model.parameters(), cfg.peak_lr, cfg.wd)


def learning_rate(peak: float, n: int, warmup: int, steps: int) -> float:
    """The learning rate of update n, counted from 1. As in the original, it reaches 0 only at steps + warmup."""
    if n <= warmup:
        return peak * n / warmup
    return peak * max(0, steps - (n - warmup)) / steps


# ---- Evaluation ----


def _masked_for_evaluation(cfg: Config, corpus: Corpus, spans: np.ndarray) -> list[np.ndarray]:
    """A window's masks follow from its content alone, and no ablation changes them."""
    cfg = common.replace(cfg, no_mcr=False, no_ctp=False)
    masked = []
    for start, end in spans:
        x_TX = corpus.positions_NX[start:end]
        rng = np.random.default_rng(zlib.crc32(x_TX.data))
        masked.append(mask(x_TX, rng, corpus.vocab.sizes, cfg))
    return masked


@torch.no_grad()
def evaluate(cfg: Config, model: TabuLM, corpus: Corpus, batches: Iterable[np.ndarray], device: Device) -> Json:
    """Each loss's mean over all its targets, in the batches (of spans) of all ranks."""
    sums_L = np.zeros(len(LOSSES))
    counts_L = np.zeros(len(LOSSES))
    for spans in batches:
        batch = Batch(_masked_for_evaluation(cfg, corpus, spans), device)
        targets = _targets(batch)
        batch_counts_L = np.array([targets[name].sum() for name in LOSSES])
        with device.autocast():
            losses_L, _ = model.losses(batch)
        sums_L += batch_counts_L * losses_L.tolist()
        counts_L += batch_counts_L
    sums = common.total(sums_L.tolist())
    counts = common.total(counts_L.tolist())
    totals = zip(LOSSES, sums, counts, strict=True)
    means = {f"val_{name}": total / max(1, count) for name, total, count in totals}
    return {"val_loss": sum(means.values()), **means}


def in_batches(spans: np.ndarray, size: int) -> list[np.ndarray]:
    shuffled = np.random.default_rng(0).permutation(spans)  # so that the first batches come from many tables
    return np.split(shuffled, range(size, len(spans), size))


def validate(cfg: Config, model: TabuLM, corpus: Corpus, device: Device, run: Run) -> None:
    """Log the losses on a sample of the held-out tables, which is fixed when the run begins."""
    size = cfg.val_batches * run.state.setdefault("first_batch_size", cfg.batch_size)
    sample = in_batches(corpus.val, size or len(corpus.val))[0]
    batches = in_batches(sample, cfg.batch_size)
    model.eval()
    with run.evaluation():
        scores = evaluate(cfg, model, corpus, run.shard(batches), device)
        run.log(**scores)
        if run.step > 0:  # untrained weights are never the best
            run.keep_if_best(scores["val_loss"])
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


def checkpoint_name(cfg: Config) -> str:
    tags = f"_pos@{cfg.pos}_stem@{cfg.stem}_afsets@{cfg.use_afsets}@{cfg.afset_dict_size}"
    tags += "".join(tag for name, tag in ABLATIONS.items() if getattr(cfg, name))
    return PRETRAINED.replace("*", tags)


def save_checkpoint(
    cfg: Config, run: Run, corpus: Corpus, model: TabuLM, optimizer: Optimizer, state: TrainState
) -> None:
    """One file, with the original's keys and ours."""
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
        num_loops=math.ceil(_loops(cfg, corpus)),
        vocabulary=corpus.vocab.data,
        settings={name: getattr(cfg, name) for name in SHAPE} | {"morphology": corpus.vocab.data["morphology"]},
        **vars(state),
    )
    run.save({checkpoint_name(cfg): checkpoint})


def load_checkpoint(
    cfg: Config, run: Run, corpus: Corpus, model: TabuLM, optimizer: Optimizer, saved: Json
) -> TrainState:
    """Load the weights that the run starts from, if any. A continued run also gets its optimizer and state back."""
    run.check(optimizer=type(optimizer).__name__, **{name: getattr(cfg, name) for name in SHAPE})
    state = TrainState()
    if run.resumed or cfg.resume_checkpoint:
        model.load_state_dict(saved["model_state_dict"])
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
        state = TrainState(**{name: saved[name] for name in vars(state) if name in saved})
        run.step = saved["lr_scheduler_state_dict"]["num_iters"]
    elif saved:
        start_from(model, saved["model_state_dict"])
    state.trained_on = sorted({*corpus.facts["trained_on"], *saved.get("trained_on", [])})
    run.validates_on(corpus.facts["checksum"], "val_batches")
    return state


# ---- Training loop ----


def train(cfg: Config, device: Device, run: Run) -> None:
    saved = read_start(cfg, run)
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
    start_run(cfg, corpus, run)
    while True:
        if len(corpus.val) and run.evaluation_due(cfg.eval_every):
            validate(cfg, model, corpus, device, run)
        # A checkpoint is also due at a new best, every --save-minutes, and when the run stops or ends.
        if run.save_due(scheduled):
            save_checkpoint(cfg, run, corpus, model, optimizer, state)
        if run.finished:
            return

        step = next(loader)
        losses_L = torch.zeros(len(LOSSES), device=device.torch)  # summed on the device: .item() would stall a GPU
        terms: Json = defaultdict(float)
        for batch in step.batches:
            with device.autocast():
                batch_losses_L, states_NC = model.losses(batch)
                extra = _extra_losses(cfg, model, states_NC, batch, run.step)
            micro_losses_L = batch_losses_L / accum
            device.scaler.scale(micro_losses_L.sum() + sum(extra.values()) / accum).backward()
            losses_L += micro_losses_L.detach()
            for name, term in extra.items():
                terms[name] += term.detach() / accum
        if cfg.column_encoder:
            term = column_loss(cfg, model, corpus, device, run.step) / WORLD
            device.scaler.scale(term).backward()
            terms["column_loss"] = term.detach()

        lr = learning_rate(cfg.peak_lr, run.step + 1, cfg.warmup_iter, cfg.num_iters)
        for group in optimizer.param_groups:
            group["lr"] = lr
        device.reduce_and_unscale(optimizer)
        named_losses = dict(zip(LOSSES, losses_L, strict=True))
        if run.record_if_finite(device.gradient_norm(optimizer), loss=losses_L.sum(), **named_losses, **terms):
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
# Options. The reference's training is all above this line. These change it when a flag or preset asks.
# ======================================================================================================================

# ---- Words and vocabularies: --morphology, --lexicon and --bpe-size ----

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
    files = []
    for path in lexicon_files(prefix):
        lines = map(str.strip, common.read_lines(path, encoding))
        files.append(list(filter(None, lines)))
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


def count_words(tables: Iterable[Table]) -> Counter[str]:
    words: Counter[str] = Counter()
    for table in tables:
        for cell in itertools.chain(*table.rows):
            words.update(word[:100] for word in split_words(cell.plain[:2000]))
    return words


def choose_morphology(words: Iterable[str]) -> str:
    """Kinyarwanda if most words have only its open syllables, and some of those start like its nouns."""
    long_words = [word for word in words if len(word) > 3]
    syllables = re.compile(r"[aeiou]?([bcdfghjkmnprstvwyz]{1,3}[yw]?[aeiou])+")
    fitting = [word for word in long_words if syllables.fullmatch(word)]
    nouns = [word for word in fitting if word[:3] in NOUNS]
    is_kinyarwanda = len(fitting) > 0.5 * len(long_words) and len(nouns) > 0.03 * len(long_words)
    return "kinyarwanda" if is_kinyarwanda else "none"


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
        morphology = cfg.morphology or ("kinyarwanda" if lexicon else choose_morphology(words))
        if not cfg.morphology:
            note(f"the tables' words suggest --morphology {morphology}, so that is used")
        data: Json = {"morphology": morphology, "lexicon": lexicon}
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        stem_of = {}
        for word, n in words.items():
            tag, stem, affixes = cls.analyse(word, data)
            stem_of[word] = f"{tag}:{stem}"
            counts["pos"][tag] += n
            if stem:
                counts["stem"][stem_of[word]] += n
            if affixes:
                counts["afset"]["-".join(affixes)] += n
                counts["affix"].update(dict.fromkeys(affixes, n))

        def commonest(kind: str, least: int, most: int) -> list[str]:
            frequent = (name for name, n in counts[kind].items() if n >= least)
            return sorted(frequent, key=lambda name: (-counts[kind][name], name))[:most]

        stems = dict.fromkeys(commonest("stem", 2, 30000))
        rest = Counter({word: n for word, n in words.items() if stem_of[word] not in stems})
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
        stem_ids = [self.ids["stem"].get(name, UNK) for name in stems]
        return [[pos, stem_id, afset, *affix_ids, *zeros] for stem_id in stem_ids]

    def encode(self, plain: str, limit: int) -> tuple[list[list[int]], bool]:
        """At most `limit` positions, and whether that cut the text."""
        words = split_words(plain[: 40 * limit])
        positions = [position for word in words for position in self.word(word[:100])]
        return positions[:limit], len(positions) > limit or len(plain) > 40 * limit


# ---- An encoder of columns: --column-encoder ----
# Masked prediction makes a column's mean state worse than an untrained model's. So columns get a small encoder of their
# own, with Starmie's contrastive loss (Fan et al., 2023). On tier 2's states, that loss would spoil masked prediction.

TEMPERATURE = 0.1


class ColumnEncoder(nn.Module):
    """Embeds each column from its tokens, and from the table's other columns. Their order changes nothing."""

    def __init__(self, cfg: Config, stems: int, C: int = 96) -> None:
        super().__init__()
        self.stems = nn.Embedding(stems, C)
        self.offsets = nn.Embedding(cell_limit(cfg) + 1, C)  # of a token in its cell
        self.lengths = nn.Embedding(cell_limit(cfg) + 2, C)  # of its cell
        self.types = nn.Embedding(len(TYPES), C)
        for table in self.parameters():
            nn.init.normal_(table, std=0.2)
        self.token_mlp = nn.Sequential(nn.Linear(C, C), nn.GELU())
        self.norm = nn.LayerNorm(C)
        self.column_mlp = nn.Sequential(
            nn.Linear(2 * C, 2 * C),
            nn.GELU(),
            nn.Linear(2 * C, model_width(cfg)),
        )

    def forward(self, tables: list[np.ndarray], device: Device) -> Tensor:
        """The columns of each table in turn. A table is the positions of some of its cells."""
        widths = [x_TX[:, COLUMN].max() for x_TX in tables]
        firsts = np.cumsum(widths) - widths
        column_N = np.concatenate([first + x_TX[:, COLUMN] - 1 for first, x_TX in zip(firsts, tables, strict=True)])
        table_K = np.repeat(np.arange(len(tables)), widths)

        x_NX = device.put(np.concatenate(tables, dtype=np.int64))
        offset_N, length_N = _offsets_and_lengths(x_NX)
        x_NC = self.stems(x_NX[:, STEM]) + self.types(x_NX[:, TYPE])
        x_NC = x_NC + self.offsets(offset_N) + self.lengths(length_N)
        columns_KC = self.norm(group_means(self.token_mlp(x_NC), column_N, device))
        context_KC = group_means(columns_KC, table_K, device).index_select(0, device.put(table_K))
        return self.column_mlp(torch.cat([columns_KC, context_KC], dim=1))


def group_means(x_NC: Tensor, group_N: np.ndarray, device: Device) -> Tensor:
    counts = np.bincount(group_N)
    sums = x_NC.new_zeros(len(counts), x_NC.shape[1]).index_add(0, device.put(group_N), x_NC)
    return sums / device.put(counts)[:, None]


def two_views(corpus: Corpus, part: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of a few of a table's windows, split at random. Half of the views have the titles."""
    first, last = corpus.part_starts[part : part + 2]
    spans = rng.permutation(corpus.train[first:last])[:3]
    some = [corpus.positions_NX[start:end] for start, end in spans]
    titles_TX = some[0][some[0][:, ROW] == 1]
    body_TX = np.concatenate([x_TX[x_TX[:, ROW] > 1] for x_TX in some])
    opens_row_T = (body_TX[:, STEM] == CEL) & (body_TX[:, COLUMN] == 1)
    rows = opens_row_T.sum()
    side_T = rng.permutation(rows)[opens_row_T.cumsum() - 1] % 2
    views = []
    for side in (0, 1):
        half_TX = body_TX[side_T == side] if rows > 1 else body_TX
        views.append(np.concatenate([titles_TX, half_TX]) if rng.random() < 0.5 else half_TX)
    return views


def column_loss(cfg: Config, model: TabuLM, corpus: Corpus, device: Device, step: int) -> Tensor:
    """Each column must find its other view among all those of the batch. The data follows from the step."""
    assert model.column_encoder
    rng = np.random.default_rng([cfg.seed, step, RANK, 1])
    parts = rng.permutation(len(corpus.part_starts) - 1)[: cfg.column_tables]
    firsts, seconds = zip(*(two_views(corpus, part, rng) for part in parts), strict=True)
    columns_KC = F.normalize(model.column_encoder([*firsts, *seconds], device))
    first_KC, second_KC = columns_KC.chunk(2)
    logits_KK = first_KC @ second_KC.T / TEMPERATURE
    labels_K = torch.arange(len(logits_KK), device=device.torch)
    return (F.cross_entropy(logits_KK, labels_K) + F.cross_entropy(logits_KK.T, labels_K)) / 2


# ---- A prior for copying: --copy-prior ----
# A masked token is often the one that other cells of its column have at the same offset. A small model is slow to find
# that out. So it is told the offsets, attends to such tokens from the start, and has weights that pass them on.


def _offsets_and_lengths(x_NX: Tensor) -> tuple[Tensor, Tensor]:
    """How far each position is from its cell's [CEL], and how many positions that cell has. Outside cells, 0."""
    in_cell_N = (x_NX[:, ROW] > 0).long()
    position_N = torch.arange(len(x_NX), device=x_NX.device)
    opener_N, _ = (position_N * (x_NX[:, STEM] == CEL)).cummax(0)
    length_N = torch.zeros_like(in_cell_N).index_add(0, opener_N, in_cell_N)[opener_N]
    return (position_N - opener_N) * in_cell_N, length_N * in_cell_N


def _copy_relations(x_BTX: Tensor, same_column_BTT: Tensor) -> list[Tensor]:
    """The key is unmasked, in a data cell of the query's column, and: at the same offset; in a cell as long."""
    visible_BT = (x_BTX[..., STEM] != MSK) & (x_BTX[..., ROW] > 1)
    copyable_BTT = same_column_BTT & visible_BT[:, None]
    both = [each_N.view_as(visible_BT) for each_N in _offsets_and_lengths(x_BTX.flatten(0, 1))]
    return [copyable_BTT & (each_BT[:, :, None] == each_BT[:, None]) for each_BT in both]


@torch.no_grad()
def _initialise_for_copying(model: Any) -> None:
    """Attention passes on what it attends to (Trockman and Kolter, 2023), and the stem head reads a stem from that."""
    width = model.stems.embedding_dim
    model.offsets.weight.mul_(0.2)  # from a deviation of 1
    model.lengths.weight.mul_(0.2)
    model.stems.weight.mul_(10)  # from 0.02, which tier 1's output would drown
    try:
        model.stem_head.body[0].weight[:, -width:] += torch.eye(width)
        for layer in model.tier2:
            _, _, value_CC = layer.qkv.weight.chunk(3)
            nn.init.orthogonal_(value_CC, gain=0.6)
            layer.out.weight.copy_(value_CC.T)
    except (AttributeError, RuntimeError):
        raise UserError("--copy-prior needs the stock `qkv`, `out` and `stem_head`; give --copy-prior 0") from None


# ---- A bias for distances: --use-tupe-rel ----


def distance_buckets(T: int) -> Tensor:
    """TUPE's bucket of each (query, key): exact when near, logarithmic when far, and two of their own for <CLS>."""
    offset_TT = torch.arange(T) - torch.arange(T)[:, None]
    edges = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])
    bucket_TT = torch.bucketize(offset_TT.abs(), edges, right=True) + 16 * (offset_TT > 0)
    bucket_TT[:, 0] = 32
    bucket_TT[0] = 16
    return bucket_TT


# ======================================================================================================================
# The rest. Nothing below changes the model.
# ======================================================================================================================

# ---- More flags, checking them, and announcing the run ----


def _add_reading_flags(flags: common.Flags) -> None:
    add = flags.add
    add("--glob", None, "read these files of the folder, such as '*.csv'; repeatable", action="append")
    add("--made-up", False, "use the demo's made-up tables, unless a folder is given")
    add("--skip-unreadable", False, "leave out the tables that cannot be read, instead of stopping")
    add("--delimiter", None, "the character between cells, or 'tab' (default: detected)")
    add("--skip-rows", None, "lines above the header (default: detected)", int, low=0)
    add("--header", None, "whether the first row holds titles (default: detected)", bool)
    add("--decimal", None, "the decimal mark of a table whose numbers do not show it", choices=["point", "comma"])
    add("--date-order", None, "the order in 01/02/2024, in a table whose dates do not show it", choices=["dmy", "mdy"])


def _add_tuning_and_use_flags(flags: common.Flags) -> None:
    add = flags.add
    flags.group("tuning for questions", with_model=False)
    optional_file: Json = dict(kind=common.location, nargs="?", const="", metavar="FILE")
    add("--finetune-qa", None, "tune the model in --out on these questions, or on template ones", **optional_file)
    heads = ["paper", "cells", "query", "auto"]
    add("--qa-head", "paper", "auto: query for English with no FILE, else cells", choices=heads)
    add("--qa-width", 64, "the cell or query head's width", low=1)
    add("--qa-depth", 4, "the cell head's layers", low=1)
    add("--qa-dropout", 0.2, "the cell head's dropout", low=0, high=1)
    add("--qa-weight-decay", 0.01, "AdamW's weight decay", low=0)
    add("--qa-questions", 2000, "template questions in each epoch; the query head takes three times as many", low=1)
    add("--qa-extra-questions", 0, "template questions that are mixed into each epoch of a file's", low=0)
    add("--qa-rows", 0, "the paper's or cell head: at most this many rows for a template question; 0 is all", low=0)
    add("--qa-epochs", 20, "passes over the questions", low=1)
    add("--qa-batch-size", 1, "questions in an optimizer step, on each rank", low=1)
    add("--qa-lr", 2e-5, "AdamW's learning rate", low=0)
    add("--qa-warmup", 0, "warm-up steps, followed by a linear decay; 0 keeps --qa-lr constant", low=0)
    add("--qa-layers", 4, "the paper's head: top layers that are tuned; 0 is the whole model", low=0)
    add("--qa-match", False, "the paper's head: add features for the cells that the question names")
    add("--qa-rank", False, "the paper's head: add a feature for each number's rank in its column")
    flags.group("actions")
    add("--check-tables", None, "show how this file, or each in this folder, is read", Path)
    add("--ask", None, "print the answer from --table, its source and a confidence", metavar="QUESTION")
    add("--score-qa", None, "score the tuned model on these questions, or on template ones", **optional_file)
    add("--fill", None, "print this table as CSV, with its empty cells filled in", Path, metavar="TABLE")
    add("--score", None, "print the pre-trained model's losses on this table or folder, as JSON", Path)
    add("--export", None, "write the models, without their optimizers, to this new folder", Path)
    flags.group("using the model")
    add("--table", None, "the table to --ask about", Path)
    add("--output", None, "a new file for --fill's table, or for each prediction of --score-qa", Path)


def derive_settings(flags: common.Flags, words: list[str]) -> Config:
    cfg = flags.parse(words)
    if cfg.finetune_qa is not None:  # a tuning is a run of its own, in the qa folder of the pre-training's
        out = cfg.out if "finetune_qa" in cfg.typed else cfg.out.parent
        if not cfg.continue_run or common.saves(out / "qa"):
            cfg = flags.parse([*words, "--continue" if cfg.continue_run else "--out", str(out / "qa")])
        cfg.out = out
    elif cfg.resume_checkpoint and not cfg.overwrite:
        cfg = flags.parse([*words, "--resume"])

    if cfg.typed & {"csv_dir", "home_path"}:
        cfg.made_up = False
    if not cfg.csv_dir:
        default_dir = cfg.home_path / "data" / "tables"
        cfg.csv_dir = Path(os.environ.get("TABULM_CSV_DIR") or default_dir).expanduser()
    if cfg.gpus == 0:
        cfg.device = "cpu"
    if cfg.delimiter in ("tab", "\\t"):
        cfg.delimiter = "\t"
    check_settings(cfg)
    return cfg


def check_settings(cfg: Config) -> None:
    if cfg.delimiter is not None and (len(cfg.delimiter) != 1 or cfg.delimiter in '"\\\n\r'):
        raise UserError(f"--delimiter {cfg.delimiter}: give one character, or 'tab'")
    if (cfg.ask is None) != (cfg.table is None):
        raise UserError("--ask and --table go together; give both")
    if cfg.finetune_qa is not None and "actions" in map(cfg.script.groups.get, cfg.typed):
        raise UserError("--finetune-qa trains, and the command also asks to use a model; give one command for each")
    if cfg.output and re.fullmatch(WORKBOOK, str(cfg.output)):
        raise UserError(f"{cfg.output}: --output writes text, not a workbook; name it .csv or .jsonl")
    if cfg.output and (WORLD > 1 or (not cfg.fill and cfg.score_qa is None)):
        raise UserError("--output is for --fill and --score-qa, in one process; the run folder is --out")
    for name, width in (("morpho", cfg.morpho_dim), ("seq", model_width(cfg))):
        heads = getattr(cfg, f"{name}_tr_nhead")
        if width % heads:
            raise UserError(f"--{name}-tr-nhead {heads} does not divide that tier's width, {width}; give one that does")


def describe(cfg: Config, model: TabuLM, corpus: Corpus) -> None:
    note(f"{sum(p.numel() for p in model.parameters()):,} parameters; vocabularies {corpus.vocab.sizes}")
    note(f"{len(corpus.train):,} windows to train on, {len(corpus.val):,} held out ({corpus.facts['held_out']} tables)")
    windows = f"{cfg.batch_size} windows of at most {cfg.max_seq_len} positions"
    note(f"effective batch: {cfg.accumulation_steps * WORLD} x {windows}")


def start_run(cfg: Config, corpus: Corpus, run: Run) -> None:
    run.start(cfg.num_iters)
    if cfg.resume_checkpoint and not run.resumed:
        folder = common.find_model(cfg.resume_checkpoint, PRETRAINED).parent
        if (folder / "random.pt").exists():
            run.restore_random(folder)
    fraction_per_loop = min(1, cfg.number_of_load_batches * cfg.batch_size / len(corpus.train))
    validations = math.ceil(cfg.num_iters / cfg.eval_every) + 1 if len(corpus.val) else 0
    if cfg.num_iters:
        run.announce(_loops(cfg, corpus) * fraction_per_loop, validations, cfg.warmup_iter)


# ---- Holding tables out, and encoding them once ----


def held_out(names: Iterable[str], fraction: float) -> set[str]:
    """The first tables by a hash of the name, so that pre-training and tuning hold out the same ones."""
    ordered = sorted(names)
    ordered.sort(key=lambda name: zlib.crc32(Path(name).stem.encode(errors="replace")))
    wanted = math.ceil(fraction * len(ordered))
    return set(ordered[: min(wanted, len(ordered) - 1)])


class Tables:
    """The reader, with the flags that it may use. Questions and --fill read through this too."""

    def __init__(self, cfg: Config) -> None:
        words = {name: getattr(cfg, name) for name, group in cfg.script.groups.items() if group == "words"}
        self.cfg = common.reader_settings(cfg, **words)
        self.read_column = read_column
        self.paths: dict[str, Path] = {}  # of each table that `read_all` has yielded

    def files(self) -> list[Path]:
        path = self.cfg.csv_dir
        files = table_files(path, self.cfg.glob)
        return common.without_held_out(self.cfg, path, files) if path.is_dir() else files

    def read(self, path: Path) -> Table:
        return read_table(path, self.cfg)

    def read_all(self) -> Iterator[Table]:
        for table in read_tables(self.files(), self.cfg):
            self.paths[table.name] = Path(table.facts["file"])
            yield table

    def read_rows(self, path: Path) -> "Rows":
        rows, _ = read_rows(path, self.cfg.encoding, delimiter=None, skip_rows=0)
        return rows

    def split(self, tables: Iterable[Table]) -> tuple[set[str], set[str]]:
        """The names to train on, and those held out. A copy has the same cells, whatever its titles and order."""
        contents = {}
        for table in tables:
            rows = [tuple(sorted(cell.plain for cell in row)) for row in table.rows[1:]]
            contents[table.name] = hash(tuple(sorted(rows)))
        val_names = held_out(contents, self.cfg.val_frac)
        val_contents = set() if self.cfg.train_on_held_out else {contents[name] for name in val_names}
        copies = {name for name in contents.keys() - val_names if contents[name] in val_contents}
        if copies:
            note(f"{len(copies):,} copies of held-out tables are left out of training, such as {min(copies)}")
        train_names = contents.keys() - val_names - copies
        if not train_names:
            raise UserError(f"{self.cfg.csv_dir}: no table is left to train on; add others, or give --val-frac 0")
        return train_names, val_names


def encode_tables(cfg: Config, vocabulary: Json | None) -> Corpus:
    """Every table's windows, from the cache. Without a `vocabulary`, the training tables give one."""
    tables = Tables(cfg)
    lexicon = lexicon_files(cfg.lexicon) if cfg.lexicon and not vocabulary else []
    settings = tables.cfg, vocabulary
    slot = "tables", cfg.csv_dir.resolve(), settings  # so runs with other flags keep each other's cache
    build = functools.partial(write_windows, tables, vocabulary)
    sources = [*map(file_of, tables.files()), *lexicon]
    return common.cached(cfg, slot, build, sources=sources, settings=settings, read=Corpus)


def write_windows(tables: Tables, vocabulary: Json | None, folder: Path) -> Json:
    cfg = tables.cfg
    train_names, val_names = tables.split(tables.read_all())
    train_files = [path for name, path in tables.paths.items() if name in train_names]
    val_files = [path for name, path in tables.paths.items() if name in val_names]
    vocab = Vocabulary(vocabulary) if vocabulary else Vocabulary.learn(count_words(read_tables(train_files, cfg)), cfg)
    # A window's start seeds its masks. With the held-out tables last, they have no effect on training.
    files = list(tables.paths.values()) if cfg.train_on_held_out else train_files + val_files

    spans: Json = {"train": [], "val": [], "part_starts": []}
    cuts = 0
    end = 0
    with (folder / "windows.bin").open("wb") as file:
        for table in read_tables(files, cfg):
            split = "val" if table.name in val_names else "train"
            cells, cut = encode_cells(table.rows, vocab, cfg)
            cuts += cut
            for sequence_TX, owner_T in windows(cells, [marker(CLS)], cfg.max_seq_len):
                has_first_row = len(cells[0]) in owner_T
                if split == "train" and has_first_row:
                    spans["part_starts"].append(len(spans["train"]))
                file.write(sequence_TX.data)
                spans[split].append((end, end + len(sequence_TX)))
                end += len(sequence_TX)
    spans["part_starts"].append(len(spans["train"]))
    if cuts:
        limit = f"{cell_limit(cfg, TEXT)} tokens, of which each digit takes one"
        note(f"{cuts:,} long cell(s) are cut to {limit}; --max-cell-tokens and --max-seq-len set that")
    np.savez(folder / "spans.npz", **spans)
    common.write(folder / "vocabulary.json", vocab.data)
    crc = common.checksum(folder / "windows.bin")
    return {"trained_on": sorted(train_names), "held_out": len(val_names), "checksum": crc}


# ---- Opening a saved model ----

TUNED = "tabulm_qa.pt"


def read_checkpoint(cfg: Config, file: Path) -> Json:
    common.open_state(cfg.script, file.parent)  # which refuses another script's model
    saved = common.load(file, "model_state_dict", "vocabulary", "settings")
    if unknown := [name for name in saved["settings"] if name not in cfg.script.groups]:
        raise UserError(f"{file}: its setting {unknown[0]} is unknown here; use the script that trained it")
    return saved


def saved_shape(saved: Json) -> Json:
    """The model's own settings, without a head's. An option that a model does not mention is off."""
    own = {name: value for name, value in saved["settings"].items() if not name.startswith("qa_")}
    return {"copy_prior": False, "column_encoder": False, "max_date_tokens": 0} | own


def read_start(cfg: Config, run: Run) -> Json:
    """The checkpoint that training goes on from, if any. A new run takes that model's sizes."""
    source = run.resumed or cfg.resume_checkpoint or cfg.init_from
    if not source:
        return {}
    file = common.find_model(source, PRETRAINED)
    saved = read_checkpoint(cfg, file)
    if run.resumed:
        return saved
    sizes = saved_shape(saved)
    if not cfg.resume_checkpoint:  # a new run may ablate other parts than its starting model did, or add this one
        sizes = {name: value for name, value in sizes.items() if name not in ABLATIONS}
        sizes["column_encoder"] |= cfg.column_encoder
    elif "optimizer_state_dict" not in saved:
        raise UserError(f"{source}: has no optimizer state; start from it with --init-from")
    else:
        state = common.open_state(cfg.script, file.parent)
        run.state |= {key: state[key] for key in ("identity", "reread") if key in state}  # so other data is refused
    common.inherit(cfg, sizes, source)
    return saved


def start_from(model: TabuLM, weights: Json) -> None:
    """Load the weights. Any layer that a fork has added keeps its initial values."""
    initial = model.state_dict()
    if added := initial.keys() - weights.keys():
        note(f"{len(added)} tensor(s) are new, such as {min(added)}, and keep their initial values")
    model.load_state_dict(initial | weights)


def upgrade(state: Json, save: Path) -> None:
    """Write what a run of format 1 did as settings: its files, its reading of them, and its order of columns."""
    flags = state["flags"]
    flags["sort_columns"] = False
    if "step" not in state:  # an export
        return
    flags.update(init_from=flags.get("exploratory_model_load"), train_on_held_out=True)
    flags.update(skip_unreadable=True, header=True)
    top_level = "*.[cCtT][sS][vV] *.[cCtT][sS][vV].[gG][zZ] *.[xX][lL][sS] *.[xX][lL][sS][xXmM] *.[oO][dD][sS]"
    flags["glob"] = flags.get("glob") or top_level.split()
    state.setdefault("first_batch_size", flags["batch_size"])
    if flags.get("finetune_qa") is not None:  # its checksum was of cells with other fields
        state["reread"] = ["data"]
        return
    shape = {name: flags[name] for name in SHAPE if name in flags}
    state["identity"] = shape | state.get("identity", {})

    # Some tables are now read otherwise. That can explain a difference, unless they were edited after this save.
    folder = Path(flags["csv_dir"])
    names = [name for pattern in flags["glob"] for name in glob.glob(pattern, root_dir=folder, recursive=True)]
    saved_at = (save / "run.json").stat().st_mtime
    is_edited = any((folder / name).stat().st_mtime > saved_at for name in names)
    if not is_edited or state.get("reader", 1) < 5:
        state["reread"] = ["data"]


def find_models(path: Path) -> tuple[Path | None, Path | None]:
    """The files of the pre-trained and of the tuned model, in a run, a checkpoint or an export. One may be missing."""
    if path.is_file():
        is_tuned = "qa_match" in common.load(path, "settings")["settings"]
        return (None, path.resolve()) if is_tuned else (path.resolve(), None)
    tuning = path / "qa" if common.saves(path / "qa") else path
    tuned = common.find_model(tuning, TUNED) if tuning != path or (path / TUNED).exists() else None
    if tuned and not any(path.glob(PRETRAINED)) and not any(path.glob(f"step_*/{PRETRAINED}")):
        return None, tuned
    pretrained = common.find_model(path, PRETRAINED)
    tuned_from = common.read_state(path / "qa").get("identity", {}).get("pretrained_model")
    if tuned_from and tuned_from != f"checksum {common.checksum(pretrained):x}":
        problem = f"the tuned model is from earlier or other weights than the pre-trained ones in {pretrained.parent}"
        note(f"warning: {problem}; --finetune-qa --overwrite tunes those")
    return pretrained, tuned


# ---- Using the model ----


class Embeddings(NamedTuple):
    """A cell's is the mean of its final states. A column's is from --column-encoder, or else the mean of its cells'."""

    cells: np.ndarray  # rows (without the header) x columns x width
    columns: np.ndarray  # columns x width
    titles: list[str]


class Encoder:
    """A saved TabuLM with its vocabulary. The question heads read tables through this too."""

    def __init__(self, cfg: Config, saved: Json, device: Device) -> None:
        self.cfg = common.replace(cfg, **saved_shape(saved))
        self.device = device
        self.vocab = Vocabulary(saved["vocabulary"])
        self.model = build_model(self.cfg, self.vocab, device)
        start_from(self.model, saved["model_state_dict"])

    def encode(self, plain: str) -> list[list[int]]:
        return [position for word in split_words(plain) for position in self.vocab.word(word[:100])]

    def windows(self, rows: list[list[Cell]], opening: list[list[int]]) -> Iterator[Window]:
        """Sequences that start with the `opening`, such as a question."""
        cells, _ = encode_cells(rows, self.vocab, self.cfg)
        return windows(cells, [marker(CLS), *opening, marker(SEP)], self.cfg.max_seq_len)

    def batch(self, sequences: list[np.ndarray]) -> Batch:
        return Batch(sequences, self.device)

    @torch.no_grad()
    def cell_states(self, rows: list[list[Cell]]) -> Tensor:
        """The state of each cell of these rows, the header first: the mean over its positions and windows."""
        put = self.device.put
        cells, _ = encode_cells(rows, self.vocab, self.cfg)
        K = len(rows[0])
        sums_QC = torch.zeros(len(rows) * K, model_width(self.cfg), device=self.device.torch)
        counts_Q = np.zeros(len(sums_QC), np.float32)
        remaining = windows(cells, [marker(CLS)], self.cfg.max_seq_len)
        while some := list(itertools.islice(remaining, 32)):
            batch = self.batch([sequence_TX for sequence_TX, _ in some])
            states_NC = self.model(batch)
            for start, (_, owner_T) in zip(batch.starts, some, strict=True):
                inside = np.flatnonzero(owner_T >= 0)
                sums_QC.index_add_(0, put(owner_T[inside]), states_NC.index_select(0, put(start + inside)))
                np.add.at(counts_Q, owner_T[inside], 1)
        return (sums_QC / put(counts_Q)[:, None]).unflatten(0, (-1, K))

    def embed(self, rows: list[list[Cell]]) -> Embeddings:
        header, *body = rows
        order = list(range(len(header)))
        if self.cfg.sort_columns:  # so that the file's own order changes nothing
            order.sort(key=lambda c: [row[c].plain for row in [*body, header]])
        states_RKC = self.cell_states([[row[c] for c in order] for row in rows]).cpu().numpy()
        states_RKC = states_RKC[:, np.argsort(order)]
        columns_KC = self.encode_columns(rows) if self.cfg.column_encoder else states_RKC.mean(0)
        return Embeddings(states_RKC[1:], columns_KC, [title.text for title in header])

    @torch.no_grad()
    def encode_columns(self, rows: list[list[Cell]]) -> np.ndarray:
        """From the titles that the file gave, and at most 1,000 evenly spaced rows."""
        assert self.model.column_encoder
        header, *body = rows
        stride = math.ceil(len(body) / 1000)
        cells, _ = encode_cells([header, *body[::stride]], self.vocab, self.cfg)
        kept = []
        for r, c in itertools.product(range(len(cells)), range(len(header))):
            cells[r][c][:, ROW] = r + 1
            cells[r][c][:, COLUMN] = c + 1
            if r > 0 or header[c].text not in ("", f"column {c + 1}"):
                kept.append(cells[r][c])
        return self.model.column_encoder([np.concatenate(kept)], self.device).cpu().numpy()


def open_encoder(cfg: Config, file: Path, device: Device) -> tuple[Encoder, Json]:
    """The model in the file, ready to be used, and its checkpoint."""
    saved = read_checkpoint(cfg, file)
    cfg = common.replace(cfg)
    common.use_settings(cfg, file, saved_shape(saved))
    encoder = Encoder(cfg, saved, device)
    encoder.model.eval()
    return encoder, saved


def open_answerer(cfg: Config, path: Path, device: Device) -> Any:
    answering = common.extra("questions.answering")
    pretrained, tuned = find_models(path)
    return answering.Answerer(cfg, tuned or pretrained, Tables(cfg), Encoder, device)  # which refuses an untuned one


class TrainedModel:
    """The models of a run, a checkpoint or an export. `embed` uses the pre-trained one, and `ask` the tuned one."""

    def __init__(self, cfg: Config, path: Path) -> None:
        self.path = path
        self.encoder = self.answerer = None
        device = Device(cfg, configure_process=False)
        pretrained, tuned = find_models(path)
        with common.private_rng():
            if pretrained:
                self.encoder, _ = open_encoder(cfg, pretrained, device)
            if tuned:
                self.answerer = open_answerer(cfg, tuned, device)

    def answer(self, question: str, table: str | Path) -> tuple[str, str, float]:
        """The answer's text, its source in the table, and the model's confidence."""
        if not self.answerer:
            raise UserError(f"{self.path}: holds no model tuned for questions; make one with --finetune-qa")
        return self.answerer.answer(question, table)

    def ask(self, question: str, table: str | Path) -> str:
        text, _, _ = self.answer(question, table)
        return text

    def embed(self, table: str | Path) -> Embeddings:
        if not self.encoder:
            raise UserError(f"{self.path}: holds only a model tuned for questions; load a pre-trained one")
        return self.encoder.embed(read_table(Path(table).expanduser(), self.encoder.cfg).rows)


def load(path: str | Path, device: str = "auto", **options: object) -> TrainedModel:
    """Open a run, a checkpoint or an export: `load("runs/tabulm").ask("Who won most?", "cup.csv")`.

    Options are named like the flags, such as date_order="mdy" or encoding="cp1251".
    """
    flags = [f"--{name}={value}" for name, value in options.items()]
    return TrainedModel(parse_args(["--device", device, *flags]), Path(path).expanduser())


def check_tables(cfg: Config) -> None:
    for table in read_tables(table_files(cfg.check_tables, cfg.glob), cfg):
        line = json.dumps(table.facts, ensure_ascii=False)  # this leaves some control characters as they are
        print(re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", line))


def fill(cfg: Config) -> None:
    tables = Tables(cfg)
    filled_csv = common.extra("fill").filled_csv
    if not cfg.output:
        return print(common.printable(filled_csv(tables.read(cfg.fill), tables)), end="")
    with common.output(cfg.output, cfg.overwrite) as temp:
        temp.write_bytes(filled_csv(tables.read(cfg.fill), tables).encode("utf-8-sig"))


def score(cfg: Config, device: Device) -> Json:
    """The pre-training losses on every window of the tables at --score."""
    encoder, saved = open_encoder(cfg, common.find_model(common.model_path(cfg), PRETRAINED), device)
    cfg = common.replace(encoder.cfg, csv_dir=cfg.score, val_frac=0.0, train_on_held_out=True)
    corpus = encode_tables(cfg, encoder.vocab.data)
    if seen := len(set(corpus.facts["trained_on"]) & set(saved.get("trained_on", []))):
        note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
    batches = common.progress(in_batches(corpus.train, cfg.batch_size)[RANK::WORLD], "scoring")
    return evaluate(cfg, encoder.model, corpus, batches, device) | {"windows": len(corpus.train)}


def export(cfg: Config) -> None:
    """The pre-trained model, and the tuned one if there is one. Neither keeps the names of its tables."""
    pretrained, tuned = find_models(common.model_path(cfg))
    files = {}
    if tuned:
        saved = common.load(tuned, "model_state_dict", "settings")
        common.use_settings(cfg, tuned, saved_shape(saved))
        files[TUNED] = common.extra("questions.checkpoints").for_export(saved)
    if pretrained:
        state = common.open_state(cfg.script, pretrained.parent)
        is_untrained = state.get("step") == 0 and not state["flags"].get("init_from")
        head_needs_no_encoder = tuned and "vocabulary" not in files[TUNED]
        if not (is_untrained and head_needs_no_encoder):  # or it would do nothing but spell out the tables' words
            saved = read_checkpoint(cfg, pretrained)
            common.use_settings(cfg, pretrained, saved_shape(saved))
            files[checkpoint_name(cfg)] = {key: saved[key] for key in ("model_state_dict", "vocabulary", "settings")}
    common.export(cfg, cfg.export, files)


# ---- Reading tables: folders, and the four steps ----

MAX_MIB = 256  # of a table's file
MAX_CELLS = 5_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
WORKBOOK = r"(?i)(.*?\.(?:xlsx|xlsm|xls|ods))(?:#(.*))?"  # book.xlsx#Sales is one sheet
Rows = list[tuple[int, list[str]]]  # each row's last line in the file, and its cells


def table_files(path: Path, patterns: list[str] | None = None) -> list[Path]:
    """The file itself, or one sheet of a workbook; or the folder's tables, at any depth."""
    if re.fullmatch(WORKBOOK, str(path)) and not path.exists():
        return [path]
    files = common.list_files(path, TABLE_SUFFIXES, patterns)
    return [file for file in files if not file.name.startswith("~$")]  # Excel's lock, beside an open workbook


def file_of(path: Path) -> Path:
    """Without the name of a sheet."""
    book = re.fullmatch(WORKBOOK, str(path))
    return Path(book[1]) if book else path


def read_tables(files: Sequence[Path], cfg: Config) -> Iterator[Table]:
    """A table for each file or sheet. If any cannot be read, all such are named in the end."""
    problems: dict[Path, Exception] = {}
    for file in common.progress(files, "reading tables"):
        try:
            for path in list(read_file(file, cfg)) if re.fullmatch(WORKBOOK, str(file)) else [file]:
                try:
                    yield read_table(path, cfg)
                except UserError as error:
                    problems[path] = error
        except (UserError, OSError) as error:
            problems[file] = error
    for problem in problems.values():
        note(f"unreadable: {problem}")
    if problems and not cfg.skip_unreadable:
        names = ", ".join(map(str, problems))
        raise UserError(f"{names:.500}: cannot be read, as listed above; fix that, or give --skip-unreadable")
    if problems:
        note(f"{len(problems):,} unreadable table(s) are skipped")


def read_table(path: Path, cfg: Config) -> Table:
    """Every table is read here, in four steps: its rows, their layout, the cells' types, and the totals."""
    sheets = read_file(path, cfg)
    if len(sheets) > 1:
        raise UserError(f"{path}: has several sheets; name one of {', '.join(map(str, sheets))}")
    [(path, (lines, facts))] = sheets.items()

    grid = find_grid(path, lines, guess_header=cfg.skip_rows is None and cfg.header is not False)
    columns = [column for column in zip(*grid, strict=True) if any(column)]
    has_header = not starts_with_data(columns) if cfg.header is None else cfg.header
    if not has_header:
        note(f"{path}: the first row is read as data, and the columns are numbered; --header 1 makes it the header")
        columns = [(f"column {c}", *column) for c, column in enumerate(columns, 1)]

    decimal_comma = has_decimal_comma(path, columns, facts["delimiter"], cfg.decimal)
    month_first = has_month_first(columns, cfg.date_order)
    header = [title_cell(column[0], c) for c, column in enumerate(columns)]
    body = []
    for title, *texts in columns:
        body.append(read_column(texts, decimal_comma, title.lower(), bool(month_first)))
    if starts_with_titles(body):
        note(f"warning: {path}: its first row of data looks like a header; if it is, give --skip-rows")

    rows = [list(row) for row in zip(*body, strict=True)]
    facts = dict(
        file=str(path),
        **facts,
        decimal_comma=decimal_comma,
        month_first=month_first,
        header=[cell.text for cell in header],
        types=[column_type(column) for column in body],
        rows=len(rows),
    )
    if totals := find_totals(rows):
        facts["totals"] = totals
    name = path.relative_to(cfg.csv_dir).as_posix() if cfg.csv_dir in path.parents else path.name
    return Table(re.sub(r"(?i)\.gz$", "", name), [header, *rows], facts)


# ---- Reading tables, step 1: from a file to rows ----


class StoredNumber(str):
    """A number from a workbook. Its point is a decimal point, whatever the text around it suggests."""


def read_file(path: Path, cfg: Config) -> dict[Path, tuple[Rows, Json]]:
    """The rows after --skip-rows, and how they were read: of a text file, or of each sheet of a workbook."""
    book = re.fullmatch(WORKBOOK, str(path))
    file = file_of(path)
    if file.stat().st_size > MAX_MIB << 20:
        raise UserError(f"{file}: larger than {MAX_MIB} MiB; split it")
    if not book:
        encoding = cfg.encoding or common.detect_encoding(path)
        lines, delimiter = read_rows(path, encoding, cfg.delimiter, cfg.skip_rows)
        return {path: (lines, dict(encoding=encoding, delimiter=delimiter))}
    sheets = {}
    for name, grid in common.extra("formats.workbooks").read_sheets(file, book[2]).items():
        texts = []
        for row in grid:
            texts.append([value if isinstance(value, str) else StoredNumber(f"{value:.15g}") for value in row])
        lines = list(enumerate(texts, 1))[cfg.skip_rows :]
        sheets[Path(f"{file}#{name}")] = lines, dict(encoding=None, delimiter=None)
    return sheets


def read_rows(path: Path, encoding: str | None, delimiter: str | None, skip_rows: int | None) -> tuple[Rows, str]:
    """A text file's rows, and its delimiter."""
    pieces = list(itertools.islice(common.read_text(path, encoding), MAX_MIB + 2))  # of a million characters each
    if len(pieces) > MAX_MIB + 1:
        raise UserError(f"{path}: larger than {MAX_MIB} MiB; split it")
    *skipped, text = "".join(pieces).split("\n", skip_rows or 0)
    hint = re.match(r'"?sep=([,;\t|])"?(?=\n)', text)  # Excel's own note on the delimiter
    text = "\n" * len(skipped) + text[hint.end() if hint else 0 :]  # blank, so that lines keep their numbers
    present = [mark for mark in ",\t;|" if mark == "," or mark in text]
    candidates = delimiter or (hint[1] if hint else present)
    fits = {mark: delimiter_fit(split_rows(text, mark, len(skipped) + 200), mark) for mark in candidates}
    best = max(fits, key=fits.__getitem__)
    if text.count(best) + text.count("\n") > MAX_CELLS:
        raise UserError(f"{path}: more than {MAX_CELLS:,} cells; split it")
    if best == "," and skip_rows is None:
        text = quote_title(path, text)
    lines = split_rows(text, best)
    is_all_quoted = text.lstrip().startswith('"')  # then a program wrote the quotes
    if not (delimiter or is_all_quoted) and (line := swallows_rows(lines, best)):
        problem = "a quoted cell that looks like several rows ends here"
        raise UserError(f"{path}:{line}: {problem}; remove the stray quotes, or give --delimiter if it is one cell")
    return lines, best


def split_rows(text: str, delimiter: str, limit: int | None = None) -> Rows:
    """Quotes are read as doubled or as backslashed, whichever gives the more even table; failing both, loosely.

    Many programs write tab-separated files with no quoting at all. There, a quote that would join rows is text.
    """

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
    rows = max(readings, key=evenness, default=[])
    if delimiter == "\t" and '"' in text and (not rows or swallows_rows(rows, delimiter)):
        unquoted = read({"quoting": csv.QUOTE_NONE})
        if evenness(unquoted)[0] >= max(evenness(rows)[0], 0.5):
            return unquoted
    if readings or unclosed:
        return rows
    rows = read({})
    stray_quote_joins_rows = any("\n" in cell for _, cells in rows for cell in cells)
    return [] if stray_quote_joins_rows else rows


def swallows_rows(rows: Rows, delimiter: str) -> int:
    """The last line of a quoted cell whose every line break comes with a whole row's delimiters; or else 0."""
    for line, cells in rows:
        for cell in cells:
            delimiters = cell.count(delimiter) - cell.count(f"{delimiter} ")  # in prose, a space follows
            if "\n" in cell and len(cells) > 1 and delimiters == cell.count("\n") * (len(cells) - 1):
                return line
    return 0


def evenness(rows: Rows) -> tuple[float, int]:
    """The fraction of the rows that has the commonest length (0 if that is 1), and that length."""
    lengths = Counter(len(cells) for _, cells in rows if any(cells))
    width = max(lengths, key=lambda n: (lengths[n] * min(n, 2), n), default=1)
    return (lengths[width] / lengths.total() if width > 1 else 0), width


def delimiter_fit(rows: Rows, delimiter: str) -> tuple[float, float, bool]:
    """How well a delimiter splits: without the notes that it leaves whole, then with them. A comma loses a tie."""
    rows = [row for row in rows if any(row[1])]
    split = [i for i, (_, cells) in enumerate(rows) if len(cells) > 1]
    mostly_split = 2 * len(split) > len(rows)
    body = rows[split[0] : split[-1] + 1] if mostly_split else rows
    overall = evenness(rows)[0]
    return evenness(body)[0], overall, delimiter != "," and overall > 0


def quote_title(path: Path, text: str) -> str:
    """Keep a title such as 'Sales, by region' in one cell. A space follows its commas, but not the next row's."""
    found = re.match(r'((?:[^\n,]*,*\n)*)([^\n,"]+(?:, [^\n,"]+)+)\n+((?:[^\n,]|,(?! ))+)\n+(.*)', text[:10000])
    if not found or "," not in found[3] or has_number(found[3].split(",")):
        return text
    above, line, below, second_below = found.groups()
    is_title = re.match(r"[A-Z].*, [a-z\d]", line) or has_number(second_below.split(","))
    if not is_title and line.count(",") == below.count(","):
        raise UserError(f"{path}: '{line}' may be a title or the header; give --skip-rows, which may be 0")
    return f'{above}"{line}"{text[found.end(2) :]}'


# ---- Reading tables, step 2: the layout ----

SOURCE_NOTE = r"(?i)(sources?|notes?|quelle|fuente|fonte|źródło|isoko) ?:|\*"  # below a table


def find_grid(path: Path, lines: Rows, guess_header: bool) -> list[list[str]]:
    """The header and data, as a rectangle: without blank rows, empty last columns, or notes above and below."""
    margin = min((c for _, cells in lines for c, cell in enumerate(cells) if cell), default=0)
    lines = [(line, cells[margin:]) for line, cells in lines]  # a table may start at B2
    rows = [(line, cells) for line, cells in lines if any(cells)]
    rows = [(line, cells) for line, cells in rows if not cells[0].startswith("```")]  # Markdown's fences
    if not rows:
        raise UserError(f"{path}: is empty after any --skip-rows, or has a quote that never closes; fix or remove it")
    refuse_stacked_tables(path, lines)
    if len(rows) > 1 and all(re.fullmatch("(:?-+:?)?", cell) for cell in rows[1][1]):
        del rows[1]  # Markdown's line under the header, or a row of no units
    blank_lines = {line for line, cells in lines if not any(cells)}
    _, length = evenness(rows)
    width = max(used(cells) for _, cells in rows if len(cells) == length)

    start = 0
    if guess_header:
        start, rows = find_header(path, lift_index_name(rows), width, blank_lines)
    end = find_end(rows, start, width, blank_lines)
    if end - start < 2:
        raise UserError(f"{path}: has a header but no data rows; add some, or give --skip-rows or --delimiter")
    if end - start < len(rows):
        note(f"{path}: {start} line(s) above the header and {len(rows) - end} below the table are taken as notes")

    rows = rows[start:end]
    header_line, header = rows[0]
    are_years = all(re.fullmatch(YEAR, cell) for cell in header if cell)
    if start and not are_years and all(NUMBER.fullmatch(cell) for cell in header if cell):
        raise UserError(f"{path}:{header_line}: this looks like data, not a header; give --skip-rows or --delimiter")
    for line, cells in rows:
        if used(cells) > len(header):
            problem = f"{used(cells)} cells, but the header on line {header_line} has {len(header)}"
            raise UserError(f"{path}:{line}: {problem}; fix it, or give --delimiter or --skip-rows")
    width = max(used(cells) for _, cells in rows)
    if short := [line for line, cells in rows if len(cells) < width]:
        note(f"warning: {path}:{short[0]}: {len(short)} ragged row(s) are filled out with empty cells")
    grid = [(cells + [""] * width)[:width] for _, cells in rows]
    refuse_adjacent_tables(path, grid)
    return grid


def used(cells: list[str]) -> int:
    """The length of a row without its empty last cells."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def type_of(text: str) -> int:
    [cell] = read_column([text])
    return cell.type


def has_number(texts: Iterable[str]) -> bool:
    return NUMERIC in map(type_of, texts)


def refuse_stacked_tables(path: Path, lines: Rows) -> None:
    """Among the blocks that blank rows set apart, only one may start with a row of titles."""
    headed = []  # the first line, the width, and how many of the next rows have numbers
    for _, rows in itertools.groupby(lines, lambda row: any(row[1])):
        block = [(line, cells) for line, cells in rows if used(cells) > 1]
        if len(block) < 2:
            continue
        line, first = block[0]
        below = [cells for _, cells in block[1:9]]
        width = used(first)
        has_gap = width < used(below[0]) or any(map(MISSING.fullmatch, first[1:width]))
        if not has_gap and not has_number(first):
            headed.append((line, width, sum(map(has_number, below))))
    for (_, upper_width, upper_numbers), (line, width, numbers) in itertools.pairwise(headed):
        is_preamble = upper_width == 2 < width and upper_numbers < 2  # as in 'Author:,Ann'
        if not is_preamble and (upper_numbers or numbers or upper_width != width):
            raise UserError(f"{path}:{line}: a second table starts here; move it to a sheet or a file of its own")


def refuse_adjacent_tables(path: Path, grid: list[list[str]]) -> None:
    """An empty column may only space a table out. But two tables beside it have different numbers of rows."""
    columns = list(zip(*grid, strict=True))
    for c in range(2, len(columns) - 2):
        title, first_cell = columns[c + 1][:2]
        if any(columns[c]) or not title or has_number([first_cell]):
            continue
        for side in (slice(c), slice(c, None)):
            filled = [any(row[side]) for row in grid]
            height = sum(filled)
            if 2 < height < len(grid) and all(filled[:height]):
                raise UserError(f"{path}: a second table starts at {title}; move it to a sheet or a file of its own")


def lift_index_name(rows: Rows) -> Rows:
    """Under two header rows, pandas gives the first column's title a third row. Move it up."""
    label_rows = [r for r, (_, cells) in enumerate(rows) if used(cells) == 1]
    if label_rows != [2] or len(rows) < 4:
        return rows
    (first, upper), (second, lower), (_, label) = rows[:3]
    if lower[0] or not any(a and a == b for a, b in itertools.pairwise(upper)):
        return rows
    upper = ["", *upper[1:]]
    lower = [label[0], *lower[1:]]
    return [(first, upper), (second, lower), *rows[3:]]


def find_header(path: Path, rows: Rows, width: int, blank_lines: set[int]) -> tuple[int, Rows]:
    """The header's index, below any titles and notes; and the rows, with a header of two or three rows made one."""
    for start, (line, cells) in enumerate(rows):
        below = [cells for _, cells in rows[start + 1 : start + 4]]
        depth = 2
        titles = len(below) > 1 and join_titles(cells, *below[:2])
        if not titles and len(below) > 2 and not below[0][0] and (lower := join_titles(*below)):
            depth = 3
            titles = join_titles(cells, lower, below[2])
        if titles:
            note(f"{path}:{line}: {depth} header rows are joined; --skip-rows turns that off")
            return start, [*rows[:start], (line, titles), *rows[start + depth :]]
        if not is_title(line, cells, width, rows, blank_lines):
            return start, rows
    return len(rows), rows


def join_titles(upper: list[str], lower: list[str], data: list[str]) -> list[str] | None:
    """The titles, if two rows are one header: titles over several columns, or over their units."""
    upper = upper + [""] * (len(lower) - len(upper))
    if len(upper) > len(lower) or sum(map(bool, upper)) < 2:
        return None
    spread = upper[:1]
    for title in upper[1:]:
        spread.append(title or spread[-1])
    lower_types = [type_of(text) for text in lower]
    numbers = [c for c, text in enumerate(data[: len(lower)]) if c and type_of(text) == NUMERIC]
    over_numbers = [c for c in numbers if not MISSING.fullmatch(lower[c])]
    spanned = [c for c in over_numbers if spread[c] and spread[c] == spread[c - 1]]
    has_span = any(lower[c - 1] not in ("", lower[c]) for c in spanned)
    has_units = over_numbers and all(upper) and not lower[0] and DATE not in lower_types
    names_rows_once = not (lower[0] and upper[0]) or lower[0] == upper[0]
    if not ((has_span and names_rows_once) or has_units) or NUMERIC in lower_types:
        return None
    pairs = [dict.fromkeys(pair) for pair in zip(spread, lower, strict=True)]
    return [" ".join(text for text in pair if text not in NULLS) for pair in pairs]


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
    widest_below = max((used(row) for number, row in rows[:200] if number > line), default=0)
    too_wide = likelier_header_follows and widest_below < used(cells)
    if too_wide and used(cells) > width:  # a title with commas in it; unless the rows below are all words, too
        return word_counts[0] == width and word_counts[-1] < width
    return short or (sparse and (set_apart or likelier_header_follows))


def find_end(rows: Rows, start: int, width: int, blank_lines: set[int]) -> int:
    """The index after the last row of data."""
    lengths = [used(cells) for _, cells in rows]
    end = max(i for i, length in enumerate(lengths, 1) if length >= min(2, width))
    # Lone cells at the end are notes only if a blank line sets them apart, and the rows are not all spaced so.
    after_blank = [line - 1 in blank_lines for line, _ in rows]
    if not (start + 1 < end < len(rows) and after_blank[end] and not after_blank[start + 1]):
        end = len(rows)
    while end > start + 2 and width > 1:
        _, cells = rows[end - 1]
        if used(cells) > 1 or not re.match(SOURCE_NOTE, cells[0]):
            break
        end -= 1
    return end


def starts_with_data(columns: list[tuple[str, ...]]) -> bool:
    """Whether the columns of numbers or dates start with one more; or, in a table of words, a first cell recurs."""
    if not columns[0][0]:  # the corner of a header
        return False
    alike = []
    for first, *rest in (column[:30] for column in columns):
        [cell] = read_column([first])
        cells = read_column(rest)
        kind = column_type(cells)
        if MISSING.fullmatch(first):
            continue
        if kind in ("NUMERIC", "DATE") and cell.type in (NUMERIC, DATE):
            alike.append((cell, TYPES[cell.type] == kind))
        elif kind in ("NUMERIC", "DATE") or (mostly_digits(rest) and not mostly_digits([first])):
            return False  # a word above numbers is a title
    if not alike:
        recurring = [column[0] != "" and column[0] in column[1:50] for column in columns]
        return any(recurring) and not all(recurring)
    values = [cell.value or 0 for cell, _ in alike]
    steps = set(np.diff(values))
    is_even = len(values) > 2 and len(steps) == 1 and steps != {0}
    is_series = is_even or values in ([0, 1], [1, 2])  # such as the numbers of laps
    return any(same for _, same in alike) and not is_series


def starts_with_titles(columns: list[list[Cell]]) -> bool:
    """Whether the first row of data is all words, some of them above nothing but numbers."""
    if any(re.search(r"\d", cells[0].text) for cells in columns):
        return False
    below_words = [cells[1:] for cells in columns if not cells[0].is_null]
    return any(cells and all(cell.type == NUMERIC for cell in cells) for cells in below_words)


# ---- Reading tables, step 3: the cells ----

NULLS = {"", "-", "–", "na", "n/a", "null"}
NULLS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a spreadsheet's errors
MISSING = re.compile(r"(?i)[-–—−*.…?:_/]*|none|null|nan|x|#?n[./]?[ad]\.?")  # but only among numbers
CODE = re.compile(r"(?!YES|NO|TRUE|FALSE)[A-Z]{2,5}")  # among these, NA is one more
# Its groups are the sign, the digits with their separators, the exponent, and the unit.
NUMBER = re.compile(r"([-+−]?)[$€£]?(?=[., ]*\d)([\d,. ']+)(e[-+]?\d\d?)? ?(%|frw|rwf|km|kg|ha|m|m2|l|mw|usd|acres|€)?")
# What people write around a number. `strip_marks` takes these off.
CURRENCY = re.compile(
    r"(?:\b[a-z]{1,2})?[$€£¥₹₩₽₦₺₪₫₱฿₴₵]|(?<![a-z])(?:rwf|frw|usd|eur|gbp|chf|jpy|cny|rmb|inr|kes|ksh|ugx|tzs|bif|zar|ngn"
    r"|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|brl|mxn|rub|krw|xof|xaf|fcfa|cfa|kr\.?|rs\.?|zł|kč)(?![a-z])|[円元]"
)
FOOTNOTE = re.compile(r"(?<=[\d%)])( ?([*†‡§#+]|\[[^]]{1,8}\]|\([a-z]{1,3}\.?\))| [bdepru])+$|^(?:[*†~≈<>≤≥]+|ca?\. )")
SCALES = dict(
    k=1e3,
    thousand=1e3,
    mn=1e6,
    million=1e6,
    bn=1e9,
    billion=1e9,
    trillion=1e12,
)
ABBREVIATED = re.compile(r"[-+−]?\d[\d.,]* ?([kmbKMB])")
MONEY_TITLE = re.compile(r"profit|loss|income|earning|balance|amount|cost|expense|cash|ebit|\bnet\b")
YEAR_TITLE = re.compile(r"year|date|season|born|founded|built|umwaka|itariki|année|jahr|año|年")
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
DECIMAL_COMMA = re.compile(r".*\..*,\d+|[^,]*,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3}){2,}")
YEAR = r"(?:1[89]|2[0-2])\d\d"
DATE_FORMS = tuple(
    """%Y-%m-%d %d-%m-%Y %m-%d-%Y %d-%m-%y %m-%d-%y %d-%b-%Y %d-%B-%Y %b-%d-%Y %B-%d-%Y %d-%b-%y %Y-%m %b-%Y %B-%Y
    %b-%y""".split()
)


def has_decimal_comma(path: Path, columns: list[tuple[str, ...]], delimiter: str | None, flag: str | None) -> bool:
    """The table's numbers decide; then --decimal; then semicolons, which usually go with a decimal comma."""
    samples = [column[1:200] for column in columns]
    if votes := decimal_votes(text.lower() for text in itertools.chain(*samples)):
        return votes > 0
    if flag or delimiter != ";":
        return flag == "comma"
    doubtful = {text: texts for texts in samples for text in texts if re.fullmatch(r"-?\d+\.\d{3}", text)}
    beside_integers = any(text.isdigit() for texts in set(doubtful.values()) for text in texts)  # 987 and 745.213
    if doubtful and not beside_integers:
        raise UserError(f"{path}: the point in {min(doubtful)} may group thousands; give --decimal point or comma")
    return True


def decimal_votes(texts: Iterable[str]) -> int:
    """Above 0 if these numbers show a decimal comma, and below 0 if a point. One like 1,234 shows neither."""
    votes = 0
    for text in texts:
        if len(text) < 40 and (found := NUMBER.fullmatch(strip_marks(text)[0])):
            digits = found[2].strip()
            votes += bool(DECIMAL_COMMA.fullmatch(digits))
            votes -= bool(DECIMAL_COMMA.fullmatch(digits.translate(str.maketrans(",.", ".,"))))
    return votes


def has_month_first(columns: list[tuple[str, ...]], flag: str | None) -> bool | None:
    """The table's dates decide, and then --date-order. None if nothing does."""
    if votes := date_votes(itertools.chain(*columns)):
        return votes > 0
    return flag == "mdy" if flag else None


def date_votes(texts: Iterable[str]) -> int:
    """1 if any of these dates must have its month first; else -1 if any has its day first, or has points; else 0."""
    matches = (re.match(r"(\d\d?)([-/.])(\d\d?)\2(\d\d){1,2}\b", text) for text in texts)
    dates = [(int(found[1]), found[2], int(found[3])) for found in matches if found]
    if any(a <= 12 < b for a, _, b in dates):
        return 1
    return -1 if any(b <= 12 < a or mark == "." for a, mark, b in dates) else 0


def title_cell(text: str, column: int) -> Cell:
    plain = normalise(text) or f"col_{column}"
    return Cell(text, plain, HEADER, is_null=plain in NULLS)


def normalise(text: str) -> str:
    text = re.sub(r"(?<=\d)[¹²³⁰⁴-⁹]+$", "*", text)  # a footnote mark, which NFKC would turn into more digits
    text = re.sub("^'(?=[-+=@])", "", text)  # what keeps a spreadsheet from running a cell
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def read_column(
    texts: Sequence[str], decimal_comma: bool = False, title: str = "", month_first: bool = False
) -> list[Cell]:
    """Type each cell. The rest of the column decides what NA, 1,234, 2.5M, (12), 01/02/2024 and 2000 mean."""
    plains = {text: normalise(text) for text in texts}
    if votes := decimal_votes(plains[text] for text in texts):
        decimal_comma = votes > 0
    if votes := date_votes(plains.values()):
        month_first = votes > 0
    nulls = find_nulls(plains)
    read = functools.partial(read_cell, decimal_comma=decimal_comma, month_first=month_first)
    cells = {text: read(text, plain) for text, plain in plains.items() if text not in nulls}

    if is_abbreviated(list(cells.values())):  # read them as money, where m and b are always millions and billions
        for text in filter(ABBREVIATED.fullmatch, plains):
            cells[text] = read(text, "$" + plains[text])

    filled = [cells[text] for text in texts if text in cells]
    with_value = [cell for cell in filled if cell.value is not None]
    if len(with_value) > 1 and all(cell.text.startswith("(") for cell in with_value):
        is_money = MONEY_TITLE.search(title) or any(map(CURRENCY.search, [title, *plains.values()]))
        if not is_money:  # a style, as of standard errors, and not losses
            cells = {text: read(text, plains[text].strip("()")) for text in cells}

    numeric = sum(cell.type == NUMERIC for cell in filled)
    unlike_years = sum(cell.type == NUMERIC or (cell.value or 0) > 2100 for cell in with_value)
    has_no_years = 10 * unlike_years > len(filled) and not YEAR_TITLE.search(title)
    if 2 * numeric > len(filled) or has_no_years:
        cells = {text: as_amount(cell) for text, cell in cells.items()}

    for text in nulls:
        cells[text] = Cell(text, plains[text], TEXT, is_null=True)
    return [cells[text] for text in texts]


def find_nulls(plains: dict[str, str]) -> set[str]:
    """The texts of a column that stand for a missing value. `plains` has each text's normalised form."""
    nulls = {text for text, plain in plains.items() if plain in NULLS}
    marks = {text for text in plains if MISSING.fullmatch(text)}
    others = plains.keys() - nulls - marks
    if mostly_digits(others):
        return nulls | marks
    are_codes = 2 * sum(bool(CODE.fullmatch(text)) for text in others) > len(others)
    return nulls - ({"NA", "Na"} if are_codes else {"Na"})


def mostly_digits(texts: Collection[str]) -> bool:
    return 2 * sum(bool(re.search(r"\d", text)) for text in texts) > len(texts)


def read_cell(text: str, plain: str, decimal_comma: bool, month_first: bool) -> Cell:
    words = Cell(text, plain, TEXT if " " in plain or len(plain) > 40 else CATEGORICAL)
    if len(plain) > 40 or not re.search(r"\d", plain):
        return words
    if found := re.fullmatch(rf"({YEAR})|\(({YEAR})\)", FOOTNOTE.sub("", plain)):
        year = found[1] or found[2]
        return Cell(text, year, DATE, float(year))
    if date := read_date(plain, month_first):
        return Cell(text, date, DATE)
    bare, scale = strip_marks(plain)
    found = NUMBER.fullmatch(bare)
    if not found:
        return words
    sign, digits, exponent, unit = found.groups("")
    decimal_comma = decimal_comma and not isinstance(text, StoredNumber)
    whole = digits.strip().partition("," if decimal_comma else ".")[0]
    is_grouped_well = re.fullmatch(r"\d*|\d{1,3}(\D\d{2,3})*\D\d{3}", whole)  # 1,2,3 and 5'11 are not
    digits = re.sub(r"[ '.]" if decimal_comma else r"[ ',]", "", digits).replace(",", ".")
    number = ("-" if sign in ("-", "−") else "") + digits + exponent
    is_number = number.count(".") < 2 and is_grouped_well
    value = float(number) * scale if is_number else None
    if value is not None and scale != 1:
        number = spell_number(value)
    return Cell(text, f"{number} {unit}".strip(), NUMERIC, value)


def read_date(plain: str, month_first: bool) -> str | None:
    """The ISO spelling, if the text is a date."""
    in_digits = rf"{YEAR}[-/.]\d\d?[-/.]\d\d?|{YEAR}-\d\d|\d\d?/\d\d?/\d{{2,4}}|\d\d?[-.]\d\d?[-.](\d\d|{YEAR})"
    in_words = rf"(\d\d?[-. ]+)?(?:{'|'.join(MONTHS)})[a-z]*[-., ]+(\d\d?,? )?(\d\d|{YEAR})"
    plain = re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b|[ t]00:00(:00)?$", "", plain)
    found = re.fullmatch(rf"({in_digits}|{in_words})([ t](?P<time>\d\d?:\d\d[\d:.+z-]*( ?[ap]m)?))?", plain)
    if not found or re.fullmatch(r"[a-z]+\.? \d\d", found[1]):  # May 12 is a day, and May-12 a month
        return None
    for form in ("%m-%d-%Y", "%m-%d-%y", *DATE_FORMS) if month_first else DATE_FORMS:
        with contextlib.suppress(ValueError):
            date = datetime.strptime(re.sub(r"[-/., ]+", "-", found[1]), form)
            day = date.strftime("%Y-%m-%d" if "%d" in form else "%Y-%m")
            return f"{day} {found['time'] or ''}".strip()
    return plain if re.fullmatch(rf"\d+/\d+/\d+|{YEAR}-\d\d(-\d\d)?", plain) else None


@functools.lru_cache(1 << 16)
def strip_marks(plain: str) -> tuple[str, float]:
    """A would-be number without its currency and footnote marks, its minus sign in front; and its scale, as in 3bn."""
    if len(plain) > 40 or (NUMBER.fullmatch(plain) and not plain.endswith("m")):  # $5m is millions, and 5m metres
        return plain, 1
    text, is_money = CURRENCY.subn("", FOOTNOTE.sub("", plain))
    text = re.sub(r"(?<=\d)[.,][-–]$", "", text.strip()).replace("’", "'")  # as in CHF 1’200.–
    text = re.sub(r"^\( ?(.*?) ?\)$", r"-\1", text)  # accountants write a loss in parentheses
    text = re.sub(r"^(.*[.,]\d+)-$", r"-\1", text)  # and some ledgers put the sign last
    text = re.sub(r"^[-–—−‒‐‑] ?", "-", text) if re.match(r"\D ?[\d.]", text) else text
    scales = SCALES | dict(m=1e6, b=1e9) if is_money else SCALES
    scaled = re.fullmatch(r"(.*\d) ?([a-z]+)", text)
    return (scaled[1], scales[scaled[2]]) if scaled and scaled[2] in scales else (text, 1)


def spell_number(value: float) -> str:
    return np.format_float_positional(round(value, 6) + 0.0, trim="-")


def is_abbreviated(cells: list[Cell]) -> bool:
    """Whether M and B are millions and billions: in 950K 1.2M 3B, or in 850000 2.5M; not in 5k 800m, or 1 2 3B."""
    suffixed = [found for cell in cells if (found := ABBREVIATED.fullmatch(cell.text))]
    others = [cell.value for cell in cells if not ABBREVIATED.fullmatch(cell.text)]
    if not suffixed or None in others:
        return False
    letters = {found[1] for found in suffixed}
    if any(value >= 100_000 for value in filter(None, others)):  # too large for metres, or for flats
        return True
    if "m" in letters and "b" not in letters:
        return False
    is_clear_alone = all(found[1] == "M" or "." in found[0] for found in suffixed)
    return len({letter.lower() for letter in letters}) > 1 or (bool(others) and is_clear_alone)


def as_amount(cell: Cell) -> Cell:
    """Among amounts, 1990 is no year, and (1990) is a loss."""
    if cell.type == DATE and cell.value and cell.text.startswith("("):
        return Cell(cell.text, f"-{cell.plain}", NUMERIC, -cell.value)
    return cell if cell.value is None else cell._replace(type=NUMERIC)


def column_type(cells: list[Cell]) -> str:
    types = [cell.type for cell in cells if not cell.is_null]
    return TYPES[np.bincount(types or [TEXT]).argmax()]


# ---- Reading tables, step 4: rows of totals ----

TOTAL = (
    r"(sub-?)?tota(l|ls|le|al)|suma?|\w*summe|(ins)?gesamt|razem|ogółem|toplam|igiteranyo|jumla"
    r"|итого|всего|[合总小][計计]"
)
SUMMARY = rf"\b({TOTAL}|all|overall|count|number|average|mean|median|mode|min|max|sd|std|standard|variance|range)"
RATING = r"(very )?(excellent|good|fair|poor|bad)|(above|below).average"


def find_totals(body: list[list[Cell]]) -> list[int]:
    """The rows (from 1) that sum up all the rest, or those since the last total.

    The sums alone are not enough: a total has a label that says so, or no label, or comes last.
    """
    values_RK = np.zeros((len(body), len(body[0])))
    for r, row in enumerate(body):
        values_RK[r] = [(cell.value or 0) if cell.type == NUMERIC else 0 for cell in row]
    slack_K = np.where((values_RK % 1 == 0).all(0), 1e-4, 2e-3)  # published parts are rounded
    parts_R2K = np.stack([values_RK, values_RK != 0], axis=1)  # summed, these give a total and its count of addends
    remaining_2K = parts_R2K.sum(0)
    recent_2K = np.zeros_like(remaining_2K)
    last = int(max(np.flatnonzero(values_RK.any(1)), default=len(body) - 1))
    has_ratings = any(re.fullmatch(RATING, first_text(row)) for row in body)  # then Average is one of them
    totals = []
    for r, row in enumerate(body):
        own_K = values_RK[r]
        labels = [cell.plain[:40] for cell in row if not cell.is_null and cell.type != NUMERIC]
        first = first_text(row)
        is_total = False
        if re.fullmatch(rf"(grand |overall )?({TOTAL}):?", first):  # but it may be the name of a company
            is_total = r == last or bool((2 * own_K >= remaining_2K[0])[own_K > 0].any())
        elif re.fullmatch("(average|mean|median):?", first) and r >= last - 2 and not has_ratings:
            is_total = all(re.search(SUMMARY, first_text(below)) for below in body[r + 1 : last + 1])
        for sums_K, addends_K in (remaining_2K - parts_R2K[r], recent_2K):
            summed_K = (abs(sums_K - own_K) < slack_K * abs(own_K)) & (addends_K > 1)
            if summed_K.any():
                is_total |= bool(re.search(rf"\b({TOTAL})\b", " ".join(labels)))
                says_all = any(re.match(r"(all|overall|combined|world)\b", label) for label in labels)
                if says_all or (row[0].is_null and not labels) or r == last:
                    is_total |= beyond_chance(own_K, summed_K, addends_K)
        if is_total:
            totals.append(r + 1)
            remaining_2K = remaining_2K - parts_R2K[r]
        recent_2K = np.zeros_like(recent_2K) if is_total else recent_2K + parts_R2K[r]
    return totals if len(totals) < len(body) else []


def first_text(row: list[Cell]) -> str:
    return next((cell.plain for cell in row if not cell.is_null), "")[:40]


def beyond_chance(own_K: np.ndarray, summed_K: np.ndarray, addends_K: np.ndarray) -> bool:
    """100 + 200 = 300 happens by chance, and 410 + 220 + 530 = 1160 hardly. So count the digits that are not round."""
    digits = 1
    for value in own_K[summed_K]:
        significant = spell_number(abs(value)).replace(".", "").strip("0")
        digits *= int(significant or 1)
    mostly_summed = 2 * summed_K.sum() >= np.count_nonzero(own_K)
    enough = 100 if addends_K.max() > 2 else 2000
    return mostly_summed and digits >= enough


# ---- The demo ----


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


def show_columns(cfg: Config) -> None:
    """Match the columns of two tables by their embeddings."""
    model = TrainedModel(cfg, cfg.out)
    names = sorted(held_out((file.name for file in table_files(cfg.csv_dir)), 0.03))
    first, second = (model.embed(cfg.csv_dir / name) for name in names)
    print(f"each column of {names[0]}, and the nearest one of {names[1]}, which has {', '.join(second.titles)}:")
    first_KC = F.normalize(torch.tensor(first.columns))
    second_KC = F.normalize(torch.tensor(second.columns))
    cosines_KK = first_KC @ second_KC.T
    for title, cosines_K in zip(first.titles, cosines_KK, strict=True):
        print(f"{title}\t{second.titles[cosines_K.argmax()]}\tcosine {cosines_K.max():.2f}")


# ---- Main ----


def pretrain(cfg: Config, device: Device) -> Run:
    if cfg.resume_checkpoint and cfg.overwrite and cfg.resume_checkpoint.resolve().is_relative_to(cfg.out.resolve()):
        raise UserError(f"{cfg.resume_checkpoint}: --overwrite would delete it; continue it in another --out")
    if "resume_checkpoint" in cfg.typed and not cfg.resume_checkpoint.exists():
        raise UserError(f"{cfg.resume_checkpoint}: no such checkpoint; fix --resume-checkpoint, or leave it out")
    with Run(cfg, device, shown=[PRETRAINED], starts_from=[cfg.init_from]) as run:
        if run.resumed and "resume_checkpoint" in cfg.typed:
            note(f"{cfg.out} holds a run, and its newest checkpoint goes on; to go back to another, give a new --out")
        train(cfg, device, run)
    return run


def tune(cfg: Config) -> Run:
    """Tune --checkpoint; or else the run in --out, or what that run would have started from."""
    own = cfg.out if common.saves(cfg.out) else cfg.resume_checkpoint or cfg.init_from
    path = cfg.checkpoint or own or cfg.out
    is_gone = not (path.is_file() or common.saves(path) or any(path.glob(PRETRAINED)))  # a resume does without it
    pretrained = None if is_gone else common.find_model(path, PRETRAINED)
    return common.extra("questions.tuning").tune(cfg, Tables(cfg), Encoder, pretrained)


def train_and_tune(cfg: Config, device: Device) -> None:
    """Pre-train, or with --finetune-qa tune. The demo does both, and ends by showing the model at work."""
    shows = cfg.made_up and RANK == 0
    if cfg.finetune_qa is None:
        run = pretrain(cfg, device)
        if not cfg.demo or run.stopping:
            return
        if not (common.EXTRAS / "questions").is_dir():
            note("the demo does not go on to questions, as that needs the kit's extras folder beside this file")
            if shows:
                show_columns(cfg)
            return
        cfg = common.replace(cfg, stop_at=0)
    elif cfg.typed & {"num_iters", "peak_lr", "batch_size"}:
        tuning_flags = "--qa-epochs, --qa-lr and --qa-batch-size"
        note(f"warning: --steps, --lr and --batch-size are for pre-training only; tuning takes {tuning_flags}")
    run = tune(cfg)
    if shows and not run.stopping:
        open_answerer(cfg, cfg.out, device).show_demo()


def relaunch_on_gpus(cfg: Config, argv: Sequence[str] | None) -> None:
    """To train with --gpus N, replace this process by torchrun."""
    gpus = min(cfg.gpus, torch.cuda.device_count())
    if gpus > 1 and "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        own_flags = sys.argv[1:] if argv is None else argv
        os.execv(sys.executable, [*launcher, __file__, *own_flags])


@common.user_errors("--batch-size (and raise --accumulation-steps), --max-seq-len or --qa-batch-size")
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse_args(argv)
    if cfg.check_tables:
        return check_tables(cfg)
    if cfg.fill:
        return fill(cfg)
    if not (cfg.table or cfg.score_qa is not None or cfg.score or cfg.export):
        relaunch_on_gpus(cfg, argv)
    device = Device(cfg)
    if cfg.made_up:
        note("the demo's tables, and their numbers, are made up")
        cfg.csv_dir, _ = common.cached(cfg, "demo", make_demo_tables)

    if cfg.table:
        open_answerer(cfg, common.model_path(cfg), device).print_answer(cfg.ask, cfg.table)
    elif cfg.score_qa is not None:
        answerer = open_answerer(cfg, common.model_path(cfg), device)
        common.print_result(answerer.score(cfg.score_qa, cfg.output))
    elif cfg.score:
        common.print_result(score(cfg, device))
    elif cfg.export:
        export(cfg)
    else:
        train_and_tune(cfg, device)


if __name__ == "__main__":
    main()
