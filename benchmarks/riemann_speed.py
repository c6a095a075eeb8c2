"""Stage 0 beside transformers' GPT-2 and Adafactor: 4 micro-batches of 2 x 256 tokens a step, dropout 0.1."""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from timing import logged, python, report, script

VOCAB, BATCH, T, ACCUM, STEPS = 50257, 2, 256, 4, 3  # the first step is not counted
FLOPS = 6 * (12 * 12 * 768**2 + VOCAB * 768 + 12 * T * 768)  # a token's matrix products, with causal attention


def peer() -> None:
    import torch
    import transformers

    config = transformers.GPT2Config(
        activation_function="gelu", tie_word_embeddings=False, embd_pdrop=0, use_cache=False
    )
    model, times = transformers.GPT2LMHeadModel(config).train(), []
    optimizer = transformers.Adafactor(model.parameters(), warmup_init=True)
    for _ in range(STEPS):
        began = time.perf_counter()
        for ids in torch.randint(VOCAB, (ACCUM, BATCH, T)):
            (model(ids, labels=ids).loss / ACCUM).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    print(json.dumps(ACCUM * BATCH * T / statistics.median(times[1:])))


def compare(args: argparse.Namespace, folder: Path) -> None:
    import tokenizers

    words = ["<|endoftext|>", *map(str, range(1, VOCAB))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "pretrain_corpus.txt").write_text(" ".join(random.Random(0).choices(words[1:], k=10_000)))
    data = "--data-dir", folder, "--tokenizer", folder, "--out", folder / "run", "--overwrite", "--no-pretrained-init"
    sizes = "--batch-size", BATCH, "--seq-len", T, "--grad-accum", ACCUM, "--max-steps", STEPS, "--log-every", 1
    rounds = []
    for _ in range(args.rounds):
        theirs, ours = python(__file__), script("riemann", *data, *sizes, *args.common)
        rate = statistics.median(logged(folder / "run", "tokens_s")[1:])
        rounds.append((rate, theirs.json, ours.peak_gib, theirs.peak_gib))
    report("riemann stage 0, tokens/s", rounds)
    share = statistics.median(rate for rate, *_ in rounds) * FLOPS / 1e9 / args.gflops
    print(f"riemann stage 0: {share:.0%} of the matrix-product rate")


if __name__ == "__main__":
    peer()
