"""One tensor of a model, and whether it still has the values that were last exchanged with the session.

Edits are detected by content, because an edit through `.data` leaves no other trace.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import PARAMETER, Array, TensorSpec
from optstep.tensors.parallel_copy import are_bitwise_equal, compute_digest
from optstep.tensors.types import Rows
from optstep.torch.tensor_conversion import has_dense_form, is_lazy_view, to_array, to_tensor


class TrackedTensor:
    """The tensor at `container[key]`, which is looked up at each use because modules replace their buffers.

    Attributes:
        spec: Its name, dtype and shape in the session.
        baseline_digest: The digest of the values that were last exchanged with the session.
        baseline: A copy of those values, if one is kept. It then replaces the digest.
        keeps_baseline: Whether `record_baseline` makes that copy.
        in_state_dict: False if the model's `state_dict` does not have the tensor now.
        moved_key: Its `state_dict` key, if pruning or wrapping has changed that since it got its name.
    """

    def __init__(self, name: str, container: Mapping[str, Any], key: str) -> None:
        self.name = name
        self.bind(container, key)
        self.baseline_digest: int | None = None
        self.baseline: Array | None = None
        self.keeps_baseline = False
        self.in_state_dict = True
        self.moved_key: str | None = None
        tensor = self._tensor
        try:
            if torch.nn.parameter.is_lazy(tensor):
                raise TypeError("it has no values yet; run the model once first")
            if not has_dense_form(tensor):
                raise TypeError("it is not a plain dense tensor, so it must stay outside the optimizer")
            empty = to_array(tensor.detach().as_strided((0,), (1,)).clone())
        except (TypeError, RuntimeError) as error:
            raise InvalidArgument(f"{quote(name)} cannot be kept in a session: {error}", "BAD_DTYPE") from None
        self._signature = tensor.dtype, tensor.shape
        self.spec = TensorSpec(PARAMETER, name, empty.dtype, (*tensor.shape, *empty.shape[1:]))

    def bind(self, container: Mapping[str, Any], key: str) -> None:
        self._container, self._key = container, key
        self._tensor: torch.Tensor = container[key]
        self._view_key: object = None
        self._view: Array | None = None

    @property
    def tensor(self) -> torch.Tensor:
        """The current tensor, or the last one if its key has been removed."""
        if (tensor := self._container.get(self._key)) is not None:
            self._tensor = tensor
        return self._tensor

    @property
    def has_baseline(self) -> bool:
        return self.baseline is not None or self.baseline_digest is not None

    def check_signature(self) -> None:
        """Raise if the tensor's dtype or shape has changed."""
        tensor = self.tensor
        if (signature := (tensor.dtype, tensor.shape)) != self._signature:
            before, after = (f"{dtype} {tuple(shape)}" for dtype, shape in (self._signature, signature))
            raise InvalidArgument(
                f"{quote(self.name)} has changed from {before} to {after}, but a session's tensors cannot. Convert the "
                "model, or run it once, before wrapping it; register a cache with persistent=False",
                "SHAPE_MISMATCH" if tensor.dtype == self._signature[0] else "BAD_DTYPE",
            )

    def _detach(self) -> torch.Tensor:
        self.check_signature()
        return self.tensor.detach()

    def get_memory(self) -> Array | None:
        """Return the tensor's own memory, if that is on the host, is row-major and holds its values."""
        tensor = self.tensor
        if not tensor.is_contiguous() or is_lazy_view(tensor):
            return None
        if (view_key := (tensor.data_ptr(), tensor.dtype, tensor.shape)) != self._view_key:
            self._view_key, self._view = view_key, to_array(self._detach()) if tensor.is_cpu else None
        return self._view

    def read(self) -> Array:
        """Return the tensor's values, row-major. The array may be its memory."""
        memory = self.get_memory()
        return np.asarray(to_array(self._detach()), order="C") if memory is None else memory

    def write(self, values: Array) -> None:
        if (memory := self.get_memory()) is None:
            self.tensor.data.copy_(to_tensor(values, self.tensor))
        elif memory is not values:
            memory[...] = values  # A torch copy would leave threads spinning, on cores that a local server needs.

    def record_baseline(self, values: Array, values_digest: int | None = None) -> None:
        """Record that the session has these values."""
        if self.baseline is not None:
            self.baseline[...] = values
        elif self.keeps_baseline:
            self.baseline = values.copy()
        else:
            self.baseline_digest = compute_digest(values) if values_digest is None else values_digest

    def is_modified(self) -> bool:
        if self.baseline is not None:
            return not are_bitwise_equal(self.read(), self.baseline)
        return compute_digest(self.read()) != self.baseline_digest

    def load(self, values: Array | Rows, values_digest: int | None = None) -> None:
        """Write the session's values into the tensor, and record them as its baseline."""
        if isinstance(values, Rows):
            data = self.tensor.data
            data[torch.from_numpy(values.indices).to(data.device)] = to_tensor(values.values, data).to(data.device)
            self._record_rows(values)
        else:
            self.write(values)
            self.record_baseline(values, values_digest)

    def _record_rows(self, rows: Rows) -> None:
        self.record_baseline(self.read())


class TrackedBuffer(TrackedTensor):
    """A buffer. It is read by copying, because torch cannot resize a tensor whose memory NumPy has seen."""

    def get_memory(self) -> None:
        return None

    def _detach(self) -> torch.Tensor:
        return super()._detach().clone()


class TrackedTable(TrackedTensor):
    """A sparse embedding. It keeps a baseline copy, so that a step compares only the rows that it uses."""

    baseline: Array
    _baseline_counter = -1  # Torch's count of in-place changes, when the whole table last matched the baseline.

    def record_baseline(self, values: Array, values_digest: int | None = None) -> None:
        self.baseline, self._baseline_counter = values.copy(), self.tensor._version

    def bind(self, container: Mapping[str, Any], key: str) -> None:
        super().bind(container, key)
        self._baseline_counter = -1

    def is_modified_for_step(self, gradient: Array | Rows | None) -> bool:
        """Return whether torch has counted an edit, or there is one in the rows that this gradient will overwrite."""
        data = self.tensor.data
        if self.tensor._version != self._baseline_counter or isinstance(gradient, np.ndarray):
            self._baseline_counter = -1 if (is_modified := self.is_modified()) else self.tensor._version
            return is_modified
        if gradient is None:
            return False
        rows = data[torch.from_numpy(gradient.indices).to(data.device)]
        return not are_bitwise_equal(to_array(rows), self.baseline[gradient.indices])

    def _record_rows(self, rows: Rows) -> None:
        self.baseline[rows.indices], self._baseline_counter = rows.values, self.tensor._version
