"""The released name of armt/joey.py."""

from one import run

globals().update(run("armt/joey", __name__))
