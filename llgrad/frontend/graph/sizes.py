"""Ints as run-time sizes.

An int that keeps changing gets a proxy, as a float does. Where the function slices with one, or
uses it as an operand, the graph gets a SIZE, and the guard gets the condition that it is in bounds.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llgrad.engine.specialization import FAR, NEAR
from llgrad.frontend.graph.numbers import Number, NumberTape, binary, is_number, plain, specializing
from llgrad.frontend.source import SourceWriter
from llgrad.ir.dtype import BOOL, INT64, DType, is_inexact
from llgrad.ir.func import Func, pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_value, evaluate, low, new_size, product, terms, total
from llgrad.ir.ops import Op, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, const
from llgrad.ops.wrappers import Custom
from llgrad.tensor.promotion import DEFAULTS, as_node
from llgrad.transforms.residuals import Subgraph

# One trace serves every slice of an axis up to this long. Past it, each doubling of the length
# has a trace, since plans and buffers are made for the longest.
LONG_AXIS = 1 << 12

_POLYNOMIAL = {
    getattr(operator, prefix + name): getattr(operator, name)
    for name in ("add", "sub", "mul")
    for prefix in ("", "i")
}


class Passed(NamedTuple):
    """A tuple of ints, such as a shape, some of which a replay takes from the guard's numbers."""

    traced: tuple[int, ...]  # the values in the call that was traced
    moving: list[tuple[int, int]]  # an index into those, and a position among the numbers

    def given(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        """The ints for one call, whose guard gave these numbers."""
        if not self.moving:
            return self.traced
        values = list(self.traced)
        for at, position in self.moving:
            values[at] = numbers[position]
        return tuple(values)


class SizeTape(NumberTape):
    """A tape that also takes ints, and makes run-time sizes of them.

    Each int has a *form*: a polynomial in unknowns, which shows when two ints are always equal. An
    unknown is an input, or the result of arithmetic that is no polynomial.
    """

    def __init__(self, source: SourceWriter, takes_sizes: bool = True) -> None:
        """Without `takes_sizes`, an int is specialized when a graph needs it."""
        super().__init__(source)
        self.takes_sizes = takes_sizes
        self.sizes: list[int] = []  # the place of each SIZE of the graph, by slot
        self._forms: dict[int, Index] = {}  # by place
        self._places: dict[Any, int] = {}  # by form, or by operation and the operands' forms
        self._extents: dict[Index, Index] = {}  # the SIZE for each form that extents are made of
        self._bounded: dict[tuple[int, int, int], Index] = {}
        self._of_inputs = False  # whether some of the sizes are the extents of inputs

    @property
    def takes_ints(self) -> bool:
        return any(
            place not in self.specialized and place not in self.steps for place in self._forms
        )

    def form(self, place: int) -> Index:
        return self._forms[place]

    def size_values(self) -> list[int]:
        return [self.values[place] for place in self.sizes]

    def size_words(self) -> list[int]:
        """This call's sizes, as the unsigned words that kernels take."""
        return [size % 2**64 for size in self.size_values()]

    def proxy(self, place: int) -> Any:
        if type(self.values[place]) is not int:
            return super().proxy(place)
        if place not in self._forms:
            self._forms[place] = new_size(place, -FAR, FAR)
            self._places[self._forms[place]] = place
        return Int(self, place)

    def integer(self, function: Callable[..., Any], operands: Sequence[Any], result: int) -> Any:
        key: Any = None
        if all(type(x) in (Int, int, bool) for x in operands):
            forms = [self._forms[x._place] if is_number(x) else int(x) for x in operands]
            polynomial = _POLYNOMIAL.get(function)
            key = polynomial(*forms) if polynomial else (function, *forms)
        if isinstance(key, int):
            return key
        if key is None or key not in self._places:
            place = self._places[key] = self.record(function, [*map(self.place, operands)], result)
            if isinstance(key, Index):
                self._forms[place] = key
        return self.proxy(self._places[key])

    def number(self, size: Index) -> int:
        """The proxy for an expression in the graph's SIZEs."""
        found: Any = evaluate(size, [self.proxy(place) for place in self.sizes])
        if self._of_inputs and is_number(found):  # so that it can be given back as an extent
            self._extents.setdefault(self._forms[found._place], size)
        return found  # type: ignore[no-any-return]

    def elements(self, shape: Shape) -> int:
        """The number of elements of a shape in this call. It adds no guard."""
        count = numel(shape)
        return count if isinstance(count, int) else evaluate(count, self.size_values())

    def origins(self, places: Iterable[int]) -> set[int]:
        """The places, and all that their values were computed from."""
        found, waiting = set[int](), list(places)
        while waiting:
            if (place := waiting.pop()) not in found:
                found.add(place)
                waiting += self.steps[place][1] if place in self.steps else ()
        return found

    def for_replay(self, numbers: Iterable[Any]) -> "Passed":
        """What a replay needs to compute `numbers`, which are ints and proxies of ints."""
        given = list(numbers)
        moving = [(at, self.position(x._place)) for at, x in enumerate(given) if is_number(x)]
        return Passed(tuple([x._value if is_number(x) else x for x in given]), moving)

    def input_extent(self, place: int, least: int, greatest: int) -> Index:
        self._of_inputs = True
        return self._extents.setdefault(self._forms[place], self.bounded(place, least, greatest))

    def bounded(self, place: int, least: int, greatest: int) -> Index:
        """A SIZE for an int. The guard checks that it is within these bounds."""
        if (key := (place, least, greatest)) not in self._bounded:
            self.source.refuse_if(f"not {least} <= {self.names[place]} <= {greatest}")
            self._bounded[key] = new_size(len(self.sizes), least, greatest)
            self.sizes.append(place)
        return self._bounded[key]

    def extent(self, place: int, limit: int | None) -> "Size | None":
        """An int of at least 2 as an extent. Extents that derive from one int share its SIZE."""
        form = self._forms[place]
        parts = terms(form)
        if all(unknown in self._extents for unknowns in parts for unknown in unknowns):
            known = total(k * product(map(self._extents.__getitem__, x)) for x, k in parts.items())
            if low(known) > 0 or self._of_inputs:
                return known
        if form in self._extents and (self._extents[form].low > 0 or self._of_inputs):
            return self._extents[form]
        if limit is None:
            return None
        top = min(limit, max(LONG_AXIS, 1 << self.values[place].bit_length()))
        (unknowns, scale), *others = [(x, k) for x, k in parts.items() if x]
        if others or len(unknowns) > 1 or scale < 0 or unknowns[0] in self._extents:
            return self._extents.setdefault(form, self.bounded(place, 2, top))
        shift = parts.get((), 0)
        size = self.bounded(unknowns[0].arg.slot, -((shift - 2) // scale), (top - shift) // scale)
        self._extents[unknowns[0]] = size
        return size * scale + shift


class Int(Number):
    """A proxy for a Python int."""

    __slots__ = ()

    _tape: SizeTape

    def as_extent(self, limit: int | None) -> Size:
        """This int as an extent. 0 and 1 broadcast and squeeze, so they are specialized."""
        tape = self._tape
        size = tape.extent(self._place, limit) if tape.takes_sizes and self > 1 else None
        return operator.index(self) if size is None else size

    def as_offset(self, last: int) -> Size:
        if self._tape.takes_sizes and last:
            return self._tape.bounded(self._place, 0, last)
        return operator.index(self)

    def as_node(self, dtype: DType) -> UOp:
        tape = self._tape
        if dtype == BOOL or not -FAR <= self <= FAR:
            return as_node(operator.index(self), dtype)
        if is_inexact(dtype):
            return tape.constant(tape.record(float, [self._place], float(self._value)), dtype)
        if not tape.takes_sizes:
            return as_node(operator.index(self), dtype)
        bound = NEAR if -NEAR <= self._value <= NEAR else FAR
        return as_value(tape.bounded(self._place, -bound, bound)).cast(dtype)

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __invert__(self) -> Any:
        return -1 - self

    __index__ = specializing(operator.index)
    __and__, __rand__ = binary(operator.and_), binary(operator.and_, True)
    __or__, __ror__ = binary(operator.or_), binary(operator.or_, True)
    __xor__, __rxor__ = binary(operator.xor), binary(operator.xor, True)
    __lshift__, __rlshift__ = binary(operator.lshift), binary(operator.lshift, True)
    __rshift__, __rrshift__ = binary(operator.rshift), binary(operator.rshift, True)


DEFAULTS[Int] = INT64  # it promotes as a Python int does


def has_sizes(roots: Sequence[UOp]) -> bool:
    """Whether computing some values needs a run-time size."""
    for node in toposort(*roots, sources=pending_sources):
        starts = node.arg.starts if node.op in (Op.SLICE, Op.PAD) else ()
        if any(isinstance(x, Index) for x in (node, *node.shape, *starts)):
            return True
    return False


def _bound(arg: Any, values: list[Any]) -> Any:
    if isinstance(arg, Index):
        return evaluate(arg, values)
    if isinstance(arg, Subgraph):
        return Subgraph(bind(arg.func, values), arg.constants)
    if isinstance(arg, Custom):
        return Custom(arg.rule, _bound(arg.settings, values), arg.kind)
    if not isinstance(arg, tuple):
        return plain(arg)
    parts = [_bound(part, values) for part in arg]
    same = all(a is b for a, b in zip(parts, arg))
    return arg if same else getattr(arg, "_make", tuple)(parts)


def bind_view(view: UOp, values: list[int]) -> UOp:
    """The same view, with numbers for its run-time sizes."""
    sources = tuple([bind_view(source, values) for source in view.src])
    return UOp(view.op, view.dtype, sources, _bound(view.arg, values))


def bind(func: Func, values: Sequence[Size]) -> Func:
    """The same function, with numbers or other sizes in place of its run-time sizes."""
    body = []
    for op, dtype, arg, *rest in func.body:
        arg = _bound(arg, list(values))
        is_number_now = op is Op.SIZE and isinstance(arg, int)
        body.append((op, dtype, const(arg, INT64) if is_number_now else arg, *rest))
    return func._replace(body=tuple(body))
