"""Tuning for questions: --finetune-qa."""

from __future__ import annotations

import contextlib
import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import common
from common import RANK, WORLD, Config, Device, Run, UserError, note

from .tabulm_answering import (
    TEMPLATE_SCORES,
    add_head,
    cell_head,
    exact_match,
    held_out_questions,
    query_head,
    question_kinds,
)
from .tabulm_cell_batch import CellBatch, in_groups
from .tabulm_cell_head import learn_words
from .tabulm_derivations import OTHER, Example, make_example
from .tabulm_paper_head import question_loss
from .tabulm_query_examples import PARTS, TrainingQuestions, make_lexicon
from .tabulm_query_head import QueryHead
from .tabulm_question_files import read_questions
from .tabulm_questions import Question
from .tabulm_templates import template_question

if TYPE_CHECKING:
    from train_tabulm import Table, TabuLM, Vocabulary

    from .tabulm_script import Script

TUNING = ("qa_match", "qa_rank", "qa_layers", "qa_head", "qa_width", "qa_depth")  # the flags that a tuned model keeps


class Shelf(Sequence["Table"]):
    """A list of tables that holds only the latest few thousand in memory."""

    def __init__(self, script: Script, files: Iterable[Path], cfg: Config) -> None:
        self.files = list(files)
        self.read = functools.lru_cache(2048)(functools.partial(script.read_table, cfg=cfg))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> Table:  # type: ignore[override]
        return self.read(self.files[i])


class QuestionData:
    """The questions of --finetune-qa, or else template questions. They are split by table, as in pre-training."""

    def __init__(self, script: Script, cfg: Config, run: Run) -> None:
        self.cfg = cfg
        asked = read_questions(script, Path(cfg.finetune_qa), [], cfg.encoding, cfg) if cfg.finetune_qa else []
        files = {}
        crc = 0
        with_questions = {question.table.name: question.table for question in asked}
        for table in with_questions.values() or script.read_tables(script.table_files(cfg.csv_dir, cfg.glob), cfg):
            files[table.name] = Path(table.facts["file"])
            crc = zlib.crc32(repr(table.rows).encode(), crc)
        self.val_names = script.held_out(files, cfg.val_frac)
        self.train_names = files.keys() - self.val_names
        content = [[question[1:] for question in asked], sorted(self.val_names)]
        crc = zlib.crc32(repr(content).encode(), crc)
        run.check_data(script.READER, True, data=f"checksum {crc:x}")

        self.tables: Sequence[Table] = [table for name, table in with_questions.items() if name in self.train_names]
        if not asked:
            self.tables = Shelf(script, [path for name, path in files.items() if name in self.train_names], cfg)
        self.usable = [question for question in asked if question.table.name in self.train_names]
        self.val = [question for question in asked if question.table.name in self.val_names]
        self.example = functools.lru_cache(1 << 15)(lambda number: make_example(self.usable[number]))
        if asked:
            self.drop_unusable()
        else:
            self.make_validation(Shelf(script, [path for name, path in files.items() if name in self.val_names], cfg))
        self.per_epoch = len(self.usable) + self.count_extra() if asked else cfg.qa_questions
        self.order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([cfg.seed, epoch]).permutation(self.per_epoch)
        )

    def drop_unusable(self) -> None:
        """Count the questions that the head has no way to answer. The cell head keeps them, to learn when to doubt."""
        count = len(self.usable)
        if self.cfg.qa_head == "paper":
            self.usable = [question for question in self.usable if question.gold]
            good = len(self.usable)
        else:
            numbers = common.progress(range(count), "deriving answers")
            good = sum(self.example(number).derivations[0][0] != OTHER for number in numbers)
        if not good:
            raise UserError(f"{self.cfg.finetune_qa}: no training question's answer is in its table; check the file")
        note(f"{count - good:,} of {count:,} training question(s) have an answer that this head cannot give")

    def count_extra(self) -> int:
        """--qa-extra-questions, unless hardly a table allows a template question."""
        try:
            for i in range(min(20, self.cfg.qa_extra_questions)):
                self.template(-1 - i)
        except UserError:
            note("no template questions are mixed in, as these tables have no columns that name their rows")
            return 0
        return self.cfg.qa_extra_questions

    def make_validation(self, unseen: Shelf) -> None:
        """Template questions about the held-out tables, in the held-out wordings."""
        cfg = self.cfg
        kinds = question_kinds(cfg)
        with contextlib.suppress(UserError):  # tables that allow no question give no validation
            for i in range(min(300, 20 * len(unseen))):
                question = template_question(unseen, ("val", i), cfg.morphology, kinds=kinds, held_out=True)
                self.val.append(question)
        if self.val:
            note(TEMPLATE_SCORES)
        language = "English" if cfg.morphology == "none" else "Kinyarwanda (--morphology none pre-trains for English)"
        note(f"the template questions are in {language}, such as: {self.template(0).text}")

    def index(self, number: int) -> int:
        epoch, position = divmod(number, self.per_epoch)
        return self.order(epoch)[position]

    def question(self, number: int) -> Question:
        """The training question of that number, counted over all epochs."""
        index = self.index(number)
        return self.usable[index] if index < len(self.usable) else self.template(number)

    def template(self, number: int) -> Question:
        cfg = self.cfg
        larger = 0.7  # if 'largest' and 'smallest' are as likely, their gradients cancel and neither is learned
        seed = cfg.seed, number
        loose = cfg.qa_head == "cells" and number % 2 == 1
        kinds = question_kinds(cfg)
        return template_question(self.tables, seed, cfg.morphology, cfg.qa_rows, larger, kinds, loose=loose)

    def examples(self, numbers: Iterable[int]) -> Iterator[Example]:
        """Those questions, prepared for the cell head."""
        for number in numbers:
            index = self.index(number)
            yield self.example(index) if index < len(self.usable) else make_example(self.template(number))


