"""Run one model's benchmark.

./run benchmarks/one.py riemann/growth ARGS...
"""

import runpy
import sys

import timing  # noqa: F401  (puts the scripts on the path)


def run(name: str, run_name: str = "__main__") -> dict[str, object]:
    return runpy.run_module(name.removesuffix(".py").replace("/", "."), run_name=run_name, alter_sys=True)


if __name__ == "__main__":
    run(sys.argv.pop(1) if sys.argv[1:] else sys.exit(__doc__))
