"""Running a routine on the cells of Tensors and Arrays, or on another device than the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.cpython import getrefcount
from llgrad.engine.buffer import Buffer, buffer_node, note_write, upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Abandoned, CompiledRoutine, Device, RoutineResults
from llgrad.engine.locks import graph_lock, overwrites
from llgrad.engine.memory import address_of
from llgrad.engine.realize import realize
from llgrad.frontend.graph.cells import copy_buffer, overlaps_another
from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.front_values import FrontArray, Species
from llgrad.frontend.loops.core.values import FRESH
from llgrad.frontend.source import listed
from llgrad.frontend.stops import GiveUp
from llgrad.ir.dtype import DType
from llgrad.ir.shape import numel
from llgrad.lower.control.memory import Block, origins, row_major
from llgrad.lower.control.routine import Jump, Loop, Routine, walk
from llgrad.ops import movement
from llgrad.tensor import view as views

MAX_LOOPS = 200  # with more array statements it is a network, and would be slow to compile


def rebuilt(t: LoopContext, rebuilder: Any, value: FrontArray) -> str:
    """An expression for the real Tensor or Array. `rebuilder` is the LoopRebuilder."""
    source, array, view = rebuilder.source, value.array, t.view(value.array)
    rebuilder.blocks.append(view.block)
    t.fronts.results.append(view.block)
    output, name, found = rebuilder.output, rebuilder.name, origins(view.block)
    cells = [f"{output(x.pointer)}: {name(y)}" for y, x in t.fronts.blocks.items() if x in found]
    given = [name(x) if t.view(x.array).block in found else "None" for x in t.fronts.fronts]
    sizes = [f"({''.join([f'{output(n)}, ' for n in x])})" for x in (view.shape, view.strides)]
    parts = [source.constant(x) for x in (value.species, view.dtype, array.is_writable)]
    parts += [f"{{{', '.join(cells)}}}", listed(given), output(view.block.pointer)]
    parts += [name(array.identity), output(view.offset), *sizes]
    return source.let(source.call(_front, rebuilder.names[1], *parts))  # type: ignore[no-any-return]


def _front(
    results: Any,
    species: Species,
    dtype: DType,
    is_writable: bool,
    cells: dict[int, Cell],
    given: list[Any],
    pointer: int,
    identity: int,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Any:
    made, device = results.made, species.device
    if identity >= 0 or (identity == FRESH and pointer in made):
        return given[identity] if identity >= 0 else made[pointer]
    is_dense = not offset and strides == row_major(shape)
    if 0 in shape:
        return species.copy_of(np.empty(shape, dtype))
    if (cell := cells.get(pointer) or made.get((Cell, pointer))) is None:
        memory = results.memory[pointer]
        whole = shape if identity == FRESH and is_dense else (memory.nbytes // dtype.itemsize,)
        if type(memory) is Buffer:
            buffer = Buffer(device, dtype, memory.nbytes // dtype.itemsize)
            buffer.block, memory.block = memory.block, None
            node = buffer_node(buffer, whole)
        else:
            node = upload(
                memory[: numel(whole) * dtype.itemsize].view(dtype).reshape(whole), device
            )
        cell = made[Cell, pointer] = Cell(node, device)
    view = views.whole(cell.value.shape)
    if dtype != cell.value.dtype:
        view = views.reinterpreted(movement.flatten(view), dtype)
    if not is_dense or shape != view.shape:
        reaches = [(n - 1) * stride for n, stride in zip(shape, strides)]
        first, span = offset + sum(x for x in reaches if x < 0), 1 + sum(map(abs, reaches))
        view = movement.narrow(movement.flatten(view), 0, first, span)
        view = views.read(views.from_strides(shape, strides), view)
    front = species.over(cell, view, is_writable)
    return made.setdefault(pointer, front) if identity == FRESH else front


def link(
    t: LoopContext,
    routine: Routine,
    writes: Callable[[list[Block]], list[int]],
    early_writes: Callable[[list[Block]], list[int]],
) -> CompiledRoutine:
    """Compile a routine for its device, with a wrapper if it has Tensors or Arrays.

    Given some blocks, `writes` returns the places of those that the routine writes, and
    `early_writes` of those that it writes before a check.
    """
    fronts, device, words = t.fronts, t.device, t.inputs.words
    if device.name != Device.CPU:  # which needs more of an ndarray than its address
        for at, array in t.inputs.pointees.items():
            words[at] = t.heap.path(array).name, array
    elif fronts.device is None:
        return device.link_routine(routine)
    cells, blocks = [*fronts.blocks], [*fronts.blocks.values()]
    loops = [x for x in walk(routine.body) if isinstance(x, Loop)]
    has_flow = any(x.place for x in loops) or any(type(x) is Jump for x in routine.body)
    is_wanted = has_flow or t.recorder.options.needs_routine
    if fronts.device and (len(loops) > MAX_LOOPS or not is_wanted):
        raise GiveUp("it has many operations on tensors, or no loop")
    written, source, names = writes(blocks), t.source, [t.heap.cells[cell] for cell in cells]
    shared = {at for at, cell in enumerate(cells) if cell.shared}
    if shared and (writes(t.inputs.blocks) or (t.inputs.arrays and shared.intersection(written))):
        raise GiveUp("it writes to memory that a tensor and an ndarray may share")
    if written and not all(x.is_locked for x in t.streams.values()):  # it may be undone afterwards
        raise GiveUp("it writes to a tensor, and draws from Python's `random`")
    for at in shared.intersection(written):
        if overlaps_another(cells[at], cells) or not cells[at].writable:  # type: ignore[attr-defined]
            raise GiveUp("it writes to a tensor whose memory is read-only, or is another's too")
        clash = source.call(overlaps_another, names[at], listed(names))
        source.refuse_if(f"not {names[at]}.writable or {clash}")
    source.require_distinct(list(t.heap.cells.values()))
    places = [routine.inputs.index(block.pointer) for block in blocks]
    results = [routine.outputs.index(block.pointer) for block in fronts.results]
    saved = early_writes(blocks)
    return _OnCells(device.link_routine(routine), places, written, saved, results)


class _OnCells:
    """A routine with cells among its inputs. It writes in place only to an unshared buffer."""

    brief_call: Any = None

    def __init__(
        self,
        routine: CompiledRoutine,
        places: list[int],
        written: list[int],
        saved: list[int],
        results: list[int],
    ) -> None:
        """`places` are among the inputs, `results` among the outputs, and the rest among cells."""
        self._routine, self.loops, self.source = routine, routine.loops, routine.source
        self.name, self.addresses = routine.name, sorted({*routine.addresses} - {*places})
        self._places, self._written, self._saved, self._results = places, written, saved, results

    def stages(self) -> list[tuple[str, float, str]]:
        return self._routine.stages()

    def __call__(self, inputs: Sequence[Any], poll: Callable[[], object] | None) -> RoutineResults:
        cells = [inputs[at] for at in self._places]
        with graph_lock:
            try:
                realize(*cells)
            except IndexError:
                raise Abandoned from None
            buffers = [cell.storable().buffer for cell in cells]
            if self._written:
                overwrites.begun += 1
                try:
                    return self._write(cells, buffers, inputs, poll)
                finally:
                    overwrites.ended += 1
        return self._run(buffers, inputs, poll)

    def _write(self, cells: list[Cell], buffers: list[Buffer], *rest: Any) -> RoutineResults:
        for at in self._written:
            cell, shape = cells[at], cells[at].value.shape
            # Each count includes the argument itself, and the buffer is in the list.
            is_alone = getrefcount(cell.value) == 2 and getrefcount(cell.value.buffer) == 3
            if is_alone and not (at in self._saved or cell.shared or buffers[at].borrowed):
                note_write(buffers[at])
                cell.value = buffer_node(buffers[at], shape)  # the old node may be interned
            else:
                buffers[at] = copy_buffer(buffers[at])
        results = self._run(buffers, *rest)
        for at in self._written:
            cells[at].write(buffer_node(buffers[at], cells[at].value.shape))
        return results

    def _run(self, buffers: list[Buffer], inputs: Sequence[Any], poll: Any) -> RoutineResults:
        words, seen = list(inputs), set()
        for at, place in enumerate(self._places):
            if (word := _word(buffers[at])) in seen and self._results:  # an address names a cell
                buffers[at] = copy_buffer(buffers[at])
                word = _word(buffers[at])
            seen.add(word)
            words[place] = word
        results = self._routine(words, poll)
        staying, memory = {results.outputs[at] for at in self._results}, results.memory
        for pointer, buffer in results.resident:
            if pointer in staying:
                memory[pointer] = buffer
            else:
                buffer.device.copy_out(buffer.block, memory[pointer][: buffer.nbytes])
        return results


def _word(buffer: Buffer) -> Any:
    memory = buffer.device.host_view(buffer.allocate())
    return buffer if memory is None else address_of(memory)
