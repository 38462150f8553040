"""How near a kernel comes to what its device can do."""

import json
from functools import cache

from llgrad.engine import disk_cache
from llgrad.engine.device import Device, Roofline
from llgrad.lower.work import Work


@cache
def roofline_of(name: str) -> Roofline | None:
    """A device's limits. They are measured once, and kept in the disk cache."""
    device: Device = Device[name]
    key = f"roofline {device.description} {device.renderer.key}"
    if (entry := disk_cache.load(key)) is not None:
        return Roofline(*json.loads(entry))
    if (roofline := device.measure_roofline()) is not None:
        disk_cache.store(key, json.dumps(roofline).encode())
    return roofline


def share_of_roofline(work: Work, seconds: float, device: str) -> float | None:
    """The time that arithmetic or memory traffic alone would take, over the time taken."""
    if not seconds or (roofline := roofline_of(device)) is None:
        return None
    peak = roofline.float64_operations if work.is_double else roofline.float32_operations
    return max(work.operations / peak, work.nbytes / roofline.nbytes) / seconds
