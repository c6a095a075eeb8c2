"""Tuning for questions: --finetune-qa. It is a run of its own, in the qa folder of the pre-training's."""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

import common
from common import RANK, WORLD, Config, Device, Json, Run, UserError, note

from .ambiguity import answer_all
from .checkpoints import HEAD_SETTINGS, HEADS, TUNED, head_name, load_head, open_setup
from .files import read_questions
from .head import Head, TrainingData
from .protocols import OpenEncoder, ReadTable, Tables
from .scoring import TEMPLATE_SCORES, score_answers
from .tables import Question, Table, check_size, list_some, with_reader

VALIDATION_TEMPLATES = 300  # at most

# ---- Data ----


class Shelf(Sequence[Table]):
    """A list of tables that holds only the latest few thousand in memory."""

    def __init__(self, reader: Tables, files: list[Path]) -> None:
        self.files = files
        self.read = functools.lru_cache(2048)(lambda file: with_reader(reader.read(file), reader))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> Table:  # type: ignore[override]
        return self.read(self.files[i])


class Split:
    """The questions of --finetune-qa and their tables, or else all tables. They are split by table."""

    def __init__(self, cfg: Config, reader: Tables) -> None:
        self.reader = reader
        self.questions = read_questions(cfg, reader, Path(cfg.finetune_qa)) if cfg.finetune_qa else []
        self.with_questions = {question.table.name: question.table for question in self.questions}
        self.files: dict[str, Path] = {}
        self.checksum = zlib.crc32(repr([question[1:] for question in self.questions]).encode())
        self.train_names, self.val_names = reader.split(self.read_tables())
        self.checksum = zlib.crc32(repr([sorted(self.train_names), sorted(self.val_names)]).encode(), self.checksum)

    def read_tables(self) -> Iterator[ReadTable]:
        """Each table in turn. Only its file and its checksum are kept."""
        for table in self.with_questions.values() or self.reader.read_all():
            self.files[table.name] = Path(table.facts["file"])
            self.checksum = zlib.crc32(repr([cell.plain for row in table.rows for cell in row]).encode(), self.checksum)
            yield table

    def part(self, names: set[str]) -> TrainingData:
        if not self.questions:
            return TrainingData(Shelf(self.reader, [file for name, file in self.files.items() if name in names]), [])
        tables = [table for name, table in self.with_questions.items() if name in names]
        return TrainingData(tables, [question for question in self.questions if question.table.name in names])


def validation_questions(cfg: Config, head: Head, held_out: TrainingData) -> list[Question]:
    """The file's questions about the held-out tables, or else template questions in held-out wordings."""
    questions = list(held_out.questions)
    if held_out.tables and not questions:
        with contextlib.suppress(UserError):  # tables that allow no question give no validation
            for i in range(min(VALIDATION_TEMPLATES, cfg.qa_questions)):
                questions.append(head.held_out_question(held_out.tables, ("val", i)))
        note(TEMPLATE_SCORES)
    return questions


def describe_split(split: Split, pretrained_on: list[str]) -> None:
    if split.val_names:
        note(f"held out of tuning: {list_some(sorted(split.val_names))}; --val-frac 0 holds out none")
    if seen := len(split.val_names.intersection(pretrained_on)):
        note(f"{seen} held-out table(s) were seen in pre-training, though without their questions")


# ---- The loop ----


def learning_rate(cfg: Config, n: int, steps: int) -> float:
    """Of update n, counted from 1: constant, or after a warm-up falling linearly, as in pre-training."""
    if not cfg.qa_warmup:
        return cfg.qa_lr
    if n <= cfg.qa_warmup:
        return cfg.qa_lr * n / cfg.qa_warmup
    return cfg.qa_lr * max(0, steps - (n - cfg.qa_warmup)) / steps


def validate(head: Head, questions: list[Question], run: Run) -> None:
    head.network.eval()
    with run.evaluation():
        scores = score_answers(answer_all(head, run.shard(questions)))
        run.log(**scores)
        run.keep_if_best(-scores["qa_em"] - 1e-12 * run.step)  # of equal scores, the later one wins
    head.network.train()


def train_step(cfg: Config, head: Head, optimizer: torch.optim.Optimizer, numbers: range, run: Run) -> None:
    """One update, on the questions with these numbers. The ranks take them in turn."""
    device = run.device
    loss = torch.zeros((), device=device.torch)
    for summed_loss in head.losses(numbers[RANK::WORLD]):
        micro_loss = summed_loss / len(numbers)
        device.scaler.scale(micro_loss).backward()
        loss += micro_loss.detach()

    lr = learning_rate(cfg, run.step + 1, run.steps)
    for group in optimizer.param_groups:
        group["lr"] = lr
    device.reduce_and_unscale(optimizer)
    grad_norm = device.gradient_norm(optimizer)
    if run.record_if_finite(grad_norm, loss=loss, qa_loss=loss):
        nn.utils.clip_grads_with_norm_(head.network.parameters(), 1.0, grad_norm)
        optimizer.step()
    device.scaler.update()
    optimizer.zero_grad()

    run.step += 1
    run.end_step({"questions_s": cfg.qa_batch_size}, lr=lr)


