"""Export, import and restore keep a large session's tensors in files, and not in the client's memory."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

import optstep
from tests.support.oracle import serialize_session

ROUND_TRIP = """
import sys, optstep
def get_peak_bytes():  # ru_maxrss would include the memory of the process that forked this one.
    return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
path, *addresses = sys.argv[1:]
client = optstep.connect(addresses if len(addresses) > 1 else addresses[0])
session = client.create_session("a", {"w": optstep.Normal((2**20, 32))}, optstep.Adagrad())
initial_bytes, expected = get_peak_bytes(), session.pull(rows={"w": [5, 2**20 - 1]})["w"]
session.export(path)
session.export(path + ".model", weights_only=True)
session.restore(path + ".model")
session.delete()
imported = client.import_session("b", path, optstep.Adagrad(0.5))
assert (imported.pull(rows={"w": [5, 2**20 - 1]})["w"] == expected).all()
print(get_peak_bytes() - initial_bytes)
"""


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "unix", "shards"])
def test_round_trip_of_a_256_mib_session_adds_little_resident_memory(start_server, tmp_path, transport):
    listen = f"unix:{tmp_path}/socket" if transport == "unix" else "127.0.0.1:0"
    addresses = [start_server(listen=listen).address for _ in range(2 if transport == "shards" else 1)]
    command = [sys.executable, "-c", ROUND_TRIP, tmp_path / "export", *addresses]
    try:
        assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) < 96 * 2**20
    finally:
        for path in tmp_path.glob("export*"):
            path.unlink()


@pytest.fixture
def large_session(client, session_id):
    session = client.create_session(session_id, {"w": optstep.Normal((2**21 + 1,))}, optstep.Adam())
    session.push({"w": np.ones(2**21 + 1, np.float32)})
    return session


def test_asyncio_export_through_a_mapped_file_imports_bit_for_bit(server, large_session, serve, tmp_path):
    async def move_session():
        async with optstep.aio.connect(server.address) as source, optstep.aio.connect(target.address) as destination:
            await (await source.session(large_session.id)).export(tmp_path / "export")
            await (await destination.import_session("a", tmp_path / "export")).export(tmp_path / "export")

    target = serve(None)
    asyncio.run(move_session())
    assert serialize_session(target.client.import_session("b", tmp_path / "export")) == serialize_session(large_session)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_large_export_with_invalid_path_or_damage_is_rejected(client, large_session, tmp_path):
    with pytest.raises(optstep.InvalidArgument, match="cannot write"):
        large_session.export(tmp_path / "missing" / "export")
    large_session.export(path := tmp_path / "export")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(optstep.DataLoss, match="checksum"):
        large_session.restore(path)
