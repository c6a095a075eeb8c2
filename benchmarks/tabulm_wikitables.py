"""The released name of tabulm/wikitables.py."""

from one import run

globals().update(run("tabulm/wikitables", __name__))
