import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import optstep
from optstep.model_spec import ModelSpec
from tests.support.cli import get_error_line, get_output, invoke, open_silent_listener, spawn
from tests.support.model_files import set_model_spec, write_sharded_model

UNPRINTABLE_NAME = "[bold red]x[/] :smile: \x1b[2J\x9b\u202e\n"
ESCAPED_NAME = r'"[bold red]x[/] :smile: \u001b[2J\x9b\u202e\n'


@pytest.fixture
def run_sessions(server):
    return lambda *args, **variables: invoke("sessions", *args, OPTSTEP_ADDRESS=server.address, **variables)


@pytest.fixture
def session(client, session_id):
    params = {"w": np.ones((32, 16), np.float32), "count": np.zeros((), np.int64)}
    session = client.create_session(session_id, params, optstep.Momentum(lr=0.1, nesterov=True), ttl=3600)
    session.push({"w": np.ones((32, 16))})
    return session


@pytest.fixture
def other_id(client, session_id):
    yield f"{session_id}-other"
    client.delete_session(f"{session_id}-other", missing_ok=True)


@pytest.fixture
def model(tmp_path):
    save_file({"w": np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def find_row(text, start):
    [line] = (line for line in text.splitlines() if line.startswith(start))
    return " ".join(line.split())


def test_list_prints_row_per_session(run_sessions, session):
    assert find_row(get_output(run_sessions("list")), session.id) == f"{session.id} 1 2 4.0 KiB Momentum disk"


def test_list_json_has_session_fields(run_sessions, session):
    [record] = (
        record
        for record in json.loads(get_output(run_sessions("list", "--json")))
        if record["session_id"] == session.id
    )
    assert (record["version"], record["tensor_count"], record["durable"], record["ttl"]) == (1, 2, True, 3600)


def test_show_prints_settings_and_tensors(run_sessions, session):
    text = get_output(run_sessions("show", session.id))
    assert find_row(text, "Expires") == "Expires after 3,600 s unused"
    assert find_row(text, "w ") == "w float32 (32, 16) Momentum(lr=0.1, nesterov=True)"
    assert find_row(text, "count ") == "count int64 () only stored"


def test_show_json_has_parameters_and_rules(run_sessions, session):
    record = json.loads(get_output(run_sessions("show", session.id, "--json")))
    assert record["parameters"][0] == {"name": "w", "dtype": "float32", "shape": [32, 16]}
    assert record["groups"][0]["rule"] == {"kind": "Momentum", "lr": 0.1, "momentum": 0.9, "nesterov": True}


def test_delete_missing_session_fails_unless_missing_ok(run_sessions, session):
    assert json.loads(get_output(run_sessions("delete", "absent", session.id, "--missing-ok", "--json"))) == {
        "deleted": [session.id]
    }
    with pytest.raises(optstep.NotFound):
        session.pull()
    assert get_error_line(run_sessions("delete", session.id)) == f'Error: there is no session "{session.id}"'


def test_delete_partial_failure_prints_deleted_ids(run_sessions, session):
    result = run_sessions("delete", session.id, "absent", "--json")
    assert "absent" in get_error_line(result) and json.loads(result.stdout) == {"deleted": [session.id]}


@pytest.mark.parametrize("terminal", [{}, {"FORCE_COLOR": 1, "COLUMNS": 400}])
def test_commands_name_with_control_characters_is_escaped(run_sessions, server, client, terminal):
    client.create_session(UNPRINTABLE_NAME, {UNPRINTABLE_NAME + "tensor": 1.0}, optstep.SGD())
    try:
        list_output, show_output = (
            get_output(run_sessions("list", **terminal)),
            get_output(run_sessions("show", UNPRINTABLE_NAME, **terminal)),
        )
        top_output = get_output(invoke("top", "--once", "--interval=0.01", "--address", server.address, **terminal))
        assert (
            json.loads(get_output(run_sessions("show", UNPRINTABLE_NAME, "--json")))["session_id"] == UNPRINTABLE_NAME
        )
    finally:
        deleted = get_output(run_sessions("delete", UNPRINTABLE_NAME, **terminal))
    assert ESCAPED_NAME + "tensor" in show_output
    for text in (list_output, show_output, top_output, deleted, get_error_line(run_sessions("show", UNPRINTABLE_NAME))):
        assert ESCAPED_NAME in text
        assert not any(sequence in text for sequence in ("\x1b[2J", "\x9b", "\u202e"))


def test_export_then_import_continues_identically(run_sessions, client, session, other_id, tmp_path):
    file = tmp_path / "run.safetensors"
    assert "2 tensors" in get_output(run_sessions("export", session.id, file))
    np.testing.assert_allclose(load_file(file)["w"], 0.81, rtol=1e-6)
    get_output(run_sessions("import", other_id, file))
    gradients = {"w": np.ones((32, 16))}
    resumed_weights = client.session(other_id).step(gradients)["w"]
    np.testing.assert_allclose(resumed_weights, 0.539, rtol=1e-6)
    np.testing.assert_array_equal(resumed_weights, session.step(gradients)["w"])


def test_export_on_terminal_shows_progress_bar(run_sessions, session, tmp_path):
    result = run_sessions("export", session.id, tmp_path / "run.safetensors", FORCE_COLOR=1, TERM="xterm")
    assert "Exporting" in result.stderr
    assert "4.0/4.0 KiB" in result.stderr


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("adam", optstep.Adam()),
        ("SGD(0.5, momentum=0.9, nesterov=True)", optstep.SGD(0.5, momentum=0.9, nesterov=True)),
        (" AdamW(lr=3e-4, betas=(0.8, 0.9))", optstep.AdamW(3e-4, betas=(0.8, 0.9))),
    ],
)
def test_import_plain_model_uses_rule_and_aggregation_flags(run_sessions, client, session_id, model, text, rule):
    get_output(
        run_sessions("import", session_id, model, "--rule", text, "--aggregation=Sync(workers=4)", "--no-durable")
    )
    settings = client.session(session_id).description.settings
    assert (settings.groups[0].rule, settings.aggregation, settings.durable) == (rule, optstep.Sync(4), False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "such as --rule Adam"),
        (["--rule=Adum"], "not one of Momentum, SGD, DelayedNesterov, Adam"),
        (["--rule=Sync(2)"], "not one of"),
        (["--rule=Adam(lr=-1)"], "lr must be at least 0"),
        (["--rule=Adam(speed=1)"], "speed"),
        (["--rule=Adam(lr=abs(1))"], "not a constructor call"),
        (["--rule=Adam(lr=1"], "not a constructor call"),
        (["--rule=Adam", "--aggregation=Sync"], "workers"),
    ],
)
def test_import_invalid_rule_creates_no_session(run_sessions, client, session_id, model, flags, cause):
    assert cause in get_error_line(run_sessions("import", session_id, model, *flags))
    with pytest.raises(optstep.NotFound):
        client.session(session_id)


