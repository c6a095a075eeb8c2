"""The released name of armt/plain.py."""

from one import run

globals().update(run("armt/plain", __name__))
