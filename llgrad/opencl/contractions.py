"""Plans for contractions on a GPU: which tile, how each factor is read, and how far k is split."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import FLOAT32, DType, is_half
from llgrad.ir.index import Index, high, low, stride
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const
from llgrad.lower.choices import Chooser
from llgrad.lower.contraction import Contraction, find_contraction
from llgrad.lower.gpu.flat import WIDEST_ACCESS, vector_width
from llgrad.lower.gpu.multipliers import MatrixTiles, Multiplier, RegisterTiles
from llgrad.lower.gpu.tiled import Copier, Reading, Tiling, add_tiled_phase
from llgrad.lower.kernel import address, axes_of, find, level, points, stores_of
from llgrad.lower.partials import Phases
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import BackgroundCopies, TensorCores, has_tensor_cores
from llgrad.opencl.tile_costs import (
    MATRIX_RATES,
    MATRIX_SHAPES,
    REGISTER_RATES,
    REGISTER_SHAPES,
    nanoseconds,
    usage,
)

SECTOR_BYTES = 32  # that global memory delivers at a time
LEAST_PRODUCTS = 1 << 14  # for each batch; fewer stay in the cache, so a plain plan is as quick
LEAST_FILL = 0.1  # if less of the best tile is useful, a plain plan is quicker
MOST_WORDS = 168  # of a work-item's sums and pending loads; with more, registers spill
TILES_ON_OFFER = 8  # to a tuner: the others are unlikely to repay their compile time
GROUPS_PER_UNIT = (1, 2, 3, 4, 6, 8)  # what splitting k may aim for
LONGEST_SUM = 1 << 16  # products in a row; a longer sum is split to keep its rounding error small
SHORT_SUM = 2048  # or one this long, while that is cheap:
PARTIAL_PART = 8  # the partial sums are at most one part in this many of the factors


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
    if has_tensor_cores(target):
        parts = _in_halves(parts) or parts
    problem = _analyse(ast, parts)
    candidates = sorted(_candidates(problem, target), key=lambda candidate: candidate[0])
    if not candidates or _fill(problem.parts, candidates[0][1].multiplier) < LEAST_FILL:
        return False
    plan = _choose([plan for _, plan in candidates], phases.choose)
    if (rest := add_tiled_phase(ast, problem.parts, plan, phases)) is not None:
        plan_plain(rest, target, phases)
    return True


def _choose(plans: Sequence[Tiling], choose: Chooser) -> Tiling:
    """One of some plans, which come in the order of their estimates."""

    def name(tile: Multiplier) -> str:
        return f"{tile.rows}x{tile.columns}x{tile.depth}/{tile.items}"

    tiles = list(dict.fromkeys(name(plan.multiplier) for plan in plans))
    tile = choose("tile", tiles[0], tiles[:TILES_ON_OFFER])
    plans = [plan for plan in plans if name(plan.multiplier) == tile]
    span = choose("span", plans[0].span, [plan.span for plan in plans])
    return next(plan for plan in plans if plan.span == span)


def _is_rectangular(ast: UOp, parts: Contraction) -> bool:
    """Whether no extent depends on another range, or can be 0."""
    return all(not x.ranges and low(x.extent) > 0 for x in (*axes_of(ast), *parts.k))


def _in_halves(parts: Contraction) -> Contraction | None:
    """The contraction with its factors as halves, if they were only widened from those."""
    left, right = _narrowed(parts.left), _narrowed(parts.right)
    if left is None or right is None or left.dtype != right.dtype:
        return None
    return parts._replace(left=left, right=right)


def _narrowed(value: UOp) -> UOp | None:
    mask = None
    if value.op is Op.WHERE and value.src[2] is const(0, value.dtype):
        mask, value, _ = value.src
    if value.op is not Op.CAST or value.dtype != FLOAT32 or not is_half(value.src[0].dtype):
        return None
    return value.src[0] if mask is None else mask.where(value.src[0], 0)


def _analyse(ast: UOp, parts: Contraction) -> Problem:
    stores = stores_of(ast)
    if _sectors(stores, parts.m[-1]) < _sectors(stores, parts.n[-1]):
        parts = parts.swapped()
    most = _most_lanes(parts.fold.dtype)
    lanes = max(vector_width(statement, parts.n, most) for statement in stores)
    left, right = _reading(parts.left, parts.m, parts.k), _reading(parts.right, parts.n, parts.k)
    return Problem(parts, left, right, lanes)


def _reading(factor: UOp, lines: Sequence[Index], k: Sequence[Index]) -> Reading:
    loads = find(Op.LOAD, level(factor))
    along_k = _sectors(loads, k[-1]) < _sectors(loads, lines[-1])
    axes, most = k if along_k else lines, _most_lanes(factor.dtype)
    return Reading(along_k, max([vector_width(x, axes, most) for x in loads], default=1))


def _most_lanes(dtype: DType) -> int:
    return WIDEST_ACCESS // max(dtype.itemsize, 2)  # no panel is narrower than this


def _sectors(accesses: Sequence[UOp], axis: Index) -> float:
    """How many are touched for each point, when neighbouring work-items go along a range."""
    sectors = 0.0
    for access in accesses:
        step = stride(address(access), axis)
        gap = abs(step) * access.src[0].dtype.itemsize if isinstance(step, int) else SECTOR_BYTES
        sectors += min(max(gap / SECTOR_BYTES, 1 / high(axis.extent)), 1) if gap else 0
    return sectors


def _candidates(problem: Problem, target: Target) -> Iterator[tuple[float, Tiling]]:
    """Every plan that fits the device, with its estimated time."""
    parts = problem.parts
    dtype, itemsize = parts.left.dtype, parts.fold.dtype.itemsize
    multipliers: list[Multiplier]
    if is_half(dtype):
        multipliers = [MatrixTiles(dtype, *shape, TensorCores(dtype)) for shape in MATRIX_SHAPES]
        rates, copier = MATRIX_RATES, BackgroundCopies()
    else:
        multipliers = [RegisterTiles(dtype, *shape) for shape in REGISTER_SHAPES]
        rates, copier = REGISTER_RATES, None
    batch, m, n, k = map(points, (parts.batch, parts.m, parts.n, parts.k))
    cheap = 0 if is_half(dtype) else k * (m + n) // (PARTIAL_PART * m * n)
    fewest = max(-(-k // LONGEST_SUM), min(k // SHORT_SUM, cheap))
    for multiplier in multipliers:
        if (plan := _fitted(problem, multiplier, copier, target)) is None:
            continue
        tiles = batch * -(-m // multiplier.rows) * -(-n // multiplier.columns)
        steps = -(-k // multiplier.depth)
        wanted = [1, *[groups * target.compute_units // tiles for groups in GROUPS_PER_UNIT]]
        for splits in dict.fromkeys(max(x, fewest) for x in wanted):
            split = plan._replace(span=-(-steps // splits))
            yield nanoseconds(usage(split, tiles, steps, itemsize, target), rates), split


def _fitted(
    problem: Problem, multiplier: Multiplier, copier: Copier | None, target: Target
) -> Tiling | None:
    """The plan for a multiplier, if the device has room for it."""
    readings, loads = [], 0
    for reading, lines in ((problem.left, multiplier.rows), (problem.right, multiplier.columns)):
        # Vectors are short enough that every work-item has one to copy.
        share = max(lines * multiplier.depth // multiplier.items, 1)
        readings.append(reading._replace(lanes=min(reading.lanes, share)))
        loads += share // readings[-1].lanes
    sums = multiplier.rows * multiplier.columns * multiplier.slices // multiplier.items
    words = (sums + loads) * max(problem.parts.fold.dtype.itemsize // 4, 1)
    if multiplier.items > target.max_items or words > MOST_WORDS:
        return None
    for stages in (2, 1):
        plan = Tiling(multiplier, readings[0], readings[1], problem.result_lanes, 0, stages, copier)
        if plan.local_bytes(problem.parts.fold.dtype) <= target.local_bytes:
            return plan
    return None


def _fill(parts: Contraction, multiplier: Multiplier) -> float:
    """The part of a tile's products that is useful, where the contraction is smaller than one."""
    fill = 1.0
    for axes, side in zip(
        (parts.m, parts.n, parts.k), (multiplier.rows, multiplier.columns, multiplier.depth)
    ):
        fill *= min(points(axes) / side, 1)
    return fill
