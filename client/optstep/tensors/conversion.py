"""Converting one tensor, in any form that users may pass, to a NumPy array."""

import sys
from typing import Any

import numpy as np
from numpy.ma import is_masked

from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import (
    BFLOAT16,
    DTYPES,
    FLOAT64,
    FLOATS,
    INT64,
    MAX_RANK,
    STEP,
    Array,
    TensorSpec,
    get_dtype_name,
)


def convert_torch_tensor(tensor: Any) -> Array:
    """Return the values of a dense torch tensor on any device. A plain CPU tensor's memory is shared, not copied."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # torch cannot export this dtype to NumPy.
        return np.asarray(tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)).view(BFLOAT16)
    return np.asarray(tensor.numpy(force=True))


def _to_numpy(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.is_sparse:
        raise TypeError("it is sparse; pass a sparse gradient as optstep.Rows(indices, values)")
    return convert_torch_tensor(value)


def _check_rank(value: Any) -> None:
    """NumPy would traverse a list that contains itself twice in exponential time, so this follows first items."""
    rank = 0
    while isinstance(value, list | tuple) and value:
        value, rank = value[0], rank + 1
        if rank > MAX_RANK:
            raise TypeError(f"its lists are nested more than {MAX_RANK} levels deep, or one contains itself")


def _read_array(value: Any, role: str, name: str) -> Array:
    try:
        _check_rank(value)
        if is_masked(value):
            raise TypeError("it has masked elements; fill them first")
        array = _to_numpy(value)
        if array.dtype == object and all(isinstance(item, int | float) for item in array.flat):
            return array.astype(FLOAT64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        is_ragged = isinstance(error, ValueError) and isinstance(value, list | tuple)
        cause = "it is ragged: its rows differ in length" if is_ragged else error
        raise InvalidArgument(f"{role} {quote(name)} cannot be read as a tensor: {cause}") from None
    return array


def _describe_elements(array: Array) -> str:
    if array.dtype != object:
        return "has text" if array.dtype.kind in "SUT" else f"has elements of type {array.dtype}"
    non_number = next((item for item in array.flat if not isinstance(item, int | float)), None)
    description = "None" if non_number is None else f"an object of type {type(non_number).__name__}"
    return f"{'has' if array.ndim else 'is'} {description}"


def convert_tensor(value: Any, role: str, name: str, *, promote: bool) -> Array:
    """Return a row-major, little-endian array. Python numbers become float64; with `promote`, all integers do."""
    array = _read_array(value, role, name)
    dtype = DTYPES.get(get_dtype_name(array.dtype))
    if dtype is None:
        raise InvalidArgument(
            f"{role} {quote(name)} must hold real numbers of 16 to 64 bits, or integers, "
            f"but {_describe_elements(array)}",
            "BAD_DTYPE",
        )
    if dtype.kind in "iu" and (promote or not hasattr(value, "dtype")):
        dtype = FLOAT64
    return np.asarray(array, dtype, order="C")


def convert_numbers(numbers: Any, entry: TensorSpec) -> Array:
    """Convert Python numbers to `entry.dtype`. Rounding a float is allowed, but overflow and truncation are not."""
    floats = convert_tensor(numbers, entry.role, entry.name, promote=True)
    exact = floats if entry.dtype in FLOATS else _read_array(numbers, entry.role, entry.name)
    with np.errstate(all="ignore"):
        array = exact.astype(entry.dtype)
    if (np.isinf(array) != np.isinf(exact) if entry.dtype in FLOATS else array != exact).any():
        raise InvalidArgument(f"{entry} has values that {entry.dtype} cannot hold", "BAD_DTYPE")
    return array


def convert_integers(value: Any, role: str, name: str) -> Array:
    """Convert row indices or a step count to int64."""
    array = _read_array(value, role, name)
    # torch.optim counts its steps in floats.
    is_float_step_count = (
        role == STEP
        and array.dtype in FLOATS
        and all(float(item).is_integer() and abs(item) < 2**63 for item in array.flat)
    )
    if array.size and array.dtype.kind not in "iu" and not is_float_step_count:
        # Python integers are read as float64 if they do not all fit int64.
        exact = np.array(value, object) if isinstance(value, int | list | tuple | np.ndarray) else None
        if (
            exact is None
            or array.dtype != FLOAT64
            or not all(isinstance(item, int | np.integer) for item in exact.flat)
        ):
            raise InvalidArgument(f"{role} {quote(name)} must hold integers, not {array.dtype}", "BAD_DTYPE")
        array = exact
    if array.size and not np.can_cast(array.dtype, INT64):
        _check_int64_range(array, role, name)
    return np.asarray(array, INT64, order="C")


def _check_int64_range(array: Array, role: str, name: str) -> None:
    for value in (int(array.max()), int(array.min())):
        if -(2**63) <= value < 2**63:
            continue
        if role == STEP:
            raise InvalidArgument(f"step {quote(name)} is {value}, which does not fit int64")
        raise InvalidArgument(
            f"row {value} is out of range for {quote(name)}: a row index must fit int64", "ROW_OUT_OF_RANGE"
        )
