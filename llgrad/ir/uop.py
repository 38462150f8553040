"""The one node type of every stage. Nodes are hash-consed, so equal structure means identity."""

import struct
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any, NoReturn, Self, TypeAlias

from llgrad.cpython import HAS_GIL
from llgrad.ir.dtype import (
    BOOL,
    DType,
    Scalar,
    complex_dtype,
    convert,
    is_complex,
    is_inexact,
    limits,
    real_dtype,
)
from llgrad.ir.ops import COMPARISONS, ELEMENTWISE, ON_COMPLEX, TRANSPARENT, Op, Shape, Storage
from llgrad.ir.shape import broadcast, infer_shape

Operand: TypeAlias = "UOp | Scalar"

# Flags, which a node inherits from its sources.
GRAD = 1  # a gradient flows from here to a LEAF
SHARED = 2  # reads memory that another library may change
UNCHECKED = 4  # depends on a CHECK that hasn't run
BACKWARD = 8  # depends on the SEED of a backward pass
RELEASED = 16  # a gradient would flow from here, but `backward` has dropped that history
MAPPED = 32  # depends on an EXAMPLE, and so can't be computed
TRACKED = GRAD | RELEASED  # what a DETACH clears

SEED, RELEASE = "seed", "release"  # the `arg` of a DETACH that sets a flag

_bits = struct.Struct("d").pack
_NO_RANGES: frozenset[Any] = frozenset()
_interned: "dict[tuple[Any, ...], weakref.ref[UOp]]" = {}


def _forget_if_dead(key: tuple[Any, ...]) -> Callable[[Any], object]:
    """A weak reference's callback, for an entry that another thread may replace before it runs.

    It is all native, so that no signal handler runs in it.
    """
    return partial(next, map(_remove_dead_weakref, [_interned], [key]))


