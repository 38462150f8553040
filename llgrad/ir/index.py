"""Index arithmetic: polynomials in a normal form, with bounds.

An index is a sum of terms, each an integer times a product of atoms. An atom is a range, a run-time
size, a loop counter, or an expression that is no polynomial: a quotient, a remainder, a minimum or
a value read from memory. Arithmetic gives a plain int whenever the result is constant.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias

from llgrad.ir.dtype import BOOL, INT64
from llgrad.ir.ops import Coordinate, Op, Shape, Size, Variable
from llgrad.ir.uop import FALSE, TRUE, UOp, as_text, both

Terms: TypeAlias = "dict[tuple[Index, ...], int]"  # a coefficient for each product of atoms

# Module globals are faster to look up than an enum's members.
_POLYNOMIAL, _REMAINDER, _CLAMP = Op.POLYNOMIAL, Op.REMAINDER, Op.CLAMP
_order = attrgetter("order")


class Index(UOp):
    """An integer expression that never overflows, with inclusive bounds `low` and `high`."""

    __slots__ = ("_terms", "high", "low", "order")

    low: int
    high: int
    order: tuple[Any, ...]  # sorts atoms in the same way in every process
    _terms: Terms

    def _derive(self) -> None:
        super()._derive()
        op, arg = self.op, self.arg
        src: Any = self.src
        if op is _POLYNOMIAL:
            self._terms, start = {}, 0
            for coefficient, count in arg:
                self._terms[src[start : (start := start + count)]] = coefficient
            self.low, self.high = _bounds(self._terms)
        elif op in (Op.SIZE, Op.COUNTER, Op.BOUNDED):
            self.low, self.high = arg.low, arg.high
        elif op is Op.COORDINATE:
            self.low, self.high = 0, arg.extent - 1
        elif op is Op.QUOTIENT:
            corners = [a // max(b, 1) for a in _ends(src[0]) for b in _ends(src[1])]
            self.low, self.high = min(corners), max(corners)
        elif op is Op.LEAST:
            self.low, self.high = min(src[0].low, src[1].low), min(src[0].high, src[1].high)
        else:
            self.low, self.high = 0, src[-1].high - 1
        if op is _CLAMP:
            self.order = (op, zlib.crc32(str(src[0]).encode()), src[1].order)
        elif op is Op.BOUNDED:
            self.order = (op, arg)
        else:
            self.order = (op, arg, *map(_order, src))

    def replace(self, src: tuple[UOp, ...]) -> "Index":
        if src == self.src:
            return self
        if self.op is Op.BOUNDED:
            return Index(self.op, self.dtype, src, self.arg)
        if self.op is _CLAMP:
            return as_index(clamp(src[0], plain(src[1])))
        sizes = [plain(source) for source in src]
        if self.op is _POLYNOMIAL:
            return as_index(recombine(_polynomial_of(sizes, self.arg)))
        if self.op is Op.RANGE:
            return as_index(new_range(sizes[0], self.arg))
        build = {Op.QUOTIENT: quotient, Op.REMAINDER: remainder, Op.LEAST: least}[self.op]
        return as_index(build(*sizes))

    @property
    def extent(self) -> Size:
        """A range's number of points."""
        return plain(self.src[0])

    def __repr__(self) -> str:
        return as_text(self)

    __str__ = __repr__

    # These hide UOp's operators, which wrap around and build no normal form.

    def __add__(self, other: Size) -> Size:  # type: ignore[override]
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Size) -> Size:  # type: ignore[override]
        return self if other == 1 else from_terms(_multiply(terms(self), terms(other)))

    def __neg__(self) -> Size:  # type: ignore[override]
        return self * -1

    def __sub__(self, other: Size) -> Size:  # type: ignore[override]
        return from_terms(_accumulate(dict(terms(self)), terms(other), -1))

    def __rsub__(self, other: Size) -> Size:  # type: ignore[override]
        return from_terms(_accumulate(dict(terms(other)), terms(self), -1))

    def __floordiv__(self, other: Size) -> Size:  # type: ignore[override]
        return quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return quotient(other, self)

    def __mod__(self, other: Size) -> Size:  # type: ignore[override]
        return remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return remainder(other, self)

    def __radd__(self, other: Size) -> Size:  # type: ignore[override]
        return self + other

    def __rmul__(self, other: Size) -> Size:  # type: ignore[override]
        return self * other


