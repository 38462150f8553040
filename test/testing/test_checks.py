"""check_op and check_grad accept right functions and catch wrong ones."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from llgrad import Function, Tensor
from llgrad.testing import check_grad, check_op, strategies

FEW = 6


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


RIGHT = {
    "abs": (lambda t: t.abs(), np.abs, {"dtypes": strategies.dtypes()}),
    "two operands": (lambda a, b: a * b - a, lambda a, b: a * b - a, {}),
    "exp": (Tensor.exp, np.exp, {"dtypes": ["float16", "float32"]}),
    "sum": (lambda t: t.sum(), np.sum, {"dtypes": ["float32", "float16", "int8"]}),
    "max": (lambda t: t.max(), np.max, {}),
    "softmax": (lambda t: t.softmax(), softmax, {"shapes": [(5, 33)]}),
    "matmul": (lambda a, b: a @ b, np.matmul, {"shapes": [(9, 257), (257, 7)]}),
    "tuple": (lambda t: (t.sum(), t + 1), lambda x: (x.sum(), x + 1), {"shapes": [(3,)]}),
    "refused shapes": (lambda t: t[2], lambda x: x[2], {"kinds": "whole"}),
    "ufunc": (np.fabs, np.abs, {}),
    "domain": (lambda t: t.log().exp(), lambda x: x, {"domain": (0.5, 4)}),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_function_passes(name):
    f, reference, options = RIGHT[name]
    check_op(f, reference, examples=FEW, **options)


WRONG = {
    "NaN is lost": (lambda x: np.where(x > 0, x, 0), lambda x: np.maximum(x, 0)),
    "ties": (lambda x: np.floor(x + 0.5), np.round),
    "precision": (lambda x: np.exp(x.astype("f")).astype(x.dtype), np.exp),
    "strides": (lambda x: x.ravel("K"), lambda x: x.ravel()),
    "tail": (lambda x: x.ravel()[: x.size // 8 * 8 or None].sum(), np.sum),
    "halves": (lambda x: x.astype("e").sum().astype(x.dtype), np.sum),
    "imaginary part": (lambda x: np.where(np.isfinite(x), x * (1 + 1j), x), lambda x: x),
    "shape": (lambda x: x.ravel(), lambda x: x),
    "second result": (lambda x: (x.size, x.ravel("K")), lambda x: (x.size, x.ravel())),
}


@pytest.fixture
def no_shrinking():
    profile = settings.get_current_profile_name()
    settings.register_profile("unshrunk", settings(), phases=[Phase.generate], derandomize=True)
    settings.load_profile("unshrunk")
    yield
    settings.load_profile(profile)


@pytest.mark.parametrize("name", WRONG)
def test_wrong_numpy_function_fails(name, no_shrinking):
    with pytest.raises(AssertionError, match="elements are wrong|got shape"):
        check_op(*WRONG[name], convert=np.asarray, examples=500)


@pytest.mark.parametrize(("dtype", "rounded"), [("int32", "float32"), ("int64", "float64")])
def test_integers_must_be_equal_even_as_floats(dtype, rounded, no_shrinking):
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_op(lambda x: x.astype(rounded), lambda x: x, dtypes=dtype, convert=np.asarray)


def test_complex_results_are_compared():
    check_op(np.fft.fft, np.fft.fft, shapes=[(8,)], convert=np.asarray, examples=30)


def test_complex_operands_are_drawn(no_shrinking):
    options = {"dtypes": strategies.dtypes("complex"), "shapes": [(5,)], "domain": (-3, 3)}
    check_op(Tensor.exp, np.exp, examples=FEW, **options)
    with pytest.raises(AssertionError):
        check_op(lambda z: z.exp().conj(), np.exp, **options)


def test_a_sum_in_another_order_passes():
    check_op(lambda x: np.cumsum(np.append(x.dtype.type(0), x))[-1], np.sum, convert=np.asarray)


def cube(slope):
    class Cube(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x * x

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * slope * x * x

    return Cube.apply


def test_right_gradients_pass():
    check_grad(lambda a, b: (a * b).tanh().relu(), examples=FEW)
    check_grad(Tensor.log, shapes=[(7,)], domain=(0.1, 5), examples=FEW)
    check_grad(cube(3), shapes=st.just([(3, 2)]), examples=FEW)


def test_wrong_gradient_fails(no_shrinking):
    with pytest.raises(AssertionError, match="operand 0's gradient gives a slope"):
        check_grad(cube(3.01), shapes=[(3, 2)])


def test_a_wide_domain_is_explored(no_shrinking):
    check_grad(lambda x: x.clamp(0, 6), shapes=[(5,)], domain=(-100, 100), examples=30)
    with pytest.raises(AssertionError, match="gives a slope"):
        wrong_above_6 = lambda x: x.relu() + (x.clamp(0, 6) - x.relu()).detach()
        check_grad(wrong_above_6, shapes=[(5,)], domain=(-100, 100))


class Pair(Function):
    """The gradient for `b` forgets the second result."""

    def forward(ctx, a, b):
        return a + b, (a - b).sum()

    def backward(ctx, first, second):
        return first + second, first


def test_a_function_is_given_as_many_operands_as_its_forward_takes(no_shrinking):
    check_op(Pair, lambda *xs: (xs[0] + xs[1], (xs[0] - xs[1]).sum()), kinds="whole", examples=FEW)
    with pytest.raises(AssertionError, match="operand 1's gradient gives a slope"):
        check_grad(Pair.apply)


def test_default_shapes_that_f_refuses_are_skipped():
    check_grad(lambda t: t[1] * t[0], examples=FEW)
    with pytest.raises(ValueError, match="can't multiply"):
        check_grad(lambda a, b: a @ b, shapes=[(2, 3), (4, 5)])


def test_a_library_may_refuse_negative_strides_and_write_to_its_operands():
    def convert(array):
        if min(array.strides, default=0) < 0:
            raise ValueError("negative strides")
        return array

    check_op(lambda x: np.exp(x, out=x), np.exp, shapes=[(5, 3)], convert=convert, examples=50)


def test_a_check_that_skips_everything_fails_and_says_why(no_shrinking):
    with pytest.raises(Unsatisfiable, match="nothing was checked: the reference raises ValueError"):
        check_op(lambda a, b: a @ b, np.matmul, shapes=[(2, 3), (4, 5)])


def test_a_function_of_other_arrays_is_told_about_convert(no_shrinking):
    with pytest.raises(TypeError, match="pass convert"):
        check_op(lambda x: np.fabs(x), np.abs)


def test_another_librarys_gradient(no_shrinking):
    def complex_step(f):
        return lambda x: np.array([f(x + 1e-30j * row).imag * 1e30 for row in np.eye(len(x))])

    options = {"shapes": [(5,)], "convert": np.asarray, "grad": complex_step}
    check_grad(np.sin, **options)
    with pytest.raises(AssertionError, match="slope"):
        check_grad(np.abs, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shapes": (2, 3)}, TypeError, "a shape for each operand"),
        ({"domain": (1, 0)}, ValueError, "finite"),
        ({"ulps": -1}, ValueError, "ulps can't be -1"),
        ({"kinds": ["huge"]}, ValueError, "unknown kind"),
        ({"dtypes": ["datetime64"]}, TypeError, "unsupported dtype"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        check_op(Tensor.abs, np.abs, **options)


def test_hypothesis_is_optional():
    script = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from llgrad.testing import check_op\n"
        "check_op(abs, abs)"
    )
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.endswith("pip install 'llgrad[testing]'\n")
