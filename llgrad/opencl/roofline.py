"""An OpenCL device's FMA peak and copy bandwidth, from two small kernels."""

from typing import Any

from llgrad.engine.device import Roofline
from llgrad.opencl.driver import build
from llgrad.opencl.target import Target

ACCUMULATORS = 16  # independent chains, to hide the FMA's latency
FMA_STEPS = 4096
UNROLL = 16  # steps between two tests of the loop's counter
ITEMS_PER_UNIT = 8192  # enough to fill a compute unit several times over
COPY_BYTES = 256 << 20  # each way; several times any GPU's cache
REPEATS = 5

SOURCE = f"""
kernel void arithmetic(global REAL *memory) {{
    REAL x = memory[get_global_id(0)], sums[{ACCUMULATORS}];
    for (int i = 0; i < {ACCUMULATORS}; i++) sums[i] = x + i;
    #pragma unroll {UNROLL}
    for (int step = 0; step < {FMA_STEPS}; step++) {{
        #pragma unroll
        for (int i = 0; i < {ACCUMULATORS}; i++) sums[i] = sums[i] * x + 1;
    }}
    for (int i = 0; i < {ACCUMULATORS}; i++) x += sums[i];
    memory[get_global_id(0)] = x;
}}

kernel void copy(global const float4 *origin, global float4 *destination) {{
    destination[get_global_id(0)] = origin[get_global_id(0)];
}}
"""


def measure(queue: Any, target: Target) -> Roofline:
    """Measure a device's peak rates. `queue` must have profiling enabled."""
    import pyopencl as cl

    context, size = queue.context, min(COPY_BYTES, queue.device.max_mem_alloc_size)
    buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, size) for _ in range(2)]

    def best_seconds(name: str, real: str, items: int) -> float:
        kernel = cl.Kernel(build(context, f"#define REAL {real}{SOURCE}", target), name)
        cl.enqueue_fill_buffer(queue, buffers[0], bytes(4), 0, size)
        kernel.set_args(*buffers[: kernel.num_args])
        events = [cl.enqueue_nd_range_kernel(queue, kernel, (items,), None) for _ in range(REPEATS)]
        queue.finish()
        return float(min(event.profile.end - event.profile.start for event in events) * 1e-9)

    items = ITEMS_PER_UNIT * target.compute_units
    operations = 2 * ACCUMULATORS * FMA_STEPS * items
    return Roofline(
        operations / best_seconds("arithmetic", "float", items),
        operations / best_seconds("arithmetic", "double", items) if target.has_float64 else 0,
        2 * size / best_seconds("copy", "float", size // 16),
    )
