"""Making complex tensors, and taking them apart."""

from typing import Any, Self

from llgrad.ir.dtype import FLOAT32, FLOAT64, complex_dtype, is_complex, real_dtype
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of
from llgrad.ops.movement import reshape, unsqueeze
from llgrad.tensor import view as views
from llgrad.tensor.base import Operand, TensorBase


def _floats(first: TensorBase, second: Operand) -> list[UOp]:
    if not isinstance(first, TensorBase):
        raise TypeError(f"expected a Tensor, not {type(first).__name__}")
    nodes = first._promoted(second)
    if nodes[0].dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"a complex number is made of float32 or float64, not {nodes[0].dtype}")
    return nodes


class Complexes(TensorBase):
    def is_complex(self) -> bool:
        """Whether the dtype is complex.

        >>> Tensor([1j]).is_complex()
        True
        """
        return is_complex(self.dtype)

    def _part(self, op: Op) -> Self:
        return self._alias(views.part(self._layout(), op, self.dtype))

    @property
    def real(self) -> Self:
        """A view of the real parts. A real tensor gives itself.

        >>> Tensor([1 + 2j]).real.tolist()
        [1.0]
        """
        return self._part(Op.REAL) if self.is_complex() else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value  # type: ignore[index]

    @property
    def imag(self) -> Self:
        """A view of the imaginary parts.

        >>> Tensor([1 + 2j]).imag.tolist()
        [2.0]
        """
        if not self.is_complex():  # so that `hasattr` gives False
            raise AttributeError(f"a {self.dtype} tensor has no imaginary part")
        return self._part(Op.IMAG)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value  # type: ignore[index]

    def conj(self) -> Self:
        """The conjugates, as a copy. A real tensor gives itself.

        >>> Tensor([1 + 2j]).conj().tolist()
        [(1-2j)]
        """
        return self._new(self.uop.conj()) if self.is_complex() else self

    def angle(self) -> Self:
        """The argument of each element, from -pi to pi.

        >>> Tensor([1, 1j]).angle().tolist()
        [0.0, 1.570...]
        """
        z = self._floats()
        return self._new(z.imag.apply(Op.ATAN2, z.real if self.is_complex() else z + 0))

    def view_as_real(self) -> Self:
        """A view of the real and imaginary parts, along a new last axis.

        >>> Tensor([1 + 2j]).view_as_real().tolist()
        [[1.0, 2.0]]
        """
        if not self.is_complex():
            raise TypeError(f"view_as_real takes a complex tensor, not {self.dtype}")
        view = unsqueeze(self._layout(), self.ndim)
        return self._alias(views.reinterpreted(view, real_dtype(self.dtype)))

    def view_as_complex(self) -> Self:
        """A view of the pairs along the last axis as complex numbers.

        >>> Tensor([[1.0, 2.0]]).view_as_complex().tolist()
        [(1+2j)]
        """
        _floats(self, self)
        if self._extents[-1:] != (2,):
            raise ValueError(f"view_as_complex needs a last axis of 2, not shape {self.shape}")
        view = views.reinterpreted(self._layout(), complex_dtype(self.dtype))
        if views.layout(view) is None:
            raise ValueError("these pairs don't lie side by side in memory: use contiguous()")
        return self._alias(reshape(view, self._extents[:-1]))

    @classmethod
    def polar(cls, abs: TensorBase, angle: Operand) -> Self:
        """Complex numbers with the moduli `abs` and the arguments `angle`.

        >>> Tensor.polar(Tensor([2.0]), 0.0).tolist()
        [(2+0j)]
        """
        size, turn = _floats(abs, angle)
        return abs._new(complex_of(size * turn.apply(Op.COS), size * turn.apply(Op.SIN)))  # type: ignore[return-value]

    @classmethod
    def complex(cls, real: TensorBase, imag: Operand) -> Self:
        """Complex numbers with these parts.

        >>> Tensor.complex(Tensor([1.0]), Tensor([2.0])).tolist()
        [(1+2j)]
        """
        return real._new(complex_of(*_floats(real, imag)))  # type: ignore[return-value]
