"""Forward mode: each active value gets a tangent, and each active block a shadow to hold those."""

from collections.abc import Mapping
from dataclasses import replace

from llgrad.ir.dtype import is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.memory import Block
from llgrad.transforms.jvp import tangents_of
from llgrad.transforms.loops.absences import careful_tangents
from llgrad.transforms.loops.region import ActiveRegion, pointer_of, with_companions, zeroed


def push_forward(region: ActiveRegion, tangents: Mapping[Block, Block]) -> dict[UOp, Block]:
    """Emit a region's statements with their tangents. Gives the shadow of each active pointer.

    `tangents` maps each input's block to the block of its tangent.
    """
    builder, shadows = region.builder, {x.pointer: y for x, y in tangents.items()}
    for pointer, dtypes in region.borrowed().items():
        nbytes = region.blocks[pointer].nbytes
        shadows[pointer] = zeroed(builder, region.early_pointer(), nbytes, map(region.zero, dtypes))
    forward = _Forward(region, shadows)
    body = with_companions(region.body, region.active.__contains__, forward.tangent, forward.extra)
    for statement in body:
        builder.emit(statement)
    return shadows


class _Forward:
    def __init__(self, region: ActiveRegion, shadows: dict[UOp, Block]) -> None:
        self._region, self._builder, self._shadows = region, region.builder, shadows
        own = [x for x in region.blocks if x in region.active and not region.is_outer(x)]
        for pointer in own:
            shadows[pointer] = self._builder.block(self._twin(pointer))
        for pointer in own:
            block, shadow = region.blocks[pointer], shadows[pointer]
            sources = [x.pointer for x in block.sources]
            sources = [region.headers[pointer]] if pointer in region.headers else sources
            shadow.sources, shadow.nbytes = [shadows[x] for x in sources], block.nbytes
            shadow.apart = [shadows[x.pointer] for x in block.apart if x.pointer in shadows]
            shadow.label = block.label
        self._tangents = {pointer: shadow.pointer for pointer, shadow in shadows.items()}
        self._tangents |= self._of_floats()

    def _twin(self, temporary: UOp) -> UOp:
        return self._builder.inserted(temporary.arg.number, temporary.dtype)

    def _of_floats(self) -> dict[UOp, UOp]:
        values: list[UOp] = []
        for x in self._region.statements:
            values += [x.value] if isinstance(x, ir.Access) else sum(ir.moves(x), ())
        values = [
            x for x in dict.fromkeys(values) if is_float(x.dtype) and x in self._region.active
        ]
        seeds = {x: self._twin(x) for x in values if x.op is Op.CARRY}
        walk = careful_tangents if self._region.is_careful else tangents_of
        return dict(zip(values, walk(values, seeds)))

    def tangent(self, value: UOp) -> UOp:
        return self._tangents.get(value) or self._region.zero(value.dtype)

    def extra(self, x: ir.Statement) -> list[ir.Statement]:
        region, shadows = self._region, self._shadows
        if isinstance(x, ir.Access):
            if not (x.value in region.active if type(x) is ir.Load else region.is_active_store(x)):
                return []
            layout = x.element.layout._replace(block=shadows[pointer_of(x)])
            element = x.element._replace(layout=layout)
            return [replace(x, value=self.tangent(x.value), element=element)]
        if isinstance(x, ir.Allocate) and x.block.pointer in shadows:
            return [ir.Allocate(shadows[x.block.pointer], x.nbytes)]
        if isinstance(x, ir.Reserve) and x.header.pointer in shadows:
            return [ir.Reserve(shadows[x.header.pointer], x.nbytes)]
        return []
