"""Plans for kernels whose points depend on their order: sorts, scans and scatters."""

from llgrad.ir.dtype import COMPLEX64, FLOAT32
from llgrad.ir.index import high, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.scatters import is_long_scatter_sum
from llgrad.lower.gpu import radix
from llgrad.lower.gpu.scan import (
    Scanning,
    accumulate_in,
    find_prefix,
    group_scan,
    scanned_axis,
    split_scan,
)
from llgrad.lower.gpu.scatter import Scatter, Scattering
from llgrad.lower.kernel import WIDER, address, axes_of, points, serial_axes, stores_of
from llgrad.lower.loops.sort import BANKS, Sorting, add_sort, find_rank, record_words
from llgrad.lower.loops.vectors import power_of_two_above
from llgrad.lower.partials import Phases
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.points import SUM_BLOCK, plan_points
from llgrad.opencl.target import Target

ITEMS = 256
ENOUGH_ITEMS = 1 << 16  # to keep a GPU busy; with fewer, more parallelism is worth more work

SORT_SEGMENT = 8  # longer searches less often, and leaves fewer work-items to do it
RADIX_RUNS = (15, 11, 7)  # records for each work-item: more make longer runs of each digit
LEAST_RADIX = 1 << 17  # records: with fewer, a radix sort's many phases take longer than merges

SCAN_RUN = 7  # longer needs fewer barriers for each point, and more local memory
SHORT_SCAN = 32  # points that one work-item may as well scan alone
ENOUGH_ROWS = 256  # work-groups; a scan of fewer long rows reads them twice, to make more
LONG_SCAN = 8  # steps of a work-group that take as long as two more phases

SCATTER_CHUNK = 16  # longer needs fewer phases, and makes each wait longer for memory
SHORT_SCATTER = 128  # updates in a row that take as long as a sort


def plan_sort(ast: UOp, target: Target, phases: Phases) -> bool:
    if (rank := find_rank(ast)) is None:
        return False
    if _plan_radix_sort(ast, rank, target, phases):
        return True
    record = sum(word.itemsize for word in record_words(rank))
    room = target.local_bytes // (2 * record) * BANKS // (BANKS + 1)
    block = min(ITEMS * SORT_SEGMENT, 1 << (room.bit_length() - 1))
    items = min(block // SORT_SEGMENT, target.max_items)
    add_sort(ast, rank, Sorting(block, block, SORT_SEGMENT, items=items), phases)
    return True


def _plan_radix_sort(ast: UOp, rank: UOp, target: Target, phases: Phases) -> bool:
    key, length = rank.src[0].dtype, high(scanned_axis(rank).extent)
    runs = [run for run in RADIX_RUNS if radix.local_bytes(key, run) <= target.local_bytes]
    if not runs or target.max_items < radix.DIGITS or not ITEMS * SORT_SEGMENT < length < 1 << 31:
        return False
    merges = ((length - 1) // (ITEMS * SORT_SEGMENT)).bit_length()
    is_quicker = merges >= key.itemsize and points(axes_of(ast)) >= LEAST_RADIX
    if run := phases.choose("radix_run", runs[0] if is_quicker else 0, [0, *runs]):
        radix.RadixSort(ast, rank, run, phases).add_phases(lambda x: plan_scan(x, target, phases))
    return run > 0


def plan_scan(ast: UOp, target: Target, phases: Phases) -> bool:
    if (prefix := find_prefix(ast)) is None:
        return False
    if prefix.arg is Op.ADD and prefix.dtype in (FLOAT32, COMPLEX64) and target.has_float64:
        return plan_scan(accumulate_in(ast, prefix, WIDER[prefix.dtype]), target, phases)
    axis = scanned_axis(prefix)
    length = high(axis.extent)
    rows = points(axes_of(ast)) // length
    step = stride(address(stores_of(ast)[0]), axis)
    # A running sum that has no wider type to be kept in must be short.
    longest = 2 * SUM_BLOCK if prefix.arg is Op.ADD and prefix.dtype == FLOAT32 else length
    if length <= SHORT_SCAN:
        return plan_points(ast, target, phases)
    if step is not None and high(step) >= target.subgroup:  # neighbouring rows are contiguous
        is_busy = rows >= ENOUGH_ITEMS and length <= longest
        if is_busy or length <= LONG_SCAN * SHORT_SCAN or axis.ranges:
            return plan_points(ast, target, phases)
        size = min(max(length * rows // ENOUGH_ITEMS // 2, SHORT_SCAN), longest)
    else:
        items = power_of_two_above(-(-length // SCAN_RUN))
        items = min(max(items, target.subgroup), ITEMS, target.max_items)
        plan = Scanning(items, min(-(-length // items) | 1, SCAN_RUN))
        steps = -(-length // (items * plan.run))
        if (rows >= ENOUGH_ROWS and steps <= longest) or steps <= LONG_SCAN or axis.ranges:
            phases.phases.append(group_scan(ast, prefix, plan))
            return True
        size = min(-(-steps * rows // (16 * ENOUGH_ROWS)), longest) * items * plan.run
    totals, *scans = split_scan(ast, prefix, size, phases)
    plan_plain(totals, target, phases)
    return all(plan_scan(scan, target, phases) for scan in scans)


def plan_scatter(ast: UOp, target: Target, phases: Phases) -> bool:
    length = points(serial_axes(ast))
    is_busy = points(axes_of(ast)) // length >= ENOUGH_ITEMS
    if length <= SHORT_SCATTER or (is_busy and not is_long_scatter_sum(ast)):
        return False
    scatter = Scatter(ast, phases)
    plan_sort(scatter.sorting, target, phases)
    scatter.add_updates(Scattering(SCATTER_CHUNK, min(ITEMS, target.max_items)))
    return True
