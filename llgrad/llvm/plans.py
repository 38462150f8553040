"""From a kernel to the phases of a program, on a CPU."""

from functools import partial

from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, high
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.llvm.attention import attention_gradient_phase, attention_phase
from llgrad.llvm.contractions import CostEstimate, plan_contraction
from llgrad.llvm.fourier import plan_fourier
from llgrad.llvm.nests import LONGEST_SUM, NestPlanner, plan_copy
from llgrad.llvm.short_rows import join_short_rows
from llgrad.llvm.target import PARALLEL_ROWS, CPUTarget
from llgrad.llvm.traffic import plan_traffic, touched_bytes
from llgrad.llvm.winograd import plan_winograd
from llgrad.lower.attention import find_attention
from llgrad.lower.attention_gradient import find_attention_gradient
from llgrad.lower.choices import Choices, Chooser, around
from llgrad.lower.contraction import find_contraction
from llgrad.lower.cpu.fourier import fourier_phase
from llgrad.lower.cpu.lines import RowTarget
from llgrad.lower.cpu.masks import add_mask_reduction, find_mask
from llgrad.lower.cpu.packed import Packing, add_packed
from llgrad.lower.cpu.paired import Pairing, paired_phase
from llgrad.lower.cpu.search import add_bisection, add_positions
from llgrad.lower.cpu.selection import add_selection
from llgrad.lower.cpu.sort import Rows, add_network, add_sort, find_sort, is_short
from llgrad.lower.cpu.winograd import add_winograd, find_convolution
from llgrad.lower.fourier import find_fourier
from llgrad.lower.kernel import axes_of, find, kernel, level, points, stores_of
from llgrad.lower.loops.nest import run_nest, start_phase
from llgrad.lower.loops.tile import Stepping
from llgrad.lower.partials import Phases, peel, precompute, split_fold, split_long_sums, splittable
from llgrad.lower.ranges import (
    Blocks,
    block,
    merge_ranges,
    replace_ranges,
    replaced_axes,
    split,
    unused_numbers,
)

# Whatever decides the order of a sum is the same for any number of threads.

TASK_COST = 1 << 15  # instructions: smaller tasks balance better, and cost more to hand out
BYTE_COST = 1 / 16  # instructions that could have run while a byte came from an outer cache
SHARED_BYTE_COST = 1 / 2  # or from another core's, where an earlier phase has left it
MAX_TASKS = 256
SUM_BLOCK = 2048  # points
FEWEST_BLOCKS = 4  # into which a contraction's sum is cut, if at all
STREAMED_BYTES = 8 << 20  # reading so much hides the launch of a second phase
DEPTH_PER_ROW = 32  # in a block of such a product, whose partial sums are then small beside it
SHORTEST_RUN = 8192  # bytes of each of that matrix's rows for one task
STRIP_ROWS = 4  # read side by side to sum columns: as many streams as a prefetcher follows
COLUMN_BLOCKS = 16
SHORTEST_STRIP = 16384  # bytes of each row for one task
SQUARE = 1024  # a transpose works on blocks this many bytes on a side


def build_program(ast: UOp, target: CPUTarget, choices: Choices | None = None) -> UOp:
    phases = Phases(ast, choices)
    processor = RowTarget(target.vector_bytes, target.vector_registers, target.threads)
    nodes = toposort(ast)
    folds = {node.arg: node for node in find(Op.RANGE_REDUCE, nodes)}
    if (sort := find_sort(nodes)) is not None:
        add = add_network if is_short(sort) else add_selection if Op.RANKED in folds else add_sort
        add(Rows(merge_ranges(ast), processor, phases))
    elif Op.NTH in folds:
        add_positions(ast, folds[Op.NTH], processor, phases)
    elif Op.BISECT in folds:
        add_bisection(ast, folds[Op.BISECT], processor, phases)
    elif mask := find_mask(ast, nodes):
        add_mask_reduction(ast, *mask, processor, phases)
    elif line := find_fourier(ast):
        phases.phases.append(fourier_phase(line, plan_fourier(line, target, phases.choose)))
    elif parts := find_attention(ast):
        phases.phases.append(attention_phase(parts, target, phases.choose))
    elif gradient := find_attention_gradient(ast):
        for following in attention_gradient_phase(gradient, target, phases):
            _add_phases(following, target, phases, may_split=False)
    elif stores_of(ast):
        _add_phases(ast, target, phases, may_split=True)
    return phases.program()


