"""Fourier transforms, with the names and arguments of `torch.fft`'s functions."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

from llgrad.ops import fourier
from llgrad.ops.axes import AxesLike, integers, resolve_axes, static
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import roll
from llgrad.tensor.base import TensorBase

T = TypeVar("T", bound=TensorBase)

_HELP = """{what} along {where}.

The input is cropped or padded with zeros to {lengths}. `norm` is "backward", "ortho" or "forward".
Halves and integers become float32.

>>> Tensor.ones(3, 8).{name}().shape
(3, {length})
"""
_LENGTHS = {"rfft": 5, "ihfft": 5, "irfft": 14, "hfft": 14}  # of the example's result, if not 8
_KINDS = {
    "fft": "The discrete Fourier transform",
    "ifft": "The inverse Fourier transform",
    "rfft": "The Fourier transform of real values, without its negative frequencies,",
    "irfft": "The real values that have these non-negative frequencies,",
    "hfft": "The real Fourier transform of a Hermitian signal's first half,",
    "ihfft": "The first half of the Hermitian signal that has this real spectrum,",
}


def _transform(x: T, kind: str, s: Sequence[int] | None, given: AxesLike, norm: str | None) -> T:
    lengths = None if s is None else integers((s,))
    if given is None:
        given = range(-x.ndim if lengths is None else -len(lengths), 0)
    if not resolve_axes(given, x.ndim):
        raise ValueError(f"{kind} needs an axis to transform, but the shape is {x.shape}")
    axes = tuple(map(x._axis, integers((given,))))
    return x._new(fourier.fourier(widen(x._floats()), kind, lengths, axes, norm, x._cell.device))


def _help(kind: str, suffix: str, where: str, lengths: str) -> str:
    example = {"name": kind + suffix, "length": _LENGTHS.get(kind, 8)}
    return _HELP.format(what=_KINDS[kind], where=where, lengths=lengths, **example)


def _of_one_axis(kind: str) -> Callable[..., T]:
    def method(self: T, n: int | None = None, axis: int = -1, norm: str | None = None) -> T:
        if n is not None and operator.index(n) < 1:
            raise ValueError(f"{kind} needs a positive length, not {n}")
        return _transform(self, kind, None if n is None else [n], operator.index(axis), norm)

    method.__doc__ = _help(kind, "", "an axis", "length `n`")
    return method


def _of_axes(kind: str, default: AxesLike) -> Callable[..., T]:
    def method(
        self: T, s: Sequence[int] | None = None, axis: AxesLike = default, norm: str | None = None
    ) -> T:
        return _transform(self, kind, s, axis, norm)

    method.__doc__ = _help(kind, "2" if default else "n", "several axes", "lengths `s`")
    return method


def _shift(sign: int) -> Callable[..., T]:
    def method(self: T, axis: AxesLike = None) -> T:
        """`fftshift` centres the zero frequency of these axes, or all. `ifftshift` undoes it.

        >>> Tensor([0, 1, -1]).fftshift().tolist(), Tensor([-1, 0, 1]).ifftshift().tolist()
        ([-1, 0, 1], [0, 1, -1])
        """
        x = self.uop
        for at in resolve_axes(axis, self.ndim):
            x = roll(x, sign * (static(x.shape[at]) // 2), at)
        return self._new(x)

    return method


class Spectra(TensorBase):
    fft, ifft, rfft, irfft, hfft, ihfft = map(_of_one_axis, _KINDS)
    fft2, ifft2, rfft2, irfft2, hfft2, ihfft2 = (_of_axes(kind, (-2, -1)) for kind in _KINDS)
    fftn, ifftn, rfftn, irfftn, hfftn, ihfftn = (_of_axes(kind, None) for kind in _KINDS)
    fftshift, ifftshift = _shift(1), _shift(-1)
