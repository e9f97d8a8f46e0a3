"""The methods of a session handle that replace parameters, state, groups or settings."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from optstep.aggregation import Aggregation
from optstep.operations.handle_state import HandleState, validate_count
from optstep.operations.parameter_groups import Rules, resolve_groups
from optstep.operations.step_request import flatten_new_values
from optstep.protocol import codec
from optstep.rpc.call import Call, Operation, Progress
from optstep.settings import Settings
from optstep.tensors.batch import build_batch, flatten_state
from optstep.tensors.layout import PARAMETER
from optstep.v1 import optimizer_pb2 as pb


class AssignmentOperations(HandleState):
    def assign(
        self,
        params: Any,
        state: Mapping[str, Any] | None = None,
        *,
        groups: Rules | None = None,
        expected_version: int | None = None,
        steps: int | None = None,
    ) -> Operation[None]:
        """Replace parameters, state or both, atomically. Tensors that are omitted, or None, do not change.

        A push that was computed from the replaced weights is not counted.

        Args:
            params: New values, nested as the parameters, or None.
            state: New state, as `state()` returns it.
            groups: New groups, or one new rule, for all tensors. With it, `params` may add tensors. A tensor keeps its
                state and step count unless its kind of rule changes.
            expected_version: Raises `Conflict` unless the session is at this version.
            steps: The session's new number of steps. By default it is the highest step count of any tensor if `state`
                has step counts, and otherwise it does not change.
        """
        request = pb.AssignRequest(steps=validate_count("steps", steps))
        return self.send_assignment(request, params, state, groups=groups, expected_version=expected_version)

    def configure(
        self,
        *,
        aggregation: Aggregation | EllipsisType | None = ...,
        ttl: float | EllipsisType | None = ...,
        clip_norm: float | EllipsisType | None = ...,
        clip_push_norm: float | EllipsisType | None = ...,
    ) -> Operation[None]:
        """Change settings of the live session, atomically. One that is omitted stays, and None removes one.

        No round mixes settings: the workers that wait in an open round resend their pushes by themselves. The version
        does not change.

        Args:
            aggregation: How pushes become steps. `Buffered` can be left only while its buffer is empty.
            ttl: Deletes the session after this many seconds with no step or pull.
            clip_norm: Scales each step's gradients down to this global L2 norm.
            clip_push_norm: Scales each push's gradients down to this global L2 norm, before they are aggregated.
        """
        options = {"aggregation": aggregation, "ttl": ttl, "clip_norm": clip_norm, "clip_push_norm": clip_push_norm}
        changes: dict[str, Any] = {name: value for name, value in options.items() if value is not ...}
        if not changes:
            return
        settings = codec.encode_settings(Settings(**changes))
        request = self.add_guard(pb.AssignRequest(setting_names=changes, settings=settings), changes=True)
        yield from Call(self.link, request, changes=True).run(lambda call: self._record_outcome(call.response.outcome))

    def send_assignment(
        self,
        request: pb.AssignRequest,
        params: Any,
        state: Mapping[str, Any] | None = None,
        *,
        groups: Rules | None = None,
        expected_version: int | None = None,
        progress: Progress | None = None,
    ) -> Operation[None]:
        """Run `assign`, with the further options that are set in `request`."""
        # With new groups, `params` may have a new nesting, which `state` then follows.
        like = self.structure if groups is None or params is None else None
        parameters = flatten_new_values(params, like, self._entries)
        has_all_tensors = self._entries.keys() <= set(parameters.structure.names)
        structure = parameters.structure if groups is not None and has_all_tensors else self.structure
        batch = build_batch(parameters, *flatten_state(state, structure))
        self.add_guard(request, changes=True, expected_version=expected_version)
        if groups is not None:
            names = list(
                dict.fromkeys([*self._entries, *(entry.name for entry in batch.layout.filter_by_role(PARAMETER))])
            )
            request.groups.extend(codec.encode_groups(resolve_groups(groups, names)))
            request.structure = structure.to_json()

        def finish(completed: Call) -> None:
            outcome = completed.response.outcome
            assigned = frozenset(entry.name for entry in batch.layout.filter_by_role(PARAMETER))
            if outcome.assigned_version == outcome.step_version == self.version + 1 and not request.restore:
                # No other assignment has intervened, so the other tensors keep their residuals.
                self._quantization.error_feedback.record_assignment(outcome.assigned_version, assigned)
            self._record_outcome(outcome)
            self._read_versions.record_tensors(assigned, outcome.step_version)
            self._read_versions.record_own_change(outcome.step_version)

        work = self.description.size_bytes
        yield from Call(self.link, request, batch, changes=True, work=work, progress=progress).run(finish)
        if groups is not None:
            yield from self.info()
