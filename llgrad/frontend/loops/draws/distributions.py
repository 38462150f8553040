"""The methods of NumPy's generators, as plain Python that the tracer enters in their place.

Each takes the generator first, and makes the same draws from it as the original.
"""

import bisect
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from llgrad.frontend.loops.core.context import LoopContext, loop_rule
from llgrad.frontend.loops.core.stand_ins import call_stand_in, require, stands_in
from llgrad.frontend.loops.core.values import Limit, Mixed, is_ndarray, is_real
from llgrad.frontend.loops.draws.numpy_random import (
    LONG,
    LONG_END,
    exported_draw,
    integer_between,
    spare_normal,
    stream_of,
)
from llgrad.ir.dtype import INT64

BINOMIAL_WORDS = 32  # more than the C struct has in which NumPy keeps what follows from n and p
INVERTED_MEAN = 30  # above this, a RandomState draws a binomial by a method that it doesn't export


def _real(name: str, generator: Any, *parameters: Any) -> float:
    return float(exported_draw(name, float, generator, *[float(x) for x in parameters]))


def _unit(generator: Any) -> float:
    return _real("next_double", generator)


def _standard_normal(generator: Any) -> float:
    """A normal number. A RandomState uses Marsaglia's polar method, which gives two at a time."""
    if type(generator) is Generator:
        return _real("random_standard_normal", generator)
    spare = spare_normal(generator)
    if spare[0]:
        value, spare[0], spare[1] = float(spare[1]), 0, 0
        return value
    while True:
        x, y = 2.0 * _unit(generator) - 1.0, 2.0 * _unit(generator) - 1.0
        if 0.0 < (square := x * x + y * y) < 1.0:
            scale = math.sqrt(-2.0 * math.log(square) / square)
            spare[0], spare[1] = 1, scale * x
            return scale * y


def _standard_exponential(generator: Any) -> float:
    if type(generator) is Generator:
        return _real("random_standard_exponential", generator)
    return -math.log(1.0 - _unit(generator))


def _several(draw: Callable[[], Any], size: Any, dtype: Any = float) -> Any:
    if size is None:
        return draw()
    values = np.empty(size, dtype)
    flat = values.reshape(values.size)
    for at in range(len(flat)):
        flat[at] = draw()
    return values


def _random(generator: Any, size: Any = None) -> Any:
    return _several(lambda: _unit(generator), size)