class UOp:
    """A node of the IR: an operation on source nodes. Its value never changes.

    A tensor-stage node is evaluated lazily. Once computed, it holds its `buffer`, and drops its
    sources unless a gradient needs them.

    >>> node = (Tensor([1.0, 2.0]) * 3).uop
    >>> node.op.name, node.shape
    ('MUL', (2,))
    """

    __slots__ = (
        "__weakref__",
        "arg",
        "buffer",
        "depth",
        "dtype",
        "evaluated",
        "flags",
        "op",
        "ranges",
        "shape",
        "src",
    )

    op: Op
    dtype: DType
    src: "tuple[UOp, ...]"
    arg: Any
    shape: Shape
    ranges: "frozenset[Any]"  # the RANGEs that the value depends on; a RANGE omits itself
    flags: int
    depth: int  # the length of the longest chain of pending nodes that ends here
    buffer: Any
    evaluated: bool  # some kernel has computed it without storing it

    def __new__(cls, op: Op, dtype: DType, src: "tuple[UOp, ...]" = (), arg: Any = None) -> Self:
        # 0.0 equals -0.0 and NaN equals nothing, so floats go by their bits.
        key = (op, dtype, src, _bits(arg) if type(arg) is float else arg)
        if (known := _interned.get(key)) is not None and (found := known()) is not None:
            return found  # type: ignore[return-value]
        node = object.__new__(cls)
        node.op, node.dtype, node.src, node.arg = op, dtype, src, arg
        node.buffer, node.evaluated = None, False
        node._derive()
        forget = partial(_interned.pop, key) if HAS_GIL else _forget_if_dead(key)
        # Another thread may have made the same node meanwhile, and then that one counts.
        while (found := _interned.setdefault(key, weakref.ref(node, forget))()) is None:
            _remove_dead_weakref(_interned, key)
        return found  # type: ignore[return-value]

    def _derive(self) -> None:
        """Compute `shape`, `ranges`, `flags` and `depth` from the sources."""
        op, src = self.op, self.src
        shape: Shape = ()
        ranges, flags, depth = _NO_RANGES, 0, 0
        elementwise = op in ELEMENTWISE
        for source in src:
            if elementwise and source.shape and source.shape != shape:
                shape = broadcast(shape, source.shape) if shape else source.shape
            if source.op is _RANGE:
                ranges = ranges | {source}
            if source.ranges:
                ranges = ranges | source.ranges if ranges else source.ranges
            flags |= source.flags
            if source.depth > depth:
                depth = source.depth
        if not elementwise:
            shape = infer_shape(op, src, self.arg)
            if op is _RANGE_REDUCE:
                ranges = ranges.difference(src[1:])
            elif op is _FOURIER:
                ranges = ranges - {src[1]}
            elif op in TRANSPARENT:
                tracked = 0 if op is Op.DETACH else GRAD | flags & RELEASED
                flags = src[0].flags & ~TRACKED | tracked | flags & MAPPED
                flags |= BACKWARD if self.arg is SEED else RELEASED if self.arg is RELEASE else 0
                depth = src[0].depth
            elif op is _CHECK:
                flags |= UNCHECKED
            elif (op is _CARRY or op is _PARAM) and self.arg.needs_gradient:
                flags = GRAD
            elif op is _EXAMPLE:
                flags |= MAPPED
        if src and src[0].dtype.kind == "c":
            _require_defined(self)
        if flags & TRACKED and not is_inexact(self.dtype):
            flags &= ~TRACKED
        self.shape, self.ranges, self.flags, self.depth = shape, ranges, flags, depth + 1

    def replace(self, src: "tuple[UOp, ...]") -> "UOp":
        """The same operation on other sources."""
        return self if src == self.src else UOp(self.op, self.dtype, src, self.arg)

    def settle(self, buffer: Any) -> None:
        """Record that this tensor-stage value is now in `buffer`.

        A thread without the engine's lock must read `src` before it tests `buffer` or `op`.
        """
        key = (self.op, self.dtype, self.src, self.arg)
        if (known := _interned.get(key)) is not None and known() is self:
            del _interned[key]
        self.buffer, self.depth = buffer, 0
        self.flags &= TRACKED
        if not self.flags & GRAD:
            self.op, self.src, self.arg = _BUFFER, (), Storage(self.shape)
        elif self.op is Op.LEAF:
            self.src = ()

    def __repr__(self) -> str:
        arg = "" if self.arg is None else repr(self.arg)
        return f"<UOp {self.op} {self.dtype.name}{list(self.shape)} {arg}".rstrip() + ">"

    def __str__(self) -> str:
        return as_text(self)

    def __bool__(self) -> bool:
        if self.dtype == BOOL:
            raise TypeError("a condition in the IR has no value until it runs")
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a UOp can't be pickled")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # Elementwise builders. A Python scalar takes this node's dtype; nothing else is promoted.

    def like(self, value: Operand) -> "UOp":
        return value if isinstance(value, UOp) else const(value, self.dtype)

    def apply(self, op: Op, *others: Operand) -> "UOp":
        dtype = BOOL if op in COMPARISONS else self.dtype
        return UOp(op, dtype, (self, *map(self.like, others)))

    def cast(self, dtype: DType) -> "UOp":
        return self if dtype == self.dtype else UOp(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> "UOp":
        return self if dtype == self.dtype else UOp(Op.BITCAST, dtype, (self,))

    def where(self, if_true: Operand, if_false: Operand) -> "UOp":
        model = if_true if isinstance(if_true, UOp) else if_false
        if not isinstance(model, UOp):
            raise TypeError("one branch must be a UOp, to give the dtype")
        return UOp(Op.WHERE, model.dtype, (self, model.like(if_true), model.like(if_false)))

    @property
    def real(self) -> "UOp":
        return self._part(Op.REAL) if is_complex(self.dtype) else self

    @property
    def imag(self) -> "UOp":
        """The imaginary part, which for a real node is a scalar 0."""
        return self._part(Op.IMAG) if is_complex(self.dtype) else self.like(0)

    def _part(self, op: Op) -> "UOp":
        parts = self.src
        is_pending = self.op is Op.COMPLEX and self.buffer is None and not self.flags & UNCHECKED
        if is_pending and (part := parts[op is Op.IMAG]).shape == self.shape:
            return part
        return UOp(op, real_dtype(self.dtype), (self,))

    def conj(self) -> "UOp":
        return complex_of(self.real, -self.imag) if is_complex(self.dtype) else self

    def eq(self, other: Operand) -> "UOp":
        return self.apply(Op.EQ, other)

    def ne(self, other: Operand) -> "UOp":
        return self.apply(Op.NE, other)

    def __neg__(self) -> "UOp":
        return self.apply(Op.NEG)

    def __abs__(self) -> "UOp":
        return UOp(Op.ABS, real_dtype(self.dtype), (self,))

    def __invert__(self) -> "UOp":
        return self.apply(Op.NOT)

    def __add__(self, other: Operand) -> "UOp":
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Operand) -> "UOp":
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Operand) -> "UOp":
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Operand) -> "UOp":
        return self.apply(Op.DIV, other)

    def __floordiv__(self, other: Operand) -> "UOp":
        return self.apply(Op.FLOORDIV, other)

    def __mod__(self, other: Operand) -> "UOp":
        return self.apply(Op.MOD, other)

    def __and__(self, other: Operand) -> "UOp":
        return self.apply(Op.AND, other)

    def __or__(self, other: Operand) -> "UOp":
        return self.apply(Op.OR, other)

    def __xor__(self, other: Operand) -> "UOp":
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Operand) -> "UOp":
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Operand) -> "UOp":
        return self.apply(Op.SHR, other)

    def __radd__(self, other: Scalar) -> "UOp":
        return self + other

    def __rsub__(self, other: Scalar) -> "UOp":
        return self.like(other) - self

    def __rmul__(self, other: Scalar) -> "UOp":
        return self * other

    def __rtruediv__(self, other: Scalar) -> "UOp":
        return self.like(other) / self

    def __lt__(self, other: Operand) -> "UOp":
        return self.apply(Op.LT, other)

    def __le__(self, other: Operand) -> "UOp":
        return self.apply(Op.LE, other)

    def __gt__(self, other: Operand) -> "UOp":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "UOp":
        return self.like(other) <= self


