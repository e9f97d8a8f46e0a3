"""How a client obtains shared memory from a server."""

import sys

TICKET_BYTES = 32


def get_shared_memory_socket_path(address: str) -> str | None:
    """Return the socket on which the server at `address` passes file descriptors, or None if it has none."""
    if not address.startswith("unix:") or sys.platform != "linux":
        return None
    return address.removeprefix("unix:").removeprefix("//") + ".shm"
