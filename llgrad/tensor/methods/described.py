"""Docstrings for the methods that a factory makes, from a table with a row for each."""


def describe(mixin: type, table: str) -> None:
    """A row is `call | summary | data | result`, for the example `Tensor(data).call.tolist()`."""
    for row in table.strip().splitlines():
        call, summary, data, result = [part.strip() for part in row.split(" | ")]
        example = f">>> Tensor({data}).{call}.tolist()\n{result}\n"
        vars(mixin)[call.partition("(")[0]].__doc__ = f"{summary}\n\n{example}"
