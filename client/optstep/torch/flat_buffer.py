"""A copy of a model's many small parameters in its session's shared arrays, so that a step handles them as one.

The model keeps its own memory: moving it would detach any views of it, and show a forked child half-written weights.
The flat buffer holds what was last loaded, so an edit is whatever differs from it.
"""

from collections import deque
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, setitem
from typing import Any

import numpy as np
import torch
import xxhash

from optstep.client import Session
from optstep.tensors.batch import FlattenedArgument
from optstep.tensors.layout import FLOATS, GRADIENT, Array
from optstep.tensors.parallel_copy import copy_arrays
from optstep.torch.tensor_conversion import is_lazy_view, to_array, to_tensor
from optstep.torch.tracked_tensor import TrackedTensor

# One torch call copies all the gradients that have fewer elements than this. For larger ones it would leave threads
# spinning, on cores that a local server needs, so NumPy copies those.
_SMALL_TENSOR_ELEMENTS = 2**15
# With this many small tensors, a flat buffer saves more than its extra copies cost.
MIN_TENSOR_COUNT = 32

_get_gradient, _get_dtype = attrgetter("grad"), attrgetter("dtype")


def _as_byte_view(array: Array, like: Array) -> Any:
    """Return the array's bytes, which are faster to copy and hash, if `like` is row-major. Otherwise the array."""
    return array.reshape(-1).view(np.uint8).data if like.flags.c_contiguous else array


class FlatParameterBuffer:
    """Its lists are in the order of the shared arrays.

    Attributes:
        are_views_current: Must be cleared whenever the user's code has run, since that may move a parameter.
    """

    def __init__(self, session: Session, tracked_tensors: Sequence[TrackedTensor]) -> None:
        by_name = {tracked.name: tracked for tracked in tracked_tensors}
        self._shared = shared = session._operations.share(list(by_name))
        self._tracked = [by_name[name] for name in shared.names]
        self._tensors = tensors = [tracked.tensor for tracked in self._tracked]
        self._listed_tensors = [tracked.tensor for tracked in tracked_tensors]
        self._dtypes = list(map(_get_dtype, tensors))
        self.gradients = dict(zip(shared.names, shared.gradients, strict=True))
        self._small_indices = [i for i, tensor in enumerate(tensors) if tensor.numel() < _SMALL_TENSOR_ELEMENTS]
        self._large_indices = [i for i, tensor in enumerate(tensors) if tensor.numel() >= _SMALL_TENSOR_ELEMENTS]
        self._small_gradients = [to_tensor(shared.gradients[i]) for i in self._small_indices]
        # Views of the parameters' memory and of the flat buffer, and the memory layout for which they were made.
        self._model_views: list[Any] = []
        self._buffer_views: list[Any] = []
        self._addresses: list[int] = []
        self._strides: list[tuple[int, ...]] = []
        self.are_views_current = self._is_row_major = self._is_loaded = False

    @classmethod
    def create_if_faster(
        cls, session: Session, tracked_tensors: Sequence[TrackedTensor], min_tensor_count: int
    ) -> FlatParameterBuffer | None:
        """Return a flat buffer if these are at least `min_tensor_count` small, dense, real CPU tensors."""
        tensors = [tracked.tensor for tracked in tracked_tensors]
        if (
            len(tensors) < min_tensor_count
            or sum(tensor.numel() for tensor in tensors) >= _SMALL_TENSOR_ELEMENTS // 2 * len(tensors)
            or not all(type(each) is TrackedTensor and each.spec.dtype in FLOATS for each in tracked_tensors)
            or not all(tensor.is_cpu and tensor.is_floating_point() for tensor in tensors)
        ):
            return None
        return cls(session, tracked_tensors)

    def get_step_arguments(self, gradients: dict[str, Any], other_outputs: dict[str, Array]) -> tuple[Any, Any]:
        """Return a step's `grads` and `out`, already flattened if they hold only this buffer's tensors."""
        shared = self._shared
        if gradients is not self.gradients or other_outputs:
            return gradients, dict(zip(shared.names, shared.parameters, strict=True)) | other_outputs
        return FlattenedArgument(GRADIENT, shared.structure, shared.gradients), FlattenedArgument(
            "out", shared.structure, shared.parameters
        )

    def copy_gradients(self) -> bool:
        """Copy the parameters' gradients into `gradients`. Return False unless each is dense and of its own dtype."""
        gradients = list(map(_get_gradient, self._tensors))
        if set(map(type, gradients)) != {torch.Tensor} or list(map(_get_dtype, gradients)) != self._dtypes:
            return False
        if any(gradients[i].layout is not torch.strided for i in self._large_indices):
            return False
        small = [gradients[i] for i in self._small_indices] if self._large_indices else gradients
        try:
            with torch.no_grad():
                torch._foreach_copy_(self._small_gradients, small)
        except RuntimeError:  # One is sparse. Checking each first would add a tenth to this method's time.
            return False
        targets = [self._shared.gradients[i] for i in self._large_indices]
        copy_arrays(
            targets, [to_array(gradients[i]) for i in self._large_indices], sum(each.nbytes for each in targets)
        )
        return True

    def _has_same_memory_layout(self, addresses: list[int]) -> bool:
        if addresses != self._addresses or any(map(torch.Tensor.is_neg, self._tensors)):
            return False
        if self._is_row_major:
            return all(map(torch.Tensor.is_contiguous, self._tensors))
        return list(map(torch.Tensor.stride, self._tensors)) == self._strides

    def _update_views(self, addresses: list[int]) -> bool:
        """Point the views at the parameters, which may have moved. Return False if any cannot be viewed."""
        if not self._has_same_memory_layout(addresses):
            self._addresses, self._model_views = [], []
            if not all(tensor.is_cpu and not is_lazy_view(tensor) for tensor in self._tensors):
                return False
            arrays = [to_array(tensor.detach()) for tensor in self._tensors]
            self._model_views = list(map(_as_byte_view, arrays, arrays, strict=True))
            self._buffer_views = list(map(_as_byte_view, self._shared.parameters, arrays, strict=True))
            self._is_row_major = all(array.flags.c_contiguous for array in arrays)
            self._strides, self._addresses = list(map(torch.Tensor.stride, self._tensors)), addresses
        return True

    def matches_model(self, addresses: list[int]) -> bool:
        """Return whether the model still holds what was last loaded.

        Args:
            addresses: The current `data_ptr` of each tensor, in the order of the constructor's `tracked_tensors`.
        """
        self.are_views_current = self._update_views(addresses)
        if not self._is_loaded or not self.are_views_current:
            return False
        digest, views = xxhash.xxh3_64(), self._model_views
        deque(map(digest.update, views if self._is_row_major else map(np.ascontiguousarray, views)), 0)
        return digest.intdigest() == xxhash.xxh3_64_intdigest(self._shared.packed_parameters.buffer.data)

    def load(self) -> None:
        """Copy the parameters of the last reply from the shared arrays into the model."""
        if not self._is_loaded:
            for tracked, values in zip(self._tracked, self._shared.parameters, strict=True):
                tracked.baseline = values
            self._is_loaded = True
        torch.autograd.graph.increment_version(self._tensors)
        if self.are_views_current or self._update_views(list(map(torch.Tensor.data_ptr, self._listed_tensors))):
            deque(map(setitem, self._model_views, repeat(slice(None)), self._buffer_views, strict=False), 0)
        else:
            for tracked, values in zip(self._tracked, self._shared.parameters, strict=True):
                tracked.write(values)
