"""ARMT's training steps beside the plain loop's, on the same batches."""

import argparse
import sys
from collections.abc import Iterator, Sequence

from timing import our_flops, our_speed, python, report, speed


def peer(steps: int, flags: list[str]) -> Iterator[int]:
    import torch

    import train_armt as script
    from armt.plain import plain_loss

    cfg = script.parse_args(flags)
    device, source = script.Device(cfg), script.SourceSide(cfg, None)
    target, (corpora, weights) = script.open_target(cfg, source), script.open_corpora(cfg, source, [])
    encoder = script.pretrained_encoder(cfg.encoder, source.config)
    model = script.ARMT(cfg, encoder, len(target.ids)).to(device.torch).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, betas=(0.9, 0.98), fused=True)
    sampler = script.Sampler(corpora, weights, cfg.seed, cfg.max_tokens, cfg.pool)
    for step in range(steps):
        batch = script.fetch_batch(next(sampler), corpora, source, target, device, frozen=False)
        with device.autocast():
            loss, nll = plain_loss(model, batch, cfg.smoothing, frozen=step < cfg.stage_a)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.clip)
        optimizer.step()
        optimizer.zero_grad()
        nll.item()
        yield len(batch.scored_N)


def measure(args: argparse.Namespace, title: str, flags: Sequence[object], warm_up: int, steps: int) -> None:
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(our_speed("armt", flags, warm_up, steps))
        theirs.append(speed(python(__file__, steps, *flags), warm_up))
    report(args, f"armt {title}, target tokens/s", ours, theirs, our_flops("armt", flags, 0, min(steps, 6)))


if __name__ == "__main__":
    from steps import time_peer

    time_peer(peer(int(sys.argv[1]), sys.argv[2:]))
