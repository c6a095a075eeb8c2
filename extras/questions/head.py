"""The interface of a head. Tuning and answering use nothing else of one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from common import Config, Device

from .protocols import Tables
from .tables import Answer, Question, Table

PAD, UNK = 0, 1  # in a head's own vocabulary


class Setup(NamedTuple):
    cfg: Config
    reader: Tables
    encoder: Any  # an Encoder; or None, if the head does not read TabuLM
    device: Device


class TrainingData(NamedTuple):
    tables: Sequence[Table]
    questions: list[Question]  # of the user's file, if there is one


class Head(Protocol):
    network: Any  # an nn.Module; those of its parameters that require a gradient are tuned
    prefix: str  # of its weights' names in a checkpoint
    reads_tabulm: bool = True

    @staticmethod
    def learn_words(cfg: Config, data: TrainingData) -> Any:
        """A new head's own vocabulary, as JSON. The checkpoint keeps it."""

    def __init__(self, setup: Setup, words: Any) -> None: ...

    def prepare(self, data: TrainingData) -> int:
        """Get ready to train on the data. Returns the number of questions in an epoch."""

    def losses(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        """The summed loss of each micro-batch of these training questions, which are numbered over all epochs."""

    def held_out_question(self, tables: Sequence[Table], seed: object) -> Question:
        """A template question in a wording that training never uses."""

    def answer_all(self, questions: Iterable[Question]) -> Iterator[Answer]:
        """One answer for each question, in order."""
