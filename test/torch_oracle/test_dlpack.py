"""Memory in common with PyTorch."""

import pytest
import torch

from llgrad import Tensor


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int16", "uint16", "bool"])
def test_both_directions_share_memory(dtype):
    theirs = torch.tensor([[1.5, 0, 2], [0, 3, 1]]).to(getattr(torch, dtype))
    ours = Tensor.from_dlpack(theirs.T, copy=False)
    assert (ours.dtype.name, ours.tolist()) == (dtype, theirs.T.tolist())
    back = torch.from_dlpack(ours, copy=False)
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), (1, 3))


def test_bfloat16_of_our_own():
    ours = Tensor([1.5, -2, 2.0**100]).bfloat16() * 2
    copies = [torch.from_dlpack(ours, copy=True), torch.from_dlpack(ours[::-1]).flip(0)]
    torch.from_dlpack(ours.__dlpack__())[0] = 7  # a capsule from before DLPack 1.0
    assert ours.tolist() == [7, -4, 2.0**101]
    assert [x.tolist() for x in copies] == [[3, -4, 2.0**101]] * 2
