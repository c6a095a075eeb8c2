"""The query head's vocabulary, its training questions, and its held-out ones."""

import contextlib
import functools
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from common import UserError

from ..protocols import Tables
from ..scoring import UNANSWERABLE
from ..tables import Question, Table, data_rows
from ..words import STOP_WORDS
from .links import Lexicon
from .made_up_tables import made_up_table
from .network import MISSING, QueryExample, find_conditions
from .queries import OPERATIONS, Query, run_query
from .wordings import KINDS, POOLS, RELATED, RULES
from .writer import Unfit, Writer, plural

USER_TABLE_PROB = 0.2  # that a question is about one of the user's tables, and not a made-up one
MADE_UP_TABLES = 1000
TRAINING_ROWS = 200


def known_words() -> list[str]:
    """Every word that training can use, apart from the tables' own."""
    trained = [wording for rule in RULES.values() for wording in rule.split("|") if not wording.strip().startswith("*")]
    nouns = " ".join(POOLS.values()).replace("_", " ").split()
    texts = [*trained, *RELATED, *nouns, *map(plural, nouns), *STOP_WORDS]
    words = set(re.findall(r"[a-z]+|[<>]?=|[<>%#$]", re.sub(r"\{.*?\}", " ", " ".join(texts)).lower()))
    return ["<PAD>", "<UNK>", *sorted(words)]


def draw_example(
    draw_table: Callable[[random.Random], Table], lexicon: Lexicon, seed: object, held_out: bool = False
) -> tuple[str, QueryExample]:
    """A question's text and query. The kind is drawn again only if the tables do not allow it."""
    rng = random.Random(str(seed))
    for _ in range(50):
        [kind] = rng.choices(list(KINDS), [weight for weight, *_ in KINDS.values()])
        table = draw_table(rng)
        for _ in range(4):
            with contextlib.suppress(Unfit):
                return Writer(table, lexicon, rng).write(kind, held_out)
    raise UserError("no question can be made of these tables; they need a header and a few rows")


class TrainingQuestions:
    """Question number n is always the same one."""

    def __init__(self, reader: Tables, tables: Sequence[Table], lexicon: Lexicon, seed: int) -> None:
        self.lexicon = lexicon
        self.seed = seed
        self.count = len(tables)
        self.own = functools.lru_cache(2048)(lambda i: shorten(tables[i]))
        self.made_up = functools.cache(lambda i: made_up_table(reader, (seed, i)))

    def draw_table(self, rng: random.Random) -> Table:
        if rng.random() < USER_TABLE_PROB:
            return self.own(rng.randrange(self.count))
        return self.made_up(rng.randrange(MADE_UP_TABLES))

    def example(self, number: int) -> QueryExample:
        return draw_example(self.draw_table, self.lexicon, (self.seed, number))[1]


def shorten(table: Table) -> Table:
    """At most TRAINING_ROWS rows, evenly spread, and no totals."""
    rows = data_rows(table)
    kept = [0, *rows[:: math.ceil(len(rows) / TRAINING_ROWS)]]
    return replace(table, rows=[table.rows[r] for r in kept], facts=table.facts | {"totals": []}, whole=table)


def answered(text: str, example: QueryExample) -> Question | None:
    """The question with the answer that its query gives, or as unanswerable. None if the table leaves it open."""
    table = example.links.table
    operation = OPERATIONS[example.operation]
    conditions = find_conditions(example.links, example.labels)
    given = run_query(table, Query(operation, max(0, example.shown), max(0, example.measured), conditions))
    if not given or MISSING in example.labels:
        return Question(table, text, UNANSWERABLE)
    return Question(table, text, operation, None, (given.text,)) if given.confidence == 1 else None


def held_out_question(tables: Sequence[Table], lexicon: Lexicon, seed: object) -> Question:
    """A question in a held-out wording. One in five has no answer."""
    has_answer = random.Random(str(seed)).random() > 0.2
    for attempt in range(1000):
        question = answered(*draw_example(lambda rng: rng.choice(tables), lexicon, (seed, attempt), held_out=True))
        if question and bool(question.answers) == has_answer:
            return question
    raise UserError("no question can be made of these tables; they need a header and a few rows")
