"""Two ranks on a CPU, beside the same loop under DistributedDataParallel, and beside two separate processes.

    ./run benchmarks/ranks.py [--rounds N] [CASE ...]

Each process has one thread, and takes one micro-batch a step, so that the exchange weighs as much as it can.
The data is made up. Run nothing else meanwhile.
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
from timing import ROOT, python, spread

WARM_UP = 3  # steps; DistributedDataParallel takes over in the second, and rearranges its buckets in the third


class Case(NamedTuple):
    script: str
    flags: str
    steps: int
    baselines: tuple[str, ...] = ("ddp",)


TEXT = "--data-dir FOLDER/text.txt --tokenizer FOLDER"
STAGE_0 = "--stage stage0 --no-pretrained-init --no-cpu-accel --batch-size 2 --seq-len 256"
CASES = {
    "riemann": Case("riemann", f"--preset laptop --quick-start 0 {TEXT}", 44, ("ddp", "separate")),
    "stage0": Case("riemann", f"{STAGE_0} {TEXT}", 6, ("ddp", "separate")),
    "chargclm": Case("chargclm", "--preset laptop --data FOLDER/text.txt", 24),
    "armt": Case("armt", "--demo --stage-a 0", 44),
    "voxcpm": Case("voxcpm", "--demo", 34),
    "tabulm": Case("tabulm", "--demo --preset laptop --column-encoder 0", 24),  # DDP takes one backward pass
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def measure(mode: str, case: Case, folder: Path) -> float:
    """Both processes' speeds together, in the script's own unit."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    flags = [word.replace("FOLDER", str(folder)) for word in shlex.split(case.flags)]
    flags += ["--grad-accum", "1", "--device", "cpu", "--precision", "fp32", "--cache-dir", str(folder / "cache")]
    arguments = [mode, WARM_UP, case.steps, folder / mode, case.script, *flags]
    result = python(*torchrun, ROOT / "benchmarks" / "one_rank.py", *arguments)
    return sum(map(float, result.stdout.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=CASES, metavar="CASE", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=2, help="times that each is run (default: 2)")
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
            modes = ["ours", *case.baselines]
            rounds = [{mode: measure(mode, case, folder) for mode in modes} for _ in range(args.rounds)]
        line = f"{name}: two ranks {statistics.median(speeds['ours'] for speeds in rounds):,.0f} a second"
        for baseline in case.baselines:
            line += f"; against {baseline} {spread([speeds['ours'] / speeds[baseline] for speeds in rounds])}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
