"""Which driver is chosen, and what is said of one that can't work."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from llgrad.opencl import device, driver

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

    monkeypatch.setattr(driver, "_list_devices", lambda: tuple(devices))
    monkeypatch.setattr(driver, "_failure_to_build", lambda x: x.log)
    monkeypatch.setattr(driver.shutil, "which", lambda name: name)
    return add


def test_gpus_come_first_and_each_is_listed_once(monkeypatch):
    def platform(name, kind, count):
        devices = [SimpleNamespace(name=name, type=kind) for _ in range(count)]
        return SimpleNamespace(name=name, version="1.2", get_devices=lambda: devices)

    cards = [platform("card", cl.device_type.GPU, 2) for _ in range(2)]
    monkeypatch.setattr(
        cl, "get_platforms", lambda: [platform("host", cl.device_type.CPU, 1), *cards]
    )
    assert [x.name for x in driver._list_devices.__wrapped__()] == ["card", "card", "host"]


def test_a_driver_that_cannot_build_comes_last(install, monkeypatch):
    monkeypatch.setattr(device, "OpenCl", lambda name, hardware: hardware.name)
    install("old", UNKNOWN_CPU)
    install("new")
    assert [device.open_device(name) for name in ("OPENCL", "OPENCL:1")] == ["new", "old"]


def test_no_driver_is_tried_for_the_sake_of_a_gpu(install, monkeypatch):
    monkeypatch.setattr(device, "OpenCl", lambda name, hardware: hardware.name)
    monkeypatch.setattr(driver, "_failure_to_build", pytest.fail)
    install("card", kind=cl.device_type.GPU)
    install("host")
    assert device.open_device("OPENCL") == "card"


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
        device.open_device("OPENCL")


def test_the_trial_gives_the_log_of_a_real_build(gpu, monkeypatch):
    (hardware,) = gpu.renderer.context.devices
    assert driver._failure_to_build.__wrapped__(hardware) is None
    monkeypatch.setattr(driver, "_TRIAL", "#error on purpose")
    assert "on purpose" in driver._failure_to_build.__wrapped__(hardware)


def test_pocl_without_a_linker_is_refused(install, monkeypatch):
    install("host")
    monkeypatch.setattr(driver.shutil, "which", lambda name: None)
    with pytest.raises(RuntimeError, match="binutils"):
        device.open_device("OPENCL")


def test_without_a_driver_the_error_says_what_to_install(install):
    with pytest.raises(RuntimeError, match=r"pyopencl\[pocl\]"):
        device.open_device("OPENCL")
