"""Special functions of float32 and float64 values: the error function's and gamma's families.

Each computes all of its branches, and gives each an argument that is safe for it. Derivatives are
other functions of this module, and so have derivatives in turn.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from operator import mul

from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.machine import at_least, at_most
from llgrad.lower.math import constants
from llgrad.lower.math.parts import fma, horner
from llgrad.ops.wrappers import with_gradient

Function = Callable[..., UOp]

_ROOT_HALF, _ROOT_PI, _ROOT_TAU = math.sqrt(0.5), math.sqrt(math.pi), math.sqrt(math.tau)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_ASYMPTOTIC = 8  # from here on, series in 1/x are accurate
# By size in bytes:
_SERIES_TERMS = {4: 3, 8: 8}
_VANISHED = {4: 15.0, 8: 39.0}  # exp(-x*x/2) is 0 from here on
_EXACT_SQUARES = {4: 2.0**8, 8: 2.0**20}  # below that, multiples of 1/this have exact squares
_FAR = {4: 2.0**13, 8: 2.0**27}  # from here on, 1/x**2 is lost beside 1
_EXACT_FACTORIALS = {4: 14, 8: 23}  # the gamma of an integer up to here is a float
_GAMMA_LIMIT = {4: 45.0, 8: 200.0}  # gamma has overflowed here, and vanished at its negative


def _has_derivative(slope: Function) -> Callable[[Function], Function]:
    """Attach a derivative to a function. `slope` takes its result, and then its arguments."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def wrapper(x: UOp, *settings: int) -> UOp:
            return with_gradient(function(x, *settings), (x,), _chain, slope, *settings)

        return wrapper

    return decorate


def _chain(node: UOp, gradient: UOp, slope: Function, *settings: int) -> tuple[UOp]:
    return (gradient * slope(node, node.src[1], *settings),)


def _quotient(x: UOp, table: Mapping[int, tuple[Sequence[float], Sequence[float]]]) -> UOp:
    top, bottom = table[x.dtype.itemsize]
    return horner(x, top) / horner(x, bottom)


def _size(x: UOp) -> UOp:
    """|x|, with a slope at 0."""
    return (x < 0).where(-x, x)


# The error function and the normal distribution


def _exp_of_square(x: UOp, factor: float) -> UOp:
    """exp(factor * x*x), where the factor is a power of two. It makes up for rounding x*x."""
    grid = _EXACT_SQUARES[x.dtype.itemsize]
    head, square = (x * grid).apply(Op.ROUND) / grid, x * x
    lost = fma(x - head, x + head, fma(head, head, -square))
    return (square * factor).apply(Op.EXP) * fma(lost, factor, 1)


def _scaled_tail(size: UOp) -> UOp:
    """erfcx of a non-negative value."""
    far = _FAR[size.dtype.itemsize]
    near = _quotient(at_most(size, far), constants.ERFCX)
    return (size > far).where(1 / _ROOT_PI / at_least(size, far), near)


def _density(x: UOp) -> UOp:
    return _exp_of_square(at_most(_size(x), _VANISHED[x.dtype.itemsize]), -0.5) / _ROOT_TAU


def erf(x: UOp) -> UOp:
    return x.apply(Op.ERF)


@_has_derivative(lambda y, x: (-(x * x)).apply(Op.EXP) * (-2 / _ROOT_PI))
def erfc(x: UOp) -> UOp:
    size = at_most(_size(x), _VANISHED[x.dtype.itemsize])
    tail = _quotient(size, constants.ERFCX) * _exp_of_square(size, -1)
    return (x < 0).where(2 - tail, tail)


@_has_derivative(lambda y, x: y * _hazard_excess(x * math.sqrt(2)) * -math.sqrt(2))
def erfcx(x: UOp) -> UOp:
    """exp(x*x) * erfc(x)"""
    tail, size = _scaled_tail(_size(x)), at_most(at_least(-x, 0), _VANISHED[x.dtype.itemsize])
    return (x < 0).where(_exp_of_square(size, 1) * 2 - tail, tail)


@_has_derivative(lambda y, x: _density(x))
def ndtr(x: UOp) -> UOp:
    """The standard normal distribution function."""
    size = at_most(_size(x), _VANISHED[x.dtype.itemsize])
    tail = _quotient(size * _ROOT_HALF, constants.ERFCX) * 0.5 * _exp_of_square(size, -0.5)
    return (x < 0).where(tail, 1 - tail)


@_has_derivative(lambda y, x: _hazard(-x))
def log_ndtr(x: UOp) -> UOp:
    scaled = _scaled_tail(_size(x) * _ROOT_HALF) * 0.5
    tail = scaled * _exp_of_square(at_most(_size(x), _VANISHED[x.dtype.itemsize]), -0.5)
    body = 1 - tail
    return (x < 0).where(scaled, body).apply(Op.LOG) - (x < 0).where(x * 0.5 * x, body - 1 + tail)


