"""Derives the constants of the transcendental functions. It needs mpmath.

python tools/fit_polynomials.py > llgrad/lower/math/constants.py && ruff format
"""

import sys
from functools import cache
from itertools import groupby

import mpmath as mp
from mpmath import asin, atan, atanh, cot, coth, erf, erfc, exp, expm1, log, log1p, pi, sin, sqrt

mp.mp.dps = 80
PRECISION = {4: 24, 8: 53}  # significant bits, by size in bytes
POINTS = 1000  # at which the error is judged
ROUNDS = 30

HEADER = '''"""Constants by size in bytes, written by tools/fit_polynomials.py.

Coefficients start from the lowest power, and z stands for x*x.
"""
'''


def remez(function, weight, low, high, count, divisor=0, warp=lambda x: x):
    """The p/q that minimizes the greatest |weight * (p/q - function)|, and that error.

    p has `count` coefficients. q starts with 1, and has `divisor` more. The arguments are `warp`
    of the interval, which spreads them over a wide range.
    """
    grid = [low + (high - low) * sin(pi / 2 * (i + 0.5) / POINTS) ** 2 for i in range(POINTS)]
    grid = list(map(warp, grid))
    samples = [(x, function(x), abs(weight(x))) for x in grid]
    needed, q = count + divisor + 1, [1]
    chosen = [samples[(2 * i + 1) * POINTS // (2 * needed)] for i in range(needed)]
    at = lambda terms, x: mp.polyval(terms[::-1], x)
    for _ in range(ROUNDS):
        rows = [
            [x**k for k in range(count)]
            + [-y * x ** (k + 1) for k in range(divisor)]
            + [(-1) ** i * at(q, x) / w]
            for i, (x, y, w) in enumerate(chosen)
        ]
        *terms, level = mp.lu_solve(rows, [y for _, y, _ in chosen])
        p, q = terms[:count], [1, *terms[count:]]
        errors = [(w * (at(p, x) / at(q, x) - y), (x, y, w)) for x, y, w in samples]
        runs = groupby(errors, key=lambda error: error[0] > 0)
        peaks = [max((abs(error), sample) for error, sample in run) for _, run in runs]
        worst = max(peaks)[0]
        if worst < 1.01 * abs(level):
            break
        while len(peaks) > needed:
            peaks.pop(0 if peaks[0] < peaks[-1] else -1)
        chosen = [sample for _, sample in peaks]
    return p, q, worst


def rounded(value, bits):
    with mp.workprec(bits):
        return float(+value)


def pieces(value, *widths):
    """Positive floats with these many bits, whose sum is close to `value`."""
    parts = []
    for width in widths[:-1]:
        unit = mp.mpf(2) ** (mp.frexp(value)[1] - width)
        parts.append(float(mp.floor(value / unit) * unit))
        value -= parts[-1]
    return (*parts, rounded(value, widths[-1]))


def even(function, limit, skip=1):
    """Fits p in function(x) = 1 + z*p(z), or with skip=0 in p(z), to a relative error."""
    f = lambda z: function(sqrt(z))
    return lambda z: (f(z) - skip) / z**skip, lambda z: z**skip / f(z), 0, limit**2


def half_erf(z):
    """t/x, where erf(x) = 2*t/(1 + t*t)."""
    return erf(sqrt(z)) / (1 + sqrt(1 - erf(sqrt(z)) ** 2)) / sqrt(z)


OCTAVE = log(2) / 2 * 1.001  # reduced arguments overshoot a little
RATIO = 3 - 2 * sqrt(2)  # the greatest (m - 1)/(m + 1), for m up to sqrt(2)
EXP = lambda x: expm1(x) / x, lambda x: x / exp(x), -OCTAVE, OCTAVE
EXP2 = lambda x: (2**x - 1) / x, lambda x: x / 2**x, -0.5, 0.5
EXPM1 = lambda x: (expm1(x) - x) / x**2, lambda x: x**2 / expm1(x), -OCTAVE, OCTAVE
LOG1P = lambda x: (log1p(x) - x) / x**2, lambda x: x**2 / log1p(x), sqrt(0.5) - 1, sqrt(2) - 1
ATANH = even(lambda x: atanh(x) / x, RATIO)
ATANH_TAIL = lambda z: (ATANH[0](z) - mp.mpf(1) / 3) / z, lambda z: z * z, 0, RATIO**2
LOG2 = even(lambda x: 2 * atanh(x) / x / log(2), RATIO, skip=0)
COTH = even(lambda x: x * coth(x), OCTAVE / 2)
SIN = even(lambda x: sin(x) / x, pi / 2 * 1.012)  # at this width, cos(0) rounds to 1
COT = even(lambda x: x * cot(x), pi / 4 * 1.01)
ASIN = even(lambda x: asin(x) / x, 0.5)
ATAN = even(lambda x: atan(x) / x, 1)
# These two are weighted by their effect on erf, which fades as it nears 1.
ERFC = lambda x: -log(erfc(x)) / x - 1, lambda x: x * erfc(x) / erf(x), 0, 5.9
HALF_ERF = half_erf, lambda z: sqrt(1 - erf(sqrt(z)) ** 2) / half_erf(z), 0, 3.92**2


def relative(function, low, high):
    return function, lambda x: 1 / function(x), low, high


@cache
def erfcx(x):
    return erfc(x) * exp(x * x)


@cache
def erfinv_ratio(w):
    """erfinv(x)/x, where w = -log(1 - x*x)."""
    return mp.erfinv(x := sqrt(-expm1(-w))) / x


@cache
def erfcinv_gap(s):
    """s - erfcinv(x), where s*s = -log(x)."""
    return s - mp.findroot(lambda y: log(erfc(y)) + s * s, s)


@cache
def log_gamma_ratio(x):
    return mp.loggamma(x) / (x - 1) / (x - 2)


@cache
def digamma_ratio(x):
    return mp.digamma(x) * x / (x - DIGAMMA_ROOT)


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.5)
ERFCX = relative(erfcx, 0, 1)
ERFINV = lambda w: (erfinv_ratio(w) - sqrt(pi) / 2) / w, lambda w: w / erfinv_ratio(w), 0, 4
ERFCINV = lambda least: (erfcinv_gap, lambda s: 1 / s, log(2.1), log(-log(least)) / 2)
LOG_GAMMA = relative(log_gamma_ratio, log(0.5), log(8))
DIGAMMA = relative(digamma_ratio, 0, log(9))

# Each polynomial's meaning, and for each size the problem and its number of coefficients.
FITS = {
    "EXP": ("exp(x) = 1 + x*p(x)", {4: (EXP, 5), 8: (EXP, 11)}),
    "EXPM1": ("expm1(x) = x + z*p(x)", {4: (EXPM1, 5), 8: (EXPM1, 10)}),
    "EXP2": ("2**x = 1 + x*p(x), in float64 for a float32 result", {8: (EXP2, 6)}),
    "COTH": ("x*coth(x) = 1 + z*p(z)", {4: (COTH, 2), 8: (COTH, 5)}),
    "LOG1P": ("log1p(x) = x + z*p(x)", {4: (LOG1P, 8)}),
    "ATANH": ("atanh(x) = x + x*z*p(z)", {8: (ATANH, 7)}),
    "ATANH_TAIL": ("atanh(x) = x + x*z/3 + x*z*z*p(z)", {8: (ATANH_TAIL, 7)}),
    "LOG2": ("log2((1 + x)/(1 - x)) = x*p(z), in float64 for a float32 result", {8: (LOG2, 5)}),
    "SIN": ("sin(x) = x + x*z*p(z)", {4: (SIN, 4), 8: (SIN, 8)}),
    "COT": ("x*cot(x) = 1 + z*p(z)", {4: (COT, 4), 8: (COT, 9)}),
    "ASIN": ("asin(x) = x + x*z*p(z)", {4: (ASIN, 5), 8: (ASIN, 12)}),
    "ATAN": ("atan(x) = x + x*z*p(z)", {4: (ATAN, 8), 8: (ATAN, 20)}),
    "ERFC": ("-log(erfc(x)) = x + x*p(x)", {8: (ERFC, 23)}),
}

# The same for quotients, with each one's warp, and then the `count` and `divisor` of `remez`.
QUOTIENTS = {
    "ERFCX": (
        "erfc(x)*exp(z) = p(x)/q(x), from 0 on",
        lambda t: 3 * t / (1 - t),
        {4: (ERFCX, 6, 6), 8: (ERFCX, 11, 11)},
    ),
    "ERFINV": (
        "erfinv(x)/x = sqrt(pi)/2 + w*p(w)/q(w), for w = -log(1 - z) up to 4",
        lambda w: w,
        {4: (ERFINV, 4, 4), 8: (ERFINV, 8, 8)},
    ),
    "ERFCINV": (
        "erfcinv(x) = s - p(s)/q(s), for s = sqrt(-log(x)) from 2.1 on",
        exp,
        {4: (ERFCINV(2.0**-149), 5, 4), 8: (ERFCINV(2.0**-1074), 13, 12)},
    ),
    "LOG_GAMMA": (
        "log(gamma(x)) = (x - 1)*(x - 2)*p(x)/q(x), from 1/2 to 8",
        exp,
        {4: (LOG_GAMMA, 6, 6), 8: (LOG_GAMMA, 12, 12)},
    ),
    "DIGAMMA": (
        "digamma(x) = (x - root)/x*p(x)/q(x), up to 8",
        expm1,
        {4: (DIGAMMA, 6, 4), 8: (DIGAMMA, 10, 8)},
    ),
}

SPLITS = {
    "DIGAMMA_ROOT": ("the positive one, in pieces", DIGAMMA_ROOT, {4: (24, 24), 8: (53, 53)}),
    "LN2": ("the first piece times an exponent is exact", log(2), {4: (16, 24), 8: (41, 53)}),
    "LOG10_2": ("likewise", log(2, 10), {4: (16, 24), 8: (41, 53)}),
    "PI": ("in pieces", pi, {4: (24, 24, 24), 8: (53, 53, 53)}),
    "SHORT_PI": ("pieces whose multiples are exact", pi, {4: (33, 53), 8: (33, 33, 33, 53)}),
}


def main():
    print(HEADER)
    for name, (meaning, problems) in FITS.items():
        table = {}
        for size, (problem, count) in problems.items():
            terms, _, error = remez(*problem, count)
            table[size] = tuple(rounded(term, PRECISION[size]) for term in terms)
            print(f"{name} {size}: 2**{float(log(error, 2)):.1f}", file=sys.stderr)
        print(f"# {meaning}\n{name} = {table}")
    for name, (meaning, warp, problems) in QUOTIENTS.items():
        table = {}
        for size, (problem, *counts) in problems.items():
            *pair, error = remez(*problem, *counts, warp)
            table[size] = tuple(tuple(rounded(x, PRECISION[size]) for x in terms) for terms in pair)
            print(f"{name} {size}: 2**{float(log(error, 2)):.1f}", file=sys.stderr)
        print(f"# {meaning}\n{name} = {table}")
    p, q, _ = remez(*HALF_ERF, 4, 4)
    pair = tuple(tuple(rounded(term / p[0], 24) for term in terms) for terms in (p, q))
    print(f"# p and q in float32, where erf(x) = 2*t/(1 + t*t) for t = x*p(z)/q(z)\nERF = {pair}")
    for name, (meaning, value, widths) in SPLITS.items():
        table = {size: pieces(value, *width) for size, width in widths.items()}
        print(f"# {name}: {meaning}\n{name} = {table}")
    with mp.workprec(1400):
        digits = f"{int(2**1280 / (2 * pi)):0320x}"
    lines = "\n".join(f'"{digits[start : start + 80]}"' for start in range(0, 320, 80))
    print(f"# The hexadecimal fraction of 1/(2*pi)\nTURNS_PER_RADIAN = ({lines})")


if __name__ == "__main__":
    main()
