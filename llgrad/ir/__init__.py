"""The intermediate representation: one node type, its rewriting, and index arithmetic."""

__all__: list[str] = []
