"""The canonical form of a tensor graph, so that its spelling doesn't decide its kernels.

Each rule keeps a node's shape, and its value within docs/numerics.md. None looks through a
CONTIGUOUS. The rules take the backend as their context. The spellings of a softmax round
differently, so they are merged only where attention is fused: see fusion/softmax.py.
"""

from llgrad.ir.rewrite import Rules
from llgrad.lower.canonical.contractions import contractions
from llgrad.lower.canonical.extremes import extremes
from llgrad.lower.canonical.movement import movement
from llgrad.lower.canonical.updates import updates

__all__ = ["canonical_form"]

canonical_form = Rules(movement, contractions, extremes, updates)
