"""The Array API's fft extension, and NumPy's transforms of two axes. All of it is compiled."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from llgrad.numpy.standard import on_arrays

__all__ = [  # noqa: F822
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip


def _with_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    def frequencies(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Any:
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise ValueError(f"frequencies need a real floating-point dtype, not {np.dtype(dtype)}")
        return function(n, d, device=device).astype(dtype, copy=False)

    frequencies.__name__, frequencies.__doc__ = function.__name__, function.__doc__
    return frequencies


globals().update({name: on_arrays(getattr(np.fft, name)) for name in __all__})
fftfreq, rfftfreq = (_with_dtype(on_arrays(x)) for x in (np.fft.fftfreq, np.fft.rfftfreq))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
