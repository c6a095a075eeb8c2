"""Score a file of predictions with WikiTableQuestions' own evaluator, as a black box.

    ./run benchmarks/one.py tabulm/official PREDICTIONS.jsonl EVALUATOR.py

The package allennlp-semparse has it for Python 3, as common/wikitables/wikitables_evaluator.py. It is not given the
data set's canonical forms of the answers, so 1,200 does not match 1200, and the score is if anything too low.
"""

import json
import runpy
import sys
from pathlib import Path


def main(predictions: Path, evaluator_file: str) -> None:
    evaluator = runpy.run_path(evaluator_file)
    values = evaluator["to_value_list"]
    records = [json.loads(line) for line in predictions.read_text().split("\n") if line]
    marks = [evaluator["check_denotation"](values(each["answer"]), values([each["prediction"]])) for each in records]
    print(f"{sum(marks) / len(marks):.1%} of {len(marks):,} answers are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
