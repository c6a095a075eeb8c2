"""Training steps beside the plain loop's: the laptop preset on Tanaka, or the defaults on made-up data."""

import argparse
from pathlib import Path

import made_up
from timing import python, script

from armt import training

STAGES = {
    "stage A, cached": "",
    "stage A, not cached": "--cache-encoder 0",
    "stage B": "--stage-a 0 --train-enc-emb 1",
}


def compare(args: argparse.Namespace, folder: Path) -> None:
    data = args.data / "enja" / "tanaka"
    flags = "--preset", "laptop", "--data", folder / "data", *args.common
    files = "--prepare", f"tanaka={data}/train.ja,{data}/train.en", "--dev", f"{data}/dev.ja,{data}/dev.en"
    script("armt", *flags, *files)
    for title, stage in STAGES.items():
        training.measure(args, title, [*flags, *stage.split(), "--out", folder / "steps"], warm_up=5, steps=55)


def write_encoder(folder: Path, layers: int) -> None:
    """With 22 layers it has ModernBERT-base's shape."""
    import transformers

    config = transformers.AutoConfig.for_model("modernbert", num_hidden_layers=layers)
    if layers < 22:
        config.hidden_size, config.num_attention_heads = 64, 1
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    made_up.write_tokenizer(folder, config.vocab_size)


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    python(__file__, folder / "encoder", 2 if args.rehearse else 22)  # a child's peak memory starts at its parent's
    sides = (made_up.sentences(50 if args.rehearse else 20_000, 8000, seed) for seed in (0, 1))
    (folder / "pairs.tsv").write_text("\n".join(map("\t".join, zip(*sides, strict=True))))
    flags = ["--encoder", folder / "encoder", "--data", folder / "data", "--out", folder / "run", *args.common]
    script("armt", *flags, "--prepare", f"a={folder}/pairs.tsv")
    flags += ["--steps", 1000, *(["--max-tokens", 200] if args.rehearse else [])]
    for title, stage_a in (("stage A", 1000), ("stage B", 0)):
        training.measure(args, title, [*flags, "--stage-a", stage_a], *((1, 2) if args.rehearse else (5, 35)))


if __name__ == "__main__":
    import sys

    write_encoder(Path(sys.argv[1]), int(sys.argv[2]))
