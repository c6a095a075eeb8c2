"""The query head: a small network that turns a question into a query, which is then run on the table.

It chooses an operation and two columns, and labels each word: unused, missing from the table, part of a column's
name, or part of a condition.
It reads no cells, only links, so what it learns on one table holds for another, of any length.
Nor does it read TabuLM's states, so it needs no pre-training.
Shapes: B questions, T a question's words, K columns, C width, F features, O operations, L a word's labels
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import Device, Json, UserError

from .tabulm_cell_head import PAD, UNK
from .tabulm_links import Lexicon, Links, Mention
from .tabulm_query import OPERATIONS, RELATIONS, Query, run_query
from .tabulm_questions import Answer, Question, answer_cell
from .tabulm_wordings import FAULTS

if TYPE_CHECKING:
    from train_tabulm import TabuLM

UNUSED, MISSING, FIRST_COLUMN = range(3)  # a word's labels. After these, each column has one for each of ROLES
TITLE = "title"
ROLES = (TITLE, *RELATIONS)
NO_TARGET = -100  # which cross_entropy ignores
IMPOSSIBLE = -1e4  # a logit
COUNT, HIGHEST, LOWEST, OTHER = map(OPERATIONS.index, ("count", "highest", "lowest", "other"))
UNUSED_COLUMN = 0.8  # the share of its probability that a query loses if it ignores a column that a word names
UNLIKELY = 0.001  # a query with less probability is not run
VERSION = 3  # of the features and the network; a checkpoint of another is refused
ROUNDS = 2
GAIN = 3  # only sets the size of activations at the start of training
WORD_GAIN = 12  # most words are rare, so their embeddings must learn faster than the other weights
WORD_DROPOUT = 0.02


class QueryExample(NamedTuple):
    links: Links
    operation: int
    shown: int
    measured: int
    labels: list[int]  # of each word


class Parse(NamedTuple):
    """The query head's logits."""

    operations_BO: Tensor
    shown_BK: Tensor
    measured_BK: Tensor
    labels_BTL: Tensor


def column_label(column: int, role: str) -> int:
    return FIRST_COLUMN + column * len(ROLES) + ROLES.index(role)


def split_label(label: int) -> tuple[int, str]:
    column, role = divmod(label - FIRST_COLUMN, len(ROLES))
    return column, ROLES[role]


def find_conditions(links: Links, labels: Iterable[int]) -> list[tuple[Mention, str]]:
    """One for each mention that has a word labelled with a relation."""
    conditions = {}
    for t, label in enumerate(labels):
        c, role = split_label(label)
        if c >= 0 and role != TITLE:
            conditions[c, links.mentions[t, c].span] = links.mentions[t, c], role
    return list(conditions.values())


def possible_roles(links: Links) -> np.ndarray:
    return np.dstack([links.is_like_title_TK, *[links.is_mention_TK] * len(RELATIONS)])


