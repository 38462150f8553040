"""Fusion: which nodes of a tensor graph are stored, and by which kernel.

Nodes are visited from the outputs back. By then every use of a node is known: in which kernel,
at which element, and inside which loops. The node is inlined into those kernels unless that
would repeat expensive work, or spoil a kernel's plan.
"""

import math
import operator
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from llgrad.ir.dtype import is_complex, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, ravel, terms
from llgrad.ir.ops import ELEMENTWISE, MOVEMENT, TRANSCENDENTAL, Op, Shape
from llgrad.ir.uop import FALSE, TRUE, UOp
from llgrad.lower.indexing import Element, fresh_ranges, moved, only_ranges, pieces, reduced
from llgrad.lower.kernel import find
from llgrad.lower.procedure import is_procedure

# Costs are in simple operations for each element.
LOAD_COST = 2
COSTS = {
    **dict.fromkeys(TRANSCENDENTAL, 16),
    **dict.fromkeys((Op.SIN, Op.COS, Op.TAN), 32),
    Op.POW: 64,
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.FLOORDIV, Op.MOD, Op.FMOD, Op.GATHER), 4),
    **dict.fromkeys(MOVEMENT, 0),
    Op.PAD: 2,
    Op.ARGEXTREME: 4,
    Op.REDUCE: 100,
}
_COMPLEX_COSTS = {
    **dict.fromkeys(TRANSCENDENTAL, 128),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.ABS), 24),
    **dict.fromkeys((Op.ADD, Op.SUB, Op.NEG, Op.WHERE), 2),
    **dict.fromkeys((Op.REAL, Op.IMAG), 0),
    Op.MUL: 4,
}
CHEAP = 8  # above this cost, a value is stored rather than computed twice
GATE_COST = 32  # up to this, a gate is computed again by each kernel that has its argument
SCALAR_COST = 16  # above this, it is stored rather than computed without vectors or threads

# Larger kernels save memory traffic, but compile more slowly and recur less often.
MAX_NODES = 400
MAX_INPUTS = 48
MAX_ARGUMENTS = 112  # with results and run-time sizes; OpenCL promises 128, and plans add a few
MAX_REDUCTIONS = 8
MASKED_WASTE = 2  # padding may add as many points again, which are computed in vain
MAX_INLINE_PIECES = 4  # of a CONCAT: each element tests every piece
MAX_NESTING = 8  # of gathers, and reshapes that divide: each may double an index's expression
SMALL_KERNEL = 1 << 16  # points; so few that one thread, or any order, will do
SHORTEST_CONTRACTION = 4  # shorter sums of products unroll into the kernel that reads them

_LEAVES = frozenset({Op.PARAM, Op.CONST, Op.VAR, Op.IOTA})
_FREE = _LEAVES | MOVEMENT - {Op.PAD} | {Op.CONTIGUOUS}  # these compute nothing
_OWN_KERNEL = frozenset({Op.UPDATE, Op.SCAN, Op.ARGSORT, Op.COMPOSITE, Op.RESULT})
_FULL = "the kernel that reads it is full"


