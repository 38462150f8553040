"""The x86 instructions that multiply bfloat16: AVX-512's dot products, and AMX.

LLVM ends the process on one that the target lacks, so only `multiplier_for` hands them out.
"""

from collections.abc import Callable

from llgrad.ir.dtype import FLOAT32, UINT8, bfloat16
from llgrad.ir.index import as_value
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.llvm.syntax import value_type
from llgrad.llvm.target import CPUTarget
from llgrad.lower.cpu.multipliers import DotTiles, FusedTiles, PairMultiplier, SquareTiles
from llgrad.lower.cpu.panels import SIDE, VECTOR, Squares
from llgrad.lower.loops.builder import Builder

__all__ = ["multiplier_for"]

# Palette 1, and then the bytes in a row and the rows of each register, with room for 16 registers.
_LAYOUT = (1, *[0] * 15, *[2 * VECTOR, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8)
_SUMS, _PAIRS = f"<{SIDE} x float>", f"<{VECTOR} x bfloat>"


def multiplier_for(target: CPUTarget, keeps_left: bool) -> PairMultiplier:
    """The fastest for bfloat16. With `keeps_left`, a strip of the left factor fits the L1 cache."""
    if target.has_matrix_tiles:
        return SquareTiles(_Amx(), keeps_left)
    return DotTiles(_dot) if target.has_fast_dots else FusedTiles()


def _dot(builder: Builder, sums: UOp, left: UOp, right: UOp) -> UOp:
    def as_pairs(x: UOp) -> UOp:
        text = f"bitcast {value_type(x.dtype, x.shape)} {{}} to {_PAIRS}"
        return builder.instruction(text, [x], bfloat16(), VECTOR)

    operands = ", ".join([kind + " {}" for kind in (_SUMS, _PAIRS, _PAIRS)])
    text = f"call {_SUMS} @llvm.x86.avx512bf16.dpbf16ps.512({operands})"
    return builder.instruction(text, [sums, as_pairs(left), as_pairs(right)], FLOAT32, SIDE)


def _call(builder: Builder, text: str, *operands: UOp) -> None:
    builder.instruction(f"call void @llvm.x86.{text}", operands, touches_memory=True)


class _Amx:
    def configured(self, builder: Builder, task: Callable[[], object]) -> None:
        # PyTorch remembers how it configured each thread's tiles, so that is put back.
        saved = builder.scratch(UINT8, len(_LAYOUT))
        _call(builder, "sttilecfg(ptr {})", builder.address(saved, 0))
        _call(builder, "ldtilecfg(ptr {})", builder.address(UOp(Op.TABLE, UINT8, (), _LAYOUT), 0))
        task()
        _call(builder, "tilerelease()")  # or the system saves them at each switch of threads
        restore = lambda: _call(builder, "ldtilecfg(ptr {})", builder.address(saved, 0))
        builder.when(builder.load(saved, 0).ne(0), restore)

    def clear(self, builder: Builder, register: int) -> None:
        _call(builder, f"tilezero(i8 {register})")

    def load(self, builder: Builder, register: int, square: Squares, is_kept: bool) -> None:
        name = "tileloadd64" if is_kept else "tileloaddt164"
        self._move(builder, name, register, square.memory, square.start, square.to_vector)

    def store(self, builder: Builder, register: int, memory: UOp, start: Size, pitch: int) -> None:
        self._move(builder, "tilestored64", register, memory, start, pitch)

    def multiply(self, builder: Builder, sums: int, left: int, right: int) -> None:
        _call(builder, f"tdpbf16ps(i8 {sums}, i8 {left}, i8 {right})")

    def _move(
        self, builder: Builder, name: str, register: int, memory: UOp, start: Size, pitch: Size
    ) -> None:
        operands = builder.address(memory, start), as_value(pitch * memory.dtype.itemsize)
        _call(builder, f"{name}(i8 {register}, ptr {{}}, i64 {{}})", *operands)
