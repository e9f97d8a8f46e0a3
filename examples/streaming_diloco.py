"""Streaming DiLoCo: four worker processes train a small language model, once in float32 and once with int4 transfers.

The text is Python's language reference, which ships with the interpreter as `pydoc_data.topics`.
Copyright Python Software Foundation, under the PSF License Agreement: https://docs.python.org/3/license.html
"""

import argparse
import multiprocessing
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

import optstep
from optstep.torch import LocalSGD

WORKER_COUNT, BATCH_SIZE, LEARNING_RATE = 4, 8, 0.005
SYNC_INTERVAL, FRAGMENT_COUNT, OVERLAP_STEPS, ROUND_COUNT = 10, 2, 2, 100
VOCABULARY_SIZE, CONTEXT_LENGTH, WIDTH, LAYER_COUNT = 128, 64, 64, 2
ENCODINGS = {"float32": None, "int4": "int4"}


def load_sequences() -> tuple[torch.Tensor, torch.Tensor]:
    """Return the text as rows of ASCII codes: those for training, and every 20th for evaluation."""
    lines = dict.fromkeys("\n".join(topics.values()).splitlines())  # Some topics repeat others.
    codes = torch.tensor(list(" ".join(" ".join(lines).split()).encode("ascii", "ignore")))
    rows = codes.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH + 1)
    is_held_out = torch.arange(len(rows)) % 20 == 0
    return rows[~is_held_out], rows[is_held_out]


class LanguageModel(nn.Module):
    """A character-level transformer. `forward` returns the mean loss of predicting each next character."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.1 * torch.randn(VOCABULARY_SIZE, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT_LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True, bias=False)
            for _ in range(LAYER_COUNT)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, VOCABULARY_SIZE, bias=False))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.embedding(rows[:, :-1], self.tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def run_worker(address: str, session_id: str, encoding: str | None, rank: int, start_barrier: Any) -> None:
    """Train until the session's last round. A worker can start at any time, and begins from the global weights."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, (rows, _) = LanguageModel(), load_sequences()
    inner = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    torch.manual_seed(1 + rank)
    with optstep.connect(address) as client:
        outer = LocalSGD(
            model,
            client,
            session_id,
            aggregation=optstep.Elastic(heartbeat_timeout=5),
            worker=f"worker-{rank}",
            sync_interval=SYNC_INTERVAL,
            fragments=FRAGMENT_COUNT,
            overlap_steps=OVERLAP_STEPS,
            upload=encoding,
            download=encoding,
        )
        if start_barrier:
            start_barrier.wait()
        while outer.steps < ROUND_COUNT:
            # The schedule follows the session's rounds, so it is right in a worker that joins late.
            inner.param_groups[0]["lr"] = LEARNING_RATE * (1 - outer.steps / ROUND_COUNT)
            inner.zero_grad()
            loss = model(rows[torch.randint(len(rows), (BATCH_SIZE,))])
            loss.backward()
            inner.step()
            outer.step(metrics={"loss": loss.item()})
        outer.leave()


class TrainingRun:
    """The worker processes of one session. Closing the run kills those that have not finished."""

    def __init__(self, client: optstep.Client, session_id: str, encoding: str | None, context: Any) -> None:
        self._client, self._session_id, self._encoding, self._context = client, session_id, encoding, context
        self.workers: list[Any] = []

    def start_worker(self, start_barrier: Any = None) -> None:
        arguments = self._client.address, self._session_id, self._encoding, len(self.workers), start_barrier
        self.workers.append(self._context.Process(target=run_worker, args=arguments))
        self.workers[-1].start()

    def iter_progress(self) -> Iterator[optstep.SessionInfo]:
        """Start the workers together, and yield the session's status whenever it has advanced, until they exit."""
        start_barrier = self._context.Barrier(WORKER_COUNT + 1, timeout=300)
        for _ in range(WORKER_COUNT):
            self.start_worker(start_barrier)
        start_barrier.wait()
        session, steps = self._client.session(self._session_id), 0
        while any(worker.is_alive() for worker in self.workers):
            time.sleep(0.1)
            if (info := session.info()).steps > steps:
                steps = info.steps
                yield info
        if steps < ROUND_COUNT:
            raise RuntimeError(f"all workers exited after {steps} of {ROUND_COUNT} rounds")

    def compute_held_out_loss(self) -> float:
        model, weights = LanguageModel(), self._client.session(self._session_id).pull()
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return float(model(load_sequences()[1]).item())

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()


class Sample(NamedTuple):
    """The workers' mean training loss in one round, with the seconds and tensor bytes that the run had used."""

    seconds: float
    byte_count: float
    loss: float


def read_transferred_bytes(metrics_address: str) -> float:
    """Return the tensor bytes that the server has received and sent, from its Prometheus counters."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{metrics_address}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    names = "optstep_received_bytes_total", "optstep_sent_bytes_total"
    return sum(sample.value for family in families for sample in family.samples if sample.name in names)


def record_curve(run: TrainingRun, metrics_address: str) -> list[Sample]:
    initial_bytes = read_transferred_bytes(metrics_address)
    curve = [
        Sample(
            time.monotonic(), read_transferred_bytes(metrics_address) - initial_bytes, info.last_step.metrics["loss"]
        )
        for info in run.iter_progress()
    ]
    return [sample._replace(seconds=sample.seconds - curve[0].seconds) for sample in curve]


def plot_curves(curves: Mapping[str, list[Sample]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    time_axes, bytes_axes = figure.subplots(1, 2, sharey=True)
    for label, curve in curves.items():
        seconds, byte_counts, losses = zip(*curve, strict=True)
        time_axes.plot(seconds, losses, label=label)
        bytes_axes.plot([count / 1e6 for count in byte_counts], losses)
    time_axes.set(xlabel="wall time on loopback, s", ylabel="training loss, nats per character")
    bytes_axes.set(xlabel="tensor bytes in both directions, all workers, MB")
    time_axes.legend(title="transfers")
    figure.suptitle(f"Streaming DiLoCo, {WORKER_COUNT} workers")
    figure.savefig(path)


@contextmanager
def start_server() -> Iterator[tuple[str, str]]:
    """Yield the address of a new server, and that of its metrics."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        metrics_address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--scratch", "--listen=127.0.0.1:0", f"--metrics-listen={metrics_address}", "--log-level=warning"]
    command = [sys.executable, "-m", "optstep_server", "serve", "--stop-on-eof", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield server.stdout.readline().partition("listening on ")[2].split()[0], metrics_address


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("diloco.png"), help="the image file for the loss curves")
    path, curves = parser.parse_args().plot, {}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])  # Imports torch once for all workers.
    with start_server() as (address, metrics_address), optstep.connect(address) as client:
        for label, encoding in ENCODINGS.items():
            with closing(TrainingRun(client, label, encoding, context)) as run:
                curves[label] = record_curve(run, metrics_address)
                loss, (seconds, byte_count, _) = run.compute_held_out_loss(), curves[label][-1]
            print(f"{label}: held-out loss {loss:.3f} after {seconds:.0f} s and {byte_count / 1e6:.1f} MB")
    plot_curves(curves, path)
    print(f"The loss curves are in {path}")


if __name__ == "__main__":
    main()