# Atoms


def new_range(extent: Size, number: int) -> Size:
    return 0 if extent == 1 else Index(Op.RANGE, INT64, (as_index(extent),), number)


def new_size(slot: int, low: int, high: int) -> Index:
    return Index(Op.SIZE, INT64, (), Variable(slot, low, high))


def new_counter(number: int, low: int, high: int) -> Index:
    return Index(Op.COUNTER, INT64, (), Variable(number, low, high))


def new_coordinate(name: str, extent: int) -> Size:
    return 0 if extent == 1 else Index(Op.COORDINATE, INT64, (), Coordinate(name, extent))


def clamp(value: UOp, extent: Size) -> Size:
    """An int64 value as an index into an axis. No value can take it out of bounds."""
    if extent == 1:
        return 0
    if value.op is Op.CONST and isinstance(extent, int):
        return max(0, min(int(value.arg), extent - 1))
    if value.op is Op.CAST and isinstance(value.src[0], Index):
        index = plain(value.src[0])
        if inside(index, extent) is TRUE:
            return index
    return Index(Op.CLAMP, INT64, (value, as_index(extent)))


def least(first: Size, second: Size) -> Size:
    if is_nonnegative(second - first):
        return first
    if is_nonnegative(first - second):
        return second
    return Index(Op.LEAST, INT64, (as_index(first), as_index(second)))


def greatest(first: Size, second: Size) -> Size:
    return -least(-first, -second)


# Conversions


def as_index(size: Size) -> Index:
    """`size` as an `Index` node, which another node can take as a source."""
    return Index(_POLYNOMIAL, INT64, (), ((size, 0),)) if isinstance(size, int) else size


def plain(node: UOp) -> Size:
    """The inverse of `as_index`: an int if the index is constant, and else the node."""
    assert isinstance(node, Index)
    return node.low if node.op is _POLYNOMIAL and not node.src else node


def as_value(size: Size) -> UOp:
    """`size` as an ordinary int64 value, which elementwise operations can take."""
    if isinstance(size, int):
        return UOp(Op.CONST, INT64, (), size)
    return UOp(Op.CAST, INT64, (size,))


def free_ranges(node: "UOp | int") -> frozenset[Index]:
    """The ranges that a value depends on. Unlike `node.ranges`, a RANGE includes itself."""
    if isinstance(node, int):
        return frozenset()
    return node.ranges | {node} if isinstance(node, Index) and node.op is Op.RANGE else node.ranges


def low(size: Size) -> int:
    return size if isinstance(size, int) else size.low


def high(size: Size) -> int:
    return size if isinstance(size, int) else size.high


# Polynomials


def terms(size: Size) -> Terms:
    if isinstance(size, int):
        return {(): size} if size else {}
    return size._terms if size.op is _POLYNOMIAL else {(size,): 1}


def from_terms(parts: Terms) -> Size:
    products = [atoms for atoms, coefficient in parts.items() if coefficient and atoms]
    if not products:
        return parts.get((), 0)
    if len(products) > 1:
        products.sort(key=lambda atoms: [*map(_order, atoms)])
    if parts.get(()):
        products.append(())
    src: tuple[Index, ...] = sum(products, ())
    arg = tuple([(parts[atoms], len(atoms)) for atoms in products])
    return src[0] if arg == ((1, 1),) else Index(_POLYNOMIAL, INT64, src, arg)


def total(sizes: Iterable[Size]) -> Size:
    parts: Terms = {}
    for size in sizes:
        _accumulate(parts, terms(size), 1)
    return from_terms(parts)


def product(sizes: Iterable[Size]) -> Size:
    return from_terms(_product(sizes))


# These work on terms, since a node for each partial result would cost far more.


def _accumulate(parts: Terms, more: Terms, scale: int) -> Terms:
    for atoms, coefficient in more.items():
        parts[atoms] = parts.get(atoms, 0) + coefficient * scale
    return parts


