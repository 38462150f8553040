"""Compiles a graph whose inputs and results are a routine's own memory, and runs its kernels."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.counters import counters
from llgrad.engine.device import Call, Device
from llgrad.engine.executable import Executable, scalar_bits
from llgrad.engine.lookup import find_schedule
from llgrad.engine.ownership import Ownership
from llgrad.frontend.graph.spans import ArrayBase
from llgrad.ir.dtype import UINT8
from llgrad.ir.func import Closure, close
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.queries import owner

REMEMBERED = 64  # blocks, by their addresses. Making one takes a few microseconds


class LaunchWord(NamedTuple):
    """The `arg` of a VAR whose value is one of a launch's words."""

    place: int
    value: int = 0


class Operand(NamedTuple):
    """Memory that a graph reads or writes."""

    # The words of a pointer and of a distance from it, and then a constant distance, in bytes.
    # Or else the word that is itself the memory.
    at: tuple[int, int | None, int] | int
    before: UOp  # a node with a buffer of its own, which stands for what it holds
    after: UOp | None = None  # what it must hold in the end, if it is written
    is_aligned: bool = False  # as the device's own memory is


class Kernels:
    """The kernels of one launch. A call takes the address of its words, and is thread-safe."""

    def __init__(self, operands: Sequence[Operand], words: int, device: Device) -> None:
        written = [x for x in operands if x.after is not None]
        graph = close([_storable(x.after) for x in written if x.after is not None])
        inputs = [next(x for x in operands if x.before.buffer is y) for y in graph.buffers]
        schedule, executable, slots = _compiled(graph, inputs, written, device)
        # A result is made where it belongs, unless the kernels still need what is there.
        homes, self._copies = dict(enumerate(inputs)), list[tuple[int, tuple[Any, ...]]]()
        for operand, slot in zip(written, slots):
            if slot not in homes and not _is_in_use(executable, inputs, operand, slot):
                homes[slot] = operand
            elif homes.get(slot) is not operand:
                self._copies.append((slot, _address(operand)))
        sizes = [0] * len(inputs) + [size * dtype.itemsize for dtype, size in executable.fresh]
        self._homes = [(slot, _address(operand)) for slot, operand in homes.items()]
        self._needs = [x for x in enumerate(sizes + executable.temporaries) if x[0] not in homes]
        given = [graph.variables.get(at) for at in schedule.varying]
        self._scalars = [scalar_bits(*graph.constants[at]) for at in schedule.varying]
        self._variables = [(at, word.place) for at, word in enumerate(given) if word is not None]
        self._executable, self._words = executable, ctypes.c_uint64 * words

    def __call__(self, address: int) -> None:
        executable, words = self._executable, self._words.from_address(address)
        device, scalars = executable.device, self._scalars.copy()
        for at, word in self._variables:
            scalars[at] = words[word]

        def block(at: Any, nbytes: int) -> Any:
            if type(at) is int:
                return _block(device, address + 8 * at, nbytes)
            start = words[at[0]] + (0 if at[1] is None else words[at[1]]) + at[2]
            return _block(device, start % 2**64, nbytes)

        frame: list[Any] = [None] * executable.blocks
        for slot, home in self._homes:
            frame[slot] = block(*home)
        try:
            for slot, nbytes in self._needs:
                frame[slot] = device.pool.take(nbytes)
            executable.runner(frame, executable.constants + scalars)
            for slot, home in self._copies:
                device.copy_in(block(*home), device.host_view(frame[slot])[: home[-1]])  # type: ignore[index]
        finally:
            for slot, nbytes in reversed(self._needs):
                if frame[slot] is not None:
                    device.pool.give(frame[slot], nbytes)
        counters.kernels_run += executable.kernel_count


def _storable(node: UOp) -> UOp:
    return UOp(Op.CAST, node.dtype, (node,)) if owner(node).op in (Op.CONST, Op.VAR) else node


def _address(operand: Operand) -> tuple[Any, int]:
    return operand.at, operand.before.buffer.nbytes


@lru_cache(REMEMBERED)
def _block(device: Device, address: int, nbytes: int) -> Any:
    return device.borrow(np.asarray(ArrayBase(None, address, nbytes, UINT8, True)))


def _compiled(
    graph: Closure, inputs: list[Operand], written: list[Operand], device: Device
) -> tuple[Any, Executable, list[int]]:
    """The schedule, its executable, and each result's slot. No result is in another's input."""
    ends, count = set(graph.func.results), len(graph.nodes)
    held = tuple([at in ends for at in range(count)])
    donated = [x.after is not None for x in inputs]
    is_aligned = all(x.is_aligned for x in written)
    while True:
        borrowed = tuple([not x for x in donated])
        ownership = Ownership(held, (False,) * count, tuple(donated), borrowed)
        schedule = find_schedule(graph, ownership, device)
        executable = schedule.executable if is_aligned else schedule.executable_on_borrowed
        homes = [schedule.outputs.index(schedule.homes[at]) for at in graph.func.results]
        slots = [executable.outputs[at] for at in homes]
        taken = [at for at, x in zip(slots, written) if at < len(inputs) and inputs[at] is not x]
        if not taken:
            return schedule, executable, slots
        for at in taken:
            donated[at] = False


def _is_in_use(executable: Executable, inputs: list[Operand], operand: Operand, slot: int) -> bool:
    """Whether some kernel needs an operand's memory once the first has used a slot."""
    steps = [x.slots for x in executable.steps if isinstance(x, Call)]
    first = next((at for at, slots in enumerate(steps) if slot in slots), 0)
    return any(x is operand and at in y for at, x in enumerate(inputs) for y in steps[first:])
