"""Streaming DiLoCo in one process, written from Algorithm 2 of Douillard et al. (2025) with no code of optstep's."""

import copy

import torch

from tests.support.torch_models import train


def create_inner_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def train_inner_step(model, inner, rank, t):
    train(model, inner, [1000 * rank + t])


def run_inner_steps(model, inner, outer, rank, steps, weight=1):
    for t in steps:
        train_inner_step(model, inner, rank, t)
        outer.step(weight)


def simulate_streaming_diloco(initial_model, weights, fragments, step_count, sync_interval, tau, alpha):
    """Return the workers' models and the global one. `fragments` lists the parameter names of each fragment."""
    global_model, *models = (copy.deepcopy(initial_model) for _ in range(len(weights) + 1))
    inners = [create_inner_optimizer(model) for model in models]
    outers = [
        torch.optim.SGD([global_model.get_parameter(name) for name in names], 0.7, momentum=0.9, nesterov=True)
        for names in fragments
    ]
    offsets = [-(-(p + 1) * sync_interval // len(fragments)) for p in range(len(fragments))]
    for t in range(1, step_count + 1):
        for rank, (model, inner) in enumerate(zip(models, inners, strict=True)):
            train_inner_step(model, inner, rank, t)
        for names, offset, outer in zip(fragments, offsets, outers, strict=True):
            pairs = [(global_model.get_parameter(name), [m.get_parameter(name) for m in models]) for name in names]
            is_merge_due = t - tau >= offset and (t - tau - offset) % sync_interval == 0
            if tau and is_merge_due:
                for theta, replicas in pairs:
                    for local in replicas:
                        local.data.copy_(alpha * local.data + (1 - alpha) * theta.data)
            if t >= offset and (t - offset) % sync_interval == 0:
                for theta, replicas in pairs:
                    deltas = [w * (theta.data - local.data) for w, local in zip(weights, replicas, strict=True)]
                    theta.grad = sum(deltas) / sum(weights)
                outer.step()
                for theta, replicas in pairs if tau == 0 else ():  # With no overlap, this is DiLoCo.
                    for local in replicas:
                        local.data.copy_(theta.data)
    return models, global_model
