"""Derivatives and `vmap` of NumPy functions, against JAX: `python -m bench.transforms`.

Each row is one function that takes the namespace `xp`, under the same transform in both libraries.
JAX's is jitted, in the faster of its two modes where it has a choice.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import llgrad

SECONDS = 0.3  # spent on timing each library's call


def peaks(xp, p, t, y):
    """The residuals of a sum of bell curves."""
    heights, centres, widths = p.reshape(3, -1)
    return (heights * xp.exp(-(((t[:, None] - centres) / widths) ** 2))).sum(1) - y


def rosenbrock(xp, x):
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(xp, w, x, y):
    return xp.mean(xp.logaddexp(0, -y * (x @ w)))


def network(xp, weights, x):
    for w in weights:
        x = xp.tanh(x @ w)
    return x


def energy(xp, positions):
    """Of springs between all pairs of points."""
    squares = ((positions[:, None] - positions) ** 2).sum(-1)
    return ((xp.sqrt(squares + 1e-3) - 1) ** 2).sum()


def rows() -> dict[str, tuple[Callable[[Any], Callable[..., Any]], tuple[Any, ...]]]:
    """For each, what makes the transformed function from a library, and its arguments."""
    normal = np.random.default_rng(0).standard_normal
    t, layers = np.linspace(0, 1, 5000), [normal((64, 64)) / 8 for _ in range(3)]
    data = normal((20_000, 50)), np.sign(normal(20_000))

    def product(lib):
        slope = lib.grad(partial(logistic, lib.xp))
        return lambda w, v, x, y: lib.jvp(lambda w: slope(w, x, y), (w,), (v,))[1]

    def each_gradient(lib):
        return lib.vmap(lib.grad(lambda w, x: network(lib.xp, w, x).sum()), (None, 0))

    return {
        "jacobian/tall": (
            lambda lib: lib.jacobian(partial(peaks, lib.xp)),
            (np.linspace(0.1, 1, 12), t, normal(5000)),
        ),
        "jacobian/square": (
            lambda lib: lib.jacobian(partial(network, lib.xp), 1),
            (layers, normal(64)),
        ),
        "hessian/rosenbrock": (
            lambda lib: lib.hessian(partial(rosenbrock, lib.xp)),
            (normal(300),),
        ),
        "hessian/logistic": (
            lambda lib: lib.hessian(partial(logistic, lib.xp)),
            (normal(50) / 7, *data),
        ),
        "jvp/hessian-product": (product, (normal(50) / 7, normal(50), *data)),
        "vmap/gradients": (each_gradient, (layers, normal((128, 64)))),
        "vmap/forces": (
            lambda lib: lib.vmap(lib.grad(partial(energy, lib.xp))),
            (normal((2000, 13, 3)),),
        ),
    }


def least_seconds(call: Callable[[], Any]) -> float:
    times, end = [], 0.0
    while len(times) < 4 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        end = end or time.perf_counter() + SECONDS  # the first call compiles
    return min(times)


def with_jax(make: Callable[[Any], Any], args: tuple[Any, ...], found: Any, name: str) -> float:
    """JAX's time. It also checks llgrad's result."""
    import jax

    jax.config.update("jax_enable_x64", True)
    shared = {key: getattr(jax, key) for key in ("grad", "hessian", "jvp", "vmap")}
    args, times = jax.device_put(args), []
    for mode in (jax.jacfwd, jax.jacrev) if name == "jacobian/square" else (jax.jacfwd,):
        function = jax.jit(make(SimpleNamespace(xp=jax.numpy, jacobian=mode, **shared)))
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-9), found, function(*args))
        times.append(least_seconds(lambda f=function: jax.block_until_ready(f(*args))))
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=rows(), help="the rows to run")
    parser.add_argument("--alone", action="store_true", help="time llgrad only")
    options = parser.parse_args()
    names = ("grad", "hessian", "jacobian", "jvp", "vmap")
    ours = SimpleNamespace(xp=np, **{name: getattr(llgrad, name) for name in names})
    print(f"{'':22}{'llgrad':>12}{'JAX':>12}{'speed':>8}")
    for name, (make, args) in rows().items():
        if name in (options.only or [name]):
            seconds = least_seconds(call := partial(make(ours), *args))
            line = f"{name:22}{seconds * 1e6:9.0f} us"
            if not options.alone:
                theirs = with_jax(make, args, call(), name)
                line += f"{theirs * 1e6:9.0f} us{theirs / seconds:7.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
