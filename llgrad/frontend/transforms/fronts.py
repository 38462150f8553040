"""Converts values to the Tensors and Arrays, or *fronts*, that the transforms' primitives take."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.frontend.transforms.trees import leaves
from llgrad.ir.uop import UOp
from llgrad.numpy.base import SCALAR, Array, fresh, result
from llgrad.numpy.operands import as_array
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front

Maker = Callable[[UOp, Device], Any]


def maker(model: Any, has_axes: bool = False) -> Maker:
    """A function that wraps a node as `model` is wrapped: as a Tensor, an Array or a
    NumPy scalar."""
    if isinstance(model, Tensor):
        return _tensor
    return result if model._role is SCALAR and not has_axes else fresh


def _tensor(node: UOp, device: Device) -> Tensor:
    return Tensor._of(Cell(node, device))


def require_numeric(value: Any) -> None:
    if not isinstance(value, np.ndarray | np.number | np.bool_ | int | float | complex):
        raise TypeError(
            "a transform works on arrays, tensors and numbers, in tuples, lists and dicts, not on "
            f"{type(value).__name__}"
        )


def may_have_gradient(leaf: Any) -> bool:
    is_array = type(leaf) is np.ndarray or isinstance(leaf, (np.inexact, Tensor, Array))
    return is_array and (leaf.dtype.kind in "fc" or leaf.dtype.name == "bfloat16")


def usual_size(arrays: list[Any]) -> int:
    """The number of their elements. Where a routine computes a shape, this is an estimate."""
    return sum([math.prod(x.shape) for x in arrays])


def as_fronts(values: list[Any], others: Any) -> list[Any]:
    """Convert numbers and ndarrays to the type of the first front in `values` or in the tree
    `others`.

    If there is none, they become Tensors.
    """
    for value in values:
        if not isinstance(value, Front):
            model = next((x for x in leaves((values, others)) if isinstance(x, Front)), None)
            return [x if isinstance(x, Front) else _like(model, x) for x in values]
    return values


def _like(model: Any, value: Any) -> Any:
    require_numeric(value)
    if model is None or isinstance(model, Tensor):
        return Tensor(value, device=None if model is None else model.device)
    return as_array(value, model._cell.device)
