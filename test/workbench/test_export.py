"""`export`: objects that C programs link, checked against `jit`."""

import mmap
import shutil
import subprocess
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from llgrad import Tensor, export, grad, hessian, jit, nn, vmap
from llgrad.llvm import standalone, traffic
from llgrad.system import system

needs_gcc = pytest.mark.skipif(shutil.which("gcc") is None, reason="gcc links the objects")
x86_only = pytest.mark.skipif("x86" not in standalone.target_named(None).triple, reason="names x86")
random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


def guarded(array, gap=0):
    """A copy that ends `gap` bytes before a page that faults."""
    end = -(-(array.nbytes + gap) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(system.map_pages(end + mmap.PAGESIZE), np.uint8)
    system.guard_page(memory.ctypes.data + end)
    copy = memory[end - gap - array.nbytes : end - gap].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "out/net.h"

static bool is_full;
void *__real_malloc(size_t size);
void *__wrap_malloc(size_t size) { return is_full ? NULL : __real_malloc(size); }

int main(void) {
    float x[3 * 6], scores[3 * 2];
    for (int i = 0; i < 3 * 6; i++) x[i] = i;
    printf("%d ", net(x, scores, 3));
    for (int i = 0; i < 3 * 2; i++) printf("%.9g ", scores[i]);
    is_full = true;
    printf("%d %d %d", net(x, scores, 3), net(x, scores, 0), net(x, scores, 1ll << 40));
}
"""


@needs_gcc
def test_a_c_program_runs_a_model_with_its_weights(tmp_path):
    first, second = nn.Linear(6, 5), nn.Linear(5, 2)
    model = lambda x: second(first(x).tanh()).softmax()
    export(model, Tensor.zeros(8, 6), path=tmp_path / "out" / "net", sizes=[{0: "batch"}])
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = ["-std=c99", "-Wall", "-Werror", "-pedantic", "-Wl,--wrap=malloc", "-o", "a.out"]
    subprocess.run(["gcc", *flags, "main.c", "out/net.o", "-lm"], cwd=tmp_path, check=True)
    status, *scores, full, short, long = subprocess.check_output([tmp_path / "a.out"]).split()
    assert list(map(int, (status, full, short, long))) == [0, 1, 3, 3]
    expected = jit(model)(Tensor(np.arange(18, dtype=np.float32).reshape(3, 6))).numpy()
    np.testing.assert_allclose(list(map(float, scores)), expected.ravel(), 1e-5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.stress)


@needs_gcc
@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: (x - x.mean(0), x.sum() / x.shape[0]), 1),
        (lambda x: (x, x.T, y := x + 1, y, x.reshape(-1)), 1),
        (lambda x: x[1:] - x[:-1], 2),
        (vmap(grad(lambda x: x.softmax()[0])), 1),
        slow(vmap(hessian(lambda x: x.softmax()[0])), 1),
        slow(lambda x: (x @ x.T).softmax() @ x, 1),
        slow(lambda x: x.cumsum(0).cat(x), 1),
        slow(lambda x: (x.max(0), x.var(0, correction=0), x[-1], x > 0), 1),
        slow(lambda x: x.reshape(x.shape[0], 1, 5, 8).conv2d(Tensor.ones(3, 1, 3, 3)), 1),
    ],
)
def test_every_size_stays_within_the_arrays(exported, function, least):
    native = exported(function, Tensor.zeros(300, 40), sizes=[{0: "n"}])
    for n in (least, 37, 411):
        x = guarded(floats(n, 40))
        results = function(Tensor(x))
        expected = [y.numpy() for y in (results if isinstance(results, tuple) else [results])]
        outputs = [guarded(np.zeros_like(y)) for y in expected]
        assert native(x, *outputs, n) == 0
        for found, wanted in zip(outputs, expected):
            np.testing.assert_allclose(found, wanted, 1e-4, 1e-4)
    assert native(x, *outputs, least - 1) == native(x, *outputs, 2**40) == standalone.BAD_SIZE


@needs_gcc
def test_threads_call_a_numpy_function_at_once(exported):
    w = floats(48, 48)
    function = lambda x: np.tanh(x @ w) @ w
    native = exported(function, floats(48, 48), name="phase0")

    def check(x):
        y = np.empty_like(x)
        return all(native(x, y) == 0 and np.allclose(y, function(x), atol=1e-3) for _ in range(40))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(check, floats(4, 48, 48)))


@needs_gcc
def test_a_numpy_function_with_a_run_time_size(exported):
    function = lambda x: np.exp(x - x.mean(axis=0)) / np.sqrt((x * x).sum(1, keepdims=True))
    native = exported(function, floats(50, 3), sizes=[{0: "rows"}])
    x, y = floats(7, 3), np.empty((7, 3), np.float32)
    assert native(x, y, 7) == 0
    np.testing.assert_allclose(y, function(x), 1e-5)


@needs_gcc
def test_a_bad_index_is_reported_and_inputs_are_never_written(exported):
    def bumped(x, at):
        y = x.clone()
        y[at] += 1
        return y

    native = exported(bumped, Tensor([1, 2, 3]), Tensor([0]))
    x, y = np.array([1, 2, 3]), np.empty(3, np.int64)
    assert native(x, np.array([-1]), y) == 0 and y.tolist() == [1, 2, 4]
    assert native(x, np.array([3]), y) == standalone.BAD_INDEX and x.tolist() == [1, 2, 3]


@dataclass
class Scores:
    product: object
    labels: object


@needs_gcc
def test_arrays_in_containers_are_inputs_and_outputs(exported):
    function = lambda x, state: Scores(x * state["w"], [None, np.arange(3)])
    native = exported(function, Tensor.ones(3), OrderedDict(w=Tensor.ones(3)))
    x, w, product, labels = floats(3), floats(3), floats(3), np.zeros(3, np.int64)
    assert native(x, w, product, labels) == 0
    assert (product == x * w).all() and labels.tolist() == [0, 1, 2]


def test_a_size_that_may_be_squeezed_starts_at_two(tmp_path):
    export(lambda x: x.squeeze().sum(0), floats(9, 6), path=tmp_path / "f", sizes=[{0: "n"}])
    assert f"from 2 to {2**31}" in (tmp_path / "f.h").read_text()


@pytest.mark.parametrize(
    ("function", "top"),
    [
        (lambda x: x + Tensor.ones(50, 6)[: x.shape[0]], 50),
        (lambda x: x if x.shape[0] < 20 else -x, 19),
    ],
)
def test_a_size_stops_where_the_function_does(tmp_path, function, top):
    export(function, Tensor.zeros(9, 6), path=tmp_path / "f", sizes=[{0: "n"}])
    assert f" to {top} */" in (tmp_path / "f.h").read_text()


@needs_gcc
def test_a_sort_takes_any_length(exported):
    native = exported(lambda x: x.sort(0)[0], Tensor.zeros(9, 6), sizes=[{0: "n"}])
    for length in (2, 9, 10, 7001):
        x, y = floats(length, 6), np.empty((length, 6), np.float32)
        assert native(x, y, length) == 0
        np.testing.assert_array_equal(y, np.sort(x, 0))


@needs_gcc
def test_one_example_given_twice_is_two_inputs(exported):
    example = Tensor([1.0, 1.0])
    native = exported(lambda a, scale, unused, b: a * scale - b, example, 2.0, example, example)
    a, b, y = np.float32([5, 6]), np.float32([1, 2]), np.empty(2, np.float32)
    assert native(a, a, b, y) == 0 and y.tolist() == [9, 10]


@needs_gcc
def test_large_outputs_may_have_any_alignment(exported, monkeypatch):
    monkeypatch.setattr(traffic, "STREAMING_PART", 0)
    x = floats(1 << 20)
    native = exported(lambda x: x * 2, x)
    for gap in (0, 4, 16):
        y = guarded(np.zeros_like(x), gap)
        assert native(guarded(x, 8), y) == 0
        np.testing.assert_array_equal(y, x * 2)


@pytest.mark.parametrize(
    "name", ["my-net", "2x", "a b", "é", "x\n", "int", "exp", "malloc", "NAN", "_x", ""]
)
def test_names_that_c_cannot_have_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="identifier|reserved|C library"):
        export(lambda x: x + 1, Tensor([1.0]), path=f"{tmp_path}/out/{name}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x + Tensor.rand(20), {}, "random"),
        (lambda x: x + 1, {"cpu": "z80"}, "unknown cpu"),
        (lambda x: x + 1, {"sizes": [{0: "n*/"}]}, "C identifier"),
        (lambda x: x + 1, {"sizes": [{1: "n"}]}, "axis 1"),
        (lambda x: x + 1, {"sizes": {0: "n"}}, "an entry for each"),
        (lambda x: x * len(str(x.shape[0])), {"sizes": [{0: "n"}]}, "needs the value of n"),
        (lambda x: (x, "text"), {}, "str"),
    ],
)
def test_what_cannot_be_exported(tmp_path, function, options, message):
    with pytest.raises(ValueError, match=message):
        export(function, Tensor.ones(20), path=tmp_path / "f", **options)


@x86_only
def test_code_for_other_processors(tmp_path):
    for cpu in ("x86-64", "x86-64-v4"):
        export(lambda x: x * 3, Tensor.ones(64), path=tmp_path / cpu / "f", cpu=cpu)
        assert cpu in (tmp_path / cpu / "f.h").read_text()
    assert len({path.read_bytes() for path in tmp_path.glob("*/f.o")}) == 2
