"""One case of each kind of native code, for slow platforms and for each end of Python's range."""

import random

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit
from llgrad.testing import check_program, sample_array


def data(*shape, dtype="float64", seed=0):
    values = np.random.default_rng(seed).normal(size=(2, *shape)) * 4
    return (values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)


def tensor(*shape, dtype="float32", kind="whole", seed=0):
    return Tensor(sample_array(shape, dtype, kind, seed))


def escape_times(c):
    times = np.zeros(len(c), np.int64)
    for i in range(len(c)):
        z = 0j
        while abs(z) < 2 and times[i] < 50:
            z = z * z + c[i] / 8
            times[i] += 1
    return times


def smooth(x):
    for _ in range(100):
        x = x.copy()
        x[1:-1] = (x[:-2] + x[2:]) / 2
    return x


def rises(x):
    found = []
    for i in range(1, len(x)):
        if x[i] > x[i - 1]:
            found.append(i // 3)
    return np.array(found)


def narrowed(x):
    with np.errstate(all="ignore"):
        return [(x * 1e9).astype(to) for to in (np.uint8, np.int32, np.uint32, np.int64)]


ON_ARRAYS = {
    "map": (lambda x: np.sin(x * 1e9) + np.exp(x) % 3, data(101)),
    "threaded map": (lambda x: x * 2 + 1, data(300_001, dtype="float32")),
    "casts": (narrowed, data(128)),  # on Arm, NumPy gives others after its last whole vector
    "transpose": (lambda x: x + x.T, data(70, 70, dtype="float32")),
    "reductions": (lambda x: (x.sum(), x.max(0), x.argmax(1), x.cumsum(1)), data(301, 203)),
    "product": (lambda x: x.T @ x, data(150, 131)),
    "complex": (lambda z: np.exp(z / 8) / z @ z.T, data(20, 33, dtype="complex128")),
    "sorts": (lambda x: (np.sort(x), np.argsort(x[:300])), data(5001, dtype="float32")),
    "mask": (lambda x: x[x > 1], data(1001)),
    "histogram": (lambda x: np.bincount(x & 7, minlength=8), data(1001, dtype="int64")),
    "fft": (np.fft.fft, data(5, 96, dtype="complex128")),
    "solve": (lambda x: np.linalg.solve(x, x[0]), data(20, 20)),
    "threaded loop": (escape_times, data(20_000, dtype="complex128")),
    "loop of array statements": (smooth, data(203)),
    "loop that grows a list": (rises, data(1001)),
}

ON_TENSORS = {
    "product": lambda: (tensor(37, 70) @ tensor(70, 45, seed=1)).relu(),
    "softmax": lambda: tensor(37, 70).softmax(),
    "convolution": lambda: tensor(2, 3, 9, 9).conv2d(tensor(5, 3, 3, 3), padding=1).max_pool2d(),
    "wide convolution": lambda: tensor(1, 32, 16, 16).conv2d(tensor(32, 32, 3, 3), padding=1),
    "attention": lambda: tensor(37, 16).scaled_dot_product_attention(
        tensor(70, 16, seed=1), tensor(70, 16, seed=2), is_causal=True
    ),
    "float16": lambda: (x := tensor(203, dtype="float16", kind="awkward")) * x.exp(),
    "bfloat16": lambda: (x := tensor(203, dtype="bfloat16", kind="awkward")) / x.sqrt(),
    "draws": lambda: Tensor.rand(203) + Tensor.randn(203),
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_arrays(name):
    function, x = ON_ARRAYS[name]
    jitted, expected = jit(function, strict=True), function(x)
    for _ in range(4):  # the last takes the shortcut, if there is one
        got = jitted(x)
        for ours, theirs in zip(*[y if type(y) in (list, tuple) else [y] for y in (got, expected)]):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, strict=True)
    assert jitted.report().latest == "replayed"


@pytest.mark.parametrize("name", ON_TENSORS)
def test_tensors(name):
    check_program(lambda: [ON_TENSORS[name]()])


def test_draws_in_a_loop():
    def walk(x, numpys, pythons):
        for i in range(1, len(x)):
            x[i] = x[i - 1] + numpys.standard_normal() + numpys.integers(5) + pythons.random()
        return x

    ours, theirs = (
        f(np.zeros(1000), np.random.default_rng(0), random.Random(0))
        for f in (jit(walk, strict=True), walk)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_a_gradient():
    x = data(203)
    gradient = llgrad.grad(lambda x: np.tanh(x).sum())(x)
    np.testing.assert_allclose(gradient, 1 - np.tanh(x) ** 2, atol=1e-12)
