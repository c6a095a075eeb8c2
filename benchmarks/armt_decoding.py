"""A trained run's decoding beside transformers' `generate` on a BART of its size.

The BART has random weights, so each of its sentences is made to end at the length that ours gave it. Both sides get the
same batches, sorted by length. Times run from source ids to target ids, the encoder included.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import Speed, python, report

BATCH = 128


def decode(side: str, lengths_file: Path, flags: list[str]) -> None:
    import torch

    import train_armt as script

    cfg = script.parse_args(flags)
    device = script.Device(cfg)
    model, source, target = script.open_model(cfg, device)
    srcs = sorted(source.encode(cfg.translate.read_text().splitlines(), target.vocab["join_cjk"]), key=len)
    groups = [srcs[first : first + BATCH] for first in range(0, len(srcs), BATCH)]
    batches = [script.collate(group, [[script.BOS]] * len(group), source, target, device) for group in groups]

    def ours() -> Iterator[list[int]]:
        for batch in batches:
            found = script.search(model, *model.memories(batch), target, cfg.beam)
            yield [sum(i != script.PAD for i in ids) for ids in found]

    def theirs() -> Iterator[list[int]]:
        for batch, lengths in zip(batches, json.loads(lengths_file.read_text()), strict=True):
            ends = torch.tensor(lengths).repeat_interleave(cfg.beam)

            def end_on_time(ids: Any, scores: Any, ends: Any = ends) -> Any:
                scores[:, script.EOS] = torch.where(ids.shape[1] + 1 >= ends, 1e4, -math.inf)
                return scores

            options = dict(num_beams=cfg.beam, max_length=max(lengths), early_stopping=True)
            inputs = dict(input_ids=batch.src_BS % len(target.ids), attention_mask=batch.mask_BS)
            found = bart.generate(**inputs, **options, logits_processor=[end_on_time])
            yield (found != script.PAD).sum(1).tolist()

    bart: Any = equal_bart(cfg, source.config, len(target.ids)) if side == "peer" else model
    times = []
    with torch.no_grad(), device.autocast():
        for _ in range(3):
            began, lengths = time.perf_counter(), list(theirs() if side == "peer" else ours())
            times.append(time.perf_counter() - began)
    if side == "ours":
        lengths_file.write_text(json.dumps(lengths))
    elif lengths != json.loads(lengths_file.read_text()):
        sys.exit("the peer's sentences have other lengths than ours")
    print(len(srcs) / min(times))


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
        speeds: dict[str, list[Speed]] = {"ours": [], "peer": []}
        for side in [*speeds] * args.rounds:
            result = python(__file__, side, *flags)
            speeds[side].append(Speed(result.json, result.peak_gib))
        report(args, f"armt decoding, beam {beam}, sentences/s", *speeds.values())  # type: ignore[arg-type]


if __name__ == "__main__":
    decode(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
