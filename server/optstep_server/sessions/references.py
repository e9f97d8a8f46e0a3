"""The references that quantized replies are deltas against. They are a cache: without one, a reply is a full copy."""

import asyncio
import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optstep.protocol.quantization import Quantizer, get_scales
from optstep.tensors.layout import FLOAT32, PARAMETER, Array, Key, PackedTensors
from optstep_server.limits import MemoryAccount
from optstep_server.sessions.state import SessionState
from optstep_server.system.executor import run_blocking

_MAX_IDLE_SECONDS = 3600.0
# With smaller scales than this, adding a delta to a reference cannot overflow float32.
_MAX_SCALE = 2.0**100
# The memory of a reference's Python objects, which bounds the number of small references.
_OVERHEAD_BYTES = 2048


class QuantizedReply(NamedTuple):
    """The fields of a `QuantizedReply` message."""

    quantizer: Quantizer
    reference_name: str
    reference_ids: Mapping[str, int]
    fallback_reference_name: str


@dataclass(eq=False)
class _Reference:
    """One tensor as the clients that hold `id` have it. `delta` leads to it from the reference `previous_id`."""

    nbytes: int
    last_used_time: float = 0.0
    version: int = -1
    id: int = 0
    previous_id: int = 0
    values: Array = field(init=False)
    delta: Array = field(init=False)

    def advance(self, quantizer: Quantizer, weights: Array, version: int, *, is_exact: bool) -> None:
        """Move to `weights`: by a quantized delta, or by a copy if `is_exact` or if a delta would overflow."""
        previous_id, self.id, self.previous_id = self.id, 0, 0  # If this fails, no client's ID matches.
        if previous_id and not is_exact:
            with np.errstate(all="ignore"):
                self.delta = quantizer.encode(np.subtract(weights, self.values, dtype=FLOAT32))
            if (get_scales(self.delta) < _MAX_SCALE).all():
                quantizer.decode(self.delta, self.values, self.values)
                self.previous_id = previous_id
        if not self.previous_id:
            self.values = weights.astype(FLOAT32)
        self.version, self.id = version, 1 + secrets.randbelow(2**64 - 1)

    def copy_from(self, source: _Reference) -> None:
        self.values = source.values.copy()
        self.version, self.id, self.previous_id = source.version, source.id, 0

    def has_delta_for(self, held_id: int, version: int) -> bool:
        """Return whether a delta can lead from the reference `held_id` to this one at `version`."""
        return held_id != 0 and (held_id == self.id or (held_id == self.previous_id and self.version >= version))

    def encode_for(self, quantizer: Quantizer, held_id: int) -> Array:
        """Return what a client that holds the reference `held_id` needs to get this one."""
        if held_id == self.id:
            return quantizer.encode(np.zeros(self.values.size, FLOAT32))
        return self.delta if held_id and held_id == self.previous_id else self.values


class _Selection(NamedTuple):
    """One tensor's `reference`, whether it must restart from the exact weights, and a `fallback` to copy it to."""

    reference: _Reference
    is_exact: bool
    fallback: _Reference | None = None


class _ReferenceKey(NamedTuple):
    owner: SessionReferences
    quantizer: Quantizer
    reference_name: str
    tensor_name: str


class ReferenceCache:
    """The references of all sessions. They use up to half of the memory that is not reserved, and yield to that."""

    def __init__(self, memory: MemoryAccount, clock: Callable[[], float]) -> None:
        self._memory, self._clock = memory, clock
        self._references: dict[_ReferenceKey, _Reference] = {}  # The least recently used is first.
        self.nbytes = 0
        memory.on_change = self.evict

    def _get_capacity(self) -> int:
        return (self._memory.limit - self._memory.used) // 2

    def get(self, key: _ReferenceKey) -> _Reference | None:
        return self._references.get(key)

    def discard(self, key: _ReferenceKey) -> None:
        if reference := self._references.pop(key, None):
            self.nbytes -= reference.nbytes

    def get_or_create(self, key: _ReferenceKey, nbytes: int) -> _Reference | None:
        """Return None if a new reference does not fit. Evicting for it would make workers evict each other in turn."""
        if (reference := self._references.pop(key, None)) is None:
            if self.nbytes + nbytes > self._get_capacity():
                return None
            reference = _Reference(nbytes)
            self.nbytes += nbytes
        self._references[key], reference.last_used_time = reference, self._clock()
        return reference

    def evict(self) -> None:
        """Free the references that are idle, and those that exceed the capacity."""
        while self._references:
            key, reference = next(iter(self._references.items()))
            if self.nbytes <= self._get_capacity() and self._clock() - reference.last_used_time < _MAX_IDLE_SECONDS:
                return
            self.discard(key)

    def remove(self, owner: SessionReferences) -> None:
        for key in [key for key in self._references if key.owner is owner]:
            self.discard(key)


