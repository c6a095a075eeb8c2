"""The manual's commands, in order, on small made-up files. Later flags shorten them and replace what would download."""

import json
import re
import shlex
import shutil
from pathlib import Path

import kit
import numpy as np
import pytest

import common

SHORT = {
    "chargclm": "--width 16 --context 32 --epochs 1 --steps-per-epoch 2 --max-new 5",
    "riemann": "--max-steps 2 --seq-len 16 --batch-size 1 --grad-accum 1 --max-new 5",
    "armt": "--encoder encoder --enc-layers 2 --steps 2 --ffn 8 --eval-n 2 --max-tgt 24",
    "voxcpm": "--pretrained_path base --num_iters 2 --batch_size 1 --max_len 2 --inference_timesteps 2",
    "tabulm": "--num-iters 2 --qa-questions 8 --qa-extra-questions 4 --qa-epochs 1 --seq-tr-nlayers 1",
}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (kit.ROOT / page).read_text().replace("\\\n", ""), re.DOTALL)
    return re.findall(r"train_(\w+)\.py(.*)", "".join(blocks))


def make_files():
    for path in ("book.txt", "books/a.txt"):
        common.write(Path(path), "".join(f"Line {n} of a made-up book.\n" for n in range(99)).encode())
    pairs = [kit.module("armt").spell(n) for n in range(1, 40)]
    for split in ("train", "dev", "test"):
        for side, language in enumerate(("ja", "en")):
            Path(f"{split}.{language}").write_text("".join(f"{pair[side]}\n" for pair in pairs))
    Path("pairs.tsv").write_text("\n".join(map("\t".join, pairs)))
    kit.module("armt").make_demo(demo := kit.module("armt").parse_args(["--demo"]))
    shutil.copytree(demo.encoder, "encoder")
    kit.module("voxcpm").make_demo(Path("base"))
    for name in "ab":
        kit.module("voxcpm").write_audio(Path(f"clips/{name}.wav"), np.sin(np.arange(4000)), 16000)
        Path(f"clips/{name}.txt").write_text("do")
    chats = [{"prompt": f"Say {n}.", "response": f"{n}."} for n in range(99)]
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, chats)))
    Path("finetune.yaml").write_text("train_manifest: clips\n")
    kit.write_clip("clips/a.mp4", 3)
    Path("clips/captions.jsonl").write_text(json.dumps({"video": "a.mp4", "prompt": "It brightens."}))
    for path in ("tables/census.csv", "other-tables/a.csv"):
        common.write(Path(path), b"Akarere,Abaturage\nGasabo,5\nHuye,3\n")
    Path("gaps.csv").write_text("Akarere,Abaturage\nGasabo,\nHuye,3\n")
    Path("questions.jsonl").write_text(json.dumps(dict(table_file="census.csv", question="Which?", answer="Huye")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/runs.md", "docs/tabulm_questions.md", *(f"docs/{name}.md" for name in kit.TINY)]
)
def test_the_commands_run(page):
    make_files()
    assert (found := commands(page))
    for name, flags in found:
        words = shlex.split(flags, comments=True)
        if "--demo" in words:
            words = [*words, "--stop-at", "1"]
        elif {"gpt2", "stage5"} & set(words):  # too large for a test, so a tiny rung of our own stands in
            kit.run(name, "--data-dir books --stage tiny0 --tokenizer bpe:300 --max-steps 0 --out gpt2 --resume")
            words += ["--stage", "tiny0", "--init-from", "gpt2", "--out", "large", "--overwrite"]
        kit.run(name, shlex.join(words), "" if "--demo" in words else SHORT[name])
    assert all(common.saves(path.parent) for path in Path("runs").rglob("train_log.jsonl"))


def test_the_links_lead_somewhere():
    for page in [kit.ROOT / "README.md", *kit.ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / file if file else page).read_text().lower()
            assert not heading or f"# {heading.replace('-', ' ')}\n" in text, (page, heading)
