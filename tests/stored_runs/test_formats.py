"""Runs and prepared data stored by every released format still open. A stored archive never changes.

To add one for a new format, run this file in an empty folder: python tests/drills/test_formats.py
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

sys.path[:0] = [str(Path(__file__).resolve().parents[n]) for n in (1, 2)]
import kit

import common

ARCHIVES = Path(__file__).with_name("formats")
TRAIN = {
    "chargclm": "--data book.txt --width 8 --blocks 1 --context 16 --global-taps 4 --micro-batch-size 2 --grad-accum 1 "
    "--steps-per-epoch 4 --epochs 1",
    "riemann": "--data-dir book.txt --stage tiny0 --tokenizer bpe:260 --seq-len 8 --max-steps 4 --lr 1e-3",
    "armt": "--data pairs --encoder encoder --steps 4 --dec-layers 1 --ffn 8 --bridge-hidden 8 --max-tgt 32 --pool 16 "
    "--max-tokens 80",
    "voxcpm": "--pretrained_path base --train_manifest base --num_iters 4 --warmup_steps 0 --distribute "
    "--hf_model_id base --lora '{enable_lm: true, r: 1}'",
    "tabulm": "--csv-dir tables --num-iters 4 --accumulation-steps 1 --morpho-dim 4 --morpho-tr-nlayers 1 --stem-dim 8 "
    "--morpho-tr-dim-feedforward 4 --seq-tr-nlayers 1 --seq-tr-dim-feedforward 4 --seq-tr-nhead 1 --max-seq-len 48",
}
USE = {
    "chargclm": "--generate Line --temperature 0 --max-new 8",
    "riemann": "--generate Line --temperature 0 --max-new 4",
    "armt": "--translate tables/0.csv",
    "voxcpm": "--say do --max_len 2",
    "tabulm": "--ask 'Vuga Inka ya Huye.' --table tables/0.csv",
}


def train(name, *more):
    kit.run(name, TRAIN[name], "--resume --cache-dir cache --out", name, *more)


@pytest.mark.parametrize("version", range(1, common.FORMAT + 1))
@kit.every_script
def test_a_stored_run_is_used_and_goes_on_as_it_did(name, version, capsys):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(filter="data")
    kit.run(name, "--out", name, USE[name])
    assert capsys.readouterr().out.strip()
    train(name)
    assert "resuming from" in capsys.readouterr().err
    assert kit.logged(name, "loss") == pytest.approx(common.load(Path("losses.json"))[name], rel=1e-3)


def store():
    import transformers

    common.write(Path("book.txt"), "".join(f"Line {n} of a made-up book.\n" for n in range(40)).encode())
    for n in range(3):
        common.write(Path(f"tables/{n}.csv"), f"Akarere,Inka\nHuye,{n}\nNyanza,7\n".encode())
    kit.module("voxcpm").make_demo(Path("base"))
    for path in sorted(Path("base").glob("*-*"))[4:]:
        path.unlink()
    demo = kit.module("armt").parse_args(["--demo", "--cache-dir", "cache"])
    kit.module("armt").make_demo(demo)
    config = transformers.AutoConfig.from_pretrained(demo.encoder, hidden_size=8, intermediate_size=8)
    transformers.AutoModel.from_config(config).save_pretrained("encoder")
    for path in Path(demo.encoder).glob("tokenizer*"):
        shutil.copy(path, "encoder")
    kit.run("armt", "--data pairs --encoder encoder --vocab-size 300 --prepare", f"a={demo.encoder}/dev")
    losses = {}
    for name in TRAIN:
        train(name, "--stop-at 2")
        shutil.copytree(name, "stopped", symlinks=True, ignore=shutil.ignore_patterns("source", "logs"))
        train(name)
        losses[name] = kit.logged(name, "loss")
        shutil.rmtree(name)
        os.rename("stopped", name)
    train("tabulm", "--finetune-qa --qa-epochs 1 --qa-questions 2")
    for folder in ("cache", "tabulm/qa/source", "tabulm/qa/logs"):
        shutil.rmtree(folder)
    common.write(Path("losses.json"), losses)
    with tarfile.open(ARCHIVES / f"{common.FORMAT}.tar.xz", "x:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    store()
