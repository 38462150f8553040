"""The dependence test: whether the iterations of a loop may run in any order."""

from llgrad.ir.graph import substitute
from llgrad.ir.index import Index, plain, stride
from llgrad.ir.ops import Op, Size
from llgrad.lower.control.facts import Facts, bounded_atoms, proves, with_fact
from llgrad.lower.control.memory import Block, Layout, may_overlap, origins
from llgrad.lower.control.routine import (
    Access,
    Jump,
    Label,
    Launch,
    Loop,
    NativeCall,
    Reserve,
    Store,
    newest,
    walk,
)

_OTHER_ITERATION = 1 << 40  # added to the numbers of its values, which so are the newest


def obstacle(loop: Loop) -> str | None:
    """The reason why iterations depend on each other, or None. The loop's carries are ignored."""
    statements = list(walk(loop.body))
    labels = {x for x in statements if isinstance(x, Label)}
    if any(isinstance(x, Launch) for x in statements):
        return "its array statements run as kernels, with their own vectors and threads"
    if loop.stop is None or any(isinstance(x, Jump) and x.label not in labels for x in statements):
        return "it ends on a condition"
    if any(isinstance(x, NativeCall) and x.function.op is not Op.CALL for x in statements):
        return "it draws random numbers"
    if any(isinstance(x, Reserve) and _outside(x.header, loop) for x in statements):
        return "it grows a list"
    if loop.is_independent is not None:
        return None if loop.is_independent else "the library runs it in order"
    accesses = {(x.element, type(x), x.facts): x for x in statements if isinstance(x, Access)}
    by_layout: dict[Layout, list[Access]] = {}
    for access in accesses.values():
        by_layout.setdefault(access.element.layout, []).append(access)
    groups = [group for layout, group in by_layout.items() if _outside(layout.block, loop)]
    shared = [x for group in groups for x in _representatives(group, loop)]
    for store in [x for x in shared if isinstance(x, Store)]:
        if not all(_never_meet(store, other, loop) for other in shared):
            return "one iteration may write what another uses"
    return None


def _representatives(group: list[Access], loop: Loop) -> list[Access]:
    """The accesses to test. If each iteration keeps to its own row, one stands for all."""
    columns = [set(axis) for axis in zip(*[x.element.subscripts for x in group])]
    has_own_row = any(len(axis) == 1 and _moves_evenly(axis.pop(), loop) for axis in columns)
    if not has_own_row or any(x.lanes > 1 for x in group):
        return group
    return [max(group, key=lambda x: isinstance(x, Store))]


def _outside(block: Block, loop: Loop) -> list[Block]:
    """The origins of a block that were allocated outside the loop."""
    if block.header is not None and not _outside(block.header, loop):
        return []
    return [origin for origin in origins(block) if origin.number < loop.number]


def _never_meet(store: Access, other: Access, loop: Loop) -> bool:
    """Whether two accesses reach different elements, when they are in different iterations."""
    layout, block = store.element.layout, other.element.layout.block
    if max(layout.block.number, block.number) >= loop.number:
        pairs = [(x, y) for x in _outside(layout.block, loop) for y in _outside(block, loop)]
        return not any(x is y or x in y.overlaps for x, y in pairs)
    if not may_overlap(layout.block, block):
        return True
    is_fixed = all(newest(size) < loop.number for size in (layout.offset, *layout.strides))
    if layout != other.element.layout or not is_fixed or max(store.lanes, other.lanes) > 1:
        return False
    axes = list(zip(store.element.subscripts, other.element.subscripts))
    if any(a is b and _moves_evenly(a, loop) for a, b in axes):
        return True
    facts = store.facts
    for fact in other.facts:
        facts = with_fact(facts, _elsewhere(fact.size, loop))
    gaps = [a - _elsewhere(b, loop) for a, b in axes]
    later = _elsewhere(loop.counter, loop) - loop.counter
    return all(_differ(gaps, with_fact(facts, order - 1)) for order in (later, -later))


def _moves_evenly(subscript: Size, loop: Loop) -> bool:
    slope = stride(subscript, loop.counter)
    if not isinstance(slope, int) or slope == 0:
        return False
    return newest(subscript - loop.counter * slope) < loop.number


def _differ(gaps: list[Size], facts: Facts) -> bool:
    return any(proves(facts, gap - 1) or proves(facts, -gap - 1) for gap in gaps)


def _elsewhere(size: Size, loop: Loop) -> Size:
    """The same index in another iteration: each value that the loop sets is a new unknown."""
    changes = {
        x: Index(Op.BOUNDED, x.dtype, x.src, x.arg._replace(newest=x.arg.newest + _OTHER_ITERATION))
        for x in bounded_atoms(size)
        if x.arg.newest >= loop.number
    }
    return plain(substitute(size, changes)) if isinstance(size, Index) and changes else size
