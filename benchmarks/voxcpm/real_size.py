"""A random model of VoxCPM-0.5B's size: LoRA and full steps on LJ Speech, a stop, a resume, and speech.

./run benchmarks/one.py voxcpm/real_size CONFIG.json MANIFEST.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import logged, python, script

from voxcpm.speed import random_checkpoint


def main(config: str, manifest: str, folder: Path) -> None:
    python(__file__, config, manifest, folder / "base")  # in a child, whose memory is then not counted as ours
    data = "--pretrained_path", folder / "base", "--train_manifest", manifest, "--cache-dir", folder / "cache"
    for preset in ("lora", "full"):
        flags = (
            *data,
            "--out",
            folder / preset,
            *f"--preset {preset} --val-frac 0 --batch_size 1 --steps 3 --log-every 1".split(),
        )
        runs = script("voxcpm", *flags, "--stop-at", 2), script("voxcpm", *flags)
        speech = "--say", "Hello there.", "--max_len", 3, "--wav", folder / f"{preset}.wav"
        said = script("voxcpm", "--out", folder / preset, *speech)
        print(
            f"{preset}: losses {logged(folder / preset, 'loss')}, seconds of audio a second "
            f"{logged(folder / preset, 'audio_seconds_s')}, peak GiB {[round(run.peak_gib, 1) for run in runs]}; "
            f"spoke {Path(said.stdout.strip()).stat().st_size} bytes",
            flush=True,
        )


if __name__ == "__main__" and len(sys.argv) == 4:
    texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).read_text().splitlines()]
    random_checkpoint(Path(sys.argv[3]), json.loads(Path(sys.argv[1]).read_text()), texts)
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], sys.argv[2], Path(name))
