"""The operations of all three stages, and the records that they take as `arg`.

A comment gives an operation's sources in brackets, and then its `arg`.
"""

from enum import IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from llgrad.ir.index import Index

Size: TypeAlias = "int | Index"
Shape: TypeAlias = "tuple[Size, ...]"

# The arg of a MUL of 3x3 windows and filters, whose sum may be computed by Winograd's method.
WINOGRAD = "winograd"


class Op(IntEnum):
    """The operation of a node.

    >>> (Tensor([1.0]) + 1).uop.op is Op.ADD
    True
    """

    # Every stage: scalars.
    CONST = auto()  # the value
    VAR = auto()  # Variable: known at run time

    # Every stage: elementwise. Operands have one dtype and broadcast as in NumPy. Each
    # operation means what NumPy's does.
    NEG = auto()
    ABS = auto()
    NOT = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # ties to even
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # floats only
    FLOORDIV = auto()  # an integer divided by zero gives 0
    MOD = auto()  # with the divisor's sign
    FMOD = auto()  # with the dividend's sign
    MAX = auto()  # keeps NaN
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # a count that is negative or too large shifts everything out
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()  # (condition, if true, if false)
    FMA = auto()  # (a, b, c): a*b + c, rounded once where the target can
    COMPLEX = auto()  # (real part, imaginary part), which are float32 or float64
    REAL = auto()  # of a complex number
    IMAG = auto()
    CAST = auto()  # also turns an index into an ordinary value
    BITCAST = auto()

    # Every stage: transcendental, for floats.
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    SIGMOID = auto()
    ERF = auto()
    POW = auto()

    # Every stage: indices, which never wrap. index.py builds them.
    POLYNOMIAL = auto()  # (the atoms of each term in turn), (coefficient, degree) for each term
    SIZE = auto()  # Variable: an extent or an offset known at run time
    RANGE = auto()  # (extent), a number: an axis of a kernel
    COUNTER = auto()  # Variable: the counter of a FOR
    COORDINATE = auto()  # Coordinate: which task, work-group or work-item is running
    QUOTIENT = auto()  # (index, positive index), rounded down
    REMAINDER = auto()
    LEAST = auto()  # (index, index)
    BOUNDED = auto()  # (int64 value), Bounds: the value, which is known to lie within them
    CLAMP = auto()  # (int64 value, extent): the value, forced into [0, extent)
    NONNEGATIVE = auto()  # (index): an ordinary bool

    # Tensor stage. Values are row-major.
    BUFFER = auto()  # Storage
    IOTA = auto()  # the shape: each element is its own flat position
    RESHAPE = auto()  # (x), the shape
    EXPAND = auto()  # (x), the shape
    PERMUTE = auto()  # (x), the order of the axes
    SLICE = auto()  # (x), Region: result[i] = x[start + i*step]
    PAD = auto()  # (x, scalar fill), Region: result[start + i*step] = x[i], where that is inside
    WINDOW = auto()  # (x), Window
    CONCAT = auto()  # (pieces), the axis
    GATHER = auto()  # (x, an int64 index for each axis): the indices broadcast, and are clamped
    UPDATE = auto()  # (old, int64 flat positions in it, values that broadcast to those), Update
    REDUCE = auto()  # (x), Reduction: the axes stay, with extent 1
    SCAN = auto()  # (x), Reduction over one axis: inclusive
    ARGSORT = auto()  # (unsigned x): the int64 order that sorts the last axis, stably
    CHECK = auto()  # (x, scalar bool), a message: x, or an IndexError if the bool is false
    CONTIGUOUS = auto()  # (x): x, stored in memory
    DETACH = auto()  # (x): x, with no gradient
    LEAF = auto()  # (x), a unique object: x, where gradients collect
    CUSTOM = auto()  # (x, inputs), an object: x, with its own rule for the inputs' gradients
    COMPOSITE = auto()  # (operands, all results?), Output: one result of a named operation
    EXAMPLE = auto()  # (x), Batch: any one item along x's first axis. Only `vmap` can remove it

    # Tensor and kernel stages. The term of an argmax or argmin. Reducing it by ARGEXTREME gives the
    # first position of the extreme value, or of a NaN. The second result is that value.
    ARGEXTREME = auto()  # (ascending position from 0, value), MAX or MIN

    # Tensor and kernel stages. The term of attention. Reducing it by SOFTMAX gives the sum of
    # softmax(score) * value, with each weight times dropout's factor if there is one. The further
    # results are the maximum that is subtracted from the scores, and 1 / the sum of exponentials.
    SOFTMAX = auto()  # (score, value, factor?), whether scores that are all -inf give 0 and not NaN

    # Every stage. Selects one result of a node that has several: the last value of a FOR's carry,
    # or a result after the first of a reduction or of a COMPOSITE with its own kernel.
    RESULT = auto()  # (node), which

    # Kernel and loop stages.
    PARAM = auto()  # Param: memory
    LOAD = auto()  # (memory, index, mask), MemoryAccess: 0 where the mask is false
    STORE = auto()  # (memory, index, mask, value), MemoryAccess
    CALL = auto()  # (memories, extents), a procedure, and later its routine: a whole kernel

    # Kernel stage.
    RANGE_REDUCE = auto()  # (value, ranges), an Op: the value combined over those ranges
    RANGE_SCAN = auto()  # (value, range), an Op: the value combined up to this point of the range
    RANGE_ARGSORT = auto()  # (value, range): which point of the range sorts to this point
    RANGE_SORT = auto()  # (value, range): the value that sorts to this point
    # Terms of lookups. Each is reduced by its own operation, and its second source is the query.
    RANKED = auto()  # (key, rank): the key of that rank, from 0
    NTH = auto()  # (bool, count): the position of the true element with `count` before it
    BISECT = auto()  # (sorted key, key), LT or LE: the number of sorted keys that compare so
    RANGE_FOURIER = auto()  # (value, its range, the result's), Transform: one point of the result
    KERNEL = auto()  # (ranges, stores), the numbers of the ranges that must run in order

    # Loop stage. A shape is () or (lanes,).
    SCRATCH = auto()  # Scratch: memory
    TABLE = auto()  # the values: constant memory
    LANES = auto()  # the values: a constant vector of integers or bools
    STACK = auto()  # (scalars): a vector
    SHUFFLE = auto()  # (one vector, or two alike), lanes of their concatenation; an int picks one
    LANE_BITS = auto()  # (vector of bools): an int64 whose bits are the lanes, from the lowest
    BIT_LENGTH = auto()  # (int64 scalar): 64 minus the number of leading zeros
    RARE = auto()  # (condition, x, y), true if x is often needed: a WHERE with a lazy x
    BLOCK = auto()  # (statements)
    FOR = auto()  # (counter, start, stop, block, carries, first values, next values), the step
    CARRY = auto()  # Carry: a value that one iteration of a FOR hands to the next
    IF = auto()  # (scalar condition, block), and True if the block rarely runs
    PREFETCH = auto()  # (memory, index), the cache level: harmless out of bounds
    BARRIER = auto()  # every work-item of a group arrives, and sees the others' stores
    ADDRESS = auto()  # (memory, index): where an element is, as an operand of an INSTRUCTION
    INSTRUCTION = auto()  # (operands), Instruction: a statement, which may also have a value
    PHASE = auto()  # (block), Grid: one launch
    PROGRAM = auto()  # (phases), Workspace

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


