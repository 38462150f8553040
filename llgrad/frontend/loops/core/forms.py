"""Where several values meet in one variable: what it may hold, and how that goes into registers.

A value is taken apart into *leaves*: numbers, other constants, and blocks of memory. The values
must have the same structure, and only leaves that differ need a variable.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial, reduce
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.interpreter.frames import NULL, Unread
from llgrad.frontend.loops.core import integers
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.front_values import FrontArray
from llgrad.frontend.loops.core.values import (
    FRESH,
    REAL_DTYPES,
    SOME_VIEW,
    Character,
    Complex,
    Limit,
    List,
    Maybe,
    Mixed,
    NdArray,
    Scalar,
    Value,
    dtype_of,
    is_complex_number,
    is_ndarray,
    is_real,
    options_of,
    settled,
)
from llgrad.frontend.source import same
from llgrad.frontend.stops import Break, Raised, Restart
from llgrad.frontend.tracer.kinds import is_atom, is_fixed
from llgrad.ir.dtype import (
    BOOL,
    FLOAT64,
    INT8,
    INT64,
    UINT64,
    DType,
    convert,
    is_float,
    limits,
)
from llgrad.ir.ops import Op
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.control.builder import GREATEST, LEAST, either, negation, select
from llgrad.lower.control.memory import Block, Layout, whole
from llgrad.lower.control.routine import USUAL_VALUE, newest

Path = tuple[Hashable, ...]  # of a leaf within a value
Leaves = dict[Path, Any]
MISFIT = "a variable's value doesn't fit the type that it has elsewhere"
UNLIKE = "a variable holds different kinds of value, depending on data"
EXACT_IN_FLOAT = 2**53
_NARROWED = "narrowed"  # the `arg` of a CAST that loses nothing, and so can be undone
# The bounds that a carried int may have. Each step up takes another pass over the loop.
_FLOORS, _CEILINGS = (0, -(2**62), LEAST), (2**62, GREATEST)


class Mismatch(Limit):
    """Values that meet have different structures."""


def lift(t: LoopContext, value: Any) -> Scalar:
    """Convert any value for which `is_real` holds to a Scalar."""
    value = t.inputs.number(value) if is_number(value) else value
    if (kind := type(value)) is Scalar or kind is int:
        return value if kind is Scalar else integers.constant(value)
    number = value.item() if isinstance(value, np.generic) else value
    return Scalar(kind, const(number, dtype_of(kind)))


def cast(node: UOp, dtype: DType) -> UOp:
    """A cast that undoes `unpack`'s, so that the options of a Mixed value give the same node."""
    if node.arg is _NARROWED and (is_float(dtype) or not is_float(node.src[0].dtype)):
        node = node.src[0]
    if node.op is Op.CONST and (abs(node.arg) <= EXACT_IN_FLOAT or not is_float(dtype)):
        return const(node.arg, dtype)
    return node.cast(dtype)


# Leaves


class Structure(NamedTuple):
    kind: type
    details: Any = None


def leaves_of(t: LoopContext, value: Any, path: Path = ()) -> Leaves:
    """Flatten a value to its leaves by path, with a `Structure` at each inner path."""
    if type(value) is Unread:
        value = value.read(value.expression, value.value)
    if (kind := type(value)) is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        structure, parts = Structure(kind, len(value)), list(value)
    elif is_complex_number(value):
        structure, parts = Structure(complex), [value.real, value.imag]
    elif kind is Character or (kind is str and len(value) == 1 and t.lessons.has_characters):
        structure, parts = Structure(str), [value.code if kind is Character else ord(value)]
    elif kind is FrontArray:
        structure, parts = Structure(kind, value.species), [value.array]
    elif kind is Maybe:
        structure, parts = Structure(kind), [value.state, value.value]
    elif kind is List:
        structure, parts = Structure(list, (value.type, value.kind)), [value.header]
    elif is_ndarray(value):
        array, view = t.array(value), t.view(value)
        structure = Structure(np.ndarray, (view.dtype, len(view.shape), array.is_writable))
        if array.identity is SOME_VIEW:  # a number of its own shows where two names are for it
            array.identity = FRESH - 1 - t.builder.temporary(INT64).arg.number
        sizes = view.offset, *view.shape, *view.strides
        parts = [view.block, array.identity, *map(t.integer, sizes)]
    else:
        return {path: value}
    leaves = {path: structure}
    for at, part in enumerate(parts):
        leaves |= leaves_of(t, part, (*path, at))
    return leaves


