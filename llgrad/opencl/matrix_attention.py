"""Plans for attention on tensor cores."""

from collections.abc import Iterator
from typing import NamedTuple

from llgrad.ir.index import high
from llgrad.lower.attention import Attention
from llgrad.lower.contraction import in_halves
from llgrad.lower.gpu.copiers import Factor, as_boxes
from llgrad.lower.gpu.layouts import WARP
from llgrad.lower.gpu.matrix_attention import Streaming, add_attention_phase
from llgrad.lower.gpu.multipliers import FRAGMENT, WARPGROUP_ROWS, MatrixTiles, WarpgroupTiles
from llgrad.lower.gpu.pipeline import consumer_registers
from llgrad.lower.gpu.strips import WARP_BYTES, rounding
from llgrad.lower.kernel import points
from llgrad.lower.partials import Phases
from llgrad.opencl.factors import reading
from llgrad.opencl.hopper import LOCAL_BYTES, Hopper
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.target import Target
from llgrad.opencl.tensor_cores import TensorCores, has_tensor_cores
from llgrad.opencl.warpgroups import SPARE_BYTES

LEAST_SHARE = 2  # blocks of keys in a split: with fewer, joining the splits takes too long
OTHER_REGISTERS = 32  # that a consumer needs besides its scores, weights and sums
MOST_GROUPS = 1 << 30


class AttentionBlock(NamedTuple):
    queries: int  # 16 for each warp
    keys: int


# In order of preference. Larger blocks read less memory, and need more registers.
WARPGROUP_BLOCKS = [
    AttentionBlock(128, 128),
    AttentionBlock(192, 128),
    AttentionBlock(192, 64),
    AttentionBlock(128, 64),
    AttentionBlock(64, 128),
    AttentionBlock(64, 64),
]
WARP_BLOCKS = [AttentionBlock(64, 64), AttentionBlock(64, 32), AttentionBlock(64, 16)]
STAGES = ((3, 2), (2, 2), (2, 1), (1, 1))  # of keys and values, and of queries


def plan_matrix_attention(parts: Attention, target: Target, phases: Phases) -> bool:
    """Add the phases of attention on tensor cores, if that is possible.

    The weights are rounded to halves there, so the result must be rounded to halves too.
    """
    halves = in_halves(parts.left, parts.right, parts.value)
    rounded = rounding(parts.stores, parts.result)
    if not (has_tensor_cores(target) and halves and rounded and rounded.dtype == halves[0].dtype):
        return False
    parts = parts._replace(left=halves[0], right=halves[1], value=halves[2])
    plans = {f"{x.scores.rows}x{x.scores.columns}": x for x in _fitting(parts, target)}
    if not plans:
        return False
    queries, keys, units = high(parts.row.extent), high(parts.key.extent), target.compute_units

    def tasks(plan: Streaming) -> int:
        return points(parts.batch) * -(-queries // plan.scores.rows)

    # The first block that leaves no warpgroup idle, and keeps over half of the compute units busy.
    smallest = min(plans, key=lambda name: plans[name].scores.rows)
    roomy = [name for name, plan in plans.items() if 2 * tasks(plan) > units]
    filled = (name for name in roomy if plans[name].scores.rows < queries + WARPGROUP_ROWS)
    plan = plans[phases.choose("block", next(filled, smallest), plans)]
    splits = max(min(units // tasks(plan), keys // (LEAST_SHARE * plan.scores.columns)), 1)
    plan = plan._replace(
        splits=1 if parts.row_stores else phases.choose("splits", splits, [1, 2 * splits]),
        takes_turns=bool(phases.choose("turns", 1, [0])),
    )
    if (rest := add_attention_phase(parts, plan, phases)) is not None:
        plan_plain(rest, target, phases)
    return True


def _fitting(parts: Attention, target: Target) -> Iterator[Streaming]:
    """A plan for each block that the registers and the local memory can hold."""
    operands = (
        (parts.left, (parts.row,), (parts.depth,)),
        (parts.right, (parts.key,), (parts.depth,)),
        (parts.value, (parts.column,), (parts.key,)),
    )
    factors = [Factor(*operand, reading(*operand)) for operand in operands]
    readings = factors[0].reading, factors[1].reading, factors[2].reading
    depth, width = (-(-high(x.extent) // FRAGMENT) * FRAGMENT for x in (parts.depth, parts.column))
    for rows, keys in WARPGROUP_BLOCKS if target.has_warpgroups else WARP_BLOCKS:
        sizes = (parts.left.dtype, rows, keys, depth, FRAGMENT, keys)
        tiles, room, groups = MatrixTiles(*sizes, TensorCores()), target.local_bytes, MOST_GROUPS
        if target.has_warpgroups:  # a group fills its compute unit, so it is persistent
            tiles = WarpgroupTiles(*sizes, Hopper())
            room, groups = LOCAL_BYTES, target.compute_units
        plan = Streaming(tiles, readings, width, 1, 1, groups)
        panels = [
            by.panel_shape(lines, how.along_k)
            for by, lines, how in zip((tiles, tiles, plan.sums), (rows, keys, width), readings)
        ]
        held = keys // 2 + keys // 4 + width // 2  # registers for scores, weights and sums
        is_bulk = all(map(as_boxes, factors, panels))
        if held + OTHER_REGISTERS > consumer_registers(tiles.items, is_bulk):
            continue
        room -= SPARE_BYTES + tiles.items // WARP * WARP_BYTES
        query, key, value = (panel.length * tiles.dtype.itemsize for panel in panels)
        for stages, query_stages in STAGES:
            if query_stages * query + stages * (key + value) <= room:
                yield plan._replace(stages=stages, query_stages=query_stages)
                break
