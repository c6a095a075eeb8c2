"""The names for questions and --fill that train_tabulm.py has released, with their released signatures."""

# ruff: noqa: F401
from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import common
from common import Config, Device, Run

from . import (
    tabulm_answering,
    tabulm_derivations,
    tabulm_fill,
    tabulm_question_files,
    tabulm_questions,
    tabulm_tuning,
    tabulm_words,
)
from .tabulm_answering import answer_all, cell_head, exact_match, prediction_line, question_kinds, warn_of_mixed_units
from .tabulm_cell_batch import CellBatch, Offsets, in_groups, input_arrays, layout_arrays, target_arrays
from .tabulm_cell_head import (
    GATES,
    STATE_ROWS,
    CellHead,
    CellLayer,
    Choices,
    answer_with_cells,
    learn_words,
)
from .tabulm_derivations import (
    ADDEND,
    CHOSEN,
    COUNT,
    DIFFERENCE,
    MINUEND,
    OPERATIONS,
    OTHER,
    POINT,
    SUBTRAHEND,
    SUM,
    SUMMED_COLUMN,
    Derivation,
    Example,
    answer_number,
    best_answer,
    find_derivations,
    make_example,
)
from .tabulm_features import LINKS, Grid, Matches, grid_of, is_greatest, question_direction, stack_features
from .tabulm_fill import (
    FILL_CANDIDATES,
    FILL_WEIGHTS,
    as_text,
    dependence,
    fill_candidates,
    fill_cell,
    fill_evidence,
    filled_csv,
    model_evidence,
    series_value,
    spell_like,
)
from .tabulm_paper_head import (
    ASKS,
    GREATEST,
    IS_NAMED,
    LEAST,
    SHARES_A_WORD,
    answer_with_paper_head,
    best_place,
    mark_names,
    mark_ranks,
    question_inputs,
    question_loss,
    question_windows,
    score_questions,
)
from .tabulm_pooling import count_log_prob, pick, pool_logsumexp, pool_max, pool_sum
from .tabulm_question_files import QUESTION_FIELDS, find_gold, unescape
from .tabulm_questions import (
    CELL_KINDS,
    KINDS,
    Answer,
    Question,
    bare_text,
    cells_holding,
    data_rows,
    describe_cell,
    fold,
    is_right,
    list_rows,
    naming_columns,
    same_value,
    score_answers,
)
from .tabulm_templates import (
    TEMPLATES,
    draw_wording,
    loosen,
    make_question,
    sample_rows,
    template_question,
    uniquely_named_rows,
    uniquely_titled_columns,
)
from .tabulm_tuning import TUNING, make_qa_optimizer, qa_backward
from .tabulm_words import (
    CARDINALS,
    MAX_WORDS,
    NUMBER_WORDS,
    ORDINALS,
    STOP_WORDS,
    find_names,
    match_words,
    part_of_year,
    question_numbers,
)

if TYPE_CHECKING:
    import train_tabulm as script
else:
    script = common._import_own("train_tabulm")

# These now take the script first.
answer_cell = functools.partial(tabulm_questions.answer_cell, script._SCRIPT)
cell_numbers = functools.partial(tabulm_words.cell_numbers, script._SCRIPT)
find_pretrained = functools.partial(tabulm_tuning.find_pretrained, script._SCRIPT)
find_table = functools.partial(tabulm_question_files.find_table, script._SCRIPT)
finetune = functools.partial(tabulm_tuning.finetune, script._SCRIPT)
masked_window = functools.partial(tabulm_fill.masked_window, script._SCRIPT)
match_keys = functools.partial(tabulm_words.match_keys, script._SCRIPT)
question_records = functools.partial(tabulm_question_files.question_records, script._SCRIPT)
read_questions = functools.partial(tabulm_question_files.read_questions, script._SCRIPT)
run_tuning = functools.partial(tabulm_tuning.run_tuning, script._SCRIPT)
show_demo = functools.partial(tabulm_answering.show_demo, script._SCRIPT)
spell_difference = functools.partial(tabulm_derivations.spell_difference, script._SCRIPT)
spell_key = functools.partial(tabulm_words.spell_key, script._SCRIPT)

made_question = template_question


class Shelf(tabulm_tuning.Shelf):
    def __init__(self, files: Iterable[Path], cfg: Config) -> None:
        super().__init__(script._SCRIPT, files, cfg)


class QuestionData(tabulm_tuning.QuestionData):
    def __init__(self, cfg: Config, run: Run) -> None:
        super().__init__(script._SCRIPT, cfg, run)


@torch.no_grad()
def answer(model: script.TabuLM, question: Question, vocab: script.Vocabulary, device: Device) -> script.Place:
    [(scores_Q, places_Q2)] = score_questions(model, [question], vocab, device)
    return best_place(scores_Q.cpu().numpy(), places_Q2)
