"""A signal's handler raises at each point of a jitted call."""

import dis
import gc
import os

import numpy as np
import pytest

from llgrad import Tensor, jit, no_grad
from llgrad.engine.cell import Cell, this_thread
from llgrad.numpy.hooks import hooks
from llgrad.tensor.modes import mode
from test.test_signals import handle, with_signal_at  # noqa: F401

stops = []


def stop_where_cpython_can(number, frame):
    """The signal comes from a trace function, which also runs where no real one is looked for."""
    while frame and frame.f_code.co_name != "count":
        frame = frame.f_back
    entered = frame and frame.f_back.f_code.co_code[frame.f_back.f_lasti :][:2]
    if entered != bytes([dis.opmap["RESUME"], 2]):
        stops.append(number)
        raise TimeoutError


def is_interrupted(at, call):
    stops.clear()
    gc.disable()  # its callbacks, such as that of Hypothesis, would drop the error
    try:
        with_signal_at(at, call)
    except TimeoutError:
        return True
    finally:
        gc.enable()
    return False


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_an_interrupt_anywhere_in_a_call_in_parts_leaves_its_blocks(handle):  # noqa: F811
    @jit(device="CPU")
    def f(x):
        with no_grad():
            y = x * 2
            os.getpid()
        os.getpid()
        with no_grad():
            y = y + 1
            os.getpid()
            y = y * 3
        return y

    handle(stop_where_cpython_can)
    x = Tensor.ones(2).realize()
    call = lambda: f(x)
    call(), call()
    for at in range(1, with_signal_at(0, call)):
        assert is_interrupted(at, call) == bool(stops)
        records, mode.records = mode.records, True
        assert records


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_an_interrupt_while_frames_go_back_to_cpython_leaves_their_blocks(handle):  # noqa: F811
    def inner(x):
        x = x * 2
        os.getpid()
        return locals()["x"]

    @jit(device="CPU")
    def f(x, log):
        try:
            log.append("begun")
            return inner(x)
        finally:
            log += ["ended"]

    handle(stop_where_cpython_can)
    x, call = Tensor.ones(2).realize(), lambda: f(x, log)
    log = []
    call(), call()
    assert "locals" in f.report().fallbacks[0].reason
    for at in range(1, with_signal_at(0, call)):
        log = []
        assert is_interrupted(at, call) == bool(stops)
        assert log in ([], ["begun", "ended"])


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_handlers_error_during_a_trace_is_not_lost(handle):  # noqa: F811
    handle(stop_where_cpython_can)
    call = lambda: jit(lambda x: np.sort(x * 2).sum())(np.ones(3))
    call()
    count = with_signal_at(0, call)
    for at in range(1, count, count // 40):
        assert is_interrupted(at, call) == bool(stops)
        assert hooks.on_host_call is None and this_thread.trace is None
        assert type(vars(Cell)["value"]) is not property
