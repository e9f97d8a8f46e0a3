"""A real server on a thread of the test's own process: it restarts in milliseconds, and its disk can be simulated."""

import asyncio
import contextlib
import threading

import grpc

import optstep
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from optstep_server.config import Config
from optstep_server.limits import Limits
from optstep_server.server import Server
from optstep_server.storage.session_files import get_directory_name


class ServerThread:
    """Keeps its port across restarts, so `client`, `stub` and their handles stay valid.

    `context_overrides` sets fields of the `ServerContext`, such as `clock` or `snapshot_policy`, at each start.
    `config_options` are further arguments of `Config`.
    """

    def __init__(self, data_dir, *, address="127.0.0.1:0", context_overrides=None, config_options=None, **limits):
        self.context_overrides, self.config_options = context_overrides or {}, config_options or {}
        self.data_dir, self.address, self.limits = data_dir, address, limits
        self.server = None

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        self.client = optstep.connect(self.address)
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = OptimizerServiceStub(self.channel)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.channel.close()
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def start(self, *, wait_until_loaded=True):
        async def start():
            server = Server(
                Config(self.address, self.data_dir, limits=Limits(**self.limits), drain_time=0, **self.config_options)
            )
            for name, value in self.context_overrides.items():
                assert hasattr(server.registry.context, name)
                setattr(server.registry.context, name, value)
            await server.start()
            if wait_until_loaded:
                await server.registry.wait_until_loaded()
            return server

        self.server = self.run(start())
        self.address, self.registry = self.server.address, self.server.registry

    def stop(self):
        server, self.server = self.server, None
        if server:
            self.run(server.stop())

    def kill(self):
        """Stop with no final snapshot, and abandon any in progress, as SIGKILL between two calls would."""
        if self.server:
            self.registry.close = self._close_without_snapshots
            self.stop()

    async def _close_without_snapshots(self):
        for session in list(self.registry.sessions.values()):
            async with session.lock:
                session.close(optstep.Unavailable("the server was killed"))
                await session.log.wait_until_idle()
        if self.registry.data_directory:
            self.registry.data_directory.close()

    async def wait_for_snapshots(self):
        """Wait for any snapshot that is in progress."""
        for session in list(self.registry.sessions.values()):
            while session.log.is_persistent and (task := session.log.snapshots.get_active_task()):
                await asyncio.wait([task])

    @contextlib.contextmanager
    def stopped(self, *, killed=True, wait_until_loaded=True):
        (self.kill if killed else self.stop)()
        yield
        self.start(wait_until_loaded=wait_until_loaded)

    def restart(self, *, killed=True):
        with self.stopped(killed=killed):
            pass

    def get_session_directory(self, session_id):
        return self.data_dir / "sessions" / get_directory_name(session_id)

    def get_journal_bytes(self, session_id):
        return sum(path.stat().st_size for path in self.get_session_directory(session_id).glob("journal-*"))

    def files(self, session_id):
        return {
            path.name: path.read_bytes() for path in self.get_session_directory(session_id).iterdir() if path.is_file()
        }
