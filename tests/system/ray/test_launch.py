import asyncio
import os
import pickle
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import optstep
from optstep_server.ray import launch
from tests.support.documents import find_snippet, make_certificates
from tests.support.polling import wait_for_transport, wait_until
from tests.support.skips import skip_unless_installed
from tests.system.ray.nodes import HOSTS, find_servers, list_log_files

ELEMENT_COUNT = 200_000  # Large enough to be split across shards.


def create_session_and_push(shards):
    with shards.connect() as client:
        client.create_session("run", np.zeros(ELEMENT_COUNT), optstep.SGD(1.0)).push(np.ones(ELEMENT_COUNT))


def step_session(shards, timeout=120):
    """Apply one step, and return the value that all parameters then have."""
    with shards.connect(timeout=timeout) as client:
        (value,) = set(client.session("run").step(np.ones(ELEMENT_COUNT)))
        return value


def get_hosts(shards):
    return [address.partition(":")[0] for address in shards.addresses]


def list_shard_directories(nodes, data_dir):
    """Return the shard directories of all nodes, by their paths outside the nodes' mount namespaces."""
    return sorted(
        (path for node in nodes for path in (node.disk / data_dir.name).glob("shard-*")), key=lambda p: p.name
    )


def test_launch_documented_program_runs_and_servers_exit_with_driver(data_dir):
    program = find_snippet("docs/ray.md", "@ray.remote").replace("/var/lib/optstep", str(data_dir))
    assert "[-1.5, -1.5]" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_launch_after_driver_killed_recovers_shards(nodes, data_dir):
    program = f"""
import os, signal, ray
from optstep_server.ray import launch
from tests.system.ray.test_launch import create_session_and_push
ray.init()
create_session_and_push(launch(2, {str(data_dir)!r}))
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    wait_until(lambda: not find_servers())
    directories = list_shard_directories(nodes, data_dir)
    with launch(2, data_dir, must_exist=True) as shards:
        assert step_session(shards) == -2
    assert not find_servers()
    assert list_shard_directories(nodes, data_dir) == directories

    # After the directories are swapped, each shard starts on the other node.
    for directory, other_directory in zip(directories, directories[::-1], strict=True):
        directory.rename(other_directory.with_name(directory.name))
    with launch(2, data_dir) as relaunched:
        assert get_hosts(relaunched) == get_hosts(shards)[::-1]
        assert step_session(relaunched) == -3


def test_launch_missing_duplicated_or_miscounted_shards_raises(nodes, data_dir):
    with pytest.raises(optstep.NotFound, match="no node has shards"):
        launch(1, data_dir, must_exist=True)
    with launch(1, data_dir, labels={"host": HOSTS[1]}) as shards:
        assert get_hosts(shards) == [HOSTS[1]]
        with pytest.raises(optstep.Unavailable, match="another server is using the data"):
            launch(1, data_dir)
    with pytest.raises(optstep.InvalidArgument, match="launched with shards=1, not 2"):
        launch(2, data_dir)

    (directory,) = list_shard_directories(nodes, data_dir)
    copy = shutil.copytree(directory, nodes[0].disk / data_dir.name / directory.name)
    with pytest.raises(optstep.Conflict, match="separate copies"):
        launch(1, data_dir)

    shutil.rmtree(copy)
    shutil.rmtree(directory.parent)
    with pytest.raises(optstep.DataLoss, match=r"no node has .*shard-0"):
        launch(1, data_dir)
    assert not list_shard_directories(nodes, data_dir)


def test_launch_shared_file_system_spreads_shards_on_relaunch(data_dir, tmp_path):
    with launch(2, tmp_path) as shards:
        create_session_and_push(shards)
    with launch(2, tmp_path) as shards:
        assert sorted(get_hosts(shards)) == list(HOSTS)
        assert step_session(shards) == -2
        with shards.connect() as client:
            wait_for_transport(client, "socket")


def test_shard_node_or_directory_missing_waits_until_restored(nodes, root, data_dir):
    with launch(2, data_dir) as shards:
        create_session_and_push(shards)
        nodes[1].kill()
        wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
        try:
            with pytest.raises(optstep.DataLoss, match="no node has"):
                launch(2, data_dir)
            (directory := nodes[1].disk / data_dir.name).rename(moved_directory := nodes[1].disk / "aside")
        finally:
            nodes[1].start()
        wait_until(
            lambda: any(b"will not start empty" in log.read_bytes() for log in list_log_files(root, "worker-*.err"))
        )
        assert not directory.exists()
        assert len(find_servers()) == 1

        moved_directory.rename(directory)
        assert step_session(shards) == -2


def test_shard_actor_killed_restarts_with_new_server(data_dir):
    with launch(1, data_dir) as shards:
        create_session_and_push(shards)
        (old_server,) = find_servers().values()
        ray.kill(ray.get_actor(f"{shards.name}-0"), no_restart=False)
        wait_until(lambda: not old_server.is_running())
        assert step_session(shards) == -2


def get_scheduling(pid):
    """The process's oom_score_adj, and the nice values of its threads."""
    nice_values = {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in psutil.Process(pid).threads()}
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text()), nice_values


def test_launch_server_has_oom_score_and_nice_of_node(data_dir):
    expected = get_scheduling(os.getpid())
    with launch(1, data_dir) as shards:
        for _ in range(2):  # The second iteration checks a restarted actor.
            (server,) = find_servers().values()
            assert get_scheduling(server.pid) == get_scheduling(server.ppid()) == expected
            ray.kill(ray.get_actor(f"{shards.name}-0"), no_restart=False)
            wait_until(lambda server=server: not server.is_running())
            with shards.connect(timeout=120) as client:
                client.list_sessions()
        worker_score, worker_nice_values = get_scheduling(ray.get(ray.remote(lambda: os.getpid()).remote()))
    assert (worker_score, max(worker_nice_values)) == (1000, 15)


