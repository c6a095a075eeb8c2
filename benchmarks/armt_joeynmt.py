"""JoeyNMT on a folder of {train,dev,test}.{ja,en}, stopped at a deadline. It is run as a black box.

    python benchmarks/armt_joeynmt.py --python JOEY_ENV/bin/python --data TANAKA --setting base

docs/benchmarks.md says how to make JOEY_ENV. Prints one JSON object with dev and test scores.
"""

import argparse
import json
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import sacrebleu
import yaml

SETTINGS = {  # layers a side, dropout, rate
    "base": (3, 0.1, 1.5e-3),
    "shallow": (2, 0.0, 2e-3),
}


def config(data: Path, folder: Path, setting: str) -> dict[str, Any]:
    layers, dropout, rate = SETTINGS[setting]

    def side(language: str) -> dict[str, Any]:
        return {"lang": language, "level": "word", "lowercase": False, "voc_limit": 4000, "max_length": 50}

    def stack() -> dict[str, Any]:
        shape = {"type": "transformer", "num_layers": layers, "num_heads": 4, "hidden_size": 256, "ff_size": 512}
        return shape | {"dropout": dropout, "layer_norm": "pre", "embeddings": {"embedding_dim": 256, "scale": True}}

    splits = {split: str(data / split) for split in ("train", "dev", "test")}
    return {
        "name": setting,
        "joeynmt_version": "2.3.0",
        "model_dir": str(folder / "model"),
        "use_cuda": False,
        "fp16": False,
        "random_seed": 42,
        "data": splits | {"dataset_type": "plain", "src": side("ja"), "trg": side("en")},
        "testing": {
            "load_model": str(folder / "model" / "latest.ckpt"),
            "beam_size": 1,
            "batch_size": 64,
            "max_output_length": 40,
            "generate_unk": False,
            "eval_metrics": ["chrf"],
        },
        "training": {
            "optimizer": "adamw",
            "adam_betas": [0.9, 0.98],
            "learning_rate": rate,
            "learning_rate_min": 1e-8,
            "learning_rate_warmup": 200,
            "scheduling": "warmupinversesquareroot",
            "clip_grad_norm": 1.0,
            "label_smoothing": 0.1,
            "normalization": "tokens",
            "batch_size": 1000,
            "batch_type": "token",
            "epochs": 1000,
            "validation_freq": 10**9,  # all of its time goes to training
            "logging_freq": 100,
            "overwrite": True,
            "shuffle": True,
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "xavier_uniform",
            "tied_softmax": True,
            "encoder": stack(),
            "decoder": stack(),
        },
    }


def run(python: str, data: Path, setting: str, seconds: float) -> dict[str, Any]:
    result: dict[str, Any] = {"system": f"joeynmt {setting}", "seconds": seconds}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cfg.yaml").write_text(yaml.safe_dump(config(data.resolve(), folder, setting)))
        joey = [python, "-m", "joeynmt"]
        with subprocess.Popen(
            [*joey, "train", folder / "cfg.yaml", "--skip-test"],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
        ) as training:
            try:
                training.wait(seconds)
            except subprocess.TimeoutExpired:
                training.send_signal(signal.SIGINT)  # it saves on this
        subprocess.run([*joey, "test", folder / "cfg.yaml", "-o", folder / "hyp"], check=True)
        for split in ("dev", "test"):
            lines, wanted = ((p.read_text().splitlines()) for p in (folder / f"hyp.{split}", data / f"{split}.en"))
            result[f"{split}_chrf"] = round(sacrebleu.corpus_chrf(lines, [wanted]).score, 1)
            result[f"{split}_bleu"] = round(sacrebleu.corpus_bleu(lines, [wanted], force=True).score, 1)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the Python of an environment that has JoeyNMT")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--setting", choices=SETTINGS, default="base")
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    print(json.dumps(run(args.python, args.data, args.setting, args.seconds)))
