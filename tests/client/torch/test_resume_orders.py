"""A checkpoint's two halves may be loaded in any order, around `load_state_dict(state_dict())`, by any worker."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn, optim

import optstep
from optstep import Async, Buffered, Sync
from optstep.torch import RemoteOptimizer
from tests.support.polling import wait_until
from tests.support.torch_models import Scalar, assert_same, build_mlp, pull_tensors, run_concurrently, train
from tests.support.torch_resume import ORDERS, resume_worker, save_checkpoint

adam = partial(optim.AdamW, lr=0.05)
momentum = partial(optim.SGD, lr=0.1, momentum=0.9)
PAIR = Sync(2, timeout=120)


@pytest.fixture
def wrap(client, session_id):
    return partial(RemoteOptimizer, client=client, session_id=session_id, durable=False)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("resume", [None, "server", "local"])
def test_lone_worker_any_load_order_matches_local_optimizer(wrap, client, session_id, order, resume):
    local, first, model = build_mlp(norm=True), build_mlp(norm=True), build_mlp(seed=1, norm=True)
    train(local, adam(local.parameters()), 6)
    train(first, optimizer := wrap(first, adam(first.parameters())), 3)
    checkpoint, weights_by_step = save_checkpoint(first, optimizer), {3: first[0].weight.clone()}
    train(first, optimizer, range(3, 5))
    weights_by_step[5], observer = first[0].weight, client.session(session_id)

    def assert_session_is_consistent():
        weights, state = observer.checkpoint()
        if resume != "local":
            assert torch.equal(torch.from_numpy(weights["0.weight"]), weights_by_step[state["step"]["0.weight"]])

    optimizer = resume_worker(
        partial(wrap, resume=resume), model, adam, checkpoint, order, assert_session_is_consistent
    )
    if resume == "server" and order.index("optimizer") < order.index("wrap"):
        if order.index("wrap") < order.index("model"):
            train(model, optimizer, 1)
            assert not optimizer.counted
        assert optimizer.steps == 5  # State that was loaded before wrapping is dropped, and so are its weights.
    else:
        assert optimizer.steps == 3
    train(model, optimizer, range(optimizer.steps, 6))
    assert_same(model, local, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("session_steps", [2, 4])
def test_sync_workers_any_load_order_match_undisturbed_run(client, session_id, order, session_steps):
    wrap = partial(RemoteOptimizer, client=client, session_id=session_id, aggregation=PAIR, durable=False)

    def run_workers(models, optimizers, steps):
        batches = [[step + 100 * rank for step in steps] for rank in range(2)]
        run_concurrently(*(partial(train, *each) for each in zip(models, optimizers, batches, strict=True)))

    first = [build_mlp(norm=True), build_mlp(norm=True)]
    optimizers = [wrap(model, adam(model.parameters())) for model in first]
    run_workers(first, optimizers, range(2))
    checkpoints = list(map(save_checkpoint, first, optimizers, strict=True))
    run_workers(first, optimizers, range(2, 4))
    expected = copy.deepcopy(first[0])
    if session_steps == 2:
        rewinder = resume_worker(partial(wrap, resume="local"), first[0], adam, checkpoints[0], "wrap model optimizer")
        rewinder.publish()

    models = [build_mlp(seed, norm=True) for seed in (1, 2)]
    optimizers = [
        resume_worker(wrap, model, adam, saved, order) for model, saved in zip(models, checkpoints, strict=True)
    ]
    run_workers(models, optimizers, range(2, 4))
    for model, optimizer in zip(models, optimizers, strict=True):
        assert_same(model, expected, 1e-12)
        assert optimizer.steps == 4


@pytest.fixture
def sync_pair(wrap):
    """Two workers at step 2, and their checkpoint of step 1."""
    models = Scalar(), Scalar()
    optimizers = [wrap(model, momentum(model.parameters()), aggregation=PAIR) for model in models]
    steps = [partial(model.step, optimizer) for model, optimizer in zip(models, optimizers, strict=True)]
    run_concurrently(*steps)
    checkpoint = save_checkpoint(models[0], optimizers[0])
    run_concurrently(*steps)
    return models, optimizers, checkpoint


@pytest.mark.parametrize("order", ["model optimizer wrap", "wrap model optimizer"])
def test_sync_worker_old_checkpoint_does_not_rewind_running_worker(wrap, sync_pair, order):
    models, optimizers, checkpoint = sync_pair
    optimizer = resume_worker(partial(wrap, aggregation=PAIR), model := Scalar(), momentum, checkpoint, order)
    with ThreadPoolExecutor(2) as pool:
        restarted = pool.submit(model.step, optimizer)
        wait_until(lambda: optimizers[0].session.info().requested_checkpoint_ids)
        running = pool.submit(models[0].step, optimizers[0])
        with pytest.raises(optstep.Conflict, match=r'at step 1, but other workers .* step 2.*resume="local"'):
            restarted.result()
        optimizer.pull()
        assert (model.step(optimizer), running.result()) == pytest.approx((0.439, 0.439))


def test_sync_worker_current_checkpoint_joins_running_worker(wrap, sync_pair):
    models, optimizers, _ = sync_pair
    checkpoint = save_checkpoint(models[1], optimizers[1])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(models[0].step, optimizers[0])
        wait_until(lambda: optimizers[0].session.info().round_pushes)
        order = "model wrap prepare optimizer"
        optimizer = resume_worker(partial(wrap, aggregation=PAIR), model := Scalar(), momentum, checkpoint, order)
        assert (model.step(optimizer), running.result()) == pytest.approx((0.439, 0.439))


def test_sync_worker_resuming_alone_times_out_and_changes_nothing(wrap):
    wrap = partial(wrap, aggregation=Sync(2, timeout=0.3))
    optimizer = wrap(first := Scalar(), momentum(first.parameters()))
    checkpoint = save_checkpoint(first, optimizer)
    optimizer.session.assign({"w": 5.0}, {"step": {"w": 7}})
    resumed = resume_worker(wrap, model := Scalar(), momentum, checkpoint, "wrap model optimizer")
    with pytest.raises(optstep.DeadlineExceeded, match=r'only 1 of the 2 workers.*resume="local"'):
        model.step(resumed)
    assert (pull_tensors(optimizer.session)["w"], optimizer.session.steps) == (5, 7)


def test_sync_workers_resuming_discard_push_of_dead_worker(wrap, server, session_id, sync_pair):
    models, optimizers, _ = sync_pair
    checkpoint = save_checkpoint(models[0], optimizers[0])
    with ThreadPoolExecutor(1) as pool, server.connect() as dying:
        pool.submit(dying.session(session_id).push, {"w": 1000.0})
        wait_until(lambda: optimizers[0].session.info().active_workers)
        dying.close()
    wait_until(lambda: not optimizers[0].session.info().active_workers)
    models = Scalar(), Scalar()
    resumed = [resume_worker(partial(wrap, aggregation=PAIR), m, momentum, checkpoint, ORDERS[0]) for m in models]
    assert run_concurrently(*map(partial, [Scalar.step] * 2, models, resumed, strict=True)) == pytest.approx(
        [0.439] * 2
    )


@pytest.mark.parametrize("aggregation", [Async(), Buffered(1, staleness_exponent=0), Sync(2, quorum=1, grace=0)])
def test_unsynchronized_workers_same_checkpoint_rewinds_once(wrap, aggregation):
    wrap = partial(wrap, aggregation=aggregation)
    first = Scalar()
    first.step(optimizer := wrap(first, momentum(first.parameters())))
    checkpoint = save_checkpoint(first, optimizer)
    for _ in range(2):  # The run is interrupted twice before its next checkpoint.
        first.step(optimizer)
        models = Scalar(), Scalar()
        resumed = [resume_worker(wrap, model, momentum, checkpoint, "model wrap prepare optimizer") for model in models]
        assert models[0].step(resumed[0]) == pytest.approx(0.71)
        assert models[1].step(resumed[1]) == pytest.approx(0.71 if isinstance(aggregation, Sync) else 0.439)


def run_async_worker(address, session_id, pipe):
    with optstep.connect(address) as client:
        client.session(session_id).step({"w": 1.0})
        pipe.send("stepped")
        pipe.recv()


@pytest.mark.slow
def test_async_worker_old_checkpoint_rewinds_only_once_other_process_has_died(wrap, server, session_id):
    wrap = partial(wrap, aggregation=Async())
    first = Scalar()
    first.step(optimizer := wrap(first, momentum(first.parameters())))
    checkpoint, context = save_checkpoint(first, optimizer), multiprocessing.get_context("spawn")
    pipe, worker_pipe = context.Pipe()
    (worker := context.Process(target=run_async_worker, args=(server.address, session_id, worker_pipe))).start()
    try:
        assert pipe.poll(120)
        resumed = resume_worker(wrap, model := Scalar(), momentum, checkpoint, "wrap model optimizer")
        with pytest.warns(UserWarning, match="checkpoint is not used"):
            assert (model.step(resumed), resumed.counted, resumed.steps) == (pytest.approx(0.71), False, 2)
        active_count = len(optimizer.session.info().active_workers)
    finally:
        worker.kill()
    wait_until(lambda: len(optimizer.session.info().active_workers) < active_count)
    resumed = resume_worker(wrap, model := Scalar(), momentum, checkpoint, "wrap model optimizer")
    assert (model.step(resumed), resumed.counted, resumed.steps) == (pytest.approx(0.71), True, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resume", [None, "server"])
def test_state_dict_round_trip_while_others_step_changes_nothing(wrap, resume):
    models = Scalar(), Scalar()
    first, second = (wrap(model, momentum(model.parameters()), aggregation=Async(), resume=resume) for model in models)
    models[0].step(first)
    state = second.state_dict()
    models[0].step(first)
    second.load_state_dict(state)
    assert (models[1].w.item(), second.steps, second.session.info().version) == (1, 0, 2)
    assert models[1].step(second) == pytest.approx(0.439)


def test_async_checkpoint_behind_session_restores_weights_of_its_state(wrap):
    wrap = partial(wrap, aggregation=Async())
    models = Scalar(), Scalar()
    first, second = (wrap(model, momentum(model.parameters())) for model in models)
    models[0].step(first)
    models[0].step(first)
    checkpoint = save_checkpoint(models[1], second)  # Its model is of step 0, and its state of step 2.
    models[0].step(first)
    resumed = resume_worker(wrap, model := Scalar(), momentum, checkpoint, "wrap model optimizer")
    assert (model.step(resumed), resumed.steps) == pytest.approx((0.439, 3))


def test_checkpoint_with_bfloat16_download_restores_exact_weights(wrap):
    wrap = partial(wrap, download="bfloat16")
    first = build_mlp(dtype=torch.float32)
    train(first, optimizer := wrap(first, adam(first.parameters())), 2)
    checkpoint = save_checkpoint(first, optimizer)
    train(first, optimizer, range(2, 4))
    expected = pull_tensors(optimizer.session)
    resumed = resume_worker(wrap, model := build_mlp(1, torch.float32), adam, checkpoint, "wrap model optimizer")
    train(model, resumed, range(2, 4))
    torch.testing.assert_close(pull_tensors(resumed.session), expected, rtol=0, atol=0)


def test_steps_of_alternating_parameters_survive_checkpoint_and_restart(wrap):
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizer = wrap(model, momentum(model.parameters()))
    for step in range(6):
        optimizer.zero_grad()
        model[step % 2].sum().backward()
        optimizer.step()
    checkpoint = save_checkpoint(model, optimizer)
    assert wrap(model, momentum(model.parameters())).steps == 6
    resumed = resume_worker(wrap, model, momentum, checkpoint, "wrap model optimizer")
    assert (resumed.steps, resumed.session.info().steps) == (6, 6)


@pytest.mark.parametrize("aggregation", [None, Async(), Buffered(1), Sync(1)])
def test_session_restore_running_worker_carries_on_from_it(wrap, client, session_id, tmp_path, aggregation):
    model = Scalar()
    model.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
    model.step(optimizer := wrap(model, momentum([model.w]), aggregation=aggregation))
    optimizer.session.export(path := tmp_path / "step-1.safetensors")
    model.frozen.data.fill_(7)
    optimizer.publish()
    model.step(optimizer, 1000)
    client.session(session_id).restore(path)
    assert (model.step(optimizer, 1000), optimizer.counted, optimizer.steps) == (0.9, False, 1)
    assert model.frozen.tolist() == [0, 0]
    assert (model.step(optimizer), optimizer.counted, optimizer.steps) == (pytest.approx(0.71), True, 2)


def test_checkpoint_of_release_0_1_keeps_float32_master_weights(wrap):
    model = Scalar(dtype=torch.bfloat16)
    optimizer = wrap(model, momentum(model.parameters()))
    exact = {"momentum_buffer": torch.tensor(1.001), "master": torch.tensor(1.002)}
    state = {"float32": {0: exact}, 0: {"step": torch.tensor(1.0), "momentum_buffer": torch.tensor(1.0).bfloat16()}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    restored = optimizer.session.state()
    assert [restored[slot]["w"] for slot in exact] == [value.item() for value in exact.values()]


def test_checkpoint_saved_after_session_restore_pairs_weights_with_their_state(wrap, client, session_id, tmp_path):
    (first := Scalar()).step(optimizer := wrap(first, momentum(first.parameters())))
    optimizer.session.export(path := tmp_path / "step-1.safetensors")
    first.step(optimizer, 1000)
    client.session(session_id).restore(path)
    weights = copy.deepcopy(first.state_dict())  # Trainer writes the model before it reads the optimizer.
    state = optimizer.state_dict()
    resumed = wrap(model := Scalar(), momentum(model.parameters()))
    model.load_state_dict(weights)
    resumed.load_state_dict(state)
    assert (model.step(resumed), resumed.steps) == pytest.approx((0.71, 2))


@pytest.mark.parametrize("is_session_lost", [False, True])
def test_async_checkpoint_behind_session_loaded_before_wrapping_keeps_its_weights(wrap, is_session_lost):
    wrap = partial(wrap, aggregation=Async())
    models = Scalar(), Scalar()
    first, second = (wrap(model, momentum(model.parameters())) for model in models)
    models[0].step(first)
    models[1].step(second)
    checkpoint = save_checkpoint(models[0], first)
    models[1].step(second)
    if is_session_lost:
        first.session.delete()
    resumed = resume_worker(wrap, model := Scalar(), momentum, checkpoint, "model optimizer wrap")
    assert (model.step(resumed), resumed.steps) == pytest.approx((0.439, 3))


@pytest.mark.parametrize("aggregation", [None, Sync(1)])
def test_resume_from_before_head_was_replaced_matches_undisturbed_run(wrap, aggregation):
    def finish_run(model, optimizer):
        train(model, optimizer, range(2, 4))
        torch.manual_seed(0)
        model[3] = nn.Linear(6, 3).double()
        model.append(nn.Linear(3, 3).double())
        optimizer.add_param_group({"params": [*model[3].parameters(), *model[4].parameters()]})
        if isinstance(optimizer, RemoteOptimizer):
            optimizer.publish()
        train(model, optimizer, range(4, 6))

    wrap, local, first = partial(wrap, aggregation=aggregation), build_mlp(), build_mlp()
    train(local, expected := adam(local.parameters()), 2)
    finish_run(local, expected)
    train(first, optimizer := wrap(first, adam(first.parameters())), 2)
    checkpoint = save_checkpoint(first, optimizer)
    finish_run(first, optimizer)
    finish_run(model := build_mlp(seed=1), resume_worker(wrap, model, adam, checkpoint, "wrap model optimizer"))
    assert_same(first, local)
    assert_same(model, local)
