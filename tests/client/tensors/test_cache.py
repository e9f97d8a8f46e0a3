"""Interning, per-instance caching and LRU eviction."""

import weakref

from optstep.tensors.cache import ENTRY_OVERHEAD, MAX_RESULTS_PER_INSTANCE, Interner, LRUCache, cache_per_instance


class Box:
    def __init__(self, *values):
        self.values = values


def test_lru_cache_over_capacity_keeps_recently_used_entries():
    cache = LRUCache(10 * ENTRY_OVERHEAD)
    cache.put("frequent", 1)
    for key in range(100):
        cache.put(key, key)
        assert cache.get("frequent") == 1
        assert len(cache) <= 10
    assert (cache.get(0), cache.get(99)) == (None, 99)


def test_lru_cache_entry_larger_than_capacity_is_kept():
    cache = LRUCache(100)
    cache.put("large", 1, tensor_count=1000)
    assert cache.get("large") == 1


def test_interner_over_capacity_frees_only_unreferenced_objects():
    interner = Interner(Box, lambda _: 0, capacity=10 * ENTRY_OVERHEAD)
    referenced, unreferenced = interner.get_or_create("a"), weakref.ref(interner.get_or_create("b"))
    frequent = weakref.ref(interner.get_or_create("c"))
    for key in range(100):
        interner.get_or_create(key)
        assert frequent() is interner.get_or_create("c")
    assert unreferenced() is None
    assert interner.get_or_create("a") is referenced


def test_cache_per_instance_results_are_bounded_and_freed_with_the_instance():
    derive, instance = cache_per_instance(lambda _, key: Box(key)), Box()
    results = [weakref.ref(derive(instance, key)) for key in range(200)]
    assert results[-1]() is derive(instance, 199)
    assert sum(result() is not None for result in results) <= MAX_RESULTS_PER_INSTANCE
    del instance
    assert results[-1]() is None
