"""SciPy's FFTs, on every core, and its factorizations."""

import os
from types import SimpleNamespace

import scipy
import scipy.fft
import scipy.linalg

from bench.cases import Case
from bench.libraries.base import Array, Formulas, Function


class SciPy(Formulas):
    xp = SimpleNamespace(fft=scipy.fft, linalg=scipy.linalg)
    version = scipy.__version__

    def workload(self, case: Case) -> Function | None:
        has_own = any(x in case.workload for x in ("fft", "filter", "cholesky", "solve", "inverse"))
        return super().workload(case) if has_own and case.arguments else None

    def compile(self, function: Function) -> Function:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else -1

        def threaded(*arguments: Array) -> Array:
            with scipy.fft.set_workers(cores):
                return function(*arguments)

        return threaded

    def cholesky(self, a: Array) -> Array:
        return scipy.linalg.cholesky(a, lower=True, check_finite=False)

    def solve(self, a: Array, b: Array) -> Array:
        return scipy.linalg.solve(a, b, check_finite=False, assume_a="general")
