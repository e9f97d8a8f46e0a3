"""What earlier versions wrote must open. Never regenerate a fixture to make these pass."""

import json
import shutil

import pytest

from optstep.files import archive
from tests.server.storage.make_fixture import FIXTURES, RETRY_REQUESTS, fill_buffer, get_contents, get_history

for_every_format = pytest.mark.parametrize("format_number", range(1, archive.FORMAT + 1))
# Format 1 has no steps. Those of "direct" come from the step count of 40 that its journal assigns to one tensor.
EXPECTED_STEPS = {
    1: {"direct": 40, "buffered": 2, "rounds": 2, "small": 2, "velocity": 2},
    2: {"direct": 50, "buffered": 2, "rounds": 1, "small": 2, "velocity": 2, "restored": 102},
}


@pytest.fixture
def fixture_directory(format_number):
    return FIXTURES / f"format-{format_number}"


@pytest.fixture
def fixture_server(fixture_directory, serve, tmp_path):
    shutil.copytree(fixture_directory / "sessions", tmp_path / "data" / "sessions")
    return serve(tmp_path / "data")


@for_every_format
def test_data_directory_of_every_format_has_expected_contents(fixture_directory, fixture_server):
    assert all(next(path.glob("journal*")).stat().st_size for path in fixture_directory.glob("sessions/*"))
    expected, client = json.loads((fixture_directory / "expected.json").read_text()), fixture_server.client
    for _ in range(2):  # As it was written, and as this version writes it back.
        assert {
            info.session_id: get_contents(client.session(info.session_id)) for info in client.list_sessions()
        } == expected
        fixture_server.restart(killed=False)


@for_every_format
def test_stored_sessions_of_every_format_continue_stepping(fixture_directory, fixture_server):
    client = fixture_server.client
    assert [fixture_server.stub.Step(request).outcome.repeated for request in RETRY_REQUESTS] == [True, True]
    assert client.session("small").step(1.0) == pytest.approx(0.439)
    assert client.momentum_step(1.0, 1.0, lr=0.1, session_id="velocity")[1] == pytest.approx(0.271)
    assert client.session("buffered").description.round_pushes == 2
    filled = json.loads((fixture_directory / "filled.json").read_text())
    assert fill_buffer(client) == {name: pytest.approx(values, rel=1e-12) for name, values in filled.items()}


@for_every_format
def test_stored_sessions_of_every_format_have_their_steps(format_number, fixture_server):
    for _ in range(2):
        assert {info.session_id: info.steps for info in fixture_server.client.list_sessions()} == EXPECTED_STEPS[
            format_number
        ]
        fixture_server.restart(killed=False)


@pytest.mark.parametrize("format_number", range(2, archive.FORMAT + 1))
def test_stored_sessions_since_format_2_have_their_history(fixture_directory, fixture_server):
    expected = json.loads((fixture_directory / "history.json").read_text())
    for _ in range(2):
        assert {
            session_id: get_history(fixture_server.client.session(session_id)) for session_id in expected
        } == expected
        fixture_server.restart(killed=False)


@for_every_format
def test_restore_export_of_every_format_sets_tensors_and_steps(format_number, fixture_directory, fixture_server):
    session = fixture_server.client.session("direct")
    expected = get_contents(session)
    session.assign({"scalar": 0.0}, {"step": {"scalar": 0}}, steps=1000)
    session.restore(fixture_directory / "export.safetensors")
    assert get_contents(session) == expected | {"version": expected["version"] + 2}
    assert session.steps == EXPECTED_STEPS[format_number]["direct"]


@for_every_format
def test_import_of_every_format_has_expected_contents(format_number, fixture_directory, serve):
    expected = json.loads((fixture_directory / "expected.json").read_text())["direct"]
    imported = get_contents(session := serve(None).client.import_session("a", fixture_directory / "export.safetensors"))
    assert session.steps == EXPECTED_STEPS[format_number]["direct"]
    assert imported | {"incarnation": expected["incarnation"], "version": expected["version"]} == expected