@dataclass(eq=False)
class Group:
    """The nodes of one kernel."""

    root: UOp
    indices: Shape  # of the element that one point of the kernel computes
    piece: int = 0  # which source, if the root is a CONCAT
    reason: str = ""  # why the root is stored, unless that was asked for
    extra: list[Element] = field(default_factory=list)  # stored as well, on the way to the root
    inputs: set[UOp] = field(default_factory=set)  # each becomes at most one argument
    sizes: set[UOp] = field(default_factory=set)  # run-time offsets and extents
    nodes: int = 0
    reductions: int = 0
    closed: bool = False  # takes no more reductions

    @property
    def arguments(self) -> int:
        """How many the kernel takes so far, at most."""
        return 1 + len(self.extra) + len(self.inputs) + len(self.sizes)

    @property
    def is_serial(self) -> bool:
        """Whether the kernel is one long scan, or a scatter whose positions may repeat."""
        axes, root = only_ranges(self.indices), self.root
        ordered = root.op is Op.SCAN or (root.op is Op.UPDATE and not root.arg.unique)
        return ordered and len(axes) == 1 and high(axes[0].extent) > SMALL_KERNEL

    @property
    def writes(self) -> list[UOp]:
        root, others = self.root, [element.node for element in self.extra]
        if root.op is Op.COMPOSITE:
            composite = root.arg.composite
            further = range(1, len(composite.labels.results))
            others = [UOp(Op.RESULT, composite.dtype(root.src, at), (root,), at) for at in further]
        return [root, *others]

    @property
    def by_label(self) -> dict[str, Index]:
        """The range of each label of a COMPOSITE. Those of its batch come before them."""
        labels = self.root.arg.composite.domain(self.root.src)[1]
        return dict(zip(labels, only_ranges(self.indices[-len(labels) :])))

    def labelled(self, node: UOp, labels: str) -> Element:
        """The element of a COMPOSITE's operand or result at one point of the kernel."""
        ranges = self.by_label
        indices = (*self.indices[: -len(ranges)], *[ranges[label] for label in labels])
        trailing = indices[len(indices) - len(node.shape) :]
        return Element(node, tuple([0 if n == 1 else i for i, n in zip(trailing, node.shape)]))

    def values(self) -> list[Element]:
        """What the kernel computes at each point, for its root to store."""
        root = self.root
        if root.op is Op.COMPOSITE:
            return [
                self.labelled(*pair) for pair in zip(root.src, root.arg.composite.labels.operands)
            ]
        if root.op is Op.UPDATE:
            positions = Element(root.src[1], self.indices)
            return [positions, positions.of(root.src[2])]
        if root.op in (Op.CONCAT, Op.SCAN, Op.ARGSORT):
            return [Element(root.src[self.piece], self.indices)]
        return [Element(root, self.indices)]


class Loop(NamedTuple):
    axis: Index
    owner: UOp | None  # a REDUCE, or None for the kernel itself


class Use(NamedTuple):
    group: Group
    element: Element | None  # None where the data decides, under a GATHER
    loops: tuple[Loop, ...]  # outermost first, up to the last that the element depends on

    @property
    def evaluations(self) -> int:
        return math.prod(high(loop.axis.extent) for loop in self.loops)

    def repeats(self, size: int) -> bool:
        """Whether a node of this size would be computed more often than it has elements."""
        if self.element is None:
            return True
        return self.evaluations > (size if self.element.mask is TRUE else size * MASKED_WASTE)

    @property
    def is_in_short_window(self) -> bool:
        """Whether this is in a plain reduction that unrolls, which makes most masks constant."""
        taps = [high(loop.axis.extent) for loop in self.loops if loop.owner is not None]
        is_plain = self.group.reductions == 1 and not self.group.closed
        return is_plain and 0 < len(taps) <= 2 and max(taps) <= SHORTEST_CONTRACTION

    @property
    def is_every_point(self) -> bool:
        """Whether this is one whole element for each point of the kernel, in no reduction."""
        axes = only_ranges(self.group.indices)
        if self.element is None or self.element.mask is not TRUE:
            return False
        return self.loops == tuple([Loop(axis, None) for axis in axes])


def cost_of(node: UOp) -> int:
    """In simple operations for each element."""
    usual = 0 if node.op is Op.COMPLEX else COSTS.get(node.op, 1)
    has_parts = node.src and is_complex(node.src[-1].dtype)
    return _COMPLEX_COSTS.get(node.op, usual) if has_parts else usual


def owner(node: UOp) -> UOp:
    """The node whose memory holds a stored `node`."""
    while node.op in (Op.RESHAPE, Op.CONTIGUOUS):
        node = node.src[0]
    return node


