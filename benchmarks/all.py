"""Each script beside its peer on the CPU in float32: interleaved, each in a process of its own. Run nothing else.

    ./run benchmarks/all.py --data FOLDER [chargclm riemann armt voxcpm tabulm]

docs/benchmarks.md describes FOLDER and the peers' environments.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

from timing import ROOT, python

NAMES = ["chargclm", "riemann", "armt", "voxcpm", "tabulm"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help="the scripts to measure (default: all)")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the public data sets")
    parser.add_argument("--rounds", type=int, default=3, help="times that each pair is run; armt's runs once")
    parser.add_argument("--joeynmt-python", help="the Python of an environment that has JoeyNMT")
    parser.add_argument("--voxcpm-python", help="the Python of an environment that has the voxcpm package")
    args = parser.parse_args()
    args.data, args.gflops = args.data.resolve(), python(ROOT / "benchmarks" / "timing.py").json
    print(f"float32 matrix products: {args.gflops:.0f} GFLOP/s", flush=True)
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            args.common = "--device", "cpu", "--precision", "fp32", "--cache-dir", Path(folder, "cache")
            importlib.import_module(f"{name}_speed").compare(args, Path(folder))
