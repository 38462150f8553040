"""A run of ATen operations that is compiled as one `Func`, and called on PyTorch's own memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node, map_arg

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.events import observers
from llgrad.engine.locks import graph_lock
from llgrad.engine.ownership import Ownership
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.ir.func import Closure
from llgrad.ir.graph import toposort
from llgrad.ir.index import evaluate
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.overwrite import Step
from llgrad.torch.coverage import ledger, place_of
from llgrad.torch.layouts import Count, conform, described
from llgrad.torch.memory import Address, new_tensor
from llgrad.torch.sizes import Symbol, compute
from llgrad.torch.translation import WRITE, Declined, Translation
from llgrad.workbench.lines import Line, kernel_lines, short_form

MAX_VARIANTS = 64  # of a segment that are kept, each for a class of sizes or for exact ones

# Each is told of a call before it runs: the segment, the values of its symbols, and its inputs.
listeners: list[Callable[["Segment", dict[Symbol, int], Sequence[Any]], None]] = []


@dataclass(eq=False)
class Segment:
    nodes: list[Node]
    inputs: list[Node]
    symbols: list[Symbol]
    outputs: list[Node]
    viewed: Collection[Node]  # those whose memory some other input shares
    is_backward: bool
    _variants: list["Variant"] = field(default_factory=list)  # the newest first

    @cached_property
    def writes(self) -> list[Node]:
        return [node for node in self.nodes if node.target is WRITE]

    def run(self, *arguments: Any) -> list[Any]:
        """Takes the values of the symbols and then the inputs. Gives the outputs."""
        count = len(self.symbols)
        numbers, tensors = [*arguments[:count]], arguments[count:]
        for listener in listeners:
            listener(self, dict(zip(self.symbols, numbers)), tensors)
        try:
            return self._variant(numbers).run(numbers, tensors)
        except Declined as declined:
            node, reason = declined.args
            ledger.note(f"{node.target} and its segment: {reason}", node)
        except IndexError:
            pass  # a check has failed, before any input was written to
        return self._run_in_pytorch(dict(zip(self.symbols, numbers)), tensors)

    def _variant(self, numbers: list[int]) -> "Variant":
        for variant in self._variants:
            if not numbers or variant.translation.sizes.admits(numbers):
                return variant
        variant = Variant(self, dict(zip(self.symbols, numbers)))
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        ledger.segments += 1
        ledger.kernels += variant.executable.kernel_count
        return variant

    def _run_in_pytorch(self, values: dict[Symbol, int], tensors: Sequence[Any]) -> list[Any]:
        """The same operations one at a time, so that an error is PyTorch's own."""
        made = {x: t.item() if described(x) is float else t for x, t in zip(self.inputs, tensors)}

        def value(node: Node) -> Any:
            found = described(node)
            return compute(found.expression, values) if isinstance(found, Count) else made[node]

        for node in self.nodes:
            args, keywords = map_arg((node.args, node.kwargs), value)
            made[node] = node.target(*args, **keywords)
        return [conform(made[node], described(node).order(values)) for node in self.outputs]


