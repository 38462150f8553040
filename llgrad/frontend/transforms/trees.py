"""Trees: tuples, lists and dicts, nested in any way. None is empty, and anything else is a leaf."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

CONTAINERS = (tuple, list, dict)


def is_container(tree: Any) -> bool:
    return issubclass(type(tree), CONTAINERS)


def leaves(tree: Any) -> list[Any]:
    if not is_container(tree):
        return [] if tree is None else [tree]
    return [leaf for item in _items(tree) for leaf in leaves(item)]


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if not is_container(tree):
        return None if tree is None else function(tree)
    return _like(tree, [map_tree(function, item) for item in _items(tree)])


def with_leaves(tree: Any, new: list[Any]) -> Any:
    """A tree of the same structure, with the first of these leaves in place of its own."""
    if tree is not None and not is_container(tree):
        return new[0]
    remaining = new[::-1]
    return map_tree(lambda _: remaining.pop(), tree)


def map_prefix(function: Callable[[Any, Any], Any], prefix: Any, tree: Any, problem: str) -> Any:
    """`function` of each leaf or None in `prefix`, and of what `tree` has in that place.

    The result has the containers of `tree`, but the calls are in the order of `prefix`.
    """
    if not is_container(prefix):
        return function(prefix, tree)
    keys = _keys(prefix)
    is_alike = is_container(tree) and isinstance(tree, dict) == isinstance(prefix, dict)
    if not is_alike or set(_keys(tree)) != set(keys):
        raise ValueError(f"{problem}: {describe(prefix)} doesn't match {describe(tree)}")
    found = {key: map_prefix(function, prefix[key], tree[key], problem) for key in keys}
    return _like(tree, [found[key] for key in _keys(tree)])


def are_alike(first: Any, second: Any) -> bool:
    """Whether two trees have their leaves in the same places, and in the same order."""
    if not (is_container(first) and is_container(second)):
        return type(first) is type(second)
    keys = _keys(first)
    return keys == _keys(second) and all(are_alike(first[key], second[key]) for key in keys)


def describe(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict with the keys {list(tree)}"
    name = "None" if tree is None else type(tree).__name__
    return f"a {name} of {len(tree)}" if is_container(tree) else name


def _keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _like(container: Any, items: list[Any]) -> Any:
    kind = type(container)
    if issubclass(kind, dict):
        return (OrderedDict if kind is OrderedDict else dict)(zip(container, items))
    return kind(items) if kind is tuple or not hasattr(kind, "_make") else kind(*items)
