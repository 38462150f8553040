"""What the interpreter takes a Fourier transform to be: its defining sum, in double precision."""

import numpy as np

from llgrad.ir.dtype import real_dtype
from llgrad.ir.uop import UOp
from llgrad.testing.estimates import UNKNOWN, Estimate, float_limits

ROUNDINGS = 32  # of the sum of a line's magnitudes
BLOCK = 256  # results at a time, so that the matrix stays small


def transformed(node: UOp, x: Estimate) -> Estimate:
    (length, sign, scale, real), inner = node.arg.composite.transform, node.arg.composite.inner
    j, count = np.arange(x.value.shape[-1]), length // 2 + 1 if real == "input" else length
    # In a half spectrum, each element but the ends also stands for its conjugate.
    terms = x.value * np.where((real == "output") & (2 * j % length != 0), 2.0, 1.0)
    circle = np.exp(sign * 2j * np.pi * np.arange(length) / length)
    blocks = np.array_split(np.arange(count), -(-count // BLOCK))
    y = np.concatenate([terms @ circle[np.outer(j, k) % length] for k in blocks], -1) * scale
    epsilon, smallest, largest = float_limits(real_dtype(node.dtype))
    size = abs(terms).sum(-1, keepdims=True)
    slack = (ROUNDINGS * epsilon * size + 4 * x.radius.sum(-1, keepdims=True)) * scale
    slack = np.where(4 * length * size < largest, slack + ROUNDINGS * length * smallest, UNKNOWN)
    value = (y.real if real == "output" else y).astype(node.dtype)
    return Estimate.within(*[np.moveaxis(part, -1, -1 - inner) for part in (value, slack)])
