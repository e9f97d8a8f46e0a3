"""An error from the operating system is reported with its own reason, and a retry succeeds once it is fixed."""

import errno
import mmap
import os
import resource

import numpy as np
import pytest

import optstep
from optstep_server.storage.session_files import SessionFiles

CAUSES = [
    (errno.ENOSPC, "DISK_FULL"),
    (errno.EDQUOT, "DISK_FULL"),
    (errno.EMFILE, "TOO_MANY_OPEN_FILES"),
    (errno.ENFILE, "TOO_MANY_OPEN_FILES"),
    (errno.ENOMEM, "OUT_OF_MEMORY"),
    (errno.EIO, "STORAGE_ERROR"),
    (errno.EROFS, "STORAGE_ERROR"),
    (errno.EACCES, "STORAGE_ERROR"),
]


def build_failing_function(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def assert_refused(call, code, reason):
    with pytest.raises(optstep.ResourceExhausted, match=os.strerror(code)) as failure:
        call()
    assert (failure.value.reason, failure.value.may_have_applied) == (reason, False)


@pytest.mark.parametrize(("code", "reason"), CAUSES)
def test_write_with_os_error_reports_its_cause(dedicated_server, monkeypatch, code, reason):
    session = dedicated_server.client.create_session("a", 1.0, optstep.SGD(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", build_failing_function(code))
        patch.setattr(SessionFiles, "_write_archive", build_failing_function(code))
        assert_refused(lambda: session.step(1.0), code, reason)
        assert_refused(lambda: session.assign(None, groups=optstep.Adam()), code, reason)
        assert_refused(lambda: dedicated_server.client.create_session("b", 1.0, optstep.SGD()), code, reason)
    assert session.step(1.0) == 0


@pytest.mark.slow
def test_step_with_no_file_descriptors_names_that_cause(start_server, tmp_path):
    server = start_server(data_dir=tmp_path)
    with server.connect() as client:
        session = client.create_session("a", 1.0, optstep.SGD(1))
        session.push(0.0)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        assert_refused(lambda: session.step(1.0), errno.EMFILE, "TOO_MANY_OPEN_FILES")
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        assert session.step(1.0) == 0


@pytest.mark.parametrize(("code", "reason"), CAUSES[2:])
def test_load_with_os_error_is_not_damage_and_succeeds_on_retry(dedicated_server, monkeypatch, code, reason):
    session = dedicated_server.client.create_session("a", 1.0, optstep.SGD(1))
    dedicated_server.client.create_session("b", 1.0, optstep.SGD(1))
    session.push(1.0)
    open_file, fail = os.open, build_failing_function(code)
    with monkeypatch.context() as patch:
        with dedicated_server.stopped():
            patch.setattr(
                os,
                "open",
                lambda path, *args, **kwargs: (fail if str(path).endswith(".safetensors") else open_file)(
                    path, *args, **kwargs
                ),
            )
        assert_refused(session.pull, code, reason)
        assert_refused(lambda: dedicated_server.client.create_session("a", 5.0, optstep.SGD()), code, reason)
        assert_refused(lambda: dedicated_server.client.delete_session("a"), code, reason)
        dedicated_server.client.delete_session("b", force=True)
        (listed,) = dedicated_server.client.list_sessions()
        assert (listed.session_id, listed.damage, os.strerror(code) in listed.load_error) == ("a", "", True)
    assert session.step(1.0) == -1
    dedicated_server.restart()
    assert [(info.session_id, info.version) for info in dedicated_server.client.list_sessions()] == [("a", 2)]


def test_session_with_no_memory_to_map_is_not_damaged(dedicated_server, monkeypatch):
    session = dedicated_server.client.create_session("a", optstep.Normal((200_000,), mean=1, std=0), optstep.SGD())
    with monkeypatch.context() as patch:
        with dedicated_server.stopped():
            patch.setattr(mmap, "mmap", build_failing_function(errno.ENOMEM))
        assert_refused(session.info, errno.ENOMEM, "OUT_OF_MEMORY")
        table = optstep.Normal((200_000,))
        assert_refused(
            lambda: dedicated_server.client.create_session("b", table, optstep.SGD()), errno.ENOMEM, "OUT_OF_MEMORY"
        )
    assert np.all(session.pull() == 1)