class SessionReferences:
    """One session's part of `cache`."""

    def __init__(self, cache: ReferenceCache) -> None:
        self._cache: ReferenceCache | None = cache
        self._lock = asyncio.Lock()
        self._is_used = False

    async def encode_reply(
        self, state: SessionState, tensors: PackedTensors, version: int, request: QuantizedReply
    ) -> tuple[PackedTensors, dict[str, int]]:
        """Return `tensors`, the exact reply at `version`, encoded as `request` asks, and the new reference IDs."""
        quantizer, arrays = request.quantizer, tensors.to_dict()
        async with self._lock:
            selected = self._select_references(state, arrays, version, request)

            def encode_tensors() -> PackedTensors:
                for name, (reference, is_exact, fallback) in selected.items():
                    if reference.version < version or not reference.id:
                        reference.advance(quantizer, arrays[PARAMETER, name], version, is_exact=is_exact)
                    arrays[PARAMETER, name] = reference.encode_for(quantizer, request.reference_ids[name])
                    if fallback:
                        fallback.copy_from(reference)
                return PackedTensors.from_arrays(arrays)

            encoded = await run_blocking(tensors.layout.nbytes, encode_tensors) if selected else tensors
            return encoded, {name: selection.reference.id for name, selection in selected.items()}

    def _select_references(
        self, state: SessionState, arrays: Mapping[Key, Array], version: int, request: QuantizedReply
    ) -> dict[str, _Selection]:
        """Select a reference for each tensor that can have one."""
        if self._cache is None:
            return {}
        self._cache.evict()
        self._is_used, selected = True, {}
        for name, held_id in request.reference_ids.items():
            size = arrays[PARAMETER, name].size
            nbytes = 4 * size + math.prod(request.quantizer.get_blocks_shape(size)) + _OVERHEAD_BYTES
            assigned_version = state.history.assigned_versions[state.store.schema.tensors[name].schema_index]
            key, fallback_key = _ReferenceKey(self, request.quantizer, request.reference_name, name), None
            if request.fallback_reference_name not in ("", request.reference_name):
                fallback_key = key._replace(reference_name=request.fallback_reference_name)
                shared, fallback = self._cache.get(key), self._cache.get(fallback_key)
                if shared and shared.has_delta_for(held_id, version):
                    self._cache.discard(fallback_key)
                    fallback_key = None
                elif fallback and fallback.has_delta_for(held_id, version) and assigned_version <= fallback.version:
                    key, fallback_key = fallback_key, None
                elif not (held_id or (shared and shared.previous_id)):
                    fallback_key = None  # In the first round, all workers get a full copy, so none is lagging.
            # A reply that a later one has overtaken stays exact, since a reference never moves back.
            if (reference := self._cache.get_or_create(key, nbytes)) and reference.version <= version:
                # In a round, the other workers hold the reference even if this one does not.
                is_unused = held_id != reference.id and not state.traits.has_rounds
                fallback = self._cache.get_or_create(fallback_key, nbytes) if fallback_key else None
                selected[name] = _Selection(
                    reference, bool(assigned_version > reference.version or is_unused), fallback
                )
        return selected

    def close(self) -> None:
        """Free the references. Replies that are still in flight are sent exact."""
        if self._cache and self._is_used:
            self._cache.remove(self)
        self._cache = None
