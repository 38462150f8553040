"""A routine's memory: blocks, the arrays that lie in them, and which of those may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llgrad.ir.dtype import DType, real_dtype
from llgrad.ir.index import product, recombine, total
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import UOp


@dataclass(eq=False)
class Block:
    """What a pointer points into: an input, an allocation, or one of several other blocks."""

    pointer: UOp
    sources: "list[Block]" = field(default_factory=list)  # one for each way to reach its label
    label: object = None
    overlaps: "list[Block]" = field(default_factory=list)  # of an input: the others that it does
    is_unknown: bool = False  # a carry that must be taken for any earlier block
    apart: "list[Block]" = field(default_factory=list)  # earlier ones that it is known not to be
    nbytes: "Size | None" = None  # if all of its memory is known to lie after its pointer
    has_gaps: bool = False  # whether some of that isn't its own
    header: "Block | None" = None  # of the list whose items it holds

    @property
    def number(self) -> int:
        return int(self.pointer.arg.number)

    @property
    def is_input(self) -> bool:
        return self.number < 0


def origins(block: Block) -> list[Block]:
    """The inputs and allocations that a block may be."""
    found = [block]
    for known in found:
        found += [x for x in dict.fromkeys(known.sources) if x not in found]
    return [x for x in found if not x.sources]


def may_overlap(a: Block, b: Block, assumed: set[tuple[Block, Block]] | None = None) -> bool:
    """Whether two blocks may share memory at the same moment.

    Carried blocks are compared by induction, so two arrays that a loop swaps stay apart.
    """
    assumed = set() if assumed is None else assumed
    a, b = (a, b) if a.pointer.arg < b.pointer.arg else (b, a)
    if a is b or b.is_unknown or a in b.overlaps:
        return True
    if (a, b) in assumed or a in b.apart:
        return False
    assumed.add((a, b))
    firsts = a.sources if a.label is b.label is not None else [a] * len(b.sources)
    return any(may_overlap(x, y, assumed) for x, y in zip(firsts, b.sources))


class Layout(NamedTuple):
    """A strided array within a block. Different subscripts within bounds never share memory."""

    block: Block
    dtype: DType
    offset: Size
    strides: Shape  # in elements

    @property
    def parts(self) -> "Layout":
        """A complex layout as a real one, with a last subscript that picks the part."""
        strides = (*[2 * stride for stride in self.strides], 1)
        return Layout(self.block, real_dtype(self.dtype), 2 * self.offset, strides)


class Element(NamedTuple):
    layout: Layout
    subscripts: Shape

    @property
    def position(self) -> Size:
        return recombine(self.layout.offset + _dot(self.subscripts, self.layout.strides))

    def part(self, at: int) -> "Element":
        return Element(self.layout.parts, (*self.subscripts, at))


class View(NamedTuple):
    """An affine selection from a layout, such as a slice.

    It keeps the layout's subscripts separate, which is what the dependence test compares.
    """

    layout: Layout
    shape: Shape
    first: Shape  # the subscripts of its first element
    steps: tuple[Shape, ...]  # for each of its axes, how far each subscript moves

    @property
    def block(self) -> Block:
        return self.layout.block

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def offset(self) -> Size:
        return Element(self.layout, self.first).position

    @property
    def strides(self) -> Shape:
        return tuple([_dot(step, self.layout.strides) for step in self.steps])

    def element(self, indices: Sequence[Size]) -> Element:
        moves = [_dot(indices, [step[k] for step in self.steps]) for k in range(len(self.first))]
        return Element(self.layout, tuple([x + y for x, y in zip(self.first, moves)]))

    def part(self, at: int) -> "View":
        """The real parts of complex elements, or with 1 the imaginary ones."""
        steps = tuple([(*step, 0) for step in self.steps])
        return View(self.layout.parts, self.shape, (*self.first, at), steps)

    def permuted(self, order: Sequence[int]) -> "View":
        shape, steps = [self.shape[k] for k in order], [self.steps[k] for k in order]
        return View(self.layout, tuple(shape), self.first, tuple(steps))


def whole(layout: Layout, shape: Shape) -> View:
    axes = range(len(shape))
    steps = tuple([tuple([int(axis == other) for other in axes]) for axis in axes])
    return View(layout, shape, (0,) * len(shape), steps)


def row_major(shape: Shape) -> Shape:
    return tuple([product(shape[axis + 1 :]) for axis in range(len(shape))])


def _dot(first: Sequence[Size], second: Sequence[Size]) -> Size:
    products = [a * b for a, b in zip(first, second) if a != 0 and b != 0]
    return products[0] if len(products) == 1 else total(products)
