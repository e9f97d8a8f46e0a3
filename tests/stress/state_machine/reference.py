"""The documented behavior of a session, in float64 NumPy. It shares no logic with the client or the server."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optstep
from tests.stress.state_machine.quantization import ErrorFeedback, References
from tests.support.oracle import DEFAULT_LR, RULES, ReferenceTensor

# The name of each session's integer tensor, which is stored and not optimized.
COUNTER = "counter"
PENDING, COUNTED, SUPERSEDED = "pending", "counted", "superseded"
# The largest error of one step, relative to 1 + |expected|.
FLOAT32_TOLERANCE, FLOAT64_TOLERANCE = 3e-5, 1e-10


def round_for_wire(array, wire_format):
    return (
        array.astype(bfloat16).astype(np.float32) if (wire_format, array.dtype) == ("bfloat16", np.float32) else array
    )


def compute_norm(arrays):
    return np.sqrt(sum(np.sum(array**2) for array in arrays))


def compute_clip_factor(norm, max_norm):
    return min(1, max_norm / (norm + 1e-6)) if max_norm else 1


@dataclass
class Push:
    """The arguments of one step call. `ReferenceSession` sets `status` to one of the above, or to an error reason."""

    gradients: dict
    base_version: int
    reply_specs: dict  # The shape and dtype of each tensor of the reply.
    stored: dict = field(default_factory=dict)
    weight: float = 1
    lr: float | None = None
    clip_norm: float | None = None
    upload: str | None = None
    download: str | None = None
    follow_round: bool = False
    expected_version: int | None = None
    metrics: dict = field(default_factory=dict)
    worker: str = ""
    status: str = PENDING
    # The tensors that are quantized in each direction, and the decoded values and rounding errors of the uploads.
    quantized_uploads: list = field(default_factory=list)
    quantized_downloads: list = field(default_factory=list)
    shard_starts: list = field(default_factory=list)  # The rows of a quantized tensor at which later shards begin.
    sent: dict = field(default_factory=dict)
    residuals: dict = field(default_factory=dict)
    error_feedback: ErrorFeedback | None = None


@dataclass
class Contribution:
    """A push in the open round, less the tensors that have been assigned since."""

    push: Push
    gradients: dict
    stored: dict
    weight: float
    scale: float
    is_clipped: bool = False


class TypedTensor(ReferenceTensor):
    """A tensor of any floating-point dtype. For half precision, `weights` are the master weights."""

    def __init__(self, kind, weights, dtype):
        super().__init__(kind, weights)
        self.dtype, self.tolerance = np.dtype(dtype), FLOAT32_TOLERANCE

    def get_parameter(self):
        return self.weights.astype(self.dtype)

    def assign(self, values):
        """A master weight stays if it rounds to the assigned value."""
        self.weights = np.where(self.get_parameter() == values, self.weights, values.astype(np.float64))

    def verify(self, name, params, state):
        """Compare with a checkpoint, and then adopt its values, so that rounding errors do not accumulate.

        A tensor gets a tolerance only if it was created or stepped since the last call.
        """
        assert (params[name].dtype, state["step"][name]) == (self.dtype, self.steps), name
        actual = {slot: state[slot][name] for slot in self.state}
        actual["weights"] = state["master"][name] if self.dtype.itemsize == 2 else params[name]
        for slot, expected in (self.state | {"weights": self.weights}).items():
            if not np.array_equal(actual[slot], expected):
                error = np.max(np.abs(actual[slot] - expected) / (1 + np.abs(expected)))
                assert error <= self.tolerance, (name, self.kind, self.dtype, slot, error)
                expected[...] = actual[slot]
        assert params[name].tobytes() == self.get_parameter().tobytes(), name
        self.tolerance = 0


class ReferenceSession:
    def __init__(self, tensors, aggregation, clip_norm, ttl, clip_push_norm):
        self.tensors, self.aggregation, self.clip_norm, self.ttl = tensors, aggregation, clip_norm, ttl
        self.stored = {COUNTER: np.zeros(2, np.int64)}
        self.clip_push_norm, self.last_step, self.members = clip_push_norm, None, set()
        self.version = self.steps = 0
        self.round, self.round_options = [], None
        self.references = References()
        self.assigned_versions = {}  # The version at which an assignment last replaced each tensor.

    def get_parameters(self):
        return self.stored | {name: tensor.get_parameter() for name, tensor in self.tensors.items()}

    def get_groups(self):
        optimized = [optstep.Group([name], RULES[tensor.kind]) for name, tensor in self.tensors.items()]
        return [optstep.Group(list(self.stored), None), *optimized]

    def get_reply(self, push):
        reply = {}
        for name, gradient in push.gradients.items():
            rows = gradient.indices if isinstance(gradient, optstep.Rows) else ...
            reply[name] = round_for_wire(self.tensors[name].get_parameter()[rows], push.download)
        return reply

    def is_superseded(self, push):
        if isinstance(self.aggregation, optstep.Sync):
            return push.base_version < self.version
        if isinstance(self.aggregation, optstep.Elastic) and self.is_too_stale(push):
            return True
        return any(self.assigned_versions.get(name, 0) > push.base_version for name in push.gradients | push.stored)

    def is_too_stale(self, push):
        return self.version - push.base_version > getattr(self.aggregation, "max_staleness", np.inf)

    def get_options(self, push):
        return push.lr or DEFAULT_LR, push.clip_norm or self.clip_norm

    def apply_push(self, push):
        if self.is_superseded(push):
            push.status = SUPERSEDED
            self.members.add(push.worker)
        elif self.is_too_stale(push):
            push.status = "TOO_STALE"
        elif self.round and not push.follow_round and self.get_options(push) != self.round_options:
            push.status = "OPTIONS_DISAGREE"
        else:
            self._add_to_round(push)

    def _add_to_round(self, push):
        if not self.round:
            self.round_options = self.get_options(push)
        is_elastic = isinstance(self.aggregation, optstep.Elastic)
        exponent = 0.5 if is_elastic else getattr(self.aggregation, "staleness_exponent", 0)
        scale = (1 + self.version - push.base_version) ** -exponent
        gradients = {
            name: self._densify(name, each, push.upload) for name, each in (push.gradients | push.sent).items()
        }
        optimized = [values for name, (values, _) in gradients.items() if self.tensors[name].kind != "average"]
        factor = compute_clip_factor(compute_norm(optimized), self.clip_push_norm)
        self.members.add(push.worker)
        match self.aggregation:
            case optstep.Elastic():
                self.round.append(
                    Contribution(push, gradients, dict(push.stored), push.weight, scale * factor, factor < 1)
                )
                self._close_elastic_round_if_complete()
            case optstep.Sync(workers=size) | optstep.Buffered(size=size):
                self.round.append(
                    Contribution(push, gradients, dict(push.stored), push.weight, scale * factor, factor < 1)
                )
                if len(self.round) == (getattr(self.aggregation, "quorum", None) or size):
                    self._close_round()
                elif isinstance(self.aggregation, optstep.Buffered):
                    push.status = COUNTED
            case _:
                self.round.append(
                    Contribution(push, gradients, push.stored, weight=1, scale=factor, is_clipped=factor < 1)
                )
                self._close_round(scale_after_clipping=scale)

    def _close_elastic_round_if_complete(self):
        pushed_names = {each.push.worker for each in self.round}
        if len(pushed_names) >= self.aggregation.min_workers and self.members <= pushed_names:
            self._close_round()

    def leave(self, name):
        self.members.discard(name)
        if isinstance(self.aggregation, optstep.Elastic):
            self._close_elastic_round_if_complete()

    def configure(self, **changes):
        """The pushes that wait in a round are sent again. A buffer's `clip_norm` follows the session's."""
        previous_clip_norm, waiting_pushes = self.clip_norm, [each.push for each in self.round]
        vars(self).update(changes)
        if not self.has_buffered_pushes():
            self.round = []
            for push in waiting_pushes:
                self.apply_push(push)
        elif self.round_options[1] == previous_clip_norm:
            self.round_options = self.round_options[0], self.clip_norm

    def _record_last_step(self, gradient_norm):
        senders = [each for each in self.round if each.push.metrics]
        losses, weights = [each.push.metrics["loss"] for each in senders], [each.weight for each in senders]
        metrics = {"loss": np.average(losses, weights=weights)} if senders else {}
        contributors = tuple(sorted({each.push.worker for each in self.round}))
        self.last_step = optstep.StepSummary(self.version + 1, gradient_norm, contributors, len(self.round), metrics)

    def verify_last_step(self, actual):
        """With no aggregation, only some transports name their worker."""
        assert (actual is None) == (self.last_step is None)
        if expected := self.last_step:
            assert actual == expected._replace(
                gradient_norm=pytest.approx(expected.gradient_norm, rel=FLOAT32_TOLERANCE),
                contributors=expected.contributors if self.aggregation or actual.contributors else (),
                metrics=pytest.approx(expected.metrics, rel=FLOAT64_TOLERANCE),
            )

    def _densify(self, name, gradient, upload):
        """Return the gradient as a float64 array of the tensor's shape, and a mask of the rows that it has."""
        shape = self.tensors[name].weights.shape
        if not isinstance(gradient, optstep.Rows):
            return round_for_wire(gradient, upload).astype(np.float64), np.ones(shape[0], bool)
        values = np.zeros(shape)
        np.add.at(values, gradient.indices, round_for_wire(gradient.values, upload).astype(np.float64))
        return values, np.isin(np.arange(shape[0]), gradient.indices)

    def _close_round(self, scale_after_clipping=1):
        (lr, clip_norm), means = self.round_options, {}
        total_weight = sum(each.weight for each in self.round)
        for name, tensor in self.tensors.items():
            if not (senders := [each for each in self.round if name in each.gradients]):
                continue
            # The norm for clipping includes float32 gradients, so it has their precision.
            is_float64 = tensor.dtype == np.float64 and not (clip_norm or any(each.is_clipped for each in senders))
            tensor.tolerance = FLOAT64_TOLERANCE if is_float64 else FLOAT32_TOLERANCE
            values, masks = zip(*(each.gradients[name] for each in senders), strict=True)
            if tensor.kind == "average":
                tensor.step(np.average(values, 0, [each.weight for each in senders]))
            else:
                total = sum(each.weight * each.scale * value for each, value in zip(senders, values, strict=True))
                means[name] = total / total_weight, np.flatnonzero(np.any(masks, 0))
        self._record_last_step(gradient_norm := compute_norm(mean for mean, _ in means.values()))
        factor = scale_after_clipping * compute_clip_factor(gradient_norm, clip_norm)
        for name, (mean, rows) in means.items():
            gradient = factor * mean if len(rows) == len(mean) else optstep.Rows(rows, factor * mean[rows])
            self.tensors[name].step(gradient, lr)
        for each in self.round:
            self.stored |= each.stored
        self._end_round(COUNTED)
        self.version += 1
        self.steps += 1

    def _end_round(self, status):
        for each in self.round:
            if each.push.status == PENDING:
                each.push.status = status
        self.round = []

    def _record_assignment(self, names):
        self.version += 1
        self.assigned_versions |= dict.fromkeys(names, self.version)
        for each in self.round:
            for name in names:
                each.gradients.pop(name, None)
                each.stored.pop(name, None)
        has_barrier = isinstance(self.aggregation, optstep.Sync | optstep.Elastic)
        if has_barrier or not any(each.gradients or each.stored for each in self.round):
            self._end_round(SUPERSEDED)

    def assign(self, params, step_counts):
        for name, values in params.items():
            if name in self.stored:
                self.stored[name] = values
            else:
                self.tensors[name].assign(values)
        for name, count in step_counts.items():
            self.tensors[name].steps = count
        if step_counts:
            self.steps = max(each.steps for each in self.tensors.values() if each.kind != "average")
        self._record_assignment(list(params))

    def has_buffered_pushes(self):
        return isinstance(self.aggregation, optstep.Buffered) and bool(self.round)

    def set_rule(self, name, kind):
        if (tensor := self.tensors[name]).kind != kind:
            self.tensors[name] = TypedTensor(kind, tensor.weights, tensor.dtype)
        self._record_assignment([])

    def add_tensor(self, name, tensor):
        self.tensors[name] = tensor
        self._record_assignment([name])

    def export(self):
        """Return the session that an import of this one's export would create."""
        exported = ReferenceSession(
            copy.deepcopy(self.tensors), self.aggregation, self.clip_norm, self.ttl, self.clip_push_norm
        )
        exported.stored, exported.steps = dict(self.stored), self.steps
        if self.has_buffered_pushes():
            exported.round, exported.round_options = copy.deepcopy(self.round), self.round_options
        return exported

    def export_weights(self):
        """Return the result of restoring a weights-only export: no state, master weights or step counts remain."""
        tensors = {
            name: TypedTensor(each.kind, each.get_parameter(), each.dtype) for name, each in self.tensors.items()
        }
        exported = ReferenceSession(tensors, self.aggregation, self.clip_norm, self.ttl, self.clip_push_norm)
        exported.stored = dict(self.stored)
        return exported

    def restore(self, exported):
        self.tensors, self.stored, self.steps = copy.deepcopy(exported.tensors), dict(exported.stored), exported.steps
        self._record_assignment([*self.tensors, *self.stored])

    def verify(self, params, state):
        assert list(params) == [*self.stored, *self.tensors]
        for name, values in self.stored.items():
            np.testing.assert_array_equal(params[name], values, strict=True)
        for name, tensor in self.tensors.items():
            tensor.verify(name, params, state)
