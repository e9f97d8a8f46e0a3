"""Conversion between torch tensors and the NumPy arrays that a session stores.

A complex tensor is stored as (real, imaginary) pairs, which is also how torch's optimizers treat it. A dtype that NumPy
lacks, such as float8, is stored as unsigned integers with the same bits.
"""

import numpy as np
import torch

from optstep.tensors.conversion import convert_torch_tensor
from optstep.tensors.layout import BFLOAT16, DTYPES, Array

_NATIVE_DTYPES = {getattr(torch, name) for name in DTYPES}
_UNSIGNED_DTYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def get_stored_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in _NATIVE_DTYPES:
        return dtype
    return dtype.to_real() if dtype.is_complex else _UNSIGNED_DTYPES[dtype.itemsize]


def has_dense_form(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is fully described by a dtype, a shape and its elements."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or is_wrapper)


def is_lazy_view(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory holds other values than the tensor does."""
    return tensor.is_neg() or tensor.is_conj()


def to_array(tensor: torch.Tensor) -> Array:
    """Return the tensor's values on the host. For a dense CPU tensor that is no lazy view, that is its own memory."""
    try:
        array = tensor.numpy()
        if array.dtype.kind != "c":
            return array
    except TypeError, RuntimeError:  # Checking first would cost every tensor more than the exception costs a few.
        pass
    tensor = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return convert_torch_tensor(tensor.view(get_stored_dtype(tensor.dtype)))


def to_tensor(array: Array, like: torch.Tensor | None = None) -> torch.Tensor:
    """Return a CPU tensor on the array's memory, with its precision. It is complex or float8 if `like` is."""
    is_bfloat16 = array.dtype == BFLOAT16
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if like is None or like.dtype in _NATIVE_DTYPES:
        return tensor
    return torch.view_as_complex(tensor) if like.is_complex() else tensor.view(like.dtype)
