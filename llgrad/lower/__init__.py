"""From tensor graphs to kernels, and from kernels to loops. Knows no backend."""

__all__: list[str] = []
