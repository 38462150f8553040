"""Interval analysis of integer tensors, so that an index known to be valid needs no check."""

from llgrad.engine.locks import graph_lock
from llgrad.engine.realize import peek
from llgrad.ir.dtype import is_float, limits
from llgrad.ir.index import Index, high
from llgrad.ir.ops import MOVEMENT, Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp

# How far back the analysis looks. It trades time spent on each index against checks saved.
SEARCH_DEPTH = 10
LARGEST_SCANNED = 1 << 17  # elements: looking through more costs more than a check on the device

_SELECTING = (MOVEMENT - {Op.PAD}) | {Op.GATHER, Op.CHECK, Op.CONTIGUOUS, Op.EXAMPLE}
_REARRANGING = frozenset({Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.CONTIGUOUS})

Interval = tuple[int, int]


def exact_bounds(x: UOp) -> Interval | None:
    """The least and the greatest element, if the host already has the values."""
    if numel(x.shape) == 0:
        return None
    while (src := x.src) and x.buffer is None and x.op in _REARRANGING:
        x = src[0]
    if x.op is Op.CONST:
        return x.arg, x.arg
    values = None if x.buffer is None else peek(x)
    return None if values is None else (int(values.min()), int(values.max()))


def bounds(x: UOp) -> Interval:
    """An interval that holds every element of an integer node."""
    with graph_lock:
        return _visit(x, SEARCH_DEPTH, {})


def _visit(node: UOp, depth: int, known: dict[UOp, Interval]) -> Interval:
    if node not in known:
        least, greatest = map(int, limits(node.dtype))
        known[node] = least, greatest
        sources = node.src[:1] if node.op in _SELECTING else node.src
        if isinstance(node, Index):
            known[node] = max(node.low, least), min(node.high, greatest)
        elif node.buffer is not None and node.buffer.size <= LARGEST_SCANNED:
            known[node] = exact_bounds(node) or known[node]
        elif depth and not any(is_float(source.dtype) for source in sources):
            found = _interval(node, [_visit(source, depth - 1, known) for source in sources])
            if found is not None and least <= found[0] and found[1] <= greatest:  # no wraparound
                known[node] = found
    return known[node]


def _interval(node: UOp, sources: list[Interval]) -> Interval | None:
    op = node.op
    if op is Op.CONST:
        return node.arg, node.arg
    if op is Op.IOTA:
        return 0, high(numel(node.shape)) - 1
    if op is Op.ARGSORT:
        return 0, high(node.shape[-1]) - 1
    if op is Op.COMPOSITE and hasattr(composite := node.arg.composite, "greatest"):
        return 0, composite.greatest(node.src)
    if op in _SELECTING or (op is Op.CAST and node.dtype.kind != "b"):
        return sources[0]
    if op is Op.REDUCE and node.arg.combine is Op.ADD:
        count = high(numel(tuple([node.src[0].shape[axis] for axis in node.arg.axes])))
        return min(sources[0][0], 0) * count, max(sources[0][1], 0) * count
    if op is Op.REDUCE:
        chooses = node.arg.combine in (Op.MAX, Op.MIN) and numel(node.src[0].shape) != 0
        return sources[0] if chooses else None
    if op in (Op.WHERE, Op.CONCAT, Op.PAD):
        choices = sources[1:] if op is Op.WHERE else sources
        return min(low for low, _ in choices), max(top for _, top in choices)
    if len(sources) != 2:
        return None
    (a, b), (c, d) = sources
    if op is Op.ADD:
        return a + c, b + d
    if op is Op.SUB:
        return a - d, b - c
    if op is Op.MUL:
        return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
    if op is Op.MAX:
        return max(a, c), max(b, d)
    if op is Op.MIN:
        return min(a, c), min(b, d)
    if op is Op.MOD and c > 0:
        return 0, d - 1
    if op is Op.FLOORDIV and c > 0:
        return min(a // c, a // d), max(b // c, b // d)
    if op is Op.AND and max(a, c) >= 0:
        return 0, min(top for bottom, top in sources if bottom >= 0)
    if op in (Op.OR, Op.XOR) and min(a, c) >= 0:
        return 0, (1 << max(b, d).bit_length()) - 1
    if op is Op.SHR and a >= 0 and c >= 0 and d < 64:
        return a >> d, b >> c
    return None
