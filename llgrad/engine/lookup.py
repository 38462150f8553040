"""The schedule cache, in which constants and offsets that keep changing become arguments.

It saves a loop from fusing its graph again, and works on whole graphs of one shape. Where a new
schedule is needed anyway, as for another shape, specialization.py saves compiling its kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llgrad.engine.cache import LRUCache
from llgrad.engine.device import Device
from llgrad.engine.executable import CheckStep
from llgrad.engine.ownership import Ownership
from llgrad.engine.schedule import Schedule, make_schedule
from llgrad.engine.specialization import VARIANTS
from llgrad.ir.dtype import exact_text
from llgrad.ir.func import Closure
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.overwrite import Step

_FIELDS = [name for name in UOp.__slots__ if name != "__weakref__"]


@dataclass(eq=False)
class _Schedules:
    """The schedules of one `Func`, for different constants."""

    varying: tuple[int, ...] = ()
    by_constants: dict[tuple[str, ...], Schedule] = field(default_factory=dict)


schedule_cache: LRUCache[tuple[object, ...], _Schedules] = LRUCache(512)


def find_schedule(
    graph: Closure, ownership: Ownership, device: Device, first_slot: int = 0
) -> Schedule:
    """The schedule for a graph, from the cache if possible.

    A constant that keeps changing becomes a run-time scalar, so that a loop stops scheduling.
    The graph's variables are run-time scalars from the start.
    """
    varying = tuple(graph.variables)
    key = (device, graph.func, ownership, varying, first_slot)
    variants = schedule_cache.get(key)
    if variants is None:
        variants = schedule_cache[key] = _Schedules(varying)
    texts = _texts(graph, variants.varying)
    if (schedule := variants.by_constants.get(texts)) is not None:
        return schedule
    if len(variants.by_constants) >= VARIANTS or variants.varying:
        columns = enumerate(zip(texts, *variants.by_constants))
        changed = [at for at, values in columns if len(set(values)) > 1]
        variants.varying, variants.by_constants = (*variants.varying, *changed), {}
        texts = _texts(graph, variants.varying)
    constants = [value for value, _ in graph.constants]
    schedule = make_schedule(graph.func, constants, ownership, device, variants.varying, first_slot)
    schedule = variants.by_constants[texts] = _unshared(schedule)
    return schedule


def _unshared(schedule: Schedule) -> Schedule:
    """A schedule with private copies of the nodes that it could share with a user's graph.

    A node that reads no parameter is hash-consed with the user's. Once the user computed it, the
    cached schedule would keep its buffer alive.
    """
    kernels, copies = schedule.kernels, dict[UOp, UOp]()
    new: Callable[[UOp], UOp] = lambda node: copies.get(node, node)
    stored = [node for kernel in kernels for node in (*kernel.writes, *kernel.reads)]
    stored += [*schedule.homes, *schedule.outputs]
    for node in toposort(*schedule.roots, *schedule.seen, *stored):
        reads_numbers = node.src and all(x.op is Op.CONST for x in node.src)
        if node.op is Op.IOTA or reads_numbers or not copies.keys().isdisjoint(node.src):
            copy = copies[node] = object.__new__(UOp)
            for name in _FIELDS:
                setattr(copy, name, getattr(node, name))
            copy.src = tuple(map(new, node.src))

    def moved(step: Step | CheckStep) -> Step | CheckStep:
        if isinstance(step, CheckStep):
            return step._replace(flag=new(step.flag))
        writes, reads = tuple(map(new, step.kernel.writes)), tuple(map(new, step.kernel.reads))
        donors = {new(node): new(old) for node, old in step.donors.items()}
        return step._replace(kernel=step.kernel._replace(writes=writes, reads=reads), donors=donors)

    return replace(
        schedule,
        steps=[*map(moved, schedule.steps)],
        outputs=[*map(new, schedule.outputs)],
        homes=[*map(new, schedule.homes)],
        roots=[*map(new, schedule.roots)],
        seen=[*map(new, schedule.seen)],
    )


def _texts(graph: Closure, varying: tuple[int, ...]) -> tuple[str, ...]:
    """A graph's constants as a cache key, with the varying ones blanked out."""
    # As text, because 0.0 equals -0.0 and NaN equals nothing.
    texts = [exact_text(value) for value, _ in graph.constants]
    for at in varying:
        texts[at] = ""
    return tuple(texts)
