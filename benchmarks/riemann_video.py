"""The released name of riemann/video.py."""

from one import run

globals().update(run("riemann/video", __name__))
