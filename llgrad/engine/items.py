"""A schedule, one kernel at a time, for users who drive the pipeline by hand."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llgrad.engine.buffer import Buffer, note_write
from llgrad.engine.compiler import get_program
from llgrad.engine.counters import counters
from llgrad.engine.device import Call, Device
from llgrad.engine.events import ObservedSteps, observers
from llgrad.engine.executable import CheckStep, elements, scalar_bits
from llgrad.engine.locks import graph_lock
from llgrad.engine.lookup import find_schedule
from llgrad.engine.ownership import ownership_of
from llgrad.engine.program import Program
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import DType, Scalar
from llgrad.ir.func import close
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import arguments, count_results, kernel_name


class Argument(NamedTuple):
    """A run-time scalar."""

    value: Scalar
    dtype: DType


class Result(Buffer):
    """A buffer that a schedule's items will fill, with what to do once they have."""

    __slots__ = ("check", "donor", "nodes", "unwritten")

    def __init__(self, device: Device, dtype: DType, size: int) -> None:
        super().__init__(device, dtype, size)
        self.unwritten: list[UOp] = []  # the kernels that have yet to fill their part
        self.nodes: list[weakref.ref[UOp]] = []  # these take it as their buffer
        self.donor: Buffer | None = None  # whose memory it takes over
        self.check: str | None = None  # the IndexError to raise if it holds false

    def is_stale(self) -> bool:
        """Whether the value that it would overwrite is gone, or its own exists already."""
        computed = any((node := ref()) is not None and node.buffer for ref in self.nodes)
        return self.donor is not None and (self.donor.block is None or computed)


@dataclass(frozen=True, eq=False)
class ScheduleItem:
    """A kernel, and its arguments: outputs, then inputs, then run-time scalars.

    >>> (item,) = (Tensor([1.0]) * 2).schedule()
    >>> item.ast.op.name
    'KERNEL'
    """

    ast: UOp
    bufs: tuple[Buffer | Argument, ...]

    def __repr__(self) -> str:
        return f"<ScheduleItem {kernel_name(self.ast)}>"

    def __str__(self) -> str:
        outputs = count_results(self.ast)
        lines = [
            f"p{slot}: {'writes' if slot < outputs else 'reads'} {argument}"
            for slot, argument in enumerate(self.bufs)
        ]
        return "\n  ".join([kernel_name(self.ast), *lines, *str(self.ast).splitlines()])


def schedule_items(nodes: list[UOp], device: Device) -> list[ScheduleItem]:
    with graph_lock:
        roots = [node for node in nodes if node.buffer is None]
        if not roots:
            return []
        graph = close(roots)
        schedule = find_schedule(graph, ownership_of(graph), device)
        buffers = {node: x.on(device) for node, x in zip(schedule.inputs, graph.buffers)}
        results: dict[UOp, Result] = {}
        items = []
        for step in schedule.steps:
            if isinstance(step, CheckStep):
                if step.flag in results:
                    results[step.flag].check = step.message
                elif not buffers[step.flag].numpy()[0]:
                    raise IndexError(step.message)
                continue
            ast, writes, reads, scalars = step.kernel
            for node in writes:
                if node not in results:
                    buffers[node] = results[node] = Result(device, node.dtype, elements(node))
                results[node].unwritten.append(ast)
            for node, donor in step.donors.items():
                results[node].donor = buffers[donor]
            values = [
                x.arg if x.op is Op.CONST else graph.constants[schedule.varying[x.arg.slot]][0]
                for x in scalars
            ]
            known = [Argument(value, x.dtype) for value, x in zip(values, scalars)]
            items.append(ScheduleItem(ast, (*[buffers[x] for x in (*writes, *reads)], *known)))
        for node, home in zip(graph.nodes, schedule.homes):
            if home in results:
                results[home].nodes.append(weakref.ref(node))
        for position, output in schedule.settled:
            if (home := schedule.outputs[output]) not in results:  # it needs no kernel
                buffer = buffers.get(home) or Buffer(device, home.dtype, 0)
                buffer.allocate()
                graph.nodes[position].settle(buffer)
        return items


