"""The released name of riemann/growth.py."""

from one import run

globals().update(run("riemann/growth", __name__))
