"""Procedures: composites that are one step of a schedule, and take their operands from memory.

They hold what a kernel can't: a sequential algorithm, or a call of Python. The KERNEL of one is a
single CALL, of the results' and the operands' memory and of their extents.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from llgrad.ir.dtype import VOID
from llgrad.ir.index import as_index, plain
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import UOp
from llgrad.lower.backend import Backend
from llgrad.lower.composite import Composite

if TYPE_CHECKING:
    from llgrad.lower.control.writer import LoopArray, LoopWriter


class Procedure(Composite):
    """No operand or result may be empty, unless the batch is.

    With an `expand`, it gets a derivative and a meaning for the interpreter from that, and
    `has_kernel` may decline.
    """

    is_procedure = True
    is_solve: ClassVar[bool] = False  # whether it applies an inverse to its last operand's columns

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        raise NotImplementedError(f"{self.name} has no form in simpler operations")

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        return backend.registers is not None

    def is_opaque(self, shape: Sequence[int]) -> bool:
        """Whether, for such a first operand, a routine can't differentiate it by its statements."""
        return False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


class LoopProcedure(Procedure):
    """An algorithm, written as Python loops over a `LoopWriter`.

    It becomes a routine of its own in a schedule, and part of the routine that calls it in a loop.
    """

    # A longer axis has its extent as an argument, so one compilation serves every such extent.
    longest_exact: ClassVar[int] = 1 << 62

    @abstractmethod
    def loops(self, w: LoopWriter, /, *arrays: LoopArray) -> None:
        """Compute one item of the batch. The arrays are the operands, and then the results.

        The results start undefined. Bad data is reported by a result that the graph checks.
        """


class HostProcedure(Procedure):
    """A pure Python function, which the host calls between two kernels."""

    def is_opaque(self, shape: Sequence[int]) -> bool:
        return True

    @abstractmethod
    def run(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Fill the results' ndarrays, for the whole batch."""


class Callee(NamedTuple):
    """The `arg` of a CALL."""

    procedure: Procedure
    ranks: tuple[int, ...]


class ProcedureCall(NamedTuple):
    """The parts of a CALL. The operands come first, and then the results."""

    procedure: Procedure
    memories: Sequence[UOp]
    shapes: Sequence[Shape]

    @property
    def operand_count(self) -> int:
        return len(self.procedure.labels.operands)

    @property
    def batch(self) -> Shape:
        last = self.shapes[-1]
        return last[: len(last) - len(self.procedure.labels.results[-1])]

    @property
    def name(self) -> str:
        return "_".join([self.procedure.name, "x".join(map(str, self.shapes[0])) or "1"])

    def kernel(self) -> UOp:
        extents = [as_index(n) for shape in self.shapes for n in shape]
        callee = Callee(self.procedure, tuple(map(len, self.shapes)))
        return UOp(Op.KERNEL, VOID, (UOp(Op.CALL, VOID, (*self.memories, *extents), callee),), ())


def is_procedure(node: UOp) -> bool:
    return node.op is Op.COMPOSITE and node.arg.composite.is_procedure


def find_call(ast: UOp) -> ProcedureCall | None:
    """The call that a KERNEL is, if it is one."""
    if not ast.src or (call := ast.src[0]).op is not Op.CALL:
        return None
    procedure, ranks = call.arg
    extents = map(plain, call.src[len(ranks) :])
    shapes = [tuple(itertools.islice(extents, rank)) for rank in ranks]
    return ProcedureCall(procedure, call.src[: len(ranks)], shapes)
