"""An OpenCL device's FMA peak and copy bandwidth, from two small kernels."""

from typing import Any

import pyopencl as cl

ACCUMULATORS = 16  # independent chains, to hide the FMA's latency
FMA_STEPS = 4096
UNROLL = 16  # steps between two tests of the loop's counter
ITEMS_PER_UNIT = 8192  # enough to fill a compute unit several times over
COPY_BYTES = 256 << 20  # each way; several times any GPU's cache
REPEATS = 5

SOURCE = f"""
kernel void arithmetic(global float *memory) {{
    float x = memory[get_global_id(0)], sums[{ACCUMULATORS}];
    for (int i = 0; i < {ACCUMULATORS}; i++) sums[i] = x + i;
    #pragma unroll {UNROLL}
    for (int step = 0; step < {FMA_STEPS}; step++) {{
        #pragma unroll
        for (int i = 0; i < {ACCUMULATORS}; i++) sums[i] = sums[i] * x + 1.0f;
    }}
    for (int i = 0; i < {ACCUMULATORS}; i++) x += sums[i];
    memory[get_global_id(0)] = x;
}}

kernel void copy(global const float4 *origin, global float4 *destination) {{
    destination[get_global_id(0)] = origin[get_global_id(0)];
}}
"""


def measure() -> dict[str, Any]:
    """Measure what llgrad calls "OPENCL": the first GPU, or else the first device."""
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    device = next((d for d in devices if d.type & cl.device_type.GPU), devices[0])
    context = cl.Context([device])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    program = cl.Program(context, SOURCE).build()
    buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, COPY_BYTES) for _ in range(2)]
    cl.enqueue_fill_buffer(queue, buffers[0], bytes(4), 0, COPY_BYTES)

    def best_seconds(kernel: cl.Kernel, items: int, *arguments: cl.Buffer) -> float:
        events = [kernel(queue, (items,), None, *arguments) for _ in range(REPEATS)]
        queue.finish()
        return float(min(event.profile.end - event.profile.start for event in events) * 1e-9)

    items = ITEMS_PER_UNIT * device.max_compute_units
    flops = 2 * ACCUMULATORS * FMA_STEPS * items
    return {
        "name": device.name,
        "flops": {"float32": flops / best_seconds(program.arithmetic, items, buffers[0])},
        "bytes_per_second": 2 * COPY_BYTES / best_seconds(program.copy, COPY_BYTES // 16, *buffers),
    }
