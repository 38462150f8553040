"""Chooses which of a routine's loops are vectorized, and which run on several threads."""

from dataclasses import replace
from typing import Any, NamedTuple

from llgrad.ir.dtype import BOOL, FLOAT64, POINTER, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_value, greatest, high
from llgrad.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Op
from llgrad.ir.uop import TRUE, UOp, const
from llgrad.lower.control.dependence import obstacle
from llgrad.lower.control.routine import (
    Access,
    Jump,
    Loop,
    NativeCall,
    Routine,
    Statement,
    Store,
    newest,
    values_of,
    walk,
)
from llgrad.lower.control.selections import as_selections
from llgrad.lower.control.splitting import split
from llgrad.lower.control.vectorize import NotVectorizable, vectorized
from llgrad.lower.machine import lanes_of

# Below this many cycles, waking the other threads and moving the data costs more than they save.
THREADED_CYCLES = 30_000
CLEAR_GAIN = 1.2  # vectors must look this much faster, since they take longer to compile
# The cycles that an operation takes, for a scalar and for each register of a vector.
_SIMPLE = (0.35, 0.4)
_CYCLES = {
    **dict.fromkeys(TRANSCENDENTAL, (25.0, 20.0)),
    **dict.fromkeys((Op.DIV, Op.SQRT), (5.0, 6.0)),
    **dict.fromkeys((Op.FLOORDIV, Op.MOD, Op.FMOD), (8.0, 40.0)),
    Op.SHUFFLE: (0.5, 0.5),
}
LOAD, STORE, MASKED_STORE, BRANCH, LATENCY = 0.5, 1.0, 8.0, 1.5, 4.0


class Processor(NamedTuple):
    vector_bytes: int
    threads: int


class LoopPlan(NamedTuple):
    """How one of the user's loops runs."""

    file: str
    line: int
    lanes: int  # how many of its iterations share a vector
    is_threaded: bool
    reason: str  # for whichever of the two it isn't

    def __str__(self) -> str:
        ways = [f"{self.lanes} lanes"] * (self.lanes > 1) + ["threaded"] * self.is_threaded
        how = ", ".join(ways) or "in order"
        return f"{how}{self.reason and ': '}{self.reason} ({self.file}:{self.line})"


def plan(routine: Routine, processor: Processor) -> list[LoopPlan]:
    """Vectorize and thread a routine's loops in place. Returns how the user's loops run."""
    planner = _Planner(processor)
    routine.body = planner.body(routine.body, processor.threads > 1)
    return sorted(planner.notes.values())


