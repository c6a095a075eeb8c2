"""The released name of tabulm/segmenter.py."""

from one import run

globals().update(run("tabulm/segmenter", __name__))
