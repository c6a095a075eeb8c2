"""The released name of voxcpm/real_size.py."""

from one import run

globals().update(run("voxcpm/real_size", __name__))
