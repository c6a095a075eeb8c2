"""At one and at ten times the data: the seconds to prepare it, and the peak memory of a few training steps.

python benchmarks/scaling.py FOLDER_OF_PUBLIC_DATA
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tabulm.wikitables import unpack
from timing import script


def write_data(name: str, times: int, data: Path, folder: Path) -> tuple[list[object], str]:
    """The script's flags for that much data, and the amount in words."""
    if name in ("chargclm", "riemann"):
        copies, novel = times * (3 if name == "chargclm" else 1), (data / "text/war_and_peace.txt").read_bytes()
        with (folder / "book.txt").open("wb") as file:
            file.writelines([novel[3:]] * copies)  # without its BOM
        flags = ["--data"] if name == "chargclm" else ["--tokenizer", "gpt2", "--seq-len", 16, "--data-dir"]
        return [*flags, folder / "book.txt"], f"{copies * len(novel) / 1e6:.0f} MB"
    if name == "armt":
        for language in ("ja", "en"):
            (folder / language).write_bytes((data / f"enja/tanaka/train.{language}").read_bytes() * times)
        return ["--data", folder / "data", "--eval-n", 1], f"{50_000 * times:,} pairs"
    if name == "voxcpm":
        rows = map(json.loads, (data / "speech/digits/train.jsonl").read_text().splitlines()[: 90 * times])
        lines = (json.dumps(row | {"audio": str(data / "speech/digits" / row["audio"])}) for row in rows)
        (folder / "clips.jsonl").write_text("\n".join(lines))
        return ["--train_manifest", folder / "clips.jsonl"], f"{90 * times} clips"
    unpack(data / "tables/wikitablequestions", folder)
    for path in sorted((folder / "train").iterdir())[160 * times :]:
        path.unlink()
    return ["--csv-dir", folder / "train"], f"{160 * times:,} tables"


for name in sys.argv[2:] or ("chargclm", "riemann", "armt", "voxcpm", "tabulm"):
    for times in (1, 10):
        folder = Path(tempfile.mkdtemp())
        flags, amount = write_data(name, times, Path(sys.argv[1]).resolve(), folder)
        flags += ["--demo", "--overwrite", "--stop-at", 3, "--out", folder / "run", "--cache-dir", folder / "cache"]
        first = script(name, *flags, *["--prepare", f"a={folder}/ja,{folder}/en"] * (name == "armt"))
        seconds = first.seconds  # ARMT prepares in a process of its own; the others between the lock and the last cache
        if name != "armt":
            built = max(path.stat().st_mtime for path in folder.glob("cache/*/.cache.json"))
            seconds = built - (folder / "run" / ".lock").stat().st_mtime
        second = script(name, *flags)
        print(f"{name}, {amount}: prepared in {seconds:.1f} s; training peaks at {second.peak_gib:.2f} GiB", flush=True)
        shutil.rmtree(folder)
