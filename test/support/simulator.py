"""A device that interprets finished programs for an NVIDIA target, with their inline PTX.

Each warpgroup is a generator, whose values are arrays over its work-items. It yields a condition
whenever it has to wait, so a deadlock is an error and not a hang. Memory starts as NaN, and every
access is checked.
"""

import functools
import itertools

import numpy as np

from llgrad.engine.device import Device, Require
from llgrad.engine.memory import MemoryPool
from llgrad.ir.dtype import VOID, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.index import evaluate
from llgrad.ir.ops import Op
from llgrad.ir.verify import verify_loops
from llgrad.lower.legalize.indices import split_address
from llgrad.lower.linearize import Nest, linearize
from llgrad.lower.machine import lanes_of
from llgrad.opencl.device import OpenClRenderer
from support import ptx

_NAMES = {
    "NEG": "negative", "NOT": "invert", "SUB": "subtract", "MUL": "multiply", "DIV": "divide",
    "MAX": "maximum", "MIN": "minimum", "AND": "bitwise_and", "OR": "bitwise_or", "ROUND": "rint",
    "XOR": "bitwise_xor", "SHL": "left_shift", "SHR": "right_shift", "LT": "less",
    "LE": "less_equal", "EQ": "equal", "NE": "not_equal",
}  # fmt: skip


class _Renderer(OpenClRenderer):
    def __init__(self, target):
        super().__init__(target, None)
        self.key, self.programs = f"simulated {target} {next(_serials)}", {}

    def plan(self, kernel, choices):
        program = super().plan(kernel, choices)
        verify_loops(program)
        self.programs[kernel] = self.finish(program)
        return program

    def compile(self, source):
        return b""


_serials = itertools.count()  # so that no program comes from a cache, without its loops


