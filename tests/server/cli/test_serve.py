import dataclasses
import importlib
import json
import re
import signal

import pytest

import optstep
from optstep_server.cli import main
from optstep_server.limits import Limits
from tests.support.cli import get_error_line, get_output, invoke, open_silent_listener, spawn
from tests.support.documents import read_page
from tests.support.polling import wait_until
from tests.support.servers import ServerProcess


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Runs `optstep serve` without starting a server, and stores the configuration in the result's `config`."""
    configs = []
    module = importlib.import_module("optstep_server.cli.serve")
    monkeypatch.setattr(module, "run_server", lambda config, **_: configs.append(config))
    monkeypatch.chdir(tmp_path)

    def run_serve(*flags, **variables):
        configs.clear()
        result = invoke("serve", *flags, **{"OPTSTEP_LISTEN": ":0", "OPTSTEP_DATA_DIR": "default", **variables})
        result.config = configs[0] if configs else None
        return result

    return run_serve


def test_version_flag_prints_version():
    assert get_output(invoke("--version")) == f"optstep {optstep.__version__}\n"


def test_flags_all_have_help_variable_and_documentation():
    for option in (*main.commands["serve"].params, *main.commands["health"].params):
        [flag] = option.opts
        assert option.help
        assert option.envvar[0] == "OPTSTEP_" + flag[2:].upper().replace("-", "_")
        assert f"`{flag}`" in read_page("docs/operating.md")


@pytest.mark.parametrize("limit", [field.name for field in dataclasses.fields(Limits)])
def test_serve_limit_flag_overrides_variable(serve, limit):
    variable = {f"OPTSTEP_{limit.upper()}": 7}
    assert getattr(serve(**variable).config.limits, limit) == 7
    assert getattr(serve(f"--{limit.replace('_', '-')}=9", **variable).config.limits, limit) == 9


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("512M", 2**29), ("4GiB", 2**32), ("4Gi", 2**32), ("1.5 g", 3 * 2**29), ("2GB", 2 * 10**9), ("100", 100)],
)
def test_serve_size_with_unit_suffix_is_parsed(serve, text, nbytes):
    assert serve("--max-memory", text).config.limits.max_memory == nbytes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-memory=lots"], "not a size"),
        (["--max-memory=0"], "not a size"),
        (["--max-memory=" + "9" * 400], "not a size"),
        (["--transfer-budget=-1G"], "not a size"),
        (["--max-sessions=0"], "--max-sessions"),
        (["--stall-timeout=nan"], "not a number of seconds"),
        (["--stall-timeout=0"], "not a number of seconds"),
        (["--drain-time=-1"], "not a number of seconds"),
        (["--listen=127.0.0.1:70000"], "HOST:PORT"),
        (["--listen=unix:absent/socket"], "No such file"),
        (["--metrics-listen=unix:socket"], "HOST:PORT"),
        (["--log-level=\x1b[2J\nloud"], "--log-level"),
        (["--scratch", "--data-dir=here"], "cannot be combined with"),
        (["--data-dir=/dev/null/data"], '"/dev/null/data": Not a directory'),
        (["--token-file=absent"], "No such file"),
        (["--tls-cert=absent"], "needs both"),
        (["--tls-cert=absent", "--tls-key=absent"], "No such file"),
        (["--listen=0.0.0.0:0"], "or else --insecure"),
        (["--no-such-flag"], "optstep serve --help"),
    ],
)
def test_serve_invalid_flag_prints_cause_in_one_line(serve, flags, cause):
    assert cause in get_error_line(serve(*flags))


def test_serve_invalid_flag_fails_before_importing_numba():
    result = spawn("serve", "--scratch", "--listen=0.0.0.0:0", python=["-X", "importtime"])
    assert "--insecure" in result.stderr
    assert "optstep_server.cli.sessions" in result.stderr
    assert "numba" not in result.stderr


def test_serve_data_dir_flag_overrides_scratch_variable(serve, tmp_path):
    assert serve().config.data_dir == tmp_path / "default"
    assert serve("--scratch").config.data_dir is None
    assert serve(OPTSTEP_SCRATCH=1).config.data_dir is None
    assert serve("--data-dir=custom", OPTSTEP_SCRATCH=1).config.data_dir == tmp_path / "custom"


