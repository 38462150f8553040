"""Draws from `np.random` and from a `Generator`, by calls of NumPy's own C functions.

So they give NumPy's stream, and leave its state as NumPy would.
"""

import ctypes
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from llgrad.engine.memory import address_of
from llgrad.frontend.graph.numbers import is_number
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule, primitive
from llgrad.frontend.loops.core.forms import lift
from llgrad.frontend.loops.core.scalars import as_index
from llgrad.frontend.loops.core.values import Limit, NdArray, Scalar, dtype_of
from llgrad.ir.dtype import FLOAT64, INT64, POINTER, DType
from llgrad.ir.uop import UOp, const
from llgrad.lower.control.builder import negation
from llgrad.lower.control.memory import Layout, whole
from llgrad.lower.control.routine import NativeCall

# A RandomState draws its integers as C's long, which has 32 bits on Windows.
LONG = np.dtype("l")
LONG_END = 1 << 8 * LONG.itemsize - 1


@dataclass(eq=False)
class Stream:
    """How a replay hands one generator to its routine."""

    place: int = -1  # among the guard's objects
    words: dict[str, tuple[int, UOp]] = field(default_factory=dict)  # the inputs that it fills
    seed: int | None = None  # the place of the input that it is seeded with
    memory: NdArray | None = None  # for `spare_normal`
    is_locked = True

    def open(self, objects: list[Any], numbers: list[Any], held: ExitStack) -> "NumpyDrawing":
        """Lock the generator and save its state, and put its addresses among the `numbers`."""
        generator = objects[self.place]
        bits, seeded = generator._bit_generator, None
        if self.seed is not None:
            seeded = NumpyDrawing(generator, generator.get_state(legacy=False))
            generator.seed(numbers[self.seed])  # which takes the lock itself
        held.enter_context(bits.lock)
        state = generator.get_state(legacy=False) if type(generator) is RandomState else bits.state
        drawing = seeded or NumpyDrawing(generator, state)
        if "spare" in self.words:
            drawing.spare = np.array([state["has_gauss"], state["gauss"]], float)
        face = bits.ctypes
        for name, (at, _) in self.words.items():
            found = address_of(drawing.spare) if name == "spare" else getattr(face, name)
            numbers[at] = found if type(found) is int else ctypes.cast(found, ctypes.c_void_p).value
        return drawing


@dataclass(eq=False)
class NumpyDrawing:
    """One call's use of a generator."""

    generator: Any
    before: Any
    spare: Any = None

    @property
    def lock(self) -> Any:
        return self.generator._bit_generator.lock

    def undo(self) -> None:
        if type(self.generator) is RandomState:
            self.generator.set_state(self.before)
        else:
            self.generator.bit_generator.state = self.before

    def finish(self) -> bool:
        if self.spare is not None:
            spare = {"has_gauss": int(self.spare[0]), "gauss": self.spare[1]}
            self.generator.set_state(self.generator.get_state(legacy=False) | spare)
        return True


def stream_of(t: LoopContext, generator: Any) -> Stream:
    if type(generator) not in (Generator, RandomState) or id(generator) not in t.heap.paths:
        raise Limit(f"a draw from a {type(generator).__name__}")
    if id(generator) not in t.streams:
        name = t.heap.path(generator).name
        for other, known in [x for x in t.generators if t.streams[id(x[1])].is_locked]:
            if known._bit_generator is generator._bit_generator:
                raise Limit("two generators share their bits")
            t.source.refuse_if(f"{name}._bit_generator is {other}._bit_generator")
        t.generators.append((name, generator))
        t.streams[id(generator)] = Stream()
    t.touch()
    return t.streams[id(generator)]  # type: ignore[no-any-return]


def _word(t: LoopContext, generator: Any, name: str) -> UOp:
    words = stream_of(t, generator).words
    if name not in words:
        words[name] = len(t.inputs.words), t.inputs.null()
    return words[name][1]


