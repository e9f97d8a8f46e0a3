import errno
import fcntl
import json
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import optstep
from optstep.files import archive
from tests.support.oracle import serialize_session
from tests.support.sample_sessions import create_sample_session, step_sample_session


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("aggregation", [None, optstep.Buffered(3, staleness_exponent=0), optstep.Sync(1)], ids=repr)
def test_export_imported_on_another_server_continues_bit_for_bit(
    client, session_id, dedicated_server, path, aggregation
):
    original = create_sample_session(client, session_id, aggregation=aggregation, ttl=3600)
    step_sample_session(original, *range(5))
    original.export(path)
    imported = dedicated_server.client.import_session("imported", path)
    dedicated_server.restart()
    assert imported.info().settings == original.info().settings
    assert serialize_session(imported) == serialize_session(original)
    for session in (original, imported):
        step_sample_session(session, *range(5, 10))
    assert serialize_session(imported) == serialize_session(original)


def test_export_of_velocity_session_continues_on_another_server(client, session_id, dedicated_server, path):
    weight = 1.0
    for _ in range(2):
        weight, _ = client.momentum_step(weight, 1.0, lr=0.1, session_id=session_id)
    client.session(session_id).export(path)
    dedicated_server.client.import_session("imported", path)
    assert dedicated_server.client.momentum_step(weight, 1.0, lr=0.1, session_id="imported")[0] == pytest.approx(0.439)


def test_export_and_import_keep_nesting_and_report_progress(client, session_id, dedicated_server, path):
    params, reports = {"layer": [np.ones(1_200_000), {"bias": np.zeros(2)}]}, ([], [])
    client.create_session(session_id, params, optstep.SGD()).export(
        path, progress=lambda *counts: reports[0].append(counts)
    )
    imported = dedicated_server.client.import_session(
        "imported", str(path), progress=lambda *counts: reports[1].append(counts)
    )
    assert imported.pull()["layer"][1]["bias"].tolist() == [0, 0]
    for each in reports:
        assert len(each) > 1 and each == sorted(each)
    assert reports[0][-1][0] == reports[0][-1][1] > 9_600_000


@pytest.mark.slow
def test_export_read_by_safetensors_has_all_tensors(client, session_id, path):
    import safetensors.torch
    import torch

    params = {"w": np.array([1.0, 2.0], np.float32), "half": np.array([1.0], bfloat16), "count": np.array(3)}
    session = client.create_session(session_id, params, optstep.Momentum(0.5))
    session.push({"w": [1.0, 1.0], "half": [1.0]})
    session.export(path)
    expected = {"w": [0.5, 1.5], "half": [0.5], "count": 3, "optstep/master/half": [0.5]}
    expected |= {"optstep/velocity/w": [0.5, 0.5], "optstep/velocity/half": [0.5]}
    expected |= {"optstep/step/w": 1, "optstep/step/half": 1}
    for library in (safetensors.numpy, safetensors.torch):
        assert {name: tensor.tolist() for name, tensor in library.load_file(path).items()} == expected
    assert safetensors.torch.load_file(path)["half"].dtype == torch.bfloat16
    with safetensors.safe_open(path, "np") as file:
        record = json.loads(file.metadata()["optstep"])
    assert (record["format"], record["settings"]["groups"][0]["rule"]["lr"]) == (archive.FORMAT, 0.5)


def test_import_torch_state_dict_with_rule_creates_session(client, session_id, path):
    import safetensors.torch
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(torch.bfloat16)
    safetensors.torch.save_file(model.state_dict(), path, {"format": "pt"})
    with pytest.raises(optstep.InvalidArgument, match="needs a rule"):
        client.import_session(session_id, path)
    session = client.import_session(session_id, path, optstep.SGD(1))
    pulled = session.pull()
    assert {name: x.tolist() for name, x in pulled.items()} == {n: x.tolist() for n, x in model.state_dict().items()}
    assert (pulled["0.weight"].dtype, pulled["1.num_batches_tracked"].dtype) == (bfloat16, np.int64)
    assert session.step({"1.bias": np.ones(3)})["1.bias"].tolist() == [-1, -1, -1]


