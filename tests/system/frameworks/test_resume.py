"""Workers that are killed and resumed through a framework end as its local optimizer does."""

import signal

import pytest
import torch

from tests.support.forkserver import get_forkserver_context
from tests.system.frameworks import jobs


def run_processes(run, workers):
    context = get_forkserver_context()
    processes = [context.Process(target=jobs.run_and_save, args=(run, job)) for job in workers]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("run", [jobs.run_trainer, jobs.run_accelerate, jobs.run_lightning])
def test_killed_and_resumed_job_matches_local_optimizer(server, client, session_id, tmp_path, run, worker_count):
    local = jobs.Job(tmp_path / "local")
    assert run_processes(run, [local]) == [0]
    workers = [jobs.Job(tmp_path / str(i), server.address, session_id, i, worker_count) for i in range(worker_count)]
    assert set(run_processes(run, [job._replace(is_killed=True) for job in workers])) == {-signal.SIGKILL}
    assert client.session(session_id).steps == jobs.KILL_STEP
    assert set(run_processes(run, [job._replace(is_resumed=True) for job in workers])) == {0}
    assert client.session(session_id).steps == jobs.STEP_COUNT
    expected = torch.load(local.directory / "final.pt")
    for job in workers:
        torch.testing.assert_close(torch.load(job.directory / "final.pt"), expected, rtol=1e-9, atol=1e-9)