@cache
def _exported(name: str) -> int | None:
    """The address of a function in NumPy's C library of distributions, or None."""
    function = getattr(ctypes.CDLL(np.random._generator.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def _call(t: LoopContext, generator: Any, name: str, dtype: DType, *arguments: UOp) -> UOp:
    if name == "next_double":
        function, first = _word(t, generator, name), _word(t, generator, "state_address")
    elif address := _exported(name):
        function = t.inputs.word(str(address), address, POINTER)
        first = _word(t, generator, "bit_generator")
    else:
        raise Limit(f"this NumPy doesn't export {name}")
    t.builder.emit(NativeCall(value := t.builder.temporary(dtype), function, [first, *arguments]))
    return value


# What distributions.py builds on


@primitive
def exported_draw(t: LoopContext, name: str, kind: type, generator: Any, *arguments: Any) -> Scalar:
    """Call one of NumPy's C functions, on Python numbers and the addresses of arrays."""
    nodes = [t.view(x).block.pointer if type(x) is NdArray else lift(t, x).node for x in arguments]
    return Scalar(kind, _call(t, generator, name, dtype_of(kind), *nodes))


@primitive
def integer_between(t: LoopContext, generator: Any, low: Any, high: Any) -> Any:
    builder, first, end = t.builder, as_index(t, low), as_index(t, high)
    builder.check(negation(builder.at_most(end, first)), "a range to draw from is empty")
    mask = span = builder.value(end) - builder.value(first) - 1
    for shift in (1, 2, 4, 8, 16, 32):
        mask |= mask >> shift
    if (is_legacy := type(generator) is RandomState) and LONG != INT64:
        for low, high in (-LONG_END, first), (end, LONG_END):
            builder.check(builder.at_most(low, high), "a range to draw from is too wide")
    arguments = builder.value(first), span, mask, const(is_legacy, INT64)
    node = _call(t, generator, "random_bounded_uint64", INT64, *arguments)
    return Scalar(int if is_legacy else np.int64, node)


@primitive
def spare_normal(t: LoopContext, generator: Any) -> NdArray:
    """Whether a RandomState holds a normal number from its last pair, and that number."""
    if (stream := stream_of(t, generator)).memory is None:
        block = t.builder.block(_word(t, generator, "spare"))
        stream.memory = NdArray(whole(Layout(block, FLOAT64, 0, (1,)), (2,)))
    return stream.memory


def _is_seed(value: Any) -> bool:
    is_int = isinstance(value, int) and (type(value) is int or is_number(value))
    return is_int and 0 <= value < 2**32


@loop_rule(RandomState.seed)
def _seed(t: LoopContext, generator: Any, seed: Any) -> Any:
    if t.regions or id(generator) in t.streams or not _is_seed(seed):
        return DECLINED
    if type(generator._bit_generator) is not np.random.MT19937:
        return DECLINED
    t.source.require_is(f"type({t.heap.path(generator).name}._bit_generator)", np.random.MT19937)
    stream_of(t, generator).seed, place = len(t.inputs.words), t.tape.place(seed)
    t.inputs.word(t.tape.names[place], t.tape.values[place], INT64)
    return None


@loop_rule(np.random.seed)
def _seed_globally(t: LoopContext, seed: Any) -> Any:
    return _seed(t, np.random.rand.__self__, seed)  # type: ignore[attr-defined]


def _seeded(function: Any) -> None:
    @loop_rule(function)
    def make(t: LoopContext, seed: Any) -> Any:
        """Trace the seeding of a new generator. The guard creates it, as an input."""
        if t.regions or not _is_seed(seed):
            return DECLINED
        place = t.tape.place(seed)
        made = t.source.call(function, t.tape.names[place])
        return t.heap.read(made, function(t.tape.values[place]), t.site)


_seeded(np.random.default_rng)
_seeded(RandomState)
