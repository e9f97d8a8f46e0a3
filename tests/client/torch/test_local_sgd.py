"""Outer steps."""

from functools import partial

import pytest
import torch
from torch import optim

import optstep
from optstep import SGD, Async, Buffered, Sync
from optstep.torch import LocalSGD
from tests.support.torch_models import Scalar, assert_same, build_mlp, run_concurrently, train

PAIR = Sync(2, timeout=120)


@pytest.fixture
def join(client, session_id):
    return lambda model, **options: LocalSGD(model, client, session_id, durable=False, **options)


def test_sync_with_outer_lr_1_gives_local_weights(join):
    outer = join(model := Scalar(), outer=SGD(lr=1))
    model.w.data.fill_(0.8)
    outer.sync()
    assert (model.w.item(), outer.session.pull()["w"], outer.steps) == pytest.approx((0.8, 0.8, 1))


def test_sync_of_untrained_bfloat16_model_changes_nothing(join):
    outer = join(model := Scalar(dtype=torch.bfloat16), outer=SGD(lr=0.3))
    model.w.data.fill_(0.5)
    outer.sync()
    weight, master = model.w.item(), outer.session.state()["master"]["w"]
    outer.sync()
    assert weight != master
    assert (model.w.item(), outer.session.state()["master"]["w"]) == (weight, master)


def test_default_outer_rule_matches_diloco(join):
    models = [build_mlp(), build_mlp(seed=1)]
    outers = [join(model, aggregation=PAIR) for model in models]
    inners = [optim.AdamW(model.parameters(), 0.01) for model in models]
    expected = build_mlp()
    nesterov = optim.SGD(expected.parameters(), 0.7, momentum=0.9, nesterov=True)
    for round_index in range(3):
        for index, (model, inner) in enumerate(zip(models, inners, strict=True)):
            train(model, inner, [round_index + 10 * index] * 3)
        for parameter, first, second in zip(*(each.parameters() for each in (expected, *models)), strict=True):
            parameter.grad = (parameter - (first + 3 * second) / 4).detach()
        nesterov.step()
        run_concurrently(outers[0].sync, partial(outers[1].sync, weight=3))
        for model in models:
            assert_same(model, expected)


def test_federated_adam_averages_statistics_and_leaves_constants_exact(join):
    models = [build_mlp(norm=True), build_mlp(norm=True)]
    constants = {"allowed": torch.tensor([True, False]), "mask": torch.tensor([0, -torch.inf]), "scale": torch.rand(99)}
    for model in models:
        model[0].bias.requires_grad_(False)
        for name, value in constants.items():
            model.register_buffer(name, value.clone())
    frozen = models[0][0].bias.clone()
    outers = [join(model, outer=optstep.AdamW(lr=2, weight_decay=0.1), aggregation=PAIR) for model in models]
    for round_index in range(3):
        for index, model in enumerate(models):
            train(model, optim.SGD(model.parameters(), 0.01), [round_index + 10 * index] * 2)
        variance = (3 * models[0][1].running_var + 7 * models[1][1].running_var) / 10
        run_concurrently(partial(outers[0].sync, 3), partial(outers[1].sync, 7))
        torch.testing.assert_close(models[0][1].running_var, variance)
    assert_same(*models, 0)
    assert models[0][1].num_batches_tracked == 6 and torch.equal(models[0][0].bias, frozen)
    assert all(torch.equal(models[0].get_buffer(name), value) for name, value in constants.items())


def test_sync_with_zero_weight_abstains(join):
    models = Scalar(), Scalar()
    first, second = (join(model, outer=SGD(lr=1), aggregation=PAIR) for model in models)
    models[0].w.data.fill_(0.8)
    run_concurrently(first.sync, partial(second.sync, 0))
    assert (models[1].w.item(), first.counted, second.counted) == (0.8, True, False)


def test_sync_with_nan_is_refused_and_pull_recovers(join):
    outer = join(model := Scalar(), outer=SGD(lr=1), aggregation=Async())
    model.w.data.fill_(torch.nan)
    with pytest.raises(optstep.InvalidArgument, match='"w"'):
        outer.sync()
    outer.pull()
    assert model.w.item() == 1


def test_sync_past_max_staleness_is_not_counted(join):
    models = Scalar(), Scalar()
    first, second = (join(model, outer=SGD(lr=1), aggregation=Async(max_staleness=0)) for model in models)
    for model, outer, value in ((models[0], first, 0.8), (models[1], second, 0.1)):
        model.w.data.fill_(value)
        outer.sync()
    assert (models[1].w.item(), second.counted) == (0.8, False)
    models[1].w.data.fill_(0.5)
    second.sync()
    assert models[1].w.item() == pytest.approx(0.5)


def test_sync_into_partial_buffer_sends_change_once(join):
    outer = join(model := Scalar(), outer=SGD(lr=1), aggregation=Buffered(2))
    for value, expected in ((0.8, 1), (0.4, 0.6)):
        model.w.data.fill_(value)
        outer.sync()
        assert model.w.item() == pytest.approx(expected)


@pytest.mark.parametrize("aggregation", [None, Async()])
def test_publish_sets_start_of_next_sync(join, aggregation):
    outer = join(model := build_mlp(), aggregation=aggregation)
    model.load_state_dict(build_mlp(seed=1).state_dict())
    outer.publish()
    outer.sync()
    join(late := build_mlp(seed=2), aggregation=aggregation)
    assert_same(late, build_mlp(seed=1), 0)


@pytest.mark.parametrize("aggregation", [Async(), Buffered(2)])
def test_default_outer_rule_with_many_stale_workers_converges(join, aggregation):
    models = [Scalar() for _ in range(12)]
    outers = [join(model, aggregation=aggregation) for model in models]
    for _ in range(10):
        for model, outer in zip(models, outers, strict=True):
            model.w.data *= 0.5  # Local training gets halfway to the optimum.
            outer.sync()
    assert abs(outers[0].session.pull()["w"]) < 0.01


def test_local_sgd_with_a_torch_optimizer_as_outer_reports_its_qualified_name(client, session_id):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(optstep.InvalidArgument, match=r"not torch\.optim\.sgd\.SGD"):
        LocalSGD(model, client, session_id, outer=torch.optim.SGD(model.parameters()))
