"""What a tracer sees of Arrays, and gradients through them."""

import threading
from fractions import Fraction

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor, no_grad, stats
from llgrad.frontend.graph.numbers import NumberTape
from llgrad.frontend.source import SourceWriter
from llgrad.ir.ops import Op
from llgrad.numpy.hooks import intercepted
from llgrad.numpy.layout import strided
from support.against_numpy import host_calls


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda a: bool(a[0, 0]), "bool()"),
        (np.linalg.cond, "np.linalg.cond"),
        (lambda a: a.sum(where=True), "ndarray.sum with where="),
        (lambda a: a * Fraction(1), "np.multiply (an operand of type Fraction)"),
        (np.asarray, "conversion to an ndarray"),
    ],
)
def test_each_host_call_gives_its_reason(use, reason):
    with host_calls() as reasons:
        use(xp.eye(2))
    assert reasons == [reason]


def test_an_observer_can_refuse_a_host_call_before_anything_runs():
    def refuse(reason):
        raise LookupError(reason)

    a, before = xp.arange(3) * 17, stats().kernels_run
    with intercepted(refuse), pytest.raises(LookupError, match="np.trim_zeros"):
        np.trim_zeros(a)
    assert stats().kernels_run == before


def test_other_threads_are_not_observed():
    with host_calls() as reasons:
        thread = threading.Thread(target=lambda: float(xp.asarray(1.0)))
        thread.start()
        thread.join()
    assert not reasons


def test_a_plain_operand_is_read_at_once():
    plain = np.ones(2)
    total = xp.ones(2) + plain
    plain[:] = 5
    assert total.tolist() == [2, 2]


def test_a_run_time_float_is_weak_and_stays_unread():
    tape = NumberTape(SourceWriter())
    k, a = tape.input("k", 0.5), xp.asarray([1, -2], np.float32)
    with host_calls() as reasons:
        a[a > k] = k * a[a > k]
        b = np.where(a < 0, k, a / k).clip(k, 9)
    assert (reasons, tape.specialized, b.dtype) == ([], set(), np.float32)
    assert b.tolist() == [1, 0.5]


def test_views_of_one_cell_with_any_strides():
    cell = xp.arange(6)._cell
    backwards, overlapping = strided(cell, 5, (3,), (-2,)), strided(cell, 0, (2, 2, 3), (0, 1, 1))
    backwards += 10
    assert overlapping.tolist() == [[[0, 11, 2], [11, 2, 13]]] * 2
    with pytest.raises(ValueError, match="outside"):
        strided(cell, 1, (3,), (-1,))


def test_an_interior_assignment_is_one_update():
    a, out = xp.asarray(np.ones((4, 4))), xp.zeros((4, 4))
    out[1:-1, 1:-1] = a[2:, 2:] ** 2
    assert (out.uop.op, out.uop.src[2].op) == (Op.UPDATE, Op.MUL)


def test_fortran_operands_are_computed_in_their_own_order():
    a = xp.asarray(np.ones((2, 3), order="F"))
    assert (a + a)._cell.value.src == (a._cell.value, a._cell.value)


def leaf(values):
    tensor = Tensor(np.array(values), requires_grad=True)
    return tensor, xp.asarray(tensor)


def gradient(loss, tensor):
    return Tensor._of(loss._cell, loss._view).gradient(tensor)[0].numpy()


def test_gradients_flow_through_writes_and_masks():
    tensor, x = leaf([4.0, 0.0, -1.0])
    y = x.copy()
    y[y > 0] = np.sqrt(y[y > 0])  # the slope is infinite at an element that is left out
    y[1:] *= 3
    np.testing.assert_array_equal(gradient(y.sum(), tensor), [0.25, 3, 3])
    np.testing.assert_array_equal(gradient(np.linalg.norm(x[x < 0][::-1]), tensor), [0, 0, -1])


@pytest.mark.parametrize("use", [np.trim_zeros, np.i0, lambda x: x.copy().put(1, 2)])
def test_a_gradient_is_never_lost_silently(use):
    _, x = leaf([3.0, 1.0, 2.0])
    with pytest.raises(RuntimeError, match="gradient can't flow"):
        use(x)
    with no_grad():
        use(x)


def test_reading_a_value_that_needs_a_gradient_is_an_error_only_under_a_tracer():
    _, x = leaf([3.0, 1.0])
    assert float(x.sum()) == 4
    with host_calls():
        assert x.sum() > 0 and np.argpartition(x, 1).tolist() == [1, 0] and str(x) == "[3. 1.]"
        for read in (float, np.asarray, xp.Array.item):
            with pytest.raises(RuntimeError, match="gradient can't flow"):
                read(x.sum())
