"""The Tensor class, assembled from its mixins."""

import numpy as np

from llgrad.tensor.base import Operand, TensorBase
from llgrad.tensor.methods.arithmetic import Arithmetic
from llgrad.tensor.methods.autograd import Autograd
from llgrad.tensor.methods.casts import Casts
from llgrad.tensor.methods.complexes import Complexes
from llgrad.tensor.methods.creation import Creation
from llgrad.tensor.methods.data import Data
from llgrad.tensor.methods.devices import Devices
from llgrad.tensor.methods.functions import Functions
from llgrad.tensor.methods.indexing import Indexing
from llgrad.tensor.methods.linalg import LinearAlgebra
from llgrad.tensor.methods.losses import Losses
from llgrad.tensor.methods.movement import Movement
from llgrad.tensor.methods.network import Network
from llgrad.tensor.methods.ordering import Ordering
from llgrad.tensor.methods.reductions import Reductions
from llgrad.tensor.methods.spectra import Spectra
from llgrad.tensor.modes import training


class Tensor(
    Creation,
    Data,
    Devices,
    Casts,
    Complexes,
    Arithmetic,
    Functions,
    Movement,
    Indexing,
    Reductions,
    Ordering,
    LinearAlgebra,
    Autograd,
    Network,
    Losses,
    Spectra,
):
    """A lazy array with gradients. Nothing is computed until a value is read or realized.

    It copies `data`: a number, nested lists, bytes, an array, or a tensor, ours or PyTorch's. Names
    and arguments follow tinygrad. Values, dtypes and gradients follow PyTorch.

    >>> x = Tensor([1.0, 2.0], requires_grad=True)
    >>> loss = (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 4.0]
    """

    @staticmethod
    def train(mode: bool = True) -> training:
        """Set `Tensor.training` inside a `with` block, or for a decorated function.

        `with Tensor.train():` makes dropout drop, and batch norm use and track each batch.
        `with Tensor.train(False):` chooses inference, also for a step that trains other layers.

        >>> with Tensor.train():
        ...     print(Tensor.training)
        True
        """
        return training(Tensor, mode)

    @property
    def data(self) -> "_Data":
        """`t.data()` is a memoryview of a copy of the values, or for bfloat16 of their bits.

        As in PyTorch, `t.data` is also a detached view, so `t.data -= x` writes to `t`.

        >>> Tensor([1, 2]).data().tolist()
        [1, 2]
        """
        data, detached = object.__new__(_Data), self.detach()
        data._cell, data._view, data._whole = detached._cell, detached._view, self
        return data

    @data.setter
    def data(self, value: object) -> None:
        if not (isinstance(value, _Data) and value._whole is self):  # `t.data -= x` has written
            raise AttributeError("data can't be set: overwrite a tensor with t.assign(value)")

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())


class _Data(Tensor):
    _whole: Tensor

    def __call__(self) -> memoryview:
        array = self._whole.numpy()
        return (array.view(np.uint16) if array.dtype.kind == "V" else array).data


TensorBase._front = Tensor