@pytest.mark.parametrize("content", [b"s3cret", b"s3cret\n", b"\xef\xbb\xbfs3cret\r\n", b"  s3cret \n\n"])
def test_serve_token_file_with_bom_or_whitespace_is_read(serve, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert serve("--token-file=token", OPTSTEP_TOKEN="other").config.access.token == "s3cret"


@pytest.mark.parametrize("content", [b"", b"\n", b"s3cret\nmore\n", "s3cret".encode("utf-16")])
def test_serve_invalid_token_file_is_rejected_without_printing_token(serve, tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    line = get_error_line(serve("--token-file=token"))
    assert "the token file" in line
    assert "s3cret" not in line


def test_serve_empty_token_variable_is_rejected(serve):
    assert "OPTSTEP_TOKEN" in get_error_line(serve(OPTSTEP_TOKEN=""))


@pytest.mark.parametrize("name", ["token-file", "tls-cert", "tls-key", "tls-client-ca"])
def test_serve_empty_credential_setting_is_rejected_by_name(serve, name):
    variable = "OPTSTEP_" + name.upper().replace("-", "_")
    assert f"{variable} is empty" in get_error_line(serve(**{variable: ""}))
    assert f"--{name} is empty" in get_error_line(serve(f"--{name}="))


@pytest.mark.parametrize("name", ["TOKEN_FILE", "TLS_CA", "TLS_CLIENT_CERT", "TLS_CLIENT_KEY"])
def test_client_command_empty_credential_variable_is_rejected_by_name(tmp_path, name):
    result = invoke("sessions", "list", f"--address=unix:{tmp_path}/absent", **{f"OPTSTEP_{name}": ""})
    assert f"OPTSTEP_{name} is empty" in get_error_line(result)


def test_serve_token_file_flag_overrides_empty_variable(serve, tmp_path):
    (tmp_path / "token").write_text("s3cret")
    assert serve("--token-file=token", OPTSTEP_TOKEN_FILE="").config.access.token == "s3cret"


def test_serve_token_is_absent_from_help_and_config_repr(serve):
    assert "s3cret" not in get_output(serve("--help", OPTSTEP_TOKEN="s3cret"))
    config = serve(OPTSTEP_TOKEN="s3cret").config
    assert config.access.token == "s3cret"
    assert "s3cret" not in repr(config)


def test_serve_port_in_use_prints_cause(server):
    line = get_error_line(spawn("serve", "--scratch", "--stop-on-eof", "--listen", server.address))
    assert line == f"Error: cannot listen on {server.address}: Address already in use"


def test_serve_data_directory_in_use_prints_cause(server):
    result = spawn("serve", "--listen=:0", "--stop-on-eof", "--data-dir", server.data_dir)
    assert re.search("another server is using the data (folder|directory)", get_error_line(result))


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen", "--health-listen"])
def test_serve_port_in_use_under_host_name_is_detected(serve, flag):
    listener, port = open_silent_listener()
    with listener:
        assert "already in use" in get_error_line(serve(f"{flag}=localhost:{port}"))


def test_serve_socket_path_is_regular_file_preserves_file(serve, tmp_path):
    (tmp_path / "notes").write_text("custom")
    assert "cannot listen" in get_error_line(serve("--listen=unix:notes"))
    assert (tmp_path / "notes").read_text() == "custom"


@pytest.mark.slow
def test_serve_unix_socket_is_exclusive_and_logs_are_json_lines(serve, start_server, tmp_path):
    server = start_server(listen=f"unix:{tmp_path / 's'}", data_dir=tmp_path / "data")
    assert f"Sessions are kept in {tmp_path / 'data'}" in server.process.stdout.readline()
    assert "already in use" in get_error_line(serve("--listen", server.address))

    name = 'run\n{"level": "ERROR"}\x1b[2J\u2028%s'
    with server.connect() as client:
        client.create_session(name, 1.0, optstep.SGD()).delete()
    assert server.stop(signal.SIGINT) == 0

    assert re.fullmatch(r"[ -~\n]*", server.log())
    records = [json.loads(line) for line in server.log().splitlines()]
    assert all({"time", "level", "message"} <= record.keys() for record in records)
    assert [record["session"] for record in records if "session" in record] == [name, name]
    assert records[-1]["message"] == "server stopped"


@pytest.mark.slow
def test_serve_warm_kernel_cache_does_not_compile(server, start_server):
    second_server = start_server()
    assert "Sessions are not kept" in second_server.process.stdout.readline()
    assert [json.loads(line)["message"] for line in second_server.log().splitlines()] == ["server started"]
    second_server.process.communicate(timeout=60)  # This closes its input.
    assert second_server.process.returncode == 0


@pytest.mark.slow
def test_serve_cold_kernel_cache_logs_compilation_and_stops_on_signal(tmp_path):
    server = ServerProcess(env={"NUMBA_CACHE_DIR": str(tmp_path)})
    server.spawn()
    try:
        wait_until(lambda: server.log().endswith("\n") or server.process.poll() is not None)
        assert server.stop() == 0
        assert "compiling kernels" in server.log().splitlines()[0]
    finally:
        server.kill()
