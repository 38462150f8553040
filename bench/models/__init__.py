"""Whole models with seeded weights, so that nothing is downloaded. The tests use them too."""

__all__: list[str] = []
