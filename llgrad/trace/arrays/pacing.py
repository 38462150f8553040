"""Where to cut a long trace, and when tracing costs more than it can save."""

import sys
from types import FrameType
from typing import Any

from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp

# A loop is cut after this many operations, always at one place in the code, so that the pieces
# share a schedule. Longer pieces fuse more across iterations; shorter ones compile sooner.
SEGMENT_OPERATIONS = 96
# A loop whose pieces keep differing, as a triangular one's do, spends its time being scheduled.
MAX_DISTINCT_SEGMENTS = 32
# Tracing an operation takes as long as NumPy does for this many elements.
BREAK_EVEN_ELEMENTS = 60_000
# What running a segment, walking to a value and scheduling a kernel cost, in operations.
SEGMENT_COST, VALUE_COST, PLANNING_COST = 12, 0.3, 60
# This many operations are traced whatever their size. That takes some 20 ms.
FREE_OPERATIONS = 600
# A trace that can be replayed may be this much longer for each element of its average operation.
OPERATIONS_PER_ELEMENT = 100
FEW_ELEMENTS = 4
# What sorting one element costs, in elements of an operation: on one thread here, and in NumPy,
# whose unstable sorts are vectorized. And what NumPy spends on starting an operation.
SORT_COST, NUMPY_SORT_COST, NUMPY_ARGSORT_COST, NUMPY_CALL_COST = 80, 15, 45, 2500


class Pace:
    def __init__(self, outermost: FrameType) -> None:
        self.operations = self.elements = 0
        self._tiny = 0  # operations on few elements
        self._sorted = self._numpy_sorting = 0  # elements, and their cost in NumPy
        self._outermost = id(outermost)
        self._pending = 0  # operations since something was computed
        self._site: Any = None
        self._candidates: dict[Any, int] = {}  # how many cells were alive at each

    def count(self, elements: int) -> None:
        self.operations += 1
        self._pending += 1
        self.elements += elements
        self._tiny += elements <= FEW_ELEMENTS

    def count_sort(self, elements: int, gives_positions: bool) -> None:
        self._sorted += elements
        self._numpy_sorting += elements * (
            NUMPY_ARGSORT_COST if gives_positions else NUMPY_SORT_COST
        )

    def loses_by_sorting(self, threads: int) -> bool:
        """Whether the sorts alone take longer than the whole call would in NumPy."""
        return self._sorted * SORT_COST > threads * self._numpy_cost()

    def restart(self) -> None:
        self._pending = 0
        self._candidates.clear()

    def is_time_to_cut(self, live_cells: int) -> bool:
        if self._pending < SEGMENT_OPERATIONS or self._is_scalar_code():
            return False
        site = self._where()
        if site == self._site:
            return True
        if site in self._candidates and (
            self._site is None or self._pending > 4 * SEGMENT_OPERATIONS
        ):
            self._site = min(self._candidates, key=self._candidates.__getitem__)
            self._candidates.clear()
            return site == self._site  # type: ignore[no-any-return]
        self._candidates[site] = live_cells
        return False

    def hopeless(self, is_replayable: bool, segments: int, distinct: int) -> str | None:
        """Why compiling can't win, if that has become clear."""
        if self.operations < FREE_OPERATIONS:
            return None
        if self._is_scalar_code():
            return "it loops over single elements"
        if distinct > MAX_DISTINCT_SEGMENTS and 2 * distinct > segments:
            return "its shapes change at each step of a loop"
        if is_replayable:
            spare = OPERATIONS_PER_ELEMENT * self.elements // self.operations
            wins = self.operations < FREE_OPERATIONS + spare
        else:
            wins = self.pays_without_replay(segments)
        return None if wins else "it is a long loop over small arrays"

    def pays_without_replay(self, segments: int, values: int = 0, planned: int = 0) -> bool:
        return self.elements >= self._cost(segments, values, planned)

    def calls_to_repay(self, segments: int, values: int, planned: int) -> int:
        """How many calls in NumPy take as long as this trace did."""
        return self._cost(segments, values, planned) // max(self._numpy_cost(), 1)

    def _cost(self, segments: int, values: int, planned: int) -> int:
        cost = self.operations + SEGMENT_COST * segments + VALUE_COST * values
        return int(BREAK_EVEN_ELEMENTS * (cost + PLANNING_COST * planned))

    def _numpy_cost(self) -> int:
        return self._numpy_sorting + self.elements + NUMPY_CALL_COST * self.operations

    def _is_scalar_code(self) -> bool:
        return self._tiny > 0.9 * self.operations

    def _where(self) -> tuple[int, ...]:
        places: list[int] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame) != self._outermost:
            places += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        return tuple(places)


def work(value: UOp) -> int:
    """About how many elements NumPy would touch to make a value."""
    inner = value
    while inner.op in (Op.RESHAPE, Op.CAST, Op.CHECK):
        inner = inner.src[0]
    if inner.op is Op.REDUCE or inner.op is Op.UPDATE:
        value = inner.src[inner.op is Op.UPDATE]
    return numel(value.shape)  # type: ignore[return-value]
