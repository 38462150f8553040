"""Patterns, sets of rules, and the engine that applies them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from llgrad.ir.dtype import DType, Scalar
from llgrad.ir.graph import Recursion, unwind
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, const

Rule = TypeVar("Rule", bound=Callable[..., UOp | None])


@dataclass(frozen=True, init=False)
class Pat:
    """Matches nodes by operation, dtype and sources, and binds them to names.

    A source may be a Python scalar, which matches that constant. A name that appears twice
    must match the same node.

    >>> log_of_exp = Pat(Op.LOG, Pat(Op.EXP, Pat.var("x")))
    """

    ops: frozenset[Op] | None
    src: "tuple[Pat | Scalar, ...]"
    name: str | None
    dtype: Callable[[DType], bool] | None

    def __init__(
        self,
        ops: Op | Iterable[Op] | None = None,
        *sources: "Pat | Scalar",
        name: str | None = None,
        dtype: Callable[[DType], bool] | None = None,
        src: "tuple[Pat | Scalar, ...]" = (),
    ) -> None:
        known = None if ops is None else frozenset([ops] if isinstance(ops, Op) else ops)
        vars(self).update(ops=known, src=sources or src, name=name, dtype=dtype)

    @staticmethod
    def var(name: str, dtype: Callable[[DType], bool] | None = None) -> "Pat":
        return Pat(name=name, dtype=dtype)

    def named(self, name: str) -> "Pat":
        return replace(self, name=name)

    def match(self, node: UOp, bound: dict[str, Any]) -> bool:
        if self.ops is not None and node.op not in self.ops:
            return False
        if self.dtype is not None and not self.dtype(node.dtype):
            return False
        if self.name is not None and bound.setdefault(self.name, node) is not node:
            return False
        if self.src and len(self.src) != len(node.src):
            return False
        for pattern, source in zip(self.src, node.src):
            if isinstance(pattern, Pat):
                if not pattern.match(source, bound):
                    return False
            elif source.op is not Op.CONST or source is not const(pattern, source.dtype):
                return False
        return True


class Rules:
    """Rewrite rules, tried in the order in which they were added.

    A rule receives the nodes that its pattern names, and the rewrite's `context` if it has a
    parameter of that name. It returns a replacement, or None to decline.

    >>> rules = Rules()
    >>> @rules.rule(Pat(Op.LOG, Pat(Op.EXP, Pat.var("x"))))
    ... def log_of_exp(x):
    ...     return x
    >>> rules.rewrite(Tensor([1.0]).exp().log().uop).op.name
    'BUFFER'
    """

    def __init__(self, *included: "Rules") -> None:
        self._by_op: dict[Op, list[tuple[Pat, Callable[..., UOp | None], bool]]] = {}
        for other in included:
            for op, rules in other._by_op.items():
                self._by_op.setdefault(op, []).extend(rules)

    def rule(self, pattern: Pat) -> Callable[[Rule], Rule]:
        def add(function: Rule) -> Rule:
            code = function.__code__
            takes_context = "context" in code.co_varnames[: code.co_argcount]
            for op in pattern.ops or Op:
                self._by_op.setdefault(op, []).append((pattern, function, takes_context))
            return function

        return add

    def apply(self, node: UOp, context: object = None) -> UOp:
        """The result of the first rule that accepts `node`, or else `node` itself."""
        for pattern, function, takes_context in self._by_op.get(node.op, ()):
            bound: dict[str, Any] = {"context": context} if takes_context else {}
            if pattern.match(node, bound):
                result = function(**bound)
                if result is not None and result is not node:
                    return result
        return node

    def rewrite(self, root: UOp, context: object = None) -> UOp:
        """Apply the rules from the leaves up, and to their own results, until none applies."""
        done: dict[UOp, UOp] = {}
        return unwind(self._visit(root, done, context))

    def rewrite_all(self, roots: Iterable[UOp], context: object = None) -> dict[UOp, UOp]:
        """As `rewrite`, for several roots. Returns a map from each old node to its new one."""
        done: dict[UOp, UOp] = {}
        for root in roots:
            unwind(self._visit(root, done, context))
        return done

    def _visit(self, node: UOp, done: dict[UOp, UOp], context: object) -> Recursion[UOp]:
        sources = []
        for source in node.src:
            new = done.get(source)
            sources.append((yield self._visit(source, done, context)) if new is None else new)
        rebuilt = node.replace(tuple(sources))
        result = done.get(rebuilt)
        if result is None:
            result = self.apply(rebuilt, context)
            if result is not rebuilt:
                known = done.get(result)
                result = (yield self._visit(result, done, context)) if known is None else known
        done[node] = done[rebuilt] = result
        return result
