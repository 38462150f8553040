"""Changing a tensor's dtype."""

from typing import Self

from llgrad.ir.dtype import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    bfloat16,
)
from llgrad.ops import elementwise
from llgrad.tensor.base import DTypeLike, TensorBase, dtype_of


class Casts(TensorBase):
    def cast(self, dtype: DTypeLike) -> Self:
        """This tensor if it has the dtype already, and otherwise a copy."""
        wanted = dtype_of(dtype)
        return self if wanted == self.dtype else self._copy_of_self(self.uop.cast(wanted))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """A copy of the bits, read as another dtype of the same size."""
        return self._new(elementwise.bitcast(self.uop, dtype_of(dtype)))

    def half(self) -> Self:
        return self.cast(FLOAT16)

    def bfloat16(self) -> Self:
        return self.cast(bfloat16())

    def float(self) -> Self:
        return self.cast(FLOAT32)

    def double(self) -> Self:
        return self.cast(FLOAT64)

    def cfloat(self) -> Self:
        return self.cast(COMPLEX64)

    def cdouble(self) -> Self:
        return self.cast(COMPLEX128)

    def int(self) -> Self:
        return self.cast(INT32)

    def long(self) -> Self:
        return self.cast(INT64)

    def bool(self) -> Self:
        return self.cast(BOOL)
