"""Loop builders for a processor with caches and a few threads."""

from llgrad import lazy

__all__: list[str] = []

lazy.defer(globals(), "sort")
