"""A lone RemoteOptimizer does what the optimizer that it wraps would have done."""

import copy
import multiprocessing
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import optstep
from tests.support.torch_models import Scalar, assert_same, build_mlp, compute_loss, generate_batch, pull_tensors, train

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.01, foreach=True),
    partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True),
    partial(optim.Adam, lr=torch.tensor(0.03125), amsgrad=True, weight_decay=0.1),
    partial(optim.Adam, lr=0.01, decoupled_weight_decay=True, weight_decay=0.1),
    partial(optim.AdamW, lr=0.01, betas=(0.8, 0.9), fused=True),
    partial(optim.RMSprop, momentum=0.5, centered=True),
    partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.3),
]
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS, ids=lambda make: make.func.__name__)


@each_optimizer
def test_weights_and_state_match_torch(remote, make):
    local, model = build_mlp(), build_mlp()
    expected, optimizer = make(local.parameters()), remote(model, make(model.parameters()))
    train(local, expected, 6)
    train(model, optimizer, 6)
    assert_same(model, local, 1e-7)
    assert isinstance(optimizer, optim.Optimizer) and optimizer.steps == optimizer.session.version == 6
    saved, expected_state = optimizer.state_dict(), expected.state_dict()
    assert saved["param_groups"] == expected_state["param_groups"]
    for index, state in expected_state["state"].items():
        torch.testing.assert_close({kind: saved["state"][index][kind] for kind in state}, state)


@each_optimizer
def test_run_moved_to_server_and_back_matches_local(remote, make):
    local, model = build_mlp(), build_mlp()
    train(local, make(local.parameters()), 9)
    train(model, first := make(model.parameters()), range(3))
    train(model, second := remote(model, first), range(3, 6))
    (third := make(model.parameters())).load_state_dict(second.state_dict())
    train(model, third, range(6, 9))
    assert_same(model, local, 1e-7)


def test_step_with_batch_norm_stores_statistics_in_session(remote):
    local, model = build_mlp(norm=True), build_mlp(norm=True)
    train(local, optim.SGD(local.parameters(), 0.1), 4)
    train(model, optimizer := remote(model, optim.SGD(model.parameters(), 0.1)), 4)
    assert_same(model, local)
    torch.testing.assert_close(pull_tensors(optimizer.session), dict(local.state_dict()))
    assert optimizer.session.version == 4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("on_wrapped", [False, True])
def test_scheduler_on_either_optimizer_survives_load_state_dict(remote, on_wrapped):
    model = Scalar()
    optimizer = remote(model, wrapped := optim.SGD(model.parameters(), 0.1))
    scheduler = lr_scheduler.StepLR(wrapped if on_wrapped else optimizer, 1, gamma=0.1)
    for expected, loader in ((0.9, optimizer), (0.89, wrapped), (0.889, optimizer)):
        assert model.step(optimizer) == pytest.approx(expected)
        loader.load_state_dict(loader.state_dict())
        scheduler.step()
    optimizer.param_groups[0]["lr"] = 0
    assert model.step(optimizer) == pytest.approx(0.889)


@pytest.mark.parametrize("make", [partial(optim.SGD, lr=0.1), optim.AdamW])
def test_one_cycle_scheduler_with_momentum_matches_local(remote, make):
    local, model = build_mlp(), build_mlp()
    for each, optimizer in ((local, make(local.parameters())), (model, remote(model, make(model.parameters())))):
        train(each, optimizer, 8, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9))
    assert_same(model, local)


def test_tensor_lr_follows_scheduler(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), torch.tensor(0.1)))
    scheduler = lr_scheduler.StepLR(optimizer, 1, gamma=0.1)
    model.step(optimizer)
    scheduler.step()
    assert model.step(optimizer) == pytest.approx(0.89)


def test_dampened_momentum_toggled_matches_local(remote):
    local, model = build_mlp(), build_mlp()
    make = partial(optim.SGD, lr=0.1, dampening=0.5)
    for each, optimizer in ((local, make(local.parameters())), (model, remote(model, make(model.parameters())))):
        for momentum in (0, 0.9, 0, 0.5):
            optimizer.param_groups[0]["momentum"] = momentum
            train(each, optimizer, 2)
    assert_same(model, local)
    assert optimizer.steps == 8


@pytest.mark.parametrize(("second", "expected"), [(None, 0.9), (0.0, 0.81)])
def test_none_gradient_skips_parameter_and_zero_does_not(remote, second, expected):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))
    model.step(optimizer)
    assert model.step(optimizer, second) == pytest.approx(expected)


