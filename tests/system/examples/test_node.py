import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import optstep
from tests.support.documents import ROOT
from tests.support.proxy import REPLY, REQUEST, Proxy
from tests.support.skips import skip_unless_installed

pytestmark = skip_unless_installed("node", "npm")

STEPS = 400


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The example, installed in a directory that contains only proto/ from the rest of the project."""
    root = tmp_path_factory.mktemp("node")
    for directory in ("proto", "examples/node"):
        shutil.copytree(ROOT / directory, root / directory, ignore=shutil.ignore_patterns("node_modules"))
    install_command = [
        "npm",
        "ci",
        "--ignore-scripts",
        "--prefer-offline",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
    ]
    subprocess.run(install_command, cwd=root / "examples/node", check=True)
    return root / "examples/node"


def run_script(example_directory, script, address):
    return subprocess.check_output(["node", script, address], cwd=example_directory, text=True, timeout=200)


def parse_result(output):
    return json.loads(output.splitlines()[-1])


def assert_matches_numpy_training(output):
    x = np.linspace(-1, 1, 41)
    powers, w, v = np.vander(x, 4, increasing=True), np.zeros(4), np.zeros(4)
    for _ in range(STEPS):
        v = 0.9 * v + 0.05 * 2 * powers.T @ (powers @ w - np.sin(x)) / len(x)
        w = w - v
    assert parse_result(output)["version"] == STEPS
    assert parse_result(output)["w"] == pytest.approx(w, rel=0, abs=1e-13)
    assert np.abs(powers @ w - np.sin(x)).max() < 1e-3


def test_node_training_dropped_requests_and_replies_applies_each_step_once(example_directory, server, client):
    with Proxy(server.address, rate=0.02) as proxy:
        output = run_script(example_directory, "train.js", proxy.address)
    client.delete_session(parse_result(output)["sessionId"])
    assert proxy.dropped[REQUEST] and proxy.dropped[REPLY]
    assert "a retry, not applied again" in output
    assert_matches_numpy_training(output)


def test_node_training_server_killed_and_restarted_matches_numpy(example_directory, start_server, tmp_path):
    server = start_server(data_dir=tmp_path)
    with Proxy(server.address) as proxy, ThreadPoolExecutor(1) as pool:
        # The output exceeds the pipe's capacity, so training blocks until the test reads it.
        command = ["node", "train.js", proxy.address]
        with subprocess.Popen(command, cwd=example_directory, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as node:
            node.stdout.readline()
            # Kill the server after a step has been applied and its reply dropped.
            proxy.drop(REPLY, then_refuse=True)
            output_future = pool.submit(node.stdout.read)
            while not proxy.refusing:
                assert wait([output_future], 0.05).not_done
            server.kill()
            server.start()
            proxy.refusing = False
            output = output_future.result().decode()
    assert "a retry, not applied again" in output
    assert_matches_numpy_training(output)


FAILING_STEPS = """
import { Client } from "./optstep.js";
const [address, sessionId] = process.argv.slice(2);
const client = new Client(address);
const gradients = [{ dtype: "DTYPE_FLOAT32", shape: [1100000], data: Buffer.alloc(4400000) }];
const sendStep = (request) => client.call("step", { sessionId, gradients, ...request }).then(
  (reply) => reply.outcome.version, (error) => [error.code, error.mayHaveApplied]);
const results = [await sendStep({}), await sendStep({ lr: -1 }), await sendStep({ sessionId: "x".repeat(2 ** 26) })];
console.log(JSON.stringify(results));
client.close();
"""


def test_node_client_accepts_large_replies_and_reports_may_have_applied(example_directory, server, client, session_id):
    client.create_session(session_id, np.zeros(1_100_000, np.float32), optstep.SGD(), durable=False)
    (example_directory / "failing_steps.js").write_text(FAILING_STEPS)
    command = ["node", "failing_steps.js", server.address, session_id]
    output = subprocess.check_output(command, cwd=example_directory, text=True, timeout=200)
    # INVALID_ARGUMENT from the server, then RESOURCE_EXHAUSTED from gRPC.
    assert parse_result(output) == [1, [3, False], [8, True]]


def test_node_stream_tensor_over_4_mib_survives_dropped_connections(example_directory, server, client):
    with Proxy(server.address) as proxy:
        proxy.drop(REQUEST)
        proxy.drop(REPLY)
        summary = parse_result(run_script(example_directory, "large.js", proxy.address))
    session, initial = client.session(summary.pop("sessionId")), np.arange(2**22, dtype=np.float32).reshape(4096, 1024)
    assert summary == {"version": 1, "shape": [4096, 1024], "correctCount": 2**22}
    assert np.array_equal(session.pull()["table"], initial - 0.5 * (initial % 7))
    session.delete()
