"""Plans for contractions on a GPU: which tile, how each factor is read, and how far k is split."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from llgrad.ir.dtype import FLOAT32, is_half
from llgrad.ir.graph import substitute
from llgrad.ir.index import ceil_div, high, low, new_range
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Chooser
from llgrad.lower.contraction import Contraction, find_contraction, in_halves
from llgrad.lower.gpu.copiers import Reading
from llgrad.lower.gpu.flat import count, vector_width
from llgrad.lower.gpu.multipliers import MatrixTiles, PanelMultiplier, RegisterTiles
from llgrad.lower.gpu.packing import is_windowed
from llgrad.lower.gpu.persistent import Persistence
from llgrad.lower.gpu.tiled import Tiling
from llgrad.lower.indexing import only_ranges
from llgrad.lower.kernel import axes_of, flat_index, fold, kernel, load, points, store, stores_of
from llgrad.lower.partials import Phases
from llgrad.lower.ranges import unused_numbers
from llgrad.opencl import warpgroups
from llgrad.opencl.factors import most_lanes, reading, sectors
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import TensorCores, has_tensor_cores
from llgrad.opencl.tile_costs import (
    LONG_SUM_SHAPE,
    MATRIX_RATES,
    MATRIX_SHAPES,
    REGISTER_RATES,
    REGISTER_SHAPES,
    nanoseconds,
    usage,
)

Plan = TypeVar("Plan", Tiling, Persistence)

LEAST_PRODUCTS = 1 << 14  # for each batch; fewer stay in the cache, so a plain plan is as quick
LEAST_FILL = 0.1  # if less of the best tile is useful, a plain plan is quicker
MOST_WORDS = 168  # of a work-item's sums and pending loads; with more, registers spill
TILES_ON_OFFER = 8  # to a tuner: the others are unlikely to repay their compile time
GROUPS_PER_UNIT = (1, 2, 3, 4, 6, 8)  # what splitting k may aim for
LONGEST_SUM = 1 << 16  # products in a row; a longer sum is split to keep its rounding error small
SHORT_SUM = 2048  # a sum is also split into parts this long, while that is cheap
PARTIAL_PART = 8  # cheap means partial sums of at most 1/PARTIAL_PART of the factors


class Problem(NamedTuple):
    """A contraction whose n runs along the result's memory, and how its memory is best reached."""

    parts: Contraction
    left: Reading
    right: Reading
    result_lanes: int


def plan_contraction(ast: UOp, target: Target, phases: Phases) -> bool:
    parts = find_contraction(ast)
    if parts is None or is_half(parts.fold.dtype) or not _is_rectangular(ast, parts):
        return False
    if points([*parts.m, *parts.n, *parts.k]) < LEAST_PRODUCTS:
        return False
    if has_tensor_cores(target) and (halves := in_halves(parts.left, parts.right)):
        parts = parts._replace(left=halves[0], right=halves[1])
    problem = _analyse(ast, parts)
    candidates = sorted(_candidates(problem, target), key=lambda candidate: candidate[0])
    if not candidates or _fill(problem.parts, candidates[0][1].multiplier) < LEAST_FILL:
        return False
    estimate = candidates[0][0]
    if not (
        target.has_warpgroups and _plan_warpgroups(ast, problem.parts, estimate, target, phases)
    ):
        plan = _choose([plan for _, plan in candidates], phases.choose)
        _add_phases(ast, problem.parts, plan, target, phases)
    return True


def _plan_warpgroups(
    ast: UOp, parts: Contraction, to_beat: float, target: Target, phases: Phases
) -> bool:
    # Try with throwaway phases first, so that a rejected plan leaves no workspace behind.
    trial = warpgroups.prepare(ast, parts, Phases(ast)) if is_half(parts.left.dtype) else None
    candidates = warpgroups.candidates(trial, target, LONGEST_SUM) if trial else ()
    timed = [(nanoseconds(counts, warpgroups.RATES), plan) for counts, plan in candidates]
    timed.sort(key=lambda candidate: candidate[0])
    if not timed or not phases.choose("warpgroups", int(timed[0][0] < to_beat), (0, 1)):
        return False
    prepared = warpgroups.prepare(ast, parts, phases)
    assert prepared is not None
    for copy in prepared.kernels:
        plan_plain(copy, target, phases)
    plan = _choose([plan for _, plan in timed], phases.choose)
    _add_phases(prepared.ast, prepared.parts, plan, target, phases)
    return True


def _add_phases(ast: UOp, parts: Contraction, plan: Plan, target: Target, phases: Phases) -> None:
    """Add a plan's phases. If it splits the sum, a second adds up the parts for the epilogue."""
    steps = ceil_div(count(parts.k), plan.multiplier.depth)
    if not 0 < plan.span < high(steps):
        return phases.phases.append(plan.phase(ast, parts, 0, phases))
    split: Size = new_range(ceil_div(steps, plan.span), next(unused_numbers(ast)))
    axes = [*only_ranges([split]), *axes_of(ast)]
    memory, index = phases.workspace(parts.fold.dtype, points(axes)), flat_index(axes)
    first = kernel(axes, [store(memory, index, parts.fold)])
    phases.phases.append(plan.phase(first, parts, split, phases))
    total = fold(Op.ADD, load(memory, index), axes[:1])
    plan_plain(substitute(ast, {parts.fold: total}), target, phases)


