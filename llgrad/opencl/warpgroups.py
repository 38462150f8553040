"""Plans for contractions of halves on Hopper: what is packed first, the tile, and its time.

The rates were estimated from timings of a dozen shapes on an H100.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from llgrad.ir.graph import substitute
from llgrad.ir.ops import TRANSCENDENTAL, Op
from llgrad.ir.uop import UOp
from llgrad.lower.contraction import Contraction
from llgrad.lower.gpu import packing
from llgrad.lower.gpu.copiers import Factor, as_boxes
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW, WARP, PanelShape
from llgrad.lower.gpu.multipliers import WARPGROUP, WarpgroupTiles
from llgrad.lower.gpu.persistent import Persistence
from llgrad.lower.gpu.pipeline import consumer_registers
from llgrad.lower.gpu.strips import WARP_BYTES
from llgrad.lower.kernel import axes_of, level, points, stores_of
from llgrad.lower.partials import Phases
from llgrad.opencl.factors import reading
from llgrad.opencl.hopper import LOCAL_BYTES, Hopper
from llgrad.opencl.target import Target

DEPTH = SWIZZLED_ROW
MOST_STAGES = 6  # more hide no more latency
SPARE_BYTES = 2 << 10  # of local memory, for signals, tensor maps and alignment
OTHER_REGISTERS = 40  # that a consumer needs besides its sums
MOST_REUSE = 256  # lines of the other factor, up to which a computed one is evaluated in the kernel
MOST_COMPUTED_LINES = 128  # of its panel: more would not fit the producers' registers
MOST_SPLIT_ROUNDS = 4  # of tiles for each compute unit, that splitting k may make
SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 22, 33, 44, 66, 132)


class Shape(NamedTuple):
    rows: int
    columns: int
    warpgroups: int  # in a team
    teams: int


# One team has the larger tiles, which read less memory. Two hide each other's epilogues.
SHAPES = [
    Shape(128, 256, 2, 1),
    Shape(256, 128, 2, 1),
    Shape(256, 192, 2, 1),
    Shape(128, 192, 2, 1),
    Shape(128, 128, 2, 1),
    Shape(128, 64, 2, 1),
    Shape(128, 192, 1, 2),
    Shape(128, 128, 1, 2),
    Shape(64, 256, 1, 2),
    Shape(64, 128, 1, 2),
    Shape(128, 64, 1, 2),
    Shape(64, 64, 1, 2),
]


class Prepared(NamedTuple):
    """A contraction, after the kernels that pack its factors."""

    kernels: list[UOp]
    ast: UOp
    parts: Contraction


def prepare(ast: UOp, parts: Contraction, phases: Phases) -> Prepared | None:
    """Pack the factors that need it. None if one would take too much memory that way."""
    windowed = [x for x in (parts.left, parts.right) if packing.is_windowed(x)]
    channels = None
    if windowed and not _is_copyable(windowed[0], parts):
        if (channels := packing.channel_axis(windowed[0], parts.k)) is None:
            return None
        k = [*[axis for axis in parts.k if axis is not channels], channels]
        reordered = parts.fold.replace((parts.fold.src[0], *k))
        ast, parts = substitute(ast, {parts.fold: reordered}), parts._replace(fold=reordered)
    kernels, values = [], []
    for side in (parts, parts.swapped()):
        value, how = side.left, reading(side.left, side.m, side.k)
        if _is_copyable(value, parts) or (how.lanes == CHUNK and points(side.n) <= MOST_REUSE):
            values.append(value)
            continue
        if channels is not None and packing.channel_axis(value, [channels]) is not None:
            packed = packing.channels_last(value, channels, phases)
        elif value in windowed:
            return None
        else:
            along_k = how.along_k or channels is not None
            outer, inner = (side.m, side.k) if along_k else (side.k, side.m)
            packed = packing.pack(value, [*side.batch, *outer], inner, phases)
        kernels.append(packed.kernel)
        values.append(packed.value)
    return Prepared(kernels, ast, parts._replace(left=values[0], right=values[1]))


def _is_copyable(value: UOp, parts: Contraction) -> bool:
    """Whether a factor's panels can be copied in the background, in whole vectors."""
    factor = _factor(value, parts)
    shape = _tiles(parts, SHAPES[-1]).panel_shape(DEPTH, factor.reading.along_k)
    return value.op is Op.LOAD and (factor.reading.lanes == CHUNK or bool(as_boxes(factor, shape)))


