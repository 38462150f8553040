"""`export` of Fourier transforms and special functions, on memory that ends at a guard page."""

import numpy as np
import pytest

from test.workbench.test_export import floats, needs_gcc
from test.workbench.test_export_loops import agrees

pytestmark = needs_gcc


def test_a_filter_for_any_number_of_lines(exported):
    special = pytest.importorskip("scipy.special")

    def f(x):
        spectrum = np.fft.rfft(special.ndtr(x), 24)
        return np.fft.irfft(spectrum * np.fft.fft(x, axis=0).real[:1, :1], 12)

    g = lambda x: np.fft.irfft(np.fft.rfft(special.ndtr(x), 24), 12)
    agrees(exported(f, floats(6, 7), name="fixed"), f, [floats(6, 7)])
    native = exported(g, floats(20, 7), name="sized", sizes=[{0: "n"}])
    for lines in (1, 13):
        agrees(native, g, [floats(lines, 7)], lines)


def test_a_loop_of_transforms(exported):
    def f(u):
        for _ in range(50):
            u = np.fft.irfft(np.fft.rfft(u) * 0.5) + 1
        return u

    agrees(exported(f, floats(32), name="steps"), f, [floats(32)])


ORDERINGS = {
    "kernels": lambda x: np.sort(x) - np.median(x),
    "selection": lambda x: x - np.median(x[x > 0]) + np.unique(np.floor(x)).sum(),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_sorts_and_selections_of_any_length(exported, name):
    native = exported(f := ORDERINGS[name], floats(300), sizes=[{0: "n"}])
    for length in (9, 5000):
        agrees(native, f, [floats(length)], length)
