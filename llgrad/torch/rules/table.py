"""The table of rules, and what they share.

A rule takes an `Operation`, and then every argument in the order of the ATen schema, with nodes for
tensors. It gives a node, or a list for several results. Each is then cast, reshaped or broadcast to
what PyTorch traced, so rules mind neither `keepdim` nor the final rounding. A rule declines by
raising ValueError or TypeError, as the graph builders do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch.fx import Node

from llgrad.ir.dtype import FLOAT32, DType, is_half
from llgrad.ir.index import Index
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp
from llgrad.ops.reductions import size_as
from llgrad.ops.wrappers import detach
from llgrad.tensor.promotion import DEFAULTS, as_node, fits
from llgrad.torch.sizes import Sizes
from llgrad.transforms.vjp import tap, walk_back

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# A name without an overload stands for these, whose arguments differ only in their types.
_PLAIN = {"default", "self", "int", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar"}
_PLAIN |= {"Scalar_Tensor"}

_rules: dict[str, Rule] = {}


class Operation(NamedTuple):
    node: Node
    dtype: DType  # of the first result
    shape: Shape
    sizes: Sizes
    draw: Callable[[], UOp]  # gives a generator's state that no other draw gets

    @property
    def working(self) -> DType:
        """The dtype to compute in."""
        return FLOAT32 if is_half(self.dtype) else self.dtype


class RunTimeFloat:
    """A Python float that changes between calls. Rules may only pass it to `operand`."""

    def __init__(self, node: UOp) -> None:
        self.as_node = node.cast

    def __bool__(self) -> bool:
        raise TypeError("a float is known only at run time")


DEFAULTS[RunTimeFloat] = FLOAT32  # it promotes as a Python float does


def rule(names: str) -> Callable[[R], R]:
    """Enter a function in the table under some names, such as "relu" or "max.dim".

    Those that aren't ATen's start with their namespace.
    """

    def enter(function: R) -> R:
        _rules.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def find_rule(target: Any) -> Rule | None:
    name = str(target).removeprefix("aten.")
    plain, _, overload = name.rpartition(".")
    return _rules.get(name) or (_rules.get(plain) if overload in _PLAIN else None)


def operand(x: Any, dtype: DType) -> UOp:
    """A tensor or a number of any kind, as a node of this dtype."""
    if isinstance(x, Index):
        return size_as(x, dtype)
    if type(x) is int and not fits(x, dtype):
        raise ValueError(f"{x} doesn't fit {dtype}")
    return as_node(x, dtype)


def pull_back(build: Callable[..., UOp], inputs: Sequence[UOp], gradient: UOp) -> list[UOp | None]:
    """The gradients of the inputs of `build`, by llgrad's own rules."""
    taps = [tap(x) for x in inputs]
    result = build(*taps)
    found = walk_back([(result, gradient.cast(result.dtype))], set(taps).__contains__)
    return [detach(found[x]) if x in found else None for x in taps]
