"""Two Ray Train workers fit a classifier on digits, whose weights and optimizer state are stored on two shards.

Run it on a node of a Ray cluster, or anywhere to have Ray start a single-node cluster.
"""

import argparse
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer
from sklearn.datasets import load_digits
from torch import nn

import optstep
from optstep.torch import RemoteOptimizer
from optstep_server.ray import Shards, launch

WORKER_COUNT, BATCH_SIZE, TEST_SIZE = 2, 32, 300


def load_dataset() -> tuple[torch.Tensor, torch.Tensor]:
    data = load_digits()
    return torch.tensor(data.data / 16).float(), torch.tensor(data.target)


def create_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


def run_worker(config: dict[str, Any]) -> None:
    rank, model, (images, labels) = ray.train.get_context().get_world_rank(), create_model(), load_dataset()
    with config["shards"].connect() as client:
        adam = torch.optim.Adam(model.parameters())
        optimizer = RemoteOptimizer(
            model, adam, client, config["session"], optstep.Sync(WORKER_COUNT), worker=f"w{rank}"
        )
        while optimizer.steps < config["steps"]:
            # The batch depends only on the step, so a run that is resumed sees the same data.
            torch.manual_seed(optimizer.steps * WORKER_COUNT + rank)
            batch = torch.randint(TEST_SIZE, len(labels), (BATCH_SIZE,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def train(shards: Shards, session: str, steps: int) -> nn.Module:
    config = {"shards": shards, "session": session, "steps": steps}
    scaling_config = ray.train.ScalingConfig(num_workers=WORKER_COUNT)
    TorchTrainer(run_worker, train_loop_config=config, scaling_config=scaling_config).fit()
    model = create_model()
    with shards.connect() as client:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in client.session(session).pull().items()})
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="where the nodes keep the shards; a second run resumes from it")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    ray.init()
    with launch(shards=2, data_dir=args.data_dir.absolute()) as shards:
        model, (images, labels) = train(shards, "digits", args.steps), load_dataset()
    accuracy = (model(images[:TEST_SIZE]).argmax(1) == labels[:TEST_SIZE]).float().mean()
    print(f"Accuracy on held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
