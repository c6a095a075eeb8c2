"""Runs a script as `python train_x.py` would, but from a parent that has imported the libraries, so it starts at once.

Nothing of the kit is imported beforehand: the script gets the common.py and extras/ that lie beside it, or none.
"""

import itertools
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = """torch._dynamo torch.utils.tensorboard transformers.models.modernbert.modeling_modernbert
transformers.models.gpt2.modeling_gpt2 transformers.models.auto.tokenization_auto sacrebleu av chardet"""
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.symlink", "os.mkdir")  # the audit events that change a folder


def _child(argv, environment, fatal_change, changes_to):
    os.environ.update(environment)
    sys.argv = argv
    sys.path[:] = [str(Path(argv[0]).resolve().parent), *(path for path in sys.path if path and Path(path) != ROOT)]
    for descriptor, name in enumerate(["stdout.txt", "stderr.txt"], 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    changes = itertools.count(1)

    def audit(event, arguments):
        if event in CHANGES and changes_to in str(arguments) and next(changes) == fatal_change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    runpy.run_path(argv[0], run_name="__main__")


def start(script, *flags, fatal_change=0, changes_to="", **environment):
    """With `fatal_change`, the process kills itself just before that many-th change to a path that has `changes_to`.

    What it prints is added to stdout.txt and stderr.txt.
    """
    import kit  # only here, since the child imports this file

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES.split())
    argv = kit.words(Path(script), kit.PLAIN, *flags)
    process = context.Process(target=_child, args=(argv, os.environ | environment, fatal_change, changes_to))
    process.start()
    return process


def status_of(process):
    process.join(200)
    if process.is_alive():
        process.kill()
        raise TimeoutError(said()[-3000:])
    return process.exitcode


def start_ranks(world, script, *flags):
    """The ranks as torchrun would start them, but each in our own hands."""
    import kit

    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(kit.free_port()), WORLD_SIZE=str(world))
    return [start(script, *flags, RANK=str(rank), **shared) for rank in range(world)]


def finish(ranks, status=0):
    assert list(map(status_of, ranks)) == [status] * len(ranks), said()[-3000:]


def said():
    return Path("stderr.txt").read_text()


def run(script, *flags, status=0, **options):
    """What the script prints on stdout. `said` then gives its stderr."""
    for name in ("stdout.txt", "stderr.txt"):
        Path(name).write_text("")
    assert status_of(start(script, *flags, **options)) == status, said()[-3000:]
    return Path("stdout.txt").read_text()


def refused(script, *flags):
    """The one error line of a command that must end with status 2."""
    run(script, *flags, status=2)
    [error] = [line for line in said().splitlines() if line.startswith("error: ")]
    assert "Traceback" not in said()
    return error
