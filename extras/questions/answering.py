"""Answering with a tuned model, by whichever head it has: --ask and --score-qa."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import common
from common import RANK, WORLD, Config, Device, Json, UserError, note

from . import ambiguity
from .checkpoints import head_name, load_head, open_setup
from .files import read_questions
from .protocols import OpenEncoder, Tables
from .scoring import TEMPLATE_SCORES, is_right_reply, score_answers
from .tables import GUESS, Answer, Question, check_size, list_rows, with_reader

SCORED_TEMPLATES = 1000


class Answerer:
    """The tuned model in a file."""

    def __init__(self, cfg: Config, file: Path, reader: Tables, open_encoder: OpenEncoder, device: Device) -> None:
        saved = common.load(file, "model_state_dict", "settings")
        if not head_name(saved):
            raise UserError(f"{file}: holds no model tuned for questions; make one with --finetune-qa")
        self.cfg = common.replace(cfg, qa_head=head_name(saved))
        self.reader = reader
        self.trained_on = set(saved.get("trained_on", []))
        self.head = load_head(open_setup(self.cfg, file, saved, reader, open_encoder, device), saved)
        self.head.network.eval()

    def answer_all(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Answer]]:
        return ambiguity.answer_all(self.head, questions)

    def answer(self, question: str, path: str | Path) -> Answer:
        """The answer to one question about the table in that file, with a warning if it is a guess."""
        if not question.strip():
            raise UserError("the question is empty; ask one")
        table = with_reader(self.reader.read(Path(path).expanduser()), self.reader)
        check_size(table)
        totals = table.facts.get("totals")
        if totals and self.cfg.qa_head != "paper":  # that head takes every row alike
            note(f"{path}: {list_rows(totals)} taken as totals, and left out of rankings, counts and sums")
        [(_, given)] = self.answer_all([Question(table, question)])
        if given.confidence < GUESS:
            verdict = "this answer is a guess" if given.text else "there is no answer"
            common.show(f"warning: the confidence is below {GUESS}, so {verdict}")
        return given._replace(text=str(given.text))

    def print_answer(self, question: str, path: Path) -> None:
        given = self.answer(question, path)
        text, source = (common.printable(" ".join(part.split())) for part in given[:2])
        print(f"{text}\t{source}\tconfidence {given.confidence:.2f}")

    def template_questions(self) -> list[Question]:
        tables = [with_reader(table, self.reader) for table in self.reader.read_all()]
        note(TEMPLATE_SCORES)
        return [self.head.held_out_question(tables, (self.cfg.seed, "score", i)) for i in range(SCORED_TEMPLATES)]

    def score(self, path: str, output: Path | None = None) -> Json:
        """Exact match on the questions in that file, or else on template questions in held-out wordings."""
        with common.output(output, self.cfg.overwrite) if output else contextlib.nullcontext() as temp:
            questions = read_questions(self.cfg, self.reader, Path(path)) if path else self.template_questions()
            for question in questions:
                check_size(question.table)
            if seen := len({question.table.name for question in questions} & self.trained_on):
                note(f"warning: {seen} of these tables have the names of tables that the model was trained on")
            answered = list(self.answer_all(common.progress(questions[RANK::WORLD], "answering")))
            if temp:
                temp.write_text("".join(prediction_line(*pair) for pair in answered), "utf-8", newline="")
        return score_answers(answered)

    def show_demo(self) -> None:
        """Ask about one of the demo's tables that was held out."""
        tables = {table.name: table for table in self.reader.read_all()}
        train_names, val_names = self.reader.split(tables.values())
        table = tables[min(val_names or train_names)]
        path = Path(table.facts["file"])
        header, *rows = table.rows
        question = f"Vuga {header[2].text} ya {rows[2][0].text}."
        print(path.read_text() + question)
        self.print_answer(question, path)


def prediction_line(question: Question, given: Answer) -> str:
    """JSON in which non-ASCII text stays readable. Control characters are escaped, as a terminal would obey them."""
    record = dict(
        table_file=question.table.name,
        question=question.text,
        answer=question.answers,
        prediction=given.text,
        right=is_right_reply(question, given),
        confidence=round(given.confidence, 4),
        source=given.source,
    )
    line = json.dumps(record, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"
