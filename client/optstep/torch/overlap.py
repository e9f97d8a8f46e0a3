"""Detecting tensors that share memory. A session holds each separately, so one update would overwrite another."""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from optstep.errors import InvalidArgument, quote
from optstep.torch.tracked_tensor import TrackedTensor


def _get_end_address(tensor: torch.Tensor) -> int:
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last_element + 1) * tensor.element_size()


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare the addresses of elements, which lets interleaved views pass. `first` must not start after `second`."""
    origin = np.empty(1, np.uint8)  # The arrays only model addresses, on any device, and are never read.
    arrays = []
    for tensor in (first, second):
        start = as_strided(origin, (2,), (tensor.data_ptr() - first.data_ptr(),))[1:]
        strides = [stride * tensor.element_size() for stride in tensor.stride()]
        arrays.append(as_strided(start, (*tensor.shape, tensor.element_size()), (*strides, 1)))
    return bool(np.shares_memory(arrays[0], arrays[1]))


def check_no_overlap(tensors: Iterable[TrackedTensor], optimized_names: Collection[str]) -> None:
    """Raise if an optimized tensor shares memory with any other tensor, or between its own elements."""
    candidates = [each for each in tensors if each.tensor.numel()]
    open_ranges: list[tuple[TrackedTensor, int]] = []
    for tracked in sorted(candidates, key=lambda each: (str(each.tensor.device), each.tensor.data_ptr())):
        tensor, is_optimized = tracked.tensor, tracked.name in optimized_names
        is_broadcast = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if is_optimized and is_broadcast and tensor.requires_grad:
            raise InvalidArgument(f"{quote(tracked.name)} is a broadcast view, which cannot be updated; clone it")
        open_ranges = [
            (other, end)
            for other, end in open_ranges
            if end > tensor.data_ptr() and other.tensor.device == tensor.device
        ]
        for other, _ in open_ranges:
            if (is_optimized or other.name in optimized_names) and _share_memory(other.tensor, tensor):
                raise InvalidArgument(
                    f"{quote(other.name)} and {quote(tracked.name)} overlap in memory; clone one, or to tie them, "
                    "assign one Parameter to both"
                )
        open_ranges.append((tracked, _get_end_address(tensor)))
