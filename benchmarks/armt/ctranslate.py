"""A trained run's decoding beside CTranslate2's, on a BART of its size; and what --int8 costs in chrF.

    ./run benchmarks/one.py armt/ctranslate RUN TEST.SRC TEST.TGT CT2/bin/python [ROUNDS]

CTranslate2 takes the best of four settings of threads and batch size. Its BART has random weights, so each output is
forced to the length of ours. In beam search, that still spares it the beams that end after the best one.
Times run from source ids to target ids, and each is the best of three.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

from timing import ROOT, python, spread

PEER = ROOT / "benchmarks" / "armt" / "ctranslate_peer.py"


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
    model.final_logits_bias[0, config.eos_token_id] = 1e3  # and it ends as soon as it is free to
    return model


def ours(run: str, sources: str, references: str, folder: str) -> list[dict[str, Any]]:
    """Each job's speed and chrF. The jobs are also written into the folder, for the baseline."""
    import sacrebleu

    import train_armt as script

    jobs = []
    for kind in ("float32", "int8"):
        cfg = script.parse_args(["--translate", sources, "--precision", "fp32", f"--int8={kind == 'int8'}"])
        script.Device(cfg)
        trained = script.TrainedModel(cfg, Path(run))
        if not Path(folder, "bart").exists():
            equal_bart(trained.cfg, trained.source.config, len(trained.target.ids)).save_pretrained(f"{folder}/bart")
        srcs = trained.encode(Path(sources).read_text().splitlines())
        for beam in (1, 4):
            work = functools.partial(script.search_all, trained, srcs, beam)
            found = work()
            texts = list(map(trained.target.decode, found))
            chrf = sacrebleu.CHRF().corpus_score(texts, [Path(references).read_text().splitlines()]).score
            lengths = [sum(i > script.PAD for i in ids) for ids in found]
            speed = len(srcs) / min(timeit.repeat(work, number=1, repeat=3))
            jobs.append(dict(kind=kind, beam=beam, sources=srcs, lengths=lengths, chrf=chrf, speed=speed))
    Path(folder, "jobs.json").write_text(json.dumps(jobs))
    return jobs


def main(run: str, sources: str, references: str, peer_python: str, rounds: str = "3") -> None:
    our_speeds = []
    their_speeds = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(int(rounds)):
            jobs = python(__file__, "ours", run, sources, references, folder).json
            our_speeds.append([job["speed"] for job in jobs])
            their_speeds.append(python(PEER, folder, executable=peer_python).json)
    for i, job in enumerate(jobs):
        pairs = [(own[i], theirs[i]) for own, theirs in zip(our_speeds, their_speeds, strict=True)]
        own, theirs = map(statistics.median, zip(*pairs, strict=True))
        speeds = f"ARMT {own:.0f} sentences/s, CTranslate2 {theirs:.0f}; ratio {spread([a / b for a, b in pairs])}"
        print(f"{job['kind']}, beam {job['beam']}: {speeds}; ARMT's chrF {job['chrf']:.1f}")


if __name__ == "__main__":
    if sys.argv[1] == "ours":
        print(json.dumps(ours(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
