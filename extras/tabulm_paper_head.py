"""The paper's head. It reads the question and the table's words through TabuLM, window by window, and points at a cell.

Shapes: T positions, N positions of a whole batch, X the fields of a position, C width, Q cells
"""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import Config, Device, note

from .tabulm_questions import Answer, Question, describe_cell

if TYPE_CHECKING:
    from train_tabulm import Batch, EncodedCells, Place, Table, TabuLM, Vocabulary


SHARES_A_WORD = 1  # values of MATCH: a cell that shares a word with the question,
IS_NAMED = 2  # a cell whose whole text is in it,
ASKS = 3  # and a word of the question that names no cell, such as "which" or "largest"
LEAST = 1  # values of RANKING; the other numbers of a column lie between
GREATEST = 1001


def mark_names(cells: EncodedCells, question: Question) -> set[str]:
    """Set the cells' MATCH. Returns the question's words that name no cell."""
    script = question.table.script

    def phrase(text: str) -> str:
        words = re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[%#$+]", script.normalise(text[:2000]))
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
        cell_TX[:, script.MATCH] = match[text]
    return set(rest.split())


def mark_ranks(cells: EncodedCells, table: Table) -> None:
    """Set each number's RANKING in its whole column, so that it holds across windows. Totals are ranked too."""
    for c in range(len(cells[0])):
        values = [row[c].value for row in table.rows]
        ranks = {value: rank for rank, value in enumerate(sorted(set(values) - {None}))}  # type: ignore[type-var]
        for value, row in zip(values, cells, strict=True):
            if value is not None and len(ranks) > 1:
                fraction = ranks[value] / (len(ranks) - 1)
                between = 2 + int(998 * fraction)
                row[c][:, table.script.RANKING] = {0.0: LEAST, 1.0: GREATEST}.get(fraction, between)


def question_inputs(model: TabuLM, x_NX: Tensor) -> Tensor:
    """What tuning adds to each position's embedding: its MATCH and RANKING, and the stems of the words that ask."""
    script = model.script
    ranking_N = x_NX[:, script.RANKING]
    features = [x_NX[:, script.MATCH] == match for match in (SHARES_A_WORD, IS_NAMED, ASKS)]
    centred_N = (ranking_N > 0) * (ranking_N - 501) / 250  # from -2 for LEAST to 2 for GREATEST
    features += [ranking_N > 0, ranking_N == LEAST, ranking_N == GREATEST, centred_N]
    features_N7 = 2 * torch.stack(features, dim=1)
    # Attention is slow to find the words that ask among the cells, so every position is handed their sum.
    sequence_N = (x_NX[:, script.STEM] == script.CLS).cumsum(0) - 1
    asking_NC = model.stems(x_NX[:, script.STEM]) * (x_NX[:, script.MATCH, None] == ASKS)
    asked_NC = torch.zeros_like(asking_NC).index_add(0, sequence_N, asking_NC).index_select(0, sequence_N)
    missing = model.qa_head.in_features - asked_NC.shape[1]
    return model.qa_features(features_N7) + F.pad(asked_NC, (0, missing))


def score_cells(model: TabuLM, batch: Batch) -> Tensor:
    """At each position that opens a cell, the mean score of the cell's positions."""
    script = model.script
    x_NX = batch.x_NX
    hidden_NC = model(batch, question_inputs(model, x_NX))
    scores_N = model.qa_head(hidden_NC)[:, 0].float()
    in_cell_N = x_NX[:, script.ROW] > 0
    position_N = torch.arange(len(x_NX), device=x_NX.device)
    opens_cell_N = x_NX[:, script.STEM] == script.CEL
    opener_N, _ = (position_N * opens_cell_N).cummax(0)
    sums_N = torch.zeros_like(scores_N).index_add(0, opener_N, scores_N * in_cell_N)
    sizes_N = torch.zeros_like(scores_N).index_add(0, opener_N, in_cell_N.float())
    return sums_N / sizes_N.clamp(min=1)


def question_windows(cfg: Config, question: Question, vocab: Vocabulary) -> list[tuple[np.ndarray, list[Place]]]:
    """The windows of the question's table, each with the question before it."""
    script = question.table.script
    cells, _ = script.encode_cells(question.table.rows, vocab, cfg)
    asking = mark_names(cells, question) if cfg.qa_match else set()
    if cfg.qa_rank:
        mark_ranks(cells, question.table)
    positions = []
    for word in script.split_words(script.normalise(question.text)):
        role = ASKS if word in asking else 0
        positions += [[*x_X[: script.MATCH], role, 0] for x_X in vocab.word(word[:100])]
    if len(positions) > cfg.max_seq_len // 3:  # keep both ends: the middle is mostly names
        positions = positions[: cfg.max_seq_len // 6] + positions[-(cfg.max_seq_len // 6) :]
        note(f"questions of over {cfg.max_seq_len // 3} positions are truncated in the middle; --max-seq-len sets that")
    opening = [script.marker(script.CLS), *positions, script.marker(script.SEP)]
    return list(script.windows(cells, opening, cfg.max_seq_len))


def score_questions(
    model: TabuLM, questions: list[Question], vocab: Vocabulary, device: Device
) -> list[tuple[Tensor, np.ndarray]]:
    """For each question: the scores of the cells of all its table's windows, and each one's row and column."""
    script = model.script
    sequences = []
    places = []
    for question in questions:
        found = question_windows(model.cfg, question, vocab)
        if model.training and len(found) > script.QA_WINDOWS:  # all their activations would be kept
            found = sorted(found, key=lambda window: question.gold not in window[1])[: script.QA_WINDOWS]
            note(f"a training question sees only {len(found)} windows of a longer table, its answer's among them")
        sequences += [sequence_TX for sequence_TX, _ in found]
        places.append(np.array([place for _, window_places in found for place in window_places]))
    scores = []
    for first in range(0, len(sequences), 64):
        some = sequences[first : first + 64]
        batch = script.Batch(some, device)
        each_window = zip(batch.starts, some, strict=True)
        openers = [start + np.flatnonzero(x_TX[:, script.STEM] == script.CEL) for start, x_TX in each_window]
        with device.autocast():
            openers_Q = device.put(np.concatenate(openers))
            scores.append(model.score_cells(batch).index_select(0, openers_Q))
    per_question = torch.cat(scores).split(list(map(len, places)))
    return list(zip(per_question, places, strict=True))


@torch.no_grad()
def answer_with_paper_head(model: TabuLM, question: Question, vocab: Vocabulary, device: Device) -> Answer:
    [(scores_Q, places_Q2)] = score_questions(model, [question], vocab, device)
    probs_Q = scores_Q.softmax(0).cpu().numpy()
    r, c = place = best_place(probs_Q, places_Q2)
    text = question.table.rows[r][c].text
    is_alike_Q = np.array([row > 0 and question.table.rows[row][column].text == text for row, column in places_Q2])
    return Answer(text, describe_cell(question.table, place), float(probs_Q[is_alike_Q].sum()))


def best_place(scores_Q: np.ndarray, places_Q2: np.ndarray) -> Place:
    row, column = places_Q2[np.where(places_Q2[:, 0] > 0, scores_Q, -np.inf).argmax()].tolist()  # never the header
    return row, column


def question_loss(model: TabuLM, questions: list[Question], vocab: Vocabulary, device: Device, divisor: int) -> Tensor:
    """The cross-entropy of each answer's cell, summed and divided. A first-column cell may be in several windows."""
    loss = torch.zeros((), device=device.torch)
    scored = score_questions(model, questions, vocab, device)
    for question, (scores_Q, places_Q2) in zip(questions, scored, strict=True):
        gold = device.put(np.flatnonzero((places_Q2 == question.gold).all(1)))
        gold_scores = scores_Q.index_select(0, gold)
        loss = loss + (scores_Q.logsumexp(0) - gold_scores.logsumexp(0)) / divisor
    return loss