def test_group_with_tensor_outside_model_uses_own_options(remote):
    model, external = Scalar(), torch.ones((), requires_grad=True)
    groups = [{"params": [model.w], "name": "own"}, {"params": []}, {"params": [external], "lr": 0.01}]
    optimizer = remote(model, optim.SGD(groups, 0.1))
    external.grad = torch.ones(())
    assert (model.step(optimizer), external.item()) == pytest.approx((0.9, 0.99))


def test_step_with_closure_enables_gradients_and_returns_loss(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1))

    def closure():
        (loss := 3 * model.w).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 3
    assert model.w.item() == pytest.approx(0.7)


def test_frozen_weights_unfrozen_into_new_group_match_local(remote):
    local, model = build_mlp(), build_mlp()
    for each, wrap in ((local, lambda _, optimizer: optimizer), (model, remote)):
        each[0].requires_grad_(False)
        optimizer = wrap(each, optim.AdamW([each[0].bias, *each[3].parameters()], 0.01))
        train(each, optimizer, 3)
        assert_same(each[0], build_mlp()[0], 0)
        torch.manual_seed(1)
        each.append(nn.Linear(3, 2, dtype=torch.float64)).requires_grad_(True)
        optimizer.add_param_group({"params": [each[0].weight, *each[4].parameters()], "lr": 0.05})
        train(each, optimizer, 3)
    assert_same(model, local)
    torch.testing.assert_close(pull_tensors(optimizer.session), dict(local.state_dict()))


def test_tied_weights_after_restore_are_tied_and_stepped_once(remote):
    model = Scalar()
    model.twin = model.w
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1))
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    assert model.step(optimizer) == pytest.approx(0.9)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert model.step(optimizer) == pytest.approx(0.9)
    assert model.twin is model.w and list(optimizer.session.pull()) == ["w"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model[0].weight.data.clamp_(-0.2, 0.2),
        lambda model: model[3].bias.detach().numpy().__setitem__(1, 0.5),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data * 0.9),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data.t().contiguous().t().mul_(0.9)),
    ],
    ids=["clamp", "numpy", "new memory", "new strides"],
)
def test_weight_edit_between_steps_matches_local(remote, edit):
    local, model = build_mlp(), build_mlp()
    train(local, optim.Adam(local.parameters(), 0.01), 5, after=edit)
    train(model, optimizer := remote(model, optim.Adam(model.parameters(), 0.01)), 5, after=edit)
    assert_same(model, local)
    assert optimizer.steps == 5


def test_constant_buffers_after_step_are_unchanged(remote):
    model = Scalar()
    model.register_buffer("allowed", torch.tensor([True, False]))
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf, torch.nan]))
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1))
    expected = copy.deepcopy(model.state_dict()) | {"w": torch.tensor(0.9, dtype=torch.float64)}
    model.cache = torch.zeros(5)
    model.step(optimizer)
    optimizer.pull()
    torch.testing.assert_close(model.state_dict(), expected, equal_nan=True)
    torch.testing.assert_close(pull_tensors(optimizer.session), dict(expected), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_steps_below_ulp_accumulate(remote, dtype):
    model = Scalar(dtype=dtype)
    optimizer = remote(model, optim.SGD(model.parameters(), 0.001))
    assert [model.step(optimizer) for _ in range(100)][-1] == pytest.approx(0.9, abs=0.003)


def test_channels_last_model_after_steps_keeps_strides(remote):
    torch.manual_seed(0)
    local = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Tanh()).double()
    model = copy.deepcopy(local.to(memory_format=torch.channels_last))
    images = torch.randn(2, 3, 4, 4).double().to(memory_format=torch.channels_last)
    make = partial(optim.SGD, lr=0.1, momentum=0.9)
    for each, optimizer in ((local, make(local.parameters())), (model, remote(model, make(model.parameters())))):
        for _ in range(3):
            optimizer.zero_grad()
            compute_loss(each, images).backward()
            optimizer.step()
            each[0].weight.data.clamp_(-0.2, 0.2)
    assert_same(model, local)
    assert model[0].weight.stride() == local[0].weight.stride()