def fuse(outputs: Sequence[UOp], parallel_rows: int, inlined: Container[UOp] = ()) -> list[Group]:
    """The kernels that store `outputs`, in an order in which they can run."""
    return _Fusion(outputs, parallel_rows, inlined).run()


def is_contraction(node: UOp) -> bool:
    """Whether a REDUCE sums products in which each factor has an axis that the other lacks."""
    product = node.src[0]
    if node.arg.combine is not Op.ADD or product.op is not Op.MUL:
        return False
    if _size([product.shape[axis] for axis in node.arg.axes]) < SHORTEST_CONTRACTION:
        return False
    element = Element(product, fresh_ranges(product.shape))
    kept = {index for axis, index in enumerate(element.indices) if axis not in node.arg.axes}
    left, right = (varying(element.of(factor)) & kept for factor in product.src)
    return bool(left - right and right - left)


def is_widening(node: UOp) -> bool:
    return node.op is Op.CAST and is_half(node.src[0].dtype)


def _has_own_plan(node: UOp) -> bool:
    return node.arg.combine is Op.SOFTMAX or is_contraction(node)


def _has_room_for_plan(use: Use) -> bool:
    """Whether a kernel could become the contraction that it reads here."""
    indices = use.element.indices if use.element else ()
    atoms = [atom for index in indices for product in terms(index) for atom in product]
    linear = all(atom.op in (Op.RANGE, Op.SIZE) for atom in atoms)
    return use.is_every_point and linear and not use.group.reductions


def varying(element: Element) -> frozenset[Index]:
    """The ranges along which an element may change."""
    while element.node.op in MOVEMENT and element.node.op is not Op.PAD:
        element = moved(element)
    return element.ranges


def _sizes(node: UOp) -> list[UOp]:
    """The run-time sizes that a node itself brings into a kernel."""
    starts = node.arg.starts if node.op in (Op.SLICE, Op.PAD) else ()
    indices = [x for x in (*node.shape, *starts, *node.src) if isinstance(x, Index)]
    return find(Op.SIZE, toposort(*indices)) if indices else []


def _merges_axes(reshape: UOp) -> bool:
    old, new = ({1, *accumulate(x.shape, operator.mul)} for x in (reshape.src[0], reshape))
    return not old <= new


def _size(shape: Collection[Index | int]) -> int:
    return math.prod(map(high, shape))