@_has_derivative(lambda y, x: y * _hazard_excess(x))
def _hazard(x: UOp) -> UOp:
    """The normal density, over the probability beyond x."""
    scaled, density = _scaled_tail(_size(x) * _ROOT_HALF) * (_ROOT_TAU / 2), _density(x)
    return (x < 0).where(density, 1) / (x < 0).where(1 - density * scaled, scaled)


def _hazard_excess(x: UOp) -> UOp:
    """The hazard less x. Where that would cancel, it is Laplace's continued fraction."""
    start, terms = (3, 16) if x.dtype.itemsize == 4 else (6, 24)
    near, far = at_most(x, start), at_least(x, start)
    fraction = x.like(0)
    for k in range(terms, 0, -1):
        fraction = k / (far + fraction)
    return (x < start).where(_hazard(near) - near, fraction)


def _inverse_erf(x: UOp, gap: UOp) -> UOp:
    """erfinv(x), where `gap` is 1 - |x|, which the caller may know more accurately."""
    is_tail = gap < 0.0093  # where the two fits overlap
    w = -is_tail.where(gap, gap * (2 - gap)).apply(Op.LOG)
    middle = at_most(w, 4)
    middle = x * fma(middle, _quotient(middle, constants.ERFINV), _ROOT_PI / 2)
    root = at_least(w, 4).apply(Op.SQRT)
    tail = root - _quotient(at_most(root, 28), constants.ERFCINV)
    return is_tail.where((x < 0).where(-tail, tail), middle)


@_has_derivative(lambda y, x: (y * y).apply(Op.EXP) * (_ROOT_PI / 2))
def erfinv(x: UOp) -> UOp:
    return _inverse_erf(x, 1 - _size(x))


@_has_derivative(lambda y, x: (y * y).apply(Op.EXP) * (-_ROOT_PI / 2))
def erfcinv(x: UOp) -> UOp:
    return _inverse_erf(1 - x, (x < 1).where(x, 2 - x))


@_has_derivative(lambda y, x: (y * y * 0.5).apply(Op.EXP) * _ROOT_TAU)
def ndtri(x: UOp) -> UOp:
    """The inverse of `ndtr`."""
    return _inverse_erf(x * 2 - 1, (x < 0.5).where(x, 1 - x) * 2) * math.sqrt(2)


# The gamma function


def sin_pi(x: UOp) -> UOp:
    """sin(pi*x), for |x| up to 1/2."""
    angle = x * math.pi
    square = angle * angle
    return fma(angle * square, horner(square, constants.SIN[x.dtype.itemsize]), angle)


def _fraction(x: UOp) -> UOp:
    """The distance from the nearest integer, with its sign."""
    return x - x.apply(Op.ROUND)


def _cot_pi(x: UOp) -> UOp:
    return sin_pi(0.5 - abs(_fraction(x))) / sin_pi(_fraction(x))


def _series(x: UOp, weight: Callable[[int], float]) -> UOp:
    """The sum of weight(k) * B(k) / x**(k - 2), over the Bernoulli numbers of even k from 2."""
    numbers = _BERNOULLI[: _SERIES_TERMS[x.dtype.itemsize]]
    return horner(1 / x * (1 / x), [b * weight(2 * at) for at, b in enumerate(numbers, 1)])


def _stirling_rest(x: UOp) -> UOp:
    return _series(x, lambda k: 1 / (k * (k - 1))) * (1 / x)


@_has_derivative(lambda y, x: digamma(x))
def gammaln(x: UOp) -> UOp:
    """log|gamma(x)|"""
    size = abs(x)
    is_small, logarithm = size < 0.5, size.apply(Op.LOG)
    near, far = at_most(size, _ASYMPTOTIC), at_least(size, _ASYMPTOTIC)
    roots = is_small.where(x, near - 2) * (is_small.where(x, near) - 1)
    value = fma(roots, _quotient(is_small.where(x + 1, near), constants.LOG_GAMMA), 0.0)
    stirling = fma(far - 0.5, logarithm - 1, _stirling_rest(far) + (math.log(_ROOT_TAU) - 0.5))
    value = (size < _ASYMPTOTIC).where(value, stirling)
    # Only a pole gives the logarithm an unusual argument, which is slow.
    is_reflected = x <= -0.5
    sine = is_reflected.where(abs(size * sin_pi(_fraction(x))), 1)
    reflected = sine.eq(0).where(math.inf, (math.pi / sine).apply(Op.LOG) - value)
    value = is_small.where(value - logarithm, is_reflected.where(reflected, value))
    return size.eq(math.inf).where(x, value)


