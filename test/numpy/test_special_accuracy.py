"""The errors of the special functions, against mpmath.

`python test/numpy/test_special_accuracy.py` prints the table in docs/accuracy.md.
"""

from functools import cache, partial

import numpy as np
import pytest

import llgrad.numpy as xp

mp, special = pytest.importorskip("mpmath"), pytest.importorskip("scipy.special")

FLOATS = (np.float32, np.float64)
LIMIT = 10  # ULP


@cache
def references():
    def erfcinv(x):
        if abs(1 - x) < 0.9:
            return mp.erfinv(1 - x)
        near = min(x, 2 - x)
        root = mp.findroot(lambda y: mp.log(mp.erfc(y) / near), mp.sqrt(-mp.log(near)))
        return root if x < 1 else -root

    def erfc(x):
        return mp.erfc(max(min(x, 100), -100))

    def erfcx(x):
        return mp.erfc(x) * mp.exp(x * x) if x < 1e9 else 1 / x / mp.sqrt(mp.pi)

    def log_ndtr(x):
        y = x / mp.sqrt(2)
        return mp.log1p(-erfc(y) / 2) if x > 0 else mp.log(erfcx(-y) / 2) - y * y

    return {
        "erfc": erfc,
        "erfcx": lambda x: erfcx(max(x, -30)),
        "ndtr": lambda x: erfc(-x / mp.sqrt(2)) / 2,
        "log_ndtr": log_ndtr,
        "erfinv": mp.erfinv,
        "erfcinv": erfcinv,
        "ndtri": lambda x: -mp.sqrt(2) * erfcinv(2 * x),
        "gamma": lambda x: mp.gamma(min(x, 200)),
        "gammaln": lambda x: mp.loggamma(x).real,
        "digamma": mp.digamma,
        "logit": lambda x: mp.log(x / (1 - x)),
        "log_expit": lambda x: min(x, 0) - mp.log1p(mp.exp(-min(abs(x), 1000))),
    }


def samples(name, dtype, count):
    """Even spreads at several scales, every magnitude, and the neighbourhoods of hard points."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    spread = partial(random.uniform, size=count)
    small = np.sign(spread(-1, 1)) * 2 ** -spread(1, info.nmant)
    sizes = 2 ** spread(info.minexp - info.nmant, info.maxexp - 1) * np.sign(small)
    if name in ("erfinv", "erfcinv", "ndtri", "logit"):
        x = [spread(-1, 2), spread(0, 1), spread(0, 0.03), sizes, small, 1 + small, 0.5 + small]
        low, high = -(name == "erfinv"), 1 + (name == "erfcinv")
        return (x := np.concatenate(x).astype(dtype))[(x > low) & (x < high)]
    x = [*[spread(-top, top) for top in (1, 3, 10, 40, 180)], sizes, 1 + small, 2 + small]
    x = np.concatenate([*x, 1.4616321449683623 + small]).astype(dtype)
    return x[(x > 0) | (x % 1 != 0)] if "gamma" in name else x


def worst_error(name, dtype, count):
    """In ULP. Two functions have zeros below 0, where their errors are absolute."""
    info, x = np.finfo(dtype), samples(name, dtype, count)
    top, errors = mp.ldexp(1, info.maxexp), []
    clip = lambda y: max(min(y, top), -top)
    with mp.workprec(100):
        for at, y in zip(x.tolist(), getattr(special, name)(xp.asarray(x)).tolist()):
            exact = clip(references()[name](mp.mpf(at)))
            least = 4 if at < 0 and name in ("gammaln", "digamma") else float(info.tiny)
            unit = mp.ldexp(1, mp.frexp(max(abs(exact), least))[1] - info.nmant - 1)
            errors.append(float(abs(clip(mp.mpf(y)) - exact) / unit))
    return np.max(errors), x[np.argmax(errors)]


@pytest.mark.stress
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", references())
def test_accuracy(name, dtype):
    error, where = worst_error(name, dtype, 100)
    assert error <= LIMIT, where


if __name__ == "__main__":
    for name in references():
        cells = [f"{worst_error(name, dtype, 400)[0]:.1f}" for dtype in FLOATS]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
