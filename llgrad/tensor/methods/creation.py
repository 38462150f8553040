"""Making tensors from data and from shapes."""

import operator
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.realize import share
from llgrad.ir.dtype import (
    COMPLEX64,
    FLOAT32,
    INT64,
    DType,
    Scalar,
    as_dtype,
    is_complex,
)
from llgrad.ir.uop import UOp, const
from llgrad.ops import creation
from llgrad.ops.axes import as_numbers, extents, is_int_proxy
from llgrad.ops.movement import expand, iota
from llgrad.ops.wrappers import detach
from llgrad.tensor import dlpack
from llgrad.tensor import view as views
from llgrad.tensor.base import DeviceLike, DTypeLike, TensorBase, device_of, dtype_of
from llgrad.tensor.leaf import make_leaf
from llgrad.tensor.promotion import DEFAULTS, as_node, fits, result_type


def _number(value: Any) -> Scalar:
    number = value.item() if hasattr(value, "item") else value
    if type(number) not in DEFAULTS:
        raise TypeError(f"expected a number, not {type(value).__name__}")
    return number  # type: ignore[no-any-return]


def _constant(value: Scalar, dtype: DTypeLike | None) -> UOp:
    chosen = result_type([value]) if dtype is None else dtype_of(dtype)
    if isinstance(value, complex) and not is_complex(chosen):
        raise TypeError(f"{chosen} can't hold the complex number {value}")
    if not fits(value, chosen):
        raise OverflowError(f"{value} doesn't fit in {chosen}")
    return const(value, chosen)


def _first_element(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _to_array(data: Any, dtype: DType | None) -> NDArray[Any]:
    """Python's numbers give single precision. What already has a dtype keeps it."""
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, np.uint8 if dtype is None else dtype)
    array = dlpack.torch_values(data) if dlpack.is_torchs(data) else np.asarray(data)
    if not isinstance(data, list | tuple | range):
        return array
    if dtype is not None and dtype.kind in "iu" and array.dtype.kind in "iufO":
        return np.asarray(data, dtype)  # exact, and refuses what doesn't fit
    if dtype is None and array.dtype.char in "dD" and not hasattr(_first_element(data), "dtype"):
        with np.errstate(over="ignore"):
            return array.astype(COMPLEX64 if is_complex(array.dtype) else FLOAT32)
    return array


