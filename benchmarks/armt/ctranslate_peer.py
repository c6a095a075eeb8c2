"""CTranslate2 as a black box, run by the Python of its own environment. Prints each job's sentences a second."""

import functools
import json
import os
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2


def convert(folder: Path, vocab: int) -> None:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocab)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="0", bos_token="1", eos_token="2"
    )
    tokenizer.save_pretrained(folder / "bart")
    ctranslate2.converters.TransformersConverter(str(folder / "bart")).convert(str(folder / "converted"))


def make_work(folder: Path, job: dict[str, Any], vocab: int, workers: int, threads: int, rows: int) -> Callable:
    sources = [[str(i % vocab) for i in ids] for ids in job["sources"]]
    prefixes = [["4"] * length for length in job["lengths"]]  # a prefix is decoded one position at a time
    model = str(folder / "converted")
    translator = ctranslate2.Translator(model, compute_type=job["kind"], inter_threads=workers, intra_threads=threads)
    options = dict(target_prefix=prefixes, beam_size=job["beam"], max_batch_size=rows, min_decoding_length=0)
    return functools.partial(translator.translate_batch, sources, **options)


def speed(folder: Path, job: dict[str, Any], vocab: int) -> float:
    chosen = folder / f"{job['kind']}-{job['beam']}.json"  # the first round's best setting serves the later ones
    if not chosen.exists():
        cores = int(os.getenv("OMP_NUM_THREADS") or os.cpu_count() or 1)
        settings = [(cores, 1, 32), (cores, 1, 64), (cores, 1, 128), (1, cores, 128)]
        best = min(settings, key=lambda setting: timeit.timeit(make_work(folder, job, vocab, *setting), number=1))
        chosen.write_text(json.dumps(best))
    work = make_work(folder, job, vocab, *json.loads(chosen.read_text()))
    assert [len(result.hypotheses[0]) for result in work()] == job["lengths"]
    return len(job["sources"]) / min(timeit.repeat(work, number=1, repeat=3))


def main(folder: Path) -> None:
    vocab = json.loads((folder / "bart" / "config.json").read_text())["vocab_size"]
    if not (folder / "converted").exists():
        convert(folder, vocab)
    print(json.dumps([speed(folder, job, vocab) for job in json.loads((folder / "jobs.json").read_text())]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
