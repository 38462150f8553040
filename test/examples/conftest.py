"""Each example is checked on both devices."""

import numpy as np
import pytest


@pytest.fixture(params=["CPU", "OPENCL"])
def device(request):
    return "CPU" if request.param == "CPU" else request.getfixturevalue("gpu").name


@pytest.fixture
def photo(tmp_path):
    """A PNG file that is wider than it is high, with detail at several scales."""
    from PIL import Image

    blotches = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)
    image = Image.fromarray(blotches).resize((333, 250), Image.Resampling.BICUBIC)
    image.save(path := tmp_path / "photo.png")
    return path
