"""From a tensor graph to kernels: what each one computes, and where it stores."""

__all__: list[str] = []
