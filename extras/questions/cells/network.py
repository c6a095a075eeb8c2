"""The cell head's network. It has one vector for each cell, so that it sees a whole table at once.

Its `inputs` are the arrays of batch.py.
Shapes: B questions, T a question's words, Q cells (column by column), R rows, K columns, C width, F features, G gates,
O operations, D derivations
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import Config

from ..head import PAD, UNK
from .derivations import ADDEND, COUNT, OPERATIONS, OTHER, SUMMED_COLUMN
from .features import LINKS
from .pooling import count_log_prob, pick, pool_logsumexp, pool_max, pool_sum

GATES = 8  # soft selections of cells that each layer makes
NUMBER_OF_CHOICES = ADDEND + 1
IMPOSSIBLE = -1e4  # a logit

# These only set the size of activations at the start of training. Stored models depend on them.
FEATURE_GAIN = 2  # features lie between 0 and 1
STATE_DIVISOR = 4  # TabuLM's states start as a small part of a column's vector
LINK_DIVISOR = 2
WORD_PEAK = 1.5  # about the maximum of a question's normalised states
ROW_PEAK = 1  # and of a row's
GATE_GAIN, GATE_SHIFT = 3, 2  # a gate starts mostly shut
COUNT_GAIN, COUNT_SHIFT = 4, 1
CHOICE_GAIN = 2


class CellLayer(nn.Module):
    """Each cell gets messages from the question, its row, the neighbouring rows, its column, and the whole table.

    The layer also selects cells, softly, and tells each cell how many selected ones in its column lie above it, below
    it, or are smaller, equal or larger. 'The highest among the wins' is then the selected cell with no larger one.
    """

    def __init__(self, C: int) -> None:
        super().__init__()
        self.condition = nn.Linear(C, 2 * C)
        self.send = nn.Linear(C, C)
        self.gates = nn.Linear(C, GATES)
        self.from_counts = nn.Linear(5 * GATES, C, bias=False)
        self.from_rows = nn.Linear(3 * C, C)
        self.from_columns = nn.Linear(2 * C, C, bias=False)
        self.out = nn.Linear(C, C)

    def forward(self, x_QC: Tensor, question_BC: Tensor, inputs: Config) -> Tensor:
        scale_BC, shift_BC = self.condition(question_BC).chunk(2, dim=1)
        normed_QC = F.layer_norm(x_QC, x_QC.shape[1:])
        scale_QC = pick(1 + scale_BC, inputs.question_Q)
        conditioned_QC = torch.addcmul(pick(shift_BC, inputs.question_Q), normed_QC, scale_QC)
        sent_QC = self.send(conditioned_QC)

        row_RC = pool_max(sent_QC, inputs.row_Q, len(inputs.question_R))
        neighbours_R2C = pick(row_RC, inputs.neighbours_R2) * inputs.has_neighbour_R2[..., None]
        from_row_RC = self.from_rows(torch.cat([row_RC, neighbours_R2C.flatten(1)], dim=1))
        column_KC = pool_max(sent_QC, inputs.column_Q, len(inputs.question_K))
        table_BC = pool_max(column_KC, inputs.question_K, len(question_BC))
        from_column_KC = self.from_columns(torch.cat([column_KC, pick(table_BC, inputs.question_K)], dim=1))

        # A run's count is the difference of the running sums at its edges.
        gates_QG = (GATE_GAIN * self.gates(conditioned_QC) - GATE_SHIFT).sigmoid()
        by_row_QG = F.pad(gates_QG.cumsum(0), (0, 0, 1, 0))
        by_value_QG = F.pad(pick(gates_QG, inputs.sorted_Q).cumsum(0), (0, 0, 1, 0))
        top_QG, bottom_QG = pick(by_row_QG, inputs.column_edges_Q2).unbind(1)
        compared_Q3G = pick(by_value_QG, inputs.edges_Q4).diff(dim=1)
        counts_QG = torch.cat([by_row_QG[:-1] - top_QG, bottom_QG - by_row_QG[1:], compared_Q3G.flatten(1)], dim=1)

        received_QC = sent_QC + pick(from_row_RC, inputs.row_Q) + pick(from_column_KC, inputs.column_Q)
        return x_QC + self.out(F.relu(received_QC + self.from_counts(2 / (1 + counts_QG))))


class Choices(NamedTuple):
    """The cell head's output."""

    operations_BO: Tensor  # log-probabilities
    cells_Q5: Tensor  # for each kind of choice, its term in a derivation's log-probability
    counted_R: Tensor  # the probability that each row is counted


