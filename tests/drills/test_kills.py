"""kill -9 and signals at random moments, and kill -9 at each stage of a save. `--kills N` sets how many."""

import contextlib
import os
import random
import shutil
import signal
import time
from pathlib import Path

import kit
import pytest
import victim

pytestmark = pytest.mark.slow


@kit.every_script
def test_no_kill_changes_the_final_weights(name, request):
    drill(name, "", request)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("chargclm", "--chat --data chat.jsonl --shift-windows 0 --val-frac 0.2"),
        ("riemann", "--chat --data chat.jsonl --seq-len 32 --val-frac 0.2 --optimizer muon"),
        ("riemann", "--optimizer adamw"),
    ],
)
def test_nor_with_chat_data_or_another_optimizer(name, more, request):
    kit.write_inputs()
    drill(name, more, request)


def best_weights(name):
    """Those of the checkpoint that is used: the best, where the script keeps one."""
    state = kit.module(name).load("run", device="cpu").model.state_dict()
    return {key: tensor.clone() for key, tensor in state.items()}


def drill(name, more, request):
    rng, kills = random.Random(name), 0
    flags = kit.TINY[name], more, "--save-minutes 1e-9 --cache-dir cache --out run"

    def attempt(**options):
        process = victim.start(name, *flags, **options)
        return process, time.monotonic()

    for _ in range(2):  # the second run's time does not hold the imports
        shutil.rmtree("run", ignore_errors=True)
        process, began = attempt()
        process.join()
        assert process.exitcode == 0, Path("output.txt").read_text()
    seconds, expected, log = time.monotonic() - began, kit.weights(name, "run"), kit.timeless("run")
    expected = {key: tensor.clone() for key, tensor in expected.items()}
    best = best_weights(name)

    while kills < request.config.getoption("--kills"):
        shutil.rmtree("run")
        shutil.rmtree("cache" if rng.random() < 0.5 else "nothing", ignore_errors=True)
        while True:
            number = rng.choice(
                [None, None, None, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
            )
            spare = kills >= request.config.getoption("--kills")
            process, _ = attempt(fatal_call=0 if number or spare else rng.randint(1, 60))
            process.join(rng.uniform(0.2, 0.9) * seconds if number and not spare else None)
            if process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):  # it may just have ended
                    os.kill(process.pid, number)
                process.join()
            if process.exitcode == 0:
                break
            assert process.exitcode in (-signal.SIGKILL, 128 + (number or 0), -(number or 0)), Path(
                "output.txt"
            ).read_text()[-3000:]
            kills += process.exitcode == -signal.SIGKILL
        kit.assert_identical(kit.weights(name, "run"), expected)
        assert kit.timeless("run") == log
        kit.assert_identical(best_weights(name), best)
    assert "damaged" not in Path("output.txt").read_text()
