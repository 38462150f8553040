"""Accepts PyTorch's spellings of arguments, or raises an error that says what to write."""

import dis
import inspect
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, NoReturn, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# A function accepts every keyword in a group for the one that it declares.
_SPELLINGS = (
    ("axis", "dim", "dims"),
    ("keepdim", "keepdims"),
    ("correction", "unbiased"),
    ("min_", "min"),
    ("max_", "max"),
    ("sorted_", "sorted"),
    ("neg_slope", "negative_slope"),
    ("sizes", "split_size"),
    ("src", "value"),
    ("stop", "end"),
    ("Y", "target"),
    ("sz", "num_features"),
    ("vocab_size", "num_embeddings"),
    ("embed_size", "embedding_dim"),
)


def spelled(is_misread: Callable[..., object] | None = None) -> Callable[[F], F]:
    """Accept the other keywords, and give the signature in the error for a call that doesn't fit.

    `is_misread` takes the positional arguments. It says whether they may be in
    PyTorch's order, and would mean something else in this function's.
    """

    def decorate(function: Any) -> Any:
        code = function.__code__
        declared = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        renames = {
            other: name
            for group in _SPELLINGS
            for name in group
            for other in group
            if name in declared and other not in declared and (other, name) != ("src", "value")
        }

        @wraps(function)
        def wrapper(*args: Any, **keywords: Any) -> Any:
            if is_misread and is_misread(*args):
                _refuse(wrapper, args, "PyTorch orders these differently, so pass options by name")
            try:
                if not keywords:
                    return function(*args)
                renamed = dict(zip(map(renames.get, keywords, keywords), keywords.values()))
                if len(renamed) == len(keywords):
                    return function(*args, **renamed)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # from the function's body
                    raise
                _refuse(wrapper, args, str(error).partition("() ")[2])
            _refuse(wrapper, args, f"got one argument twice, in {list(keywords)}")

        return wrapper

    return decorate


def _refuse(function: Callable[..., Any], args: tuple[Any, ...], reason: str) -> NoReturn:
    name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__name__
    signature = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in list(signature.parameters.values())[1:]]
    raise TypeError(f"{name}(): {reason}. It is {name}{inspect.Signature(parameters)}") from None


def has_options(function: Callable[..., Any]) -> bool:
    """Whether a function has arguments that a caller may name.

    Only those get the `spelled` wrapper.
    """
    code = function.__code__
    named = code.co_argcount + code.co_kwonlyargcount - max(code.co_posonlyargcount, 1)
    return named > 0 and not hasattr(function, "__wrapped__") and function.__defaults__ != ((),)


def is_unpacking_pair(frame: FrameType) -> bool:
    """Whether a frame is in the middle of `a, b = ...`."""
    instruction = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return instruction == bytes([dis.opmap["UNPACK_SEQUENCE"], 2])


class IgnoredAttribute:
    """An attribute of PyTorch's layer that ours would ignore.

    Setting it raises, except in a subclass.
    """

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: object, owner: type) -> Any:
        if layer is None or self._name not in vars(layer):
            raise AttributeError(f"{owner.__name__} has no {self._name}: {self._advice}")
        return vars(layer)[self._name]

    def __set__(self, layer: object, value: object) -> None:
        if str(type(layer).__module__).startswith("llgrad."):
            raise AttributeError(f"{type(layer).__name__} has no {self._name}: {self._advice}")
        vars(layer)[self._name] = value
