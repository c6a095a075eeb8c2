"""Names that train_tabulm.py has released and no longer uses. They are still imported from the script."""

import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

import common

from .released_tabulm_questions import *  # noqa: F403

if TYPE_CHECKING:
    import train_tabulm as script
else:
    script = common._import_own("train_tabulm")

deal = script.micro_batches
dropout = script.fast_dropout
SLAB = 1 << 21  # has no effect


def accelerate(model: script.TabuLM) -> None:
    """Every layer now starts with these."""
    for layer in model.modules():
        if isinstance(layer, script.Layer):
            layer.dropout_fn = script.fast_dropout
            layer.attention_fn = script.unfused_attention


def write_new(path: Path, text: str, encoding: str = "utf-8") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding=encoding, newline="") as file:
        file.write(text)


def read_differently(cfg: common.Config) -> bool:
    """Whether an earlier READER may have read these tables otherwise. It knew only plain numbers and plain files."""
    for table in script.read_tables(script.table_files(cfg.csv_dir, cfg.glob), cfg):
        path = Path(table.facts["file"])
        if path.suffix.lower() == ".gz" or not str(table.facts["encoding"]).startswith("utf"):
            return True
        lines, delimiter = script.read_rows(path, table.facts["encoding"], cfg)
        is_trimmed = lines[0][1] != table.facts["header"] or re.match(script.SOURCE_NOTE, "".join(lines[-1][1]))
        has_rule = any(any(cells) and script.is_rule(cells) for _, cells in lines)
        if is_trimmed or has_rule or (delimiter == "\t" and b'"' in path.read_bytes()):
            return True
        for cell in itertools.chain(*table.rows[1:]):
            is_marked = (cell.value is not None) != bool(script.NUMBER.fullmatch(script.normalise(cell.text)))
            is_escaped_or_date = re.match(r"'[-+=@]|\d\d?[-/.]\d\d?[-/.]", cell.text)
            looks_like_year = cell.type == script.NUMERIC and re.fullmatch(script.YEAR, cell.plain)
            if is_marked or is_escaped_or_date or looks_like_year:
                return True
    return False
