"""The CPU backend, which compiles through LLVM."""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(globals(), "attention fourier linking owners passes plans renderer roofline target")