def test_complex_weights_match_torch(remote):
    local, model = Scalar(1 + 2j, torch.complex128), Scalar(1 + 2j, torch.complex128)
    expected, optimizer = optim.Adam(local.parameters(), 0.1), remote(model, optim.Adam(model.parameters(), 0.1))
    for gradient in (1 - 3j, 2 + 1j):
        assert model.step(optimizer, gradient) == pytest.approx(local.step(expected, gradient))
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_with_overflow_matches_local(remote, unscale_first):
    local, model = build_mlp(dtype=torch.float32), build_mlp(dtype=torch.float32)
    make = partial(optim.SGD, lr=0.1, momentum=0.9)
    for each, optimizer in ((local, make(local.parameters())), (model, remote(model, make(model.parameters())))):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(compute_loss(each, generate_batch(step)) * (torch.inf if step == 2 else 1)).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert_same(model, local, 1e-6)
    assert optimizer.steps == 5
    torch.testing.assert_close(model[0].weight.grad, local[0].weight.grad)


def test_clip_norm_matches_torch(remote):
    local, model = build_mlp(), build_mlp()
    expected = optim.SGD(local.parameters(), 0.1)
    expected.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(local.parameters(), 0.1) and None)
    train(local, expected, 3)
    train(model, remote(model, optim.SGD(model.parameters(), 0.1), clip_norm=0.1), 3)
    assert_same(model, local)


def test_bfloat16_transfer_rounds_model_but_not_session(remote):
    model = Scalar(dtype=torch.float32)
    optimizer = remote(model, optim.SGD(model.parameters(), 0.001), upload="bfloat16", download="bfloat16")
    assert [model.step(optimizer, 1.001) for _ in range(10)][-1] == torch.tensor(0.99).bfloat16().item()
    assert optimizer.session.pull()["w"] == pytest.approx(0.99, abs=1e-6)


def test_step_with_nan_changes_nothing_and_next_succeeds(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1))
    with pytest.raises(optstep.InvalidArgument, match='"w"'):
        model.step(optimizer, torch.nan)
    assert model.step(optimizer) == pytest.approx(0.9) and optimizer.steps == 1


def test_backward_through_old_weights_raises(remote):
    model = Scalar()
    optimizer, stale = remote(model, optim.SGD(model.parameters(), 0.1)), model.w * model.w
    model.step(optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_wrapped_optimizer_keeps_hooks_and_refuses_step(remote):
    model, calls = Scalar(), []
    (wrapped := optim.SGD(model.parameters(), 0.1)).register_step_post_hook(lambda *_: calls.append(model.w.item()))
    model.step(remote(model, wrapped))
    with pytest.raises(optstep.Error, match="step the RemoteOptimizer"):
        model.step(wrapped)
    assert calls == [0.9]


class Signed(optim.SGD):
    def step(self, closure=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "expected_name"),
    [
        (optim.LBFGS, "LBFGS"),
        (Signed, "Signed"),
        (partial(optim.Adam, differentiable=True), "differentiable"),
        (partial(optim.SGD, momentum=1.5), "momentum"),
    ],
)
def test_unsupported_optimizer_or_option_is_refused_by_name(remote, client, session_id, make, expected_name):
    model = Scalar()
    with pytest.raises(optstep.InvalidArgument, match=expected_name):
        remote(model, make(model.parameters()))
    with pytest.raises(optstep.NotFound):
        client.session(session_id)


def test_aliased_lazy_or_meta_tensor_is_refused_by_name(remote):
    aliased = Scalar()
    aliased.twin = nn.Parameter(aliased.w.data)
    for model, expected_name in (
        (aliased, "twin"),
        (nn.LazyLinear(2), "weight"),
        (nn.Linear(2, 2, device="meta"), "weight"),
    ):
        with pytest.raises(optstep.InvalidArgument, match=expected_name):
            remote(model, optim.SGD(model.parameters()))


def test_step_with_forked_data_loader_matches_local(remote):
    local, model = build_mlp(), build_mlp()
    train(local, optim.Adam(local.parameters()), [0, 1, 2] * 2)
    optimizer = remote(model, optim.Adam(model.parameters()))
    loader = torch.utils.data.DataLoader(
        [generate_batch(step) for step in range(3)], None, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    for _ in range(2):
        for inputs in loader:
            optimizer.zero_grad()
            compute_loss(model, inputs).backward()
            optimizer.step()
    assert_same(model, local)


def test_step_in_forked_child_raises_and_parent_continues(remote):
    model, context = Scalar(), multiprocessing.get_context("fork")
    optimizer, reasons = remote(model, optim.SGD(model.parameters(), 0.1)), context.Queue()

    def child():
        with pytest.raises(optstep.Error) as caught:
            model.step(optimizer)
        reasons.put(caught.value.reason)

    (process := context.Process(target=child, daemon=True)).start()
    assert reasons.get(timeout=120) == "FORKED"
    process.join()
    assert model.step(optimizer) == pytest.approx(0.9)