class QueryData(QuestionData):
    """The query head's questions. They are always template questions."""

    def __init__(self, model: TabuLM, head: QueryHead, cfg: Config, run: Run) -> None:
        self.model = model
        self.head = head
        super().__init__(model.script, cfg, run)
        self.questions = TrainingQuestions(model.script, self.tables, head.lexicon, cfg.seed)
        self.per_epoch = PARTS * cfg.qa_questions
        note("the query head reads none of TabuLM's states; to compare encoders, tune with --qa-head paper")

    def make_validation(self, unseen: Shelf) -> None:
        if seeds := [("val", i) for i in range(min(300, 200 * len(unseen)))]:
            self.val = list(held_out_questions(self.model, unseen, seeds))


def make_qa_optimizer(cfg: Config, model: TabuLM) -> Optimizer:
    """AdamW on the head; for the paper's, also on the top --qa-layers. What a fork has frozen stays frozen."""
    parts: list[nn.Module]
    if head := query_head(model) or cell_head(model):
        model.eval()
        parts = [head.train()]
    else:
        parts = [model.tier2[-cfg.qa_layers :] if cfg.qa_layers else model, model.qa_head]
        if cfg.qa_match or cfg.qa_rank:
            parts.append(model.qa_features)
    tuned = {p for part in parts for p in part.parameters()}
    for p in set(model.parameters()) - tuned:
        p.requires_grad = False
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trainable, weight_decay=cfg.qa_weight_decay, fused=True)


def qa_backward(model: TabuLM, data: QuestionData, numbers: range, vocab: Vocabulary, device: Device) -> Tensor:
    """The forward and backward passes of one step, on this rank's shard of the questions. Returns its loss."""
    own = numbers[RANK::WORLD]
    if isinstance(data, QueryData):
        loss = data.head.loss([data.questions.example(number) for number in own]) / len(numbers)
        device.scaler.scale(loss).backward()
        return loss.detach()
    head = cell_head(model)
    if not head:
        loss = question_loss(model, [data.question(number) for number in own], vocab, device, divisor=len(numbers))
        device.scaler.scale(loss).backward()
        return loss.detach()
    loss = torch.zeros((), device=device.torch)
    for group in in_groups(data.examples(own)):  # always in float32, as its running sums need the digits
        micro_loss = head.loss(CellBatch(group, head, device)) / len(numbers)
        device.scaler.scale(micro_loss).backward()
        loss += micro_loss.detach()
    return loss


def find_pretrained(script: Script, cfg: Config) -> Path:
    """The model to tune: --checkpoint, or the run in --out, or what that run would have started from."""
    own = cfg.out if common.saves(cfg.out) else cfg.resume_checkpoint or cfg.exploratory_model_load
    pretrained = cfg.checkpoint or own or cfg.out
    if not common.saves(cfg.out / "qa"):
        common.find_model(pretrained, script.PRETRAINED)  # say that it is missing before a folder is made
    return pretrained


def choose_head(script: Script, cfg: Config, run: Run, pretrained: Path) -> str:
    """A run keeps its head, though the presets' choice has changed from release to release."""
    if run.resumed and ("qa_head" not in cfg.typed or cfg.qa_head == "auto"):
        return run.state.get("identity", {}).get("qa_head") or run.state["flags"].get("qa_head", "paper")
    if cfg.qa_head == "query" and cfg.finetune_qa:
        raise UserError(f"{cfg.finetune_qa}: the query head learns from templates only; give --qa-head cells")
    if cfg.qa_head != "auto":
        return cfg.qa_head
    is_english = script.read_checkpoint(pretrained)["settings"]["morphology"] == "none"
    return "query" if is_english and not cfg.finetune_qa else "cells"


