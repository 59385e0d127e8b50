"""The job of slow_job.py under Lightning. As a script it knows nothing of ScaleGuard."""

import lightning.pytorch as pl
import torch

from tests.launchers.slow_job import QUIET, Network, lightning_loader


class Module(pl.LightningModule):
    def __init__(self, slow_rank: int = -1):
        super().__init__()
        self.network = Network(slow_rank)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return lightning_loader(self.trainer.world_size)


def fit(slow_rank=-1, **arguments):
    trainer = pl.Trainer(**QUIET | arguments)
    trainer.fit(Module(slow_rank))
    return trainer


if __name__ == "__main__":
    fit(slow_rank=1, devices=2, strategy="ddp")
