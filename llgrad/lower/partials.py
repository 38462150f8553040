"""Kernels in several phases, such as the partial results of a long reduction and their sum."""

from collections.abc import Iterable, Sequence

from llgrad.ir.dtype import VOID, DType
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, high, new_range, nonnegative, product, ravel
from llgrad.ir.ops import Op, Size, Workspace
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choices, Chooser, T
from llgrad.lower.folds import State, combined, folded, initial, results, term
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import (
    arguments,
    axes_of,
    find,
    is_inexact_sum,
    kernel,
    level,
    load,
    param,
    store,
    stores_of,
)
from llgrad.lower.ranges import (
    Replacement,
    block,
    merge_ranges,
    replace_ranges,
    split,
    unused_numbers,
)


class Phases:
    """Collects the phases of one program, and the memory through which they communicate."""

    def __init__(self, ast: UOp, choices: Choices | None = None) -> None:
        self._choices = choices or Choices()
        self._first_slot = max(arguments(ast), default=0) + 1
        self._nbytes: list[Size] = []
        self._prepared: list[tuple[int, int]] = []
        self.phases: list[UOp] = []

    def choose(self, name: str, default: T, others: Iterable[T]) -> T:
        """Make a decision for the next phase. Its name has the phase's number, unless that is 0."""
        phase = f"phase{len(self.phases)}." if self.phases else ""
        return self._choices.choose(phase + name, default, others)

    def workspace(self, dtype: DType, size: Size) -> UOp:
        self._nbytes.append(size * dtype.itemsize)
        return param(self._first_slot + len(self._nbytes) - 1, dtype, high(size))

    def workspace_over(self, dtype: DType, axes: Sequence[Index]) -> tuple[UOp, Size]:
        """Memory with an element for each point of some ranges, and a point's index in it."""
        shape = tuple([high(axis.extent) if axis.ranges else axis.extent for axis in axes])
        return self.workspace(dtype, product(shape)), ravel(axes, shape)

    def add_filling(self, phase: UOp, memory: UOp, is_kept: bool) -> None:
        """Add a phase that fills some workspace. If that `is_kept`, later calls may skip it."""
        if is_kept:
            self._prepared.append((len(self.phases), memory.arg.slot - self._first_slot))
        self.phases.append(phase)

    def program(self) -> UOp:
        workspace = Workspace(tuple(self._nbytes), tuple(self._prepared))
        return UOp(Op.PROGRAM, VOID, tuple(self.phases), workspace)


def steady_choice(slot: int) -> str:
    """The name of the decision that an argument will be the same in the calls to come."""
    return f"steady_p{slot}"


def is_steady(node: UOp, choose: Chooser) -> bool:
    """Whether a value depends only on steady memory, so that what is made of it can be kept."""
    used = arguments(node)
    if any(x.op is not Op.PARAM for x in used.values()):
        return False
    return bool(used) and all(choose(steady_choice(slot), False, (True,)) for slot in sorted(used))


def splittable(ast: UOp) -> list[UOp]:
    """The reductions that can be cut into blocks with no work done twice."""
    axes = axes_of(ast)
    return [
        node
        for node in find(Op.RANGE_REDUCE, level(*stores_of(ast)))
        if node.ranges.issuperset(axes)
        and all(inner.ranges - node.ranges for inner in find(Op.RANGE_REDUCE, level(node.src[0])))
    ]


def peel(ast: UOp, node: UOp, size: int) -> tuple[UOp, UOp]:
    """Split a reduction along one range into whole blocks of `size` and a remainder.

    Returns the new kernel, and the reduction over the whole blocks. Those need no tails, and can be
    reduced side by side.
    """
    axis, *others = axes_of(node)
    if others or not isinstance(extent := axis.extent, int) or not 0 < extent % size < extent:
        return ast, node
    numbers, parts = unused_numbers(ast), []
    for start, length in ((0, extent - extent % size), (extent - extent % size, extent % size)):
        index = new_range(length, next(numbers))
        change = Replacement(start + index, only_ranges([index]))
        state = [replace_ranges(x, {axis: change}) for x in term(node)]
        parts.append(folded(node, state, change.axes))
    total = combined(node, parts[0], parts[1])
    return substitute(ast, dict(zip(results(node), total))), parts[0][0]


def split_fold(
    ast: UOp, node: UOp, size: int, phases: Phases, strip: int = 0, multiple: int = 1
) -> tuple[UOp, UOp]:
    """Split a kernel in two: the first reduces blocks of about `size` points, the second the rest.

    With `strip`, the first takes that many points at a time along the whole of the kernel's last
    range, and keeps its sums in memory. That reads a matrix in order while summing its columns.
    """
    numbers, axes = unused_numbers(ast), axes_of(ast)
    blocks = block(axes_of(node), size, numbers, strip or multiple)
    state: State = [replace_ranges(x, blocks.changes) for x in term(node)]
    areas = [phases.workspace_over(x.dtype, [*blocks.outer, *axes]) for x in state]
    memories, index = [memory for memory, _ in areas], areas[0][1]
    order, serial = [*blocks.outer, *axes], list[Index]()
    if strip:
        strips = block(blocks.inner, strip, numbers, strip)
        state = folded(node, [replace_ranges(x, strips.changes) for x in state], strips.inner)
        later = nonnegative(sum(strips.outer) - 1)
        earlier = [later.where(load(x, index, later), y) for x, y in zip(memories, initial(node))]
        state = combined(node, earlier, state, in_order=True)
        order, serial = [*axes[:-1], *blocks.outer, *strips.outer, axes[-1]], [*strips.outer]
    else:
        state = folded(node, state, blocks.inner)
    first = kernel(order, [store(memory, index, x) for memory, x in zip(memories, state)], serial)
    totals = folded(node, [load(memory, index) for memory in memories], blocks.outer)
    return first, substitute(ast, dict(zip(results(node), totals)))


def split_long_sums(ast: UOp, longest: int) -> UOp:
    """Cut each range that floats are summed along, so that it can be summed block by block."""
    while True:
        sums = [x for x in find(Op.RANGE_REDUCE, toposort(ast)) if is_inexact_sum(x)]
        long = [axis for node in sums for axis in axes_of(node) if high(axis.extent) > 2 * longest]
        if not long:
            return ast
        ast = replace_ranges(ast, split(long[0], longest, unused_numbers(ast)).changes)


def precompute(ast: UOp, node: UOp, axes: Sequence[Index], phases: Phases) -> tuple[UOp, UOp]:
    """Split a kernel in two: one stores `node`, laid out along `axes`, and one loads it."""
    axes = [axis for axis in axes if axis in node.ranges]
    memory, index = phases.workspace_over(node.dtype, axes)
    first = merge_ranges(kernel(axes, [store(memory, index, node)]))
    return first, merge_ranges(substitute(ast, {node: load(memory, index)}))
