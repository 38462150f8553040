"""What the rules of a routine's trace share."""

import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

from llgrad.engine.device import Device
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter.frames import NULL
from llgrad.frontend.loops.core.front_inputs import FrontInputs
from llgrad.frontend.loops.core.front_values import inner
from llgrad.frontend.loops.core.inputs import Inputs
from llgrad.frontend.loops.core.values import ItemType, Limit, List, Maybe, Mixed, NdArray, Scalar
from llgrad.frontend.report import Finding
from llgrad.frontend.source import same
from llgrad.frontend.stops import Raised, Restart
from llgrad.frontend.tracer.context import finding_at
from llgrad.frontend.tracer.heap import Heap
from llgrad.frontend.tracer.tracer import Tracer
from llgrad.ir.index import evaluate
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.arrays import Expander
from llgrad.lower.control.builder import RoutineBuilder
from llgrad.lower.control.memory import Block, View
from llgrad.lower.control.procedures import Inliner
from llgrad.lower.control.routine import Loop, Statement
from llgrad.lower.procedure import HostProcedure, Procedure
from llgrad.ops.bounds import bounds
from llgrad.ops.movement import inverse
from llgrad.transforms.loops.series import with_series
from llgrad.transforms.loops.ties import sharing_ties

F = TypeVar("F", bound=Callable[..., Any])
Site = tuple[Hashable, ...]  # each frame's code, and the instruction that it is at

# As the tracer's own RULES, and tried before them. A function may have several. Each but one
# gives DECLINED, or doesn't take the arguments.
LOOP_RULES: dict[int, list[Callable[..., Any]]] = {}
DECLINED: Any = object()
_ruled: list[Any] = []  # keeps those ids taken


def loop_rule(*functions: Any, is_first: bool = False) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        _ruled.extend(functions)
        for function in functions:
            rules = LOOP_RULES.setdefault(id(function), [])
            rules.insert(0 if is_first else len(rules), implementation)
        return implementation

    return register


