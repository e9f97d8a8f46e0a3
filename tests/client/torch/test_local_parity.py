"""What works with a local optimizer gives the same result with a remote one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import optstep
from optstep import Async, Buffered, Sync
from optstep.torch import LocalSGD
from tests.support.torch_models import Scalar, assert_same, build_mlp, run_concurrently, train

PAIR = Sync(2, timeout=120)


@pytest.mark.parametrize("target", ["method", "function"])
def test_compiled_step_matches_eager_step(remote, target):
    torch.compiler.reset()
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1))
    step = torch.compile(optimizer.step if target == "method" else lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        model.w.grad = torch.ones_like(model.w)
        step()
    assert model.w.item() == pytest.approx(0.7)


def test_compiled_sync_matches_eager_sync(client, session_id):
    outer = LocalSGD(model := Scalar(), client, session_id, optstep.SGD(0.5), durable=False)
    model.w.data.zero_()
    torch.compile(outer.sync, backend="eager")()
    assert model.w.item() == 0.5


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_distributed_checkpoint_half_precision_keeps_float32_state(remote, dtype):
    model = build_mlp(dtype=dtype)
    train(model, optimizer := remote(model, optim.AdamW(model.parameters())), 2)
    weights, state = copy.deepcopy((model.state_dict(), get_optimizer_state_dict(model, optimizer)))
    assert state["state"].keys() == weights.keys()
    assert all(value.isfinite().all() for own in state["state"].values() for value in own.values())
    expected = optimizer.session.checkpoint()
    train(model, optimizer, 2)
    model.load_state_dict(weights)
    set_optimizer_state_dict(model, optimizer, state)
    torch.testing.assert_close(optimizer.session.state(), expected[1], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("module", [nn.Embedding, partial(nn.EmbeddingBag, mode="sum")], ids=["Embedding", "Bag"])
def test_max_norm_embedding_in_sync_session_matches_joined_batch(remote, module, is_sparse):
    torch.manual_seed(0)
    local = module(6, 3, max_norm=0.7, norm_type=1.5, sparse=is_sparse, dtype=torch.float64)
    models, expected = [copy.deepcopy(local) for _ in range(2)], optim.Adagrad(local.parameters(), 0.3)
    optimizers = [remote(model, optim.Adagrad(model.parameters(), 0.3), aggregation=PAIR) for model in models]

    def run_step(model, optimizer, rows):
        optimizer.zero_grad()
        model(torch.tensor(rows)[:, None]).sin().mean().backward()
        optimizer.step()

    for first, second in (([0, 1], [1, 2]), ([2, 3], [0, 0]), ([1, 1], [3, 4])):
        run_concurrently(
            partial(run_step, models[0], optimizers[0], first), partial(run_step, models[1], optimizers[1], second)
        )
        run_step(local, expected, first + second)
        for model, optimizer in zip(models, optimizers, strict=True):
            assert optimizer.counted
            assert_same(model, local, 1e-6)
    models[0].weight.data[5] *= -1
    with pytest.raises(optstep.Conflict, match='changed "weight"'):
        run_step(models[0], optimizers[0], [0])


@pytest.mark.parametrize("aggregation", [None, Sync(1), Async(), Buffered(1)])
@pytest.mark.parametrize("is_zero_at_wrap", [False, True])
def test_nesterov_with_momentum_warm_up_matches_local_optimizer(remote, aggregation, is_zero_at_wrap):
    local, model = build_mlp(), build_mlp()
    for each in (local, model):
        optimizer = optim.SGD(each.parameters(), 0.1, momentum=0.9, nesterov=True)
        optimizer.param_groups[0]["momentum"] = 0 if is_zero_at_wrap else 0.9
        optimizer = optimizer if each is local else remote(each, optimizer, aggregation=aggregation)
        for step, momentum in enumerate((0, 0, 0.3, 0.6, 0.9)):
            optimizer.param_groups[0]["momentum"] = momentum
            train(each, optimizer, [step])
    assert_same(model, local)


@pytest.mark.parametrize("aggregation", [None, Async()])
@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW])
def test_decoupled_weight_decay_of_each_group_matches_local_optimizer(remote, make, aggregation):
    local, model = build_mlp(), build_mlp()
    for each in (local, model):
        groups = [{"params": each[i].parameters(), "decoupled_weight_decay": bool(i)} for i in (0, 3)]
        optimizer = make(groups, 0.05, weight_decay=0.3)
        optimizer = optimizer if each is local else remote(each, optimizer, aggregation=aggregation)
        for _ in range(3):
            train(each, optimizer, 2)
            for group in optimizer.param_groups:
                group["decoupled_weight_decay"] ^= True
    assert_same(model, local)


def test_grad_scaler_overflow_of_lone_worker_skips_step_as_it_does_locally(remote):
    model, calls = Scalar(dtype=torch.float32), []
    optimizer, scaler = remote(model, optim.SGD(model.parameters(), 0.1)), torch.amp.GradScaler("cpu")
    optimizer.register_step_post_hook(lambda *_: calls.append(model.w.item()))  # Accelerate detects a skip this way.
    counted = []
    for gradient in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model.w * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        counted.append(optimizer.counted)
    assert (calls, counted) == ([pytest.approx(0.9)], [False, True])
