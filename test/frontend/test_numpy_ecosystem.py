"""Jitted NumPy code with SciPy, and on a local Dask cluster."""

import os

import numpy as np
import pytest

import llgrad
from llgrad import jit, value_and_grad
from test.frontend.both_ways import agrees, assert_same, data

pytestmark = pytest.mark.stress


def test_scipy_gets_real_arrays():
    from scipy import linalg, ndimage, special

    def f(x):
        smooth = np.empty_like(x)
        ndimage.uniform_filter(x * 2, 3, output=smooth)
        return linalg.solve(x, smooth[0]) + special.erf(x[1])

    assert agrees(f, data(5, 5)) == "parts"


def test_scipy_objects_and_callbacks_work():
    from scipy import integrate, sparse

    assert agrees(lambda x: sparse.diags(x * 2) @ (x + 1), data(5)) == "parts"
    decay = lambda x: integrate.solve_ivp(lambda t, y: -y * abs(x), (0, 1), x + 1).y[:, -1]
    assert agrees(decay, data(5)) == "parts"


@pytest.mark.parametrize("outer", [jit, lambda f: f])
def test_minimize(outer):
    from scipy.optimize import minimize

    def loss(w, x, y):
        return np.mean((x @ w - y) ** 2)

    x, w = data(50, 4), data(4, seed=1)
    found = minimize(outer(value_and_grad(loss)), np.zeros(4), args=(x, x @ w), jac=True)
    np.testing.assert_allclose(found.x, w, atol=1e-5)


@pytest.fixture(scope="module")
def client():
    from dask.distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster) as c,
    ):
        yield c


def test_map_blocks_and_map_overlap(client):
    import dask.array as da

    weights = data(3)

    @jit(strict=True)
    def squash(x):
        return np.tanh(x * weights[0]) + 1

    @jit(strict=True)
    def blur(x):
        out = np.zeros(x.shape)
        out[1:-1] = weights[0] * x[:-2] + weights[1] * x[1:-1] + weights[2] * x[2:]
        return out

    x = data(400, 300)
    blocks = da.from_array(x, chunks=(100, 150))
    assert_same(blocks.map_blocks(squash).compute(), squash.__wrapped__(x))
    blurred = blocks.map_overlap(blur, depth={0: 1}, boundary="none")
    assert_same(blurred.compute(), blur.__wrapped__(x))
    assert sum(client.run(lambda: llgrad.stats().kernels_run).values()) >= 16


@pytest.mark.skipif("LLGRAD_NUM_THREADS" in os.environ, reason="the workers would inherit it")
def test_a_worker_process_starts_no_more_threads(client):
    threads = client.run(lambda: llgrad.Device["CPU"].target.threads)
    assert list(threads.values()) == [int(os.environ.get("OMP_NUM_THREADS", 1))] * 2
