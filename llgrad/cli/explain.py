"""Show the kernels that a function becomes, for inputs of the given shapes."""

import argparse
import importlib
import os
import re
import runpy
import sys
from functools import reduce
from typing import Any

_EXAMPLE = "example: llgrad explain model.py:forward 64x784 64:int64 --save report.html"
_STAGES = ("kernel", "plan", "legalize", "render", "assembly")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("function", metavar="FILE.py:NAME", help="or MODULE:NAME; the file is run first")
    add("inputs", nargs="*", metavar="SHAPE[:DTYPE]", help="such as 64x784; float32 by default")
    add("--device", help="such as CPU or OPENCL (default: the default device)")
    add("--numpy", action="store_true", help="pass NumPy arrays, not Tensors")
    add("--show", choices=_STAGES, help="also print each kernel's code at this stage")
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
        arrays = [_example(text) for text in inputs]
        with intercepted(device=chosen):
            examples = arrays if numpy else [Tensor(array, device=chosen) for array in arrays]
            report = explain(_load(function), *examples)
        print(report)
        for position, kernel in enumerate(report.kernels if show else []):
            texts = {stage.name: stage.text for stage in kernel.stages}
            print(f"\n{position} {kernel.name}\n{texts.get(str(show)) or kernel.assembly}")
        if save:
            report.save(save)
    except Exception as error:  # the user's code can raise anything
        print(f"llgrad explain: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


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
    return reduce(getattr, attributes, names[first])