def test_import_and_export_invalid_file_print_one_line(run_sessions, session, other_id, model, tmp_path):
    assert "does not exist" in get_error_line(run_sessions("import", other_id, tmp_path / "absent"))
    assert "cannot write" in get_error_line(run_sessions("export", session.id, tmp_path / "absent" / "file"))
    assert session.id in get_error_line(run_sessions("import", session.id, model, "--rule=Adam"))
    model.write_bytes(model.read_bytes()[:-1])
    assert "not a whole safetensors file" in get_error_line(run_sessions("import", other_id, model))


@pytest.mark.parametrize("command", [["sessions", "list"], ["sessions", "delete", "x"], ["top"], ["health"]])
def test_commands_absent_server_fail_immediately(command, tmp_path):
    line = get_error_line(invoke(*command, f"--address=unix:{tmp_path}/s", "--connect-timeout=3600"))
    assert line.endswith("nothing is listening there")


def test_health_unresponsive_server_times_out():
    listener, port = open_silent_listener()
    with listener:
        assert "no answer within 0.2 s" in get_error_line(
            invoke("health", f"--address=:{port}", "--connect-timeout=0.2")
        )


def test_client_commands_do_not_import_numba(server):
    result = spawn("sessions", "list", "--address", server.address, python=["-X", "importtime"])
    assert result.stdout.startswith("ID")
    assert "numba" not in result.stderr


