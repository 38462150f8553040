"""The text form of a graph. It is the same in every process, so it also serves as a cache key."""

from collections.abc import Callable, Sequence
from typing import Any

from llgrad.ir.dtype import VOID, exact_text
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, terms
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp, as_text

_COMPOUND = frozenset({Op.PROGRAM, Op.PHASE, Op.BLOCK, Op.FOR, Op.IF})
_INFIX = {Op.QUOTIENT: "({} // {})", Op.REMAINDER: "({} % {})", Op.LEAST: "min({}, {})"}


@as_text.register(UOp)
def format_graph(*roots: UOp) -> str:
    """One line for each node, after its sources. Constants and indices are written in place.

    Loops are indented. A value is shown where it is first used, though it may run further out.
    """
    listing = ValueListing()
    for root in roots:
        listing.statement(root, "")
    return "\n".join(listing.lines if listing.count else [listing.names.get(x, "") for x in roots])


class ValueListing:
    """The lines printed so far, and the name that each node has in them."""

    def __init__(self) -> None:
        self.names: dict[UOp, str] = {}
        self.lines: list[str] = []
        self.count = 0

    def number(self, node: UOp) -> str:
        self.names[node] = f"%{self.count}"
        self.count += 1
        return self.names[node]

    def values(self, roots: Sequence[UOp], indent: str) -> list[str]:
        """Print the nodes that `roots` need and that have no name yet. Returns the roots' names."""
        names = self.names
        for node in toposort(*roots, sources=lambda node: () if node in names else node.src):
            if node in names:
                continue
            if node.op is Op.CONST:
                names[node] = f"{exact_text(node.arg)}:{node.dtype.name}"
            elif node.op is Op.RANGE:
                names[node] = f"r{node.arg}<{names[node.src[0]]}>"
            elif node.op is Op.BOUNDED:
                names[node] = names[node.src[0]]
            elif isinstance(node, Index):
                names[node] = format_index(node, names.__getitem__)
                if node.op is Op.SIZE:
                    self.lines.append(f"{indent}{names[node]} = size {node.low}..{node.high}")
            elif node.op is Op.PARAM and not node.shape:
                names[node] = f"p{node.arg.slot}<{node.dtype.name} x {node.arg.size}>"
            else:
                text = format_node(node, names.__getitem__)
                self.lines.append(f"{indent}{self.number(node)} = {text}")
        return [names[root] for root in roots]

    def statement(self, node: UOp, indent: str) -> None:
        if node.op is Op.FOR:
            self.loop(node, indent)
        elif node.op in _COMPOUND:
            inner, children = indent, node.src[1:] if node.op is Op.IF else node.src
            if node.op is not Op.BLOCK:
                operand = self.values(node.src[:1], indent)[0] if node.op is Op.IF else ""
                header = f"{node.op.name.lower()} {operand or _format_arg(node.arg)}"
                self.lines.append(f"{indent}{header.rstrip()}:")
                self.count, inner = self.count or 1, indent + "  "
            for child in children:
                self.statement(child, inner)
        else:
            self.values([node], indent)

    def loop(self, node: UOp, indent: str) -> None:
        count = (len(node.src) - 4) // 3
        carries, first, following = (node.src[4 + k * count :][:count] for k in range(3))
        counter, start, stop, *values = self.values([*node.src[:3], *first], indent)
        step = node.arg if isinstance(node.arg, int) else node.arg.step
        name = self.number(node)
        carried = "".join(f", {self.number(x)} = {value}" for x, value in zip(carries, values))
        self.lines.append(f"{indent}{name} = for {counter} in {start}..{stop} by {step}{carried}:")
        self.statement(node.src[3], indent + "  ")
        if following:
            self.lines.append(f"{indent}  next {', '.join(self.values(following, indent + '  '))}")


def format_node(node: UOp, name: Callable[[UOp], str]) -> str:
    operands = [name(source) for source in node.src]
    if node.op is Op.STACK and len(set(operands)) == 1:
        del operands[1:]
    if node.op in (Op.LOAD, Op.STORE):
        mask = [] if node.src[2] is TRUE else [f"if {operands[2]}"]
        operands = [f"{operands[0]}[{operands[1]}]", *operands[3:], *mask]
    shape = f"[{', '.join(map(str, node.shape))}]" if node.shape else ""
    kind = "" if node.dtype == VOID else f": {node.dtype.name}{shape}"
    words = (node.op.name.lower(), _format_arg(node.arg), ", ".join(operands), kind)
    return " ".join(word for word in words if word)


@as_text.register(Index)
def format_index(index: Index, name: Callable[[UOp], str] = repr) -> str:
    if index.op is Op.POLYNOMIAL:
        parts = [
            "*".join([*map(name, atoms), *([str(k)] if k != 1 or not atoms else [])])
            for atoms, k in terms(index).items()
        ]
        return " + ".join(parts).replace("+ -", "- ")
    if index.op in _INFIX:
        operands = [
            f"({name(x)})" if " + " in name(x) or " - " in name(x) else name(x) for x in index.src
        ]
        return _INFIX[index.op].format(*operands)
    if index.op is Op.CLAMP:
        return f"clamp({name(index.src[0])}, {name(index.src[1])})"
    if index.op is Op.BOUNDED:
        return f"k{index.arg.serial}"
    if index.op is Op.COORDINATE:
        return str(index.arg.name)
    if index.op is Op.RANGE:
        return f"r{index.arg}"
    return f"{'n' if index.op is Op.SIZE else 'i'}{index.arg.slot}"


def _format_arg(arg: Any) -> str:
    if arg is None or arg == ():
        return ""
    if hasattr(arg, "_fields"):
        defaults = arg._field_defaults
        fields = [f"{k}={v!r}" for k, v in arg._asdict().items() if (k, v) not in defaults.items()]
        return f"({', '.join(fields)})" if fields else ""
    return repr(arg) if isinstance(arg, int | str | tuple) else ""
