"""Rows of a few elements, such as points or pixels, joined so that they fill whole vectors."""

import math

from llgrad.ir.index import Index, as_index, new_range, stride
from llgrad.ir.ops import Op
from llgrad.llvm.nests import MAX_UNROLL, NestPlanner
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import address, find
from llgrad.lower.ranges import Replacement, replace_ranges, unused_numbers

FEWEST_ROWS = 4096  # with fewer, a second phase costs more than the lanes save
LARGEST_BODY = 400  # instructions, once unrolled: larger takes longer to compile

_BROADCASTS = ((0, 0), (0, 1), (1, 0))  # strides along the rows and the columns


def join_short_rows(planner: NestPlanner) -> list[NestPlanner]:
    """A kernel whose last range covers several rows, and one for any rows left. Or else none."""
    if len(planner.axes) < 2 or planner.parallel != list(planner.axes):
        return []
    (rows, columns), lanes = planner.axes[-2:], planner.lanes
    count, width = rows.extent, columns.extent
    if not (isinstance(count, int) and isinstance(width, int)) or count < FEWEST_ROWS:
        return []
    vectors = width // math.gcd(width, lanes)
    vectors *= max(MAX_UNROLL // vectors, 1)
    too_large = vectors * planner.code_size(planner.top, columns) > LARGEST_BODY
    if width % lanes == 0 or width > 3 * lanes or too_large or not _is_regular(planner, width):
        return []
    numbers, together = unused_numbers(planner.ast), vectors * lanes // width
    group, place, rest = (
        new_range(extent, next(numbers))
        for extent in (count // together, together * width, count % together or 1)
    )
    joined = {
        rows: Replacement(group * together + place // width, (as_index(group),)),
        columns: Replacement(place % width, (as_index(place),)),
    }
    left = {rows: Replacement(count - count % together + rest, only_ranges([rest]))}
    parts = [NestPlanner(replace_ranges(planner.ast, joined), planner.target, as_index(place))]
    if count % together:
        parts.append(NestPlanner(replace_ranges(planner.ast, left), planner.target))
    return parts


def _is_regular(planner: NestPlanner, width: int) -> bool:
    """Whether each access is to whole rows, to one row for all, or to one element for each."""
    pair: list[Index] = list(planner.axes[-2:])
    for node in planner.nodes:
        if node.op in (Op.LOAD, Op.STORE):
            steps = tuple([stride(address(node), axis) for axis in pair])
            if steps != (width, 1) and (node.op is Op.STORE or steps not in _BROADCASTS):
                return False
    irregular = [*find(Op.RANGE_REDUCE, planner.nodes), *find(Op.NONNEGATIVE, planner.nodes)]
    return all(node.ranges.isdisjoint(pair) for node in irregular)