def primitive(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """A function for llgrad's own traced Python to call. It exists only as this rule."""

    def placeholder(*args: Any) -> Any:
        raise NotImplementedError

    loop_rule(placeholder)(implementation)
    return placeholder


def takes(rule: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a rule's parameters fit a call."""
    least, most = _arity(rule)
    if not keywords:
        return least <= len(args) <= most
    try:
        inspect.signature(rule).bind(None, *args, **keywords)
    except TypeError:
        return False
    return True


@cache
def _arity(rule: Any) -> tuple[int, float]:
    parameters = [*inspect.signature(rule).parameters.values()][1:]
    places = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    is_open = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    return sum(x.default is x.empty for x in places), math.inf if is_open else len(places)


class DeadEnd(Limit):
    """The current path goes no further: all ways on from it have jumped elsewhere, or raise."""


@dataclass
class LoopLesson:
    """What earlier passes over one loop's body have learned."""

    forms: dict[Hashable, Any] = field(default_factory=dict)  # of the values that it changes
    directions: dict[Hashable, int] = field(default_factory=dict)  # 1 if an int only grows
    is_unrolled: bool = False  # its body needs a real counter
    is_peeled: bool = False  # its first turn changes the structure of a value
    overlaps: bool = False  # an array that it carries may be another
    obstacle: str = ""  # why it is unrolled
    absent: dict[Hashable, Any] = field(default_factory=dict)  # a model for each `Maybe` it carries
    turns: int = 0  # in each iteration, once that is known


@dataclass
class Lessons:
    """What earlier attempts to trace a routine have learned. Each restart adds to it."""

    loops: dict[Site, LoopLesson] = field(default_factory=dict)
    lists: dict[Hashable, ItemType] = field(default_factory=dict)  # by where they are made
    careful_writes: set[Site] = field(default_factory=set)  # whose source is used afterwards
    tags: list[Any] = field(default_factory=list)  # a kind of number, or a constant in a tuple
    changing_loads: set[Site] = field(default_factory=set)  # of what their loop writes
    exits: dict[Site, str] = field(default_factory=dict)  # with what needs Python there
    driven: set[Hashable] = field(default_factory=set)  # the code of generators that have loops
    rolled: set[Site] = field(default_factory=set)  # short loops that are too large to write out
    may_roll: bool = True
    bets_on_branches: bool = True
    listens: bool = False  # whether a loop is inside a `try` statement
    has_loops: bool = False
    has_characters: bool = False  # if so, a constant one can share a variable with those
    has_absences: bool = False  # whether values may meet as `Maybe`s
    pinned: set[int] = field(default_factory=set)  # sizes with these values are constants
    is_exact: bool = False  # all are
    has_sizes: bool = False  # whether an int or an extent is known only at run time
    stores_selections: bool = False  # whether `a[mask]` must be computed at once

    def tag(self, option: Any) -> int:
        for code, known in enumerate(self.tags):
            if known is option or (type(known) is type(option) is tuple and _same(known, option)):
                return code
        self.tags.append(option)
        return len(self.tags) - 1


def _same(a: tuple[Any], b: tuple[Any]) -> bool:
    return a[0] is b[0] or (type(a[0]) in (str, bytes) and same(a[0], b[0]))


class Listed(NamedTuple):
    """An array that has gone into a list, or has come out of one."""

    block: Block
    earlier_writes: int
    loop: int  # the number of the innermost that was open
    identity: Any


class LoopContext(Tracer):
    def __init__(self, recorder: Recorder, home: str, lessons: Lessons, heap: Heap) -> None:
        super().__init__(recorder, home, heap)
        self.lessons = lessons
        self.builder = RoutineBuilder(bounds, self.finding)
        self.inputs = Inputs(self.heap, self.builder, lessons.pinned)
        self.fronts = FrontInputs(self)
        self.expander = Expander(self.builder, self.inputs.constant, self.inputs.table, Limit)
        backend = lambda: self.device.renderer
        self._inliner = Inliner(self.builder, self.expander, backend, self._admit, sharing_ties)
        recorder.inline = self._inlined  # type: ignore[attr-defined]
        self.regions = 0  # how many loops and branches on data are open
        self.open_loops: list[int] = []  # their numbers
        self.most_turns = 0.0  # about how often the busiest body so far runs
        self.prologue: list[Statement] = []
        self.flag_read_at = -100  # the step at which a bool last came from an object
        self.writes: list[Block] = []  # those that the user's code writes to, in order
        self.packed: dict[int, NdArray] = {}  # by the id of an outside list of numbers
        self.list_sites: dict[int, tuple[Site, Any]] = {}  # where each real container was made
        self.text_keys: dict[int, Hashable] = {}  # the path of each string from outside, by id
        # By the id of a `map` or the like: itself, its iterators, and what gives its generator.
        self.adapters: dict[int, tuple[Any, list[Any], Callable[[], Any]]] = {}
        # By the id of the outside list that they go to, and with whether that was empty.
        self.additions: dict[int, tuple[List, bool]] = {}
        self.list_memory: Block | None = None  # stands for the items of every list
        self.header_memory: Block | None = None  # and for the header of each list in a list
        self.listed: list[Listed] = []
        self.keeps_listed_arrays = False
        self.generators: list[tuple[str, Any]] = []  # of random numbers, with the guard's names
        self.streams: dict[int, Any] = {}  # by their ids
        self.bets: set[Finding] = set()  # the checks that only a bet has made necessary
        self.hoisted: list[tuple[Loop, Block, Site]] = []  # loads that stand before their loop
        self.has_selection = False
        self.is_doubtful = False  # whether it does some work more slowly than NumPy
        self.calls_host = False  # whether Python computes one of its statements
        self.may_launch = True  # whether a graph's kernels may do its array statements
        self.transformed: Any = None  # the tape of the innermost call that is being differentiated
        self.opaque = ""  # the name of a procedure whose derivatives come from a series
        self.obligations: list[Callable[[list[Statement]], None]] = []  # of its finished body
        self._pending = weakref.WeakValueDictionary[int, NdArray]()
        self._numbers = itertools.count()

    def finding(self, reason: str) -> Finding:
        return finding_at(self.machine.frames, reason)

    @property
    def site(self) -> Site:
        return tuple([(frame.code, frame.begun) for frame in self.machine.frames])

    @property
    def may_bet(self) -> bool:
        return self.recorder.options.may_guess and not self.recorder.options.is_strict

    @property
    def device(self) -> Device:
        return self.fronts.device or self.recorder.program.device

    @property
    def launches(self) -> bool:
        return (
            self.may_launch and self.device.name == Device.CPU and not self.builder.needs_gradient
        )

    def _inlined(self, root: UOp) -> UOp:
        if self.transformed is not None:
            root = with_series(root, self.transformed.depth, self._stored_series)
        return self._inliner.inlined(root)

    def _stored_series(self, series: UOp) -> UOp:
        return self.expander.read(self.expander.stored(self._inliner.inlined(series)))

    def _admit(self, procedure: Procedure) -> None:
        if self.transformed is not None and not self.builder.needs_gradient:
            self.opaque = procedure.name
        if isinstance(procedure, HostProcedure):
            if not self.launches:
                raise Limit(f"this loop can't call {procedure.name}, which runs in Python")
            self.calls_host = self.is_doubtful = True

    def require_equal(self, a: Size, b: Size, reason: str) -> None:
        for pair in ((a, b), (b, a)):
            self.builder.check(self.builder.at_most(*pair), reason)

    def integer(self, size: Size) -> Any:
        """An index as a Python int."""
        return size if isinstance(size, int) else Scalar(int, self.builder.value(size))

    def bound(self, value: Any) -> Any:
        """A variable's value, with a check that it has been assigned."""
        if value is NULL:
            raise Raised(UnboundLocalError())
        if type(value) is Maybe and type(state := self.bound(value.state)) is Mixed:
            return value if state is value.state else Maybe(state, value.value)
        if type(value) is Maybe:
            return state and value.value
        if type(value) is not Mixed or all(x is not NULL for x in value.options.values()):
            return value
        self.builder.check(value.tag.ne(self.lessons.tag((NULL,))), "a variable has no value")
        return value.only(lambda _, option: option is not NULL)

    def note_turns(self) -> None:
        """Estimate how often the innermost open loop's body runs in this call."""
        turns = 1.0
        for loop in self.builder.open_loops:
            if loop.stop is None:
                turns *= math.inf
            else:
                values = self.inputs.values_behind([loop.stop])
                turns *= max(evaluate(loop.stop, values) if values else loop.trips, 1)
        self.most_turns = max(self.most_turns, turns)

    def note_break(self) -> None:
        """After a break, restart with each `a[mask]` stored, since few functions take it lazily."""
        if self.has_selection and not self.lessons.stores_selections:
            self.lessons.stores_selections = True
            raise Restart

    def note_changing(self, value: Any) -> None:
        """Restart with a proxy for a local container whose length depends on data."""
        if self.lessons.rolled:  # a real list can hold more kinds of item than a proxy
            self.lessons.rolled, self.lessons.may_roll = set(), False
            raise Restart
        if id(value) in self.list_sites:
            self.lessons.lists[self.list_sites[id(value)][0]] = ItemType()
            raise Restart

    @contextmanager
    def repeating(self, loop: Loop) -> Iterator[None]:
        """A block whose statements form the body of a loop that the user didn't write."""
        self.settle_arrays()
        self.regions += 1
        self.open_loops.append(loop.number)
        try:
            with self.builder.inside(loop.body):
                yield
        finally:
            self.regions -= 1
            self.open_loops.pop()
            self.forget_pending()

    # Arrays

    def array(self, value: Any) -> NdArray:
        """The proxy for an ndarray, or the proxy itself."""
        array: NdArray = value if type(value) is NdArray else self.inputs.array(value)
        self.uses_numpy = True
        if array.spent_at is not None:
            if array.masked is not None:
                raise Limit("it keeps the result of indexing by a mask")
            self.lessons.careful_writes.add(array.spent_at)
            raise Restart
        return array

    def pending(self, array: NdArray) -> NdArray:
        self._pending[next(self._numbers)] = array
        return array

    def forget_pending(self) -> None:
        """The current path has ended, so what its pending arrays read may not exist any more."""
        self._pending.clear()

    def view(self, value: Any) -> View:
        """An array's memory. A pending one is computed now."""
        array = self.array(value)
        if array.view is None:
            order = array.order or range(len(array.shape))
            assert array.node is not None
            array.view, array.node = self.expander.stored(array.node).permuted(inverse(order)), None
        return array.view

    def settle_arrays(self, block: Block | None = None, sources: tuple[Any, ...] = ()) -> None:
        """Store pending arrays: all of them, or those that read a block which is about to change.

        The write's own `sources` are seldom used again, so they are only marked as spent.
        """
        if not any(x.view is None and x.spent_at is None for x in self._pending.values()):
            return
        self.drop_dead_arrays()
        named = {id(inner(value)) for frame in self.machine.frames for value in frame.slots}
        spared = {id(x) for x in sources if id(x) not in named}
        for key, array in list(self._pending.items()):
            if array.view is None and array.spent_at is None:
                if block is not None and not self._reads(array, block):
                    continue
                is_spared = id(array) in spared and self.site not in self.lessons.careful_writes
                if array.masked is not None or is_spared:
                    array.spent_at = self.site
                else:
                    self.view(array)
            del self._pending[key]

    def _reads(self, array: NdArray, block: Block) -> bool:
        masked: Any = array.masked
        nodes = [array.node] if array.node is not None else [x.uop for x in masked._selection]
        return any(self.expander.reads(node, block) for node in nodes)

    def drop_dead_arrays(self) -> None:
        for frame in self.machine.frames:
            for slot, value in enumerate(map(inner, frame.slots)):
                is_pending = type(value) is NdArray and value.view is None
                places = frame.begun, frame.at  # the first counts both ways on from a branch
                if is_pending and not any(frame.code.is_live(slot, at) for at in places):
                    frame.slots[slot] = None

    def write(self, view: View, node: UOp, sources: tuple[Any, ...] = ()) -> None:
        self.settle_arrays(view.block, sources)
        self.touch()
        self.writes.append(view.block)
        self.expander.assign(view, node)
