"""The methods of a session handle that download parameters and state."""

from collections.abc import Sequence
from typing import Any

from optstep.operations.handle_state import HandleState
from optstep.operations.results import get_rows_spec
from optstep.options import optional, validate_string
from optstep.rpc.call import Call, Operation
from optstep.tensors.batch import FlattenedArgument, build_batch, unpack_state, unpack_tensors
from optstep.tensors.layout import ROWS, STEP, Layout
from optstep.tensors.pytree import TreeSpec
from optstep.v1 import optimizer_pb2 as pb


class ReadOperations(HandleState):
    def pull(self, names: Sequence[str] | str | None = None, *, rows: Any = None) -> Operation[Any]:
        """Download parameters, all at one version.

        Args:
            names: The tensors to download. A nested tensor's name is its path, joined by dots.
            rows: A dict from names to row indices. Downloads those rows, in that order and with repeats.

        Returns:
            By default, all parameters, nested as they were given. With `names` or `rows`, a dict of only those.
        """
        dense_names = (
            [] if names is None else list(dict.fromkeys(map(str, [names] if isinstance(names, str) else names)))
        )
        indices = FlattenedArgument.from_value(ROWS, {} if rows is None else rows)
        if names is None:
            structure = self.structure if rows is None else indices.structure
        else:
            structure = TreeSpec.from_names(dense_names + indices.structure.names)
        request = self.add_guard(pb.PullRequest(names=dense_names, omit_parameters=not structure.names))
        pulls_all_tensors = names is None and rows is None

        def finish(completed: Call) -> Any:
            self._record_outcome(outcome := completed.response.outcome)
            if pulls_all_tensors or self._entries.keys() <= set(dense_names):
                self._read_versions.record_all(outcome.version)
            else:
                aggregation = self.description.settings.aggregation
                self._read_versions.record_partial_pull(dense_names, batch, outcome.version, aggregation)
            reply = completed.reply
            return unpack_tensors(reply, self._get_reply_structure(reply.layout) if pulls_all_tensors else structure)

        batch = build_batch(indices)
        entries = [self._entries.get(name) for name in (self._entries if pulls_all_tensors else dense_names)]
        entries += [get_rows_spec(self._entries.get(entry.name), entry.shape) for entry in batch.layout.entries]
        return Call(self.link, request, batch, reply_bytes=sum(entry.nbytes for entry in entries if entry)).run(finish)

    def _get_reply_structure(self, layout: Layout) -> TreeSpec:
        """Return the session's structure, or a flat dict if another handle has added tensors since it was read."""
        if len(layout.entries) == len(self.structure.names):
            return self.structure
        names = dict.fromkeys(entry.name for entry in layout.entries)
        if names.keys() <= self._entries.keys():
            return self.structure
        # Shards reply in their own order, so put the tensors that this handle knows first, in the session's order.
        return TreeSpec.from_names(list(dict.fromkeys(name for name in self._entries if name in names) | names))

    def state(self, kind: str | None = None) -> Operation[dict[str, Any]]:
        """Download the optimizer's state.

        Args:
            kind: Downloads only this kind of state.

        Returns:
            A dict from each kind of state, such as "velocity", to its tensors, nested as the parameters. "step" holds
            each tensor's step count, and "master" the float32 weights of half-precision parameters. A tensor that has
            no state of some kind has None there.
        """
        _, state = yield from self.read_tensors(
            pb.PullRequest(
                include_state=True,
                omit_parameters=True,
                slot=optional(validate_string)("kind", kind) or "",
            )
        )
        return state

    def checkpoint(self) -> Operation[tuple[Any, dict[str, Any]]]:
        """Download the parameters and state, at one version.

        Unlike `pull`, this does not update the base version of this handle's next push.

        Returns:
            (parameters, state), as `pull` and `state` return them and as `assign` accepts them.
        """
        return self.read_tensors(pb.PullRequest(include_state=True))

    def read_tensors(self, request: pb.PullRequest) -> Operation[tuple[Any, dict[str, Any]]]:
        """Return the (parameters, state) that `request` selects, as flat dicts if it has names."""

        def finish(completed: Call) -> tuple[Any, dict[str, Any]]:
            self._record_outcome(completed.response.outcome)
            structure = (
                TreeSpec.from_names(request.names)
                if request.names
                else self._get_reply_structure(completed.reply.layout)
            )
            return unpack_tensors(completed.reply, structure), unpack_state(completed.reply, structure)

        reply_bytes = 0 if request.slot == STEP else self.description.size_bytes
        return Call(self.link, self.add_guard(request), reply_bytes=reply_bytes).run(finish)