@dataclass(eq=False)
class ExecItem:
    """A program and its arguments, ready to run.

    >>> (item,) = (y := Tensor([1.0]) * 2).schedule()
    >>> ExecItem(lower_schedule_item(item).prg, item.bufs).run()
    >>> y.schedule()
    []
    """

    prg: Program
    bufs: Sequence[Buffer | Argument]

    def run(self) -> None:
        """Run the kernel. The tensors whose values it stores are then realized."""
        device = _check_arguments(self.prg, self.bufs)
        buffers = [argument for argument in self.bufs if isinstance(argument, Buffer)]
        outputs = buffers[: max(count_results(self.prg.ast), 1)]
        with graph_lock, Uninterrupted():
            _check_state(outputs, buffers[len(outputs) :])
            for result in outputs:
                note_write(getattr(result, "donor", None) or result)
            self._launch(device, buffers)
            for result in outputs:
                if isinstance(result, Result):
                    _finish(result, self.prg.ast)

    def _launch(self, device: Device, buffers: list[Buffer]) -> None:
        donors = [x.donor or x if isinstance(x, Result) and x.unwritten else x for x in buffers]
        workspace = [device.pool.take(nbytes) for nbytes in self.prg.workspace]
        blocks = [*[buffer.allocate() for buffer in donors], *workspace]
        scalars = [scalar_bits(*x) for x in self.bufs if isinstance(x, Argument)]
        slots = (
            *range(len(buffers)),
            *range(len(blocks), len(blocks) + len(scalars)),
            *range(len(buffers), len(blocks)),
        )
        steps, count = [Call(self.prg, slots)], len(blocks)
        try:
            run = (
                ObservedSteps(device, steps, count).run if observers else device.link(steps, count)
            )
            run(blocks, scalars)
        finally:
            for block, nbytes in zip(workspace, self.prg.workspace):
                device.pool.give(block, nbytes)
        counters.kernels_run += 1


def lower_schedule_item(item: ScheduleItem) -> ExecItem:
    """Compile an item for the device that its buffers are on.

    >>> (item,) = (Tensor([1.0]) * 2).schedule()
    >>> lower_schedule_item(item).run()
    """
    output = item.bufs[0]
    assert isinstance(output, Buffer)
    return ExecItem(get_program(item.ast, output.device.renderer), item.bufs)


def _check_arguments(program: Program, given: Sequence[Buffer | Argument]) -> Device:
    """Refuse arguments with which the kernel could leave its memory."""
    expected = arguments(program.ast)
    count = sum(isinstance(argument, Buffer) for argument in given)
    if not count or len(given) <= max(expected, default=0):
        raise ValueError(f"{program} takes more than the {len(given)} arguments it was given")
    for slot, argument in enumerate(given):
        node = expected.get(slot)
        if isinstance(argument, Buffer):
            fits = slot < count and argument.device.renderer.key == program.target
            if node is not None:
                fits = fits and node.op is Op.PARAM and node.arg.size <= argument.size
        else:
            fits = isinstance(argument, Argument) and node is not None and node.op is not Op.PARAM
            if fits and isinstance(node, Index):
                fits = node.low <= argument.value <= node.high
        if not fits or (node is not None and node.dtype != argument.dtype):
            raise ValueError(f"argument {slot} of {program} can't be {argument!r}")
    assert isinstance(given[0], Buffer)
    return given[0].device


def _check_state(outputs: list[Buffer], inputs: list[Buffer]) -> None:
    for buffer in outputs:
        if isinstance(buffer, Result) and (
            buffer.is_stale() or (buffer.block is None and not buffer.unwritten)
        ):
            raise RuntimeError(
                "this item stores in place, and is stale: its result was computed already"
            )
    for buffer in inputs:
        if buffer.block is None or (isinstance(buffer, Result) and buffer.unwritten):
            raise RuntimeError(
                f"{buffer} holds nothing: items must run in order, and an item is stale once a "
                "later one has stored over its input"
            )


def _finish(result: Result, ast: UOp) -> None:
    if ast in result.unwritten:
        result.unwritten.remove(ast)
    if result.donor is not None:
        result.block, result.donor.block = result.donor.block, None
    if result.check is not None and not result.numpy()[0]:
        raise IndexError(result.check)
    for ref in () if result.unwritten else result.nodes:
        if (node := ref()) is not None and node.buffer is None:
            node.settle(result)
