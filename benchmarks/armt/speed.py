"""The laptop preset on Tanaka, Japanese to English, beside JoeyNMT; then its steps and its decoding.

Our times hold preparing, caching, evaluating and saving.
"""

import argparse
from pathlib import Path

import made_up
import plots
import sacrebleu
from timing import logged, python, script

from armt import decoding, joey, training

RECIPES = {"sprint": "--steps 420 --warmup 40 --cache-encoder 0", "preset": ""}  # the flags after --preset laptop
STAGES = {
    "stage A, cached": "",
    "stage A, not cached": "--cache-encoder 0",
    "stage B": "--stage-a 0 --train-enc-emb 1",
}


def compare(args: argparse.Namespace, folder: Path) -> None:
    data, curves = args.data / "enja" / "tanaka", {}
    flags = "--preset", "laptop", "--data", folder / "data", *args.common
    files = "--prepare", f"tanaka={data}/train.ja,{data}/train.en", "--dev", f"{data}/dev.ja,{data}/dev.en"
    prepared, wanted = script("armt", *flags, *files), [(data / "test.en").read_text().splitlines()]
    for name, recipe in RECIPES.items():
        trained = script("armt", *flags, *recipe.split(), "--out", out := folder / name)
        seconds, dev = prepared.seconds + trained.seconds, logged(out, "dev_chrf")[-1]
        print(f"armt {name}: {seconds:.0f} s, peak {trained.peak_gib:.1f} GiB, dev chrF {dev:.1f}")
        curves[name] = trained.curve(after=prepared.seconds)
        for beam in (1, 4):
            lines = script("armt", *flags, "--out", out, "--translate", data / "test.ja", "--beam", beam).stdout
            chrf, bleu = (
                m.corpus_score(lines.splitlines(), wanted) for m in (sacrebleu.CHRF(), sacrebleu.BLEU(force=True))
            )
            print(f"armt {name}, beam {beam}: test chrF {chrf.score:.1f}, BLEU {bleu.score:.1f}", flush=True)
    if args.joeynmt_python and args.precision == "fp32":  # on a CPU it has no other
        curves["JoeyNMT"] = joey.run(args.joeynmt_python, data, "shallow", 600)
    else:
        print("armt beside JoeyNMT: skipped; it needs --joeynmt-python and fp32")
    if args.plots:
        plots.draw(args.plots / f"armt-{args.precision}.svg", curves, "smoothed nats a token", highest=5.5)
    for title, stage in STAGES.items():
        training.measure(args, title, [*flags, *stage.split(), "--out", folder / "steps"], warm_up=5, steps=55)
    decoding.measure(args, folder, folder / "preset", data / "test.ja")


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
