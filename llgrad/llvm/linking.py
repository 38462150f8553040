"""Links a schedule's kernels into native sequences, which run with no Python between them."""

from collections.abc import Sequence
from functools import partial

from llgrad.engine.device import (
    Call,
    Device,
    DirectCall,
    Require,
    Runner,
    Signature,
)
from llgrad.engine.host_steps import link_host_procedure, link_in_parts, runs_on_host
from llgrad.engine.program import Program
from llgrad.ir.index import Index, evaluate
from llgrad.llvm import loader, pool
from llgrad.llvm.entry import Entry
from llgrad.llvm.memory import HostBlock
from llgrad.llvm.render import ROUTINE_PHASE, uses_streaming_stores
from llgrad.llvm.target import CPUTarget

SLICE_POINTS = 1 << 27  # of kernels in one native call: fewer hear Ctrl-C sooner, and call more
BRIEF_POINTS = 1 << 15  # up to this many, releasing the GIL would cost more than it gives


def link(device: Device, target: CPUTarget, steps: Sequence[Call | Require], blocks: int) -> Runner:
    """`Device.link` for the CPU."""
    native = lambda part: _Linked(target, part, blocks).runner()
    return link_in_parts(steps, native, partial(link_host_procedure, device), _slice_starts(steps))


def link_direct(
    target: CPUTarget,
    steps: Sequence[Call | Require],
    blocks: int,
    scalars: list[int],
    signature: Signature,
) -> DirectCall | None:
    """`Device.link_direct` for the CPU."""
    # NumPy's memory isn't aligned for those.
    streams = any(isinstance(x, Call) and uses_streaming_stores(x.program.src) for x in steps)
    if streams and signature.results:
        return None
    # With no results to make, it may be long enough to need a look for Ctrl-C on the way.
    if any(map(runs_on_host, steps)) or (not signature.results and _slice_starts(steps)[1:]):
        return None
    return _Linked(target, steps, blocks).direct(scalars, signature)


def _slice_starts(steps: Sequence[Call | Require]) -> list[int]:
    """Where a long sequence comes back to Python, which only then can see a Ctrl-C."""
    starts, work = [0], 0
    for at, step in enumerate(steps[:-1], 1):
        work += step.program.points if isinstance(step, Call) else 0
        if work >= SLICE_POINTS:
            starts, work = [*starts, at], 0
    return starts


class _Linked:
    """Steps as a native sequence. Its frame is a 0, then the task counts that vary, then ours."""

    def __init__(self, target: CPUTarget, steps: Sequence[Call | Require], blocks: int) -> None:
        calls = [step for step in steps if isinstance(step, Call)]
        self._target, self._blocks = target, blocks
        self._is_brief = sum(call.program.points for call in calls) <= BRIEF_POINTS
        self._slots = {slot for call in calls for slot in call.slots}
        self._counts = [
            (grid.tasks, call.slots)
            for call in calls
            for grid in call.program.grids
            if isinstance(grid.tasks, Index)
        ]
        self._latest: tuple[list[int] | None, list[int]] = None, []  # scalars, and their counts
        first, varying = 1 + len(self._counts), iter(range(1, 1 + len(self._counts)))
        native: list[pool.PoolLaunch | pool.StopUnless] = []
        libraries = []
        self._positions: list[int] = []  # of the step that each native one is part of
        for position, step in enumerate(steps):
            if isinstance(step, Require):
                self._slots.add(step.slot)
                native.append(pool.StopUnless(pool.Word(first + step.slot, 0)))
            else:
                libraries.append(library := _loaded(step.program, target))
                words = tuple([pool.Word(first + slot, 0) for slot in step.slots])
                if ROUTINE_PHASE in step.program.src:
                    words += (pool.Word(0, pool.pool_address(target)),)
                for phase, (tasks, _) in enumerate(step.program.grids):
                    count = (0, tasks) if isinstance(tasks, int) else (next(varying), 0)
                    address = library.address(f"phase{phase}")
                    native.append(pool.PoolLaunch(address, pool.Word(*count), words))
            self._positions += [position] * (len(native) - len(self._positions))
        scratch = max((call.program.scratch for call in calls), default=0)
        self._sequence = pool.Sequence(native, scratch, target, libraries)

    def runner(self) -> Runner:
        """All native, unless Python must count the tasks or find large scratch."""
        if self._counts:
            return self._run
        entry = Entry(self._sequence, [0] * (max(self._slots, default=0) + 2), 1, self._is_brief)
        native = entry.for_blocks(self._slots, self._blocks, self._positions, self._target)
        return native or self._run

    def _run(self, blocks: list[HostBlock], scalars: Sequence[int]) -> int:
        frame = [0, *[block.address for block in blocks], *scalars]
        if self._counts:
            given, counts = self._latest
            if given != frame[1 + self._blocks :]:
                given, counts = self._latest = [*scalars], _task_counts(self._counts, frame[1:])
            frame[1:1] = counts
        failed = self._sequence.run(frame)
        return failed if failed < 0 else self._positions[failed]

    def direct(self, scalars: list[int], signature: Signature) -> DirectCall | None:
        fixed = signature.constants
        words = [fixed[at].address if at in fixed else 0 for at in range(self._blocks)] + scalars
        frame = [0, *_task_counts(self._counts, words), *words]
        entry = Entry(self._sequence, frame, 1 + len(self._counts), self._is_brief)
        return entry.for_arrays(signature, len(self._positions), self._target)


def _loaded(program: Program, target: CPUTarget) -> loader.Library:
    library: loader.Library | None = program.loaded.get(Device.CPU)
    return library or program.loaded.setdefault(Device.CPU, loader.load(program.binary, target))


def _task_counts(counts: list[tuple[Index, tuple[int, ...]]], words: list[int]) -> list[int]:
    signed = [word - (word >> 63 << 64) for word in words]
    return [evaluate(tasks, [signed[slot] for slot in slots]) for tasks, slots in counts]
