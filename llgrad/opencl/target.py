"""What plans and the renderer need to know about an OpenCL device."""

from dataclasses import dataclass
from typing import Any

from llgrad.lower.gpu.layouts import WARP

# A processor runs a GPU's plans under a GPU's limits, so that it can stand in for one in tests.
GPU_ITEMS = 1024
GPU_LOCAL_BYTES = 48 << 10
ITEMS_PER_UNIT = 2048  # that a GPU's compute unit holds at once, to switch between


@dataclass(frozen=True)
class Target:
    name: str = "generic"
    driver: str = ""
    compute_units: int = 1
    max_items: int = GPU_ITEMS  # in a work-group; a power of two
    local_bytes: int = GPU_LOCAL_BYTES  # for a work-group
    subgroup: int = WARP  # work-items that run in step; only inline PTX may rely on it
    has_float64: bool = True
    has_exact_division: bool = True  # float32 quotients and roots can be correctly rounded
    has_half_conversion: bool = True  # vload_half and vstore_half work on private memory
    compute_capability: tuple[int, int] = (0, 0)  # NVIDIA's
    has_warpgroups: bool = False  # the driver takes Hopper's own instructions

    @property
    def capacity(self) -> int:
        """How many work-items keep the device busy."""
        return self.compute_units * ITEMS_PER_UNIT

    @property
    def has_inline_ptx(self) -> bool:
        return self.compute_capability >= (3, 0)

    @property
    def has_concurrent_builds(self) -> bool:
        """The standard lets threads build at once, but that crashes Oclgrind. NVIDIA's is safe."""
        return self.has_inline_ptx


def describe_target(device: Any) -> Target:
    """The target for a `pyopencl.Device`."""
    import pyopencl as cl

    extensions = device.extensions.split()
    items = min(device.max_work_group_size, device.max_work_item_sizes[0], GPU_ITEMS)
    local_bytes = device.local_mem_size
    capability, subgroup = (0, 0), WARP
    if "cl_nv_device_attribute_query" in extensions and "NVIDIA" in device.platform.name:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
        subgroup = device.warp_size_nv
    exact_division = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return Target(
        name=device.name.strip(),
        driver=f"{device.platform.version} {device.driver_version}",
        compute_units=device.max_compute_units,
        max_items=1 << (items.bit_length() - 1),
        local_bytes=local_bytes if is_gpu(device) else min(local_bytes, GPU_LOCAL_BYTES),
        subgroup=subgroup,
        has_float64="cl_khr_fp64" in extensions,
        has_exact_division=bool(device.single_fp_config & exact_division),
        # PoCL's vectorizer lets work-items overwrite each other's operand.
        has_half_conversion=is_gpu(device),
        compute_capability=capability,
    )


def is_gpu(device: Any) -> bool:
    import pyopencl as cl

    return bool(device.type & cl.device_type.GPU)
