"""Transcendental functions, as rewrites into arithmetic that vectorizes.

Each is within 4 ULP in float32 and float64, whether or not FMA is fused. The rules take a
`TargetFeatures` as their context, and expect halves to have been widened.
"""

from llgrad.ir.rewrite import Rules
from llgrad.lower.math.exponential import exponentials
from llgrad.lower.math.inverse import inverses
from llgrad.lower.math.logarithm import logarithms
from llgrad.lower.math.power import powers
from llgrad.lower.math.trigonometric import trigonometry

__all__ = ["transcendentals"]

transcendentals = Rules(exponentials, logarithms, powers, trigonometry, inverses)
