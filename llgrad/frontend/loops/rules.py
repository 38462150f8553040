"""Imports each module that registers rules for a routine."""

# ruff: noqa: F401
from llgrad.frontend.loops.containers import (
    list_arrays,
    list_methods,
    lists,
    sequences,
    tables,
    texts,
)
from llgrad.frontend.loops.core import complexes
from llgrad.frontend.loops.draws import distributions, python_random
from llgrad.frontend.loops.numpy import arrays, calls, indexing
from llgrad.frontend.loops.transforms import batches, derivatives