class Creation(TensorBase):
    def __init__(
        self,
        data: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        """Copy a number, nested lists, bytes, an array, or a tensor: ours or PyTorch's."""
        wanted = None if dtype is None else dtype_of(dtype)
        if isinstance(data, TensorBase) and device is None:
            device = data._cell.device
        place = device_of(device)
        if type(data) in DEFAULTS:
            node = _constant(data, wanted)
        elif isinstance(data, TensorBase) and data._cell.device is place:
            node = detach(data.uop)
        else:
            array = _to_array(data, wanted)
            if wanted is not None and wanted.char in "fd" and not is_complex(array.dtype):
                as_dtype(array.dtype)
                with np.errstate(over="ignore"):
                    array = array.astype(wanted, copy=False)
            node = upload(array, place)
        self._cell, self._view = Cell(node if wanted is None else node.cast(wanted), place), None
        if requires_grad:
            make_leaf(self._cell)
        elif requires_grad is False:
            self._frozen = True

    @classmethod
    def from_numpy(cls, array: NDArray[Any]) -> Self:
        """A CPU tensor that shares the array's memory: a write to either shows in both.

        >>> array = np.zeros(2)
        >>> Tensor.from_numpy(array)[0] = 5
        >>> array
        array([5., 0.])
        """
        if not isinstance(array, np.ndarray):
            raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
        array, size = np.asarray(array), as_dtype(array.dtype).itemsize  # not a subclass's methods
        uneven = any(stride % size for stride, n in zip(array.strides, array.shape) if n > 1)
        if uneven or not (array.dtype.isnative and array.flags.aligned):
            raise ValueError("can't share an unaligned or byte-swapped array: Tensor() copies one")
        if array.flags.c_contiguous:
            return cls._of(share(array))
        view = views.from_strides(array.shape, [stride // size for stride in array.strides])
        rising = array[tuple([slice(None, None, -1 if s < 0 else 1) for s in array.strides])]
        span = 1 + sum((n - 1) * s for n, s in zip(rising.shape, rising.strides)) // size
        flat = as_strided(rising.view(f"V{size}"), (span,), (size,)).view(array.dtype)
        return cls._of(share(flat), view)

    @classmethod
    def from_dlpack(
        cls, source: Any, *, device: DeviceLike = None, copy: bool | None = None
    ) -> Self:
        """Another library's array as a tensor.

        It is on `device`, or else where `source` is. On the CPU it shares the memory if it can.
        `copy=True` always copies, and `copy=False` raises BufferError in place of copying.

        >>> Tensor.from_dlpack(np.ones(2)).tolist()
        [1.0, 1.0]
        """
        array, target = dlpack.receive(source, device, copy)
        return cls.from_numpy(array) if target is None else cls(array, target)

    @classmethod
    def full(
        cls,
        shape: int | tuple[int, ...] | list[int],
        fill_value: Scalar,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor of this `shape`, with `fill_value` in every element.

        >>> Tensor.full((2,), 7).tolist()
        [7, 7]
        """
        value = _constant(_number(fill_value), dtype)
        node = expand(value, creation.checked(extents((shape,))))
        return cls._create(node, device, requires_grad)

    @classmethod
    def zeros(cls, *shape: Any, **options: Any) -> Self:
        """Zeros of this shape. The `options` are those of `full`.

        >>> Tensor.zeros(1, 2).tolist()
        [[0.0, 0.0]]
        """
        return cls.full(as_numbers(extents(shape)), 0.0, **options)

    @classmethod
    def ones(cls, *shape: Any, **options: Any) -> Self:
        """Ones of this shape. The `options` are those of `full`.

        >>> Tensor.ones(2, dtype="int32").tolist()
        [1, 1]
        """
        return cls.full(as_numbers(extents(shape)), 1.0, **options)

    @classmethod
    def empty(cls, *shape: Any, **options: Any) -> Self:
        """Zeros, which cost nothing if they are overwritten before they are read.

        >>> Tensor.empty(2, 3).shape
        (2, 3)
        """
        return cls.zeros(*shape, **options)

    def full_like(
        self,
        fill_value: Scalar,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """As `full`, with this tensor's shape, and by default its dtype and device.

        >>> Tensor([1.0, 2.0]).full_like(7).tolist()
        [7.0, 7.0]
        """
        dtype = self.dtype if dtype is None else dtype
        device = device or self._cell.device
        return self.full(
            self.shape, fill_value, dtype=dtype, device=device, requires_grad=requires_grad
        )

    def zeros_like(self, **options: Any) -> Self:
        """`full_like` with zeros.

        >>> Tensor([1, 2]).zeros_like().tolist()
        [0, 0]
        """
        return self.full_like(0, **options)

    def ones_like(self, **options: Any) -> Self:
        """`full_like` with ones.

        >>> Tensor([3, 4]).ones_like().tolist()
        [1, 1]
        """
        return self.full_like(1, **options)

    @classmethod
    def eye(
        cls,
        n: int,
        m: int | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """`n` rows and `m` or `n` columns, with ones on the diagonal and zeros elsewhere.

        >>> Tensor.eye(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        rows, columns = extents((n, n if m is None else m))
        node = creation.eye(rows, columns, FLOAT32 if dtype is None else dtype_of(dtype))
        return cls._create(node, device, requires_grad)

    @classmethod
    def arange(
        cls,
        start: float,
        stop: float | None = None,
        step: float = 1,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """From `start` up to but not including `stop`. One argument counts from 0.

        >>> Tensor.arange(1, 7, 2).tolist()
        [1, 3, 5]
        """
        numbers = [_number(x) for x in ((0, start, step) if stop is None else (start, stop, step))]
        default = FLOAT32 if float in map(type, numbers) else INT64
        first, last, by = numbers
        chosen = default if dtype is None else dtype_of(dtype)
        if default is INT64 and any(map(is_int_proxy, (first, last))) and by == 1:
            steps = iota(creation.checked(extents((max(last - first, 0),))))
            node = (steps + as_node(first, INT64)).cast(chosen)
        else:
            node = creation.arange(first, last, by, chosen)
        return cls._create(node, device, requires_grad)

    @classmethod
    def linspace(
        cls,
        start: float,
        stop: float,
        steps: int,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """`steps` evenly spaced values, with both ends included.

        >>> Tensor.linspace(0, 1, 3).tolist()
        [0.0, 0.5, 1.0]
        """
        chosen = FLOAT32 if dtype is None else dtype_of(dtype)
        node = creation.linspace(_number(start), _number(stop), operator.index(steps), chosen)
        return cls._create(node, device, requires_grad)
