"""Alternative device limits and tuning constants, with which the fuzzer tests OpenCL."""

from dataclasses import replace
from random import Random

from llgrad.opencl.device import OpenCl, OpenClRenderer

__all__ = ["TUNING", "vary"]

TUNING = {
    "llgrad.opencl.ordered.ITEMS": (32, 64),
    "llgrad.opencl.ordered.ENOUGH_ITEMS": (16, 1024),
    "llgrad.opencl.ordered.SHORT_SCAN": (2,),
    "llgrad.opencl.ordered.ENOUGH_ROWS": (2,),
    "llgrad.opencl.ordered.LONG_SCAN": (1,),
    "llgrad.opencl.ordered.SHORT_SCATTER": (2,),
    "llgrad.opencl.transposes.SHORTEST_SIDE": (4,),
    "llgrad.opencl.layout.SHORT_ROW": (2,),
    "llgrad.opencl.layout.LONGEST_SUM": (8, 64),
    "llgrad.opencl.plain.SUM_BLOCK": (2, 16),
    "llgrad.opencl.attention.FEWEST_QUERIES": (2,),
    "llgrad.lower.control.offload.LEAST_WORK": (1,),
    "llgrad.lower.control.offload.FEW_ITEMS": (1,),
    "llgrad.opencl.routines.SMALL_BYTES": (0,),
    "llgrad.opencl.routines.LAUNCH_ITEMS": (5,),
}


def vary(device: OpenCl, random: Random | None) -> None:
    """With `random`, plan for a device with other limits, all within this one's."""
    if random is not None:
        target = device.target
        planned = replace(
            target,
            compute_units=random.choice([1, target.compute_units, 132]),
            max_items=min(random.choice([256, target.max_items]), target.max_items),
            local_bytes=min(random.choice([32 << 10, target.local_bytes]), target.local_bytes),
        )
        device.renderer = OpenClRenderer(planned, device.renderer.context)
