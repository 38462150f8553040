"""Runs one function on ndarrays and on Arrays, and compares all that a caller could observe."""

import warnings
from contextlib import contextmanager

import numpy as np

import llgrad.numpy as xp
from llgrad.numpy.base import SCALAR, WRITABLE
from llgrad.numpy.hooks import intercepted
from llgrad.numpy.layout import is_contiguous, placement, strided


def like(host):
    """An Array with the same values, and the same strides over a cell of its own."""
    if isinstance(host, np.generic):
        return xp.asarray(host)[()]
    if not isinstance(host, np.ndarray):
        return host
    if host.base is None or not host.size:
        return xp.asarray(host)
    memory = host.base.ravel("K")
    offset = (host.ctypes.data - memory.ctypes.data) // host.itemsize
    strides = [stride // host.itemsize for stride in host.strides]
    return strided(xp.asarray(memory)._cell, offset, host.shape, strides)


def twin(host):
    """Another ndarray with the same values and strides."""
    if not isinstance(host, np.ndarray):
        return host
    if host.base is None or not host.size:
        return host.copy("K")
    offset = host.ctypes.data - host.base.ctypes.data
    return np.ndarray(host.shape, host.dtype, host.base.ravel("K").copy(), offset, host.strides)


@contextmanager
def host_calls():
    """Collects the reasons."""
    reasons = []
    with intercepted(reasons.append):
        yield reasons


def _outcome(function, arguments):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except Exception as error:
            return error


def assert_same(got, expected, layout=True):
    if isinstance(expected, Exception) or isinstance(got, Exception):
        assert type(got) is type(expected), f"{got!r} in place of {expected!r}"
    elif isinstance(expected, tuple | list):
        assert type(got) is type(expected) and len(got) == len(expected)
        for mine, theirs in zip(got, expected):
            assert_same(mine, theirs, layout)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if isinstance(got, xp.Array):
            assert (got._role is SCALAR) == isinstance(expected, np.generic)
            if isinstance(expected, np.ndarray) and expected.size:
                assert (got._role is WRITABLE) == expected.flags.writeable
                if layout:
                    found = is_contiguous(got), is_contiguous(got, "F")
                    assert found == (expected.flags.c_contiguous, expected.flags.f_contiguous)
        if expected.dtype.kind == "f":
            close = 20 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(np.array(got), expected, rtol=close, atol=close)
        else:
            np.testing.assert_array_equal(np.array(got), expected)
    else:
        assert type(got) is type(expected) and got == expected


def _overlap(first, second):
    if first._cell is not second._cell:
        return False
    places = [
        offset + np.tensordot(strides, np.indices(array.shape), 1)
        for array in (first, second)
        for offset, strides in [placement(array)]
    ]
    return bool(np.intersect1d(*places).size)


def check(function, *arguments, compiled=True, layout=True):
    """The result or the exception, the writes to the arguments, and what aliases them.

    If `compiled`, a call that NumPy accepts must make no host call.
    """
    theirs, mine = [twin(x) for x in arguments], [like(x) for x in arguments]
    expected = _outcome(function, theirs)
    with host_calls() as reasons:
        got = _outcome(function, mine)
    if compiled and not isinstance(expected, Exception):
        assert not reasons
    assert_same(got, expected, layout)
    for array, host in zip(mine, theirs):
        if isinstance(host, np.ndarray):
            assert_same(array, host)
            if isinstance(got, xp.Array) and isinstance(expected, np.ndarray):
                assert _overlap(got, array) == np.shares_memory(expected, host)
