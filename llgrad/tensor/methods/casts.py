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
        """This tensor if it has the `dtype` already, and otherwise a copy.

        >>> Tensor([1.5, -1.5]).cast("int32").tolist()
        [1, -1]
        """
        wanted = dtype_of(dtype)
        return self if wanted == self.dtype else self._copy_of_self(self.uop.cast(wanted))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """A copy of the bits, read as another `dtype` of the same size.

        >>> hex(Tensor(1.0).bitcast("int32").item())
        '0x3f800000'
        """
        return self._new(elementwise.bitcast(self.uop, dtype_of(dtype)))

    def half(self) -> Self:
        """`cast` to float16.

        >>> Tensor([1]).half().dtype
        dtype('float16')
        """
        return self.cast(FLOAT16)

    def bfloat16(self) -> Self:
        """`cast` to bfloat16.

        >>> Tensor([1]).bfloat16().dtype.name
        'bfloat16'
        """
        return self.cast(bfloat16())

    def float(self) -> Self:
        """`cast` to float32.

        >>> Tensor([1]).float().dtype
        dtype('float32')
        """
        return self.cast(FLOAT32)

    def double(self) -> Self:
        """`cast` to float64.

        >>> Tensor([1]).double().dtype
        dtype('float64')
        """
        return self.cast(FLOAT64)

    def cfloat(self) -> Self:
        """`cast` to complex64.

        >>> Tensor([1]).cfloat().dtype
        dtype('complex64')
        """
        return self.cast(COMPLEX64)

    def cdouble(self) -> Self:
        """`cast` to complex128.

        >>> Tensor([1]).cdouble().dtype
        dtype('complex128')
        """
        return self.cast(COMPLEX128)

    def int(self) -> Self:
        """`cast` to int32.

        >>> Tensor([1.5]).int().dtype
        dtype('int32')
        """
        return self.cast(INT32)

    def long(self) -> Self:
        """`cast` to int64.

        >>> Tensor([1.5]).long().dtype
        dtype('int64')
        """
        return self.cast(INT64)

    def bool(self) -> Self:
        """`cast` to bool: whether each element is not zero.

        >>> Tensor([0, 2]).bool().tolist()
        [False, True]
        """
        return self.cast(BOOL)
