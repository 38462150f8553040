"""Runs and times an executable's kernels on copies of its inputs, so that no tensor changes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Call, Timer
from llgrad.engine.executable import Executable
from llgrad.engine.program import Program
from llgrad.ir.dtype import UINT8
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.lower.kernel import find, stores_of

# Short work is repeated to fill a sample, which would otherwise mostly time the call.
SAMPLE_SECONDS = 500e-6
MAX_REPEATS = 32

Sampler = Callable[[], float]  # gives the seconds of one run


class Trial:
    """A private frame for an executable, filled with copies of its inputs."""

    def __init__(
        self, executable: Executable, inputs: Sequence[NDArray[Any]], scalars: Sequence[int]
    ) -> None:
        self.device, self._executable, self._inputs = executable.device, executable, inputs
        self.scalars = [*executable.constants, *scalars]
        sizes = [array.nbytes for array in inputs]
        sizes += [dtype.itemsize * size for dtype, size in executable.fresh]
        self._buffers = [Buffer(self.device, UINT8, n) for n in (*sizes, *executable.temporaries)]
        self.blocks = [buffer.allocate() for buffer in self._buffers]
        self._reset()

    def _reset(self) -> None:
        zeros = (np.zeros(x.size, np.uint8) for x in self._buffers[len(self._inputs) :])
        for at, block in enumerate(self.blocks):
            self.device.copy_in(block, self._inputs[at] if at < len(self._inputs) else next(zeros))

    def kernels(self) -> Iterator["KernelTrial"]:
        """Yield each kernel, with the frame in the state before it. A failed check ends this."""
        self._reset()
        for step in self._executable.steps:
            if isinstance(step, Call):
                yield (kernel := KernelTrial(self, step))
                kernel.restore()
            if self.device.link([step], len(self.blocks))(self.blocks, self.scalars) >= 0:
                return

    def sampler(self) -> Sampler:
        """A `Sampler` that times all the kernels together."""
        calls = [step for step in self._executable.steps if isinstance(step, Call)]

        def restore() -> None:
            for slot in self._executable.overwritten:
                self.device.copy_in(self.blocks[slot], self._inputs[slot])

        return _sampler(
            lambda repeats: self.device.link_timed(calls * repeats, len(self.blocks)),
            lambda timer: timer(self.blocks, self.scalars),
            restore,
        )


class KernelTrial:
    """Runs alternative programs for one kernel, each time from the same state."""

    def __init__(self, trial: Trial, call: Call) -> None:
        self._trial, self.program = trial, call.program
        self._slots = call.slots[: len(call.slots) - len(call.program.workspace)]
        self._outputs = list(dict.fromkeys(x.src[0] for x in stores_of(self.program.ast)))
        loads = find(Op.LOAD, toposort(self.program.ast))
        written = {self._slots[memory.arg.slot] for memory in self._outputs}
        self._in_place = any(self._slots[x.src[0].arg.slot] in written for x in loads)
        self._before = self._read()

    def results(self, program: Program) -> list[NDArray[Any]]:
        self.restore()
        link, run = self._prepare(program)
        run(link(1))
        return self._read()

    def sampler(self, program: Program) -> Sampler:
        return _sampler(*self._prepare(program), self.restore if self._in_place else lambda: None)

    def restore(self) -> None:
        for memory, array in zip(self._outputs, self._before):
            self._trial.device.copy_in(self._trial.blocks[self._slots[memory.arg.slot]], array)

    def _read(self) -> list[NDArray[Any]]:
        arrays = [np.empty(memory.arg.size, memory.dtype) for memory in self._outputs]
        for memory, array in zip(self._outputs, arrays):
            self._trial.device.copy_out(self._trial.blocks[self._slots[memory.arg.slot]], array)
        return arrays

    def _prepare(self, program: Program) -> tuple[Callable[[int], Timer], Callable[[Timer], float]]:
        """Functions that link and run a program, with a workspace of its own in the frame."""
        trial, first = self._trial, len(self._trial.blocks)
        workspace = [Buffer(trial.device, UINT8, nbytes) for nbytes in program.workspace]
        slots = [slot if slot < first else slot + len(workspace) for slot in self._slots]
        call = Call(program, (*slots, *range(first, first + len(workspace))))
        return (
            lambda repeats: trial.device.link_timed([call] * repeats, first + len(workspace)),
            lambda timer: timer([*trial.blocks, *map(Buffer.allocate, workspace)], trial.scalars),
        )


def _sampler(
    link: Callable[[int], Timer], run: Callable[[Timer], float], restore: Callable[[], None]
) -> Sampler:
    timer, repeats = link(1), 1

    def sample() -> float:
        restore()
        return max(run(timer), 1e-9) / repeats

    sample()  # the first run touches new memory, and wakes the threads
    if (seconds := sample()) < SAMPLE_SECONDS:
        repeats = min(math.ceil(SAMPLE_SECONDS / seconds), MAX_REPEATS)
        timer = link(repeats)
    return sample
