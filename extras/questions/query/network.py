"""The query head's network.

It chooses an operation and two columns, and labels each word: unused, missing from the table, part of a column's
name, or part of a condition.
It reads no cells, only links, so what it learns on one table holds for another, of any length.
Shapes: B questions, T a question's words, K columns, C width, F features, O operations, L a word's labels
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..head import PAD, UNK, Setup
from ..tables import Table, read_cell
from .links import Lexicon, Links, Mention
from .queries import OPERATIONS, RELATIONS

UNUSED, MISSING, FIRST_COLUMN = range(3)  # a word's labels. After these, each column has one for each of ROLES
TITLE = "title"
ROLES = (TITLE, *RELATIONS)
NO_TARGET = -100  # which cross_entropy ignores
IMPOSSIBLE = -1e4  # a logit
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
        messages_BTKC = self.from_words(words_BTC)[:, :, None] + self.from_columns(links_BTKC.amax(1))[:, None]
        return words_BTC, F.relu(self.from_links(links_BTKC) + messages_BTKC) * is_link_BTK1


def mlp(inputs: int, C: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, C), nn.ReLU(), nn.Linear(C, outputs))


class QueryNetwork(nn.Module):
    def __init__(self, setup: Setup, lexicon: Lexicon) -> None:
        super().__init__()
        C = setup.cfg.qa_width
        self.put = setup.device.put
        self.lexicon = lexicon

        # A tiny example tells how many features there are.
        cell = read_cell(setup.reader, "1")
        probe = Links(Table("", [[cell], [cell]], {"types": ["NUMERIC"]}, setup.reader), "", lexicon)
        self.words = nn.Embedding(len(self.lexicon.ids), C, padding_idx=PAD)
        nn.init.normal_(self.words.weight[1:], std=0.3 / WORD_GAIN)
        self.from_word_features = nn.Linear(probe.features_TF.shape[1], C)
        self.from_link_features = nn.Linear(probe.features_TKF.shape[2], C // 2)
        self.from_column_features = nn.Linear(probe.schema.features_KF.shape[1], C // 2)
        self.rounds = nn.ModuleList(Round(C) for _ in range(ROUNDS))
        self.to_operations = mlp(C + C // 2, C, len(OPERATIONS))
        self.to_columns = mlp(C + 2 * (C // 2), C, 2)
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