def test_import_with_rule_keeps_state_unless_rule_type_changes(client, session_id, dedicated_server, path):
    session = client.create_session(session_id, 1.0, optstep.Momentum(0.1))
    session.push(1.0)
    session.export(path)
    assert dedicated_server.client.import_session("a", path, optstep.Momentum(0.2)).step(1.0) == pytest.approx(
        0.9 - 0.09 - 0.2
    )
    other = dedicated_server.client.import_session("b", path, optstep.SGD(0.1, momentum=0.9))
    assert other.state()["step"] == 0 and other.step(1.0) == pytest.approx(0.8)


def test_import_with_rule_keeps_master_weights(client, session_id, dedicated_server, path):
    session = client.create_session(session_id, np.ones(1, bfloat16), optstep.SGD(2**-12))
    session.push(np.ones(1))
    session.export(path)
    assert dedicated_server.client.import_session("a", path, optstep.Adam()).state()["master"].tolist() == [1 - 2**-12]


def test_export_to_symbolic_link_replaces_its_target(client, session_id, path):
    path.write_text("old")
    (link := path.with_name("link")).symlink_to(path)
    client.create_session(session_id, {"w": np.ones(2)}, optstep.SGD()).export(link)
    assert link.is_symlink() and safetensors.numpy.load_file(path)["w"].tolist() == [1, 1]


def test_export_of_non_contiguous_or_empty_arrays_keeps_values(client, session_id, dedicated_server, path):
    table = np.arange(12.0).reshape(3, 4)
    arrays = {"fortran": np.asfortranarray(table), "strided": table[::2, ::-1], "big": table.astype(">f4")}
    arrays |= {"frozen": np.broadcast_to(table[0], (2, 4)), "scalar": np.array(2.0), "empty": np.zeros((0, 3))}
    arrays |= {"byte": np.array([1], np.uint8), "unaligned": table + 1}
    expected = {name: (array.shape, array.tolist()) for name, array in arrays.items()}
    client.create_session(session_id, arrays, optstep.Adam()).export(path)
    for loaded in (dedicated_server.client.import_session("a", path).pull(), safetensors.numpy.load_file(path)):
        assert {name: (loaded[name].shape, loaded[name].tolist()) for name in arrays} == expected
    archive.write(path, {}, {("parameter", name): array for name, array in arrays.items()})
    with archive.read(path) as file:
        assert {name: (array.shape, array.tolist()) for (_, name), array in file.arrays()} == expected


def test_export_to_just_imported_path_replaces_the_file(client, session_id, dedicated_server, path):
    safetensors.numpy.save_file({"w": np.ones(100_000)}, path)
    session = client.import_session(session_id, path, optstep.SGD(0.5))
    session.push({"w": np.ones(100_000)})
    session.export(path)
    assert (dedicated_server.client.import_session("a", path).pull()["w"] == 0.5).all()
    assert sorted(each.name for each in path.parent.iterdir()) == ["data", path.name]


KILLED_EXPORT = """
import os, resource, signal, sys, optstep
session = optstep.connect(sys.argv[1]).session(sys.argv[2])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The write that exceeds the limit ends the process.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
session.export(sys.argv[3])
"""


