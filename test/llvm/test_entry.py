"""The native function through which Python runs a sequence."""

import gc
import sys

import numpy as np
import pytest

import llgrad
from llgrad import Device, Tensor
from llgrad.engine import lower_schedule_item
from llgrad.engine.device import Call, Require


def doubling():
    """A runner of a check and a kernel, and its frame: the result, the input and the flag."""
    cpu, x = Device["CPU"], Tensor(np.arange(4, dtype=np.uint8), device="CPU")
    (item,) = Tensor.schedule(x + x)
    run = cpu.link([Call(lower_schedule_item(item).prg, (0, 1)), Require(2, "")], 3)
    frame = [cpu.borrow(np.array(values, np.uint8)) for values in ([0] * 4, [1, 2, 3, 4], [1])]
    return run, frame


def test_it_keeps_its_code_and_names_the_step_that_failed():
    run, frame = doubling()
    llgrad.clear_caches()
    gc.collect()
    assert (run(frame, ()), frame[0].bytes.tolist()) == (-1, [2, 4, 6, 8])
    frame[2].bytes[0] = 0
    assert run(frame, ()) == 1


def test_a_bad_frame_raises_and_no_reference_leaks():
    run, frame = doubling()
    counts = [sys.getrefcount(x) for x in (*frame, frame[0].address)]
    run(frame, ())
    with pytest.raises(IndexError):
        run(frame[:2], ())
    with pytest.raises(AttributeError):
        run([frame[0], None, frame[2]], ())
    assert [sys.getrefcount(x) for x in (*frame, frame[0].address)] == counts
