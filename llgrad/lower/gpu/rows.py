"""Pads the rows of temporaries, so that products of halves can copy their panels in bulk.

Otherwise each product that reads such a value would first copy it. A language model's logits are
the usual case: they are its largest value, and a vocabulary's size may be odd.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from llgrad.ir.dtype import is_half
from llgrad.ir.graph import rebuild, toposort
from llgrad.ir.index import as_index, inside
from llgrad.ir.ops import Op, Storage
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.contraction import find_contraction
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step, first_owners
from llgrad.lower.gpu.layouts import CHUNK, SWIZZLED_ROW
from llgrad.lower.kernel import address, param_for

LEAST_ROW = 8 * SWIZZLED_ROW  # elements: padding a shorter row would waste too much


class _Padded(NamedTuple):
    node: UOp  # names the padded memory
    row: int
    pitch: int


def align_rows(steps: Sequence[Step], kept: Collection[UOp]) -> list[Step]:
    """The steps, with padded rows in the factors that need them. Those in `kept` stay dense.

    Values that overwrite each other are padded together, so they still can.
    """
    first = first_owners(steps)
    uses = defaultdict[UOp, list[tuple[Kernel, UOp]]](list)
    for kernel, *_ in steps:
        for node in (*kernel.writes, *kernel.reads):
            if is_half(node.dtype):
                uses[first.get(node, node)].append((kernel, node))
    padded: dict[UOp, _Padded] = {}
    for owner, own in uses.items():
        row = next((extent for extent in reversed(owner.shape) if extent != 1), 1)
        if not isinstance(row, int) or row % CHUNK == 0 or row < LEAST_ROW:
            continue
        nodes = {owner, *[node for _, node in own]}
        if owner.op is Op.PARAM or not nodes.isdisjoint(kept):
            continue
        if any(_is_factor(*use) for use in own) and all(_keeps_to_rows(*x, row) for x in own):
            pitch = -(-row // SWIZZLED_ROW) * SWIZZLED_ROW
            shape = (numel(owner.shape) // row, pitch)
            for node in nodes:
                padded[node] = _Padded(UOp(Op.BUFFER, node.dtype, (), Storage(shape)), row, pitch)
    return [_with_padding(step, padded) for step in steps]


def _slots(kernel: Kernel, node: UOp) -> list[int]:
    return [slot for slot, x in enumerate((*kernel.writes, *kernel.reads)) if x is node]


def _is_factor(kernel: Kernel, node: UOp) -> bool:
    parts, memories = (
        find_contraction(kernel.ast),
        {param_for(x, node) for x in _slots(kernel, node)},
    )
    return parts is not None and not memories.isdisjoint(toposort(parts.fold))


def _keeps_to_rows(kernel: Kernel, node: UOp, row: int) -> bool:
    """Whether the kernel finds the row of each element that it uses without a division."""
    memories = {param_for(slot, node) for slot in _slots(kernel, node)}
    return all(
        x.op in (Op.LOAD, Op.STORE) and inside(address(x) - address(x) // row * row, row) is TRUE
        for x in toposort(kernel.ast)
        if not memories.isdisjoint(x.src)
    )


def _with_padding(step: Step, padded: Mapping[UOp, _Padded]) -> Step:
    ast, writes, reads, scalars = step.kernel
    memories = {
        param_for(at, x): padded[x] for at, x in enumerate((*writes, *reads)) if x in padded
    }

    def moved(_: UOp, access: UOp) -> UOp:
        if not access.src or access.src[0] not in memories:
            return access
        (node, row, pitch), index = memories[access.src[0]], address(access)
        memory = param_for(access.src[0].arg.slot, node)
        return access.replace(
            (memory, as_index(index + index // row * (pitch - row)), *access.src[2:])
        )

    def renamed(nodes: Collection[UOp]) -> tuple[UOp, ...]:
        return tuple([padded[x].node if x in padded else x for x in nodes])

    ast = rebuild([ast], moved)[ast] if memories else ast
    donors = dict(zip(renamed(step.donors), renamed(step.donors.values())))
    return step._replace(
        kernel=Kernel(ast, renamed(writes), renamed(reads), scalars), donors=donors
    )
