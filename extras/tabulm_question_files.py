"""Reading files of questions: JSON Lines, a JSON list, CSV, TSV, and WikiTableQuestions' own TSV."""

from __future__ import annotations

import html
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import common
from common import Config, Json, UserError, note

from .tabulm_questions import Question, cells_holding

if TYPE_CHECKING:
    from train_tabulm import Place, Table

    from .tabulm_script import Script

# Each field of a question, and the names that it goes by. The last are WikiTableQuestions'.
QUESTION_FIELDS = {
    "question": ("question", "utterance"),
    "table_file": ("table_file", "table", "context"),
    "answer": ("answer", "answers", "targetvalue"),
}


def read_whole(path: Path, encoding: str | None, max_mib: int) -> str:
    """The file's text. The limits on a line and on the whole are checked as it is read, since it may be gzip."""
    text = io.StringIO()
    for line in common.read_lines(path, encoding):
        print(line, file=text)
        if text.tell() > max_mib << 20:
            raise UserError(f"{path}: larger than {max_mib} MiB; split it")
    return text.getvalue()


def question_records(script: Script, path: Path, encoding: str | None) -> Iterator[tuple[str, object]]:
    """Each record of a JSON list, JSON Lines, TSV or CSV file, with its place."""
    text = read_whole(path, encoding, script.MAX_MIB)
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
        lines, _ = script.read_rows(path, encoding, Config(skip_rows=None, delimiter=None))
    rows = [(line, cells) for line, cells in lines if any(cell.strip() for cell in cells)]
    for line, cells in rows[1:]:
        if script.used(cells) > len(rows[0][1]):
            raise UserError(f"{path}:{line}: has more fields than the header; quote text that holds the delimiter")
        record: Json = dict(zip(rows[0][1], cells, strict=False))
        if "targetValue" in record:
            record["utterance"] = html.unescape(record.get("utterance", ""))
            record["targetValue"] = [unescape(answer) for answer in record["targetValue"].split("|")]
        yield f"{path}:{line}", record


def unescape(text: str) -> str:
    return re.sub(r"\\([np\\])", lambda found: {"n": "\n", "p": "|", "\\": "\\"}[found[1]], text)


def read_questions(
    script: Script, path: Path, tables: Iterable[Table], encoding: str | None, cfg: Config | None = None
) -> list[Question]:
    """The file's questions. Each one's table is among `tables`; or, given `cfg`, is read from under --csv-dir."""
    by_name = {table.name: table for table in tables}
    questions = []
    for place, record in common.progress(list(question_records(script, path, encoding)), "reading questions"):
        item = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
        for name, aliases in QUESTION_FIELDS.items():
            item[name] = next((item[key] for key in aliases if item.get(key) not in (None, "", [])), None)
            if item[name] is None:
                raise UserError(f'{place}: no "{name}"; each question needs a {", ".join(QUESTION_FIELDS)}')
        common.parse_record(place, json.dumps(item), table_file=str, question=str)
        name = item["table_file"]
        if cfg and name not in by_name:
            by_name[name] = find_table(script, place, name, cfg)
        table = by_name.get(name) or by_name.get(Path(name).name)
        if not table:
            raise UserError(f"{place}: {name} is not among the tables; check --csv-dir")
        values = item["answer"] if isinstance(item["answer"], list) else [item["answer"]]
        if not all(isinstance(value, str | int | float) and value == value for value in values):  # NaN is not itself
            raise UserError(f"{place}: the answer is not text, a number or a list of those; fix it")
        answers = tuple(script.StoredNumber(value) if isinstance(value, float) else str(value) for value in values)
        kind = str(item.get("answer_type") or "")
        gold = find_gold(table, item | {"answer": answers[0]}) if kind != "count" and len(answers) == 1 else None
        questions.append(Question(table, item["question"], kind, gold, answers))
    if not questions:
        raise UserError(f"{path}: holds no questions; give records with a {', '.join(QUESTION_FIELDS)}")
    return questions


def find_table(script: Script, place: str, name: str, cfg: Config) -> Table:
    """The table that a question names, always inside --csv-dir: by its path from there, or else by its file's name."""
    folder = cfg.csv_dir.parent if cfg.csv_dir.is_file() else cfg.csv_dir
    relative = Path(name.replace("\\", "/"))
    is_inside = not relative.is_absolute() and ".." not in relative.parts
    for candidate in [relative, Path(relative.name)] if is_inside else [Path(relative.name)]:
        for path in (folder / candidate, folder / f"{candidate}.gz"):
            sheet = re.fullmatch(script.WORKBOOK, str(path))
            if os.path.isfile(path) or (sheet and os.path.isfile(sheet[1])):
                if candidate != relative:
                    note(f"warning: {place}: there is no {folder / name}, so {path} is used")
                return script.read_table(path, cfg)
    raise UserError(f"{place}: {name} is not among the tables; its path starts at --csv-dir, which is {cfg.csv_dir}")


def find_gold(table: Table, item: Json) -> Place | None:
    """The cell that holds the answer. If several do, the stated column and row decide, then a row that is named."""
    answer = item["answer"]
    places = cells_holding(table, answer if isinstance(answer, str) else str(answer))
    # Where rows are compared, TabQA-kin states the column that is compared, and the answer is the row's name.
    column = "0" if item.get("answer_type") in ("comparison", "aggregation") else str(item.get("answer_col"))
    plain_question = table.script.normalise(item["question"])

    def misfit(place: Place) -> tuple[bool, bool, bool]:
        r, c = place
        return str(c) != column, str(r) != str(item.get("answer_row")), table.rows[r][0].plain not in plain_question

    return min(places, key=misfit, default=None)
