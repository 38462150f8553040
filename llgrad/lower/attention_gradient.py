"""The parts of the kernel of attention's gradient: five products and two elementwise values."""

from typing import NamedTuple

from llgrad.ir.graph import substitute
from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.attention import margins, placeholder, visible_range, with_index_conditions
from llgrad.lower.kernel import axes_of, find, level, stores_of


class AttentionGradient(NamedTuple):
    """The parts of the kernel. For each point of `batch`, its stores are, in order:

    [row, depth] = sum over key of slope * right
    [key, depth] = sum over row of slope * left
    [key, column] = sum over row of weight * incoming
    """

    batch: tuple[Index, ...]
    row: Index
    depth: Index
    key: Index
    column: Index
    left: UOp  # the queries, at (row, depth)
    right: UOp  # the keys, at (key, depth)
    incoming: UOp  # the result's gradient, at (row, column)
    value: UOp  # at (key, column)
    products: tuple[UOp, UOp]  # placeholders for the sums of left * right and incoming * value
    weight: UOp  # at (row, key)
    slope: UOp  # the gradient of the first product, at (row, key)
    sums: tuple[UOp, ...]  # the reduction in each store, which may round it to a half
    stores: tuple[UOp, ...]

    def margins(self) -> list[Size]:
        """Indices such that the weights and the slopes are 0 wherever one is negative."""
        return [x for x in margins(self.weight, 0) if x in set(margins(self.slope, 0))]

    def visible_keys(self, first_row: Size, last_row: Size) -> tuple[Size, Size]:
        """The start and stop of the keys outside which these rows' weights and slopes are 0."""
        return visible_range(self.margins(), self.row, self.key, first_row, last_row)


def is_attention_gradient(ast: UOp) -> bool:
    """Whether a kernel is attention's gradient.

    No other kernel has a first store that sums over one of the kernel's own ranges.
    """
    stores = stores_of(ast)
    return len(stores) == 3 and not stores[0].ranges.issuperset(axes_of(ast)[-2:])


def find_attention_gradient(ast: UOp) -> AttentionGradient | None:
    if not is_attention_gradient(ast):
        return None
    stores, (*batch, row, depth, key, column) = stores_of(ast), axes_of(ast)
    totals = tuple([find(Op.RANGE_REDUCE, level(statement.src[3]))[0] for statement in stores])
    slope, weight = (total.src[0].src[0] for total in totals[1:])
    sums = {axes_of(node)[0]: node for node in find(Op.RANGE_REDUCE, level(slope))}
    names = {x: placeholder(x, row, key, slot=-at) for at, x in enumerate(sums.values(), 1)}
    (left, right), (incoming, value) = (sums[axis].src[0].src for axis in (depth, column))
    return AttentionGradient(
        *(tuple(batch), row, depth, key, column, left, right, incoming, value),
        products=(names[sums[depth]], names[sums[column]]),
        weight=with_index_conditions(substitute(weight, names)),
        slope=with_index_conditions(substitute(slope, names)),
        sums=totals,
        stores=stores,
    )
