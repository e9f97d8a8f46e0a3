"""grpcurl discovers the API through reflection, and sends tensors as JSON numbers."""

import json
import subprocess

from tests.support.documents import ROOT, find_snippet
from tests.support.skips import skip_unless_installed

pytestmark = skip_unless_installed("grpcurl")


def run_and_parse_replies(*command):
    output = subprocess.check_output(command, text=True)
    return json.loads("[" + output.replace("\n}\n{", "},{") + "]")


def get_tensor_values(reply):
    return [reply[name][0]["values"] for name in ("parameters", "velocities")]


def test_grpcurl_stateless_momentum_step_returns_documented_values(server):
    (reply,) = run_and_parse_replies(
        "sh", "-c", find_snippet("docs/wire.md", "grpcurl").replace("127.0.0.1:50051", server.address)
    )
    assert get_tensor_values(reply) == [[0.909], [0.091]]
    assert run_and_parse_replies(ROOT / "examples/grpcurl/momentum.sh", server.address) == [reply]


def test_grpcurl_server_side_velocity_example_is_repeatable(server):
    for _ in range(2):
        first, second = run_and_parse_replies(ROOT / "examples/grpcurl/kept_velocity.sh", server.address)
        assert get_tensor_values(first) == [[0.9, 2.1], [0.1, -0.1]]
        assert get_tensor_values(second) == [[0.71, 2.29], [0.19, -0.19]]
        assert second["outcome"]["version"] == "2"
