"""LocalSGD's step count, staleness, rollback and checkpoints."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn, optim

import optstep
from optstep import SGD, Async, Buffered, Sync
from optstep.torch import LocalSGD
from tests.support.polling import wait_until
from tests.support.torch_models import Scalar, assert_same, build_mlp, run_concurrently, train

PAIR = Sync(2, timeout=120)


@pytest.fixture
def join(client, session_id):
    return partial(LocalSGD, client=client, session_id=session_id, durable=False)


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_steps_after_publish_assign_and_restart_agree_in_all_workers(join, client, session_id):
    models = Scalar(), Scalar()
    outers = [join(model, aggregation=PAIR, worker=name) for model, name in zip(models, "ab", strict=True)]
    run_round = partial(run_concurrently, *(outer.sync for outer in outers))
    run_round()
    checkpoint = client.session(session_id).checkpoint()
    run_round()
    models[0].w.data.fill_(3)
    outers[0].publish()
    outers[1].sync()
    assert [(outer.steps, model.w.item()) for outer, model in zip(outers, models, strict=True)] == [(2, 3)] * 2
    client.session(session_id).assign(*checkpoint)
    run_round()
    assert [outer.steps for outer in (*outers, join(Scalar(), aggregation=PAIR, worker="b"))] == [1] * 3


@pytest.mark.parametrize("read", ["pull", "checkpoint", "info"])
def test_sync_after_evaluating_global_model_is_still_too_stale(join, read):
    models = Scalar(), Scalar()
    fast, slow = (join(model, outer=SGD(1), aggregation=Async(max_staleness=1)) for model in models)
    for _ in range(3):
        models[0].w.data.fill_(2)
        fast.sync()
    models[1].w.data.fill_(2)
    getattr(slow.session, read)()
    slow.sync()
    assert (slow.counted, models[1].w.item()) == (False, 2)


@pytest.mark.parametrize("aggregation", [Async(), Buffered(1), Sync(1)])
def test_sync_computed_before_rollback_is_not_counted(join, aggregation):
    outer = join(model := Scalar(), outer=SGD(1), aggregation=aggregation)
    checkpoint = outer.session.checkpoint()
    model.w.data += 1000
    outer.sync()
    model.w.data -= 500
    outer.session.assign(*checkpoint)
    outer.sync()
    assert (model.w.item(), outer.counted, outer.steps) == (1, False, 0)


def test_clip_norm_bounds_outer_gradient(join):
    outer = join(model := Scalar(), outer=SGD(1), clip_norm=0.25)
    model.w.data.fill_(-9)
    outer.sync()
    assert model.w.item() == pytest.approx(0.75)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_load", ["never", "before", "after"])
@pytest.mark.parametrize("worker_count", [1, 2])
def test_load_state_dict_between_syncs_matches_undisturbed_run(join, worker_count, model_load, dtype):
    join = partial(join, aggregation=PAIR if worker_count == 2 else None)

    def run_worker(model, outer, rank, steps):
        for step in steps:
            train(model, optim.SGD(model.parameters(), 0.1), [step + 100 * rank])
            if step % 2:
                outer.sync()

    def run_workers(models, outers, steps):
        run_concurrently(*(partial(run_worker, models[i], outers[i], i, steps) for i in range(worker_count)))

    first = [build_mlp(dtype=dtype, norm=True) for _ in range(worker_count)]
    outers = [join(model) for model in first]
    run_workers(first, outers, range(3))
    saved = [
        save_and_load((model.state_dict(), outer.state_dict())) for model, outer in zip(first, outers, strict=True)
    ]
    run_workers(first, outers, range(3, 8))

    models, outers = [build_mlp(seed + 1, dtype, norm=True) for seed in range(worker_count)], []
    for model, (weights, state) in zip(models, saved, strict=True):
        if model_load == "before":
            model.load_state_dict(weights)
        outers.append(join(model))
        outers[-1].load_state_dict(state)
        if model_load == "after":
            model.load_state_dict(weights)
    assert [outer.steps for outer in outers] == [1] * worker_count
    run_workers(models, outers, range(3, 8))
    for model, outer in zip(models, outers, strict=True):
        assert_same(model, first[0], 0)
        assert outer.steps == 4


def test_state_dict_round_trip_while_others_sync_changes_nothing(join):
    models = Scalar(), Scalar()
    first, second = (join(model, outer=SGD(1), aggregation=Async()) for model in models)
    models[0].w.data.fill_(2)
    first.sync()
    models[1].w.data.fill_(1.5)
    second.load_state_dict(second.state_dict())
    assert (models[1].w.item(), second.steps) == (1.5, 0)
    second.sync()
    assert (models[1].w.item(), second.steps) == (2.5, 2)


def test_load_state_dict_resets_state_of_tensor_unfrozen_since(join):
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    model[1].requires_grad_(False)
    outer = join(model)
    saved, weights = save_and_load(outer.state_dict()), copy.deepcopy(model.state_dict())
    outer.sync()
    model.requires_grad_(True)[1].data.zero_()
    outer.sync()
    model.load_state_dict(weights)
    outer.load_state_dict(saved)
    outer.sync()
    assert [each.item() for each in model] == [1, 1]


def test_load_state_dict_of_another_kind_is_refused_and_changes_nothing(join):
    outer = join(model := Scalar())
    state = outer.state_dict()
    wrong = [
        (optim.SGD(model.parameters()).state_dict(), "not a LocalSGD's"),
        (state | {"weights": {"other": torch.zeros(())}}, '"other"'),
        (state | {"weights": {"w": torch.zeros(3, dtype=torch.float64)}}, r"\(3,\)"),
        (state | {"state": {}}, "momentum_buffer"),
    ]
    for state_dict, message in wrong:
        with pytest.raises(optstep.InvalidArgument, match=message):
            outer.load_state_dict(state_dict)
    assert (model.w.item(), outer.session.info().version) == (1, 0)


@pytest.mark.parametrize("aggregation", [None, Sync(1)])
def test_load_state_dict_into_new_session_restores_rule_and_frozen_weights(join, aggregation):
    def build_model(frozen_value):
        model = Scalar()
        model.frozen = nn.Parameter(torch.tensor(frozen_value), requires_grad=False)
        return model

    outer = join(first := build_model(7.0), outer=SGD(0.5, momentum=0.5), aggregation=aggregation)
    first.w.data -= 1
    outer.sync()
    weights, state = save_and_load((first.state_dict(), outer.state_dict()))
    outer.session.delete()
    outer = join(model := build_model(0.0), aggregation=aggregation)
    outer.load_state_dict(state)
    model.load_state_dict(weights)
    model.w.data -= 1
    outer.sync()
    assert (model.w.item(), model.frozen.item(), outer.session.pull()["frozen"]) == (-0.25, 7, 7)


def test_load_state_dict_with_bfloat16_download_matches_undisturbed_run(join):
    def run(model, outer, steps):
        for step in steps:
            train(model, optim.SGD(model.parameters(), 0.1), [step])
            outer.sync()
        return outer.session.pull()

    outer = join(first := build_mlp(dtype=torch.float32), download="bfloat16")
    run(first, outer, range(2))
    state, expected = save_and_load(outer.state_dict()), run(first, outer, range(2, 4))
    outer = join(model := build_mlp(1, torch.float32), download="bfloat16")
    outer.load_state_dict(state)
    torch.testing.assert_close(run(model, outer, range(2, 4)), expected, rtol=0, atol=0)


def test_sync_when_other_worker_restores_during_comparison_is_counted(join, monkeypatch):
    join = partial(join, aggregation=Sync(2, timeout=10))
    outers = [join(Scalar()) for _ in range(2)]
    saved = outers[0].state_dict()
    run_concurrently(*(outer.sync for outer in outers))
    first, second = join(Scalar()), join(Scalar())
    for outer in (first, second):
        outer.load_state_dict(saved)
    announce_checkpoint, futures = second._synchronizer.announce_checkpoint, []

    def announce_then_let_first_restore(checkpoint_id):
        info = announce_checkpoint(checkpoint_id)
        if not futures:
            futures.append(pool.submit(first.sync))
            wait_until(lambda: first.session.info().round_pushes)
        return info

    monkeypatch.setattr(second._synchronizer, "announce_checkpoint", announce_then_let_first_restore)
    with ThreadPoolExecutor(1) as pool:
        second.sync()
    assert (first.counted, second.counted, second.steps) == (True, True, 1)
