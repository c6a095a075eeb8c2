"""CTranslate2 as a black box, run by the Python of its own environment. Prints its sentences a second."""

import functools
import json
import os
import sys
import timeit
from pathlib import Path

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


def main(folder: Path) -> None:
    vocab = json.loads((folder / "bart" / "config.json").read_text())["vocab_size"]
    if not (folder / "converted").exists():
        convert(folder, vocab)
    job = json.loads((folder / "job.json").read_text())
    sources = [[str(i % vocab) for i in ids] for ids in job["sources"]]
    prefixes = [["4"] * length for length in job["lengths"]]  # a prefix is decoded one position at a time
    cores = os.cpu_count() or 1
    rates = {}
    for kind in ("float32", "int8"):
        settings = []
        for workers, rows in ((cores, 32), (cores, 64), (cores, 128), (1, 128)):
            threads = dict(inter_threads=workers, intra_threads=cores // workers)
            translator = ctranslate2.Translator(str(folder / "converted"), compute_type=kind, **threads)
            options = dict(target_prefix=prefixes, beam_size=job["beam"], max_batch_size=rows, min_decoding_length=0)
            settings.append(functools.partial(translator.translate_batch, sources, **options))
        best = min(settings, key=lambda translate: timeit.timeit(translate, number=1))
        assert [len(result.hypotheses[0]) for result in best()] == job["lengths"]
        rates[kind] = len(sources) / min(timeit.repeat(best, number=1, repeat=3))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
