"""The ways to run the server and to crash it. A host is a context manager, and keeps its address across restarts."""

import contextlib
import functools
import signal
import sys

from tests.stress import frequent_snapshot_server
from tests.support.polling import wait_until
from tests.support.server_thread import ServerThread
from tests.support.servers import ServerProcess


class ThreadHost(contextlib.ExitStack):
    """A server in the test's process. It restarts in milliseconds, and its clock and memory accounts are accessible."""

    # By crash kind: a function that stops the server.
    CRASH_KINDS = {"crash": ServerThread.kill, "shutdown": ServerThread.stop}  # noqa: RUF012
    # The frequencies that differ from `ACTION_WEIGHTS`. This server cannot stop in the middle of a call.
    ACTION_WEIGHTS = {"restart_during_push": 0}  # noqa: RUF012

    def __init__(self, data_dir, address):
        super().__init__()
        self._time = 0.0
        overrides = {"clock": lambda: self._time, "snapshot_policy": frequent_snapshot_server.FREQUENT_SNAPSHOTS}
        self.server = ServerThread(data_dir, context_overrides=overrides)
        self.server.address = address
        self.enter_context(self.server)

    def advance_clock(self, seconds):
        """Advance the clock that measures idle time, and fire the expiry timers, which use the event loop's clock."""
        registry = self.server.registry

        async def fire_timers():
            self._time += seconds
            for session_id in list(registry.expiry._timers):
                registry.expiry.schedule(registry.sessions[session_id])

        self.server.run(fire_timers())

    def write_checkpoint(self, session_id):
        async def is_ready():
            return True

        session = self.server.registry.sessions[session_id]
        assert self.server.run(session.log.snapshots.write_checkpoint(session.lock, 1, is_ready))

    def check_idle_server(self):
        """Only the existing sessions have claimed memory, and no call has."""
        registry, budget = self.server.registry, self.server.server.service.budget
        wait_until(lambda: budget.used == 0, timeout=30)
        assert registry.context.memory.used == sum(session.reserved_bytes for session in registry.sessions.values())


class ProcessHost(contextlib.ExitStack):
    """`optstep serve` in a child process. A restart takes seconds, so it is rare."""

    CRASH_KINDS = {"SIGKILL": functools.partial(ServerProcess.stop, how=signal.SIGKILL)}  # noqa: RUF012
    ACTION_WEIGHTS = dict.fromkeys(
        ["restart", "advance_clock", "restore_checkpoint", "lose_journal", "restore_backup"], 0
    ) | {"restart_during_push": 5}

    def __init__(self, data_dir, address):
        super().__init__()
        command = [sys.executable, frequent_snapshot_server.__file__]
        self.server = self.enter_context(ServerProcess(data_dir=data_dir, listen=address, command=command))

    def check_idle_server(self):
        """The server has logged no exception."""
        assert "Traceback" not in self.server.log()


HOSTS = {"thread": ThreadHost, "process": ProcessHost}
