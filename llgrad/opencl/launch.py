"""Enqueues a schedule's kernels on each call, with as few calls into the driver as possible."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Call, Require
from llgrad.engine.program import Program
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.index import evaluate
from llgrad.ir.ops import Grid
from llgrad.opencl import driver
from llgrad.opencl.entries import launcher, word_setter
from llgrad.opencl.render import parameter_slots


class Allocation(NamedTuple):
    memory: Any  # a `pyopencl.Buffer`
    serial: int  # names it, without keeping it alive


class _Launch(NamedTuple):
    kernel: Any
    quick: Callable[[], int] | None  # queues it, unless its size is known only at run time
    grid: Grid
    slots: tuple[int, ...]


class _Check(NamedTuple):
    slot: int
    position: int


class Linked:
    """Steps linked for a queue. Each phase has its own kernel object, which keeps its arguments."""

    def __init__(
        self,
        queue: driver.Queue,
        steps: Sequence[Call | Require],
        blocks: int,
        load: Callable[[Program], Any],
    ) -> None:
        import pyopencl as cl

        self._cl, self._queue, self._blocks = cl, queue, blocks
        self._actions: list[_Launch | _Check] = []
        self._users: dict[int, list[tuple[Any, int]]] = defaultdict(list)  # of each slot
        self._held: dict[int, int] = {}  # the serial or the scalar that they were last given
        self._frame: list[int] | None = None  # the frame that every kernel's arguments are set to
        for position, step in enumerate(steps):
            if isinstance(step, Require):
                self._actions.append(_Check(step.slot, position))
                continue
            program, slots, _ = step
            for phase, (grid, used) in enumerate(zip(program.grids, parameter_slots(program.src))):
                kernel = cl.Kernel(load(program), f"phase{phase}")
                for number, slot in enumerate(used):
                    setter = kernel.set_arg if slots[slot] < blocks else word_setter(kernel)
                    self._users[slots[slot]].append((setter, number))
                quick = None
                if isinstance(grid.tasks, int) and grid.tasks > 0:
                    with queue as raw:
                        quick = launcher(raw, kernel, grid.tasks * grid.items, grid.items)
                self._actions.append(_Launch(kernel, quick, grid, slots))

    def run(
        self, blocks: list[Allocation], scalars: Sequence[int], events: list[Any] | None = None
    ) -> int:
        """Run the steps, as a `Runner` does. If `events` is given, it gets one for each launch."""
        frame = [block.serial for block in blocks]
        frame += scalars
        with self._queue as queue:
            with Uninterrupted():  # a signal handler could run these kernels on other arguments
                if frame != self._frame:
                    self._set_arguments(frame, blocks)
                for action in self._actions:
                    if isinstance(action, _Check):
                        if not self._is_true(queue, blocks[action.slot]):
                            return action.position
                    elif events is not None:
                        events += self._enqueue(queue, action, frame)
                    elif action.quick is None or action.quick():  # pyopencl then raises the error
                        self._enqueue(queue, action, frame)
            self._queue.submit(len(self._actions))
        return -1

    def time(self, blocks: list[Allocation], scalars: Sequence[int]) -> float:
        """Run, and give the seconds that the kernels took. The queue must record them."""
        events: list[Any] = []
        with self._queue as queue:
            self.run(blocks, scalars, events)
            queue.finish()
        return float(sum(event.profile.end - event.profile.start for event in events) * 1e-9)

    def _enqueue(self, queue: Any, launch: _Launch, frame: list[int]) -> list[Any]:
        """Launch through pyopencl.

        Returns a list with its event, or an empty one if it has no work.
        """
        words, (tasks, items) = [frame[slot] for slot in launch.slots], launch.grid
        if (count := evaluate(tasks, [word - (word >> 63 << 64) for word in words])) <= 0:  # signed
            return []
        return [self._cl.enqueue_nd_range_kernel(queue, launch.kernel, (count * items,), (items,))]

    def _set_arguments(self, frame: list[int], blocks: list[Allocation]) -> None:
        held, self._frame = self._held, None
        for slot, users in self._users.items():
            if held.get(slot) != (word := frame[slot]):
                held.pop(slot, None)  # after an error, its users could hold different values
                is_block = slot < self._blocks
                value = blocks[slot].memory if is_block else word.to_bytes(8, sys.byteorder)
                for set_argument, number in users:
                    set_argument(number, value)
                held[slot] = word
        self._frame = frame

    def _is_true(self, queue: Any, block: Allocation) -> bool:
        flag = np.empty(1, np.uint8)
        self._cl.enqueue_copy(queue, flag, block.memory)
        return bool(flag[0])
