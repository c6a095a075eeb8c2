"""Unpack WikiTableQuestions into OUT/train and OUT/test, by the data set's own split of the tables.

Each table keeps its path, such as csv/204-csv/590.csv, which is how the question files name it.

./run benchmarks/one.py tabulm/wikitables WIKITABLEQUESTIONS OUT
"""

import sys
import tarfile
from pathlib import Path


def unpack(source: Path, out: Path) -> None:
    unseen = {line.split("\t")[2] for line in (source / "pristine-unseen-tables.tsv").read_text().splitlines()}
    with tarfile.open(source / "tables.tar.gz") as archive:
        for member in archive:
            if member.name.endswith(".csv") and (file := archive.extractfile(member)):
                path = out / ("test" if member.name in unseen else "train") / Path("csv", *Path(member.name).parts[-2:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read())


if __name__ == "__main__":
    unpack(Path(sys.argv[1]), Path(sys.argv[2]))
