"""A script needs only common.py beside it, and imports run one way: from a script to extras/ to common.py."""

import ast
import graphlib
import json
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest
import victim

NEEDS_EXTRAS = [
    ("armt", "--data prepared --prepare a=memory.tmx"),
    ("voxcpm", "--train_manifest talk"),
    ("voxcpm", "--train_manifest clips --asr whisper"),
    ("tabulm", "--csv-dir books"),  # a workbook among tables that can be read
    ("tabulm", "--check-tables books"),
    ("tabulm", "--finetune-qa"),
    ("tabulm", "--ask Which? --table tables/0.csv"),
    ("tabulm", "--score-qa questions.json --csv-dir tables"),
    ("tabulm", "--fill gaps.csv"),
]


def two_files(name):
    shutil.copy(kit.ROOT / "common.py", ".")
    return Path(shutil.copy(kit.source(name), "."))


@kit.drill
def test_a_two_file_copy_runs_its_demo_and_trains_resumes_scores_and_exports(name, whole):
    script = two_files(name)
    kit.write_inputs()
    victim.run(script, kit.TINY[name], "--out demo --stop-at 3")
    assert victim.run(script, kit.TINY[name], "--out demo").strip()  # the model at work
    kit.assert_identical(kit.weights(name, "demo"), kit.weights(name, whole))

    flags = kit.write_corpus(name, "corpus")
    if name == "armt":
        victim.run(script, kit.TINY[name], flags, "--prepare a=corpus/train.tsv")
    victim.run(script, kit.TINY[name], flags, "--out run --stop-at 2")
    victim.run(script, "--out run --export export")
    shutil.rmtree("run")
    assert json.loads(victim.run(script, "--out export", kit.SCORE[name]))
    if name != "tabulm":  # its uses from the shell are in extras/
        assert victim.run(script, "--out export", kit.USES[name][0]).strip()
    else:
        Path("embed.py").write_text("import train_tabulm\nprint(train_tabulm.load('export').embed('gaps.csv').titles)")
        assert "Akarere" in victim.run("embed.py")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), NEEDS_EXTRAS)
def test_a_two_file_copy_says_what_to_copy_for_anything_else(name, flags, trained):
    Path("memory.tmx").write_text('<tmx version="1.4"><header srclang="ja"/><body/></tmx>')
    kit.write_wav("talk/talk.wav", np.sin(np.arange(32000)))
    Path("talk/talk.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\ndo mi\n")
    Path(shutil.copytree("tables", "books"), "book.xlsx").write_bytes(b"PK")
    uses_the_run = name == "tabulm" and "books" not in flags
    where = "--out run" if uses_the_run else f"{kit.TINY[name]} --out new"
    error = victim.refused(two_files(name), where, flags)
    assert "extras" in error and "copy" in error
    assert not list(Path().glob("new/step_*"))


def imports(path):
    """Every module that the file may import, wherever it does so, and for types too."""
    package = path.relative_to(kit.ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join(filter(None, [*above, node.module]))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def test_nothing_imports_a_script_and_there_is_no_circle():
    files = [*kit.ROOT.glob("*.py"), *kit.ROOT.glob("extras/**/*.py")]
    names = {".".join(path.relative_to(kit.ROOT).with_suffix("").parts): path for path in files}
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}
    graph = {name: set(imports(path)) & {*names, "__main__"} - {name} for name, path in names.items()}
    assert "common" in graph["train_tabulm"] and not graph["common"]
    assert not {name for used in graph.values() for name in used if name.startswith(("train_", "__main__"))}
    graphlib.TopologicalSorter(graph).prepare()
    for path in files:
        assert "globals()" not in path.read_text(), path
