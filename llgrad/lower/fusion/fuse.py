"""Fusion: which nodes of a tensor graph are stored, and by which kernel.

Nodes are visited from the outputs back. By then every use of a node is known: in which kernel,
at which element, and inside which loops. The node is inlined into those kernels unless that
would repeat expensive work, or spoil a kernel's plan.
"""

import math
import operator
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from llgrad.ir.dtype import is_half
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, ravel, terms
from llgrad.ir.ops import ELEMENTWISE, MOVEMENT, Op, Shape
from llgrad.ir.uop import FALSE, TRUE, UOp
from llgrad.lower.fusion.costs import LOAD_COST, cost_of
from llgrad.lower.fusion.groups import Group
from llgrad.lower.fusion.queries import (
    SHORTEST_CONTRACTION,
    is_contraction,
    is_widening,
    most_elements,
    owner,
)
from llgrad.lower.indexing import NodeElement, fresh_ranges, moved, only_ranges, pieces, reduced
from llgrad.lower.kernel import find
from llgrad.lower.procedure import is_procedure

# Costs are in simple operations for each element: see costs.py.
CHEAP = 8  # above this cost, a value is stored rather than computed twice
GATE_COST = 32  # up to this cost, an activation's gate is recomputed: see `_find_gates`
SCALAR_COST = 16  # above this, it is stored rather than computed without vectors or threads

# Larger kernels save memory traffic, but compile more slowly and recur less often.
MAX_NODES = 400
MAX_INPUTS = 48
MAX_ARGUMENTS = 112  # with results and run-time sizes; OpenCL promises 128, and plans add a few
MAX_REDUCTIONS = 8
MASKED_WASTE = 2  # a padded node may be computed at this many times its own points
MAX_INLINE_PIECES = 4  # of a CONCAT: each element tests every piece
MAX_NESTING = 8  # of gathers, and reshapes that divide: each may double an index's expression
SMALL_KERNEL = 1 << 16  # points; so few that one thread, or any order, will do

_LEAVES = frozenset({Op.PARAM, Op.CONST, Op.VAR, Op.IOTA})
_FREE = _LEAVES | MOVEMENT - {Op.PAD} | {Op.CONTIGUOUS}  # these compute nothing
_OWN_KERNEL = frozenset({Op.UPDATE, Op.SCAN, Op.ARGSORT, Op.COMPOSITE, Op.RESULT})
_FULL = "the kernel that reads it is full"


class EnclosingLoop(NamedTuple):
    """One of the loops around a use."""

    axis: Index
    owner: UOp | None  # a REDUCE, or None for the kernel itself


class Use(NamedTuple):
    """One place where a kernel reads a node."""

    group: Group
    element: NodeElement | None  # None under a GATHER, where the element depends on data
    loops: tuple[EnclosingLoop, ...]  # outermost first, up to the last that the element depends on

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
        """Whether the use is in a short reduction that unrolls, so most masks are constant."""
        taps = [high(loop.axis.extent) for loop in self.loops if loop.owner is not None]
        is_plain = self.group.reductions == 1 and not self.group.closed
        return is_plain and 0 < len(taps) <= 2 and max(taps) <= SHORTEST_CONTRACTION

    @property
    def is_every_point(self) -> bool:
        """Whether the use is one unmasked element for each kernel point, in no reduction."""
        axes = only_ranges(self.group.indices)
        if self.element is None or self.element.mask is not TRUE:
            return False
        return self.loops == tuple([EnclosingLoop(axis, None) for axis in axes])


def fuse(outputs: Sequence[UOp], parallel_rows: int, inlined: Container[UOp] = ()) -> list[Group]:
    """Group a graph's nodes into the kernels that store `outputs`, in an order that can run.

    `parallel_rows` is how many rows keep the device busy. Nodes in `inlined` are inlined whatever
    they cost.
    """
    return _Fusion(outputs, parallel_rows, inlined).run()


def _note_reads(uses: Sequence[Use]) -> None:
    for group, element, _ in uses:
        if element is not None:
            group.accesses.append(element)


def _is_serial(group: Group) -> bool:
    """Whether a kernel is one long scan, or a scatter whose positions may repeat."""
    axes, root = only_ranges(group.indices), group.root
    ordered = root.op is Op.SCAN or (root.op is Op.UPDATE and not root.arg.unique)
    return ordered and len(axes) == 1 and high(axes[0].extent) > SMALL_KERNEL


def _has_own_plan(node: UOp) -> bool:
    """Whether a REDUCE is a contraction or attention, and so decides its kernel's plan."""
    return node.arg.combine is Op.SOFTMAX or is_contraction(node)


def _has_room_for_plan(use: Use) -> bool:
    """Whether the kernel of a use can be planned as the contraction that it reads."""
    indices = use.element.indices if use.element else ()
    atoms = [atom for index in indices for product in terms(index) for atom in product]
    linear = all(atom.op in (Op.RANGE, Op.SIZE) for atom in atoms)
    return use.is_every_point and linear and not use.group.reductions


def _sizes(node: UOp) -> list[UOp]:
    """The run-time sizes that a node itself brings into a kernel."""
    starts = node.arg.starts if node.op in (Op.SLICE, Op.PAD) else ()
    indices = [x for x in (*node.shape, *starts, *node.src) if isinstance(x, Index)]
    return find(Op.SIZE, toposort(*indices)) if indices else []