def test_command_unexpected_exception_prints_one_line(run_sessions, monkeypatch):
    monkeypatch.setattr(optstep.Client, "list_sessions", lambda _, **_options: {}["two\nlines"])
    result = run_sessions("list")
    assert (result.exit_code, result.stderr) == (1, "Error: unexpected KeyError: 'two\\nlines'\n")


def test_show_after_an_assignment_gives_steps_and_no_internal_field(run_sessions, session):
    session.assign({"w": np.zeros((32, 16))}, steps=1200)
    assert find_row(get_output(run_sessions("show", session.id)), "Steps") == "Steps 1,200"
    record = json.loads(get_output(run_sessions("show", session.id, "--json")))
    assert (record["version"], record["steps"]) == (2, 1200)
    assert record.keys() == {
        *("session_id", "incarnation", "version", "steps", "parameters", "tensor_count", "size_bytes", "velocity_only"),
        *("round_pushes", "waiting_for", "damage", "other_shards", "groups", "aggregation", "clip_norm", "ttl"),
        *("durable", "clip_push_norm", "last_step", "workers"),
    }


def test_import_directory_or_index_creates_the_whole_model(run_sessions, client, session_id, other_id, tmp_path):
    index = write_sharded_model(tmp_path)
    assert index.name in get_error_line(
        run_sessions("import", session_id, next(tmp_path.glob("*.safetensors")), "--rule=SGD")
    )
    for name, path in ((session_id, tmp_path), (other_id, index)):
        assert "3 tensors" in get_output(run_sessions("import", name, path, "--rule=SGD"))
        assert client.session(name).pull()["c"].tolist() == [3]


def test_import_pickle_without_a_rule_names_the_file_type(run_sessions, session_id, tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"PK\x03\x04" + bytes(40))
    assert "torch.save" in get_error_line(run_sessions("import", session_id, path))


def test_import_rule_keeps_buffered_pushes(run_sessions, client, session_id, other_id, tmp_path):
    session = client.create_session(session_id, 0.0, optstep.SGD(1.0), aggregation=optstep.Buffered(4))
    for _ in range(3):
        session.push(-1.0)
    session.export(tmp_path / "run")
    get_output(run_sessions("import", other_id, tmp_path / "run", "--rule=SGD(lr=2.0)"))
    assert client.session(other_id).step(-5.0) == 4


def test_export_weights_only_writes_the_model_and_warns_in_one_line(stub, run_sessions, session, tmp_path):
    set_model_spec(stub, session, ModelSpec(local=("adjacency",)))
    result = run_sessions("export", session.id, tmp_path / "model.safetensors", "--weights-only")
    [line] = result.stderr.splitlines()
    assert result.exit_code == 0 and line.startswith("Warning: ") and '"adjacency"' in line
    assert load_file(tmp_path / "model.safetensors").keys() == {"w", "count"}


def test_restore_rolls_the_session_back_or_fails_in_one_line(run_sessions, session, model, tmp_path):
    session.export(tmp_path / "run")
    session.push({"w": np.full((32, 16), 100)})
    assert 'lacks "count"' in get_error_line(run_sessions("restore", session.id, model))
    assert "(step 1)" in get_output(run_sessions("restore", session.id, tmp_path / "run"))
    session.pull()
    np.testing.assert_allclose(session.step({"w": np.ones((32, 16))})["w"], 0.539, rtol=1e-6)


def test_import_without_durable_flag_works_on_scratch_server(serve, model):
    scratch_server = serve(None)
    get_output(invoke("sessions", "import", "run", model, "--rule=SGD", "--address", scratch_server.address))
    assert not scratch_server.client.session("run").durable
