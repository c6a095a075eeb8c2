"""The manual's commands, in order, on small made-up files. Later flags shorten them and replace what would download."""

import json
import re
import shlex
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
        kit.write(path, "".join(f"Line {n} of a made-up book.\n" for n in range(99)))
    kit.write("chat.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "response": f"{n}."}) + "\n" for n in range(99)))

    armt = kit.module("armt")
    for split, first in dict(train=100, dev=200, test=300).items():
        for side, language in enumerate(("ja", "en")):
            kit.write(f"{split}.{language}", "".join(armt.spell(first + n)[side] + "\n" for n in range(40)))
    kit.write("pairs.tsv", "".join("\t".join(armt.spell(400 + n)) + "\n" for n in range(40)))
    kit.write("notes.md", "# 十二\n\n- 七\n")
    Path("encoder").mkdir()
    armt.write_demo_encoder(Path("encoder"))

    kit.module("voxcpm").make_demo(Path("base"))
    for name, period in dict(a=2, b=3, c=4).items():
        kit.write_wav(f"clips/{name}.wav", 0.5 * np.sin(np.arange(8000) / period))
        kit.write(f"clips/{name}.txt", "do")
    kit.write("finetune.yaml", "train_manifest: clips\n")
    kit.write_clip("clips/a.mp4", 3)
    kit.write("clips/captions.jsonl", json.dumps({"video": "a.mp4", "prompt": "It brightens."}))

    for path in ("tables/census.csv", "other-tables/a.csv"):
        kit.write(path, "District,People\nAlder,410\nBirch,380\nCedar,920\n")
    kit.write("gaps.csv", "District,People\nAlder,\nBirch,380\n")
    kit.write("questions.jsonl", json.dumps(dict(table_file="census.csv", question="Which?", answer="Birch")))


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
    for page in [*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / file if file else page).read_text().lower()
            assert not heading or f"# {heading.replace('-', ' ')}\n" in text, (page, heading)
