"""Released names of train_chargclm.py that it no longer uses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import common
from common import Config, Json

if TYPE_CHECKING:
    import train_chargclm as script
else:
    script = common._import_own("train_chargclm")


def text_files(cfg: Config) -> list[Path]:
    return script.list_files(cfg, script.data_path(cfg))


def encode_texts(cfg: Config, files: list[Path], chars: str, tally: Counter[str]) -> Iterator[np.ndarray]:
    """The ids of all the documents, piece by piece."""
    for text in script.read_documents(cfg, files):
        yield script.encode(text, chars, tally)


def load_corpus(cfg: Config, chars: str | None, tolerant: bool = False) -> tuple[np.ndarray, Json]:
    ids, facts = script.encode_files(cfg, script.data_path(cfg), chars, tolerant)
    if 0 < cfg.data_pct < 1:
        ids = ids[: max(cfg.context + 1, int(len(ids) * cfg.data_pct))]
    return ids, facts


def join_short(texts: Iterable[str]) -> Iterator[str]:
    """The texts joined into pieces of about a million characters, which are faster to encode."""
    pending: list[str] = []
    size = 0
    for text in texts:
        pending.append(text)
        size += len(text)
        if size > 1 << 20:
            yield "".join(pending)
            pending = []
            size = 0
    yield "".join(pending)


def read_differently(cfg: Config, facts: Json) -> bool:
    """Whether the first release may have encoded this corpus otherwise."""
    if facts["tally"].get("folded") or facts["tally"].get("dropped"):
        return True
    return any(
        path.suffix.lower() in (".gz", *script.RECORD_SUFFIXES) or not common.detect_encoding(path).startswith("utf")
        for path in text_files(cfg)
    )
