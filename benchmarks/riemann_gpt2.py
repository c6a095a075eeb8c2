"""The released name of riemann/gpt2.py."""

from one import run

globals().update(run("riemann/gpt2", __name__))
