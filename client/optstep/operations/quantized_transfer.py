"""Steps with `upload` or `download` set to "int8" or "int4"."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from optstep.aggregation import Async, Buffered, Elastic, Sync
from optstep.errors import Error
from optstep.operations.error_feedback import CorrectedPush, ErrorFeedback
from optstep.protocol.quantization import BLOCK_DTYPE, QUANTIZABLE_DTYPES, Quantizer
from optstep.rpc.call import Call, ConnectionState, Operation, run_blocking
from optstep.rules import Average
from optstep.settings import SessionInfo
from optstep.tensors.batch import Batch
from optstep.tensors.layout import FLOAT16, FLOAT32, FLOATS, GRADIENT, ROWS, Array, Layout, TensorSpec
from optstep.v1 import optimizer_pb2 as pb

# Smaller tensors, such as biases and normalization weights, are sensitive to rounding and add few bytes.
MIN_QUANTIZED_ELEMENTS = 4096


class _Reference(NamedTuple):
    """The client's copy of a server's reference for one tensor, or for a shard's rows of it. It is never modified."""

    id: int
    values: Array


type _References = dict[tuple[ConnectionState, str], _Reference]


class QuantizationState:
    """What a handle keeps between quantized steps: the residuals of uploads, and the references of downloads."""

    def __init__(self, info: SessionInfo, worker: str) -> None:
        self.error_feedback = ErrorFeedback(info.assigned_version)
        self.references: _References = {}
        self._worker = worker
        self._cached_specs: tuple[SessionInfo | None, dict[str, TensorSpec]] = None, {}

    def _get_quantizable_specs(self, info: SessionInfo) -> dict[str, TensorSpec]:
        if self._cached_specs[0] is not info:
            groups = [names or () for names, rule in info.settings.groups if not isinstance(rule, Average | None)]
            optimized_names = set[str]().union(*groups)
            specs = {
                spec.name: spec
                for spec in info.parameters
                if spec.name in optimized_names
                and spec.dtype in QUANTIZABLE_DTYPES
                and math.prod(spec.shape) >= MIN_QUANTIZED_ELEMENTS
            }
            self._cached_specs = info, specs
        return self._cached_specs[1]

    def prepare_step(
        self, call: Call, info: SessionInfo, upload: Quantizer | None, download: Quantizer | None
    ) -> QuantizedStep:
        """Select the tensors of the step `call` that are quantized in each direction."""
        specs, layout = self._get_quantizable_specs(info), call.batch.layout
        dense = [spec for spec in layout.filter_by_role(GRADIENT) if (ROWS, spec.name) not in layout.index]
        # An invalid gradient is sent as it is, so that the server's error describes it.
        uploaded_names = [
            spec.name
            for spec in dense
            if upload and spec.name in specs and spec.shape == specs[spec.name].shape and spec.dtype in FLOATS
        ]
        returned_names = [*(spec.name for spec in dense), *call.request.fetch] if download else []
        downloaded = {name: specs[name] for name in returned_names if name in specs}
        reply_options = pb.QuantizedReply()
        match info.settings.aggregation:
            case Async() | Buffered():  # These workers read different versions, so they cannot share a reference.
                reply_options.reference_name = self._worker
            case Elastic(grace=int() | float()) | Sync(quorum=int()):  # A round can close without a slow worker.
                reply_options.fallback_reference_name = self._worker
        clip_norm = call.request.clip_norm if call.request.HasField("clip_norm") else info.settings.clip_norm
        max_norm = min(clip_norm or math.inf, info.settings.clip_push_norm or math.inf)
        return QuantizedStep(self, call, upload, uploaded_names, max_norm, download, downloaded, reply_options)


