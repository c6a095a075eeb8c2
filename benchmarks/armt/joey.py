"""JoeyNMT on a folder of {train,dev,test}.{ja,en}, stopped at a deadline. It is run as a black box.

    ./run benchmarks/one.py armt/joey --python JOEY_ENV/bin/python --data TANAKA --setting base

docs/benchmarks.md says how to make JOEY_ENV.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import sacrebleu
import sentencepiece
import yaml
from timing import python

SETTINGS = {  # layers a side, dropout, rate
    "base": (3, 0.1, 1.5e-3),
    "shallow": (2, 0.0, 2e-3),
    "shallow, slower": (2, 0.0, 1e-3),
}


def config(data: Path, folder: Path, setting: str) -> dict[str, Any]:
    layers, dropout, rate = SETTINGS[setting]

    def side(language: str) -> dict[str, Any]:
        return {"lang": language, "level": "word", "lowercase": False, "voc_limit": 4000, "max_length": 128}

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
            "max_output_length": 128,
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
            "logging_freq": 25,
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


def split_into_pieces(data: Path, folder: Path) -> None:
    """Raw text has no spaces between Japanese words, so both sides are written as 4,000 SentencePiece pieces."""
    for language in ("ja", "en"):
        prefix = folder / language
        options: dict[str, Any] = dict(vocab_size=4000, character_coverage=0.998, minloglevel=2)
        sentencepiece.SentencePieceTrainer.train(input=data / f"train.{language}", model_prefix=prefix, **options)
        pieces = sentencepiece.SentencePieceProcessor(f"{prefix}.model")
        for split in ("train", "dev", "test"):
            lines = pieces.encode((data / f"{split}.{language}").read_text().splitlines(), out_type=str)
            (folder / f"{split}.{language}").write_text("".join(" ".join(line) + "\n" for line in lines))


def run(executable: str, data: Path, setting: str, seconds: float) -> list[tuple[float, float]]:
    """Print its scores, and return its loss against time."""
    with tempfile.TemporaryDirectory() as name:
        folder, cfg = Path(name), Path(name, "cfg.yaml")
        japanese = (data / "dev.ja").read_text()
        is_raw = japanese.count(" ") < len(japanese) / 10
        if is_raw:
            split_into_pieces(data, folder)
        cfg.write_text(yaml.safe_dump(config(folder if is_raw else data.resolve(), folder, setting)))
        trained = python("-m", "joeynmt", "train", cfg, "--skip-test", executable=executable, interrupt_at=seconds)
        python("-m", "joeynmt", "test", cfg, "-o", folder / "hyp", executable=executable)
        print(f"JoeyNMT {setting}: {seconds:.0f} s, peak {trained.peak_gib:.1f} GiB")
        for split in ("dev", "test"):
            lines, wanted = (path.read_text().splitlines() for path in (folder / f"hyp.{split}", data / f"{split}.en"))
            if is_raw:
                lines = [line.replace(" ", "").replace("▁", " ").strip() for line in lines]
            chrf, bleu = sacrebleu.corpus_chrf(lines, [wanted]), sacrebleu.corpus_bleu(lines, [wanted], force=True)
            print(f"JoeyNMT {setting}, beam 1: {split} chrF {chrf.score:.1f}, BLEU {bleu.score:.1f}", flush=True)
    curve = trained.curve(r"Batch Loss: +([\d.]+)")  # of single batches, so four are averaged
    entropy = -0.9 * math.log(0.9) - 0.1 * math.log(0.1 / 4000)  # of a smoothed target; it logs the loss less this
    return [(curve[i][0], entropy + sum(loss for _, loss in curve[i - 3 : i + 1]) / 4) for i in range(3, len(curve), 2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the Python of an environment that has JoeyNMT")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--setting", choices=SETTINGS, default="base")
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    run(args.python, args.data, args.setting, args.seconds)
