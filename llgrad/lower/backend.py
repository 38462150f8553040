"""What lowering asks of a backend. The engine's `Renderer` provides it."""

from typing import NamedTuple, Protocol

from llgrad.ir.dtype import DType
from llgrad.ir.ops import Transform
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choices


class AttentionShape(NamedTuple):
    """The sizes of an attention, as upper bounds. A backend decides from them whether to fuse."""

    dtype: DType
    batch: int
    queries: int
    keys: int
    depth: int  # features of a query and of a key
    width: int  # features of a value
    in_halves: bool = False  # the operands are widened from halves, and the result is rounded


class Registers(NamedTuple):
    """The register file that a procedure's loops are tiled for."""

    nbytes: int = 0  # of a vector, or 0 if each work-item computes with scalars
    number: int = 32


class Backend(Protocol):
    registers: Registers | None  # None if it runs no procedures
    parallel_rows: int
    scatters_in_order: bool
    folds_pairs: bool
    looks_up: bool
    prefers_channels_last: bool

    @property
    def host(self) -> "Backend": ...

    def fuses_attention(self, shape: AttentionShape) -> bool: ...

    def trains_attention(self, shape: AttentionShape) -> bool: ...

    def fuses_fourier(self, transform: Transform, dtype: DType, lines: int) -> bool: ...

    def plan(self, kernel: UOp, choices: Choices) -> UOp: ...

    def finish(self, program: UOp) -> UOp: ...

    def render(self, program: UOp) -> str: ...

    def compile(self, source: str) -> bytes: ...
