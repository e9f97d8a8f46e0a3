"""A model's tensors under their session names."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from optstep.errors import InvalidArgument
from optstep.model_spec import ModelSpec
from optstep.operations.results import ChecksummedArrays
from optstep.tensors.layout import Array
from optstep.tensors.parallel_copy import are_bitwise_equal, compute_digests
from optstep.tensors.types import Rows
from optstep.torch.model_scan import ModelScan, TensorLocation
from optstep.torch.tensor_conversion import get_stored_dtype
from optstep.torch.tracked_tensor import TrackedBuffer, TrackedTable, TrackedTensor

# With tensors of this many bytes on average, saving a copy is worth the checks that `out=` makes on each.
_LARGE_TENSOR_BYTES = 2**16

type Embedding = nn.Embedding | nn.EmbeddingBag


class TrackedModel:
    """The parameters and persistent buffers of a model, and any tensors that its optimizer has beside them.

    Args:
        session_names: For an existing session, the name that it has for each `state_dict` key.
        tracks_rows: Checks sparse embeddings for edits row by row.
        keeps_baselines: Keeps a copy of each parameter as it was last loaded.

    Attributes:
        max_norm_embeddings: The modules that renormalize their weight in `forward`, by that weight's name.
        generation: Rises whenever a tensor is added, removed or replaced.
    """

    def __init__(
        self, module: nn.Module, session_names: Mapping[str, str], *, tracks_rows: bool, keeps_baselines: bool
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InvalidArgument(f"model must be a torch.nn.Module, not {type(module).__name__}")
        self.module, self._session_names = module, session_names
        self._tracks_rows, self._keeps_baselines = tracks_rows, keeps_baselines
        self.tensors: dict[str, TrackedTensor] = {}
        self.parameters: list[TrackedTensor] = []
        self.buffers: list[TrackedTensor] = []
        self.max_norm_embeddings: dict[str, Embedding] = {}
        self.generation = 0
        self._rescan()
        self._is_large = sum(each.spec.nbytes for each in self.parameters) > _LARGE_TENSOR_BYTES * len(self.tensors)

    def refresh(self) -> None:
        """Follow submodules and tensors that have been added, removed or replaced."""
        if not self._scan.is_current():
            self._rescan()

    def _rescan(self) -> None:
        scan = ModelScan(self.module)
        unclaimed, unnamed = dict(self.tensors), []
        for location in scan.locations:
            if name := next((name for name in location.names if name in unclaimed), None):
                self._bind(unclaimed.pop(name), location)
            else:
                unnamed.append(location)
        # Pruning and parametrizing move a tensor to another key. It keeps its name in the session.
        moved = {id(tracked.tensor): tracked for tracked in unclaimed.values()}
        for location in unnamed:
            tracked = moved.pop(id(location.container[location.key]), None) or self._create_tracked(location)
            unclaimed.pop(tracked.name, None)
            self._bind(tracked, location)
        located_ids = {id(location.container[location.key]) for location in scan.locations}
        for tracked in unclaimed.values():
            tracked.in_state_dict = False
            if id(tracked.tensor) in located_ids:  # Renumbering or tying has given its tensor another tracked name.
                del self.tensors[tracked.name]
                (self.buffers if isinstance(tracked, TrackedBuffer) else self.parameters).remove(tracked)
        self._scan, self.generation = scan, self.generation + 1

    def _create_tracked(self, location: TensorLocation) -> TrackedTensor:
        known_names = (self._session_names.get(key) for key in location.names)
        name = next((name for name in known_names if name and name not in self.tensors), location.names[0])
        is_table = self._tracks_rows and isinstance(location.module, nn.Embedding | nn.EmbeddingBag)
        kind = TrackedTable if is_table and location.module.sparse else TrackedTensor
        tracked = (kind if location.is_parameter else TrackedBuffer)(name, location.container, location.key)
        self._add(tracked)
        return tracked

    def _add(self, tracked: TrackedTensor) -> None:
        self.tensors[tracked.name] = tracked
        is_buffer = isinstance(tracked, TrackedBuffer)
        tracked.keeps_baseline = self._keeps_baselines and not is_buffer
        (self.buffers if is_buffer else self.parameters).append(tracked)

    def _bind(self, tracked: TrackedTensor, location: TensorLocation) -> None:
        tracked.bind(location.container, location.key)
        tracked.check_signature()
        tracked.moved_key = None if tracked.name in location.names else location.names[0]
        tracked.in_state_dict, module = location.in_state_dict, location.module
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm and location.key == "weight":
            self.max_norm_embeddings[tracked.name] = module
            tracked.keeps_baseline = True

    def find(self, tensors: Iterable[torch.Tensor], prefix: str) -> list[TrackedTensor]:
        """Return these parameters, each once. One that the model does not own is named by `prefix` and its index."""
        tensors = list({id(tensor): tensor for tensor in tensors}.values())
        by_id = {id(tracked.tensor): tracked for tracked in self.parameters}
        for index, tensor in enumerate(tensors):
            if id(tensor) not in by_id:
                name = f"{prefix}.{index}"
                while name in self.tensors:
                    name += "_"
                by_id[id(tensor)] = tracked = TrackedTensor(name, {name: tensor}, name)
                tracked.in_state_dict = False
                self._add(tracked)
                self.generation += 1
        return [by_id[id(tensor)] for tensor in tensors]

    def build_spec(self, session_names: Collection[str] = (), previous: ModelSpec | None = None) -> ModelSpec:
        """Describe how a session that has this model's tensors, and also `session_names`, differs from the model."""
        dtypes = dict(previous.dtypes) if previous else {}
        for name, tracked in self.tensors.items():
            if get_stored_dtype(dtype := tracked.tensor.dtype) != dtype:
                dtypes[name] = str(dtype).removeprefix("torch.")
        moved_keys = {
            name: each.moved_key for name, each in self.tensors.items() if each.moved_key and each.in_state_dict
        }
        used = {name for name, tracked in self.tensors.items() if tracked.in_state_dict}
        return ModelSpec(
            dtypes,
            tuple(sorted({*session_names, *self.tensors} - used)),
            tuple(self._scan.local_names),
            moved_keys=moved_keys,
        )

    def read(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        return {name: self.tensors[name].read() for name in (self.tensors if names is None else names)}

    def record_baselines(self, values: Mapping[str, Array]) -> None:
        for name, array in values.items():
            self.tensors[name].record_baseline(array)

    def write(self, values: Mapping[str, Array]) -> None:
        """Change the model, and leave its baselines as they are."""
        changed = {
            name: array for name, array in values.items() if not are_bitwise_equal(self.tensors[name].read(), array)
        }
        torch.autograd.graph.increment_version([self.tensors[name].tensor for name in changed])
        for name, array in changed.items():
            self.tensors[name].write(array)

    def load(self, values: Mapping[str, Any]) -> None:
        """Write the session's arrays or `Rows` into the model, and record them as its baselines."""
        digests = values.digests if isinstance(values, ChecksummedArrays) else {}
        changed: list[tuple[TrackedTensor, Array | Rows]] = []
        for name, array in values.items():
            tracked = self.tensors[name]
            # A constant may be read-only or broadcast, so it is written only if it differs.
            may_be_constant = not tracked.tensor.requires_grad and not digests and not isinstance(array, Rows)
            if (may_be_constant or type(tracked) is TrackedBuffer) and are_bitwise_equal(tracked.read(), array):
                tracked.record_baseline(array)
            else:
                changed.append((tracked, array))
        if changed:
            # As after a local step, a backward pass through the old values must fail.
            torch.autograd.graph.increment_version([tracked.tensor for tracked, _ in changed])
        for tracked, array in changed:
            tracked.load(array, digests.get(tracked.name))

    def find_possibly_modified(self, candidates: Iterable[TrackedTensor]) -> Iterable[TrackedTensor]:
        """Filter out the unmodified tensors of a large model that are in host memory, using several cores."""
        if not self._is_large:
            return candidates
        others, hashed, memories = [], [], []
        for tracked in candidates:
            if tracked.baseline is None and (memory := tracked.get_memory()) is not None:
                hashed.append(tracked)
                memories.append(memory)
            else:
                others.append(tracked)
        digests = zip(hashed, compute_digests(memories), strict=True)
        return others + [tracked for tracked, digest in digests if digest != tracked.baseline_digest]

    def find_modified(self, candidates: Iterable[TrackedTensor] | None = None) -> list[str]:
        """Return the names of the tensors that differ from their baselines. By default, all tensors are checked."""
        candidates = self.find_possibly_modified(self.tensors.values() if candidates is None else candidates)
        return [tracked.name for tracked in candidates if tracked.is_modified()]

    def get_output_arrays(self, names: Iterable[str]) -> ChecksummedArrays | None:
        """Return arrays that a reply can be written into directly, if the parameters are in row-major host memory."""
        if not self._is_large:
            return None
        arrays = {name: self.tensors[name].get_memory() for name in names}
        arrays |= self.allocate_buffer_outputs(arrays)
        return None if type(None) in map(type, arrays.values()) else ChecksummedArrays(arrays)  # type: ignore[arg-type]

    def allocate_buffer_outputs(self, names: Container[str]) -> dict[str, Array]:
        """Return temporary arrays for the buffers of a reply, which are loaded only if they differ."""
        return {each.name: np.empty(each.spec.shape, each.spec.dtype) for each in self.buffers if each.name in names}
