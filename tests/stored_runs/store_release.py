"""Archive a release: its manual, flags and log keys, and a run and an export of every kind, with what they gave.

    ./run tests/stored_runs/store_release.py COMMIT

It works from any folder, and runs only the commit's own code. It writes tests/stored_runs/releases/COMMIT.tar.xz, which
never changes afterwards. The tests find it by themselves; name it as NEWEST in records.py.
"""

import contextlib
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import kinds
import observe
import torch

HERE = Path(__file__).resolve().parent


def git(*words):
    return subprocess.check_output(["git", *words], cwd=HERE.parents[1])


@contextlib.contextmanager
def in_a_copy():
    """Work on a copy of the working directory, as a test does."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(".", folder, symlinks=True, dirs_exist_ok=True)
        with contextlib.chdir(folder):
            yield


def store_kind(out, kind):
    """Train and export one kind. Returns its row of the table, with what the release gives from the result."""
    script = kind["script"]
    kind = kind | {"out": out, "run": f"{out}/qa" if kind["before"] else out}
    if kind["before"]:
        observe.printed(script, f"{kind['before']} --out {out}")
    if kind["begun"]:
        release, run = kind["begun"]
        with tempfile.TemporaryDirectory() as folder, tarfile.open(HERE / "releases" / f"{release}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
            shutil.move(Path(folder, run), out)
    resume = "--resume" if kind["begun"] else ""
    observe.printed(kind["trainer"], f"{kind['train']} --out {out} --stop-at {kind['stop_at']} {resume}")
    # To keep the archive small, it has no TensorBoard files, and only the best and the newest checkpoints.
    needed = {Path(out, link).resolve() for link in ("latest", "best")}
    for checkpoint in Path(out).resolve().glob("step_*"):
        if checkpoint not in needed:
            shutil.rmtree(checkpoint)
    for curves in list(Path(out).rglob("logs")):
        shutil.rmtree(curves)
    folders = [out]
    for suffix, flags in kind["exports"].items():
        folders.append(f"{out}-{suffix}")
        observe.printed(kind["trainer"], f"--out {out} --export {folders[-1]} {flags}")
    with in_a_copy():
        outputs = {folder: {use: observe.output(script, folder, use) for use in kind["uses"]} for folder in folders}
        first_loss = kind["start"] and observe.first_loss(kind)
        return kind | {"outputs": outputs, "first_loss": first_loss, "resumed": observe.resumed(kind)}


def tiny_log_keys(tiny):
    keys = {}
    for script, flags in tiny.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            observe.printed(script, f"{flags} --out out")
            logs = Path("out").rglob("train_log.jsonl")
            keys[script] = sorted({key for log in logs for record in observe.log(log.parent) for key in record})
    return keys


def store(checkout):
    """Fill the working directory."""
    for name, (script, *edits) in kinds.FORKS.items():
        text = (checkout / f"train_{script}.py").read_text()
        (checkout / f"train_{name}.py").write_text(kinds.edited(text, edits))
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    tiny = importlib.import_module("kit").TINY  # the release's own
    kinds.write_inputs()
    for flags in kinds.PREPARE:
        observe.printed("armt", flags)
    spellings = {script: observe.flags(script) for script in tiny}
    table = {out: store_kind(out, kind) for out, kind in kinds.KINDS.items()}
    for name, content in {"kinds": table, "tiny": tiny, "flags": spellings, "log_keys": tiny_log_keys(tiny)}.items():
        Path(f"{name}.json").write_text(json.dumps(content, indent=1))
    shutil.rmtree("cache")
    Path("manual").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        shutil.copy(page, "manual")


def main(commit):
    name = git("rev-parse", f"{commit}^{{commit}}").decode()[:7]
    path = HERE / "releases" / f"{name}.tar.xz"
    if path.exists():
        sys.exit(f"{path}: this release is stored already, and its archive must not change")
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as checkout, tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        with tarfile.open(fileobj=io.BytesIO(git("archive", name))) as archive:
            archive.extractall(checkout, filter="data")
        store(Path(checkout))
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:xz", preset=9) as archive:  # its window spans repeated files
            archive.add(".")
    path.write_bytes(packed.getvalue())
    print(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
