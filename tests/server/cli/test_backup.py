"""`optstep sessions export --all` and `import --all`."""

import pytest

import optstep
from tests.support.cli import get_output, invoke
from tests.support.oracle import serialize_session
from tests.support.sample_sessions import create_sample_session, step_sample_session

SESSION_IDS = ["run", "RUN", "../escape", "-x", ".", "a\0\x1b[2J", "😀" * 1024]


def run_sessions(address, *args):
    return invoke("sessions", *args, OPTSTEP_ADDRESS=address)


@pytest.mark.parametrize("server_count", [1, 2])
def test_export_all_then_import_all_reproduces_every_session(serve, tmp_path, server_count):
    address, target = ",".join(serve(None).address for _ in range(server_count)), serve(None)
    with optstep.connect(address.split(",")) as client:
        sessions = [client.create_session(name, {"w": [1.0, 2.0], "b": 3.0}, optstep.Adam()) for name in SESSION_IDS]
        for index, session in enumerate(sessions):
            session.push({"w": [index, 1.0]})
        expected = {session.id: serialize_session(session) for session in sessions}
    output = get_output(run_sessions(address, "export", "--all", tmp_path / "new" / "backup"))
    assert output.endswith("Finished 7 sessions\n") and output.replace("\n", "").isprintable()
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path / "new" / "backup"}
    get_output(run_sessions(target.address, "import", "--all", tmp_path / "new" / "backup"))
    assert {name: serialize_session(target.client.session(name)) for name in SESSION_IDS} == expected


def test_export_all_with_a_damaged_session_exports_the_others_and_fails(dedicated_server, tmp_path):
    for name in "ab":
        step_sample_session(create_sample_session(dedicated_server.client, name), 1)
    with dedicated_server.stopped():
        (dedicated_server.get_session_directory("a") / "journal-1").write_bytes(b"")
    result = run_sessions(dedicated_server.address, "export", "--all", tmp_path / "backup")
    assert result.exit_code == 1 and "Cannot export a: " in result.stderr and "1 of 2 sessions" in result.stderr
    assert [path.name[:2] for path in (tmp_path / "backup").iterdir()] == ["b_"]


@pytest.mark.parametrize(
    ("args", "message"),
    [(["export", "a", "--all=x"], "cannot be combined"), (["export", "a"], "FILE"), (["import", "--all=x"], "holds")],
)
def test_backup_command_with_invalid_arguments_names_the_cause(server, args, message):
    result = run_sessions(server.address, *args)
    assert result.exit_code and message in result.stderr
