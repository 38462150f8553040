"""The inside of a worker process for NPBench. Every call gets fresh copies of the inputs."""

import gc
import pickle
import sys
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from bench.harness import CHECKED_CALLS, Harness, serve
from bench.libraries.base import Unsupported
from bench.npbench.checkout import VERSIONS, Program

Results = dict[str, np.ndarray]  # what a call returned, and its array arguments afterwards


class ProgramHarness(Harness):
    def open(self, name: str, device: str, suite: str) -> str:
        self.package = next(library for library, versions in VERSIONS.items() if name in versions)
        self.version = VERSIONS[self.package][name]
        self.options = {} if device == "CPU" else {"device": device}
        return str(getattr(import_module(self.package), "__version__", ""))

    def solve(self, case: Program, device: str, folder: Path) -> int:
        """Store a program's inputs and NumPy's results. Returns the bytes of the inputs."""
        np.random.seed(0)  # a few programs draw from the global generator
        values = dict(case.parameters)
        if case.initializer:
            name, arguments, results = case.initializer
            made = _load(case.file(), name)(*[values[argument] for argument in arguments])
            values.update(zip(results, made if len(results) > 1 else [made], strict=True))
        inputs = [values[name] for name in case.arguments]
        (folder / "inputs").write_bytes(pickle.dumps(inputs))
        returned = _load(case.file("numpy"), case.function)(*inputs)
        (folder / "answer").write_bytes(pickle.dumps(_results(case, returned, inputs)))
        return sum(x.nbytes for x in inputs if isinstance(x, np.ndarray))

    def prepare(self, case: Program, folder: Path) -> dict[str, Any]:
        """Make the first calls, and check each."""
        if not case.file(self.version).is_file():
            raise Unsupported
        self.case, self.function = case, _load(case.file(self.version), case.function)
        self.inputs = pickle.loads((folder / "inputs").read_bytes())
        self.answer = pickle.loads((folder / "answer").read_bytes())
        if self.package == "llgrad":
            import_module("llgrad").clear_caches()
            self.function = import_module("llgrad").jit(self.function, **self.options)
        times = []
        for _ in range(CHECKED_CALLS):
            times.append(self._time_batch(1))
            self._check()
        gc.collect()
        return {"first_seconds": times[0]}

    def time_round(self, seconds: float) -> float:
        median = super().time_round(seconds)
        self._check()  # a later call may run another way
        return median

    def obstacle(self) -> str:
        """Why llgrad doesn't compile the program as a whole, or nothing if it does."""
        function = _load(self.case.file(self.version), self.case.function)
        self.function = import_module("llgrad").jit(function, strict=True, **self.options)
        try:
            self._time_batch(1)
        except RuntimeError as error:
            return " ".join(str(error).split())
        self._check()
        return ""

    def _time_batch(self, count: int) -> float:
        seconds = 0.0
        for _ in range(count):
            self.last = None  # freed outside the time
            inputs = [x.copy("K") if isinstance(x, np.ndarray) else x for x in self.inputs]
            start = perf_counter()
            returned = self.function(*inputs)
            seconds += perf_counter() - start
            self.last = _results(self.case, returned, inputs)
            del returned
        return seconds

    def _check(self) -> None:
        """Raise ArithmeticError unless the last call's results are NumPy's."""
        answer, is_port = self.answer, self.package == "numba"
        if is_port:  # it may use its other arguments differently
            scratch = set(self.case.arguments) - set(self.case.outputs)
            answer = {name: x for name, x in answer.items() if name not in scratch} or answer
        for name, expected in answer.items():
            if (found := self.last.get(name)) is None:
                raise ArithmeticError(f"wrong result: no {name}")
            if found.shape != expected.shape or (found.dtype != expected.dtype and not is_port):
                raise ArithmeticError(
                    f"wrong result: {name} is {found.dtype} {found.shape}, "
                    f"not {expected.dtype} {expected.shape}"
                )
            _compare(name, found, expected, **self.case.tolerances)


def _load(path: Path, name: str) -> Callable[..., Any]:
    spec = util.spec_from_file_location(f"npbench_{path.stem}", path)
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def _results(case: Program, returned: Any, inputs: list[Any]) -> Results:
    parts = returned if isinstance(returned, tuple | list) else [returned]
    results = {f"result {at}": np.asarray(x) for at, x in enumerate(parts) if x is not None}
    return results | {n: x for n, x in zip(case.arguments, inputs) if isinstance(x, np.ndarray)}


def _compare(
    name: str, found: np.ndarray, expected: np.ndarray, rtol: float, atol: float, norm_error: float
) -> None:
    """NPBench's own test: every element is close, or else the norm of the error is small."""
    if np.array_equal(found, expected) or np.allclose(expected, found, rtol, atol, equal_nan=True):
        return
    found, expected = (x.astype(np.result_type(x, np.float64)) for x in (found, expected))
    with np.errstate(all="ignore"):
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error < norm_error:
        raise ArithmeticError(f"wrong result: error {error:.2g} in {name}, past {norm_error:g}")


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into the user's checkout
    serve(ProgramHarness())
