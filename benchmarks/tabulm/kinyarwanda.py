"""Write TabQA-kin's sample with its answers computed from the tables, as at least 11 of the published ones are wrong.

./run benchmarks/one.py tabulm/kinyarwanda DATA/tables > questions.jsonl
"""

import csv
import json
import re
import sys
from pathlib import Path


def recompute(item: dict, rows: list[list[str]]) -> str:
    """By the question's words and its stated column. It shares no code with the script."""
    question = item["question"]
    values = {row[0]: float(row[item["answer_col"]]) for row in rows[1:]}
    if item["answer_type"] == "count":
        limit = float(question.split()[-1].rstrip("?"))
        sign = 1 if " hejuru ya " in question else -1 if " munsi ya " in question else 0
        return str(sum((value > limit) - (value < limit) == sign for value in values.values()))
    named = [name for name in values if re.search(rf"\b{re.escape(name)}\b", question)]
    if item["answer_type"] == "lookup":
        return next(row[item["answer_col"]] for row in rows if row[0] == named[0])
    best = min if re.search(" (nke|ntoya) ", question) else max
    return best(named if item["answer_type"] == "comparison" else values, key=values.__getitem__)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for item in json.loads((folder / "tabqa_kin_sample.json").read_text()):
        rows = list(csv.reader((folder / "tabulm" / item["table_file"]).read_text().splitlines()))
        print(json.dumps(item | {"answer": recompute(item, rows), "published": item["answer"]}))
