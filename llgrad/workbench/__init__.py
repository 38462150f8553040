"""Seeing what the compiler did, and taking the result away: explain, profile and export."""

__all__: list[str] = []