def _between(first: Op, last: Op) -> frozenset[Op]:
    return frozenset(op for op in Op if first <= op <= last)


TRANSCENDENTAL = _between(Op.EXP, Op.POW)
ELEMENTWISE = _between(Op.NEG, Op.BITCAST) | TRANSCENDENTAL
COMPARISONS = _between(Op.LT, Op.NE)
INDICES = _between(Op.POLYNOMIAL, Op.CLAMP)
MOVEMENT = _between(Op.RESHAPE, Op.WINDOW)
COMBINERS = frozenset({Op.ADD, Op.MUL, Op.MAX, Op.MIN})  # on bools, only MAX and MIN
# The elementwise operations that take complex numbers. Those have no order, and a CAST of one gives
# only another or a bool. ABS gives a real number.
ON_COMPLEX = frozenset(
    Op[name]
    for name in """NEG ABS SQRT ADD SUB MUL DIV EQ NE WHERE FMA REAL IMAG CAST EXP EXP2 EXPM1 LOG
    LOG2 LOG10 LOG1P SIN COS TAN ASIN ACOS ATAN SINH COSH TANH ASINH ACOSH ATANH POW""".split()  # noqa: SIM905
)
# These matter to autograd alone. Their value is their first source's.
TRANSPARENT = frozenset({Op.DETACH, Op.LEAF, Op.CUSTOM})


