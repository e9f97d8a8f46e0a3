"""Finding a model's parameters and persistent buffers, and their `state_dict` keys."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from optstep.torch.tensor_conversion import has_dense_form

_COMPILE_WRAPPER = "_orig_mod"


class TensorLocation(NamedTuple):
    """Where a model holds a tensor, which is `container[key]`.

    Attributes:
        names: The names that a session may have for it. A new session uses the first.
    """

    module: nn.Module
    container: dict[str, Any]
    key: str
    names: list[str]
    is_parameter: bool
    in_state_dict: bool


def _remove_compile_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part != _COMPILE_WRAPPER)


def _get_state_dict_keys(model: nn.Module) -> dict[str, Any]:
    try:
        state_dict = model.state_dict(keep_vars=True)
    except TypeError:  # An override that takes no arguments.
        state_dict = nn.Module.state_dict(model, keep_vars=True)
    return {_remove_compile_wrappers(key): value for key, value in state_dict.items()}


class _ScriptValuesView:
    """The values of a `ScriptModule`'s container, whose `values()` returns a copy."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __iter__(self) -> Iterator[Any]:
        yield from self._container.values()


def _get_live_values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else _ScriptValuesView(container)


class ModelScan:
    """The tensors of a model at one moment.

    Attributes:
        locations: One for each distinct tensor that has a dense form. A tied tensor has the first of its locations.
        local_names: The `state_dict` keys of the other tensors, such as sparse or quantized ones.
    """

    def __init__(self, model: nn.Module) -> None:
        state_dict, modules = _get_state_dict_keys(model), list(model.named_modules())
        keys_by_id = defaultdict(list)
        for key, value in state_dict.items():
            keys_by_id[id(value)].append(key)
        is_data_parallel = any(isinstance(m, nn.DataParallel | nn.parallel.DistributedDataParallel) for _, m in modules)
        locations: dict[int, TensorLocation] = {}
        for path, module in modules:
            for container in (module._parameters, module._buffers):
                for key, tensor in container.items():
                    if tensor is None or id(tensor) in locations or not has_dense_form(tensor):
                        continue
                    # A state_dict hook may replace a tensor with a copy, or leave it out.
                    names = [*keys_by_id[id(tensor)], _remove_compile_wrappers(f"{path}.{key}")]
                    is_parameter, in_state_dict = container is module._parameters, names[0] in state_dict
                    if is_data_parallel:  # An imported model has no such prefix.
                        names += [name.removeprefix("module.") for name in names]
                    if is_parameter or in_state_dict:
                        locations[id(tensor)] = TensorLocation(
                            module, container, key, names, is_parameter, in_state_dict
                        )
        self.locations = list(locations.values())
        located = {name for location in self.locations for name in location.names}
        self.local_names = [key for key, value in state_dict.items() if torch.is_tensor(value) and key not in located]

        containers: list[Any] = [each for _, module in modules for each in (module._modules, module._parameters)]
        buffer_containers: list[Any] = [module._buffers for _, module in modules]
        # Most containers are empty, and testing that is much faster than iterating over them.
        self._empty_containers = [each for each in (*containers, *buffer_containers) if not each]
        self._views = [_get_live_values(each) for each in containers if each]
        self._buffer_views = [_get_live_values(each) for each in buffer_containers if each]
        self._members = self._get_members()

    def _get_members(self) -> list[Any]:
        # Modules replace their buffers routinely, so only a buffer's presence counts.
        return [*chain.from_iterable(self._views), *map(type, chain.from_iterable(self._buffer_views))]

    def is_current(self) -> bool:
        """Return whether the model still has the same submodules, parameters and buffers."""
        if any(self._empty_containers):
            return False
        members = self._get_members()
        return len(members) == len(self._members) and all(map(is_, members, self._members, strict=True))
