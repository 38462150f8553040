"""Copies shared memory that a backward pass will read, since its owner may change it first."""

from llgrad.engine.buffer import Loan, upload
from llgrad.engine.device import Device
from llgrad.engine.evaluate import evaluate
from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import MOVEMENT, TRANSPARENT, Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import MAPPED, SHARED, UOp


def snapshot_shared(value: UOp, device: Device) -> None:
    """Give a value's history its own copy of each shared element that it reads."""

    def sources(node: UOp) -> list[UOp]:
        return [source for source in node.src[_is_part(node) :] if source.flags & SHARED]

    for node in toposort(value, sources=sources):
        if node.buffer is not None and node.buffer.borrowed:
            node.buffer = upload(Loan(node, False).elements(), node.buffer.device).buffer
        elif _is_part(node):
            evaluate([node], device)


def _is_part(node: UOp) -> bool:
    """Whether a node picks some elements of shared memory, such as a batch of a data set."""
    if node.op not in (Op.SLICE, Op.GATHER) or node.flags & MAPPED:
        return False
    whole = node.src[0]
    while whole.buffer is None and (whole.op in MOVEMENT or whole.op in TRANSPARENT):
        whole = whole.src[0]
    is_shared = whole.buffer is not None and whole.buffer.borrowed
    return is_shared and high(numel(node.shape)) < whole.buffer.size
