"""The statements of a routine.

Its values are ordinary loop-stage nodes over *temporaries*, each of which one statement sets. No
value can fail, so it may be computed wherever its temporaries exist. Jumps only go forwards, and
hand values to the parameters of their labels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeAlias

from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, high
from llgrad.ir.ops import Carry, Op, Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control.facts import Facts, usual
from llgrad.lower.control.memory import Block, Element

STACK_BYTES = 1024
# From this size on, memory comes from the device's pool, and is aligned. NumPy is quicker to ask.
POOLED_BYTES = 1 << 16
USUAL_VALUE = 24  # what planning takes a value from memory to be, such as a sparse row's length
OUT_OF_MEMORY = "there is no memory for an array"  # the reason of a failed allocation


def temporary(number: int, dtype: DType, serial: int = 0) -> UOp:
    """Numbers grow in the order of the statements. Those of the inputs are negative."""
    return UOp(Op.CARRY, dtype, (), Carry(number, (), serial))


def in_lanes(scalar: UOp, lanes: int) -> UOp:
    """The vector form of a scalar temporary."""
    shape = (lanes,) if lanes > 1 else ()
    return UOp(Op.CARRY, scalar.dtype, (), scalar.arg._replace(shape=shape))


def is_small(nbytes: Size | None) -> bool:
    """Whether an allocation is small enough to go on the stack."""
    return isinstance(nbytes, int) and nbytes <= STACK_BYTES


def newest(node: UOp | int) -> int:
    """The number of the latest temporary that a value depends on, or -1."""
    if isinstance(node, int):
        return -1
    if node.op in (Op.CARRY, Op.BOUNDED):
        return max(-1, int(node.arg[0]))
    nodes = toposort(node, sources=lambda x: () if x.op is Op.BOUNDED else x.src)
    return max([-1, *[x.arg[0] for x in nodes if x.op in (Op.CARRY, Op.BOUNDED)]])


@dataclass(eq=False)
class Access:
    """A load or a store.

    A scalar index means `lanes` consecutive elements; a vector one gathers.
    """

    value: UOp
    element: Element
    index: UOp
    facts: Facts  # what is known to hold here
    mask: UOp = TRUE
    lanes: int = 1


class Load(Access):
    """Sets `value` from memory, or to 0 where the mask is false."""


class Store(Access):
    pass


@dataclass(eq=False)
class Check:
    """The routine is abandoned unless the condition holds, in every lane."""

    condition: UOp
    reason: Any


@dataclass(eq=False)
class Label:
    parameters: list[UOp] = field(default_factory=list)


@dataclass(eq=False)
class Jump:
    """A conditional jump forwards, to a label in this body or in an enclosing one."""

    condition: UOp
    label: Label
    values: list[UOp] = field(default_factory=list)


@dataclass(eq=False)
class Allocate:
    """Sets a block's pointer. It reuses its previous memory, unless a carry still points there."""

    block: Block
    nbytes: Size | None  # None for the header of a list


@dataclass(eq=False)
class Reserve:
    """Grows a list's memory to at least `nbytes`, and keeps its items."""

    header: Block
    nbytes: Size


@dataclass(eq=False)
class NativeCall:
    """A call of a C function by its address. Calls are never reordered."""

    value: UOp
    function: UOp
    arguments: list[UOp]


class Listen(NativeCall):
    """Sets `value` to whether a signal handler has raised. Like a call, it keeps its order."""


@dataclass(eq=False)
class Launch:
    """A call of the host, to run kernels or a procedure. It may use any memory. CPU only."""

    function: Callable[[int], None]  # takes the address of a word for each argument and result
    arguments: list[UOp]
    results: list[UOp]


