"""The function through which every transform is called. Importing it loads no compiler."""

from collections.abc import Callable
from typing import Any


def run(
    untraced: Callable[..., Any],
    owner: Any,
    body: str,
    function: Callable[..., Any],
    options: tuple[Any, ...],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    """Call one of the `BODIES`, by way of `untraced`. A trace has a rule, which enters the body."""
    return untraced(owner, body, function, options, args, keywords)
