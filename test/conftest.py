"""What every test shares: Hypothesis's profile, a private disk cache, and the OpenCL device."""

import itertools
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Most examples compile a kernel, so this trades coverage against the length of `make test`.
EXAMPLES = 25
OPENCL_EXAMPLES = 5  # PoCL takes ten times as long over a kernel

os.environ["LLGRAD_RAISE_FAULTS"] = "1"  # before another conftest.py can import llgrad

on_opencl = os.environ.get("LLGRAD_DEVICE", "").upper().startswith("OPENCL")
in_ci = bool(os.environ.get("CI"))
settings.register_profile(
    "llgrad",
    max_examples=OPENCL_EXAMPLES if on_opencl else EXAMPLES,
    deadline=None,
    derandomize=in_ci,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
    **({"database": None} if in_ci else {}),
)
settings.load_profile("llgrad")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run every Nth test")


def pytest_configure(config):
    # Or else PoCL compiles each kernel a second time, for its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Set before collection imports llgrad, and inherited by the processes that tests start.
    cache = tempfile.TemporaryDirectory(prefix="llgrad-test-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["LLGRAD_CACHE_DIR"] = cache.name


def pytest_sessionstart():
    # Before collection, since a module may make tensors as it is imported.
    if on_opencl:
        from llgrad import Device

        try:
            Device.default.synchronize()
        except RuntimeError as error:
            pytest.exit(f"no test was run: {error}", returncode=int(in_ci))


def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("--one-in")]


@pytest.fixture(autouse=True)
def steady_clock():
    """`jit` times some calls both ways. In tests, its choice must not depend on the load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llgrad.frontend.dispatch.perf_counter", itertools.count(0, 2**-20).__next__)
        yield


@pytest.fixture(scope="session")
def gpu():
    """The OpenCL device."""
    from llgrad import Device

    try:
        return Device[Device.GPU]
    except RuntimeError as error:
        (pytest.fail if in_ci else pytest.skip)(str(error))
