"""Values with a bound on how far a correct implementation may be from them.

Sums may be reordered and transcendentals are approximate, so a fixed tolerance would be too
tight after a cancellation or a comparison, and far too loose everywhere else.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.ir.dtype import DType, is_complex, is_float

Array = NDArray[Any]

UNKNOWN = np.inf  # the slack of an element that may be anything, even NaN
EITHER_ZERO = 5e-324  # the slack of a zero whose sign is unspecified


class Estimate(NamedTuple):
    """An array's expected value, and its *slack*: a bound on each element's error."""

    value: Array
    slack: Array | None = None  # for each element; None or 0 asks for the very same bits

    @staticmethod
    def within(value: Array, slack: Array) -> "Estimate":
        return Estimate(value, np.broadcast_to(slack, value.shape) if slack.any() else None)

    @property
    def radius(self) -> Array:
        """The slack, always as an array."""
        return np.broadcast_to(0.0, self.value.shape) if self.slack is None else self.slack

    def admits(self, actual: Array) -> Array:
        """Which elements of an array of the same shape and dtype are right."""
        radius = self.radius
        if is_complex(actual.dtype):
            real, imag = (Estimate(x, self.slack) for x in (self.value.real, self.value.imag))
            return real.admits(actual.real) & imag.admits(actual.imag)
        if not is_float(actual.dtype):
            return np.asarray((actual == self.value) | (radius > 0))
        with np.errstate(all="ignore"):
            x, y = actual.astype(np.float64), self.value.astype(np.float64)
            same = ((x == y) & (np.signbit(x) == np.signbit(y))) | (np.isnan(x) & np.isnan(y))
            return np.asarray(same | (radius == UNKNOWN) | ((radius > 0) & (abs(x - y) <= radius)))


def paired(real: Array, imag: Array) -> Array:
    """`real + 1j * imag`, without what arithmetic does to zeros and infinities."""
    shape = np.broadcast_shapes(real.shape, imag.shape)
    z = np.empty(shape, np.result_type(real, imag, np.complex64))
    z.real, z.imag = real, imag
    return z


def float_limits(dtype: DType) -> tuple[float, float, float]:
    """A float type's epsilon, its smallest subnormal and its largest finite value."""
    if dtype.name == "bfloat16":
        return 2.0**-7, 2.0**-133, 2.0**128 - 2.0**120
    info = np.finfo(dtype)
    return float(info.eps), float(info.smallest_subnormal), float(info.max)


def describe_mismatch(actual: Array, expected: Estimate) -> str | None:
    """What is wrong with `actual`, if anything is."""
    value = expected.value
    if (actual.dtype, actual.shape) != (value.dtype, value.shape):
        return f"got {actual.dtype}{list(actual.shape)}, not {value.dtype}{list(value.shape)}"
    wrong = np.argwhere(~expected.admits(actual))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    allowed = f" within {expected.radius[at]:.3g}" if expected.radius[at] else ""
    return (
        f"{len(wrong)} of {value.size} elements of {value.dtype}{list(value.shape)} are wrong: "
        f"at {list(at)}, got {actual[at].item()!r}, not {value[at].item()!r}{allowed}"
    )
