"""Transformations of tensor graphs: reverse mode, forward mode and batching.

Each is a walk over a graph, and a table with a rule for each operation. Rules build ordinary nodes,
so the transformations compose in any order.

| module | holds |
|---|---|
| `partials` | the derivatives of elementwise operations, which both modes use |
| `vjp`, `vjp_rules` | reverse mode |
| `jvp` | forward mode. An operation with no rule there has its reverse rule transposed |
| `vmap` | batching. A rule that is attached to a node is batched along with the node |
| `single` | both modes for one node by itself |
| `residuals` | a backward pass that runs after its forward graph is gone |
| `scope` | what a function may do while it runs under `vmap` |
| `mode` | whether this thread records gradients |
"""

__all__: list[str] = []