def _choose(plans: Sequence[Plan], choose: Chooser) -> Plan:
    """Choose among plans that are sorted by estimated time. The first is the default."""

    def name(tile: PanelMultiplier) -> str:
        return f"{tile.rows}x{tile.columns}x{tile.depth}/{tile.items}"

    tiles = list(dict.fromkeys(name(plan.multiplier) for plan in plans))
    tile = choose("tile", tiles[0], tiles[:TILES_ON_OFFER])
    plans = [plan for plan in plans if name(plan.multiplier) == tile]
    span = choose("span", plans[0].span, [plan.span for plan in plans])
    return next(plan for plan in plans if plan.span == span)


def _is_rectangular(ast: UOp, parts: Contraction) -> bool:
    """Whether no extent depends on another range, or can be 0."""
    return all(not x.ranges and low(x.extent) > 0 for x in (*axes_of(ast), *parts.k))


def _analyse(ast: UOp, parts: Contraction) -> Problem:
    stores = stores_of(ast)
    if sectors(stores, parts.m[-1]) < sectors(stores, parts.n[-1]):
        parts = parts.swapped()
    most = most_lanes(parts.fold.dtype)
    lanes = max(vector_width(statement, parts.n, most) for statement in stores)
    left, right = reading(parts.left, parts.m, parts.k), reading(parts.right, parts.n, parts.k)
    return Problem(parts, left, right, lanes)


def _candidates(problem: Problem, target: Target) -> Iterator[tuple[float, Tiling]]:
    """Every plan that fits the device, with its estimated time."""
    parts = problem.parts
    dtype, itemsize = parts.left.dtype, parts.fold.dtype.itemsize
    batch, m, n, k = map(points, (parts.batch, parts.m, parts.n, parts.k))
    multipliers: list[PanelMultiplier]
    if is_half(dtype):
        multipliers = [MatrixTiles(dtype, *shape, TensorCores()) for shape in MATRIX_SHAPES]
        rates = MATRIX_RATES
    else:
        is_long = k * problem.result_lanes >= SHORT_SUM  # an epilogue in vectors is shorter
        is_suited = is_long and target.has_inline_ptx and _is_cheap_to_read(problem)
        shapes = [LONG_SUM_SHAPE] * is_suited + REGISTER_SHAPES
        multipliers = [RegisterTiles(dtype, *shape) for shape in shapes]
        rates = REGISTER_RATES
    cheap = 0 if is_half(dtype) else k * (m + n) // (PARTIAL_PART * m * n)
    fewest = max(-(-k // LONGEST_SUM), min(k // SHORT_SUM, cheap))
    for multiplier in multipliers:
        if (plan := _fitted(problem, multiplier, target)) is None:
            continue
        tiles = batch * -(-m // multiplier.rows) * -(-n // multiplier.columns)
        steps = -(-k // multiplier.depth)
        wanted = [1, *[groups * target.compute_units // tiles for groups in GROUPS_PER_UNIT]]
        for splits in dict.fromkeys(max(x, fewest) for x in wanted):
            split = plan._replace(span=-(-steps // splits))
            yield nanoseconds(usage(split, tiles, steps, itemsize, target), rates), split


def _is_cheap_to_read(problem: Problem) -> bool:
    """Whether the factors are plain float32 matrices, and one is read in whole vectors."""
    parts, lanes = problem.parts, max(problem.left.lanes, problem.right.lanes)
    are_plain = all(x.op is Op.LOAD and not is_windowed(x) for x in (parts.left, parts.right))
    return are_plain and parts.left.dtype == FLOAT32 and lanes == most_lanes(FLOAT32)


def _fitted(problem: Problem, multiplier: PanelMultiplier, target: Target) -> Tiling | None:
    """The plan for a multiplier, if the device has room for it."""
    readings, loads = [], 0
    for wanted, lines in ((problem.left, multiplier.rows), (problem.right, multiplier.columns)):
        # Vectors are short enough that every work-item has one to copy.
        share = max(lines * multiplier.depth // multiplier.items, 1)
        readings.append(wanted._replace(lanes=min(wanted.lanes, share)))
        loads += share // readings[-1].lanes
    sums = multiplier.rows * multiplier.columns * multiplier.slices // multiplier.items
    words = (sums + loads) * max(problem.parts.fold.dtype.itemsize // 4, 1)
    if multiplier.items > target.max_items or words > MOST_WORDS:
        return None
    copies = multiplier.instructions if isinstance(multiplier, MatrixTiles) else None
    for stages in (2, 1):
        plan = Tiling(multiplier, readings[0], readings[1], problem.result_lanes, 0, stages, copies)
        if plan.local_bytes(problem.parts.fold.dtype) <= target.local_bytes:
            return plan
    return None


def _fill(parts: Contraction, multiplier: PanelMultiplier) -> float:
    """The useful fraction of a tile's products: below 1 if the contraction is smaller."""
    fill = 1.0
    for axes, side in zip(
        (parts.m, parts.n, parts.k), (multiplier.rows, multiplier.columns, multiplier.depth)
    ):
        fill *= min(points(axes) / side, 1)
    return fill
