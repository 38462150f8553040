"""Copying a value to another device."""

from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.realize import read
from llgrad.ir.uop import UOp
from llgrad.ops.wrappers import detach, with_gradient
from llgrad.transforms.vmap import on_every_example


def transfer(node: UOp, source: Device, target: Device) -> UOp:
    """A copy on another device, made at once. Its gradient is copied back."""
    copy = on_every_example(lambda x: upload(read(Cell(x, source)), target), detach(node))
    return with_gradient(copy, (node,), transfer_back, source, target)


def transfer_back(node: UOp, gradient: UOp, source: Device, target: Device) -> tuple[UOp]:
    return (transfer(gradient, target, source),)
