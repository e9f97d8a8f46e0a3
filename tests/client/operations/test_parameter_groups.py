"""Resolving groups, and the cost of many groups in executed lines of Python."""

import signal
import sys

import numpy as np
import pytest

import optstep
from optstep import SGD, Group
from tests.support.servers import ServerProcess

# On SIGUSR1 the server prints how many lines its threads have executed since the first SIGUSR1.
COUNTING_SERVER = """
import itertools, signal, sys
from optstep_server.cli import main

counter, monitoring = itertools.count(), sys.monitoring

def print_line_count(*_):
    monitoring.set_events(monitoring.PROFILER_ID, monitoring.events.LINE)
    print("lines", next(counter), flush=True)

monitoring.use_tool_id(monitoring.PROFILER_ID, "line counter")
monitoring.register_callback(monitoring.PROFILER_ID, monitoring.events.LINE, lambda *_: next(counter))
signal.signal(signal.SIGUSR1, print_line_count)
main()
"""
GROUP_COUNTS = (200, 800)
MAX_RATIO = 4.2


@pytest.fixture(scope="module")
def counting_server(tmp_path_factory):
    with ServerProcess(
        command=[sys.executable, "-c", COUNTING_SERVER], data_dir=tmp_path_factory.mktemp("data")
    ) as server:
        yield server


def get_server_line_count(server):
    server.process.send_signal(signal.SIGUSR1)
    while not (line := server.process.stdout.readline()).startswith("lines"):
        assert line, server.log()
    return int(line.split()[1])


def count_client_lines(function, *args):
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return line_count


def use_session(client, session_id, group_count, aggregation=None):
    # The ID is in each name, so that no test finds its layouts in a cache.
    parameters = {f"{session_id}{i}": {"w": np.ones(512, np.float32)} for i in range(group_count)}
    groups = [Group(name, SGD(0.25)) for name in parameters]
    session = client.create_session(session_id, parameters, groups, aggregation=aggregation)
    session.step(parameters, rule=[SGD(0.5)] * group_count)
    session.assign(None, groups=groups[::-1])
    assert client.session(session_id).pull()[f"{session_id}7"]["w"][0] == 0.5
    client.apply(groups, parameters, parameters)
    session.delete()


def test_client_work_is_linear_in_group_count(client, session_id):
    fewer, more = (count_client_lines(use_session, client, session_id, count) for count in GROUP_COUNTS)
    assert more < MAX_RATIO * fewer


@pytest.mark.slow
def test_sharded_client_work_is_linear_in_group_count(start_server, session_id):
    with optstep.connect([start_server().address, start_server().address]) as client:
        fewer, more = (count_client_lines(use_session, client, session_id, count) for count in GROUP_COUNTS)
    assert more < MAX_RATIO * fewer


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", [None, optstep.Sync(1), optstep.Buffered(1)], ids=["none", "sync", "buffered"])
def test_server_work_is_linear_in_group_count(counting_server, session_id, aggregation):
    totals = [get_server_line_count(counting_server)]
    with counting_server.connect() as client:
        for count in GROUP_COUNTS:
            use_session(client, session_id, count, aggregation)
            totals.append(get_server_line_count(counting_server))
    fewer, more = np.diff(totals)
    assert more < MAX_RATIO * fewer


def test_group_path_selects_exact_name_or_else_whole_components(client, session_id):
    parameters = dict.fromkeys(["a", "a.w", "b.c.w", "b.cd", "b.c.v", "bc"], 1.0)
    session = client.create_session(session_id, parameters, [Group(["a", "b.c"], SGD()), Group(None, None)])
    expected = [("a", "b.c.w", "b.c.v"), ("a.w", "b.cd", "bc")]
    assert [group.names for group in session.description.settings.groups] == expected
