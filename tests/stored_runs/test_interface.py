"""What the newest release's manual shows still works, or CHANGELOG.md names it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import kit
import observe
import pytest

# The names that the manual tells a fork to edit or call.
EVERY_SCRIPT_S_NAMES = "parse_args SHAPE _extra_losses TrainState load"
NAMES = {
    "chargclm": "Block.forward ChatGCLM.loss make_optimizers read_documents",
    "riemann": "Head.forward Layer.attend Layer.drop make_optimizer passages fast_dropout",
    "armt": "ARMT.loss DecoderLayer make_optimizer read_pairs",
    "voxcpm": "VoxCPM._losses Layer.attend make_optimizer read_manifest load_vae",
    "tabulm": "TabuLM.losses Layer.attend make_optimizer read_table",
}
MODELS = {  # for each page with Python in it: the folder that it opens, and a stored one that stands in for that
    "chargclm": ("my-model", "chargclm-export"),
    "riemann": ("my-model", "riemann-export"),
    "armt": ("my-translator", "armt-int8"),
    "voxcpm": ("my-voice", "voxcpm-lora-export"),
    "tabulm": ("my-model", "tabulm-export"),
    "tabulm_questions": ("runs/ask", "tabulm-query"),
}


def unexplained(names):
    changelog = (kit.ROOT / "CHANGELOG.md").read_text().replace("_", "-") if names else ""
    return [name for name in sorted(names) if not re.search(rf"{name.replace('_', '-')}(?![\w-])", changelog)]


@kit.every_script
def test_flags_and_their_defaults(newest, name):
    then = json.loads((newest / "flags.json").read_text())[name]
    now = observe.flags(name)
    assert {"--out", "--score", "--export"} <= set(then["spellings"])
    gone = set(then["spellings"]) - set(now["spellings"])
    # A default of None is filled in later, from the device or the other flags.
    changed = {f"--{key}" for key, was in then["defaults"].items() if now["defaults"].get(key) not in (was, None)}
    assert not unexplained(gone | (changed - {"--cache_dir"}))


@kit.every_script
def test_the_manual_s_commands_are_understood(newest, name):
    Path("finetune.yaml").write_text("train_manifest: clips\n")
    pages = [page for page in newest.glob("manual/*.md") if page.stem != "benchmarks"]
    manual = "".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = re.findall(rf"(?m)^(?:\./run|torchrun).* train_{name}\.py ([^&\n]*)", manual)
    assert len(commands) > 9
    for command in commands:
        kit.module(name).parse_args(shlex.split(command, comments=True))


@kit.every_script
def test_the_names_that_a_fork_edits(name):
    def exists(dotted):
        owner, _, member = dotted.partition(".")
        return hasattr(kit.module(name), owner) and (not member or hasattr(getattr(kit.module(name), owner), member))

    names = f"{EVERY_SCRIPT_S_NAMES} {NAMES[name]}".split()
    assert not unexplained([dotted.split(".")[-1] for dotted in names if not exists(dotted)])


@kit.drill
def test_log_keys(newest, name):
    every_kind = "--qa-questions 300 --qa-batch-size 100" if name == "tabulm" else ""  # each has keys of its own
    kit.run(name, json.loads((newest / "tiny.json").read_text())[name], every_kind, "--out out")
    keys = {key for log in Path("out").rglob("train_log.jsonl") for record in kit.log(log.parent) for key in record}
    assert not unexplained(set(json.loads((newest / "log_keys.json").read_text())[name]) - keys)


@pytest.mark.parametrize("page", MODELS)
def test_the_manual_s_python(newest, page):
    folder, stored = MODELS[page]
    shutil.copytree(newest / stored, folder, symlinks=True)
    shutil.copy(newest / "english/0.csv", "cup.csv")
    blocks = re.findall(r"```python\n(.*?)```", (newest / f"manual/{page}.md").read_text(), re.DOTALL)
    names = {}
    exec(blocks[0], names)
    if page == "voxcpm":
        assert len(names["samples"]) and names["sample_rate"] == 16000
    elif page == "tabulm":
        assert names["cells"].shape[:2] == (4, 3) and len(names["columns"]) == len(names["titles"]) == 3
    elif page == "tabulm_questions":
        assert names["model"].ask("Who won most?", "cup.csv") == names["text"] and 0 <= names["confidence"] <= 1
    elif page == "armt":
        assert names["model"].translate(["一二"], beam=4) == ["one two"]
    else:
        assert names["model"].generate("The cat", max_new=5).startswith("The cat")


def test_riemann_replies_to_a_list_of_messages(newest):
    model = kit.module("riemann").load(newest / "riemann-chat-export", device="auto")
    reply = model.generate([{"role": "user", "content": "cat?"}], temperature=0, max_new=24)
    assert reply and reply == model.generate("cat?", temperature=0, max_new=24)
