"""A segment's `Func` for one class of sizes: compiled once, and run on PyTorch's own memory."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from llgrad.engine.buffer import Buffer
from llgrad.engine.device import Device
from llgrad.engine.events import observers
from llgrad.engine.ownership import Ownership
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.ir.index import evaluate
from llgrad.ir.ops import Shape
from llgrad.lower.fusion.overwrite import Step
from llgrad.torch.layouts import described
from llgrad.torch.memory import Address, new_tensor
from llgrad.torch.translation import Translation
from llgrad.workbench.lines import kernel_lines, short_form


class Ports(NamedTuple):
    """The inputs, writes and outputs of a segment."""

    inputs: list[Node]
    writes: list[Node]  # each copies a value into one of the inputs
    outputs: list[Node]
    viewed: Collection[Node]  # the inputs whose memory another input shares


class _ResultLayout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: Any

    def at(self, numbers: list[int]) -> "_ResultLayout":
        shape, strides = (tuple([evaluate(n, numbers) for n in x]) for x in self[:2])
        return _ResultLayout(shape, strides, self.dtype)


class Variant:
    """A compiled segment. Its graph's results are the values to write, and then the outputs."""

    def __init__(self, translation: Translation, ports: Ports, is_backward: bool) -> None:
        results = [*ports.writes, *ports.outputs]
        self.translation, self.graph = translation, translation.close(results)
        self.schedule, places = self._plan(ports)
        for at, step in enumerate(steps := self.schedule.steps):
            steps[at] = step._replace(backward=is_backward) if isinstance(step, Step) else step
        if _overwritten(self.schedule):
            self.executable = self.schedule.executable_on_borrowed
        else:
            self.executable = self.schedule.executable

        # The frame starts with some of the inputs, the generator's states and the constants. A
        # constant is a node that reads no input, and that another graph has already computed.
        wanted = [translation.inputs.get(buffer, buffer) for buffer in self.graph.buffers]
        constants = [x for x in wanted if isinstance(x, Buffer) and x.block is not None]
        sources = {x: at for at, x in enumerate([*ports.inputs, *translation.states, *constants])}
        self._constants = [buffer.on(self.schedule.device) for buffer in constants]
        self._picks = [sources[x] for x in wanted]
        self._targets = [sources[node.args[0]] for node in ports.writes]

        # Each further block is allocated as the first result in it. An equal result gets a copy.
        slots = [self.executable.outputs[place] for place in places]
        firsts = {slot: at for at, slot in reversed(list(enumerate(slots)))}
        self._fresh = [firsts[len(wanted) + at] for at in range(len(self.executable.fresh))]
        self._copies = [(at, firsts[slot]) for at, slot in enumerate(slots) if firsts[slot] != at]
        self._forms = [*map(self._form, results)]
        self._latest: tuple[list[int] | None, list[_ResultLayout]] = (
            None,
            [],
        )  # for some run-time sizes

    def _form(self, result: Node) -> _ResultLayout:
        sizes = self.translation.sizes
        layout = described(result).without_gaps(sizes.given)
        shape, strides = (tuple(map(sizes.of, x)) for x in (layout.shape, layout.strides))
        return _ResultLayout(shape, strides, layout.torch_dtype)

    def _plan(self, ports: Ports) -> tuple[Schedule, list[int]]:
        """Make the schedule, and find the place of each result among its outputs.

        An input that is written to may end up holding its own new value, but no other result.
        """
        func, nodes = self.graph.func, [*map(self.translation.inputs.get, self.graph.buffers)]
        own = {x.args[0]: at for at, x in enumerate(ports.writes) if x.args[0] not in ports.viewed}
        ends, constants = set(func.results), [value for value, _ in self.graph.constants]
        held = tuple([at in ends for at in range(len(func.body))])
        device, sizes = Device[Device.CPU], len(self.translation.sizes.values)
        while True:
            donated = tuple([node in own for node in nodes])
            ownership = Ownership(held, (False,) * len(held), donated, (True,) * len(nodes))
            schedule = make_schedule(func, constants, ownership, device, first_slot=sizes)
            places = [*map(dict(schedule.settled).__getitem__, func.results)]
            holds = {nodes[slot]: places.index(x) for x, slot in _overwritten(schedule).items()}
            if holds.items() <= own.items():
                return schedule, places
            own = {node: at for node, at in own.items() if holds.get(node, at) == at}

    def run(self, numbers: list[int], tensors: Sequence[Any]) -> list[Any]:
        """Compute the outputs. If a check fails, it raises IndexError and changes no input."""
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        if draws := len(self.translation.states):
            states = torch.empty(draws, 2, dtype=torch.int64, device="cpu").random_()
            addresses += [states.data_ptr() + 16 * at for at in range(draws)]
        addresses += [buffer.block.address for buffer in self._constants]
        frame = [*map(Address, map(addresses.__getitem__, self._picks))]

        forms, targets = self._sized(numbers), [tensors[at] for at in self._targets]
        results = targets + [None] * (len(forms) - len(targets))
        for at in self._fresh:
            results[at] = tensor = new_tensor(*forms[at])
            frame.append(Address(tensor.data_ptr()))
        if observers and not self.executable.origins:
            lines = kernel_lines(self.graph, self.schedule, self.translation.lines())
            self.executable.origins = [*map(short_form, lines)]
        self.executable.run_on(frame, [number % 2**64 for number in numbers])

        for at, first in self._copies:
            results[at] = results[first].as_strided(*forms[at][:2]).clone()
        for target, result in zip(targets, results):
            if result is not target:
                target.copy_(result)
        return results[len(targets) :]

    def _sized(self, numbers: list[int]) -> list[_ResultLayout]:
        known, forms = self._latest
        if known != numbers:
            found = {form: form.at(numbers) for form in set(self._forms)}
            known, forms = self._latest = numbers, [found[form] for form in self._forms]
        return forms


def _overwritten(schedule: Schedule) -> dict[int, int]:
    """For each of a schedule's outputs that takes an input's memory, which input that is."""
    slots = {node: slot for slot, node in enumerate(schedule.inputs)}
    for step in schedule.steps:
        donors = step.donors if isinstance(step, Step) else {}
        slots |= {new: slots[old] for new, old in donors.items() if old in slots}
    return {at: slots[node] for at, node in enumerate(schedule.outputs) if node in slots}
