"""Shape specialization: which of a kernel's numbers are constants, and which are arguments.

Numbers that keep changing become run-time arguments. Otherwise a loop over lengths, offsets or
constants would compile on every iteration. This works on single kernels, from any schedules. Within
one graph of one shape, lookup.py acts first.

A *variant* is one kernel among those that differ only in their lifted constants.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from llgrad.engine.cache import LRUCache
from llgrad.engine.device import Renderer
from llgrad.ir.dtype import INT64
from llgrad.ir.graph import toposort
from llgrad.ir.index import new_size
from llgrad.ir.ops import Op, Size, Variable
from llgrad.ir.uop import UOp, const
from llgrad.lower.contraction import find_contraction
from llgrad.lower.fusion.fuse import MAX_ARGUMENTS
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.kernel import axes_of, find, param, points
from llgrad.lower.procedure import LoopProcedure, ProcedureCall, find_call
from llgrad.lower.sharing import SHORT, ConstantKind, Lifted, fill, outline

# This many variants are compiled with exact constants, which gives slightly better code.
VARIANTS = 2
# The same limit where several extents change at once, or one of a large contraction does. Those
# plans depend more on their shapes, and a model has a few such shapes with no loop over them.
SHAPES = 12
LARGE_CONTRACTION = 1 << 22  # products
REMEMBERED = 32  # variants of each structure
MAX_SCALARS = 64  # with more, a kernel spills them from its registers
# A plan is made for the top of the class that an extent is in. Fewer classes compile less
# often; more keep plans nearer to the real size.
EXTENT_CLASSES = (SHORT, 1 << 8, 1 << 12, 1 << 16, *[1 << bits for bits in range(19, 63, 2)])
# The workspace is also sized for the top of each class, which with several extents could be
# thousands of times too large. A kernel stays exact if its workspace would exceed both of these.
SMALL_WORKSPACE, WORKSPACE_SLACK = 1 << 24, 64  # elements; times the real size
NEAR, FAR = 1 << 24, 1 << 62  # bounds on other sizes; a near one leaves indices narrow
# LONGEST_ARGUMENT bounds a procedure's run-time extents. Arrays of up to FEW_ELEMENTS are small.
LONGEST_ARGUMENT, FEW_ELEMENTS = 1 << 31, 256

Numbers = tuple["UOp | int", ...]


class _Pattern(NamedTuple):
    """Which lifted constants are arguments, and the values of the others."""

    model: Numbers
    # For each constant: None if it is fixed, or else the first constant that has always equalled
    # it.
    leaders: tuple[int | None, ...]

    def fits(self, numbers: Numbers) -> bool:
        return all(
            number == (self.model[at] if leader is None else numbers[leader])
            for at, (number, leader) in enumerate(zip(numbers, self.leaders))
        )


@dataclass
class _Variants:
    """The variants of one kernel that have been seen, and the patterns made from them."""

    exact: deque[Numbers] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    general: deque[Numbers] = field(default_factory=lambda: deque(maxlen=VARIANTS))
    patterns: deque[_Pattern] = field(default_factory=lambda: deque(maxlen=REMEMBERED))


_variants: LRUCache[Hashable, _Variants] = LRUCache(2048)


class _Found(NamedTuple):
    """The outcome for one kernel: its lifted constants, and its general form if it has one."""

    key: Hashable
    lifted: Sequence[Lifted]
    numbers: Numbers
    general: Kernel | None = None
    pattern: _Pattern | None = None


def generalized(kernels: Sequence[Kernel], renderer: Renderer) -> list[Kernel]:
    """Replace each kernel whose constants keep changing by one that takes them as arguments.

    If a kernel of the schedule is generalized without changing its shapes, as a model's layers may
    be, then its first variants in the same schedule share that general kernel too.
    """
    found = [_generalize(kernel, renderer) for kernel in kernels]
    shared = {x.key: x.pattern for x in found if x.pattern and _keeps_shapes(x.pattern, x.lifted)}

    def choose(kernel: Kernel, own: _Found) -> Kernel:
        pattern = shared.get(own.key)
        if own.general or not (pattern and pattern.fits(own.numbers)):
            return own.general or kernel
        return _apply(pattern, kernel, own.lifted)

    return list(map(choose, kernels, found))


def _keeps_shapes(pattern: _Pattern, lifted: Sequence[Lifted]) -> bool:
    varying = {x.kind for x, leader in zip(lifted, pattern.leaders) if leader is not None}
    return varying.isdisjoint((ConstantKind.EXTENT, ConstantKind.STRIDE))


def _generalize(kernel: Kernel, renderer: Renderer) -> _Found:
    if call := find_call(kernel.ast):
        is_able = renderer.plans_run_time_extents(())
        return _Found(None, (), (), _for_any_long_extents(kernel, call) if is_able else None)
    shape, lifted = outline(kernel.ast)
    parts = find_contraction(kernel.ast)
    is_large = parts is not None and points([*axes_of(kernel.ast), *parts.k]) >= LARGE_CONTRACTION
    key = (renderer.key, shape, is_large)
    seen = _variants.get(key)
    if seen is None:
        seen = _variants[key] = _Variants()
    numbers = tuple([constant.value for constant in lifted])
    exact = _Found(key, lifted, numbers)
    if numbers in seen.exact:
        return exact
    pattern = next((pattern for pattern in seen.patterns if pattern.fits(numbers)), None)
    if pattern is None:
        relatives = _relatives(kernel.ast, lifted, seen, renderer, is_large)
        pattern = _pattern(lifted, relatives)
        room = min(MAX_SCALARS, MAX_ARGUMENTS - len(kernel.writes) - len(kernel.reads))
        if not relatives or len(set(pattern.leaders)) + len(kernel.scalars) > room:
            seen.exact.append(numbers)
            return exact
        seen.patterns.append(pattern)
    general = _apply(pattern, kernel, lifted)
    if _workspace(general.ast) > max(SMALL_WORKSPACE, WORKSPACE_SLACK * _workspace(kernel.ast)):
        seen.exact.append(numbers)
        return exact
    seen.general.append(numbers)
    return exact._replace(general=general, pattern=pattern)


def _for_any_long_extents(kernel: Kernel, call: ProcedureCall) -> Kernel:
    """Make a loop procedure's batch and long extents arguments.

    A routine is slow to compile, and gains little from knowing those.
    """
    procedure, scalars, sizes = call.procedure, [*kernel.scalars], dict[tuple[int, int], Size]()
    if not isinstance(procedure, LoopProcedure):
        return kernel

    def lifted(extent: Size, longest_exact: int) -> Size:
        if not isinstance(extent, int) or not longest_exact < extent <= LONGEST_ARGUMENT:
            return extent
        if (key := (extent, longest_exact)) not in sizes:
            slot = len(kernel.writes) + len(kernel.reads) + len(scalars)
            sizes[key] = new_size(slot, longest_exact + 1, LONGEST_ARGUMENT)
            scalars.append(const(extent, INT64))
        return sizes[key]

    shapes, labels = [], (*procedure.labels.operands, *procedure.labels.results)
    for shape, own in zip(call.shapes, labels):
        limits = [1] * (len(shape) - len(own)) + [procedure.longest_exact] * len(own)
        shapes.append(tuple(map(lifted, shape, limits)))
    # Only a call on few elements keeps the GIL.
    is_large = any(x.arg.size > FEW_ELEMENTS for x in call.memories)
    memories = [
        param(x.arg.slot, x.dtype, FAR if is_large else FEW_ELEMENTS) for x in call.memories
    ]
    ast = ProcedureCall(procedure, memories, shapes).kernel()
    return kernel._replace(ast=ast, scalars=tuple(scalars))


def _workspace(ast: UOp) -> int:
    """The elements in a copy of a reduction's largest operand or result, as a plan may make."""
    nodes = toposort(ast)
    accesses = find(Op.LOAD, nodes) + find(Op.STORE, nodes) if find(Op.RANGE_REDUCE, nodes) else []
    return max([points(node.ranges) for node in accesses], default=0)


