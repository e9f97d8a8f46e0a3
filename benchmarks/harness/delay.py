"""A delay line between two TUN devices, for kernels without netem. It delays IP packets, so it affects TCP."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def _open_tun_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
    return device


def _forward_packets(first: int, second: int, delay: float) -> None:
    opposite = {first: second, second: first}
    in_flight: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        timeout = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for device in select.select([first, second], [], [], timeout)[0]:
            in_flight.append((time.monotonic() + delay, opposite[device], os.read(device, 2**16)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = in_flight.popleft()
            with contextlib.suppress(OSError):  # The packet is dropped if the device is not up yet.
                os.write(device, packet)


def start_delay_line(first: str, second: str, delay: float) -> None:
    """Create the devices `first` and `second`. A packet sent on one arrives on the other after `delay` seconds."""
    threading.Thread(
        target=_forward_packets, args=(_open_tun_device(first), _open_tun_device(second), delay), daemon=True
    ).start()
