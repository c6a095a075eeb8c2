"""The validation loss and the score depend on the weights and the held-out clips alone."""

import json
from pathlib import Path

import kit
import numpy as np
import pytest

import common
import train_voxcpm as script

TRAIN = "--pretrained_path base --data train.jsonl --warmup_steps 0"


@pytest.fixture(autouse=True)
def _manifests(base):
    records = []
    for n in range(20):
        script.write_audio(Path(f"{n}.wav"), 0.5 * np.sin(np.arange(4000 + 1500 * (n % 7)) * (n + 1) / 30), 16000)
        records.append(json.dumps({"audio": f"{n}.wav", "text": ["do", "re mi", "fa do re"][n % 3]}))
    for name, lines in dict(train=records[:2], val=records[2:], reversed=records[:1:-1]).items():
        Path(f"{name}.jsonl").write_text("\n".join(lines))


def score(capsys, *flags):
    capsys.readouterr()
    kit.run("voxcpm", "--pretrained_path base --score", *flags)
    return json.loads(capsys.readouterr().out)["base"]


def test_the_score_is_the_same_for_any_batch_size_order_and_lambdas(capsys):
    expected = score(capsys, "val.jsonl")
    for flags in ("reversed.jsonl --batch_size 5 --lambdas '{loss/stop: 0}'", "val.jsonl --batch_size 16 --seed 1"):
        assert score(capsys, flags, "--max_batch_tokens 50") == pytest.approx(expected, rel=1e-4)
    kit.run("voxcpm", TRAIN, "--val_manifest val.jsonl --num_iters 0 --out run")
    assert kit.logged("run", "val_loss") == pytest.approx([expected["val_loss"]], rel=1e-4)


def test_a_large_held_out_set_gives_the_same_sample_in_any_order(monkeypatch):
    monkeypatch.setattr(script, "VAL_CLIPS", 16)
    in_batches, sizes = script.in_batches, []
    monkeypatch.setattr(script, "in_batches", lambda *args: sizes.append(len(args[0])) or in_batches(*args))
    for size, name in enumerate(["val", "reversed"], 1):
        kit.run("voxcpm", TRAIN, f"--val_manifest {name}.jsonl --num_iters 0 --batch_size {size} --out {name}")
    assert sizes == [16, 16]
    assert kit.logged("val", "val_loss") == pytest.approx(kit.logged("reversed", "val_loss"), rel=1e-4)


def test_the_best_stays_the_best_when_the_batch_size_is_halved():
    kit.run("voxcpm", TRAIN, "--val_manifest val.jsonl --steps 5 --batch_size 2 --eval-every 1 --stop-at 1 --out run")
    kit.run("voxcpm", "--continue run --batch_size 1 --lr 1 --save_interval 1 --keep 1")
    assert common.find_model(Path("run"), "config.json").parent.name == "step_0000001"


def test_the_score_trims_silence_if_the_run_did(capsys):
    script.write_audio(Path("2.wav"), np.pad(script.read_audio(Path("2.wav"), 16000), (0, 16000)), 16000)
    Path("2.txt").write_text("do")
    kit.run("voxcpm", TRAIN, kit.SPEAK, "--val_manifest 2.wav --trim-silence --num_iters 0 --out run")
    assert [score(capsys, "2.wav --out run")["val_loss"]] == pytest.approx(kit.logged("run", "val_loss"), rel=1e-4)


def test_a_held_out_sound_is_never_trained_on(capsys):
    """Not under its own name, nor as a copy in another format, nor as a part of a longer segment."""
    script.write_audio(Path("copy.flac"), script.read_audio(Path("2.wav"), 16000), 16000)
    script.write_audio(Path("3.mp3"), script.read_audio(Path("3.wav"), 16000), 16000)
    leaks = [dict(audio="./3.wav"), dict(audio="copy.flac"), dict(audio="4.wav", start=0.1, end=0.4)]
    leaks.append(dict(audio="3.mp3"))
    lines = [Path("train.jsonl").read_text(), *(json.dumps(leak | {"text": "mi"}) for leak in leaks)]
    Path("leaky.jsonl").write_text("\n".join(lines))
    for name in ("train", "leaky"):
        kit.run("voxcpm", TRAIN, f"--data {name}.jsonl --val_manifest val.jsonl --num_iters 3 --out {name}")
    assert "4 clip(s) are left out of training" in capsys.readouterr().err
    kit.assert_identical(kit.weights("voxcpm", "leaky"), kit.weights("voxcpm", "train"))


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_held_out_sound_is_no_reference_in_training(base2, is_shared):
    """Whichever clip all the others refer to, they keep it. In a ring of references, one is lost."""
    cfg = script.parse_args("--pretrained_path base --data refs.jsonl --val-frac 0.25".split())
    for shared in range(4):
        references = [shared if is_shared else (n + 1) % 4 for n in range(4)]
        records = [dict(audio=f"{n}.wav", text="do", ref_audio=f"{references[n]}.wav") for n in range(4)]
        Path("refs.jsonl").write_text("\n".join(map(json.dumps, records)))
        samples, [held_out], *_ = script.load_corpus(cfg, script.read_config(base2), kit.device())
        kept = [sample.reference for sample in samples if sample.reference]
        assert (len(samples), len(kept)) == (3, 3 if is_shared else 2)
        assert held_out.span not in kept
