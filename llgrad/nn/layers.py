"""Linear maps, convolutions and embeddings, initialised as PyTorch's are."""

import math
from collections.abc import Sequence
from typing import Any

from llgrad.ir.dtype import is_integer
from llgrad.ops.windows import Padding, Sizes, per_axis
from llgrad.tensor import Tensor
from llgrad.tensor.spellings import IgnoredAttribute, spelled


def _initial(weight_shape: Sequence[int], biases: int | None) -> tuple[Tensor, Tensor | None]:
    """A weight and a bias, uniform within 1 / sqrt(fan-in)."""
    fan_in = math.prod(weight_shape[1:])
    bound = 1 / math.sqrt(fan_in) if fan_in > 0 else 0.0
    weight = Tensor.uniform(*weight_shape, low=-bound, high=bound)
    return weight, None if biases is None else Tensor.uniform(biases, low=-bound, high=bound)


def _check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups={groups} must divide both {in_channels} input and {out_channels} output "
            "channels"
        )


def _has_groups(self: Any, /, *args: Any) -> bool:
    """Whether the positional arguments may be PyTorch's, which end in `groups, bias, dilation`."""
    return isinstance(args[7], bool) if len(args) > 7 else len(args) == 7 and args[6] != 1


_PADDING_MODE = IgnoredAttribute("pad the input with x.pad(padding, mode)")


class Linear:
    """`x @ weight.T + bias`, for a weight (out_features, in_features).

    >>> nn.Linear(4, 2)(Tensor.ones(10, 4)).shape
    (10, 2)
    """

    @spelled()
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        shape = (out_features, in_features)
        self.weight, self.bias = _initial(shape, out_features if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.T, self.bias)


class _Convolution:
    _axes: int
    padding_mode = _PADDING_MODE

    @spelled()
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        _check_groups(in_channels, out_channels, groups)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = _initial(shape, out_channels if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight,
            self.bias,
            groups=self.groups,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
        )


class Conv1d(_Convolution):
    """A convolution over (batch, channels, length).

    >>> nn.Conv1d(3, 16, kernel_size=3)(Tensor.ones(1, 3, 10)).shape
    (1, 16, 8)
    """

    _axes = 1


class Conv2d(_Convolution):
    """A convolution over (batch, channels, height, width).

    >>> nn.Conv2d(3, 16, kernel_size=3, padding=1)(Tensor.ones(1, 3, 8, 8)).shape
    (1, 16, 8, 8)
    """

    _axes = 2


class _TransposedConvolution:
    _axes: int
    padding_mode = _PADDING_MODE

    @spelled(_has_groups)
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        _check_groups(in_channels, out_channels, groups)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.output_padding = output_padding
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self.weight, self.bias = _initial(shape, out_channels if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv_transpose2d(
            self.weight,
            self.bias,
            groups=self.groups,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            output_padding=self.output_padding,
        )


class ConvTranspose1d(_TransposedConvolution):
    """The adjoint of `Conv1d`. Its weight is (in_channels, out_channels / groups, kernel_size).

    >>> nn.ConvTranspose1d(3, 16, kernel_size=2, stride=2)(Tensor.ones(1, 3, 4)).shape
    (1, 16, 8)
    """

    _axes = 1


class ConvTranspose2d(_TransposedConvolution):
    """The adjoint of `Conv2d`. Its weight is (in_channels, out_channels / groups, *kernel_size).

    >>> nn.ConvTranspose2d(3, 16, kernel_size=2, stride=2)(Tensor.ones(1, 3, 4, 4)).shape
    (1, 16, 8, 8)
    """

    _axes = 2


class Embedding:
    """A table with a row for each integer from 0 to vocab_size - 1.

    The row `padding_idx` starts as zeros, and gets no gradient.

    >>> nn.Embedding(100, 8)(Tensor([3, 5])).shape
    (2, 8)
    """

    padding_idx: int | None = None
    max_norm = IgnoredAttribute("scale the rows that the layer gives")

    @spelled()
    def __init__(self, vocab_size: int, embed_size: int, padding_idx: int | None = None) -> None:
        self.weight = Tensor.randn(vocab_size, embed_size)
        if padding_idx is not None:
            if not -vocab_size <= padding_idx < vocab_size:
                raise ValueError(f"padding_idx {padding_idx} is not one of {vocab_size} rows")
            self.padding_idx = padding_idx % vocab_size
            self.weight[self.padding_idx] = 0

    def __call__(self, idx: Tensor) -> Tensor:
        if not is_integer(idx.dtype):
            raise TypeError(f"an embedding takes integers, not {idx.dtype}")
        # Indexing would count a negative number from the end, and hide the mistake.
        width = self.weight.shape[1]
        rows = idx.reshape(idx.numel(), 1).expand(idx.numel(), width)
        found = self.weight.gather(0, rows)
        if self.padding_idx is not None and found.requires_grad:
            found = (rows == self.padding_idx % self.weight.shape[0]).where(found.detach(), found)
        return found.reshape(*idx.shape, width)
