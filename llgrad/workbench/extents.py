"""What `x.shape[0]` gives while a function is exported with run-time sizes.

No Python runs in the exported code, so a trace must hold for every value in a size's range.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from llgrad.frontend.tracer.kinds import SIMPLE
from llgrad.ir.dtype import INT64, DType
from llgrad.ir.index import Index, as_value, evaluate, high, low, new_size, terms
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.tensor.promotion import DEFAULTS

MAX_POINTS = 1 << 50  # the most elements of one value, so that no sum of sizes in bytes overflows


class Undecided(BaseException):
    """The function has asked something whose answer differs within the sizes' ranges.

    No `except Exception` sees this.
    """

    def __init__(self, size: Index) -> None:
        self.size = size


def _size(value: Any) -> int | Index | None:
    if type(value) is Extent:
        return value.size
    return int(value) if hasattr(value, "denominator") and hasattr(value, "__index__") else None


def _arithmetic(function: Callable[[Any, Any], Size], reverse: bool = False) -> Any:
    def method(self: "Extent", value: Any) -> Any:
        if (other := _size(value)) is None:
            return self.refuse() if isinstance(value, float) else NotImplemented
        left, right = (other, self.size) if reverse else (self.size, other)
        if function in (operator.floordiv, operator.mod) and low(right) < 1:
            self.refuse()
        result = function(left, right)
        return Extent(result) if isinstance(result, Index) else result

    return method


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: "Extent", value: Any) -> Any:
        if (other := _size(value)) is None:
            return self.refuse() if isinstance(value, float) else NotImplemented
        gap = self.size - other
        nearest_zero = min(max(low(gap), 0), high(gap))
        answers = {function(x, 0) for x in (low(gap), nearest_zero, high(gap))}
        if len(answers) > 1:
            assert isinstance(gap, Index)
            raise Undecided(gap)
        return answers.pop()

    return method


class Extent:
    """A run-time size as an int. It can size a tensor or be an operand, but has no single value."""

    def __init__(self, size: Index) -> None:
        self.size = size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # for isinstance

    def as_extent(self, limit: int | None) -> Size:
        return self.size if self > 0 else self.refuse()

    def as_offset(self, last: int) -> Size:
        return self.size if 0 <= self <= last else self.refuse()

    def as_node(self, dtype: DType) -> UOp:
        return as_value(self.size).cast(dtype)

    def refuse(self, *operands: object, **options: object) -> NoReturn:
        raise Undecided(self.size)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __repr__(self) -> str:
        return repr(self.size)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv), _arithmetic(operator.mod)
    __rfloordiv__, __rmod__ = _arithmetic(operator.floordiv, True), _arithmetic(operator.mod, True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = refuse
    __hash__ = __array__ = __abs__ = __divmod__ = __rdivmod__ = __round__ = __invert__ = refuse
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__ = __rand__ = refuse
    __or__ = __ror__ = __xor__ = __rxor__ = __str__ = __format__ = refuse


DEFAULTS[Extent] = INT64  # it promotes as a Python int does
SIMPLE.add(Extent)  # and a trace takes it for one


def up_to(sizes: Mapping[str, Index], tops: Mapping[str, int]) -> dict[str, Index]:
    return {name: new_size(x.arg.slot, x.low, min(x.high, tops[name])) for name, x in sizes.items()}


def addressable(
    sizes: dict[str, Index], usual: Mapping[str, Index], nodes: Sequence[UOp]
) -> dict[str, Index]:
    """Narrow the sizes' ranges until no value exceeds MAX_POINTS, but never below the `usual`
    ranges."""
    products = {x.src[0] for x in nodes if x.op is Op.REDUCE and x.src[0].op is Op.MUL}
    counts = {numel(x.shape) for x in nodes if x not in products}  # a contraction stores none
    while sizes != usual:
        tops = [size.high for size in sizes.values()]
        if all(evaluate(count, tops) <= MAX_POINTS for count in counts):
            break
        limit = max(x.high for name, x in sizes.items() if x is not usual[name]) // 2
        sizes = up_to(sizes, {name: max(limit, size.high) for name, size in usual.items()})
    return sizes


def last_before_sign_change(gap: Index) -> int:
    """The largest top of a size's range for which the sign of `gap` is known.

    0 if that can't be found.
    """
    parts = dict(terms(gap))
    constant, ((atoms, scale), *others) = parts.pop((), 0), parts.items()
    if others or len(atoms) > 1 or atoms[0].op is not Op.SIZE:
        return 0
    # Up to where the gap is zero, and if that is undecided too, one less.
    root, top = -constant // scale, atoms[0].high
    return min(root, top - 1) if root <= top else 0
