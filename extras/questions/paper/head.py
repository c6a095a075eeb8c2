"""The paper's head. It reads the question and the table's words through TabuLM, window by window, and points at a cell.

Shapes: T positions, N positions of a whole batch, X the fields of a position, C width, Q cells (row by row)
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import Config, note

from ..head import Head, Setup, TrainingData
from ..mixture import Mixture, note_unusable
from ..protocols import STEM
from ..tables import Answer, Question, Table, describe_cell
from ..templates import CELL_KINDS, template_question
from ..words import normalise

SHARES_A_WORD = 1  # matches: a cell that shares a word with the question,
IS_NAMED = 2  # a cell whose whole text is in it,
ASKS = 3  # and a word of the question that names no cell, such as "which" or "largest"
LEAST = 1  # ranks; the other numbers of a column lie between
GREATEST = 1001
TRAINING_WINDOWS = 16  # that a training question sees of a long table, as all their activations are kept
BATCH_WINDOWS = 64


class Window(NamedTuple):
    x_TX: np.ndarray
    owner_T: np.ndarray  # the cell that each position is in, or -1
    match_T: np.ndarray
    rank_T: np.ndarray


def match_cells(question: Question) -> tuple[np.ndarray, set[str]]:
    """Each cell's match, and the question's words that name no cell."""

    def phrase(text: str) -> str:
        words = re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[%#$+]", normalise(text[:2000]))
        return f" {' '.join(words)} "

    phrases = [phrase(cell.text) for cell in itertools.chain(*question.table.rows)]
    rest = phrase(question.text)
    words = set(rest.split())
    match = {}
    for text in sorted(set(phrases), key=lambda text: (-len(text), text)):  # 'Kigali City' goes before 'Kigali'
        if text.strip() and text in rest:
            match[text] = IS_NAMED
            rest = rest.replace(text, " | ")
        else:
            match[text] = 0 if words.isdisjoint(text.split()) else SHARES_A_WORD
    return np.array([match[text] for text in phrases]), set(rest.split())


def rank_cells(table: Table) -> np.ndarray:
    """Each number's rank in its whole column, so that it holds across windows. Totals are ranked too."""
    ranks_RK = np.zeros((len(table.rows), len(table.rows[0])), int)
    for c, column in enumerate(zip(*table.rows, strict=True)):
        values = sorted({cell.value for cell in column} - {None})
        if len(values) > 1:
            ranks = {value: 2 + int(998 * (i / (len(values) - 1))) for i, value in enumerate(values)}
            ranks |= {values[0]: LEAST, values[-1]: GREATEST}
            ranks_RK[:, c] = [ranks.get(cell.value, 0) for cell in column]
    return ranks_RK.ravel()


