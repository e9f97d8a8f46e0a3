"""Changes to a model, or to its optimizer's state, after wrapping."""

from collections import defaultdict

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune

import optstep
from optstep.torch import RemoteOptimizer
from tests.support.torch_models import Scalar, assert_same, build_mlp, pull_tensors, train


def halve_moments(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)


def replace_a_parameter(model, optimizer):
    old, model[0].weight = model[0].weight, nn.Parameter(model[0].weight.detach() * 2)
    state = optimizer.state.pop(old)
    optimizer.param_groups[0]["params"][0], optimizer.state[model[0].weight] = model[0].weight, state


def replace_a_parameter_and_drop_its_state(model, optimizer):
    replace_a_parameter(model, optimizer)
    del optimizer.state[model[0].weight]


CHANGES = {
    "clear": lambda model, optimizer: optimizer.state.clear(),
    "assign": lambda model, optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "forget one": lambda model, optimizer: optimizer.state.pop(model[0].bias),
    "edit": halve_moments,
    "edit and save": lambda model, optimizer: (halve_moments(model, optimizer), optimizer.state_dict()),
    "replace": replace_a_parameter,
    "replace and drop": replace_a_parameter_and_drop_its_state,
    "prune": lambda model, optimizer: prune.l1_unstructured(model[0], "weight", 0.5),
    "spectral norm": lambda model, optimizer: parametrizations.spectral_norm(model[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_training_after_state_or_model_edit_matches_local(remote, change):
    local, model = build_mlp(), build_mlp()
    wrapped = remote(model, optim.Adam(model.parameters(), 0.1))
    for each, optimizer in ((local, optim.Adam(local.parameters(), 0.1)), (model, wrapped)):
        train(each, optimizer, range(3))
        torch.manual_seed(0)
        CHANGES[change](each, optimizer)
        train(each, optimizer, range(3, 6))
    assert_same(model, local)
    assert wrapped.steps == 6


def test_state_read_changes_nothing(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.5))
    for expected in (1, 1.5, 1.75):
        model.step(optimizer)
        assert optimizer.state[model.w]["momentum_buffer"] == expected
    assert optimizer.session.version == 3


def test_state_edit_in_shared_session_raises_conflict(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.1, momentum=0.5), aggregation=optstep.Async())
    model.step(optimizer)
    optimizer.state.clear()
    with pytest.raises(optstep.Conflict, match="changed the optimizer's state"):
        model.step(optimizer)
    optimizer.pull()
    assert model.step(optimizer) == pytest.approx(0.75)


def test_dtype_change_is_refused_before_step(remote):
    model = build_mlp(dtype=torch.float32)
    train(model, optimizer := remote(model, optim.SGD(model.parameters(), 0.1)), 2)
    before = pull_tensors(optimizer.session)
    with pytest.raises(optstep.InvalidArgument, match=r"from torch.float32 \(6, 4\) to torch.float64"):
        train(model.double(), optimizer, 1)
    torch.testing.assert_close(pull_tensors(optimizer.session), before, rtol=0, atol=0)


def test_resized_buffer_is_refused_by_name(remote):
    (model := Scalar()).register_buffer("cache", torch.zeros(2))
    model.step(optimizer := remote(model, optim.SGD(model.parameters(), 0.1)))
    model.cache.resize_(500)
    with pytest.raises(optstep.InvalidArgument, match=r'"cache" has changed .* persistent=False'):
        model.step(optimizer)


def test_address_passed_as_client_is_refused():
    model = Scalar()
    with pytest.raises(optstep.InvalidArgument, match="client must come from"):
        RemoteOptimizer(model, optim.SGD(model.parameters(), 0.1), "127.0.0.1:50051", "run")
