"""The CPU backend, which compiles through LLVM."""

__all__: list[str] = []
