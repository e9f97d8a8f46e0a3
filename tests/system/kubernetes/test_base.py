"""deploy/kubernetes, applied with the commands in docs/kubernetes.md."""

import base64
import copy
import json
import shutil
import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import optstep
from tests.support import raw_calls
from tests.support.documents import ROOT, find_snippet
from tests.support.polling import wait_for_transport
from tests.support.ports import find_free_ports
from tests.support.servers import build_environment
from tests.support.skips import skip_unless_installed

pytestmark = skip_unless_installed("kube-apiserver", "etcd", "kubectl", "openssl")

PAGE = "docs/kubernetes.md"


def run_kubectl(*args, stdin=None):
    command = ["kubectl", "--namespace=training", "--warnings-as-errors", *args, "--output=json"]
    result = subprocess.run(command, input=json.dumps(stdin), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def resources(kubeconfig, tmp_path_factory):
    """The resources that the API server stores after the manifests are applied, by kind."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "deploy/kubernetes", clone / "deploy/kubernetes")
    (clone / "deploy/training").mkdir()
    (clone / "deploy/training/kustomization.yaml").write_text(find_snippet(PAGE, "resources:"))
    script = (
        find_snippet(PAGE, "create namespace") + find_snippet(PAGE, "kubectl apply").strip() + " --warnings-as-errors"
    )
    subprocess.run(["sh", "-ec", script], cwd=clone, check=True)
    run_kubectl("create", "serviceaccount", "default")  # Normally created by a controller.
    return {item["kind"]: item for item in run_kubectl("get", "statefulset,service,pdb,secret")["items"]}


@pytest.fixture
def pod(resources):
    """The first pod, as the StatefulSet controller would create it."""
    spec = resources["StatefulSet"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(spec["template"])}
    pod["metadata"]["name"] = f"{resources['StatefulSet']['metadata']['name']}-0"
    for claim in (item["metadata"]["name"] for item in spec["volumeClaimTemplates"]):
        pod["spec"]["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": f"{claim}-optstep-0"}})
    return pod


def test_pod_security_restricted_admits_pod_and_rejects_privilege_escalation(pod):
    admitted = run_kubectl("create", "--dry-run=server", "--filename=-", stdin=pod)
    assert admitted["status"]["qosClass"] == "Guaranteed"
    assert admitted["spec"]["containers"][0]["image"] == "registry.example/optstep:1"

    pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(RuntimeError, match='violates PodSecurity "restricted'):
        run_kubectl("create", "--dry-run=server", "--filename=-", stdin=pod)


def test_service_and_disruption_budget_selectors_match_pod_labels(resources, pod):
    service, labels = resources["Service"], pod["metadata"]["labels"]
    assert service["metadata"]["name"] == resources["StatefulSet"]["spec"]["serviceName"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels


def test_server_with_pod_settings_serves_probes_and_client(resources, pod, tmp_path):
    (container,) = pod["spec"]["containers"]
    # Map the volumes to directories under tmp_path, and the container's ports to free loopback ports.
    ports = [item["containerPort"] for item in container["ports"]]
    addresses = {
        port: f"127.0.0.1:{free_port}" for port, free_port in zip(ports, find_free_ports(len(ports)), strict=True)
    }
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    for path, volume in mounts.items():
        (directory := tmp_path / path[1:]).mkdir()
        if "secret" in volume:
            for name, content in run_kubectl("get", "secret", volume["secret"]["secretName"])["data"].items():
                (directory / name).write_bytes(base64.b64decode(content))

    def to_local_value(value):
        if value.startswith("/"):
            return f"{tmp_path}{value}"
        if value.isdigit():
            return addresses[int(value)].rpartition(":")[2]
        return addresses[int(value.removeprefix("0.0.0.0:"))] if ":" in value else value

    command = [sys.executable, "-m", "optstep_server", *map(to_local_value, container["args"]), "--stop-on-eof"]
    env = build_environment(**{item["name"]: to_local_value(item["value"]) for item in container["env"]})
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert "(TLS, token required)" in server.stdout.readline()
        for probe in (container[f"{kind}Probe"]["grpc"] for kind in ("startup", "readiness", "liveness")):
            with raw_calls.connect(addresses[probe["port"]]) as channel:
                request = health_pb2.HealthCheckRequest(service=probe["service"])
                assert health_pb2_grpc.HealthStub(channel).Check(request, timeout=60).status == raw_calls.SERVING

        port, data_port = resources["Service"]["spec"]["ports"]
        assert {"name": "OPTSTEP_DATA_PORT", "value": str(data_port["port"])} in container["env"]
        name = f"{pod['metadata']['name']}.{resources['Service']['metadata']['name']}.training.svc"
        tls, token = (
            optstep.TLS(tmp_path / "secrets/tls.crt", server_name=name),
            (tmp_path / "secrets/token").read_text(),
        )
        with optstep.connect(addresses[port["port"]], tls=tls, token=token) as client:
            assert client.create_session("run", 1.0, optstep.SGD(0.5)).step(1.0) == 0.5
            wait_for_transport(client, "socket")
        server.terminate()
        assert server.wait(60) == 0
    (data_path,) = (path for path, volume in mounts.items() if "persistentVolumeClaim" in volume)
    assert list((tmp_path / data_path[1:]).rglob("snapshot*.safetensors"))
