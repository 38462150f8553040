"""Compiled steps with their memory planned, which run in one call to the device."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import getweakrefcount

import numpy as np

from llgrad.engine.buffer import Buffer, kept_memory, note_write
from llgrad.engine.counters import counters
from llgrad.engine.device import Call, Device, Require, Runner
from llgrad.engine.events import ObservedSteps, observers
from llgrad.engine.host_steps import runs_on_host
from llgrad.engine.program import Program
from llgrad.ir.dtype import UINT8, DType, Scalar
from llgrad.ir.graph import substitute, toposort
from llgrad.ir.index import as_index, evaluate, high, plain
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step, first_owners

BRIEF_LIFE = 16  # steps; a value that lives longer only reuses a block of nearly its own size


class CheckStep(NamedTuple):
    """A step of a schedule that raises IndexError unless a stored bool is true."""

    flag: UOp
    message: str


def scalar_bits(value: Scalar, dtype: DType) -> int:
    """The bit pattern in which a kernel receives a run-time scalar."""
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def elements(node: UOp) -> int:
    """The most elements that a node's buffer can have, whatever the run-time sizes."""
    return high(numel(node.shape))


class FrameLayout:
    """Assigns each value of a schedule to a slot of the frame that its kernels run on.

    A frame holds a block for each input, new output and temporary, and then the scalars.
    """

    def __init__(
        self,
        inputs: Sequence[UOp],
        steps: Sequence[Step | CheckStep],
        outputs: Sequence[UOp],
        programs: Sequence[Program],
    ) -> None:
        """`programs` has one for each kernel of the steps."""
        # A node and all that overwrite it in turn share a block, which is named for the first.
        first = first_owners(step for step in steps if isinstance(step, Step))
        slots = {node: slot for slot, node in enumerate(inputs)}
        self.overwritten = {slots[node] for node in first.values() if node in slots}  # inputs
        fresh = [node for node in (first.get(x, x) for x in outputs) if node not in slots]
        slots.update({node: slot for slot, node in enumerate(fresh, len(inputs))})
        self.fresh = [(node.dtype, elements(node)) for node in fresh]
        self._counts = [numel(node.shape) for node in fresh]
        self.needs: list[set[Size]] = []  # for each temporary, the bytes of all that use it
        self.outputs = [slots[first.get(node, node)] for node in outputs]
        self.temporaries: list[int] = []  # bytes
        self.constants: list[int] = []
        self.steps = self._assign_slots(steps, iter(programs), first, slots)
        self.blocks = len(inputs) + len(fresh) + len(self.temporaries)

    def _sized(self, scalars: Sequence[int]) -> tuple[list[tuple[DType, int]], list[int]]:
        """`fresh` and `temporaries` for some run-time sizes, which are the first scalars.

        A temporary is rounded up to a power of two, so that calls share few blocks of the pool.
        """
        sizes = [word - (word >> 63 << 64) for word in scalars]
        fresh = [(dtype, evaluate(n, sizes)) for (dtype, _), n in zip(self.fresh, self._counts)]
        if not self.needs:
            return fresh, []
        nbytes = {x: evaluate(x, sizes) for x in set[Size]().union(*self.needs)}
        rounded = [1 << (max(map(nbytes.__getitem__, x)) - 1).bit_length() for x in self.needs]
        return fresh, [*map(min, rounded, self.temporaries)]

    def _assign_slots(
        self,
        steps: Sequence[Step | CheckStep],
        programs: Iterator[Program],
        first: dict[UOp, UOp],
        slots: dict[UOp, int],
    ) -> list[Call | Require]:
        """Turn the steps into calls on slots. Temporaries whose lives don't overlap share one."""
        touched = [[first.get(node, node) for node in _buffers(step)] for step in steps]
        last_use = {node: at for at, nodes in enumerate(touched) for node in nodes}
        fixed, free = len(slots), set[int]()

        def take(need: Size, life: int = 0) -> int:
            # The nearest in size: a small value mustn't keep a large one out of its block.
            sizes, nbytes = self.temporaries, high(need)
            most = 2 * nbytes if life <= BRIEF_LIFE else nbytes + nbytes // 4
            fitting = [at for at in free if nbytes // 2 <= sizes[at] <= most]
            at = min(fitting, key=lambda at: abs(sizes[at] - nbytes), default=len(sizes))
            free.discard(at)
            sizes[at : at + 1] = [max(sizes[at : at + 1] + [nbytes])]
            self.needs[at : at + 1] = [{need}.union(*self.needs[at : at + 1])]
            return fixed + at

        placed = []
        for at, (step, nodes) in enumerate(zip(steps, touched)):
            for node in nodes:
                if node not in slots:
                    slots[node] = take(numel(node.shape) * node.dtype.itemsize, last_use[node] - at)
            program, workspace = None, []
            if isinstance(step, Step):
                program = next(programs)
                workspace = [take(_in_graph(nbytes, step.kernel)) for nbytes in program.needs]
            placed.append((program, [slots[node] for node in nodes], workspace))
            done = [slots[node] for node in nodes if last_use[node] == at]
            free.update(slot - fixed for slot in (*done, *workspace) if slot >= fixed)

        scalars = [x for step in steps if isinstance(step, Step) for x in step.kernel.scalars]
        constants = dict.fromkeys(node for node in scalars if node.op is Op.CONST)
        self.constants = [scalar_bits(node.arg, node.dtype) for node in constants]
        blocks = fixed + len(self.temporaries)
        words = {node: slot for slot, node in enumerate(constants, blocks)}
        words.update(
            {x: blocks + len(constants) + x.arg.slot for x in scalars if x not in constants}
        )
        linked: list[Call | Require] = []
        for step, (program, buffers, workspace) in zip(steps, placed):
            if isinstance(step, CheckStep):
                linked.append(Require(buffers[0], step.message))
            elif program is not None:
                arguments = (*buffers, *[words[node] for node in step.kernel.scalars], *workspace)
                linked.append(Call(program, arguments, step.backward))
        return linked


class Executable(FrameLayout):
    """A schedule's steps, compiled and linked for a device."""

    keeps = False  # whether `run` keeps something between calls, and so is faster than `runner`

    def __init__(
        self,
        device: Device,
        inputs: Sequence[UOp],
        steps: Sequence[Step | CheckStep],
        outputs: Sequence[UOp],
        programs: Sequence[Program],
    ) -> None:
        super().__init__(inputs, steps, outputs, programs)
        self.device, self.kernel_count = device, len(programs)
        self.runner = device.link(self.steps, self.blocks)
        self._is_backward = any(isinstance(step, Step) and step.backward for step in steps)
        self.origins: Sequence[str] = ()  # each kernel's lines, if set before the first profile
        needs = (*self._counts, *[nbytes for uses in self.needs for nbytes in uses])
        self._is_sized = not all(isinstance(x, int) for x in needs) and all(
            device.renderer.stays_within_extents(x.kernel.ast) for x in steps if isinstance(x, Step)
        )

    @cached_property
    def _observed(self) -> ObservedSteps:
        return ObservedSteps(self.device, self.steps, self.blocks, self.origins)

    @cached_property
    def late_outputs(self) -> frozenset[int]:
        """The slots of the new outputs that are written only after every step that can fail."""
        steps, first = self.steps, self.blocks - len(self.temporaries) - len(self.fresh)
        may_fail = [at for at, x in enumerate(steps) if isinstance(x, Require) or runs_on_host(x)]
        early = [x.slots for x in steps[: max(may_fail, default=-1) + 1] if isinstance(x, Call)]
        return frozenset(range(first, first + len(self.fresh))).difference(*early)

    def run(
        self,
        inputs: list[Buffer],
        scalars: Sequence[int] = (),
        spent: Mapping[int, Buffer] | None = None,
        runner: Runner | None = None,
    ) -> list[Buffer]:
        """Run the steps, and return the outputs' buffers.

        An output that overwrote an input is that input's own `Buffer`. `spent` offers buffers to
        reuse, if they fit, for some of the `late_outputs`. A `runner` replaces the usual one.
        """
        if kept_memory and self._is_backward:  # training needs the memory, and changes the weights
            kept_memory.clear()
        for slot in self.overwritten:
            if getweakrefcount(inputs[slot]):
                note_write(inputs[slot])
        # Plain loops: for the smallest kernels, a comprehension costs as much as the work.
        device, buffers, frame = self.device, inputs.copy(), []
        pool, fresh, temporaries = device.pool, self.fresh, self.temporaries
        if self._is_sized:
            fresh, temporaries = self._sized(scalars)
        for buffer in inputs:
            frame.append(buffer.allocate() if buffer.block is None else buffer.block)
        for dtype, size in fresh:
            old = spent.get(len(frame)) if spent else None
            if old is not None and (old.device, old.dtype, old.size) == (device, dtype, size):
                note_write(buffer := old)
            else:
                buffer = Buffer(device, dtype, size)
                buffer.block = pool.take(size * dtype.itemsize)
            buffers.append(buffer)
            frame.append(buffer.block)
        try:
            for nbytes in temporaries:
                frame.append(pool.take(nbytes))
            run = runner or (self._observed.run if observers else self.runner)
            failed = run(frame, [*self.constants, *scalars] if self.constants else scalars)
        finally:
            if temporaries:
                # Backwards, so that the next call finds each block in the same slot.
                for at in reversed(range(len(frame) - len(buffers))):
                    pool.give(frame.pop(), temporaries[at])
        if failed >= 0:
            raise IndexError(self.steps[failed][1])
        counters.kernels_run += self.kernel_count
        results = []
        for slot in self.outputs:
            results.append(buffers[slot])
        return results

    def run_on(self, blocks: list[Any], scalars: Sequence[int]) -> None:
        """As `run`, on the caller's own blocks: one for each input, and then each of `fresh`."""
        sizes = self._sized(scalars)[1] if self._is_sized else self.temporaries
        temporaries = [Buffer(self.device, UINT8, nbytes) for nbytes in sizes]
        run = self._observed.run if observers else self.runner
        failed = run([*blocks, *map(Buffer.allocate, temporaries)], [*self.constants, *scalars])
        if failed >= 0:
            raise IndexError(self.steps[failed][1])
        counters.kernels_run += self.kernel_count


def _in_graph(size: Size, kernel: Kernel) -> Size:
    """Translate an expression from a kernel's run-time sizes to those of the whole graph."""
    if isinstance(size, int):
        return size
    first = len(kernel.writes) + len(kernel.reads)
    given = {x: kernel.scalars[x.arg.slot - first] for x in toposort(size) if x.op is Op.SIZE}
    values = {x: as_index(y.arg) if y.op is Op.CONST else y for x, y in given.items()}
    return plain(substitute(size, values))


def _buffers(step: Step | CheckStep) -> tuple[UOp, ...]:
    return (*step.kernel.writes, *step.kernel.reads) if isinstance(step, Step) else (step.flag,)
