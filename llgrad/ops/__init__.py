"""Operations as functions on tensor-stage nodes, shared by every front.

Operands already have one dtype, and axes are already non-negative: promotion and defaults belong
to a front. Shape errors are raised here.
"""

__all__: list[str] = []
