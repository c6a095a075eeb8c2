"""Two ranks on a CPU, beside the same loop under DistributedDataParallel, and beside two separate processes.

    ./run benchmarks/ranks.py [--rounds N] [CASE ...]

Each process has one thread, and takes one micro-batch a step, so that the exchange weighs as much as it can.
The data is made up. A ratio is of all rounds together, with its standard error. Run nothing else meanwhile.
"""

import argparse
import os
import shlex
import socket
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import made_up
from timing import ROOT, python


class Case(NamedTuple):
    script: str
    flags: str
    steps: int  # in a mode's turn


TEXT = "--data-dir FOLDER/text.txt --tokenizer FOLDER --epochs 99 --val-frac 0"
STAGE_0 = "--stage stage0 --no-pretrained-init --no-cpu-accel --batch-size 2 --seq-len 256"
CASES = {
    "riemann": Case("riemann", f"--preset laptop --quick-start 0 {TEXT}", 4),
    "stage0": Case("riemann", f"{STAGE_0} {TEXT}", 1),
    "chargclm": Case("chargclm", "--preset laptop --data FOLDER/text.txt --val-frac 0", 4),
    "armt": Case("armt", "--demo --stage-a 0 --steps 9999 --eval-every 9999", 8),
    "voxcpm": Case("voxcpm", "--demo --steps 9999 --valid-interval 9999 --save-interval 9999", 8),
    # DDP takes one backward pass, and the column encoder has a second.
    "tabulm": Case("tabulm", "--demo --preset laptop --column-encoder 0 --val-frac 0 --save-every 9999", 4),
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def measure(modes: str, rounds: int, case: Case, folder: Path) -> dict[str, list[float]]:
    """Each mode's speed in each round: both processes' together, in the script's own unit."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    flags = [word.replace("FOLDER", str(folder)) for word in shlex.split(case.flags)]
    flags += ["--grad-accum", "1", "--device", "cpu", "--precision", "fp32", "--cache-dir", str(folder / "cache")]
    arguments = [modes, rounds, case.steps, case.script, *flags, "--out", folder / modes]
    return python(*torchrun, ROOT / "benchmarks" / "one_rank.py", *arguments).json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=CASES, metavar="CASE", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=20, help="turns that each mode takes (default: 20)")
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"no case is called {unknown.pop()}")
    os.environ["OMP_NUM_THREADS"] = "1"

    for name in args.names:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            made_up.write_tokenizer(folder, 2048)
            (folder / "text.txt").write_text("\n".join(made_up.sentences(10_000, 2048)))
            speeds = measure("ours,ddp,barrier,separate", args.rounds, case, folder)
        ours = speeds.pop("ours")
        line = f"{name}: two ranks {statistics.median(ours):,.0f} a second"
        for baseline, theirs in speeds.items():
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            error = statistics.stdev(ratios) / len(ratios) ** 0.5
            line += f"; against {baseline} {statistics.harmonic_mean(ours) / statistics.harmonic_mean(theirs):.2f}"
            line += f" ± {error:.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
