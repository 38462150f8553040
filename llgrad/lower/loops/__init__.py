"""From a kernel to loops: the tile evaluator, and the builders that suit any processor."""

__all__: list[str] = []
