"""Torch's step hooks and profiler see a remote step."""

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.support.torch_models import Scalar


@pytest.mark.parametrize(
    ("register", "seen"),
    [
        (optim.Optimizer.register_step_pre_hook, 0.5),
        (optim.Optimizer.register_step_post_hook, 0.0),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 0.5),
        (lambda _, hook: register_optimizer_step_post_hook(hook), 0.0),
    ],
    ids=["before", "after", "before every optimizer", "after every optimizer"],
)
def test_step_hook_added_between_steps_runs_until_removed(remote, register, seen):
    model, calls = Scalar(), []
    optimizer = remote(model, optim.SGD(model.parameters(), 0.5))
    model.step(optimizer)
    with register(optimizer, lambda which, _, kwargs: calls.append((which, kwargs, model.w.item()))):
        model.step(optimizer, weight=2)
    assert model.step(optimizer) == -0.5
    assert calls == [(optimizer, {"weight": 2}, seen)]


def test_step_under_profiler_is_recorded(remote):
    model = Scalar()
    optimizer = remote(model, optim.SGD(model.parameters(), 0.5))
    with torch.autograd.profiler.profile() as profile:
        model.step(optimizer)
    assert [event.name for event in profile.function_events].count("Optimizer.step#RemoteOptimizer.step") == 1
