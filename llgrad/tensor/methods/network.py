"""The operations of network layers: linear maps, convolution, pooling and attention."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from llgrad.ir.dtype import is_complex, is_float
from llgrad.ir.uop import UOp
from llgrad.ops import attention, convolution, pooling, recurrent
from llgrad.ops.axes import AxesLike, resolve_axes
from llgrad.ops.contraction import matmul
from llgrad.ops.creation import full, zeros_like
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import reshape
from llgrad.ops.windows import Padding, Sizes, per_axis
from llgrad.ops.wrappers import detach
from llgrad.tensor.base import TensorBase
from llgrad.tensor.methods.random import Random
from llgrad.tensor.modes import mode
from llgrad.tensor.spellings import spelled

T = TypeVar("T", bound=TensorBase)


def _window(kernel_size: Sizes, rank: int) -> tuple[int, ...]:
    """A window's size along each axis. A sequence of sizes decides the number of axes."""
    given = len(kernel_size) if isinstance(kernel_size, Sequence) else 1
    return per_axis("kernel_size", kernel_size, given if given > 1 else rank)


def _has_padding(self: Any, /, *args: Any) -> bool:
    """Whether a pool's positional arguments may be PyTorch's, which has the padding in place of the
    dilation."""
    return len(args) > 2 and bool(2 * np.min(args[2]) <= np.max(args[0]))


def _has_max_padding(self: Any, /, *args: Any) -> bool:
    """`_has_padding` for max pools, unless the next argument rules out PyTorch's order, or makes
    both the same."""
    is_clear = len(args) > 3 and (args[3] == args[2] or 0 in np.ravel(args[3]))
    return _has_padding(self, *args) and not is_clear


def _has_average_padding(self: Any, /, *args: Any) -> bool:
    """`_has_padding` for average pools, unless the next argument can't be PyTorch's `ceil_mode`."""
    return _has_padding(self, *args) and (len(args) == 3 or isinstance(args[3], bool))


def _has_stride(self: Any, /, *args: Any) -> bool:
    """Whether a convolution's positional arguments may be PyTorch's, which has the stride in place
    of the groups."""
    return len(args) > 2 and args[2:] != (1,)


def _fits_with_stride(self: Any, /, *args: Any) -> bool:
    """As `_has_stride`, unless the channels rule out PyTorch's groups, which come last."""
    if not _has_stride(self, *args):
        return False
    weight, groups = args[0], args[5] if len(args) > 5 else 1
    return bool(self.shape[1 - weight.ndim] == weight.shape[1] * groups)


