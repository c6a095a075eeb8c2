"""Trivial baselines for the questions in a file of predictions, and the predictions' score by plain string equality.

./run benchmarks/one.py tabulm/baselines PREDICTIONS.jsonl FOLDER_OF_TABLES
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path


def main(predictions: Path, folder: Path) -> None:
    records = [json.loads(line) for line in predictions.read_text().split("\n") if line]
    [(commonest, _)] = Counter(record["answer"][0] for record in records).most_common(1)
    right: Counter[str] = Counter()
    for record in records:
        with (folder / record["table_file"]).open(newline="") as file:
            rows = list(csv.reader(file, escapechar="\\"))
        guesses = {"the model": record["prediction"], "the top-left cell": rows[1][0], f"always {commonest}": commonest}
        for name, guess in guesses.items():
            right[name] += [guess.lower()] == [answer.lower() for answer in record["answer"]]
    print("; ".join(f"{name} {count / len(records):.1%}" for name, count in right.items()))
    for low, high in ((0, 0.5), (0.5, 0.9), (0.9, 1.1)):
        marks = [record["right"] for record in records if low <= record["confidence"] < high]
        fraction = len(marks) / len(records)
        accuracy = sum(marks) / max(1, len(marks))
        print(f"confidence from {low}: {fraction:.0%} of the answers, {accuracy:.0%} right")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
