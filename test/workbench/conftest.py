"""A made-up roofline, since measuring one takes a second and a gigabyte, and a linker."""

import ctypes
import itertools
import subprocess

import pytest

from llgrad import Device, export
from llgrad.engine import disk_cache
from llgrad.engine.device import Roofline
from llgrad.workbench.roofline import roofline_of


@pytest.fixture(autouse=True)
def _roofline(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "folder", tmp_path / "cache")
    monkeypatch.setattr(
        type(Device["CPU"]), "measure_roofline", lambda _: Roofline(1e11, 5e10, 1e10)
    )
    yield
    roofline_of.cache_clear()


@pytest.fixture
def exported(tmp_path):
    """Exports and links a function. The result takes arrays and sizes, and gives the status."""

    numbers = itertools.count()  # a library is loaded only once for each name

    def build(function, *examples, name="f", **options):
        export(function, *examples, path=tmp_path / name, **options)
        library = f"f{next(numbers)}.so"
        command = ["gcc", "-shared", "-Wl,--no-undefined", f"{name}.o", "-lm", "-o", library]
        subprocess.run(command, cwd=tmp_path, check=True)
        native = ctypes.CDLL(str(tmp_path / library))[name]
        return lambda *arguments: native(
            *[ctypes.c_int64(x if isinstance(x, int) else x.ctypes.data) for x in arguments]
        )

    return build