class QuantizedStep:
    """Runs one step `call`, and is its `Transcoder`. On shards, it encodes and decodes each shard's rows separately."""

    def __init__(
        self,
        state: QuantizationState,
        call: Call,
        upload: Quantizer | None,
        uploaded_names: Collection[str],
        max_norm: float,
        download: Quantizer | None,
        downloaded_specs: Mapping[str, TensorSpec],
        reply_options: pb.QuantizedReply,
    ) -> None:
        self._state, self._call, self._batch = state, call, call.batch
        self._upload, self._uploaded_names, self._max_norm = upload, uploaded_names, max_norm
        self._download, self._downloaded_specs, self._reply_options = download, downloaded_specs, reply_options
        self.decodes_reply = bool(downloaded_specs)
        self._push: CorrectedPush | None = None
        # A retry must resend the same bytes, since the residuals describe those.
        self._encoded_batches: dict[ConnectionState, Batch] = {}
        # The references that the request to each server has named. A concurrent step can replace those in `state`.
        self._named_references: _References = {}
        # The data plane would pass `deliver` the reply before it is decoded.
        self._deliver, call.deliver = call.deliver, None

    def run[T](self, finish: Callable[[Call], T]) -> Operation[T]:
        """Run the call, and return `finish(call)`. The residuals are taken only now, after any earlier `submit`."""
        call = self._call
        if self._push is None:
            self._encoded_batches.clear()
            error_feedback = self._state.error_feedback
            begin_push = partial(error_feedback.begin_push, self._batch, self._uploaded_names, self._max_norm)
            self._push = yield from run_blocking(begin_push)
            call.batch = self._push.batch
        call.transcoder = self
        try:
            yield from call.run(lambda _: None)
        except Error as error:
            if not error.may_have_applied:
                self._push.settle(was_counted=False)
                self._push = None
            error.resend = partial(self.run, finish)
            raise
        finally:
            call.transcoder = None  # With no reference cycle, the buffers are freed at once.
        is_abstention = call.request.HasField("weight") and not call.request.weight
        self._push.settle(was_counted=not (call.response.outcome.missed or is_abstention))
        if self._deliver:
            yield from run_blocking(partial(self._deliver, call.reply, None))
        return finish(call)

    def encode_request(self, call: Call) -> None:
        """Quantize the gradients of `call`, which goes to one server, and name the references for its reply."""
        request = call.request
        if isinstance(request, pb.StepRequest) and self._upload and self._uploaded_names and call.batch.arrays:
            if call.link not in self._encoded_batches:
                self._encoded_batches[call.link] = self._encode_gradients(self._upload, call.batch)
            call.batch, request.gradient_quantization = self._encoded_batches[call.link], self._upload.code
        if isinstance(request, pb.StepRequest | pb.PullRequest) and not request.omit_parameters:
            self._name_references(call)

    def _encode_gradients(self, quantizer: Quantizer, batch: Batch) -> Batch:
        specs, arrays = list(batch.layout.entries), list(batch.arrays)
        assert self._push
        for name in self._push.quantized_names:
            if (index := batch.layout.index.get((GRADIENT, name))) is not None:
                arrays[index] = quantizer.encode(arrays[index])
                specs[index] = TensorSpec(GRADIENT, name, BLOCK_DTYPE, arrays[index].shape)
        return Batch(Layout.from_specs(specs), arrays, batch.needs_conversion)

    def _name_references(self, call: Call) -> None:
        if not (self._download and self._downloaded_specs):
            return
        download = call.request.quantized_reply
        download.MergeFrom(self._reply_options)
        download.quantization = self._download.code
        for name in self._downloaded_specs:
            if reference := self._state.references.get((call.link, name)):
                self._named_references[call.link, name] = reference
            download.reference_ids[name] = reference.id if reference else 0

    def decode_reply(self, call: Call) -> None:
        """Update the references from the reply of one server, and replace that reply with their values."""
        if not isinstance(call.response, pb.StepResponse | pb.PullResponse) or not call.response.reference_ids:
            return
        specs, arrays = list(call.reply.layout.entries), call.reply.views()
        for index, spec in enumerate(specs):
            if reference_id := call.response.reference_ids.get(spec.name):
                values = self._decode_reference(call.link, spec, arrays[index])
                self._state.references[call.link, spec.name] = _Reference(reference_id, values)
                dtype = self._downloaded_specs[spec.name].dtype
                specs[index] = spec._replace(dtype=dtype, shape=values.shape)
                limit = np.finfo(FLOAT16).max  # Rounding can take a reference past it.
                arrays[index] = values.clip(-limit, limit) if dtype == FLOAT16 else values
        call.reply = call.link.buffer_pool.copy(Layout.from_specs(specs), arrays)

    def _decode_reference(self, link: ConnectionState, spec: TensorSpec, array: Array) -> Array:
        if spec.dtype != BLOCK_DTYPE:
            return array.copy()
        assert self._download
        base = self._named_references[link, spec.name].values
        self._download.decode(array, values := np.empty(base.shape, FLOAT32), base)
        return values
