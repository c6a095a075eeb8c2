from pathlib import Path

import kit
import pytest

import common
import train_tabulm as script
from extras.questions.answering import Answerer
from extras.questions.tables import with_reader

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
def reader():
    return script.Tables(script.parse_args(["--csv-dir", "tables"]))


@pytest.fixture
def table(reader):
    """Reads text as a table."""

    def read(text, name="t.csv"):
        Path(name).write_text(text, encoding="utf-8")
        return with_reader(reader.read(Path(name)), reader)

    return read


@pytest.fixture
def answerer():
    """Opens the tuned model of a run or an export, as the script does."""

    def open_tuned(out):
        cfg = script.parse_args(["--device", "cpu"])
        file = common.find_model(Path(out, "qa") if Path(out, "qa").exists() else Path(out), "tabulm_qa.pt")
        return Answerer(cfg, file, script.Tables(cfg), script.Encoder, kit.device())

    return open_tuned
