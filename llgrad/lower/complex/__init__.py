"""Complex values as pairs of real ones.

A complex value is one node through fusion and planning, so a kernel computes both of its parts
together. `split_complex` then rewrites a kernel's loops, and a routine calls `on_parts` as it goes.
"""

from llgrad.lower.complex.operations import on_parts
from llgrad.lower.complex.split import split_complex

__all__ = ["on_parts", "split_complex"]
