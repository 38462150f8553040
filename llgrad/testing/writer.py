"""Writes a random program line by line, running each line so that the next can fit it."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeVar

import numpy as np

from llgrad.ir.dtype import is_complex, is_float
from llgrad.testing.interpreter import Interpreter
from llgrad.testing.programs import IMPORTS
from llgrad.testing.samples import COMPLEXES, DTYPES, FLOATS

T = TypeVar("T")

SHORT = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17)
LONG = (24, 31, 32, 33, 48, 64, 65, 100, 129, 257, 600, 1000, 2049, 4099, 20011)
LENGTHS = (6, 13, 37, 70, 300)  # of `n`: no other extent is one of these
EMPTY = 0.012  # the chance that an extent is 0
MOST_STEPS = 8  # longer programs find little more, and take longer to compile and to shrink
WORK = 12  # an intermediate value, such as a matrix product's terms, may be this much larger


class Unsuitable(Exception):
    """This line doesn't fit the program, so another is drawn."""


# Writes some lines about a tensor. It may return an expression, which then gets a name.
Step = Callable[["Writer", str], str | None]


class Steps(list[Step]):
    """A list of steps. Calling it with a weight gives a decorator that adds one."""

    def __call__(self, weight: int) -> Callable[[Step], Step]:
        def add(step: Step) -> Step:
            self.extend([step] * weight)
            return step

        return add


