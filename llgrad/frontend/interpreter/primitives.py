"""The instructions that have no function in `operator` or `builtins`, as plain Python."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from operator import contains
from traceback import walk_tb
from types import ModuleType
from typing import Any, NoReturn

MISSING: Any = object()

SEQUENCE, MAPPING, MATCHES_SELF = 1 << 5, 1 << 6, 1 << 22  # flags of a type


def misuse(error: Exception) -> NoReturn:
    """Mark an instruction's error as one that changed nothing, so that CPython can run it again and
    raise its own."""
    raise error


def is_misuse(error: BaseException, function: Any, args: Sequence[Any]) -> bool:
    """Whether an instruction's error is of the kind that `misuse` describes."""
    if function is tuple or function is list.extend:  # of what follows a `*`
        return not any(hasattr(type(args[-1]), x) for x in ("__iter__", "__getitem__"))
    return any(frame.f_code is misuse.__code__ for frame, _ in walk_tb(error.__traceback__))


def builtins_of(scope: dict[str, Any]) -> dict[str, Any]:
    found = scope.get("__builtins__", sys.modules["builtins"])
    return vars(found) if isinstance(found, ModuleType) else found


def load_global(scope: dict[str, Any], name: str) -> Any:
    for table in (scope, builtins_of(scope)):
        if name in table:
            return table[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def set_cause(error: BaseException, cause: BaseException | None) -> None:
    """The effect of `from cause` in a `raise` statement."""
    vars(BaseException)["__cause__"].__set__(error, cause)


def store_global(scope: dict[str, Any], name: str, value: Any) -> None:
    scope[name] = value


def load_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is MISSING:
        found = sys.modules.get(f"{module.__name__}.{name}", MISSING)
    if found is MISSING:
        misuse(ImportError(f"cannot import name {name!r} from {module.__name__!r}"))
    return found


def special(value: Any, name: str) -> Any:
    """A method of a context manager, which is looked up on its class."""
    kind = type(value)
    for base in kind.__mro__:
        if (found := vars(base).get(name, MISSING)) is not MISSING:
            return found.__get__(value, kind) if hasattr(type(found), "__get__") else found
    misuse(TypeError(f"{kind.__name__!r} object does not support the context manager protocol"))


def take(iterable: Any, count: int | None) -> list[Any]:
    return list(islice(iterable, count))


@cache
def unpacker(before: int, after: int | None) -> Callable[[Any], tuple[Any, ...]]:
    """CPython's own unpacking, for its error messages. With `after`, one target has a star."""
    names = [f"x{at}" for at in range(before if after is None else before + 1 + after)]
    targets = [f"*{x}" if at == before else x for at, x in enumerate(names)]
    scope: dict[str, Any] = {}
    exec(f"def unpack(x): [{', '.join(targets)}] = x; return (*[{', '.join(names)}],)", scope)
    return scope["unpack"]  # type: ignore[no-any-return]


def not_in(container: Any, item: Any) -> bool:
    return not contains(container, item)


def converted(value: Any, convert: Callable[[Any], str], spec: str) -> str:
    return format(convert(value), spec)


def update(target: dict[Any, Any], source: Any) -> None:
    if not hasattr(source, "keys"):
        misuse(TypeError(f"{type(source).__name__!r} object is not a mapping"))
    target.update(source)


def merge(keywords: dict[str, Any], source: Any) -> None:
    for key in source.keys() if keywords and hasattr(source, "keys") else ():
        if key in keywords:
            misuse(TypeError(f"got multiple values for keyword argument {key!r}"))
    update(keywords, source)


def has_flag(value: Any, flag: int) -> bool:
    return bool(type(value).__flags__ & flag)


def match_keys(mapping: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        if (value := mapping.get(key, MISSING)) is MISSING:
            return None
        values.append(value)
    return tuple(values)


def match_class(value: Any, kind: type, count: int, names: tuple[str, ...]) -> Any:
    if not isinstance(value, kind):
        return None
    positional = getattr(kind, "__match_args__", None) if count else ()
    is_own_part = positional is None and kind.__flags__ & MATCHES_SELF
    allowed = 1 if is_own_part else len(positional or ())
    if count > allowed:
        misuse(TypeError(f"{kind.__name__}() accepts {allowed} positional sub-patterns"))
    parts = [value] if is_own_part else []
    for name in (*(positional or ())[:count], *names):
        if (part := getattr(value, name, MISSING)) is MISSING:
            return None
        parts.append(part)
    return tuple(parts)
