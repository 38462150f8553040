"""Property-based and differential tests for array code."""

from llgrad.testing.differential import check_program
from llgrad.testing.interpreter import interpret
from llgrad.testing.samples import sample_array

__all__ = ["check_program", "interpret", "sample_array"]
