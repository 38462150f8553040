"""Gradient clipping, between `backward` and an optimizer's step."""

from collections.abc import Iterable

from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import is_half
from llgrad.tensor import Tensor, no_grad

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor], name: str, limit: float) -> list[Tensor]:
    if not limit >= 0:
        raise ValueError(f"{name} must be at least 0, not {limit}")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [param.grad for param in given]
    return [grad for grad in grads if grad is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients down, so that all together have a norm of at most `max_norm`.

    Gives their norm from before. `norm_type` is its order, which may be `math.inf`.
    `error_if_nonfinite` reads the norm, and raises RuntimeError if it is NaN or infinite.

    >>> w = Tensor([0.0, 0.0], requires_grad=True)
    >>> w.grad = Tensor([3.0, 4.0])
    >>> nn.utils.clip_grad_norm_([w], max_norm=1.0).item()
    5.0
    """
    grads, order = _gradients(parameters, "max_norm", max_norm), float(norm_type)
    if not grads:
        return Tensor(0.0)
    with Uninterrupted(), no_grad():
        wide = [grad.float() if is_half(grad.dtype) else grad for grad in grads]
        norm = Tensor.stack(*[x.norm(order).to(grads[0].device) for x in wide]).norm(order)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the gradients' norm is {norm.item()}, so they can't be clipped")
        scale = (max_norm / (norm + 1e-6)).clamp(max_=1.0).contiguous()
        for grad, x in zip(grads, wide):
            grad.assign(x * scale.to(grad.device))
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each element of the gradients to within `clip_value` of zero.

    >>> w = Tensor([0.0, 0.0], requires_grad=True)
    >>> w.grad = Tensor([0.25, 4.0])
    >>> nn.utils.clip_grad_value_([w], 0.5)
    >>> w.grad.tolist()
    [0.25, 0.5]
    """
    with Uninterrupted(), no_grad():
        for grad in _gradients(parameters, "clip_value", clip_value):
            grad.assign(grad.clamp(-clip_value, clip_value))
