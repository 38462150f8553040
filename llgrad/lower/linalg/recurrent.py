"""Recurrent layers: each cell's formulas, and the loops that take a cell along a sequence.

A state is two vectors, of which the first is the output. The formulas are elementwise, so they
serve for one element of a loop as well as for whole tensors of a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from llgrad.ir.index import ceil_div, greatest, least
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp, const
from llgrad.lower.linalg.products import fma
from llgrad.lower.loops.vectors import splat

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter

TILE_ROWS = 4  # divides the usual batches, so that no tile is partly wasted
ROW_VECTORS = 8  # of a tile with one or two rows: enough sums to hide a product's latency

Values = Sequence[UOp]
Gradients = tuple[Values, Values, Values]


class RecurrentCell(NamedTuple):
    gates: int
    # From each gate's two terms, the input's and the state's, and the state: the next state, and
    # the gates.
    step: Callable[[Values, Values, Values], tuple[Values, Values]]
    # From the next state's gradient, the state, the next state and the gates: the gradients of what
    # `step` takes.
    back: Callable[[Values, Values, Values, Values], Gradients]
    adds_terms: bool  # whether every gate just adds its two terms, which then have one gradient


def _lstm_step(given: Values, hidden: Values, state: Values) -> tuple[Values, Values]:
    kinds = (Op.SIGMOID, Op.SIGMOID, Op.TANH, Op.SIGMOID)
    i, f, g, o = gates = [(a + b).apply(op) for a, b, op in zip(given, hidden, kinds)]
    memory = f * state[1] + i * g
    return (o * memory.apply(Op.TANH), memory), gates


def _lstm_back(slope: Values, old: Values, new: Values, gates: Values) -> Gradients:
    (i, f, g, o), squashed = gates, new[1].apply(Op.TANH)
    to_memory = slope[1] + slope[0] * o * (1 - squashed * squashed)
    terms = (
        to_memory * g * i * (1 - i),
        to_memory * old[1] * f * (1 - f),
        to_memory * i * (1 - g * g),
        slope[0] * squashed * o * (1 - o),
    )
    return terms, terms, (f.like(0), to_memory * f)


def _gru_step(given: Values, hidden: Values, state: Values) -> tuple[Values, Values]:
    """One step of a GRU. The state's second vector only saves a term for the gradient."""
    r, z = [(given[k] + hidden[k]).apply(Op.SIGMOID) for k in (0, 1)]
    n = (given[2] + r * hidden[2]).apply(Op.TANH)
    return (n + z * (state[0] - n), hidden[2]), (r, z, n)


def _gru_back(slope: Values, old: Values, new: Values, gates: Values) -> Gradients:
    r, z, n = gates
    to_n = slope[0] * (1 - z) * (1 - n * n)
    to_r, to_z = to_n * new[1] * r * (1 - r), slope[0] * (old[0] - n) * z * (1 - z)
    return (to_r, to_z, to_n), (to_r, to_z, to_n * r + slope[1]), (slope[0] * z, z.like(0))


CELLS = {
    "lstm": RecurrentCell(4, _lstm_step, _lstm_back, True),
    "gru": RecurrentCell(3, _gru_step, _gru_back, False),
}


