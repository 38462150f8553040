"""Orders kernels to save memory, and decides which may store a result over one of their inputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import Index, as_index, high, is_nonnegative
from llgrad.ir.ops import Op, Size, Storage
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.queries import owner
from llgrad.lower.indexing import fresh_ranges, only_ranges
from llgrad.lower.kernel import (
    address,
    axes_of,
    find,
    flat_index,
    kernel,
    level,
    load,
    param_for,
    store,
    stores_of,
)

# How many kernels may move to save one copy. More would take longer to search.
MAX_MOVED = 16
# A kernel runs early if it allocates at most FEW_BYTES, or 1/SHRINKING of its largest input.
FEW_BYTES, SHRINKING = 1 << 12, 4


class Step(NamedTuple):
    """A kernel in a schedule, with the inputs that it overwrites."""

    kernel: Kernel
    donors: dict[UOp, UOp]  # maps a result to the node whose memory it takes over
    backward: bool = False  # whether it stores something that depends on a gradient


def first_owners(steps: Iterable[Step]) -> dict[UOp, UOp]:
    """For each node that takes over another's memory, the node that had that memory first."""
    first: dict[UOp, UOp] = {}
    for step in steps:
        first.update({node: first.get(old, old) for node, old in step.donors.items()})
    return first


def readers_first(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Move the other readers of a value ahead of its UPDATE, which then needs no copy."""
    writers = {node: at for at, current in enumerate(kernels) for node in current.writes}
    bases = {
        at: owner(x.writes[0].src[0]) for at, x in enumerate(kernels) if x.writes[0].op is Op.UPDATE
    }
    needs = [[*x.reads, *([bases[at]] if at in bases else [])] for at, x in enumerate(kernels)]
    readers = defaultdict[UOp, list[int]](list)
    for at, nodes in enumerate(needs):
        for node in nodes:
            readers[node].append(at)
    order: dict[int, None] = {}

    def to_move(reader: int, waiting: list[int]) -> list[int]:
        """A reader and the unplaced kernels that it needs. Empty if those can't be moved."""
        found = [reader]
        for at in found:
            if at in waiting or len(found) + len(waiting) > MAX_MOVED:
                return []
            sources = dict.fromkeys(writers[node] for node in needs[at] if node in writers)
            found += [x for x in sources if x not in order and x not in found]
        return sorted(found)

    for first in range(len(kernels)):
        waiting = [first]
        while waiting:
            at = waiting[-1]
            others = readers[bases[at]][-MAX_MOVED:] if at in bases and at not in order else []
            moves = (to_move(reader, waiting) for reader in others if reader not in order)
            if earliest := next(filter(None, moves), [])[:1]:
                waiting += earliest
            else:
                order[waiting.pop()] = None
    return [kernels[at] for at in order]


def shrinking_first(
    kernels: Sequence[Kernel], results: Collection[UOp], flags: Collection[UOp]
) -> list[Kernel]:
    """Run each kernel that takes little new memory as soon as it can, so that its inputs die early.

    A weight's gradient and its update then come right after the layer's, and not after the whole
    backward pass. `results` have their memory from the start. A kernel stays behind those that
    compute the `flags`, and behind the other readers of any value that it might overwrite.
    """
    # For each kernel, the position of the one that it runs right after, or -1.
    anchors: list[int] = []
    written: dict[UOp, int] = {}  # the latest anchor of a kernel that writes each node
    read: dict[UOp, int] = {}
    checked = max([at for at, x in enumerate(kernels) if set(x.writes) & set(flags)], default=-1)
    for anchor, (_, writes, reads, _) in enumerate(kernels):
        added = sum(_bytes(node) for node in writes if node not in results)
        taken = max([_bytes(node) for node in reads if node in written], default=0)
        stays = anchor <= checked or writes[0].op in (Op.UPDATE, Op.CONCAT)
        if not stays and added <= max(FEW_BYTES, taken // SHRINKING):
            sizes = set(map(_bytes, writes))
            rivals = [read.get(node, -1) for node in reads if _bytes(node) in sizes]
            anchor = max([checked, *rivals, *[written.get(node, -1) for node in reads]])
        anchors.append(anchor)
        written.update(dict.fromkeys(writes, anchor))
        read.update({node: max(read.get(node, -1), anchor) for node in reads})
    return [kernels[at] for at in sorted(range(len(kernels)), key=anchors.__getitem__)]


def _bytes(node: UOp) -> int:
    return high(numel(node.shape)) * node.dtype.itemsize


def place_in_donors(
    kernels: Sequence[Kernel], is_spare: Callable[[UOp, int], bool]
) -> Iterator[tuple[int, Step]]:
    """Give results the memory of values that are read for the last time.

    `is_spare(node, position)` says whether nothing but these kernels needs `node` once the one
    at `position` starts. An UPDATE always gets a donor: a copy, if the old value must live on.
    Each step comes with the position of the kernel that it belongs to.
    """
    last_read = {}
    for position, (_, writes, reads, _) in enumerate(kernels):
        last_read.update(dict.fromkeys(reads, position))
        if writes[0].op is Op.UPDATE:
            last_read[owner(writes[0].src[0])] = position
    for position, current in enumerate(kernels):
        root = current.writes[0]
        old = [owner(root.src[0])] if root.op is Op.UPDATE else current.reads
        spare = [node for node in old if last_read[node] == position and is_spare(node, position)]
        if root.op is Op.UPDATE:
            yield from ((position, step) for step in _update(current, old[0], bool(spare)))
        else:
            yield position, Step(current, _choose_donors(current, spare))


def _choose_donors(current: Kernel, spare: list[UOp]) -> dict[UOp, UOp]:
    """Match a kernel's results with the `spare` inputs that they can safely overwrite."""
    donors: dict[UOp, UOp] = {}
    if not spare or find(Op.RANGE_ARGSORT, level(current.ast)):
        return donors
    for result, target in zip(current.writes, stores_of(current.ast)):
        for node in spare if result.op is not Op.CONCAT else ():
            alike = node.dtype == result.dtype and numel(node.shape) == numel(result.shape)
            if alike and node not in donors.values() and _may_overwrite(current, node, target):
                donors[result] = node
                break
    return donors


def _may_overwrite(current: Kernel, node: UOp, target: UOp) -> bool:
    """Whether each load of `node` is of the element about to be stored, or of one never stored."""
    if node not in current.reads:
        return True
    ast = current.ast
    memory = param_for(len(current.writes) + current.reads.index(node), node)
    nodes = toposort(ast)
    folded = set(toposort(*[fold.src[0] for fold in find(Op.RANGE_REDUCE, nodes)]))
    for access in find(Op.LOAD, nodes):
        if access.src[0] is memory:
            same = address(access) == address(target) and access not in folded and not ast.arg
            if not same and not _disjoint(address(access), address(target)):
                return False
    return True


def _disjoint(first: Size, second: Size) -> bool:
    """Whether two indices can be proved to differ at all points of their ranges."""
    # Give one side ranges of its own, since the two may be at different points.
    other = as_index(second)
    renamed = {
        axis: Index(Op.RANGE, axis.dtype, axis.src, -1 - axis.arg)
        for axis in find(Op.RANGE, toposort(other))
    }
    moved = substitute(other, renamed)
    assert isinstance(moved, Index)
    return is_nonnegative(first - moved - 1) or is_nonnegative(moved - first - 1)


def _update(current: Kernel, old: UOp, spare: bool) -> Iterator[Step]:
    """The steps of an UPDATE: in place if that is safe, else through a temporary or a copy."""
    result = current.writes[0]
    stores = stores_of(current.ast)
    if spare and (not stores or _may_overwrite(current, old, stores[0])):
        yield Step(current, {result: old})
    elif spare and not current.ast.arg and not find(Op.CLAMP, toposort(stores[0].src[1])):
        yield from _through_temporary(current, old)
    else:
        copy = _temporary(result, numel(result.shape))
        (index,) = fresh_ranges(copy.shape)
        statement = store(param_for(0, copy), index, load(param_for(1, old), index))
        ast = kernel(only_ranges([index]), [statement])
        yield Step(Kernel.numbered(ast, [copy], [old]), {})
        yield Step(current, {result: copy})


def _through_temporary(current: Kernel, old: UOp) -> Iterator[Step]:
    """Compute all the new values first, and then put them in place."""
    ast, result = current.unnumbered(), current.writes[0]
    axes, (target,) = axes_of(ast), stores_of(ast)
    values = _temporary(result, numel(result.src[1].shape))
    flat = flat_index(axes)
    new, reloaded = target.src[3], load(param_for(1, values), flat)
    if result.arg.combine is not None:
        new, reloaded = new.src[1], new.replace((new.src[0], reloaded))
    compute = kernel(axes, [store(param_for(0, values), flat, new)])
    place = kernel(axes, [store(target.src[0], address(target), reloaded)])
    yield Step(Kernel.numbered(compute, [values], current.reads), {})
    yield Step(Kernel.numbered(place, [result], [values]), {result: old})


def _temporary(model: UOp, size: Size) -> UOp:
    """A new node that names temporary memory."""
    return UOp(Op.BUFFER, model.dtype, (), Storage((size,)))
