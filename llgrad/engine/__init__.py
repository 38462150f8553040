"""Devices, buffers, schedules and caches: everything between a graph and its values."""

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
