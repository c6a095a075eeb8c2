"""The cell head answers by pointing at a cell, counting rows, subtracting two cells, or adding up some of a column.

TabuLM stays frozen. It supplies a state for each column and an embedding for each word.
Shapes: Q cells (column by column), R rows, K columns, C width, F features, O operations
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import common

from ..head import PAD, UNK, Head, Setup, TrainingData
from ..mixture import Mixture, note_unusable
from ..protocols import STEM
from ..tables import Answer, Question, Table, per_table, read_cell
from ..templates import KINDS, template_question
from .batch import CellBatch, Lookups, in_groups
from .derivations import OTHER, Example, best_answer, make_example
from .features import Matches, grid_of
from .network import CellNetwork, Sizes
from .words import match_words

TEMPLATE_KINDS = ("lookup", *KINDS)  # lookups are listed twice, as people ask those most
STATE_ROWS = 12  # TabuLM's state for a column is taken over this many first rows


def frequent_words(questions: Iterable[Question]) -> list[str]:
    """The words that get an embedding: those of questions, titles and cells' starts that several tables share."""
    by_table: dict[str, set[str]] = defaultdict(set)
    in_cells = {}
    for question in questions:
        table = question.table
        by_table[table.name].update(match_words(question.text), *(match_words(cell.text) for cell in table.rows[0]))
        if table.name not in in_cells:
            cells = itertools.chain(*table.rows[1:200])
            in_cells[table.name] = {word for cell in cells for word in match_words(cell.text)[:1]}
    words = Counter(itertools.chain(*by_table.values()))
    cell_words = Counter(itertools.chain(*in_cells.values()))
    frequent = {word for word, n in words.items() if n >= min(4, len(by_table))}
    frequent |= {word for word, n in cell_words.items() if n >= 20}
    return ["<PAD>", "<UNK>", *sorted(word for word in frequent if len(word) < 2 or word.isalpha())]


class CellHead(Head):
    prefix = "cell_head."

    @staticmethod
    def learn_words(cfg: common.Config, data: TrainingData) -> list[str]:
        mixture = Mixture(cfg, data, TEMPLATE_KINDS, loosen=True)
        return frequent_words(map(mixture.question, range(mixture.per_epoch)))

    def __init__(self, setup: Setup, words: list[str]) -> None:
        self.cfg = setup.cfg
        self.device = setup.device
        self.encoder = setup.encoder
        model = self.encoder.model.eval().requires_grad_(False)
        self.ids = {word: i for i, word in enumerate(words)}
        column_states = per_table(self.column_states)
        self.lookups = Lookups(
            word_ids=functools.lru_cache(1 << 18)(self.word_ids),
            table_ids=per_table(self.table_ids),
            column_states=lambda table: column_states(table.whole or table),
        )

        # A tiny example tells how many features there are, so a new one need only be added to its list.
        cell = read_cell(setup.reader, "1")
        probe = Question(Table("", [[cell], [cell]], {}, setup.reader), "")
        matches = Matches(probe)
        sizes = Sizes(
            words=len(words),
            word_features=matches.features_TF.shape[1],
            cell_features=grid_of(probe.table).features_QF.shape[1] + matches.features_QF.shape[1],
            column_state=2 * model.qa_head.in_features,
        )
        self.network = CellNetwork(self.cfg, sizes, model.stems).to(self.device.torch)

    def word_ids(self, word: str) -> list[int]:
        """Its id in the head's vocabulary, and then its first four stems in TabuLM's."""
        stems = [position[STEM] for position in self.encoder.encode(word[:160])]
        return [self.ids.get(word, UNK), *stems, PAD, PAD, PAD, PAD][:5]

    def table_ids(self, table: Table) -> np.ndarray:
        """The ids of the first four words of each cell, and then of each title."""
        ids = [[self.ids.get(word, UNK) for word in words[:4]] for words in grid_of(table).words]
        return np.array([(four + [PAD] * 4)[:4] for four in ids])

    def column_states(self, table: Table) -> Tensor:
        """TabuLM's state of each title, beside the mean state of the cells below it."""
        states_RKC = self.encoder.cell_states(table.rows[: STATE_ROWS + 1])
        return torch.cat([states_RKC[0], states_RKC[1:].mean(0)], dim=1)

    def prepare(self, data: TrainingData) -> int:
        """A question whose answer has no derivation is kept, to teach the head when to doubt."""
        self.mixture = Mixture(self.cfg, data, TEMPLATE_KINDS, loosen=True)
        self.example_of_file = functools.lru_cache(1 << 15)(make_example)
        examples = map(self.example_of_file, common.progress(data.questions, "deriving answers"))
        note_unusable(self.cfg, [example.derivations[0][0] != OTHER for example in examples])
        return self.mixture.per_epoch

    def example(self, number: int) -> Example:
        if question := self.mixture.of_file(number):
            return self.example_of_file(question)
        return make_example(self.mixture.template(number))

    def losses(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        for group in in_groups(map(self.example, numbers)):  # always in float32, as its running sums need the digits
            yield self.network.loss(CellBatch(group, self.lookups, self.device).inputs)

    def held_out_question(self, tables: Sequence[Table], seed: object) -> Question:
        return template_question(tables, seed, self.cfg.morphology, kinds=TEMPLATE_KINDS, held_out=True)

    @torch.no_grad()
    def answer_all(self, questions: Iterable[Question]) -> Iterator[Answer]:
        examples = (Example(question, Matches(question), [(OTHER, [])]) for question in questions)
        for group in in_groups(examples):
            batch = CellBatch(group, self.lookups, self.device)
            operations_BO, cells_Q5, counted_R = (output.cpu() for output in self.network(batch.inputs))
            for (question, _, _), before, operations_O in zip(group, batch.starts, operations_BO, strict=True):
                K, R = grid_of(question.table).shape
                own_Q5 = cells_Q5[before.cells :][: K * R]
                yield best_answer(question, operations_O, own_Q5, counted_R[before.rows :][:R])