def from_leaves(t: LoopContext, leaves: Leaves, path: Path = ()) -> Any:
    if type(structure := leaves[path]) is not Structure:
        return structure
    parts: list[Any] = []
    while (*path, len(parts)) in leaves:
        parts.append(from_leaves(t, leaves, (*path, len(parts))))
    if structure.kind is np.ndarray:
        (dtype, rank, is_writable), (block, identity, *numbers) = structure.details, parts
        offset, *sizes = [integers.as_size(t, lift(t, number)) for number in numbers]
        view = whole(Layout(block, dtype, offset, tuple(sizes[rank:])), tuple(sizes[:rank]))
        return NdArray(view, is_writable=is_writable, identity=identity)
    if structure.kind is str:
        return chr(parts[0]) if type(parts[0]) is int else Character(parts[0])
    if structure.kind is Maybe:
        return Maybe(*parts)
    if structure.kind is FrontArray:
        return FrontArray(parts[0], structure.details)
    if structure.kind in (complex, list):
        return Complex(*parts) if structure.kind is complex else List(*parts, *structure.details)
    return tuple.__new__(structure.kind, parts)


def require_alike(first: Leaves, second: Leaves) -> None:
    for path in {*first, *second}:
        a: Any = first.get(path)
        b: Any = second.get(path)
        if (type(a) is Structure or type(b) is Structure) and (type(a) is not type(b) or a != b):
            if type(a) is type(b) and a.kind is b.kind is list and a.details[1] is b.details[1]:
                b.details[0].merged_into = a.details[0]
                raise Restart
            raise Mismatch(UNLIKE)


def structure_of(t: LoopContext, value: Any) -> Hashable:
    leaves = leaves_of(t, value).items()
    return tuple([(path, leaf) for path, leaf in leaves if type(leaf) is Structure])


def blank(t: LoopContext, value: Any) -> Any:
    """A value with the same structure. Its arrays have no elements."""
    leaves = leaves_of(t, value)
    for path, leaf in leaves.items():
        if type(leaf) is Block:
            leaves[path] = t.builder.block(t.inputs.null())
        elif path[-1:] == (0,) and leaves[path[:-1]].kind is Maybe:
            leaves[path] = None
        elif type(leaf) is not Structure:
            form_of(t, leaf)  # which refuses other objects
            is_identity = path[-1:] == (1,) and leaves[path[:-1]].kind is np.ndarray
            kind = lift(t, leaf).kind if is_real(leaf) else int
            leaves[path] = SOME_VIEW if is_identity else kind(0)
        elif leaf.kind is list or (leaf.kind is np.ndarray and not leaf.details[1]):
            raise Mismatch("a value has a type that depends on data")
    return from_leaves(t, leaves)


