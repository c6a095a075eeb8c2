"""A trained run's decoding beside CTranslate2's, on a BART of its size; and what --int8 costs in chrF.

    ./run benchmarks/one.py armt/ctranslate RUN TEST.SRC TEST.TGT CT2/bin/python [ROUNDS]

CTranslate2 takes the best of four settings of threads and batch size. Its BART has random weights, so each output is
forced to the length of ours. In beam search, that still spares it the beams that end after the best one.
Times run from source ids to target ids.
"""

import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from timing import ROOT, python, spread

from armt import decoding

PEER = ROOT / "benchmarks" / "armt" / "ctranslate_peer.py"


def ours(run: str, sources: str, references: str, folder: str, beam: str, precision: str) -> dict[str, float]:
    import sacrebleu

    import train_armt as script

    flags = ["--out", run, "--translate", sources, "--precision", "fp32", f"--int8={precision == 'int8'}"]
    script.Device(cfg := script.parse_args(flags))
    trained = script.TrainedModel(cfg, Path(run))
    if not Path(folder, "bart").exists():
        bart = decoding.equal_bart(trained.cfg, trained.source.config, len(trained.target.ids))
        bart.final_logits_bias[0, script.EOS] = 1e3  # it ends as soon as it is free to
        bart.save_pretrained(f"{folder}/bart")
    lines = Path(sources).read_text().splitlines()
    texts = trained.translate(lines, int(beam))
    srcs = trained.encode(lines)
    parts = trained.model, srcs, trained.source, trained.target, trained.device, int(beam)
    work = functools.partial(script.search_all, *parts)
    lengths = [sum(i > script.PAD for i in ids) for ids in work()]
    Path(folder, "job.json").write_text(json.dumps({"sources": srcs, "lengths": lengths, "beam": int(beam)}))
    chrf = sacrebleu.CHRF().corpus_score(texts, [Path(references).read_text().splitlines()]).score
    return {"rate": decoding.rate(work, len(srcs)), "chrf": chrf}


def main(run: str, sources: str, references: str, peer_python: str, rounds: str = "2") -> None:
    with tempfile.TemporaryDirectory() as folder:
        for beam in (1, 4):
            results = []
            for _ in range(int(rounds)):
                own = {kind: python(__file__, "ours", run, sources, references, folder, beam, kind).json
                       for kind in ("float32", "int8")}  # fmt: skip
                results.append((own, python(PEER, folder, executable=peer_python).json))
            for kind in own:
                rates = [(own[kind]["rate"], peer[kind]) for own, peer in results]
                our_rate, their_rate = map(statistics.median, zip(*rates, strict=True))
                line = f"beam {beam}: our {kind} {our_rate:.0f} sentences/s, chrF {own[kind]['chrf']:.1f}; "
                print(f"{line}its {kind} {their_rate:.0f}; ratio {spread([a / b for a, b in rates])}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "ours":
        print(json.dumps(ours(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
