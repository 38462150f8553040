"""The table from ATen operations to graph builders. Each module here fills in a part of it."""

from llgrad.torch.rules import attending, draws, indices, layers, pointwise, reducing, shapes
from llgrad.torch.rules.table import Operation, RunTimeFloat, find_rule

__all__ = [
    "Operation",
    "RunTimeFloat",
    "attending",
    "draws",
    "find_rule",
    "indices",
    "layers",
    "pointwise",
    "reducing",
    "shapes",
]
