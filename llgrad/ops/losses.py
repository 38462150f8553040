"""Losses. Halves are computed in float32, and rounded once at the end."""

from llgrad.ir.dtype import INT64, UINT64, is_float, is_integer
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.ops.activations import softplus
from llgrad.ops.axes import static
from llgrad.ops.elementwise import widened
from llgrad.ops.indexing import gather, validate
from llgrad.ops.movement import coordinate, expand, reshape, squeeze, unsqueeze
from llgrad.ops.reductions import log_softmax, reduce_all, size_as, total
from llgrad.ops.wrappers import check, detach, with_gradient

# PyTorch's limits, which keep binary cross-entropy and its gradient finite at 0 and 1.
_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


def _reduced(losses: UOp, reduction: str, count: UOp | None = None) -> UOp:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if reduction == "none":
        return losses
    summed = reduce_all(losses, Op.ADD)
    if reduction == "sum":
        return summed
    return summed / (size_as(numel(losses.shape), losses.dtype) if count is None else count)


@widened
def cross_entropy(
    logits: UOp,
    target: UOp,
    axis: int,
    reduction: str,
    weight: UOp | None,
    ignored: int | None,
    smoothing: float,
) -> UOp:
    """Classes lie along `axis`. `target` holds labels, or a probability for each class."""
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    if not logits.shape:
        raise ValueError("logits need an axis of classes")
    logs = log_softmax(logits, (axis,))
    if target.shape != logits.shape:
        return negative_log_likelihood(logs, target, axis, reduction, weight, ignored, smoothing)
    if not is_float(target.dtype):
        raise TypeError(
            f"a target with the logits' shape {logits.shape} holds probabilities, which are "
            f"floats, not {target.dtype}"
        )
    shares = target.cast(logs.dtype)
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / (static(logs.shape[axis]) or 1)
    return _reduced(-_over_classes(_weighted(logs, weight, axis) * shares, axis), reduction)


@widened
def negative_log_likelihood(
    logs: UOp,
    labels: UOp,
    axis: int,
    reduction: str,
    weight: UOp | None,
    ignored: int | None,
    smoothing: float = 0,
) -> UOp:
    if not logs.shape or labels.shape != logs.shape[:axis] + logs.shape[axis + 1 :]:
        raise ValueError(f"scores of shape {logs.shape} don't fit labels of shape {labels.shape}")
    if not is_integer(labels.dtype):
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    classes = static(logs.shape[axis])
    if labels.dtype == UINT64:
        labels = labels.apply(Op.MIN, classes)  # a huge label mustn't wrap to the ignored one
    labels = labels.cast(INT64)
    skipped = labels.ne(labels) if ignored is None else labels.eq(ignored)
    labels, valid = validate(skipped.where(0, labels), classes, wrap=False)
    logs = _weighted(logs, weight, axis)
    # A selection, unlike a gather, has a gradient that fuses with log-softmax's.
    chosen = coordinate(logs.shape, axis).eq(unsqueeze(labels, axis))
    losses = -_over_classes(chosen.where(logs, 0), axis)
    if smoothing:
        losses = losses * (1 - smoothing) - _over_classes(logs, axis) * (smoothing / (classes or 1))
    shares = logs.like(1) if weight is None else gather(weight.cast(logs.dtype), [labels])
    count = reduce_all(skipped.where(0, shares), Op.ADD)
    result = _reduced(skipped.where(0, losses), reduction, count)
    return check(result, valid, f"a label is out of range for {classes} classes")


def _weighted(logs: UOp, weight: UOp | None, axis: int) -> UOp:
    if weight is None:
        return logs
    if weight.shape != (logs.shape[axis],):
        raise ValueError(f"a weight of {weight.shape} doesn't fit {logs.shape[axis]} classes")
    return logs * reshape(weight.cast(logs.dtype), coordinate(logs.shape, axis).shape)


def _over_classes(x: UOp, axis: int) -> UOp:
    return squeeze(total(x, (axis,)), (axis,))


def _matched(target: UOp, x: UOp) -> UOp:
    """The target in the dtype of `x`. It may not broadcast, unless it is a scalar.

    Broadcasting would silently compare every prediction with every target.
    """
    if target.shape and target.shape != x.shape:
        raise ValueError(f"shape {x.shape} doesn't fit a target of shape {target.shape}")
    return target.cast(x.dtype)


@widened
def squared_error(x: UOp, target: UOp, reduction: str) -> UOp:
    error = x - _matched(target, x)
    return _reduced(error * error, reduction)


@widened
def binary_cross_entropy(p: UOp, target: UOp, reduction: str) -> UOp:
    target = _matched(target, p)
    positive, negative = _clamped_logs(p)
    losses = (target - 1) * negative - target * positive
    return _reduced(with_gradient(losses, (p, target), _binary_gradient), reduction)


def _clamped_logs(p: UOp) -> tuple[UOp, UOp]:
    return p.apply(Op.LOG).apply(Op.MAX, _LEAST_LOG), (-p).apply(Op.LOG1P).apply(Op.MAX, _LEAST_LOG)


def _binary_gradient(node: UOp, gradient: UOp) -> tuple[UOp, UOp]:
    _, p, target = node.src
    positive, negative = _clamped_logs((p.eq(0) | p.eq(1)).where(detach(p), p))
    variance = ((1 - p) * p).apply(Op.MAX, _LEAST_VARIANCE)
    return gradient * (p - target) / variance, gradient * (negative - positive)


@widened
def binary_cross_entropy_logits(x: UOp, target: UOp, reduction: str, weight: UOp | None) -> UOp:
    """Binary cross-entropy of logits. `weight` scales the loss of the positive targets."""
    target = _matched(target, x)
    positives = target if weight is None else target * expand(weight.cast(x.dtype), x.shape)
    return _reduced(positives * softplus(-x) + (1 - target) * softplus(x), reduction)