def _max_pool(rank: int) -> Callable[..., Any]:
    @spelled(_has_max_padding)
    def max_pool(
        self: T,
        kernel_size: Sizes = 2,
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> T | tuple[T, T]:
        """The maximum of each window over the last 1, 2 or 3 axes. The stride defaults to the size.

        >>> Tensor([[1, 5, 3, 2]]).max_pool1d(2).tolist()
        [[5, 3]]
        >>> Tensor.ones(1, 8, 8).max_pool2d(2).shape, Tensor.ones(1, 8, 8, 8).max_pool3d(4).shape
        ((1, 4, 4), (1, 2, 2, 2))
        """
        x, sizes = self.uop, _window(kernel_size, rank)
        stride = sizes if stride is None else stride
        slides = pooling.plan_pooling(x, sizes, stride, dilation, padding, ceil_mode)
        peaks = self._new(pooling.max_pool(x, slides))
        return (peaks, self._new(pooling.max_pool_indices(x, slides))) if return_indices else peaks

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Any]:
    @spelled(_has_average_padding)
    def avg_pool(
        self: T,
        kernel_size: Sizes = 2,
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> T:
        """The mean of each window over the last 1, 2 or 3 axes. The stride defaults to the size.

        >>> Tensor([[1, 5, 3, 2]]).avg_pool1d(2).tolist()
        [[3.0, 2.5]]
        >>> Tensor.ones(1, 8, 8).avg_pool2d(2).shape, Tensor.ones(1, 8, 8, 8).avg_pool3d(4).shape
        ((1, 4, 4), (1, 2, 2, 2))
        """
        x, sizes = self._floats(), _window(kernel_size, rank)
        stride = sizes if stride is None else stride
        slides = pooling.plan_pooling(x, sizes, stride, dilation, padding, ceil_mode)
        return self._new(pooling.average_pool(x, slides, padding if count_include_pad else 0))

    return avg_pool


class Network(Random):
    def _with_bias(
        self, weight: TensorBase, bias: TensorBase | None
    ) -> tuple[UOp, UOp, UOp | None]:
        x, w, *rest = self._factors(weight, *([] if bias is None else [bias]))
        if x.dtype.kind == "b":
            raise TypeError("a weighted sum needs numbers, not bool")
        return x, w, rest[0] if rest else None

    def sequential(self, ll: Iterable[Callable[[Any], Any]]) -> Any:
        """Apply each function of `ll` in turn.

        >>> Tensor([-1.0, 3.0]).sequential([Tensor.relu, Tensor.square]).tolist()
        [0.0, 9.0]
        """
        x = self
        for layer in ll:
            x = layer(x)
        return x

    def linear(self, weight: TensorBase, bias: TensorBase | None = None) -> Self:
        """self @ weight + bias, for a weight (inputs, outputs). One with one axis only scales.

        >>> Tensor([1.0, 2.0]).linear(Tensor([[1.0], [10.0]]), Tensor([0.5])).tolist()
        [21.5]
        """
        x, w, b = self._with_bias(weight, bias)
        product = widen(x) * widen(w) if len(w.shape) == 1 else matmul(widen(x), widen(w))
        return self._new((product if b is None else product + widen(b)).cast(x.dtype))

    def _recur(
        self, cell: str, state: Sequence[TensorBase], weight: TensorBase, bias: TensorBase | None
    ) -> list[Self]:
        """A recurrent cell's state after one step on (rows, gates), or after each of several."""
        if not is_float(self.dtype):
            raise TypeError(f"a recurrent layer takes floats, not {self.dtype}")
        x = widen(self.uop)
        given = [self._node(y, x.dtype) for y in (weight, *state)]
        given.append(full(x.shape[-1:], 0, x.dtype) if bias is None else self._node(bias, x.dtype))
        x, w, *first, b = [y if mode.records else detach(y) for y in (x, *given)]
        pair = first[0], first[-1] if first[1:] else zeros_like(first[0])
        found = (
            recurrent.recur(cell, x, pair, w, b)
            if self.ndim == 3
            else recurrent.step(cell, x, pair, w, b)[0]
        )
        return [self._new(y.cast(self.dtype)) for y in found[: len(state)]]

    def batchnorm(
        self,
        weight: TensorBase | None,
        bias: TensorBase | None,
        mean: TensorBase,
        invstd: TensorBase,
        axis: AxesLike = 1,
    ) -> Self:
        """(self - mean) * invstd * weight + bias, where those have a value for each channel.

        >>> Tensor([[2.0], [6.0]]).batchnorm(None, None, Tensor([4.0]), Tensor([0.5])).tolist()
        [[-1.0], [1.0]]
        """
        x, axes = self._floats(), resolve_axes(axis, self.ndim)
        shape = tuple([extent if k in axes else 1 for k, extent in enumerate(x.shape)])
        wide = widen(x)

        def channels(values: TensorBase) -> UOp:
            return reshape(self._node(values, wide.dtype), shape)

        scale = channels(invstd) if weight is None else channels(invstd) * channels(weight)
        result = (wide - channels(mean)) * scale
        return self._new((result if bias is None else result + channels(bias)).cast(x.dtype))

    @spelled(_fits_with_stride)
    def conv2d(
        self,
        weight: TensorBase,
        bias: TensorBase | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Padding = 0,
    ) -> Self:
        """Convolve ([batch,] channels, *extents) with (outputs, channels / groups, *kernel).

        The weight sets the number of axes. `padding` is a number, a number for each axis, a pair
        for each as in `pad`, "same" or "valid".

        >>> Tensor.ones(1, 3, 8, 8).conv2d(Tensor.ones(16, 3, 3, 3), stride=2, padding=1).shape
        (1, 16, 4, 4)
        """
        operands = self._with_bias(weight, bias)
        return self._new(convolution.convolve(*operands, groups, stride, dilation, padding))

    conv1d = conv3d = conv2d

    @spelled(_has_stride)
    def conv_transpose2d(
        self,
        weight: TensorBase,
        bias: TensorBase | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
    ) -> Self:
        """The adjoint of `conv2d`. The weight is (channels, outputs / groups, *kernel).

        >>> Tensor.ones(1, 3, 4, 4).conv_transpose2d(Tensor.ones(3, 16, 2, 2), stride=2).shape
        (1, 16, 8, 8)
        """
        x, w, b = self._with_bias(weight, bias)
        result = convolution.convolve_transposed(
            x, w, b, groups, stride, dilation, padding, output_padding
        )
        return self._new(result)

    conv_transpose1d = conv_transpose3d = conv_transpose2d

    max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
    avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)

    @spelled(lambda self, *args: len(args) > 1 and not isinstance(args[1], str))
    def interpolate(
        self,
        size: Sizes | None = None,
        mode: str = "linear",
        align_corners: bool = False,
        *,
        scale_factor: float | Sequence[float] | None = None,
    ) -> Self:
        """Resample the last axes to a `size`, or by a `scale_factor`.

        A single number is for every axis after batch and channels.

        >>> Tensor([[[1.0, 2.0]]]).interpolate(4, mode="nearest").tolist()
        [[[1.0, 1.0, 2.0, 2.0]]]
        """
        wanted = scale_factor if size is None else size
        if wanted is None or (size is not None and scale_factor is not None):
            raise ValueError("interpolate takes either a size or a scale_factor")
        numbers = wanted if isinstance(wanted, Sequence) else [wanted] * (self.ndim - 2)
        extents = self.shape[self.ndim - len(numbers) :]
        if not 0 < len(numbers) <= self.ndim or 0 in extents or not min(numbers) > 0:
            raise ValueError(f"can't interpolate shape {self.shape} by {wanted}")
        if size is None:
            scaled = [math.floor(extent * factor) for extent, factor in zip(extents, numbers)]
            sizes, steps = per_axis("size", scaled, len(numbers)), [1 / k for k in numbers]
        else:
            sizes = per_axis("size", size, len(numbers))
            steps = [old / new for old, new in zip(extents, sizes)]
        x = self.uop if mode in pooling.NEAREST_MODES else self._floats()
        return self._new(pooling.interpolate(x, sizes, steps, mode, align_corners))

    def scaled_dot_product_attention(
        self,
        key: TensorBase,
        value: TensorBase,
        attn_mask: TensorBase | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
        *,
        scale: float | None = None,
    ) -> Self:
        """softmax(self @ key.T * scale + mask) @ value, on (..., heads, positions, features).

        A bool mask is true where attention is allowed. A row that allows nothing gives zeros.

        >>> query = key = value = Tensor.ones(2, 4, 10, 16)
        >>> query.scaled_dot_product_attention(key, value, is_causal=True).shape
        (2, 4, 10, 16)
        """
        q, k, v = self._factors(key, value, to_float=True)
        if is_complex(q.dtype):
            raise TypeError("attention is not defined for complex numbers")
        mask = None if attn_mask is None else self._node(attn_mask)
        given = (q, k, v, mask, scale, is_causal, enable_gqa, self._cell.device.renderer)
        dropped = lambda state: attention.attend(*given, (state, dropout_p))
        return self._new(self._dropped(attention.attend(*given), dropout_p, dropped))
