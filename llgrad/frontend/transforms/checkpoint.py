"""`checkpoint`: a call whose activations are computed again for its gradient."""

from collections.abc import Callable
from typing import Any, TypeVar

from llgrad.frontend.transforms.trees import leaves
from llgrad.tensor import Tensor
from llgrad.tensor.history import drop_activations, mark_start

T = TypeVar("T")


def checkpoint(
    function: Callable[..., T], /, *args: Any, use_reentrant: bool = False, **keywords: Any
) -> T:
    """`function(*args, **keywords)`, which keeps only what it reads for the backward pass.

    That pass computes the activations again, with the same random draws. The function's Python
    runs only once, so its effects happen once. It gives a Tensor, or lists, tuples and dicts of
    them. PyTorch's `use_reentrant` makes no difference.

    >>> x = Tensor([0.0], requires_grad=True)
    >>> checkpoint(lambda x: x.exp().sum(), x).gradient(x)[0].tolist()
    [1.0]
    """
    start = mark_start()
    result = function(*args, **keywords)
    if not (tensors := [x for x in leaves(result) if isinstance(x, Tensor)]):
        raise TypeError(
            "checkpoint takes a function that gives a Tensor, or lists, tuples and dicts of them, "
            f"not {type(result).__name__}"
        )
    drop_activations(start, tensors)
    return result
