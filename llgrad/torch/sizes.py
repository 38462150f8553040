"""Turns PyTorch's symbolic sizes, which are SymPy expressions, into llgrad's run-time sizes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from llgrad.engine.specialization import NEAR
from llgrad.ir.index import Index, evaluate, high, low, new_size
from llgrad.ir.ops import Shape, Size

Expression: TypeAlias = Any  # an int, or SymPy's
Symbol: TypeAlias = Any

# Plans are made for the top of a class of sizes, which is about this many times the first size if
# there is one, or several. More compiles less often; less makes tasks that fit better.
HEADROOM = (4, 2)
LONG_AXIS = 1 << 12  # a class that ends below this starts at 2
LONG_CLASS = 16  # the ratio of the ends of any other


class NeedsValues(Exception):
    """Raised when a graph needs some symbols, the arguments, to be constants."""


class NeedsTie(Exception):
    """Raised when a graph may need two symbols to differ by a constant. It has their values."""


def symbols_of(expressions: Iterable[Expression]) -> set[Symbol]:
    return {symbol for x in expressions if type(x) is not int for symbol in x.free_symbols}


def compute(
    expression: Expression,
    known: Mapping[Symbol, Size],
    is_negative: Callable[[Any], bool] = lambda number: number < 0,
) -> Any:
    """An expression's value. It is an `Index` if it depends on a symbol that is one."""
    if type(expression) is int or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return known[expression]
    kind = type(expression).__name__
    if kind not in ("Add", "Mul", "Pow", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Min", "Max"):
        return _substitute(expression, known)
    if any(x.is_number and not x.is_Integer for x in expression.args):
        return _substitute(expression, known)
    parts = [compute(x, known, is_negative) for x in expression.args]
    if kind in ("Add", "Mul"):
        return sum(parts) if kind == "Add" else math.prod(parts)
    if kind in ("Min", "Max"):
        best = parts[0]
        for part in parts[1:]:
            best = part if is_negative(part - best if kind == "Min" else best - part) else best
        return best
    first, second = parts
    if is_negative(second - 1) or (kind == "Pow" and isinstance(second, Index)):
        return _substitute(expression, known)
    if kind == "Pow":
        return math.prod([first] * second)
    return first // second if kind.endswith("Div") else first % second


def _substitute(expression: Expression, known: Mapping[Symbol, Size]) -> int:
    values = {symbol: known[symbol] for symbol in expression.free_symbols}
    if varying := [symbol for symbol, value in values.items() if isinstance(value, Index)]:
        raise NeedsValues(*varying)
    return int(expression.subs(values))


class Sizes:
    """The symbols of one call, and the conditions under which its graph serves other calls.

    A symbol is a run-time size within a class, unless it is `fixed`. One that is `in_shapes` is
    also fixed if it is 0 or 1, since those broadcast and squeeze.

    PyTorch often has several symbols for one extent, such as one for each tensor of a cache. So
    symbols with equal values share a size. So does each pair in `ties`, with a constant difference.
    """

    def __init__(
        self,
        values: Mapping[Symbol, int],
        fixed: Collection[Symbol],
        in_shapes: Collection[Symbol] = (),
        ties: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.given, self.values = values, list(values.values())  # by symbol, and by slot
        free = {symbol: value for symbol, value in values.items() if symbol not in fixed}
        extents = {symbol for symbol, value in free.items() if symbol in in_shapes and value > 1}
        others = {x for x, value in free.items() if x not in in_shapes and abs(value) < NEAR}
        self.varying, self.ties = extents | others, ties
        leaders = {values[symbol]: values[symbol] for symbol in extents}  # all by their values
        for pair in ties:
            least, other = sorted(leaders.get(value, 0) for value in pair)
            leaders = {value: least if x == other and least else x for value, x in leaders.items()}
        headroom = HEADROOM[len(set(leaders.values())) > 1]
        slots = {values[symbol]: slot for slot, symbol in enumerate(values) if symbol in extents}

        self._known: dict[Symbol, Size] = dict(values)
        for slot, (symbol, value) in enumerate(values.items()):
            if symbol in extents:
                top = (1 << ((leader := leaders[value]) - 1).bit_length()) * headroom
                size = new_size(slots[leader], 2 if top <= LONG_AXIS else top // LONG_CLASS, top)
                self._known[symbol] = size + (value - leader)
            elif symbol in others:
                self._known[symbol] = new_size(slot, -NEAR, NEAR)
        self._forms = list(self._known.values())  # by slot
        self._guards: set[Size] = set()  # none may be negative
        self._computed: dict[Expression, Size] = {}

    def of(self, expression: Expression) -> Size:
        if type(expression) is int:
            return expression
        if expression not in self._computed:
            self._computed[expression] = compute(expression, self._known, self.is_negative)
        return self._computed[expression]

    def shape(self, expressions: Sequence[Expression]) -> Shape:
        """A shape of run-time sizes. One below 2 in this call raises `NeedsValues`."""
        shape = tuple(map(self.of, expressions))
        for expression, extent in zip(expressions, shape):
            if isinstance(extent, Index) and self.is_negative(extent - 2):
                raise NeedsValues(*expression.free_symbols)
        return shape

    def is_negative(self, size: Size) -> bool:
        """Whether a size is negative in this call. This adds a guard on the answer."""
        is_negative = evaluate(size, self.values) < 0
        if isinstance(size, Index) and size.low < 0 <= size.high:
            self._guards.add(-1 - size if is_negative else size)
        return is_negative

    def admits(self, values: list[int]) -> bool:
        """Whether the graph serves a call with these values of the symbols."""
        expected = {x: evaluate(x, values) for x in set(self._forms)}
        return (
            [*map(expected.__getitem__, self._forms)] == values
            and all(low(x) <= value <= high(x) for x, value in expected.items())
            and all(evaluate(guard, values) >= 0 for guard in self._guards)
        )

    def coincidence(self, extents: Iterable[Expression]) -> tuple[int, int] | None:
        """The values of two symbols whose tie would make two of these extents equal, or None."""
        seen: dict[int, tuple[Size, Symbol]] = {}
        for extent in extents:
            if len(symbols := symbols_of([extent]) & self.varying) == 1:
                size, symbol = self.of(extent), symbols.pop()
                other, its_symbol = seen.setdefault(evaluate(size, self.values), (size, symbol))
                if other != size:
                    return self.given[symbol], self.given[its_symbol]
        return None
