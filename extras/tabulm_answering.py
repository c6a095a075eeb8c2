"""Answering with a tuned model, by whichever head it has: --ask and --score-qa."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import common
from common import RANK, WORLD, Config, Device, Json, UserError, note

from .tabulm_cell_head import CellHead, answer_with_cells
from .tabulm_paper_head import answer_with_paper_head
from .tabulm_query_examples import held_out_question
from .tabulm_query_head import QueryHead
from .tabulm_question_files import read_questions
from .tabulm_questions import CELL_KINDS, KINDS, Answer, Question, is_right_reply, list_rows, score_answers
from .tabulm_templates import template_question

if TYPE_CHECKING:
    from train_tabulm import Table, TabuLM, TrainedModel, Vocabulary

    from .tabulm_script import Script

TEMPLATE_SCORES = "qa_em is measured on template questions; expect less on people's, as docs/tabulm_questions.md shows"
ASK_CELLS = 500_000  # of a table that is asked about; the cell head needs about 4 KB for each


def answer_all(
    model: TabuLM, questions: Iterable[Question], vocab: Vocabulary, device: Device
) -> Iterator[tuple[Question, Answer]]:
    """By whichever head the model has."""
    if queries := query_head(model):
        return queries.answer_all(questions)
    if head := cell_head(model):
        return answer_with_cells(head, questions, device)
    return ((question, answer_with_paper_head(model, question, vocab, device)) for question in questions)


def cell_head(model: TabuLM) -> CellHead | None:
    return getattr(model, "cell_head", None)


def query_head(model: TabuLM) -> QueryHead | None:
    return getattr(model, "query_head", None)


def add_head(model: TabuLM, vocab: Vocabulary, words: list[str] | Json | None, device: Device) -> None:
    """Give the model the head that its settings name, if `words` are that head's: a list, or the query head's dict."""
    if model.cfg.qa_head == "cells" and words and isinstance(words, list):
        model.cell_head = CellHead(model, vocab, words, device).to(device.torch)
    elif model.cfg.qa_head == "query" and isinstance(words, dict):
        model.query_head = QueryHead(model, words, device).to(device.torch)


def exact_match(model: TabuLM, questions: Iterable[Question], vocab: Vocabulary, device: Device) -> dict[str, float]:
    tuned = query_head(model) or cell_head(model) or model
    tuned.eval()
    try:
        return score_answers(answer_all(model, questions, vocab, device))
    finally:
        tuned.train()


def question_kinds(cfg: Config) -> Sequence[str]:
    """Of the template questions. Lookups are listed twice for the cell head, as people ask those most."""
    return ("lookup", *KINDS) if cfg.qa_head == "cells" else CELL_KINDS


def held_out_questions(model: TabuLM, tables: Sequence[Table], seeds: Iterable[object]) -> Iterator[Question]:
    """Template questions for this model's head, in wordings that training never uses."""
    cfg = model.cfg
    note(TEMPLATE_SCORES)
    for seed in seeds:
        if head := query_head(model):
            yield held_out_question(tables, head.lexicon, seed)
        else:
            yield template_question(tables, seed, cfg.morphology, kinds=question_kinds(cfg), held_out=True)


def warn_of_mixed_units(table: Table) -> None:
    """Units and fractions are not converted, so 900 KB would outrank 2 GB."""
    for title, *cells in zip(*table.rows, strict=True):
        plains = [cell.plain for cell in cells if cell.plain not in table.script.NULLS]
        found = [re.fullmatch(r"-?[\d.,]+ ?([a-z]*|/\d+)", plain) for plain in plains]
        units = {match[1].removesuffix("s") for match in found if match} - {"st", "nd", "rd", "th"}
        if len(units) > 1 and found.count(None) < len(found) / 4:
            remedy = "its numbers are ranked and added as written, so convert them to one unit"
            note(f"warning: {table.name}: the column {title.text} mixes units or fractions; {remedy}")


def prediction_line(answered: tuple[Question, Answer]) -> str:
    question, given = answered
    record: Json = dict(table_file=question.table.name, question=question.text, answer=question.answers)
    record.update(prediction=given.text, right=is_right_reply(question, given))
    record.update(confidence=round(given.confidence, 4), source=given.source)
    return question.table.script.json_line(record) + "\n"


def check_size(table: Table) -> None:
    if (cells := len(table.rows) * len(table.rows[0])) > ASK_CELLS:
        raise UserError(f"{table.name}: has {cells:,} cells, and a question takes at most {ASK_CELLS:,}; split it")


def answer(trained: TrainedModel, question: str, path: str | Path) -> Answer:
    """The answer to one question about the table in that file, with a warning if it is a guess."""
    script = trained.model.script
    if not question.strip():
        raise UserError("the question is empty; ask one")
    table = trained.read(path)
    check_size(table)
    if totals := table.facts.get("totals"):
        note(f"{path}: {list_rows(totals)} taken as totals, and left out of rankings, counts and sums")
    warn_of_mixed_units(table)
    [(_, given)] = trained.answer_all([Question(table, question, "", None)])
    if given.confidence < script.GUESS:
        verdict = "this answer is a guess" if given.text else "there is no answer"
        common.show(f"warning: the confidence is below {script.GUESS}, so {verdict}")
    return given


def score(trained: TrainedModel, path: str, output: Path | None) -> Json:
    """Exact match on the questions in that file, or else on 1,000 template questions in held-out wordings."""
    script = trained.model.script
    cfg = trained.cfg
    if path:
        questions = read_questions(script, Path(path), [], cfg.encoding, cfg)
    else:
        tables = list(script.read_tables(script.table_files(cfg.csv_dir, cfg.glob), cfg))
        questions = list(held_out_questions(trained.model, tables, [(cfg.seed, "score", i) for i in range(1000)]))
    if seen := len({question.table.name for question in questions} & trained.trained_on):
        note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
    for question in questions:
        check_size(question.table)
    if output and os.path.lexists(output):
        raise UserError(f"{output}: --output never replaces a file; give a new name")
    with common._output(output) if output else contextlib.nullcontext() as temp:
        answered = list(trained.answer_all(common.progress(questions[RANK::WORLD], "answering")))
        if temp:
            temp.write_text("".join(map(prediction_line, answered)), "utf-8", newline="")
    return score_answers(answered)


def print_answer(trained: TrainedModel, question: str, path: Path) -> None:
    given = trained.answer(question, path)
    text, source = (common.printable(" ".join(part.split())) for part in given[:2])
    print(f"{text}\t{source}\tconfidence {given.confidence:.2f}")


def show_demo(script: Script, cfg: Config, device: Device) -> None:
    """Ask about a table that was held out."""
    file_names = (path.name for path in script.table_files(cfg.csv_dir, cfg.glob))
    path = cfg.csv_dir / min(script.held_out(file_names, 0.01))
    header, *rows = script.read_table(path, cfg).rows
    question = f"Vuga {header[2].text} ya {rows[2][0].text}."
    print(path.read_text() + question)
    script.use_model(common.replace(cfg, table=path, ask=question, checkpoint=None), device)
