"""The intermediate representation: one node type, its rewriting, and index arithmetic."""

from llgrad.ir import printer  # noqa: F401  (it gives nodes their `str`)
from llgrad.ir.ops import Op
from llgrad.ir.rewrite import Pat, Rules

__all__ = ["Op", "Pat", "Rules"]