class Variant:
    """A segment, compiled for a class of sizes."""

    def __init__(self, segment: Segment, values: Mapping[Symbol, int], exact: bool = False) -> None:
        self._segment = segment
        self._results = results = [*segment.writes, *segment.outputs]
        with graph_lock:
            self.translation = Translation.of(segment.nodes, values, exact)
            self.graph = graph = self.translation.close(results)
            self.schedule, slots = self._plan(graph)
        for at, step in enumerate(self.schedule.steps):
            if isinstance(step, Step):
                self.schedule.steps[at] = step._replace(backward=segment.is_backward)
        is_in_place = any(slot < len(graph.buffers) for slot in self._homes(self.schedule).values())
        schedule = self.schedule
        self.executable = schedule.executable_on_borrowed if is_in_place else schedule.executable

        # A frame's blocks are picked from the inputs, the generator's states and the constants.
        sources: list[Any] = [*segment.inputs, *self.translation.states]
        wanted = [self.translation.inputs.get(buffer, buffer) for buffer in graph.buffers]
        constants = [x for x in wanted if isinstance(x, Buffer) and x.block is not None]
        self._constants = [buffer.on(Device[Device.CPU]) for buffer in constants]
        places = {source: at for at, source in enumerate([*sources, *constants])}
        self._picks = [places[source] for source in wanted]
        self._targets = [places[node.args[0]] for node in segment.writes]

        # Each new block is allocated as the first result in it. Any other gets a copy.
        self._slots = [self.executable.outputs[output] for output in slots]
        firsts = dict(reversed([*zip(self._slots, range(len(results)))]))
        fresh = range(len(wanted), len(wanted) + len(self.executable.fresh))
        self._fresh = [firsts[slot] for slot in fresh]
        self._copies = [(at, firsts[x]) for at, x in enumerate(self._slots) if firsts[x] != at]

        of, layouts = self.translation.sizes.of, [described(x).without_gaps(values) for x in results]
        self._forms = [((*map(of, x.shape),), (*map(of, x.strides),), x.torch_dtype) for x in layouts]
        self._latest: tuple[list[int] | None, list[Any]] = None, []

    def _plan(self, graph: Closure) -> tuple[Schedule, list[int]]:
        """Also gives the place of each result among the schedule's outputs.

        An input that is written to may be overwritten by its own new value, and by no other result.
        """
        segment, func, inputs = self._segment, graph.func, self.translation.inputs
        own = {node.args[0]: at for at, node in enumerate(segment.writes)}
        own = {node: at for node, at in own.items() if node not in segment.viewed}
        ends, constants = set(func.results), [value for value, _ in graph.constants]
        held = tuple([at in ends for at in range(len(func.body))])
        while True:
            donated = tuple([inputs.get(buffer) in own for buffer in graph.buffers])
            ownership = Ownership(held, (False,) * len(held), donated, (True,) * len(donated))
            device, first_slot = Device[Device.CPU], len(segment.symbols)
            schedule = make_schedule(func, constants, ownership, device, first_slot=first_slot)
            settled, homes = dict(schedule.settled), self._homes(schedule)
            outputs = [settled[position] for position in func.results]
            taken = {inputs[graph.buffers[slot]]: output for output, slot in homes.items()}
            wrong = [node for node, output in taken.items() if outputs.index(output) != own[node]]
            if not wrong:
                return schedule, outputs
            own = {node: at for node, at in own.items() if node not in wrong}

    @staticmethod
    def _homes(schedule: Schedule) -> dict[int, int]:
        """For each of a schedule's outputs that overwrites an input, which input that is."""
        slots = {node: slot for slot, node in enumerate(schedule.inputs)}
        for step in schedule.steps:
            donors = step.donors if isinstance(step, Step) else {}
            slots |= {new: slots[old] for new, old in donors.items() if old in slots}
        return {at: slots[node] for at, node in enumerate(schedule.outputs) if node in slots}

    def run(self, numbers: list[int], tensors: Sequence[Any]) -> list[Any]:
        known, layouts = self._latest
        if known != numbers:
            known, layouts = self._latest = numbers, self._layouts(numbers)
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        if draws := len(self.translation.states):
            seeds = torch.empty(draws, 2, dtype=torch.int64, device="cpu").random_()
            addresses += range(seeds.data_ptr(), seeds.data_ptr() + 16 * draws, 16)
        addresses += [buffer.block.address for buffer in self._constants]
        frame = [*map(Address, map(addresses.__getitem__, self._picks))]
        results = [tensors[at] for at in self._targets] + [None] * len(self._segment.outputs)
        for at in self._fresh:
            results[at] = tensor = new_tensor(*layouts[at])
            frame.append(Address(tensor.data_ptr()))
        if observers and not self.executable.origins:
            lines = kernel_lines(self.graph, self.schedule, self.lines())
            self.executable.origins = [*map(short_form, lines)]
        self.executable.run_on(frame, [number % 2**64 for number in numbers])
        for at, first in self._copies:
            shape, strides, _ = layouts[at]
            results[at] = results[first].as_strided(shape, strides).clone()
        for place, result in zip(self._targets, results):
            if result is not tensors[place]:
                tensors[place].copy_(result)
        return results[len(self._targets) :]

    def _layouts(self, numbers: list[int]) -> list[Any]:
        """The shape, the strides and the dtype of each result."""
        found = {
            form: ([evaluate(n, numbers) for n in form[0]], [evaluate(n, numbers) for n in form[1]])
            for form in set(self._forms)
        }
        return [(*found[form], form[2]) for form in self._forms]

    def lines(self) -> dict[UOp, Line | None]:
        """The model's line that each node was first built for."""
        lines: dict[UOp, Line | None] = {}
        for node in self._segment.nodes:
            built, place = self.translation.built[node], place_of(node)
            roots = [x for x in (built if isinstance(built, list) else [built]) if x is not None]
            for value in toposort(*roots, sources=lambda x: () if x in lines else x.src):
                lines.setdefault(value, place and Line(*place))
        return lines
