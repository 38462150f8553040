"""Loop builders for work-groups that share local memory."""

__all__: list[str] = []