def test_launch_actor_killed_during_server_start_leaves_no_key_on_disk(root, data_dir):
    def find_key_files():
        return [path for path in (root / "tmp").rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]

    with ThreadPoolExecutor() as pool:
        launch_future = pool.submit(launch, 1, data_dir)
        (server,) = wait_until(find_servers).values()
        server.suspend()
        (key_path,) = (
            argument.removeprefix("--tls-key=") for argument in server.cmdline() if argument.startswith("--tls-key=")
        )
        key_target = os.path.realpath(key_path.replace("/self/", f"/{server.pid}/"))
        server.parent().kill()
        server.kill()
        with launch_future.result():
            assert not find_key_files()
    assert key_target.startswith("/memfd:")


@skip_unless_installed("openssl")
def test_launch_combined_pem_file_keeps_key_out_of_handle(data_dir, tmp_path):
    combined_path = make_certificates(tmp_path) / "combined.pem"
    combined_path.write_text((tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text())
    with launch(1, data_dir, tls=optstep.TLS(combined_path, combined_path, combined_path, "localhost")) as shards:
        assert b"PRIVATE KEY" not in pickle.dumps(shards)


def test_handle_is_required_to_connect_and_leaks_no_secret(root, data_dir):
    async def count_sessions(shards):
        async with shards.connect_aio() as client:
            return len(await client.list_sessions())

    with launch(1, data_dir) as shards:
        ray.get(ray.remote(create_session_and_push).remote(shards))
        assert asyncio.run(count_sessions(pickle.loads(pickle.dumps(shards)))) == 1
        with pytest.raises(optstep.InvalidArgument, match="only the process that launched"):
            ray.get(ray.remote(lambda: shards.stop()).remote())

        with shards._credentials.open_tls() as tls:
            tokenless = optstep.connect(shards.addresses, tls=tls)
        with tokenless, pytest.raises(optstep.Unauthenticated):
            tokenless.list_sessions()
        with optstep.connect(shards.addresses, timeout=1) as plaintext_client, pytest.raises(optstep.Unavailable):
            plaintext_client.list_sessions()

        (server,) = find_servers().values()
        outputs = [
            repr(shards).encode(),
            " ".join(server.cmdline()).encode(),
            *(log.read_bytes() for log in list_log_files(root)),
        ]
    assert any(f"listening on {shards.addresses[0]} (TLS, token required)".encode() in text for text in outputs)
    assert not any(shards._credentials.token.encode() in text or b"PRIVATE KEY" in text for text in outputs)
    assert b"PRIVATE KEY" not in pickle.dumps(shards)
    assert len(pickle.dumps(shards)) < 2000


@skip_unless_installed("openssl")
def test_launch_custom_credentials_port_and_flags_are_applied(data_dir, tmp_path):
    certificate, key = make_certificates(tmp_path) / "server.crt", tmp_path / "server.key"
    tls = optstep.TLS(certificate, certificate, key, "localhost")
    with launch(1, data_dir, token="mine", tls=tls, port=7000, flags=["--max-memory=1M"]) as shards:
        client_tls = optstep.TLS(certificate, server_name="localhost")
        client = optstep.connect(f"{get_hosts(shards)[0]}:7000", token="mine", tls=client_tls)
        with client, pytest.raises(optstep.ResourceExhausted, match="--max-memory"):
            client.create_session("run", np.zeros(ELEMENT_COUNT), optstep.SGD())
    with pytest.raises(optstep.Unavailable, match="Hostname Verification"):
        launch(1, data_dir, tls=optstep.TLS(certificate, certificate, key, "elsewhere"))


def test_launch_failure_reports_cause_and_leaves_no_server(data_dir, tmp_path):
    with pytest.raises(optstep.DeadlineExceeded, match=r"labels.*nowhere"):
        launch(2, data_dir, labels={"host": "nowhere"}, timeout=10)
    with pytest.raises(optstep.Unavailable, match=r"shard 0.*--max-memory.*is not a size"):
        launch(2, data_dir, flags=["--max-memory=lots"])
    with socket.create_server(("", 7101)), pytest.raises(optstep.Unavailable, match=r"shard 1.*already in use"):
        launch(2, data_dir, port=7100)
    (tmp_path / "file").touch()
    with pytest.raises(optstep.Unavailable, match=r"on the node .*Not a directory"):
        launch(2, tmp_path / "file/data")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"shards": 0}, "shards must be (a whole number|an integer)"),
        ({"data_dir": "relative"}, "absolute path"),
        ({"data_dir": None}, "absolute path"),
        ({"port": 65535}, "port must be (a whole number|an integer) from 1 to 65534"),
        ({"token": "two words"}, "a token must be"),
        ({"tls": False}, "certificate and key"),
        ({"tls": optstep.TLS("ca.crt")}, "certificate and key"),
        ({"flags": "--max-memory=1G"}, "list of strings"),
        ({"labels": "host=a"}, "labels must be"),
        ({"timeout": 0}, "timeout must be above 0"),
    ],
)
def test_launch_invalid_argument_raises_with_parameter_name(argument, message, tmp_path):
    with pytest.raises(optstep.InvalidArgument, match=message):
        launch(**{"shards": 2, "data_dir": tmp_path} | argument)


def test_launch_without_ray_init_raises(root):
    program = f"from optstep_server.ray import launch; launch(1, {str(root)!r})"
    assert (
        "call ray.init() first" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.decode()
    )
