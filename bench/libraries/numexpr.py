"""NumExpr, which fuses elementwise expressions."""

import numexpr

from bench.libraries.base import CUBIC, RATE, ROOT_TWO_OVER_PI, VOLATILITY, Array, Library


def _evaluate(expression: str, **operands: Array) -> Array:
    """Constants are passed in the first operand's type, since a literal would be a float64."""
    real = next(iter(operands.values())).dtype.type
    typed = {name: real(x) if isinstance(x, float) else x for name, x in operands.items()}
    return numexpr.evaluate(expression, typed)


class NumExpr(Library):
    version = numexpr.__version__

    def chain(self, x: Array, y: Array) -> Array:
        return _evaluate("tanh(x * y + 1) * exp(-x * x) + y", x=x, y=y)

    def options(self, spot: Array, strike: Array, years: Array) -> Array:
        names = {"s": spot, "k": strike, "t": years, "r": RATE, "v": VOLATILITY, "half": 0.5}
        d = _evaluate("(log(s / k) + (r + half * v * v) * t) / (v * sqrt(t))", **names)
        e = _evaluate("d - v * sqrt(t)", d=d, **names)
        cdf = "half * (1 + tanh(a * ({0} + b * {0} * {0} * {0})))".format
        price = f"s * {cdf('d')} - k * exp(-r * t) * {cdf('e')}"
        return _evaluate(price, d=d, e=e, a=ROOT_TWO_OVER_PI, b=CUBIC, **names)

    def axpy(self, x: Array, y: Array) -> Array:
        return _evaluate("a * x + y", x=x, y=y, a=2.5)

    def stencil(self, x: Array) -> Array:
        sides = {"n": x[:-2, 1:-1], "s": x[2:, 1:-1], "w": x[1:-1, :-2], "e": x[1:-1, 2:]}
        return _evaluate("a * (c + n + s + w + e)", c=x[1:-1, 1:-1], a=0.2, **sides)

    def tiny(self, x: Array, y: Array) -> Array:
        return _evaluate("x * y + 1", x=x, y=y)
