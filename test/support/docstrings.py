"""Finds the public names, and runs the examples in their docstrings."""

import doctest
import importlib
import inspect
import re

import numpy as np
from hypothesis import given

import llgrad
import llgrad.numpy as xp
from llgrad import Tensor, nn

SCOPE = {"np": np, "llgrad": llgrad, "xp": xp, "Tensor": Tensor, "nn": nn, "given": given}

_FLOAT = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")


def public_names(name):
    """The functions and classes of a module's `__all__`, and of the modules in that."""
    module, found = importlib.import_module(name), {}
    for member in module.__all__:
        if inspect.ismodule(value := getattr(module, member)):
            found |= public_names(value.__name__) if hasattr(value, "__all__") else {}
        elif callable(value):
            found[f"{name}.{member}"] = value
    return found


def members(kind):
    """The public methods and properties of a class."""
    found = {name: getattr(kind, name, None) for name in dir(kind) if not name.startswith("_")}
    return {name: x for name, x in found.items() if inspect.isroutine(x) or type(x) is property}


class _Checker(doctest.OutputChecker):
    def check_output(self, want, got, flags):
        """The last bits of a float may depend on the processor."""
        if super().check_output(want, got, flags):
            return True
        exact, tolerance = re.sub(r"(?<=\d)\.\.\.", "", want), 2e-3 if "..." in want else 1e-6
        numbers = [[*map(float, _FLOAT.findall(text))] for text in (exact, got)]
        is_alike = _FLOAT.sub("0", exact) == _FLOAT.sub("0", got)
        return is_alike and np.allclose(*numbers, rtol=1e-6, atol=tolerance)


def run_examples(name, value, **scope):
    """They may also use the public names of their own module."""
    home = importlib.import_module(name.rpartition(".")[0].removesuffix(".Tensor"))
    scope |= {member: getattr(home, member) for member in home.__all__} | SCOPE
    test = doctest.DocTestParser().get_doctest(value.__doc__ or "", scope, name, None, 0)
    assert test.examples, f"the docstring of {name} has no example"
    runner, report = doctest.DocTestRunner(_Checker(), False, doctest.ELLIPSIS), []
    assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)
