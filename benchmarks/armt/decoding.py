"""A trained run's decoding beside transformers' `generate` on a BART of its size.

The BART has random weights, so each of its sentences is made to end at the length that ours gave it. It gets batches of
like length, of the size that serves it best: one at a time, and then in threads, as ours does.
Times run from source ids to target ids, the encoder included.
"""

import argparse
import functools
import json
import math
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from timing import Speed, python, report

PEER_BATCHES = (32, 64, 128)


def rate(work: Callable[[], object], sentences: int) -> float:
    return sentences / min(timeit.repeat(work, number=1, repeat=3))


def sorted_sources(cfg: argparse.Namespace, source: Any, target: Any) -> list[list[int]]:
    return sorted(source.encode(cfg.translate.read_text().splitlines(), target.vocab["join_cjk"]), key=len)


def ours(mode: str, lengths_file: Path, flags: list[str]) -> float:
    """Sentences a second; or the FLOPs of a sentence, and the lengths for the peer."""
    import torch
    from steps import Steps

    import train_armt as script

    device = script.Device(cfg := script.parse_args(flags))
    trained = script.TrainedModel(cfg, cfg.out)
    model, source, target = trained.model, trained.source, trained.target
    srcs = sorted_sources(cfg, source, target)
    work = functools.partial(script.search_all, model, srcs, source, target, device, cfg.beam)
    if mode == "time":
        return rate(work, len(srcs))
    torch.set_num_threads(1)  # the counter sees only its own thread
    with Steps() as steps:
        lengths_file.write_text(json.dumps([sum(i != script.PAD for i in ids) for ids in work()]))
    return steps.flops / len(srcs)


def peer(mode: str, lengths_file: Path, flags: list[str]) -> float:
    import torch

    import train_armt as script

    device = script.Device(cfg := script.parse_args(flags))
    trained = script.TrainedModel(cfg, cfg.out)
    cfg, source, target = trained.cfg, trained.source, trained.target
    srcs, wanted = sorted_sources(cfg, source, target), json.loads(lengths_file.read_text())
    bart, cores = equal_bart(cfg, source.config, len(target.ids)), torch.get_num_threads()
    workers = math.gcd(cores, 4) if mode == "threads" else 1

    def generate(rows: slice) -> None:
        ends = torch.tensor(lengths := wanted[rows]).repeat_interleave(cfg.beam)

        def end_on_time(ids: Any, scores: Any) -> Any:
            scores[:, script.EOS] = torch.where(ids.shape[1] + 1 >= ends, 1e4, -math.inf)
            return scores

        batch = script.collate(srcs[rows], [[script.BOS]] * len(lengths), source, target, device)
        options = dict(num_beams=cfg.beam, max_length=max(lengths), early_stopping=True)
        inputs = dict(input_ids=batch.src_BS % len(target.ids), attention_mask=batch.mask_BS)
        with device.autocast():
            found = bart.generate(**inputs, **options, logits_processor=[end_on_time])
        if (found != script.PAD).sum(1).tolist() != lengths:
            sys.exit("the peer's sentences have other lengths than ours")

    def work(size: int) -> None:
        batches = [slice(first, first + size) for first in reversed(range(0, len(srcs), size))]
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,)) as pool:
            list((pool.map if workers > 1 else map)(generate, batches))

    generate(slice(128))  # to warm up
    best = min(PEER_BATCHES, key=lambda size: timeit.timeit(lambda: work(size), number=1))
    return rate(lambda: work(best), len(srcs))


def equal_bart(cfg: argparse.Namespace, encoder: Any, vocab: int) -> Any:
    """It lacks only the bridge and the fusion. Its MLP has two matrices for a SwiGLU's three, so it is wider."""
    import transformers

    C = encoder.hidden_size
    config: Any = transformers.AutoConfig.for_model(
        "bart", vocab_size=vocab, d_model=C, encoder_layers=encoder.num_hidden_layers, decoder_layers=cfg.dec_layers,
        encoder_ffn_dim=encoder.intermediate_size, decoder_ffn_dim=3 * cfg.ffn // 2,
        encoder_attention_heads=encoder.num_attention_heads, decoder_attention_heads=C // 64,
        decoder_start_token_id=1, bos_token_id=1, eos_token_id=2, pad_token_id=3, forced_eos_token_id=None,
        normalize_before=False,  # CTranslate2 reads this when it converts the model
    )  # fmt: skip
    model = transformers.BartForConditionalGeneration(config).eval()
    model.final_logits_bias[0, :4] = -1e3  # it never picks a special token by chance
    return model


def measure(args: argparse.Namespace, folder: Path, out: Path, text: Path) -> None:
    for beam in (1, 4):
        flags = folder / "lengths.json", "--out", out, "--translate", text, "--beam", beam, *args.common
        flops = python(__file__, "count", *flags).json
        speeds: dict[str, list[Speed]] = {"time": [], "plain": [], "threads": []}
        for mode in [*speeds] * args.rounds:
            result = python(__file__, mode, *flags)
            speeds[mode].append(Speed(result.json, result.peak_gib))
        for mode, title in (("plain", ""), ("threads", ", the peer in threads")):
            report(args, f"armt decoding, beam {beam}{title}, sentences/s", speeds["time"], speeds[mode], flops)


if __name__ == "__main__":
    print((ours if sys.argv[1] in ("time", "count") else peer)(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
