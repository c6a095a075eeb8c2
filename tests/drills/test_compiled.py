import os
import shutil

import kit
import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.skipif(" " in torch.__file__, reason="PyTorch cannot compile from a path with a space")
def test_a_compiled_run_agrees_with_a_plain_one_resumes_exactly_and_loads_uncompiled(capsys):
    flags = "--blocks 1 --global-taps 4 --dropout 0 --val-frac 0"
    whole = kit.weights("chargclm", kit.tiny("chargclm", "whole", flags, "--compile on"))
    assert "cannot compile" not in capsys.readouterr().err
    kit.tiny("chargclm", "out", flags, "--compile on --stop-at 3")
    kit.assert_identical(kit.weights("chargclm", kit.tiny("chargclm", "out", flags, "--compile on")), whole)
    plain = kit.logged(kit.tiny("chargclm", "plain", flags), "loss")
    assert kit.logged("whole", "loss") == pytest.approx(plain, abs=1e-4)
    assert len(kit.logged(kit.tiny("chargclm", "whole", flags, "--epochs 3"), "loss")) == 12


def test_without_a_compiler_it_says_so_and_trains(tmp_path):
    bare = os.environ | {"PATH": "", "CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    assert "cannot compile" in kit.shell("armt", kit.TINY["armt"], "--compile on --out out", env=bare).stderr
    assert len(kit.logged("out", "loss")) == 8
