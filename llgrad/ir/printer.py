"""The text form of a graph. It is the same in every process, so it also serves as a cache key."""

from collections.abc import Callable
from typing import Any

from llgrad.ir.dtype import VOID
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, terms
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp

_INFIX = {Op.QUOTIENT: "({} // {})", Op.REMAINDER: "({} % {})", Op.LEAST: "min({}, {})"}


def format_graph(root: UOp) -> str:
    """One line for each node, after its sources. Constants and indices are written in place."""
    names: dict[UOp, str] = {}
    lines: list[str] = []
    count = 0
    for node in toposort(root):
        if node.op is Op.CONST:
            names[node] = f"{node.arg!r}:{node.dtype.name}"
        elif isinstance(node, Index):
            names[node] = format_index(node, names.__getitem__)
            if node.op is Op.RANGE:
                names[node] = f"r{node.arg}<{names[node.src[0]]}>"
            elif node.op is Op.SIZE:
                lines.append(f"{names[node]} = size {node.low}..{node.high}")
        elif node.op is Op.PARAM and not node.shape:
            names[node] = f"p{node.arg.slot}<{node.dtype.name} x {node.arg.size}>"
        else:
            names[node] = f"%{count}"
            count += 1
            lines.append(f"{names[node]} = {format_node(node, names.__getitem__)}")
    return "\n".join(lines) if names[root].startswith("%") else names[root]


def format_node(node: UOp, name: Callable[[UOp], str]) -> str:
    operands = [name(source) for source in node.src]
    if node.op in (Op.LOAD, Op.STORE):
        mask = [] if node.src[2] is TRUE else [f"if {operands[2]}"]
        operands = [f"{operands[0]}[{operands[1]}]", *operands[3:], *mask]
    shape = f"[{', '.join(map(str, node.shape))}]" if node.shape else ""
    kind = "" if node.dtype == VOID else f": {node.dtype.name}{shape}"
    words = (node.op.name.lower(), _format_arg(node.arg), ", ".join(operands), kind)
    return " ".join(word for word in words if word)


def format_index(index: Index, name: Callable[[UOp], str]) -> str:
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
