"""The released name of tabulm/plain.py."""

from one import run

globals().update(run("tabulm/plain", __name__))