def finetune(script: Script, cfg: Config, device: Device, run: Run, pretrained: Path) -> None:
    """Tune for questions, in a run folder of its own inside the pre-trained one's."""
    cfg.qa_head = choose_head(script, cfg, run, pretrained)
    tuning = {name: getattr(cfg, name) for name in TUNING}
    run.check(**tuning)
    still_exists = pretrained.is_file() or common.saves(pretrained) or any(pretrained.glob(script.PRETRAINED))
    if still_exists:
        run.check(pretrained_model=f"checksum {common.checksum(common.find_model(pretrained, script.PRETRAINED)):x}")
    model, vocab, saved = script.open_model(cfg, run.resumed or pretrained, "tabulm_*.pt", device, tuning)
    if cfg.qa_head == "query" and not query_head(model):
        saved["qa_words"] = make_lexicon()
        add_head(model, vocab, saved["qa_words"], device)
    head = query_head(model)
    data = QueryData(model, head, cfg, run) if head else QuestionData(script, cfg, run)
    if cfg.qa_head == "cells" and not cell_head(model):
        saved["qa_words"] = learn_words(map(data.question, range(data.per_epoch)))
        add_head(model, vocab, saved["qa_words"], device)
    optimizer = make_qa_optimizer(cfg, model)
    seen = 0  # questions, over all epochs
    if run.resumed:
        seen = saved["seen"]
        common.restore_optimizer(optimizer, saved["optimizer_state_dict"])
    if leaked := len(data.val_names & set(saved["trained_on"])):
        note(f"warning: {leaked} held-out table(s) were seen in pre-training, though without their questions")
    trained_on = sorted({*saved["trained_on"], *data.train_names})
    fixed = dict(vocabulary=vocab.data, settings=saved["settings"] | tuning, trained_on=trained_on)
    fixed["qa_words"] = saved.get("qa_words", [])
    del saved

    accum = cfg.qa_batch_size * WORLD
    note(f"{data.per_epoch:,} questions an epoch, {accum} a step; {len(data.val):,} more on held-out tables")
    if data.val_names:
        names = sorted(data.val_names)
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        note(f"held out of tuning: {', '.join(names[:10])}{more}; --val-frac 0 holds out none")
    steps_left = math.ceil((cfg.qa_epochs * data.per_epoch - seen) / accum)
    run.start(run.step + max(0, steps_left))
    run._announce(cfg.qa_epochs, math.ceil(run.steps / cfg.eval_every) if data.val else 0, cfg.qa_warmup)
    while True:
        if data.val and run.step and run.evaluation_due(cfg.eval_every):
            with run.evaluation():
                run.log(**exact_match(model, run.shard(data.val), vocab, device))
        if run.save_due():
            states = dict(model_state_dict=model.state_dict(), optimizer_state_dict=optimizer.state_dict(), seen=seen)
            run.save({script.TUNED: fixed | states})
        if run.finished:
            return

        loss = qa_backward(model, data, range(seen, seen + accum), vocab, device)

        lr = script.learning_rate(cfg.qa_lr, run.step + 1, cfg.qa_warmup, run.steps) if cfg.qa_warmup else cfg.qa_lr
        for group in optimizer.param_groups:
            group["lr"] = lr
        device.reduce_and_unscale(optimizer)
        grad_norm = device.gradient_norm(optimizer)
        if run.record_if_finite(grad_norm, loss=loss, qa_loss=loss):
            nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, grad_norm)
            optimizer.step()
        device.scaler.update()
        optimizer.zero_grad()

        run.step += 1
        seen += accum
        run.end_step({"questions_s": cfg.qa_batch_size}, lr=lr)


def run_tuning(script: Script, cfg: Config) -> Run:
    pretrained = find_pretrained(script, cfg)
    link = cfg.out / script.TUNED
    common.refuse_foreign(link)
    qa_cfg = common.replace(cfg, out=cfg.out / "qa", checkpoint=None, finetune_qa=cfg.finetune_qa or "")
    device = Device(qa_cfg)  # seeds again, so that it makes no difference which process pre-trained
    with Run(qa_cfg, device, shown=[script.TUNED], starts_from=[pretrained]) as run:
        script._copy_extras(run)
        if RANK == 0 and not link.is_symlink():
            common.discard(link)  # a copy, where links fail, would go out of date
        finetune(script, qa_cfg, device, run, pretrained)
        if RANK == 0 and not common.foreign_files(link):
            common.link(link, f"qa/{script.TUNED}")
    return run
