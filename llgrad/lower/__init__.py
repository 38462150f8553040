"""From tensor graphs to kernels, and from kernels to loops. Knows no backend."""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(globals(), "pipeline")
