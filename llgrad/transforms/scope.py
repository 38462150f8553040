"""The batch of a function that is running under `vmap`, and what the function may do meanwhile."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

from llgrad.engine.cell import Cell, this_thread
from llgrad.engine.signals import entered_without_signals
from llgrad.ir.dtype import INT64
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.ops.movement import iota
from llgrad.ops.reductions import size_as
from llgrad.transforms.vmap import Batch


class OpenBatch(Batch):
    """The batch of a running `vmap`. Inside its block, it is the thread's innermost batch."""

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.outer: OpenBatch | None = this_thread.batch
        self.made: set[int] = set()  # the ids of the cells that are each example's own
        self.writes_outside = False  # whether it has written to any other
        self.has_refused = False  # whether one call can't serve all the examples

    def __enter__(self) -> None:
        this_thread.batch = self

    @entered_without_signals
    def __exit__(self, *exception: object) -> None:
        this_thread.batch = self.outer
        self.made.clear()

    def refuse(self, reason: str) -> NoReturn:
        self.has_refused = True
        raise RuntimeError(f"vmap can't apply this function to all the examples at once: {reason}")

    def note_write(self, cell: Cell, value: UOp) -> None:
        for batch in open_batches():
            if id(cell) in batch.made:
                return
            batch.writes_outside = True
            if batch.is_in(value):
                batch.refuse("it writes an example's value to an array that they all share")

    def note_read(self, value: UOp) -> None:
        for batch in open_batches():
            if batch.is_in(value):
                batch.refuse("it needs a value in Python, as `if`, `float` and `print` do")

    def reads_whole(self, roots: Sequence[UOp], value: UOp) -> bool:
        """Whether the roots depend on a value in any way but by this batch's examples."""

        def ends(node: UOp) -> bool:
            return node is value or (node.op is Op.EXAMPLE and node.arg is self)

        return value in toposort(*roots, sources=lambda node: () if ends(node) else node.src)


def open_batches() -> Iterator[OpenBatch]:
    """This thread's open batches, from the innermost."""
    batch = this_thread.batch
    while batch is not None:
        yield batch
        batch = batch.outer


def example_number() -> tuple[UOp, UOp]:
    """The current example's row-major number over all the open batches, and their total count."""
    number, count = size_as(0, INT64), size_as(1, INT64)
    for batch in open_batches():
        number = number + batch.example(iota((batch.size,))) * count
        count = count * size_as(batch.size, INT64)
    return number, count
