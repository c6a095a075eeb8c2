import os
import subprocess
import sys

import kit
import pytest

pytestmark = pytest.mark.slow


def test_each_script_trains_stops_resumes_and_is_used_from_a_shell():
    done = subprocess.run(
        [kit.ROOT / "tests/smoke.sh"], env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert done.stdout.split() == [word for name in kit.TINY for word in (f"{name}:", "ok")], done.stderr[-3000:]
