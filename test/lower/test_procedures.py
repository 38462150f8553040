"""Steps of a graph that are loops or Python: in a schedule, on disk, in a routine, and exported."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from llgrad import Tensor, clear_caches, explain, export, jit, stats
from llgrad.engine import lower_schedule_item
from llgrad.ir.dtype import INT64
from llgrad.lower.composite import Labels
from llgrad.lower.procedure import HostProcedure, LoopProcedure
from llgrad.numpy.base import result
from llgrad.numpy.dispatch import all_implementations
from test.workbench.conftest import exported  # noqa: F401  (a fixture)
from test.workbench.test_export import needs_gcc


@dataclass(frozen=True)
class Rising(LoopProcedure):
    """A row reversed, by way of memory of its own, and the length of the run that it rises for."""

    labels = Labels(("n",), ("n", ""))
    longest_exact = 8

    def dtype(self, operands, result):
        return INT64 if result else operands[0].dtype

    def loops(self, w, x, reverse, length):
        w.copy(copy := w.empty(x.dtype, x.shape), x.flipped(0))
        w.copy(reverse, copy)
        length[()] = 1
        for i in w.range(1, x.shape[0]):
            with w.when(length[()].eq(w.value(i)) & (x[i - 1] <= x[i])):
                length[()] = i + 1


@dataclass(frozen=True)
class Sorted(HostProcedure):
    labels = Labels(("n",), ("n",))

    def run(self, operands, results):
        assert not operands[0].flags.writeable
        results[0][...] = np.sort(operands[0])


def rising(x):
    falls = np.append(x[..., 1:] < x[..., :-1], np.ones((*x.shape[:-1], 1), bool), -1)
    return x[..., ::-1], falls.argmax(-1) + 1


def applied(procedure, x):
    return [x._new(node) for node in procedure(x.uop)]


def rows(*shape):
    return np.random.default_rng(0).normal(1, 1, shape).cumsum(-1).astype(np.float32)


@pytest.fixture
def as_numpy_functions(monkeypatch):
    """`np.sinc` gives the lengths that rows rise for, and `np.i0` sorts them."""
    for function, procedure in ((np.sinc, Rising()), (np.i0, Sorted())):
        build = lambda x, procedure=procedure: result(procedure(x.uop)[-1], x._cell.device)
        monkeypatch.setitem(all_implementations(), function, build)


@pytest.mark.parametrize("shape", [(5,), (3, 2, 40), (3000, 200), (0, 4)])
def test_loops_run_between_kernels(shape):
    x = rows(*shape)
    reverse, length = applied(Rising(), Tensor(x) * 2)
    assert_array_equal((reverse + 1).numpy(), rising(x * 2)[0] + 1)
    assert_array_equal(length.numpy(), rising(x)[1])


def test_one_compilation_serves_every_long_extent_and_is_kept_on_disk():
    applied(Rising(), Tensor(rows(20, 30)))[1].realize()
    clear_caches()
    compiled = stats().kernels_compiled
    assert_array_equal(applied(Rising(), Tensor(x := rows(70, 90)))[1].numpy(), rising(x)[1])
    assert stats().kernels_compiled == compiled


def test_both_kinds_run_on_a_device(gpu):
    x = rows(300, 40)
    reverse, length = applied(Rising(), Tensor(x, device=gpu.name) + 1)
    assert_array_equal((applied(Sorted(), reverse)[0] * 2).numpy(), np.sort(x + 1) * 2)
    assert_array_equal(length.numpy(), rising(x + 1)[1])


def test_they_can_be_scheduled_by_hand_and_explained():
    x = rows(4, 6)
    (y,) = applied(Sorted(), applied(Rising(), Tensor(x))[0])
    for item in Tensor.schedule(y):
        lower_schedule_item(item).run()
    assert_array_equal(y.numpy(), np.sort(x))
    report = explain(lambda x: applied(Sorted(), applied(Rising(), x)[0]), Tensor(x))
    assert [kernel.name for kernel in report.kernels] == ["rising_4x6", "sorted_4x6"]
    assert all(kernel.seconds > 0 for kernel in report.kernels)


def test_a_replay_stays_whole_with_any_lengths(as_numpy_functions):
    function = jit(lambda x: np.sinc(-np.i0(x * 2)) + np.sinc(x), strict=True)
    for n in (20, 21, 22, 23, 24):
        x = rows(3, n)
        assert_array_equal(function(x), 1 + rising(x)[1])
    assert function.report().traces == 3


def test_loops_become_part_of_a_routine(as_numpy_functions):
    @jit(strict=True)
    def total(x):
        found = 0
        for i in range(2, len(x)):
            found += np.sinc(x[i, :i])
        return found

    x = rows(50, 50)
    assert total(x) == sum(rising(x[i, :i])[1] for i in range(2, 50))
    assert total.report().loops


@needs_gcc
def test_loops_are_exported_and_python_is_not(as_numpy_functions, exported, tmp_path):  # noqa: F811
    function = lambda x: np.sinc(x) + np.sinc(x[:, ::2])
    native = exported(function, rows(9, 400), sizes=[{0: "m"}])
    x, found = rows(30, 400), np.zeros(30, np.int64)
    assert native(x, found, 30) == 0
    assert_array_equal(found, rising(x)[1] + rising(x[:, ::2])[1])
    with pytest.raises(ValueError, match="can't export sorted, which runs in Python"):
        export(lambda x: np.i0(x), x, path=tmp_path / "refused")
