"""Benchmark targets that several suites share."""

import subprocess
from dataclasses import replace
from pathlib import Path

import optstep
from benchmarks.harness.process_group import BenchmarkTarget

# Make glibc retain freed memory, as optstep's server does, so that steps cause no page faults.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}

OPTSTEP = BenchmarkTarget("optstep", "service")
OPTSTEP_GRPC = BenchmarkTarget("optstep on gRPC", "service", {"data_plane": False})
OPTSTEP_UNIX = BenchmarkTarget("optstep", "service", {"unix": True})
TORCH_TCP = BenchmarkTarget("torch RPC", "torch_rpc", {"tcp": True}, is_peer=True)
TORCH_SAME_HOST = BenchmarkTarget("torch RPC", "torch_rpc", is_peer=True)
TENSORFLOW = BenchmarkTarget("TensorFlow", "tensorflow_ps", is_peer=True)
RAY = BenchmarkTarget("Ray", "ray_actors", server_count=0, is_peer=True, warm_up_count=6)
TUNED_NAME = "torch RPC tuned"
DURABLE = {"session": {"durable": True}}


def tune_allocator(torch_rpc: BenchmarkTarget) -> BenchmarkTarget:
    return replace(torch_rpc, name=TUNED_NAME, env=_KEEP_FREED_MEMORY)


def create_certificate(directory: Path) -> optstep.TLS:
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=optstep -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return optstep.TLS(certificate=certificate, key=key)