def _multiply(first: Terms, second: Terms) -> Terms:
    parts: Terms = {}
    for left, a in first.items():
        for right, b in second.items():
            atoms = tuple(sorted(left + right, key=_order)) if left and right else left + right
            parts[atoms] = parts.get(atoms, 0) + a * b
    return parts


def _product(sizes: Iterable[Size]) -> Terms:
    parts: Terms | None = None
    for size in sizes:
        parts = terms(size) if parts is None else _multiply(parts, terms(size))
    return {(): 1} if parts is None else parts


def _polynomial_of(factors: list[Size], arg: tuple[tuple[int, int], ...]) -> Size:
    """The POLYNOMIAL with this `arg`, and with these in place of its atoms."""
    parts: Terms = {}
    start = 0
    for coefficient, count in arg:
        _accumulate(parts, _product(factors[start : (start := start + count)]), coefficient)
    return from_terms(parts)


def stride(size: Size, axis: Index) -> "Size | None":
    """How much `size` grows for each step along `axis`, or None if that isn't constant."""
    parts: Terms = {}
    for atoms, coefficient in terms(size).items():
        rest = tuple([atom for atom in atoms if atom is not axis])
        if len(atoms) - len(rest) > 1 or any(axis in atom.ranges for atom in rest):
            return None
        if len(rest) < len(atoms):
            parts[rest] = coefficient
    return from_terms(parts)


def evaluate(size: Size, values: Mapping[Any, int] | list[int]) -> int:
    """The value of an index, given its SIZEs' values by slot and its BOUNDED atoms' by node."""
    if isinstance(size, int):
        return size
    if size.op in (Op.SIZE, Op.BOUNDED):
        return values[size.arg.slot if size.op is Op.SIZE else size]  # type: ignore[index]
    if size.op is Op.POLYNOMIAL:
        parts = terms(size).items()
        return sum(k * math.prod(evaluate(atom, values) for atom in atoms) for atoms, k in parts)
    a, b = (evaluate(plain(source), values) for source in size.src)
    return a // b if size.op is Op.QUOTIENT else a % b if size.op is Op.REMAINDER else min(a, b)


# Bounds and conditions


def _ends(atom: Index) -> tuple[int, int]:
    return atom.low, atom.high


def _bounds(parts: Terms) -> tuple[int, int]:
    lowest = highest = 0
    for atoms, coefficient in parts.items():
        a = b = coefficient
        for atom in atoms:
            if a >= 0 and atom.low >= 0:
                a, b = a * atom.low, b * atom.high
            else:
                corners = (a * atom.low, a * atom.high, b * atom.low, b * atom.high)
                a, b = min(corners), max(corners)
        lowest, highest = lowest + a, highest + b
    return lowest, highest


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved."""
    if low(size) >= 0 or high(size) < 0:
        return low(size) >= 0
    # Interval bounds lose the fact that a range is below its own run-time extent. So put each
    # atom's largest value into the negative terms, and bound the result.
    worst: Terms = {}
    for atoms, coefficient in terms(size).items():
        shrinks = coefficient < 0 and all(atom.low >= 0 for atom in atoms)
        _accumulate(worst, _product(map(_last, atoms)) if shrinks else {atoms: 1}, coefficient)
    return _bounds(worst)[0] >= 0


def _last(atom: Index) -> Size:
    """An atom's largest value as an expression, or else the atom itself."""
    return plain(atom.src[-1]) - 1 if atom.op in (Op.RANGE, Op.REMAINDER, Op.CLAMP) else atom


def nonnegative(size: Size) -> UOp:
    """The condition `size >= 0`."""
    if is_nonnegative(size):
        return TRUE
    return FALSE if high(size) < 0 else UOp(Op.NONNEGATIVE, BOOL, (as_index(size),))


def inside(size: Size, extent: Size) -> UOp:
    """The condition `0 <= size < extent`."""
    return both(nonnegative(size), nonnegative(extent - 1 - size))


# Division


