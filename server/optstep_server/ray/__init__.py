"""Shards on a Ray cluster. Ray schedules and restarts the servers; tensors are sent over gRPC."""

try:
    from optstep_server.ray.launcher import Shards, launch
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(f"{__name__} needs {error.name}: install optstep[ray]", name=error.name) from None

__all__ = ["Shards", "launch"]
