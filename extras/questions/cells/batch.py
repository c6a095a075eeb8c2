"""Batches for the cell head: examples laid end to end, with indices into them.

Shapes: B questions, T a question's words, Q cells (column by column), R rows, K columns, F features, D derivations
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import Config, Device

from ..tables import Table
from .derivations import COUNT, Example, answer_number
from .features import LINKS, Grid, grid_of


class Lookups(NamedTuple):
    """What a batch needs of the head's vocabulary and of TabuLM."""

    word_ids: Callable[[str], list[int]]
    table_ids: Callable[[Table], np.ndarray]
    column_states: Callable[[Table], Tensor]


class Offsets(NamedTuple):
    """How many of each come before an example in its batch."""

    questions: int = 0
    cells: int = 0
    rows: int = 0
    columns: int = 0
    derivations: int = 0


def layout_arrays(grid: Grid, before: Offsets) -> dict[str, np.ndarray]:
    """Indices into the whole batch. `row_Q` gives each cell's row, `question_R` each row's question, and so on."""
    K, R = grid.shape
    column_Q, row_Q = np.divmod(np.arange(K * R), R)
    row_R1 = np.arange(R)[:, None]
    return dict(
        question_Q=np.full(K * R, before.questions),
        question_R=np.full(R, before.questions),
        question_K=np.full(K, before.questions),
        row_Q=before.rows + row_Q,
        column_Q=before.columns + column_Q,
        neighbours_R2=before.rows + np.clip(row_R1 + [-1, 1], 0, R - 1),
        has_neighbour_R2=row_R1 != [0, R - 1],
        is_data_R=grid.is_data_R,
        has_number_Q=np.isfinite(grid.number_KR).ravel(),
        sorted_Q=before.cells + grid.sorted_Q,
        edges_Q4=before.cells + grid.edges_Q4,
        column_edges_Q2=before.cells + R * column_Q[:, None] + [0, R],
    )


def input_arrays(example: Example, lookups: Lookups, T: int, before: Offsets) -> dict[str, np.ndarray]:
    """The question's words, padded to T; the cells' features and words; and the links between the two."""
    question, matches, _ = example
    Q = len(matches.features_QF)
    padding = (0, T - len(matches.words)), (0, 0)
    ids_Q4 = lookups.table_ids(question.table)
    # A cell and a title get one more link, of weight 0, since index_add fails on MPS when its index is empty.
    owners = np.append(matches.link_owners, [0, Q])
    slots = before.questions * T * LINKS + np.append(matches.link_slots, [0, 0])
    weights = np.pad(matches.link_weights, (0, 2))
    in_cell = owners < Q
    return dict(
        words_BT5=np.pad([lookups.word_ids(word) for word in matches.words], padding)[None],
        features_BTF=np.pad(matches.features_TF, padding)[None],
        features_QF=np.concatenate([grid_of(question.table).features_QF, matches.features_QF], axis=1),
        word_Q=ids_Q4[:Q, 0],
        titles_K4=ids_Q4[Q:],
        cell_links=before.cells + owners[in_cell],
        cell_slots=slots[in_cell],
        cell_weights=weights[in_cell],
        title_links=before.columns + owners[~in_cell] - Q,
        title_slots=slots[~in_cell],
        title_weights=weights[~in_cell],
    )


def target_arrays(example: Example, before: Offsets) -> dict[str, np.ndarray]:
    """Each derivation's question and operation; and each choice's derivation, cell and kind."""
    choices = [(0, 0, 0)]  # of weight 0, so that no index is empty
    for number, (_, made) in enumerate(example.derivations, before.derivations):
        choices += [(number, before.cells + cell, kind) for cell, kind in made]
    count = answer_number(example.question) if (COUNT, []) in example.derivations else 0
    return dict(
        count_B=np.array([count], np.float32),
        derivations_D2=np.array([(before.questions, operation) for operation, _ in example.derivations]),
        choices_N3=np.array(choices),
        choice_weights=np.arange(len(choices)) > 0,
    )


class CellBatch:
    """Examples laid end to end. `inputs` has all the arrays above, on the device."""

    def __init__(self, examples: Sequence[Example], lookups: Lookups, device: Device) -> None:
        T = max(len(example.matches.words) for example in examples)
        parts = defaultdict(list)
        self.starts = []
        before = Offsets()
        for example in examples:
            grid = grid_of(example.question.table)
            arrays = layout_arrays(grid, before) | input_arrays(example, lookups, T, before)
            for name, array in (arrays | target_arrays(example, before)).items():
                parts[name].append(array)
            self.starts.append(before)
            K, R = grid.shape
            before = Offsets(*np.add(before, [1, K * R, R, K, len(example.derivations)]))
        self.inputs = Config(**{name: device.put(np.concatenate(arrays)) for name, arrays in parts.items()})
        self.inputs.states_KC = torch.cat([lookups.column_states(example.question.table) for example in examples])


def in_groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Groups of about 10,000 cells at most, which bounds the memory."""
    group: list[Example] = []
    cells = 0
    for example in examples:
        cells += len(example.matches.features_QF)
        if group and cells > 10_000:
            yield group
            group = []
            cells = len(example.matches.features_QF)
        group.append(example)
    if group:
        yield group