class Variable(NamedTuple):
    """The arg of a VAR, a SIZE or a COUNTER."""

    slot: int  # the argument that holds it, or a counter's number
    low: int = 0  # bounds, for an index; both can be reached
    high: int = 0


class Bounds(NamedTuple):
    """The arg of a BOUNDED."""

    newest: int  # the number of the latest temporary that the value depends on
    serial: int  # distinguishes values whose other fields are equal
    low: int
    high: int
    usual: int  # a guess at the value, for planning


class Coordinate(NamedTuple):
    """The arg of a COORDINATE.

    A "task" is a work-group on a GPU, and an "item" is a member of that group. On a CPU,
    "previous_end" is one more than the task whose scratch this one inherits, or else 0.
    """

    name: str
    extent: int  # at most


class Storage:
    """The identity of a BUFFER: two are never the same node."""

    __slots__ = ("shape",)

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def __repr__(self) -> str:
        return ""


class Region(NamedTuple):
    """The arg of a SLICE or a PAD: a strided box, with an entry for each axis."""

    starts: Shape
    steps: tuple[int, ...]  # not 0
    shape: Shape  # of the result


class Window(NamedTuple):
    """The arg of a WINDOW, which adds a last axis k of sliding windows.

    result[..., i, ..., k] = x[..., i*stride + k*dilation, ...]
    """

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1


class Update(NamedTuple):
    """The arg of an UPDATE: how new values meet the old ones."""

    combine: Op | None = None  # None overwrites, and the last of equal positions wins
    unique: bool = False  # no two positions are equal


class Reduction(NamedTuple):
    """The arg of a REDUCE or a SCAN."""

    combine: Op
    axes: tuple[int, ...]  # ascending


class Transform(NamedTuple):
    """A discrete Fourier transform along one axis.

    y[k] = scale * the sum of x[j] * exp(sign * 2j*pi * j*k / length).

    If x is real, y stops at k = length // 2. If y is real, x stops there, and its
    other elements follow from conjugate symmetry.
    """

    length: int
    sign: int = -1
    scale: float = 1.0
    real: str = ""  # "input" or "output", if one is

    @property
    def extents(self) -> tuple[int, int]:
        """The lengths of the input and of the output."""
        whole, half = self.length, self.length // 2 + 1
        return half if self.real == "output" else whole, half if self.real == "input" else whole


class Param(NamedTuple):
    """The arg of a PARAM."""

    slot: int
    size: int = 0  # elements, at most
    shape: Shape = ()  # at the tensor stage, where it stands for a BUFFER
    needs_gradient: bool = False  # in a routine that is being differentiated


class MemoryAccess(NamedTuple):
    """The arg of a LOAD or a STORE.

    With a scalar index it covers `lanes` consecutive elements. A vector index gives each lane its
    own address.
    """

    lanes: int = 1
    pin: int = 0  # if not 0, the memory changes, so the load is a statement that can't move
    streaming: bool = False  # a non-temporal store, aligned to its size or to 64 bytes


class Scratch(NamedTuple):
    """Memory for one task. It starts undefined, and is aligned to 64 bytes."""

    offset: int  # in bytes
    length: int  # in elements
    shared: bool = False  # between the work-items of a group


class Assembly(NamedTuple):
    """Assembly for one target. %0, %1, ... are the result's lanes, and then each operand's."""

    text: str
    lanes: int  # of the result, if there is one
    pin: int  # a unique number, which keeps equal instructions from being merged
    touches_memory: bool = False  # no load or store may move across it
    in_place: bool = False  # the result updates the first operands, which have no %n of their own


class Carry(NamedTuple):
    """The arg of a CARRY."""

    number: int
    shape: Shape
    serial: int = 0  # tells apart a routine's temporaries that have one number
    needs_gradient: bool = False  # in a routine that is being differentiated


class Grid(NamedTuple):
    """The arg of a PHASE: how many tasks it launches."""

    tasks: Size
    items: int = 1  # for each task


class Workspace(NamedTuple):
    """Memory that a program's phases share: further arguments, after the kernel's own."""

    nbytes: "tuple[Size, ...]" = ()
    # Each is a phase, and the area that it fills from arguments that were said to be steady.
    prepared: tuple[tuple[int, int], ...] = ()
