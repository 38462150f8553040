"""Nodes that leave a value as it is, and change how it is stored, checked or differentiated."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

from llgrad.engine.buffer import buffer_node
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, RELEASE, RELEASED, TRACKED, TRUE, UOp

# Takes a CUSTOM node, its gradient and any settings. Gives a gradient or None for each input.
GradientRule: TypeAlias = Callable[..., Sequence[UOp | None]]


class RuleKind(Enum):
    PURE = auto()  # a function of its node and its settings, which hold no nodes
    # The rules of a user's `Function` hold nodes. Each output passes its gradient to the junction
    # behind all of them, whose rule calls `backward`.
    OUTPUT = auto()
    JUNCTION = auto()


class Custom:
    """The `arg` of a CUSTOM node. Equal rules with equal settings give one node."""

    __slots__ = ("kind", "rule", "settings")

    def __init__(
        self, rule: GradientRule, settings: tuple[Any, ...], kind: RuleKind = RuleKind.PURE
    ) -> None:
        self.rule, self.settings, self.kind = rule, settings, kind

    def __eq__(self, other: object) -> bool:
        same_rule = isinstance(other, Custom) and self.rule is other.rule
        return same_rule and self.settings == other.settings  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.rule, self.settings))


def detach(x: UOp) -> UOp:
    if not x.flags & TRACKED:
        return x
    if x.buffer is not None and x.src:  # a DETACH would keep the history alive
        return buffer_node(x.buffer, x.shape, x.flags & ~TRACKED)
    return UOp(Op.DETACH, x.dtype, (x,))


def release(x: UOp) -> UOp:
    """As `detach`, but `backward` refuses whatever is computed from the result."""
    if x.buffer is not None and x.src:
        return buffer_node(x.buffer, x.shape, x.flags & ~GRAD | RELEASED)
    return UOp(Op.DETACH, x.dtype, (x,), RELEASE)


def with_gradient(
    value: UOp,
    inputs: Sequence[UOp],
    rule: GradientRule,
    *settings: Any,
    kind: RuleKind = RuleKind.PURE,
) -> UOp:
    """`value`, whose gradient g reaches `inputs` as `rule(node, g, *settings)`, and no other way.

    `node` is the result, and `node.src[1:]` are the inputs. A rule that is written in terms of
    those can itself be differentiated. `settings` must be hashable, and hold no nodes.
    Forward mode transposes the rule, and `vmap` batches it.
    """
    flags = 0
    for source in inputs:
        flags |= source.flags
        if source.flags & GRAD:
            return UOp(Op.CUSTOM, value.dtype, (value, *inputs), Custom(rule, settings, kind))
    return release(value) if flags & RELEASED else detach(value)


def pass_through(node: UOp, gradient: UOp, *identity: object) -> tuple[UOp]:
    """The identity gradient rule. Its settings serve only to keep nodes distinct."""
    return (gradient,)


def contiguous(x: UOp) -> UOp:
    if x.buffer is not None or x.op is Op.CONTIGUOUS:
        return x
    return UOp(Op.CONTIGUOUS, x.dtype, (x,))


def check(x: UOp, condition: UOp, message: str) -> UOp:
    """`x`, which raises IndexError when it is computed unless the scalar `condition` holds."""
    return x if condition is TRUE else UOp(Op.CHECK, x.dtype, (x, condition), message)
