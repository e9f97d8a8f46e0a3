"""Train a small CNN with batch norm on digits twice: with torch's own optimizer, and with RemoteOptimizer."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import optstep
from optstep.torch import RemoteOptimizer

STEPS, BATCH_SIZE = 60, 64


def train(client: optstep.Client | None) -> list[float]:
    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images / 16).float().unsqueeze(1), torch.tensor(data.target)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    if client:
        optimizer = RemoteOptimizer(model, optimizer, client, "cnn")  # The one line that differs.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for batch in torch.randint(len(labels), (STEPS, BATCH_SIZE)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    with optstep.local() as client:
        remote_losses, local_losses = train(client), train(None)
    difference = max(abs(remote - local) for remote, local in zip(remote_losses, local_losses, strict=True))
    print(f"Loss: {remote_losses[0]:.4f} at first, {remote_losses[-1]:.4f} after {STEPS} steps")
    print(f"Largest difference from the local loss curve: {difference:.1e}")
    if not difference < 1e-5:
        sys.exit("The two curves differ by more than the float32 rounding tolerance.")


if __name__ == "__main__":
    main()