def _relatives(
    ast: UOp, lifted: Sequence[Lifted], seen: _Variants, renderer: Renderer, is_large: bool
) -> list[Numbers]:
    """The earlier variants to share one kernel with, or none if there are too few so far."""
    known = [*seen.exact, *seen.general]

    def changes(numbers: Numbers, *kinds: ConstantKind) -> int:
        pairs = {
            (constant.value, old)
            for constant, old in zip(lifted, numbers)
            if constant.kind in kinds
        }
        return sum(new != old for new, old in pairs)

    alike = [
        numbers
        for numbers in known
        if not changes(numbers, ConstantKind.EXTENT, ConstantKind.STRIDE)
    ]
    if len(alike) >= VARIANTS:
        return alike
    if not known or not renderer.plans_run_time_extents(toposort(ast)):
        return []
    near = [numbers for numbers in known if changes(numbers, ConstantKind.EXTENT) <= 1]
    evidence = sum(1 if _is_close(lifted, numbers) else 1 / 2 for numbers in near)
    if evidence >= (SHAPES // 2 if is_large else VARIANTS):
        return near
    return known if len(known) >= SHAPES and not is_large else []


def _is_close(lifted: Sequence[Lifted], numbers: Numbers) -> bool:
    """Whether every extent is within a factor of two of an earlier variant's.

    That suggests a loop over lengths. The sizes of layers and benchmarks usually double.
    """
    pairs = [
        (constant.value, old)
        for constant, old in zip(lifted, numbers)
        if constant.kind is ConstantKind.EXTENT
    ]
    return all(max(pair) < 2 * min(pair) for pair in cast(list[tuple[int, int]], pairs))


def _pattern(lifted: Sequence[Lifted], relatives: Sequence[Numbers]) -> _Pattern:
    model = tuple([constant.value for constant in lifted])
    first: dict[Hashable, int] = {}
    leaders: list[int | None] = []
    for at, column in enumerate(zip(model, *relatives)):
        # A capacity is no argument, so nothing is saved by tying it to another constant.
        alone = lifted[at].kind is ConstantKind.CAPACITY
        leaders.append(
            None if len(set(column)) == 1 else at if alone else first.setdefault(column, at)
        )
    return _Pattern(model, tuple(leaders))


def _apply(pattern: _Pattern, kernel: Kernel, lifted: Sequence[Lifted]) -> Kernel:
    """The kernel with the pattern's varying constants as run-time arguments."""
    scalars = list(kernel.scalars)
    variables: dict[int, UOp | int] = {}
    for leader in dict.fromkeys(x for x in pattern.leaders if x is not None):
        kinds = {constant.kind for constant, x in zip(lifted, pattern.leaders) if x == leader}
        slot, value = len(kernel.writes) + len(kernel.reads) + len(scalars), lifted[leader].value
        if ConstantKind.CAPACITY in kinds:
            variables[leader] = FAR
        elif isinstance(value, UOp):
            variables[leader] = UOp(Op.VAR, value.dtype, (), Variable(slot))
            scalars.append(value)
        else:
            variables[leader] = new_size(slot, *_bounds(value, kinds))
            scalars.append(const(value, INT64))
    fillings = (
        constant.value if x is None else variables[x]
        for constant, x in zip(lifted, pattern.leaders)
    )
    return kernel._replace(ast=fill(kernel.ast, lambda: next(fillings)), scalars=tuple(scalars))


def _bounds(value: int, kinds: set[ConstantKind]) -> tuple[int, int]:
    if ConstantKind.EXTENT in kinds:
        above = next(at for at, top in enumerate(EXTENT_CLASSES) if value <= top)
        return EXTENT_CLASSES[above - 1] + 1, EXTENT_CLASSES[above]
    bound = NEAR if abs(value) <= NEAR else FAR
    return (SHORT + 1 if ConstantKind.STRIDE in kinds else -bound), bound
