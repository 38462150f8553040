"""Computes pending tensor-stage nodes: finds their schedule, runs it, and stores the results."""

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.executable import scalar_bits
from llgrad.engine.locks import graph_lock
from llgrad.engine.lookup import find_schedule
from llgrad.engine.ownership import ownership_of
from llgrad.engine.schedule import Schedule
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.func import Closure, close, pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import MAPPED, UNCHECKED, UOp


def evaluate(nodes: list[UOp], device: Device) -> None:
    """Give each node a buffer. None may be a CONST or a VAR. One that is MAPPED stays pending."""
    with graph_lock:
        roots = [node for node in nodes if node.buffer is None and not node.flags & MAPPED]
        if not roots:
            return
        with Uninterrupted():  # a signal handler that reads a tensor would change the graph
            graph = close(roots)
            schedule = find_schedule(graph, ownership_of(graph), device)
        executable = schedule.executable
        inputs = [buffer.on(device) for buffer in graph.buffers]
        scalars = [scalar_bits(*graph.constants[at]) for at in schedule.varying]
        if executable.overwritten:
            with Uninterrupted():
                settle(graph, schedule, executable.run(inputs, scalars))
            return
    results = executable.run(inputs, scalars)
    with graph_lock:
        settle(graph, schedule, results)


def settle(graph: Closure, schedule: Schedule, results: list[Buffer]) -> None:
    """Give a graph's nodes the buffers that its schedule has computed."""
    nodes = graph.nodes
    for position, output in schedule.settled:
        if nodes[position].buffer is None:  # another thread may have been first
            nodes[position].settle(results[output])
    for position in schedule.evaluated:
        nodes[position].evaluated = True


def run_checks(root: UOp, device: Device) -> None:
    """Raise now any IndexError that computing `root` would."""

    def unchecked(node: UOp) -> list[UOp]:
        return [source for source in pending_sources(node) if source.flags & UNCHECKED]

    with graph_lock, Uninterrupted():
        nodes = toposort(root, sources=unchecked)
        checks = [node for node in nodes if node.op is Op.CHECK and node.buffer is None]
        flags = [UOp(Op.CONTIGUOUS, check.src[1].dtype, check.src[1:]) for check in checks]
        evaluate(flags, device)
        for check, flag in zip(checks, flags):
            if not flag.buffer.numpy()[0]:
                raise IndexError(check.arg)
        for node in nodes:
            node.flags &= ~UNCHECKED
