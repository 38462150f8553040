"""How many elements a mask selects, as a run-time size.

A replay runs its kernels up to the count, reads it, and goes on with its guard: the lines that
depend on the count wait until then. Counts of 0 and 1 broadcast and squeeze, so each has its own
trace. If a trace turns out to need a count's value, it is made again with a break at that mask.
"""

from collections.abc import Sequence
from typing import Any

from llgrad.engine.device import Device
from llgrad.frontend.graph.pacing import LARGE
from llgrad.frontend.graph.program import MaskCount
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.options import Options
from llgrad.frontend.source import variables_in
from llgrad.ir.func import pending_sources
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import MOVEMENT, Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import MAPPED, UOp
from llgrad.ops import searching

MAX_COUNTS = 32  # in one trace. Each ends a native call, and may cost two more traces
WORTH_COUNTING = LARGE  # elements, which NumPy selects in about the time of another native call
# Expensive work gains more than a count costs, if a mask this long selects at most one in so many.
LONG_MASK, SPARSE = 4 * LARGE, 8
MAX_PEEKED = 32  # nodes of a pending mask. To learn its density, they are compiled once more


class CountingRecorder(Recorder):
    """A recorder that can make the number of a mask's true elements a run-time size."""

    def __init__(
        self, options: Options, groups: list[list[Any]], takes_shapes: bool, counts: bool
    ) -> None:
        super().__init__(options, groups, takes_shapes)
        self._is_allowed = counts and options.takes_sizes and not options.compile_options
        self._sizes: dict[UOp, Size] = {}  # by mask
        self._places: dict[Size, int] = {}  # the place on the tape of each count that is a size
        self._sites: list[Any] = []  # where in the code each count was taken

    def _may_count(self, mask: UOp) -> bool:
        is_able = self._is_allowed and len(self._sites) < MAX_COUNTS and not self.is_committed
        if not is_able or mask.flags & MAPPED or self.is_settled(mask):
            return False
        return self.extents.may_count(self.site())

    def is_worth_counting(self, mask: UOp) -> bool:
        is_large = self.tape.elements(mask.shape) >= WORTH_COUNTING
        return mask in self._sizes or (is_large and self._may_count(mask))

    def is_sparse(self, mask: UOp, device: Device) -> bool:
        """Judges by this call's mask. With a denser one, a replay is slower but still right."""
        elements = self.tape.elements(mask.shape)
        if device.name != Device.CPU or elements < LONG_MASK or not self.is_worth_counting(mask):
            return False
        if len(toposort(mask, sources=pending_sources)) > MAX_PEEKED:
            return False
        total = searching.count_true(mask)
        try:
            with self.paused():
                count = self.program.peek(UOp(Op.CONTIGUOUS, total.dtype, (total,)), device)
        except IndexError:  # the trace will meet it again, and handle it
            return False
        is_sparse = bool(count.numpy()[0] * SPARSE <= elements)
        self.pace.has_sparse_mask |= is_sparse
        return is_sparse

    def measure(self, mask: UOp, device: Device) -> "Size | None":
        if mask in self._sizes or not self._may_count(mask):
            return self._sizes.get(mask)
        tape, site = self.tape, self.site()
        is_small = max(tape.elements(mask.shape), self.caller.largest) < LARGE
        is_wasteful = is_small and (self.options.is_strict or site in self._sites)
        if not self.has_tensors and (is_wasteful or self.turns_left() > MAX_COUNTS):
            self.prefer_routine()
        self._sites.append(site)
        count = UOp(Op.CONTIGUOUS, (total := searching.count_true(mask)).dtype, (total,))
        self.compute_ahead([count] if mask.op in MOVEMENT else [count, mask], device)
        value, name = int(count.buffer.numpy()[0]), tape.source.variable()
        self.program.steps.append(MaskCount(self.program.register(count.buffer), name, []))
        self.extents.follow_count(place := tape.input(name, value)._place, site)
        self._sizes[mask] = size = self._size(place, high(numel(mask.shape)))
        return size

    def _size(self, place: int, most: int) -> Size:
        """The size for a count.

        Two equal counts share one, since a mask is often computed twice.
        """
        tape = self.tape
        name, value = tape.names[place], tape.values[place]
        if value < 2:
            tape.source.refuse_if(f"{name} != {value}")
            return int(value)
        for size, other in self._places.items():
            if tape.values[other] == value and high(size) == most:
                tape.source.refuse_if(f"{name} != {tape.names[other]}")
                return size
        self._places[size := tape.input_extent(place, 2, most)] = place
        return size


def in_stages(lines: Sequence[str], counts: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Group a guard's lines by how many of the counts they need.

    Also returns the variables that are assigned only after some count.
    """
    stages: list[list[str]] = [[] for _ in range(1 + len(counts))]
    needs = {name: at for at, name in enumerate(counts, 1)}
    for line in lines:
        stage = max([needs.get(name, 0) for name in variables_in(line)], default=0)
        stages[stage].append(line)
        targets, is_assignment, _ = line.partition(" = ")
        if stage and is_assignment:
            needs.update(dict.fromkeys(variables_in(targets), stage))
    return stages, [*needs]
