"""Runs a script as `python train_x.py` would, but from a parent that has done the imports, so a kill costs little."""

import itertools
import multiprocessing
import os
import signal
import sys

import kit


def _child(name, source, flags, fatal_call):
    sys.path.insert(0, str(source.parent))
    sys.stdout = sys.stderr = open("output.txt", "a", buffering=1)  # noqa: SIM115
    calls = itertools.count(1)

    def audit(event, _):  # each of these changes the disk
        if event in ("os.rename", "os.remove", "os.rmdir", "os.symlink", "os.mkdir") and next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    kit.run(name, *flags)


def start(name, *flags, fatal_call=0):
    """With `fatal_call`, the process kills itself just before that many-th change to a folder."""
    context = multiprocessing.get_context("forkserver")
    modules = ["torch._dynamo", "torch.utils.tensorboard", "transformers.models.modernbert.modeling_modernbert"]
    context.set_forkserver_preload(
        [*modules, "transformers.models.auto.tokenization_auto", "sacrebleu", "av", "pytest"]
    )
    process = context.Process(target=_child, args=(name, kit.source(name), flags, fatal_call))
    process.start()
    return process
