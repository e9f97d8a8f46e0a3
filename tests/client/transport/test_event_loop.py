"""The asyncio client keeps file I/O and large copies off the event loop."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest

import optstep
from optstep.tensors import parallel_copy
from tests.support.documents import make_certificates
from tests.support.servers import ServerProcess
from tests.support.skips import skip_unless_installed

# A new interpreter, so that a module which is imported on first use shows as an opened file too.
PRINT_FILES_OPENED_ON_LOOP = """
import asyncio, sys, threading
import numpy as np
import optstep

def record_open(event, args):
    if event == "open" and threading.current_thread() is threading.main_thread():
        opened.append(args[0])

async def train(address, directory, entered):
    sys.addaudithook(record_open)
    tls = optstep.TLS(f"{directory}/server.crt", f"{directory}/client.crt", f"{directory}/client.key")
    client = optstep.aio.connect(address, tls=tls)
    if entered == "True":
        await client
    session = await client.create_session(entered, {"w": [1.0, 2.0]}, optstep.SGD(0.5))
    result = await session.step({"w": [1.0, 1.0]})
    await client.close()
    print(result["w"].tolist(), opened)

opened = []
asyncio.run(train(*sys.argv[1:]))
"""


@skip_unless_installed("openssl")
@pytest.mark.slow
def test_client_with_mutual_tls_opens_no_file_on_loop(start_server, tmp_path):
    pki = make_certificates(tmp_path)
    server = start_server(
        "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key", "--tls-client-ca", pki / "client.crt"
    )
    for entered in ("True", "False"):
        command = [sys.executable, "-c", PRINT_FILES_OPENED_ON_LOOP, server.address, pki, entered]
        assert subprocess.check_output(command, text=True, timeout=120) == "[0.5, 1.5] []\n"


def test_connect_missing_pem_file_raises_when_awaited_or_called(server, tmp_path):
    async def connect_twice():
        with pytest.raises(optstep.InvalidArgument, match=r"cannot read .*missing\.crt"):
            await optstep.aio.connect(server.address, tls=tmp_path / "missing.crt")
        with pytest.raises(optstep.InvalidArgument, match=r"cannot read .*missing\.crt"):
            await optstep.aio.connect(server.address, tls=tmp_path / "missing.crt").list_sessions()

    asyncio.run(connect_twice())


@pytest.fixture(scope="module")
def unix_server(tmp_path_factory):
    with ServerProcess(listen=f"unix:{tmp_path_factory.mktemp('loop')}/socket") as server:
        yield server


@pytest.mark.parametrize("transport", ["stream", "shared_memory", "shards"])
@pytest.mark.slow
def test_large_call_copies_tensors_off_loop(server, unix_server, start_server, session_id, transport, monkeypatch):
    if transport == "shards":
        addresses = [start_server(), start_server()]
    else:
        addresses = [unix_server if transport == "shared_memory" else server]
    copy, copying_threads = parallel_copy._copy, set()

    def record_copy(pairs):
        copying_threads.add(threading.current_thread())
        return copy(pairs)

    async def train():
        async with optstep.aio.connect([target.address for target in addresses]) as client:
            ones, out = np.ones(9_000_000, np.float32), np.empty(9_000_000, np.float32)
            session = await client.create_session(session_id, ones, optstep.SGD(0.25), durable=False)
            results = [await session.step(ones), await session.step(ones, out=out)]
            results += [await session.step(ones, download="bfloat16"), (await session.shared_arrays())[1]]
            await session.delete()
            return [np.unique(result).tolist() for result in results]

    monkeypatch.setattr(parallel_copy, "_copy", record_copy)
    assert asyncio.run(train()) == [[0.75], [0.5], [0.25], [0.25]]
    assert copying_threads
    assert threading.main_thread() not in copying_threads
