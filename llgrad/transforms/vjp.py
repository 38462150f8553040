"""Reverse-mode differentiation: one walk over a graph, applying the gradient rules."""

from collections.abc import Callable, Container, Sequence
from functools import reduce
from operator import add

from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, SEED, UOp, const
from llgrad.lower.composite import expansion, operands_of
from llgrad.ops.axes import with_extent
from llgrad.ops.creation import zeros_like
from llgrad.ops.indexing import update
from llgrad.ops.movement import concat, iota, is_pending, take_region
from llgrad.ops.reductions import sum_to
from llgrad.ops.wrappers import Custom, pass_through
from llgrad.transforms.partials import Gradients
from llgrad.transforms.vjp_rules import VJP_RULES

# A padded gradient fuses with its neighbours, but costs a pass over the whole shape. When more
# than this many slices each cover less than this share of a value, they are added in place.
MAX_PADDED_TERMS = 8

Seeds = Sequence[tuple[UOp, UOp]]  # nodes, each with its gradient


def differentiable_sources(node: UOp) -> list[UOp]:
    op, src = node.op, node.src
    if op is Op.LEAF or not node.flags & GRAD:
        return []
    sources = src[1:] if op is Op.CUSTOM else operands_of(node) if op is Op.COMPOSITE else src
    return [source for source in sources if source.flags & GRAD]


def tap(x: UOp) -> UOp:
    """The same value under a new node that needs a gradient, where a walk can start or end."""
    return UOp(Op.CUSTOM, x.dtype, (x, x), Custom(pass_through, (object(),)))


def gradients(seeds: Seeds, is_target: Callable[[UOp], bool]) -> dict[UOp, UOp]:
    """The gradient of the sum of each `root * seed`, for each target that it reaches."""
    marked = [
        (root, seed if seed.flags & GRAD else UOp(Op.DETACH, seed.dtype, (seed,), SEED))
        for root, seed in seeds
    ]
    return walk_back(marked, is_target)


def walk_back(
    seeds: Seeds, is_target: Callable[[UOp], bool], constants: Container[UOp] = ()
) -> dict[UOp, UOp]:
    """Apply the reverse rules from the seeds, and return the gradient of each target reached.

    The walk doesn't go past the `constants`.
    """
    targets: set[UOp] = set()
    below: dict[UOp, list[UOp]] = {}

    def sources(node: UOp) -> list[UOp]:
        if is_target(node):
            targets.add(node)
        elif node not in constants:
            return below.setdefault(node, differentiable_sources(node))
        return []

    order = toposort(*[root for root, _ in seeds], sources=sources)
    useful = targets.copy()
    for node in order:
        if not useful.isdisjoint(below.get(node, ())):
            useful.add(node)
    terms: dict[UOp, list[UOp]] = {}
    for root, seed in seeds:
        if root in useful:
            terms.setdefault(root, []).append(seed)
    found: dict[UOp, UOp] = {}
    for node in reversed(order):
        if node not in terms:
            continue
        gradient = add_up(terms.pop(node))
        if node in targets:
            found[node] = gradient
            continue
        rule = _composite if node.op is Op.COMPOSITE else VJP_RULES.get(node.op, _missing)
        for source, term in zip(node.src, rule(node, gradient)):
            if term is not None and source in useful:
                terms.setdefault(source, []).append(sum_to(term, source.shape))
    return found


def _missing(node: UOp, gradient: UOp) -> Gradients:
    if node.op is Op.EXAMPLE:
        raise RuntimeError("backward can't reach out of a function under vmap: use llgrad.grad")
    raise NotImplementedError(f"the operation {node.op} has no derivative")


def _composite(node: UOp, gradient: UOp) -> Gradients:
    """The gradients of a composite, by its own rule or else through its expansion."""
    own: Gradients | None = node.arg.composite.gradient(node, gradient)
    if own is not None:
        return own
    # Two operands can be one node, so each gets a node of its own where its gradient is read off.
    taps = [tap(x) if x.flags & GRAD else x for x in operands_of(node)]
    found = walk_back([(expansion(node, taps), gradient)], set(taps).__contains__)
    return [found.get(x) for x in taps]


def add_up(terms: list[UOp]) -> UOp:
    """A sum of gradients, in which each slice or gather costs only what it touches."""
    if len(terms) == 1 or not any(term.op in (Op.PAD, Op.UPDATE) for term in terms):
        return reduce(add, terms)
    zeros = zeros_like(terms[0])
    zero = const(0, zeros.dtype)
    pads, scatters, dense = [], [], []
    for term in terms:
        if is_pending(term, Op.PAD) and term.src[1] is zero:
            pads.append(term)
        elif is_pending(term, Op.UPDATE) and term.src[0] is zeros and term.arg.combine is Op.ADD:
            scatters.append(term)
        else:
            dense.append(term)
    if (joined := _tiling(pads)) is not None:
        pads, dense = [], [joined, *dense]
    small = list(filter(_is_small, pads))
    if len(small) <= MAX_PADDED_TERMS:
        small = []
    dense += [pad for pad in pads if not (small and _is_small(pad))]
    result = reduce(add, dense) if dense else zeros
    for pad in small:
        positions = take_region(iota(pad.shape), pad.arg._replace(shape=pad.src[0].shape))
        result = update(result, positions, pad.src[0], Op.ADD, unique=True)
    for scatter in scatters:
        result = scatter.replace((result, *scatter.src[1:]))
    return result


def _is_small(pad: UOp) -> bool:
    return high(numel(pad.src[0].shape)) * MAX_PADDED_TERMS < high(numel(pad.shape))


def _tiling(pads: list[UOp]) -> UOp | None:
    """The sum as a concatenation, if the padded pieces lie end to end along one axis."""
    if len(pads) < 2 or any(step != 1 for pad in pads for step in pad.arg.steps):
        return None
    shape = pads[0].shape
    axis = next((k for k, n in enumerate(pads[0].src[0].shape) if n != shape[k]), 0)
    pieces, end = [], shape[axis] * 0
    for pad in sorted(pads, key=lambda pad: high(pad.arg.starts[axis])):
        piece = pad.src[0]
        if pad.arg.starts[axis] != end or with_extent(piece.shape, axis, shape[axis]) != shape:
            return None
        pieces.append(piece)
        end = end + piece.shape[axis]
    return concat(pieces, axis) if end == shape[axis] else None
