"""Loop builders for a processor with caches and a few threads."""

__all__: list[str] = []
