"""Caching of data that is derived once per set of tensors, so that a repeated step does no per-tensor setup.

- `Interner` makes equal `Layout`s (or `TreeSpec`s) one object, which can then be compared and hashed by identity.
- `@cache_per_instance` stores a function's result on its first argument, so the result is freed with that object.
  Use it where `functools.cached_property` cannot be used: in another module, or with further arguments.
- `LRUCache` is for keys that have no owner, such as the serialized bytes of a layout.

All three are safe to use from several threads. They take no lock, because a KeyboardInterrupt could leave it held.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

# The default capacity of an `LRUCache`, in tensors, and the memory cost of one entry in the same unit.
DEFAULT_CAPACITY = 250_000
ENTRY_OVERHEAD = 32
MAX_RESULTS_PER_INSTANCE = 32

_access_counter = itertools.count()


@dataclass(slots=True)
class _Entry[V]:
    value: V
    size: int
    last_access: int


class LRUCache[K: Hashable, V]:
    """A cache that is bounded by the number of tensors that its entries describe.

    When the total exceeds `capacity`, the least recently used entries are evicted until half of it is free. The newest
    entry is never evicted. A hit looks its key up only once, which matters when a key describes thousands of tensors.
    """

    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        self._entries: dict[K, _Entry[V]] = {}
        self._capacity, self._size = capacity, 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        """Return the value for `key`, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_access = next(_access_counter)
        return entry.value

    def put(self, key: K, value: V, tensor_count: int = 0) -> V:
        """Store and return `value`, which together with `key` describes `tensor_count` tensors."""
        size = tensor_count + ENTRY_OVERHEAD
        self._size += size
        self._entries[key] = _Entry(value, size, next(_access_counter))
        if self._size > self._capacity:
            self._evict()
        return value

    def _evict(self) -> None:
        retained: dict[K, _Entry[V]] = {}
        size = 0
        for key, entry in sorted(self._entries.copy().items(), key=lambda item: -item[1].last_access):
            if retained and size + entry.size > self._capacity // 2:
                break
            retained[key] = entry
            size += entry.size
        self._entries, self._size = retained, size


class Interner[K: Hashable, V]:
    """Returns the same object for equal keys for as long as that object is referenced anywhere.

    Recently requested objects are also referenced from here, up to `capacity` tensors. So an object that each step
    requests and then drops, such as the layout of a stateless call, keeps its derived data between steps.
    """

    def __init__(
        self, create: Callable[[K], V], count_tensors: Callable[[V], int], capacity: int = DEFAULT_CAPACITY
    ) -> None:
        self._create, self._count_tensors = create, count_tensors
        self._instances: WeakValueDictionary[K, V] = WeakValueDictionary()
        self._recent: LRUCache[int, V] = LRUCache(capacity)

    def get_or_create(self, key: K) -> V:
        if (instance := self._instances.get(key)) is None:
            instance = self._instances[key] = self._create(key)
        if self._recent.get(id(instance)) is None:
            self._recent.put(id(instance), instance, self._count_tensors(instance))
        return instance


def cache_per_instance[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function(instance, *args)` to cache its results in `instance.__dict__`.

    `args` must be positional and hashable. Each instance keeps up to `MAX_RESULTS_PER_INSTANCE` recent results, and
    their `args`, alive. A result of None is not cached.
    """
    attribute = f"{function.__module__}.{function.__qualname__}"

    @functools.wraps(function)
    def get_result(instance: Any, *args: Hashable) -> Any:
        if (results := instance.__dict__.get(attribute)) is None:
            results = instance.__dict__[attribute] = LRUCache(MAX_RESULTS_PER_INSTANCE * ENTRY_OVERHEAD)
        if (result := results.get(args)) is None:
            result = results.put(args, function(instance, *args))
        return result

    return get_result  # type: ignore[return-value]
