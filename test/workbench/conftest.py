"""A made-up roofline, since measuring one takes a second and a gigabyte."""

import pytest

from llgrad import Device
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
