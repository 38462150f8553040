"""Passes PyTorch's tensors to kernels as memory, and allocates their results."""

import math
from typing import Any

import torch

from llgrad.engine.buffer import Buffer, Loan, buffer_node, upload
from llgrad.engine.device import Device
from llgrad.ir.dtype import UINT8, as_dtype
from llgrad.ir.uop import UOp

# A result of this many bytes comes from llgrad's pool. PyTorch would take new pages for it at most
# calls, and their faults can cost more than the kernel. PyTorch makes a smaller one sooner.
POOLED_BYTES = 1 << 20

_CPU = torch.device("cpu")


class Address(int):
    """A tensor's `data_ptr`, as a block of a frame."""

    __slots__ = ()
    address = int.real


def new_tensor(shape: Any, strides: Any, dtype: Any) -> Any:
    """An uninitialized tensor for a result, aligned as llgrad's own. `strides` must be dense."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < POOLED_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    buffer = Buffer(Device[Device.CPU], UINT8, nbytes)
    buffer.allocate()
    memory = torch.from_numpy(Loan(buffer_node(buffer, (nbytes,)), True).elements())
    # Not a view of that tensor, since autograd would forbid writes to it.
    tensor = torch.empty(0, dtype=dtype, device=_CPU)
    return tensor.set_(memory.untyped_storage(), 0, shape, strides)


def upload_tensor(tensor: Any) -> UOp:
    """A node that holds a copy of a PyTorch tensor."""
    dtype = as_dtype(str(tensor.dtype).removeprefix("torch."))
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return upload(raw.view(dtype).reshape(tensor.shape), Device[Device.CPU])
