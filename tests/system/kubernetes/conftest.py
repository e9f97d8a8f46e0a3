"""A real API server and its etcd, on loopback."""

import contextlib
import json
import os
import secrets
import subprocess

import pytest

from tests.support.polling import wait_until
from tests.support.ports import find_free_ports


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    """Start the API server, and point `kubectl` exclusively at it through KUBECONFIG."""
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    etcd_port, peer_port, port = find_free_ports(3)
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=directory, check=True)
    etcd_command = f"""etcd --data-dir=etcd --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url}
        --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url}
        --initial-cluster=default={peer_url}"""
    api_command = f"""kube-apiserver --etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port}
        --cert-dir=. --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.0.0.0/24
        --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=https://localhost
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (path := directory / "kubeconfig").write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch, (directory / "log").open("w") as log, contextlib.ExitStack() as stack:
        patch.setenv("KUBECONFIG", os.fspath(path))
        patch.setenv("KUBECACHEDIR", os.fspath(directory / "cache"))
        processes = []
        for command in (etcd_command, api_command):
            processes.append(
                stack.enter_context(subprocess.Popen(command.split(), cwd=directory, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)

        def is_ready():
            assert all(process.poll() is None for process in processes), (directory / "log").read_text()
            return subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode == 0

        wait_until(is_ready, timeout=300)
        yield path
