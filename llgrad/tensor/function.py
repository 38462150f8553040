"""Operations whose gradient the user writes."""

from typing import Any

from llgrad.engine.cell import Cell, call_back
from llgrad.engine.device import Device
from llgrad.ir.dtype import FLOAT32, is_complex, is_inexact
from llgrad.ir.shape import broadcast
from llgrad.ir.uop import UOp, const
from llgrad.ops.creation import zeros_like
from llgrad.ops.wrappers import RuleKind, detach, with_gradient
from llgrad.tensor.modes import mode, recording
from llgrad.tensor.tensor import Tensor


class Function:
    """Subclass this with `forward(ctx, ...)` and `backward(ctx, *grads)`, and call `apply`.

    Either may be a static method or an ordinary one. Both are written with Tensor operations, so
    they fuse with what is around them. `forward` returns a tensor or a tuple. `backward` takes a
    gradient for each tensor in that, and returns a gradient or None for each argument of `apply`,
    or just for each of them that is a tensor.

    >>> class Rounded(llgrad.Function):
    ...     forward = lambda ctx, x: x.round()
    ...     backward = lambda ctx, grad: grad
    >>> x = Tensor([0.7], requires_grad=True)
    >>> Rounded.apply(x).gradient(x)[0].tolist()
    [1.0]
    """

    needs_input_grad: tuple[bool, ...] = ()
    saved_tensors: tuple[Any, ...] = ()

    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the results. `ctx` keeps what `backward` will need."""
        raise NotImplementedError(f"{type(ctx).__name__} has no forward")

    def backward(ctx: Any, *grads: Any) -> Any:
        """Give the arguments' gradients, from those of the results."""
        raise NotImplementedError(f"{type(ctx).__name__} has no backward")

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, as `saved_tensors`."""
        self.saved_tensors = tensors

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, so that gradients go through `backward`."""
        context = call_back(cls)
        # Copies, so that a later write to an argument can't change what `backward` sees.
        args = tuple(map(_snapshot, args))
        kwargs = {name: _snapshot(value) for name, value in kwargs.items()}
        arguments = (*args, *kwargs.values())
        inputs = [argument.uop for argument in arguments if isinstance(argument, Tensor)]
        context.needs_input_grad = tuple(
            [mode.records and isinstance(x, Tensor) and x.requires_grad for x in arguments]
        )
        with recording(False):
            returned = call_back(call_back(getattr, cls, "forward"), context, *args, **kwargs)
        results = returned if isinstance(returned, tuple) else (returned,)
        outputs = [result for result in results if isinstance(result, Tensor)]
        if not outputs:
            raise TypeError(f"{cls.__name__}.forward returned no Tensor")
        call = _Application(context, arguments, outputs)
        sources = inputs if mode.records else ()
        junction = with_gradient(const(0, FLOAT32), sources, _run, call, kind=RuleKind.JUNCTION)
        tracked = iter(call.outputs_from(junction))
        results = tuple([next(tracked) if isinstance(x, Tensor) else x for x in results])
        return results if isinstance(returned, tuple) else results[0]


def _snapshot(value: Any) -> Any:
    return _tensor(value.uop, value._cell.device) if isinstance(value, Tensor) else value


def _tensor(node: UOp, device: Device) -> Tensor:
    return Tensor._of(Cell(node, device))


class _Application:
    """One call of a `Function`.

    Its outputs meet at a junction node, so that `backward` runs only once.
    """

    def __init__(self, context: Function, arguments: tuple[Any, ...], outputs: list[Tensor]):
        self.context = context
        self.is_tensor = [isinstance(argument, Tensor) for argument in arguments]
        self.outputs = [(detach(output.uop), output._cell.device) for output in outputs]
        self.arrived: dict[int, UOp] = {}
        places = {id(output): place for place, output in enumerate(outputs)}
        self.saved = [(_snapshot(x), places.get(id(x))) for x in context.saved_tensors]
        context.saved_tensors = ()

    def outputs_from(self, junction: UOp) -> list[Tensor]:
        def tracked(x: UOp, place: int) -> UOp:
            return with_gradient(x, (junction,), _arrive, self, place, kind=RuleKind.OUTPUT)

        return [
            _tensor(tracked(x, k) if is_inexact(x.dtype) else x, at)
            for k, (x, at) in enumerate(self.outputs)
        ]


def _arrive(node: UOp, gradient: UOp, call: _Application, place: int) -> tuple[UOp]:
    earlier, gradient = call.arrived.get(place), gradient.conj()  # PyTorch's convention
    call.arrived[place] = gradient if earlier is None else earlier + gradient
    return (const(0, FLOAT32),)


def _run(junction: UOp, unused: UOp, call: _Application) -> list[UOp | None]:
    context, arrived, call.arrived = call.context, call.arrived, {}
    name = type(context).__name__
    grads = [_tensor(arrived.get(k) or zeros_like(x), at) for k, (x, at) in enumerate(call.outputs)]
    # A saved output depends on the inputs too, which a gradient of this gradient must see.
    outputs = call.outputs_from(junction)
    context.saved_tensors = tuple([x if k is None else outputs[k] for x, k in call.saved])
    try:
        returned = call_back(call_back(getattr, type(context), "backward"), context, *grads)
    finally:
        context.saved_tensors = ()
    found = list(returned) if isinstance(returned, tuple | list) else [returned]
    inputs = junction.src[1:]
    if len(found) != len(inputs):
        places = [place for place, is_tensor in enumerate(call.is_tensor) if is_tensor]
        extras = [x for place, x in enumerate(found) if place not in places]
        if len(found) <= places[-1] or any(x is not None for x in extras):
            raise ValueError(
                f"{name}.backward gave {len(found)} gradients for {len(inputs)} tensors"
            )
        found = [found[place] for place in places]
    return [None if g is None else _checked(name, g, x) for g, x in zip(found, inputs)]


def _checked(name: str, gradient: Any, argument: UOp) -> UOp:
    if not isinstance(gradient, Tensor):
        raise TypeError(f"{name}.backward must give tensors or None, not {type(gradient).__name__}")
    try:
        fits = broadcast(gradient.shape, argument.shape) == gradient.shape
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(
            f"{name}.backward gave shape {gradient.shape} for an argument of shape {argument.shape}"
        )
    node = gradient.uop.conj()
    return (node if is_complex(argument.dtype) else node.real).cast(argument.dtype)
