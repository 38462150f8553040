"""Operations as functions on tensor-stage nodes, shared by every front.

Operands already have one dtype, and axes are already non-negative: promotion and defaults belong
to a front. Shape errors are raised here.
"""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(
    globals(),
    """
    activations attention contraction convolution decompositions distinct fourier linalg losses
    pooling random recurrent searching sorting sparse special
    """,
)
