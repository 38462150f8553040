"""Which driver is chosen, and what is said of one that can't work."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from llgrad.opencl import discovery
from llgrad.opencl.discovery import find_hardware

POCL = "Portable Computing Language"
UNKNOWN_CPU = "error: unknown target CPU 'generic'"


@pytest.fixture
def _needs_a_device():
    """These tests make up their own."""


@pytest.fixture
def install(monkeypatch):
    """Stands in for the drivers. Each device has the log that its builds fail with, or None."""
    devices = []

    def add(name, log=None, platform=POCL, kind=cl.device_type.CPU):
        platform = SimpleNamespace(name=platform)
        devices.append(SimpleNamespace(name=name, log=log, platform=platform, type=kind))

    monkeypatch.setattr(discovery, "_list_devices", lambda: tuple(devices))
    monkeypatch.setattr(discovery, "_failure_to_build", lambda x: x.log)
    monkeypatch.setattr(discovery.shutil, "which", lambda name: name)
    return add


def test_gpus_come_first_and_each_is_listed_once(monkeypatch):
    def platform(name, kind, count):
        devices = [SimpleNamespace(name=name, type=kind) for _ in range(count)]
        return SimpleNamespace(name=name, version="1.2", get_devices=lambda: devices)

    cards = [platform("card", cl.device_type.GPU, 2) for _ in range(2)]
    monkeypatch.setattr(
        cl, "get_platforms", lambda: [platform("host", cl.device_type.CPU, 1), *cards]
    )
    assert [x.name for x in discovery._list_devices.__wrapped__()] == ["card", "card", "host"]


def test_a_driver_that_cannot_build_comes_last(install):
    install("old", UNKNOWN_CPU)
    install("new")
    assert find_hardware("OPENCL").name == "new"
    with pytest.raises(RuntimeError, match="too old"):
        find_hardware("OPENCL:1")


def test_no_driver_is_tried_for_the_sake_of_a_gpu(install, monkeypatch):
    monkeypatch.setattr(discovery, "_failure_to_build", pytest.fail)
    install("card", kind=cl.device_type.GPU)
    install("host")
    assert find_hardware("OPENCL").name == "card"


@pytest.mark.parametrize(
    ("platform", "log", "message"),
    [
        (POCL, UNKNOWN_CPU, "too old to know your processor.*pocl-opencl-icd"),
        ("Acme", "no compiler", "Acme can't build any kernel for host.*no compiler"),
    ],
)
def test_a_driver_that_cannot_build_is_refused(install, platform, log, message):
    install("host", log, platform)
    with pytest.raises(RuntimeError, match=message):
        find_hardware("OPENCL")


def test_the_trial_gives_the_log_of_a_real_build(gpu, monkeypatch):
    (hardware,) = gpu.renderer.context.devices
    assert discovery._failure_to_build.__wrapped__(hardware) is None
    monkeypatch.setattr(discovery, "_TRIAL", "#error on purpose")
    assert "on purpose" in discovery._failure_to_build.__wrapped__(hardware)


def test_pocl_without_a_linker_is_refused(install, monkeypatch):
    install("host")
    monkeypatch.setattr(discovery.shutil, "which", lambda name: None)
    with pytest.raises(RuntimeError, match="binutils"):
        find_hardware("OPENCL")


def test_without_a_driver_the_error_says_what_to_install(install):
    with pytest.raises(RuntimeError, match=r"pyopencl\[pocl\]"):
        find_hardware("OPENCL")
