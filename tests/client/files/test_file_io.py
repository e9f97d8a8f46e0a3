"""The asyncio client's event loop keeps running during file I/O."""

import asyncio
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import optstep
from optstep.files import archive


@pytest.mark.parametrize("operation", ["export", "export_weights", "import", "restore"])
def test_file_operation_that_blocks_leaves_the_event_loop_running(server, session_id, tmp_path, monkeypatch, operation):
    path, blocked_calls = tmp_path / "run.safetensors", []

    def block_until_loop_runs(owner, name, loop):
        function = getattr(owner, name)

        def call(*args, **options):
            loop.call_soon_threadsafe((loop_ran := threading.Event()).set)
            assert loop_ran.wait(30), f"{name} was called on the event loop"
            blocked_calls.append(name)
            return function(*args, **options)

        patch.setattr(owner, name, call)

    async def run_operation():
        async with optstep.aio.connect(server.address) as client:
            session = await client.create_session(session_id, {"w": np.ones(2)}, optstep.SGD())
            await session.export(path)
            if operation == "import":
                await session.delete()
            functions = (Path, "open"), (Path, "is_dir"), (os.path, "realpath"), (os, "fsync")
            for owner, name in (*functions, (archive, "_write_tensors"), (archive.Reader, "_read_array")):
                block_until_loop_runs(owner, name, asyncio.get_running_loop())
            if operation == "import":
                await client.import_session(session_id, path)
            elif operation == "restore":
                await session.restore(path)
            else:
                await session.export(path, weights_only=operation == "export_weights")

    with monkeypatch.context() as patch:
        asyncio.run(run_operation())
    assert ("_write_tensors" if operation.startswith("export") else "_read_array") in blocked_calls
