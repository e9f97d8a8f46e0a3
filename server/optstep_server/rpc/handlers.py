"""One handler for each RPC. It decodes the request, calls the session, and encodes the response."""

import asyncio
import base64
import functools
import operator
from collections.abc import Awaitable
from typing import Any

from optstep.errors import InvalidArgument, NotFound, format_names
from optstep.metrics import validate_metrics
from optstep.options import make_integer_validator, validate_non_negative, validate_positive
from optstep.protocol import codec
from optstep.protocol.codec import get_optional_field
from optstep.rules import SGD, Momentum
from optstep.settings import CONFIGURABLE_SETTINGS, Settings
from optstep.tensors.cache import LRUCache
from optstep.tensors.layout import EMPTY_TENSORS, GRADIENT, PARAMETER, VELOCITY, Layout, PackedTensors
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import rule_pb2, session_pb2, shard_pb2
from optstep_server.engine.contributions import ANONYMOUS_CONTRIBUTION, Contribution
from optstep_server.engine.execution_plan import NO_REPLY, SELECT_ALL, ExecutionPlan, ReplySelection
from optstep_server.engine.rounding import round_in_place
from optstep_server.engine.schema import Schema
from optstep_server.engine.stateless_step import SchemaCache, StatelessStep
from optstep_server.engine.step_options import RuleOverride
from optstep_server.rpc import shard_messages
from optstep_server.rpc.quantized_call import QuantizedCall
from optstep_server.rpc.transport.call import Call, Reply
from optstep_server.rpc.transport.stream import StreamCall
from optstep_server.sessions import checkpoints, momentum_step
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.creation import CreationRequest
from optstep_server.sessions.deduplication import Guard, hash_step_id
from optstep_server.sessions.epochs import TOKEN_BYTES
from optstep_server.sessions.export_limits import check_id_length
from optstep_server.sessions.failures import flag_errors_as_applied
from optstep_server.sessions.history import Assignment
from optstep_server.sessions.membership import ANONYMOUS_WORKER, Worker
from optstep_server.sessions.registry import Registry
from optstep_server.sessions.session import Session
from optstep_server.sessions.shards.coordinator import Coordinator
from optstep_server.sessions.shards.participant import Transaction
from optstep_server.sessions.speculation import SpeculativeStep
from optstep_server.sessions.state import MAX_STEP_COUNT
from optstep_server.sessions.state_machine import Result
from optstep_server.system.executor import THREADED_WORK, run_blocking

_DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE = 100, 1000
_validate_non_negative_integer = make_integer_validator(0)
_validate_steps = make_integer_validator(0, MAX_STEP_COUNT + 1)
_CHECKPOINT_REQUEST_FIELDS = {"session_id", "guard", "checkpoint_number"}
_SELECT_STEPPED = ReplySelection(of=GRADIENT)
_get_configured_values = operator.attrgetter(*CONFIGURABLE_SETTINGS)


def _decode_guard(request: Any) -> Guard:
    guard = request.guard
    if guard.seen_version < 0:
        _validate_non_negative_integer("seen_version", guard.seen_version)
    if len(version_token := guard.version_token) not in (0, TOKEN_BYTES):
        raise InvalidArgument("a guard's version_token must be one from an earlier response")

    return Guard(
        hash_step_id(guard.step_id),
        guard.incarnation,
        guard.seen_version,
        get_optional_field(guard, "expected_version"),
        version_token,
    )


def _decode_option(request: Any, name: str, validate: Any, default: Any = None) -> Any:
    return validate(name, getattr(request, name)) if request.HasField(name) else default


def _decode_override(message: rule_pb2.Rule) -> RuleOverride | None:
    if (kind := message.WhichOneof("kind")) is None:
        return None
    options = getattr(message, kind)
    return RuleOverride(options.DESCRIPTOR.name, {field.name: value for field, value in options.ListFields()})


