"""Trains on scikit-learn's digits with two processes: python examples/lightning_digits.py"""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scaleguard.integrations.lightning import ScaleGuardCallback


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            *(nn.Conv2d(1, 64, 5, padding=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 7, padding=3), nn.ReLU()),
            *(nn.Conv2d(64, 64, 7, padding=3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 8 * 8, 10)),
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


def digits() -> DataLoader:
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    return DataLoader(dataset, batch_size=64, shuffle=True)


if __name__ == "__main__":
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=3, callbacks=[ScaleGuardCallback()])
    trainer.fit(Classifier(), digits())