def _add_phases(ast: UOp, target: CPUTarget, phases: Phases, may_split: bool) -> None:
    planner = NestPlanner(ast, target)
    contraction = find_contraction(ast)
    packed, copy_planner = None, partial(plan_copy, target=target)
    convolution = contraction and find_convolution(contraction)
    if convolution and (tiling := plan_winograd(convolution, target, phases.choose)):
        return add_winograd(ast, convolution, tiling, copy_planner, phases)
    if contraction and planner.cost >= TASK_COST // 16:
        packed = plan_contraction(ast, contraction, target, planner.cost, phases.choose)
        batch, m, n = contraction.batch, contraction.m, contraction.n
        if packed is None and planner.vector is None and points(m) < points(n):
            # Dot products: the larger factor is read once, and the smaller stays in a cache.
            ast = kernel((*batch, *n, *m), stores_of(ast))
            planner = NestPlanner(ast, target)
    if packed is not None and packed.stored:
        first, second = precompute(ast, *packed.stored, phases)
        _add_phases(first, target, phases, may_split=False)
        return _add_phases(second, target, phases, may_split)
    if packed is None and planner.cost > TASK_COST and (found := planner.badly_laid_out()):
        load, vector = found
        layout = sorted(
            load.ranges, key=lambda axis: (axis is vector, len(axis.ranges), axis.order)
        )
        first, second = precompute(ast, load, layout, phases)
        _add_phases(first, target, phases, may_split=False)
        return _add_phases(second, target, phases, may_split)
    folds = splittable(ast) if may_split else []
    for node in folds:
        if cut := _cut(planner, node, packed, phases.choose):
            if not cut[1] and packed is None:
                ast, node = peel(ast, node, cut[0])
            first, second = split_fold(ast, node, cut[0], phases, cut[1])
            _add_phases(first, target, phases, may_split=False)
            return _add_phases(second, target, phases, may_split=len(folds) > 1)
    if packed is not None:
        parts, plan, _ = packed
        if isinstance(plan, Pairing):
            phases.phases.append(paired_phase(ast, parts, plan, copy_planner))
        else:
            add_packed(ast, parts, plan, copy_planner, phases)
    elif joined := join_short_rows(planner):
        for part in joined:
            phases.phases.append(_nest_phase(part, phases.choose, BYTE_COST))
    else:
        blocked = split_long_sums(ast, SUM_BLOCK)
        planner = planner if blocked is ast else NestPlanner(blocked, target)
        byte_cost = SHARED_BYTE_COST if phases.phases else BYTE_COST
        phases.phases.append(_nest_phase(planner, phases.choose, byte_cost))


