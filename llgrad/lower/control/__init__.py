"""Routines: programs with the user's own loops and branches, which update memory in place."""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(globals(), "fourier")
