"""Lazy, compiled arrays that behave as NumPy's, and the Array API standard's namespace."""

from llgrad.numpy import methods  # noqa: F401
from llgrad.numpy.array import Array
from llgrad.numpy.creation import asarray

__all__ = ["Array", "asarray"]
