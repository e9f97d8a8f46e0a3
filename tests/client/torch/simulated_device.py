"""A pytest plugin that gives torch a device called "simulated", for the CUDA tests where there is no GPU.

Its tensors are real ones that torch and NumPy take to be off the host. They lie in host memory, where the CPU's kernels
work on them. It has no streams and no sparse tensors. It changes torch for the whole process, and frees no memory.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.float16]
torch.__future__.set_swap_module_params_on_conversion(True)  # So that a parameter stays itself, as it does on a GPU.
DEVICE, HOST = torch.device("simulated", 0), torch.device("cpu")
aten, GENERIC = torch.ops.aten, torch._C.DispatchKey.CPU
_memory = []


def _alias(tensor, device, alias=None):
    """The same memory, as a tensor of this device."""
    if alias is None:
        on_host = device == HOST
        alias = torch.empty(0, dtype=tensor.dtype) if on_host else torch._C._acc.create_empty_tensor([0], tensor.dtype)
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    place = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(GENERIC, alias, *place)


def _on_host(operation, *args, **kwargs):
    given = {}

    def to_host(tensor):
        if tensor.is_cpu:
            alias = tensor
        else:  # An empty tensor may be resized, which an alias cannot be.
            alias = _alias(tensor, HOST) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)
        given[id(alias)] = tensor
        return alias

    def from_host(tensor):
        _memory.append(tensor)
        if (original := given.get(id(tensor))) is None:
            return _alias(tensor, DEVICE)
        return original if original.shape == tensor.shape else _alias(tensor, DEVICE, original)

    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if operation is not aten.copy_.default and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"{operation} expected all its tensors to be on one device")
    args, kwargs = tree_map_only(torch.Tensor, to_host, tree_map_only(torch.device, lambda _: HOST, (args, kwargs)))
    return tree_map_only(torch.Tensor, from_host, operation(*args, **kwargs))


_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_on_host, "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _view in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.set_.source_Storage_storage_offset,
):
    _kernels.impl(_view, lambda *args, view=_view: view._op_dk(GENERIC, *args), "PrivateUse1")
# These have kernels for any device, which would never reach the fallback.
for _each in (aten.copy_.default, aten.convolution.default, aten.convolution_backward.default):
    _kernels.impl(_each, lambda *args, each=_each: _on_host(each, *args), "PrivateUse1")


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    """The device has no allocator of its own, which `deepcopy` would call."""
    if storage.device != DEVICE:
        return original(storage)
    as_bytes = aten.set_.source_Storage._op_dk(GENERIC, torch._C._acc.create_empty_tensor([0], torch.uint8), storage)
    return as_bytes.clone().untyped_storage()


torch.UntypedStorage.clone = _clone_storage
