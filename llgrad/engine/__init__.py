"""Devices, buffers, schedules and caches: everything between a graph and its values."""

from typing import TYPE_CHECKING

from llgrad import lazy

if TYPE_CHECKING:
    from llgrad.engine.cache import clear_caches
    from llgrad.engine.compiler import get_program, method_cache
    from llgrad.engine.counters import stats
    from llgrad.engine.device import Device
    from llgrad.engine.items import ExecItem, ScheduleItem, lower_schedule_item
    from llgrad.engine.lookup import schedule_cache

__all__ = [
    "Device",
    "ExecItem",
    "ScheduleItem",
    "clear_caches",
    "get_program",
    "lower_schedule_item",
    "method_cache",
    "schedule_cache",
    "stats",
]

_HOMES = {
    "cache": "clear_caches",
    "compiler": "get_program method_cache",
    "counters": "stats",
    "device": "Device",
    "items": "ExecItem ScheduleItem lower_schedule_item",
    "lookup": "schedule_cache",
}

if not TYPE_CHECKING:  # a type checker would accept any name at all
    __getattr__, __dir__ = lazy.exports(globals(), _HOMES)
