"""The bounded in-memory cache."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from llgrad.engine import cache as cache_module
from llgrad.engine.cache import LRUCache, clear_caches, on_clear


def test_stores_and_replaces():
    cache = LRUCache(4)
    assert cache.get("a") is None
    cache["a"] = 1
    cache["a"] = 2
    assert (cache.get("a"), len(cache), cache.values()) == (2, 1, [2])
    assert "a" in cache and "b" not in cache


@pytest.mark.parametrize("capacity", [2, 15, 16, 100])
def test_stays_bounded_and_keeps_what_is_used(capacity):
    cache = LRUCache(capacity)
    cache["favourite"] = "kept"
    for key in range(5 * capacity):
        cache[key] = key
        assert len(cache) <= capacity
        assert key in cache
        assert cache.get("favourite") == "kept"
    assert 0 not in cache


def test_evicted_values_and_dropped_caches_are_freed():
    cache, value = LRUCache(1), {1}
    value_reference, cache_reference = weakref.ref(value), weakref.ref(cache)
    cache["old"] = value
    cache["new"] = 0
    del value
    assert value_reference() is None
    del cache
    assert cache_reference() is None


def test_clear_caches_empties_all_and_then_calls_back(monkeypatch):
    monkeypatch.setattr(cache_module, "_callbacks", [])
    first, second, seen = LRUCache(4), LRUCache(4), []
    first[1] = second[2] = 3
    on_clear(lambda: seen.append((len(first), len(second))))
    clear_caches()
    assert seen == [(0, 0)]


def test_eight_threads():
    cache = LRUCache(32)

    def churn(seed):
        for step in range(3000):
            key = (seed, step % 50)
            cache[key] = key
            assert cache.get(key) in (key, None)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(churn, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert len(cache) <= 32
