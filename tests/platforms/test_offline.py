"""No script opens a network connection in its demo or when it uses a run. pretend_cuda/ checks CUDA likewise."""

import os
import subprocess
import sys

import kit
import pytest

PROGRAM = """
import kit
with kit.no_network() as attempts:
    kit.write_inputs()
    for name in kit.TINY:
        kit.tiny(name, name, "--cache-dir cache")
        for use in kit.USES[name]:
            kit.run(name, "--out", name, use.replace("--export export", f"--export {name}-export"))
        kit.use_from_python(name, f"{name}-export")
assert not attempts, attempts
"""


@pytest.mark.slow
def test_on_a_cpu():
    env = os.environ | {"PYTHONPATH": f"{kit.ROOT}{os.pathsep}{kit.ROOT / 'tests'}"}
    del env["HF_HUB_OFFLINE"]  # or a download would not even be tried
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
