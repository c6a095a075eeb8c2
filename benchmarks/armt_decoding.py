"""A trained run's decoding beside transformers' `generate` on a BART of its size.

The BART has random weights, so each of its sentences is made to end at the length that ours gave it. It gets batches of
like length, of the size that serves it best. Times run from source ids to target ids, the encoder included.
"""

import argparse
import json
import math
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import Speed, python, report

PEER_BATCHES = (32, 64, 128)


def decode(side: str, lengths_file: Path, flags: list[str]) -> None:
    import torch
    from steps import Steps

    import train_armt as script

    cfg = script.parse_args(flags)
    device = script.Device(cfg)
    model, source, target = script.open_model(cfg, device)
    srcs = sorted(source.encode(cfg.translate.read_text().splitlines(), target.vocab["join_cjk"]), key=len)

    def ours() -> list[int]:
        found = script.search_all(model, srcs, source, target, device, cfg.beam)
        return [sum(i != script.PAD for i in ids) for ids in found]

    def theirs(first: int, size: int) -> None:
        lengths = wanted[first : first + size]
        ends = torch.tensor(lengths).repeat_interleave(cfg.beam)

        def end_on_time(ids: Any, scores: Any) -> Any:
            scores[:, script.EOS] = torch.where(ids.shape[1] + 1 >= ends, 1e4, -math.inf)
            return scores

        batch = script.collate(srcs[first : first + size], [[script.BOS]] * len(lengths), source, target, device)
        options = dict(num_beams=cfg.beam, max_length=max(lengths), early_stopping=True)
        inputs = dict(input_ids=batch.src_BS % len(target.ids), attention_mask=batch.mask_BS)
        with device.autocast():
            found = bart.generate(**inputs, **options, logits_processor=[end_on_time])
        if (found != script.PAD).sum(1).tolist() != lengths:
            sys.exit("the peer's sentences have other lengths than ours")

    def rate(work: Callable[[], object]) -> float:
        return len(srcs) / min(timeit.repeat(work, number=1, repeat=3))

    if side == "count":
        torch.set_num_threads(1)  # the counter sees only its own thread
        with Steps() as steps:
            lengths_file.write_text(json.dumps(ours()))
        print(steps.flops / len(srcs))
    elif side == "ours":
        print(rate(ours))
    else:
        bart, wanted = equal_bart(cfg, source.config, len(target.ids)), json.loads(lengths_file.read_text())

        def in_batches(size: int) -> Callable[[], object]:
            return lambda: [theirs(first, size) for first in range(0, len(srcs), size)]

        print(rate(min(map(in_batches, PEER_BATCHES), key=lambda work: timeit.timeit(work, number=1))))


def equal_bart(cfg: argparse.Namespace, encoder: Any, vocab: int) -> Any:
    """It lacks only the bridge and the fusion. Its MLP has two matrices for a SwiGLU's three, so it is wider."""
    import transformers

    C = encoder.hidden_size
    config: Any = transformers.AutoConfig.for_model(
        "bart", vocab_size=vocab, d_model=C, encoder_layers=encoder.num_hidden_layers, decoder_layers=cfg.dec_layers,
        encoder_ffn_dim=encoder.intermediate_size, decoder_ffn_dim=3 * cfg.ffn // 2,
        encoder_attention_heads=encoder.num_attention_heads, decoder_attention_heads=C // 64,
        decoder_start_token_id=1, bos_token_id=1, eos_token_id=2, pad_token_id=3, forced_eos_token_id=None,
    )  # fmt: skip
    model = transformers.BartForConditionalGeneration(config).eval()
    model.final_logits_bias[0, :4] = -1e3  # it never picks a special token by chance
    return model


def measure(args: argparse.Namespace, folder: Path, out: Path, text: Path) -> None:
    for beam in (1, 4):
        flags = folder / "lengths.json", "--out", out, "--translate", text, "--beam", beam, *args.common
        flops, ours, theirs = python(__file__, "count", *flags).json, list[Speed](), list[Speed]()
        for side, speeds in [("ours", ours), ("peer", theirs)] * args.rounds:
            result = python(__file__, side, *flags)
            speeds.append(Speed(result.json, result.peak_gib))
        report(args, f"armt decoding, beam {beam}, sentences/s", ours, theirs, flops)


if __name__ == "__main__":
    decode(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
