"""kill -9 and signals at random moments, and kill -9 at each stage of a save. `--kills N` sets how many."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import time

import kit
import pytest
import victim

pytestmark = pytest.mark.slow

STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
ENDINGS = [-signal.SIGKILL, *(128 + number for number in STOPS), *(-number for number in STOPS)]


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
    """Those of the checkpoint that is used: the best."""
    state = kit.network(name, "run").state_dict()
    return {key: tensor.clone() for key, tensor in state.items()}


def drill(name, more, request):
    rng = random.Random(name)
    flags = kit.source(name), kit.TINY[name], more, "--save-minutes 1e-9 --cache-dir cache --out run"
    for _ in range(2):  # the second run's time does not hold the imports
        shutil.rmtree("run", ignore_errors=True)
        began = time.monotonic()
        victim.run(*flags)
    seconds = time.monotonic() - began
    expected = {key: tensor.clone() for key, tensor in kit.weights(name, "run").items()}
    log = kit.timeless("run")
    best = best_weights(name)

    kills_left = request.config.getoption("--kills")
    while kills_left > 0:
        shutil.rmtree("run")
        if rng.random() < 0.5:
            shutil.rmtree("cache")
        while kills_left > 0 and (status := attempt(flags, rng, seconds)):
            assert status in ENDINGS, victim.said()[-3000:]
            kills_left -= status == -signal.SIGKILL
        if not kills_left:
            victim.finish([victim.start(*flags)])
        kit.assert_identical(kit.weights(name, "run"), expected)
        assert kit.timeless("run") == log
        kit.assert_identical(best_weights(name), best)
    assert "damaged" not in victim.said()


def attempt(flags, rng, seconds):
    """The exit status of a run that dies before a random change to a folder, or gets a signal at a random time."""
    number = rng.choice([None, None, None, signal.SIGKILL, signal.SIGKILL, *STOPS])
    process = victim.start(*flags, fatal_change=0 if number else rng.randint(1, 60))
    if number:
        process.join(rng.uniform(0.2, 0.9) * seconds)
        if process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):  # it may just have ended
                os.kill(process.pid, number)
    return victim.status_of(process)


def test_after_a_kill_at_any_stage_of_overwriting_the_same_command_works(tiny_runs):
    flags = kit.TINY["chargclm"], "--overwrite --stop-at 1 --out run"
    expected = kit.weights("chargclm", tiny_runs("chargclm", "--stop-at 1"))
    for change in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(tiny_runs("chargclm"), "run", symlinks=True)
        process = victim.start(kit.source("chargclm"), *flags, fatal_change=change, changes_to="'run/")
        if not victim.status_of(process):
            break
        kit.run("chargclm", *flags)
        kit.assert_identical(kit.weights("chargclm", "run"), expected)
    assert change > 10
