"""Each script beside its peer, at one precision: interleaved, each in a process of its own. Run nothing else.

    ./run benchmarks/all.py --data FOLDER [chargclm riemann armt voxcpm tabulm]
    ./run benchmarks/all.py --device cuda

On a GPU the data is made up and the weights are random, so that needs no network and no FOLDER.
docs/benchmarks.md describes FOLDER and the peers' environments.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path

from timing import ROOT, python

NAMES = ["chargclm", "riemann", "armt", "voxcpm", "tabulm"]
NEEDS = {"armt": "sacrebleu", "voxcpm": "av"}  # to train, beside the core packages


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", default=NAMES, help="the scripts to measure (default: all)")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="where to measure (default: cpu)")
    add(
        "--precision",
        choices=["fp32", "bf16", "fp16"],
        help="default: the GPU's fastest; or fp32, then any native bf16",
    )
    add("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the public data sets")
    add("--rounds", type=int, help="times that each pair is run (default: 3, or 1 on a GPU)")
    add("--rehearse", action="store_true", help="run the GPU's benchmark at toy sizes, to check it on any device")
    add("--books", nargs="+", default=["pride_and_prejudice_alone"], help="chargclm's texts; _alone cuts a licence off")
    add("--voxcpm-python", help="the Python of an environment that has the voxcpm package")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no benchmark is called {unknown.pop()}; choose from {', '.join(NAMES)}")
    args.data, args.made_up = args.data.resolve(), args.device == "cuda" or args.rehearse
    if not (args.made_up or args.data.is_dir()):
        parser.error(f"{args.data}: no such folder; point --data at the data that docs/benchmarks.md lists")
    args.rounds = args.rounds or (1 if args.made_up else 3)
    return args


def main() -> None:
    args = parse_args()
    machine = python(ROOT / "benchmarks" / "hardware.py", args.device, args.precision or "auto").json
    for args.precision, args.flops_s in machine["flops_s"].items():
        args.peak_flops_s = machine["peak_flops_s"] if args.precision != "fp32" else None
        print(f"{machine['name']}, {args.precision}: matrix products at {args.flops_s / 1e9:,.0f} GFLOP/s", flush=True)
        for name in args.names:
            if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
                print(f"{name}: skipped, as {NEEDS[name]} is not installed")
                continue
            benchmark = importlib.import_module(f"{name}.speed")
            with tempfile.TemporaryDirectory() as folder:
                args.common = ["--device", args.device, "--precision", args.precision, "--cache-dir", f"{folder}/cache"]
                (benchmark.compare_made_up if args.made_up else benchmark.compare)(args, Path(folder))


if __name__ == "__main__":
    main()
