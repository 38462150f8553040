"""Times llgrad beside its peers. Run `python -m bench --help`."""

__all__: list[str] = []
