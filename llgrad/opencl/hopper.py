"""Hopper's own instructions, as inline PTX.

NVIDIA's OpenCL compiler targets sm_90, and these need sm_90a. So they are written as comments.
The driver's binary is PTX text: `retarget` uncomments them there, and it is built a second time.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llgrad.ir.dtype import FLOAT32, INT32, UINT32, UINT64, VOID
from llgrad.ir.index import as_value
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp
from llgrad.lower.gpu.instructions import TensorMap
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW, Panel
from llgrad.lower.gpu.multipliers import fragments, registers
from llgrad.lower.loops.builder import Builder
from llgrad.opencl.tensor_cores import TensorCores, ptx_type

HIDDEN = "//sm_90a "  # starts a line of PTX that only the second build sees
LOCAL_BYTES = 227 << 10  # that a work-group can have, though the driver reports 48 KB
LEAST_PTX = (8, 6)  # earlier assemblers misread the strides of a tensor map

_HALF_BYTES = 2
SWIZZLE_BYTES = CHUNK * SWIZZLED_ROW * _HALF_BYTES  # the alignment of a swizzled panel
_UNIT = 16  # bytes, in which a descriptor counts
# The upper word of a panel's descriptor: the distance between groups of runs, and the swizzle.
_DESCRIPTOR = SWIZZLE_BYTES // _UNIT | 1 << 30

# One of each kind of thing that a driver might refuse.
TRIAL = f"""
__attribute__((reqd_work_group_size(384, 1, 1))) kernel void trial(global uint* p) {{
  local uint area[{LOCAL_BYTES // 4 - 256}];
  area[get_local_id(0)] = 0;
  asm volatile("{HIDDEN}wgmma.fence.sync.aligned;\\n");
  asm volatile("{HIDDEN}tensormap.replace.tile.rank.shared::cta.b1024.b32 [%0], 1;\\n"
               :: "r"((uint)(size_t)area) : "memory");
  p[0] = area[p[1]];
}}
"""


class RetargetingError(RuntimeError):
    """Raised if the driver's binary can't be converted to one for sm_90a."""


def retarget(binary: bytes) -> bytes:
    """The PTX for sm_90a, from that for sm_90."""
    header = re.search(rb"^\.version (\d+)\.(\d+)\s+\.target sm_90\b", binary, re.MULTILINE)
    if header is None or (int(header[1]), int(header[2])) < LEAST_PTX:
        raise RetargetingError(
            f"the driver's binary is not PTX for sm_90, of version {LEAST_PTX} or later"
        )
    text = binary[: header.end()] + b"a" + binary[header.end() :].replace(HIDDEN.encode(), b"")
    # Warpgroups can trade registers only if the group starts with all of a compute unit's.
    return b".entry".join(
        entry.replace(b"{", b".minnctapersm 1\n{", 1) if b"setmaxnreg" in entry else entry
        for entry in text.split(b".entry")
    )


@dataclass(frozen=True)
class Hopper(TensorCores):
    """The `WarpgroupInstructions` of Hopper."""

    poll = "try_wait"  # which sleeps

    def start_products(self, builder: Builder, sums: Sequence[UOp]) -> list[UOp]:
        return _holding(builder, "wgmma.fence.sync.aligned;", sums)

    def multiply_panels(
        self, builder: Builder, left: Panel | UOp, right: Panel, k: int, sums: Sequence[UOp]
    ) -> UOp:
        count, half = right.shape.lines // 2, ptx_type(right.memory.dtype)
        setup = f".reg .b64 a, b; mov.b64 b, {{%{count}, {_DESCRIPTOR}}};"
        operands, transposed = [*sums, _descriptor(builder, right, k)], [not right.shape.along_k]
        if isinstance(left, Panel):
            setup += f" mov.b64 a, {{%{count + 1}, {_DESCRIPTOR}}};"
            first, transposed = "a", [not left.shape.along_k, *transposed]
            operands.append(_descriptor(builder, left, k))
        else:
            first = _numbered(count + 1, 4)
            operands.append(left)
        flags = ", ".join(str(int(flag)) for flag in (bool(sums), 1, 1, *transposed))
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{half}.{half}"
        text = _hidden(f"{{ {setup} {name} {_numbered(0, count)}, {first}, b, {flags}; }}")
        return builder.instruction(text, operands, FLOAT32, count, True, in_place=bool(sums))

    def commit_products(self, builder: Builder) -> None:
        self._run(builder, _hidden("wgmma.commit_group.sync.aligned;"))

    def await_products(self, builder: Builder, sums: Sequence[UOp], pending: int) -> list[UOp]:
        return _holding(builder, f"wgmma.wait_group.sync.aligned {pending};", sums)

    def publish(self, builder: Builder) -> None:
        self._run(builder, "fence.proxy.async.shared::cta;")

    def set_registers(self, builder: Builder, count: int, more: bool) -> None:
        change = "inc" if more else "dec"
        self._run(builder, _hidden(f"setmaxnreg.{change}.sync.aligned.u32 {count};"))

    def encode_map(self, builder: Builder, address: UOp, tensor: TensorMap) -> None:
        def put(field: str, text: str, *value: UOp) -> None:
            bits = 8 * value[0].dtype.itemsize if value else 32
            name = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits}"
            self._run(builder, _hidden(f"{name} [%0], {text};"), address, *value)

        put("global_address", "%1", builder.address(tensor.memory, tensor.start))
        put("rank", f"{len(tensor.box) - 1}")
        for at, (extent, step, side) in enumerate(zip(tensor.extents, tensor.strides, tensor.box)):
            put("global_dim", f"{at}, %1", as_value(extent).cast(UINT32))
            put("box_dim", f"{at}, {side}")
            put("element_stride", f"{at}, 1")
            if at:
                put("global_stride", f"{at - 1}, %1", as_value(step * _HALF_BYTES).cast(UINT64))
        put("elemtype", "1")  # 16 bits
        put("swizzle_mode", "3")  # rows of 128 bytes

    def export_map(self, builder: Builder, to: UOp, source: UOp) -> None:
        name = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
        self._run(builder, _hidden(f"{name}.sync.aligned [%0], [%1], 128;"), to, source)

    def acquire_map(self, builder: Builder, address: UOp) -> None:
        self._run(
            builder, _hidden("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"), address
        )
        # Some assemblers let a bulk copy overtake that fence. Waiting for no copies stops them.
        self._run(builder, "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")

    def copy_box(
        self, builder: Builder, to: UOp, address: UOp, corner: Sequence[Size], signal: UOp
    ) -> None:
        name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global"
        text = f"{name}.mbarrier::complete_tx::bytes [%0], [%1, {_numbered(3, len(corner))}], [%2];"
        self._run(builder, text, to, address, signal, *[as_value(x).cast(INT32) for x in corner])

    def expect_bytes(self, builder: Builder, signal: UOp, nbytes: int) -> None:
        self._run(builder, f"mbarrier.expect_tx.shared.b64 [%0], {nbytes};", signal)


def _hidden(text: str) -> str:
    return f"{HIDDEN}{text}\n"


def _numbered(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + at}" for at in range(count)) + "}"


def _holding(builder: Builder, text: str, sums: Sequence[UOp]) -> list[UOp]:
    """Run an instruction, across which a compiler may move no use of `sums`."""
    dtype, lanes = FLOAT32 if sums else VOID, len(registers(sums))
    held = builder.instruction(_hidden(text), sums, dtype, lanes or 1, True, in_place=bool(sums))
    return fragments(registers([held])) if sums else []


def _descriptor(builder: Builder, panel: Panel, k: int) -> UOp:
    """The lower word of a descriptor: where a product starts, and how far apart blocks are."""
    shape = panel.shape
    across, along = (0, k) if shape.along_k else (k, 0)
    offset = (along // SWIZZLED_ROW * shape.runs + across) * SWIZZLED_ROW + along % SWIZZLED_ROW
    blocks = shape.runs * SWIZZLED_ROW * _HALF_BYTES // _UNIT
    # Only the low bits are an address within the work-group.
    area = (builder.address(panel.memory, 0) & 0x3FFFF) >> 4
    start = (panel.start + offset) // (_UNIT // _HALF_BYTES)
    return area + as_value(start + (blocks << 16)).cast(UINT32)
