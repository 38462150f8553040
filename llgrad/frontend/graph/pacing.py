"""Estimates the cost of a trace as it grows: when to cut it, to switch to a routine, or to
give up."""

from collections.abc import Callable, Hashable

from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import TRACKED, UOp

# A loop is cut after this many operations, always at one place in the code, so that the pieces
# share a schedule. Longer pieces fuse more across iterations; shorter ones compile sooner.
SEGMENT_OPERATIONS = 96
# After this many turns, a loop is better compiled as one.
MAX_TURNS = 12
# But a graph fuses more, so it is kept if its average operation has LARGE elements. It may then
# have one operation for every ELEMENTS_PER_OPERATION of those, or any number from HUGE on.
LARGE, ELEMENTS_PER_OPERATION, HUGE = 1 << 15, 64, 1 << 18
# Even so it ends at this many operations, which take about 0.1 s to trace. A routine then launches
# the kernels of a few turns repeatedly.
MAX_OPERATIONS = 1024
# On tensors or a GPU, a graph is faster for longer. It yields after this many operations or turns,
# if nearly all of its operations are on small arrays, or on the CPU if many more are to come.
FINE_OPERATIONS, SMALL_ELEMENTS = 2048, 4096
# A loop whose pieces keep differing, as a triangular one's do, spends its time being scheduled.
MAX_DISTINCT_SEGMENTS = 32
# This many operations are traced whatever their size. That takes some 20 ms.
FREE_OPERATIONS = 600
# A trace may be this much longer for each element of its average operation.
OPERATIONS_PER_ELEMENT = 100
FEW_ELEMENTS = 4
# What NumPy takes to start an operation, and for each element, and what a lazy tensor takes.
NUMPY_CALL_SECONDS, NUMPY_ELEMENT_SECONDS, TENSOR_SECONDS = 1e-6, 1e-9, 3e-5
DOUBT = 20  # how many times faster than that estimate NumPy may be at a plain copy or fill

Site = tuple[tuple[Hashable, int], ...]  # each frame's code, and the instruction that it is at


class Pace:
    """Counts one trace's operations, their sizes, and the turns of its loops."""

    def __init__(self, count: Callable[[Shape], int]) -> None:
        """`count` gives the elements of a shape."""
        self._count = count
        self.operations = self._elements = self._turns = 0
        self._tiny = self._small = self._of_tensors = 0  # counts of operations, by kind
        self._inputs = 0  # inputs are counted as operations too
        # The library calls that made operations, and the operations so far.
        self._calls = self._of_calls = 0
        self.has_sparse_mask = False  # if so, NumPy does far less than the operations suggest
        self.has_gradient = False  # whether `backward` may follow, which a routine can't serve
        self.is_transforming = False  # whether a transform is running, which a routine can serve
        self._sizes: set[int] = set()  # the distinct element counts of the operations
        self._counts: set[int] = set()  # how many of those there were at the end of each turn
        self._pending = 0  # operations since something was computed
        self._site: Site | None = None
        self._sites: set[Site] = set()  # the loops that have repeated since then

    def count(self, value: UOp, is_numpy: bool) -> None:
        elements = self._count(_work(value))
        self.operations += 1
        self._pending += 1
        self._sizes.add(elements)
        self._elements += elements
        self._tiny += elements <= FEW_ELEMENTS
        self._small += elements <= SMALL_ELEMENTS
        self._of_tensors += not is_numpy
        self._inputs += value.op is Op.BUFFER
        self.has_gradient |= bool(value.flags & TRACKED) and not self.is_transforming

    def end_call(self) -> None:
        """One of the library's functions has returned."""
        self._calls += self.operations - self._inputs > self._of_calls
        self._of_calls = self.operations - self._inputs

    def turn(self) -> None:
        """A loop starts again."""
        self._turns += 1
        self._counts.add(len(self._sizes))

    @property
    def plain_seconds(self) -> float:
        """A rough estimate of the plain function's time, or 0 if it may well be the faster."""
        return 0 if self._has_nothing_to_fuse() else self._seconds()

    @property
    def lone_seconds(self) -> float | None:
        """A much lower estimate where `plain_seconds` may be far too high, as for one
        large call."""
        is_one_call = self._calls <= 1 and self._of_tensors <= self._inputs
        is_lone = is_one_call and max(self._sizes, default=0) >= LARGE
        if is_lone or self.has_sparse_mask or self._has_nothing_to_fuse():
            return self._seconds() / DOUBT
        return None

    def _has_nothing_to_fuse(self) -> bool:
        return self.operations - self._inputs == 1 and self._elements >= LARGE * self.operations

    def _seconds(self) -> float:
        calls = self.operations * NUMPY_CALL_SECONDS + self._of_tensors * TENSOR_SECONDS
        return calls + self._elements * NUMPY_ELEMENT_SECONDS

    def is_long(self, is_plain: bool, to_come: float = 0) -> bool:
        """Whether a routine is better than unrolling the remaining turns.

        `is_plain` means NumPy code on the CPU. `to_come` is how many more operations are expected.
        """
        if not is_plain:
            is_long = self._turns > MAX_TURNS and max(self._turns, self._small) > FINE_OPERATIONS
            is_endless = self._turns > MAX_TURNS and to_come > 2 * FINE_OPERATIONS
            return is_endless or (is_long and self._small >= 0.9 * self.operations)
        if self._turns <= MAX_TURNS and self._pending < SEGMENT_OPERATIONS:
            return False
        average = self._elements // max(self.operations, 1)
        is_brief = average >= LARGE and self.operations * ELEMENTS_PER_OPERATION < average
        is_large = len(self._counts) < MAX_TURNS and (is_brief or average >= HUGE)
        return not is_large or self.operations + to_come > MAX_OPERATIONS

    def restart(self) -> None:
        self._pending = 0
        self._sites.clear()

    def is_place_to_cut(self, site: Site) -> bool:
        """Whether to end a segment at this turn.

        Cuts go in the outermost loop that repeats often enough.
        """
        self._sites.add(site)
        if self._pending < SEGMENT_OPERATIONS or self._is_scalar_code():
            return False
        if self._site is None or self._pending > 4 * SEGMENT_OPERATIONS:
            self._site = min(self._sites, key=lambda site: (len(site), [at for _, at in site]))
            self._sites = {site}
        return site == self._site

    def hopeless(self, segments: int, distinct: int) -> str | None:
        """Why compiling can't win, if that has become clear."""
        if self.operations - self._of_tensors < FREE_OPERATIONS:
            return None
        if self._is_scalar_code():
            return "it loops over single elements"
        if distinct > MAX_DISTINCT_SEGMENTS and 2 * distinct > segments:
            return "its shapes change at each step of a loop"
        spare = OPERATIONS_PER_ELEMENT * self._elements // self.operations
        wins = self.operations < FREE_OPERATIONS + spare
        return None if wins else "it is a long loop over small arrays"

    def _is_scalar_code(self) -> bool:
        return self._tiny > 0.9 * self.operations


def _work(value: UOp) -> Shape:
    """Roughly the elements that NumPy would touch to make a value."""
    inner = value
    while inner.op in (Op.RESHAPE, Op.CAST, Op.CHECK):
        inner = inner.src[0]
    if inner.op is Op.REDUCE or inner.op is Op.UPDATE:
        value = inner.src[inner.op is Op.UPDATE]
    return value.shape
