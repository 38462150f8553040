"""Measures the float32 functions of one argument at all 2**32 arguments, for docs/accuracy.md.

The reference is llgrad's own float64 function, whose error is 2**-29 as large, and which
test/lower/test_math.py samples against long double. Each comparison is one fused kernel.

    python tools/sweep_float32.py [FUNCTION ...] [--part I N]
"""

import argparse
import sys

import numpy as np

from llgrad import Tensor, jit

NAMES = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh sigmoid erf"
)
LIMIT = 4
CHUNK = 1 << 22  # arguments in one call
BEYOND = 2.0**128  # infinity counts as the float after the largest
EXPONENT_BITS = 0x7FF << 52


def errors(name: str, first: Tensor) -> Tensor:
    """In units of the last place of the exact result, for a chunk of bit patterns."""
    x = (Tensor.arange(CHUNK, dtype="uint32") + first).bitcast("float32")
    got, want = (getattr(y, name)().double().clamp(-BEYOND, BEYOND) for y in (x, x.double()))
    size = want.abs().clamp(2.0**-126, 2.0**127)
    unit = (size.bitcast("int64") & EXPONENT_BITS).bitcast("float64") * 2.0**-23
    error = (got - want).abs() / unit
    return (got.isnan() & want.isnan()).where(0, error.isnan().where(np.inf, error))


def sweep(name: str, starts: range) -> tuple[float, float]:
    """The greatest error, and an argument that has it."""
    greatest = jit(lambda first: errors(name, first).max())
    error, start = max((greatest(Tensor(np.uint32(at))).item(), at) for at in starts)
    position = errors(name, Tensor(np.uint32(start))).numpy().argmax()
    return error, float(np.uint32(start + position).view(np.float32))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=NAMES.split())
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"))
    arguments = parser.parse_args()
    part, parts = arguments.part
    if unknown := set(arguments.functions) - set(NAMES.split()):
        parser.error(f"unknown functions {sorted(unknown)}: choose from {NAMES}")
    if not 0 <= part < parts <= 2**32 // CHUNK:
        parser.error("--part takes I and N, where 0 <= I < N <= 1024")
    failed = False
    for name in arguments.functions:
        error, argument = sweep(name, range(0, 2**32, CHUNK)[part::parts])
        print(f"{name:8} {error:.3f} ULP at {argument.hex()}", flush=True)
        failed |= error > LIMIT
    return failed


if __name__ == "__main__":
    sys.exit(main())