@_has_derivative(lambda y, x: y * digamma(x))
def gamma(x: UOp) -> UOp:
    """The gamma function. Small arguments use the recurrence, so that factorials are exact."""
    last, size = _EXACT_FACTORIALS[x.dtype.itemsize], abs(x)
    is_near, near = size <= last, at_most(size, last)
    part, product = near - near.apply(Op.FLOOR), x.like(1)
    for k in range(1, last):
        product = product * at_least(near - k, 1)
    far = at_least(at_most(size, _GAMMA_LIMIT[x.dtype.itemsize]), last)
    exponent = part * (part - 1) * _quotient(part + 1, constants.LOG_GAMMA)
    root = far.apply(Op.POW, far * 0.5 - 0.25)
    # gamma(|x|) * min(|x|, 1), in two factors that can't overflow.
    first = is_near.where(product, root * (-far).apply(Op.EXP) * _ROOT_TAU)
    first = first * is_near.where(exponent, _stirling_rest(far)).apply(Op.EXP)
    second = is_near.where(1, root)
    sine = sin_pi(_fraction(x))
    sine = _fraction(x.apply(Op.ROUND) * 0.5).eq(0).where(sine, -sine)
    reflected = math.pi / ((x < 0).where(sine, 1) * at_least(size, 1)) / first / second
    reflected = sine.eq(0).where(math.nan, reflected)
    return (x < 0).where(reflected, first * second / at_most(x, 1))


@_has_derivative(lambda y, x: polygamma(x, 1))
def digamma(x: UOp) -> UOp:
    positive = (x < 0).where(1 - x, x)
    near, far = at_most(positive, _ASYMPTOTIC), at_least(positive, _ASYMPTOTIC)
    high, low = constants.DIGAMMA_ROOT[x.dtype.itemsize]
    value = (near - high - low) * _quotient(near, constants.DIGAMMA) / near
    asymptotic = far.apply(Op.LOG) - fma(_series(far, lambda k: 1 / k), 1 / far, 0.5) * (1 / far)
    value = (positive < _ASYMPTOTIC).where(value, asymptotic)
    negative = (x < 0).where(x, 0.5)
    return _fraction(negative).eq(0).where(math.nan, value - _cot_pi(negative) * math.pi)


@_has_derivative(lambda y, x, order: polygamma(x, order + 1))
def polygamma(x: UOp, order: int) -> UOp:
    """A derivative of `digamma`: a sum of powers, whose tail is Euler and Maclaurin's."""

    def power(base: UOp, exponent: int) -> UOp:
        return reduce(mul, [1 / base] * exponent)

    positive, terms = (x < 0).where(1 - x, x), _ASYMPTOTIC + 2 * order
    far = positive + terms
    series = _series(far, lambda k: math.comb(k + order - 1, order) / k)
    total = power(far, order) * fma(fma(series, 1 / far, 0.5), 1 / far, 1 / order)
    for k in reversed(range(terms)):
        total = total + power(positive + k, order + 1)
    total = total * math.factorial(order)
    # Each derivative of the cotangent is a polynomial in it.
    cot = [0.0, -math.pi]
    for _ in range(order):
        slope = [k * -math.pi * c for k, c in enumerate(cot)][1:]
        cot = [a + b for a, b in zip([*slope, 0, 0], [0, 0, *slope])]
    negative = (x < 0).where(x.eq(-math.inf).where(-1, x), 0.5)  # SciPy takes -inf for a pole
    reflected = horner(_cot_pi(negative), cot) - total
    return (x < 0).where(reflected, total if order % 2 else -total)


# Logistic functions and entropies


@_has_derivative(lambda y, x: y * expit(-x))
def expit(x: UOp) -> UOp:
    return x.apply(Op.SIGMOID)


@_has_derivative(lambda y, x: expit(-x))
def log_expit(x: UOp) -> UOp:
    return (x < 0).where(x, 0) - (-_size(x)).apply(Op.EXP).apply(Op.LOG1P)


@_has_derivative(lambda y, x: 1 / (x * (1 - x)))
def logit(x: UOp) -> UOp:
    central = ((at_least(x, 0.25) * 2 - 1) / (1 - x)).apply(Op.LOG1P)
    return (x < 0.25).where((x / (1 - x)).apply(Op.LOG), central)


def _times_logarithm(op: Op, pole: float, x: UOp, y: UOp) -> UOp:
    """`x * log(y)` or `x * log1p(y)`. Where x is 0, this is 0 for any y but NaN."""
    is_unused = x.eq(0) & ((y <= pole) | y.eq(math.inf))
    return x * is_unused.where(pole + 1, y).apply(op) + x.eq(0).where(x.like(0), -0.0)


def xlogy(x: UOp, y: UOp) -> UOp:
    return _times_logarithm(Op.LOG, 0, x, y)


def xlog1py(x: UOp, y: UOp) -> UOp:
    return _times_logarithm(Op.LOG1P, -1, x, y)


@_has_derivative(lambda y, x: -1 - x.apply(Op.LOG))
def entr(x: UOp) -> UOp:
    return (x < 0).where(-math.inf, x.eq(0).where(0, -xlogy(x, x)))
