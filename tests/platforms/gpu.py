"""A first run on a GPU: the CUDA tests, and then the GPU benchmark.

    python tests/platforms/gpu.py [--rehearse]

It needs no network, and only pytest and the core packages, which may come through PYTHONPATH. What needs another
package is skipped, and names it. With --rehearse, the benchmark runs on the CPU at toy sizes.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_tests() -> int:
    if not importlib.util.find_spec("pytest"):
        print("the CUDA tests: skipped, as pytest is not installed", flush=True)
        return 0
    options = ["--override-ini", "addopts=--import-mode=importlib -ra"]
    if importlib.util.find_spec("xdist"):
        options += ["--numprocesses", "auto", "--maxprocesses", "8"]
    return subprocess.call([sys.executable, "-m", "pytest", *options, "tests/platforms/test_cuda.py"], cwd=ROOT)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--rehearse"]):
        sys.exit(__doc__)
    flags = ["--rehearse", "--precision", "fp32"] if sys.argv[1:] else ["--device", "cuda"]
    statuses = [run_tests(), subprocess.call([sys.executable, ROOT / "benchmarks/all.py", *flags])]
    sys.exit(any(statuses))