def _uniform(generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    first, width = float(low), float(high) - float(low)
    require(math.isfinite(width) and (width >= 0 or type(generator) is RandomState))
    return _several(lambda: first + width * _unit(generator), size)


def _normal(generator: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    require(math.copysign(1, scale) > 0)
    return _several(lambda: float(loc) + float(scale) * _standard_normal(generator), size)


def _exponential(generator: Any, scale: Any = 1.0, size: Any = None) -> Any:
    require(math.copysign(1, scale) > 0)
    return _several(lambda: float(scale) * _standard_exponential(generator), size)


def _integer_type(generator: Any) -> Any:
    return LONG if type(generator) is RandomState else INT64


def _integers(generator: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    first, end = (0, low) if high is None else (low, high)
    return _several(lambda: integer_between(generator, first, end), size, _integer_type(generator))


def _normals(generator: Any, size: Any = None) -> Any:
    return _several(lambda: _standard_normal(generator), size)


def _poisson(generator: Any, lam: Any = 1.0, size: Any = None) -> Any:
    require(0 <= lam < (LONG_END // 2 if type(generator) is RandomState else 1e18))
    kind = _integer_type(generator)
    return _several(lambda: exported_draw("random_poisson", int, generator, float(lam)), size, kind)


def _standard_gamma(generator: Any, shape: float) -> float:
    """A gamma variate. A RandomState uses Marsaglia and Tsang's method, or rejection below 1."""
    if type(generator) is Generator:
        return _real("random_standard_gamma", generator, shape)
    if shape == 1:
        return _standard_exponential(generator)
    while shape < 1:
        u, bound = _unit(generator), _standard_exponential(generator)
        y = 0.0 if u <= 1 - shape else -math.log((1 - u) / shape)
        x = math.pow(u if u <= 1 - shape else 1 - shape + shape * y, 1 / shape)
        if x <= bound + y:
            return x
    d = shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        x = _standard_normal(generator)
        if (v := 1 + c * x) > 0:
            v, u = v * v * v, _unit(generator)
            if u < 1 - 0.0331 * (x * x) * (x * x):
                return d * v
            if math.log(u) < 0.5 * x * x + d * (1 - v + math.log(v)):
                return d * v


def _gamma(generator: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    require(shape > 0 and scale > 0)
    return _several(lambda: float(scale) * _standard_gamma(generator, float(shape)), size)


def _lognormal(generator: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    require(math.copysign(1, sigma) > 0)
    return _several(lambda: math.exp(_normal(generator, mean, sigma)), size)


def _located(name: str, generator: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    require(scale > 0)
    return _several(lambda: _real(name, generator, loc, scale), size)


def _beta(generator: Any, a: Any, b: Any, size: Any = None) -> Any:
    require(a > 0 and b > 0)
    return _several(lambda: _one_beta(generator, float(a), float(b)), size)


def _one_beta(generator: Any, a: float, b: float) -> float:
    """A RandomState takes a ratio of gammas, or uses Jöhnk's method for small shapes."""
    if type(generator) is Generator:
        return _real("random_beta", generator, a, b)
    while a <= 1 and b <= 1:
        x, y = math.pow(_unit(generator), 1 / a), math.pow(_unit(generator), 1 / b)
        if x + y <= 1:
            return x / (x + y)
    x = _standard_gamma(generator, a)
    return x / (x + _standard_gamma(generator, b))


def _chi_square(generator: Any, df: Any, size: Any = None) -> Any:
    return _gamma(generator, float(df) / 2, 2.0, size)


def _student(generator: Any, df: Any, size: Any = None) -> Any:
    def draw() -> float:
        scaled = math.sqrt(half) * _standard_normal(generator)
        return scaled / math.sqrt(_standard_gamma(generator, half))

    require((half := float(df) / 2) > 0)
    return _several(draw, size)


def _binomial(generator: Any, n: Any, p: Any, size: Any = None) -> Any:
    require(n >= 0 and 0 <= p <= 1)
    n, p = operator.index(n), float(p)
    if type(generator) is RandomState:
        require(n * min(p, 1 - p) <= INVERTED_MEAN and n < LONG_END)
        return _several(lambda: _successes(generator, n, p), size, LONG)
    arguments = p, n, np.zeros(BINOMIAL_WORDS)
    return _several(
        lambda: exported_draw("random_binomial", int, generator, *arguments), size, INT64
    )


def _successes(generator: Any, n: int, chance: float) -> int:
    """Invert the distribution of the rarer outcome, and start again far out in its tail."""
    p = min(chance, 1 - chance)
    q = 1 - p
    first, bound = math.exp(n * math.log(q)), min(n, n * p + 10 * math.sqrt(n * p * q + 1))
    count, mass, rest = 0, first, _unit(generator)
    while rest > mass:
        if (count := count + 1) > bound:
            count, mass, rest = 0, first, _unit(generator)
        else:
            rest, mass = rest - mass, (n - count + 1) * p * mass / (count * q)
    return count if chance <= 0.5 else n - count


_METHODS: dict[str, Callable[..., Any]] = {
    "poisson": _poisson,
    "random": _random,
    "random_sample": _random,
    "rand": lambda generator, *shape: _random(generator, shape or None),
    "uniform": _uniform,
    "standard_normal": _normals,
    "randn": lambda generator, *shape: _normals(generator, shape or None),
    "normal": _normal,
    "exponential": _exponential,
    "randint": _integers,
    "integers": _integers,
    "gamma": _gamma,
    "lognormal": _lognormal,
    "beta": _beta,
    "binomial": _binomial,
    "chisquare": _chi_square,
    "standard_t": _student,
    "standard_exponential": lambda generator, size=None: _exponential(generator, 1.0, size),
    "standard_gamma": lambda generator, shape, size=None: _gamma(generator, shape, 1.0, size),
    **{name: partial(_located, f"random_{name}") for name in ("gumbel", "laplace", "logistic")},
}


def _draw(function: Any, t: LoopContext, generator: Any, *args: Any, **keywords: Any) -> Any:
    is_plain = lambda x: x is None or is_real(x) or type(x) in (Mixed, tuple)
    stream_of(t, generator)
    if all(map(is_plain, (*args, *keywords.values()))):
        return call_stand_in(t, function, (generator, *args), keywords)
    are_vectors = all(is_real(x) or _is_array(t, generator, x) for x in args)
    if keywords or not are_vectors or len(args) > _PARAMETERS.get(function, 0):
        raise Limit("a draw whose parameters are arrays")
    return call_stand_in(t, _for_each, (function, generator, *args), {})


def _for_each(function: Any, generator: Any, *parameters: Any) -> Any:
    """A draw for each element of some vectors of parameters."""
    counts = [len(x) for x in parameters if isinstance(x, np.ndarray)]
    require(counts[0] == counts[-1] > 0)
    values = np.empty(counts[0], _integer_type(generator) if function in _COUNTS else float)
    for k in range(len(values)):
        given = [x[k] if isinstance(x, np.ndarray) else x for x in parameters]
        values[k] = function(generator, *given)
    return values


_COUNTS = (_poisson, _binomial)
_PARAMETERS: dict[Any, int] = dict.fromkeys((_normal, _uniform, _gamma, _beta, _binomial), 2)
_PARAMETERS |= dict.fromkeys((_poisson, _exponential), 1)
for _name, _function in _METHODS.items():
    _found = [getattr(kind, _name) for kind in (Generator, RandomState) if hasattr(kind, _name)]
    loop_rule(*_found)(partial(_draw, _function))


# Draws from an array


def _is_choice(
    t: LoopContext, generator: Any, a: Any, /, size: Any = None, replace: Any = True, p: Any = None
) -> bool:
    if replace is False:  # a Generator has several methods for that
        return type(generator) is RandomState and p is None and is_real(size)
    return replace is True and not (type(size) is tuple and not size)


@stands_in(_is_choice, Generator.choice, RandomState.choice)
def _choice(generator: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if not (is_count := isinstance(a, int | np.integer)):
        require((a := np.asarray(a)).ndim == 1)
    require((count := int(a) if is_count else len(a)) > 0)
    if not replace:
        require(0 <= size <= count)
        places = _permutation(generator, count)[:size]
    elif p is None:
        places = _integers(generator, count, size=size)
    else:
        require((p := np.asarray(p, float)).ndim == 1 and len(p) == count)
        require(p.min() >= 0 and abs(p.sum() - 1) < 1e-8)
        bounds = (totals := p.cumsum()) / totals[-1]
        pick = lambda: bisect.bisect_right(bounds, _unit(generator))
        places = _several(pick, size, _integer_type(generator))
    return a[places] if not is_count else int(places) if size is None else places


def _order(generator: Any, count: int) -> Any:
    """A random permutation, by Fisher and Yates's method."""
    order = np.arange(count)
    for k in range(count - 1, 0, -1):
        other = exported_draw("random_interval", int, generator, k)
        order[k], order[other] = order[other], order[k]
    return order


def _is_array(t: LoopContext, generator: Any, x: Any, /) -> bool:
    return is_ndarray(x) and len(t.array(x).shape) == 1


@stands_in(_is_array, Generator.shuffle, RandomState.shuffle)
def _shuffle(generator: Any, x: Any) -> None:
    x[:] = x[_order(generator, len(x))]


def _is_array_or_count(t: LoopContext, generator: Any, x: Any, /) -> bool:
    return _is_array(t, generator, x) or (is_real(x) and t.type_of(x) is int)


@stands_in(_is_array_or_count, Generator.permutation, RandomState.permutation)
def _permutation(generator: Any, x: Any) -> Any:
    if type(x) is int:
        return _order(generator, x).astype(_integer_type(generator))
    return x[_order(generator, len(x))]
