"""RemoteOptimizer with several workers on one session."""

import copy
from functools import partial

import pytest
import torch
from torch import optim

import optstep
from optstep import Async, Buffered, Sync
from tests.support.torch_models import (
    Scalar,
    assert_same,
    build_mlp,
    compute_loss,
    generate_batch,
    pull_tensors,
    run_concurrently,
    train,
)

adam = partial(optim.Adam, lr=0.05)
momentum = partial(optim.SGD, lr=0.1, momentum=0.9)
plain = partial(optim.SGD, lr=0.1)
PAIR = Sync(2, timeout=120)


@pytest.fixture
def create_worker_pair(remote):
    """Two scalar models, and their optimizers on one session."""

    def join(aggregation, make=plain, dtype=torch.float64, **options):
        models = Scalar(dtype=dtype), Scalar(dtype=dtype)
        return *models, *(remote(each, make(each.parameters()), aggregation=aggregation, **options) for each in models)

    return join


def test_sync_with_unequal_batches_matches_joined_batch(remote):
    models = [build_mlp(seed) for seed in range(3)]
    joining = [partial(remote, each, adam(each.parameters()), aggregation=Sync(3, timeout=120)) for each in models]
    optimizers = run_concurrently(*joining)
    local = copy.deepcopy(models[0])
    expected = adam(local.parameters())
    train(local, expected, 4, optim.lr_scheduler.ExponentialLR(expected, 0.5))

    def run_worker(model, optimizer, part):
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            optimizer.zero_grad()
            compute_loss(model, inputs := generate_batch(step)[part]).backward()
            optimizer.step(weight=len(inputs))
            scheduler.step()

    parts = slice(1), slice(1, 3), slice(3, 8)
    run_concurrently(*(partial(run_worker, *each) for each in zip(models, optimizers, parts, strict=True)))
    for model, optimizer in zip(models, optimizers, strict=True):
        assert_same(model, local)
        assert optimizer.steps == 4


def test_worker_with_none_gradient_receives_tensor(create_worker_pair):
    first, second, one, two = create_worker_pair(PAIR)
    assert run_concurrently(partial(first.step, one), partial(second.step, two, None, weight=1)) == pytest.approx(
        [0.9, 0.9]
    )


def test_batch_norm_statistics_are_averaged(remote):
    models = [build_mlp(norm=True), build_mlp(norm=True)]
    optimizers = [remote(each, adam(each.parameters()), aggregation=PAIR) for each in models]
    for seed, model in enumerate(models):
        compute_loss(model, generate_batch(seed)).backward()
    expected = (models[0][1].running_var + 3 * models[1][1].running_var) / 4
    run_concurrently(optimizers[0].step, partial(optimizers[1].step, weight=3))
    assert_same(*models, 0)
    torch.testing.assert_close(models[0][1].running_var, expected)
    assert models[0][1].num_batches_tracked == 1


def test_worker_with_grad_scaler_overflow_abstains(create_worker_pair):
    first, second, one, two = create_worker_pair(PAIR, dtype=torch.float32)

    def run_worker(model, optimizer, gradients):
        scaler, seen = torch.amp.GradScaler("cpu"), []
        for gradient in gradients:
            optimizer.zero_grad()
            scaler.scale(model.w * gradient).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((round(model.w.item(), 5), optimizer.counted))
        return seen

    seen = run_concurrently(
        partial(run_worker, first, one, [1, torch.inf, 1]), partial(run_worker, second, two, [torch.inf, torch.inf, 3])
    )
    assert seen == [[(0.9, True), (0.9, False), (0.7, True)], [(0.9, False), (0.9, False), (0.7, True)]]


def test_straggler_after_missed_round_continues_with_own_lr(create_worker_pair):
    first, second, one, two = create_worker_pair(Sync(2, quorum=1, grace=0))
    first.step(one)
    assert (second.step(two), two.counted, two.steps) == (0.9, False, 1)
    two.param_groups[0]["lr"] = 0.2
    assert (second.step(two), two.counted) == (pytest.approx(0.7), True)


def test_round_after_leave_does_not_wait(create_worker_pair):
    first, _, one, two = create_worker_pair(PAIR)
    two.leave()
    assert first.step(one) == 0.9


