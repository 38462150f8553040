"""What the innermost part of a product is on any processor.

The loops of a product copy both factors into panels, and give those to a multiplier. How a panel is
laid out, and who runs the multiplier, differ: see cpu/multipliers.py and gpu/multipliers.py.
"""

from typing import Protocol

from llgrad.ir.uop import UOp


class Multiplier(Protocol):
    """Adds a product that is `depth` deep to a tile of `rows` by `columns` sums in registers."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def depth(self) -> int: ...

    def zeros(self) -> list[UOp]:
        """The first sums, which a loop carries through the calls of `multiply`."""