def _cut(
    planner: NestPlanner, node: UOp, packed: CostEstimate | None, choose: Chooser
) -> tuple[int, int] | None:
    """(points in a block, rows in a strip), if a reduction should run in two phases."""
    length, results = points(axes_of(node)), points(planner.axes)
    vector, target = planner.vector, planner.target
    if packed is not None:
        # The partial sums must cost little beside the products.
        blocks = min(length // SUM_BLOCK, PARALLEL_ROWS * 64 * 64 // results)
        if blocks < FEWEST_BLOCKS and (streamed := _streamed_blocks(packed)) >= FEWEST_BLOCKS:
            blocks = choose("sum_blocks", streamed, [1])
        return (-(-length // blocks), 0) if blocks >= FEWEST_BLOCKS else None
    if _task_count(planner) < 2 or length <= MAX_TASKS:
        return None
    if vector is not None and vector is planner.axes[-1] and _reads_columns(node, vector, target):
        blocks = min(max(COLUMN_BLOCKS * high(vector.extent) // results, 1), length // 64)
        blocks = choose("sum_blocks", blocks, around(blocks, most=length // 64))
        rows = choose("strip_rows", STRIP_ROWS, (2, 4, 8, 16))
        return min(-(-length // blocks), LONGEST_SUM * rows), rows
    tile = planner.lanes * planner.steps()[vector].unroll if vector else 1
    if results >= PARALLEL_ROWS * tile:
        return None
    blocks = min(_task_count(planner), length // 16)
    size = -(-length // blocks)
    return size - size % SUM_BLOCK or size, 0


def _streamed_blocks(packed: CostEstimate) -> int:
    """The blocks of a large matrix that meets few rows, from which each thread reads long runs."""
    parts, plan, _ = packed
    depth, row_bytes = points(parts.k), points(parts.n) * parts.fold.dtype.itemsize
    is_large = depth * row_bytes >= STREAMED_BYTES and not parts.batch
    if not (is_large and isinstance(plan, Packing) and plan.in_place):
        return 1
    wanted = COLUMN_BLOCKS * SHORTEST_RUN // max(row_bytes, SHORTEST_RUN)
    return min(wanted, depth // (DEPTH_PER_ROW * points(parts.m)))


def _task_count(planner: NestPlanner, byte_cost: float = BYTE_COST) -> int:
    cost = planner.cost + sum(touched_bytes(planner.nodes).values()) * byte_cost
    return min(int(cost // TASK_COST), MAX_TASKS)


def _reads_columns(node: UOp, vector: Index, target: CPUTarget) -> bool:
    """Whether a reduction goes down the columns of a matrix that is too wide and large to do so."""
    return any(
        vector in x.ranges
        and not x.ranges.isdisjoint(axes_of(node))
        and high(vector.extent) * x.dtype.itemsize > 4 * target.cache_line
        and points([vector, *axes_of(node)]) * x.dtype.itemsize > target.l2_bytes // 2
        for x in find(Op.LOAD, level(node.src[0]))
    )


def _nest_phase(planner: NestPlanner, choose: Chooser, byte_cost: float) -> UOp:
    planner.choose = choose
    steps, order = planner.steps(), planner.order()
    outer, _, changes = _tasks(planner, steps, _task_count(planner, byte_cost))
    ast = replace_ranges(planner.ast, changes)
    within = {axis: [x for x in replaced_axes(axis, changes) if x not in outer] for axis in order}
    order = [new for axis in order for new in within[axis]]
    plan = planner.plan({new: step for axis, step in steps.items() for new in within[axis]}, ast)
    plan_traffic(ast, order, plan, planner.target, choose)
    tile, tasks = start_phase(ast, outer, plan)
    run_nest(tile, order, stores_of(ast))
    return tile.builder.phase(tasks)


def _tasks(planner: NestPlanner, steps: dict[Index, Stepping], count: int) -> Blocks:
    """Cut the ranges that can run in parallel into about `count` tasks."""
    numbers = unused_numbers(planner.ast)
    # A task must do the whole of each row that one result of a reduction serves.
    folds = [node for node in find(Op.RANGE_REDUCE, planner.top) if node.ranges]
    axes = [axis for axis in planner.parallel if all(axis in node.ranges for node in folds)]
    axes = [axis for axis in axes if not axis.ranges]
    if axes and planner.transposed is None:
        count = planner.choose("tasks", max(count, 1), around(count, most=points(axes)))
    if count < 2 or not axes:
        return Blocks((), (), {})
    if planner.transposed is not None and planner.vector is not None:
        side = max(SQUARE * planner.lanes // planner.target.vector_bytes, planner.lanes)
        side = planner.choose("square", side, around(side, planner.lanes))
        squared = (planner.transposed, planner.vector)
        cuts = [split(axis, side if axis in squared else 1, numbers) for axis in axes]
        changes = {axis: change for cut in cuts for axis, change in cut.changes.items()}
        return Blocks(tuple([axis for cut in cuts for axis in cut.outer]), (), changes)
    multiple, inside = 1, 1
    for axis in reversed(axes):
        if axis in steps:
            multiple = inside * min(steps[axis].lanes * steps[axis].unroll, high(axis.extent))
        inside *= high(axis.extent)
    if planner.ast.arg and planner.vector is axes[-1]:
        nbytes = high(axes[-1].extent) * planner.target.vector_bytes // planner.lanes
        count = min(count, points(axes[:-1]) * max(nbytes // SHORTEST_STRIP, 1))
    return block(axes, max(points(axes) // count, multiple), numbers, multiple)
