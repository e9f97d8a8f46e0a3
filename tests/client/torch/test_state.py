"""What `optimizer.state` holds beyond the state that the current options use."""

import copy
from functools import partial

import pytest
import torch
from torch import optim

from tests.support.torch_models import assert_same, build_mlp, train


def run_lookahead(model, optimizer):
    for parameter in model.parameters():
        own = optimizer.state[parameter]
        own["slow"] = own.get("slow", torch.zeros_like(parameter)).lerp(parameter.detach(), 0.5)
        own["uses"] = own.get("uses", 0) + 1
        parameter.data.copy_(own["slow"])
    optimizer.state["rounds"] = optimizer.state.get("rounds", 0) + 1


@pytest.mark.parametrize(
    ("make", "steps_before"), [(optim.Adam, 1), (partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5), 0)]
)
def test_user_state_keys_survive_wrapping_steps_and_checkpoints(remote, make, steps_before):
    local, model = build_mlp(), build_mlp()
    for each in (local, model):
        train(each, optimizer := make(each.parameters()), steps_before)
        run_lookahead(each, optimizer)
        optimizer = optimizer if each is local else remote(each, optimizer)
        after = partial(run_lookahead, optimizer=optimizer)
        train(each, optimizer, range(2), after=after)
        saved = copy.deepcopy(optimizer.state_dict())
        train(each, optimizer, range(2, 4), after=after)
        optimizer.load_state_dict(saved)
        train(each, optimizer, range(4, 6))
        run_lookahead(each, optimizer)
        assert optimizer.state["rounds"] == optimizer.state_dict()["state"][0]["uses"] == 4
        optimizer.state.clear()
        train(each, optimizer, range(6, 8), after=after)
        assert optimizer.state["rounds"] == 2
    assert_same(model, local)


@pytest.mark.parametrize(
    ("make", "on", "off"),
    [
        (partial(optim.Adam, lr=0.1, betas=(0.9, 0.1)), {"amsgrad": True}, {"amsgrad": False}),
        (partial(optim.SGD, lr=0.1), {"momentum": 0.9}, {"momentum": 0}),
        (optim.RMSprop, {"momentum": 0.9}, {"momentum": 0, "centered": False}),
    ],
    ids=["amsgrad", "momentum", "RMSprop's momentum"],
)
def test_state_in_group_with_option_off_is_kept(remote, make, on, off):
    local, model = build_mlp(), build_mlp()
    for each, optimizer in (
        (local, make(local.parameters(), **on)),
        (model, remote(model, make(model.parameters(), **on))),
    ):
        train(each, optimizer, range(3))
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], **off})
        train(each, optimizer, range(3, 5))
        optimizer.param_groups[1].update(on)
        train(each, optimizer, range(5, 8))
    assert_same(model, local)