def quotient(size: Size, divisor: Size) -> Size:
    whole, rest = _divide(size, divisor)
    if inside(rest, divisor) is TRUE:
        return whole
    if isinstance(divisor, int):
        if low(rest) // divisor == high(rest) // divisor:
            return whole + low(rest) // divisor
        if (factor := _common_factor(rest, divisor)) > 1:
            return whole + quotient(_divide(rest, factor)[0], divisor // factor)
    if isinstance(rest, Index) and rest.op is Op.QUOTIENT:
        return whole + quotient(plain(rest.src[0]), plain(rest.src[1]) * divisor)
    return whole + Index(Op.QUOTIENT, INT64, (as_index(rest), as_index(divisor)))


def remainder(size: Size, divisor: Size) -> Size:
    rest = _divide(size, divisor)[1]
    if inside(rest, divisor) is TRUE:
        return rest
    if isinstance(divisor, int):
        if low(rest) // divisor == high(rest) // divisor:
            return rest - low(rest) // divisor * divisor
        if (factor := _common_factor(rest, divisor)) > 1:
            upper, lower = _divide(rest, factor)
            return remainder(upper, divisor // factor) * factor + lower
    nested = isinstance(rest, Index) and rest.op is Op.REMAINDER
    if nested and _divide(plain(as_index(rest).src[1]), divisor)[1] == 0:
        return remainder(plain(as_index(rest).src[0]), divisor)
    return Index(Op.REMAINDER, INT64, (as_index(rest), as_index(divisor)))


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """(whole, rest), with size = whole*divisor + rest. The terms that divide go to `whole`."""
    if size == divisor:
        return 1, 0
    if len(terms(divisor)) != 1:
        return _divide_by_sum(size, divisor)
    ((factors, scale),) = terms(divisor).items()
    whole: Terms = {}
    rest: Terms = {}
    for atoms, coefficient in terms(size).items():
        if not atoms and not factors:
            whole[()], rest[()] = divmod(coefficient, scale)
        elif coefficient % scale == 0 and all(atoms.count(f) >= factors.count(f) for f in factors):
            left = list(atoms)
            for factor in factors:
                left.remove(factor)
            whole[tuple(left)] = coefficient // scale
        else:
            rest[atoms] = coefficient
    return from_terms(whole), from_terms(rest)


def _divide_by_sum(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`_divide` for a divisor of several terms, such as `n - 1`, by long division.

    Returns (0, size) unless the remainder can be proved to lie in [0, divisor).
    """
    parts = terms(divisor)
    if not parts or free_ranges(divisor):
        return 0, size
    atoms = max(parts, key=len)
    whole, rest, lead = total(()), size, from_terms({atoms: parts[atoms]})
    for _ in range(max(map(len, terms(size)), default=0)):
        step = _divide(rest, lead)[0]
        whole, rest = whole + step, rest - step * divisor
    return (whole, rest) if inside(rest, divisor) is TRUE else (0, size)


def _common_factor(size: Size, divisor: int) -> int:
    """A factor g of `divisor` such that size = g*upper + lower with 0 <= lower < g, or 1."""
    factor = divisor
    for coefficient in sorted((abs(k) for atoms, k in terms(size).items() if atoms), reverse=True):
        factor = math.gcd(factor, coefficient)
        if 1 < factor < divisor and inside(_divide(size, factor)[1], factor) is TRUE:
            return factor
    return 1


def recombine(size: Size) -> Size:
    """Simplify an index by the identity (x // d)*d + x % d = x."""
    for atoms, coefficient in terms(size).items():
        for atom in atoms:
            if atom.op is _REMAINDER:
                scale = _divide(from_terms({atoms: coefficient}), atom)[0]
                x, divisor = map(plain, atom.src)
                upper = quotient(x, divisor) * divisor * scale
                if all(terms(size).get(a) == k for a, k in terms(upper).items() if a):
                    return recombine(size - upper - atom * scale + x * scale)
    return size


# Row-major layout


def ravel(indices: Iterable[Size], shape: Shape) -> Size:
    """The flat position of an element."""
    parts: Terms = {}
    for index, extent in zip(indices, shape, strict=True):
        parts = _accumulate(_multiply(parts, terms(extent)), terms(index), 1)
    return recombine(from_terms(parts))


def unravel(position: Size, shape: Shape) -> tuple[Size, ...]:
    """The indices of the element at a flat position."""
    indices: list[Size] = []
    for axis in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:axis]):
            return (0,) * axis + (position if shape[axis] != 1 else 0, *reversed(indices))
        indices.append(position % shape[axis])
        position = position // shape[axis]
    return ()
