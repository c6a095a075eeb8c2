"""Past a format's stated limit comes a quick refusal, also under a cap on memory and time."""

import resource
import sys
import wave
from pathlib import Path

import kit
import pytest
import torch

import train_voxcpm


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1400 << 20, 1400 << 20))  # the imports take 400 MB or more of that
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def long_line():
    Path("big.jsonl").write_text('{"text": "' + "a " * 10_000_000 + '"}')
    return "riemann", "--stage tiny0 --tokenizer bpe:300 --data-dir big.jsonl", "big.jsonl:1: the line is longer"


def many_cells():
    Path("big.csv").write_text("1,2,3,4,5,6\n" * 1_000_000)
    return "tabulm", "--check-tables big.csv", "more than 5,000,000 cells"


def long_clip():
    train_voxcpm.make_demo(Path("base"))
    with wave.open("base/do-do.wav", "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000 * 3600))
    return "voxcpm", "--pretrained_path base --train_manifest base", "lasts over 300 s"


def yaml_bomb():
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 12)]
    Path("c.yaml").write_text("\n".join(lines))
    return "voxcpm", "--config_path c.yaml", "c.yaml:2"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.version.cuda is not None, reason="needs Linux and a CPU build")
@pytest.mark.parametrize("make", [long_line, many_cells, long_clip, yaml_bomb])
def test_past_the_limit(make):
    name, flags, message = make()
    assert message in kit.shell(name, flags, status=2, preexec_fn=capped).stderr


@pytest.mark.parametrize(("name", "package"), [("voxcpm", "av"), ("armt", "sacrebleu")])
def test_a_missing_package_is_named(name, package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in kit.refused(capsys, name, kit.TINY[name], "--cache-dir cache")


def test_what_needs_no_optional_package_runs_without_them(monkeypatch, capsys):
    for package in ("av", "sacrebleu", "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, package, None)
    assert len(kit.logged(kit.tiny("riemann", "out"), "loss")) == 8
    assert "pip install tensorboard" in capsys.readouterr().err
