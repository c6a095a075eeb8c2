"""Ask a tuned model plain questions, of which some have no answer, and count the right ones and the silent errors.

FOLDER has tables/ and questions.jsonl, with a table_file, a question, and an answer that may be null.
Answers are compared here, apart from the script's own scoring. With --show, each miss and warning is printed too.

./run benchmarks/one.py tabulm/plain_questions RUN FOLDER [--show]
"""

import contextlib
import io
import json
import math
import re
import sys
from collections import Counter
from pathlib import Path

import train_tabulm
from extras.questions.tables import GUESS


def is_same(given: str, wanted: str) -> bool:
    try:
        a, b = (float(re.sub("[$,%]", "", text)) for text in (given, wanted))
    except ValueError:
        return given.strip().lower() == wanted.strip().lower()
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-6)


def main(run: Path, folder: Path, show: bool) -> None:
    model = train_tabulm.load(run, "cpu")
    counts: Counter[str] = Counter()
    for line in (folder / "questions.jsonl").read_text("utf-8").splitlines():
        record = json.loads(line)
        with contextlib.redirect_stderr(io.StringIO()):
            text, source, confidence = model.answer(record["question"], folder / "tables" / record["table_file"])
        is_answerable = record["answer"] is not None
        is_right = is_answerable and is_same(text, str(record["answer"]))
        is_warned = confidence < GUESS
        counts["questions"] += 1
        counts["answerable"] += is_answerable
        counts["right"] += is_right
        counts["right with no warning"] += is_right and not is_warned
        counts["wrong with no warning"] += not is_right and not is_warned
        counts["unanswerable and warned"] += is_warned and not is_answerable
        if show and (is_warned == is_answerable or is_right != is_answerable):
            print(f"{record['question']}\t{record['answer']}\t{text}\t{confidence:.2f}\t{source}")
    print(json.dumps(counts))
    right, silent = counts["right"] / counts["answerable"], counts["wrong with no warning"] / counts["questions"]
    print(f"{right:.1%} of the answerable are right; {silent:.1%} of all are wrong with no warning")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), "--show" in sys.argv)
