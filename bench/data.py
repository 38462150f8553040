"""A case's random inputs and float64 answer, shared between processes through a folder."""

from pathlib import Path

import ml_dtypes
import numpy as np

from bench.cases import Case

# The largest error allowed, relative to an element's size plus a typical element's.
# The float32 bound is tight enough to catch TF32.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-10}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}
# Rounding builds up over layers, and Adam's first updates are the gradients' signs.
NETWORK_TOLERANCE = 1e-3
MIXED_TOLERANCE = 5e-3  # of a float32 result, from products in bfloat16
_CHUNK = 1 << 16  # elements compared at a time, so that the temporaries stay in cache


def make_inputs(case: Case) -> list[np.ndarray]:
    """The inputs as they are stored: a transposed one has its last two axes swapped."""
    if case.arguments:
        return list(case.arguments())
    random = np.random.default_rng(0)
    drawn = np.float64 if case.dtype == "float64" else np.float32
    arrays = []
    for index, spec in enumerate(case.inputs):
        shape = spec.shape
        if index in case.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if spec.bounds is None:
            array = random.standard_normal(shape, drawn)
            array *= spec.scale
        else:
            array = random.random(shape, drawn)
            array *= spec.bounds[1] - spec.bounds[0]
            array += spec.bounds[0]
        arrays.append(array.astype(np.int64 if spec.integer else case.dtype, copy=False))
    return arrays


def save(
    folder: Path, case: Case, inputs: list[np.ndarray], answer: np.ndarray, stride: int
) -> int:
    """Store the inputs and every `stride`th element of the answer. Returns the bytes of both."""
    for index, array in enumerate(inputs[: len(case.inputs)]):
        np.save(folder / f"input{index}.npy", array)
    np.save(folder / "answer.npy", answer.reshape(-1)[::stride])
    np.save(folder / "layout.npy", np.array([stride, *answer.shape]))
    return (
        sum(getattr(array, "nbytes", 0) for array in inputs)
        + (answer.size + case.parameters) * np.dtype(case.dtype).itemsize
    )


def load_inputs(folder: Path, case: Case) -> list[np.ndarray]:
    if case.arguments:
        return make_inputs(case)
    arrays = [np.load(folder / f"input{index}.npy") for index in range(len(case.inputs))]
    return [x.view(ml_dtypes.bfloat16) if x.dtype.kind == "V" else x for x in arrays]


def check(folder: Path, case: Case, result: np.ndarray) -> float:
    """The error of a result against the stored answer. Raises ArithmeticError if it is wrong."""
    stride, *shape = np.load(folder / "layout.npy").tolist()
    answer = np.load(folder / "answer.npy", mmap_mode="r")
    as_numpy = case.is_program or case.arguments
    dtype = answer.dtype.name if as_numpy else "float32" if case.is_model else case.dtype
    if (result.dtype, result.shape) != (dtype, tuple(shape)):
        raise ArithmeticError(
            f"wrong result: {result.dtype} {result.shape}, not {dtype} {tuple(shape)}"
        )
    error = relative_error(result.reshape(-1)[::stride], answer)
    is_network = case.trains or case.is_model
    tolerance = NETWORK_TOLERANCE if is_network else TOLERANCES.get(dtype, 0)
    if case.arguments and tolerance:
        tolerance = TOLERANCES[case.dtype]
    if is_network and case.dtype == "bfloat16":
        tolerance = MIXED_TOLERANCE
    if not error <= tolerance:
        raise ArithmeticError(f"wrong result: error {error:.2g}, past {tolerance:g}")
    return error


def relative_error(result: np.ndarray, answer: np.ndarray) -> float:
    """The largest error between two vectors; NaN if the result holds one."""
    answer = np.asarray(answer, np.complex128 if answer.dtype.kind == "c" else np.float64)
    typical = np.sqrt(np.mean(np.square(abs(answer[:_CHUNK])))) or 1.0
    chunks = (slice(start, start + _CHUNK) for start in range(0, len(answer), _CHUNK))
    errors = [np.max(abs(result[at] - answer[at]) / (abs(answer[at]) + typical)) for at in chunks]
    return float(np.max(errors))
