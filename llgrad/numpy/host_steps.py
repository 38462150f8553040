"""Host steps: functions that NumPy or SciPy computes as a step of the graph, with no break.

Their results' shapes follow from their arguments'. They are the decompositions of `np.linalg`, and
the filters of `scipy.ndimage`.
"""

import inspect
import string
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.engine.device import Device
from llgrad.ir.dtype import BOOL, INT64, DType, is_complex
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.composite import Labels
from llgrad.numpy.base import Array, Unsupported, fresh, result
from llgrad.numpy.dispatch import implements
from llgrad.numpy.host_calls import read_integer
from llgrad.numpy.operands import arrays, device_of
from llgrad.numpy.solvers import RESULTS, can_ask_numpy, result_dtype
from llgrad.ops import decompositions
from llgrad.ops.axes import static
from llgrad.ops.creation import full
from llgrad.ops.decompositions import QR, SVD, Eig, Eigh, HostFunction, PseudoInverse
from llgrad.ops.failures import DIVERGED, REFUSED, Condition, checked
from llgrad.ops.movement import squeeze, unsqueeze
from llgrad.ops.reductions import reduce_all
from llgrad.tensor.promotion import DEFAULTS


def _matrices(*values: Any, is_square: bool = False) -> tuple[list[UOp], Device]:
    given = arrays(*values)
    shape = given[0].uop.shape
    if len(shape) < 2 or not all(x.size for x in given) or (is_square and shape[-1] != shape[-2]):
        raise Unsupported("this shape")
    return [x.uop.cast(result_dtype(given)) for x in given], device_of(given)


def _results(nodes: Sequence[UOp], device: Device, *others: Condition) -> list[Array]:
    """A step's results as Arrays. The last node says whether NumPy succeeded, and is checked."""
    values = checked(nodes[:-1], [(nodes[-1], DIVERGED), *others], device)
    return [result(value, device) for value in values]


def _is_upper(triangle: Any) -> bool:
    return bool(("L", "U").index(triangle.upper()))


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: Any = "L") -> Any:
    (matrix,), device = _matrices(a, is_square=True)
    return RESULTS.EighResult(*_results(Eigh(_is_upper(UPLO))(matrix), device))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: Any = "L") -> Array:
    (matrix,), device = _matrices(a, is_square=True)
    return _results(decompositions.eigenvalues(matrix, _is_upper(UPLO)), device)[0]


@cache
def _eig_may_be_real() -> bool:
    return not is_complex(np.linalg.eigvals(np.eye(1)).dtype)


def _eig(has_vectors: bool, a: Any) -> Any:
    """`eig` and `eigvals`.

    NumPy's results are real if all the eigenvalues are, which a replay must guess.
    """
    (matrix,), device = _matrices(a, is_square=True)
    if matrix.flags & GRAD:
        raise Unsupported("a matrix that needs a gradient")
    found = _results(Eig(has_vectors)(matrix), device)
    if _eig_may_be_real() and not is_complex(matrix.dtype):
        is_real = reduce_all(found[0].uop.imag.eq(0), Op.MIN).cast(INT64)
        if read_integer("np.linalg.eig, whose dtype depends on its values", is_real, device):
            found = [x.real for x in found]
    return RESULTS.EigResult(*found) if has_vectors else found[0]


implements(np.linalg.eig)(partial(_eig, True))
implements(np.linalg.eigvals)(partial(_eig, False))


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    if not compute_uv:
        return _singular_values(a)
    (matrix,), device = _matrices(a)
    return RESULTS.SVDResult(*_results(SVD(bool(full_matrices))(matrix), device))


@implements(np.linalg.svdvals)
def _singular_values(x: Any, /) -> Array:
    (matrix,), device = _matrices(x)
    return _results(decompositions.singular_values(matrix), device)[0]


@implements(np.linalg.qr)
def _qr(a: Any, mode: Any = "reduced") -> Any:
    (matrix,), device = _matrices(a)
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"mode={mode!r}")
    needs_q = mode == "r" and matrix.flags & GRAD
    found = _results(QR("reduced" if needs_q else mode)(matrix), device)
    return found[-1] if mode == "r" else RESULTS.QRResult(*found)


