"""Seeing from outside whether a call was traced, replayed or compiled."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import llgrad
from llgrad import Tensor
from llgrad.frontend.dispatch import Dispatcher


def floats(*values, **options):
    return Tensor(np.array(values, np.float32), **options)


@contextmanager
def counting_traces():
    """Gives a list that gets an item for each run of a jitted function's Python."""
    traces, original = [], Dispatcher._trace

    def counted(*arguments):
        traces.append(None)
        return original(*arguments)

    with mock.patch.object(Dispatcher, "_trace", counted):
        yield traces


@contextmanager
def only_replays():
    with counting_traces() as traces:
        yield
    assert not traces


@contextmanager
def no_compiling():
    """Not even a look in the disk cache, which would hide a new kernel that another test made."""
    before = llgrad.stats().kernels_compiled, len(llgrad.engine.method_cache)
    yield
    assert (llgrad.stats().kernels_compiled, len(llgrad.engine.method_cache)) == before