# Module globals are faster to look up than an enum's members, and `_derive` is hot.
_CONST, _BUFFER, _CHECK, _RANGE, _RANGE_REDUCE = (
    Op.CONST,
    Op.BUFFER,
    Op.CHECK,
    Op.RANGE,
    Op.RANGE_REDUCE,
)
_EXAMPLE = Op.EXAMPLE
_CARRY, _PARAM = Op.CARRY, Op.PARAM
_FOURIER = Op.RANGE_FOURIER


@singledispatch
def as_text(node: object) -> str:
    """`str` of a node. printer.py registers the forms."""
    raise NotImplementedError


def made_after(mark: UOp) -> set[UOp]:
    """The pending nodes that were made after `mark`. Empty once `mark` has been computed."""
    found = set[UOp]()
    for reference in reversed(list(_interned.values())):
        if (node := reference()) is mark:
            return found
        if node is not None:
            found.add(node)
    return set()


def _require_defined(node: UOp) -> None:
    """Raise TypeError for an operation that complex numbers don't support."""
    op = node.arg.combine if node.op in (Op.REDUCE, Op.SCAN, Op.UPDATE) else node.op
    if op is Op.CAST and node.dtype.kind not in "cb":
        raise TypeError(f"a cast to {node.dtype} would discard the imaginary part: use `.real`")
    if op in ELEMENTWISE and op not in ON_COMPLEX:
        raise TypeError(f"{op.name.lower()} is not defined for complex numbers")


def const(value: complex, dtype: DType) -> UOp:
    """A constant of `dtype`. A complex one is a COMPLEX of two CONSTs."""
    if dtype.kind == "c":
        return complex_of(const(value.real, part := real_dtype(dtype)), const(value.imag, part))
    return UOp(_CONST, dtype, (), convert(value, dtype))  # type: ignore[arg-type]


def complex_of(real: UOp, imag: UOp) -> UOp:
    """A complex value from two parts of one dtype, float32 or float64, which broadcast."""
    return UOp(Op.COMPLEX, complex_dtype(real.dtype), (real, imag))


def specialized(node: UOp) -> UOp:
    """Turn a trace's run-time number into a CONST, and specialize the trace to that value.

    Any other node is returned unchanged.
    """
    return const(node.arg.specialize(), node.dtype) if node.op is Op.VAR else node


def number_of(node: UOp) -> Any:
    """The Python number of a constant node, or None. A run-time number is specialized."""
    src = node.src
    parts = src if node.op is Op.COMPLEX and node.buffer is None else (node,)
    if any(part.op not in (Op.CONST, Op.VAR) for part in parts):
        return None
    values = [specialized(part).arg for part in parts]
    return complex(*values) if values[1:] else values[0]


def identity(combine: Op, dtype: DType) -> UOp:
    """The identity element of `combine`, which an empty reduction gives."""
    low, high = limits(real_dtype(dtype))
    return const({Op.ADD: 0, Op.MUL: 1, Op.MAX: low, Op.MIN: high}[combine], dtype)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def both(first: UOp, second: UOp) -> UOp:
    """The conjunction of two masks, with constants folded."""
    if first is TRUE or second is FALSE or first is second:
        return second
    return first if second is TRUE or first is FALSE else first & second
