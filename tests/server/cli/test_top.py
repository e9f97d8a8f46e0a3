import io
import json
import math
import os
import pty
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.cells import cell_len
from rich.console import Console

import optstep
from optstep import StepSummary, WorkerStatus
from optstep_server.cli.activity import ActivityTracker
from optstep_server.cli.sparkline import format_sparkline
from optstep_server.cli.terminal import truncate_middle
from optstep_server.cli.top_view import Screen, build_view
from tests.support.cli import get_error_line, get_output, invoke
from tests.support.polling import wait_until
from tests.support.servers import build_environment


def test_activity_rates_are_versions_per_second_by_incarnation():
    activity = ActivityTracker()
    activity.record([optstep.SessionInfo("a", "first", 100), optstep.SessionInfo("b", "old", 50)], now=10)
    assert activity.rates == {}
    activity.record([optstep.SessionInfo("a", "first", 110), optstep.SessionInfo("b", "new", 1)], now=12)
    assert activity.rates == {"first": 5}
    activity.record([optstep.SessionInfo("a", "first", 112), optstep.SessionInfo("b", "new", 41)], now=14)
    assert activity.rates == {"first": 3, "new": 20}
    assert [info.session_id for info in activity.get_sorted_sessions()] == ["b", "a"]


def test_top_open_round_names_missing_workers(server, client, session_id):
    early = client.create_session(session_id, 1.0, optstep.SGD(), aggregation=optstep.Sync(2), worker="early")
    late = client.session(session_id, worker="late")
    with ThreadPoolExecutor() as pool:
        push_future = pool.submit(early.push, 1.0)
        wait_until(lambda: late.info().round_pushes)
        try:
            text = get_output(invoke("top", "--interval=0.01", "--address", server.address))
        finally:
            late.push(1.0)
        push_future.result()
    assert f"{session_id} 8 B 0 0.0 1/2 pushed, waiting for late" in " ".join(text.split())


def render_lines(activity, screen):
    console = Console(file=io.StringIO(), width=screen.width, markup=False)
    console.print(build_view("127.0.0.1:50051", activity, screen))
    return console.file.getvalue().splitlines()


def build_info(session_id, version, loss, workers):
    step = StepSummary(version, version / 2, (), 1, {"accuracy": 0.5, "loss": loss})
    settings = optstep.Settings(aggregation=optstep.Elastic())
    return optstep.SessionInfo(session_id, session_id, version, settings, last_step=step, workers=tuple(workers))


@pytest.mark.parametrize(
    ("values", "expected"),
    [([], ""), ([3, 3], "▁▁"), ([0, 7, 3], "▁█▄"), ([1, math.nan, math.inf, 2], "▁!!█"), ([-1e308, 1.7e308], "▁█")],
)
def test_sparkline_spans_the_finite_values(values, expected):
    assert format_sparkline(values) == expected


def test_view_shows_sampled_steps_and_the_liveness_and_lag_of_workers():
    activity = ActivityTracker()
    workers = [WorkerStatus("a", 0.5, 0, False), WorkerStatus("b", 0.1, 0, True), WorkerStatus("c", 9, 2, False)]
    activity.record([build_info("run", 1, 7, [*workers, WorkerStatus("d", 14, 0, False)])], now=0)
    for now, (version, loss) in enumerate([(1, 7), (4, 3), (8, 0)], 1):
        activity.record([build_info("run", version, loss, workers)], now)
    assert [" ".join(line.split()) for line in render_lines(activity, Screen(80, 24))[5:]] == [
        "run Elastic()",
        "loss 0 █▄▁",
        "accuracy 0.5 ▁▁▁",
        "gradient norm 4 ▁▄█",
        "WORKER STATE LAST SEEN LAG",
        "c silent 9.0 s ago 2",
        "a alive 0.5 s ago 0",
        "b pushed 0.1 s ago 0",
        "d gone - -",
    ]
    assert "".join(render_lines(activity, Screen(80, 24, is_ascii_only=True))).isascii()


