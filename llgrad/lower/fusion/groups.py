"""`Group`: the nodes that fusion has put in one kernel."""

from dataclasses import dataclass, field

from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import UOp
from llgrad.lower.indexing import NodeElement, only_ranges


@dataclass(eq=False)
class Group:
    """The nodes of one kernel: what it stores, and counts of what has been inlined into it."""

    root: UOp
    indices: Shape  # of the element that one point of the kernel computes
    piece: int = 0  # which source, if the root is a CONCAT
    reason: str = ""  # why the root is stored, unless that was asked for
    extra: list[NodeElement] = field(default_factory=list)  # stored as well, on the way to the root
    inputs: set[UOp] = field(default_factory=set)  # each becomes at most one argument
    sizes: set[UOp] = field(default_factory=set)  # run-time offsets and extents
    nodes: int = 0
    reductions: int = 0
    closed: bool = False  # takes no more reductions
    contraction: NodeElement | None = None  # the REDUCE that is one, if any
    accesses: list[NodeElement] = field(default_factory=list)  # of memory, at known positions

    @property
    def is_special(self) -> bool:
        """Whether the kernel does more than store a value at each point."""
        return self.root.op in (Op.UPDATE, Op.SCAN, Op.ARGSORT, Op.COMPOSITE, Op.CONCAT)

    @property
    def arguments(self) -> int:
        """An upper bound on the number of arguments that the kernel takes so far."""
        return 1 + len(self.extra) + len(self.inputs) + len(self.sizes)

    @property
    def writes(self) -> list[UOp]:
        """The nodes that the kernel stores, in the order of its arguments."""
        root, others = self.root, [element.node for element in self.extra]
        if root.op is Op.COMPOSITE:
            composite = root.arg.composite
            further = range(1, len(composite.labels.results))
            others = [UOp(Op.RESULT, composite.dtype(root.src, at), (root,), at) for at in further]
        return [root, *others]

    @property
    def by_label(self) -> dict[str, Index]:
        """The range of each label of a COMPOSITE. Those of its batch come before them."""
        labels = self.root.arg.composite.domain(self.root.src)[1]
        return dict(zip(labels, only_ranges(self.indices[-len(labels) :])))

    def labelled(self, node: UOp, labels: str) -> NodeElement:
        """The element of a COMPOSITE's operand or result at one point of the kernel."""
        ranges = self.by_label
        indices = (*self.indices[: -len(ranges)], *[ranges[label] for label in labels])
        trailing = indices[len(indices) - len(node.shape) :]
        return NodeElement(node, tuple([0 if n == 1 else i for i, n in zip(trailing, node.shape)]))

    def values(self) -> list[NodeElement]:
        """The elements that the kernel must compute at each point, in order to store its root."""
        root = self.root
        if root.op is Op.COMPOSITE:
            return [
                self.labelled(*pair) for pair in zip(root.src, root.arg.composite.labels.operands)
            ]
        if root.op is Op.UPDATE:
            positions = NodeElement(root.src[1], self.indices)
            return [positions, positions.of(root.src[2])]
        if root.op in (Op.CONCAT, Op.SCAN, Op.ARGSORT):
            return [NodeElement(root.src[self.piece], self.indices)]
        return [NodeElement(root, self.indices)]
