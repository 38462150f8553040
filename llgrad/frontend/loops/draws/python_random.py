"""Draws from the module `random`, whose Mersenne Twister runs on a copy of its state.

Its other methods are Python, which the tracer enters.
"""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from llgrad.engine.memory import address_of
from llgrad.frontend.loops.core.context import LoopContext, primitive
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import Limit, NdArray
from llgrad.ir.dtype import INT64
from llgrad.lower.control.memory import Layout, whole

WORDS, SHIFT = 624, 397  # of the state, after which comes the place of the next word
_Core: Any = random.Random.__base__  # the part that is written in C


@dataclass(eq=False)
class Twister:
    """How a replay hands one generator to its routine."""

    word: int  # the input that has the address of its state
    memory: NdArray | None
    place: int = -1  # among the guard's objects
    is_locked = False

    def open(self, objects: list[Any], numbers: list[Any], held: object) -> "PythonDrawing":
        drawing = PythonDrawing(objects[self.place])
        numbers[self.word] = address_of(drawing.state)
        return drawing


class PythonDrawing:
    """One call's use of a generator."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._before = generator, _Core.getstate(generator)
        self.state, self.lock = np.array(self._before, np.int64), None

    def undo(self) -> None:
        """Does nothing, since the routine has changed only a copy of the state."""

    def finish(self) -> bool:
        """Gives False if another thread, or a signal handler, has drawn the same numbers."""
        after = tuple(self.state.tolist())
        if is_current := _Core.getstate(self._generator) == self._before:
            _Core.setstate(self._generator, after)
        return bool(is_current)


@primitive
def _state(t: LoopContext, generator: Any) -> Any:
    if id(generator) not in t.heap.paths:
        raise Limit("a draw from a generator that it has made")
    if id(generator) not in t.streams:
        name = t.heap.path(generator).name
        for other, _ in t.generators:
            t.source.refuse_if(f"{name} is {other}")
        t.generators.append((name, generator))
        word, block = len(t.inputs.words), t.builder.block(t.inputs.null())
        memory = NdArray(whole(Layout(block, INT64, 0, (1,)), (WORDS + 1,)))
        t.streams[id(generator)] = Twister(word, memory)
    t.touch()
    return t.streams[id(generator)].memory


def _next_word(generator: Any) -> int:
    """Matsumoto and Nishimura's MT19937."""
    state = _state(generator)
    if state[WORDS] >= WORDS:
        for k in range(WORDS):
            joined = state[k] & 0x80000000 | state[(k + 1) % WORDS] & 0x7FFFFFFF
            state[k] = state[(k + SHIFT) % WORDS] ^ joined >> 1 ^ (joined & 1) * 0x9908B0DF
        state[WORDS] = 0
    word = int(state[state[WORDS]]) & 0xFFFFFFFF
    state[WORDS] += 1
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18


@stands_in(lambda t, generator, /: True, _Core.random)
def _unit(generator: Any) -> float:
    return ((_next_word(generator) >> 5) * 2.0**26 + (_next_word(generator) >> 6)) * 2.0**-53


@stands_in(lambda t, generator, count, /: True, _Core.getrandbits)
def _bits(generator: Any, count: int) -> int:
    require(0 < count < 64)
    if count <= 32:
        return _next_word(generator) >> 32 - count
    return _next_word(generator) | _next_word(generator) >> 64 - count << 32
