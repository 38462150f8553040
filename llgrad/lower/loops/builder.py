"""Collects the statements of one phase, block by block."""

import itertools
import math
from collections.abc import Callable, Sequence

from llgrad.ir.dtype import UINT32, UINT64, VOID, DType, real_dtype
from llgrad.ir.index import Index, as_index, high, is_nonnegative, least, low, new_counter, terms
from llgrad.ir.ops import Assembly, Carry, Grid, MemoryAccess, Op, Scratch, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.loops.vectors import splat
from llgrad.lower.machine import lanes_of

ALIGNMENT = 64  # of each scratch area

# A loop's body takes the counter and the carried values, and gives their next values.
Body = Callable[[Size, list[UOp]], Sequence[UOp] | None]


def plane_bytes(dtype: DType, length: int) -> int:
    """The aligned size of a scratch area. A complex area has one such plane for each part."""
    return -(-length * dtype.itemsize // ALIGNMENT) * ALIGNMENT


class Builder:
    """Emits the loop-stage statements of one phase, and allocates its scratch memory."""

    def __init__(self, written: Sequence[UOp] = ()) -> None:
        self._statements: list[UOp] = []
        self._numbers = itertools.count(1)
        self._written = set(written)  # loads from these must stay in their place
        self._scratch_bytes = {False: 0, True: 0}
        self.loop_depth = 0
        self.multiples: dict[Index, int] = {}  # what each counter is always a multiple of

    def emit(self, statement: UOp) -> UOp:
        self._statements.append(statement)
        return statement

    def require(self, value: UOp) -> None:
        """Force a value to be computed here. A pinned load has run already."""
        if value.op is not Op.LOAD or not value.arg.pin:
            self.emit(value)

    def scratch(self, dtype: DType, length: int, shared: bool = False) -> UOp:
        offset = self._scratch_bytes[shared]
        part = real_dtype(dtype)
        self._scratch_bytes[shared] += plane_bytes(part, length) * (dtype.itemsize // part.itemsize)
        return UOp(Op.SCRATCH, dtype, (), Scratch(offset, length, shared))

    def load(self, memory: UOp, index: "Size | UOp", lanes: int = 1, mask: UOp = TRUE) -> UOp:
        if mask is FALSE:
            return const(0, memory.dtype)
        pinned = memory.op is Op.SCRATCH or memory in self._written
        access = MemoryAccess(lanes, next(self._numbers) if pinned else 0)
        node = UOp(Op.LOAD, memory.dtype, (memory, index_node(index), mask), access)
        return self.emit(node) if pinned else node

    def store(
        self,
        memory: UOp,
        index: "Size | UOp",
        value: UOp,
        lanes: int = 1,
        mask: UOp = TRUE,
        streaming: bool = False,
    ) -> None:
        if mask is not FALSE:
            sources = (memory, index_node(index), mask, value)
            self.emit(UOp(Op.STORE, VOID, sources, MemoryAccess(lanes, 0, streaming)))

    def prefetch(self, memory: UOp, index: Size, cache_level: int) -> None:
        self.emit(UOp(Op.PREFETCH, VOID, (memory, as_index(index)), cache_level))

    def address(self, memory: UOp, index: Size) -> UOp:
        """Where an element is, within its own address space: 32 bits for shared scratch."""
        dtype = UINT32 if memory.op is Op.SCRATCH else UINT64
        return UOp(Op.ADDRESS, dtype, (memory, as_index(index)))

    def instruction(
        self,
        text: str,
        operands: Sequence[UOp] = (),
        dtype: DType = VOID,
        lanes: int = 1,
        touches_memory: bool = False,
        in_place: bool = False,
    ) -> UOp:
        """Run the target's own assembly here. Each value's dtype chooses its kind of register."""
        details = Assembly(text, lanes, next(self._numbers), touches_memory, in_place)
        return self.emit(UOp(Op.INSTRUCTION, dtype, tuple(operands), details))

    def barrier(self) -> None:
        self.emit(UOp(Op.BARRIER, VOID))

    def loop(
        self, start: Size, stop: Size, step: int, body: Body, first: Sequence[UOp] = ()
    ) -> list[UOp]:
        """Run `body` for each counter value, and give the last carried values.

        Each carried value keeps the shape of its first value.
        """
        if is_nonnegative(start - stop):
            return list(first)
        if is_nonnegative(stop - start - 1) and is_nonnegative(start + step - stop):
            return list(body(start, list(first)) or ())
        last = high(stop) - 1
        if isinstance(start, int):
            last -= (last - start) % step
        counter = new_counter(next(self._numbers), low(start), last)
        self.multiples[counter] = math.gcd(step, *terms(start).values())
        carries = [UOp(Op.CARRY, x.dtype, (), Carry(next(self._numbers), x.shape)) for x in first]
        outer, self._statements = self._statements, []
        self.loop_depth += 1
        following = body(counter, list(carries)) or ()
        self.loop_depth -= 1
        head = (counter, as_index(start), as_index(stop), self._close(outer))
        statement = self.emit(UOp(Op.FOR, VOID, (*head, *carries, *first, *following), step))
        return [UOp(Op.RESULT, x.dtype, (statement,), at) for at, x in enumerate(carries)]

    def sum_loop(
        self, stop: Size, step: int, body: Body, sums: Sequence[UOp], longest: int
    ) -> list[UOp]:
        """`loop` from 0, for a body that only adds to the carried values.

        A long one becomes a tree of loops, each of about `longest` turns that start from zero. The
        rounding error then grows with the logarithm of the length.
        """
        if high(stop) <= 2 * longest * step:
            return self.loop(0, stop, step, body, sums)
        zeros = [splat(const(0, total.dtype), lanes_of(total)) for total in sums]

        def add_block(first: Size, totals: list[UOp]) -> list[UOp]:
            length = least(longest * step, stop - first)
            parts = self.loop(0, length, step, lambda at, parts: body(first + at, parts), zeros)
            return [total + part for total, part in zip(totals, parts)]

        return self.sum_loop(stop, longest * step, add_block, sums, longest)

    def when(self, condition: UOp, body: Callable[[], object], is_rare: bool = False) -> None:
        if condition is TRUE:
            body()
        elif condition is not FALSE:
            outer, self._statements = self._statements, []
            body()
            block = self._close(outer)
            self.emit(UOp(Op.IF, VOID, (condition, block), is_rare or None))

    def phase(self, tasks: Size, items: int = 1) -> UOp:
        return UOp(Op.PHASE, VOID, (self._close([]),), Grid(tasks, items))

    def _close(self, outer: list[UOp]) -> UOp:
        block = UOp(Op.BLOCK, VOID, tuple(self._statements))
        self._statements = outer
        return block


def index_node(index: "Size | UOp") -> UOp:
    """The index of a LOAD or a STORE as a node. It may be an ordinary value, or a vector."""
    return as_index(index) if isinstance(index, int) else index
