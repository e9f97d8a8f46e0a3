"""Signatures of the clients' methods, for `help` and `inspect.signature`."""

import inspect
import typing
from collections.abc import Callable
from typing import Any


def get_result_type(operation_method: Callable[..., Any]) -> Any:
    """Return the `T` of an `operation_method` that returns `Operation[T]`."""
    [result_type] = typing.get_args(operation_method.__annotations__["return"])
    return result_type


def copy_signature(operation_method: Callable[..., Any], method: Any, return_type: Any) -> None:
    """Give `method` the parameters of `operation_method`, and `return_type` instead of its `Operation[T]`."""
    method.__signature__ = inspect.signature(operation_method).replace(return_annotation=return_type)
    method.__annotations__ = operation_method.__annotations__ | {"return": return_type}
