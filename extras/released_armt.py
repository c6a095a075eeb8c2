"""Names that train_armt.py has released and no longer uses. They are still imported from the script."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

import common

if TYPE_CHECKING:
    import train_armt as script
else:
    script = common._import_own("train_armt")

SENTENCE_END = re.compile(r"""[。！？]+[」』）”]*\s*|(?<!\b[A-Z])(?<!Mr|Ms|Dr|St)(?<!Mrs)[.!?…؟।]+["'”’)]*\s+""")

suit_cpu = script.accelerate


class CpuDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def open_model(cfg: common.Config, device: common.Device) -> tuple[script.ARMT, script.SourceSide, script.TargetSide]:
    trained = script.TrainedModel(cfg, common.model_path(cfg))
    vars(cfg).update(vars(trained.cfg))
    return trained.model.to(device.torch), trained.source, trained.target


def in_chunks(items: Iterable[common.Item]) -> Iterator[list[common.Item]]:
    items = iter(items)
    while chunk := list(itertools.islice(items, script.CHUNK)):
        yield chunk


def in_chunks_of_text(pairs: Iterable[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    """Chunks of about 200,000 characters. A tokenizer needs over 100 bytes for each, so this bounds its memory."""
    chunk = []
    size = 0
    for pair in pairs:
        chunk.append(pair)
        size += len(pair[0]) + len(pair[1]) + 10
        if size > 200_000:
            yield chunk
            chunk = []
            size = 0
    yield chunk


def translate(cfg: common.Config, device: common.Device, lines: list[str]) -> list[str]:
    trained = script.TrainedModel(cfg, common.model_path(cfg))
    translations = trained.translate(lines)
    trained.report()
    return translations


def write_corpus(
    aside: Path, name: str, pairs: Iterator[script.EncodedPair], stride: int, held_out: Collection[tuple[int, ...]] = ()
) -> list[common.Json]:
    """Write one source's files. Pairs whose source is `held_out`, and one in every `stride`, are returned instead."""
    rows = []

    def kept() -> Iterator[script.EncodedPair]:
        for number, (src, tgt, text) in enumerate(pairs):
            if tuple(src) in held_out or (stride and number % stride == 1):
                rows.append({"src": src, "reference": text, "held_out_of": name})
            else:
                yield src, tgt, text

    script._write_corpus(aside, name, kept(), ())
    return rows


def open_run(cfg: common.Config, path: Path) -> tuple[common.Json, script.SourceSide, script.TargetSide]:
    """The checkpoint and tokenizers of a run to start from. Its sizes become those of `cfg`."""
    file, saved = script.read_checkpoint(path)
    script.resolve_settings(cfg, saved)
    return saved, *script.saved_tokenizers(cfg, file.parent)


def describe(cfg: common.Config, model: script.ARMT, data: script.Data) -> None:
    sizes = "{params_total:,} parameters, {params_encoder:,} in the encoder; pairs: {sources}"
    common.note(f"{sizes.format(**script.count_sizes(model, data))}, and {len(data.dev):,} in dev")
    common.note(f"effective batch: {cfg.accum * common.WORLD} x at most {cfg.max_tokens:,} padded tokens")