class _RepeatedProduct:
    """Products of changing rows and one matrix, which is copied into a panel only once."""

    def __init__(self, w: LoopWriter, rows: Size, matrix: LoopArray) -> None:
        self._w, (depth, columns), dtype = w, matrix.shape, matrix.dtype
        self._lanes = max(w.registers.nbytes // dtype.itemsize, 1)
        self._height = min(rows, TILE_ROWS) if isinstance(rows, int) else TILE_ROWS
        self._vectors = min(w.registers.number * 3 // 4 // self._height, ROW_VECTORS)
        self._vectors = self._vectors if self._lanes > 1 else 1  # a GPU wants many tasks
        width = self._lanes * self._vectors
        self._tiles, strips = ceil_div(rows, self._height), ceil_div(columns, width)
        self._panel = w.empty(dtype, (strips, depth, width))
        self.sums = w.empty(dtype, (self._tiles * self._height, strips * width))
        for strip in w.each(strips, unrolled=1):
            for k in w.range(depth, unrolled=1):
                for j in w.range(width, unrolled=1):  # past the end, the last column repeats
                    self._panel[strip, k, j] = matrix[k, least(strip * width + j, columns - 1)]

    def multiply(self, left: LoopArray) -> None:
        """Store `left @ matrix` at the start of `sums`."""
        for task in self._w.each(self._panel.shape[0] * self._tiles, unrolled=1):
            self._tile(left, task % self._tiles * self._height, task // self._tiles)

    def _tile(self, left: LoopArray, top: Size, strip: Size) -> None:
        lanes, (_, depth, width) = self._lanes, self._panel.shape
        places = [(top + i, v * lanes) for i in range(self._height) for v in range(self._vectors)]

        def step(k: Size, sums: Values) -> Values:
            right = {
                j: self._panel.vector((strip, k, j), lanes) for _, j in places[: self._vectors]
            }
            rows = {i: left[least(i, left.shape[0] - 1), k] for i, _ in places[:: self._vectors]}
            return [fma(rows[i], right[j], total) for (i, j), total in zip(places, sums)]

        zeros = [splat(const(0, left.dtype), lanes)] * len(places)
        for (i, j), total in zip(places, self._w.carry(depth, step, zeros, unrolled=1)):
            self.sums[i, strip * width + j] = total


def _units(
    w: LoopWriter, cell: RecurrentCell, state: LoopArray
) -> Iterator[tuple[Size, Size, list[Size]]]:
    """Loops over a state's rows and columns. The third value has the column of each gate."""
    _, rows, size = state.shape
    for i in w.each(rows, unrolled=1):
        for j in w.each(size, unrolled=1):
            yield i, j, [k * size + j for k in range(cell.gates)]


def forward(w: LoopWriter, cell: RecurrentCell, *arrays: LoopArray) -> None:
    """The arrays are the operands and the results of `ops.recurrent.Recurrence`."""
    inputs, first, weight, bias, states, *kept = arrays
    product, state = (
        _RepeatedProduct(w, first.shape[1], weight.T),
        w.empty(first.dtype, first.shape),
    )
    for i, j, _ in _units(w, cell, first):
        state[0, i, j], state[1, i, j] = first[0, i, j], first[1, i, j]
    for t in w.range(inputs.shape[0], unrolled=1):
        product.multiply(state[0])
        for i, j, columns in _units(w, cell, first):
            new, gates = cell.step(
                [inputs[t, i, k] for k in columns],
                [product.sums[i, k] + bias[k] for k in columns],
                [state[0, i, j], state[1, i, j]],
            )
            for part, value in enumerate(new):
                states[part, t, i, j] = state[part, i, j] = value
            for k, gate in zip(columns, gates) if kept else ():
                kept[0][t, i, k] = gate


def backward(w: LoopWriter, cell: RecurrentCell, *arrays: LoopArray) -> None:
    """The arrays are the operands and the results of `ops.recurrent.RecurrenceGradient`."""
    slopes, first, weight, states, gates, to_state, to_hidden, *to_inputs = arrays
    product, length = _RepeatedProduct(w, first.shape[1], weight), gates.shape[0]
    for i, j, _ in _units(w, cell, first):
        to_state[0, i, j] = to_state[1, i, j] = product.sums[i, j] = 0
    for turn in w.range(length, unrolled=1):
        t = length - 1 - turn
        is_first, before = w.value(t).eq(0), greatest(t - 1, 0)
        for i, j, columns in _units(w, cell, first):
            slope = [slopes[part, t, i, j] + to_state[part, i, j] for part in (0, 1)]
            by_inputs, by_hidden, by_state = cell.back(
                [slope[0] + product.sums[i, j], slope[1]],
                [is_first.where(first[part, i, j], states[part, before, i, j]) for part in (0, 1)],
                [states[part, t, i, j] for part in (0, 1)],
                [gates[t, i, k] for k in columns],
            )
            to_state[0, i, j], to_state[1, i, j] = by_state
            for target, values in zip((to_hidden, *to_inputs), (by_hidden, by_inputs)):
                for k, value in zip(columns, values):
                    target[t, i, k] = value
        product.multiply(to_hidden[t])
    for i, j, _ in _units(w, cell, first):
        to_state[0, i, j] += product.sums[i, j]
