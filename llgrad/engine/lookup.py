"""The cache of schedules, in which constants and offsets that keep changing become arguments.

This saves a loop from fusing its graph again, and so works on whole graphs of one shape. Where a
new schedule is needed anyway, as for another shape, families.py saves compiling its kernels.
"""

from dataclasses import dataclass, field

from llgrad.engine.cache import LRUCache
from llgrad.engine.device import Device
from llgrad.engine.families import VARIANTS
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.engine.survey import Survey


@dataclass(eq=False)
class _Variants:
    """The schedules of graphs that differ only in their holes."""

    varying: tuple[int, ...] = ()
    by_constants: dict[tuple[str, ...], Schedule] = field(default_factory=dict)


schedule_cache: LRUCache[tuple[object, ...], _Variants] = LRUCache(512)


def find_schedule(
    graph: Survey, device: Device, varying: tuple[int, ...] = (), first_slot: int = 0
) -> Schedule:
    """The schedule for a graph, from the cache if possible.

    A constant that keeps changing becomes a run-time scalar, so that a loop stops scheduling.
    The holes in `varying` are run-time scalars from the start.
    """
    key = (device, graph.structure, graph.held, graph.private, varying, first_slot)
    variants = schedule_cache.get(key)
    if variants is None:
        variants = schedule_cache[key] = _Variants(varying)
    constants = _constants(graph, variants.varying)
    if (schedule := variants.by_constants.get(constants)) is not None:
        return schedule
    if len(variants.by_constants) >= VARIANTS or variants.varying:
        columns = enumerate(zip(constants, *variants.by_constants))
        changed = [hole for hole, values in columns if len(set(values)) > 1]
        variants.varying, variants.by_constants = (*variants.varying, *changed), {}
        constants = _constants(graph, variants.varying)
    schedule = make_schedule(graph, device, variants.varying, first_slot)
    variants.by_constants[constants] = schedule
    return schedule


def _constants(graph: Survey, varying: tuple[int, ...]) -> tuple[str, ...]:
    # As text, because 0.0 equals -0.0 and NaN equals nothing.
    constants = [repr(value) for value, _ in graph.holes]
    for hole in varying:
        constants[hole] = ""
    return tuple(constants)
