"""The state of a reduction: one running value for each of its results.

A reduction by ARGEXTREME has two, a position and the value there. Those by SOFTMAX have plans of
their own, and don't come here.
"""

from collections.abc import Sequence
from typing import TypeAlias

from llgrad.ir.dtype import is_float
from llgrad.ir.index import Index
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const, identity
from llgrad.lower.kernel import fold

State: TypeAlias = Sequence[UOp]


def results(node: UOp) -> State:
    """The nodes for a reduction's final state."""
    if node.arg is not Op.ARGEXTREME:
        return (node,)
    return node, UOp(Op.RESULT, term(node)[1].dtype, (node,), 1)


def term(node: UOp) -> State:
    """The state that one point contributes."""
    return node.src[0].src if node.arg is Op.ARGEXTREME else node.src[:1]


def initial(node: UOp) -> State:
    """The state before any point. Its position is 0, which is right if no value is better."""
    if node.arg is not Op.ARGEXTREME:
        return (identity(node.arg, node.dtype),)
    return const(0, node.dtype), identity(node.src[0].arg, term(node)[1].dtype)


def combined(node: UOp, first: State, second: State, in_order: bool = False) -> State:
    """Merge the states of two parts. `in_order` says that the second has the later points."""
    if node.arg is not Op.ARGEXTREME:
        return (first[0].apply(node.arg, second[0]),)

    def holds(old: UOp, new: UOp) -> UOp:
        is_enough = new <= old if node.src[0].arg is Op.MAX else old <= new
        return is_enough | old.ne(old) if is_float(old.dtype) else is_enough

    stays = holds(first[1], second[1])
    if not in_order:
        stays &= ~holds(second[1], first[1]) | (first[0] < second[0])
    return [stays.where(old, new) for old, new in zip(first, second)]


def folded(node: UOp, state: State, axes: Sequence[Index]) -> State:
    """Reduce a state over some ranges, with the operation of the reduction `node`."""
    if not axes:
        return state
    value = node.src[0].replace(tuple(state)) if node.arg is Op.ARGEXTREME else state[0]
    return results(fold(node.arg, value, axes))
