"""Models on a GPU train as they do with torch's own optimizers there."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from optstep import SGD, Sync
from optstep.torch import LocalSGD
from tests.support.torch_models import (
    assert_same,
    build_mlp,
    compute_loss,
    generate_batch,
    pull_tensors,
    run_concurrently,
    train,
)

SIMULATED = hasattr(torch, "simulated")  # As test_simulated_device.py has it.
DEVICE = "simulated" if SIMULATED else "cuda"
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not SIMULATED and not torch.cuda.is_available(), reason="no GPU")]
momentum = partial(optim.SGD, lr=0.1, momentum=0.9)


def build_wide_model():
    """With tensors on both sides of each size at which the adapter copies in another way."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300), nn.BatchNorm1d(300)).double()


@pytest.mark.parametrize(
    "make",
    [momentum, partial(optim.AdamW, fused=True), partial(optim.Adam, capturable=True)],
    ids=["SGD", "fused AdamW", "capturable Adam"],
)
def test_run_moved_to_server_and_back_matches_local(remote, make):
    local, model = build_mlp().to(DEVICE), build_mlp().to(DEVICE)
    train(local, make(local.parameters()), 9)
    train(model, first := make(model.parameters()), range(3))
    train(model, second := remote(model, first), range(3, 6))
    assert all(
        value.device.type == DEVICE
        for state in second.state.values()
        for kind, value in state.items()
        if kind != "step"
    )
    (third := make(model.parameters())).load_state_dict(second.state_dict())
    train(model, third, range(6, 9))
    assert_same(model, local, 1e-6)


def test_device_model_with_edits_and_buffers_matches_local(remote):
    torch.manual_seed(0)
    local = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Tanh()).double().to(DEVICE)
    local.to(memory_format=torch.channels_last)
    model, images = copy.deepcopy(local), torch.randn(2, 3, 4, 4)
    wrapped = remote(model, momentum(model.parameters()))
    for each, optimizer in ((local, momentum(local.parameters())), (model, wrapped)):
        for _ in range(3):
            each[0].weight.data.clamp_(-0.1, 0.1)
            optimizer.zero_grad()
            compute_loss(each, images).backward()
            optimizer.step()
    assert_same(model, local)
    assert model[0].weight.stride() == local[0].weight.stride()
    torch.testing.assert_close(pull_tensors(wrapped.session), dict(local.state_dict()), check_device=False)


@pytest.mark.parametrize("devices", [("cpu", DEVICE, "cpu"), (DEVICE, "cpu", DEVICE)], ids="-".join)
def test_model_moved_between_devices_matches_local(remote, devices):
    local, model = build_wide_model(), build_wide_model().to(devices[0])
    train(local, momentum(local.parameters()), 6)
    optimizer = remote(model, momentum(model.parameters()))
    for round_index, device in enumerate(devices):
        train(model.to(device), optimizer, range(2 * round_index, 2 * round_index + 2))
    assert_same(model.cpu(), local, 1e-9)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_autocast_with_grad_scaler_matches_local(remote, unscale_first):
    local, model = build_mlp(dtype=torch.float32).to(DEVICE), build_mlp(dtype=torch.float32).to(DEVICE)
    wrapped = remote(model, momentum(model.parameters()))
    for each, optimizer in ((local, momentum(local.parameters())), (model, wrapped)):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=256, growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = compute_loss(each, generate_batch(step))
            scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert_same(model, local, 1e-4)
    assert wrapped.steps == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_follow_a_float32_master(remote, dtype):
    model = build_mlp(dtype=dtype).to(DEVICE)
    master = copy.deepcopy(model).float()
    optimizer, expected = remote(model, momentum(model.parameters())), momentum(master.parameters())
    for step in range(4):
        train(model, optimizer, [step])
        for parameter, worker_pipe in zip(master.parameters(), model.parameters(), strict=True):
            parameter.grad = worker_pipe.grad.float()
        expected.step()
    torch.testing.assert_close(model.state_dict(), master.to(dtype).state_dict())


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_sparse_rows_match_torch(remote, make):
    torch.manual_seed(0)
    local = nn.Embedding(8, 3, sparse=True, dtype=torch.float64, device=DEVICE)
    model = copy.deepcopy(local)
    wrapped = remote(model, make(model.parameters(), lr=0.1))
    for each, optimizer in ((local, make(local.parameters(), lr=0.1)), (model, wrapped)):
        for rows in ([0, 0, 3], [5], [3, 1, 3], [7, 0]):
            optimizer.zero_grad()
            each(torch.tensor(rows, device=DEVICE)).sin().sum().backward()
            optimizer.step()
    assert_same(model, local)
    assert wrapped.session.version == 4


def test_sync_workers_on_gpu_and_cpu_share_round(remote):
    local, models = build_mlp(), [build_mlp().to(DEVICE), build_mlp(seed=1)]
    optimizers = [remote(each, momentum(each.parameters()), aggregation=Sync(2, timeout=120)) for each in models]
    expected = momentum(local.parameters())
    compute_loss(local, torch.cat([generate_batch(0), generate_batch(1)])).backward()
    expected.step()
    run_concurrently(*(partial(train, models[i], optimizers[i], [i]) for i in range(2)))
    for model in models:
        assert_same(model.cpu(), local)


def test_sync_with_outer_lr_1_gives_local_weights(client, session_id):
    local, model = build_mlp(norm=True).to(DEVICE), build_mlp(norm=True).to(DEVICE)
    outer = LocalSGD(model, client, session_id, outer=SGD(lr=1), durable=False)
    for each in (local, model):
        train(each, momentum(each.parameters()), 3)
    outer.sync()
    assert_same(model, local)
    torch.testing.assert_close(pull_tensors(outer.session), dict(local.state_dict()), check_device=False)
