"""The released name of riemann/sharding.py."""

from one import run

globals().update(run("riemann/sharding", __name__))
