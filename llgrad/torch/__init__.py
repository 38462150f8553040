"""A backend for PyTorch: `torch.compile(model, backend="llgrad")`.

| module | job |
|---|---|
| `entry` | what Dynamo calls. It has AOTAutograd make graphs of ATen operations |
| `attention`, `decompositions` | which operations stay whole in those graphs, and which don't |
| `layouts`, `sizes` | what PyTorch knows of each value, and its symbols as run-time sizes |
| `rules` | the table from ATen operations to graph builders |
| `partition` | cuts a graph into segments, between the operations that PyTorch must run |
| `translation` | a segment as a `Func`, by the rules |
| `segment`, `variant` | compile that for each class of sizes, and run it on the tensors' `memory` |
| `coverage`, `inspection` | `report` and `explain` |
"""

from llgrad.torch.coverage import report
from llgrad.torch.entry import backend
from llgrad.torch.inspection import explain

__all__ = ["backend", "explain", "report"]