class _Planner:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self.notes: dict[Any, LoopPlan] = {}
        self._costs: dict[Loop, float] = {}  # each loop around one asks again

    def body(self, body: list[Statement], may_thread: bool) -> list[Statement]:
        planned: list[Statement] = []
        for x in as_selections(body):
            if isinstance(x, Loop):
                reason, parts = obstacle(x), split(x)
                longest = max(parts, key=lambda part: part.trips)
                for part in parts:
                    planned += self._loop(part, reason, may_thread, part is longest)
            else:
                planned.append(x)
        return planned

    def _loop(
        self, loop: Loop, reason: str | None, may_thread: bool, is_noted: bool
    ) -> list[Statement]:
        """The fastest form of a loop. `reason` says why its iterations are dependent, if so."""
        is_ordered = bool(loop.carries)
        is_threaded = may_thread and not (reason or is_ordered) and high(loop.stop or 0) > 1
        is_threaded = is_threaded and loop.trips > 1 and self.cycles([loop]) > THREADED_CYCLES
        best: list[Statement] = [
            replace(loop, body=self.body(loop.body, may_thread and not is_threaded))
        ]
        lanes, cycles = 1, self.cycles(best) / CLEAR_GAIN
        for width in () if reason else self._widths(loop):
            try:
                statements = self._in_lanes(loop, width)
            except NotVectorizable:
                break
            if (found := self.cycles(statements)) < cycles:
                best, lanes, cycles = statements, width, found * 0.9
        is_threaded = is_threaded and (self.cycles(best) > THREADED_CYCLES or _has_sizes(loop))
        if is_threaded and isinstance(main := best[0], Loop):
            main.cycles = self._work(main, main.number)
        if not reason and is_ordered:
            reason = "each iteration needs a value from the one before"
        elif not reason:
            alone = "threads would not pay" if may_thread else "an outer loop has the threads"
            alone = alone if self._processor.threads > 1 else "there is only one thread"
            lacks = ["vectors would not pay"] * (lanes == 1) + [alone] * (not is_threaded)
            reason = ", and ".join(lacks)
        for inner in walk([loop]) if lanes > 1 else [loop]:
            if is_noted and isinstance(inner, Loop) and inner.place is not None:
                file, line = inner.place
                self.notes[file, line] = (
                    LoopPlan(file, line, lanes, is_threaded, reason or "")
                    if inner is loop
                    else LoopPlan(file, line, 1, False, "it is inside a vectorized loop")
                )
        return best

    def _widths(self, loop: Loop) -> list[int]:
        """The numbers of lanes to try: one register, or several to hide a carry's latency."""
        statements = list(walk([loop]))
        nodes = [x.value for x in statements if isinstance(x, Access)]
        if any(node.shape for node in nodes):
            return []  # a procedure has written its own vectors
        computed = toposort(*[value for x in statements[1:] for value in values_of(x)], *loop.nexts)
        nodes += [x for x in computed if is_float(x.dtype)]
        size = max([x.dtype.itemsize for x in nodes if x.dtype != POINTER], default=8)
        lanes = min(self._processor.vector_bytes // size, 32)
        waits = loop.folds or any(isinstance(x, Loop) and x.carries for x in statements[1:])
        widths = [lanes, 2 * lanes, 4 * lanes] if waits and lanes <= 16 else [lanes]
        return [x for x in widths if x < 2 * loop.trips]

    def _in_lanes(self, loop: Loop, lanes: int) -> list[Statement]:
        """The vectorized loop, and a remainder that is masked unless the body is simple."""
        assert loop.stop is not None
        end = loop.start + greatest(loop.stop - loop.start, 0) // lanes * lanes
        main = vectorized(replace(loop, stop=end), lanes, False) if end != loop.start else []
        if end == loop.stop:
            return main
        rest = replace(loop, start=end, firsts=list(loop.carries) if main else loop.firsts)
        statements = list(walk(loop.body))
        nodes = toposort(*[value for x in [loop, *statements] for value in values_of(x)])
        is_simple = not any(isinstance(x, Loop) for x in statements)
        if not is_simple or any(node.op in TRANSCENDENTAL for node in nodes):
            return main + vectorized(rest, lanes, True)
        return [*main, rest]

    # Costs

    def cycles(self, body: list[Statement]) -> float:
        """A rough time for some statements."""
        return self._straight(body, [], -1) + self._in_loops(body)

    def _in_loops(self, body: list[Statement]) -> float:
        return sum(x.trips * self._iteration(x) + 4 for x in body if isinstance(x, Loop))

    def _iteration(self, loop: Loop) -> float:
        return self._own(loop) + self._in_loops(loop.body)

    def _own(self, loop: Loop) -> float:
        """The cycles of one iteration, without the loops inside it."""
        if loop not in self._costs:
            cycles = 0.5 + self._straight(loop.body, loop.nexts, loop.number)
            chains = [_latency(x, set(loop.carries)) for x in loop.nexts]
            self._costs[loop] = max([cycles, *chains])
        return self._costs[loop]

    def _straight(self, body: list[Statement], more: list[UOp], first: int) -> float:
        cycles, roots = 0.0, list(more)
        for x in body:
            roots += x.firsts if isinstance(x, Loop) else values_of(x)
            if isinstance(x, Access) and x.index.shape:
                cycles += 2 * lanes_of(x.index)
            elif isinstance(x, Access):
                is_masked = isinstance(x, Store) and x.mask is not TRUE
                each = MASKED_STORE if is_masked else STORE if isinstance(x, Store) else LOAD
                cycles += each * self._registers(x.value)
            elif isinstance(x, NativeCall) and x.function.op is Op.CALL:
                cycles += x.function.arg.cycles
            elif isinstance(x, Jump | NativeCall):
                cycles += 10 if isinstance(x, NativeCall) else BRANCH * (x.condition is not TRUE)
        changing = set()
        for node in toposort(*roots, sources=lambda x: () if isinstance(x, Index) else x.src):
            if node.op is Op.CARRY or isinstance(node, Index):
                changing.update([node] * (newest(node) >= first))
            elif any(source in changing for source in node.src):
                changing.add(node)
                cycles += self._operation(node)
        return cycles

    def _operation(self, node: UOp) -> float:
        if node.op is Op.STACK:
            return 0.5 * len(set(node.src))
        scalar, vector = _CYCLES.get(node.op, _SIMPLE)
        if not node.shape:
            return scalar if node.op in ELEMENTWISE or node.op is Op.SHUFFLE else 1
        kinds = {x.dtype.kind + str(x.dtype.itemsize) for x in (node, *node.src)}
        is_emulated = kinds & {"i8", "u8"} and (node.op is Op.MUL or kinds & {"f4", "f8"})
        widest = max((node, *node.src), key=lambda x: x.dtype.itemsize)
        return (3 if is_emulated else vector) * self._registers(widest, lanes_of(node))

    def _registers(self, value: UOp, lanes: int = 0) -> float:
        size = 4 if value.dtype == BOOL else value.dtype.itemsize
        return max(1, size * (lanes or lanes_of(value)) / self._processor.vector_bytes)

    def _work(self, loop: Loop, first: int) -> UOp:
        """The cycles of an iteration, from the sizes that are known before `first`."""
        cycles = const(self._own(loop), FLOAT64)
        for inner in [x for x in loop.body if isinstance(x, Loop)]:
            count = const(inner.trips, FLOAT64)
            if inner.stop is not None and newest(inner.stop - inner.start) < first:
                count = as_value(inner.stop - inner.start).cast(FLOAT64) / inner.step
            cycles += count * self._work(inner, first)
        return cycles


def _has_sizes(loop: Loop) -> bool:
    return any(isinstance(x, Loop) and isinstance(x.stop, Index) for x in walk([loop]))


def _latency(value: UOp, carries: set[UOp]) -> float:
    """The cycles on the longest path from the carries to `value`."""
    ready = dict.fromkeys(carries, 0.0)
    for node in toposort(value):
        if waits := [ready[source] for source in node.src if source in ready]:
            slow = 3 * _CYCLES[node.op][0] if node.op in _CYCLES else 0
            ready[node] = max(waits) + (slow or (LATENCY if is_float(node.dtype) else 1))
    return ready.get(value, 0)
