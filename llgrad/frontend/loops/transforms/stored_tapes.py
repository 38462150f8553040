"""A pullback that outlives its routine, as `vjp`'s does.

The backward pass is compiled as a second routine, which reads the tape that the first one filled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llgrad.engine.device import CompiledRoutine, Device
from llgrad.engine.memory import address_of
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.values import NdArray, Scalar
from llgrad.frontend.loops.transforms.ports import Port
from llgrad.frontend.transforms.fronts import require_numeric
from llgrad.frontend.transforms.tapes import HostTape, require_fit
from llgrad.ir.dtype import INT64, POINTER, UINT8
from llgrad.ir.ops import Size
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import MAX_EXTENT
from llgrad.lower.control.memory import Block, Element, Layout, View, whole
from llgrad.transforms.loops.reverse import Pullback
from llgrad.transforms.loops.scopes import free_temporaries

CAPACITY = 1  # the word of a list's header that has its size in bytes


class Sweep(NamedTuple):
    """The backward routine. It takes the residuals, the cotangents and memory for the gradients."""

    routine: CompiledRoutine
    outputs: list[Port]
    inputs: list[Port]


class StoredSweep(HostTape):
    def __init__(self, sweep: Sweep, shapes: tuple[Any, ...], *residuals: Any) -> None:
        self._sweep, self._shapes, self._residuals = sweep, shapes, residuals

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        (routine, outputs, inputs), shapes = self._sweep, self._shapes
        seeds = [np.zeros(shape, x.dtype) for x, shape in zip(outputs, shapes)]
        for seed, cotangent in zip(seeds, cotangents):
            if type(cotangent) not in (int, float):
                require_numeric(cotangent)
                require_fit("cotangent", np.asarray(cotangent), seed)
            seed[...] = np.conj(cotangent)
        gradients = [np.zeros(shape, x.dtype) for x, shape in zip(inputs, shapes[len(outputs) :])]
        words = [*self._residuals, *seeds, *gradients]
        routine([address_of(x) if type(x) is np.ndarray else x for x in words], None)
        found = [np.conj(x, out=x) for x in gradients]
        return [x if port.kind is None else x[()] for x, port in zip(found, inputs)]


def stored_sweep(
    t: LoopContext, pullback: Pullback, outputs: list[Port], inputs: list[Port], blocks: list[Block]
) -> tuple[Any, ...] | None:
    """Compile a backward routine. Returns a maker of a `StoredSweep` and its arguments, or None.

    `blocks` holds the memory of the outputs and of the inputs.
    """
    builder, tape, device = t.builder, pullback.tape, t.recorder.program.device
    has_sizes = all(block.nbytes is not None for block in tape.reloaded)
    if t.fronts.device or device.name != Device.CPU or not has_sizes:
        return None
    tables = tape.open()
    kept = {x.pointer: _bytes(x, x.nbytes or 0) for x in tape.reloaded}
    kept = {pointer: t.expander.stored(t.expander.read(view)) for pointer, view in kept.items()}
    for table, block in tables.items():
        kept[block.pointer] = _bytes(
            block, block.nbytes if table.rows is None else _capacity(t, table.memory)
        )
    shadows = {block: builder.block(builder.temporary(POINTER)) for block in blocks}
    with builder.inside(body := list[ir.Statement]()):
        pullback(shadows, tables)
    routine = ir.without_dead_code(ir.Routine([], body, [], builder.blocks, []))
    given = [x.pointer for x in shadows.values()]
    free = [x for x in free_temporaries(routine.body) if x not in given]
    routine.inputs = [*free, *given]
    residuals = [NdArray(kept[x]) if x.dtype == POINTER else Scalar(x.dtype.type, x) for x in free]
    shapes = tuple([tuple(map(t.integer, port.shape)) for port in (*outputs, *inputs)])
    sweep = Sweep(device.link_routine(routine), outputs, inputs)
    return (lambda *args: StoredSweep(sweep, *args)), shapes, *residuals


def _bytes(block: Block, nbytes: "Size | None") -> View:
    return whole(Layout(block, UINT8, 0, (1,)), (nbytes or 0,))


def _capacity(t: LoopContext, header: Block) -> Size:
    word = t.builder.load(Element(Layout(header, INT64, 0, (1,)), (CAPACITY,)))
    return t.builder.atom(word, 0, 8 * MAX_EXTENT)
