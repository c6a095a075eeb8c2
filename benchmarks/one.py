"""Run one model's benchmark.

./run benchmarks/one.py riemann/growth ARGS...
"""

import runpy
import sys

import timing  # noqa: F401  (puts the scripts on the path)

if __name__ == "__main__":
    name = sys.argv.pop(1) if sys.argv[1:] else sys.exit(__doc__)
    runpy.run_module(name.removesuffix(".py").replace("/", "."), run_name="__main__", alter_sys=True)
