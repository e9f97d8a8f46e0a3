"""The workers of a session."""

import json
from itertools import islice
from typing import NamedTuple

from optstep.errors import Conflict, ResourceExhausted, quote

# Worker names are unique by default, so a long run keeps adding names. Above this count, the oldest are evicted.
_MAX_INACTIVE_MEMBERS = 16_384
# The limit on the size of all names and tokens in a snapshot's header.
MAX_MEMBERSHIP_BYTES = 4 * 2**20


class Worker(NamedTuple):
    name: str = ""
    token: str = ""


ANONYMOUS_WORKER = Worker()


def _get_header_bytes(name: str, token: str) -> int:
    """Return the size of an entry in a snapshot, whose metadata is JSON inside a JSON string."""
    return len(json.dumps(json.dumps({name: token})))


class Membership:
    """The token that holds each worker name, and the workers that have left.

    `Sync` detects no failures, and a restarted worker may use a new name. Its active workers are therefore the
    `expected_worker_count` most recently active members. A live worker that is displaced rejoins on its next push.
    With `Elastic`, a worker that expires leaves, so the members are the live workers.

    Attributes:
        slot_count: The `workers` of a `Sync` session, and otherwise 0.
        members: Tokens by name, from the least to the most recently active.
        departed: The tokens of the workers that have left, by name.
    """

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self.members: dict[str, str] = {}
        self.departed: dict[str, str] = {}
        self._header_bytes = 0

    def restore(self, members: dict[str, str], departed: dict[str, str]) -> None:
        self.members, self.departed = members, departed
        self._header_bytes = sum(_get_header_bytes(*entry) for entry in (*members.items(), *departed.items()))

    @property
    def expected_worker_count(self) -> int:
        """The number of workers that a round waits for."""
        return self.slot_count - len(self.departed)

    def get_active_workers(self) -> list[str]:
        """Return the known names of the workers that a round waits for."""
        return list(islice(reversed(self.members), self.expected_worker_count))[::-1]

    def _is_active(self, name: str) -> bool:
        has_inactive_members = self.slot_count and len(self.members) > self.expected_worker_count
        return name in (self.get_active_workers() if has_inactive_members else self.members)

    def check_active(self, worker: Worker) -> bool:
        """Return whether the worker is active, and so need not join. Raises if another token holds its name."""
        if self.members.get(worker.name, self.departed.get(worker.name, worker.token)) != worker.token:
            raise Conflict(f"another handle has taken the worker name {quote(worker.name)}", "WORKER_REPLACED")
        return self._is_active(worker.name)

    def check_size(self, worker: Worker) -> None:
        """Raise if the worker and the entries that cannot be evicted exceed `MAX_MEMBERSHIP_BYTES`."""
        required_bytes = _get_header_bytes(*worker)
        if self._header_bytes + required_bytes <= MAX_MEMBERSHIP_BYTES:
            return
        pinned = self.departed | {name: self.members[name] for name in self.get_active_workers()}
        required_bytes += sum(_get_header_bytes(*entry) for entry in pinned.items() if entry[0] != worker.name)
        if required_bytes > MAX_MEMBERSHIP_BYTES:
            raise ResourceExhausted(
                f"with worker {quote(worker.name, 40)}, the session's worker names and tokens would take "
                f"{required_bytes:,} bytes in a snapshot, and the limit is {MAX_MEMBERSHIP_BYTES:,}; use shorter names",
                "HEADER_TOO_LARGE",
            )

    def record_activity(self, worker: Worker) -> None:
        if self.members.get(worker.name) == worker.token:
            self.members[worker.name] = self.members.pop(worker.name)
        else:
            self._add_entry(self.members, worker, self.slot_count + _MAX_INACTIVE_MEMBERS)

    def join(self, worker: Worker) -> None:
        if worker.name in self.departed:
            self._remove_entry(self.departed, worker.name)
        elif self.departed and len(self.members) >= self.expected_worker_count and not self._is_active(worker.name):
            self._remove_entry(self.departed, next(iter(self.departed)))  # Reuse the slot of a worker that left.
        self.record_activity(worker)

    def leave(self, worker: Worker) -> None:
        self._remove_entry(self.members, worker.name)
        self._add_entry(self.departed, worker, self.slot_count)

    def remove_inactive_members(self) -> None:
        self.restore({name: self.members[name] for name in self.get_active_workers()}, self.departed)

    def set_slot_count(self, slot_count: int) -> None:
        """With another count, rounds wait for that many workers, however many have left."""
        if slot_count != self.slot_count:
            self.slot_count = slot_count
            self.restore(self.members, {})

    def _remove_entry(self, tokens: dict[str, str], name: str) -> None:
        if name in tokens:
            self._header_bytes -= _get_header_bytes(name, tokens.pop(name))

    def _add_entry(self, tokens: dict[str, str], worker: Worker, max_count: int) -> None:
        self._remove_entry(tokens, worker.name)
        tokens[worker.name] = worker.token
        self._header_bytes += _get_header_bytes(*worker)
        if len(tokens) > max_count:
            self._remove_entry(tokens, next(iter(tokens)))
        while self._header_bytes > MAX_MEMBERSHIP_BYTES and len(self.members) > self.expected_worker_count:
            self._remove_entry(self.members, next(iter(self.members)))