class _Fusion:
    def __init__(self, outputs: Sequence[UOp], parallel_rows: int, inlined: Container[UOp]) -> None:
        self.parallel_rows, self.inlined = parallel_rows, inlined
        self.order = toposort(*outputs, sources=lambda node: () if 0 in node.shape else node.src)
        self.position = {node: position for position, node in enumerate(self.order)}
        self.required = {owner(node) for node in outputs}
        updates = [node for node in reversed(self.order) if node.op is Op.UPDATE]
        self.first_update = {owner(node.src[0]): self.position[node] for node in updates}
        self.barriers = {owner(node) for node in self.order if node.op is Op.CONTIGUOUS}
        self.barriers.update(
            owner(x) for node in filter(is_procedure, self.order) for x in node.src
        )
        self.barriers.update(self._too_nested())
        self.required.update(self.first_update, self.barriers)
        self.uses: dict[UOp, dict[Use, None]] = {node: {} for node in self.order}
        self.groups: list[Group] = []
        self.users = Counter(source for node in self.order for source in set(node.src))
        self.arguments, self.gates = self._find_gates()
        self.costs = self._estimate_costs()
        self.sizes = {node: _sizes(node) for node in self.order}

    def run(self) -> list[Group]:
        for node in reversed(self.order):
            uses = list(self.uses.pop(node))
            if node.op in (Op.PARAM, Op.RESULT) or 0 in node.shape:
                continue
            if is_procedure(node):
                self.groups.append(Group(node, (), reason="it is a step of its own"))
            elif node.op is Op.COMPOSITE:
                batch, extents = node.arg.composite.domain(node.src)
                self._start(node, (*batch, *extents.values()), 0, "it has a kernel of its own")
            elif node in self.required:
                self._store(node, uses, "")
            elif uses and (reason := self._obstacle(node, uses)):
                self._store(node, uses, reason)
            else:
                for use in uses:
                    self._inline(node, use)
        return self.groups[::-1]

    def _too_nested(self) -> Iterator[UOp]:
        """Nodes to store, so that the index of a load never passes through too many others."""
        nesting: dict[UOp, int] = {}
        for node in self.order:
            level = max([nesting.get(source, 0) for source in node.src], default=0)
            level += node.op is Op.GATHER or (node.op is Op.RESHAPE and _merges_axes(node))
            if level >= MAX_NESTING and not (node in self.inlined or owner(node) in self.inlined):
                yield owner(node)
            elif level and node.op is not Op.REDUCE and node.op not in _OWN_KERNEL:
                nesting[node] = level

    def _find_gates(self) -> tuple[dict[UOp, UOp], set[UOp]]:
        """The x of each node that is a function of one array, and each g(x) in an f(x) * g(x).

        That is the form of GELU and SiLU. Their gradients need x anyway, so to store g(x) would
        only double what is read.
        """
        arguments, gates = dict[UOp, UOp](), set[UOp]()
        for node in self.order:
            if node.op not in ELEMENTWISE or is_widening(node) or node in self.required:
                continue
            sources = {x for x in node.src if x.op not in (Op.CONST, Op.VAR)}
            if len(found := {arguments.get(x, x) for x in sources}) == 1:
                (arguments[node],) = found
                if node.op is Op.MUL and len(sources) == 2:
                    gates.update(sources - found)
        for node in reversed(arguments):  # and the parts of each
            if node in gates:
                gates.update(x for x in node.src if x in arguments)
        return arguments, gates

    def _estimate_costs(self) -> dict[UOp, int]:
        """What inlining each node would cost, if its sources are stored where that pays."""
        costs: dict[UOp, int] = {}
        for node in self.order:
            if node.op in _LEAVES or 0 in node.shape:
                costs[node] = LOAD_COST if node.op is Op.PARAM else 0
                continue
            cost = cost_of(node)
            for source in set(node.src):
                is_shared = self.users[source] > 1 and not self._is_gate(source, costs)
                reused = is_shared or _size(source.shape) < _size(node.shape)
                stored = source in self.required or source.op in _OWN_KERNEL
                cost += LOAD_COST if stored or (reused and costs[source] > CHEAP) else costs[source]
            costs[node] = cost
        return costs

    def _is_gate(self, node: UOp, costs: Mapping[UOp, int]) -> bool:
        return node in self.gates and CHEAP < costs[node] <= GATE_COST

    def _obstacle(self, node: UOp, uses: list[Use]) -> str:
        """Why a node can't be inlined, or nothing if it can."""
        if node in self.inlined or node.op is Op.ARGEXTREME:
            return ""
        if is_widening(node):
            return ""  # the half is stored instead
        if node.op in _FREE:
            adds_sizes = self.sizes[node] and owner(node) is node
            return _FULL if adds_sizes and not all(self._fits(node, x.group) for x in uses) else ""
        if node.op in _OWN_KERNEL:
            return "an update, a scan or a sort ends its kernel"
        if node.op is Op.CONCAT and len(node.src) > MAX_INLINE_PIECES:
            return "it joins too many pieces to test for each"
        for group in {use.group for use in uses}:
            is_large = group.nodes >= MAX_NODES or len(group.inputs) >= MAX_INPUTS
            if is_large or not self._fits(node, group):
                return _FULL
        size = _size(node.shape)
        repeated = any(use.repeats(size) for use in uses)
        if node.op is Op.REDUCE:
            if len(uses) > 1 or repeated:
                return "its readers would repeat the reduction"
            return self._obstacle_to_reducing(uses[0])
        if node.op is Op.CAST and is_half(node.dtype) and self._follows_contraction(node):
            is_alone = len(uses) == 1 and not repeated and not uses[0].group.closed
            if not (is_alone and _has_room_for_plan(uses[0])):
                return "it is rounded as the contraction that it reads is stored"
        if node.op is Op.ADD and uses[0].group.closed and self._is_epilogue(node):
            # A long sum of products then needs memory for two of them, and not for all.
            return "it is added as the contraction that it reads is stored"
        if self.costs[node] > SCALAR_COST and any(use.group.is_serial for use in uses):
            return "the kernel that reads it takes one element at a time"
        if repeated and node.op in (Op.PAD, Op.CONCAT):
            if len(uses) == 1 and uses[0].is_in_short_window:
                return ""
            # A window would test each mask many times, and couldn't be read in place.
            cheap = self.costs[node] <= CHEAP and not any(use.group.reductions for use in uses)
            return "" if cheap else "its masks would slow the kernel that reads it"
        is_gate = self._is_gate(node, self.costs) and not repeated
        if is_gate and all(self._reads_argument(node, use.group) for use in uses):
            return ""
        # The same element in several loops along one row counts once: a plan can keep the row.
        once = not repeated and len({use[:2] for use in uses}) == 1
        return "" if once or self.costs[node] <= CHEAP else "it costs too much to compute again"

    def _reads_argument(self, gate: UOp, group: Group) -> bool:
        return self.arguments[gate] in {self.arguments.get(x, x) for x in group.inputs - {gate}}

    def _fits(self, node: UOp, group: Group) -> bool:
        """Whether a kernel has room for the arguments that computing and storing a node adds."""
        return group.arguments + len(node.src) + len(self.sizes[node]) <= MAX_ARGUMENTS

    def _is_epilogue(self, node: UOp) -> bool:
        """Whether a node is the only reader of a contraction of its own size."""
        for source in node.src:
            while source.op is Op.RESHAPE and self.users[source] == 1:
                source = source.src[0]
            is_private = self.users[source] == 1 and source not in self.required
            fits = source.op is Op.REDUCE and _size(source.shape) == _size(node.shape)
            if is_private and fits and is_contraction(source):
                return True
        return False

    def _follows_contraction(self, node: UOp) -> bool:
        """Whether a node is all that is left of a contraction, after a bias or a scale."""
        while node.op is not Op.REDUCE:
            whole = [x for x in node.src if _size(x.shape) == _size(node.shape)]
            if len(whole) != 1 or self.users[whole[0]] > 1 or whole[0] in self.required:
                return False
            if (node := whole[0]).op not in (Op.REDUCE, Op.RESHAPE, Op.ADD, Op.MUL):
                return False
        return _has_own_plan(node)

    def _obstacle_to_reducing(self, use: Use) -> str:
        group, element = use.group, use.element
        assert element is not None
        node = element.node
        if group.closed or group.reductions >= MAX_REDUCTIONS:
            return "the kernel that reads it takes no more reductions"
        if element.mask is not TRUE:
            return "it is a reduction that is read under a mask"
        if _has_own_plan(node):
            return (
                "" if _has_room_for_plan(use) else "a contraction needs a kernel of its own shape"
            )
        work = _size(node.src[0].shape)
        if max(work, _size([axis.extent for axis in only_ranges(group.indices)])) <= SMALL_KERNEL:
            return ""
        if use.is_every_point and not group.reductions:
            return ""
        # Whoever computes a point of this reduction must go on to all that uses it.
        last = max((axis for axis, n in enumerate(node.src[0].shape) if n != 1), default=0)
        short = work <= SHORTEST_CONTRACTION * _size(node.shape)
        if use.evaluations < self.parallel_rows:
            return "its reader would have too few rows to share among threads"
        return "" if last in node.arg.axes or short else "it reduces across its reader's rows"

    def _store(self, node: UOp, uses: list[Use], reason: str) -> None:
        if host := self._host(node, uses):
            assert host.element is not None
            host.group.extra.append(host.element)
            for use in uses:
                if use.group is host.group:
                    self._inline(node, use)
            return
        parts = range(len(node.src)) if node.op is Op.CONCAT else [0]
        for piece in reversed(parts):
            domain = node.src[1] if node.op is Op.UPDATE else node
            shape = (node.src[piece] if node.op is Op.CONCAT else domain).shape
            if 0 not in shape or node.op is Op.UPDATE:
                self._start(node, shape, piece, reason)

    def _start(self, node: UOp, shape: Shape, piece: int, reason: str) -> None:
        """Begin a kernel that stores `node`, with a range for each axis of `shape`."""
        group = Group(node, fresh_ranges(shape), piece, reason, closed=node.op in _OWN_KERNEL)
        group.reductions = int(node.op is Op.COMPOSITE)
        self.groups.append(group)
        loops = tuple([Loop(axis, None) for axis in only_ranges(group.indices)])
        for element in group.values() if 0 not in shape else ():
            if element.node is node:
                self._inline(node, Use(group, element, loops))
            else:
                self._request(group, element, loops)

    def _host(self, node: UOp, uses: list[Use]) -> Use | None:
        """The use by which the first kernel that needs `node` can also store it, if any."""
        if not uses or node in self.barriers or node.op is Op.CONCAT:
            return None
        group = min((use.group for use in uses), key=lambda g: (self.position[g.root], g.piece))
        own = [use for use in uses if use.group is group]
        if group.root.op in _OWN_KERNEL or not self._fits(node, group) or self._obstacle(node, own):
            return None
        too_late = self.position[group.root] > self.first_update.get(node, len(self.order))
        if too_late or len({use.element for use in own}) > 1:
            return None
        shape = tuple([axis.extent for axis in only_ranges(group.indices)])
        position = ravel(only_ranges(group.indices), shape)
        for use in own:
            if use.is_every_point and use.element and _size(shape) == _size(node.shape):
                return use if ravel(use.element.indices, node.shape) == position else None
        return None

    def _inline(self, node: UOp, use: Use) -> None:
        group, element, loops = use
        if node.op is not Op.VAR:
            group.inputs.discard(node)
        group.sizes.update(self.sizes[node])
        group.nodes += node.op not in MOVEMENT and node.op not in _LEAVES
        if element is None:
            for source in node.src:
                self._request(group, source, loops)
        elif node.op is Op.REDUCE:
            group.reductions += 1
            group.closed = _has_own_plan(node)
            inner, axes = reduced(element)
            self._request(group, inner, (*loops, *[Loop(axis, node) for axis in axes]))
        elif node.op is Op.SOFTMAX:  # whose plans compute a score once for all that it weighs
            score, value = map(element.of, node.src)
            self._request(group, score, tuple([x for x in loops if x.axis in score.ranges]))
            self._request(group, value, loops)
        else:
            for read in _reads(element):
                self._request(group, read, loops)

    def _request(self, group: Group, read: Element | UOp, loops: tuple[Loop, ...]) -> None:
        node, element = (read, None) if isinstance(read, UOp) else (read.node, read)
        if node.op is Op.CONST or isinstance(node, Index):
            return
        if element is not None:
            ranges = element.ranges
            while loops and loops[-1].axis not in ranges:
                loops = loops[:-1]
        group.inputs.add(node)
        self.uses[node][Use(group, element, loops)] = None


def _reads(element: Element) -> Iterator[Element | UOp]:
    """The elements that an element reads. A bare node stands for an element unknown."""
    node = element.node
    if node.op in (Op.PAD, Op.CONCAT):
        yield from (piece for _, piece in pieces(element) if piece.mask is not FALSE)
    elif node.op in MOVEMENT:
        yield moved(element)
    elif node.op is Op.GATHER:
        yield node.src[0]
        yield from map(element.of, node.src[1:])
    else:
        yield from map(element.of, node.src)