def test_export_killed_while_writing_keeps_previous_file(server, client, session_id, dedicated_server, path):
    session = client.create_session(session_id, np.ones(100_000), optstep.SGD(0.5))
    session.export(path)
    session.push(np.ones(100_000))
    killed = subprocess.run([sys.executable, "-c", KILLED_EXPORT, server.address, session_id, path], check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert (dedicated_server.client.import_session("a", path).pull() == 1).all()


def test_export_after_power_loss_is_intact(client, session_id, disk, tmp_path):
    client.create_session(session_id, 1.0, optstep.SGD()).export(disk.root / "run")
    disk.write_after_power_loss(disk.take_snapshot(), tmp_path / "left")
    assert (tmp_path / "left" / "run").read_bytes() == (disk.root / "run").read_bytes()


def test_export_and_import_with_invalid_path_are_rejected(client, session_id, tmp_path):
    session = client.create_session(session_id, 1.0, optstep.SGD())
    os.mkfifo(tmp_path / "pipe")
    for target in (tmp_path / "missing" / "file", tmp_path, tmp_path / "pipe"):
        with pytest.raises(optstep.InvalidArgument, match="cannot write"):
            session.export(target)
        with pytest.raises(optstep.InvalidArgument, match="no .safetensors file" if target.is_dir() else "cannot read"):
            client.import_session("never", target)
    assert (tmp_path / "pipe").is_fifo()


def test_import_unsupported_dtype_is_rejected_by_name(client, path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(optstep.InvalidArgument, match='"w"'):
        client.import_session("never", path, optstep.SGD())


@pytest.fixture(scope="module")
def exported(client, tmp_path_factory):
    session, path = create_sample_session(client, "exported"), tmp_path_factory.mktemp("export") / "run"
    step_sample_session(session, 1, 2)
    session.export(path)
    yield path, path.read_bytes(), serialize_session(session)
    session.delete()


@pytest.mark.slow
@settings(max_examples=200)
@given(seed=st.integers(0, 2**32))
def test_import_with_flipped_bit_raises_data_loss_or_is_exact(client, exported, seed):
    path, data, expected = exported
    random, damaged = np.random.default_rng(seed), bytearray(data)
    damaged[random.integers(len(data))] ^= 1 << random.integers(8)
    path.write_bytes(damaged)
    try:
        session = client.import_session("damaged export", path, durable=False)
    except optstep.DataLoss:
        return
    actual = serialize_session(session)
    session.delete()
    assert actual == expected


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_export_new_file_follows_the_umask(client, session_id, path, weights_only, umask, expected_mode):
    session = client.create_session(session_id, 1.0, optstep.SGD())
    previous_umask = os.umask(umask)
    try:
        session.export(path, weights_only=weights_only)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(path.stat().st_mode) == expected_mode


def test_export_existing_file_keeps_its_mode_and_snapshots_stay_private(dedicated_server, path):
    path.touch()
    path.chmod(0o640)
    dedicated_server.client.create_session("run", 1.0, optstep.SGD()).export(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert (
        stat.S_IMODE((dedicated_server.get_session_directory("run") / "snapshot-1.safetensors").stat().st_mode) == 0o600
    )


@pytest.mark.parametrize("weights_only", [False, True])
def test_export_on_windows_syncs_only_a_writable_file(client, session_id, path, monkeypatch, weights_only):
    session, synced_sizes = client.create_session(session_id, {"w": np.ones(2)}, optstep.SGD()), []

    def sync_writable_file(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced_sizes.append(os.fstat(descriptor).st_size)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "fsync", sync_writable_file)
        for name in ("fdatasync", "pread", "preadv", "fchmod"):
            patch.delattr(os, name)
        session.export(path, weights_only=weights_only)
        session.restore(path)
    assert synced_sizes == [path.stat().st_size]


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["export", "export_weights", "restore"])
def test_retry_after_a_failed_read_completes_the_file_operation(dedicated_server, path, operation):
    with optstep.connect(dedicated_server.address, timeout=2) as client:
        dedicated_server.client.create_session("run", {"w": np.ones(1)}, optstep.SGD(1)).export(path)
        dedicated_server.client.session("run").push({"w": [1.0]})
        session = client.session("run")
        with dedicated_server.stopped(), pytest.raises(optstep.Unavailable) as caught:
            session.restore(path) if operation == "restore" else session.export(path, weights_only="_" in operation)
        dedicated_server.client.list_sessions()
        assert caught.value.retry() is None
    expected = [1] if operation == "restore" else [0]
    assert (
        safetensors.numpy.load_file(path)["w"].tolist()
        == dedicated_server.client.session("run").pull()["w"].tolist()
        == expected
    )
