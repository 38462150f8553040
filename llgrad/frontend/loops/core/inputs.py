"""What a routine takes from its guard: numbers, and the addresses and sizes of ndarrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from llgrad.engine.memory import address_of
from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.graph.numbers import plain
from llgrad.frontend.loops.core.values import NdArray, Scalar, dtype_of
from llgrad.frontend.stops import Break, Restart
from llgrad.frontend.tracer.heap import Heap
from llgrad.ir.dtype import INT64, POINTER, DType
from llgrad.ir.index import Index, evaluate, high, low, product, terms, total
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.builder import GREATEST, LEAST, RoutineBuilder
from llgrad.lower.control.facts import bounded_atoms
from llgrad.lower.control.memory import Block, Layout, View, row_major, whole
from llgrad.numpy.operands import DTYPES

LARGEST_SIZE = 2**31
# An int is in the first of these ranges that holds it, and the trace serves that whole range.
RANGES = ((2, 8), (2, LARGEST_SIZE), (-(2**31), 2**31), (LEAST, GREATEST))
USUAL_SIZE = 500  # what planning takes a size that changes to be, unless it is in the first range


class Inputs:
    def __init__(self, heap: Heap, builder: RoutineBuilder, pinned: set[int]) -> None:
        """An int whose value is in `pinned` becomes a constant, and not an input."""
        self._pinned = pinned
        self._heap, self._builder, self._tape, self._source = heap, builder, heap.tape, heap.source
        self.words: list[tuple[str, Any]] = []  # each as an expression of the guard, and its value
        self.pointees: dict[int, Any] = {}  # the ndarray for each word that is an address of one
        self.arrays: list[Any] = []
        self.blocks: list[Block] = []  # of those
        self.has_sizes = False  # whether some array's shape may change
        self._proxies: dict[int, NdArray] = {}
        self._numbers: dict[int, Any] = {}  # by place
        self._places: dict[Index, int] = {}
        self._constants: dict[UOp, View] = {}

    def word(self, expression: str, value: Any, dtype: DType) -> UOp:
        self.words.append((expression, value))
        return self._builder.input(dtype)

    def null(self) -> UOp:
        """A new input that is a null pointer, unless the replay puts an address there."""
        return self.word("0", 0, POINTER)

    # Numbers

    def number(self, number: Any) -> Any:
        """A Scalar for one of the tape's proxies, or else its value."""
        place, tape = number._place, self._tape
        if place in tape.specialized:
            return number._value
        if type(number._value) is int:
            size = self._size(number)
            return size if isinstance(size, int) else Scalar(int, self._builder.value(size))
        if place not in self._numbers:
            kind = type(number._value)
            node = self.word(tape.names[place], number._value, dtype_of(kind))
            self._numbers[place] = Scalar(kind, node)
        return self._numbers[place]

    def _size(self, number: Any) -> Size:
        """An int's proxy as a polynomial in the inputs, so that `n - 1` stays related to `n`."""
        unknown = lambda atom: self._unknown(atom.arg.slot)
        parts = terms(self._tape.form(number._place)).items()
        size = total(k * product(map(unknown, atoms)) for atoms, k in parts)
        fits = low(size) >= LEAST and high(size) <= GREATEST
        return size if fits else self._unknown(number._place)

    def _unknown(self, place: int) -> Size:
        """The run-time size for an input. Inputs that are equal now share one, under a guard."""
        tape = self._tape
        name, value = tape.names[place], tape.values[place]
        fitting = [x for x in RANGES if x[0] <= value <= x[1]]
        if place in tape.specialized or not fitting or value in self._pinned:
            return plain(tape.proxy(place))  # type: ignore[no-any-return]
        for atom, other in self._places.items() if place not in self._numbers else ():
            if tape.values[other] == value and fitting[0] in RANGES[:2]:
                self._source.refuse_if(f"{name} != {tape.names[other]}")
                self._numbers[place] = atom
        if place not in self._numbers:
            self._source.refuse_if(f"not {fitting[0][0]} <= {name} <= {fitting[0][1]}")
            guess = value if fitting[0] is RANGES[0] else USUAL_SIZE
            atom = self._builder.atom(self.word(name, value, INT64), *fitting[0], guess)
            self._numbers[place], self._places[atom] = atom, place
        return self._numbers[place]  # type: ignore[no-any-return]

    def specialized(self, size: Size) -> int | None:
        """The value of a size that only depends on the inputs. The trace then holds just for it."""
        atoms = bounded_atoms(size)
        if not all(atom in self._places for atom in atoms):
            return None
        values = {x: plain(self._tape.proxy(self._places[x])) for x in atoms}
        if not self._pinned.issuperset(values.values()):  # or a loop's shapes would differ from it
            self._pinned.update(values.values())
            raise Restart
        return evaluate(size, values)

    def values_behind(self, sizes: list[Size]) -> dict[Index, int]:
        """This call's value for each atom of some sizes. Empty unless all the atoms are inputs."""
        atoms = {atom for size in sizes for atom in bounded_atoms(size)}
        are_inputs = all(atom in self._places for atom in atoms)
        return {x: self._tape.values[self._places[x]] for x in atoms} if are_inputs else {}

    # Arrays

    def array(self, array: Any) -> NdArray:
        if id(array) not in self._proxies:
            if reason := unfitness(array) or (not array.flags.aligned and "an unaligned array"):
                raise Break(f"it uses {reason}")
            if id(array) not in self._heap.paths:
                raise Break("it uses an array that can't be found again")
            self._proxies[id(array)] = NdArray(
                self._view(array), is_writable=array.flags.writeable, identity=len(self.arrays)
            )
            self.arrays.append(array)
        return self._proxies[id(array)]

    def _view(self, array: Any) -> View:
        (name, key, _), source = self._heap.path(array), self._source
        dtype, flags = source.constant(array.dtype), source.let(f"{name}.flags")
        source.refuse_if(
            f"{name}.dtype is not {dtype} and ({name}.dtype != {dtype} or {name}.dtype.metadata) "
            f"or not {flags}.aligned or {flags}.writeable is not {array.flags.writeable}"
        )
        shape = self.sizes(f"{name}.shape", array.shape, (key, "shape"), 2)
        if array.flags.c_contiguous or array.flags.f_contiguous:
            order = "c" if array.flags.c_contiguous else "f"
            source.refuse_if(f"not {flags}.{order}_contiguous")
            strides = row_major(shape) if order == "c" else row_major(shape[::-1])[::-1]
        else:
            found = source.call(_strides, name)
            strides = self.sizes(found, _strides(array), (key, "strides"), LEAST)
        block = self._builder.block(self._address(name, array))
        if all(low(stride) >= 0 for stride in strides):
            last = total((n - 1) * stride for n, stride in zip(shape, strides))
            block.nbytes = (last + 1) * array.itemsize
        block.has_gaps = not (array.flags.c_contiguous or array.flags.f_contiguous)
        for other, known in zip(self.arrays, self.blocks):
            if np.may_share_memory(array, other):
                block.overlaps.append(known)
                known.overlaps.append(block)
        self.blocks.append(block)
        return whole(Layout(block, DTYPES[array.dtype], 0, strides), shape)

    def _address(self, name: str, array: Any) -> UOp:
        self.pointees[len(self.words)] = array
        return self.word(self._source.call(address_of, name), address_of(array), POINTER)

    def sizes(self, expression: str, values: tuple[int, ...], key: Hashable, least: int) -> Shape:
        """Guard some extents or strides. Each is a constant until it has changed between calls."""
        vary = [self._heap.varies((key, k), n) and n >= least for k, n in enumerate(values)]
        if not any(vary):
            self._source.refuse_if(f"{expression} != {self._source.constant(values)}")
            return values
        self.has_sizes, sizes = True, []
        for name, value, varies in zip(self._source.unpack(expression, len(values)), values, vary):
            if varies:
                sizes.append(self._unknown(self._tape.input(name, value)._place))
            else:
                self._source.refuse_if(f"{name} != {value}")
                sizes.append(value)
        return tuple(sizes)

    def table(self, values: Any) -> View:
        """Memory that holds a constant ndarray."""
        block = self._builder.block(self._address(self._source.constant(values), values))
        block.nbytes = values.nbytes
        return whole(Layout(block, DTYPES[values.dtype], 0, row_major(values.shape)), values.shape)

    def constant(self, node: UOp) -> View:
        if node not in self._constants:
            self._constants[node] = self.table(node.buffer.numpy().reshape(node.shape))
        return self._constants[node]

    def guard_writes(self, written: list[int]) -> None:
        """Guard that the written arrays overlap only where they did in the trace."""
        source, names = self._source, [self._heap.path(x).name for x in self.arrays]
        for at in written:
            if not (self.arrays[at].flags.c_contiguous or self.arrays[at].flags.f_contiguous):
                if _overlaps_itself(self.arrays[at]):
                    raise Break("it writes to an array whose elements overlap")
                source.refuse_if(source.call(_overlaps_itself, names[at]))
            for other, block in enumerate(self.blocks):
                is_apart = other != at and block not in self.blocks[at].overlaps
                if is_apart and not (other in written and other < at):
                    source.refuse_if(source.call(np.may_share_memory, names[at], names[other]))


def _strides(array: Any) -> tuple[int, ...]:
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError("a stride is no whole number of elements")
    return tuple([stride // array.itemsize for stride in array.strides])


def _overlaps_itself(array: Any) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape)):
        if extent > 1 and stride <= reach:
            return True
        reach += max(extent - 1, 0) * stride
    return False