def _merges_axes(reshape: UOp) -> bool:
    """Whether a RESHAPE joins axes, so that its source's indices need a division."""
    old, new = ({1, *accumulate(x.shape, operator.mul)} for x in (reshape.src[0], reshape))
    return not old <= new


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
                _note_reads(uses)
            elif is_procedure(node):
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
        """The nodes to store so that no index passes through `MAX_NESTING` gathers or reshapes."""
        nesting: dict[UOp, int] = {}
        for node in self.order:
            level = max([nesting.get(source, 0) for source in node.src], default=0)
            level += node.op is Op.GATHER or (node.op is Op.RESHAPE and _merges_axes(node))
            if level >= MAX_NESTING and not (node in self.inlined or owner(node) in self.inlined):
                yield owner(node)
            elif level and node.op is not Op.REDUCE and node.op not in _OWN_KERNEL:
                nesting[node] = level

    def _find_gates(self) -> tuple[dict[UOp, UOp], set[UOp]]:
        """Find the gates of activations: each g(x) in a product f(x) * g(x), as in GELU and SiLU.

        Returns the x of each node that is an elementwise function of one array, and the gates. The
        gradient needs x anyway, so storing g(x) too would only double what is read.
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
                reused = is_shared or most_elements(source.shape) < most_elements(node.shape)
                stored = source in self.required or source.op in _OWN_KERNEL
                cost += LOAD_COST if stored or (reused and costs[source] > CHEAP) else costs[source]
            costs[node] = cost
        return costs

    def _is_gate(self, node: UOp, costs: Mapping[UOp, int]) -> bool:
        return node in self.gates and CHEAP < costs[node] <= GATE_COST

    def _obstacle(self, node: UOp, uses: list[Use]) -> str:
        """The reason why a node can't be inlined into its uses, or "" if it can."""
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
        size = most_elements(node.shape)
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
        if self.costs[node] > SCALAR_COST and any(_is_serial(use.group) for use in uses):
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
        """Whether a kernel needs a gate's x for something other than the gate."""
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
            fits = source.op is Op.REDUCE and most_elements(source.shape) == most_elements(
                node.shape
            )
            if is_private and fits and is_contraction(source):
                return True
        return False

    def _follows_contraction(self, node: UOp) -> bool:
        """Whether a node is a contraction's only use, through biases, scales and reshapes."""
        while node.op is not Op.REDUCE:
            whole = [x for x in node.src if most_elements(x.shape) == most_elements(node.shape)]
            if len(whole) != 1 or self.users[whole[0]] > 1 or whole[0] in self.required:
                return False
            if (node := whole[0]).op not in (Op.REDUCE, Op.RESHAPE, Op.ADD, Op.MUL):
                return False
        return _has_own_plan(node)

    def _obstacle_to_reducing(self, use: Use) -> str:
        """The reason why a REDUCE can't be inlined into its one use, or "" if it can."""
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
        work = most_elements(node.src[0].shape)
        if (
            max(work, most_elements([axis.extent for axis in only_ranges(group.indices)]))
            <= SMALL_KERNEL
        ):
            return ""
        if use.is_every_point and not group.reductions:
            return ""
        # The thread that computes a point of this reduction must also compute all that uses it.
        last = max((axis for axis, n in enumerate(node.src[0].shape) if n != 1), default=0)
        short = work <= SHORTEST_CONTRACTION * most_elements(node.shape)
        if use.evaluations < self.parallel_rows:
            return "its reader would have too few rows to share among threads"
        return "" if last in node.arg.axes or short else "it reduces across its reader's rows"

    def _store(self, node: UOp, uses: list[Use], reason: str) -> None:
        """Store a node, as an extra output of a kernel that reads it or else in a new kernel."""
        _note_reads(uses)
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
        loops = tuple([EnclosingLoop(axis, None) for axis in only_ranges(group.indices)])
        for element in group.values() if 0 not in shape else ():
            if element.node is node:
                group.accesses.append(element)
                self._inline(node, Use(group, element, loops))
            else:
                self._request(group, element, loops)

    def _host(self, node: UOp, uses: list[Use]) -> Use | None:
        """A use whose kernel is the first to need `node` and can also store it, or None."""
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
            if (
                use.is_every_point
                and use.element
                and most_elements(shape) == most_elements(node.shape)
            ):
                return use if ravel(use.element.indices, node.shape) == position else None
        return None

    def _inline(self, node: UOp, use: Use) -> None:
        """Add a node to the kernel of a use, and record the uses of its sources."""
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
            if group.closed and node.arg.combine is Op.ADD:
                group.contraction = element
            inner, axes = reduced(element)
            self._request(group, inner, (*loops, *[EnclosingLoop(axis, node) for axis in axes]))
        elif node.op is Op.SOFTMAX:  # its plans compute each score once for all the values
            score, value = map(element.of, node.src)
            self._request(group, score, tuple([x for x in loops if x.axis in score.ranges]))
            self._request(group, value, loops)
        else:
            for read in _reads(element):
                self._request(group, read, loops)

    def _request(
        self, group: Group, read: NodeElement | UOp, loops: tuple[EnclosingLoop, ...]
    ) -> None:
        """Record that a kernel reads an element, inside some loops."""
        node, element = (read, None) if isinstance(read, UOp) else (read.node, read)
        if node.op is Op.CONST or isinstance(node, Index):
            return
        if element is not None:
            ranges = element.ranges
            while loops and loops[-1].axis not in ranges:
                loops = loops[:-1]
        group.inputs.add(node)
        self.uses[node][Use(group, element, loops)] = None


def _reads(element: NodeElement) -> Iterator[NodeElement | UOp]:
    """The elements that an element reads. A plain node means an element that data selects."""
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