def train(cfg: Config, reader: Tables, open_encoder: OpenEncoder, start: Path, run: Run) -> None:
    """`start` is the pre-trained model's file, or the checkpoint that is resumed."""
    saved = common.load(start, "model_state_dict", "vocabulary", "settings")
    has_head = choose_head(cfg, saved, run)
    setup = open_setup(cfg, start, saved, reader, open_encoder, run.device)
    split = Split(cfg, reader)
    run.check(data=f"checksum {split.checksum:x}")
    data = split.part(split.train_names)
    if has_head:
        head = load_head(setup, saved)
    else:
        saved["qa_words"] = HEADS[cfg.qa_head].learn_words(cfg, data)
        head = HEADS[cfg.qa_head](setup, saved["qa_words"])
    val = validation_questions(cfg, head, split.part(split.val_names))
    if head.reads_tabulm:  # such a head takes a table whole
        for question in [*data.questions, *val]:
            check_size(question.table)
    per_epoch = head.prepare(data)

    tuned = [p for p in head.network.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(tuned, weight_decay=cfg.qa_weight_decay, fused=True)
    seen = 0  # questions, over all epochs
    if run.resumed:
        seen = saved["seen"]
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
    describe_split(split, saved.get("trained_on", []))
    fixed = {key: saved.get(key) for key in ("vocabulary", "settings", "qa_words")}
    fixed["trained_on"] = sorted(split.train_names.union(saved.get("trained_on", [])))
    del saved

    per_step = cfg.qa_batch_size * WORLD
    note(f"{per_epoch:,} questions an epoch, {per_step} a step; {len(val):,} more on held-out tables")
    run.validates_on(len(val))
    run.start(run.step + max(0, math.ceil((cfg.qa_epochs * per_epoch - seen) / per_step)))
    run.announce(cfg.qa_epochs, math.ceil(run.steps / cfg.eval_every) if val else 0, cfg.qa_warmup)
    head.network.train()
    while True:
        if val and run.step and run.evaluation_due(cfg.eval_every):
            validate(head, val, run)
        if run.save_due():
            weights = setup.encoder.model.state_dict() | head.network.state_dict(prefix=head.prefix)
            states = dict(model_state_dict=weights, optimizer_state_dict=optimizer.state_dict(), seen=seen)
            run.save({TUNED: fixed | states})
        if run.finished:
            return
        train_step(cfg, head, optimizer, range(seen, seen + per_step), run)
        seen += per_step


def choose_head(cfg: Config, saved: Json, run: Run) -> bool:
    """Settle --qa-head auto, and put the head's settings in `saved`. Returns whether that has such a head already."""
    if cfg.qa_head == "auto":
        is_english = saved["settings"]["morphology"] == "none"
        cfg.qa_head = "query" if is_english and not cfg.finetune_qa else "cells"
    has_head = head_name(saved) == cfg.qa_head
    settings = {name: getattr(cfg, name) for name in HEAD_SETTINGS}
    run.check(**settings)
    saved["settings"] |= settings
    return has_head


def tune(cfg: Config, reader: Tables, open_encoder: OpenEncoder, pretrained: Path | None) -> Run:
    """`cfg.out` is the pre-training's folder. A tuning that is resumed needs no `pretrained` file."""
    link = cfg.out / TUNED
    common.refuse_foreign(link)
    cfg = common.replace(cfg, out=cfg.out / "qa", checkpoint=None, finetune_qa=cfg.finetune_qa or "")
    if not pretrained and (cfg.overwrite or not common.saves(cfg.out)):
        raise UserError(f"{cfg.out.parent}: holds no pre-trained model; train first, if only with --num-iters 0")
    device = Device(cfg)  # seeds again, so that it makes no difference which process pre-trained
    with Run(cfg, device, shown=[TUNED], starts_from=[pretrained]) as run:
        if pretrained:
            run.check(pretrained_model=f"checksum {common.checksum(pretrained):x}")
        if RANK == 0 and not link.is_symlink():
            common.discard(link)  # a copy, where links fail, would go out of date
        start = run.resumed / TUNED if run.resumed else pretrained
        assert start
        train(cfg, reader, open_encoder, start, run)
        if RANK == 0 and not common.foreign_files(link):
            common.link(link, f"qa/{TUNED}")
    return run
