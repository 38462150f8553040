"""Every public name has a docstring with an example, which gives the output that it shows."""

import inspect

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor
from support.docstrings import members, public_names, run_examples
from support.idx_files import write_dataset

MODULES = ("", ".engine", ".ir", ".numpy", ".testing", ".testing.strategies")
NAMES = {name: x for module in MODULES for name, x in public_names(f"llgrad{module}").items()}
NAMES |= {f"llgrad.Tensor.{name}": x for name, x in members(Tensor).items()}


def numpys(name):
    """The NumPy object whose docstring one of `llgrad.numpy`'s names repeats, if any."""
    original, own = np, NAMES[name].__doc__
    for part in name.split(".")[2:] if name.startswith("llgrad.numpy.") else ["absent"]:
        original = getattr(original, part, None)
    is_repeated = original is NAMES[name] or (original and own and own.endswith(original.__doc__))
    return original if is_repeated else None


@pytest.mark.parametrize("name", [x for x in NAMES if not numpys(x)])
def test_the_example_runs(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name.endswith(".mnist"):
        (tmp_path / "mnist").mkdir()
        write_dataset(tmp_path / "mnist")
    elif name.endswith((".gpu", ".gpu_")):
        request.getfixturevalue("gpu")
    elif name.endswith(".torch"):
        assert ">>>" in Tensor.torch.__doc__
        pytest.skip("test/torch_oracle runs it")
    run_examples(name, NAMES[name])


def test_the_methods_of_public_classes_have_docstrings():
    classes = [x for x in NAMES.values() if inspect.isclass(x)]
    own = [x for x in classes if x.__module__.startswith("llgrad.")]
    assert xp.Array in own
    lacking = [
        f"{kind.__name__}.{name}"
        for kind in own
        for name, member in members(kind).items()
        if not inspect.getdoc(member) and not kind.__module__.startswith("llgrad.ir.")
    ]
    assert lacking == []


def test_a_function_of_arrays_says_that_it_is_numpys():
    assert numpys("llgrad.numpy.linalg.solve") is np.linalg.solve
    assert xp.sum.__doc__.startswith("NumPy's `sum`, for lazy Arrays.")
    assert np.ndarray.sum.__doc__ in xp.Array.sum.__doc__


@pytest.mark.parametrize("doc", [None, "No example.", ">>> 1 / 4\n0.26", ">>> 1 / 3\n0.343..."])
def test_a_missing_or_wrong_example_fails(doc):
    with pytest.raises(AssertionError):
        run_examples("llgrad.wrong", type("Wrong", (), {"__doc__": doc}))
