"""Calls that the tracer doesn't understand, under `grad` and `explain`."""

import heapq
import logging
import random
import typing
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import explain, grad
from test.frontend.both_ways import data


def test_an_opaque_call_changes_a_local_list():
    def f(x):
        weights, heap = [1.0, 2.0, 3.0, 4.0], []
        random.Random(1).shuffle(weights)
        heapq.heappush(heap, 2.0)
        return (x * weights).sum() * heap[0]

    expected = [2.0, 4.0, 6.0, 8.0]
    random.Random(1).shuffle(expected)
    assert grad(f)(data(4)).tolist() == expected


def test_an_opaque_call_changes_a_list_with_writes_to_come():
    tables = []

    def f(x):
        tables.extend([np.zeros(2), np.ones(2), np.full(2, 2.0)])
        random.Random(1).shuffle(tables)
        return (x * tables[0]).sum()

    order = [0, 1, 2]
    random.Random(1).shuffle(order)
    assert grad(f)(data(2))[0] == order[0]
    assert [(type(x), x[0]) for x in tables] == [(np.ndarray, x) for x in order]


def test_a_callback_sees_an_attribute_that_was_just_set():
    optimize, state = pytest.importorskip("scipy.optimize"), SimpleNamespace()

    def f(x):
        state.root = np.full(2, 3.0)
        return x.sum() * optimize.brentq(lambda at: at - state.root[0], -9, 9)

    np.testing.assert_allclose(grad(f)(data(2)), 3)
    assert type(state.root) is np.ndarray


def test_a_callback_sees_an_append_and_adds_its_own():
    history = [np.zeros(2)]

    def key(at):
        history.append(len(history))
        return at

    def f(x):
        history.append(np.ones(2))
        heapq.nsmallest(1, [1], key)
        history.append(len(history))
        return x.sum()

    grad(f)(data(2))
    assert type(history[1]) is np.ndarray and history[2:] == [2, 3]


def test_explain_lets_no_opaque_call_write_a_captured_array():
    table = np.arange(8.0)

    def f(x):
        np.random.default_rng(0).shuffle(table)
        return x * table

    assert explain(f, data(8)).kernels
    assert table.tolist() == [*range(8)]


def test_a_callback_sees_a_write_to_an_array():
    optimize, root = pytest.importorskip("scipy.optimize"), np.zeros(2)

    def f(x):
        root[:] += 1
        return x.sum() * optimize.brentq(lambda at: at - root[0], -9, 9)

    np.testing.assert_allclose([grad(f)(data(1))[0] for _ in range(2)], [1, 2])
    assert root.tolist() == [2, 2]


def test_a_view_stays_a_view_across_opaque_calls():
    def f(x, table):
        rest = table[1:]
        print(end="")
        rest += 1
        before = (x * table[:3]).sum()
        np.random.default_rng(3).shuffle(table)
        after = (x * rest).sum()
        rest[0] = 7
        np.random.default_rng(4).shuffle(rest)
        return before + 100 * after

    expected = [f(row, table := np.arange(4.0)) for row in np.eye(3)]
    assert grad(f)(data(3), ours := np.arange(4.0)).tolist() == expected
    assert ours.tolist() == table.tolist()


def test_a_write_through_flat_counts_in_a_gradient():
    def f(x):
        weights = np.zeros(3)
        weights.flat[1:] = 2
        return (x * weights).sum() * sum(weights.flat)

    assert grad(f)(data(3)).tolist() == [0, 8, 8]


def test_a_gradient_flows_through_sorted_and_a_librarys_python():
    x = np.array([3.0, 1.0, 2.0])
    assert grad(lambda x: sorted(value for value in x)[0])(x).tolist() == [0, 1, 0]
    assert grad(lambda x: np.poly1d([2.0, 1.0])(x).sum())(x).tolist() == [2, 2, 2]


def test_an_opaque_call_gets_all_of_a_generator():
    class Key(typing.NamedTuple):
        value: complex

    class Odd:
        def __hash__(self):
            return 1

    f = lambda x: x.sum() * len(set(item for item in (Key(1), Odd(), Odd())))  # noqa: C401
    assert grad(f)(data(2)).tolist() == [3, 3]


def test_logging_a_loss_loses_no_gradient(caplog):
    def f(x):
        logging.getLogger(__name__).warning("%.1f", loss := (x * x).sum())
        return loss

    assert grad(f)(np.ones(2)).tolist() == [2, 2]
    assert caplog.messages == ["2.0"]
