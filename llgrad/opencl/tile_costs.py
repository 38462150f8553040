"""The tiles that a contraction can choose from, and a model of how long each takes.

The rates were fitted to timings of many shapes on an H100 and an H200. Only their ratios matter.
"""

from collections.abc import Iterable
from typing import NamedTuple

from llgrad.lower.gpu.pipeline import UNIT_REGISTERS
from llgrad.lower.gpu.tiled import Tiling
from llgrad.opencl.target import Target


class RegisterShape(NamedTuple):
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int
    lags: bool = False


class MatrixShape(NamedTuple):
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int


# Larger tiles read less memory for each product. Smaller ones make more work-groups, and are
# deeper and in more slices so that each group still has enough to do between two barriers.
REGISTER_SHAPES = [
    RegisterShape(64, 128, 16, 8, 8, 1),
    RegisterShape(64, 128, 8, 8, 8, 1),
    RegisterShape(64, 64, 16, 8, 8, 2),
    RegisterShape(32, 128, 16, 8, 8, 2),
    RegisterShape(128, 32, 16, 8, 8, 2),
    RegisterShape(64, 64, 16, 8, 4, 1),
    RegisterShape(32, 64, 32, 8, 4, 4),
    RegisterShape(64, 32, 32, 8, 4, 4),
    RegisterShape(32, 32, 32, 4, 4, 4),
    RegisterShape(32, 32, 16, 4, 4, 1),
    RegisterShape(16, 128, 16, 4, 4, 1),
    RegisterShape(128, 16, 16, 4, 4, 1),
    RegisterShape(16, 64, 32, 4, 4, 4),
    RegisterShape(64, 16, 32, 4, 4, 4),
    RegisterShape(16, 32, 64, 4, 4, 8),
    RegisterShape(32, 16, 64, 4, 4, 8),
    RegisterShape(16, 16, 64, 4, 4, 16),
]
# It fills one of NVIDIA's compute units, so no other group hides its epilogue or its waits.
LONG_SUM_SHAPE = RegisterShape(256, 128, 8, 16, 8, 1, lags=True)
MATRIX_SHAPES = [
    MatrixShape(128, 128, 64, 64, 64),
    MatrixShape(128, 128, 32, 64, 32),
    MatrixShape(64, 128, 32, 32, 64),
    MatrixShape(128, 64, 32, 32, 64),
    MatrixShape(64, 64, 64, 32, 32),
    MatrixShape(32, 64, 64, 16, 32),
    MatrixShape(64, 32, 64, 16, 32),
    MatrixShape(32, 32, 64, 16, 16),
    MatrixShape(16, 128, 64, 16, 32),
    MatrixShape(128, 16, 64, 32, 16),
]

OTHER_REGISTERS = 56  # that a work-item needs besides its sums


class Rates(NamedTuple):
    """The cost model's rates in nanoseconds, or how often a plan pays each."""

    # The work-groups on a compute unit take turns for these.
    product: float
    element: float  # of a panel
    load: float  # of one vector of a panel
    result: float  # for each slice
    # The groups that fit on a unit together wait for these at the same time.
    step: float
    group: float
    # A split sum pays these once.
    split: float
    partial_sum: float


REGISTER_RATES = Rates(0.0037, 0.04, 0.003, 0.03, 190, 330, 4000, 0.001)
MATRIX_RATES = Rates(0.00007, 0.031, 0.02, 0.03, 340, 800, 4000, 0.0015)


def usage(plan: Tiling, tiles: int, steps: int, sum_bytes: int, target: Target) -> Rates:
    """How often a plan pays each rate, for so many tiles with so many panels along k."""
    shape, splits = plan.multiplier, -(-steps // plan.span)
    results = shape.rows * shape.columns
    products, sums = results * shape.depth, results * shape.slices
    loads = shape.depth * (shape.rows / plan.left.lanes + shape.columns / plan.right.lanes)
    registers = sums * sum_bytes // 4 + shape.items * OTHER_REGISTERS
    groups = -(-tiles * splits // target.compute_units)
    rounds = -(-groups // max(UNIT_REGISTERS // registers, 1))
    return Rates(
        product=groups * plan.span * products,
        element=groups * plan.span * shape.depth * (shape.rows + shape.columns),
        load=groups * plan.span * loads,
        result=groups * sums,
        step=rounds * plan.span,
        group=rounds,
        split=splits > 1,
        partial_sum=(splits > 1) * splits * tiles * results,
    )


def nanoseconds(counts: Iterable[float], rates: Iterable[float]) -> float:
    return sum(count * rate for count, rate in zip(counts, rates))
