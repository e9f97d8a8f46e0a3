"""Replaces a server under its clients, and prints each call's recovery time as JSON.

Run it in new network and mount namespaces: it serves DNS on loopback, and mounts a resolv.conf of its own.
"""

import asyncio
import json
import os
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import optstep
from tests.support.servers import ServerProcess

HUNG_HOST, KILLED_HOST, REPLACEMENT_HOST = "127.0.0.2", "127.0.0.3", "127.0.0.4"
DNS_TYPE_A = 1


def serve_dns(listener, records):
    """Answers A queries from `records`, which maps a name's first label to an address."""
    while True:
        query, sender = listener.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        host = records.get(question[1 : 1 + question[0]].decode().lower())
        answer = b""
        if host and int.from_bytes(question[-4:-2]) == DNS_TYPE_A:
            answer = struct.pack(">HHHIH", 0xC00C, DNS_TYPE_A, 1, 30, 4) + socket.inet_aton(host)
        listener.sendto(query[:2] + struct.pack(">5H", 0x8180, 1, bool(answer), 0, 0) + question + answer, sender)


def start_resolver(records):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.NamedTemporaryFile("w") as configuration:
        print("nameserver 127.0.0.1", file=configuration, flush=True)
        subprocess.run(["mount", "--bind", configuration.name, "/etc/resolv.conf"], check=True)
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 53))
    threading.Thread(target=serve_dns, args=(listener, records), daemon=True).start()


def main():
    records = {"hung": HUNG_HOST, "killed": KILLED_HOST}
    start_resolver(records)
    connected, failure_injected = threading.Barrier(5), threading.Event()

    def wait_for_failure():
        connected.wait(60)
        failure_injected.wait()

    def call_blocking(name, element_count, *, connect_first=True):
        with optstep.connect(f"{name}.test", timeout=40) as client:
            if connect_first:
                for _ in range(2):  # After these, the client uploads without first waiting for the server.
                    client.gradient_step(np.ones(element_count), np.ones(element_count), 0.5)
                wait_for_failure()
            else:
                failure_injected.wait()
            assert (client.gradient_step(np.full(element_count, 2.0), np.ones(element_count), 0.5) == 1.5).all()
            return time.monotonic()

    async def call_asyncio():
        async with optstep.aio.connect("hung.test", timeout=40) as client:
            await client.list_sessions()
            await asyncio.to_thread(wait_for_failure)
            assert await client.gradient_step(2.0, 1.0, 0.5) == 1.5
            return time.monotonic()

    with (
        ServerProcess(listen=f"{HUNG_HOST}:50051") as hung,
        ServerProcess(listen=f"{KILLED_HOST}:50051") as killed,
        ServerProcess(listen=f"{REPLACEMENT_HOST}:50051"),
        ThreadPoolExecutor(5) as pool,
    ):
        futures = {
            "hung_small_call": pool.submit(call_blocking, "hung", 1),
            "hung_large_call": pool.submit(call_blocking, "hung", 2_000_000),
            "hung_asyncio_call": pool.submit(asyncio.run, call_asyncio()),
            "hung_first_call": pool.submit(call_blocking, "hung", 1, connect_first=False),
            "killed": pool.submit(call_blocking, "killed", 1),
        }
        try:
            connected.wait(60)
            hung.process.send_signal(signal.SIGSTOP)
            os.waitpid(hung.process.pid, os.WUNTRACED)
            failure_time = time.monotonic()
            killed.kill()
        finally:
            failure_injected.set()
        time.sleep(3)  # Until the names move, each new resolution returns the old address.
        records.update(dict.fromkeys(records, REPLACEMENT_HOST))
        results = {
            name: repr(future.exception()) if future.exception() else future.result() - failure_time
            for name, future in futures.items()
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