def _encode_outcome(session: Session, result: Result) -> session_pb2.Outcome:
    state = session.state
    outcome = session_pb2.Outcome(
        incarnation=state.incarnation,
        version=result.version,
        step_version=result.step_version,
        repeated=result.repeated,
        missed=result.missed,
        steps=result.steps,
        omitted_version=result.omitted_version,
        version_token=session.machine.build_version_token(result.version),
        assigned_version=session.state.history.last_assigned_version,
    )
    if summary := result.last_step:
        step = outcome.last_step
        step.version, step.gradient_norm, contributors, step.push_count, metrics = summary
        if contributors:
            step.contributors.extend(contributors)
        if metrics:
            step.metrics.update(metrics)
    if state.settings_revision:
        outcome.settings_revision = state.settings_revision
        outcome.settings.MergeFromString(_encode_configured_settings(*_get_configured_values(state.settings)))
    return outcome


@functools.lru_cache(256)
def _encode_configured_settings(*values: Any) -> bytes:
    message = codec.encode_settings(Settings(**dict(zip(CONFIGURABLE_SETTINGS, values, strict=True))))
    message.ClearField("durable")
    return message.SerializeToString()


def _decode_setting_changes(request: pb.AssignRequest, layout: Layout) -> dict[str, Any]:
    if unknown_names := [name for name in request.setting_names if name not in CONFIGURABLE_SETTINGS]:
        raise InvalidArgument(
            f"setting_names has {format_names(unknown_names)}; only {format_names(CONFIGURABLE_SETTINGS)} can change"
        )
    if layout.entries or request.groups or request.restore or request.discard_pushes or request.HasField("steps"):
        raise InvalidArgument("setting_names cannot be combined with tensors, groups, steps, restore or discard_pushes")
    settings = codec.decode_settings(request.settings)
    return {name: getattr(settings, name) for name in request.setting_names}