@pytest.mark.parametrize(("session_count", "worker_count"), [(1, 100), (3, 2), (50, 1)])
def test_view_with_long_names_fits_80_columns_and_24_lines(session_count, worker_count):
    activity = ActivityTracker()
    workers = [WorkerStatus(f"{index}\x1b[2J" + "語" * 60, 12345.6, 123456, False) for index in range(worker_count)]
    for version in range(1, 80):
        activity.record(
            [build_info(f"{i}" * 90, version, -1e-100 * version, workers) for i in range(session_count)], version
        )
    lines = render_lines(activity, Screen(80, 24))
    assert len(lines) <= 24
    assert all(cell_len(line) <= 80 and line.isprintable() for line in lines)
    assert any(line.startswith("  loss") and line.rstrip().endswith("▁") for line in lines)
    assert any(line.rstrip().endswith("12,345.6 s ago     123,456") for line in lines)


@pytest.mark.parametrize(
    ("text", "width", "expected"),
    [("abcde", 5, "abcde"), ("abcdef", 5, "ab…ef"), ("abcdef", 1, "…"), ("一二三四五", 6, "一…五")],
)
def test_truncate_middle_keeps_prefix_and_suffix_within_the_width(text, width, expected):
    assert truncate_middle(text, width) == expected


def test_view_with_long_names_keeps_their_suffixes():
    activity = ActivityTracker()
    workers = tuple(WorkerStatus(f"host{'x' * 50}-rank{rank}", 0, 0, False) for rank in range(2))
    step = StepSummary(1, 1, (), 1, {f"validation/perplexity_{size}": 1 for size in (103, 2)})
    activity.record([optstep.SessionInfo(f"run{'x' * 90}-seed0", "a", 1, last_step=step, workers=workers)], now=0)
    words = [line.split()[0] for line in render_lines(activity, Screen(80, 24)) if "…" in line]
    assert [(word[:3], word[-5:]) for word in words] == [
        *[("run", "seed0")] * 2,
        *[("val", "y_103"), ("val", "ity_2")],
        *[("hos", "rank0"), ("hos", "rank1")],
    ]


def test_configure_command_changes_settings_that_top_and_show_report(server, client, session_id):
    session = client.create_session(session_id, 1.0, optstep.SGD(), clip_norm=1, ttl=500, worker="w")

    def run_command(*args):
        return invoke(*args, "--address", server.address)

    flags = "--aggregation", "Elastic(grace=3)", "--clip-push-norm", "2", "--unset", "clip-norm"
    assert "Elastic(grace=3.0)" in get_output(run_command("sessions", "configure", session_id, *flags))
    session.step(5.0, metrics={"loss": 0.25, "diverged": math.nan})
    record = json.loads(get_output(run_command("sessions", "show", session_id, "--json")))
    assert (record["clip_norm"], record["clip_push_norm"], record["ttl"]) == (None, 2, 500)
    assert (record["last_step"]["metrics"], record["workers"][0]["name"]) == ({"diverged": None, "loss": 0.25}, "w")
    text = " ".join(get_output(run_command("top", "--interval=0.01")).split())
    assert "loss 0.25 ▁ diverged nan ! gradient norm 2 ▁ WORKER STATE LAST SEEN LAG w alive" in text
    for flags, message in [([], "give"), (["--ttl=1", "--unset=ttl"], "combined"), (["--clip-norm=0"], "above 0")]:
        assert message in get_error_line(run_command("sessions", "configure", session_id, *flags))


@pytest.mark.slow
@pytest.mark.parametrize("exit_method", ["q", "SIGINT"])
def test_top_server_killed_keeps_running_and_restores_terminal(start_server, exit_method):
    server = start_server()
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    output = bytearray()

    def read_until(text):
        while text.encode() not in output:
            output.extend(os.read(controller, 65536))

    command = [sys.executable, "-m", "optstep_server", "top", "--interval=0.05", "--connect-timeout=2"]
    env = build_environment(TERM="xterm", OPTSTEP_ADDRESS=server.address)
    top = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=env)
    os.close(terminal)
    try:
        read_until("0 sessions")
        with server.connect() as client:
            client.create_session("newcomer", 1.0, optstep.SGD())
        read_until("newcomer")
        server.kill()
        read_until(f"trying again: cannot reach {server.address}")
        assert not termios.tcgetattr(controller)[3] & termios.ECHO
        if exit_method == "q":
            os.write(controller, b"xq")
        else:
            top.send_signal(signal.SIGINT)
        read_until("\x1b[?1049l")  # The sequence that leaves the alternate buffer.
        assert top.wait(60) == 0
        assert termios.tcgetattr(controller)[3] & termios.ECHO
    finally:
        top.kill()
        top.wait()
        os.close(controller)
