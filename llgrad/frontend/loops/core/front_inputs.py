"""The Tensors and Arrays that a routine takes from its guard, and the work left to graphs."""

from typing import Any

from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.frontend.loops.core.front_values import FrontArray, Species, marks_of, scalar_kind
from llgrad.frontend.loops.core.values import NdArray, Scalar
from llgrad.frontend.stops import GiveUp
from llgrad.frontend.tracer.reader import ReadPath
from llgrad.ir.dtype import POINTER, is_complex
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import TRACKED, UOp
from llgrad.lower.control.assignments import graph_sources
from llgrad.lower.control.builder import GREATEST
from llgrad.lower.control.facts import usual
from llgrad.lower.control.kernels import is_long, looks_up
from llgrad.lower.control.memory import Block, Layout, row_major, whole
from llgrad.lower.fourier import transform_of
from llgrad.lower.procedure import is_procedure
from llgrad.numpy.base import SCALAR, WRITABLE, Array
from llgrad.numpy.operands import DTYPES
from llgrad.tensor import Tensor
from llgrad.tensor import view as views

# With more terms than these, a graph's kernel is faster: for a product that uses its operands
# several times or a reduction on a GPU, and for any product.
MANY_TERMS, MOST_TERMS = 1 << 15, 1 << 18
LONG_LOOP = 100  # turns, past which a routine launches such kernels rather than write them all out
NEEDS_GRADIENT = "it uses a tensor that needs a gradient"


def _describe(front: Any) -> tuple[Any, int]:
    """A Tensor's or Array's role, marks and view, for the guard, and its first element's offset."""
    view, role = front._view, getattr(front, "_role", WRITABLE)
    if view is None:
        return (role, marks_of(front), None), 0
    offset, strides = views.layout(view) or (0, None)
    return (
        role,
        marks_of(front),
        (view.shape, strides, views.is_detached(view), view.dtype),
    ), offset


class FrontInputs:
    def __init__(self, t: Any) -> None:
        """`t` is the LoopContext."""
        self._t = t
        self.device: Device | None = None  # of all its Tensors and Arrays, if it has any
        self.keeps_gradients = True  # an export has none
        self.fronts: list[FrontArray] = []
        self.blocks: dict[Cell, Block] = {}
        self.results: list[Block] = []  # of those that outlive the routine

    def place(self, device: Device) -> Device:
        """Note that a Tensor or an Array is on a device."""
        if self.device not in (None, device) or not device.has_routines:
            raise GiveUp(f"it uses tensors on {device.name}")
        self.device, self._t.uses_settings = device, True
        self._t.recorder.inspect = self._inspect
        return device

    def read(self, path: ReadPath) -> FrontArray | Scalar:
        with self._t.recorder.paused():
            return self._read(path)

    def _read(self, path: ReadPath) -> FrontArray | Scalar:
        t, (name, key, front) = self._t, path
        if type(front) not in (Tensor, Array) or getattr(front, "__dict__", None):
            raise GiveUp("it uses a subclass of Tensor or Array, or one with attributes")
        cell, source, heap = front._cell, t.source, t.heap
        if cell.value.flags & TRACKED and self.keeps_gradients:
            raise GiveUp(NEEDS_GRADIENT)
        (role, marks, shown), offset = described = _describe(front)
        if role is SCALAR and is_complex(front.dtype):
            raise GiveUp("it uses a complex scalar that is an Array")
        if front.dtype not in DTYPES or (shown and (shown[1] is None or shown[2])):
            raise GiveUp("it uses a bfloat16 tensor, or a view that is detached or has no strides")
        description, start = source.unpack(source.call(_describe, name), 2)
        source.refuse_if(f"{description} != {source.constant(described[0])}")
        if type(front) is Tensor:
            source.refuse_if(f"{name}.__dict__")
        own = heap.fetch(f"{name}._cell", cell)
        source.refuse_if(f"{own} is not {heap.cells.setdefault(cell, own)}")
        source.refuse_if(f"{(value := source.let(f'{own}.value'))}.flags & {TRACKED}")
        source.require_is(f"{value}.dtype", cell.value.dtype)
        source.require_is(f"type({own})", type(cell))
        source.require_is(f"{own}.device", device := self.place(cell.device))
        if role is SCALAR:
            number = t.inputs.word(source.let(f"{name}.item()"), front.item(), front.dtype)
            return Scalar(scalar_kind(front.dtype, device), number)
        if cell not in self.blocks:
            self.blocks[cell] = t.builder.block(t.inputs.word(own, cell, POINTER))
        if shown is None:  # on a GPU, `_inspect` needs to know the sizes
            least = 2 if device.name == Device.CPU else GREATEST
            shape = t.inputs.sizes(f"{value}.shape", front.shape, (key, "shape"), least)
            layout = Layout(self.blocks[cell], front.dtype, 0, row_major(shape))
            layout.block.nbytes = numel(shape) * front.dtype.itemsize
        else:
            (first,) = t.inputs.sizes(f"({start},)", (offset,), (key, "offset"), 0)
            shape, layout = front.shape, Layout(self.blocks[cell], front.dtype, first, shown[1])
        is_writable = role is WRITABLE and not views.overlaps(front._layout())
        array = NdArray(whole(layout, shape), is_writable=is_writable, identity=len(self.fronts))
        self.fronts.append(FrontArray(array, Species(type(front), device, marks)))
        return self.fronts[-1]

    def _inspect(self, root: UOp) -> None:
        """Give up on an operation for which a graph's kernels are much faster, as in a network."""
        t = self._t
        is_on_gpu = self.device and self.device.name != Device.CPU and t.open_loops
        repeats = any(x.stop is not None and x.trips > LONG_LOOP for x in t.builder.open_loops)
        is_wanted = t.recorder.options.needs_routine or (repeats and t.launches)
        for node in toposort(root, sources=graph_sources):
            is_own = node.op is Op.COMPOSITE and not (
                is_procedure(node) or looks_up(node) or transform_of(node)
            )
            if is_own or (node.shape and node.dtype not in DTYPES):
                raise GiveUp("it uses attention or bfloat16")
            if is_long(node) and self.device is not Device[Device.CPU]:
                raise GiveUp("it sorts a tensor that may be long")
            if node.op is Op.REDUCE and not is_wanted:
                terms, *sizes = [usual(numel(x.shape)) for x in (node.src[0], *node.src[0].src)]
                is_product = node.src[0].op is Op.MUL and usual(numel(node.shape)) > 1
                is_slow = is_on_gpu or (is_product and terms > 2 * max(sizes))
                if (is_slow and terms > MANY_TERMS) or (is_product and terms > MOST_TERMS):
                    raise GiveUp("it has a large product or reduction of tensors")
