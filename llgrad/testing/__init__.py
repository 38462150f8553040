"""Property-based and differential tests for array code.

`check_op`, `check_grad` and the module `llgrad.testing.strategies` need Hypothesis.
"""

from llgrad.testing.checks import check_grad, check_op
from llgrad.testing.differential import check_program
from llgrad.testing.equivalence import check_jit
from llgrad.testing.interpreter import interpret
from llgrad.testing.samples import sample_array
from llgrad.testing.transforms import check_transforms

__all__ = [
    "check_grad",
    "check_jit",
    "check_op",
    "check_program",
    "check_transforms",
    "interpret",
    "sample_array",
]
