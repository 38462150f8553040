"""Stores the images between a network's convolutions with their channels last.

A convolution's vectors lie along channels, so in row-major images it would transpose all that it
reads and writes. Only values that nothing outside the graph can see change their layout. Images
that one kernel reads along the same range change together, or not at all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from llgrad.ir.graph import rebuild
from llgrad.ir.index import Index, free_ranges, high, stride
from llgrad.ir.ops import MOVEMENT, WINOGRAD, Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.groups import Group
from llgrad.lower.fusion.queries import most_elements, owner, varying
from llgrad.lower.indexing import NodeElement, moved, reduced

LANES, MANY_CHANNELS = 16, 40  # fewer channels must fill the widest vectors exactly
# A window's pixels would crowd a few of the cache's sets, so a padded image has its channels in
# blocks of this many.
BLOCK = 32

_Place = tuple[Group, Index]  # a kernel, and its range along channels


class Layouts:
    """The choice of layouts for a fused graph, which `rewrite` applies."""

    def __init__(self, groups: Sequence[Group], seen: Collection[UOp]) -> None:
        """The nodes in `seen` keep their layout, as do those that were asked to be stored."""
        self.inlined, self.stored = set[UOp](), set[UOp]()  # of the new graph
        self._channels = {group: _channels(group) for group in groups}
        self._writers = {group.root: group for group in groups}
        self._free = {x.root for x in groups if x.reason and not x.is_special}.difference(seen)
        self._accesses = defaultdict[UOp, list[tuple[Group, NodeElement]]](list)
        for group in groups:
            for element in group.accesses:
                self._accesses[element.node].append((group, element))
        self.axes, visited = dict[UOp, int](), set[_Place]()  # for each node, which goes last
        for group, channels in self._channels.items():
            for channel in channels:
                if self.axes.keys().isdisjoint(found := self._spread((group, channel), visited)):
                    self.axes |= found

    def rewrite(self, roots: Sequence[UOp]) -> dict[UOp, UOp]:
        """Each node's counterpart in the new graph, which must be fused again."""
        pads = set(filter(self._is_padded_as_read, self.axes))
        padding = {self._writers[x] for x in pads}
        axes = {x: at for x, at in self.axes.items() if not padding.issuperset(self._readers(x))}
        values = dict[UOp, UOp]()

        def change(old: UOp, new: UOp) -> UOp:
            if old in pads and owner(old.src[0]) not in axes:
                new = new.replace((self._stored_last(new.src[0], axes[old]), new.src[1]))
            values[old] = new
            if old in pads:
                self.inlined.add(new)
            elif old in axes:
                return self._stored_last(new, axes[old], BLOCK * (old.op is Op.PAD))
            return new

        rebuild(roots, change)
        return values

    def _is_padded_as_read(self, node: UOp) -> bool:
        """Winograd's method reads a pixel once for many products, so it can pad it too."""
        is_static = all(isinstance(extent, int) for extent in node.shape[1:])
        return node.op is Op.PAD and is_static and all(map(_is_winograd, self._readers(node)))

    def _stored_last(self, node: UOp, axis: int, block: int = 0) -> UOp:
        """The same value, stored with an axis last, or with each `block` of that axis."""
        shape, extent, rank = node.shape, node.shape[axis], len(node.shape)
        if block and extent % block == 0 and extent != block:
            cut = (*shape[:axis], extent // block, block, *shape[axis + 1 :])
            stored = self._stored_last(UOp(Op.RESHAPE, node.dtype, (node,), cut), axis + 1)
            return UOp(Op.RESHAPE, node.dtype, (stored,), shape)
        there = (*range(axis), *range(axis + 1, rank), axis)
        back = (*range(axis), rank - 1, *range(axis, rank - 1))
        self.stored.add(stored := UOp(Op.PERMUTE, node.dtype, (node,), there))
        return UOp(Op.PERMUTE, node.dtype, (UOp(Op.CONTIGUOUS, node.dtype, (stored,)),), back)

    def _readers(self, node: UOp) -> Iterator[Group]:
        return (group for group, _ in self._accesses[node] if group.root is not node)

    def _spread(self, seed: _Place, visited: set[_Place]) -> dict[UOp, int]:
        """The axis of channels in each image that is linked to a place. Empty if one can't move."""
        axes, places, is_possible = dict[UOp, int](), [seed], True
        for group, channel in places:
            if (group, channel) in visited:
                continue
            visited.add((group, channel))
            for node, axis in self._images(group, channel):
                if node not in self._free:
                    # Only a contraction or a plain map transposes well.
                    is_plain = not group.reductions and group.root.op is not Op.PAD
                    is_possible &= is_plain or group.contraction is not None
                    is_possible &= node not in group.writes[1:]
                elif node in axes:
                    is_possible &= axes[node] == axis
                else:
                    axes[node] = axis
                    if node.op is Op.PAD:  # a wide depthwise window is faster along its rows
                        is_possible &= all(x.contraction for x in self._readers(node))
                    for other, element in self._accesses[node]:
                        if (found := _innermost(element.indices[axis])) is not None:
                            places.append((other, found))
                        is_possible &= found is not None and not other.is_special
        return axes if is_possible else {}

    def _images(self, group: Group, channel: Index) -> Iterator[tuple[UOp, int]]:
        """What a kernel reads or writes with channels before pixels, and the channels' axis."""
        others = set(self._channels[group]) - {channel}  # filters have both kinds
        outer = {axis for index in group.indices for axis in free_ranges(index)} - {channel}
        for element in group.accesses:
            node, indices, _ = element
            if not others.isdisjoint(element.ranges):
                continue
            if node not in self._free and outer.isdisjoint(element.ranges) and outer:
                continue  # the filters of a depthwise convolution
            for axis, index in enumerate(indices):
                step = (stride(index, channel) or 0) * most_elements(node.shape[axis + 1 :])
                if channel in free_ranges(index) and step != 1:
                    yield node, axis


def _channels(group: Group) -> list[Index]:
    """The ranges of a convolution's channels, in and out. Any other kernel has none."""
    if group.contraction is None:
        return []
    product, summed = reduced(group.contraction)
    image, other = map(product.of, product.node.src)
    outputs = varying(other) - varying(image)
    channel: Size | None = None  # the axis just before those that windows slide along
    while image.node.op in MOVEMENT and image.node.op is not Op.PAD:
        node, image = image.node, moved(image)
        if node.op is Op.WINDOW and node.arg.axis:
            channel = image.indices[node.arg.axis - 1]
    if channel is None or not outputs or not free_ranges(channel) <= {*summed}:
        return []
    widest = max(outputs, key=lambda axis: (high(axis.extent), axis.order))
    return [axis for axis in map(_innermost, (channel, widest)) if axis is not None]


def _innermost(index: Size) -> Index | None:
    """The range that moves an index one at a time, if it is long enough for channels."""
    found = [x for x in free_ranges(index) if stride(index, x) == 1]
    extent = high(found[0].extent) if len(found) == 1 else 1
    return found[0] if extent % LANES == 0 or extent >= MANY_CHANNELS else None


def _is_winograd(group: Group) -> bool:
    return group.contraction is not None and group.contraction.node.src[0].arg == WINOGRAD
