"""Trains on scikit-learn's digits: torchrun --nproc_per_node=2 examples/ignite_digits.py"""

import os

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from scaleguard.integrations.ignite import ScaleGuardHandler


def train(local_rank: int) -> None:
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    loader = idist.auto_dataloader(dataset, batch_size=128, shuffle=True)
    model = idist.auto_model(
        nn.Sequential(
            nn.Upsample(32),
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)),
        )
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), device=idist.device())
    if idist.get_world_size() > 1:  # A DistributedSampler shuffles anew only when it is told the epoch.
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(trainer.state.epoch))
    ScaleGuardHandler().attach(trainer)
    trainer.run(loader, max_epochs=3)


if __name__ == "__main__":
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with idist.Parallel(backend if "RANK" in os.environ else None) as parallel:
        parallel.run(train)
