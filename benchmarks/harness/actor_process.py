"""The main loop of an actor's process. It uses only the standard library, since a peer may have its own venv."""

import os
import pkgutil
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class ObjectReference(NamedTuple):
    """An argument that the actor replaces with the object stored under `name`."""

    name: str


def serve_requests(descriptor: int) -> None:
    """Execute the requests that an `Actor` sends on the socket `descriptor`."""
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    objects: dict[str, Any] = {}
    while True:
        operation, name, target, args = connection.recv()
        result = None
        try:
            args = [objects[arg.name] if isinstance(arg, ObjectReference) else arg for arg in args]
            if operation == "create":
                objects[name] = pkgutil.resolve_name(target)(*args)
            elif operation == "call":
                result = getattr(objects[name], target)(*args)
            else:
                objects.pop(name).close()
        except Exception:
            connection.send((True, traceback.format_exc()))
        else:
            connection.send((False, result))