class Simulator(Device):
    def __init__(self, target):
        self.name, self.target = f"SIMULATOR:{next(_serials)}", target
        self.renderer = _Renderer(target)
        self.pool = MemoryPool(lambda nbytes: np.full(-(-nbytes // 8) * 8, 0xFF, np.uint8), 0)

    def copy_in(self, block, array):
        block[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def copy_out(self, block, array):
        array.reshape(-1).view(np.uint8)[:] = block[: array.nbytes]

    def link(self, steps, blocks):
        def run(frame, scalars):
            frame = [*frame, *scalars]
            for position, step in enumerate(steps):
                if not isinstance(step, Require):
                    with np.errstate(all="ignore"):
                        for phase in self.renderer.programs[step.program.ast].src:
                            _launch(phase, [frame[slot] for slot in step.slots])
                elif not frame[step.slot][0]:
                    return position
            return -1

        return run


def _launch(phase, arguments):
    steps, nodes = linearize(phase), toposort(phase)
    areas = [node for node in nodes if node.op is Op.SCRATCH]
    assert all(area.arg.shared for area in areas), "private arrays are not simulated"
    memory = ptx.Memory(arguments, [x for x in nodes if x.op is Op.PARAM], areas)
    for task in range(evaluate(phase.arg.tasks, arguments)):
        group, items = ptx.Group(memory, phase.arg.items), np.arange(phase.arg.items)
        parts = [_Warpgroup(group, task, items[at : at + 128]) for at in items[::128]]
        waiting = {part.run(steps, np.ones(len(part.items), bool)): None for part in parts}
        while waiting:
            # The last that can run does, so producers get as far ahead as they may.
            ready = [part for part, until in waiting.items() if until is None or until()]
            assert ready, "deadlock"
            try:
                waiting[ready[-1]] = next(ready[-1])
            except StopIteration:
                del waiting[ready[-1]]


class _Warpgroup:
    """Holds each value as a list of lanes. Moving a lane never copies it."""

    def __init__(self, group, task, items):
        self.group, self.task, self.items = group, task, items
        self.memory, self.values = group.memory, {}
        self.processor = ptx.Processor(group, len(items))

    def run(self, steps, active):
        for step in steps:
            if isinstance(step, Nest):
                yield from getattr(self, step.node.op.name.lower() + "_")(step, active)
            elif step.op is Op.BARRIER:
                assert active.all(), "a divergent barrier"
                yield self.group.barrier(len(self.items))
            elif step.op is Op.INSTRUCTION:
                operands = [lane for x in step.src for lane in self.values[x]]
                result = self.processor.execute(step.arg, operands, active)
                if step.dtype == VOID:
                    yield result
                else:
                    self.values[step] = [lane.view(step.dtype) for lane in result]
            else:
                self.values[step] = self.evaluate(step, active)

    def lanes(self, node, count):
        return self.values[node] if node.shape else self.values[node] * count

    def if_(self, nest, active):
        if (active := active & self.values[nest.node.src[0]][0]).any():
            yield from self.run(nest.body, active)

    def rare_(self, nest, active):
        condition, unusual, usual = nest.node.src
        self.values[nest.node], (holds,) = self.values[usual], self.values[condition]
        if holds.any():
            yield from self.run(nest.body, active & holds)
            self.values[nest.node] = _select(holds, self.values[unusual], self.values[usual])

    def for_(self, nest, active):
        counter, start, stop, _, *rest = nest.node.src
        count, values = len(rest) // 3, self.values
        carries = rest[:count]
        values.update({x: self.lanes(y, lanes_of(x)) for x, y in zip(carries, rest[count:])})
        values[counter], body = values[start], nest.entry + nest.body
        while (going := active & (values[counter][0] < values[stop][0])).any():
            yield from self.run(body, going)
            following = [self.lanes(y, lanes_of(x)) for x, y in zip(carries, rest[2 * count :])]
            values.update({x: _select(going, y, values[x]) for x, y in zip(carries, following)})
            values[counter], body = [values[counter][0] + nest.node.arg.step], nest.body

    def evaluate(self, node, active):
        op, src, values = node.op, node.src, self.values
        full = functools.partial(np.full, len(self.items), dtype=node.dtype)
        if op in (Op.CONST, Op.LANES):
            return [full(x) for x in (node.arg if op is Op.LANES else [node.arg])]
        if op is Op.COORDINATE:
            return [full(self.task) if node.arg.name == "task" else self.items]
        if op in (Op.VAR, Op.SIZE):
            word = np.array([self.memory.arguments[node.arg.slot]], np.uint64)
            return [full(word.view(node.dtype)[0])]
        if op in (Op.PARAM, Op.SCRATCH, Op.PREFETCH):
            return []
        if op is Op.RESULT:
            return values[src[0].src[4 + node.arg]]
        if op in (Op.STACK, Op.SHUFFLE):
            joined = [lane for x in src for lane in values[x]]
            return joined if op is Op.STACK else [joined[at] for at in np.atleast_1d(node.arg)]
        if op in (Op.LOAD, Op.STORE, Op.ADDRESS):
            return self.access(node, active)
        operands = zip(*[self.lanes(x, lanes_of(node)) for x in src])
        return [_compute(node, *lanes) for lanes in operands]

    def access(self, node, active):
        memory, (index, offset) = node.src[0], split_address(node.src[1])
        if node.op is Op.ADDRESS:
            address = self.memory.address(memory, self.values[index][0].astype(np.int64) + offset)
            return [address.astype(node.dtype)]
        array, count, results = self.memory.array(memory), node.arg.lanes, []
        for at, (first, mask) in enumerate(
            zip(*[self.lanes(x, count) for x in (index, node.src[2])])
        ):
            mask = mask & active
            places = first[mask].astype(np.int64) + offset + (0 if index.shape else at)
            assert ((places >= 0) & (places < len(array))).all(), "an access is out of bounds"
            if node.op is Op.STORE:
                array[places] = self.lanes(node.src[3], count)[at][mask]
            else:
                results.append(np.zeros(len(mask), node.dtype))
                results[-1][mask] = array[places]
        return results


def _select(condition, yes, no):
    return yes if condition.all() else [np.where(condition, a, b) for a, b in zip(yes, no)]


def _compute(node, *operands):
    if node.op is Op.CAST:
        return operands[0].astype(node.dtype)
    if node.op is Op.BITCAST:
        return operands[0].view(node.dtype)
    if node.op is Op.FMA:
        return (operands[0].astype(np.float64) * operands[1] + operands[2]).astype(node.dtype)
    if node.op is Op.DIV and not is_float(node.dtype):
        return (operands[0] - np.fmod(*operands)) // operands[1]
    return getattr(np, _NAMES.get(node.op.name, node.op.name.lower()))(*operands)
