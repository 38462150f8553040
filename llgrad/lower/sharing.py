"""Lifts constants out of a kernel, so that kernels which differ only in those can become one."""

from collections.abc import Callable, Hashable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from llgrad.ir.dtype import BOOL
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, plain, product, terms, total
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp

SHORT = 4  # extents and strides up to here are unrolled or shuffled, so they are never lifted

_INDEX_SOURCE = {Op.LOAD: 1, Op.STORE: 1, Op.NONNEGATIVE: 0, Op.CAST: 0}


class ConstantKind(Enum):
    """The role of a lifted constant in its kernel."""

    CONSTANT = auto()
    OFFSET = auto()
    STRIDE = auto()  # or any other positive size that no loop runs over
    EXTENT = auto()
    CAPACITY = auto()  # of a PARAM


class Lifted(NamedTuple):
    kind: ConstantKind
    value: "UOp | int"  # a CONST, for a constant


class Outline(NamedTuple):
    """A kernel's signature, and the constants that were lifted out of it."""

    key: Hashable  # equal for kernels that differ only in their lifted constants
    lifted: list[Lifted]


def outline(ast: UOp) -> Outline:
    """Lift the constants out of a kernel."""
    lifted: list[Lifted] = []
    names: dict[UOp, Hashable] = {}
    entries: list[Hashable] = []

    def constant(kind: ConstantKind, value: "UOp | int") -> Hashable:
        lifted.append(Lifted(kind, value))
        return value.dtype if isinstance(value, UOp) else kind

    for node in toposort(ast):
        if node.op is Op.POLYNOMIAL:
            names[node] = (node.arg, *[names[atom] for atom in node.src])
            continue
        if node.op is Op.CONST:
            names[node] = node
            continue
        arg = (
            (node.arg.slot, constant(ConstantKind.CAPACITY, node.arg.size))
            if node.op is Op.PARAM
            else node.arg
        )
        sources: list[Hashable] = []
        for at, source in enumerate(node.src):
            kind = _kind(node, at)
            if kind is ConstantKind.OFFSET:
                for atoms, k in _varying_terms(source):
                    scale = (k > 0, constant(ConstantKind.STRIDE, abs(k))) if abs(k) > SHORT else k
                    sources.append((scale, *[names[atom] for atom in atoms]))
            sources.append(constant(kind, _number(source)) if kind else names[source])
        names[node] = len(entries)
        entries.append((node.op, node.dtype, arg, *sources))
    return Outline(tuple(entries), lifted)


def fill(ast: UOp, filling: Callable[[], "UOp | int"]) -> UOp:
    """Rebuild a kernel with `filling()` for each lifted constant, in the order of `outline`."""
    new: dict[UOp, UOp] = {}

    def size() -> Index | int:
        value = filling()
        return value if isinstance(value, int) else plain(value)

    for node in toposort(ast):
        if node.op is Op.PARAM:
            new[node] = UOp(Op.PARAM, node.dtype, (), node.arg._replace(size=filling()))
            continue
        sources: list[UOp] = []
        for at, source in enumerate(node.src):
            kind = _kind(node, at)
            if kind is ConstantKind.OFFSET:
                parts = []
                for atoms, k in _varying_terms(source):
                    scale = size() * (1 if k > 0 else -1) if abs(k) > SHORT else k
                    parts.append(product([scale, *[plain(new[atom]) for atom in atoms]]))
                sources.append(as_index(total([*parts, size()])))
            elif kind is None:
                sources.append(new[source])
            else:
                value = filling()
                sources.append(as_index(value) if isinstance(value, int) else value)
        new[node] = node.replace(tuple(sources))
    return new[ast]


def _kind(node: UOp, at: int) -> ConstantKind | None:
    """The kind of constant that source `at` of a node is, or None.

    An OFFSET is the constant term of an index, whose coefficients are lifted as strides.
    """
    source = node.src[at]
    if not isinstance(source, Index):
        return ConstantKind.CONSTANT if source.op is Op.CONST and source.dtype != BOOL else None
    if at == _INDEX_SOURCE.get(node.op):
        return ConstantKind.OFFSET
    if node.op in (Op.RANGE, Op.CLAMP) and not source.src and source.low == source.high > SHORT:
        return ConstantKind.EXTENT if node.op is Op.RANGE else ConstantKind.STRIDE
    return None


def _varying_terms(index: UOp) -> Iterator[tuple[tuple[Index, ...], int]]:
    return ((atoms, k) for atoms, k in terms(plain(index)).items() if atoms)


def _number(source: UOp) -> "UOp | int":
    return terms(plain(source)).get((), 0) if isinstance(source, Index) else source
