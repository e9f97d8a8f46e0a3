"""A session's state in memory. A change is prepared as a record, and takes effect in `apply`.

This module does no I/O and takes no lock. Its callers hold the session's lock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from optstep import validation
from optstep.aggregation import Elastic
from optstep.errors import Conflict, InvalidArgument, quote
from optstep.files import archive
from optstep.settings import CONFIGURABLE_SETTINGS, Group, Settings, StepSummary
from optstep.tensors.layout import GRADIENT, PARAMETER, STEP, Array, Key, Layout, PackedTensors
from optstep_server.engine.contributions import ANONYMOUS_CONTRIBUTION, Contribution
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.gradient_accumulator import GradientAccumulator, get_accumulator_schema
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import JournaledCoefficients, StepOptions
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.sessions.aggregation.traits import changes_rounds, get_aggregation_traits
from optstep_server.sessions.deduplication import DeduplicationTable
from optstep_server.sessions.epochs import Epochs
from optstep_server.sessions.export_limits import check_exportable
from optstep_server.sessions.history import Assignment, History, find_unchanged_tensors, get_highest_step_count
from optstep_server.sessions.membership import Membership, Worker
from optstep_server.sessions.records import (
    ConfigureRecord,
    DiscardRoundRecord,
    EpochRecord,
    JoinRecord,
    LeaveRecord,
    PushRecord,
    Record,
    RegroupRecord,
    TtlRecord,
    UpdateRecord,
)
from optstep_server.sessions.shard_records import (
    DecisionRecord,
    Head,
    PrepareRecord,
    RealignRecord,
    ShardRecord,
    ShardState,
    build_format_1_head,
)

MAX_STEP_COUNT = 2**53
# The memory of the Python objects of a session, and of each of its tensors.
_SESSION_OVERHEAD_BYTES, _TENSOR_OVERHEAD_BYTES = 16_384, 1024


def estimate_memory_bytes(schema: Schema, settings: Settings) -> int:
    """Return an upper bound on the memory that a session uses."""
    has_rounds = get_aggregation_traits(settings).has_rounds
    accumulator_bytes = get_accumulator_schema(schema).buffer_bytes if has_rounds else 0
    return (
        2 * schema.buffer_bytes
        + 3 * accumulator_bytes
        + _SESSION_OVERHEAD_BYTES
        + _TENSOR_OVERHEAD_BYTES * len(schema.tensors)
        + len(settings.structure)
        + len(settings.model_spec)
    )


def decode_summary(values: Sequence[Any] | None) -> StepSummary | None:
    """Return the summary that a record or a snapshot stores as a JSON array."""
    if values is None:
        return None
    summary = StepSummary(*values)
    return summary._replace(contributors=tuple(summary.contributors))


@dataclass
class SessionState:
    session_id: str
    incarnation: str
    settings: Settings
    store: TensorStore
    velocity_only: bool = False
    created_by: str = ""  # The step ID of the call that created the session.
    version: int = 0
    deduplication_table: DeduplicationTable = field(default_factory=DeduplicationTable)
    last_step: StepSummary | None = None
    settings_revision: int = 0

    def __post_init__(self) -> None:
        self.traits = get_aggregation_traits(self.settings)
        self.membership = Membership(self.traits.slot_count)
        self.accumulator = GradientAccumulator(self.store.schema) if self.traits.has_rounds else None
        self.history = History.create(self.store, self.version)
        self.epochs = Epochs(self.incarnation)
        self.shard = ShardState(Head()) if self.settings.shard else None

    def check_step_counts(self, plan: ExecutionPlan) -> None:
        """Raise if the step would take a step count above `MAX_STEP_COUNT`, which an import rejects."""
        counts = self.store.steps
        if max(self.history.steps, counts.item(counts.argmax())) < MAX_STEP_COUNT:
            return
        for entry in plan.layout.filter_by_role(GRADIENT):
            if max(self.history.steps, counts.item(plan.schema.tensors[entry.name].schema_index)) >= MAX_STEP_COUNT:
                raise InvalidArgument(
                    f"the step count of {quote(entry.name)}, or the session's steps, would exceed {MAX_STEP_COUNT}; "
                    "assign a lower count"
                )

    def prepare_update(
        self,
        update: PendingUpdate,
        step_digests: Sequence[bytes],
        *,
        closes_round: bool = False,
        assignment: Assignment | None = None,
        summary: StepSummary | None = None,
    ) -> UpdateRecord:
        """Finish computing a step or an assignment into the back buffer."""
        update.finish()
        unchanged_indices = find_unchanged_tensors(self.store, update.request) if assignment else []
        return UpdateRecord(update, step_digests, closes_round, assignment, unchanged_indices, summary)

    def prepare_step(self, update: PendingUpdate, step_digest: bytes, contribution: Contribution) -> UpdateRecord:
        """Finish computing the step of one push into the back buffer."""
        summary = contribution.summarize(self.version + 1, update.finish().get_gradient_norm())
        return UpdateRecord(update, [step_digest], False, None, [], summary)

    def prepare_round_step(self, update: PendingUpdate, step_digests: Sequence[bytes]) -> UpdateRecord:
        """Finish computing the step of the open round into the back buffer."""
        assert self.accumulator
        gradient_norm = update.finish().get_gradient_norm()
        summary = self.accumulator.contributions.summarize(self.version + 1, gradient_norm, self.accumulator.pushes)
        return UpdateRecord(update, step_digests, True, None, [], summary)

    def prepare_push(
        self,
        request: PackedTensors,
        weight: float,
        scale: float,
        step_options: StepOptions,
        step_digest: bytes,
        contribution: Contribution,
    ) -> PushRecord:
        """Compute the accumulator's sums with this push added."""
        assert self.accumulator
        commit_to_accumulator = self.accumulator.prepare(request, weight, scale, step_options, contribution)
        return PushRecord(request, weight, scale, step_options, step_digest, contribution, commit_to_accumulator)

    def prepare_configuration(self, changes: Mapping[str, Any], step_digest: bytes) -> ConfigureRecord:
        """Validate new values for fields of `settings`."""
        settings = replace(self.settings, **changes)
        traits, accumulator = get_aggregation_traits(settings), self.accumulator
        if self.velocity_only and replace(settings, ttl=self.settings.ttl) != self.settings:
            raise InvalidArgument("of the settings of a session that only keeps velocity, only ttl can change")
        if accumulator and accumulator.pushes and self.traits.stores_open_round and not traits.stores_open_round:
            raise Conflict(
                f"aggregation cannot change from Buffered while the buffer holds {accumulator.pushes:,} acknowledged "
                "pushes; fill it first",
                "ROUND_OPEN",
            )
        accumulator = (accumulator or GradientAccumulator(self.store.schema)) if traits.has_rounds else None
        return ConfigureRecord(settings, step_digest, accumulator)

    def prepare_join(self, worker: Worker) -> JoinRecord:
        self.membership.check_size(worker)
        return JoinRecord(worker)

    def prepare_leave(self, worker: Worker) -> LeaveRecord:
        self.membership.check_size(worker)
        return LeaveRecord(worker)

    def prepare_replay(
        self, metadata: Mapping[str, Any], payload: PackedTensors
    ) -> Record | ShardRecord | DiscardRoundRecord:
        """Decode a record from the journal, and compute it again with the coefficients that it stores."""
        match metadata["kind"]:
            case "change":
                coefficients = JournaledCoefficients({(group, step): row for group, step, *row in metadata["rows"]})
                plan = ExecutionPlan.get_or_create(self.store.schema, payload.layout)
                return self.prepare_update(
                    PendingUpdate(self.store, plan, payload, coefficients),
                    [bytes.fromhex(digest) for digest in metadata["marks"]],
                    closes_round=metadata["closes"],
                    assignment=Assignment(**metadata["assignment"]) if "assignment" in metadata else None,
                    summary=decode_summary(metadata.get("summary")),
                )
            case "push":
                step_options, step_digest = StepOptions.from_json(metadata), bytes.fromhex(metadata["mark"])
                contribution = Contribution(*metadata.get("contribution", ANONYMOUS_CONTRIBUTION))
                factors = metadata["weight"], metadata["scale"]
                return self.prepare_push(payload, *factors, step_options, step_digest, contribution)
            case "configure":
                settings = Settings.from_json(metadata["settings"])
                changes = {name: getattr(settings, name) for name in CONFIGURABLE_SETTINGS}
                return self.prepare_configuration(changes, bytes.fromhex(metadata["mark"]))
            case "regroup":
                settings, assignment = Settings.from_json(metadata["settings"]), Assignment(**metadata["assignment"])
                return self.prepare_regrouping(settings, payload, bytes.fromhex(metadata["mark"]), assignment)
            case "ttl":
                return TtlRecord(metadata["ttl"])
            case "epoch":
                return EpochRecord(metadata["id"])
            case "prepare":
                change = self.prepare_replay(metadata["change"], payload)
                assert isinstance(change, UpdateRecord | PushRecord | RegroupRecord | ConfigureRecord)
                return PrepareRecord(metadata["id"], metadata["term"], change, tuple(metadata["roles"]))
            case "decision":
                return DecisionRecord(Head(**metadata["head"]))
            case "realign":
                return RealignRecord(Head(**metadata["head"]), metadata["version"], metadata["steps"])
            case "drop":
                return DiscardRoundRecord()
            case "join":
                return JoinRecord(Worker(*metadata["worker"]))
            case "leave":
                return LeaveRecord(Worker(*metadata["worker"]))
            case kind:
                raise ValueError(f"its journal has a record of the unknown kind {kind}")

    def apply(self, record: Record | ShardRecord | DiscardRoundRecord) -> None:
        """Commit a prepared record in memory. Live changes and journal replay both end here."""
        match record:
            case UpdateRecord():
                self._apply_update(record)
            case PushRecord():
                record.commit_to_accumulator()
                self.deduplication_table.record([record.step_digest], self.version + 1)
            case JoinRecord():
                self.membership.join(record.worker)
            case LeaveRecord():
                self.membership.leave(record.worker)
            case RegroupRecord():
                vars(self).update(vars(record.new_state))
            case ConfigureRecord():
                self._apply_configuration(record)
            case TtlRecord():
                self.settings = replace(self.settings, ttl=record.ttl)
            case EpochRecord():
                self.epochs.begin_epoch(self.version + 1, record.epoch_id)
            case PrepareRecord() | DecisionRecord() | RealignRecord():
                self._apply_shard_record(record)
            case DiscardRoundRecord():
                assert self.accumulator
                self.accumulator.clear()

    def _apply_update(self, record: UpdateRecord) -> None:
        update, step_digests, closes_round, assignment, unchanged_indices, summary = record
        update.commit()
        self.version += 1
        self.last_step = summary or self.last_step
        if self.shard and not self.shard.head.transaction_id:  # This replays a format 1 journal.
            self.shard.head = build_format_1_head(self.version)
        self.deduplication_table.record(step_digests, self.version)
        if assignment:
            self.history.record_assignment(self.store, update.plan, self.version, assignment, unchanged_indices)
        else:
            self.history.record_step(self.store, update.plan, self.version)
        if self.accumulator and (closes_round or (assignment and assignment.discards_all_pushes)):
            self.accumulator.clear()
        elif self.accumulator and assignment and not assignment.keep_pushes:
            self.accumulator.discard(update.plan.written_indices, assignment.clears_round)

    def _apply_configuration(self, record: ConfigureRecord) -> None:
        previous_settings, previous_traits = self.settings, self.traits
        self.settings, self.accumulator = record.settings, record.accumulator
        self.traits = get_aggregation_traits(self.settings)
        self.settings_revision += 1
        self.deduplication_table.record([record.step_digest], self.version + 1)
        if isinstance(self.settings.aggregation, Elastic) and not isinstance(previous_settings.aggregation, Elastic):
            self.membership.remove_inactive_members()
        self.membership.set_slot_count(self.traits.slot_count)
        if not self.accumulator or not changes_rounds(previous_settings, self.settings):
            return
        if not previous_traits.stores_open_round:
            self.accumulator.clear()
        elif (options := self.accumulator.step_options) and options.clip_norm == previous_settings.clip_norm:
            # Later pushes have the new `clip_norm`, and must agree with the buffer's.
            self.accumulator.step_options = options._replace(clip_norm=self.settings.clip_norm)

    def _apply_shard_record(self, record: ShardRecord) -> None:
        shard = self.shard
        assert shard
        if isinstance(record, PrepareRecord):
            shard.head, shard.prepared = shard.head._replace(term=record.term), record
            return
        prepared, shard.head, shard.prepared = shard.prepared, record.head, None
        if isinstance(record, RealignRecord):
            # A shard that has lost changes has lost their step IDs too.
            self.version = self.deduplication_table.max_evicted_version = record.version
            self.history.record_realignment(record.version, record.steps)
            if self.accumulator:
                self.accumulator.clear()
        elif prepared and prepared.change and prepared.is_committed_at(record.head):
            change, previous_steps = prepared.change, self.history.steps
            self.apply(change)
            # The session's `steps` is the highest of any shard, and depends on the tensors that other shards received.
            if isinstance(change, PushRecord | ConfigureRecord):
                return
            if change.assignment is None:
                self.history.steps = previous_steps + (GRADIENT in prepared.roles)
            elif change.assignment.steps is None and STEP in prepared.roles:
                self.history.steps = get_highest_step_count(self.store)

    def get_stored_round(self) -> tuple[str, dict[Key, Array]]:
        """Return the metadata and sums of the pushes that are acknowledged but not yet in a step."""
        if self.accumulator and self.traits.stores_open_round:
            return self.accumulator.record(), dict(self.accumulator.arrays())
        return "", {}

    def get_regrouped_schema(self, layout: Layout, groups: Sequence[Group]) -> Schema:
        """Return the schema with `groups`, and with the parameters of `layout` that the session lacks."""
        schema = self.store.schema
        added_entries = [entry for entry in layout.filter_by_role(PARAMETER) if entry.name not in schema.tensors]
        return Schema.get_or_create([*schema.parameters, *added_entries], groups)

    def prepare_regrouping(
        self, settings: Settings, request: PackedTensors, step_digest: bytes, assignment: Assignment
    ) -> RegroupRecord:
        """Compute a copy of the state at the next version that has `settings`, with `request` assigned."""
        schema = self.get_regrouped_schema(request.layout, settings.groups)
        archive.check_reserved_names(schema.tensors)
        check_exportable(schema, settings)
        store = TensorStore(schema)
        store.copy_from(self.store)
        PendingUpdate(store, plan := ExecutionPlan.get_or_create(schema, request.layout), request).finish().commit()
        # A tensor that had no rule may hold NaN or infinity, which one with a rule must not.
        for previous in self.store.schema.tensor_list:
            if previous.rule is None and (tensor := schema.tensors[previous.name]).rule is not None:
                validation.check_finite(tensor.get_spec(PARAMETER), store.get_slot(tensor, 0))
        table = DeduplicationTable()
        table.restore(self.deduplication_table.dump())
        table.max_evicted_version = self.deduplication_table.max_evicted_version
        table.record([step_digest], self.version + 1)
        state = replace(self, settings=settings, store=store, version=self.version + 1, deduplication_table=table)
        state.membership, state.epochs, state.shard = self.membership, self.epochs, self.shard
        state.history = self.history.copy_with_tensor_count(len(schema.tensors))
        unchanged_indices = find_unchanged_tensors(self.store, request)
        state.history.record_assignment(store, plan, state.version, assignment, unchanged_indices)
        return RegroupRecord(state, request, step_digest, assignment)
