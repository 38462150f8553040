"""Running the kernels of a NumPy function again, and handing their results to the caller."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.memory import address_of
from llgrad.numpy.base import SCALAR, WRITABLE, Role
from llgrad.trace.arrays.spans import Memory, Span, Window
from llgrad.trace.guard import Guard, Script
from llgrad.trace.replay import Kernels
from llgrad.trace.results import Builder

# A result up to this size is copied out of its pooled block, which costs less than lending it.
COPIED_BYTES = 1 << 12


class Segment(NamedTuple):
    """One native call. It reads and fills registers, of which the first hold the spans."""

    kernels: Kernels
    outputs: list[int]
    spent: list[int]  # the registers that no later step needs


class Guess(NamedTuple):
    """The function read a register, and what follows holds only if it has these bytes again."""

    register: int
    expected: bytes
    spent: list[int]


class Home(NamedTuple):
    """The memory that some results are views of."""

    register: int
    span: Span | None = None  # if it is the caller's
    is_copy: bool = False  # whether the register's buffer has another use


class Result(NamedTuple):
    home: int
    window: Window
    role: Role


def elements(buffer: Buffer, copy: bool = False) -> NDArray[Any]:
    """A buffer as a flat ndarray, which keeps the block from the pool for as long as it lives."""
    memory = buffer.device.host_view(buffer.allocate())
    if memory is None:
        return buffer.numpy()
    if copy or (buffer.nbytes <= COPIED_BYTES and not buffer.borrowed):
        return np.frombuffer(memory, buffer.dtype, buffer.size).copy()
    return np.asarray(Memory(buffer, address_of(memory), buffer.size, buffer.dtype, True))


@dataclass(slots=True, eq=False)
class Ending:
    """What is left to do once the kernels have run."""

    stores: list[tuple[Span, int]]  # the spans whose new values are in another register
    homes: list[Home]
    results: list[Result | int]  # an int is the position of one of the caller's own arrays

    def run(self, registers: Any, arrays: Sequence[Any]) -> list[Any]:
        flats = []
        for register, span, is_copy in self.homes:
            flats.append(span.flat(arrays) if span else elements(registers[register], is_copy))
        if self.stores:  # after the copies, and all read first: one may hold another's old values
            values = [elements(registers[at], registers[at].borrowed) for _, at in self.stores]
            for (span, _), new in zip(self.stores, values):
                span.store(arrays, new)
        results = []
        for result in self.results:
            if isinstance(result, int):
                results.append(arrays[result])
                continue
            home, window, role = result
            array = window.on(flats[home])
            if role is not WRITABLE:
                array.flags.writeable = False
            results.append(array[()] if role is SCALAR else array)
        return results


class BadIndex(Exception):
    """The kernels met an index that is out of range, before they changed anything."""


class WrongGuess(BadIndex):
    """A `Guess` failed. Nothing has been changed either."""


@dataclass(slots=True, eq=False)
class ArrayReplay:
    guard: Guard  # it fetches the ndarrays
    script: Script  # of the same, except that it ignores their shapes, strides and dtypes
    device: Device
    spans: list[Span]
    registers: list[Buffer | None]  # with the constants in place
    segments: list[Segment | Guess]
    ending: Ending
    build: Builder
    objects: int  # how many further things the guard fetches, for `build`
    is_used: bool = False
    shortcut: Any = ...  # until it is needed; then None if there is none

    def run(self, arrays: list[Any], tape: list[Any]) -> Any:
        registers: list[Any] = self.registers.copy()
        for at, span in enumerate(self.spans):
            registers[at] = span.buffer(arrays, self.device)
        try:
            for step in self.segments:
                if isinstance(step, Segment):
                    kernels = step.kernels
                    scalars = kernels.scalars_for(tape) if kernels.floats else kernels.scalars
                    made = kernels.executable.run([registers[at] for at in kernels.inputs], scalars)
                    for at in reversed(step.outputs):
                        registers[at] = made.pop()
                elif elements(registers[step.register]).tobytes() != step.expected:
                    raise WrongGuess
                for at in step.spent:
                    registers[at] = None
        except IndexError as error:
            raise BadIndex from error
        results = self.ending.run(registers, arrays)
        return self.build(results + arrays[-self.objects :] if self.objects else results, tape)
