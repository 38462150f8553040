"""Routines on the CPU: printed as LLVM IR, compiled with its optimizer, and called."""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(globals(), "native steps")
