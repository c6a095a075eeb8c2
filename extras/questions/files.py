"""Reading files of questions: JSON Lines, a JSON list, CSV, TSV, and WikiTableQuestions' own TSV."""

import html
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import common
from common import Config, Json, UserError

from .protocols import Tables
from .scoring import cells_holding
from .tables import Computed, Place, Question, Table, with_reader
from .words import normalise

MAX_MIB = 256  # of a file of questions

# Each field of a question, and the names that it goes by. The last are WikiTableQuestions'.
QUESTION_FIELDS = {
    "question": ("question", "utterance"),
    "table_file": ("table_file", "table", "context"),
    "answer": ("answer", "answers", "targetvalue"),
}


def read_whole(path: Path, encoding: str | None) -> str:
    """The file's text. The limits on a line and on the whole are checked as it is read, since it may be gzip."""
    text = io.StringIO()
    for line in common.read_lines(path, encoding):
        print(line, file=text)
        if text.tell() > MAX_MIB << 20:
            raise UserError(f"{path}: larger than {MAX_MIB} MiB; split it")
    return text.getvalue()


def question_records(reader: Tables, path: Path, encoding: str | None) -> Iterator[tuple[str, object]]:
    """Each record of a JSON list, JSON Lines, TSV or CSV file, with its place."""
    text = read_whole(path, encoding)
    if text.lstrip().startswith("["):
        items = common.parse_record(str(path), text)
        yield from ((f"{path}: item {number}", item) for number, item in enumerate(items, 1))
        return
    if text.lstrip().startswith("{"):
        yield from common.read_jsonl(path, encoding)
        return
    first_line, _, _ = text.partition("\n")
    if "targetValue" in first_line.split("\t"):  # WikiTableQuestions has escapes of its own, and no quoting
        lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1)]
    else:
        lines = reader.read_rows(path)
    rows = [(line, cells) for line, cells in lines if any(cell.strip() for cell in cells)]
    for line, cells in rows[1:]:
        if any(cells[len(rows[0][1]) :]):
            raise UserError(f"{path}:{line}: has more fields than the header; quote text that holds the delimiter")
        record: Json = dict(zip(rows[0][1], cells, strict=False))
        if "targetValue" in record:
            record["utterance"] = html.unescape(record.get("utterance", ""))
            record["targetValue"] = [unescape(answer) for answer in record["targetValue"].split("|")]
        yield f"{path}:{line}", record


def unescape(text: str) -> str:
    return re.sub(r"\\([np\\])", lambda found: {"n": "\n", "p": "|", "\\": "\\"}[found[1]], text)


def read_questions(cfg: Config, reader: Tables, path: Path) -> list[Question]:
    """The file's questions, with their tables, which lie under --csv-dir."""
    by_name: dict[str, Table] = {}
    questions = []
    for place, record in common.progress(list(question_records(reader, path, cfg.encoding)), "reading questions"):
        item = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
        for name, aliases in QUESTION_FIELDS.items():
            item[name] = next((item[key] for key in aliases if item.get(key) not in (None, "", [])), None)
            if item[name] is None:
                raise UserError(f'{place}: no "{name}"; each question needs a {", ".join(QUESTION_FIELDS)}')
        common.parse_record(place, json.dumps(item), table_file=str, question=str)
        name = item["table_file"]
        if name not in by_name:
            by_name[name] = with_reader(reader.read(find_table(place, name, cfg.csv_dir)), reader)
        table = by_name[name]
        values = item["answer"] if isinstance(item["answer"], list) else [item["answer"]]
        if not all(isinstance(value, str | int | float) and value == value for value in values):  # NaN is not itself
            raise UserError(f"{place}: the answer is not text, a number or a list of those; fix it")
        answers = tuple(Computed(value) if isinstance(value, float) else str(value) for value in values)
        kind = str(item.get("answer_type") or "")
        gold = find_gold(table, answers[0], item) if kind != "count" and len(answers) == 1 else None
        questions.append(Question(table, item["question"], kind, gold, answers))
    if not questions:
        raise UserError(f"{path}: holds no questions; give records with a {', '.join(QUESTION_FIELDS)}")
    return questions


def find_table(place: str, name: str, csv_dir: Path) -> Path:
    """The table that a question names by its path from --csv-dir. It may be a sheet, such as book.xlsx#Sales."""
    folder = csv_dir.parent if csv_dir.is_file() else csv_dir
    relative = Path(name.replace("\\", "/"))
    if not relative.is_absolute() and ".." not in relative.parts:
        for path in (folder / relative, folder / f"{relative}.gz"):
            if os.path.isfile(path) or os.path.isfile(str(path).rpartition("#")[0]):
                return path
    raise UserError(f"{place}: {name} is not among the tables; give its path from --csv-dir, which is {csv_dir}")


def find_gold(table: Table, answer: str, item: Json) -> Place | None:
    """The cell that holds the answer. If several do, the stated column and row decide, then a row that is named."""
    places = cells_holding(table, answer)
    # Where rows are compared, TabQA-kin states the column that is compared, and the answer is the row's name.
    column = "0" if item.get("answer_type") in ("comparison", "aggregation") else str(item.get("answer_col"))
    plain_question = normalise(item["question"])

    def misfit(place: Place) -> tuple[bool, bool, bool]:
        r, c = place
        return str(c) != column, str(r) != str(item.get("answer_row")), table.rows[r][0].plain not in plain_question

    return min(places, key=misfit, default=None)
