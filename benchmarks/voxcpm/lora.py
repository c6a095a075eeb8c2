"""One round of speed.py's LoRA comparison with upstream, in float32 on the CPU.

./run benchmarks/one.py voxcpm/lora DATA/speech/ljspeech VOX/bin/python
"""

import sys
import tempfile
from pathlib import Path

from timing import python

from voxcpm import speed


def main(speech: str, voxcpm_python: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        python(speed.__file__, "set_up", speech, name)
        for title, (ours, theirs) in speed.tune(Path(name), Path(name, "run"), "lora", "fp32", voxcpm_python).items():
            rates = f"{ours.rate:.2f} seconds of audio a second, upstream {theirs.rate:.2f}"
            peaks = f"peaks {ours.peak_gib:.2f} and {theirs.peak_gib:.2f} GiB"
            print(f"{title}: {rates}, ratio {ours.rate / theirs.rate:.2f}; {peaks}")


if __name__ == "__main__":
    main(*sys.argv[1:])
