"""Simulated hosts and links, built from network namespaces that have no external route."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.harness.actor import Actor

GIGABIT = 10**9
# TCP buffers of several times the bandwidth-delay product, which is 6 MB at 1 Gbit/s and 50 ms.
_HIGH_LATENCY_TCP_SETTINGS = {
    "tcp_rmem": "4096 131072 33554432",
    "tcp_wmem": "4096 16384 33554432",
    "tcp_slow_start_after_idle": "0",
}


def build_sandbox_prefix() -> list[str]:
    """Return a command prefix that runs a command in new network and PID namespaces.

    The command can create `Host`s and has no network access. Its descendants are killed when it exits.
    """
    user_flags = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *user_flags, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Host:
    """A network namespace that has only a loopback interface. Closing `stack` destroys it."""

    def __init__(self, stack: ExitStack) -> None:
        command = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo up; exec cat"]
        namespace_process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert namespace_process.stdout
        if not namespace_process.stdout.readline():
            raise OSError("cannot create a network namespace")
        self.pid = namespace_process.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net"]

    def run_script(self, script: str) -> None:
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)


@dataclass(frozen=True)
class LinkEndpoints:
    """The addresses of a link. The interface has the same name on both hosts."""

    interface: str = "lo"
    client_ip: str = "127.0.0.1"
    server_ip: str = "127.0.0.1"


@dataclass(frozen=True)
class Link:
    """A full-duplex link of `rate` bits per second, with an added round-trip time of `round_trip` seconds."""

    rate: int = GIGABIT
    round_trip: float = 0.0

    def connect_hosts(self, stack: ExitStack, client: Host, server: Host, index: int = 0) -> LinkEndpoints:
        """Connect two hosts. A client may have links to several servers, each with a different `index`."""
        endpoints = LinkEndpoints(f"link{index}", f"10.77.{index}.1", f"10.77.{index}.2")
        name = endpoints.interface
        if self.round_trip:
            delay_line = Actor("the delay line", client.prefix, sys.executable)
            stack.callback(delay_line.close)
            delay_line.create_object(
                "line", "benchmarks.harness.delay:start_delay_line", name, "far", self.round_trip / 2
            )()
            client.run_script(f"ip link set far netns {server.pid}")
            server.run_script(f"ip link set far name {name}")
            for host in (client, server):
                # A large MTU reduces the delay line's CPU overhead.
                host.run_script(f"ip link set {name} mtu 65000")
                for setting, value in _HIGH_LATENCY_TCP_SETTINGS.items():
                    host.run_script(f"echo {value} > /proc/sys/net/ipv4/{setting}")
        else:
            client.run_script(f"ip link add {name} type veth peer name {name} netns {server.pid}")
        for host, ip in ((client, endpoints.client_ip), (server, endpoints.server_ip)):
            queue_seconds = max(2 * self.round_trip, 0.02)
            host.run_script(
                f"ip address add {ip}/24 dev {name} noprefixroute; ip link set {name} up; "
                # Use Linux's default congestion control, regardless of the machine's configuration.
                f"ip route add 10.77.{index}.0/24 dev {name} congctl cubic; "
                f"tc qdisc add dev {name} root tbf rate {self.rate} burst 512kb latency {queue_seconds * 1000:.0f}ms"
            )
        return endpoints
