"""Runs samples from PyTorch's own table of operations through the backend, and through PyTorch."""

import random
import warnings
from contextlib import contextmanager

import torch
from torch._subclasses import fake_tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import llgrad.torch

# Random or undefined values, which differ by right.
_UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform")
_UNREPEATABLE += ("cauchy", "exponential", "geometric", "rrelu", "fractional", "resize", "lowrank")
_UNREPEATABLE += ("scaled_dot_product", "multi_head_attention", "max_unpool", "partial_views")
# These are PyTorch's to run, or can't be traced.
_ELSEWHERE = ("linalg.", "fft.", "sparse", "jiterator", "signal.", "masked.", "special.", "torch.")
_ELSEWHERE += ("to_sparse",)
_DEPENDS_ON_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}

INFOS = {
    info.full_name: info
    for info in op_db
    if not info.name.startswith(_ELSEWHERE) and not any(x in info.full_name for x in _UNREPEATABLE)
}


class Dispatched(TorchDispatchMode):
    """Collects the ATen operations that PyTorch runs."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function)
        return function(*args, **(kwargs or {}))


@contextmanager
def _quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def samples(name, dtype, count, seed=0):
    info = INFOS[name]
    if dtype not in info.supported_dtypes("cpu"):
        return []
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    with _quietly():
        every = list(info.sample_inputs("cpu", dtype, has_gradient and dtype.is_floating_point))
    return random.Random(f"{name} {dtype} {seed}").sample(every, min(count, len(every)))


def _evaluate(function, tensors):
    """The results, and the gradients of a weighted sum of them."""
    results = list(function(*tensors))
    roots = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if leaves := roots and [x for x in tensors if x.requires_grad]:
        weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in roots]
        found = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
        return results, [torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves)]
    return results, []


def _compiled(call, tensors, dynamic):
    """As one node, which AOTAutograd traces through. Dynamo would stop at many of these."""
    if dynamic:
        torch.compiler.reset()
        whole = torch.compiler.allow_in_graph(call)
        return torch.compile(lambda *xs: whole(*xs), backend=llgrad.torch.backend, dynamic=True)
    graph = torch.fx.Graph()
    given = tuple(graph.placeholder(f"x{at}") for at in range(len(tensors)))
    graph.output(graph.call_function(call, given))
    return llgrad.torch.backend(torch.fx.GraphModule(torch.nn.Module(), graph), tensors)


def check_sample(name, sample, dtype, dynamic=False):
    """Gives the ATen operations that it has, and the report. None if it can't be one graph."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def call(*given):
        remaining = iter(given)
        filled = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, keywords = tree_unflatten(filled, structure)
        return tuple(tree_leaves(INFOS[name].op(first, *args, **keywords)))

    def copies():
        return [x if x.requires_grad else x.clone() if x.is_contiguous() else x for x in tensors]

    llgrad.torch.backend.reset()
    with _quietly():
        with Dispatched() as dispatched:
            _evaluate(call, copies())
        expected = _evaluate(call, copies())
        try:
            found = _evaluate(_compiled(call, tensors, dynamic), copies())
        except _DEPENDS_ON_DATA:
            return None
    for x, y in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        is_float = isinstance(y, torch.Tensor) and y.is_floating_point()
        tolerance = max(TOLERANCES.get(t, 0) for t in (dtype, y.dtype)) if is_float else 0
        scale = y.detach().nan_to_num(0, 0, 0).abs().max().item() if is_float and y.numel() else 0
        options = {"rtol": tolerance, "atol": tolerance * max(scale / 4, 1), "equal_nan": True}
        torch.testing.assert_close(x, y, **options)
    return dispatched.seen, llgrad.torch.report()
