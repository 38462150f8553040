"""Checks that a graph is well formed for its stage. A failure is a bug in whatever built it."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from llgrad.ir.dtype import (
    BOOL,
    INT32,
    INT64,
    VOID,
    complex_dtype,
    is_float,
    is_inexact,
    is_integer,
    real_dtype,
)
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index
from llgrad.ir.ops import COMBINERS, COMPARISONS, ELEMENTWISE, INDICES, TRANSCENDENTAL, Op, Shape
from llgrad.ir.printer import format_node
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import UOp

MAX_LANES = 512  # eight joined vectors of 64 bytes


class MalformedGraphError(AssertionError):
    """A node breaks a rule of its stage."""


def _ops(names: str) -> frozenset[Op]:
    return frozenset(Op[name] for name in names.split())


_COMMON = ELEMENTWISE | (INDICES - _ops("RANGE COUNTER COORDINATE"))
_COMMON |= _ops("CONST VAR PARAM NONNEGATIVE RESULT CALL")
_STAGES = {
    "tensor": _COMMON | {op for op in Op if Op.BUFFER <= op <= Op.SOFTMAX},
    "kernel": _COMMON
    | {Op.RANGE_FOURIER}
    | _ops("RANGE LOAD STORE RANGE_REDUCE RANGE_SCAN RANGE_ARGSORT ARGEXTREME SOFTMAX KERNEL")
    | _ops("RANGE_SORT RANKED NTH BISECT"),
    "loop": _COMMON | _ops("COUNTER COORDINATE LOAD STORE") | {op for op in Op if op >= Op.SCRATCH},
}
_MEMORY = _ops("PARAM SCRATCH TABLE")
_PINNED = _ops("LOAD INSTRUCTION")
_VALUELESS = _ops("STORE CALL KERNEL BLOCK FOR IF PREFETCH BARRIER PHASE PROGRAM")
_KEEPS_DTYPE = _ops(
    "RESHAPE EXPAND PERMUTE SLICE PAD WINDOW CONCAT GATHER UPDATE REDUCE SCAN CHECK CONTIGUOUS "
    "DETACH LEAF CUSTOM LOAD RANGE_REDUCE RANGE_SCAN STACK SHUFFLE"
)
_OWN_COMBINERS = _ops("ARGEXTREME SOFTMAX RANKED NTH BISECT")
_FLOAT_ONLY = TRANSCENDENTAL | _ops("DIV SQRT")
_REAL = _ops("ABS REAL IMAG")
_BINARY = {op for op in Op if Op.ADD <= op <= Op.NE} | _ops("ATAN2 POW COMPLEX")

# How many sources an operation has, unless that varies.
_ARITIES = {
    **dict.fromkeys(ELEMENTWISE | _ops("RANGE NONNEGATIVE RESHAPE EXPAND PERMUTE SLICE WINDOW"), 1),
    **dict.fromkeys(_ops("REDUCE SCAN ARGSORT CONTIGUOUS DETACH LEAF RESULT PHASE"), 1),
    **dict.fromkeys(_ops("LANE_BITS BIT_LENGTH"), 1),
    **dict.fromkeys(_MEMORY | _ops("CONST VAR SIZE COUNTER COORDINATE BUFFER IOTA"), 0),
    **dict.fromkeys(_ops("LANES CARRY BARRIER"), 0),
    **dict.fromkeys(
        _BINARY | _ops("QUOTIENT REMAINDER LEAST CLAMP PAD CHECK RANGE_SCAN RANGE_ARGSORT"), 2
    ),
    **dict.fromkeys(_ops("IF PREFETCH ADDRESS ARGEXTREME RANGE_SORT RANKED NTH BISECT"), 2),
    **dict.fromkeys(_ops("WHERE FMA UPDATE LOAD RARE RANGE_FOURIER"), 3),
    Op.STORE: 4,
}


def verify_tensor(root: UOp) -> None:
    """Check a tensor-stage graph, down to the values that are already computed."""
    order = toposort(root, sources=lambda node: node.src if node.buffer is None else ())
    _verify_nodes([node for node in order if node.buffer is None], "tensor")


def verify_kernel(kernel: UOp) -> None:
    _require(kernel.op is Op.KERNEL, kernel, "the root must be a KERNEL")
    _verify_nodes(toposort(kernel), "kernel")


def verify_loops(program: UOp) -> None:
    """Check a loop-stage program, as it is before legalization."""
    _require(program.op is Op.PROGRAM, program, "the root must be a PROGRAM")
    order = toposort(program)
    _verify_nodes(order, "loop")
    for node in order:
        fits = node.shape in ((), *[(2**k,) for k in range(1, MAX_LANES.bit_length())])
        fits |= node.op is Op.INSTRUCTION  # whose lanes are only ever taken apart
        _require(fits, node, f"a vector's lanes must be a power of two, up to {MAX_LANES}")
    for phase in program.src:
        _Scopes().run(phase.src[0], set())


def _fail(node: UOp, rule: str) -> NoReturn:
    raise MalformedGraphError(f"{rule}: {format_node(node, repr)}")


def _require(holds: bool, node: UOp, rule: str) -> None:
    if not holds:
        _fail(node, rule)


def _verify_nodes(nodes: Iterable[UOp], stage: str) -> None:
    for node in nodes:
        op, src = node.op, node.src
        if op not in _STAGES[stage]:
            _fail(node, f"{op} doesn't belong in the {stage} stage")
        if len(src) != _ARITIES.get(op, len(src)):
            raise MalformedGraphError(f"{op} takes {_ARITIES[op]} sources, not {src}: {node!r}")
        if op is not Op.INSTRUCTION:
            _require((node.dtype == VOID) == (op in _VALUELESS), node, "only statements are void")
        _require(isinstance(node, Index) == (op in INDICES), node, "only indices are an Index")
        if op in _KEEPS_DTYPE:
            _require(bool(src) and src[0].dtype == node.dtype, node, "the dtype must not change")
        if op in ELEMENTWISE or op is Op.RARE:
            loaded = stage == "tensor" or _MEMORY.isdisjoint(x.op for x in src)
            _require(loaded, node, "memory needs a LOAD")
            _elementwise(node)
        elif op in _CHECKS:
            _CHECKS[op](node)
        if stage == "kernel":
            _require(not node.shape, node, "a kernel's values are scalars")


def _elementwise(node: UOp) -> None:
    op, operands = node.op, node.src
    _require(all(x.dtype != VOID for x in operands), node, "a statement has no value")
    if op is Op.CAST:
        return
    _require(not any(isinstance(x, Index) for x in operands), node, "an index needs a CAST")
    dtype = operands[-1].dtype
    if op is Op.BITCAST:
        _require(dtype.itemsize == node.dtype.itemsize, node, "the size must not change")
        return
    if op in (Op.WHERE, Op.RARE):
        _require(operands[0].dtype == BOOL, node, "the condition must be a bool")
        operands = operands[1:]
    _require(all(x.dtype == dtype for x in operands), node, "the operands' dtypes differ")
    result = (
        complex_dtype(dtype) if op is Op.COMPLEX else real_dtype(dtype) if op in _REAL else dtype
    )
    _require(node.dtype == (BOOL if op in COMPARISONS else result), node, "wrong result dtype")
    if op is Op.COMPLEX:
        _require(real_dtype(result) == dtype, node, "the parts must be float32 or float64")
    elif op in _FLOAT_ONLY:
        _require(is_inexact(dtype), node, f"{op} is for floats")
    elif op in (Op.NOT, Op.AND, Op.OR, Op.XOR):
        _require(not is_float(dtype), node, f"{op} is not for floats")
    elif op in (Op.SHL, Op.SHR):
        _require(is_integer(dtype), node, f"{op} is for integers")
    elif op in (Op.FLOORDIV, Op.MOD, Op.FMOD):
        _require(dtype != BOOL, node, f"{op} is not for bools")


def _index(node: UOp) -> None:
    indices = node.src[1:] if node.op in (Op.CLAMP, Op.BOUNDED) else node.src
    _require(all(isinstance(x, Index) for x in indices), node, "the sources must be indices")
    _require(all(x.dtype == INT64 and not x.shape for x in node.src), node, "int64 scalars only")


def _fits(value: UOp, shape: Shape) -> bool:
    """Whether `value` broadcasts to `shape`."""
    try:
        return broadcast(shape, value.shape) == shape
    except ValueError:
        return False


def _is_flag(node: UOp) -> bool:
    return node.dtype == BOOL and not node.shape


# The tensor stage


def _movement(node: UOp) -> None:
    op, arg, old = node.op, node.arg, node.src[0].shape
    if op is Op.RESHAPE:
        _require(numel(old) == numel(arg), node, "the number of elements must not change")
    elif op is Op.EXPAND:
        _require(_fits(node.src[0], arg), node, "the source must broadcast to the shape")
    elif op is Op.PERMUTE:
        _require(sorted(arg) == list(range(len(old))), node, "each axis must appear once")
    else:
        whole = all(len(part) == len(old) for part in arg) and 0 not in arg.steps
        _require(whole, node, "each axis needs a start, an extent and a step that isn't 0")
    if op is Op.PAD:
        fill = node.src[1]
        _require(fill.dtype == node.dtype and not fill.shape, node, "the fill must be a scalar")


def _concat(node: UOp) -> None:
    others = {(x.dtype, x.shape[: node.arg], x.shape[node.arg + 1 :]) for x in node.src}
    _require(len(others) == 1, node, "the pieces may differ only along the axis")


def _gather(node: UOp) -> None:
    x, *indices = node.src
    matches = len(indices) == len(x.shape) and all(index.dtype == INT64 for index in indices)
    _require(matches, node, "each axis needs an int64 index")


def _update(node: UOp) -> None:
    _, positions, values = node.src
    _require(positions.dtype == INT64, node, "the positions must be int64")
    _require(values.dtype == node.dtype, node, "the values' dtype differs")
    _require(_fits(values, positions.shape), node, "the values must broadcast to the positions")
    _require(node.arg.combine in {None, *COMBINERS}, node, "not a way to combine values")


def _combines(combine: Op, node: UOp) -> bool:
    term = node.src[0].op
    return combine is term if term in _OWN_COMBINERS else combine in COMBINERS


def _reduction(node: UOp) -> None:
    combine, axes = node.arg
    _require(_combines(combine, node), node, "not a way to combine values")
    ordered = list(axes) == sorted(set(axes) & set(range(len(node.shape))))
    _require(ordered, node, "the axes must exist, and ascend")
    _require(node.op is Op.REDUCE or len(axes) == 1, node, "a SCAN has one axis")


def _sort(node: UOp) -> None:
    valid = node.src[0].dtype.kind == "u" and node.dtype == INT64
    _require(valid, node, "unsigned keys must give an int64 order")


# The kernel stage


def _access(node: UOp) -> None:
    memory, index, *rest = node.src
    _require(memory.op in _MEMORY, node, "the first source must be memory")
    computed = index.dtype == INT64 or (bool(index.shape) and index.dtype == INT32)
    _require(isinstance(index, Index) or computed, node, "the index must be an Index or an int64")
    if node.op in (Op.PREFETCH, Op.ADDRESS):
        return
    shape = (node.arg.lanes,) if node.arg.lanes > 1 else ()
    _require(all(_fits(x, shape) for x in (index, *rest)), node, "the lanes differ")
    _require(rest[0].dtype == BOOL, node, "the mask must be a bool")
    if node.op is Op.STORE:
        _require(memory.op is not Op.TABLE, node, "a TABLE is constant")
        _require(not isinstance(rest[1], Index), node, "an index needs a CAST")
        _require(rest[1].dtype == memory.dtype, node, "the value's dtype must be the memory's")


def _range_reduction(node: UOp) -> None:
    axes = node.src[1:]
    distinct = all(axis.op is Op.RANGE for axis in axes) and 0 < len(axes) == len(set(axes))
    _require(distinct, node, "distinct ranges must follow the value")
    _require(
        node.op in (Op.RANGE_ARGSORT, Op.RANGE_SORT) or _combines(node.arg, node),
        node,
        "not a way to combine values",
    )


def _kernel(node: UOp) -> None:
    axes = [source for source in node.src if source.op is Op.RANGE]
    stores = node.src[len(axes) :]
    is_plain = all(x.op is Op.STORE for x in stores) or [x.op for x in node.src] == [Op.CALL]
    _require(is_plain, node, "a kernel is ranges, and then stores")
    numbers = {axis.arg for axis in axes}
    _require(len(numbers) == len(axes), node, "two ranges have one number")
    _require(numbers.issuperset(node.arg), node, "a serial range is not the kernel's")
    for source in node.src:
        if unbound := source.ranges.difference(axes):
            _fail(source, f"nothing binds {', '.join(sorted(map(repr, unbound)))}")


# The loop stage


def _vector(node: UOp) -> None:
    src = node.src
    _require(len({(x.dtype, x.shape) for x in src}) == 1, node, "the sources must be alike")
    if node.op is Op.STACK:
        _require(not src[0].shape, node, "the sources must be scalars")
        return
    _require(len(src) <= 2 and bool(src[0].shape), node, "the sources must be one or two vectors")
    lanes = [node.arg] if isinstance(node.arg, int) else node.arg
    _require(all(0 <= lane < len(src) * src[0].shape[0] for lane in lanes), node, "no such lane")


def _loop(node: UOp) -> None:
    _require(len(node.src) >= 4 and len(node.src) % 3 == 1, node, "wrong number of sources")
    counter, start, stop, block, *rest = node.src
    bounded = counter.op is Op.COUNTER and isinstance(start, Index) and isinstance(stop, Index)
    _require(bounded and block.op is Op.BLOCK, node, "a counter, two indices and a block go first")
    _require(isinstance(node.arg, int) and node.arg > 0, node, "the step must be a positive int")
    carries = rest[: len(rest) // 3]
    for carry, value in zip(carries * 3, rest):
        _require(carry.op is Op.CARRY, carry, "a loop carries only CARRYs")
        alike = value.dtype == carry.dtype and _fits(value, carry.shape)
        _require(alike and not isinstance(value, Index), carry, f"it can't take {value!r}")


def _result(node: UOp) -> None:
    loop = node.src[0]
    if loop.op in (Op.RANGE_REDUCE, Op.COMPOSITE):
        return _require(node.arg > 0, node, "the first result is the node itself")
    exists = loop.op is Op.FOR and 0 <= node.arg < (len(loop.src) - 4) // 3
    _require(exists and loop.src[4 + node.arg].dtype == node.dtype, node, "no such carry")


def _holds(op: Op) -> Callable[[UOp], None]:
    return lambda node: _require(all(x.op is op for x in node.src), node, f"it must hold a {op}")


def _conditional(node: UOp) -> None:
    valid = _is_flag(node.src[0]) and node.src[1].op is Op.BLOCK
    _require(valid, node, "the sources must be a scalar bool and a block")


class _Scopes:
    """Checks that each loop variable and pinned load is used only within its scope."""

    def __init__(self) -> None:
        self.bound: set[UOp] = set()  # every loop and pinned load so far

    def run(self, statement: UOp, known: set[UOp]) -> None:
        op, src = statement.op, statement.src
        if op is Op.BLOCK:
            for inner in src:
                self.run(inner, known)
        elif op is Op.IF:
            self.evaluate(src[:1], known)
            self.run(src[1], set(known))
        elif op is Op.FOR:
            count = (len(src) - 4) // 3
            variables = (src[0], *src[4 : 4 + count])
            self.evaluate((*src[1:3], *src[4 + count : 4 + 2 * count]), known)
            distinct = known.isdisjoint(variables) and len(set(variables)) == len(variables)
            _require(distinct, statement, "a counter or a carry is already in use")
            inner_known = known.union(variables)
            self.run(src[3], inner_known)
            self.evaluate(src[4 + 2 * count :], inner_known)
            self.bind(statement, known)
        elif op in _PINNED and statement.arg.pin:
            self.evaluate(src, known)
            self.bind(statement, known)
        else:
            self.evaluate(src if statement.dtype == VOID else (statement,), known)

    def bind(self, statement: UOp, known: set[UOp]) -> None:
        _require(statement not in self.bound, statement, "it may appear only once")
        self.bound.add(statement)
        known.add(statement)

    def evaluate(self, values: Iterable[UOp], known: set[UOp]) -> None:
        def sources(node: UOp) -> tuple[UOp, ...]:
            if node in known:
                return ()
            pinned = node.op in _PINNED and node.arg.pin
            if pinned or node.dtype == VOID or node.op in (Op.COUNTER, Op.CARRY):
                _fail(node, "it is used outside its scope")
            return node.src

        known.update(toposort(*values, sources=sources))


_CHECKS: dict[Op, Callable[[UOp], None]] = {
    **dict.fromkeys(INDICES | {Op.NONNEGATIVE}, _index),
    **dict.fromkeys(_ops("RESHAPE EXPAND PERMUTE SLICE PAD"), _movement),
    **dict.fromkeys(_ops("REDUCE SCAN"), _reduction),
    **dict.fromkeys(_ops("LOAD STORE PREFETCH ADDRESS"), _access),
    **dict.fromkeys(_ops("RANGE_REDUCE RANGE_SCAN RANGE_ARGSORT RANGE_SORT"), _range_reduction),
    **dict.fromkeys(_ops("STACK SHUFFLE"), _vector),
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.UPDATE: _update,
    Op.ARGSORT: _sort,
    Op.CHECK: lambda node: _require(_is_flag(node.src[1]), node, "it checks a scalar bool"),
    Op.KERNEL: _kernel,
    Op.FOR: _loop,
    Op.RESULT: _result,
    Op.IF: _conditional,
    Op.PHASE: _holds(Op.BLOCK),
    Op.PROGRAM: _holds(Op.PHASE),
}
