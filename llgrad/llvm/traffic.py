"""How a loop nest on a CPU treats data that doesn't fit in the caches."""

from collections.abc import Sequence

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, low, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.llvm.target import CPUTarget
from llgrad.lower.choices import Chooser
from llgrad.lower.kernel import address, axes_of, find, level, points, stores_of
from llgrad.lower.loops.access import is_aligned
from llgrad.lower.loops.tile import Plan

# Stores bypass the caches once the data fills this part of the last one. Sooner would deprive
# the next kernel of what it could have found there.
STREAMING_PART = 0.75
CACHE_SHARE = 12 << 20  # bytes; a core can't count on more of a cache that many others use
LONG_ROW = 16  # cache lines: the ends of a shorter row would take too much of it to align


def plan_traffic(
    ast: UOp, order: Sequence[Index], plan: Plan, target: CPUTarget, choose: Chooser
) -> None:
    """Add streaming stores and prefetches to a plan."""
    loads, stores = find(Op.LOAD, toposort(ast)), stores_of(ast)
    touched = touched_bytes([*loads, *stores])
    outputs = {statement.src[0] for statement in stores}
    if (
        target.has_streaming_stores
        and sum(touched[memory] for memory in outputs) > target.l2_bytes * target.threads
        and outputs.isdisjoint(node.src[0] for node in loads)
        and order
    ):
        cached = min(target.l3_bytes * STREAMING_PART, CACHE_SHARE * target.threads)
        plan.streaming = choose("streaming", sum(touched.values()) > cached, (False, True))
    if plan.streaming:
        _anchor(order[-1], stores[0], plan, target)
    _prefetch_rows(stores, [x for x in loads if touched[x.src[0]] > target.l2_bytes], plan, target)
    if any(plan.prefetches.values()) and not choose("prefetch", True, [False]):
        plan.prefetches.clear()


def touched_bytes(nodes: Sequence[UOp]) -> dict[UOp, int]:
    """At most how much of each memory some nodes load or store."""
    touched: dict[UOp, int] = {}
    for node in nodes:
        if node.op in (Op.LOAD, Op.STORE):
            memory = node.src[0]
            nbytes = min(points(node.ranges), memory.arg.size) * memory.dtype.itemsize
            touched[memory] = max(touched.get(memory, 0), nbytes)
    return touched


def _anchor(axis: Index, store: UOp, plan: Plan, target: CPUTarget) -> None:
    """Only aligned stores can stream, so a row that may start anywhere needs a head."""
    line = target.cache_line // store.src[0].dtype.itemsize
    if stride(address(store), axis) == 1 and low(axis.extent) >= LONG_ROW * line:
        first = address(store) - axis
        free = len(plan.steps) == 1 and plan.margins.get(axis, (0, 0)) == (0, 0)
        if free and axis in plan.steps and not is_aligned(first, line, {}):
            plan.anchors[axis] = (first, line)


def _prefetch_rows(
    stores: Sequence[UOp], far: Sequence[UOp], plan: Plan, target: CPUTarget
) -> None:
    """Memory idles while a row is gone over again, so the last of those loops fetches the next."""
    folds = find(Op.RANGE_REDUCE, level(*stores))
    for fold in folds[-1:]:
        along = [axis for axis, step in plan.fold_steps[fold].items() if step.lanes > 1]
        length, body, again = points(axes_of(fold)), level(fold.src[0]), level(*stores)
        plan.prefetches[fold] = [
            (node, length, 2)
            for node in far
            if node in body
            and node in again
            and any(stride(address(node), axis) == 1 for axis in along)
            and length * node.dtype.itemsize <= target.l2_bytes // 8
        ]