def is_same_leaf(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is Scalar:
        return a.kind is b.kind and a.node is b.node and a.wide == b.wide
    if type(a) is Mixed:
        pairs = zip(a.options.values(), b.options.values())
        is_alike = a.tag is b.tag and [*a.options] == [*b.options]
        return is_alike and all(is_same_leaf(*pair) for pair in pairs)
    if is_number(a):
        return bool(a._place == b._place)
    return a == b if type(a) is Structure else is_atom(a) and same(a, b)


def complex_number(real: Any, imag: Any) -> Any:
    return Complex(real, imag).kind(complex(real, imag))


def is_younger(t: LoopContext, value: Any, number: float) -> bool:
    """Whether a value depends on a temporary with this number, or a later one."""
    if (kind := type(value)) in (Scalar, Mixed, NdArray, FrontArray, Complex, List, Block):
        return number < math.inf and any(age(x) >= number for x in leaves_of(t, value).values())
    if kind is slice:
        value = value.start, value.stop, value.step
    elif kind is MethodType or kind is partial:
        value = value.args if kind is partial else (value.__self__,)
    elif isinstance(value, Value):
        value = value.recipe()
    has_parts = isinstance(value, tuple) and kind is not Structure
    return has_parts and any(is_younger(t, part, number) for part in value)


def age(leaf: Any) -> int:
    """The number of the latest temporary that a leaf depends on, or -1."""
    if type(leaf) is Mixed:
        return max(newest(leaf.tag), *map(age, leaf.options.values()))
    if type(leaf) is Scalar:
        return max(newest(leaf.node), newest(leaf.wide[2]) if leaf.wide else -1)
    return leaf.number if type(leaf) is Block else -1


# Forms


class Form(NamedTuple):
    """The values that a variable may hold. Its numbers share one register, the *carrier*."""

    tags: tuple[int, ...]
    holders: frozenset[DType]  # the dtypes that hold each of its numbers exactly
    low: int  # of its Python ints
    high: int

    def __or__(self, other: "Form | None") -> "Form":
        if other is None:
            return self
        tags, holders = tuple(sorted({*self.tags, *other.tags})), self.holders & other.holders
        return Form(tags, holders, min(self.low, other.low), max(self.high, other.high))

    def unbounded(self) -> "Form":
        return self._replace(low=LEAST, high=GREATEST)

    def widened(self) -> "Form":
        """The same form with standard bounds, so that a counter's form settles in a few passes."""
        if self.low > self.high:
            return self
        floor = next((x for x in _FLOORS if self.low >= x + x // 2), LEAST)
        ceiling = next((x for x in _CEILINGS if self.high <= x + x // 2), GREATEST)
        return self._replace(low=floor, high=ceiling)


@cache
def _holders(dtype: DType) -> frozenset[DType]:
    is_integer = dtype.kind in "iu"
    lossy = {x for x in REAL_DTYPES if is_integer and is_float(x) and dtype.itemsize >= x.itemsize}
    return frozenset(x for x in REAL_DTYPES if np.can_cast(dtype, x) and x not in lossy)


def form_of(t: LoopContext, leaf: Any) -> Form:
    return reduce(Form.__or__, [_form_of_option(t, option) for option in options_of(leaf)])


def _form_of_option(t: LoopContext, option: Any) -> Form:
    if not is_real(option):
        is_marker = type(option) is object  # which a rule would test for by its identity
        if option is not NULL and (is_marker or not (is_atom(option) or is_fixed(option))):
            raise Mismatch("a variable holds different objects, depending on data")
        return Form((t.lessons.tag((option,)),), frozenset(REAL_DTYPES), GREATEST, LEAST)
    x = lift(t, option)
    holders = _holders(x.node.dtype)
    if x.node.arg is _NARROWED:
        holders |= _holders(x.node.src[0].dtype)
    elif x.node.op is Op.CONST and x.wide is None:
        fitting = [y for y in REAL_DTYPES if is_float(y) >= is_float(x.node.dtype) and y != BOOL]
        holders |= {y for y in fitting if convert(x.node.arg, y) == x.node.arg}
    ends = integers.bounds(t, x) if x.kind is int else (GREATEST, LEAST)
    bottom, top = (max(LEAST, min(end, GREATEST)) for end in ends)
    if bottom < 0 and x.wide is None and t.builder.proves(t.builder.size(x.node)):
        bottom = 0
    return Form((t.lessons.tag(x.kind),), holders, bottom, top)


def holds(t: LoopContext, form: Form, other: Form) -> bool:
    """Whether two forms have the same registers, with the same meanings."""
    is_alike = form.tags == other.tags and carrier(t, form) == carrier(t, other)
    return is_alike and (form[2:] == other[2:] or not _is_bounded_int(t, form))


def carrier(t: LoopContext, form: Form) -> DType | None:
    kinds = [x for x in map(t.lessons.tags.__getitem__, form.tags) if type(x) is not tuple]
    natural = sorted(map(dtype_of, kinds), key=lambda dtype: (dtype.itemsize, dtype.kind))
    if exact := [dtype for dtype in natural if dtype in form.holders]:
        return exact[0]
    if not natural or any(map(is_float, natural)):
        return FLOAT64 if natural else None
    return INT64 if INT64 in form.holders else UINT64


def dtypes_of(t: LoopContext, form: Form) -> list[DType]:
    """The dtypes of a form's registers: its tag if it needs one, and then its carrier."""
    dtype = carrier(t, form)
    return [INT8] * (len(form.tags) > 1) + ([] if dtype is None else [dtype])


def pack(t: LoopContext, form: Form, leaf: Any) -> tuple[list[UOp], UOp]:
    """A leaf in a form's registers, and the condition that they hold it exactly."""
    tag = leaf.tag if type(leaf) is Mixed else const(form_of(t, leaf).tags[0], INT8)
    if (dtype := carrier(t, form)) is None:
        return [tag] * (len(form.tags) > 1), TRUE
    value, needs = None, TRUE
    for code, option in leaf.options.items() if type(leaf) is Mixed else [(0, leaf)]:
        if is_real(option):
            when = tag.eq(code) if type(leaf) is Mixed else TRUE
            node, fits = _in_carrier(t, form, lift(t, option), dtype)
            value = node if value is None else select(when, node, value)
            needs = both(needs, either(negation(when), fits))
    return [tag] * (len(form.tags) > 1) + [const(0, dtype) if value is None else value], needs


def _in_carrier(t: LoopContext, form: Form, x: Scalar, dtype: DType) -> tuple[UOp, UOp]:
    node, fits = x.node, TRUE if x.wide is None else x.wide[2]
    if node.dtype.kind in "iu" and not (node.arg is _NARROWED and node.src[0].dtype == dtype):
        least, greatest = (-EXACT_IN_FLOAT, EXACT_IN_FLOAT) if is_float(dtype) else limits(dtype)
        if _is_bounded_int(t, form):
            least, greatest = form.low, form.high
        (bottom, top), (lowest, highest) = integers.bounds(t, x), limits(node.dtype)
        if node.op is Op.CONST and is_float(dtype) and convert(node.arg, dtype) == node.arg:
            bottom = top = 0
        size = t.builder.size(node) if x.wide is None and node.dtype != UINT64 else None
        if max(bottom, lowest) < least and (
            size is None or not t.builder.proves(size - int(least))
        ):
            fits = both(fits, node >= least)
        if min(top, highest) > greatest:
            fits = both(fits, node <= greatest)
    return cast(node, dtype), fits


def _is_bounded_int(t: LoopContext, form: Form) -> bool:
    return form.tags == (t.lessons.tag(int),) and carrier(t, form) == INT64


def unpack(t: LoopContext, form: Form, registers: Sequence[UOp], guess: int = USUAL_VALUE) -> Any:
    """The value that a form's registers hold. Planning takes an int to be about `guess`."""
    if _is_bounded_int(t, form):
        if (node := registers[0]).op is Op.CONST:
            return node.arg
        return t.integer(t.builder.atom(node, form.low, form.high, guess))
    options = {}
    for code in form.tags:
        if type(kind := t.lessons.tags[code]) is tuple:
            options[code] = kind[0]
            continue
        node = registers[-1]
        dtype = UINT64 if kind is int and node.dtype == UINT64 else dtype_of(kind)
        narrowed = node if node.dtype == dtype else UOp(Op.CAST, dtype, (node,), _NARROWED)
        options[code] = settled(kind, const(node.arg, dtype) if node.op is Op.CONST else narrowed)
    return Mixed(registers[0], options) if len(options) > 1 else options[form.tags[0]]


# Values that depend on a condition


def choose(t: LoopContext, cases: Sequence[tuple[UOp, Any]]) -> Any:
    """Select the value of the first case whose condition holds, or else of the last."""
    cases = [case for case in cases[:-1] if case[0] is not FALSE] + [cases[-1]]
    cases = cases[: next((at + 1 for at, case in enumerate(cases) if case[0] is TRUE), None)]
    if all(is_same_leaf(cases[0][1], value) for _, value in cases):
        return cases[0][1]
    parts = [leaves_of(t, value) for _, value in cases]
    result = dict(parts[0])
    for other in parts[1:]:
        require_alike(result, other)
    for path in result:
        leaves = [part[path] for part in parts]
        if all(is_same_leaf(leaves[0], leaf) for leaf in leaves):
            continue
        form = reduce(Form.__or__, [form_of(t, leaf) for leaf in leaves])
        registers, needs = pack(t, form, leaves[-1])
        for (condition, _), leaf in reversed([*zip(cases[:-1], leaves)]):
            others, fits = pack(t, form, leaf)
            registers = [select(condition, *pair) for pair in zip(others, registers)]
            needs = select(condition, fits, needs)
        t.builder.check(needs, MISFIT)
        result[path] = unpack(t, form, registers)
    return from_leaves(t, result)


def for_each_option(t: LoopContext, operate: Callable[..., Any], *values: Any) -> Any:
    """A pure operation on Mixed values. Where it is an error, the routine is abandoned."""
    at = next((k for k, value in enumerate(values) if type(value) is Mixed), None)
    if at is None:
        return operate(*values)

    def cases(mixed: Mixed) -> Iterator[tuple[UOp, Any]]:
        for code, option in mixed.options.items():
            with t.builder.only_if(when := mixed.tag.eq(code)):
                try:
                    yield when, for_each_option(t, operate, *values[:at], option, *values[at + 1 :])
                except (Raised, Break):
                    t.builder.check(FALSE, "a value has a type that the loop wasn't compiled for")

    if not (found := list(cases(values[at]))):
        raise Limit("it uses a value whose type depends on data")
    return choose(t, found)
