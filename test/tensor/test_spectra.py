"""A Tensor's Fourier transforms: arguments, and derivatives against the dense matrix."""

import numpy as np
import pytest

from llgrad import Tensor

RANDOM = np.random.default_rng(0)


def test_values_and_dtypes():
    x = RANDOM.normal(size=(3, 4, 6))
    t = Tensor(x)
    np.testing.assert_allclose(t.rfft2(norm="ortho").numpy(), np.fft.rfft2(x, norm="ortho"))
    np.testing.assert_allclose(t.fftn((2, 3), dim=(2, 0)).numpy(), np.fft.fftn(x, (2, 3), (2, 0)))
    np.testing.assert_allclose(t.rfftn().irfftn().numpy(), x)
    np.testing.assert_array_equal(t.fftshift().ifftshift(0).numpy(), np.fft.fftshift(x, (1, 2)))
    assert Tensor([1, 2]).fft().dtype == t.cast("float16").rfft().dtype == np.complex64


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("fft(0)", ValueError), ("fft(dim=2)", IndexError), ("fft(norm='none')", ValueError),
        ("fft().rfft()", TypeError), ("fftn(dim=(0, 0))", ValueError), ("sum().fft()", ValueError),
        ("fftn((2,), (0, 1))", ValueError), ("sum(1, keepdim=True).irfft()", ValueError),
    ],
)  # fmt: skip
def test_errors(call, error):
    with pytest.raises(error):
        eval(f"t.{call}", {"t": Tensor.ones(2, 3)})


@pytest.mark.parametrize("n", [6, 7])
@pytest.mark.parametrize("kinds", ["fft ifft", "rfft irfft", "ihfft hfft"])
def test_gradients(kinds, n):
    forward, back = kinds.split()
    x, weights = RANDOM.normal(size=(2, n, 2))
    response = RANDOM.normal(size=(n if forward == "fft" else 4, 2, 2)) @ [1, 1j]
    matrix = getattr(np.fft, back)(getattr(np.fft, forward)(np.eye(n)) * response.T[:, None], n)
    t = Tensor(x, requires_grad=True)
    y = getattr(getattr(t, forward)(dim=0) * Tensor(response), back)(n, 0)
    (y.real * Tensor(weights)).sum().backward()
    np.testing.assert_allclose(t.grad.numpy(), np.einsum("cjk,kc->jc", matrix.real, weights))
