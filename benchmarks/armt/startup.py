"""The size of a run's int8 export, and the seconds from the imports to its first translation.

./run benchmarks/one.py armt/startup RUN SENTENCE
"""

import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

from timing import python, script, spread


def first_translation(export: str, sentence: str) -> None:
    began = time.perf_counter()
    import train_armt

    importlib.import_module("transformers.models.bert.modeling_bert")  # or transformers would import it while loading
    imported = time.perf_counter()
    [text] = train_armt.load(export).translate([sentence])
    print(json.dumps([imported - began, time.perf_counter() - imported, text]))


def main(run: str, sentence: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        script("armt", "--out", run, "--export", export := Path(folder, "export"), "--int8")
        megabytes = sum(path.stat().st_size for path in export.iterdir()) / 1e6
        imports, rest, texts = zip(*(python(__file__, "first", export, sentence).json for _ in range(3)), strict=True)
    print(f"{megabytes:.0f} MB; imports {spread(imports)} s; then {spread(rest)} s to {texts[0]!r}")


if __name__ == "__main__":
    if sys.argv[1] == "first":
        first_translation(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
