"""The examples that need PyTorch."""

import pytest
import torch

from llgrad import Tensor
from llgrad.torch import backend
from support.docstrings import public_names, run_examples

NAMES = public_names("llgrad.torch") | {"llgrad.Tensor.torch": Tensor.torch}


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name):
    torch.compiler.reset()
    backend.reset()
    run_examples(name, NAMES[name], torch=torch)
