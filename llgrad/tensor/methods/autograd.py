"""Asking for gradients."""

from typing import Self

from llgrad.engine.cell import Cell
from llgrad.engine.signals import Uninterrupted
from llgrad.ir.dtype import is_complex
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD, RELEASED, UOp
from llgrad.ops.creation import full, zeros_like
from llgrad.ops.wrappers import detach, release
from llgrad.tensor import view as views
from llgrad.tensor.base import TensorBase
from llgrad.tensor.leaf import is_leaf, make_leaf, note_mode
from llgrad.tensor.modes import mode, recording
from llgrad.transforms.vjp import add_up, gradients


class Autograd(TensorBase):
    @property
    def requires_grad(self) -> bool:
        """Whether a gradient flows from here. Turning it on gives a view elements of its own.

        >>> (Tensor([1.0], requires_grad=True) * 2).requires_grad
        True
        """
        hidden = self._view is not None and views.is_detached(self._view)
        return bool(self._cell.value.flags & GRAD) and not hidden

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        if bool(wanted) != self.requires_grad:
            self._switch_gradient(bool(wanted))
        self._frozen = wanted is False

    def _switch_gradient(self, wanted: bool) -> None:
        if wanted:
            cell = self._cell if self._view is None else Cell(self.uop, self._cell.device)
            make_leaf(cell)
            self._cell, self._view = cell, None
        elif self._view is None and is_leaf(self._cell):
            self._cell.rebind(detach(self._cell.value))
        else:
            raise RuntimeError("only a leaf can stop requiring a gradient: use detach()")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and give this tensor.

        >>> Tensor([1.0]).requires_grad_().requires_grad
        True
        """
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Self | None:
        """The sum of what `backward` has found for this leaf, since it was last set to None.

        >>> x = Tensor([1.0], requires_grad=True)
        >>> loss = (x * 3).backward()
        >>> x.grad.tolist()
        [3.0]
        """
        grad = self._cell.grad if self._view is None else None
        return None if grad is None else self._of(grad)

    @grad.setter
    def grad(self, value: TensorBase | None) -> None:
        if value is None:
            if self._view is None:
                self._cell.grad = None
        elif self._view is not None:
            raise RuntimeError("a view has no gradient of its own")
        elif not isinstance(value, TensorBase):
            raise TypeError(f"a gradient is a Tensor or None, not {type(value).__name__}")
        elif value._cell is not self._cell.grad or value._view is not None:
            if value.dtype != self.dtype:
                raise TypeError(f"a {value.dtype} gradient doesn't fit a {self.dtype} tensor")
            self._cell.grad = Cell(self._matching(value), self._cell.device)

    def detach(self) -> Self:
        """A view of the same elements that no gradient flows through.

        >>> Tensor([1.0], requires_grad=True).detach().requires_grad
        False
        """
        return self._alias(views.detached(self._layout()))

    def _matching(self, gradient: TensorBase) -> UOp:
        node = self._node(gradient, self.dtype)
        if node.shape != self._extents:
            raise ValueError(f"a gradient of shape {node.shape} doesn't fit shape {self.shape}")
        return node

    def _leaf_gradients(
        self, gradient: TensorBase | None, create_graph: bool, only: set[Cell] | None = None
    ) -> dict[Cell, UOp]:
        if self.uop.flags & RELEASED:
            raise RuntimeError(
                "this tensor is, or depends on, a loss whose graph an earlier backward() released. "
                "Give that call retain_graph=True, or use loss.detach() as a constant"
            )
        if not self.requires_grad:
            raise RuntimeError(
                "this tensor doesn't require a gradient: it depends on no leaf, it was made under "
                "no_grad, or it is a gradient taken without create_graph=True"
            )
        if gradient is None and self.numel() != 1:
            raise RuntimeError(f"a result of shape {self.shape} needs a gradient to start from")
        if gradient is None and is_complex(self.dtype):
            raise RuntimeError(
                "a complex result needs a gradient to start from, or take its `real`"
            )
        seed = full(self._extents, 1, self.dtype) if gradient is None else self._matching(gradient)

        def is_target(node: UOp) -> bool:
            cell = node.arg.cell() if node.op is Op.LEAF else None
            return cell is not None and (only is None or cell in only) and is_leaf(cell)

        lacks = mode.lacks
        with recording(create_graph):
            # The rules are plain transposes, and PyTorch's gradients are the conjugates of those.
            found = gradients([(self.uop, seed.conj())], is_target)
        terms: dict[Cell, list[UOp]] = {}  # a leaf has a node for each value that it has held
        for node, term in found.items():
            terms.setdefault(node.arg.cell(), []).append(term)
            note_mode(node, mode.lacks > lacks, is_added=only is None and mode.lacks > lacks)
        totals = {cell: add_up(parts).conj() for cell, parts in terms.items()}
        return totals if create_graph else {cell: detach(total) for cell, total in totals.items()}

    def backward(
        self,
        gradient: TensorBase | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> Self:
        """Add this tensor's gradient to the `grad` of each leaf that it depends on.

        A tensor with several elements needs a `gradient` of its own shape to start from. Unless
        `retain_graph` or `create_graph` is set, it then lets go of its history, and a later
        `backward` through it raises RuntimeError. With `create_graph`, the gradients can be
        differentiated in turn. It gives this tensor.

        >>> x = Tensor([1.0, 2.0], requires_grad=True)
        >>> loss = (x * x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
        """
        totals = self._leaf_gradients(gradient, create_graph)
        with Uninterrupted():
            for cell, found in totals.items():
                if cell.grad is None:
                    cell.grad = Cell(found, cell.device)
                else:
                    total = cell.grad.value + found
                    cell.grad.write(total if create_graph else detach(total))
        del totals  # the engine counts references to tell which values are still needed
        if not (create_graph if retain_graph is None else retain_graph):
            self._collapse()
            if self._view is None and not is_leaf(self._cell):
                # As a write, the loss is computed with the step, and its indices are checked now.
                self._cell.write(release(self._cell.value))
        return self

    def gradient(
        self, *targets: TensorBase, gradient: TensorBase | None = None, create_graph: bool = False
    ) -> list[Self]:
        """This tensor's gradient for each of the leaves in `targets`. No `grad` changes.

        >>> x = Tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().gradient(x)[0].tolist()
        [2.0, 4.0]
        """
        for target in targets:
            if target._view is not None or not is_leaf(target._cell):
                raise RuntimeError(f"{target!r} is not a leaf that requires a gradient")
        found = self._leaf_gradients(gradient, create_graph, {target._cell for target in targets})
        cells = [target._cell for target in targets]
        return [self._of(Cell(found.get(c) or zeros_like(c.value), c.device)) for c in cells]
