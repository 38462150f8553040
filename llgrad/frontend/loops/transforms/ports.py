"""The arrays and numbers that go into and out of a transformed call, each in memory of its own."""

import operator
from typing import Any, NamedTuple

import numpy as np

from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.forms import lift
from llgrad.frontend.loops.core.front_values import FrontArray, Species, inner, is_front
from llgrad.frontend.loops.core.scalars import as_element
from llgrad.frontend.loops.core.values import (
    PYTHON_DTYPES,
    Complex,
    Limit,
    NdArray,
    Scalar,
    dtype_of,
    is_ndarray,
    is_real,
    options_of,
)
from llgrad.frontend.loops.numpy.operands import as_front
from llgrad.ir.dtype import FLOAT32, FLOAT64, DType, is_complex, real_dtype
from llgrad.ir.index import product
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp
from llgrad.lower.control.assignments import as_leaf
from llgrad.lower.control.memory import View
from llgrad.numpy.operands import DTYPES
from llgrad.ops.creation import full
from llgrad.ops.movement import expand

_MISFIT = "a tangent or a cotangent doesn't have its value's shape"


class Port(NamedTuple):
    shape: Shape
    dtype: DType
    kind: type | None  # of a scalar
    species: Species | None  # of a Tensor or an Array

    def value(self, t: LoopContext, view: View, is_copy: bool = False) -> Any:
        """The proxy for a view, in this port's type: number, ndarray, Tensor or Array."""
        if self.kind is not None and not view.shape:
            number = t.call(operator.getitem, (NdArray(view), ()))
            return Scalar(self.kind, number.node) if type(number) is Scalar else number
        array = t.pending(NdArray(node=t.expander.read(view))) if is_copy else NdArray(view)
        return array if self.species is None else FrontArray(array, self.species)

    def stored(self, t: LoopContext, seed: Any) -> View:
        """New memory that holds a tangent or a cotangent."""
        if seed is None or type(seed) in PYTHON_DTYPES:
            return t.expander.stored(full(self.shape, seed or 0, self.dtype))
        given, node = port_of(t, seed)
        if is_complex(given.dtype) and not is_complex(self.dtype):
            raise Limit("a complex tangent or cotangent of a real value")
        if t.type_of(seed) in PYTHON_DTYPES:
            return t.expander.stored(expand(node.cast(self.dtype), self.shape))
        if len(given.shape) != len(self.shape):
            raise Limit(_MISFIT)
        for a, b in zip(given.shape, self.shape):
            t.require_equal(a, b, _MISFIT)
        view = t.expander.stored(node.cast(self.dtype))
        view.block.nbytes = product(self.shape) * self.dtype.itemsize
        return view._replace(shape=self.shape)

    @property
    def has_derivative(self) -> bool:
        return real_dtype(self.dtype) in (FLOAT32, FLOAT64)


def port_of(t: LoopContext, value: Any) -> tuple[Port, UOp]:
    """The description of an array or a number, and the graph of its elements."""
    if is_ndarray(inner(value)):
        array = t.array(inner(value))
        species = value.species._replace(marks=()) if type(value) is FrontArray else None
        port, node = Port(array.shape, array.dtype, None, species), as_front(t, array).uop
    elif type(value) is Scalar and is_front(value):
        port, node = Port((), value.node.dtype, value.kind, None), as_leaf(value.node)
    elif isinstance(value, Complex | complex | np.complexfloating):
        port, node = port_of(t, t.call(np.array, (value,)))
        port = port._replace(kind=port.dtype.type)
    elif is_front(value) or not all(map(is_real, options_of(value))):
        raise Limit("a transform of something other than an array or a real number")
    else:
        kinds = [lift(t, x).kind for x in options_of(value)]
        if t.fronts.device and all(kind in PYTHON_DTYPES for kind in kinds):
            raise Limit("a transform of a Python number, beside tensors")
        dtype = DTYPES[np.result_type(*[x() if x in PYTHON_DTYPES else dtype_of(x) for x in kinds])]
        port, node = Port((), dtype, dtype.type, None), as_leaf(as_element(t, value, dtype))
    return port, node
