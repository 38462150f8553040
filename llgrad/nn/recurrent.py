"""LSTM and GRU, with PyTorch's parameters. A whole sequence is one compiled loop."""

import math
from typing import Any

from llgrad.tensor import Tensor
from llgrad.tensor.spellings import spelled


class _Recurrent:
    _kind: str
    _gates: int

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        if input_size < 1 or hidden_size < 1:
            raise ValueError(f"the sizes must be positive, not {input_size} and {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int) -> None:
        rows, bound = self._gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        shapes: dict[str, Any] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.hidden_size),
        }
        shapes |= {"bias_ih": rows, "bias_hh": rows} if self.bias else {}
        for name, shape in shapes.items():
            setattr(self, name + suffix, Tensor.uniform(shape, low=-bound, high=bound))

    def _run(self, suffix: str, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        """The state after one step, or after each if `x` has an axis of steps."""
        first, second = [
            getattr(self, name + suffix) if self.bias else None for name in ("bias_ih", "bias_hh")
        ]
        terms = x.linear(getattr(self, "weight_ih" + suffix).T, first)
        return terms._recur(self._kind, state, getattr(self, "weight_hh" + suffix), second)

    def _check_input(self, x: Tensor, axes: int) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a Tensor, not {type(x).__name__}")
        if x.ndim not in (axes - 1, axes) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"expected {axes} axes, or {axes - 1} with no batch, and {self.input_size} "
                f"features on the last, not shape {x.shape}"
            )

    def _state(self, hx: Any, x: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
        count = 2 if self._kind == "lstm" else 1
        if hx is None:
            return [Tensor.zeros(shape, dtype=x.dtype, device=x.device)] * count
        state = list(hx) if isinstance(hx, (tuple, list)) and count == 2 else [hx]
        if len(state) != count or not all(isinstance(part, Tensor) for part in state):
            wanted = "a pair of Tensors (h, c)" if count == 2 else "one Tensor"
            raise TypeError(f"the state of {type(self).__name__} is {wanted}")
        for part in state:
            if part.shape != shape:
                raise ValueError(f"expected a state of shape {shape}, not {part.shape}")
        return state


class _Step(_Recurrent):
    @spelled()
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights("", input_size)

    def __call__(self, x: Tensor, hx: Any = None) -> Any:
        self._check_input(x, 2)
        state = self._state(hx, x, (*x.shape[:-1], self.hidden_size))
        if x.ndim == 1:
            state = self._run("", x.unsqueeze(0), [part.unsqueeze(0) for part in state])
            return _as_given([part.squeeze(0) for part in state])
        return _as_given(self._run("", x, state))


class _Sequence(_Recurrent):
    @spelled()
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, not {num_layers}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"a dropout probability must be from 0 to 1, not {dropout}")
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", inputs)

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def __call__(self, x: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        self._check_input(x, 3)
        is_swapped = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if is_swapped else x
        if x.shape[0] == 0:
            raise ValueError("a sequence needs at least one step")
        count = self.num_layers * len(self._directions)
        state = self._state(hx, x, (count, *x.shape[1:-1], self.hidden_size))
        if x.ndim == 2:
            x, state = self._layers(x.unsqueeze(1), [part.unsqueeze(1) for part in state])
            return x.squeeze(1), _as_given([part.squeeze(1) for part in state])
        x, state = self._layers(x, state)
        return x.transpose(0, 1) if is_swapped else x, _as_given(state)

    def _layers(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer else x, []
            for reverse in self._directions:
                first = [part[len(lasts)] for part in state]
                steps = self._run(f"_l{layer}{reverse}", x.flip(0) if reverse else x, first)
                outputs.append(steps[0].flip(0) if reverse else steps[0])
                lasts.append([part[-1] for part in steps])
            x = Tensor.cat(*outputs, dim=2)
        return x, [Tensor.stack(*parts) for parts in zip(*lasts)]


def _as_given(state: list[Tensor]) -> Any:
    return tuple(state) if state[1:] else state[0]


class LSTM(_Sequence):
    """Long short-term memory over (steps, batch, features). The batch axis is optional.

    A call gives the last layer's `h` at each step, and the last state of each layer and direction.
    A second argument `(h, c)` is the first state, which is otherwise zeros. `dropout` applies
    between layers, while `Tensor.training`.

    >>> output, (h, c) = nn.LSTM(8, 16)(Tensor.ones(5, 2, 8))
    >>> output.shape, h.shape
    ((5, 2, 16), (1, 2, 16))
    """

    _kind, _gates = "lstm", 4


class GRU(_Sequence):
    """As `LSTM`, with gated recurrent units, whose state is one tensor.

    >>> output, h = nn.GRU(8, 16)(Tensor.ones(5, 2, 8))
    >>> output.shape, h.shape
    ((5, 2, 16), (1, 2, 16))
    """

    _kind, _gates = "gru", 3


class LSTMCell(_Step):
    """One step of an LSTM on (batch, features). The state is zeros unless it is given.

    >>> cell, x = nn.LSTMCell(8, 16), Tensor.ones(2, 8)
    >>> h, c = cell(x, cell(x))
    >>> h.shape
    (2, 16)
    """

    _kind, _gates = "lstm", 4


class GRUCell(_Step):
    """One step of a GRU on (batch, features). The state is zeros unless it is given.

    >>> cell, x = nn.GRUCell(8, 16), Tensor.ones(2, 8)
    >>> cell(x, cell(x)).shape
    (2, 16)
    """

    _kind, _gates = "gru", 3