def _cutoff(given: Any, default: float) -> float:
    if given is not None and np.ndim(given):
        raise Unsupported("a cutoff for each matrix")
    return default if given is None else float(given)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None) -> Array:
    (matrix,), device = _matrices(a)
    return _results(PseudoInverse(_cutoff(rcond, 1e-15))(matrix), device)[0]


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    """`lstsq` gives residuals only if a tall matrix has full rank. A replay assumes that it has."""
    (matrix, side), device = _matrices(a, b)
    if len(matrix.shape) != 2 or len(side.shape) not in (1, 2) or side.shape[0] != matrix.shape[0]:
        raise Unsupported("this shape")
    rows, columns = map(static, matrix.shape)
    cutoff = _cutoff(rcond, sys.float_info.epsilon * max(rows, columns))
    is_vector, is_tall = len(side.shape) == 1, rows > columns
    x, *others = decompositions.least_squares(
        matrix, unsqueeze(side, 1) if is_vector else side, cutoff
    )
    trace = this_thread.trace
    assumes = is_tall and trace is not None and (trace.is_routine or can_ask_numpy(matrix, side))
    assumed = [(others[1].eq(columns), "a matrix lacks full rank")] * assumes
    found = _results([squeeze(x, (1,)) if is_vector else x, *others], device, *assumed)
    reason = "np.linalg.lstsq, whose shapes depend on its rank"
    if not (assumes or (is_tall and read_integer(reason, found[2].uop, device) == columns)):
        found[1] = fresh(full((0,), 0, found[1].dtype), device)
    return tuple(found)


# Filters

_FILTERS = """convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d
    gaussian_gradient_magnitude gaussian_laplace grey_closing grey_dilation grey_erosion
    grey_opening laplace maximum_filter maximum_filter1d median_filter minimum_filter
    minimum_filter1d percentile_filter prewitt rank_filter shift sobel uniform_filter
    uniform_filter1d binary_closing binary_dilation binary_erosion binary_fill_holes
    binary_opening"""


@dataclass(frozen=True)
class Filter(HostFunction):
    """A function of `scipy.ndimage` whose result has its input's shape."""

    function: str
    arrays: tuple[tuple[str, int], ...]  # the parameter and the rank of each operand
    settings: tuple[tuple[str, Any], ...]

    takes_batches = False

    @property
    def name(self) -> str:
        return self.function

    @property
    def labels(self) -> Labels:
        letters = iter(string.ascii_letters)
        axes = ["".join([next(letters) for _ in range(rank)]) for _, rank in self.arrays]
        return Labels(tuple(axes), (axes[0], ""))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return BOOL if result or self.function.startswith("binary") else operands[0].dtype

    def call(self, *operands: Any) -> Sequence[Any]:
        given = {name: x for (name, _), x in zip(self.arrays, operands)}
        return [
            getattr(sys.modules["scipy.ndimage"], self.function)(**given, **dict(self.settings))
        ]


def _setting(value: Any) -> Any:
    """An argument that is no array, as a constant."""
    if type(value) in (list, tuple):
        return tuple(map(_setting, value))
    if type(value) in DEFAULTS and not isinstance(value, complex):
        return value.__class__(value)  # and not a trace's proxy
    if value is not None and type(value) is not str:
        raise Unsupported(f"an argument of type {type(value).__name__}")
    return value


def _filter(name: str, *args: Any, **keywords: Any) -> Array:
    function = getattr(sys.modules["scipy.ndimage"], name)
    given = inspect.signature(function).bind(*args, **keywords).arguments
    given |= given.pop("kwargs", {})
    names = [key for key, x in given.items() if isinstance(x, Array | np.ndarray | np.generic)]
    operands = arrays(*[given[key] for key in names])
    if names[:1] != ["input"] or given.get("output") is not None:
        raise Unsupported("output=, or an input that is no array")
    if any(not x.size or is_complex(x.dtype) or x.uop.flags & GRAD for x in operands):
        raise Unsupported("an array that is empty or complex, or needs a gradient")
    settings = tuple([(key, _setting(x)) for key, x in given.items() if key not in names])
    step = Filter(name, tuple([(key, x.ndim) for key, x in zip(names, operands)]), settings)
    (value, succeeded), device = step(*[x.uop for x in operands]), device_of(operands)
    return fresh(checked([value], [(succeeded, REFUSED)], device)[0], device)


for _name in _FILTERS.split():
    implements(f"scipy.ndimage.{_name}")(partial(_filter, _name))