class Handlers:
    """Each public method has the name of its field in `ExchangeRequest`."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._limits = registry, registry.context.limits
        self._schema_cache: SchemaCache = LRUCache()
        # The session ID of each call that is creating a shard, which shows other clients that its creator is alive.
        self._shard_uploads: dict[Call, str] = {}

    async def _acquire_session(self, request: Any, call: Call) -> Session:
        await self._registry.retry_load(request.session_id)
        call.pin_session(session := self._registry.get_session(request.session_id))
        return session

    async def _begin_transaction(self, request: Any, session: Session) -> Transaction | None:
        """On a shard, resolve the head of the request's transaction, so that validation sees the current groups."""
        if not session.participant and not request.HasField("transaction"):
            return None
        participant, transaction = shard_messages.get_participant(session), shard_messages.decode_transaction(request)
        await participant.resolve(_decode_guard(request), transaction.head or participant.head)
        return transaction

    def _decode_worker(self, request: Any, *, required: bool = False) -> Worker:
        worker = Worker(request.worker.name, request.worker.token)
        if required and not worker.name:
            raise InvalidArgument("the worker must have a name")
        self._limits.check_name(max(worker, key=len))
        return worker

    async def _run_stateless_step(self, call: Call, step: StatelessStep) -> PackedTensors:
        return await run_blocking(
            step.work, step.run, await call.receive(step.reply, scratch_bytes=step.scratch, requires_private_copy=False)
        )

    async def gradient_step(self, request: pb.GradientStepRequest, call: Call) -> Reply:
        if not request.HasField("lr"):
            raise InvalidArgument("lr is required")
        step = StatelessStep(self._schema_cache, call.layout, (), SGD(request.lr), None, None)
        return Reply(pb.GradientStepResponse(), await self._run_stateless_step(call, step))

    async def momentum_step(self, request: pb.MomentumStepRequest, call: Call) -> Reply:
        options = {name: getattr(request, name) for name in ("lr", "momentum") if request.HasField(name)}
        rule, response = Momentum(**options, nesterov=request.nesterov), pb.MomentumStepResponse()
        ttl = _decode_option(request, "ttl", validate_positive)
        if request.HasField("session_id"):
            await self._registry.retry_load(request.session_id)
            step = momentum_step.VelocityStep(
                self._registry, request.session_id, call.layout, rule, request.create_if_missing, ttl
            )
            if step.session:
                call.pin_session(step.session)
            else:
                self._registry.server_set.check_creator(request.server_ids)
            session, result = await step.run(_decode_guard(request), await call.receive(step.reply_layout))
            tensors = result.tensors
            response.outcome.CopyFrom(_encode_outcome(session, result))
        elif ttl is not None:
            raise InvalidArgument("ttl needs a session_id, since the server stores nothing without one")
        else:
            stateless_step = StatelessStep(self._schema_cache, call.layout, (), rule, None, VELOCITY)
            tensors = await self._run_stateless_step(call, stateless_step)
        if request.HasField("decimals"):
            await run_blocking(4 * tensors.layout.nbytes, round_in_place, tensors, request.decimals)
        return Reply(response, tensors)

    async def apply(self, request: pb.ApplyRequest, call: Call) -> Reply:
        groups, rule = codec.decode_groups(request.groups), codec.decode_rule(request.rule)
        clip_norm = _decode_option(request, "clip_norm", validate_positive)
        step = StatelessStep(self._schema_cache, call.layout, groups, rule, clip_norm, SELECT_ALL)
        return Reply(pb.ApplyResponse(), await self._run_stateless_step(call, step))

    async def create_session(self, request: pb.CreateSessionRequest, call: Call) -> Reply:
        registry, settings = self._registry, codec.decode_settings(request.settings)
        if request.settings.durable and registry.data_directory is None:
            raise InvalidArgument(
                "durable is true, but the server has no data directory (--scratch); leave durable unset, set it to "
                "false, or start the server with --data-dir",
                "NOT_DURABLE",
            )
        parameters = call.layout.filter_by_role(PARAMETER)
        initialized_entries = [
            codec.decode_initializer(message, index)
            for index, message in enumerate(request.initializers, len(parameters))
        ]
        parameters += [entry for entry, _ in initialized_entries]
        self._limits.check_tensors(parameters)
        self._limits.check_name(request.step_id)
        check_id_length("step_id", request.step_id)
        schema = Schema.get_or_create(parameters, settings.groups, codec.decode_rule(request.rule))
        initializers = {entry.name: initializer for entry, initializer in initialized_entries}
        creation = CreationRequest(
            schema,
            registry.resolve_settings(settings, schema),
            initializers,
            request.step_id,
            request.round,
            request.velocity_only,
            _decode_option(request, "steps", _validate_steps),
            self._decode_worker(request, required=True) if request.HasField("worker") else ANONYMOUS_WORKER,
        )
        creation.validate(call.layout)
        await registry.retry_load(request.session_id)
        existing = registry.find_session(request.session_id)
        if not existing or existing.participant:
            registry.server_set.check_creator(request.server_ids)
        if existing:
            creation.check_existing_session(existing.state, exist_ok=request.exist_ok)
        else:
            registry.check_capacity(request.session_id, schema, settings)
        if settings.shard and settings.shard.index:
            self._shard_uploads[call] = request.session_id
        try:
            tensors = await call.receive()
            session, created = await registry.create_session(
                request.session_id, schema, settings, lambda state: creation.initialize_state(state, tensors)
            )
        finally:
            self._shard_uploads.pop(call, None)
        created = created or creation.check_existing_session(session.state, exist_ok=request.exist_ok)
        if creation.worker.name and not created:
            info = await session.join(Guard(), creation.worker, "")
        else:
            with flag_errors_as_applied(created):
                info = await session.get_latest_info()
        return Reply(pb.CreateSessionResponse(session=codec.encode_info(info), created=created))

    async def get_session(self, request: pb.GetSessionRequest, call: Call) -> Reply:
        await self._registry.retry_load(request.session_id)
        try:
            session = self._registry.get_session(request.session_id)
        except NotFound as error:
            if request.session_id in self._shard_uploads.values():
                error.metadata["uploading"] = "true"
            raise
        response = pb.GetSessionResponse(session=codec.encode_info(session.get_info(_decode_guard(request))))
        if session.participant:
            response.head.CopyFrom(shard_messages.encode_head(session.participant.head))
        return Reply(response)

    async def list_sessions(self, request: pb.ListSessionsRequest, call: Call) -> Reply:
        count = min(
            _validate_non_negative_integer("page_size", request.page_size) or _DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE
        )
        try:
            after_id = base64.b64decode(request.page_token, validate=True).decode()
        except ValueError:
            raise InvalidArgument("page_token must be a next_page_token from an earlier response") from None
        page = await self._registry.list_sessions(after_id, count + 1)
        token = base64.b64encode(page[count - 1].session_id.encode()).decode() if len(page) > count else ""
        response = pb.ListSessionsResponse(sessions=map(codec.encode_info, page[:count]), next_page_token=token)
        if (server_set := self._registry.server_set).server_ids:
            response.server.server_id, response.server.server_ids[:] = server_set.server_id, server_set.server_ids
        return Reply(response)

    async def delete_session(self, request: pb.DeleteSessionRequest, call: Call) -> Reply:
        await call.receive()
        await self._registry.retry_load(request.session_id)
        await self._registry.delete_session(request.session_id, request.incarnation)
        return Reply(pb.DeleteSessionResponse())

    def _decode_push(self, request: pb.StepRequest, call: Call) -> Push:
        selection = NO_REPLY if request.omit_parameters else _SELECT_STEPPED
        if selection is _SELECT_STEPPED and (request.fetch or request.bfloat16_reply):
            selection = ReplySelection(tuple(request.fetch), GRADIENT, bfloat16=request.bfloat16_reply)
        worker = self._decode_worker(request) if request.HasField("worker") else ANONYMOUS_WORKER
        metrics = validate_metrics(request.metrics) if request.metrics else {}
        return Push(
            _decode_guard(request),
            selection,
            [_decode_override(rule) for rule in request.rules] if request.rules else (),
            _decode_option(request, "lr", validate_non_negative),
            _decode_option(request, "clip_norm", validate_positive),
            worker,
            _decode_option(request, "weight", validate_non_negative, 1.0),
            _decode_option(request, "base_version", _validate_non_negative_integer),
            request.follow_round,
            call.reply_buffer,
            request.tensor_base_versions,
            request.early_reply,
            Contribution(worker.name, metrics) if metrics or worker.name else ANONYMOUS_CONTRIBUTION,
        )

    async def step(self, request: pb.StepRequest, call: Call) -> Reply:
        session = await self._acquire_session(request, call)
        if request.gradient_quantization or request.HasField("quantized_reply"):
            call = QuantizedCall(call, request, session, self._limits)
        push = self._decode_push(request, call)

        def receive_gradients(plan: ExecutionPlan, speculative_step: SpeculativeStep) -> Awaitable[PackedTensors]:
            # A client can modify shared memory at any time. That is safe for the kernel, which checks each gradient as
            # it reads it. But the journal must hold what was applied, and row indices are checked before their use.
            # A shard keeps the tensors after the call.
            requires_private_copy = session.log.is_persistent or bool(plan.sparse or session.participant)
            return call.receive(
                plan.reply,
                scratch_bytes=plan.scratch,
                consumer=speculative_step,
                requires_private_copy=requires_private_copy,
            )

        if transaction := await self._begin_transaction(request, session):
            participant = shard_messages.get_participant(session)
            if request.transaction.closes_round:
                vote = await participant.prepare_round(transaction, push.guard)
            else:
                vote = await participant.prepare_push(transaction, push, call.layout, receive_gradients)
            return Reply(pb.StepResponse(vote=shard_messages.encode_vote(vote)), vote.tensors)
        result = await session.step(push, call.layout, receive_gradients)
        if isinstance(result, asyncio.Future):
            call.reservation.release()  # The gradients are freed, and the round needs the budget for other pushes.
            result = await result
        return await call.build_reply(pb.StepResponse(outcome=_encode_outcome(session, result)), result.tensors)

    async def pull(self, request: pb.PullRequest, call: Call) -> Reply:
        session, guard = await self._acquire_session(request, call), _decode_guard(request)
        (session.participant or session.machine).check_guard(guard)
        if request.HasField("transaction") and (transaction := await self._begin_transaction(request, session)):
            shard_messages.get_participant(session).take_result(transaction.id)
        if request.HasField("quantized_reply"):
            call = QuantizedCall(call, request, session, self._limits)
        default_role = None if request.names or request.rows else SELECT_ALL
        state = (request.slot or SELECT_ALL) if request.include_state else None
        selection = ReplySelection(
            tuple(request.names),
            default_role,
            not request.omit_parameters,
            state,
            rows=True,
            bfloat16=request.bfloat16_reply,
        )
        indices = await call.receive(session.machine.get_read_plan(call.layout, selection).reply)
        if not request.export:
            result = await session.pull(guard, indices, selection)
            return await call.build_reply(pb.PullResponse(outcome=_encode_outcome(session, result)), result.tensors)
        result, info, round_metadata = await session.export(guard, indices, selection)
        response = pb.PullResponse(
            outcome=_encode_outcome(session, result), session=codec.encode_info(info), round=round_metadata
        )
        return Reply(response, result.tensors)

    async def assign(self, request: pb.AssignRequest, call: Call) -> Reply:
        session, guard = await self._acquire_session(request, call), _decode_guard(request)
        if request.HasField("checkpoint_number"):
            return await self._restore_checkpoint(session, guard, request, call)
        groups = codec.decode_groups(request.groups)
        session.machine.check_guard(guard)
        transaction = await self._begin_transaction(request, session)
        if request.setting_names:
            changes = _decode_setting_changes(request, call.layout)
            await call.receive()
            return await self._configure(session, transaction, guard, changes)
        self._limits.check_name(request.checkpoint_id)
        check_id_length("checkpoint_id", request.checkpoint_id)
        assignment = Assignment(
            _decode_option(request, "steps", _validate_steps),
            request.restore,
            request.checkpoint_id,
            request.discard_pushes,
            request.keep_pushes,
        )
        if assignment.keep_pushes and (groups or assignment.discards_all_pushes):
            raise InvalidArgument("keep_pushes cannot be combined with groups, restore or discard_pushes")
        new_settings: dict[str, Any] = {}
        if groups:
            if not request.transaction.staged:
                session.check_regrouping(call.layout, groups)
            new_settings = {"groups": groups, "structure": request.structure}
            if request.HasField("model_spec"):
                new_settings["model_spec"] = request.model_spec
        else:
            session.machine.get_plan(call.layout)  # Validates the layout.
        tensors = await call.receive()
        if transaction:
            participant = shard_messages.get_participant(session)
            vote = await participant.prepare_assignment(transaction, guard, tensors, assignment, new_settings)
            return Reply(pb.AssignResponse(vote=shard_messages.encode_vote(vote)))
        result = await session.assign(guard, tensors, assignment, new_settings)
        return Reply(pb.AssignResponse(outcome=_encode_outcome(session, result)))

    async def _restore_checkpoint(self, session: Session, guard: Guard, request: pb.AssignRequest, call: Call) -> Reply:
        files, schema = checkpoints.get_checkpoint_files(session), session.state.store.schema
        if call.layout.entries or {field.name for field, _ in request.ListFields()} - _CHECKPOINT_REQUEST_FIELDS:
            raise InvalidArgument("checkpoint_number can be combined only with session_id and guard")
        session.machine.check_guard(guard)
        tensors, steps = await call.receive(scratch_bytes=schema.nbytes), None
        # A retry must succeed even if a newer checkpoint has replaced the one that it restored.
        if session.state.deduplication_table.find_committed_version(guard, session.state.version) is None:
            tensors, steps = await run_blocking(
                THREADED_WORK, checkpoints.read_checkpoint, files, request.checkpoint_number, schema
            )
        result = await session.assign(guard, tensors, Assignment(steps, restore=True))
        return Reply(pb.AssignResponse(outcome=_encode_outcome(session, result)))

    async def list_checkpoints(self, request: pb.ListCheckpointsRequest, call: Call) -> Reply:
        await self._registry.retry_load(request.session_id)
        session = self._registry.get_session(request.session_id)
        session.machine.check_guard(_decode_guard(request))
        infos = await run_blocking(
            THREADED_WORK, checkpoints.list_checkpoints, checkpoints.get_checkpoint_files(session)
        )
        return Reply(pb.ListCheckpointsResponse(checkpoints=[pb.Checkpoint(**vars(info)) for info in infos]))

    async def recover_session(self, request: pb.RecoverSessionRequest, call: Call) -> Reply:
        await call.receive()
        report = await self._registry.recover_session(request.session_id, accept=request.accept)
        return Reply(pb.RecoverSessionResponse(**vars(report)))

    async def _configure(
        self, session: Session, transaction: Transaction | None, guard: Guard, changes: dict[str, Any]
    ) -> Reply:
        if transaction:
            vote = await shard_messages.get_participant(session).prepare_configuration(transaction, guard, changes)
            return Reply(pb.AssignResponse(vote=shard_messages.encode_vote(vote)))
        return Reply(pb.AssignResponse(outcome=_encode_outcome(session, await session.configure(guard, changes))))

    async def heartbeat(self, request: pb.HeartbeatRequest, call: Call) -> Reply:
        await self._registry.retry_load(request.session_id)
        session, worker = self._registry.get_session(request.session_id), self._decode_worker(request, required=True)
        interval, is_member = session.record_heartbeat(_decode_guard(request), worker)
        return Reply(pb.HeartbeatResponse(interval=interval, is_member=is_member))

    async def coordinate(self, request: shard_pb2.CoordinateRequest, call: Call) -> Reply:
        session = await self._acquire_session(request, call)
        if not isinstance(session.participant, Coordinator):
            raise InvalidArgument("only shard 0 of a sharded session coordinates its changes")
        command = shard_messages.decode_command(request, _decode_guard(request), self._decode_worker(request))
        head, action, result, has_result = await session.participant.coordinate(command)
        outcome = result and _encode_outcome(session, result)
        return Reply(
            shard_pb2.CoordinateResponse(
                head=shard_messages.encode_head(head), action=action, outcome=outcome, has_result=has_result
            )
        )

    async def resolve(self, request: shard_pb2.ResolveRequest, call: Call) -> Reply:
        session, guard = await self._acquire_session(request, call), _decode_guard(request)
        participant = shard_messages.get_participant(session)
        if request.HasField("realigned_version"):
            await participant.realign(guard, shard_messages.decode_realignment(request))
        else:
            await participant.resolve(guard, shard_messages.decode_head(request.head))
        await call.receive(participant.get_result_layout(request.transaction_id))
        staged_result = participant.take_result(request.transaction_id)
        result = staged_result or session.machine.build_result(EMPTY_TENSORS)
        response = shard_pb2.ResolveResponse(
            head=shard_messages.encode_head(participant.head),
            outcome=_encode_outcome(session, result),
            has_result=staged_result is not None,
        )
        return Reply(response, result.tensors)

    async def get_server(self, request: shard_pb2.GetServerRequest, call: Call) -> Reply:
        await (server_set := self._registry.server_set).store_identity()
        return Reply(shard_pb2.GetServerResponse(server_id=server_set.server_id, server_ids=server_set.server_ids))

    async def update_server(self, request: shard_pb2.UpdateServerRequest, call: Call) -> Reply:
        await self._registry.server_set.update(request.server_ids, replace=request.replace)
        return Reply(shard_pb2.UpdateServerResponse())

    async def share(self, request: pb.ShareRequest, call: StreamCall) -> Reply:
        return Reply(pb.ShareResponse(ticket=call.stream.replace_shared_memory(request.size)))

    async def join_session(self, request: pb.JoinSessionRequest, call: Call) -> Reply:
        await call.receive()
        self._limits.check_name(request.checkpoint_id)
        worker = self._decode_worker(request, required=True)
        info = await (await self._acquire_session(request, call)).join(
            _decode_guard(request), worker, request.checkpoint_id
        )
        return Reply(pb.JoinSessionResponse(session=codec.encode_info(info)))

    async def leave_session(self, request: pb.LeaveSessionRequest, call: Call) -> Reply:
        await call.receive()
        await (await self._acquire_session(request, call)).leave(
            _decode_guard(request), self._decode_worker(request, required=True)
        )
        return Reply(pb.LeaveSessionResponse())