class Writer:
    """Writes one program.

    With `varies`, some inputs' extents are `n`. With `moves`, some slices' are.
    """

    turn = ".transpose(-1, -2)"
    dtypes: Sequence[str] = DTYPES

    def __init__(self, random: Random, largest: int, varies: bool, moves: bool) -> None:
        self.random, self.largest, self.moves = random, largest, moves
        self.n, self.varies = self.pick([n for n in LENGTHS if n * n <= 4 * largest]), varies
        self.dtype = self.pick([*["float32"] * 8, "float64", "float64", "int32", *self.dtypes])
        self.kind = self.pick(["whole"] * 5 + ["normal", "normal", "spiked", "spiked", "awkward"])
        self.differentiates = self.dtype in FLOATS and self.chance(0.3)
        self.inputs: list[str] = []
        self.body: list[str] = []
        self.names: list[str] = []  # of the tensors that later lines may use
        self.scope: dict[str, Any] = {"n": self.n, "k": self.n % 4 + 0.5}
        self._interpreter, self._count = Interpreter(), 0
        exec(IMPORTS, self.scope)

    def __getitem__(self, name: str) -> Any:
        return self.scope[name]

    def use_complex_numbers(self) -> None:
        self.dtype, self.dtypes = self.pick(COMPLEXES), (*self.dtypes, *COMPLEXES * 4)
        self.differentiates = self.chance(0.3)

    def write(self, steps: Steps) -> None:
        while not self.names:
            with contextlib.suppress(Unsuitable):
                self.fresh(self.shape(self.pick([1, 2, 2, 2, 2, 3, 3, 4, 0])), kind=self.kind)
        # Each program leaves out some kinds of step, so that the others meet more often.
        chosen = [step for step in steps if self.chance(0.6)] or steps
        wanted = self.random.randint(1, MOST_STEPS)
        for _ in range(8 * wanted):
            wanted -= wanted > 0 and self._attempt(self.pick(chosen))

    def _attempt(self, step: Step) -> bool:
        before = list(self.inputs), list(self.body), list(self.names)
        try:
            if expression := step(
                self, self.pick(self.names) if self.chance(0.3) else self.names[-1]
            ):
                self.let(expression)
        except Unsuitable:
            self.inputs, self.body, self.names = before
            return False
        return True

    # Drawing

    def pick(self, options: Sequence[T]) -> T:
        if not options:
            raise Unsuitable
        return options[self.random.randrange(len(options))]

    def word(self, options: str) -> str:
        return self.pick(options.split())

    def chance(self, probability: float) -> bool:
        return self.random.random() > 1 - probability

    def extent(self, most: int) -> int:
        if self.chance(EMPTY):
            return 0
        if self.varies and self.n <= most and self.chance(0.3):
            return self.n
        long = [n for n in LONG if n <= most]
        short = [n for n in SHORT if n <= max(most, 1)]
        return self.pick(long if long and self.chance(0.55) else short)

    def shape(self, rank: int) -> list[int]:
        extents: list[int] = []
        for _ in range(rank):
            extents.append(self.extent(self.largest // max(math.prod(extents), 1)))
        self.random.shuffle(extents)
        return extents

    def axis(self, x: str) -> int:
        return self.pick(range(self[x].ndim))

    def axes(self, x: str) -> tuple[int, ...]:
        first = self.axis(x)
        return tuple([a for a in range(self[x].ndim) if a == first or self.chance(0.3)])

    def scalar(self, x: str) -> str:
        """A number, which may change from one run or call to the next."""
        if is_complex(self[x].dtype):
            return self.word("0 1 2 (-1) 0.5 k 1j (-1j) (2-3j) (0.5+0.1j) (k*1j) (n%5+2j) 0j inf")
        if is_float(self[x].dtype):
            return self.word("0 1 2 (-1) 3 0.5 0.25 0.1 k k (n%5) 0.0 (-0.0) 2 3 4 inf nan")
        return self.word("0 1 2 3 4 7 8 (-1) (-3) 31 64 100 (n%5) (n%5)")

    def slices(self, x: str) -> str:
        def part(extent: int) -> str:
            if self.chance(0.45) or not extent:
                return ":"
            if self.chance(0.15):
                return str(self.pick(range(extent)))
            if self.moves and self.chance(0.6):
                most = max(extent - 3, 1)
                return self.pick([f"n % 4 : n % 4 + {most}", f": {most} + n % 4", "n % 4 :"])
            start, stop = (
                self.pick(["", "", str(self.pick(range(extent // 2 + 1)))]) for _ in "ab"
            )
            stop, step = stop and f"-{int(stop) + 1}", self.word("1 1 1 2 3 5 -1 -2")
            return f"{stop}:{start}:{step}" if step[0] == "-" else f"{start}:{stop}:{step}"

        return ", ".join(map(part, self[x].shape)) or "..."

    def spell(self, extents: Sequence[int]) -> str:
        words = ["n" if self.varies and n == self.n else str(n) for n in extents]
        return f"[{', '.join(words)}]"

    def sample(self, shape: Sequence[int], dtype: str, kind: str) -> str:
        seed = self.random.randrange(10)
        return f'sample_array({self.spell(shape)}, "{dtype}", "{kind}", {seed})'

    # Operands

    def fresh(self, shape: Sequence[int], dtype: str = "", kind: str = "") -> str:
        """A new input, at times as the transpose of what is in memory."""
        if math.prod(shape) > 2 * self.largest:
            raise Unsuitable
        dtype, kind = dtype or self.dtype, kind or self.pick([self.kind, "whole"])
        transposed = len(shape) > 1 and self.chance(0.2)
        stored = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
        learns = self.differentiates and dtype in FLOATS + COMPLEXES and self.chance(0.7)
        options = ", requires_grad=True" * learns
        name = self.input(self.wrap(self.sample(stored, dtype, kind) + options))
        return self.let(name + self.turn) if transposed else name

    def wrap(self, arguments: str) -> str:
        return f"Tensor({arguments})"

    def input(self, expression: str, usable: bool = True) -> str:
        name = self._name()
        self._run(f"{name} = {expression}")
        self.inputs.append(f"{name} = {expression}")
        self.names[:0] = [name] * usable
        return name

    def indices(self, shape: Sequence[int], extent: int) -> str:
        """An expression for valid positions along an axis, some of them equal."""
        if not extent or math.prod(shape) > self.largest:
            raise Unsuitable
        size, dtype = self.spell([extent])[1:-1], self.word("int64 int64 int32")
        data = self.sample(shape, dtype, "normal")
        if self.chance(0.5):
            return self.input(self.wrap(f"np.asarray({data} % {size})"), usable=False)
        return f"({self.input(self.wrap(data), usable=False)} % {size})"

    def partner(self, shape: Sequence[int], like: str) -> str:
        """A tensor that broadcasts to `shape`: an old one, if possible."""

        def fits(other: tuple[int, ...]) -> bool:
            aligned = zip(reversed(other), reversed(shape))
            return len(other) <= len(shape) and all(n in (1, m) for n, m in aligned)

        old = [name for name in self.names if fits(self[name].shape)]
        if old and self.chance(0.65):
            return self.pick(old)
        extents = [1 if self.chance(0.25) else n for n in shape]
        dtype = self.pick(self.dtypes) if self.chance(0.1) else self[like].dtype.name
        return self.fresh(extents[self.chance(0.2) :], dtype)

    # Lines

    def let(self, expression: str) -> str:
        """Name a value, unless it is too large or too uncertain to be worth checking."""
        name = self._name()
        self._run(f"{name} = {expression}")
        if not self.is_telling(self.scope[name]):
            raise Unsuitable
        self.body.append(f"{name} = {expression}")
        self.names.append(name)
        return name

    def do(self, statement: str) -> None:
        self._run(statement)
        self.body.append(statement)

    def mentions(self, name: str) -> list[int]:
        """The lines of the body that use a name."""
        return [at for at, line in enumerate(self.body) if re.search(rf"\b{name}\b", line)]

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _run(self, statement: str) -> None:
        try:
            exec(statement, self.scope)
        except (IndexError, OverflowError, RuntimeError, TypeError, ValueError, Warning) as refusal:
            raise Unsuitable from refusal

    def is_telling(self, tensor: Any) -> bool:
        node = tensor.uop
        sizes = [math.prod(x.shape) for x in self._interpreter.pending(node)]
        if tensor.numel() > 2 * self.largest or max(sizes, default=0) > WORK * self.largest:
            return False
        value, slack = self._interpreter.estimate(node)
        with np.errstate(invalid="ignore"):
            blank = (value != value) | (False if slack is None else slack > 1e3)
        return bool(np.sum(blank) <= 0.7 * value.size)
