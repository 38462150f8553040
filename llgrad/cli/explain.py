"""Show the kernels or the loops that a function becomes, for inputs of the given shapes."""

import argparse
import ast
import importlib
import os
import re
import runpy
import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any

_EXAMPLE = "example: llgrad explain model.py:forward 64x784 64:int64 --save report.html"
_STAGES = ("kernel", "plan", "legalize", "render", "assembly")
_IN_A_ROUTINE = {"kernel": "routine", "legalize": "render"}  # it is legalized as it is rendered


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("function", metavar="FILE.py:NAME", help="or MODULE:NAME; the file is run first")
    shapes = "such as 64x784; float32 by default. =100 or =0.5 is that Python number"
    add("inputs", nargs="*", default=[], metavar="SHAPE[:DTYPE]", help=shapes)
    add("--device", help="such as CPU or OPENCL (default: the default device)")
    add("--numpy", action="store_true", help="pass NumPy arrays, not Tensors")
    add("--show", choices=_STAGES, help="also print the code at this stage")
    add("--save", metavar="FILE", help="write the report as an HTML page")
    parser.epilog = _EXAMPLE


def run(
    function: str,
    inputs: list[str],
    device: str | None,
    numpy: bool,
    show: str | None,
    save: str | None,
) -> int:
    from llgrad import Device, Tensor, explain
    from llgrad.numpy.hooks import intercepted

    try:
        chosen = Device.default if device is None else Device[device]
        examples = [_number(text) if text[:1] == "=" else _example(text) for text in inputs]
        with intercepted(device=chosen):
            for at, example in enumerate(() if numpy else examples):
                if hasattr(example, "dtype"):
                    examples[at] = Tensor(example, device=chosen)
            report = explain(_load(function), *examples)
    except Exception as error:  # the user's code can raise anything
        print(f"llgrad explain: {_place(error)}{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    if save:
        report.save(save)
    print(report)
    for position, kernel in enumerate(report.kernels if show else []):
        texts = {stage.name: stage.text for stage in kernel.stages}
        text = texts.get(str(show)) or kernel.assembly or f"({chosen.name} shows no assembly)"
        print(f"\n{position} {kernel.name}\n{text}")
    if show and (routine := report.routine):
        texts = {stage.name: stage.text for stage in routine.stages}
        print(f"\n{texts.get(_IN_A_ROUTINE.get(show, show), routine.assembly)}")
    return 0


def _place(error: Exception) -> str:
    """The last of the user's lines that led to an error, as a prefix."""
    from llgrad.workbench.lines import is_users

    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""


def _number(text: str) -> Any:
    with suppress(SyntaxError, ValueError):
        if isinstance(number := ast.literal_eval(text[1:]), int | float | complex):
            return number
    raise ValueError(f"{text!r} is not a number such as =100 or =0.5")


def _example(text: str) -> Any:
    """Floats between 0 and 1. Integers are 0, which is an index into anything."""
    import numpy as np

    from llgrad.ir.dtype import as_dtype, is_float

    if not (match := re.fullmatch(r"(\d+(?:[x,]\d+)*)?(?::(\w+))?", text, re.ASCII)):
        raise ValueError(f"{text!r} is not a shape such as 64x784 or 64:int64")
    shape, dtype = list(map(int, re.findall(r"\d+", match[1] or ""))), as_dtype(match[2] or "f4")
    if not is_float(dtype):
        return np.zeros(shape, dtype)
    return np.random.default_rng(0).random(shape).astype(dtype)


def _load(text: str) -> Any:
    place, _, name = text.rpartition(":")
    if not place or not name:
        raise ValueError(f"{text!r} doesn't name a function, as model.py:forward does")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(place) if is_file else ""))
    names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    first, *attributes = name.split(".")
    if first not in names:
        raise ValueError(f"{place} defines no {first!r}")
    if not callable(function := reduce(getattr, attributes, names[first])):
        raise TypeError(f"{name} in {place} is not a function")
    return function