def test_async_worker_past_max_staleness_loads_current_weights(create_worker_pair):
    first, second, one, two = create_worker_pair(Async(max_staleness=1))
    first.step(one)
    assert (second.step(two), two.counted) == (pytest.approx(0.8), True)
    second.step(two)
    assert (first.step(one), one.counted) == (pytest.approx(0.7), False)
    assert (first.step(one), one.counted, one.steps) == (pytest.approx(0.6), True, 4)


def test_buffered_workers_with_different_lr_use_first_push(create_worker_pair):
    first, second, one, two = create_worker_pair(Buffered(2))
    two.param_groups[0]["lr"] = 0.5
    assert (first.step(one), second.step(two, 3), two.steps) == pytest.approx((1, 0.8, 1))


def test_join_loads_weights_and_refuses_other_options(remote):
    first, late = build_mlp(), build_mlp(seed=1)
    train(first, remote(first, adam(first.parameters()), aggregation=Async(), worker="first"), 2)
    with pytest.raises(optstep.AlreadyExists, match="lr"):
        remote(late, adam(late.parameters(), lr=1), aggregation=Async())
    optimizer = remote(late, adam(late.parameters()), aggregation=Async(), worker="late")
    assert_same(late, first, 0)
    assert (optimizer.steps, optimizer.session.worker) == (2, "late")


@pytest.mark.parametrize("aggregation", [PAIR, Async(), Buffered(2)])
def test_shared_weight_edit_reaches_others_only_by_publish(create_worker_pair, aggregation):
    first, second, one, two = create_worker_pair(aggregation)
    first.w.data.fill_(5)
    with pytest.raises(optstep.Conflict, match=r'"w".*publish\(\).*pull\(\)'):
        first.step(one)
    assert pull_tensors(two.session)["w"] == 1
    one.publish()
    two.pull()
    assert second.w.item() == 5


def test_publish_of_same_edit_by_all_workers_loses_no_round(create_worker_pair):
    first, second, one, two = create_worker_pair(PAIR, momentum)

    def run_worker(model, optimizer):
        for _ in range(5):
            model.step(optimizer)
            assert optimizer.counted
            model.w.data.clamp_(min=0.95)
            optimizer.publish()
        return model.step(optimizer), optimizer.steps

    expected = pytest.approx((0.95 - 0.1 * sum(0.9**i for i in range(6)), 6))
    assert run_concurrently(partial(run_worker, first, one), partial(run_worker, second, two)) == [expected, expected]


@pytest.fixture
def checkpoint(create_worker_pair):
    """The weights and state after one step, of a Sync session that has taken two."""
    first, second, one, two = create_worker_pair(PAIR, momentum)
    run_concurrently(partial(first.step, one), partial(second.step, two))
    saved = copy.deepcopy(first.state_dict()), one.state_dict()
    run_concurrently(partial(first.step, one), partial(second.step, two))
    return saved


def restart(remote, checkpoint, before, resume):
    model = Scalar()
    optimizer = momentum(model.parameters())
    wrap = partial(remote, model, optimizer, aggregation=PAIR, resume=resume)
    optimizer = optimizer if before else wrap()
    model.load_state_dict(checkpoint[0])
    optimizer.load_state_dict(checkpoint[1])
    return model, wrap() if before else optimizer


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("resume", "expected"), [(None, (0.71, 2)), ("local", (0.71, 2)), ("server", (0.439, 3))])
def test_restarted_workers_follow_resume_policy(remote, checkpoint, before, resume, expected):
    def run_worker():
        model, optimizer = restart(remote, checkpoint, before, resume)
        return model.step(optimizer), optimizer.steps

    assert run_concurrently(run_worker, run_worker) == [pytest.approx(expected)] * 2


def test_add_param_group_in_all_workers_loses_no_round(remote):
    local, models = build_mlp(), [build_mlp(), build_mlp()]

    def run_worker(model, optimizer):
        train(model, optimizer, 2)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        train(model, optimizer, 2)

    run_worker(local, adam(local[3].parameters()))
    run_concurrently(
        *[partial(run_worker, each, remote(each, adam(each[3].parameters()), aggregation=PAIR)) for each in models]
    )
    for model in models:
        assert_same(model, local)


def test_async_worker_after_other_adds_group_continues(create_worker_pair):
    _, second, one, two = create_worker_pair(Async())
    one.add_param_group({"params": [torch.ones(2, requires_grad=True)]})
    assert second.step(two) == 0.9