class PaperHead(Head):
    prefix = ""  # its network is TabuLM itself

    @staticmethod
    def learn_words(cfg: Config, data: TrainingData) -> list[str]:
        return []

    def __init__(self, setup: Setup, words: list[str]) -> None:
        """The top --qa-layers are tuned. What a fork has frozen stays frozen."""
        self.cfg = cfg = setup.cfg
        self.device = setup.device
        self.encoder = setup.encoder
        self.network = model = self.encoder.model
        parts = [model.tier2[-cfg.qa_layers :] if cfg.qa_layers else model, model.qa_head]
        if cfg.qa_match or cfg.qa_rank:
            parts.append(model.qa_features)
        tuned = {p for part in parts for p in part.parameters()}
        for p in set(model.parameters()) - tuned:
            p.requires_grad = False

    def windows(self, question: Question) -> list[Window]:
        """The windows of the question's table, each with the question before it."""
        rows = question.table.rows
        zeros_Q = np.zeros(len(rows) * len(rows[0]), int)
        match_Q, asking = match_cells(question) if self.cfg.qa_match else (zeros_Q, set())
        rank_Q = rank_cells(question.table) if self.cfg.qa_rank else zeros_Q
        words = re.findall(r"[^\W\d_]+|\S", normalise(question.text))
        opening = [(x_X, ASKS if word in asking else 0) for word in words for x_X in self.encoder.encode(word)]
        most = self.cfg.max_seq_len // 3
        if len(opening) > most:  # keep both ends: the middle is mostly names
            opening = opening[: most // 2] + opening[-(most // 2) :]
            note(f"questions of over {most} positions are truncated in the middle; --max-seq-len sets that")
        found = []
        for x_TX, owner_T in self.encoder.windows(rows, [x_X for x_X, _ in opening]):
            match_T = np.where(owner_T >= 0, match_Q[owner_T], 0)
            match_T[1 : 1 + len(opening)] = [match for _, match in opening]
            found.append(Window(x_TX, owner_T, match_T, np.where(owner_T >= 0, rank_Q[owner_T], 0)))
        return found

    def question_inputs(self, stem_N: Tensor, match_N: Tensor, rank_N: Tensor, window_N: Tensor) -> Tensor:
        """What tuning adds to each position's embedding: its match and rank, and the stems of the words that ask."""
        model = self.network
        features = [match_N == match for match in (SHARES_A_WORD, IS_NAMED, ASKS)]
        centred_N = (rank_N > 0) * (rank_N - 501) / 250  # from -2 for LEAST to 2 for GREATEST
        features += [rank_N > 0, rank_N == LEAST, rank_N == GREATEST, centred_N]
        features_N7 = 2 * torch.stack(features, dim=1)
        # Attention is slow to find the words that ask among the cells, so every position is handed their sum.
        asking_NC = model.stems(stem_N) * (match_N[:, None] == ASKS)
        asked_NC = torch.zeros_like(asking_NC).index_add(0, window_N, asking_NC).index_select(0, window_N)
        missing = model.qa_head.in_features - asked_NC.shape[1]
        return model.qa_features(features_N7) + F.pad(asked_NC, (0, missing))

    def score_cells(self, windows: list[Window]) -> Tensor:
        """The mean score of the positions of each cell of each window."""
        batch = self.encoder.batch([window.x_TX for window in windows])
        match_N, rank_N, window_N = np.zeros((3, len(batch.x_NX)), int)
        inside = []
        sizes = []
        for number, (start, window) in enumerate(zip(batch.starts, windows, strict=True)):
            span = slice(start, start + len(window.x_TX))
            match_N[span] = window.match_T
            rank_N[span] = window.rank_T
            window_N[span] = number
            inside.append(start + np.flatnonzero(window.owner_T >= 0))
            sizes.append(np.unique(window.owner_T[window.owner_T >= 0], return_counts=True)[1])
        sizes_Q = np.concatenate(sizes)
        put = self.device.put
        with self.device.autocast():
            inputs_NC = self.question_inputs(batch.x_NX[:, STEM], put(match_N), put(rank_N), put(window_N))
            scores_N = self.network.qa_head(self.network(batch, inputs_NC))[:, 0].float()
        cell_of_inside = put(np.repeat(np.arange(len(sizes_Q)), sizes_Q))
        inside_scores = scores_N.index_select(0, put(np.concatenate(inside)))
        return scores_N.new_zeros(len(sizes_Q)).index_add(0, cell_of_inside, inside_scores) / put(sizes_Q)

    def score_questions(self, each_question: list[list[Window]]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """For each question: the scores of the cells of all its windows, and which cells of the table those are."""
        windows = list(itertools.chain(*each_question))
        firsts = range(0, len(windows), BATCH_WINDOWS)
        scores_Q = torch.cat([self.score_cells(windows[first : first + BATCH_WINDOWS]) for first in firsts])
        cells = [np.concatenate([np.unique(window.owner_T)[1:] for window in own]) for own in each_question]
        return zip(scores_Q.split(list(map(len, cells))), cells, strict=True)

    def prepare(self, data: TrainingData) -> int:
        note_unusable(self.cfg, [bool(question.gold) for question in data.questions])
        usable = [question for question in data.questions if question.gold]
        self.mixture = Mixture(self.cfg, TrainingData(data.tables, usable), CELL_KINDS)
        return self.mixture.per_epoch

    def losses(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        """The cross-entropy of each answer's cell. A first-column cell may be in several windows."""
        golds = []
        each_question = []
        for question in map(self.mixture.question, numbers):
            assert question.gold
            r, c = question.gold
            gold = r * len(question.table.rows[0]) + c
            windows = self.windows(question)
            if len(windows) > TRAINING_WINDOWS:
                windows = sorted(windows, key=lambda window: gold not in window.owner_T)[:TRAINING_WINDOWS]
                note(f"a training question sees only {len(windows)} windows of a longer table, its answer's among them")
            golds.append(gold)
            each_question.append(windows)
        losses = []
        for gold, (scores_Q, cells_Q) in zip(golds, self.score_questions(each_question), strict=True):
            gold_scores = scores_Q.index_select(0, self.device.put(np.flatnonzero(cells_Q == gold)))
            losses.append(scores_Q.logsumexp(0) - gold_scores.logsumexp(0))
        yield torch.stack(losses).sum()

    def held_out_question(self, tables: Sequence[Table], seed: object) -> Question:
        return template_question(tables, seed, self.cfg.morphology, held_out=True)

    @torch.no_grad()
    def answer_all(self, questions: Iterable[Question]) -> Iterator[Answer]:
        """The likeliest cell below the header. Cells with the same text add up to its confidence."""
        for question in questions:
            table = question.table
            K = len(table.rows[0])
            [(scores_Q, cells_Q)] = self.score_questions([self.windows(question)])
            probs_Q = np.where(cells_Q >= K, scores_Q.softmax(0).cpu().numpy(), -1)
            r, c = divmod(int(cells_Q[probs_Q.argmax()]), K)
            text = table.rows[r][c].text
            is_alike_Q = [cell >= K and table.rows[cell // K][cell % K].text == text for cell in cells_Q]
            yield Answer(text, describe_cell(table, (r, c)), float(probs_Q[is_alike_Q].sum()))
