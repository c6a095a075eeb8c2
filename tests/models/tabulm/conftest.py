from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script

SMALL = (
    "--csv-dir tables --morpho-dim 8 --morpho-tr-nhead 2 --morpho-tr-nlayers 2 --morpho-tr-dim-feedforward 16 "
    "--stem-dim 8 --seq-tr-nhead 2 --seq-tr-nlayers 2 --seq-tr-dim-feedforward 16 --max-seq-len 128 --val-frac 0 "
    "--morpho-tr-dropout 0 --seq-tr-dropout 0"
)


@pytest.fixture
def small():
    """The flags of a small model, and five tables of different lengths for it."""
    rows = ["Akarere,Umubare w'Abaturage,Itariki,Ibikorwa"]
    for n in range(5):
        rows += [
            f"{place}{n},{n * 37}.5,2020-0{n + 1}-11,{'barahinga ibigori' if n % 2 else ''}"
            for place in ("Huye", "Nyanza")
        ]
        common.write(Path(f"tables/{n}.csv"), "\n".join(rows).encode())
    return SMALL


@pytest.fixture
def corpus_for(small):
    def make(flags=""):
        cfg = script.parse_args(kit.words(small, flags))
        return cfg, script.encode_tables(cfg, None)

    return make


@pytest.fixture
def table():
    """Reads text as a table."""

    def read(text, flags=""):
        Path("t.csv").write_text(text, encoding="utf-8")
        return script.read_table(Path("t.csv"), script.parse_args(flags.split()))

    return read
