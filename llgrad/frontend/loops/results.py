"""The Python values that a routine gives, from its outputs and its memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import Device
from llgrad.engine.memory import address_of
from llgrad.frontend.graph.arrays import COPIED_BYTES
from llgrad.frontend.graph.spans import ArrayBase
from llgrad.frontend.interpreter.machine import Generator
from llgrad.frontend.loops import front_replay
from llgrad.frontend.loops.containers import list_results
from llgrad.frontend.loops.core import integers
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import complex_number
from llgrad.frontend.loops.core.front_values import FrontArray
from llgrad.frontend.loops.core.values import (
    FRESH,
    SOME_VIEW,
    Complex,
    Either,
    HashTable,
    List,
    Mixed,
    NdArray,
    Scalar,
)
from llgrad.frontend.stops import GiveUp, StopEarlier
from llgrad.frontend.tracer.rebuild import Rebuilder
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.control.memory import Block, origins


class Results(NamedTuple):
    """Makes the ndarrays that a routine gives."""

    memory: dict[int, Any]
    arrays: list[Any]
    made: dict[Any, Any]
    postponed: list[BaseException]  # what a signal's handler has raised meanwhile

    def array(
        self,
        dtype: DType,
        is_alone: bool,
        pointer: int,
        identity: int,
        offset: int,
        shape: Any,
        strides: Any,
    ) -> Any:
        if identity >= 0:
            return self.arrays[identity]
        key = pointer if identity == FRESH else (identity, pointer, offset, shape, strides)
        if identity == SOME_VIEW or key not in self.made:
            array = self._over(dtype, pointer, offset, shape, strides)
            if identity == FRESH and is_alone:
                is_small = array.nbytes <= COPIED_BYTES
                array = array.copy("K") if is_small else Device[Device.CPU].as_owner(array)
            self.made[key] = array
        return self.made[key]

    def _over(self, dtype: DType, pointer: int, offset: int, shape: Any, strides: Any) -> Any:
        size = dtype.itemsize
        if 0 in shape:
            return np.empty(shape, dtype)
        if (memory := self.memory.get(pointer)) is None:
            given = [x for x in self.arrays if type(x) is np.ndarray and x.size]
            owner = next(x for x in given if address_of(x) == pointer)
            first = np.asarray(ArrayBase(owner, pointer + offset * size, 1, dtype, True))
            return np.lib.stride_tricks.as_strided(first, shape, [x * size for x in strides])
        return np.ndarray(shape, dtype, memory, offset * size, [x * size for x in strides])


def _read_only(array: Any) -> Any:
    if array.flags.writeable:
        array.flags.writeable = False
    return array


class LoopRebuilder(Rebuilder):
    """A rebuilder that also makes values from the routine's outputs and its `Results`."""

    def __init__(self, t: LoopContext) -> None:
        super().__init__(t)
        self.t, self.outputs, self.blocks = t, dict[UOp, int](), list[Block]()
        self.names = self.source.variable(), self.source.variable()
        self._alone: list[tuple[str, Block]] = []

    def output(self, value: UOp | Size) -> str:
        if isinstance(value, int):
            return str(value)
        return f"{self.names[0]}[{self.outputs.setdefault(value, len(self.outputs))}]"

    def _make(self, value: Any) -> str:
        t, source, kind = self.t, self.source, type(value)
        if kind is Scalar:
            return source.let(self._number(value))
        if kind is Mixed:
            cases = []
            for code, option in value.options.items():
                with t.builder.only_if(value.tag.eq(code)):
                    made = self._number(option) if type(option) is Scalar else self.name(option)
                cases.append(f"{made} if {self.output(value.tag)} == {code} else ")
            return source.let("".join(cases) + "None")
        if kind is Either:
            return source.let(f"{self.name(tuple(value.options))}[{self.output(value.tag)}]")
        if kind is FrontArray and id(value) not in t.heap.twins:
            return front_replay.rebuilt(t, self, value)
        if kind is Complex:
            return source.let(
                source.call(complex_number, self.name(value.real), self.name(value.imag))
            )
        if kind is Generator and value.may_be_unfinished:
            raise StopEarlier(value.made, "it keeps a generator that a loop may have left")
        if kind is HashTable and value.kind is set and value.removals is not None:
            raise GiveUp("it keeps a set that has lost items, whose order only Python knows")
        if kind is List:
            decode, numbers = list_results.decoder(t, value)
            return source.let(source.call(decode, self.names[1], *map(self.output, numbers)))
        return self._view(value) if kind is NdArray else super()._make(value)

    def _number(self, x: Scalar) -> str:
        node = integers.exact(self.t, x) if x.kind is int else x.node
        return self.source.call(x.kind, self.output(node))

    def _view(self, array: NdArray) -> str:
        t, source, view = self.t, self.source, self.t.view(array)
        if type(array.identity) is int and array.identity >= 0:
            return self.name(t.inputs.arrays[array.identity])
        for at, block in enumerate(t.inputs.blocks):
            if block in origins(view.block) and type(t.inputs.arrays[at]) is not np.ndarray:
                raise GiveUp("it returns or keeps a view of a memmap")
        self.blocks.append(view.block)
        self._alone.append((is_alone := source.variable(), view.block))
        sizes = [[f"{self.output(n)}, " for n in x] for x in (view.shape, view.strides)]
        shape, strides = (f"({''.join(x)})" for x in sizes)
        parts = [source.constant(view.dtype), is_alone, self.output(view.block.pointer)]
        parts += [self.name(array.identity), self.output(view.offset), shape, strides]
        made = f"{self.names[1]}.array({', '.join(parts)})"
        return source.let(made if array.is_writable else source.call(_read_only, made))

    def note_sharing(self) -> None:
        """A small result gets memory of its own, unless another result is a view of it."""
        found = [origin for block in self.blocks for origin in origins(block)]
        for name, block in self._alone:
            self.source.namespace[name] = all(found.count(x) == 1 for x in origins(block))