@dataclass(eq=False)
class Loop:
    """A counted loop, or with no `stop` one that only a jump ends. Its carries outlive it."""

    counter: Index
    stop: Size | None
    carries: list[UOp]
    firsts: list[UOp]
    nexts: list[UOp] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    start: Size = 0
    step: int = 1
    folds: Sequence[Op] = ()  # if each carry only combines values by its own, in any order
    place: Any = None  # in the user's code, unless it is part of an array statement
    cycles: UOp | None = None  # about what an iteration takes, if they may run on several threads
    guess: float = USUAL_VALUE  # at its `trips`, if it has no `stop`
    is_independent: bool | None = None  # whether its iterations are, if the library has said so

    @property
    def trips(self) -> float:
        """About how many iterations it has, for planning."""
        if self.stop is None:
            return self.guess
        least = 0 if isinstance(self.stop, int) else USUAL_VALUE if self.start == 0 else 0.5
        count = self.stop - self.start
        return min(max(usual(count), least), max(high(count), 0)) / self.step

    @property
    def number(self) -> int:
        """The number of its counter. All temporaries that it sets have this or a higher one."""
        return int(self.counter.arg.newest)


Statement: TypeAlias = (
    Access | Check | Label | Jump | Allocate | Reserve | NativeCall | Launch | Loop
)


@dataclass(eq=False)
class Routine:
    inputs: list[UOp]
    body: list[Statement]
    outputs: list[UOp]
    blocks: list[Block]
    kept: list[Block]  # the allocations that its caller may take over


def walk(body: list[Statement]) -> Iterator[Statement]:
    """Each statement in order, with a loop before its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


def operands(statement: Statement) -> list[UOp]:
    """The values that a statement reads, apart from its `moves`."""
    match statement:
        case Access(value, element, index, _, mask):
            stored = [value] if isinstance(statement, Store) else []
            return [element.layout.block.pointer, index, mask, *stored]
        case Check(condition) | Jump(condition):
            return [condition]
        case Allocate(_, nbytes):
            return [as_index(nbytes or 0)]
        case Reserve(header, nbytes):
            return [header.pointer, as_index(nbytes)]
        case NativeCall(_, function, arguments):
            return [function, *arguments]
        case Launch(_, arguments):
            return arguments
        case Loop():
            bounds = as_index(statement.start), as_index(statement.stop or 0)
            return [*bounds, *([] if statement.cycles is None else [statement.cycles])]
    return []


def moves(statement: Statement) -> list[tuple[UOp, UOp]]:
    """Each parameter or carry that a statement sets, with the value that it gives."""
    if isinstance(statement, Jump):
        return list(zip(statement.label.parameters, statement.values, strict=True))
    if isinstance(statement, Loop):
        return [*zip(statement.carries, statement.firsts), *zip(statement.carries, statement.nexts)]
    return []


def values_of(statement: Statement) -> list[UOp]:
    return operands(statement) + [value for _, value in moves(statement)]


def without_dead_code(routine: Routine) -> Routine:
    """Drop the loads, parameters and carries that nothing needs, and checks that can't fail."""
    statements = list(walk(routine.body))
    needs: dict[UOp, list[UOp]] = {}
    roots = list(routine.outputs)
    for statement in statements:
        if isinstance(statement, Load):
            needs[statement.value] = operands(statement)
        else:
            roots += operands(statement)
        for variable, value in moves(statement):
            needs.setdefault(variable, []).append(value)
    live = set(toposort(*roots, sources=lambda node: needs.get(node, node.src)))

    def prune(body: list[Statement]) -> list[Statement]:
        for x in body:
            if isinstance(x, Jump):
                x.values = [value for variable, value in moves(x) if variable in live]
            elif isinstance(x, Label):  # which comes after its jumps
                x.parameters = [variable for variable in x.parameters if variable in live]
            elif isinstance(x, Loop):
                is_live = [carry in live for carry in x.carries]
                x.carries = [*compress(x.carries, is_live)]
                x.firsts = [*compress(x.firsts, is_live)]
                x.nexts, x.folds = [*compress(x.nexts, is_live)], [*compress(x.folds, is_live)]
                x.body = prune(x.body)
        return [x for x in body if not is_dead(x)]

    def is_dead(x: Statement) -> bool:
        return x.value not in live if type(x) is Load else type(x) is Check and x.condition is TRUE

    routine.body = prune(routine.body)
    return routine
