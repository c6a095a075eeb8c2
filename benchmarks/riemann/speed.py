"""Stage 0 beside transformers' GPT-2 and Adafactor, with dropout 0.1, on made-up text."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import made_up
from timing import our_speed, python, report, speed

VOCAB = 50257


def peer(allocator: str, steps: int, flags: list[str]) -> Iterator[int]:
    import torch
    import transformers

    import train_riemann as script

    if allocator == "stock":
        script.common.tune_allocator = lambda: None
    cfg = script.parse_args(flags)
    device = script.Device(cfg)
    config = transformers.GPT2Config(**script.gpt2_config(cfg, eos=0), use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    optimizer = transformers.Adafactor(torch.nn.Module.to(model, device.torch).parameters(), warmup_init=True)
    device.compile([*model.transformer.h, model.lm_head])
    for _ in range(steps):
        step_ids = torch.randint(VOCAB, (cfg.grad_accum, cfg.batch_size, cfg.seq_len), device=device.torch)
        for ids in step_ids:
            with device.autocast():
                loss = model(ids, labels=ids).loss
            (loss / cfg.grad_accum).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield step_ids.numel()


def measure(args: argparse.Namespace, folder: Path, sizes: tuple[int, int, int], warm_up: int, steps: int) -> None:
    accum, B, T = sizes
    stage, C, layers = ("tiny0", 64, 2) if args.rehearse else ("stage0", 768, 12)
    made_up.write_tokenizer(folder, VOCAB)
    (folder / "pretrain_corpus.txt").write_text(" ".join(made_up.sentences(steps * accum * B * T // 10, VOCAB)))
    flags = ["--data-dir", folder, "--tokenizer", folder, "--out", folder / "run", "--stage", stage, *args.common]
    flags += ["--no-pretrained-init", "--no-cpu-accel", "--grad-accum", accum, "--batch-size", B, "--seq-len", T]
    ours, theirs = [], dict[str, list]({"stock": []} if args.made_up else {"stock": [], "our": []})
    for _ in range(args.rounds):
        ours.append(our_speed("riemann", flags, warm_up, steps))
        for allocator, speeds in theirs.items():
            speeds.append(speed(python(__file__, allocator, steps, *flags), warm_up))
    flops = 6 * (12 * layers * C * C + VOCAB * C + layers * T * C)  # a token's; attention counts its causal half
    for allocator, speeds in theirs.items():
        title = f"riemann {stage}, {accum} x {B} x {T}, the peer with {allocator} allocator settings, tokens/s"
        report(args, title, ours, speeds, flops)


def compare(args: argparse.Namespace, folder: Path) -> None:
    measure(args, folder, (4, 2, 256), warm_up=1, steps=3)


def compare_made_up(args: argparse.Namespace, folder: Path) -> None:
    if args.rehearse:
        return measure(args, folder, (2, 1, 8), warm_up=1, steps=2)
    measure(args, folder, (8, 16, 1024), warm_up=3, steps=13)


if __name__ == "__main__":
    from steps import time_peer

    time_peer(peer(sys.argv[1], int(sys.argv[2]), sys.argv[3:]))