def pad(arrays: Sequence[np.ndarray], value: int = 0) -> np.ndarray:
    padded = np.full((len(arrays), *np.max([array.shape for array in arrays], axis=0)), value, arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return padded


class Round(nn.Module):
    """The words are read in both directions, with their links. Then each link hears from its word and its column."""

    def __init__(self, C: int) -> None:
        super().__init__()
        self.to_inputs = nn.Linear(C // 2, C)
        self.rightwards = nn.LSTM(C, C, batch_first=True)
        self.leftwards = nn.LSTM(C, C, batch_first=True)
        self.to_words = nn.Linear(2 * C, C)
        self.from_words = nn.Linear(C, C // 2)
        self.from_columns = nn.Linear(C // 2, C // 2)
        self.from_links = nn.Linear(C // 2, C // 2)

    def forward(self, words_BTC: Tensor, links_BTKC: Tensor, is_link_BTK1: Tensor) -> tuple[Tensor, Tensor]:
        """Links are never negative, and padding is 0, so it cannot win a maximum."""
        x_BTC = words_BTC + self.to_inputs(links_BTKC.amax(2))
        is_word_BT1 = is_link_BTK1[:, :, 0]
        position_T1 = torch.arange(words_BTC.shape[1], device=words_BTC.device)[:, None]
        reverse_BT1 = (is_word_BT1.sum(1, keepdim=True) - 1 - position_T1) % len(position_T1)  # padding stays last
        rightwards_BTC, _ = self.rightwards(x_BTC)
        leftwards_BTC, _ = self.leftwards(x_BTC.take_along_dim(reverse_BT1, 1))
        read_BTC = torch.cat([rightwards_BTC, leftwards_BTC.take_along_dim(reverse_BT1, 1)], dim=2)
        words_BTC = F.layer_norm(x_BTC + GAIN * self.to_words(read_BTC), words_BTC.shape[2:])
        heard_BTKC = self.from_words(words_BTC)[:, :, None] + self.from_columns(links_BTKC.amax(1))[:, None]
        return words_BTC, F.relu(self.from_links(links_BTKC) + heard_BTKC) * is_link_BTK1


def mlp(inputs: int, C: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, C), nn.ReLU(), nn.Linear(C, outputs))


class QueryHead(nn.Module):
    def __init__(self, model: TabuLM, stored: Json, device: Device) -> None:
        super().__init__()
        if stored.get("version") != VERSION:
            raise UserError("this model's query head is of another version; tune again with --finetune-qa --overwrite")
        C = model.cfg.qa_width
        self.put = device.put
        self.lexicon = Lexicon(stored["words"], stored["related"])

        # A tiny example tells how many features there are.
        cell = answer_cell(model.script, "1")
        probe = Links(model.script.Table("", [[cell], [cell]], {"types": ["NUMERIC"]}), "", self.lexicon)
        self.words = nn.Embedding(len(self.lexicon.ids), C, padding_idx=PAD)
        nn.init.normal_(self.words.weight[1:], std=0.3 / WORD_GAIN)
        self.from_word_features = nn.Linear(probe.features_TF.shape[1], C)
        self.from_link_features = nn.Linear(probe.features_TKF.shape[2], C // 2)
        self.from_column_features = nn.Linear(probe.schema.features_KF.shape[1], C // 2)
        self.rounds = nn.ModuleList(Round(C) for _ in range(ROUNDS))
        self.to_operations = mlp(C + C // 2, C, len(OPERATIONS))
        self.to_columns = mlp(2 * C, C, 2)
        self.to_roles = nn.Linear(C // 2, len(ROLES))
        self.to_unlinked = mlp(C, C, FIRST_COLUMN)

    def forward(self, questions: Sequence[Links]) -> Parse:
        ids = [np.array([self.lexicon.ids.get(word, UNK) for word in links.words]) for links in questions]
        ids_BT = self.put(pad(ids))
        features_BTF = self.put(pad([links.features_TF for links in questions]))
        features_BTKF = self.put(pad([links.features_TKF for links in questions]))
        features_BKF = self.put(pad([links.schema.features_KF for links in questions]))
        may_have_role_BTKL = self.put(pad([possible_roles(links) for links in questions]))
        is_column_BK = features_BKF.any(2)
        is_link_BTK1 = ((ids_BT != PAD)[:, :, None] & is_column_BK[:, None])[..., None]

        if self.training:  # so that a wording with an unknown word is understood
            is_dropped_BT = torch.rand(ids_BT.shape, device=ids_BT.device) < WORD_DROPOUT
            ids_BT = ids_BT.masked_fill(is_dropped_BT, UNK)
        columns_BKC = self.from_column_features(features_BKF)
        links_BTKC = F.relu(GAIN * (self.from_link_features(features_BTKF) + columns_BKC[:, None])) * is_link_BTK1
        words_BTC = WORD_GAIN * self.words(ids_BT) + self.from_word_features(features_BTF)
        for one_round in self.rounds:
            words_BTC, links_BTKC = one_round(words_BTC, links_BTKC, is_link_BTK1)

        columns_BKC = links_BTKC.amax(1)
        question_BC = torch.cat([columns_BKC.amax(1), (F.relu(words_BTC) * is_link_BTK1[:, :, 0]).amax(1)], dim=1)
        question_BKC = question_BC[:, None].expand(-1, columns_BKC.shape[1], -1)
        columns_BK2 = self.to_columns(torch.cat([columns_BKC, question_BKC], dim=2))
        shown_BK, measured_BK = columns_BK2.masked_fill(~is_column_BK[..., None], IMPOSSIBLE).unbind(2)
        roles_BTL = self.to_roles(links_BTKC).masked_fill(~may_have_role_BTKL, IMPOSSIBLE).flatten(2)
        labels_BTL = torch.cat([self.to_unlinked(words_BTC), roles_BTL], dim=2)
        return Parse(self.to_operations(question_BC), shown_BK, measured_BK, labels_BTL)

    def loss(self, examples: Sequence[QueryExample]) -> Tensor:
        """The cross-entropy of every choice, summed over the questions."""
        *choices, labels_BTL = self([example.links for example in examples])
        targets_B3 = self.put(np.array([(example.operation, example.shown, example.measured) for example in examples]))
        labels_BT = self.put(pad([np.array(example.labels) for example in examples], NO_TARGET))
        pairs = [*zip(choices, targets_B3.T, strict=True), (labels_BTL.flatten(0, 1), labels_BT.flatten())]
        return torch.stack([F.cross_entropy(logits, targets, reduction="sum") for logits, targets in pairs]).sum()

    @torch.no_grad()
    def answer_all(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Answer]]:
        for question in questions:
            links = Links(question.table, question.text, self.lexicon)
            probs = [logits[0].softmax(-1).cpu().numpy() for logits in self([links])]
            yield question, best_answer(links, *probs)


def best_answer(
    links: Links, operations_O: np.ndarray, shown_K: np.ndarray, measured_K: np.ndarray, labels_TL: np.ndarray
) -> Answer:
    """Run the likely queries. Those that give the same answer add up, and the least sure word bounds the confidence."""
    missing = [word for word, probs_L in zip(links.written, labels_TL, strict=True) if probs_L[MISSING] > 0.5]
    labels_TL[:, MISSING] = 0
    titles = slice(column_label(0, TITLE), None, len(ROLES))
    titles_TK = labels_TL[:, titles].copy()
    labels_TL[:, titles] = 0
    labels_TL[:, UNUSED] += titles_TK.sum(1)  # as far as the conditions go
    conditions = find_conditions(links, labels_TL.argmax(1).tolist())

    is_fault = re.search(FAULTS, links.schema.columns[measured_K.argmax()].title.lower())
    if is_fault and {"best", "better", "worst", "worse"}.intersection(links.words):
        operations_O[[HIGHEST, LOWEST]] = operations_O[[LOWEST, HIGHEST]]
    probs_OKK = operations_O[:, None, None] * shown_K[:, None] * measured_K
    probs_OKK[COUNT] = 0  # a count reads no column, so its probability is kept in one place
    probs_OKK[COUNT, 0, 0] = operations_O[COUNT]

    votes: dict[str, float] = defaultdict(float)
    confidences: dict[str, float] = defaultdict(float)
    sources: dict[str, str] = {}
    for o, shown, measured in sorted(np.argwhere(probs_OKK > UNLIKELY).tolist(), key=lambda i: -probs_OKK[*i]):
        query = Query(OPERATIONS[o], shown, measured, conditions)
        if given := run_query(links.table, query):
            unused_TK = np.delete(titles_TK, query.columns(), axis=1)
            prob = float(probs_OKK[o, shown, measured] * (1 - UNUSED_COLUMN * unused_TK.sum(1).max()))
            votes[given.text] += prob
            confidences[given.text] += prob * given.confidence
            sources.setdefault(given.text, given.source)

    text = max(votes, key=votes.__getitem__, default="")
    reasons = [sources.get(text, "no answer")]
    if missing:
        reasons.append(f'nothing in the table matches "{" ".join(missing)}"')
    if operations_O[OTHER] > 0.5:
        reasons.append("this kind of question is beyond the model")
    elif not votes and not missing:
        reasons.append("no row or value fits")
    # The head is too sure of wordings unlike its training's. Squaring its probability makes it warn sooner.
    confidence = (confidences[text] * float(labels_TL.max(1).min())) ** 2
    return Answer(text, "; ".join(reasons), min(1.0, confidence))
