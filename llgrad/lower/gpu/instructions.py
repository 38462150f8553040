"""The instructions that a backend provides for kernels on tensor cores.

An address in local memory is a uint32, and one in global memory a uint64, from `Builder.address`.
A word is a uint32 with two neighbouring halves.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from llgrad.ir.dtype import DType
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.layouts import Panel
from llgrad.lower.loops.builder import Builder

MAP_WORDS = 32  # the size of a tensor map, and its alignment


class WarpInstructions(Protocol):
    """What one warp can do.

    A block is 8 by 8 halves, in one word of each item: item i has elements 2*(i % 4) and the next,
    of row i // 4.
    """

    def load_blocks(self, builder: Builder, address: UOp, transposed: bool) -> UOp:
        """Four blocks, as a vector. Item i gives the address of row i % 8 of block i // 8."""

    def multiply_blocks(
        self, builder: Builder, dtype: DType, left: UOp, right: UOp, sums: UOp
    ) -> UOp:
        """Add the product of 16 rows and 8 columns, 16 deep, to two blocks of float32.

        The rows of the operands' blocks run along k. `left` has the upper and the lower block
        for the first half of k, and then those for the second. `right` has one for each half.
        """

    def pack(self, builder: Builder, dtype: DType, first: UOp, second: UOp) -> UOp:
        """Round two float32 values into a word."""

    def exp2(self, builder: Builder, x: UOp) -> UOp:
        """2**x within 2 ULP, with 0 for a subnormal result."""

    def maximum(self, builder: Builder, first: UOp, second: UOp) -> UOp:
        """The maximum. If one operand is NaN, it is the other."""

    def exchange(self, builder: Builder, value: UOp, distance: int) -> UOp:
        """The value of the item whose number is this one's XOR `distance`."""

    def broadcast(self, builder: Builder, value: UOp) -> UOp:
        """The value of the warp's first item."""

    def synchronize_warp(self, builder: Builder) -> None:
        """Every item of the warp arrives, and sees the others' stores."""

    # Copies from global to local memory, in the background

    def copy(self, builder: Builder, to: UOp, source: UOp, nbytes: int, exists: UOp) -> None:
        """Copy 4, 8 or 16 bytes. Unless `exists`, nothing is read, and zeros are written."""

    def await_copies(self, builder: Builder) -> None:
        """Wait until this item's copies are finished."""

    # A signal is a barrier in local memory, at which arriving and waiting are separate. Its
    # phase ends when enough items have arrived, and the next one starts.

    def initialize_signal(self, builder: Builder, signal: UOp, arrivals: int) -> None: ...

    def arrive(self, builder: Builder, signal: UOp) -> None: ...

    def expect_copies(self, builder: Builder, signal: UOp) -> None:
        """Keep the phase from ending before this item's copies do."""

    def await_phase(self, builder: Builder, signal: UOp, parity: Size) -> None:
        """Wait while the current phase, counted from 0, has this parity."""


class TensorMap(NamedTuple):
    """An array of halves in global memory, and the box of it that one bulk copy moves.

    The dimensions are listed from the innermost, whose stride is 1.
    """

    memory: UOp
    start: Size
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]


class WarpgroupInstructions(WarpInstructions, Protocol):
    """What four warps can do together, and an engine that copies whole boxes."""

    def start_products(self, builder: Builder, sums: Sequence[UOp]) -> list[UOp]:
        """Fence the registers of `sums`, so that the products that follow can use them."""

    def multiply_panels(
        self,
        builder: Builder,
        left: "Panel | UOp",
        right: Panel,
        k: int,
        sums: Sequence[UOp],
    ) -> UOp:
        """Start to add a product of 64 rows, 16 deep from `k`, to `sums`, or to 0 if it is empty.

        The panels are swizzled. `left` may be blocks, as for `multiply_blocks`, in each warp.
        """

    def commit_products(self, builder: Builder) -> None:
        """Close the products started so far as one batch."""

    def await_products(self, builder: Builder, sums: Sequence[UOp], pending: int) -> list[UOp]:
        """Wait for all but the last `pending` batches, and take some of their registers back."""

    def publish(self, builder: Builder) -> None:
        """Make the local memory that this item sees visible to later products and bulk copies."""

    def set_registers(self, builder: Builder, count: int, more: bool) -> None:
        """Change how many registers each item of this warpgroup has."""

    def encode_map(self, builder: Builder, address: UOp, tensor: TensorMap) -> None:
        """Write a map into zeroed local memory."""

    def export_map(self, builder: Builder, to: UOp, source: UOp) -> None:
        """Copy a map to global memory, as a warp."""

    def acquire_map(self, builder: Builder, address: UOp) -> None:
        """Let this item use a map that was exported before a barrier."""

    def copy_box(
        self, builder: Builder, to: UOp, address: UOp, corner: Sequence[Size], signal: UOp
    ) -> None:
        """Start a bulk copy, swizzled, with zeros for whatever is outside the map's array."""

    def expect_bytes(self, builder: Builder, signal: UOp, nbytes: int) -> None:
        """Keep the phase from ending before bulk copies have brought so many bytes."""
