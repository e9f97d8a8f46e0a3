"""The methods of a client, as generators without I/O. `optstep.Client` and `optstep.aio.Client` run them."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from optstep.aggregation import Aggregation
from optstep.errors import DataLoss, InvalidArgument, NotFound, quote
from optstep.operations import session_files, session_import
from optstep.operations.parameter_groups import Rules, resolve_groups
from optstep.operations.session import SessionOperations, send_deletion
from optstep.options import (
    make_integer_validator,
    optional,
    validate_bool,
    validate_non_negative,
    validate_positive,
    validate_string,
)
from optstep.protocol import codec
from optstep.protocol.address import StrPath
from optstep.rpc.call import Call, ConnectionState, Operation, Progress, generate_id, run_blocking
from optstep.rules import Momentum
from optstep.settings import SessionInfo, Settings
from optstep.sharding.listing import check_listing_complete
from optstep.sharding.router import Router
from optstep.sharding.server_set import SERVER_SET_MISMATCH, check_no_removal
from optstep.storage_info import RecoveryReport
from optstep.tensors.batch import (
    Batch,
    FlattenedArgument,
    build_batch,
    flatten_state,
    select_arrays,
    unpack_state,
    unpack_tensors,
)
from optstep.tensors.layout import GRADIENT, PARAMETER, VELOCITY, TensorSpec
from optstep.tensors.types import Initializer
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import shard_pb2

_RECOVERY_SECONDS = 3600


def _flatten_operands(params: Any, grads: Any) -> tuple[FlattenedArgument, FlattenedArgument]:
    if params is None:
        raise InvalidArgument("the parameters are None")
    parameters = FlattenedArgument.from_value(PARAMETER, params)
    return parameters, FlattenedArgument.from_value(GRADIENT, grads, parameters.structure)


def _get_parameter_bytes(batch: Batch) -> int:
    return batch.layout.offsets[bisect_left(batch.layout.entries, True, key=lambda entry: entry.role != PARAMETER)]


class ClientOperations:
    """The methods of a client.

    A number, a nested list of numbers or an array is one tensor. A dict, or a sequence that holds arrays, is a batch.
    Results have the nesting of the parameters, and inputs are never modified. A gradient of None leaves its parameter
    and that parameter's state unchanged.
    """

    def __init__(self, link: ConnectionState) -> None:
        self.link = link

    def gradient_step(self, params: Any, grads: Any, lr: float) -> Operation[Any]:
        """Take one step of gradient descent. The server stores nothing.

        Args:
            params: One tensor, or nested dicts, lists and tuples of tensors. Integers are promoted to float64.
            grads: The gradients, nested as `params`. None leaves a parameter unchanged.
            lr: The learning rate.

        Returns:
            params − lr·grads, nested as `params`.
        """
        parameters, gradients = _flatten_operands(params, grads)
        request = pb.GradientStepRequest(lr=validate_non_negative("lr", lr))
        batch = build_batch(parameters, gradients, promote=True)
        call = Call(self.link, request, batch, reply_bytes=_get_parameter_bytes(batch))
        return call.run(lambda completed: unpack_tensors(completed.reply, parameters.structure))

    def momentum_step(
        self,
        params: Any,
        grads: Any,
        velocity: Any = None,
        *,
        lr: float = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        decimals: int | None = None,
        session_id: str | None = None,
        ttl: float | None = None,
    ) -> Operation[tuple[Any, Any]]:
        """Take the step v = momentum·v + lr·g, θ = θ − v.

        Args:
            params: θ: one tensor, or nested dicts, lists and tuples of tensors. Integers are promoted to float64.
            grads: g, nested as `params`. None leaves a parameter and its velocity unchanged.
            velocity: The v that the last step returned. None or 0 starts from zero.
            lr: The learning rate.
            momentum: The velocity's decay rate, in [0, 1).
            nesterov: Uses θ = θ − (momentum·v + lr·g) instead.
            decimals: Rounds the result as Python's `round` does. A velocity on the server is never rounded.
            session_id: Stores v on the server under this ID, starting from zero. If the session is lost after this
                client has used it, the call raises `NotFound`; call `delete_session` to reuse the ID.
            ttl: With `session_id`, deletes the session after this many seconds with no step or pull. None keeps the
                session's value; a new session then has none.

        Returns:
            (θ, v), each nested as `params`.
        """
        if ttl is not None and session_id is None:
            raise InvalidArgument(f"ttl={ttl!r:.120} needs a session_id: without one, the server keeps no velocity")
        parameters, gradients = _flatten_operands(params, grads)
        arguments = [parameters, gradients]
        if velocity is not None and (
            session_id is not None or not (isinstance(velocity, int | float) and velocity == 0)
        ):
            arguments.append(FlattenedArgument.from_value(VELOCITY, velocity, parameters.structure))
        request = pb.MomentumStepRequest(
            **Momentum(lr, momentum=momentum, nesterov=nesterov).__dict__,
            decimals=optional(make_integer_validator(-(2**31), 2**31))("decimals", decimals),
            ttl=optional(validate_positive)("ttl", ttl),
        )
        if session_id is not None:
            request.session_id = validate_string("session_id", session_id)
            guard = request.guard
            guard.step_id = generate_id()
            known_version = self.link.velocities.get(session_id, ("", 0, b""))
            guard.incarnation, guard.seen_version, guard.version_token = known_version
            request.create_if_missing = not guard.incarnation

        def finish(completed: Call) -> tuple[Any, Any]:
            if session_id is not None:
                outcome = completed.response.outcome
                self.link.velocities[session_id] = outcome.incarnation, outcome.version, outcome.version_token
            structure, layout, arrays = parameters.structure, completed.reply.layout, completed.reply.arrays()
            new_params, new_velocity = (
                select_arrays(layout, arrays, structure, role) for role in (PARAMETER, VELOCITY)
            )
            return structure.build(new_params), structure.build(new_velocity)

        batch = build_batch(*arguments, promote=True)
        reply_bytes = 3 * _get_parameter_bytes(batch)  # The velocity of half-precision parameters is twice their size.
        return Call(self.link, request, batch, changes=session_id is not None, reply_bytes=reply_bytes).run(finish)

    def apply(
        self,
        rule: Rules,
        params: Any,
        grads: Any,
        state: Mapping[str, Any] | None = None,
        *,
        clip_norm: float | None = None,
    ) -> Operation[tuple[Any, dict[str, Any]]]:
        """Take one step of any rule. The server stores nothing.

        Args:
            rule: One rule, or a list of `Group(names, rule)`.
            params: One tensor, or nested dicts, lists and tuples of tensors.
            grads: The gradients, nested as `params`. None leaves a parameter and its state unchanged.
            state: The state that the last call returned, or None on the first step.
            clip_norm: Scales the gradients down to this global L2 norm.

        Returns:
            (params, state). The state maps "step" and each of the rule's slots to tensors nested as `params`.
        """
        parameters, gradients = _flatten_operands(params, grads)
        structure = parameters.structure
        batch = build_batch(parameters, gradients, *flatten_state(state, structure))
        request = pb.ApplyRequest(clip_norm=optional(validate_positive)("clip_norm", clip_norm))
        if isinstance(rule, list | tuple):
            names = [entry.name for entry in batch.layout.filter_by_role(PARAMETER)]
            request.groups.extend(codec.encode_groups(resolve_groups(rule, names)))
        else:
            request.rule.CopyFrom(codec.encode_rule(rule))  # type: ignore[arg-type]
        call = Call(self.link, request, batch, reply_bytes=batch.layout.nbytes)
        return call.run(
            lambda completed: (unpack_tensors(completed.reply, structure), unpack_state(completed.reply, structure))
        )

    def create_session(
        self,
        session_id: str,
        params: Any,
        rule: Rules,
        *,
        state: Mapping[str, Any] | None = None,
        durable: bool | None = None,
        exist_ok: bool = False,
        aggregation: Aggregation | None = None,
        ttl: float | None = None,
        clip_norm: float | None = None,
        worker: str | None = None,
        clip_push_norm: float | None = None,
    ) -> Operation[SessionOperations]:
        """Store parameters and their optimizer state on the server.

        Args:
            session_id: The new session's ID. Raises `AlreadyExists` if it is in use, unless `exist_ok` is set.
            params: The initial weights. The server generates a tensor that is given as `Normal` or `Uniform`. Integer
                and boolean arrays are stored, and never optimized.
            rule: One rule, or a list of `Group(names, rule)`.
            state: Optimizer state to start from, as `Session.state` returns it.
            durable: False keeps the session in memory only. True is refused by a server with no data directory. By
                default, the session is on disk if the server has one.
            exist_ok: Accepts an existing session with the same tensors and settings. It keeps its own weights.
            aggregation: How the pushes of many workers become steps.
            ttl: Deletes the session after this many seconds with no step or pull.
            clip_norm: Scales each step's gradients down to this global L2 norm.
            worker: The name that this handle pushes under. By default it is unique.
            clip_push_norm: Scales each push's gradients down to this global L2 norm, before they are aggregated.

        Returns:
            A handle to the session.
        """
        parameters = FlattenedArgument.from_value(PARAMETER, params)
        structure = parameters.structure
        if none_names := [name for name, leaf in parameters.items() if leaf is None]:
            raise InvalidArgument(f"parameter {quote(none_names[0])} is None")
        initializers = {name: leaf for name, leaf in parameters.items() if isinstance(leaf, Initializer)}
        leaves = [None if isinstance(leaf, Initializer) else leaf for leaf in parameters.leaves]
        uploaded = parameters._replace(leaves=leaves)
        groups = resolve_groups(rule, structure.names)
        settings = Settings(
            groups, aggregation, clip_norm, ttl, structure=structure.to_json(), clip_push_norm=clip_push_norm
        )
        request = pb.CreateSessionRequest(
            exist_ok=validate_bool("exist_ok", exist_ok),
            initializers=[codec.encode_initializer(*item) for item in initializers.items()],
        )
        generated_bytes = sum(
            TensorSpec(PARAMETER, "", initializer.__dict__["dtype"], initializer.shape).nbytes
            for initializer in initializers.values()
        )
        batch = build_batch(uploaded, *flatten_state(state, structure))
        session = yield from self.send_creation(
            session_id, request, settings, batch, worker, durable, work=generated_bytes
        )
        session.set_tree_spec(structure)
        return session

    def import_session(
        self,
        session_id: str,
        path: StrPath,
        rule: Rules | None = None,
        *,
        durable: bool | None = None,
        aggregation: Aggregation | None = None,
        progress: Progress | None = None,
    ) -> Operation[SessionOperations]:
        """Create a session from an export, or from a model: a safetensors file, a directory or its index JSON.

        Args:
            session_id: The new session's ID.
            path: The export or model, on the client's machine.
            rule: Required for a model. For an export, one rule replaces that of the optimized tensors, and a list of
                groups replaces all groups. A tensor keeps its state and step count unless its kind of rule changes.
                Buffered pushes are kept, or the import is refused.
            durable: As in `create_session`.
            aggregation: Replaces the export's aggregation.
            progress: Called with the bytes sent so far and the total bytes.

        Returns:
            A handle to the session.
        """
        request, settings, batch = yield from run_blocking(lambda: session_import.build_import(path, rule, aggregation))
        progress = session_files.select_chunked_transfer(progress)
        return (yield from self.send_creation(session_id, request, settings, batch, None, durable, progress=progress))

    def send_creation(
        self,
        session_id: str,
        request: pb.CreateSessionRequest,
        settings: Settings,
        batch: Batch,
        worker: str | None,
        durable: bool | None = None,
        **options: Any,
    ) -> Operation[SessionOperations]:
        """`settings.durable=True` only permits a durable session. `durable=True` requires one."""
        request.session_id, request.step_id = validate_string("session_id", session_id), generate_id()
        request.settings.CopyFrom(codec.encode_settings(settings))
        codec.set_durable(request.settings, settings.durable and optional(validate_bool)("durable", durable))
        if worker is not None:
            request.worker.name, request.worker.token = validate_string("worker", worker), generate_id()

        def finish(completed: Call) -> SessionOperations:
            info = codec.decode_info(completed.response.session)
            return SessionOperations(self.link, info, worker, completed.response.created, request.worker.token)

        session = yield from Call(self.link, request, batch, changes=True, **options).run(finish)
        if worker is not None and not session.created:  # The request does not reach shards that already exist.
            yield from session.join()
        elif worker is not None:
            session.start_heartbeats()
        return session

    def session(
        self, session_id: str, *, worker: str | None = None, accept_partial: bool = False
    ) -> Operation[SessionOperations]:
        """Open an existing session.

        Args:
            session_id: The session's ID. Raises `NotFound` if there is no such session.
            worker: The name to push under. The handle replaces any earlier one of that name.
            accept_partial: With shards, accepts that one has lost changes, as after restoring a backup, instead of
                raising `DataLoss`. All shards then take one new version, and no tensor changes.

        Returns:
            A handle to the session.
        """
        info = yield from self._fetch_info(session_id, "accept" if accept_partial else "refuse")
        if session_id in self.link.velocities:  # So that `momentum_step` too continues from the current state.
            self.link.velocities[session_id] = info.incarnation, info.version, info.version_token
        session = SessionOperations(self.link, info, optional(validate_string)("worker", worker), created=False)
        if worker is not None:
            yield from session.join()
        return session

    def _run_lookup(self, call: Call) -> Operation[Any]:
        """Return the response to `call`, which names a session. `NotFound` means that no server of the set has it."""
        try:
            return (yield from call.run(lambda completed: completed.response))
        except NotFound as error:
            if isinstance(self.link, Router) or "server_count" not in error.metadata:
                raise
            raise InvalidArgument(
                f"{self.link.endpoint.address} has no session {quote(call.request.session_id)}, but it is one of a set "
                f"of {error.metadata['server_count']} servers; connect with the addresses of all its servers",
                "SHARD_MISSING",
            ) from None

    def _fetch_info(self, session_id: str, partial: str) -> Operation[SessionInfo]:
        call = Call(self.link, pb.GetSessionRequest(session_id=validate_string("session_id", session_id)))
        call.partial = partial
        info = codec.decode_info((yield from self._run_lookup(call)).session)
        if info.other_shards:
            raise InvalidArgument(
                f"{self.link.endpoint.address} holds one of the {info.other_shards + 1} shards of session "
                f"{quote(session_id)}; connect with the addresses of all its servers",
                "SHARD_MISSING",
            )
        return info

    def list_sessions(self, *, allow_partial: bool = False) -> Operation[list[SessionInfo]]:
        """Describe every session.

        Args:
            allow_partial: Lists what this client's servers have, even if they are not the whole server set. By
                default that is an error, because the other servers' sessions would be missing from the result.

        Returns:
            A `SessionInfo` for each session, sorted by ID.
        """
        partial = "accept" if validate_bool("allow_partial", allow_partial) else "refuse"
        sessions: list[SessionInfo] = []
        request = pb.ListSessionsRequest(page_size=1000)
        while True:
            (call := Call(self.link, request)).partial = partial
            page = yield from call.run(lambda completed: completed.response)
            if not allow_partial:
                check_listing_complete({self.link: page})
            sessions += map(codec.decode_info, page.sessions)
            if not page.next_page_token:
                return sessions
            request.page_token = page.next_page_token

    def recover_session(self, session_id: str, *, accept: bool = False) -> Operation[RecoveryReport]:
        """Find the latest state that a damaged session's files still hold.

        Args:
            session_id: The session's ID.
            accept: Makes the server continue from that state, which gives up the later changes. A handle that has
                seen a later version still gets `DataLoss`. By default, nothing is changed.

        Returns:
            What survives, and what is lost.
        """
        request = pb.RecoverSessionRequest(
            session_id=validate_string("session_id", session_id), accept=validate_bool("accept", accept)
        )
        # The server reads the whole session, whose size is unknown here.
        call = Call(self.link, request, changes=accept, wait=0 if self.link.endpoint.timeout else _RECOVERY_SECONDS)
        response = yield from self._run_lookup(call)
        fields = {name: getattr(response, name) for name in RecoveryReport.__dataclass_fields__}
        for name in ("acknowledged_version", "lost_record_count"):
            fields[name] = codec.get_optional_field(response, name)
        return RecoveryReport(**fields)

    def delete_session(self, session_id: str, *, missing_ok: bool = False, force: bool = False) -> Operation[None]:
        """Delete a session, even a damaged one. `momentum_step` can then reuse its ID.

        Args:
            session_id: The session's ID.
            missing_ok: Does not raise `NotFound` if there is no such session.
            force: Deletes all that this client's servers have under the ID, even shards of another set of servers.
        """
        self.link.velocities.pop(validate_string("session_id", session_id), None)
        try:
            incarnation = "" if force else (yield from self._fetch_incarnation(session_id))
            yield from send_deletion(self.link, session_id, incarnation)
        except NotFound:
            if not missing_ok:
                raise

    def _fetch_incarnation(self, session_id: str) -> Operation[str]:
        """Return the incarnation, which stops a retry from deleting a newer session, or "" for a damaged session."""
        try:
            return (yield from self._fetch_info(session_id, "ignore")).incarnation
        except DataLoss as error:
            if SERVER_SET_MISMATCH in error.metadata:
                raise
            return ""

    def update_servers(self, *, allow_removal: bool = False) -> Operation[None]:
        """Make this client's servers one set, after adding, replacing or removing a server. No session moves.

        The first session that a client of several servers creates does this implicitly. From then on, the servers
        refuse clients with another list of them.

        Args:
            allow_removal: Permits an update that removes or replaces a server. Sessions with data on that server can
                then no longer be opened, so export them first.
        """
        call = Call(self.link, shard_pb2.UpdateServerRequest(replace=True))
        if validate_bool("allow_removal", allow_removal):
            call.partial = "accept"
        elif not isinstance(self.link, Router):
            identity = yield from Call(self.link, shard_pb2.GetServerRequest()).run(
                lambda completed: completed.response
            )
            check_no_removal({self.link: identity})
        yield from call.run(lambda _: None)
