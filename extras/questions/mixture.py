"""The training questions of the paper's head and the cell head: a file's, template ones, or both."""

import functools
from collections.abc import Sequence

import numpy as np

from common import Config, UserError, note

from .head import TrainingData
from .tables import Question
from .templates import template_question

LARGER = 0.7  # if 'largest' and 'smallest' are as likely, their gradients cancel and neither is learned


class Mixture:
    """Question number n is always the same one. With `loosen`, every other template has its words shuffled."""

    def __init__(self, cfg: Config, data: TrainingData, kinds: Sequence[str], loosen: bool = False) -> None:
        self.cfg = cfg
        self.data = data
        self.kinds = kinds
        self.loosen = loosen
        self.order = functools.lru_cache(2)(self.shuffle)
        self.per_epoch = len(data.questions) + self.count_extra() if data.questions else cfg.qa_questions
        if self.per_epoch > len(data.questions):
            language = "English" if cfg.morphology == "none" else "Kinyarwanda"
            note(f"the model was pre-trained for {language}, so template questions are like: {self.template(0).text}")

    def count_extra(self) -> int:
        """--qa-extra-questions, unless hardly a table allows a template question."""
        try:
            for i in range(min(20, self.cfg.qa_extra_questions)):
                self.template(-1 - i)
        except UserError:
            note("no template questions are mixed in, as these tables have no columns that name their rows")
            return 0
        return self.cfg.qa_extra_questions

    def shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.cfg.seed, epoch]).permutation(self.per_epoch)

    def of_file(self, number: int) -> Question | None:
        """The file's question of that number; or None, if it is a template's turn."""
        epoch, position = divmod(number, self.per_epoch)
        index = self.order(epoch)[position]
        return self.data.questions[index] if index < len(self.data.questions) else None

    def template(self, number: int) -> Question:
        cfg = self.cfg
        seed = cfg.seed, number
        loose = self.loosen and number % 2 == 1
        return template_question(self.data.tables, seed, cfg.morphology, cfg.qa_rows, LARGER, self.kinds, loose=loose)

    def question(self, number: int) -> Question:
        return self.of_file(number) or self.template(number)


def note_unusable(cfg: Config, usable: list[bool]) -> None:
    """Count the file's questions that the head has no way to answer."""
    if not usable:
        return
    if not any(usable):
        raise UserError(f"{cfg.finetune_qa}: no training question's answer is in its table; check the file")
    note(f"{usable.count(False):,} of {len(usable):,} training question(s) have an answer that this head cannot give")
