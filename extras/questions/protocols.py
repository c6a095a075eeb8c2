"""What questions and --fill need of train_tabulm.py: its `Tables` and its `Encoder`.

The script passes them as arguments. So a fork's own reader and model are used, and nothing here imports a script.
Shapes: T positions, N positions of a whole batch, X the fields of a position, R rows, K columns, C width
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from common import Config, Device, Json

# A cell is a NamedTuple. It has `text`, as written; `plain`, in lower case and with numbers and dates in one spelling;
# a `type`; a numeric `value` or None; and `is_null`, if it is empty, N/A or the like.
Cell = Any
NUMERIC, TEXT, CATEGORICAL, DATE = range(2, 6)  # its types
STEM = 1  # the field of a position that holds its stem


class ReadTable(Protocol):
    name: str
    rows: list[list[Cell]]  # the header first
    facts: Json  # file, delimiter, types, decimal_comma, month_first (None if nothing tells), and any totals


class Tables(Hashable, Protocol):
    """The script's reader, with the flags of this command."""

    def read(self, path: Path) -> ReadTable:
        """One file, or one sheet such as book.xlsx#Sales."""

    def read_all(self) -> Iterator[ReadTable]:
        """Every table of --csv-dir."""

    def read_rows(self, path: Path) -> list[tuple[int, list[str]]]:
        """The line number and the fields of each row of a delimited file that is no table, such as one of questions."""

    def read_column(self, texts: Sequence[str], decimal_comma: bool, title: str, month_first: bool) -> Sequence[Cell]:
        """Type each text. The two conventions apply where the texts themselves show none."""

    def split(self, tables: Iterable[Any]) -> tuple[set[str], set[str]]:
        """The names of the tables to train on, and of those held out. No table has a copy on the other side."""


class Encoder(Protocol):
    """A TabuLM with its vocabulary. Of `model`, the heads use forward, stems, tier2, qa_head and qa_features."""

    cfg: Config  # with the model's own settings
    model: Any
    device: Device

    def encode(self, plain: str) -> list[list[int]]:
        """The positions of the words of a text in lower case."""

    def windows(self, rows: list[list[Cell]], opening: list[list[int]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sequences that cover the rows. Each has <CLS>, the opening and <SEP> before its cells.

        With each x_TX comes owner_T: the cell that a position is in, as row * columns + column; or -1.
        """

    def batch(self, sequences: list[np.ndarray]) -> Any:
        """The model's input. It has x_NX, and the position at which each sequence `starts`."""

    def cell_states(self, rows: list[list[Cell]]) -> Tensor:
        """The state of each cell, as R x K x C, without gradients."""


OpenEncoder = Callable[[Config, Json, Device], Encoder]  # from a checkpoint's settings, vocabulary and weights
