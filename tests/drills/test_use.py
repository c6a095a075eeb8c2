"""Using what was trained: from a damaged folder, from an export, and from Python."""

import json
import shutil
import signal
from pathlib import Path

import kit
import pytest
import torch

import common

NEEDED = (
    "Turing_*",
    "*.safetensors",
    "best.pt",
    "tabulm_*",
    "tokenizer.json",
    "target.model",
    "vocab.json",
    "encoder_*",
)


@pytest.fixture(params=kit.DRILLED)
def name(request, tiny_runs, _clean_start):
    shutil.copytree(tiny_runs(request.param), "run", symlinks=True)
    kit.write_inputs()
    return request.param


def use(name, out, capsys):
    capsys.readouterr()
    kit.run(name, "--out", out, kit.USES[name][0])
    printed = capsys.readouterr()
    assert "using the weights in" in printed.err
    return Path(printed.out.strip()).read_bytes() if name == "voxcpm" else printed.out


def test_weights_are_usable_without_the_optimizer_and_with_an_edited_config(name, capsys):
    expected = use(name, "run", capsys)
    for path in Path("run").glob("step_*/*"):
        if path.name in ("optimizer.pt", "optimizer.pth", "last.pt", "random.pt"):
            path.unlink()
        elif path.name.endswith("config.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"comment": "mine"}))
    assert use(name, "run", capsys) == expected
    error = kit.refused(capsys, name, kit.TINY[name], "--out run")
    assert "step_" in error and "--overwrite" not in error


def test_weights_are_usable_with_no_record_of_their_run(name, capsys):
    weights = common.find_model(Path("run/qa" if name == "tabulm" else "run"), "run.json").parent
    expected = use(name, "run", capsys)
    for path in weights.iterdir():
        if not any(map(path.match, (*NEEDED, "lora_config.json"))):
            path.unlink()
    assert use(name, weights, capsys) == expected


def test_an_export_is_plain_and_small_works_alone_and_starts_a_run(name, capsys):
    expected = use(name, "run", capsys)
    kit.run(name, "--out run --export export")
    assert not any(path.is_symlink() or "optim" in path.name for path in Path("export").iterdir())
    assert not any(
        {"opt", "optimizers", "optimizer_state_dict"} & set(common.load(p)) for p in Path("export").glob("*.pt")
    )
    shutil.rmtree("run")
    assert use(name, "export", capsys) == expected
    kit.tiny(name, "next", "--pretrained_path" if name == "voxcpm" else "--init-from", "export --stop-at 1")
    assert kit.logged("next", "loss")


def test_load_leaves_the_process_alone(name):
    def process():
        handlers = [signal.getsignal(number) for number in common.SIGNALS]
        return torch.get_rng_state().tolist(), torch.get_num_threads(), handlers

    before = process()
    assert kit.use_from_python(name, "run") == kit.use_from_python(name, Path("run"))
    assert process() == before


def test_scoring_prints_one_json_object(name, capsys):
    assert json.loads(kit.printed(capsys, name, "--out run", kit.SCORE[name])).keys() & {
        "loss",
        "val_loss",
        "chrf",
        "tuned",
    }


def test_riemann_grows_from_a_run_without_its_optimizer():
    for save in common.saves(kit.tiny("riemann", "run")):
        (save / "optimizer.pt").unlink()
    assert kit.logged(kit.tiny("riemann", "grown", "--stage tiny1 --grow-from run --stop-at 1"), "loss")
