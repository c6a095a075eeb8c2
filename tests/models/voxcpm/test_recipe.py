"""A preset, a base and a folder are the whole command."""

from pathlib import Path

import kit
import pytest

import common
import train_voxcpm as script

RECIPE = "--pretrained_path base --data base --preset lora"


@pytest.fixture
def ten_clips(base):
    for path in sorted(base.glob("*-*"))[20:]:
        path.unlink()


@pytest.mark.parametrize(
    ("clips", "flags", "expected"),
    [  # the batch size, the steps, the warm-up, and the steps between validations
        (9, "--preset lora", (1, 27, 2, 9)),
        (81, "--preset lora", (2, 120, 12, 40)),
        (9000, "--preset lora", (16, 1686, 100, 100)),
        (9000, "--preset full --grad-accum 8", (2, 1125, 100, 100)),
        (81, "--preset lora --batch-size 16 --steps 500", (16, 500, 50, 5)),
        (81, "--epochs 0.5", (1, 41, 1000, 1000)),
    ],
)
def test_what_is_not_typed_is_fitted_to_the_data(clips, flags, expected):
    cfg = script.parse_args(kit.words(flags))
    script.fit_to_data(cfg, clips)
    assert (cfg.batch_size, cfg.num_iters, cfg.warmup_steps, cfg.valid_interval) == expected


@pytest.mark.slow
def test_ten_clips_are_trained_for_three_passes_and_validated_after_each(ten_clips):
    kit.run("voxcpm", RECIPE, "--out whole")
    assert [record["step"] for record in kit.log("whole", "val_loss")] == [0, 9, 18, 27]
    assert kit.logged("whole", "epoch")[-1] == 3
    first, *_, last = kit.logged("whole", "val_loss")
    assert last < first

    kit.run("voxcpm", RECIPE, "--out run --stop-at 5")
    kit.run("voxcpm", RECIPE, "--out run --stop-at 11")
    kit.run("voxcpm", "--continue run")
    kit.run("voxcpm", RECIPE, "--out run")  # a finished run's own command is no error
    kit.assert_identical(kit.weights("voxcpm", "run"), kit.weights("voxcpm", "whole"))


def test_more_epochs_extend_a_finished_run(ten_clips):
    for epochs in (0.2, 0.4):
        kit.run("voxcpm", RECIPE, kit.SPEAK, "--out run --epochs", epochs)
    assert common.read_state(Path("run"))["step"] == 4
