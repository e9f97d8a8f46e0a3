"""The adapters in an `Elastic` session, and in one that is configured while they run."""

import pytest
import torch
from torch import optim

import optstep
from optstep import Elastic, Sync
from optstep.torch import LocalSGD
from tests.support.torch_models import Scalar, run_concurrently


def create_worker(remote, **options):
    model = Scalar()
    return model, remote(model, optim.SGD(model.parameters(), lr=1), **options)


def test_new_worker_gets_the_current_weights_and_the_next_round_waits_for_it(remote):
    first, first_optimizer = create_worker(remote, aggregation=Elastic())
    assert first.step(first_optimizer) == 0
    second, second_optimizer = create_worker(remote, aggregation=Elastic())
    assert (second.w.item(), len(first_optimizer.session.info().workers)) == (0, 2)
    loss = torch.tensor(2.0, requires_grad=True)
    assert run_concurrently(
        lambda: first.step(first_optimizer, 1.0, weight=3, metrics={"loss": loss}),
        lambda: second.step(second_optimizer, 5.0, metrics={"loss": 6}),
    ) == [-2, -2]
    step = first_optimizer.session.last_step
    assert (step.gradient_norm, step.push_count, step.metrics) == (2, 2, {"loss": 3})


def test_running_worker_follows_a_new_aggregation_and_clipping(client, session_id, remote):
    model, optimizer = create_worker(remote, aggregation=Sync(2))
    client.session(session_id).configure(aggregation=Elastic(), clip_push_norm=0.5)
    assert [model.step(optimizer, 10.0) for _ in range(2)] == pytest.approx([0.5, 0], abs=1e-6)


def test_adapter_without_aggregation_accepts_new_clipping_and_refuses_an_aggregation(remote):
    model, optimizer = create_worker(remote)
    optimizer.session.configure(clip_norm=0.5)
    assert model.step(optimizer, 10.0) == pytest.approx(0.5)
    optimizer.session.configure(aggregation=Elastic())
    with pytest.raises(optstep.Conflict, match="cannot change to or from None"):
        model.step(optimizer)


def test_remote_optimizer_clip_push_norm_clips_each_push_before_the_mean(remote):
    first, first_optimizer = create_worker(remote, aggregation=Elastic(), clip_push_norm=2)
    second, second_optimizer = create_worker(remote, aggregation=Elastic(), clip_push_norm=2)
    weights = run_concurrently(lambda: first.step(first_optimizer, 100.0), lambda: second.step(second_optimizer, 1.0))
    assert weights == pytest.approx([-0.5, -0.5], abs=1e-6)


def test_local_sgd_clip_push_norm_applies_to_a_worker_that_omits_it(client, session_id):
    LocalSGD(Scalar(), client, session_id, optstep.SGD(lr=1), Elastic(), clip_push_norm=2).leave()
    outer = LocalSGD(model := Scalar(), client, session_id, aggregation=Elastic())
    model.w.data += 100
    outer.sync()
    assert model.w.item() == pytest.approx(3)


def test_local_sgd_with_invalid_or_different_clip_push_norm_is_refused(client, session_id):
    with pytest.raises(optstep.InvalidArgument, match="clip_push_norm"):
        LocalSGD(Scalar(), client, session_id, clip_push_norm=0)
    LocalSGD(Scalar(), client, session_id, clip_push_norm=2)
    with pytest.raises(optstep.AlreadyExists, match=r"clip_push_norm is 2\.0 there, and 3\.0 here"):
        LocalSGD(Scalar(), client, session_id, clip_push_norm=3)


def test_leave_with_a_fragment_in_flight_raises_the_round_timeout_and_leaves(client, session_id):
    aggregation = Elastic(min_workers=2, timeout=0.1)
    outer = LocalSGD(Scalar(), client, session_id, aggregation=aggregation, sync_interval=1, overlap_steps=1)
    outer.step()
    with pytest.raises(optstep.DeadlineExceeded, match="1 of 2 workers"):
        outer.leave()
    assert not outer.session.info().workers
