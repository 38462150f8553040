"""Random tensors. A draw takes its place in the sequence when it is called, not when it is read."""

import math
import operator
from collections.abc import Callable
from typing import Any, Self

from llgrad.ir.dtype import FLOAT32, INT64
from llgrad.ir.uop import UOp
from llgrad.ops import random
from llgrad.ops.axes import extents, integers
from llgrad.tensor.base import DeviceLike, DTypeLike, TensorBase, device_of, dtype_of
from llgrad.tensor.generator import draw, reseed
from llgrad.tensor.modes import needing_mode
from llgrad.tensor.spellings import spelled


def _fans(arguments: tuple[Any, ...]) -> tuple[int, int]:
    """How many inputs and outputs each element of a weight (outputs, inputs, *kernel) has."""
    shape = integers(arguments)
    if len(shape) < 2:
        raise ValueError(f"this initialisation needs at least 2 dimensions, not shape {shape}")
    taps = math.prod(shape[2:])
    return max(shape[1] * taps, 1), max(shape[0] * taps, 1)


def _kaiming_deviation(arguments: tuple[Any, ...], slope: float) -> float:
    return math.sqrt(2 / (1 + slope**2) / _fans(arguments)[0])


class Random(TensorBase):
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Restart the random numbers of every device from a `seed`.

        >>> Tensor.manual_seed(7)
        >>> first = Tensor.rand().item()
        >>> Tensor.manual_seed(7)
        >>> Tensor.rand().item() == first
        True
        """
        if not -(2**63) <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"a seed must fit in 64 bits, and {seed} doesn't")
        reseed(seed % 2**64)

    @classmethod
    def uniform(
        cls,
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """Uniform draws, from `low` up to but not including `high`.

        >>> Tensor.uniform(2, 3, low=-1, high=1).shape
        (2, 3)
        """
        arguments = extents(shape), FLOAT32 if dtype is None else dtype_of(dtype)
        node = draw(device_of(device), lambda s: random.uniform(s, *arguments, low, high))
        return cls._create(node, device, requires_grad)

    @classmethod
    @spelled(lambda cls, *args: len(args) > 1 and isinstance(args[-1], tuple | list))
    def normal(
        cls,
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """Normal draws, with this `mean` and standard deviation.

        >>> Tensor.normal(2, 3, mean=10, std=2).shape
        (2, 3)
        """
        arguments = extents(shape), FLOAT32 if dtype is None else dtype_of(dtype)
        node = draw(device_of(device), lambda s: random.normal(s, *arguments, mean, std))
        return cls._create(node, device, requires_grad)

    @classmethod
    def rand(cls, *shape: Any, **options: Any) -> Self:
        """`uniform` draws from 0 to 1.

        >>> Tensor.rand(2, 3).shape
        (2, 3)
        """
        return cls.uniform(*shape, low=0.0, high=1.0, **options)

    @classmethod
    def randn(cls, *shape: Any, **options: Any) -> Self:
        """`normal` draws with mean 0 and standard deviation 1.

        >>> Tensor.randn(2, 3).shape
        (2, 3)
        """
        return cls.normal(*shape, mean=0.0, std=1.0, **options)

    def rand_like(self, **options: Any) -> Self:
        """`rand` with this tensor's shape, and by default its dtype and device.

        >>> Tensor.zeros(2, 3).rand_like().shape
        (2, 3)
        """
        return self.rand(self.shape, **{"dtype": self.dtype, "device": self.device, **options})

    def randn_like(self, **options: Any) -> Self:
        """`randn` with this tensor's shape, and by default its dtype and device.

        >>> Tensor.zeros(2, 3).randn_like().shape
        (2, 3)
        """
        return self.randn(self.shape, **{"dtype": self.dtype, "device": self.device, **options})

    @classmethod
    def glorot_uniform(cls, *shape: Any, **options: Any) -> Self:
        """Uniform draws for a weight (outputs, inputs, *kernel), scaled by its fan in and out.

        >>> Tensor.glorot_uniform(8, 4).shape
        (8, 4)
        """
        bound = math.sqrt(6 / sum(_fans(shape)))
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_uniform(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        """Uniform draws for a weight (outputs, inputs, *kernel) before a leaky ReLU of slope `a`.

        >>> Tensor.kaiming_uniform(8, 4).shape
        (8, 4)
        """
        bound = math.sqrt(3) * _kaiming_deviation(shape, a)
        return cls.uniform(*shape, low=-bound, high=bound, **options)

    @classmethod
    def kaiming_normal(cls, *shape: Any, a: float = 0.01, **options: Any) -> Self:
        """As `kaiming_uniform`, with normal draws.

        >>> Tensor.kaiming_normal(8, 4).shape
        (8, 4)
        """
        return cls.normal(*shape, mean=0.0, std=_kaiming_deviation(shape, a), **options)

    @classmethod
    def randint(
        cls,
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
    ) -> Self:
        """Random integers, from `low` up to but not including `high`.

        >>> Tensor.randint(3, low=5, high=6).tolist()
        [5, 5, 5]
        """
        if len(shape) > 1 and isinstance(shape[-1], tuple | list):
            raise TypeError("randint takes a shape, and then bounds by name: low=..., high=...")
        kind, (start, stop) = INT64 if dtype is None else dtype_of(dtype), integers((low, high))
        sizes = extents(shape)
        node = draw(device_of(device), lambda s: random.integers(s, sizes, kind, start, stop))
        return cls._create(node, device)

    @classmethod
    def randperm(cls, n: int, *, dtype: DTypeLike | None = None, device: DeviceLike = None) -> Self:
        """The integers from 0 to `n` - 1, in a random order.

        >>> sorted(Tensor.randperm(3).tolist())
        [0, 1, 2]
        """
        arguments = operator.index(n), INT64 if dtype is None else dtype_of(dtype)
        node = draw(device_of(device), lambda state: random.permutation(state, *arguments))
        return cls._create(node, device)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """`num_samples` positions along the last axis, each as likely as its weight.

        >>> Tensor([0.0, 1.0, 0.0]).multinomial(2, replacement=True).tolist()
        [1, 1]
        """
        arguments = self._floats(), operator.index(num_samples), replacement
        return self._new(draw(self._cell.device, lambda s: random.multinomial(s, *arguments)))

    def _dropped(self, x: UOp, p: float, instead: Callable[[UOp], UOp] | None = None) -> UOp:
        """Dropout of `x`.

        If the dropout belongs inside `x`, as in attention, `instead` builds it from the random
        state.
        """
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout probability must be from 0 to 1, not {p}")
        if p == 0:
            return x
        if not self._front.training:
            return needing_mode(self._front, x)
        return draw(self._cell.device, instead or (lambda state: random.dropout(state, x, p)))

    def dropout(self, p: float = 0.5) -> Self:
        """While `Tensor.training`, zero each element with probability `p`, and scale the rest.

        >>> with Tensor.train():
        ...     print(sorted(set(Tensor.ones(100).dropout(0.5).tolist())))
        [0.0, 2.0]
        """
        return self._new(self._dropped(self._floats(), p))
