"""Complex tensors, against PyTorch: values, dtypes and gradients."""

import numpy as np
import pytest
import torch

from llgrad import Function, Tensor
from llgrad.nn.optim import Adam


def waves(*shape, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imag


def written(T, z, x):
    w = z * 2
    w.imag[1] = x[0]
    w.real[[0, 2], [1, 1]] = x[1, :2]
    w.real *= x
    return w


UNARY = """abs angle conj sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan asin
    acos atan sinh cosh tanh asinh acosh atanh square sum mean var std prod"""
CASES = {
    **{name: lambda T, z, x, name=name: getattr(z, name)() for name in UNARY.split()},
    "arithmetic": lambda T, z, x: (z * x - 2j) / (z + x) * (1 - 1j),
    "powers": lambda T, z, x: z**3 + z**-1.5 + z**z + 2**z + z**x,
    "parts": lambda T, z, x: z.real * z.imag + x,
    "making": lambda T, z, x: T.complex(x, z.real) + T.polar(x * x, z.imag) + x * 1j,
    "pairs": lambda T, z, x: T.view_as_complex(T.view_as_real(z) * x[..., None]),
    "products": lambda T, z, x: z @ z.T.conj() + T.einsum("ij,kj->ik", z, x * z),
    "scans": lambda T, z, x: z.cumsum(0) + z.cumprod(1),
    "indexing": lambda T, z, x: z[[0, 2, 0], 1:].flip((0,)),
    "written": written,
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values_and_gradients(case):
    found = []
    for kind, make in ((Tensor, Tensor), (torch, torch.tensor)):
        z, x = (make(a, requires_grad=True) for a in (waves(3, 4), waves(3, 4, seed=1).real))
        y = case(kind, z, x)
        seed = waves(*y.shape, seed=2)
        y.backward(make(np.array(seed if y.is_complex() else seed.real)), retain_graph=True)
        found.append([np.array(t.tolist()) for t in (y, z.grad, x.grad) if t is not None])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-12, strict=True)


def test_promotion():
    names = ["bool", "int32", "float32", "float64", "complex64", "complex128"]
    arrays = [np.ones(shape, name) for name in names for shape in ((), (2,))]
    for a in arrays:
        for b in [*arrays, 1j, 2.0]:
            ours, theirs = (
                make(a) * (make(b) if type(b) is np.ndarray else b)
                for make in (Tensor, torch.tensor)
            )
            assert f"torch.{ours.dtype}" == str(theirs.dtype), (a, b)


def test_a_function_gets_pytorchs_gradients():
    class Square(Function):
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0].conj()

    z = Tensor(waves(3), requires_grad=True)
    (ours,), (usual,) = (
        (f(z * 1j) * z).imag.sum().gradient(z) for f in (Square.apply, Tensor.square)
    )
    np.testing.assert_allclose(ours.numpy(), usual.numpy())


def test_adam_and_dlpack():
    ours, theirs = Tensor(waves(5)), torch.tensor(waves(5), requires_grad=True)
    for z, optimizer in ((ours, Adam([ours], 0.1)), (theirs, torch.optim.Adam([theirs], 0.1))):
        for _ in range(3):
            optimizer.zero_grad()
            (z * z - 1j).abs().sum().backward()
            optimizer.step()
    torch.testing.assert_close(torch.from_dlpack(ours.detach().imag), theirs.imag)
    np.testing.assert_allclose(Tensor.from_dlpack(theirs.detach()[::2]).numpy(), ours[::2].numpy())
