"""TCP proxies on loopback that drop requests and replies, by closing the connection that carries them."""

import contextlib
import random
import socket
import threading

REQUEST, REPLY = "request", "reply"
# HTTP/2: the size of the client preface, the size of a frame header, and the type of DATA frames.
_PREFACE_BYTES, _HEADER_BYTES, _DATA = 24, 9, 0
_HANDSHAKE_BYTES = {REQUEST: 48, REPLY: 33}  # Of a direct connection.


class Proxy:
    """Forwards gRPC without TLS to `target`, a loopback "HOST:PORT". Clients connect to `address`.

    Only frames that carry messages are dropped, so `drop(REPLY)` drops the next reply, never a handshake or a ping.
    A client behind it gets no direct connection, unless the server has a fixed --data-port.

    Attributes:
        rate: The probability that each such frame is dropped.
        refusing: While true, new connections are closed at once.
        dropped: How many requests and replies have been dropped.
        carried: How many bytes have been forwarded in each direction.
    """

    def __init__(self, target, *, rate=0.0, seed=0, listen=("127.0.0.1", 0)):
        self.target, self.rate, self.refusing = target, rate, False
        self.dropped = {REQUEST: 0, REPLY: 0}
        self.forwarded_bytes = {REQUEST: 0, REPLY: 0}
        self._random = random.Random(seed)
        self._scheduled_drops = []
        self._lock = threading.Lock()
        self._connections = set()
        self._listener = socket.create_server(listen)
        self.address = "{}:{}".format(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self, direction, *, then_refuse=False):
        """Drop the next REQUEST or REPLY. With `then_refuse`, stay unreachable until `refusing` is set to False."""
        with self._lock:
            self._scheduled_drops.append((direction, then_refuse))

    def close_connections(self):
        """Close every open connection."""
        _shut_down(*self._connections.copy())

    def close(self):
        _shut_down(self._listener)
        self._listener.close()
        self.close_connections()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        host, _, port = self.target.rpartition(":")
        with client, contextlib.suppress(OSError):
            if self.refusing:
                return
            with socket.create_connection((host, int(port))) as server:
                self._connections.add(client)
                replies = threading.Thread(target=self._forward, args=(server, client, REPLY), daemon=True)
                replies.start()
                self._forward(client, server, REQUEST)
                replies.join()
                self._connections.discard(client)

    def _forward(self, source, sink, direction):
        with contextlib.suppress(OSError), source.makefile("rb") as incoming:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if direction == REQUEST:
                sink.sendall(incoming.read(_PREFACE_BYTES))
            while len(header := incoming.read(_HEADER_BYTES)) == _HEADER_BYTES:
                payload = incoming.read(int.from_bytes(header[:3]))
                if header[3] == _DATA and payload and self._should_drop(direction):
                    break
                sink.sendall(header + payload)
                self.forwarded_bytes[direction] += len(payload)
        _shut_down(source, sink)

    def _should_drop(self, direction):
        with self._lock:
            if self._scheduled_drops and self._scheduled_drops[0][0] == direction:
                self.refusing |= self._scheduled_drops.pop(0)[1]
            elif self._random.random() >= self.rate:
                return False
            self.dropped[direction] += 1
            return True


class DataPortProxy(Proxy):
    """Forwards the direct connections of the server whose fixed data port is `port`.

    It listens at that port on `HOST`, so clients must reach gRPC through a `Proxy` on that host. It drops only bytes
    that follow a handshake without TLS.

    Attributes:
        captured: With `capture`, all bytes that have been forwarded in each direction.
    """

    HOST = "127.0.0.2"

    def __init__(self, port, *, capture=False, **options):
        self.captured = {REQUEST: bytearray(), REPLY: bytearray()} if capture else None
        super().__init__(f"127.0.0.1:{port}", listen=(self.HOST, port), **options)

    def _forward(self, source, sink, direction):
        offset = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                if offset >= _HANDSHAKE_BYTES[direction] and self._should_drop(direction):
                    break
                if self.captured:
                    self.captured[direction] += data
                sink.sendall(data)
                offset += len(data)
                self.forwarded_bytes[direction] += len(data)
        _shut_down(source, sink)


def _shut_down(*connections):
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
