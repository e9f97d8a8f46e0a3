"""Small models, and a training loop that is the same for local and remote optimizers."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


class Scalar(nn.Module):
    def __init__(self, value=1.0, dtype=torch.float64):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(value, dtype=dtype))

    def step(self, optimizer, gradient=1.0, **options):
        self.w.grad = None if gradient is None else torch.full_like(self.w, gradient)
        optimizer.step(**options)
        return self.w.item()


def build_mlp(seed=0, dtype=torch.float64, norm=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh(), nn.Linear(6, 3)).to(
        dtype
    )


def generate_batch(seed, size=8):
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def compute_loss(model, inputs):
    first = next(model.parameters())
    return (model(inputs.to(first)) - 1).square().mean()


def train(model, optimizer, steps, scheduler=None, after=None):
    """Take the numbered steps, each on the batch of its number."""
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        compute_loss(model, generate_batch(step)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if after:
            after(model)


def assert_same(model, expected, tolerance=1e-10):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def pull_tensors(session):
    return {name: torch.from_numpy(array) for name, array in session.pull().items()}


def run_concurrently(*calls):
    """Run each call in a thread of its own, as workers that wait for one another must."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
