"""The models and the training loop of the cases."""

import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from ignite.engine import Engine
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from scaleguard.integrations.ignite import ScaleGuardHandler


def digits(batch_size: int, sharded: bool = True) -> DataLoader:
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    sampler = DistributedSampler(dataset, shuffle=False) if sharded and dist.is_initialized() else None
    return DataLoader(dataset, batch_size, sampler=sampler, drop_last=True)


def convolutions() -> nn.Module:
    return nn.Sequential(
        nn.Upsample(32),
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)),
    )


class OnAGpu(nn.Module):
    """Stands for a large model on a GPU: its gradients are real, and its compute is a sleep."""

    def __init__(self, gradient_bytes: float, step_ms: float, layers: int = 8) -> None:
        super().__init__()
        width = round((gradient_bytes / 4 / layers) ** 0.5)
        self.weights = nn.ParameterList(torch.randn(width, width) / width for _ in range(layers))
        self.head = nn.Linear(64, 10)
        self.third_s = step_ms / 1000 / 3 / layers  # backward takes twice as long as forward

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores = self.head(images.flatten(1))
        for weight in self.weights:
            time.sleep(self.third_s)
            scores = scores + weight[0, :10]
            scores.register_hook(lambda _: time.sleep(2 * self.third_s))
        return scores


def make_trainer(model: nn.Module, accumulation: int = 1) -> Engine:
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def step(engine: Engine, batch: list[torch.Tensor]) -> float:
        updates = engine.state.iteration % accumulation == 0
        with nullcontext() if updates else model.no_sync():
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
            (loss / accumulation).backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    trainer = Engine(step)
    ScaleGuardHandler().attach(trainer)
    return trainer
