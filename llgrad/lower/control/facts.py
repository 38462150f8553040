"""Proves that an index is not negative, from the bounds of loops and the branches that were taken.

It eliminates one atom at a time, from the newest, as in Fourier and Motzkin's method.
"""

from typing import NamedTuple, TypeAlias

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high, low, plain, stride, terms
from llgrad.ir.ops import Op, Size

MAX_STEPS = 60  # of one proof. More remove a few more checks, and make each failure slower


class Fact(NamedTuple):
    """The inequality `size >= 0`, as a bound on the newest atom of `size`."""

    size: Index
    atom: Index
    slope: int


Facts: TypeAlias = tuple[Fact, ...]


def with_fact(facts: Facts, size: Size) -> Facts:
    if not isinstance(size, Index) or size.low >= 0:
        return facts
    atom = _newest_atom(size)
    if not isinstance(slope := stride(size, atom), int) or any(x.size is size for x in facts):
        return facts
    return (*facts, Fact(size, atom, slope))


def proves(facts: Facts, size: Size) -> bool:
    """Whether the facts imply `size >= 0`. False may mean only that no proof was found."""
    steps = iter(range(MAX_STEPS))

    def holds(size: Size) -> bool:
        if not isinstance(size, Index) or size.low >= 0 or size.high < 0:
            return low(size) >= 0
        atom = _newest_atom(size)
        slope = stride(size, atom)
        if slope is None or low(slope) < 0 < high(slope) or next(steps, None) is None:
            return False
        grows, rest = low(slope) >= 0, size - slope * atom
        for fact in (*reversed(facts), *_definition(atom)):
            if fact.atom is atom and (fact.slope > 0) == grows:
                scale = abs(fact.slope)  # integers let the scaled size be a little below zero
                if holds(size * scale + scale - 1 - (slope if grows else -slope) * fact.size):
                    return True
        if atom.op is Op.LEAST:
            cases = (holds(rest + slope * plain(source)) for source in atom.src)
            return all(cases) if grows else any(cases)
        return holds(rest + slope * (atom.low if grows else atom.high))

    return holds(size)


def _definition(atom: Index) -> Facts:
    if atom.op not in (Op.QUOTIENT, Op.REMAINDER):
        return ()
    size, divisor = map(plain, atom.src)
    if atom.op is Op.REMAINDER:
        return with_fact((), divisor - 1 - atom)
    rest = size - atom * divisor
    return with_fact(with_fact((), rest), divisor - 1 - rest)


def _newest_atom(size: Index) -> Index:
    return max({atom for atoms in terms(size) for atom in atoms}, key=_age)


def _age(atom: Index) -> tuple[object, ...]:
    return max([x.arg.newest for x in bounded_atoms(atom)], default=-1), atom.depth, atom.order


def bounded_atoms(size: Size) -> list[Index]:
    """The run-time values that an index is computed from."""
    if isinstance(size, int) or size.op is Op.BOUNDED:
        return [] if isinstance(size, int) else [size]
    nodes = toposort(size, sources=lambda node: () if node.op is Op.BOUNDED else node.src)
    return [node for node in nodes if isinstance(node, Index) and node.op is Op.BOUNDED]


def usual(size: Size) -> int:
    """An estimate of an index's value, for planning."""
    if isinstance(size, int) or size.op is Op.BOUNDED:
        return size if isinstance(size, int) else int(size.arg.usual)
    if size.op is Op.POLYNOMIAL:
        result = 0
        for atoms, coefficient in terms(size).items():
            for atom in atoms:
                coefficient *= usual(atom)
            result += coefficient
        return result
    a, b = (usual(plain(source)) for source in size.src)
    return min(a, b) if size.op is Op.LEAST else divmod(a, b or 1)[size.op is Op.REMAINDER]
