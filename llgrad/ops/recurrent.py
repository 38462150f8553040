"""LSTM and GRU along a sequence, as one loop forwards and one backwards.

The loops hold only what depends on the step before. The inputs' products, and the gradients of
the weights, are single contractions over all steps. The expansions write each step out, and serve
for forward mode and for higher derivatives.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llgrad.ir.ops import Size
from llgrad.ir.uop import GRAD, UOp
from llgrad.lower.backend import Backend
from llgrad.lower.composite import Labels, operands_of, results_of
from llgrad.lower.linalg import recurrent
from llgrad.lower.linalg.recurrent import CELLS
from llgrad.lower.procedure import LoopProcedure
from llgrad.ops.axes import static
from llgrad.ops.contraction import matmul
from llgrad.ops.linalg import transposed
from llgrad.ops.movement import concat, expand, narrow, reshape, squeeze, stack, unsqueeze
from llgrad.ops.reductions import total

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter


def _at(x: UOp, axis: int, position: Size) -> UOp:
    """Index `x` along an axis counted from the end, since `vmap` may add others at the start."""
    return squeeze(narrow(x, len(x.shape) + axis, position, 1), (len(x.shape) + axis,))


def _parts(state: UOp) -> list[UOp]:
    return [_at(state, -3, part) for part in (0, 1)]


def _stacked(parts: Sequence[UOp], axis: int, shape: Sequence[Size]) -> UOp:
    return stack([expand(x, (*shape,)) for x in parts], len(shape) + 1 + axis)


def _by_gate(x: UOp, cell: str) -> list[UOp]:
    count = CELLS[cell].gates
    size = static(x.shape[-1]) // count
    return [narrow(x, len(x.shape) - 1, k * size, size) for k in range(count)]


def _joined(gates: Sequence[UOp], shape: Sequence[Size]) -> UOp:
    return concat([expand(x, (*shape,)) for x in gates], len(shape) - 1)


def step(
    cell: str, inputs: UOp, state: Sequence[UOp], weight: UOp, bias: UOp
) -> tuple[Sequence[UOp], Sequence[UOp]]:
    """The next state and the gates. `inputs` has been through its own weight and bias."""
    hidden = matmul(state[0], transposed(weight)) + unsqueeze(bias, len(bias.shape) - 1)
    return CELLS[cell].step(_by_gate(inputs, cell), _by_gate(hidden, cell), state)


@dataclass(frozen=True)
class _OverSteps(LoopProcedure):
    """A procedure that loops over the steps of a sequence.

    The labels are t for steps, b for rows, s for a state's two vectors, h for their elements, and g
    for the elements of all gates.
    """

    cell: str

    longest_exact = recurrent.TILE_ROWS - 1

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        is_empty = any(0 in x.shape for x in operands)
        return super().has_kernel(operands, used, backend) and not is_empty


@dataclass(frozen=True)
class Recurrence(_OverSteps):
    """The state after each step, from the inputs' terms, the first state, a weight and a bias."""

    keeps_gates: bool  # as a second result, for the gradient

    @property
    def name(self) -> str:
        return self.cell

    @property
    def labels(self) -> Labels:
        return Labels(("tbg", "sbh", "gh", "g"), ("stbh", "tbg")[: 1 + self.keeps_gates])

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        recurrent.forward(w, CELLS[self.cell], *arrays)

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        inputs, first, weight, bias = operands
        shape = (*self.domain(operands)[0], *first.shape[-2:])
        state: Sequence[UOp] = _parts(first)
        found = []
        for t in range(static(inputs.shape[-3])):
            state, gates = step(self.cell, _at(inputs, -3, t), state, weight, bias)
            found.append(_joined(gates, shape) if result else _stacked(state, -3, shape))
        return _stacked(found, -3, found[0].shape)

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None] | None:
        if node.arg.result:
            return None
        _, first, weight, _ = operands = operands_of(node)
        states, gates = results_of(node) or Recurrence(self.cell, True)(*operands)
        backward = RecurrenceGradient(self.cell)
        to_first, to_hidden, *to_inputs = backward(gradient, first, weight, states, gates)
        *batch, length, rows, size = (outputs := _at(states, -4, 0)).shape
        axis = len(batch)
        start = expand(unsqueeze(_at(first, -3, 0), len(first.shape) - 3), (*batch, 1, rows, size))
        before = concat([start, narrow(outputs, axis, 0, length - 1)], axis)
        terms = reshape(to_hidden, (*to_hidden.shape[:-3], length * rows, gates.shape[-1]))
        to_weight = matmul(transposed(terms), reshape(before, (*batch, length * rows, size)))
        last = len(to_hidden.shape) - 1
        to_bias = squeeze(total(to_hidden, (last - 2, last - 1)), (last - 2, last - 1))
        return to_inputs[0] if to_inputs else to_hidden, to_first, to_weight, to_bias


@dataclass(frozen=True)
class RecurrenceGradient(_OverSteps):
    """The backward pass of `Recurrence`.

    It takes the states' gradient, the first state, the weight, the states and the gates. It gives
    the gradients of the first state, of the hidden terms, and of the inputs' terms if those differ.
    """

    @property
    def name(self) -> str:
        return f"{self.cell}_gradient"

    @property
    def labels(self) -> Labels:
        terms = ("tbg",) * (1 if CELLS[self.cell].adds_terms else 2)
        return Labels(("stbh", "sbh", "gh", "stbh", "tbg"), ("sbh", *terms))

    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        recurrent.backward(w, CELLS[self.cell], *arrays)

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        slopes, first, weight, states, gates = operands
        shape = (*self.domain(operands)[0], *first.shape[-2:])
        later, found = [first.like(0)] * 2, []
        for t in reversed(range(static(gates.shape[-3]))):
            by_inputs, by_hidden, by_state = CELLS[self.cell].back(
                [a + b for a, b in zip(_parts(_at(slopes, -3, t)), later)],
                _parts(_at(states, -3, t - 1) if t else first),
                _parts(_at(states, -3, t)),
                _by_gate(_at(gates, -3, t), self.cell),
            )
            later = [by_state[0] + matmul(_joined(by_hidden, shape), weight), by_state[1]]
            found.append(_joined(by_inputs if result == 2 else by_hidden, shape))
        return _stacked(found[::-1], -3, found[0].shape) if result else _stacked(later, -3, shape)


def recur(cell: str, inputs: UOp, state: Sequence[UOp], weight: UOp, bias: UOp) -> list[UOp]:
    """As `step` along the first axis of `inputs`. Gives each vector of the state at every step."""
    operands = inputs, stack(state, 0), weight, bias
    if any(x.flags & GRAD for x in operands):
        states = Recurrence(cell, True)(*operands)[0]
    else:
        states = Recurrence(cell, False).result(operands, 0)
    return [_at(states, -4, part) for part in (0, 1)]
