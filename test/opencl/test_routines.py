"""Routines on a device: independent loops are kernels, and the host drives the rest."""

import numpy as np
import pytest

from test.frontend.both_ways import data, fronts_agree


def kernel_loops(report):
    return [str(loop).startswith("a kernel") for loop in report.loops]


def on_device(function, *args):
    make = lambda: [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    report = fronts_agree(function, make, strict=True, device="OPENCL")
    assert report.replayed
    return kernel_loops(report)


def test_nest_with_its_own_loop_and_branches():
    def escape_times(xs, ys):
        out = np.zeros((len(ys), len(xs)), np.int32)
        for i in range(len(ys)):
            for j in range(len(xs)):
                c, z = complex(xs[j], ys[i]), 0j
                for n in range(40):
                    z = z * z + c
                    if z.real**2 + z.imag**2 > 4:
                        out[i, j] = n
                        break
        return out

    loops = on_device(escape_times, np.linspace(-2, 1, 37), np.linspace(-1, 1, 23))
    assert loops == [True, True, False]


def test_host_reads_and_writes_elements_between_kernels():
    def eliminate(a):
        for k in range(len(a) - 1):
            if abs(a[k, k]) < 60:
                a[k, k] += 100
            pivot = a[k, k]
            for i in range(k + 1, len(a)):
                a[i, k + 1 :] -= a[i, k] / pivot * a[k, k + 1 :]
        total = 0.0
        for i in range(len(a)):
            total += a[i, i]
        return total

    assert on_device(eliminate, data(60, 60)) == [False, True, False]


def test_work_items_have_arrays_of_their_own():
    def settle(rows):
        out = np.empty_like(rows)
        for i in range(len(rows)):
            row, turn = rows[i], np.ones(3, np.float32)
            while np.abs(row).max() > 1:
                row, turn = row[::-1] * 0.5, np.roll(turn, 1) + row[:3]
            out[i] = row + turn[0]
        return out

    assert on_device(settle, data(300, 20, dtype=np.float32)) == [True, False]


def test_arrays_stay_on_the_device_and_gaps_are_left_alone(monkeypatch, gpu):
    def smooth(u, steps):
        for _ in range(steps):
            u[1:-1] = (u[2:] + u[:-2]) / 2
            if u[5] > 100:
                break

    from llgrad import jit

    jitted, ours, theirs = jit(smooth, device="OPENCL", strict=True), data(9000), data(9000)
    jitted(ours[::-3], 30)
    smooth(theirs[::-3], 30)
    copies = []
    for name in ("copy_in", "copy_out"):
        copy = getattr(gpu, name)
        monkeypatch.setattr(
            gpu, name, lambda b, x, copy=copy: copies.append(x.nbytes) or copy(b, x)
        )
    jitted(ours[::-3], 30)
    smooth(theirs[::-3], 30)
    np.testing.assert_array_equal(ours, theirs)
    assert sum(nbytes > 1000 for nbytes in copies) == 2


def test_failed_check_raises_with_the_earlier_writes_made():
    def take(out, a, k):
        for i in range(len(k)):
            if k[i] != 3:
                out[i] += a[k[i]]

    from llgrad import jit

    jitted, out, k = jit(take, device="OPENCL"), np.zeros(400), np.zeros(400, int)
    jitted(out, np.ones(5), k)
    k[200] = 5
    with pytest.raises(IndexError):
        jitted(out, np.ones(5), k)
    assert out.tolist() == [2] * 200 + [1] * 200 and kernel_loops(jitted.report()) == [True]


def test_overlapping_arguments_stay_on_the_host():
    def shift(a, b):
        for i in range(len(b)):
            if b[i] > 0:
                a[i] = b[i]

    make = lambda: [(memory := data(401))[1:], memory[:-1]]
    assert kernel_loops(fronts_agree(shift, make, strict=True, device="OPENCL")) == [False]


def test_tensors_and_arrays():
    import llgrad.numpy as xp
    from llgrad import Tensor

    def halve(x):
        out = x * 0
        for i in range(len(x)):
            if x[i] > 3:
                out[i] = x[i] / 2
        while out.max() > 1:
            out = out / 2
        x[0] = out[1]
        return out, out[1:], x

    values = data(256, dtype=np.float32)
    for make in (Tensor, xp.asarray):
        report = fronts_agree(halve, lambda: [make(values, device="OPENCL")], 1)
        assert report.traced and kernel_loops(report) == [True, False]
