"""Compiled steps with their memory planned, which run in one call to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llgrad.engine.buffer import Buffer
from llgrad.engine.counters import counters
from llgrad.engine.device import Call, Device, Require
from llgrad.engine.families import generalized
from llgrad.engine.program import get_program
from llgrad.ir.dtype import DType, Scalar
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.lower.overwrite import Step


class Check(NamedTuple):
    """Raise IndexError unless a stored bool is true."""

    flag: UOp
    message: str


def scalar_bits(value: Scalar, dtype: DType) -> int:
    """A run-time scalar as a kernel receives it."""
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def elements(node: UOp) -> int:
    """How many elements a node's buffer has: run-time sizes count at their largest."""
    return high(numel(node.shape))


class Executable:
    """A frame holds a block for each input, new output and temporary, and then the scalars."""

    def __init__(
        self,
        device: Device,
        inputs: Sequence[UOp],
        steps: Sequence[Step | Check],
        outputs: Sequence[UOp],
    ) -> None:
        self.device = device
        steps = [
            step._replace(kernel=generalized(step.kernel, device.renderer))
            if isinstance(step, Step)
            else step
            for step in steps
        ]
        # A node and all that overwrite it in turn share a block, which is named for the first.
        first: dict[UOp, UOp] = {}
        for step in steps:
            if isinstance(step, Step):
                first.update({node: first.get(old, old) for node, old in step.donors.items()})
        slots = {node: slot for slot, node in enumerate(inputs)}
        self.overwritten = {slots[node] for node in first.values() if node in slots}  # inputs
        self.overwrites_inputs = bool(self.overwritten)
        fresh = [node for node in (first.get(x, x) for x in outputs) if node not in slots]
        slots.update({node: slot for slot, node in enumerate(fresh, len(inputs))})
        self._fresh = [(node.dtype, elements(node)) for node in fresh]
        self._outputs = [slots[first.get(node, node)] for node in outputs]
        self._temporaries: list[int] = []  # bytes
        self._constants: list[int] = []
        self._steps = self._assign_slots(steps, first, slots)
        self._kernels = sum(isinstance(step, Call) for step in self._steps)
        self._run = device.link(self._steps, len(inputs) + len(fresh) + len(self._temporaries))

    def run(self, inputs: list[Buffer], scalars: Sequence[int] = ()) -> list[Buffer]:
        """The outputs' buffers. One that overwrote an input is that input's own `Buffer`."""
        # Plain loops: for the smallest kernels, a comprehension costs as much as the work.
        device, buffers, frame = self.device, inputs.copy(), []
        pool, temporaries = device.pool, self._temporaries
        for buffer in inputs:
            frame.append(buffer.allocate() if buffer.block is None else buffer.block)
        for dtype, size in self._fresh:
            buffers.append(buffer := Buffer(device, dtype, size))
            buffer.block = block = pool.take(size * dtype.itemsize)
            frame.append(block)
        try:
            for nbytes in temporaries:
                frame.append(pool.take(nbytes))
            failed = self._run(frame, [*self._constants, *scalars] if self._constants else scalars)
        finally:
            if temporaries:
                for block, nbytes in zip(frame[len(buffers) :], temporaries):
                    pool.give(block, nbytes)
        if failed >= 0:
            raise IndexError(self._steps[failed][1])
        counters.kernels_run += self._kernels
        results = []
        for slot in self._outputs:
            results.append(buffers[slot])
        return results

    def _assign_slots(
        self, steps: Sequence[Step | Check], first: dict[UOp, UOp], slots: dict[UOp, int]
    ) -> list[Call | Require]:
        """Compile the steps. Temporaries whose lives don't overlap share a block."""
        touched = [[first.get(node, node) for node in _buffers(step)] for step in steps]
        last_use = {node: at for at, nodes in enumerate(touched) for node in nodes}
        fixed, free = len(slots), set[int]()

        def take(nbytes: int) -> int:
            # The nearest in size: a small value mustn't keep a large one out of its block.
            sizes = self._temporaries
            fitting = [at for at in free if nbytes // 2 <= sizes[at] <= 2 * nbytes]
            at = min(fitting, key=lambda at: abs(sizes[at] - nbytes), default=len(sizes))
            free.discard(at)
            sizes[at : at + 1] = [max(sizes[at : at + 1] + [nbytes])]
            return fixed + at

        placed = []
        for at, (step, nodes) in enumerate(zip(steps, touched)):
            for node in nodes:
                if node not in slots:
                    slots[node] = take(elements(node) * node.dtype.itemsize)
            program, workspace = None, []
            if isinstance(step, Step):
                program = get_program(step.kernel.ast, self.device.renderer)
                workspace = [take(nbytes) for nbytes in program.workspace]
            placed.append((program, [slots[node] for node in nodes], workspace))
            done = [slots[node] for node in nodes if last_use[node] == at]
            free.update(slot - fixed for slot in (*done, *workspace) if slot >= fixed)

        scalars = [x for step in steps if isinstance(step, Step) for x in step.kernel.scalars]
        constants = dict.fromkeys(node for node in scalars if node.op is Op.CONST)
        self._constants = [scalar_bits(node.arg, node.dtype) for node in constants]
        blocks = fixed + len(self._temporaries)
        words = {node: slot for slot, node in enumerate(constants, blocks)}
        words.update(
            {x: blocks + len(constants) + x.arg.slot for x in scalars if x not in constants}
        )
        linked: list[Call | Require] = []
        for step, (program, buffers, workspace) in zip(steps, placed):
            if isinstance(step, Check):
                linked.append(Require(buffers[0], step.message))
            elif program is not None:
                arguments = (*buffers, *[words[node] for node in step.kernel.scalars], *workspace)
                linked.append(Call(program, arguments))
        return linked


def _buffers(step: Step | Check) -> tuple[UOp, ...]:
    return (step.flag,) if isinstance(step, Check) else (*step.kernel.writes, *step.kernel.reads)
