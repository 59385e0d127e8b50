"""Lightning with short epochs, whose workers take a while to connect. Sleeps stand for that and for a GPU."""

import time

import lightning
import torch
from bench import EPOCHS, fixed


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch):
        time.sleep(0.02)
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def connect(_worker):
    time.sleep(0.2)


loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(torch.randn(15 * 32, 64)),
    32,
    shuffle=True,
    num_workers=2,
    worker_init_fn=connect,
    persistent_workers=fixed("persistent_workers", False),
)
lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, enable_checkpointing=False).fit(Regression(), loader)
