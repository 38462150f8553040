"""Rewrites the loop stage until each node is something that a renderer can print.

Afterwards the only `Index` nodes are sizes, counters and coordinates, under a CAST to an integer.
Halves are only moved, and arithmetic with special cases is spelled out around BARE instructions.
The rules take the `TargetFeatures` as their context.
"""

from llgrad.ir.rewrite import Rules
from llgrad.lower.legalize.algebra import algebra
from llgrad.lower.legalize.floats import floats
from llgrad.lower.legalize.halves import halves
from llgrad.lower.legalize.indices import indices
from llgrad.lower.legalize.integers import integers

__all__ = ["legalization"]

# Each set takes for granted that those before it have declined.
legalization = Rules(indices, algebra, halves, integers, floats)