def _factor(value: UOp, parts: Contraction) -> Factor:
    lines = parts.m if value is parts.left else parts.n
    return Factor(value, lines, parts.k, reading(value, lines, parts.k))


def _tiles(parts: Contraction, shape: Shape) -> WarpgroupTiles:
    rows, columns, warpgroups, _ = shape
    warp_rows = rows * WARP // (warpgroups * WARPGROUP)
    return WarpgroupTiles(parts.left.dtype, rows, columns, DEPTH, warp_rows, columns, Hopper())


class WarpgroupRates(NamedTuple):
    """The cost model's rates in nanoseconds, or how often a plan pays each."""

    launch: float
    product: float
    element: float  # of a panel
    vector: float  # of a panel that work-items copy
    step: float
    tile: float
    result: float  # that no other team hides
    phase: float  # that packs a factor, or adds up a split sum
    packed: float  # element
    partial_sum: float


RATES = WarpgroupRates(4500, 0.00022, 0.0105, 0.12, 0, 100, 0.035, 3000, 0.0015, 0.001)
COMPUTED_COST = 4  # vectors that go in the background, for one that passes through registers
FUNCTION_COST = 3  # plain results, for each transcendental function in the epilogue


def candidates(
    prepared: Prepared, target: Target, longest: int
) -> Iterator[tuple[WarpgroupRates, Persistence]]:
    """Every plan that fits, and how often it pays each rate. No sum has over `longest` products."""
    kernels, ast, parts = prepared
    left, right = (_factor(value, parts) for value in (parts.left, parts.right))
    batch, m, n, k = map(points, (parts.batch, parts.m, parts.n, parts.k))
    steps, units = -(-k // DEPTH), target.compute_units
    functions = sum(node.op in TRANSCENDENTAL for node in level(*stores_of(ast)))
    for shape in SHAPES:
        tiles, results = _tiles(parts, shape), shape.rows * shape.columns
        sides = (left, shape.rows), (right, shape.columns)
        panels = [tiles.panel_shape(lines, factor.reading.along_k) for factor, lines in sides]
        vectors, consumers = sum(map(_vectors, (left, right), panels)), shape.teams * tiles.items
        registers = consumer_registers(consumers, is_bulk=not vectors)
        if vectors == math.inf or results // tiles.items + OTHER_REGISTERS > registers:
            continue
        elements = sum(panel.length for panel in panels)
        room = LOCAL_BYTES - SPARE_BYTES - consumers // WARP * WARP_BYTES
        stages = min(room // (elements * tiles.dtype.itemsize), MOST_STAGES)
        count = batch * -(-m // shape.rows) * -(-n // shape.columns)
        wanted = [x for x in SPLITS if x == 1 or x * count <= MOST_SPLIT_ROUNDS * units]
        for span in dict.fromkeys(-(-steps // max(x, -(-k // longest))) for x in wanted):
            splits = -(-steps // span)
            rounds = -(-count * splits // units)
            exposed = results * (rounds if shape.teams == 1 else 2)
            usage = WarpgroupRates(
                launch=1,
                product=rounds * span * DEPTH * results,
                element=rounds * span * elements,
                vector=rounds * span * vectors,
                step=rounds * span,
                tile=rounds,
                result=exposed * (1 + FUNCTION_COST * functions),
                phase=len(kernels) + (splits > 1),
                packed=sum(points(axes_of(copy)) for copy in kernels),
                partial_sum=(splits > 1) * splits * batch * m * n,
            )
            readings = left.reading, right.reading
            yield usage, Persistence(tiles, *readings, shape.teams, stages, units, span)


def _vectors(factor: Factor, panel: PanelShape) -> float:
    """The producers' cost of a panel in vectors: 0 for a bulk copy, inf if it is impossible."""
    if as_boxes(factor, panel):
        return 0
    is_load = factor.value.op is Op.LOAD
    if factor.reading.lanes < CHUNK or not (is_load or panel.lines <= MOST_COMPUTED_LINES):
        return math.inf
    return panel.length // CHUNK * (1 if is_load else COMPUTED_COST)
