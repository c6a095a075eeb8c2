"""The query head turns a question into a query, which is then run on the table. It needs no pre-training.

Shapes: T a question's words, K columns, O operations, L a word's labels
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from common import Config, Json, UserError, note

from ..head import Head, Setup, TrainingData
from ..tables import Answer, Question, Table
from .examples import TrainingQuestions, held_out_question, known_words
from .links import Lexicon, Links
from .network import MISSING, ROLES, TITLE, UNUSED, QueryNetwork, column_label, find_conditions
from .queries import OPERATIONS, Query, describe_conditions, run_query
from .wordings import LOWER_IS_BETTER, RELATED

COUNT, HIGHEST, LOWEST, OTHER = map(OPERATIONS.index, ("count", "highest", "lowest", "other"))
UNUSED_COLUMN = 0.8  # the share of its probability that a query loses if it ignores a column that a word names
UNLIKELY = 0.001  # a query with less probability is not run
VERSION = 3  # of the features and the network; a checkpoint of another is refused
EPOCH_MULTIPLIER = 3  # an epoch has so many times --qa-questions


class QueryHead(Head):
    prefix = "query_head."
    reads_tabulm = False

    @staticmethod
    def learn_words(cfg: Config, data: TrainingData) -> Json:
        return dict(version=VERSION, words=known_words(), related=RELATED)

    def __init__(self, setup: Setup, words: Json) -> None:
        if words.get("version") != VERSION:
            raise UserError("this model's query head is of another version; tune again with --finetune-qa --overwrite")
        if setup.cfg.qa_width < 2:
            raise UserError("--qa-width 1 is too narrow for the query head; give at least 2")
        self.cfg = setup.cfg
        self.reader = setup.reader
        self.lexicon = Lexicon(words["words"], words["related"])
        self.network = QueryNetwork(setup, self.lexicon).to(setup.device.torch)

    def prepare(self, data: TrainingData) -> int:
        if data.questions:
            raise UserError(f"{self.cfg.finetune_qa}: the query head learns from templates only; give --qa-head cells")
        note("the query head learns English, and reads none of TabuLM's states; --qa-head paper compares encoders")
        self.questions = TrainingQuestions(self.reader, data.tables, self.lexicon, self.cfg.seed)
        return EPOCH_MULTIPLIER * self.cfg.qa_questions

    def losses(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        yield self.network.loss([self.questions.example(number) for number in numbers])

    def held_out_question(self, tables: Sequence[Table], seed: object) -> Question:
        return held_out_question(tables, self.lexicon, seed)

    @torch.no_grad()
    def answer_all(self, questions: Iterable[Question]) -> Iterator[Answer]:
        for question in questions:
            links = Links(question.table, question.text, self.lexicon)
            yield best_answer(links, *(logits[0].softmax(-1).cpu().numpy() for logits in self.network([links])))


def best_answer(
    links: Links, operations_O: np.ndarray, shown_K: np.ndarray, measured_K: np.ndarray, labels_TL: np.ndarray
) -> Answer:
    """Run the likely queries. Those that give the same answer add up, and the least sure word bounds the confidence."""
    if operations_O[OTHER] > 0.5:
        return Answer("", "no answer; this kind of question is beyond the model", 0.0)
    missing = [word for word, probs_L in zip(links.written, labels_TL, strict=True) if probs_L[MISSING] > 0.5]
    labels_TL[:, MISSING] = 0
    titles = slice(column_label(0, TITLE), None, len(ROLES))
    titles_TK = labels_TL[:, titles].copy()
    labels_TL[:, titles] = 0
    labels_TL[:, UNUSED] += titles_TK.sum(1)  # as far as the conditions go
    conditions = find_conditions(links, labels_TL.argmax(1).tolist())

    lower_is_better = re.search(LOWER_IS_BETTER, links.schema.columns[measured_K.argmax()].title.lower())
    if lower_is_better and {"best", "better", "worst", "worse"}.intersection(links.words):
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
    if conditions:
        reasons.append(describe_conditions(links.table, conditions))
    if missing:
        reasons.append(f'nothing in the table matches "{" ".join(missing)}"')
    elif not votes:
        reasons.append("no row or value fits")
    # The head is too sure of wordings unlike its training's. Squaring its probability makes it warn sooner.
    confidence = (confidences[text] * float(labels_TL.max(1).min())) ** 2
    return Answer(text, "; ".join(reasons), min(1.0, confidence))