class Sizes(NamedTuple):
    words: int  # in the head's vocabulary
    word_features: int
    cell_features: int
    column_state: int


class CellNetwork(nn.Module):
    def __init__(self, cfg: Config, sizes: Sizes, stems: nn.Embedding) -> None:
        super().__init__()
        C = cfg.qa_width
        self.p = cfg.qa_dropout
        self.pretrained_stems = stems.forward  # a function, so that those weights are not the head's own
        self.words = nn.Embedding(sizes.words, C, padding_idx=PAD)
        nn.init.normal_(self.words.weight[1:], std=0.1)
        self.from_stems = nn.Linear(stems.embedding_dim, C)
        self.from_word_features = nn.Linear(sizes.word_features, C)
        self.convolutions = nn.ModuleList(nn.Linear(3 * C, C) for _ in range(3))
        self.to_question = nn.Linear(2 * C, C)
        self.to_links = nn.Linear(C, LINKS * C)
        self.from_states = nn.Linear(sizes.column_state, C)
        self.to_query = nn.Linear(C, C)
        self.from_attended = nn.Linear(C, C)
        self.from_features = nn.Linear(sizes.cell_features, C)
        self.layers = nn.ModuleList(CellLayer(C) for _ in range(cfg.qa_depth))
        self.to_choices = nn.Linear(C, NUMBER_OF_CHOICES)
        self.to_counted = nn.Sequential(nn.Linear(C, C), nn.ReLU(), nn.Linear(C, 1))
        self.to_operations = nn.Sequential(nn.Linear(2 * C, C), nn.ReLU(), nn.Linear(C, len(OPERATIONS)))

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)

    def read_question(self, inputs: Config) -> tuple[Tensor, Tensor]:
        """The state of each word, and of the whole question."""
        ids_BT = inputs.words_BT5[..., 0]
        is_word_BT1 = (ids_BT != PAD)[..., None]
        stems_BTC = F.normalize(self.pretrained_stems(inputs.words_BT5[..., 1:]).sum(2), dim=2)
        words_BTC = self.words(ids_BT) + self.from_stems(stems_BTC)
        if self.training:  # whole words are dropped too, so that a wording with an unknown one is understood
            is_kept_BT1 = torch.rand(is_word_BT1.shape, device=ids_BT.device) > self.p / 3
            words_BTC = torch.where(is_kept_BT1, words_BTC, self.words.weight[UNK])
        words_BTC = (self.drop(words_BTC) + self.from_word_features(inputs.features_BTF.float())) * is_word_BT1
        for convolution in self.convolutions:
            padded_BTC = F.pad(words_BTC, (0, 0, 1, 1))
            window_BTC = torch.cat([padded_BTC[:, :-2], words_BTC, padded_BTC[:, 2:]], dim=2)
            words_BTC = (words_BTC + self.drop(F.relu(convolution(window_BTC)))) * is_word_BT1
        words_BTC = F.layer_norm(words_BTC, words_BTC.shape[2:])
        peak_BC = words_BTC.masked_fill(~is_word_BT1, -math.inf).amax(1)
        mean_BC = words_BTC.sum(1) / is_word_BT1.sum(1)
        return words_BTC, self.to_question(self.drop(torch.cat([peak_BC - WORD_PEAK, mean_BC], dim=1)))

    def read_cells(self, inputs: Config, words_BTC: Tensor) -> Tensor:
        """Each cell's first vector: its features, its first word, its column, and the words that it is linked to."""
        C = words_BTC.shape[2]
        links_NC = self.to_links(self.drop(words_BTC)).view(-1, C) / LINK_DIVISOR
        titles_KC = self.words(inputs.titles_K4).sum(1)
        column_KC = self.drop(titles_KC + self.from_states(self.drop(inputs.states_KC)) / STATE_DIVISOR)
        affinity_KT = (pick(words_BTC, inputs.question_K) * self.to_query(column_KC)[:, None]).sum(2)
        is_padding_KT = pick(inputs.words_BT5[..., 0], inputs.question_K) == PAD
        attention_KT = affinity_KT.masked_fill(is_padding_KT, -math.inf).softmax(1)
        attended_KC = (attention_KT[..., None] * pick(words_BTC, inputs.question_K)).sum(1)
        column_KC = column_KC + self.drop(self.from_attended(attended_KC)) / LINK_DIVISOR
        title_links_NC = pick(links_NC, inputs.title_slots) * inputs.title_weights[:, None]
        column_KC = column_KC.index_add(0, inputs.title_links, title_links_NC)
        x_QC = self.from_features(FEATURE_GAIN * inputs.features_QF.float()) + pick(column_KC, inputs.column_Q)
        x_QC = x_QC + pick(self.drop(self.words.weight), inputs.word_Q)
        cell_links_NC = pick(links_NC, inputs.cell_slots) * inputs.cell_weights[:, None]
        return x_QC.index_add(0, inputs.cell_links, cell_links_NC)

    def forward(self, inputs: Config) -> Choices:
        words_BTC, question_BC = self.read_question(inputs)
        x_QC = self.read_cells(inputs, words_BTC)
        for layer in self.layers:
            x_QC = layer(x_QC, self.drop(question_BC), inputs)
        x_QC = F.layer_norm(x_QC, x_QC.shape[1:])

        B = len(question_BC)
        R = len(inputs.question_R)
        K = len(inputs.question_K)
        row_RC = pool_max(x_QC, inputs.row_Q, R) - ROW_PEAK
        table_BC = pool_max(row_RC, inputs.question_R, B)
        operations_BO = self.to_operations(self.drop(torch.cat([question_BC, table_BC], dim=1))).log_softmax(1)
        counted_R = (COUNT_GAIN * self.to_counted(row_RC)[:, 0] - COUNT_SHIFT).sigmoid() * inputs.is_data_R

        # Three softmaxes over the cells; one over the columns; and a Bernoulli choice for each cell of a column.
        logits_Q5 = CHOICE_GAIN * self.to_choices(x_QC)
        no_number_Q1 = IMPOSSIBLE * ~inputs.has_number_Q[:, None]  # such a cell can be CHOSEN, and nothing else
        pointers_Q3 = logits_Q5[:, :SUMMED_COLUMN] + F.pad(no_number_Q1.expand(-1, 2), (1, 0))
        pointers_Q3 = pointers_Q3 - pick(pool_logsumexp(pointers_Q3, inputs.question_Q, B), inputs.question_Q)
        column_K1 = pool_max(logits_Q5[:, SUMMED_COLUMN, None] + no_number_Q1, inputs.column_Q, K)
        column_K1 = column_K1 - pick(pool_logsumexp(column_K1, inputs.question_K, B), inputs.question_K)
        addend_Q1 = logits_Q5[:, ADDEND, None] + no_number_Q1
        # The log-probability of choosing a column and none of its cells. Each chosen cell then adds its logit.
        none_added_K1 = column_K1 - pool_sum(F.softplus(addend_Q1), inputs.column_Q, K)
        cells_Q5 = torch.cat([pointers_Q3, pick(none_added_K1, inputs.column_Q), addend_Q1], dim=1)
        return Choices(operations_BO, cells_Q5, counted_R)

    def loss(self, inputs: Config) -> Tensor:
        """The negative log of the summed probability of each answer's derivations, summed over the questions."""
        operations_BO, cells_Q5, counted_R = self(inputs)
        B = len(operations_BO)
        count_log_prob_B1 = count_log_prob(counted_R, inputs.question_R, inputs.count_B)[:, None]
        operations_BO = operations_BO + F.pad(count_log_prob_B1, (COUNT, OTHER - COUNT))  # to COUNT's column alone
        question_D, operation_D = inputs.derivations_D2.unbind(1)
        derivation_N, cell_N, kind_N = inputs.choices_N3.unbind(1)
        log_probs_D = pick(operations_BO.flatten(), question_D * len(OPERATIONS) + operation_D)
        choices_N = pick(cells_Q5.flatten(), NUMBER_OF_CHOICES * cell_N + kind_N)
        log_probs_D = log_probs_D.index_add(0, derivation_N, choices_N * inputs.choice_weights)
        return -pool_logsumexp(log_probs_D[:, None], question_D, B).sum()
