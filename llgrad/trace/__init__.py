"""What traces a user's function. The public names are in `llgrad` itself."""

__all__: list[str] = []
